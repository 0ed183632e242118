"""Computes a plan's figures, its alternatives, and the comparison of several clusters."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from meshlens.roofline.errors import InputError
from meshlens.roofline.ledger import Collective, Strided
from meshlens.roofline.pricing.communication import Network, gpus_per_domain
from meshlens.roofline.pricing.confidence import TOO_CLOSE, tight_bytes
from meshlens.roofline.report import Report
from meshlens.roofline.search.fewest import NODE, Counts
from meshlens.roofline.units import DAY_S
from meshlens.roofline.workload.job import MAX_BATCH, Job

from .request import PlanRequest
from .result import (
    AllReduce,
    Alternative,
    Assumptions,
    Budget,
    Claim,
    DataRate,
    Deadline,
    Envelope,
    Failures,
    Forecast,
    Interval,
    LargerDomain,
    ModelSize,
    Offload,
    Predicted,
    Range,
    Ranking,
    ScalingCurve,
    WouldFit,
    finite,
)
from .run import GUESSED_MFU, Setup, TrainingRun
from .solver import Plan, Scaling, gpus_needed, largest_params

# What a run is set against: a claimed MFU, other numbers of GPUs, another batch, and smaller NVLink domains.


BATCH_REACH = 1.15  # another batch is suggested only within this factor of the user's


def layout_text(report: Report | None) -> str | None:
    """Returns the layout of a step in full, as `--layout` takes it."""
    return report.layout.text(report.job.model) if report and report.layout and report.job else None


def variant(run: TrainingRun) -> Alternative:
    """Returns the few figures by which runs of one model are compared."""
    setup = run.setup
    return Alternative(
        gpus=setup.gpus,
        days=run.days,
        days_with_failures=finite(run.days_with_failures),
        gpu_hours=run.gpu_hours,
        mfu=setup.mfu,
        useful_share=run.useful_share,
        batch=setup.job.batch,
        layout_text=None if setup.request.mfu else layout_text(setup.report),
    )


def scaling_curve(scaling: Scaling) -> ScalingCurve:
    """Returns the runs on each doubling of the GPUs, and on the other counts that have been tried."""
    scaling.climb_to(scaling.request.deadline_days or math.inf)
    return ScalingCurve(
        points=tuple(map(variant, scaling.runs)),
        stops_at_gpus=scaling.stops_at.setup.gpus,
        fastest_gpus=scaling.fastest.setup.gpus,
    )


def claim(setup: Setup) -> Claim | None:
    """Judges a given MFU by the likely range of the best layout's, and by what the GPU's matmuls can reach."""
    mfu, gpu, report = setup.request.mfu, setup.request.cluster.gpu, setup.report
    if not mfu:
        return None
    efficiency = gpu.fp8_efficiency if setup.job.quantized else gpu.matmul_efficiency
    matmul_mfu = efficiency * gpu.matmul_flops(setup.job.operands.dtype) / gpu.bf16_flops
    found = Claim(mfu=mfu, verdict="unchecked", predicted_mfu=None, likely_mfu=None, matmul_mfu=matmul_mfu)
    if report and report.fits:
        predicted = setup.mfu_at(setup.tokens_per_s_of(report))
        likely = Range(*(predicted * report.step_time_s / time_s for time_s in reversed(report.step_time_range_s)))
        found = replace(found, verdict="plausible", predicted_mfu=predicted, likely_mfu=likely)
        if not likely.low <= mfu <= likely.high:
            found = replace(found, verdict="optimistic" if mfu > likely.high else "conservative")
    return replace(found, verdict="impossible") if mfu > matmul_mfu and not setup.request.target.ideal else found


def faster(run: TrainingRun) -> tuple[Alternative, ...]:
    """Returns the runs on fewer GPUs, or with a slightly different batch, that fit and would end sooner."""
    setup = run.setup
    if setup.basis != "layout" or setup.request.layout:
        return ()
    found = []
    for other in _better_matched(setup):
        try:
            fits = other.report and other.report.fits
        except InputError:  # no layout is valid
            continue
        # Fewer GPUs are worth a word if they are no slower, and another batch only if it is clearly faster.
        lead = 1 + TOO_CLOSE * (other.gpus == setup.gpus)
        if fits and (rival := TrainingRun(other, run.tokens)).days_with_failures * lead < run.days_with_failures:
            found.append(variant(rival))
    return tuple(found)


def _better_matched(setup: Setup) -> Iterator[Setup]:
    """A factor of the GPU count that the batch lacks has to go into `pp`, `cp` or `tp`, where it seldom suits."""
    request, job, gpus = setup.request, setup.job, setup.gpus
    odd_part = gpus // (gpus & -gpus)
    if odd_part == 1:
        return
    counts = Counts(request.cluster, lambda _: job.batch).between(gpus // 2 + 1, gpus - 1)
    if counts:
        fewer = max(counts, key=lambda count: (math.gcd(count, job.batch), count))
        yield Setup(replace(request, job_for=lambda *_: job), fewer)
    multiples = range(math.ceil(job.batch / BATCH_REACH / odd_part), int(job.batch * BATCH_REACH / odd_part) + 1)
    if job.batch % odd_part and multiples:
        batch = odd_part * max(multiples, key=lambda multiple: multiple & -multiple)
        if batch <= MAX_BATCH:
            yield Setup(replace(request, job_for=lambda *_: replace(job, batch=batch)), gpus)


def larger_domain(run: TrainingRun) -> LargerDomain | None:
    """Sets a run in racks against the same GPUs in nodes of 8, each with the best layout for it."""
    setup, cluster = run.setup, run.setup.request.cluster
    if cluster.topology.kind != "switched" or min(cluster.domain, setup.gpus) <= NODE or setup.basis != "layout":
        return None
    in_nodes = cluster.changed("nvlink", gpus=NODE, gpus_used=NODE)
    other = TrainingRun(Setup(setup.request.on(in_nodes), setup.gpus), run.tokens)
    return LargerDomain(
        gpus=cluster.domain,
        against_gpus=NODE,
        speedup=other.days / run.days,
        days=other.days,
        layout_text=layout_text(other.setup.report),
    )


RACK = 72
MANY_GPUS = 4096  # on which a default batch is larger than on one
LOWEST_DRAW = 0.7  # assumed share of its power limit that a training GPU draws, at the least
CURVE_POINTS, CURVE_REACH = (
    41,
    30,
)  # intervals between checkpoints, from so many times less than the best to as many more
ROUNDING = 1e-12  # by which a run that spends a limit exactly may pass it


def forecast(plan: Plan) -> Forecast:
    """Returns all that is to be said of a plan."""
    request, run, setup = plan.request, plan.run, plan.run.setup
    report, totals = setup.report, _totals(run)
    ranges = {name: likely for name, (value, likely) in totals.items() if finite(value)}
    return Forecast(
        question=request.question,
        label=request.cluster.name,
        model=_model(plan),
        cluster=request.cluster,
        **_machines(setup),
        **_work(run),
        **{name: finite(value) for name, (value, _) in totals.items()},  # type: ignore[arg-type]
        ranges=ranges | _bought(plan),
        fits=report.fits if report else None,
        layout=report.layout if report else None,
        layout_text=layout_text(report),
        timed_layout_text=None if request.mfu else layout_text(setup.timed),
        envelope=_envelope(run),
        predicted=_predicted(run),
        offload=_offload(setup),
        would_fit=_would_fit(setup) if report and not report.fits else None,
        failures=_failures(run),
        input=_input(setup),
        all_reduce=_all_reduce(setup),
        deadline=_deadline(request, run),
        budget=_budget(request, run),
        find_scaling=partial(scaling_curve, plan.scaling) if plan.scaling else None,
        nvlink_domain=larger_domain(run),
        claim=claim(setup),
        faster=faster(run) if request.question == "duration" else (),
        assumptions=assumptions(request, setup.job),
        report=report,
    )


def assumptions(request: PlanRequest, job: Job) -> Assumptions:
    """Returns what a request and its job take for granted."""
    reliability, chooses_both = request.reliability, request.question == "model" and not request.tokens
    return Assumptions(
        **{name: getattr(job, name) for name in ("precision", "attention", "optimizer", "lora", "frozen_dtype")},
        stack=request.target.stack.name,
        ideal=request.target.ideal,
        memory_margin=request.target.memory_margin,
        layout=request.layout,
        **{name: getattr(request, name) for name in ("price_per_gpu_hour", "watts_per_gpu", "pue")},
        **{name: getattr(reliability, name) for name in ("gpu_mtbf_hours", "restart_s", "storage_bytes_per_s")},
        runnable_on=request.space.abilities.name,
        only=request.space.text,
        batch_fixed=request.job_for(job.model, 1).batch == request.job_for(job.model, MANY_GPUS).batch,
        gpus_given=bool(request.gpus),
        tokens_per_param=request.tokens_per_param if chooses_both else None,
        checkpoint_interval_s=reliability.interval_s,
    )


def _model(plan: Plan) -> ModelSize:
    setup = plan.run.setup
    return ModelSize(
        name=setup.model.name,
        params=setup.params,
        active_params=setup.active_params,
        trained_params=setup.job.trained_params if plan.request.model or setup.job.lora else setup.params,
        stand_in=not plan.request.model,
        params_if_it_fitted=plan.params_if_it_fitted,
    )


def _machines(setup: Setup) -> dict[str, Any]:
    """A layout can leave some GPUs of each domain idle, so it needs more domains."""
    cluster, gpus, kind = setup.request.cluster, setup.gpus, setup.request.cluster.words.domain
    used = cluster.usable_domain
    if not setup.request.mfu and setup.timed:
        used = int(gpus_per_domain(setup.timed.ledger.mesh, cluster))
    elif kind == "slice":
        used = int(gpus_per_domain({"dp": gpus}, cluster))
    domains = {f"{unit}s": math.ceil(gpus / used) if unit == kind else None for unit in ("node", "rack", "slice")}
    in_racks = {"racks": math.ceil(gpus / RACK)} if kind == "node" else {}
    return {"gpus": gpus, "gpus_per_domain": min(used, gpus)} | domains | in_racks


def _work(run: TrainingRun) -> dict[str, Any]:
    setup = run.setup
    return {
        "tokens": run.tokens,
        "epochs": setup.request.epochs,
        "batch": setup.job.batch,
        "seq_len": setup.job.seq_len,
        "steps": math.ceil(run.tokens / setup.job.tokens),
        "total_flops": run.total_flops,
        "flops_6nd": 6 * setup.active_params * run.tokens,
        "basis": setup.basis,
        "mfu": setup.mfu,
        "peak_flops": setup.request.cluster.gpu.bf16_flops,
        "tokens_per_s": setup.tokens_per_s,
        "step_time_s": setup.step_time_s,
    }


def _totals(run: TrainingRun) -> dict[str, tuple[float, Range]]:
    """Each figure with its likely range. It is NaN where the price or the power is unknown."""
    request, (shortest, longest) = run.setup.request, run.setup.time_factors
    price = request.price_per_gpu_hour or math.nan
    kw = (request.watts_per_gpu or request.cluster.gpu.watts) * request.pue / 1000
    draw = 1 if request.watts_per_gpu else LOWEST_DRAW

    def timed(value: float, lowest: float = 1) -> tuple[float, Range]:
        return value, Range(value * shortest * lowest, value * longest)

    hours, all_hours, power_kw = run.gpu_hours, run.gpu_hours_with_failures, kw * run.setup.gpus
    return {
        "days": timed(run.days),
        "days_with_failures": timed(run.days_with_failures),
        "gpu_hours": timed(hours),
        "gpu_hours_with_failures": timed(all_hours),
        "cost_usd": timed(hours * price),
        "cost_with_failures_usd": timed(all_hours * price),
        "power_kw": (power_kw, Range(power_kw * draw, power_kw)),
        "energy_kwh": timed(hours * kw, draw),
        "energy_with_failures_kwh": timed(all_hours * kw, draw),
    }


def _bought(plan: Plan) -> dict[str, Range]:
    """A limit in time buys more or fewer tokens as the pace turns out."""
    if plan.request.tokens or not (plan.request.deadline_days or plan.request.gpu_hours):
        return {}
    shortest, longest = plan.run.setup.time_factors
    return {"tokens": Range(plan.run.tokens / longest, plan.run.tokens / shortest)}


def _envelope(run: TrainingRun) -> Envelope:
    setup = run.setup
    mfu, flops = setup.request.mfu or GUESSED_MFU, 6 * setup.active_params * run.tokens
    days = flops / (mfu * setup.peak_flops) / DAY_S
    return Envelope(mfu=mfu, flops=flops, days=days, gpu_hours=24 * days * setup.gpus)


def _predicted(run: TrainingRun) -> Predicted | None:
    setup = run.setup
    if not (report := setup.report):
        return None
    rate = setup.tokens_per_s_of(report)
    days = run.tokens / rate / DAY_S
    return Predicted(
        layout_text=layout_text(report) or "",
        fits=report.fits,
        fit=report.fit,
        safe_margin=(report.price.capacity_bytes - tight_bytes(report.price)) / report.cluster.gpu.memory_bytes,
        bound=report.bound,
        step_time_s=setup.job.tokens / rate,
        mfu=setup.mfu_at(rate),
        days=days,
        gpu_hours=24 * days * setup.gpus,
        time_s=report.price.breakdown,
        memory_bytes=report.memory_bytes,
        capacity_bytes=report.capacity_bytes,
        memory=report.memory,
    )


def _offload(setup: Setup) -> Offload | None:
    if not (report := setup.report) or not report.layout or report.layout.offload == "none":
        return None
    return Offload(
        what=report.layout.offload,
        host_memory_bytes=float(report.ledger.host_bytes * report.price.host_share),
        host_capacity_bytes=report.cluster.host_memory_bytes,
        link_bytes_per_s=report.cluster.host_bytes_per_s,
        transfer_s=float(sum(report.price.transfers_s.values())),
        exposed_s=float(report.price.offload_s),
    )


def _would_fit(setup: Setup) -> WouldFit:
    if (gpus := gpus_needed(setup)) == setup.gpus:
        return WouldFit(gpus=gpus)
    plain, offloaded = (largest_params(setup, offload=offload) for offload in (False, True))
    return WouldFit(gpus=gpus, params=plain, params_with_offload=offloaded)


def _failures(run: TrainingRun) -> Failures | None:
    setup = run.setup
    if not (recovery := setup.recovery):
        return None
    best_s = recovery.best_interval_s()
    shortest_s = min(max(best_s / CURVE_REACH, recovery.shortest_interval_s), run.interval_s)
    intervals_s = np.geomspace(shortest_s, max(CURVE_REACH * best_s, run.interval_s), CURVE_POINTS).tolist()
    return Failures(
        mtbf_s=recovery.mtbf_s,
        count=finite(run.days_with_failures * DAY_S / recovery.mtbf_s),
        checkpoint_bytes=setup.reliability.checkpoint_bytes(setup.params),
        write_s=recovery.stall_s + recovery.background_s,
        stall_s=recovery.stall_s,
        asynchronous=setup.reliability.asynchronous,
        interval_s=run.interval_s,
        best_interval_s=best_s,
        restart_s=recovery.restart_s,
        useful_share=run.useful_share,
        too_large=run.most_useful_gpus < setup.gpus,
        most_useful_gpus=run.most_useful_gpus,
        lost=recovery.lost(run.interval_s),
        by_interval=tuple(Interval(interval, recovery.useful_share(interval)) for interval in intervals_s),
    )


def _input(setup: Setup) -> DataRate:
    request = setup.request
    rate, storage = setup.wanted_tokens_per_s * request.bytes_per_token, request.reliability.storage(setup.gpus)
    step_bytes = setup.job.tokens * request.bytes_per_token
    return DataRate(bytes_per_step=step_bytes, bytes_per_s=rate, storage_bytes_per_s=storage, share=rate / storage)


def _all_reduce(setup: Setup) -> AllReduce:
    trained = setup.job.trained_params if setup.job.lora else setup.params
    gradients = Collective(name="", kind="all-reduce", bytes=2 * trained, groups=Strided(((setup.gpus, 1),)))
    line_rate_s, time_s = (
        float(Network(setup.request.cluster, {"dp": setup.gpus}, ideal=ideal).time_s(gradients))
        for ideal in (True, False)
    )
    return AllReduce(bytes=gradients.bytes, line_rate_s=line_rate_s, time_s=time_s)


def _within(value: float, limit: float | None) -> bool:
    return not limit or value <= limit * (1 + ROUNDING)


def _deadline(request: PlanRequest, run: TrainingRun) -> Deadline | None:
    days = request.deadline_days
    return Deadline(days=days, met=_within(run.days_with_failures, days)) if days else None


def _budget(request: PlanRequest, run: TrainingRun) -> Budget | None:
    if not (request.gpu_hours or request.budget_flops):
        return None
    met = _within(run.gpu_hours_with_failures, request.gpu_hours) and _within(run.total_flops, request.budget_flops)
    return Budget(gpu_hours=request.gpu_hours, usd=request.budget_usd, flops=request.budget_flops, met=met)


# Sets the forecasts of several offers side by side, and says which wins.


# Less is better in each.
_MEASURES: dict[Any, Callable[[Forecast], float]] = {
    "cost": lambda offer: offer.cost_with_failures_usd or math.inf,
    "time": lambda offer: offer.days_with_failures or math.inf,
    "gpu_hours": lambda offer: offer.gpu_hours_with_failures or math.inf,
    "tokens": lambda offer: 1 / offer.tokens,
    "flops": lambda offer: 1 / offer.total_flops,
}


def compared(offers: Sequence[Forecast]) -> Forecast:
    """Returns the first forecast, with all of them as its `comparison` if there are several."""
    if len(offers) == 1:
        return offers[0]
    ranking = ranked(offers)
    rivals = ranking.order if ranking and ranking.by == "cost" else ()
    labelled = tuple(
        replace(offer, label=label, break_even_price=_break_even(offers, at, rivals))
        for at, (offer, label) in enumerate(zip(offers, _labels(offers), strict=True))
    )
    return replace(labelled[0], comparison=labelled, ranking=ranking)


def _labels(offers: Sequence[Forecast]) -> list[str]:
    """The shortest names that tell the offers apart."""
    sized = len({offer.gpus for offer in offers}) > 1 and offers[0].assumptions.gpus_given
    labels = [(f"{offer.gpus:,} × " if sized else "") + offer.cluster.name for offer in offers]
    prices = [f" at ${price:g}" if (price := offer.assumptions.price_per_gpu_hour) else "" for offer in offers]
    for extras in (prices, [f" #{at + 1}" for at in range(len(offers))]):
        if len(set(labels)) < len(labels) and len(set(extras)) > 1:
            labels = [label + extra for label, extra in zip(labels, extras, strict=True)]
    return labels


def ranked(offers: Sequence[Forecast]) -> Ranking | None:
    """Returns which offer wins, or None if the run can be made on none of them."""
    able = [at for at, offer in enumerate(offers) if offer.fits is not False and offer.days_with_failures]
    if not able:
        return None
    priced = all(offers[at].cost_with_failures_usd for at in able)
    by: Any = {"tokens": "tokens", "model": "flops"}.get(offers[0].question, "cost" if priced else "time")
    if by == "time" and offers[0].question == "deadline" and any(offers[at].keeps_limits for at in able):
        by = "gpu_hours"  # each is sized to end just in time, so their times differ only by rounding
    measure = _MEASURES[by]
    order = sorted(able, key=lambda at: (not offers[at].keeps_limits, measure(offers[at])))
    fastest = min(able, key=lambda at: _MEASURES["time"](offers[at]))
    first, *others = (offers[at] for at in order if offers[at].keeps_limits == offers[order[0]].keeps_limits)
    lead = measure(others[0]) / measure(first) if others else None
    too_close = lead is not None and lead - 1 <= _error_between(first, others[0])
    overclaimed = {
        at: offers[at].mfu / claim.predicted_mfu for at in able if (claim := offers[at].claim) and claim.predicted_mfu
    }
    as_predicted = (
        min(able, key=lambda at: measure(offers[at]) * overclaimed[at]) if len(overclaimed) == len(able) else None
    )
    return Ranking(
        by=by, order=tuple(order), lead=lead, too_close=too_close, fastest=fastest, first_as_predicted=as_predicted
    )


def _error_between(first: Forecast, second: Forecast) -> float:
    """How far the ratio of two offers' times may be off. The same GPUs in the same layout err in the same way."""
    if (first.cluster, first.layout) == (second.cluster, second.layout):
        return 0.0
    errors = [offer.ranges["days"].high / offer.days - 1 for offer in (first, second)]
    return max(errors) if first.cluster != second.cluster else min(*errors, TOO_CLOSE)


def _break_even(offers: Sequence[Forecast], at: int, order: Sequence[int]) -> float | None:
    rival = next((offers[other] for other in order if other != at), None)
    hours = offers[at].gpu_hours_with_failures
    return (
        rival.cost_with_failures_usd / hours
        if at in order and rival and rival.cost_with_failures_usd and hours
        else None
    )
