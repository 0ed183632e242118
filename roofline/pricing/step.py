"""The time of a whole step: its kernels and collectives, with what pipelines, offloading and kernel launches add.

    step time = (kernels + exposed communication + launch waits + pipeline bubble) × straggling + exposed offloading

Every piece is a sum or a maximum of times, or takes less from one time than another adds. So faster hardware, or less
work of any kind, never gives a slower step. The search's bounds rely on that.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from ..ledger import Kernel
from ..units import GB, Amount
from ..workload.schedules import ceil_div, ticks, waiting_s
from .communication import PHASES, TINY, ByOverlap, EntryTimes, phase_of, soft_max, total
from .kernels import launches

RESERVED_BYTES = 1.5 * GB  # the CUDA context, NCCL's buffers and library workspaces
HOST_LINK_EFFICIENCY = 0.8  # PCIe's packet headers and flow control
LOOP_BODY_WINDOW = 0.65  # the share of a loop body's kernels that XLA's GPU scheduler can put beside its collectives
PHASE_SHARES = {"forward": 1 / 3, "backward": 2 / 3}  # of the layers' time
POWER_ALONE, POWER_IN_STEP = 4, 2.5  # p of the p-norm of GPU time and launch time: equal times cost 19%, and 32%
USUAL_RIDGE = 300  # FLOPs that take as long as a byte of HBM traffic, on any recent chip to within a factor of two

BySection = dict[tuple[str, str], Amount]  # seconds a step, by part and phase


def _of_part(times_s: BySection, part: str) -> Amount:
    return total(seconds for key, seconds in times_s.items() if key[0] == part)


def _work(kernels: list[Kernel]) -> Amount:
    """The FLOPs of a step's kernels, where a memory-bound one counts as those that would take as long."""
    return total(
        (kernel.bytes * USUAL_RIDGE if kernel.kind == "other" else kernel.flops) * kernel.count for kernel in kernels
    )


class PhaseTimes(NamedTuple):
    """The seconds a step that one phase's kernels need, and that its busiest level of the network needs."""

    kernels_s: Amount
    network_s: Amount


class _Overlapped(NamedTuple):
    """A step's work once its traffic has hidden what it can."""

    exposed_s: dict[tuple[str, str], ByOverlap]
    elapsed_s: BySection
    offload_s: Amount


@dataclass(frozen=True)
class Price(EntryTimes):
    """A ledger on a cluster. Every figure is worked out when it is first asked for, so a search pays for few.

    For example, `Price(ledger, load_cluster("h100"), load_stack("jax")).step_time_s`. For a ledger of arrays, the
    figures are arrays too, except those that say that they are for one layout. Times are seconds a step.

    Attributes:
        ledger: What one GPU does in a step.
        cluster: The chips and their network.
        stack: The training software's constants.
        ideal: Whether to assume peak rates, no latency and full overlap, as How To Scale Your Model does.
    """

    @cached_property
    def step_time_s(self) -> Amount:
        """The expected time of a step."""
        if self.ideal:
            return self.full_overlap_s
        return self._step_s(self._overlapped.elapsed_s, self.offload_s)

    @cached_property
    def full_overlap_s(self) -> Amount:
        """The step's lower bound: in each phase, the longer of the kernels and the busiest network."""
        overlapped_s = total(np.maximum(*times) for times in self.phases.values())
        full_s = overlapped_s + self._kernels_waiting_s + self.offload_s
        return full_s if self.ideal else np.minimum(full_s, self.step_time_s)

    @cached_property
    def no_overlap_s(self) -> Amount:
        """The step's upper bound, in which every kernel, collective and copy runs alone."""
        elapsed_s = self._paced_s({key: section.gpu_s(section.traffic_s) for key, section in self._sections.items()})
        return np.maximum(self._step_s(elapsed_s, total(self.transfers_s.values())), self.step_time_s)

    def _step_s(self, elapsed_s: BySection, offload_s: Amount) -> Amount:
        work_s = total([*elapsed_s.values(), self._waiting_s(elapsed_s)])
        if not self.ideal:
            work_s = work_s * self.stack.slowdown
        if not self._launched_by_host:
            return work_s + offload_s
        # Each GPU waits for its own CPU's launches, so all wait for the slowest.
        for_slowest_host = self.stack.straggling * np.log2(self.gpus)
        return work_s * (1 + for_slowest_host) + (offload_s + self.stack.step_s)

    @cached_property
    def _overlapped(self) -> _Overlapped:
        """Computes the exposed communication time.

        Per-layer collectives overlap with kernels of the same part and phase, host transfers with their whole phase,
        and per-step collectives with the time that remains.
        """
        stack, scheduled = self.stack, self.ledger.scheduled
        side_by_side = np.maximum if scheduled else soft_max  # a schedule has already said what is uneven
        exposed_s: dict[tuple[str, str], ByOverlap] = {}
        elapsed_s: BySection = {}

        def settle(key: tuple[str, str], window_s: Amount, free: Amount) -> None:
            section = self._sections[key]
            exposed_s[key] = section.exposed_s(window_s, {"tiled": stack.tiled_overlap, "async": free}, side_by_side)
            elapsed_s[key] = section.gpu_s(exposed_s[key])

        once_a_step = [key for key in self._sections if key[0] == "step" and not scheduled]
        for key, section in self._sections.items():
            if key not in once_a_step:
                settle(key, section.kernels_s * self._usable_window, stack.overlap)
        elapsed_s = self._paced_s(elapsed_s)
        offload_s = {phase: self._exposed_copies_s(phase, elapsed_s) for phase in self.transfers_s}
        for key in once_a_step:
            settle(key, self._once_a_step_window_s(key[1], elapsed_s, offload_s), stack.step_overlap)
        return _Overlapped(exposed_s, elapsed_s, total(offload_s.values()))

    def _paced_s(self, gpu_s: BySection, *, with_traffic: bool = True) -> BySection:
        """Adds the GPU's wait for kernel launches under an eager stack.

        GPU time and CPU launch time combine by a p-norm. Both jitter, so the result exceeds their maximum, and most
        under tensor parallelism, where every GPU waits for the latest CPU. Blocking collectives come on top. One pace
        holds for all phases, so they get fixed shares of it.
        """
        if not self._launched_by_host:
            return gpu_s
        layers = (section for (part, _), section in self._sections.items() if part == "layers" and with_traffic)
        blocking_s = total(section.traffic_s.get("blocking", 0) for section in layers)
        queued_s = np.maximum(_of_part(gpu_s, "layers") - blocking_s, 0)
        power = np.where(self.ledger.mesh.get("tp", 1) > 1, POWER_IN_STEP, POWER_ALONE)
        layers_s = (queued_s**power + self._host_s**power) ** (1 / power) + blocking_s
        layers_s = layers_s * (1 + self.stack.tp_straggling * np.log2(self.ledger.mesh.get("tp", 1)))
        # The GPU waits while the host prepares a microbatch and its loss, which is about one more layer's work.
        # The ledger of a user's program does not count its layers.
        depth = self.ledger.pipeline.layers
        paced_s = {"layers": layers_s, "head": _of_part(gpu_s, "head") + self._host_s * (depth > 1) / depth}
        shares = PHASE_SHARES if ("layers", "backward") in gpu_s else {"forward": 1}
        unpaced_s = {key: seconds for key, seconds in gpu_s.items() if key[0] not in paced_s}
        return unpaced_s | {(part, phase): paced_s[part] * shares[phase] for part in paced_s for phase in shares}

    @property
    def _launched_by_host(self) -> bool:
        """Whether a CPU launches each kernel. It does not under XLA or CUDA graphs."""
        return self.stack.eager and not (self.ideal or self.ledger.cuda_graphs)

    @cached_property
    def _host_s(self) -> Amount:
        """The CPU's seconds a step for the layers. That is mostly Python and autograd, so collectives add none."""
        kernels = (kernel for kernel in self.ledger.kernels if kernel.part == "layers")
        return total(kernel.count * launches(kernel, self.stack) for kernel in kernels) * self.stack.dispatch_s

    @cached_property
    def host_bound(self) -> Amount:
        """Whether an eager stack's CPU takes longer to launch the layers' kernels than the GPU takes to run them."""
        return self._launched_by_host and self._host_s > self._kernels_s(part="layers")

    @property
    def _overlaps_across_loops(self) -> bool:
        """Eager trainers and the TPU compiler send across the edge of a loop, but XLA's GPU scheduler does not."""
        return self.stack.eager or self.cluster.gpu.tiles_collectives or self.ledger.scheduled

    @property
    def _usable_window(self) -> float:
        return 1.0 if self._overlaps_across_loops else LOOP_BODY_WINDOW

    def _exposed_copies_s(self, phase: str, elapsed_s: BySection) -> Amount:
        """Copies to and from the host run beside all else in their phase."""
        times_s = {key: section.kernels_s for key, section in self._sections.items() if key[0] == "step"} | elapsed_s
        window_s = total(seconds for key, seconds in times_s.items() if key[1] == phase)
        return self.transfers_s[phase] - self.stack.overlap * np.minimum(self.transfers_s[phase], window_s)

    def _once_a_step_window_s(self, phase: str, elapsed_s: BySection, offload_s: dict[str, Amount]) -> Amount:
        """Only the first microbatch's forward pass, or the last one's backward, runs beside once-a-step traffic."""
        layers, pipeline = ("layers", phase), self.ledger.pipeline
        if layers not in elapsed_s or not self._overlaps_across_loops:
            return 0.0
        network_idle_s = np.maximum(elapsed_s[layers] - self._sections[layers].traffic_s.get("async", 0), 0)
        # With several chunks a stage, the early chunks finish a round of microbatches sooner.
        microbatches_beside = 1 + (pipeline.stages - 1) * (1 - 1 / pipeline.virtual)
        return (network_idle_s + offload_s.get(phase, 0)) * np.minimum(microbatches_beside / pipeline.microbatches, 1)

    def _waiting_s(self, elapsed_s: BySection) -> Amount:
        """The time for which the mean stage of a pipeline stands idle."""
        if not np.any(self.ledger.pipeline.stages > 1):
            return 0.0
        layers_s, embed_s, head_s = (_of_part(elapsed_s, part) for part in ("layers", "embed", "head"))
        return waiting_s(self.ledger.pipeline, layers_s, embed_s, head_s, layers_s * self._deferrable)

    @cached_property
    def _deferrable(self) -> Amount:
        """The share of the layers' work that makes weight gradients, which some schedules move into the bubble.

        It is taken from the ledger and not from the cluster, or faster matmuls would leave less to fill the bubble.
        """
        if not np.any(np.isin(self.ledger.pipeline.schedule, ("zero_bubble", "dualpipe"))):
            return 0.0
        kernels = [kernel for kernel in self.ledger.kernels if kernel.part == "layers"]
        backward = [kernel for kernel in kernels if (kernel.kind, kernel.phase) == ("matmul", "backward")]
        return _work(backward) / 2 / (_work(kernels) + TINY)  # the other half makes the gradients of inputs

    @cached_property
    def _kernels_waiting_s(self) -> Amount:
        kernels_s = {key: section.kernels_s for key, section in self._sections.items()}
        return self._waiting_s(self._paced_s(kernels_s, with_traffic=False))

    def _kernels_s(self, *, part: str | None = None, phase: str | None = None) -> Amount:
        chosen = (
            section for key, section in self._sections.items() if part in (None, key[0]) and phase in (None, key[1])
        )
        return total(section.kernels_s for section in chosen)

    @cached_property
    def host_share(self) -> Amount:
        """The share of the offloaded bytes that the host has room for. The rest stays on the GPU."""
        return np.minimum(self.cluster.host_memory_bytes / (self.ledger.host_bytes + TINY), 1)

    @cached_property
    def transfers_s(self) -> dict[str, Amount]:
        """The seconds a step on the link to the host, by phase."""
        bytes_per_s = self.cluster.host_bytes_per_s * (1 if self.ideal else HOST_LINK_EFFICIENCY)
        moved: dict[str, list[Amount]] = defaultdict(list)
        for transfer in self.ledger.transfers:
            moved[phase_of(transfer)].append(transfer.bytes * transfer.count)
        return {phase: total(sizes) * (self.host_share / bytes_per_s) for phase, sizes in moved.items()}

    @cached_property
    def offload_s(self) -> Amount:
        """The seconds that copies to and from the host add to a step."""
        if not self.ideal:
            return self._overlapped.offload_s
        return total(
            np.maximum(seconds - np.maximum(*self.phases[phase]), 0) for phase, seconds in self.transfers_s.items()
        )

    @cached_property
    def phases(self) -> dict[str, PhaseTimes]:
        """What the kernels and the network each need in the forward, backward and optimizer phases."""
        busy: dict[tuple[str, int], list[Amount]] = defaultdict(list)
        for collective in self.ledger.collectives:
            rates = self.network.rates(collective)
            for link, per_byte in enumerate(rates.levels):
                latency_s = rates.latency_s * (per_byte == rates.slowest)
                busy[phase_of(collective), link].append((collective.bytes * per_byte + latency_s) * collective.count)

        def busiest_s(phase: str) -> Amount:
            return reduce(np.maximum, (total(busy[phase, link]) for link in range(len(self.network.links))))

        return {phase: PhaseTimes(self._kernels_s(phase=phase), busiest_s(phase)) for phase in PHASES}

    @cached_property
    def memory_bytes(self) -> Amount:
        """The bytes that a GPU holds at the peak, with what is offloaded and finds no room on the host."""
        held = total(self.ledger.memory.values()) * self.stack.memory
        return held + np.maximum(self.ledger.host_bytes - self.cluster.host_memory_bytes, 0)

    @property
    def capacity_bytes(self) -> float:
        """The bytes that a program can allocate on a GPU."""
        memory_bytes, fraction = self.cluster.gpu.memory_bytes, self.ledger.memory_fraction or 1
        return min(max(memory_bytes - RESERVED_BYTES, 0), fraction * memory_bytes) / (1 + self.stack.headroom)

    @cached_property
    def exposed_s(self) -> list[float]:
        """The seconds that each collective adds to the step, over all its runs. For one layout."""
        timed = zip(self.ledger.collectives, self.collective_s, self._overlaps, strict=True)
        return [
            float(self._exposed_share(collective.part, phase_of(collective), shares) * seconds * collective.count)
            for collective, seconds, shares in timed
        ]

    def _exposed_share(self, part: str, phase: str, shares: ByOverlap) -> Amount:
        """Collectives share what is exposed in proportion to their times."""
        if self.ideal:
            kernels_s, network_s = self.phases[phase]
            return max(network_s - kernels_s, 0) / (self._traffic_by_phase_s[phase] + TINY)
        traffic_s, exposed_s = self._sections[part, phase].traffic_s, self._overlapped.exposed_s[part, phase]
        return sum(share * exposed_s[overlap] / (traffic_s[overlap] + TINY) for overlap, share in shares.items())

    @cached_property
    def _traffic_by_phase_s(self) -> dict[str, Amount]:
        times: dict[str, Amount] = dict.fromkeys(PHASES, 0.0)
        for (_, phase), section in self._sections.items():
            times[phase] += sum(section.traffic_s.values())
        return times

    @cached_property
    def breakdown(self) -> dict[str, float]:
        """The step's seconds by cause, for one layout. `overhead` is the wait for kernel launches."""
        waiting = self._kernels_waiting_s if self.ideal else self._waiting_s(self._overlapped.elapsed_s)
        times = {
            "compute": self._kernels_s() - self._padding_s,
            "communication": sum(self.exposed_s),
            "bubble": self._padding_s + waiting,
            "offload": self.offload_s,
        }
        times["overhead"] = 0 if self.ideal else self.step_time_s - sum(times.values())
        return {cause: max(float(seconds), 0.0) for cause, seconds in times.items()}

    @property
    def _padding_s(self) -> Amount:
        """An SPMD pipeline computes through its bubble and its padded layers."""
        pipeline = self.ledger.pipeline
        if pipeline.schedule != "gpipe" or pipeline.stages == 1:
            return 0.0
        chunk_layers = ceil_div(pipeline.layers, pipeline.stages * pipeline.virtual)
        layers_run = ticks(pipeline) * chunk_layers * pipeline.stages
        return self._kernels_s(part="layers") * (1 - pipeline.microbatches * pipeline.layers / layers_run)
