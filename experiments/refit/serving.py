"""Refits the constants of roofline/data/serving.toml: `python -m experiments.refit.serving FOLDER`.

FOLDER holds runs/serving*.csv. The fit builds on the other constants, so `experiments.refit` runs it after theirs.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from meshlens.commands.serve.frontier import find_frontier
from meshlens.commands.serve.measured import Measurement, read_measurements
from meshlens.roofline.fitting import Fit, Measurements, Prior, covering_range, fit_times
from meshlens.roofline.io import write_atomically
from meshlens.roofline.serving.engine import CONSTANTS_FILE, ENGINES, GENERIC, load_engine
from meshlens.roofline.serving.formulas import formula_ledger
from meshlens.roofline.units import Amount

HEADER = "# Written by `python -m experiments.refit`. docs/serving.md says what each constant means.\n\n"
SHARED_PRIORS = {
    "hbm_efficiency": Prior(0.85, 0.7, share=True),
    "quantized_efficiency": Prior(0.9, 0.3),
    "small_matmul": Prior(0.75, 0.15),
    "unpack_flops": Prior(4.0, 1.0),
    "one_shot": Prior(0.2, 0.3),  # 8 µs for an all-reduce over 8 GPUs
    "routing_s": Prior(15e-6, 0.7),  # five or six small kernels
    "tpu_routing_s": Prior(30e-6, 1.0),
    "sequence_s": Prior(10e-6, 0.7),
    "dispatch_s": Prior(70e-6, 0.15),  # what the eager trainers take
}
LATENCY_PRIORS = {name: Prior(1.0, 0.25) for name in ENGINES if name != GENERIC}
# A range claims four points in five. With a dozen families one quantile jumps, so it is a mean over these shares.
COVERED = np.linspace(0.7, 0.9, 9)


def fit_engines(measurements: Sequence[Measurement]) -> dict[str, Any]:
    """Returns the tables of serving.toml: the constants, the ranges, and the errors with each source left out.

    Prefills that were timed alone are fitted too, but only times per token are scored. The range for an unmeasured
    engine comes from a second fit, which is not told whose engine each point ran on.
    """
    named, unnamed = _fit(measurements, name_engines=True), _fit(measurements, name_engines=False)
    per_token = np.array([bool(point.tpot_s) for point in measurements])
    scored = _times([point for point in measurements if point.tpot_s])
    measured, unmeasured = (
        np.mean([covering_range(fit.left_out_s[per_token], scored, share) for share in COVERED], axis=0)
        for fit in (named, unnamed)
    )
    errors = np.abs(np.expm1(scored.log_errors(named.left_out_s[per_token])))
    platforms = [point.deployment.platform for point in measurements]
    return _tables(named.constants) | {
        "measured_on": {
            name: sorted({platform.cluster.gpu.architecture for platform in platforms if platform.engine.name == name})
            for name in LATENCY_PRIORS
        },
        "range": {"measured": measured.tolist(), "unmeasured": np.maximum(measured, unmeasured).tolist()},
        "error": {"left_out": errors.mean()},
        "held_out": scored.family_errors(named.left_out_s[per_token]),
    }


def _fit(measurements: Sequence[Measurement], *, name_engines: bool) -> Fit[str]:
    predictors = [_predictor(point, name_engines) for point in measurements]

    def predict_s(tried: dict[str, np.ndarray]) -> np.ndarray:
        return np.hstack(np.broadcast_arrays(*(predictor(_tables(tried)) for predictor in predictors)))

    return fit_times(SHARED_PRIORS | LATENCY_PRIORS, predict_s, _times(measurements))


def _times(measurements: Sequence[Measurement]) -> Measurements:
    return Measurements([point.seconds for point in measurements], [point.family for point in measurements])


def _tables(constants: Mapping[str, Any]) -> dict[str, Any]:
    groups = {"engine": SHARED_PRIORS, "latency": LATENCY_PRIORS}
    return {table: {name: constants[name] for name in priors} for table, priors in groups.items()}


def _predictor(point: Measurement, name_engine: bool) -> Callable[[dict[str, Any]], Amount]:
    """The predicted time, as a function of tables whose constants may be arrays."""
    platform = point.deployment.platform
    name = platform.engine.name if name_engine else GENERIC
    priors = _tables({key: prior.value for key, prior in (SHARED_PRIORS | LATENCY_PRIORS).items()})
    deployment = replace(point.deployment, platform=replace(platform, engine=load_engine(name, priors)))
    chosen = find_frontier(deployment).best  # by the priors, so that no earlier fit leaks into this one
    state = deployment.state(chosen.layout, chosen.batch, cache(formula_ledger))
    return lambda tables: point.predicted_s(
        replace(state, platform=replace(platform, engine=load_engine(name, tables)))
    )


def _rounded(value: Any) -> Any:
    """Keeps four figures of each constant."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_rounded, value))
    return value if isinstance(value, str) else float(f"{value:.4g}")


def main(tables: Sequence[Path]) -> None:
    """Writes the fitted constants, and prints how the points are predicted with their source left out."""
    fitted = fit_engines([point for table in tables for point in read_measurements(table)[0]])
    write_atomically(CONSTANTS_FILE, HEADER + tomli_w.dumps(_rounded(fitted)))
    print(f"Time per output token, with each source left out in turn: {fitted['error']['left_out']:.1%} off on average")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not (found := sorted(Path(sys.argv[1], "runs").glob("serving*.csv"))):
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    main(found)
