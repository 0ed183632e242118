"""How layouts are compared: those that fit by their time, then the others by their memory."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..formulas.step import grid_ledger
from ..pricing.step import Price
from ..target import Target
from ..units import Amount
from ..workload.job import Job
from ..workload.layout import Layout

DOES_NOT_FIT = 1e9  # seconds, which no step takes


class Choice(NamedTuple):
    """A layout that a search chose, with its step time and its peak memory on one GPU, both by the formulas."""

    layout: Layout
    step_time_s: float
    memory_bytes: float
    fits: bool

    @property
    def score(self) -> tuple[bool, float]:
        """A key that sorts the layouts that fit by time, and then the others by memory."""
        return not self.fits, self.step_time_s if self.fits else self.memory_bytes


@dataclass(frozen=True)
class Scorer:
    """Prices grids of layouts of one job by the formulas."""

    job: Job
    target: Target

    def price(self, layouts: Layout) -> Price:
        """Returns the price of the formulas' ledger, in arrays that broadcast as the fields of `layouts` do."""
        return self.target.price(grid_ledger(self.job, layouts, self.target.stack))


def scores(times_s: Amount, memory_bytes: Amount, capacity_bytes: float) -> np.ndarray:
    """Returns one number for each layout, which sorts as `Choice.score` does and never falls as either figure rises."""
    return np.where(memory_bytes <= capacity_bytes, times_s, DOES_NOT_FIT + memory_bytes + times_s)


def first_of_each(keys: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns where the lowest score of each key is. Of equal scores, the first wins."""
    order = np.lexsort((scores, keys))
    return order[np.unique(keys[order], return_index=True)[1]]
