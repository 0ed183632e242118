"""The one best layout, many times faster than ranking them all, and whether any layout fits."""

from contextlib import suppress
from functools import cache, partial
from typing import Any

from roofline.errors import InputError
from roofline.job import Job
from roofline.layout import AXES
from roofline.planning.request import Request
from roofline.search import Choice, Space, complete, search

# Enough settings to show each mesh near its best.
SCREEN = Space.parse("microbatch=1|4,virtual=1|4,remat=none|qkv+attn+out|full,offload=none,cp_kind=all_gather").pins
LEANEST = Space.parse("dp=1,microbatch=1,virtual=1,remat=full,schedule=1f1b,cp_kind=ring").pins
LEADERS = 6
FEW_GPUS = 16  # so few have so few meshes that a screen saves nothing


def _narrowed(space: Space, pins: dict[str, tuple[Any, ...]]) -> Space:
    """The user's own pins and bounds come first."""
    return Space({key: values for key, values in pins.items() if not space.mentions(key)} | space.pins, space.bounds)


def _search(request: Request, job: Job, gpus: int, space: Space) -> list[Choice]:
    pricing: dict[str, Any] = {"stack": request.stack, "ideal": request.ideal, "memory_margin": request.memory_margin}
    if request.layout:
        return complete(job, request.cluster, request.layout, gpus=gpus, **pricing).best
    return search(job, request.cluster, gpus, space=space, **pricing).best


def _score(choice: Choice) -> tuple[bool, float]:
    return not choice.fits, choice.step_time_s if choice.fits else choice.memory_bytes


def best_layout(request: Request, job: Job, gpus: int) -> Choice:
    """Screens every mesh with a few settings, then gives the leading meshes all of theirs."""
    ranked, space = partial(_search, request, job, gpus), request.space
    if request.layout or gpus <= FEW_GPUS:
        return ranked(space)[0]

    @cache
    def refined(*mesh: int) -> Choice:
        pins = {axis: (size,) for axis, size in zip(AXES, mesh, strict=True)}
        return ranked(Space(space.pins | pins, space.bounds))[0]

    def best_of(screen: dict[str, tuple[Any, ...]]) -> Choice:
        leaders = (choice.layout.mesh for choice in ranked(_narrowed(space, screen))[:LEADERS])
        return min((refined(*(mesh[axis] for axis in AXES)) for mesh in leaders), key=_score)

    best = best_of(SCREEN)
    if best.layout.offload == "none":
        return best
    # Memory is tight, and offload changes which meshes lead.
    return min(best, best_of(SCREEN | {"offload": (best.layout.offload,)}), key=_score)


def can_fit(request: Request, job: Job, gpus: int, *, offload: bool = True) -> bool:
    pins = LEANEST | {"offload": ("optimizer+activations" if offload else "none",)}
    with suppress(InputError):  # no layout is valid
        return _search(request, job, gpus, _narrowed(request.space, pins))[0].fits
    return False
