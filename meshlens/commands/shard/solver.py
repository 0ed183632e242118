"""Chooses which shardings of a step to compile, and learns from each round what to compile next."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from meshlens.commands.programs import TIE, Pricer, rank, ranked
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
from meshlens.sharding.search.search import ShardingPlan, ShardingSearch
from meshlens.sharding.search.traffic import Traffic

from .result import Attempt

ROUND = 4  # compiles between two looks at the results
MAX_ROUNDS = 4
FINALISTS = 4  # that go on from the host compiler to the cuda compiler
LONG_STEP = 10_000  # operations, from which the cuda compiler takes minutes and gets half as many
USUAL_RATIO = 1.2  # of a compiled time to its estimate, at most, where XLA does as the plan says
STYLE_ERROR = 0.1  # by how much the estimate may favour one style of plan over another
REPEAT_COST = 0.04  # a plan counts as this much slower for each one of its style that goes before it in a round
AS_WRITTEN = "as written"


@dataclass(frozen=True, eq=False)
class Trial:
    """A plan, written out with some constraints, and what the compiler made of it."""

    plan: ShardingPlan
    sharding: Sharding
    program: Program
    report: Report


Variant = TypeVar("Variant", Trial, Attempt)


class Solver:
    """Finds the sharding of one step.

    Args:
        graph: The step.
        lower: Lowers the step under a sharding.
        pricer: Compiles and prices what is reported. The rounds before that use the host compiler.
    """

    def __init__(self, graph: Graph, lower: Callable[[Sharding], Program], pricer: Pricer) -> None:
        self._lower, self._pricer, self._cuda = lower, pricer, pricer.prepare()
        self._traffic = Traffic(Classes(graph))
        self._search = ShardingSearch(Estimator(self._traffic, pricer.target))
        # The most that the estimate may show for a plan that fits. Each round corrects it.
        self._capacity_bytes = pricer.target.report(Ledger(source="host", mesh={}), findings=False).capacity_bytes
        self._tried: list[Sharding] = []
        self.failures: dict[str, str] = {}

    @property
    def estimated(self) -> int:
        """How many shardings have been estimated."""
        return self._search.estimated

    def attempts(self, gpus: int, mesh: Mapping[str, int] | None, own: Program | None = None) -> list[Attempt]:
        """Returns the shardings that were compiled, best first. `own` is the step with its own sharding, if any."""
        trials = self._screened(gpus, mesh, MAX_ROUNDS)
        if trials and trials[0].report.fits:  # does it do as well with fewer constraints, or better with more?
            details = [(trials[0].plan, detail) for detail in (NONE, CONFLICTS, OPERANDS)]
            trials = _ranked(trials + self._compiled(details, mesh))
        is_long = len(self._traffic.classes.operations) > LONG_STEP
        attempts = self._confirmed(trials, FINALISTS // 2 if is_long else FINALISTS)
        if own and (report := self._priced(self._pricer, [AS_WRITTEN], [own])[0]):
            attempts.append(Attempt(AS_WRITTEN, report))
        if not attempts:
            name, why = next(iter(self.failures.items()))
            raise InputError(f"No sharding of the step could be compiled. On {name}: {why}")
        seen = Counter[str]()
        named = []
        for attempt in _ranked(attempts):
            seen[attempt.name] += 1
            number = seen[attempt.name]
            named.append(replace(attempt, name=f"{attempt.name} ({number})") if number > 1 else attempt)
        return named

    def enough(self, gpus: int) -> Attempt | None:
        """Doubles the GPUs until a sharding is compiled that fits, and returns it. None if more GPUs stop helping."""
        topology, least_bytes = self._pricer.target.cluster.topology, math.inf
        while gpus < (more := topology.rounded_up(2 * gpus)) <= MAX_GPUS:
            gpus = more
            memory_bytes = min(plan.memory_bytes for plan in self._search.plans(gpus, self._capacity_bytes))
            if memory_bytes <= 1.1 * self._capacity_bytes:
                attempts = self._confirmed(self._screened(gpus, None, rounds=2), 1)
                if fitting := [attempt for attempt in attempts if attempt.report.fits]:
                    return fitting[0]
            if memory_bytes > 0.9 * least_bytes:
                break
            least_bytes = memory_bytes
        return None

    def _screened(self, gpus: int, mesh: Mapping[str, int] | None, rounds: int) -> list[Trial]:
        """Compiles the estimate's leaders in rounds, until no plan that is left promises to beat the best."""
        trials: list[Trial] = []
        searched_bytes = 0.0
        for _ in range(rounds):
            if abs(searched_bytes / self._capacity_bytes - 1) > 0.02:
                searched_bytes = self._capacity_bytes
                plans = self._search.plans(gpus, searched_bytes, mesh)
            elif trials and min(plan.memory_bytes for plan in plans) > 1.1 * searched_bytes:
                break
            tried = len(self._tried)
            trials += self._compiled(self._promising(plans, trials), mesh)
            if len(self._tried) == tried:
                break
            self._correct_capacity(trials)
        return _ranked(trials)

    def _promising(self, plans: Sequence[ShardingPlan], trials: Sequence[Trial]) -> Iterator[tuple[ShardingPlan, int]]:
        """Yields the plans that may beat the trials, likeliest first, each with the level of constraints to try.

        A plan is expected to take its estimate times the ratio that the best trial of its style had. A style that
        has not been tried gets the benefit of the doubt.
        """
        best_s = min((trial.report.step_time_s for trial in trials if trial.report.fits), default=math.inf)
        ratios: dict[object, float] = {}
        for trial in trials:
            style, ratio = self._search.style(trial.plan), trial.report.step_time_s / max(trial.plan.time_s, 1e-12)
            ratios[style] = min(ratios.get(style, ratio), ratio)
        usual = min([USUAL_RATIO, *ratios.values()])
        seen, tried, options = Counter[object](), {trial.plan for trial in trials}, []
        for plan in plans:
            style = self._search.style(plan)
            if plan not in tried:
                expected_s, detail = plan.cost * ratios.get(style, usual * (1 - STYLE_ERROR)), PRODUCTS
            elif ratios[style] > 1.1 * usual:  # it may only have needed more constraints
                expected_s, detail = plan.cost * usual * 1.1, OPERANDS
            else:
                continue
            if expected_s < best_s * (1 - TIE / 2):
                options.append((expected_s * (1 + REPEAT_COST * seen[style]), plan, detail))
                seen[style] += 1
        yield from (option[1:] for option in sorted(options, key=lambda option: option[0]))

    def _correct_capacity(self, trials: Sequence[Trial]) -> None:
        """Corrects the capacity by how the estimate of memory has erred, where memory is what limits the choice."""
        if not trials:
            return
        ratios = [trial.report.memory_bytes / max(trial.plan.memory_bytes, 1) for trial in trials]
        ratio = statistics.median(ratios) if any(trial.report.fits for trial in trials) else max(ratios)
        capacity_bytes = 0.98 * trials[0].report.capacity_bytes / max(ratio, 0.1)
        if max(trial.plan.memory_bytes for trial in trials) > 0.5 * min(capacity_bytes, self._capacity_bytes):
            self._capacity_bytes = capacity_bytes

    def _compiled(self, wanted: Iterable[tuple[ShardingPlan, int]], mesh: Mapping[str, int] | None) -> list[Trial]:
        """Writes plans out with their levels of detail until it has a round of new shardings, and compiles those."""
        chosen = []
        for plan, detail in wanted:
            if (sharding := Writer(self._traffic, plan, mesh).sharding(detail)) not in self._tried:
                self._tried.append(sharding)
                chosen.append((plan, sharding, self._lower(sharding)))
                if len(chosen) == ROUND:
                    break
        names = [join_settings(sharding.mesh) for _, sharding, _ in chosen]
        reports = self._priced(replace(self._pricer, compiler="host"), names, [program for *_, program in chosen])
        return [Trial(*tried, report) for tried, report in zip(chosen, reports, strict=True) if report]

    def _confirmed(self, trials: Sequence[Trial], finalists: int) -> list[Attempt]:
        """Returns the attempts to report. The cuda compiler gets the best few, and then leaner ones if none fits."""
        if not self._cuda:
            return [Attempt(join_settings(trial.sharding.mesh), trial.report, trial.sharding) for trial in trials]
        seen, costs = Counter[object](), {}
        for trial in trials:
            if not seen[trial.plan]:
                style = self._search.style(trial.plan)
                costs[trial] = rank(trial.report)[:2], trial.report.step_time_s * (1 + REPEAT_COST * seen[style])
                seen.update([trial.plan, style])
        waiting = sorted(costs, key=costs.__getitem__)
        attempts: list[Attempt] = []
        for _ in range(2):
            chosen, waiting = waiting[:finalists], waiting[finalists:]
            names = [join_settings(trial.sharding.mesh) for trial in chosen]
            results = zip(
                names, self._priced(self._pricer, names, [trial.program for trial in chosen]), chosen, strict=True
            )
            attempts += [Attempt(name, report, trial.sharding) for name, report, trial in results if report]
            if any(attempt.report.fits for attempt in attempts):
                break
            waiting = sorted(
                (trial for trial in waiting if trial.report.fits), key=lambda trial: trial.report.memory_bytes
            )
        return attempts

    def _priced(self, pricer: Pricer, names: Sequence[str], programs: Sequence[Program]) -> list[Report | None]:
        if not programs:
            return []
        compiler = "GPU compiler" if self._cuda and pricer is self._pricer else "partitioner"
        with progress(f"Compiling {counted(len(programs), 'sharding')} with XLA's {compiler}", len(programs)) as tick:
            results = pricer(programs, lambda position: tick(names[position]))
        self.failures |= {name: why for name, why in zip(names, results, strict=True) if isinstance(why, str)}
        return [None if isinstance(result, str) else result for result in results]


def _ranked(variants: Sequence[Variant]) -> list[Variant]:
    """Of those that tie, what the user already has comes first, then few axes, then few constraints."""

    def complexity(variant: Variant) -> tuple[int, int]:
        sharding = variant.sharding
        return (len(sharding.mesh), len(sharding.constraints)) if sharding else (0, 0)

    return ranked(variants, lambda variant: variant.report, complexity)
