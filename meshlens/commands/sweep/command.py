"""Ranks every mesh shape with its best settings, compiles the leaders, and recommends one.

Examples:
  meshlens sweep
  meshlens sweep --model=llama3-70b --gpus=1024 --batch_tokens=4M --only="tp<=8,schedule=gpipe"
  meshlens sweep --layout=fsdp=64 --layout=fsdp=8,tp=8
  meshlens sweep --model=llama3-70b --gpus=256,1024,4096 --cluster=h100,gb200
"""

import math
from dataclasses import dataclass, replace

from meshlens.candidates import Problem
from meshlens.options.call import TraceOptions, command
from meshlens.options.compiling import COMPILING, compile_option
from meshlens.options.declaration import option, parse_count_or_all
from meshlens.options.hardware import RUNS_ON, gpus_option
from meshlens.options.job import TRAINED, model_of
from meshlens.options.trainer import LAUNCHED
from meshlens.render.progress import progress
from meshlens.roofline.errors import InputError
from meshlens.roofline.search import Space
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.rules import check_gpus

from ..verify import VerifyOptions
from .ranking import REPORTS, Series, SeriesPoint, Sweep

GPUS = 64
MESHES_RANKED = 12  # meshes that are ranked at once; the others wait until they are asked for
LAYOUTS = "Which layouts"
COMMON_BATCH = 4  # a series keeps one batch if a batch this many times that of its largest count suits them all


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SweepOptions(VerifyOptions, TraceOptions):
    """The options of `sweep`."""

    SECTIONS = (TRAINED, RUNS_ON, LAUNCHED, LAYOUTS, COMPILING)
    LISTS = ("cluster", "gpus", "batch", "batch_tokens", "seq_len")

    gpus: int | None = gpus_option(f"How many (default: {GPUS}, or as many as --layout takes)")
    layout: tuple[str, ...] = option(
        "LAYOUT",
        "Only this one, as in fsdp=8,tp=8,remat=full. Repeat it to compare several",
        section=LAYOUTS,
        repeats=True,
    )
    only: str | None = option("RULES", 'Pins and bounds, as in "tp<=8,remat=full|none,offload=none"', section=LAYOUTS)
    top: int | None = option(
        "N|all",
        f"Rows to list, ties unfolded (default: a few, or {REPORTS} and the plain meshes in JSON and CSV)",
        parse_count_or_all,
        section=LAYOUTS,
    )
    compile: int | None = compile_option(
        "How many of the best to compile (default: 6 or more; 0 for lists and other stacks)"
    )

    def problems(self) -> list[Problem]:
        """Returns one problem for each combination of the values in the lists."""
        layouts = [Layout.of(text) for text in self.layout]
        implied_gpus = layouts[0].gpus if layouts else self.fixed_gpus()
        usual_gpus = implied_gpus or GPUS
        counts = [gpus or usual_gpus for gpus in self.lists["gpus"]]
        if layouts and len(counts) > 1:
            raise InputError("A --layout has one GPU count. Give --gpus one value, or pin axes with --only instead.")
        points = [point.configured(point.gpus or implied_gpus) for point in self.points()]
        for gpus in counts:
            check_gpus(gpus)
        common = math.lcm(*counts) if math.lcm(*counts) <= COMMON_BATCH * max(counts) else None
        model, problems = model_of(points[0].model), []
        for point in points:
            gpus = point.own_run.gpus if point.own_run else point.gpus or usual_gpus
            job = point.job(model, common or gpus, layouts)
            problems.append(point.problem(job, gpus, {"only": self.only} if self.only else {}))
        return problems

    def ranked(self, problem: Problem, leaders: int) -> Sweep:
        """Ranks the given layouts, or else at least so many of the best meshes, by the formulas."""
        if self.layout:
            return Sweep.from_layouts(problem, self.layout)
        return Sweep.from_search(problem, Space.parse(self.only or ""), max(leaders, self.compile or 0))


@command(SweepOptions)
def sweep(options: SweepOptions) -> Sweep | Series:
    """Ranks every mesh shape with its best settings, compiles the leaders, and recommends one.

    Returns a `Sweep`. If `cluster`, `gpus`, `batch`, `batch_tokens` or `seq_len` is a list, it returns a `Series` with
    the best layout at each combination.

        >>> result = meshlens.sweep(model="llama3-70b", gpus=1024, only="tp<=8")
        >>> result.report.step_time_s, str(result.report.layout)
    """
    if options.layout:
        options.refuse(["only"], "is for a search, and --layout takes just the layouts given")
    first, *others = problems = options.problems()
    if others:
        return _series(options, problems)
    ranked = options.ranked(first, MESHES_RANKED).with_baseline()
    ranked = ranked.compiled(options.confirm, options.compile_count(first.stack))
    return replace(ranked, top=options.top, has_charts=bool(options.html or options.plot))


def _series(options: SweepOptions, problems: list[Problem]) -> Series:
    options.refuse(["top", "trace", "verify", "python"], "is for one sweep, and a list gives several")
    varied = [name.removesuffix("_tokens") for name, values in options.lists.items() if len(values) > 1]
    points = []
    with progress("Searching", len(problems)) as finished:
        for problem in problems:
            try:
                points.append(SeriesPoint(problem, options.ranked(problem, 1)))
            except InputError as error:
                points.append(SeriesPoint(problem, None, error.message))
            finished(points[-1].text(varied))
    if not any(point.sweep for point in points):
        raise InputError(points[0].error)
    return Series(
        [point.compiled(options.confirm, options.compile or 0) for point in points],
        varied,
    )
