"""Describes a `ScriptRun`: the step in full and the other programs in a line each, or a ranking of variants."""

from collections.abc import Iterator
from dataclasses import replace

from meshlens.commands.programs import FIGURES, figures, ranking_view, row
from meshlens.render import report as detail
from meshlens.render import report as report_view
from meshlens.render.blocks import Answer, Block, Cell, Heading, Table, Text, View, number, remarks
from meshlens.render.report import cluster_document
from meshlens.render.results import describe
from meshlens.render.words import counted, hardware_text, listed
from meshlens.roofline.io import join_settings
from meshlens.roofline.result import Json

from .result import PricedProgram, ScriptRun, Variant

FILES_LISTED = 4
HOST_DEVICES = 8  # more than this would belong to several processes


def document(run: ScriptRun) -> Json:
    """Returns the JSON. Its reports are the step and then the other programs, or else each variant's step."""
    best, price = run.variants[0], run.report.price
    reports = [labels | report_view.document(each.report) for labels, each in _listed(run) if each.report]
    failures = {each.function: each.failure for each in best.programs if each.failure} | run.failures
    ending = {"ended": best.ending.kind, "notes": list(_notes(run, best)), "failures": failures}
    head = cluster_document(price.cluster, price.stack.name, price.ideal)
    return head | {"script": run.command, "devices": run.devices} | ending | {"reports": reports}


def rows(run: ScriptRun) -> list[Json]:
    """Returns a row for each report of the JSON. Each name that is varied has a column."""
    return [labels.pop("vary", {}) | labels | row(each.report) for labels, each in _listed(run) if each.report]


def view(run: ScriptRun, full: bool) -> View:
    """Describes the run."""
    best = run.variants[0]
    title = f"{run.command} on {hardware_text(run.devices, run.report.cluster)}"
    notes = remarks(list(_notes(run, best)), attached=True)
    if run.varied:
        named = {join_settings(each.values): each.report for each in run.variants}
        findings = detail.findings(run.report)
        after = [replace(findings, title=f"Findings of {join_settings(best.values)}")] if findings.notes else []
        before = [Heading(), notes, Answer()]
        return ranking_view(
            named, run.failures, full, of="values", title=title, subtitle=_step(best), before=before, after=after
        )
    before = [Heading(), notes]
    whole = report_view.view(run.report, full, title=title, subtitle=_step(best), before=before, after=_others(best))
    return replace(whole, command="run")


def _listed(run: ScriptRun) -> Iterator[tuple[Json, PricedProgram]]:
    for variant in run.variants:
        for program in variant.programs[: 1 if run.varied else None]:
            labels: Json = {"function": program.function, "calls": program.calls}
            if run.varied:
                labels |= {"vary": variant.values, "name": join_settings(variant.values)}
            yield labels, program


def _step(variant: Variant) -> str:
    step = variant.programs[0]
    stopped = " The script was stopped when it repeated." if variant.ending.kind == "repeated" else ""
    return f"The step is {step.function}, called {counted(step.calls, 'time')}.{stopped}"


def _others(variant: Variant) -> list[Block]:
    def cells(program: PricedProgram) -> list[Cell]:
        return [program.function, number(program.calls), *(figures(program.report) if program.report else [])]

    others = variant.programs[1:]
    lines = [f"{each.function} cannot be compiled. {each.failure}" for each in others if each.failure]
    lines += [f"{counted(variant.unpriced, 'more program')} not compiled."] if variant.unpriced else []
    columns = ["function", "calls", "time", *FIGURES[1:]]
    table = Table(title="Other programs", columns=columns, rows=list(map(cells, others)))
    return [table, Text(lines=lines, tone="aside", attached=True)] if others else []


def _notes(run: ScriptRun, variant: Variant) -> Iterator[str]:
    """Yields what happened in the run that the step's report does not show."""
    ending, step = variant.ending, variant.programs[0]
    if ending.kind == "saved":
        yield f"The script was stopped before it could save {ending.detail}, since its weights are made up."
    if ending.kind == "failed":
        yield f"The script failed after it called its step, perhaps on a made-up value: {ending.detail}"
    if ending.kind == "timed out":
        yield "The script ran out of time before its step repeated."
    if ending.kept:
        more = [f"{len(ending.kept) - FILES_LISTED:,} more"] if len(ending.kept) > FILES_LISTED else []
        yield f"The script was kept from overwriting or deleting {listed([*ending.kept[:FILES_LISTED], *more])}."
    if ending.early_read:
        yield f"{ending.early_read} read a made-up value before the step. A shape that depends on it is wrong."
    if ending.eager_operations:
        operations = counted(ending.eager_operations, "operation")
        yield f"Each step also has {operations} on large arrays outside any jitted function, not priced here."
    if parts := [each.function for each in variant.programs[1:] if each.calls and (each.learns or each.updates)]:
        others = listed(list(dict.fromkeys(parts)))
        yield f"A whole step may also run {others}. This is the time of one call of {step.function} alone."
    if not step.learns:
        yield f"{step.function} has no backward pass. If another function is the step, name it with --step."
    if ending.local_batch and run.devices > HOST_DEVICES:
        shape = "×".join(map(str, ending.local_batch))
        yield f"One process holds all the devices, so its local data of {shape} is priced as the whole batch."
    if variant.report.gpus < run.devices:
        yield f"The step uses {variant.report.gpus:,} of the {run.devices:,} devices."
    if step.compiles > 1:
        yield (
            f"{step.function} is compiled {step.compiles} times, since its arguments' shardings change between calls. "
            "This is the last. To keep the first, give the jit out_shardings."
        )
    if step.scattered:
        yield "The mesh lists its devices out of order. It is priced as if it listed them row by row."
    if ending.xla_flags:
        yield f"The script's XLA_FLAGS are not applied: {', '.join(ending.xla_flags)}."


describe(ScriptRun, view=view, document=document, rows=rows)
