"""A cheap estimate of a step's time and memory under a sharding, for thousands of shardings a second.

It only chooses what to compile: no figure of it is reported. Each operation runs split as its family is, and each
array is stored as its family is. Where the two differ, the array is resharded by the collectives that XLA would use.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from meshlens.roofline.ledger import Collective, Kernel, Strided, strides
from meshlens.roofline.pricing.communication import Network, soft_max
from meshlens.roofline.pricing.kernels import Roofline, ideal_roofline, roofline
from meshlens.roofline.pricing.step import LOOP_BODY_WINDOW
from meshlens.roofline.target import Target

from .classes import Classes, reached
from .graph import Operation

# A choice is an array [families, mesh axes]: the dimension of each family that each axis splits, or WHOLE.
WHOLE = -1
PARTIAL = -2  # of a result: the axis splits a sum, and each device has a part of it
_VIEWS = frozenset({"reshape", "squeeze", "transpose", "broadcast_in_dim", "start"})
_KINDS = ("all-gather", "all-to-all", "reduce-scatter", "all-reduce")
_ALL_GATHER, _ALL_TO_ALL, _REDUCE_SCATTER, _ALL_REDUCE, _ONE_BY_ONE = range(5)


class Edge(NamedTuple):
    """How arrays pass from one family to another: from storage to an operation, or back."""

    source: int
    target: int
    # For each dimension of the two families, the array's own dimension, or WHOLE or PARTIAL.
    source_dims: tuple[int, ...]
    target_dims: tuple[int, ...]
    is_result: bool
    overlaps: bool  # it is off the activations' critical path, as weights and their gradients are
    hoisted: float = 1.0  # the share of its all-reduces that is left once XLA sums a loop's iterations first
    summed: float = 1.0  # the share of all its reductions that is left once XLA adds several results first


class Estimate(NamedTuple):
    """The figures of several choices."""

    time_s: np.ndarray
    memory_bytes: np.ndarray
    moves: np.ndarray  # how many edges move an axis to another dimension, which takes constraints and may go wrong
    busy: np.ndarray  # the share of the work on one device that splitting removes


def slot_dims(operation: Operation, factors: tuple[int, ...], slot: int) -> tuple[int, ...]:
    """Returns the dimension of one slot that each of some factors splits, or WHOLE or PARTIAL if it has none."""
    missing = WHOLE if slot < len(operation.operands) else PARTIAL
    return tuple(next((dim for at, dim in operation.factors[index].places if at == slot), missing) for index in factors)


class Estimator:
    """One step on one kind of cluster, as sums over families and over the edges between them."""

    def __init__(self, classes: Classes, target: Target) -> None:
        self.classes, self.graph, self.target = classes, classes.graph, target
        operations, families = self.graph.operations, classes.families
        products = [operation for operation in operations if operation.kind == "product"]
        self.fed, self._feeding = reached(self.graph, products), reached(self.graph, products, upstream=True)
        self.width = max(len(family.dimensions) for family in families) + 1  # the last column stands for WHOLE
        self.flops_s = np.zeros(len(families))  # of each family's products, on one GPU
        pads = target.cluster.topology.kind != "torus"  # on GPUs, XLA multiplies each row of a ragged dot by all groups
        for operation, member in zip(operations, classes.operations, strict=True):
            if flops := operation.flops * operation.count * (operation.groups if pads else 1):
                kind: Any = "attention" if operation.attention else "matmul"
                self.flops_s[member.family] += flops * self._roofline(1, 0, kind, operation.dtype).compute_s
        self._byte_s = self._roofline(0, 1).memory_s
        launches = sum(
            op.count for op in operations if op.kind != "link" and not self._in_memory.isdisjoint(op.results)
        )
        self._launches_s = launches * self._roofline(0, 0).total_s
        self._own_bytes = np.zeros(len(families))  # the HBM traffic of arrays that are split as their operation is
        totals = self._edges()
        self.edges = list(totals)
        self.edge_bytes, self._runs, self._hbm_bytes, self._largest, self._held = np.reshape(
            [*totals.values()], (-1, 5)
        ).T
        self._sources, self._targets = self._column("source", int), self._column("target", int)
        self._is_result, self._overlaps = self._column("is_result", bool), self._column("overlaps", bool)
        self._hoisted, self._summed = self._column("hoisted", float), self._column("summed", float)
        self._source_dims = self._padded([edge.source_dims for edge in self.edges])
        self._target_dims = self._padded([edge.target_dims for edge in self.edges])
        self._runner = np.where(self._is_result, self._sources, self._targets)  # the operation's family
        self._tables = cache(self._network_tables)

    def __call__(self, sizes: tuple[int, ...], base: np.ndarray, choices: np.ndarray) -> Estimate:
        """Estimates `choices` [n, families, axes] on a mesh. Only what differs from the choice `base` is worked out."""
        count, families, _ = choices.shape
        changed = (choices != base).any(-1)
        rows, edges = np.nonzero(changed[:, self._sources] | changed[:, self._targets])
        old = self._edge_costs(sizes, np.arange(len(self.edges)), base[self._sources], base[self._targets])
        new = self._edge_costs(sizes, edges, choices[rows, self._sources[edges]], choices[rows, self._targets[edges]])
        hbm_change, *changes = new - old[:, edges]
        blocking_s, overlapping_s, held, transient, moves = (
            np.maximum(before.sum() + np.bincount(rows, change, count), 0)
            for before, change in zip(old[1:], changes, strict=True)
        )
        shards = self._tables(sizes)[0][_mask(choices != WHOLE)]
        hbm_bytes = np.bincount(rows * families + self._runner[edges], hbm_change, count * families)
        hbm_bytes = hbm_bytes.reshape(count, -1) + np.bincount(self._runner, old[0], families)
        kernels_s = np.maximum(self.flops_s / shards, (hbm_bytes + self._own_bytes / shards) * self._byte_s).sum(-1)
        kernels_s += self._launches_s
        window_s = kernels_s * LOOP_BODY_WINDOW
        hidden_s = window_s + overlapping_s - soft_max(window_s, overlapping_s)
        time_s = kernels_s + blocking_s + overlapping_s - self.target.stack.overlap * hidden_s
        memory_bytes = ((1 / shards) @ self.live_bytes.T).max(-1) + held + np.sqrt(transient)
        return Estimate(time_s, memory_bytes, moves, (shards > 1) @ self.work_s / max(self.work_s.sum(), 1e-30))

    @cached_property
    def work_s(self) -> np.ndarray:
        """The seconds that each family's kernels take on one GPU."""
        hbm_bytes = self._own_bytes + np.bincount(self._runner, self._hbm_bytes, len(self.flops_s))
        return np.maximum(self.flops_s, hbm_bytes * self._byte_s)

    def _edge_costs(self, sizes: tuple[int, ...], edges: np.ndarray, source: np.ndarray, to: np.ndarray) -> np.ndarray:
        """For some edges and the choices at their ends: HBM bytes, seconds, memory and moves."""
        shards, per_byte, latency_s = self._tables(sizes)
        old, new = self._source_dims[edges[:, None], source], self._target_dims[edges[:, None], to]
        was_split, is_split, partial = _mask(old >= 0), _mask(new >= 0), _mask(old == PARTIAL)
        moves = (old >= 0) & (new >= 0) & (old != new)
        moved = _mask(moves)
        # XLA can move axes from one dimension to one other. For anything more, it gathers the whole array.
        tangled = (moved > 0) & ((was_split != is_split) | _differ(np.where(moves, old * 32.0 + new, WHOLE)))
        kept = was_split & is_split & (tangled - 1)
        gathered, moved, scattered, reduced = was_split & ~kept, moved & kept, partial & is_split, partial & ~is_split
        size, runs = self.edge_bytes[edges], self._runs[edges]

        def collective_s(kind: int, axes: np.ndarray, buffer_split: np.ndarray) -> np.ndarray:
            return size / shards[buffer_split] * per_byte[kind, axes] + runs * latency_s[kind, axes]

        reduce_s = collective_s(_ALL_REDUCE, reduced, was_split | scattered) * self._hoisted[edges]
        time_s = (collective_s(_REDUCE_SCATTER, scattered, was_split) + reduce_s) * self._summed[edges]
        time_s += collective_s(_ALL_GATHER, gathered, kept) + collective_s(_ALL_TO_ALL, moved, was_split)
        # XLA gathers or scatters several dimensions one after the other, each at up to the full size.
        apart = _differ(np.where(new == WHOLE, old, np.where(old == PARTIAL, new, WHOLE)))
        time_s += apart * collective_s(_ONE_BY_ONE, gathered | scattered, kept)
        in_use = shards[np.where(self._is_result[edges], was_split, is_split)]
        copied, overlaps = (gathered | moved | scattered) > 0, self._overlaps[edges]
        is_intricate = (moved > 0) | tangled | apart | (scattered > 0) & ~overlaps
        return np.array([
            self._hbm_bytes[edges] / in_use,
            time_s * ~overlaps,
            time_s * overlaps,
            copied * self._held[edges] / in_use,
            np.square(copied * self._largest[edges] / shards[kept]),  # not all at once, so they add in quadrature
            is_intricate & (self._sources != self._targets)[edges],
        ])  # fmt: skip

    def _network_tables(self, sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each set of axes, as a bit mask: its devices, and each collective's seconds a byte and latency."""
        mesh = {f"axis{number}": size for number, size in enumerate(sizes)}
        network = Network(self.target.cluster, mesh, ideal=self.target.ideal, speed=self.target.stack.network)
        steps, masks = strides(mesh), 1 << len(sizes)
        shards, rates = np.ones(masks), np.zeros((2, len(_KINDS) + 1, masks))
        for mask in range(1, masks):
            groups = Strided(tuple((mesh[axis], steps[axis]) for bit, axis in enumerate(mesh) if mask >> bit & 1))
            shards[mask] = groups.size
            for number, kind in enumerate(_KINDS):
                rate = network.rates(Collective(name="", bytes=1, kind=kind, groups=groups))
                rates[:, number, mask] = rate.slowest, rate.latency_s
            rates[0, _ONE_BY_ONE, mask] = sum(rates[0, _ALL_GATHER, mask & 1 << bit] for bit in range(len(sizes)))
        return shards, rates[0], rates[1]

    def _roofline(self, flops: int, size: int, kind: Any = "other", dtype: str = "bf16") -> Roofline:
        kernel, gpu = Kernel(name="", bytes=size, flops=flops, kind=kind, dtype=dtype), self.target.cluster.gpu
        return ideal_roofline(kernel, gpu) if self.target.ideal else roofline(kernel, gpu, self.target.stack)

    def _column(self, field: str, dtype: type) -> np.ndarray:
        return np.array([getattr(edge, field) for edge in self.edges], dtype)

    def _padded(self, rows: list[tuple[int, ...]]) -> np.ndarray:
        return np.array([row + (WHOLE,) * (self.width - len(row)) for row in rows], np.int8).reshape(-1, self.width)

    # What the graph holds, whatever the sharding.

    def _edges(self) -> dict[Edge, list[float]]:
        """Each edge with its bytes a step, its runs, its HBM bytes, its largest array and the bytes that it holds."""
        totals: dict[Edge, list[float]] = defaultdict(lambda: [0.0] * 5)
        tensors, members = self.graph.tensors, self.classes.tensors
        first_reads: dict[tuple[int, Edge], Operation] = {}
        for operation, (family, factors) in zip(self.graph.operations, self.classes.operations, strict=True):
            smallest = min((tensors[tensor].bytes for tensor in operation.slots), default=0)
            for slot, tensor in enumerate(operation.slots):
                size = smallest if operation.kind == "link" else tensors[tensor].bytes
                hbm_bytes = self._traffic(operation, slot, size) * operation.count
                home, dims, is_result = (
                    members[tensor],
                    slot_dims(operation, factors, slot),
                    tensor in operation.results,
                )
                if home == (family, dims):
                    self._own_bytes[family] += hbm_bytes
                    continue
                ends = (family, home.family, dims, home.own) if is_result else (home.family, family, home.own, dims)
                overlaps = tensor not in self.fed or tensor not in self._feeding
                hoisted = min(self._accumulated.get(tensor, math.inf) / (operation.count or 1), 1) if is_result else 1
                summed = 0.5 if is_result and tensor in self._addends else 1
                entry = totals[edge := Edge(*ends, is_result, overlaps, hoisted, summed)]
                entry[2] += hbm_bytes
                if tensor in self.constants:  # any device can make any part of it
                    continue
                first = first_reads.setdefault((tensor, edge), operation)
                if first is operation or is_result:
                    runs = operation.count
                    entry[0], entry[1], entry[3] = entry[0] + size * runs, entry[1] + runs, max(entry[3], size)
                elif operation.backward and not first.backward:  # XLA reshards it once, and keeps the copy
                    entry[4], first_reads[tensor, edge] = entry[4] + size, operation
            for edge, size in self._exchanges(operation, family, factors):
                entry = totals[edge]
                entry[0], entry[1] = entry[0] + size * operation.count, entry[1] + operation.count
        return totals

    def _exchanges(self, operation: Operation, family: int, factors: tuple[int, ...]) -> Iterator[tuple[Edge, float]]:
        """A halo or a shift costs as much as moving that share of the array to another dimension."""
        for position, index in enumerate(factors):
            if (share := operation.factors[index].exchanged) and operation.operands[0] not in self.constants:
                dims = tuple(range(len(factors)))
                moved = (*dims[:position], len(dims), *dims[position + 1 :])
                size = max(self.graph.tensors[tensor].bytes for tensor in operation.slots)
                yield Edge(family, family, dims, moved, True, False), share * size

    def _traffic(self, operation: Operation, slot: int, size: int) -> float:
        """The bytes of one slot that one run moves to or from HBM."""
        tensor = operation.slots[slot]
        if operation.kind == "indexed":
            arrays = sorted(self.graph.tensors[tensor].bytes for tensor in operation.slots)
            updates = operation.name != "gather" and operation.name != "dynamic_slice"
            return min(size, arrays[-3 if updates else -2])
        if operation.name in _VIEWS or operation.name in ("carry", "branch"):
            return 0
        return size if tensor in self._in_memory else 0

    @cached_property
    def constants(self) -> set[int]:
        """The tensors that no argument affects, such as masks."""
        varying = {argument.tensor for argument in self.graph.inputs}
        for operation in self.graph.operations:
            if operation.kind != "fusible" or not varying.isdisjoint(operation.operands):
                varying.update(operation.results)
        return set(range(len(self.graph.tensors))) - varying

    @cached_property
    def _addends(self) -> set[int]:
        products = {op.results[0] for op in self.graph.operations if op.kind == "product"}
        return products & {tensor for op in self.graph.operations if op.name == "add_any" for tensor in op.operands}

    @cached_property
    def _accumulated(self) -> dict[int, float]:
        """The gradients that a loop only adds up, each with the number of times that the whole loop runs."""
        loop_runs = {op.results[0]: op.count for op in self.graph.operations if op.name == "start"}
        runs: dict[int, float] = {}
        for operation in reversed(self.graph.operations):
            if operation.name == "carry" and operation.results[0] not in self._feeding:
                runs[operation.operands[0]] = loop_runs[operation.results[0]]
            elif operation.kind == "fusible" and operation.results and operation.results[0] in runs:
                runs.update(dict.fromkeys(operation.operands, runs[operation.results[0]]))
        return runs

    @cached_property
    def _in_memory(self) -> set[int]:
        """The tensors that kernels read from HBM or write to it. XLA fuses the others away."""
        tensors = {*self.graph.outputs, *(argument.tensor for argument in self.graph.inputs)}
        inside, outside = set[int](), set(tensors)
        for operation in reversed(self.graph.operations):
            (inside if operation.attention else outside).update(operation.slots)
            if operation.kind != "fusible":
                fuses_operands = operation.name.startswith("reduce_") or operation.name in ("carry", "stack", "branch")
                tensors.update(operation.results if fuses_operands else operation.slots)
            elif operation.name in _VIEWS and operation.results[0] in tensors:
                tensors.update(operation.operands)
        return tensors - (inside - outside) | (inside & outside)

    @cached_property
    def live_bytes(self) -> np.ndarray:
        """The bytes of each family that are alive, unsplit, when the peak may come: [moments, families]."""
        graph, end = self.graph, len(self.graph.operations)
        loops: list[list[tuple[int, int]]] = [[] for _ in range(end + 1)]  # around each operation, innermost first
        for loop in graph.loops:
            for moment in range(loop[0], loop[1] + 1):
                loops[moment].append(loop)
        born = {argument.tensor: -1 for argument in graph.inputs}
        last = dict.fromkeys([*born, *graph.outputs], end)
        aliases = {graph.outputs[out] for out, at in self.classes.states.items() if graph.inputs[at].donated} - {*born}
        for moment, operation in enumerate(graph.operations):
            for tensor in operation.results:
                born.setdefault(tensor, loops[moment][0][0] if operation.name == "stack" else moment)
            in_place = operation.kind == "indexed" and operation.name not in ("gather", "dynamic_slice")
            if in_place or (operation.name in _VIEWS and operation.operands[0] not in self.constants):
                aliases.update(operation.results)
        stored = self._in_memory - aliases - self.constants | self._accumulators
        for moment, operation in reversed(list(enumerate(graph.operations))):
            # What is never stored is worked out where it is used, so its operands live until then.
            later = [last.get(tensor, moment) for tensor in operation.results if tensor not in stored]
            until = max([moment, *later]) if operation.name != "carry" and operation.kind != "product" else moment
            for tensor in operation.slots:
                through = [loop[1] for loop in loops[until] if loop[0] > born.get(tensor, -1)]
                last[tensor] = max(last.get(tensor, 0), until, *through)
        changes = np.zeros((end + 2, len(self.classes.families)))
        for tensor in stored & born.keys():
            family, size = self.classes.tensors[tensor].family, graph.tensors[tensor].bytes
            changes[max(born[tensor], 0), family] += size
            changes[last[tensor] + 1, family] -= size
        live = changes.cumsum(0)
        return live[np.unique([*live.argmax(0), live.sum(1).argmax(), *np.linspace(0, end, 32, dtype=int)])]

    @cached_property
    def _accumulators(self) -> set[int]:
        """The constants that start a loop's carry or are updated in place, and so do take room."""
        users = (
            op for op in self.graph.operations if op.kind == "indexed" and op.name.startswith(("scatter", "dynamic_u"))
        )
        return {operation.operands[0] for operation in users} & self.constants


def _differ(dims: np.ndarray) -> np.ndarray:
    """Whether the mesh axes, along the last dimension, name more than one dimension of an array."""
    return _mask((dims >= 0) & (dims != dims.max(-1, keepdims=True))) > 0


def _mask(axes: np.ndarray) -> np.ndarray:
    """Packs the last dimension, which has a boolean for each mesh axis, into the bits of a number."""
    mask = axes[..., 0].astype(np.intp)
    for bit in range(1, axes.shape[-1]):
        mask |= axes[..., bit] << bit
    return mask
