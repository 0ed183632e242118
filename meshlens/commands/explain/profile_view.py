"""Describes a profile: measured beside predicted, and where the gap between them lies."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import PurePath

from meshlens.render import report as report_view
from meshlens.render.blocks import (
    BLUE,
    ORANGE,
    Answer,
    Bars,
    Block,
    Cell,
    Column,
    Fields,
    Fill,
    Heading,
    Number,
    Stat,
    Table,
    View,
    number,
    remarks,
)
from meshlens.render.results import describe
from meshlens.render.words import counted, hardware_text, percent, time_unit
from meshlens.roofline.result import Json
from meshlens.roofline.units import show_bytes, show_flops, show_seconds

from .profile import Cause, MeasuredCollective, MeasuredKernel, MeasuredReport, ProfileExplanation

COLLECTIVES, KERNELS, PROGRAMS = 30, 10, 10  # rows, unless the user says
REASONS = 3  # under the verdict
NOTABLE = 0.02  # of a step: a smaller gap is no reason, and devices that differ by less are alike
NEGLIGIBLE = 0.002  # of a step: smaller causes share a row
COLUMNS = ("function", "name", "kind", "count", "measured_s", "time_s", "where")

_ADVICE = {
    "between_steps": "The host is late with the next step: look at the data loader, and at whatever waits for a "
    "result, such as printing the loss.",
    "between_kernels": "The device waits for kernel launches or for other devices. Tracing slows launches, so time the "
    "step without the profiler too.",
    "not_overlapped": "Check that XLA's latency-hiding scheduler is on, and that other work can run beside it.",
    "slow_collective": "That includes waiting for the slowest device.",
}


def report_document(report: MeasuredReport) -> Json:
    """Returns a report's usual JSON with what was measured, and with all its kernels."""
    timing = report.timing
    return report_view.document(report) | {
        "function": report.function,
        "measured_step_time_s": report.measured_step_time_s,
        "measured_steps": timing.steps,
        "slow_steps": timing.slow_steps,
        "left_out_kernels_s": timing.left_out_s,
        "traced_devices": len(timing.computing_s),
        "idle_between_steps_s": timing.idle_s,
        "matched_share": report.matched_share,
        "causes": _cause_documents(report.causes),
        "kernels": report.kernel_costs,
    }


def _cause_documents(causes: Sequence[Cause]) -> list[Json]:
    return [asdict(cause) | {"gap_s": cause.gap_s} for cause in causes]


def document(profile: ProfileExplanation) -> Json:
    """Returns the JSON of `explain`, with a report for each program."""
    price = profile.report.price
    return report_view.cluster_document(price.cluster, price.stack.name, price.ideal) | {
        "file": profile.file,
        "searched": 1,
        "period_s": profile.period_s,
        "causes": _cause_documents(profile.causes),
        "notes": profile.notes,
        "reports": [report_document(report) for report in profile.reports],
    }


def report_rows(report: MeasuredReport) -> list[Json]:
    """Returns a row for each kernel and each collective."""
    return [{"function": report.function} | row for row in (*report.kernels(), *report.collectives())]


def rows(profile: ProfileExplanation) -> list[Json]:
    """Returns the rows of every program."""
    return [row for report in profile.reports for row in report_rows(report)]


def view(profile: ProfileExplanation, full: bool) -> View:
    """Describes the costliest program in full, and lists the others."""
    report, causes, top = profile.report, profile.causes, profile.top
    limits = (report_view.MOST_COLLECTIVES, 200, 200) if full else (COLLECTIVES, KERNELS, PROGRAMS)
    collectives, kernels, programs = (max(limit, top or 0) if full else top or limit for limit in limits)
    chart = _gap_chart(causes)
    blocks: list[Block] = [Heading(), Answer(), _gap_table(causes), chart, _summary(profile)]
    blocks.append(remarks([*profile.notes, *_notes(report)], attached=True))
    if report.collective_costs:
        blocks.append(_collectives_table(report, collectives))
    if report.kernel_costs:
        blocks.append(_kernels_table(report, kernels))
    if len(profile.reports) > 1:
        blocks.append(_programs_table(profile.reports, programs))
    notable = [cause for cause in causes if abs(cause.gap_s) >= NOTABLE * profile.period_s]
    return View(
        command="explain",
        title=f"{report.function} on {hardware_text(report.gpus, report.cluster)}",
        subtitle=profile.file,
        answer=[_verdict(profile), *(_reason(cause) for cause in notable[:REASONS])],
        stats=[
            Stat("Measured", show_seconds(report.measured_step_time_s), _steps(report)),
            Stat("Predicted", show_seconds(report.step_time_s), report_view.likely(report)),
            Stat("Idle between steps", show_seconds(report.timing.idle_s)),
            Stat("Measured MFU", percent(_measured_mfu(profile))),
        ],
        blocks=[*blocks, report_view.findings(report)],
        figure=[chart],
    )


def _measured_mfu(profile: ProfileExplanation) -> float:
    return profile.report.mfu * profile.report.step_time_s / profile.period_s if profile.period_s else 0.0


def _verdict(profile: ProfileExplanation) -> str:
    report = profile.report
    measured, predicted = show_seconds(report.measured_step_time_s), show_seconds(report.step_time_s)
    verdict = f"A step takes {measured}, against a predicted {'minimum of ' if report.lower_bound else ''}{predicted}"
    if profile.period_s > (1 + NOTABLE) * report.measured_step_time_s:
        verdict += f", and one starts every {show_seconds(profile.period_s)}"
    if profile.causes and (largest := profile.causes[0]).gap_s >= NOTABLE * profile.period_s:
        return f"{verdict}. The largest loss is {show_seconds(largest.gap_s)}: {_named(largest)}{_at(largest)}."
    return f"{verdict}."


def _named(cause: Cause) -> str:
    if cause.kind == "slow_collective":
        return f"{cause.name}, {'slower' if cause.gap_s > 0 else 'faster'} than the network's price"
    if cause.kind == "not_overlapped":
        return f"{cause.name}, {'not' if cause.gap_s > 0 else 'better'} overlapped"
    return f"{cause.name}, not in the profile" if cause.kind == "not_traced" else cause.name


def _at(cause: Cause) -> str:
    return f" at {PurePath(cause.where).name}" if cause.where else ""


def _reason(cause: Cause) -> str:
    sentence = f"{_named(cause)}{_at(cause)}: {show_seconds(abs(cause.measured_s))}"
    sentence += f" for a predicted {show_seconds(cause.predicted_s)}." if cause.predicted_s else "."
    if cause.peak_share is not None:
        peak = "FLOP/s" if cause.bound == "compute" else "HBM bandwidth"
        return f"{sentence} It reaches {percent(cause.peak_share)} of the peak {peak}."
    return f"{sentence} {_ADVICE[cause.kind]}" if cause.gap_s > 0 and cause.kind in _ADVICE else sentence


def _signed(seconds: float) -> Number:
    return Number(f"{'-' if seconds < 0 else '+'}{show_seconds(abs(seconds))}", seconds)


def _times(measured_s: float, predicted_s: float) -> list[Number]:
    measured = _signed(measured_s) if measured_s < 0 else number(measured_s, show_seconds)
    predicted = _signed(predicted_s) if predicted_s < 0 else number(predicted_s, show_seconds)
    return [measured, predicted, _signed(measured_s - predicted_s)]


def _gap_table(causes: Sequence[Cause]) -> Table:
    total_s = sum(cause.measured_s for cause in causes)
    small = [cause for cause in causes if max(abs(cause.measured_s), abs(cause.predicted_s)) < NEGLIGIBLE * total_s]

    def row(name: str, among: Sequence[Cause], where: str = "") -> list[Cell]:
        measured_s, predicted_s = sum(cause.measured_s for cause in among), sum(cause.predicted_s for cause in among)
        return [name, *_times(measured_s, predicted_s), PurePath(where).name]

    listed = [row(_named(cause), [cause], cause.where) for cause in causes if cause not in small]
    listed += [row("the rest", small)] if small else []
    return Table(
        title="Where the gap is",
        caption="Communication counts only while no kernel runs beside it, so the rows add up.",
        columns=[Column("cause", wraps=True), "measured", "predicted", "gap", Column("source", wraps=True)],
        rows=[*listed, row("from step to step", causes)],
        tones={len(listed): "strong"},
    )


def _gap_chart(causes: Sequence[Cause]) -> Bars:
    total_s = sum(cause.measured_s for cause in causes)
    shown = [cause for cause in causes if max(cause.measured_s, cause.predicted_s) >= NEGLIGIBLE * total_s][:10]
    unit, unit_s = time_unit(max(cause.measured_s, cause.predicted_s) for cause in shown)
    return Bars(
        title="Measured and predicted, by the size of the gap",
        quantity="time in a step",
        unit=unit,
        labels=[_named(cause) + _at(cause) for cause in shown],
        fills=[
            Fill("measured", ORANGE, [max(cause.measured_s, 0) / unit_s for cause in shown]),
            Fill("predicted", BLUE, [max(cause.predicted_s, 0) / unit_s for cause in shown]),
        ],
        stacked=False,
        wide=True,
    )


def _steps(report: MeasuredReport) -> str:
    timing, devices = report.timing, len(report.timing.computing_s)
    steps = counted(round(timing.steps / devices), "step")
    return f"mean of {steps} on {counted(devices, report.cluster.words.chip)}"


def _summary(profile: ProfileExplanation) -> Fields:
    report, timing = profile.report, profile.report.timing
    slow = round(timing.slow_steps / len(timing.computing_s))
    left_out = f"; {counted(slow, 'slower step')} left out as warm-up or stalls" if slow else ""
    return Fields(
        values={
            "Mesh": report.name if report.gpus > 1 else "",
            "Measured": f"{show_seconds(report.measured_step_time_s)}, {_steps(report)}{left_out}",
            "Matched": f"{percent(report.matched_share)} of the kernels' time is in the ledger",
            "MFU": f"{percent(_measured_mfu(profile))} measured, {percent(report.mfu)} predicted",
            "Memory": f"{report_view.fit(report)} (predicted)",
        }
    )


def _notes(report: MeasuredReport) -> Iterator[str]:
    timing, chip = report.timing, report.cluster.words.chip
    if timing.steps == len(timing.computing_s) and not timing.slow_steps:
        yield "The trace holds one whole step, which may be a warm-up step. Trace three or more."
    fastest_s, slowest_s = min(timing.computing_s), max(timing.computing_s)
    if slowest_s - fastest_s > NOTABLE * timing.step_s:
        yield (
            f"Kernels take from {show_seconds(fastest_s)} on the fastest {chip} to {show_seconds(slowest_s)} on the "
            "slowest, and collectives wait for that one."
        )
    # A profile's program was compiled for the chip that ran it, so notes on other targets do not apply.
    yield from (note for note in report.notes if "compiled for a TPU" not in note)


def _count(runs: float) -> Number:
    return number(runs or None, "{:,.0f}".format)


def _kernels_table(report: MeasuredReport, limit: int) -> Table:
    def row(kernel: MeasuredKernel) -> list[Cell]:
        shape = kernel.shape or ()
        return [
            " ".join(filter(None, [kernel.title, PurePath(kernel.where).name])),
            report_view.PHASES.get(kernel.phase, ""),
            "×".join(map(str, shape[1:] if shape[:1] == (1,) else shape)),
            _count(kernel.count),
            number(kernel.flops, show_flops),
            number(kernel.bytes, show_bytes),
            *_times(kernel.measured_s, kernel.time_s)[:2],
            kernel.bound or kernel.kind,
            kernel.instruction,
        ]

    columns: list[str | Column] = [Column("kernel", wraps=True), "phase", Column("shape", right=True), "runs"]
    columns += [Column("FLOPs", extra=True), Column("traffic", extra=True), "measured", "predicted", "bound"]
    return Table(
        title="Costliest kernels",
        columns=[*columns, Column("instruction", extra=True)],
        rows=[row(kernel) for kernel in report.kernel_costs[:limit]],
        search_hint="Search, as in: scatter bwd" if len(report.kernel_costs) > report_view.SEARCHED_ROWS else "",
    )


def _collectives_table(report: MeasuredReport, limit: int) -> Table:
    alike: dict[tuple[str, ...], list[MeasuredCollective]] = defaultdict(list)
    for cost in report.collective_costs:
        alike[f"{cost.kind} on {'+'.join(cost.axes)}", cost.dtype, PurePath(cost.where).name].append(cost)

    def row(key: tuple[str, ...], costs: list[MeasuredCollective]) -> list[Cell]:
        times = ("in_flight_s", "time_s", "measured_exposed_s", "exposed_s")
        totals = [number(sum(getattr(cost, name) for cost in costs), show_seconds) for name in times]
        size = number(sum(cost.bytes * cost.count for cost in costs), show_bytes)
        return [*key[:2], _count(sum(cost.count for cost in costs)), size, *totals, key[2]]

    costliest = sorted(alike.items(), key=lambda item: -sum(cost.in_flight_s for cost in item[1]))
    times: list[str | Column] = ["measured", "predicted", "exposed", Column("predicted exposed", short="predicted")]
    return Table(
        title="Collectives in a step",
        caption="Bytes and times are over all runs. A measured time includes waiting for the other devices.",
        columns=[Column("collective", wraps=True), "dtype", "runs", "bytes", *times, Column("source", wraps=True)],
        rows=[row(*item) for item in costliest[:limit]],
    )


def _programs_table(reports: Sequence[MeasuredReport], limit: int) -> Table:
    def row(report: MeasuredReport) -> list[Cell]:
        runs = _count((report.timing.steps + report.timing.slow_steps) / len(report.timing.computing_s))
        return [report.function, runs, *_times(report.measured_step_time_s, report.step_time_s)]

    return Table(
        title="Programs in the profile" if len(reports) <= limit else f"The costliest of {len(reports):,} programs",
        columns=[Column("program", wraps=True), "runs", "measured", "predicted", "gap"],
        rows=[row(report) for report in reports[:limit]],
    )


describe(ProfileExplanation, view=view, document=document, rows=rows, columns=COLUMNS)
describe(
    MeasuredReport,
    view=lambda report, full: view(ProfileExplanation([report], ""), full),
    document=report_document,
    rows=report_rows,
    columns=COLUMNS,
)
