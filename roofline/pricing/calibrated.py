"""The constants that are fitted to a user's own steps, and the range of a prediction that rests on those steps."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..hardware.stack import Stack
from ..hardware.stack_file import SHARES, Evidence, Reference
from ..units import Amount
from .step import Price


class Adjustment(NamedTuple):
    """One factor by which a user's software may differ from a shipped stack.

    Attributes:
        fields: The constants of `Stack` that it multiplies.
        spread: The standard deviation of its logarithm among the families of published runs.
    """

    fields: tuple[str, ...]
    spread: float


ADJUSTMENTS = {
    "matmul": Adjustment(("matmul",), 0.07),
    "fp8": Adjustment(("fp8",), 0.15),
    "experts": Adjustment(("experts",), 0.2),
    "attention": Adjustment(("attention", "attention_ampere"), 0.15),
    "elementwise": Adjustment(("elementwise", "fusions"), 0.25),
    "network": Adjustment(("network",), 0.4),
    "overlap": Adjustment(SHARES, 0.8),
    "dispatch": Adjustment(("dispatch_s",), 0.12),
    "slowdown": Adjustment(("slowdown",), 0.04),
}

NEAR_ERROR = 0.06  # the range, as a logarithm, for a job just like one that was measured
# A job is unlike a measured one when the constants' spreads would move their step times apart by this logarithm, when
# it has so many doublings more or fewer GPUs, or when it runs on another chip.
UNLIKE_SENSITIVITY, UNLIKE_DOUBLINGS = 0.1, 6

_NUDGE = 0.02


def adjusted(stack: Stack, factors: Mapping[str, Amount]) -> Stack:
    """Returns the stack with factors of `ADJUSTMENTS` applied, which may be columns of trial values.

    A factor multiplies the odds of a share, which so stays between 0 and 1.
    """
    values = {}
    for name, factor in factors.items():
        for field in ADJUSTMENTS[name].fields:
            value = getattr(stack, field)
            values[field] = value * factor / (1 - value + value * factor) if field in SHARES else value * factor
    return replace(stack, **values)


def reference(price: Price) -> Reference:
    """Returns what tells one layout's job from others: its chip, its size, and what its time depends on."""
    nudges = np.exp(_NUDGE * np.eye(len(ADJUSTMENTS) + 1))[..., None]
    nudged = adjusted(price.stack, dict(zip(ADJUSTMENTS, nudges, strict=False)))
    *times_s, usual_s = np.ravel(replace(price, stack=nudged).step_time_s) + 1e-30
    slopes = (round(math.log(time_s / usual_s) / _NUDGE, 3) for time_s in times_s)
    felt = tuple((name, slope) for name, slope in zip(ADJUSTMENTS, slopes, strict=True) if slope)
    return Reference(price.cluster.gpu.name, int(price.gpus), felt)


def unlikeness(job: Reference, measured: Reference) -> float:
    """Returns 0 for two jobs that are alike, and up to 1 for those where one says nothing about the other."""
    own, other = dict(job.sensitivities), dict(measured.sensitivities)
    apart = [(own.get(name, 0) - other.get(name, 0)) * spread for name, (_, spread) in ADJUSTMENTS.items()]
    doublings = math.log2(job.gpus / measured.gpus)
    distance = math.hypot(
        math.hypot(*apart) / UNLIKE_SENSITIVITY, doublings / UNLIKE_DOUBLINGS, job.gpu != measured.gpu
    )
    return -math.expm1(-(distance**2))


def calibrated_range(price: Price, evidence: Evidence, usual: tuple[float, float]) -> tuple[float, float, str]:
    """Returns (faster, slower, basis) of a step's `TimeRange` on a calibrated stack.

    With u the job's `unlikeness` to the nearest measured one, and all errors as logarithms, each side is

        √((1 − u) × NEAR_ERROR² + u × (usual² + error_before²) + error_after²)

    So a job unlike any measured one gets more than the `usual` range of the shipped stack: the correction may not hold.
    """
    job = reference(price)
    unlike = min(unlikeness(job, measured) for measured in evidence.jobs)
    near = (1 - unlike) * NEAR_ERROR**2 + evidence.error_after**2
    far = (unlike * (math.log1p(side) ** 2 + evidence.error_before**2) for side in usual)
    faster, slower = (math.expm1(math.sqrt(near + side)) for side in far)
    if unlike < 0.5:
        return faster, slower, f"The range rests on your own steps in {price.stack.name}, which are like this one."
    advice = "Measure one nearer to it in its chip, its size and its layout."
    return faster, slower, f"The range is wide because the steps in {price.stack.name} are unlike this one. {advice}"
