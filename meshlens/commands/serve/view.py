"""The view, JSON and CSV of a `Serving`."""

from dataclasses import asdict

from meshlens.render.blocks import (
    GREY,
    PARTS,
    VERMILION,
    Answer,
    Bars,
    Block,
    Chart,
    Column,
    Curves,
    Fill,
    Heading,
    Point,
    Series,
    Stat,
    Table,
    View,
    linear_axis,
    number,
    remarks,
    styles,
)
from meshlens.render.report import model_document
from meshlens.render.results import describe
from meshlens.render.words import SOURCES, model_text, spaced, time_unit, whole
from meshlens.roofline.ledger import Ledger
from meshlens.roofline.result import FORMAT, Json
from meshlens.roofline.serving.passes import KEYS
from meshlens.roofline.units import GB, show_bytes, show_seconds
from meshlens.roofline.workload.layout import Layout

from . import sentences
from .result import Frontier, Serving, ServingReport
from .sentences import BOUNDS, chips_text, deployment_name, dollars, layout_of, notes

# The charts of a serving result: its frontiers, where each token's time goes, and what each GPU holds.


COLORS = dict(zip(BOUNDS, (*PARTS[:4], VERMILION, GREY), strict=True))


def charts(serving: Serving, sample: list[ServingReport]) -> list[Chart]:
    """Returns the frontier's chart, and bars for the reports of `sample`."""
    compared = len(serving.frontiers) > 1
    labels = [
        deployment_name(each.deployment, sample) if compared else f"{spaced(layout_of(each))}, batch {each.batch:,}"
        for each in sample
    ]
    bars: list[Chart] = [_time_bars(sample, labels), _memory_bars(sample, labels)]
    return [_frontier_chart(serving), *bars] if any(frontier.curve for frontier in serving.frontiers) else bars


def _frontier_chart(serving: Serving) -> Curves:
    """One frontier is coloured by what bounds each point, and several by whose they are."""
    leaders = [frontier.best for frontier in serving.frontiers]
    reports = [each for frontier in serving.frontiers for each in frontier.curve]

    def points(some: list[ServingReport]) -> list[Point]:
        return [_point(each, best=each == serving.report) for each in some]

    if len(leaders) > 1:
        series = [
            Series(deployment_name(frontier.deployment, leaders), color, points(frontier.curve), "solid", marker)
            for frontier, (color, marker) in zip(serving.frontiers, styles(), strict=False)
        ]
    else:
        series = [Series("", GREY, [Point(each.x, each.y) for each in points(reports)], "solid")]
        for (bound, name), (_, marker) in zip(BOUNDS.items(), styles(), strict=False):
            if bounded := [each for each in reports if each.bound == bound]:
                series.append(Series(name, COLORS[bound], points(bounded), marker=marker))
    chip = serving.report.deployment.platform.cluster.words.chip
    return Curves(
        title=f"Speed per user against throughput per {chip}",
        caption="No layout and batch that was tried beats one of these in both. Hollow ones miss a limit.",
        wide=True,
        x=linear_axis("Tokens a second for each user", (each.tokens_per_s_per_user for each in reports)),
        y=linear_axis(f"Tokens a second for each {chip}", (each.tokens_per_s_per_gpu for each in reports)),
        series=series,
    )


def _point(report: ServingReport, *, best: bool) -> Point:
    tip = (
        f"{layout_of(report)}, batch {report.batch:,}\n"
        f"{show_seconds(report.ttft_s)} to the first token, then {show_seconds(report.tpot_s)} each\n"
        f"{whole(report.tokens_per_s_per_gpu)} tokens/s a {report.deployment.platform.cluster.words.chip}\n"
        f"Bound by {BOUNDS[report.bound]}"
    )
    tag = ("best" if report.meets_limits else "closest") if best else ""
    return Point(report.tokens_per_s_per_user, report.tokens_per_s_per_gpu, tip, tag, hollow=not report.meets_limits)


def _time_bars(reports: list[ServingReport], labels: list[str]) -> Bars:
    unit, unit_s = time_unit(each.tpot_s for each in reports)
    fills = [Fill(name, COLORS[key], [each.causes[key] / unit_s for each in reports]) for key, name in BOUNDS.items()]
    return Bars(
        title="Where a token's time goes",
        caption="With any prefills that interrupt decoding.",
        quantity="Time per output token",
        unit=unit,
        labels=labels,
        fills=[fill for fill in fills if any(fill.values)],
        totals=[show_seconds(each.tpot_s) for each in reports],
    )


def _memory_bars(reports: list[ServingReport], labels: list[str]) -> Bars:
    parts = zip(reports[0].memory, (COLORS["weights"], COLORS["kv_cache"], GREY), strict=True)
    return Bars(
        title="Memory",
        caption="When every sequence has reached its full length.",
        quantity="Memory",
        unit="GB",
        labels=labels,
        fills=[Fill(part, color, [each.memory[part] / GB for each in reports]) for part, color in parts],
        totals=[show_bytes(each.memory_bytes) for each in reports],
        limit_name="capacity",
        limits=[each.deployment.platform.capacity_bytes / GB for each in reports],
    )


# A serving result as JSON and as rows.


FIGURES = (
    *("batch", "max_batch", "replicas", "ttft_s", "tpot_s", "decode_step_s", "tokens_per_s_per_user"),
    *("tokens_per_s_per_gpu", "gpu_hours_per_million_tokens", "usd_per_million_tokens", "prefill_gpus", "transfer_s"),
    *("memory_bytes", "cache_bytes_per_token", "fits", "meets_limits", "bound", "source"),
)
ON_CURVE = ("batch", "ttft_s", "tpot_s", "tokens_per_s_per_gpu", "bound", "meets_limits")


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
        "status": serving.frontiers[0].status,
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
            {name: getattr(each, name) for name in ("kind", "axes", "dtype", "bytes", "count")}
            | {"group_size": each.groups.size}
            for each in ledger.collectives
        ],
    }


def _frontier(frontier: Frontier) -> Json:
    return {
        **_setting(frontier.best),
        "status": frontier.status,
        "fitting_gpus": frontier.fitting_gpus,
        "points": [{"layout_text": layout_of(each)} | _figures(each, ON_CURVE) for each in frontier.curve],
    }


ROWS_SHOWN = 12  # in running text


def view(serving: Serving, full: bool) -> View:
    """Describes the result. Running text has a sample of one frontier, or the best point of each of several."""
    best, compared = serving.report, len(serving.frontiers) > 1
    leaders = [frontier.best for frontier in serving.frontiers]
    shown = serving.reports if full else leaders if compared else _sample(serving.reports)
    figure: list[Chart] = []
    if full:
        figure = charts(serving, leaders if compared else _sample(serving.reports))
    where = "" if compared else f" on {chips_text(best.deployment)}"
    verdict = Answer(tone="good" if serving.frontiers[0].status == "ok" else "bad")
    blocks: list[Block] = [Heading(), *figure, _table(shown, compared), verdict, remarks(sentences.notes(serving))]
    return View(
        command="serve",
        title=f"Serving {model_text(best.deployment.service.model)}{where}",
        subtitle=sentences.service_text(serving),
        answer=sentences.comparison(serving) if compared else sentences.answer(serving),
        stats=_stats(best),
        blocks=blocks,
        figure=figure,
    )


def _sample(reports: list[ServingReport]) -> list[ServingReport]:
    """An even sample from the first to the last, with all that were compiled."""
    last = len(reports) - 1
    even = {round(row * last / (ROWS_SHOWN - 1)) for row in range(ROWS_SHOWN)}
    return [report for at, report in enumerate(reports) if at in even or report.source != "formula"]


def _table(reports: list[ServingReport], compared: bool) -> Table:
    priced = bool(reports[0].usd_per_million_tokens)
    chip = "GPU" if all(each.deployment.platform.cluster.words.chip == "GPU" for each in reports) else "chip"
    compiled = any(each.source != "formula" for each in reports)
    separate = any(each.deployment.pools == "separate" for each in reports)
    columns = {
        Column("On"): compared and (lambda each: deployment_name(each.deployment, reports)),
        Column("Layout"): layout_of,
        Column("Batch"): lambda each: number(each.batch),
        Column("Largest batch", extra=True): lambda each: number(each.max_batch),
        Column("First token", "TTFT"): lambda each: number(each.ttft_s, show_seconds),
        Column("Per token", "TPOT"): lambda each: number(each.tpot_s, show_seconds),
        Column("Tokens/s a user", "Tok/s/user", extra=compared): lambda each: number(each.tokens_per_s_per_user, whole),
        Column(f"Tokens/s a {chip}", f"Tok/s/{chip}"): lambda each: number(each.tokens_per_s_per_gpu, whole),
        Column("A million tokens", "$/M"): priced and (lambda each: number(each.usd_per_million_tokens, dollars)),
        Column(f"Prefill {chip}s", "+Prefill", extra=compared): separate
        and (lambda each: number(each.prefill_gpus, whole)),
        Column("Memory", extra=compared): lambda each: number(each.memory_bytes, show_bytes),
        Column("Bound by"): lambda each: BOUNDS[each.bound] if each.fits else "does not fit",
        Column("Overheads", extra=True): lambda each: number(each.causes["overhead"] / each.tpot_s, "{:.0%}".format),
        Column("Source"): compiled and (lambda each: SOURCES[each.source]),
    }
    cells = {column: cell for column, cell in columns.items() if callable(cell)}
    return Table(
        columns=list(cells),
        rows=[[cell(report) for cell in cells.values()] for report in reports],
        tones={at: "bad" for at, each in enumerate(reports) if not (each.fits and each.meets_limits)},
        facets=["On", "Bound by"] if compared else ["Bound by"],
    )


def _stats(report: ServingReport) -> list[Stat]:
    chip = report.deployment.platform.cluster.words.chip
    cost = report.usd_per_million_tokens
    return [
        Stat("First token", show_seconds(report.ttft_s), "with no queue"),
        Stat("Per token", show_seconds(report.tpot_s), f"{whole(report.tokens_per_s_per_user)} tokens/s a user"),
        Stat(f"Tokens/s a {chip}", whole(report.tokens_per_s_per_gpu), f"at a batch of {report.batch:,}"),
        Stat("A million tokens", dollars(cost) if cost else f"{report.gpu_hours_per_million_tokens:.3g} {chip}-hours"),
        Stat("Memory", show_bytes(report.memory_bytes), f"of {show_bytes(report.deployment.platform.capacity_bytes)}"),
    ]


describe(Serving, view=view, document=document, rows=rows)
