"""Sets predictions beside the steps that `benchmarks.gpu_steps` measured: `python -m benchmarks.gpu_accuracy FOLDER`.

It needs no GPU. Each figure is an error against the host's clock outside the profiler, or the allocator's peak.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np

import meshlens
from benchmarks.gpu_steps import CASES

ROUTES = ("host", "cuda")


def main(folder: str, stack: str = "jax") -> None:
    """Prints the errors of the profile's own step time, of its HLO's price, and of each compiler's."""
    columns = ["profile", "its HLO", "memory", *(name for route in ROUTES for name in (route, "memory"))]
    print(f"{'':16}{'ms':>8}{'matched':>9}", *(f"{column:>8}" for column in columns))
    table = []
    for path in sorted(Path(folder).glob("*.json")):
        real = json.loads(path.read_text())
        profiled = meshlens.explain(path.with_suffix(".xplane.pb"), stack=stack).report
        step = CASES[path.stem]()
        arguments = jax.eval_shape(step.start)
        reports = [profiled, *(meshlens.analyze(step.run, *arguments, compiler=route, stack=stack) for route in ROUTES)]
        ratios = [profiled.measured_step_time_s / real["step_s"]]
        for report in reports:
            ratios += report.step_time_s / real["step_s"], report.memory_bytes / real["peak_bytes_in_use"]
        table.append(np.array(ratios) - 1)
        label = f"{path.stem:16}{real['step_s'] * 1e3:8.1f}{profiled.matched_share:9.1%}"
        print(label, *(f"{error:+8.1%}" for error in table[-1]), flush=True)
    print(f"{'mean size':33}", *(f"{error:8.1%}" for error in np.abs(table).mean(axis=0)))


if __name__ == "__main__":
    main(*sys.argv[1:])
