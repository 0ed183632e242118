"""The ledger: the kernels, collectives and memory of one GPU in one step. It knows no hardware.

Formulas and the HLO reader fill it independently, and `pricing.step.Price` turns either into seconds. Sizes are bytes
and FLOPs for one run of an entry, and `count` is its runs in a step, so a step's total is the sum of size × count.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from .units import Amount

Phase = Literal["forward", "recompute", "backward", "optimizer"]

# Where in the step the work lies, which decides what a pipeline does to it and what it can hide behind.
#   layers       repeats for each microbatch; a program that is not ours is all `layers`
#   embed, head  likewise, but on a pipeline's first and last stage
#   step         once a step, outside the microbatches: the first gather, the last reduction, the optimizer
Part = Literal["layers", "embed", "head", "step"]

#   blocking  the next kernel needs its result
#   async     independent of the kernels around it: a gather of weights, a reduction of gradients, a ring's hop
#   tiled     cut into pieces that alternate with the matmul that it feeds (`tp_overlap`)
Overlap = Literal["blocking", "async", "tiled"]

# The dtype of a matmul that asks for the highest precision. Any other in f32 runs on tensor cores, as TF32.
EXACT_F32 = "f32 exact"


def strides(mesh: Mapping[str, Amount]) -> dict[str, Amount]:
    """Returns how far apart the device ids of neighbours along each axis of `mesh` are, innermost axis first.

    Example:
        >>> strides({"dp": 2, "fsdp": 4, "tp": 8})
        {'tp': 1, 'fsdp': 8, 'dp': 32}
    """
    found, stride = {}, 1
    for axis in reversed(list(mesh)):
        found[axis], stride = stride, stride * mesh[axis]
    return found


@dataclass(frozen=True)
class Strided:
    """Groups along mesh axes, or along factors of them, with a `(size, stride)` in device ids for each.

    On 8 devices, `Strided(((2, 4),))` is the groups {0, 4}, {1, 5}, {2, 6} and {3, 7}.
    """

    dims: tuple[tuple[Amount, Amount], ...]

    @property
    def size(self) -> Amount:
        """The number of devices in each group."""
        return math.prod(size for size, _ in self.dims)

    def blocks(self, block: Amount) -> Amount:
        """Returns how many blocks of `block` consecutive devices the most scattered group touches."""
        touched: Amount = 1
        for size, stride in self.dims:
            span = size * stride
            # A span that is out of step with the blocks can start this far into one.
            late_start = block - np.gcd(block, span)
            touched = touched * np.minimum(size, (late_start + span - 1) // block + 1)
        return touched


@dataclass(frozen=True)
class Listed:
    """Groups that follow no pattern, given by their device ids."""

    ids: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        """The number of devices in the largest group."""
        return max(map(len, self.ids))

    def blocks(self, block: Amount) -> int:
        """Returns how many blocks of `block` consecutive devices the most scattered group touches."""
        return max(len({device // int(block) for device in group}) for group in self.ids)


Groups = Strided | Listed


@dataclass(frozen=True)
class Suspect:
    """Waste that shows in the program's structure. Priced on a cluster, it becomes a finding."""

    kind: str
    detail: str
    wasted: float = 1.0  # the share of the work that the remedy would remove
    axes: tuple[str, ...] = ()
    where: str = ""  # the line to change, if it is not the entry's own
    instead: tuple["Work", ...] = ()  # what the remedy would run in the entry's place
    freed_bytes: float = 0  # memory that the remedy would free at the peak


@dataclass(frozen=True, kw_only=True)
class Work:
    """What every entry of a ledger has: its size, how often it runs, and its place in the step and in the source."""

    name: str
    bytes: Amount  # in one run
    count: Amount = 1  # runs a step
    phase: Phase = "forward"
    part: Part = "layers"
    where: str = ""  # file:line
    scope: str = ""  # JAX's name stack
    # In a scheduled module, collectives and the kernels that run while they are in flight share a number above 0.
    region: int = 0
    suspect: Suspect | None = None

    def changed(self, **values: Any) -> Self:
        """Returns a copy with other values for some fields. It is several times as quick as `dataclasses.replace`."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **values)
        return copy


@dataclass(frozen=True, kw_only=True)
class Kernel(Work):
    """One GPU kernel. `bytes` is its HBM traffic, reads and writes together."""

    kind: Literal["matmul", "attention", "other"] = "other"
    flops: Amount = 0
    dtype: str = "bf16"  # of its operands, by XLA's name
    # A matmul's (batch, m, n, k); fused attention's (batch × heads, queries, keys, head width).
    shape: tuple[Amount, Amount, Amount, Amount] | None = None
    useful: float = 1.0  # the share of `flops` that is not spent on padding, as in a ragged dot that XLA expands
    fused: bool = False  # every trainer runs it as one kernel, so an eager stack moves no more bytes than are counted
    grouped: bool = False  # a matmul whose batch is a group of experts, each with its own weights and rows
    scattered: Amount = 0  # elements of `dtype` that it adds atomically, as the transpose of a gather does


@dataclass(frozen=True, kw_only=True)
class Collective(Work):
    """One exchange between GPUs.

    `bytes` is the full buffer: an all-gather's output, a reduce-scatter's input, what one GPU hands to an all-to-all.
    """

    kind: str  # all-gather, reduce-scatter, all-reduce, all-to-all, collective-permute or collective-broadcast
    dtype: str = "bf16"
    groups: Groups  # for a permute, the sets of GPUs that its pairs connect
    axes: tuple[str, ...] = ()
    overlap: Overlap = "blocking"
    copies: int = 1  # of each token in an all-to-all, when a domain is sent only one of those bound for it

    @property
    def sent_bytes(self) -> Amount:
        """The bytes that one GPU sends in one run."""
        size = self.groups.size
        if self.kind in ("collective-permute", "collective-broadcast"):
            return self.bytes * (size > 1)
        return self.bytes * (size - 1) / size * (2 if self.kind == "all-reduce" else 1)


@dataclass(frozen=True, kw_only=True)
class Transfer(Work):
    """A copy between the GPU and host memory, in one direction."""


@dataclass(frozen=True)
class Unknown:
    """Work that cannot be counted, which makes the totals lower bounds."""

    kind: Literal["kernel", "loop"]
    name: str
    where: str = ""


@dataclass(frozen=True)
class Replicated:
    """An argument that every GPU along `axes` holds in full."""

    name: str
    bytes: float
    axes: tuple[str, ...]
    where: str = ""


@dataclass(frozen=True)
class Holding:
    """One array, or a set of like arrays, that is live at the peak of memory."""

    name: str
    bytes: float
    part: str  # a key of `Ledger.memory`
    where: str = ""


@dataclass(frozen=True)
class Pipeline:
    """How the microbatches pass through the layers. Without pipeline parallelism there is one stage.

    Under `gpipe` the ledger is the SPMD program, whose counts include the bubble. Under the other schedules it is the
    mean stage's useful work, and the pricer adds the bubble and the wait for the slowest stage.
    """

    layers: int = 1
    microbatches: Amount = 1
    stages: Amount = 1
    virtual: Amount = 1
    schedule: str = "1f1b"
    head_layers: float = 0.0  # the head's cost in layers, if the last stage is given fewer to make up for it

    @property
    def dual(self) -> Amount:
        """DualPipe feeds both ends, so each GPU holds two stages' weights."""
        return (self.schedule == "dualpipe") & (self.stages > 1)


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """The work and the memory of one GPU in one step. Its amounts are numbers, or arrays over a grid of layouts.

    Attributes:
        source: What filled it: the formulas, the `host` or the `cuda` compiler, or a user's HLO `file`.
        transfers: Copies to and from host memory, for offloading.
        host_bytes: The bytes that are offloaded.
        unknown: Work that could not be counted, which makes the totals lower bounds.
        replicated: Large arguments that every GPU along some axes holds in full.
    """

    source: Literal["formula", "host", "cuda", "file"]
    mesh: dict[str, Amount]  # axis sizes, outermost first; they multiply to the GPU count
    kernels: tuple[Kernel, ...] = ()
    collectives: tuple[Collective, ...] = ()
    transfers: tuple[Transfer, ...] = ()
    # Bytes held at the peak, by part. The built-in step has weights, optimizer, gradients, activations and workspace.
    memory: dict[str, Amount] = field(default_factory=dict)
    widest_workspace_bytes: Amount = 0  # at any moment, which becomes the peak once activations are offloaded
    peak: tuple[Holding, ...] = ()  # the largest arrays at the peak, where a compiled program shows them
    memory_fraction: float | None = None  # the share of the GPU's memory that JAX's allocator may take, if limited
    host_bytes: Amount = 0
    pipeline: Pipeline = Pipeline()
    scheduled: bool = False  # overlap follows the compiler's own schedule (`Work.region`), not `Collective.overlap`
    own_program: bool = False  # it is the program that will run, and not the built-in step standing in for a trainer
    cuda_graphs: bool = False  # the kernels are replayed from captured graphs, so no CPU launches them one by one
    # The shares by which the route that filled this ledger may miss the real program's time and memory.
    time_error: float = 0.0
    memory_error: float = 0.0
    unknown: tuple[Unknown, ...] = ()
    replicated: tuple[Replicated, ...] = ()
    notes: tuple[str, ...] = ()  # what a reader of the numbers has to know

    def flops(self, kind: str) -> Amount:
        """Returns a step's FLOPs in kernels of one kind."""
        return sum(kernel.flops * kernel.count for kernel in self.kernels if kernel.kind == kind)

    @property
    def hbm_bytes(self) -> Amount:
        """The bytes that a step's kernels read and write."""
        return sum(kernel.bytes * kernel.count for kernel in self.kernels)

    @property
    def memory_bytes(self) -> Amount:
        """The bytes that are held at the peak."""
        return sum(self.memory.values())

    def sent_bytes(self) -> dict[tuple[str, ...], Amount]:
        """Returns the bytes that one GPU sends in a step, by the mesh axes that they travel along."""
        sent: dict[tuple[str, ...], Amount] = {}
        for collective in self.collectives:
            sent[collective.axes] = sent.get(collective.axes, 0) + collective.sent_bytes * collective.count
        return sent
