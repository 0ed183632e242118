"""Searches the shape of the mesh, and the dimension of each family that each of its axes splits.

An axis starts from a *role*: a class of dimensions, with the classes that split the products which lack it. The batch
gives data parallelism, the MLP's width with the heads and the vocabulary gives tensor parallelism, and so on. A descent
then changes one axis at a time for a whole class, a part of one or a single family, while the estimate improves.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from meshlens.roofline.workload.rules import divisors

from .estimate import Estimator
from .traffic import WHOLE

MAX_ROLES = 6
MAX_CLASSES = 12  # that the descent moves as a whole
MAX_FAMILIES = 48  # that it moves one by one
REFINED = 3  # how many of the best meshes of two axes are cut into three
LEAST_GAIN = 0.001  # the share of the step that a change must save
DETAIL_COST = 0.01  # the share that all changes to a plan of plain roles must save
AXIS_COST = 0.005  # the share that one more axis must save
MOVE_COST = 0.002  # and one more place where activations change their split
SMALL_ELEMENTS = 1 << 20  # an array this small is not worth storing in pieces

Label = tuple[int, int]  # a class and a rank
_KEEP = -3  # in a move: the family stays as it is


@dataclass(frozen=True, eq=False)
class ShardingPlan:
    """A mesh, and a choice for it: the dimension of each family that each axis splits, or WHOLE."""

    sizes: tuple[int, ...]
    choice: np.ndarray
    cost: float  # the seconds, raised if it does not fit
    time_s: float
    memory_bytes: float
    detailed: bool = False  # it has more to it than a role for each axis


class ShardingSearch:
    """The plans for one step."""

    def __init__(self, estimator: Estimator) -> None:
        self.estimator, self._capacity_bytes = estimator, math.inf
        self.estimated = 0  # how many choices have been estimated
        self._families = families = estimator.traffic.classes.families
        # For each dimension of each family. The last column stands for WHOLE.
        self._sizes, self._classes, self._ranks, self._majors = np.full((4, len(families), estimator.width), -1)
        for number, family in enumerate(families):
            labels = [dimension[:2] for dimension in family.dimensions]
            for position, (class_, rank, size, major) in enumerate(family.dimensions):
                at = number, position
                self._sizes[at], self._classes[at], self._ranks[at] = size, class_, rank
                self._majors[at] = labels.index(major) if major in labels else -1
        self._pinned = np.array([family.pinned is not None for family in families])
        self._elements = np.abs(self._sizes).prod(1, dtype=float)
        graph, members = estimator.traffic.classes.graph, estimator.traffic.classes.tensors
        self._arguments = np.zeros(len(families))  # each family's share of their bytes
        for argument in graph.inputs:
            self._arguments[members[argument.tensor].family] += graph.tensors[argument.tensor].bytes
        self._arguments /= max(self._arguments.sum(), 1)
        work, memory = estimator.work_s, estimator.traffic.live_bytes.max(0)
        self._products = estimator.flops_s if estimator.flops_s.any() else work
        self._weights = work / max(work.sum(), 1e-30) + memory / max(memory.sum(), 1)  # how much each family matters

    def plans(self, gpus: int, capacity_bytes: float, mesh: Mapping[str, int] | None = None) -> list[ShardingPlan]:
        """Returns the distinct plans that the search arrives at, best first.

        Args:
            gpus: The number of devices.
            capacity_bytes: The most memory that the estimate may show for a plan that fits.
            mesh: The axes' sizes, if they are given.
        """
        self._capacity_bytes = max(capacity_bytes, 1)
        if mesh:
            split = {axis: size for axis, size in mesh.items() if size > 1}
            return self._distinct(list(self._on_mesh(tuple(split.values()) or (1,), list(split))))
        shapes = [(gpus,), *((gpus // inner, inner) for inner in divisors(gpus) if 1 < inner < gpus)]
        plans = self._distinct([self._merged(plan) for sizes in shapes for plan in self._on_mesh(sizes)])
        parents = list({plan.sizes: plan for plan in reversed(plans) if len(plan.sizes) == 2}.values())
        parents.sort(key=lambda plan: plan.cost)
        refined = [self._merged(plan) for parent in parents[:REFINED] for plan in self._refined(parent)]
        return self._distinct(plans + refined)

    def style(self, plan: ShardingPlan) -> tuple[frozenset[tuple[int, bool]], bool]:
        """Returns what plans have in common that compile alike, whatever their axes' sizes.

        For each axis, that is the class that it splits in the largest product, and whether it splits the arguments.
        """
        largest, stored = self._products.argmax(), self._arguments @ (plan.choice != WHOLE) > 0.5
        return frozenset(
            zip(self._classes[largest, plan.choice[largest]].tolist(), stored.tolist(), strict=True)
        ), plan.detailed

    def _on_mesh(self, sizes: tuple[int, ...], names: Sequence[str] = ()) -> Iterator[ShardingPlan]:
        """Gives the innermost axis each role in turn, finds the best for the others, and descends from there."""
        blank = np.full((len(self._families), len(sizes)), WHOLE, np.int8)
        for number in np.flatnonzero(self._pinned):
            for position, axes in enumerate(self._families[number].pinned or ()):
                blank[number, [names.index(axis) for axis in axes if axis in names]] = position
        *outer, inner = range(len(sizes))
        starts = []
        for moves in self._role_moves(sizes, blank, inner):
            plan = self._descent(self._best(sizes, blank, inner, moves), outer, fine=False)
            # The outermost axis with and without the weights split, which the estimate cannot always tell apart.
            roles = self._role_moves(sizes, plan.choice, 0) if outer else [moves]
            own = min(roles, key=lambda role: self._best(sizes, plan.choice, 0, role).cost)
            starts += [plan, *(self._best(sizes, plan.choice, 0, move[None]) for move in own)]
        starts = self._distinct(starts)
        yield from starts
        for start in starts[:3]:
            if (plan := self._descent(start, [*outer, inner], fine=True)).cost < start.cost * (1 - DETAIL_COST):
                yield replace(plan, detailed=True)

    def _refined(self, parent: ShardingPlan) -> Iterator[ShardingPlan]:
        """Cuts one axis in two, and lets the parts go their own ways."""
        for axis, size in enumerate(parent.sizes):
            for inner in divisors(size)[1:-1]:
                sizes = (*parent.sizes[:axis], size // inner, inner, *parent.sizes[axis + 1 :])
                choice = np.insert(parent.choice, axis, parent.choice[:, axis], 1)
                plan = self._best(sizes, choice, axis, choice[None, :, axis])
                plan = self._descent(plan, range(len(sizes)), fine=True)
                if plan.cost < parent.cost * (1 - DETAIL_COST):
                    yield replace(plan, detailed=True)

    def _descent(self, plan: ShardingPlan, axes: Sequence[int], *, fine: bool) -> ShardingPlan:
        while True:
            start = plan
            for axis in axes:
                moves = [*self._role_moves(plan.sizes, plan.choice, axis)]
                if fine:
                    moves.extend(self._fine_moves(plan.sizes, plan.choice, axis))
                better = self._best(plan.sizes, plan.choice, axis, np.concatenate(moves))
                plan = better if better.cost < plan.cost * (1 - LEAST_GAIN) else plan
            if plan is start:
                return plan

    def _best(self, sizes: tuple[int, ...], choice: np.ndarray, axis: int, moves: np.ndarray) -> ShardingPlan:
        """Returns the best plan that one of `moves` [n, families] makes of `choice`, by changing one axis."""
        columns = np.where((moves == _KEEP) | self._pinned, choice[:, axis], moves).astype(np.int8)
        columns = np.array([*{column.tobytes(): column for column in columns}.values()])
        choices = np.repeat(choice[None], len(columns), 0)
        choices[:, :, axis] = columns
        for family, minor in np.argwhere(self._majors >= 0):
            own, major = choices[:, family], self._majors[family, minor]
            complete = np.where(own == major, sizes, 1).prod(1) == self._sizes[family, major]
            own[(own == minor) & ~complete[:, None]] = WHOLE
        self.estimated += len(choices)
        time_s, memory_bytes, intricate, split_share = self.estimator(sizes, choice, choices)
        excess = np.maximum(memory_bytes / self._capacity_bytes, 1)
        # A tiny step is fastest on one device, but that is no answer to how to shard it.
        costs = (
            time_s
            * excess**8
            * np.where(split_share < 0.5, 1e3, 1)
            * (1 + AXIS_COST * len(sizes) + MOVE_COST * intricate)
        )
        # Among equals, the move that comes first is the simplest.
        best = int(np.argmax(costs <= costs.min() * (1 + LEAST_GAIN)))
        return ShardingPlan(sizes, choices[best], float(costs[best]), float(time_s[best]), float(memory_bytes[best]))

    # Moves. Each gives one axis a dimension of every family, or WHOLE, or _KEEP.

    def _free(self, sizes: tuple[int, ...], choice: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """Which dimensions the axis can split, and into how many parts the other axes split each."""
        parts = np.ones_like(self._sizes)
        for other, size in enumerate(sizes):
            parts[np.arange(len(parts)), choice[:, other]] *= 1 if other == axis else size
        return (self._sizes > 0) & (self._sizes % (parts * sizes[axis]) == 0), parts

    def _role_moves(self, sizes: tuple[int, ...], choice: np.ndarray, axis: int) -> Iterator[np.ndarray]:
        """For each role: what it does not reach is whole, is split if it is large or a weight, or stays as it is."""
        free, parts = self._free(sizes, choice, axis)
        rests = [np.full(len(choice), WHOLE)]
        large, weights = self._elements >= SMALL_ELEMENTS, self._arguments > 0
        # An array is split along the dimension that other axes already split, or along one that none does.
        for power in (4.0, -4.0):
            spare = _preferred(free * (self._majors < 0) * self._sizes * parts**power)
            for chosen in (large & weights, (self._elements >= 32 * SMALL_ELEMENTS) & weights, large):
                rests.append(np.where(chosen & (spare != _KEEP), spare, WHOLE))
        for role in self._roles:
            own = _preferred(role * free)
            yield np.where(own == _KEEP, [*rests, choice[:, axis]], own)

    def _fine_moves(self, sizes: tuple[int, ...], choice: np.ndarray, axis: int) -> Iterator[np.ndarray]:
        """A class, where a family has some other class or is now split along it; and any change of one family."""
        free, _ = self._free(sizes, choice, axis)
        current = self._classes[np.arange(len(choice)), choice[:, axis]]
        having = [((self._classes == class_) & (self._ranks == rank)).any(1) for class_, rank in self._labels]
        regions = np.array(having + [current == class_ for class_ in np.unique(current)])
        for label in self._labels:
            yield np.where(regions, _preferred(self._preference(label) * free), _KEEP)
        yield np.where(regions, WHOLE, _KEEP)
        alone = np.eye(len(choice), dtype=bool)[np.argsort(-self._weights)[:MAX_FAMILIES]]
        for position in range(WHOLE, self.estimator.width - 1):
            yield np.where(alone & (free[:, position] | (position == WHOLE)), position, _KEEP)

    def _preference(self, label: Label) -> np.ndarray:
        return (self._classes == label[0]) * (1.0 + (self._ranks == label[1]))

    @cached_property
    def _labels(self) -> list[Label]:
        """The classes that matter most. One that a family has twice comes once for each rank."""
        weights: Counter[Label] = Counter()
        for family, weight in zip(self._families, self._weights, strict=True):
            weights.update({dimension[:2]: weight for dimension in family.dimensions})
        return [label for label, _ in weights.most_common(MAX_CLASSES)]

    @cached_property
    def _roles(self) -> list[np.ndarray]:
        """For each role, how much it wants each dimension of each family."""
        having = {int(class_): (self._classes == class_).any(1) for class_ in np.unique(self._classes) if class_ >= 0}
        by_work = sorted(having, key=lambda class_: -self._products @ having[class_])
        roles: dict[frozenset[Label], np.ndarray] = {}
        for lead in sorted(self._labels, key=lambda label: (label[1], by_work.index(label[0]))):
            labels, covered = [lead], having[lead[0]].copy()
            for class_ in by_work:
                own = self._products * having[class_]
                is_table = self._arguments @ having[class_] > 0.01 and not covered @ having[class_]  # as of embeddings
                if is_table or own @ covered < 0.1 * own.sum():
                    labels.append((class_, 0))
                    covered |= having[class_]
            wishes = [self._preference(label) * (1 + 2 * (len(labels) - at)) ** 2 for at, label in enumerate(labels)]
            roles.setdefault(frozenset(labels), np.max(wishes, 0))
        return list(roles.values())[:MAX_ROLES] or [np.zeros(self._sizes.shape)]

    def _merged(self, plan: ShardingPlan) -> ShardingPlan:
        """Joins neighbouring axes that split the families that matter alike."""
        for axis in range(len(plan.sizes) - 1):
            differs = plan.choice[:, axis] != plan.choice[:, axis + 1]
            if self._weights @ differs < 0.02:
                sizes = (*plan.sizes[:axis], math.prod(plan.sizes[axis : axis + 2]), *plan.sizes[axis + 2 :])
                choice = np.delete(plan.choice, axis, 1)
                joined = self._best(sizes, choice, axis, np.where(differs, WHOLE, _KEEP)[None])
                if joined.cost <= plan.cost * (1 + AXIS_COST):
                    return self._merged(replace(joined, detailed=plan.detailed))
        return plan

    def _distinct(self, plans: list[ShardingPlan]) -> list[ShardingPlan]:
        """Sorts plans, and keeps the best of those that differ only in families that hardly matter."""
        kept: list[ShardingPlan] = []
        for plan in sorted(plans, key=lambda plan: plan.cost):
            rivals = (rival for rival in kept if (rival.sizes, rival.detailed) == (plan.sizes, plan.detailed))
            if all(self._weights @ (rival.choice != plan.choice).any(1) > 0.02 for rival in rivals):
                kept.append(plan)
        return kept


def _preferred(wishes: np.ndarray) -> np.ndarray:
    """Returns each family's most wanted dimension, or _KEEP if it wants none."""
    return np.where(wishes.any(1), wishes.argmax(1), _KEEP)
