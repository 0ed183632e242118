"""An order for the kernels of a module that has no schedule yet.

The text lists ops depth first from the results, which puts off a layer's weight gradient until the whole backward
pass is over. XLA's scheduler saves memory, and so does this: a kernel runs as soon as it frees as much as it takes.
"""

from sharding.hlo.graph import ALIASES, Block, Op, Value


def order_for_memory(block: Block, held: set[Value]) -> None:
    """`held` stays in memory whatever the order."""
    block.ops = _Scheduler(block, held).run()
    for op in block.ops:
        for inner in op.blocks:
            order_for_memory(inner, set())


class _Scheduler:
    def __init__(self, block: Block, held: set[Value]) -> None:
        self.ops, self.users = block.ops, block.users()
        self.buffer: dict[Value, Value] = {}  # of the values that are another's under a new name
        self.readers: dict[Value, dict[Op, None]] = {}  # of each buffer, that have yet to run
        self.waiting: dict[Op, int] = {}  # operands that are not computed yet
        made: set[Value] = set()
        for op in block.ops:
            self.waiting[op] = sum(value in made for value in op.inputs)
            made.update(op.outputs)
            if op.opcode in ALIASES:
                self.buffer.update(zip(op.outputs, self._buffers(op.inputs), strict=False))
            else:
                for buffer in self._buffers(op.inputs):
                    self.readers.setdefault(buffer, {})[op] = None
        self.held = held | set(self._buffers(block.outputs))

    def _buffers(self, values: list[Value]) -> list[Value]:
        return [self.buffer.get(value, value) for value in values]

    def run(self) -> list[Op]:
        order: dict[Op, None] = {}
        for due in self.ops:
            candidates = [due]
            while candidates:
                op = candidates.pop()
                if op not in order and (op is due or (not self.waiting[op] and self._saves_memory(op))):
                    order[op] = None
                    candidates += self._finish(op)
        return list(order)

    def _saves_memory(self, op: Op) -> bool:
        if op.opcode in ALIASES:
            return True
        last_read = (each for each in set(self._buffers(op.inputs)) - self.held if len(self.readers[each]) == 1)
        return sum(value.shape.bytes for value in last_read) >= sum(value.shape.bytes for value in op.outputs)

    def _finish(self, op: Op) -> list[Op]:
        """Returns the ops whose turn may have come."""
        next_up: list[Op] = []
        for buffer in self._buffers(op.inputs) if op.opcode not in ALIASES else ():
            readers = self.readers[buffer]
            readers.pop(op, None)
            if len(readers) == 1:
                next_up += readers
        for value in op.outputs:
            for user in self.users.get(value, ()):
                self.waiting[user] -= 1
                next_up.append(user)
        return next_up
