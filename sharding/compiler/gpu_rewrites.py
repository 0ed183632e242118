"""What XLA's GPU compiler rewrites before it partitions and its CPU compiler does not, done here on the StableHLO."""

import math
from functools import cache
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

_split_along_batch = cache(jax.ffi.register_ffi_target_as_batch_partitionable)


def rewrite_as_for_gpus(module: Any, bytecode: bytes) -> None:
    """Rewrites the parsed `module` in place. Its `bytecode` tells quickly whether there is anything to do."""
    if b"annotate_device_placement" in bytecode:
        for call in _operations(module, "stablehlo.custom_call"):
            _keep_offloading(call)
    if b"num_batch_dims" in bytecode:  # the GPU's plugin would say that its solvers can be split along their batch
        for call in _operations(module, "stablehlo.custom_call"):
            if "num_batch_dims" in str(call):
                _split_along_batch(call.attributes["call_target_name"].value)
    if b"top_k" in bytecode:
        for top_k in _operations(module, "chlo.top_k"):
            _call_top_k(top_k)


def _operations(module: Any, name: str) -> list[Any]:
    found = []

    def visit(operation: Any) -> Any:
        if operation.name == name:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _keep_offloading(call: Any) -> None:
    """Gives a move to or from host memory the form that it has in the GPU compiler, which can be partitioned."""
    attributes = call.attributes
    if attributes["call_target_name"].value == "annotate_device_placement":
        to_host = "_host" in str(attributes["mhlo.frontend_attributes"])
        attributes["call_target_name"] = ir.StringAttr.get("MoveToHost" if to_host else "MoveToDevice")
        attributes["has_side_effect"] = ir.BoolAttr.get(False)


def _call_top_k(top_k: Any) -> None:
    """Replaces the operation, which the partitioner would gather for, with the call on a matrix that it can split."""

    def as_matrix(value: Any) -> Any:
        *rows, columns = value.type.shape
        return ir.RankedTensorType.get([math.prod(rows), columns], value.type.element_type)

    (operand,) = top_k.operands
    with ir.InsertionPoint(top_k), top_k.location:
        matrix = stablehlo.reshape(as_matrix(operand), operand)
        call = stablehlo.CustomCallOp([as_matrix(result) for result in top_k.results], [matrix], "TopK")
        for old, new in zip(top_k.results, call.results, strict=True):
            old.replace_all_uses_with(stablehlo.reshape(old.type, new))
    top_k.erase()
