"""Finds wasteful shardings: activations that lose the batch axis, discarded gathers, and replicated arrays."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from meshlens.roofline.ledger import Collective, Kernel, Replicated, Strided, Suspect, Work

from ..hlo.collectives import DeviceGrid
from ..hlo.costs import is_product
from ..hlo.devices import as_groups, axes_of, axis_strides, parse_groups
from ..hlo.graph import COLLECTIVES, Body, Op, Value
from ..hlo.module import Argument, Instruction, Module
from ..hlo.reading import Reading
from ..hlo.syntax import ARRAY, Shape, integers, parse_shape
from .flow import NOWHERE, REARRANGING, Axes, Flow, passed_on

_MIN_BYTES = 1_000_000
_TILED = re.compile(r"\{devices=\[([\d,]++)\]<=(\S++) last_tile_dim_replicate\}")
_ANY_TILES = re.compile(r"\{devices=\[([\d,]++)\]<=([^\s}]++)")
_NAMED = re.compile(r"\{mesh\[[^\]]*+\], \[([^\]]*+)\]")
# JAX's primitives for collectives. What the user wrote with one is no choice of the compiler's.
_WRITTEN = ("psum", "all_gather", "all_to_all", "ragged_all_to_all", "reduce_scatter", "ppermute")
_MIN_RUNS = 4  # fewer are the embedding's and the head's
_MAX_STEPS = 200  # ops followed from one gather
_WARNING = re.compile(rf"Involuntary full rematerialization.*?%[\w.-]+ = ({ARRAY})(?:.*?op_name=\"([^\"]*)\")?")


# Arguments that many GPUs hold in full, and matmuls that many GPUs run on the same operands.


def split_axes(module: Module, program: Body, topology: DeviceGrid, arguments: Sequence[Argument]) -> dict[Value, Axes]:
    """Returns the axes that each argument is split along, where the caller or the module's annotations say."""
    parameters = module.entry.parameters
    if len(parameters) != len(program.inputs):  # they are one tuple
        return {}
    if len(arguments) == len(parameters):
        found = [_declared(argument, value) for argument, value in zip(arguments, program.inputs, strict=True)]
    else:
        found = [_annotated(parameter, topology) for parameter in parameters]
    known = zip(program.inputs, found, strict=True)
    return {value: axes for value, axes in known if axes is not None and axes <= topology.mesh.keys()}


def _declared(argument: Argument, local: Value) -> Axes | None:
    if local.shape.size == argument.size:
        return NOWHERE
    return frozenset(argument.axes) if argument.axes else None


def _annotated(parameter: Instruction, topology: DeviceGrid) -> Axes | None:
    sharding = parameter.attributes.get("sharding", "")
    if sharding == "{replicated}":
        return NOWHERE
    if named := _NAMED.match(sharding):
        return frozenset(re.findall(r"'([^']*)'", named[1]))
    if not (tiled := _TILED.fullmatch(sharding)):
        return None
    copies = integers(tiled[1])[-1]
    try:
        members = parse_groups(f"[{topology.devices // copies},{copies}]<={tiled[2]}")
        shared = axes_of(as_groups(members, topology.devices), topology.mesh) if members else ()
    except (ValueError, ArithmeticError, LookupError):
        return None
    whole = math.prod(topology.mesh.get(axis, 1) for axis in shared) == copies
    return frozenset(topology.mesh) - frozenset(shared) if whole else None


def batch_axes(module: Module, program: Body, flow: Flow, arguments: Sequence[Argument]) -> dict[Value, Axes]:
    """Returns the arguments that hold the batch, each with the axes that share out its examples."""
    parameters = module.entry.parameters
    by_dim: list[Sequence[Iterable[str]]]
    if len(arguments) == len(parameters):
        by_dim = [argument.dims or [argument.axes or ()] for argument in arguments]
    else:
        by_dim = [_annotated_dims(parameter, flow.topology) for parameter in parameters]
    known = zip(program.inputs, by_dim, strict=False)
    split = {value: _leading_axes(dims, flow.everywhere) for value, dims in known}
    tokens = {value: axes for value, axes in split.items() if axes and value.shape.dtype in ("s32", "u32", "s64")}
    # A training step returns a new value or a gradient for each array of its state. A forward pass returns few.
    state = {result.shape.dims for result in program.outputs} if len(program.outputs) > 2 else set()
    inputs = {value: axes for value, axes in split.items() if axes and value.shape.dims not in state}
    return tokens | {value: axes for value, axes in inputs.items() if _is_batch(flow, value)}


def _leading_axes(dims: Sequence[Iterable[str]], everywhere: Axes) -> Axes:
    """The axes of the first dimension that is split, unless that is the last of several: a sequence or features."""
    return next(filter(None, (everywhere.intersection(axes) for axes in dims[:-1] or dims)), NOWHERE)


def _annotated_dims(parameter: Instruction, topology: DeviceGrid) -> Sequence[Iterable[str]]:
    """The axes of each dimension, by the module's annotation. Of tiles, only the first split is worked out."""
    sharding = parameter.attributes.get("sharding", "")
    if named := _NAMED.match(sharding):
        return [re.findall(r"'([^']*)'", dim) for dim in named[1].split("}")[:-1]]
    if not (tiled := _ANY_TILES.match(sharding)):
        return ()
    counts = integers(tiled[1])[: len(parameter.shape.dims)]
    tiles = next((count for count in counts if count > 1), 1)
    try:
        members = parse_groups(f"[{tiles},{topology.devices // tiles}]<={tiled[2]}")
        alike = axes_of(as_groups(members, topology.devices), topology.mesh) if members else ()
    except (ValueError, ArithmeticError, LookupError):
        return ()
    return [topology.mesh.keys() - alike if count > 1 else () for count in counts]


def replicated_arguments(module: Module, program: Body, flow: Flow) -> tuple[Replicated, ...]:
    """Returns the large arguments, the batch aside, that every GPU along some axis holds in full."""
    found = []
    for parameter, value in zip(module.entry.parameters, program.inputs, strict=False):
        large = value.shape.bytes >= _MIN_BYTES and not value.on_host
        if large and (axes := flow.everywhere - flow.varies(value)) and not _is_batch(flow, value):
            places = (module.where(op.source) for op in flow.users[value])
            name = parameter.op_name or parameter.name
            found.append(Replicated(name, value.shape.bytes, flow.in_order(axes), next(filter(None, places), "")))
    return tuple(found)


def _is_batch(flow: Flow, value: Value) -> bool:
    """Tensor parallelism replicates its input by design. By convention, that is the `x` of `x @ w`."""
    if any(op.phase == "optimizer" or op.opcode == "subtract" for op in flow.users[value]):  # it is updated
        return False
    sides, waiting, seen = set(), [value], {value}
    while waiting:
        value = waiting.pop()
        onward = list(flow.bound[value])
        for op in (op for op in flow.users[value] if op.phase == "forward" and not op.blocks):
            if _is_heavy(op):
                sides.add("left" if op.inputs[0] is value else "right")
            elif op.opcode == "gather" and op.inputs[0] is value:  # an embedding table
                return False
            else:
                onward += passed_on(op, value)
        waiting += set(onward) - seen
        seen.update(onward)
    return sides == {"left"}


def _is_heavy(op: Op) -> bool:
    if op.opcode == "custom-call":
        return op.instruction.target.startswith(("__cublas", "__cudnn"))
    return op.opcode in ("dot", "ragged-dot", "convolution", "fft")


def repeated_compute(flow: Flow) -> dict[Op, Suspect]:
    """Marks the matmuls, convolutions and FFTs that every GPU along an axis runs on the same operands.

    Lighter work is left alone: data parallelism repeats its optimizer by design, and tensor parallelism its norms.
    """
    marks = {}
    for op in flow.kernel:
        if _is_heavy(op) and (axes := flow.everywhere - flow.varies(*op.inputs)):
            marks[op] = Suspect("repeated-compute", "", 1 - 1 / flow.size(axes), flow.in_order(axes))
    return marks


# Activations that lose the batch's sharding under FSDP, so that they travel in every layer in place of the weights.


def resharded_activations(
    module: Module, flow: Flow, reading: Reading, arguments: Sequence[Argument]
) -> dict[Op, Suspect]:
    """Marks the traffic of activations along the batch's axes, and the kernels that work on the whole batch."""
    batches = batch_axes(module, reading.program, flow, arguments)
    axes = frozenset().union(*batches.values())
    if not any(flow.axes(op) & axes for op in flow.kernel if op.opcode in COLLECTIVES):
        return {}
    operands = [value for op in flow.kernel if is_product(op) for value in op.inputs[:2]]
    activations = flow.between(list(batches), operands)
    # The sharding is lost where the batch first meets a weight, so that is the line to constrain.
    first = next((op for op in flow.kernel if _meets_a_weight(op, activations)), None)
    return _Resharding(flow, reading, axes, activations).marks(module.where(first.source) if first else "")


def _meets_a_weight(op: Op, activations: set[Value]) -> bool:
    is_lookup = op.opcode == "gather" and op.outputs[0].shape.dtype[0] in "fb"
    return (is_lookup or is_product(op)) and not activations.isdisjoint(op.outputs)


class _Resharding:
    """A program's activations, and the collectives that XLA added to move them along the batch's `axes`."""

    def __init__(self, flow: Flow, reading: Reading, axes: Axes, activations: set[Value]) -> None:
        self.flow, self.reading, self.axes = flow, reading, axes
        self.activations = activations
        self.carriers = [op for op in flow.kernel if op.opcode in COLLECTIVES and self._carries_activations(op)]
        self.moves = [op for op in self.carriers if flow.axes(op) & axes]
        reductions = (op for op in self.moves if op.opcode in ("all-reduce", "reduce-scatter"))
        self.partial_sums = {form for op in reductions for value in op.inputs for form in self._earlier_forms(value)}

    def marks(self, where: str) -> dict[Op, Suspect]:
        axes = self.flow.in_order(self.axes)
        suspect = Suspect("resharded-activations", _partition_spec(axes), axes=axes, where=where)
        ledger, share = self.reading.ledger, 1 / self.flow.size(self.axes)
        runs = {collective.name: collective.count for collective in ledger.collectives if collective.part == "layers"}
        if sum(runs.get(op.instruction.name, 0) for op in self.moves if self._spares_a_gather(op)) < _MIN_RUNS:
            return {}
        marks = {op: replace(suspect, wasted=1 - share) for op in self.carriers if self._is_whole(op.inputs[0])}
        marks |= dict.fromkeys(self.moves, suspect)
        entries = {entry.name: entry for entry in ledger.kernels}
        for kernel in dict.fromkeys(self.flow.kernel.values()):
            entry = entries.get(kernel.instruction.name)
            if entry and (instead := tuple(self._instead(kernel, entry))):
                marks[kernel] = replace(suspect, instead=instead)
        return marks

    def _carries_activations(self, collective: Op) -> bool:
        written = collective.scope.rpartition("/")[2].startswith(_WRITTEN) and "library_kernel" not in collective.scope
        return not written and not self.activations.isdisjoint(collective.outputs)

    def _earlier_forms(self, value: Value) -> list[Value]:
        """The array, and those that serve only to be rearranged or added up into it."""
        forms = [value]
        for form in forms:
            if (op := self.flow.maker.get(form)) and op.opcode in REARRANGING | {"add"} and len(op.outputs) == 1:
                forms += [operand for operand in dict.fromkeys(op.inputs) if len(self.flow.users[operand]) == 1]
        return forms

    def _spares_a_gather(self, move: Op) -> bool:
        """Whether it serves a matmul whose weights stay split along the batch's axes, where FSDP would gather them."""
        if move.opcode == "all-gather":
            near = [op for form in self.flow.later_forms(move.outputs[0]) for op in self.flow.users[form]]
        else:
            near = [self.flow.maker[form] for form in self._earlier_forms(move.inputs[0]) if form in self.flow.maker]
        products = filter(is_product, near)
        return move.opcode != "all-to-all" and any(self._split_weights(op.inputs[:2]) for op in products)

    def _split_weights(self, values: list[Value]) -> list[Value]:
        return [value for value in values if value not in self.activations and self.flow.varies(value) & self.axes]

    def _is_whole(self, value: Value) -> bool:
        """Whether it is an activation that has the whole batch's size on every GPU."""
        return value in self.partial_sums or (value in self.activations and not self.flow.varies(value) & self.axes)

    def _instead(self, kernel: Op, entry: Kernel) -> Iterator[Work]:
        """The kernel on one GPU's share of the batch, and the traffic that its weights or their gradients then need."""
        arrays, gpus = kernel.inputs + kernel.outputs, self.flow.size(self.axes)
        whole = sum(value.shape.bytes for value in arrays if self._is_whole(value))
        if not whole:
            return
        kept = 1 - whole * (1 - 1 / gpus) / sum(value.shape.bytes for value in arrays)
        shared_out = entry.kind != "other" and self.flow.varies(*kernel.inputs) & self.axes
        shape = None if entry.kind == "matmul" else entry.shape
        yield replace(entry, bytes=entry.bytes * kept, flops=entry.flops / (1 if shared_out else gpus), shape=shape)
        if entry.kind == "matmul":
            results = [value for value in kernel.outputs[:1] if value not in self.partial_sums]
            for kind, values in (("all-gather", kernel.inputs[:2]), ("reduce-scatter", results)):
                yield from (self._weights_traffic(kind, value) for value in self._split_weights(values))

    def _weights_traffic(self, kind: str, share: Value) -> Collective:
        mesh, axes = self.flow.topology.mesh, self.flow.in_order(self.axes)
        groups = Strided(tuple((mesh[axis], axis_strides(mesh)[axis]) for axis in axes))
        size = share.shape.bytes * groups.size
        return Collective(name="weights", kind=kind, bytes=size, groups=groups, axes=axes, overlap="async")


def _partition_spec(axes: tuple[str, ...]) -> str:
    return f"P({axes[0]!r})" if len(axes) == 1 else f"P({axes!r})"


# Gathers whose result is mostly thrown away.


def gathered_to_slice(flow: Flow) -> dict[Op, Suspect]:
    """Marks each gather that is only sliced again, and the work that every GPU does on the whole array."""
    marks: dict[Op, Suspect] = {}
    for gather in flow.ops("all-gather"):
        for value in gather.outputs if gather not in marks else ():
            if (path := _path_to_slices(flow, gather, value)) is None:
                continue
            gathers = [gather, *(op for op in path if op.opcode == "all-gather")]
            whole = gathers[-1].outputs[0].shape if len(gathers) > 1 else value.shape
            work = [op for op in path if op.opcode not in REARRANGING and op not in gathers]
            detail = f"{whole}" + (f" (for `{_label(work)}`, which every GPU then runs in full)" if work else "")
            axes = flow.in_order(frozenset().union(*map(flow.axes, gathers)))
            share = value.shape.bytes / sum(output.shape.bytes for output in gather.outputs)
            wasted = share * (1 - 1 / flow.topology.groups(gather.instruction).size)
            marks |= dict.fromkeys([*gathers, *work], Suspect("gather-then-slice", detail, wasted, axes))
    return marks


def _label(work: list[Op]) -> str:
    special = [op for op in work if op.opcode in ("fft", "sort", "custom-call", "dot", "convolution", "gather")]
    op = (special or work)[0]
    return op.instruction.op_name.rpartition("/")[2] or op.opcode


def _path_to_slices(flow: Flow, gather: Op, whole: Value) -> list[Op] | None:
    """The ops between a gathered array and the slices that are its only use, if they keep at most half of it."""
    axes, path, kept = flow.axes(gather), [], 0.0
    reached = {whole: False}  # each value, and whether it is computed from the array rather than rearranged
    waiting = [whole]
    seen: set[Op] = set()
    while waiting:
        value = waiting.pop()
        if value in flow.results or len(seen) > _MAX_STEPS:
            return None
        for op in flow.users[value]:
            if op in seen:
                continue
            seen.add(op)
            own_share = op.opcode == "dynamic-slice" and bool(flow.offset_varies(op) & axes)
            if op.opcode in ("slice", "dynamic-slice") and op.inputs[0] is value and (own_share or not reached[value]):
                kept += op.outputs[0].shape.size / max(value.shape.size, 1)
                continue
            others = [other for other in op.inputs if other not in reached] if op.opcode not in REARRANGING else []
            if op.blocks or op.opcode in COLLECTIVES - {"all-gather"} or flow.varies(*others) & axes:
                return None
            path.append(op)
            for output in passed_on(op, value):
                reached[output] = reached[value] or op.opcode not in REARRANGING | {"all-gather"}
                waiting.append(output)
    return path if 0 < kept <= 0.5 else None


def rematerialized(flow: Flow, log: str, sliced: dict[Op, Suspect]) -> tuple[dict[Op, Suspect], list[Shape]]:
    """Marks the gathers behind the warnings in XLA's `log`, and returns the shapes for which none is left.

    A warning names one device's share of the array and its name stack, but no instruction that survives. Among the
    gathers that fit, those in `sliced` are taken first.
    """
    marks: dict[Op, Suspect] = {}
    lost = []
    for text, name in dict.fromkeys(_WARNING.findall(log)):
        share = parse_shape(text)
        fitting = [op for op in flow.ops("all-gather") if any(value.shape.size == share.size for value in op.inputs)]
        named = [op for op in fitting if name and name in _names(flow, op)]
        firsts = [op for op in named if op in sliced] or [op for op in fitting if op in sliced] or named
        for first in firsts:
            chain = _chain(flow, first)
            axes = flow.in_order(frozenset().union(*map(flow.axes, chain)))
            detail = str(replace(chain[-1].outputs[0].shape, dtype=share.dtype))
            wasted = 1 - 1 / math.prod(flow.topology.groups(op.instruction).size for op in chain)
            marks |= dict.fromkeys(chain, Suspect("involuntary-rematerialization", detail, wasted, axes))
        if not firsts:
            lost.append(share)
    return marks, lost


def _names(flow: Flow, gather: Op) -> set[str]:
    makers = (flow.maker[value] for value in gather.inputs if value in flow.maker)
    instructions = (gather.instruction, *gather.instruction.operands, *(op.instruction for op in makers))
    return {instruction.op_name for instruction in instructions}


def _chain(flow: Flow, first: Op) -> list[Op]:
    """A gather and those that go on from its result, one for each axis."""
    chain, value = [first], first.outputs[0]
    while len(users := flow.users[value]) == 1 and users[0].opcode in REARRANGING | {"all-gather"}:
        chain += [op for op in users if op.opcode == "all-gather"]
        value = passed_on(users[0], value)[0]
    return chain
