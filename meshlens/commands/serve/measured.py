"""Reads a table of measured serving points, and sets predictions beside them."""

import re
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from meshlens.render.blocks import (
    GREY,
    Answer,
    ChartSeries,
    Curves,
    Heading,
    Point,
    Stat,
    Table,
    View,
    log_axis,
    number,
    remarks,
    styles,
)
from meshlens.render.progress import tell
from meshlens.render.results import describe
from meshlens.render.words import counted, percent, signed_percent
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.io import Row, read_table
from meshlens.roofline.result import FORMAT, Json, Result
from meshlens.roofline.serving.engine import ENGINES, FITTED, GENERIC, Platform, load_engine
from meshlens.roofline.serving.passes import KEYS
from meshlens.roofline.serving.service import Service
from meshlens.roofline.serving.steady import Deployment, Shared
from meshlens.roofline.units import Amount, show_seconds
from meshlens.roofline.workload.models.load import load_model

from .frontier import find_frontier
from .result import ServingReport
from .sentences import chips_text, layout_of

NEEDED = ("model", "gpu", "gpus", "prompt_len", "batch")
MEASURED = ("tpot_s", "ttft_s")
DECODE_ONLY, PREFILL_INCLUDED, STATIC = "decode only", "prefill included", "static"  # what a row's notes may say
SPELLINGS = {"mxfp4": "fp4", "nvfp4": "fp4"}
FEW = 30  # points that running text lists one by one
MS = 1e-3


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One measured point.

    Attributes:
        id: The row's name.
        family: The rows of one source and setup share it.
        deployment: What ran, with its layout and batch pinned as far as the row states them.
        tpot_s: The measured seconds per output token, if any.
        ttft_s: The measured seconds of a prefill alone. A server's time to first token includes its queue, and is None.
        notes: The row's notes in lower case, which say what its time per token includes.
    """

    id: str
    family: str
    deployment: Deployment
    tpot_s: float | None
    ttft_s: float | None
    notes: str

    def predicted_tpot_s(self, state: Shared) -> Amount:
        """Returns the time per token of a steady state, as this row's source counts it."""
        static = STATIC in re.split(r"\s*[;,]\s*|\s+batch", self.notes)
        if PREFILL_INCLUDED in self.notes and DECODE_ONLY not in self.notes:
            return state.static_cycle_s if static else state.cycle_s
        return state.decode.seconds if static or DECODE_ONLY in self.notes else state.tpot_s

    @property
    def seconds(self) -> float:
        """The measured time: per token or, for a prefill that was timed alone, to the first token."""
        return self.tpot_s or self.ttft_s or 0.0

    def predicted_s(self, state: Shared) -> Amount:
        """Returns a steady state's prediction of `seconds`."""
        return self.predicted_tpot_s(state) if self.tpot_s else state.static_prefill_s


def is_serving_table(path: str | Path) -> bool:
    """Returns whether a file is a table with a `prompt_len` column, which one of training runs does not have."""
    try:
        read_table(path, ("prompt_len",))
    except InputError:
        return False
    return True


def read_measurements(path: str | Path) -> tuple[list[Measurement], list[str]]:
    """Returns the rows of a table that can be priced, and for each other row the reason why not.

    Raises:
        InputError: No row can.
    """
    measurements, skipped = [], []
    for row in read_table(path, NEEDED):
        try:
            measurements.append(_measurement(row))
        except InputError as error:
            skipped.append(f"Line {row.line}: {error.message.replace('--', '')}")
    if not measurements:
        raise InputError(f"No row of {path} can be priced. {skipped[0]}")
    return measurements, skipped


def _measurement(row: Row) -> Measurement:
    cells = row.cells
    if missing := [column for column in NEEDED if column not in cells]:
        raise InputError(f"It has no {missing[0]}.")
    if row.surplus:
        raise InputError("It has more cells than the header. Put text with commas in quotes.")
    tpot_s, ttft_s = (row.number(column) if column in cells else None for column in MEASURED)
    if not (tpot_s or ttft_s):
        raise InputError("It has neither tpot_s nor ttft_s.")
    notes = cells.get("notes", "").lower()
    if tpot_s and "output_len" not in cells and DECODE_ONLY not in notes:
        raise InputError(f"It has no output_len, so its prefills cannot be counted. Add it, or note {DECODE_ONLY!r}.")
    written = {key: cells[key].lower() for key in ("weight_dtype", "cache_dtype", "dense_dtype") if key in cells}
    formats = {key: SPELLINGS.get(name, name) for key, name in written.items()}
    named = cells.get("engine", "").lower().replace("tensorrt", "trt").replace("-", "")
    engine = next((name for name in ENGINES if named.startswith(name)), GENERIC)  # as in "vLLM 0.9"
    output_len = row.count("output_len") if "output_len" in cells else 1
    gpus = row.count("gpus")
    deployment = Deployment(
        service=Service(load_model(cells["model"]), row.count("prompt_len"), output_len, **formats),
        platform=Platform(load_cluster(cells["gpu"]), engine=load_engine(engine)),
        gpus=gpus,
        layouts=(_settings(row, gpus),),
        batch=row.count("batch"),
    )
    deployment.candidates  # noqa: B018  (it raises if the layout cannot run)
    return Measurement(
        id=cells.get("id", f"line {row.line}"),
        family=cells.get("family", "all"),
        deployment=deployment,
        tpot_s=tpot_s,
        ttft_s=None if tpot_s else ttft_s,
        notes=notes,
    )


def _settings(row: Row, gpus: int) -> dict[str, int]:
    """A blank `tp` takes the GPUs that `dp` and `pp` leave. A blank `ep` or `etp` is left to be chosen."""
    settings = {key: row.count(key) for key in KEYS if key in row.cells}
    if zero := [key for key, value in settings.items() if not value]:
        raise InputError(f"Its {zero[0]} is 0. Give 1, or leave it blank.")
    return {"tp": max(gpus // (settings.get("dp", 1) * settings.get("pp", 1)), 1)} | settings


@dataclass(frozen=True)
class Scored:
    """A measured point with its prediction.

    Attributes:
        measurement: The row.
        report: The point as `serve` reports it.
        tpot_s: The predicted seconds per token, counted as the row's source counts them.
        prefill_s: The predicted seconds to prefill all the row's prompts at once.
    """

    measurement: Measurement
    report: ServingReport
    tpot_s: float
    prefill_s: float

    @property
    def times_s(self) -> tuple[float, float]:
        """The predicted and the measured time: per token or, for a prefill that was timed alone, to the first token."""
        return self.tpot_s if self.measurement.tpot_s else self.prefill_s, self.measurement.seconds

    @property
    def range_s(self) -> tuple[float, float]:
        """The likely range of `tpot_s`."""
        return self.report.deployment.platform.likely_range_s(self.tpot_s)

    @property
    def in_range(self) -> bool | None:
        """Whether the measured time per token lies in that range. None if there is no such measurement."""
        low_s, high_s = self.range_s
        return low_s <= self.measurement.tpot_s <= high_s if self.measurement.tpot_s else None

    @property
    def error(self) -> float:
        """The predicted time over the measured, less 1."""
        predicted_s, measured_s = self.times_s
        return predicted_s / measured_s - 1


@dataclass(frozen=True, repr=False)
class ServingValidation(Result):
    """The result of `meshlens.validate` for a table of serving points.

    Attributes:
        points: The rows that could be priced.
        skipped: For each other row, why not.
    """

    points: list[Scored]
    skipped: list[str]

    @property
    def decodes(self) -> list[Scored]:
        """The points with a measured time per token."""
        return [point for point in self.points if point.measurement.tpot_s]

    @property
    def prefills(self) -> list[Scored]:
        """The points at which only a prefill was timed."""
        return [point for point in self.points if not point.measurement.tpot_s]

    @property
    def families(self) -> dict[str, list[Scored]]:
        """`decodes` by family."""
        found: dict[str, list[Scored]] = {}
        for point in self.decodes:
            found.setdefault(point.measurement.family, []).append(point)
        return found


def mean_error(points: list[Scored]) -> float | None:
    """Returns the mean size of the points' errors, or None if there are no points."""
    return fmean(abs(point.error) for point in points) if points else None


def coverage(points: list[Scored]) -> float | None:
    """Returns the share of the points' times per token that lie in their ranges, or None if there are no points."""
    return fmean(bool(point.in_range) for point in points) if points else None


def validate_serving(path: str | Path) -> ServingValidation:
    """Predicts each row of a table of serving points, with the constants that ship."""
    measurements, skipped = read_measurements(path)
    if skipped:  # a CSV on stdout has no place to say so
        tell(f"Left out {counted(len(skipped), 'row')}. {skipped[0]}")
    return ServingValidation(list(map(_scored, measurements)), skipped)


def _scored(measurement: Measurement) -> Scored:
    report = find_frontier(measurement.deployment).best
    state = measurement.deployment.state(report.layout, report.batch)
    return Scored(measurement, report, float(measurement.predicted_tpot_s(state)), float(state.static_prefill_s))


def rows(validation: ServingValidation) -> list[Json]:
    """Returns a row for each point that could be priced."""
    return [
        {
            "id": point.measurement.id,
            "family": point.measurement.family,
            "engine": point.report.deployment.platform.engine.name,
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
    equal = ChartSeries("", GREY, [Point(end, end) for end in (min(times_ms), max(times_ms))], "dashed")
    series = [
        ChartSeries(name, color, list(map(dot, points)), marker=marker)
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
