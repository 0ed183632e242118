"""Compiles a JAX program for a cluster on a machine with no accelerator, and reads its ledger."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.ledger import Ledger
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout

from ..findings.marking import mark_waste
from ..hlo.declared import Declared
from ..hlo.parser import parse_module
from ..hlo.reading import Reading, Source, read_module
from .program import Compiled, CompileError, Program, XlaMemory
from .workers import FOR_PROGRAMS, POOL

if TYPE_CHECKING:
    from meshlens.roofline.hardware.chip import Gpu


# Compiling JAX programs for GPU clusters on a machine with no GPU.
#
# Importing this loads neither JAX nor NumPy, so that a worker can be started before anything else.
#
# function ─ lowering ─► Program ─ host or cuda, in a worker ─► Compiled ─ sharding.hlo ─► Ledger


__all__ = ["COMPILERS", "CompileError", "Compiled", "compile_step"]

COMPILERS = ("host", "cuda")


def compile_step(
    fn: Callable[..., Any],
    args: Sequence[Any],
    *,
    compiler: str = "host",
    gpu: "Gpu | None" = None,
    options: dict[str, Any] | None = None,
    timeout_s: float | None = None,
) -> Compiled:
    """Lowers `fn(*args)` in this process, and compiles it in a worker.

    `compiler` is `host` or `cuda`, and `gpu` is what the second compiles for, an H100 by default. `options` are XLA's,
    and override the function's own.
    """
    target = target_of(compiler, gpu)
    POOL.prepare(FOR_PROGRAMS)  # it imports JAX while we trace
    with POOL.borrow() as worker:
        from .lowering import lower

        program = lower(fn, args)
        program = replace(program, options=program.options | (options or {}))
        return worker.call(compile_program, program, target, timeout_s=timeout_s)


def target_of(compiler: str, gpu: "Gpu | None") -> str | None:
    """Returns all that a compile knows of the hardware: the plugin and the GPU as text, or None on the host route."""
    if compiler not in COMPILERS:
        raise unknown("compiler", compiler, COMPILERS)
    if compiler == "host":
        return None
    from meshlens.roofline.hardware.cluster import load_cluster

    from . import cuda

    gpu = gpu or load_cluster("h100").gpu
    if not gpu.compute_capability:
        raise InputError(f"The cuda compiler is for NVIDIA's GPUs, not for the {gpu.name}. Use --compiler=host.")
    return f"# {cuda.plugin_version()}\n{cuda.target_config(gpu)}"


def compile_program(program: Program, target: str | None) -> Compiled:
    """Compiles a lowered program in this process, which must be a worker. `target` is from `target_of`."""
    from . import cuda
    from .host import partition

    if target:
        return cuda.compile_for_gpu(program, target)
    if ignored := ", ".join(option for option in program.options if option.startswith("xla_gpu_")):
        note = f"The host compiler does not apply the GPU's options {ignored}. The cuda compiler does."
        program = replace(program, notes=(*program.notes, note))
    return partition(program)


# From a compiled program to its ledger, with its waste marked.


def read_compiled(compiled: Compiled, declared: Declared | None = None, nvidia: bool = True) -> Reading:
    """Reads a compiled module, and marks the waste that its structure and XLA's warnings show.

    `declared` and `nvidia` are as in `read_module`.
    """
    module = parse_module(compiled.text)
    source: Source = "cuda" if compiled.memory else "host"
    reading = read_module(module, mesh=compiled.mesh or None, source=source, declared=declared, nvidia=nvidia)
    return replace(reading, ledger=mark_waste(module, reading, log=compiled.log, arguments=compiled.arguments))


def program_ledger(compiled: Compiled, declared: Declared | None = None, nvidia: bool = True) -> Ledger:
    """Returns the ledger of any compiled function. On the cuda route its memory is XLA's own count."""
    reading = read_compiled(compiled, declared, nvidia)
    memory = _xla_memory(compiled.memory, reading) if compiled.memory else reading.ledger.memory
    return replace(reading.ledger, memory=memory, notes=(*compiled.notes, *reading.ledger.notes))


def _xla_memory(memory: XlaMemory, reading: Reading) -> dict[str, float]:
    """Less the blocks of plain-JAX attention, which the fused kernel that it stands for does not hold."""
    return memory._asdict() | {"temporaries": max(memory.temporaries - reading.spared_bytes, 0)}


def compile_layout(job: Job, layout: Layout, target: str | None) -> Compiled:
    """Traces and compiles the built-in step in this process, which must be a worker."""
    from ..train import abstract_step

    return compile_in_worker(*abstract_step(job, layout), target)


def compile_in_worker(fn: Callable[..., Any], args: Sequence[Any], target: str | None) -> Compiled:
    """Traces and compiles `fn(*args)` in this process, which must be a worker. `target` is from `target_of`."""
    import jax

    from .lowering import lower

    try:
        return compile_program(lower(fn, args), target)
    finally:
        jax.clear_caches()  # or a long sweep's worker keeps every trace


def layout_ledger(job: Job, layout: Layout, target: str | None) -> Ledger:
    """Returns the ledger of the built-in step, compiled in this process, which must be a worker."""
    from ..train.ledger import step_ledger

    compiled = compile_layout(job, layout, target)
    reading = read_compiled(compiled)
    ledger = step_ledger(reading, job, layout)
    if compiled.memory:
        excess = sum(_xla_memory(compiled.memory, reading).values()) - reading.ledger.memory_bytes
        return replace(ledger, memory=_corrected(ledger.memory, excess))
    return ledger


def _corrected(memory: dict[str, float], excess: float) -> dict[str, float]:
    """XLA gives a total and no parts, so what it holds beyond our buffers goes to the least certain part."""
    memory = dict(memory)
    for part in ("workspace", "activations", "gradients"):
        change = max(excess, -memory.get(part, 0))
        memory[part], excess = memory.get(part, 0) + change, excess - change
    return memory
