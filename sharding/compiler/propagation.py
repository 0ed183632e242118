"""Reads a lowered MLIR module: its operations, its notes, and the shardings that Shardy's propagation will choose."""

from collections.abc import Callable
from typing import Any

from jax.extend.mlir import ir, passmanager
from jax.sharding import PartitionSpec
from jaxlib.mlir.dialects import sdy

SHARDING = "sdy.sharding"
_NOTES = "meshlens.notes"


def operations(module: Any, wanted: Callable[[Any], bool]) -> list[Any]:
    """Returns the operations of an MLIR module, at any depth, that are `wanted`."""
    found = []

    def visit(operation: Any) -> Any:
        if wanted(operation):
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def add_note(context: Any, note: str | None) -> None:
    """Lets a lowering rule add a note to the report of the module that it is lowering into."""
    module = context.module_context.module
    if note and note not in (notes := notes_of(module)):
        module.operation.attributes[_NOTES] = ir.StringAttr.get("\n".join([*notes, note]))


def notes_of(module: Any) -> tuple[str, ...]:
    """Returns the notes that lowering rules have added to a module."""
    attributes = module.operation.attributes
    return tuple(attributes[_NOTES].value.splitlines()) if _NOTES in attributes else ()


def propagated(module: Any) -> Any:
    """Returns a copy of a lowered module, in which every value that will be split says how."""
    with module.context:
        copy = module.operation.clone(ip=False)
        passes = passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)")
        passes.enable_verifier(False)  # it would take longer than the passes
        passes.run(copy)
    return copy


def result_specs(module: Any) -> list[PartitionSpec]:
    """Returns how each result of a lowered module will be split."""
    copy = propagated(module)
    main: Any = ir.SymbolTable(copy)["main"]
    results = main.attributes["res_attrs"] if "res_attrs" in main.attributes else [{}] * len(main.type.results)
    return [spec_of(result[SHARDING]) if SHARDING in result else PartitionSpec() for result in results]


def value_specs(operation: Any) -> tuple[PartitionSpec, ...]:
    """Returns how each result of an operation of a propagated module is split."""
    if SHARDING not in operation.attributes:
        return (PartitionSpec(),) * len(operation.results)
    return tuple(map(spec_of, sdy.TensorShardingPerValueAttr(operation.attributes[SHARDING]).shardings))


def spec_of(sharding: Any) -> PartitionSpec:
    """Converts one of Shardy's shardings. A split over part of an axis, which JAX cannot write, is left out."""
    dimensions = []
    for dimension in sdy.TensorShardingAttr(sharding).dimension_shardings:
        axes = map(sdy.AxisRefAttr, sdy.DimensionShardingAttr(dimension).axes)
        dimensions.append(tuple(axis.name for axis in axes if axis.sub_axis_info is None) or None)
    while dimensions and dimensions[-1] is None:
        dimensions.pop()
    return PartitionSpec(*dimensions)
