"""The host route beside XLA's real GPU compiler, on random layouts and programs. Needs `meshlens[cuda]`, and no GPU.

python -m benchmarks.host_vs_cuda [LAYOUTS [PROGRAMS [FIRST_SEED]]]

A case takes about 15 seconds. Those that do not fit an H100 are passed over.
The reader was tuned on seeds below 4,000.
"""

import itertools
import math
import statistics
import sys
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.random_layouts import random_layout
from benchmarks.random_programs import program, random_recipe
from meshlens.commands.analyze import analyze
from meshlens.roofline.formulas.step import formula_ledger
from meshlens.roofline.report import Report, build_report
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.sharding.compiler.batch import compile_layouts


class Gaps(NamedTuple):
    """The host route's figures over the GPU compiler's, less 1."""

    matmul_flops: float
    sent_bytes: float
    step_time: float
    memory: float

    def misses(self) -> list[str]:
        """Returns the names of the gaps that are beyond their tolerance."""
        return [name for name, gap, limit in zip(self._fields, self, TOLERANCES, strict=True) if abs(gap) > limit]


TOLERANCES = Gaps(matmul_flops=0.01, sent_bytes=0.05, step_time=0.08, memory=0.10)


def compiled_report(job: Job, layout: Layout, compiler: str) -> Report:
    """Returns the report of the built-in step on H100s, by one route."""
    (result,) = compile_layouts(job, [layout], compiler=compiler, workers=1)
    if not result.ledger:
        raise RuntimeError(result.failure)
    return build_report(result.ledger, "h100", job=job, layout=layout)


def gaps(host: Report, cuda: Report) -> Gaps:
    """Returns how far the host route's report is from the cuda route's."""

    def figures(report: Report) -> tuple[float, ...]:
        ledger = report.ledger
        return ledger.flops("matmul"), sum(ledger.sent_bytes().values()), report.step_time_s, report.memory_bytes

    return Gaps(*(ours / theirs - 1 for ours, theirs in zip(figures(host), figures(cuda), strict=True)))


Case = tuple[str, Report, Report]  # what was compiled, and its reports by the host route and the cuda route


def _layouts(first_seed: int) -> Iterator[Case]:
    for job, layout in map(random_layout, itertools.count(first_seed)):
        if build_report(formula_ledger(job, layout), "h100", job=job, layout=layout).fits:
            name = f"{job.model.name} {job.precision} {job.batch} × {job.seq_len} {layout}"
            yield name, compiled_report(job, layout, "host"), compiled_report(job, layout, "cuda")


def _programs(first_seed: int) -> Iterator[Case]:
    for recipe in map(random_recipe, itertools.count(first_seed)):
        step, args = program(recipe)
        if (host := analyze(step, *args, compiler="host")).fits:
            name = ",".join(f"{key}={value}" for key, value in vars(recipe).items())
            yield name, host, analyze(step, *args, compiler="cuda")


def _compared(cases: Iterator[Case], count: int) -> list[Gaps]:
    found = []
    for name, host, cuda in itertools.islice(cases, count):
        found.append(gaps(host, cuda))
        cells = (f"{gap:+z7.1%}{'*' if key in found[-1].misses() else ' '}" for key, gap in found[-1]._asdict().items())
        print(*cells, f"{cuda.step_time_s:7.3f} s {cuda.memory_bytes / 1e9:5.1f} GB  {name}", flush=True)
    return found


def _summary(name: str, found: list[Gaps]) -> str:
    cells = [f"{len(found)} {name}"]
    for key in Gaps._fields:
        own = [getattr(each, key) for each in found]
        within = sum(key not in each.misses() for each in found)
        four_in_five = sorted(map(abs, own))[math.ceil(0.8 * len(own)) - 1]
        cells.append(f"{within}; {statistics.median(map(abs, own)):.1%}; {four_in_five:.1%}; {max(own, key=abs):+z.0%}")
    return f"| {' | '.join(cells)} | {sum({'step_time', 'memory'}.isdisjoint(each.misses()) for each in found)} |"


def main(layouts: int = 40, programs: int = 10, first_seed: int = 4000) -> None:
    """Prints each case's gaps, with a star on a miss. Then each gap's cases within, the median, four in five, worst."""
    print("   FLOPs     sent     time   memory   on the cuda route")
    found = {"layouts": _compared(_layouts(first_seed), layouts)}
    found["programs"] = _compared(_programs(first_seed), programs)
    print("\n| Cases | Matmul FLOPs | Bytes sent | Step time | Memory | Both time and memory |")
    print("|---|---|---|---|---|--:|")
    print(*(_summary(name, each) for name, each in found.items() if each), sep="\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
