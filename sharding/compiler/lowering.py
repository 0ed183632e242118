"""From a JAX function and its arguments to a program for GPUs. Nothing is allocated and nothing runs."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from sharding.compiler import xla
from sharding.compiler.program import Program


def lower(fn: Callable[..., Any], args: Sequence[Any]) -> Program:
    jitted = fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)
    mesh = _mesh_of(args)
    # With a mesh in context, the function may name shardings by a bare PartitionSpec.
    in_context = not jax.sharding.get_abstract_mesh().empty
    with contextlib.nullcontext() if mesh is None or in_context else jax.sharding.use_abstract_mesh(mesh):
        # Lowered for CPUs, a ragged dot would become a dense one with many times the FLOPs.
        return xla.to_program(jitted.trace(*args).lower(lowering_platforms=("cuda",)))


def _mesh_of(args: Sequence[Any]) -> AbstractMesh | None:
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(args))
    return next((s.mesh.abstract_mesh for s in shardings if isinstance(s, NamedSharding) and not s.mesh.empty), None)
