"""The copies that XLA's GPU compiler inserts, for buffer aliasing and for transposes."""

from itertools import pairwise
from typing import NamedTuple

from .costs import updated_in_place
from .dataflow import donations
from .graph import ALIASES, ARITHMETIC, CASTS, Body, Op, Value, added_op
from .module import Instruction, Module

# Each element is written where the operand's was read.
_IN_STEP = ARITHMETIC | CASTS | {"reshape", "bitcast", "transpose", "all-reduce", "sort", "to-host", "to-device"}
_FIXED = frozenset({"dot", "all-gather", "all-to-all", "all-reduce", "reduce-scatter"})


def copy_results(module: Module, entry: Body) -> None:
    """Appends the copies of results to a program that is fused but not scheduled. A scheduled one has its own."""
    views = _Views(entry)
    donated = donations(module, entry)
    arguments, clashing = set(entry.inputs), _clashing(entry, donated, views)
    copied: dict[Value, Value] = {}
    for result in dict.fromkeys(entry.outputs):
        origin = views.origin(result)
        if origin not in arguments:
            copies = int(result in clashing)
        elif result in views.turned:  # no array is transposed where it lies: to its own buffer, it goes by another
            copies = 2 if donated.get(origin) is result else 1
        else:
            copies = int(donated.get(origin) is not result)
        for _ in range(0 if result.on_host else copies):
            entry.ops.append(_copy(copied.get(result, result), module))
            copied[result] = entry.ops[-1].outputs[0]
    entry.outputs = [copied.get(result, result) for result in entry.outputs]


class _Views:
    """Which values are another's buffer under a new name, and which of those have its elements in another order."""

    def __init__(self, block: Body) -> None:
        self._origins: dict[Value, Value] = {}
        self.turned: set[Value] = set()
        for op in block.ops:
            for old, new in zip(op.inputs, op.outputs, strict=False) if op.opcode in ALIASES else ():
                self._origins[new] = self.origin(old)
                if old in self.turned or _transposes(op):
                    self.turned.add(new)

    def origin(self, value: Value) -> Value:
        return self._origins.get(value, value)


def _transposes(op: Op) -> bool:
    if op.instruction.opcode != "transpose":
        return False
    dims = op.inputs[0].shape.dims
    order = [dim for dim in op.instruction.integers("dimensions") if dims[dim] > 1]
    return order != sorted(order)


def _clashing(entry: Body, donated: dict[Value, Value], views: _Views) -> set[Value]:
    """The results that would overwrite their donor while their own kernel, or one that waits for them, reads it."""
    bit = {donor: 1 << index for index, donor in enumerate(donated)}
    heir = {views.origin(result): donor for donor, result in donated.items()}
    gone: dict[Value, int] = {}  # the donors that are overwritten by the time a value exists, as bits
    found: set[Value] = set()
    for op in entry.ops if donated else ():
        before = 0
        for value in op.inputs:
            before |= gone.get(value, 0)
        if before and op.opcode not in ALIASES:
            found.update(donated[donor] for donor in map(views.origin, op.inputs) if before & bit.get(donor, 0))
        for value in op.outputs:
            gone[value] = before
            if donor := heir.get(value):
                gone[value] |= bit[donor]
                names = [name for name in op.inputs if views.origin(name) is donor]
                if names and not _in_place(op, names, value, views):
                    found.add(donated[donor])
    return found


def _in_place(kernel: Op, donor: list[Value], result: Value, views: _Views) -> bool:
    """Whether the kernel is done with each element of the donor, under any of its names, when it overwrites it."""
    if kernel.opcode == "while":  # it copies any start value that it changes, but not one that it only reads
        body = kernel.blocks[1]
        slots = zip(kernel.inputs, body.inputs, body.outputs, kernel.outputs, strict=True)
        return not any(start in donor and old is new and end is not result for start, old, new, end in slots)
    if kernel.blocks or "output_to_operand_aliasing" in kernel.instruction.attribute_text:
        return True
    if result in updated_in_place(kernel):
        return True
    derived, moved = set(donor), views.turned.intersection(donor)
    for op in kernel.inner or [kernel]:
        if not derived.isdisjoint(op.inputs):
            derived.update(op.outputs)
            if op.opcode not in _IN_STEP or _transposes(op) or not moved.isdisjoint(op.inputs):
                moved.update(op.outputs)
    return result not in moved


def _copy(value: Value, module: Module) -> Op:
    maker = value.producer
    source = maker.source if maker else module.entry.root
    instruction = Instruction(f"copy.{source.name}", "copy", value.shape, [], module.entry)
    op = Op("copy", instruction, [value], [], "copy", source, maker.phase if maker else "forward")
    op.outputs = [Value(value.shape, op)]
    return op


# The copies that XLA's GPU compiler makes where no choice of layout lets a transpose be free.
#
# cuBLAS takes a stack of matrices, so an operand's batch, contracting and other dimensions must each be one run of
# memory. A gather lays its pieces end to end, whichever dimension it joins. Elementwise kernels write any layout, so a
# copy is needed only between two ops that have no such choice.


class _Run(NamedTuple):
    """`size` elements that lie `stride` elements apart."""

    size: int
    stride: int


_Layout = list[list[_Run]]  # for each dimension, the runs that it is made of, outermost first


def copy_for_layouts(block: Body) -> None:
    """Inserts a `copy` before each matmul and loop of one body that cannot read an operand where it lies."""
    layouts: dict[Value, _Layout] = {}
    for_loops: dict[Value, Op] = {}  # all loops want the same order, so they share a copy
    ops = []
    for op in block.ops:
        for index, value in enumerate(op.inputs):
            if value in layouts and not _can_read(op, index, layouts[value]):
                copies = for_loops if op.opcode == "while" else {}
                if value not in copies:
                    copies[value] = added_op("copy", [value], value.shape, op)
                    ops.append(copies[value])
                op.inputs = [*op.inputs[:index], *copies[value].outputs, *op.inputs[index + 1 :]]
        ops += [*_own_buffers(op), op]
        if len(op.outputs) == 1 and (layout := _result_layout(op, layouts)):
            layouts[op.outputs[0]] = layout
    block.ops = ops


def _own_buffers(loop: Op) -> list[Op]:
    """Arrays that a loop fills cannot share one start value, so the zeros are written once for each."""
    if loop.opcode != "while":
        return []
    body, seen, fills = loop.blocks[1], set(), []
    loop.inputs = list(loop.inputs)
    for index, (start, before, after) in enumerate(zip(loop.inputs, body.inputs, body.outputs, strict=True)):
        if after is before or before.on_host:
            continue
        if start in seen and start.producer and start.producer.opcode == "broadcast":
            fills.append(added_op("broadcast", start.producer.inputs, start.shape, start.producer))
            loop.inputs[index] = fills[-1].outputs[0]
        seen.add(start)
    return fills


def _can_read(op: Op, index: int, layout: _Layout) -> bool:
    if op.opcode == "while":  # it slices stacks along their first dimension
        return _is_outermost(layout)
    if op.opcode != "dot" or "rhs_contracting_dims" not in op.instruction.attributes:
        return True
    side = "rhs" if index else "lhs"
    batch, contracting = (op.instruction.integers(f"{side}_{role}_dims") for role in ("batch", "contracting"))
    others = [dim for dim in range(len(layout)) if dim not in batch + contracting]
    groups = ([run for dim in dims for run in layout[dim]] for dims in (batch, contracting, others))
    return all(len(_joined(sorted(runs, key=lambda run: -run.stride))) <= 1 for runs in groups)


def _is_outermost(layout: _Layout) -> bool:
    strides = [run.stride for runs in layout for run in runs]
    return not layout[0] or len(layout) < 3 or strides[0] == max(strides)


def _result_layout(op: Op, layouts: dict[Value, _Layout]) -> _Layout | None:
    """None where the compiler is free to choose."""
    dims = op.outputs[0].shape.dims
    if op.opcode == "all-gather":
        return _dense(dims, *op.instruction.integers("dimensions"))
    if op.opcode in _FIXED:
        return _dense(dims)
    if op.opcode not in ("reshape", "transpose") or not (operand := layouts.get(op.inputs[0])):
        return None
    if op.opcode == "transpose":
        return [operand[dim] for dim in op.instruction.integers("dimensions")]
    return _reshaped(operand, dims)


def _dense(dims: tuple[int, ...], outermost: int = 0) -> _Layout:
    layout: _Layout = [[] for _ in dims]
    stride = 1
    for dim in sorted(range(len(dims)), key=lambda dim: (dim == outermost, -dim)):
        layout[dim] = [_Run(dims[dim], stride)] if dims[dim] > 1 else []
        stride *= dims[dim]
    return layout


def _joined(runs: list[_Run]) -> list[_Run]:
    joined = runs[:1]
    for outer, inner in pairwise(runs):
        if outer.stride == inner.size * inner.stride:
            joined[-1] = _Run(joined[-1].size * inner.size, inner.stride)
        else:
            joined.append(inner)
    return joined


def _reshaped(layout: _Layout, dims: tuple[int, ...]) -> _Layout | None:
    """Deals the runs out to new dimensions, innermost first. None if a dimension ends in the middle of a row."""
    left = _joined([run for runs in layout for run in runs])
    reshaped: _Layout = []
    for size in reversed(dims):
        runs: list[_Run] = []
        while size > 1 and left:
            run = left.pop()
            taken = min(size, run.size)
            if max(size, run.size) % taken:
                return None
            runs.insert(0, _Run(taken, run.stride))
            left += [_Run(run.size // taken, run.stride * taken)] if taken < run.size else []
            size //= taken
        reshaped.insert(0, runs)
    return reshaped
