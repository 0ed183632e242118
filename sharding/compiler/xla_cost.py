"""XLA's own `cost_analysis()` and `memory_analysis()` beside our counts, and why they differ."""

import contextlib
from dataclasses import dataclass
from typing import Literal

from meshlens.roofline.errors import InputError
from meshlens.roofline.ledger import Ledger
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.rules import check_layout

from .compiling import compile_layout, read_compiled
from .program import XlaMemory
from .tasks import TIMEOUT_S
from .workers import Worker

MAX_DEVICES = 2048  # JAX's CPU backend cannot compile for more
AGREEMENT = 0.01
# Both analyses describe the HLO, so the machine code may be as slow as it likes.
_UNOPTIMIZED_CODE = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}

_LOOPS = "XLA counts a loop's body once, and the layers and microbatches are loops."
_REASONS = {
    "FLOPs a step": _LOOPS,
    "FLOPs, each loop once": (
        "XLA counts one block of attention where we count the whole fused kernel, and it counts the CPU's "
        "conversions to f32."
    ),
    "bytes accessed a step": f"{_LOOPS} It also describes the CPU's program: see the next row.",
    "bytes accessed, each loop once": "The CPU compiler widens bf16 to f32, and fuses by its own rules.",
    "memory: arguments": "The CPU compiler pads small arrays.",
    "memory: outputs": "Donated arguments are reused, so little is left; XLA adds the table of the result's tuple.",
    "memory: temporaries": (
        "The CPU's program holds f32 copies of bf16 arrays, attention's blocks, and whole gradients that a GPU "
        "would reduce-scatter."
    ),
}


@dataclass(frozen=True)
class XlaEstimate:
    """Our count of one quantity on one device beside XLA's own, and why the two differ."""

    quantity: str
    unit: Literal["flops", "bytes"]
    ours: float
    xla: float
    reason: str


def compare_with_xla(job: Job, layout: Layout, *, timeout_s: float = TIMEOUT_S) -> list[XlaEstimate]:
    """Compiles the built-in step in full, the ordinary way, on as many simulated host devices as it has GPUs."""
    check_layout(job, layout)
    if layout.gpus > MAX_DEVICES:
        raise InputError(
            f"XLA's own analysis needs a host device for each GPU, and JAX simulates at most {MAX_DEVICES:,}, not "
            f"{layout.gpus:,}. Shrink dp and the batch together: that changes little on one GPU."
        )
    with contextlib.closing(Worker()) as worker:  # a new one, since JAX fixes its device count when it starts
        return worker.call(_compare, job, layout, timeout_s=timeout_s)


def _compare(job: Job, layout: Layout) -> list[XlaEstimate]:
    import jax
    import numpy as np

    from ..train import abstract_step
    from .xla import memory_of

    jax.config.update("jax_num_cpu_devices", layout.gpus)
    step, args = abstract_step(job, layout, jax.sharding.Mesh(np.array(jax.devices()), ("devices",)))
    compiled = step.lower(*args).compile(_UNOPTIMIZED_CODE)
    ours = read_compiled(compile_layout(job, layout, None)).ledger
    return _rows(ours, compiled.cost_analysis(), memory_of(compiled.memory_analysis()))


def _rows(ledger: Ledger, cost: dict[str, float], memory: XlaMemory) -> list[XlaEstimate]:
    kernels, flops, accessed = ledger.kernels, cost["flops"], cost["bytes accessed"]
    return [
        _row("FLOPs a step", sum(kernel.flops * kernel.count for kernel in kernels), flops),
        _row("FLOPs, each loop once", sum(kernel.flops for kernel in kernels), flops),
        _row("bytes accessed a step", ledger.hbm_bytes, accessed),
        _row("bytes accessed, each loop once", sum(kernel.bytes for kernel in kernels), accessed),
        *(_row(f"memory: {part}", ledger.memory[part], held) for part, held in memory._asdict().items()),
    ]


def _row(quantity: str, ours: float, xla: float) -> XlaEstimate:
    reason = "They agree." if abs(ours - xla) <= AGREEMENT * max(ours, xla) else _REASONS[quantity]
    return XlaEstimate(quantity, "flops" if quantity.startswith("FLOPs") else "bytes", ours, xla, reason)
