"""Pages, plots and timelines. Each loads its libraries only when it is asked for."""

from roofline.report import Report

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def trace_json(report: Report) -> str:
    from experiments.visuals import trace

    return trace.trace_json(report)
