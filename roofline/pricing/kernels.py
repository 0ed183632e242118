"""The time of one kernel on a GPU, and the time that an eager stack's CPU needs to launch it.

    kernel time = max(FLOPs / arithmetic rate, bytes / HBM rate) + launch time + time for irregular access

Each rate is the datasheet's peak × the share that a benchmark reaches × what a long-running step keeps of that.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from ..hardware.chip import Gpu
from ..hardware.stack import Stack
from ..ledger import EXACT_F32, Kernel
from ..units import Amount
from ..workload.formats import is_quantized

TILE = 128 * 128  # outputs that one SM works on at a time
# Measured on an H100, with JAX:
GRAPH_LAUNCH_S = 1.2e-6  # of a kernel in a CUDA graph, which is how XLA runs nearly all of a step
SOFTMAX_WIDTH = 96  # a score's softmax takes as long as this much head width: heads of 64 reach 0.7 of those of 128
FORWARD_ATTENTION_GAIN = 1.25  # the rate of fused attention's forward kernel, over its backward kernel's
ATOMIC_BYTES = {"bf16": 20, "f16": 20, "f32": 4}  # of plain HBM traffic that take as long as one atomic add
LEAST_GROUPED_SIDE = 512  # below this, `grouped_passes` is charged as for a side of this size


class Roofline(NamedTuple):
    """The seconds of one run of a kernel: its arithmetic alone, its HBM traffic alone, and in all."""

    compute_s: Amount
    memory_s: Amount
    total_s: Amount


def peak_flops(kernel: Kernel, gpu: Gpu) -> float:
    """Returns the datasheet's FLOP/s for the units that run this kernel."""
    if kernel.kind == "other" or kernel.dtype in (EXACT_F32, "f64", "c128"):
        return gpu.fp32_flops
    return gpu.matmul_flops(kernel.dtype)


def ideal_roofline(kernel: Kernel, gpu: Gpu) -> Roofline:
    """Returns a kernel's times at the GPU's peak rates, with no launch time."""
    compute_s, memory_s = kernel.flops / peak_flops(kernel, gpu), kernel.bytes / gpu.hbm_bytes_per_s
    return Roofline(compute_s, memory_s, np.maximum(compute_s, memory_s))


def roofline(kernel: Kernel, gpu: Gpu, stack: Stack | None) -> Roofline:
    """Returns a kernel's expected times.

    Args:
        kernel: One entry of a ledger. Its amounts may be arrays.
        gpu: The chip that runs it.
        stack: The software of a long-running step, or None for the kernel alone in a short benchmark.
    """
    flops_per_s = peak_flops(kernel, gpu) * _benchmark_efficiency(kernel, gpu) / gpu.extra_work(kernel)
    bytes_per_s, launch_s = gpu.hbm_bytes_per_s * gpu.hbm_efficiency, gpu.launch_s
    moved_bytes, grouping_s = kernel.bytes + kernel.scattered * ATOMIC_BYTES.get(kernel.dtype, 0), 0
    if stack:
        flops_per_s = flops_per_s * _arithmetic_in_step(kernel, gpu, stack)
        moved_bytes = moved_bytes + kernel.bytes * (_passes_in_step(kernel, stack) - 1)
        launch_s = launch_s if stack.eager else np.minimum(launch_s, GRAPH_LAUNCH_S)
        grouping_s = _grouping_bytes(kernel, stack) / bytes_per_s
    compute_s, memory_s = kernel.flops / flops_per_s, moved_bytes / bytes_per_s
    return Roofline(compute_s, memory_s, np.maximum(compute_s, memory_s) + (launch_s + grouping_s))


def _benchmark_efficiency(kernel: Kernel, gpu: Gpu) -> Amount:
    """The share of the peak that the kernel's arithmetic reaches before the GPU warms up."""
    if kernel.kind == "other":
        return 1
    if kernel.kind == "attention":
        return gpu.attention_efficiency * _attention_shape_factor(kernel, gpu)
    when_large = gpu.fp8_efficiency if is_quantized(kernel.dtype) else gpu.matmul_efficiency
    if not kernel.shape:
        return when_large
    batch, m, n, k = kernel.shape
    # A small output leaves SMs idle, and a short contraction cannot hide a tile's set-up and write-back. Benchmarks
    # show no loss once a product is a few times past either size, so the losses add in quadrature.
    too_few_tiles = gpu.tail_waves * gpu.sms * TILE / np.maximum(batch * m * n, 1)
    too_shallow = gpu.ramp_depth / np.maximum(k, 1)
    return when_large / np.sqrt(1 + too_few_tiles * too_few_tiles + too_shallow * too_shallow)


def _attention_shape_factor(kernel: Kernel, gpu: Gpu) -> Amount:
    """The rate of fused attention over that of its backward kernel with heads of 128. TPUs pad heads instead."""
    if gpu.mxu > 1:
        return 1
    factor = 1 if kernel.phase == "backward" else FORWARD_ATTENTION_GAIN
    if not kernel.shape or not gpu.kernel_age:
        return factor
    width = np.clip(kernel.shape[3], 1, 128)
    return factor * (1 + SOFTMAX_WIDTH / 128) / (1 + SOFTMAX_WIDTH / width)


def _arithmetic_in_step(kernel: Kernel, gpu: Gpu, stack: Stack) -> Amount:
    """The rate of the kernel's arithmetic in a step, over its rate in a benchmark."""
    if kernel.kind == "other":
        return 1
    clock = 1 - (1 - gpu.sustained) * kernel.useful  # multiplying zeros draws almost no power
    if kernel.kind == "matmul":
        rate = clock * stack.matmul * (stack.fp8 if is_quantized(kernel.dtype) else 1)
        return rate * stack.experts if kernel.grouped else rate
    # A kernel that was written for Ampere falls behind cuDNN's by the same factor with each later generation.
    against_cudnn = stack.attention**gpu.kernel_age if gpu.kernel_age else stack.attention_ampere
    if not kernel.shape:
        return clock * against_cudnn
    keys = np.maximum(kernel.shape[2], 1)
    return clock * against_cudnn / (1 + stack.attention_ramp / keys)


def _passes_in_step(kernel: Kernel, stack: Stack) -> Amount:
    """The bytes that a real trainer moves for a kernel, over those that the ledger counts."""
    plain_stream = kernel.kind != "other" or kernel.phase == "optimizer" or not np.any(kernel.flops)
    return 1 if plain_stream or (kernel.fused and stack.eager) else stack.elementwise


def _grouping_bytes(kernel: Kernel, stack: Stack) -> Amount:
    """The HBM traffic of sorting, padding and masking a grouped matmul's rows, which fp8 does not shorten.

    FLOPs over the least side is the size of the largest operand in bf16.
    """
    if not (kernel.grouped and kernel.shape):
        return 0
    return stack.grouped_passes * kernel.flops / np.maximum(reduce(np.minimum, kernel.shape[1:]), LEAST_GROUPED_SIDE)


def launches(kernel: Kernel, stack: Stack) -> Amount:
    """Returns an eager stack's CPU time for one run of a kernel, in units of a plain kernel's `dispatch_s`."""
    count: Amount = 1
    if kernel.kind == "matmul" and is_quantized(kernel.dtype):
        count = count + stack.fp8_launches
    if kernel.grouped and kernel.shape:
        count = count + stack.expert_launches * kernel.shape[0]
    # Of activation checkpointing's two forward passes, only one records an autograd graph.
    return count * stack.recompute_launches if kernel.phase == "recompute" else count
