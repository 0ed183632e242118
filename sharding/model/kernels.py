"""One GPU's attention of some queries to some keys, forward and backward: flash, or with the scores stored.

Queries and outputs are [B, S, H, width], keys and values [B, S, K, width].
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .quantize import contract

MASKED = -1e30  # finite, so that a block with no visible key gets a weight of zero and not NaN
BLOCK = 512


def fused_scope(keep: float) -> Any:
    """Tells the HLO reader that the work inside is one kernel, and what share of query-key pairs the mask leaves."""
    return jax.named_scope(f"fused_attention[keep={keep:.9f}]")


class Mask(NamedTuple):
    """Which keys each query sees: the earlier ones within a window, within its chunk, and among those chosen."""

    queries: Array  # their positions in the sequence
    keys: Array
    window: Array
    chunk: Array | None = None
    chosen: Array | None = None  # [B, queries, any], the positions of keys

    def visible(self) -> Array:
        """Returns whether each query sees each key: [1 or B, queries, keys]."""
        queries = self.queries[None, :, None]
        distance = queries - self.keys
        visible = (distance >= 0) & (distance < self.window)
        if self.chunk is not None:
            visible &= distance <= queries % self.chunk
        if self.chosen is not None:
            visible &= jnp.any(self.chosen[..., None] == self.keys, axis=2)
        return visible


class Attended(NamedTuple):
    """Attention to some of the keys, with the log of the softmax's denominator over them."""

    out: Array
    lse: Array

    def merge(self, other: "Attended") -> "Attended":
        """Returns the attention to this part's keys and the other's together."""
        lse = jnp.logaddexp(self.lse, other.lse)
        out = sum(part.out * jnp.exp(part.lse - lse)[..., None] for part in (self, other))
        return Attended(jnp.asarray(out, self.out.dtype), lse)


def _fold(x: Array, kv_heads: int) -> Array:
    """[B, S, H, ...] to [B, K, S × H/K, ...]: the rows that share keys form one matrix."""
    grouped = x.reshape(*x.shape[:2], kv_heads, -1, *x.shape[3:]).swapaxes(1, 2)
    return grouped.reshape(x.shape[0], kv_heads, -1, *x.shape[3:])


def _unfold(x: Array, length: int) -> Array:
    grouped = x.reshape(*x.shape[:2], length, -1, *x.shape[3:]).swapaxes(1, 2)
    return grouped.reshape(x.shape[0], length, -1, *x.shape[3:])


def _scores(q: Array, k: Array, mask: Mask, dtype: Any) -> Array:
    visible = jnp.repeat(mask.visible(), q.shape[2] // len(mask.queries), axis=1)
    scores = contract(q, k, -1, -1, dtype).astype(jnp.float32) * q.shape[-1] ** -0.5
    return scores + jnp.where(visible[:, None], 0, MASKED)  # to select the scores, JAX would keep a constant as large


def _softmax(scores: Array, dtype: Any) -> tuple[Array, Array]:
    top = jnp.max(scores, -1, keepdims=True)
    weights = jnp.exp(scores - top)
    total = jnp.sum(weights, -1, keepdims=True)
    return (weights / total).astype(dtype), (top + jnp.log(total))[..., 0]


def _gradients(q: Array, k: Array, v: Array, probs: Array, dout: Array, delta: Array) -> tuple[Array, Array, Array]:
    dscores = (probs * (contract(dout, v, -1, -1) - delta[..., None]) * q.shape[-1] ** -0.5).astype(q.dtype)
    return contract(dscores, k, -1, -2), contract(dscores, q, -2, -2), contract(probs.astype(q.dtype), dout, -2, -2)


@dataclass(frozen=True)
class Naive:
    """Every score is computed and written to memory. Unless it `stores` them, the backward pass does so again."""

    stores: bool

    def forward(self, q: Array, k: Array, v: Array, mask: Mask) -> tuple[Attended, Any]:
        """Returns the attention, and what `backward` takes as `saved`."""
        length = q.shape[1]
        q, k, v = (_fold(x, k.shape[2]) for x in (q, k, v))
        probs, lse = _softmax(_scores(q, k, mask, q.dtype), q.dtype)
        attended = Attended(_unfold(contract(probs, v, -1, -2), length), _unfold(lse, length))
        return attended, (probs, lse) if self.stores else ()

    def backward(self, q: Array, k: Array, v: Array, mask: Mask, whole: Attended, dout: Array, saved: Any) -> Any:
        """Returns the gradients of q, k and v. `whole` is the attention to all keys, of which these may be some."""
        q, k, v, out, lse, dout = (_fold(x, k.shape[2]) for x in (q, k, v, *whole, dout))
        probs, own_lse = saved or _softmax(_scores(q, k, mask, q.dtype), q.dtype)
        delta = jnp.sum(out.astype(jnp.float32) * dout, -1)
        dq, dk, dv = _gradients(q, k, v, probs * jnp.exp(own_lse - lse)[..., None], dout, delta)
        return _unfold(dq, len(mask.queries)), _unfold(dk, len(mask.keys)), _unfold(dv, len(mask.keys))


@dataclass(frozen=True)
class FlashKernel:
    """Keys pass block by block and the backward pass computes the scores again, so none are stored.

    On GPUs this is one fused kernel that skips masked blocks, and the HLO reader prices it so.
    """

    keep: float

    def forward(self, q: Array, k: Array, v: Array, mask: Mask) -> tuple[Attended, Any]:
        """Returns the attention, and what `backward` takes as `saved`."""
        # JAX lifts what does not change, such as each block's mask, out of enclosing scans and stores it. It does not
        # look inside a function with its own derivative, even one that is never taken.
        sealed = jax.custom_vjp(self._forward)
        sealed.defvjp(lambda *args: (self._forward(*args), None), lambda *_: (None,) * 4)
        return sealed(q, k, v, mask), ()

    def _forward(self, q: Array, k: Array, v: Array, mask: Mask) -> Attended:
        def visit(so_far: Attended, block: tuple[Array, Array, Array]) -> tuple[Attended, None]:
            k, v, keys = block
            probs, lse = _softmax(_scores(rows, k, mask._replace(keys=keys), jnp.float32), q.dtype)
            return so_far.merge(Attended(contract(probs, v, -1, -2), lse)), None

        with fused_scope(self.keep):
            rows = _fold(q, k.shape[2])
            shape = rows.shape[:-1]
            nothing = Attended(jnp.zeros((*shape, v.shape[-1]), jnp.float32), jnp.full(shape, MASKED, jnp.float32))
            (out, lse), _ = lax.scan(visit, nothing, _blocks(k, v, mask.keys))
            return Attended(_unfold(out.astype(q.dtype), q.shape[1]), _unfold(lse, q.shape[1]))

    def backward(self, q: Array, k: Array, v: Array, mask: Mask, whole: Attended, dout: Array, saved: Any) -> Any:
        """Returns the gradients of q, k and v. `whole` is the attention to all keys, of which these may be some."""

        def visit(dq: Array, block: tuple[Array, Array, Array]) -> Any:
            k, v, keys = block
            probs = jnp.exp(_scores(rows, k, mask._replace(keys=keys), jnp.float32) - lse[..., None])
            more, dk, dv = _gradients(rows, k, v, probs, dout, delta)
            return dq + more, (dk, dv)

        with fused_scope(self.keep):
            rows, out, lse, dout = (_fold(x, k.shape[2]) for x in (q, *whole, dout))
            delta = jnp.sum(out.astype(jnp.float32) * dout, -1)
            dq, (dk, dv) = lax.scan(visit, jnp.zeros(rows.shape, jnp.float32), _blocks(k, v, mask.keys))
            dk, dv = (blocks.transpose(1, 0, 3, 2, 4).reshape(x.shape) for blocks, x in ((dk, k), (dv, v)))
            return _unfold(dq.astype(q.dtype), q.shape[1]), dk, dv


def _block_size(length: int) -> int:
    """There are two blocks at least, if they divide."""
    return next(size for size in range(max(min(BLOCK, length // 2), 1), 0, -1) if length % size == 0)


def _blocks(k: Array, v: Array, keys: Array) -> tuple[Array, Array, Array]:
    """Keys and values as [blocks, B, K, block, width], and their positions."""
    size = _block_size(len(keys))
    k, v = (x.reshape(x.shape[0], -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4) for x in (k, v))
    return k, v, keys.reshape(-1, size)


def best_keys(q: Array, k: Array, weights: Array, queries: Array, top: int) -> Array:
    """Returns the positions [B, S, top] of the earlier keys that an indexer scores highest.

    `q` and the heads' `weights` are [B, S, heads, ...] at the positions `queries`, and `k` is the whole sequence in
    order, [B, keys, width]. Queries pass block by block, and the HLO reader prices all of it as one kernel.
    """

    def choose(block: tuple[Array, Array, Array]) -> Array:
        q, weights, queries = block
        scores = contract(q.reshape(len(q), -1, q.shape[-1]), k, -1, -1, jnp.float32).reshape(*q.shape[:-1], -1)
        totals = jnp.sum(jax.nn.relu(scores) * weights, axis=2)
        return lax.top_k(jnp.where(jnp.arange(k.shape[1]) <= queries[:, None], totals, MASKED), top)[1]

    size = _block_size(len(queries))
    with fused_scope(0.5):
        q, weights = (x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1) for x in (q, weights))
        return lax.map(choose, (q, weights, queries.reshape(-1, size))).swapaxes(0, 1).reshape(len(k), -1, top)
