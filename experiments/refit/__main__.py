"""Refits every constant of roofline/data/fitted.toml and serving.toml: `python -m experiments.refit FOLDER [--ablate]`.

FOLDER holds, in runs/, the benchmarks matmul.csv and collectives.csv and the tables of runs that do not ship; and in
hlo/, GPU dumps with their per-instruction times. With --ablate, it also drops each constant in turn, and prints the
table of docs/internals/constants.md.
"""

import argparse
import subprocess
import sys
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import tomli_w

from meshlens.commands.validate.scores import Validation
from meshlens.roofline.io import DATA, write_atomically

from .benchmarks import fit_benchmarks
from .constants import ALL
from .ranges import Confidence
from .training import Study, all_runs

HEADER = "# Written by `python -m experiments.refit`. docs/internals/constants.md says what each constant means.\n\n"


def refit(folder: Path) -> Confidence:
    """Returns the fit to everything in the folder."""
    return Confidence(Study(all_runs(folder / "runs"), fit_benchmarks(folder)))


def rounded(value: Any) -> Any:
    """Returns a constant, or tables of them, to four figures."""
    if isinstance(value, dict):
        return {key: rounded(entry) for key, entry in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def main() -> None:
    """Writes the fitted constants, and prints how runs are predicted with their source left out."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ablate", action="store_true")
    options = parser.parse_args()
    if not (options.folder / "runs" / "matmul.csv").is_file():
        parser.error(f"{options.folder} has no runs/matmul.csv.")
    fitted = refit(options.folder)
    write_atomically(DATA / "fitted.toml", HEADER + tomli_w.dumps(rounded(fitted.tables)))
    # A new process reads the constants that were just written, which those of serving build on.
    subprocess.run([sys.executable, "-m", "experiments.refit.serving", options.folder], check=True)
    print("With each source left out in turn:", Validation(tuple(fitted.left_out)), sep="\n\n")
    for constant in ALL if options.ablate else ():
        value: Any = reduce(getitem, constant.key, fitted.tables)
        growth = " | ".join(f"{100 * share:+.2f}" for share in fitted.study.growth_without(constant))
        print(f"| `{constant.path}` | {value:.3g} | {constant.meaning} | {growth} |", flush=True)


if __name__ == "__main__":
    main()
