"""1F1B, zero-bubble and DualPipe run the compiled pipeline's kernels, but not as one program.

Restaging keeps the mean stage's useful work, and drops the bubble, the padding and the traffic that only an SPMD
program needs. The pricer then adds the schedule's own bubble.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from meshlens.roofline.ledger import Collective, Ledger, Pipeline, Work
from meshlens.roofline.workload.models import Model
from meshlens.roofline.workload.schedules import Held, ceil_div, stage_memory, ticks, with_leading

from ..hlo import Buffer
from . import scopes
from .memory import STATE, by_part, owner, part_of, peak_within

W = TypeVar("W", bound=Work)


@dataclass(frozen=True)
class _Loops:
    """The SPMD program's loops, and the share of each that is useful."""

    pipeline: Pipeline
    periods: int  # of layers, that pass through the pipeline

    @property
    def chunk(self) -> int:
        return ceil_div(self.periods, self.pipeline.stages * self.pipeline.virtual)

    @property
    def rounds(self) -> int:
        return ceil_div(self.pipeline.microbatches, self.pipeline.stages)

    @property
    def useful_slots(self) -> float:
        return self.periods / (self.chunk * self.pipeline.stages * self.pipeline.virtual)

    @property
    def useful_ticks(self) -> float:
        return self.pipeline.microbatches * self.pipeline.virtual / ticks(self.pipeline)

    @property
    def useful_rounds(self) -> float:
        return self.pipeline.microbatches / (self.rounds * self.pipeline.stages)


def restage(ledger: Ledger, buffers: Sequence[Buffer], model: Model, state_leaves: bool = False) -> Ledger:
    """Returns the ledger of the mean stage under the schedule that it names, from that of the SPMD program.

    `state_leaves` says that the optimizer's state will be offloaded, which can change the stage that needs most.
    """
    loops = _Loops(ledger.pipeline, model.order.periods)
    masters = [buffer for buffer in buffers if buffer.part == "arguments" and part_of(buffer) == "weights"]
    staged = _bytes(buffer for buffer in masters if owner(buffer) == "layers") / _bytes(masters)
    useful_weights = 1 - staged * (1 - loops.useful_slots)

    kernels = (kernel for kernel in ledger.kernels if scopes.section(kernel.scope) != "pipeline")
    collectives = [_useful(move, loops, 1) for move in ledger.collectives if not _between_stages(move)]
    hops = (move for move in ledger.collectives if _between_stages(move) and move.kind == "collective-permute")
    collectives += [replace(hop, count=hop.count * loops.useful_ticks, overlap="async") for hop in hops]
    note = (
        f"{ledger.pipeline.schedule} is not an SPMD program. The GPipe pipeline was compiled, and these counts are its "
        "mean stage's useful work; the bubble and the activations in flight follow from the schedule."
    )
    return replace(
        ledger,
        kernels=tuple(_useful(kernel, loops, useful_weights) for kernel in kernels),
        collectives=tuple(collectives),
        memory=_memory(buffers, loops, model, state_leaves),
        notes=(*ledger.notes, note),
    )


def _between_stages(collective: Collective) -> bool:
    """Apart from agreeing on the loss and the gradient's norm, which every schedule does."""
    return "pp" in collective.axes and collective.phase != "optimizer"


def _useful(work: W, loops: _Loops, useful_weights: float) -> W:
    if scopes.on_whole_matrices(work.scope):  # the fullest stage sets the time of this
        return work
    if work.part == "step":
        part = scopes.stored(work.scope)[1]
        share = loops.useful_slots if part == "layers" else 1 if part else useful_weights
        return replace(work, bytes=work.bytes * share)
    section = scopes.section(work.scope)
    if section in ("embed", "leading", "head") and "/accumulate/" in work.scope:  # one stage holds these sums whole
        work = replace(work, bytes=work.bytes * loops.pipeline.stages)
    each_tick = section == "layers" or (not section and work.count > loops.rounds)
    share = loops.useful_slots * loops.useful_ticks if each_tick else loops.useful_rounds
    return replace(work, count=work.count * share)


def _bytes(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.bytes for buffer in buffers)


def _memory(buffers: Sequence[Buffer], loops: _Loops, model: Model, state_leaves: bool) -> Held:
    stages = loops.pipeline.stages
    at_head, at_layer = (peak_within(buffers, section) for section in ("head", "layers"))
    embed, leading = (_end_state(buffers, stages, part) for part in ("embed", "leading"))
    head = _end_state(buffers, stages, "head", "embed" if model.tied else "head")
    staged = by_part(buffer for buffer in at_layer if owner(buffer) == "layers")
    order = model.order
    layer = {part: staged[part] * loops.useful_slots * stages / (model.layers - order.leading_layers) for part in STATE}
    if order.leading:
        leading_layer = {part: size / order.leading_layers for part, size in leading.items()}
        embed = with_leading(loops.pipeline, layer, embed, leading_layer, order.leading_layers)

    layer_runs = ticks(loops.pipeline) * loops.chunk * order.period_layers
    layer["activations"] = _saved(buffers, at_layer, loops, model) / layer_runs
    for held, section, live in ((layer, "layers", at_layer), (head, "head", at_head)):
        held["workspace"] = by_part(buffer for buffer in live if scopes.section(buffer.scope) == section)["workspace"]
    fullest = stage_memory(loops.pipeline, layer, embed, head, lends=True, state_leaves=state_leaves)
    return {part: float(size) for part, size in fullest.items()}


def _saved(buffers: Sequence[Buffer], in_backward: list[Buffer], loops: _Loops, model: Model) -> int:
    """What the layers save: stacks by tick and layer that last from the forward loop into the backward one."""
    in_forward = {id(buffer) for buffer in peak_within(buffers, "layers", forward=True)}

    def by_tick_and_layer(dims: tuple[int, ...]) -> bool:
        stage_outputs = len(dims) == 5 and dims[1:3] == (1, 1) and dims[-1] == model.d_model  # [ticks, W, T, n, D]
        return dims[:2] == (ticks(loops.pipeline), loops.chunk) and not stage_outputs

    return _bytes(buffer for buffer in in_backward if id(buffer) in in_forward and by_tick_and_layer(buffer.shape.dims))


def _end_state(buffers: Sequence[Buffer], stages: int, *parts: str) -> Held:
    """The state of parts that the program cuts among the stages, for one stage that holds them whole.

    Their working weights and their sums are never all live at once, but all are stored as a vocabulary's table is.
    """
    held = by_part(buffer for buffer in buffers if buffer.part == "arguments" and owner(buffer) in parts)
    tables = [buffer for buffer in buffers if owner(buffer) in ("embed", "head")]

    def table(part: str, kind: str) -> int:
        return max((buffer.bytes for buffer in tables if (part_of(buffer), buffer.part) == (part, kind)), default=0)

    in_tables = held["weights"] / table("weights", "arguments")
    return {part: stages * (held[part] + in_tables * table(part, "temporaries")) for part in STATE}
