"""Describes a `ScriptRun`: the step in full and the other programs in a line each, or a ranking of variants."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from meshlens.commands.programs import FIGURES, figures, ranking_view, row
from meshlens.render import report as report_view
from meshlens.render.blocks import Answer, Block, Cell, Column, Heading, Table, Text, View, number, remarks
from meshlens.render.results import describe
from meshlens.render.words import counted, hardware_text, listed, percent
from meshlens.roofline.io import join_settings
from meshlens.roofline.result import Json
from meshlens.roofline.units import show_bytes, show_seconds
from meshlens.sharding.capture.records import Held

from .result import PricedProgram, ScriptRun, Variant
from .step import StepReport

HELD_ROWS = 10
USUAL_FRACTION = 0.9  # of a GPU's memory for JAX, which leaves room for NCCL's buffers


def document(run: ScriptRun) -> Json:
    """Returns the JSON. Its reports are the whole step and then the other programs, or else each variant's step."""
    best, price = run.variants[0], run.report.price
    reports = [
        _labels(run, variant, program) | report_view.document(program.report) | _of_step(variant, program)
        for variant, program in _listed(run)
        if program.report
    ]
    failures = {program.function: program.failure for program in best.programs if program.failure} | run.failures
    script = {"script": run.command, "devices": run.devices, "processes": run.processes}
    ending = {"ended": best.ending.kind, "notes": list(_notes(run, best)), "failures": failures}
    head = report_view.cluster_document(price.cluster, price.stack.name, price.ideal)
    return head | script | ending | {"reports": reports}


def rows(run: ScriptRun) -> list[Json]:
    """Returns a row for each report of the JSON. Each name that is varied has a column."""
    labelled = ((_labels(run, variant, program), program.report) for variant, program in _listed(run))
    return [labels.pop("vary", {}) | labels | row(report) for labels, report in labelled if report]


def view(run: ScriptRun, full: bool) -> View:
    """Describes the run."""
    best = run.variants[0]
    title = f"{run.command} on {hardware_text(run.devices, run.report.cluster)}"
    before: list[Block] = [Heading(), remarks(list(_notes(run, best)), attached=True)]
    if run.varied:
        named = {join_settings(variant.values): variant.report for variant in run.variants}
        findings = report_view.findings(run.report)
        after = [replace(findings, title=f"Findings of {join_settings(best.values)}")] if findings.notes else []
        heading = {"of": "values", "title": title, "subtitle": _subtitle(run, best)}
        return ranking_view(named, run.failures, full, **heading, before=[*before, Answer()], after=after)
    tables = [*_step_table(best), _held_table(best.peak), *_others(best)]
    whole = report_view.view(run.report, full, title=title, subtitle=_subtitle(run, best), before=before, after=tables)
    return replace(whole, command="run")


def _listed(run: ScriptRun) -> Iterator[tuple[Variant, PricedProgram]]:
    for variant in run.variants:
        for program in variant.programs[: 1 if run.varied else None]:
            yield variant, program


def _labels(run: ScriptRun, variant: Variant, program: PricedProgram) -> Json:
    labels: Json = {"function": program.function, "calls": program.calls}
    return labels | ({"vary": variant.values, "name": join_settings(variant.values)} if run.varied else {})


def _of_step(variant: Variant, program: PricedProgram) -> Json:
    if program is not variant.programs[0]:
        return {}
    return {"programs": variant.step_programs, "tokens_per_step": variant.step.tokens, "held_at_peak": variant.peak}


def _subtitle(run: ScriptRun, variant: Variant) -> str:
    calls = [
        f"{program.calls_per_step:,} × {program.function}" if program.calls_per_step > 1 else program.function
        for program in variant.step_programs
    ]
    process = f" The script ran as process 0 of {run.processes:,}." if run.processes > 1 else ""
    return f"The step is {listed(calls[:3] if len(calls) <= 3 else [*calls[:2], f'{len(calls) - 2} more'])}.{process}"


def _step_table(variant: Variant) -> list[Block]:
    programs, step_s = variant.step_programs, variant.report.step_time_s
    if len(programs) == 1 and programs[0].calls_per_step == 1:
        return []
    rows: list[list[Cell]] = [
        [
            program.function,
            number(program.calls_per_step),
            number(program.step_time_s, show_seconds),
            number(program.calls_per_step * program.step_time_s / step_s if step_s else 0, percent),
        ]
        for program in programs
    ]
    return [Table(title="Programs in a step", columns=["function", "calls", "each", "share"], rows=rows, wide=False)]


def _held_table(peak: tuple[Held, ...]) -> Table:
    shown, rest = peak[:HELD_ROWS], peak[HELD_ROWS:]
    rows: list[list[Cell]] = [[held.name, number(held.bytes, show_bytes), PurePath(held.where).name] for held in shown]
    if rest:
        rows.append([f"{len(rest):,} more", number(sum(held.bytes for held in rest), show_bytes)])
    columns: list[str | Column] = [Column("name", wraps=True), "size", Column("source", wraps=True)]
    return Table(title="Held at the peak", columns=columns, rows=rows, wide=False)


def _others(variant: Variant) -> list[Block]:
    def cells(program: PricedProgram) -> list[Cell]:
        return [program.function, number(program.calls), *(figures(program.report) if program.report else [])]

    others = [program for program in variant.programs if not program.in_step]
    lines = [f"{program.function} cannot be compiled. {program.failure}" for program in others if program.failure]
    lines += [f"{counted(variant.unpriced, 'more program')} not compiled."] if variant.unpriced else []
    columns = ["function", "calls", "time", *FIGURES[1:]]
    table = Table(title="Other programs", columns=columns, rows=list(map(cells, others)))
    return [table, Text(lines=lines, tone="aside", attached=True)] if others else []


def _notes(run: ScriptRun, variant: Variant) -> Iterator[str]:
    """Yields what happened in the run that the step's report does not show."""
    ending, step, main = variant.ending, variant.step, variant.step.parts[0].captured
    if ending.kind == "failed":
        yield f"The script failed after it called its step, perhaps on a made-up value: {ending.detail}"
    if ending.kind == "timed out":
        yield "The script ran out of time before its step repeated."
    if not step.whole and main.calls:
        yield f"No updated weights came back to {main.function}, so a real step may run more than is priced here."
    if not main.learns:
        yield f"{main.function} has no backward pass. If another function is the step, name it with --step."
    if step.shapes:
        seen = listed([f"{shape} from step {first:,}" for first, shape in step.shapes])
        which = "the last" if step.settled else "the largest, and a longer run may reach others"
        yield f"The batch changes shape: {seen}. This step has {step.priced_shape}, {which}."
    if ending.early_read:
        yield f"{ending.early_read} read a made-up value before the step. A shape that depends on it is wrong."
    yield from (f"This would fail on the cluster, at {refusal}." for refusal in ending.refusals)
    setup_bytes = sum(held.bytes for held in ending.setup_peak)
    if setup_bytes > max(variant.report.capacity_bytes, variant.report.memory_bytes):
        largest = ending.setup_peak[0]
        yield (
            f"Before its step the script holds {show_bytes(setup_bytes)} on its first device, which does not fit. "
            f"{show_bytes(largest.bytes)} of it is made at {largest.where}. Make it under jax.jit with out_shardings."
        )
    if (
        (fraction := variant.report.ledger.memory_fraction)
        and variant.report.fit != "yes"
        and fraction < USUAL_FRACTION
    ):
        yield (
            f"JAX's allocator may take only {fraction:.0%} of each GPU here. To give it more, set "
            f"XLA_PYTHON_CLIENT_MEM_FRACTION={USUAL_FRACTION} for this command and for the real run."
        )
    if variant.report.gpus < run.devices:
        yield f"The step uses {variant.report.gpus:,} of the {run.devices:,} devices."
    if main.compiles > 1:
        yield (
            f"{main.function} is compiled {main.compiles} times, since its arguments' shardings change between calls. "
            "This is the last. To keep the first, give the jit out_shardings."
        )
    if variant.scattered:
        yield "The mesh lists its devices out of order. It is priced as if `create_device_mesh` had laid it out."


describe(ScriptRun, view=view, document=document, rows=rows)
describe(StepReport, view=report_view.view, document=report_view.document, rows=report_view.rows)
