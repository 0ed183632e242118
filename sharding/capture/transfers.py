"""The ways that a script puts data on devices, or moves it between them and between processes. Nothing is copied."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, Sharding

from ..compiler import private
from .arrays import as_phantom, new_phantom, origin_of, place
from .calls import Calls
from .cluster import SimulatedDevice, for_real, is_simulated, prefers_host, runs_for_real
from .holdings import users_line
from .imports import after_import
from .values import MAX_COMPUTED, MAX_SMALL, resized, size_of, source_of


def install_transfers(calls: Calls) -> None:
    """Replaces JAX's transfers, and its exchanges between processes."""
    private.replace("transfer", partial(_transfer, private.transfer, calls))
    private.replace("transfer_parts", partial(_transfer_parts, private.transfer_parts))
    private.replace("array_from_callback", partial(_from_callback, private.array_from_callback))
    private.replace("full", partial(_full, private.full))
    jax.lax.full = private.full
    jax.make_array_from_callback = private.array_from_callback
    jax.make_array_from_single_device_arrays = partial(_from_parts, jax.make_array_from_single_device_arrays)
    after_import("orbax.checkpoint._src.serialization.serialization", _skip_reads)

    private.replace("pmap_to_global", partial(_pmap_to_global, private.pmap_to_global))
    private.replace("pmap_to_local", partial(_pmap_to_local, private.pmap_to_local))
    multihost_utils.host_local_array_to_global_array_p.def_impl(_to_global)
    multihost_utils.global_array_to_host_local_array_p.def_impl(_to_local)
    multihost_utils._handle_array_process_allgather = _gather_from_processes
    multihost_utils.broadcast_one_to_all = lambda in_tree, is_source=None: jax.tree.map(np.asarray, in_tree)
    multihost_utils.assert_equal = lambda in_tree, fail_message="": None


def _transfer(real: Callable[..., Any], calls: Calls, *arrays: Any, **columns: Sequence[Any]) -> list[Any]:
    """`jax.device_put`. A small array that names none of the cluster's devices is really put on the CPU."""
    results = []
    for position, (array, target) in enumerate(zip(arrays, columns["devices"], strict=True)):
        sharding, phantom = _sharding_for(array, target), as_phantom(array)
        on_host = not is_simulated(sharding) and (sharding is not None or prefers_host())
        small = size_of(array) <= (MAX_COMPUTED if on_host else MAX_SMALL)
        if runs_for_real() or (phantom is None and small and not is_simulated(sharding)):
            with for_real():
                results += real(array, **{name: column[position : position + 1] for name, column in columns.items()})
        elif phantom is not None and sharding is None:
            results.append(array)
        else:
            placed = place(jax.typeof(array), sharding or private.on_one_device(calls.cluster.default_device()))
            if phantom is None:
                results.append(
                    new_phantom(placed, source_of(array), committed=is_simulated(sharding), where=users_line())
                )
            else:
                results.append(calls.move(array, placed, columns["copy_semantics"][position].name))
    return results


def _sharding_for(array: Any, target: Any) -> Sharding | None:
    """Returns None if the array may stay where it is."""
    target = getattr(target, "sharding", target)  # of a layout
    if isinstance(target, jax.Device):
        return private.on_one_device(target)
    if isinstance(target, jax.memory.Space) and as_phantom(array) is not None:
        return array.sharding.with_memory_kind("pinned_host" if target == jax.memory.Space.Host else "device")
    return target if isinstance(target, Sharding) else None


def _transfer_parts(
    real: Callable[..., Any], aval: Any, sharding: Sharding, parts: Sequence[Any], *args: Any, **keywords: Any
) -> Any:
    if not isinstance(sharding._device_assignment[0], SimulatedDevice):
        return real(aval, sharding, parts, *args, **keywords)
    return _assembled(aval.shape, sharding, parts, aval.dtype, keywords.get("committed", True))


def _from_callback(
    real: Callable[..., Any], shape: Any, sharding: Any, data_callback: Callable[[Any], Any], dtype: Any = None
) -> Any:
    """Asks for the first local part only, to learn the dtype."""
    shape, placement = tuple(shape), getattr(sharding, "sharding", sharding)
    if not is_simulated(placement) and math.prod(shape) <= MAX_COMPUTED:
        with for_real():
            return real(shape, sharding, data_callback, dtype)
    if placement._device_assignment[0].process_index:
        indices = list(placement.addressable_devices_indices_map(shape).values())[:1]
    else:  # the first device has the first part, and a map of all parts is slow to make
        sides = zip(placement.shard_shape(shape), shape, strict=True)
        indices = [tuple(slice(None) if part == whole else slice(0, part) for part, whole in sides)]
    return _assembled(shape, placement, [data_callback(index) for index in indices], dtype)


def _from_parts(
    real: Callable[..., Any], shape: Any, sharding: Any, arrays: Sequence[Any], *, dtype: Any = None
) -> Any:
    phantoms = [phantom for phantom in map(as_phantom, arrays) if phantom is not None]
    if not (phantoms or is_simulated(sharding)):
        return real(shape, sharding, arrays, dtype=dtype)
    for part in phantoms:
        part.allocation = None  # the whole takes their room over
    whole = _assembled(tuple(shape), sharding, arrays, dtype)
    for part in phantoms:
        part.allocation = as_phantom(whole).allocation  # type: ignore[union-attr]
    return whole


def _assembled(shape: tuple[int, ...], sharding: Any, parts: Sequence[Any], dtype: Any, committed: bool = True) -> Any:
    """Returns an array of which this process has the parts. It has a true value only if each is the whole."""
    first = jax.typeof(parts[0]) if parts else None
    source = source_of(parts[0]) if first is not None and first.shape == tuple(shape) else None
    aval = jax.core.ShapedArray(tuple(shape), dtype if first is None else first.dtype)
    return new_phantom(place(aval, sharding), source, origin_of(parts), committed, users_line())


def _full(real: Callable[..., Any], shape: Any, fill_value: Any, dtype: Any = None, *, sharding: Any = None) -> Any:
    """JAX's own heeds a concrete sharding only if the fill value is a real array. Optimizers' states depend on it."""
    if sharding is None or not sharding._is_concrete:
        return real(shape, fill_value, dtype, sharding=sharding)
    filled = real(shape, fill_value, dtype)
    if isinstance(filled, jax.core.Tracer):
        return filled
    if (phantom := as_phantom(filled)) is not None and phantom.allocation and phantom.sharding != sharding:
        phantom.allocation.lifetime.bytes = 0  # JAX never makes it whole
        return new_phantom(place(phantom.aval, sharding), phantom.source, where=users_line(), made_by=("full", 0))
    return jax.device_put(filled, sharding)


def _skip_reads(orbax: Any) -> None:
    """A script that resumes would read every weight. Orbax still reads scalars, such as the step's number."""

    async def read(stored: Any, **keywords: Any) -> Any:
        shape, dtype = keywords["global_shape"], keywords["dtype"] or stored.dtype.numpy_dtype
        if math.prod(shape) <= 1:
            return await real(stored, **keywords)
        placed = place(jax.core.ShapedArray(shape, np.dtype(dtype)), keywords["sharding"])
        return new_phantom(placed, made_by=("a checkpoint's restore", 0)), 0  # bytes read

    if hasattr(orbax, "DeserializationResult"):  # older versions return the array alone, and are left to read it
        real = orbax._read_and_create_array
        orbax._read_and_create_array = read


def _gather_from_processes(array: Any, tiled: bool) -> np.ndarray:
    """`process_allgather` of one array."""
    phantom = as_phantom(array)
    if phantom is not None and not phantom.is_fully_addressable:
        if not tiled:
            raise ValueError("Gathering global non-fully-addressable arrays only supports tiled=True")
        return np.asarray(phantom.viewed_as(phantom.shape, private.on_one_device(jax.local_devices()[0])))
    local, processes = np.asarray(array), jax.process_count()
    stacked = np.broadcast_to(local, (processes, *local.shape))
    if tiled and (local.ndim or processes == 1):
        return local if processes == 1 else stacked.reshape(processes * len(local), *local.shape[1:])
    return stacked


def _to_global(array: Any, *, global_mesh: Any, pspec: Any) -> Any:
    """Returns the array of all processes, of which this one has `array`."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return array
    aval = jax.typeof(array)
    shape = multihost_utils._local_to_global_aval(
        jax.core.ShapedArray(aval.shape, aval.dtype), global_mesh, pspec
    ).shape
    return _reshaped(array, shape, NamedSharding(global_mesh, pspec))


def _to_local(array: Any, *, global_mesh: Any, pspec: Any) -> Any:
    """Returns this process's part of an array."""
    if isinstance(array, jax.Array) and array.is_fully_addressable:
        return array
    aval = jax.typeof(array)
    shape = multihost_utils._global_to_local_aval(
        jax.core.ShapedArray(aval.shape, aval.dtype), global_mesh, pspec
    ).shape
    return _reshaped(array, shape, NamedSharding(global_mesh.local_mesh, pspec))


def _reshaped(array: Any, shape: tuple[int, ...], sharding: Sharding) -> Any:
    """Returns the same shards as a larger or smaller array. They share its memory if they lie as its own do."""
    aval, phantom = jax.typeof(array), as_phantom(array)
    placed = place(jax.core.ShapedArray(shape, aval.dtype), sharding)
    source = source_of(array) if shape == aval.shape else resized(source_of(array), aval, shape)
    shared = phantom.allocation if phantom is not None and phantom.placed.shard_bytes == placed.shard_bytes else None
    return new_phantom(placed, source, origin_of([array]), where=users_line(), shares=shared)


def _pmap_to_global(real: Callable[..., Any], arrays: list[Any], cached: Any, eager: bool, donated: Any) -> Any:
    if not eager or any(isinstance(array, jax.core.Tracer | jax.core.AbstractValue) for array in arrays[:1]):
        return real(arrays, cached, eager, donated)
    shardings = zip(arrays, cached.in_global_shardings, strict=True)
    return [_to_global(array, global_mesh=sharding.mesh, pspec=sharding.spec) for array, sharding in shardings]


def _pmap_to_local(real: Callable[..., Any], results: Any, cached: Any, eager: bool) -> Any:
    def local(array: Any) -> Any:
        sharding = array.sharding
        return _to_local(array, global_mesh=sharding.mesh, pspec=sharding.spec)

    if not eager or any(as_phantom(array) is None for array in jax.tree.leaves(results)):
        return real(results, cached, eager)
    return jax.tree.map(local, results)
