"""The table from logical axes to mesh axes, and the constraints from which the compiler derives collectives."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from meshlens.roofline.errors import InputError
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES, Layout

from .quantize import DTYPES

MeshAxes = tuple[str, ...]


def positions(index: Any, seq_len: int, ranks: int) -> Any:
    """Returns where in the sequence the tokens lie that context-parallel ranks hold, numbered one rank after another.

    Rank r holds pieces r and 2 × ranks − 1 − r of the sequence, so the causal mask leaves each the same work.
    """
    if ranks == 1:
        return index
    piece = seq_len // (2 * ranks)
    rank, late, offset = index // (2 * piece), index // piece % 2, index % piece
    return (rank + late * (2 * ranks - 1 - 2 * rank)) * piece + offset


def _rules(layout: Layout, axes: dict[str, MeshAxes]) -> dict[str, MeshAxes]:
    pp, dp, fsdp, cp, tp, ep = (axes[name] for name in (*AXES, "ep"))
    return {
        "worker": pp + dp + fsdp + cp,
        "stage": pp,
        "context": cp,
        "seq": tp if layout.sp else (),  # the tokens of the residual stream
        "routed": tp,  # the tokens that go to the experts
        "heads": tp,
        "mlp": tp,
        "vocab": tp,
        "expert": ep,
        "expert_mlp": tp if layout.etp > 1 else (),
    }


def _factors(layout: Layout, axis: str) -> dict[str, int]:
    """One of the layout's axes as axes of the JAX mesh: two of them where `ep` ends inside it."""
    inner = int(layout.ep_factors.get(axis, 1))
    factors = {axis: int(getattr(layout, axis)) // inner, f"{axis}_ep": inner}
    return {name: size for name, size in factors.items() if size > 1}


def _mesh(sizes: dict[str, int], given: Mesh | AbstractMesh | None) -> Mesh | AbstractMesh:
    names, shape = tuple(sizes), tuple(sizes.values())
    types = (AxisType.Auto,) * len(sizes)
    if given is not None and given.size != math.prod(shape):
        raise InputError(f"The layout needs a mesh of {math.prod(shape):,} devices, and this one has {given.size:,}.")
    if isinstance(given, Mesh):
        return Mesh(given.devices.reshape(shape), names, axis_types=types)
    return AbstractMesh(shape, names, axis_types=types)


class Placement:
    """A job on a mesh. Layers name logical axes only, and ask this to move their activations."""

    def __init__(self, job: Job, layout: Layout, mesh: Mesh | AbstractMesh | None = None) -> None:
        self.job, self.layout = job, layout
        self.dtype = jnp.dtype(DTYPES[job.dtype])
        sizes = {name: size for axis in layout.order for name, size in _factors(layout, axis).items()}
        self.mesh = _mesh(sizes or {"dp": 1}, mesh)
        self.axes = {axis: tuple(_factors(layout, axis)) for axis in AXES}
        self.axes["ep"] = tuple(name for name in sizes if name.endswith("_ep"))
        self.rules = _rules(layout, self.axes)

    def devices(self, axes: MeshAxes) -> int:
        """Returns the number of devices along some mesh axes together."""
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def size(self, logical: str) -> int:
        """Returns the number of shards along a logical axis."""
        return self.devices(self.rules[logical])

    def spec(self, *logical: str | None) -> PartitionSpec:
        """Returns the partition spec of an array whose dimensions have these logical axes."""
        return PartitionSpec(*(self.rules[name] or None if name else None for name in logical))

    def sharding(self, *logical: str | None) -> NamedSharding:
        """Returns the sharding of an array whose dimensions have these logical axes."""
        return NamedSharding(self.mesh, self.spec(*logical))

    def constrain(self, x: Array, *logical: str | None) -> Array:
        """Pins `x`, and in the backward pass its gradient. Dimensions past the named ones are whole."""
        return lax.with_sharding_constraint(x, self.sharding(*logical))

    def index(self, logical: str) -> Array:
        """Returns each shard's number along a logical axis: [T]."""
        return self.constrain(lax.iota(jnp.int32, self.size(logical)), logical)

    def positions(self) -> Array:
        """Returns where in their sequence each worker's tokens lie: [W, S]."""
        seq_len, ranks = self.job.seq_len, self.size("context")
        length = seq_len // ranks
        rank = self.index("worker") % ranks  # `context` is the innermost part of `worker`
        return self.constrain(positions(rank[:, None] * length + jnp.arange(length), seq_len, ranks), "worker")

    def spread(self, x: Array, over: str) -> Array:
        """Turns [W, ...] into a copy for each shard, [W, T, ...]. Backward, their gradients are all-reduced."""
        shape = (x.shape[0], self.size(over), *x.shape[1:])
        copies = lax.broadcast_in_dim(self.constrain(x, "worker"), shape, (0, *range(2, len(shape))))
        return self.constrain(copies, "worker", over)

    def gather(self, x: Array, into: str) -> Array:
        """Takes the residual stream [W, T, n, D] to all tokens on every shard, [W, T, N, D].

        With sequence parallelism that is an all-gather, and backward a reduce-scatter.
        """
        return self.spread(self._join(x, "seq"), into)

    def scatter(self, partial: Array, over: str) -> Array:
        """Sums the shards' [W, T, N, D] into the residual stream. This is the transpose of `gather`."""
        total = lax.reduce_sum(self.constrain(partial, "worker", over), (1,))
        return self.split(self.constrain(total, "worker"), "seq")

    def split(self, x: Array, over: str) -> Array:
        """Divides the tokens of [W, N, ...] among the shards, as [W, T, n, ...]."""
        x = self.constrain(x, "worker", over)
        return self.constrain(x.reshape(x.shape[0], self.size(over), -1, *x.shape[2:]), "worker", over)

    def resplit(self, x: Array, old: str, new: str) -> Array:
        """Returns tokens that were split along one logical axis, split along another."""
        if self.rules[old] == self.rules[new]:
            return x
        return self.split(self.constrain(self._join(x, old), "worker"), new)

    def _join(self, x: Array, over: str) -> Array:
        x = self.constrain(x, "worker", over)
        return self.constrain(x.reshape(x.shape[0], -1, *x.shape[3:]), "worker", over)

    def local(self, fn: Callable[..., Any], over: str) -> Callable[..., Any]:
        """Runs `fn` on each GPU's own part of arrays [W, T, ...], with its collectives written by hand."""

        def body(*blocks: Any) -> Any:
            result = fn(*jax.tree.map(lambda block: lax.squeeze(block, (0, 1)), blocks))
            return jax.tree.map(lambda part: lax.expand_dims(part, (0, 1)), result)

        spec = self.spec("worker", over)
        # Unchecked, the backward pass would sum over any axis that the spec leaves out.
        leaves_axes_out = self.size("worker") * self.size(over) < self.mesh.size
        return jax.shard_map(body, mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=leaves_axes_out)
