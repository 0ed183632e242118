"""One job on one cluster, and the layouts that are candidates for it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from meshlens.roofline.errors import InputError
from meshlens.roofline.findings.checks import with_findings
from meshlens.roofline.formulas.step import formula_ledger
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.ledger import Ledger
from meshlens.roofline.report import Report, build_report
from meshlens.roofline.search import Abilities, Choice, Found, Space, complete, search
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES, Layout, parse_layout
from meshlens.trainers.config import launch
from meshlens.trainers.trainer import Launch, Run

if TYPE_CHECKING:
    from meshlens.trainers.config import Config
    from meshlens.trainers.trainer import Trainer


def label(layout: Layout) -> str:
    """Names a layout by its mesh alone, and by how many GPUs share the experts."""
    return layout.mesh_text() + (f",ep={layout.ep}" if layout.ep > 1 else "")


@dataclass(frozen=True)
class Problem:
    """One job on so many GPUs of one cluster, with the assumptions under which it is priced."""

    job: Job
    cluster: Cluster
    gpus: int
    stack: str = "jax"
    ideal: bool = False
    memory_margin: float = 0.0
    options: tuple[tuple[str, str], ...] = ()  # what the user said of the job and the cluster, as names and text
    trainer: "Trainer | None" = None  # what has to be able to run the layouts
    config: "Config | None" = None  # the user's own run

    @property
    def _pricing(self) -> dict[str, Any]:
        return {"stack": self.stack, "ideal": self.ideal, "memory_margin": self.memory_margin}

    def runnable(self, space: Space) -> Space:
        """Returns the space without what the trainer cannot run, or else the stack, unless that is pinned."""
        if not (trainer := self.trainer):
            return space.runnable_on(self.stack)
        trainer.check_job(self.job, self.cluster)
        trainer.check_values(space.pins)
        return space.limited_to(Abilities(trainer.title, trainer.searched, partial(trainer.search_rules, self.cluster)))

    def search(self, space: Space) -> Found:
        """Searches a space of layouts by the formulas."""
        return search(self.job, self.cluster, self.gpus, space=self.runnable(space), **self._pricing)

    def complete(self, layout: str) -> Found:
        """Searches the settings that a written layout leaves out."""
        space = self.runnable(Space())
        try:
            return self._complete(layout, space)
        except InputError:
            if self.trainer:  # to say which of its limits the layout breaks
                nearest = self._complete(layout, space.limited_to(Abilities(values=space.abilities.values))).winner
                self.trainer.check_layout(Run(self.job, self.cluster, nearest.layout), parse_layout(layout))
            raise

    def _complete(self, layout: str, space: Space) -> Found:
        return complete(self.job, self.cluster, layout, gpus=self.gpus, space=space, **self._pricing)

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

    def report(self, layout: Layout, ledger: Ledger | None = None) -> Report:
        """Prices a layout from the formulas, unless a compiled `ledger` is given."""
        ledger = ledger or formula_ledger(self.job, layout, self.stack)
        return build_report(ledger, self.cluster, job=self.job, layout=layout, **self._pricing)


@dataclass(frozen=True)
class Candidate:
    """A mesh with its best settings. There can be thousands, so its report is made only when it is needed."""

    problem: Problem
    choice: Choice  # by the formulas
    space: Space  # from which its settings were chosen
    ledger: Ledger | None = None  # compiled
    compile_error: str | None = None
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
        return self.problem.report(self.layout, self.ledger)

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
        tighter = replace(problem, memory_margin=problem.memory_margin + extra)
        choice = tighter.search(replace(self.space, pins=self.space.pins | mesh.pins)).winner
        if not choice.fits or choice.layout == self.layout:
            return None
        return Candidate(problem, choice, self.space, replaces=(*self.replaces, self.layout), roomier=self.roomier)
