"""Marks a ledger with the waste that its program's structure shows. This knows no hardware."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from meshlens.roofline.ledger import Kernel, Ledger, Suspect, Work

from ..hlo.costs import arithmetic, is_product
from ..hlo.graph import ALIASES, Op, Value
from ..hlo.matmuls import masked_copies
from ..hlo.module import Argument, Module
from ..hlo.reading import Reading
from .flow import REARRANGING, Flow, passed_on
from .shardings import (
    gathered_to_slice,
    rematerialized,
    repeated_compute,
    replicated_arguments,
    resharded_activations,
    split_axes,
)

_SUMS = ("add", "subtract")
_MIN_BYTES = 1024  # a loss or a counter is not worth moving
# A flash kernel's products of queries by keys, and its passes over arrays as large as those two together.
_FORWARD, _BACKWARD = (2, 2), (5, 4)
W = TypeVar("W", bound=Work)


# All-reduces that a loop only adds up. The sum of sums could be reduced once, after it.


def reduced_in_loop(flow: Flow) -> dict[Op, Suspect]:
    """Marks each all-reduce whose results a loop only adds up."""
    marks: dict[Op, Suspect] = {}
    for loop in flow.ops("while"):
        if loop.trips is None or loop.trips < 2:
            continue
        body = loop.blocks[1]
        terms = [term for ends in zip(body.inputs, body.outputs, strict=True) for term in _terms(flow, *ends)]
        found = {value for term in terms for value in _reduced(flow, term) if value.shape.bytes >= _MIN_BYTES}
        for reduction in {flow.maker[value] for value in found}:
            movable = sum(value.shape.bytes for value in reduction.outputs if value in found)
            wasted = movable / sum(value.shape.bytes for value in reduction.outputs) * (1 - 1 / loop.trips)
            suspect = Suspect("reduction-in-loop", f"{loop.trips:,}", wasted, flow.in_order(flow.axes(reduction)))
            marks.setdefault(reduction, suspect)  # the outermost loop comes first
    return marks


def _terms(flow: Flow, start: Value, end: Value) -> list[Value]:
    """What an iteration adds to a carried array; nothing if it does anything else with it."""
    terms, value = [], start
    while value is not end:
        if len(flow.users[value]) != 1 or value in flow.results:
            return []
        (op,) = flow.users[value]
        if op.opcode == "add" or (op.opcode == "subtract" and op.inputs[0] is value):
            terms += [other for other in op.inputs if other is not value]
        elif op.opcode not in REARRANGING:
            return []
        value = passed_on(op, value)[0]
    return [] if flow.users[end] else terms


def _reduced(flow: Flow, term: Value) -> Iterator[Value]:
    """The results of all-reduces that reach `term` by linear steps, and are used for nothing else."""
    waiting, seen = [term], set()
    while waiting:
        value = waiting.pop()
        if value in seen or not (op := flow.maker.get(value)) or len(flow.users[value]) > 1:
            continue
        seen.add(value)
        if op.opcode == "all-reduce":
            if op.instruction.called and op.instruction.called[0].root.opcode == "add":
                yield value
        elif op.opcode == "while":  # an inner scan over layers stacks their gradients
            stacked = op.blocks[1].outputs[op.outputs.index(value)]
            waiting += [] if flow.users[stacked] else [stacked]
        else:
            waiting += [source for source in _linear_inputs(flow, op, value) if source not in flow.results]


def _linear_inputs(flow: Flow, op: Op, value: Value) -> list[Value]:
    if op.opcode in ALIASES:
        return [op.inputs[op.outputs.index(value)]]
    if op.opcode in REARRANGING or op.opcode in ("negate", "divide", "pad"):
        return op.inputs[:1]
    if op.opcode == "multiply":
        scales = [source for source in op.inputs if source in flow.maker and flow.maker[source].opcode == "broadcast"]
        return [source for source in op.inputs if source not in scales] if scales else []
    return op.inputs[:2] if op.opcode in (*_SUMS, "dynamic-update-slice") else []


# Ragged dots that XLA expands into dense ones, which multiply every row by every group's matrix.


def dense_ragged_dots(flow: Flow, reading: Reading) -> dict[Op, Suspect]:
    """Marks each such product, with the grouped kernel that would replace it, and the work of expanding its rows."""
    products = {op: copies for op in flow.kernel if is_product(op) and (copies := masked_copies(op))}
    if not products:
        return {}
    expanded = {form for copies in products.values() for value, _ in copies for form in flow.later_forms(value)}
    groups = max(groups for copies in products.values() for _, groups in copies)
    suspect = Suspect("dense-ragged-dot", f"{groups:,}", freed_bytes=reading.freed_without(expanded))
    marks = {flow.maker[value]: suspect for value in expanded}
    return marks | {op: replace(suspect, instead=(_grouped_kernel(op, copies),)) for op, copies in products.items()}


def _grouped_kernel(dense: Op, copies: list[tuple[Value, int]]) -> Kernel:
    work, groups = arithmetic(dense), copies[0][1]
    assert work and work.shape
    batch, m, n, k = work.shape
    spared = sum(value.shape.bytes * (1 - 1 / groups) for value, _ in copies)
    moved = sum(value.shape.bytes for value in (*dense.inputs[:2], dense.outputs[0])) - spared
    shape: tuple[float, float, float, float]
    if len(copies) == 2:  # for the weights' gradient the groups are a batch already
        shape = (batch, m, n, k / groups)
    else:
        shape = (batch * groups, max(m, n) / groups, min(m, n), k / groups)
    flops = work.flops / groups
    return Kernel(
        name="grouped matmul", kind="matmul", flops=flops, bytes=moved, dtype=work.dtype, shape=shape, grouped=True
    )


# Attention that writes its scores to memory, where a fused kernel would keep them on the chip.


def stored_scores(module: Module, flow: Flow, reading: Reading) -> dict[Op, Suspect]:
    """Marks all work on the scores of each attention. The products that make scores say what would run instead."""
    marks: dict[Op, Suspect] = {}
    seen: set[Value] = set()
    stored: set[Value] = set()
    for first in flow.kernel:
        if not _could_make_scores(flow, first) or first.outputs[0] in seen:
            continue
        scores = _same_sized(flow, first.outputs[0])
        seen |= scores
        users = [op for value in scores for op in flow.users[value]]
        makers = [flow.maker[value] for value in scores if value in flow.maker]
        # Logits go through a softmax too, but they weigh no values, and no matmul makes their gradient.
        weighs_values = any(is_product(op) and op.phase == first.phase for op in users)
        has_gradient = any(is_product(op) and op.phase == "backward" for op in makers)
        softmax = next((op for op in users if op.opcode == "exponential"), None)
        if not (softmax and (weighs_values or has_gradient)):
            continue
        stored |= scores
        suspect = Suspect("stored-scores", str(first.outputs[0].shape), where=module.where(softmax.source))
        masked = any(op.opcode == "select" for op in users)
        marks |= {op: suspect for op in (*users, *makers) if not op.blocks}
        marks |= {op: replace(suspect, instead=(_flash_kernel(op, masked),)) for op in filter(is_product, makers)}
    freed = reading.freed_without(stored) if stored else 0
    return {op: replace(suspect, freed_bytes=freed) for op, suspect in marks.items()}


def _could_make_scores(flow: Flow, op: Op) -> bool:
    """A stack of products, one for each head, whose result is larger than its operands."""
    if not is_product(op) or op.phase == "backward" or flow.kernel[op].opcode == "attention":
        return False
    heads, rows, columns, width = _shape(op)
    return heads > 1 and min(rows, columns) > width


def _shape(product: Op) -> tuple[int, int, int, int]:
    work = arithmetic(product)
    return work.shape if work and work.shape else (1, 1, 1, 1)


def _same_sized(flow: Flow, first: Value) -> set[Value]:
    """The arrays of its size, and stacks of them, that are linked to `first` with no matmul between."""
    size, found, waiting = first.shape.size, {first}, [first]
    while waiting:
        value = waiting.pop()
        near = [*flow.bound[value], *flow.bound_from[value]]
        for op in (*flow.users[value], *filter(None, [flow.maker.get(value)])):
            if op.opcode in ALIASES:
                near += [
                    operand for pair in zip(op.inputs, op.outputs, strict=False) if value in pair for operand in pair
                ]
            elif not (op.blocks or is_product(op)):
                near += op.inputs + op.outputs
        new = {candidate for candidate in near if candidate.shape.size and candidate.shape.size % size == 0} - found
        found |= new
        waiting += new
    return found


def _flash_kernel(product: Op, masked: bool) -> Kernel:
    """The backward pass starts with a product as large as the scores too: that of the probabilities' gradient."""
    heads, rows, columns, width = _shape(product)
    products, passes = _BACKWARD if product.phase == "backward" else _FORWARD
    keys = min(rows, columns)  # heads that share keys are folded into the other side
    flops = 2 * products * heads * rows * columns * width / (2 if masked else 1)
    operands = [value.shape for value in product.inputs[:2]]
    return Kernel(
        name="fused attention",
        kind="attention",
        flops=flops,
        bytes=passes * sum(shape.bytes for shape in operands),
        dtype=operands[0].dtype,
        shape=(heads, max(rows, columns), keys, width),
    )


def mark_waste(module: Module, reading: Reading, *, log: str = "", arguments: Sequence[Argument] = ()) -> Ledger:
    """Returns the reading's ledger with a `Suspect` on each wasteful entry, and its replicated arguments listed.

    `log` is what XLA wrote to stderr, and `arguments` are the caller's shardings. A dump comes with neither.
    """
    ledger, program, topology = reading.ledger, reading.program, reading.topology
    flow = Flow(program, topology, split_axes(module, program, topology, arguments))
    sliced = gathered_to_slice(flow)
    remade, lost = rematerialized(flow, log, sliced)
    # An entry keeps one mark, so the more specific cause comes later.
    checks = (
        repeated_compute(flow),
        stored_scores(module, flow, reading),
        dense_ragged_dots(flow, reading),
        reduced_in_loop(flow),
        sliced,
        resharded_activations(module, flow, reading, arguments),
        remade,
    )
    by_name = {flow.kernel.get(op, op).instruction.name: mark for marks in checks for op, mark in marks.items()}
    notes = (
        f"XLA warned of an involuntary full rematerialization of {shape}; no gather is left of it." for shape in lost
    )
    return replace(
        ledger,
        kernels=_marked(ledger.kernels, by_name),
        collectives=_marked(ledger.collectives, by_name),
        replicated=replicated_arguments(module, program, flow),
        notes=(*ledger.notes, *notes),
    )


def _marked(entries: tuple[W, ...], suspects: dict[str, Suspect]) -> tuple[W, ...]:
    return tuple(replace(entry, suspect=suspects[entry.name]) if entry.name in suspects else entry for entry in entries)
