"""Writes a result as JSON, CSV, a page, a plot or a trace."""

import csv
import dataclasses
import io
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meshlens.roofline.errors import InputError
from meshlens.roofline.io import write_atomically
from meshlens.roofline.report import Report
from meshlens.roofline.result import Json

from .blocks import View
from .progress import tell
from .words import printable

# Writes results as JSON and as CSV.


def jsonable(value: Any) -> Any:
    """Returns the value in JSON's own types. A dataclass becomes an object, and a number that is not finite null."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {field.name: jsonable(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return jsonable(value.tolist()) if hasattr(value, "tolist") else value


def json_text(value: Any, indent: str = "") -> str:
    """Writes JSON with one record a line, which is easier to read and quicker to write than one number a line."""
    inner = indent + "  "
    if _is_records(value):
        return "[\n" + ",\n".join(inner + json_text(item, inner) for item in value) + f"\n{indent}]"
    if isinstance(value, dict) and (not indent or any(map(_is_records, value.values()))):
        members = (f"{inner}{json.dumps(str(key))}: {json_text(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(members) + f"\n{indent}}}"
    return json.dumps(value, allow_nan=False)


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def csv_text(rows: Sequence[Json], first: Sequence[str] = ()) -> str:
    """Writes the columns `first`, and then every other column that some row has."""
    columns = list(dict.fromkeys([*first, *(column for row in rows for column in row)]))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in jsonable(rows))
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        value = "+".join(map(str, value))
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


# Writes a result to a file: as a page, a plot, JSON or CSV. Each renderer loads only when it is asked for.


PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def save(path: Path, content: str | bytes) -> None:
    """Writes a file atomically, and says so."""
    write_atomically(path, content)
    tell(f"Wrote {path}")


def save_view(view: View, *, html: Path | None = None, plot: Path | None = None) -> None:
    """Writes a view as a page, as a plot or as both."""
    if html:
        from .page.writer import render

        save(html, render(view))
    if plot and not view.figure:
        raise InputError("This result has no figure to plot. Save it as .html, .json or .csv.")
    if plot:
        from . import plot as plotting

        save(plot, plotting.render(view, plot.suffix.lower()))


def save_trace(report: Report, path: Path) -> None:
    """Writes a predicted step as a timeline that Perfetto opens."""
    from .trace import trace_json

    save(path, trace_json(report))
