"""The memory-bound kernels between the matmuls, counted as passes over their tensors once XLA has fused them.

    bytes of a kernel = elements of its tensor × passes × bytes of an activation

The factors follow the HBM traffic of the compiled step, and docs/internals/constants.md lists them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..ledger import Kernel, Part, Phase
from ..units import Amount
from ..workload.formats import FROZEN_FORMATS
from ..workload.job import STATE_BYTES
from ..workload.models.layers import ExpertMlp, GroupedHeads, LatentHeads, LinearHeads
from .memory import saved_bytes
from .share import PerGpu, Sublayer

STACKING = "saved activations"  # the kernels that fill and read a loop's stacks


class ElementCost(NamedTuple):
    """What an operation costs for each element of its tensor."""

    forward: float  # reads and writes of an element
    backward: float
    kernels: int  # that it takes, in each direction
    flops: float = 4  # in each direction
    fused: bool = False  # in every trainer, and not only under XLA
    is_norm: bool = False  # and so fused in a stack that has kernels for its norms
    scatters: int = 0  # times that XLA's backward pass adds each element atomically, as the transpose of a gather


# A norm comes with its residual add: two reads and the sum, then a read and the output.
NORM = ElementCost(forward=5, backward=7, kernels=2, is_norm=True)
POST_NORM = NORM._replace(forward=4)  # it is applied inside the add
ROPE = ElementCost(forward=2, backward=2, kernels=2)
# One with no residual add of its own only reads its input once more, for its statistics.
FURTHER_NORM = ElementCost(forward=1, backward=3, kernels=2)
GATE = ElementCost(forward=3, backward=5, kernels=1, flops=8)
GELU = ElementCost(forward=2, backward=3, kernels=1, flops=12)
CONVOLUTION = ElementCost(forward=3, backward=6, kernels=2, flops=16)
SOFTMAX = ElementCost(forward=4, backward=5, kernels=2, flops=6, fused=True)
LOSS = ElementCost(forward=2, backward=2, kernels=3, flops=6)
LOOKUP = ElementCost(forward=2, backward=3, kernels=1, flops=0, scatters=1)
# Rows are copied out to their slots, then weighed and summed.
DISPATCH = ElementCost(forward=4, backward=6, kernels=2, flops=2, scatters=2)
SORTING = ElementCost(forward=4, backward=4, kernels=2, flops=1)  # rows are put in their experts' order, and back
# All the expert-parallel GPUs' tokens have a row of sums, which is cleared and then added to.
GATHERED_SUMS = ElementCost(forward=2, backward=2, kernels=1, flops=1)
# The experts' last bias is added before the rows travel back, so it cannot join their weighted sum.
EXPERT_BIAS = ElementCost(forward=2, backward=1, kernels=1, flops=1)
# The two masks are written, and the gradient of the second is read.
ONE_HOT = ElementCost(forward=2, backward=1, kernels=2, flops=12)
# Softmax, top-k and sorting are many small kernels.
ROUTING = ElementCost(forward=8, backward=4, kernels=16)
# An adapter's product is added to that of its matrix.
ADAPTER_SUM = ElementCost(forward=1, backward=1, kernels=1, flops=1)

Operation = tuple[str, ElementCost, Amount]  # with the elements of its tensor


class _Casts(NamedTuple):
    """The bytes that quantizing moves in one phase, for each element of a matrix's input, output and weights."""

    input: float
    output: float = 0
    weight: float = 0


# A hand-written kernel reads an operand and writes it as one byte. Its largest value comes from the kernel before.
_FUSED_CASTS: dict[Phase, _Casts] = {
    "forward": _Casts(3, weight=3),
    "recompute": _Casts(3, weight=3),
    "backward": _Casts(0, output=3),
}
# XLA reads an operand for its largest value too, and casts the weights again for the backward pass.
_COMPILED_CASTS: dict[Phase, _Casts] = {
    "forward": _Casts(3.5, weight=5),
    "recompute": _Casts(2),
    "backward": _Casts(2, output=4, weight=5),
}


def elementwise(local: PerGpu) -> Iterator[Kernel]:
    """Yields the memory-bound kernels of the model's own arithmetic, up to the logits and without the loss."""
    recomputed = ~local.keeps["elementwise"]
    for block in local.blocks:
        for name, cost, elements in _operations(local, block):
            rebuilt = local.stack.recomputes_cheaply and cost in (NORM, POST_NORM, GATE, GELU)
            yield from operation(local, name, cost, elements, block.runs, recomputed | rebuilt)
        if isinstance(block.kind, GroupedHeads | LatentHeads) and local.job.attention == "naive":
            scores = local.tokens * local.job.seq_len * block.kind.heads / local.layout.tp
            # Where the output is kept, XLA rebuilds the scores inside the backward kernel.
            again = ~local.keeps["scores" if local.stack.eager else "attn"]
            yield from operation(local, "softmax", SOFTMAX, scores, block.runs, again)
    width = local.model.d_model
    lookups = operation(local, "embedding", LOOKUP, local.tokens * width, local.end_runs, part="embed")
    yield from (kernel for kernel in lookups if kernel.phase == "forward" or not local.job.lora)
    yield from operation(local, "final norm", NORM, local.residual_tokens * width, local.end_runs, part="head")


def unused_rows(local: PerGpu) -> Iterator[Kernel]:
    """Yields XLA's elementwise passes over the rows of a dropless buffer that hold no token. Matmuls skip them."""
    block, again = next(block for block in local.blocks if block.routed), ~local.keeps["elementwise"]
    unused, runs = local.buffer_room(block) - 1, block.runs * (local.buffer_room(block) > 1)
    for matrix, cost in zip(block.matrices, (SORTING, GATE if local.model.gated else GELU), strict=True):
        elements = local.input_elements(block, matrix) * unused
        yield from operation(local, "unused rows of the experts' buffers", cost, elements, runs, again)


def loss(local: PerGpu) -> Iterator[Kernel]:
    """Yields the kernels of the cross-entropy."""
    chunks = local.layout.loss_chunks
    cost = LOSS._replace(fused=bool(local.job.fused_loss))
    return operation(local, "loss", cost, local.logits, local.end_runs * chunks, chunks > 1, part="head")


def operation(
    local: PerGpu,
    name: str,
    cost: ElementCost,
    elements: Amount,
    runs: Amount,
    again: Amount = 0,
    part: Part = "layers",
) -> Iterator[Kernel]:
    """Yields an operation on a tensor of so many `elements`: forward, recomputed where `again` holds, and backward."""
    per_kernel = elements / cost.kernels
    launches, flops = runs * cost.kernels, per_kernel * cost.flops
    fused = cost.fused or (cost.is_norm and local.stack.fused_norms)

    def kernel(phase: Phase, times: float, count: Amount) -> Kernel:
        traffic = per_kernel * (times * local.job.itemsize)
        return Kernel(name=name, phase=phase, part=part, count=count, bytes=traffic, flops=flops, fused=fused)

    yield kernel("forward", cost.forward, launches)
    if np.count_nonzero(again):
        yield kernel("recompute", cost.forward, launches * again)
    backward = kernel("backward", cost.backward, launches)
    scatters = cost.scatters and not local.stack.eager
    yield backward.changed(scattered=per_kernel * cost.scatters, dtype=local.job.dtype) if scatters else backward


def _operations(local: PerGpu, block: Sublayer) -> Iterator[Operation]:
    model, kind = local.model, block.kind
    if not block.routed:
        stream = local.residual_tokens * model.d_model
        yield f"{block.name} norm", POST_NORM if model.norm_at == "post" else NORM, stream
        if further := (model.norm_at == "both") + 4 * (isinstance(kind, ExpertMlp) and kind.norms):
            yield f"{block.name} further norms", FURTHER_NORM, further * stream
    if isinstance(kind, LinearHeads):
        yield from _around_linear_attention(local, kind)
    elif isinstance(kind, GroupedHeads | LatentHeads):
        yield from _around_attention(local, kind)
    elif (down := block.matrices[-1]).kept_as == "down":
        hidden = local.input_elements(block, down)
        yield f"{block.name} activation", GATE if model.gated else GELU, hidden
    if block.routed:
        yield from _around_experts(local)
    if local.job.lora:
        yield from _adapter_sums(local, block)


def _around_attention(local: PerGpu, mixer: GroupedHeads | LatentHeads) -> Iterator[Operation]:
    tokens = local.tokens / local.layout.tp  # each has all the heads, to count elements by
    queries_and_keys = tokens * (mixer.heads + mixer.kv_heads) * mixer.qk_dim
    if not local.model.positions:
        yield "rope", ROPE, queries_and_keys
    if mixer.qk_norm != "none":
        yield "q and k norms", FURTHER_NORM, queries_and_keys
    if isinstance(mixer, GroupedHeads) and mixer.gated:
        yield "attention gate", GATE, tokens * mixer.heads * mixer.head_dim


def _around_linear_attention(local: PerGpu, mixer: LinearHeads) -> Iterator[Operation]:
    tokens = local.tokens / local.layout.tp
    outputs = tokens * mixer.heads * mixer.head_dim
    yield "convolution", CONVOLUTION, tokens * mixer.channels
    yield "output norm", FURTHER_NORM, outputs
    yield "attention gate", GATE, outputs


def _around_experts(local: PerGpu) -> Iterator[Operation]:
    model = local.model
    slots = local.slots * model.experts
    yield "routing", ROUTING, local.routed_tokens * model.experts
    if local.job.dispatch == "einsum":
        yield "one-hot masks", ONE_HOT, local.routed_tokens * slots / local.routing_groups
    else:
        yield "dispatch and combine", DISPATCH, slots * model.d_model
    if np.count_nonzero(local.gathered_tokens):
        yield "sums of gathered tokens", GATHERED_SUMS, local.gathered_tokens * model.d_model
    if model.mlp_bias:
        yield "expert bias", EXPERT_BIAS, slots * model.d_model * (local.layout.ep > 1)


def _adapter_sums(local: PerGpu, block: Sublayer) -> Iterator[Operation]:
    for matrix in block.matrices:
        if adapters := local.job.adapters(matrix):
            outputs = sum(block.local(adapter.expand)[1] for adapter in adapters)
            yield f"{matrix.name} adapter sum", ADAPTER_SUM, block.copies * local.rows(block, matrix) * outputs


def copies(local: PerGpu) -> Iterator[Kernel]:
    """Yields the kernels that only move or convert values: a compiled loop's stacks, quantizing, and dequantizing."""
    compiled = not local.stack.eager
    for block in local.blocks:
        if local.job.quantized:
            yield from _casts(local, block)
        fused_into_casts = compiled and local.job.quantized
        if local.job.frozen_dtype in FROZEN_FORMATS and not fused_into_casts:
            yield from _decoding(local, block)
        if compiled:
            yield from _weight_slices(local, block)
            yield from _stacking(local, block)
            yield from _unfused_passes(local, block)
        if compiled and block.routed and local.job.ep_kernel != "all_gather":
            yield from _reordering(local, block)


def _weight_slices(local: PerGpu, block: Sublayer) -> Iterator[Kernel]:
    """A compiled loop over layers slices its weights out of a stack, which under `zero` 3 is of master weights."""
    job, layout, stored = local.job, local.layout, block.stored
    shards = np.where(layout.zero == 2, 1, local.shards(block.routed)[0])
    read_bytes = np.where(layout.zero == 3, STATE_BYTES[job.master_dtype], job.itemsize)
    decoded_in_place = job.frozen_dtype in FROZEN_FORMATS and shards == 1
    frozen_traffic = np.where(decoded_in_place, 0, 2 * stored.frozen_bytes)
    traffic = (stored.trained * (read_bytes + job.itemsize) + frozen_traffic) / shards
    # Where the GPUs do not divide a matrix, its padding is cut off in each pass, and added to its gradient.
    inputs, outputs = block.local(block.matrices[-1])
    padded = (shards > 1) & (block.copies * inputs * outputs % local.owners(block.routed) > 0)
    unpadding = padded * (2 * job.itemsize * stored.trained)
    if job.quantized:  # the casts read the weights where they lie, so only a slice that travels is made
        traffic, unpadding = traffic * (shards > 1), 0
    arrays = len(block.matrices)
    sliced = Kernel(name="weight slices", count=block.runs * arrays, bytes=(traffic + unpadding) / arrays)
    yield sliced
    yield sliced.changed(phase="backward", bytes=(traffic + 2 * unpadding) / arrays)


def _stacking(local: PerGpu, block: Sublayer) -> Iterator[Kernel]:
    """The loop fills a stack with what it saves. A loop around it, over periods or ticks, stacks those stacks."""
    layer_input = local.residual_tokens * local.model.d_model * local.job.itemsize if block.mixer else 0
    saved = saved_bytes(local, block) + layer_input
    outer_loops = (len(local.model.order.period) > 1) + 1 * local.layout.spmd_pipeline
    # A stack is cleared, and values are rounded, read and written. Backward, an inner stack is copied out first.
    yield Kernel(name=STACKING, count=block.runs, bytes=saved * (4 + 3 * outer_loops))
    yield Kernel(name=STACKING, phase="backward", count=block.runs, bytes=saved * (1 + 2 * outer_loops))


def _unfused_passes(local: PerGpu, block: Sublayer) -> Iterator[Kernel]:
    """XLA reads a gradient again to sum it for a bias. With no RoPE to do so, it also copies the heads apart."""
    job = local.job
    for matrix in block.matrices:
        if matrix.bias and not job.lora:
            read_bytes = local.output_elements(block, matrix) * job.itemsize
            yield Kernel(name="bias gradients", phase="backward", count=block.runs, bytes=read_bytes)
        if matrix.kept_as == "qkv" and local.model.positions:
            copied_bytes = local.output_elements(block, matrix) * job.itemsize
            split = Kernel(name="heads set apart", count=block.runs, bytes=2 * copied_bytes)
            yield split
            yield split.changed(phase="recompute", count=block.runs * ~local.keeps["qkv"])
            yield split.changed(phase="backward")


def _reordering(local: PerGpu, block: Sublayer) -> Iterator[Kernel]:
    """The slots travel by GPU and are multiplied by expert, so XLA copies them between the two orders."""
    travels = local.layout.ep > 1
    slot_bytes = local.slots * local.model.experts * local.model.d_model * local.job.itemsize
    copy = Kernel(name="slot reordering", bytes=2 * slot_bytes, count=2 * block.runs * travels * (block.copies > 1))
    yield copy
    yield copy.changed(phase="recompute", count=copy.count * ~local.keeps["elementwise"])
    yield copy.changed(phase="backward", count=1.5 * copy.count)


def _casts(local: PerGpu, block: Sublayer) -> Iterator[Kernel]:
    """Blocks lie along the contraction, so a block-scaled operand is written twice: by rows and by columns."""
    matrices, operands = list(filter(local.quantizes, block.matrices)), local.job.operands
    if not matrices:
        return
    inputs = sum(local.input_elements(block, matrix) for matrix in matrices)
    outputs = sum(local.output_elements(block, matrix) for matrix in matrices)
    eager = local.stack.eager
    fused = eager or bool(operands.block)  # JAX trainers get block scaling from Transformer Engine's kernels
    weights = block.params / (local.microbatches if eager else 1)  # eager stacks cast them for the first one only
    kernels = len(matrices) * (2 if fused else 4)
    over_one_byte = (2 + 2 * operands.weight_itemsize) / 3 if operands.block else 1
    for phase, casts in (_FUSED_CASTS if fused else _COMPILED_CASTS).items():
        traffic = casts.input * inputs + casts.output * outputs + casts.weight * weights
        if phase == "backward" and not fused:  # a gradient is scaled in a pass of its own before it is scattered
            traffic = traffic + 4 * block.stored.trained * (local.scatters & (local.shards(block.routed)[0] > 1))
        if operands.dtype == "s8":  # each product's 32-bit sums are read and scaled
            traffic = traffic + 4 * (inputs + weights if phase == "backward" else outputs)
        if local.job.lora and not fused:  # adapters read the saved input, which is widened for them
            traffic = traffic + 3 * inputs
        count = block.runs * kernels * (~local.keeps["elementwise"] if phase == "recompute" else 1)
        size, name = traffic * (over_one_byte / kernels), f"{block.name} {local.job.precision} casts"
        yield Kernel(name=name, phase=phase, count=count, bytes=size, flops=size, fused=True)


def _decoding(local: PerGpu, block: Sublayer) -> Iterator[Kernel]:
    """A narrow matrix is written out in the activations' dtype before its forward and its backward products."""
    job = local.job
    for matrix in filter(job.is_narrow, block.matrices):
        inputs, outputs = block.local(matrix)
        weights = block.copies * inputs * outputs
        traffic = weights * (FROZEN_FORMATS[job.frozen_dtype].weight_itemsize + job.itemsize)
        decoded = Kernel(name=f"{matrix.name} decoding", count=block.runs, bytes=traffic, flops=2 * weights)
        yield decoded
        yield decoded.changed(phase="backward")
