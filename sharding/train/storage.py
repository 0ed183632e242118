"""Where a parameter and its gradient lie between uses: all of DP, ZeRO and FSDP.

A stored array is [layers, *mesh, flat]. It has a dimension for each mesh axis, of size 1 while the GPUs along that
axis share the values. `flat` is one GPU's block in a row, padded so that any number of GPUs can cut it into pieces.
The compiler turns a constraint that joins pieces into an all-gather, and a sum over a mesh dimension into an
all-reduce, or a reduce-scatter if the result is cut.
"""

import math
from functools import cached_property

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from roofline.layout import AXES
from sharding.model.placement import MeshAxes, Placement
from sharding.model.weights import Axes


def _pad(x: Array, dim: int, size: int) -> Array:
    padding = [(0, size - x.shape[dim] if index == dim else 0, 0) for index in range(x.ndim)]
    return x if size == x.shape[dim] else lax.pad(x, jnp.zeros((), x.dtype), padding)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Storage:
    """One parameter's forms: `master` for the optimizer, `resident` and `sums` during a step, and the form in use."""

    def __init__(self, name: str, shape: tuple[int, ...], axes: Axes, place: Placement, staged: bool) -> None:
        """The layers of a `staged` parameter belong to pipeline stages. Any other is cut among the stages."""
        self.name, self.shape, self.axes, self.place = name, shape, axes, place
        layout = place.layout
        self.mesh_axes = tuple(name for axis in AXES for name in place.axes[axis])
        self.stages = place.rules["stage"] if staged else ()
        self.chunks = layout.virtual if self.stages else 1
        self.slots = self.chunks * _ceil_div(shape[0], self.chunks * place.devices(self.stages))
        self.splits = [place.rules[dim] if dim else () for dim in axes.dims]
        self.split = self.stages + tuple(axis for split in self.splits for axis in split)
        self.users = place.rules["worker"] + place.rules[axes.shards]

        # The groups of GPUs that hold copies in use, in the order in which gradients are summed over them.
        pp, dp, fsdp, cp, tp = (self._copies(place.axes[axis]) for axis in AXES)
        replicas, rest = (dp + cp + tp, ()) if "expert" in axes.dims else (dp + cp, tp)
        self.groups = [pp, fsdp, replicas, rest] if layout.zero == 2 else [fsdp, pp, replicas, rest]
        # How many of those groups cut each form into pieces.
        self.master_cuts = 3 if layout.zero == 1 else 2
        self.resident_cuts = 0 if axes.vector else 1 if layout.zero == 2 else 2
        self.sums_cuts = self.resident_cuts if axes.vector or layout.pp > 1 else 2

    def _copies(self, axes: MeshAxes) -> MeshAxes:
        return tuple(axis for axis in axes if axis in self.users and axis not in self.split)

    def _segments(self, dim: int) -> tuple[int, ...]:
        return self.axes.segments if self.axes.segments and dim == len(self.splits) - 1 else (self.shape[1 + dim],)

    @cached_property
    def block(self) -> tuple[int, ...]:
        """One GPU's shape in use. A dimension that does not divide, as a vocabulary may not, is padded."""
        shards = [self.place.devices(split) for split in self.splits]
        return tuple(sum(_ceil_div(width, n) for width in self._segments(dim)) for dim, n in enumerate(shards))

    @cached_property
    def flat(self) -> int:
        pieces = self.place.devices(self._cut_by(self.master_cuts))
        return pieces * _ceil_div(math.prod(self.block), pieces)

    def _cut_by(self, cuts: int) -> MeshAxes:
        return tuple(axis for group in self.groups[:cuts] for axis in group)

    def _shape(self, slots: int, distinct: MeshAxes) -> tuple[int, ...]:
        return (slots, *(self.place.mesh.shape[axis] if axis in distinct else 1 for axis in self.mesh_axes), self.flat)

    def sharding(self, shape: tuple[int, ...], cuts: int) -> NamedSharding:
        mesh_dims = (axis if size > 1 else None for axis, size in zip(self.mesh_axes, shape[1:-1], strict=True))
        return NamedSharding(self.place.mesh, PartitionSpec(None, *mesh_dims, self._cut_by(cuts) or None))

    def pin(self, x: Array, cuts: int) -> Array:
        return lax.with_sharding_constraint(x, self.sharding(x.shape, cuts))

    @cached_property
    def master(self) -> jax.ShapeDtypeStruct:
        shape = self._shape(self.slots, self.split)
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=self.sharding(shape, self.master_cuts))

    def _gather(self, x: Array, cuts: int, until: int) -> Array:
        for level in reversed(range(until, cuts)):
            if self.groups[level]:
                x = self.pin(self.pin(x, level + 1), level)
                shape = map(max, x.shape, self._shape(len(x), self.groups[level]))
                x = self.pin(lax.broadcast_in_dim(x, tuple(shape), range(x.ndim)), level)
        return x

    def _reduce(self, x: Array, cuts: int, until: int) -> Array:
        for level in range(cuts, until):
            if dims := sorted(1 + self.mesh_axes.index(axis) for axis in self.groups[level]):
                before, after = min(level, self.master_cuts), min(level + 1, self.master_cuts)
                x = lax.expand_dims(lax.reduce_sum(self.pin(x, before), dims), dims)
                x = self.pin(self.pin(x, before), after)
        return x

    def resident(self, master: Array) -> Array:
        """Once a step: the weights in the compute dtype, gathered as far as they stay gathered."""
        with jax.named_scope(f"weights[{self.name}]"):
            return self._gather(master.astype(self.place.dtype), self.master_cuts, self.resident_cuts)

    def in_use(self, layer: Array) -> Array:
        """One layer of the resident weights as [W, T, *block]."""
        with jax.named_scope(f"weights[{self.name}]"):
            x = self._gather(layer, self.resident_cuts, 0)
            x = self.pin(lax.broadcast_in_dim(x, self._shape(1, self.users), range(x.ndim)), 0)
            x = lax.slice_in_dim(x, 0, math.prod(self.block), axis=-1)
            x = x.reshape(self.place.size("worker"), self.place.size(self.axes.shards), *self.block)
            return self.place.constrain(x, "worker", self.axes.shards)

    def zero_sums(self) -> Array:
        cut_by = self._cut_by(self.sums_cuts)
        shape = self._shape(self.slots, tuple(axis for axis in self.users if axis not in cut_by))
        return self.pin(jnp.zeros(shape, jnp.float32), self.sums_cuts)

    def addend(self, gradient: Array) -> Array:
        """The gradient of `in_use`, ready to be added to one layer of the sums."""
        with jax.named_scope(f"gradients[{self.name}]"):
            x = self.place.constrain(gradient, "worker", self.axes.shards)
            x = x.reshape(*self._shape(1, self.users)[:-1], -1)
            return self._reduce(_pad(x, x.ndim - 1, self.flat), 0, self.sums_cuts).astype(jnp.float32)

    def gradient(self, sums: Array) -> Array:
        """Once a step: the sums over all GPUs, in the master's form. They travel in the compute dtype."""
        if not any(self.groups[self.sums_cuts :]):
            return sums
        with jax.named_scope(f"gradients[{self.name}]"):
            return self._reduce(sums.astype(self.place.dtype), self.sums_cuts, len(self.groups)).astype(jnp.float32)

    def pack(self, value: Array) -> Array:
        """The model's own array in the master's form."""
        stages = self.place.devices(self.stages)
        x = _pad(value, 0, stages * self.slots).reshape(self.chunks, stages, -1, *self.shape[1:])
        x = x.swapaxes(0, 1).reshape(stages * self.slots, *self.shape[1:])
        for dim, split in enumerate(self.splits):
            x = _deal(x, 1 + dim, self._segments(dim), self.place.devices(split))
        labels: list[str | int] = []  # mesh axes by name, and the dimensions of a GPU's share by number
        for dim, split in enumerate([self.stages, *self.splits]):
            labels += [*split, dim]
        sizes = dict(self.place.mesh.shape) | dict(enumerate((self.slots, *self.block)))
        order = [0, *(axis for axis in self.mesh_axes if axis in self.split), *range(1, len(self.shape))]
        x = x.reshape([sizes[label] for label in labels]).transpose([labels.index(label) for label in order])
        return _pad(x.reshape(*self.master.shape[:-1], -1), self.master.ndim - 1, self.flat)

    def unpack(self, master: Array) -> Array:
        """Packing only moves values and adds zeros, so its transpose undoes it."""
        return jax.linear_transpose(self.pack, jax.ShapeDtypeStruct(self.shape, master.dtype))(master)[0]


def _deal(x: Array, dim: int, segments: tuple[int, ...], shards: int) -> Array:
    """Reorders and pads one dimension so that each shard's equal part has its share of every segment."""
    parts = [_pad(part, dim, shards * _ceil_div(part.shape[dim], shards)) for part in lax.split(x, segments, dim)]
    dealt = jnp.concatenate([part.reshape(*x.shape[:dim], shards, -1, *x.shape[dim + 1 :]) for part in parts], dim + 1)
    return dealt.reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :])
