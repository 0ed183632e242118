"""Describes a `ServingValidation`: predicted times beside measured ones."""

from meshlens.render.blocks import (
    GREY,
    Answer,
    Curves,
    Heading,
    Point,
    Series,
    Stat,
    Table,
    View,
    log_axis,
    number,
    remarks,
    styles,
)
from meshlens.render.results import describe
from meshlens.render.words import counted, percent, signed_percent
from meshlens.roofline.result import FORMAT, Json
from meshlens.roofline.serving.engine import FITTED
from meshlens.roofline.units import show_seconds

from .measured import Scored, ServingValidation, coverage, mean_error
from .sentences import chips_text, layout_of

FEW = 30  # points that running text lists one by one
MS = 1e-3


def rows(validation: ServingValidation) -> list[Json]:
    """Returns a row for each point that could be priced."""
    return [
        {
            "id": point.measurement.id,
            "family": point.measurement.family,
            "layout": layout_of(point.report),
            "predicted_tpot_s": point.tpot_s,
            "tpot_low_s": point.range_s[0],
            "tpot_high_s": point.range_s[1],
            "in_range": point.in_range,
            "measured_tpot_s": point.measurement.tpot_s,
            "predicted_ttft_s": point.report.ttft_s if point.measurement.tpot_s else point.prefill_s,
            "measured_ttft_s": point.measurement.ttft_s,
            "error": point.error,
            "predicted_memory_bytes": point.report.memory_bytes,
            "fits": point.report.fits,
            "bound": point.report.bound,
        }
        for point in validation.points
    ]


def document(validation: ServingValidation) -> Json:
    """Returns the JSON of `validate` for a table of serving points."""
    families = {
        name: {"runs": len(points), "mean_error": mean_error(points), "held_out": FITTED["held_out"].get(name)}
        for name, points in validation.families.items()
    }
    summary = {
        "runs": len(validation.decodes),
        "mean_error": mean_error(validation.decodes),
        "in_range": coverage(validation.decodes),
        "prefill_mean_error": mean_error(validation.prefills),
        "families": families,
    }
    return {"format": FORMAT, "runs": rows(validation), "summary": summary, "skipped": validation.skipped}


def view(validation: ServingValidation, full: bool) -> View:
    """Describes the scores: by family, and point by point where there is room."""
    tables = [_families(validation)] if validation.families else []
    if full or len(validation.points) <= FEW or not tables:
        tables.append(_points(validation.points))
    kinds = {"Time per output token": validation.decodes, "A prefill alone": validation.prefills}
    errors = {
        name: (percent(mean_error(points)), counted(len(points), "point")) for name, points in kinds.items() if points
    }
    answer = [f"{name} is off by {error} on average, over {points}." for name, (error, points) in errors.items()]
    if validation.decodes:
        answer.append(f"{percent(coverage(validation.decodes))} of the times per token lie in their likely range.")
    if validation.families.keys() & FITTED["held_out"].keys():
        answer.append(
            "The constants were fitted to families of these names. With each source left out of the fit in turn, "
            f"its time per output token was off by {percent(FITTED['error']['left_out'])}."
        )
    figure = [_scatter(validation)] if full else []
    return View(
        command="validate",
        title=f"Predictions beside {counted(len(validation.points), 'measured serving point')}",
        subtitle="A server's time to first token includes its queue, so it is not scored.",
        answer=answer,
        stats=[Stat(name, error, f"mean error of {points}") for name, (error, points) in errors.items()],
        blocks=[Heading(), *figure, *tables, Answer(), remarks([f"Left out. {why}" for why in validation.skipped])],
        figure=figure,
    )


def _families(validation: ServingValidation) -> Table:
    return Table(
        columns=["Family", "Points", "Mean error", "Worst", "In range", "When left out of the fit"],
        rows=[
            [
                name,
                number(len(points)),
                number(mean_error(points), percent),
                number(max((point.error for point in points), key=abs), signed_percent),
                number(coverage(points), "{:.0%}".format),
                number(FITTED["held_out"].get(name), percent),
            ]
            for name, points in validation.families.items()
        ],
    )


def _points(points: list[Scored]) -> Table:
    return Table(
        columns=["Point", "Model", "On", "Layout", "Batch", "Time", "Predicted", "Measured", "Error"],
        rows=[
            [
                point.measurement.id,
                point.report.deployment.service.model.name,
                chips_text(point.report.deployment),
                layout_of(point.report),
                number(point.report.batch),
                "per token" if point.measurement.tpot_s else "prefill",
                *(number(seconds, show_seconds) for seconds in point.times_s),
                number(point.error, signed_percent),
            ]
            for point in points
        ],
        search_hint="Filter the points",
    )


def _scatter(validation: ServingValidation) -> Curves:
    def dot(point: Scored) -> Point:
        predicted_s, measured_s = point.times_s
        return Point(measured_s / MS, predicted_s / MS, f"{point.measurement.id}\n{signed_percent(point.error)}")

    groups = validation.families | ({"prefills": validation.prefills} if validation.prefills else {})
    times_ms = [seconds / MS for point in validation.points for seconds in point.times_s]
    equal = Series("", GREY, [Point(end, end) for end in (min(times_ms), max(times_ms))], "dashed")
    series = [
        Series(name, color, list(map(dot, points)), marker=marker)
        for (name, points), (color, marker) in zip(groups.items(), styles(), strict=False)
    ]
    return Curves(
        title="Predicted against measured",
        wide=True,
        x=log_axis("Measured (ms)", times_ms),
        y=log_axis("Predicted (ms)", times_ms),
        series=[equal, *series],
    )


describe(ServingValidation, view=view, document=document, rows=rows)
