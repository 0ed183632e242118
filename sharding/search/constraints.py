"""From a plan to what a user would write: named axes, a spec for each argument, and constraints at source lines."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .classes import Member
from .estimate import PARTIAL, WHOLE, Estimator, slot_dims
from .graph import Constraint, Operation, Sharding, Spec
from .search import Plan

# How many constraints a sharding has. XLA propagates the arguments' shardings by itself until two of them conflict.
NONE, CONFLICTS, PRODUCTS = range(3)
_SMALL_SHARE = 1 / 64  # of the step's work that one family of activations must touch to be worth a constraint


class _Use(NamedTuple):
    """One slot of an operation under a plan: the array's dimension that each axis splits, in use and in storage."""

    running: tuple[int, ...]
    stored: tuple[int, ...]

    @property
    def moves(self) -> bool:
        """Whether an axis goes from one dimension to another."""
        return any(min(dims) >= 0 and dims[0] != dims[1] for dims in zip(self.running, self.stored, strict=True))


def roles_of(estimator: Estimator, plan: Plan) -> list[str]:
    """Returns the kind of parallelism that each axis does most: dp, fsdp, cp, tp, ep, or replica if it does none."""
    graph, classes = estimator.graph, estimator.classes
    states = [graph.inputs[place].tensor for place in classes.states.values()]
    state_bytes = np.array([graph.tensors[tensor].bytes for tensor in states])
    state_families = [classes.tensors[tensor].family for tensor in states]
    roles = []
    for column in plan.choice.T:
        work: Counter[str] = Counter()
        for operation, (family, factors) in zip(graph.operations, classes.operations, strict=True):
            if operation.kind == "product" and not operation.backward:
                role = "replica" if column[family] == WHOLE else _role(estimator, operation, factors[column[family]])
                work[role] += operation.flops * operation.count * (role != "")
        role = max(work, key=work.__getitem__, default="") or "dp"
        stores = state_bytes @ (column[state_families] != WHOLE) > state_bytes.sum() / 2
        roles.append("fsdp" if role == "dp" and stores else role)
    return roles


def _role(estimator: Estimator, product: Operation, factor: int) -> str:
    """What splitting one factor of a product is called, or nothing if the product has no weight."""
    weights = [slot for slot, tensor in enumerate(product.operands[:2]) if tensor not in estimator.fed]
    if not weights:
        return ""
    dims, data = dict(product.factors[factor].places), 1 - weights[-1]
    if data not in dims or weights[-1] in dims:
        return "ep" if len(dims) > 2 and product.name == "dot_general" else "tp"
    return "cp" if math.prod(estimator.graph.tensors[product.operands[data]].shape[: dims[data]]) > 1 else "dp"


def _named(roles: Sequence[str], sizes: Sequence[int]) -> dict[str, int]:
    """Names each axis for its role. Further axes of one role are numbered."""
    numbers = (roles[: axis + 1].count(role) for axis, role in enumerate(roles))
    return {
        f"{role}{number if number > 1 else ''}": size for role, number, size in zip(roles, numbers, sizes, strict=True)
    }


def sharding_of(estimator: Estimator, plan: Plan, mesh: Mapping[str, int] | None, detail: int) -> Sharding:
    """Writes a plan out, on the given mesh if any. `detail` is NONE, CONFLICTS or PRODUCTS.

    A constraint is written once, at a line of the forward pass. As with `with_sharding_constraint`, it then also holds
    for the recomputation, and in reverse for the gradient.
    """
    graph, classes = estimator.graph, estimator.classes
    roles, choice = roles_of(estimator, plan), plan.choice.tolist()
    mesh = dict(mesh or _named(roles, plan.sizes))
    axes = [axis for axis, size in mesh.items() if size > 1]

    def dims_of(family: int, own: Sequence[int]) -> tuple[int, ...]:
        return tuple(WHOLE if position == WHOLE else own[position] for position in choice[family])

    def spec(tensor: int, dims: Sequence[int] | None = None) -> Spec:
        array = graph.tensors[tensor]
        if dims is None and array.spec is not None:
            return array.spec
        splits = list(zip(axes, dims or dims_of(*classes.tensors[tensor]), strict=False))
        return tuple(tuple(axis for axis, at in splits if at == dim) for dim in range(len(array.shape)))

    def uses(operation: Operation, member: Member) -> list[_Use]:
        running = (dims_of(member.family, slot_dims(operation, member.own, s)) for s in range(len(operation.slots)))
        return list(map(_Use, running, (dims_of(*classes.tensors[tensor]) for tensor in operation.slots)))

    sites: dict[tuple[str, int], tuple[Spec, ...]] = {}
    lines: dict[Constraint, None] = {}
    # For each source line and array, the constraints on its operands and on its results.
    written: dict[tuple[str, Member, bool], tuple[Spec, ...]] = {}
    forward_lines = {operation.where for operation in graph.operations if not operation.backward}
    kernel_arrays = {tensor for operation in graph.operations if operation.attention for tensor in operation.slots}
    pairs = [pair for pair in zip(graph.operations, classes.operations, strict=True) if pair[0].key and detail]
    for operation, member in sorted(pairs, key=lambda pair: pair[0].backward):
        slots, transposed = operation.slots, operation.backward and operation.where in forward_lines
        if transposed:
            for slot, tensor in enumerate(slots):
                is_result = slot >= len(operation.operands)
                if chain := written.get((operation.where, classes.tensors[tensor], not is_result)):
                    sites[operation.key, slot] = chain[::-1]
            continue
        if all(classes.tensors[tensor].family == member.family for tensor in slots):
            continue
        for slot, chain_dims in _needed(operation, uses(operation, member), detail, estimator, kernel_arrays).items():
            tensor, is_result = slots[slot], slot >= len(operation.operands)
            chain = sites[operation.key, slot] = tuple(spec(tensor, dims) for dims in chain_dims)
            written[operation.where, classes.tensors[tensor], is_result] = chain
            lines[Constraint(operation.where, operation.name, is_result, graph.tensors[tensor].shape, chain)] = None
    inputs = tuple(spec(argument.tensor) for argument in graph.inputs)
    outputs = tuple(
        inputs[classes.states[place]] if place in classes.states else spec(tensor)
        for place, tensor in enumerate(graph.outputs)
    )
    named_roles = dict(zip(axes, roles, strict=False))
    return Sharding(mesh=mesh, roles=named_roles, inputs=inputs, outputs=outputs, sites=sites, constraints=tuple(lines))


def _needed(
    operation: Operation, uses: list[_Use], detail: int, estimator: Estimator, kernel_arrays: set[int]
) -> dict[int, list[tuple[int, ...]]]:
    """Returns the slots of one operation that need constraints, each with the splits that its array passes through."""
    tensors, count = estimator.graph.tensors, len(operation.operands)
    largest = max(math.prod(tensors[tensor].shape) for tensor in operation.slots)
    heavy = operation.kind == "product" or operation.name == "gather"
    needed: dict[int, list[tuple[int, ...]]] = {}
    conflict = False
    for slot, (tensor, use) in enumerate(zip(operation.slots, uses, strict=True)):
        large = math.prod(tensors[tensor].shape) >= largest * _SMALL_SHARE and tensor not in estimator.constants
        if slot < count:
            is_table = operation.name == "gather" and slot == 0
            if use.running != use.stored and large and (use.moves or (is_table and _gathers(use))):
                needed[slot] = [use.running]
            conflict |= heavy and _would_spread(operation, slot, use)
        elif use.moves and large:
            needed[slot] = [use.running, use.stored] if PARTIAL not in use.running else [use.stored]
        elif heavy and (detail == PRODUCTS or conflict or use.stored != tuple(max(d, WHOLE) for d in use.running)):
            needed[slot] = [use.stored]
    return needed


def _gathers(use: _Use) -> bool:
    return any(stored >= 0 and running != stored for running, stored in zip(use.running, use.stored, strict=True))


def _would_spread(operation: Operation, slot: int, use: _Use) -> bool:
    """Whether XLA might split the result along a dimension that the plan gathers in this operand."""
    results = len(operation.operands)
    kept = {
        dim
        for factor in operation.factors
        for at, dim in factor.places
        if at == slot and factor.places[-1][0] >= results
    }
    return any(stored in kept and running != stored for running, stored in zip(use.running, use.stored, strict=True))
