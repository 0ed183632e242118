"""Turns any result into text, HTML, JSON or CSV, through the functions that its view has registered."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from meshlens.roofline.errors import InputError
from meshlens.roofline.report import Report
from meshlens.roofline.result import Json, Result

from . import report
from .blocks import View
from .files import PLOT_SUFFIXES, csv_text, json_text, jsonable, save, save_view

R = TypeVar("R", bound=Result)


@dataclass(frozen=True)
class _Description:
    view: Callable[[Any, bool], View]
    document: Callable[[Any], Json]
    rows: Callable[[Any], Iterable[Json]]
    columns: Sequence[str]


_DESCRIPTIONS: dict[type, _Description] = {}


def describe(
    result_type: type[R],
    *,
    view: Callable[[R, bool], View],
    document: Callable[[R], Json],
    rows: Callable[[R], Iterable[Json]],
    columns: Sequence[str] = (),
) -> None:
    """Registers how one type of result is shown.

    Args:
        result_type: The class of the result.
        view: Returns its blocks. The second argument, `full`, asks for the charts and rows that only a page shows.
        document: Returns its JSON.
        rows: Returns the rows of its CSV.
        columns: The CSV's first columns, so that it has a header even with no rows.
    """
    _DESCRIPTIONS[result_type] = _Description(view, document, rows, columns)


def view_of(result: Result, *, full: bool = False) -> View:
    """Returns a result's blocks. With `full`, they include the charts and rows that only a page has room for."""
    return _DESCRIPTIONS[type(result)].view(result, full)


def to_dict(result: Result) -> Json:
    """Returns a result's JSON document, in JSON's own types."""
    return jsonable(_DESCRIPTIONS[type(result)].document(result))


def to_rows(result: Result) -> list[Json]:
    """Returns the rows of a result's CSV."""
    return jsonable(list(_DESCRIPTIONS[type(result)].rows(result)))


def to_csv(result: Result) -> str:
    """Returns a result's CSV, with its header."""
    return csv_text(to_rows(result), _DESCRIPTIONS[type(result)].columns)


def to_text(result: Result) -> str:
    """Returns a result as the terminal shows it, without colours."""
    from .terminal import as_text

    return as_text(view_of(result))


def to_html(result: Result) -> str:
    """Returns a result as a notebook shows it."""
    from .notebook import as_html

    return as_html(view_of(result))


def save_result(result: Result, name: str | Path) -> None:
    """Writes a result in the format that the file's name ends with."""
    path = Path(name)
    suffix = path.suffix.lower()
    if suffix == ".json":
        save(path, json_text(to_dict(result)) + "\n")
    elif suffix == ".csv":
        save(path, to_csv(result))
    elif suffix == ".html":
        save_view(view_of(result, full=True), html=path)
    elif suffix in PLOT_SUFFIXES:
        save_view(view_of(result, full=True), plot=path)
    else:
        raise InputError(
            f"Cannot tell a format from {path.name!r}. End it with .html, .png, .svg, .pdf, .json or .csv."
        )


describe(Report, view=report.view, document=report.document, rows=report.rows)
