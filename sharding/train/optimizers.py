"""The optimizers on sharded storage: Optax's elementwise rules, Adafactor and Muon."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from meshlens.roofline.workload.parameters import NEWTON_SCHULZ_STEPS

from ..model.quantize import DTYPES, contract
from .storage import Storage

# Adafactor's factored second moment (arXiv:1804.04235), for matrices that are stored flat and in pieces.
#
# Each GPU sums its own piece's squares by row and by column, and only those sums travel.


DECAY_POWER = 0.8
EPSILON = 1e-30


class Factors(NamedTuple):
    """The running mean squares of each row and each column, as [layers, owners, experts, shards, length]."""

    steps: Array
    rows: Array
    columns: Array


def sharding(storage: Storage, shape: tuple[int, ...]) -> NamedSharding:
    """Returns the sharding of the rows' or the columns' factors. Only the side that is split has several shards."""
    owners = tuple(axis for axis in storage.split if axis not in storage.matrix_split)
    spec = PartitionSpec(None, owners or None, None, storage.matrix_split if shape[3] > 1 else None)
    return NamedSharding(storage.place.mesh, spec)


def scale_by_factors(storage: Storage) -> optax.GradientTransformation:
    """Returns the transformation from a stored matrix's gradient to the direction of its update."""
    place = storage.place
    owners = place.devices(storage.split) // place.devices(storage.matrix_split)
    leading = (storage.slots, owners, math.prod(storage.block[:-2]))
    shapes = [(*leading, place.devices(storage.splits[side]), storage.block[side]) for side in (-2, -1)]
    specs = Factors(PartitionSpec(), *(sharding(storage, shape).spec for shape in shapes))  # type: ignore[arg-type]
    both = storage.sharding(storage.master.shape, storage.master_cuts).spec, specs
    local = jax.shard_map(partial(_update, storage), mesh=place.mesh, in_specs=both, out_specs=both, check_vma=False)

    def start(_: Any) -> Factors:
        return Factors(jnp.zeros((), jnp.int32), *map(jnp.zeros, shapes))

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Array, Factors]:
        with jax.named_scope(f"factors[{storage.name}]"):
            return local(gradient, state)

    return optax.GradientTransformation(start, update)


def _update(storage: Storage, gradient: Array, state: Factors) -> tuple[Array, Factors]:
    pieces = gradient.reshape(len(gradient), -1)
    offset = lax.axis_index(storage.cutters) * pieces.shape[1] if storage.cutters else 0
    by_row, by_column = _sums_of_squares(storage, offset, pieces)
    fresh = (state.steps + 1.0) ** -DECAY_POWER

    def running_mean(old: Array, sums: Array, over: int) -> Array:
        holders = storage.splits[over] + storage.cutters
        mean = (lax.psum(sums, holders) if holders else sums) / storage.shape[over] + EPSILON
        return (1 - fresh) * old + fresh * mean.reshape(old.shape)

    rows, columns = running_mean(state.rows, by_row, -1), running_mean(state.columns, by_column, -2)
    overall = jnp.mean(columns if storage.splits[-2] else rows, -1, keepdims=True)  # from the side that is whole
    scales = (lax.rsqrt(rows / overall).swapaxes(-1, -2) * lax.rsqrt(columns)).reshape(len(pieces), -1)
    scales = jnp.pad(scales, ((0, 0), (0, storage.flat - scales.shape[1])))
    direction = pieces * lax.dynamic_slice_in_dim(scales, offset, pieces.shape[1], axis=1)
    return direction.reshape(gradient.shape), Factors(state.steps + 1, rows, columns)


def _sums_of_squares(storage: Storage, offset: Array | int, pieces: Array) -> tuple[Array, Array]:
    """Each piece is set among zeros at its place in its block. That fuses into the sums, so no block is written."""
    margin = storage.flat - pieces.shape[1]
    padded = jnp.pad(pieces**2, ((0, 0), (margin, margin)))
    placed = lax.dynamic_slice_in_dim(padded, margin - offset, math.prod(storage.block), axis=1)
    blocks = placed.reshape(len(pieces), -1, *storage.block[-2:])
    return jnp.sum(blocks, -1), jnp.sum(blocks, -2)


# Muon: a matrix's momentum is orthogonalized by Newton-Schulz steps, for which one GPU needs all of it.
#
# The GPUs that hold pieces of a stack of matrices trade them, so that each has whole matrices for some of the layers.


MOMENTUM = 0.95
COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Keller Jordan's, which Optax also uses


def scale_by_muon(storage: Storage) -> optax.GradientTransformation:
    """Returns the transformation from a stored matrix's gradient to the direction of its update."""
    spec = storage.sharding(storage.master.shape, storage.master_cuts).spec
    local = partial(_orthogonalize_pieces, storage)
    orthogonalize = jax.shard_map(local, mesh=storage.place.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    inputs, outputs = storage.shape[-2:]

    def direction(momentum: Array, _: Array | None) -> Array:
        with jax.named_scope(f"muon[{storage.name}]"):
            return orthogonalize(momentum).astype(momentum.dtype) * math.sqrt(max(outputs / inputs, 1))

    return optax.chain(optax.trace(MOMENTUM, nesterov=True), optax.stateless(direction))


def _orthogonalize_pieces(storage: Storage, pieces: Array) -> Array:
    layers, holders = len(pieces), storage.matrix_split + storage.cutters
    rows = pieces.reshape(layers, -1).astype(storage.place.dtype)
    rows = jnp.pad(rows, ((0, -layers % storage.place.devices(holders)), (0, 0)))
    rows = lax.all_to_all(rows, holders, 0, 1, tiled=True) if holders else rows
    rows = lax.map(partial(_orthogonalize_layer, storage), rows)
    rows = lax.all_to_all(rows, holders, 1, 0, tiled=True) if holders else rows
    return rows[:layers].reshape(pieces.shape)


def _orthogonalize_layer(storage: Storage, row: Array) -> Array:
    """The shards' blocks are set side by side. That may permute a fused matrix's columns, which changes nothing."""
    size, side = math.prod(storage.block), -2 if storage.splits[-2] else -1
    blocks = jnp.moveaxis(row.reshape(-1, storage.flat)[:, :size].reshape(-1, *storage.block), 0, side - 1)
    whole = blocks.reshape(-1, *storage.shape[-2:])
    blocks = jnp.moveaxis(newton_schulz(whole).reshape(blocks.shape), side - 1, 0)
    return jnp.pad(blocks.reshape(-1, size), ((0, 0), (0, storage.flat - size))).reshape(row.shape)


def newton_schulz(matrices: Array) -> Array:
    """Returns matrices with the same singular vectors, and singular values near 1."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return newton_schulz(matrices.swapaxes(-1, -2)).swapaxes(-1, -2)

    def step(_: Array, x: Array) -> Array:
        linear, cubic, quintic = COEFFICIENTS
        gram = contract(x, x, -1, -1)
        return linear * x + contract(cubic * gram + quintic * contract(gram, gram, -1, -2), x, -1, -2)

    norms = jnp.linalg.norm(matrices.astype(jnp.float32), axis=(-2, -1), keepdims=True)
    return lax.fori_loop(0, NEWTON_SCHULZ_STEPS, step, (matrices / (norms + 1e-8)).astype(matrices.dtype))


WEIGHT_DECAY = 0.1  # of matrices and tables
_ELEMENTWISE = {
    "adamw": optax.scale_by_adam(b2=0.95),
    "adafactor": optax.scale_by_factored_rms(factored=False),
    "lion": optax.scale_by_lion(),
    "sgd": optax.trace(decay=0.9),
    "muon": optax.scale_by_adam(b2=0.95),
}


class ArrayOptimizer:
    """How one trained parameter is updated. The arithmetic is in float32, whatever the dtypes that are kept."""

    def __init__(self, storage: Storage, learning_rate: float) -> None:
        self.storage = storage
        decay = [] if storage.axes.vector else [optax.add_decayed_weights(WEIGHT_DECAY)]
        self.chain = optax.chain(_direction(storage), *decay, optax.scale_by_learning_rate(learning_rate))

    def start(self, master: Array) -> optax.OptState:
        """Returns the state before the first step."""
        return self._kept(self.chain.init(master.astype(jnp.float32)))

    def apply(self, master: Array, gradient: Array, state: optax.OptState) -> tuple[Array, optax.OptState]:
        """Returns the master weight and the state after one step."""
        weight, gradient, state = _cast((master, gradient, state), jnp.float32)
        update, state = self.chain.update(gradient, state, weight)
        return (weight + update).astype(master.dtype), self._kept(state)

    def abstract_state(self) -> optax.OptState:
        """Returns the shapes and shardings of the state."""
        shapes = jax.eval_shape(self.start, self.storage.master)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._sharding(x.shape)), shapes)

    def _kept(self, state: optax.OptState) -> optax.OptState:
        return _cast(state, DTYPES[self.storage.place.job.state_dtype])

    def _sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        storage = self.storage
        if shape == storage.master.shape:
            return storage.sharding(shape, storage.master_cuts)
        return sharding(storage, shape) if len(shape) > 1 else storage.place.sharding()


def _direction(storage: Storage) -> optax.GradientTransformation:
    job, axes = storage.place.job, storage.axes
    if not axes.vector and job.update.factors(*storage.shape[-2:]):
        return scale_by_factors(storage)
    if not axes.vector and not axes.table and job.update.orthogonalizes:
        return scale_by_muon(storage)
    return _ELEMENTWISE[job.optimizer]


def _cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)
