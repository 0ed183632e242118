"""A whole step: which traffic hides behind which kernels, what the pipeline adds, and what bounds the result."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from roofline.cluster import Cluster
from roofline.ledger import Collective, Ledger, Work
from roofline.pricing.kernels import Roofline, ideal_roofline, is_grouped, roofline
from roofline.pricing.network import Network
from roofline.schedules import ceil_div, ticks, waiting_s
from roofline.stack import Stack
from roofline.units import GB, Amount

PHASES = ("forward", "backward", "optimizer")
RESERVED_BYTES = 1.5 * GB  # the CUDA context, NCCL's buffers and library workspaces
LAUNCHES_PER_COLLECTIVE = 4  # besides its kernel, the host records and awaits events on two streams
LAUNCHES_PER_EXPERT = 0.25  # a grouped matmul loops over its experts, but in C++
HOST_LINK_EFFICIENCY = 0.8  # PCIe's packet headers and flow control
_TINY = 1e-30


def phase_of(work: Work) -> str:
    return "backward" if work.phase == "recompute" else work.phase


def total(terms: Iterable[Amount]) -> Amount:
    """A sum that adds terms of one shape first, so that few of the additions run over a whole grid."""
    by_shape: dict[tuple[int, ...], Amount] = {}
    for term in terms:
        shape = getattr(term, "shape", ())
        by_shape[shape] = by_shape[shape] + term if shape in by_shape else term
    return sum(sorted(by_shape.values(), key=np.size), 0.0)


def soft_max(first: Amount, second: Amount) -> Amount:
    """The longer of two activities that run side by side. Neither is perfectly even, so a close race takes longer."""
    return np.sqrt(np.sqrt(np.square(np.square(first)) + np.square(np.square(second))))


class PhaseTimes(NamedTuple):
    kernels_s: Amount
    network_s: Amount  # of the busiest level


@dataclass
class _Stretch:
    """The work of one part of the step in one phase, as seconds a step."""

    kernels: list[Amount] = field(default_factory=list)
    launches: list[Amount] = field(default_factory=list)
    traffic: dict[str, list[Amount]] = field(default_factory=lambda: defaultdict(list))

    @cached_property
    def kernels_s(self) -> Amount:
        return total(self.kernels)

    @cached_property
    def traffic_s(self) -> dict[str, Amount]:
        return {overlap: total(times) for overlap, times in self.traffic.items()}


@dataclass(frozen=True)
class Price:
    """A ledger on a cluster. Every figure is worked out when it is first asked for, so a search pays for few."""

    ledger: Ledger
    cluster: Cluster
    stack: Stack
    ideal: bool = False  # the book's assumptions: peak rates, no latency, full overlap

    @cached_property
    def gpus(self) -> Amount:
        return math.prod(self.ledger.mesh.values())

    @cached_property
    def network(self) -> Network:
        return Network(self.cluster, self.ledger.mesh, ideal=self.ideal, speed=self.stack.network)

    @cached_property
    def rooflines(self) -> list[Roofline]:
        gpu, kernels = self.cluster.gpu, self.ledger.kernels
        return [ideal_roofline(each, gpu) if self.ideal else roofline(each, gpu, self.stack) for each in kernels]

    @cached_property
    def kernel_s(self) -> list[Amount]:
        """One run of each kernel."""
        return [each.total_s for each in self.rooflines]

    @cached_property
    def collective_s(self) -> list[Amount]:
        """One run of each collective."""
        return [self.network.time_s(collective) for collective in self.ledger.collectives]

    @cached_property
    def _overlaps(self) -> list[dict[str, Amount]]:
        """For each collective, the shares of it that block, run beside kernels or are tiled."""
        ledger = self.ledger
        if not ledger.scheduled:
            return [self._unscheduled(collective) for collective in ledger.collectives]
        covered: dict[int, Amount] = defaultdict(float)
        needed: dict[int, Amount] = defaultdict(float)
        for kernel, seconds in zip(ledger.kernels, self.kernel_s, strict=True):
            covered[kernel.region] += kernel.count * seconds * (kernel.region > 0)
        for collective, seconds in zip(ledger.collectives, self.collective_s, strict=True):
            needed[collective.region] += collective.count * seconds

        def shares(collective: Collective) -> dict[str, Amount]:
            beside = np.minimum(covered[collective.region] / (needed[collective.region] + _TINY), 1)
            return {"tiled": 1} if collective.overlap == "tiled" else {"async": beside, "blocking": 1 - beside}

        return [shares(collective) for collective in ledger.collectives]

    def _unscheduled(self, collective: Collective) -> dict[str, Amount]:
        """DualPipe runs one microbatch's all-to-alls beside another's kernels."""
        if collective.axes == ("ep",) and np.any(dual := self.ledger.pipeline.dual):
            return {"blocking": 1 - dual, "async": 1 * dual}
        return {collective.overlap: 1}

    @cached_property
    def _stretches(self) -> dict[tuple[str, str], _Stretch]:
        stretches = {(part, phase): _Stretch() for part in ("layers", "embed", "head", "step") for phase in PHASES}
        for kernel, seconds in zip(self.ledger.kernels, self.kernel_s, strict=True):
            stretch = stretches[kernel.part, phase_of(kernel)]
            stretch.kernels.append(seconds * kernel.count)
            if self.stack.eager:
                grouped = kernel.shape[0] * LAUNCHES_PER_EXPERT if kernel.shape and is_grouped(kernel) else 0
                stretch.launches.append(kernel.count * (1 + grouped))
        for collective, seconds, shares in zip(self.ledger.collectives, self.collective_s, self._overlaps, strict=True):
            stretch = stretches[collective.part, phase_of(collective)]
            for overlap, share in shares.items():
                stretch.traffic[overlap].append(seconds * share * collective.count)
            if self.stack.eager:
                happens = self.network.spans(collective.groups)[0] > 1
                stretch.launches.append(collective.count * (LAUNCHES_PER_COLLECTIVE * happens))
        return {key: stretch for key, stretch in stretches.items() if stretch.kernels or stretch.traffic}

    def _kernels_s(self, *, part: str | None = None, phase: str | None = None) -> Amount:
        chosen = (each for key, each in self._stretches.items() if part in (None, key[0]) and phase in (None, key[1]))
        return total(stretch.kernels_s for stretch in chosen)

    @cached_property
    def _exposed(self) -> dict[tuple[str, str], dict[str, Amount]]:
        """Seconds that each kind of traffic adds to each stretch."""
        stack, pipeline, exposed = self.stack, self.ledger.pipeline, {}
        spare_s: dict[str, Amount] = dict.fromkeys(PHASES, 0.0)  # the layers' time with none of their own async traffic
        for (part, phase), stretch in self._stretches.items():  # the layers come first
            window_s, free = stretch.kernels_s, {"tiled": stack.tiled_overlap, "async": stack.overlap}
            if part == "step" and not self.ledger.scheduled:
                # Only the first microbatch's forward pass, or the last one's backward, runs beside this traffic.
                # With several chunks a stage, the early chunks finish a round of microbatches sooner.
                rounds = 1 + (pipeline.stages - 1) * (1 - 1 / pipeline.virtual)
                window_s, free["async"] = spare_s[phase] * (rounds / pipeline.microbatches), stack.step_overlap
            exposed[part, phase] = added = dict(stretch.traffic_s)
            for overlap in filter(added.__contains__, free):
                traffic_s = added[overlap]
                left_s = (np.maximum if self.ledger.scheduled else soft_max)(traffic_s, window_s) - traffic_s
                # All that outlasts the kernels is exposed, and so is a share of the rest, which slows them down.
                added[overlap], window_s = traffic_s - free[overlap] * (window_s - left_s), left_s
            if part == "layers":
                elapsed_s = total([stretch.kernels_s, *added.values()])
                spare_s[phase] = elapsed_s - stretch.traffic_s.get("async", 0)
        return exposed

    def _busy_s(self, exposed: dict[tuple[str, str], dict[str, Amount]]) -> dict[str, Amount]:
        """Each part's time on the mean stage. The GPU can go no faster than the host issues its kernels."""
        parts: dict[str, Amount] = dict.fromkeys(("layers", "embed", "head", "step"), 0.0)
        for part in parts:
            stretches = {key: stretch for key, stretch in self._stretches.items() if key[0] == part}
            parts[part] = total(
                each for key in stretches for each in (stretches[key].kernels_s, *exposed[key].values())
            )
            if part == "layers" and self.stack.eager and not self.ideal:
                launches = total(count for stretch in stretches.values() for count in stretch.launches)
                parts[part] = soft_max(parts[part], launches * self.stack.dispatch_s)
        return parts

    def _waiting_s(self, busy_s: dict[str, Amount]) -> Amount:
        if not np.any(self.ledger.pipeline.stages > 1):
            return 0.0
        # Half of the backward matmuls make weight gradients.
        backward = (
            seconds * kernel.count
            for kernel, seconds in zip(self.ledger.kernels, self.kernel_s, strict=True)
            if (kernel.kind, kernel.phase, kernel.part) == ("matmul", "backward", "layers")
        )
        return waiting_s(self.ledger.pipeline, busy_s["layers"], busy_s["embed"], busy_s["head"], total(backward) / 2)

    def _assembled_s(self, busy_s: dict[str, Amount], offload_s: Amount) -> Amount:
        own_s = total([*busy_s.values(), self._waiting_s(busy_s)])
        if self.ideal:
            return own_s + offload_s
        return own_s * (1 + self.stack.straggling * np.log2(self.gpus)) + self._between_steps_s + offload_s

    @property
    def _between_steps_s(self) -> Amount:
        return self.stack.step_s if self.stack.eager else 0.0

    @cached_property
    def host_share(self) -> Amount:
        """How much of the offloaded bytes the host has room for. The rest stays on the GPU."""
        return np.minimum(self.cluster.host_memory_bytes / (self.ledger.host_bytes + _TINY), 1)

    @cached_property
    def transfers_s(self) -> dict[str, Amount]:
        """Time on the host link, by phase."""
        rate = self.cluster.host_bytes_per_s * (1 if self.ideal else HOST_LINK_EFFICIENCY)
        moved: dict[str, list[Amount]] = defaultdict(list)
        for transfer in self.ledger.transfers:
            moved[phase_of(transfer)].append(transfer.bytes / rate * transfer.count)
        return {phase: total(times) * self.host_share for phase, times in moved.items()}

    @cached_property
    def offload_s(self) -> Amount:
        """Copies run beside the kernels of their phase, as other traffic does."""
        free = 1 if self.ideal else self.stack.overlap
        return total(
            seconds - np.minimum(seconds, self._kernels_s(phase=phase)) * free
            for phase, seconds in self.transfers_s.items()
        )

    @cached_property
    def phases(self) -> dict[str, PhaseTimes]:
        busy: dict[tuple[str, int], list[Amount]] = defaultdict(list)
        for collective in self.ledger.collectives:
            rates = self.network.rates(collective)
            for level, per_byte in enumerate(rates.levels):
                latency_s = rates.latency_s * (per_byte == rates.slowest)
                busy[phase_of(collective), level].append((collective.bytes * per_byte + latency_s) * collective.count)
        levels = range(len(self.cluster.levels))
        return {
            phase: PhaseTimes(
                self._kernels_s(phase=phase), reduce(np.maximum, (total(busy[phase, at]) for at in levels))
            )
            for phase in PHASES
        }

    @cached_property
    def _kernels_waiting_s(self) -> Amount:
        return self._waiting_s(self._busy_s({key: {} for key in self._stretches}))

    @cached_property
    def full_overlap_s(self) -> Amount:
        """In each phase, the longer of the kernels and the busiest network."""
        overlapped_s = total(np.maximum(*times) for times in self.phases.values())
        full_s = overlapped_s + self._kernels_waiting_s + self.offload_s
        return full_s if self.ideal else np.minimum(full_s, self.step_time_s)

    @cached_property
    def no_overlap_s(self) -> Amount:
        busy_s = self._busy_s({key: stretch.traffic_s for key, stretch in self._stretches.items()})
        return np.maximum(self._assembled_s(busy_s, total(self.transfers_s.values())), self.step_time_s)

    @cached_property
    def step_time_s(self) -> Amount:
        return self.full_overlap_s if self.ideal else self._assembled_s(self._busy_s(self._exposed), self.offload_s)

    @cached_property
    def memory_bytes(self) -> Amount:
        held = total(self.ledger.memory.values())
        return held + np.maximum(self.ledger.host_bytes - self.cluster.host_memory_bytes, 0)

    @property
    def capacity_bytes(self) -> float:
        """What a program can allocate."""
        return max(self.cluster.gpu.memory_bytes - RESERVED_BYTES, 0)

    @cached_property
    def exposed_s(self) -> list[float]:
        """What each collective adds to the step, over all its runs. For one layout."""
        added = []
        for collective, seconds, shares in zip(self.ledger.collectives, self.collective_s, self._overlaps, strict=True):
            key = collective.part, phase_of(collective)
            traffic_s, exposed_s = self._stretches[key].traffic_s, self._exposed[key]
            share = sum(share * exposed_s[kind] / (traffic_s[kind] + _TINY) for kind, share in shares.items())
            if self.ideal:
                kernels_s, network_s = self.phases[key[1]]
                share = max(network_s - kernels_s, 0) / (self._traffic_by_phase_s[key[1]] + _TINY)
            added.append(float(share * seconds * collective.count))
        return added

    @cached_property
    def _traffic_by_phase_s(self) -> dict[str, Amount]:
        times: dict[str, Amount] = dict.fromkeys(PHASES, 0.0)
        for (_, phase), stretch in self._stretches.items():
            times[phase] += sum(stretch.traffic_s.values())
        return times

    @cached_property
    def breakdown(self) -> dict[str, float]:
        """The step's time by cause, for one layout. `overhead` is the host's launches and waiting for slow GPUs."""
        pipeline = self.ledger.pipeline
        compute_s, idle_s = self._kernels_s(), 0.0
        if pipeline.schedule == "gpipe" and pipeline.stages > 1:
            slots = ticks(pipeline) * ceil_div(pipeline.layers, pipeline.stages * pipeline.virtual) * pipeline.stages
            idle_s = self._kernels_s(part="layers") * (1 - pipeline.microbatches * pipeline.layers / slots)
        waiting = self._kernels_waiting_s if self.ideal else self._waiting_s(self._busy_s(self._exposed))
        times = {"compute": compute_s - idle_s, "communication": sum(self.exposed_s), "bubble": idle_s + waiting}
        times["offload"] = self.offload_s
        times["overhead"] = 0 if self.ideal else max(self.step_time_s - sum(times.values()), 0)
        return {cause: float(seconds) for cause, seconds in times.items()}
