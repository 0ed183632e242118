"""Fits the constants of whole training steps to published runs, and scores each source with it left out of the fit."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from meshlens.commands.validate.runs import NEEDED, MeasuredRun, StatedRun, measured_run, read_published
from meshlens.roofline.fitting import Fit, Measurements, PriceBatch, Prior, fit_times
from meshlens.roofline.hardware.cluster import Cluster, build_cluster
from meshlens.roofline.hardware.stack import Stack, load_stack
from meshlens.roofline.io import read_table
from meshlens.roofline.pricing.step import Price
from meshlens.roofline.report import Report

from .constants import OF_RUNS, Constant, Key, Tables, at_priors, priors_of, with_values

PRIORS = priors_of(OF_RUNS)
MORE_RUNS = ("sweeps.csv", "recent.csv", "tpu.csv", "amd.csv", "more.csv")
STATED = tomllib.loads(Path(__file__).with_name("stated.toml").read_text(encoding="utf-8"))


def all_runs(folder: Path) -> list[MeasuredRun]:
    """Returns the runs that ship, and those of the tables in `folder` that do not."""
    runs = {run.id: run for run in read_published()}
    for row in (row for name in MORE_RUNS for row in read_table(folder / name, NEEDED)):
        for column, by_value in STATED.items():
            cells = row.cells | by_value.get(row.label(column), {})
            row = row._replace(cells={key: str(value) for key, value in cells.items() if value != ""})
        if row.label("id") not in runs:
            runs[row.label("id")] = measured_run(row, folder)
    return list(runs.values())


class Under:
    """Clusters and stacks, rebuilt under other constants. Each is built once."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self._clusters: dict[str, Cluster] = {}

    def cluster(self, cluster: Cluster) -> Cluster:
        """Returns the same hardware under these constants."""
        if (key := str(cluster.to_dict())) not in self._clusters:
            self._clusters[key] = build_cluster(cluster.to_dict(), cluster.name, self.tables)
        return self._clusters[key]

    def __call__(self, priced: Price | StatedRun) -> tuple[Cluster, Stack]:
        """Returns the cluster and the stack of a price or of a stated run."""
        return self.cluster(priced.cluster), load_stack(priced.stack.name, self.tables)


@dataclass(frozen=True)
class Study:
    """The fit of the constants of training steps to `runs`, given the benchmarks' constants in `base`."""

    runs: Sequence[MeasuredRun]
    base: Tables

    @cached_property
    def reports(self) -> list[Report]:
        """Each run's report under the priors. So no measurement has a say in the settings that a source leaves open."""
        under = Under(at_priors(self.base))
        rebuilt = ((run.setup, *under(run.setup)) for run in self.runs)
        return [replace(setup, cluster=cluster, stack=stack).report() for setup, cluster, stack in rebuilt]

    @cached_property
    def timed(self) -> list[int]:
        """The positions of the runs that have a step time."""
        return [at for at, run in enumerate(self.runs) if run.step_time_s]

    @cached_property
    def measurements(self) -> Measurements:
        """Their times and labels."""
        timed = [self.runs[at] for at in self.timed]
        seconds = [run.step_time_s or 0 for run in timed]
        return Measurements(seconds, [run.family for run in timed], [run.group for run in timed])

    @cached_property
    def _batch(self) -> PriceBatch:
        return PriceBatch([self.reports[at].price for at in self.timed])

    def fit_with(self, priors: Mapping[Key, Prior], fixed: Mapping[Key, float | None]) -> Fit[Key]:
        """Fits the constants of `priors`, with those of `fixed` set or, by None, removed."""

        def predict_s(tried: Mapping[Key, np.ndarray]) -> np.ndarray:
            return self._batch.step_times_s(Under(with_values(self.base, {**fixed, **tried})))

        return fit_times(priors, predict_s, self.measurements)

    @cached_property
    def fit(self) -> Fit[Key]:
        """The fitted constants, and the step times with each source in and out of the fit."""
        return self.fit_with(PRIORS, {})

    def growth_without(self, constant: Constant) -> tuple[float, float]:
        """Returns how much the left-out errors grow when a constant is dropped: by family, and within groups."""
        key = constant.key
        # A constant that departs from the dropped one goes with it.
        priors = {other: prior for other, prior in PRIORS.items() if key not in (other, prior.around)}
        without = self.fit_with(priors, dict.fromkeys(PRIORS.keys() - priors.keys()) | {key: constant.without})
        by_family, within_groups = self._scores(without) - self._scores(self.fit)
        return by_family, within_groups

    def _scores(self, fit: Fit[Key]) -> np.ndarray:
        by_family = np.mean(list(self.measurements.family_errors(fit.left_out_s).values()))
        return np.array([by_family, self.measurements.ranking_error(fit.left_out_s)])
