"""A whole run's charts: where its days go, how often to checkpoint, and what more GPUs buy."""

from collections.abc import Sequence

from experiments.visuals import palette
from experiments.visuals.blocks import (
    Bars,
    Curves,
    Fill,
    Point,
    Series,
    linear_axis,
    log_axis,
)
from experiments.visuals.views.words import Json, percent, spaced
from roofline.planning.sentences import show_days, show_duration
from roofline.units import YEAR_DAYS

LOSSES = {
    "checkpoints": ("writing checkpoints", palette.YELLOW),
    "redone": ("work done again", palette.VERMILION),
    "restarts": ("restarts", palette.SKY),
}


def _calendar_unit(days: Sequence[float]) -> tuple[str, float]:
    return ("years", YEAR_DAYS) if min(days) >= 1000 else ("days", 1) if max(days) >= 2 else ("hours", 1 / 24)


def calendar(plans: Sequence[Json]) -> Bars:
    """A run that never ends has no bar for its failures."""
    rows: list[tuple[str, float, Json, str]] = []
    for plan in plans:
        envelope, total, prefix = (
            plan["envelope"],
            plan["days_with_failures"],
            f"{plan['cluster']['name']}: " * (len(plans) > 1),
        )
        lost = plan["failures"]["lost"] if plan["failures"] and total else {}
        rows.append((f"{prefix}6ND at {envelope['mfu']:.0%} MFU", envelope["days"], {}, show_days(envelope["days"])))
        losses = {cause: share * total for cause, share in lost.items()}
        rows.append((f"{prefix}this plan", plan["days"], losses, show_days(total)))
    unit, size = _calendar_unit([days for _, days, _, _ in rows])
    fills = [
        Fill("rule of thumb", palette.GREY, [row[1] / size * (at % 2 == 0) for at, row in enumerate(rows)]),
        Fill("training", palette.BLUE, [row[1] / size * (at % 2) for at, row in enumerate(rows)]),
        *(Fill(*LOSSES[cause], [row[2].get(cause, 0) / size for row in rows]) for cause in LOSSES),
    ]
    deadline = plans[0]["deadline"]
    return Bars(
        title="Where the calendar time goes",
        caption="Beside the usual estimate: 6 × parameters × tokens, at a fixed MFU and with no failures.",
        quantity="length of the run",
        unit=unit,
        labels=[row[0] for row in rows],
        fills=[fill for fill in fills if any(fill.values)],
        totals=[row[3] for row in rows],
        limit_name="deadline" if deadline else "",
        limits=[deadline["days"] / size] * len(rows) if deadline else (),
        wide=True,
    )


def intervals(plans: Sequence[Json]) -> Curves:
    def point(each: Json, tag: str = "") -> Point:
        tip = f"Every {show_duration(each['interval_s'])}\n{percent(each['useful_share'])} of the time is useful"
        return Point(each["interval_s"] / 60, 100 * (1 - each["useful_share"]), tip, tag)

    series = []
    for plan, (color, marker) in zip(plans, palette.styles(), strict=False):
        failures = plan["failures"]
        chosen = point(failures, f"every {show_duration(failures['interval_s'])}" * (len(plans) == 1))
        series.append(Series("", color, [point(each) for each in failures["by_interval"]], "solid"))
        series.append(
            Series(plan["cluster"]["name"] if len(plans) > 1 else "this plan", color, [chosen], marker=marker)
        )
    points = [each for line in series for each in line.points]
    return Curves(
        title="How often to checkpoint",
        caption="Too often, and writing takes the time; too seldom, and failures take the work.",
        x=log_axis("minutes between checkpoints", [each.x for each in points], 1.05),
        y=linear_axis("time lost (%)", [each.y for each in points]),
        series=series,
        wide=True,
    )


def scaling(plans: Sequence[Json], quantity: str) -> Curves:
    """Failures are included, so a size that never finishes has no point."""
    runs = [[each for each in plan["scaling"]["points"] if each["days_with_failures"]] for plan in plans]
    unit, size = _calendar_unit([each["days_with_failures"] for line in runs for each in line] or [1])

    def point(run: Json, days: float, tag: str = "") -> Point:
        lines = [
            f"{run['gpus']:,} GPUs",
            f"{show_days(days)}, MFU {percent(run['mfu'])}",
            spaced(run["layout_text"] or ""),
        ]
        value = days / size if quantity == "days" else 24 * days * run["gpus"]
        return Point(run["gpus"], value, "\n".join(lines).strip(), tag)

    series = []
    for plan, line, (color, marker) in zip(plans, runs, palette.styles(), strict=False):
        alone = len(plans) == 1
        points = [point(each, each["days_with_failures"]) for each in line]
        series.append(
            Series(
                "with failures" * bool(plan["failures"]) if alone else plan["cluster"]["name"],
                color,
                points,
                "solid",
                marker,
            )
        )
        if alone and plan["failures"]:
            ideal = [point(each, each["days"]) for each in plan["scaling"]["points"]]
            series.append(Series("without failures", palette.SLATE, ideal, "dashed"))
        if alone and plan["days_with_failures"]:
            series.append(
                Series("this plan", palette.VERMILION, [point(plan, plan["days_with_failures"])], marker="diamond")
            )
    x = log_axis("GPUs", [each.x for line in series for each in line.points], 1.25)
    if (deadline := plans[0]["deadline"]) and quantity == "days":
        series.append(
            Series("deadline", palette.INK, [Point(at, deadline["days"] / size) for at in (x.low, x.high)], "solid")
        )
    values = [each.y for line in series for each in line.points]
    return Curves(
        title="Time on more GPUs" if quantity == "days" else "GPU-hours on more GPUs",
        caption="Each size has its own best layout." if plans[0]["basis"] != "mfu" else "At the given MFU.",
        x=x,
        y=log_axis(unit, values, 1.25) if quantity == "days" else linear_axis("GPU-hours", values),
        series=series,
    )
