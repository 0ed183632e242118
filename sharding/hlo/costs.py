"""What one kernel computes, and what it reads and writes in HBM."""

import math

from .graph import ARITHMETIC, NO_KERNEL, PRODUCTS, SLICES, UPDATES, Op, Value
from .library_kernels import custom_call, declared_bytes, does_nothing
from .matmuls import Arithmetic, convolution, dot
from .syntax import integers

_RESHAPES = frozenset({"bitcast", "reshape"})
_SCAN_WORK = 18  # for each element: XLA scans blocks of 16, then their totals


def launches(op: Op) -> bool:
    """Returns whether the op runs a kernel, rather than only naming or awaiting an array."""
    return op.opcode not in NO_KERNEL and not (op.opcode == "custom-call" and does_nothing(op))


def is_product(op: Op) -> bool:
    """Returns whether the op is one matrix product, plain or as a call to cuBLAS."""
    return op.opcode in ("dot", "ragged-dot") or (op.opcode == "custom-call" and "__cublas" in op.instruction.target)


def is_heavy(op: Op) -> bool:
    """Returns whether the op, or anything in it, is a matmul or attention."""
    if op.opcode == "custom-call":
        return (work := custom_call(op)) is not None and work.kind != "other"
    if op.opcode in PRODUCTS or op.opcode == "attention":
        return True
    return any(map(is_heavy, op.inner)) or any(is_heavy(inner) for block in op.blocks for inner in block.ops)


def arithmetic(op: Op) -> Arithmetic | None:
    """Returns what one run of a kernel computes, or None if it is opaque.

    In a matmul's kernel only the products count, since the rest runs beside them.
    """
    if not op.inner:
        return _single(op)
    parts = [_single(inner) for inner in op.inner if inner.opcode in PRODUCTS or inner.opcode == "custom-call"]
    if heavy := [part for part in parts if part and part.kind != "other"]:
        return max(heavy, key=lambda part: part.flops)._replace(flops=sum(part.flops for part in heavy))
    if None in parts:
        return None
    flops = sum(map(_plain_flops, op.inner)) + sum(part.flops for part in parts if part)
    return Arithmetic("other", flops, _main_dtype(op))


def _single(op: Op) -> Arithmetic | None:
    if op.opcode == "convolution":
        return convolution(op)
    if op.opcode in PRODUCTS:
        return dot(op)
    if op.opcode == "custom-call":
        return custom_call(op)
    return Arithmetic("other", _plain_flops(op), _main_dtype(op))


def _main_dtype(op: Op) -> str:
    largest = max(op.inputs + op.outputs, key=lambda value: value.shape.bytes, default=None)
    return largest.shape.dtype if largest else "f32"


def _plain_flops(op: Op) -> float:
    opcode = op.opcode
    if opcode in ARITHMETIC:
        return op.outputs[0].shape.size * (2 if opcode == "fma" else 1)
    if opcode == "reduce":
        return op.inputs[0].shape.size * len(op.outputs)
    if opcode == "scatter":
        return op.inputs[-1].shape.size
    if opcode in ("reduce-window", "select-and-scatter"):
        window = op.instruction.attributes.get("window", "").partition("size=")[2].partition(" ")[0]
        windows = op.outputs[0] if opcode == "reduce-window" else op.inputs[1]
        # A window as long as an axis that the result keeps is a cumulative sum, which GPUs do as a tree.
        sizes = zip(integers(window), windows.shape.dims, strict=False)
        return windows.shape.size * math.prod(min(size, _SCAN_WORK) if size == kept else size for size, kept in sizes)
    if opcode == "scan":  # as the window above, which is how older versions write it
        shape = op.inputs[0].shape
        return shape.size * min(shape.dims[op.instruction.integers("dimensions")[0]], _SCAN_WORK)
    if opcode == "sort":
        shape = op.inputs[0].shape
        return shape.size * math.log2(max(shape.dims[op.instruction.integers("dimensions")[0]], 1))
    if opcode == "fft":  # 5 N log2 N for a complex transform, and half of it for a real one
        points = max(op.inputs[0].shape.size, op.outputs[0].shape.size)
        real = "RFFT" in op.instruction.attributes["fft_type"]
        return (2.5 if real else 5) * points * math.log2(max(math.prod(op.instruction.integers("fft_length")), 1))
    if opcode == "cholesky":
        return op.inputs[0].shape.size * op.inputs[0].shape.dims[-1] / 3
    if opcode == "triangular-solve":
        return op.inputs[1].shape.size * op.inputs[0].shape.dims[-1]
    return 0


def hbm_bytes(op: Op) -> float:
    """Returns the bytes that one run reads and writes. Slices, gathers and updates in place touch only their part."""
    if op.opcode == "custom-call" and (declared := declared_bytes(op)):
        return declared
    share: dict[Value, float] = {}  # how much of each array is needed
    written = 0.0
    updated = updated_in_place(op)
    for value in results(op):
        if value in updated:
            update = updated[value][1]
            patch = update.inputs[1 if update.opcode == "dynamic-update-slice" else -1]
            written += patch.shape.bytes * (2 if update.opcode == "scatter" else 1) * value.in_hbm
            share.update(dict.fromkeys(update.inputs[len(update.outputs) :], 1.0))
        else:
            written += value.shape.bytes * value.in_hbm
            share[value] = 1.0
    for inner in reversed(op.inner or [op]):
        _pass_demand(inner, share)
    return written + sum(value.shape.bytes * share.get(value, 0) for value in set(op.inputs) if value.in_hbm)


def _pass_demand(op: Op, share: dict[Value, float]) -> None:
    if op.inner:  # one of XLA's own fusions, inside marked attention
        for inner in reversed(op.inner):
            _pass_demand(inner, share)
        return
    outputs = op.outputs
    wanted = (
        share.get(outputs[0], 0) if len(outputs) == 1 else max((share.get(output, 0) for output in outputs), default=0)
    )
    if not wanted:
        return
    for index, value in enumerate(op.inputs):
        part = 1.0 if is_heavy(op) else wanted  # slicing the padding off a product spares none of its operands
        if op.opcode in SLICES and not index:
            part *= outputs[0].shape.size / max(value.shape.size, 1)
        share[value] = min(share.get(value, 0) + part, 1.0)


def results(op: Op) -> list[Value]:
    """Returns a kernel's outputs, less the scratch space that a library call returns last."""
    if len(op.outputs) < 2:
        return op.outputs
    last = op.outputs[-1]
    from_library = last.producer is not None and last.producer.instruction.target.startswith(("__", "te_"))
    raw_bytes = last.shape.dtype in ("s8", "u8") and len(last.shape.dims) == 1
    return op.outputs[:-1] if from_library and raw_bytes else op.outputs


def updated_in_place(op: Op) -> dict[Value, tuple[Value, Op]]:
    """Returns, for each output that is an input with a part overwritten, that input and the op that does it."""
    inside = op.inner or [op]
    if not any(inner.opcode in UPDATES for inner in inside):
        return {}
    members, found = set(inside), {}
    for output in op.outputs:
        value = _before_reshapes(output, members)
        if (update := value.producer) and update in members and update.opcode in UPDATES:
            target = _before_reshapes(update.inputs[update.outputs.index(value)], members)
            if target in op.inputs:
                found[output] = (target, update)
    return found


def _before_reshapes(value: Value, members: set[Op]) -> Value:
    while value.producer and value.producer in members and value.producer.opcode in _RESHAPES:
        value = value.producer.inputs[0]
    return value
