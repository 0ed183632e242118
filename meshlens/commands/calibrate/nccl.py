"""Parses the logs of nccl-tests: their rows and ranks, among launcher prefixes and NCCL's debug lines."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from meshlens.roofline.errors import InputError
from meshlens.roofline.io import read_text
from meshlens.roofline.workload.layout import MAX_GPUS

MAX_LINE = 600

_DECORATION = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\[[^\]]{1,80}\]<std(?:out|err)>:|^\s*\d+: |\[\d{1,6}\]")
_DEBUG = re.compile(r"(?:[A-Za-z][\w.-]{0,99}:\d+:\d+ (?:\S+ )?)?NCCL (?:INFO|WARN|TRACE|version)")
_PROGRAM = re.compile(r"(?<![a-z_])([a-z_]+)_perf")
_RANK = re.compile(
    r"Rank\s+(\d{1,6})\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+\s*(?:\[\S*\])?\s*(.*)"
)
_TYPE = r"u?int\d*|half|float|double|bfloat16|fp?8\w+"
_NUMBER = r"\d+(?:\.\d*)?(?:e[+-]?\d{1,2})?"
_ROW_START = re.compile(rf"(?<![\w.])(?P<bytes>\d{{1,15}})\s+\d+\s+(?:{_TYPE})\b")
_CHECK = r"N/A|\d+(?:(?:\.\d+)?e[+-]?\d+)?"
_IN_PLACE = re.compile(rf"(?<!\S)(?=({_NUMBER}) (\d+\.\d*) \d+\.\d* ({_CHECK})(?!\S))")  # time, algbw, busbw and check
_FAILED = re.compile(r"Out of bounds values : \d+ FAILED")
# Older versions print no root, and for some programs no reduction. Newer ones can add columns after each check.
_ROW = re.compile(
    rf"{_ROW_START.pattern}(?:\s+(?P<op>[a-z]+))?(?:\s+(?P<root>-?\d+))??\s+(?P<us>{_NUMBER})\s+\d+\.\d*\s+"
    rf"(?P<bus>\d+\.\d*)\s+(?P<check>{_CHECK})(?!\S)(?P<rest>.*)"
)


class LogRow(NamedTuple):
    """One size of a test, with its time out of place."""

    bytes: int
    time_s: float
    bus_bytes_per_s: float
    op: str | None
    rooted: bool
    checked: bool
    checked_in_place: bool
    wrong: bool


class Rank(NamedTuple):
    """One GPU in a test's list of devices."""

    number: int
    group: str | None
    host: str
    gpu: str


@dataclass
class LogTable:
    """What a log holds of one test. `damaged` has the lines of rows that cannot be read."""

    line: int = 0
    program: str = ""
    ranks: list[Rank] = field(default_factory=list)
    rows: list[LogRow] = field(default_factory=list)
    damaged: list[int] = field(default_factory=list)
    ranks_cut: bool = False  # someone has replaced part of the list with dots
    failed: bool = False  # its last lines say that values were wrong


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Numbered lines. A row is printed in pieces, so a debug line can land inside it; the pieces are joined again."""
    started = ""
    for number, raw in enumerate(text.split("\n"), 1):
        if "NCCL " in raw and not _ROW_START.search(raw, 0, MAX_LINE):
            continue
        line = " ".join(_DECORATION.sub(" ", raw[:MAX_LINE]).split())
        if debug := _DEBUG.search(line):
            started += " " + line[: debug.start()]
        elif line:
            if started and (_ROW_START.search(line) or not line[0].isdigit()):
                yield number - 1, started
                started = ""
            yield number, f"{started} {line}"
            started = ""


def find_tables(text: str) -> list[LogTable]:
    """Returns the tables of a log in order, with any that have no rows."""
    tables = [LogTable()]

    def unfilled() -> LogTable:
        if tables[-1].rows:
            tables.append(LogTable())
        return tables[-1]

    for number, line in _lines(text):
        if (row := _row(line)) and row.bytes:
            tables[-1].line = tables[-1].line or number
            tables[-1].rows.append(row)
        elif not row and _ROW_START.search(line):
            tables[-1].damaged.append(number)
        elif rank := _RANK.search(line):
            unfilled().ranks.append(Rank(int(rank[1]), rank[2], rank[3], rank[4]))
        elif tables[-1].ranks and not tables[-1].rows and re.search(r"\.\.\.|…", line):
            tables[-1].ranks_cut = True
        elif _FAILED.search(line):
            tables[-1].failed = True
        elif "nThread" in line:
            unfilled().ranks.clear()  # those of a run that failed before its first row
        elif "busbw" in line:
            unfilled()
        elif "#" in line and "Collective test" in line and (program := _PROGRAM.search(line)):
            (tables[-1] if "concluded" in line else unfilled()).program = program[1]
        elif " -" in line and (program := _PROGRAM.search(line)):  # the command, as the shell echoed it
            unfilled().program = program[1]
    return tables


def _row(line: str) -> LogRow | None:
    if not (match := _ROW.search(line)) or not float(match["us"]):
        return None
    return LogRow(
        bytes=int(match["bytes"]),
        time_s=float(match["us"]) * 1e-6,
        bus_bytes_per_s=float(match["bus"]) * 1e9,
        op=match["op"],
        rooted=int(match["root"] or -1) >= 0,
        checked=match["check"] != "N/A",
        checked_in_place="N/A" not in match["rest"],
        wrong=any(check != "N/A" and float(check) >= 1 for check in (match["check"], *_in_place_check(match))),
    )


def _in_place_check(row: re.Match[str]) -> list[str]:
    """Other columns may come before and after it, so it is known by a time and a bandwidth that agree."""
    return [
        check
        for us, gb_s, check in _IN_PLACE.findall(row["rest"])
        if math.isclose(float(gb_s) * float(us) * 1e3, int(row["bytes"]), rel_tol=0.02, abs_tol=11 * float(us))
    ][:1]


MAX_LOG_BYTES = 200_000_000  # NCCL_DEBUG=INFO on a thousand GPUs
PROGRAMS = {
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "alltoall": "all-to-all",
    "sendrecv": "collective-permute",
}


@dataclass(frozen=True)
class Test:
    """One table: a collective on one set of GPUs, at several sizes."""

    __test__ = False

    origin: str
    kind: str
    gpus: int  # in one group
    hosts: tuple[str, ...]  # of each of those GPUs; empty if the log does not list them all
    gpu_names: tuple[str, ...]
    times_s: tuple[tuple[int, float], ...]  # bytes of the full buffer, and seconds out of place


def bus_factor(kind: str, gpus: int) -> float:
    """Returns the bus bandwidth over bytes a second, as nccl-tests defines it."""
    return 1.0 if kind == "collective-permute" else (gpus - 1) / gpus * (2 if kind == "all-reduce" else 1)


def load_tests(path: str | Path, gpus: int | None = None) -> tuple[list[Test], list[str]]:
    """Reads a log file, as `parse_tests` reads its text."""
    return parse_tests(read_text(path, limit_bytes=MAX_LOG_BYTES), str(path), gpus)


def parse_tests(text: str, name: str, gpus: int | None = None) -> tuple[list[Test], list[str]]:
    """Returns the tests in a log, and notes on what was left out. `gpus` serves tables that list too few devices."""
    tables = [table for table in find_tables(text) if table.rows]
    if not tables:
        raise InputError(
            f"{name} holds no nccl-tests table. Give the text that all_reduce_perf or its like prints, with its "
            "size, count, type, time and busbw columns."
        )
    tests, notes = [], []
    for table in tables:
        origin = f"{name}, line {table.line}"
        size = _group_size(table, origin, gpus)
        if reason := _unusable(table, size):
            notes.append(f"{origin}: left out, because {reason}.")
            continue
        kind = _kind(table, size, origin, Path(name).name if len(tables) == 1 else "")
        rows = [row for row in table.rows if _adds_up(row, kind, size)]
        if damaged := len(table.damaged) + len(table.rows) - len(rows):
            notes.append(f"{origin}: left out {damaged} of its rows, which are cut short or do not add up.")
        hosts = tuple(rank.host for rank in _first_group(table))
        names = tuple(dict.fromkeys(rank.gpu for rank in table.ranks if rank.gpu))
        times_s = tuple((row.bytes, row.time_s) for row in rows)
        tests += [Test(origin, kind, size, hosts if len(hosts) == size else (), names, times_s)] if rows else []
    return tests, notes


def _first_group(table: LogTable) -> list[Rank]:
    """NCCL_TESTS_SPLIT runs equal groups side by side."""
    return [rank for rank in table.ranks if rank.group == table.ranks[0].group]


def _group_size(table: LogTable, origin: str, gpus: int | None) -> int:
    numbers = [rank.number for rank in table.ranks]
    if len(set(numbers)) < len(numbers):
        raise InputError(
            f"{origin}: several processes call themselves rank {numbers[0]}, so each ran alone. "
            "Build nccl-tests with MPI=1 and run it again."
        )
    listed = len(_first_group(table)) if numbers and len(numbers) > max(numbers) else None
    stated = gpus if gpus and 1 <= gpus <= MAX_GPUS else None
    # A list may have lost its end without a trace, and one --gpus serves all logs, so the bus bandwidth decides.
    sizes = [size for size in ((stated, listed) if table.ranks_cut else (listed, stated)) if size]
    if not sizes or (table.ranks_cut and not stated and 2 * _most_agreeing(table, sizes[0]) <= len(table.rows)):
        raise InputError(
            f"{origin}: the log does not list the GPUs that ran this test. Keep all of its '# Rank' lines, or give "
            "their number with --gpus."
        )
    return max(sizes, key=lambda size: _most_agreeing(table, size))


def _agreeing(table: LogTable, gpus: int) -> dict[str, int]:
    """For each kind of collective, how many rows add up if the table is of that kind."""
    return {kind: sum(_adds_up(row, kind, gpus) for row in table.rows) for kind in PROGRAMS.values()}


def _most_agreeing(table: LogTable, gpus: int) -> int:
    return max(_agreeing(table, gpus).values())


def _unusable(table: LogTable, gpus: int) -> str | None:
    if gpus < 2:
        return "it ran on one GPU"
    if table.program and table.program.replace("_", "") not in PROGRAMS:
        return f"a training step has no {table.program}"
    if not table.program and any(row.rooted for row in table.rows):
        return "a training step has no collective with a root"
    if table.failed or any(row.wrong for row in table.rows):
        return "nccl-tests found wrong values in its results"
    return None


def _adds_up(row: LogRow, kind: str, gpus: int) -> bool:
    """Whether the printed bus bandwidth follows from the size and the time, to the digits that were printed."""
    expected = row.bytes / row.time_s * bus_factor(kind, gpus)
    return math.isclose(expected, row.bus_bytes_per_s, rel_tol=0.01, abs_tol=0.011e9)


def _kind(table: LogTable, gpus: int, origin: str, file_name: str) -> str:
    """Most versions do not print their own name, so the bus bandwidth, the file's name and the columns decide."""
    agreeing = _agreeing(table, gpus)
    possible = [kind for kind, count in agreeing.items() if count == max(agreeing.values())]
    named = PROGRAMS.get(table.program.replace("_", ""))
    if 2 * max(agreeing.values()) <= len(table.rows) or (named and named not in possible):
        raise InputError(
            f"{origin}: busbw does not follow from size and time for {named or 'any collective'} on {gpus:,} GPUs. "
            "Check the number of GPUs, and give the table as nccl-tests printed it."
        )
    squeezed = re.sub(r"[^a-z]", "", file_name.lower())
    by_name = [kind for program, kind in PROGRAMS.items() if program in squeezed]
    for hint in ([named], by_name, possible, _by_columns(table.rows[-1])):
        if len(left := [kind for kind in possible if kind in hint]) == 1:
            return left[0]
    raise InputError(
        f"{origin}: this table could be {' or '.join(left or possible)}. Save it alone in a file named after its "
        "program, such as all_gather_perf.txt."
    )


def _by_columns(row: LogRow) -> list[str]:
    """The programs built on sends have no in-place form, so they print N/A for its check."""
    reduces = row.op not in (None, "none")
    sends, others = (
        ["all-to-all", "collective-permute"],
        ["all-reduce", "reduce-scatter"] if reduces else ["all-gather"],
    )
    if not row.checked:
        return others + sends[reduces:]
    return others if row.checked_in_place else sends
