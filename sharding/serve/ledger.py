"""Compiles prefill and decode steps, and reads their ledgers. JAX is imported only in the workers that compile."""

import contextlib
import math
from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any

from meshlens.roofline.hardware.chip import Gpu
from meshlens.roofline.ledger import Collective, Kernel, Ledger
from meshlens.roofline.serving.formulas import DISPATCH, ROUTER, SHARED_EXPERT, as_served
from meshlens.roofline.serving.passes import ROUTED_SCOPE, SHARED_SCOPE, STATE_SCOPE, Pass, mean_keys
from meshlens.roofline.workload.models.layers import Reach

from ..compiler.compiling import compile_in_worker, read_compiled, target_of
from ..compiler.tasks import Task, run_tasks
from ..hlo.devices import axes_of
from ..train import scopes


def pass_ledger(step: Pass, target: str | None) -> Ledger:
    """Returns the ledger of a pass on one stage, before `as_served`. It is compiled here, so this runs in a worker.

    A decode step is compiled at the mean context of a request. Spare places for experts are compiled as more experts.
    """
    from .steps.server import Server

    def mean_slots(reach: Reach) -> int:
        return max(round(mean_keys(step.service, reach._replace(top=0))), 1)

    model = replace(step.service.model, experts=step.experts_held * step.layout.ep)
    service = replace(step.service, model=model)
    server = Server(service, step.layout, capacity_factor=1.0, slots=mean_slots if step.decode else None)
    reading = read_compiled(compile_in_worker(*server.abstract_step(decode=step.decode), target))
    return described(reading.ledger, step)


def described(ledger: Ledger, step: Pass) -> Ledger:
    """Names the entries that `as_served` looks for, and leaves out the work on experts' slots that stay empty.

    Linear attention's kernel updates its state where it lies, so the copies out of the stack and back go too.
    """
    filled = _filled_share(step) if step.service.model.experts else 1.0
    return replace(
        ledger,
        mesh=step.layout.mesh,
        kernels=tuple(_kernel(kernel, step, filled) for kernel in ledger.kernels if not _copies_state(kernel)),
        collectives=tuple(_collective(collective, step, filled) for collective in ledger.collectives),
        scheduled=False,
        replicated=(),  # what the layout replicates is its purpose
    )


def _copies_state(kernel: Kernel) -> bool:
    return kernel.kind == "other" and STATE_SCOPE in kernel.scope


def _routed_tokens(step: Pass) -> tuple[float, int]:
    """The tokens that one GPU routes: their mean, and what the program has room for."""
    mean = step.tokens / (step.layout.tp if step.exchanges_tokens else 1)
    return mean, math.ceil(mean)


def _filled_share(step: Pass) -> float:
    """Shapes are static, so an expert has a whole number of slots on each GPU, even for a fraction of a token."""
    choices = step.service.model.top_k / (step.experts_held * step.layout.ep)
    mean, room = _routed_tokens(step)
    return mean * choices / math.ceil(room * choices - 1e-9)


def _kernel(kernel: Kernel, step: Pass, filled: float) -> Kernel:
    kernel = replace(kernel, phase="forward", part="layers")
    if step.decode and kernel.kind == "attention":  # the pricer reads its shape as that of a kernel with many queries
        return replace(kernel, shape=None)
    if SHARED_SCOPE in kernel.scope and kernel.kind == "matmul":
        return replace(kernel, name=f"{SHARED_EXPERT} {kernel.name}")
    if ROUTED_SCOPE not in kernel.scope:
        return kernel
    if kernel.kind != "matmul":
        return replace(kernel, bytes=kernel.bytes * filled, flops=kernel.flops * filled)
    assert kernel.shape
    experts, rows, outputs, inputs = kernel.shape
    # A matmul that has absorbed the work after it takes that work's scope, so the router is also known by its shape.
    if experts == 1 and step.experts_held * step.layout.ep in (rows, outputs) and not scopes.in_experts(kernel.scope):
        return replace(kernel, name=ROUTER)
    empty_bytes = experts * rows * (1 - filled) * (inputs + outputs) * step.job.itemsize
    shape = (experts, rows * filled, outputs, inputs)
    return replace(kernel, grouped=True, shape=shape, flops=kernel.flops * filled, bytes=kernel.bytes - empty_bytes)


def _collective(collective: Collective, step: Pass, filled: float) -> Collective:
    axes = ("ep",) if collective.kind == "all-to-all" else axes_of(collective.groups, step.layout.mesh)
    name = scopes.payload(collective.scope) or collective.name
    collective = replace(collective, name=name, axes=axes, phase="forward", part="layers", overlap="blocking", region=0)
    if ROUTED_SCOPE not in collective.scope:
        return collective
    mean, room = _routed_tokens(step)
    of_slots = name == DISPATCH or collective.kind != "all-gather"  # the other gathers bring the tokens together again
    return replace(collective, bytes=collective.bytes * (filled if of_slots else mean / room))


def compile_passes(
    passes: Iterable[Pass], *, compiler: str = "host", gpu: Gpu | None = None, **settings: Any
) -> Generator[tuple[Pass, Ledger | str], None, None]:
    """Yields each pass with its ledger as an engine runs it, or with why it did not compile, as they finish.

    Args:
        passes: Single passes, not grids.
        compiler: `host` or `cuda`.
        gpu: What the cuda compiler compiles for. It is an H100 by default.
        settings: The keywords of `run_tasks`, such as `cache`.
    """
    target = target_of(compiler, gpu)
    tasks: dict[Task, list[Pass]] = {}
    for step in passes:
        tasks.setdefault(Task.of(pass_ledger, step.on_one_stage, target), []).append(step)
    with contextlib.closing(run_tasks(tasks, **settings)) as outcomes:
        for outcome in outcomes:
            for step in tasks[outcome.task]:
                yield step, as_served(outcome.ledger, step) if outcome.ledger else outcome.failure or ""
