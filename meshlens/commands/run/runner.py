"""From a script to its reports: runs it, compiles the programs that it made, and prices its step."""

import contextlib
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace

from meshlens.commands.programs import rank
from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.io import join_settings
from meshlens.roofline.ledger import Ledger, Unknown
from meshlens.roofline.report import Report
from meshlens.roofline.target import Target
from meshlens.sharding.capture.process import Launcher
from meshlens.sharding.capture.records import Capture, Captured, Request, Step, Streamed
from meshlens.sharding.compiler.compiling import program_task
from meshlens.sharding.compiler.program import Program
from meshlens.sharding.compiler.tasks import Task, default_workers, run_tasks
from meshlens.sharding.compiler.workers import FOR_PROGRAMS, POOL
from meshlens.sharding.hlo import Declared

from .result import PricedProgram, StepProgram, Variant
from .step import PricedPart, held_at_peak, main_part, on_its_devices, streamed_ledger, whole_step

MAX_OTHERS = 24  # programs outside the step that are priced. A script may jit the making of each weight
ONE_WORKER_BYTES = 300_000  # of StableHLO beside the largest program's, which compile sooner than a worker starts
QUICK_BYTES = 30_000  # of StableHLO. Variants with less share one worker, as a second would take longer to start
EAGER = "eager operations"
_ABOUT_PROCESSES = re.compile(r"addressable|multi-?(host|worker|process)|numpy inputs", re.IGNORECASE)

Values = dict[str, str]


@dataclass(frozen=True)
class Runner:
    """Prices scripts.

    Attributes:
        launcher: Starts the script's process.
        target: What the programs are priced on.
        compiler: `auto`, `host` or `cuda`, for the step's jitted programs. All others are only partitioned.
        cache: Whether compiles are kept on disk.
        declared: The costs of opaque kernels, and the counts of loops that end on data.
        timeout_s: The seconds that one compile may take.
    """

    launcher: Launcher
    target: Target
    compiler: str = "auto"
    cache: bool = True
    declared: Declared | None = None
    timeout_s: float = 600
    # What has been compiled. A script that reads `memory_analysis()` has its step compiled while it still runs.
    _outcomes: dict[Task, Ledger | str] = field(default_factory=dict, repr=False)
    _one_worker: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def run(self, request: Request, values: Values | None = None) -> Variant:
        """Runs the script once, with each `{name}` in its arguments replaced by its value.

        With values, only the step is compiled. Raises `InputError` if the script gives no step.
        """
        if not values:
            POOL.prepare(FOR_PROGRAMS)
        filled = replace(request, args=tuple(_filled(argument, values or {}) for argument in request.args))
        capture = self.launcher.capture(filled, f"[{join_settings(values)}] " if values else "", self.analysis)
        step = step_of(capture, request, self.timeout_s)
        by_line = {(captured.function, captured.where): captured for captured in sorted(capture.others, key=_interest)}
        others = [] if values else sorted(by_line.values(), key=_interest, reverse=True)[:MAX_OTHERS]
        compiles = [(part.captured, "host" if part.captured.eager else self.compiler) for part in step.parts]
        compiles += [(captured, "host") for captured in others]
        ledgers = self._ledgers(compiles)
        parts, scattered = self._priced_parts(step, ledgers[: len(step.parts)], request.script)
        report, main = whole_step(parts, self.target, step.tokens), main_part(parts)
        programs = [PricedProgram(main.part.captured.function, main.part.captured.calls, report, in_step=True)]
        programs += [
            PricedProgram(priced.part.captured.function, priced.part.captured.calls, priced.report, in_step=True)
            for priced in parts
            if priced is not main and not priced.part.captured.eager
        ]
        for captured, ledger in zip(others, ledgers[len(step.parts) :], strict=True):
            outcome = {"failure": ledger} if isinstance(ledger, str) else {"report": self._report(captured, ledger)[0]}
            programs.append(PricedProgram(captured.function, captured.calls, **outcome))  # type: ignore[arg-type]
        return Variant(
            values=values or {},
            report=report,
            programs=tuple(programs),
            step_programs=_step_programs(parts),
            peak=tuple(held_at_peak(parts)),
            step=replace(step, parts=(main.part,)),
            ending=capture.ending,
            unpriced=0 if values else len(capture.others) - len(others),
            scattered=scattered,
        )

    def vary(
        self, request: Request, combinations: Sequence[Values], finished: Callable[[str], None]
    ) -> tuple[tuple[Variant, ...], dict[str, str]]:
        """Runs the script for each combination of values, side by side, and calls `finished` with each one's name.

        Returns the variants, best first, and why each of the others failed.
        """
        POOL.prepare(FOR_PROGRAMS)
        threads = ThreadPoolExecutor(default_workers())  # each waits on one process
        try:
            names = {threads.submit(self.run, request, values): join_settings(values) for values in combinations}
            for run in as_completed(names):
                finished(f"{names[run]} (failed)" if run.exception() else names[run])
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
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

    def analysis(self, captured: Captured) -> dict[str, int] | str:
        """Answers a script's `memory_analysis()` and `cost_analysis()` with one device's figures, or with an error."""
        (ledger,) = self._ledgers([(captured, self.compiler)])
        if isinstance(ledger, str):
            return ledger
        flops = sum(kernel.flops * kernel.count for kernel in ledger.kernels)
        figures = ledger.memory | {"host": ledger.host_bytes, "flops": flops, "bytes": ledger.hbm_bytes}
        return {name: round(float(amount)) for name, amount in figures.items()}

    def _ledgers(self, compiles: Sequence[tuple[Captured, str]]) -> list[Ledger | str]:
        """Returns each program's ledger under its compiler, or one line that says why it has none."""
        gpu = self.target.cluster.gpu
        programs = {
            position: (captured.program, compiler)
            for position, (captured, compiler) in enumerate(compiles)
            if isinstance(captured.program, Program)
        }
        tasks = {position: program_task(*compile, gpu, self.declared) for position, compile in programs.items()}
        missing = [position for position, task in tasks.items() if task not in self._outcomes]
        sizes = sorted(len(programs[position][0].stablehlo) for position in missing)
        workers = 1 if sum(sizes[:-1]) < ONE_WORKER_BYTES else None
        running = run_tasks(
            map(tasks.__getitem__, missing), cache=self.cache, timeout_s=self.timeout_s, workers=workers
        )
        turn = self._one_worker if sum(sizes) < QUICK_BYTES else contextlib.nullcontext()
        with turn, contextlib.closing(running):
            self._outcomes.update((outcome.task, outcome.ledger or outcome.failure or "") for outcome in running)
        return [
            streamed_ledger(captured, captured.program)
            if isinstance(captured.program, Streamed)
            else self._outcomes[tasks[position]]
            for position, (captured, _) in enumerate(compiles)
        ]

    def _priced_parts(self, step: Step, ledgers: Sequence[Ledger | str], script: str) -> tuple[list[PricedPart], bool]:
        """Returns the step's programs with their reports, and whether the order of a mesh's devices is not priced."""
        parts, scattered = [], False
        for part, ledger in zip(step.parts, ledgers, strict=True):
            captured = part.captured
            if isinstance(ledger, str):
                if not captured.eager:
                    raise InputError(f"{captured.function} of {script} cannot be compiled. {ledger}")
                missed = (Unknown("kernel", captured.function, captured.where),)
                ledger = Ledger(source="host", mesh=dict(captured.program.mesh), unknown=missed)
            report, placed = self._report(captured, ledger)
            parts.append(PricedPart(part, report))
            scattered |= not placed
        return parts, scattered

    def _report(self, captured: Captured, ledger: Ledger) -> tuple[Report, bool]:
        ledger, placed = on_its_devices(ledger, captured.device_order, self.target.cluster.topology.kind != "torus")
        return self.target.report(ledger), placed


def step_of(capture: Capture, request: Request, timeout_s: float) -> Step:
    """Returns the step that a run of the script found. Raises an `InputError` that says why if it found none."""
    if capture.step:
        return capture.step
    ending, script = capture.ending, request.script
    functions = dict.fromkeys(captured.function for captured in capture.others)
    if ending.kind == "timed out":
        raise InputError(f"{script} did not reach its step in {timeout_s:g} s. {ending.detail or 'Raise --timeout.'}")
    if ending.kind == "failed":
        machines, advice = request.machines, ""
        if machines.devices > machines.devices_per_process and _ABOUT_PROCESSES.search(ending.detail):
            advice = f" If it is written for one process, give --devices_per_process={machines.devices}."
        error = InputError(f"{script} failed before its step: {ending.detail}{advice}")
        if ending.traceback:
            error.add_note(ending.traceback)
        raise error
    if ending.eager_matmuls:
        raise InputError(f"{script} multiplies outside any jitted function. Put its step under jax.jit.")
    if not functions:
        raise InputError(f"{script} compiled no program. Put its step under jax.jit, and check its arguments.")
    if request.step:
        raise unknown("--step", request.step, functions)
    busiest = max(capture.others, key=lambda captured: (captured.multiplies, captured.calls))
    raise InputError(
        f"{script} called {busiest.function} {busiest.calls:,} times and never trained, as in an evaluation. Name "
        f"the step with --step, as in --step={busiest.function}."
    )


def _filled(argument: str, values: Values) -> str:
    for name, value in values.items():
        argument = argument.replace(f"{{{name}}}", value)
    return argument


def _interest(captured: Captured) -> tuple[bool, ...]:
    return captured.learns, captured.multiplies, isinstance(captured.program, Program)


def _step_programs(parts: Sequence[PricedPart]) -> tuple[StepProgram, ...]:
    programs = [
        StepProgram(part.captured.function, part.calls, report.step_time_s)
        for part, report in parts
        if not part.captured.eager
    ]
    if eager := [priced.time_s for priced in parts if priced.part.captured.eager]:
        programs.append(StepProgram(EAGER, 1, sum(eager)))
    return tuple(sorted(programs, key=lambda program: -program.calls_per_step * program.step_time_s))
