"""Assigns each operation to its phase and part of a training step, from JAX's name stacks and loops."""

import re
from functools import lru_cache

from meshlens.roofline.ledger import Part, Phase

from .costs import is_heavy
from .graph import ALIASES, COLLECTIVES, Body, Op, Value, downstream

_REARRANGING = ALIASES | {"reshape", "transpose", "copy", "convert", "concatenate"}
_MAX_STEPS = 32
# Whole names in a name stack, such as `jit(step)/transpose(jvp(mlp))/dot_general`. The first that is there decides.
_MARKS: dict[Phase, re.Pattern[str]] = {
    "recompute": re.compile(r"(?<![^/(])rematted_computation(?![^/)])"),
    "backward": re.compile(r"(?<![^/(])transpose\("),
    "optimizer": re.compile(r"(?<![^/(])optimizer(?![^/)])"),
    "forward": re.compile(r"(?<![^/(])jvp\("),
}
_REDUCTIONS = ("all-reduce", "reduce-scatter")
_PASSING_ON = ALIASES | {*_REDUCTIONS, "reshape", "transpose", "convert", "copy"}


# Gives the reductions that XLA has moved into a loop's next iteration the name and line of the matmul they sum.


def name_moved_reductions(entry: Body) -> None:
    """Sets the scope and source of each nameless reduction to those of the op that made its largest operand."""
    carried: dict[Value, Value] = {}
    for loop in (op for op in entry.walk() if op.opcode == "while"):
        body = loop.blocks[1]
        carried.update(zip(body.inputs + loop.outputs, body.outputs * 2, strict=True))
    for op in entry.walk() if carried else ():
        if op.opcode in ("all-reduce", "reduce-scatter") and not op.scope and (maker := _maker(op, carried)):
            op.scope, op.source = maker.scope, maker.source


def _maker(reduction: Op, carried: dict[Value, Value]) -> Op | None:
    value = _largest(reduction.inputs)
    for _ in range(_MAX_STEPS):
        op = value.producer
        if value in carried:
            value = carried[value]
        elif op and op.opcode in ALIASES:
            value = op.inputs[op.outputs.index(value)]
        elif op and op.inputs and (op.opcode in _REARRANGING or not op.scope):
            value = _largest(op.inputs)
        else:
            return op if op and op.scope and not op.opcode.startswith("dynamic-update") else None
    return None


def _largest(values: list[Value]) -> Value:
    return max(values, key=lambda value: value.shape.bytes)


def assign_phases(block: Body, enclosing: Op | None = None) -> None:
    """Sets `phase` on every op, and gives a scope to those that have none. `enclosing` is the loop around `block`."""
    _name_the_nameless(block, enclosing.scope if enclosing else "")
    after_backward: set[Value] = set()
    constant: set[Value] = set()  # one copy of these serves every phase
    for op in block.ops:
        op.phase = _named_phase(op.scope) or _unnamed_phase(op, after_backward, enclosing)
        for inner in op.blocks:
            assign_phases(inner, op)
        if constant.issuperset(op.inputs):
            constant.update(op.outputs)
        elif op.phase in ("backward", "optimizer") or any(_has_backward(inner) for inner in op.blocks):
            after_backward.update(op.outputs)
    _end_backward_with_reductions(block)


def _end_backward_with_reductions(block: Body) -> None:
    """Summing gradients over devices belongs to the backward pass, even where it is written after differentiation."""
    gradients: set[Value] = set()
    for op in block.ops:
        unnamed = op.phase == "optimizer" and not _named_phase(op.scope)
        steps = {inner.opcode for inner in op.inner or [op]}
        if unnamed and steps <= _PASSING_ON and gradients.issuperset(op.inputs):
            gradients.update(op.outputs)
            op.phase = "backward" if op.opcode in _REDUCTIONS else op.phase
        elif op.phase == "backward" or any(map(_has_backward, op.blocks)):
            gradients.update(op.outputs)


@lru_cache(maxsize=4096)
def _named_phase(scope: str) -> Phase | None:
    return next((phase for phase, mark in _MARKS.items() if mark.search(scope)), None)


def _unnamed_phase(op: Op, after_backward: set[Value], enclosing: Op | None) -> Phase:
    """What uses gradients outside of differentiation accumulates them, in a loop, or else applies them."""
    if enclosing and enclosing.phase != "forward":
        return enclosing.phase
    if after_backward.isdisjoint(op.inputs) or _differentiates(op):
        return "forward"
    return "backward" if enclosing else "optimizer"


def _differentiates(op: Op) -> bool:
    """Whether it is a loop over further microbatches, which takes the gradients of those before."""
    return any(_named_phase(inner.scope) == "backward" for block in op.blocks for inner in block.walk())


def _has_backward(block: Body) -> bool:
    return any(op.phase == "backward" for op in block.walk())


def _what_is_summed(block: Body) -> dict[Op, Op]:
    """For each reduction over devices that has no name, the last op with one on the way of its largest operand."""
    if not any(op.opcode in _REDUCTIONS and not op.scope for op in block.ops):
        return {}
    maker: dict[Value, Op] = {}
    summed = {}
    for op in block.ops:
        known = (value for value in op.inputs if value in maker)
        if op.scope:
            maker.update(dict.fromkeys(op.outputs, op))
        elif largest := max(known, key=lambda value: value.shape.bytes, default=None):
            maker.update(dict.fromkeys(op.outputs, maker[largest]))
            if op.opcode in _REDUCTIONS:
                summed[op] = maker[largest]
    return summed


def _name_the_nameless(block: Body, enclosing: str) -> None:
    """An op that the compiler made takes the name stack of what is inside it, its first user or its operand."""
    for op in block.ops:
        if not op.scope and (named := next((inner for inner in reversed(op.inner) if inner.scope), None)):
            op.scope, op.source = named.scope, named.source
    summed = _what_is_summed(block)
    wanted_by: dict[Value, str] = {}
    for op in reversed(block.ops):
        if not op.scope:
            op.scope = next((wanted_by[value] for value in op.outputs if value in wanted_by), "")
            # A sum of gradients ends the backward pass, although it is the optimizer that waits for it.
            if op in summed and _named_phase(op.scope) in (None, "optimizer"):
                op.scope, op.source = summed[op].scope, summed[op].source
        if op.scope:
            for value in op.inputs:
                wanted_by[value] = op.scope
    made_by: dict[Value, str] = {}
    for op in block.ops:
        op.scope = op.scope or next((made_by[value] for value in op.inputs if value in made_by), enclosing)
        for value in op.outputs:
            made_by[value] = op.scope


# Where in a training step each op lies, from its loops. XLA overlaps traffic only with kernels of the same body.


def assign_parts(entry: Body) -> int:
    """Sets `part` on every op, and returns the number of microbatches.

    Loops that chain matmuls are the layers. What lies between the first and the last of them is the head, and the rest
    is the embedding. A loop that runs both passes goes over microbatches, and what lies outside it runs once a step.
    A program with no such loops is all layers.
    """
    loops = [op for op in entry.ops if op.opcode == "while" and op.phase != "optimizer" and is_heavy(op)]
    if not loops or not all(map(_runs_both_passes, loops)):
        _assign_around_layers(entry)
        return 1
    for op in entry.ops:
        if op in loops:
            _assign_around_layers(op.blocks[1])
        else:
            _set_part(op, "step")
    return sum(loop.trips or 1 for loop in loops)


def _runs_both_passes(loop: Op) -> bool:
    return {op.phase for op in loop.blocks[1].walk() if is_heavy(op)} >= {"forward", "backward"}


def _is_chain(loop: Op) -> bool:
    """Whether each turn multiplies what the last one's matmuls made, as layers do."""
    body = loop.blocks[1]
    products = [op for op in body.walk() if not op.blocks and is_heavy(op)]
    made = downstream(body, [value for op in products for value in op.outputs])
    carried = downstream(body, [old for old, new in zip(body.inputs, body.outputs, strict=True) if new in made])
    return any(not carried.isdisjoint(op.inputs) for op in products)


def _assign_around_layers(block: Body) -> None:
    heavy = [op for op in block.ops if op.phase != "optimizer" and is_heavy(op)]
    loops = [op for op in heavy if op.opcode == "while" and not _runs_both_passes(op)]
    matmuls = len(heavy) - len(loops)
    if len(loops) > 2:  # some may go over chunks of the loss
        loops = list(filter(_is_chain, loops)) or loops
    in_loops = sum((loop.trips or 1) * sum(map(is_heavy, loop.blocks[1].walk())) for loop in loops)
    if in_loops <= matmuls:  # the layers are unrolled
        return
    after_last = _after(block, loops[-1]) if loops[-1].phase != "forward" else set()
    head = _after(block, loops[0]) - after_last
    wanted_by_head: set[Value] = set()
    for op in reversed(block.ops):
        if op in loops:
            continue
        if op.opcode == "while" and any(inner.opcode == "while" and is_heavy(inner) for inner in op.blocks[1].ops):
            _assign_around_layers(op.blocks[1])  # the other microbatches, where XLA has peeled off the first
        elif op.phase == "optimizer" or (op.opcode in COLLECTIVES and _carries_a_stack(op, loops)):
            _set_part(op, "step")
        elif op in head or not wanted_by_head.isdisjoint(op.outputs):
            _set_part(op, "head")
            wanted_by_head.update(op.inputs)
        else:
            _set_part(op, "embed")


def _carries_a_stack(collective: Op, loops: list[Op]) -> bool:
    """Whether it gathers all the layers' weights before their loop, or reduces all their gradients after it."""
    trips = {loop.trips for loop in loops}
    return any(value.shape.dims[:1] and value.shape.dims[0] in trips for value in collective.inputs)


def _after(block: Body, first: Op) -> set[Op]:
    """The ops of the block that wait for `first`."""
    waited_for, found = set(first.outputs), set()
    for op in block.ops:
        if not waited_for.isdisjoint(op.inputs):
            waited_for.update(op.outputs)
            found.add(op)
    return found


def _set_part(op: Op, part: Part) -> None:
    for inner in Body([], [op], []).walk():
        inner.part = part
