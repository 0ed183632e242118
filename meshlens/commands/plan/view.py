"""The view, JSON and CSV of a `Forecast`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

from meshlens.render.blocks import Answer, Block, Cell, Chart, Column, Fields, Stat, Table, View, number, remarks
from meshlens.render.results import describe
from meshlens.render.words import counted, hardware_text, listed, percent
from meshlens.roofline.hardware.torus import Torus
from meshlens.roofline.result import FORMAT, Json
from meshlens.roofline.units import show_bytes, show_count, show_seconds
from meshlens.trainers.view import config_document, launch_blocks, launch_document

from .figures import RACK
from .result import Envelope, Forecast, Offload, Predicted, Ranking, ScalingCurve
from .sentences import (
    capital,
    chip,
    figure,
    metric,
    notes,
    ranged,
    settings,
    shared_notes,
    show_days,
    show_dollars,
    show_duration,
    show_hours,
    show_price,
    span,
    summary,
    totals,
    unranged,
)

# The tables of one plan.


LEAST_SHOWN_SHARE = 1e-4


def plan_blocks(plan: Forecast) -> list[Block]:
    """Returns the run, the estimates of its pace, its totals, its upkeep and, if it has one, its scaling."""
    scaling = [_scaling(plan, plan.scaling)] if plan.scaling else []
    return [_work(plan), _estimates(plan), _totals(plan), _upkeep(plan), *scaling]


def machines(plan: Forecast) -> str:
    """Counts the nodes, racks or slices that a plan takes, as in `64 nodes`."""
    return counted(math.ceil(plan.gpus / plan.gpus_per_domain), plan.cluster.words.domain)


def fit_text(predicted: Predicted) -> str:
    """Says whether a layout fits, and whether that is a close call."""
    verdict = "fits" if predicted.fits else "does not fit"
    return f"{verdict}, {'but tight' if predicted.fits else 'by a little'}" if predicted.fit == "tight" else verdict


def _hardware(plan: Forecast) -> str:
    used, racks, topology = plan.gpus_per_domain, plan.racks or 0, plan.cluster.topology
    in_racks = f", as many GPUs as {racks:,} racks of {RACK}" if bool(plan.nodes) and racks > 1 else ""
    parts = f"{machines(plan)} of {used}{in_racks}" if used > 1 else f"no {plan.cluster.words.within} in use"
    if isinstance(topology, Torus):
        parts = f"{machines(plan)} of {topology.slicing(plan.gpus).text}"
    return f"{plan.gpus:,} × {plan.cluster.name} at {figure(plan.peak_flops / 1e12)} TFLOP/s: {parts}"


def _work(plan: Forecast) -> Fields:
    model, predicted = plan.model, plan.predicted
    active = f", {show_count(model.active_params)} active" if model.active_params != model.params else ""
    trained = f", {show_count(model.trained_params)} trained" if plan.assumptions.lora else ""
    epochs = f" ({plan.epochs:g} epochs of {show_count(plan.tokens / plan.epochs)})" if plan.epochs != 1 else ""
    steps = f"{counted(plan.steps, 'step')} of {counted(plan.batch, 'sequence')} of {plan.seq_len:,}"
    counted_by = " by 6ND" if model.stand_in else f" with attention, of which 6ND counts {plan.flops_6nd:.3g}"
    if plan.assumptions.lora:
        counted_by = f", with no gradients for frozen weights; 6ND counts {plan.flops_6nd:.3g}"
    values = {
        "Model": f"{model.name}: {show_count(model.params)} parameters{active}{trained}",
        "Tokens": f"{ranged(plan, 'tokens', show_count)}{epochs}, in {steps}",
        "FLOPs": f"{plan.total_flops:.3g}{counted_by}",
        "Cluster": _hardware(plan),
        "Power": ranged(plan, "power_kw", metric("W")) if plan.power_kw else "",
    }
    if predicted:
        held = f"{show_bytes(predicted.memory_bytes)} of {show_bytes(predicted.capacity_bytes)} usable"
        values["Layout" if predicted.fits else "Leanest"] = predicted.layout_text
        values["Memory"] = f"{held}: {fit_text(predicted)}"
    return Fields(values=values | {"Offload": _offload(plan.offload, chip(plan)) if plan.offload else ""})


def _offload(offload: Offload, one: str) -> str:
    return (
        f"{offload.what}: {show_bytes(offload.host_memory_bytes)} of the host's "
        f"{show_bytes(offload.host_capacity_bytes)} a {one}; {show_seconds(offload.transfer_s)} a step at "
        f"{show_bytes(offload.link_bytes_per_s)}/s, of which {show_seconds(offload.exposed_s)} is exposed"
    )


def _estimates(plan: Forecast) -> Table:
    """The one that the totals rest on is marked."""
    given, basis = plan.basis == "mfu", {"layout": "best layout", "mfu": "given MFU"}.get(plan.basis, "if it fitted")

    def row(name: str, estimate: Forecast | Predicted | Envelope, step_time_s: float | None = None) -> list[Cell]:
        step = number(step_time_s, show_duration) if step_time_s else ""
        return [
            name,
            number(estimate.mfu, percent),
            step,
            number(estimate.days, figure),
            number(estimate.gpu_hours, show_hours),
        ]

    rows = [row(f"{basis} (used below)", plan, plan.step_time_s)]
    if given and plan.predicted and plan.predicted.fits:
        rows.append(row("best layout", plan.predicted, plan.predicted.step_time_s))
    if not (given and plan.model.stand_in):
        rows.append(row(f"6ND at {'the given' if given else 'a guessed'} MFU", plan.envelope))
    return Table(columns=["estimate", "MFU", "step", "days", f"{chip(plan)}-hours"], rows=rows, wide=False)


def _totals(plan: Forecast) -> Table:
    cases = ["without failures", "with failures"][: 2 if plan.failures else 1]
    rows = [
        [name, *(ranged(plan, key, show) for key in (without, including)[: len(cases)])]
        for name, without, including, show in totals([plan])
    ]
    soonest, _ = plan.ranges["days"]
    columns = ["(likely range)" if soonest < plan.days else "", *(Column(case, wraps=True) for case in cases)]
    return Table(columns=columns, rows=rows, wide=False)  # type: ignore[arg-type]


def _upkeep(plan: Forecast) -> Fields:
    values, feed, gradients = {}, plan.input, plan.all_reduce
    if failures := plan.failures:
        count = f", {figure(failures.count)} in the run" if failures.count else ""
        stall = f"in the background, after a stall of {show_duration(failures.stall_s)}"
        lost = ", ".join(f"{cause} {share:.1%}" for cause, share in failures.lost.items())
        every, restart = show_duration(failures.mtbf_s), show_duration(failures.restart_s)
        values["Failures"] = f"one every {every}{count}; a restart takes {restart}"
        values["Checkpoints"] = (
            f"{show_bytes(failures.checkpoint_bytes)} every {show_duration(failures.interval_s)}, written in "
            f"{show_duration(failures.write_s)} {stall if failures.asynchronous else 'while training waits'}"
        )
        values["Useful time"] = f"{failures.useful_share:.1%}; lost: {lost}"
    share = figure(100 * feed.share) if feed.share >= LEAST_SHOWN_SHARE else "under 0.01"
    values["Input"] = (
        f"{show_bytes(feed.bytes_per_step)} a step and {show_bytes(feed.bytes_per_s)}/s, which is {share}% of "
        f"storage's {show_bytes(feed.storage_bytes_per_s)}/s"
    )
    if plan.gpus > 1:
        values["All-reduce"] = (
            f"{show_bytes(gradients.bytes)} of gradients over all {chip(plan)}s: "
            f"{show_seconds(gradients.line_rate_s)} at line rate, {show_seconds(gradients.time_s)} in practice"
        )
    return Fields(values=values)


def _scaling(plan: Forecast, scaling: ScalingCurve) -> Table:
    marks = {scaling.stops_at_gpus: "scaling stops"} if plan.basis != "mfu" else {}
    marks[plan.gpus] = "this plan"
    # At a given MFU, a search by halves leaves many points close together.
    points = (run for run in scaling.points if plan.basis != "mfu" or run.gpus.bit_count() == 1 or run.gpus in marks)
    rows: list[list[Cell]] = [
        [
            *(number(run.gpus), number(run.batch), number(run.mfu, percent), number(run.days, show_days)),
            number(run.days_with_failures)._replace(text=show_days(run.days_with_failures)),
            number(run.gpu_hours, show_hours),
            marks.get(run.gpus, ""),
            run.layout_text or "",
        ]
        for run in points
    ]
    columns = [f"{chip(plan)}s", "batch", "MFU", "time", "with failures", f"{chip(plan)}-hours", ""]
    return Table(title="Scaling", columns=[*columns, Column("layout", extra=True, wraps=True)], rows=rows)


# Several offers side by side: which wins, and the figures of each.


MOST_COLUMNS = 4  # offers in one table, which has to fit a terminal


def verdict(plans: Sequence[Forecast], ranking: Ranking | None) -> list[str]:
    """Returns which offer wins, and then by how much and what would change that."""
    if not ranking:
        return ["None of these offers can make the run: the model does not fit, or failures leave it no progress."]
    first, fastest = plans[ranking.order[0]], plans[ranking.fastest]
    if ranking.by == "gpu_hours":
        counts = [hardware_text(plans[at].gpus, plans[at].cluster) for at in ranking.order if plans[at].keeps_limits]
        priced = "To rank them in money, give --price_per_gpu_hour one price for each."
        return [f"The deadline is met by {', or by '.join(counts)}.", priced, *_left_out(plans, ranking)]
    sentences = [_winner(first, ranking), *_runner_up(plans, ranking)]
    if not first.keeps_limits:
        sentences.insert(0, f"No offer meets {_limits_text(first)}.")
    if fastest is not first and ranking.by == "cost":
        sentences.append(f"The fastest is {fastest.label}: {_outcome(fastest, 'cost')}.")
    return [*sentences, *_without_claims(plans, ranking), *_left_out(plans, ranking)]


def _limits_text(plan: Forecast) -> str:
    deadline = [f"the deadline of {show_days(plan.deadline.days)}"] if plan.deadline else []
    return listed([*deadline, "the budget"] if plan.budget else deadline)


def _outcome(plan: Forecast, by: str) -> str:
    days = show_days(plan.days_with_failures)
    if by in ("tokens", "flops"):
        return f"{show_count(plan.model.params)} parameters on {show_count(plan.tokens)} tokens, in {days}"
    return f"{show_dollars(plan.cost_with_failures_usd or 0)} in {days}" if by == "cost" else days


def _winner(first: Forecast, ranking: Ranking) -> str:
    best = {"cost": "is the cheapest", "time": "is the fastest", "tokens": "buys most", "flops": "buys most"}[
        ranking.by
    ]
    checked = ranking.by in ("cost", "time") and (first.deadline or first.budget)
    within = " that keeps to the limits" if checked and first.keeps_limits else ""
    return (
        f"{first.label} {best}{within}: {_outcome(first, ranking.by)}{', failures included' if first.failures else ''}."
    )


def _runner_up(plans: Sequence[Forecast], ranking: Ranking) -> Iterator[str]:
    if ranking.lead is None:
        return
    second, lead = plans[ranking.order[1]], ranking.lead
    more = f"{lead - 1:.0%} more" if lead < 2 else f"{lead:.1f} times as much"
    behind = {"cost": f"costs {more}", "time": f"takes {more} time"}.get(ranking.by, f"buys {1 - 1 / lead:.0%} less")
    close = (
        " That gap is within the error of the predictions, so time a few steps on both." if ranking.too_close else ""
    )
    yield f"Next is {second.label}, which {behind}.{close}"
    if second.break_even_price:
        yield f"It would cost the same at {show_price(second.break_even_price)} a {chip(second)}-hour."
    elif ranking.by == "time":
        yield "To compare them in money, give --price_per_gpu_hour one price for each."


def _without_claims(plans: Sequence[Forecast], ranking: Ranking) -> Iterator[str]:
    if doubted := [plan.label for plan in plans if plan.claim and plan.claim.verdict in ("optimistic", "impossible")]:
        yield f"That takes the given MFUs at their word, and that of {listed(doubted)} is above its likely range."
    if ranking.first_as_predicted not in (None, ranking.order[0]):
        yield f"At the predicted MFUs, {plans[ranking.first_as_predicted or 0].label} would win instead."


def _left_out(plans: Sequence[Forecast], ranking: Ranking) -> Iterator[str]:
    if unable := [plan.label for at, plan in enumerate(plans) if at not in ranking.order]:
        yield f"The run does not fit, or makes no progress, on {listed(unable)}."
    late = [plans[at].label for at in ranking.order if not plans[at].keeps_limits]
    if 0 < len(late) < len(ranking.order):
        yield f"{capital(_limits_text(plans[0]))} cannot be met on {listed(late)}."
    if len({plan.batch * plan.seq_len for plan in plans}) > 1:
        yield "Each offer has a batch that suits its size. To compare them on one, give --batch."


def offer_blocks(plans: Sequence[Forecast], *, scaling: bool) -> list[Block]:
    """Returns the offers' figures in columns, and then each one's own answer and layout."""
    columns = [_figures(plan, plans) for plan in plans]
    names = [name for name in columns[0] if any(column[name] for column in columns)]
    blocks: list[Block] = []
    for start in range(0, len(plans), MOST_COLUMNS):
        shown = slice(start, start + MOST_COLUMNS)
        rows = [[name, *(column[name] or "unknown" for column in columns[shown])] for name in names]
        blocks.append(Table(columns=["", *(Column(plan.label, right=True) for plan in plans[shown])], rows=rows))
    own = ({plan.label: " ".join(summary(plan, scaling=scaling)), "": plan.layout_text or ""} for plan in plans)
    return [*blocks, *(Fields(values=values) for values in own)]


def _figures(plan: Forecast, plans: Sequence[Forecast]) -> dict[str, str]:
    one, price, even = chip(*plans), plan.assumptions.price_per_gpu_hour, plan.break_even_price
    suffix = " with failures" if plan.failures else ""
    cost = plan.ranges.get("cost_with_failures_usd")
    return {
        f"{capital(one)}s": f"{plan.gpus:,}",
        "Machines": machines(plan),
        f"Price a {one}-hour": show_price(price) if price else "",
        **{total.name + suffix: unranged(plan, total.including, total.show) for total in totals(plans)},
        "Likely cost": span(*cost, show_dollars) if cost and plan.basis != "mfu" else "",
        "Break-even price": show_price(even) if even else "",
        "Parameters": show_count(plan.model.params),
        "Tokens": show_count(plan.tokens),
        "Batch": f"{plan.batch:,}",
        "Memory": fit_text(plan.predicted) if plan.predicted else "not checked",
        "MFU": f"{plan.mfu:.1%}",
        "That claim is": plan.claim.verdict if plan.claim else "",
        "Days": figure(plan.days),
        "Likely days": span(*plan.ranges["days"], figure) if plan.basis != "mfu" else "",
        "Power": metric("W")(plan.power_kw) if plan.power_kw else "",
        "Gradient all-reduce": show_seconds(plan.all_reduce.time_s),
    }


MOST_STATS = 4
WRITTEN_APART = ("comparison", "ranking", "launch", "config", "find_scaling", "scaling_asked")
LATER_COLUMNS = ("break_even_price", "slices", "epochs")  # come last, so that the first release's keep their places


def document(result: Forecast) -> Json:
    """Returns the JSON. Its top level is that of the first offer."""
    several: Json = {"comparison": [offer_document(plan) for plan in result.comparison], "ranking": result.ranking}
    several["verdict"] = verdict(result.comparison, result.ranking) if result.comparison else None
    return {"format": FORMAT} | offer_document(result) | several


def offer_document(plan: Forecast) -> Json:
    """Returns the JSON of one offer: its sentences, and then its fields."""
    sentences = summary(plan)
    figures = {field.name: getattr(plan, field.name) for field in fields(plan) if field.name not in WRITTEN_APART}
    figures |= {name: figures[name] and figures[name].to_dict() for name in ("cluster", "layout", "report")}
    figures["scaling"] = plan.scaling
    if figures["report"]:
        figures["report"] |= launch_document(plan.launch)
    words = {"answer": sentences[0], "summary": sentences, "notes": notes(plan)}
    return words | figures | launch_document(plan.launch) | config_document(plan.config)


def rows(result: Forecast) -> list[Json]:
    """Returns a row for each offer."""
    return [_row(plan) for plan in result.offers]


def _row(plan: Forecast) -> Json:
    names = [field.name for field in fields(plan) if field.name not in LATER_COLUMNS]
    row = {"model": plan.model.name, "params": plan.model.params, "cluster": plan.cluster.name}
    row |= {name: getattr(plan, name) for name in names[names.index("gpus") : names.index("ranges")]}
    for name, likely in plan.ranges.items():
        row |= {f"{name}_low": likely.low, f"{name}_high": likely.high}
    row |= {name: getattr(plan.failures, name, None) for name in ("mtbf_s", "interval_s", "useful_share")}
    row |= {"fits": plan.fits, "layout": plan.layout_text, "price_per_gpu_hour": plan.assumptions.price_per_gpu_hour}
    return (
        row | {name: getattr(plan, name) for name in LATER_COLUMNS} | {"mfu_verdict": plan.claim and plan.claim.verdict}
    )


def view(result: Forecast, full: bool) -> View:
    """Describes the plan, or the offers side by side. A `full` view adds the charts, the settings and each step."""
    plans, several = result.offers, bool(result.comparison)
    blocks: list[Block] = [
        Answer(bullet="- " if several else ""),
        *(offer_blocks(plans, scaling=full or result.scaling_asked) if several else plan_blocks(result)),
    ]
    blocks += (block for plan in plans for block in _launch(plan, labelled=several, full=full))
    blocks.append(remarks(shared_notes(plans)))
    figure: list[Chart] = []
    details = ()
    if full:
        from . import charts

        figure, (steps, details) = charts.run_charts(plans), charts.steps(plans)  # type: ignore[assignment]
        blocks += [*figure, *steps, settings(plans)]
    return View(
        command="plan",
        title=_title(plans),
        subtitle=" · ".join(hardware_text(plan.gpus, plan.cluster) for plan in plans),
        answer=verdict(plans, result.ranking) if several else summary(result),
        stats=[_offer_stat(plan) for plan in plans] if several else _stats(result),
        blocks=blocks,
        figure=figure,
        details=details,
    )


def _launch(plan: Forecast, *, labelled: bool, full: bool) -> list[Block]:
    """Only the page has room for code."""
    blocks = launch_blocks(plan.launch) if full or not (plan.launch and plan.launch.code) else []
    return (
        [replace(blocks[0], title=f"{plan.label}: {blocks[0].title}"), *blocks[1:]] if blocks and labelled else blocks
    )


def _title(plans: Sequence[Forecast]) -> str:
    runs = {f"{plan.model.name} on {show_count(plan.tokens)} tokens" for plan in plans}
    return runs.pop() if len(runs) == 1 else "What the same limits buy on each offer"


def _stats(plan: Forecast) -> list[Stat]:
    stats = []
    for name, without, including, show in totals([plan]):
        key = including if plan.failures and getattr(plan, including) is not None else without
        low, high = plan.ranges.get(key, (0, 0))
        label = f"{name}, with{'out' if key == without else ''} failures" if plan.failures else name
        stats.append(Stat(label, show(getattr(plan, key)), f"likely {span(low, high, show)}" if low < high else ""))
    return [*stats, Stat("MFU", percent(plan.mfu), f"{show_count(plan.tokens_per_s)} tokens/s")][:MOST_STATS]


def _offer_stat(plan: Forecast) -> Stat:
    """An offer's time, over its other totals."""
    time, *others = (
        total.show(value) + (f" {chip(plan)}-hours" if total.name.endswith("hours") else "")
        for total in totals([plan])
        if (value := getattr(plan, total.including)) is not None or total.name == "Time"
    )
    return Stat(plan.label, time, ", ".join([*others[:2], f"{percent(plan.mfu)} MFU"]))


describe(Forecast, view=view, document=document, rows=rows)
