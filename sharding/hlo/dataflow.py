"""Builds the dataflow graph of a module, with its donated arguments."""

import itertools
import re
from dataclasses import dataclass
from typing import NamedTuple

from .graph import COLLECTIVES, HOST_COMPUTE, Body, Op, Value
from .module import Computation, Instruction, Module
from .syntax import Shape, integers

_ALIAS = re.compile(r"\{([\d, ]*)\}:\s*\((\d+),\s*\{([\d, ]*)\}")
_DONOR = re.compile(r"\((\d+),\s*\{([\d, ]*)\}")
# Custom calls that tell the compiler something about their operand, and hand it on.
_ANNOTATION = re.compile(
    r"Sharding|SPMD\w+Shape|xla\.sdy\..*|LayoutConstraint|AssumeGatherIndicesInBound|Noop|NopReturnToken|Pin|Unpin"
)
_MOVES = {"MoveToHost": "to-host", "MoveToDevice": "to-device"}
_XLAS_OWN_NAME = re.compile(r"[a-z][a-z-]*+\.\d++")  # as `reshape.69`, in the place of a name stack
_ON_HOST = re.compile(r'_xla_compute_type="host"|execution_thread="host"|custom_call_target="HostExecute"')
_NOT_ASYNC = ("send-done", "recv-done")


# Which arguments give their buffers to which results.


def donations(module: Module, entry: Body) -> dict[Value, Value]:
    """Returns, for each donated argument of `entry`, the output that takes its buffer."""
    parameters = module.entry.parameters
    starts = [0, *itertools.accumulate(len(parameter.shape.leaves) for parameter in parameters)]

    def argument(number: str, path: str) -> Value:
        return entry.inputs[starts[int(number)] + _leaf_index(parameters[int(number)].shape, path)]

    donated = {
        argument(number, path): entry.outputs[_leaf_index(module.entry.root.shape, output)]
        for output, number, path in _ALIAS.findall(module.attributes.get("input_output_alias", ""))
    }
    taken = set(donated.values())
    free: dict[int, list[Value]] = {}
    for output in reversed(entry.outputs):
        if output not in taken:
            free.setdefault(output.shape.bytes, []).append(output)
    for number, path in _DONOR.findall(module.attributes.get("buffer_donor", "")):
        donor = argument(number, path)
        if free.get(donor.shape.bytes):
            donated[donor] = free[donor.shape.bytes].pop()
    return donated


def _leaf_index(shape: Shape, path: str) -> int:
    index = 0
    for step in integers(path):
        index, shape = index + shape.offsets[step], shape.elements[step]
    return index


# From a Module to dataflow: calls are inlined, tuples taken apart, and each name stack made whole.


def build_program(module: Module) -> Body:
    """Returns the module's entry computation as dataflow. Loops and branches hold their bodies."""
    entry = _Builder(keep_copies=module.scheduled).block(module.entry, _Context("", ""))
    entry.outputs = [value for value in entry.outputs if not _is_stop_marker(value)]
    return entry


def _is_stop_marker(value: Value) -> bool:
    """The result that makes a host compile stop after partitioning: an `Eigh` that lacks its config."""
    op = value.producer
    while op and op.opcode in ("bitcast", "reshape"):
        op = op.inputs[0].producer
    return bool(
        op and op.instruction.target == "Eigh" and len(op.instruction.attributes.get("backend_config", "")) <= 2
    )


class _Context(NamedTuple):
    prefix: str  # what relative name stacks here are relative to
    enclosing: str  # the name stack of the instruction that called this computation

    def scope(self, name: str) -> str:
        if not name or not self.prefix or name.partition("/")[0] == self.prefix.partition("/")[0]:
            return name
        return f"{self.prefix}/{name}"


class _Started(NamedTuple):
    operands: list[Value]
    results: list[Value]


@dataclass
class _Builder:
    keep_copies: bool  # before scheduling, a copy is only what is left of a sharding constraint

    def __post_init__(self) -> None:
        self.started: dict[Instruction, _Started] = {}

    def block(self, computation: Computation, context: _Context) -> Body:
        arguments = [_fresh(parameter.shape) for parameter in computation.parameters]
        ops: list[Op] = []
        outputs = self.inline(computation, arguments, context, ops)
        return Body([value for argument in arguments for value in argument], ops, outputs)

    def inline(
        self, callee: Computation, arguments: list[list[Value]], context: _Context, ops: list[Op]
    ) -> list[Value]:
        """Appends the computation's ops to `ops`, and returns its results."""
        values = dict(zip(callee.parameters, arguments, strict=True))
        for instruction in callee.instructions:
            opcode = instruction.opcode
            if opcode == "parameter":
                continue
            operands = [values[operand] for operand in instruction.operands]
            if opcode == "get-tuple-element":
                offsets, index = instruction.operands[0].shape.offsets, int(instruction.attributes["index"])
                results = operands[0][offsets[index] : offsets[index + 1]]
            elif opcode == "tuple":
                results = _flat(operands)
            elif opcode.endswith(("-start", "-update", "-done")) and opcode not in _NOT_ASYNC:
                results = self._asynchronous(instruction, operands, context, ops)
            else:
                results = self._emit(opcode, instruction, instruction.shape, operands, context, ops)
            if len(results) != len(instruction.shape.leaves):
                raise ValueError(f"the shape of {instruction.name[:60]} does not match its operands")
            values[instruction] = results
        return values[callee.root]

    def _emit(
        self,
        opcode: str,
        instruction: Instruction,
        shape: Shape,
        operands: list[list[Value]],
        context: _Context,
        ops: list[Op],
    ) -> list[Value]:
        if opcode == "custom-call":
            opcode = _custom_opcode(instruction)
        if opcode not in ("annotation", "constant") and _ON_HOST.search(instruction.attribute_text):
            opcode = HOST_COMPUTE
        if opcode in ("annotation", "add-dependency", "domain") and operands:
            return operands[0]
        if opcode == "copy" and not self.keep_copies and not any(leaf.on_host for leaf in shape.leaves):
            return operands[0]
        source = _blamed(instruction) if opcode == "all-gather" else instruction
        name = source.op_name if source.metadata else ""
        scope = "" if _XLAS_OWN_NAME.fullmatch(name) else context.scope(name)
        if opcode in ("call", "async"):
            scope = scope or context.enclosing
            return self.inline(instruction.called[0], operands, _Context(scope, scope), ops)
        op = Op(opcode, instruction, operands[0] if len(operands) == 1 else _flat(operands), [], scope, source)
        if opcode in ("fusion", "while", "conditional"):
            inside = _Context(context.prefix or scope, scope or context.enclosing)
            if opcode == "fusion":
                op.outputs = self.inline(instruction.called[0], operands, inside, op.inner)
                op.inner = [part for inner in op.inner for part in inner.inner or [inner]]
                # A fusion around a collective only tells it where its slices lie.
                ops += _around_collective(op) or [op]
                return op.outputs
            op.blocks = tuple(self.block(callee, inside) for callee in instruction.called)
        op.outputs = [Value(leaf, op, leaf.on_host) for leaf in shape.leaves]
        ops.append(op)
        return op.outputs

    def _asynchronous(
        self, instruction: Instruction, operands: list[list[Value]], context: _Context, ops: list[Op]
    ) -> list[Value]:
        """The work stands where it starts. A `done` op holds its operands and results until it ends."""
        opcode, _, step = instruction.opcode.rpartition("-")
        if step == "start":
            shape = instruction.shape
            # Older versions give an all-reduce's start the shape of its result alone.
            if opcode != "all-reduce" or (shape.elements and shape.elements[0].dtype == "tuple"):
                shape = shape.elements[0 if opcode == "copy" else 1]
            results = self._emit(opcode, instruction, shape, operands, context, ops)
            self.started[instruction] = _Started(_flat(operands), results)
            return _fresh(instruction.shape)
        if not (started := self.started.get(instruction.operands[0])):  # it started in another iteration
            return _fresh(instruction.shape)
        if step == "update":
            self.started[instruction] = started
            return _fresh(instruction.shape)
        held = [value for value in started.operands if not value.on_host]  # a host array is updated in place
        done = Op("done", instruction, started.results + held, [], "", instruction)
        done.outputs = [Value(value.shape, done, value.on_host) for value in started.results]
        ops.append(done)
        return done.outputs


def _around_collective(fusion: Op) -> list[Op]:
    if not any(op.opcode in COLLECTIVES for op in fusion.inner):
        return []
    for op in fusion.inner:
        op.scope = op.scope or fusion.scope
    return fusion.inner


def _fresh(shape: Shape) -> list[Value]:
    return [Value(leaf, None, leaf.on_host) for leaf in shape.leaves]


def _flat(operands: list[list[Value]]) -> list[Value]:
    return [value for operand in operands for value in operand]


def _custom_opcode(instruction: Instruction) -> str:
    target = instruction.target
    if target == "annotate_device_placement":
        return "to-host" if "_host" in instruction.attribute_text else "to-device"
    if _ANNOTATION.fullmatch(target) and len(instruction.operands) == 1:
        return "annotation" if len(instruction.operands[0].shape.leaves) == len(instruction.shape.leaves) else "nothing"
    return _MOVES.get(target, "custom-call")


def _blamed(gather: Instruction) -> Instruction:
    """A gather is there for its consumer. Newer partitioners give it its operand's metadata, or none."""
    if gather.metadata and "is_spmd_generated" not in gather.attribute_text:
        return gather
    consumer = gather
    while consumer.users and (consumer is gather or not consumer.metadata):
        consumer = consumer.users[0]
    return consumer if consumer.metadata and consumer.opcode != "tuple" else gather
