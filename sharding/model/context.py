"""Causal attention over a sequence that context parallelism has split. All of it runs on one GPU's arrays."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from .kernels import MASKED, Attended, FlashKernel, Mask, Naive, best_keys
from .placement import MeshAxes, Placement, positions


class _Limits(NamedTuple):
    """The fields of a `Mask` that do not depend on which keys are at hand."""

    window: Array
    chunk: Array | None
    chosen: Array | None


@dataclass(frozen=True)
class _Local:
    """The GPU has the whole sequence, in the ranks' order."""

    kernel: FlashKernel | Naive
    seq_len: int
    ranks: int
    axes: MeshAxes

    def held(self, rank: Array | None = None) -> Array:
        """The positions of one rank's tokens, or of all."""
        length = self.seq_len // self.ranks
        index = jnp.arange(self.seq_len) if rank is None else rank * length + jnp.arange(length)
        return positions(index, self.seq_len, self.ranks)

    def forward(self, q: Array, k: Array, v: Array, limits: _Limits) -> tuple[Attended, Any]:
        return self.kernel.forward(q, k, v, Mask(self.held(), self.held(), *limits))

    def backward(self, q: Array, k: Array, v: Array, limits: _Limits, *rest: Any) -> Any:
        return self.kernel.backward(q, k, v, Mask(self.held(), self.held(), *limits), *rest)


class _Gathered(_Local):
    """Keys and values are gathered for the forward pass, dropped, and gathered again."""

    def _inputs(self, k: Array, v: Array, limits: _Limits) -> tuple[Array, Array, Mask]:
        with jax.named_scope("keys and values"):
            k, v = lax.all_gather((k, v), self.axes, axis=1, tiled=True)
        return k, v, Mask(self.held(lax.axis_index(self.axes)), self.held(), *limits)

    def forward(self, q: Array, k: Array, v: Array, limits: _Limits) -> tuple[Attended, Any]:
        return self.kernel.forward(q, *self._inputs(k, v, limits))

    def backward(self, q: Array, k: Array, v: Array, limits: _Limits, *rest: Any) -> Any:
        dq, *dkv = self.kernel.backward(q, *self._inputs(k, v, limits), *rest)
        with jax.named_scope("keys and values"):
            return dq, *lax.psum_scatter(dkv, self.axes, scatter_dimension=1, tiled=True)


class _Ring(_Local):
    """Keys and values pass to the next rank while they are in use. Backward, their gradients follow them all round."""

    def _pass_on(self, arrays: Any) -> Any:
        with jax.named_scope("ring"):
            return lax.ppermute(arrays, self.axes, [(rank, (rank + 1) % self.ranks) for rank in range(self.ranks)])

    def _mask(self, hops: Array | int, limits: _Limits) -> Mask:
        rank = lax.axis_index(self.axes)
        return Mask(self.held(rank), self.held((rank - hops) % self.ranks), *limits)

    def forward(self, q: Array, k: Array, v: Array, limits: _Limits) -> tuple[Attended, Any]:
        def visit(carry: Any, hops: Array | int) -> tuple[Attended, Any]:
            so_far, (k, v) = carry
            attended, saved = self.kernel.forward(q, k, v, self._mask(hops, limits))
            return so_far.merge(attended), saved

        def hop(carry: Any, hops: Array) -> Any:
            coming = self._pass_on(carry[1])
            so_far, saved = visit(carry, hops)
            return (so_far, coming), saved

        lse = jnp.full_like(q[..., 0], MASKED, jnp.float32)
        nothing = Attended(jnp.zeros_like(q, shape=(*lse.shape, v.shape[-1])), lse)
        carry, earlier = lax.scan(hop, (nothing, (k, v)), jnp.arange(self.ranks - 1))
        whole, last = visit(carry, self.ranks - 1)
        return whole, (earlier, last)

    def backward(self, q: Array, k: Array, v: Array, limits: _Limits, *rest: Any) -> Any:
        whole, dout, (earlier, last) = rest
        k, v = lax.optimization_barrier((k, v))  # or XLA may hold a recomputation's block until here

        def visit(carry: Any, hops: Array | int, saved: Any) -> Any:
            sums, (k, v) = carry
            more = self.kernel.backward(q, k, v, self._mask(hops, limits), whole, dout, saved)
            dq, dk, dv = map(jnp.add, sums, more)
            return dq, *self._pass_on((dk, dv))

        def hop(carry: Any, step: Any) -> Any:
            coming = self._pass_on(carry[1])
            return (visit(carry, *step), coming), None

        zeros = tuple(map(jnp.zeros_like, (q, k, v)))
        carry, _ = lax.scan(hop, (zeros, (k, v)), (jnp.arange(self.ranks - 1), earlier))
        return visit(carry, self.ranks - 1, last)


def _forward(plan: _Local, q: Array, k: Array, v: Array, sinks: Array | None, limits: _Limits) -> tuple[Array, Any]:
    whole, saved = plan.forward(q, k, v, limits)
    if sinks is not None:  # a sink is one more key, whose value is zero
        whole = whole.merge(Attended(jnp.zeros((), q.dtype), sinks.astype(jnp.float32)))
    whole, saved = jax.tree.map(lambda x: checkpoint_name(x, "attn"), (whole, saved))
    return whole.out, (q, k, v, sinks, limits, whole, saved)


def _backward(plan: _Local, residuals: Any, dout: Array) -> tuple[Array | None, ...]:
    q, k, v, sinks, limits, whole, saved = residuals
    dsinks = None
    if sinks is not None:
        delta = jnp.sum(whole.out.astype(jnp.float32) * dout, -1)
        dsinks = -jnp.sum(jnp.exp(sinks - whole.lse) * delta, (0, 1)).astype(sinks.dtype)
    return *plan.backward(q, k, v, limits, whole, dout, saved), dsinks, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(plan: _Local, q: Array, k: Array, v: Array, sinks: Array | None, limits: _Limits) -> Array:
    return _forward(plan, q, k, v, sinks, limits)[0]


_attend.defvjp(_forward, _backward)


def trade_for_heads(x: Array, axes: MeshAxes) -> Array:
    """Trades a share of the sequence of [B, S, heads, width] for a share of the heads, with the ranks along `axes`."""
    with jax.named_scope("heads"):
        return checkpoint_name(lax.all_to_all(x, axes, 2, 1, tiled=True), "qkv")


def trade_for_tokens(x: Array, axes: MeshAxes) -> Array:
    """Undoes `trade_for_heads`."""
    with jax.named_scope("heads"):
        return checkpoint_name(lax.all_to_all(x, axes, 1, 2, tiled=True), "attn")


def own_heads(x: Array, axes: MeshAxes, dim: int = 0) -> Array:
    """Returns the part of a parameter, whose dimension `dim` counts heads, that goes with `trade_for_heads`."""
    heads = x.shape[dim] // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(axes) * heads, heads, dim)


def _attend_by_heads(plan: _Local, q: Array, k: Array, v: Array, sinks: Array | None, limits: _Limits) -> Array:
    """Trades a share of the sequence for a share of the heads, and back."""
    repeats = plan.ranks // math.gcd(plan.ranks, k.shape[2])
    k, v = (jnp.repeat(x, repeats, axis=2) for x in (k, v))
    q, k, v = (trade_for_heads(x, plan.axes) for x in (q, k, v))
    if sinks is not None:
        sinks = own_heads(sinks, plan.axes)
    if limits.chosen is not None:
        with jax.named_scope("chosen keys"):
            chosen = lax.all_gather(limits.chosen, plan.axes, axis=1, tiled=True)
        limits = limits._replace(chosen=checkpoint_name(chosen, "attn"))
    return trade_for_tokens(_attend(plan, q, k, v, sinks, limits), plan.axes)


def _kernel(place: Placement, keep: float) -> FlashKernel | Naive:
    if place.job.attention == "flash":
        return FlashKernel(keep)
    # A remat list that keeps attention's output does not keep its scores.
    return Naive(stores=bool(place.layout.keeps("elementwise") or not place.layout.keeps("attn")))


def attend(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    window: Array,
    place: Placement,
    *,
    chunk: Array | None = None,
    chosen: Array | None = None,
    keep: float | None = None,
) -> Array:
    """Returns the attention of queries [W, T, B, S, H, width] to the keys at most `window` [W] back.

    Args:
        sinks: A logit for each head that joins the softmax, [W, T, H].
        chunk: The length [W] of the chunks that a query does not see beyond.
        chosen: The positions [W, T, B, S, any] of the only keys that each query sees.
        keep: The share of all query-key pairs that a fused kernel is priced for; by default, the model's mean.
    """
    job, ranks = place.job, place.size("context")
    kind = place.layout.cp_kind if ranks > 1 else ""
    plan = {"ring": _Ring, "all_gather": _Gathered}.get(kind, _Local)
    core = _attend_by_heads if kind == "all_to_all" else _attend
    kernel = _kernel(place, keep or job.model.attention_pairs(job.seq_len) / job.seq_len**2)
    limits = _Limits(place.spread(window, "heads"), None if chunk is None else place.spread(chunk, "heads"), chosen)
    local = partial(core, plan(kernel, job.seq_len, ranks, place.rules["context"]))
    return place.local(local, "heads")(q, k, v, sinks, limits)


def in_order(x: Array, ranks: int) -> Array:
    """Returns whole sequences [B, S, ...] in their own order, from that in which the ranks hold them."""
    pairs = x.reshape(len(x), ranks, 2, -1, *x.shape[2:])
    return jnp.concatenate([pairs[:, :, 0], pairs[:, ::-1, 1]], axis=1).reshape(x.shape)


def in_ranks_order(x: Array, ranks: int) -> Array:
    """Undoes `in_order`."""
    halves = x.reshape(len(x), 2, ranks, -1, *x.shape[2:])
    return jnp.stack([halves[:, 0], halves[:, 1, ::-1]], axis=2).reshape(x.shape)


def choose_keys(q: Array, k: Array, weights: Array, place: Placement) -> Array:
    """Returns the positions [W, T, B, S, top] of the keys that an indexer chooses from the whole sequence."""
    job, axes = place.job, place.rules["context"]

    def local(q: Array, k: Array, weights: Array, queries: Array) -> Array:
        if axes:
            with jax.named_scope("index keys"):
                k = in_order(lax.all_gather(k, axes, axis=1, tiled=True), place.size("context"))
        return best_keys(q, k[:, :, 0], weights, queries, min(job.model.index_top_k, job.seq_len))

    with jax.named_scope("indexer"):
        chosen = place.local(local, "heads")(q, k, weights, place.spread(place.positions(), "heads"))
    return checkpoint_name(chosen, "attn")
