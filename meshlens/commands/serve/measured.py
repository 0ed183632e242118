"""Reads a table of measured serving points, and sets predictions beside them."""

import re
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.io import Row, read_table
from meshlens.roofline.result import Result
from meshlens.roofline.serving.engine import ENGINES, GENERIC, Platform, load_engine
from meshlens.roofline.serving.passes import KEYS
from meshlens.roofline.serving.service import Service
from meshlens.roofline.serving.steady import Deployment, Shared
from meshlens.roofline.units import Amount
from meshlens.roofline.workload.models.load import load_model

from .frontier import find_frontier
from .result import ServingReport

NEEDED = ("model", "gpu", "gpus", "prompt_len", "batch")
MEASURED = ("tpot_s", "ttft_s")
DECODE_ONLY, PREFILL_INCLUDED, STATIC = "decode only", "prefill included", "static"  # what a row's notes may say
SPELLINGS = {"mxfp4": "fp4", "nvfp4": "fp4", "tensorrt-llm": "trtllm", "trt-llm": "trtllm"}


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
    engine = cells.get("engine", GENERIC).lower()
    engine = SPELLINGS.get(engine, engine)
    output_len = row.count("output_len") if "output_len" in cells else 1
    gpus = row.count("gpus")
    deployment = Deployment(
        service=Service(load_model(cells["model"]), row.count("prompt_len"), output_len, **formats),
        platform=Platform(load_cluster(cells["gpu"]), engine=load_engine(engine if engine in ENGINES else GENERIC)),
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
    return ServingValidation(list(map(_scored, measurements)), skipped)


def _scored(measurement: Measurement) -> Scored:
    report = find_frontier(measurement.deployment).best
    state = measurement.deployment.state(report.layout, report.batch)
    return Scored(measurement, report, float(measurement.predicted_tpot_s(state)), float(state.static_prefill_s))
