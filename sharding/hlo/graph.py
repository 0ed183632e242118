"""A program as dataflow between arrays, with no tuples or calls, and the removal of dead code from it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from meshlens.roofline.ledger import Part, Phase

from .module import Instruction
from .syntax import Shape

COLLECTIVES = frozenset(
    {"all-gather", "all-reduce", "reduce-scatter", "all-to-all", "ragged-all-to-all"}
    | {"collective-permute", "collective-broadcast", "send"}
)
# Each output is the input of the same index under another name. `done` ends an asynchronous operation.
ALIASES = frozenset({"bitcast", "opt-barrier", "done"})
SLICES = frozenset({"slice", "dynamic-slice", "gather"})
UPDATES = frozenset({"dynamic-update-slice", "scatter"})
MOVES = frozenset({"to-host", "to-device"})
HOST_COMPUTE = "host-compute"  # work under `compute_on("device_host")`
ARITHMETIC = frozenset(
    {"add", "subtract", "multiply", "divide", "remainder", "negate", "abs", "sign", "maximum", "minimum", "clamp"}
    | {"exponential", "exponential-minus-one", "log", "log-plus-one", "logistic", "erf", "power", "sqrt", "rsqrt"}
    | {"cbrt", "sine", "cosine", "tan", "asin", "acos", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
    | {"ceil", "floor", "round-nearest-afz", "round-nearest-even", "is-finite", "compare", "select", "map", "mulhi"}
    | {"and", "or", "xor", "not", "popcnt", "count-leading-zeros", "fma", "exp2", "log2"}
    | {"shift-left", "shift-right-arithmetic", "shift-right-logical"}
)
CASTS = frozenset({"convert", "bitcast-convert", "reduce-precision", "stochastic-convert", "real", "imag", "complex"})
PRODUCTS = frozenset({"dot", "ragged-dot", "scaled-dot", "convolution"})
NO_KERNEL = ALIASES | {
    "constant",
    "after-all",
    "partition-id",
    "replica-id",
    "nothing",
    "recv",
    "recv-done",
    "send-done",
}
_KNOWN = frozenset().union(
    *(ARITHMETIC, CASTS, PRODUCTS, NO_KERNEL, COLLECTIVES, SLICES, UPDATES, MOVES),
    {"reduce", "reduce-window", "select-and-scatter", "scan", "sort", "fft", "cholesky", "triangular-solve"},
    # These cost their bytes alone.
    {"copy", "reshape", "transpose", "broadcast", "iota", "concatenate", "pad", "reverse", "topk"},
    {"rng", "rng-bit-generator", "rng-get-and-update-state"},
    {"dynamic-reshape", "get-dimension-size", "set-dimension-size"},
    # These cost what is inside them, or what they call.
    {"fusion", "attention", "while", "conditional", "custom-call"},
)
_PLAIN_STEP = ARITHMETIC | CASTS | {"parameter", "constant", "broadcast", "tuple", "get-tuple-element"}
EFFECTS = frozenset({"send", "recv", "send-done", "recv-done", "infeed", "outfeed"})


class OpCost(NamedTuple):
    """What a user declares that one call of a kernel costs on one GPU."""

    flops: float = 0
    bytes: float | None = None  # read and written in HBM; by default, its operands and results once each
    kind: Literal["matmul", "attention", "other"] = "matmul"  # `other` runs on the vector units, not on tensor cores


@dataclass(eq=False, slots=True)
class Value:
    """One array of the program. Two values are equal only if they are the same object."""

    shape: Shape
    producer: "Op | None" = field(default=None, repr=False)  # none for a block's input
    on_host: bool = False

    @property
    def in_hbm(self) -> bool:
        """Returns whether the array lies in the accelerator's main memory."""
        return not (self.on_host or self.shape.on_chip)


@dataclass(eq=False, slots=True, repr=False)
class Op:
    """An instruction at one place in the program, or a kernel made of several."""

    opcode: str
    instruction: Instruction
    inputs: list[Value]
    outputs: list[Value]
    scope: str  # the whole name stack
    source: Instruction  # whose line it is blamed on
    phase: Phase = "forward"
    inner: list["Op"] = field(default_factory=list)  # of a `fusion` or an `attention`, reading its inputs
    blocks: tuple["Body", ...] = ()  # a loop's (condition, body) or a conditional's branches
    trips: int | None = None  # of a loop, when known
    region: int = 0
    part: Part = "layers"
    declared: OpCost | None = None  # of a custom call

    def __repr__(self) -> str:
        return f"<{self.opcode} {self.instruction.name}>"


@dataclass(eq=False)
class Body:
    """The entry computation, a loop's condition or body, or a branch."""

    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]

    def walk(self) -> Iterator[Op]:
        """Yields every op, those in loops and branches too, but not those inside kernels."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()

    def nested(self) -> list["Body"]:
        """Returns this body and all those inside it, outermost first."""
        return [self, *(block for op in self.walk() for block in op.blocks)]

    def users(self) -> dict[Value, list[Op]]:
        """Returns the ops of this body that read each value, once for each operand that it is."""
        users: dict[Value, list[Op]] = {}
        for op in self.ops:
            for value in op.inputs:
                users.setdefault(value, []).append(op)
        return users


def kernel_of(opcode: str, inner: list[Op], outputs: list[Value], hero: Op) -> Op:
    """Returns one op that does the work of all `inner` ops, and takes its name, scope and phase from `hero`."""
    made = {value for op in inner for value in op.outputs}
    inputs = list(dict.fromkeys(value for op in inner for value in op.inputs if value not in made))
    return Op(opcode, hero.instruction, inputs, outputs, hero.scope, hero.source, hero.phase, inner, region=hero.region)


def added_op(opcode: str, inputs: list[Value], shape: Shape, beside: Op) -> Op:
    """Returns a new op with one result, which the compiler adds for the op `beside` and which is blamed on that."""
    instruction = Instruction(f"{opcode}.{beside.instruction.name}", opcode, shape, [], beside.instruction.parent)
    op = Op(opcode, instruction, inputs, [], beside.scope, beside.source, beside.phase)
    op.outputs = [Value(shape, op)]
    return op


def in_dataflow_order(ops: list[Op]) -> list[Op]:
    """Returns `ops` in the same order, except that each one brings forward the later ones that it needs."""
    maker = {value: op for op in ops for value in op.outputs}
    ordered: list[Op] = []
    seen: set[Op] = set()
    stack = [(op, False) for op in reversed(ops)]
    while stack:
        op, ready = stack.pop()
        if ready:
            ordered.append(op)
        elif op not in seen:
            seen.add(op)
            stack.append((op, True))
            stack.extend((maker[value], False) for value in op.inputs if value in maker and maker[value] not in seen)
    return ordered


def bindings(op: Op) -> Iterator[tuple[Value, Value]]:
    """Yields the (from, to) pairs by which arrays enter a loop or a conditional, go round it and leave it."""
    if op.opcode == "while":
        condition, body = op.blocks
        yield from zip(op.inputs, body.inputs, strict=True)
        yield from zip(body.inputs, condition.inputs, strict=True)
        yield from zip(body.outputs, body.inputs, strict=True)
        yield from zip(body.inputs, op.outputs, strict=True)
    elif op.blocks:
        yield from zip(op.inputs[1:], (value for block in op.blocks for value in block.inputs), strict=True)
        for block in op.blocks:
            yield from zip(block.outputs, op.outputs, strict=True)


def condition_work(loop: Op) -> Body:
    """Returns a loop's condition less its arithmetic on scalars, since comparing a counter launches no kernel."""
    condition = loop.blocks[0]
    return Body(condition.inputs, [op for op in condition.ops if not _on_scalars(op)], [])


def _on_scalars(op: Op) -> bool:
    if op.blocks or op.opcode in COLLECTIVES or op.opcode == "custom-call":
        return False
    return all(value.shape.size <= 1 for value in op.inputs + op.outputs)


def reachable(starts: list[Value], edges: dict[Value, list[Value]]) -> set[Value]:
    """Returns `starts` and every value that a chain of `edges` leads to from them."""
    found, stack = set(starts), list(starts)
    while stack:
        for value in edges.get(stack.pop(), ()):
            if value not in found:
                found.add(value)
                stack.append(value)
    return found


# The opcodes that the reader can count. Any other is reported as unknown.


def uncounted(kernel: Op) -> list[Op]:
    """Returns the ops of a kernel whose work the reader cannot tell."""
    inside = kernel.inner or [kernel]
    nested = (inner for op in inside for block in op.blocks for inner in block.walk())
    return [op for op in (*inside, *nested) if op.opcode not in _KNOWN or (op.opcode == "scan" and _hides_work(op))]


def _hides_work(scan: Op) -> bool:
    """A scan counts as a cumulative sum, which holds while its step is elementwise."""
    return any(
        instruction.opcode not in _PLAIN_STEP for step in scan.instruction.called for instruction in step.instructions
    )


# What depends on what across loops and branches, and the removal of work that nothing needs.


def downstream(entry: Body, starts: list[Value]) -> set[Value]:
    """Returns `starts` and the values that are computed from any of them."""
    onward: dict[Value, list[Value]] = {}
    for op in entry.walk():
        for source, target in _flows(op):
            onward.setdefault(source, []).append(target)
    return reachable(starts, onward)


def upstream(entry: Body, ends: list[Value]) -> set[Value]:
    """Returns `ends` and the values that any of them is computed from."""
    back: dict[Value, list[Value]] = {}
    for op in entry.walk():
        if len(op.outputs) == 1 and not op.blocks:
            back.setdefault(op.outputs[0], []).extend(op.inputs)
        else:
            for source, target in _flows(op):
                back.setdefault(target, []).append(source)
    return reachable(ends, back)


def _flows(op: Op) -> Iterator[tuple[Value, Value]]:
    if op.blocks:
        return bindings(op)
    if op.opcode == "opt-barrier" or (op.opcode in COLLECTIVES and len(op.inputs) == len(op.outputs)):
        return zip(op.inputs, op.outputs, strict=True)
    if op.opcode in ALIASES or not op.outputs:
        return zip(op.inputs, op.outputs, strict=False)
    # Through the first output, so that the pairs stay linear in number.
    first = op.outputs[0]
    among = ((a, b) for other in op.outputs[1:] for a, b in ((first, other), (other, first)))
    return itertools.chain(((value, first) for value in op.inputs), among)


def drop_dead_code(entry: Body) -> None:
    """Drops ops, and slots of loops' states, that lead to no result and no side effect."""
    ends = list(entry.outputs)
    for op in entry.walk():
        if op.blocks:
            ends += op.blocks[0].outputs if op.opcode == "while" else op.inputs[:1]
        elif _has_effect(op):
            ends += op.inputs
    _keep_only(entry, upstream(entry, ends))


def _keep_only(block: Body, needed: set[Value]) -> None:
    block.ops = [op for op in block.ops if not needed.isdisjoint(op.outputs) or _has_effect(op)]
    for op in block.ops:
        if op.opcode == "while":
            condition, body = op.blocks
            live = [value in needed for value in body.inputs]
            op.inputs, op.outputs, condition.inputs, body.inputs, body.outputs = (
                list(itertools.compress(values, live))
                for values in (op.inputs, op.outputs, condition.inputs, body.inputs, body.outputs)
            )
        elif op.opcode == "opt-barrier":
            live = [value in needed for value in op.outputs]
            op.inputs, op.outputs = (list(itertools.compress(values, live)) for values in (op.inputs, op.outputs))
        for inner in op.blocks:
            _keep_only(inner, needed)


def _has_effect(op: Op) -> bool:
    if op.blocks:
        return any(_has_effect(inner) for block in op.blocks for inner in block.ops)
    return op.opcode in EFFECTS or (op.opcode == "custom-call" and "side_effect=true" in op.instruction.attribute_text)
