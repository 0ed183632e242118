"""The `.xplane.pb` format: planes (devices) hold lines (streams), which hold events (kernels), which hold stats.

The file is one protobuf message, `XSpace` in OpenXLA's xplane.proto. A protobuf library would load all of it, and
takes microseconds to hand over each stat. So the file is mapped into memory, and the events of a line are decoded a
batch at a time with NumPy.
"""

import mmap
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

BATCH = 2**14  # events that are decoded together
MAX_BATCHES = 64  # only the last million events of a line are decoded, which bounds memory
ABSENT = -1  # in the place of a stat that an event lacks

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5  # protobuf's wire types
_LONGEST_VARINT = 10

# Field numbers, by message.
_SPACE_PLANES = 1
_NAME = 2  # of a plane, a line and all metadata
_PLANE_LINES, _PLANE_EVENT_METADATA, _PLANE_STAT_METADATA, _PLANE_STATS = 3, 4, 5, 6
_MAP_KEY, _MAP_VALUE = 1, 2
_METADATA_STATS = 5
_LINE_TIMESTAMP_NS, _LINE_EVENTS = 3, 4
_EVENT_METADATA, _EVENT_OFFSET_PS, _EVENT_DURATION_PS, _EVENT_STATS = 1, 2, 3, 4
_STAT_METADATA, _STAT_UNSIGNED, _STAT_SIGNED, _STAT_TEXT, _STAT_REFERENCE = 1, 3, 4, 5, 7


class CorruptProfile(ValueError):
    """The bytes are not a whole `XSpace`."""


@dataclass(frozen=True)
class Message:
    """A stretch of the file that holds a protobuf message or a string. Iterating gives its (field number, value)."""

    data: mmap.mmap
    start: int
    end: int

    def __bytes__(self) -> bytes:
        return self.data[self.start : self.end]

    def __str__(self) -> str:
        return bytes(self).decode(errors="replace")

    def __iter__(self) -> Iterator[tuple[int, "int | Message"]]:
        at = self.start
        while at < self.end:
            number, value, at = self.field(at)
            yield number, value

    def field(self, at: int) -> tuple[int, "int | Message", int]:
        """Returns the number and the value of the field at a position of the file, and the position after it."""
        tag, at = self._varint(at)
        number, wire = tag >> 3, tag & 7
        if not number or wire not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise CorruptProfile
        if wire == _VARINT:
            return number, *self._varint(at)
        size, at = self._varint(at) if wire == _DELIMITED else (8 if wire == _FIXED64 else 4, at)
        if at + size > self.end:
            raise CorruptProfile
        return number, Message(self.data, at, at + size), at + size

    def _varint(self, at: int) -> tuple[int, int]:
        value = 0
        for index, byte in enumerate(self.data[at : min(at + _LONGEST_VARINT, self.end)]):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, at + index + 1
        raise CorruptProfile

    def children(self, wanted: int) -> Iterator["Message"]:
        """Yields the messages or strings in one field."""
        return (value for number, value in self if number == wanted and isinstance(value, Message))

    def numbers(self, wanted: int) -> Iterator[int]:
        """Yields the integers in one field, packed or not."""
        for number, value in self:
            if number == wanted and isinstance(value, int):
                yield value
            elif number == wanted and isinstance(value, Message):
                at = value.start
                while at < value.end:
                    packed, at = value._varint(at)
                    yield packed

    def header(self) -> Iterator[tuple[int, "int | Message"]]:
        """Yields the first three fields. They hold the name and a line's start, and millions may follow them."""
        return (field for _, field in zip(range(3), self, strict=False))

    @property
    def name(self) -> str:
        """The name of a plane, a line or a piece of metadata."""
        return str(dict(self.header()).get(_NAME, ""))

    def release(self) -> None:
        """Drops the pages that have been read from the process's memory. They would add up to the file's size."""
        if hasattr(self.data, "madvise"):  # Windows has none
            self.data.madvise(mmap.MADV_DONTNEED)


class Events(NamedTuple):
    """Events as arrays. `Plane.text` gives the strings that `name` and `stats` stand for."""

    start_ns: np.ndarray
    end_ns: np.ndarray
    name: np.ndarray
    stats: np.ndarray  # [event, stat]: a number, the code of a string, or `ABSENT`


class Plane:
    """One device of a profile, its host, or the table of its programs."""

    def __init__(self, message: Message) -> None:
        self.message, self.name = message, message.name
        self._texts: list[str] = []
        self._codes: dict[str, int] = {}

    @cached_property
    def lines(self) -> list[Message]:
        """A GPU's streams, or a TPU's tracks."""
        return list(self.message.children(_PLANE_LINES))

    @cached_property
    def stats(self) -> dict[str, int | str | Message]:
        """What the plane says of itself, such as `device_vendor`."""
        return self._stats(self.message.children(_PLANE_STATS))

    def attachments(self, stat: str) -> Iterator[tuple[str, Message]]:
        """Yields the name of each kind of event whose metadata has bytes in `stat`, with those bytes."""
        for metadata in self._event_metadata.values():
            if isinstance(value := self._stats(metadata.children(_METADATA_STATS)).get(stat), Message):
                yield metadata.name, value

    def text(self, code: int) -> str:
        """Returns the string that a value of `Events` stands for. A number is written out, and `ABSENT` is empty."""
        if code == ABSENT:
            return ""
        return str(code) if code >= 0 else self._texts[ABSENT - 1 - code]

    def events(self, lines: Iterable[Message], stats: Sequence[str] = ()) -> tuple[Events, bool]:
        """Returns the events of some lines with the named stats, and whether earlier ones were left out for size."""
        ids = {name: key for key, name in self._stat_names.items()}
        wanted = [ids.get(stat, ABSENT) for stat in stats]
        parts = [Events(np.zeros(0), np.zeros(0), np.zeros(0, int), np.zeros((0, len(stats)), int))]
        since_ns = -np.inf
        for line in lines:
            origin_ns = dict(line.header()).get(_LINE_TIMESTAMP_NS, 0)
            if not isinstance(origin_ns, int):
                raise CorruptProfile
            batches = deque(_batches(line), MAX_BATCHES + 1)
            if cut := len(batches) > MAX_BATCHES:
                batches.popleft()
            parts += [self._decode(line, *batch, origin_ns, wanted) for batch in batches]
            if cut:
                since_ns = max(since_ns, parts[-MAX_BATCHES].start_ns.min())
        kept = np.concatenate([part.start_ns for part in parts]) >= since_ns
        return Events(*(np.concatenate(column)[kept] for column in zip(*parts, strict=True))), bool(since_ns > -np.inf)

    def _table(self, number: int) -> dict[int, Message]:
        entries = map(dict, self.message.children(number))
        pairs = ((entry.get(_MAP_KEY, 0), entry.get(_MAP_VALUE)) for entry in entries)
        return {key: value for key, value in pairs if isinstance(key, int) and isinstance(value, Message)}

    @cached_property
    def _stat_names(self) -> dict[int, str]:
        """Strings that are used many times are kept here too, and a stat refers to them."""
        return {key: entry.name for key, entry in self._table(_PLANE_STAT_METADATA).items()}

    @cached_property
    def _event_metadata(self) -> dict[int, Message]:
        return self._table(_PLANE_EVENT_METADATA)

    def _stats(self, stats: Iterable[Message]) -> dict[str, int | str | Message]:
        found: dict[str, int | str | Message] = {}
        for stat in stats:
            name = ""
            for number, value in stat:
                if number == _STAT_METADATA and isinstance(value, int):
                    name = self._stat_names.get(value, "")
                elif number == _STAT_REFERENCE and isinstance(value, int):
                    found[name] = self._stat_names.get(value, "")
                else:
                    found[name] = value
        return found

    def _code(self, text: str) -> int:
        if text not in self._codes:
            self._codes[text] = ABSENT - 1 - len(self._texts)
            self._texts.append(text)
        return self._codes[text]

    @cached_property
    def _name_codes(self) -> dict[int, int]:
        return {key: self._code(metadata.name) for key, metadata in self._event_metadata.items()}

    def _decode(self, line: Message, starts: np.ndarray, ends: np.ndarray, origin_ns: int, wanted: list[int]) -> Events:
        raw = line.data[starts[0] : ends[-1]] + bytes(2 * _LONGEST_VARINT + 1)
        data = np.frombuffer(raw, np.uint8)
        line.release()
        event, number, value, at = _fields(data, starts - starts[0], ends - starts[0])
        plain = np.zeros((_EVENT_STATS, len(starts)), np.int64)
        plain[number[number < _EVENT_STATS], event[number < _EVENT_STATS]] = value[number < _EVENT_STATS]
        keys, key_of = np.unique(plain[_EVENT_METADATA], return_inverse=True)
        names = np.array([self._name_codes.get(key, ABSENT) for key in keys.tolist()])[key_of]

        # A stat's first field says which one it is, so only the wanted ones are decoded further.
        is_stat = number == _EVENT_STATS
        event, at, ends = event[is_stat], at[is_stat], (at + value)[is_stat]
        stat_ids, at = _varints(data, at + 1) if wanted else (at, at)
        stats = np.full((len(starts), len(wanted)), ABSENT)
        for column, stat_id in enumerate(wanted):
            chosen = stat_ids == stat_id
            stat, number, value, text_at = _fields(data, at[chosen], ends[chosen])
            found = np.where(np.isin(number, (_STAT_UNSIGNED, _STAT_SIGNED)), np.maximum(value, ABSENT), ABSENT)
            keys, key_of = np.unique(value[number == _STAT_REFERENCE], return_inverse=True)
            codes = [self._code(self._stat_names.get(key, "")) for key in keys.tolist()]
            found[number == _STAT_REFERENCE] = np.array(codes, int)[key_of]
            spans = zip(text_at[number == _STAT_TEXT].tolist(), value[number == _STAT_TEXT].tolist(), strict=True)
            found[number == _STAT_TEXT] = [self._code(raw[i : i + size].decode(errors="replace")) for i, size in spans]
            stats[event[chosen][stat], column] = found
        start_ns = origin_ns + plain[_EVENT_OFFSET_PS] / 1000
        return Events(start_ns, start_ns + np.maximum(plain[_EVENT_DURATION_PS], 0) / 1000, names, stats)


def planes(data: mmap.mmap) -> list[Plane]:
    """Returns the planes of a mapped file. Raises `CorruptProfile` if it is cut short or is something else."""
    return [Plane(message) for message in Message(data, 0, len(data)).children(_SPACE_PLANES)]


def _batches(line: Message) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the positions at which a line's events start and end, `BATCH` events at a time."""
    data, at, last = line.data, line.start, line.end - 2
    event_tag = _LINE_EVENTS << 3 | _DELIMITED
    while at < line.end:
        bounds: list[int] = []
        for _ in range(BATCH):
            # This is the one loop that sees every event, so it reads the usual lengths, of one or two bytes, itself.
            if at < last and data[at] == event_tag and (size := data[at + 1]) < 0x80:
                bounds += at + 2, (at := at + 2 + size)
            elif at < last and data[at] == event_tag and (high := data[at + 2]) < 0x80:
                bounds += at + 3, (at := at + 3 + (size & 0x7F | high << 7))
            elif at < line.end:
                number, value, at = line.field(at)
                bounds += (value.start, value.end) if number == _LINE_EVENTS and isinstance(value, Message) else ()
            else:
                break
        if at > line.end:
            raise CorruptProfile
        line.release()
        if bounds:
            yield np.array(bounds[::2]), np.array(bounds[1::2])


def _varints(data: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the numbers that start at many positions, and the positions after them."""
    first = data[at]
    values, after, longer = (first & 0x7F).astype(np.int64), at + 1, np.flatnonzero(first >= 0x80)
    for shift in range(7, 7 * _LONGEST_VARINT, 7):
        byte = data[after[longer]]
        values[longer] |= (byte & 0x7F).astype(np.int64) << shift
        after[longer] += 1
        if not (longer := longer[byte >= 0x80]).size:
            break
    return values, after


def _fields(data: np.ndarray, at: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, ...]:
    """Decodes many small messages in step: the first field of each, then the second, and so on.

    Returns:
        For every field, the index of its message, its number, its value or length, and the position of its contents.
    """
    found = [(np.zeros(0, int),) * 4]
    message = np.arange(len(at))
    while (unfinished := at < ends).any():
        message, at, ends = message[unfinished], at[unfinished], ends[unfinished]
        tag, at = _varints(data, at)
        value, after = _varints(data, at)
        wire = tag & 7
        ways = [wire == _VARINT, wire == _DELIMITED, wire == _FIXED64, wire == _FIXED32]
        at = np.select(ways, [after, after + value, at + 8, at + 4], ends + 1)
        if np.any((at > ends) | (tag < 8) | (wire == _DELIMITED) & (value.view(np.uint64) > len(data))):
            raise CorruptProfile
        found.append((message, tag >> 3, value, after))
    return tuple(map(np.concatenate, zip(*found, strict=True)))
