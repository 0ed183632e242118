"""Arrays that live in host memory, and the copies to and from them."""

from sharding.hlo.graph import ALIASES, MOVES, Block, Op, Value, bindings, reachable

_REARRANGE = frozenset({"reshape", "transpose", "slice", "dynamic-slice", "dynamic-update-slice"})


def place_on_host(entry: Block) -> None:
    """Before the compiler assigns memory spaces, all between a move to the host and the move back is on the host."""
    moves = [op for op in entry.walk() if op.opcode in MOVES]
    if not moves:
        return
    onward: dict[Value, list[Value]] = {}
    for op in entry.walk():
        for source, target in _carried(op):
            onward.setdefault(source, []).append(target)
            if op.opcode == "dynamic-update-slice" or op.blocks:  # the buffer that is filled is there too
                onward.setdefault(target, []).append(source)
    sent = [op.outputs[0] for op in moves if op.opcode == "to-host"]
    for value in reachable(sent + [value for value in entry.inputs if value.on_host], onward):
        value.on_host = True
    for op in moves:
        # JAX also marks as moved what is on the device already.
        if op.inputs[0].on_host == (op.opcode == "to-host"):
            op.opcode = "bitcast"


def _carried(op: Op) -> list[tuple[Value, Value]]:
    if op.opcode in _REARRANGE:
        sources = op.inputs[: 2 if op.opcode == "dynamic-update-slice" else 1]
        return [(source, op.outputs[0]) for source in sources]
    return list(zip(op.inputs, op.outputs, strict=False) if op.opcode in ALIASES else bindings(op))


def transferred_bytes(op: Op) -> int:
    """What the op copies between the GPU and the host."""
    if op.opcode in ALIASES or op.blocks:
        return 0
    total = 0
    for inner in op.inner or [op]:
        if inner.opcode == "dynamic-update-slice":
            source, target = inner.inputs[1], inner.outputs[0]
            total += source.shape.bytes * (source.on_host != target.on_host)
        elif inner.opcode in MOVES or inner.opcode in ("copy", "dynamic-slice", "slice"):
            source, target = inner.inputs[0], inner.outputs[0]
            total += target.shape.bytes * (source.on_host != target.on_host)
    return total
