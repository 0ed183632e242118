"""Robust least squares over named constants, on the stacked ledgers of many runs."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from meshlens.roofline.ledger import Ledger, Strided, Work

# Joins the ledgers of many runs into one ledger of arrays, so that the pricer goes through all of them at once.


Entry = TypeVar("Entry", bound=Work)
_AMOUNTS = ("bytes", "count", "flops", "shape", "groups")  # the fields of an entry that may be arrays


def stacked(ledgers: Sequence[Ledger]) -> Ledger:
    """Returns a ledger whose amounts are arrays, with one element for each of `ledgers`.

    The ledgers come from the formulas, and share their GPU count, their mesh's order and their schedule. An entry
    that some of them lack counts zero times there, as in a search's grid.
    """
    first = ledgers[0]
    pipelines = [ledger.pipeline for ledger in ledgers]
    sizes = {name: _column(pipelines, name) for name in ("layers", "microbatches", "stages", "virtual")}
    return replace(
        first,
        mesh={axis: np.array([ledger.mesh[axis] for ledger in ledgers]) for axis in first.mesh},
        kernels=_entries([ledger.kernels for ledger in ledgers]),
        collectives=_entries([ledger.collectives for ledger in ledgers]),
        transfers=_entries([ledger.transfers for ledger in ledgers]),
        memory={"all": _column(ledgers, "memory_bytes")},
        host_bytes=_column(ledgers, "host_bytes"),
        pipeline=replace(first.pipeline, **sizes),
    )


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


def _label(entry: Work) -> Hashable:
    """Returns all that the entries of two ledgers must have in common to be joined."""
    plain = (getattr(entry, field.name) for field in fields(entry) if field.name not in _AMOUNTS)
    return *plain, len(getattr(getattr(entry, "groups", None), "dims", ()))


def _entries(ledgers: Sequence[Sequence[Entry]]) -> tuple[Entry, ...]:
    alike: dict[Hashable, dict[int, Entry]] = {}
    for position, entries in enumerate(ledgers):
        seen: Counter[Hashable] = Counter()
        for entry in entries:
            label = _label(entry)
            seen[label] += 1
            alike.setdefault((label, seen[label]), {})[position] = entry
    return tuple(_joined(found, len(ledgers)) for found in alike.values())


def _joined(found: dict[int, Entry], ledgers: int) -> Entry:
    absent = replace(next(iter(found.values())), count=0)
    entries = [found.get(position, absent) for position in range(ledgers)]
    return replace(absent, **{name: _column(entries, name) for name in _AMOUNTS if hasattr(absent, name)})


# Robust least squares over named constants, for several weightings of the data at once.
#
# The pricer is array arithmetic, so one pass over the data prices every weighting's constants and all their finite
# differences. That is why this does not call SciPy, which would take one pass for each.


Key = tuple[str, ...]  # the path of a constant in fitted.toml
Constants = dict[str, Any]
STEP = 1e-4  # of a finite difference
LONGEST_STEP = 0.5  # in an offset, beyond which the slopes are not trusted
REWEIGHTINGS = 5


class Prior(NamedTuple):
    """What is believed before the data: a value, and its uncertainty as a log-factor (as log-odds for a share)."""

    value: float
    spread: float
    share: bool = False  # lies between 0 and 1
    around: Key | None = None  # another constant that this one departs from; `value` is then not used

    def start(self) -> float:
        """Returns the value on the scale that the solver works in: its logarithm, or its log-odds."""
        return float(np.log(self.value / (1 - self.value) if self.share else self.value))


def constants(priors: dict[Key, Prior], offsets: np.ndarray, base: Constants) -> Constants:
    """Returns `base` with each constant moved from its prior by its entry in the last dimension of `offsets`."""
    moved = dict(zip(priors, np.moveaxis(offsets, -1, 0), strict=True))
    for key, prior in priors.items():
        centre = priors[prior.around].start() + moved[prior.around] if prior.around else prior.start()
        position = centre + moved[key]
        base = with_value(base, key, 1 / (1 + np.exp(-position)) if prior.share else np.exp(position))
    return base


def with_value(tables: Constants, key: Key, value: Any) -> Constants:
    """Returns the tables with `value` at the path `key`. A value of None removes what is there."""
    first, *rest = key
    changed = tables | {first: with_value(tables.get(first, {}), tuple(rest), value) if rest else value}
    return {name: each for name, each in changed.items() if each is not None}


def fit(
    priors: dict[Key, Prior],
    base: Constants,
    log_errors: Callable[[Constants], list[Any]],
    weights: np.ndarray,
    noise: float,
    rounds: int = 25,
) -> np.ndarray:
    """Returns the offsets from the priors that fit best, one row for each row of `weights`.

    Args:
        priors: The constants to fit.
        base: The tables that hold all other constants.
        log_errors: Gives each measurement's error under the constants that it is passed, which are arrays.
        weights: One row for each fit, with a weight for each measurement.
        noise: Errors under it count by their square and larger ones by their size, so one cannot bend the rest.
        rounds: The number of Gauss-Newton steps.
    """
    size = len(priors)
    offsets, nudges = np.zeros((len(weights), size)), STEP * np.eye(size + 1, size, k=-1)
    for _ in range(rounds):
        tried = offsets[:, None] + nudges
        errors = np.stack([np.broadcast_to(e, tried.shape[:2]) for e in log_errors(constants(priors, tried, base))], -1)
        residuals, slopes = errors[:, 0], (errors[:, 1:] - errors[:, :1]) / STEP
        offsets = offsets + _bounded(_newton_step(priors, offsets, residuals, slopes, weights, noise))
    return offsets


def fit_alike(
    priors: dict[Key, Prior],
    errors_at: Callable[[np.ndarray], np.ndarray],
    weights: np.ndarray,
    noise: np.ndarray,
    offsets: np.ndarray,
    rounds: int,
) -> np.ndarray:
    """Does what `fit` does for weightings whose answers lie close together, in a fraction of its time.

    All rows share the slopes of the first, and only their residuals are their own.

    Args:
        errors_at: Gives a row of errors for each row of offsets.
        noise: As in `fit`, for each measurement.
        offsets: Where to start, with a row for each row of `weights`.
    """
    for _ in range(rounds):
        errors = errors_at(np.concatenate([offsets, offsets[0] + STEP * np.eye(len(priors))]))
        residuals, slopes = errors[: len(offsets)], (errors[len(offsets) :] - errors[0]) / STEP
        moved = np.zeros_like(offsets)
        for _ in range(REWEIGHTINGS):
            moved += _newton_step(priors, offsets + moved, residuals + moved @ slopes, slopes[None], weights, noise)
        offsets = offsets + _bounded(moved)
    return offsets


def _newton_step(
    priors: dict[Key, Prior],
    offsets: np.ndarray,
    residuals: np.ndarray,
    slopes: np.ndarray,
    weights: np.ndarray,
    noise: float | np.ndarray,
) -> np.ndarray:
    stiffness = np.array([prior.spread**-2.0 for prior in priors.values()])
    pull = weights / (noise * np.hypot(noise, residuals))
    curvature = (slopes * pull[:, None]) @ slopes.transpose(0, 2, 1) + np.diag(stiffness)
    gradient = (slopes @ (pull * residuals)[..., None])[..., 0] + stiffness * offsets
    return -np.linalg.solve(curvature, gradient[..., None])[..., 0]


def _bounded(steps: np.ndarray) -> np.ndarray:
    return steps / np.maximum(np.abs(steps).max(axis=1, keepdims=True) / LONGEST_STEP, 1)
