"""Refits the constants of roofline/data/serving.toml: `python -m experiments.refit.serving FOLDER`."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from meshlens.commands.serve.frontier import find_frontier
from meshlens.commands.serve.measured import Measurement, read_measurements
from meshlens.roofline.io import write_atomically
from meshlens.roofline.serving.engine import CONSTANTS_FILE, Engine
from meshlens.roofline.serving.formulas import formula_ledger
from meshlens.roofline.units import Amount

from .__main__ import HEADER, rounded
from .solver import Constants, Key, Prior, constants, fit

# Fits the engine's constants to measured points, once with them all and once with each family left out.


PRIORS: dict[Key, Prior] = {
    ("hbm_efficiency",): Prior(0.85, 0.7, share=True),
    ("one_shot",): Prior(0.25, 1.0),
    ("unpack_flops",): Prior(4.0, 1.0),
    ("sequence_s",): Prior(10e-6, 1.0),
}
NOISE = 0.05  # errors above this count by their size, and not by its square
COVERED = 0.8  # the share of left-out points that the range covers


def fit_engine(measurements: list[Measurement]) -> dict[str, Any]:
    """Returns the tables of serving.toml: the constants, the range, and each family's mean error when left out.

    Every family weighs the same. Prefills that were timed alone are fitted too, but only times per token are scored.
    """
    families = list(dict.fromkeys(each.family for each in measurements))
    member = np.array([[each.family == family for each in measurements] for family in families])
    even = (member / member.sum(axis=1, keepdims=True)).sum(axis=0) * len(measurements) / len(families)
    predictors = list(map(_log_error, measurements))

    def log_errors(values: Constants) -> list[Amount]:
        return [predictor(Engine(**values)) for predictor in predictors]

    offsets = fit(PRIORS, {}, log_errors, np.vstack([even, even * ~member]), NOISE)
    in_each_fold = np.array(log_errors(constants(PRIORS, offsets[1:], {}))).T
    left_out = (in_each_fold * member).sum(axis=0)
    errors = np.abs(np.expm1(left_out))

    scored = member & np.array([bool(each.tpot_s) for each in measurements])
    any_scored = scored.any(axis=0)
    covering = np.quantile(np.abs(left_out[any_scored]), COVERED, weights=even[any_scored], method="inverted_cdf")
    return {
        "engine": constants(PRIORS, offsets[0], {}),
        "error": {"tpot": np.expm1(covering), "mean": errors[any_scored].mean()},
        "held_out": {name: errors[rows].mean() for name, rows in zip(families, scored, strict=True) if rows.any()},
    }


def _log_error(measurement: Measurement) -> Callable[[Engine], Amount]:
    """The log of the predicted time over the measured, as a function of constants that may be arrays."""
    platform = replace(measurement.deployment.platform, engine=Engine(**constants(PRIORS, np.zeros(len(PRIORS)), {})))
    deployment = replace(measurement.deployment, platform=platform)
    chosen = find_frontier(deployment).best  # by the priors, so that no earlier fit leaks into this one
    state = deployment.state(chosen.layout, chosen.batch, cache(formula_ledger))

    def log_error(engine: Engine) -> Amount:
        tried = replace(state, platform=replace(platform, engine=engine))
        if measurement.tpot_s:
            return np.log(measurement.predicted_tpot_s(tried) / measurement.tpot_s)
        return np.log(tried.ttft_s / measurement.ttft_s)

    return log_error


# Refits the constants of roofline/data/serving.toml: `python -m experiments.refit.serving FOLDER`.
#
# FOLDER holds runs/serving.csv. The fit builds on the other constants, so `experiments.refit` runs it after theirs.


def main(table: Path) -> None:
    """Writes the fitted constants, and prints how the points are predicted with their family left out."""
    fitted = rounded(fit_engine(read_measurements(table)[0]))
    write_atomically(CONSTANTS_FILE, HEADER.format("serving") + tomli_w.dumps(fitted))
    print(f"Time per output token, with each family left out in turn: {fitted['error']['mean']:.1%} off on average")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not (path := Path(sys.argv[1], "runs/serving.csv")).is_file():
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    main(path)
