"""From the `HloProto` of a profile to a parsed module, with what jaxlib's text leaves out."""

import re

from ..compiler.workers import run_in_worker
from ..hlo.module import Module
from ..hlo.parser import parse_module
from .xplane import Message

# Field numbers in OpenXLA's hlo.proto and xla_data.proto.
_MODULE = 1
_MODULE_COMPUTATIONS, _MODULE_DEVICE_ASSIGNMENT = 3, 15
_ASSIGNMENT_REPLICAS, _ASSIGNMENT_PARTITIONS = 1, 2
_COMPUTATION_INSTRUCTIONS = 2
_INSTRUCTION_NAME, _INSTRUCTION_DEVICE_LIST = 1, 87
_DEVICE_LIST_IOTA = 2
_IOTA_GROUPS, _IOTA_GROUP_SIZE, _IOTA_DIMENSIONS, _IOTA_PERMUTATION = 1, 2, 3, 4

_NO_GROUPS = re.compile(r"^( *(?:ROOT )?%?([^\s=]+) = .*?replica_groups=)\{\}", re.MULTILINE)


def read_proto(proto: Message) -> tuple[Module, dict[str, str]]:
    """Returns the module, and the start of each asynchronous instruction by that instruction's own name.

    Raises `CompileError` if jaxlib cannot read it.
    """
    module = next(proto.children(_MODULE), proto)
    text, starts = run_in_worker(_hlo_text, bytes(module))
    header, newline, body = text.partition("\n")
    # The numbers of devices belong to a module's config, which is not stored.
    assignment = dict(next(module.children(_MODULE_DEVICE_ASSIGNMENT), ()))
    for key, number in (("replica_count", _ASSIGNMENT_REPLICAS), ("num_partitions", _ASSIGNMENT_PARTITIONS)):
        if isinstance(count := assignment.get(number), int) and count > 1 and f"{key}=" not in header:
            header += f", {key}={count}"
    if "replica_groups={}" in body:
        groups = {starts.get(name, name): text for name, text in _older_groups(module).items()}
        body = _NO_GROUPS.sub(lambda match: match[1] + groups.get(match[2], "{}"), body)
    return parse_module(header + newline + body), starts


def _hlo_text(module_proto: bytes) -> tuple[str, dict[str, str]]:
    """Runs in a worker, since jaxlib ends the process on some modules."""
    from jaxlib import _hlo  # type: ignore[attr-defined]

    module = _hlo.HloModule.from_serialized_hlo_module_proto(module_proto)
    instructions = (instruction for computation in module.computations() for instruction in computation.instructions())
    starts = (instruction for instruction in instructions if instruction.opcode == _hlo.HloOpcode.kAsyncStart)
    return module.to_string(), {start.async_wrapped_root().name: start.name for start in starts}


def _older_groups(module: Message) -> dict[str, str]:
    """Returns the replica groups that are stored as XLA did until 2025, by the names of their instructions.

    jaxlib no longer knows that field, and prints `{}`, which would mean one group of all devices.
    """
    groups = {}
    for computation in module.children(_MODULE_COMPUTATIONS):
        for instruction in computation.children(_COMPUTATION_INSTRUCTIONS):
            for devices in instruction.children(_INSTRUCTION_DEVICE_LIST):
                for iota in devices.children(_DEVICE_LIST_IOTA):
                    count, size, dimensions, permutation = (
                        ",".join(map(str, iota.numbers(field)))
                        for field in (_IOTA_GROUPS, _IOTA_GROUP_SIZE, _IOTA_DIMENSIONS, _IOTA_PERMUTATION)
                    )
                    name = str(next(instruction.children(_INSTRUCTION_NAME), ""))
                    groups[name] = f"[{count},{size}]<=[{dimensions}]T({permutation})"
    return groups
