"""How far a price can be trusted: the range of its time, and the band in which its memory is tight.

Both come from the errors on published runs whose source was left out of the fit.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Literal

from ..hardware.stack import FITTED
from .step import Price

Verdict = Literal["yes", "tight", "no"]

TOO_CLOSE: float = FITTED["error"]["ranking"]  # two layouts of one job within this share of each other are a tie
TRAITS = ("any", "model_parallel", "mixture", "fp8", "blackwell", "host_bound", "unknown_trainer")


def traits(price: Price) -> list[str]:
    """Returns those of `TRAITS` that one layout's job has. Each is a way in which a prediction can go wrong."""
    ledger, stack = price.ledger, price.stack
    has = {
        "any": True,
        "model_parallel": any(ledger.mesh.get(axis, 1) > 1 for axis in ("tp", "pp", "cp")),
        "mixture": _is_mixture(price),
        "fp8": any(each.dtype.startswith("f8") for each in ledger.kernels),
        "blackwell": price.cluster.gpu.architecture == "blackwell",
        "host_bound": price.host_bound,
        "unknown_trainer": stack.name == "generic" or bool(stack.like),
    }
    return [trait for trait in TRAITS if has[trait]]


def range_error(own_traits: Iterable[str], added: Mapping[str, float]) -> float:
    """Returns a job's error, as a share. What each trait adds is independent, so the logarithms add in quadrature."""
    return math.expm1(math.hypot(*(added[trait] for trait in own_traits)))


def time_error(price: Price) -> float:
    """Returns the share e for which one layout's step time t has the range from t / (1 + e) to t × (1 + e).

    About four in five published runs of the same kind lie in that range. A chip with errors of its own can widen it.
    """
    if price.ideal:
        return 0.0
    priced = max(range_error(traits(price), FITTED["error"]), price.cluster.gpu.time_error or 0.0)
    return math.hypot(priced, price.ledger.time_error)


def memory_kind(price: Price) -> str:
    """Returns the kind of job whose runs say how far its memory can be trusted, such as `jax mixture`."""
    return (price.stack.like or price.stack.name) + " mixture" * _is_mixture(price)


def memory_error(price: Price) -> float:
    """Returns the share by which real memory passes the predicted, in one of five runs of the same kind."""
    errors = FITTED["memory_error"]
    return math.hypot(errors.get(memory_kind(price), errors["any"]), price.ledger.memory_error)


def _is_mixture(price: Price) -> bool:
    ledger = price.ledger
    return any(each.grouped for each in ledger.kernels) or any(each.axes == ("ep",) for each in ledger.collectives)


def tight_bytes(price: Price) -> float:
    """Returns the predicted memory above which a run may not fit after all."""
    return price.capacity_bytes / (1 + memory_error(price))


def fit_verdict(price: Price, memory_margin: float = 0.0) -> Verdict:
    """Returns whether one layout fits, or `tight` if its memory is too near the capacity, on either side, to tell.

    Args:
        price: The layout on its cluster.
        memory_margin: The share of the GPU's memory that has to stay free.
    """
    needed = price.memory_bytes + memory_margin * price.cluster.gpu.memory_bytes
    if needed <= tight_bytes(price):
        return "yes"
    return "tight" if needed <= price.capacity_bytes * (1 + FITTED["memory_error"]["median"]) else "no"
