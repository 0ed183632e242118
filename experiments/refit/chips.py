"""The constants of TPUs and of AMD's GPUs, from published runs; and the errors on models left out of that fit.

They are fitted on top of fitted.toml, whose constants stand wherever these runs say nothing.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshlens.commands.validate.runs import read_runs
from meshlens.roofline.hardware.cluster import build_cluster

from .solver import Constants, Key, Prior, constants, fit

# For each architecture: its table of runs, and what is believed of each constant before them.
TABLES: dict[str, tuple[str, dict[Key, Prior]]] = {
    "tpu": (
        "tpu.csv",
        {
            ("kernels", "matmul_efficiency"): Prior(0.85, 1, share=True),
            ("kernels", "fp8_efficiency"): Prior(0.8, 1, share=True),
            ("kernels", "attention_efficiency"): Prior(0.6, 1, share=True),
            ("kernels", "grouped_ramp"): Prior(1000, 1.5),
            ("kernels", "hbm_efficiency"): Prior(0.8, 1, share=True),
            ("network", "nvlink_efficiency"): Prior(0.85, 1, share=True),
            ("network", "scale_out_efficiency"): Prior(0.6, 1, share=True),
        },
    ),
    "cdna": (
        "amd.csv",
        {
            ("kernels", "matmul_efficiency"): Prior(0.65, 0.7, share=True),
            ("kernels", "fp8_efficiency"): Prior(0.65, 0.7, share=True),
            ("kernels", "grouped_ramp"): Prior(1000, 1.5),
        },
    ),
}
NOISE = 0.03
ROUNDS = 10
COVERED = 0.8  # the share of left-out runs that a range covers


class ChipFit(NamedTuple):
    """One architecture's constants, and how well fits that never saw a model predict its runs."""

    constants: Constants
    left_out: dict[str, list[float]]  # by model: each run's predicted step time over the measured one, less 1

    @property
    def mean_errors(self) -> dict[str, float]:
        """The mean size of each model's errors."""
        return {model: float(np.mean(np.abs(errors))) for model, errors in self.left_out.items()}

    @property
    def time_error(self) -> float:
        """The half-width, as a share, of a range that covers four runs in five. Each model counts the same."""
        sizes = np.abs(np.log1p(np.concatenate(list(self.left_out.values()))))
        weights = [1 / len(errors) for errors in self.left_out.values() for _ in errors]
        return float(np.expm1(np.quantile(sizes, COVERED, weights=weights, method="inverted_cdf")))


def fit_chips(folder: Path, fitted: Constants) -> dict[str, Any]:
    """Returns the contents of fitted_chips.toml, from the tables of runs in `folder` and those of fitted.toml."""
    fits = {name: fit_architecture(name, folder, fitted) for name in TABLES}
    return {
        name: each.constants | {"time_error": each.time_error, "left_out": each.mean_errors}
        for name, each in fits.items()
    }


def fit_architecture(name: str, folder: Path, fitted: Constants) -> ChipFit:
    """Fits one architecture of `TABLES` to all its runs, and again with each model left out in turn."""
    table, priors = TABLES[name]
    runs = [run for run in read_runs(folder / table)[0] if run.step_time_s]
    prices, models = [run.setup.report(fitted).price for run in runs], [run.model for run in runs]

    def log_errors(own: Constants) -> list[Any]:
        tried = fitted | {"chips": {name: own}}
        clusters = (build_cluster(price.cluster.to_dict(), name, tried) for price in prices)
        times_s = (replace(price, cluster=cluster).step_time_s for price, cluster in zip(prices, clusters, strict=True))
        return [np.log(time_s / run.step_time_s) for time_s, run in zip(times_s, runs, strict=True)]

    # The runs of a model share their quirks, so n of them carry the evidence of about √n.
    sizes = Counter(models)
    folds = np.array([[(model != out) * sizes[model] ** -0.5 for model in models] for out in (None, *sizes)])
    offsets = fit(priors, {}, log_errors, folds, NOISE, ROUNDS)
    errors = np.expm1(log_errors(constants(priors, offsets[1:], {})))  # by run, then by the model left out
    left_out = {out: errors[np.equal(models, out), at].tolist() for at, out in enumerate(sizes)}
    return ChipFit(constants(priors, offsets[0], {}), left_out)
