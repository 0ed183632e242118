"""Matmul and memory benchmarks on the JAX device that is present."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from meshlens.roofline.ledger import Kernel

from .cluster import BenchmarkTiming, MeasuredDevice

WIDTHS = (256, 512, 1024, 2048, 4096, 8192, 16384)
ARRAY_BYTES = (2**24, 2**26, 2**28, 2**30)  # the last ones are far larger than any cache
SLOW_S = 0.02  # a kernel that takes this long has reached its rate, so no larger one is tried
ROUND_S = 0.05
ROUNDS = 3


def measure_device(device: Any) -> MeasuredDevice:
    """Times square matmuls and large sums on JAX's default device, which takes a few seconds."""
    memory_bytes = _memory_bytes(device)
    # A benchmark holds two operands and a few results.
    matmuls = (_matmul(width) for width in WIDTHS if 8 * 2 * width**2 < memory_bytes)
    sums = (_sum(size) for size in ARRAY_BYTES if 8 * size < memory_bytes)
    return MeasuredDevice(
        platform=device.platform,
        name="CPU (not a GPU)" if device.platform == "cpu" else device.device_kind,
        memory_bytes=memory_bytes,
        timings=(*_until_slow(matmuls), *_until_slow(sums)),
        compute_capability=getattr(device, "compute_capability", None) if device.platform == "gpu" else None,
        sms=getattr(device, "core_count", None),
    )


def _memory_bytes(device: Any) -> float:
    """What JAX may allocate, which on a GPU is by default three quarters of it."""
    stats = device.memory_stats()
    return stats["bytes_limit"] if stats else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _until_slow(timings: Iterator[BenchmarkTiming]) -> Iterator[BenchmarkTiming]:
    for count, timing in enumerate(timings, 1):
        yield timing
        if count > 1 and timing.time_s > SLOW_S:
            return


def _matmul(width: int) -> BenchmarkTiming:
    # Random operands: a GPU multiplies zeros with less power, so at a higher clock.
    left, right = (jax.random.normal(jax.random.key(seed), (width, width), jnp.bfloat16) for seed in (0, 1))
    shape = (1, width, width, width)
    kernel = Kernel(name=f"bf16 matmul, {width}³", kind="matmul", flops=2 * width**3, bytes=6 * width**2, shape=shape)
    return BenchmarkTiming(kernel, _time_s(jax.jit(jnp.matmul), left, right))


def _sum(size_bytes: int) -> BenchmarkTiming:
    left, right = (jnp.full(size_bytes // 4, value, jnp.float32) for value in (1, 2))
    kernel = Kernel(name=f"f32 sum, {size_bytes // 2**20} MiB", flops=left.size, bytes=3 * size_bytes, dtype="f32")
    return BenchmarkTiming(kernel, _time_s(jax.jit(jnp.add, donate_argnums=0), left, right))


def _time_s(operation: Callable[[jax.Array, jax.Array], jax.Array], left: jax.Array, right: jax.Array) -> float:
    """The median of a few rounds. A round queues many runs and waits once, which keeps dispatch out of the time."""

    def round_s(runs: int) -> float:
        nonlocal left
        start = time.perf_counter()
        for _ in range(runs):
            result = operation(left, right)
            left = result if left.is_deleted() else left
        result.block_until_ready()
        return (time.perf_counter() - start) / runs

    round_s(1)  # compiles
    runs = min(max(round(ROUND_S / round_s(1)), 1), 200)
    return statistics.median(round_s(runs) for _ in range(ROUNDS))
