"""The ledger of the built-in step from formulas alone, for one layout or a grid of them."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from ..hardware.stack import Stack, load_stack
from ..ledger import Collective, Kernel, Ledger, Strided, Transfer, Work
from ..units import Amount
from ..workload.job import STATE_BYTES, Job
from ..workload.layout import Layout
from ..workload.schedules import in_flight
from . import maxtext
from .elementwise import copies, elementwise, loss, unused_rows
from .matmuls import cores, matmuls
from .memory import memory
from .share import PerGpu, with_usual_settings
from .traffic import activation_traffic, traffic
from .update import update_kernels, update_workspace

T = TypeVar("T")
_PLAIN = frozenset({str, int, float, bool, type(None)})
_NUMPY = (np.ndarray, np.generic)
shared_groups = lru_cache(Strided)  # the pricer computes the rates of each object once


def formula_ledger(job: Job, layout: Layout, stack: str | Stack = "jax") -> Ledger:
    """Returns what one GPU does in one training step, counted by formulas and without JAX.

    Args:
        job: What is trained.
        layout: How it is sharded. It is not checked: `workload.rules.check_layout` does that.
        stack: The training software, whose facts decide what is fused, saved and sent.

    Returns:
        A ledger in plain Python numbers: FLOPs, bytes, and runs a step.
    """
    ledger = grid_ledger(job, layout, load_stack(stack))
    collectives = tuple(on_its_own_axes(move, layout) for move in ledger.collectives if move.bytes)
    return plain(replace(ledger, collectives=collectives))


def grid_ledger(job: Job, layouts: Layout, stack: Stack) -> Ledger:
    """Returns a ledger of arrays. It has every entry that some layout needs; the others count it zero times."""
    local = PerGpu(job, layouts, stack)
    return _with_memory(_work(local), local)


def work_ledger(job: Job, layouts: Layout, stack: Stack) -> Ledger:
    """Returns a grid's kernels and collectives without its memory. The layouts must offload nothing."""
    return with_runtime(_work(PerGpu(job, layouts, stack)), job, layouts, stack)


def _work(local: PerGpu) -> Ledger:
    kernels = (kernel for work in (matmuls, cores, elementwise, loss, copies, update_kernels) for kernel in work(local))
    ledger = Ledger(
        source="formula",
        mesh=local.layout.mesh,
        kernels=tuple(kernel for kernel in kernels if np.count_nonzero(kernel.count)),
        collectives=tuple(
            move for move in traffic(local) if np.count_nonzero(move.count) and np.count_nonzero(move.groups.size > 1)
        ),
        pipeline=local.pipeline,
    )
    return maxtext.as_launched(ledger, local) if local.stack.is_maxtext else ledger


def held_ledger(job: Job, layouts: Layout, stack: Stack) -> Ledger:
    """Returns a grid's memory alone, which is much quicker to work out than its work."""
    local = PerGpu(job, layouts, stack)
    return _with_memory(Ledger(source="formula", mesh=layouts.mesh, pipeline=local.pipeline), local)


def _with_memory(ledger: Ledger, local: PerGpu) -> Ledger:
    """The peak lies in the backward pass, unless the work between steps needs more than what is left to it."""
    parts = maxtext.held(local) if local.stack.is_maxtext else memory(local)
    ledger = with_runtime(replace(ledger, memory=parts), local.job, local.layout, local.stack)
    held, between_steps = ledger.memory, update_workspace(local)
    if not np.any(between_steps):
        return ledger
    return replace(
        ledger, memory=held | {"workspace": np.maximum(held["workspace"], between_steps - held["activations"])}
    )


def on_its_own_axes(collective: Collective, layout: Layout) -> Collective:
    """Leaves out the axes along which its groups have one member, and puts the others in mesh order."""
    if "ep" in collective.axes or not isinstance(collective.groups, Strided):
        return collective
    sizes = {axis: size for axis, (size, _) in zip(collective.axes, collective.groups.dims, strict=True)}
    return collective.changed(axes=tuple(axis for axis in layout.order if sizes.get(axis, 1) > 1))


def plain(value: T) -> T:
    """Returns a ledger, or any part of one, with Python's own numbers in place of NumPy's."""
    result: Any = value
    if isinstance(value, Work):
        result = value.changed(**{name: plain(item) for name, item in vars(value).items() if type(item) not in _PLAIN})
    elif isinstance(value, _NUMPY):
        result = value.item()
    elif isinstance(value, tuple):
        result = tuple([item if type(item) in _PLAIN else plain(item) for item in value])
    elif isinstance(value, Strided):
        result = shared_groups(plain(value.dims))
    elif isinstance(value, dict):
        result = {key: plain(item) for key, item in value.items()}
    elif hasattr(value, "__dataclass_fields__"):
        result = type(result)(**{name: plain(getattr(value, name)) for name in result.__dataclass_fields__})
    return result


def with_runtime(ledger: Ledger, job: Job, layout: Layout, stack: str | Stack = "jax") -> Ledger:
    """Applies the settings that change how a step is run, and not what it computes, to a ledger from any source.

    Those are CUDA graphs, dropless buffers, DeepEP, TP overlap, DualPipe's twin stages and offloading.
    """
    job = with_usual_settings(job, load_stack(stack))
    if job.cuda_graphs:
        ledger = replace(ledger, cuda_graphs=True)
    if job.dropless and job.model.experts:
        ledger = _with_dropless_buffers(ledger, PerGpu(job, layout, load_stack(stack)))
    if job.ep_kernel == "deepep" and job.model.experts:
        ledger = replace(ledger, collectives=tuple(_by_deepep(move, job) for move in ledger.collectives))
    if layout.tp_overlap:
        ledger = replace(ledger, collectives=tuple(map(_tiled, ledger.collectives)))
    if np.count_nonzero(ledger.pipeline.dual):
        ledger = _with_twin_stages(ledger, job, layout)
    if np.count_nonzero(layout.offloads("optimizer")):
        ledger = _offload_optimizer(ledger, layout)
    if np.count_nonzero(layout.offloads("master")):
        ledger = _offload_update(ledger, PerGpu(job, layout, load_stack(stack)))
    if np.count_nonzero(layout.offloads("activations")):
        ledger = _offload_activations(ledger, layout)
    return ledger


def _with_dropless_buffers(ledger: Ledger, local: PerGpu) -> Ledger:
    """The built-in step's buffers hold an even share of the tokens, so the formulas add the room for the rest."""
    unused = (kernel for kernel in unused_rows(local) if np.count_nonzero(kernel.count))
    if ledger.source == "formula":  # its memory has the room already
        return replace(ledger, kernels=(*ledger.kernels, *unused))
    roomy, even = memory(local), memory(replace(local, job=replace(local.job, dropless=False)))
    held = {part: size + float(roomy[part] - even[part]) for part, size in ledger.memory.items()}
    return replace(ledger, kernels=(*ledger.kernels, *map(plain, unused)), memory=held)


def _by_deepep(collective: Collective, job: Job) -> Collective:
    """DeepEP sends a token once to each node that has some of its experts, and in fp8 if they multiply in fp8."""
    if (collective.kind, collective.axes) != ("all-to-all", ("ep",)):
        return collective
    to_experts = (collective.name == "expert dispatch") != (collective.phase == "backward")
    if to_experts and job.precision == "fp8":
        collective = collective.changed(dtype=job.operands.dtype, bytes=collective.bytes / job.itemsize)
    return collective.changed(copies=job.model.top_k)


def _tiled(collective: Collective) -> Collective:
    # An all-reduce has no matmul to alternate with: only sequence parallelism's gathers and scatters are tiled.
    beside_matmul = collective.kind in ("all-gather", "reduce-scatter") and collective.overlap == "blocking"
    if beside_matmul and collective.axes == ("tp",) and collective.part == "layers" and "expert" not in collective.name:
        return collective.changed(overlap="tiled")
    return collective


def _with_twin_stages(ledger: Ledger, job: Job, layout: Layout) -> Ledger:
    """Under DualPipe a GPU gathers and reduces for two stages, and each stage's two holders sum their gradients."""
    dual = ledger.pipeline.dual
    twice = (
        move.changed(count=move.count * (1 + dual)) if move.part == "step" else move for move in ledger.collectives
    )
    replicas = np.where(layout.zero == 1, 1, layout.dp * layout.cp)
    twins = Collective(
        name="twin stages' gradients",
        kind="all-reduce",
        axes=("pp",),
        groups=Strided(((2, layout.strides["pp"] * np.maximum(layout.pp // 2, 1)),)),
        dtype=job.sums_dtype,
        bytes=STATE_BYTES[job.sums_dtype] * 2 * job.trained_params / layout.gpus * replicas,
        count=1 * dual,
        phase="backward",
        part="step",
        overlap="async",
    )
    return replace(ledger, collectives=(*twice, twins))


def _moved(ledger: Ledger, part: str, moved: Amount, transfers: list[Transfer]) -> Ledger:
    return replace(
        ledger,
        memory=ledger.memory | {part: ledger.memory[part] - moved},
        host_bytes=ledger.host_bytes + moved,
        transfers=(*ledger.transfers, *transfers),
    )


def _offload_optimizer(ledger: Ledger, layout: Layout) -> Ledger:
    """The optimizer's state lives on the host. Unless the update runs there too, it streams through the GPU."""
    state_bytes, offloads = ledger.memory["optimizer"], layout.offloads("optimizer")
    streams = 1 * (offloads & ~layout.offloads("master"))
    state = Transfer(name="optimizer state in", bytes=state_bytes, count=streams, phase="optimizer")
    return _moved(ledger, "optimizer", state_bytes * offloads, [state, state.changed(name="optimizer state out")])


def _offload_update(ledger: Ledger, local: PerGpu) -> Ledger:
    """The master weights join the state on the host, which updates them, as with DeepSpeed's ZeRO-Offload.

    The GPU keeps a copy in the activations' dtype. The host's update is bound by its memory, of whose bandwidth each
    GPU's share is about that of its link to the host. So the update is counted as a transfer of the bytes it touches.
    """
    job, layout = local.job, local.layout
    count = 1 * layout.offloads("master")
    in_weights = ledger.memory["weights"] / STATE_BYTES[job.master_dtype]
    params = np.minimum(local.owned.trained * (1 + ledger.pipeline.dual), in_weights)
    master_bytes, narrow_bytes = params * STATE_BYTES[job.master_dtype], params * job.itemsize
    touched = 2 * (master_bytes + ledger.host_bytes + narrow_bytes)
    moves = {"gradients out": narrow_bytes, "update on the host": touched, "weights in": narrow_bytes}
    transfers = [Transfer(name=name, bytes=size, count=count, phase="optimizer") for name, size in moves.items()]
    # Only with `zero` 3, or a master that serves as it is, did the GPU have no working copy yet.
    had_none = (layout.zero == 3) | ((layout.zero == 0) & (job.master_dtype == job.dtype))
    ledger = _moved(ledger, "weights", master_bytes * count, transfers)
    weights = ledger.memory["weights"] + narrow_bytes * (count * had_none)
    return replace(ledger, memory=ledger.memory | {"weights": weights})


def _offload_activations(ledger: Ledger, layout: Layout) -> Ledger:
    """What the layers save leaves in the forward pass and returns in the backward pass, two layers ahead of its use."""
    pipeline, offloads = ledger.pipeline, layout.offloads("activations")
    flying = in_flight(pipeline)
    leaves = ledger.memory["activations"] * np.maximum(1 - 2 * pipeline.stages / (pipeline.layers * flying), 0)
    saved = Transfer(name="activations out", bytes=leaves / flying, count=pipeline.microbatches * offloads)
    returned = saved.changed(name="activations in", phase="backward")
    workspace = np.maximum(ledger.memory["workspace"], ledger.widest_workspace_bytes * offloads)
    ledger = replace(ledger, memory=ledger.memory | {"workspace": workspace})
    return _moved(ledger, "activations", leaves * offloads, [saved, returned])


def forward_pass(local: PerGpu) -> tuple[list[Kernel], list[Collective]]:
    """Returns the kernels and the collectives that take tokens to their logits.

    They leave out what lies between each mixer's projections, which `matmuls.core` gives for whole sequences.
    """
    kernels = [kernel for kernel in (*matmuls(local), *elementwise(local)) if kernel.phase == "forward"]
    return kernels, [collective for collective in activation_traffic(local) if collective.phase == "forward"]
