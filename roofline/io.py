"""Reads text files, `key=value` lists and CSV tables as people save them, and writes files atomically."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .errors import InputError
from .units import parse_count, parse_number, show_bytes

# Reads files as people save them, and writes them so that nothing is lost.


DATA = Path(__file__).parent / "data"


def expanded(path: str | Path) -> Path:
    """Resolves `~` in a path. Unlike `Path.expanduser`, it leaves an unknown user's name to be a missing file."""
    return Path(os.path.expanduser(path))


def decode(raw: bytes, name: object) -> str:
    """Returns the text of a file in UTF-8, UTF-16 or Windows' western code page, with plain newlines."""
    import logging

    from bs4 import UnicodeDammit

    logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it would warn of an empty file
    text = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""
    if "\0" in text:
        raise InputError(f"{name} is a binary file. Give a text file.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | Path, *, limit_bytes: int) -> str:
    """Returns the text of a user's file, and refuses one of more than `limit_bytes` without reading it all."""
    try:
        with expanded(path).open("rb") as file:
            raw = file.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(raw) > limit_bytes:
        raise InputError(f"{path} is over the limit of {show_bytes(limit_bytes)}. Check that it is the right file.")
    return decode(raw, path)


def check_writable(path: str | Path) -> None:
    """Refuses an output path now, so that no work is spent on a result that cannot be saved."""
    write_atomically(path, None)


def write_atomically(path: str | Path, content: str | bytes | None) -> None:
    """Writes a file so that readers see the old one or the whole new one. With no content, it only tries the path."""
    target = Path(os.path.realpath(expanded(path)))
    draft = target.with_name(f".{os.urandom(8).hex()}.tmp") if target.name else target
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {path}: it is not a plain file. Name a file.")
        with draft.open("xb") as file:
            try:
                if content is not None:
                    file.write(content.encode() if isinstance(content, str) else content)
                    file.close()
                    draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose a folder that you can write to.") from None


# Reads and writes lists of `key=value`, as layouts, meshes and model overrides are written.


def split_settings(text: str, name: str) -> dict[str, str]:
    """Reads `a=1,b=2` as `{"a": "1", "b": "2"}`. An error calls the text `name`."""
    settings: dict[str, str] = {}
    for item in filter(None, (item.strip() for item in text.split(","))):
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise InputError(f"{name} takes key=value pairs with commas between them; {item[:40]!r} is not one.")
        if key in settings:
            raise InputError(f"{name} gives {key} twice. Keep one.")
        settings[key] = value
    return settings


def join_settings(settings: Mapping[str, object]) -> str:
    """Writes `{"a": 1, "b": 2}` as `a=1,b=2`. A mesh with all of its axes is written this way."""
    return ",".join(f"{key}={value}" for key, value in settings.items())


def mesh_text(mesh: Mapping[str, int]) -> str:
    """Writes a mesh without its axes of size 1. The text of a mesh of one device is empty."""
    return join_settings({axis: size for axis, size in mesh.items() if size != 1})


# A CSV table as people and spreadsheets save it: any usual separator, title rows, blank rows, local numbers.


MAX_BYTES = 20_000_000
MAX_ROWS = 20_000
_HEADER_WITHIN = 30  # lines
_SEPARATORS = ",;\t|，；"
_BLANKS = ("", "na", "n/a", "nan", "null", "-", "–", "?")


class Row(NamedTuple):
    """One row of a table, with its cells by the lower-case names of their columns."""

    line: int
    cells: dict[str, str]  # those that are not blank
    decimal_comma: bool
    surplus: int  # filled cells beyond the header's columns

    def label(self, column: str) -> str:
        """Returns a cell exactly as it was typed, or "" for a blank one."""
        return self.cells.get(column, "")

    def word(self, column: str) -> str:
        """Returns a cell in lower case and plain letters, to be matched against names. A blank one is ""."""
        return _plain(self.label(column)).lower().rstrip(".")

    def number(self, column: str) -> float:
        """Returns a cell as a positive number."""
        return parse_number(self._digits(column), column)

    def count(self, column: str) -> int:
        """Returns a cell as a whole number, which may be 0."""
        return parse_count(self._digits(column), column, zero=True)

    def _digits(self, column: str) -> str:
        text = re.sub(r"[\s']", "", _plain(self.cells[column]))
        return text.replace(".", "").replace(",", ".") if self.decimal_comma else text


def _plain(text: str) -> str:
    """Full-width digits, ligatures and the like become their plain forms."""
    return unicodedata.normalize("NFKC", text)


def read_table(path: str | Path, needed: tuple[str, ...]) -> list[Row]:
    """Returns the rows below the first line that names all the `needed` columns."""
    text = read_text(path, limit_bytes=MAX_BYTES)
    separator, start = _find_header(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN], needed, path)
    reader = csv.reader(io.StringIO(text.split("\n", start)[-1]), delimiter=separator, skipinitialspace=True)
    try:
        records = [(start + reader.line_num, [cell.strip() for cell in record]) for record in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: {error}. Check its quotes.") from None
    header = [_column(name) for name in records[0][1]]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]!r}. Keep one.")
    body = [(line, cells) for line, cells in records[1:] if _is_data(cells, header)]
    if not 0 < len(body) <= MAX_ROWS:
        raise InputError(f"{path} has {len(body):,} rows below its header. Give from 1 to {MAX_ROWS:,}.")
    decimal_comma = _has_decimal_commas([_plain(cell) for _, cells in body for cell in cells], separator)
    return [
        Row(
            line,
            {name: cell for name, cell in zip(header, cells, strict=False) if _plain(cell).lower() not in _BLANKS},
            decimal_comma,
            sum(map(bool, cells[len(header) :])),
        )
        for line, cells in body
    ]


def _column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", _plain(name).strip().strip('"').strip().lower())


def _find_header(lines: list[str], needed: tuple[str, ...], path: object) -> tuple[str, int]:
    found = [
        ([name for name in needed if name not in map(_column, line.split(separator))], separator, index)
        for index, line in enumerate(lines)
        for separator in _SEPARATORS
    ]
    missing, separator, index = min(found, key=lambda candidate: len(candidate[0]))
    if missing:
        raise InputError(f"{path} has no column named {', '.join(missing)}. Add it to the header row of a CSV file.")
    return separator, index


def _is_data(cells: list[str], header: list[str]) -> bool:
    return any(cells) and not cells[0].startswith(("#", "```")) and [_column(cell) for cell in cells] != header


def _has_decimal_commas(cells: list[str], separator: str) -> bool:
    """Decided by the numbers that can be read only one way; failing those, semicolons imply decimal commas."""

    def has_fraction(mark: str) -> bool:
        fraction = re.compile(rf"(0{mark}\d+|[\d.,]*\d{mark}(\d{{1,2}}|\d{{4,}}))([eE][+-]?\d+)?")
        return any(map(fraction.fullmatch, cells))

    return not has_fraction(r"\.") and (has_fraction(",") or separator == ";")
