"""Makes the HLO reader's account of the compiled step the ledger of a job under a layout."""

from dataclasses import replace
from functools import cache

from meshlens.roofline.ledger import Collective, Kernel, Ledger, Part, Pipeline, Work
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout

from ..hlo import Reading
from ..hlo.devices import axes_of
from . import scopes
from .memory import at_peak
from .restage import restage

_PARTS: dict[str, Part] = {
    "embed": "embed",
    "head": "head",
    "leading": "layers",
    "layers": "layers",
    "pipeline": "layers",
}
_TO_EXPERTS = ("expert dispatch", "expert combine")


def step_ledger(reading: Reading, job: Job, layout: Layout) -> Ledger:
    """Returns the ledger of a compiled step.

    Every count comes from the program. The job and the layout only say how to name and stage them.
    """
    axes = cache(lambda groups: axes_of(groups, layout.mesh))
    ledger = replace(
        reading.ledger,
        mesh=layout.mesh,
        pipeline=Pipeline(job.model.layers, layout.microbatches(job.batch), layout.pp, layout.virtual, layout.schedule),
        kernels=tuple(_placed(kernel, job, layout) for kernel in reading.ledger.kernels),
        collectives=tuple(_described(move, axes(move.groups), layout) for move in reading.ledger.collectives),
        replicated=(),  # what the layout replicates is its purpose
    )
    if layout.pp > 1 and not layout.spmd_pipeline:
        return restage(ledger, reading.buffers, job.model, bool(layout.offloads("optimizer")))
    memory, widest_workspace_bytes = at_peak(reading)
    return replace(ledger, memory=memory, widest_workspace_bytes=widest_workspace_bytes)


def _placed(kernel: Kernel, job: Job, layout: Layout) -> Kernel:
    """The reader finds the parts of a step from its loops, but those of a pipeline show only in its scopes."""
    part = _part(kernel) if layout.pp > 1 else kernel.part
    grouped = kernel.kind == "matmul" and job.dispatch == "gather" and scopes.in_experts(kernel.scope)
    return replace(kernel, part=part, grouped=grouped)


def _part(work: Work) -> Part:
    section = scopes.section(work.scope)
    return _PARTS.get(section, "step" if section or work.count == 1 else "layers")


def _described(collective: Collective, axes: tuple[str, ...], layout: Layout) -> Collective:
    scope, name = collective.scope, scopes.payload(collective.scope)
    # The step fetches weights again by way of `jax.checkpoint`, whether or not it recomputes anything with them.
    second_fetch = collective.phase == "recompute" and scopes.stored(scope)[0] == "weights"
    across_ep = name in _TO_EXPERTS and (collective.kind == "all-to-all" or "across ep" in scope)
    return replace(
        collective,
        name=name or collective.name,
        part=_part(collective) if layout.pp > 1 else collective.part,
        phase="backward" if second_fetch or scopes.section(scope) == "step_end" else collective.phase,
        axes=("ep",) if across_ep else axes,
    )
