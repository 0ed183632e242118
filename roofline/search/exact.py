"""The exact search, whose answers are computed when they are first asked for."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial, reduce
from operator import attrgetter

import numpy as np

from ..errors import InputError
from ..hardware.cluster import Cluster
from ..hardware.stack import Stack, load_stack
from ..pricing.confidence import tight_bytes
from ..target import Target
from ..units import Amount
from ..workload.job import Job
from ..workload.layout import AXES, Layout, parse_layout
from ..workload.rules import check_gpus, check_layout, check_precision
from .branches import NEARBY, ROUNDING, SLOWEST, Branches
from .scores import DOES_NOT_FIT, Choice, Scorer, first_of_each
from .space import Space

# Takes the mesh axes and `ep` of many layouts, as arrays in one `Layout`, and returns something for each.
LayoutKey = Callable[[Layout], Amount]
# Takes the best score of each cell, and returns for each the score below which a layout would change the answer.
_Question = Callable[[np.ndarray], np.ndarray]

FIRST_BATCH, GROWTH, LARGEST_BATCH = 256, 4, 8000  # branches priced in a round, before the next are chosen


class Search:
    """The best layouts of a space.

    It starts with a lower bound for every branch of the space. A question prices the branches whose bound could still
    change its answer, most promising first, until none is left.

    Example:
        >>> found = search(job, cluster, 1024)
        >>> found.winner.layout, found.leaders(10), found.along("tp")[8]

    Attributes:
        searched: The distinct valid layouts, each of which is priced or else ruled out by a bound.
        meshes: How many meshes have a valid layout.
        target: What the layouts are priced on.
        space: The layouts that were searched.
    """

    def __init__(self, scorer: Scorer, space: Space, branches: Branches) -> None:
        self._scorer, self._branches = scorer, branches
        self.target, self.space = scorer.target, space
        self.searched = branches.layouts
        meshes, self._mesh = np.unique(branches.mesh_of_cell, return_inverse=True)
        self.meshes: int = meshes.size

    @property
    def winner(self) -> Choice:
        """The fastest layout that fits or, if none does, the one that needs least memory."""
        return self.leaders(1)[0]

    @property
    def fits(self) -> bool:
        """Whether any layout fits, which is quicker to tell than which one wins."""
        self._answer([_until_one_fits])
        return bool(self._branches.score.min() < DOES_NOT_FIT)

    @cached_property
    def roomy_bytes(self) -> float:
        """The most memory that a layout of this job can take without being tight."""
        price = self._scorer.price(self.winner.layout)
        return min(tight_bytes(price), self.target.capacity_bytes(price))

    @cached_property
    def best(self) -> list[Choice]:
        """The best layout of every mesh, best first. This is the slowest question by far."""
        return self.of_meshes(lambda layouts: True)

    @cached_property
    def frontier(self) -> list[Choice]:
        """Layouts that fit, from the winner on, each slower and smaller than the one before."""
        self._answer([_near_the_winner])
        return self._branches.frontier.choices(int(self._branches.score.argmin()))

    def ties(self, within: float, most_bytes: float, wanted: LayoutKey = lambda layouts: True) -> list[Choice]:
        """Returns the layouts that tie with the winner in less memory: the fastest of each mesh, best first.

        Args:
            within: The share by which they may be slower than the winner, up to `confidence.TOO_CLOSE`.
            most_bytes: The most memory that they may take.
            wanted: A further condition, which may read any setting.
        """
        self._answer([_tying])
        return self._branches.frontier.ties(within, most_bytes, wanted)

    def leaders(self, count: int, within: float = 0.0) -> list[Choice]:
        """Returns the best layout of each of the best `count` meshes, and of others `within` a share of the winner."""
        self._answer([partial(self._leading, count, within)])
        cells, score = self._best_cells(self._mesh), self._branches.score
        close = np.count_nonzero(score[cells] <= score[cells[0]] * (1 + within)) if within else 0
        return [self._branches.choice(cell) for cell in cells[: max(count, close)]]

    def best_by(self, key: LayoutKey) -> dict[int, Choice]:
        """Returns the best layout for each value of a whole-number `key`, in rising order, but for negative ones."""
        groups = self._groups(key)
        self._answer([partial(_best_of_groups, groups)])
        return {
            int(groups[cell]): self._branches.choice(cell) for cell in sorted(self._best_cells(groups), key=groups.item)
        }

    def along(self, axis: str) -> dict[int, Choice]:
        """Returns the best layout at each size of a mesh axis, or of `ep`."""
        return self.best_by(attrgetter(axis))

    def of_meshes(self, wanted: LayoutKey) -> list[Choice]:
        """Returns the best layout of each mesh for which `wanted` is true, best first."""
        groups = self._groups(partial(self._meshes_where, wanted))
        self._answer([partial(_best_of_groups, groups)])
        return [self._branches.choice(cell) for cell in self._best_cells(groups)]

    def settle(
        self,
        leaders: int = 1,
        within: float = 0.0,
        *,
        along: Iterable[str | LayoutKey] = (),
        meshes: LayoutKey | None = None,
        frontier: bool = False,
    ) -> None:
        """Prepares several answers in the same rounds, which is quicker than asking for them one by one.

        Args:
            leaders: As `count` for `leaders`.
            within: As for `leaders`.
            along: Axes for `along`, and keys for `best_by`.
            meshes: As for `of_meshes`.
            frontier: Whether `frontier` or `ties` will be read.
        """
        keys = [attrgetter(key) if isinstance(key, str) else key for key in along]
        keys += [partial(self._meshes_where, meshes)] if meshes else []
        questions: list[_Question] = [partial(_best_of_groups, self._groups(key)) for key in keys]
        questions += [_near_the_winner] if frontier else []
        self._answer([partial(self._leading, leaders, within), *questions])

    def _answer(self, questions: list[_Question]) -> None:
        branches, batch = self._branches, FIRST_BATCH

        def to_beat(score: np.ndarray) -> np.ndarray:
            return reduce(np.maximum, (question(score) for question in questions)) * (1 - ROUNDING)

        while (hopeful := np.flatnonzero(branches.bound < to_beat(branches.score)[branches.cell])).size:
            chosen = hopeful
            if hopeful.size > 2 * batch:  # else they all go in one round
                # Those go first that come nearest to an answer in which every bound is met.
                cells, bounds, at_best = branches.cell[hopeful], branches.bound[hopeful], branches.score.copy()
                np.minimum.at(at_best, cells, bounds)
                promise = bounds / np.maximum(to_beat(at_best)[cells], ROUNDING)
                chosen = np.sort(hopeful[np.argpartition(promise, batch)[:batch]])
            branches.advance(chosen)
            batch = min(GROWTH * batch, LARGEST_BATCH)

    def _leading(self, count: int, within: float, score: np.ndarray) -> np.ndarray:
        by_mesh = _lowest(self._mesh, score)
        ranked = np.sort(by_mesh)
        last = max(ranked[min(count, ranked.size) - 1], ranked[0] * (1 + within))
        return np.minimum(by_mesh[self._mesh], last)

    def _groups(self, key: LayoutKey) -> np.ndarray:
        return np.broadcast_to(key(self._branches.cells), self._mesh.shape).astype(int)

    def _meshes_where(self, wanted: LayoutKey, cells: Layout) -> np.ndarray:
        return np.where(wanted(cells), self._mesh, -1)

    def _best_cells(self, groups: np.ndarray) -> list[int]:
        """The best cell of each group that is not negative, best first."""
        score = self._branches.score
        cells = first_of_each(groups, score)
        cells = cells[(groups[cells] >= 0) & np.isfinite(score[cells])]
        return cells[np.argsort(score[cells], kind="stable")].tolist()


def _lowest(groups: np.ndarray, score: np.ndarray) -> np.ndarray:
    lowest = np.full(groups.max() + 1, np.inf)
    np.minimum.at(lowest, groups, score)
    return lowest


def _best_of_groups(groups: np.ndarray, score: np.ndarray) -> np.ndarray:
    numbers = np.unique(groups, return_inverse=True)[1]
    return np.where(groups >= 0, _lowest(numbers, score)[numbers], 0)


def _tying(score: np.ndarray) -> np.ndarray:
    return np.full_like(score, min(score.min() * (1 + NEARBY + 2 * ROUNDING), DOES_NOT_FIT))


def _near_the_winner(score: np.ndarray) -> np.ndarray:
    """The ties, and all of the winner's cell that is worth trading for memory."""
    to_beat = _tying(score)
    to_beat[score.argmin()] *= SLOWEST
    return np.minimum(to_beat, DOES_NOT_FIT)


def _until_one_fits(score: np.ndarray) -> np.ndarray:
    return np.full_like(score, DOES_NOT_FIT * (score.min() >= DOES_NOT_FIT))


EVERYTHING = Space()


def search(
    job: Job,
    cluster: Cluster,
    gpus: int,
    *,
    stack: str | Stack = "jax",
    space: Space = EVERYTHING,
    ideal: bool = False,
    memory_margin: float = 0.0,
) -> Search:
    """Bounds every layout of a job on so many GPUs, and returns the means to ask for the best ones.

    Args:
        job: What is trained.
        cluster: The hardware.
        gpus: How many GPUs a layout takes.
        stack: The training software, which sets the price. To leave out what it cannot run, pass a space that is
            `runnable_on` it.
        space: Which layouts may be offered.
        ideal: Whether to take the book's assumptions: peak rates, no latency and full overlap.
        memory_margin: The share of a GPU's memory that has to stay free.

    Raises:
        InputError: If no layout is valid.
    """
    return search_on(Target(cluster, load_stack(stack), ideal, memory_margin), job, gpus, space)


def search_on(target: Target, job: Job, gpus: int, space: Space = EVERYTHING) -> Search:
    """Does the same as `search`, with the cluster, the stack and the assumptions given as one target."""
    check_gpus(gpus)
    target.cluster.topology.check(gpus)
    check_precision(job, target.cluster)
    scorer = Scorer(job, target)
    branches = Branches(scorer, space, gpus)
    if not branches.layouts:
        raise InputError(_nothing_valid(job, target.cluster, gpus, space))
    return Search(scorer, space, branches)


def complete(target: Target, job: Job, text: str, *, gpus: int | None = None, space: Space = EVERYTHING) -> Search:
    """Searches the settings that a written layout, such as `fsdp=8,tp=8`, leaves out. Axes left out are 1.

    `gpus` is checked against the mesh, and `space` limits the open settings.
    """
    given, plainest = parse_layout(text), Layout.of(text)
    check_layout(job, replace(plainest, sp=given.get("sp", False)), gpus)
    return search_on(target, job, plainest.gpus, space.pinned(dict.fromkeys(AXES, 1) | given))


def _nothing_valid(job: Job, cluster: Cluster, gpus: int, space: Space) -> str:
    chips, software = f"{cluster.words.chip}s", space.abilities.name
    problem = f"No layout of {job.model.name} on {gpus:,} {chips} is valid for a batch of {job.batch:,} sequences"
    if space.pins or space.bounds:
        among = f", among those that {software} can run" if software else ""
        fix = "Loosen them, or give one layout to see which rule it breaks."
        return f"{problem} under these pins and bounds{among}. {fix}"
    on = f" on {software}" if software else ""
    return f"{problem}{on}: tp, pp and cp cannot take up the {chips} that the batch does not. Try --batch={gpus}."
