"""A cheap estimate of a step's time and memory under a sharding, for tens of thousands of shardings a second.

It only chooses what to compile: no figure of it is reported. Each operation runs split as its family is, and each
array is stored as its family is. Where the two differ, the array is resharded by the collectives that XLA would use.
The rates are the pricer's own.

A *choice* is an array [families, mesh axes]: the dimension of each family that each axis splits, or WHOLE. A set of
mesh axes is a bit mask.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from meshlens.roofline.ledger import Collective, Kernel, Strided, strides
from meshlens.roofline.pricing.communication import Network, soft_max
from meshlens.roofline.pricing.kernels import Roofline, ideal_roofline, roofline
from meshlens.roofline.pricing.step import LOOP_BODY_WINDOW
from meshlens.roofline.target import Target

from .traffic import PARTIAL, WHOLE, Edge, Load, Traffic

_KINDS = ("all-gather", "all-to-all", "reduce-scatter", "all-reduce")
_ALL_GATHER, _ALL_TO_ALL, _REDUCE_SCATTER, _ALL_REDUCE, _AXIS_BY_AXIS = range(5)


class Estimate(NamedTuple):
    """The figures of several choices."""

    time_s: np.ndarray
    memory_bytes: np.ndarray
    intricate: np.ndarray  # how many edges reshard in a way that takes constraints, and that XLA may do badly
    split_share: np.ndarray  # of the work on one device


class Estimator:
    """One step on one kind of cluster.

    Attributes:
        width: One more than the most dimensions that a family has, so that the index WHOLE has a column of its own.
        flops_s: For each family, the seconds of its products' arithmetic on one GPU.
        work_s: The same, or the seconds of its HBM traffic if that is longer.
    """

    def __init__(self, traffic: Traffic, target: Target) -> None:
        self.traffic, self._target, classes = traffic, target, traffic.classes
        self.width = max((len(family.dimensions) for family in classes.families), default=0) + 1
        self.flops_s = np.zeros(len(classes.families))
        pads = target.cluster.topology.kind != "torus"  # on GPUs, XLA multiplies each row of a ragged dot by all groups
        for operation, member in zip(classes.graph.operations, classes.operations, strict=True):
            if flops := operation.flops * operation.count * (operation.groups if pads else 1):
                kind = "attention" if operation.attention else "matmul"
                self.flops_s[member.family] += flops * self._roofline(flops=1, kind=kind, dtype=operation.dtype)[0]
        self._byte_s, self._launches_s = self._roofline(bytes=1).memory_s, traffic.launches * self._roofline().total_s

        def column(field: str, dtype: type) -> Any:
            rows = [getattr(edge if field in Edge._fields else load, field) for edge, load in traffic.edges.items()]
            if field.endswith("_dims"):
                return np.array([row + (WHOLE,) * (self.width - len(row)) for row in rows], dtype).reshape(
                    -1, self.width
                )
            return np.array(rows, dtype)

        # One edge and one load whose fields are arrays over all the edges.
        self._edges: Any = Edge(*map(column, Edge._fields, (int, int, np.int8, np.int8, bool, bool, float)))
        self._loads: Any = Load(*(column(field, float) for field in vars(Load())))
        self._runner = np.where(self._edges.is_result, self._edges.source, self._edges.target)  # the operation's family
        hbm_bytes = traffic.own_bytes + np.bincount(self._runner, self._loads.hbm_bytes, len(self.flops_s))
        self.work_s = np.maximum(self.flops_s, hbm_bytes * self._byte_s)
        self._rates = cache(self._network_rates)

    def __call__(self, sizes: tuple[int, ...], base: np.ndarray, choices: np.ndarray) -> Estimate:
        """Estimates `choices` [n, families, axes] on a mesh. Only what differs from the choice `base` is worked out."""
        (count, families, _), sources, targets = choices.shape, self._edges.source, self._edges.target
        changed = (choices != base).any(-1)
        rows, edges = np.nonzero(changed[:, sources] | changed[:, targets])
        old = self._edge_costs(sizes, np.arange(len(sources)), base[sources], base[targets])
        new = self._edge_costs(sizes, edges, choices[rows, sources[edges]], choices[rows, targets[edges]])
        hbm_change, *changes = new - old[:, edges]
        blocking_s, overlapping_s, held_bytes, squared_copies, intricate = (
            np.maximum(before.sum() + np.bincount(rows, change, count), 0)
            for before, change in zip(old[1:], changes, strict=True)
        )
        shards = self._rates(sizes)[0][_mask(choices != WHOLE)]
        hbm_bytes = np.bincount(rows * families + self._runner[edges], hbm_change, count * families).reshape(count, -1)
        hbm_bytes = hbm_bytes + np.bincount(self._runner, old[0], families) + self.traffic.own_bytes / shards
        kernels_s = np.maximum(self.flops_s / shards, hbm_bytes * self._byte_s).sum(-1) + self._launches_s
        window_s = kernels_s * LOOP_BODY_WINDOW
        hidden_s = window_s + overlapping_s - soft_max(window_s, overlapping_s)
        return Estimate(
            time_s=kernels_s + blocking_s + overlapping_s - self._target.stack.overlap * hidden_s,
            # Resharded copies are not all alive at once, so they add in quadrature.
            memory_bytes=((1 / shards) @ self.traffic.live_bytes.T).max(-1) + held_bytes + np.sqrt(squared_copies),
            intricate=intricate,
            split_share=(shards > 1) @ self.work_s / max(self.work_s.sum(), 1e-30),
        )

    def _edge_costs(self, sizes: tuple[int, ...], at: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        """For the edges `at` and the choices at their ends: HBM bytes, seconds, memory and intricacy, as rows."""
        (shards, per_byte, latency_s), edges, loads = self._rates(sizes), self._edges, self._loads
        old, new = edges.source_dims[at[:, None], source], edges.target_dims[at[:, None], target]
        was_split, is_split, partial = _mask(old >= 0), _mask(new >= 0), _mask(old == PARTIAL)
        moves = (old >= 0) & (new >= 0) & (old != new)
        # XLA can move axes from one dimension to one other. For anything more, it gathers the whole array.
        tangled = _mask(moves).astype(bool) & ((was_split != is_split) | _differ(np.where(moves, old * 64.0 + new, -1)))
        kept = np.where(tangled, 0, was_split & is_split)
        gathered, moved, scattered, reduced = (
            was_split & ~kept,
            _mask(moves) & kept,
            partial & is_split,
            partial & ~is_split,
        )
        size, runs = loads.bytes[at], loads.runs[at]

        def collective_s(kind: int, axes: np.ndarray, buffer_split: np.ndarray) -> np.ndarray:
            return size / shards[buffer_split] * per_byte[kind, axes] + runs * latency_s[kind, axes]

        reduce_s = collective_s(_ALL_REDUCE, reduced, was_split | scattered) * edges.all_reduced[at]
        time_s = collective_s(_REDUCE_SCATTER, scattered, was_split) + reduce_s
        time_s += collective_s(_ALL_GATHER, gathered, kept) + collective_s(_ALL_TO_ALL, moved, was_split)
        # XLA gathers or scatters several dimensions one after the other, each at up to the full size.
        apart = _differ(np.where(new == WHOLE, old, np.where(old == PARTIAL, new, WHOLE)))
        time_s += apart * collective_s(_AXIS_BY_AXIS, gathered | scattered, kept)
        in_use = shards[np.where(edges.is_result[at], was_split, is_split)]
        copied, overlaps = (gathered | moved | scattered) > 0, edges.overlaps[at]
        intricate = (moved > 0) | tangled | apart | (scattered > 0) & ~overlaps
        costs = (
            loads.hbm_bytes[at] / in_use,
            time_s * ~overlaps,
            time_s * overlaps,
            copied * loads.held_bytes[at] / in_use,
            np.square(copied * loads.largest_bytes[at] / shards[kept]),
            intricate & (edges.source != edges.target)[at],  # a halo needs no constraint
        )
        return np.array(costs)

    def _network_rates(self, sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each set of axes: its devices, and each kind of collective's seconds a byte and latency."""
        mesh, target = {f"axis{number}": size for number, size in enumerate(sizes)}, self._target
        network = Network(target.cluster, mesh, ideal=target.ideal, speed=target.stack.network)
        steps, masks = strides(mesh), 1 << len(sizes)
        shards, rates = np.ones(masks), np.zeros((2, len(_KINDS) + 1, masks))
        for mask in range(1, masks):
            groups = Strided(tuple((mesh[axis], steps[axis]) for bit, axis in enumerate(mesh) if mask >> bit & 1))
            shards[mask] = groups.size
            for number, kind in enumerate(_KINDS):
                rate = network.rates(Collective(name="", bytes=1, kind=kind, groups=groups))
                rates[:, number, mask] = rate.slowest, rate.latency_s
            rates[0, _AXIS_BY_AXIS, mask] = sum(rates[0, _ALL_GATHER, mask & 1 << bit] for bit in range(len(sizes)))
        return shards, rates[0], rates[1]

    def _roofline(self, **work: Any) -> Roofline:
        kernel, gpu = Kernel(name="", bytes=0).changed(**work), self._target.cluster.gpu
        return ideal_roofline(kernel, gpu) if self._target.ideal else roofline(kernel, gpu, self._target.stack)


def _differ(dims: np.ndarray) -> np.ndarray:
    """Whether the mesh axes, along the last dimension, name more than one dimension of an array."""
    return _mask((dims >= 0) & (dims != dims.max(-1, keepdims=True))) > 0


def _mask(axes: np.ndarray) -> np.ndarray:
    """Packs the last dimension, which has a boolean for each mesh axis, into the bits of a number."""
    mask = axes[..., 0].astype(np.intp)
    for bit in range(1, axes.shape[-1]):
        mask |= axes[..., bit] << bit
    return mask
