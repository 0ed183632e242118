"""Which layouts are simple to run. Among layouts that tie in speed, a sweep recommends the simplest."""

from ..units import Amount
from ..workload.layout import Layout

MODEL_AXES = ("pp", "cp", "tp")  # these split the model's work, so its code has to know of them


def kind(layout: Layout) -> tuple[str, ...]:
    """Returns the axes that a layout uses. Layouts of one kind compile to much the same program."""
    return tuple(axis for axis, size in layout.mesh.items() if size > 1)


def complexity(layout: Layout) -> tuple[int, ...]:
    """Returns what layouts are sorted by, simplest first.

    Offloading counts most, then the ways of splitting the model, then the axes, and then keeping weights gathered.
    """
    used = kind(layout)
    splits = sum(axis in used for axis in MODEL_AXES) + (layout.ep > 1)
    return layout.offload != "none", splits, len(used), layout.zero == 2


def is_plain(layouts: Layout) -> Amount:
    """Returns whether a mesh is pure DP, or FSDP with or without TP. People look for those wherever they rank."""
    return (layouts.pp * layouts.cp == 1) & ((layouts.dp == 1) | (layouts.fsdp * layouts.tp == 1))


def landmark(layout: Layout) -> str | None:
    """Returns the name of a plain mesh, and None for any other."""
    if not is_plain(layout) or layout.gpus == 1:
        return None
    if layout.dp > 1:
        return "pure DP"
    return "pure FSDP" if layout.tp == 1 else "FSDP×TP" if layout.fsdp > 1 else "pure TP"
