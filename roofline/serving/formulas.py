"""The ledger and the memory of a prefill or decode step: training's forward pass with a KV cache, in an engine."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..formulas.elementwise import NORM, ElementCost, operation
from ..formulas.matmuls import cores, product
from ..formulas.share import PerGpu
from ..formulas.step import forward_pass, plain
from ..formulas.traffic import move
from ..hardware.stack import load_stack
from ..ledger import Collective, Kernel, Ledger
from ..units import Amount
from ..workload.formats import FORMATS
from ..workload.layout import Layout
from ..workload.models.layers import ExpertMlp, GroupedHeads, LatentHeads, Matrix
from ..workload.schedules import ceil_div
from .passes import Pass, cache_writes, decode_cores, most_touched, sequence_bytes, sums_once, touched_share
from .service import Service

# Names of the ledger's entries that an engine runs in a way of its own.
ROUTER, DISPATCH, SHARED_EXPERT = "router", "expert dispatch", "shared"
KV_HEAD_GATHER = "keys and values"

CHUNK_TOKENS = 8192  # the most prompt tokens in one pass of chunked prefill, which is the engines' usual default
RESIDUAL_COPIES = 4  # the stream, its norm, a block's output and the all-reduce's buffer
LOGIT_ITEMSIZE = 4
ONCE = ElementCost(forward=1, backward=0, kernels=1, flops=1)


@dataclass(frozen=True)
class _PassPerGpu(PerGpu):
    """What falls to one GPU in a pass. No token is dropped and no slot is left empty."""

    step: Pass

    @cached_property
    def microbatches(self) -> Amount:
        return 1

    @cached_property
    def routed_tokens(self) -> Amount:
        return self.tokens / np.where(self.step.exchanges_tokens, self.layout.tp, 1)

    @cached_property
    def slots(self) -> Amount:
        """Without an exchange, a GPU sets out only the tokens of its own experts."""
        even = self.routed_tokens * self.model.top_k / max(self.model.experts, 1)
        return even / np.where(self.step.exchanges_tokens, 1, self.layout.ep)

    @cached_property
    def expert_tokens(self) -> Amount:
        return self.step.expert_tokens

    @cached_property
    def experts_used(self) -> Amount:
        return self.step.experts_held

    def weight_bytes(self, matrix: Matrix) -> float:
        return self.step.service.weight_itemsize(matrix, routed=matrix in self.model.expert)


def formula_ledger(step: Pass) -> Ledger:
    """Returns the ledger of a pass or of a grid of them, as a serving engine runs it."""
    return as_served(program_formulas(step), step)


def plain_ledger(step: Pass) -> Ledger:
    """Returns the same for one pass, in plain Python numbers and without the collectives that send nothing."""
    ledger = plain(formula_ledger(step))
    return replace(ledger, collectives=tuple(entry for entry in ledger.collectives if entry.sent_bytes))


def program_formulas(step: Pass) -> Ledger:
    """Returns what the compiled step should hold, before `as_served`: all layers, and every expert's weights."""
    share = _PassPerGpu(step.job, step.on_one_stage.layout, load_stack("jax"), step)
    kernels, collectives = forward_pass(share)
    kernels = [kernel for kernel in kernels if kernel.part != "head" and kernel.name != "dispatch and combine"]
    if step.decode:
        kernels = [*_absorbing_latents(share, kernels), *decode_cores(step)]
    else:
        kernels += cores(share)
    kernels += (*cache_writes(step), *_moves(share), *_head(share))
    return Ledger(
        source="formula",
        mesh=share.layout.mesh,
        kernels=tuple(kernel for kernel in kernels if kernel.phase == "forward" and np.any(kernel.count)),
        collectives=tuple(
            entry for entry in _traffic(share, collectives) if np.any(entry.count * (entry.groups.size > 1))
        ),
    )


def _head(share: _PassPerGpu) -> Iterator[Kernel]:
    """Only each sequence's last token needs logits."""
    sequences, width = share.step.sequences, share.model.d_model
    yield from operation(share, "final norm", NORM, sequences * width, runs=1, part="head")
    weight_bytes = share.step.service.weight_format(routed=False).weight_itemsize
    yield product(share, "head", (1, sequences, share.vocab, width), weight_bytes=weight_bytes, part="head")


def _moves(share: _PassPerGpu) -> Iterator[Kernel]:
    """The copies of activations that training counts with what it saves for its backward pass."""
    model = share.model
    # A block's output is added to the stream before the next norm reads that, and a LayerNorm reads it for its mean.
    rereads = 2 * (model.norm_at != "post") + 2 * (model.norm == "layer")
    yield from operation(share, "residual stream", ONCE, rereads * share.tokens * model.d_model, model.layers)
    for block in share.blocks:
        if isinstance(mixer := block.kind, GroupedHeads | LatentHeads) and not share.step.decode:
            # Attention takes separate arrays, so what RoPE has not copied out of the fused projection is copied too.
            heads = mixer.kv_heads + (mixer.heads + mixer.kv_heads) * bool(model.positions)
            copied = share.tokens * heads * mixer.head_dim / share.layout.tp
            yield from operation(share, "heads set apart", ONCE, 2 * copied, block.runs)
    if model.moe_layers:
        # A slot is written and read, and a token is read and its sum written: after an exchange, by way of float32.
        rows = 2 * share.slots * model.experts + np.where(share.step.exchanges_tokens, 4, 2) * share.routed_tokens
        yield from operation(share, "dispatch and combine", ONCE, rows * model.d_model, model.moe_layers)


def _absorbing_latents(share: _PassPerGpu, kernels: list[Kernel]) -> Iterator[Kernel]:
    """Decoding never expands a latent. The matrix that would do so multiplies each head's query and output instead."""
    yield from (kernel for kernel in kernels if kernel.name != "kv")
    for block in share.blocks:
        if isinstance(mixer := block.kind, LatentHeads):
            heads, weight_bytes = mixer.heads / share.layout.tp, share.weight_bytes(block.matrices[-1])
            for outputs, inputs in ((mixer.kv_rank, mixer.nope_dim), (mixer.head_dim, mixer.kv_rank)):
                shape = (heads, share.tokens, outputs, inputs)
                yield product(share, "kv", shape, weight_bytes=weight_bytes, count=block.runs)


def _traffic(share: _PassPerGpu, forward: list[Collective]) -> Iterator[Collective]:
    """Experts within one `tp` group need no exchange: their outputs are summed."""
    model, exchanges = share.model, share.step.exchanges_tokens
    for entry in forward:
        yield replace(entry, count=entry.count * exchanges) if entry.name.startswith("expert") else entry
    if model.moe_layers and not sums_once(model):
        sums = model.moe_layers * np.logical_not(exchanges)
        yield move(share, "mixture output", "all-reduce", "tp", share.tokens * model.d_model, count=sums)
    yield move(share, "logits", "all-gather", "tp", share.step.sequences * share.vocab * share.layout.tp, part="head")


def as_served(ledger: Ledger, step: Pass) -> Ledger:
    """Returns the ledger of one trip through all the layers, as an engine runs it.

    A program with static shapes does not show which experts the tokens choose, which kernels an engine has fused by
    hand, or in which format it multiplies and sends. So this applies all that to a ledger from either source. In a
    pipeline, the counts are summed over one GPU of each stage.
    """
    heavy = [_in_its_format(kernel, step) for kernel in ledger.kernels if kernel.kind != "other"]
    if step.service.model.experts:
        heavy = _reading_touched_experts(list(map(_overlapping_shared_expert, heavy)), step)
    light = [kernel for kernel in ledger.kernels if kernel.kind == "other"]
    collectives = [
        _dispatched(collective, step) if collective.kind == "all-to-all" else collective
        for collective in ledger.collectives
        if not collective.name.endswith(KV_HEAD_GATHER)  # the GPUs that share a KV head each project all of it
    ]
    if np.any(step.layout.pp > 1):
        collectives.append(_hops(step))
    return replace(
        ledger, mesh=step.layout.mesh, kernels=(*heavy, _fused(light, heavy)), collectives=tuple(collectives)
    )


def _in_its_format(kernel: Kernel, step: Pass) -> Kernel:
    """A matmul runs in its weights' format. Where the GPU has no such matmul, `Platform` widens it again."""
    if kernel.kind != "matmul" or kernel.name == ROUTER:
        return kernel
    return replace(kernel, dtype=step.service.weight_format(routed=kernel.grouped).dtype)


def _overlapping_shared_expert(kernel: Kernel) -> Kernel:
    """A shared expert runs on a second stream beside the routed ones. It adds FLOPs and bytes, but no latency."""
    if not (kernel.name.startswith(SHARED_EXPERT) and kernel.shape):
        return kernel
    runs, (batch, *sides) = kernel.count, kernel.shape
    return kernel.changed(count=1, flops=runs * kernel.flops, bytes=runs * kernel.bytes, shape=(runs * batch, *sides))


def _reading_touched_experts(kernels: list[Kernel], step: Pass) -> list[Kernel]:
    """A grouped matmul skips the experts that no token chose."""
    held, ep = step.experts_held, step.layout.ep
    touched = most_touched(held, ep, touched_share(held * ep, step.service.model.top_k, step.replica_tokens))
    itemsize = step.service.weight_format(routed=True).weight_itemsize

    def thinned(kernel: Kernel) -> Kernel:
        assert kernel.shape
        _, rows, outputs, inputs = kernel.shape
        unread_bytes = (held - touched) * outputs * inputs * itemsize
        return replace(
            kernel, bytes=kernel.bytes - unread_bytes, shape=(touched, rows * held / touched, outputs, inputs)
        )

    return [thinned(kernel) if kernel.grouped else kernel for kernel in kernels]


def _fused(light: list[Kernel], heavy: list[Kernel]) -> Kernel:
    """All that lies between one matmul or attention and the next is a single kernel."""
    count = sum(kernel.count for kernel in heavy)
    return Kernel(
        name="norms, activations and cache writes",
        count=count,
        bytes=sum(kernel.bytes * kernel.count for kernel in light) / count,
        flops=sum(kernel.flops * kernel.count for kernel in light) / count,
    )


def _dispatched(exchange: Collective, step: Pass) -> Collective:
    """As DeepEP does it: tokens leave in fp8 for narrow experts, and in a prefill they cross to each node only once."""
    service = step.service
    if exchange.name == DISPATCH and service.weight_format(routed=True).bits <= 8:
        exchange = replace(exchange, dtype=FORMATS["fp8"].dtype, bytes=exchange.bytes / service.activation_itemsize)
    return exchange if step.decode else replace(exchange, copies=service.model.top_k)


def _hops(step: Pass) -> Collective:
    return Collective(
        name="activations",
        kind="collective-permute",
        axes=("pp",),
        groups=step.layout.groups("pp"),
        dtype=step.job.dtype,
        bytes=step.tokens * step.service.model.d_model * step.job.itemsize,
        count=step.layout.pp - 1,
    )


def held_bytes(service: Service, layout: Layout, sequences: Amount) -> dict[str, Amount]:
    """Returns the bytes on the fullest GPU by part, when its `dp` rank has `sequences` sequences of full length."""
    return {
        "weights": _weight_bytes(service, layout),
        "cache": sequences * stage_cache_bytes(service, layout, service.total_len),
        "workspace": _activation_bytes(service, layout) + sequences * _logit_bytes(service, layout),
    }


def most_sequences(service: Service, layout: Layout, capacity_bytes: float) -> Amount:
    """Returns how many sequences of full length a `dp` rank can hold, with `capacity_bytes` on each GPU."""
    fixed, with_one = (sum(held_bytes(service, layout, sequences).values()) for sequences in (0, 1))
    return np.maximum((capacity_bytes - fixed) // (with_one - fixed), 0).astype(np.int64)


def stage_cache_bytes(service: Service, layout: Layout, tokens: int) -> Amount:
    """Returns the bytes that one sequence of `tokens` tokens keeps on a GPU of the fullest stage."""
    return sequence_bytes(service, tokens, layout.tp) * fullest_share(service, layout)


def fullest_share(service: Service, layout: Layout) -> Amount:
    """Returns the share of the layers that the fullest stage has."""
    return ceil_div(service.model.layers, layout.pp) / service.model.layers


def _weight_bytes(service: Service, layout: Layout) -> Amount:
    model = service.model

    def stored(matrices: Iterable[Matrix], split: Amount, *, routed: bool) -> Amount:
        return sum(
            matrix.params / (split if matrix.divided else 1) * service.weight_itemsize(matrix, routed=routed)
            for matrix in matrices
        )

    in_layers = model.vector_params * service.activation_itemsize
    for mixer, reaches in model.mixers.items():
        in_layers = in_layers + reaches.total() * stored(mixer.matrices, layout.tp, routed=False)
    for mlp, layers in model.mlps.items():
        in_layers = in_layers + layers * stored(mlp.matrices, layout.tp, routed=False)
        if isinstance(mlp, ExpertMlp):
            experts = layers * ceil_div(mlp.experts, layout.ep)
            in_layers = in_layers + experts * stored(mlp.expert.matrices, layout.etp, routed=True)

    # The two ends of a pipeline have a table each.
    rows = ceil_div(model.vocab, layout.tp) * np.where(model.tied | (layout.pp > 1), 1, 2) + model.positions
    in_tables = rows * model.d_model * service.weight_format(routed=False).weight_itemsize
    return in_layers * fullest_share(service, layout) + in_tables


def _activation_bytes(service: Service, layout: Layout) -> Amount:
    """One piece of a prompt at the widest point of a layer: an MLP's gate, value and their product."""
    model = service.model
    hidden = 3 * max(model.d_ff, (model.top_k + model.shared_experts) * model.d_ff_expert)
    routed = 2 * model.top_k * model.d_model / (layout.tp // layout.etp)  # each token's copies, out and back
    width = RESIDUAL_COPIES * model.d_model + hidden / layout.tp + routed
    return min(service.prompt_len, CHUNK_TOKENS) * width * service.activation_itemsize


def _logit_bytes(service: Service, layout: Layout) -> Amount:
    return LOGIT_ITEMSIZE * service.model.vocab / (layout.tp * layout.pp)
