"""Shows every collective, the costliest kernels and the findings of one layout, an HLO dump or a profile.

PATH is an HLO text file, gzipped or not, or a folder that XLA dumped to. It can also be a profile: an .xplane.pb, or
the folder that jax.profiler.trace wrote. Measured times then stand beside predicted ones, with the causes of the gap.

Examples:
  meshlens explain --model=llama3-70b --layout=fsdp=32,tp=8
  meshlens explain --model=llama3-405b --seq_len=8192 --layout=fsdp=128,tp=8,pp=16
  meshlens explain /tmp/xla_dump --mesh=data=8,model=4 --cluster=a100-80
  meshlens explain /tmp/trace
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshlens.candidates import Candidate, compile_candidates
from meshlens.commands.sweep.ranking import Sweep
from meshlens.commands.verify import VerifyOptions
from meshlens.options.call import TraceOptions, command
from meshlens.options.compiling import COMPILING, DECLARED, CompileOptions, DeclaredOptions, compile_option
from meshlens.options.declaration import argument, option, output, parse_count_or_all, switch
from meshlens.options.hardware import RUNS_ON, gpus_option
from meshlens.options.job import TRAINED, model_of
from meshlens.options.trainer import LAUNCHED, TrainerOptions
from meshlens.render.files import save
from meshlens.render.progress import tell
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.report import Report
from meshlens.roofline.target import Target
from meshlens.roofline.workload.layout import Layout

from .result import Explanation

if TYPE_CHECKING:
    from meshlens.sharding.compiler.xla_cost import XlaEstimate

    from .profile import ProfileExplanation

WHAT = "What to explain"
_ONE_COMPILE = "0 takes the formulas' counts (default: 1, or 0 for a stack other than jax)"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class StepOptions(TrainerOptions, CompileOptions):
    """The options that name one step, for `explain` and `calibrate`: a layout or a trainer's config, or a profile."""

    layout: str | None = None
    gpus: int | None = None
    compile: int | None = compile_option(_ONE_COMPILE)

    def chosen(self) -> tuple[Candidate, int]:
        """Returns the built-in step, and how many layouts were priced to fill in the settings that were left out."""
        written = [Layout.of(self.layout)] if self.layout else []
        options = self.configured(self.gpus or (written[0].gpus if written else self.fixed_gpus()))
        gpus = options.own_run.gpus if options.own_run else options.gpus or written[0].gpus
        problem = options.problem(options.job(model_of(options.model), gpus, written), gpus)
        ranked = (
            Sweep.from_layouts(problem, [options.layout])
            if options.layout
            else Sweep.from_layouts(problem, []).with_baseline()
        )
        ranked = ranked.compiled(options.confirm, options.compile_count(problem.stack))
        return ranked.rows[0], max(ranked.searched, 1)

    def confirm(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Returns the candidates with the ledgers of their compiled built-in steps."""
        return compile_candidates(candidates, **self.task_settings())

    def profile(self, path: str, **settings: Any) -> "ProfileExplanation":
        """Reads a profile, and prices it on its own chip unless a cluster is named. See `explain_profile`."""
        from . import profile_view  # noqa: F401 (registers the view)
        from .profile import explain_profile

        def target_on(preset: str | None) -> Target:
            cluster = self.cluster if "cluster" in self.given or not preset else preset
            return Target.of(replace(self, cluster=cluster).hardware(), self.stack, self.ideal, self.memory_margin)

        return explain_profile(path, target_on, "cluster" in self.given, **settings)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ExplainOptions(VerifyOptions, StepOptions, DeclaredOptions, TraceOptions):
    """The options of `explain`."""

    SECTIONS = (WHAT, TRAINED, RUNS_ON, LAUNCHED, COMPILING, DECLARED)

    path: str | None = argument("An HLO file, a folder that XLA dumped to, or a profile", section=WHAT)
    layout: str | None = option(
        "LAYOUT", "As in fsdp=8,tp=8,remat=full. Settings left out take their best values", section=WHAT
    )
    mesh: str | dict[str, int] | None = option(
        "AXES", "Names for the axes of PATH, outermost first, as in data=8,model=4", section=WHAT, takes=dict
    )
    top: int | None = option(
        "N|all", "Rows of collectives and of kernels to list (default: 30 and 10)", parse_count_or_all, section=WHAT
    )
    gpus: int | None = gpus_option("A check on the layout, whose axes multiply to it")
    compile: int | None = compile_option(_ONE_COMPILE)
    verify: bool = switch("Price it from MaxText's own program, which it runs confined", section=COMPILING)
    save_hlo: Path | None = output("Keep the module that one GPU runs", section=COMPILING)
    xla_cost: bool = switch(
        "Compile in full on simulated devices too, and set XLA's own estimates beside ours", section=COMPILING
    )


@command(ExplainOptions)
def explain(options: ExplainOptions) -> "Explanation | ProfileExplanation":
    """Shows every collective, the costliest kernels and the findings of one layout, an HLO dump or a profile.

    >>> meshlens.explain(model="llama3-70b", layout="fsdp=32,tp=8").report.bound
    >>> meshlens.explain("/tmp/xla_dump", mesh="data=8,model=4")
    >>> meshlens.explain("/tmp/trace").report.measured_step_time_s
    """
    path = options.path
    if path and "=" in path and not os.path.exists(path):
        raise InputError(f"There is no file {path[:80]}. For a layout, write --layout={path[:80]}.")
    if path:
        from meshlens.sharding.profile.reading import profile_files

        sections = {name: option.section for name, option in options.declarations().items() if name != "no_cache"}
        built_in = [name for name, section in sections.items() if section in (TRAINED, LAUNCHED, COMPILING)]
        options.refuse(["layout", *built_in], "is for the built-in step, and a file holds a finished program")
        return _of_profile(options, path) if profile_files(path) else _of_file(options, path)
    if options.layout or options.config:
        return _of_layout(options)
    raise InputError(
        "explain needs a layout, as in --layout=fsdp=8,tp=8, a trainer's --config, or the path of an HLO file, a dump "
        "folder or a profile."
    )


def _named_cluster(options: ExplainOptions) -> Cluster | None:
    """With no word on the hardware, a file is priced on that which it names."""
    return options.hardware() if options.given & {"cluster", "topology", "slices", "gpus_per_domain"} else None


def _check_size(options: ExplainOptions, report: Report) -> None:
    if options.gpus not in (None, report.gpus):
        raise InputError(f"{options.path} was compiled for {report.gpus:,} GPUs, not {options.gpus:,}. Drop --gpus.")
    if options.given & {"topology", "slices"}:
        report.cluster.topology.check(report.gpus)


def _of_file(options: ExplainOptions, path: str) -> Explanation:
    from meshlens.commands.analyze import analyze_file

    cluster = _named_cluster(options)
    report = analyze_file(
        path, mesh=options.mesh, cluster=cluster, stack=options.stack, ideal=options.ideal, **options.declared()
    )
    _check_size(options, report)
    return Explanation(replace(report, memory_margin=options.memory_margin), file=path, top=options.top)


def _of_profile(options: ExplainOptions, path: str) -> "ProfileExplanation":
    from meshlens.commands.analyze import axis_sizes
    from meshlens.sharding.hlo import Declared

    mesh, declared = axis_sizes(options.mesh) if options.mesh else None, Declared.of(**options.declared())
    profile = options.profile(path, mesh=mesh, declared=declared)
    _check_size(options, profile.report)
    return replace(profile, top=options.top)


def _of_layout(options: ExplainOptions) -> Explanation:
    if options.verify:
        options.refuse(["save_hlo", "xla_cost"], "is for the built-in step, and --verify prices MaxText's")
    options.refuse(["mesh"], "names the axes of an HLO file, and --layout has its own")
    options.refuse(["kernel_cost", "loop_count"], "is for an HLO file, and the built-in step has nothing unknown")
    best, searched = options.chosen()
    if options.save_hlo:
        save(options.save_hlo, _hlo(options, best))
    estimates = _xla_estimates(options, best) if options.xla_cost else ()
    return Explanation(best.explained, candidate=best, searched=searched, xla_cost=estimates, top=options.top)


def _hlo(options: ExplainOptions, candidate: Candidate) -> str:
    from meshlens.sharding.compiler.batch import layout_hlo

    job, cluster, limit_s = candidate.problem.job, candidate.problem.cluster, options.compile_timeout
    return layout_hlo(job, candidate.layout, compiler=options.compiler, cluster=cluster, timeout_s=limit_s)


def _xla_estimates(options: ExplainOptions, candidate: Candidate) -> "tuple[XlaEstimate, ...]":
    from meshlens.sharding.compiler.xla_cost import compare_with_xla

    tell("Compiling in full, for XLA's own estimates...")
    return tuple(compare_with_xla(candidate.problem.job, candidate.layout, timeout_s=options.compile_timeout))
