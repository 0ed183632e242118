"""An HLO module as written: computations, instructions, and the source lines that made them."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .syntax import Shape, integers, parse_attributes

_LIBRARY = re.compile(
    r"[/\\](?:site|dist)-packages[/\\](?!meshlens[/\\]sharding[/\\](?:model|train))|^<frozen|[/\\]jax[/\\]_src[/\\]"
)
_FRAMEWORK = re.compile(r"[/\\](?:jax|jaxlib|flax|optax|chex|equinox|haiku|jaxtyping|transformer_engine)[/\\]")
_OURS = re.compile(r"[/\\]sharding[/\\](?:compiler|capture)[/\\]")
_FRAME_ID = re.compile(r"stack_frame_id=(\d{1,18})")
_SOURCE = re.compile(r'source_file="([^"]*+)"(?: source_line=(\d+))?')
_FIELD = re.compile(r"(\w++)=(\d{1,18})")
_ESCAPED_BYTES = re.compile(r"(?:\\[0-3][0-7]{2})+|\\(.)")
_MAX_DEPTH = 200

TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
_OP_NAME = re.compile(r'op_name="((?:[^"\\]++|\\.)*+)"')
_MAX_STEPS = 6  # a combined collective lies between a few instructions that have no source either


# From an instruction's metadata to the line of the user's code that made it.


def unescape(text: str) -> str:
    """Decodes a string as XLA writes it, with C's escapes and UTF-8 bytes in octal."""

    def original(match: re.Match[str]) -> str:
        return match[1] or bytes(int(byte, 8) for byte in match[0].split("\\")[1:]).decode(errors="replace")

    return _ESCAPED_BYTES.sub(original, text) if "\\" in text else text


@dataclass
class Frames:
    """The stack-frame tables above a module's computations. Rows stay text until they are asked for."""

    tables: dict[str, dict[str, str]] = field(default_factory=lambda: {name: {} for name in TABLES})
    _found: dict[int, str] = field(default_factory=dict)

    def where(self, metadata: str) -> str:
        """Returns `file:line` of the innermost frame in `metadata` that is not a library's, or an empty string."""
        if match := _FRAME_ID.search(metadata):
            frame = int(match[1])
            if frame not in self._found:
                self._found[frame] = _users_frame(self._stack(frame))
            if self._found[frame]:
                return self._found[frame]
        match = _SOURCE.search(metadata)
        return f"{unescape(match[1])}:{match[2] or 0}" if match else ""

    def _stack(self, frame: int) -> list[str]:
        # The first frame has no parent, which is 0. Some versions print every parent one too high.
        excess = self._row("StackFrames", 1).get("parent_frame_id", 0)
        stack: list[str] = []
        while (row := self._row("StackFrames", frame)) and len(stack) < _MAX_DEPTH:
            location = self._row("FileLocations", row.get("file_location_id", 0))
            if file := self.tables["FileNames"].get(str(location.get("file_name_id"))):
                stack.append(f"{unescape(file[1:-1])}:{location.get('line', 0)}")
            parent = row.get("parent_frame_id", 0) - excess
            frame = parent if parent < frame and file else 0
        return stack

    def _row(self, table: str, number: int) -> dict[str, int]:
        return {key: int(value) for key, value in _FIELD.findall(self.tables[table].get(str(number), ""))}


def _users_frame(stack: list[str]) -> str:
    """Code outside installed packages comes first; then an installed model, before the framework that it calls."""
    inside = itertools.dropwhile(_OURS.search, stack)  # our stand-ins, which the program called
    traced = itertools.takewhile(lambda place: not _OURS.search(place), inside)  # the rest only asked for the trace
    ranked = sorted(traced, key=lambda place: (bool(_LIBRARY.search(place)), _is_framework(place)))
    return ranked[0] if ranked else ""


def _is_framework(place: str) -> bool:
    return bool(_LIBRARY.search(place) and _FRAMEWORK.search(place))


class Argument(NamedTuple):
    """One parameter of a module as its caller gave it, before partitioning."""

    size: int  # elements over all devices
    axes: tuple[str, ...] | None  # that it is split along; None where the compiler chooses
    dims: tuple[tuple[str, ...], ...] = ()  # the same axes, by the dimension that they split


@dataclass(eq=False, slots=True, repr=False)
class Instruction:
    """One line of a computation, such as `%sum = f32[8] add(%a, %b)`, linked to its operands and its users."""

    name: str
    opcode: str
    shape: Shape
    operands: list["Instruction"]
    parent: "Computation"
    literal: str = ""  # a constant's value or a parameter's number
    attribute_text: str = ""  # all that follows the operands, less the metadata
    metadata: str = ""
    called: tuple["Computation", ...] = ()  # a loop's are (condition, body); a conditional's are its branches
    users: list["Instruction"] = field(default_factory=list)

    @property
    def attributes(self) -> Mapping[str, str]:
        """Returns the `key=value` pairs that follow the operands, with each value as it is written."""
        return parse_attributes(self.attribute_text)

    def integers(self, attribute: str) -> tuple[int, ...]:
        """Returns the numbers in an attribute such as `dimensions={0,2}`, or none when it is absent."""
        return integers(self.attributes.get(attribute, ""))

    @property
    def target(self) -> str:
        """Returns the name of the function that a custom call calls, and an empty string for other opcodes."""
        return self.attributes.get("custom_call_target", "").strip('"')

    @property
    def op_name(self) -> str:
        """Returns JAX's name stack. Inside a `shard_map` it is relative to that of the calling instruction."""
        match = _OP_NAME.search(self.metadata)
        return unescape(match[1]) if match else ""

    def __repr__(self) -> str:
        operands = self.literal[:40] or ", ".join(operand.name for operand in self.operands)
        return f"{self.name} = {self.shape} {self.opcode}({operands})"


@dataclass(eq=False, repr=False)
class Computation:
    """A function in a module: its entry, a loop's body or condition, a branch, a fusion or a reducer."""

    name: str
    instructions: list[Instruction] = field(default_factory=list)  # operands come before their users
    parameters: list[Instruction] = field(default_factory=list)  # by number
    callers: list[Instruction] = field(default_factory=list)
    root: Instruction = field(init=False)

    def __repr__(self) -> str:
        return f"<computation {self.name}, {len(self.instructions)} instructions>"


@dataclass(eq=False, repr=False)
class Module:
    """A parsed HLO module. Its shapes are those of one device once it has been partitioned."""

    name: str
    attributes: Mapping[str, str]  # of the `HloModule` line
    computations: dict[str, Computation]  # callees come before their callers
    entry: Computation
    frames: Frames

    @property
    def scheduled(self) -> bool:
        """Returns whether the compiler is done, so that kernels are fused and stand in the order in which they run."""
        return self.attributes.get("is_scheduled") == "true"

    def instructions(self) -> Iterator[Instruction]:
        """Yields the instructions of every computation."""
        for computation in self.computations.values():
            yield from computation.instructions

    def where(self, instruction: Instruction) -> str:
        """Returns the `file:line` of the user's code that made `instruction`, or an empty string.

        An instruction that the compiler made takes the line of a user, an operand or its caller.
        """
        if place := self.frames.where(instruction.metadata):
            return place
        near = (*instruction.users[:4], *instruction.operands[:4], *instruction.parent.callers[:1])
        behind, ahead = (
            _along(instruction, lambda current: current.operands),
            _along(instruction, lambda current: current.users),
        )
        others = itertools.chain(near, behind, ahead)
        return next(filter(None, (self.frames.where(other.metadata) for other in others)), "")

    def __repr__(self) -> str:
        return f"<module {self.name}, {len(self.computations)} computations>"


def _along(instruction: Instruction, link: Callable[[Instruction], list[Instruction]]) -> Iterator[Instruction]:
    """A line of first operands or first users, with the ends of those that are fusions."""
    for _ in range(_MAX_STEPS):
        if instruction.opcode == "fusion" and instruction.called:
            yield from instruction.called[0].instructions[:-_MAX_STEPS:-1]
        if not link(instruction):
            return
        instruction = link(instruction)[0]
        yield instruction
