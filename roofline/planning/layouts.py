"""The one best layout, many times faster than ranking them all, and whether any layout fits."""

from contextlib import suppress
from functools import partial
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
    if request.layout:
        return ranked(space)[0]

    def refined(choice: Choice) -> Choice:
        return ranked(Space(space.pins | {axis: (choice.layout.mesh[axis],) for axis in AXES}, space.bounds))[0]

    leaders = ranked(_narrowed(space, SCREEN))[:LEADERS]
    return min(map(refined, leaders), key=_score)


def can_fit(request: Request, job: Job, gpus: int, *, offload: bool = True) -> bool:
    pins = LEANEST | {"offload": ("optimizer+activations" if offload else "none",)}
    with suppress(InputError):  # no layout is valid
        return _search(request, job, gpus, _narrowed(request.space, pins))[0].fits
    return False
