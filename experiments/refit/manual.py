"""The table of fitted constants in the manual."""

from collections.abc import Iterable
from functools import reduce
from operator import getitem
from typing import Any

from .training import Ablation


def constants_table(fitted: dict[str, Any], ablations: Iterable[Ablation]) -> str:
    """Returns a Markdown table of each constant with its value, and the points of error that dropping it costs."""
    lines = ["| Constant | Value | Unit | Meaning | Time | Ranking |", "|---|--:|---|---|--:|--:|"]
    for constant, *growth in ablations:
        value: Any = reduce(getitem, constant.key, fitted)
        cells = [f"`{'.'.join(constant.key)}`", f"{value:.3g}", constant.unit, constant.meaning]
        lines.append(f"| {' | '.join(cells + [f'{100 * share:+.2f}' for share in growth])} |")
    return "\n".join(lines)
