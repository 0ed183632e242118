"""Calls that choose their own split from the result of Shardy's propagation, as `custom_partitioning` does.

XLA could not reach such a call's Python callback from a worker, so its part is done here. The call is lowered to a
placeholder that carries its sharding rule. Propagation then shows how the placeholder's operands and results are
split, and the function that the callback returns takes its place, under `shard_map`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jaxlib.mlir.dialects import func

from . import private
from .propagation import operations, propagated, value_specs

_CALL, _SITE = "meshlens.call", "meshlens.site"

Specs = tuple[PartitionSpec, ...]


class Split(NamedTuple):
    """The function that each device runs on its shards, and how its flat operands and results are split."""

    local: Callable[..., Sequence[Any]]
    operands: Specs
    results: Specs


class _Call(NamedTuple):
    context: Any  # JAX's `LoweringRuleContext`
    mesh: AbstractMesh
    split: Callable[[Specs, Specs], Split]


@dataclass
class Partitioner:
    """Collects the self-partitioning calls of one lowering, at any depth, and then replaces their placeholders."""

    _calls: list[_Call] = field(default_factory=list)

    def placeholder(
        self, context: Any, operands: Sequence[Any], rule: Any, split: Callable[[Specs, Specs], Split]
    ) -> Sequence[Any]:
        """Emits a call's placeholder.

        Args:
            context: That of the lowering rule, in which `mesh_to_split` finds a mesh.
            operands: The call's MLIR values.
            rule: Its Shardy rule, as text or parsed, or None.
            split: Chooses its `Split` from the propagated specs of its operands and of its results.
        """
        mesh = mesh_to_split(context)
        assert mesh
        barrier = stablehlo.OptimizationBarrierOp(operands)  # something to carry the operands' shardings
        results = _result_types(context)
        call = stablehlo.CustomCallOp(results, barrier.results, call_target_name="custom_partitioning")
        call.attributes[_CALL] = ir.StringAttr.get(str(len(self._calls)))
        if rule is not None:
            parsed = private.parse_sharding_rule(rule) if isinstance(rule, str) else rule
            types = [operand.type for operand in operands]
            call.attributes["sdy.sharding_rule"] = private.sharding_rule_to_mlir(parsed, types, results)
        self._calls.append(_Call(context, mesh, split))
        return call.results

    def custom_partitioning(self, context: Any, *operands: Any, **params: Any) -> Sequence[Any]:
        """The lowering rule of JAX's `custom_partitioning`."""
        if not (mesh := mesh_to_split(context)):
            return mlir.lower_fun(jaxpr_as_fun(params["call"]))(context, *operands)
        rule, static, in_tree = params["sharding_rule"], params["static_args"], params["in_tree"]
        if callable(rule):
            rule = rule(*static, mesh, [operand.type for operand in operands], _result_types(context))
            if isinstance(rule, list | tuple):  # with the sizes of its factors
                rule = private.parse_sharding_rule(rule[0], **rule[1]) if isinstance(rule[0], str) else rule[0]

        def split(operand_specs: Specs, result_specs: Specs) -> Split:
            arguments = in_tree.unflatten(_described(context.avals_in, operand_specs, mesh))
            results = params["out_tree"].unflatten(_described(context.avals_out, result_specs, mesh))
            _, local, result_shardings, shardings = params["partition"](*static, mesh, arguments, results)
            return Split(
                lambda *shards: jax.tree.leaves(local(*in_tree.unflatten(shards))),
                _flat_specs(tuple(shardings), tuple(arguments)),
                _flat_specs(result_shardings, results),
            )

        return self.placeholder(context, operands, rule, split)

    def finish(self, module: Any) -> None:
        """Replaces each placeholder of the lowered `module` with its per-device function."""
        if not self._calls:
            return
        with module.context, ir.Location.unknown():
            # JAX lowers equal calls once and copies the result, but each copy may be split differently.
            sites = operations(module, lambda operation: _CALL in operation.attributes)
            for number, site in enumerate(sites):
                site.attributes[_SITE] = ir.StringAttr.get(str(number))
            copy = propagated(module)
            specs = {
                int(site.attributes[_SITE].value): (value_specs(site.operands[0].owner), value_specs(site))
                for site in operations(copy, lambda operation: _SITE in operation.attributes)
            }
            functions: dict[Any, Any] = {}
            for number, site in enumerate(sites):
                whole = (PartitionSpec(),) * len(site.operands), (PartitionSpec(),) * len(site.results)
                key = int(site.attributes[_CALL].value), *specs.get(number, whole)  # propagation drops dead code
                if key not in functions:
                    functions[key] = _per_device_function(self._calls[key[0]], site, *key[1:])
                _inline(functions[key], site)
            passmanager.PassManager.parse("builtin.module(sdy-lift-inlined-meshes)").run(module.operation)


def mesh_to_split(context: Any) -> AbstractMesh | None:
    """Returns the mesh of a lowering rule's call, or None where each device already has its own shards."""
    axes = context.module_context.axis_context
    outer = getattr(axes, "abstract_mesh", None) or getattr(axes, "mesh", None)
    meshes = [*(aval.sharding.mesh for aval in context.avals_in), jax.sharding.get_abstract_mesh(), outer]
    mesh = next((mesh.abstract_mesh for mesh in meshes if mesh is not None and not mesh.empty), None)
    manual = getattr(axes, "manual_axes", ())
    if mesh is None or all(size == 1 for axis, size in mesh.shape.items() if axis not in manual):
        return None
    types = tuple(AxisType.Manual if axis in manual else AxisType.Auto for axis in mesh.axis_names)
    return mesh.update(axis_types=types)


def _result_types(context: Any) -> list[Any]:
    avals = map(private.physical_type, context.avals_out)
    return [ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype)) for aval in avals]


def _described(avals: Sequence[Any], specs: Specs, mesh: AbstractMesh) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=NamedSharding(mesh, padded(spec, aval.ndim)))
        for aval, spec in zip(avals, specs, strict=True)
    ]


def padded(spec: PartitionSpec, rank: int) -> PartitionSpec:
    """Returns `spec` with an entry for each of `rank` dimensions."""
    return PartitionSpec(*spec, *[None] * (rank - len(spec)))


def _flat_specs(shardings: Any, arrays: Any) -> Specs:
    return tuple(sharding.spec for sharding in jax.tree.leaves(jax.tree.broadcast(shardings, arrays)))


def _per_device_function(call: _Call, site: Any, operand_specs: Specs, result_specs: Specs) -> Any:
    """Returns an MLIR function, in no module, that runs the call's `Split` under `shard_map`."""
    mesh, split = call.mesh, call.split(operand_specs, result_specs)
    mapped = jax.shard_map(
        lambda *shards: tuple(split.local(*shards)),
        mesh=mesh,
        in_specs=split.operands,
        out_specs=split.results,
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )
    types = [value.type for value in site.operands], [value.type for value in site.results]
    function, body = _detached_function(*types)
    unsharded = NamedSharding(mesh, PartitionSpec())
    context = call.context.replace(
        avals_in=[aval.update(sharding=unsharded) for aval in call.context.avals_in], tokens_out=None
    )
    with ir.InsertionPoint(body), jax.sharding.use_abstract_mesh(mesh):
        func.return_(mlir.lower_fun(mapped)(context, *body.arguments))
    return function


def _detached_function(arguments: list[Any], results: list[Any]) -> tuple[Any, Any]:
    function: Any = func.FuncOp("per_device", ir.FunctionType.get(arguments, results), ip=False)  # type: ignore[arg-type]
    return function, function.add_entry_block()


def _inline(function: Any, site: Any) -> None:
    """Puts the function's body in a placeholder's place, under the placeholder's name stack and source line."""
    barrier = site.operands[0].owner
    _scratch, block = _detached_function([], [])  # JAX inlines only at a block's end
    with ir.InsertionPoint(block), site.location:
        into = [block] if jax.__version_info__ < (0, 10, 1) else []
        results = private.mlir_extension.inlined_func_call(function.operation, list(barrier.operands), *into)
    for operation in list(block.operations):
        operation.move_before(site)
    for old, new in zip(site.results, results, strict=True):
        old.replace_all_uses_with(new)
    site.erase()
    barrier.erase()
