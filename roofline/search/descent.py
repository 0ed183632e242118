"""For spaces too large even to bound, as a large mixture's half a billion layouts are.

Every mesh improves its layout a few related settings at a time, and the leading meshes are then searched exactly.
"""

import numpy as np

from roofline.layout import AXES
from roofline.search.grids import ROW_KEYS, Enumeration, Rows, take
from roofline.search.pruning import add_promising
from roofline.search.ranking import Ranking, first_of_each, mesh_keys

EXACT_MESHES = 8
# What a move varies in the rows, and which other settings it holds still. Remat and offload always vary.
_BATCHING = ("microbatch", "virtual"), ("zero", "cp_kind")
_EXPERTS = ("etp", "ep"), ("zero", "cp_kind", "schedule")
_SETTINGS: tuple[tuple[str, ...], tuple[str, ...]] = (), ()


def descend(ranking: Ranking, layouts: Enumeration, rows: Rows) -> None:
    counts = []

    def price(rows: Rows, *, prune: bool = False) -> None:
        before = ranking.searched
        for grid in layouts.grids(rows):
            add_promising(ranking, grid) if prune else ranking.add(grid)
        counts.append(ranking.searched - before)

    # The smallest microbatch and the most expert parallelism are the likeliest to fit.
    seeds = layouts.crossed(take(rows, first_of_each(mesh_keys(rows), rows["microbatch"] + 1 / rows["ep"])), "virtual")
    price(take(seeds, first_of_each(mesh_keys(seeds), seeds["virtual"])))
    for varied, held in (_EXPERTS, _BATCHING, _SETTINGS, _EXPERTS):
        price(layouts.crossed(_best_rows(ranking, (*ROW_KEYS, *held)), *varied))
    price(layouts.crossed(take(_best_rows(ranking, ()), slice(EXACT_MESHES)), *ROW_KEYS), prune=True)
    # The passes overlap, so only the largest is sure to count distinct layouts.
    ranking.searched -= sum(counts) - max(counts)


def _best_rows(ranking: Ranking, settings: tuple[str, ...]) -> Rows:
    best = [choice.layout for choice in ranking.best()]
    return {key: np.array([getattr(layout, key) for layout in best]) for key in (*AXES, "sp", *settings)}
