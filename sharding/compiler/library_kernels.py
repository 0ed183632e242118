"""A JAX primitive that stands for a GPU library's kernel: opaque to XLA, split by its own rule, with a stated cost."""

import abc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from .partitioned import Partitioner, Specs, Split, mesh_to_split, padded
from .propagation import add_note

source_info_util.register_exclusion(__file__)  # so that a kernel's source line is the user's call

Dimensions = Sequence[str]  # a name for each dimension of an array; one name in several arrays is split alike
Axes = tuple[str, ...]  # of the mesh
_VMAPPED = "vmapped"  # begins the names of the dimensions that `vmap` adds in front


class KernelResult(NamedTuple):
    """One result of a kernel. Its dimensions have the sizes that their names have in the operands."""

    dimensions: Dimensions
    dtype: Any


class Signature(NamedTuple):
    """The dimensions of a kernel's operands, and its results."""

    operands: Sequence[Dimensions]
    results: Sequence[KernelResult]


class LibraryKernel(abc.ABC):
    """A kernel with its settings. Subclasses are frozen dataclasses, and `vmap` may add leading dimensions."""

    @abc.abstractmethod
    def signature(self, *operands: Any) -> Signature:
        """Names the dimensions, given the operands' types without the dimensions that `vmap` added."""

    @abc.abstractmethod
    def split(self, given: Sequence[dict[str, Axes]]) -> dict[str, Axes]:
        """Chooses the mesh axes that split each dimension, given how each operand arrives. The rest are gathered."""

    @abc.abstractmethod
    def run(self, axes: Mapping[str, Axes], results: Sequence[Any], *shards: Array) -> Sequence[Array]:
        """Runs on one device's shards, with `opaque_call` and collectives. `results` are the results' local types."""

    def reference(self, *operands: Array) -> Sequence[Array]:
        """Computes the results in plain JAX, for a real call. By default they are zeros."""
        return [jnp.zeros(result.shape, result.dtype) for result in _local_types(self.signature(*operands), operands)]

    def note(self, axes: Mapping[str, Axes]) -> str | None:
        """Returns what the report must say of this call, given how it is split."""
        return None

    def __call__(self, *operands: Array) -> list[Array]:
        """Applies the kernel to global arrays."""
        return KERNEL.bind(*operands, kernel=self, vmapped=0)


@dataclass(frozen=True)
class Matmul(LibraryKernel):
    """A product of two arrays whose dimensions are named as in `einsum`, split by Transformer Engine's rule.

    With a dimension `g` it is a grouped matmul, whose third operand has the number of rows in each group.
    """

    lhs: tuple[str, ...]
    rhs: tuple[str, ...]
    result: tuple[str, ...]
    dtype: Any
    fsdp_axis: str | None = None

    def transposes(self, lhs_dtype: Any, rhs_dtype: Any) -> tuple["Matmul", "Matmul"]:
        """Returns the products for the gradients of `lhs` and `rhs`. The result's gradient takes that one's place."""
        return (
            replace(self, lhs=self.result, result=self.lhs, dtype=lhs_dtype),
            replace(self, rhs=self.result, result=self.rhs, dtype=rhs_dtype),
        )

    @property
    def _contracted(self) -> list[str]:
        return [name for name in self.lhs if name in self.rhs and name not in self.result]

    def signature(self, *operands: Any) -> Signature:
        """The names are its own."""
        groups = ("g",) if "g" in self.result else ("all_groups",)  # a device may hold only some groups' matrices
        return Signature([self.lhs, self.rhs, groups][: len(operands)], [KernelResult(self.result, self.dtype)])

    def split(self, given: Sequence[dict[str, Axes]]) -> dict[str, Axes]:
        """A contraction stays split only where both operands split it. Otherwise FSDP's weights are gathered."""
        lhs, rhs, *groups = given
        if groups:  # libraries have no rule for these, and are called under `shard_map`
            return {}
        summed = {name: tuple(axis for axis in lhs[name] if axis in rhs[name]) for name in self._contracted}
        rows = {name: lhs[name] for name in self.lhs if name not in summed}
        yielding = {self.fsdp_axis} if self.fsdp_axis and not any(summed.values()) else set().union(*rows.values())
        columns = {name: rhs[name] for name in self.rhs if name not in self.lhs and yielding.isdisjoint(rhs[name])}
        taken = set().union(*columns.values())
        return summed | columns | {name: axes for name, axes in rows.items() if taken.isdisjoint(axes)}

    def run(self, axes: Mapping[str, Axes], results: Sequence[Any], *shards: Array) -> Sequence[Array]:
        """Launches one matmul, and sums its result over the axes that split the contraction."""
        sizes = {"g": 1}
        for names, array in zip((self.lhs, self.rhs, self.result), (*shards[:2], results[0]), strict=True):
            sizes.update(zip(names[::-1], array.shape[::-1], strict=False))
        batch, groups = math.prod(shards[0].shape[: -len(self.lhs)]), sizes.pop("g")
        batch *= math.prod(sizes[name] for name in self.result if name in self.lhs and name in self.rhs)
        m, n, k = (
            math.prod(size for name, size in sizes.items() if name not in other)
            for other in (self.rhs, self.lhs, self.result)
        )
        grouped = len(shards) > 2
        share = 1 / shards[2].shape[-1] if grouped else 1  # of the rows, in one group
        shape = (batch * groups, m, n, k * share) if "g" in self.result else (batch * groups, m * share, n, k)
        cost: dict[str, Any] = {"kind": "matmul", "flops": 2 * math.prod(shape), "shape": shape, "grouped": grouped}
        (product,) = opaque_call("grouped_gemm" if grouped else "gemm", results, *shards, **cost)
        return [lax.psum(product, tuple(axis for name in self._contracted for axis in axes.get(name, ())))]


def lower_scaled_dot(context: Any, lhs: Any, rhs: Any, *scales: Any, **params: Any) -> Any:
    """Lowers JAX's block-scaled matmuls, which XLA hands to cuDNN or Triton, to a matmul of their narrow operands."""
    left, right = context.avals_in[:2]
    contracting, batch = params.get("dimension_numbers", (((2,), (2,)), ((0,), (0,))))
    shared = dict(zip((*contracting[1], *batch[1]), (*contracting[0], *batch[0]), strict=True))
    lhs_names = tuple(f"l{place}" for place in range(left.ndim))
    rhs_names = tuple(f"l{shared[place]}" if place in shared else f"r{place}" for place in range(right.ndim))
    free = [name for name in lhs_names + rhs_names if (name in lhs_names) != (name in rhs_names)]
    matmul = Matmul(
        lhs_names, rhs_names, (*(lhs_names[place] for place in batch[0]), *free), context.avals_out[0].dtype
    )
    add_note(context, "A block-scaled matmul is priced at its operands' rate. Before Blackwell it runs as bf16.")
    return mlir.lower_fun(matmul)(context.replace(avals_in=[left, right]), lhs, rhs)


def opaque_call(
    name: str,
    results: Sequence[Any],
    *operands: Array,
    kind: str = "other",
    flops: float = 0,
    shape: Sequence[float] = (),
    grouped: bool = False,
    workspace_bytes: int = 0,
) -> list[Array]:
    """Emits a custom call that states its cost to the HLO reader, in the fields of the ledger's `Kernel`."""
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    workspace = [jax.ShapeDtypeStruct((workspace_bytes,), np.uint8)] if workspace_bytes else []
    cost = {"kind": kind, "flops": np.int64(flops), "shape": "x".join(str(math.ceil(size)) for size in shape)}
    call = jax.ffi.ffi_call("__library_call", (*types, *workspace))
    return list(call(*operands, name=name, grouped=grouped, **cost)[: len(types)])


def signature_of(kernel: LibraryKernel, vmapped: int, operands: Sequence[Any]) -> Signature:
    """Returns the signature of one call of `KERNEL`, with the `vmapped` leading dimensions."""
    own = kernel.signature(*(jax.ShapeDtypeStruct(operand.shape[vmapped:], operand.dtype) for operand in operands))
    leading = [f"{_VMAPPED}{level}" for level in range(vmapped)]
    return Signature(
        [(*leading, *dimensions) for dimensions in own.operands],
        [KernelResult((*leading, *result.dimensions), result.dtype) for result in own.results],
    )


def _local_types(signature: Signature, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    sizes: dict[str, int] = {}
    for dimensions, operand in zip(signature.operands, operands, strict=True):
        sizes.update(zip(dimensions, operand.shape, strict=True))
    return [jax.ShapeDtypeStruct([sizes[name] for name in names], dtype) for names, dtype in signature.results]


def _axes_by_name(dimensions: Dimensions, spec: PartitionSpec) -> dict[str, Axes]:
    entries = zip(dimensions, padded(spec, len(dimensions)), strict=True)
    return {name: (axes,) if isinstance(axes, str) else tuple(axes or ()) for name, axes in entries}


def _spec(dimensions: Dimensions, axes: Mapping[str, Axes]) -> PartitionSpec:
    return PartitionSpec(*(axes.get(name) or None for name in dimensions))


def _chosen_axes(kernel: LibraryKernel, signature: Signature, specs: Specs) -> dict[str, Axes]:
    given = list(map(_axes_by_name, signature.operands, specs))
    leading = {name: axes for name, axes in given[0].items() if name.startswith(_VMAPPED)}
    taken = {axis for axes in leading.values() for axis in axes}
    rest = [{name: tuple(a for a in axes if a not in taken) for name, axes in operand.items()} for operand in given]
    return kernel.split(rest) | leading


def _result_avals(*operands: Any, kernel: LibraryKernel, vmapped: int) -> list[Any]:
    """A result with an operand's dimensions has its sharding too, as a gradient must."""
    signature, first = signature_of(kernel, vmapped, operands), operands[0]
    specs = tuple(operand.sharding.spec for operand in operands)
    axes = _chosen_axes(kernel, signature, specs)
    alike = dict(zip(signature.operands[::-1], operands[::-1], strict=True))
    return [
        alike[names].update(dtype=array.dtype, weak_type=False)
        if names in alike
        else first.update(
            shape=array.shape,
            dtype=array.dtype,
            weak_type=False,
            sharding=first.sharding.update(spec=_spec(names, axes)),
        )
        for (names, _), array in zip(signature.results, _local_types(signature, operands), strict=True)
    ]


def _batched(axis: Any, operands: Sequence[Array], dimensions: Sequence[Any], *, kernel: Any, vmapped: int) -> Any:
    if all(dimension is None for dimension in dimensions):
        results = KERNEL.bind(*operands, kernel=kernel, vmapped=vmapped)
        return results, [None] * len(results)
    fronted = (
        batching.bdim_at_front(operand, dimension, axis.size, axis.explicit_mesh_axis)
        for operand, dimension in zip(operands, dimensions, strict=True)
    )
    results = KERNEL.bind(*fronted, kernel=kernel, vmapped=vmapped + 1)
    return results, [0] * len(results)


def _reference(*operands: Array, kernel: LibraryKernel, vmapped: int) -> Sequence[Array]:
    function = kernel.reference
    for _ in range(vmapped):
        function = jax.vmap(function)
    return function(*operands)


def lower_kernel(partitioner: Partitioner, context: Any, *values: Any, kernel: LibraryKernel, vmapped: int) -> Any:
    """The lowering rule of `KERNEL` for a program that is priced."""
    signature = signature_of(kernel, vmapped, context.avals_in)

    def run(axes: Mapping[str, Axes], *shards: Array) -> Sequence[Array]:
        return kernel.run(axes, _local_types(signature, shards), *shards)

    def split(operand_specs: Specs, _: Specs) -> Split:
        axes = _chosen_axes(kernel, signature, operand_specs)
        add_note(context, kernel.note(axes))
        operands = tuple(_spec(names, axes) for names in signature.operands)
        return Split(partial(run, axes), operands, tuple(_spec(names, axes) for names, _ in signature.results))

    if not mesh_to_split(context):
        add_note(context, kernel.note({}))
        return mlir.lower_fun(partial(run, {}))(context, *values)
    sides = signature.operands, [result.dimensions for result in signature.results]
    rule = " -> ".join(", ".join(" ".join(names) for names in side) for side in sides)
    return partitioner.placeholder(context, values, rule, split)


KERNEL = Primitive("library_kernel")
KERNEL.multiple_results = True
KERNEL.def_abstract_eval(_result_avals)
KERNEL.def_impl(lambda *operands, **params: jax.jit(partial(KERNEL.bind, **params))(*operands))
batching.fancy_primitive_batchers[KERNEL] = _batched
mlir.register_lowering(KERNEL, mlir.lower_fun(_reference))
