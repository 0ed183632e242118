"""Flash attention as cuDNN runs it: one kernel for each pass, which stores no scores.

Queries are [B, T, H, D], keys [B, S, K, D] and values [B, S, K, V], where the K key-value heads divide the H heads.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import source_info_util

from meshlens.roofline.errors import InputError

from .library_kernels import Axes, KernelResult, LibraryKernel, Signature, opaque_call

source_info_util.register_exclusion(__file__)  # so that the kernel's source line is the user's call

BACKWARD_FACTOR = 2.5  # the backward pass recomputes the scores, then takes four products to the forward pass's two
_MASKED = -1e30  # finite, so that a row with no visible key gives no NaN
_QUERY, _KEY, _VALUE, _OUTPUT, _LOG_SUMS = (tuple(names) for names in ("bthd", "bskd", "bskv", "bthv", "bht"))
_PACKED = "Attention over packed sequences is priced as one document in each. Shorter documents cost less."
_SPLIT_SEQUENCE = (
    "A fused attention gets a sequence that is split over devices, which cuDNN refuses. It is priced with its keys and "
    "values gathered. Split the heads there, or use context parallelism."
)

Lengths = tuple[Array, Array] | None  # how many queries and keys of each sequence are not padding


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

    It is priced as a flash kernel in both passes. Called for real, it computes all of its scores at once.

    Args:
        query: [batch, T, heads, width]. The batch is optional.
        key: [batch, S, kv_heads, width], where kv_heads divides heads.
        value: Like `key`, with any width.
        scale: Multiplies the scores. The default is 1 / sqrt(width).
        is_causal: Whether a query sees only the keys up to its own position.
        local_window_size: How many keys a query sees on each side, or (before, after).
    """
    shapes = query.shape, key.shape, value.shape
    alike = query.ndim == key.ndim in (3, 4) and key.shape[:-1] == value.shape[:-1] and shapes[0][:-3] == shapes[1][:-3]
    if not alike or 0 in query.shape + key.shape or query.shape[-1] != key.shape[-1] or query.shape[-2] % key.shape[-2]:
        raise InputError(
            f"fused_attention got the shapes {shapes[0]}, {shapes[1]} and {shapes[2]}. Give a query [batch, T, heads, "
            "width], and a key and a value [batch, S, kv_heads, width], where kv_heads divides heads."
        )
    if query.ndim == 3:
        settings: dict[str, Any] = {"scale": scale, "is_causal": is_causal, "local_window_size": local_window_size}
        return fused_attention(query[None], key[None], value[None], **settings)[0]
    queries, keys = query.shape[1], key.shape[1]
    window = max(queries, keys) if local_window_size is None else local_window_size
    back, ahead = (window, window) if isinstance(window, int) else window
    if min(back, ahead) < 0:
        raise InputError(f"local_window_size counts the keys on each side of a query, and cannot be {window}.")
    band = Band(queries, keys, back, 0 if is_causal else ahead)
    kernel = Flash(band, query.shape[-1] ** -0.5 if scale is None else float(scale))
    return attend(kernel, query, key, value, None, None)[0]


class Band(NamedTuple):
    """The pairs that attend: of `queries` queries and `keys` keys, query i sees keys i − `back` to i + `ahead`."""

    queries: int
    keys: int
    back: int
    ahead: int

    def keys_seen(self) -> np.ndarray:
        """Returns how many keys each query sees."""
        index = np.arange(self.queries)
        return np.maximum(np.minimum(index + self.ahead + 1, self.keys) - np.maximum(index - self.back, 0), 0)

    def visible(self, lengths: Sequence[Array]) -> Array:
        """Returns whether each query sees each key, in a shape that broadcasts to [B, H, T, S]."""
        queries, keys = jnp.arange(self.queries)[:, None], jnp.arange(self.keys)
        visible = (queries - keys <= self.back) & (keys - queries <= self.ahead)
        for positions, length in zip((queries, keys), lengths, strict=False):
            visible &= positions < length.reshape(-1, 1, 1, 1)
        return visible


@dataclass(frozen=True)
class Flash(LibraryKernel):
    """One pass of flash attention.

    Its operands are the queries, keys and values, a bias if `biased`, in the `backward` pass the output, its log-sums
    and its gradient, and last any lengths.
    """

    band: Band
    scale: float
    saved_as: str | None = None  # the `checkpoint_name` of the output and the log-sums
    packed: bool = False  # whether a sequence holds several documents
    biased: bool = False
    backward: bool = False

    def signature(self, *operands: Any) -> Signature:
        """The forward pass gives the output and its log-sums, and the backward pass a gradient for each input."""
        inputs: list[Sequence[str]] = [_QUERY, _KEY, _VALUE]
        if self.biased:  # it broadcasts to the scores
            sizes = zip("bhts", operands[3].shape, strict=True)
            inputs.append(tuple(name if size > 1 else f"one_{name}" for name, size in sizes))
        if self.backward:
            results = [KernelResult(names, operand.dtype) for names, operand in zip(inputs, operands, strict=False)]
            inputs += [_OUTPUT, _LOG_SUMS, _OUTPUT]
        else:
            results = [KernelResult(_OUTPUT, operands[0].dtype), KernelResult(_LOG_SUMS, jnp.float32)]
        return Signature([*inputs, *[("b",)] * (len(operands) - len(inputs))], results)

    def split(self, given: Sequence[dict[str, Axes]]) -> dict[str, Axes]:
        """The queries stay as they are. Each device gets whole sequences of the keys and values for its heads."""
        query, key = given[:2]
        return {name: query[name] for name in "bth"} | {"k": tuple(axis for axis in key["k"] if axis in query["h"])}

    def run(self, axes: Mapping[str, Axes], results: Sequence[Any], *shards: Array) -> Sequence[Array]:
        """Launches one kernel for this device's queries."""
        return self.summed(axes, self.launch(results, shards, self.band.keys_seen().mean() * shards[0].shape[-3]))

    def note(self, axes: Mapping[str, Axes]) -> str | None:
        """Says what was assumed of a split or packed sequence."""
        return _SPLIT_SEQUENCE if axes.get("t") and not axes.get("s") else _PACKED if self.packed else None

    def summed(self, axes: Mapping[str, Axes], results: list[Array]) -> list[Array]:
        """Sums the gradients of keys and values over the devices that hold the same ones."""
        own = axes.get("k", ()) + axes.get("s", ())
        sharing = tuple(axis for axis in axes.get("h", ()) + axes.get("t", ()) if axis not in own)
        if self.backward and sharing:
            results[1:3] = lax.psum(results[1:3], sharing)
        return results

    def launch(self, results: Sequence[Any], shards: Sequence[Array], pairs: float) -> list[Array]:
        """Emits one kernel, which computes `pairs` query-key pairs for each head of each sequence."""
        query, key, value = shards[:3]
        *batch, queries, heads, width = query.shape
        keys, kv_heads = key.shape[-3:-1]
        rows = math.prod(batch) * heads
        flops = 2 * rows * pairs * (width + value.shape[-1]) * (BACKWARD_FACTOR if self.backward else 1)
        # A window shortens the keys that a query passes over; a causal mask alone leaves the full length.
        shape = rows, queries, min(2 * pairs / queries, keys), width
        # cuDNN sums the queries' gradient in f32, and writes those of shared keys and values once for each head.
        unshared_bytes = (key.size + value.size) * key.dtype.itemsize * heads // kv_heads if heads > kv_heads else 0
        return opaque_call(
            "flash_attention_backward" if self.backward else "flash_attention",
            results,
            *shards,
            workspace_bytes=4 * query.size + unshared_bytes if self.backward else 0,
            kind="attention",
            flops=flops,
            shape=shape,
        )

    def reference(self, *operands: Array) -> Sequence[Array]:
        """Its scope lets the HLO reader price it as one kernel in a dump too."""
        count, share = 3 + self.biased, self.band.keys_seen().mean() / self.band.keys
        # Without the barrier XLA would see that it has computed these scores before, and keep them.
        inputs = lax.optimization_barrier(operands[:count]) if self.backward else operands[:count]
        with jax.named_scope(f"fused_attention[keep={share:.9f}]"):
            if not self.backward:
                return self._plain(operands[count:], *inputs)
            _, _, gradient, *lengths = operands[count:]
            return jax.vjp(lambda *arrays: self._plain(lengths, *arrays)[0], *inputs)[1](gradient)

    def _plain(self, lengths: Sequence[Array], q: Array, k: Array, v: Array, bias: Any = 0) -> list[Array]:
        k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
        scores = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=jnp.float32) * self.scale + bias
        scores = jnp.where(self.band.visible(lengths), scores, _MASKED)
        output = jnp.einsum("bhts,bshv->bthv", jax.nn.softmax(scores).astype(v.dtype), v)
        return [output.astype(q.dtype), jax.nn.logsumexp(scores, -1)]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(kernel: Flash, q: Array, k: Array, v: Array, bias: Array | None, lengths: Lengths) -> tuple[Array, Array]:
    """Returns attention's output, and the log of each softmax's denominator as [B, H, T].

    `bias` is added to the scaled scores, and broadcasts to [B, H, T, S]. As in cuDNN, no gradient flows through the
    second result.
    """
    return _forward(kernel, q, k, v, bias, lengths)[0]


def _forward(kernel: Flash, q: Array, k: Array, v: Array, bias: Array | None, lengths: Lengths) -> tuple[Any, Any]:
    inputs = (q, k, v) if bias is None else (q, k, v, bias)
    results = replace(kernel, biased=bias is not None)(*inputs, *lengths or ())
    if kernel.saved_as:
        results = [checkpoint_name(result, kernel.saved_as) for result in results]
    return tuple(results), (inputs, results, lengths)


def _backward(kernel: Flash, saved: Any, cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    inputs, results, lengths = saved
    backward = replace(kernel, biased=len(inputs) > 3, backward=True)
    dq, dk, dv, *dbias = backward(*inputs, *results, cotangents[0], *lengths or ())
    return dq, dk, dv, next(iter(dbias), None), None


attend.defvjp(_forward, _backward)
