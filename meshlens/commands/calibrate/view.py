"""Describes what `calibrate` fitted, a cluster or a stack, with the measurements beside the fitted times."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import PurePath

import tomli_w

from meshlens.render.blocks import Answer, Block, Cell, Column, Heading, Number, Table, Text, View, number, remarks
from meshlens.render.results import describe
from meshlens.render.words import counted, percent
from meshlens.roofline.result import FORMAT, Json
from meshlens.roofline.units import GB, show_bytes, show_seconds

from .cluster import ClusterCalibration, FittedCollective, FittedKernel
from .links import LARGE_BYTES
from .nccl import bus_factor
from .stack import FittedStep, StackCalibration

POOR_FIT = 0.15  # mean error on large messages
ROWS_A_TEST = 6
NOTABLE = 0.015  # a smaller change of a constant is not worth a sentence
POOR_STEP = 0.1
ROWS = 20

# For each factor: the sentence, and its words for a factor above 1 and below it.
_MEANINGS = {
    "matmul": ("Matmuls run {} {}.", "faster", "slower"),
    "fp8": ("Quantized matmuls run {} {}, beyond that of other matmuls.", "faster", "slower"),
    "experts": ("The experts' matmuls run {} {}, beyond that of dense ones.", "faster", "slower"),
    "attention": ("Attention runs {} {}.", "faster", "slower"),
    "elementwise": ("Elementwise kernels, such as norms and activations, take {} {}.", "longer", "less time"),
    "network": ("Collectives get {} {} bandwidth.", "more", "less"),
    "dispatch": ("The CPU takes {} {} to launch a kernel.", "longer", "less time"),
    "slowdown": ("For no cause that these steps show, the whole step takes {} {}.", "longer", "less time"),
    "memory": ("The peak of memory is {} {}.", "higher", "lower"),
}


def rows(calibration: ClusterCalibration) -> list[Json]:
    """Returns a row for each size of each test, and for each benchmark of the device."""
    return [*map(asdict, calibration.collectives), *map(asdict, calibration.kernels)]


def document(calibration: ClusterCalibration) -> Json:
    """Returns the file, the whole cluster that it describes, and the measurements."""
    device = calibration.device
    return {
        "format": FORMAT,
        "output": str(calibration.output),
        "file": calibration.file,
        "cluster": calibration.cluster.to_dict(),
        "collectives": calibration.collectives,
        "device": device and {"platform": device.platform, "name": device.name, "used": calibration.device_used},
        "kernels": calibration.kernels,
        "notes": _notes(calibration),
    }


def view(calibration: ClusterCalibration, full: bool) -> View:
    """Describes each test, and then the file. Only the `full` view has every size."""
    blocks: list[Block] = [_test_table(sizes, full) for sizes in _by_test(calibration.collectives)]
    blocks += [_kernel_table(calibration.kernels)] if calibration.kernels else []
    file = Text(title=str(calibration.output), lines=tomli_w.dumps(calibration.file).splitlines(), tone="code")
    return View(
        command="calibrate",
        title="Measured and fitted times",
        subtitle=calibration.file["source"],
        answer=[f"Use it with --cluster={calibration.output}"],
        blocks=[*blocks, file, remarks(_notes(calibration)), Answer(tone="plain")],
    )


def _by_test(collectives: Iterable[FittedCollective]) -> Iterator[list[FittedCollective]]:
    return (list(sizes) for _, sizes in groupby(collectives, lambda row: row.test))


def _mean_error(sizes: Sequence[FittedCollective], time: str) -> float:
    return sum(abs(getattr(row, time) / row.measured_s - 1) for row in sizes) / len(sizes)


def _notes(calibration: ClusterCalibration) -> list[str]:
    misfits = [
        f"{large[0].test}: the fit is off by {error:.0%} on this {large[0].kind}'s large messages. One rate a "
        "level has to serve every test; leave out those that your job does not resemble."
        for large in _by_test(row for row in calibration.collectives if row.bytes >= LARGE_BYTES)
        if (error := _mean_error(large, "fitted_s")) > POOR_FIT
    ]
    return [*calibration.notes, *misfits]


def _test_table(sizes: list[FittedCollective], full: bool) -> Table:
    first, stride = sizes[0], 1 if full else -(-len(sizes) // ROWS_A_TEST)
    bus_gb = bus_factor(first.kind, first.gpus) / GB
    cells = [
        [
            number(row.bytes, show_bytes),
            *(number(time_s, show_seconds) for time_s in (row.measured_s, row.fitted_s, row.base_s)),
            *(number(row.bytes * bus_gb / time_s, "{:,.1f}".format) for time_s in (row.measured_s, row.fitted_s)),
            number(row.error, "{:+.0%}".format),
        ]
        for row in reversed(sizes[::-stride])
    ]
    title = (
        f"{first.kind} on {first.gpus:,} GPUs ({PurePath(first.test).name}): mean error "
        f"{_mean_error(sizes, 'fitted_s'):.0%}, from {_mean_error(sizes, 'base_s'):.0%} before"
    )
    columns = ["size", "measured", "fitted", "before", "busbw GB/s", "fitted", "error"]
    return Table(title=title, columns=columns, rows=cells)


def _kernel_table(kernels: Sequence[FittedKernel]) -> Table:
    cells = [(kernel.test, _rate(kernel, kernel.measured_s), _rate(kernel, kernel.fitted_s)) for kernel in kernels]
    return Table(title=f"Benchmarks on {kernels[0].device}", columns=["kernel", "measured", "fitted"], rows=cells)


def _rate(kernel: FittedKernel, time_s: float | None) -> Number:
    if not time_s:
        return Number("not used", None)
    if kernel.kind == "matmul":
        return number(kernel.flops / time_s / 1e12, "{:.3g} TFLOP/s".format)
    return number(kernel.bytes / time_s / GB, "{:,.1f} GB/s".format)


describe(ClusterCalibration, view=view, document=document, rows=rows)


def learned(calibration: StackCalibration) -> list[str]:
    """Says how the software differs from the stack that the fit started from."""
    sentences = []
    for name, factor in calibration.factors.items():
        if name == "overlap":
            before, after = calibration.base.overlap, calibration.stack.overlap
            if abs(after - before) >= 2 * NOTABLE:
                sentences.append(f"{after:.0%} of overlapped communication is free, and not {before:.0%}.")
        elif abs(factor - 1) >= NOTABLE:
            sentence, above, below = _MEANINGS[name]
            sentences.append(sentence.format(f"{abs(factor - 1):.0%}", above if factor > 1 else below))
    return sentences


def stack_notes(calibration: StackCalibration) -> Iterator[str]:
    """Yields what limits the fit."""
    yield from calibration.notes
    timed = [step for step in calibration.steps if step.step_time_s]
    if timed and max(step.gpus for step in timed) == 1:
        yield "One GPU shows nothing of the network. Add a step on two or more nodes before you trust a large job."
    if timed and abs(error := _error(worst := max(timed, key=lambda step: abs(_error(step))))) > POOR_STEP:
        yield f"{worst.name} is still off by {error:+.0%}. Check its settings, or leave it out."
    if wrong := [step.name for step in calibration.steps if step.oom == step.fits]:
        yield f"Whether it fits in memory is still wrong for {counted(len(wrong), 'step')}, such as {wrong[0]}."


def _error(step: FittedStep) -> float:
    return step.fitted_step_time_s / (step.step_time_s or step.fitted_step_time_s) - 1


def stack_rows(calibration: StackCalibration) -> list[Json]:
    """Returns a row for each measured step."""
    return [step._asdict() for step in calibration.steps]


def stack_document(calibration: StackCalibration) -> Json:
    """Returns the file, the factors behind it, and the steps."""
    return {
        "format": FORMAT,
        "output": str(calibration.output),
        "file": calibration.file,
        "base": calibration.base.name,
        "factors": calibration.factors,
        "learned": learned(calibration),
        "base_error": calibration.mean_error(fitted=False),
        "fitted_error": calibration.mean_error(fitted=True),
        "steps": stack_rows(calibration),
        "notes": list(stack_notes(calibration)),
    }


def stack_view(calibration: StackCalibration, full: bool) -> View:
    """Describes what was learned, then the steps. Unless the view is `full`, those are the worst fitted."""
    steps, base = calibration.steps, calibration.base.name
    before, after = calibration.mean_error(fitted=False), calibration.mean_error(fitted=True)
    verdict = f"Your software is much like the {base} stack."
    if sentences := learned(calibration):
        verdict = f"Against the {base} stack, your software most likely differs as follows."
    shown = steps if full or len(steps) <= ROWS else sorted(steps, key=lambda step: -abs(_error(step)))[:ROWS]
    title = "Measured and predicted" if len(shown) == len(steps) else f"The {ROWS} steps that fit worst"
    use = Text(lines=[f"Use it with --stack={calibration.output}"])
    blocks: list[Block] = [
        Heading(),
        Answer(),
        _steps_table(list(shown), title),
        remarks(list(stack_notes(calibration))),
        use,
    ]
    return View(
        command="calibrate",
        title=f"A stack fitted to {counted(len(steps), 'measured step')}",
        subtitle="" if before is None else f"Their mean error falls from {percent(before)} to {percent(after)}.",
        answer=[verdict, *sentences],
        blocks=blocks,
    )


def _steps_table(steps: list[FittedStep], title: str) -> Table:
    with_memory = any(step.peak_memory_bytes or step.oom for step in steps)

    def row(step: FittedStep) -> list[Cell]:
        times_s = step.step_time_s, step.base_step_time_s, step.fitted_step_time_s
        cells: list[Cell] = [
            step.name,
            f"{step.gpus:,} × {step.gpu}",
            *(number(time_s, show_seconds) for time_s in times_s),
        ]
        if with_memory:
            cells.append("ran out" if step.oom else number(step.peak_memory_bytes, show_bytes))
            cells += [number(size, show_bytes) for size in (step.base_memory_bytes, step.fitted_memory_bytes)]
        return cells

    columns: list[str | Column] = [Column("step", wraps=True), "on", "step time", "before", "fitted"]
    memory = ["memory", "before", "fitted"] if with_memory else []
    return Table(title=title, columns=[*columns, *memory], rows=[row(step) for step in steps])


describe(StackCalibration, view=stack_view, document=stack_document, rows=stack_rows)
