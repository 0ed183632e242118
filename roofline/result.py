"""The base class of every result: its JSON, its rows, and its look in a terminal and in a notebook."""

from pathlib import Path
from types import ModuleType
from typing import Any

Json = dict[str, Any]
FORMAT = 1  # of the JSON. Keys may be added to it, but any other change needs a new number and a migration.


def _render() -> ModuleType:
    """The one import that runs up the layers, so that `print(report)` works. Nothing that computes calls it."""
    from meshlens.render import results

    return results


class Result:
    """What a call returns. Subclasses are frozen dataclasses with `repr=False`.

    A result knows nothing of its view, which registers itself with `meshlens.render.results.describe`.
    """

    @property
    def exit_status(self) -> int:
        """The status with which the command that gave this result exits."""
        return 0

    def to_dict(self) -> Json:
        """Returns what the command prints with `--format=json`."""
        return _render().to_dict(self)

    def to_rows(self) -> list[Json]:
        """Returns the rows that the command prints with `--format=csv`. `pandas.DataFrame` takes them as they are."""
        return _render().to_rows(self)

    def save(self, path: str | Path) -> None:
        """Writes the result in the form that the file's name ends with: .html, .png, .svg, .pdf, .json or .csv."""
        _render().save_result(self, path)

    def __repr__(self) -> str:
        return _render().to_text(self)

    def _repr_html_(self) -> str:
        return _render().to_html(self)
