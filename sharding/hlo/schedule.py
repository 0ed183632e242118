"""Schedules a module: the order of its kernels, host offloading, and which collectives overlap with compute."""

import itertools
from collections import deque
from collections.abc import Iterator
from itertools import zip_longest

from .costs import is_heavy
from .graph import (
    ALIASES,
    COLLECTIVES,
    HOST_COMPUTE,
    MOVES,
    Body,
    Op,
    Value,
    bindings,
    downstream,
    in_dataflow_order,
    reachable,
    upstream,
)
from .module import Module
from .syntax import HOST_SPACE, parse_shape, setting

_REARRANGE = frozenset({"reshape", "transpose", "slice", "dynamic-slice", "dynamic-update-slice"})
# An array's last few readers each get a share of the credit for freeing it. Alone, none might be worth running.
_LAST_READERS = 4
_IN_FLIGHT = 2  # the matmuls that run beside a collective, while it holds its operand
_AHEAD = 4  # matmuls by which a gather of weights starts early
_KEPT_BACK = 64  # matmuls by which a weight's gradient comes late, as in XLA's schedules of unrolled layers


# Arrays that live in host memory, and the copies to and from them.


def place_on_host(module: Module, entry: Body) -> None:
    """Sets `on_host` on the arrays that lie between a move to the host and the move back.

    A scheduled module needs no such pass, since its shapes name their memory space.
    """
    moves = [op for op in entry.walk() if op.opcode in MOVES]
    computed = [value for op in entry.walk() if op.opcode == HOST_COMPUTE for value in op.outputs]
    # Until layouts are assigned, only the module's header says which arguments lie on the host.
    arguments = module.attributes.get("entry_computation_layout", "").partition("->")[0].lstrip("{")
    if HOST_SPACE in arguments:
        for value, shape in zip(entry.inputs, parse_shape(arguments).leaves, strict=True):
            value.on_host = shape.on_host
    if not moves and not computed:
        return
    onward: dict[Value, list[Value]] = {}
    for op in entry.walk():
        for source, target in _carried(op):
            onward.setdefault(source, []).append(target)
    sent = [op.outputs[0] for op in moves if op.opcode == "to-host"]
    for value in reachable(sent + computed + [value for value in entry.inputs if value.on_host], onward):
        value.on_host = True
    for block in entry.nested():
        _place_empty_buffers(block)
    for op in moves:
        # JAX also marks as moved what is on the device already.
        if op.inputs[0].on_host == (op.opcode == "to-host"):
            op.opcode = "bitcast"


def _place_empty_buffers(block: Body) -> None:
    """An array that serves only to be filled on the host starts out there."""
    on_gpu = {value for value in block.outputs if not value.on_host}
    for op in reversed(block.ops):
        filled = op.outputs if op.opcode in ("while", "dynamic-update-slice") else []
        for value in op.outputs if op.opcode == "broadcast" else ():
            value.on_host = value not in on_gpu
        on_gpu.update(value for value, result in zip_longest(op.inputs, filled) if not (result and result.on_host))


def _carried(op: Op) -> list[tuple[Value, Value]]:
    if op.opcode in _REARRANGE:
        sources = op.inputs[: 2 if op.opcode == "dynamic-update-slice" else 1]
        return [(source, op.outputs[0]) for source in sources]
    return list(zip(op.inputs, op.outputs, strict=False) if op.opcode in ALIASES else bindings(op))


def transferred_bytes(op: Op) -> int:
    """Returns the bytes that one run of the op copies between the GPU and the host."""
    if op.opcode in ALIASES or op.blocks:
        return 0
    if op.opcode == HOST_COMPUTE:
        return sum(value.shape.bytes for value in op.inputs + op.outputs if not value.on_host)
    total = 0
    for inner in op.inner or [op]:
        if inner.opcode == "dynamic-update-slice":
            source, target = inner.inputs[1], inner.outputs[0]
            total += source.shape.bytes * (source.on_host != target.on_host)
        elif inner.opcode in MOVES or inner.opcode in ("copy", "dynamic-slice", "slice"):
            source, target = inner.inputs[0], inner.outputs[0]
            total += target.shape.bytes * (source.on_host != target.on_host)
    return total


# An order for the kernels of a module that has no schedule yet, as a compiler that minds memory would choose it.
#
# The text lists what the first result needs, then what the second needs, and so on. That leaves most weight gradients
# to the very end, and holds every layer's activations until then.


def order_for_memory(entry: Body, short: bool = False) -> None:
    """Reorders the ops of every body so that arrays are freed early, and even across a loop if memory is `short`."""
    for block in entry.nested():
        block.ops = _Order(block, short).ops()


class _Order:
    """The order of the text, except that a ready op runs at once if it frees as much as it allocates."""

    def __init__(self, block: Body, short: bool) -> None:
        self.block, self.users, self.short = block, block.users(), short
        self.done: dict[Op, None] = {}
        self.waiting: dict[Op, int] = {}  # for how many operands
        self.gain: dict[Op, float] = {}  # bytes freed, less bytes allocated
        self.buffer: dict[Value, Value] = {}  # the first name of each array that the block allocates
        self.readers: dict[Value, dict[Op, None]] = {}  # of each buffer, that have yet to run
        self.loops_before: dict[Op, int] = {}  # in the text
        self.loops_run = loops = 0
        made: set[Value] = set()
        for op in block.ops:
            self.loops_before[op] = loops
            loops += op.opcode == "while"
            self.waiting[op] = sum(value in made for value in op.inputs)
            made.update(op.outputs)
            self._enter(op)
        for value in block.outputs:
            self.readers.pop(self.buffer.get(value, value), None)
        for value, readers in self.readers.items():
            for op in readers if len(readers) <= _LAST_READERS else ():
                self.gain[op] += _share(value, len(readers))

    def _enter(self, op: Op) -> None:
        self.gain[op] = 0
        if op.opcode in ALIASES:
            pairs = zip(op.inputs, op.outputs, strict=False)
            self.buffer.update((new, self.buffer[old]) for old, new in pairs if old in self.buffer)
            return
        for value in op.inputs:
            if value in self.buffer:
                self.readers[self.buffer[value]][op] = None
        for value in op.outputs:
            if not value.on_host:
                self.buffer[value], self.readers[value] = value, {}
                self.gain[op] -= value.shape.bytes

    def ops(self) -> list[Op]:
        in_flight: deque[tuple[int, Op]] = deque()
        matmuls = 0
        for op in self.block.ops:
            stack = [op]
            while stack:
                if (ready := stack.pop()) in self.done:
                    continue
                matmuls += is_heavy(ready)
                for due in filter(self._is_due, self._run(ready)):
                    if due.opcode in COLLECTIVES:
                        in_flight.append((matmuls + _IN_FLIGHT, due))
                    else:
                        stack.append(due)
                while in_flight and in_flight[0][0] <= matmuls:
                    stack.append(in_flight.popleft()[1])
        return list(self.done)

    def _is_due(self, op: Op) -> bool:
        # A loop or a branch stays in its place: what it holds while it runs does not show in its operands.
        if self.waiting[op] or self.gain[op] < 0 or op.blocks:
            return False
        # XLA too leaves the head's gradient until after a scan over the layers. Past several loops, it would add up.
        return self.short or self.loops_before[op] != self.loops_run + 1

    def _run(self, op: Op) -> list[Op]:
        """Returns the ops that this brings nearer to being due."""
        self.done[op] = None
        self.loops_run += op.opcode == "while"
        touched = [user for value in op.outputs for user in self.users.get(value, ())]
        for user in touched:
            self.waiting[user] -= 1
        for value in op.inputs:
            readers = self.readers.get(self.buffer.get(value, value), {})
            if op in readers:
                del readers[op]
                for other in readers if len(readers) <= _LAST_READERS else ():
                    self.gain[other] += _share(value, len(readers)) - _share(value, len(readers) + 1)
                    touched.append(other)
        return touched


def _share(value: Value, readers: int) -> int:
    return value.shape.bytes // readers if readers <= _LAST_READERS else 0


def order_for_overlap(entry: Body, hidden: set[Op]) -> None:
    """Moves ops as XLA's latency-hiding scheduler does to hide the `hidden` collectives, which takes memory.

    It starts gathers of weights and copies from the host early. It also delays the matmuls that no other matmul waits
    for, those of the weights' gradients, to overlap later communication. Their operands stay live until then.
    """
    if not any(op.opcode in COLLECTIVES or op.opcode in MOVES for op in entry.walk()):
        return
    products = [op for op in entry.walk() if not op.blocks and op.phase != "optimizer" and is_heavy(op)]
    feeding = upstream(entry, [value for op in products for value in op.inputs])
    spare = {op for op in products if op.phase == "backward" and feeding.isdisjoint(op.outputs)}
    for block in entry.nested():
        turns = _turns(block, hidden, spare)
        block.ops = in_dataflow_order(sorted(block.ops, key=turns.__getitem__))


def _turns(block: Body, hidden: set[Op], spare: set[Op]) -> dict[Op, tuple[int, int]]:
    """When each op runs: after how many loops, and then after how many matmuls. Nothing moves past a loop."""
    turns: dict[Op, tuple[int, int]] = {}
    ready: dict[Value, tuple[int, int]] = {}
    loops = matmuls = 0
    for op in block.ops:
        if op.opcode == "while" and is_heavy(op):
            loops, matmuls = loops + 1, 0
        matmuls += is_heavy(op) and op not in spare
        turn = (loops, matmuls + _KEPT_BACK * (op in spare))
        turns[op] = max([turn, *(ready[value] for value in op.inputs if value in ready)])
        if op in hidden and op.opcode == "all-gather":
            turns[op] = (loops, matmuls - _AHEAD)
        elif op.opcode == "to-device" and op.inputs[0].producer is None:  # the host's link is slow, so it starts first
            turns[op] = (loops, -_AHEAD)
        ready.update(dict.fromkeys(op.outputs, turns[op]))
    return turns


# Which collectives run beside kernels: as scheduled, or as the dataflow would let a scheduler arrange them.


def assign_regions(block: Body, numbers: Iterator[int] | None = None, outer: int = 0) -> None:
    """Numbers each stretch of a scheduled module during which collectives are in flight, in `Op.region`.

    Windows that overlap share a number. But a collective with no matmul in its own window cannot hide behind those of a
    longer window around it, since the kernels wait for it all the same: it keeps the number 0. `numbers` and `outer`
    serve the recursion into loops.
    """
    numbers = numbers or itertools.count(1)
    heavy_before = [0, *itertools.accumulate(map(is_heavy, block.ops))]
    windows = _windows(block)
    wide = [(start, end) for start, end in windows if heavy_before[end] > heavy_before[start]]
    regions = _numbered(wide, len(block.ops), numbers)
    taken_before = [0, *itertools.accumulate(map(bool, regions))]
    narrow = [(start, end) for start, end in windows if taken_before[end] == taken_before[start]]
    regions = [a or b for a, b in zip(regions, _numbered(narrow, len(block.ops), numbers), strict=True)]
    in_flight = {start for start, _ in wide + narrow}
    for index, op in enumerate(block.ops):
        if op.opcode in COLLECTIVES:
            op.region = regions[index] if index in in_flight else 0
        else:
            op.region = regions[index] or outer
        for inner in op.blocks:
            assign_regions(inner, numbers, op.region)


def _windows(block: Body) -> list[tuple[int, int]]:
    """Where each asynchronous collective starts and where it is awaited, by position."""
    ends = {op.inputs[0]: index for index, op in enumerate(block.ops) if op.opcode == "done" and op.inputs}
    return [
        (index, ends[op.outputs[0]])
        for index, op in enumerate(block.ops)
        if op.opcode in COLLECTIVES and op.outputs and op.outputs[0] in ends
        if setting(op.instruction.attribute_text, "is_sync") != "true"
    ]


def _numbered(windows: list[tuple[int, int]], length: int, numbers: Iterator[int]) -> list[int]:
    regions, covered, number = [0] * length, 0, 0
    for start, end in windows:
        number = number if start < covered else next(numbers)
        for index in range(max(start, covered), end):
            regions[index] = number
        covered = max(covered, end)
    return regions


def hideable(entry: Body) -> set[Op]:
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
            has_company = block in repeated or op.part != "layers"
            if (off_path and has_company) or (beside and (off_path or op.opcode == "collective-permute")):
                found.add(op)
    return found


def prefetched_bytes(entry: Body, hidden: set[Op]) -> dict[Op, int]:
    """Returns the room that each loop over layers needs to hide its traffic: that of one more layer's weights."""
    loops = (op for op in entry.walk() if op.opcode == "while")
    gathers = {loop: [op for op in loop.blocks[1].ops if op in hidden and op.opcode == "all-gather"] for loop in loops}
    return {
        loop: sum(value.shape.bytes for op in ops if op.part == "layers" for value in op.outputs)
        for loop, ops in gathers.items()
    }


def _independent_work(block: Body, heavy: set[Op]) -> Iterator[tuple[Op, bool]]:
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
