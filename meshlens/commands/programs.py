"""Ranks the variants of a user's program, and describes the ranking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from meshlens.render import report as detail
from meshlens.render.blocks import Block, Cell, Column, Number, Table, Text, View, number
from meshlens.render.report import cluster_document
from meshlens.render.report import document as report_document
from meshlens.render.results import describe
from meshlens.render.words import percent, regime
from meshlens.roofline.io import join_settings
from meshlens.roofline.report import Report
from meshlens.roofline.result import Json, Result
from meshlens.roofline.units import show_bytes, show_seconds

# One step on several meshes.


def rank(report: Report) -> tuple[int, float]:
    """Orders reports best first: those that fit by step time, then the others by the memory that they lack."""
    return report.missing_bytes, report.step_time_s


@dataclass(frozen=True, repr=False)
class ProgramSweep(Result, Sequence[Report]):
    """One step's reports on several meshes, best first. Each one's mesh is `report.mesh`."""

    reports: tuple[Report, ...]
    failures: dict[str, str]  # why a mesh has no report

    def __getitem__(self, index: Any) -> Any:
        return self.reports[index]

    def __len__(self) -> int:
        return len(self.reports)


# A ranking of one step's reports, each under a name: its mesh, or the values of a script's flags.


FIGURES: tuple[str | Column, ...] = ("step", "MFU", "memory", "bound", Column("findings", wraps=True))


def figures(report: Report) -> list[Cell]:
    """Returns a report's cells under the columns `FIGURES`."""
    seconds = Number("≥ " * report.lower_bound + show_seconds(report.step_time_s), report.step_time_s)
    memory = Number(show_bytes(report.memory_bytes) + ("" if report.fits else " (does not fit)"), report.memory_bytes)
    findings = ", ".join(dict.fromkeys(finding.kind for finding in report.findings)) or "none"
    return [seconds, number(report.mfu, percent), memory, report.bound, findings]


def row(report: Report) -> Json:
    """Returns the same for a CSV."""
    kinds = " ".join(dict.fromkeys(finding.kind for finding in report.findings))
    named = {name: getattr(report, name) for name in ("step_time_s", "mfu", "memory_bytes", "fits", "bound")}
    return named | {"findings": kinds}


def ranking_view(
    reports: Mapping[str, Report],
    failures: Mapping[str, str],
    full: bool,
    *,
    of: str,
    title: str,
    subtitle: str = "",
    before: Sequence[Block] = (),
    after: Sequence[Block] = (),
) -> View:
    """Describes the reports, which are by name and best first. `of` says what a name is."""
    name, best = next(iter(reports.items()))
    lead = f"{name} is the fastest that fits" if best.fits else f"None fits. {name} comes closest"
    table = Table(columns=[of, *FIGURES], rows=[[name, *figures(each)] for name, each in reports.items()], linked=True)
    failed = Text(lines=[f"{name} failed: {why}" for name, why in failures.items()], tone="warning", attached=True)
    charts = []
    if full:
        from meshlens.render.report_charts import memory_split, time_split

        splits = time_split, memory_split
        charts = [split(list(reports.values()), list(reports), linked=True) for split in splits]
    return View(
        command="run",
        title=title,
        subtitle=subtitle,
        answer=[f"{lead}: a step takes {show_seconds(best.step_time_s)}, and is {regime(best)}."],
        stats=detail.stats(best),
        blocks=[*before, table, failed, *charts, *after],
        figure=charts,
        details=(detail.detail(name, report) for name, report in reports.items()),
    )


# Describes a `ProgramSweep`: one function on several meshes.


def document(sweep: ProgramSweep) -> Json:
    """Returns a sweep's JSON, with no model."""
    price = sweep[0].price
    body = {"searched": len(sweep), "reports": list(map(report_document, sweep)), "failures": sweep.failures}
    return cluster_document(price.cluster, price.stack.name, price.ideal) | body


def rows(sweep: ProgramSweep) -> list[Json]:
    """Returns a row for each mesh."""
    return [{"mesh": join_settings(report.mesh)} | row(report) for report in sweep]


def view(sweep: ProgramSweep, full: bool) -> View:
    """Describes the meshes, best first."""
    named = {join_settings(report.mesh): report for report in sweep}
    return ranking_view(named, sweep.failures, full, of="mesh", title=f"A program on {sweep[0].cluster.name}")


describe(ProgramSweep, view=view, document=document, rows=rows)
