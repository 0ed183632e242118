"""Attention for a user's own model, which the HLO reader prices as a flash kernel."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir

from meshlens.roofline.errors import InputError

from .kernels import MASKED, fused_scope

# Tells the partitioner to split one array as it splits another, as cuDNN's own rule does for attention.


_GROUPS = itertools.count(1 << 20)  # clear of the numbers that JAX gives its own groups
source_info_util.register_exclusion(__file__)  # a finding names the user's line


def split_like(x: Array, model: Array) -> Array:
    """Returns `x`, which the compiler will split as it splits `model`.

    Nothing is tied if their shapes differ, or if the program chooses the shardings itself.
    """
    mesh = jax.typeof(x).sharding.mesh
    if x.shape != model.shape or mesh.manual_axes or mesh.explicit_axes:
        return x
    return _tie.bind(x, model, group=next(_GROUPS))


def _lower(context: Any, x: Any, model: Any, *, group: int) -> list[Any]:
    if jax.config.values.get("jax_use_shardy_partitioner", True):
        sdy.sharding_group(x, group)
        sdy.sharding_group(model, group)
    return [x]


def _batch(arrays: tuple[Array, Array], axes: tuple[int | None, int | None], *, group: int) -> tuple[Array, int | None]:
    return split_like(*arrays) if axes[0] == axes[1] else arrays[0], axes[0]


_tie = Primitive("split_like")
_tie.def_impl(lambda x, model, group: x)
_tie.def_abstract_eval(lambda x, model, group: x)
mlir.register_lowering(_tie, _lower)
batching.primitive_batchers[_tie] = _batch
ad.primitive_jvps[_tie] = lambda primals, tangents, group: (split_like(*primals), tangents[0])


# Attention for a user's own model, written so that the HLO reader prices it as a flash kernel, backward pass too.
#
# Inside, queries are [B, T, K, G, width]: G of their heads share each of the K key-value heads of [B, S, K, width].


Lengths = tuple[Array, Array] | None


def fused_attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
) -> Array:
    """Stands in for `jax.nn.dot_product_attention(..., implementation="cudnn")`, with the same values and gradients.

    `query` is [batch, T, heads, width], and `key` and `value` are [batch, S, kv_heads, width]; the batch is optional.
    Only these and the result are kept for the backward pass. It is meant for analysis: run, it computes all of one
    call's scores at once.
    """
    _check(query.shape, key.shape, value.shape)
    if query.ndim == 3:
        settings: dict[str, Any] = {"scale": scale, "is_causal": is_causal, "local_window_size": local_window_size}
        return fused_attention(query[None], key[None], value[None], **settings)[0]
    queries, keys = query.shape[1], key.shape[1]
    window = max(queries, keys) if local_window_size is None else local_window_size
    back, ahead = (window, window) if isinstance(window, int) else window
    if min(back, ahead) < 0:
        raise InputError(f"local_window_size counts the keys on each side of a query, and cannot be {window}.")
    band = Band(queries, keys, back, 0 if is_causal else ahead)
    return attend(band, query.shape[-1] ** -0.5 if scale is None else float(scale), query, key, value, None, None)[0]


def _check(query: tuple[int, ...], key: tuple[int, ...], value: tuple[int, ...]) -> None:
    alike = len(query) == len(key) in (3, 4) and key[:-1] == value[:-1] and query[:-3] == key[:-3]
    if not alike or 0 in query + key or query[-1] != key[-1] or query[-2] % key[-2]:
        raise InputError(
            f"fused_attention got the shapes {query}, {key} and {value}. Give a query [batch, T, heads, width], and a "
            "key and a value [batch, S, kv_heads, width], where kv_heads divides heads."
        )


class Band(NamedTuple):
    """The pairs that attend: of `queries` queries and `keys` keys, query i sees keys i − `back` to i + `ahead`."""

    queries: int
    keys: int
    back: int
    ahead: int

    @property
    def share(self) -> float:
        """The share of all query-key pairs that lie in the band."""
        index = np.arange(self.queries)
        seen = np.minimum(index + self.ahead + 1, self.keys) - np.maximum(index - self.back, 0)
        return np.maximum(seen, 0).sum() / (self.queries * self.keys)

    def visible(self, lengths: Lengths) -> Array:
        """Returns whether each query sees each key, in a shape that broadcasts to the scores."""
        queries, keys = jnp.arange(self.queries)[:, None], jnp.arange(self.keys)
        visible = (queries - keys <= self.back) & (keys - queries <= self.ahead)
        if lengths is None:
            return visible
        query_length, key_length = (each.reshape(-1, 1, 1, 1, 1) for each in lengths)
        return visible & (queries < query_length) & (keys < key_length)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(
    band: Band, scale: float, q: Array, k: Array, v: Array, bias: Array | None, lengths: Lengths
) -> tuple[Array, Array]:
    """Returns attention's output, and the log of each softmax's denominator as [batch, heads, T].

    `bias` is added to the scaled scores, and broadcasts to [batch, heads, T, S]. `lengths` are how many queries and how
    many keys of each sequence are not padding. As in cuDNN, no gradient flows through the second result.
    """
    out, log_sums = _forward_kernel(band, scale, q, k, v, bias, lengths)
    return split_like(out, q), log_sums


def _forward(band: Band, scale: float, *operands: Any) -> tuple[Any, Any]:
    results = attend.fun(band, scale, *operands)
    return results, (*operands, results[0])


def _backward(band: Band, scale: float, saved: tuple[Any, ...], cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    q, k, v, bias, lengths, out = saved
    # Without the barrier XLA would see that it has computed these scores before, and keep them.
    operands = lax.optimization_barrier((q, k, v, bias, out, split_like(cotangents[0], q)))
    *gradients, dbias = _backward_kernel(band, scale, operands, lengths)
    return *map(split_like, gradients, (q, k, v)), dbias, None


attend.defvjp(_forward, _backward)
_traced_once = partial(jax.jit, static_argnums=(0, 1), inline=True)  # for all of a model's unrolled layers


@_traced_once
def _forward_kernel(
    band: Band, scale: float, q: Array, k: Array, v: Array, bias: Array | None, lengths: Lengths
) -> tuple[Array, Array]:
    with fused_scope(band.share):
        scores = _scores(band, scale, _grouped(q, k), k, bias, lengths)
        probs = jax.nn.softmax(scores).astype(v.dtype)
        out = jnp.einsum("bkgts,bskd->btkgd", probs, v).reshape(*q.shape[:-1], -1)
        return out, jax.nn.logsumexp(scores, -1).reshape(len(q), -1, band.queries)


@_traced_once
def _backward_kernel(band: Band, scale: float, operands: tuple[Any, ...], lengths: Lengths) -> tuple[Any, ...]:
    query, k, v, bias, out, dout = operands
    with fused_scope(band.share):
        q, out, dout = (_grouped(x, k) for x in (query, out, dout))
        probs = jax.nn.softmax(_scores(band, scale, q, k, bias, lengths))
        dprobs = jnp.einsum("btkgd,bskd->bkgts", dout, v, preferred_element_type=jnp.float32)
        delta = jnp.sum(out.astype(jnp.float32) * dout, -1).transpose(0, 2, 3, 1)[..., None]
        dlogits = jnp.where(band.visible(lengths), probs * (dprobs - delta), 0)
        dscores = (dlogits * scale).astype(q.dtype)
        dq = jnp.einsum("bkgts,bskd->btkgd", dscores, k).reshape(query.shape)
        dk = jnp.einsum("bkgts,btkgd->bskd", dscores, q)
        dv = jnp.einsum("bkgts,btkgd->bskd", probs.astype(v.dtype), dout)
        dbias = None if bias is None else _summed_like(bias, dlogits)
        return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), dbias


def _grouped(x: Array, keys: Array) -> Array:
    return x.reshape(*x.shape[:2], keys.shape[2], -1, x.shape[-1])


def _scores(band: Band, scale: float, q: Array, k: Array, bias: Array | None, lengths: Lengths) -> Array:
    scores = jnp.einsum("btkgd,bskd->bkgts", q, k, preferred_element_type=jnp.float32) * scale
    if bias is not None:
        heads = (1, 1) if bias.shape[1] == 1 else q.shape[2:4]
        scores += bias.reshape(len(bias), *heads, *bias.shape[2:])
    return jnp.where(band.visible(lengths), scores, MASKED)


def _summed_like(bias: Array, dlogits: Array) -> Array:
    by_head = dlogits.reshape(len(dlogits), -1, *dlogits.shape[3:])
    broadcast = [axis for axis, size in enumerate(bias.shape) if size == 1]
    return by_head.sum(broadcast, keepdims=True).astype(bias.dtype)
