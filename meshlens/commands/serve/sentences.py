"""What `serve` says about its result. Each reason is read off the rule that made the choice."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from meshlens.render.words import counted, hardware_text, listed, whole
from meshlens.roofline.search.recommendation import tie_margin
from meshlens.roofline.serving.engine import GENERIC
from meshlens.roofline.serving.passes import layout_text
from meshlens.roofline.serving.steady import Deployment
from meshlens.roofline.units import show_bytes, show_seconds
from meshlens.roofline.workload.formats import FORMATS

from .result import Serving, ServingFrontier, ServingReport

BOUNDS = {
    "weights": "weights",
    "kv_cache": "KV cache",
    "compute": "compute",
    "network_bandwidth": "network bandwidth",
    "network_latency": "network latency",
    "overhead": "overheads",
}
WORTH_NAMING = 0.05  # of the time per token
TIES_NAMED = 3
SAME_SPEED = 0.95  # a point this near to a speed per user counts as being at it
STEADY_STATE = (
    "This is a steady state, not a request scheduler: all requests have the same lengths, the batch is always full, "
    "and no request waits for a place in it."
)
IDEAL = (
    "--ideal takes peak rates and no latency, and gives the bare decode step, which no prefill interrupts. On shared "
    "GPUs, throughput and cost leave prefill out too."
)


def dollars(usd: float) -> str:
    """Writes a price, with three figures if it is under a dollar."""
    return f"${usd:,.2f}" if usd >= 1 else f"${usd:#.3g}"


def layout_of(report: ServingReport) -> str:
    """Writes a report's layout as `--layout` reads it."""
    return layout_text(report.layout, report.deployment.service.model)


def chips_text(deployment: Deployment) -> str:
    """Names the GPUs that decode, as in `8 × H100 (h100)`."""
    return hardware_text(deployment.gpus, deployment.platform.cluster)


def point_text(report: ServingReport) -> str:
    """Names a point, as in `dp=4,tp=2 at a batch of 256`."""
    return f"{layout_of(report)} at a batch of {report.batch:,}"


def deployment_name(deployment: Deployment, serving: Serving) -> str:
    """Names a deployment by what tells it from the others of the result."""

    def traits(other: Deployment) -> tuple[str, ...]:
        return other.service.weight_dtype, other.pools, other.platform.engine.name

    columns = zip(*(traits(frontier.deployment) for frontier in serving.frontiers), strict=True)
    differing = [own for own, column in zip(traits(deployment), columns, strict=True) if len(set(column)) > 1]
    return ", ".join([f"{deployment.gpus:,} × {deployment.platform.cluster.name}", *differing])


def service_text(serving: Serving) -> str:
    """Says what is served, in the words that hold for every frontier."""
    deployments = [frontier.deployment for frontier in serving.frontiers]
    service, pools = deployments[0].service, {deployment.pools for deployment in deployments}
    weights = " or ".join(dict.fromkeys(deployment.service.weight_dtype for deployment in deployments))
    engines = " or ".join(dict.fromkeys(deployment.platform.engine.name for deployment in deployments))
    dense = service.weight_dtype_of(routed=False)
    if weights == service.weight_dtype != dense:
        weights = f"{weights} experts, other {dense}"
    arranged = {"shared": f"prefill and decode on shared {_chip(deployments[0])}s", "separate": "a prefill pool"}
    parts = [
        f"{service.prompt_len:,} tokens in and {service.output_len:,} out",
        f"{weights} weights",
        f"{service.cache_dtype} cache of {show_bytes(serving.report.cache_bytes_per_token)} a token",
        arranged[pools.pop()] if len(pools) == 1 else "",
        "" if engines == GENERIC else f"{engines} engine",
    ]
    return "; ".join(filter(None, parts))


def answer(serving: Serving) -> list[str]:
    """Returns the verdict on one frontier, and then its reasons."""
    (frontier,) = serving.frontiers
    best = frontier.best
    if not best.fits:
        return list(_does_not_fit(frontier))
    lines = [_verdict(frontier), *_why(frontier), *_constraint(frontier), *figures(best)]
    if other := serving.other_pools:
        lines.append(_other_pools(best, other))
    return [*lines, *_other_speeds(frontier)]


def figures(report: ServingReport) -> list[str]:
    """Returns a point's times, their causes, its memory and its cost."""
    return [_times(report), _causes(report), _memory(report), _cost(report), *_pool(report)]


def comparison(serving: Serving) -> list[str]:
    """Returns the verdict on several frontiers, and then how each of the others stands beside the best."""
    first, *others = serving.frontiers

    def named(frontier: ServingFrontier, text: str) -> str:
        return f"{deployment_name(frontier.deployment, serving)}: {text}"

    def unable(frontier: ServingFrontier) -> str:
        return " ".join(_does_not_fit(frontier)) if frontier.status == "does_not_fit" else _verdict(frontier)

    if first.status != "ok":
        return [named(frontier, unable(frontier)) for frontier in serving.frontiers]
    lines = [named(first, _verdict(first)), *_why(first), _cost(first.best)]
    return lines + [
        named(other, _beside(other, serving) if other.status == "ok" else unable(other)) for other in others
    ]


def _beside(other: ServingFrontier, serving: Serving) -> str:
    """Two recommended points can differ in speed per user, so the ratio is taken where both are held to one speed."""
    first = serving.frontiers[0]
    deployment = first.deployment
    if deployment.batch:
        speeds = f"{whole(other.best.tokens_per_s_per_user)} tokens/s a user against"
        return f"{_ratios(other.best, first.best)}, with {speeds} {whole(first.best.tokens_per_s_per_user)}."
    reached = [speed for speed in serving.common_speeds if speed in first.at_speed and speed in other.at_speed]
    needed = SAME_SPEED * max(first.best.tokens_per_s_per_user, other.best.tokens_per_s_per_user)
    speed = next((speed for speed in reached if speed >= needed), max(reached, default=None))
    loosely = f"{_ratios(other.best, first.best)} {'within the same limits' if _limits(deployment) else 'at any speed'}"
    if speed is None:
        return f"{loosely}, with {whole(other.best.tokens_per_s_per_user)} tokens/s a user."
    same = f"at the same {whole(speed)} tokens/s a user, {_ratios(other.at_speed[speed], first.at_speed[speed])}."
    unchanged = (other.at_speed[speed], first.at_speed[speed]) == (other.tied[0], first.tied[0])
    return same if unchanged else f"{same} It gives {loosely}."


def _ratios(report: ServingReport, best: ServingReport) -> str:
    text = (
        f"{report.tokens_per_s_per_gpu / best.tokens_per_s_per_gpu:.2f} times the tokens a {_chip(report.deployment)}"
    )
    if report.usd_per_million_tokens and best.usd_per_million_tokens:
        text += f" at {report.usd_per_million_tokens / best.usd_per_million_tokens:.2f} times the cost"
    return text


def notes(serving: Serving) -> list[str]:
    """Returns what a reader of the numbers has to know."""
    deployment = serving.report.deployment
    service, lines = deployment.service, [STEADY_STATE]
    if deployment.platform.ideal:
        lines.append(IDEAL)
    widths = {FORMATS[frontier.deployment.service.weight_dtype].bits for frontier in serving.frontiers}
    if (released := service.model.released_dtype) and widths == {16}:
        lines.append(f"These weights are in 16 bits. For the released checkpoint's, give --weight_dtype={released}.")
    if 0 < service.model.positions < service.total_len:
        lines.append(f"{service.model.name} has learned only {service.model.positions:,} positions: too few for this.")
    for frontier in serving.frontiers:
        lines += [f"A step did not compile, so its points keep their formulas: {why}" for why in frontier.failures]
        lines += _evidence(frontier.best) if frontier.best.fits and not deployment.platform.ideal else ()
    if len({report.source for report in serving.reports}) > 1:
        lines.append("The order is that of the formulas, which only some of the points have been compiled to confirm.")
    return list(dict.fromkeys(lines))


def _evidence(report: ServingReport) -> Iterator[str]:
    """Says which measurements the range rests on."""
    platform, service = report.deployment.platform, report.deployment.service
    gpu, engine = platform.cluster.gpu, platform.engine.name
    own = "To check it on your server, give its times to `meshlens validate --runs=FILE`."
    if platform.is_measured:
        yield f"The fit has {engine} points on chips of this kind, so the range is the narrower one. {own}"
    elif engine == GENERIC and gpu.architecture != "tpu":
        yield f"The range is for any engine. With --engine, the time and its range are that engine's. {own}"
    else:
        yield f"The range is wide, since few or no published points have this software on the {gpu.name}. {own}"
    if not gpu.measured:
        yield f"No measurement stands behind the efficiencies of the {gpu.name}."
    if gpu.architecture == "cdna" and FORMATS[service.weight_dtype].bits == 16:
        yield "All measured points on AMD's GPUs are in fp8. At small batches, 16 bits may be faster than predicted."
    if report.deployment.pools == "shared" and report.replicas < report.layout.dp and platform.engine.held_steps:
        yield (
            "This takes the engine to hold prompts back so that data-parallel ranks prefill together, as TensorRT-LLM "
            "does with enable_balance. --engine=vllm or sglang does not, and can be much slower."
        )
    if report.layout.pp > 1:
        yield "No measured point has a pipeline."


def _chip(deployment: Deployment) -> str:
    return deployment.platform.cluster.words.chip


def _limits(deployment: Deployment, only: Sequence[str] = ("tpot", "ttft")) -> str:
    limits = {"tpot": (deployment.max_tpot_s, "a token"), "ttft": (deployment.max_ttft_s, "to the first token")}
    named = [f"{show_seconds(seconds)} {what}" for seconds, what in map(limits.__getitem__, only) if seconds < math.inf]
    return listed(named) if named else ""


def _verdict(frontier: ServingFrontier) -> str:
    best, deployment = frontier.best, frontier.deployment
    if not best.meets_limits:
        return _misses_limits(frontier)
    opening = f"Within {limits}, " if (limits := _limits(deployment)) else ""
    rates = f"{whole(best.tokens_per_s_per_gpu)} tokens/s a {_chip(deployment)}"
    return f"{opening}{point_text(best)} gives {rates}, and {whole(best.tokens_per_s_per_user)} a user."


def _misses_limits(frontier: ServingFrontier) -> str:
    """Names the limit that the closest point keeps only if a point that broke it could meet the other."""
    best, deployment = frontier.best, frontier.deployment
    missed = best.missed_limits
    kept = _limits(deployment, [name for name in ("tpot", "ttft") if name not in missed])
    default = "the default of " if set(missed) <= set(deployment.default_limits) else ""
    times = f"{show_seconds(best.ttft_s)} to the first token and {show_seconds(best.tpot_s)} a token"
    both = f" with {kept}" if kept and frontier.limits_conflict else ""
    return (
        f"Nothing meets {default}{_limits(deployment, missed)}{both}. The closest is {point_text(best)}, with {times}."
    )


def _why(frontier: ServingFrontier) -> Iterator[str]:
    """States the rule that chose the point: the most throughput, or the simplest of the ties for it."""
    (best, *ties), deployment = frontier.tied, frontier.deployment
    if frontier.status != "ok" or (deployment.batch and len(frontier.reports) == 1):
        return
    opening = "It" if frontier.best.source == "formula" else "By the formulas, it"
    ahead = [tie for tie in ties if tie.tokens_per_s_per_gpu > best.tokens_per_s_per_gpu * (1 + 1e-9)]
    if not ahead:
        named = f" Too close to call: {'; '.join(map(layout_of, ties[:TIES_NAMED]))}." if ties else ""
        yield f"{opening} gives the most throughput{' within the limits' if _limits(deployment) else ''}.{named}"
        return
    gains = [f"{point_text(tie)} gives {_gain(tie, best)} more" for tie in ahead[:TIES_NAMED]]
    rule = "is the simplest of the ties" if any(tie.layout != best.layout for tie in ahead) else "ties for the most"
    margin = tie_margin(deployment.platform.ideal)
    yield f"{opening} {rule}: {'; '.join(gains)}. Gaps under {margin:.1%} are too close to call."
    if own := next((tie for tie in ahead if tie.layout == best.layout), None):
        yield f"Its smaller batch answers a request in {_latency(best)}, against {_latency(own)} at {own.batch:,}."


def _gain(report: ServingReport, best: ServingReport) -> str:
    gain = report.tokens_per_s_per_gpu / best.tokens_per_s_per_gpu - 1
    return f"{gain:.1%}" if gain >= 0.001 else "under 0.1%"


def _latency(report: ServingReport) -> str:
    return show_seconds(report.ttft_s + report.tpot_s * report.deployment.service.output_len)


def _constraint(frontier: ServingFrontier) -> Iterator[str]:
    if frontier.status != "ok" or not (constraint := frontier.constraint) or frontier.best.source != "formula":
        return
    outcome = (
        "not fit in memory" if constraint == "memory" else f"take over {_limits(frontier.deployment, [constraint])}"
    )
    larger = "One more sequence in each microbatch" if frontier.best.layout.pp > 1 else "A larger batch"
    yield f"{larger} would {outcome}."


def _other_speeds(frontier: ServingFrontier) -> Iterator[str]:
    """Names the two ends of the frontier, and the options that lead there."""
    deployment = frontier.deployment
    if deployment.batch:
        return

    def rates(report: ServingReport) -> str:
        throughput = f"{whole(report.tokens_per_s_per_gpu)} a {_chip(deployment)}"
        return f"{whole(report.tokens_per_s_per_user)} tokens/s a user and {throughput}"

    if frontier.reports[1:]:
        yield f"A lower --max_tpot trades throughput for speed, up to {rates(frontier.reports[-1])}."
    if frontier.past_limits:
        most = frontier.past_limits[-1]
        flags = " ".join(f"--max_{name}=none" for name in most.missed_limits)
        yield f"Past the limits ({flags}), the frontier reaches {rates(most)}."


def _times(report: ServingReport) -> str:
    low_s, high_s = report.tpot_range_s
    likely = f" (likely {show_seconds(low_s)} to {show_seconds(high_s)})" if high_s > low_s else ""
    text = f"The first token takes {show_seconds(report.ttft_s)}, and each other {show_seconds(report.tpot_s)}{likely}."
    if report.deployment.pools == "shared" and report.decode_step_s < (1 - WORTH_NAMING) * report.tpot_s:
        text += f" With no prefill to interrupt it, a decode step takes {show_seconds(report.decode_step_s)}."
    return text


def _causes(report: ServingReport) -> str:
    """The named shares and the rest add up to 100%."""
    shares = sorted(((seconds / report.tpot_s, cause) for cause, seconds in report.causes.items()), reverse=True)
    named = {BOUNDS[cause]: share for share, cause in shares if share >= WORTH_NAMING}
    named["the rest"] = max(1 - sum(named.values()), 0)
    percents = {name: int(100 * share) for name, share in named.items()}
    for name in sorted(named, key=lambda name: percents[name] - 100 * named[name])[: 100 - sum(percents.values())]:
        percents[name] += 1
    return f"A token's time goes to {listed([f'{name} {percent}%' for name, percent in percents.items() if percent])}."


def _held(report: ServingReport) -> str:
    memory, platform = report.memory, report.deployment.platform
    headroom = f", with {100 * platform.memory_margin:.3g}% kept free" if platform.memory_margin else ""
    return (
        f"{show_bytes(memory['weights'])} of weights, {show_bytes(memory['cache'])} of cache and "
        f"{show_bytes(memory['workspace'])} of workspace, where a {_chip(report.deployment)} has "
        f"{show_bytes(platform.budget_bytes)}{headroom}"
    )


def _memory(report: ServingReport) -> str:
    replicas = f", over {report.replicas:,} replicas" if report.replicas > 1 else ""
    return f"It holds {_held(report)}. The largest batch that fits is {report.max_batch:,}{replicas}."


def _cost(report: ServingReport) -> str:
    cost = report.usd_per_million_tokens
    priced = f", or {dollars(cost)}." if cost else ". Add --price_per_gpu_hour for dollars."
    hours = f"{report.gpu_hours_per_million_tokens:.3g} {_chip(report.deployment)}-hours"
    return f"A million output tokens take {hours}{priced}"


def _pool(report: ServingReport) -> Iterator[str]:
    deployment = report.deployment
    if deployment.pools == "separate":
        pool, chip = deployment.pool, _chip(deployment)
        replicas = counted(math.ceil(report.prefill_gpus / pool.layout.gpus), "replica")
        yield (
            f"Prefill takes {whole(report.prefill_gpus)} more {chip}s, {report.prefill_gpus / deployment.gpus:.2g} for "
            f"each that decodes, and they count in the throughput. Rounded up, that is {replicas} of "
            f"{counted(pool.layout.gpus, chip)} ({layout_text(pool.layout, deployment.service.model)}). "
            "A prompt's cache crosses in "
            f"{show_seconds(report.transfer_s)}."
        )


def _other_pools(best: ServingReport, other: ServingReport) -> str:
    pools = other.deployment.pools
    name = "A separate prefill pool" if pools == "separate" else f"Sharing the {_chip(other.deployment)}s"
    if not (other.fits and other.meets_limits):
        return f"{name} would not {'meet the limits' if other.fits else 'fit'}."
    return (
        f"{name} (--pools={pools}) would give {whole(other.tokens_per_s_per_gpu)} tokens/s a "
        f"{_chip(best.deployment)}, and {whole(other.tokens_per_s_per_user)} a user."
    )


def _does_not_fit(frontier: ServingFrontier) -> Iterator[str]:
    best, deployment = frontier.best, frontier.deployment
    if best.batch <= best.max_batch:
        pool = layout_text(deployment.pool.layout, deployment.service.model)
        yield f"The prefill pool's replica, {pool}, does not fit. Give --prefill_layout more {_chip(deployment)}s."
        return
    what = f"A batch of {deployment.batch:,} does not fit" if best.max_batch else "The model does not fit"
    yield f"{what}. The closest is {layout_of(best)}, which needs {_held(best)}."
    if best.max_batch:
        yield f"The largest batch that fits that layout is {best.max_batch:,}."
    if best.memory_bytes <= replace(deployment.platform, memory_margin=0).budget_bytes:
        yield "It fits only with less headroom than engines keep: lower --memory_margin."
    if frontier.fitting_gpus:
        yield f"It fits on {frontier.fitting_gpus:,} {_chip(deployment)}s."
    largest = "weight" if best.memory["weights"] > best.memory["cache"] else "cache"
    if getattr(deployment.service, f"{largest}_dtype") in ("bf16", "fp16", "fp32"):
        yield f"--{largest}_dtype=fp8 would shrink the largest part."
