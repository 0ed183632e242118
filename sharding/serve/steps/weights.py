"""The decoder's parameters as a server keeps them: quantized, and dequantized inside the kernel that reads them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from meshlens.roofline.serving.service import Service
from meshlens.roofline.workload.formats import FORMATS, NumberFormat

from ...model.decoder import Decoder, stacks
from ...model.parts import Axes
from ...model.placement import Placement
from ...model.quantize import DTYPES, largest, rounded
from ...train.storage import Storage

Tree = dict[str, Any]  # by part of the model, then as the modules nest
CACHE_RANGE = 4.0  # the largest key or value that a cache of integers holds. An engine calibrates it for each layer


def fused_operand() -> Any:
    """Tells the HLO reader that the work inside is done by the matmul or attention that uses its result."""
    return jax.named_scope("fused_operand")


class Coded(NamedTuple):
    """Rows of weights. A quantized row has a scale, or in 4 bits a power of two for each block."""

    codes: Array
    scales: Array | None


def encode(rows: Array, stored: NumberFormat) -> Coded:
    """Returns weights [..., row] in a format."""
    dtype = DTYPES[stored.dtype]
    if stored.bits >= 16:
        return Coded(rows.astype(dtype), None)
    block = math.gcd(rows.shape[-1], stored.block)  # with no block, a whole row
    blocks = rows.reshape(*rows.shape[:-1], -1, block)
    scales = jnp.maximum(jnp.max(jnp.abs(blocks), -1), 1e-20) / largest(dtype)
    if stored.bits == 4:
        scales = jnp.exp2(jnp.ceil(jnp.log2(scales))).astype(jnp.float8_e8m0fnu)
    return Coded(rounded(blocks / scales.astype(jnp.float32)[..., None], dtype).reshape(rows.shape), scales)


def decode(coded: Coded, dtype: DTypeLike) -> Array:
    """Returns the weights that `encode` has stored, in `dtype`."""
    values = coded.codes.astype(dtype)
    if coded.scales is None:
        return values
    return (values.reshape(*coded.scales.shape, -1) * coded.scales.astype(dtype)[..., None]).reshape(values.shape)


def to_cache(x: Array, dtype: DTypeLike) -> Array:
    """Returns keys or values in the cache's dtype."""
    return x if x.dtype == dtype else rounded(x.astype(jnp.float32) / _cache_scale(dtype), dtype)


def from_cache(stored: Array, dtype: DTypeLike) -> Array:
    """Undoes `to_cache`."""
    return stored if stored.dtype == dtype else stored.astype(dtype) * _cache_scale(stored.dtype)


def _cache_scale(dtype: DTypeLike) -> float:
    return CACHE_RANGE / largest(dtype) if jnp.issubdtype(dtype, jnp.integer) else 1.0


class Weights:
    """Turns a `Decoder`'s parameters into stored arrays, and one layer of those back into a module."""

    def __init__(self, service: Service, place: Placement) -> None:
        self.service, self.place = service, place
        model = place.job.model
        decoder = Decoder.abstract(model)
        names = ("embed", *stacks(model, "leading"), *stacks(model, "layers"), "head")
        parts = {name: nnx.split(getattr(decoder, name)) for name in names}
        self.graphs = {name: graph for name, (graph, _) in parts.items()}
        self.storages = {name: self._storages(name, params) for name, (_, params) in parts.items()}

    def _storages(self, part: str, params: nnx.State) -> Tree:
        return nnx.traversals.unflatten_mapping(
            {
                path: Storage(" ".join(map(str, (part, *path))), param.shape, param.axes, self.place, staged=False)
                for path, param in nnx.to_flat_state(params)
            }
        )

    def _format(self, axes: Axes) -> NumberFormat:
        if axes.exact and not axes.table:
            return FORMATS[self.service.precision]
        return self.service.weight_format(routed="expert" in axes.dims)

    def pack(self, params: Tree) -> Tree:
        """Returns a `Decoder`'s parameters, given as a pure dict, as they are stored."""

        def stored(storage: Storage, value: Array) -> Coded:
            return jax.tree.map(lambda x: storage.pin(x, 0), encode(storage.pack(value), self._format(storage.axes)))

        return jax.tree.map(stored, self.storages, params)

    def abstract(self) -> Tree:
        """Returns the shapes and shardings of what `pack` gives."""

        def stored(storage: Storage) -> Coded:
            coded = jax.eval_shape(lambda rows: encode(rows, self._format(storage.axes)), storage.master)
            return jax.tree.map(lambda x: x.update(sharding=storage.sharding(x.shape, 0)), coded)

        return jax.tree.map(stored, self.storages)

    def module(self, weights: Tree, part: str, slot: Array | int = 0) -> Any:
        """Returns a part of the model with the weights of one of its layers."""

        def in_use(storage: Storage, stack: Coded) -> Array:
            layer = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, slot, 1, allow_negative_indices=False), stack)
            return storage.in_use(decode(layer, self.place.dtype))

        with fused_operand():
            return nnx.merge(self.graphs[part], jax.tree.map(in_use, self.storages[part], weights[part]))
