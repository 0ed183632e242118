"""What a remedy is worth: the step's time now, less its time with the ledger mended."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..report import Finding, Report
from ..units import show_seconds

# Waste is worth a finding when it keeps a GPU or a link busy for this share of the step, however short the step is.
WORTH_TELLING = 0.03


def saving_s(report: Report, **mended: Any) -> float:
    """Returns the seconds that a step would gain if the ledger's fields had the `mended` values."""
    price = replace(report.price, ledger=replace(report.ledger, **mended))
    return max(report.step_time_s - float(price.step_time_s), 0.0)


def finding(
    report: Report, kind: str, problem: str, remedy: str, *, where: str, axes: tuple[str, ...], cost_s: float
) -> Finding:
    """Returns a finding whose message gives the problem, what it costs a step, and the remedy."""
    cost = "Other work hides its time for now."
    if cost_s > 0:
        cost = f"It costs {show_seconds(cost_s)} a step ({cost_s / report.step_time_s:.0%})."
    return Finding(kind, f"{problem} {cost} {remedy}", where, axes, cost_s)


def named(axes: Iterable[str]) -> str:
    """Returns mesh axes as a message names them, such as `data × model`."""
    return " × ".join(axes) or "the mesh"
