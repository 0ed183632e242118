"""Peak memory, from when each buffer is first written and last read."""

import itertools
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal

from meshlens.roofline.ledger import Phase

from .costs import is_heavy, updated_in_place
from .dataflow import donations
from .graph import ALIASES, Body, Op, Value, condition_work
from .module import Module
from .syntax import Shape

_REPEATABLE = frozenset({"fusion", "dot", "convolution"})
_MAX_ROUNDS = 64  # of rematerialization, each at the peak that the last one left
_REARRANGEMENTS = frozenset({"copy", "transpose", "bitcast", "reshape"})


@dataclass(frozen=True, kw_only=True)
class Buffer:
    """An array in GPU memory, from when it is written until it is last read."""

    bytes: int
    shape: Shape
    part: Literal["arguments", "outputs", "temporaries"]
    start: int  # on a timeline of the whole step, in which a loop's body stands once
    end: int  # inclusive
    name: str  # an argument's path in its pytree; otherwise the instruction that writes it
    scope: str = ""
    phase: Phase = "forward"
    where: str = ""
    parameter: int | None = None


@dataclass(eq=False, slots=True)
class _Lifetime:
    value: Value
    maker: Op | None  # none for an argument
    start: int
    end: int
    writable: bool = True
    reads: list[int] = field(default_factory=list)
    # Where running its maker again would give it back: the body that it serves alone, and the maker's operands.
    block: Body | None = None
    sources: "list[_Lifetime]" = field(default_factory=list)


class _Timeline:
    """The whole program as one sequence, in which a loop's body stands once. Op t reads at 2t and writes at 2t + 1."""

    def __init__(self, shared: set[Value], prefetched_bytes: dict[Op, int], tpu: bool) -> None:
        self.tpu = tpu
        self.prefetched_bytes = prefetched_bytes
        self.shared = shared  # arrays whose last reader has other results too, and so cannot overwrite them
        self.lifetimes: list[_Lifetime] = []
        self.home: dict[Value, _Lifetime] = {}
        self.now = 0
        self.block: Body | None = None

    def allocate(self, value: Value, maker: Op | None, start: int) -> _Lifetime:
        self.home[value] = lifetime = _Lifetime(value, maker, start, self.now + 1)
        self.lifetimes.append(lifetime)
        return lifetime

    def hold(self, values: list[Value], until: int) -> None:
        for value in values:
            if lifetime := self.home.get(value):
                lifetime.end = max(lifetime.end, until)
                lifetime.reads.append(until)
                if lifetime.block is not self.block:
                    lifetime.block = None

    def run(self, block: Body) -> None:
        last_use, outer, self.block = _last_uses(block), self.block, block
        for index, op in enumerate(block.ops):
            self.now += 2
            if op.opcode in ALIASES:
                self.hold(op.inputs, self.now)
                self.home.update(
                    (new, self.home[old]) for old, new in zip(op.inputs, op.outputs, strict=False) if old in self.home
                )
            elif op.opcode == "while":
                self._loop(op, {value for value in op.inputs if last_use[value] == index})
            elif op.blocks:
                self._branches(op)
            else:
                self._kernel(op, {value for value in op.inputs if last_use[value] == index})
        self.block = outer
        self.hold(block.outputs, self.now + 1)

    def _kernel(self, op: Op, dying: set[Value]) -> None:
        """A result takes the place of an operand that it updates, or that is read for the last time in step with it."""
        updated = updated_in_place(op)
        in_step = op.opcode == "all-reduce" or (op.opcode == "fusion" and _runs_in_place(op, self.tpu))
        free = dying - self.shared if in_step else set()
        spare = [value for value in op.inputs if value in free and self._writable(value)]
        replaced = set()
        for value in op.outputs:
            if value in updated and updated[value][0] in dying and self._writable(updated[value][0]):
                self.home[value] = self.home[updated[value][0]]
                self.home[value].block = None
                continue
            twin = next((old for old in spare if old not in replaced and _same_room(old, value)), None)
            replaced.add(twin)
            original = self.home.get(_copied_from(op, value))
            maker = (original and original.maker) or op  # a copy in another layout is still the same array
            lifetime = self.allocate(value, maker, self.now + bool(twin))
            lifetime.writable = op.opcode != "constant"
            if maker is op and op.opcode in _REPEATABLE:
                lifetime.block, lifetime.sources = self.block, [self.home[old] for old in op.inputs if old in self.home]
        self.hold([value for value in op.inputs if value in replaced], self.now)
        self.hold([value for value in op.inputs if value not in replaced], self.now + 1)

    def _writable(self, value: Value) -> bool:
        return value in self.home and self.home[value].writable

    def _loop(self, op: Op, dying: set[Value]) -> None:
        """The state is updated in place. A start value that is needed again is copied first."""
        body = op.blocks[1]
        taken = set()
        self.hold(op.inputs, self.now - 1)
        for start, before, after in zip(op.inputs, body.inputs, body.outputs, strict=True):
            lifetime = self.home.get(start) if start.on_host == before.on_host else None
            if lifetime and (after is before or (start in dying and lifetime.writable and lifetime not in taken)):
                self.home[before] = lifetime
                taken.add(lifetime)
            else:
                self.allocate(before, lifetime.maker or op if lifetime else op, self.now)
        if (test := condition_work(op)).ops:
            self.home.update((new, self.home[old]) for old, new in zip(body.inputs, test.inputs, strict=True))
            self.run(Body(test.inputs, test.ops, test.inputs))  # the state outlives the test
        entered = self.now
        self.run(body)
        if size := self.prefetched_bytes.get(op):
            self.allocate(Value(Shape("u8", (size,))), op, entered)
        self.home.update(
            (new, self.home[old]) for old, new in zip(body.outputs, op.outputs, strict=True) if old in self.home
        )

    def _branches(self, op: Op) -> None:
        inputs = (value for block in op.blocks for value in block.inputs)
        self.home.update(
            (new, self.home[old]) for old, new in zip(op.inputs[1:], inputs, strict=True) if old in self.home
        )
        for block in op.blocks:
            self.run(block)
        self.now += 2
        for value in op.outputs:
            self.allocate(value, op, self.now)


def _last_uses(block: Body) -> dict[Value, int]:
    """The index of the last op that reads each value's buffer, under any of its names."""
    original: dict[Value, Value] = {}
    last: dict[Value, int] = {}
    for index, op in enumerate(block.ops):
        for value in op.inputs:
            last[original.get(value, value)] = index
        if op.opcode in ALIASES:
            original.update((new, original.get(old, old)) for old, new in zip(op.inputs, op.outputs, strict=False))
    last.update((original.get(value, value), len(block.ops)) for value in block.outputs)
    return last | {value: last[first] for value, first in original.items()}


def _copied_from(kernel: Op, value: Value) -> Value:
    """The operand that a result only rearranges, if it does."""
    members = kernel.inner or [kernel]
    while (op := value.producer) and op.opcode in _REARRANGEMENTS and op in members:
        value = op.inputs[0]
    return value


def _runs_in_place(kernel: Op, tpu: bool) -> bool:
    """On GPUs, XLA's memory analysis shows new buffers for a kernel with several results."""
    if kernel.inner[0].opcode == "dot" and kernel.inner[-1].opcode == "add":  # cuBLAS adds to a running sum
        return True
    moves = ("transpose", "reverse", "gather", "dot", "custom-call")
    return (tpu or len(kernel.outputs) == 1) and not any(op.opcode in moves for op in kernel.inner)


def _summed_twice(entry: Body) -> set[Value]:
    """The matmul results that several reductions read, as a loss reads its logits.

    XLA moves one of those into the kernel that makes the gradient, which then no longer runs in place.
    """
    sums = (
        op for op in entry.walk() if len(op.outputs) > 1 and sum(inner.opcode == "reduce" for inner in op.inner) > 1
    )
    return {value for op in sums for value in op.inputs if value.producer and value.producer.opcode == "dot"}


def _same_room(old: Value, new: Value) -> bool:
    return old.shape.size == new.shape.size and old.shape.bytes == new.shape.bytes


class PeakMemory:
    """What the GPU and the host hold in the course of a step.

    `prefetched_bytes` is the room that a loop keeps for weights that are on their way, which no op of `entry` writes.
    """

    def __init__(
        self, module: Module, entry: Body, prefetched_bytes: dict[Op, int] | None = None, tpu: bool = False
    ) -> None:
        owners = [parameter for parameter in module.entry.parameters for _ in parameter.shape.leaves]
        self._module, self._arguments = module, dict(zip(entry.inputs, owners, strict=True))
        donated = donations(module, entry)
        timeline = _Timeline(set() if module.scheduled or tpu else _summed_twice(entry), prefetched_bytes or {}, tpu)
        for value in entry.inputs:
            timeline.allocate(value, None, 0).writable = value in donated
        timeline.run(entry)
        timeline.hold(entry.inputs, timeline.now + 1)
        reused = {timeline.home.get(output) for output in donated.values()}
        own = [
            lifetime for lifetime in timeline.lifetimes if lifetime.value in self._arguments or lifetime not in reused
        ]
        self._outputs = {timeline.home[value].value for value in entry.outputs if value in timeline.home}
        self._on_gpu = [lifetime for lifetime in own if lifetime.value.in_hbm and lifetime.value.shape.bytes]
        self.host_bytes = sum(
            lifetime.value.shape.bytes
            for lifetime in _at_peak([lifetime for lifetime in own if lifetime.value.on_host])
        )

    def rematerialize(self, limit_bytes: float) -> list[Op]:
        """Lowers the peak to `limit_bytes` as XLA's rematerialization does, and returns the kernels to run again.

        An array that lies idle at the peak is dropped and computed again before its next use, if its operands are
        held anyway. Elementwise kernels go before matmuls. If that cannot reach the limit, nothing changes.
        """
        copies = {old: replace(old, reads=list(old.reads)) for old in self._on_gpu}
        for lifetime in copies.values():
            lifetime.sources = [copies.get(source, source) for source in lifetime.sources]
        lifetimes = list(copies.values())
        repeated: list[Op] = []
        later: dict[_Lifetime, _Lifetime] = {}
        for _ in range(_MAX_ROUNDS):
            time, excess = _peak_time(lifetimes), _bytes(_at_peak(lifetimes)) - limit_bytes
            if excess <= 0:
                self._on_gpu = lifetimes
                vars(self).pop("peak", None)
                return repeated
            idle = [old for old in _at_peak(lifetimes) if old.block and old.start < time - 1 < old.end - 2]
            before = len(repeated)
            for old in sorted(idle, key=lambda old: (is_heavy(old.maker), -old.value.shape.bytes)):  # type: ignore[arg-type]
                if excess > 0 and old.maker and (again := _dropped(old, time, later)):
                    lifetimes.append(again)
                    repeated.append(old.maker)
                    excess -= old.value.shape.bytes
            if len(repeated) == before:
                break
        return []

    def buffers(self) -> tuple[Buffer, ...]:
        """Returns every buffer on the GPU, in the order in which they are written."""
        return tuple(map(self._describe, self._on_gpu))

    @cached_property
    def peak(self) -> tuple[Buffer, ...]:
        """Returns the buffers on the GPU when it holds the most, largest first."""
        return tuple(sorted(map(self._describe, _at_peak(self._on_gpu)), key=lambda buffer: -buffer.bytes))

    @property
    def peak_bytes(self) -> int:
        """Returns the most that the GPU holds at once."""
        return sum(buffer.bytes for buffer in self.peak)

    def freed_without(self, arrays: set[Value]) -> int:
        """Returns the bytes by which the peak would fall if `arrays` took no room."""
        others = [lifetime for lifetime in self._on_gpu if lifetime.value not in arrays]
        now, then = (sum(lifetime.value.shape.bytes for lifetime in _at_peak(live)) for live in (self._on_gpu, others))
        return now - then

    def _describe(self, lifetime: _Lifetime) -> Buffer:
        shape, op = lifetime.value.shape, lifetime.maker
        buffer = partial(Buffer, bytes=shape.bytes, shape=shape, start=lifetime.start, end=lifetime.end)
        if op is None:
            parameter = self._arguments[lifetime.value]
            return buffer(part="arguments", name=parameter.op_name or parameter.name, parameter=int(parameter.literal))
        return buffer(
            part="outputs" if lifetime.value in self._outputs else "temporaries",
            name=op.instruction.name,
            scope=op.scope,
            phase=op.phase,
            where=self._module.where(op.source),
        )


def _dropped(old: _Lifetime, time: int, later: dict[_Lifetime, _Lifetime]) -> _Lifetime | None:
    """Ends `old` before `time`, and returns its second life, if it is idle then and its operands can be had later."""

    def latest(source: _Lifetime) -> _Lifetime:
        return latest(later[source]) if source in later and source.end < time else source

    def keep(source: _Lifetime, until: int) -> None:
        source.reads.append(until)
        source.end = max(source.end, until)
        if source.start >= until:  # it was dropped too, and must come back sooner
            source.start = until - 1
            for operand in source.sources:
                keep(latest(operand), until - 1)

    sources = list(map(latest, old.sources))
    extended = _bytes([source for source in sources if source.end < time])
    if any(abs(read - time) <= 1 for read in old.reads) or extended > old.value.shape.bytes / 8:
        return None
    to_come = [read for read in old.reads if read > time]
    later[old] = again = replace(old, start=min(to_come) - 1, reads=to_come, sources=sources)
    old.reads = [read for read in old.reads if read < time]
    old.end = max(old.reads, default=old.start)
    for source in sources:
        keep(source, again.start)
    return again


def _bytes(lifetimes: list[_Lifetime]) -> int:
    return sum(lifetime.value.shape.bytes for lifetime in lifetimes)


def _peak_time(lifetimes: list[_Lifetime]) -> int:
    change = [0] * (max((lifetime.end for lifetime in lifetimes), default=0) + 2)
    for lifetime in lifetimes:
        change[lifetime.start] += lifetime.value.shape.bytes
        change[lifetime.end + 1] -= lifetime.value.shape.bytes
    held = list(itertools.accumulate(change))
    return held.index(max(held))


def _at_peak(lifetimes: list[_Lifetime]) -> list[_Lifetime]:
    time = _peak_time(lifetimes)
    return [lifetime for lifetime in lifetimes if lifetime.start <= time <= lifetime.end]
