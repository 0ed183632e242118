"""`custom_partitioning`, whose callback XLA could not reach from a worker. We do XLA's part in two lowerings.

The first has a call with the user's sharding rule, and propagation shows how its operands and results are split. The
second gives those to the user's `partition`, and has the function that it returns, under `shard_map`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from . import private
from .propagation import propagated, value_specs

_TAG = "meshlens.partitioned"

_Specs = dict[str, list[PartitionSpec]]  # by the tag of a call's operands or results


def survey(context: Any, *operands: Any, call: Any, sharding_rule: Any, static_args: Any, **_: Any) -> Sequence[Any]:
    """The first lowering's rule."""
    if not (mesh := _mesh_to_split(context)):
        return mlir.lower_fun(jaxpr_as_fun(call))(context, *operands)
    barrier = stablehlo.OptimizationBarrierOp(operands)  # something to carry the operands' shardings
    results = [mlir.aval_to_ir_type(context.module_context, each) for each in context.avals_out]
    stand_in = stablehlo.CustomCallOp(results, barrier.results, call_target_name="custom_partitioning")
    barrier.attributes[_TAG] = ir.StringAttr.get(f"operands of {id(call)}")
    stand_in.attributes[_TAG] = ir.StringAttr.get(f"results of {id(call)}")
    types = [operand.type for operand in operands]
    if callable(sharding_rule):
        sharding_rule = _parsed(sharding_rule(*static_args, mesh, types, results))
    if sharding_rule is not None:
        stand_in.attributes["sdy.sharding_rule"] = private.sharding_rule_to_mlir(sharding_rule, types, results)
    return stand_in.results


def final_rule(surveyed: Any) -> Callable[..., Sequence[Any]]:
    """Returns the second lowering's rule, given the module of the first."""
    specs: _Specs = {}

    def note(operation: Any) -> Any:
        if _TAG in operation.attributes:
            specs[operation.attributes[_TAG].value] = value_specs(operation)
        return ir.WalkResult.ADVANCE

    propagated(surveyed).walk(note)
    return partial(_partition, specs)


def _partition(
    specs: _Specs, context: Any, *operands: Any, call: Any, in_tree: Any, out_tree: Any, **params: Any
) -> Sequence[Any]:
    mesh = _mesh_to_split(context)
    if not mesh or f"results of {id(call)}" not in specs:
        return mlir.lower_fun(jaxpr_as_fun(call))(context, *operands)
    arguments = in_tree.unflatten(_described(context.avals_in, specs[f"operands of {id(call)}"], mesh))
    results = out_tree.unflatten(_described(context.avals_out, specs[f"results of {id(call)}"], mesh))
    _, local, result_shardings, shardings = params["partition"](*params["static_args"], mesh, arguments, results)

    @jax.shard_map(
        mesh=mesh,
        in_specs=_flat_specs(tuple(shardings), tuple(arguments)),
        out_specs=_flat_specs(result_shardings, results),
        check_vma=False,
    )
    def on_each_device(*arrays: Any) -> tuple[Any, ...]:
        return tuple(jax.tree.leaves(local(*in_tree.unflatten(arrays))))

    return mlir.lower_fun(on_each_device)(context, *operands)


def _mesh_to_split(context: Any) -> Any:
    """Returns the operands' mesh, or None where each device already has its own part."""
    meshes = [*(each.sharding.mesh for each in context.avals_in), jax.sharding.get_abstract_mesh()]
    mesh = next((each for each in meshes if not each.empty), None)
    return mesh if mesh and mesh.size > 1 and not mesh.manual_axes else None


def _parsed(rule: Any) -> Any:
    """A rule that a function returns may be text, alone or with the sizes of its factors."""
    rule, factors = rule if isinstance(rule, list | tuple) else (rule, {})
    return private.parse_sharding_rule(rule, **factors) if isinstance(rule, str) else rule


def _described(types: Sequence[Any], specs: Sequence[PartitionSpec], mesh: Any) -> list[jax.ShapeDtypeStruct]:
    described = []
    for each, spec in zip(types, specs, strict=True):
        whole = PartitionSpec(*spec, *[None] * (each.ndim - len(spec)))  # users index it by dimension
        described.append(jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=NamedSharding(mesh, whole)))
    return described


def _flat_specs(shardings: Any, arrays: Any) -> tuple[PartitionSpec, ...]:
    return tuple(sharding.spec for sharding in jax.tree.leaves(jax.tree.broadcast(shardings, arrays)))
