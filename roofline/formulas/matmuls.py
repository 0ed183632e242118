"""The step's compute-heavy kernels: weight matmuls, and softmax or linear attention."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..ledger import Kernel
from ..units import Amount
from ..workload.job import STATE_BYTES
from ..workload.models.layers import DELTA_CHUNK, GroupedHeads, Indexer, LatentHeads, LinearHeads, Matrix
from ..workload.schedules import ceil_div
from .share import FP8, Share, Sublayer

Shape = tuple[Amount, Amount, Amount, Amount]  # batch, m, n, k


def matmuls(share: Share) -> Iterator[Kernel]:
    """Yields the products of every layer and of the head, in all phases."""
    for block in share.blocks:
        for matrix in block.matrices:
            yield from _projection(share, block, matrix)
        if block.routed and share.job.dispatch == "einsum":
            yield from _one_hot_dispatch(share, block)
    yield from _head(share)


def product(share: Share, name: str, shape: Shape, dtype: str = "", weight_bytes: float = 0, **rest: Any) -> Kernel:
    """Returns a batch of products of [m, k] by [k, n], by default in the activations' dtype.

    `weight_bytes` is the size of an element of the second operand, where it differs from the first's. Any other
    keywords are the kernel's.
    """
    batch, m, n, k = shape
    result_bytes = share.job.itemsize
    input_bytes = 1 if dtype == FP8 else result_bytes
    traffic = batch * (k * (input_bytes * m + (weight_bytes or input_bytes) * n) + result_bytes * m * n)
    dtype = dtype or share.job.dtype
    return Kernel(
        name=name, kind="matmul", dtype=dtype, shape=shape, flops=2.0 * batch * m * n * k, bytes=traffic, **rest
    )


def gradient(share: Share, forward: Kernel, of: str) -> Kernel:
    """Returns the product that gives the gradient of a forward product's `input` or its `weight`.

    It has the same size, with the dimensions in other roles.
    """
    assert forward.shape
    batch, m, n, k = forward.shape
    shape = (batch, m, k, n) if of == "input" else (batch, k, n, m)
    like_forward = {"count": forward.count, "part": forward.part, "grouped": forward.grouped}
    return product(share, f"{forward.name}, {of} gradient", shape, forward.dtype, phase="backward", **like_forward)


def _weight_gradient(share: Share, forward: Kernel) -> Kernel:
    kernel = gradient(share, forward, "weight")
    if not share.stack.fused_accumulation:
        return kernel
    assert kernel.shape
    batch, m, n, _ = kernel.shape
    # It reads and writes the sum, in place of writing the gradient.
    extra_bytes = 2 * STATE_BYTES[share.job.sums_dtype] - share.job.itemsize
    return kernel.changed(bytes=kernel.bytes + extra_bytes * batch * m * n)


def _projection(share: Share, block: Sublayer, matrix: Matrix) -> Iterator[Kernel]:
    rows = share.rows(block, matrix)
    yield from _one_matrix(share, block, matrix, rows, trained=share.job.trains(matrix))
    for adapter in share.job.adapters(matrix):
        yield from _one_matrix(share, block, adapter.shrink, rows, trained=True)
        yield from _one_matrix(share, block, adapter.expand, rows, trained=True)


def _one_matrix(share: Share, block: Sublayer, matrix: Matrix, rows: Amount, *, trained: bool) -> Iterator[Kernel]:
    inputs, outputs = block.local(matrix)
    operands = share.product_dtype(matrix), share.weight_bytes(matrix)
    shape = (block.copies, rows, outputs, inputs)
    grouped = block.routed and share.job.dispatch == "gather"  # after one-hot dispatch it is a plain batched product
    yield (forward := product(share, matrix.name, shape, *operands, grouped=grouped, count=block.runs))
    if np.count_nonzero(again := share.recomputes(block, matrix.kept_as) | share.rebuilds(block, matrix)):
        yield forward.changed(phase="recompute", count=block.runs * again)
    if matrix.trained:
        yield gradient(share, forward, "input")
    if trained:
        yield _weight_gradient(share, forward)


def _one_hot_dispatch(share: Share, block: Sublayer) -> Iterator[Kernel]:
    """A mask of tokens by slots multiplies the tokens on their way out, and the slots on their way back."""
    model, groups = share.model, share.routing_groups
    tokens, slots = share.routed_tokens / groups, share.slots / groups * model.experts
    dispatch = product(share, "one-hot dispatch", (groups, slots, model.d_model, tokens), count=block.runs)
    yield dispatch
    yield dispatch.changed(phase="recompute", count=block.runs * share.remakes_input(block, block.matrices[0]))
    yield gradient(share, dispatch, "weight")  # that of the tokens; the mask has none

    combine = product(share, "one-hot combine", (groups, tokens, model.d_model, slots), count=block.runs)
    yield combine
    if model.norm_at != "pre" or model.mixture_norms:
        yield combine.changed(phase="recompute")
    yield gradient(share, combine, "input")  # this mask holds the router's weights
    yield gradient(share, combine, "weight")


def _head(share: Share) -> Iterator[Kernel]:
    chunks = share.layout.loss_chunks
    shape = (1, share.head_tokens, share.vocab, share.model.d_model)
    forward = product(share, "head", shape, count=share.end_runs * chunks, part="head")
    yield forward
    if np.count_nonzero(chunks > 1):
        yield forward.changed(phase="recompute", count=forward.count * (chunks > 1))
    yield gradient(share, forward, "input")
    if not share.job.lora:
        yield _weight_gradient(share, forward)


# The kernels between each mixer's projections: fused or naive softmax attention, its indexer, and linear attention.


INDEX_BYTES = 4  # of the position of a chosen key


def cores(share: Share) -> Iterator[Kernel]:
    """Yields the kernels of every mixer, in all phases."""
    for block in share.blocks:
        yield from core(share, block)


def core(share: Share, block: Sublayer) -> Iterator[Kernel]:
    """Yields the kernels of one sublayer's mixer, or nothing for an MLP."""
    mixer = block.mixer
    if isinstance(mixer, LinearHeads):
        yield from _delta_rule(share, block, mixer)
    elif mixer:
        yield from (_fused if share.job.attention == "flash" else _naive)(share, block, mixer)
        if np.count_nonzero(share.layout.cp > 1) and not share.stack.eager:
            yield from _ring_sums(share, block, mixer)
    if isinstance(mixer, LatentHeads) and mixer.indexer:
        yield from _indexer(share, block, mixer.indexer)


def _going_forward(share: Share, block: Sublayer, kernel: Kernel, launches: Amount = 1) -> Iterator[Kernel]:
    for phase, count in share.passes(block, "attn"):
        yield kernel.changed(phase=phase, count=count * launches)


def _fused(share: Share, block: Sublayer, mixer: GroupedHeads | LatentHeads) -> Iterator[Kernel]:
    job, layout = share.job, share.layout
    # A ring visits the keys in cp pieces, with a kernel for each.
    pieces = np.where(layout.cp_kind == "ring", layout.cp, 1) if np.count_nonzero(layout.cp > 1) else 1
    heads, kv_heads = mixer.heads / layout.tp, np.maximum(mixer.kv_heads / layout.tp, 1)
    pairs = share.model.mixer_pairs(mixer, job.seq_len)
    keys = 2 * pairs / job.seq_len / pieces  # a causal mask alone leaves the full length
    kernel = Kernel(
        name="attention",
        kind="attention",
        dtype=job.dtype,
        shape=(layout.microbatch * heads, job.seq_len / layout.cp, keys, mixer.qk_dim),
        flops=layout.microbatch * mixer.core_flops(pairs) / (layout.tp * layout.cp * pieces),
        bytes=share.tokens * (heads + kv_heads) * (mixer.qk_dim + mixer.head_dim) * job.itemsize,
    )
    yield from _going_forward(share, block, kernel, pieces)
    # The backward kernel rebuilds the scores, so it has three products as wide as the keys and two as the values.
    work = (3 * mixer.qk_dim + 2 * mixer.head_dim) / (mixer.qk_dim + mixer.head_dim)
    yield kernel.changed(phase="backward", count=block.runs * pieces, flops=work * kernel.flops, bytes=2 * kernel.bytes)


def _ring_sums(share: Share, block: Sublayer, mixer: GroupedHeads | LatentHeads) -> Iterator[Kernel]:
    """After each hop of a compiled ring, the new output or the new gradients are added to those so far."""
    layout = share.layout
    hops = layout.cp * ((layout.cp_kind == "ring") & (layout.cp > 1))
    heads, kv_heads = mixer.heads / layout.tp, np.maximum(mixer.kv_heads / layout.tp, 1)
    outputs = share.tokens * heads * mixer.head_dim
    gradients = share.tokens * (heads * mixer.qk_dim + kv_heads * (mixer.qk_dim + mixer.head_dim))
    sum_bytes = 3 * share.job.itemsize
    yield from _going_forward(share, block, Kernel(name="ring sums", bytes=sum_bytes * outputs, flops=outputs), hops)
    each = gradients / 3
    yield Kernel(name="ring sums", phase="backward", count=3 * block.runs * hops, bytes=sum_bytes * each, flops=each)


def _naive(share: Share, block: Sublayer, mixer: GroupedHeads | LatentHeads) -> Iterator[Kernel]:
    job, layout = share.job, share.layout
    batch, queries = layout.microbatch * mixer.heads / layout.tp, job.seq_len / layout.cp
    scores = product(share, "attention scores", (batch, queries, job.seq_len, mixer.qk_dim), count=block.runs)
    values = product(share, "attention values", (batch, queries, mixer.head_dim, job.seq_len), count=block.runs)
    for kernel in (scores, values):
        yield from _going_forward(share, block, kernel)
        yield gradient(share, kernel, "input")
        yield gradient(share, kernel, "weight")
    # Keeping the attention's output does not keep its scores.
    rebuilt = share.keeps["attn"] & ~share.keeps["elementwise"]
    yield scores.changed(phase="recompute", count=block.runs * rebuilt)


def _indexer(share: Share, block: Sublayer, indexer: Indexer) -> Iterator[Kernel]:
    """Every tp rank scores all of its tokens with all the indexer's heads, and keeps each query's best keys."""
    job, layout = share.job, share.layout
    queries, chosen = job.seq_len / layout.cp, min(share.model.index_top_k, job.seq_len)
    operands = share.tokens * (indexer.heads + layout.cp) * indexer.head_dim * job.itemsize
    kernel = Kernel(
        name="indexer",
        kind="attention",
        dtype=job.dtype,
        shape=(layout.microbatch, queries * indexer.heads, job.seq_len, indexer.head_dim),
        flops=layout.microbatch * indexer.flops(job.seq_len) / layout.cp,
        bytes=operands + share.tokens * chosen * INDEX_BYTES,
    )
    return _going_forward(share, block, kernel)


def _delta_rule(share: Share, block: Sublayer, mixer: LinearHeads) -> Iterator[Kernel]:
    """Each GPU takes whole sequences, in chunks, for its share of the heads."""
    job, layout = share.job, share.layout
    chunks = layout.microbatch * ceil_div(job.seq_len, DELTA_CHUNK)
    own = 1 / (layout.tp * layout.cp)
    kernel = Kernel(
        name="linear attention",
        kind="attention",
        dtype=job.dtype,
        shape=(chunks * mixer.heads * own, DELTA_CHUNK, DELTA_CHUNK, mixer.key_dim),
        flops=chunks * DELTA_CHUNK * mixer.token_flops() * own,
        bytes=share.tokens / layout.tp * (mixer.channels + mixer.heads * mixer.head_dim) * job.itemsize,
    )
    yield from _going_forward(share, block, kernel)
    work = mixer.backward_token_flops() / mixer.token_flops()
    yield kernel.changed(phase="backward", count=block.runs, flops=work * kernel.flops, bytes=2 * kernel.bytes)
