"""The cluster as process 0 of a multi-host job sees it: devices, backend, meshes and the coordination service.

JAX's own functions (`jax.devices`, `process_count`, `mesh_utils`, `get_tpu_info` and so on) run unchanged, on a
simulated backend. The other processes are taken to do and say just what this one does.
"""

import contextlib
import itertools
import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.extend import backend
from jax.sharding import AxisType, Mesh

from ..compiler import private
from ..compiler.flags import memory_fraction
from .recorder import Recorder
from .records import Machines

HOST_CHIPS = (2, 2, 1)  # the block of a TPU slice that one host drives
PLATFORM_VERSIONS = {"cuda": "PJRT C API\ncuda 13000", "rocm": "PJRT C API\nrocm 70000", "tpu": "PJRT C API\nTFRT TPU"}
SHARED_MEMORY_BYTES = {"8.0": 166_912, "9.0": 232_448, "10.0": 232_448, "10.3": 232_448}  # a block's, by capability
OTHER_SHARED_MEMORY_BYTES = 101_376
KEY_WAIT_S = 5  # for another thread of the script to set a key

_this_thread = threading.local()


class DeviceMemory(str):
    """One of a device's memories. JAX both asks for its kind and compares it with one."""

    kind = property(str)


class SimulatedDevice:
    """Has what JAX and training scripts read from a `jax.Device`."""

    __class__ = property(lambda self: jax.Device)  # type: ignore[assignment]  # so that `isinstance` takes it for one

    def __init__(self, client: "SimulatedBackend", number: int, chip: Sequence[int] = ()) -> None:
        machines = client.machines
        self.client, self.id, self.platform, self.device_kind = client, number, client.platform, machines.device_kind
        self.process_index, local = divmod(number, machines.devices_per_process)
        self.host_id = self.task_id = self.process_index
        self.local_hardware_id = None if self.process_index else local
        self.slice_index, in_slice = divmod(number, machines.devices_per_slice)
        if self.platform == "tpu":
            self.coords, self.core_on_chip = list(chip), number % machines.devices_per_chip
            self.num_cores = machines.cores
        else:
            self.coords = [self.slice_index, in_slice // machines.devices_per_process, local]
            self.partition_index, self.core_count = self.slice_index, machines.cores
            self.compute_capability = machines.compute_capability
            self.device_vendor = "NVIDIA Corporation" if machines.platform == "cuda" else "Advanced Micro Devices, Inc"
            self.shared_memory_per_block_optin = SHARED_MEMORY_BYTES.get(
                machines.compute_capability, OTHER_SHARED_MEMORY_BYTES
            )

    def default_memory(self) -> DeviceMemory:
        """Returns the device's own memory."""
        return DeviceMemory("device")

    def addressable_memories(self) -> list[DeviceMemory]:
        """Returns the memories that an array can be put in."""
        return [DeviceMemory("device"), DeviceMemory("pinned_host"), DeviceMemory("unpinned_host")]

    memory = staticmethod(DeviceMemory)

    def memory_stats(self) -> dict[str, int]:
        """Returns the allocator's limit, and the bytes of the script's arrays. Temporaries are not counted."""
        if self.process_index:
            raise jax.errors.JaxRuntimeError("MemoryStats is only supported for addressable PjRt devices.")
        holdings, limit = self.client.recorder.holdings, self.client.machines.memory_bytes
        if self.platform == "gpu":
            limit = int(limit * (memory_fraction(os.environ, jax.__version_info__) or 1))
        sizes = [lifetime.bytes for lifetime in holdings.live_on(self.id)]
        self._peak_bytes = max(getattr(self, "_peak_bytes", 0), sum(sizes))
        return {
            "num_allocs": len(sizes),
            "bytes_in_use": sum(sizes),
            "peak_bytes_in_use": self._peak_bytes,
            "largest_alloc_size": max(sizes, default=0),
            "bytes_limit": limit,
            "bytes_reserved": 0,
            "peak_bytes_reserved": 0,
            "bytes_reservable_limit": limit,
            "largest_free_block_bytes": max(limit - sum(sizes), 0),
        }

    def __repr__(self) -> str:
        if self.platform == "gpu":
            return f"{self.client.machines.platform.title()}Device(id={self.id})"
        place = f"coords=({','.join(map(str, self.coords))}), core_on_chip={self.core_on_chip}"
        return f"TpuDevice(id={self.id}, process_index={self.process_index}, {place})"


class SimulatedBackend:
    """The cluster's PJRT client. What concerns no device is left to the CPU's."""

    def __init__(self, machines: Machines, recorder: Recorder, cpu: Any) -> None:
        self.machines, self.recorder, self.cpu = machines, recorder, cpu
        self.platform = "tpu" if machines.platform == "tpu" else "gpu"
        self.platform_version = PLATFORM_VERSIONS[machines.platform]
        chips = itertools.cycle(_chip_of_each_device(machines) or [()])
        self._devices = [SimulatedDevice(self, number, next(chips)) for number in range(machines.devices)]
        self.first_device = self._devices[0]
        # For each shape that `create_device_mesh` has laid on a torus, each device's number in row-major order.
        self._torus_orders: dict[tuple[int, ...], dict[int, int]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cpu, name)

    def devices(self) -> list[SimulatedDevice]:
        """Returns the devices of all processes."""
        return self._devices.copy()

    def local_devices(self) -> list[SimulatedDevice]:
        """Returns the devices of process 0."""
        return self._devices[: self.machines.devices_per_process]

    def device_count(self) -> int:
        """Returns how many devices all processes have."""
        return self.machines.devices

    def local_device_count(self) -> int:
        """Returns how many devices a process has."""
        return self.machines.devices_per_process

    def named(self, platform: Any = None) -> Any:
        """Returns the backend that JAX would have for a platform's name, or for none."""
        if not isinstance(platform, str | None):
            return platform
        if platform == "cpu":
            return self.cpu
        if platform in (None, self.platform, self.machines.platform):
            return self
        raise RuntimeError(f"Unknown backend {platform}. Available backends are {['cpu', self.machines.platform]}")

    def default_device(self) -> Any:
        """Returns where an array lies unless it is placed."""
        return self.cpu.devices()[0] if runs_for_real() or prefers_host() else self.first_device

    def create_device_mesh(self, real: Callable[..., np.ndarray], *args: Any, **keywords: Any) -> np.ndarray:
        """Calls JAX's own, and remembers the order that it chose on a torus."""
        devices = real(*args, **keywords)
        if self.platform == "tpu":
            numbers = [device.id for device in devices.flat]
            self._torus_orders.setdefault(devices.shape, {}).update(zip(numbers, sorted(numbers), strict=True))
        return devices

    def device_order(self, mesh: Mesh) -> tuple[int, ...]:
        """Returns the mesh's device numbers as the pricer counts them, or nothing if they are in order.

        The pricer lays a mesh whose devices are in order on a torus as `create_device_mesh` does.
        """
        numbers = mesh.device_ids.ravel().tolist()
        orders = [[order.get(number, number) for number in numbers] for order in self._torus_orders.values()]
        if any(order == sorted(order) for order in (numbers, *orders)):
            return ()
        return tuple(orders[-1] if orders else numbers)


def _chip_of_each_device(machines: Machines) -> list[tuple[int, ...]]:
    """Returns the coordinates of a TPU slice's devices, host by host, with x changing fastest."""
    if not machines.slice_shape:
        return []
    shape = (*machines.slice_shape, 1)[:3]
    block = tuple(map(math.gcd, shape, HOST_CHIPS))
    hosts = itertools.product(*(range(0, side, step) for side, step in zip(shape[::-1], block[::-1], strict=True)))
    offsets = list(itertools.product(*map(range, block[::-1])))
    chips = [(x + dx, y + dy, z + dz) for z, y, x in hosts for dz, dy, dx in offsets]
    return [chip for chip in chips for _ in range(machines.devices_per_chip)]


class Coordinator:
    """The client of JAX's coordination service, which Orbax and Levanter use for barriers and small messages."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._changed = threading.Condition()

    def key_value_set(self, key: str, value: Any, allow_overwrite: bool = False) -> None:
        """Stores a value."""
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def blocking_key_value_get(self, key: str, timeout_in_ms: int) -> Any:
        """Returns a value. Under a key that ends in another process's index, that is the value of process 0."""
        own = re.sub(r"\d+(?=\D*$)", "0", key)
        with self._changed:
            self._changed.wait_for(lambda: {key, own} & self._values.keys(), min(timeout_in_ms / 1000, KEY_WAIT_S))
        return self.key_value_try_get(key if key in self._values or own not in self._values else own)

    def key_value_try_get(self, key: str) -> Any:
        """Returns a value that is there already."""
        if key not in self._values:
            raise jax.errors.JaxRuntimeError(f"NOT_FOUND: No process has set the key {key}. Only process 0 runs here.")
        return self._values[key]

    def key_value_dir_get(self, key: str) -> list[tuple[str, Any]]:
        """Returns the keys and values under a prefix."""
        return [item for item in list(self._values.items()) if item[0].startswith(key.rstrip("/") + "/")]

    def key_value_delete(self, key: str) -> None:
        """Removes a key, and all under it."""
        for name in (key, *dict(self.key_value_dir_get(key))):
            self._values.pop(name, None)

    def key_value_increment(self, key: str, increment: int) -> int:
        """Adds to a counter, and returns it."""
        self.key_value_set(key, str(total := int(self._values.get(key, 0)) + increment))
        return total

    def get_live_nodes(self, process_ids: Sequence[int]) -> dict[int, int]:
        """Returns the incarnation of each process: none has failed."""
        return dict.fromkeys(process_ids, 0)

    def wait_at_barrier(self, *args: Any, **keywords: Any) -> None:
        """Returns at once."""

    connect = shutdown = wait_at_barrier
    key_value_set_bytes, blocking_key_value_get_bytes = key_value_set, blocking_key_value_get
    key_value_try_get_bytes, key_value_dir_get_bytes = key_value_try_get, key_value_dir_get


def runs_for_real() -> bool:
    """Returns whether this thread's operations really run, on the CPU."""
    return getattr(_this_thread, "real", False)


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    """Lets this thread's operations really run."""
    before, _this_thread.real = runs_for_real(), True
    try:
        yield
    finally:
        _this_thread.real = before


def prefers_host() -> bool:
    """Returns whether the script has made the CPU its default device, as data loaders do."""
    return _is_cpu(jax.config.jax_default_device)  # type: ignore[attr-defined]


def _is_cpu(device: Any) -> bool:
    return getattr(device, "platform", device) == "cpu"


def is_simulated(sharding: Any) -> bool:
    """Returns whether a sharding is on the cluster's devices, and not on the host's CPU or an abstract mesh."""
    concrete = isinstance(sharding, jax.sharding.Sharding) and sharding._is_concrete
    return concrete and isinstance(next(iter(sharding._device_assignment), None), SimulatedDevice)


def install_cluster(machines: Machines, recorder: Recorder) -> SimulatedBackend:
    """Makes a simulated backend JAX's default, for the rest of the process."""
    cluster = SimulatedBackend(machines, recorder, backend.get_backend("cpu"))
    private.replace("backend", cluster.named)
    private.replace("default_device", cluster.default_device)
    private.replace("started", lambda: False)  # JAX refuses some settings once it has
    backend.get_default_device = cluster.default_device
    backend.backends = lambda: {"cpu": cluster.cpu, machines.platform: cluster}
    for answer in (backend.get_backend, jax.local_devices, jax.process_count):
        answer.cache_clear()  # type: ignore[attr-defined]

    create_device_mesh, make_mesh, use_by_default = private.device_mesh, jax.make_mesh, jax.default_device
    private.replace(
        "device_mesh", lambda *args, **given: cluster.create_device_mesh(create_device_mesh, *args, **given)
    )
    mesh_utils.create_device_mesh = private.device_mesh
    jax.make_mesh = lambda *args, **given: _make_mesh(make_mesh, recorder, *args, **given)  # type: ignore[assignment]
    # JAX's C++ dispatch takes only a real device for the default.
    jax.default_device = lambda device: use_by_default(device if _is_cpu(device) else None)  # type: ignore[assignment]
    _join_processes(machines.devices // machines.devices_per_process)
    return cluster


def _make_mesh(real: Callable[..., Mesh], recorder: Recorder, *args: Any, **keywords: Any) -> Mesh:
    """Some versions of JAX refuse a mesh over several GPU nodes here. The mesh is plain, so it is priced anyway."""
    try:
        return real(*args, **keywords)
    except ValueError as refusal:
        if "multi-slice" not in str(refusal):
            raise
    recorder.let_pass(f"JAX {jax.__version__} refuses jax.make_mesh across nodes: use mesh_utils.create_device_mesh")
    devices = keywords.pop("devices", None) or jax.devices()
    names = ("axis_shapes", "axis_names", "axis_types")
    given = dict(zip(names, args, strict=False)) | keywords
    shape = given.get("axis_shapes") or given["axis_sizes"]
    types = given.get("axis_types") or (AxisType.Explicit,) * len(shape)
    return Mesh(
        mesh_utils.create_device_mesh(shape, devices[: math.prod(shape)]), given["axis_names"], axis_types=types
    )


def _join_processes(processes: int) -> None:
    """Several processes are joined from the start, as on a TPU, and a single one once the script asks."""
    state = private.distributed_state

    def initialize(*args: Any, **keywords: Any) -> None:
        state.client = state.client or Coordinator()
        state.num_processes, state.coordinator_address = processes, "localhost:0"
        state.preemption_sync_manager = SimpleNamespace(reached_sync_point=lambda step: False, shutdown=lambda: None)

    state.initialize, state.shutdown = initialize, lambda: None
    jax.distributed.initialize = initialize
    if processes > 1:
        initialize()
