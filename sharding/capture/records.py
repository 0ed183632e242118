"""What passes between meshlens and the process that runs a script."""

from dataclasses import dataclass
from typing import Any, Literal

from ..compiler.program import Program

REQUEST, CAPTURE = "request.pickle", "capture.pickle"  # their files in the process's scratch folder


@dataclass(frozen=True, kw_only=True)
class Ending:
    """Why a script's run came to an end, and what in it may make the reports differ from a real run."""

    kind: Literal["repeated", "finished", "saved", "timed out", "failed"]
    detail: str = ""  # what it was about to save, or the last line of its error
    traceback: str = ""
    kept: tuple[str, ...] = ()  # files that it would have overwritten or deleted
    early_read: str = ""  # where it first read a made-up value, if that was before its step
    eager_operations: int = 0  # on large arrays, between the step's last two calls
    eager_matmuls: int = 0  # on large arrays, after the last call of a program
    local_batch: tuple[int, ...] = ()  # the shape of the data that it took for one process's part of an array
    xla_flags: tuple[str, ...] = ()  # the GPU's options in its XLA_FLAGS


@dataclass(frozen=True, kw_only=True)
class Request:
    """A script to run, and the cluster that it is to see."""

    script: str  # a path, or the name of a module
    is_module: bool = False
    args: tuple[str, ...] = ()
    devices: int
    device: dict[str, Any]  # the fields of each stand-in device, but for its id
    step: str | None = None  # the name of the step's function, if the user gave it
    timeout_s: float


@dataclass(frozen=True, kw_only=True)
class Captured:
    """One program that the script compiled, as it was lowered for its last call."""

    function: str
    calls: int
    program: Program
    multiplies: bool  # it has a matmul, a convolution or a kernel of its own
    learns: bool  # it has a backward pass
    updates: bool  # it returns an array like one of the matrices that it takes
    repeated: bool = False  # the script was stopped because this program had become its step
    axis_order: tuple[str, ...] | None = None  # of its mesh over the devices' numbers, outermost first, if it has one
    compiles: int = 1  # the shardings of its arguments changed this many times, less one


@dataclass(frozen=True)
class Capture:
    """The programs of one run of a script, in the order of their first calls, and how the run ended."""

    programs: tuple[Captured, ...]
    ending: Ending
