"""Fits meshlens to your own measurements: a stack file from training steps, or a cluster file from nccl-tests.

Steps come from a table of runs, from profiles, or from flags. Use the file as --stack in any command.

Logs come from all_reduce_perf, all_gather_perf, reduce_scatter_perf, alltoall_perf or sendrecv_perf, at best run with
`-b 8 -e 8G -f 2` on one node and on several. This machine's GPU is benchmarked too. Use the file as --cluster.

Examples:
  meshlens calibrate --runs=our-runs.csv --output=ours.toml
  meshlens calibrate /tmp/trace
  meshlens calibrate --config=run.yml --gpus=16 --step_time_s=4.2 --peak_mem_gb=61
  meshlens calibrate logs/*.txt --cluster=h200 --no_benchmarks
"""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tomli_w

from meshlens.commands.explain.command import StepOptions
from meshlens.commands.validate.runs import read_runs
from meshlens.options.call import OUTPUT, command
from meshlens.options.compiling import COMPILING
from meshlens.options.declaration import argument, option, output, switch
from meshlens.options.hardware import RUNS_ON, gpus_option
from meshlens.options.job import TRAINED
from meshlens.options.trainer import LAUNCHED
from meshlens.render.files import save
from meshlens.render.progress import tell
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.stack import Stack, load_stack
from meshlens.roofline.io import check_writable
from meshlens.roofline.units import GB, parse_number, show_seconds
from meshlens.sharding.profile.reading import profile_files

from .cluster import ClusterCalibration, MeasuredDevice, calibrate_cluster
from .stack import MeasuredStep, StackCalibration, calibrate_stack

STEPS, LOGS = "Measured steps, for a stack file", "Benchmarks, for a cluster file"
NEGLIGIBLE = 0.02  # of a profile's step
OUTSIZED = 0.2  # of a profile's step: one cause with so large a gap is a fault to mend, and no trait of the software


def _parse_seconds(text: str, name: str) -> float:
    """Reads `4.2`, `4.2s` or `420ms`."""
    digits = text.strip().removesuffix("s")
    return (
        parse_number(digits.removesuffix("m"), name) / 1000
        if text.strip().endswith("ms")
        else parse_number(digits, name)
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CalibrateOptions(StepOptions):
    """The options of `calibrate`."""

    SECTIONS = (STEPS, LOGS, TRAINED, RUNS_ON, LAUNCHED, COMPILING)

    logs: tuple[str, ...] = argument("Profiles, logs of nccl-tests, or folders of either", repeats=True)
    runs: str | None = option("FILE", "A CSV table of your runs, as validate reads it", section=STEPS)
    step_time_s: float | None = option(
        "SECONDS",
        "One step of the job that --config or --layout gives",
        _parse_seconds,
        alias="step_time",
        section=STEPS,
    )
    peak_mem_gb: float | None = option(
        "GB", "Its peak of memory in use, on one GPU", parse_number, alias="peak_memory_gb", section=STEPS
    )
    layout: str | None = option("LAYOUT", "The layout that it ran with, as in fsdp=8,remat=full", section=STEPS)
    nccl: tuple[str, ...] = option(
        "FILE", "A log of nccl-tests, or a folder of them; the same as naming it in LOGS", repeats=True, section=LOGS
    )
    no_benchmarks: bool = switch("Fit the network alone, and do not start JAX", section=LOGS)
    gpus: int | None = gpus_option("Of the measured step, or of each test in logs that have lost their '# Rank' lines")
    output: Path | None = output(
        "The file to write (default: stack.toml or cluster.toml)", suffixes=(".toml",), section=OUTPUT
    )
    overwrite: bool = switch("Replace that file if it exists", section=OUTPUT)

    def target_file(self, usual: str) -> Path:
        """Returns the file to write, once it is clear that nothing is lost by that."""
        path = self.output or Path(usual)
        if os.path.lexists(path) and not self.overwrite:
            raise InputError(f"{path} exists. Name another file with --output, or add --overwrite.")
        check_writable(path)
        return path

    def of_sections(self, *sections: str) -> list[str]:
        """Returns the names of the options under these headings."""
        return [name for name, declared in self.declarations().items() if declared.section in sections]


@command(CalibrateOptions)
def calibrate(options: CalibrateOptions) -> StackCalibration | ClusterCalibration:
    """Writes a stack file from your own training steps, or a cluster file from nccl-tests and device benchmarks.

    >>> software = meshlens.calibrate(runs="our-runs.csv", output="software.toml").stack
    >>> hardware = meshlens.calibrate("logs", no_benchmarks=True, output="hardware.toml").cluster
    >>> meshlens.sweep(model="llama3-70b", gpus=256, cluster=hardware, stack=software)
    """
    options.refuse(["ideal", "memory_margin"], "changes a prediction, and no measurement")
    profiles = [path for path in options.logs if profile_files(path)]
    from_flags = bool(options.step_time_s or options.peak_mem_gb)
    if not from_flags:
        described = ["layout", *options.of_sections(TRAINED, LAUNCHED, COMPILING)]
        if given := [name for name in described if name in options.given]:
            raise InputError(f"--{given[0]} describes one measured step. Give its time too, as in --step_time_s=4.2.")
    calibration: StackCalibration | ClusterCalibration
    if profiles or options.runs or from_flags:
        if logs := [path for path in (*options.logs, *options.nccl) if path not in profiles]:
            raise InputError(
                f"{logs[0]} is no profile. Calibrate on logs of nccl-tests first, and give that file as --cluster."
            )
        calibration = _of_steps(options, profiles, from_flags)
    else:
        calibration = _of_benchmarks(options)
    save(calibration.output, tomli_w.dumps(calibration.file))
    return calibration


def _of_benchmarks(options: CalibrateOptions) -> ClusterCalibration:
    options.refuse(set(options.of_sections(RUNS_ON)) - {"cluster", "gpus"}, "is for measured steps, and none is given")
    if tables := [path for path in options.logs if path.lower().endswith(".csv")]:
        raise InputError(f"{tables[0]} is no log of nccl-tests. For a table of runs, write --runs={tables[0]}.")
    return calibrate_cluster(
        [*options.logs, *options.nccl],
        options.target_file("cluster.toml"),
        cluster=options.cluster if "cluster" in options.given else None,
        gpus=options.gpus,
        measure=None if options.no_benchmarks else _measure,
    )


def _measure() -> MeasuredDevice:
    tell("Timing matmuls and memory traffic...")
    with _silenced():  # with the cuda extra and no GPU, JAX prints its driver's errors and goes on with the CPU
        import jax

        from .measure import measure_device

        try:
            device = jax.local_devices()[0]
        except RuntimeError as error:
            raise InputError(f"JAX finds no device: {str(error)[:200]} Add --no_benchmarks.") from None
    return measure_device(device)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Discards what Python and C++ write to stderr."""
    sys.stderr.flush()
    kept = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def _of_steps(options: CalibrateOptions, profiles: Sequence[str], from_flags: bool) -> StackCalibration:
    output, notes = options.target_file("stack.toml"), list[str]()
    steps = _table_steps(options, notes) if options.runs else []
    steps += [_profile_step(options, path, notes) for path in profiles]
    if from_flags:
        steps.append(_flag_step(options, notes))
    else:
        options.refuse(["gpus"], "is for a step that is given by flags")
    stacks = {step.stack.name: step.stack for step in steps}
    if "stack" not in options.given and len(stacks) > 1:
        raise InputError(
            f"These steps ran on the stacks {' and '.join(stacks)}, and a stack file is for one. Calibrate each on its "
            "own, or name one to start from with --stack."
        )
    base: Stack = load_stack(options.stack) if "stack" in options.given else steps[0].stack
    return replace(calibrate_stack(steps, base, output), notes=tuple(notes))


def _table_steps(options: CalibrateOptions, notes: list[str]) -> list[MeasuredStep]:
    runs, skipped = read_runs(str(options.runs))
    problems = [f"Line {row.line} is left out: {row.reason}" for row in skipped]
    steps = []
    for run in (run for run in runs if run.step_time_s or run.peak_memory_bytes or run.oom):
        if "cluster" in options.given:
            run = run._replace(setup=replace(run.setup, cluster=options.hardware()))
        try:
            (step := MeasuredStep.of_run(run)).predict(step.stack)
        except InputError as error:
            problems.append(f"Line {run.line} is left out: {error.message}")
        else:
            steps.append(step)
            notes += [note for note in run.notes if note not in notes]
    if not steps:
        why = problems[0] if problems else "Add a column step_time_s or peak_mem_gb."
        raise InputError(f"No row of {options.runs} is a measured step. {why}")
    notes += problems
    return steps


def _profile_step(options: CalibrateOptions, path: str, notes: list[str]) -> MeasuredStep:
    profile = options.profile(path)
    report = profile.report
    places = {unknown.where for unknown in report.unknown}
    uncounted_s = sum(kernel.measured_s for kernel in report.kernel_costs if kernel.where in places)
    if uncounted_s > NEGLIGIBLE * report.measured_step_time_s or any(item.kind == "loop" for item in report.unknown):
        raise InputError(
            f"The step in {path} has work that cannot be counted ({report.unknown[0].name}), so a fit would blame the "
            "wrong constants. Give its time with --step_time_s instead."
        )
    notes += profile.notes
    # Tracing slows kernel launches, and a small step's idle time says nothing of a large one's.
    busy_s = sum(spent.exposed_s for spent in report.timing.spent.values())
    if (idle_s := profile.period_s - busy_s) > NEGLIGIBLE * profile.period_s:
        notes.append(f"The {show_seconds(idle_s)} between the steps and the kernels of {path} is no part of the fit.")
    cause = next((cause for cause in report.causes if cause.kind not in ("kernels", "between_kernels")), None)
    if cause and cause.gap_s > OUTSIZED * busy_s:
        notes.append(
            f"{path} loses {show_seconds(cause.gap_s)} a step to one cause ({cause.name}), which the fit takes for a "
            "trait of your software. See `meshlens explain` on it, and mend that first."
        )
    return MeasuredStep.of_report(report.function, report, busy_s, profile=report)


def _flag_step(options: CalibrateOptions, notes: list[str]) -> MeasuredStep:
    if not (options.config or (options.layout and {"model", "seq_len"} <= options.given)) or not (
        options.config or options.given & {"batch", "batch_tokens"}
    ):
        raise InputError("Say what was measured: --config=FILE, or all of --model, --seq_len, --batch and --layout.")
    candidate, searched = options.chosen()
    if searched > 1:
        notes.append(f"The step is taken to have run as {candidate.report.name}. If not, say so with --layout.")
    peak_bytes = options.peak_mem_gb and options.peak_mem_gb * GB
    name = Path(options.config).name if options.config else candidate.problem.job.model.name
    return MeasuredStep.of_report(name[:40], candidate.report, options.step_time_s, peak_memory_bytes=peak_bytes)
