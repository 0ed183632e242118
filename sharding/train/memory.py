"""Sorts the compiled step's buffers into weights, optimizer, gradients, activations and workspace."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from meshlens.roofline.workload.schedules import Held

from ..hlo import Buffer, Reading
from . import scopes

STATE = ("weights", "optimizer", "gradients")
PARTS = (*STATE, "activations", "workspace")
_ARGUMENT = re.compile(r"state\.(weights|optimizer)(?:.*?\[\\?'([a-z]+)\w*\\?'\])?")
_STORED_RANK = 7  # see `Storage`


def part_of(buffer: Buffer) -> str:
    """Returns which of `PARTS` a buffer belongs to."""
    if buffer.part == "arguments":
        return match[1] if (match := _ARGUMENT.match(buffer.name)) else "workspace"
    section, (stored, _) = scopes.section(buffer.scope), scopes.stored(buffer.scope)
    if section in ("step_start", "step_end") and stored:
        return stored
    if "/accumulate/" in buffer.scope:  # a sum that was not updated in place
        return "gradients"
    dims = buffer.shape.dims
    if len(dims) == _STORED_RANK and dims[0] > 1 and set(dims[1:-1]) == {1}:  # a stack that the compiler has copied
        return "gradients" if buffer.shape.dtype == "f32" else "weights"
    saved = buffer.phase == "forward" and not stored and section in ("", "leading", "layers", "pipeline")
    return "activations" if saved else "workspace"


def owner(buffer: Buffer) -> str:
    """Returns the part of the model whose state a buffer is, if it tells."""
    if buffer.part == "arguments":
        return (match[2] or "") if (match := _ARGUMENT.match(buffer.name)) else ""
    return scopes.stored(buffer.scope)[1] or scopes.section(buffer.scope)


def by_part(buffers: Iterable[Buffer]) -> Held:
    """Returns the bytes of some buffers in each of `PARTS`."""
    held = dict.fromkeys(PARTS, 0)
    for buffer in buffers:
        held[part_of(buffer)] += buffer.bytes
    return held


def at_peak(reading: Reading) -> tuple[Held, int]:
    """Returns the bytes in each of `PARTS` at the peak, and the workspace at the peak that is left without activations.

    Only what waits for the backward pass counts as activations, since nothing else can be offloaded.
    """
    # The backward pass starts with a matmul. The zeros that its sums start from may be written far earlier.
    backward = (buffer for buffer in reading.buffers if buffer.phase in ("backward", "recompute"))
    turn = min(buffer.start for buffer in backward if buffer.scope.endswith("dot_general"))

    def is_saved(buffer: Buffer) -> bool:
        return buffer.start < turn <= buffer.end and part_of(buffer) == "activations"

    held = by_part(reading.peak)
    passing = held["activations"] - sum(buffer.bytes for buffer in reading.peak if is_saved(buffer))
    held |= {"activations": held["activations"] - passing, "workspace": held["workspace"] + passing}
    others = [buffer for buffer in reading.buffers if not is_saved(buffer)]
    most = sum(buffer.bytes for buffer in _live(others, _fullest_time(others)))
    return held, most - sum(held[part] for part in STATE)


def peak_within(buffers: Sequence[Buffer], section: str, forward: bool = False) -> list[Buffer]:
    """Returns what is live when one section of the step holds the most, in its backward pass or its forward pass."""
    own = [buffer for buffer in buffers if scopes.section(buffer.scope) == section]
    if section != "head":  # whose two passes are one stretch
        own = [buffer for buffer in own if (buffer.phase == "forward") == forward]
    return _live(buffers, _fullest_time(own))


def _live(buffers: Iterable[Buffer], time: int) -> list[Buffer]:
    return [buffer for buffer in buffers if buffer.start <= time <= buffer.end]


def _fullest_time(buffers: Iterable[Buffer]) -> int:
    change: Counter[int] = Counter()
    for buffer in buffers:
        change[buffer.start] += buffer.bytes
        change[buffer.end + 1] -= buffer.bytes
    times = sorted(change)
    return max(zip(itertools.accumulate(change[time] for time in times), times, strict=True))[1]
