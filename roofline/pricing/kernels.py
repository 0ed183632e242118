"""What one kernel costs: the longer of its arithmetic and its HBM traffic, plus its launch."""

from typing import NamedTuple

import numpy as np

from ..hardware.chip import Gpu
from ..hardware.stack import Stack
from ..ledger import EXACT_F32, Kernel
from ..units import Amount
from ..workload.formats import is_quantized

TILE = 128 * 128  # outputs that one SM works on at a time


class Roofline(NamedTuple):
    """Seconds for one run: its arithmetic alone, its HBM traffic alone, and the kernel."""

    compute_s: Amount
    memory_s: Amount
    total_s: Amount


is_fp8 = is_quantized


def peak_flops(kernel: Kernel, gpu: Gpu) -> float:
    """Returns the FLOP/s of the units that run this kernel, as the GPU's datasheet gives them."""
    if kernel.kind == "other" or kernel.dtype in (EXACT_F32, "f64", "c128"):
        return gpu.fp32_flops
    return gpu.matmul_flops(kernel.dtype)


def ideal_roofline(kernel: Kernel, gpu: Gpu) -> Roofline:
    """Returns a kernel's times at the GPU's peak rates."""
    compute_s, memory_s = kernel.flops / peak_flops(kernel, gpu), kernel.bytes / gpu.hbm_bytes_per_s
    return Roofline(compute_s, memory_s, np.maximum(compute_s, memory_s))


def roofline(kernel: Kernel, gpu: Gpu, stack: Stack | None) -> Roofline:
    """Returns a kernel's times in a long-running step on `stack` or, with none, alone in a short benchmark."""
    flops_per_s = peak_flops(kernel, gpu) * _benchmark_efficiency(kernel, gpu) / gpu.extra_work(kernel)
    bytes_per_s = gpu.hbm_bytes_per_s * gpu.hbm_efficiency
    if stack:
        flops_per_s = flops_per_s * _arithmetic_in_step(kernel, gpu, stack)
        bytes_per_s = bytes_per_s * _traffic_in_step(kernel, stack)
    compute_s, memory_s = kernel.flops / flops_per_s, kernel.bytes / bytes_per_s
    return Roofline(compute_s, memory_s, np.maximum(compute_s, memory_s) + gpu.launch_s)


def _benchmark_efficiency(kernel: Kernel, gpu: Gpu) -> Amount:
    """The share of the peak that the kernel's arithmetic reaches before the GPU warms up."""
    if kernel.kind == "other":
        return 1
    if kernel.kind == "attention":
        return gpu.attention_efficiency
    when_large = gpu.fp8_efficiency if is_fp8(kernel.dtype) else gpu.matmul_efficiency
    if not kernel.shape:
        return when_large
    batch, m, n, k = kernel.shape
    # A small output leaves SMs idle, and a short contraction cannot hide a tile's set-up and write-back. Benchmarks
    # show no loss once a product is a few times past either size, so the losses add in quadrature.
    too_few_tiles = gpu.tail_waves * gpu.sms * TILE / np.maximum(batch * m * n, 1)
    too_shallow = gpu.ramp_depth / np.maximum(k, 1)
    return when_large / np.sqrt(1 + too_few_tiles * too_few_tiles + too_shallow * too_shallow)


def _arithmetic_in_step(kernel: Kernel, gpu: Gpu, stack: Stack) -> Amount:
    """The rate of the kernel's arithmetic in a step, over its rate in a benchmark."""
    if kernel.kind == "other":
        return 1
    clock = 1 - (1 - gpu.sustained) * kernel.useful  # multiplying zeros draws almost no power
    if kernel.kind == "matmul":
        return (
            clock * stack.matmul * (stack.fp8 if is_fp8(kernel.dtype) else 1) * (stack.experts if kernel.grouped else 1)
        )
    against_cudnn = stack.attention_ampere if gpu.architecture == "ampere" else stack.attention
    if not kernel.shape:
        return clock * against_cudnn
    keys = np.maximum(kernel.shape[2], 1)
    return clock * against_cudnn / (1 + stack.attention_ramp / keys)


def _traffic_in_step(kernel: Kernel, stack: Stack) -> Amount:
    """The rate at which the kernel's counted bytes move in a step, over the rate of a plain copy."""
    plain_stream = kernel.kind != "other" or kernel.phase == "optimizer" or not np.any(kernel.flops)
    # An eager stack's factor is mostly its extra passes over memory, which a kernel that it fuses does not make.
    return 1 if plain_stream or (kernel.fused and stack.eager) else 1 / stack.elementwise
