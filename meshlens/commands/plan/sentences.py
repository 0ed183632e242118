"""A plan's answer and its assumptions, in sentences."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from meshlens.render.blocks import Fields
from meshlens.render.report import range_basis
from meshlens.render.report_charts import hardware_notes
from meshlens.render.words import counted, listed
from meshlens.roofline.report import Report
from meshlens.roofline.units import DAY_S, HOUR_S, YEAR_DAYS, show_bytes, show_count, show_seconds
from meshlens.trainers.plain_jax import FRACTION, USUAL_MEMORY_PERCENT
from meshlens.trainers.view import config_remarks

from .result import Alternative, Claim, Failures, Forecast, ScalingCurve, WouldFit

# How a plan writes its durations, money, power and ranges.


Show = Callable[[float], str]

MILLION = 999_500  # the least figure that rounds to one


def figure(value: float) -> str:
    """Writes three significant digits, in full as long as that stays short."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if 100 <= rounded < 1e9 else f"{rounded:.3g}"


def show_duration(seconds: float) -> str:
    """Writes a time in the unit that suits it, from microseconds to years."""
    for least, size, unit in (
        (1000 * DAY_S, YEAR_DAYS * DAY_S, "years"),
        (2 * DAY_S, DAY_S, "days"),
        (2 * HOUR_S, HOUR_S, "hours"),
        (120, 60, "minutes"),
    ):
        if seconds >= least:
            return f"{figure(seconds / size)} {unit}"
    return show_seconds(seconds)


def show_days(days: float | None) -> str:
    """Writes a number of days as a duration. None is a run that never ends."""
    return "never" if days is None else show_duration(days * DAY_S)


def show_hours(value: float) -> str:
    """Writes a number of GPU-hours."""
    return show_count(value) if value >= MILLION else figure(value)


def show_dollars(value: float) -> str:
    """Writes a sum of money."""
    return f"${show_hours(value)}"


def show_price(value: float) -> str:
    """Writes the price of an hour, to the cent unless it is smaller."""
    return f"${value:,.2f}" if value >= 0.1 else f"${value:.2g}"


def metric(unit: str) -> Show:
    """Returns a writer of figures that are given in thousands of `unit`."""

    def show(kilo: float) -> str:
        size, prefix = next((step for step in ((1e6, "G"), (1e3, "M"), (1, "k")) if kilo >= step[0]), (1e-3, ""))
        return f"{figure(kilo / size)} {prefix}{unit}"

    return show


def chip(*plans: Forecast) -> str:
    """Returns what to call one device of these plans: `GPU`, or `chip` if any is not one."""
    return "GPU" if all(plan.cluster.words.chip == "GPU" for plan in plans) else "chip"


def capital(text: str) -> str:
    """Returns the text as it starts a sentence or a label."""
    return text[:1].upper() + text[1:]


class Total(NamedTuple):
    """One total of a run: its label, the fields that hold it without failures and with them, and its writer."""

    name: str
    without: str
    including: str
    show: Show


def totals(plans: Sequence[Forecast]) -> list[Total]:
    """Returns the totals that are known for any of the plans."""
    every = (
        Total("Time", "days", "days_with_failures", show_days),
        Total(f"{capital(chip(*plans))}-hours", "gpu_hours", "gpu_hours_with_failures", show_hours),
        Total("Cost", "cost_usd", "cost_with_failures_usd", show_dollars),
        Total("Energy", "energy_kwh", "energy_with_failures_kwh", metric("Wh")),
    )
    return [total for total in every if any(getattr(plan, total.without) is not None for plan in plans)]


def unranged(plan: Forecast, key: str, show: Show) -> str:
    """Writes the figure in the field `key`, or why there is none."""
    if (value := getattr(plan, key)) is not None:
        return show(value)
    return "never ends" if getattr(plan, key.replace("_with_failures", "")) else "unknown"


def span(low: float, high: float, show: Show) -> str:
    """Writes a range, with a unit that its ends share given once."""
    (number, _, unit), last = show(low).partition(" "), show(high)
    return f"{number if last.endswith(f' {unit}') else show(low)} to {last}"


def ranged(plan: Forecast, key: str, show: Show) -> str:
    """Writes the figure in the field `key`, with its likely range in brackets if it has one."""
    low, high = plan.ranges.get(key, (0, 0))
    return unranged(plan, key, show) + (f" ({span(low, high, show)})" if low < high else "")


SLIGHTLY = 1.001  # a factor within which two times count as the same
MOSTLY_LOST = 0.5  # a run with less than this share of useful time gets a sentence on why


def summary(plan: Forecast, *, scaling: bool = True) -> list[str]:
    """Returns the verdict, and then what else a buyer has to know. `scaling` adds where more GPUs stop paying."""
    sentences = [_answer(plan)]
    sentences += _misfit(plan, plan.would_fit) if plan.would_fit else ()
    sentences += _limits(plan)
    sentences += _claim(plan, plan.claim) if plan.claim else ()
    sentences += (_faster(plan, other) for other in plan.faster or ())
    sentences += _failures(plan, plan.failures) if plan.failures else ()
    sentences += [_scaling(plan, plan.scaling)] if scaling and plan.scaling else ()
    if domain := plan.nvlink_domain:
        sentences.append(
            f"The NVLink domain of {domain.gpus} makes it {domain.speedup:.2f} times as fast as the same GPUs "
            f"in nodes of {domain.against_gpus}, which would take {show_days(domain.days)} without failures."
        )
    return sentences


def _on(plan: Forecast) -> str:
    return f"{plan.gpus:,} × {plan.cluster.gpu.name}"


def _length(plan: Forecast) -> str:
    days = show_days(plan.days)
    if not plan.failures:
        return days
    if plan.days_with_failures is None:
        return f"{days} without failures, and never ends with them"
    return f"{days}, or {show_days(plan.days_with_failures)} with failures"


def _answer(plan: Forecast) -> str:
    name, tokens = plan.model.name, f"{show_count(plan.tokens)} tokens"
    if plan.question in ("tokens", "model"):
        return f"On {_on(plan)}, these limits buy {name} trained on {tokens}. That takes {_length(plan)}."
    misfit = plan.fits is False
    run = f"Training {name} on {tokens} {'would take' if misfit else 'takes'} {_length(plan)}"
    if plan.question == "duration" or not plan.deadline:
        return f"{run}, on {_on(plan)}{', if it fitted' if misfit else ''}."
    deadline = f"a deadline of {show_days(plan.deadline.days)}"
    if plan.deadline.met:
        batch = f"a batch of {show_count(plan.batch * plan.seq_len)} tokens"
        return f"The fewest {chip(plan)}s that meet {deadline} are {_on(plan)}, with {batch}. {run}."
    return f"No number of {chip(plan)}s meets {deadline}. The fastest is {_on(plan)}. {run}."


def _misfit(plan: Forecast, would: WouldFit) -> Iterator[str]:
    assert plan.predicted
    layout = "this layout" if would.gpus == plan.gpus else "the smallest layout"
    yield (
        f"It does not fit: {layout} needs {show_bytes(plan.predicted.memory_bytes)} on each {chip(plan)}, which has "
        f"{show_bytes(plan.predicted.capacity_bytes)} to give."
    )
    if would.gpus == plan.gpus:
        yield "Another layout would fit: leave out --layout."
    elif would.gpus:
        yield f"It would fit on {would.gpus:,} of these {chip(plan)}s."
    largest = ((would.params, ""), (would.params_with_offload, " with offload to the host"))
    if sizes := [f"{show_count(float(f'{params:.2g}'))} parameters{how}" for params, how in largest if params]:
        yield f"The largest dense model that fits on {_on(plan)} has about {', or '.join(sizes)}."


def _limits(plan: Forecast) -> Iterator[str]:
    deadline, budget = plan.deadline, plan.budget
    if wanted := plan.model.params_if_it_fitted:
        yield f"That is the largest model that fits. With more memory, they would buy {show_count(wanted)} parameters."
    if deadline and (plan.question == "duration" or (plan.question == "model" and not deadline.met)):
        yield f"That {'meets' if deadline.met else 'misses'} the deadline of {show_days(deadline.days)}."
    if deadline and deadline.met and "tokens" not in plan.ranges:
        _, slowest = plan.ranges["days_with_failures"]
        if slowest > SLIGHTLY * deadline.days:
            yield f"The slow end of the likely range, {show_days(slowest)}, would miss it."
    if budget and (plan.question in ("duration", "deadline") or not budget.met):
        of = f" of {show_dollars(budget.usd)}" if budget.usd else ""
        cost = f", at {show_dollars(plan.cost_with_failures_usd)}" if plan.cost_with_failures_usd else ""
        yield f"The run is {'within' if budget.met else 'over'} the budget{of}{cost}."


def _claim(plan: Forecast, claim: Claim) -> Iterator[str]:
    given = f"The given MFU of {claim.mfu:.0%}"
    verdicts = {
        "impossible": f"{given} cannot be reached: one large matmul gets only {claim.matmul_mfu:.0%} of this peak.",
        "optimistic": f"{given} is optimistic: ask for a measured step of this model on this many {chip(plan)}s.",
        "plausible": f"{given} is plausible.",
        "conservative": f"{given} is conservative.",
        "unchecked": f"{given} cannot be checked, since no layout is valid and fits.",
    }
    sentence = verdicts[claim.verdict]
    if claim.predicted_mfu and claim.likely_mfu and plan.predicted:
        low, high = claim.likely_mfu
        likely = f" (likely {low:.0%} to {high:.0%})" if low < high else ""
        sentence += (
            f" The best layout is predicted at {claim.predicted_mfu:.0%}{likely}, and would take "
            f"{show_days(plan.predicted.days)} without failures."
        )
    yield sentence


def _faster(plan: Forecast, other: Alternative) -> str:
    change = f"{other.gpus:,} {chip(plan)}s" if other.gpus < plan.gpus else f"A batch of {other.batch:,} sequences"
    why = (
        f"they suit a batch of {plan.batch:,} better than {plan.gpus:,} do"
        if other.gpus < plan.gpus
        else f"it divides better among {plan.gpus:,} {chip(plan)}s than {plan.batch:,} does"
    )
    return f"{change} would be faster, at {show_days(other.days)} without failures: {why}."


def _failures(plan: Forecast, failures: Failures) -> Iterator[str]:
    if failures.too_large:
        yield (
            f"This cluster is too large to make progress: it fails every {show_duration(failures.mtbf_s)}, a "
            f"restart takes {show_duration(failures.restart_s)}, and {failures.useful_share:.1%} of the time is "
            f"useful. At the same MFU, about {figure(failures.most_useful_gpus)} {chip(plan)}s would finish sooner."
        )
    elif failures.useful_share < MOSTLY_LOST and plan.days * DAY_S > failures.interval_s * SLIGHTLY:
        cause = max(failures.lost, key=failures.lost.__getitem__).replace("redone", "work that is redone")
        yield f"Only {failures.useful_share:.1%} of the time is useful. Most is lost to {cause}."


def _scaling(plan: Forecast, scaling: ScalingCurve) -> str:
    stop = next(point for point in scaling.points if point.gpus == scaling.stops_at_gpus)
    is_last = stop.gpus == scaling.points[-1].gpus
    if plan.basis == "mfu" and is_last:
        return "At a given MFU, scaling never stops. Leave out --mfu to see where it does."
    cause = "failures" if plan.basis == "mfu" else f"a batch of {show_count(stop.batch * plan.seq_len)} tokens"
    after = (
        "there is no layout for twice as many"
        if is_last
        else f"the added {chip(plan)}s would do less than half as much"
    )
    return (
        f"With {cause}, scaling stops at about {counted(stop.gpus, chip(plan))} "
        f"({show_days(stop.days_with_failures)}): past that, {after}."
    )


# What a plan takes for granted: its caveats in sentences, and every setting behind it.


MOVED = 0.1  # the share by which checkpoints may be off the interval that was asked for, without a note


def notes(plan: Forecast) -> list[str]:
    """Returns what a reader of the figures has to know."""
    basis = [range_basis(plan.report)] if plan.report and plan.basis != "mfu" else []
    said = [*config_remarks(plan.config), *_of_the_question(plan), *_of_the_layout(plan), *_of_the_run(plan), *basis]
    return list(filter(None, said))


def shared_notes(plans: Sequence[Forecast]) -> list[str]:
    """Returns the notes of all the plans. One that does not hold for them all names those that it holds for."""
    holders: dict[str, list[str]] = {}
    for plan in plans:
        for note in notes(plan):
            holders.setdefault(note, []).append(plan.label)
    return [note if len(labels) == len(plans) else f"{listed(labels)}: {note}" for note, labels in holders.items()]


def _of_the_question(plan: Forecast) -> Iterator[str]:
    assumed = plan.assumptions
    if not (assumed.gpus_given or plan.question == "deadline"):
        why = (
            "suits the budget" if plan.gpus > plan.gpus_per_domain else f"is one {'slice' if plan.slices else 'domain'}"
        )
        yield f"No --gpus was given, so this is for {plan.gpus:,}, which {why}."
    if plan.model.stand_in and plan.predicted:
        yield "A size alone counts 6ND FLOPs. The layout and the memory are those of a dense model shaped like Llama 3."
    if assumed.tokens_per_param:
        yield f"Compute-optimal is taken as {assumed.tokens_per_param:g} tokens a parameter."
    if assumed.precision == "fp8":
        share = plan.mfu * plan.peak_flops / plan.cluster.gpu.fp8_flops
        yield (
            f"MFU is a share of the bf16 peak, {figure(plan.peak_flops / 1e12)} TFLOP/s. Of the fp8 peak, "
            f"{plan.mfu:.0%} is {share:.0%}. For a claim that is of the fp8 peak, add --mfu_of=fp8."
        )


def _of_the_layout(plan: Forecast) -> Iterator[str]:
    layout, predicted = plan.layout, plan.predicted
    if plan.basis == "unlimited memory":
        yield (
            f"Times are lower bounds, for {chip(plan)}s with unlimited memory and the layout {plan.timed_layout_text}."
        )
    on_jax = plan.report and plan.report.price.stack.shipped == "jax"
    if layout and layout.pp > 1 and layout.schedule != "gpipe" and on_jax:
        yield f"{layout.schedule} needs a pipeline runtime. For what plain jit can run, use --only=schedule=gpipe."
    if predicted and predicted.fit == "tight":
        remedy = f"--memory_margin={math.ceil(100 * predicted.safe_margin)}% plans with enough room."
        gap = show_bytes(abs(predicted.capacity_bytes - predicted.memory_bytes))
        yield (
            f"Memory is tight, with {gap} to spare, so the run may not fit. {remedy}"
            if predicted.fits
            else f"Memory is short by only {gap}, which is within the error of the prediction, so the run may fit."
        )
    if plan.launch and 100 * float(fraction := plan.launch.environment.get(FRACTION, 0)) > USUAL_MEMORY_PERCENT:
        yield f"JAX takes {USUAL_MEMORY_PERCENT}% of a GPU by default. This layout needs {FRACTION}={fraction}."
    if isinstance(plan.report, Report):
        yield from hardware_notes(plan.report)
    if plan.basis == "mfu":
        yield "The MFU is given, so the times have no error range."
    if not predicted:
        yield f"No layout is valid for {plan.batch:,} sequences on these {chip(plan)}s, so memory is not checked."


def _of_the_run(plan: Forecast) -> Iterator[str]:
    assumed, one = plan.assumptions, chip(plan)
    if plan.power_kw and not assumed.watts_per_gpu:
        yield f"Power is the {one}s' own limit. Add hosts and network with --watts_per_gpu, and cooling with --pue."
    if plan.tokens < plan.batch * plan.seq_len:
        yield "The run is shorter than one step. Check the number of tokens."
    if plan.input.share > 1:
        given = assumed.storage_bytes_per_s
        then = "The times include the wait." if given else "That rate is assumed: give yours with --storage_gb_s."
        yield f"Storage cannot feed this run, which needs {plan.input.share:.3g} times its rate. {then}"
    asked_s = assumed.checkpoint_interval_s
    if plan.failures and asked_s and abs(plan.failures.interval_s / asked_s - 1) > MOVED:
        yield (
            f"Checkpoints are {show_duration(plan.failures.interval_s)} apart: they follow whole steps, and each "
            "waits for the last to be written."
        )
    if plan.basis != "mfu" and plan.find_scaling and not plan.assumptions.batch_fixed:
        yield (
            f"The batch was left open, so each number of {one}s has one that suits it. Fix it with --batch: a larger "
            f"one can do with fewer {one}s."
        )
    domain = plan.cluster.domain
    if not plan.slices and plan.gpus_per_domain < min(domain, plan.gpus):
        whole = f" To fill {counted(plan.gpus // domain, plan.cluster.words.domain)}, add --gpus_per_domain={domain}."
        yield (
            f"The job uses {plan.gpus_per_domain} {one}s of each domain of {domain}. The idle ones are not in the "
            f"{one}-hours, the cost or the energy.{whole if plan.gpus % domain == 0 else ''}"
        )


def settings(plans: Sequence[Forecast]) -> Fields:
    """Returns every setting behind the plans. One in which they differ is given for each."""
    stated = [_settings(plan, chip(*plans)) for plan in plans]

    def of_all(name: str) -> str:
        texts = [own[name] for own in stated]
        if len(set(texts)) == 1:
            return texts[0]
        return "; ".join(f"{plan.label}: {value or 'none'}" for plan, value in zip(plans, texts, strict=True))

    return Fields(title="Assumptions", values={name: of_all(name) for name in stated[0]})


def _settings(plan: Forecast, one: str) -> dict[str, str]:
    assumed, failures = plan.assumptions, plan.failures
    price, watts = assumed.price_per_gpu_hour, assumed.watts_per_gpu
    trained = (
        f"LoRA of rank {assumed.lora} on {assumed.frozen_dtype} weights" if assumed.lora else "all weights trained"
    )
    rates = "the book's ideal rates" if assumed.ideal else f"the {assumed.stack} stack's rates"
    layouts = f"any that {assumed.runnable_on} can run" if assumed.runnable_on else "any"
    storage = f"{show_bytes(plan.input.storage_bytes_per_s)}/s{', assumed' if not assumed.storage_bytes_per_s else ''}"
    return {
        "Job": f"{assumed.precision}, {assumed.attention} attention, {assumed.optimizer}, {trained}",
        "Batch": f"{counted(plan.batch, 'sequence')} of {plan.seq_len:,} tokens",
        "Pace": f"the given MFU of {plan.mfu:.1%}" if plan.basis == "mfu" else f"predicted, at {rates}",
        "Layouts": assumed.layout or layouts + (f", with {assumed.only}" if assumed.only else ""),
        "Memory margin": f"{assumed.memory_margin:.0%} of each {one} kept free" if assumed.memory_margin else "none",
        "Price": f"{show_price(price)} a {one}-hour" if price else "not given",
        "Power": f"{f'{watts:g} W a {one}' if watts else f'the limit of each {one}'}, at a PUE of {assumed.pue:g}",
        "Failure rate": f"one in {figure(assumed.gpu_mtbf_hours)} {one}-hours" if assumed.gpu_mtbf_hours else "none",
        "Restart": f"{show_duration(assumed.restart_s)}, and then the checkpoint is read" if failures else "",
        "Checkpoints": _checkpoints(plan),
        "Storage": storage,
    }


def _checkpoints(plan: Forecast) -> str:
    if not plan.failures:
        return ""
    asked_s = plan.assumptions.checkpoint_interval_s
    when = f"every {show_duration(asked_s)}" if asked_s else "at the best interval"
    how = "in the background" if plan.failures.asynchronous else "while training waits"
    return f"{show_bytes(plan.failures.checkpoint_bytes)}, {when}, written {how}"
