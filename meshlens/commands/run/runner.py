"""From a script to its reports: runs it, compiles the programs that it made, and finds its step among them."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace

from meshlens.commands.programs import rank
from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.findings.checks import regrouped
from meshlens.roofline.io import join_settings
from meshlens.roofline.ledger import Ledger
from meshlens.roofline.target import Target
from meshlens.sharding.capture import process as script
from meshlens.sharding.capture.records import Captured, Ending, Request
from meshlens.sharding.compiler.compiling import compile_program, program_ledger
from meshlens.sharding.compiler.program import Program
from meshlens.sharding.compiler.tasks import Task, default_workers, run_tasks
from meshlens.sharding.compiler.workers import FOR_PROGRAMS, POOL
from meshlens.sharding.hlo import Declared

from .result import PricedProgram, Variant

MAX_PROGRAMS = 24  # that are compiled. A script may jit the making of each weight
ONE_WORKER_BYTES = 300_000  # of other programs, which compile sooner than a second worker starts

Values = dict[str, str]


@dataclass(frozen=True)
class Runner:
    """Prices scripts. `target` is from `target_of`, and `cache` says whether compiles are kept on disk."""

    pricing: Target
    target: str | None = None
    cache: bool = True
    declared: Declared | None = None

    def run(self, request: Request, values: Values | None = None) -> Variant:
        """Runs the script once, with each `{name}` in its arguments replaced by its value.

        With values, only the step is compiled. Raises `InputError` if the script gives no step.
        """
        POOL.prepare(FOR_PROGRAMS)
        filled = replace(request, args=tuple(_filled(argument, values or {}) for argument in request.args))
        capture = script.capture(filled, f"[{join_settings(values)}] " if values else "")
        candidates = _candidates(capture.programs, request, capture.ending)
        others = [] if values else [each for each in capture.programs if not any(each is one for one in candidates)]
        chosen = [*candidates, *sorted(others, key=_likeness, reverse=True)][:MAX_PROGRAMS]
        priced = self._priced(chosen, request.timeout_s)
        step = max(priced[: len(candidates)], key=lambda each: each.report.step_time_s if each.report else float("inf"))
        if not step.report:
            raise InputError(f"{step.function} of {request.script} cannot be compiled. {step.failure}")
        programs = (step, *(each for each in priced if each is not step))
        return Variant(values or {}, step.report, programs, capture.ending, len(candidates + others) - len(chosen))

    def vary(
        self, request: Request, combinations: Sequence[Values], finished: Callable[[str], None]
    ) -> tuple[tuple[Variant, ...], dict[str, str]]:
        """Runs the script for each combination of values, side by side, and calls `finished` with each one's name.

        Returns the variants, best first, and why each of the others failed.
        """
        threads = ThreadPoolExecutor(default_workers())  # each waits on one process
        try:
            names = {threads.submit(self.run, request, values): join_settings(values) for values in combinations}
            for run in as_completed(names):
                finished(names[run] + " (failed)" * bool(run.exception()))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            script.stop_all()
        variants, failures = [], {}
        for run, name in names.items():
            try:
                variants.append(run.result())
            except InputError as error:
                failures[name] = error.message
        if not variants:
            name, why = next(iter(failures.items()))
            raise InputError(f"The script failed for every value. With {name}: {why}")
        return tuple(sorted(variants, key=lambda variant: rank(variant.report))), failures

    def _priced(self, programs: Sequence[Captured], timeout_s: float) -> list[PricedProgram]:
        tasks = [Task.of(_ledger, each.program, self.target, self.declared, self.pricing.nvidia) for each in programs]
        workers = 1 if sum(len(each.program.stablehlo) for each in programs[1:]) < ONE_WORKER_BYTES else None
        with contextlib.closing(run_tasks(tasks, cache=self.cache, timeout_s=timeout_s, workers=workers)) as finishing:
            outcomes = {outcome.task: outcome for outcome in finishing}
        priced = []
        for each, task in zip(programs, tasks, strict=True):
            ledger, failure = outcomes[task].ledger, outcomes[task].failure
            report = self.pricing.report(_in_order(ledger, each.axis_order)) if ledger else None
            traits = each.axis_order is None, each.learns, each.updates and not each.multiplies
            priced.append(PricedProgram(each.function, each.calls, report, failure, each.compiles, *traits))
        return priced


def _ledger(program: Program, target: str | None, declared: Declared | None, nvidia: bool) -> Ledger:
    return program_ledger(compile_program(program, target), declared, nvidia)


def _filled(argument: str, values: Values) -> str:
    for name, value in values.items():
        argument = argument.replace(f"{{{name}}}", value)
    return argument


def _likeness(program: Captured) -> tuple[bool, ...]:
    """How much a program is like a step."""
    return (
        program.learns and program.calls > 0,
        program.repeated and program.multiplies,
        program.learns,
        program.multiplies,
        program.updates,
        program.calls > 1,
    )


def _may_be_a_step(program: Captured) -> bool:
    return program.learns or (program.multiplies and (program.updates or program.calls > 1))


def _candidates(programs: Sequence[Captured], request: Request, ending: Ending) -> list[Captured]:
    """Returns the programs that are most like a step. The slowest of them is taken."""
    named = [each for each in programs if request.step in (None, each.function)]
    reached = any(each.calls and (request.step or _may_be_a_step(each)) for each in named)
    if not reached and ending.kind not in ("finished", "repeated"):  # what it has compiled only sets the step up
        raise _cut_short(request, ending)
    if not programs:
        raise InputError(f"{request.script} compiled no program. Put its step under jax.jit, and check its arguments.")
    if not reached and ending.eager_matmuls:
        raise InputError(f"{request.script} multiplies outside any jitted function. Put its step under jax.jit.")
    if not named:
        raise unknown("--step", request.step, dict.fromkeys(each.function for each in programs))
    best = max(map(_likeness, named))
    return [each for each in named if _likeness(each) == best]


def _cut_short(request: Request, ending: Ending) -> InputError:
    if ending.kind == "saved":
        return InputError(
            f"{request.script} was stopped before its first step, since it was about to save {ending.detail} and its "
            "weights are made up. Nothing was written. Turn its checkpoints off for this run."
        )
    if ending.kind == "timed out":
        return InputError(f"{request.script} did not reach its step in {request.timeout_s:g} s. Raise --timeout.")
    error = InputError(f"{request.script} failed before its step: {ending.detail}")
    if ending.traceback:
        error.add_note(ending.traceback)
    return error


def _in_order(ledger: Ledger, order: tuple[str, ...] | None) -> Ledger:
    """A program numbers its devices row by row along its mesh, and the script's mesh may list them another way."""
    if not order or order == tuple(ledger.mesh):
        return ledger
    old, new = {axis: int(size) for axis, size in ledger.mesh.items()}, {axis: int(ledger.mesh[axis]) for axis in order}
    collectives = tuple(replace(each, groups=regrouped(each.groups, old, new)) for each in ledger.collectives)
    return replace(ledger, mesh=dict(new), collectives=collectives)
