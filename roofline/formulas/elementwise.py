"""The step's memory-bound kernels: elementwise operations, copies and casts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..ledger import Kernel, Part, Phase
from ..units import Amount
from ..workload.job import STATE_BYTES
from ..workload.models.layers import ExpertMlp, GroupedHeads, LatentHeads, LinearHeads
from ..workload.parameters import NARROW_FORMATS
from .memory import saved_bytes
from .share import Share, Sublayer

# The kernels that only move or convert values: a compiled loop's stacks, fp8 casts, and frozen weights' decoding.


STACKING = "saved activations"


def copies(share: Share) -> Iterator[Kernel]:
    """Yields these kernels for every sublayer. An eager stack has no loop to copy into and out of."""
    compiled = not share.stack.eager
    for block in share.blocks:
        if share.job.precision == "fp8":
            yield from _casts(share, block)
        fused_into_casts = compiled and share.job.precision == "fp8"
        if share.job.frozen_dtype in NARROW_FORMATS and not fused_into_casts:
            yield from _decoding(share, block)
        if compiled:
            yield from _weight_slices(share, block)
            yield from _stacking(share, block)
            yield from _unfused_passes(share, block)
        if compiled and block.routed:
            yield from _reordering(share, block)


def _weight_slices(share: Share, block: Sublayer) -> Iterator[Kernel]:
    """A compiled loop over layers slices its weights out of a stack, which under `zero` 3 is of master weights."""
    job, layout, stored = share.job, share.layout, block.stored
    shards = np.where(layout.zero == 2, 1, share.shards(block.routed)[0])
    read_bytes = np.where(layout.zero == 3, STATE_BYTES[job.master_dtype], job.itemsize)
    decoded_in_place = job.frozen_dtype in NARROW_FORMATS and shards == 1
    frozen_traffic = np.where(decoded_in_place, 0, 2 * stored.frozen_bytes)
    traffic = (stored.trained * (read_bytes + job.itemsize) + frozen_traffic) / shards
    # Where the GPUs do not divide a matrix, its padding is cut off in each pass, and added to its gradient.
    inputs, outputs = block.local(block.matrices[-1])
    padded = (shards > 1) & (block.copies * inputs * outputs % share.owners(block.routed) > 0)
    unpadding = padded * (2 * job.itemsize * stored.trained)
    if job.precision == "fp8":  # the casts read the weights where they lie, so only a slice that travels is made
        traffic, unpadding = traffic * (shards > 1), 0
    arrays = len(block.matrices)
    sliced = Kernel(name="weight slices", count=block.runs * arrays, bytes=(traffic + unpadding) / arrays)
    yield sliced
    yield sliced.changed(phase="backward", bytes=(traffic + 2 * unpadding) / arrays)


def _stacking(share: Share, block: Sublayer) -> Iterator[Kernel]:
    """The loop fills a stack with what it saves. A loop around it, over periods or ticks, stacks those stacks."""
    layer_input = share.residual_tokens * share.model.d_model * share.job.itemsize if block.mixer else 0
    saved = saved_bytes(share, block) + layer_input
    outer_loops = (len(share.model.order.period) > 1) + 1 * share.layout.spmd_pipeline
    # A stack is cleared, and values are rounded, read and written. Backward, an inner stack is copied out first.
    yield Kernel(name=STACKING, count=block.runs, bytes=saved * (4 + 3 * outer_loops))
    yield Kernel(name=STACKING, phase="backward", count=block.runs, bytes=saved * (1 + 2 * outer_loops))


def _unfused_passes(share: Share, block: Sublayer) -> Iterator[Kernel]:
    """XLA reads a gradient again to sum it for a bias. With no RoPE to do so, it also copies the heads apart."""
    job = share.job
    for matrix in block.matrices:
        if matrix.bias and not job.lora:
            read_bytes = share.output_elements(block, matrix) * job.itemsize
            yield Kernel(name="bias gradients", phase="backward", count=block.runs, bytes=read_bytes)
        if matrix.kept_as == "qkv" and share.model.positions:
            copied_bytes = share.output_elements(block, matrix) * job.itemsize
            split = Kernel(name="heads set apart", count=block.runs, bytes=2 * copied_bytes)
            yield split
            yield split.changed(phase="recompute", count=block.runs * ~share.keeps["qkv"])
            yield split.changed(phase="backward")


def _reordering(share: Share, block: Sublayer) -> Iterator[Kernel]:
    """The slots travel by GPU and are multiplied by expert, so XLA copies them between the two orders."""
    travels = share.layout.ep > 1
    slot_bytes = share.slots * share.model.experts * share.model.d_model * share.job.itemsize
    copy = Kernel(name="slot reordering", bytes=2 * slot_bytes, count=2 * block.runs * travels * (block.copies > 1))
    yield copy
    yield copy.changed(phase="recompute", count=copy.count * ~share.keeps["elementwise"])
    yield copy.changed(phase="backward", count=1.5 * copy.count)


class _Cast(NamedTuple):
    """The bytes that fp8 adds in one phase, for each element of a matrix's input, its output and its weights."""

    input: float
    output: float = 0
    weight: float = 0


# An operand is read and written as one byte. Its largest value comes from the kernel that made it.
_FUSED_CASTS: dict[Phase, _Cast] = {
    "forward": _Cast(3, weight=3),
    "recompute": _Cast(3, weight=3),
    "backward": _Cast(0, output=3),
}
# XLA reads an operand for its largest value too, and casts the weights anew for the backward pass.
_COMPILED_CASTS: dict[Phase, _Cast] = {
    "forward": _Cast(3.5, weight=5),
    "recompute": _Cast(2),
    "backward": _Cast(2, output=4, weight=5),
}


def _casts(share: Share, block: Sublayer) -> Iterator[Kernel]:
    matrices = [matrix for matrix in block.matrices if not matrix.exact]
    if not matrices:
        return
    inputs = outputs = 0
    for matrix in matrices:
        inputs, outputs = inputs + share.input_elements(block, matrix), outputs + share.output_elements(block, matrix)
    eager = share.stack.eager
    weights = block.params / (share.microbatches if eager else 1)  # eager stacks cast them for the first one only
    kernels = len(matrices) * (2 if eager else 4)
    for phase, cast in (_FUSED_CASTS if eager else _COMPILED_CASTS).items():
        traffic = cast.input * inputs + cast.output * outputs + cast.weight * weights
        if phase == "backward" and not eager:  # a gradient is scaled in a pass of its own before it is scattered
            traffic = traffic + 4 * block.stored.trained * (share.scatters & (share.shards(block.routed)[0] > 1))
        count = block.runs * kernels * (~share.keeps["elementwise"] if phase == "recompute" else 1)
        each = traffic / kernels
        yield Kernel(name=f"{block.name} fp8 casts", phase=phase, count=count, bytes=each, flops=each)


def _decoding(share: Share, block: Sublayer) -> Iterator[Kernel]:
    """A narrow matrix is written out in the activations' dtype before its forward and its backward products."""
    job = share.job
    for matrix in filter(job.is_narrow, block.matrices):
        inputs, outputs = block.local(matrix)
        weights = block.copies * inputs * outputs
        traffic = weights * (NARROW_FORMATS[job.frozen_dtype].itemsize + job.itemsize)
        decoded = Kernel(name=f"{matrix.name} decoding", count=block.runs, bytes=traffic, flops=2 * weights)
        yield decoded
        yield decoded.changed(phase="backward")


__all__ = ["STACKING", "Touches", "elementwise", "operation"]


class Touches(NamedTuple):
    """What an operation costs for each element of its tensor."""

    forward: float  # reads and writes of an element
    backward: float
    kernels: int  # that it takes, in each direction
    flops: float = 4  # in each direction
    fused: bool = False  # in every trainer, and not only under XLA
    is_norm: bool = False  # and so fused in a stack that has kernels for its norms


# A norm comes with its residual add: two reads and the sum, then a read and the output.
NORM = Touches(forward=5, backward=7, kernels=2, is_norm=True)
POST_NORM = NORM._replace(forward=4)  # it is applied inside the add
ROPE = Touches(forward=2, backward=2, kernels=2)
# One with no residual add of its own only reads its input once more, for its statistics.
FURTHER_NORM = Touches(forward=1, backward=3, kernels=2)
GATE = Touches(forward=3, backward=5, kernels=1, flops=8)
GELU = Touches(forward=2, backward=3, kernels=1, flops=12)
CONVOLUTION = Touches(forward=3, backward=6, kernels=2, flops=16)
SOFTMAX = Touches(forward=4, backward=5, kernels=2, flops=6, fused=True)
LOSS = Touches(forward=2, backward=2, kernels=3, flops=6)
LOOKUP = Touches(forward=2, backward=3, kernels=1, flops=0)
# Rows are copied out to their slots, then weighed and summed.
DISPATCH = Touches(forward=4, backward=6, kernels=2, flops=2)
# The experts' last bias is added before the rows travel back, so it cannot join their weighted sum.
EXPERT_BIAS = Touches(forward=2, backward=1, kernels=1, flops=1)
# The two masks are written, and the gradient of the second is read.
ONE_HOT = Touches(forward=2, backward=1, kernels=2, flops=12)
# Softmax, top-k and sorting are many small kernels.
ROUTING = Touches(forward=8, backward=4, kernels=16)
# An adapter's product is added to that of its matrix.
ADAPTER_SUM = Touches(forward=1, backward=1, kernels=1, flops=1)

Operation = tuple[str, Touches, Amount]  # with the elements of its tensor


def elementwise(share: Share) -> Iterator[Kernel]:
    """Yields the memory-bound kernels of the model's own arithmetic, up to the logits and without the loss."""
    recomputed = ~share.keeps["elementwise"]
    for block in share.blocks:
        for name, touches, elements in _operations(share, block):
            rebuilt = share.stack.frugal and touches in (NORM, POST_NORM, GATE, GELU)
            yield from operation(share, name, touches, elements, block.runs, recomputed | rebuilt)
        if isinstance(block.kind, GroupedHeads | LatentHeads) and share.job.attention == "naive":
            scores = share.tokens * share.job.seq_len * block.kind.heads / share.layout.tp
            # Where the output is kept, XLA rebuilds the scores inside the backward kernel.
            again = ~share.keeps["scores" if share.stack.eager else "attn"]
            yield from operation(share, "softmax", SOFTMAX, scores, block.runs, again)
    width = share.model.d_model
    lookups = operation(share, "embedding", LOOKUP, share.tokens * width, share.end_runs, part="embed")
    yield from (kernel for kernel in lookups if kernel.phase == "forward" or not share.job.lora)
    yield from operation(share, "final norm", NORM, share.residual_tokens * width, share.end_runs, part="head")


def loss(share: Share) -> Iterator[Kernel]:
    """Yields the kernels of the cross-entropy."""
    chunks = share.layout.loss_chunks
    return operation(share, "loss", LOSS, share.logits, share.end_runs * chunks, chunks > 1, part="head")


def operation(
    share: Share, name: str, touches: Touches, elements: Amount, runs: Amount, again: Amount = 0, part: Part = "layers"
) -> Iterator[Kernel]:
    """Yields an operation on a tensor of so many `elements`: forward, recomputed where `again` holds, and backward."""
    per_kernel = elements / touches.kernels
    launches, flops = runs * touches.kernels, per_kernel * touches.flops
    fused = touches.fused or (touches.is_norm and share.stack.fused_norms)

    def kernel(phase: Phase, times: float, count: Amount) -> Kernel:
        traffic = per_kernel * (times * share.job.itemsize)
        return Kernel(name=name, phase=phase, part=part, count=count, bytes=traffic, flops=flops, fused=fused)

    yield kernel("forward", touches.forward, launches)
    if np.count_nonzero(again):
        yield kernel("recompute", touches.forward, launches * again)
    yield kernel("backward", touches.backward, launches)


def _operations(share: Share, block: Sublayer) -> Iterator[Operation]:
    model, kind = share.model, block.kind
    if not block.routed:
        stream = share.residual_tokens * model.d_model
        yield f"{block.name} norm", POST_NORM if model.norm_at == "post" else NORM, stream
        if further := (model.norm_at == "both") + 4 * (isinstance(kind, ExpertMlp) and kind.norms):
            yield f"{block.name} further norms", FURTHER_NORM, further * stream
    if isinstance(kind, LinearHeads):
        yield from _around_linear_attention(share, kind)
    elif isinstance(kind, GroupedHeads | LatentHeads):
        yield from _around_attention(share, kind)
    elif (down := block.matrices[-1]).kept_as == "down":
        hidden = share.input_elements(block, down)
        yield f"{block.name} activation", GATE if model.gated else GELU, hidden
    if block.routed:
        yield from _around_experts(share)
    if share.job.lora:
        yield from _adapter_sums(share, block)


def _around_attention(share: Share, mixer: GroupedHeads | LatentHeads) -> Iterator[Operation]:
    tokens = share.tokens / share.layout.tp  # each has all the heads, to count elements by
    queries_and_keys = tokens * (mixer.heads + mixer.kv_heads) * mixer.qk_dim
    if not share.model.positions:
        yield "rope", ROPE, queries_and_keys
    if mixer.qk_norm != "none":
        yield "q and k norms", FURTHER_NORM, queries_and_keys
    if isinstance(mixer, GroupedHeads) and mixer.gated:
        yield "attention gate", GATE, tokens * mixer.heads * mixer.head_dim


def _around_linear_attention(share: Share, mixer: LinearHeads) -> Iterator[Operation]:
    tokens = share.tokens / share.layout.tp
    outputs = tokens * mixer.heads * mixer.head_dim
    yield "convolution", CONVOLUTION, tokens * mixer.channels
    yield "output norm", FURTHER_NORM, outputs
    yield "attention gate", GATE, outputs


def _around_experts(share: Share) -> Iterator[Operation]:
    model = share.model
    slots = share.slots * model.experts
    yield "routing", ROUTING, share.routed_tokens * model.experts
    if share.job.dispatch == "einsum":
        yield "one-hot masks", ONE_HOT, share.routed_tokens * slots / share.routing_groups
    else:
        yield "dispatch and combine", DISPATCH, slots * model.d_model
    if model.mlp_bias:
        yield "expert bias", EXPERT_BIAS, slots * model.d_model * (share.layout.ep > 1)


def _adapter_sums(share: Share, block: Sublayer) -> Iterator[Operation]:
    for matrix in block.matrices:
        if adapters := share.job.adapters(matrix):
            outputs = sum(block.local(adapter.expand)[1] for adapter in adapters)
            yield f"{matrix.name} adapter sum", ADAPTER_SUM, block.copies * share.rows(block, matrix) * outputs
