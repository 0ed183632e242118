"""What the host adds in an eager stack, where the GPU can go no faster than Python issues its kernels."""

import numpy as np

from ..hardware.stack import Stack
from ..ledger import Kernel, Ledger
from ..units import Amount
from .communication import total
from .kernels import is_fp8

POWER_ALONE, POWER_IN_STEP = 4, 2.5  # of the soft maximum of host and GPU: a dead heat costs 19%, and 32%


def launches(ledger: Ledger, stack: Stack) -> Amount:
    """Returns the host's work for the layers in a step, in launches of a plain kernel.

    A launch is mostly Python and autograd, so the collectives between kernels add next to nothing.
    """
    return total(each.count * _launches_a_run(each, stack) for each in ledger.kernels if each.part == "layers")


def _launches_a_run(kernel: Kernel, stack: Stack) -> Amount:
    count: Amount = 1
    if kernel.kind == "matmul" and is_fp8(kernel.dtype):
        count = count + stack.fp8_launches
    if kernel.grouped and kernel.shape:
        count = count + stack.expert_launches * kernel.shape[0]
    # Only one of a checkpoint's two forward passes records a graph.
    return count * stack.recompute_launches if kernel.phase == "recompute" else count


def paced_s(gpu_s: Amount, host_s: Amount, in_step: Amount) -> Amount:
    """Returns the time of a GPU's work when its host needs `host_s` to issue it.

    The slower of the two sets the pace, but neither is even, so a dead heat costs more than either. It costs most
    where the GPUs run `in_step`, as under tensor parallelism: each then waits whenever any of their hosts is late.
    """
    power = np.where(in_step, POWER_IN_STEP, POWER_ALONE)
    return (gpu_s**power + host_s**power) ** (1 / power)
