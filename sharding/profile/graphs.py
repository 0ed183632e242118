"""Finds the HLO instruction of each kernel inside a CUDA graph.

XLA runs most of a step as CUDA graphs, and a profile labels their kernels only with the graph, as `command_buffer_3`.
Two things still tell them apart. They run in the order of the module's schedule, and a fusion's kernel has the name of
that fusion, or of an identical one whose code it shares. So the kernels are aligned with the schedule, as a sequence
is with a reference, and the library kernels fall into place between the fusions.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from ..hlo.graph import COLLECTIVES
from ..hlo.module import Instruction

# What a library kernel does, by its name. The first match counts.
_KERNEL_ROLES = {
    "collective": r"[nr]ccl",
    "sort": r"sort",
    "prologue": r"^memset|fillbuffer|init_device_workspace|compute_dot_do_o|addpadding",
    "epilogue": r"splitk_?reduce|reducesplitk|convert_dq|reduce_head|postgsu",
    "copy": r"memcpy|copybuffer",
    "attention": r"sdpa|fmha|flash|attn",
    "matmul": r"gemm|gemv|nvjet|cutlass|xmma|cijk_|conv|dot_kernel",
}
_SLICING = frozenset({"parameter", "bitcast", "slice", "dynamic-slice", "dynamic-update-slice"})
_CALL_ROLES = {"attention": r"fmha|attn|attention", "matmul": r"cublas|gemm|conv|cudnn"}

# The costs of an alignment, which only count against each other.
_OTHER_NAME = 0.01  # a fusion runs the code of an identical one
_OTHER_SIDE = 0.1  # a prologue is not an instruction's first kernel, or an epilogue is
_UNSURE = 0.4  # the role of the kernel, or of the instruction, is unknown
_SKIPPED = 1.0  # an instruction runs no kernel, or runs its main kernel twice
_JUMP = 6.0  # the kernels go on at any other place: a loop repeats, a branch is passed over, or the trace begins
_LOOKAHEAD, _BEAM = 5, 24


class KernelLaunch(NamedTuple):
    """One kernel of a profile, with its instruction if the profile names it."""

    kernel: str
    instruction: Instruction | None


def is_collective(instruction: Instruction) -> bool:
    """Returns whether an instruction starts a collective, by itself or in a computation that it wraps."""
    return any(inner.opcode.removesuffix("-start") in COLLECTIVES for inner in with_wrapped(instruction))


def with_wrapped(instruction: Instruction) -> Iterator[Instruction]:
    """Yields an instruction and, if it is a fusion or an asynchronous start, all that is inside it."""
    yield instruction
    if instruction.opcode in ("fusion", "fusion-start", "async-start"):
        for inner in instruction.called[0].instructions:
            yield from with_wrapped(inner)


def name_kernels(
    launches: Sequence[KernelLaunch], schedule: Sequence[Instruction], by_name: Mapping[str, Instruction]
) -> list[Instruction | None]:
    """Returns the instruction that ran each kernel, or None where none can have.

    Args:
        launches: Kernels in the order of their launch, with each loop's body about once.
        schedule: The instructions that may launch kernels, in the order of the module.
        by_name: The same by their names, and by the names of the instructions that they wrap.
    """
    found = [launch.instruction for launch in launches]
    # Collectives run beside the other kernels, so they keep their order only among themselves.
    for collectives in (False, True):
        chosen = [index for index, launch in enumerate(launches) if _communicates(launch) == collectives]
        candidates = _Candidates([op for op in schedule if is_collective(op) == collectives], by_name)
        for index, position in zip(chosen, _align([launches[index] for index in chosen], candidates), strict=True):
            if position is not None:
                found[index] = candidates.schedule[position]
    return found


def _communicates(launch: KernelLaunch) -> bool:
    return is_collective(launch.instruction) if launch.instruction else _kernel_role(launch.kernel) == "collective"


@cache
def _kernel_role(name: str) -> str:
    return next((role for role, pattern in _KERNEL_ROLES.items() if re.search(pattern, name, re.IGNORECASE)), "")


def _instruction_role(instruction: Instruction) -> str:
    """Returns the role of the library kernel that an instruction runs, or `generated` if XLA writes its kernel."""
    if is_collective(instruction):
        return "collective"
    if instruction.opcode in ("copy", "copy-start"):
        return "copy"
    if any(inner.opcode == "sort" or "sort" in inner.target.lower() for inner in with_wrapped(instruction)):
        return "sort"
    if call := next((inner for inner in with_wrapped(instruction) if inner.target), None):
        return next((role for role, pattern in _CALL_ROLES.items() if re.search(pattern, call.target)), "")
    return "matmul" if "__cudnn$" in instruction.attribute_text else "generated"


def _may_be_memcpy(instruction: Instruction) -> bool:
    """XLA runs a fusion that only moves a contiguous slice as a memcpy."""
    _, *inside = with_wrapped(instruction)
    slices = any(inner.opcode.endswith("slice") for inner in inside)
    return slices and all(inner.opcode in _SLICING or inner.shape.size <= 1 for inner in inside)


def _code(instruction: Instruction) -> tuple[str, ...]:
    """Instructions that share a kernel are alike in this."""
    return str(instruction.shape), *sorted(inner.opcode for inner in with_wrapped(instruction))


class _Candidates:
    """The places in a schedule that a kernel may belong to, each with the cost of saying that it does."""

    def __init__(self, schedule: Sequence[Instruction], by_name: Mapping[str, Instruction]) -> None:
        self.schedule = schedule
        self.positions = {instruction: position for position, instruction in enumerate(schedule)}
        self.by_name = {re.sub(r"\W", "_", name): op for name, op in by_name.items() if op in self.positions}
        self.by_code: dict[tuple, list[int]] = defaultdict(list)
        for position, instruction in enumerate(schedule):
            self.by_code[_code(instruction)].append(position)
        self.roles = [_instruction_role(instruction) for instruction in schedule]
        self.by_role = cache(self._by_role)
        self.of = cache(self._of)

    def _of(self, launch: KernelLaunch) -> tuple[dict[int, float], str]:
        """Returns the costs by position, and the kernel's role."""
        role = _kernel_role(launch.kernel)
        if launch.instruction:
            return {self.positions[launch.instruction]: 0.0} if launch.instruction in self.positions else {}, role
        if role != "sort" and (namesake := self.by_name.get(launch.kernel.removesuffix(".kd"))):  # AMD's suffix
            alike = dict.fromkeys(self.by_code[_code(namesake)], _OTHER_NAME)
            return alike | {self.positions[namesake]: 0.0}, "generated"
        return self.by_role(role), role

    def _by_role(self, role: str) -> dict[int, float]:
        costs = {}
        for position, own in enumerate(self.roles):
            if own == role or (role in ("prologue", "epilogue") and own in ("matmul", "attention", "sort", "")):
                costs[position] = 0.0
            elif "" in (own, role):
                costs[position] = 2 * _UNSURE if own == "generated" else _UNSURE
            elif role == "copy" and _may_be_memcpy(self.schedule[position]):
                costs[position] = _OTHER_SIDE
        return costs


def _align(launches: Sequence[KernelLaunch], candidates: _Candidates) -> list[int | None]:
    """Returns each kernel's position in the cheapest alignment that a beam search finds."""
    # From (position, whether its main kernel has run) to (cost, the positions so far as a linked list).
    paths: dict[tuple[int, bool], tuple[float, Any]] = {(-1, True): (0.0, None)}
    for launch in launches:
        costs, role = candidates.of(launch)
        is_main = role not in ("prologue", "epilogue")
        entering = _OTHER_SIDE if role == "epilogue" else 0.0
        least, best = min(paths.values(), key=lambda path: path[0])
        moves = []
        for (position, has_run), (cost, trail) in paths.items():
            if position in costs:
                staying = 0.0 if role in ("epilogue", "sort") or not has_run else _SKIPPED if is_main else _OTHER_SIDE
                moves.append((cost + costs[position] + staying, position, has_run or is_main, trail))
            for skipped, onward in enumerate(range(position + 1, position + 1 + _LOOKAHEAD), 0 if has_run else 1):
                if onward in costs:
                    moves.append((cost + costs[onward] + entering + skipped * _SKIPPED, onward, is_main, trail))
        if not costs or (not moves and not is_main):  # a stray kernel says nothing about the place
            paths = {state: (cost, (None, trail)) for state, (cost, trail) in paths.items()}
            continue
        if role == "generated" or launch.instruction or not moves:
            sure = heapq.nsmallest(_BEAM, costs, key=costs.__getitem__) if moves else costs
            moves += [(least + _JUMP + costs[position], position, is_main, best) for position in sure]
        moves.sort(key=lambda move: move[0])
        paths = {}
        for rank, (cost, position, has_run, trail) in enumerate(moves):
            if rank < _BEAM or cost <= moves[0][0] + _OTHER_NAME:  # ties stay until a later kernel tells them apart
                paths.setdefault((position, has_run), (cost, (position, trail)))
    positions, trail = [], min(paths.values(), key=lambda path: path[0])[1]
    while trail:
        positions.append(trail[0])
        trail = trail[1]
    return positions[::-1]
