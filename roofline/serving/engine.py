"""A serving engine on a cluster. It gives the pricer a stack, and sorts the priced pass's time by cause."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..hardware.chip import Gpu
from ..hardware.cluster import Cluster
from ..hardware.stack import Stack, load_stack
from ..io import DATA
from ..ledger import Collective, Kernel, Ledger, Strided
from ..pricing.communication import total
from ..pricing.kernels import Roofline, ideal_roofline
from ..pricing.kernels import roofline as roofline_of
from ..pricing.step import Price
from ..units import Amount
from ..workload.layout import Layout
from .formulas import stage_cache_bytes
from .passes import Pass
from .service import FORMATS, Service

CONSTANTS_FILE = DATA / "serving.toml"
CAUSES = ("weights", "kv_cache", "compute", "network_bandwidth", "network_latency", "overhead")
UNPACKING = "unpack weights"
_NARROW = {each.dtype: each.bits for each in FORMATS.values() if each.bits < 16}


@dataclass(frozen=True, kw_only=True)
class Engine:
    """How serving engines differ from the training step that the pricer knows. One set serves them all.

    Attributes:
        hbm_efficiency: The share of HBM's peak at which kernels stream weights and cache.
        one_shot: The latency of a collective that is written straight to every peer, over NCCL's.
        unpack_flops: The vector FLOPs that widen one weight, on a GPU that cannot multiply its format.
        sequence_s: The host's seconds for each sequence in each step, to schedule it and to sample its token.
    """

    hbm_efficiency: Amount
    one_shot: Amount
    unpack_flops: Amount
    sequence_s: Amount


FITTED: dict[str, Any] = tomllib.loads(CONSTANTS_FILE.read_text(encoding="utf-8"))
ENGINE = Engine(**FITTED["engine"])


@dataclass(frozen=True)
class Timing:
    """A priced pass, or a grid of them.

    Attributes:
        price: Its ledger on the cluster.
        host_s: What the host adds.
    """

    price: Price
    host_s: Amount

    @cached_property
    def seconds(self) -> Amount:
        """The time of one trip through all the layers."""
        return self.price.step_time_s + self.host_s

    @cached_property
    def causes(self) -> dict[str, Amount]:
        """`seconds` by what the GPUs wait for. `overhead` is the host, launches, and kernels that are too small."""
        price, spent = self.price, dict.fromkeys(CAUSES, 0.0)
        for kernel, roofline in self._timed:
            for cause, seconds in _by_cause(kernel, roofline, price.cluster.gpu):
                spent[cause] = spent[cause] + kernel.count * seconds
        for collective, seconds in zip(price.ledger.collectives, price.collective_s, strict=True):
            # A one-shot collective sends more bytes only to save latency, so what they add counts as latency.
            sending_s = collective.bytes * price.network.rates(collective).slowest
            spent["network_bandwidth"] = spent["network_bandwidth"] + collective.count * sending_s
            spent["network_latency"] = spent["network_latency"] + collective.count * (seconds - sending_s)

        # Under the book's assumptions the entries overlap, so each counts by its share of their sum.
        scale = price.step_time_s / sum(spent.values())
        causes = {cause: seconds * scale for cause, seconds in spent.items()}
        return causes | {"overhead": causes["overhead"] + self.host_s}

    def saved_s(self, joining: "Timing") -> Amount:
        """Returns the seconds by which this pass and another take less as one pass than in turn.

        Each one's arithmetic fills the time for which the other only waits for weights, and start-up is paid once.
        """
        filled_s = np.minimum(self._idle_s + joining._idle_s, self._matmuls_s)
        launches_s = total(kernel.count for kernel in self.price.ledger.kernels) * self.price.cluster.gpu.launch_s
        unpacking_s = total(kernel.count * times.compute_s for kernel, times in self._timed if kernel.name == UNPACKING)
        return filled_s + launches_s + unpacking_s + self.causes["network_latency"]

    @property
    def _timed(self) -> Iterator[tuple[Kernel, Roofline]]:
        return zip(self.price.ledger.kernels, self.price.rooflines, strict=True)

    @cached_property
    def _matmuls_s(self) -> Amount:
        matmuls = ((kernel, times) for kernel, times in self._timed if kernel.kind == "matmul")
        return total(kernel.count * np.maximum(times.compute_s, times.memory_s) for kernel, times in matmuls)

    @cached_property
    def _idle_s(self) -> Amount:
        """The time that the matmuls take beyond what their arithmetic would add to a large one."""
        gpu, stack = self.price.cluster.gpu, self.price.stack
        large = (replace(kernel, shape=None) for kernel in self.price.ledger.kernels if kernel.kind == "matmul")
        return self._matmuls_s - total(kernel.count * roofline_of(kernel, gpu, stack).compute_s for kernel in large)


def _by_cause(kernel: Kernel, roofline: Roofline, gpu: Gpu) -> Iterator[tuple[str, Amount]]:
    """One run of a kernel. Passes over activations count as compute, since they too grow with the tokens."""
    busy_s = np.maximum(roofline.compute_s, roofline.memory_s)
    if kernel.kind == "other":
        yield "weights" if kernel.name == UNPACKING else "compute", busy_s
    else:
        at_peak = ideal_roofline(kernel, gpu)
        computes = at_peak.compute_s > at_peak.memory_s
        reading_s = roofline.memory_s * np.logical_not(computes)
        yield "kv_cache" if kernel.kind == "attention" else "weights", reading_s
        yield "compute", busy_s * computes
        yield "overhead", np.where(computes, 0, busy_s - reading_s)  # it is too small to keep the GPU busy
    yield "overhead", roofline.total_s - busy_s


@dataclass(frozen=True)
class Platform:
    """A cluster with an engine on it.

    Attributes:
        cluster: The hardware.
        ideal: Whether to take the book's assumptions: peak rates, no latency, full overlap.
        memory_margin: The share of each GPU's memory to keep free.
        engine: The engine's constants.
    """

    cluster: Cluster
    ideal: bool = False
    memory_margin: float = 0.0
    engine: Engine = ENGINE

    @property
    def _is_tpu(self) -> bool:
        return self.cluster.gpu.architecture == "tpu"

    @cached_property
    def _stack(self) -> Stack:
        """An engine replays a captured graph, so it is most like a compiled step."""
        one_shot = None if self._is_tpu else self.engine.one_shot  # a torus has no link to every peer
        return replace(load_stack("jax"), one_shot=one_shot)

    @cached_property
    def _cluster(self) -> Cluster:
        """The cluster as the engine's kernels find it. An efficiency that its file states is kept."""
        gpu, stated = self.cluster.gpu, self.cluster.description.get("gpu", {})
        efficiency = stated.get("hbm_efficiency", self.engine.hbm_efficiency)
        return replace(self.cluster, gpu=replace(gpu, hbm_efficiency=efficiency))

    def _price(self, ledger: Ledger) -> Price:
        return Price(ledger, self._cluster, self._stack, self.ideal)

    @cached_property
    def capacity_bytes(self) -> float:
        """What a server can allocate on each GPU."""
        return self._price(Ledger(source="formula", mesh={"dp": 1})).capacity_bytes * (1 - self.memory_margin)

    budget_bytes = property(lambda self: self.capacity_bytes)

    @property
    def error(self) -> float:
        """The share e for which four measured times per token in five lie from t / (1 + e) to t × (1 + e)."""
        return 0.0 if self.ideal else max(FITTED["error"]["tpot"], self.cluster.gpu.time_error or 0)

    def time(self, step: Pass, ledger: Ledger) -> Timing:
        """Prices the ledger of a pass, from the formulas or from a compiled program."""
        host_s = step.sequences * self.engine.sequence_s
        if self.ideal:  # the book counts only matmuls and attention
            ledger, host_s = replace(ledger, kernels=tuple(each for each in ledger.kernels if each.kind != "other")), 0
        return Timing(self._price(self._on_this_chip(ledger, step.job.dtype)), host_s)

    def transfer_s(self, service: Service, layout: Layout) -> Amount:
        """Returns the seconds in which a GPU sends or takes its part of one prompt's cache, from pool to pool."""
        to_other_pool = Collective(
            name="cache",
            kind="collective-permute",
            groups=Strided(((2, layout.gpus),)),
            bytes=stage_cache_bytes(service, layout, service.prompt_len),
        )
        both_pools = Ledger(source="formula", mesh={"pool": 2} | layout.mesh, collectives=(to_other_pool,))
        return self._price(both_pools).collective_s[0]

    def _on_this_chip(self, ledger: Ledger, wide: str) -> Ledger:
        """Weights in a format that the chip cannot multiply are widened on their way to the matmul.

        A TPU does that as it loads them. Its compiler also fetches the next weights while a collective is in flight.
        """
        gpu = self.cluster.gpu
        foreign = [kernel for kernel in ledger.kernels if _is_foreign(kernel, gpu)]
        kernels = [self._widened(each, wide) if _is_foreign(each, gpu) else each for each in ledger.kernels]
        if self._is_tpu:
            beside_kernels = tuple(replace(each, overlap="async") for each in ledger.collectives)
            return replace(ledger, kernels=tuple(kernels), collectives=beside_kernels)
        if foreign and not self.ideal:
            weights = sum(each.count * each.shape[0] * each.shape[2] * each.shape[3] for each in foreign if each.shape)
            kernels.append(Kernel(name=UNPACKING, bytes=0, flops=weights * self.engine.unpack_flops, dtype="f32"))
        return replace(ledger, kernels=tuple(kernels))

    def _widened(self, matmul: Kernel, wide: str) -> Kernel:
        """A GPU's kernels for narrow weights split the contraction, so that an SM reads as many bytes as in 16 bits."""
        if self._is_tpu or matmul.grouped or not matmul.shape:
            return replace(matmul, dtype=wide)
        (batch, m, n, k), pieces = matmul.shape, 16 / _NARROW[matmul.dtype]
        return replace(matmul, dtype=wide, shape=(batch * pieces, m, n, k / pieces))


def _is_foreign(kernel: Kernel, gpu: Gpu) -> bool:
    """Whether a matmul's format is one that the GPU lacks. Integer formats are for weights only, so they always are."""
    peaks = {FORMATS["fp8"].dtype: gpu.fp8_flops, FORMATS["fp4"].dtype: gpu.fp4_flops}
    return kernel.kind == "matmul" and kernel.dtype in _NARROW and not peaks.get(kernel.dtype)
