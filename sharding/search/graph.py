"""A step as a flat list of operations over arrays. It is plain data, so it can leave a script's process."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Spec = tuple[tuple[str, ...], ...]  # the mesh axes that split each dimension of an array, major first
Place = tuple[int, int]  # (slot, dimension). An operation's slots are its operands, then its results


def spec_of(partition_spec: Any, rank: int) -> Spec:
    """Converts a `PartitionSpec`, or a sequence like one, for an array of `rank` dimensions."""
    entries = [*partition_spec, *[None] * (rank - len(partition_spec))]
    return tuple(
        (entry,) if isinstance(entry, str) else tuple(entry) if isinstance(entry, tuple | list) else ()
        for entry in entries
    )


def partition_spec(spec: Spec) -> Any:
    """Converts a spec to JAX's."""
    from jax.sharding import PartitionSpec

    return PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in spec))


class Factor(NamedTuple):
    """One loop of an operation, like an index of an einsum. Splitting it splits all its places alike.

    A factor with no place in a result is a reduction: splitting it leaves partial sums.
    """

    places: tuple[Place, ...]
    size: int = 0  # the most ways to split it; the analysis fills in the gcd of its places
    exchanged: float = 0.0  # the share of the data that crosses between devices if it is split, as a halo does
    # A reshape merges the factor into the place `minor`, below the factor numbered `major`. It can be split only
    # once that one is split completely.
    minor: Place | None = None
    major: int = -1


@dataclass(frozen=True, slots=True)
class Tensor:
    """An array of the step, with its global shape. `spec` is set where the program or the user fixes its sharding."""

    shape: tuple[int, ...]
    itemsize: int
    spec: Spec | None = None

    @property
    def bytes(self) -> int:
        """The size of the whole array."""
        return math.prod(self.shape) * self.itemsize


@dataclass(frozen=True, slots=True, kw_only=True)
class Operation:
    """One primitive at one call site, or the passing of a value into or out of a loop or a branch."""

    name: str
    # product   a matmul or a convolution
    # fusible   XLA computes it inside its consumer's kernel
    # kernel    any other operation that writes its result
    # indexed   a kernel that touches only a part of its first operand: a gather, a scatter, a dynamic slice
    # link      passes an array on. It is named start, carry, scan_in, scan_out or branch
    kind: Literal["product", "fusible", "kernel", "indexed", "link"]
    operands: tuple[int, ...]  # numbers of tensors
    results: tuple[int, ...]
    factors: tuple[Factor, ...]
    count: float = 1.0  # runs a step
    flops: float = 0.0
    groups: int = 1  # of a ragged dot
    dtype: str = ""  # of a product's operands, by XLA's name
    backward: bool = False  # autodiff wrote it, and it is not recomputation
    attention: bool = False  # it is inside a fused attention kernel
    key: str = ""  # finds the equation again in another trace of the step; empty if it takes no constraint
    where: str = ""  # file:line
    call: int = 0  # numbers the user's call stack. Repeated layers share it, as do an operation and its gradient

    @property
    def slots(self) -> tuple[int, ...]:
        """The tensor in each slot."""
        return self.operands + self.results


class Input(NamedTuple):
    """One array among the step's arguments."""

    path: str
    tensor: int
    donated: bool


@dataclass(frozen=True, kw_only=True)
class Graph:
    """A step with its calls inlined. The body of a loop comes once, and its operations count their runs."""

    tensors: tuple[Tensor, ...]
    operations: tuple[Operation, ...]
    inputs: tuple[Input, ...]
    outputs: tuple[int, ...]
    loops: tuple[tuple[int, int], ...]  # the first and the last operation of each
    unknown: tuple[tuple[str, str], ...]  # primitives with no rule, each with its file:line
    mesh: dict[str, int]  # that of its `shard_map` regions, or empty


class Constraint(NamedTuple):
    """A `with_sharding_constraint` for the user to write."""

    where: str
    primitive: str
    on_result: bool  # or else on an operand
    shape: tuple[int, ...]
    specs: tuple[Spec, ...]  # applied in turn. Two make XLA finish the work before it moves the array


@dataclass(frozen=True)
class Sharding:
    """One way to shard a step, ready to be applied to any trace of it."""

    mesh: dict[str, int]
    roles: dict[str, str]  # what each axis of more than one device mostly does: dp, fsdp, cp, tp, ep or replica
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    sites: dict[tuple[str, int], tuple[Spec, ...]]  # the constraints by an equation's key and slot
    constraints: tuple[Constraint, ...]  # the same by source line
