"""One job on one cluster, and the layouts that are candidates for it."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from meshlens.render.progress import progress
from meshlens.render.words import counted
from meshlens.roofline.errors import InputError
from meshlens.roofline.findings.checks import with_findings
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.ledger import Ledger
from meshlens.roofline.report import Report
from meshlens.roofline.search import Abilities, Choice, Search, Space
from meshlens.roofline.search.exact import complete, search_on
from meshlens.roofline.search.reports import formula_reports
from meshlens.roofline.target import Target
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES, Layout, parse_layout
from meshlens.trainers.config import launch
from meshlens.trainers.trainer import Launch, Run

if TYPE_CHECKING:
    from meshlens.trainers.config import Config
    from meshlens.trainers.trainer import TrainerSpec


def label(layout: Layout) -> str:
    """Names a layout by its mesh alone, and by how many GPUs share the experts."""
    return layout.mesh_text() + (f",ep={layout.ep}" if layout.ep > 1 else "")


def runnable(space: Space, target: Target, trainer: "TrainerSpec | None") -> Space:
    """Returns the space without what the trainer cannot run or, with no trainer, the stack. Pins override both."""
    if not trainer:
        return space.runnable_on(target.stack)
    trainer.check_values(space.pins)
    return space.limited_to(Abilities(trainer.title, trainer.searched, partial(trainer.search_rules, target.cluster)))


LEANER_RETRIES = 2  # when a compiled layout needs more memory than there is


@dataclass(frozen=True)
class Problem:
    """One job on so many GPUs of one target.

    Attributes:
        options: What the user said of the job and the cluster, as names and text, for commands that repeat it.
        trainer: What has to be able to run the layouts.
        config: The user's own run.
    """

    job: Job
    target: Target
    gpus: int
    options: tuple[tuple[str, str], ...] = ()
    trainer: "TrainerSpec | None" = None
    config: "Config | None" = None

    @property
    def cluster(self) -> Cluster:
        """The hardware."""
        return self.target.cluster

    @property
    def stack(self) -> str:
        """The name of the shipped stack that the training software is, or that its stack file is like."""
        return self.target.stack.shipped

    def runnable(self, space: Space) -> Space:
        """Returns the space without what the trainer cannot run, or else the stack, unless that is pinned."""
        if self.trainer:
            self.trainer.check_job(self.job, self.cluster)
        return runnable(space, self.target, self.trainer)

    def search(self, space: Space) -> Search:
        """Searches a space of layouts by the formulas."""
        return search_on(self.target, self.job, self.gpus, self.runnable(space))

    def complete(self, layout: str) -> Search:
        """Searches the settings that a written layout leaves out."""
        space = self.runnable(Space())
        try:
            return self._complete(layout, space)
        except InputError:
            if self.trainer:  # to say which of its limits the layout breaks
                nearest = self._complete(layout, space.limited_to(Abilities(values=space.abilities.values))).winner
                self.trainer.check_layout(Run(self.job, self.cluster, nearest.layout), parse_layout(layout))
            raise

    def _complete(self, layout: str, space: Space) -> Search:
        return complete(self.target, self.job, layout, gpus=self.gpus, space=space)

    @cached_property
    def baseline(self) -> "Candidate | None":
        """The layout of the user's own run, as it is."""
        if not self.config:
            return None
        layout = self.config.layout(self.job)
        try:
            return Candidate.written(self, self._complete(layout, Space()).winner, layout)
        except InputError as error:
            raise InputError(f"The layout of {self.config.source} cannot be priced: {error.message}") from None

    def name(self, layout: Layout) -> str:
        """Writes a layout so that `--layout` reads it back as the same one."""
        return layout.text(self.job.model)

    @cached_property
    def _formula_reports(self) -> dict[Layout, Report]:
        return {}

    def prepare(self, layouts: Iterable[Layout]) -> None:
        """Prices several layouts by the formulas at once, which is faster than asking `report` for each in turn."""
        new = [layout for layout in layouts if layout not in self._formula_reports]
        self._formula_reports.update(formula_reports(self.target, self.job, new))

    def report(self, layout: Layout, ledger: Ledger | None = None) -> Report:
        """Prices a layout from the formulas, unless a compiled `ledger` is given."""
        if ledger:
            return self.target.report(ledger, self.job, layout, findings=False)
        self.prepare([layout])
        return self._formula_reports[layout]


@dataclass(frozen=True)
class Candidate:
    """A mesh with its best settings. There can be thousands, so its report is made only when it is needed."""

    problem: Problem
    choice: Choice  # by the formulas
    space: Space  # from which its settings were chosen
    ledger: Ledger | None = None  # compiled
    compile_error: str | None = None
    verified: Report | None = None  # of the trainer's own program, whose ledger is then `ledger`
    replaces: tuple[Layout, ...] = ()  # settings of its mesh that fitted by the formulas, and not once compiled
    roomier: bool = False  # its mesh has faster settings, which leave less room in memory

    @classmethod
    def written(cls, problem: Problem, choice: Choice, text: str) -> "Candidate":
        """Returns the candidate for a layout that the user wrote as `text`."""
        return cls(problem, choice, Space.of(parse_layout(text)))

    @property
    def layout(self) -> Layout:
        """The mesh with its settings."""
        return self.choice.layout

    @property
    def name(self) -> str:
        """The layout, as `--layout` takes it."""
        return self.problem.name(self.layout)

    @property
    def tight(self) -> bool:
        """Whether its memory is too near the capacity to be sure that it fits."""
        return self.report.fit == "tight"

    @property
    def label(self) -> str:
        """The mesh alone."""
        return label(self.layout)

    @property
    def tried(self) -> bool:
        """Whether it has been to the compiler."""
        return bool(self.ledger or self.compile_error)

    @cached_property
    def report(self) -> Report:
        """The report, without findings."""
        return self.verified or self.problem.report(self.layout, self.ledger)

    @cached_property
    def explained(self) -> Report:
        """The report with its findings, which take as long again."""
        return with_findings(self.report)

    @cached_property
    def launch(self) -> Launch | None:
        """The way to start it. With no trainer, only the `jax` stack has one."""
        problem = self.problem
        if not problem.trainer and problem.stack != "jax":
            return None
        return launch(Run(problem.job, problem.cluster, self.layout), problem.trainer, self.figures.memory_bytes)

    @property
    def figures(self) -> Choice:
        """The step time and the memory, which are the compiler's where there are any."""
        if not self.ledger:
            return self.choice
        return Choice(self.layout, self.report.step_time_s, self.report.memory_bytes, self.report.fits)

    @property
    def score(self) -> tuple[bool, float]:
        """What candidates are sorted by: those that fit by time, and then the others by memory."""
        return self.figures.score

    def leaner(self) -> "Candidate | None":
        """Returns settings with more room, if the compiled step does not fit although its formulas did."""
        if not self.choice.fits or self.figures.fits:
            return None
        problem, mesh = self.problem, Space.of({axis: getattr(self.layout, axis) for axis in AXES})
        extra = (self.figures.memory_bytes - self.choice.memory_bytes) / problem.cluster.gpu.memory_bytes
        tighter = replace(problem, target=replace(problem.target, memory_margin=problem.target.memory_margin + extra))
        choice = tighter.search(replace(self.space, pins=self.space.pins | mesh.pins)).winner
        if not choice.fits or choice.layout == self.layout:
            return None
        return Candidate(problem, choice, self.space, replaces=(*self.replaces, self.layout), roomier=self.roomier)


def compile_candidates(candidates: Sequence[Candidate], **settings: Any) -> list[Candidate]:
    """Compiles the candidates of one problem, with the keywords of `compile_jobs`, and returns them in their order."""
    return with_leaner_retries(candidates, partial(_compiled, settings=settings), "Compiling")


def with_leaner_retries(
    candidates: Sequence[Candidate], attempt: Callable[[Sequence[Candidate], str], list[Candidate]], doing: str
) -> list[Candidate]:
    """Has `attempt` compile the candidates, under a progress line that starts with `doing`.

    The formulas choose settings that just fit, so one that does not fit once compiled is tried with leaner settings.
    """
    done = attempt(candidates, doing)
    for _ in range(LEANER_RETRIES):
        leaner = {index: other for index, candidate in enumerate(done) if (other := candidate.leaner())}
        again = attempt(list(leaner.values()), f"{doing} leaner settings for")
        for index, candidate in zip(leaner, again, strict=True):
            done[index] = candidate if candidate.ledger else done[index]
    return done


def _compiled(candidates: Sequence[Candidate], doing: str, settings: dict[str, Any]) -> list[Candidate]:
    if not candidates:
        return []
    from meshlens.sharding.compiler.batch import compile_layouts

    problem, layouts, results = candidates[0].problem, [candidate.layout for candidate in candidates], {}
    compiles = compile_layouts(problem.job, layouts, cluster=problem.cluster, **settings)
    with contextlib.closing(compiles), progress(f"{doing} {counted(len(layouts), 'layout')}", len(layouts)) as finished:
        for result in compiles:
            results[result.layout] = result
            outcome = " (cached)" if result.cached else " (failed)" if result.failure else ""
            finished(result.layout.mesh_text() + outcome)
    return [
        replace(candidate, ledger=results[layout].ledger, compile_error=results[layout].failure)
        for candidate, layout in zip(candidates, layouts, strict=True)
    ]
