"""What `serve` says about its result."""

import math
from collections.abc import Iterator, Sequence

from meshlens.render.words import counted, hardware_text, listed, whole
from meshlens.roofline.serving.passes import layout_text
from meshlens.roofline.serving.service import FORMATS
from meshlens.roofline.serving.steady import Deployment
from meshlens.roofline.units import show_bytes, show_seconds

from .result import Frontier, Serving, ServingReport

# Names and phrases that the parts of the serving view share.


BOUNDS = {
    "weights": "weights",
    "kv_cache": "KV cache",
    "compute": "compute",
    "network_bandwidth": "network bandwidth",
    "network_latency": "network latency",
    "overhead": "overheads",
}


def dollars(usd: float) -> str:
    """Writes a price, with three figures if it is under a dollar."""
    return f"${usd:,.2f}" if usd >= 1 else f"${usd:#.3g}"


def layout_of(report: ServingReport) -> str:
    """Writes a report's layout as `--layout` reads it."""
    return layout_text(report.layout, report.deployment.service.model)


def chips_text(deployment: Deployment) -> str:
    """Names the GPUs that decode, as in `8 × H100 (h100)`."""
    return hardware_text(deployment.gpus, deployment.platform.cluster)


def deployment_name(deployment: Deployment, among: Sequence[ServingReport]) -> str:
    """Names a deployment by what tells it from those of the other reports."""
    others = [each.deployment for each in among]
    words = [f"{deployment.gpus:,} × {deployment.platform.cluster.name}"]
    if len({each.service.weight_dtype for each in others}) > 1:
        words.append(deployment.service.weight_dtype)
    if len({each.pools for each in others}) > 1:
        words.append(deployment.pools)
    return ", ".join(words)


WORTH_NAMING = 0.05  # of the time per token
STEADY_STATE = (
    "This is a steady state, not a request scheduler: all requests have the same lengths, the batch is always full, "
    "and the time to first token has no queue in it."
)
IDEAL = (
    "--ideal takes peak rates and no latency, and gives the bare decode step, which no prefill interrupts. On shared "
    "GPUs, throughput and cost leave prefill out too."
)


def service_text(serving: Serving) -> str:
    """Says what is served, in the words that hold for every frontier."""
    deployments = [frontier.deployment for frontier in serving.frontiers]
    service, pools = deployments[0].service, {each.pools for each in deployments}
    weights = " or ".join(dict.fromkeys(each.service.weight_dtype for each in deployments))
    dense = service.weight_dtype_of(routed=False)
    if weights == service.weight_dtype != dense:
        weights = f"{weights} experts, other {dense}"
    arranged = {"shared": "; prefill and decode on shared GPUs", "separate": "; prefill on a pool of its own"}
    return (
        f"{service.prompt_len:,} tokens in and {service.output_len:,} out; {weights} weights; "
        f"{service.cache_dtype} cache of {show_bytes(serving.report.cache_bytes_per_token)} a token"
        f"{arranged[pools.pop()].replace('GPU', _chip(deployments[0])) if len(pools) == 1 else ''}"
    )


def answer(serving: Serving) -> list[str]:
    """Returns the verdict on one frontier, and then its reasons."""
    (frontier,) = serving.frontiers
    best = frontier.best
    if not best.fits:
        return list(_does_not_fit(frontier))
    lines = [_verdict(frontier), _times(best), _causes(best), _memory(best), _cost(best), *_pool(best)]
    if other := serving.other_pools:
        lines.append(_other_pools(best, other))
    deployment = frontier.deployment
    if math.isinf(deployment.max_tpot_s) and not deployment.batch and len(frontier.reports) > 1:
        fastest = frontier.reports[-1]
        lines.append(
            f"A user can get up to {whole(fastest.tokens_per_s_per_user)} tokens/s, at "
            f"{whole(fastest.tokens_per_s_per_gpu)} a {_chip(deployment)}. Choose a point between with --max_tpot."
        )
    return lines


def comparison(serving: Serving) -> list[str]:
    """Returns the verdict on several frontiers, and then how each of the others stands beside the best."""
    leaders = [frontier.best for frontier in serving.frontiers]
    best, (first, *others) = serving.report, serving.frontiers

    def named(frontier: Frontier, text: str) -> str:
        return f"{deployment_name(frontier.deployment, leaders)}: {text}"

    def beside(frontier: Frontier) -> str:
        if frontier.status != "ok":
            return " ".join(_does_not_fit(frontier)) if frontier.status == "does_not_fit" else _verdict(frontier)
        report = frontier.best
        ratio = report.tokens_per_s_per_gpu / best.tokens_per_s_per_gpu
        text = f"{ratio:.2g} times the tokens a {_chip(frontier.deployment)}"
        if report.usd_per_million_tokens and best.usd_per_million_tokens:
            text += f", at {report.usd_per_million_tokens / best.usd_per_million_tokens:.2f} times the cost"
        return f"{text}."

    lead = [named(first, _verdict(first)), _cost(best)] if first.status == "ok" else [named(first, beside(first))]
    return [*lead, *(named(each, beside(each)) for each in others)]


def notes(serving: Serving) -> list[str]:
    """Returns what a reader of the numbers has to know."""
    deployment = serving.report.deployment
    service, lines = deployment.service, [STEADY_STATE]
    if deployment.platform.ideal:
        lines.append(IDEAL)
    widths = {FORMATS[each.deployment.service.weight_dtype].bits for each in serving.frontiers}
    if (released := service.model.released_dtype) and widths == {16}:
        lines.append(f"These weights are in 16 bits. For the released checkpoint's, give --weight_dtype={released}.")
    if 0 < service.model.positions < service.total_len:
        lines.append(f"{service.model.name} has learned only {service.model.positions:,} positions: too few for this.")
    for frontier in serving.frontiers:
        lines += [f"A step did not compile, so its points keep their formulas: {why}" for why in frontier.failures]
        lines += () if deployment.platform.ideal else _thin_evidence(frontier.best)
    if len({report.source for report in serving.reports}) > 1:
        lines.append("The order is that of the formulas, which only some of the points have been compiled to confirm.")
    return list(dict.fromkeys(lines))


def _thin_evidence(report: ServingReport) -> Iterator[str]:
    gpu = report.deployment.platform.cluster.gpu
    if not gpu.measured:
        yield f"No measurement stands behind the efficiencies of the {gpu.name}, so its range is wider."
    if gpu.architecture == "tpu" and report.deployment.service.model.experts:
        yield "The one mixture that has been measured on TPUs took 1.4 to 2 times as long as predicted."
    if gpu.architecture == "cdna" and FORMATS[report.deployment.service.weight_dtype].bits == 16:
        yield "All measured points on AMD's GPUs are in fp8. At small batches, 16 bits may be faster than predicted."
    if report.layout.pp > 1:
        yield "No measured point has a pipeline. Its stages are taken to be evenly busy, even while prompts pass."


def _chip(deployment: Deployment) -> str:
    return deployment.platform.cluster.words.chip


def _limits(deployment: Deployment) -> str:
    limits = {"to the first token": deployment.max_ttft_s, "a token": deployment.max_tpot_s}
    given = [f"{show_seconds(seconds)} {what}" for what, seconds in limits.items() if math.isfinite(seconds)]
    return listed(given) if given else ""


def _verdict(frontier: Frontier) -> str:
    best, limits = frontier.best, _limits(frontier.deployment)
    point = f"{layout_of(best)} at a batch of {best.batch:,}"
    if not best.meets_limits:
        times = f"{show_seconds(best.ttft_s)} to the first token and {show_seconds(best.tpot_s)} a token"
        return f"Nothing meets {limits}. The closest is {point}, with {times}."
    rates = f"{whole(best.tokens_per_s_per_gpu)} tokens/s a {_chip(frontier.deployment)}"
    opening = f"Within {limits}, " if limits else ""
    others = [each.tokens_per_s_per_gpu for each in frontier.reports[1:] if each.fits and each.meets_limits]
    most = "the most, " if others and max(others) <= best.tokens_per_s_per_gpu else ""
    return f"{opening}{point} gives {most}{rates}, and {whole(best.tokens_per_s_per_user)} a user."


def _times(report: ServingReport) -> str:
    low_s, high_s = report.tpot_range_s
    likely = f" (likely {show_seconds(low_s)} to {show_seconds(high_s)})" if high_s > low_s else ""
    text = f"The first token takes {show_seconds(report.ttft_s)}, and each other {show_seconds(report.tpot_s)}{likely}."
    if report.deployment.pools == "shared" and report.decode_step_s < (1 - WORTH_NAMING) * report.tpot_s:
        text += f" With no prefill to interrupt it, a decode step takes {show_seconds(report.decode_step_s)}."
    return text


def _causes(report: ServingReport) -> str:
    shares = sorted(((seconds / report.tpot_s, cause) for cause, seconds in report.causes.items()), reverse=True)
    named = [f"{BOUNDS[cause]} {share:.0%}" for share, cause in shares if share >= WORTH_NAMING]
    return f"A token's time goes to {listed(named)}."


def _held(report: ServingReport) -> str:
    memory, deployment = report.memory, report.deployment
    return (
        f"{show_bytes(memory['weights'])} of weights, {show_bytes(memory['cache'])} of cache and "
        f"{show_bytes(memory['workspace'])} to work in, where a {_chip(deployment)} has "
        f"{show_bytes(deployment.platform.capacity_bytes)}"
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


def _does_not_fit(frontier: Frontier) -> Iterator[str]:
    best, deployment = frontier.best, frontier.deployment
    if best.batch <= best.max_batch:
        pool = layout_text(deployment.pool.layout, deployment.service.model)
        yield f"The prefill pool's replica, {pool}, does not fit. Give --prefill_layout more {_chip(deployment)}s."
        return
    what = f"A batch of {deployment.batch:,} does not fit" if best.max_batch else "The model does not fit"
    yield f"{what}. The closest is {layout_of(best)}, which needs {_held(best)}."
    if best.max_batch:
        yield f"The largest batch that fits that layout is {best.max_batch:,}."
    if frontier.fitting_gpus:
        yield f"It fits on {frontier.fitting_gpus:,} {_chip(deployment)}s."
    largest = "weight" if best.memory["weights"] > best.memory["cache"] else "cache"
    if getattr(deployment.service, f"{largest}_dtype") in ("bf16", "fp16", "fp32"):
        yield f"--{largest}_dtype=fp8 would shrink the largest part."
