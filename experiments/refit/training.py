"""Fits the constants of whole training steps to published runs, with left-out errors and ranges."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from meshlens.commands.validate.runs import MeasuredRun
from meshlens.commands.validate.scores import Prediction, by, compare, memory_ratios, misranked_gap
from meshlens.roofline.hardware.cluster import build_cluster
from meshlens.roofline.hardware.stack import load_stack
from meshlens.roofline.ledger import Ledger
from meshlens.roofline.pricing.confidence import TRAITS, memory_kind, range_error, traits
from meshlens.roofline.pricing.step import Price
from meshlens.roofline.report import Report

from .constants import ALL, OF_RUNS, Constant, priors_of
from .solver import Constants, Key, Prior, constants, fit_alike, stacked, with_value

# What a fit to training runs compares, and how much each comparison counts.
#
# A source's runs share its quirks: its release, its cluster, the way that it counts. Those cancel in a difference. So
# each run is compared three times: with its measured time, with its family, and with the other layouts of its group.


# The usual size of an error in the logarithm of time, and of its differences within a family and within a group.
ABSOLUTE_NOISE, FAMILY_NOISE, GROUP_NOISE = 0.06, 0.04, 0.02
# The correlation of two such errors. With a correlation r, no number of runs is worth more than 1 / r of them.
FAMILY_CORRELATION, GROUP_CORRELATION = 0.2, 0.05
CONTENDERS = 3  # a layout counts by its speed over its group's best, to this power: users choose among the fast ones


def _worth_of_one(count: np.ndarray, correlation: float) -> np.ndarray:
    return 1 / (1 + np.maximum(count - 1, 0) * correlation)


def _same(labels: list[str]) -> np.ndarray:
    """For each pair of runs, whether they have the same label. An empty label matches none."""
    column = np.array(labels)[:, None]
    return (column == column.T) & (column != "")


@dataclass(frozen=True)
class Evidence:
    """The comparisons for some runs with a measured step time: all absolute ones, then by family, then by group."""

    runs: list[MeasuredRun]

    @cached_property
    def sources(self) -> list[str]:
        """The names of the runs' sources."""
        return sorted({run.source for run in self.runs})

    @cached_property
    def measured_s(self) -> np.ndarray:
        """Each run's step time."""
        return np.array([run.step_time_s for run in self.runs])

    @property
    def noise(self) -> np.ndarray:
        """The usual size of each comparison's error."""
        return np.repeat([ABSOLUTE_NOISE, FAMILY_NOISE, GROUP_NOISE], len(self.runs))

    @cached_property
    def _contention(self) -> np.ndarray:
        """How near each run is to the best of its group. It is 0 for a run with no rival."""
        rivals = _same([run.group for run in self.runs])
        best_s = np.where(rivals, self.measured_s, self.measured_s[:, None]).min(axis=1)
        return (best_s / self.measured_s) ** CONTENDERS * (rivals.sum(axis=1) > 1)

    @cached_property
    def _averages(self) -> tuple[np.ndarray, np.ndarray]:
        """Two matrices, which give each run the mean error of its family, and that of its group's contenders."""
        family = _same([run.family for run in self.runs])
        group = _same([run.group for run in self.runs]) * self._contention
        return family / family.sum(axis=1)[:, None], group / np.maximum(group.sum(axis=1), 1e-9)[:, None]

    def errors(self, predicted_s: np.ndarray) -> np.ndarray:
        """Returns the error of each comparison, along the last axis, given each run's predicted time along it."""
        absolute = np.log(predicted_s / self.measured_s)
        return np.concatenate([absolute, *(absolute - absolute @ average.T for average in self._averages)], axis=-1)

    @cached_property
    def _weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Each run's weight by itself, and as one of its group."""
        family_runs = Counter(run.family for run in self.runs)
        source_families = Counter(source for source, _ in {(run.source, run.family) for run in self.runs})
        alone = _worth_of_one(np.array([family_runs[run.family] for run in self.runs]), FAMILY_CORRELATION)
        alone = alone / np.sqrt([source_families[run.source] for run in self.runs])
        source_contenders = _same([run.source for run in self.runs]) @ self._contention
        return alone, self._contention * _worth_of_one(source_contenders, GROUP_CORRELATION)

    def weights(self, without: str | None = None) -> np.ndarray:
        """Returns how much each comparison counts, in a fit that leaves out the source `without`."""
        alone, in_group = self._weights
        kept = np.array([run.source != without for run in self.runs])
        return np.concatenate([alone * kept, alone * kept, in_group * kept])

    def ranking_error(self, predicted_s: np.ndarray) -> float:
        """Returns the mean error of a contender's time against its group's, with the weights of the fit."""
        within_groups = self.errors(predicted_s)[-len(self.runs) :]
        return float(np.average(np.abs(within_groups), weights=self._weights[1]))

    def family_errors(self, predicted_s: np.ndarray) -> dict[str, float]:
        """Returns each family's mean absolute error, as a share of the measured time."""
        sizes, families = np.abs(predicted_s / self.measured_s - 1), [run.family for run in self.runs]
        return {name: float(sizes[np.array(families) == name].mean()) for name in dict.fromkeys(families)}


PRIORS = priors_of(OF_RUNS)
ROUNDS = 6


class Fit(NamedTuple):
    """The outcome of a fit.

    Attributes:
        constants: Those fitted to all runs.
        fitted_s: Each run's step time under them.
        left_out_s: Each run's step time under constants that were fitted without its source.
        offsets: The solver's answers, from which a fit of nearly the same constants can start.
    """

    constants: Constants
    fitted_s: np.ndarray
    left_out_s: np.ndarray
    offsets: dict[Key, np.ndarray]


class _Batch(NamedTuple):
    """Runs that the pricer can take at once."""

    positions: list[int]
    ledger: Ledger
    like: Price  # any one of them, for its cluster and stack

    def step_times_s(self, fitted: Constants) -> np.ndarray:
        cluster = build_cluster(self.like.cluster.to_dict(), self.like.cluster.name, fitted)
        return Price(self.ledger, cluster, load_stack(self.like.stack.name, fitted)).step_time_s


@dataclass(frozen=True)
class Training:
    """Runs with a measured step time, each with the report that settles what its source leaves unstated."""

    runs: list[MeasuredRun]
    reports: list[Report]

    @cached_property
    def evidence(self) -> Evidence:
        """What the fit compares, and how much each comparison counts."""
        return Evidence(self.runs)

    @cached_property
    def _batches(self) -> list[_Batch]:
        alike = defaultdict(list)
        for position, report in enumerate(self.reports):
            price, pipeline = report.price, report.ledger.pipeline
            schedule = replace(pipeline, layers=1, microbatches=1, stages=1, virtual=1)
            alike[price.stack.name, str(price.cluster.to_dict()), report.gpus, schedule].append(position)
        return [
            _Batch(positions, stacked([self.reports[at].ledger for at in positions]), self.reports[positions[0]].price)
            for positions in alike.values()
        ]

    def _step_times_s(self, priors: dict[Key, Prior], base: Constants, offsets: np.ndarray) -> np.ndarray:
        """One row of step times for each row of offsets."""
        fitted, times_s = constants(priors, offsets[:, None], base), np.empty((len(offsets), len(self.runs)))
        for batch in self._batches:
            times_s[:, batch.positions] = batch.step_times_s(fitted)
        return times_s

    def fit(self, base: Constants, priors: dict[Key, Prior] = PRIORS, near: Fit | None = None) -> Fit:
        """Fits the constants to all runs, and again with each source left out in turn.

        Args:
            base: The tables that hold the constants that are not fitted here.
            priors: The constants to fit.
            near: An earlier fit to start from, which halves the work.
        """
        evidence = self.evidence
        weights = np.array([evidence.weights(without=source) for source in (None, *evidence.sources)])
        start = np.stack([near.offsets[key] if near else np.zeros(len(weights)) for key in priors], -1)

        def errors_at(offsets: np.ndarray) -> np.ndarray:
            return evidence.errors(self._step_times_s(priors, base, offsets))

        offsets = fit_alike(priors, errors_at, weights, evidence.noise, start, ROUNDS // 2 if near else ROUNDS)
        times_s = self._step_times_s(priors, base, offsets)
        left_out_s = np.array([times_s[1 + evidence.sources.index(run.source), at] for at, run in enumerate(self.runs)])
        return Fit(
            constants(priors, offsets[0], base), times_s[0], left_out_s, dict(zip(priors, offsets.T, strict=True))
        )


def at_priors(base: Constants) -> Constants:
    """Returns `base` with the constants of training steps at their priors, which no run has moved."""
    return constants(PRIORS, np.zeros(len(PRIORS)), base)


# The range of a step time for each kind of job, and the tight band of each stack's memory, from left-out errors.


# Ranges claim four runs in five. They are fitted to cover more, since the model's form was chosen with these in view.
COVERED = 0.85
MEMORY_COVERED = 0.8
TRAIT_PRIOR = 0.08  # what a trait adds before any evidence; it counts as much as one family
_CANDIDATES = np.arange(0, 0.5, 0.005)


def _family_weights(results: Sequence[Prediction]) -> np.ndarray:
    """Each family counts the same."""
    sizes = Counter(result.family for result in results)
    return np.array([1 / sizes[result.family] for result in results])


def time_errors(left_out: Sequence[Prediction], traits: Sequence[Sequence[str]]) -> dict[str, float]:
    """Returns what each trait of a job adds, in quadrature, to the logarithm of its range.

    This is a quantile regression, solved for one trait at a time.

    Args:
        left_out: Runs with a measured time, each predicted without its source.
        traits: The traits of each of them.
    """
    sizes, weights = np.abs(np.log1p([each.error or 0 for each in left_out])), _family_weights(left_out)
    has = np.array([[trait in own for trait in TRAITS] for own in traits])
    added = np.full(len(TRAITS), TRAIT_PRIOR)
    for at in [*range(len(TRAITS))] * 8:
        tried = np.where(np.arange(len(TRAITS)) == at, _CANDIDATES[:, None], added)
        outside = sizes - np.sqrt(tried**2 @ has.T)
        loss = np.maximum(COVERED * outside, (COVERED - 1) * outside) @ weights
        loss += (_CANDIDATES - TRAIT_PRIOR) ** 2 / TRAIT_PRIOR * (1 - COVERED) * 2
        added[at] = _CANDIDATES[np.argmin(loss)]
    return dict(zip(TRAITS, added.tolist(), strict=True))


def tie_margin(left_out: Sequence[Prediction]) -> float:
    """Returns the usual predicted gap of two layouts that are ranked the wrong way round. Families count the same."""
    gaps = [misranked_gap(members) for members in by("family", left_out).values()]
    return float(np.nanmedian(gaps))


def memory_errors(results: Sequence[Prediction], reports: Sequence[Report]) -> dict[str, float]:
    """Returns by how much real memory passes the predicted in one run of five, for each kind of job and for `any`.

    The evidence is each measured peak, and each run that we let in and that ran out, whose peak was at least the
    capacity; `any` has the peaks alone. A kind's runs come from one or two sources, so none claims less than the
    `median` error of all peaks.
    """
    weighed = [result for result in results if result.peak_memory_bytes]
    median = _covering(weighed, np.abs(np.log(memory_ratios(weighed))), 0.5)
    excess: dict[str, dict[Prediction, float]] = defaultdict(dict)
    for result, report in zip(results, reports, strict=True):
        if peak := result.peak_memory_bytes or (result.oom and result.fits and report.capacity_bytes):
            for kind in (memory_kind(report.price), *["any"] * (not result.oom)):
                excess[kind][result] = np.log(peak / result.predicted_memory_bytes)
    bands = {kind: _covering(list(found), list(found.values()), MEMORY_COVERED) for kind, found in excess.items()}
    return {"median": median} | {kind: max(band, median) for kind, band in bands.items()}


def _covering(results: Sequence[Prediction], log_errors: Any, share: float) -> float:
    quantile = np.quantile(log_errors, share, weights=_family_weights(results), method="inverted_cdf")
    return float(np.expm1(quantile))


# A fit to training runs from start to end: its constants, its errors on sources left out, and what each one earns.


class Ablation(NamedTuple):
    """How much the errors on sources left out grow, as shares of a step, when one constant is dropped.

    `family_error` is the mean over families, and `ranking_error` that of a fast layout against its rivals.
    """

    constant: Constant
    family_error: float
    ranking_error: float


@dataclass(frozen=True)
class Study:
    """The fit of the constants of training steps to `runs`, given the hardware's constants in `base`."""

    runs: Sequence[MeasuredRun]
    base: Constants

    @cached_property
    def _reports(self) -> list[Report]:
        """What a source leaves unstated is settled before the fit, so no measurement has a say in it."""
        unmoved = at_priors(self.base)
        return [run.setup.report(unmoved) for run in self.runs]

    @cached_property
    def _timed(self) -> list[int]:
        return [at for at, run in enumerate(self.runs) if run.step_time_s]

    @cached_property
    def training(self) -> Training:
        """The runs that have a step time."""
        return Training([self.runs[at] for at in self._timed], [self._reports[at] for at in self._timed])

    @cached_property
    def fit(self) -> Fit:
        """The fitted constants, and the step times with each source in and out of the fit."""
        return self.training.fit(self.base)

    @cached_property
    def _without_ranges(self) -> list[Prediction]:
        predictions = list(map(compare, self.runs, self._reports))
        for at, run, time_s in zip(self._timed, self.training.runs, self.fit.left_out_s.tolist(), strict=True):
            error = time_s / (run.step_time_s or np.nan) - 1
            predictions[at] = replace(predictions[at], predicted_step_time_s=time_s, error=error)
        return predictions

    @cached_property
    def _traits(self) -> list[list[str]]:
        return [traits(report.price) for report in self._reports]

    def _time_errors(self, without: str | None = None) -> dict[str, float]:
        kept = [at for at in self._timed if self.runs[at].source != without]
        return time_errors([self._without_ranges[at] for at in kept], [self._traits[at] for at in kept])

    @cached_property
    def left_out(self) -> list[Prediction]:
        """Each run as it is predicted by constants, and with a range, that were fitted without its source."""
        errors = {source: self._time_errors(source) for source in {run.source for run in self.runs}}

        def ranged(prediction: Prediction, run: MeasuredRun, own_traits: list[str]) -> Prediction:
            time_s, factor = prediction.predicted_step_time_s, 1 + range_error(own_traits, errors[run.source])
            return replace(prediction, predicted_step_time_range_s=(time_s / factor, time_s * factor))

        return list(map(ranged, self._without_ranges, self.runs, self._traits))

    @cached_property
    def tables(self) -> Constants:
        """All of fitted.toml."""
        return self.fit.constants | {
            "error": self._time_errors() | {"ranking": tie_margin(self._without_ranges)},
            "memory_error": memory_errors(self._without_ranges, self._reports),
            "held_out": self.training.evidence.family_errors(self.fit.left_out_s),
        }

    def ablations(self, dropped: Sequence[Constant] = ALL) -> Iterator[Ablation]:
        """Drops each constant in turn, and fits the others again."""
        with_all = self._scores(self.training.fit(self.base, near=self.fit))
        for constant in dropped:
            yield Ablation(constant, *(self._scores(self._fit_without(constant)) - with_all).tolist())

    def _fit_without(self, constant: Constant) -> Fit:
        key = constant.key
        # A constant that departs from the dropped one goes with it.
        priors = {other: prior for other, prior in PRIORS.items() if key not in (other, prior.around)}
        base = self.base
        for other in PRIORS.keys() - priors.keys():
            base = with_value(base, other, None)
        return self.training.fit(with_value(base, key, constant.without), priors, near=self.fit)

    def _scores(self, fit: Fit) -> np.ndarray:
        evidence = self.training.evidence
        family_error = np.mean(list(evidence.family_errors(fit.left_out_s).values()))
        return np.array([family_error, evidence.ranking_error(fit.left_out_s)])
