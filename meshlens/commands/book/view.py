"""The view, JSON and CSV of a `BookResult`."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from itertools import groupby
from typing import NamedTuple

from meshlens.render.blocks import (
    BLUE,
    GREY,
    ORANGE,
    PARTS,
    SKY,
    SLATE,
    Bars,
    Block,
    Cell,
    Chart,
    Column,
    Fill,
    Heading,
    Number,
    Stat,
    Table,
    Text,
    View,
    Words,
    number,
    remarks,
)
from meshlens.render.report import cluster_document, model_document
from meshlens.render.results import describe
from meshlens.render.words import percent, whole
from meshlens.roofline.io import mesh_text
from meshlens.roofline.result import Json
from meshlens.roofline.units import show_bytes, show_flops, show_seconds

from .decoding import FORMULA, Decoding
from .formulas import BookEstimate
from .result import MLP, Book, BookResult, Comparison, Crossover, Term

# What each kind of crossover is called, and how it is written.


class Quantity(NamedTuple):
    """The words for one kind of crossover. In `unit`, "{chip}" stands for the cluster's word."""

    title: str
    unit: str
    meaning: str  # follows the unit
    digits: int  # after the point


QUANTITIES = {
    "critical batch": Quantity(
        "Critical batch", "tokens a {chip}", "below which the backward pass is communication-bound", 0
    ),
    "largest TP": Quantity("Largest TP", "{chip}s", "above which the forward pass is communication-bound", 1),
    "best split": Quantity("Best split", "{chip}s of FSDP", "at which its traffic takes as long as that of TP", 1),
    "between slices": Quantity("Between slices", "tokens a slice", "below which DP waits for their network", 0),
}


# The tables of the book against the compiler.


SHOW = {"flops": show_flops, "bytes": show_bytes}
NOTICEABLE = 0.0005  # of the book's figure
NAME_LETTERS = 20  # of the model's name, in a column's heading

Rows = list[list[Cell]]


def mlp_table(comparisons: Sequence[Comparison]) -> Table:
    """Returns each term of the book's own layer, by formula and compiled."""

    def row(term: Term) -> list[Cell]:
        gap = Number(_share(term.remainder, term), term.remainder)
        return [_name(term), term.formula, *_counts(term), gap]

    groups = {_heading(comparison): [row(term) for term in comparison.terms] for comparison in comparisons}
    return _grouped("The book's own two-matrix MLP", ["term", "formula", "book", "compiled", "gap"], groups)


def model_table(comparisons: Sequence[Comparison], title: str) -> Table:
    """Returns each term of a real layer, with its differences from the book. Those seen before are not repeated."""
    first_seen: dict[str, str] = {}

    def row(term: Term, strategy: str) -> list[Cell]:
        named = differences_text(term)
        earlier = first_seen.setdefault(named, strategy)
        return [_name(term), *_counts(term), named if earlier == strategy else f"as for {earlier}"]

    groups = {
        _heading(comparison): [row(term, comparison.strategy) for term in comparison.terms]
        for comparison in comparisons
    }
    differences = Column("differences, against the book's figure", wraps=True)
    return _grouped(title, ["term", "book", "compiled", differences], groups)


def crossover_tables(crossovers: Sequence[Crossover], model: str, chip: str) -> Iterator[Block]:
    """Yields a table for each kind of crossover, then their footnotes."""
    notes = _Footnotes()
    whole = "The whole compiled step, with attention, remat and memory-bound kernels."
    of_model = Column(notes.mark(model[-NAME_LETTERS:], whole), right=True)
    columns: list[str | Column] = ["strategy", "on", f"{chip}s", "book's rule", "its formula", "its MLP, compiled"]
    for name, quantity in QUANTITIES.items():
        rows: Rows = [
            [
                crossover.strategy,
                notes.mark(crossover.placement, crossover.note),
                number(crossover.gpus),
                *_ways(crossover, quantity.digits),
            ]
            for crossover in crossovers
            if crossover.quantity == name
        ]
        if rows:
            title = f"{quantity.title}: {quantity.unit.format(chip=chip)} {quantity.meaning}"
            yield Table(title=title, columns=[*columns, of_model], rows=rows)
    yield from notes.blocks()


def estimate_table(estimates: Sequence[BookEstimate]) -> Iterator[Block]:
    """Yields the table of the answers that come from a formula alone, then its footnotes."""
    notes = _Footnotes()
    groups: dict[str, Rows] = {
        topic: [
            [f"  {estimate.quantity}", estimate.formula, notes.mark(_value(estimate), estimate.note)]
            for estimate in group
        ]
        for topic, group in groupby(estimates, key=lambda estimate: estimate.topic)
    }
    columns: list[str | Column] = ["quantity", "formula", Column("answer", wraps=True)]
    yield _grouped("The book's other formulas, not compiled", columns, groups)
    yield from notes.blocks()


def differences_text(term: Term) -> str:
    """Names what lies between the book's count and the compiled one, each as a share of the book's."""
    sizes = {difference.name: difference.size for difference in term.differences} | {"unexplained": term.remainder}
    named = [f"{name} {_share(size, term)}" for name, size in sizes.items() if abs(size) >= NOTICEABLE * term.book]
    return "; ".join(named) or "none"


def short_name(term: Term) -> str:
    """Returns a term's name without the collectives in brackets after it."""
    return term.name.partition(" (")[0]


class _Footnotes(list[str]):
    def mark(self, text: str, note: str) -> str:
        if note and note not in self:
            self.append(note)
        return f"{text} [{self.index(note) + 1}]" if note else text

    def blocks(self) -> Iterator[Text]:
        return (Text(lines=[note], tone="aside", bullet=f"[{at}] ", attached=True) for at, note in enumerate(self, 1))


def _grouped(title: str, columns: Sequence[str | Column], groups: dict[str, Rows]) -> Table:
    rows: Rows = []
    for heading, group in groups.items():
        rows += [[heading], *group]
    headings = [at for at, row in enumerate(rows) if len(row) == 1]
    return Table(title=title, columns=columns, rows=rows, tones=dict.fromkeys(headings, "strong"))


def _heading(comparison: Comparison) -> str:
    return f"{comparison.strategy} ({mesh_text(comparison.mesh)})"


def _name(term: Term) -> Words:
    return Words(f"  {term.name}", f"  {short_name(term)}")


def _counts(term: Term) -> list[Cell]:
    return [number(size, SHOW[term.unit]) for size in (term.book, term.compiled)]


def _ways(crossover: Crossover, digits: int) -> list[Cell]:
    sizes = crossover.quoted, crossover.book, crossover.compiled, crossover.model
    return [Number(f"{size:,.{digits}f}" if size else "", size) for size in sizes]


def _share(size: float, term: Term) -> str:
    if not term.book:
        return SHOW[term.unit](size)
    share = size / term.book
    if abs(share) < NOTICEABLE:
        return "0%"
    return f"{share:+.0%}" if abs(share) >= 0.095 else f"{share:+.1%}"


def _value(estimate: BookEstimate) -> str:
    if estimate.unit == "s":
        return show_seconds(estimate.value)
    return f"{estimate.value:.1%}" if estimate.unit == "share" else f"{estimate.value:,.0f} {estimate.unit}"


# The charts of the book against the compiler.


def crossovers(found: Sequence[Crossover], model: str, chip: str) -> Iterator[Bars]:
    """Yields a chart for each kind of crossover, with a bar for each way to work it out."""
    sides = {
        "quoted": ("the book's rule of thumb", GREY),
        "book": ("its formula", SKY),
        "compiled": ("its MLP, compiled", BLUE),
        "model": (f"{model}, compiled", ORANGE),
    }
    for name, quantity in QUANTITIES.items():
        if own := [crossover for crossover in found if crossover.quantity == name]:
            unit = quantity.unit.format(chip=chip)
            yield Bars(
                title=quantity.title,
                caption=f"The {unit} {quantity.meaning}.",
                quantity=name,
                unit=unit,
                labels=[f"{crossover.strategy}, {crossover.placement}" for crossover in own],
                fills=[Fill(*sides[side], [getattr(crossover, side) or 0 for crossover in own]) for side in sides],
                stacked=False,
            )


def differences(comparisons: Sequence[Comparison]) -> Iterator[Bars]:
    """Yields a chart of one model's counts as multiples of the book's, if the model was compiled."""
    terms = [(comparison.strategy, term) for comparison in comparisons for term in comparison.terms if term.book]
    if not terms:
        return
    shares: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(terms))
    for at, (_, term) in enumerate(terms):
        for difference in term.differences:
            shares[difference.name][at] += difference.size / term.book
    largest = sorted(shares, key=lambda name: -max(map(abs, shares[name])))
    named = [Fill(name, color, shares[name]) for name, color in zip(largest, PARTS, strict=False)]
    ratios = [term.compiled / term.book for _, term in terms]
    rest = [round(ratio - 1 - sum(fill.values[at] for fill in named), 6) for at, ratio in enumerate(ratios)]
    yield Bars(
        title=f"From the book to {comparisons[0].program}",
        caption="The compiled counts of one layer, as multiples of the book's, with what makes up the difference.",
        quantity="compiled",
        unit="× the book",
        labels=[f"{strategy}: {short_name(term)}" for strategy, term in terms],
        fills=[Fill("the book", GREY, [1] * len(terms)), *named, Fill("other", SLATE, rest, True)],
        totals=[f"{ratio:.2f}×" for ratio in ratios],
        wide=True,
    )


# The part of `book` that is about decoding.


DIFFERENCES = (
    "The compiled step also moves its matmuls' activations, and waits for its collectives if they take longer. It "
    "reads only the experts that it touches, and all of a latent or a key-value head that tp cannot divide."
)


def decoding_blocks(steps: Sequence[Decoding], name: str) -> list[Block]:
    """Returns the table of decode steps of the model `name`, with what the book leaves out."""
    if not steps:
        return []
    times = ("Cache", "Weights", "Matmuls", "Book", "Compiled")
    table = Table(
        title=f"{name}, tp={steps[0].tp}: a decode step takes {FORMULA}",
        columns=["Batch", "Context", *times, "Book's bytes", Column("Compiled bytes", "Compiled")],
        rows=[
            [
                number(decoding.batch),
                number(decoding.context),
                *(number(seconds, show_seconds) for seconds in _times_s(decoding)),
                *(number(size, show_bytes) for size in (decoding.book_bytes, decoding.compiled_bytes)),
            ]
            for decoding in steps
        ],
    )
    return [table, Text(lines=[DIFFERENCES], tone="aside", attached=True)]


def decoding_rows(steps: Sequence[Decoding], name: str) -> Iterator[Json]:
    """Yields a row of `book`'s CSV for each step."""
    for decoding in steps:
        quantity = f"decode step of {decoding.batch} sequences of {decoding.context} tokens"
        place = {"table": "decoding", "program": name, "strategy": "TP", "placement": f"tp={decoding.tp}"}
        yield place | {
            "quantity": quantity,
            "formula": FORMULA,
            "unit": "s",
            "book": decoding.book_s,
            "compiled": decoding.compiled_s,
        }


def _times_s(step: Decoding) -> tuple[float, ...]:
    return step.cache_s, step.weights_s, step.arithmetic_s, step.book_s, step.compiled_s


COLUMNS = ("table", "program", "strategy", "placement", "quantity", "formula", "unit", "book", "compiled")
STATS = 4


def document(book: BookResult) -> Json:
    """Returns what was compared, then each part of the comparison."""
    head = cluster_document(book.cluster, "jax", ideal=True) | {"model": model_document(book.model)}
    parts = {field.name: getattr(book, field.name) for field in fields(Book)}
    return head | {"seq_len": book.seq_len, "remat": book.remat} | parts | {"decoding": book.decoding}


def rows(book: BookResult) -> Iterator[Json]:
    """Yields a row for each term, crossover and estimate. The column `table` says which it is."""
    for comparison in book.comparisons:
        place = {"table": "terms", "program": comparison.program, "strategy": comparison.strategy}
        for term in comparison.terms:
            counted = {"placement": mesh_text(comparison.mesh), "quantity": term.name, "formula": term.formula}
            sizes = {"unit": term.unit, "book": term.book, "compiled": term.compiled, "remainder": term.remainder}
            yield place | counted | sizes | {"note": differences_text(term)}
    for crossover in book.crossovers:
        yield {"table": "crossovers", "program": MLP} | asdict(crossover)
    for estimate in book.estimates:
        row = {"table": "estimates", "strategy": estimate.topic, "quantity": estimate.quantity, "book": estimate.value}
        yield row | {"formula": estimate.formula, "unit": estimate.unit, "note": estimate.note}
    yield from decoding_rows(book.decoding, book.model.name)


def view(book: BookResult, full: bool) -> View:
    """Describes the counts of the book's MLP and of the model, the crossovers, and the book's other answers."""
    name, chip = book.model.name, book.cluster.words.chip
    of_mlp = [comparison for comparison in book.comparisons if comparison.program == MLP]
    of_model = [comparison for comparison in book.comparisons if comparison.program != MLP]
    figure: list[Chart] = [*crossovers(book.crossovers, name, chip), *differences(of_model)] if full else []
    blocks: list[Block] = [Heading(), remarks(book.notes, attached=True), *figure, mlp_table(of_mlp)]
    if of_model:
        blocks.append(model_table(of_model, f"{name}, remat={book.remat}: what a real layer adds"))
    blocks += [*crossover_tables(book.crossovers, name, chip), *estimate_table(book.estimates)]
    blocks += decoding_blocks(book.decoding, name)
    return View(
        command="book",
        title=f"The book against the compiler, on {book.cluster.gpu.name} ({book.cluster.name})",
        subtitle=f"Peak rates, no latency and full overlap. Counts are for one {chip}, one layer and one step. "
        f"B is tokens a step, D the model's width and F the MLP's; X {chip}s split the batch and Y the weights; "
        "C is FLOP/s and W bytes/s.",
        answer=_answer(book),
        stats=_stats(book, chip),
        blocks=blocks,
        figure=figure,
    )


def _stats(book: Book, chip: str) -> list[Stat]:
    return [
        Stat(
            f"{QUANTITIES[crossover.quantity].title}: {crossover.strategy}, {crossover.placement}",
            f"{whole(crossover.model)} {QUANTITIES[crossover.quantity].unit.format(chip=chip)}",
            f"for this model; the book's MLP: {whole(crossover.compiled)}",
        )
        for crossover in book.crossovers
        if crossover.model
    ][:STATS]


def _answer(book: Book) -> list[str]:
    terms = [term for comparison in book.comparisons for term in comparison.terms if term.compiled]
    unexplained = max((abs(term.remainder) / term.compiled for term in terms), default=0)
    gap = max((abs(crossover.compiled / crossover.book - 1) for crossover in book.crossovers), default=0)
    return [
        f"On the book's own MLP, the compiled crossovers lie within {_at_most(gap)} of its formulas.",
        "A real layer does more than two matmuls. Each difference from the book is named below, and together they "
        f"leave at most {_at_most(unexplained)} of any count unexplained.",
    ]


def _at_most(share: float) -> str:
    """Writes a bound, so it rounds up."""
    return percent(math.ceil(1000 * share + 1e-9) / 1000)


describe(BookResult, view=view, document=document, rows=rows, columns=COLUMNS)
