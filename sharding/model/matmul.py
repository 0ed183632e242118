"""The product of activations and weights, in their own dtype or with fp8 operands."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def matmul(x: Array, w: Array, fp8: bool = False) -> Array:
    """[..., tokens, inputs] × [..., inputs, outputs]."""
    return _fp8_matmul(x, w) if fp8 else contract(x, w, -1, -2)


def contract(a: Array, b: Array, along_a: int, along_b: int, dtype: DTypeLike | None = None) -> Array:
    """Multiplies two stacks of matrices along one of the last two dimensions of each."""
    batch = tuple(range(a.ndim - 2))
    dims = ((a.ndim + along_a,), (b.ndim + along_b,)), (batch, batch)
    return lax.dot_general(a, b, dims, preferred_element_type=dtype)


class _Scaled(NamedTuple):
    values: Array
    scale: Array


def _narrow(x: Array, dtype: DTypeLike) -> _Scaled:
    """Each GPU scales its own matrix to fill the format's range, so scales never travel."""
    largest = jnp.max(jnp.abs(x), axis=(-2, -1), keepdims=True).astype(jnp.float32)
    scale = jnp.maximum(largest, 1e-20) / float(jnp.finfo(dtype).max)
    return _Scaled((x / scale).astype(dtype), scale)


def _product(a: _Scaled, b: _Scaled, along_a: int, along_b: int, dtype: DTypeLike) -> Array:
    # Unscaled sums pass float16's range; bfloat16, which fp8 training computes in, has float32's.
    return (contract(a.values, b.values, along_a, along_b, dtype) * (a.scale * b.scale)).astype(dtype)


@jax.custom_vjp
def _fp8_matmul(x: Array, w: Array) -> Array:
    return _product(_narrow(x, jnp.float8_e4m3fn), _narrow(w, jnp.float8_e4m3fn), -1, -2, x.dtype)


def _fp8_backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, w = (_narrow(operand, jnp.float8_e4m3fn) for operand in saved)
    gradient = _narrow(dy, jnp.float8_e5m2)  # gradients need range more than precision
    return _product(gradient, w, -1, -1, dy.dtype), _product(x, gradient, -2, -2, dy.dtype)


_fp8_matmul.defvjp(lambda x, w: (_fp8_matmul.fun(x, w), (x, w)), _fp8_backward)
