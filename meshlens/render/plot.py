"""A view's main figure as a picture, drawn by Matplotlib."""

import io
import textwrap
import warnings
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import FuncFormatter
from matplotlib.transforms import ScaledTranslation

from meshlens.roofline.units import show_count, spread

from .blocks import BARS_SHOWN, INK, Axis, Bars, Chart, Curves, Fill, Tiles, View, in_rows
from .words import printable

# Lengths are in inches.
PANEL_WIDTH, LINE = 7.0, 0.19
LETTERS_ACROSS = 13.0  # of a caption, in an inch
MUTED = "#5a6473"
SHAPES = {"circle": "o", "square": "s", "triangle": "^", "diamond": "D", None: ""}
STYLE: dict[str, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # a name with dollar signs stays as it is
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.axisbelow": True,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": INK,
    "grid.color": "#e8ebef",
    "hatch.color": "white",
    "svg.fonttype": "none",
    "svg.hashsalt": "meshlens",
    "pdf.fonttype": 42,
} | {f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")}

Key = tuple[str, Any]  # a legend's label and handle


def render(view: View, suffix: str) -> bytes:
    """Returns the file of the view's figure, in the format that `suffix` names."""
    # The user's own matplotlibrc could ask for LaTeX, or for a dark background.
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        picture = io.BytesIO()
        figure(view).savefig(picture, format=suffix.lstrip("."), dpi=130)
    return picture.getvalue()


def figure(view: View) -> Figure:
    """Lays out the view's title, verdict and charts as one Matplotlib figure."""
    rows = in_rows(view.figure)
    width = PANEL_WIDTH * (2 if len(view.figure) > 1 else 1.4)
    answer = _wrapped(view.answer[0], width * 0.8)
    subtitle = _wrapped(view.subtitle, width)
    heights = [0.55 + LINE * (len(answer) + len(subtitle)), *(max(map(_height, row)) for row in rows)]
    drawn = Figure(figsize=(width, sum(heights)), layout=ConstrainedLayoutEngine(w_pad=0.14, h_pad=0.08))
    heading, *bands = drawn.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    below = _write(heading, heights[0], 0.15, [_text(view.title, 90)], size=15, weight="bold") + 0.13
    below = _write(heading, heights[0], below, subtitle, color=MUTED)
    _write(heading, heights[0], below + 0.05, answer, size=10.5)
    for band, row in zip(bands, rows, strict=True):
        captions = [_wrapped(chart.caption, width / len(row) - 2.2) for chart in row]
        for axes, chart, caption in zip(band.subplots(1, len(row), squeeze=False)[0], row, captions, strict=True):
            _panel(axes, chart, width / len(row), caption + [""] * (max(map(len, captions)) - len(caption)))
    return drawn


def _height(chart: Chart) -> float:
    if isinstance(chart, Bars):
        return 1.9 + len(_bar_rows(chart)) * (0.24 if chart.stacked else 0.16 * len(chart.fills) + 0.1)
    return 4.8 - chart.wide if isinstance(chart, Curves) else 2.0 + 0.27 * len(chart.rows)


def _write(heading: Any, height: float, top: float, lines: list[str], **font: Any) -> float:
    heading.text(0.01, 1 - top / height, "\n".join(lines), va="top", **font)
    return top + LINE * len(lines)


def _panel(axes: Axes, chart: Chart, width: float, caption: list[str]) -> None:
    axes.tick_params(length=0, which="both")
    if isinstance(chart, Bars):
        keys = _bars(axes, chart)
    else:
        keys = _curves(axes, chart) if isinstance(chart, Curves) else _tiles(axes, chart)
    keys = [(_text(name, 40), handle) for name, handle in keys if name]
    axes.set_title(_text(chart.title, 60), loc="left", weight="bold", size=11, pad=10 + 10.5 * len(caption))
    axes.annotate("\n".join(caption), (0, 1), (0, 5), "axes fraction", "offset points", color=MUTED, size=8.5)
    if keys:
        across = int((width - 2) * LETTERS_ACROSS // (max(len(name) for name, _ in keys) + 6))
        below = axes.transAxes + ScaledTranslation(0, -0.47, axes.figure.dpi_scale_trans)
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
        labels, handles = zip(*keys, strict=True)
        axes.legend(handles, labels, ncols=max(across, 1), frameon=False, columnspacing=1.2, handlelength=1.4, **place)


def _bar_rows(chart: Bars) -> list[int]:
    return spread(len(chart.labels), BARS_SHOWN if chart.linked else len(chart.labels))


def _bars(axes: Axes, chart: Bars) -> list[Key]:
    shown = _bar_rows(chart)
    rows, keys = np.arange(len(shown)), []
    ends = np.zeros((2, len(shown)))  # of the stacks to the right of zero and to its left
    thickness = 0.72 / (1 if chart.stacked else len(chart.fills))
    for at, fill in enumerate(chart.fills):
        values = np.take(fill.values, shown)
        middle = rows if chart.stacked else rows - 0.36 + (at + 0.5) * thickness
        axes.barh(middle, values, thickness, np.where(values < 0, ends[1], ends[0]), **_filled(fill))
        ends += np.array([np.maximum(values, 0), np.minimum(values, 0)]) * chart.stacked
        keys.append((fill.name if values.any() else "", Patch(**_filled(fill))))
    if chart.limits:
        axes.vlines(np.take(chart.limits, shown), rows - 0.5, rows + 0.5, INK, linewidth=1.5)
    axes.set_xlim(1.05 * ends.min(), min(axes.get_xlim()[1], chart.cut_at or np.inf))
    axes.set(ylim=(len(shown) - 0.5, -0.5), xlabel=f"{chart.quantity} ({chart.unit})")
    axes.set_yticks(rows, [_text(chart.labels[row], 44) for row in shown])
    axes.xaxis.set_major_formatter(FuncFormatter(_tick))
    axes.grid(axis="x")
    for at, row in enumerate(shown if chart.totals else []):
        axes.annotate(chart.totals[row], (1, at), (5, 0), ("axes fraction", "data"), "offset points", va="center")
    return [*keys, (chart.limit_name, Line2D([], [], c=INK))]


def _filled(fill: Fill) -> dict[str, Any]:
    return {"facecolor": fill.color, "hatch": "////" if fill.hatched else "", "edgecolor": "white", "linewidth": 0.4}


def _curves(axes: Axes, chart: Curves) -> list[Key]:
    keys = []
    for series in chart.series:
        xs, ys = [point.x for point in series.points], [point.y for point in series.points]
        width = series.weight * (1 if series.line == "dashed" else 1.6)
        line: dict[str, Any] = {"c": series.color, "ls": series.line or "", "lw": width}
        axes.plot(xs, ys, **line)
        if series.marker and series.points:
            faces = ["white" if point.hollow else series.color for point in series.points]
            size, alpha = (16, 0.65) if len(xs) > 30 else (32 if len(xs) > 1 else 64 * series.weight, 1)
            axes.scatter(
                xs, ys, size, faces, marker=SHAPES[series.marker], edgecolors=series.color, alpha=alpha, zorder=3
            )
        for point in (point for point in series.points if point.tag):
            axes.annotate(_text(point.tag, 40), (point.x, point.y), (0, 6), textcoords="offset points", ha="center")
        keys.append((series.name, Line2D([], [], marker=SHAPES[series.marker], **line)))
    _scale(axes, "x", chart.x)
    _scale(axes, "y", chart.y)
    axes.grid()
    return keys


def _scale(axes: Axes, side: str, axis: Axis) -> None:
    axes.set(**{f"{side}scale": "log" if axis.log else "linear"})
    if axis.ticks:
        axes.set(**{f"{side}ticks": axis.ticks})
    axes.set(**{f"{side}lim": (axis.low, axis.high), f"{side}label": axis.label})
    getattr(axes, f"{side}axis").set_major_formatter(FuncFormatter(_tick))
    axes.minorticks_off()


def _tiles(axes: Axes, chart: Tiles) -> list[Key]:
    for y, row in enumerate(chart.tiles):
        for x, tile in enumerate(row):
            if tile:
                axes.add_patch(Rectangle((x, y), 1, 1, facecolor=tile.color, edgecolor="white", linewidth=1.5))
                axes.text(x + 0.5 + tile.shift, y + 0.5, tile.text, ha="center", va="center_baseline", in_layout=False)
    edges = [edge for y in range(len(chart.boundary)) for edge in (y, y + 1)]
    (boundary,) = axes.plot(np.repeat(chart.boundary, 2), edges, c=INK, lw=2, clip_on=False, in_layout=False)
    axes.set(xlim=(0, len(chart.columns)), ylim=(len(chart.rows), 0), xlabel=chart.label)
    axes.set_xticks(np.arange(len(chart.columns)) + 0.5, chart.columns)
    axes.set_yticks(np.arange(len(chart.rows)) + 0.5, [_text(label, 44) for label in chart.rows])
    return [*((fill.name, Patch(facecolor=fill.color)) for fill in chart.legend), (chart.boundary_name, boundary)]


def _tick(value: float, _position: int) -> str:
    return f"{value:,.5g}" if abs(value) < 1e5 else show_count(value)


def _text(text: str, longest: int = 400) -> str:
    """One line that any font and file format can hold."""
    line = printable(text.encode(errors="replace").decode()).replace("\n", " ")
    return line if len(line) <= longest else line[: longest - 1] + "…"


def _wrapped(text: str, width: float) -> list[str]:
    return textwrap.wrap(_text(text), int(width * LETTERS_ACROSS))
