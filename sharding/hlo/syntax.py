"""The lexical parts of HLO text, such as brackets, attribute lists and shapes, and the limits on its size."""

import gc
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache

from meshlens.roofline.errors import InputError
from meshlens.roofline.workload.layout import MAX_GPUS

MAX_TEXT_BYTES = 256_000_000
MAX_LINES = 4_000_000
MAX_NESTING = 64  # of tuples, and of computations that call each other
MAX_INSTRUCTIONS = 2_000_000  # with every call expanded
MAX_DEVICES = MAX_GPUS
MAX_ELEMENTS = 2**62  # of one array
MAX_RUNS = 2**62  # of one instruction in a step
STRING = r'"(?:[^"\\]++|\\.)*+"?'
# Brackets with nothing nested in them go by in one token, and so do long lists of those, such as device ids.
_FLAT = r'(?:\{[^{}"]*+\}(?:,(?=\{))?)++|\[[^\[\]"]*+\]'
_ATTRIBUTE_TOKEN = re.compile(rf",\s*+([\w-]++)=|{STRING}|{_FLAT}|([{{(\[])|([}})\]])")
_STRING = re.compile(STRING)
_PARENTHESIS = re.compile(r"[()]")
_INTEGER = re.compile(r"-?\d+")
ARRAY = r"[a-z]\w*+\[[^\]]*+\](?:\{[^}]*+\})?"
_TOKEN = re.compile(rf"/\*[^*]*+\*/|({ARRAY}|[^\s,])")
_PARTS = re.compile(r"(\w+)\[([\d\s,<=]*)\](.*)")
_BITS = re.compile(r"(?:bf|[fsuc])(\d{1,3})(?:e\d\w*)?")
_WITHOUT_WIDTH = {"pred": 8, "token": 0, "opaque": 0}
_ON_CHIP = re.compile(r":T\(.*S\([1-46-9]\)")  # only TPUs have tiles. On a GPU, S(1) is HBM set aside for collectives
HOST_SPACE = "S(5)"


# Input past these is refused before it can exhaust time or memory.


def check_lines(count: int) -> None:
    """Raises `InputError` if a text has more lines than the largest module that can be read."""
    if count > MAX_LINES:
        raise InputError(f"The text is over the limit of {MAX_LINES:,} lines. Check that it is HLO.")


# Keeps Python's cycle collector from walking a large graph again and again while it is being built.


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the cycle collector off inside the `with` block, and then puts it back as it was."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def integers(text: str) -> tuple[int, ...]:
    """Returns every whole number in `text`, in order."""
    return tuple(map(int, _INTEGER.findall(text)))


def open_brackets(line: str) -> int:
    """Returns how many more brackets the line opens than it closes, outside strings."""
    bare = _STRING.sub("", line)
    return sum(map(bare.count, "{([")) - sum(map(bare.count, "})]"))


def closing_parenthesis(text: str, start: int) -> int:
    """Returns the index at which the parenthesis that opened just before `start` closes."""
    depth = 1
    for match in _PARENTHESIS.finditer(text, start):
        depth += 1 if match[0] == "(" else -1
        if not depth:
            return match.start()
    raise ValueError("a parenthesis is never closed")


@lru_cache(maxsize=1024)
def parse_attributes(text: str) -> Mapping[str, str]:
    """Returns the values of `, key=value, key=value` by key, each as it is written."""
    attributes, key, start, depth = {}, "", 0, 0
    for match in _ATTRIBUTE_TOKEN.finditer(text):
        if match.lastindex == 2:
            depth += 1
        elif match.lastindex == 3:
            depth -= 1
        # `device_ids` follows a top-level comma, but belongs to the replica groups before it.
        elif match.lastindex == 1 and not depth and match[1] != "device_ids":
            attributes[key] = text[start : match.start()].strip()
            key, start = match[1], match.end()
    attributes[key] = text[start:].strip()
    del attributes[""]
    return attributes


def setting(config: str, key: str) -> str | None:
    """Returns the value of `key` at any depth of a backend config, or None. A list keeps its brackets.

    The config may be JSON, escaped JSON or an MLIR dictionary.
    """
    pattern = rf'\b{key}[\\"]*+\s*+[:=]\s*+[\\"]*+(\[[^\[\]]*+\]|[\w.+-]++)'
    match = re.search(pattern, config.replace("\\22", '"'))  # MLIR's way to write a quote
    return match[1] if match else None


# The type of an HLO value: `bf16[8,128]{1,0}`, or a tuple of such.


@dataclass(frozen=True)
class Shape:
    """The element type and dimensions of an array, or the shapes in a tuple."""

    dtype: str  # XLA's name, or "tuple"
    dims: tuple[int, ...] = ()
    elements: tuple["Shape", ...] = ()  # of a tuple
    on_host: bool = False
    on_chip: bool = False  # in a TPU's vector or scalar memory

    @cached_property
    def size(self) -> int:
        """Returns the number of elements of an array."""
        return math.prod(self.dims)

    @cached_property
    def bytes(self) -> int:
        """Returns the bytes that the array takes, or all the arrays of a tuple. Padding is not counted."""
        if self.dtype == "tuple":
            return sum(element.bytes for element in self.elements)
        return -(-self.size * bits(self.dtype) // 8)

    @cached_property
    def leaves(self) -> tuple["Shape", ...]:
        """Returns the arrays in a tuple, in order and at any depth. An array is its own only leaf."""
        if self.dtype == "tuple":
            return tuple(leaf for element in self.elements for leaf in element.leaves)
        return (self,)

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """Returns where each element of a tuple starts among the leaves, and where the last one ends."""
        starts = [0]
        for element in self.elements:
            starts.append(starts[-1] + len(element.leaves))
        return tuple(starts)

    def __str__(self) -> str:
        if self.dtype == "tuple":
            return f"({', '.join(map(str, self.elements))})"
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


def bits(dtype: str) -> int:
    """Returns the width of an element type, such as 16 for `bf16`. Raises `ValueError` for an unknown name."""
    if dtype in _WITHOUT_WIDTH:
        return _WITHOUT_WIDTH[dtype]
    if not (match := _BITS.fullmatch(dtype)):
        raise ValueError(f"{dtype[:40]!r} is not an element type")
    return int(match[1])


@lru_cache(maxsize=4096)
def parse_shape(text: str) -> Shape:
    """Parses text such as `(bf16[8,128]{1,0}, s32[])`. Raises `ValueError` on anything but one whole shape."""
    if not text.startswith("("):
        return _parse_array(text)
    open_tuples: list[list[Shape]] = [[]]
    for token in filter(None, _TOKEN.findall(text)):
        if token == "(":
            open_tuples.append([])
            if len(open_tuples) > MAX_NESTING + 1:
                raise ValueError(f"tuples nest past the limit of {MAX_NESTING} levels")
        elif token == ")" and len(open_tuples) > 1:
            elements = tuple(open_tuples.pop())
            open_tuples[-1].append(Shape("tuple", elements=elements))
        else:
            open_tuples[-1].append(parse_shape(token))
    if len(open_tuples) != 1 or len(open_tuples[0]) != 1:
        raise ValueError("a tuple's brackets do not match")
    return open_tuples[0][0]


def _parse_array(text: str) -> Shape:
    if not (match := _PARTS.fullmatch(text)) or len(match[2]) > 1000:
        raise ValueError(f"{text[:40]!r} is not a shape of known size")
    dtype, dims, layout = match.groups()
    bits(dtype)
    # A dynamic dimension, `<=8`, takes the room of its bound.
    sizes = tuple(map(int, re.findall(r"\d+", dims)))
    shape = Shape(dtype, sizes, on_host=HOST_SPACE in layout, on_chip=bool(_ON_CHIP.search(layout[:200])))
    if math.prod(filter(None, shape.dims)) > MAX_ELEMENTS:
        raise ValueError(f"{text[:40]} is past the limit of {MAX_ELEMENTS:.1e} elements")
    return shape
