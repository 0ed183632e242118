"""Sweeps layouts and batches as one grid, and keeps the frontier of speed per user against throughput per GPU."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from meshlens.roofline.ledger import Ledger
from meshlens.roofline.serving.passes import Pass, stacked
from meshlens.roofline.serving.steady import Deployment
from meshlens.roofline.workload.job import MAX_BATCH
from meshlens.roofline.workload.layout import MAX_GPUS, Layout

from .result import Frontier, Place, ServingReport, reports_at

# Sequences in a microbatch: 1, 2, 3, 4, 6, 8, 12 and so on.
LADDER = np.unique([2**power * third // 2 for power in range(MAX_BATCH.bit_length()) for third in (2, 3)])
PROBES = 16  # batches that one round of the search for a limit tries
WORTH_LISTING = 1.005  # a slower point must give this much more throughput, unless it is the best
MAX_DOUBLINGS = 12
MARGIN = 0.995  # of a limit, when compiled steps have passed it

Compile = Callable[[list[Pass]], Mapping[Pass, Ledger | str]]  # to each pass's ledger, or why there is none


def find_frontier(deployment: Deployment) -> Frontier:
    """Returns the best ways to serve a deployment, by the formulas."""
    grid = stacked([layout for group in deployment.candidates for layout in group])
    frontier = _at_one_batch(deployment, grid) if deployment.batch else _over_batches(deployment, grid)
    if frontier.best.fits or deployment.layouts:
        return frontier
    return replace(frontier, fitting_gpus=_fitting_gpus(deployment))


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
    points = (deployment.state(each.layout, each.batch) for each in find_frontier(tighter).reports)
    reports = [report for state in points for report in reports_at(deployment, state)]
    return _compiled(replace(frontier, reports=reports), count, compile_passes)


def _compiled(frontier: Frontier, count: int, compile_passes: Compile) -> Frontier:
    deployment = frontier.deployment
    states = {id(each): deployment.state(each.layout, each.batch) for each in frontier.reports[:count]}
    ledgers = compile_passes(list(dict.fromkeys(each for state in states.values() for each in state.passes)))
    compiled = {each: ledger for each, ledger in ledgers.items() if isinstance(ledger, Ledger)}

    def confirmed(report: ServingReport) -> ServingReport:
        state = states.get(id(report))
        if state is None or not compiled.keys() >= set(state.passes):
            return report
        (priced,) = reports_at(deployment, replace(state, source=compiled.__getitem__))
        return replace(priced, compiled={each: compiled[each] for each in state.passes})

    failures = tuple(dict.fromkeys(failure for failure in ledgers.values() if isinstance(failure, str)))
    return replace(frontier, reports=list(map(confirmed, frontier.reports)), failures=failures)


def _at_one_batch(deployment: Deployment, grid: Layout) -> Frontier:
    """The best of each group of layouts. Those that were named are all listed, and of the others those that serve."""
    rows = np.size(grid.dp)
    every = reports_at(deployment, deployment.state(grid, deployment.batch), [(row, 0) for row in range(rows)])
    edges = pairwise(accumulate(map(len, deployment.candidates), initial=0))
    reports = sorted((min(every[start:end], key=lambda each: each.rank) for start, end in edges), key=lambda e: e.rank)
    if not deployment.layouts:
        reports = [each for each in reports if each.fits and each.meets_limits] or reports[:1]
    curve = sorted((each for each in reports if each.fits), key=lambda each: each.tpot_s)
    return Frontier(deployment=deployment, reports=reports, curve=curve, searched=rows)


def _over_batches(deployment: Deployment, grid: Layout) -> Frontier:
    batches = _batches(deployment, grid)
    state = deployment.state(grid, batches)
    ttft_s, tpot_s, throughput, held = np.broadcast_arrays(
        state.ttft_s, state.tpot_s, state.tokens_per_s_per_gpu, sum(state.memory.values())
    )
    fits, overrun = batches <= state.max_batch, deployment.overrun(ttft_s, tpot_s)

    def report_of_least(cost: np.ndarray) -> ServingReport:
        return reports_at(deployment, state, [np.unravel_index(np.argmin(cost), cost.shape)])[0]

    if not fits.any():
        best = report_of_least(held)
    elif not (meets := fits & (overrun <= 1)).any():
        best = report_of_least(np.where(fits, overrun, np.inf))
    else:
        best = report_of_least(np.where(meets, -throughput, np.inf))

    in_time = fits & (ttft_s <= deployment.max_ttft_s)
    curve = reports_at(deployment, state, _unbeaten(tpot_s, throughput, in_time if in_time.any() else fits))
    faster = [each for each in reversed(curve) if each.meets_limits and each.tpot_s < best.tpot_s]
    if best.fits and best not in curve:
        curve = sorted([*curve, best], key=lambda each: each.tpot_s)
    searched = sum(len(set(row)) for row in batches.tolist())
    return Frontier(deployment=deployment, reports=[best, *faster], curve=curve, searched=searched)


def _batches(deployment: Deployment, grid: Layout) -> np.ndarray:
    """For each layout a ladder of batches up to the largest that fits, and the largest within the limits."""
    step = grid.dp * grid.pp  # one more sequence in every microbatch
    largest = np.clip(deployment.state(grid, step).max_batch, grid.dp, MAX_BATCH)
    rungs = LADDER[: np.searchsorted(LADDER, np.max(largest / step)) + 1]
    batches = np.minimum(step * rungs, largest)
    if np.isinf(deployment.max_ttft_s) and np.isinf(deployment.max_tpot_s):
        return batches

    # Both times grow with the batch, so each round narrows the gap between the last that meets them and the next.
    low, high = np.ones_like(step), np.maximum(largest // step, 1)
    while np.any(low < high):
        tried = low - (low - high) * np.arange(1, PROBES + 1) // PROBES
        tried = np.maximum(tried, np.minimum(low + 1, high))
        state = deployment.state(grid, step * tried)
        meets = deployment.overrun(state.ttft_s, state.tpot_s) <= 1
        low = np.max(np.where(meets, tried, low), axis=1, keepdims=True)
        high = np.min(np.where(tried > low, tried - 1, high), axis=1, keepdims=True)
    return np.hstack([batches, np.minimum(step * low, largest)])


def _unbeaten(tpot_s: np.ndarray, throughput: np.ndarray, usable: np.ndarray) -> list[Place]:
    """The places of the usable points that give more throughput than every faster one, fastest first."""
    places: list[Place] = []
    most = 0.0
    for index in np.lexsort((-throughput.ravel(), tpot_s.ravel())):
        if usable.flat[index] and throughput.flat[index] > most:
            if not places or throughput.flat[index] > throughput[places[-1]] * WORTH_LISTING:
                places.append(np.unravel_index(index, usable.shape))
            most = throughput.flat[index]
    return places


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
