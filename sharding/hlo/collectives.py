"""What is settled before a program runs: loop trip counts, device offsets, and the devices of each collective."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from meshlens.roofline.errors import InputError
from meshlens.roofline.ledger import Groups, Strided

from .devices import Members, as_groups, axes_of, check_devices, first_of_group, infer_mesh, parse_groups, parse_pairs
from .graph import COLLECTIVES, Body, Op, Value
from .module import Instruction, Module
from .syntax import integers, setting

_MAX_DEPTH = 64
_UNCHANGED = frozenset({"reshape", "bitcast", "convert", "copy", "opt-barrier", "done"})
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "divide": lambda a, b: np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1)),
    "remainder": lambda a, b: np.fmod(a, np.maximum(abs(b), 1)),
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": operator.and_,
    "shift-right-logical": operator.rshift,
    "clamp": lambda low, value, high: np.clip(value, low, high),
    "select": np.where,
}
_COMPARISONS = {
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "EQ": operator.eq,
    "NE": operator.ne,
}

Known = dict[Value, np.ndarray | None]
_TILES = re.compile(r"devices=\[([\d,]++)\]")
_MESH = re.compile(r"mesh<?\[([^\[\]]*+)\]")
_AXIS_SIZE = re.compile(r"=(\d+)")
_SEND_PAIRS = re.compile(r'_xla_send_recv_source_target_pairs="?(\{[\d,{} ]*\}\})')
_ANNOTATED = re.compile(r'sharding=\{+(?:devices|manual|mesh)|xla\.sdy\.|custom_call_target="Sharding"')
_WITH_GLOBAL_IDS = ("all-gather", "all-reduce", "reduce-scatter")
_Spelling = tuple[str, str]  # what the ids are, and the attribute's text


# Integer arithmetic that is settled before the program runs: loop counters and each device's offsets.


def evaluate(value: Value, known: Known, device_ids: np.ndarray | None = None, depth: int = 0) -> np.ndarray | None:
    """Returns an integer scalar's value, or None when it depends on data.

    `known` holds the values found so far, and is added to. With `device_ids`, the result has one entry for each device.
    It is likewise a vector of cases where the entries of `known` are.
    """
    if value not in known:
        op = value.producer
        solvable = op and depth < _MAX_DEPTH and value.shape.dtype[0] in "sup"
        known[value] = _result(op, value, known, device_ids, depth + 1) if op and solvable else None
    return known[value]


def _result(op: Op, value: Value, known: Known, device_ids: np.ndarray | None, depth: int) -> np.ndarray | None:
    if op.opcode == "constant":
        return _literal(op.instruction.literal, value)
    if op.opcode in ("partition-id", "replica-id"):
        return device_ids
    if op.opcode == "iota" and len(value.shape.dims) == 1 and device_ids is not None:
        return np.arange(value.shape.size) if value.shape.size <= len(device_ids) else None
    if op.opcode in _UNCHANGED:
        return evaluate(op.inputs[op.outputs.index(value)], known, device_ids, depth)
    if value.shape.size != 1 or (op.opcode not in _ARITHMETIC and op.opcode not in ("compare", "dynamic-slice")):
        return None
    operands: list[Any] = [evaluate(operand, known, device_ids, depth) for operand in op.inputs]
    if any(operand is None for operand in operands):
        return None
    if op.opcode == "dynamic-slice":  # a look-up in a table
        return np.take(operands[0], operands[1], mode="clip") if len(operands) == 2 else None
    if op.opcode == "compare":
        return _COMPARISONS[op.instruction.attributes["direction"]](*operands).astype(np.int64)
    return _ARITHMETIC[op.opcode](*operands)


def _literal(text: str, value: Value) -> np.ndarray | None:
    """Dumps leave out long constants, as `{...}`."""
    words = text.replace("true", "1").replace("false", "0").replace("{", " ").replace("}", " ").split(",")
    try:
        return np.array(words, dtype=np.int64) if len(words) == value.shape.size else None
    except (ValueError, OverflowError):
        return None


def count_trips(block: Body, known: Known) -> None:
    """Sets `trips` on every loop that counts from a known start to a known end. `known` is as for `evaluate`."""
    for op in block.ops:
        if op.opcode == "while":
            body = op.blocks[1]
            for start, before, after in zip(op.inputs, body.inputs, body.outputs, strict=True):
                if after is before and start.shape.size == 1:
                    known[before] = evaluate(start, known)
            stated = setting(op.instruction.attributes.get("backend_config", "").partition("known_trip_count")[2], "n")
            op.trips = max(0, integers(stated)[0]) if stated else _trips(op, known)
        for inner in op.blocks:
            count_trips(inner, known)


def _trips(loop: Op, known: Known) -> int | None:
    condition, _ = loop.blocks
    states = _first_states(loop, known)
    at_start: Known = dict(zip(condition.inputs, states, strict=True))
    test = condition.outputs[0].producer
    while test and test.opcode in _UNCHANGED:
        test = test.inputs[0].producer
    if not test or test.opcode != "compare":
        return None
    left, right = (evaluate(operand, at_start) for operand in test.inputs)
    if left is None or right is None:
        return None
    first, second, third = map(int, np.broadcast_to(left - right, 3))
    direction = test.instruction.attributes["direction"]
    if not _COMPARISONS[direction](first, 0):
        return 0
    return _steps_until_false(direction, first, second - first) if third - second == second - first else None


def _first_states(loop: Op, known: Known) -> list[np.ndarray | None]:
    """The value of each scalar in the loop's state before the first three iterations, where it is known."""
    body = loop.blocks[1]
    states = [[evaluate(value, known) if value.shape.size == 1 else None for value in loop.inputs]]
    for _ in range(2):
        now: Known = dict(zip(body.inputs, states[-1], strict=True))
        states.append([evaluate(value, now) if value.shape.size == 1 else None for value in body.outputs])
    by_slot: list[Any] = list(zip(*states, strict=True))
    return [None if any(state is None for state in slot) else np.concatenate(slot) for slot in by_slot]


def _steps_until_false(direction: str, gap: int, step: int) -> int | None:
    """The least n for which `gap + n × step` no longer compares to 0 in that direction."""
    if direction == "EQ":
        return 1 if step else None
    if direction in ("GT", "GE") or (direction == "NE" and gap > 0):
        gap, step = -gap, -step
    if step <= 0 or (direction == "NE" and gap % step):
        return None
    return -gap // step + 1 if direction in ("LE", "GE") else -(gap // step)


# How many devices a module runs on, and which of them take part in each collective.


class DeviceGrid:
    """The devices that a module runs on: their number (`devices`), their `mesh` and each collective's groups."""

    def __init__(self, module: Module, mesh: dict[str, int] | None) -> None:
        self._spellings = {
            instruction: _spelling(instruction)
            for instruction in module.instructions()
            if instruction.opcode.removesuffix("-start") in COLLECTIVES
        }
        written = {spelling: _members(spelling) for spelling in dict.fromkeys(self._spellings.values())}
        self._replicas = check_devices(int(module.attributes.get("replica_count", 1)))
        self.devices = _device_count(module, self._replicas, list(written.values()), mesh)
        self._groups = {
            spelling: as_groups(self._on_devices(spelling[0], members), self.devices)
            for spelling, members in written.items()
        }
        self.mesh = dict(mesh) if mesh else infer_mesh(list(self._groups.values()), self.devices)
        self._widened: dict[Instruction, Groups] = {}
        self._axes: dict[Groups, tuple[str, ...]] = {}

    def groups(self, collective: Instruction) -> Groups:
        """Returns the sets of devices that run `collective` together."""
        return self._widened.get(collective) or self._groups[self._spellings[collective]]

    def axes(self, collective: Instruction) -> tuple[str, ...]:
        """Returns the mesh axes that `collective` runs along."""
        groups = self.groups(collective)
        if groups not in self._axes:
            self._axes[groups] = axes_of(groups, self.mesh)
        return self._axes[groups]

    def widen(self, collective: Instruction, other: Instruction) -> bool:
        """Makes `collective` run along the axes of `other` too if they share none, and returns whether it did."""
        own, others = self._groups[self._spellings[collective]], self.groups(other)
        if not (isinstance(own, Strided) and isinstance(others, Strided)):
            return False
        ids = np.arange(self.devices)
        both = as_groups(Members(ids, first_of_group(own, first_of_group(others, ids))), self.devices)
        if not isinstance(both, Strided) or both.size != own.size * others.size:
            return False
        self._widened[collective] = both
        return True

    def _on_devices(self, mode: str, members: Members | None) -> Members:
        """Device `replica × partitions + partition` runs that partition of that replica."""
        partitions = self.devices // self._replicas
        if self._replicas == 1 and mode != "replica":
            return members or Members.of_rows(np.arange(self.devices)[None])
        if self._replicas == 1 and (members is None or members.ids.max() > 0):  # the header left out the replicas
            return members or Members.of_rows(np.arange(self.devices)[None])
        count = {"device": self.devices, "partition": partitions}.get(mode.removesuffix(" pairs"), self._replicas)
        members = members or Members.of_rows(np.arange(count)[None])
        if members.ids.max() >= count:
            raise ValueError(f"a collective names {mode} {members.ids.max()} of {count}")
        ids, labels = members.ids[:, None], members.labels[:, None]
        others = np.arange(self.devices // count)
        if mode.startswith(("partition", "device")):
            return Members((others * partitions + ids).ravel(), (labels * len(others) + others).ravel())
        apart = others * (mode != "whole replica")
        return Members((ids * partitions + others).ravel(), (labels * len(others) + apart).ravel())


def _spelling(instruction: Instruction) -> _Spelling:
    attributes, opcode = instruction.attributes, instruction.opcode.removesuffix("-start")
    mode = "partition" if "channel_id" in attributes else "replica"
    if opcode == "collective-permute":
        return f"{mode} pairs", attributes["source_target_pairs"]
    if opcode == "send":
        pairs = _SEND_PAIRS.search(instruction.attribute_text)
        return f"{mode} pairs", pairs[1] if pairs else "{}"
    if mode == "partition" and opcode in _WITH_GLOBAL_IDS:
        mode = "device" if attributes.get("use_global_device_ids") == "true" else "whole replica"
    text = attributes.get("replica_groups", "{}")
    # With one replica, `{{0}}` then means all of its partitions.
    return mode, "{}" if mode == "whole replica" and text == "{{0}}" else text


def _members(spelling: _Spelling) -> Members | None:
    mode, text = spelling
    return parse_pairs(text) if mode.endswith("pairs") else parse_groups(text)


def _device_count(module: Module, replicas: int, named: list[Members | None], mesh: dict[str, int] | None) -> int:
    """The header's count. Older dumps have none, and show it only in their groups and shardings."""
    if mesh and not all(isinstance(size, int | np.integer) and size > 0 for size in mesh.values()):
        raise InputError(f"The sizes of mesh axes must be whole numbers above 0, not {mesh}.")
    stated = check_devices(int(module.attributes.get("num_partitions", 1)) * replicas)
    seen = max([int(members.ids.max()) + 1 for members in named if members], default=1)
    if stated > 1 and seen > stated:
        raise ValueError(f"a collective names device {seen - 1}, of {stated}")
    devices = stated if stated > 1 else max(seen, _tiled_devices(module))
    wanted = check_devices(math.prod(mesh.values())) if mesh else devices
    if mesh and wanted != devices and not (devices == 1 and None in named):
        written = ",".join(f"{axis}={size}" for axis, size in mesh.items())
        raise InputError(
            f"The mesh {written} has {wanted:,} devices, but the module runs on {devices:,}. "
            f"Give sizes that multiply to {devices:,}."
        )
    return int(wanted)


def _tiled_devices(module: Module) -> int:
    texts = [
        module.attributes.get("frontend_attributes", ""),
        *(instruction.attribute_text for instruction in module.instructions()),
    ]
    counts = {math.prod(integers(tiles)) for text in texts for tiles in _TILES.findall(text)}
    counts |= {math.prod(map(int, _AXIS_SIZE.findall(axes))) for text in texts for axes in _MESH.findall(text)}
    return check_devices(max(counts, default=1))


def check_partitioned(module: Module, devices: int) -> None:
    """Raises `InputError` for a module that is yet to be partitioned, in which every figure would be wrong.

    Its shapes are those of all `devices` together, and its collectives are missing.
    """
    if devices == 1 or module.scheduled or "_spmd" in module.entry.name:
        return
    annotated = any(_ANNOTATED.search(instruction.attribute_text) for instruction in module.instructions())
    if annotated or "xla.sdy.meshes" in module.attributes.get("frontend_attributes", ""):
        raise InputError(
            f"This module is not partitioned yet: its shapes are those of all {devices:,} devices together, and the "
            "compiler has not inserted its collectives. Give the dump's `after_optimizations` or "
            "`after_spmd-partitioning` file, or the whole dump folder."
        )
