"""The decoder's building blocks: sharded weights, matmuls, norms, linear layers and the MLP."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import chex
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from meshlens.roofline.workload.models.layers import Matrix
from meshlens.roofline.workload.parameters import LORA_TARGETS, adapters

from .placement import Placement
from .quantize import DTYPES, contract, quantized_matmul, saved_quantized

EPSILON = 1e-5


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


def matmul(x: Array, w: Array, place: Placement, *, exact: bool = False, input_kept_as: str = "elementwise") -> Array:
    """Returns [..., tokens, inputs] × [..., inputs, outputs]. An `exact` product is never quantized.

    The backward pass reads the input, in the form in which it was multiplied, by its remat name.
    """
    chex.assert_axis_dimension(w, -2, x.shape[-1])
    chex.assert_equal_shape_prefix([x, w], x.ndim - 2)
    if place.job.quantized and not exact:
        return quantized_matmul(DTYPES[place.job.operands.dtype], input_kept_as, x, w)
    return contract(checkpoint_name(x, input_kept_as), w, -1, -2)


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


class MatrixWeights(nnx.Module):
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
            if place.job.quantized and not exact and input_kept_as != "nothing":
                x = saved_quantized(DTYPES[place.job.operands.dtype], input_kept_as, x)
            else:
                x = checkpoint_name(x, input_kept_as)
            widths = (width * y.shape[-1] // sum(self.segments) for width in self.segments)
            terms = [self._adapter(x, segment, width, place) for segment, width in enumerate(widths)]
            return y + jnp.concatenate(terms, axis=-1)

    def _adapter(self, x: Array, segment: int, width: int, place: Placement) -> Array:
        if segment not in self.adapted:
            return jnp.zeros((*x.shape[:-1], width), x.dtype)
        shrink, expand = (getattr(self, f"{half}_{segment}").get_value() for half in ("shrink", "expand"))
        return matmul(matmul(x, shrink, place, exact=True, input_kept_as="nothing"), expand, place, exact=True)


class Linear(MatrixWeights):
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
        """An `exact` product is never quantized."""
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
