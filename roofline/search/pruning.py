"""Branch and bound, for spaces too large to price whole. It finds the same best layout for every mesh.

Recomputing and offloading never make a step faster, so a row with the least of both bounds its time from below, and
with the most of both, its memory. Only the rows whose bound beats their mesh's best so far are priced in full.
"""

from dataclasses import replace

import numpy as np

from roofline.search.grids import Grid
from roofline.search.ranking import CHUNK_LAYOUTS, DOES_NOT_FIT, Ranking, first_of_each, mesh_keys
from roofline.validity import valid


def add_promising(ranking: Ranking, grid: Grid) -> None:
    bounds = np.concatenate([_lower_bounds(ranking, chunk) for chunk in _relaxed(grid).chunks(CHUNK_LAYOUTS // 4)])
    # Each mesh's most promising rows go first, to set a score that rules out most of the others.
    for _ in range(2):
        open_rows = np.flatnonzero(bounds < ranking.scores_to_beat(grid))
        leaders = open_rows[first_of_each(mesh_keys(grid)[open_rows], bounds[open_rows])]
        ranking.add(grid.take(leaders))
        bounds[leaders] = np.inf
    ranking.add(grid.take(bounds < ranking.scores_to_beat(grid)))


def _relaxed(grid: Grid) -> Grid:
    return replace(grid, settings=grid.settings | {"remat": ["none"], "offload": ["none"]})


def _lower_bounds(ranking: Ranking, grid: Grid) -> np.ndarray:
    fastest = grid.layouts
    leanest = ranking.price(replace(fastest, remat="full", offload="optimizer+activations"))
    memory = leanest.memory_bytes
    scores = np.where(
        memory <= ranking.capacity_bytes(leanest), ranking.price(fastest).step_time_s, DOES_NOT_FIT + memory
    )
    scores = np.where(valid(ranking.job, fastest), scores, np.inf)
    return np.broadcast_to(scores, grid.shape).reshape(-1, len(grid)).min(axis=0)
