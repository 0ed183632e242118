"""Describes a `Series`: the best layout at each point, as a table, as curves and as a map."""

from collections.abc import Iterator

from meshlens.candidates import Candidate
from meshlens.render.blocks import Answer, Block, Cell, Chart, Column, Heading, Table, Text, View, number, remarks
from meshlens.render.results import describe
from meshlens.render.words import model_text, percent, spaced
from meshlens.roofline.result import Json
from meshlens.roofline.units import show_bytes, show_count, show_seconds
from meshlens.trainers.view import config_remarks

from . import tables
from .ranking import Series, SeriesPoint
from .view import candidate_document, csv_row, figures_document, problem_document

MAP_COLUMNS = 6  # a wider map does not fit a terminal
NAMED_POINTS = 3  # in one sentence
_POINT_FIGURES = ("name", "label", "layout", "source", "step_time_s", "tokens_per_s", "mfu", "memory_bytes", "bound")


def document(series: Series) -> Json:
    """Returns a sweep's JSON with the points, and the report of each point's best layout."""
    points = series.points
    return problem_document(points[0].problem) | {
        "searched": sum(point.sweep.searched for point in points if point.sweep),
        "recommendation": list(sentences(series)),
        "varied": series.varied,
        "clusters": {point.problem.cluster.name: point.problem.cluster.to_dict() for point in points},
        "points": list(map(_point_document, points)),
        "reports": [
            {"point": at} | point.place | candidate_document(point.row) for at, point in enumerate(points) if point.row
        ],
    }


def _point_document(point: SeriesPoint) -> Json:
    found: Json = point.place | {
        "tokens_per_gpu": point.problem.job.tokens / point.problem.gpus,
        "error": point.error,
    }
    found |= dict.fromkeys((*_POINT_FIGURES, "bound_axis")) | {"fits": False}
    if best := point.row:
        found |= figures_document(best) | {"layout": best.layout.to_dict()}
        found |= {key: getattr(best.report, key) for key in ("source", "mfu", "tokens_per_s", "bound", "bound_axis")}
    return found


def rows(series: Series) -> Iterator[Json]:
    """Yields a row for each point."""
    for point in series.points:
        yield (csv_row(point.row) if point.row else dict(point.place)) | {"error": point.error}


def view(series: Series, full: bool) -> View:
    """Describes the best layout at each point."""
    first = series.points[0]
    fixed = first.text([key for key in first.place if key not in series.changing])
    problems = ((point, point.error or (point.row and point.row.compile_error)) for point in series.points)
    failures = [f"{point.text(series.varied)}: {problem}" for point, problem in problems if problem]
    blocks: list[Block] = [
        Heading(),
        remarks(config_remarks(first.problem.config)),
        _winners(series),
        Text(lines=failures, tone="warning", bullet="* ", attached=True),
    ]
    charts: list[Chart] = []
    if full:
        from .charts import Marked, series_charts

        marked = [Marked(point.place, point.row.report if point.row else None) for point in series.points]
        charts = series_charts(marked, series.varied)
    speeds = [best.figures.fits * (best.report.tokens_per_s or 0) for _, best in series.solved]
    return View(
        command="sweep",
        title=f"{model_text(first.problem.job.model)}: the best layout at each point",
        subtitle=", ".join(filter(None, [fixed, tables.assumptions(first.problem)])),
        answer=list(sentences(series)),
        blocks=[*blocks, *(charts or _map(series)), Answer()],
        figure=charts,
        details=(tables.chosen(f"{point.text(series.varied)}: {best.name}", best) for point, best in series.solved),
        opens_on=max(range(len(speeds)), key=speeds.__getitem__),
    )


def sentences(series: Series) -> Iterator[str]:
    """Yields the verdict, and then what else stands out."""
    winners, varied = series.winners, series.varied
    if not winners:
        yield "Nothing fits at any of these points. Sweep one of them alone to see the fewest GPUs that would do."
        return
    fastest_point, fastest = max(winners, key=lambda winner: winner[1].report.tokens_per_s or 0)
    thriftiest_point, thriftiest = max(winners, key=lambda winner: winner[1].report.mfu)
    yield (
        f"The most tokens a second, {show_count(fastest.report.tokens_per_s or 0)} at {fastest.report.mfu:.0%} MFU, "
        f"come at {fastest_point.text(varied)}, with {fastest.name}"
    )
    if thriftiest_point is not fastest_point:
        yield f"MFU is highest at {thriftiest_point.text(varied)}: {thriftiest.report.mfu:.0%}."
    if bound := [point.text(varied) for point, best in winners if best.report.bound == "communication"]:
        more = f" and {len(bound) - NAMED_POINTS} more" if bound[NAMED_POINTS:] else ""
        yield f"Even the best layout is communication-bound at {'; '.join(bound[:NAMED_POINTS])}{more}."
    else:
        yield "At every point that fits, the best layout keeps clear of being communication-bound."


def _cell(value: int | str) -> Cell:
    return value if isinstance(value, str) else number(value)


def _winners(series: Series) -> Table:
    # The points that have a layout come first, in the order of the page's charts and details.
    keys, points = series.changing, sorted(series.points, key=lambda point: not point.row)
    figures: list[str | Column] = [
        "step",
        "tokens/s",
        "MFU",
        Column("memory", extra=True),
        "bound",
        "source",
        Column("layout", extra=True),
    ]
    return Table(
        caption="Choose a row to see it in full.",
        columns=[*(Column(key, wraps=key == "cluster") for key in keys), Column("best mesh", wraps=True), *figures],
        rows=[[*(_cell(point.place[key]) for key in keys), *_figures(point.row)] for point in points],
        facts=[tables.facts(point.row) if point.row else point.place for point in points],
        search_hint="Filter, as in: gpus>=256 tp=8",
        linked=True,
    )


def _figures(best: Candidate | None) -> list[Cell]:
    if not best:
        return ["no valid layout*"]
    report = best.report
    if not report.fits:
        return [f"does not fit, by {show_bytes(report.missing_bytes)}"]
    return [
        best.label,
        number(report.step_time_s, show_seconds),
        number(report.tokens_per_s, show_count),
        number(report.mfu, percent),
        number(report.memory_bytes, show_bytes),
        tables.bound_cell(report),
        tables.source_cell(best),
        spaced(best.name),
    ]


def _map(series: Series) -> Iterator[Table]:
    """Running text has no charts, so it gets the map of two lists as a table."""
    if len(series.varied) != 2:
        return
    values = {key: list(dict.fromkeys(point.place[key] for point in series.points)) for key in series.varied}
    across, down = sorted(series.varied, key=lambda key: len(values[key]))
    cells = {(point.place[down], point.place[across]): _regime(point.row) for point in series.points}
    if len(values[across]) <= MAP_COLUMNS:
        yield Table(
            title="Regime map: MFU and bound of the best layout",
            columns=[Column(down, right=True), *(Column(f"{across}={x}", wraps=True) for x in values[across])],
            rows=[[_cell(y), *(cells.get((y, x), "") for x in values[across])] for y in values[down]],
        )


def _regime(best: Candidate | None) -> str:
    if not best:
        return "not valid"
    return f"{best.report.mfu:.0%} {tables.bound_text(best.report)}" if best.figures.fits else "does not fit"


describe(Series, view=view, document=document, rows=rows)
