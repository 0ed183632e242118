"""Sorts the compiled step's buffers into weights, optimizer, gradients, activations and workspace."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from roofline.schedules import Held
from sharding.hlo import Buffer
from sharding.train import scopes

STATE = ("weights", "optimizer", "gradients")
PARTS = (*STATE, "activations", "workspace")
_ARGUMENT = re.compile(r"state\.(weights|optimizer)(?:.*?\[\\?'(\w+)\\?'\])?")
_STORED_RANK = 7  # see `Storage`


def part_of(buffer: Buffer) -> str:
    if buffer.part == "arguments":
        return match[1] if (match := _ARGUMENT.match(buffer.name)) else "workspace"
    section, (stored, _), dims = scopes.section(buffer.scope), scopes.stored(buffer.scope), buffer.shape.dims
    if section in ("step_start", "step_end") and stored:
        return stored
    # The compiler makes some of the sums' zeros anew, with no scope.
    if not section and buffer.shape.dtype == "f32" and len(dims) == _STORED_RANK and set(dims[1:-1]) == {1}:
        return "gradients"
    saved = buffer.phase == "forward" and not stored and section in ("", "leading", "layers", "pipeline")
    return "activations" if saved else "workspace"


def owner(buffer: Buffer) -> str:
    """The part of the model whose state a buffer is, if it tells."""
    match = _ARGUMENT.match(buffer.name) if buffer.part == "arguments" else None
    return match[2] or "" if match else scopes.stored(buffer.scope)[1]


def by_part(buffers: Iterable[Buffer]) -> Held:
    held = dict.fromkeys(PARTS, 0)
    for buffer in buffers:
        held[part_of(buffer)] += buffer.bytes
    return held


def peak_within(buffers: Sequence[Buffer], section: str, backward: bool = False) -> list[Buffer]:
    """What is live at the fullest of the moments at which one section of the step allocates."""
    change: Counter[int] = Counter()
    for buffer in buffers:
        change[buffer.start] += buffer.bytes
        change[buffer.end + 1] -= buffer.bytes
    times = sorted(change)
    held = dict(zip(times, itertools.accumulate(change[time] for time in times), strict=True))
    own = (each for each in buffers if scopes.section(each.scope) == section)
    peak = max((each.start for each in own if each.phase != "forward" or not backward), key=held.__getitem__)
    return [buffer for buffer in buffers if buffer.start <= peak <= buffer.end]
