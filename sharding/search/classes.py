"""Finds the dimensions that must be split alike, and the arrays and operations that are one decision.

A *class* is a set of dimensions that the operations' factors tie together, such as every array's batch. A *family* is
all the arrays and operations that have the same classes. It gets one sharding, so a weight, its gradient and its
optimizer state always agree, and so do repeated layers. The idea of classes is TOAST's (arXiv:2508.15010).
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from meshlens.roofline.errors import InputError, unknown

from .graph import Graph, Operation, Spec, spec_of


class Dimension(NamedTuple):
    """One way to split a family."""

    class_: int
    rank: int  # among the family's dimensions of that class: attention's scores have the sequence twice
    size: int
    major: tuple[int, int] = (-1, -1)  # the class and rank of the dimension that must first be split completely


class Family(NamedTuple):
    """The dimensions that its members share. `pinned` has the mesh axes of each, if they are not to be chosen."""

    dimensions: tuple[Dimension, ...]
    pinned: Spec | None = None


class Member(NamedTuple):
    """An array or an operation in its family. `own` has its dimension, or its factor, for each of the family's."""

    family: int
    own: tuple[int, ...]


class Sets:
    """Disjoint sets of numbers, each named by its least member."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def __getitem__(self, number: int) -> int:
        parents = self._parents
        while (parent := parents[number]) != number:
            parents[number] = number = parents[parent]
        return number

    def join(self, numbers: Iterable[int]) -> None:
        """Merges the sets of all the numbers."""
        roots = {self[number] for number in numbers}
        least = min(roots, default=0)
        for root in roots:
            self._parents[root] = least


class Classes:
    """A graph's families, and the place of each tensor and operation in them."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # All tensors' dimensions are numbered in one series.
        self._first = [0, *itertools.accumulate(len(tensor.shape) for tensor in graph.tensors)]
        self._factors = [self._tied_dimensions(operation) for operation in graph.operations]
        # The gradients and all that depends on them, such as the optimizer's arrays.
        self.gradients = reached(graph, [op for op in graph.operations if op.backward and op.kind != "link"])
        self._classes = self._find_classes()
        self._repeated = {number for tensor in range(len(graph.tensors)) for number in self._repeats(tensor)}
        # Where a class comes twice, the two are told apart by following each through the arrays that have both.
        self._twins = Sets(self._first[-1])
        for factors in self._factors:
            for numbers in factors.values():
                self._twins.join(self._repeated.intersection(numbers))
        self._families: dict[Family, int] = {}
        self.tensors = [self._tensor_member(tensor) for tensor in range(len(graph.tensors))]
        self.operations = list(map(self._operation_member, graph.operations, self._factors))
        self.families = list(self._families)

    def of(self, tensor: int) -> list[int]:
        """Returns the class of each dimension of a tensor."""
        return [self._classes[number] for number in range(self._first[tensor], self._first[tensor + 1])]

    def _tied_dimensions(self, operation: Operation) -> dict[int, list[int]]:
        """For each factor that can be split, by its index, the numbers of the dimensions that it ties."""
        slots = operation.slots
        return {
            index: [self._first[slots[slot]] + dim for slot, dim in factor.places if (slot, dim) != factor.minor]
            for index, factor in enumerate(operation.factors)
            if factor.size > 1
        }

    def _find_classes(self) -> Sets:
        classes = Sets(self._first[-1])
        first_layers: dict[object, list[int]] = {}
        for operation, factors in zip(self.graph.operations, self._factors, strict=True):
            # The same product, called from the same lines, is a repeated layer. An optimizer's serves unlike weights.
            repeats = operation.kind == "product" and operation.key and self.gradients.isdisjoint(operation.results)
            layer = repeats and (operation.call, *(self.graph.tensors[tensor].shape for tensor in operation.slots))
            for index, numbers in factors.items():
                classes.join(numbers + first_layers.setdefault((layer, index), numbers) if layer else numbers)
        return classes

    def _repeats(self, tensor: int) -> list[int]:
        classes = self.of(tensor)
        return [self._first[tensor] + dim for dim, class_ in enumerate(classes) if classes.count(class_) > 1]

    @cached_property
    def _attention(self) -> tuple[set[int], set[int]]:
        """The tensors that fused attention touches, and the classes along which it can be split: batch and heads."""
        tensors, classes = set[int](), set[int]()
        for operation, factors in zip(self.graph.operations, self._factors, strict=True):
            if operation.attention:
                tensors.update(operation.slots)
            if operation.attention and operation.kind == "product":
                whole = (numbers for numbers in factors.values() if len(numbers) > 2)
                classes.update(self._classes[numbers[0]] for numbers in whole)
        return tensors, classes

    @cached_property
    def _scanned(self) -> set[int]:
        """The classes that only number a scan's iterations, such as stacked layers. They are never split."""
        stacks, multiplied = set[int](), set[int]()
        for operation, factors in zip(self.graph.operations, self._factors, strict=True):
            if operation.name in ("scan_in", "scan_out"):
                (stack,) = operation.operands if operation.name == "scan_in" else operation.results
                stacks.add(self._classes[self._first[stack]])
            elif operation.kind == "product":
                multiplied.update(self._classes[numbers[0]] for numbers in factors.values())
        return stacks - multiplied

    def _tensor_member(self, number: int) -> Member:
        tensor, first = self.graph.tensors[number], self._first[number]
        own = {dim: ([first + dim], size) for dim, size in enumerate(tensor.shape) if size > 1}
        dimensions = self._dimensions(own, in_attention=number in self._attention[0] and tensor.spec is None)
        pinned = None if tensor.spec is None else tuple(tensor.spec[dim] for dim in dimensions)
        return self._member(dimensions, pinned)

    def _operation_member(self, operation: Operation, factors: dict[int, list[int]]) -> Member:
        own = {index: (numbers, operation.factors[index].size) for index, numbers in factors.items()}
        dimensions = self._dimensions(own, in_attention=operation.attention)
        for index in sorted(dimensions):
            if (major := operation.factors[index].major) in dimensions:
                dimensions[index] = dimensions[index]._replace(major=dimensions[major][:2])
            elif major >= 0:
                del dimensions[index]
        return self._member(dimensions, None)

    def _dimensions(self, own: dict[int, tuple[list[int], int]], *, in_attention: bool) -> dict[int, Dimension]:
        """Puts a member's dimensions or factors, given as tied numbers and a size, in the order of its family."""

        def order(index: int) -> tuple[int, int]:
            numbers = own[index][0]
            twin = next((self._twins[number] for number in numbers if number in self._repeated), numbers[0])
            return self._classes[numbers[0]], twin

        dimensions, ranks = {}, Counter[int]()
        for (class_, _), index in sorted((order(index), index) for index in own):
            if class_ in self._attention[1] if in_attention else class_ not in self._scanned:
                dimensions[index] = Dimension(class_, ranks[class_], own[index][1])
                ranks[class_] += 1
        return dimensions

    def _member(self, dimensions: dict[int, Dimension], pinned: Spec | None) -> Member:
        family = Family(tuple(dimensions.values()), pinned)
        return Member(self._families.setdefault(family, len(self._families)), tuple(dimensions))

    @cached_property
    def states(self) -> dict[int, int]:
        """For each output that is the new value of an argument, by their places among outputs and among inputs."""
        waiting: dict[object, list[int]] = {}

        def likeness(tensor: int) -> object:
            array = self.graph.tensors[tensor]
            classes = [class_ for class_, size in zip(self.of(tensor), array.shape, strict=True) if size > 1]
            return array.shape, array.itemsize, *classes

        for place, argument in enumerate(self.graph.inputs):
            waiting.setdefault(likeness(argument.tensor), []).append(place)
        outputs = enumerate(map(likeness, self.graph.outputs))
        return {place: waiting[key].pop(0) for place, key in outputs if waiting.get(key)}


def reached(graph: Graph, starts: Sequence[Operation], *, upstream: bool = False) -> set[int]:
    """Returns the tensors that depend on the operations `starts` or, with `upstream`, that those depend on."""
    tensors = {tensor for start in starts for tensor in (start.operands if upstream else start.results)}
    for _ in range(2):  # once more for what a loop carries round
        for operation in reversed(graph.operations) if upstream else graph.operations:
            sources, targets = operation.operands, operation.results
            if upstream:
                sources, targets = targets, sources
            if not tensors.isdisjoint(sources):
                tensors.update(targets)
    return tensors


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
