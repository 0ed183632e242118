"""The cluster as the script sees it: one process that holds every device."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.extend import backend

from ..compiler import private
from ..compiler.devices import Device


class _Backend:
    """The CPU's backend, with the platform and the devices of the cluster."""

    def __init__(self, client: Any, stand_ins: list[Device]) -> None:
        self._client, self.platform = client, stand_ins[0].platform
        self.devices = self.local_devices = stand_ins.copy
        self.device_count = self.local_device_count = stand_ins.__len__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)


def install(stand_ins: list[Device]) -> None:
    """Makes `stand_ins` the devices of every backend but the CPU's."""
    client, use_by_default = backend.get_backend("cpu"), jax.default_device

    def devices(backend: Any = None) -> list[Any]:
        return client.devices() if backend == "cpu" else list(stand_ins)

    def local_devices(process_index: Any = None, backend: Any = None, host_id: Any = None) -> list[Any]:
        return devices(backend)

    def device_count(backend: Any = None) -> int:
        return len(devices(backend))

    listings = {"devices": devices, "local_devices": local_devices}
    for name, stand_in in (listings | dict.fromkeys(("device_count", "local_device_count"), device_count)).items():
        private.replace(name, stand_in)
        setattr(jax, name, stand_in)
    private.replace("default_device", lambda: client.devices()[0])  # where the small operations really run
    private.replace("backend", lambda platform=None: client)
    backend.get_backend = lambda platform=None: client if platform == "cpu" else _Backend(client, stand_ins)  # type: ignore[assignment]
    private.replace("started", lambda: False)  # JAX refuses some settings once it has
    private.replace("device_mesh", _device_mesh)
    mesh_utils.create_device_mesh = _device_mesh  # type: ignore[assignment]
    mesh_utils.create_hybrid_device_mesh = _hybrid_device_mesh  # type: ignore[assignment]
    jax.default_backend = lambda: stand_ins[0].platform
    jax.default_device = lambda device: use_by_default(None)  # type: ignore[assignment]
    jax.distributed.initialize = jax.distributed.shutdown = lambda *args, **keywords: None  # type: ignore[assignment]


def _device_mesh(mesh_shape: Sequence[int], devices: Sequence[Device] | None = None, **_: Any) -> np.ndarray:
    """Row by row, as JAX lays a mesh on GPUs. On a torus the pricer finds each axis's place from the shape."""
    devices = jax.devices() if devices is None else devices
    if math.prod(mesh_shape) != len(devices):
        raise ValueError(f"Number of devices {len(devices)} must equal the product of mesh_shape {tuple(mesh_shape)}")
    return np.array(devices).reshape(mesh_shape)


def _hybrid_device_mesh(
    mesh_shape: Sequence[int], dcn_mesh_shape: Sequence[int], devices: Sequence[Device] | None = None, **_: Any
) -> np.ndarray:
    """Each block of `mesh_shape` takes consecutive devices."""
    rank = len(mesh_shape)
    blocks = _device_mesh((*dcn_mesh_shape, *mesh_shape), devices)
    paired = blocks.transpose([place for axis in range(rank) for place in (axis, rank + axis)])
    return paired.reshape(np.multiply(dcn_mesh_shape, mesh_shape))
