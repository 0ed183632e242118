"""The time of each collective on a cluster's network, and how much of it overlaps with kernels.

    collective time = latency + bytes × the largest of (load on a set of links / its bandwidth)

A step is cut into sections, one for each part (layers, embedding, head, once a step) in each phase. Communication
overlaps only with the kernels of its own section. Communication of T seconds beside W seconds of kernels takes

    W + T − free × hidden,  where hidden = W + T − soft_max(T, W),

so the longer of the two sets the pace, and a share 1 − free of the hidden time still slows the kernels down.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from ..hardware.cluster import Cluster
from ..hardware.stack import Stack
from ..hardware.topology import Level, Mesh
from ..ledger import Collective, Groups, Ledger, Strided, Work
from ..units import Amount
from .kernels import Roofline, ideal_roofline, roofline

PARTS = ("layers", "embed", "head", "step")
PHASES = ("forward", "backward", "optimizer")
TINY = 1e-30  # keeps 0/0 at 0

ByOverlap = dict[str, Amount]  # amounts by the ledger's kinds of overlap: blocking, async and tiled


def gpus_per_domain(mesh: Mesh, cluster: Cluster) -> Amount:
    """Returns how many chips of each node, rack or slice a job on `mesh` uses."""
    return cluster.place(mesh).per_domain


class Rates(NamedTuple):
    """A collective's latency, and its seconds for each byte: on each of `Network.links`, and on the slowest."""

    latency_s: Amount
    levels: list[Amount]
    slowest: Amount


class Network:
    """A cluster's network as one job sits on it.

    Args:
        cluster: The hardware.
        mesh: The size of each axis, outermost first. With arrays for sizes, every figure is an array.
        ideal: Whether to assume peak rates, the best algorithms and no latency, as the scaling book does.
        speed: The bandwidth in a running job, over that in a benchmark.
        stall_s: The seconds that a collective between domains loses at each hop, in a running job.
    """

    def __init__(
        self, cluster: Cluster, mesh: Mesh, *, ideal: bool = False, speed: Amount = 1.0, stall_s: Amount = 0.0
    ) -> None:
        self.cluster, self.ideal, self.speed, self.stall_s = cluster, ideal, speed, stall_s
        self.placement = cluster.place(mesh)
        self._rates: dict[tuple[int, str, int], tuple[Groups, Rates]] = {}

    @property
    def links(self) -> tuple[Level, ...]:
        """The sets of links that work side by side, each as its level: a torus has one for each physical axis."""
        return self.placement.links

    def spans(self, groups: Groups) -> list[Amount]:
        """Returns a group's size, the domains that it touches, its pods and so on, ending with 1."""
        return self.placement.spans(groups)

    def outermost(self, groups: Groups) -> Level:
        """Returns the highest level that the groups of one mesh cross."""
        crossed = sum(units > 1 for units in self.spans(groups))
        return self.cluster.levels[max(crossed - 1, 0)]

    def rates(self, collective: Collective) -> Rates:
        """Returns the latency of one run of a collective, and its seconds for each byte."""
        key = id(collective.groups), collective.kind, collective.copies
        if key not in self._rates:  # the groups stay with their entry, so that the id stays theirs
            loads = self.placement.loads(collective, ideal=self.ideal)
            per_byte = [load / self._bytes_per_s(level) for load, level in zip(loads, self.links, strict=True)]
            latency_s = 0.0 if self.ideal else self._latency_s(collective)
            self._rates[key] = collective.groups, Rates(latency_s, per_byte, reduce(np.maximum, per_byte))
        return self._rates[key][1]

    def time_s(self, collective: Collective) -> Amount:
        """Returns the seconds of one run. The sets of links work at the same time, so the slowest sets the pace."""
        rates = self.rates(collective)
        return collective.bytes * rates.slowest + rates.latency_s

    def busy_s(self, collectives: Sequence[Collective], level: Level) -> float:
        """Returns the seconds for which all runs of the collectives, on one mesh, load a level's busiest links."""
        own = (at for at, link in enumerate(self.links) if link is level)
        return max(sum(move.bytes * move.count * self.rates(move).levels[at] for move in collectives) for at in own)

    def _bytes_per_s(self, level: Level) -> Amount:
        return level.bytes_per_s * (1 if self.ideal else level.efficiency * self.speed)

    def _latency_s(self, collective: Collective) -> Amount:
        size, domains = self.spans(collective.groups)[:2]
        start_s = self.cluster.collective_launch_s + (domains > 1) * self.cluster.scale_out_launch_s
        if np.any(self.stall_s):
            ring = collective.kind in ("all-gather", "reduce-scatter")
            start_s = start_s + self.stall_s * (size if ring else 2 * np.log2(size)) * (domains > 1)
        return (start_s + self.placement.hops_s(collective.kind, collective.groups)) * (size > 1)


def phase_of(work: Work) -> str:
    """Returns the phase in which an entry runs. Recomputation is part of the backward pass."""
    return "backward" if work.phase == "recompute" else work.phase


def total(terms: Iterable[Amount]) -> Amount:
    """Returns a sum. It adds terms of one shape first, so that few of the additions run over a whole grid."""
    by_shape: dict[tuple[int, ...], Amount] = {}
    for term in terms:
        shape = getattr(term, "shape", ())
        by_shape[shape] = by_shape[shape] + term if shape in by_shape else term
    return sum(sorted(by_shape.values(), key=np.size), 0.0)


def soft_max(first: Amount, second: Amount) -> Amount:
    """Returns the time of two activities side by side. Neither is perfectly even, so a dead heat takes 19% longer."""
    return np.sqrt(np.sqrt(np.square(np.square(first)) + np.square(np.square(second))))


@dataclass
class Section:
    """The work of one part of the step in one phase. Every time is in seconds a step."""

    kernels: list[Amount] = field(default_factory=list)
    traffic: dict[str, list[Amount]] = field(default_factory=lambda: defaultdict(list))  # by kind of overlap

    @cached_property
    def kernels_s(self) -> Amount:
        """The time of its kernels."""
        return total(self.kernels)

    @cached_property
    def traffic_s(self) -> ByOverlap:
        """The time of its collectives, if each ran alone."""
        return {overlap: total(times) for overlap, times in self.traffic.items()}

    def exposed_s(self, window_s: Amount, free: ByOverlap, side_by_side: Callable[..., Amount]) -> ByOverlap:
        """Returns what each kind of traffic adds to the kernels.

        Args:
            window_s: The time behind which traffic can hide.
            free: For each kind that can hide, in the order in which they take the window, the share that is free.
            side_by_side: Gives the time of traffic and a window together.
        """
        exposed_s = dict(self.traffic_s)
        for overlap in filter(exposed_s.__contains__, free):
            traffic_s = exposed_s[overlap]
            window_left_s = side_by_side(traffic_s, window_s) - traffic_s
            hidden_s = window_s - window_left_s
            exposed_s[overlap] = traffic_s - free[overlap] * hidden_s
            window_s = window_left_s
        return exposed_s

    def gpu_s(self, exposed_s: ByOverlap) -> Amount:
        """Returns the GPU's time for its kernels and for the traffic that they do not hide."""
        return total([self.kernels_s, *exposed_s.values()])


@dataclass(frozen=True)
class EntryTimes:
    """The time of each entry of a ledger, gathered into sections of work that can overlap."""

    ledger: Ledger
    cluster: Cluster
    stack: Stack
    ideal: bool = False  # the book's assumptions: peak rates, no latency, full overlap

    @cached_property
    def gpus(self) -> Amount:
        """The number of GPUs that run the step."""
        return math.prod(self.ledger.mesh.values())

    @cached_property
    def network(self) -> Network:
        """The cluster's network, as this ledger's mesh sits on it."""
        return Network(
            self.cluster, self.ledger.mesh, ideal=self.ideal, speed=self.stack.network, stall_s=self.stack.stall_s
        )

    @cached_property
    def rooflines(self) -> list[Roofline]:
        """The times of one run of each kernel, in the ledger's order."""
        gpu, stack, kernels = self.cluster.gpu, self.stack, self.ledger.kernels
        if self.ledger.own_program and not stack.eager:  # its bytes are all counted
            stack = replace(stack, elementwise=stack.fusions)
        return [ideal_roofline(kernel, gpu) if self.ideal else roofline(kernel, gpu, stack) for kernel in kernels]

    @cached_property
    def kernel_s(self) -> list[Amount]:
        """The seconds of one run of each kernel."""
        return [times.total_s for times in self.rooflines]

    @cached_property
    def collective_s(self) -> list[Amount]:
        """The seconds of one run of each collective."""
        return list(map(self._collective_s, self.ledger.collectives))

    def _collective_s(self, collective: Collective) -> Amount:
        """A serving engine sends a small buffer straight to every peer, where that beats a ring."""
        usual_s = self.network.time_s(collective)
        if self.stack.one_shot is None or self.ideal:
            return usual_s
        rates = self.network.rates(collective)
        copies = collective.groups.size / 2 if collective.kind == "all-reduce" else 1
        direct_s = rates.latency_s * self.stack.one_shot + collective.bytes * copies * rates.slowest
        # A GPU can write only to its own domain's memory. Beyond it, only experts' tokens skip NCCL, as with DeepEP.
        reaches = (self.network.spans(collective.groups)[1] == 1) | (collective.kind == "all-to-all")
        return np.where(reaches, np.minimum(usual_s, direct_s), usual_s)

    @cached_property
    def _sections(self) -> dict[tuple[str, str], Section]:
        """By part and phase, with those of the `step` part last."""
        sections = {(part, phase): Section() for part in PARTS for phase in PHASES}
        for kernel, seconds in zip(self.ledger.kernels, self.kernel_s, strict=True):
            sections[kernel.part, phase_of(kernel)].kernels.append(seconds * kernel.count)
        for collective, seconds, shares in zip(self.ledger.collectives, self.collective_s, self._overlaps, strict=True):
            section = sections[collective.part, phase_of(collective)]
            for overlap, share in shares.items():
                section.traffic[overlap].append(seconds * (share * collective.count))
        return {key: section for key, section in sections.items() if section.kernels or section.traffic}

    @cached_property
    def _overlaps(self) -> list[ByOverlap]:
        """For each collective, the shares of it that block, run beside kernels or are tiled."""
        if self.ledger.scheduled:
            return self._scheduled_overlaps()
        return list(map(self._usual_overlap, self.ledger.collectives))

    def _scheduled_overlaps(self) -> list[ByOverlap]:
        """The compiler's schedule says which kernels run while a region's collectives are in flight."""
        kernels_s: dict[int, Amount] = defaultdict(float)
        traffic_s: dict[int, Amount] = defaultdict(float)
        for kernel, seconds in zip(self.ledger.kernels, self.kernel_s, strict=True):
            kernels_s[kernel.region] += kernel.count * seconds * (kernel.region > 0)
        for collective, seconds in zip(self.ledger.collectives, self.collective_s, strict=True):
            traffic_s[collective.region] += collective.count * seconds
        covered = {region: np.minimum(kernels_s[region] / (traffic_s[region] + TINY), 1) for region in traffic_s}
        return [
            {"tiled": 1} if move.overlap == "tiled" else _beside_kernels(covered[move.region])
            for move in self.ledger.collectives
        ]

    def _usual_overlap(self, collective: Collective) -> ByOverlap:
        """The ledger's own word holds, unless the pipeline's schedule or the chip's compiler changes it."""
        pipeline = self.ledger.pipeline
        if collective.axes == ("ep",) and np.any(paired := self._runs_two_microbatches(collective)):
            return _beside_kernels(1 * paired)
        if collective.axes == ("pp",) and collective.kind == "collective-permute" and collective.overlap == "async":
            # Plain 1F1B has nothing else to run, so a stage waits for what it sends and receives.
            return _beside_kernels(1 * ((pipeline.virtual > 1) | (pipeline.schedule != "1f1b")))
        beside_matmul = collective.kind in ("all-gather", "reduce-scatter") and collective.axes not in (
            ("cp",),
            ("ep",),
        )
        if self.cluster.gpu.tiles_collectives and beside_matmul and collective.overlap == "blocking":
            return {"tiled": 1}
        return {collective.overlap: 1}

    def _runs_two_microbatches(self, exchange: Collective) -> Amount:
        """Whether one microbatch's exchange with the experts runs beside another's kernels, as DualPipe's does."""
        pipeline = self.ledger.pipeline
        if not (self.stack.overlaps_dispatch and isinstance(exchange.groups, Strided)):
            return pipeline.dual
        interleaved = (pipeline.stages > 1) & (pipeline.virtual > 1) & (pipeline.schedule != "gpipe")
        # Where neighbouring GPUs split each expert instead, their blocking gathers lie between the exchanges.
        whole_experts = sum((size > 1) & (stride == 1) for size, stride in exchange.groups.dims) > 0
        return pipeline.dual | (interleaved & whole_experts)


def _beside_kernels(share: Amount) -> ByOverlap:
    return {"async": share, "blocking": 1 - share}
