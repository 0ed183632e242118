"""The specs that a user fixes for some of a step's arguments."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from meshlens.roofline.errors import InputError, unknown

from .classes import Sets
from .graph import Graph, Spec, spec_of


def parse_pin(text: str, name: str) -> dict[str, Any]:
    """Reads `PATH=AXES,AXES,...`, where a dimension's axes are joined by `+`, and `None` or nothing leaves it whole."""
    path, equals, spec = text.rpartition("=")
    if not (equals and path.strip()):
        raise InputError(f"{name} takes an argument and its spec, as in \"params['w']=None,model\", not {text[:80]!r}.")
    dims = [[axis.strip() for axis in dim.split("+")] for dim in spec.split(",")] if spec.strip() else []
    return {path.strip(): [tuple(axis for axis in axes if axis not in ("", "None")) for axes in dims]}


def pinned(graph: Graph, pins: Mapping[str, Any], mesh: Mapping[str, int]) -> Graph:
    """Returns the graph with the specs of some arguments fixed, and those of their optimizer state.

    A pin's key is the path of an array or of a tree of them, in which `*` stands for any text.
    """
    specs: dict[int, Spec] = {}
    for pattern, spec in pins.items():
        matches = re.compile(".*".join(map(re.escape, str(pattern).split("*"))) + r"([.\[].*)?").fullmatch
        if not (chosen := [argument for argument in graph.inputs if matches(argument.path)]):
            paths = [argument.path for argument in graph.inputs]
            raise unknown("argument to pin", pattern, paths[:12], paths)
        for path, tensor, _ in chosen:
            specs[tensor] = _checked(spec, path, graph.tensors[tensor].shape, mesh)
    # A weight and its optimizer state meet in elementwise operations.
    together = Sets(len(graph.tensors))
    for operation in graph.operations:
        if operation.kind == "fusible" and operation.results:
            shape = graph.tensors[operation.results[0]].shape
            if operation.name != "transpose" and math.prod(shape) > 1:
                together.join(tensor for tensor in operation.slots if graph.tensors[tensor].shape == shape)
    by_set = {together[tensor]: spec for tensor, spec in specs.items()}
    ends = [*(argument.tensor for argument in graph.inputs), *graph.outputs]
    specs = {tensor: by_set[together[tensor]] for tensor in ends if together[tensor] in by_set} | specs
    tensors = (replace(tensor, spec=specs.get(number, tensor.spec)) for number, tensor in enumerate(graph.tensors))
    return replace(graph, tensors=tuple(tensors))


def _checked(given: Any, path: str, shape: tuple[int, ...], mesh: Mapping[str, int]) -> Spec:
    given = getattr(given, "spec", given)  # of a NamedSharding
    if isinstance(given, str) or not hasattr(given, "__len__") or len(given) > len(shape):
        raise InputError(f"{path} has the shape {list(shape)}. Pin it to a PartitionSpec for that, not {given!r:.80}.")
    spec = spec_of(given, len(shape))
    used = [axis for axes in spec for axis in axes]
    for axis in used:
        if axis not in mesh:
            raise unknown(f"mesh axis in the pin of {path},", axis, mesh)
        if used.count(axis) > 1:
            raise InputError(f"The pin of {path} names the axis {axis} twice. An axis can split only one dimension.")
    for size, axes in zip(shape, spec, strict=True):
        if size % (parts := math.prod(mesh[axis] for axis in axes)):
            raise InputError(f"{path} has a dimension of {size:,}, which its pin cannot split into {parts:,} parts.")
    return spec
