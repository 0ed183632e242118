"""HLO text to a Module. Every pattern here takes time linear in its input."""

import itertools
import re
from collections.abc import Iterator

from meshlens.roofline.errors import InputError
from meshlens.roofline.units import show_bytes

from .module import TABLES, Computation, Frames, Instruction, Module
from .syntax import (
    ARRAY,
    MAX_INSTRUCTIONS,
    MAX_NESTING,
    MAX_TEXT_BYTES,
    STRING,
    check_lines,
    closing_parenthesis,
    collector_paused,
    open_brackets,
    parse_attributes,
    parse_shape,
)

HOW_TO_DUMP = "Run with XLA_FLAGS=--xla_dump_to=DIR and give DIR, or save `jitted.lower(*args).compile().as_text()`."

_MAX_HEADERS = 10_000  # places at which a module may start
_TELLING_CHARACTERS = 1_000_000  # at the start of a text, which show what it is
_NAME = r"[\w.\-]++"
_MODULE = re.compile(r"(?m)(?:^|(?<=[ \t\]]))HloModule[ \t]++([^\s,]++)(?=[ \t]*+(?:[,\r]|$))")
_STABLEHLO = re.compile(r"\b(?:stablehlo|mhlo)\.\w|\bfunc\.func\b|^module @|^ML\SR")
_COMPUTATION = re.compile(rf"\s*+(ENTRY\s++)?%?({_NAME})\s*+[({{]")
_ASSIGNMENT = re.compile(rf"\s*+(?:ROOT\s++)?%?{_NAME}\s*+=\s*+(?:\(|\w++\[)")
_INSTRUCTION = re.compile(
    rf"\s*+(ROOT\s++)?%?({_NAME})\s*+=\s*+({ARRAY}|\(.*?\)(?=\s++[a-z][\w-]*+\())\s++([a-z][\w-]*+)\((?:([^()]*+)\))?"
)
_METADATA = re.compile(rf', metadata=\{{((?:[^"}}]++|{STRING})*+)\}}?')
_COMMENT = re.compile(rf"({STRING})|//.*")
_MARKED_OPERAND = re.compile(r"%([\w.\-#]++)")
_BARE_OPERAND = re.compile(r"/\*[^*]*+\*/|\w++\[[^\[\]]*+\](?:\{[^{}]*+\})?|([\w.\-#]++)")
_CALL_KEYS = ("condition", "body", "calls", "to_apply", "select", "scatter", "true_computation", "false_computation")
_CALL_LISTS = ("branch_computations", "called_computations")
_CALLS = re.compile(r"(?:body|calls|to_apply|select|computations?)=")


def parse_module(text: str) -> Module:
    """Parses the first module in `text`. Lines above it and below it, such as a log's, are ignored.

    Raises `InputError`, with the line's number, for text that is truncated, too large or not HLO.
    """
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"The HLO text is over the limit of {show_bytes(MAX_TEXT_BYTES)}. Scan over repeated layers.")
    check_lines(max(text.count("\n"), text.count("\r")))
    text = text.removeprefix("\ufeff")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not (header := next(_headers(text), None)):
        raise InputError(f"{_what_it_is(text[:_TELLING_CHARACTERS])} {HOW_TO_DUMP}")
    parser = _Parser(text[header.end() :].split("\n"), text.count("\n", 0, header.end()) + 1)
    try:
        with collector_paused():
            return parser.module(header[1])
    except EOFError as missing:
        raise InputError(f"The HLO module is truncated: {missing}. Give the whole file.") from None
    except ValueError as error:
        raise InputError(f"Cannot read line {parser.line_number} of the HLO text: {error}. {HOW_TO_DUMP}") from None


def module_names(text: str) -> list[str]:
    """Returns the name of every module in `text`, in order."""
    return [header[1] for header in _headers(text.removeprefix("\ufeff"))]


def _headers(text: str) -> Iterator[re.Match[str]]:
    starts = (found.start() for found in re.finditer("HloModule", text))  # far quicker than searching for the header
    return filter(None, (_MODULE.match(text, start) for start in itertools.islice(starts, _MAX_HEADERS)))


def _what_it_is(text: str) -> str:
    if not text.strip():
        return "The input is empty."
    if "\0" in text:
        return "The input is binary, not HLO text."
    if _STABLEHLO.search(text):
        return "This is StableHLO, which is not partitioned yet and holds no collectives: compile it first."
    return "This is not HLO text: it has no `HloModule` line."


class _Parser:
    def __init__(self, lines: list[str], first_line: int) -> None:
        self.lines = lines
        self.first_line = self.line_number = first_line
        self.position = 0  # of the next line to read
        self.computations: dict[str, Computation] = {}
        self.depth: dict[Computation, int] = {}
        self.expanded: dict[Computation, int] = {}  # instructions, with every call written out

    def module(self, name: str) -> Module:
        attributes = parse_attributes(self._statement())
        frames, entry = Frames(), None
        table: dict[str, str] = {}
        while self.position < len(self.lines):
            line = self.lines[self.position].strip()
            if (head := _COMPUTATION.match(line)) and not line[0].isdigit() and (not entry or line.endswith("{")):
                computation = self._computation(head[2])
                entry = computation if head[1] else entry
                continue
            if entry and line:
                break
            if line in TABLES:
                table = frames.tables[line]
            elif line[:1].isdigit():
                number, _, table[number] = line.partition(" ")
            self.position += 1
        if not entry:
            raise EOFError("it has no ENTRY computation")
        return Module(name, attributes, self.computations, entry, frames)

    def _statement(self) -> str:
        """The next line, joined with those that continue it."""
        lines, start = self.lines, self.position
        self.line_number, self.position = self.first_line + start, start + 1
        if self.position < len(lines) and _ASSIGNMENT.match(lines[self.position]) and "//" not in lines[start]:
            return lines[start]
        parts = [_uncommented(lines[start])]
        depth = open_brackets(parts[0])
        while depth > 0 or parts[-1].endswith((",", "=")) or self._continues():
            if self.position == len(lines):
                raise EOFError("it ends in the middle of a line")
            if _ASSIGNMENT.match(lines[self.position]):
                raise ValueError("it is incomplete")
            if line := _uncommented(lines[self.position]):
                parts.append(line)
                depth += open_brackets(line)
            self.position += 1
        return " ".join(parts)

    def _continues(self) -> bool:
        return self.position < len(self.lines) and self.lines[self.position].lstrip().startswith(",")

    def _body(self, name: str) -> Iterator[str]:
        """The statements between a computation's braces."""
        lines, in_header = self.lines, True
        while self.position < len(lines):
            line = lines[self.position].lstrip()
            if in_header and not _ASSIGNMENT.match(line):
                in_header = not _uncommented(line).endswith("{")
            elif line.startswith("}"):
                self.position += 1
                return
            elif line and not line.startswith("//"):
                in_header = False
                statement = self._statement()
                if self.position == len(lines):
                    break
                yield statement
                continue
            self.position += 1
        raise EOFError(f"it ends inside the computation {name[:60]}, before the end of ENTRY")

    def _computation(self, name: str) -> Computation:
        computation = Computation(name)
        known: dict[str, Instruction] = {}
        root = None
        for statement in self._body(name):
            if not (match := _INSTRUCTION.match(statement)):
                raise ValueError(f"{statement.strip()[:60]!r} is not an instruction")
            instruction = self._instruction(match, computation, known)
            known[instruction.name] = instruction
            computation.instructions.append(instruction)
            if match[1]:
                root = instruction
        if not computation.instructions:
            raise ValueError(f"the computation {name[:60]} is empty")
        computation.root = root or computation.instructions[-1]
        computation.parameters.sort(key=lambda parameter: int(parameter.literal))
        self._check_size(computation)
        self.computations[name] = computation
        return computation

    def _instruction(self, match: re.Match[str], parent: Computation, known: dict[str, Instruction]) -> Instruction:
        _, name, shape, opcode, inside = match.groups()
        statement, end = match.string, match.end()
        if inside is None:
            close = closing_parenthesis(statement, end)
            inside, end = statement[end:close], close + 1
        rest, metadata = statement[end:], ""
        if found := _METADATA.search(rest):
            rest, metadata = rest[: found.start()] + rest[found.end() :], found[1]
        instruction = Instruction(name, opcode, parse_shape(shape), [], parent, "", rest, metadata)
        if opcode in ("constant", "parameter"):
            instruction.literal = inside
            if opcode == "parameter":
                parent.parameters.append(instruction)
            return instruction
        for word in (_MARKED_OPERAND if "%" in inside else _BARE_OPERAND).findall(inside):
            if word:
                operand = known.get(word) or _tuple_element(word, known)
                instruction.operands.append(operand)
                operand.users.append(instruction)
        if rest and _CALLS.search(rest):
            self._link_callees(instruction)
        return instruction

    def _link_callees(self, instruction: Instruction) -> None:
        attributes = instruction.attributes
        written = " ".join(attributes[key] for key in _CALL_KEYS + _CALL_LISTS if key in attributes)
        names = re.findall(_NAME, written)
        if missing := [name for name in names if name not in self.computations]:
            raise ValueError(f"it calls {missing[0][:60]}, which is not defined above it")
        instruction.called = tuple(self.computations[name] for name in names)
        for computation in instruction.called:
            computation.callers.append(instruction)

    def _check_size(self, computation: Computation) -> None:
        callees = [callee for instruction in computation.instructions for callee in instruction.called]
        self.depth[computation] = 1 + max((self.depth[callee] for callee in callees), default=0)
        self.expanded[computation] = len(computation.instructions) + sum(self.expanded[callee] for callee in callees)
        if self.depth[computation] > MAX_NESTING:
            raise ValueError(f"computations nest past the limit of {MAX_NESTING} levels")
        if self.expanded[computation] > MAX_INSTRUCTIONS:
            raise ValueError(f"with its calls expanded, it is past the limit of {MAX_INSTRUCTIONS:,} instructions")


def _uncommented(line: str) -> str:
    return (_COMMENT.sub(lambda match: match[1] or "", line) if "//" in line else line).strip()


def _tuple_element(word: str, known: dict[str, Instruction]) -> Instruction:
    """`%pair#1` stands for a get-tuple-element, which is added here so that every version gives the same Module."""
    name, *path = word.split("#")
    if name not in known:
        raise ValueError(f"it uses {name[:60]}, which is not defined above it")
    whole = known[name]
    for index in path:
        name = f"{name}#{index}"
        if name not in known:
            if int(index) >= len(whole.shape.elements):
                raise ValueError(f"{name[:60]} is outside its tuple")
            shape = whole.shape.elements[int(index)]
            known[name] = Instruction(name, "get-tuple-element", shape, [whole], whole.parent, "", f", index={index}")
            whole.users.append(known[name])
            whole.parent.instructions.append(known[name])
        whole = known[name]
    return whole
