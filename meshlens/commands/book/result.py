"""The book beside the compiler, as plain values."""

from dataclasses import dataclass
from typing import Literal

from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.result import Result
from meshlens.roofline.workload.models import Model

from .decoding import Decoding
from .formulas import BookEstimate

MLP = "the book's MLP"

# In tokens a GPU; in GPUs; in chips of FSDP; and in tokens a slice.
CrossoverKind = Literal["critical batch", "largest TP", "best split", "between slices"]


@dataclass(frozen=True)
class Difference:
    """One thing that a real layer does and the book's does not, with its size in its term's unit."""

    name: str
    size: float


@dataclass(frozen=True)
class Term:
    """One count, for one GPU, one layer and one step. `book`, the differences and `remainder` add up to `compiled`."""

    name: str
    unit: Literal["flops", "bytes"]
    formula: str
    book: float
    compiled: float
    differences: tuple[Difference, ...]
    remainder: float  # what no difference explains


@dataclass(frozen=True)
class Comparison:
    """The terms of one program under one kind of parallelism."""

    strategy: str  # DP, FSDP, TP or FSDP×TP
    program: str  # the book's MLP, or the model's name
    mesh: dict[str, int]
    tokens: int  # B, over all GPUs
    terms: tuple[Term, ...]


@dataclass(frozen=True)
class Crossover:
    """The point at which the network takes as long as the kernels, worked out in four ways."""

    strategy: str
    quantity: CrossoverKind
    placement: str
    gpus: int
    quoted: float  # the book's rule of thumb
    book: float  # its formula for exactly these GPUs
    compiled: float  # from its MLP, compiled
    model: float | None  # from the model's whole step, where that was compiled
    note: str = ""


@dataclass(frozen=True)
class Book:
    """All that is compared with the book: counts, crossovers, and the answers that come from a formula alone."""

    comparisons: tuple[Comparison, ...]
    crossovers: tuple[Crossover, ...]
    estimates: tuple[BookEstimate, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, repr=False)
class BookResult(Result, Book):
    """What `meshlens.book` returns: the comparison, with the model and the cluster that it is for."""

    model: Model
    cluster: Cluster
    seq_len: int
    remat: str
    decoding: tuple[Decoding, ...] = ()
