"""Predicts measured runs, and scores the errors, the rankings and the memory verdicts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.stack import FITTED
from meshlens.roofline.pricing.confidence import fit_verdict
from meshlens.roofline.report import Report
from meshlens.roofline.result import Result

from .runs import MeasuredRun, Skipped, read_published, read_runs, reports_of


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """One run of a table: what was predicted for it, beside what was measured. Memory is in bytes for each GPU."""

    id: str
    family: str
    group: str  # runs of one job, whose layouts can be ranked
    model: str
    stack: str
    gpu: str
    gpus: int
    layout: str
    predicted_step_time_s: float
    predicted_step_time_range_s: tuple[float, float]
    predicted_memory_bytes: int
    fits: bool
    tight: bool  # the memory is too near the capacity for `fits` to be sure
    step_time_s: float | None
    peak_memory_bytes: float | None
    oom: bool
    error: float | None  # of the step time, as a share of the measured one; positive is too slow
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Errors:
    """The errors in step time over some runs, as shares. Only `bias` and `worst_error` have a sign."""

    runs: int
    mean_error: float
    bias: float
    worst_error: float


@dataclass(frozen=True)
class GroupRanking:
    """How well the layouts of one group were ranked. `regret` is how much slower our choice ran than the best."""

    runs: int
    spearman: float | None
    regret: float


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The scores of a table of runs. A share is None where no run bears on it."""

    runs: int
    measured: int  # runs with a step time
    mean_error: float | None
    family_mean_error: float | None
    in_range: float | None  # of the measured times, the share inside their predicted range
    families: dict[str, Errors]
    stacks: dict[str, Errors]
    groups: dict[str, GroupRanking]
    mean_regret: float | None
    memory_errors: dict[str, float | None]  # by family
    ran_and_fit: float | None
    oom_and_refused: float | None
    oom_and_warned: float | None  # of those that ran out of memory, the share called unfit or tight
    fits_right: float | None  # over the runs that are known to have run, or to have run out of memory
    wrong_and_tight: float | None  # of those where `fits` was wrong, the share that had been called tight


def by(key: str, results: Iterable[Prediction]) -> dict[str, list[Prediction]]:
    """Returns the predictions by the value of one of their fields. Those with an empty value are left out."""
    groups = defaultdict(list)
    for result in results:
        if label := getattr(result, key):
            groups[label].append(result)
    return groups


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return float(np.mean(listed)) if listed else None


def _measured_s(results: Iterable[Prediction]) -> list[float]:
    return [result.step_time_s for result in results if result.step_time_s]


def _errors(results: list[Prediction]) -> Errors:
    errors = np.array([result.error for result in results])
    return Errors(len(errors), float(np.abs(errors).mean()), float(errors.mean()), float(max(errors, key=abs)))


def spearman(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Returns the correlation of ranks, where ties share their mean rank. It is None if one side is all ties."""
    ranks = [_twice_the_ranks(values) for values in (first, second)]
    return float(np.corrcoef(np.array(ranks))[0, 1]) if all(np.ptp(side) for side in ranks) else None


def _twice_the_ranks(values: Sequence[float]) -> np.ndarray:
    ordered = np.sort(values)
    return np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")


def _order(results: list[Prediction]) -> GroupRanking:
    """Our choice is the fastest by prediction of those that are predicted to fit."""
    measured_s = _measured_s(results)
    choice = min(range(len(results)), key=lambda at: (not results[at].fits, results[at].predicted_step_time_s))
    correlation = spearman([result.predicted_step_time_s for result in results], measured_s)
    return GroupRanking(len(results), correlation, measured_s[choice] / min(measured_s) - 1)


def is_in_range(result: Prediction) -> bool:
    """Returns whether a run's measured time lies in its predicted range."""
    low_s, high_s = result.predicted_step_time_range_s
    return low_s <= (result.step_time_s or 0) <= high_s


def memory_ratios(results: Iterable[Prediction]) -> list[float]:
    """Returns the predicted memory over the measured peak, for each run that has one."""
    return [run.predicted_memory_bytes / run.peak_memory_bytes for run in results if run.peak_memory_bytes]


def summarize(results: Sequence[Prediction]) -> Summary:
    """Scores the predictions of a table of runs."""
    timed = [result for result in results if result.error is not None]
    weighed = [result for result in results if result.peak_memory_bytes]
    decided = [result for result in results if result.oom or result.step_time_s or result.peak_memory_bytes]
    families = {name: _errors(members) for name, members in by("family", timed).items()}
    groups = {name: _order(members) for name, members in by("group", timed).items() if len(members) > 1}
    return Summary(
        runs=len(results),
        measured=len(timed),
        mean_error=_errors(timed).mean_error if timed else None,
        family_mean_error=_mean(family.mean_error for family in families.values()),
        in_range=_mean(map(is_in_range, timed)),
        families=families,
        stacks={name: _errors(members) for name, members in by("stack", timed).items()},
        groups=groups,
        mean_regret=_mean(group.regret for group in groups.values()),
        memory_errors={
            name: _mean(abs(ratio - 1) for ratio in memory_ratios(members))
            for name, members in by("family", weighed).items()
        },
        ran_and_fit=_mean(result.fits for result in decided if not result.oom),
        oom_and_refused=_mean(not result.fits for result in decided if result.oom),
        oom_and_warned=_mean(result.tight or not result.fits for result in decided if result.oom),
        fits_right=_mean(result.fits != result.oom for result in decided),
        wrong_and_tight=_mean(result.tight for result in decided if result.fits == result.oom),
    )


@dataclass(frozen=True, repr=False)
class Validation(Result):
    """Predictions for a table of training runs, and how they compare with what was measured.

    Attributes:
        runs: One prediction for each good row, in the table's order.
        skipped: The bad rows, with what is wrong with each.
        published: Whether these are the runs that ship with meshlens, to which its constants were fitted.
        top: How many of the worst and of the unmeasured runs to print, if not the usual number.
    """

    runs: tuple[Prediction, ...]
    skipped: tuple[Skipped, ...] = ()
    published: bool = False
    top: int | None = None

    @cached_property
    def summary(self) -> Summary:
        """The errors by family and stack, the ranking of each group, and how often `fits` was right."""
        return summarize(self.runs)

    @property
    def left_out_errors(self) -> dict[str, float]:
        """For the published runs, each family's mean error with constants that were fitted without its source."""
        errors = FITTED["held_out"] if self.published else {}
        return {family: errors[family] for family in self.summary.families if family in errors}


def compare(run: MeasuredRun, report: Report) -> Prediction:
    """Sets a run's report beside its measurements."""
    return Prediction(
        id=run.id,
        family=run.family,
        group=run.group,
        model=run.model,
        stack=report.price.stack.name,
        gpu=run.setup.cluster.name,
        gpus=run.setup.gpus,
        layout=report.layout.text(run.setup.job.model) if report.layout else "",
        predicted_step_time_s=report.step_time_s,
        predicted_step_time_range_s=report.step_time_range_s,
        predicted_memory_bytes=report.memory_bytes,
        fits=report.fits,
        tight=fit_verdict(report.price) == "tight",
        step_time_s=run.step_time_s,
        peak_memory_bytes=run.peak_memory_bytes,
        oom=run.oom,
        error=report.step_time_s / run.step_time_s - 1 if run.step_time_s else None,
        notes=(*run.notes, *(run.setup.departures(report.layout) if report.layout else ())),
    )


def validate_runs(path: str | Path | None = None) -> Validation:
    """Predicts every good row of a table of runs, by default the published ones, and names the bad rows."""
    runs, skipped = read_runs(path) if path else (read_published(), [])
    valid = []
    for run in runs:
        try:
            if run.setup.layout:  # finding it refuses settings that cannot go together
                valid.append(run)
        except InputError as error:
            skipped.append(Skipped(run.line, run.id, error.message))
    if not valid:
        raise InputError(f"No row of {path} can be predicted. Line {min(skipped).line}: {min(skipped).reason}")
    predictions = map(compare, valid, reports_of([run.setup for run in valid]))
    return Validation(tuple(predictions), tuple(sorted(skipped)), published=not path)
