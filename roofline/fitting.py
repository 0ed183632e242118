"""Fits constants of the cost model to measured times, and scores each source with constants fitted without it.

One fit serves the published training runs, serving points, kernel benchmarks and a user's own steps. The pricer is
array arithmetic, so one pass over the data prices every left-out fold and every finite difference at once. That is
why this does not call SciPy, which would take a pass for each.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from .hardware.cluster import Cluster
from .hardware.stack import Stack
from .ledger import Ledger, Strided, Work
from .pricing.step import Price

Key = TypeVar("Key", bound=Hashable)  # names a constant
Entry = TypeVar("Entry", bound=Work)

# The usual size of an error in the logarithm of time: by itself, within a family, and within a group of layouts.
ABSOLUTE_NOISE, FAMILY_NOISE, GROUP_NOISE = 0.06, 0.04, 0.02
# The correlation of two such errors. With a correlation r, no number of runs is worth more than 1 / r of them.
FAMILY_CORRELATION, GROUP_CORRELATION = 0.2, 0.05
CONTENDERS = 3  # a layout counts by its speed over its group's best, to this power: users choose among the fast ones
COVERED = 0.8  # the share of measurements that a range claims

_DIFFERENCE = 1e-4  # the step of a finite difference, in a constant's logarithm
_LONGEST_STEP = 0.5  # of the solver, beyond which the slopes are not trusted
_REWEIGHTINGS = 5
_AMOUNTS = (
    "bytes",
    "count",
    "flops",
    "scattered",
    "shape",
    "groups",
)  # the fields of a ledger's entry that may be arrays


class Prior(NamedTuple):
    """What is believed of a constant before the data.

    Attributes:
        value: Its likeliest value.
        spread: The standard deviation of its logarithm or, for a share, of its log-odds.
        share: Whether it lies between 0 and 1.
        around: The key of another constant that this one departs from. `value` is then not used.
    """

    value: float
    spread: float
    share: bool = False
    around: Hashable = None

    @property
    def position(self) -> float:
        """The value on the scale that the solver works in."""
        return float(np.log(self.value / (1 - self.value) if self.share else self.value))


@dataclass(frozen=True)
class Measurements:
    """Measured times, and which of them share their quirks.

    A source's runs share its release, its cluster and its way of counting, which cancel in a difference. So a fit
    compares each time three ways: by itself, with its family, and with the other layouts of its group.

    Attributes:
        seconds: The measured times.
        families: A label for each. Every family counts about the same, however many measurements it has.
        groups: Labels that join the layouts of one job. An empty label joins nothing.
        sources: What is left out together. By default it is the first word of the family, as in `mbridge-26.02`.
    """

    seconds: Sequence[float]
    families: Sequence[str]
    groups: Sequence[str] = ()
    sources: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", self.groups or [""] * len(self.seconds))
        object.__setattr__(self, "sources", self.sources or [family.partition("-")[0] for family in self.families])

    @cached_property
    def family_weights(self) -> np.ndarray:
        """Weights under which every family counts as one."""
        return 1 / _sum_within(self.families, np.ones(len(self.seconds)))

    def log_errors(self, predicted_s: np.ndarray) -> np.ndarray:
        """Returns log(predicted / measured), with the measurements along the last axis."""
        return np.log(predicted_s / np.asarray(self.seconds))

    def family_errors(self, predicted_s: np.ndarray) -> dict[str, float]:
        """Returns each family's mean absolute error, as a share of the measured time."""
        sizes = np.abs(np.expm1(self.log_errors(predicted_s)))
        return dict(zip(self.families, (_sum_within(self.families, sizes) * self.family_weights).tolist(), strict=True))

    def ranking_error(self, predicted_s: np.ndarray) -> float:
        """Returns the mean error of a fast layout's time against its rivals', with the weights of the fit."""
        within_groups = self.comparisons(predicted_s)[-len(self.seconds) :]
        return float(np.average(np.abs(within_groups), weights=self.weights[-len(self.seconds) :]))

    def comparisons(self, predicted_s: np.ndarray) -> np.ndarray:
        """Returns the log errors along the last axis: by themselves, less their family's mean, less their group's."""
        errors, contention = self.log_errors(predicted_s), self._contention
        family_means = _sum_within(self.families, errors) * self.family_weights
        group_means = _sum_within(self.groups, errors * contention) / (_sum_within(self.groups, contention) + 1e-9)
        return np.concatenate([errors, errors - family_means, errors - group_means], axis=-1)

    @cached_property
    def weights(self) -> np.ndarray:
        """How much each of the `comparisons` counts."""
        source_families = _sum_within(self.sources, self.family_weights)
        alone = _worth_of_one(1 / self.family_weights, FAMILY_CORRELATION) / np.sqrt(source_families)
        in_group = self._contention * _worth_of_one(_sum_within(self.sources, self._contention), GROUP_CORRELATION)
        return np.concatenate([alone, alone, in_group])

    @cached_property
    def _contention(self) -> np.ndarray:
        """How near each time is to the best of its group. It is 0 for one with no rival."""
        rivals = defaultdict(list)
        for group, seconds in zip(self.groups, self.seconds, strict=True):
            rivals[group].append(seconds)
        best_s = {group: min(times_s) for group, times_s in rivals.items() if group and len(times_s) > 1}
        return (np.array([best_s.get(group, 0) for group in self.groups]) / np.asarray(self.seconds)) ** CONTENDERS


def _sum_within(labels: Sequence[str], values: np.ndarray) -> np.ndarray:
    """Gives each value along the last axis the sum of those with its label."""
    names, index = np.unique(labels, return_inverse=True)
    sums = np.zeros((len(names), *values.shape[:-1]))
    np.add.at(sums, index, values.T)
    return sums[index].T


def _worth_of_one(count: np.ndarray, correlation: float) -> np.ndarray:
    return 1 / (1 + np.maximum(count - 1, 0) * correlation)


@dataclass(frozen=True)
class Fit(Generic[Key]):
    """The outcome of `fit_times`.

    Attributes:
        constants: Those fitted to all measurements.
        fitted_s: Each measurement's predicted time under them.
        left_out_s: Its predicted time under constants that were fitted without its source.
        left_out: Those constants, by the source that they were fitted without.
    """

    constants: dict[Key, float]
    fitted_s: np.ndarray
    left_out_s: np.ndarray
    left_out: dict[str, dict[Key, float]]


def fit_times(
    priors: Mapping[Key, Prior],
    predict_s: Callable[[dict[Key, np.ndarray]], np.ndarray],
    measurements: Measurements,
    rounds: int = 6,
) -> Fit[Key]:
    """Fits constants to all the measurements, and again with each source left out in turn.

    Args:
        priors: The constants to fit.
        predict_s: Takes each constant as a column of trial values, and returns seconds as (trials, measurements).
        measurements: What the predictions are compared with.
        rounds: The number of Gauss-Newton steps, each of which calls `predict_s` once.
    """
    sources, fold = np.unique(measurements.sources, return_inverse=True)
    kept = np.arange(-1, len(sources))[:, None] != fold  # the first row keeps every source
    noise = np.repeat([ABSOLUTE_NOISE, FAMILY_NOISE, GROUP_NOISE], len(fold))
    weights = np.tile(kept, 3) * measurements.weights
    values = solve(priors, lambda tried: measurements.comparisons(predict_s(tried)), weights, noise, rounds)
    times_s = predict_s(values)
    constants, *others = ({key: float(column[row, 0]) for key, column in values.items()} for row in range(len(kept)))
    left_out = dict(zip(sources.tolist(), others, strict=True))
    return Fit(constants, times_s[0], times_s[1 + fold, np.arange(len(fold))], left_out)


def solve(
    priors: Mapping[Key, Prior],
    errors_of: Callable[[dict[Key, np.ndarray]], np.ndarray],
    weights: np.ndarray,
    noise: float | np.ndarray,
    rounds: int,
) -> dict[Key, np.ndarray]:
    """Solves a robust least-squares problem for several weightings of the same errors.

    It minimises sum(weight × hypot(noise, error) / noise) + sum((offset / spread)²) / 2, where an offset is a
    constant's distance from its prior. All weightings use the slopes at the first one's answer.

    Args:
        priors: The constants to fit.
        errors_of: Takes each constant as a column of trial values, and returns errors as (trials, errors).
        weights: One row for each weighting.
        noise: An error under it counts by its square and a larger one by its size, so an outlier bends little.
        rounds: The number of Gauss-Newton steps.

    Returns:
        Each constant as a column, with a row for each weighting.
    """
    stiffness = np.array([prior.spread**-2.0 for prior in priors.values()])
    offsets = np.zeros((len(weights), len(priors)))
    for _ in range(rounds):
        nudged = offsets[0] + _DIFFERENCE * np.eye(len(priors))
        errors = errors_of(_values(priors, np.concatenate([offsets, nudged])))
        slopes, step = (errors[len(offsets) :] - errors[0]) / _DIFFERENCE, np.zeros_like(offsets)
        for _ in range(_REWEIGHTINGS):
            residuals = errors[: len(offsets)] + step @ slopes
            pull = weights / (noise * np.hypot(noise, residuals))
            curvature = np.stack([(slopes * row) @ slopes.T for row in pull]) + np.diag(stiffness)
            gradient = (pull * residuals) @ slopes.T + stiffness * (offsets + step)
            step -= np.linalg.solve(curvature, gradient[..., None])[..., 0]
        offsets = offsets + step / np.maximum(np.abs(step).max(axis=1, keepdims=True) / _LONGEST_STEP, 1)
    return _values(priors, offsets)


def _values(priors: Mapping[Key, Prior], offsets: np.ndarray) -> dict[Key, np.ndarray]:
    moved: dict[Any, np.ndarray] = dict(zip(priors, offsets.T[..., None], strict=True))
    centres: dict[Any, np.ndarray] = {key: prior.position + moved[key] for key, prior in priors.items()}
    values = {}
    for key, prior in priors.items():
        position = centres[prior.around] + moved[key] if prior.around else centres[key]
        values[key] = 1 / (1 + np.exp(-position)) if prior.share else np.exp(position)
    return values


def covering_range(
    predicted_s: np.ndarray, measurements: Measurements, covered: float = COVERED
) -> tuple[float, float]:
    """Returns (faster, slower), such that t / (1 + faster) to t × (1 + slower) holds the share `covered` of the times.

    Each family counts the same, and as much is left out at either end.
    """
    tails = [(1 - covered) / 2, (1 + covered) / 2]
    errors = measurements.log_errors(predicted_s)
    low, high = np.quantile(errors, tails, weights=measurements.family_weights, method="inverted_cdf")
    return float(np.expm1(max(high, 0))), float(np.expm1(max(-low, 0)))


class PriceBatch:
    """Many steps' ledgers joined into a few ledgers of arrays, so that pricing them all again is cheap.

    Args:
        prices: The steps, each with a ledger from the formulas.
    """

    def __init__(self, prices: Sequence[Price]) -> None:
        alike = defaultdict(list)
        for position, price in enumerate(prices):
            ledger = price.ledger
            schedule = replace(ledger.pipeline, layers=1, microbatches=1, stages=1, virtual=1)
            hardware = str(price.cluster.to_dict()), price.gpus, tuple(ledger.mesh)
            alike[price.stack.name, hardware, schedule, ledger.cuda_graphs].append(position)
        self._size = len(prices)
        self._batches = [
            (positions, replace(prices[positions[0]], ledger=_stacked([prices[at].ledger for at in positions])))
            for positions in alike.values()
        ]

    def step_times_s(self, priced_on: Callable[[Price], tuple[Cluster, Stack]]) -> np.ndarray:
        """Returns the step times as (trials, steps).

        Args:
            priced_on: Gives the cluster and the stack that replace a price's own. Their constants may be columns
                of trial values.
        """
        times_s = []
        for _, price in self._batches:
            cluster, stack = priced_on(price)
            times_s.append(np.atleast_2d(replace(price, cluster=cluster, stack=stack).step_time_s))
        joined = np.empty((max(map(len, times_s)), self._size))
        for (positions, _), seconds in zip(self._batches, times_s, strict=True):
            joined[:, positions] = seconds
        return joined


def _stacked(ledgers: Sequence[Ledger]) -> Ledger:
    """Returns a ledger of arrays. An entry that some of the ledgers lack counts zero times there."""
    first, pipelines = ledgers[0], [ledger.pipeline for ledger in ledgers]
    sizes = {name: _column(pipelines, name) for name in ("layers", "microbatches", "stages", "virtual")}
    return replace(
        first,
        mesh={axis: np.array([ledger.mesh[axis] for ledger in ledgers]) for axis in first.mesh},
        kernels=_joined([ledger.kernels for ledger in ledgers]),
        collectives=_joined([ledger.collectives for ledger in ledgers]),
        transfers=_joined([ledger.transfers for ledger in ledgers]),
        memory={"all": _column(ledgers, "memory_bytes")},
        host_bytes=_column(ledgers, "host_bytes"),
        pipeline=replace(first.pipeline, **sizes),
    )


def _joined(ledgers: Sequence[Sequence[Entry]]) -> tuple[Entry, ...]:
    alike: dict[Hashable, dict[int, Entry]] = defaultdict(dict)
    for position, entries in enumerate(ledgers):
        seen: Counter[Hashable] = Counter()
        for entry in entries:
            plain = (getattr(entry, field.name) for field in fields(entry) if field.name not in _AMOUNTS)
            label = *plain, len(getattr(getattr(entry, "groups", None), "dims", ()))
            seen[label] += 1
            alike[label, seen[label]][position] = entry
    joined = []
    for found in alike.values():
        absent = next(iter(found.values())).changed(count=0)
        entries = [found.get(position, absent) for position in range(len(ledgers))]
        joined.append(absent.changed(**{name: _column(entries, name) for name in _AMOUNTS if hasattr(absent, name)}))
    return tuple(joined)


def _column(items: Sequence[Any], name: str) -> Any:
    return _array([getattr(item, name) for item in items])


def _array(values: Sequence[Any]) -> Any:
    """Turns a list of like values inside out: a list of shapes becomes one shape of arrays."""
    if values[0] is None:
        return None
    if isinstance(values[0], Strided):
        return Strided(_column(values, "dims"))
    if isinstance(values[0], tuple):
        return tuple(map(_array, zip(*values, strict=True)))
    return np.array(values)
