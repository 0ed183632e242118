"""Where MaxText's program differs from the built-in step, for the arguments that a launch prints.

Each fact was read off the HLO of MaxText 0.2.7. benchmarks/maxtext_launches.py holds the result to the real MaxText.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import numpy as np

from ..ledger import Collective, Kernel, Ledger
from ..units import Amount
from ..workload.job import STATE_BYTES
from ..workload.schedules import Held, ticks
from .memory import layer_activations, memory
from .share import PerGpu
from .update import MUON

MUON_GATHERS = 10  # of each matrix: two in each of its five Newton-Schulz iterations


def as_launched(ledger: Ledger, local: PerGpu) -> Ledger:
    """Returns the built-in step's kernels and collectives as MaxText runs them."""
    # Its chunked loss makes each chunk's gradient in the forward pass, so it multiplies nothing again.
    spared = ("head", "recompute", "matmul")
    kernels = [kernel for kernel in ledger.kernels if (kernel.part, kernel.phase, kernel.kind) != spared]
    kernels += [kernel for kernel in _more_kernels(local) if np.any(kernel.count)]
    collectives = tuple(_changed(collective, local) for collective in ledger.collectives)
    return replace(ledger, kernels=tuple(kernels), collectives=collectives)


def _more_kernels(local: PerGpu) -> Iterator[Kernel]:
    layout = local.layout
    # At each tick, a circular pipeline pads one chunk's gradients to the size of all, and adds those to their sum.
    stage_bytes = 4 * local.job.trained_params / (layout.pp * layout.fsdp * layout.cp * layout.tp)
    circular = layout.spmd_pipeline & (layout.virtual > 1)
    yield Kernel(
        name="chunks' gradients", phase="backward", count=ticks(local.pipeline) * circular, bytes=4 * stage_bytes
    )
    for block in local.blocks:
        if block.routed:  # each is read in fp32 and written in bf16
            casts = 3 * _wide_experts(local)
            yield Kernel(
                name="casts of gathered experts", phase="backward", count=block.runs * (casts > 0), bytes=casts
            )


def _wide_experts(local: PerGpu) -> Amount:
    """The bytes of a layer's gathered experts in the masters' dtype, beyond those in the activations'."""
    job = local.job
    if not job.dropless or not local.model.experts:
        return 0
    trained = next(block for block in local.blocks if block.routed).stored.trained
    gathered = (local.shards(routed=True)[0] > 1) & (local.layout.zero == 3)
    return trained * (STATE_BYTES[job.master_dtype] - job.itemsize) * gathered * local.sharing_devices


def _changed(collective: Collective, local: PerGpu) -> Collective:
    job, layout, name = local.job, local.layout, collective.name
    if name == "experts weights" and job.dropless and collective.phase == "backward":
        wider = np.where(local.keeps["up"], 1, STATE_BYTES[job.master_dtype] / job.itemsize)
        return collective.changed(bytes=collective.bytes * wider)
    if name in ("expert dispatch", "expert combine") and job.dropless and job.ep_kernel == "all_to_all":
        return collective.changed(bytes=collective.bytes * _routing_factor(collective, local))
    if name.startswith(MUON):  # its iterations run on the shards, and gather their operands in fp32
        whole = collective.bytes * collective.groups.size * 4 / job.itemsize
        return collective.changed(kind="all-gather", dtype="f32", bytes=whole, count=MUON_GATHERS)
    if name in ("head weights", "head gradients") and "pp" not in collective.axes:
        return collective.changed(count=collective.count * layout.loss_chunks)
    if name in ("gradients", "expert gradients") and "dp" in collective.axes:
        # Each layer's gradients are summed over the replicas as they are made, in every microbatch.
        layers = local.layers_held
        runs = np.where(layout.spmd_pipeline, ticks(local.pipeline) / layout.virtual, local.microbatches) * layers
        return collective.changed(part="layers", bytes=collective.bytes / layers, count=collective.count * runs)
    if (
        collective.axes == ("tp",)
        and name.endswith("input")
        and (collective.part, collective.phase) == ("layers", "backward")
    ):
        # Its projections are not fused, so the gradient of each one's input is summed apart.
        return collective.changed(count=collective.count * (3 if name.startswith("attention") else 2))
    return collective


def _routing_factor(collective: Collective, local: PerGpu) -> Amount:
    """Under tp it gathers tokens before it copies them for their experts, and sums the outputs' whole buffer."""
    on_tp = collective.axes == ("tp",)
    if collective.name == "expert dispatch":
        return 1 / local.model.top_k if on_tp else local.layout.tp
    return local.buffer_room(next(block for block in local.blocks if block.routed)) if on_tp else 1


def held(local: PerGpu) -> Held:
    """Returns what a GPU holds at the peak of MaxText's step, by part."""
    job, layout, model = local.job, local.layout, local.model
    parts = memory(local)
    # Under a pipeline, the head takes the whole batch at once.
    logits = local.logits * local.microbatches / layout.pp * local.stack.logit_bytes * (layout.pp > 1)
    workspace = reduce(np.maximum, (parts["workspace"], _in_layers(local), logits, _in_muon(local)))
    # With no remat policy, its scan also saves what autodiff makes of the gates in bf16, and of the norms in fp32.
    unfused = 3 * local.tokens * model.d_ff / layout.tp * job.itemsize + 4 * local.residual_tokens * model.d_model * 4
    saved = parts["activations"] + np.equal(layout.remat, "none") * unfused * local.layers_held
    ours = {"activations": saved, "workspace": workspace + _copies(local, parts)}
    runs_it = (layout.pp == 1) | layout.spmd_pipeline  # it has no other schedule to describe
    return parts | {part: np.where(runs_it, size, parts[part]) for part, size in ours.items()}


def _in_layers(local: PerGpu) -> Amount:
    """The workspace of a block of layers, which its scan recomputes together, and then differentiates in turn."""
    layer = layer_activations(local)
    copied_out = layer["activations"] * max(run.layers for run in local.model.order.period)
    gradients = (
        sum(block.stored.trained * block.layers for block in local.blocks) / local.model.layers * local.job.itemsize
    )
    own = np.maximum(layer["workspace"] - copied_out * (len(local.model.order.period) > 1) - gradients, 0)
    return layer["workspace"] + own * (_block_layers(local) - 1) + 1.5 * _wide_experts(local)


def _in_muon(local: PerGpu) -> Amount:
    """The largest matrix of all layers, which Muon gathers in fp32."""
    if not local.job.update.orthogonalizes:
        return 0
    mlp = local.blocks[-1]
    largest = mlp.held * mlp.copies * max(matrix.size for matrix in mlp.matrices)
    return 4 * largest / local.layout.tp * (local.layout.fsdp > 1)


def _copies(local: PerGpu, parts: Held) -> Amount:
    """Further copies of the weights and their gradients, which live through the whole backward pass."""
    job, layout, model = local.job, local.layout, local.model
    if job.lora:  # its fine-tuning step returns the frozen weights, which XLA copies on GPUs
        return 0 if local.stack.on_tpus else parts["weights"]
    table = model.vocab * model.d_model * job.itemsize
    # A loop over microbatches holds the gradients' sum beside those of one, and the embedding's is made whole.
    looped = (layout.pp > 1) | (local.microbatches > 1)
    gradients = parts["gradients"] * looped + table * (looped | (layout.tp > 1)) * (layout.fsdp > 1)
    if not local.stack.on_tpus:  # XLA's GPU compiler casts the weights' shards once, before that loop
        gradients = gradients + parts["weights"] * job.itemsize / STATE_BYTES[job.master_dtype] * looped * (
            layout.zero == 3
        )
    replica = STATE_BYTES[job.master_dtype] * model.params / (layout.tp * layout.pp)  # which ZeRO-1 starts from
    # Each device of a chip gathers the weights for itself.
    gathered = 2 * max(table, model.params / model.layers * job.itemsize * (not model.experts))
    return np.where(layout.zero == 1, replica, gradients) + (local.sharing_devices - 1) * gathered


def _block_layers(local: PerGpu) -> int:
    """The layers that its scan takes at once: a whole period, where they differ in their windows or kinds."""
    kinds = local.model.layer_kinds[local.model.order.leading_layers :]
    return next(size for size in range(1, len(kinds) + 1) if kinds[size:] == kinds[:-size] or size == len(kinds))
