"""Prices and ranks the variants of a user's program, for `sweep_program`, `shard` and `run --vary`."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from meshlens.render import report as detail
from meshlens.render.blocks import Block, Cell, Column, Number, Table, Text, View, number
from meshlens.render.report import cluster_document
from meshlens.render.report import document as report_document
from meshlens.render.results import describe
from meshlens.render.words import percent, regime
from meshlens.roofline.errors import InputError, naming_keywords, unknown
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.io import join_settings, split_settings
from meshlens.roofline.report import Report
from meshlens.roofline.result import Json, Result
from meshlens.roofline.search.recommendation import recommend
from meshlens.roofline.target import Target
from meshlens.roofline.units import parse_count, show_bytes, show_seconds
from meshlens.roofline.workload.rules import check_gpus, divisors
from meshlens.sharding.compiler.compiling import program_task, target_of
from meshlens.sharding.compiler.program import Program, first_line
from meshlens.sharding.compiler.tasks import run_tasks
from meshlens.sharding.compiler.workers import FOR_PROGRAMS, POOL
from meshlens.sharding.hlo.declared import Declared

MAX_MESHES = 1000
# Variants of one program share their kernels and the error in those, so only a small difference is a tie.
TIE = 0.01
FIGURES: tuple[str | Column, ...] = ("step", "MFU", "memory", "bound", Column("findings", wraps=True))
_KEYWORDS = ("stack", "ideal", "compiler_options", "timeout_s", "kernel_costs", "loop_counts", "no_cache")

MeshShape = Mapping[str, int] | str  # {"data": 4, "model": 2} or "data=4,model=2", outermost axis first
T = TypeVar("T")


def rank(report: Report) -> tuple[int, bool, float]:
    """Orders reports best first: those that fit by step time, then the others by the memory that they lack.

    A time that is only a lower bound comes after every time that is known.
    """
    return report.missing_bytes, report.lower_bound, report.step_time_s


def ranked(
    variants: Iterable[T], report_of: Callable[[T], Report], complexity: Callable[[T], Any] | None = None
) -> list[T]:
    """Returns variants best first. Given a `complexity`, the simplest safe one of those that tie for first leads."""
    ordered = sorted(variants, key=lambda variant: rank(report_of(variant)))
    if not (ordered and complexity):
        return ordered
    rivals = [variant for variant in ordered if rank(report_of(variant))[:2] == rank(report_of(ordered[0]))[:2]]
    best = recommend(
        rivals,
        cost=lambda variant: report_of(variant).step_time_s,
        complexity=complexity,
        risk=lambda variant: report_of(variant).fit == "tight",
        margin=TIE,
    )
    return sorted(ordered, key=lambda variant: variant is not best)


@dataclass(frozen=True)
class Pricer:
    """Compiles lowered programs side by side in the workers, and prices them.

    Attributes:
        target: What they are priced on.
        compiler: `auto`, `host` or `cuda`.
        declared: The costs of opaque kernels, and the counts of loops that end on data.
        options: XLA's options, over each program's own.
        cache: Whether compiles are kept on disk.
        timeout_s: The seconds that one compile may take.
    """

    target: Target
    compiler: str = "auto"
    declared: Declared | None = None
    options: dict[str, Any] = field(default_factory=dict)
    cache: bool = True
    timeout_s: float = math.inf

    def prepare(self) -> bool:
        """Starts a worker, and returns whether it will use the cuda compiler. Refuses a compiler that cannot serve."""
        cuda = target_of(self.compiler, self.target.cluster.gpu) is not None
        POOL.prepare(FOR_PROGRAMS)  # it imports JAX while we trace
        return cuda

    def __call__(
        self, programs: Sequence[Program], finished: Callable[[int], None] = lambda position: None
    ) -> list[Report | str]:
        """Returns each program's report, or a line that says why it has none. Calls `finished` as each one ends."""
        gpu = self.target.cluster.gpu
        optioned = (replace(program, options=program.options | self.options) for program in programs)
        tasks = [program_task(program, self.compiler, gpu, self.declared) for program in optioned]
        results: dict[Any, Report | str] = {}
        with contextlib.closing(run_tasks(tasks, cache=self.cache, timeout_s=self.timeout_s)) as outcomes:
            for outcome in outcomes:
                results[outcome.task] = self.target.report(outcome.ledger) if outcome.ledger else outcome.failure or ""
                for position in (position for position, task in enumerate(tasks) if task == outcome.task):
                    finished(position)
        return [results[task] for task in tasks]


@dataclass(frozen=True, repr=False)
class ProgramSweep(Result, Sequence[Report]):
    """One step's reports on several meshes, best first. Each one's mesh is `report.mesh`."""

    reports: tuple[Report, ...]
    failures: dict[str, str]  # why a mesh has no report

    def __getitem__(self, index: Any) -> Any:
        return self.reports[index]

    def __len__(self) -> int:
        return len(self.reports)


@naming_keywords()
def sweep_program(
    make_step: Callable[[Any], tuple[Callable[..., Any], Sequence[Any]]],
    meshes: Iterable[MeshShape | Any] | None = None,
    *,
    gpus: int | None = None,
    axes: Sequence[str] = (),
    axis_type: str = "auto",
    cluster: str | Path | Cluster = "h100",
    compiler: str = "auto",
    **settings: Any,
) -> ProgramSweep:
    """Prices a step on several meshes, and ranks the reports. A mesh on which the step fails is listed.

    Args:
        make_step: Takes a mesh, and returns the step and its arguments, as `analyze` takes them.
        meshes: Shapes such as `"data=8,model=8"`, or JAX meshes.
        gpus: In place of `meshes`, a number of GPUs to divide among `axes` in every way.
        axes: The names of the mesh's axes, outermost first.
        axis_type: `auto` or `explicit`, for the meshes that are given as shapes.
        cluster: A preset or a TOML file.
        compiler: `auto`, `host` or `cuda`.
        settings: The other keywords of `analyze`, and `no_cache`.
    """
    if mistyped := settings.keys() - _KEYWORDS:
        raise unknown("keyword", min(mistyped), ("cluster", "compiler", *_KEYWORDS))
    pricer = Pricer(
        Target.of(cluster, settings.get("stack", "jax"), settings.get("ideal", False)),
        compiler,
        Declared.of(settings.get("kernel_costs"), settings.get("loop_counts")),
        settings.get("compiler_options") or {},
        not settings.get("no_cache"),
        math.inf if settings.get("timeout_s") is None else settings["timeout_s"],
    )
    shapes = chosen_meshes(meshes, gpus, axes)
    pricer.prepare()
    import jax

    from meshlens.sharding.compiler.lowering import lower

    programs, failures, first_error = [], {}, None
    for mesh in [jax_mesh(shape, axis_type) for shape in shapes]:
        try:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                programs.append((join_settings(mesh.shape), lower(*make_step(mesh))))
        except Exception as error:  # JAX refuses a shape that does not divide with several kinds of error
            failures[join_settings(mesh.shape)] = first_line(f"{type(error).__name__}: {error}")
            first_error = first_error or error
    results = pricer([program for _, program in programs])
    failures |= {name: why for (name, _), why in zip(programs, results, strict=True) if isinstance(why, str)}
    if not (reports := [result for result in results if isinstance(result, Report)]):
        name, why = next(iter(failures.items()))
        raise InputError(f"The step failed on every mesh. On {name}: {why}") from first_error
    return ProgramSweep(tuple(sorted(reports, key=rank)), failures)


def chosen_meshes(meshes: Iterable[Any] | None, gpus: int | None, axes: Sequence[str]) -> list[Any]:
    """Returns `meshes` as a list, or else every way to divide `gpus` among `axes`."""
    if meshes is not None and gpus is None and not axes:
        one = isinstance(meshes, str | Mapping) or not isinstance(meshes, Iterable)
        chosen: list[Any] = [meshes] if one else list(meshes)
    elif meshes is None and gpus is not None and axes:
        check_gpus(count := parse_count(gpus, "gpus"))
        chosen = _divisions(count, [axes] if isinstance(axes, str) else list(axes))
    else:
        raise InputError('Give either meshes, or gpus and axes, as in gpus=64, axes=("data", "model").')
    if not 0 < len(chosen) <= MAX_MESHES:
        raise InputError(f"A sweep takes from 1 to {MAX_MESHES:,} meshes. Name those that you want in `meshes`.")
    return chosen


def _divisions(gpus: int, axes: list[str]) -> list[dict[str, int]]:
    shapes: list[dict[str, int]] = [{}]
    for axis in axes[:-1]:
        within_limit = shapes[: MAX_MESHES + 1]
        shapes = [old | {axis: size} for old in within_limit for size in divisors(gpus // math.prod(old.values()))]
    return [shape | {axes[-1]: gpus // math.prod(shape.values())} for shape in shapes]


def jax_mesh(shape: Any, axis_type: str) -> Any:
    """Returns a JAX mesh as it is, and makes a shape an abstract mesh whose axes are `auto` or `explicit`."""
    from jax.sharding import AbstractMesh, AxisType, Mesh

    if isinstance(shape, Mesh | AbstractMesh):
        return shape
    types = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
    if axis_type not in types:
        raise unknown("axis_type", axis_type, types)
    sizes = axis_sizes(shape)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types=(types[axis_type],) * len(sizes))


def axis_sizes(shape: MeshShape) -> dict[str, int]:
    """Reads and checks the sizes of a mesh's axes."""
    given = split_settings(shape, "A mesh") if isinstance(shape, str) else shape
    if not isinstance(given, Mapping):
        raise InputError(f'A mesh shape names its axes, as in {{"data": 4, "model": 2}}, not {shape!r:.40}.')
    sizes = {axis: parse_count(size, f"The mesh axis {axis}") for axis, size in given.items()}
    check_gpus(math.prod(sizes.values()))
    return sizes


def figures(report: Report) -> list[Cell]:
    """Returns a report's cells under the columns `FIGURES`."""
    seconds = Number(f"{'≥ ' if report.lower_bound else ''}{show_seconds(report.step_time_s)}", report.step_time_s)
    memory = Number(show_bytes(report.memory_bytes) + ("" if report.fits else " (does not fit)"), report.memory_bytes)
    findings = ", ".join(dict.fromkeys(finding.kind for finding in report.findings)) or "none"
    return [seconds, number(report.mfu, percent), memory, report.bound, findings]


def row(report: Report) -> Json:
    """Returns the same for a CSV."""
    kinds = " ".join(dict.fromkeys(finding.kind for finding in report.findings))
    named = {name: getattr(report, name) for name in ("step_time_s", "mfu", "memory_bytes", "fits", "bound")}
    return named | {"findings": kinds}


def ranking_view(
    reports: Mapping[str, Report],
    failures: Mapping[str, str],
    full: bool,
    *,
    of: str,
    title: str,
    subtitle: str = "",
    before: Sequence[Block] = (),
    after: Sequence[Block] = (),
) -> View:
    """Describes the reports, which are by name and best first. `of` says what a name is."""
    name, best = next(iter(reports.items()))
    lead = f"{name} is the fastest that fits" if best.fits else f"None fits. {name} comes closest"
    at_least = "at least " if best.lower_bound else ""
    cells: list[list[Cell]] = [[name, *figures(report)] for name, report in reports.items()]
    table = Table(columns=[of, *FIGURES], rows=cells, linked=True)
    failed = Text(lines=[f"{name} failed: {why}" for name, why in failures.items()], tone="warning", attached=True)
    charts = []
    if full:
        from meshlens.render.report_charts import memory_split, time_split

        splits = time_split, memory_split
        charts = [split(list(reports.values()), list(reports), linked=True) for split in splits]
    return View(
        command="run",
        title=title,
        subtitle=subtitle,
        answer=[f"{lead}: a step takes {at_least}{show_seconds(best.step_time_s)}, and is {regime(best)}."],
        stats=detail.stats(best),
        blocks=[*before, table, failed, *charts, *after],
        figure=charts,
        details=(detail.detail(name, report) for name, report in reports.items()),
    )


def document(sweep: ProgramSweep) -> Json:
    """Returns a sweep's JSON, with no model."""
    price = sweep[0].price
    body = {"searched": len(sweep), "reports": list(map(report_document, sweep)), "failures": sweep.failures}
    return cluster_document(price.cluster, price.stack.name, price.ideal) | body


def rows(sweep: ProgramSweep) -> list[Json]:
    """Returns a row for each mesh."""
    return [{"mesh": join_settings(report.mesh)} | row(report) for report in sweep]


def view(sweep: ProgramSweep, full: bool) -> View:
    """Describes the meshes, best first."""
    named = {join_settings(report.mesh): report for report in sweep}
    return ranking_view(named, sweep.failures, full, of="mesh", title=f"A program on {sweep[0].cluster.name}")


describe(ProgramSweep, view=view, document=document, rows=rows)
