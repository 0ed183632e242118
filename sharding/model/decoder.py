"""The decoder: its sharded embedding and loss, and the layers between them."""

from collections.abc import Callable
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from meshlens.roofline.workload.models.dimensions import LayerRun
from meshlens.roofline.workload.models.layers import ExpertMlp, LatentHeads, LinearHeads, Mixer
from meshlens.roofline.workload.models.shape import Model
from meshlens.roofline.workload.parameters import LORA_TARGETS

from .attention import GroupedAttention, LatentAttention
from .experts import Mixture
from .kernels import MASKED
from .linear_attention import LinearAttention
from .parts import Axes, Maker, Mlp, Norm
from .placement import Placement
from .quantize import contract

# The two ends of the model, with the vocabulary split over the shards: no GPU sees a whole table or all logits.


NO_TARGET = -1
DEVIATION = 0.02


def _table(make: Maker, model: Model) -> nnx.Param:
    return make.normal((model.vocab, model.d_model), Axes(("vocab", None), "vocab", table=True), DEVIATION)


def _look_up(table: Array, rows: Array) -> Array:
    """Zeros for the rows that lie outside the table."""
    return table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


class Embedding(nnx.Module):
    """The table of tokens, and that of positions if the model learns them."""

    def __init__(self, make: Maker, model: Model) -> None:
        self.table = _table(make, model)
        shape, axes = (model.positions, model.d_model), Axes((None, None), "seq", table=True)
        self.positions = make.normal(shape, axes, DEVIATION) if model.positions else None

    def __call__(self, tokens: Array, place: Placement) -> Array:
        """[W, N] to the residual stream. Left to the partitioner, the lookup can gather the whole table."""
        table = self.table.get_value()
        rows = tokens[:, None] - place.index("vocab")[:, None] * table.shape[2]
        x = place.scatter(place.local(_look_up, "vocab")(table, rows), "vocab")
        if self.positions is None:
            return x
        rows = place.split(jnp.tile(place.positions(), (1, place.layout.microbatch)), "seq")
        return x + place.local(_look_up, "seq")(self.positions.get_value(), rows)


class Head(nnx.Module):
    """The last norm, the logits and the loss. Its methods take a `table`: its own, or the embedding's if tied."""

    def __init__(self, make: Maker, model: Model) -> None:
        self.norm = Norm(make, model.d_model, model.norm)
        self.table = None if model.tied else _table(make, model)

    def logits(self, x: Array, table: Array, place: Placement) -> Array:
        """Returns each shard's logits [W, T, N, vocabulary / T] for the residual stream."""
        return _logits(self._gathered(x, place), table, place)

    def _gathered(self, x: Array, place: Placement) -> Array:
        with jax.named_scope("logits"):
            return place.gather(self.norm(x), "vocab")

    def __call__(self, x: Array, targets: Array, table: Array, place: Placement) -> Array:
        """Returns each worker's summed cross-entropy, [W].

        With `loss_chunks` above 1 only one chunk's logits exist at a time, and the backward pass makes them again.
        """

        def loss(chunk: tuple[Array, Array]) -> Array:
            logits = _logits(place.constrain(chunk[0], "worker", "vocab"), table, place)
            with jax.named_scope("loss"):
                return _cross_entropy(place, logits, chunk[1])

        x, chunks = self._gathered(x, place), place.layout.loss_chunks
        chex.assert_shape(targets, (x.shape[0], x.shape[2]))
        if chunks == 1:
            return loss((x, targets))
        x = jnp.moveaxis(x.reshape(*x.shape[:2], chunks, -1, x.shape[-1]), 2, 0)
        targets = targets.reshape(len(targets), chunks, -1).swapaxes(0, 1)
        return jnp.sum(lax.map(jax.checkpoint(loss, prevent_cse=False), (x, targets)), axis=0)


def _logits(x: Array, table: Array, place: Placement) -> Array:
    with jax.named_scope("logits"):
        return place.constrain(contract(x, table, -1, -1), "worker", "vocab")


def _widen(place: Placement, logits: Array, targets: Array) -> tuple[Array, Array]:
    """The logits in float32 with the vocabulary's padding masked, and where the targets are among them."""
    ids = lax.broadcasted_iota(jnp.int32, logits.shape, 1) * logits.shape[3]
    ids += lax.broadcasted_iota(jnp.int32, logits.shape, 3)
    return jnp.where(ids < place.job.model.vocab, logits.astype(jnp.float32), MASKED), ids == targets[:, None, :, None]


def _forward(place: Placement, logits: Array, targets: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    wide, hit = _widen(place, logits, targets)
    top = jnp.max(wide, (1, 3), keepdims=True)
    lse = top + jnp.log(jnp.sum(jnp.exp(wide - top), (1, 3), keepdims=True))
    losses = lse[:, 0, :, 0] - jnp.sum(jnp.where(hit, wide, 0), (1, 3))
    return jnp.sum(jnp.where(targets == NO_TARGET, 0, losses), 1), (logits, targets, lse)


def _backward(place: Placement, saved: tuple[Array, Array, Array], dloss: Array) -> tuple[Array, None]:
    logits, targets, lse = saved
    wide, hit = _widen(place, logits, targets)
    weights = jnp.where(targets == NO_TARGET, 0, dloss[:, None])[:, None, :, None]
    return ((jnp.exp(wide - lse) - hit) * weights).astype(logits.dtype), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cross_entropy(place: Placement, logits: Array, targets: Array) -> Array:
    """Its own backward pass keeps only the narrow logits, where autodiff would keep float32 probabilities."""
    return _forward(place, logits, targets)[0]


_cross_entropy.defvjp(_forward, _backward)


class Residual(nnx.Module):
    """The norms around a block, and the path past it."""

    def __init__(self, make: Maker, model: Model) -> None:
        self.before = Norm(make, model.d_model, model.norm) if model.norm_at != "post" else None
        self.after = Norm(make, model.d_model, model.norm) if model.norm_at != "pre" else None

    def __call__(self, x: Array, block: Callable[[Array], Array]) -> Array:
        y = block(x if self.before is None else self.before(x))
        return x + (y if self.after is None else self.after(y))


class Layer(nnx.Module):
    """A mixer, by default the model's first, and then a mixture or a dense MLP."""

    def __init__(self, make: Maker, model: Model, mixture: bool, mixer: Mixer | None = None) -> None:
        self.attention = _attention(make, model, mixer or model.layer_kinds[0].mixer)
        self.mlp = Mixture(make, model) if mixture else Mlp(make, model.mlp, model.gated)
        self.attention_norm, self.mlp_norm = Residual(make, model), Residual(make, model)

    def __call__(self, x: Array, number: Array, place: Placement) -> Array:
        """`number` [W] is which of the model's layers this is for each worker."""
        chex.assert_shape(x, (place.size("worker"), place.size("seq"), None, place.job.model.d_model))
        with jax.named_scope("attention"):
            x = self.attention_norm(x, lambda y: self._mix(y, number, place))
        with jax.named_scope("mixture" if isinstance(self.mlp, Mixture) else "mlp"):
            return self.mlp_norm(x, lambda y: self.mlp(y, place))

    def _mix(self, x: Array, number: Array, place: Placement) -> Array:
        if isinstance(self.attention, LinearAttention):
            return self.attention(x, place)
        model, seq_len = place.job.model, place.job.seq_len
        return self.attention(x, window_of(number, model, seq_len), place, chunk_of(number, model, seq_len))


def _attention(make: Maker, model: Model, mixer: Mixer) -> GroupedAttention | LatentAttention | LinearAttention:
    if isinstance(mixer, LinearHeads):
        return LinearAttention(make, mixer)
    return (
        LatentAttention(make, model, mixer) if isinstance(mixer, LatentHeads) else GroupedAttention(make, model, mixer)
    )


def window_of(number: Array, model: Model, seq_len: int) -> Array:
    """Returns how far back the layers with these numbers attend, in sequences of `seq_len`."""
    return _of_layer(number, [kind.reach.window or seq_len for kind in model.layer_kinds])


def chunk_of(number: Array, model: Model, seq_len: int) -> Array | None:
    """Returns the length of the chunks that the layers with these numbers attend within, if any layer has chunks."""
    chunks = [kind.reach.chunk or seq_len for kind in model.layer_kinds]
    return _of_layer(number, chunks) if "chunk" in model.attention_kinds else None


def _of_layer(number: Array, values: list[int]) -> Array:
    """Layers that differ only in their reach share a loop, so the reach is data. A padded layer gets the largest."""
    here = number[..., None] == np.arange(len(values))
    return jnp.min(jnp.where(here, np.array(values, np.int32), max(values)), axis=-1)


def stacks(model: Model, section: str) -> dict[str, LayerRun]:
    """Returns the stacks of the `leading` layers or of the other `layers`, by their names in a `Decoder`.

    The leading stacks run once, in order. Each of the others has its run's layers of every period, and they take turns.
    """
    runs = model.order.leading if section == "leading" else model.order.period
    return {f"{section}_{index + 1}" if index else section: run for index, run in enumerate(runs)}


class Decoder(nnx.Module):
    """Every parameter in its own shape, which no layout changes: `embed`, the `stacks` of layers, and `head`.

    With a `lora` rank above 0 it has adapters beside the projections in `lora_targets`, and all else is frozen.
    """

    def __init__(
        self, model: Model, rngs: nnx.Rngs, lora: int = 0, lora_targets: tuple[str, ...] = LORA_TARGETS
    ) -> None:
        make = Maker(rngs, lora=lora, lora_targets=lora_targets)
        self.embed = Embedding(make, model)
        if not model.order.leading:
            self.leading = None
        for section, turns in (("leading", 1), ("layers", model.order.periods)):
            for name, run in stacks(model, section).items():
                layer = Layer(make.stacked(run.layers * turns), model, isinstance(run.mlp, ExpertMlp), run.mixer)
                setattr(self, name, layer)
        self.head = Head(make, model)

    @classmethod
    def abstract(cls, model: Model, lora: int = 0, lora_targets: tuple[str, ...] = LORA_TARGETS) -> "Decoder":
        """Returns a decoder with shapes in place of arrays."""
        return nnx.eval_shape(lambda: cls(model, nnx.Rngs(0), lora, lora_targets))


def count_params(model: Model) -> int:
    """Returns the number of parameters that the Flax model really has."""
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(Decoder.abstract(model), nnx.Param)))
