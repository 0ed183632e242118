"""From the kernels of a program on one device to its steps, and to where the time of a mean step goes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from meshlens.roofline.ledger import Ledger

from ..hlo.graph import Body
from ..hlo.module import Computation, Instruction, Module
from .graphs import KernelLaunch, is_collective, name_kernels, with_wrapped

WARM_UP, STALL = 1.1, 2.0  # a step is left out if it takes so many times the median: at the start, and later
NS = 1e-9

_GRAPH = re.compile(r"command_buffer.*|call(\.\d+)*")  # older versions make each graph a call
_CONTAINERS = frozenset({"while", "conditional", "call"})
_NO_KERNEL = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier", "add-dependency"}
)


class Spent(NamedTuple):
    """The seconds of one instruction in a step, over all its runs."""

    running_s: float = 0.0  # as the profile lists them; on a TPU, the core's time to start it and to wait for it
    exposed_s: float = 0.0  # during which no other kernel ran
    in_flight_s: float = 0.0  # from its start to its end


@dataclass(frozen=True)
class MeasuredTiming:
    """A program's mean step, on one device or over several. Warm-up, stalls and partial steps are left out.

    Attributes:
        step_s: From the start of the step's first kernel to the end of its last.
        spent: By the name of the ledger's entry, or of the instruction or kernel if the ledger has none.
        idle_s: The median time between two steps in which the device runs nothing.
        other_programs_s: The median time between two steps in which it runs other programs.
        steps: How many steps the means are over, on all devices together.
        slow_steps: How many more were left out, as warm-up or stalls.
        left_out_s: The kernels' time in all steps that were left out, on all devices together.
        computing_s: For each device, the time of a step in kernels other than collectives and host transfers.
    """

    step_s: float
    spent: dict[str, Spent]
    idle_s: float = 0.0
    other_programs_s: float = 0.0
    steps: int = 1
    slow_steps: int = 0
    left_out_s: float = 0.0
    computing_s: tuple[float, ...] = ()

    @classmethod
    def mean(cls, timings: Sequence["MeasuredTiming"]) -> "MeasuredTiming":
        """Returns the mean over devices."""
        spent: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(Spent._fields)))
        for timing in timings:
            for name, seconds in timing.spent.items():
                spent[name] += seconds
        return cls(
            step_s=float(np.mean([timing.step_s for timing in timings])),
            spent={name: Spent(*(total / len(timings)).tolist()) for name, total in spent.items()},
            idle_s=float(np.mean([timing.idle_s for timing in timings])),
            other_programs_s=float(np.mean([timing.other_programs_s for timing in timings])),
            steps=sum(timing.steps for timing in timings),
            slow_steps=sum(timing.slow_steps for timing in timings),
            left_out_s=sum(timing.left_out_s for timing in timings),
            computing_s=tuple(seconds for timing in timings for seconds in timing.computing_s),
        )


class Busy:
    """The time that some intervals cover."""

    def __init__(self, start_ns: np.ndarray, end_ns: np.ndarray) -> None:
        order = np.argsort(start_ns, kind="stable")
        reached = np.maximum.accumulate(end_ns[order])
        begins = np.maximum(start_ns[order], np.append(-np.inf, reached)[:-1])
        self._edges = np.stack([begins, reached], axis=1).ravel()
        self._covered = np.append(0, np.repeat(np.cumsum(reached - begins), 2))[:-1]
        # The part of each interval that no earlier one covers.
        self.own_start_ns, self.own_end_ns = np.empty((2, len(order)))
        self.own_start_ns[order], self.own_end_ns[order] = begins, reached

    def within_ns(self, start_ns: np.ndarray, end_ns: np.ndarray) -> np.ndarray:
        """Returns how much of each stretch is covered."""
        if not self._edges.size:
            return np.zeros(len(start_ns))
        return np.interp(end_ns, self._edges, self._covered) - np.interp(start_ns, self._edges, self._covered)


class Kernels(NamedTuple):
    """One program's kernels on one device, in the order of their launch."""

    start_ns: np.ndarray
    end_ns: np.ndarray
    label: np.ndarray  # an index into `labels`
    labels: list[tuple[str, str]]  # (kernel, instruction), in the order of first launch; a graph's nodes have one each
    step_starts_ns: np.ndarray | None = None  # only TPUs record them


@dataclass
class ProfiledProgram:
    """A module and its ledger, which tell what each kernel of a profile is."""

    module: Module
    dataflow: Body
    ledger: Ledger
    starts: dict[str, str]  # from the name of an asynchronous instruction to that of its start
    _named: dict[tuple, list[Instruction | None]] = field(default_factory=dict)  # devices mostly run the same kernels

    @cached_property
    def _stages(self) -> dict[Instruction, int]:
        """Every instruction in the order of the schedule, with the position of the one in the entry that holds it."""
        stages: dict[Instruction, int] = {}
        seen: set[Computation] = set()

        def visit(instruction: Instruction, stage: int) -> None:
            stages[instruction] = stage
            for computation in instruction.called if instruction.opcode in _CONTAINERS else ():
                if computation not in seen:
                    seen.add(computation)
                    for inner in computation.instructions:
                        visit(inner, stage)

        for stage, instruction in enumerate(self.module.entry.instructions):
            visit(instruction, stage)
        return stages

    @cached_property
    def _by_name(self) -> dict[str, Instruction]:
        names = {op.name: op for op in self._stages}
        inside = {inner.name: op for op in self._stages if is_collective(op) for inner in with_wrapped(op)}
        return inside | {wrapped: names[start] for wrapped, start in self.starts.items() if start in names} | names

    @cached_property
    def _counts(self) -> dict[str, float]:
        entries = (*self.ledger.kernels, *self.ledger.collectives, *self.ledger.transfers)
        return {entry.name: float(entry.count) for entry in entries}

    @cached_property
    def _entries(self) -> dict[Instruction, str]:
        """The ledger's entry for each instruction. One entry can stand for many, as marked attention does."""
        entries: dict[Instruction, str] = {}
        for op in self.dataflow.walk():
            if op.instruction.name in self._counts:
                entries |= {inner.instruction: op.instruction.name for inner in Body([], [op, *op.inner], []).walk()}
        return entries

    def entry_name(self, instruction: Instruction) -> str:
        """Returns the name of the ledger's entry that an instruction's time belongs to, or else its own."""
        while instruction.opcode.endswith(("-done", "-update")) and instruction.operands:
            if not (start := instruction.operands[0]).opcode.endswith(("-start", "-update", "send", "recv")):
                break  # it started in another iteration
            instruction = start
        return next(filter(None, map(self._entries.get, with_wrapped(instruction))), instruction.name)

    def instructions(self, labels: Sequence[tuple[str, str]], on_gpu: bool) -> list[Instruction | None]:
        """Returns the instruction behind each (kernel, instruction) of a profile, where it can be told."""
        if (key := tuple(labels)) not in self._named:
            named = [None if is_graph(name) and on_gpu else self._by_name.get(name) for _, name in labels]
            if on_gpu and any(is_graph(name) for _, name in labels):
                silent = _NO_KERNEL | _CONTAINERS
                schedule = [op for op in self._stages if op.opcode not in silent and not op.opcode.endswith("-done")]
                launches = [KernelLaunch(kernel, op) for (kernel, _), op in zip(labels, named, strict=True)]
                named = name_kernels(launches, schedule, self._by_name)
            self._named[key] = named
        return self._named[key]

    def timing(self, kernels: Kernels, device: Busy) -> MeasuredTiming:
        """Returns the mean step of the program's kernels on a device. `device` covers the kernels of all programs."""
        start_ns, end_ns, label, labels, step_starts_ns = kernels
        instructions = self.instructions(labels, on_gpu=step_starts_ns is None)
        if step_starts_ns is None:
            firsts = self._first_kernels(kernels, instructions)
        else:
            # A TPU lists a loop as well as what runs inside it.
            leaves = np.array([not (op and op.opcode in _CONTAINERS) for op in instructions], bool)[label]
            if leaves.any():
                start_ns, end_ns, label = start_ns[leaves], end_ns[leaves], label[leaves]
            firsts = np.unique(np.searchsorted(step_starts_ns, start_ns, side="right"), return_index=True)[1]
        began_ns, ended_ns = np.minimum.reduceat(start_ns, firsts), np.maximum.reduceat(end_ns, firsts)
        sizes, spans_ns = np.diff(firsts, append=len(label)), ended_ns - began_ns
        running_ns, whole = np.add.reduceat(end_ns - start_ns, firsts), _whole_steps(sizes)
        steady = whole.copy()
        steady[whole] = _steady_steps(spans_ns[whole])
        start_ns, end_ns, label = (column[np.repeat(steady, sizes)] for column in (start_ns, end_ns, label))
        spent, computing_ns = self._spent(start_ns, end_ns, label, labels, instructions)

        steps, before = int(steady.sum()), np.flatnonzero(steady[1:])
        others_ns = device.within_ns(ended_ns[before], began_ns[before + 1])
        idle_ns = began_ns[before + 1] - ended_ns[before] - others_ns
        return MeasuredTiming(
            step_s=float(spans_ns[steady].mean()) * NS,
            spent={name: Spent(*(total * NS / steps).tolist()) for name, total in spent.items()},
            idle_s=max(float(np.median(idle_ns)), 0) * NS if before.size else 0.0,
            other_programs_s=max(float(np.median(others_ns)), 0) * NS if before.size else 0.0,
            steps=steps,
            slow_steps=int(whole.sum()) - steps,
            left_out_s=float(running_ns[~steady].sum()) * NS,
            computing_s=(computing_ns * NS / steps,),
        )

    def _first_kernels(self, kernels: Kernels, instructions: list[Instruction | None]) -> np.ndarray:
        """Returns the index of each step's first kernel. A GPU's profile does not mark steps."""
        start_ns, end_ns, label = kernels[:3]
        stage = np.array([self._stages[op] if op else -1 for op in instructions])[label]
        known = np.flatnonzero(stage >= 0)
        if not known.size:
            return np.zeros(1, int)
        if np.ptp(stage[known]):
            rank = np.unique(stage[known], return_inverse=True)[1]
            return np.append(0, known[_restarts(rank, start_ns[known], end_ns[known])])
        # The whole program is one instruction or one loop, so count the runs of its first kernel.
        first = instructions[label[known[0]]]
        runs = self._counts.get(self.entry_name(first), 1) if first else 1
        return np.append(0, np.flatnonzero(label == label[known[0]])[:: max(round(runs), 1)][1:])

    def _spent(
        self,
        start_ns: np.ndarray,
        end_ns: np.ndarray,
        label: np.ndarray,
        labels: list[tuple[str, str]],
        instructions: list[Instruction | None],
    ) -> tuple[dict[str, np.ndarray], float]:
        """Returns the fields of `Spent` for each entry, and the time in kernels that compute, all in nanoseconds."""
        names = [
            self.entry_name(op) if op else kernel if is_graph(name) else name
            for op, (kernel, name) in zip(instructions, labels, strict=True)
        ]
        traffic = {entry.name for entry in (*self.ledger.collectives, *self.ledger.transfers)}
        moves = [
            name in traffic or bool(op and is_collective(op)) for name, op in zip(names, instructions, strict=True)
        ]
        beside = np.array(moves, bool)[label]
        computing, moving = Busy(start_ns[~beside], end_ns[~beside]), Busy(start_ns[beside], end_ns[beside])
        exposed_ns: np.ndarray = np.empty(len(label))
        exposed_ns[~beside] = computing.own_end_ns - computing.own_start_ns
        hidden_ns = computing.within_ns(moving.own_start_ns, moving.own_end_ns)
        exposed_ns[beside] = moving.own_end_ns - moving.own_start_ns - hidden_ns

        origin_ns = start_ns.min(initial=np.inf)
        columns = np.ones(len(label)), end_ns - start_ns, exposed_ns, start_ns - origin_ns, end_ns - origin_ns
        runs, running_ns, exposed_ns, starts_ns, ends_ns = (np.bincount(label, c, len(labels)) for c in columns)
        spent: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(Spent._fields)))
        starters = {op: index for index, op in enumerate(instructions)}
        for index, (name, op) in enumerate(zip(names, instructions, strict=True)):
            if not runs[index]:
                continue
            in_flight_ns = running_ns[index]
            # A TPU lists the start of an asynchronous operation and the wait for it, but not the time between them.
            starter = starters.get(op.operands[0]) if op and op.opcode.endswith("-done") else None
            if starter is not None and runs[starter] == runs[index]:
                in_flight_ns += starts_ns[index] - ends_ns[starter]
            spent[name] += running_ns[index], exposed_ns[index], in_flight_ns
        return spent, float((computing.own_end_ns - computing.own_start_ns).sum())


def is_graph(instruction_name: str) -> bool:
    """Returns whether a kernel is labelled with its CUDA graph, and not with its own instruction."""
    return bool(_GRAPH.fullmatch(instruction_name))


def _restarts(rank: np.ndarray, start_ns: np.ndarray, end_ns: np.ndarray) -> np.ndarray:
    """Returns the index of the first kernel of each step after the first, from each kernel's rank in the schedule.

    A step begins where the first rank follows one of the later half. Streams reorder kernels a little, so of those
    between the two, the one after the longest pause is taken.
    """
    ends = np.flatnonzero((rank == 0) | (rank > rank.max() / 2))
    again = np.flatnonzero((rank[ends[:-1]] > 0) & (rank[ends[1:]] == 0))
    late, firsts = ends[again], ends[again + 1]
    pause_ns = np.maximum(start_ns[1:] - np.maximum.accumulate(end_ns)[:-1], 0)  # after each kernel
    for index in np.flatnonzero(firsts > late + 1):
        firsts[index] -= np.argmax(pause_ns[late[index] : firsts[index]][::-1])
    return firsts


def _whole_steps(kernels: np.ndarray) -> np.ndarray:
    """Returns which steps the trace holds in full, from their numbers of kernels. It can cut the first and the last."""
    whole = np.ones(len(kernels), bool)
    usual = np.quantile(kernels[1:-1], 0.5, method="lower") if len(kernels) > 2 else kernels.max()
    whole[[0, -1]] = kernels[[0, -1]] >= 0.99 * usual
    return whole


def _steady_steps(spans: np.ndarray) -> np.ndarray:
    """Returns which steps are neither warm-up nor stalls. The others stay, or the mean would be biased."""
    median = np.quantile(spans, 0.5, method="lower")
    return np.logical_or.accumulate(spans <= WARM_UP * median) & (spans <= STALL * median)
