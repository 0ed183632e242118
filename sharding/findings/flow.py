"""A program's dataflow across kernels and loops, and the mesh axes along which each array differs."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ..hlo.collectives import DeviceGrid, evaluate
from ..hlo.graph import ALIASES, COLLECTIVES, Body, Op, Value, bindings, reachable

Axes = frozenset[str]
NOWHERE: Axes = frozenset()

# These rename or rearrange their input, and compute nothing.
REARRANGING = ALIASES | {"reshape", "transpose", "copy", "convert", "bitcast-convert", "reduce-precision"}


def parts(ops: list[Op], kernel: Op | None = None) -> Iterator[tuple[Op, Op]]:
    """Yields every instruction's op, with the kernel that it is part of. A loop comes before its body."""
    for op in ops:
        if op.inner:
            yield from parts(op.inner, kernel or op)
        else:
            yield op, kernel or op
            for block in op.blocks:
                yield from parts(block.ops, kernel)


def passed_on(op: Op, value: Value) -> list[Value]:
    """Returns the outputs of `op` that its input `value` goes into."""
    if op.opcode in ALIASES or (op.opcode in COLLECTIVES and len(op.inputs) == len(op.outputs)):
        return [output for source, output in zip(op.inputs, op.outputs, strict=False) if source is value]
    return op.outputs


class Flow:
    """Who makes and who uses each array, through fusions, and the mesh axes along which its contents differ."""

    def __init__(self, program: Body, topology: DeviceGrid, split: dict[Value, Axes]) -> None:
        """`split` gives the axes that arguments are split along. Others are taken to differ on every device."""
        self.topology = topology
        self.everywhere = frozenset(axis for axis, size in topology.mesh.items() if size > 1)
        self.kernel = dict(parts(program.ops))
        self.maker = {value: op for op in self.kernel for value in op.outputs}
        self.results = {*program.outputs, *(v for op in self.kernel for block in op.blocks for v in block.outputs)}
        self.users: dict[Value, list[Op]] = defaultdict(list)
        self.bound: dict[Value, list[Value]] = defaultdict(list)  # what a value becomes across a loop's edge
        self.bound_from: dict[Value, list[Value]] = defaultdict(list)  # and what it was
        for op in self.kernel:
            for source, target in bindings(op):
                self.bound[source].append(target)
                self.bound_from[target].append(source)
            for value in dict.fromkeys(op.inputs[: len(op.outputs)] if op.opcode == "done" else op.inputs):
                self.users[value].append(op)
        self._varies = {value: split.get(value, self.everywhere) for value in program.inputs}
        self._indices: dict[Value, Axes] = {}
        while self.everywhere and sum(map(self._spread, self.kernel)):  # loops carry differences back to their start
            pass

    def ops(self, opcode: str) -> list[Op]:
        """Returns every op with that opcode, those inside kernels and loops too."""
        return [op for op in self.kernel if op.opcode == opcode]

    def later_forms(self, value: Value) -> list[Value]:
        """Returns the array, and the copies of it in another shape, order or dtype."""
        forms = [value]
        for form in forms:
            forms += [op.outputs[0] for op in self.users[form] if op.opcode in REARRANGING and len(op.outputs) == 1]
        return forms

    def between(self, starts: list[Value], ends: list[Value]) -> set[Value]:
        """Returns the arrays that are computed from one of `starts` and go into one of `ends`."""
        onward = defaultdict(list, {value: list(targets) for value, targets in self.bound.items()})
        for value, ops in self.users.items():
            onward[value] += [output for op in ops if not op.blocks for output in passed_on(op, value)]
        reached = reachable(starts, onward)
        back: dict[Value, list[Value]] = defaultdict(list)
        for value in reached:
            for target in onward.get(value, ()):
                back[target].append(value)
        return reachable([value for value in ends if value in reached], back)

    def axes(self, collective: Op) -> Axes:
        """Returns the mesh axes that a collective runs along."""
        return frozenset(self.topology.axes(collective.instruction))

    def size(self, axes: Axes) -> int:
        """Returns the number of devices along `axes` together."""
        return int(np.prod([self.topology.mesh.get(axis, 1) for axis in axes]))

    def in_order(self, axes: Axes) -> tuple[str, ...]:
        """Returns `axes` in the order of the mesh, outermost first."""
        return tuple(axis for axis in self.topology.mesh if axis in axes)

    def varies(self, *values: Value) -> Axes:
        """Returns the axes along which devices may hold different contents. Along the others they hold the same."""
        return NOWHERE.union(*[self._varies.get(value, NOWHERE) for value in values])

    def offset_varies(self, cut: Op) -> Axes:
        """Returns the axes along which the start of a dynamic slice may differ from device to device."""
        return NOWHERE.union(*map(self._index_varies, cut.inputs[1:]))

    def _index_varies(self, index: Value) -> Axes:
        if (coarse := self.varies(index)) != self.everywhere or len(coarse) < 2:
            return coarse
        if index not in self._indices:
            self._indices[index] = self._evaluated(index)
        return self._indices[index]

    def _evaluated(self, index: Value) -> Axes:
        devices, mesh = self.topology.devices, self.topology.mesh
        if (values := evaluate(index, {}, np.arange(devices))) is None or values.size != devices:
            return self.everywhere
        grid = values.reshape(tuple(mesh.values()))
        return frozenset(axis for at, axis in enumerate(mesh) if np.diff(grid, axis=at).any())

    def _spread(self, op: Op) -> bool:
        """Passes differences from the op's inputs to its outputs, and says whether that changed anything."""
        changed = False
        for value, axes in self._differences(op):
            if not axes <= (known := self._varies.get(value, NOWHERE)):
                self._varies[value], changed = known | axes, True
        return changed

    def _differences(self, op: Op) -> list[tuple[Value, Axes]]:
        if op.blocks:
            choice = self.varies(*(op.blocks[0].outputs if op.opcode == "while" else op.inputs[:1]))
            return [(target, self.varies(source) | choice) for source, target in bindings(op)]
        if op.opcode in ALIASES:
            return [(output, self.varies(source)) for source, output in zip(op.inputs, op.outputs, strict=False)]
        if op.opcode in ("partition-id", "replica-id", "rng", "infeed", "recv", "recv-done"):
            axes = self.everywhere
        elif op.opcode == "dynamic-slice" and op.outputs[0].shape.size > 1:
            axes = self.varies(op.inputs[0]) | self.offset_varies(op)
        elif op.opcode in ("all-gather", "all-reduce"):
            whole = self.topology.groups(op.instruction).size == self.size(self.axes(op))
            axes = self.varies(*op.inputs) - (self.axes(op) if whole else NOWHERE)
        else:
            axes = self.varies(*op.inputs) | (self.axes(op) if op.opcode in COLLECTIVES else NOWHERE)
        return [(output, axes) for output in op.outputs]
