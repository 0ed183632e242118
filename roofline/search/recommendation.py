"""The one rule of recommendation: of the options that the model cannot tell from the best, take the simplest safe one.

`sweep`, `plan`, `serve` and `shard` all choose by `recommend`. They differ only in what they call cost and simplicity.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ..pricing.confidence import TOO_CLOSE
from ..units import Amount
from ..workload.layout import Layout
from .exact import Search
from .scores import Choice

T = TypeVar("T")

MODEL_AXES = ("pp", "cp", "tp")  # these split the model's work, so its code has to know of them
EXACT_TIE = 1e-9  # on ideal hardware, which has no error


def tie_margin(ideal: bool) -> float:
    """Returns the share by which an option may cost more than the best, and still tie with it."""
    return EXACT_TIE if ideal else TOO_CLOSE


def ties(options: Iterable[T], cost: Callable[[T], float], margin: float = TOO_CLOSE) -> list[T]:
    """Returns the options whose cost is within the share `margin` of the lowest, cheapest first."""
    ranked = sorted(options, key=cost)
    return [option for option in ranked if cost(option) <= cost(ranked[0]) * (1 + margin)]


def recommend(
    options: Iterable[T],
    *,
    cost: Callable[[T], float],
    complexity: Callable[[T], Any],
    risk: Callable[[T], Any] = lambda option: False,
    margin: float = TOO_CLOSE,
) -> T | None:
    """Returns the safest of the ties, then the simplest of those, then the cheapest. With no options it returns None.

    Args:
        options: What can be chosen. All of them fit in memory.
        cost: What is minimized, such as the seconds of a step.
        complexity: A sort key that puts the options that are simplest to run first.
        risk: A sort key that puts the safest first, such as whether memory is tight.
        margin: The share by which an option may cost more than the best, and still tie with it.
    """
    return min(ties(options, cost, margin), key=lambda option: (risk(option), complexity(option)), default=None)


def used_axes(layout: Layout) -> tuple[str, ...]:
    """Returns the mesh axes larger than 1. Layouts with the same ones compile to much the same program."""
    return tuple(axis for axis, size in layout.mesh.items() if size > 1)


def complexity(layout: Layout) -> tuple[int, ...]:
    """Returns a sort key that puts the simplest training layouts first.

    Offloading counts most, then the kinds of model parallelism, then the mesh axes, and then ZeRO-2.
    """
    used = used_axes(layout)
    model_parallelism = sum(axis in used for axis in MODEL_AXES) + (layout.ep > 1)
    return layout.offload != "none", model_parallelism, len(used), layout.zero == 2


def is_plain(layouts: Layout) -> Amount:
    """Returns whether a mesh is pure DP, or FSDP with or without TP. People look for those wherever they rank."""
    return (layouts.pp * layouts.cp == 1) & ((layouts.dp == 1) | (layouts.fsdp * layouts.tp == 1))


def landmark(layout: Layout) -> str | None:
    """Returns the name of a plain mesh, and None for any other."""
    if not is_plain(layout) or layout.gpus == 1:
        return None
    if layout.dp > 1:
        return "pure DP"
    if layout.tp == 1:
        return "pure FSDP"
    return "FSDP×TP" if layout.fsdp > 1 else "pure TP"


def roomier_tie(found: Search) -> Choice | None:
    """Returns the simplest tie that has room in memory and needs no offloading, if the search's leaders lack it.

    The search keeps each mesh's fastest settings, which tend to fill its memory. Slightly slower ones may be much
    safer. There is nothing to add if the simplest of the tied meshes is safe as it is.
    """
    margin = tie_margin(found.target.ideal)
    tied = [choice for choice in found.leaders(1, margin) if choice.fits]
    simplest = min(tied, key=lambda choice: complexity(choice.layout)[1:], default=None)
    if not simplest or (simplest.memory_bytes <= found.roomy_bytes and simplest.layout.offload == "none"):
        return None
    offload_pinned = "offload" in found.space.pins
    roomy = found.ties(margin, found.roomy_bytes, lambda layouts: (layouts.offload == "none") | offload_pinned)
    plainest = min(roomy, key=lambda choice: complexity(choice.layout), default=None)
    return plainest if plainest and all(plainest.layout != choice.layout for choice in tied) else None


def recommended_choice(found: Search) -> Choice:
    """Returns the layout that a sweep recommends by the formulas or, if none fits, the one that comes closest."""
    margin = tie_margin(found.target.ideal)
    contenders = [choice for choice in (*found.leaders(1, margin), roomier_tie(found)) if choice and choice.fits]
    best = recommend(
        contenders,
        cost=lambda choice: choice.step_time_s,
        complexity=lambda choice: complexity(choice.layout),
        risk=lambda choice: choice.memory_bytes > found.roomy_bytes,
        margin=margin,
    )
    return best or found.winner
