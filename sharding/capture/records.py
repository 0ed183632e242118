"""What passes between meshlens and the process that runs a script: plain data, since the two may differ in JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ..compiler.program import Program

EndingKind = Literal["repeated", "finished", "timed out", "failed"]


@dataclass(frozen=True, kw_only=True)
class Machines:
    """The one description of the cluster from which every JAX API answers the script, which is process 0."""

    devices: int
    devices_per_process: int
    devices_per_slice: int  # that share a `slice_index`: an NVLink domain, or a TPU slice
    platform: Literal["cuda", "rocm", "tpu"]
    device_kind: str
    memory_bytes: int
    compute_capability: str = ""  # of a GPU
    cores: int = 1  # of one device: a GPU's SMs, or a TPU's TensorCores
    slice_shape: tuple[int, ...] = ()  # a TPU slice's chips along each axis
    devices_per_chip: int = 1


@dataclass(frozen=True, kw_only=True)
class Request:
    """A script to run, and the cluster that it is to see."""

    script: str  # a path, or the name of a module
    is_module: bool = False
    args: tuple[str, ...] = ()
    machines: Machines
    step: str | None = None  # the name of the step's function, if the user gave it
    # Called in the script's process with the jit parameters of the step's main program. See `Capture.inspected`.
    inspect: Callable[[dict[str, Any]], Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Streamed:
    """An operation that needs no compile, since it is tiny, elementwise or a copy. The bytes are one device's."""

    mesh: dict[str, int]
    argument_bytes: int
    result_bytes: int
    donated_bytes: int = 0
    host_bytes: int = 0  # that it copies to or from the host


@dataclass(frozen=True, kw_only=True)
class Captured:
    """A jitted function or an eager operation, for arguments of certain shapes and shardings."""

    function: str
    program: Program | Streamed
    where: str = ""  # the script's line that first called it
    eager: bool = False
    multiplies: bool = False  # it has a matmul, a convolution or a custom kernel
    learns: bool = False  # it has a backward pass
    # The number of the device at each place of its mesh, row by row. Empty if they are in order.
    device_order: tuple[int, ...] = ()
    calls: int = 0  # until the step first repeated
    compiles: int = 1  # one for each set of argument shardings that it was called with


@dataclass(frozen=True)
class Held:
    """Arrays that the script keeps on a device while a program that does not take them runs."""

    name: str  # the script's variable
    where: str  # the line that made them
    bytes: int


@dataclass(frozen=True)
class StepPart:
    """One program's part in the step."""

    captured: Captured
    calls: int = 1
    held: tuple[Held, ...] = ()  # during the call when that is most, largest first


@dataclass(frozen=True, kw_only=True)
class Step:
    """All that runs from one update of the weights to the next."""

    parts: tuple[StepPart, ...]
    whole: bool  # the weights came back to it, so nothing that belongs to it was missed
    tokens: int | None = None  # in its batches, over all devices
    # If the batch changed shape: each shape seen, with the number of the first step that had it.
    shapes: tuple[tuple[int, str], ...] = ()
    priced_shape: str = ""
    settled: bool = True  # the shape had stopped changing when the script was stopped


@dataclass(frozen=True, kw_only=True)
class Ending:
    """Why a script's run came to an end, and what in it may make the report differ from a real run."""

    kind: EndingKind
    detail: str = ""  # the last line of its error
    traceback: str = ""
    early_read: str = ""  # where it first read a made-up value, if that was before its step
    eager_matmuls: int = 0  # on large arrays, after the last call of a jitted function
    refusals: tuple[str, ...] = ()  # what JAX would refuse on the real cluster, and was let pass
    setup_peak: tuple[Held, ...] = ()  # the most that the first device holds before the step


@dataclass(frozen=True)
class Capture:
    """One run of a script."""

    others: tuple[Captured, ...]  # the jitted functions outside its step, in the order of their first calls
    ending: Ending
    step: Step | None = None
    inspected: Any = None  # what `Request.inspect` returned
