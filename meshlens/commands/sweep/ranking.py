"""The results of `sweep`: the ranked layouts of one job, and a series of such rankings."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

import numpy as np

from meshlens.candidates import Candidate, Problem
from meshlens.roofline.pricing.confidence import tight_bytes
from meshlens.roofline.report import Report
from meshlens.roofline.result import Result
from meshlens.roofline.search.exact import Search
from meshlens.roofline.search.fewest import fewest_gpus
from meshlens.roofline.search.recommendation import (
    complexity,
    is_plain,
    landmark,
    recommend,
    roomier_tie,
    tie_margin,
    ties,
    used_axes,
)
from meshlens.roofline.search.scores import Choice
from meshlens.roofline.search.space import Space

from .regimes import Curve, FsdpTurn, RegimeMap, curves, fsdp_turn, map_regimes

Compile = Callable[[Sequence[Candidate]], list[Candidate]]  # compiles candidates, and returns them in their order

DEFAULT_COMPILES = 6  # compiled when the user gives no number
EXTRA_COMPILES, EXTRA_ROUNDS = 2, 2  # then so many formula rows that may overtake them, at most so many times
WORTH_A_COMPILE = 0.01  # the lead that such a row has to promise
REPORTS, DRAWN_ROWS = 20, 500  # in the JSON and on a page, unless the user says
DETAILED_ROWS = 60  # of those on a page, with their kernels, collectives and findings
FEW_MORE = 10  # a list that is only so much longer than was asked for is shown whole

_by_score = attrgetter("score")


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Result):
    """What `meshlens.sweep` returns: the best settings of each mesh, and the layout that is recommended.

    Attributes:
        problem: The job and the cluster.
        rows: The leading candidates and the plain meshes, best first. `every_row` has all the meshes.
        searched: How many valid layouts were priced or ruled out.
        frontier: Layouts that fit, each slower and smaller than the one before, by the formulas.
    """

    problem: Problem
    rows: list[Candidate]
    searched: int
    frontier: list[Choice]
    space: Space
    exhaustive: bool = True  # every search is exact
    user_layouts: bool = False  # the rows are the user's own layouts
    found: Search | None = None  # the search, which answers further questions
    ranked: int | None = None  # how many of the best meshes are among the rows, if not all
    top: int | None = None  # how many rows the user wants listed
    has_charts: bool = False  # a page or a plot was asked for

    @classmethod
    def from_search(cls, problem: Problem, space: Space, leaders: int | None = None) -> "Sweep":
        """Ranks meshes by the formulas: all of a space, or so many `leaders`, their ties and the plain ones."""
        found, margin = problem.search(space), tie_margin(problem.target.ideal)
        found.settle(leaders or found.meshes, margin, meshes=is_plain, frontier=True)
        best = found.leaders(leaders or found.meshes, margin)
        rows = [Candidate(problem, choice, space) for choice in dict.fromkeys([*best, *found.of_meshes(is_plain)])]
        if roomier := roomier_tie(found):
            rows = sorted([*rows, Candidate(problem, roomier, space, roomier=True)], key=_by_score)
        return cls(problem, rows, found.searched, found.frontier, space, found=found, ranked=len(best))

    @classmethod
    def from_layouts(cls, problem: Problem, layouts: Sequence[str]) -> "Sweep":
        """Ranks written layouts by the formulas."""
        found = {text: problem.complete(text) for text in layouts}
        rows = {other.winner.layout: Candidate.written(problem, other.winner, text) for text, other in found.items()}
        searched = sum({other.winner.layout: other.searched for other in found.values()}.values())
        frontier = found[layouts[0]].frontier if len(rows) == 1 else []
        return cls(problem, sorted(rows.values(), key=_by_score), searched, frontier, Space(), user_layouts=True)

    def with_baseline(self) -> "Sweep":
        """Returns the sweep with a row for the user's own run, if there is one."""
        own = self.problem.baseline
        return self if not own or self.baseline else replace(self, rows=sorted([*self.rows, own], key=_by_score))

    @property
    def baseline(self) -> Candidate | None:
        """The row of the user's own run."""
        own = self.problem.baseline
        return next((row for row in self.rows if own and row.layout == own.layout), None)

    def compiled(self, confirm: Compile, count: int | None) -> "Sweep":
        """Compiles the best `count` rows or, with none given, enough of them for a compiled row to be recommended."""
        if count is None and self.problem.job.not_compiled:
            return self
        if count is not None or self.user_layouts:
            return self._with(confirm, self.rows[:count])
        if not self.recommended:
            return self._with(confirm, self.rows[:1])
        leaders = [row for row in self.rows[:DEFAULT_COMPILES] if row.figures.fits]
        contrast = (row for row in self._landmarks if row.figures.fits and row.report.bound == "communication")
        sweep = self._with(confirm, filter(None, [*leaders, self.recommended, next(contrast, None), self.baseline]))
        for _ in range(EXTRA_ROUNDS):
            sweep = sweep._with(confirm, [*sweep.challengers[:EXTRA_COMPILES], sweep.leader])
        return sweep

    def _with(self, confirm: Compile, chosen: Iterable[Candidate]) -> "Sweep":
        untried = {id(row): row for row in chosen if not row.tried}
        if not untried:
            return self
        confirmed = dict(zip(untried, confirm(list(untried.values())), strict=True))
        rows = {other.layout: other for other in sorted((confirmed.get(id(row), row) for row in self.rows), key=_tried)}
        return replace(self, rows=sorted(rows.values(), key=_by_score))

    @property
    def leader(self) -> Candidate:
        """The recommended candidate or, if nothing fits, the one that comes closest."""
        return self.recommended or self.rows[0]

    @property
    def report(self) -> Report:
        """The leader's report."""
        return self.leader.explained

    @property
    def reports(self) -> list[Report]:
        """The reports that the JSON has, best first."""
        return [row.explained for row in self.reported_rows(REPORTS).values()]

    @cached_property
    def every_row(self) -> list[Candidate]:
        """A candidate for every mesh, best first. In a large space this takes a moment."""
        rows = [*self.rows, *map(self.candidate, self.found.best if self.found else ())]
        return sorted({row.layout: row for row in rows}.values(), key=_by_score)

    def candidate(self, choice: Choice) -> Candidate:
        """Returns the row for a layout of the search, so that a layout has one time and one memory everywhere."""
        return self._by_layout.get(choice.layout) or Candidate(self.problem, choice, self.space)

    @cached_property
    def _by_layout(self) -> dict[object, Candidate]:
        return {layout: row for row in self.rows for layout in (*row.replaces, row.layout)}

    @cached_property
    def trade_offs(self) -> list[Candidate]:
        """The frontier's layouts, with the compiler's figures where there are any."""
        kept: list[Candidate] = []
        compiled = self._compiled_rows if self.frontier else []  # which may now beat a layout of the frontier
        for row in sorted([*map(self.candidate, self.frontier), *compiled], key=_by_score):
            if row.figures.fits and (not kept or row.figures.memory_bytes < kept[-1].figures.memory_bytes):
                kept.append(row)
        return kept

    @cached_property
    def curves(self) -> list[Curve]:
        """For each kind of parallelism, the best layout at each of its sizes, and where the regime turns."""
        return curves(self.found, self.recommended, self.candidate) if self.found and self.recommended else []

    @cached_property
    def fsdp_turn(self) -> FsdpTurn | None:
        """The tokens for each GPU below which pure FSDP would be communication-bound."""
        return fsdp_turn(self.leader) if self.curves else None

    @property
    def _landmarks(self) -> list[Candidate]:
        return [row for row in self.rows if landmark(row.layout)]

    def reported_rows(self, usual: int) -> dict[int, Candidate]:
        """Returns by rank as many rows as the user asked for, or else the `usual` number and the notable ones."""
        rows = self.top_rows(self.top or usual, exactly=bool(self.top))
        self.problem.prepare(row.layout for row in rows.values())
        return rows

    @cached_property
    def regime_map(self) -> RegimeMap:
        """What bounds the leading meshes, and a sample of the others, at other batches."""
        reports = {rank: row.report for rank, row in self.reported_rows(DRAWN_ROWS).items()}
        return map_regimes(self.problem, self.space, reports)

    def top_rows(self, top: int, *, exactly: bool = False) -> dict[int, Candidate]:
        """Returns by rank the best `top`, the recommended row and, unless `exactly`, compiled rows and landmarks."""
        ranked = dict(enumerate(self.every_row, 1))
        if not exactly and (self.user_layouts or len(ranked) <= top + FEW_MORE):
            return ranked
        turns = (curve.turn for curve in self.curves)
        others = [] if exactly else [*self._landmarks, *(row for row in self.rows if row.tried), *filter(None, turns)]
        wanted = {row.layout for row in (*others, self.leader, self.baseline) if row}
        return {rank: row for rank, row in ranked.items() if rank <= top or row.layout in wanted}

    @cached_property
    def _compiled_rows(self) -> list[Candidate]:
        return [row for row in self.rows if row.ledger and row.figures.fits]

    @cached_property
    def compiled_ratio(self) -> float:
        """The median compiled step time divided by its formula's. It scales formula rows before they are compared."""
        return _compiled_ratio(self._compiled_rows)

    @cached_property
    def _ratio_by_axes(self) -> dict[tuple[str, ...], float]:
        kinds = {used_axes(row.layout) for row in self._compiled_rows}
        return {
            kind: _compiled_ratio([row for row in self._compiled_rows if used_axes(row.layout) == kind])
            for kind in kinds
        }

    @property
    def challengers(self) -> list[Candidate]:
        """The best formula row of each kind that may beat every compiled row. A new kind is not scaled."""
        to_beat_s = self._compiled_rows[0].figures.step_time_s * (1 - WORTH_A_COMPILE) if self._compiled_rows else 0
        ahead: dict[tuple[str, ...], Candidate] = {}
        for row in (row for row in self.rows if row.figures.fits and not row.tried):
            if row.figures.step_time_s * self._ratio_by_axes.get(used_axes(row.layout), 1) < to_beat_s:
                ahead.setdefault(used_axes(row.layout), row)
        return list(ahead.values())

    def expected_s(self, row: Candidate) -> float:
        """Returns a step time that compares fairly with those of the compiled rows."""
        return row.figures.step_time_s * (
            1 if row.ledger else self._ratio_by_axes.get(used_axes(row.layout), self.compiled_ratio)
        )

    @cached_property
    def ties(self) -> list[Candidate]:
        """The rows that fit and that the model cannot tell from the fastest, fastest first."""
        return ties((row for row in self.rows if row.figures.fits), self.expected_s, self.tie_margin)

    @property
    def tie_margin(self) -> float:
        """The share by which a row may be slower than the fastest, and still tie with it."""
        return tie_margin(self.problem.target.ideal)

    @cached_property
    def recommended(self) -> Candidate | None:
        """The simplest of the ties. Those that are tight in memory, or that failed to compile, come last."""
        return recommend(
            self.ties,
            cost=self.expected_s,
            complexity=lambda row: complexity(row.layout),
            risk=lambda row: (self.is_tight(row), bool(row.compile_error)),
            margin=self.tie_margin,
        )

    @cached_property
    def fallback(self) -> Candidate | None:
        """What to run if a tight layout does not fit: the same rule among those with room, compiled ones first."""
        roomy = [row for row in (*self._compiled_rows, *self.trade_offs) if not self.is_tight(row)]
        return recommend(
            roomy or self._with_room(),
            cost=self.expected_s,
            complexity=lambda row: complexity(row.layout),
            risk=lambda row: not row.ledger,
            margin=self.tie_margin,
        )

    def _with_room(self) -> list[Candidate]:
        """The frontier covers only the leading meshes, so this searches all of them in less memory."""
        if not self.found:
            return []
        problem, price = self.problem, self.rows[0].report.price
        margin = (price.capacity_bytes - self.found.roomy_bytes) / problem.cluster.gpu.memory_bytes
        choice = replace(problem, target=replace(problem.target, memory_margin=margin)).search(self.space).winner
        return [row for row in [self.candidate(choice)] if choice.fits and not self.is_tight(row)]

    def is_tight(self, row: Candidate) -> bool:
        """Returns whether a row is too near the capacity to be sure that it fits. This needs no report of its own."""
        return row.figures.memory_bytes > tight_bytes(self.rows[0].report.price)

    @property
    def too_close(self) -> list[Candidate]:
        """The other ties, fastest first."""
        return [row for row in self.ties if row is not self.recommended]

    @cached_property
    def fewest(self) -> Choice | None:
        """When nothing fits, the best layout on the fewest GPUs that would do."""
        if self.recommended:
            return None
        problem, at_least = self.problem, self.problem.gpus + (not self.user_layouts)
        return fewest_gpus(problem.target, problem.job, at_least, problem.runnable(self.space))


def _tried(row: Candidate) -> bool:
    return row.tried


def _compiled_ratio(rows: Sequence[Candidate]) -> float:
    return float(np.median([row.figures.step_time_s / row.choice.step_time_s for row in rows])) if rows else 1.0


# A sweep at each of several GPU counts, batches, sequence lengths or clusters.


@dataclass(frozen=True)
class SeriesPoint:
    """One combination of the values in the lists, with its sweep."""

    problem: Problem
    sweep: Sweep | None
    error: str | None = None  # why no layout is valid

    @property
    def place(self) -> dict[str, str | int]:
        """The point's value of each option that can be a list."""
        problem, job = self.problem, self.problem.job
        return {"cluster": problem.cluster.name, "gpus": problem.gpus, "batch": job.batch, "seq_len": job.seq_len}

    @property
    def row(self) -> Candidate | None:
        """The winner, or what comes closest to fitting."""
        return self.sweep.leader if self.sweep else None

    def text(self, keys: Sequence[str]) -> str:
        """Writes these keys of the place, as in `gpus=64, batch=256`."""
        return ", ".join(f"{key}={self.place[key]}" for key in keys)

    def compiled(self, confirm: Compile, count: int) -> "SeriesPoint":
        """Returns the point with its best `count` candidates compiled."""
        return replace(self, sweep=self.sweep and self.sweep.compiled(confirm, count))


@dataclass(frozen=True, repr=False)
class Series(Result):
    """What `meshlens.sweep` returns when an option is a list: the best layout at each point."""

    points: list[SeriesPoint]
    varied: list[str]  # the keys of `SeriesPoint.place` for which the user gave a list

    @property
    def solved(self) -> list[tuple[SeriesPoint, Candidate]]:
        """The points that have a valid layout, each with its best."""
        return [(point, point.row) for point in self.points if point.row]

    @property
    def winners(self) -> list[tuple[SeriesPoint, Candidate]]:
        """The same for the points where a layout fits."""
        return [(point, best) for point, best in self.solved if best.figures.fits]

    @property
    def reports(self) -> list[Report]:
        """The report of each solved point."""
        return [best.explained for _, best in self.solved]

    @property
    def changing(self) -> list[str]:
        """The keys that differ between the points. A batch that was left out can change with the others."""
        return [key for key in self.points[0].place if len({point.place[key] for point in self.points}) > 1]
