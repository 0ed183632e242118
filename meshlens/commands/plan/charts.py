"""A whole run's charts: where its days go, how often to checkpoint, and what more GPUs buy."""

from collections.abc import Iterator, Sequence
from typing import Literal

from meshlens.render import blocks as palette
from meshlens.render.blocks import (
    Bars,
    Block,
    Chart,
    ChartSeries,
    Column,
    Curves,
    Detail,
    Fill,
    Point,
    Table,
    linear_axis,
    log_axis,
    number,
)
from meshlens.render.report import detail
from meshlens.render.report_charts import memory_split, time_split
from meshlens.render.words import percent, spaced
from meshlens.roofline.units import DAY_S, YEAR_DAYS, show_seconds

from .result import Alternative, Failures, Forecast, Interval
from .sentences import capital, chip, show_days, show_duration

LOSSES = {
    "checkpoints": ("writing checkpoints", palette.YELLOW),
    "redone": ("work done again", palette.VERMILION),
    "restarts": ("restarts", palette.SKY),
}


def run_charts(plans: Sequence[Forecast]) -> list[Chart]:
    """Returns the charts of the whole run, each with all the offers in it."""
    curves = [scaling(plans, "days"), scaling(plans, "gpu_hours")] if all(plan.scaling for plan in plans) else []
    return [calendar(plans), *curves, *([intervals(plans)] if plans[0].failures else [])]


def steps(plans: Sequence[Forecast]) -> tuple[list[Block], Iterator[Detail]]:
    """Returns the blocks that set the offers' steps side by side, and each step in full."""
    laid_out = [(plan, plan.report) for plan in plans if plan.report]
    details = (detail(f"A step on {plan.label}: {plan.layout_text}", report) for plan, report in laid_out)
    if not laid_out:
        return [], details
    labels, reports = [plan.label for plan, _ in laid_out], [report for _, report in laid_out]
    blocks: list[Block] = [time_split(reports, labels), memory_split(reports, labels)]
    if len(laid_out) > 1:
        rows = [
            [plan.label, number(report.step_time_s, show_seconds), plan.layout_text or ""] for plan, report in laid_out
        ]
        columns = ["Offer", "Step", Column("Layout", wraps=True)]
        caption = "Choose a row to see its step in full."
        blocks.append(Table(title="Layouts", caption=caption, columns=columns, rows=rows, linked=True))  # type: ignore[arg-type]
    return blocks, details


def _calendar_unit(days: Sequence[float]) -> tuple[str, float]:
    units = {"days": 1, "hours": 1 / 24, "minutes": 60 / DAY_S}
    unit = next(((name, size) for name, size in units.items() if max(days) >= 2 * size), ("seconds", 1 / DAY_S))
    return ("years", YEAR_DAYS) if min(days) >= 1000 else unit


def calendar(plans: Sequence[Forecast]) -> Bars:
    """Returns two bars for each plan: the usual estimate, and its own days by cause."""
    labels, ends, causes = [], [], []
    for plan in plans:
        envelope, total, prefix = plan.envelope, plan.days_with_failures, f"{plan.label}: " if len(plans) > 1 else ""
        lost = {cause: share * total for cause, share in plan.failures.lost.items()} if plan.failures and total else {}
        labels += [f"{prefix}6ND at {envelope.mfu:.0%} MFU", f"{prefix}this plan"]
        ends += [show_days(envelope.days), show_days(total)]
        causes += [{"guess": envelope.days}, {"training": plan.days} | lost]
    unit, size = _calendar_unit([days for plan in plans for days in (plan.envelope.days, plan.days)])
    styles = {"guess": ("rule of thumb", palette.GREY), "training": ("training", palette.BLUE)} | LOSSES
    fills = [Fill(*style, [days.get(cause, 0) / size for days in causes]) for cause, style in styles.items()]
    deadline = plans[0].deadline
    return Bars(
        title="Where the calendar time goes",
        caption="Beside the usual estimate: 6 × parameters × tokens, at a fixed MFU and with no failures.",
        quantity="length of the run",
        unit=unit,
        labels=labels,
        fills=[fill for fill in fills if any(fill.values)],
        totals=ends,
        limit_name="deadline" if deadline else "",
        limits=[deadline.days / size] * len(labels) if deadline else (),
        wide=True,
    )


def intervals(plans: Sequence[Forecast]) -> Curves:
    """Returns the time that each plan would lose at other intervals between checkpoints."""

    def point(interval: Interval | Failures, tag: str = "") -> Point:
        tip = f"Every {show_duration(interval.interval_s)}\n{percent(interval.useful_share)} of the time is useful"
        return Point(interval.interval_s / 60, 100 * (1 - interval.useful_share), tip, tag)

    series, alone = [], len(plans) == 1
    for position, (plan, (color, marker)) in enumerate(zip(plans, palette.styles(), strict=False)):
        if failures := plan.failures:
            # Offers of one size fail alike and share a curve, so each is drawn wider than the later ones like it.
            weight = 1 + 2.5 * sum(later.gpus == plan.gpus for later in plans[position + 1 :])
            curve = [point(interval) for interval in failures.by_interval]
            chosen = point(failures, f"every {show_duration(failures.interval_s)}" if alone else "")
            series.append(ChartSeries("", color, curve, "solid", weight=weight))
            series.append(
                ChartSeries("this plan" if alone else plan.label, color, [chosen], marker=marker, weight=weight)
            )
    points = [point for line in series for point in line.points]
    return Curves(
        title="How often to checkpoint",
        caption="Too often, and writing takes the time; too seldom, and failures take the work.",
        x=log_axis("minutes between checkpoints", [point.x for point in points], 1.3),
        y=linear_axis("time lost (%)", [point.y for point in points]),
        series=series,
        wide=True,
    )


def scaling(plans: Sequence[Forecast], quantity: Literal["days", "gpu_hours"]) -> Curves:
    """Returns the days or the GPU-hours of each plan on fewer and more GPUs."""
    curves, first, one = [plan.scaling.points if plan.scaling else () for plan in plans], plans[0], chip(*plans)
    unit, size = _calendar_unit([run.days for runs in curves for run in runs])

    def points(runs: Sequence[Alternative | Forecast], key: str = "days_with_failures") -> list[Point]:
        """A size that never finishes has no point."""
        return [
            Point(run.gpus, days / size if quantity == "days" else 24 * days * run.gpus, _tip(run, days, one))
            for run in runs
            if (days := getattr(run, key))
        ]

    if len(plans) > 1:
        names = [plan.cluster.name for plan in plans]  # a curve covers every size, so a cluster has one
        styled = zip(dict(zip(names, curves, strict=True)).items(), palette.styles(), strict=False)
        series = [ChartSeries(name, color, points(runs), "solid", marker) for (name, runs), (color, marker) in styled]
    else:
        series = [
            ChartSeries("with failures" if first.failures else "", palette.BLUE, points(curves[0]), "solid", "circle"),
            ChartSeries(
                "without failures", palette.SLATE, points(curves[0], "days") if first.failures else [], "dashed"
            ),
        ]
    name, color = ("the offers", palette.INK) if len(plans) > 1 else ("this plan", palette.VERMILION)
    series.append(ChartSeries(name, color, points(plans), marker="diamond"))
    x = log_axis(f"{one}s", [point.x for line in series for point in line.points], 1.25)
    if first.deadline and quantity == "days":
        level = [Point(gpus, first.deadline.days / size) for gpus in (x.low, x.high)]
        series.append(ChartSeries("deadline", palette.INK, level, "solid"))
    values, hours = [point.y for line in series for point in line.points], f"{one}-hours"
    return Curves(
        title=f"{'Time' if quantity == 'days' else capital(hours)} on more {one}s",
        caption="At the given MFU." if first.basis == "mfu" else "Each size has its own best layout.",
        x=x,
        y=log_axis(unit, values, 1.25) if quantity == "days" else linear_axis(hours, values),
        series=[line for line in series if line.points],
    )


def _tip(run: Alternative | Forecast, days: float, one: str) -> str:
    return f"{run.gpus:,} {one}s\n{show_days(days)}, MFU {percent(run.mfu)}\n{spaced(run.layout_text or '')}"
