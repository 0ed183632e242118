"""Where a parameter and its gradient lie between uses: all of DP, ZeRO and FSDP.

A stored array is [layers, split, *groups, flat]. `split` counts the GPUs that own different blocks of the parameter,
and `flat` is one block in a row, padded so that any number of GPUs can cut it into pieces. Each group of GPUs that
shares a block either cuts `flat` or has its dimension, which is 1 until each of them holds a copy of its own.

The compiler turns a constraint that joins pieces into an all-gather, and a sum over a group's dimension into an
all-reduce, or into a reduce-scatter if the result is cut.
"""

import math
from functools import cached_property

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from meshlens.roofline.workload.formats import FROZEN_FORMATS
from meshlens.roofline.workload.layout import AXES
from meshlens.roofline.workload.schedules import ceil_div

from ..model.parts import Axes
from ..model.placement import MeshAxes, Placement
from ..model.quantize import DTYPES, decode, encode

GROUPS = 4


class Storage:
    """One parameter's forms: `master` for the optimizer, `resident` and `sums` during a step, and the form in use.

    A frozen parameter has no sums, and its `master` is all that is kept of it: in the compute dtype, or in the bytes
    of a narrow format.
    """

    def __init__(self, name: str, shape: tuple[int, ...], axes: Axes, place: Placement, staged: bool) -> None:
        """The layers of a `staged` parameter belong to pipeline stages. Any other is cut among the stages."""
        self.name, self.shape, self.axes, self.place = name, shape, axes, place
        job, layout = place.job, place.layout
        self.narrow = None if axes.exact else FROZEN_FORMATS.get(job.frozen_dtype)
        self.stages = place.rules["stage"] if staged else ()
        self.chunks = layout.virtual if self.stages else 1
        periods = job.model.order.periods if staged else 1  # a chunk holds whole ones
        self.slots = shape[0] // periods * self.chunks * ceil_div(periods, self.chunks * place.devices(self.stages))
        self.splits = [place.rules[dim] if dim else () for dim in axes.dims]
        self.split = sum(self.splits, self.stages)
        self.users = place.rules["worker"] + place.rules[axes.shards]

        # In the order in which gradients are summed over them.
        pp, dp, fsdp, cp, tp = (self._sharing(place.axes[axis]) for axis in AXES)
        replicas, rest = (dp + cp + tp, ()) if "expert" in axes.dims and layout.etp == 1 else (dp + cp, tp)
        self.groups = [pp, fsdp, replicas, rest] if layout.zero == 2 else [fsdp, pp, replicas, rest]
        # How many of the groups cut each form. This is the whole difference between the ZeRO stages.
        self.master_cuts = 3 if layout.zero == 1 and axes.trained else 2
        self.resident_cuts = 0 if axes.vector else 1 if layout.zero == 2 else 2
        self.sums_cuts = self.resident_cuts if axes.vector or layout.pp > 1 else 2

    @property
    def cutters(self) -> MeshAxes:
        """The mesh axes that cut each block of the master into pieces, outermost first."""
        return sum(self.groups[: self.master_cuts], ())

    @property
    def matrix_split(self) -> MeshAxes:
        """The mesh axes that divide one matrix into blocks."""
        return sum(self.splits[-2:], ())

    def _sharing(self, axes: MeshAxes) -> MeshAxes:
        return tuple(axis for axis in axes if axis in self.users and axis not in self.split)

    def _segments(self, dim: int) -> tuple[int, ...]:
        return self.axes.segments if self.axes.segments and dim == len(self.splits) - 1 else (self.shape[1 + dim],)

    @cached_property
    def block(self) -> tuple[int, ...]:
        """One GPU's shape in use. A dimension that does not divide, as a vocabulary may not, is padded."""
        shards = [self.place.devices(split) for split in self.splits]
        return tuple(sum(ceil_div(width, n) for width in self._segments(dim)) for dim, n in enumerate(shards))

    @cached_property
    def flat(self) -> int:
        """The elements of a block in a row, padded so that its pieces are equal and no scale serves two of them."""
        multiple = self.place.devices(self.cutters) * (self.narrow.block if self.narrow else 1)
        return multiple * ceil_div(math.prod(self.block), multiple)

    def _shape(self, slots: int, copied: range) -> tuple[int, ...]:
        groups = (self.place.devices(group) if level in copied else 1 for level, group in enumerate(self.groups))
        length = self.flat // self.narrow.block * self.narrow.block_bytes if self.narrow else self.flat
        return (slots, self.place.devices(self.split), *groups, length)

    def sharding(self, shape: tuple[int, ...], cuts: int) -> NamedSharding:
        """Returns the sharding of a stored array that the first `cuts` groups cut."""
        owners = (
            axes if size > 1 else None for axes, size in zip([self.split, *self.groups], shape[1:-1], strict=True)
        )
        return NamedSharding(self.place.mesh, PartitionSpec(None, *owners, sum(self.groups[:cuts], ()) or None))

    def pin(self, x: Array, cuts: int) -> Array:
        """Constrains a stored array to be cut by the first `cuts` groups."""
        return lax.with_sharding_constraint(x, self.sharding(x.shape, cuts))

    @cached_property
    def master(self) -> jax.ShapeDtypeStruct:
        """The shape, dtype and sharding in which the parameter is kept from step to step."""
        shape, place = self._shape(self.slots, range(0)), self.place
        dtype = DTYPES[place.job.master_dtype] if self.axes.trained else jnp.uint8 if self.narrow else place.dtype
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.sharding(shape, self.master_cuts))

    @property
    def _sums_dtype(self) -> DTypeLike:
        return DTYPES[self.place.job.sums_dtype]

    def _decoded(self, x: Array, dtype: DTypeLike) -> Array:
        return decode(x, self.place.job.frozen_dtype, dtype) if self.narrow else x.astype(dtype)

    def _gather(self, x: Array, cuts: int, until: int) -> Array:
        x = x if self.narrow else x.astype(self.place.dtype)
        for level in reversed(range(until, cuts)):
            if self.groups[level]:
                x = self.pin(self.pin(x, level + 1), level)
                x = self.pin(jnp.broadcast_to(x, self._shape(len(x), range(level, GROUPS))), level)
        return x

    def _reduce(self, x: Array, cuts: int, until: int) -> Array:
        for level in range(cuts, until):
            if self.groups[level]:
                before, after = min(level, self.master_cuts), min(level + 1, self.master_cuts)
                total = lax.reduce_sum(self.pin(x.astype(self.place.dtype), before), (2 + level,))
                x = self.pin(self.pin(lax.expand_dims(total, (2 + level,)), before), after)
        return x.astype(self._sums_dtype)

    def resident(self, master: Array) -> Array:
        """Returns the weights in the compute dtype, gathered as far as they stay gathered. This runs once a step."""
        if self.place.layout.zero == 3 and not self.axes.vector:
            return master  # each gather copies its piece anyway, and casts it on the way
        with jax.named_scope(f"weights[{self.name}]"):
            return self._gather(master, self.master_cuts, self.resident_cuts)

    def in_use(self, layer: Array) -> Array:
        """Returns one layer of the resident weights as [W, T, *block]."""
        with jax.named_scope(f"weights[{self.name}]"):
            x = self.pin(jnp.broadcast_to(self._gather(layer, self.resident_cuts, 0), self._shape(1, range(GROUPS))), 0)
            x = lax.slice_in_dim(self._decoded(x, self.place.dtype), 0, math.prod(self.block), axis=-1)
            x = self._regroup(x, sum(self.groups, self.split), self.users)
            x = x.reshape(self.place.size("worker"), self.place.size(self.axes.shards), *self.block)
            return self.place.constrain(x, "worker", self.axes.shards)

    def _regroup(self, x: Array, old: MeshAxes, new: MeshAxes) -> Array:
        """Renumbers blocks that are counted along mesh axes in one order. No block leaves its GPU."""
        x = x.reshape(*(self.place.mesh.shape[axis] for axis in old), -1)
        return x.transpose(*map(old.index, new), len(old))

    def zero_sums(self) -> Array | None:
        """Returns the gradient's sums before the first microbatch, or nothing for a frozen parameter."""
        if not self.axes.trained:
            return None
        with jax.named_scope(f"gradients[{self.name}]"):
            # Folded into a constant, the sums would lose their scope.
            zero = lax.optimization_barrier(jnp.zeros((), self._sums_dtype))
            zeros = lax.broadcast(zero, self._shape(self.slots, range(self.sums_cuts, GROUPS)))
            return self.pin(zeros, self.sums_cuts)

    def addend(self, gradient: Array) -> Array:
        """Returns the gradient of `in_use`, ready to be added to one layer of the sums."""
        with jax.named_scope(f"gradients[{self.name}]"):
            x = self.place.constrain(gradient, "worker", self.axes.shards)
            x = self._regroup(x, self.users, sum(self.groups, self.split))
            x = _pad(x.reshape(*self._shape(1, range(GROUPS))[:-1], -1), -1, self.flat)
            return self._reduce(x, 0, self.sums_cuts)

    def gradient(self, sums: Array) -> Array:
        """Returns the sums over all GPUs, in the master's form. This runs once a step."""
        with jax.named_scope(f"gradients[{self.name}]"):
            return self._reduce(sums, self.sums_cuts, GROUPS)

    def pack(self, value: Array) -> Array:
        """Returns the model's own array in the master's form."""
        rows = self._in_rows(value)
        return encode(rows, self.place.job.frozen_dtype) if self.narrow else rows.astype(self.master.dtype)

    def _in_rows(self, value: Array) -> Array:
        """Chunks of layers go to the stages in turn."""
        stages, rank = self.place.devices(self.stages), len(self.shape)
        x = _pad(value, 0, stages * self.slots).reshape(self.chunks, stages, -1, *self.shape[1:]).swapaxes(0, 1)
        x = x.reshape(stages, self.slots, *self.shape[1:])
        for dim, split in enumerate(self.splits):
            x = _deal(x, 2 + 2 * dim, self._segments(dim), self.place.devices(split))
        x = x.transpose(1, *range(0, 2 * rank, 2), *range(3, 2 * rank, 2))  # every dimension is now (owners, share)
        return _pad(x.reshape(*self.master.shape[:-1], -1), -1, self.flat)

    def unpack(self, master: Array) -> Array:
        """Returns an array of the master's form in the model's own shape, in float32."""
        # Packing only moves values and adds zeros, so its transpose undoes it.
        undo = jax.linear_transpose(self._in_rows, jax.ShapeDtypeStruct(self.shape, jnp.float32))
        return undo(self._decoded(master, jnp.float32))[0]


def _pad(x: Array, dim: int, size: int) -> Array:
    padding = [(0, 0, 0)] * x.ndim
    padding[dim] = (0, size - x.shape[dim], 0)
    return x if size == x.shape[dim] else lax.pad(x, jnp.zeros((), x.dtype), padding)


def _deal(x: Array, dim: int, segments: tuple[int, ...], shards: int) -> Array:
    """Splits a dimension in two, the shards and a shard's share of every segment."""
    parts = [_pad(part, dim, shards * ceil_div(part.shape[dim], shards)) for part in lax.split(x, segments, dim)]
    return jnp.concatenate([part.reshape(*x.shape[:dim], shards, -1, *x.shape[dim + 1 :]) for part in parts], dim + 1)
