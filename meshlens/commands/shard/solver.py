"""Chooses which shardings of a step to compile, and learns from each round what to compile next."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from meshlens.commands.programs import TIE, Pricer, ranked
from meshlens.render.progress import progress
from meshlens.render.words import counted
from meshlens.roofline.errors import InputError
from meshlens.roofline.io import join_settings
from meshlens.roofline.ledger import Ledger
from meshlens.roofline.report import Report
from meshlens.roofline.workload.layout import MAX_GPUS
from meshlens.sharding.compiler.program import Program
from meshlens.sharding.search.classes import Classes
from meshlens.sharding.search.constraints import CONFLICTS, NONE, OPERANDS, PRODUCTS, Writer
from meshlens.sharding.search.estimate import Estimator
from meshlens.sharding.search.graph import Graph, Sharding
from meshlens.sharding.search.search import Plan, Search

from .result import Attempt

ROUND = 4  # compiles between two looks at the results
MAX_ROUNDS = 4
FINALISTS = 3  # that go on from the host compiler to the cuda compiler
USUAL_RATIO = 1.2  # of a compiled time to its estimate, at most, where XLA does as the plan says
REPEAT_COST = 0.04  # a plan counts as this much slower for each one of its style that goes before it in a round
AS_WRITTEN = "as written"


@dataclass(frozen=True, eq=False)
class Trial:
    """A plan, written out with some constraints, and what the compiler made of it."""

    plan: Plan
    detail: int
    sharding: Sharding
    program: Program
    report: Report


def complexity(sharding: Sharding | None) -> tuple[int, int]:
    """Returns a sort key that puts first what the user already has, then few axes, then few constraints."""
    return (len(sharding.mesh), len(sharding.constraints)) if sharding else (0, 0)


class Solver:
    """Finds the sharding of one step.

    Args:
        graph: The step.
        lower: Lowers the step under a sharding.
        pricer: Compiles and prices what is reported. The rounds before that use the host compiler.
    """

    def __init__(self, graph: Graph, lower: Callable[[Sharding], Program], pricer: Pricer) -> None:
        self._lower, self._pricer, self._cuda = lower, pricer, pricer.prepare()
        self._estimator = Estimator(Classes(graph), pricer.target)
        # The most that the estimate may show for a plan that fits. Each compile corrects it.
        self._capacity_bytes = pricer.target.report(Ledger(source="host", mesh={}), findings=False).capacity_bytes
        self._tried: list[Sharding] = []
        self.failures: dict[str, str] = {}
        self.estimated = 0

    def attempts(self, gpus: int, mesh: Mapping[str, int] | None, own: Program | None = None) -> list[Attempt]:
        """Returns the shardings that were compiled, best first. `own` is the step with its own sharding, if any."""
        trials = self._screened(gpus, mesh, MAX_ROUNDS)
        if trials and trials[0].report.fits:
            best = trials[0]
            trials = _ranked(
                trials + self._compiled([(best.plan, detail) for detail in (NONE, CONFLICTS, OPERANDS)], mesh)
            )
        attempts = self._confirmed(trials)
        if own:
            (report,) = self._priced(self._pricer, [AS_WRITTEN], [own])
            attempts += [Attempt(AS_WRITTEN, report)] if report else []
        if not attempts:
            name, why = next(iter(self.failures.items()))
            raise InputError(f"No sharding of the step could be compiled. On {name}: {why}")
        return ranked(attempts, lambda attempt: attempt.report, lambda attempt: complexity(attempt.sharding))

    def enough(self, gpus: int) -> Attempt | None:
        """Doubles the GPUs until a sharding is compiled that fits, and returns it. None if more GPUs stop helping."""
        topology, least_bytes = self._pricer.target.cluster.topology, float("inf")
        while gpus < (more := topology.rounded_up(2 * gpus)) <= MAX_GPUS:
            gpus, plans = more, Search(self._estimator, self._capacity_bytes).plans(more)
            memory_bytes = min(plan.memory_bytes for plan in plans)
            if memory_bytes <= self._capacity_bytes * 1.1:
                attempts = self._confirmed(self._screened(gpus, None, 1)[:1])
                if attempts and attempts[0].report.fits:
                    return attempts[0]
            if memory_bytes > 0.9 * least_bytes:
                break
            least_bytes = memory_bytes
        return None

    def _screened(self, gpus: int, mesh: Mapping[str, int] | None, rounds: int) -> list[Trial]:
        """Compiles the estimate's leaders in rounds, until no plan that is left promises to beat the best."""
        trials: list[Trial] = []
        searched_bytes = 0.0
        for _ in range(rounds):
            if abs(searched_bytes / self._capacity_bytes - 1) > 0.03:
                searched_bytes, search = self._capacity_bytes, Search(self._estimator, self._capacity_bytes)
                plans = search.plans(gpus, mesh)
                self.estimated += search.estimated
            if not (new := self._compiled(_promising(search, plans, trials), mesh)):
                break
            trials += new
            self._learn_capacity(trials)
            if not any(trial.report.fits for trial in trials) and searched_bytes * 0.97 < self._capacity_bytes:
                break
        return _ranked(trials)

    def _learn_capacity(self, trials: Sequence[Trial]) -> None:
        """Corrects the capacity by how the estimate of memory has erred, where memory is what limits the choice."""
        if not trials:
            return
        ratio = statistics.median(trial.report.memory_bytes / max(trial.plan.memory_bytes, 1) for trial in trials)
        capacity_bytes = 0.97 * trials[0].report.capacity_bytes / max(ratio, 0.1)
        if max(trial.plan.memory_bytes for trial in trials) > 0.7 * min(capacity_bytes, self._capacity_bytes):
            self._capacity_bytes = capacity_bytes

    def _compiled(self, wanted: Iterable[tuple[Plan, int]], mesh: Mapping[str, int] | None) -> list[Trial]:
        """Writes plans out with their levels of detail until it has a round of new shardings, and compiles those."""
        chosen = []
        for plan, detail in wanted:
            if (sharding := Writer(self._estimator, plan, mesh).sharding(detail)) not in self._tried:
                self._tried.append(sharding)
                chosen.append((plan, detail, sharding, self._lower(sharding)))
                if len(chosen) == ROUND:
                    break
        names = [join_settings(sharding.mesh) for _, _, sharding, _ in chosen]
        reports = self._priced(replace(self._pricer, compiler="host"), names, [program for *_, program in chosen])
        return [Trial(*tried, report) for tried, report in zip(chosen, reports, strict=True) if report]

    def _confirmed(self, trials: Sequence[Trial]) -> list[Attempt]:
        """Returns the attempts to report. With the cuda compiler, those are the few that it is given."""
        names = _names([trial.sharding for trial in trials])
        if not self._cuda:
            return [Attempt(name, trial.report, trial.sharding) for name, trial in zip(names, trials, strict=True)]
        waiting = list({trial.plan: trial for trial in trials[::-1]}.values())
        waiting.sort(key=trials.index)
        attempts: list[Attempt] = []
        for _ in range(2):
            chosen, waiting = waiting[:FINALISTS], waiting[FINALISTS:]
            own_names = [names[trials.index(trial)] for trial in chosen]
            reports = self._priced(self._pricer, own_names, [trial.program for trial in chosen])
            results = zip(own_names, reports, chosen, strict=True)
            attempts += [Attempt(name, report, trial.sharding) for name, report, trial in results if report]
            if any(attempt.report.fits for attempt in attempts):
                break
            waiting = sorted((t for t in waiting if t.report.fits), key=lambda trial: trial.report.memory_bytes)
        return attempts

    def _priced(self, pricer: Pricer, names: Sequence[str], programs: Sequence[Program]) -> list[Report | None]:
        if not programs:
            return []
        compiler = "GPU compiler" if self._cuda and pricer is self._pricer else "partitioner"
        with progress(f"Compiling {counted(len(programs), 'sharding')} with XLA's {compiler}", len(programs)) as tick:
            results = pricer(programs, lambda position: tick(names[position]))
        self.failures |= {name: why for name, why in zip(names, results, strict=True) if isinstance(why, str)}
        return [None if isinstance(result, str) else result for result in results]


def _promising(search: Search, plans: Sequence[Plan], trials: Sequence[Trial]) -> Iterator[tuple[Plan, int]]:
    """Yields the plans that may beat the trials, likeliest first, each with the level of constraints to try.

    A plan is expected to take its estimate times the ratio that the best trial of its style had.
    """
    best_s = min((trial.report.step_time_s for trial in trials if trial.report.fits), default=math.inf)
    ratios: dict[object, float] = {}
    for trial in trials:
        style, ratio = search.style(trial.plan), trial.report.step_time_s / max(trial.plan.time_s, 1e-12)
        ratios[style] = min(ratios.get(style, ratio), ratio)
    usual = min([USUAL_RATIO, *ratios.values()])
    seen, tried, options = Counter[object](), {trial.plan for trial in trials}, []
    for plan in plans:
        style = search.style(plan)
        if plan not in tried:
            expected_s, detail = plan.cost * ratios.get(style, usual), PRODUCTS
        elif ratios[style] > 1.1 * usual:  # it may only have needed more constraints
            expected_s, detail = plan.cost * usual * 1.1, OPERANDS
        else:
            continue
        if expected_s < best_s * (1 - TIE / 2):
            options.append((expected_s * (1 + REPEAT_COST * seen[style, plan.detailed]), plan, detail))
            seen[style, plan.detailed] += 1
    yield from (option[1:] for option in sorted(options, key=lambda option: option[0]))


def _ranked(trials: Sequence[Trial]) -> list[Trial]:
    return ranked(trials, lambda trial: trial.report, lambda trial: complexity(trial.sharding))


def _names(shardings: Sequence[Any]) -> list[str]:
    """Names each sharding by its mesh. Further ones on the same mesh are numbered."""
    meshes = [join_settings(sharding.mesh) for sharding in shardings]
    numbers = (meshes[: position + 1].count(mesh) for position, mesh in enumerate(meshes))
    return [mesh if number == 1 else f"{mesh} ({number})" for mesh, number in zip(meshes, numbers, strict=True)]
