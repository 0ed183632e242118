"""The bytes that a GPU holds at the peak of a step, by part.

weights, optimizer, gradients = parameters on the GPU × bytes of each, over the GPUs that shard them
activations = what activation checkpointing keeps of a layer × layers on the stage × microbatches in flight
workspace = one layer's recomputed values, gathered weights and gradients; and the logits
"""

from functools import reduce

import numpy as np

from ..units import Amount
from ..workload.formats import FROZEN_FORMATS
from ..workload.job import STATE_BYTES
from ..workload.layout import OUTPUTS
from ..workload.models import Matrix
from ..workload.models.layers import GroupedHeads, LatentHeads, LinearHeads
from ..workload.parameters import Stored
from ..workload.schedules import Held, in_flight, stage_memory, ticks, with_leading
from .matmuls import INDEX_BYTES
from .share import PerGpu, Sublayer

FUSED_LOGIT_BYTES = 4  # a bf16 logit and its gradient


def memory(local: PerGpu) -> Held:
    """Returns the bytes of weights, optimizer state, gradients, activations and workspace on the fullest GPU."""
    job, model, layout = local.job, local.model, local.layout
    layer = _layer_state(local, leading=False) | layer_activations(local)
    embed = _state(local, local.table + job.stored_table(model.positions), routed=False)
    if leading := model.order.leading_layers:
        embed = with_leading(local.pipeline, layer, embed, _layer_state(local, leading=True), leading)
    head = _head(local)

    lends = not local.stack.eager  # XLA lends the head the layers' workspace; an eager stack keeps buffers for both
    if np.all(spmd := layout.spmd_pipeline):
        return _spmd_memory(local, layer, embed, head)
    held = stage_memory(local.pipeline, layer, embed, head, lends, layout.offloads("optimizer"))
    if not np.any(spmd):
        return held
    together = _spmd_memory(local, layer, embed, head)
    return {part: np.where(spmd, together[part], held[part]) for part in layer}


def _spmd_memory(local: PerGpu, layer: Held, embed: Held, head: Held) -> Held:
    """In one program, every stage has the same padded layers and a slice of the tables, and sees every microbatch."""
    layers, stages = local.layers_held, local.layout.pp
    held = {part: layer[part] * layers + (embed.get(part, 0) + head.get(part, 0)) / stages for part in layer}
    every_tick = ticks(local.pipeline) * (local.residual_tokens * local.model.d_model * local.job.itemsize)
    # The backward pass also holds a gradient for each tick's output, and copies one chunk's values out of their stack.
    held["activations"] = layer["activations"] * (layers * in_flight(local.pipeline)) + every_tick
    # The forward pass needs about half the room for a layer, but holds every tick's input and output besides.
    forward = 0 if local.stack.eager else layer["workspace"] / 2 + 2 * every_tick
    in_layers = np.maximum(layer["workspace"], forward) + layer["activations"] * (layers / local.layout.virtual)
    held["workspace"] = (np.add if local.stack.eager else np.maximum)(in_layers, head["workspace"])
    return held


def _head(local: PerGpu) -> Held:
    layout = local.layout
    held = _state(local, local.table, routed=False)
    if local.model.tied:
        has_its_own = (layout.pp > 1) & np.logical_not(layout.spmd_pipeline)
        held = {part: size * has_its_own for part, size in held.items()}
    return held | {"workspace": _head_workspace(local)}


def _head_workspace(local: PerGpu) -> Amount:
    """The logits, the table if it has to be gathered, and the table's gradient before it is accumulated."""
    job, layout, stack = local.job, local.layout, local.stack
    # Logits that are gathered are also held as their pieces and as those put together.
    gathered_bytes = 2 * job.itemsize * (layout.tp > 1) if stack.gathers_logits else 0
    logit_bytes = max(FUSED_LOGIT_BYTES if job.fused_loss else stack.logit_bytes, 2 * job.itemsize)
    logits = local.logits * (logit_bytes + gathered_bytes)
    table, gradients = local.table_params * job.itemsize, 0 if job.lora else 1
    if stack.eager:
        return logits + table * (_gathers(local) + gradients)
    # XLA gives the gradient the gathered table's place. Chunks need the table, a gradient and a sum at once, and are
    # counted only where that saves anything.
    unchunked = logits * layout.loss_chunks + table * np.maximum(_gathers(local), gradients)
    return np.minimum(logits + table * (_gathers(local) + 2 * gradients), unchunked)


def _largest_layer(local: PerGpu, by_block: list[Amount]) -> Amount:
    """The most that the sublayers of one layer add up to."""
    sizes = list(zip(local.blocks, by_block, strict=True))
    by_layer = (sum(size for block, size in sizes if block.kind in run) for run in local.model.order.period)
    return reduce(np.maximum, by_layer)


def _gathers(local: PerGpu) -> Amount:
    return (local.shards(routed=False)[0] > 1) & (local.layout.zero != 2)


def _state(local: PerGpu, stored: Stored, *, routed: bool) -> Held:
    """Master weights with their working copy, frozen weights, the optimizer's state and the gradients' sums."""
    job, layout, shards = local.job, local.layout, local.shards(routed)[0]
    owners, shard = local.owners(routed), stored.trained / shards
    # FSDP casts as it gathers, unless ZeRO-1 has to fetch the cast shard from the replicas first.
    copied = (layout.zero == 1) if job.master_dtype == job.dtype else (layout.zero < 2)
    working = np.where(layout.zero == 2, stored.trained, shard * copied)
    weights = STATE_BYTES[job.master_dtype] * stored.trained / owners + job.itemsize * working
    if np.count_nonzero(stored.frozen_bytes):
        weights = weights + stored.frozen_bytes * (1 / shards + (layout.zero == 2))

    summed = np.where((layout.zero == 2) & (layout.pp > 1), stored.trained, shard)
    gradient_bytes = STATE_BYTES[job.sums_dtype]
    if local.stack.gradient_dtype == job.sums_dtype == "f32" and not local.stack.fused_accumulation:
        gradient_bytes += job.itemsize  # a stack that sums with a kernel of its own keeps autograd's gradient too
    state = STATE_BYTES[job.state_dtype] * (stored.moments / owners + stored.factors)
    return {"weights": weights, "optimizer": state, "gradients": gradient_bytes * summed}


def _layer_state(local: PerGpu, *, leading: bool) -> Held:
    """The state of the mean leading layer, or of the mean layer among the others."""
    model = local.model
    layers = model.order.leading_layers if leading else model.layers - model.order.leading_layers
    kept = {False: local.job.stored_vectors(model.layer_vector_params), True: Stored()}
    for block in local.blocks:
        kept[block.routed] += block.stored * ((block.leading if leading else block.layers - block.leading) / layers)
    states = [_state(local, kept[routed], routed=routed) for routed in local.kinds]
    return {part: sum(state[part] for state in states) for part in states[0]}


def layer_activations(local: PerGpu) -> Held:
    """What the mean layer saves of one microbatch, and what the backward pass of the largest needs besides."""
    model = local.model
    saved = [saved_bytes(local, block) * local.buffer_room(block) for block in local.blocks]
    kept = sum(size * (block.layers / model.layers) for block, size in zip(local.blocks, saved, strict=True))
    needs = [_workspace(local, block, size) for block, size in zip(local.blocks, saved, strict=True)]
    layer_input = local.residual_tokens * model.d_model * local.job.itemsize
    held = {"activations": kept + layer_input, "workspace": _largest_layer(local, needs)}
    if len(model.order.period) > 1 and not local.stack.eager:  # a run's values are copied out of the periods' stack
        held["workspace"] = held["workspace"] + held["activations"] * max(run.layers for run in model.order.period)
    return held


def _workspace(local: PerGpu, block: Sublayer, saved: Amount) -> Amount:
    """The values that a sublayer's backward pass makes again, its weights in use and their gradients."""
    job, stored = local.job, block.stored
    values = sum(_saved(local, block).values()) * local.buffer_room(block)
    gradient = stored.trained * job.itemsize
    weights = gradient + stored.frozen_bytes
    decoded = block.params * job.itemsize if job.frozen_dtype in FROZEN_FORMATS else 0
    remade = values - saved
    if block.routed and job.dispatch == "einsum":  # the masks for the way out and for the way back
        slots = local.slots * local.model.experts / local.routing_groups
        remade = remade + 2 * local.routed_tokens * slots * job.itemsize
    if block.routed and job.ep_kernel == "all_gather":  # the gathered tokens, and the sums that go back
        remade = remade + 2 * local.gathered_tokens * local.model.d_model * job.itemsize
    if local.stack.eager:  # FSDP holds this layer's weights and the next one's; experts are taken one at a time
        return remade + (gradient + decoded + weights * (2 * _gathers(local))) / block.copies
    # XLA copies a layer's weights out of their stack or gathers them, and their gradients then take their place.
    # About half of the values have a gradient at any time, as does the stream that passes through the sublayer.
    passing = block.copies * local.rows(block, block.matrices[-1]) * local.model.d_model * job.itemsize
    passing = passing * local.buffer_room(block)
    naive = isinstance(block.kind, GroupedHeads | LatentHeads) and job.attention == "naive"
    scores = _scores_bytes(local, block) if naive else 0
    return remade + (values + passing) / 2 + scores + decoded + weights * (1 + _gathers(local))


def saved_bytes(local: PerGpu, block: Sublayer) -> Amount:
    """Returns what the remat policy keeps of one run of a sublayer."""
    return sum(size * local.keeps[output] for output, size in _saved(local, block).items())


def _saved(local: PerGpu, block: Sublayer) -> Held:
    """Bytes that the backward pass reads besides the layer's input, by the remat name that keeps them."""
    job, mixer = local.job, block.kind
    saved: Held = dict.fromkeys(("elementwise", *OUTPUTS), 0)
    for matrix in (matrix for matrix in block.matrices if matrix.trained):
        name = "attn" if matrix.name == "out" else "elementwise"
        saved[name] = saved[name] + _saved_input(local, block, matrix)
        saved[matrix.kept_as] = saved[matrix.kept_as] + _saved_output(local, block, matrix)
        saved["elementwise"] = saved["elementwise"] + _unfused(local, block, matrix)
    if isinstance(mixer, GroupedHeads | LatentHeads):
        saved["attn"] = _saved_by_attention(local, mixer, saved["attn"])
    if isinstance(mixer, LinearHeads) and not local.stack.eager:  # on both sides of the all-to-all
        traded = local.tokens / local.layout.tp * mixer.channels * job.itemsize
        saved["qkv"] = saved["qkv"] + traded * (local.layout.cp > 1)
    if isinstance(mixer, GroupedHeads | LatentHeads) and job.attention == "naive":
        copies = 2 if local.stack.eager else 1  # before and after dropout
        saved["scores"] = copies * _scores_bytes(local, block)
    return saved


def _saved_by_attention(local: PerGpu, mixer: GroupedHeads | LatentHeads, output: Amount) -> Amount:
    """Its output, which a compiled step saves on both sides of an all-to-all, and the keys that an indexer chose."""
    layout = local.layout
    trades = (layout.cp > 1) & (layout.cp_kind == "all_to_all") if np.count_nonzero(layout.cp > 1) else False
    saved = output if local.stack.eager else output * (1 + trades)
    if isinstance(mixer, LatentHeads) and mixer.indexer:
        queries = local.tokens * np.where(trades, layout.cp, 1)
        saved = saved + queries * min(local.model.index_top_k, local.job.seq_len) * INDEX_BYTES
    return saved


def _scores_bytes(local: PerGpu, block: Sublayer) -> Amount:
    assert block.mixer
    return local.tokens * local.job.seq_len * block.mixer.heads / local.layout.tp * local.job.itemsize


def _saved_input(local: PerGpu, block: Sublayer, matrix: Matrix) -> Amount:
    """A matrix's own gradient reads its input, and attention's reads its output. A frozen matrix reads nothing."""
    job = local.job
    elements = local.input_elements(block, matrix)
    if matrix.name == "out":
        return elements * job.itemsize
    if not job.trained_matrices(matrix) or (matrix.name == "router" and local.model.shared_experts):
        return 0
    if local.stack.recomputes_cheaply and not (
        block.routed and matrix.split == "outputs"
    ):  # it keeps only dispatched tokens
        return 0
    if matrix.split == "outputs" and local.stack.regathers_inputs and not block.routed:
        elements = elements * local.residual_tokens / local.tokens
    return elements * (job.operands.weight_itemsize if job.quantized else job.itemsize)


def _saved_output(local: PerGpu, block: Sublayer, matrix: Matrix) -> Amount:
    model, itemsize = local.model, local.job.itemsize
    if matrix.split != "inputs":
        narrow = local.stack.recomputes_cheaply and matrix.kept_as == "up" and local.quantizes(matrix)
        elements = local.output_elements(block, matrix)
        return 0 if local.rebuilds(block, matrix) else elements * (1 if narrow else itemsize)
    if block.routed:  # an eager stack weighs the experts' hidden values instead, so it needs no copy
        return 0 if local.stack.eager else local.slots * model.experts * model.d_model * itemsize
    return local.residual_tokens * model.d_model * itemsize if local.needs(block, matrix.kept_as) else 0


def _unfused(local: PerGpu, block: Sublayer, matrix: Matrix) -> Amount:
    """Without fused kernels, autograd also saves the gate's activation, and the queries and keys before RoPE."""
    model = local.model
    if local.stack.fused_elementwise or not model.gated or matrix.split != "inputs":
        return 0
    arrays = 1 + model.kv_heads / model.heads if matrix.name == "out" else 1
    return local.input_elements(block, matrix) * arrays * local.job.itemsize
