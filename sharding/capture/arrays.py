"""Phantom arrays, which have a type and a sharding but no memory. To JAX and to the script they are `jax.Array`s."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from ..compiler import private
from .cluster import is_simulated
from .holdings import Allocation
from .recorder import Origin, Recorder
from .values import MAX_COMPUTED, MAX_SMALL, Source, is_key, made_up, value_of

UNTOUCHED = Origin()
MAX_PRINTED = 1000  # elements, as in NumPy


@dataclass(frozen=True)
class Shard:
    """One device's part of a phantom."""

    device: Any
    index: tuple[slice, ...]
    data: "Phantom | None"  # none on another process's device
    replica_id: int


class Placed(NamedTuple):
    """An array's type on its devices. For random keys, all but `keys` describes their raw data."""

    aval: Any
    sharding: Any
    keys: Any  # their implementation, or None
    shard_bytes: int
    devices: frozenset[int]  # those of the cluster whose own memory holds it


def _on_host(name: str) -> Callable[..., Any]:
    return lambda self, *args, **keywords: getattr(np.asarray(self), name)(*args, **keywords)


class _Fields:
    """What describes a phantom. It comes first among the bases, since `jax.Array` declares these as abstract."""

    aval: Any
    sharding: Any = None

    shape = property(lambda self: self.aval.shape)
    dtype = property(lambda self: self.aval.dtype)
    weak_type = property(lambda self: self.aval.weak_type)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    committed = property(lambda self: self._committed)
    format = property(lambda self: Format(None, self.sharding))
    is_fully_addressable = property(lambda self: self.sharding.is_fully_addressable)
    is_fully_replicated = property(lambda self: self.sharding.is_fully_replicated)
    device = property(lambda self: self.sharding if self.sharding.num_devices > 1 else min(self.devices()))


class Phantom(_Fields, jax.Array):  # type: ignore[misc]
    """Its value is worked out or made up when it is read, and its room is counted until it is freed."""

    recorder: ClassVar[Recorder]
    allocation: Allocation | None = None
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, placed: Placed, committed: bool, source: Source, origin: Origin) -> None:
        self.aval, self.sharding, self.placed = placed.aval, placed.sharding, placed
        self._committed, self.source, self.origin = committed, source, origin

    def __array__(self, dtype: Any = None, context: Any = None, copy: bool | None = None) -> np.ndarray:
        """A large made-up array stays a view with zero strides, by which a save knows to skip it."""
        if not (self.is_fully_addressable or self.is_fully_replicated or self._is_whole_here()):
            self.recorder.let_pass("JAX cannot fetch an array that spans several processes: use process_allgather")
        value = value_of(self.source)
        if value.made_up:
            self.recorder.read_made_up()
            if self.size > MAX_COMPUTED:
                return np.broadcast_to(np.ones((), dtype or self.dtype), self.shape)
        return np.array(np.asarray(value.array, self.dtype), dtype, copy=copy or None)

    __bool__, __int__, __float__, __complex__ = map(_on_host, ("__bool__", "__int__", "__float__", "__complex__"))
    __index__, tolist, tobytes = map(_on_host, ("__index__", "tolist", "tobytes"))

    def __reduce__(self) -> Any:
        return np.asarray, (np.asarray(self),)

    def __copy__(self, memo: Any = None) -> "Phantom":
        return new_phantom(self.placed, self.source, self.origin, self._committed)

    __deepcopy__ = __copy__

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __format__(self, specification: str) -> str:
        return format(np.asarray(self)[()], specification) if self.size == 1 else str(self)

    def __str__(self) -> str:
        return str(self._printed()) if self.size <= MAX_PRINTED else repr(self)

    def __repr__(self) -> str:
        if self.size > MAX_PRINTED:
            return f"Array(shape={self.shape}, dtype={self.dtype})"
        return f"Array({np.array2string(self._printed(), separator=', ', prefix='Array(')}, dtype={self.dtype})"

    def _printed(self) -> np.ndarray:
        return np.asarray(value_of(self.source).array, self.dtype)

    def devices(self) -> set[Any]:
        """Returns the devices that would hold the array."""
        return self.sharding.device_set

    def addressable_data(self, index: int) -> "Phantom":
        """Returns one local device's part, which has a true value only if it is the whole."""
        return self._part(self.sharding._addressable_device_assignment[index])

    @property
    def addressable_shards(self) -> list[Shard]:  # type: ignore[override]
        """The parts on the devices of this process."""
        return self._shards(self.sharding._addressable_device_assignment)

    @property
    def global_shards(self) -> list[Shard]:  # type: ignore[override]
        """The parts on all devices."""
        return self._shards(self.sharding._device_assignment)

    def on_device_size_in_bytes(self) -> int:
        """Returns the bytes that all the parts would take."""
        return self.placed.shard_bytes * self.sharding.num_devices

    def delete(self) -> None:
        """Frees the array's room. It can still be used, which spares a script the errors of made-up control flow."""
        if self.allocation:
            self.allocation.free()

    def is_deleted(self) -> bool:
        """Returns whether a large array has been donated or deleted."""
        return self.allocation is not None and self.allocation.lifetime.died < math.inf

    def is_ready(self) -> bool:
        """Returns True, since nothing is being computed."""
        return True

    def block_until_ready(self) -> "Phantom":
        """Returns the array at once."""
        return self

    def copy_to_host_async(self) -> None:
        """Does nothing."""

    def unsafe_buffer_pointer(self) -> int:
        """Returns a number that arrays share only if they share their memory."""
        return id(self.allocation or self)

    def viewed_as(self, shape: tuple[int, ...], sharding: Any) -> "Phantom":
        """Returns a phantom that shares this one's memory, such as one device's or one process's part of it."""
        placed = place(jax.core.ShapedArray(shape, self.dtype), sharding)
        view = Phantom(placed, True, self.source if shape == self.shape else made_up(placed.aval), self.origin)
        view.allocation = self.allocation
        return view

    def _part(self, device: Any) -> "Phantom":
        return self.viewed_as(self.sharding.shard_shape(self.shape), private.on_one_device(device))

    def _shards(self, devices: Iterable[Any]) -> list[Shard]:
        places = private.replica_ids(self.sharding, self.shape)
        indices = self.sharding.devices_indices_map(self.shape)
        return [
            Shard(device, indices[device], None if device.process_index else self._part(device), places[device])
            for device in devices
        ]

    def _is_whole_here(self) -> bool:
        parts = {str(index) for index in self.sharding.addressable_devices_indices_map(self.shape).values()}
        return len(parts) * math.prod(self.sharding.shard_shape(self.shape)) == self.size


@functools.lru_cache(maxsize=8192)
def place(aval: Any, sharding: Any) -> Placed:
    """Returns the type that an array of this shape and dtype has under a sharding, and the room that it takes."""
    keys = aval.dtype._impl if is_key(aval) else None
    if keys:
        aval, sharding = private.physical_type(aval), private.physical_sharding(aval, sharding)
    bare = jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)
    bits = 0 if aval.dtype == jax.dtypes.float0 else jax.dtypes.itemsize_bits(aval.dtype)
    shard_bytes = math.prod(sharding.shard_shape(aval.shape)) * max(bits, 8 if aval.dtype == bool else 0) // 8
    on_device = is_simulated(sharding) and "host" not in (sharding.memory_kind or "")
    devices = _numbers(sharding._internal_device_list) if on_device else frozenset()
    return Placed(private.placed_type(bare, sharding), sharding, keys, shard_bytes, devices)


@functools.cache
def _numbers(devices: Any) -> frozenset[int]:
    return frozenset(device.id for device in devices)


def new_phantom(
    placed: Placed,
    source: Source | None = None,
    origin: Origin = UNTOUCHED,
    committed: bool = True,
    where: str = "",
    made_by: tuple[str, int] = ("device_put", 0),
    shares: Allocation | None = None,
) -> Any:
    """Returns a phantom, or an array of keys around one.

    Args:
        placed: Its type and devices.
        source: Where its value comes from. With none, that is made up.
        origin: The latest calls that it depends on.
        committed: Whether the script chose its devices.
        where: The script's line that makes it.
        made_by: The function that returns it, and as which result.
        shares: Another array's memory, if it takes none of its own.
    """
    phantom = Phantom(placed, committed, source or made_up(placed.aval), origin)
    if shares:
        phantom.allocation = shares
    elif placed.devices and phantom.size > MAX_SMALL:
        phantom.allocation = Phantom.recorder.holdings.allocate(placed.shard_bytes, placed.devices, where, made_by)
    return private.KeyArray(placed.keys, phantom) if placed.keys else phantom


def as_phantom(array: Any) -> Phantom | None:
    """Returns the phantom that an array is or holds, and None for a real one."""
    raw = getattr(array, "_base_array", array)
    return raw if type(raw) is Phantom else None


def origin_of(arrays: Iterable[Any]) -> Origin:
    """Returns the latest calls that any of the arrays depends on."""
    origins = {phantom.origin for phantom in map(as_phantom, arrays) if phantom is not None}
    return Origin(*map(max, zip(UNTOUCHED, *origins, strict=True))) if origins else UNTOUCHED


def install_arrays(recorder: Recorder) -> None:
    """Teaches JAX the new type of array."""
    Phantom.recorder = recorder
    private.add_operators(Phantom)
    private.array_types[Phantom] = lambda phantom: phantom.aval
    private.gradient_adders[Phantom] = jax.lax.add
    private.register_array(Phantom, lambda phantom: phantom)
    private.register_constant(Phantom, _constant)


def _constant(phantom: Phantom, aval: Any = None) -> Any:
    """Lowers a phantom that a jitted function closes over. XLA must not fold a value that is made up."""
    value = value_of(phantom.source) if phantom.size <= MAX_COMPUTED else made_up(phantom.aval)
    constant = mlir.ir_constant(np.asarray(value.array, phantom.dtype))
    return stablehlo.optimization_barrier([constant]) if value.made_up else constant
