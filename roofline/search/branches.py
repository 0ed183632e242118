"""Branch and bound: cuts a space of layouts into branches, and gives each a lower bound on its score."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple, TypeVar

import numpy as np

from ..formulas.share import PerGpu
from ..formulas.step import held_ledger, work_ledger
from ..ledger import Ledger, Work
from ..pricing.confidence import TOO_CLOSE
from ..target import Target
from ..units import Amount
from ..workload.job import Job
from ..workload.layout import AXES, Layout
from ..workload.rules import divisors
from .grids import Enumeration, Grid, Rows, place_among, size, take
from .scores import DOES_NOT_FIT, Choice, Scorer, first_of_each, scores
from .space import Space

# The least score that a layout of a branch can have, whatever its remat, offload, virtual stages and loss chunks.
#
# Each bound is the price of the formulas' own ledger, with every entry at its least over some of those settings. No
# layout has that ledger, and none has a cheaper one, since the pricer never charges more for less work.


W = TypeVar("W", bound=Work)


def quick_bounds(scorer: Scorer, layouts: Layout, dimensions: int) -> np.ndarray:
    """Returns a bound for each branch of a grid, which leaves out what it costs to make the activations fit.

    Args:
        scorer: The job, the cluster and the stack.
        layouts: A grid whose last `dimensions` list the branches. Its `virtual` has the dimension before those, and is
            valid everywhere. Its `remat`, `offload` and `loss_chunks` have dimensions before that.
        dimensions: How many the result has.
    """
    # Each entry is least when all is kept or when nothing is.
    remats = np.ravel(layouts.remat)
    extremes: Amount = (remats if remats.size <= 2 else np.array(["none", "full"])).reshape(-1, *[1] * (dimensions + 1))
    time_s = _least_time_s(scorer, _least_work(scorer, replace(layouts, remat=extremes), dimensions))
    memory = scorer.target.price(_least_state(scorer, layouts, dimensions))
    return scores(time_s, _least(memory.memory_bytes, dimensions), scorer.target.capacity_bytes(memory))


def close_bounds(scorer: Scorer, layouts: Layout) -> np.ndarray:
    """Returns a bound for each row of a grid, which prices each remat and offload, and asks whether it fits.

    The grid's dimensions are `loss_chunks`, `virtual`, which is valid everywhere, `offload`, `remat` and the rows.
    """
    kept = 3
    # The most chunks of the loss hold least. But where stages differ, they also change which one is the fullest.
    stages_alike = np.all((layouts.pp == 1) | layouts.spmd_pipeline)
    chunked = replace(layouts, loss_chunks=np.max(layouts.loss_chunks)) if stages_alike else layouts
    held = held_ledger(scorer.job, chunked, scorer.target.stack)
    memory = scorer.target.price(held)
    ledger = replace(
        _least_work(scorer, layouts, kept),
        transfers=_least_of_each(held.transfers, kept, "count", "bytes"),
        host_bytes=-_least(-held.host_bytes, kept),  # the most, since what finds no room on the host is not copied
    )
    found = scores(
        _least_time_s(scorer, ledger), _least(memory.memory_bytes, kept), scorer.target.capacity_bytes(memory)
    )
    return _least(found, 1)


def _least_time_s(scorer: Scorer, ledger: Ledger) -> Amount:
    if not scorer.target.ideal:
        return scorer.target.price(ledger).step_time_s
    # With full overlap, work that hides behind the network is free, and can even out the stages and so save time.
    never_waiting = replace(ledger, pipeline=replace(ledger.pipeline, schedule="gpipe"))
    return np.maximum(
        *(scorer.target.price(other).step_time_s for other in (never_waiting, replace(ledger, collectives=())))
    )


def _least_work(scorer: Scorer, layouts: Layout, dimensions: int) -> Ledger:
    """It has no offloading and no chunks of the loss, which only add work."""
    plain = replace(layouts, offload="none", loss_chunks=np.min(layouts.loss_chunks))
    ledger = work_ledger(scorer.job, replace(plain, virtual=_extreme_virtuals(scorer, plain)), scorer.target.stack)
    return replace(
        ledger,
        kernels=_least_of_each(ledger.kernels, dimensions, "count", "bytes", "flops"),
        collectives=_least_of_each(ledger.collectives, dimensions, "count", "bytes"),
        pipeline=replace(ledger.pipeline, virtual=np.max(layouts.virtual, axis=0)),  # the smallest bubble
    )


def _extreme_virtuals(scorer: Scorer, layouts: Layout) -> Amount:
    """The fewest chunks send least. In one SPMD program, some other number runs the fewest layers, padding included."""
    fewest = np.min(layouts.virtual, axis=0, keepdims=True)
    if not np.any(layouts.spmd_pipeline):
        return fewest
    runs = sum(block.runs for block in PerGpu(scorer.job, layouts, scorer.target.stack).blocks)
    runs, virtual = np.broadcast_arrays(runs, layouts.virtual)
    thriftiest = np.take_along_axis(virtual, runs.argmin(axis=0, keepdims=True), axis=0)
    return np.concatenate(np.broadcast_arrays(fewest, thriftiest))


def _least_state(scorer: Scorer, layouts: Layout, dimensions: int) -> Ledger:
    """It holds weights, gradients and the optimizer's state alone, with a dimension for the ways to offload those."""
    offloads = {
        offload.replace("activations", "").strip("+") or "none" for offload in np.ravel(layouts.offload).tolist()
    }
    along_their_own: Amount = np.reshape(sorted(offloads), (-1, *[1] * dimensions))
    unpadded = replace(layouts, virtual=1, offload=along_their_own, remat="full", microbatch=1, loss_chunks=1)
    ledger = held_ledger(scorer.job, unpadded, scorer.target.stack)
    return replace(ledger, memory=ledger.memory | {"activations": 0, "workspace": 0})


def _least_of_each(entries: tuple[W, ...], dimensions: int, *amounts: str) -> tuple[W, ...]:
    lowest = (
        entry.changed(**{name: _least(getattr(entry, name), dimensions) for name in amounts}) for entry in entries
    )
    return tuple(least for least in lowest if np.count_nonzero(least.count))


def _least(amount: Amount, dimensions: int) -> Amount:
    while getattr(amount, "ndim", 0) > dimensions:
        amount = reduce(np.minimum, amount)
    return amount


# Cuts a space of layouts into branches, and gives each a first lower bound.
#
# A *branch* is a mesh with its `etp`, `ep`, microbatch, `zero`, schedule and `cp_kind`. Its layouts differ in the open
# settings, which trade time for memory. A *cell* is a mesh with its `ep`: the finest thing that a question asks about.


# Besides the mesh and `etp`. Most arrays have a microbatch, and with it beside the rows NumPy runs one long loop.
BRANCH_KEYS = ("schedule", "cp_kind", "zero", "ep", "microbatch")
MEMORY_KEYS = ("loss_chunks", "offload", "remat")
OPEN_KEYS = (*MEMORY_KEYS, "virtual")
FEW_BRANCHES = 600  # which take less time to price than to bound
BRANCHES_AT_ONCE = 150_000  # more would fall out of the CPU's cache, which costs more than another pass
BRANCHES_A_PASS = 50_000  # take as long to bound as the Python around one pass does


class BranchBlock(NamedTuple):
    """The branches of some meshes."""

    layouts: Enumeration
    grid: Grid
    places: np.ndarray  # of the valid branches in the grid, flattened
    bounds: np.ndarray
    size: int  # valid layouts


def _grids(job: Job, target: Target, gpus: int, space: Space) -> Iterator[tuple[Enumeration, Grid]]:
    """Yields the whole space, valid or not, as one grid for each axis order and `tp_overlap`."""
    orders = space.options("order", [AXES])
    tp_overlaps = space.options("tp_overlap", [target.stack.overlaps_tp(job.attention)])
    for order, tp_overlap in itertools.product(orders, tp_overlaps):
        layouts = Enumeration(job, space, {"order": order, "tp_overlap": tp_overlap})
        rows = layouts.crossed(layouts.meshes(target.cluster, gpus), "etp")
        if space.meshes:
            rows = take(rows, place_among(space.meshes, Layout(**rows), (*AXES, "etp")) >= 0)  # type: ignore[arg-type]
        if size([whole := layouts.grid(rows, *OPEN_KEYS, *BRANCH_KEYS)]):
            yield layouts, whole


def has_layouts(job: Job, target: Target, gpus: int, space: Space) -> bool:
    """Returns whether a space has a valid layout on so many GPUs. Nothing is priced."""
    return any(np.any(space.runs(job, grid.layouts)) for _, grid in _grids(job, target, gpus, space))


def bounded_blocks(scorer: Scorer, space: Space, gpus: int) -> Iterator[BranchBlock]:
    """Yields every valid branch of a space, in blocks."""
    for layouts, whole in _grids(scorer.job, scorer.target, gpus, space):
        branches = whole.without(OPEN_KEYS)
        for piece in branches.pieces(BRANCHES_AT_ONCE, BRANCHES_A_PASS, by=("schedule", "cp_kind", "microbatch")):
            yield _block(scorer, layouts, whole.take(piece), bounded=size([branches]) > FEW_BRANCHES)


def _block(scorer: Scorer, layouts: Enumeration, whole: Grid, *, bounded: bool) -> BranchBlock:
    grid = whole.without(OPEN_KEYS)
    runs = np.asarray(layouts.space.runs(layouts.job, whole.layouts) & whole.distinct)
    runs = runs.reshape(*[1] * (len(whole.shape) - runs.ndim), *runs.shape)
    by_virtual = reduce(np.logical_or, runs.reshape(-1, *runs.shape[len(MEMORY_KEYS) :]))
    places = np.flatnonzero(np.broadcast_to(by_virtual.any(axis=0), grid.shape))
    bounds = quick_bounds(scorer, _with_valid_virtuals(whole.layouts, by_virtual), len(grid.shape)) if bounded else 0.0
    count = int(np.count_nonzero(runs)) * (size([whole]) // runs.size)
    return BranchBlock(layouts, grid, places, _at(places, bounds, grid), count)


def _with_valid_virtuals(layouts: Layout, runs: Amount) -> Layout:
    """Puts the fewest chunks in place of a number that does not go with a microbatch. `runs` starts with `virtual`."""
    with_microbatch = runs.reshape(len(runs), -1, *runs.shape[-2:]).any(axis=1)
    fewest = np.min(layouts.virtual, axis=0)
    virtual: Amount = np.where(with_microbatch[:, *[None] * (len(BRANCH_KEYS) - 1)], layouts.virtual, fewest)
    return replace(layouts, virtual=virtual)


def cells_of(blocks: list[BranchBlock], gpus: int) -> tuple[Layout, np.ndarray, np.ndarray]:
    """Returns the cells that have a branch, a number for the mesh of each cell, and the cell of each branch."""
    factors = np.array(divisors(gpus))
    keys = (*AXES[:-1], "ep")  # the GPU count is fixed, so four axes tell the fifth
    digits = [factors.size] * len(keys)
    codes = [
        np.ravel_multi_index([np.searchsorted(factors, getattr(block.grid.layouts, key)) for key in keys], digits)
        for block in blocks
    ]
    known = np.array(sorted({code for other in codes for code in other.ravel().tolist()}), int)
    numbers = (
        _at(block.places, known.searchsorted(block_codes), block.grid)
        for block, block_codes in zip(blocks, codes, strict=True)
    )
    cell = np.concatenate([np.zeros(0, int), *numbers])
    used = np.bincount(cell, minlength=known.size) > 0
    *axes, ep = (factors[place] for place in np.unravel_index(known[used], digits))
    columns: dict[str, Amount] = dict(zip((*AXES, "ep"), [*axes, gpus // np.prod(axes, axis=0), ep], strict=True))
    return Layout(**columns), known[used] // factors.size, (np.cumsum(used) - 1)[cell]


def _at(places: np.ndarray, values: Amount, grid: Grid) -> np.ndarray:
    return np.broadcast_to(values, grid.shape).ravel()[places]


# The layouts near the lead, which say what a little speed buys in memory.


NEARBY = TOO_CLOSE  # layouts within this share of the winner's time tie with it
MEMORY_STEPS = 32  # the trade-off has the fastest layout for each such part of the GPU's memory
SLOWEST = 2  # times the winner's time: nobody gives up half of their speed for memory that they do not need


class Priced(NamedTuple):
    """A grid, with the cell of each of its rows, and a score and a memory in bytes for each of its layouts."""

    grid: Grid
    cells: np.ndarray
    scores: np.ndarray
    memory: np.ndarray

    def fastest(self, keys: Amount, wanted: Amount) -> list[tuple[int, float, float, Grid, int]]:
        """For each key among the wanted layouts: the key, and the time, memory, grid and place of the fastest."""
        places = np.flatnonzero(wanted & (self.scores < DOES_NOT_FIT))
        index = np.unravel_index(places, self.scores.shape)
        keys, times, memory = np.broadcast_to(keys, self.scores.shape)[index], self.scores[index], self.memory[index]
        best = first_of_each(keys, times)
        columns = (column[best].tolist() for column in (keys, times, memory, places))
        return [(key, time_s, held, self.grid, place) for key, time_s, held, place in zip(*columns, strict=True)]


class Frontier:
    """Keeps the prices of the cells that may lead. Its answers hold once the ties and the winner's cell are priced."""

    def __init__(self) -> None:
        self._winner_s, self._capacity_bytes = DOES_NOT_FIT, 1.0
        self._priced: list[Priced] = []

    def add(self, priced: Priced, cell_bounds: Amount, capacity_bytes: float) -> None:
        """Takes a priced grid, with a lower bound for the cell of each row."""
        grid, cells, scores, memory = priced
        self._winner_s, self._capacity_bytes = min(self._winner_s, scores.min()), max(capacity_bytes, 1)
        useful = _best_of_rows(scores) < min(SLOWEST * self._winner_s, DOES_NOT_FIT)
        if (rows := np.flatnonzero(useful & self._ties(cell_bounds))).size:
            self._priced.append(Priced(grid.take(rows), cells[rows], scores[..., rows], memory[..., rows]))

    def choices(self, winners_cell: int) -> list[Choice]:
        """Returns layouts that fit, from the winner on, each slower and smaller than the one before."""
        found = []
        for priced in self._priced:
            steps = (priced.memory * (MEMORY_STEPS / self._capacity_bytes)).astype(int)
            rows = (priced.cells == winners_cell) | self._ties(_best_of_rows(priced.scores))
            found += priced.fastest(steps, rows & (priced.scores < SLOWEST * self._winner_s))
        kept: list[tuple[int, float, float, Grid, int]] = []
        for point in sorted(found, key=lambda candidate: candidate[1:3]):
            if not kept or point[0] < kept[-1][0]:
                kept.append(point)
        return [Choice(grid.layout(place), time_s, held, True) for _, time_s, held, grid, place in kept]

    def ties(self, within: float, most_bytes: float, wanted: Callable[[Layout], Amount]) -> list[Choice]:
        """Returns the fastest `wanted` layout of each mesh that ties with the winner in at most so much memory."""
        best: dict[tuple[int, ...], Choice] = {}
        for priced in self._priced:
            tying = (priced.scores <= self._winner_s * (1 + min(within, NEARBY))) & (priced.memory <= most_bytes)
            rows = np.arange(len(priced.grid))
            for row, time_s, held, grid, place in priced.fastest(rows, tying & wanted(priced.grid.layouts)):
                mesh = tuple(grid.rows[axis][row] for axis in AXES)
                if mesh not in best or time_s < best[mesh].step_time_s:
                    best[mesh] = Choice(grid.layout(place), time_s, held, True)
        return sorted(best.values(), key=lambda choice: choice.step_time_s)

    def _ties(self, scores: Amount) -> Amount:
        return scores <= self._winner_s * (1 + NEARBY)


def _best_of_rows(scores: np.ndarray) -> np.ndarray:
    return scores.reshape(-1, scores.shape[-1]).min(axis=0)


LAYOUTS_AT_ONCE = 300_000  # more would take longer to find memory for than another pass does
BOUNDED_AT_ONCE = 1_200_000  # the same for a closer bound, which has few arrays of the grid's whole size
BOUNDED_A_PASS = 200_000  # take as long as the Python around one pass does
WORTH_A_PASS = 50  # branches
WORTH_A_CLOSER_BOUND = 300  # fewer branches take less time to price than to bound again
ROUNDING = 1e-9  # scores that differ by less than this share are equal

# glibc hands a freed block back to the system unless it has freed a larger one before, of at most 32 MiB. Freeing one
# of nearly that size lets the arrays of one pass reuse those of the last, which halves a search's page faults.
LARGEST_REUSED_BLOCK_BYTES = 33_000_000


class _Best(NamedTuple):
    """The best layout of a cell so far."""

    grid: Grid
    place: int
    step_time_s: float
    memory_bytes: float


class Branches:
    """Every branch of a space, and the best layout that has been priced in each cell.

    Attributes:
        layouts: How many valid layouts the space has.
        cells: The mesh axes and `ep` of each cell, as a `Layout` of arrays.
        mesh_of_cell: A number for each cell, which cells of one mesh share.
        cell: The cell of each branch.
        bound: A score that no layout of each branch beats. It is infinite once the branch has been priced.
        score: The best score priced so far in each cell.
        frontier: The trade-off between time and memory, among the branches priced so far.
    """

    def __init__(self, scorer: Scorer, space: Space, gpus: int) -> None:
        np.empty(LARGEST_REUSED_BLOCK_BYTES, np.uint8)
        self._scorer, self._blocks = scorer, list(bounded_blocks(scorer, space, gpus))
        self._starts = np.cumsum([0, *(block.places.size for block in self._blocks)])
        self.layouts = sum(block.size for block in self._blocks)
        self.cells, self.mesh_of_cell, self.cell = cells_of(self._blocks, gpus)
        self.bound = np.concatenate([[], *(block.bounds for block in self._blocks)])
        self.score = np.full(self.mesh_of_cell.size, np.inf)
        self.frontier = Frontier()
        self._loose = self.bound > 0  # a space of few branches has no bounds
        self._first_bounds = self.score.copy()  # of each cell
        np.minimum.at(self._first_bounds, self.cell, self.bound)
        self._best: dict[int, _Best] = {}

    def choice(self, cell: int) -> Choice:
        """Returns the best layout that has been priced in a cell."""
        grid, place, step_time_s, memory_bytes = self._best[cell]
        return Choice(grid.layout(place), step_time_s, memory_bytes, bool(self.score[cell] < DOES_NOT_FIT))

    def rows(self, branches: np.ndarray) -> Rows:
        """Returns the settings of these branches, which are given in rising order."""
        by_block = np.split(branches, np.searchsorted(branches, self._starts[1:-1]))
        parts = [
            block.grid.columns(np.unravel_index(block.places[own - start], block.grid.shape))
            for block, start, own in zip(self._blocks, self._starts, by_block, strict=False)
        ]
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def advance(self, branches: np.ndarray) -> None:
        """Gives branches, listed in rising order, a closer bound or, if they have one or are few, their price."""
        loose = branches[self._loose[branches]]
        if loose.size > WORTH_A_CLOSER_BOUND:
            self._for_each_order(self._bound_rows, loose)
            branches = branches[~self._loose[branches]]
            self._loose[loose] = False
            if branches.size < WORTH_A_PASS:  # they can wait for those that this round has brought to the front
                return
        self._for_each_order(self._price_rows, branches)
        self.bound[branches] = np.inf

    def _for_each_order(self, work: Callable[[Enumeration, Rows, np.ndarray], None], branches: np.ndarray) -> None:
        """Branches of another axis order or `tp_overlap` cannot share a grid."""
        blocks = np.searchsorted(self._starts, branches, side="right") - 1
        for layouts in {id(block.layouts): block.layouts for block in self._blocks}.values():
            if (own := branches[np.array([block.layouts is layouts for block in self._blocks])[blocks]]).size:
                work(layouts, self.rows(own), own)

    def _bound_rows(self, layouts: Enumeration, rows: Rows, branches: np.ndarray) -> None:
        whole = layouts.grid(rows, "loss_chunks", "virtual", "offload", "remat")
        for piece in whole.pieces(BOUNDED_AT_ONCE, BOUNDED_A_PASS, by=["virtual"]):
            closer = close_bounds(self._scorer, whole.take(piece).layouts)
            self.bound[branches[piece]] = np.maximum(self.bound[branches[piece]], closer)

    def _price_rows(self, layouts: Enumeration, rows: Rows, branches: np.ndarray) -> None:
        row, virtual = layouts.pairs(rows, "virtual")
        whole, branches = layouts.grid(take(rows, row) | {"virtual": virtual}, *MEMORY_KEYS), branches[row]
        for piece in np.array_split(np.arange(len(whole)), math.ceil(size([whole]) / LAYOUTS_AT_ONCE)):
            grid = whole.take(piece)
            price = self._scorer.price(grid.layouts)
            capacity = self._scorer.target.capacity_bytes(price)
            times, memory = (np.broadcast_to(figure, grid.shape) for figure in (price.step_time_s, price.memory_bytes))
            found = np.where(layouts.space.runs(layouts.job, grid.layouts), scores(times, memory, capacity), np.inf)
            cells = self.cell[branches[piece]]
            self._keep_best(grid, cells, found, times, memory)
            self.frontier.add(Priced(grid, cells, found, memory), self._first_bounds[cells], capacity)

    def _keep_best(
        self, grid: Grid, cells: np.ndarray, found: np.ndarray, times: np.ndarray, memory: np.ndarray
    ) -> None:
        by_row = found.reshape(-1, len(grid))
        lowest = by_row.min(axis=0)
        rows = first_of_each(cells, lowest)
        rows = rows[lowest[rows] < self.score[cells[rows]] * (1 - ROUNDING)]
        self.score[cells[rows]] = lowest[rows]
        places = by_row[:, rows].argmin(axis=0) * len(grid) + rows
        index = np.unravel_index(places, grid.shape)
        columns = (column.tolist() for column in (cells[rows], places, times[index], memory[index]))
        self._best |= {cell: _Best(grid, *best) for cell, *best in zip(*columns, strict=True)}
