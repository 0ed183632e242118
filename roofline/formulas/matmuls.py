"""The matmuls and attention kernels of a training step. Each forward product brings those of its gradients with it.

A batch of b products of [m, k] by [k, n] takes 2 b m n k FLOPs, and reads and writes each of its three arrays once.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..ledger import Kernel
from ..units import Amount
from ..workload.job import STATE_BYTES
from ..workload.models.layers import DELTA_CHUNK, GroupedHeads, Indexer, LatentHeads, LinearHeads, Matrix
from ..workload.schedules import ceil_div
from .share import PerGpu, Sublayer

Shape = tuple[Amount, Amount, Amount, Amount]  # batch, m, n, k
INDEX_BYTES = 4  # of the position of a chosen key


def matmuls(local: PerGpu) -> Iterator[Kernel]:
    """Yields the products of every layer and of the head, in all phases."""
    for block in local.blocks:
        for matrix in block.matrices:
            yield from _projection(local, block, matrix)
        if block.routed and local.job.dispatch == "einsum":
            yield from _one_hot_dispatch(local, block)
    yield from _head(local)


def product(local: PerGpu, name: str, shape: Shape, dtype: str = "", weight_bytes: float = 0, **rest: Any) -> Kernel:
    """Returns a batch of products of [m, k] by [k, n], by default in the activations' dtype.

    `weight_bytes` is the size of an element of the second operand, where it differs from the first's. Any other
    keywords are the kernel's.
    """
    batch, m, n, k = shape
    result_bytes = local.job.itemsize
    input_bytes = local.job.operands.weight_itemsize if dtype == local.job.operands.dtype else result_bytes
    sum_bytes = 4 if dtype == "s8" else result_bytes  # integers are summed in 32 bits, and scaled afterwards
    traffic = batch * (k * (input_bytes * m + (weight_bytes or input_bytes) * n) + sum_bytes * m * n)
    dtype = dtype or local.job.dtype
    return Kernel(
        name=name, kind="matmul", dtype=dtype, shape=shape, flops=2.0 * batch * m * n * k, bytes=traffic, **rest
    )


def gradient(local: PerGpu, forward: Kernel, of: str) -> Kernel:
    """Returns the product that gives the gradient of a forward product's `input` or its `weight`.

    It has the same size, with the dimensions in other roles.
    """
    assert forward.shape
    batch, m, n, k = forward.shape
    shape = (batch, m, k, n) if of == "input" else (batch, k, n, m)
    like_forward = {"count": forward.count, "part": forward.part, "grouped": forward.grouped}
    return product(local, f"{forward.name}, {of} gradient", shape, forward.dtype, phase="backward", **like_forward)


def _weight_gradient(local: PerGpu, forward: Kernel) -> Kernel:
    kernel = gradient(local, forward, "weight")
    if not local.stack.fused_accumulation:
        return kernel
    assert kernel.shape
    batch, m, n, _ = kernel.shape
    # It reads and writes the sum, in place of writing the gradient.
    extra_bytes = 2 * STATE_BYTES[local.job.sums_dtype] - local.job.itemsize
    return kernel.changed(bytes=kernel.bytes + extra_bytes * batch * m * n)


def _projection(local: PerGpu, block: Sublayer, matrix: Matrix) -> Iterator[Kernel]:
    rows = local.rows(block, matrix)
    yield from _one_matrix(local, block, matrix, rows, trained=local.job.trains(matrix))
    for adapter in local.job.adapters(matrix):
        yield from _one_matrix(local, block, adapter.shrink, rows, trained=True)
        yield from _one_matrix(local, block, adapter.expand, rows, trained=True)


def _one_matrix(local: PerGpu, block: Sublayer, matrix: Matrix, rows: Amount, *, trained: bool) -> Iterator[Kernel]:
    inputs, outputs = block.local(matrix)
    operands = local.product_dtype(matrix), local.weight_bytes(matrix)
    shape = (block.copies, rows, outputs, inputs)
    grouped = block.routed and local.job.dispatch == "gather"  # after one-hot dispatch it is a plain batched product
    yield (forward := product(local, matrix.name, shape, *operands, grouped=grouped, count=block.runs))
    if np.count_nonzero(again := local.recomputes(block, matrix.kept_as) | local.rebuilds(block, matrix)):
        yield forward.changed(phase="recompute", count=block.runs * again)
    if matrix.trained:
        yield gradient(local, forward, "input")
    if trained:
        yield _weight_gradient(local, forward)


def _one_hot_dispatch(local: PerGpu, block: Sublayer) -> Iterator[Kernel]:
    """A mask of tokens by slots multiplies the tokens on their way out, and the slots on their way back."""
    model, groups = local.model, local.routing_groups
    tokens, slots = local.routed_tokens / groups, local.slots / groups * model.experts
    dispatch = product(local, "one-hot dispatch", (groups, slots, model.d_model, tokens), count=block.runs)
    yield dispatch
    yield dispatch.changed(phase="recompute", count=block.runs * local.remakes_input(block, block.matrices[0]))
    yield gradient(local, dispatch, "weight")  # that of the tokens; the mask has none

    combine = product(local, "one-hot combine", (groups, tokens, model.d_model, slots), count=block.runs)
    yield combine
    if model.norm_at != "pre" or model.mixture_norms:
        yield combine.changed(phase="recompute")
    yield gradient(local, combine, "input")  # this mask holds the router's weights
    yield gradient(local, combine, "weight")


def _head(local: PerGpu) -> Iterator[Kernel]:
    chunks = local.layout.loss_chunks
    shape = (1, local.head_tokens, local.vocab, local.model.d_model)
    forward = product(local, "head", shape, count=local.end_runs * chunks, part="head")
    yield forward
    if np.count_nonzero(chunks > 1):
        yield forward.changed(phase="recompute", count=forward.count * (chunks > 1))
    yield gradient(local, forward, "input")
    if not local.job.lora:
        yield _weight_gradient(local, forward)


# The kernels between each mixer's projections: fused or naive softmax attention, its indexer, and linear attention.


def cores(local: PerGpu) -> Iterator[Kernel]:
    """Yields the kernels of every mixer, in all phases."""
    for block in local.blocks:
        yield from core(local, block)


def core(local: PerGpu, block: Sublayer) -> Iterator[Kernel]:
    """Yields the kernels of one sublayer's mixer, or nothing for an MLP."""
    mixer = block.mixer
    if isinstance(mixer, LinearHeads):
        yield from _delta_rule(local, block, mixer)
    elif mixer:
        yield from (_fused if local.job.attention == "flash" else _naive)(local, block, mixer)
        if np.count_nonzero(local.layout.cp > 1) and not local.stack.eager:
            yield from _ring_sums(local, block, mixer)
    if isinstance(mixer, LatentHeads) and mixer.indexer:
        yield from _indexer(local, block, mixer.indexer)


def _going_forward(local: PerGpu, block: Sublayer, kernel: Kernel, launches: Amount = 1) -> Iterator[Kernel]:
    for phase, count in local.passes(block, "attn"):
        yield kernel.changed(phase=phase, count=count * launches)


def _fused(local: PerGpu, block: Sublayer, mixer: GroupedHeads | LatentHeads) -> Iterator[Kernel]:
    job, layout = local.job, local.layout
    # A ring visits the keys in cp pieces, with a kernel for each.
    pieces = np.where(layout.cp_kind == "ring", layout.cp, 1) if np.count_nonzero(layout.cp > 1) else 1
    heads, kv_heads = mixer.heads / layout.tp, np.maximum(mixer.kv_heads / layout.tp, 1)
    pairs = local.model.mixer_pairs(mixer, job.seq_len)
    keys = 2 * pairs / job.seq_len / pieces  # a causal mask alone leaves the full length
    kernel = Kernel(
        name="attention",
        kind="attention",
        dtype=job.dtype,
        shape=(layout.microbatch * heads, job.seq_len / layout.cp, keys, mixer.qk_dim),
        flops=layout.microbatch * mixer.core_flops(pairs) / (layout.tp * layout.cp * pieces),
        bytes=local.tokens * (heads + kv_heads) * (mixer.qk_dim + mixer.head_dim) * job.itemsize,
    )
    yield from _going_forward(local, block, kernel, pieces)
    # The backward kernel rebuilds the scores, so it has three products as wide as the keys and two as the values.
    work = (3 * mixer.qk_dim + 2 * mixer.head_dim) / (mixer.qk_dim + mixer.head_dim)
    yield kernel.changed(phase="backward", count=block.runs * pieces, flops=work * kernel.flops, bytes=2 * kernel.bytes)


def _ring_sums(local: PerGpu, block: Sublayer, mixer: GroupedHeads | LatentHeads) -> Iterator[Kernel]:
    """After each hop of a compiled ring, the new output or the new gradients are added to those so far."""
    layout = local.layout
    hops = layout.cp * ((layout.cp_kind == "ring") & (layout.cp > 1))
    heads, kv_heads = mixer.heads / layout.tp, np.maximum(mixer.kv_heads / layout.tp, 1)
    outputs = local.tokens * heads * mixer.head_dim
    gradients = local.tokens * (heads * mixer.qk_dim + kv_heads * (mixer.qk_dim + mixer.head_dim))
    sum_bytes = 3 * local.job.itemsize
    yield from _going_forward(local, block, Kernel(name="ring sums", bytes=sum_bytes * outputs, flops=outputs), hops)
    elements = gradients / 3
    yield Kernel(
        name="ring sums", phase="backward", count=3 * block.runs * hops, bytes=sum_bytes * elements, flops=elements
    )


def _naive(local: PerGpu, block: Sublayer, mixer: GroupedHeads | LatentHeads) -> Iterator[Kernel]:
    job, layout = local.job, local.layout
    batch, queries = layout.microbatch * mixer.heads / layout.tp, job.seq_len / layout.cp
    scores = product(local, "attention scores", (batch, queries, job.seq_len, mixer.qk_dim), count=block.runs)
    values = product(local, "attention values", (batch, queries, mixer.head_dim, job.seq_len), count=block.runs)
    for kernel in (scores, values):
        yield from _going_forward(local, block, kernel)
        yield gradient(local, kernel, "input")
        yield gradient(local, kernel, "weight")
    # Keeping the attention's output does not keep its scores.
    rebuilt = local.keeps["attn"] & ~local.keeps["elementwise"]
    yield scores.changed(phase="recompute", count=block.runs * rebuilt)


def _indexer(local: PerGpu, block: Sublayer, indexer: Indexer) -> Iterator[Kernel]:
    """Every tp rank scores all of its tokens with all the indexer's heads, and keeps each query's best keys."""
    job, layout = local.job, local.layout
    queries, chosen = job.seq_len / layout.cp, min(local.model.index_top_k, job.seq_len)
    operands = local.tokens * (indexer.heads + layout.cp) * indexer.head_dim * job.itemsize
    kernel = Kernel(
        name="indexer",
        kind="attention",
        dtype=job.dtype,
        shape=(layout.microbatch, queries * indexer.heads, job.seq_len, indexer.head_dim),
        flops=layout.microbatch * indexer.flops(job.seq_len) / layout.cp,
        bytes=operands + local.tokens * chosen * INDEX_BYTES,
    )
    return _going_forward(local, block, kernel)


def _delta_rule(local: PerGpu, block: Sublayer, mixer: LinearHeads) -> Iterator[Kernel]:
    """Each GPU takes whole sequences, in chunks, for its share of the heads."""
    job, layout = local.job, local.layout
    chunks = layout.microbatch * ceil_div(job.seq_len, DELTA_CHUNK)
    own = 1 / (layout.tp * layout.cp)
    kernel = Kernel(
        name="linear attention",
        kind="attention",
        dtype=job.dtype,
        shape=(chunks * mixer.heads * own, DELTA_CHUNK, DELTA_CHUNK, mixer.key_dim),
        flops=chunks * DELTA_CHUNK * mixer.token_flops() * own,
        bytes=local.tokens / layout.tp * (mixer.channels + mixer.heads * mixer.head_dim) * job.itemsize,
    )
    yield from _going_forward(local, block, kernel)
    work = mixer.backward_token_flops() / mixer.token_flops()
    yield kernel.changed(phase="backward", count=block.runs, flops=work * kernel.flops, bytes=2 * kernel.bytes)
