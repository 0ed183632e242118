"""Compares two saved reports, and exits with 1 when the new one is worse, so that CI can guard a sharding.

OLD and NEW hold the JSON of `explain`, of `sweep` or of `report.to_dict()`. A regression is a step time, memory or
traffic that grew past the tolerance, a new kind of collective, a new finding, or a layout that no longer fits.

Examples:
  meshlens explain --layout=fsdp=8,tp=8 --format=json > new.json
  meshlens diff old.json new.json --tolerance=5%
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from meshlens.options.call import command
from meshlens.options.declaration import Options, argument, option, parse_share
from meshlens.render.blocks import Answer, Block, Cell, Column, Number, Table, Text, View, remarks
from meshlens.render.results import describe
from meshlens.render.words import counted
from meshlens.roofline.errors import InputError
from meshlens.roofline.io import mesh_text, read_text
from meshlens.roofline.result import FORMAT, Json, Result
from meshlens.roofline.units import show_bytes, show_flops, show_seconds
from meshlens.roofline.workload.layout import AXES

# Reports read back from the JSON of `sweep`, `explain` or `Report.to_dict()`. Only the keys of format 1 are needed.


MAX_BYTES = 200_000_000
_HOW = "Save one with `meshlens explain --format=json`."
_POINT = ("cluster", "gpus", "batch", "seq_len")


class SavedCollective(NamedTuple):
    """One collective of a saved report."""

    kind: str
    axes: str
    dtype: str
    bytes: float  # over a step
    runs: float
    where: str


@dataclass(frozen=True, kw_only=True)
class SavedReport:
    """The figures of a saved report that are compared."""

    name: str
    mesh: str  # with the point that it belongs to, in a sweep over lists
    source: str
    step_time_s: float
    memory_bytes: float
    fits: bool
    flops: float  # of matmuls and attention
    unknown: int
    collectives: tuple[SavedCollective, ...]
    findings: tuple[tuple[str, str], ...]  # kind and place


@dataclass(frozen=True)
class Saved:
    """The reports of one file."""

    reports: list[SavedReport]
    setting: dict[str, str]  # the model, the cluster and so on, where the file says


def load_saved(path: str | Path) -> Saved:
    """Reads the reports of a JSON file."""
    text = read_text(path, limit_bytes=MAX_BYTES)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). {_HOW}") from None
    return read_saved(document, path)


def read_saved(document: Any, path: object) -> Saved:
    """Reads the reports of a JSON document. An error calls it `path`."""
    if isinstance(document, dict) and document.get("format", FORMAT) not in (FORMAT, str(FORMAT)):
        raise InputError(f"{path} has format {document['format']!r:.20}; this meshlens reads {FORMAT}. Upgrade it.")
    try:
        reports = [_report(report) for report in document.get("reports", [document])]
        saved = Saved(reports, _setting(document))
    except KeyError as error:
        raise InputError(f"{path} is not a report: it lacks {error}. {_HOW}") from None
    except (TypeError, AttributeError, ValueError):
        raise InputError(f"{path} is not a report: a value is of the wrong kind. {_HOW}") from None
    if not reports:
        raise InputError(f"{path} holds no report. {_HOW}")
    return saved


def _setting(document: dict[str, Any]) -> dict[str, str]:
    if "reports" not in document:
        return {key: str(value) for key, value in document.get("priced_on", {}).items()}
    named = {key: (document.get(key) or {}).get("name") for key in ("model", "cluster")}
    named |= {key: (document.get("job") or {}).get(key) for key in ("gpus", "batch", "seq_len", "precision")}
    named |= {key: document.get(key) for key in ("stack", "ideal")}
    return {key: str(value) for key, value in named.items() if value is not None}


def _report(report: dict[str, Any]) -> SavedReport:
    step_time_s, layout = _amount(report["step_time_s"]), report.get("layout")
    sizes = {axis: layout.get(axis, 1) for axis in AXES} if layout else report.get("mesh") or {}
    mesh = mesh_text(sizes) or "one GPU"
    point = "".join(f"{key}={report[key]} " for key in _POINT) if "point" in report else ""
    point += f"{report['function']} " if "function" in report else ""  # a script has several programs on one mesh
    return SavedReport(
        name=point + str(report.get("name", mesh)),
        mesh=point + mesh,
        source=str(report["source"]),
        step_time_s=step_time_s,
        memory_bytes=_amount(report["memory_bytes"]),
        fits=bool(report["fits"]),
        flops=_amount(report["flops"]["matmul"]) + _amount(report["flops"]["attention"]),
        unknown=len(report.get("unknown", ())),
        collectives=tuple(map(_collective, report["collectives"])),
        findings=tuple((str(finding["kind"]), str(finding.get("where") or "")) for finding in report["findings"]),
    )


def _collective(entry: dict[str, Any]) -> SavedCollective:
    runs, names = _amount(entry["count"]), (str(entry["kind"]), "+".join(entry["axes"]), str(entry["dtype"]))
    return SavedCollective(*names, _amount(entry["bytes"]) * runs, runs, str(entry.get("where") or ""))


def _amount(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < 1e100:
        raise ValueError(value)
    return value


# What changed between two saved reports, and which of the changes are regressions.
#
# Collectives are compared as a step's totals for each kind, mesh axes and dtype. So it is no change when a source line
# moves, an instruction gets another name, or the compiler lists them in another order.


ROUNDING = 1e-9


@dataclass(frozen=True)
class Change:
    """One figure that differs between the old report and the new."""

    kind: str  # time, memory, flops, collective, runs, finding or unknown
    what: str
    unit: str  # s, bytes, flops or count
    old: float
    new: float
    regression: bool = False
    where: str = ""
    report: str = ""

    @property
    def change(self) -> str:
        """How it differs: it `appeared`, `vanished`, `grew` or `shrank`."""
        if not self.old or not self.new:
            return "appeared" if self.new else "vanished"
        return "grew" if self.new > self.old else "shrank"


@dataclass(frozen=True, repr=False)
class Diff(Result):
    """What `meshlens.diff` returns: every change between two reports."""

    changes: list[Change]
    notes: list[str]  # why the two may not be comparable
    tolerance: float = 0.0

    @property
    def exit_status(self) -> int:
        """1 if there is a regression."""
        return int(bool(self.regressions))

    @property
    def regressions(self) -> list[Change]:
        """The changes that make the new report worse."""
        return [change for change in self.changes if change.regression]


def compare(old: Saved, new: Saved, tolerance: float) -> Diff:
    """Compares two saved results. `tolerance` is the share by which a figure may grow and be no regression."""
    notes = [
        f"The {key} differs: {before}, then {new.setting[key]}."
        for key, before in old.setting.items()
        if new.setting.get(key, before) != before
    ]
    pairs, changes = _pairs(old.reports, new.reports), []
    for before, after in pairs:
        name = after.name if before.name == after.name else f"{before.name} to {after.name}"
        changes += [replace(change, report=name) for change in _changes(before, after, tolerance)]
        if before.source != after.source:
            notes.append(f"The counts of {after.mesh} come from {before.source}, then from {after.source}.")
    for side, saved in enumerate((old, new)):
        if alone := len(saved.reports) - len({id(pair[side]) for pair in pairs}):
            notes.append(f"{alone} of the {('old', 'new')[side]} file's reports have no match, and were not compared.")
    return Diff(changes, notes, tolerance)


def _pairs(old: list[SavedReport], new: list[SavedReport]) -> list[tuple[SavedReport, SavedReport]]:
    """Each layout with itself, or else with its mesh. The old best, if it has neither, goes with the new best."""
    partners: dict[int, SavedReport] = {}
    taken: set[int] = set()
    for key in ("name", "mesh"):
        free: dict[str, list[SavedReport]] = defaultdict(list)
        for report in (report for report in reversed(new) if id(report) not in taken):
            free[getattr(report, key)].append(report)
        for index, report in enumerate(old):
            if index not in partners and (matches := free[getattr(report, key)]):
                partners[index] = matches.pop()
                taken.add(id(partners[index]))
    partners.setdefault(0, new[0])
    return [(old[index], partners[index]) for index in sorted(partners)]


def _changes(old: SavedReport, new: SavedReport, tolerance: float) -> Iterator[Change]:
    lost_room = old.fits and not new.fits
    changes = [
        Change("time", "step time", "s", old.step_time_s, new.step_time_s),
        Change(
            "memory",
            "memory" + (", no longer fits" if lost_room else ""),
            "bytes",
            old.memory_bytes,
            new.memory_bytes,
            lost_room,
        ),
        Change("flops", "matmul and attention FLOPs", "flops", old.flops, new.flops),
        *_collectives(old, new),
        *_findings(old, new),
        Change("unknown", "kernels and loops not counted", "count", old.unknown, new.unknown),
    ]
    for change in changes:
        allowed = {"finding": 0, "unknown": 0, "runs": math.inf}.get(change.kind, tolerance)
        if change.regression or change.new > change.old * (1 + allowed + ROUNDING):
            yield replace(change, regression=True)
        elif abs(change.new - change.old) > ROUNDING * change.old:
            yield change


def _collectives(old: SavedReport, new: SavedReport) -> Iterator[Change]:
    groups: dict[tuple[str, ...], tuple[list[SavedCollective], ...]] = defaultdict(lambda: ([], []))
    for side, report in enumerate((old, new)):
        for collective in report.collectives:
            groups[collective[:3]][side].append(collective)
    for (kind, axes, dtype), (before, after) in sorted(groups.items()):
        what, where = f"{kind} on {axes}, {dtype}", _likeliest_place(before, after)
        moved = [sum(collective.bytes for collective in side) for side in (before, after)]
        yield Change("collective", what, "bytes", moved[0], moved[1], where=where)
        if before and after and abs(moved[1] - moved[0]) <= ROUNDING * moved[0]:
            # The same bytes in more pieces cost only latency, which the step time judges.
            runs = [sum(collective.runs for collective in side) for side in (before, after)]
            yield Change("runs", f"{what}: runs", "count", runs[0], runs[1], where=where)


def _likeliest_place(before: list[SavedCollective], after: list[SavedCollective]) -> str:
    """Where the largest collective is that has no twin on the other side. Twins go by size, since lines move."""
    for ours, theirs in ((after, before), (before, after)):
        twins = Counter((collective.bytes, collective.runs) for collective in theirs)
        places = {collective.where for collective in theirs}
        extra = Counter((collective.bytes, collective.runs) for collective in ours) - twins
        if unmatched := [collective for collective in ours if (collective.bytes, collective.runs) in extra]:
            return max(unmatched, key=lambda collective: (collective.bytes, collective.where not in places)).where
    return ""


def _findings(old: SavedReport, new: SavedReport) -> Iterator[Change]:
    before, after = (Counter(kind for kind, _ in report.findings) for report in (old, new))
    places = dict([*old.findings, *new.findings, *(finding for finding in new.findings if finding not in old.findings)])
    for kind in before | after:
        yield Change("finding", f"finding: {kind}", "count", before[kind], after[kind], where=places[kind])


COLUMNS = ("report", "kind", "what", "change", "unit", "old", "new", "regression", "where")
SHOW = {"s": show_seconds, "bytes": show_bytes, "flops": show_flops, "count": "{:,.0f}".format}


def rows(diff: Diff) -> list[Json]:
    """Returns a row for each change."""
    return [asdict(change) | {"change": change.change} for change in diff.changes]


def document(diff: Diff) -> Json:
    """Returns the verdict and the changes."""
    verdict = {"format": FORMAT, "tolerance": diff.tolerance, "regression": bool(diff.regressions)}
    return verdict | {"changes": rows(diff), "notes": diff.notes}


def view(diff: Diff, full: bool) -> View:
    """Describes the changes of each pair of reports, and ends with the verdict."""
    reports = dict.fromkeys(change.report for change in diff.changes)
    tables = [block for name in reports for block in _changes_of(name, diff)]
    verdict = Answer(tone="bad" if diff.regressions else "good")
    return View(
        command="diff",
        title="Changes",
        subtitle="",
        answer=[_verdict(diff)],
        blocks=[remarks(diff.notes), *tables, verdict],
    )


def _verdict(diff: Diff) -> str:
    tolerance = f"the tolerance of {100 * diff.tolerance:g}%"
    if diff.regressions:
        return f"{counted(len(diff.regressions), 'regression')}, at {tolerance}."
    return f"No regression, at {tolerance}." if diff.changes else "No change."


def _changes_of(report: str, diff: Diff) -> Iterator[Block]:
    changes = [change for change in diff.changes if change.report == report]
    yield Text(lines=[report], tone="strong")
    yield Table(
        attached=True,
        columns=[Column("what", wraps=True), "old", "new", "change", "", Column("source", wraps=True)],
        rows=list(map(_cells, changes)),
        tones={at: "bad" for at, change in enumerate(changes) if change.regression},
    )


def _cells(change: Change) -> list[Cell]:
    old, new = (Number(SHOW[change.unit](amount) if amount else "-", amount) for amount in (change.old, change.new))
    how = f"{change.change} {abs(change.new / change.old - 1):.1%}" if change.old and change.new else change.change
    return [change.what, old, new, how, "regression" if change.regression else "", PurePath(change.where).name]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DiffOptions(Options):
    """The options of `diff`."""

    old: str | Result = argument("A result, or the file of its JSON", required=True, takes=Result)
    new: str | Result = argument("The same after the change", required=True, takes=Result)
    tolerance: float = option(
        "SHARE",
        "Growth that passes, as in 0.05 or 5%",
        parse_share,
        default="2%",
        section="What counts as a regression",
    )


@command(DiffOptions)
def diff(options: DiffOptions) -> Diff:
    """Compares two reports, explanations or sweeps, and finds the regressions among their differences.

    >>> assert not meshlens.diff("baseline.json", meshlens.analyze(step, *args)).regressions
    """
    return compare(_saved(options.old), _saved(options.new), options.tolerance)


def _saved(given: str | Result) -> Saved:
    return (
        read_saved(given.to_dict(), f"The {type(given).__name__}") if isinstance(given, Result) else load_saved(given)
    )


describe(Diff, view=view, document=document, rows=rows, columns=COLUMNS)
