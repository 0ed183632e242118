"""The charts of a sweep and of a series."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from meshlens.candidates import Candidate
from meshlens.render.blocks import (
    BLUE,
    GREY,
    INK,
    REGIMES,
    SKY,
    VERMILION,
    Bars,
    Chart,
    ChartSeries,
    Curves,
    Fill,
    Point,
    Tile,
    Tiles,
    linear_axis,
    log_axis,
    styles,
)
from meshlens.render.report_charts import layouts_roofline, memory_split, time_split
from meshlens.render.words import percent, regime, spaced, time_unit, whole
from meshlens.roofline.report import Report
from meshlens.roofline.units import GB, show_bytes, show_count, show_seconds

from .ranking import Sweep
from .regime_view import drawn_curves, split_s, turn_text
from .regimes import Curve, MapCell, MapRow, RegimeMap

# Regime maps: what bounds a step, as coloured tiles with its MFU on them.


def regime_tiles(regime_map: RegimeMap, seq_len: int) -> Tiles:
    """Returns the chart of a regime map. `seq_len` is that of the sweep."""
    tokens = regime_map.tokens_per_gpu

    def crossing(row: MapRow) -> float:
        if row.book_bound_axis:
            return len(tokens)
        return min(max(math.log2(max(row.book_tokens_per_gpu, 1e-9) / tokens[0]) + 0.5, 0), len(tokens))

    def tiles(row: MapRow) -> list[Tile | None]:
        book = f"below {whole(row.book_tokens_per_gpu)} tokens per GPU" if row.book_tokens_per_gpu else "never"
        book = f"at any batch, on {row.book_bound_axis}" if row.book_bound_axis else book
        hint = f"The book: communication-bound {book}"
        return [
            replace(tile(cell, hint), shift=_shift(crossing(row) - at)) if cell else None
            for at, cell in enumerate(row.cells)
        ]

    rows = sorted(regime_map.rows, key=crossing)
    cells = [cell for row in rows for cell in row.cells if cell]
    shorter = (
        " Where a rank gets under a sequence, sequences are shorter." if any(c.seq_len < seq_len for c in cells) else ""
    )
    columns = [show_count(float(f"{token:.2g}") if token >= 1000 else token) for token in tokens]
    columns[regime_map.own_column] += "*"
    return Tiles(
        title="Regime map",
        caption="The best meshes, and an even sample of the others. MFU in %, at each mesh's best settings. Left of "
        f"its line, below the tokens in brackets, the book expects communication to bound the step.{shorter}",
        label="tokens per GPU and step (* this sweep)",
        columns=columns,
        rows=[f"#{row.rank} {spaced(row.label)} ({_book_figure(row)})" for row in rows],
        tiles=[tiles(row) for row in rows],
        legend=legend(cells),
        boundary_name="the book's boundary",
        boundary=[crossing(row) for row in rows],
    )


def _book_figure(row: MapRow) -> str:
    return f"any, on {row.book_bound_axis}" if row.book_bound_axis else whole(row.book_tokens_per_gpu)


def _shift(boundary: float) -> float:
    """To the middle of the larger side, where a boundary runs through a tile."""
    return 0 if not 0.1 < boundary < 0.9 else boundary / 2 if boundary < 0.5 else (boundary - 1) / 2


def tile(cell: MapCell, *more: str) -> Tile:
    """Returns a cell's tile, with `more` lines in its tip. One that does not fit has its MFU in brackets."""
    verdict = f"{regime(cell)}, MFU {percent(cell.mfu)}" + (", does not fit" if not cell.fits else "")
    tip = [spaced(cell.name), f"{cell.batch:,} sequences of {cell.seq_len:,} tokens", verdict, *more]
    text = f"{100 if cell.mfu else '':.0f}" + ("+" if _only_waits(cell) else "")
    return Tile(REGIMES[cell.bound], text if cell.fits else f"({text})", "\n".join(tip))


def legend(cells: Iterable[MapCell]) -> list[Fill]:
    """Returns the key to the colours that these cells have."""
    cells = list(cells)
    seen = {(cell.bound, cell.fits) for cell in cells}
    bounds = [Fill(f"{name}-bound", color) for name, color in REGIMES.items() if name in dict(seen)]
    marks = {
        "( ) does not fit": not all(cell.fits for cell in cells),
        "+ longer in exposed traffic than in kernels": any(map(_only_waits, cells)),
    }
    return bounds + [Fill(name, "none") for name, shown in marks.items() if shown]


def _only_waits(cell: MapCell) -> bool:
    return bool(cell.waits_on) and cell.bound != "communication"


PART_FILLS = {
    "compute": Fill("compute-bound kernels", BLUE),
    "memory": Fill("memory-bound kernels", SKY),
    "exposed": Fill("exposed traffic", VERMILION),
    "bubble": Fill("bubble", GREY, hatched=True),
    "other": Fill("offloading and overhead", GREY),
}
LONGEST_BAR = 4  # times the fastest step, past which a bar is cut off


def curve_charts(sweep: Sweep) -> list[Chart]:
    """Returns, for each axis, a bar for each of its sizes at which a layout fits."""
    return [_curve_chart(curve, sweep.problem.cluster.words.chip) for curve in drawn_curves(sweep)]


def _curve_chart(curve: Curve, chip: str) -> Bars:
    points = {size: point for size, point in curve.points.items() if point.figures.fits}
    times_s, splits = (
        [point.figures.step_time_s for point in points.values()],
        list(map(split_s, points.values())),
    )
    unit, unit_s = time_unit([min(times_s)])
    fills = [replace(fill, values=[split[part] / unit_s for split in splits]) for part, fill in PART_FILLS.items()]
    return Bars(
        title=f"As {curve.axis} grows",
        caption=turn_text(curve, chip),
        quantity="step time",
        unit=unit,
        labels=[f"{'turns at ' if size == curve.turns_at else ''}{curve.axis}={size}" for size in points],
        fills=[fill for fill in fills if any(fill.values)],
        totals=list(map(show_seconds, times_s)),
        cut_at=LONGEST_BAR * min(times_s) / unit_s,
    )


def sweep_charts(sweep: Sweep, shown: dict[int, Candidate], detailed: Container[int]) -> list[Chart]:
    """Returns the charts of the candidates that are `shown`, by rank. The roofline has the `detailed` ranks."""
    reports = [row.report for row in shown.values()]
    labels = [f"#{rank} {spaced(row.label)}" for rank, row in shown.items()]
    charts: list[Chart] = [
        layouts_roofline(reports, labels, [at for at, rank in enumerate(shown) if rank in detailed]),
        regime_tiles(sweep.regime_map, sweep.problem.job.seq_len),
        time_split(reports, labels, linked=True),
        memory_split(reports, labels, linked=True),
    ]
    return [*charts, frontier_chart(sweep.trade_offs, reports[0].capacity_bytes)] if sweep.trade_offs[1:] else charts


def frontier_chart(frontier: Sequence[Candidate], capacity_bytes: float) -> Curves:
    """Returns the chart of step time against memory, for the layouts that no other beats in both."""
    unit, unit_s = time_unit([frontier[0].figures.step_time_s])
    points = [
        Point(
            choice.memory_bytes / GB,
            choice.step_time_s / unit_s,
            f"{spaced(name)}\n{show_seconds(choice.step_time_s)}, {show_bytes(choice.memory_bytes)}",
        )
        for name, choice in ((row.name, row.figures) for row in frontier)
    ]
    y = log_axis(f"step time ({unit})", [point.y for point in points], 1.15)
    capacity = [Point(capacity_bytes / GB, y.low), Point(capacity_bytes / GB, y.high)]
    return Curves(
        title="Time against memory",
        caption="No other layout is both faster and smaller than one of these.",
        x=log_axis("memory (GB)", [point.x for point in points + capacity], 1.15),
        y=y,
        series=[
            ChartSeries("layouts", BLUE, points, "solid", "circle"),
            ChartSeries("usable capacity", INK, capacity, "dashed"),
        ],
        wide=True,
    )


# The charts of a series of sweeps.


NAMES = {"gpus": "GPUs", "batch": "sequences a step", "seq_len": "tokens a sequence", "cluster": "cluster"}
PHRASES = {"cluster": "{}", "gpus": "{:,} GPUs", "batch": "batch {:,}", "seq_len": "length {:,}"}
MOST_TICKS = 8


class Marked(NamedTuple):
    """A point of the series, with the report of its best layout if it has one."""

    place: Mapping[str, Any]
    report: Report | None

    def phrase(self, keys: Sequence[str]) -> str:
        """Names the point by these keys of its place."""
        return ", ".join(phrase.format(self.place[key]) for key, phrase in PHRASES.items() if key in keys)


def series_charts(points: Sequence[Marked], varied: Sequence[str]) -> list[Chart]:
    """Returns a map if several options were varied, curves along the first numeric one, and each point's costs."""
    keys = [key for key in NAMES if key in varied] or ["gpus"]
    solved = [point for point in points if point.report]
    reports, labels = [point.report for point in solved if point.report], [point.phrase(keys) for point in solved]
    charts: list[Chart] = [_map(points, keys)] if len(keys) > 1 else []
    if keys[0] != "cluster":
        charts.append(_curves("Throughput", "tokens/s", lambda report: report.tokens_per_s or 0, solved, keys))
        charts.append(_curves("Efficiency", "MFU (%)", lambda report: 100 * report.mfu, solved, keys))
    return [*charts, time_split(reports, labels, linked=True), memory_split(reports, labels, linked=True)]


def _lines(points: Sequence[Marked], keys: Sequence[str]) -> dict[str, list[Marked]]:
    """A line has the points that differ only in the first key, in its order."""
    lines = defaultdict(list)
    for point in sorted(points, key=lambda point: point.place[keys[0]]):
        lines[point.phrase(keys[1:])].append(point)
    return lines


def _curves(title: str, label: str, value: Callable[[Report], float], solved: list[Marked], keys: list[str]) -> Curves:
    def dot(point: Marked) -> Point:
        report = point.report
        assert report
        speed = f"{show_count(report.tokens_per_s or 0)} tokens/s, MFU {percent(report.mfu)}, {regime(report)}"
        tip = f"{point.phrase(keys)}\n{spaced(report.name)}\n{speed}"
        at = next(at for at, other in enumerate(solved) if other is point)
        return Point(point.place[keys[0]], value(report), tip, hollow=not report.fits, layout=at)

    lines = zip(_lines(solved, keys).items(), styles(), strict=False)
    series = [
        ChartSeries(name, color, list(map(dot, line)), "solid", marker) for (name, line), (color, marker) in lines
    ]
    sizes = sorted({point.place[keys[0]] for point in solved})
    values = [point.y for line in series for point in line.points]
    return Curves(
        title=title,
        caption="Of the best layout at each point. Hollow: nothing fits.",
        x=log_axis(NAMES[keys[0]], sizes, 1.2, sizes if len(sizes) <= MOST_TICKS else ()),
        y=log_axis(label, values) if max(values) > 100 else linear_axis(label, values),
        series=series,
        linked=True,
    )


def _map(points: Sequence[Marked], keys: Sequence[str]) -> Tiles:
    lines = _lines(points, keys)
    cells = [
        [
            MapCell.of(marked.report, marked.place["batch"], marked.place["seq_len"]) if marked.report else None
            for marked in line
        ]
        for line in lines.values()
    ]
    return Tiles(
        title="Regime map",
        caption="What bounds the best layout at each point, with its MFU in %.",
        label=NAMES[keys[0]],
        columns=[f"{point.place[keys[0]]:,}" for point in next(iter(lines.values()))],
        rows=list(lines),
        tiles=[[tile(cell) if cell else None for cell in row] for row in cells],
        legend=legend(cell for row in cells for cell in row if cell),
        wide=True,
    )
