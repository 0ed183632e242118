"""The step's collectives, for data, tensor, context, expert and pipeline parallelism."""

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
from .share import FP8, Share, Sublayer
from .update import update_traffic

# How a collective is described, and what the backward pass makes of it.


Runs = Iterable[tuple[Phase, Amount]]  # how often something runs going forward, by phase

# Autodiff turns each collective into its transpose.
TRANSPOSE = {"all-gather": "reduce-scatter", "reduce-scatter": "all-gather"}


def move(
    share: Share, name: str, kind: str, axes: str, elements: Amount, groups: Strided | None = None, **rest: Any
) -> Collective:
    """Returns a collective in the activations' dtype, along `axes` with spaces between them, or `groups` within those.

    Any other keywords are the collective's.
    """
    names, job = tuple(axes.split()), share.job
    groups = groups or share.groups(*names)
    size = elements * job.itemsize
    return Collective(name=name, kind=kind, axes=names, groups=groups, dtype=job.dtype, bytes=size, **rest)


def there_and_back(forward: Collective, runs: Runs, times: Amount = 1) -> Iterator[Collective]:
    """Yields a collective for each of its forward `runs`, and its transpose for the backward pass."""
    for phase, count in runs:
        yield forward.changed(phase=phase, count=count * times)
        if phase == "forward":
            kind = TRANSPOSE.get(forward.kind, forward.kind)
            yield forward.changed(kind=kind, phase="backward", count=count * times)


def in_transit(share: Share, stored: Stored) -> Amount:
    """Returns the size of some weights as they travel, in elements of the activations' dtype."""
    return stored.trained + stored.frozen_bytes / share.job.itemsize


def reduction(share: Share, gather: Collective, kind: str, params: Amount, count: Amount) -> Collective:
    """Returns the sum of so many gradients over the GPUs that `gather` brings their weights to."""
    wide = share.stack.gradient_dtype == share.job.sums_dtype == "f32"
    dtype, itemsize = ("f32", 4) if wide else (share.job.dtype, share.job.itemsize)
    name = gather.name.replace("weights", "gradients")
    return gather.changed(name=name, kind=kind, phase="backward", count=count, dtype=dtype, bytes=params * itemsize)


# The traffic of data parallelism: weights are gathered, and the gradients of those that are trained are summed.


# XLA joins gathers, and scatters, until their results fill its threshold of 1 MiB as far as whole arrays can.
JOINED_BYTES = 0.75 * 2**20
JOINED_UP_TO_BYTES = 32 * 2**20  # a larger buffer's latency does not matter


def tables(share: Share) -> list[tuple[str, Part, Stored]]:
    """Returns the name, the part of the step and the weights of the embedding and of the head."""
    positions = share.job.stored_table(share.model.positions)
    return [("embedding", "embed", share.table + positions), ("head", "head", share.table)]


def for_each_use(share: Share) -> Iterator[Collective]:
    """Yields FSDP's gathers for each layer and table, and its scatters of their gradients after each microbatch."""
    layout = share.layout
    gathers = layout.zero != 2
    for block in share.blocks:
        gathered, scattered = _buffers(share, block)
        size, count = in_transit(share, block.stored) / gathered, block.runs * gathered * gathers
        weights = _from_shards(share, f"{block.name} weights", size, count, "layers", routed=block.routed)
        yield weights
        yield weights.changed(phase="backward")
        if np.count_nonzero(scattered):
            count = block.runs * scattered * share.scatters
            yield reduction(share, weights, "reduce-scatter", block.stored.trained / scattered, count)
    for name, part, table in tables(share):
        # On one stage, a tied table is still there from the embedding.
        needed = gathers & (layout.pp > 1) if share.model.tied and part == "head" else gathers
        weights = _from_shards(share, f"{name} weights", in_transit(share, table), share.end_runs * needed, part)
        yield weights
        if not share.job.lora:
            yield reduction(share, weights, "reduce-scatter", table.trained, share.end_runs * share.scatters)


def _buffers(share: Share, block: Sublayer) -> tuple[Amount, Amount]:
    """The collectives that gather one sublayer's weights, and those that scatter its gradients."""
    job = share.job
    trained = [each for matrix in block.matrices for each in job.trained_matrices(matrix)]
    if share.stack.eager:  # a dense layer's two sublayers travel as one buffer
        buffers = 1 if share.model.moe_layers else 1 / 2
        return buffers, buffers * bool(trained)
    sizes = [block.copies * math.prod(block.local(each)) * job.itemsize for each in trained]
    shards = share.shards(block.routed)[0]
    frozen = sum(not job.trains(matrix) for matrix in block.matrices)
    pieces = [np.where(size <= JOINED_UP_TO_BYTES, size / shards, size) for size in sizes]
    return _joined(sizes) + frozen, _joined(pieces)


def _joined(results_bytes: list[Amount]) -> Amount:
    """The collectives that XLA makes of a sublayer's. A layer has about two sublayers, which can share one."""
    filled = sum(np.minimum(size / JOINED_BYTES, 1) for size in results_bytes)
    return np.maximum(filled, bool(results_bytes) / 2)


def _from_shards(share: Share, name: str, size: Amount, count: Amount, part: Part, routed: bool = False) -> Collective:
    shards = share.weight_groups[routed][0]
    return move(share, name, "all-gather", "fsdp cp", size, shards, overlap="async", part=part, count=count)


def once_a_step(share: Share) -> Iterator[Collective]:
    """Yields the gathers before the first microbatch, and the reductions that wait for the last."""
    layout = share.layout
    for routed in share.kinds:
        name, stored = "expert weights" if routed else "weights", share.stage[routed]
        whole = _from_shards(share, name, in_transit(share, stored), 1 * (layout.zero == 2), "step", routed)
        yield whole
        if not np.any(stored.trained):
            continue
        yield reduction(share, whole, "reduce-scatter", stored.trained, whole.count * (layout.pp > 1))

        axes, replicas = "dp cp tp" if routed else "dp cp", share.weight_groups[routed][1]
        params, spread = stored.trained / share.shards(routed)[0], 1 * (layout.zero == 1)
        shard = move(share, name, "all-gather", axes, params, replicas, overlap="async", part="step", count=spread)
        yield shard
        yield reduction(share, shard, "reduce-scatter", params, spread)
        yield reduction(share, shard, "all-reduce", params, 1 - spread)


def unsplit_gradients(share: Share) -> Collective:
    """Returns the sum over tp, once a step, for the weights that every tp rank holds whole and applies on its own."""
    job, model, layout = share.job, share.model, share.layout
    vectors = model.positions * model.d_model / layout.pp + share.layers_held * model.layer_vector_params
    params = layout.sp * job.stored_vectors(vectors).trained
    for block in share.blocks:
        for matrix in (trained for own in block.matrices for trained in job.trained_matrices(own)):
            if matrix.split == "repeated" or matrix.name == "router":
                params = params + matrix.params * block.held * block.copies * (block.split > 1)
            elif matrix.split == "none":
                params = params + matrix.params * block.held * layout.sp
    weights = move(share, "unsplit weights", "all-gather", "tp", 0, overlap="async", part="step")
    return reduction(share, weights, "all-reduce", params / share.owners(routed=False), 1)


# The traffic of tensor parallelism, into and out of each block.


LOSS_STATISTICS = 3  # each token's largest logit, its sum of exponentials and its target's logit


def tensor_exchanges(share: Share) -> Iterator[Collective]:
    """Yields the collectives around every tensor-parallel block, the embedding and the head."""
    stream = share.tokens * share.model.d_model
    for block in share.blocks:
        last = block.matrices[-1]
        if block.routed or last.split != "inputs":
            continue
        first = next(matrix for matrix in block.matrices if matrix.split == "outputs")
        entering = share.tokens * _entering_width(share, block)
        yield from _enter(
            share, f"{block.name} input", entering, block.runs, "layers", share.remakes_input(block, first)
        )
        yield from _leave(share, f"{block.name} output", stream, share.passes(block, last.kept_as), "layers")
        if isinstance(block.kind, GroupedHeads):
            yield from _shared_heads(share, block, block.kind)
        if isinstance(block.kind, GroupedHeads | LatentHeads) and block.kind.qk_norm == "full":
            yield from _norm_statistics(share, block)
        if isinstance(block.kind, LatentHeads) and block.kind.indexer:
            yield from _index_keys(share, block, sum(block.kind.indexer))
    embedded = _leave(share, "embedding", stream, [("forward", share.end_runs)], "embed")
    yield from (each for each in embedded if each.phase == "forward" or not share.job.lora)
    yield from _enter(share, "head input", stream, share.end_runs, "head")


def loss_statistics(share: Share) -> Collective:
    """Returns the sums that a loss over a split vocabulary needs. A chunked loss makes two of them again."""
    chunks = share.layout.loss_chunks
    if share.stack.gathers_logits:
        count = share.end_runs * chunks * (1 + (chunks > 1))
        return move(share, "logits", "all-gather", "tp", share.logits, part="head", count=count)
    count = share.end_runs * chunks * (LOSS_STATISTICS + 2 * (chunks > 1))
    statistics = move(share, "loss statistics", "all-reduce", "tp", 0, part="head", count=count)
    return statistics.changed(dtype="f32", bytes=4 * share.head_tokens)


def _entering_width(share: Share, block: Sublayer) -> int:
    """Latent attention gathers its latents, and not the residual stream."""
    mixer, width = block.kind, share.model.d_model
    return (mixer.q_rank or width) + mixer.kv_rank + mixer.rope_dim if isinstance(mixer, LatentHeads) else width


def _shared_heads(share: Share, block: Sublayer, mixer: GroupedHeads) -> Iterator[Collective]:
    """With more GPUs than key-value heads, each projects a slice of a head and gathers the rest."""
    layout = share.layout
    sharing = Strided(((np.maximum(layout.tp // mixer.kv_heads, 1), layout.strides["tp"]),))
    arrays = 1 if mixer.keys_as_values else 2
    head = move(share, "keys and values", "all-gather", "tp", share.tokens * mixer.head_dim, sharing)
    return there_and_back(head, share.passes(block, "qkv"), arrays)


def _norm_statistics(share: Share, block: Sublayer) -> Iterator[Collective]:
    """A norm over all heads sums each token's squares over the GPUs, for its queries and for its keys."""
    sums = move(share, "norm statistics", "all-reduce", "tp", 0).changed(dtype="f32", bytes=2 * 4 * share.tokens)
    return there_and_back(sums, [("forward", block.runs), ("recompute", block.runs)])


def _index_keys(share: Share, block: Sublayer, width: int) -> Iterator[Collective]:
    gather = move(share, "index keys", "all-gather", "tp", share.tokens * width)
    for phase, count in share.passes(block, "attn"):
        yield gather.changed(phase=phase, count=count * share.layout.sp)


def _enter(
    share: Share, name: str, elements: Amount, runs: Amount, part: Part, again: Amount = False
) -> Iterator[Collective]:
    """Into a tensor-parallel block: every GPU needs all tokens, and contributes to the gradient of each."""
    sp = share.layout.sp
    gather = move(share, name, "all-gather", "tp", elements, part=part, count=runs * sp)
    yield gather
    if np.count_nonzero(again):
        yield gather.changed(phase="recompute", count=gather.count * again)
    if share.stack.regathers_inputs:  # it runs beside the input gradient's matmul, and the sum beside the weight's
        gather = gather.changed(overlap="async")
        yield gather.changed(phase="backward")
    yield gather.changed(kind="reduce-scatter", phase="backward")
    yield gather.changed(kind="all-reduce", phase="backward", count=runs * np.logical_not(sp))


def _leave(share: Share, name: str, elements: Amount, runs: Runs, part: Part) -> Iterator[Collective]:
    """Out of a tensor-parallel block: the GPUs' partial results are summed."""
    sp, runs = share.layout.sp, list(runs)
    scatter = move(share, name, "reduce-scatter", "tp", elements, part=part)
    yield from there_and_back(scatter, runs, sp)
    for phase, count in runs:
        yield scatter.changed(kind="all-reduce", phase=phase, count=count * np.logical_not(sp))


# The traffic of context parallelism, by which each query meets the keys of the whole sequence.


def context_exchanges(share: Share) -> Iterator[Collective]:
    """Yields the collectives of every mixer. Linear attention always trades tokens for heads."""
    for block in share.blocks:
        mixer = block.mixer
        if isinstance(mixer, LinearHeads):
            tokens = share.tokens / share.layout.tp
            inputs, outputs = tokens * (mixer.channels + 2 * mixer.heads), tokens * mixer.heads * mixer.head_dim
            yield from _trades(share, block, inputs, 4, outputs, True)
        elif mixer:
            yield from _softmax_attention(share, block, mixer)
        if isinstance(mixer, LatentHeads) and mixer.indexer:
            yield from _indexer(share, block, mixer.indexer)


def _softmax_attention(share: Share, block: Sublayer, mixer: GroupedHeads | LatentHeads) -> Iterator[Collective]:
    layout, cp = share.layout, share.layout.cp
    heads, kv_heads = mixer.heads / layout.tp, np.maximum(mixer.kv_heads // layout.tp, 1)
    kv_head = share.tokens * (mixer.qk_dim + mixer.head_dim)
    arrays = 1 if share.stack.eager else 2  # the built-in step sends keys and values apart

    # Only the local keys and values are saved, so the backward pass fetches the others again.
    gather = move(share, "keys and values", "all-gather", "cp", kv_head * kv_heads * cp / arrays)
    gathers = arrays * (layout.cp_kind == "all_gather")
    yield from there_and_back(gather, share.passes(block, "attn"), gathers)
    again = share.keeps["attn"] | share.stack.eager  # XLA lets a recomputation's gather serve the backward pass too
    yield gather.changed(phase="backward", count=block.runs * gathers * again)

    hop = move(share, "keys and values", "collective-permute", "cp", kv_head * kv_heads / arrays, overlap="async")
    rings = arrays * ((layout.cp_kind == "ring") & (cp > 1))
    hops = (cp - 1) * rings
    yield from there_and_back(hop, share.passes(block, "attn"), hops)
    gradients = hop.changed(name="key and value gradients", phase="backward", count=block.runs * hops)
    if not share.stack.eager:  # in a compiled loop they go all the way round, and each hop waits for its kernel
        gradients = gradients.changed(count=block.runs * cp * rings, overlap="blocking")
    yield gradients

    # Key-value heads are repeated until every rank can have some.
    inputs = share.tokens * heads * mixer.qk_dim + kv_head * np.lcm(kv_heads, cp)
    yield from _trades(share, block, inputs, 3, share.tokens * heads * mixer.head_dim, layout.cp_kind == "all_to_all")


def _trades(
    share: Share, block: Sublayer, inputs: Amount, arrays: int, outputs: Amount, used: Amount
) -> Iterator[Collective]:
    """A share of the sequence is traded for a share of the heads, in so many `arrays`, and the output back."""
    there = move(share, "heads for tokens", "all-to-all", "cp", inputs / arrays)
    yield from there_and_back(there, share.passes(block, "qkv"), arrays * used)
    back = move(share, "heads for tokens", "all-to-all", "cp", outputs)
    yield from there_and_back(back, share.passes(block, "attn"), used)


def _indexer(share: Share, block: Sublayer, indexer: Indexer) -> Iterator[Collective]:
    """It scores the whole sequence's keys. A GPU that then takes every query needs every query's choice."""
    job, layout = share.job, share.layout
    whole_sequences = share.tokens * layout.cp
    keys = move(share, "index keys", "all-gather", "cp", whole_sequences * indexer.head_dim)
    chosen_bytes = whole_sequences * min(share.model.index_top_k, job.seq_len) * INDEX_BYTES
    chosen = keys.changed(name="chosen keys", dtype="s32", bytes=chosen_bytes)
    for phase, count in share.passes(block, "attn"):
        yield keys.changed(phase=phase, count=count)
        yield chosen.changed(phase=phase, count=count * (layout.cp_kind == "all_to_all"))


# The traffic of expert parallelism: tokens go out to their experts, and come back.


def expert_exchanges(share: Share) -> Iterator[Collective]:
    """Yields the collectives of the layers with experts."""
    block = next(block for block in share.blocks if block.routed)
    again = share.remakes_input(block, block.matrices[0])
    yield from _one_way(share, "dispatch", "all-gather", [("forward", block.runs), ("recompute", block.runs * again)])
    yield from _one_way(share, "combine", "reduce-scatter", list(share.passes(block, "down")))
    yield from _rejoining(share, block)


def _one_way(share: Share, way: str, among_splitters: str, runs: Runs) -> Iterator[Collective]:
    """An all-to-all over `ep`, and a collective among the GPUs that split each expert."""
    model, layout, stack = share.model, share.layout, share.stack
    sent = share.slots * model.experts * model.d_model
    merges = stack.merges_dispatch and share.job.dispatch == "gather"
    exchange = move(share, f"expert {way}", "all-to-all", "ep", sent, copies=model.top_k if merges else 1)
    for each in there_and_back(exchange, runs):
        # A dispatcher that merges copies also casts what is bound for the experts before it sends it.
        inbound = (way == "dispatch") != (each.phase == "backward")
        yield each.changed(dtype=FP8, bytes=sent) if inbound and merges and share.job.precision == "fp8" else each
    splitters = Strided(((layout.etp, layout.strides["tp"]),))
    yield from there_and_back(move(share, f"expert {way}", among_splitters, "tp", sent * layout.etp, splitters), runs)


def _rejoining(share: Share, block: Sublayer) -> Iterator[Collective]:
    """Without sequence parallelism, the ranks put their routed tokens together again, and so their gradients."""
    model, layout = share.model, share.layout
    if np.count_nonzero(rejoins := np.logical_not(layout.sp) & (layout.tp > 1)):
        count = block.runs * rejoins
        tokens = move(share, "expert outputs", "all-gather", "tp", share.tokens * model.d_model, count=count)
        yield tokens
        yield tokens.changed(phase="recompute", count=count * (model.norm_at != "pre"))
        yield tokens.changed(phase="backward")


# The traffic between pipeline stages.


def hops(share: Share) -> Iterator[Collective]:
    """Yields the hops of activations to the next stage, and of their gradients back."""
    layout, spmd = share.layout, share.layout.spmd_pipeline
    hop = move(share, "activations", "collective-permute", "pp", share.residual_tokens * share.model.d_model)
    # One program runs its stages in lockstep; the other schedules send while the next chunk computes.
    yield from there_and_back(hop, [("forward", ticks(share.pipeline) * spmd)])
    count = share.microbatches * layout.virtual * np.logical_not(spmd)
    sent = hop.changed(bytes=hop.bytes / np.where(layout.sp, 1, layout.tp)) if share.stack.scatters_hops else hop
    yield from there_and_back(sent.changed(overlap="async"), [("forward", count)])


def ends(share: Share) -> Iterator[Collective]:
    """Yields the traffic before and after an SPMD pipeline.

    Each stage stores a piece of what precedes and follows the pipeline, and runs all of it for some microbatches.
    """
    model, layout, spmd = share.model, share.layout, share.layout.spmd_pipeline
    activations = share.residual_tokens * model.d_model * share.end_runs * layout.pp
    entering = move(share, "microbatches to the first stage", "all-gather", "pp", activations, count=1 * spmd)
    if share.job.lora and not model.order.leading:  # nothing before the pipeline has a gradient
        yield entering
    else:
        yield from there_and_back(entering, [("forward", 1 * spmd)])
    leaving = move(share, "microbatches from the last stage", "reduce-scatter", "pp", activations)
    yield from there_and_back(leaving, [("forward", 1 * spmd)])

    for name, part, table in tables(share):
        yield from _fetched(share, name, part, table, uses=1)
    for block in share.blocks:
        if block.leading:
            yield from _fetched(share, f"leading {block.name}", "layers", block.stored, block.leading, block.routed)


def _fetched(
    share: Share, name: str, part: Part, stored: Stored, uses: int, routed: bool = False
) -> Iterator[Collective]:
    layout = share.layout
    shards = np.where(layout.zero == 2, 1, share.shards(routed)[0])
    size, count = in_transit(share, stored) / shards, share.end_runs * uses * layout.spmd_pipeline
    weights = move(share, f"{name} weights", "all-gather", "pp", size, overlap="async", part=part, count=count)
    yield weights
    if part == "layers":
        yield weights.changed(phase="backward")
    if np.count_nonzero(stored.trained):
        yield reduction(share, weights, "reduce-scatter", stored.trained / shards, count)


def traffic(share: Share) -> Iterator[Collective]:
    """Yields every collective of a training step."""
    layout = share.layout
    if np.count_nonzero(share.shards(routed=False)[0] > 1):
        yield from for_each_use(share)
    yield from once_a_step(share)
    yield from activation_traffic(share)
    if np.count_nonzero(layout.tp > 1):
        yield loss_statistics(share)
        yield unsplit_gradients(share)
    if np.count_nonzero(layout.spmd_pipeline):
        yield from ends(share)
    yield from update_traffic(share)


def activation_traffic(share: Share) -> Iterator[Collective]:
    """Yields the collectives that move activations and their gradients."""
    layout = share.layout
    if np.count_nonzero(layout.tp > 1):
        yield from tensor_exchanges(share)
    if np.count_nonzero(layout.cp > 1):
        yield from context_exchanges(share)
    if share.model.moe_layers:
        yield from expert_exchanges(share)
    if np.count_nonzero(layout.pp > 1):
        yield from hops(share)
