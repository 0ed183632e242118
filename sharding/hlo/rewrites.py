"""The rewrites of XLA's GPU compiler that change a partitioned program's counts before it is fused."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from meshlens.roofline.ledger import Strided

from .collectives import DeviceGrid, evaluate
from .devices import first_of_group
from .graph import COLLECTIVES, EFFECTS, Body, Op, Value, added_op, drop_dead_code, in_dataflow_order
from .syntax import Shape

_LINEAR = frozenset({"convert", "reshape", "bitcast", "transpose", "multiply", "divide"})
_CARRYING_FP8 = frozenset({"reshape", "bitcast", "transpose", "slice", "dynamic-slice", "all-gather", "all-to-all"})
_MAX_CHAIN = 6  # ops from an all-reduce to the slice that makes it a reduce-scatter
_MAX_OFFSET_OPS = 64  # that work out where a slice starts
MIB = 2**20
# The most that a combined collective returns.
COMBINED_BYTES = {"all-reduce": 256 * MIB, "all-gather": MIB, "reduce-scatter": MIB}
# A larger buffer takes longer to send than to wait for, so it stays an entry of its own, with its own source line.
_SMALL_BYTES = 32 * MIB
_RESHAPES_AT_EQUAL_SIZE = frozenset({"broadcast", "reduce", "slice", "dynamic-slice", "concatenate", "pad"})
_MOVING = frozenset({"all-gather", "all-to-all", "collective-permute", "collective-broadcast"})
_OPERANDS_OF = {"dot_bf16_bf16_f32": "bf16", "dot_f16_f16_f32": "f16"}
_NEVER_SHARED = EFFECTS | {"while", "conditional", "fusion", "rng", "opt-barrier", "custom-call", "done"}


# How XLA's GPU compiler turns the partitioner's all-reduces into fewer and smaller ones.


def fold_reductions(block: Body, topology: DeviceGrid) -> None:
    """Rewrites the all-reduces of one body. Ops that this leaves unused stay, for the removal of dead code."""
    if any(op.opcode == "all-reduce" for op in block.ops):
        _fold_all_reduces(block, topology)
        _add_before_reducing(block, topology)
        _fold_reduce_scatters(block, topology)


def _move_all_reduces_out_of_loops(block: Body, topology: DeviceGrid) -> None:
    """An all-reduce whose result a loop only adds to a running sum is done once, on that sum, after the loop."""
    after: dict[Op, list[Op]] = {}
    for loop in (op for op in block.ops if op.opcode == "while"):
        body = loop.blocks[1]
        local: dict[Value, Value] = {}
        users = body.users()
        for slot, term in accumulations(loop).items():
            reductions = _summed_over_devices(term, users, body)
            if len({topology.groups(op.instruction) for op in reductions}) == 1:
                local |= {op.outputs[0]: op.inputs[0] for op in reductions}
                body.ops = [op for op in body.ops if op not in reductions]
                after.setdefault(loop, []).extend(_reduce_after(loop, slot, reductions[0]))
        for op in body.ops if local else ():
            op.inputs = [local.get(value, value) for value in op.inputs]
    block.ops = [new for op in block.ops for new in (op, *after.get(op, ()))]


def accumulations(loop: Op) -> dict[int, Value]:
    """Returns what each iteration adds to each slot of a loop's state that is only a running sum."""
    condition, body = loop.blocks
    users, tested, terms = body.users(), condition.users(), {}
    for slot, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=True)):
        add, read_elsewhere = after.producer, after in users or condition.inputs[slot] in tested
        if add and add.opcode == "add" and users.get(before) == [add] and not read_elsewhere:
            terms[slot] = next(value for value in add.inputs if value is not before)
    return terms


def _summed_over_devices(term: Value, users: dict[Value, list[Op]], body: Body) -> list[Op]:
    """The all-reduces that `term` is a linear function of, if it is one of nothing else and they serve only it."""
    found, waiting = [], [term]
    while waiting:
        value = waiting.pop()
        if not (op := value.producer) or len(users[value]) > 1 or value in body.outputs:
            return []
        arrays = [operand for operand in op.inputs if not _is_scalar_broadcast(operand)]
        if op.opcode == "all-reduce" and len(op.inputs) == 1 and reducer(op) == ("add",):
            found.append(op)
        elif (op.opcode in _LINEAR and len(arrays) == 1) or (op.opcode == "add" and len(arrays) == 2):
            waiting += arrays
        else:
            return []
    return found


def _is_scalar_broadcast(value: Value) -> bool:
    if not value.producer or value.producer.opcode != "broadcast":
        return False
    while value.shape.size > 1 and value.producer and value.producer.opcode in ("broadcast", "reshape"):
        value = value.producer.inputs[0]
    return value.shape.size == 1


def _reduce_after(loop: Op, slot: int, reduction: Op) -> list[Op]:
    """Puts `reduction`, in its own dtype, between one result of the loop and its users."""
    total = loop.outputs[slot]
    loop.outputs[slot] = Value(total.shape, loop)
    sent = Shape(reduction.outputs[0].shape.dtype, total.shape.dims)
    cast = added_op("convert", [loop.outputs[slot]], sent, reduction)
    reduction.inputs, reduction.outputs = cast.outputs, [Value(sent, reduction)]
    if sent == total.shape:
        reduction.inputs, reduction.outputs, total.producer = cast.inputs, [total], reduction
        return [reduction]
    back = added_op("convert", reduction.outputs, total.shape, reduction)
    back.instruction.name += ".back"
    back.outputs, total.producer = [total], back
    return [cast, reduction, back]


def reducer(op: Op) -> tuple[str, ...]:
    """Returns the opcode with which a collective combines its operands, such as `("add",)`; nothing for a gather."""
    return tuple(computation.root.opcode for computation in op.instruction.called)


def _add_before_reducing(block: Body, topology: DeviceGrid) -> None:
    """A sum of two all-reduces is one all-reduce of the sum, as when several projections share their input."""
    users, results = block.users(), set(block.outputs)

    def summed(value: Value) -> Op | None:
        op = value.producer
        alone = len(users[value]) == 1 and value not in results
        return op if op and alone and op.opcode == "all-reduce" and len(op.inputs) == 1 else None

    dropped = set()
    for add in (op for op in block.ops if op.opcode == "add"):
        first, second = map(summed, add.inputs)
        if not (first and second and reducer(first) == reducer(second) == ("add",)):
            continue
        if topology.groups(first.instruction) == topology.groups(second.instruction):
            local = Value(add.outputs[0].shape, add)
            add.inputs, second.inputs = first.inputs + second.inputs, [local]
            add.outputs, second.outputs = [local], add.outputs
            second.outputs[0].producer = second
            dropped.add(first)
    if dropped:
        block.ops = in_dataflow_order([op for op in block.ops if op not in dropped])


def _fold_all_reduces(block: Body, topology: DeviceGrid) -> None:
    """The partitioner sums over several axes one after the other. The GPU compiler makes one all-reduce of that."""
    reductions = [op for op in block.ops if op.opcode == "all-reduce" and len(op.inputs) == 1]
    users, folded = block.users() if len(reductions) > 1 else {}, set()
    for first in reductions:
        second, *others = users.get(first.outputs[0], [first])
        alone = second is not first and not others and first.outputs[0] not in block.outputs
        if not (alone and second.opcode == "all-reduce" and second.inputs == first.outputs):
            continue
        if reducer(first) == reducer(second) and topology.widen(second.instruction, first.instruction):
            second.inputs = first.inputs
            folded.add(first)
    block.ops = [op for op in block.ops if op not in folded]


def _fold_reduce_scatters(block: Body, topology: DeviceGrid) -> None:
    """An all-reduce of which each device keeps only its own share is a reduce-scatter."""
    reductions = [op for op in block.ops if op.opcode == "all-reduce" and len(op.outputs) == 1]
    users, results, folded = block.users(), set(block.outputs), set()
    for reduction in reductions:
        chain = [reduction]
        while chain[-1].opcode in ("all-reduce", "reshape", "bitcast", "transpose") and len(chain) < _MAX_CHAIN:
            value = chain[-1].outputs[0]
            if len(users.get(value, ())) != 1 or value in results or users[value][0].opcode == "all-reduce":
                break
            chain.append(users[value][0])
        if chain[-1].opcode == "dynamic-slice" and _takes_own_share(chain[-1], reduction, topology):
            reduction.opcode, reduction.outputs = "reduce-scatter", chain[-1].outputs
            reduction.outputs[0].producer = reduction
            folded.update(chain[1:])
    block.ops = [op for op in block.ops if op not in folded]


def _takes_own_share(cut: Op, reduction: Op, topology: DeviceGrid) -> bool:
    groups = topology.groups(reduction.instruction)
    whole, share = cut.inputs[0].shape, cut.outputs[0].shape
    if share.size * groups.size != whole.size:
        return False
    starts = [start for start, a, b in zip(cut.inputs[1:], whole.dims, share.dims, strict=True) if a != b]
    if not all(_depends_on_device(start) for start in starts):
        return False
    ids = np.arange(topology.devices)
    offsets = [evaluate(start, {}, ids) for start in starts]
    if not isinstance(groups, Strided) or any(offset is None for offset in offsets):
        return True  # a dump leaves out the tables of offsets; the sizes agree
    places = np.zeros_like(ids)
    for offset in offsets:
        places = places * (int(np.max(offset)) + 1) + offset  # type: ignore[arg-type, operator]
    return len(set((places * len(ids) + first_of_group(groups, ids)).tolist())) == len(ids)


def _depends_on_device(value: Value) -> bool:
    stack = [value]
    seen: set[Op] = set()
    while stack and len(seen) < _MAX_OFFSET_OPS:
        if (op := stack.pop().producer) and op not in seen:
            if op.opcode in ("partition-id", "replica-id"):
                return True
            seen.add(op)
            stack.extend(op.inputs)
    return False


# XLA's combiners, which send small collectives that do not wait for each other as one, to pay one latency.


def combine_collectives(block: Body, topology: DeviceGrid) -> None:
    """Replaces each set of small collectives of one kind, dtype and groups with one that has all their operands."""
    alike: dict[Hashable, set[Op]] = {}
    for op in block.ops:
        if op.opcode in COMBINED_BYTES and len(op.inputs) == 1 and _buffer_bytes(op) <= _SMALL_BYTES:
            key = op.opcode, topology.groups(op.instruction), reducer(op), op.inputs[0].shape.dtype, op.phase
            alike.setdefault(key, set()).add(op)
    for collectives in (ops for ops in alike.values() if len(ops) > 1):
        batches = [batch for level in _levels(block, collectives) for batch in _batches(level) if len(batch) > 1]
        absorbed = {op for batch in batches for op in _absorb(batch)}
        if absorbed:
            block.ops = in_dataflow_order([op for op in block.ops if op not in absorbed])


def _buffer_bytes(op: Op) -> int:
    return max(value.shape.bytes for value in op.inputs + op.outputs)


def _levels(block: Body, collectives: set[Op]) -> list[list[Op]]:
    """Sorts the collectives by how many of them lie on the way to each. Those of one level are independent."""
    passed: dict[Value, int] = {}
    levels: dict[int, list[Op]] = {}
    for op in block.ops:
        level = max([passed.get(value, 0) for value in op.inputs], default=0)
        if op in collectives:
            levels.setdefault(level, []).append(op)
        passed.update(dict.fromkeys(op.outputs, level + (op in collectives)))
    return list(levels.values())


def _batches(level: list[Op]) -> Iterator[list[Op]]:
    batch: list[Op] = []
    room = 0
    for op in level:
        if op.outputs[0].shape.bytes > room:
            yield batch
            batch, room = [], COMBINED_BYTES[op.opcode]
        batch.append(op)
        room -= op.outputs[0].shape.bytes
    yield batch


def _absorb(batch: list[Op]) -> list[Op]:
    """Gives the work of the whole batch to one member, named after the largest, and returns the others."""
    largest = max(batch, key=_buffer_bytes)
    # Gathers go where the first was needed, and reductions where the last was ready.
    keeper = batch[0] if largest.opcode == "all-gather" else batch[-1]
    keeper.inputs, keeper.outputs = [op.inputs[0] for op in batch], [op.outputs[0] for op in batch]
    keeper.instruction, keeper.scope, keeper.source = largest.instruction, largest.scope, largest.source
    for value in keeper.outputs:
        value.producer = keeper
    return [op for op in batch if op is not keeper]


# Ragged dots as XLA runs them on NVIDIA's GPUs: every row is copied for every group, masked, and multiplied.


def expand_ragged_dots(block: Body) -> None:
    """Replaces each `ragged-dot` of one body with masked copies of its ragged operands and a dense `dot`."""
    block.ops = [new for op in block.ops for new in (_expanded(op) if op.opcode == "ragged-dot" else [op])]


def _expanded(ragged: Op) -> list[Op]:
    lhs, rhs, sizes = ragged.inputs
    numbers = ragged.instruction.integers
    batch, contracting = numbers("lhs_batch_dims"), numbers("lhs_contracting_dims")
    (ragged_dim,) = numbers("lhs_ragged_dims")
    if ragged_dim in batch:  # each row has its own matrix already
        return [ragged]
    group_dim = (len(lhs.shape.dims),)
    ops = _masked_copies(lhs, sizes, ragged)
    lhs = ops[-1].outputs[0]
    if ragged_dim in contracting:  # as for the weights' gradient: one product for each group
        ops += _masked_copies(rhs, sizes, ragged)
        rhs, batch = ops[-1].outputs[0], batch + group_dim
    else:
        contracting += group_dim
    attributes = f", lhs_batch_dims={_listed(batch)}, lhs_contracting_dims={_listed(contracting)}"
    precision = ragged.instruction.attributes.get("operand_precision", "{}")
    text = f"{attributes}, operand_precision={precision}"
    ragged.instruction = replace(ragged.instruction, opcode="dot", attribute_text=text)
    ragged.opcode, ragged.inputs = "dot", [lhs, rhs]
    return [*ops, ragged]


def _masked_copies(operand: Value, sizes: Value, ragged: Op) -> list[Op]:
    """The last of these ops gives the operand once for each group, with zeros in the rows of the other groups."""
    dims = (*operand.shape.dims, sizes.shape.dims[-1])
    mask = added_op("broadcast", [sizes], Shape("pred", dims), ragged)
    copies = added_op("broadcast", [operand], Shape(operand.shape.dtype, dims), ragged)
    return [mask, copies, added_op("select", mask.outputs + copies.outputs, copies.outputs[0].shape, ragged)]


def _listed(dims: tuple[int, ...]) -> str:
    return "{" + ",".join(map(str, dims)) + "}"


def simplify(entry: Body, topology: DeviceGrid, tpu: bool = False) -> None:
    """Removes repeated and unused work, and rewrites collectives into those that a GPU would run."""
    blocks = entry.nested()
    for block in blocks:
        _narrow_operands(block)
        _expand_random_bits(block)
        _reduce_strength(block)
        if not tpu:
            _multiply_in_fp8(block)
        _share_repeated_work(block, topology)
    drop_dead_code(entry)
    for block in blocks:
        _send_the_narrower_type(block, tpu)
        fold_reductions(block, topology)
    drop_dead_code(entry)
    for block in reversed(blocks):
        _move_all_reduces_out_of_loops(block, topology)


def _multiply_in_fp8(block: Body) -> None:
    """A dot of two dequantized fp8 arrays, as Flax writes it, becomes an fp8 matmul. What lies between moves fp8."""
    ops = []
    for op in block.ops:
        paths = [_from_fp8(value) for value in op.inputs] if op.opcode == "dot" else []
        for place, path in enumerate(filter(None, paths) if all(paths) else ()):
            value = path.pop().inputs[0]
            for move in reversed(path):
                shape = Shape(value.shape.dtype, move.outputs[0].shape.dims)
                ops.append(replace(move, inputs=[value, *move.inputs[1:]]))
                value = Value(shape, ops[-1])
                ops[-1].outputs = [value]
            op.inputs = [*op.inputs[:place], value, *op.inputs[place + 1 :]]
        ops.append(op)
    block.ops = ops


def _from_fp8(value: Value) -> list[Op] | None:
    """The ops that move `value`, back to its cast from fp8, which comes last. Scalings are left out."""
    path: list[Op] = []
    while (op := value.producer) and len(op.outputs) == 1 and "fused_" not in op.scope:
        if op.opcode == "convert" and op.inputs[0].shape.dtype.startswith("f8"):
            return [*path, op]
        arrays = [operand for operand in op.inputs if operand.shape.dims and not _is_scalar_broadcast(operand)]
        if len(arrays) != 1 or op.opcode not in _LINEAR | _CARRYING_FP8:
            break
        if op.opcode in _CARRYING_FP8:
            path.append(op)
        value = arrays[0]
    return None


def _reduce_strength(block: Body) -> None:
    """A dot that contracts nothing, as in `einsum("...k,k->...k")`, is elementwise. One of vectors is a reduction."""
    for op in (op for op in block.ops if op.opcode == "dot" and "fused_attention" not in op.scope):
        lhs, rhs = (value.shape for value in op.inputs[:2])
        contracting, batch = (op.instruction.integers(f"lhs_{role}_dims") for role in ("contracting", "batch"))
        if not contracting:
            op.opcode = "multiply"
        elif batch and len(lhs.dims) == len(rhs.dims) == len(batch + contracting):
            op.opcode = "reduce"


def _expand_random_bits(block: Body) -> None:
    """A counter-based generator whose next state is not used is elementwise work, which fuses like any other."""
    if generators := [op for op in block.ops if op.opcode == "rng-bit-generator" and len(op.outputs) == 2]:
        used = {*block.users(), *block.outputs}
        for op in generators:
            if op.outputs[0] not in used:
                op.opcode, op.outputs = "broadcast", op.outputs[1:]


def _narrow_operands(block: Body) -> None:
    """A dot whose algorithm multiplies in 16 bits gets its operands so, from the kernels that make them."""
    ops = []
    for op in block.ops:
        narrow = _OPERANDS_OF.get(op.instruction.attributes.get("algorithm", "")) if op.opcode == "dot" else None
        for at, value in enumerate(op.inputs):
            if narrow and value.shape.dtype == "f32":
                ops.append(added_op("convert", [value], Shape(narrow, value.shape.dims), op))
                op.inputs[at] = ops[-1].outputs[0]
        ops.append(op)
    block.ops = ops


def _share_repeated_work(block: Body, topology: DeviceGrid) -> None:
    """Common subexpressions, and collectives in which every device is alone."""
    first: dict[Hashable, Op] = {}
    same: dict[Value, Value] = {}
    kept = []
    for op in block.ops:
        op.inputs = [same.get(value, value) for value in op.inputs]
        for inner in op.inner:
            inner.inputs = [same.get(value, value) for value in inner.inputs]
        if op.opcode in _RESHAPES_AT_EQUAL_SIZE and _only_reshapes(op):
            op.opcode, op.inputs = "reshape", op.inputs[:1]
        if _changes_nothing(op, topology):
            same.update(zip(op.outputs, op.inputs, strict=False))
        elif op.opcode in _NEVER_SHARED or (earlier := first.setdefault(_identity(op, topology), op)) is op:
            kept.append(op)
        else:
            same.update(zip(op.outputs, earlier.outputs, strict=True))
    block.ops, block.outputs = kept, [same.get(value, value) for value in block.outputs]


def _only_reshapes(op: Op) -> bool:
    """As when it adds, drops or sums over dimensions of size 1."""
    return len(op.outputs) == 1 and op.inputs[0].shape.size == op.outputs[0].shape.size > 1


def _changes_nothing(op: Op, topology: DeviceGrid) -> bool:
    if op.opcode in ("reshape", "convert"):
        return op.inputs[0].shape == op.outputs[0].shape
    return op.opcode in ("all-reduce", "all-gather", "reduce-scatter") and topology.groups(op.instruction).size == 1


def _identity(op: Op, topology: DeviceGrid) -> Hashable:
    instruction = op.instruction
    details: Hashable = instruction.attribute_text
    if op.opcode == "constant":
        details = instruction.name if "..." in instruction.literal else instruction.literal
    elif op.opcode in ("all-gather", "all-reduce", "reduce-scatter"):  # one group has many spellings
        details = (topology.groups(instruction), instruction.integers("dimensions"), reducer(op))
    elif op.opcode in COLLECTIVES:
        details = tuple(item for item in instruction.attributes.items() if item[0] != "channel_id")
    return op.opcode, details, instruction.shape.dtype, instruction.shape.dims, *op.inputs


def _send_the_narrower_type(block: Body, tpu: bool) -> None:
    """A collective that only moves data trades places with a cast beside it, if nothing else uses what lies between.

    The GPU compiler also needs the cast's result to have one user at most.
    """
    moves = [op for op in block.ops if op.opcode in _MOVING and len(op.inputs) == len(op.outputs) == 1]
    users, results = block.users() if moves else {}, set(block.outputs)
    traded: set[Op] = set()

    def only_user(value: Value) -> Op | None:
        return users[value][0] if len(users.get(value, ())) == 1 and value not in results else None

    for move in moves:
        before, after = move.inputs[0].producer, only_user(move.outputs[0])
        if after and _cast_ratio(after) < 1 and (tpu or only_user(after.outputs[0]) or after.outputs[0] not in users):
            first, second, narrow = move, after, after.outputs[0].shape.dtype
        elif before and before not in traded and _cast_ratio(before) > 1 and only_user(move.inputs[0]):
            first, second, narrow = before, move, before.inputs[0].shape.dtype
        else:
            continue
        dims = (first.inputs if first is move else second.outputs)[0].shape.dims
        between = Value(Shape(narrow, dims), second)
        second.inputs, second.outputs, first.inputs, first.outputs = first.inputs, [between], [between], second.outputs
        first.outputs[0].producer = first
        traded |= {first, second}
    block.ops = in_dataflow_order(block.ops) if traded else block.ops


def _cast_ratio(op: Op) -> float:
    """The bytes of a cast's result over those of its operand; 1 for any other op."""
    return op.outputs[0].shape.bytes / max(op.inputs[0].shape.bytes, 1) if op.opcode == "convert" else 1
