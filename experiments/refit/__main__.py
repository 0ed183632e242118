"""Refits every constant of roofline/data/fitted.toml: `python -m experiments.refit FOLDER [--ablate]`.

FOLDER holds, in runs/, the benchmarks matmul.csv and collectives.csv and the runs sweeps.csv, recent.csv and
serving.csv; and in hlo/, GPU dumps with their per-instruction times. With --ablate, it also drops each constant in
turn, and prints the table of docs/constants.md.
"""

import csv
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from meshlens.commands.validate.runs import MeasuredRun, read_published, read_runs
from meshlens.commands.validate.scores import Validation
from meshlens.roofline.hardware.cluster import PRESETS, load_cluster
from meshlens.roofline.io import DATA, write_atomically
from meshlens.sharding.hlo import load_text, parse_module, read_module

from .chips import fit_chips
from .constants import SET_BY_HAND
from .hardware import LONG_S, Benchmark, collective_timings, fit_hardware, log_errors, matmul_timings
from .manual import constants_table
from .solver import Constants
from .training import Study, at_priors

HEADER = "# Written by `python -m experiments.refit`. docs/{}.md says what each constant means.\n\n"
MORE_RUNS = ("sweeps.csv", "recent.csv")


def profiled_timings(folder: Path) -> Iterator[Benchmark]:
    """Reads the memory-bound kernels of real steps, from dumps whose names start with `gpu_` and the GPU."""
    for times in sorted(folder.glob("gpu_*.times.csv")):
        cluster = load_cluster(next(name for name in PRESETS if name.startswith(times.name.split("_")[1])))
        with times.open(encoding="utf-8") as file:
            seconds = {row["op"]: float(row["us"]) * 1e-6 for row in csv.DictReader(file)}
        text, _ = load_text(times.with_name(times.name.replace("times.csv", "after.hlo")))
        kernels = [each for each in read_module(parse_module(text)).ledger.kernels if each.kind == "other"]
        # A step repeats the same few kernels in every layer; one of each size is evidence enough.
        distinct = {kernel.bytes: kernel for kernel in kernels if seconds.get(kernel.name)}
        yield from (Benchmark(cluster, (kernel,), seconds[kernel.name]) for kernel in distinct.values())


def all_runs(folder: Path) -> list[MeasuredRun]:
    """Returns the runs that ship, and those of the folder that do not."""
    shipped = read_published()
    known = {run.id for run in shipped}
    return shipped + [run for name in MORE_RUNS for run in read_runs(folder / "runs" / name)[0] if run.id not in known]


def hardware_constants(folder: Path) -> Constants:
    """Returns the constants that come from benchmarks, with those of training steps at their priors."""
    benchmarks = {
        "matmuls": list(matmul_timings(folder / "runs" / "matmul.csv")),
        "collectives": list(collective_timings(folder / "runs" / "collectives.csv")),
        "memory-bound kernels": list(profiled_timings(folder / "hlo")),
    }
    hardware = fit_hardware([timing for timings in benchmarks.values() for timing in timings], at_priors(SET_BY_HAND))
    for name, timings in benchmarks.items():
        errors = np.abs(np.expm1(log_errors(timings, hardware)))
        long = errors[[timing.seconds > LONG_S for timing in timings]]
        print(f"{name}: median error {np.median(errors):.1%} of {len(errors)}, {np.median(long):.1%} above 200 µs")
    return hardware


def rounded(tables: Constants) -> Constants:
    """Returns the tables with four figures of each constant."""
    return {key: rounded(value) if isinstance(value, dict) else float(f"{value:.4g}") for key, value in tables.items()}


def study(folder: Path) -> Study:
    """Returns the fit to everything in the folder."""
    return Study(all_runs(folder), hardware_constants(folder))


def refit(folder: Path) -> dict[str, Any]:
    """Returns the tables of fitted.toml."""
    return rounded(study(folder).tables)


def main(folder: Path, *, ablate: bool) -> None:
    """Writes the fitted constants, and prints how runs are predicted with their source left out."""
    fitted = study(folder)
    write_atomically(DATA / "fitted.toml", HEADER.format("constants") + tomli_w.dumps(rounded(fitted.tables)))
    chips = fit_chips(folder / "runs", fitted.tables)
    write_atomically(DATA / "fitted_chips.toml", HEADER.format("hardware") + tomli_w.dumps(rounded(chips)))
    # A new process reads the constants that were just written, which those of serving build on.
    subprocess.run([sys.executable, "-m", "experiments.refit.serving", folder], check=True)
    print("With each source left out in turn:", Validation(tuple(fitted.left_out)), sep="\n\n")
    if ablate:
        print(constants_table(fitted.tables, fitted.ablations()))


if __name__ == "__main__":
    if (
        len(sys.argv) < 2
        or sys.argv[2:] not in ([], ["--ablate"])
        or not Path(sys.argv[1], "runs/matmul.csv").is_file()
    ):
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    main(Path(sys.argv[1]), ablate=bool(sys.argv[2:]))
