"""Solves for whatever the request leaves out: the days, the GPUs, the tokens or the model."""

import math
from dataclasses import dataclass, replace

from roofline.errors import InputError
from roofline.planning.request import Request
from roofline.planning.run import GUESSED_MFU, Run, Setup
from roofline.planning.scaling import NODE, Scaling
from roofline.units import DAY_S

CURVE_BELOW = 8  # a curve starts at this many times fewer GPUs than the run has
CLOSE_ENOUGH = 0.03  # the loss is flat around the compute-optimal size
MOST_ROUNDS = 3


@dataclass(frozen=True)
class Plan:
    request: Request  # as it was asked
    run: Run
    scaling: Scaling | None = None


def make_plan(request: Request, *, curve: bool = False) -> Plan:
    """With `curve`, also the same run on fewer and more GPUs, which a deadline search has anyway."""
    if request.tokens and request.deadline_days and request.question == "deadline":
        scaling = Scaling(request, request.tokens)
        return Plan(request, scaling.fewest(request.deadline_days), scaling)
    if request.question == "model":
        run = _best_model(request, _gpus(request))
    else:
        setup = Setup(request, _gpus(request))
        run = Run(setup, request.tokens or _tokens_within_limits(setup))
    if not curve or request.layout:
        return Plan(request, run)
    scaling = Scaling(run.setup.request, run.tokens)
    scaling.climb(run.setup.gpus / CURVE_BELOW)
    scaling.on(run.setup.gpus)
    return Plan(request, run, scaling)


def _gpus(request: Request) -> int:
    """Unless given: a round number that spends the budget by the deadline, or else one NVLink domain."""
    if request.gpus:
        return request.gpus
    if request.gpu_hours and request.deadline_days:
        needed = max(request.gpu_hours / (24 * request.deadline_days), 1)
        unit = max(2 ** (int(needed).bit_length() - 3), NODE if needed > NODE else 1)
        return math.ceil(needed / unit) * unit
    return request.cluster.gpus_used or request.cluster.domain


def _days_within_limits(request: Request, gpus: int) -> float:
    return min(request.deadline_days or math.inf, (request.gpu_hours or math.inf) / 24 / gpus)


def _tokens_within_limits(setup: Setup) -> float:
    """Time that is lost to failures counts against the limits. A short run's share of it depends on its length."""
    request, days = setup.request, _days_within_limits(setup.request, setup.gpus)
    low, high = 1.0, min(setup.tokens_per_s * DAY_S * days, (request.budget_flops or math.inf) / setup.flops_per_token)
    if high < low or Run(setup, low).days_with_failures > days:
        raise InputError(
            f"On {setup.gpus:,} GPUs, these limits leave no time to train, once checkpoints and failures are counted. "
            "Raise the budget or the deadline, or use fewer GPUs."
        )
    for _ in range(60):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if Run(setup, middle).days_with_failures <= days else (low, middle)
    return math.floor(low)


def _best_model(request: Request, gpus: int) -> Run:
    """The compute-optimal size or, if the tokens are given, the largest. Speed depends on size, so it takes rounds."""

    def size(flops: float) -> float:
        params = flops / 6 / request.tokens if request.tokens else math.sqrt(flops / 6 / request.tokens_per_param)
        return float(f"{params:.3g}")

    rate = (request.mfu or GUESSED_MFU) * gpus * request.cluster.gpu.bf16_flops
    params = size(min(rate * DAY_S * _days_within_limits(request, gpus), request.budget_flops or math.inf))
    for _ in range(MOST_ROUNDS):
        setup = Setup(replace(request, params=params), gpus)
        run = Run(setup, _tokens_within_limits(setup))
        params = size(run.total_flops)
        if abs(params / setup.params - 1) < (1e-3 if request.mfu else CLOSE_ENOUGH):
            break
    return run
