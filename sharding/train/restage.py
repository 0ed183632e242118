"""1F1B, zero-bubble and DualPipe run the compiled pipeline's kernels, but not as one program.

Restaging keeps the mean stage's useful work, and drops the bubble, the padding and the traffic that only an SPMD
program needs. The pricer then adds the schedule's own bubble.
"""

from dataclasses import dataclass, replace
from typing import TypeVar

from roofline.job import Job
from roofline.layout import Layout
from roofline.ledger import Collective, Ledger, Work
from roofline.schedules import Held, ceil_div, stage_memory, ticks
from sharding.hlo import Buffer, Reading
from sharding.train import scopes
from sharding.train.memory import STATE, by_part, owner, part_of, peak_within

W = TypeVar("W", bound=Work)


@dataclass(frozen=True)
class _Loops:
    """The SPMD program's trip counts, and how much of each is useful."""

    layout: Layout
    layers: int  # that pass through the pipeline
    microbatches: int
    ticks: int

    @property
    def chunk(self) -> int:
        return ceil_div(self.layers, self.layout.pp * self.layout.virtual)

    @property
    def filled(self) -> float:
        """The share of the stages' slots that hold a layer."""
        return self.layers / (self.chunk * self.layout.pp * self.layout.virtual)

    def useful_runs(self, section: str) -> float:
        if section == "layers":
            return self.filled * self.microbatches * self.layout.virtual / self.ticks
        rounds = ceil_div(self.microbatches, self.layout.pp)
        return self.microbatches / (rounds * self.layout.pp)


def restage(ledger: Ledger, reading: Reading, job: Job, layout: Layout) -> Ledger:
    pipeline = ledger.pipeline
    loops = _Loops(layout, job.model.moe_layers or job.model.layers, pipeline.microbatches, ticks(pipeline))
    masters = [each for each in reading.peak if each.part == "arguments" and part_of(each) == "weights"]
    padding = _bytes([each for each in masters if owner(each) == "layers"]) * (1 - loops.filled) / _bytes(masters)
    kernels = (each for each in ledger.kernels if scopes.section(each.scope) != "pipeline")
    hops = (each for each in ledger.collectives if each.name == "activations")
    collectives = [_useful(each, loops, 1) for each in ledger.collectives if not _only_spmd(each)]
    collectives += [replace(hop, count=loops.microbatches * layout.virtual, overlap="async") for hop in hops]
    note = (
        f"{layout.schedule} is not an SPMD program. The GPipe pipeline was compiled, and these counts are its mean "
        "stage's useful work; the bubble and the activations in flight follow from the schedule."
    )
    return replace(
        ledger,
        kernels=tuple(_useful(each, loops, 1 - padding) for each in kernels),
        collectives=tuple(collectives),
        memory=_memory(ledger, reading, loops, job),
        notes=(*ledger.notes, note),
    )


def _only_spmd(collective: Collective) -> bool:
    """All stages also agree on the loss and the gradient's norm."""
    return "pp" in collective.axes and collective.phase != "optimizer"


def _useful(work: W, loops: _Loops, real_weights: float) -> W:
    section = scopes.section(work.scope)
    if work.part != "step":
        in_loop = section == "layers" or (not section and work.count % loops.ticks == 0)
        return replace(work, count=work.count * loops.useful_runs("layers" if in_loop else section))
    part = scopes.stored(work.scope)[1]
    return replace(work, bytes=work.bytes * (loops.filled if part == "layers" else 1 if part else real_weights))


def _bytes(buffers: list[Buffer]) -> int:
    return sum(buffer.bytes for buffer in buffers)


def _memory(ledger: Ledger, reading: Reading, loops: _Loops, job: Job) -> Held:
    at_head, at_layer = (peak_within(reading.buffers, section) for section in ("head", "layers"))
    stages, model = loops.layout.pp, job.model
    embed, leading = (_end_state(at_head, stages, part) for part in ("embed", "leading"))
    head = _end_state(at_head, stages, "head", "embed" if model.tied else "head")
    staged = by_part(each for each in at_layer if owner(each) == "layers")
    layer = {part: (staged[part] * loops.filled * stages + leading[part]) / model.layers for part in STATE}
    # While the head runs, the program holds what every tick has saved, and nothing else that is stacked by tick.
    saved = [each for each in at_head if part_of(each) == "activations" and each.shape.dims[:1] == (loops.ticks,)]
    layer["activations"] = _bytes(saved) / (loops.ticks * loops.chunk)
    for held, section, buffers in ((layer, "layers", at_layer), (head, "head", at_head)):
        held["workspace"] = by_part(each for each in buffers if scopes.section(each.scope) == section)["workspace"]
    return {part: float(held) for part, held in stage_memory(ledger.pipeline, layer, embed, head).items()}


def _end_state(at_head: list[Buffer], stages: int, *parts: str) -> Held:
    """The state of parts that the program cuts among the stages, for one stage that holds them whole.

    Their working weights and their sums are never all live at once, but they are stored as the head's table is.
    """
    held = by_part(each for each in at_head if each.part == "arguments" and owner(each) in parts)
    tables = [each for each in at_head if owner(each) in ("embed", "head")]

    def table(part: str, kind: str) -> int:
        return max((each.bytes for each in tables if (part_of(each), each.part) == (part, kind)), default=0)

    like_table = held["weights"] / table("weights", "arguments")
    return {part: stages * (held[part] + like_table * table(part, "temporaries")) for part in STATE}
