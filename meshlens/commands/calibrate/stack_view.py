"""Describes a `StackCalibration`: what was learned about the software, and each step before and after the fit."""

from collections.abc import Iterator

from meshlens.render.blocks import Answer, Block, Cell, Column, Heading, Table, Text, View, number, remarks
from meshlens.render.results import describe
from meshlens.render.words import counted, percent
from meshlens.roofline.result import FORMAT, Json
from meshlens.roofline.units import show_bytes, show_seconds

from .stack import FittedStep, StackCalibration

NOTABLE = 0.015  # a smaller change of a constant is not worth a sentence
POOR_FIT = 0.1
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


def notes(calibration: StackCalibration) -> Iterator[str]:
    """Yields what limits the fit."""
    yield from calibration.notes
    timed = [step for step in calibration.steps if step.step_time_s]
    if timed and max(step.gpus for step in timed) == 1:
        yield "One GPU shows nothing of the network. Add a step on two or more nodes before you trust a large job."
    if timed and abs(error := _error(worst := max(timed, key=lambda step: abs(_error(step))))) > POOR_FIT:
        yield f"{worst.name} is still off by {error:+.0%}. Check its settings, or leave it out."
    if wrong := [step.name for step in calibration.steps if step.oom == step.fits]:
        yield f"Whether it fits in memory is still wrong for {counted(len(wrong), 'step')}, such as {wrong[0]}."


def _error(step: FittedStep) -> float:
    return step.fitted_step_time_s / (step.step_time_s or step.fitted_step_time_s) - 1


def rows(calibration: StackCalibration) -> list[Json]:
    """Returns a row for each measured step."""
    return [step._asdict() for step in calibration.steps]


def document(calibration: StackCalibration) -> Json:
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
        "steps": rows(calibration),
        "notes": list(notes(calibration)),
    }


def view(calibration: StackCalibration, full: bool) -> View:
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
        remarks(list(notes(calibration))),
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


describe(StackCalibration, view=view, document=document, rows=rows)
