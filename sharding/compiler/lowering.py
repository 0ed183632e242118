"""Traces a step and lowers it to StableHLO. Nothing is allocated and nothing runs."""

import contextlib
import functools
import inspect
import io
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxlib.mlir.dialects import sdy

from meshlens.roofline.errors import InputError

from ..hlo.module import Argument
from . import flags, kernels, private
from .devices import Device, start_quietly
from .libraries.hooks import standing_in
from .library_kernels import lower_kernel, lower_scaled_dot
from .partitioned import Partitioner
from .program import Program
from .propagation import SHARDING, notes_of

# Lowered for CPUs, a ragged dot would become a dense one with many times the FLOPs.
PLATFORMS = ("cuda",)
_LOWER = jax.stages.Traced.lower  # as it is before a script's stand-ins replace it
_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)
_NUMBERS = (bool, int, float, complex)
# JAX keeps each trace under this setting, so that a later real call does not get one with our stand-ins in it.
_WITH_STAND_INS = jax.make_user_context(False)
_real_pmap_devices = private.pmap_devices


def lower_jaxpr(jaxpr: Any, lower_with: Callable[[Any], Any], opaque: bool = True) -> Any:
    """Returns JAX's lowering of `jaxpr`, with our rules for the primitives that would need a real device.

    Args:
        jaxpr: The closed jaxpr.
        lower_with: JAX's own lowering of it, as a function of the `LoweringParameters`.
        opaque: Whether a library's kernel becomes a custom call that is split for the shardings of this lowering.
            Otherwise it is its plain-JAX reference, which XLA can split in any way.
    """
    partitioner, pallas = Partitioner(), partial(kernels.lower_pallas_call, kernels.Sparsity(jaxpr))
    rules: dict[str, Any] = dict.fromkeys(kernels.CALLBACKS, kernels.lower_callback)
    rules |= {"pallas_call": pallas, "mpmd_map": pallas, "custom_partitioning": partitioner.custom_partitioning}
    if opaque:
        rules["library_kernel"] = partial(lower_kernel, partitioner)
        rules |= dict.fromkeys(("scaled_dot", "scaled_matmul_wrapper"), lower_scaled_dot)
    # The lowering of one primitive can use another that the jaxpr does not show.
    primitives = {*private.lowering_rules, *(equation.primitive for equation in kernels.equations(jaxpr))}
    overrides = tuple((primitive, rules[primitive.name]) for primitive in primitives if primitive.name in rules)
    with private.replaced(needs_devices=lambda jaxpr: False):
        lowering = lower_with(private.LoweringParameters(override_lowering_rules=overrides))
    partitioner.finish(lowering.stablehlo())
    return lowering


def lower_trace(trace: Any, opaque: bool = True) -> Any:
    """Returns `lower_jaxpr`'s lowering of what `jit(...).trace` gave."""
    lower = partial(_LOWER, trace, lowering_platforms=PLATFORMS)
    return lower_jaxpr(trace.jaxpr, lambda parameters: lower(_private_parameters=parameters)._lowering, opaque)


def program_of(lowering: Any) -> Program:
    """Turns what `lower_jaxpr` returned into a program."""
    module, details = lowering.stablehlo(), lowering.compile_args
    mesh = mesh_of(module)
    # When no argument is sharded, JAX counts one device even if the function names a mesh.
    partitions = module.operation.attributes["mhlo.num_partitions"]
    module.operation.attributes["mhlo.num_partitions"] = ir.IntegerAttr.get(partitions.type, math.prod(mesh.values()))
    tokens = len(details["ordered_effects"])
    free_arguments, free_results = private.free_shardings(details["in_shardings"], details["out_shardings"], tokens)
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    return Program(
        stablehlo=bytecode.getvalue(),
        mesh=mesh,
        arguments=arguments_of(module),
        free_arguments=free_arguments,
        free_results=free_results,
        shardy=jax.config.values.get("jax_use_shardy_partitioner", True),
        options=flags.harmless(dict(lowering._compiler_options_kvs)),
        flags=flags.run_options(os.environ, jax.config.values),
        memory_fraction=flags.memory_fraction(os.environ, jax.__version_info__),
        notes=notes_of(module),
    )


def mesh_of(module: Any) -> dict[str, int]:
    """Returns the axis sizes of the module's first mesh that covers every device."""
    devices = module.operation.attributes["mhlo.num_partitions"].value
    for operation in module.body.operations:
        if operation.operation.name == "sdy.mesh":
            axes = map(sdy.MeshAxisAttr, sdy.MeshAttr(operation.attributes["mesh"]).axes)
            mesh = {axis.name: axis.size for axis in axes}
            if mesh and devices in (1, math.prod(mesh.values())):
                return mesh
    return {"devices": devices} if devices > 1 else {}


def arguments_of(module: Any) -> tuple[Argument, ...]:
    """Returns the size and the given sharding of each argument of a lowered module."""
    main: Any = ir.SymbolTable(module.operation)["main"]
    types = main.type.inputs
    attributes = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else [{}] * len(types)

    def argument(array_type: Any, own: Any) -> Argument:
        size = math.prod(getattr(array_type, "shape", ()))
        if SHARDING not in own:
            return Argument(size, None)
        written = re.findall(r"\{([^{}]*)\}", str(own[SHARDING]).partition("]")[0])
        dims = tuple(tuple(re.findall(r'"([^"]*)"', dim)) for dim in written)
        return Argument(size, sum(dims, ()), dims)

    return tuple(map(argument, types, attributes))


@contextlib.contextmanager
def traced(fn: Callable[..., Any], args: Sequence[Any]) -> Iterator[Any]:
    """Gives JAX's trace of `fn(*args)`. Lower it within the `with` block, where the arguments' mesh is in context."""
    keywords = {}
    # Another jit around a jitted function would lose its shardings.
    if isinstance(bound := fn, functools.partial) and isinstance(bound.func, jax.stages.Wrapped):
        fn, args, keywords = bound.func, (*bound.args, *args), bound.keywords
    with contextlib.ExitStack() as context:
        if (mesh := _mesh_of((args, keywords))) is not None:
            args, keywords = jax.tree.map(_unplaced, (args, keywords))
            context.enter_context(jax.sharding.use_abstract_mesh(mesh))  # so that bare PartitionSpecs work
        context.enter_context(_WITH_STAND_INS(True))
        context.enter_context(private.replaced(pmap_devices=_pmap_devices))
        context.enter_context(standing_in())
        trace = _trace(fn, args, keywords, mesh)
        yield getattr(trace, "traced", trace)  # NNX wraps JAX's


def on_mesh(jitted: Any, mesh: AbstractMesh) -> Any:
    """Returns the jitted function with its bare PartitionSpecs put on `mesh`.

    JAX itself takes them in `in_shardings` and `out_shardings` only with a mesh of real devices.
    """
    if not (info := getattr(jitted, "_jit_info", None)):
        return jitted
    given = {key: getattr(info, key) for key in ("in_shardings_leaves", "out_shardings_leaves")}
    named = {
        key: tuple(NamedSharding(mesh, leaf) if isinstance(leaf, PartitionSpec) else leaf for leaf in leaves)
        for key, leaves in given.items()
    }
    return jitted if named == given else private.make_jit(jitted._fun, info._replace(**named))


def _trace(fn: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any], mesh: AbstractMesh | None) -> Any:
    if isinstance(fn, jax.stages.Wrapped):
        return (fn if mesh is None else on_mesh(fn, mesh)).trace(*args, **keywords)
    if nnx := sys.modules.get("flax.nnx"):  # to `jax.jit`, what a step changes in its model is dead code
        objects = jax.tree.leaves(args, is_leaf=lambda leaf: isinstance(leaf, nnx.Pytree))
        if any(isinstance(leaf, nnx.Pytree) for leaf in objects):
            return nnx.jit(fn).trace(*args)
    return _trace_around(fn, args)


def _trace_around(fn: Callable[..., Any], given: Sequence[Any]) -> Any:
    """Jits `fn` over the arrays among its arguments, and donates those that it donates to a jit of its own."""
    leaves, tree = jax.tree.flatten(tuple(given))
    arrays = jax.tree.unflatten(tree, [leaf if _is_traced(leaf, fn, given) else None for leaf in leaves])

    def step(*args: Any) -> list[Any]:
        filled = jax.tree.map(lambda old, new: old if new is None else new, tuple(given), args)
        return [leaf for leaf in jax.tree.leaves(fn(*filled)) if isinstance(leaf, _ARRAYS + _NUMBERS)]

    step.__name__ = step.__qualname__ = getattr(fn, "__name__", "step")
    with contextlib.suppress(TypeError, ValueError):  # so that findings name arguments as the user does
        step.__signature__ = inspect.signature(fn)  # type: ignore[attr-defined]
    trace = jax.jit(step).trace(*arrays)
    trace._params = trace._params | {"donated_invars": _donated_inside(trace.jaxpr)}
    return trace


def _is_traced(leaf: Any, fn: Callable[..., Any], args: Sequence[Any]) -> bool:
    """As `jax.jit` does, we trace Python numbers. Equinox and the wrappers that follow it hold them fixed."""
    equinox = sys.modules.get("equinox")
    filters = equinox and any(isinstance(given, equinox.Module) for given in (fn, *args))
    return isinstance(leaf, _ARRAYS if filters else _ARRAYS + _NUMBERS)


def _donated_inside(jaxpr: Any) -> tuple[bool, ...]:
    """Returns, for each argument, whether it goes straight to a jitted function that donates it."""
    donated = set()
    for equation in jaxpr.eqns:
        flags = equation.params.get("donated_invars", ())
        donated |= {id(operand) for operand, flag in zip(equation.invars, flags, strict=False) if flag}
    return tuple(id(argument) in donated for argument in jaxpr.jaxpr.invars)


def _pmap_devices(devices: Any, backend: Any, count: int, *others: Any) -> tuple[Any, ...]:
    real = _real_pmap_devices(devices, backend, count, *others)
    return real if devices or len(real) >= count else _stand_in_devices(count)


@cache
def _stand_in_devices(count: int) -> tuple[Device, ...]:
    return tuple(map(Device, range(count)))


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


def lower(fn: Callable[..., Any], args: Sequence[Any]) -> Program:
    """Traces `fn(*args)` and lowers it for GPUs. `fn` is plain, jitted or wrapped, and `args` may be abstract."""
    if not callable(fn):
        raise InputError(f"The first argument must be a function, not {type(fn).__name__}. Its arguments follow it.")
    start_quietly()
    with traced(fn, args) as trace:
        return program_of(lower_trace(trace))
