"""What users tell the reader that a module cannot: the cost of an opaque kernel, and how often a loop runs."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.io import split_settings
from meshlens.roofline.units import parse_count, parse_number

from .graph import Body, Op, OpCost
from .library_kernels import is_opaque, kernel_name
from .module import Module

T = TypeVar("T")
_KINDS = ("matmul", "attention", "other")
_KEYS = ("flops", "bytes", "kind")
_KERNEL_TEXT = re.compile(r"(.+?):(\w+=.*)")
_LOOP_TEXT = re.compile(r"(.+)(?:=|(?<!\.py):)([^=:]+)")
_OFFERED = 5  # names that a note lists


@dataclass(frozen=True)
class Declared:
    """Costs and counts by name. A name is one that a report lists as unknown, a `file.py:line` or a named scope."""

    kernels: tuple[tuple[str, OpCost], ...] = ()
    loops: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, kernel_costs: Any = None, loop_counts: Any = None) -> "Declared":
        """Checks and returns what a user gave, as mappings or as text. Raises `InputError` if it makes no sense.

        A kernel's cost is a `OpCost`, a mapping of its fields, or a number of FLOPs.

        Example:
            >>> given = Declared.of({"scan_fwd": {"flops": 2e12, "kind": "matmul"}}, {"decode.py:41": 256})
            >>> given == Declared.of(["scan_fwd:flops=2T,kind=matmul"], ["decode.py:41=256"])
            True
        """
        kernels = _entries(kernel_costs, _KERNEL_TEXT, "A kernel's cost", "my_kernel:flops=2T,bytes=1G")
        loops = _entries(loop_counts, _LOOP_TEXT, "A loop's count", "decode.py:41=256")
        return cls(
            tuple((name, _cost(name, cost)) for name, cost in kernels),
            tuple((name, parse_count(count, f"The count of the loop {name}")) for name, count in loops),
        )

    def apply(self, module: Module, entry: Body) -> list[str]:
        """Sets the costs and counts on the ops that they name, and returns a note for each name that fits none."""
        if not (self.kernels or self.loops):
            return []
        calls = [inner for op in entry.walk() for inner in op.inner or [op] if inner.opcode == "custom-call"]
        # A scope or a line may also hold calls to libraries, which keep their own cost unless they are named.
        calls = [call for call in calls if is_opaque(call) or kernel_name(call) in dict(self.kernels)]
        loops = [op for op in entry.walk() if op.opcode == "while" and op.trips is None]
        notes: list[str] = []
        for call, cost in _matches(self.kernels, calls, module, "kernel", notes):
            call.declared = cost
        for loop, count in _matches(self.loops, loops, module, "loop of unknown count", notes):
            loop.trips = count
        return notes


def _entries(given: Any, pattern: re.Pattern[str], what: str, example: str) -> Iterator[tuple[str, Any]]:
    if isinstance(given, Mapping):
        yield from ((str(name), value) for name, value in given.items())
        return
    several = isinstance(given, Iterable) and not isinstance(given, str)
    for text in given if several else [] if given is None else [given]:
        if not (match := pattern.fullmatch(str(text).strip())):
            raise InputError(f"{what} is written as in {example}, not as {text!r:.60}.")
        yield match[1].strip(), match[2]


def _cost(name: str, given: Any) -> OpCost:
    if isinstance(given, OpCost):
        given = {key: value for key, value in given._asdict().items() if value is not None}
    elif isinstance(given, str) and "=" in given:
        given = split_settings(given, f"The cost of {name}")
    elif not isinstance(given, Mapping):
        given = {"flops": given}
    if mistyped := [key for key in given if key not in _KEYS]:
        raise unknown("key of a kernel's cost", str(mistyped[0]), _KEYS)
    if (kind := given.get("kind", "matmul")) not in _KINDS:
        raise unknown("kind of kernel", str(kind), _KINDS)
    stated = (key for key in ("flops", "bytes") if key in given)
    amounts = {key: parse_number(given[key], f"{name}'s {key}", zero=True) for key in stated}
    return OpCost(amounts.get("flops", 0), amounts.get("bytes"), kind)


def _matches(
    named: tuple[tuple[str, T], ...], ops: list[Op], module: Module, what: str, notes: list[str]
) -> Iterator[tuple[Op, T]]:
    for name, value in named:
        found = [op for op in ops if _is_named(op, name, module)]
        yield from ((op, value) for op in found)
        if not found:
            names = list(dict.fromkeys(_usual_name(op, module) for op in ops))[:_OFFERED]
            offer = f"These are: {', '.join(names)}." if names else "The program has none."
            notes.append(f"No {what} is named {name}, so what was declared for it is not used. {offer}")


def _usual_name(op: Op, module: Module) -> str:
    return kernel_name(op) or module.where(op.source) or op.instruction.name


def _is_named(op: Op, name: str, module: Module) -> bool:
    place = "/" + module.where(op.source).replace("\\", "/")
    own = (kernel_name(op), op.instruction.name, *re.split(r"[/()]", op.scope))
    return name in own or place.endswith("/" + name.replace("\\", "/").lstrip("/"))
