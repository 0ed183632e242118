"""From a JAX function and its arguments to a program for GPUs. Nothing is allocated and nothing runs."""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding

from roofline.errors import InputError
from sharding.compiler import xla
from sharding.compiler.program import Program

_CUDNN = (
    "cuDNN attention cannot be traced or compiled without a GPU's driver. For this analysis pass "
    'implementation="xla", inside jax.named_scope("fused_attention[keep=0.5]") to price it as a fused causal kernel '
    "(keep=1 with no mask). Or dump the HLO on a GPU, and read that."
)
_CALLBACKS = (
    "The program calls back into Python, so it was lowered for CPUs. The callbacks are not counted, and a ragged dot "
    "would be counted as a dense one."
)


def lower(fn: Callable[..., Any], args: Sequence[Any]) -> Program:
    if not callable(fn):
        raise InputError(f"The first argument must be a function, not {type(fn).__name__}. Its arguments follow it.")
    jitted = fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)
    mesh = _mesh_of(args)
    args = args if mesh is None else jax.tree.map(_unplaced, args)
    try:
        # Lowered for CPUs, a ragged dot would become a dense one with many times the FLOPs.
        return _lower(jitted, args, mesh, "cuda")
    except (RuntimeError, ValueError, SystemError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        if any(Path(frame.filename).parent.name == "cudnn" for frame in frames):
            raise InputError(_CUDNN) from error
        if "different from the lowering platform" in str(error):
            return replace(_lower(jitted, args, mesh, "cpu"), notes=(_CALLBACKS,))
        if "AbstractDevice" in str(error):  # Pallas asks which GPU its kernel is for
            device = AbstractDevice(device_kind="NVIDIA H100", num_cores=None, platform="cuda")
            return _lower(jitted, args, (mesh or AbstractMesh((), ())).update(abstract_device=device), "cuda")
        raise


def _lower(jitted: Any, args: Sequence[Any], mesh: AbstractMesh | None, platform: str) -> Program:
    # With a mesh in context, the function may name shardings by a bare PartitionSpec.
    with contextlib.nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh):
        lowered = jitted.trace(*args).lower(lowering_platforms=(platform,))
    return xla.to_program(getattr(lowered, "lowered", lowered))  # `nnx.jit` wraps JAX's


def _mesh_of(args: Sequence[Any]) -> AbstractMesh | None:
    if not (context := jax.sharding.get_abstract_mesh()).empty:
        return context
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(args))
    return next((s.mesh.abstract_mesh for s in shardings if isinstance(s, NamedSharding) and not s.mesh.empty), None)


def _unplaced(leaf: Any) -> Any:
    """An array that happens to lie on this machine's one device would clash with the mesh."""
    placed = getattr(leaf, "sharding", None)
    if placed is not None and not isinstance(placed, NamedSharding) and placed.num_devices == 1:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=getattr(leaf, "weak_type", False))
    return leaf
