"""The report: one ledger priced on one cluster, with every figure that follows from that."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from .hardware.cluster import Cluster, load_cluster
from .hardware.stack import Stack, load_stack
from .io import join_settings
from .ledger import Kernel, Ledger, Unknown
from .pricing.communication import Network, gpus_per_domain, phase_of
from .pricing.confidence import TimeRange, fit_verdict, time_range
from .pricing.kernels import Roofline
from .pricing.step import PhaseTimes, Price
from .result import FORMAT as FORMAT
from .result import Json, Result
from .workload.job import Job
from .workload.layout import Layout

# The entries of one layout's ledger with their prices, as a report lists them.


# Scopes that JAX adds by itself, which say nothing about the work.
_PLUMBING = {"", "while", "body", "closed_call", "checkpoint", "rematted_computation", "shard_map", "dot_general"}
_PLUMBING |= {"eval_jaxpr"}
_NAMED_SCOPES = 3


@dataclass(frozen=True, kw_only=True)
class CollectiveCost:
    """One collective. `bytes` and `sent_bytes` are for one run, and the times are over all the runs of a step."""

    kind: str
    axes: tuple[str, ...]
    group_size: int
    dtype: str
    bytes: float  # of the full buffer
    count: float
    sent_bytes: float
    time_s: float
    exposed_s: float
    phase: str
    part: str
    network: str  # the outermost one that it crosses
    name: str
    where: str


@dataclass(frozen=True, kw_only=True)
class KernelCost:
    """Kernels that are alike. Every figure is their total over a step."""

    name: str
    kind: str
    phase: str
    dtype: str
    where: str
    shape: tuple[int, ...] | None
    bound: str  # compute or memory
    count: float = 0
    flops: float = 0
    bytes: float = 0
    time_s: float = 0


@dataclass(frozen=True)
class NetworkLoad:
    """One level of the network: its peak rate, and the least that one GPU has to send over it in a step."""

    name: str
    bytes_per_s: float
    bytes: int


def plain_number(value: float) -> float:
    """Returns a Python number, which is an `int` if it is whole, so that it stays whole in JSON."""
    return int(value) if float(value).is_integer() else float(value)


def kernel_label(kernel: Kernel) -> str:
    """Names a compiled kernel by its innermost scopes, which say more than the name of its instruction."""
    scopes = [scope for scope in kernel.scope.split("/") if "(" not in scope and scope not in _PLUMBING]
    return "/".join(scopes[-_NAMED_SCOPES:]) or kernel.name


def collective_costs(price: Price) -> list[CollectiveCost]:
    """Returns the collectives in the ledger's order."""
    return [
        CollectiveCost(
            kind=collective.kind,
            axes=collective.axes,
            group_size=int(collective.groups.size),
            dtype=collective.dtype,
            bytes=plain_number(collective.bytes),
            count=plain_number(collective.count),
            sent_bytes=plain_number(collective.sent_bytes),
            time_s=float(run_s * collective.count),
            exposed_s=exposed_s,
            phase=collective.phase,
            part=collective.part,
            network=price.network.outermost(collective.groups).name,
            name=collective.name,
            where=collective.where,
        )
        for collective, run_s, exposed_s in zip(
            price.ledger.collectives, price.collective_s, price.exposed_s, strict=True
        )
    ]


def kernel_costs(price: Price) -> list[KernelCost]:
    """Returns the kernels, with those that are alike as one, costliest first."""
    alike: dict[tuple[Any, ...], list[tuple[Kernel, Roofline]]] = defaultdict(list)
    for kernel, times in zip(price.ledger.kernels, price.rooflines, strict=True):
        shape = kernel.shape and tuple(map(round, kernel.shape))
        alike[kernel_label(kernel), kernel.kind, kernel.phase, kernel.dtype, kernel.where, shape].append(
            (kernel, times)
        )
    costs = [
        KernelCost(
            name=name,
            kind=kind,
            phase=phase,
            dtype=dtype,
            where=where,
            shape=shape,
            bound="compute" if runs[0][1].compute_s >= runs[0][1].memory_s else "memory",
            count=plain_number(sum(kernel.count for kernel, _ in runs)),
            flops=plain_number(sum(kernel.flops * kernel.count for kernel, _ in runs)),
            bytes=plain_number(sum(kernel.bytes * kernel.count for kernel, _ in runs)),
            time_s=plain_number(sum(times.total_s * kernel.count for kernel, times in runs)),
        )
        for (name, kind, phase, dtype, where, shape), runs in alike.items()
    ]
    return sorted(costs, key=lambda cost: -cost.time_s)


def network_loads(price: Price) -> list[NetworkLoad]:
    """Returns the load on each level of the network, innermost first."""
    network = Network(price.cluster, price.ledger.mesh, ideal=True)
    return [
        NetworkLoad(
            level.name, level.bytes_per_s, round(network.busy_s(price.ledger.collectives, level) * level.bytes_per_s)
        )
        for level in price.cluster.levels
    ]


SPILLED = "no room on host"  # the part of memory that was to be offloaded, and stays


@dataclass(frozen=True)
class Finding:
    """Something wasteful in a program. The message says what it is and what to change."""

    kind: str
    message: str
    where: str = ""  # file:line
    axes: tuple[str, ...] = ()
    cost_s: float = 0.0  # a step


@dataclass(frozen=True, repr=False)
class Report(Result):
    """What one step of a program costs on a cluster. All figures are for one GPU and one step, unless they say not.

    `job` and `layout` are those of the built-in step. A user's own program has neither.
    """

    price: Price
    job: Job | None = None
    layout: Layout | None = None
    findings: tuple[Finding, ...] = ()
    memory_margin: float = 0.0  # share of the GPU's memory that has to stay free

    @property
    def ledger(self) -> Ledger:
        """What one GPU does in the step."""
        return self.price.ledger

    @property
    def cluster(self) -> Cluster:
        """The hardware that the step is priced on."""
        return self.price.cluster

    @property
    def gpus(self) -> int:
        """How many GPUs run the step."""
        return int(self.price.gpus)

    @cached_property
    def step_time_s(self) -> float:
        """The predicted seconds of one step."""
        return float(self.price.step_time_s)

    @cached_property
    def time_range(self) -> TimeRange:
        """How much faster and slower than predicted four in five real runs are, and the evidence for that."""
        return time_range(self.price)

    @property
    def step_time_range_s(self) -> tuple[float, float]:
        """The shortest and the longest step time that is likely."""
        return self.step_time_s / (1 + self.time_range.faster), self.step_time_s * (1 + self.time_range.slower)

    @property
    def mfu(self) -> float:
        """Model FLOPs as a share of the bf16 peak. A user's program counts its own FLOPs, less recomputation."""
        if self.job:
            flops = self.job.model_flops / self.gpus
        else:
            kernels = (
                kernel for kernel in self.ledger.kernels if kernel.kind != "other" and kernel.phase != "recompute"
            )
            flops = sum(kernel.flops * kernel.useful * kernel.count for kernel in kernels)
        return flops / (self.cluster.gpu.bf16_flops * self.step_time_s) if self.step_time_s else 0.0

    @property
    def tokens_per_s(self) -> float | None:
        """The tokens that all the GPUs together train on in a second."""
        return self.job.tokens / self.step_time_s if self.job else None

    @property
    def memory_bytes(self) -> int:
        """The bytes that a GPU holds at the peak of the step."""
        return round(float(self.price.memory_bytes))

    @cached_property
    def memory(self) -> dict[str, int]:
        """The same by part, such as `weights` and `activations`."""
        parts = {part: round(float(held * self.price.stack.memory)) for part, held in self.ledger.memory.items()}
        spilled = round(float(self.ledger.host_bytes - self.cluster.host_memory_bytes))
        return parts | ({SPILLED: spilled} if spilled > 0 else {})

    @property
    def capacity_bytes(self) -> float:
        """The bytes that the step may use, less the margin."""
        return self.price.capacity_bytes - self.memory_margin * self.cluster.gpu.memory_bytes

    @property
    def missing_bytes(self) -> int:
        """How many bytes too many the step needs."""
        return max(round(self.memory_bytes - self.capacity_bytes), 0)

    @property
    def fits(self) -> bool:
        """Whether the step fits in a GPU's memory."""
        return not self.missing_bytes

    @cached_property
    def fit(self) -> str:
        """`yes` or `no`, or `tight` if the memory is too near the capacity, on either side, to tell."""
        return "no" if self.memory_margin and not self.fits else fit_verdict(self.price)

    @property
    def name(self) -> str:
        """The layout as `--layout` takes it, or the mesh of a program that is not ours."""
        return self.layout.text(self.job.model if self.job else None) if self.layout else join_settings(self.mesh)

    @cached_property
    def _network_bound_phase(self) -> str | None:
        excess = {phase: times.network_s - times.kernels_s for phase, times in self.price.phases.items()}
        worst = max(("forward", "backward"), key=excess.__getitem__)
        return worst if excess[worst] > 0 else None

    @cached_property
    def bound(self) -> str:
        """What bounds the step: `communication`, `host` (the CPU's kernel launches), `memory` or `compute`."""
        if self.price.host_bound and self.time_s["overhead"] > self.time_s["communication"]:
            return "host"
        if self._network_bound_phase:
            return "communication"
        return max(self.kernels_by_bound_s, key=self.kernels_by_bound_s.__getitem__)

    @cached_property
    def kernels_by_bound_s(self) -> dict[str, float]:
        """The seconds in kernels that `compute` bounds, and in those that `memory` does."""
        spent = {"compute": 0.0, "memory": 0.0}
        for kernel, times in zip(self.ledger.kernels, self.price.rooflines, strict=True):
            spent["compute" if times.compute_s >= times.memory_s else "memory"] += kernel.count * times.total_s
        return spent

    @property
    def waits_on(self) -> str | None:
        """The axes with most exposed traffic, if the step spends longer on exposed traffic than in kernels."""
        return next(iter(self.exposed_by_axis_s)) if self.time_s["communication"] > self.time_s["compute"] else None

    @cached_property
    def bound_axis(self) -> str | None:
        """The mesh axes with most traffic in the phase that the network bounds."""
        if self.bound != "communication":
            return None
        busy: dict[str, float] = defaultdict(float)
        for collective, seconds in zip(self.ledger.collectives, self.price.collective_s, strict=True):
            if phase_of(collective) == self._network_bound_phase:
                busy["+".join(collective.axes)] += collective.count * seconds
        return max(busy, key=busy.__getitem__, default=None)

    @cached_property
    def exposed_by_axis_s(self) -> dict[str, float]:
        """The seconds that traffic adds to the step, by mesh axes, largest first."""
        exposed: dict[str, float] = defaultdict(float)
        for collective, seconds in zip(self.ledger.collectives, self.price.exposed_s, strict=True):
            exposed["+".join(collective.axes)] += seconds
        return dict(sorted(exposed.items(), key=lambda item: -item[1]))

    @property
    def source(self) -> str:
        """Where the counts come from: `formula`, `host`, `cuda` or `file`."""
        return self.ledger.source

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each mesh axis, outermost first."""
        return {axis: int(size) for axis, size in self.ledger.mesh.items()}

    @cached_property
    def gpus_per_domain(self) -> int:
        """How many GPUs of each NVLink domain the job uses."""
        return int(gpus_per_domain(self.ledger.mesh, self.cluster))

    @cached_property
    def flops(self) -> dict[str, float]:
        """The FLOPs that run, recomputation included, by kind of kernel: `matmul`, `attention` and `other`."""
        return {kind: plain_number(self.ledger.flops(kind)) for kind in ("matmul", "attention", "other")}

    @property
    def hbm_bytes(self) -> float:
        """The bytes that kernels read from the GPU's memory and write to it."""
        return plain_number(self.ledger.hbm_bytes)

    @cached_property
    def time_s(self) -> dict[str, float]:
        """The step's seconds by cause: `compute`, `communication`, `bubble`, `offload` and `overhead`."""
        return self.price.breakdown

    @property
    def phases(self) -> dict[str, PhaseTimes]:
        """For each phase, the seconds of its kernels and of its busiest network."""
        return {phase: PhaseTimes(*map(float, times)) for phase, times in self.price.phases.items()}

    @property
    def full_overlap_s(self) -> float:
        """The step time if all traffic ran beside the kernels."""
        return float(self.price.full_overlap_s)

    @property
    def no_overlap_s(self) -> float:
        """The step time if no traffic did."""
        return float(self.price.no_overlap_s)

    @property
    def host_memory_bytes(self) -> int:
        """The bytes that are offloaded to the host."""
        return round(float(self.ledger.host_bytes * self.price.host_share))

    @property
    def transfers_s(self) -> dict[str, float]:
        """The seconds on the link to the host, by phase."""
        return self.price.transfers_s

    @property
    def unknown(self) -> tuple[Unknown, ...]:
        """The kernels and loops that could not be counted."""
        return self.ledger.unknown

    @property
    def lower_bound(self) -> bool:
        """Whether some work could not be counted, so that the step takes at least this long."""
        return bool(self.unknown)

    @property
    def notes(self) -> list[str]:
        """What a reader of the numbers has to know."""
        return self.to_dict()["notes"]

    @cached_property
    def collective_costs(self) -> list[CollectiveCost]:
        """Every collective with its price, in the program's order."""
        return collective_costs(self.price)

    @cached_property
    def kernel_costs(self) -> list[KernelCost]:
        """The kernels with their prices, costliest first."""
        return kernel_costs(self.price)

    @cached_property
    def network_loads(self) -> list[NetworkLoad]:
        """The traffic on each level of the network."""
        return network_loads(self.price)

    def collectives(self) -> list[Json]:
        """Returns `collective_costs` as rows."""
        return [vars(collective) | {"axes": list(collective.axes)} for collective in self.collective_costs]

    def kernels(self) -> list[Json]:
        """Returns `kernel_costs` as rows."""
        return [vars(kernel) | {"shape": kernel.shape and list(kernel.shape)} for kernel in self.kernel_costs]

    def networks(self) -> list[Json]:
        """Returns `network_loads` as rows."""
        return list(map(asdict, self.network_loads))


def build_report(
    ledger: Ledger,
    cluster: str | Cluster,
    *,
    stack: str | Stack = "jax",
    ideal: bool = False,
    job: Job | None = None,
    layout: Layout | None = None,
    memory_margin: float = 0.0,
) -> Report:
    """Prices one layout's ledger on a cluster. With `ideal`, it takes peak rates, no latency and full overlap."""
    return Report(Price(ledger, load_cluster(cluster), load_stack(stack), ideal), job, layout, (), memory_margin)
