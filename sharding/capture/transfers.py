"""The ways that a script puts data on devices. Each gives a phantom, and copies nothing."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from ..compiler import private
from ..compiler.devices import Device
from .arrays import as_phantom, is_computing, new_phantom, origins_of, size_of, source_of
from .imports import after_import
from .recorder import Recorder

MAX_REAL = 2**16  # the elements of an array that is allocated, if it is on no mesh


def install(first: Device) -> None:
    """Replaces JAX's transfers. An array that names no device lies on `first`."""
    private.replace("transfer", partial(_transfer, private.transfer, first))
    private.replace("transfer_parts", partial(_transfer_parts, private.transfer_parts))
    private.replace("array_from_callback", _from_callback)
    private.replace("full", partial(_full, private.full))
    jax.lax.full = private.full
    jax.make_array_from_callback = _from_callback
    jax.make_array_from_single_device_arrays = _from_parts
    after_import("orbax.checkpoint._src.serialization.serialization", _skip_reads)


def watch_local_data(recorder: Recorder) -> None:
    """Tells the recorder of data that the script takes for one process's part, where here it is the whole."""
    real = jax.make_array_from_process_local_data

    def from_local_data(sharding: Any, local_data: Any, global_shape: Any = None) -> Any:
        if global_shape is None:
            recorder.local_batch = max(map(np.shape, jax.tree.leaves(local_data)), key=math.prod)
        return real(sharding, local_data, global_shape)

    jax.make_array_from_process_local_data = from_local_data


def _transfer(real: Callable[..., Any], first: Device, *arrays: Any, **columns: Sequence[Any]) -> list[Any]:
    results = []
    for place, (array, target) in enumerate(zip(arrays, columns["devices"], strict=True)):
        sharding, phantom = _sharding_for(array, target), as_phantom(array)
        if is_computing() or (sharding is None and phantom is None and size_of(array) <= MAX_REAL):
            results += real(array, **{name: column[place : place + 1] for name, column in columns.items()})
        elif sharding is None and phantom is not None:
            results.append(array)
        else:
            placed, source = sharding or private.on_one_device(first), source_of(array)
            results.append(new_phantom(jax.typeof(array), placed, source, origins_of(array), sharding is not None))
    return results


def _transfer_parts(
    real: Callable[..., Any], aval: Any, sharding: Sharding, parts: Sequence[Any], *args: Any, **keywords: Any
) -> Any:
    if isinstance(sharding._device_assignment[0], Device):
        return _from_parts(aval.shape, sharding, parts, dtype=aval.dtype)
    return real(aval, sharding, parts, *args, **keywords)


def _sharding_for(array: Any, target: Any) -> Sharding | None:
    """Returns None if the array may stay where it is, as it may when it is sent to the host's CPU."""
    target = getattr(target, "sharding", target)  # of a layout
    if isinstance(target, Device):
        return private.on_one_device(target)
    if isinstance(target, jax.memory.Space) and as_phantom(array) is not None:
        return array.sharding.with_memory_kind("pinned_host" if target == jax.memory.Space.Host else "device")
    on_stand_ins = isinstance(target, Sharding) and isinstance(target._device_assignment[0], Device)
    return target if on_stand_ins else None


def _from_callback(shape: Any, sharding: Any, data_callback: Callable[[Any], Any], dtype: Any = None) -> Any:
    """Asks for the first part only, to learn the dtype."""
    sharding = getattr(sharding, "sharding", sharding)
    part_shape = sharding.shard_shape(tuple(shape))
    index = tuple(slice(None) if part == size else slice(0, part) for part, size in zip(part_shape, shape, strict=True))
    return _from_parts(shape, sharding, [data_callback(index)], dtype=dtype)


def _from_parts(shape: Any, sharding: Sharding, arrays: Sequence[Any], *, dtype: Any = None) -> Any:
    part = jax.typeof(arrays[0])
    source = source_of(arrays[0]) if part.shape == tuple(shape) else None
    return new_phantom(jax.core.ShapedArray(tuple(shape), dtype or part.dtype), sharding, source, origins_of(*arrays))


def _skip_reads(orbax: Any) -> None:
    """A script that resumes would read every weight. Orbax still reads scalars, such as the step's number."""

    async def read(stored: Any, **keywords: Any) -> Any:
        shape, dtype = keywords["global_shape"], keywords["dtype"] or stored.dtype.numpy_dtype
        if math.prod(shape) <= 1:
            return await real(stored, **keywords)
        return new_phantom(jax.core.ShapedArray(shape, np.dtype(dtype)), keywords["sharding"]), 0  # bytes read

    if hasattr(orbax, "DeserializationResult"):  # older versions return the array alone, and are left to read it
        real = orbax._read_and_create_array
        orbax._read_and_create_array = read


def _full(real: Callable[..., Any], shape: Any, fill_value: Any, dtype: Any = None, *, sharding: Any = None) -> Any:
    """JAX's own heeds a concrete sharding only if the fill value is a real array. Optimizers' states depend on it."""
    if sharding is None or not sharding._is_concrete:
        return real(shape, fill_value, dtype, sharding=sharding)
    filled = real(shape, fill_value, dtype)
    return filled if isinstance(filled, jax.core.Tracer) else jax.device_put(filled, sharding)
