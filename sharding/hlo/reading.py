"""From a module to its ledger: the reader's passes in order, and the entries that they give."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.chip import Gpu
from meshlens.roofline.ledger import Collective, Kernel, Ledger, Pipeline, Transfer, Unknown
from meshlens.roofline.pricing.step import RESERVED_BYTES

from .attention import attention_arithmetic, attention_note, fuse_attention, has_marked_attention
from .collectives import DeviceGrid, check_partitioned, count_trips
from .copies import copy_for_layouts, copy_results
from .costs import arithmetic, hbm_bytes, launches
from .dataflow import build_program
from .declared import Declared
from .files import backend_notes
from .fusion import fuse, fuse_operands
from .graph import COLLECTIVES, HOST_COMPUTE, Body, Op, Value, condition_work, uncounted
from .library_kernels import exchanged_rows, kernel_name, mask_note, routed_share
from .matmuls import Arithmetic
from .memory import Buffer, PeakMemory
from .module import Module
from .phases import assign_parts, assign_phases, name_moved_reductions
from .rewrites import combine_collectives, expand_ragged_dots, reducer, simplify
from .schedule import (
    assign_regions,
    hideable,
    order_for_memory,
    order_for_overlap,
    place_on_host,
    prefetched_bytes,
    transferred_bytes,
)
from .syntax import MAX_RUNS, collector_paused

_KINDS = {"ragged-all-to-all": "all-to-all", "send": "collective-permute"}
_EARLY_COPIES = (
    "XLA starts copies from the host early while it has memory to spare. Arguments that are offloaded may lower the "
    "peak only in a step that would otherwise pass its memory limit."
)
_ROUTED_ROWS = (
    "A grouped matmul counts the rows that are routed to it, not its whole buffer. That assumes a balanced router: "
    "the step waits for the busiest device."
)
Source = Literal["host", "cuda", "file"]
Platform = Literal["cuda", "rocm", "tpu"]
_GPU_BASE, _SLOP = 0.8, 0.95  # of the device's memory, in XLA's `GetSchedulerMemoryLimit`


# Ledger entries for a program's ops, with how often each runs.


def _adds_atomically(scatter: Op) -> bool:
    return reducer(scatter) == ("add",) and scatter.instruction.attributes.get("unique_indices") != "true"


def _routed(kernel: Op, work: Arithmetic, share: float) -> tuple[Arithmetic, float]:
    """The arithmetic and the HBM bytes of a grouped matmul that visits `share` of its rows."""
    assert work.shape
    groups, m, n, k = work.shape
    makes_stack = len(kernel.outputs[0].shape.dims) == 3
    shape = (groups, m, n, math.ceil(k * share)) if makes_stack else (groups, math.ceil(m * share), n, k)
    arrays = [value.shape for value in (*kernel.inputs, *kernel.outputs)]
    moved = sum(array.bytes * (share if len(array.dims) == 2 else 1) for array in arrays)
    return work._replace(flops=work.flops * share, shape=shape), moved


@dataclass
class Tally:
    """Collects the ledger's entries for a program. `hidden` are the collectives that can run beside kernels."""

    module: Module
    topology: DeviceGrid
    hidden: set[Op]
    exchanged: dict[int, int]  # from `exchanged_rows`
    kernels: list[Kernel] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    unknown: list[Unknown] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, block: Body, count: int) -> None:
        """Adds an entry for each op of `block`, which runs `count` times a step."""
        if count > MAX_RUNS:
            raise InputError(f"A loop runs more than the limit of {MAX_RUNS:.1e} times. Check its bounds.")
        for op in block.ops if count else ():
            if op.opcode == "while":
                self._note_open_loops([op])
                trips = 1 if op.trips is None else op.trips
                self.add(condition_work(op), count * (trips + 1))
                self.add(op.blocks[1], count * trips)
            elif op.blocks:
                self._add_costliest_branch(op, count)
            elif op.opcode in COLLECTIVES:
                self._add_collective(op, count)
            elif op.opcode == HOST_COMPUTE:
                self.unknown.append(Unknown("kernel", "a computation on the host", self.module.where(op.source)))
                self.transfers.append(Transfer(bytes=transferred_bytes(op), **self._work(op, count)))
            elif moved := transferred_bytes(op):
                self.transfers.append(Transfer(bytes=moved, **self._work(op, count)))
            elif launches(op) and not (op.outputs and all(value.on_host for value in op.outputs)):
                self._add_kernel(op, count)

    def repeat(self, kernels: list[Op]) -> None:
        """Adds one more run of each of `kernels`, named as XLA names those that it rematerializes."""
        entries = {entry.name: entry for entry in self.kernels}
        again = (entries[name] for kernel in kernels if (name := kernel.instruction.name) in entries)
        self.kernels += [entry.changed(name=f"{entry.name}.remat", phase="recompute") for entry in again]

    def _work(self, op: Op, count: int) -> dict[str, Any]:
        place = {"where": self.module.where(op.source), "scope": op.scope, "phase": op.phase, "part": op.part}
        return {"name": op.instruction.name, "count": count, "region": op.region, **place}

    def _note_open_loops(self, ops: list[Op]) -> None:
        for op in ops:
            if op.opcode == "while" and op.trips is None:
                self.unknown.append(Unknown("loop", op.instruction.name, self.module.where(op.source)))

    def _add_costliest_branch(self, op: Op, count: int) -> None:
        """A step waits for its slowest device."""
        branches = [Tally(self.module, self.topology, self.hidden, self.exchanged) for _ in op.blocks]
        for branch, block in zip(branches, op.blocks, strict=True):
            branch.add(block, count)
        # A branch that calls back into Python handles an error, as in `equinox.error_if`, if another does not.
        usual = [branch for branch in branches if all(call.name != "python_callback" for call in branch.unknown)]
        self.unknown += [unknown for branch in usual or branches for unknown in branch.unknown]
        costliest = max(usual or branches, key=Tally._weight)
        self.kernels += costliest.kernels
        self.collectives += costliest.collectives
        self.transfers += costliest.transfers
        self.notes += [*costliest.notes, "Each conditional is counted as its costliest branch."]

    def _weight(self) -> tuple[float, float]:
        products = sum(kernel.flops * kernel.count for kernel in self.kernels if kernel.kind != "other")
        return products, sum(work.bytes * work.count for work in (*self.kernels, *self.collectives, *self.transfers))

    def _add_kernel(self, op: Op, count: int) -> None:
        work = attention_arithmetic(op) if op.opcode == "attention" else arithmetic(op)
        if op.opcode == "attention":
            self._note_open_loops(list(Body([], op.inner, []).walk()))
        self.unknown += (Unknown("kernel", inner.opcode, self.module.where(inner.source)) for inner in uncounted(op))
        if work is None:
            call = next(inner for inner in op.inner or [op] if inner.opcode == "custom-call")
            self.unknown.append(Unknown("kernel", kernel_name(call), self.module.where(op.source)))
            work = Arithmetic("other", 0, op.outputs[0].shape.dtype if op.outputs else "f32")
        if (work.kind == "matmul" or op.opcode == "attention") and (note := attention_note(op)):
            self.notes.append(note)
        if work.kind == "attention" and (note := mask_note(op)):
            self.notes.append(note)
        moved = hbm_bytes(op)
        if work.grouped and work.shape and (share := routed_share(op, self.exchanged)) < 1:
            work, moved = _routed(op, work, share)
            self.notes.append(_ROUTED_ROWS)
        scatters = [inner for inner in op.inner or [op] if inner.opcode == "scatter" and _adds_atomically(inner)]
        if scattered := sum(scatter.inputs[-1].shape.size for scatter in scatters):
            work = work._replace(dtype=scatters[0].outputs[0].shape.dtype)
        self.kernels.append(Kernel(bytes=round(moved), scattered=scattered, **work._asdict(), **self._work(op, count)))

    def _add_collective(self, op: Op, count: int) -> None:
        groups = self.topology.groups(op.instruction)
        arrays = op.outputs if op.opcode == "all-gather" else op.inputs
        if op.opcode == "ragged-all-to-all":  # on average it fills the smaller of its two buffers at most
            arrays = [min(arrays[:2], key=lambda value: value.shape.bytes)]
            self.notes.append("A ragged all-to-all is counted with the smaller of its two buffers.")
        elif op.opcode == "send":
            arrays = arrays[:1]
        if groups.size > 1:
            self.collectives.append(
                Collective(
                    kind=_KINDS.get(op.opcode, op.opcode),
                    bytes=sum(value.shape.bytes for value in arrays),
                    dtype=max(arrays, key=lambda value: value.shape.bytes).shape.dtype,
                    groups=groups,
                    axes=self.topology.axes(op.instruction),
                    overlap="async" if op.region or op in self.hidden else "blocking",
                    **self._work(op, count),
                )
            )


@dataclass(frozen=True)
class Habits:
    """What the compiler of a real run does that the module does not show.

    Attributes:
        platform: XLA's backend, whose rewrites a module that is only partitioned gets.
        widens: Whether matmuls widen narrow operands themselves, as Triton's and a TPU's do.
        memory_limit_bytes: The peak past which the scheduler stops spending memory to overlap communication.
    """

    platform: Platform = "cuda"
    widens: bool = False
    memory_limit_bytes: float = math.inf

    @classmethod
    def of(cls, gpu: Gpu, triton: bool = True) -> "Habits":
        """Returns the habits of XLA on a chip. `triton` is its option `xla_gpu_enable_triton_gemm`."""
        if gpu.mxu > 1:
            return cls("tpu", True, _SLOP * (gpu.memory_bytes - RESERVED_BYTES))
        return cls("cuda" if gpu.compute_capability else "rocm", triton, _SLOP * _GPU_BASE * gpu.memory_bytes)


@dataclass(frozen=True)
class Reading:
    """What the reader made of a module: its ledger, and the dataflow and buffers that the ledger was counted from."""

    ledger: Ledger
    peak: tuple[Buffer, ...]  # what is live when memory peaks, largest first
    trips: dict[str, int | None]  # of each loop, by its instruction's name; None when it is unknown
    # What XLA's own peak holds for marked attention, in scores and masks, that a fused kernel does not.
    spared_bytes: int
    program: Body = field(repr=False, compare=False)  # the dataflow, with an op for each entry of the ledger
    topology: DeviceGrid = field(repr=False, compare=False)
    _memory: PeakMemory = field(repr=False, compare=False)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """Returns every buffer of the step, in the order in which they are written."""
        return self._memory.buffers()

    def freed_without(self, arrays: set[Value]) -> int:
        """Returns the bytes by which the peak of memory would fall if the program's `arrays` were never stored."""
        return self._memory.freed_without(arrays)


def read_module(
    module: Module,
    *,
    mesh: dict[str, int] | None = None,
    source: Source = "file",
    declared: Declared | None = None,
    habits: Habits | None = None,
) -> Reading:
    """Counts what one GPU computes, sends and holds in one run of `module`.

    `mesh` gives the size of each axis, outermost first, as in `{"data": 4, "model": 2}`. Without it the axes are
    inferred and named `axis0`, `axis1` and so on. `source` is recorded in the ledger. `declared` holds the costs of
    opaque kernels and the counts of loops that end on data. `habits` are the real compiler's.
     Raises `InputError` for a module that is not
    partitioned or not consistent.
    """
    try:
        with collector_paused():
            return _read(module, mesh, source, declared or Declared(), habits or Habits())
    except InputError:
        raise
    except (ValueError, LookupError, ArithmeticError, TypeError) as error:
        # The parser checks syntax only. A missing operand or attribute shows here, where it is needed.
        raise InputError(
            f"The HLO module is not consistent ({type(error).__name__}: {str(error)[:120]}). Dump it again, unedited."
        ) from error


def _read(module: Module, mesh: dict[str, int] | None, source: Source, declared: Declared, habits: Habits) -> Reading:
    topology = DeviceGrid(module, mesh)
    check_partitioned(module, topology.devices)
    entry = _dataflow(module, topology, habits.platform)
    unused = declared.apply(module, entry)
    marked = has_marked_attention(entry)
    as_compiled = PeakMemory(module, entry) if marked and module.scheduled else None
    if marked:
        fuse_attention(entry)
    for block in entry.nested():
        fuse_operands(block, habits.widens and (source != "file" or not module.scheduled), habits.platform == "tpu")
    if not module.scheduled:
        _make_kernels(module, entry, topology)
    microbatches = assign_parts(entry)
    hidden = set() if module.scheduled else hideable(entry)
    tally = Tally(module, topology, hidden, exchanged_rows(entry), notes=unused)
    tally.add(entry, 1)
    memory = PeakMemory(module, entry) if module.scheduled else _scheduled(module, entry, tally, habits)
    if any(value.on_host for value in entry.inputs) and memory.peak_bytes < habits.memory_limit_bytes < math.inf:
        tally.notes.append(_EARLY_COPIES)
    return Reading(
        ledger=_ledger(tally, memory, source, microbatches),
        peak=memory.peak,
        trips={op.instruction.name: op.trips for op in entry.walk() if op.opcode == "while"},
        spared_bytes=max(as_compiled.peak_bytes - memory.peak_bytes, 0) if as_compiled else 0,
        program=entry,
        topology=topology,
        _memory=memory,
    )


def _dataflow(module: Module, topology: DeviceGrid, platform: Platform) -> Body:
    entry = build_program(module)
    if module.scheduled:
        assign_regions(entry)
        name_moved_reductions(entry)
    else:
        for block in entry.nested() if platform == "cuda" else ():
            expand_ragged_dots(block)
        simplify(entry, topology, tpu=platform == "tpu")
        place_on_host(module, entry)
    count_trips(entry, {})
    assign_phases(entry)
    return entry


def _scheduled(module: Module, entry: Body, tally: "Tally", habits: Habits) -> PeakMemory:
    """Orders the kernels. Like XLA's scheduler, it spends memory on overlap only while that stays within its limit.

    On a TPU, XLA then rematerializes to fit. On GPUs that pass cannot repeat cuBLAS's matmuls, and frees little.
    """
    tpu, limit_bytes = habits.platform == "tpu", habits.memory_limit_bytes
    order_for_memory(entry)
    lean = {block: block.ops for block in entry.nested()}
    order_for_overlap(entry, tally.hidden)
    prefetched = prefetched_bytes(entry, tally.hidden)
    if (memory := PeakMemory(module, entry, prefetched, tpu)).peak_bytes <= limit_bytes:
        return memory
    for block, ops in lean.items():
        block.ops = ops
    order_for_memory(entry, short=True)
    if (memory := PeakMemory(module, entry, prefetched, tpu)).peak_bytes <= limit_bytes:
        return memory
    memory = PeakMemory(module, entry, tpu=tpu)
    if tpu:
        tally.repeat(memory.rematerialize(limit_bytes))
    return memory


def _make_kernels(module: Module, entry: Body, topology: DeviceGrid) -> None:
    for block in entry.nested():
        copy_for_layouts(block)
        combine_collectives(block, topology)
    fuse(entry)
    copy_results(module, entry)


def _ledger(tally: Tally, memory: PeakMemory, source: Source, microbatches: int) -> Ledger:
    parts = ("arguments", "outputs", "temporaries")
    return Ledger(
        source=source,
        mesh=dict(tally.topology.mesh),
        kernels=tuple(tally.kernels),
        collectives=tuple(tally.collectives),
        transfers=tuple(tally.transfers),
        memory={part: sum(buffer.bytes for buffer in memory.peak if buffer.part == part) for part in parts},
        host_bytes=memory.host_bytes,
        pipeline=Pipeline(microbatches=microbatches),
        scheduled=tally.module.scheduled,
        unknown=tuple(dict.fromkeys(tally.unknown)),
        notes=(*(backend_notes(tally.module) if source == "file" else ()), *dict.fromkeys(tally.notes)),
    )
