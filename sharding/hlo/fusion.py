"""A model of how XLA's GPU compiler fuses operations into kernels, for modules that it has not fused."""

import re
from collections import Counter
from collections.abc import Sequence

from .costs import is_heavy, is_product
from .graph import (
    ARITHMETIC,
    CASTS,
    COLLECTIVES,
    SLICES,
    UPDATES,
    Body,
    Op,
    Value,
    in_dataflow_order,
    kernel_of,
)
from .rewrites import accumulations, reducer
from .syntax import bits

_SCOPE = re.compile(r"(?<![^/(])fused_operand(?![^/)])")
_OPERAND_VIEWS = frozenset({"reshape", "bitcast", "transpose", "copy"})  # the partitioner adds some with no scope
_VIEWS = frozenset({"reshape", "bitcast", "transpose"})  # a choice of layout makes these free
_INLINED = (
    ARITHMETIC
    | SLICES
    | _VIEWS
    | CASTS
    | {"broadcast", "iota", "constant", "concatenate", "pad", "reverse", "partition-id", "replica-id"}
)
# These take in their operands' work, but their own results are stored.
_ROOTS = UPDATES | {"reduce", "reduce-window", "scan", "rng-bit-generator", "rng"}
_FUSIBLE = _INLINED | _ROOTS
_MAX_SOURCES = 96  # XLA's limit on a kernel's operands
_MAX_WIDENING_OPS = 24
_WIDENING = 0.7  # the most of an operand's bytes that its narrow form and its scales take
_MAX_ROW = 16384  # elements
_MAX_COPIES = 8  # of one op, in different kernels
_MAX_EMITTED = 15  # XLA's limit on how often one kernel computes an op, each time at another index
_REINDEXING = SLICES | {"pad", "concatenate", "reverse"}
_Indexings = dict[tuple[Op, Op], int]  # by a kernel and the op in it that chooses an index, in how many ways it does


# Work under the scope `fused_operand`, as a part of the matmul or attention kernel that uses its result.
#
# Serving kernels read one layer of a stack where it lies, and widen a narrow format in their registers.


def _widening(block: Body, maker: dict[Value, Op], any_expansion: bool) -> set[Op]:
    """The elementwise ops that make a matmul's operand from far fewer bytes, as when they widen int8 weights.

    Triton's matmuls take in only that. With `any_expansion`, as on a TPU, so goes a one-hot matrix and the like.
    """
    found: set[Op] = set()
    for product in filter(is_product, block.ops):
        for operand in product.inputs[:2]:
            ops: set[Op] = set()
            sources, waiting = set(), [operand]
            while waiting and len(ops) < _MAX_WIDENING_OPS:
                op = None if _is_narrow(value := waiting.pop()) else maker.get(value)
                if not op or any(inner.opcode not in _INLINED for inner in op.inner or [op]):
                    sources.add(value)
                elif op not in ops:
                    ops.add(op)
                    waiting += op.inputs
            narrow = {value for value in sources if _is_narrow(value) and value.shape.size >= operand.shape.size / 2}
            read = sum(min(value.shape.size, operand.shape.size) * bits(value.shape.dtype) / 8 for value in sources)
            if not waiting and (narrow or any_expansion) and read <= _WIDENING * operand.shape.bytes:
                found |= ops
    return found


def _is_narrow(value: Value) -> bool:
    return value.shape.dtype != "pred" and bits(value.shape.dtype) <= 8


def fuse_operands(block: Body, widens: bool = False, any_expansion: bool = False) -> None:
    """Moves the work under the scope `fused_operand` into each kernel that multiplies its result.

    With `widens`, the work that widens a narrow operand moves too. `any_expansion` is as in `_widening`.
    """
    maker = {value: op for op in block.ops for value in op.outputs}
    marked = _widening(block, maker, any_expansion) if widens else set()
    for op in block.ops:
        views_marked = op.opcode in _OPERAND_VIEWS and maker.get(op.inputs[0]) in marked
        if views_marked or (_SCOPE.search(op.scope) and not (op.blocks or op.opcode in COLLECTIVES or is_heavy(op))):
            marked.add(op)
    if not marked:
        return
    position = {op: index for index, op in enumerate(block.ops)}

    def with_operands(kernel: Op) -> Op:
        found: set[Op] = set()
        stack = [kernel]
        while stack:
            makers = {maker.get(value) for value in stack.pop().inputs}
            stack += (new := marked.intersection(makers) - found)
            found |= new
        if not found:
            return kernel
        inner = [inner for op in (*sorted(found, key=position.__getitem__), kernel) for inner in op.inner or [op]]
        fused = kernel_of("attention" if kernel.opcode == "attention" else "fusion", inner, kernel.outputs, kernel)
        read = {value for op in (kernel, *found) for value in op.inputs}  # attention has dropped its masks
        fused.inputs = [value for value in fused.inputs if value in read]
        return fused

    needed, kept = set(block.outputs), []
    for op in reversed(block.ops):
        if op not in marked or not needed.isdisjoint(op.outputs):
            kept.append(with_operands(op) if is_heavy(op) and not op.blocks else op)
            needed.update(kept[-1].inputs)
    block.ops = kept[::-1]


# A model of how XLA's GPU compiler groups ops into kernels, for modules that it has not fused yet.
#
# Cheap ops are computed inside the kernels that use them, several times over when that moves fewer bytes than storing
# them once. Kernels over the same index space then merge, when they share an array and nothing has to run between them.


def fuse(block: Body) -> None:
    """Replaces the cheap ops of `block`, and of the bodies inside it, with the `fusion` kernels that would run them."""
    for op in block.ops:
        if op.opcode == "while":
            _accumulate_in_matmuls(op)
        for inner in op.blocks:
            fuse(inner)
    fusible = {op for op in block.ops if op.opcode in _FUSIBLE and not any(value.on_host for value in op.outputs)}
    users = block.users()
    for op in block.ops:
        if op.opcode == "scan":  # a cumulative sum has no use for its last carry
            op.outputs = [value for value in op.outputs if value in users or value in block.outputs] or op.outputs
    stored = _must_be_stored(block, fusible)
    _store_what_is_dear(block, fusible, stored, users)
    kernels = _kernels(block, fusible, stored)
    block.ops = in_dataflow_order(_merge(kernels))
    read = {*block.outputs, *(value for op in block.ops for value in op.inputs)}
    for op in set(block.ops).difference(kernels):  # what a merged kernel only hands on within itself is never stored
        op.outputs = [value for value in op.outputs if value in read] or op.outputs


def _accumulate_in_matmuls(loop: Op) -> None:
    """cuBLAS adds its product to a loop's running sum itself, in place."""
    body = loop.blocks[1]
    users, maker = body.users(), {value: op for op in body.ops for value in op.outputs}
    for slot, term in accumulations(loop).items():
        chain = users[term][:1]
        while (op := maker.get(term)) and len(users[term]) == 1 and term not in body.outputs:
            chain.insert(0, op)
            if op.opcode == "dot":
                kernel = kernel_of("fusion", chain, [body.outputs[slot]], op)
                body.ops = [kernel if old is chain[-1] else old for old in body.ops if old not in chain[:-1]]
            if op.opcode not in _VIEWS and op.opcode != "convert":
                break
            term = op.inputs[0]


def _must_be_stored(block: Body, fusible: set[Op]) -> set[Op]:
    needed = set(block.outputs)
    stored = set()
    for op in reversed(block.ops):
        if op not in fusible:
            needed.update(op.inputs)
        elif op.opcode in _ROOTS or op.outputs[0] in needed:
            stored.add(op)
            if op.opcode in UPDATES or op.opcode in _VIEWS:
                needed.add(op.inputs[0])
    return stored


def _store_what_is_dear(block: Body, fusible: set[Op], stored: set[Op], users: dict[Value, list[Op]]) -> None:
    """Adds to `stored` the ops that several kernels need, and whose operands cost more to read again than they do."""
    homes: dict[Op, set[Op]] = {}
    emitted: dict[Op, _Indexings] = {}
    for op in reversed(block.ops):
        if op in stored:
            homes[op], emitted[op] = {op}, {(op, op): 1}
        elif op in fusible:
            wanted = [homes[user] for user in users.get(op.outputs[0], ())]
            homes[op] = wanted[0] if len(wanted) == 1 else set().union(*wanted)
            emitted[op] = _indexings(users.get(op.outputs[0], ()), emitted)
            repeats = max(_by_kernel(emitted[op]).values(), default=0) if len(users.get(op.outputs[0], ())) > 1 else 0
            if (len(homes[op]) > _MAX_COPIES or repeats > _MAX_EMITTED) and op.inputs and not _is_broadcast(op):
                stored.add(op)
                homes[op], emitted[op] = {op}, {(op, op): 1}
    reads: dict[Value, dict[Value, float]] = {}  # what computing a value reads from memory
    for op in block.ops:
        if op not in fusible or op in stored:
            continue
        result = op.outputs[0]
        sources: dict[Value, float] = {}
        for value in op.inputs:
            sources.update(reads.get(value, {value: value.shape.bytes}))
        if op.opcode in SLICES:
            part = min(result.shape.size / max(op.inputs[0].shape.size, 1), 1)
            sources = {value: size * part for value, size in sources.items()}
        copies, read = len(homes[op]), sum(sources.values())
        forks = len(users.get(result, ())) > 1
        if len(sources) > _MAX_SOURCES or (forks and copies * read > read + (1 + copies) * result.shape.bytes):
            stored.add(op)
        else:
            reads[result] = sources


def _indexings(users: Sequence[Op], emitted: dict[Op, _Indexings]) -> _Indexings:
    """An elementwise user reads an op at its own index. A slice, a pad or the like reads it at another."""
    if len(users) == 1 and users[0].opcode not in _REINDEXING:
        return emitted[users[0]]
    found: _Indexings = {}
    for user in users:
        found |= (
            {(kernel, user): ways for kernel, ways in _by_kernel(emitted[user]).items()}
            if user.opcode in _REINDEXING
            else emitted[user]
        )
    return found


def _by_kernel(indexings: _Indexings) -> Counter[Op]:
    ways: Counter[Op] = Counter()
    for (kernel, _), count in indexings.items():
        ways[kernel] += count
    return ways


def _is_broadcast(op: Op) -> bool:
    """Whether the op only repeats a smaller array, such as a mask, in whatever shape."""
    while op.opcode in _VIEWS and op.inputs[0].producer:
        op = op.inputs[0].producer
    return op.opcode == "broadcast"


def _kernels(block: Body, fusible: set[Op], stored: set[Op]) -> list[Op]:
    position = {op: index for index, op in enumerate(block.ops)}
    inlined = {op.outputs[0]: op for op in fusible - stored}
    kernels = []
    for op in block.ops:
        if op not in fusible or (op in stored and op.opcode == "constant"):
            kernels.append(op)
        elif op in stored and op.opcode in _VIEWS and op.inputs[0] not in inlined:
            op.opcode = "bitcast"
            kernels.append(op)
        elif op in stored:
            members, stack = {op}, [op]
            while stack:
                for value in stack.pop().inputs:
                    if (maker := inlined.get(value)) and maker not in members:
                        members.add(maker)
                        stack.append(maker)
            kernels.append(kernel_of("fusion", sorted(members, key=position.__getitem__), op.outputs, op))
    return kernels


def _extent(kernel: Op) -> int:
    """The size of the index space that a kernel loops over; 0 for one that cannot merge."""
    if kernel.opcode != "fusion" or kernel.instruction.opcode.startswith("fusion"):  # the module's own stay as they are
        return 0
    root = kernel.inner[-1]
    if is_heavy(kernel):  # a matmul, with its operands' work or its sum
        return 0
    if root.opcode == "reduce":
        return root.inputs[0].shape.size
    return 0 if root.opcode in _ROOTS else root.outputs[0].shape.size


def _merge(kernels: list[Op]) -> list[Op]:
    """Multi-output fusion. Kernels merge only within a level, so that no cycle can arise."""
    level: dict[Value, int] = {}  # the earliest at which a kernel of another extent can use the value
    flows: dict[Value, int] = {}  # the extent of the kernels that can use it one level sooner, as it is computed
    leader = {kernel: kernel for kernel in kernels}
    touched: dict[tuple[Value, int, int], Op] = {}
    readers = Counter(value for kernel in kernels for value in kernel.inputs)

    def find(kernel: Op) -> Op:
        while leader[kernel] is not kernel:
            leader[kernel] = leader[leader[kernel]]
            kernel = leader[kernel]
        return kernel

    for kernel in kernels:
        extent = _extent(kernel)
        own = max((level.get(value, 0) - (flows.get(value) == extent) for value in kernel.inputs), default=0)
        for value in kernel.outputs:
            level[value] = own + 1
            if extent and (kernel.inner[-1].opcode not in _ROOTS or _is_softmax_step(kernel, readers[value])):
                flows[value] = extent
        for value in kernel.inputs + kernel.outputs if extent else ():
            if value.shape.size == extent:
                leader[find(touched.setdefault((value, own, extent), kernel))] = find(kernel)
    groups: dict[Op, list[Op]] = {}
    for kernel in kernels:
        groups.setdefault(find(kernel), []).append(kernel)
    return [group[0] if len(group) == 1 else _merged(group) for group in groups.values()]


def _is_softmax_step(kernel: Op, readers: int) -> bool:
    """Whether it takes the maximum or the sum of a softmax over rows that one of Triton's blocks can hold.

    Triton's kernel has one result, so a sum that the backward pass reads too needs a kernel of its own.
    """
    root = kernel.inner[-1]
    dims = root.inputs[0].shape.dims
    if root.opcode != "reduce" or root.instruction.integers("dimensions") != (len(dims) - 1,) or dims[-1] > _MAX_ROW:
        return False
    return reducer(root) == ("maximum",) or (readers == 1 and any(op.opcode == "exponential" for op in kernel.inner))


def _merged(group: list[Op]) -> Op:
    inner = list(dict.fromkeys(op for kernel in group for op in kernel.inner))
    return kernel_of("fusion", inner, [value for kernel in group for value in kernel.outputs], group[-1])
