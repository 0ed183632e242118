"""`--verify`: prices a layout from the program that the user's own MaxText builds for its launch."""

import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace

from meshlens.candidates import Candidate, compile_candidates, with_leaner_retries
from meshlens.options.compiling import COMPILING, CompileOptions
from meshlens.options.declaration import switch
from meshlens.options.script import python_option
from meshlens.options.trainer import TrainerOptions
from meshlens.render.progress import progress
from meshlens.render.words import counted
from meshlens.roofline.errors import InputError
from meshlens.roofline.io import DATA
from meshlens.roofline.ledger import Ledger
from meshlens.roofline.report import Report
from meshlens.roofline.units import GB

VERIFIED = 3  # leaders, where the user gives no count
# What a launch leaves to the user, and none of which changes its step.
_DRY_RUN = """
run_name=verify base_output_directory=out dataset_type=synthetic steps=10 enable_checkpointing=false log_config=false
enable_tensorboard=false enable_goodput_recording=false monitor_goodput=false monitor_step_time_deviation=false
enable_gcp_goodput_metrics=false
"""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class VerifyOptions(TrainerOptions, CompileOptions):
    """Compiles the built-in step or, under `--verify`, MaxText's own."""

    verify: bool = switch(
        f"Price the best {VERIFIED}, or --compile of them, from MaxText's own program, which it runs confined",
        section=COMPILING,
    )
    python: str | None = python_option("The interpreter that has MaxText (default: that of meshlens)", COMPILING)

    def compile_count(self, stack: str) -> int | None:
        """Returns how many layouts to compile, or None to leave that to the call."""
        if not self.verify:
            self.refuse(["python"], "is for --verify")
            return super().compile_count(stack)
        self.refuse(["scheduler"], "is for the built-in step, and --verify runs MaxText on this machine")
        if not (self.trainer == "maxtext" or (self.config and stack == "maxtext")):
            raise InputError("--verify runs MaxText. Add --trainer=maxtext, or give a MaxText run with --config.")
        return VERIFIED if self.compile is None else self.compile

    def confirm(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Returns the candidates of one problem in their order, each with its compiled ledger or its failure."""
        if self.verify:
            return with_leaner_retries(candidates, self._all_verified, "Running MaxText on")
        return compile_candidates(candidates, **self.task_settings())

    def _all_verified(self, candidates: Sequence[Candidate], doing: str) -> list[Candidate]:
        if not candidates:
            return []
        from meshlens.sharding.compiler.tasks import default_workers

        threads = ThreadPoolExecutor(default_workers())  # each waits on one process
        try:
            runs = {threads.submit(self._verified, candidate): candidate for candidate in candidates}
            with progress(f"{doing} {counted(len(runs), 'layout')}", len(runs)) as finished:
                for run in as_completed(runs):
                    finished(runs[run].label + (" (failed)" if run.result().compile_error else ""))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return [run.result() for run in runs]

    def _verified(self, candidate: Candidate) -> Candidate:
        compiler = self.compiler if "compiler" in self.given else "auto"
        try:
            report = maxtext_report(
                candidate, self.python or sys.executable, compiler, not self.no_cache, self.compile_timeout
            )
        except InputError as error:
            if missing := re.search(r"No module named '[\w.]+'", error.message):  # so every layout would fail
                raise InputError(
                    f"--verify cannot start MaxText: {missing[0]}. Give its Python with --python."
                ) from None
            if "--python" in error.message:
                raise
            return replace(candidate, compile_error=error.message)
        if report.ledger.unknown:
            missed = ", ".join(sorted({unknown.name for unknown in report.ledger.unknown}))
            return replace(candidate, compile_error=f"MaxText's program has work that cannot be counted: {missed}.")
        return replace(candidate, ledger=report.ledger, verified=report)


def maxtext_report(
    candidate: Candidate, python: str, compiler: str = "auto", cache: bool = True, timeout_s: float = 600
) -> Report:
    """Runs a candidate's launch on a simulated cluster, as `meshlens run` would, and prices its step.

    Args:
        candidate: A layout of a problem whose trainer is MaxText.
        python: The interpreter of MaxText's environment.
        compiler: `auto`, `host` or `cuda`.
        cache: Whether compiles are kept on disk.
        timeout_s: The seconds for MaxText to reach its step, and for one compile.

    Raises:
        InputError: MaxText did not reach its step.
    """
    from meshlens.sharding.capture.process import Launcher, ProcessSettings
    from meshlens.sharding.capture.records import Request

    from .run.command import machines_of
    from .run.runner import Runner

    problem, launch = candidate.problem, candidate.launch
    assert launch
    target, chip = problem.target, problem.target.cluster.gpu
    _, _, module, config = launch.program
    one_device_each = 1 if "hardware=gpu_multiprocess" in launch.args else None
    machines = machines_of(target.cluster, problem.gpus, one_device_each)
    script = str(DATA / "trainers" / "maxtext_sft.py") if problem.job.lora else module
    args = (config, *launch.args, *_DRY_RUN.split())
    request = Request(script=script, is_module=script == module, args=args, machines=machines)
    # The printed memory fraction follows from the figures that this finds, so it must not limit them.
    environment = {"DECOUPLE_GCLOUD": "TRUE", **launch.environment, "XLA_CLIENT_MEM_FRACTION": "0.99"}
    process = ProcessSettings(python=python, timeout_s=timeout_s, environment=tuple(environment.items()), quiet=True)
    by_device = replace(target, cluster=target.cluster.by_device())
    with Launcher(process) as launcher:
        runner = Runner(launcher, by_device, compiler, cache, None, timeout_s)
        ledger = runner.run(
            request, {"layout": candidate.label}
        ).report.ledger  # as a variant, it compiles only its step
    if problem.job.lora:  # that program takes one microbatch in a call, and keeps their sum between calls
        ledger = _repeated(ledger, candidate.layout.microbatches(problem.job.batch))
    # A layout's memory is that of a whole chip.
    ledger = replace(ledger, memory={part: size * chip.devices for part, size in ledger.memory.items()})
    whole = by_device.cluster.changed("gpu", memory_gb=chip.memory_bytes / GB) if chip.devices > 1 else target.cluster
    return replace(target, cluster=whole).report(ledger, problem.job, candidate.layout, findings=False)


def _repeated(ledger: Ledger, times: int) -> Ledger:
    kernels = tuple(kernel.changed(count=kernel.count * times) for kernel in ledger.kernels)
    collectives = tuple(collective.changed(count=collective.count * times) for collective in ledger.collectives)
    return replace(ledger, kernels=kernels, collectives=collectives)
