"""The fewest GPUs that are enough: to hold a job, or for anything else that more of them make easier."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ..errors import InputError
from ..hardware.cluster import Cluster
from ..target import Target
from ..workload.job import Job
from ..workload.layout import MAX_GPUS, USUAL_OFFLOADS
from ..workload.rules import divisors
from .exact import EVERYTHING, search_on
from .scores import Choice
from .space import Space

NODE = 8
LARGEST_ODD_PART = 15  # of a count that shares no odd factor with the batch
COUNTS_AN_OCTAVE = 10
MOST_TIMES_THE_FLOOR = 64  # a job that does not fit on so many times the GPUs that hold its weights never will


@dataclass(frozen=True)
class Counts:
    """The numbers of GPUs that are worth trying: whole nodes or slices, with factors that a mesh can use.

    Attributes:
        cluster: The hardware, which may offer only some counts.
        batch_on: Gives the batch, in sequences, on about so many GPUs.
    """

    cluster: Cluster
    batch_on: Callable[[int], int]

    def octave(self, low: int) -> list[int]:
        """Returns counts from `low` up to twice that, those that share most factors with the batch first."""
        batch = self.batch_on(low)
        odd_parts = {*range(1, LARGEST_ODD_PART + 1, 2), *(factor for factor in divisors(batch) if factor % 2)}
        counts = {odd << shift for odd in odd_parts for shift in range(MAX_GPUS.bit_length())}
        whole = [count for count in counts if low <= count < 2 * low and self.offered(count)]
        return sorted(whole, key=lambda count: (-math.gcd(count, batch), count))[:COUNTS_AN_OCTAVE]

    def offered(self, gpus: int) -> bool:
        """Returns whether so many GPUs are part of one node, or whole nodes, or a slice that can be had."""
        return gpus <= MAX_GPUS and (gpus < NODE or gpus % NODE == 0) and self.cluster.topology.offers(gpus)

    def rungs(self, start: float) -> Iterator[int]:
        """Yields the best count of each octave, from the one that `start` lies in."""
        for low in _powers_of_two(start, MAX_GPUS):
            yield from self.octave(low)[:1]

    def between(self, low: float, high: float) -> list[int]:
        """Returns all the counts from `low` to `high`, in rising order."""
        counts = (count for power in _powers_of_two(low, high) for count in self.octave(power))
        return sorted(count for count in counts if low <= count <= high)

    def fewest(self, enough: Callable[[int], bool], low: float, high: float) -> int | None:
        """Returns the least count from `low` to `high` that is `enough`, or None.

        It doubles the count until one is enough, and then tries those in between, back to a quarter of that one.
        """
        rungs = itertools.takewhile(lambda gpus: gpus <= high, self.rungs(low))
        rung = next((gpus for gpus in rungs if gpus >= low and enough(gpus)), None)
        others = self.between(max(low, rung / 4), rung - 1) if rung else self.between(low, high)
        return next(filter(enough, others), rung)


def _powers_of_two(low: float, high: float) -> Iterator[int]:
    return (2**power for power in range(int(math.log2(max(low, 1))), int(min(high, MAX_GPUS)).bit_length()))


def least_bytes(job: Job, space: Space) -> float:
    """Returns the bytes that the GPUs hold between them, whatever is sharded and offloaded: weights and gradients."""
    if any("master" in offload for offload in space.options("offload", USUAL_OFFLOADS)):
        return job.stored.frozen_bytes + job.trained_params * job.itemsize
    return job.held_bytes - job.state_bytes


def can_fit(target: Target, job: Job, gpus: int, space: Space = EVERYTHING) -> bool:
    """Returns whether any layout of the space is valid on so many GPUs, and fits."""
    least = {} if space.mentions("microbatch") else {"microbatch": (1,)}  # larger ones only take more memory
    lean = space.limited_to(replace(space.abilities, values=space.abilities.values | least))
    try:
        return search_on(target, job, gpus, lean).fits
    except InputError:  # no layout is valid on this many
        return False


def fewest_that_fit(
    cluster: Cluster, space: Space, job_on: Callable[[int], Job], fits: Callable[[int], bool], at_least: int
) -> int | None:
    """Returns the fewest GPUs that a job fits on, or None. `job_on` gives a count's job, and `fits` checks it."""
    floor = max(at_least, least_bytes(job_on(at_least), space) / cluster.gpu.memory_bytes)
    return Counts(cluster, lambda gpus: job_on(gpus).batch).fewest(fits, floor, MOST_TIMES_THE_FLOOR * floor)


def fewest_gpus(target: Target, job: Job, at_least: int = 1, space: Space = EVERYTHING) -> Choice | None:
    """Returns the best layout on the fewest GPUs, from `at_least` up, that the job fits on, or None."""
    gpus = fewest_that_fit(target.cluster, space, lambda _: job, lambda n: can_fit(target, job, n, space), at_least)
    return search_on(target, job, gpus, space).winner if gpus else None
