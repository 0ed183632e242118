"""Scores `calibrate` on published runs: `python -m benchmarks.calibration FOLDER [PAIRS [SEED]]`.

For each family with three timed runs or more, it calibrates on random pairs of them and predicts the others. The
shipped constants are first fitted again without the family's source. FOLDER holds the tables that the refit reads.
"""

import itertools
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from experiments.refit.constants import with_values
from experiments.refit.training import Study, Under, all_runs
from meshlens.commands.calibrate.stack import MeasuredStep, calibrate_stack
from meshlens.commands.validate.runs import MeasuredRun
from meshlens.roofline.hardware.stack import FITTED

MOST_PREDICTED = 12  # for each pair
COLUMNS = ("blind", "one factor", "calibrated", "in range", "range", "blind range")


def scores(runs: list[MeasuredRun], pairs: int, random: np.random.Generator) -> np.ndarray:
    """Returns a family's means of `COLUMNS`. A range is given as the share that it reaches to either side."""
    steps = [MeasuredStep.of_run(run) for run in runs]
    blind = [step.predict(step.stack) for step in steps]
    ratios = np.array([run.step_time_s / report.step_time_s for run, report in zip(runs, blind, strict=True)])
    rows = []
    for pair in random.permutation(list(itertools.combinations(range(len(runs)), 2)))[:pairs]:
        stack = calibrate_stack([steps[at] for at in pair], steps[pair[0]].stack, Path("stack.toml")).stack
        factor = np.sqrt(ratios[pair].prod())
        for at in [at for at in random.permutation(len(runs)) if at not in pair][:MOST_PREDICTED]:
            report, measured_s = steps[at].predict(stack), runs[at].step_time_s
            errors = np.abs(np.array([1 / ratios[at], factor / ratios[at], report.step_time_s / measured_s]) - 1)
            ranges = np.array([report.step_time_range_s, blind[at].step_time_range_s])
            rows.append(
                [*errors, ranges[0, 0] <= measured_s <= ranges[0, 1], *np.sqrt(ranges[:, 1] / ranges[:, 0]) - 1]
            )
    return np.mean(rows, axis=0)


def main(folder: str, pairs: str = "10", seed: str = "0") -> None:
    """Prints each family's scores, and their means."""
    runs = all_runs(Path(folder))
    left_out = Study(runs, FITTED).fit.left_out
    families = defaultdict(list)
    for run in (run for run in runs if run.step_time_s):
        cluster, stack = Under(with_values(FITTED, left_out[run.source]))(run.setup)
        families[run.family].append(run._replace(setup=replace(run.setup, cluster=cluster, stack=stack)))
    random, table = np.random.default_rng(int(seed)), []
    print(f"{'':24}", *(f"{column:>11}" for column in COLUMNS))
    for family, own in families.items():
        if len(own) >= 3:
            table.append(scores(own, int(pairs), random))
            print(f"{family:24}", *(f"{score:11.1%}" for score in table[-1]), flush=True)
    print(f"{f'mean of {len(table)} families':24}", *(f"{score:11.1%}" for score in np.mean(table, axis=0)))


if __name__ == "__main__":
    main(*sys.argv[1:])
