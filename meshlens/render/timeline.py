"""Lays a priced step out in time, for each pipeline stage."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import count
from typing import NamedTuple

from meshlens.roofline.errors import InputError
from meshlens.roofline.ledger import Pipeline
from meshlens.roofline.pricing.communication import phase_of
from meshlens.roofline.pricing.step import Price
from meshlens.roofline.report import kernel_label
from meshlens.roofline.workload.schedules import ceil_div, stage_layers, ticks

from .words import kernel_name

# A priced step's seconds, gathered by where in the step they are spent.


HOST_LINK = "host link"


@dataclass
class AxisTraffic:
    """The collectives of one kind on one track: their hidden and exposed seconds, and their bytes."""

    hidden_s: float = 0.0
    exposed_s: float = 0.0
    bytes: float = 0.0


@dataclass
class TimedWork:
    """The work of one part of the step in one phase, over the whole step on the mean stage."""

    kernels: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # seconds by name
    traffic: dict[tuple[str, str], AxisTraffic] = field(
        default_factory=lambda: defaultdict(AxisTraffic)
    )  # by track and kind

    @cached_property
    def kernels_s(self) -> float:
        """The seconds of all its kernels."""
        return sum(self.kernels.values())

    @cached_property
    def seconds(self) -> float:
        """The seconds that it adds to the step."""
        return self.kernels_s + sum(traffic.exposed_s for traffic in self.traffic.values())


Loads = dict[tuple[str, str], TimedWork]  # by part and phase


def gather_loads(price: Price) -> Loads:
    """Sums a step's work by part and phase.

    The backward pass is there twice: whole, and as `input gradients` and `weight gradients`.
    """
    loads: Loads = defaultdict(TimedWork)
    for kernel, run_s in zip(price.ledger.kernels, price.kernel_s, strict=True):
        phase, seconds = phase_of(kernel), float(run_s * kernel.count)
        name = kernel_name(kernel_label(kernel)) + (" (recomputed)" if kernel.phase == "recompute" else "")
        loads[kernel.part, phase].kernels[name] += seconds
        if phase == "backward":
            deferrable = (kernel.kind, kernel.phase, kernel.part) == ("matmul", "backward", "layers")
            for half in ("input gradients", "weight gradients")[: 1 + deferrable]:
                loads[kernel.part, half].kernels[name] += seconds / (1 + deferrable)

    for collective, run_s, exposed_s in zip(price.ledger.collectives, price.collective_s, price.exposed_s, strict=True):
        traffic = loads[collective.part, phase_of(collective)].traffic[
            "+".join(collective.axes) or "other GPUs", collective.kind
        ]
        traffic.hidden_s += max(float(run_s * collective.count) - exposed_s, 0)
        traffic.exposed_s += exposed_s
        traffic.bytes += float(collective.bytes * collective.count)
    _add_host_copies(price, loads)
    for part in ("embed", "layers", "head"):
        loads[part, "input gradients"].traffic = loads[part, "backward"].traffic
    return loads


def _add_host_copies(price: Price, loads: Loads) -> None:
    """What outlasts the kernels is the step's `offload` time, which the timeline draws once."""
    for phase, seconds in price.transfers_s.items():
        busiest = max((loads[part, phase] for part in ("layers", "step")), key=lambda load: load.kernels_s)
        copies = busiest.traffic[HOST_LINK, "copy"]
        copies.hidden_s = min(float(seconds), busiest.kernels_s)
        copies.bytes = sum(
            float(transfer.bytes * transfer.count) for transfer in price.ledger.transfers if phase_of(transfer) == phase
        )


# The order in which each stage of a pipeline runs its passes, and when each can start.


class StagePass(NamedTuple):
    """One microbatch through one chunk of layers."""

    phase: str  # forward, backward, or its two halves: input gradients and weight gradients
    microbatch: int
    chunk: int  # its place in the model, from 0 to stages × virtual − 1
    paired: bool = False  # overlaps with the next pass, so the two start and hand over together


class TimedPass(NamedTuple):
    """A pass, with the times at which it starts and ends."""

    what: StagePass
    start_s: float
    end_s: float


def order(pipeline: Pipeline, stage: int) -> list[StagePass]:
    """Returns the passes that one stage runs, under a schedule that is not GPipe."""
    if pipeline.stages > 1 and pipeline.schedule == "dualpipe":
        return list(_dualpipe(pipeline, stage))
    passes = _one_forward_one_backward(pipeline, stage)
    if pipeline.stages > 1 and pipeline.schedule == "zero_bubble":
        return list(_deferring_weights(passes, stage))
    return passes


def laps(pipeline: Pipeline, stage: int) -> list[StagePass]:
    """Returns a stage's forward passes. Microbatches enter a round at a time, and circle once for each chunk."""
    stages, microbatches = pipeline.stages, pipeline.microbatches
    return [
        StagePass("forward", microbatch, lap * stages + stage)
        for first in range(0, microbatches, stages)
        for lap in range(pipeline.virtual)
        for microbatch in range(first, min(first + stages, microbatches))
    ]


def _one_forward_one_backward(pipeline: Pipeline, stage: int) -> list[StagePass]:
    """arXiv:2104.04473, figure 4."""
    stages, virtual, forward = pipeline.stages, pipeline.virtual, laps(pipeline, stage)
    backward = [
        StagePass("backward", ahead.microbatch, (virtual - 1) * stages - ahead.chunk + 2 * stage) for ahead in forward
    ]
    later = stages - 1 - stage
    warm_up = min(2 * later + (virtual - 1) * stages if virtual > 1 else later, len(forward))
    steady = [stage_pass for pair in zip(forward[warm_up:], backward, strict=False) for stage_pass in pair]
    return forward[:warm_up] + steady + backward[len(forward) - warm_up :]


def _deferring_weights(passes: list[StagePass], stage: int) -> Iterator[StagePass]:
    """ZB-H1 (arXiv:2401.10241): stage n keeps n weight gradients back, to fill its wait at the end."""
    deferred: deque[StagePass] = deque()
    for step in passes:
        if step.phase == "forward":
            yield step
            continue
        yield step._replace(phase="input gradients")
        deferred.append(step._replace(phase="weight gradients"))
        if len(deferred) > stage:
            yield deferred.popleft()
    yield from deferred


def _dualpipe(pipeline: Pipeline, stage: int) -> Iterator[StagePass]:
    """Even microbatches enter at the first stage and odd ones at the last (arXiv:2412.19437, figure 5).

    Capitals are passes of the flow that enters at this stage's nearer end, and small letters of the other: F forward,
    P forward and paired with the next, B backward, I input gradients alone. W is the oldest weight gradient still owed.
    """
    stages, mirror = pipeline.stages, pipeline.stages - 1 - stage
    depth = min(stage, mirror) + 1
    inner, steady = stages // 2 - depth, pipeline.microbatches // 2 - stages + depth
    drain = ("bB" * depth)[:depth] + ("iI" * depth)[depth:]
    letters = "FF" * inner + "Ff" * depth + "iWf" * inner + "PbpB" * steady + "bpB" * inner + drain
    letters += "WI" * inner + "W" * depth
    if not inner:  # the middle stages would only wait for their first pair's second input
        letters = letters.replace("P", "F", 1)

    counters = {(forward, flow): count(flow, 2) for forward in (True, False) for flow in (0, 1)}
    deferred: deque[StagePass] = deque()
    for letter in letters:
        if letter == "W":
            yield deferred.popleft()
            continue
        flow = int(letter.isupper() == (stage > mirror))
        phase = {"f": "forward", "p": "forward", "b": "backward", "i": "input gradients"}[letter.lower()]
        microbatch = next(counters[phase == "forward", flow])
        yield (stage_pass := StagePass(phase, microbatch, mirror if flow else stage, paired=letter in "Pp"))
        if phase == "input gradients":
            deferred.append(stage_pass._replace(phase="weight gradients"))


def simulate(orders: list[list[StagePass]], seconds: Callable[[StagePass], float]) -> list[list[TimedPass]]:
    """Starts each pass as soon as its stage is free and the neighbouring chunk has handed over."""
    runs: list[list[TimedPass]] = [[] for _ in orders]
    last_chunk = max(step.chunk for passes in orders for step in passes)
    handed_s: dict[StagePass, float] = {}
    waiting: dict[StagePass, int] = {}
    free = list(range(len(orders)))
    while free:
        stage = free.pop()
        passes, done = orders[stage], runs[stage]
        while (at := len(done)) < len(passes):
            together = passes[at : at + 1 + passes[at].paired]
            needs = [needed for member in together if (needed := _input(member, last_chunk))]
            if missing := [needed for needed in needs if needed not in handed_s]:
                waiting[missing[0]] = stage
                break
            now_s = max([done[-1].end_s if done else 0.0, *(handed_s[needed] for needed in needs)])
            for stage_pass in together:
                done.append(TimedPass(stage_pass, now_s, now_s := now_s + seconds(stage_pass)))
            for output in map(_output, together):
                handed_s[output] = now_s
                free += [waiting.pop(output)] if output in waiting else []
    assert not waiting, "the schedule deadlocks"
    return runs


def _output(stage_pass: StagePass) -> StagePass:
    return StagePass(
        "backward" if stage_pass.phase == "input gradients" else stage_pass.phase,
        stage_pass.microbatch,
        stage_pass.chunk,
    )


def _input(stage_pass: StagePass, last_chunk: int) -> StagePass | None:
    """The pass of another chunk that this one needs. What it needs of its own chunk, the order has seen to."""
    chunk = stage_pass.chunk + (-1 if stage_pass.phase == "forward" else 1)
    return (
        _output(stage_pass._replace(chunk=chunk))
        if stage_pass.phase != "weight gradients" and 0 <= chunk <= last_chunk
        else None
    )


LETTERS = {"forward": "F", "backward": "B", "input gradients": "B", "weight gradients": "W"}
PASSES_PER_STAGE = 1024  # beyond which the middle of the step is folded into one block
MAX_PASSES = 150_000


class Piece(NamedTuple):
    """A share of one load."""

    part: str
    phase: str
    share: float = 1.0
    layers: int = 1


Pieces = tuple[Piece, ...]


class Span(NamedTuple):
    """A stretch of time on one stage, with the work that fills it."""

    name: str
    start_s: float
    end_s: float
    pieces: Pieces = ()
    stretch: float = 1.0  # of its pieces' times


class Timeline:
    """The spans of each stage over one step."""

    def __init__(self, price: Price) -> None:
        self.price, self.pipeline, self.loads = price, price.ledger.pipeline, gather_loads(price)
        self.stages: list[list[Span]] = [[] for _ in range(self.pipeline.stages)]
        self.now_s, self.stretch = 0.0, 1.0
        self.drawn = replace(self.pipeline, microbatches=_drawn_microbatches(self.pipeline))

        self._together("prepare weights", Piece("step", "forward"))
        if self.pipeline.stages > 1 and self.pipeline.schedule == "gpipe":
            self._in_lockstep()
        else:
            self._scheduled()
        self._together("reduce gradients", Piece("step", "backward"))
        self._together("optimizer", *(Piece(part, "optimizer") for part in ("layers", "embed", "head", "step")))
        self._everywhere("waiting for host copies", price.breakdown["offload"])
        self._everywhere("waiting for hosts", price.breakdown["overhead"])

    def seconds(self, pieces: Pieces) -> float:
        """Returns the time that these pieces take, one after another."""
        return sum(self.loads[piece.part, piece.phase].seconds * piece.share for piece in pieces)

    def _together(self, name: str, *pieces: Piece) -> None:
        self._everywhere(name, self.seconds(pieces), pieces)

    def _everywhere(self, name: str, seconds: float, pieces: Pieces = ()) -> None:
        for blocks in self.stages:
            blocks.append(Span(name, self.now_s, self.now_s + seconds, pieces))
        self.now_s += seconds

    def _in_lockstep(self) -> None:
        """GPipe as one SPMD program: every stage spends a tick on a chunk, and all share the embedding and the head."""
        pipeline = self.pipeline
        layers = ceil_div(pipeline.layers, pipeline.stages * pipeline.virtual)
        forward = [laps(self.drawn, stage) for stage in range(pipeline.stages)]
        backward = [[step._replace(phase="backward") for step in reversed(passes)] for passes in forward]

        def tick(phase: str, _chunk: int) -> Pieces:
            return (Piece("layers", phase, 1 / ticks(pipeline), layers),)

        self._together("embedding", Piece("embed", "forward"))
        self._append(self._played(forward, tick))
        self._together("head", Piece("head", "forward"), Piece("head", "backward"))
        self._append(self._played(backward, tick))
        self._together("embedding", Piece("embed", "backward"))

    def _scheduled(self) -> None:
        """The report's bubble is a formula, so the simulated schedule is stretched to the length that it gives."""
        pipeline, sizes = self.pipeline, chunk_layers(self.pipeline)
        end_share = pipeline.stages / pipeline.microbatches

        def pieces(phase: str, chunk: int) -> Pieces:
            layers = [Piece("layers", phase, end_share * sizes[chunk] / pipeline.layers, sizes[chunk])]
            embed, head = [Piece("embed", phase, end_share)], [Piece("head", phase, end_share)]
            through = (
                (embed if chunk == 0 else [])
                + (layers if sizes[chunk] > 0 else [])
                + (head if chunk == len(sizes) - 1 else [])
            )
            return tuple(through if phase == "forward" else reversed(through))

        stages = self._played([order(self.drawn, stage) for stage in range(pipeline.stages)], pieces)
        passes = tuple(Piece(part, phase) for part in ("embed", "layers", "head") for phase in ("forward", "backward"))
        if simulated_s := _end_s(stages):
            self.stretch = (self.seconds(passes) + self.price.breakdown["bubble"]) / simulated_s
        self._append(stages, self.stretch)

    def _append(self, stages: list[list[Span]], stretch: float = 1.0) -> None:
        for blocks, added in zip(self.stages, stages, strict=True):
            blocks += [
                Span(name, self.now_s + start_s * stretch, self.now_s + end_s * stretch, pieces, stretch)
                for name, start_s, end_s, pieces, _ in added
            ]
        self.now_s += _end_s(stages) * stretch

    def _played(self, orders: list[list[StagePass]], pieces: Callable[[str, int], Pieces]) -> list[list[Span]]:
        """The passes from time zero. Microbatches that are not drawn join them as one block, in the steady state."""
        pieces = cache(pieces)
        runs = simulate(orders, lambda stage_pass: self.seconds(pieces(stage_pass.phase, stage_pass.chunk)))
        skipped = self.pipeline.microbatches - self.drawn.microbatches
        share = skipped / self.drawn.microbatches
        folds = [_summed([pieces(step.phase, step.chunk) for step in passes], share) for passes in orders]
        cut_s, gap_s = max(stage[-1].end_s for stage in runs) / 2, max(map(self.seconds, folds))
        counts_down = orders[0][0].microbatch > 0

        def block(run: TimedPass, late: bool) -> Span:
            phase, microbatch, chunk, _ = run.what
            name = f"{LETTERS[phase]}{microbatch + skipped * (late != counts_down)}"
            name += f".{chunk // self.pipeline.stages}" if self.pipeline.virtual > 1 else ""
            return Span(name, run.start_s + gap_s * late, run.end_s + gap_s * late, pieces(phase, chunk))

        stages = []
        for stage, fold in zip(runs, folds, strict=True):
            early = [block(run, False) for run in stage if run.start_s < cut_s]
            start_s = max(cut_s, early[-1].end_s if early else 0)
            folded = [Span(f"{skipped:,} more microbatches", start_s, start_s + gap_s, fold)] * (skipped > 0)
            stages.append(early + folded + [block(run, True) for run in stage[len(early) :]])
        return stages


def chunk_layers(pipeline: Pipeline) -> list[int]:
    """Returns the number of layers in each chunk, in the model's order."""
    first, _, last = map(int, stage_layers(pipeline))
    middle = _split(pipeline.layers - first - last, pipeline.stages - 2) if pipeline.stages > 2 else []
    stages = [first, *middle, last][: pipeline.stages]
    # The first stage's short chunk is the one with the embedding, and the last stage's the one with the head.
    chunks = [_split(layers, pipeline.virtual)[:: 1 if stage else -1] for stage, layers in enumerate(stages)]
    return [layers for lap in zip(*chunks, strict=True) for layers in lap]


def _split(amount: int, parts: int) -> list[int]:
    return [amount // parts + (part < amount % parts) for part in range(parts)]


def _drawn_microbatches(pipeline: Pipeline) -> int:
    """Whole pairs of rounds, which every schedule accepts and which reach its steady state."""
    per_stage, rounds = 3 * pipeline.virtual, 2 * pipeline.stages
    drawn = min(pipeline.microbatches, max(PASSES_PER_STAGE // (per_stage * rounds), 1) * rounds)
    if drawn * per_stage * pipeline.stages > MAX_PASSES:
        raise InputError(
            f"A timeline of {pipeline.stages * pipeline.virtual:,} chunks on {pipeline.stages:,} stages is past the "
            f"limit of {MAX_PASSES:,} passes. Trace a layout with a smaller pp or virtual."
        )
    return drawn


def _summed(passes: list[Pieces], times: float) -> Pieces:
    shares: dict[tuple[str, str], float] = defaultdict(float)
    for pieces in passes:
        for piece in pieces:
            shares[piece.part, piece.phase] += piece.share * times
    return tuple(Piece(*key, share) for key, share in shares.items())


def _end_s(stages: list[list[Span]]) -> float:
    return max(blocks[-1].end_s for blocks in stages)
