"""Prices layouts and batches as one grid, keeps their Pareto frontier, and recommends a point on it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import attrgetter

import numpy as np

from meshlens.roofline.ledger import Ledger
from meshlens.roofline.search.recommendation import complexity, recommend, tie_margin, ties
from meshlens.roofline.serving.passes import Pass, stacked
from meshlens.roofline.serving.steady import Deployment
from meshlens.roofline.workload.job import MAX_BATCH
from meshlens.roofline.workload.layout import MAX_GPUS, Layout

from .result import Constraint, Frontier, Place, ServingReport, reports_at

# Sequences in a microbatch: 1, 2, 3, 4, 6, 8, 12 and so on.
LADDER = np.unique([2**power * third // 2 for power in range(MAX_BATCH.bit_length()) for third in (2, 3)])
SPEEDS = (10, 20, 30, 50, 75, 100, 150, 200, 300, 500)  # tokens/s a user at which frontiers are compared
PROBES = 7  # batches that one round of the search for a limit tries
WORTH_LISTING = 1.005  # a slower point must give this much more throughput, unless it is the best
MUCH_SMALLER = 0.75  # of the batch with the most throughput. A tie that small answers each request sooner by as much
MAX_DOUBLINGS = 12
MARGIN = 0.995  # of a limit, when compiled steps have passed it

Compile = Callable[[list[Pass]], Mapping[Pass, Ledger | str]]  # to each pass's ledger, or why there is none


def find_frontier(deployment: Deployment, speeds: Sequence[float] = SPEEDS) -> Frontier:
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


def _at_one_batch(deployment: Deployment, grid: Layout) -> Frontier:
    """The best of each group of layouts. Those that were named are all listed, and of the others those that serve."""
    rows = np.size(grid.dp)
    every = reports_at(deployment, deployment.state(grid, deployment.batch), [(row, 0) for row in range(rows)])
    edges = pairwise(accumulate(map(len, deployment.candidates), initial=0))
    by_rank = attrgetter("rank")
    reports = sorted((min(every[start:end], key=by_rank) for start, end in edges), key=by_rank)
    serving = [report for report in reports if report.fits and report.meets_limits]
    tied = _simplest_first(serving) if serving else reports[:1]
    reports = [tied[0], *(report for report in (reports if deployment.layouts else serving) if report is not tied[0])]
    conflict = any(report.fits and set(tied[0].missed_limits) - set(report.missed_limits) for report in every)
    curve = sorted((report for report in reports if report.fits), key=attrgetter("tpot_s"))
    return Frontier(
        deployment=deployment,
        reports=reports,
        tied=tied,
        curve=curve,
        searched=rows,
        limits_conflict=conflict,
    )


class _Grid:
    """Every layout at a ladder of batches, and at the largest batch that meets each of some pairs of limits.

    Args:
        deployment: What is served where.
        layouts: A column of layouts.
        max_ttft_s: The limit on the time to first token.
        max_tpots_s: The limits on the time per output token, each of which goes with that one.
    """

    def __init__(self, deployment: Deployment, layouts: Layout, max_ttft_s: float, max_tpots_s: list[float]) -> None:
        self.deployment, self.layouts, self.max_ttft_s = deployment, layouts, max_ttft_s
        self.stride = layouts.dp * layouts.pp  # one more sequence in every microbatch
        largest = np.clip(deployment.state(layouts, self.stride).max_batch, layouts.dp, MAX_BATCH)
        most = np.maximum(largest // self.stride, 1)
        rungs = LADDER[: np.searchsorted(LADDER, np.max(largest / self.stride)) + 1]
        within = self._most_sequences(np.minimum(rungs, most), most, np.array(max_tpots_s))
        self.batches = np.minimum(np.hstack([self.stride * rungs, self.stride * within]), largest)
        self.state = state = deployment.state(layouts, self.batches)
        self.ttft_s, self.tpot_s, self.throughput, self.fits = np.broadcast_arrays(
            state.ttft_s, state.tpot_s, state.tokens_per_s_per_gpu, self.batches <= state.max_batch
        )

    def _most_sequences(self, rungs: np.ndarray, most: np.ndarray, max_tpots_s: np.ndarray) -> np.ndarray:
        """The largest microbatch, up to `most`, as (layouts, limits). Both times grow with it, so this bisects."""
        tried, low, high = rungs[:, None], np.ones_like(most), most
        while np.any(low < high):
            state = self.deployment.state(self.layouts, self.stride * tried.reshape(len(tried), -1))
            ttft_s, tpot_s = (times.reshape(tried.shape) for times in np.broadcast_arrays(state.ttft_s, state.tpot_s))
            meets = (ttft_s <= self.max_ttft_s) & (tpot_s <= max_tpots_s[:, None])
            low = np.max(np.where(meets, tried, low[..., None]), axis=-1)
            high = np.min(np.where(tried > low[..., None], tried - 1, high[..., None]), axis=-1)
            tried = low[..., None] - (low - high)[..., None] * np.arange(1, PROBES + 1) // PROBES
        return low

    def meets(self, max_tpot_s: float) -> np.ndarray:
        """Returns which points fit, and keep to the limit on the first token and to this one on the others."""
        return self.fits & (self.ttft_s <= self.max_ttft_s) & (self.tpot_s <= max_tpot_s)

    def reports(self, places: Sequence[Place]) -> list[ServingReport]:
        """Returns the reports at some (layout, batch) indices."""
        return reports_at(self.deployment, self.state, places)

    def least(self, cost: np.ndarray) -> ServingReport:
        """Returns the report of the point with the lowest `cost`."""
        return self.reports([np.unravel_index(np.argmin(cost), cost.shape)])[0]

    def recommended(self, usable: np.ndarray) -> list[ServingReport]:
        """Returns the recommended one of the `usable` points, and then its ties."""
        near = self.throughput * (1 + tie_margin(self.deployment.platform.ideal)) >= self.throughput[usable].max()
        distinct = {(row, self.batches[row, column]): (row, column) for row, column in np.argwhere(usable & near)}
        return _simplest_first(self.reports(list(distinct.values())))

    def unbeaten(self, usable: np.ndarray) -> list[ServingReport]:
        """Returns the `usable` points that give more throughput than every faster one, fastest first."""
        indices = np.flatnonzero(usable)
        indices = indices[np.lexsort((-self.throughput.flat[indices], self.tpot_s.flat[indices]))]
        throughput = self.throughput.flat[indices]
        kept: list[int] = []
        for index in indices[throughput == np.maximum.accumulate(throughput)]:
            if not kept or self.throughput.flat[index] > self.throughput.flat[kept[-1]] * WORTH_LISTING:
                kept.append(index)
        return self.reports([np.unravel_index(index, usable.shape) for index in kept])


def _over_batches(deployment: Deployment, layouts: Layout, speeds: Sequence[float]) -> Frontier:
    max_tpot_s = deployment.max_tpot_s
    grid = _Grid(deployment, layouts, deployment.max_ttft_s, [max_tpot_s, *(1 / speed for speed in speeds)])
    searched = sum(len(set(row)) for row in grid.batches.tolist())
    if not grid.fits.any():
        closest = [grid.least(np.broadcast_to(sum(grid.state.memory.values()), grid.fits.shape))]
        return Frontier(deployment=deployment, reports=closest, tied=closest, curve=[], searched=searched)
    at_speed = {speed: grid.recommended(fast)[0] for speed in speeds if (fast := grid.meets(1 / speed)).any()}
    if not grid.meets(max_tpot_s).any():
        max_ttft_s, max_tpot_s = _nearest_limits(grid)
        grid = _Grid(deployment, layouts, max_ttft_s, [max_tpot_s])

    usable = grid.meets(max_tpot_s)
    tied = best, *_ = grid.recommended(usable)
    curve = grid.unbeaten(usable)
    faster = [
        report
        for report in reversed(curve)
        if report.meets_limits and report.tpot_s < best.tpot_s and _cost(report) > _cost(best)
    ]
    # Past the limits the curve goes on, though never past a time to first token that the user chose.
    in_time = grid.fits if "ttft" in deployment.default_limits else grid.meets(math.inf)
    more = grid.throughput > grid.throughput[usable].max() * WORTH_LISTING
    curve += grid.unbeaten(in_time & more & (grid.tpot_s > curve[-1].tpot_s))
    return Frontier(
        deployment=deployment,
        reports=[best, *faster],
        tied=tied,
        curve=curve if best in curve else sorted([*curve, best], key=attrgetter("tpot_s")),
        searched=searched,
        at_speed=at_speed,
        constraint=_constraint(best),
        limits_conflict=any(_can_meet(grid, limit) for limit in best.missed_limits),
    )


def _nearest_limits(grid: _Grid) -> tuple[float, float]:
    """Loosens the two limits just enough for one point to meet them. The defaults give way before the user's own."""
    deployment = grid.deployment
    defaults = {f"max_{name}_s": math.inf for name in deployment.default_limits}
    chosen = replace(deployment, **defaults).overrun(grid.ttft_s, grid.tpot_s)  # type: ignore[arg-type]
    chosen = np.where(grid.fits, np.maximum(chosen, 1), np.inf)
    overrun = deployment.overrun(grid.ttft_s, grid.tpot_s)
    nearest = grid.least(np.where(chosen == chosen.min(), overrun, np.inf))
    slack = 1 + 1e-9  # for rounding, when that point is priced in another grid
    return max(deployment.max_ttft_s, nearest.ttft_s * slack), max(deployment.max_tpot_s, nearest.tpot_s * slack)


def _can_meet(grid: _Grid, limit: str) -> bool:
    return bool(np.any(grid.fits & (getattr(grid, f"{limit}_s") <= getattr(grid.deployment, f"max_{limit}_s"))))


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


def confirm(frontier: Frontier, count: int, compile_passes: Compile) -> Frontier:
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


def _compiled(frontier: Frontier, count: int, compile_passes: Compile) -> Frontier:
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
