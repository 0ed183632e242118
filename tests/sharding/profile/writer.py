"""Writes profiles as XLA's profiler does, from HLO text and a timeline, by OpenXLA's xplane.proto."""

from typing import NamedTuple

from jaxlib import _hlo

H100 = {"device_vendor": "Nvidia", "gpu_device_name": "NVIDIA H100 80GB HBM3"}


class Event(NamedTuple):
    name: str
    start_us: float
    duration_us: float
    stats: dict = {}  # noqa: RUF012


def varint(number):
    low, rest = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + varint(rest) if rest else bytes([low])


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


def plane(name, lines=None, stats=None, attachments=None, *, references=True):
    """`lines` has the events of each line. Strings in stats are written in place, or as references to a table."""
    kinds, names = {}, {}

    def key(table, text):
        return table.setdefault(text, len(table) + 1)

    def stat(number, label, value):
        if isinstance(value, str) and references:
            return field(number, field(1, key(names, label)) + field(7, key(names, value)))
        return field(number, field(1, key(names, label)) + field({int: 4, str: 5, bytes: 6}[type(value)], value))

    def event(name, start_us, duration_us, stats):
        times = field(2, round(start_us * 1e6)) + field(3, round(duration_us * 1e6))
        return field(4, field(1, key(kinds, name)) + times + b"".join(stat(4, *item) for item in stats.items()))

    parts = [field(2, name)]
    for line, events in (lines or {}).items():
        parts.append(field(3, field(2, line) + field(3, 1000) + b"".join(event(*one) for one in events)))
    attached = {key(kinds, kind): stat(5, "Hlo Proto", proto) for kind, proto in (attachments or {}).items()}
    own = [stat(6, *item) for item in (stats or {}).items()]
    for number, table in ((4, kinds), (5, names)):
        for text, index in table.items():
            metadata = field(1, index) + field(2, text) + (attached.get(index, b"") if number == 4 else b"")
            parts.append(field(number, field(1, index) + field(2, metadata)))
    return field(1, b"".join([*parts, *own]))


def programs(texts, partitions=1):
    """The plane that holds each program's `HloProto`, from its text by a name such as `jit_step(3)`."""
    assignment = field(
        15,
        field(1, 1)
        + field(2, partitions)
        + b"".join(field(3, field(1, varint(device))) for device in range(partitions)),
    )
    modules = {name: _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto() for name, text in texts.items()}
    return plane("/host:metadata", attachments={name: field(1, proto + assignment) for name, proto in modules.items()})


def kernel(instruction, start_us, duration_us, name=None, program=3, **stats):
    labels = {"hlo_op": instruction, "hlo_module": "jit_step", "program_id": program}
    return Event(name or instruction.replace(".", "_"), start_us, duration_us, labels | stats)
