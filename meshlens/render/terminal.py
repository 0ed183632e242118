"""Draws a view as text for a terminal, with Rich."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import IO

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment, Segments
from rich.table import Column, Table
from rich.text import Text

from . import blocks
from .words import counted as counted
from .words import printable

WIDTH, NARROWEST = 100, 80
STYLES = {"strong": "bold", "aside": "dim", "warning": "yellow", "good": "bold green", "bad": "bold red"}

_SPACE = re.compile(r"(?<= )(?!(?:[kMGTP]?B|[mµ]?s|[MGTP]?FLOP)\b)")  # but not one between a number and its unit
_SETTING = re.compile(r"(?<=,)(?=[a-z_]+=)")
_NARROWEST_COLUMN = 15


def plain(text: object, style: str = "") -> Text:
    """Returns text that neither Rich nor the terminal takes for markup, whatever a user named their model."""
    return Text(printable(text), style=style)


@dataclass(frozen=True)
class Prose:
    """Plain text that wraps without cutting a figure from its unit, or a layout in the middle of a setting."""

    text: str
    style: str = ""
    bullet: str = ""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = [self.bullet]
        words, half = _SPACE.split(self.text), options.max_width // 2
        for piece in (part for word in words for part in (_SETTING.split(word) if len(word) > half else [word])):
            if lines[-1] != self.bullet and cell_len(lines[-1] + piece.rstrip()) > options.max_width:
                lines.append(" " * len(self.bullet))
            lines[-1] += piece
        yield from (plain(line.rstrip(), self.style) for line in lines)


class _Table(Table):
    """In a narrow terminal, Rich would squeeze the column that wraps to a few letters, and then cut figures short."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        whole, wrapping = ([column for column in self.columns if column.no_wrap == flag] for flag in (True, False))
        text_width = sum(map(_widest, whole))
        needed = (
            text_width + sum(min(_NARROWEST_COLUMN, _widest(column)) for column in wrapping) + 2 * len(self.columns) - 2
        )
        if needed <= options.max_width or not whole or len(wrapping) > 1:
            yield from super().__rich_console__(console, options.update_width(max(needed, options.max_width)))
            return
        # The figures close ranks, and the text that wraps goes under its row.
        rest = Table(title=self.title, title_justify="left", box=self.box, show_edge=False, pad_edge=False)
        rest.padding = (0, int(text_width + 2 * len(whole) - 2 <= options.max_width), 0, 0)
        rest.columns, rest.rows = [replace(column, _index=index) for index, column in enumerate(whole)], self.rows
        width = max(text_width + len(whole) - 1, options.max_width)
        lines = console.render_lines(rest, options.update_width(width), pad=False, new_lines=True)
        heading = len(lines) - self.row_count
        yield from chain.from_iterable(lines[:heading])
        for line, *texts in zip(lines[heading:], *(column.cells for column in wrapping), strict=True):
            yield from line
            yield from (Prose(str(text), "dim", " " * 7) for text in texts if text)


def _widest(column: Column) -> int:
    return min(max(cell_len(str(cell)) for cell in (column.header, *column.cells)), column.max_width or WIDTH)


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Returns a Rich table. A column whose name starts with `>` is set to the right; with `>` or `<` it never wraps."""
    drawn = _Table(title=plain(title, "bold") if title else None, title_justify="left", box=box.SIMPLE_HEAD)
    drawn.pad_edge = drawn.show_edge = False
    drawn.padding = (0, 1, 0, 0)
    drawn.min_width = min(len(title), WIDTH)
    for column in columns:
        number, whole = column.startswith(">"), column.startswith(("<", ">"))
        drawn.add_column(plain(column[whole:]), justify="right" if number else "left", no_wrap=whole, overflow="fold")
    for row in rows:
        drawn.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return drawn


def parts(view: blocks.View) -> Iterator[RenderableType]:
    """Yields what Rich prints for a view, with a blank line before each block that is not attached."""
    for at, block in enumerate(view.running_text()):
        if at and not block.attached:
            yield ""
        if isinstance(block, blocks.Table):
            yield draw_table(block)
            continue
        if block.title:
            yield Prose(block.title, "bold")
        if isinstance(block, blocks.Fields):
            yield draw_fields(block)
        elif block.tone == "code":
            yield Segments(Segment(f"{printable(line)}\n") for line in block.lines)
        else:
            yield from (Prose(line, STYLES.get(block.tone, ""), block.bullet) for line in block.lines)


def draw_table(block: blocks.Table) -> Table:
    """Returns the Rich table for a table block."""
    columns, rows = block.shortened()
    drawn = table(
        block.title, [(">" if column.right else "" if column.wraps else "<") + column.name for column in columns], []
    )
    for column, described in zip(drawn.columns, columns, strict=True):
        column.max_width = described.widest
    for at, row in enumerate(rows):
        drawn.add_row(*map(plain, row), style=STYLES.get(block.tones.get(at, "plain")))
    return drawn


def draw_fields(block: blocks.Fields) -> Table:
    """Returns a Rich grid of labels and values."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in block.values.items():
        if value:
            grid.add_row(plain(label, "bold"), Prose(value))
    return grid


def console_for(stream: IO[str]) -> Console:
    """Returns a console that takes nothing for markup. It is as wide as the terminal, within our limits."""
    console = Console(file=stream, markup=False, emoji=False, highlight=False, force_jupyter=False)
    if console.no_color:  # Rich would keep bold, but whoever sets NO_COLOR wants no escapes at all
        console = Console(file=stream, markup=False, emoji=False, highlight=False, force_terminal=False)
    console.width = max(min(console.width, WIDTH), NARROWEST) if stream.isatty() else WIDTH
    return console


def lines(drawn: Iterable[RenderableType], console: Console) -> Iterator[str]:
    """Yields the lines that the console makes of the parts, with no spaces at their ends."""
    for part in drawn:
        with console.capture() as captured:
            console.print(part, crop=False)
        yield from (line.rstrip() for line in captured.get().splitlines())


def as_text(view: blocks.View) -> str:
    """Returns a view as plain text, as a command prints it to a file."""
    console = Console(file=io.StringIO(), width=WIDTH, color_system=None, force_jupyter=False)
    return "\n".join(lines(parts(view), console))
