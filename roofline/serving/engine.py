"""A serving engine on a cluster: how it differs from a training step, and the time of one pass by cause."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import unknown
from ..hardware.chip import Gpu
from ..hardware.cluster import Cluster
from ..hardware.stack import Stack, load_stack
from ..io import DATA
from ..ledger import Collective, Kernel, Ledger, Strided
from ..pricing.communication import total
from ..pricing.kernels import Roofline, ideal_roofline
from ..pricing.kernels import roofline as roofline_of
from ..pricing.step import Price
from ..target import Target
from ..units import Amount
from ..workload.formats import FORMATS
from ..workload.layout import Layout
from ..workload.schedules import ceil_div
from .formulas import CHUNK_TOKENS, stage_cache_bytes
from .passes import Pass
from .service import Service

CONSTANTS_FILE = DATA / "serving.toml"
FITTED: dict[str, Any] = tomllib.loads(CONSTANTS_FILE.read_text(encoding="utf-8"))
GENERIC = "generic"  # an engine of which there are no measurements
ENGINES = (GENERIC, "vllm", "sglang", "trtllm")
PREFILLS_APART = ("sglang",)  # by default it pauses decoding for a prefill: --enable-mixed-chunk is off
# Steps for which a prompt waits for those of other data-parallel ranks, as under TensorRT-LLM's `enable_balance`.
HELD_STEPS = {GENERIC: 10, "trtllm": 10}
CAUSES = ("weights", "kv_cache", "compute", "network_bandwidth", "network_latency", "overhead")
UNPACKING = "unpack weights"
_NARROW = {stored.dtype: stored.bits for stored in FORMATS.values() if stored.bits < 16}


@dataclass(frozen=True, kw_only=True)
class Engine:
    """The software that serves a model. Engines share all the fitted constants but `latency`.

    Attributes:
        name: One of `ENGINES`.
        latency: On a GPU, the time of its kernel launches, MoE routing and small collectives, over the generic's.
        hbm_efficiency: The share of HBM's peak at which kernels stream weights and cache.
        quantized_efficiency: The rate of a GPU's fp8 and fp4 matmuls with their scaling, over that in a benchmark.
        small_matmul: The least time of a matmul with too few tiles for the GPU, over training's. Engines use split-K.
        unpack_flops: The vector FLOPs that dequantize one weight, on a GPU that cannot multiply its format.
        one_shot: The latency of a collective that is written straight to every peer, over NCCL's.
        routing_s: The seconds of an MoE layer's top-k, sort and permutation on a GPU, however few its tokens.
        tpu_routing_s: The same on a TPU.
        sequence_s: The host's seconds for each sequence in each step, to schedule it and to sample its token.
        dispatch_s: The host's seconds to launch a kernel of a prefill, which no CUDA graph covers.
    """

    name: str
    latency: Amount
    hbm_efficiency: Amount
    quantized_efficiency: Amount
    small_matmul: Amount
    unpack_flops: Amount
    one_shot: Amount
    routing_s: Amount
    tpu_routing_s: Amount
    sequence_s: Amount
    dispatch_s: Amount

    @property
    def mixes_prefill(self) -> bool:
        """Whether a chunk of prefill shares a forward pass with the running sequences' next tokens."""
        return self.name not in PREFILLS_APART

    @property
    def held_steps(self) -> int:
        """The decode steps for which it holds a prompt back, so that the ranks of a replica prefill together."""
        return HELD_STEPS.get(self.name, 0)


def load_engine(name: str = GENERIC, fitted: Mapping[str, Any] = FITTED) -> Engine:
    """Returns one of `ENGINES`, with the constants of `fitted`, which has the tables of serving.toml."""
    if name not in ENGINES:
        raise unknown("--engine", name, ENGINES)
    return Engine(name=name, latency=fitted["latency"].get(name, 1.0), **fitted["engine"])


@dataclass(frozen=True)
class Timing:
    """A priced pass, or a grid of them. Times are for one trip through all the layers.

    Attributes:
        price: Its ledger on the cluster.
        latency_s: The GPU's time to start each kernel and to route each MoE layer, which `price` leaves out.
        dispatch_s: The time in which the host launches its kernels. It is 0 under a CUDA graph, and on a TPU.
        sampling_s: The host's work for its sequences, between this pass and the next.
    """

    price: Price
    latency_s: Amount = 0.0
    dispatch_s: Amount = 0.0
    sampling_s: Amount = 0.0

    @cached_property
    def gpu_s(self) -> Amount:
        """The GPU's time, if it never waits for a kernel launch."""
        return self.price.step_time_s + self.latency_s

    @cached_property
    def seconds(self) -> Amount:
        """The time of the pass alone: max(GPU, kernel launches) + sampling."""
        return np.maximum(self.gpu_s, self.dispatch_s) + self.sampling_s

    @cached_property
    def gpu_causes(self) -> dict[str, Amount]:
        """`gpu_s` by each of `CAUSES`. `overhead` is launches, routing, and kernels too small to fill the GPU."""
        price, spent = self.price, dict.fromkeys(CAUSES, 0.0)
        for kernel, roofline in self._timed:
            for cause, seconds in _by_cause(kernel, roofline, price.cluster.gpu):
                spent[cause] = spent[cause] + kernel.count * seconds
        for collective, seconds in zip(price.ledger.collectives, price.collective_s, strict=True):
            # A one-shot collective sends more bytes only to save latency, so what they add counts as latency.
            sending_s = collective.bytes * price.network.rates(collective).slowest
            spent["network_bandwidth"] = spent["network_bandwidth"] + collective.count * sending_s
            spent["network_latency"] = spent["network_latency"] + collective.count * (seconds - sending_s)

        # Where the entries overlap, as under the book's assumptions, each counts by its share of their sum.
        scale = price.step_time_s / sum(spent.values())
        causes = {cause: seconds * scale for cause, seconds in spent.items()}
        return causes | {"overhead": causes["overhead"] + self.latency_s}

    def saved_s(self, joining: "Timing") -> Amount:
        """Returns the GPU seconds by which this pass and another take less as one pass than in turn.

        Each one's arithmetic fills the time for which the other only waits for weights, and latency is paid once.
        """
        filled_s = np.minimum(self._idle_s + joining._idle_s, self._matmuls_s)
        unpacking_s = total(kernel.count * times.compute_s for kernel, times in self._timed if kernel.name == UNPACKING)
        return filled_s + unpacking_s + self.latency_s + self.gpu_causes["network_latency"]

    @property
    def _timed(self) -> Iterator[tuple[Kernel, Roofline]]:
        return zip(self.price.ledger.kernels, self.price.rooflines, strict=True)

    @cached_property
    def _matmuls_s(self) -> Amount:
        matmuls = ((kernel, times) for kernel, times in self._timed if kernel.kind == "matmul")
        return total(kernel.count * np.maximum(times.compute_s, times.memory_s) for kernel, times in matmuls)

    @cached_property
    def _arithmetic_s(self) -> list[tuple[Kernel, Amount]]:
        """Each matmul, with what its arithmetic would add to a large one."""
        gpu, stack = self.price.cluster.gpu, self.price.stack
        large = (kernel.changed(shape=None) for kernel in self.price.ledger.kernels if kernel.kind == "matmul")
        return [(kernel, kernel.count * roofline_of(kernel, gpu, stack).compute_s) for kernel in large]

    @cached_property
    def _idle_s(self) -> Amount:
        return self._matmuls_s - total(seconds for _, seconds in self._arithmetic_s)

    @property
    def experts_s(self) -> Amount:
        """The seconds of the routed experts' arithmetic, which grows with the tokens of all the replica's ranks."""
        return total(seconds for kernel, seconds in self._arithmetic_s if kernel.grouped)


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
class Platform(Target):
    """A target with a serving engine on it. An engine replays CUDA graphs, so its stack is that of a compiled step."""

    stack: Stack = field(default_factory=lambda: load_stack("jax"))
    engine: Engine = field(default_factory=load_engine)

    @property
    def _is_tpu(self) -> bool:
        return self.cluster.gpu.architecture == "tpu"

    @cached_property
    def _engine_stack(self) -> Stack:
        stack, engine = replace(self.stack, grouped_passes=0.0), self.engine  # engines have tuned grouped matmuls
        if self._is_tpu:  # a torus has no link to every peer
            return stack
        return replace(stack, one_shot=engine.one_shot * engine.latency, fp8=engine.quantized_efficiency)

    @cached_property
    def _engine_cluster(self) -> Cluster:
        """The cluster as the engine's kernels find it. An HBM efficiency that its file states is kept.

        A step's small kernels each wait for the one before, so `time` adds their whole launch, even in a CUDA graph.
        """
        gpu, stated = self.cluster.gpu, self.cluster.description.get("gpu", {})
        efficiency = stated.get("hbm_efficiency", self.engine.hbm_efficiency)
        tail_waves = gpu.tail_waves * self.engine.small_matmul
        return replace(self.cluster, gpu=replace(gpu, hbm_efficiency=efficiency, launch_s=0.0, tail_waves=tail_waves))

    def price(self, ledger: Ledger) -> Price:
        """Prices a ledger with the engine's kernels and collectives."""
        return Price(ledger, self._engine_cluster, self._engine_stack, self.ideal)

    @cached_property
    def budget_bytes(self) -> float:
        """What a server may fill on each GPU, once `memory_margin` is kept free."""
        return self.capacity_bytes(self.price(Ledger(source="formula", mesh={"dp": 1})))

    @property
    def is_measured(self) -> bool:
        """Whether the fit has points of this engine on this kind of chip."""
        return self.cluster.gpu.architecture in FITTED["measured_on"].get(self.engine.name, ())

    def likely_range_s(self, seconds: float) -> tuple[float, float]:
        """Returns the range around a predicted time per token that holds at least four measured times in five."""
        if self.ideal:
            return seconds, seconds
        gpu, shares = self.cluster.gpu, FITTED["range"]["measured" if self.is_measured else "unmeasured"]
        faster, slower = (share if gpu.measured else max(share, gpu.time_error or 0) for share in shares)
        return seconds / (1 + faster), seconds * (1 + slower)

    def time(self, step: Pass, ledger: Ledger) -> Timing:
        """Prices the ledger of a pass, from the formulas or from a compiled program."""
        engine = self.engine
        if self.ideal:  # the book counts only matmuls and attention
            heavy = tuple(kernel for kernel in ledger.kernels if kernel.kind != "other")
            return Timing(self.price(self._on_this_chip(replace(ledger, kernels=heavy), step.job.dtype)))
        factor, routing_s = (1, engine.tpu_routing_s) if self._is_tpu else (engine.latency, engine.routing_s)
        kernels = total(kernel.count for kernel in ledger.kernels)
        eager_launches = 0 if step.decode or self._is_tpu else kernels * ceil_div(step.new_tokens, CHUNK_TOKENS)
        return Timing(
            self.price(self._on_this_chip(ledger, step.job.dtype)),
            latency_s=factor * (kernels * self.cluster.gpu.launch_s + step.service.model.moe_layers * routing_s),
            dispatch_s=factor * eager_launches * engine.dispatch_s,
            sampling_s=step.sequences * engine.sequence_s,
        )

    def transfer_s(self, service: Service, layout: Layout) -> Amount:
        """Returns the seconds in which a GPU sends or takes its part of one prompt's cache, from pool to pool."""
        to_other_pool = Collective(
            name="cache",
            kind="collective-permute",
            groups=Strided(((2, layout.gpus),)),
            bytes=stage_cache_bytes(service, layout, service.prompt_len),
        )
        both_pools = Ledger(source="formula", mesh={"pool": 2} | layout.mesh, collectives=(to_other_pool,))
        return self.price(both_pools).collective_s[0]

    def _on_this_chip(self, ledger: Ledger, wide: str) -> Ledger:
        """Quantized weights that the chip cannot multiply are dequantized on their way to the matmul.

        A TPU does that as it loads them. Its compiler also fetches the next weights while a collective is in flight.
        """
        gpu = self.cluster.gpu
        foreign = [kernel for kernel in ledger.kernels if _is_foreign(kernel, gpu)]
        kernels = [self._widened(kernel, wide) if _is_foreign(kernel, gpu) else kernel for kernel in ledger.kernels]
        if self._is_tpu:
            beside_kernels = tuple(replace(collective, overlap="async") for collective in ledger.collectives)
            return replace(ledger, kernels=tuple(kernels), collectives=beside_kernels)
        if foreign and not self.ideal:
            shapes = ((kernel.count, *kernel.shape) for kernel in foreign if kernel.shape)
            weights = sum(runs * batch * outputs * inputs for runs, batch, _, outputs, inputs in shapes)
            kernels.append(Kernel(name=UNPACKING, bytes=0, flops=weights * self.engine.unpack_flops, dtype="f32"))
        return replace(ledger, kernels=tuple(kernels))

    def _widened(self, matmul: Kernel, wide: str) -> Kernel:
        """A GPU's kernels for quantized weights split the contraction, so an SM reads as many bytes as in 16 bits."""
        if self._is_tpu or matmul.grouped or not matmul.shape:
            return replace(matmul, dtype=wide)
        (batch, m, n, k), pieces = matmul.shape, 16 / _NARROW[matmul.dtype]
        return replace(matmul, dtype=wide, shape=(batch * pieces, m, n, k / pieces))


def _is_foreign(kernel: Kernel, gpu: Gpu) -> bool:
    """Whether a matmul's format is one that the GPU lacks. Integer formats are for weights only, so they always are."""
    peaks = {FORMATS["fp8"].dtype: gpu.fp8_flops, FORMATS["fp4"].dtype: gpu.fp4_flops}
    return kernel.kind == "matmul" and kernel.dtype in _NARROW and not peaks.get(kernel.dtype)
