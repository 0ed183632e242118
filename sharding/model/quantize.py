"""Quantization in JAX: matmuls with fp8 or int8 operands, and frozen weights that are stored as blocks of codes."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from meshlens.roofline.workload.formats import FROZEN_FORMATS

# JAX's dtypes by XLA's names, which `Format.dtype` has.
DTYPES: dict[str, DTypeLike] = {
    "f32": jnp.float32,
    "bf16": jnp.bfloat16,
    "f16": jnp.float16,
    "f8e4m3fn": jnp.float8_e4m3fn,
    "s8": jnp.int8,
    "f4e2m1fn": jnp.float4_e2m1fn,
    "s4": jnp.int4,
}
# The sixteen values of NF4, which are quantiles of a normal distribution (arXiv:2305.14314, appendix E).
_NEGATIVE = (-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500)
_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0)
NF4 = np.array([*_NEGATIVE, 0.0, *_POSITIVE], np.float32)


def largest(dtype: DTypeLike) -> float:
    """Returns the largest finite value of an integer or floating-point dtype."""
    return float(jnp.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype).max)


def rounded(x: Array, dtype: DTypeLike) -> Array:
    """Returns the nearest values of `dtype`, saturating at its largest."""
    x = jnp.clip(x, -largest(dtype), largest(dtype))
    return (jnp.round(x) if jnp.issubdtype(dtype, jnp.integer) else x).astype(dtype)


def encode(x: Array, name: str) -> Array:
    """Returns the bytes of `x` in one of `FROZEN_FORMATS`. Its last dimension must be a whole number of blocks.

    A block's codes and its scale lie together, so that they travel as one array.
    """
    stored = FROZEN_FORMATS[name]
    blocks = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, stored.block)
    top = 1.0 if name == "nf4" else largest(DTYPES[stored.dtype])
    scale = (jnp.maximum(jnp.max(jnp.abs(blocks), -1), 1e-20) / top).astype(jnp.bfloat16)
    scaled = blocks / scale[..., None]
    if name == "nf4":
        low, high = jnp.split(jnp.argmin(jnp.abs(scaled[..., None] - NF4), -1).astype(jnp.uint8), 2, axis=-1)
        codes = low | high << 4
    else:
        codes = lax.bitcast_convert_type(rounded(scaled, DTYPES[stored.dtype]), jnp.uint8)
    return jnp.concatenate([codes, lax.bitcast_convert_type(scale, jnp.uint8)], -1).reshape(*x.shape[:-1], -1)


def decode(encoded: Array, name: str, dtype: DTypeLike) -> Array:
    """Returns the values that `encode` has stored, in `dtype`."""
    stored = FROZEN_FORMATS[name]
    blocks = encoded.reshape(*encoded.shape[:-1], -1, stored.block_bytes)
    codes = blocks[..., : -stored.scale_bytes]
    scale = lax.bitcast_convert_type(blocks[..., -stored.scale_bytes :], jnp.bfloat16)
    if name == "nf4":
        nibbles = jnp.concatenate([codes & 15, codes >> 4], -1)
        # As a staircase, since XLA would not fuse a gather from the table.
        values = sum((rise * (nibbles > step) for step, rise in enumerate(np.diff(NF4))), NF4[0])
    else:
        values = lax.bitcast_convert_type(codes, DTYPES[stored.dtype]).astype(jnp.float32)
    return (values * scale[..., None]).astype(dtype).reshape(*encoded.shape[:-1], -1)


def contract(a: Array, b: Array, along_a: int, along_b: int, dtype: DTypeLike | None = None) -> Array:
    """Multiplies two stacks of matrices along one of the last two dimensions of each."""
    batch = tuple(range(a.ndim - 2))
    dims = ((a.ndim + along_a,), (b.ndim + along_b,)), (batch, batch)
    return lax.dot_general(a, b, dims, preferred_element_type=dtype)


class _Scaled(NamedTuple):
    codes: Array
    scale: Array


def _quantize(x: Array, dtype: DTypeLike) -> _Scaled:
    """Each GPU scales its own matrix to fill the format's range, so scales never travel."""
    top = jnp.max(jnp.abs(x), axis=(-2, -1), keepdims=True).astype(jnp.float32)
    scale = jnp.maximum(top, 1e-20) / largest(dtype)
    return _Scaled((jnp.round(x / scale) if dtype == jnp.int8 else x / scale).astype(dtype), scale)


def _saved(x: _Scaled, name: str) -> _Scaled:
    """As bytes: JAX 0.10 rounds a saved float as if it had infinities, which turns e4m3's top values into NaN."""
    return _Scaled(checkpoint_name(lax.bitcast_convert_type(x.codes, jnp.uint8), name), checkpoint_name(x.scale, name))


def _restored(saved: _Scaled, dtype: DTypeLike) -> _Scaled:
    return _Scaled(lax.bitcast_convert_type(saved.codes, dtype), saved.scale)


def _product(a: _Scaled, b: _Scaled, along_a: int, along_b: int, dtype: DTypeLike) -> Array:
    sums = contract(a.codes, b.codes, along_a, along_b, jnp.int32 if a.codes.dtype == jnp.int8 else dtype)
    return (sums * (a.scale * b.scale)).astype(dtype)


def _forward(dtype: DTypeLike, input_kept_as: str, x: Array, w: Array) -> tuple[Array, tuple[_Scaled, Array]]:
    scaled = _quantize(x, dtype)
    return _product(scaled, _quantize(w, dtype), -1, -2, x.dtype), (_saved(scaled, input_kept_as), w)


def _backward(dtype: DTypeLike, _: str, saved: tuple[_Scaled, Array], dy: Array) -> tuple[Array, Array]:
    x, w = _restored(saved[0], dtype), _quantize(saved[1], dtype)
    gradient = _quantize(dy, dtype if dtype == jnp.int8 else jnp.float8_e5m2)  # it needs range more than precision
    return _product(gradient, w, -1, -1, dy.dtype), _product(x, gradient, -2, -2, dy.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def quantized_matmul(dtype: DTypeLike, input_kept_as: str, x: Array, w: Array) -> Array:
    """Returns x [..., tokens, inputs] × w [..., inputs, outputs], with operands of `dtype` in both passes.

    The backward pass reads the quantized `x`, which activation checkpointing knows by the name `input_kept_as`.
    """
    return _forward(dtype, input_kept_as, x, w)[0]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def saved_quantized(dtype: DTypeLike, kept_as: str, x: Array) -> Array:
    """Returns `x` rounded to `dtype`, and saved in that form under the name `kept_as`. Gradients pass through."""
    scaled = _restored(_saved(_quantize(x, dtype), kept_as), dtype)
    return (scaled.codes.astype(jnp.float32) * scaled.scale).astype(x.dtype)


quantized_matmul.defvjp(_forward, _backward)
saved_quantized.defvjp(lambda *args: (saved_quantized.fun(*args), None), lambda *args: (args[-1],))
