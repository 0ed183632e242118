"""The collectives of a training step, for each kind of parallelism in turn: data, tensor, context, expert, pipeline.

An entry's `bytes` is its full buffer, and its `axes` name its groups' dimensions one for one, except for `ep`.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..ledger import Collective, Part, Phase, Strided
from ..units import Amount
from ..workload.models.layers import GroupedHeads, Indexer, LatentHeads, LinearHeads
from ..workload.parameters import Stored
from ..workload.schedules import ticks
from .matmuls import INDEX_BYTES
from .share import PerGpu, Sublayer
from .update import update_traffic

Runs = Iterable[tuple[Phase, Amount]]  # how often something runs going forward, by phase

# Autodiff turns each collective into its transpose.
TRANSPOSE = {"all-gather": "reduce-scatter", "reduce-scatter": "all-gather"}


# XLA joins gathers, and scatters, until their results fill its threshold of 1 MiB as far as whole arrays can.
JOINED_BYTES = 0.75 * 2**20
JOINED_UP_TO_BYTES = 32 * 2**20  # a larger buffer's latency does not matter


LOSS_STATISTICS = 3  # each token's largest logit, its sum of exponentials and its target's logit


def traffic(local: PerGpu) -> Iterator[Collective]:
    """Yields every collective of a training step."""
    layout = local.layout
    if np.count_nonzero(local.shards(routed=False)[0] > 1):
        yield from for_each_use(local)
    yield from once_a_step(local)
    yield from activation_traffic(local)
    if np.count_nonzero(layout.tp > 1):
        yield loss_statistics(local)
        yield unsplit_gradients(local)
    if np.count_nonzero(layout.spmd_pipeline):
        yield from ends(local)
    yield from update_traffic(local)


def activation_traffic(local: PerGpu) -> Iterator[Collective]:
    """Yields the collectives that move activations and their gradients."""
    layout = local.layout
    if np.count_nonzero(layout.tp > 1):
        yield from tensor_exchanges(local)
    if np.count_nonzero(layout.cp > 1):
        yield from context_exchanges(local)
    if local.model.moe_layers:
        yield from expert_exchanges(local)
    if np.count_nonzero(layout.pp > 1):
        yield from hops(local)


def move(
    local: PerGpu, name: str, kind: str, axes: str, elements: Amount, groups: Strided | None = None, **rest: Any
) -> Collective:
    """Returns a collective in the activations' dtype, along `axes` with spaces between them, or `groups` within those.

    Any other keywords are the collective's.
    """
    names, job = tuple(axes.split()), local.job
    groups = groups or local.groups(*names)
    size = elements * job.itemsize
    return Collective(name=name, kind=kind, axes=names, groups=groups, dtype=job.dtype, bytes=size, **rest)


def there_and_back(forward: Collective, runs: Runs, times: Amount = 1) -> Iterator[Collective]:
    """Yields a collective for each of its forward `runs`, and its transpose for the backward pass."""
    for phase, count in runs:
        yield forward.changed(phase=phase, count=count * times)
        if phase == "forward":
            kind = TRANSPOSE.get(forward.kind, forward.kind)
            yield forward.changed(kind=kind, phase="backward", count=count * times)


def in_transit(local: PerGpu, stored: Stored, *, in_layers: bool = True) -> Amount:
    """Returns the size of some weights as they travel, in elements of the activations' dtype.

    The layers' weights may be quantized first: to one byte, or to two 4-bit copies, by rows and by columns.
    """
    job = local.job
    by_tensor = job.quantized and not job.operands.block and local.stack.gathers_quantized
    narrow = in_layers and not job.lora and (by_tensor or job.precision == "fp4")
    return stored.trained / (job.itemsize if narrow else 1) + stored.frozen_bytes / job.itemsize


def reduction(local: PerGpu, gather: Collective, kind: str, params: Amount, count: Amount) -> Collective:
    """Returns the sum of so many gradients over the GPUs that `gather` brings their weights to."""
    wide = local.stack.gradient_dtype == local.job.sums_dtype == "f32"
    dtype, itemsize = ("f32", 4) if wide else (local.job.dtype, local.job.itemsize)
    name = gather.name.replace("weights", "gradients")
    return gather.changed(name=name, kind=kind, phase="backward", count=count, dtype=dtype, bytes=params * itemsize)


# The traffic of data parallelism: weights are gathered, and the gradients of those that are trained are summed.


def tables(local: PerGpu) -> list[tuple[str, Part, Stored]]:
    """Returns the name, the part of the step and the weights of the embedding and of the head."""
    positions = local.job.stored_table(local.model.positions)
    return [("embedding", "embed", local.table + positions), ("head", "head", local.table)]


def for_each_use(local: PerGpu) -> Iterator[Collective]:
    """Yields FSDP's gathers for each layer and table, and its scatters of their gradients after each microbatch."""
    layout = local.layout
    gathers = layout.zero != 2
    for block in local.blocks:
        gathered, scattered = _buffers(local, block)
        size, count = in_transit(local, block.stored) / gathered, block.runs * gathered * gathers
        weights = _from_shards(local, f"{block.name} weights", size, count, "layers", routed=block.routed)
        yield weights
        yield weights.changed(phase="backward")
        if np.count_nonzero(scattered):
            count = block.runs * scattered * local.scatters
            yield reduction(local, weights, "reduce-scatter", block.stored.trained / scattered, count)
    for name, part, table in tables(local):
        # On one stage, a tied table is still there from the embedding.
        needed = gathers & (layout.pp > 1) if local.model.tied and part == "head" else gathers
        weights = _from_shards(
            local, f"{name} weights", in_transit(local, table, in_layers=False), local.end_runs * needed, part
        )
        yield weights
        if not local.job.lora:
            yield reduction(local, weights, "reduce-scatter", table.trained, local.end_runs * local.scatters)


def _buffers(local: PerGpu, block: Sublayer) -> tuple[Amount, Amount]:
    """The collectives that gather one sublayer's weights, and those that scatter its gradients."""
    job = local.job
    trained = [own for matrix in block.matrices for own in job.trained_matrices(matrix)]
    if local.stack.eager:  # a dense layer's two sublayers travel as one buffer
        buffers = 1 if local.model.moe_layers else 1 / 2
        return buffers, buffers * bool(trained)
    sizes = [block.copies * math.prod(block.local(own)) * job.itemsize for own in trained]
    shards = local.shards(block.routed)[0]
    frozen = sum(not job.trains(matrix) for matrix in block.matrices)
    pieces = [np.where(size <= JOINED_UP_TO_BYTES, size / shards, size) for size in sizes]
    return _joined(sizes) + frozen, _joined(pieces)


def _joined(results_bytes: list[Amount]) -> Amount:
    """The collectives that XLA makes of a sublayer's. A layer has about two sublayers, which can share one."""
    filled = sum(np.minimum(size / JOINED_BYTES, 1) for size in results_bytes)
    return np.maximum(filled, bool(results_bytes) / 2)


def _from_shards(local: PerGpu, name: str, size: Amount, count: Amount, part: Part, routed: bool = False) -> Collective:
    shards = local.weight_groups[routed][0]
    return move(local, name, "all-gather", "fsdp cp", size, shards, overlap="async", part=part, count=count)


def once_a_step(local: PerGpu) -> Iterator[Collective]:
    """Yields the gathers before the first microbatch, and the reductions that wait for the last."""
    layout = local.layout
    for routed in local.kinds:
        name, stored = "expert weights" if routed else "weights", local.stage[routed]
        whole = _from_shards(local, name, in_transit(local, stored), 1 * (layout.zero == 2), "step", routed)
        yield whole
        if not np.any(stored.trained):
            continue
        yield reduction(local, whole, "reduce-scatter", stored.trained, whole.count * (layout.pp > 1))

        axes, replicas = "dp cp tp" if routed else "dp cp", local.weight_groups[routed][1]
        params, spread = stored.trained / local.shards(routed)[0], 1 * (layout.zero == 1)
        buffers = 1
        if not local.stack.buckets_gradients:
            buffers = sum(block.held * len(block.matrices) for block in local.blocks if block.routed == routed)
        shard = move(
            local,
            name,
            "all-gather",
            axes,
            in_transit(local, Stored(params)) / buffers,
            replicas,
            overlap="async",
            part="step",
        )
        yield shard.changed(count=spread * buffers)
        yield reduction(local, shard, "reduce-scatter", params / buffers, spread * buffers)
        yield reduction(local, shard, "all-reduce", params / buffers, (1 - spread) * buffers)


def unsplit_gradients(local: PerGpu) -> Collective:
    """Returns the sum over tp, once a step, for the weights that every tp rank holds whole and applies on its own."""
    job, model, layout = local.job, local.model, local.layout
    vectors = model.positions * model.d_model / layout.pp + local.layers_held * model.layer_vector_params
    params = layout.sp * job.stored_vectors(vectors).trained
    for block in local.blocks:
        for matrix in (trained for own in block.matrices for trained in job.trained_matrices(own)):
            if matrix.split == "repeated" or matrix.name == "router":
                params = params + matrix.params * block.held * block.copies * (block.split > 1)
            elif matrix.split == "none":
                params = params + matrix.params * block.held * layout.sp
    weights = move(local, "unsplit weights", "all-gather", "tp", 0, overlap="async", part="step")
    return reduction(local, weights, "all-reduce", params / local.owners(routed=False), 1)


# The traffic of tensor parallelism, into and out of each block.


def tensor_exchanges(local: PerGpu) -> Iterator[Collective]:
    """Yields the collectives around every tensor-parallel block, the embedding and the head."""
    stream = local.tokens * local.model.d_model
    for block in local.blocks:
        last = block.matrices[-1]
        if block.routed or last.split != "inputs":
            continue
        first = next(matrix for matrix in block.matrices if matrix.split == "outputs")
        entering = local.tokens * _entering_width(local, block)
        yield from _enter(
            local, f"{block.name} input", entering, block.runs, "layers", local.remakes_input(block, first)
        )
        yield from _leave(local, f"{block.name} output", stream, local.passes(block, last.kept_as), "layers")
        if isinstance(block.kind, GroupedHeads):
            yield from _shared_heads(local, block, block.kind)
        if isinstance(block.kind, GroupedHeads | LatentHeads) and block.kind.qk_norm == "full":
            yield from _norm_statistics(local, block)
        if isinstance(block.kind, LatentHeads) and block.kind.indexer:
            yield from _index_keys(local, block, sum(block.kind.indexer))
    embedded = _leave(local, "embedding", stream, [("forward", local.end_runs)], "embed")
    yield from (collective for collective in embedded if collective.phase == "forward" or not local.job.lora)
    yield from _enter(local, "head input", stream, local.end_runs, "head")


def loss_statistics(local: PerGpu) -> Collective:
    """Returns the sums that a loss over a split vocabulary needs. A chunked loss makes two of them again."""
    chunks = local.layout.loss_chunks
    if local.stack.gathers_logits:
        count = local.end_runs * chunks * (1 + (chunks > 1))
        return move(local, "logits", "all-gather", "tp", local.logits, part="head", count=count)
    count = local.end_runs * chunks * (LOSS_STATISTICS + 2 * (chunks > 1))
    statistics = move(local, "loss statistics", "all-reduce", "tp", 0, part="head", count=count)
    return statistics.changed(dtype="f32", bytes=4 * local.head_tokens)


def _entering_width(local: PerGpu, block: Sublayer) -> int:
    """Latent attention gathers its latents, and not the residual stream."""
    mixer, width = block.kind, local.model.d_model
    return (mixer.q_rank or width) + mixer.kv_rank + mixer.rope_dim if isinstance(mixer, LatentHeads) else width


def _shared_heads(local: PerGpu, block: Sublayer, mixer: GroupedHeads) -> Iterator[Collective]:
    """With more GPUs than key-value heads, each projects a slice of a head and gathers the rest."""
    layout = local.layout
    sharing = Strided(((np.maximum(layout.tp // mixer.kv_heads, 1), layout.strides["tp"]),))
    arrays = 1 if mixer.keys_as_values else 2
    head = move(local, "keys and values", "all-gather", "tp", local.tokens * mixer.head_dim, sharing)
    return there_and_back(head, local.passes(block, "qkv"), arrays)


def _norm_statistics(local: PerGpu, block: Sublayer) -> Iterator[Collective]:
    """A norm over all heads sums each token's squares over the GPUs, for its queries and for its keys."""
    sums = move(local, "norm statistics", "all-reduce", "tp", 0).changed(dtype="f32", bytes=2 * 4 * local.tokens)
    return there_and_back(sums, [("forward", block.runs), ("recompute", block.runs)])


def _index_keys(local: PerGpu, block: Sublayer, width: int) -> Iterator[Collective]:
    gather = move(local, "index keys", "all-gather", "tp", local.tokens * width)
    for phase, count in local.passes(block, "attn"):
        yield gather.changed(phase=phase, count=count * local.layout.sp)


def _enter(
    local: PerGpu, name: str, elements: Amount, runs: Amount, part: Part, again: Amount = False
) -> Iterator[Collective]:
    """Into a tensor-parallel block: every GPU needs all tokens, and contributes to the gradient of each."""
    sp = local.layout.sp
    gather = move(local, name, "all-gather", "tp", elements, part=part, count=runs * sp)
    yield gather
    if np.count_nonzero(again):
        yield gather.changed(phase="recompute", count=gather.count * again)
    if local.stack.regathers_inputs:  # it runs beside the input gradient's matmul, and the sum beside the weight's
        gather = gather.changed(overlap="async")
        yield gather.changed(phase="backward")
    yield gather.changed(kind="reduce-scatter", phase="backward")
    yield gather.changed(kind="all-reduce", phase="backward", count=runs * np.logical_not(sp))


def _leave(local: PerGpu, name: str, elements: Amount, runs: Runs, part: Part) -> Iterator[Collective]:
    """Out of a tensor-parallel block: the GPUs' partial results are summed."""
    sp, runs = local.layout.sp, list(runs)
    scatter = move(local, name, "reduce-scatter", "tp", elements, part=part)
    yield from there_and_back(scatter, runs, sp)
    for phase, count in runs:
        yield scatter.changed(kind="all-reduce", phase=phase, count=count * np.logical_not(sp))


# The traffic of context parallelism, by which each query meets the keys of the whole sequence.


def context_exchanges(local: PerGpu) -> Iterator[Collective]:
    """Yields the collectives of every mixer. Linear attention always trades tokens for heads."""
    for block in local.blocks:
        mixer = block.mixer
        if isinstance(mixer, LinearHeads):
            tokens = local.tokens / local.layout.tp
            inputs, outputs = tokens * (mixer.channels + 2 * mixer.heads), tokens * mixer.heads * mixer.head_dim
            yield from _trades(local, block, inputs, 4, outputs, True)
        elif mixer:
            yield from _softmax_attention(local, block, mixer)
        if isinstance(mixer, LatentHeads) and mixer.indexer:
            yield from _indexer(local, block, mixer.indexer)


def _softmax_attention(local: PerGpu, block: Sublayer, mixer: GroupedHeads | LatentHeads) -> Iterator[Collective]:
    layout, cp = local.layout, local.layout.cp
    heads, kv_heads = mixer.heads / layout.tp, np.maximum(mixer.kv_heads // layout.tp, 1)
    kv_head = local.tokens * (mixer.qk_dim + mixer.head_dim)
    arrays = 1 if local.stack.eager else 2  # the built-in step sends keys and values apart

    # Only the local keys and values are saved, so the backward pass fetches the others again.
    gather = move(local, "keys and values", "all-gather", "cp", kv_head * kv_heads * cp / arrays)
    gathers = arrays * (layout.cp_kind == "all_gather")
    yield from there_and_back(gather, local.passes(block, "attn"), gathers)
    again = local.keeps["attn"] | local.stack.eager  # XLA lets a recomputation's gather serve the backward pass too
    yield gather.changed(phase="backward", count=block.runs * gathers * again)

    hop = move(local, "keys and values", "collective-permute", "cp", kv_head * kv_heads / arrays, overlap="async")
    rings = arrays * ((layout.cp_kind == "ring") & (cp > 1))
    hops = (cp - 1) * rings
    yield from there_and_back(hop, local.passes(block, "attn"), hops)
    gradients = hop.changed(name="key and value gradients", phase="backward", count=block.runs * hops)
    if not local.stack.eager:  # in a compiled loop they go all the way round, and each hop waits for its kernel
        gradients = gradients.changed(count=block.runs * cp * rings, overlap="blocking")
    yield gradients

    # Key-value heads are repeated until every rank can have some.
    inputs = local.tokens * heads * mixer.qk_dim + kv_head * np.lcm(kv_heads, cp)
    yield from _trades(local, block, inputs, 3, local.tokens * heads * mixer.head_dim, layout.cp_kind == "all_to_all")


def _trades(
    local: PerGpu, block: Sublayer, inputs: Amount, arrays: int, outputs: Amount, used: Amount
) -> Iterator[Collective]:
    """A share of the sequence is traded for a share of the heads, in so many `arrays`, and the output back."""
    there = move(local, "heads for tokens", "all-to-all", "cp", inputs / arrays)
    yield from there_and_back(there, local.passes(block, "qkv"), arrays * used)
    back = move(local, "heads for tokens", "all-to-all", "cp", outputs)
    yield from there_and_back(back, local.passes(block, "attn"), used)


def _indexer(local: PerGpu, block: Sublayer, indexer: Indexer) -> Iterator[Collective]:
    """It scores the whole sequence's keys. A GPU that then takes every query needs every query's choice."""
    job, layout = local.job, local.layout
    whole_sequences = local.tokens * layout.cp
    keys = move(local, "index keys", "all-gather", "cp", whole_sequences * indexer.head_dim)
    chosen_bytes = whole_sequences * min(local.model.index_top_k, job.seq_len) * INDEX_BYTES
    chosen = keys.changed(name="chosen keys", dtype="s32", bytes=chosen_bytes)
    for phase, count in local.passes(block, "attn"):
        yield keys.changed(phase=phase, count=count)
        yield chosen.changed(phase=phase, count=count * (layout.cp_kind == "all_to_all"))


# The traffic of expert parallelism: tokens go out to their experts, and come back.


def expert_exchanges(local: PerGpu) -> Iterator[Collective]:
    """Yields the collectives of the layers with experts."""
    block = next(block for block in local.blocks if block.routed)
    again = local.remakes_input(block, block.matrices[0])
    dispatches: Runs = [("forward", block.runs), ("recompute", block.runs * again)]
    combines = list(local.passes(block, "down"))
    model, layout = local.model, local.layout
    slots = local.slots * model.experts * model.d_model
    if local.job.ep_kernel == "all_gather":
        gathered = local.gathered_tokens * model.d_model
        yield from there_and_back(move(local, "expert dispatch", "all-gather", "ep", gathered), dispatches)
        # Experts' outputs are weighed before they are summed, so only a norm after the sum reads it again.
        summed_again = model.norm_at != "pre" or model.mixture_norms or (local.stack.reruns_whole_layer and again)
        sums: Runs = [("forward", block.runs), ("recompute", block.runs * summed_again)]
        yield from there_and_back(move(local, "expert combine", "reduce-scatter", "ep", gathered), sums)
    else:
        yield from there_and_back(move(local, "expert dispatch", "all-to-all", "ep", slots), dispatches)
        yield from there_and_back(move(local, "expert combine", "all-to-all", "ep", slots), combines)
    splitters = Strided(((layout.etp, layout.strides["tp"]),))
    for way, kind, runs in (("dispatch", "all-gather", dispatches), ("combine", "reduce-scatter", combines)):
        yield from there_and_back(move(local, f"expert {way}", kind, "tp", slots * layout.etp, splitters), runs)
    yield from _rejoining(local, block)


def _rejoining(local: PerGpu, block: Sublayer) -> Iterator[Collective]:
    """Without sequence parallelism, the ranks put their routed tokens together again, and so their gradients."""
    model, layout = local.model, local.layout
    if np.count_nonzero(rejoins := np.logical_not(layout.sp) & (layout.tp > 1)):
        count = block.runs * rejoins
        tokens = move(local, "expert outputs", "all-gather", "tp", local.tokens * model.d_model, count=count)
        yield tokens
        yield tokens.changed(phase="recompute", count=count * (model.norm_at != "pre"))
        yield tokens.changed(phase="backward")


# The traffic between pipeline stages.


def hops(local: PerGpu) -> Iterator[Collective]:
    """Yields the hops of activations to the next stage, and of their gradients back."""
    layout, spmd = local.layout, local.layout.spmd_pipeline
    hop = move(local, "activations", "collective-permute", "pp", local.residual_tokens * local.model.d_model)
    # One program runs its stages in lockstep; the other schedules send while the next chunk computes.
    yield from there_and_back(hop, [("forward", ticks(local.pipeline) * spmd)])
    count = local.microbatches * layout.virtual * np.logical_not(spmd)
    sent = hop.changed(bytes=hop.bytes / np.where(layout.sp, 1, layout.tp)) if local.stack.scatters_hops else hop
    yield from there_and_back(sent.changed(overlap="async"), [("forward", count)])


def ends(local: PerGpu) -> Iterator[Collective]:
    """Yields the traffic before and after an SPMD pipeline.

    Each stage stores a piece of what precedes and follows the pipeline, and runs all of it for some microbatches.
    """
    model, layout, spmd = local.model, local.layout, local.layout.spmd_pipeline
    activations = local.residual_tokens * model.d_model * local.end_runs * layout.pp
    entering = move(local, "microbatches to the first stage", "all-gather", "pp", activations, count=1 * spmd)
    if local.job.lora and not model.order.leading:  # nothing before the pipeline has a gradient
        yield entering
    else:
        yield from there_and_back(entering, [("forward", 1 * spmd)])
    leaving = move(local, "microbatches from the last stage", "reduce-scatter", "pp", activations)
    yield from there_and_back(leaving, [("forward", 1 * spmd)])

    for name, part, table in tables(local):
        yield from _fetched(local, name, part, table, uses=1)
    for block in local.blocks:
        if block.leading:
            yield from _fetched(local, f"leading {block.name}", "layers", block.stored, block.leading, block.routed)


def _fetched(
    local: PerGpu, name: str, part: Part, stored: Stored, uses: int, routed: bool = False
) -> Iterator[Collective]:
    layout = local.layout
    shards = np.where(layout.zero == 2, 1, local.shards(routed)[0])
    size, count = (
        in_transit(local, stored, in_layers=part == "layers") / shards,
        local.end_runs * uses * layout.spmd_pipeline,
    )
    weights = move(local, f"{name} weights", "all-gather", "pp", size, overlap="async", part=part, count=count)
    yield weights
    if part == "layers":
        yield weights.changed(phase="backward")
    if np.count_nonzero(stored.trained):
        yield reduction(local, weights, "reduce-scatter", stored.trained / shards, count)
