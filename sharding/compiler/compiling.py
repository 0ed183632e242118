"""Compiles a JAX program for a cluster on a machine with no accelerator, and reads its ledger.

function ─ lowering ─► Program ─ host or cuda, in a worker ─► Compiled ─ sharding.hlo ─► Ledger

Only the functions that run in a worker import JAX.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.hardware.chip import Gpu
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.ledger import Holding, Ledger
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout

from ..findings.marking import mark_waste
from ..hlo.declared import Declared
from ..hlo.parser import parse_module
from ..hlo.reading import Habits, Reading, Source, read_module
from . import cuda
from .flags import TRAINING_FLAGS
from .program import Compiled, Program, XlaMemory
from .tasks import Task
from .workers import FOR_PROGRAMS, POOL

COMPILERS = ("auto", "host", "cuda")
# The host compiler is within these shares of the cuda compiler on four in five random programs.
HOST_TIME_ERROR, HOST_MEMORY_ERROR = 0.12, 0.16

_MAX_HOLDINGS = 12
_PATH_ROOT = re.compile(r"[^.\[]+(?:\.[a-z_]\w*|\['\w+'\])?")  # such as `state.params`
_REMATERIALIZED = (
    "The step passes XLA's memory limit, so its rematerialization pass runs kernels again ({}), which is counted. "
    "Activation checkpointing of your own usually costs less."
)


def program_task(program: Program, compiler: str, gpu: Gpu, declared: Declared | None = None) -> Task:
    """Returns the task that compiles a user's lowered program for `gpu` and reads its ledger.

    Under `auto`, a program that the cuda compiler cannot compile goes to the host compiler, with a note.
    """
    target = target_of(compiler, gpu)
    habits = Habits.of(gpu, (program.flags | program.options).get("xla_gpu_enable_triton_gemm", True))
    task = Task.of(_compiled_ledger, program, target, declared, habits)
    if target and compiler == "auto":
        return replace(task, fallback=Task.of(_compiled_ledger, program, None, declared, habits))
    return task


def _compiled_ledger(program: Program, target: str | None, declared: Declared | None, habits: Habits) -> Ledger:
    if habits.platform == "cuda" and not target and (ignored := _gpu_options(program)):
        note = f"The host compiler does not apply the GPU's options {ignored}. The cuda compiler does."
        program = replace(program, notes=(*program.notes, note))
    ledger = program_ledger(compile_program(program, target), declared, habits)
    return ledger if habits.platform == "tpu" else replace(ledger, memory_fraction=program.memory_fraction)


def _gpu_options(program: Program) -> str:
    return ", ".join(option for option in program.flags | program.options if option.startswith("xla_gpu_"))


def compile_step(
    fn: Callable[..., Any],
    args: Sequence[Any],
    *,
    compiler: str = "host",
    gpu: Gpu | None = None,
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


def target_of(compiler: str, gpu: Gpu | None) -> str | None:
    """Returns all that a compile knows of the hardware: the plugin and the GPU as text, or None on the host route.

    `auto` is `cuda` where that can compile for `gpu`, and otherwise `host`. `$MESHLENS_COMPILER` can choose instead.
    """
    if compiler == "auto":
        compiler = os.environ.get("MESHLENS_COMPILER") or compiler
    if compiler not in COMPILERS:
        raise unknown("compiler", compiler, COMPILERS)
    try:
        return None if compiler == "host" else cuda.target_text(gpu or load_cluster("h100").gpu)
    except InputError:
        if compiler == "cuda":
            raise
        return None


def compile_program(program: Program, target: str | None) -> Compiled:
    """Compiles a lowered program in this process, which must be a worker. `target` is from `target_of`."""
    from .xla import partition

    return cuda.compile_for_gpu(program, target) if target else partition(program)


def read_compiled(compiled: Compiled, declared: Declared | None = None, habits: Habits | None = None) -> Reading:
    """Reads a compiled module, and marks the waste that its structure and XLA's warnings show.

    `declared` and `habits` are as in `read_module`.
    """
    module = parse_module(compiled.text)
    source: Source = "cuda" if compiled.memory else "host"
    reading = read_module(module, mesh=compiled.mesh or None, source=source, declared=declared, habits=habits)
    return replace(reading, ledger=mark_waste(module, reading, log=compiled.log, arguments=compiled.arguments))


def program_ledger(compiled: Compiled, declared: Declared | None = None, habits: Habits | None = None) -> Ledger:
    """Returns the ledger of any compiled function. On the cuda route its memory is XLA's own count."""
    reading = read_compiled(compiled, declared, habits)
    memory = _xla_memory(compiled.memory, reading) if compiled.memory else reading.ledger.memory
    notes = (*compiled.notes, *reading.ledger.notes)
    ledger = replace(reading.ledger, memory=memory, peak=_holdings(reading), notes=notes, own_program=True)
    repeated = sum(".remat" in kernel.name for kernel in ledger.kernels)
    if repeated and habits and ledger.memory_bytes > habits.memory_limit_bytes / 2:  # or another pass made the copies
        ledger = replace(ledger, notes=(*notes, _REMATERIALIZED.format(repeated)))
    return ledger if compiled.memory else replace(ledger, time_error=HOST_TIME_ERROR, memory_error=HOST_MEMORY_ERROR)


def _holdings(reading: Reading) -> tuple[Holding, ...]:
    """The largest of what is live at the peak: arguments by the root of their path, the rest by shape and line."""
    held: Counter[tuple[str, str, str]] = Counter()
    for buffer in reading.peak:
        name = _PATH_ROOT.match(buffer.name) if buffer.part == "arguments" else None
        held[name[0] if name else str(buffer.shape), buffer.part, buffer.where] += buffer.bytes
    return tuple(Holding(name, size, part, where) for (name, part, where), size in held.most_common(_MAX_HOLDINGS))


def _xla_memory(memory: XlaMemory, reading: Reading) -> dict[str, float]:
    """Less the blocks of plain-JAX attention, which the fused kernel that it stands for does not hold."""
    return memory._asdict() | {"temporaries": max(memory.temporaries - reading.spared_bytes, 0)}


def compile_layout(job: Job, layout: Layout, target: str | None) -> Compiled:
    """Traces and compiles the built-in step in this process, which must be a worker."""
    from ..train import abstract_step

    return compile_in_worker(*abstract_step(job, layout), target)


def compile_in_worker(fn: Callable[..., Any], args: Sequence[Any], target: str | None) -> Compiled:
    """Traces a built-in step and compiles it with the flags that its launch prints. Only a worker can call this."""
    import jax

    from .lowering import lower

    try:
        return compile_program(replace(lower(fn, args), flags=TRAINING_FLAGS), target)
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
