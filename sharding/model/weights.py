"""Parameters that carry their logical axes."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx


@dataclass(frozen=True)
class Axes:
    """How a parameter lies on the mesh. Its first dimension counts layers and is not described here."""

    dims: tuple[str | None, ...]  # the logical axis that splits each dimension
    shards: str  # the logical axis along which the shards that use it differ: its T
    segments: tuple[int, ...] = ()  # widths of fused matrices in the last dimension, each of which is split on its own
    vector: bool = False  # too small to be worth a collective in every layer


@dataclass(frozen=True)
class Maker:
    """Makes the parameters of `layers` equal layers, stacked for a scan."""

    rngs: nnx.Rngs
    layers: int = 1

    def stacked(self, layers: int) -> "Maker":
        return replace(self, layers=layers)

    def normal(self, shape: tuple[int, ...], axes: Axes, deviation: float) -> nnx.Param:
        return nnx.Param(deviation * jax.random.normal(self.rngs.params(), (self.layers, *shape)), axes=axes)

    def vector(self, shape: tuple[int, ...], axes: Axes, value: float = 0.0) -> nnx.Param:
        return nnx.Param(jnp.full((self.layers, *shape), value, jnp.float32), axes=replace(axes, vector=True))
