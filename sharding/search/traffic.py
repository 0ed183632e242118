"""What a step moves and holds, whatever its sharding: the edges between its families, and the bytes that are alive."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .classes import Classes, Member, reached
from .graph import Operation

WHOLE = -1  # in place of a dimension: a mesh axis splits none
PARTIAL = -2  # of a result: the axis splits a sum, and each device has a part of it
_VIEWS = frozenset({"reshape", "squeeze", "transpose", "broadcast_in_dim", "start"})  # they copy nothing
_LOOKUPS = ("gather", "dynamic_slice")
_SAMPLED_MOMENTS = 32


class Edge(NamedTuple):
    """How arrays pass from one family to another: from storage to an operation, or back."""

    source: int
    target: int
    # For each dimension of the two families, the array's own dimension, or WHOLE or PARTIAL.
    source_dims: tuple[int, ...]
    target_dims: tuple[int, ...]
    is_result: bool
    overlaps: bool  # it is off the activations' critical path, as weights and their gradients are
    # The share of its all-reduces that is left once XLA has first added up a loop's iterations, or several results.
    all_reduced: float = 1.0


@dataclass
class Load:
    """What passes along an edge in a step. The bytes are those of whole arrays."""

    bytes: float = 0  # to reshard, if the two families are split differently
    runs: float = 0
    hbm_bytes: float = 0  # that kernels read or write in any case
    largest_bytes: float = 0
    held_bytes: float = 0  # of copies that the forward pass makes and the backward pass uses again


def slot_dims(operation: Operation, factors: tuple[int, ...], slot: int) -> tuple[int, ...]:
    """Returns the dimension of one slot that each of some factors splits, or WHOLE or PARTIAL if it has none."""
    missing = WHOLE if slot < len(operation.operands) else PARTIAL
    return tuple(next((dim for at, dim in operation.factors[index].places if at == slot), missing) for index in factors)


class Traffic:
    """A step's arrays, summed by family.

    Attributes:
        activations: The tensors that depend on a product.
        edges: Each edge with its load.
        own_bytes: For each family, the HBM traffic of the arrays that are split as their operation is.
    """

    def __init__(self, classes: Classes) -> None:
        self.classes, self._graph, self._operations = classes, classes.graph, classes.graph.operations
        products = [operation for operation in self._operations if operation.kind == "product"]
        self.activations, self._feeding = reached(self._graph, products), reached(self._graph, products, upstream=True)
        self.edges: dict[Edge, Load] = defaultdict(Load)
        self.own_bytes = np.zeros(len(classes.families))
        self._readers: dict[tuple[int, Edge], Operation] = {}
        self._fusions: set[tuple[int, bool, bool]] = set()
        for operation, member in zip(self._operations, classes.operations, strict=True):
            for slot in range(len(operation.slots)):
                self._add_slot(operation, member, slot)
            for edge, size in self._exchanges(operation, member):
                self.edges[edge].bytes += size * operation.count
                self.edges[edge].runs += operation.count

    def _add_slot(self, operation: Operation, member: Member, slot: int) -> None:
        tensor, is_result = operation.slots[slot], slot >= len(operation.operands)
        sized = operation.slots if operation.kind == "link" else [tensor]  # a scan passes on one slice at a time
        size = min(self._graph.tensors[number].bytes for number in sized)
        hbm_bytes = self._hbm_bytes(operation, tensor, size) * operation.count
        if operation.kind == "fusible":  # those that read one array in one pass make one kernel
            fusion = tensor, operation.backward, is_result
            hbm_bytes = 0 if fusion in self._fusions else hbm_bytes
            self._fusions.add(fusion)
        home, dims = self.classes.tensors[tensor], slot_dims(operation, member.own, slot)
        if home == (member.family, dims):
            self.own_bytes[member.family] += hbm_bytes
            return
        overlaps = tensor not in self.activations or tensor not in self._feeding
        if is_result:
            left = self._accumulated.get(tensor, math.inf) / (operation.count or 1)
            all_reduced = min(left, 0.5 if tensor in self._addends else 1)
            edge = Edge(member.family, home.family, dims, home.own, True, overlaps, all_reduced)
        else:
            edge = Edge(home.family, member.family, home.own, dims, False, overlaps)
        load = self.edges[edge]
        load.hbm_bytes += hbm_bytes
        if tensor in self.constants:  # any device can make any part of it
            return
        reader = self._readers.setdefault((tensor, edge), operation)  # XLA reshards once for all that read alike
        if reader is operation or is_result:
            load.bytes += size * operation.count
            load.runs += operation.count
            load.largest_bytes = max(load.largest_bytes, size)
        elif operation.backward and not reader.backward:
            load.held_bytes += size
            self._readers[tensor, edge] = operation

    def _exchanges(self, operation: Operation, member: Member) -> Iterator[tuple[Edge, float]]:
        """A halo or a shift costs as much as moving that share of the array to another dimension."""
        dims = tuple(range(len(member.own)))
        for position, index in enumerate(member.own):
            if (share := operation.factors[index].exchanged) and not self.constants.issuperset(operation.operands):
                moved = (*dims[:position], len(dims), *dims[position + 1 :])
                size = max(self._graph.tensors[tensor].bytes for tensor in operation.slots)
                yield Edge(member.family, member.family, dims, moved, True, False), share * size

    def _hbm_bytes(self, operation: Operation, tensor: int, size: int) -> int:
        """The bytes of one array that one run of an operation moves to or from HBM."""
        if operation.kind == "indexed":  # only the rows that it reads or updates
            sizes = sorted(self._graph.tensors[number].bytes for number in operation.slots)
            return min(size, sizes[-2 if operation.name in _LOOKUPS else -3])
        is_free = operation.name in _VIEWS or operation.name in ("carry", "branch")
        return size if tensor in self._in_memory and not is_free else 0

    @cached_property
    def launches(self) -> float:
        """About how many kernels a step launches."""
        kernels = (op for op in self._operations if op.kind != "link" and op.name not in _VIEWS)
        return sum(kernel.count for kernel in kernels if not self._in_memory.isdisjoint(kernel.results))

    @cached_property
    def constants(self) -> set[int]:
        """The tensors that no argument affects, such as masks."""
        varying = {argument.tensor for argument in self._graph.inputs}
        for operation in self._operations:
            if operation.kind != "fusible" or not varying.isdisjoint(operation.operands):
                varying.update(operation.results)
        return set(range(len(self._graph.tensors))) - varying

    @cached_property
    def _addends(self) -> set[int]:
        """The products that autodiff adds to other gradients."""
        products = {op.results[0] for op in self._operations if op.kind == "product"}
        return products & {tensor for op in self._operations if op.name == "add_any" for tensor in op.operands}

    @cached_property
    def _accumulated(self) -> dict[int, float]:
        """The gradients that a loop only adds up, each with the number of times that the whole loop runs."""
        loop_runs = {op.results[0]: op.count for op in self._operations if op.name == "start"}
        runs: dict[int, float] = {}
        for operation in reversed(self._operations):
            if operation.name == "carry" and operation.results[0] not in self._feeding:
                runs[operation.operands[0]] = loop_runs[operation.results[0]]
            elif operation.kind == "fusible" and operation.results and operation.results[0] in runs:
                runs.update(dict.fromkeys(operation.operands, runs[operation.results[0]]))
        return runs

    @cached_property
    def _in_memory(self) -> set[int]:
        """The tensors that kernels read from HBM or write to it. XLA fuses the others away, as attention does."""
        tensors = {*self._graph.outputs, *(argument.tensor for argument in self._graph.inputs)}
        inside, outside = set[int](), set(tensors)
        for operation in reversed(self._operations):
            (inside if operation.attention else outside).update(operation.slots)
            if operation.kind != "fusible":
                fuses = operation.name.startswith("reduce_") or operation.name in ("carry", "scan_out", "branch")
                tensors.update(operation.results if fuses else operation.slots)
            elif operation.name in _VIEWS and operation.results[0] in tensors:
                tensors.update(operation.operands)
        return (tensors - inside) | (inside & outside)

    @cached_property
    def _stored(self) -> set[int]:
        """The tensors that take room of their own: not views, donated results or updates in place."""
        graph, stored = self._graph, self._in_memory - self.constants
        donated = (graph.outputs[result] for result, at in self.classes.states.items() if graph.inputs[at].donated)
        stored -= set(donated) - {argument.tensor for argument in graph.inputs}
        for operation in self._operations:
            updates = operation.kind == "indexed" and operation.name not in _LOOKUPS
            if (updates or operation.name in _VIEWS) and operation.operands[0] not in self.constants:
                stored.difference_update(operation.results)
        return stored

    @cached_property
    def live_bytes(self) -> np.ndarray:
        """The bytes of each family that are alive, unsplit, when the peak may come: [moments, families]."""
        graph, end = self._graph, len(self._operations)
        loops: list[list[tuple[int, int]]] = [[] for _ in range(end + 1)]  # around each operation, innermost first
        for loop in graph.loops:
            for moment in range(loop[0], loop[1] + 1):
                loops[moment].append(loop)
        born = {argument.tensor: -1 for argument in graph.inputs}
        last = dict.fromkeys([*born, *graph.outputs], end)
        for moment, operation in enumerate(self._operations):
            for tensor in operation.results:
                born.setdefault(tensor, loops[moment][0][0] if operation.name == "scan_out" else moment)
        for moment, operation in reversed(list(enumerate(self._operations))):
            # What is never stored is worked out where it is used, so its operands live until then.
            later = [last.get(tensor, moment) for tensor in operation.results if tensor not in self._stored]
            until = moment if operation.name == "carry" or operation.kind == "product" else max([moment, *later])
            for tensor in operation.slots:
                through = [loop[1] for loop in loops[until] if loop[0] > born.get(tensor, -1)]
                last[tensor] = max(last.get(tensor, 0), until, *through)
        changes = np.zeros((end + 2, len(self.classes.families)))
        for tensor in self._stored & born.keys():
            family, size = self.classes.tensors[tensor].family, graph.tensors[tensor].bytes
            changes[max(born[tensor], 0), family] += size
            changes[last[tensor] + 1, family] -= size
        live = changes.cumsum(0)
        sampled = np.linspace(0, end, _SAMPLED_MOMENTS, dtype=int)
        return live[np.unique([*live.argmax(0), live.sum(1).argmax(), *sampled])]
