"""From a plan to what a user would write: named axes, a spec for each argument, and constraints at source lines.

A constraint is written once, at a line of the forward pass. As with `with_sharding_constraint`, it then also holds
for the recomputation, and in reverse for the gradient. So the program that is compiled is the one that is printed.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from .classes import Member
from .graph import Constraint, Operation, Sharding, Spec
from .search import ShardingPlan
from .traffic import PARTIAL, WHOLE, Traffic, slot_dims

# Which constraints to write. Each level adds to the one before: none; where XLA could propagate a sharding that the
# plan does not want; on every product's result; on every operand that is gathered.
NONE, CONFLICTS, PRODUCTS, OPERANDS = range(4)
SMALL_SHARE = 1 / 64  # of its operation's largest array, below which an array is left to XLA

Splits = tuple[int, ...]  # the dimension of an array that each mesh axis splits, or WHOLE or PARTIAL


class Writer:
    """Writes one plan out. Its axes are named for their roles, unless the user gave the `mesh`."""

    def __init__(self, traffic: Traffic, plan: ShardingPlan, mesh: Mapping[str, int] | None = None) -> None:
        self._traffic, self._graph, self._classes = traffic, traffic.classes.graph, traffic.classes
        self._choice: list[list[int]] = plan.choice.tolist()
        roles = [self._role(column) for column in plan.choice.T]
        numbers = (roles[: axis + 1].count(role) for axis, role in enumerate(roles))
        names = (role if number == 1 else f"{role}{number}" for role, number in zip(roles, numbers, strict=True))
        self._mesh = dict(mesh or zip(names, plan.sizes, strict=True))
        self._axes = [axis for axis, size in self._mesh.items() if size > 1]
        self._roles = dict(zip(self._axes, roles, strict=False))

    def sharding(self, detail: int) -> Sharding:
        """Returns the sharding with the constraints of one level of detail, such as CONFLICTS."""
        graph, classes = self._graph, self._classes
        sites: dict[tuple[str, int], tuple[Spec, ...]] = {}
        lines: dict[Constraint, None] = {}
        written: dict[object, tuple[Spec, ...]] = {}

        def place(operation: Operation, tensor: int, on_result: bool) -> object:
            side = (operation.name == "transpose",) if on_result else ()
            return operation.call, classes.tensors[tensor], graph.tensors[tensor].shape, side

        forward_calls = {operation.call for operation in graph.operations if not operation.backward}
        transposed = []
        for operation, member in zip(graph.operations, classes.operations, strict=True):
            if operation.backward and operation.call in forward_calls:
                transposed.append(operation)
            elif operation.key and detail != NONE:
                for slot, chain in self._needed(operation, member, detail):
                    site, slot, specs = self._visible(operation, slot, chain)
                    tensor, on_result = site.slots[slot], slot >= len(site.operands)
                    sites[site.key, slot] = written[place(site, tensor, on_result)] = specs
                    lines[Constraint(site.where, operation.name, on_result, graph.tensors[tensor].shape, specs)] = None
        for operation in transposed:
            for slot, tensor in enumerate(operation.slots if operation.key else ()):
                # A gradient passes its array's constraints in reverse. A saved operand has passed them as written.
                is_operand, is_gradient = slot < len(operation.operands), tensor in classes.gradients
                if specs := written.get(place(operation, tensor, is_operand and is_gradient), ()):
                    sites[operation.key, slot] = specs[::-1] if is_gradient else specs
        inputs = tuple(self._stored_spec(argument.tensor) for argument in graph.inputs)
        outputs = tuple(
            inputs[classes.states[number]] if number in classes.states else self._stored_spec(tensor)
            for number, tensor in enumerate(graph.outputs)
        )
        return Sharding(self._mesh, self._roles, inputs, outputs, sites, tuple(lines))

    def _needed(self, operation: Operation, member: Member, detail: int) -> Iterator[tuple[int, list[Splits]]]:
        """Yields the slots of one operation that need constraints, each with the splits that its array goes through.

        XLA propagates a sharding both ways, so an array that changes its split is constrained before and after.
        """
        homes = [self._classes.tensors[tensor] for tensor in operation.slots]
        if all(home.family == member.family for home in homes):
            return
        sizes = [math.prod(self._graph.tensors[tensor].shape) for tensor in operation.slots]
        is_lookup, results = operation.name == "gather", len(operation.operands)
        is_heavy, conflict = operation.kind == "product" or is_lookup, detail >= PRODUCTS
        for slot, (tensor, home) in enumerate(zip(operation.slots, homes, strict=True)):
            running, stored = self._splits(member.family, slot_dims(operation, member.own, slot)), self._splits(*home)
            changes = [(ran, kept) for ran, kept in zip(running, stored, strict=True) if ran != kept]
            is_large = sizes[slot] >= max(sizes) * SMALL_SHARE and tensor not in self._traffic.constants
            moves = is_large and any(min(change) >= 0 for change in changes)
            if slot >= results:
                if moves and PARTIAL not in running:
                    yield slot, [running, stored]
                elif (is_large and any(max(change) >= 0 for change in changes)) or (is_heavy and conflict):
                    yield slot, [stored]
                continue
            gathered = {kept for _, kept in changes if kept >= 0}
            # The split of a gathered dimension would spread to the result, if that has the dimension too.
            conflict |= any(
                (slot, dim) in factor.places and factor.places[-1][0] >= results
                for factor, dim in itertools.product(operation.factors, gathered)
            )
            # Left free, the gradient of an activation that is only cut up here might be worked out whole.
            is_cut = (
                changes and not gathered and tensor in self._traffic.activations and is_heavy and detail >= PRODUCTS
            )
            if moves or is_cut or (gathered and (detail == OPERANDS if is_heavy else is_large)):
                yield slot, [stored, running]
            elif gathered and is_lookup and slot == 0:  # XLA gathers a split table badly, by all its rows
                yield slot, [running]

    def _visible(self, operation: Operation, slot: int, chain: list[Splits]) -> tuple[Operation, int, tuple[Spec, ...]]:
        """Returns where the user can put a constraint: after the transpose with which an einsum ends, if it has one."""
        tensor = operation.slots[slot]
        specs = [self._spec(tensor, splits) for splits in chain]
        transpose = self._transposes.get(tensor)
        if slot >= len(operation.operands) and transpose and transpose.call == operation.call:
            order = [factor.places[0][1] if factor.places else None for factor in transpose.factors]
            return transpose, 1, tuple(tuple(() if dim is None else spec[dim] for dim in order) for spec in specs)
        return operation, slot, tuple(specs)

    @cached_property
    def _transposes(self) -> dict[int, Operation]:
        return {op.operands[0]: op for op in self._graph.operations if op.name == "transpose" and op.key}

    def _splits(self, family: int, dims: Sequence[int]) -> Splits:
        return tuple(WHOLE if position == WHOLE else dims[position] for position in self._choice[family])

    def _stored_spec(self, tensor: int) -> Spec:
        return self._spec(tensor, self._splits(*self._classes.tensors[tensor]))

    def _spec(self, tensor: int, splits: Splits) -> Spec:
        array = self._graph.tensors[tensor]
        if array.spec is not None and splits == self._splits(*self._classes.tensors[tensor]):
            return array.spec
        return tuple(
            tuple(self._axes[axis] for axis in self._nesting[class_] if splits[axis] == dim)
            for dim, class_ in enumerate(self._classes.of(tensor))
        )

    @cached_property
    def _nesting(self) -> Mapping[int, list[int]]:
        """For each class, the order of the axes that split it, major first.

        An axis can come or go cheaply only at the minor end. Elsewhere, every shard also has to change devices.
        """
        axes, families = range(len(self._axes)), self._classes.families
        lateness: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(axes)))
        for edge, load in self._traffic.edges.items():
            ends = [(edge.source, edge.source_dims), (edge.target, edge.target_dims)]
            (family, dims), (runner, runner_dims) = ends[::-1] if edge.is_result else ends
            stored, running = self._splits(family, dims), self._splits(runner, runner_dims)
            for staying, other in itertools.permutations(axes, 2):
                dim = stored[staying]
                if dim == running[staying] >= 0 and dim in (stored[other], running[other]) and dim in dims:
                    merged = running[other] == dim and self._choice[runner][other] != self._choice[runner][staying]
                    is_minor = merged and families[runner].dimensions[self._choice[runner][other]].major[0] >= 0
                    if stored[other] != running[other] or is_minor:
                        class_ = families[family].dimensions[dims.index(dim)].class_
                        lateness[class_][[staying, other]] += -load.bytes, load.bytes
        nesting: dict[int, list[int]] = defaultdict(lambda: list(axes))
        nesting.update({class_: np.argsort(late, kind="stable").tolist() for class_, late in lateness.items()})
        for dimensions, pins in families:  # what is pinned sets the order of its classes
            for dimension, names in zip(dimensions, pins or (), strict=False):
                if len(order := [self._axes.index(name) for name in names if name in self._axes]) > 1:
                    nesting[dimension.class_] = order + [axis for axis in axes if axis not in order]
        return nesting

    def _role(self, column: np.ndarray) -> str:
        """Returns the kind of parallelism that one axis does most: dp, fsdp, cp, tp, ep, or replica if it does none."""
        graph, classes = self._graph, self._classes
        work: dict[str, float] = defaultdict(float)
        for operation, (family, factors), weight in self._weighted_products:
            role = "replica"
            if (position := column[family]) != WHOLE:
                slots = dict(operation.factors[factors[position]].places)
                role = "dp" if classes.families[family].dimensions[position].class_ in self._batches else "cp"
                if weight in slots:
                    role = "ep" if len(slots) > 2 and operation.name == "dot_general" else "tp"
            work[role] += operation.flops * operation.count
        role = max(work, key=work.__getitem__, default="dp")
        states = [graph.inputs[place].tensor for place in classes.states.values()]
        held = [
            graph.tensors[tensor].bytes * (1 if column[classes.tensors[tensor].family] != WHOLE else -1)
            for tensor in states
        ]
        return "fsdp" if role == "dp" and sum(held) > 0 else role

    @cached_property
    def _weighted_products(self) -> list[tuple[Operation, Member, int]]:
        """The forward pass's products that take a weight, each with that weight's slot."""
        found = []
        for operation, member in zip(self._graph.operations, self._classes.operations, strict=True):
            weights = [
                slot for slot, tensor in enumerate(operation.operands[:2]) if tensor not in self._traffic.activations
            ]
            if operation.kind == "product" and not operation.backward and weights:
                found.append((operation, member, weights[-1]))
        return found

    @cached_property
    def _batches(self) -> set[int]:
        """The classes that come first in the activations."""
        members = (self._classes.tensors[op.operands[1 - weight]] for op, _, weight in self._weighted_products)
        return {
            self._classes.families[family].dimensions[dims.index(min(dims))].class_ for family, dims in members if dims
        }
