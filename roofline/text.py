"""A report as Rich tables and sentences, for terminals and notebooks alike."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from roofline.report import Report
from roofline.units import show_bytes, show_count, show_flops, show_seconds

WIDTH = 100
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: object, style: str = "") -> Text:
    """Text that neither Rich nor the terminal will take for markup, whatever a user named their model or scope."""
    return Text(_CONTROL.sub("\ufffd", str(text)), style=style)


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A column whose name starts with `>` holds numbers: it is set to the right and never wraps."""
    drawn = Table(title=plain(title, "bold") if title else None, title_justify="left", box=box.SIMPLE_HEAD)
    drawn.pad_edge = drawn.show_edge = False
    drawn.padding = (0, 1, 0, 0)
    drawn.min_width = min(len(title), WIDTH)
    for column in columns:
        number = column.startswith(">")
        drawn.add_column(
            plain(column.lstrip(">")), justify="right" if number else "left", no_wrap=number, overflow="fold"
        )
    for row in rows:
        drawn.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return drawn


def regime(report: Report) -> str:
    return f"{report.bound}-bound" + (f" on {report.bound_axis}" if report.bound_axis else "")


def fit(report: Report) -> str:
    held = f"{show_bytes(report.memory_bytes)} of {show_bytes(report.capacity_bytes)} usable"
    return f"{held}: fits" if report.fits else f"{held}: does not fit, {show_bytes(report.missing_bytes)} missing"


def summary(report: Report) -> Table:
    price, ledger, (low, high) = report.price, report.ledger, report.step_time_range_s
    at_least = "at least " if ledger.unknown else ""
    likely = f" (likely {show_seconds(low)} to {show_seconds(high)})" if report.error else ""
    tokens = f", {show_count(report.tokens_per_s)} tokens/s" if report.tokens_per_s else ""
    mesh = ",".join(f"{axis}={size}" for axis, size in ledger.mesh.items())
    flops = {kind: ledger.flops(kind) for kind in ("matmul", "attention", "other")}
    rows = {
        "Layout" if report.layout else "Mesh": str(report.layout or mesh),
        "Cluster": f"{report.gpus:,} × {report.cluster.gpu.name} ({report.cluster.name}); counts from: {ledger.source}",
        "Step time": f"{at_least}{show_seconds(report.step_time_s)}{likely}, {regime(report)}",
        "Bounds": f"{show_seconds(price.full_overlap_s)} with full overlap, {show_seconds(price.no_overlap_s)} with none",
        "Spent on": _parts(price.breakdown, show_seconds),
        "Exposed": _parts(report.exposed_by_axis_s, show_seconds),
        "MFU": f"{report.mfu:.1%}{tokens}",
        "Per GPU": f"{at_least}{_parts(flops, show_flops) or '0 FLOP'}; {show_bytes(ledger.hbm_bytes)} of HBM traffic",
        "Memory": fit(report),
        "Held as": _parts(report.memory, show_bytes),
        "On host": show_bytes(ledger.host_bytes * price.host_share) if ledger.host_bytes else "",
        "Host link": _parts(price.transfers_s, show_seconds),
    }
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows.items():
        if value:
            grid.add_row(plain(label, "bold"), plain(value))
    return grid


def _parts(amounts: dict[str, float], show: Any) -> str:
    return ", ".join(f"{name} {show(amount)}" for name, amount in amounts.items() if amount > 1e-12)


def _place(where: str) -> str:
    return PurePath(where).name


def collectives_table(report: Report, limit: int) -> Table:
    """Collectives of one kind, axes, phase and source line share a row, costliest first."""
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for row in report.collectives():
        source = " ".join(filter(None, [row["name"] if report.job or not row["where"] else "", _place(row["where"])]))
        key = row["kind"].removeprefix("collective-"), "+".join(row["axes"]), row["phase"], row["dtype"]
        groups.setdefault((*key, source if row["where"] or report.job else ""), []).append(row)

    def figures(rows: list[dict[str, Any]]) -> list[str]:
        runs = sum(row["count"] for row in rows)
        each = sum(row["bytes"] * row["count"] for row in rows) / (runs or 1)
        times = (show_seconds(sum(row[key] for row in rows)) for key in ("time_s", "exposed_s"))
        return [show_bytes(each), f"{runs:,.6g}", *times]

    ranked = sorted(groups.items(), key=lambda item: -sum(row["time_s"] for row in item[1]))
    lines = [[*key[:4], *figures(rows), key[4]] for key, rows in ranked[:limit]]
    if rest := [row for _, rows in ranked[limit:] for row in rows]:
        lines.append([f"{len(ranked) - limit} more", "", "", "", *figures(rest), ""])
    columns = ["kind", "axes", "phase", "dtype", ">each", ">runs", ">time", ">exposed", "source"]
    drawn = table("Collectives in a step", columns, lines)
    for column in drawn.columns[:4]:
        column.no_wrap, column.max_width = True, 18
    return drawn


def kernels_table(report: Report, limit: int) -> Table:
    rows = [
        [
            " ".join(filter(None, [row["name"], _place(row["where"])])),
            row["phase"],
            "×".join(map(str, row["shape"][row["shape"][0] == 1 :])) if row["shape"] else "",
            f"{row['count']:,.6g}",
            show_seconds(row["time_s"]),
            f"{row['time_s'] / report.step_time_s:.0%}",
            row["bound"],
        ]
        for row in report.kernels()[:limit]
    ]
    return table("Costliest kernels", ["kernel", "phase", ">shape", ">runs", ">time", ">share", ">bound"], rows)


def report_parts(report: Report, *, collectives: int = 20, kernels: int = 10) -> Iterator[RenderableType]:
    yield summary(report)
    for note in report.notes:
        yield plain(f"Note: {note}", "yellow")
    yield ""
    if report.ledger.collectives:
        yield collectives_table(report, collectives)
        yield ""
    if report.ledger.kernels and report.step_time_s:
        yield kernels_table(report, kernels)
        yield ""
    if report.ledger.unknown:
        unknown = dict.fromkeys((each.kind, each.name, each.where) for each in report.ledger.unknown)
        yield table("Not counted", ["what", "name", "source"], unknown)
        yield ""
    yield plain("Findings" if report.findings else "No findings.", "bold")
    for finding in report.findings:
        yield plain(f"- {finding.kind}{f' at {finding.where}' if finding.where else ''}: {finding.message}")


def report_text(report: Report) -> str:
    text = io.StringIO()
    console = Console(file=text, width=WIDTH, color_system=None, force_jupyter=False)
    for part in report_parts(report):
        console.print(part)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
