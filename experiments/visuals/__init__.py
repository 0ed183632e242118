"""Pages, plots and timelines. Each loads its libraries only when it is asked for.

A view turns a command's JSON document into blocks (charts, tables, notes), which the page and the plot both draw.
"""

from collections.abc import Sequence
from typing import Any

from roofline.report import Report
from roofline.search import EVERYTHING, Space

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def page_html(command: str, document: dict[str, Any]) -> str:
    from experiments.visuals import page, views

    return page.render(views.VIEWS[command](document))


def plot_bytes(command: str, document: dict[str, Any], suffix: str) -> bytes:
    from experiments.visuals import plot, views

    return plot.render(views.VIEWS[command](document), suffix)


def trace_json(report: Report) -> str:
    from experiments.visuals import trace

    return trace.trace_json(report)


def regime_map(reports: Sequence[Report], space: Space = EVERYTHING) -> dict[str, Any]:
    from experiments.visuals import regimes

    return regimes.regime_map(reports, space)
