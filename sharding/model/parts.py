"""The decoder's building blocks: sharded and quantized weights, matmuls, norms, linear layers and the MLP."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from meshlens.roofline.workload.models.layers import Matrix
from meshlens.roofline.workload.parameters import LORA_TARGETS, NARROW_FORMATS, SCALE_BYTES, adapters

from .placement import Placement

# Parameters that carry their logical axes.


@dataclass(frozen=True)
class Axes:
    """How a parameter lies on the mesh, and how it is kept. Its first dimension counts layers and is not described."""

    dims: tuple[str | None, ...]  # the logical axis that splits each dimension
    shards: str  # the logical axis along which the shards that use it differ: its T
    segments: tuple[int, ...] = ()  # widths of fused matrices in the last dimension, each of which is split on its own
    vector: bool = False  # too small to be worth a collective in every layer
    table: bool = False  # of tokens or positions
    trained: bool = True
    exact: bool = True  # it is never kept in a narrow format


@dataclass(frozen=True)
class Maker:
    """Makes the parameters of `layers` equal layers, stacked for a scan.

    With a `lora` rank above 0 they are frozen, and the projections in `lora_targets` are given adapters.
    """

    rngs: nnx.Rngs
    layers: int = 1
    lora: int = 0
    lora_targets: tuple[str, ...] = LORA_TARGETS

    def stacked(self, layers: int) -> "Maker":
        """Returns a maker for a stack of so many layers."""
        return replace(self, layers=layers)

    def normal(self, shape: tuple[int, ...], axes: Axes, deviation: float) -> nnx.Param:
        """Returns a parameter of random normal values with this standard deviation."""
        values = deviation * jax.random.normal(self.rngs.params(), (self.layers, *shape))
        return nnx.Param(values, axes=replace(axes, trained=axes.trained and not self.lora))

    def vector(self, shape: tuple[int, ...], axes: Axes, value: float = 0.0) -> nnx.Param:
        """Returns a small parameter that is filled with `value`."""
        values = jnp.full((self.layers, *shape), value, jnp.float32)
        return nnx.Param(values, axes=replace(axes, vector=True, trained=axes.trained and not self.lora))


# Frozen weights in a narrow format. Each block's codes and its scale lie together, so they travel as one array.


# The sixteen values of NF4, which are quantiles of a normal distribution (arXiv:2305.14314, appendix E).
_NEGATIVE = (-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500)
_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0)
NF4 = np.array([*_NEGATIVE, 0.0, *_POSITIVE], np.float32)
_BYTE_TYPES = {"fp8": jnp.float8_e4m3fn, "int8": jnp.int8}
_LARGEST = {"fp8": 448.0, "int8": 127.0, "nf4": 1.0}


def encode(x: Array, narrow: str) -> Array:
    """Returns the bytes of `x` in the format `narrow`. Its last dimension must be a whole number of blocks."""
    blocks = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, NARROW_FORMATS[narrow].block)
    largest = jnp.maximum(jnp.max(jnp.abs(blocks), -1), 1e-20)
    scale = (largest / _LARGEST[narrow]).astype(jnp.bfloat16)
    scaled = jnp.clip(blocks / scale[..., None], -_LARGEST[narrow], _LARGEST[narrow])
    if narrow == "nf4":
        low, high = jnp.split(jnp.argmin(jnp.abs(scaled[..., None] - NF4), -1).astype(jnp.uint8), 2, axis=-1)
        codes = low | high << 4
    else:
        rounded = (jnp.round(scaled) if narrow == "int8" else scaled).astype(_BYTE_TYPES[narrow])
        codes = lax.bitcast_convert_type(rounded, jnp.uint8)
    return jnp.concatenate([codes, lax.bitcast_convert_type(scale, jnp.uint8)], -1).reshape(*x.shape[:-1], -1)


def decode(encoded: Array, narrow: str, dtype: DTypeLike) -> Array:
    """Returns the values that `encode` has stored, in `dtype`."""
    blocks = encoded.reshape(*encoded.shape[:-1], -1, NARROW_FORMATS[narrow].block_bytes)
    codes, scale = blocks[..., :-SCALE_BYTES], lax.bitcast_convert_type(blocks[..., -SCALE_BYTES:], jnp.bfloat16)
    if narrow == "nf4":
        nibbles = jnp.concatenate([codes & 15, codes >> 4], -1)
        # As a staircase, since XLA would not fuse a gather from the table.
        values = sum((rise * (nibbles > step) for step, rise in enumerate(np.diff(NF4))), NF4[0])
    else:
        values = lax.bitcast_convert_type(codes, _BYTE_TYPES[narrow]).astype(jnp.float32)
    return (values * scale[..., None]).astype(dtype).reshape(*encoded.shape[:-1], -1)


# The product of activations and weights, in their own dtype or with fp8 operands.


def matmul(x: Array, w: Array, place: Placement, *, exact: bool = False, input_kept_as: str = "elementwise") -> Array:
    """Returns [..., tokens, inputs] × [..., inputs, outputs]. `exact` keeps the product out of fp8.

    The backward pass reads the input, in the form in which it was multiplied, by its remat name.
    """
    if place.job.precision == "fp8" and not exact:
        return _fp8_matmul(input_kept_as, x, w)
    return contract(checkpoint_name(x, input_kept_as), w, -1, -2)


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
    return (contract(a.values, b.values, along_a, along_b, dtype) * (a.scale * b.scale)).astype(dtype)


def _forward(input_kept_as: str, x: Array, w: Array) -> tuple[Array, tuple[_Scaled, Array]]:
    narrow = _narrow(x, jnp.float8_e4m3fn)
    # Saved as bytes: JAX 0.10 rounds a saved float as if it had infinities, which turns e4m3's top values into NaN.
    saved = _Scaled(lax.bitcast_convert_type(narrow.values, jnp.uint8), narrow.scale)
    saved = jax.tree.map(lambda part: checkpoint_name(part, input_kept_as), saved)
    return _product(narrow, _narrow(w, jnp.float8_e4m3fn), -1, -2, x.dtype), (saved, w)


def _backward(_: str, saved: tuple[_Scaled, Array], dy: Array) -> tuple[Array, Array]:
    x = _Scaled(lax.bitcast_convert_type(saved[0].values, jnp.float8_e4m3fn), saved[0].scale)
    w = _narrow(saved[1], jnp.float8_e4m3fn)
    gradient = _narrow(dy, jnp.float8_e5m2)  # gradients need range more than precision
    return _product(gradient, w, -1, -1, dy.dtype), _product(x, gradient, -2, -2, dy.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fp8_matmul(input_kept_as: str, x: Array, w: Array) -> Array:
    return _forward(input_kept_as, x, w)[0]


_fp8_matmul.defvjp(_forward, _backward)


EPSILON = 1e-5


def per_token(vector: nnx.Param, x: Array) -> Array:
    """Returns a vector [W, T, width] in a shape that broadcasts against x [W, T, ..., width]."""
    value = vector.get_value()
    return lax.expand_dims(value, range(value.ndim - 1, x.ndim - 1))


class Norm(nnx.Module):
    """RMSNorm or LayerNorm of the last dimension. With `split`, that dimension continues over the shards."""

    def __init__(self, make: Maker, width: int, kind: str = "rms", shards: str = "seq", split: bool = False) -> None:
        axes = Axes((shards if split else None,), shards)
        self.over = (1, -1) if split else (-1,)
        self.scale = make.vector((width,), axes, 1.0)
        self.bias = make.vector((width,), axes) if kind == "layer" else None

    def __call__(self, x: Array) -> Array:
        with jax.named_scope("split norm" if len(self.over) > 1 else "norm"):
            y = x.astype(jnp.float32)
            if self.bias is not None:
                y = y - jnp.mean(y, self.over, keepdims=True)
            y = y * lax.rsqrt(jnp.mean(y * y, self.over, keepdims=True) + EPSILON)
            y = y.astype(x.dtype) * per_token(self.scale, x)
            return y if self.bias is None else y + per_token(self.bias, x)


class Kernels(nnx.Module):
    """The weights of a matrix and of its adapters, or those of the same matrix of every one of `experts`.

    The logical axis `along` divides the matrix's split side, and `shards` is the one whose shards use it.
    """

    def __init__(
        self, make: Maker, matrix: Matrix, shards: str, along: str, segments: tuple[int, ...], experts: int = 0
    ) -> None:
        self.name, self.split, self.kept_as, self.shards = matrix.name, matrix.split, matrix.kept_as, shards
        self.segments = segments or tuple(segment.width for segment in matrix.segments)
        self.trained = matrix.trained and not make.lora

        def weights(make: Maker, matrix: Matrix, deviation: float, segments: tuple[int, ...] = ()) -> nnx.Param:
            sides = (along if matrix.split == side else None for side in ("inputs", "outputs"))
            dims, shape = ("expert", *sides), (experts, matrix.inputs, matrix.outputs)
            first = 0 if experts else 1
            axes = Axes(dims[first:], shards, segments, trained=matrix.trained, exact=matrix.exact)
            return make.normal(shape[first:], axes, deviation)

        self.kernel = weights(make, matrix, matrix.inputs**-0.5, self.segments)
        beside = adapters(matrix, make.lora, make.lora_targets)
        self.adapted = tuple(adapter.segment for adapter in beside)
        for segment, shrink, expand in beside:  # an adapter starts by adding nothing
            setattr(self, f"shrink_{segment}", weights(replace(make, lora=0), shrink, matrix.inputs**-0.5))
            setattr(self, f"expand_{segment}", weights(replace(make, lora=0), expand, 0.0))

    def product(self, x: Array, place: Placement, exact: bool = False, input_kept_as: str = "elementwise") -> Array:
        """Returns each shard's product of `x` with its part of the matrix and of the adapters."""
        kernel = self.kernel.get_value()
        y = matmul(x, kernel, place, exact=exact, input_kept_as=input_kept_as if self.trained else "nothing")
        if not self.adapted:
            return y
        with jax.named_scope("adapter"):
            x = checkpoint_name(x, input_kept_as)
            widths = (width * y.shape[-1] // sum(self.segments) for width in self.segments)
            terms = [self._adapter(x, segment, width, place) for segment, width in enumerate(widths)]
            return y + jnp.concatenate(terms, axis=-1)

    def _adapter(self, x: Array, segment: int, width: int, place: Placement) -> Array:
        if segment not in self.adapted:
            return jnp.zeros((*x.shape[:-1], width), x.dtype)
        shrink, expand = (getattr(self, f"{half}_{segment}").get_value() for half in ("shrink", "expand"))
        return matmul(matmul(x, shrink, place, exact=True, input_kept_as="nothing"), expand, place, exact=True)


class Linear(Kernels):
    """A matrix whose `Matrix.split` side is divided along the logical axis `shards`.

    Split by outputs, it takes the residual stream to [W, T, N, outputs / T]; split by inputs, it leads back there.
    Unsplit, each shard multiplies its own tokens, or all of them if the matrix is `repeated`.
    """

    def __init__(self, make: Maker, matrix: Matrix, shards: str, segments: tuple[int, ...] = ()) -> None:
        super().__init__(make, matrix, shards, shards, segments)
        outputs = shards if matrix.split == "outputs" else None
        bias = Axes((outputs,), "seq" if matrix.split == "inputs" else shards, self.segments)
        self.bias = make.vector((matrix.outputs,), bias) if matrix.bias else None

    def __call__(self, x: Array, place: Placement, exact: bool = False) -> Array:
        """`exact` keeps the product out of fp8."""
        with jax.named_scope(self.name):
            if self.split in ("outputs", "repeated"):
                x = place.gather(x, self.shards)
            # Attention saves its own output, so the projection that follows has no need to.
            y = self.product(x, place, exact, input_kept_as="nothing" if self.kept_as == "out" else "elementwise")
            if self.split == "inputs":
                y = place.scatter(y, self.shards)
            return checkpoint_name(y if self.bias is None else y + per_token(self.bias, y), self.kept_as)

    def by_segment(self, x: Array, place: Placement) -> Sequence[Array]:
        """Returns the product, cut into the projections that are fused in it."""
        y = self(x, place)
        return lax.split(y, [width * y.shape[-1] // sum(self.segments) for width in self.segments], axis=3)


def silu(x: Array) -> Array:
    """Returns x times its logistic function."""
    return x * lax.logistic(x)


def activate(x: Array, gated: bool) -> Array:
    """Returns SwiGLU of the two halves of `x` if `gated`, and otherwise its GELU."""
    with jax.named_scope("activation"):
        if not gated:
            return jax.nn.gelu(x)
        gate, value = jnp.split(x, 2, axis=-1)
        return silu(gate) * value


class Mlp(nnx.Module):
    """Two matrices with an activation between them, from the residual stream back to it."""

    def __init__(self, make: Maker, matrices: list[Matrix], gated: bool) -> None:
        self.gated = gated
        self.up, self.down = (Linear(make, matrix, "mlp") for matrix in matrices)

    def __call__(self, x: Array, place: Placement) -> Array:
        return self.down(activate(self.up(x, place), self.gated), place)
