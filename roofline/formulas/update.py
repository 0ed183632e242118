"""What happens to gradients: they are accumulated, and the optimizer turns their sums into new weights."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..ledger import Collective, Kernel, Part, Phase, Strided
from ..units import Amount
from ..workload.job import STATE_BYTES
from ..workload.models import Matrix
from ..workload.models.layers import ExpertMlp
from ..workload.parameters import NEWTON_SCHULZ_STEPS
from ..workload.schedules import ceil_div
from .matmuls import product
from .share import PerGpu

MUON = "Muon"  # starts the names of the work on whole matrices


def update_kernels(local: PerGpu) -> Iterator[Kernel]:
    """Yields the kernels of gradient accumulation and of the optimizer."""
    if not local.stack.fused_accumulation:
        yield from _accumulation(local)
        if not local.job.lora:
            yield _chunk_accumulation(local)
    if not local.stack.eager:
        yield _clearing_and_narrowing(local)
    yield _elementwise_update(local)
    if local.job.update.orthogonalizes:
        for stack in _stacks(local):
            yield from _newton_schulz(local, stack)


def update_traffic(local: PerGpu) -> Iterator[Collective]:
    """Yields the collectives of an optimizer that looks at whole matrices."""
    if local.job.update.orthogonalizes:
        for stack in _stacks(local):
            # The GPUs that hold pieces of the same matrices trade them for whole ones, and the results back.
            whole_bytes = stack.turns * stack.copies * stack.matrix.size * local.job.itemsize
            trade = stack.collective(f"{MUON} {stack.matrix.name} matrices", "all-to-all", local.job.dtype, whole_bytes)
            yield trade.changed(count=2)
    if local.job.update.factors_from:
        for stack in _stacks(local):
            matrix = stack.matrix
            if local.job.update.factors(matrix.inputs, matrix.outputs):
                sums = stack.layers * stack.copies * (matrix.inputs + matrix.outputs)
                yield stack.collective(f"{matrix.name} row and column sums", "all-reduce", "f32", 4 * sums)


def update_workspace(local: PerGpu) -> Amount:
    """Returns the bytes that are needed before and after the microbatches, when no activation is held."""
    job, layout = local.job, local.layout
    most: Amount = 0
    for stack in _stacks(local) if job.update.orthogonalizes else ():
        # The traded matrices and their results, and one more of one layer's while it iterates.
        matrices = (2 * stack.turns + 1) * stack.copies
        most = np.maximum(most, matrices * stack.matrix.size * job.itemsize)
    if not local.stack.eager and np.any(layout.zero == 2):  # XLA copies a gathered stack into the order of its loop
        for block in local.blocks:
            largest = max(matrix.size for matrix in block.matrices) / sum(matrix.size for matrix in block.matrices)
            gathered = block.held * largest * (block.stored.trained * job.itemsize + block.stored.frozen_bytes)
            most = np.maximum(most, gathered * (layout.zero == 2))
    return most


def _on_state(name: str, phase: Phase, part: Part, traffic: Amount, flops: Amount, count: Amount = 1) -> Kernel:
    return Kernel(name=name, phase=phase, part=part, count=count, bytes=traffic, flops=flops, dtype="f32", fused=True)


def _accumulation(local: PerGpu) -> Iterator[Kernel]:
    """Each microbatch's gradient is read and added to a sum, which is read and written."""
    job, layout = local.job, local.layout
    # A compiled loop over layers writes its gradients into the sums even if there is one microbatch.
    accumulates = (local.microbatches > 1) | (layout.pp > 1) if local.stack.eager else True
    bytes_each = job.itemsize + 2 * STATE_BYTES[job.sums_dtype]

    def kernel(params: Amount, routed: bool, runs: Amount, part: Part) -> Kernel:
        own = params / np.where(local.scatters, local.shards(routed)[0], 1)
        return _on_state("gradient accumulation", "backward", part, bytes_each * own, own, runs * accumulates)

    for block in local.blocks:
        if arrays := sum(len(job.trained_matrices(matrix)) for matrix in block.matrices):
            yield kernel(block.stored.trained / arrays, block.routed, block.runs * arrays, "layers")
    if not job.lora:
        table = local.table_params / np.where(layout.spmd_pipeline, layout.pp, 1)  # such stages share the tables
        yield kernel(table, False, local.end_runs, "embed")
        yield kernel(table, False, local.end_runs, "head")


def _chunk_accumulation(local: PerGpu) -> Kernel:
    """Each chunk of the loss adds to the gradient of the head's whole table."""
    chunks, traffic = local.layout.loss_chunks, 3 * local.table_params * local.job.itemsize
    count = local.end_runs * chunks * (chunks > 1)
    return _on_state("gradient accumulation", "backward", "head", traffic, local.table_params, count)


def _clearing_and_narrowing(local: PerGpu) -> Kernel:
    """A compiled step clears its sums when it starts, and casts them before their last reduction."""
    job, traffic = local.job, 0
    sums = STATE_BYTES[job.sums_dtype]
    for routed in local.kinds:
        shards, replicas = local.shards(routed)
        traffic = traffic + local.stage[routed].trained / shards * (sums + (sums + job.itemsize) * (replicas > 1))
    return Kernel(name="gradient sums", phase="optimizer", part="step", bytes=traffic / 2, count=2, dtype="f32")


def _elementwise_update(local: PerGpu) -> Kernel:
    job = local.job
    params, moments = local.owned.trained, local.owned.moments
    master, state, sums = (STATE_BYTES[dtype] for dtype in (job.master_dtype, job.state_dtype, job.sums_dtype))
    # The gradient is read for its norm, for any sums by row and by column, and for the update.
    gradient_reads = 3 if job.update.factors_from else 2
    # A weight is read and written, and then read again to be cast.
    cast = local.stack.eager | (local.layout.zero != 3)  # or else the cast is part of each gather
    bytes_each = gradient_reads * sums + 2 * master + (master + job.itemsize) * cast
    traffic, flops = bytes_each * params + 2 * state * moments, job.update.flops * params
    return _on_state(job.update.title, "optimizer", "step", traffic, flops)


class _MatrixStack(NamedTuple):
    """One trained matrix of a run of layers, with the GPUs that hold pieces of it."""

    matrix: Matrix
    layers: Amount  # on a stage
    copies: Amount  # experts on a GPU
    axes: tuple[str, ...]
    holders: Strided

    @property
    def turns(self) -> Amount:
        """The layers that fall to each holder."""
        return ceil_div(self.layers, self.holders.size)

    def collective(self, name: str, kind: str, dtype: str, size: Amount) -> Collective:
        place = {"axes": self.axes, "groups": self.holders, "phase": "optimizer", "part": "step"}
        return Collective(name=name, kind=kind, dtype=dtype, bytes=size, **place)  # type: ignore[arg-type]


def _stacks(local: PerGpu) -> Iterator[_MatrixStack]:
    """A stage has room for as many layers as the fullest. The leading layers are cut among all the stages."""
    layout, order = local.layout, local.model.order
    chunks = 1 if local.stack.eager else layout.virtual  # a compiled step pads each of its chunks
    periods = chunks * ceil_div(order.periods, layout.pp * chunks)
    runs = [(run, run.layers, layout.pp) for run in order.leading] + [
        (run, run.layers * periods, 1) for run in order.period
    ]
    for run, layers, stages in runs:
        dense = [(matrix, False) for matrix in run.mixer.matrices + run.mlp.matrices]
        routed = [(matrix, True) for matrix in run.mlp.expert.matrices] if isinstance(run.mlp, ExpertMlp) else []
        for matrix, is_routed in dense + routed:
            for trained in local.job.trained_matrices(matrix):
                holders = _holders(local, trained, is_routed, stages)
                copies = local.experts_used if is_routed else 1
                yield _MatrixStack(trained, layers, copies, ("pp", "dp", "fsdp", "cp", "tp"), holders)


def _holders(local: PerGpu, matrix: Matrix, routed: bool, stages: Amount) -> Strided:
    """The GPUs that hold different pieces of a master weight, along pp, dp, fsdp, cp and tp."""
    layout = local.layout
    shards, replicas = local.weight_groups[routed]
    fsdp, (sharded_cp, cp_stride) = shards.dims
    dp, (replicated_cp, _), *tp = ((np.where(layout.zero == 1, size, 1), stride) for size, stride in replicas.dims)
    splitting = (layout.etp if routed else layout.tp) if matrix.divided else 1
    # Experts are split over all of tp or none of it, so at most one of these two is above 1.
    tp_size, tp_stride = tp[0] if tp else (1, layout.strides["tp"])
    along_tp = tp_size * splitting, np.where(splitting > 1, layout.strides["tp"], tp_stride)
    return Strided(((stages, layout.strides["pp"]), dp, fsdp, (sharded_cp * replicated_cp, cp_stride), along_tp))


def _newton_schulz(local: PerGpu, stack: _MatrixStack) -> Iterator[Kernel]:
    """With X the wide form of a matrix, each step is A = X Xᵀ, B = b A + c A A, and X = a X + B X."""
    short, long = sorted((stack.matrix.inputs, stack.matrix.outputs))
    name = f"{MUON} {stack.matrix.name}"
    each_step = {"phase": "optimizer", "part": "step", "count": stack.turns * NEWTON_SCHULZ_STEPS}
    for m, n, k in ((short, short, long), (short, short, short), (short, long, short)):
        yield product(local, name, (stack.copies, m, n, k), **each_step)  # type: ignore[arg-type]
    summed = stack.copies * short * (short + long)
    yield Kernel(name=f"{name} sums", bytes=3 * summed * local.job.itemsize, flops=3 * summed, **each_step)
