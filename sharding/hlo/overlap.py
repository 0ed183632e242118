"""Which collectives run beside kernels: as scheduled, or as the dataflow would let a scheduler arrange them."""

import itertools
from collections.abc import Iterator

from sharding.hlo.costs import is_heavy
from sharding.hlo.graph import COLLECTIVES, Block, Op, Value
from sharding.hlo.liveness import downstream, upstream
from sharding.hlo.syntax import setting


def assign_regions(block: Block, numbers: Iterator[int] | None = None, outer: int = 0) -> None:
    """In a scheduled module, numbers each stretch during which some collective is in flight."""
    numbers = numbers or itertools.count(1)
    awaited = {value for op in block.ops if op.opcode == "done" for value in op.inputs[: len(op.outputs)]}
    in_flight: set[Value] = set()
    region = outer
    for op in block.ops:
        if op.opcode == "done":
            in_flight.difference_update(op.inputs[: len(op.outputs)])
            region = region if in_flight else outer
        elif op.opcode not in COLLECTIVES:
            op.region = region
        elif not awaited.isdisjoint(op.outputs) and setting(op.instruction.attribute_text, "is_sync") != "true":
            op.region = region = region if in_flight else next(numbers)
            in_flight.update(awaited.intersection(op.outputs))
        for inner in op.blocks:
            assign_regions(inner, numbers, region)


def hideable(entry: Block) -> set[Op]:
    """The collectives that are off the activations' critical path, and have matmuls to run beside.

    Off the path are those that no matmul feeds (gathers of weights), those that feed none (reductions of gradients) and
    the hops of a ring. In a loop, the first two can also move beside the matmuls of a neighbouring iteration.
    """
    heavy = {op for op in entry.walk() if op.phase != "optimizer" and is_heavy(op)}
    products = [op for op in heavy if not op.blocks]
    fed = downstream(entry, [value for op in products for value in op.outputs])
    feeding = upstream(entry, [value for op in products for value in op.inputs])
    repeated = {op.blocks[1] for op in heavy if op.opcode == "while" and op.trips != 1}
    found = set()
    for block in entry.nested():
        for op, beside in _independent_work(block, heavy):
            off_path = fed.isdisjoint(op.inputs) or feeding.isdisjoint(op.outputs)
            if (off_path and block in repeated) or (beside and (off_path or op.opcode == "collective-permute")):
                found.add(op)
    return found


def _independent_work(block: Block, heavy: set[Op]) -> Iterator[tuple[Op, bool]]:
    """Each collective, and whether a matmul stands between the last that it waits for and the first that needs it."""
    rank = {op: index for index, op in enumerate(op for op in block.ops if op in heavy)}
    last: dict[Value, int] = {}
    first: dict[Value, int] = {}
    for op in block.ops:
        awaited = rank[op] if op in rank else max([last.get(value, -1) for value in op.inputs], default=-1)
        last.update(dict.fromkeys(op.outputs, awaited))
    for op in reversed(block.ops):
        waiting = rank.get(op, min([first.get(value, len(rank)) for value in op.outputs], default=len(rank)))
        for value in op.inputs:
            first[value] = min(first.get(value, waiting), waiting)
        if op.opcode in COLLECTIVES:
            yield op, waiting - max([last.get(value, -1) for value in op.inputs], default=-1) > 1
