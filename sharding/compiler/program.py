"""What goes into the compiler and what comes out, as plain values that can pass between processes."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from meshlens.roofline.errors import InputError

if TYPE_CHECKING:
    from ..hlo import Argument

MAX_LINE = 400


class CompileError(InputError):
    """XLA refused the program, crashed or ran out of time. The message is one line."""


class CompileTimeoutError(CompileError):
    """The compile ran out of time."""


@dataclass(frozen=True, kw_only=True)
class Program:
    """A function lowered for GPUs and not yet partitioned."""

    stablehlo: bytes
    mesh: dict[str, int]  # empty for one device
    arguments: "tuple[Argument, ...]"
    # For each argument and result, whether the compiler chooses its sharding.
    free_arguments: tuple[bool, ...]
    free_results: tuple[bool, ...]
    shardy: bool = True
    options: dict[str, Any] = field(default_factory=dict)  # the function's own `compiler_options`
    flags: dict[str, Any] = field(default_factory=dict)  # from the environment; any that XLA lacks is left out
    memory_fraction: float | None = None  # of a GPU's memory that JAX's allocator may take; None for all
    notes: tuple[str, ...] = ()

    @property
    def devices(self) -> int:
        """The number of devices that the program runs on."""
        return math.prod(self.mesh.values())


class XlaMemory(NamedTuple):
    """XLA's `memory_analysis()`, in bytes a device."""

    arguments: int
    outputs: int  # less those that reuse a donated argument
    temporaries: int


@dataclass(frozen=True, kw_only=True)
class Compiled:
    """A program as one device runs it, with what the compiler said and knew of it."""

    text: str  # the HLO module that one device runs
    log: str  # XLA's stderr
    mesh: dict[str, int]
    arguments: "tuple[Argument, ...]" = ()
    notes: tuple[str, ...] = ()
    memory: XlaMemory | None = None  # from the GPU compiler only

    @classmethod
    def of(cls, program: Program, text: str, log: str, memory: XlaMemory | None = None) -> "Compiled":
        """Makes the result of compiling `program` into the module `text`."""
        return cls(
            text=text, log=log, mesh=program.mesh, arguments=program.arguments, notes=program.notes, memory=memory
        )


def first_line(message: str) -> str:
    """Returns the first line of a message, cut to 400 characters."""
    line = message.strip().partition("\n")[0]
    return line if len(line) <= MAX_LINE else line[: MAX_LINE - 1] + "…"
