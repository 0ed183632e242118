"""The view, JSON and CSV of a `Serving`."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import NamedTuple

from meshlens.render.blocks import (
    GREY,
    PARTS,
    VERMILION,
    Answer,
    Bars,
    Block,
    Cell,
    Chart,
    ChartSeries,
    Column,
    Curves,
    Detail,
    Fill,
    Heading,
    Point,
    Stat,
    Table,
    Text,
    Tone,
    View,
    linear_axis,
    number,
    remarks,
    styles,
)
from meshlens.render.report import model_document
from meshlens.render.results import describe
from meshlens.render.words import SOURCES, model_text, percent, spaced, time_unit, whole
from meshlens.roofline.ledger import Ledger
from meshlens.roofline.result import FORMAT, Json
from meshlens.roofline.serving.passes import KEYS
from meshlens.roofline.units import GB, show_bytes, show_seconds
from meshlens.roofline.workload.layout import Layout

from . import sentences
from .result import Serving, ServingFrontier, ServingReport
from .sentences import BOUNDS, chips_text, deployment_name, dollars, layout_of, notes, point_text

ROWS_SHOWN, PAST_LIMITS_SHOWN, SPEEDS_SHOWN = 11, 3, 6  # in running text
COLORS = dict(zip(BOUNDS, (*PARTS[:4], VERMILION, GREY), strict=True))
FIGURES = (
    *("batch", "max_batch", "replicas", "ttft_s", "tpot_s", "decode_step_s", "tokens_per_s_per_user"),
    *("tokens_per_s_per_gpu", "gpu_hours_per_million_tokens", "usd_per_million_tokens", "prefill_gpus", "transfer_s"),
    *("memory_bytes", "cache_bytes_per_token", "fits", "meets_limits", "bound", "source"),
)
ON_CURVE = ("batch", "ttft_s", "tpot_s", "tokens_per_s_per_gpu", "bound", "meets_limits")


class _Listed(NamedTuple):
    """One row of the table of points."""

    frontier: ServingFrontier
    report: ServingReport
    verdict: str


def view(serving: Serving, full: bool) -> View:
    """Describes the result. Running text has a sample of one frontier, or the best point of each of several."""
    best, compared = serving.report, len(serving.frontiers) > 1
    if full:
        listed = [row for frontier in serving.frontiers for row in _listed(frontier)]
        listed.sort(key=lambda row: row.report is not row.frontier.best)
    else:
        listed = [_listed(frontier)[0] for frontier in serving.frontiers] if compared else _sample(serving.frontiers[0])
    charts = _charts(serving, listed) if full else []
    verdict = Answer(tone="good" if serving.frontiers[0].status == "ok" else "bad")
    tables = [_table(serving, listed, full), *_same_speeds(serving, full)]
    blocks: list[Block] = [Heading(), *tables, *charts, verdict, remarks(notes(serving))]
    where = "" if compared else f" on {chips_text(best.deployment)}"
    return View(
        command="serve",
        title=f"Serving {model_text(best.deployment.service.model)}{where}",
        subtitle=sentences.service_text(serving),
        answer=_answer(serving),
        stats=_stats(best),
        blocks=blocks,
        figure=charts,
        details=(_detail(serving, row) for row in listed),
    )


def _answer(serving: Serving) -> list[str]:
    return sentences.comparison(serving) if len(serving.frontiers) > 1 else sentences.answer(serving)


def _listed(frontier: ServingFrontier) -> list[_Listed]:
    """The recommended point, its ties, the faster points and those past the limits. Each is listed once."""
    best, ok = frontier.best, frontier.status == "ok"
    rows = [_Listed(frontier, best, "recommended" if ok else "closest")]
    ties = {point_text(report) for report in frontier.tied[1:]} if ok else set()
    reports = {point_text(report): report for report in (*frontier.tied[1:], *frontier.reports, *frontier.past_limits)}
    for name, report in reports.items():
        if report is not best:
            usable = "tie" if name in ties else ""
            rows.append(_Listed(frontier, report, usable if report.meets_limits else "too slow"))
    return rows


def _sample(frontier: ServingFrontier) -> list[_Listed]:
    """The recommended point, its first ties, a spread of the others, and all that were compiled."""
    best, *others = _listed(frontier)
    ties, faster, slow = ([row for row in others if row.verdict == verdict] for verdict in ("tie", "", "too slow"))
    at_round_speeds = [
        next((row for row in faster if row.report.tokens_per_s_per_user >= speed), best) for speed in frontier.at_speed
    ]
    spare = max(ROWS_SHOWN - len({id(row) for row in at_round_speeds}) - len(ties), 1)
    kept = [*ties[: sentences.TIES_NAMED], *at_round_speeds, *_evenly(faster, spare), *_evenly(slow, PAST_LIMITS_SHOWN)]
    shown = set(map(id, kept))
    return [best, *(row for row in others if id(row) in shown or row.report.source != "formula")]


def _evenly(rows: Sequence[_Listed], most: int) -> list[_Listed]:
    """At most so many rows at even steps, ending with the last."""
    return [rows[(len(rows) * place - 1) // most] for place in range(1, most + 1)] if rows else []


def _table(serving: Serving, listed: Sequence[_Listed], full: bool) -> Table:
    reports, compared = [row.report for row in listed], len(serving.frontiers) > 1
    chip = _chip(serving)

    def figure(name: str, show: Callable[[float], str] = whole) -> Callable[[ServingReport], Cell]:
        return lambda report: number(getattr(report, name), show)

    cells: dict[Column, Callable[[ServingReport], Cell]] = {}
    if compared:
        cells[Column("On")] = lambda report: deployment_name(report.deployment, serving)
    cells |= {
        Column("Layout"): layout_of,
        Column("Batch"): figure("batch", "{:,}".format),
        Column("Largest batch", extra=True): figure("max_batch", "{:,}".format),
        Column("TTFT"): figure("ttft_s", show_seconds),
        Column("TPOT", pinned=True): figure("tpot_s", show_seconds),
        Column("Tokens/s/user", "Tok/s/user", extra=compared): figure("tokens_per_s_per_user"),
        Column(f"Tokens/s/{chip}", f"Tok/s/{chip}"): figure("tokens_per_s_per_gpu"),
    }
    if reports[0].usd_per_million_tokens:
        cells[Column("$/M tokens", "$/M")] = figure("usd_per_million_tokens", dollars)
    if any(report.deployment.pools == "separate" for report in reports):
        cells[Column(f"Prefill {chip}s", "+Prefill", extra=compared)] = figure("prefill_gpus")
    cells |= {
        Column("Memory", extra=compared): figure("memory_bytes", show_bytes),
        Column("Bound by"): lambda report: BOUNDS[report.bound] if report.fits else "does not fit",
        Column("Overheads", extra=True): lambda report: number(report.causes["overhead"] / report.tpot_s, percent),
    }
    if any(report.source != "formula" for report in reports):
        cells[Column("Source")] = lambda report: SOURCES[report.source]
    tones: dict[int, Tone] = {0: "good"}
    tones |= {at: "bad" for at, report in enumerate(reports) if not (report.fits and report.meets_limits)}
    return Table(
        title="Points" if full else "",
        caption="TTFT is the time to first token, and TPOT the time per output token. Choose a row for its command.",
        columns=[*cells, Column("Verdict", "", extra=compared)],
        rows=[[*(cell(row.report) for cell in cells.values()), row.verdict] for row in listed],
        tones=tones,
        facts=[_layout(report.layout) | _setting(report) | {"speed": whole(1 / report.tpot_s)} for report in reports],
        search_hint="Filter, as in: tokens/s/user>=30 pp=1",
        facets=["On", "Bound by", "Verdict"] if compared else ["Bound by", "Verdict"],
        linked=True,
    )


def _chip(serving: Serving) -> str:
    words = {frontier.deployment.platform.cluster.words.chip for frontier in serving.frontiers}
    return "GPU" if words == {"GPU"} else "chip"


def _same_speeds(serving: Serving, full: bool) -> list[Table]:
    """Compares the frontiers where each is held to the same speed per user: by cost if there are prices."""
    speeds = serving.common_speeds[: None if full else SPEEDS_SHOWN]
    priced = bool(serving.report.usd_per_million_tokens)

    def cell(report: ServingReport | None) -> Cell:
        if priced:
            return number(report.usd_per_million_tokens if report else None, dollars)
        return number(report.tokens_per_s_per_gpu if report else None, whole)

    quantity = "Dollars a million tokens" if priced else f"Tokens/s a {_chip(serving)}"
    table = Table(
        title=f"{quantity} at the same speed per user",
        caption="Each figure is the point that would be recommended with that speed as the limit.",
        columns=["On", *(f"{whole(speed)} tok/s" for speed in speeds)],
        rows=[
            [deployment_name(frontier.deployment, serving), *(cell(frontier.at_speed.get(speed)) for speed in speeds)]
            for frontier in serving.frontiers
        ],
    )
    return [table] if speeds else []


def _stats(report: ServingReport) -> list[Stat]:
    chip = report.deployment.platform.cluster.words.chip
    cost = report.usd_per_million_tokens
    return [
        Stat("First token", show_seconds(report.ttft_s), "with no queue"),
        Stat("Per token", show_seconds(report.tpot_s), f"{whole(report.tokens_per_s_per_user)} tokens/s a user"),
        Stat(f"Tokens/s a {chip}", whole(report.tokens_per_s_per_gpu), f"at a batch of {report.batch:,}"),
        Stat("A million tokens", dollars(cost) if cost else f"{report.gpu_hours_per_million_tokens:.3g} {chip}-hours"),
    ]


def _where(serving: Serving, report: ServingReport) -> str:
    return f"{deployment_name(report.deployment, serving)}: " if len(serving.frontiers) > 1 else ""


def _detail(serving: Serving, row: _Listed) -> Detail:
    report = row.report
    options = dict(row.frontier.options) | {"layout": layout_of(report), "batch": str(report.batch)}
    if report.source != "formula":
        options["compiler"] = report.source
    command = shlex.join(["meshlens", "serve", *(f"--{name}={text}" for name, text in options.items())])
    blocks = [Text(title="Command", lines=[command], tone="code"), Text(lines=sentences.figures(report))]
    return Detail(name=_where(serving, report) + point_text(report), stats=_stats(report), blocks=blocks)


def _charts(serving: Serving, listed: Sequence[_Listed]) -> list[Chart]:
    reports = [row.report for row in listed]
    labels = [f"{_where(serving, report)}{spaced(layout_of(report))}, batch {report.batch:,}" for report in reports]
    bars: list[Chart] = [_time_bars(reports, labels), _memory_bars(reports, labels)]
    return [_frontier_chart(serving, listed), *bars] if any(report.fits for report in reports) else bars


def _frontier_chart(serving: Serving, listed: Sequence[_Listed]) -> Curves:
    """One frontier is coloured by what bounds each point, and several by whose they are."""
    rows = sorted(
        ((at, row) for at, row in enumerate(listed) if row.report.fits), key=lambda item: item[1].report.tpot_s
    )

    def line(frontier: ServingFrontier, color: str) -> ChartSeries:
        curve = [Point(report.tokens_per_s_per_user, report.tokens_per_s_per_gpu) for report in frontier.curve]
        return ChartSeries("", color, curve, "solid")

    series = []
    if len(serving.frontiers) > 1:
        for frontier, (color, marker) in zip(serving.frontiers, styles(), strict=False):
            own = [_point(row, at) for at, row in rows if row.frontier is frontier]
            series += [
                line(frontier, color),
                ChartSeries(deployment_name(frontier.deployment, serving), color, own, None, marker),
            ]
    else:
        series.append(line(serving.frontiers[0], GREY))
        for (bound, name), (_, marker) in zip(BOUNDS.items(), styles(), strict=False):
            if bounded := [_point(row, at) for at, row in rows if row.report.bound == bound]:
                series.append(ChartSeries(name, COLORS[bound], bounded, marker=marker))
    chip = _chip(serving)
    return Curves(
        title=f"Speed per user against throughput per {chip}",
        caption="The line is the Pareto frontier of the layouts and batches tried. Hollow points miss a limit.",
        wide=True,
        linked=True,
        x=linear_axis("Tokens a second for each user", (row.report.tokens_per_s_per_user for _, row in rows)),
        y=linear_axis(f"Tokens a second for each {chip}", (row.report.tokens_per_s_per_gpu for _, row in rows)),
        series=series,
    )


def _point(row: _Listed, position: int) -> Point:
    report, chip = row.report, row.report.deployment.platform.cluster.words.chip
    tip = (
        f"{point_text(report)}\n"
        f"{whole(report.tokens_per_s_per_user)} tokens/s a user, {whole(report.tokens_per_s_per_gpu)} a {chip}\n"
        f"{show_seconds(report.ttft_s)} to the first token, then {show_seconds(report.tpot_s)} each\n"
        f"Bound by {BOUNDS[report.bound]}"
    )
    tag = "" if position else row.verdict.replace("recommended", "best")  # short, to keep clear of the axis
    return Point(report.tokens_per_s_per_user, report.tokens_per_s_per_gpu, tip, tag, not report.meets_limits, position)


def _time_bars(reports: list[ServingReport], labels: list[str]) -> Bars:
    unit, unit_s = time_unit(report.tpot_s for report in reports)
    fills = [
        Fill(name, COLORS[cause], [report.causes[cause] / unit_s for report in reports])
        for cause, name in BOUNDS.items()
    ]
    return Bars(
        title="Where a token's time goes",
        caption="With any prefills that interrupt decoding.",
        quantity="Time per output token",
        unit=unit,
        labels=labels,
        fills=[fill for fill in fills if any(fill.values)],
        totals=[show_seconds(report.tpot_s) for report in reports],
        linked=True,
    )


def _memory_bars(reports: list[ServingReport], labels: list[str]) -> Bars:
    parts = zip(reports[0].memory, (COLORS["weights"], COLORS["kv_cache"], GREY), strict=True)
    return Bars(
        title="Memory",
        caption="When every sequence has reached its full length.",
        quantity="Memory",
        unit="GB",
        labels=labels,
        fills=[Fill(part, color, [report.memory[part] / GB for report in reports]) for part, color in parts],
        totals=[show_bytes(report.memory_bytes) for report in reports],
        limit_name="capacity",
        limits=[report.deployment.platform.budget_bytes / GB for report in reports],
        linked=True,
    )


def document(serving: Serving) -> Json:
    """Returns the JSON of `serve`. The keys outside `frontiers` are those of the best frontier."""
    deployment = serving.report.deployment
    service = deployment.service
    return {
        "format": FORMAT,
        "model": model_document(service.model),
        "cluster": deployment.platform.cluster.to_dict(),
        "prompt_len": service.prompt_len,
        "output_len": service.output_len,
        "ideal": deployment.platform.ideal,
        "max_ttft_s": deployment.max_ttft_s,
        "max_tpot_s": deployment.max_tpot_s,
        "default_limits": deployment.default_limits,
        "memory_margin": deployment.platform.memory_margin,
        "status": serving.frontiers[0].status,
        "recommendation": _answer(serving),
        "searched": sum(frontier.searched for frontier in serving.frontiers),
        "reports": [_report(report) | _passes(report, serving) for report in serving.reports],
        "frontiers": [_frontier(frontier) for frontier in serving.frontiers],
        "other_pools": serving.other_pools and _report(serving.other_pools),
        "notes": notes(serving),
    }


def rows(serving: Serving) -> list[Json]:
    """Returns a row for each report."""
    return [
        _setting(report)
        | {"layout": layout_of(report)}
        | _figures(report, FIGURES)
        | dict(zip(("tpot_low_s", "tpot_high_s"), report.tpot_range_s, strict=True))
        for report in serving.reports
    ]


def _setting(report: ServingReport) -> Json:
    deployment = report.deployment
    return {
        "cluster": deployment.platform.cluster.name,
        "gpus": deployment.gpus,
        "pools": deployment.pools,
        "engine": deployment.platform.engine.name,
        "weight_dtype": deployment.service.weight_dtype,
        "dense_dtype": deployment.service.weight_dtype_of(routed=False),
        "cache_dtype": deployment.service.cache_dtype,
    }


def _figures(report: ServingReport, names: tuple[str, ...]) -> Json:
    return {name: getattr(report, name) for name in names}


def _layout(layout: Layout) -> Json:
    return {key: getattr(layout, key) for key in KEYS}


def _report(report: ServingReport) -> Json:
    deployment = report.deployment
    pool = deployment.pool if deployment.pools == "separate" else None
    return {
        "layout": _layout(report.layout),
        "layout_text": layout_of(report),
        **_setting(report),
        **_figures(report, FIGURES),
        "tpot_range_s": report.tpot_range_s,
        "tpot_by_cause_s": report.causes,
        "memory": report.memory,
        "prefill_pool": pool and asdict(pool) | {"layout": _layout(pool.layout)},
    }


def _passes(report: ServingReport, serving: Serving) -> Json:
    """Only the best point of a frontier, and those that were compiled, list what their passes do."""
    listed = report.compiled or any(report is frontier.best for frontier in serving.frontiers)
    return {name: _counts(ledger) for name, ledger in report.ledgers.items()} if listed else {}


def _counts(ledger: Ledger) -> Json:
    """What one GPU does in one pass. In a pipeline it is one microbatch, summed over the stages."""
    return {
        "flops": {kind: ledger.flops(kind) for kind in ("matmul", "attention", "other")},
        "hbm_bytes": ledger.hbm_bytes,
        "sent_bytes": sum(ledger.sent_bytes().values()),
        "collectives": [
            {name: getattr(collective, name) for name in ("kind", "axes", "dtype", "bytes", "count")}
            | {"group_size": collective.groups.size}
            for collective in ledger.collectives
        ],
    }


def _frontier(frontier: ServingFrontier) -> Json:
    return {
        **_setting(frontier.best),
        "status": frontier.status,
        "fitting_gpus": frontier.fitting_gpus,
        "constraint": frontier.constraint,
        "ties": list(map(_on_curve, frontier.tied[1:])),
        "at_speed": [{"speed": speed} | _on_curve(report) for speed, report in frontier.at_speed.items()],
        "points": list(map(_on_curve, frontier.curve)),
    }


def _on_curve(report: ServingReport) -> Json:
    return {"layout_text": layout_of(report)} | _figures(report, ON_CURVE)


describe(Serving, view=view, document=document, rows=rows)
