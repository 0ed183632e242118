"""Plain-JAX blockwise attention, marked by the scope `fused_attention[keep=0.5]`, as the fused kernel that GPUs run."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache

from .costs import arithmetic, is_heavy, results
from .graph import COLLECTIVES, MOVES, Body, Op, Value, downstream, drop_dead_code, in_dataflow_order, kernel_of
from .matmuls import Arithmetic

_SCOPE = re.compile(r"(?<!\w)fused_attention\[keep=(\d*\.?\d+(?:e-?\d{1,2})?)\.?\]")
_ATTEMPT = re.compile(r"(?<!\w)fused_attention(?!\w)(?:\[[^\]]{0,40}\])?")
_STORES_SCORES = (
    "A fused attention hands its scores on, so they count as stored: memory and time are far above a flash kernel's. "
    "If its sequence is split over devices, which cuDNN refuses, gather the keys and values inside a shard_map. If it "
    "is a bare scope under autodiff, call `meshlens.fused_attention`."
)


@lru_cache(maxsize=4096)
def _keep(scope: str) -> float | None:
    """The share of query-key pairs that the mask leaves; None outside the scope, or if it is no share."""
    match = _SCOPE.search(scope)
    return float(match[1]) if match and 0 < float(match[1]) <= 1 else None


def has_marked_attention(entry: Body) -> bool:
    """Returns whether any op lies in a `fused_attention[keep=...]` scope."""
    return any(_keep(op.scope) is not None for op in entry.walk())


def fuse_attention(entry: Body) -> None:
    """Replaces the ops of each marked scope with one `attention` op, which keeps its scores to itself."""
    # A fused kernel works out its mask as it goes. JAX and XLA hoist ours out of the scope, even out of the layers.
    products = [value for op in entry.walk() if not op.blocks and is_heavy(op) for value in op.outputs]
    data = downstream(entry, products + [value for value in entry.inputs if value.shape.dtype[0] in "fbc"])
    _fuse_stretches(entry, data)
    for op in entry.walk():
        if op.opcode == "attention":
            op.inputs = [value for value in op.inputs if value in data]
    drop_dead_code(entry)
    for block in entry.nested():
        block.ops = in_dataflow_order(block.ops)


def _fuse_stretches(block: Body, data: set[Value]) -> None:
    """Replaces each stretch of the scope that no collective or other work interrupts with one op."""
    marked = (op for op in block.ops if _keep(op.scope) is not None and not _communicates(op))
    inside = {op for op in marked if not data.isdisjoint(op.outputs)}  # masks and constants serve several stretches
    for op in block.ops:
        for inner in op.blocks if op not in inside else ():
            _fuse_stretches(inner, data)
    if not inside:
        return
    users, returned = block.users(), set(block.outputs)
    replaced: dict[Op, Op | None] = {}
    for members in _stretches(block, inside, users):
        if heavy := [op for op in members if is_heavy(op)]:
            own = set(members)
            made = (value for op in members for value in op.outputs)
            outputs = [value for value in made if value in returned or not own.issuperset(users.get(value, ()))]
            replaced.update(dict.fromkeys(members))
            replaced[heavy[-1]] = kernel_of("attention", members, outputs, heavy[-1])
    block.ops = [kept for op in block.ops if (kept := replaced.get(op, op))]


def _communicates(op: Op) -> bool:
    if op.opcode in COLLECTIVES or op.opcode in MOVES or op.opcode == "done":
        return True
    return any(_communicates(inner) for block in op.blocks for inner in block.ops)


def _stretches(block: Body, inside: set[Op], users: dict[Value, list[Op]]) -> list[list[Op]]:
    """Ops of the scope, by how often the data has left the scope, been sent or changed phase on its way to them."""
    level: dict[Op, int] = {}
    maker = {value: op for op in block.ops for value in op.outputs}
    for op in block.ops:
        sources = [maker[value] for value in op.inputs if value in maker]
        leaving = [source in inside and (op not in inside or source.phase != op.phase) for source in sources]
        reached = max((level[source] + leaves for source, leaves in zip(sources, leaving, strict=True)), default=0)
        level[op] = reached + (op.opcode in COLLECTIVES)
    keys: dict[Op, tuple[int, str, float | None]] = {}
    for op in reversed(block.ops):
        if op in inside:
            # Work that only prepares one stretch's operands belongs to it, however early it could run.
            wanted = {keys.get(user) for value in op.outputs for user in users.get(value, ())}
            own = (level[op], op.phase, _keep(op.scope))
            later = wanted.pop() if len(wanted) == 1 else None
            # So does a product that makes scores, which would otherwise be stored on their way there.
            keys[op] = later if later and (not is_heavy(op) or (later[1:] == own[1:] and _grows(op))) else own
    stretches: dict[tuple[int, str, float | None], list[Op]] = {}
    for op in block.ops:
        if op in inside:
            stretches.setdefault(keys[op], []).append(op)
    return list(stretches.values())


def _grows(op: Op) -> bool:
    return _largest(results(op)) > _largest(op.inputs)


def _largest(values: list[Value]) -> int:
    return max((value.shape.size for value in values), default=0)


def attention_arithmetic(op: Op) -> Arithmetic:
    """Returns the arithmetic of an `attention` op: its products, times the share that its mask leaves."""
    keep = _keep(op.scope) or 0
    flops = sum(work.flops * runs for work, runs in _products(op.inner, 1)) * keep
    first = next(inner for inner in op.inner if is_heavy(inner))
    scores, runs = next(_products([first], 1))
    if not scores.shape or not scores.flops:
        return Arithmetic("attention", flops, scores.dtype)
    # The first product gives a block of scores. Of what its loop takes in, the smallest matrices are the keys.
    heads, rows, columns, width = scores.shape
    operands = [value.shape for value in first.inputs if value.shape.dtype == scores.dtype]
    # Values can be narrower than keys, as in latent attention. Only a fusion that flattens both hides the width.
    wide = [shape for shape in operands if width in shape.dims] or operands
    sizes = [shape.size // (heads * width) for shape in wide]
    keys = min((size for size in sizes if size >= min(rows, columns)), default=columns)
    queries = max(rows * columns * runs // keys, 1)
    # A window shortens the keys that each query passes over; a causal mask alone leaves the full length.
    return Arithmetic("attention", flops, scores.dtype, (heads, queries, math.ceil(keys * min(2 * keep, 1)), width))


def attention_note(kernel: Op) -> str | None:
    """Returns why a kernel that was marked as fused attention is not priced as a flash kernel, or None."""
    if kernel.opcode == "attention":
        return _STORES_SCORES if _stores_scores(kernel) else None
    attempt = _ATTEMPT.search(kernel.scope) if "fused_attention" in kernel.scope else None
    if not attempt or _keep(kernel.scope) is not None:
        return None
    return (
        f"The scope {attempt[0]} is not fused, so its scores count as stored. Call `meshlens.fused_attention`, or "
        "write the share of pairs that the mask leaves as a decimal above 0 and up to 1: fused_attention[keep=0.5]."
    )


def _stores_scores(kernel: Op) -> bool:
    """Whether a result is as large as the first product's, and larger than any operand."""
    scores, runs = next(_products(kernel.inner, 1))
    if not scores.shape:
        return False
    return _grows(kernel) and _largest(kernel.outputs) >= math.prod(scores.shape[:3]) * runs


def _products(ops: list[Op], runs: int) -> Iterator[tuple[Arithmetic, int]]:
    for op in ops:
        if op.opcode == "while":
            yield from _products(op.blocks[1].ops, runs * (1 if op.trips is None else op.trips))
        elif op.blocks:
            branches = [list(_products(block.ops, runs)) for block in op.blocks]
            yield from max(branches, key=lambda branch: sum(work.flops * count for work, count in branch))
        elif is_heavy(op) and (work := arithmetic(op)):
            yield work, runs
