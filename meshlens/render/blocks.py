"""The blocks that a view is made of. The terminal, the notebook, the page and the plot each draw them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any, Literal, NamedTuple, TypeVar

from meshlens.roofline.units import spread as spread

# What a view is made of. The terminal, the notebook, the page and the plot all draw these blocks.
#
# Values are in the unit that their axis names and text is final, so drawing adds no number.


BARS_SHOWN = 14  # of a linked chart's rows

Tone = Literal["plain", "strong", "aside", "warning", "good", "bad", "code"]
Marker = Literal["circle", "square", "triangle", "diamond"]


@dataclass(frozen=True, kw_only=True)
class Block:
    """One part of a view. Running text, in a terminal or a notebook, leaves out the charts and the captions."""

    title: str = ""
    caption: str = ""
    wide: bool = False  # takes a whole row of the page
    linked: bool = False  # its rows or points are the view's layouts, and follow the reader's choice
    attached: bool = False  # belongs to the block before it, so no gap comes between them


@dataclass(frozen=True, kw_only=True)
class Heading(Block):
    """Marks where running text has the view's title and subtitle. The page has them at its top."""


@dataclass(frozen=True, kw_only=True)
class Answer(Block):
    """Marks where running text has the view's answer. The page has it at its top."""

    tone: Tone = "strong"  # of the verdict
    bullet: str = "- "  # before each reason


@dataclass(frozen=True, kw_only=True)
class Text(Block):
    """Sentences, each starting a line of its own. Lines whose tone is `code` are never wrapped."""

    lines: Sequence[str]
    tone: Tone = "plain"
    bullet: str = ""
    wide: bool = True


def remarks(lines: Sequence[str], *, attached: bool = False) -> Text:
    """Returns the block for what a reader of the numbers has to know. With no lines, it is not drawn."""
    return Text(lines=lines, tone="warning", bullet="Note: ", attached=attached)


@dataclass(frozen=True, kw_only=True)
class Fields(Block):
    """Labels with their values. A label with an empty value is left out."""

    values: Mapping[str, str]
    wide: bool = True


@dataclass(frozen=True)
class Fill:
    """One colour of a chart's bars, with its length in each row."""

    name: str
    color: str
    values: Sequence[float] = ()
    hatched: bool = False


@dataclass(frozen=True, kw_only=True)
class Bars(Block):
    """Horizontal bars, one row a label."""

    quantity: str
    unit: str
    labels: Sequence[str]
    fills: Sequence[Fill]
    totals: Sequence[str] = ()  # written beside each row
    stacked: bool = True
    limit_name: str = ""
    limits: Sequence[float] = ()
    cut_at: float | None = None  # longer bars run off the axis


@dataclass(frozen=True)
class Axis:
    """One axis of a chart of curves."""

    label: str
    low: float
    high: float
    log: bool = False
    ticks: Sequence[float] = ()  # by default, round numbers


@dataclass(frozen=True)
class Point:
    """One point of a curve."""

    x: float
    y: float
    tip: str = ""  # on hovering; its first line is a heading
    tag: str = ""  # always written
    hollow: bool = False
    layout: int | None = None


@dataclass(frozen=True)
class ChartSeries:
    """Points of one colour, drawn as a line, as markers or as both."""

    name: str  # in the legend, unless empty
    color: str
    points: Sequence[Point]
    line: Literal["solid", "dashed"] | None = None
    marker: Marker | None = None
    weight: float = 1.0  # scales its line's width and a lone marker's area, so that it shows under a series like it


@dataclass(frozen=True, kw_only=True)
class Curves(Block):
    """A chart of lines and points."""

    x: Axis
    y: Axis
    series: Sequence[ChartSeries]


@dataclass(frozen=True)
class Tile:
    """One coloured cell of a map."""

    color: str
    text: str
    tip: str
    shift: float = 0.0  # of the text from the middle, in tiles, to keep clear of a boundary


@dataclass(frozen=True, kw_only=True)
class Tiles(Block):
    """A map of coloured cells, with a boundary drawn over it."""

    label: str  # of the columns
    columns: Sequence[str]
    rows: Sequence[str]
    tiles: Sequence[Sequence[Tile | None]]
    legend: Sequence[Fill]
    boundary_name: str = ""
    boundary: Sequence[float] = ()  # where it crosses each row; column n runs from n to n + 1


class Number(NamedTuple):
    """A table's cell that holds a figure."""

    text: str
    value: float | None  # what it sorts by
    short: str | None = None  # for running text, if that differs


def number(value: float | None, show: Callable[[Any], str] = "{:,}".format) -> Number:
    """Returns the cell for a figure, written by `show`. A figure that is unknown is a dash."""
    return Number("–" if value is None else show(value), value)


@dataclass(frozen=True)
class Words:
    """A table's cell whose text is shortened in running text."""

    text: str
    short: str


Cell = str | Number | Words


@dataclass(frozen=True)
class Column:
    """A table's column. A plain string is one with just a name. Columns of `Number`s are set to the right."""

    name: str
    short: str | None = None  # its name in running text, if that differs
    wraps: bool = False  # holds text that may take several lines
    extra: bool = False  # only the page has room for it
    right: bool = False  # is set to the right although its cells are text
    widest: int | None = None  # in a terminal, in letters
    pinned: bool = False  # stays in view on a narrow page. By default the first column of times does


@dataclass(frozen=True, kw_only=True)
class Table(Block):
    """Rows of cells. A row may be shorter than the columns. The page sorts and filters them."""

    columns: Sequence[str | Column]
    rows: Sequence[Sequence[Cell]]
    wide: bool = True
    search_hint: str = ""  # gives the table a search box
    facets: Sequence[str] = ()  # columns that get a menu of their values
    prose: bool = False  # its last column holds sentences, which wrap
    tones: Mapping[int, Tone] = field(default_factory=dict)  # by row; `strong` rows head groups, which stops sorting
    facts: Sequence[Mapping[str, object]] = ()  # of each row, for conditions in the search box such as `tp>1`

    @property
    def headers(self) -> list[Column]:
        """The columns, each in full."""
        given = [Column(column) if isinstance(column, str) else column for column in self.columns]
        figures = {at for row in self.rows for at, cell in enumerate(row) if isinstance(cell, Number)}
        return [replace(column, right=column.right or at in figures) for at, column in enumerate(given)]

    def shortened(self) -> tuple[list[Column], list[list[str]]]:
        """Returns the columns and the rows as running text has them: no extra columns, and each text's short form."""
        headers = self.headers
        kept = [replace(column, name=_short(column.name, column.short)) for column in headers if not column.extra]
        rows = [
            [
                cell if isinstance(cell, str) else _short(cell.text, cell.short)
                for cell, column in zip(row, headers, strict=False)
                if not column.extra
            ]
            for row in self.rows
        ]
        return kept, rows


def _short(text: str, short: str | None) -> str:
    return text if short is None else short


class Note(NamedTuple):
    """One item of a list of notes, with its place in the user's code if it has one."""

    heading: str
    text: str
    where: str = ""


@dataclass(frozen=True, kw_only=True)
class Notes(Block):
    """A list of notes, such as findings."""

    notes: Sequence[Note]
    wide: bool = True


@dataclass(frozen=True)
class Group:
    """One group of a mesh axis. A node is a name and a letter for each GPU: `x` in the group, `o` not, `-` unused."""

    axis: str
    color: str
    verdict: str
    crosses: bool
    nodes: Sequence[tuple[str, str]]
    more: str = ""
    across: int = 0  # GPUs in a row of a node, if not the usual number


@dataclass(frozen=True, kw_only=True)
class Mesh(Block):
    """A picture of a mesh on its nodes."""

    groups: Sequence[Group]
    wide: bool = True


class Stat(NamedTuple):
    """A headline figure of the page."""

    label: str
    value: str
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class Detail:
    """What the page shows of a layout once it is chosen."""

    name: str
    stats: Sequence[Stat]
    blocks: Sequence[Block]


Chart = Bars | Curves | Tiles
B = TypeVar("B", bound=Block)


@dataclass(frozen=True, kw_only=True)
class View:
    """The one description of a result."""

    command: str
    title: str
    subtitle: str
    answer: Sequence[str]  # the verdict, then its reasons
    stats: Sequence[Stat] = ()
    blocks: Sequence[Block]
    figure: Sequence[Chart] = ()  # what --plot draws
    details: Iterable[Detail] = ()  # from a generator, they cost a plot nothing
    opens_on: int = 0  # the detail that a page shows first

    def running_text(self) -> list[Text | Fields | Table]:
        """Returns the blocks that a terminal or a notebook shows, in order."""
        return [shown for block in self.blocks for shown in self._as_text(block) if not is_empty(shown)]

    def _as_text(self, block: Block) -> list[Text | Fields | Table]:
        if isinstance(block, Heading):
            title = Text(lines=[self.title], tone="strong", attached=block.attached)
            return [title, Text(lines=self.subtitle.splitlines(), attached=True)]
        if isinstance(block, Answer):
            verdict = Text(title=block.title, lines=self.answer[:1], tone=block.tone, attached=block.attached)
            return [verdict, Text(lines=self.answer[1:], bullet=block.bullet, attached=True)]
        if isinstance(block, Notes):
            lines = [f"{note.heading}{f' at {note.where}' if note.where else ''}: {note.text}" for note in block.notes]
            return [Text(title=block.title, lines=lines, bullet="- ", attached=block.attached)]
        return [block] if isinstance(block, Text | Fields | Table) else []


def is_empty(block: Block) -> bool:
    """Returns whether a block is text with nothing to say."""
    return isinstance(block, Text) and not (block.lines or block.title)


def in_rows(blocks: Iterable[B]) -> list[list[B]]:
    """Puts neighbouring blocks side by side in twos, unless they are wide."""
    rows: list[list[B]] = []
    for block in blocks:
        if rows and len(rows[-1]) == 1 and not (block.wide or rows[-1][0].wide):
            rows[-1].append(block)
        else:
            rows.append([block])
    return rows


def log_axis(label: str, values: Iterable[float], margin: float = 1.5, ticks: Sequence[float] = ()) -> Axis:
    """Returns a logarithmic axis that holds the values, with a factor of `margin` to spare at each end."""
    shown = [value for value in values if value > 0] or [1.0]
    low, high = min(shown) / margin, max(shown) * margin
    if high < 4 * low and not ticks:  # too short a range to hold round numbers on a log scale
        return Axis(label, low, high)
    return Axis(label, low, high, True, ticks or _log_ticks(low, high))


def linear_axis(label: str, values: Iterable[float]) -> Axis:
    """Returns an axis from zero to a little past the largest value."""
    return Axis(label, 0, 1.12 * max(values, default=0) or 1)


def _log_ticks(low: float, high: float) -> list[float]:
    """The densest round numbers that leave at most seven."""
    for stride, digits in ((1, (1, 1.5, 2, 3, 4, 6, 8)), (1, (1, 2, 5)), (1, (1, 3)), (1, (1,)), (2, (1,)), (6, (1,))):
        rounded = (digit * 10.0**power for power in range(-18, 36, stride) for digit in digits)
        if len(ticks := [tick for tick in rounded if low <= tick <= high]) <= 7:
            break
    return ticks


# Okabe and Ito's colours, which colour-blind readers can tell apart, and what each one means on every chart.


BLUE, SKY, GREEN, YELLOW = "#0072b2", "#56b4e9", "#009e73", "#f0e442"
ORANGE, VERMILION, PURPLE = "#e69f00", "#d55e00", "#cc79a7"
INK, SLATE, GREY = "#1b2430", "#4a5260", "#c9ced6"

SERIES = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, INK)
MARKERS: tuple[Marker, ...] = ("circle", "square", "triangle", "diamond")
AXES = {"tp": VERMILION, "fsdp": ORANGE, "dp": YELLOW, "pp": SKY, "ep": GREEN, "cp": PURPLE}
PARTS = (BLUE, SKY, GREEN, ORANGE, YELLOW, VERMILION, PURPLE)
# Lighter than the rest, since text lies on them.
REGIMES = {"compute": "#8fcbf0", "memory": "#f7f2b4", "communication": "#f09a4a", "host": "#b4b4b4"}


def styles() -> Iterator[tuple[str, Marker]]:
    """Yields a colour and a marker for each series, so that series differ in shape as well as in colour."""
    return zip(cycle(SERIES), cycle(MARKERS))


def axis_colors(axes: Iterable[str]) -> dict[str, str]:
    """Returns a colour for each mesh axis. Our axes keep theirs, and a user's own take those that are left."""
    names = sorted(set(axes))
    spare = cycle([color for axis, color in AXES.items() if axis not in names] or [SLATE])
    return {name: AXES.get(name) or next(spare) for name in names}
