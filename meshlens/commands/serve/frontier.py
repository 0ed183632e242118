"""Prices layouts and batches as one grid, keeps their Pareto frontier, and recommends a point on it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from operator import attrgetter, itemgetter

import numpy as np

from meshlens.roofline.ledger import Ledger
from meshlens.roofline.search.recommendation import complexity, recommend, tie_margin, ties
from meshlens.roofline.serving.passes import KEYS, Pass, stacked
from meshlens.roofline.serving.steady import Deployment, Shared
from meshlens.roofline.units import Amount
from meshlens.roofline.workload.job import MAX_BATCH
from meshlens.roofline.workload.layout import MAX_GPUS, Layout

from .result import Constraint, ServingFrontier, ServingReport, reports_at

# Sequences in a microbatch: 1, 2, 3, 4, 6, 8, 12 and so on.
LADDER = np.unique([2**power * third // 2 for power in range(MAX_BATCH.bit_length()) for third in (2, 3)])
SPEEDS = (10, 20, 30, 50, 75, 100, 150, 200, 300, 500)  # tokens/s a user at which frontiers are compared
PROBES = 24  # batches that one round of the search for a limit tries
WORTH_LISTING = 1.005  # a slower point must give this much more throughput, unless it is the best
MUCH_SMALLER = 0.75  # of the batch with the most throughput. A tie that small answers each request sooner by as much
MAX_DOUBLINGS = 12
MARGIN = 0.995  # of a limit, when compiled steps have passed it

Compile = Callable[[list[Pass]], Mapping[Pass, Ledger | str]]  # to each pass's ledger, or why there is none


def find_frontier(deployment: Deployment, speeds: Sequence[float] = SPEEDS) -> ServingFrontier:
    """Returns the best ways to serve a deployment, by the formulas.

    Args:
        deployment: What is served where, and within which limits.
        speeds: In tokens/s a user. Unless the batch is pinned, the best point at each is found too.
    """
    grid = stacked([layout for group in deployment.candidates for layout in group])
    frontier = _at_one_batch(deployment, grid) if deployment.batch else _over_batches(deployment, grid, speeds)
    if frontier.best.fits or deployment.layouts:
        return frontier
    return replace(frontier, fitting_gpus=_fitting_gpus(deployment))


def _simplest_first(reports: Sequence[ServingReport]) -> list[ServingReport]:
    """Returns the recommended report, and then each tied layout's report with the most throughput, the most first."""
    margin = tie_margin(reports[0].deployment.platform.ideal)
    tied = ties(reports, _cost, margin)
    leaders = {report.layout: report for report in reversed(tied)}

    def simplicity(report: ServingReport) -> tuple[int, ...]:
        crowded = report.batch > MUCH_SMALLER * leaders[report.layout].batch
        return report.layout.pp > 1, *complexity(report.layout), crowded

    best = recommend(tied, cost=_cost, complexity=simplicity, margin=margin)
    assert best
    return [best, *(report for report in tied if report is not best and report is leaders[report.layout])]


def _cost(report: ServingReport) -> float:
    return report.gpu_hours_per_million_tokens


def _at_one_batch(deployment: Deployment, grid: Layout) -> ServingFrontier:
    """The best of each group of layouts. Those that were named are all listed, and of the others those that serve."""
    rows = np.size(grid.dp)
    every = reports_at(deployment, deployment.state(grid, deployment.batch), range(rows))
    edges = pairwise(accumulate(map(len, deployment.candidates), initial=0))
    by_rank = attrgetter("rank")
    reports = sorted((min(every[start:end], key=by_rank) for start, end in edges), key=by_rank)
    serving = [report for report in reports if report.fits and report.meets_limits]
    tied = _simplest_first(serving) if serving else reports[:1]
    reports = [tied[0], *(report for report in (reports if deployment.layouts else serving) if report is not tied[0])]
    conflict = any(report.fits and set(tied[0].missed_limits) - set(report.missed_limits) for report in every)
    curve = sorted((report for report in reports if report.fits), key=attrgetter("tpot_s"))
    return ServingFrontier(
        deployment=deployment,
        reports=reports,
        tied=tied,
        curve=curve,
        searched=rows,
        limits_conflict=conflict,
    )


class _Points:
    """Every layout at a ladder of batches, and the leading ones at the largest batch that meets each pair of limits.

    The figures are flat arrays with an entry for each point, and a subset of the points is a mask over them.

    Args:
        deployment: What is served where.
        layouts: A column of layouts.
        max_ttft_s: The limit on the time to first token.
        max_tpots_s: The limits on the time per output token, each of which goes with that one.
    """

    def __init__(self, deployment: Deployment, layouts: Layout, max_ttft_s: float, max_tpots_s: list[float]) -> None:
        self.deployment, self.max_ttft_s = deployment, max_ttft_s
        self.margin = tie_margin(deployment.platform.ideal)
        stride = layouts.dp * layouts.pp  # one more sequence in every microbatch
        largest = np.clip(deployment.state(layouts, stride).max_batch, layouts.dp, MAX_BATCH)
        rungs = LADDER[: np.searchsorted(LADDER, np.max(largest / stride)) + 1]
        ladder = deployment.state(layouts, np.minimum(stride * rungs, largest))
        distinct = np.diff(ladder.batch, prepend=0) > 0
        self._grids = [(ladder, distinct), *self._at_limits(ladder, np.array(max_tpots_s))]
        self._places = [
            (grid, place) for grid, (_, kept) in enumerate(self._grids) for place in np.flatnonzero(kept).tolist()
        ]
        self.ttft_s, self.tpot_s = self.column(attrgetter("ttft_s")), self.column(attrgetter("tpot_s"))
        self.throughput = self.column(attrgetter("tokens_per_s_per_gpu"))
        self.fits = self.column(lambda state: state.batch <= state.max_batch)

    def _within(self, state: Shared, max_tpot_s: np.ndarray) -> np.ndarray:
        return (state.batch <= state.max_batch) & (state.ttft_s <= self.max_ttft_s) & (state.tpot_s <= max_tpot_s)

    def _at_limits(self, ladder: Shared, max_tpots_s: np.ndarray) -> list[tuple[Shared, np.ndarray]]:
        """Bisects between the last rung within each limit and the next, since both times grow with the batch.

        A layout is left out where even its next rung would not tie with the best.
        """
        passed = self._within(ladder, max_tpots_s[:, None, None]).sum(axis=-1)  # rungs, by limit and layout
        rungs = np.clip([passed - 1, passed], 0, ladder.batch.shape[1] - 1)
        every = np.arange(len(ladder.batch))
        at_least, at_most = ladder.tokens_per_s_per_gpu[every, rungs] * (passed > 0)
        limits, rows = np.nonzero(at_most * (1 + self.margin) > at_least.max(axis=1, keepdims=True))
        layouts = replace(ladder.layout, **{key: getattr(ladder.layout, key)[rows] for key in KEYS})
        stride = layouts.dp * layouts.pp
        last, next_rung = ladder.batch[rows, rungs[:, limits, rows]][..., None]
        low, high, rounds = last // stride, (next_rung - 1) // stride, []
        while np.any(low < high):
            tried = low - (low - np.maximum(high, low)) * np.arange(1, PROBES + 1) // PROBES
            rounds.append(self.deployment.state(layouts, stride * np.maximum(tried, 1)))
            meets = self._within(rounds[-1], max_tpots_s[limits, None])
            low = np.max(np.where(meets, tried, low), axis=1, keepdims=True)
            high = np.min(np.where(tried > low, tried - 1, high), axis=1, keepdims=True)
        return [(state, (state.batch == stride * low) & (np.diff(state.batch, prepend=last) > 0)) for state in rounds]

    def column(self, figure: Callable[[Shared], Amount]) -> np.ndarray:
        """Returns one figure of the steady state at each point."""
        return np.concatenate([np.broadcast_to(figure(state), kept.shape)[kept] for state, kept in self._grids])

    def meets(self, max_tpot_s: float) -> np.ndarray:
        """Returns which points fit, and keep to the limit on the first token and to this one on the others."""
        return self.fits & (self.ttft_s <= self.max_ttft_s) & (self.tpot_s <= max_tpot_s)

    def reports(self, indices: Iterable[int]) -> list[ServingReport]:
        """Returns the reports of some points, in order."""
        runs = groupby((self._places[index] for index in indices), key=itemgetter(0))
        return [
            report
            for grid, places in runs
            for report in reports_at(self.deployment, self._grids[grid][0], [place for _, place in places])
        ]

    def least(self, cost: np.ndarray) -> ServingReport:
        """Returns the report of the point with the lowest `cost`."""
        return self.reports([int(np.argmin(cost))])[0]

    def recommended(self, usable: np.ndarray) -> list[ServingReport]:
        """Returns the recommended one of the `usable` points, and then its ties."""
        near = self.reports(
            np.flatnonzero(usable & (self.throughput * (1 + self.margin) >= self.throughput[usable].max()))
        )
        return _simplest_first(list({(report.layout, report.batch): report for report in near}.values()))

    def unbeaten(self, usable: np.ndarray) -> list[ServingReport]:
        """Returns the `usable` points that give more throughput than every faster one, fastest first."""
        indices = np.flatnonzero(usable)
        indices = indices[np.lexsort((-self.throughput[indices], self.tpot_s[indices]))]
        kept: list[int] = []
        for index in indices[self.throughput[indices] == np.maximum.accumulate(self.throughput[indices])]:
            if not kept or self.throughput[index] > self.throughput[kept[-1]] * WORTH_LISTING:
                kept.append(index)
        return self.reports(kept)


def _over_batches(deployment: Deployment, layouts: Layout, speeds: Sequence[float]) -> ServingFrontier:
    max_tpot_s = deployment.max_tpot_s
    points = _Points(deployment, layouts, deployment.max_ttft_s, [max_tpot_s, *(1 / speed for speed in speeds)])
    searched = len(points.fits)
    if not points.fits.any():
        closest = [points.least(points.column(lambda state: sum(state.memory.values())))]
        return ServingFrontier(deployment=deployment, reports=closest, tied=closest, curve=[], searched=searched)
    at_speed = {speed: points.recommended(fast)[0] for speed in speeds if (fast := points.meets(1 / speed)).any()}
    if not points.meets(max_tpot_s).any():
        max_ttft_s, max_tpot_s = _nearest_limits(points)
        points = _Points(deployment, layouts, max_ttft_s, [max_tpot_s])

    usable = points.meets(max_tpot_s)
    tied = best, *_ = points.recommended(usable)
    curve = points.unbeaten(usable)
    faster = [
        report
        for report in reversed(curve)
        if report.meets_limits and report.tpot_s < best.tpot_s and _cost(report) > _cost(best)
    ]
    # Past the limits the curve goes on, though never past a time to first token that the user chose.
    in_time = points.fits if "ttft" in deployment.default_limits else points.meets(math.inf)
    more = points.throughput > points.throughput[usable].max() * WORTH_LISTING
    curve += points.unbeaten(in_time & more & (points.tpot_s > curve[-1].tpot_s))
    return ServingFrontier(
        deployment=deployment,
        reports=[best, *faster],
        tied=tied,
        curve=curve if best in curve else sorted([*curve, best], key=attrgetter("tpot_s")),
        searched=searched,
        at_speed=at_speed,
        constraint=_constraint(best),
        limits_conflict=any(_can_meet(points, limit) for limit in best.missed_limits),
    )


def _nearest_limits(points: _Points) -> tuple[float, float]:
    """Loosens the two limits just enough for one point to meet them. The defaults give way before the user's own."""
    deployment = points.deployment
    defaults = {f"max_{name}_s": math.inf for name in deployment.default_limits}
    chosen = replace(deployment, **defaults).overrun(points.ttft_s, points.tpot_s)  # type: ignore[arg-type]
    chosen = np.where(points.fits, np.maximum(chosen, 1), np.inf)
    overrun = deployment.overrun(points.ttft_s, points.tpot_s)
    nearest = points.least(np.where(chosen == chosen.min(), overrun, np.inf))
    slack = 1 + 1e-9  # for rounding, when that point is priced in another grid
    return max(deployment.max_ttft_s, nearest.ttft_s * slack), max(deployment.max_tpot_s, nearest.tpot_s * slack)


def _can_meet(points: _Points, limit: str) -> bool:
    return bool(np.any(points.fits & (getattr(points, f"{limit}_s") <= getattr(points.deployment, f"max_{limit}_s"))))


def _constraint(report: ServingReport) -> Constraint | None:
    """What one more sequence in each microbatch would break, if anything."""
    deployment, larger = report.deployment, report.batch + report.layout.dp * report.layout.pp
    if larger > report.max_batch:
        return "memory"
    state = deployment.state(report.layout, larger)
    if state.tpot_s > deployment.max_tpot_s:
        return "tpot"
    return "ttft" if state.ttft_s > deployment.max_ttft_s else None


def _fitting_gpus(deployment: Deployment) -> int | None:
    """Doubles the GPUs until some layout holds the batch, or one sequence."""
    topology = deployment.platform.cluster.topology
    counts = (topology.rounded_up(deployment.gpus << doublings) for doublings in range(1, MAX_DOUBLINGS + 1))
    for gpus in (count for count in counts if deployment.gpus < count <= MAX_GPUS and topology.offers(count)):
        larger = replace(deployment, gpus=gpus, pools="shared")
        grid = stacked([layout for (layout,) in larger.candidates])
        if np.any(larger.state(grid, 1).max_batch >= (deployment.batch or 1)):
            return gpus
    return None


def confirm(frontier: ServingFrontier, count: int, compile_passes: Compile) -> ServingFrontier:
    """Returns the frontier with its first `count` reports priced from compiled programs, in the formulas' order.

    The formulas choose a batch that just meets the limits. If its compiled steps do not, a smaller one takes its place.
    """
    deployment, confirmed = frontier.deployment, _compiled(frontier, count, compile_passes)
    if frontier.status != "ok" or confirmed.status == "ok" or deployment.batch:
        return confirmed
    by_formulas, compiled = frontier.best, confirmed.best
    tighter = replace(
        deployment,
        max_ttft_s=deployment.max_ttft_s * min(by_formulas.ttft_s / compiled.ttft_s, 1) * MARGIN,
        max_tpot_s=deployment.max_tpot_s * min(by_formulas.tpot_s / compiled.tpot_s, 1) * MARGIN,
    )
    smaller = find_frontier(tighter)
    reports = [replace(report, deployment=deployment) for report in smaller.reports]
    return _compiled(replace(frontier, reports=reports, tied=smaller.tied, constraint=None), count, compile_passes)


def _compiled(frontier: ServingFrontier, count: int, compile_passes: Compile) -> ServingFrontier:
    deployment = frontier.deployment
    states = {id(report): deployment.state(report.layout, report.batch) for report in frontier.reports[:count]}
    ledgers = compile_passes(list(dict.fromkeys(step for state in states.values() for step in state.passes)))
    compiled = {step: ledger for step, ledger in ledgers.items() if isinstance(ledger, Ledger)}

    def confirmed(report: ServingReport) -> ServingReport:
        state = states.get(id(report))
        if state is None or not compiled.keys() >= set(state.passes):
            return report
        (priced,) = reports_at(deployment, replace(state, source=compiled.__getitem__))
        return replace(priced, compiled={step: compiled[step] for step in state.passes})

    failures = tuple(dict.fromkeys(failure for failure in ledgers.values() if isinstance(failure, str)))
    return replace(frontier, reports=list(map(confirmed, frontier.reports)), failures=failures)
