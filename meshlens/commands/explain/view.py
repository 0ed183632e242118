"""Describes an `Explanation`: one layout or HLO dump in full."""

from meshlens.commands.sweep.tables import job_text, title_text
from meshlens.commands.sweep.view import candidate_document, problem_document
from meshlens.render import report as report_view
from meshlens.render.blocks import Block, Column, Heading, Table, Text, View, number, remarks
from meshlens.render.report import COLUMNS as COLUMNS
from meshlens.render.report import cluster_document
from meshlens.render.results import describe
from meshlens.roofline.report import Report
from meshlens.roofline.result import Json
from meshlens.roofline.units import show_bytes, show_flops
from meshlens.trainers.view import config_remarks, launch_blocks

from .result import Explanation

COLLECTIVES, KERNELS = 30, 10  # rows, unless the user says


def document(explanation: Explanation) -> Json:
    """Returns a sweep's JSON with one report."""
    report, candidate = explanation.report, explanation.candidate
    if not candidate:
        head = cluster_document(report.cluster, report.price.stack.name, report.price.ideal)
        return head | {"file": explanation.file, "searched": 1, "reports": [report_view.document(report)]}
    body = {"searched": explanation.searched, "reports": [candidate_document(candidate)]}
    estimates = {"xla_cost": explanation.xla_cost} if explanation.xla_cost else {}
    return problem_document(candidate.problem) | body | estimates


def rows(explanation: Explanation) -> list[Json]:
    """Returns a row for each collective."""
    return report_view.rows(explanation.report)


def view(explanation: Explanation, full: bool) -> View:
    """Describes the report, under a heading that says what was explained."""
    report, candidate, top = explanation.report, explanation.candidate, explanation.top
    before: list[Block] = [Heading(), remarks(config_remarks(candidate.problem.config if candidate else None))]
    after: list[Block] = [_against_xla(explanation)] if explanation.xla_cost else []
    if candidate and candidate.compile_error:
        failed = f"The compile failed, so these are the formulas' counts. {candidate.compile_error}"
        before.append(Text(lines=[failed], tone="warning", attached=True))
    return report_view.view(
        report,
        full,
        title=title_text(candidate.problem) if candidate else str(explanation.file),
        subtitle=job_text(candidate.problem) if candidate else _unnamed_axes(report),
        before=before,
        after=after + launch_blocks(candidate.launch if candidate else None),
        collectives=top or COLLECTIVES,
        kernels=top or KERNELS,
    )


def _unnamed_axes(report: Report) -> str:
    if report.gpus == 1 or "axis0" not in report.mesh:
        return ""
    example = ",".join(f"NAME={size}" for size in report.mesh.values())
    return f"The file does not name its mesh axes. You can, with --mesh={example}."


def _against_xla(explanation: Explanation) -> Table:
    show = {"flops": show_flops, "bytes": show_bytes}
    return Table(
        title="Against XLA's own estimates, per GPU",
        columns=["quantity", "ours", "XLA", Column("why they differ", wraps=True)],
        rows=[
            [row.quantity, number(row.ours, show[row.unit]), number(row.xla, show[row.unit]), row.reason]
            for row in explanation.xla_cost
        ],
    )


describe(Explanation, view=view, document=document, rows=rows, columns=COLUMNS)
