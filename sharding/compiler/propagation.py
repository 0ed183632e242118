"""The shardings that XLA will choose, from Shardy's propagation alone. It takes milliseconds and no compile."""

from typing import Any

from jax.extend.mlir import ir, passmanager
from jax.sharding import PartitionSpec
from jaxlib.mlir.dialects import sdy

SHARDING = "sdy.sharding"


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
    return [spec_of(each[SHARDING]) if SHARDING in each else PartitionSpec() for each in results]


def value_specs(operation: Any) -> list[PartitionSpec]:
    """Returns how each result of an operation of a propagated module is split."""
    if SHARDING not in operation.attributes:
        return [PartitionSpec()] * len(operation.results)
    return [spec_of(each) for each in sdy.TensorShardingPerValueAttr(operation.attributes[SHARDING]).shardings]


def spec_of(sharding: Any) -> PartitionSpec:
    """Converts one of Shardy's shardings. A split over part of an axis, which JAX cannot write, is left out."""
    dimensions = []
    for dimension in sdy.TensorShardingAttr(sharding).dimension_shardings:
        axes = map(sdy.AxisRefAttr, sdy.DimensionShardingAttr(dimension).axes)
        dimensions.append(tuple(axis.name for axis in axes if axis.sub_axis_info is None) or None)
    while dimensions and dimensions[-1] is None:
        dimensions.pop()
    return PartitionSpec(*dimensions)
