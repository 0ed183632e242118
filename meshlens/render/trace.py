"""Writes the predicted step in Chrome's trace format, which Perfetto opens."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from meshlens.roofline.report import Report

from .timeline import Loads, Piece, Span, TimedWork, Timeline

# One GPU's blocks of work, as slices on its compute track and on a track for each mesh axis.


SLICES_PER_GPU = 12_000
NAMED_KERNELS = 12
PARTS = {"embed": "embedding ", "head": "head ", "layers": "", "step": ""}


class Slice(NamedTuple):
    """One bar of the timeline."""

    track: str
    name: str
    start_s: float
    end_s: float
    bytes: float = 0.0


class Grain(NamedTuple):
    """Whether each layer, and each kind of kernel, gets slices of its own."""

    layers: bool
    kernels: bool


def gpu_slices(blocks: list[Span], loads: Loads) -> list[Slice]:
    """Returns one GPU's slices, in as much detail as the budget allows."""
    for detail in (Grain(True, True), Grain(True, False), Grain(False, True)):
        slices = list(islice(_slices(blocks, loads, detail), SLICES_PER_GPU + 1))
        if len(slices) <= SLICES_PER_GPU:
            return slices
    return list(_slices(blocks, loads, Grain(False, False)))


def _slices(blocks: list[Span], loads: Loads, detail: Grain) -> Iterator[Slice]:
    for block in blocks:
        yield Slice("passes", block.name, block.start_s, block.end_s)
        now_s = block.start_s
        for piece in block.pieces:
            load, repeats = loads[piece.part, piece.phase], piece.layers if detail.layers else 1
            scale = piece.share * block.stretch / repeats
            for _ in range(repeats):
                if load.kernels_s:
                    yield Slice("compute", PARTS[piece.part] + piece.phase, now_s, now_s + load.kernels_s * scale)
                if detail.kernels:
                    yield from _kernels(load, now_s, scale)
                yield from _traffic(load, piece, now_s, scale, block.stretch)
                now_s += load.seconds * scale


def _kernels(load: TimedWork, now_s: float, scale: float) -> Iterator[Slice]:
    """The costliest by name, in the ledger's order, and the others together."""
    costliest = sorted(load.kernels, key=load.kernels.__getitem__)[-NAMED_KERNELS:]
    named = [(name, seconds) for name, seconds in load.kernels.items() if name in costliest]
    rest = [("other kernels", load.kernels_s - sum(seconds for _, seconds in named))]
    for name, seconds in named + (rest if len(named) < len(load.kernels) else []):
        yield Slice("kernels", name, now_s, now_s := now_s + seconds * scale)


def _traffic(load: TimedWork, piece: Piece, start_s: float, scale: float, stretch: float) -> Iterator[Slice]:
    """Hidden traffic runs beside the kernels. Exposed traffic follows them, one collective after another."""
    hidden_s: dict[str, float] = defaultdict(float)
    now_s = start_s + load.kernels_s * scale
    for (track, kind), traffic in load.traffic.items():
        seconds, sent = traffic.hidden_s * scale, traffic.bytes * scale / stretch
        bytes_per_s = sent / ((traffic.hidden_s + traffic.exposed_s) * scale or 1)
        if traffic.hidden_s:
            begin_s = start_s + hidden_s[track]
            # Traffic of the whole step hides behind the first forward pass, or the last backward one.
            if (piece.part, piece.phase) == ("step", "forward"):
                begin_s += load.seconds * scale
            elif (piece.part, piece.phase) == ("step", "backward"):
                begin_s = start_s - hidden_s[track] - seconds
            hidden_s[track] += seconds
            yield Slice(track, kind, begin_s, begin_s + seconds, seconds * bytes_per_s)
        if seconds := traffic.exposed_s * scale:
            yield Slice(track, f"{kind} (exposed)", now_s, now_s := now_s + seconds, seconds * bytes_per_s)


Event = dict[str, Any]

FIRST_TRACKS = ("passes", "compute", "kernels")


def trace_json(report: Report) -> str:
    """Returns the timeline of a report's step, as the text of a JSON file."""
    timeline = Timeline(report.price)
    events = [
        event
        for pid, (name, slices) in enumerate(_processes(timeline).items(), 1)
        for event in _events(pid, name, slices, report.step_time_s)
    ]
    about = {
        "layout": str(report.layout or report.ledger.mesh),
        "cluster": report.cluster.name,
        "step_time_s": report.step_time_s,
        "stretch": timeline.stretch,
    }
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}, separators=(",", ":"))


def _processes(timeline: Timeline) -> dict[str, list[Slice]]:
    """The schedule of all stages, then a GPU of the first, the middle and the last."""
    stages = timeline.stages
    if len(stages) == 1:
        return {"Each GPU": gpu_slices(stages[0], timeline.loads)}
    schedule = [
        Slice(f"stage {stage}", block.name, block.start_s, block.end_s)
        for stage, blocks in enumerate(stages)
        for block in blocks
    ]
    shown = sorted({0, len(stages) // 2, len(stages) - 1})
    gpus = {f"A GPU of stage {stage}": gpu_slices(stages[stage], timeline.loads) for stage in shown}
    return {f"Pipeline, {timeline.pipeline.schedule}": schedule} | gpus


def _events(pid: int, process: str, slices: list[Slice], step_time_s: float) -> Iterator[Event]:
    yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": process}}
    yield {"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": pid}}
    tracks: dict[str, list[Slice]] = defaultdict(list, {track: [] for track in FIRST_TRACKS})
    for piece in slices:
        tracks[piece.track].append(piece)
    lanes = [
        (f"{track} ({number + 1})" if number else track, lane)
        for track, held in tracks.items()
        for number, lane in enumerate(_lanes(held, step_time_s))
    ]
    # Perfetto takes thread ids to be unique over all processes, and sorts by them.
    for tid, (track, lane) in enumerate(lanes, 10_000 * pid + 1):
        yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": track}}
        yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_sort_index", "args": {"sort_index": tid}}
        for start_ns, end_ns, piece in lane:
            times = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
            moved = {"args": {"bytes": round(piece.bytes)}} if piece.bytes else {}
            yield {"ph": "X", "pid": pid, "tid": tid, "name": piece.name} | times | moved


def _lanes(slices: list[Slice], step_time_s: float) -> list[list[tuple[int, int, Slice]]]:
    """Perfetto drops slices that overlap on a track, so collectives in flight together get a lane each."""
    lanes: list[list[tuple[int, int, Slice]]] = []
    for piece in sorted(slices, key=attrgetter("start_s")):
        start_ns, end_ns = (round(min(max(time_s, 0), step_time_s) * 1e9) for time_s in (piece.start_s, piece.end_s))
        lane = next((lane for lane in lanes if lane[-1][1] <= start_ns + 1), [])  # neighbours may round apart
        start_ns = max(start_ns, lane[-1][1]) if lane else start_ns
        if end_ns > start_ns:
            lanes += [] if lane else [lane]
            lane.append((start_ns, end_ns, piece))
    return lanes
