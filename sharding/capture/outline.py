"""What a jaxpr's structure says about its part in a script: whether it trains, on which weights, on how many tokens."""

import itertools
import math
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..compiler.kernels import equations
from .values import HEAVY, KERNELS, PLACING, multiplies, size_of

MIN_SEQUENCE = 8  # an integer array with a shorter last axis holds labels, coordinates or keys
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_PMAP_FILE = os.path.join(_JAX_FOLDER, "_src", "pmap.py")
_NEEDS_DEVICES = PLACING | KERNELS | {"shard_map", "custom_partitioning"}
_CONTAINERS = {"scan", "while", "shard_map"}
_STREAMING = ("jit", "custom_jvp_call", "broadcast_in_dim", "iota", "reduce_")
_REORDERING = ("sort", "cum", "rev", "transpose", "fft", "scatter", "gather", "dynamic", "while", "scan", "cond")
_TOKEN_DTYPES = ("int16", "uint16", "int32", "uint32", "int64")


@dataclass(frozen=True, kw_only=True)
class Outline:
    """The outline of one jitted function or eager operation."""

    function: str
    role: Hashable  # the same for each trace of one Python function
    signature: int  # the same for each trace of it on arguments of the same types
    inputs: tuple[tuple[int, ...], ...]  # the shapes of its arguments
    eager: bool  # it is one of JAX's or a library's own operations
    multiplies: bool
    learns: bool  # it has a backward pass
    updates: bool  # it returns an array like one of the matrices that it takes
    elementwise: bool  # it reads each argument and writes each result once, with or without a reduction
    largest: int  # the elements of its largest argument or result
    needs_devices: bool
    weights: tuple[int, ...]  # the positions of the float arguments that reach a matmul
    tokens: int | None


def outline_of(jaxpr: Any, name: str, inline: Any) -> Outline:
    """Describes the closed jaxpr of a jit call, given that call's `name` and `inline`."""
    everything, types = list(equations(jaxpr.jaxpr)), (*jaxpr.in_avals, *jaxpr.out_avals)
    primitives = [equation.primitive.name for equation in everything]
    matmuls = sum(primitive in HEAVY for primitive in primitives)
    learns = bool(matmuls) and any(map(_is_backward, everything))
    source = jaxpr.jaxpr.debug_info.func_src_info or ""
    helper = _JAX_FOLDER in source or inline is True or getattr(inline, "name", "") == "JAX_EARLY"
    eager = helper and not learns and (not matmuls or _CONTAINERS.isdisjoint(primitives))
    if source.partition(" at ")[2].startswith(_PMAP_FILE):
        name, eager = _mapped_function(jaxpr) or name, False
    on_a_mesh = any(not aval.sharding.mesh.empty for aval in types if hasattr(aval, "sharding"))
    shapes = tuple((getattr(aval, "shape", ()), str(getattr(aval, "dtype", ""))) for aval in types)
    return Outline(
        function=name,
        role=(name, source),
        signature=hash((name, source, len(everything), matmuls, learns, shapes)),
        inputs=tuple(shape for shape, _ in shapes[: len(jaxpr.in_avals)]),
        eager=eager,
        multiplies=matmuls > 0,
        learns=learns,
        updates=not _matrices(jaxpr.in_avals).isdisjoint(_matrices(jaxpr.out_avals)),
        elementwise=eager and not matmuls and all(map(_is_elementwise, everything)),
        largest=max(map(size_of, types), default=0),
        needs_devices=on_a_mesh or not _NEEDS_DEVICES.isdisjoint(primitives),
        weights=_reaching_matmuls(jaxpr.jaxpr) if matmuls else (),
        tokens=_tokens(jaxpr.jaxpr) if learns else None,
    )


def _is_backward(equation: Any) -> bool:
    return "transpose(" in str(equation.source_info.name_stack)


def _matrices(types: Sequence[Any]) -> set[tuple[Any, ...]]:
    return {(aval.shape, aval.dtype) for aval in types if len(getattr(aval, "shape", ())) > 1}


def _is_elementwise(equation: Any) -> bool:
    name = equation.primitive.name
    if name.startswith(_STREAMING) and "window" not in name:
        return True
    if name.startswith(_REORDERING) or name in _NEEDS_DEVICES or len(equation.outvars) != 1:
        return False
    result = equation.outvars[0].aval.shape
    shapes = (atom.aval.shape for atom in equation.invars if atom.aval.shape)
    return all(
        len(shape) == len(result) and all(side in (1, whole) for side, whole in zip(shape, result, strict=True))
        for shape in shapes
    )


def _mapped_function(jaxpr: Any) -> str | None:
    """`pmap` jits a function of its own. The user's is the first outside JAX that it calls."""
    for equation in equations(jaxpr.jaxpr):
        frames = equation.source_info.traceback.frames if equation.source_info.traceback else ()
        inside = itertools.takewhile(lambda frame: frame.file_name != _PMAP_FILE, frames)  # innermost first
        if users := [frame for frame in inside if not frame.file_name.startswith(_JAX_FOLDER)]:
            return users[-1].function_name.rpartition(".")[2]
    return None


def _reaching_matmuls(jaxpr: Any) -> tuple[int, ...]:
    """Sums of gradients and cotangents also come back to a function, but the forward pass multiplies neither."""
    matmuls = [equation for equation in jaxpr.eqns if multiplies(equation)]
    forward = set(map(id, [equation for equation in matmuls if not _is_backward(equation)] or matmuls))
    reaching: set[int] = set()
    for equation in reversed(jaxpr.eqns):
        if id(equation) in forward or not reaching.isdisjoint(map(id, equation.outvars)):
            reaching.update(map(id, equation.invars))
    floats = [jax.dtypes.issubdtype(getattr(variable.aval, "dtype", bool), np.inexact) for variable in jaxpr.invars]
    return tuple(place for place, variable in enumerate(jaxpr.invars) if floats[place] and id(variable) in reaching)


def _tokens(jaxpr: Any) -> int | None:
    """Returns the size of the smallest integer argument that is shaped like a batch of sequences.

    If the function only takes slices of it, as of inputs and shifted targets, those that start a sequence count.
    """

    types = [variable.aval for variable in jaxpr.invars]
    features = [aval.shape for aval in types if str(getattr(aval, "dtype", "bool")) not in ("bool", *_TOKEN_DTYPES)]

    def is_batch(aval: Any) -> bool:
        shape: tuple[int, ...] = getattr(aval, "shape", ())
        if len(shape) < 2 or shape[-1] < MIN_SEQUENCE or str(aval.dtype) not in _TOKEN_DTYPES:
            return False
        return not any(image[: len(shape)] == shape and len(image) > len(shape) + 1 for image in features)  # as labels

    counts = []
    for variable in (variable for variable in jaxpr.invars if is_batch(variable.aval)):
        uses = [equation for equation in jaxpr.eqns if any(atom is variable for atom in equation.invars)]
        if all(equation.primitive.name == "slice" for equation in uses):
            slices = {equation.params["start_indices"]: equation.outvars[0].aval.shape for equation in uses}
            counts.append(sum(math.prod(shape) for start, shape in slices.items() if not start[-1]))
        else:
            counts.append(size_of(variable.aval))
    return min(filter(None, counts), default=None)
