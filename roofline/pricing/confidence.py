"""How far a price can be trusted: the likely range of its step time, and the band in which its memory is tight.

`python -m experiments.refit` sets both from the errors on published runs. docs/accuracy.md has the evidence.
"""

import math
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from ..hardware.stack import FITTED
from .calibrated import calibrated_range
from .step import Price

Verdict = Literal["yes", "tight", "no"]

TOO_CLOSE: float = FITTED["ranking"]["too_close"]  # two layouts of one job within this share of each other are a tie
LEAST_MEMORY_ERROR = 0.1  # most compiled steps lie within this share of the formulas' memory
_NARROWED = "`meshlens calibrate --runs` narrows it, from a few measured steps of your own."


class TimeRange(NamedTuple):
    """A step time t likely lies from t / (1 + faster) to t × (1 + slower).

    Attributes:
        basis: A sentence that says what evidence the range rests on.
    """

    faster: float
    slower: float
    basis: str = ""


def is_moe(price: Price) -> bool:
    """Returns whether the step routes tokens to experts."""
    ledger = price.ledger
    in_kernels = any(kernel.grouped or kernel.name == "routing" for kernel in ledger.kernels)
    return in_kernels or any(collective.axes == ("ep",) for collective in ledger.collectives)


def platform(price: Price) -> str:
    """Returns the software and the hardware whose published runs bear on a price, such as `jax on hopper`."""
    return f"{price.stack.profile} on {price.cluster.gpu.architecture}"


def range_case(price: Price, well_measured: Collection[str]) -> str:
    """Returns which of the three ranges in fitted.toml a price gets.

    Args:
        price: One layout on its cluster and stack.
        well_measured: The platforms on which several sources have measured dense models, and agree.
    """
    if price.stack.unknown_trainer:
        return "unknown"
    return "familiar" if platform(price) in well_measured and not _varying_steps(price) else "varied"


def _varying_steps(price: Price) -> str:
    """Names the kind of step that this is, if trainers differ much in it even on well-measured hardware."""
    kernels = price.ledger.kernels
    kinds = {
        "MoE steps": is_moe(price),
        "LoRA steps": any("adapter" in kernel.name or "adapter" in kernel.scope for kernel in kernels),
        "int8 steps": any(kernel.dtype == "s8" and kernel.kind == "matmul" for kernel in kernels),
        "steps that wait for kernel launches": price.host_bound,
    }
    return next((kind for kind, holds in kinds.items() if holds), "")


def time_range(price: Price) -> TimeRange:
    """Returns the range that holds four in five real step times, for one layout.

    It is that of the price's case, at least that of a chip with no measured run, and wider by the error of the route
    that filled the ledger.
    """
    if price.ideal:
        return TimeRange(0.0, 0.0)
    case = range_case(price, FITTED["range"]["well_measured"])
    least, route = price.cluster.gpu.time_error, price.ledger.time_error
    faster, slower = (math.hypot(max(FITTED["range"][case][side], least), route) for side in ("faster", "slower"))
    if price.stack.evidence:
        return TimeRange(*calibrated_range(price, price.stack.evidence, (faster, slower)))
    return TimeRange(faster, slower, f"{_basis(price, case)} {_NARROWED}")


def _basis(price: Price, case: str) -> str:
    stack, gpu = price.stack, price.cluster.gpu
    if case == "unknown":
        return "The range is wide, and leans slower, because no published run stands behind this trainer."
    if case == "familiar" and gpu.measured:
        return f"The range rests on published runs of the {stack.profile} stack on chips like the {gpu.name}."
    if not gpu.measured or platform(price) not in FITTED["range"]["well_measured"]:
        runs = f"few published runs have the {stack.profile} stack on the {gpu.name}"
        return f"The range is wide because {runs}, or those disagree."
    return f"The range is wide because {_varying_steps(price)} vary much between trainers and their releases."


def memory_kind(price: Price) -> str:
    """Returns the kind of job whose runs say how far its memory can be trusted, such as `jax moe`."""
    name = "generic" if price.stack.unknown_trainer else price.stack.profile
    return f"{name} moe" if is_moe(price) else name


def memory_error(price: Price, bands: Mapping[str, float] = FITTED["memory_error"]) -> float:
    """Returns the share by which real memory may pass the predicted. A user's own program hides no trainer's habits."""
    kind = "" if price.ledger.own_program else memory_kind(price)
    band = max(bands.get(name, LEAST_MEMORY_ERROR) for name in (kind, kind.removesuffix(" moe")))
    return math.hypot(band, price.ledger.memory_error)


def tight_bytes(price: Price) -> float:
    """Returns the predicted memory above which a run may not fit after all."""
    return price.capacity_bytes / (1 + memory_error(price))


def fit_verdict(price: Price, bands: Mapping[str, float] = FITTED["memory_error"]) -> Verdict:
    """Returns whether one layout fits, or `tight` if its memory is too near the capacity, on either side, to tell.

    Args:
        price: The layout on its cluster.
        bands: For each `memory_kind`, the share by which real memory may pass the predicted.
    """
    needed = price.memory_bytes
    if needed * (1 + memory_error(price, bands)) <= price.capacity_bytes:
        return "yes"
    over = math.hypot(LEAST_MEMORY_ERROR, price.ledger.memory_error)
    return "tight" if needed <= price.capacity_bytes * (1 + over) else "no"
