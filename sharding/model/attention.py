"""The projections around softmax attention: grouped-query, or latent (MLA)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from meshlens.roofline.workload.models import Model
from meshlens.roofline.workload.models.layers import GroupedHeads, LatentHeads

from .context import attend, choose_keys
from .parts import Axes, Linear, Maker, Norm
from .placement import Placement

ROPE_BASE = 10_000.0


def rotate(x: Array, place: Placement) -> Array:
    """Returns RoPE of [W, T, B, S, heads, width], unless the model learns its positions."""
    half = x.shape[-1] // 2
    if place.job.model.positions or not half:
        return x
    with jax.named_scope("rope"):
        angles = place.positions()[:, None, None, :, None, None] * ROPE_BASE ** (-jnp.arange(half) / half)
        cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
        a, b, *odd = jnp.split(x, [half, 2 * half][: 1 + x.shape[-1] % 2], axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, *odd], axis=-1)


def by_head(x: Array, width: int, place: Placement) -> Array:
    """Reshapes [W, T, N, heads × width] to [W, T, B, S, heads, width]."""
    return x.reshape(*x.shape[:2], place.layout.microbatch, -1, x.shape[-1] // width, width)


def by_token(x: Array) -> Array:
    """Reshapes [W, T, B, S, heads, width] to [W, T, N, heads × width]."""
    return x.reshape(*x.shape[:2], -1, x.shape[-2] * x.shape[-1])


def _share_heads(x: Array, kv_heads: int, place: Placement) -> Array:
    """With more shards than key-value heads, each has projected a slice of a head, and gathers the rest."""
    shards = place.size("heads")
    sharing = shards // kv_heads
    if sharing <= 1:
        return x
    groups = [list(range(first, first + sharing)) for first in range(0, shards, sharing)]

    def gather(part: Array) -> Array:
        return lax.all_gather(part, place.rules["heads"], axis=1, tiled=True, axis_index_groups=groups)

    with jax.named_scope("shared heads"):
        return checkpoint_name(place.local(gather, "heads")(x), "qkv")


class Heads(NamedTuple):
    """What attention works on, each as [W, T, B, S, heads, width]. Queries and keys are normed and rotated."""

    q: Array
    k: Array
    v: Array
    gate: Array | None = None  # of the output
    scoring: tuple[Array, Array, Array] | None = None  # an indexer's queries, its keys and its heads' weights


class SoftmaxAttention(nnx.Module):
    """Attention in three steps: `heads`, which the subclasses supply, then `attend`, then `finish`."""

    def __init__(self, make: Maker, mixer: GroupedHeads | LatentHeads) -> None:
        self.mixer = mixer
        self.out = Linear(make, mixer.matrices[-1], "heads")
        self.sinks = make.vector((mixer.heads,), Axes(("heads",), "heads")) if mixer.sinks else None
        full = mixer.qk_norm == "full"
        self.q_norm, self.k_norm = (
            Norm(make, mixer.qk_dim * (heads if full else 1), shards="heads", split=full)
            if mixer.qk_norm != "none"
            else None
            for heads in (mixer.heads, mixer.kv_heads)
        )

    def heads(self, x: Array, place: Placement) -> Heads:
        """Returns every projection of the residual stream."""
        raise NotImplementedError

    def project(self, x: Array, place: Placement) -> tuple[Array, Array, Array]:
        """Returns only the queries, keys and values."""
        return self.heads(x, place)[:3]

    def finish(self, out: Array, gate: Array | None, place: Placement) -> Array:
        """Returns the heads' outputs [W, T, B, S, heads, width], gated and projected to the residual stream."""
        return self.out(by_token(out if gate is None else out * lax.logistic(gate)), place)

    def normed(self, kind: str, q: Array, k: Array) -> tuple[Array, Array]:
        """Returns the queries and keys, normed if the model's `qk_norm` is of this kind."""
        if self.mixer.qk_norm != kind or self.q_norm is None or self.k_norm is None:
            return q, k
        return self.q_norm(q), self.k_norm(k)

    def __call__(self, x: Array, window: Array, place: Placement, chunk: Array | None = None) -> Array:
        """Each worker's queries see keys at most `window` [W] back, and only within chunks of `chunk` [W]."""
        job = place.job
        q, k, v, gate, scoring = self.heads(x, place)
        chosen = choose_keys(*scoring, place) if scoring else None
        sinks = None if self.sinks is None else self.sinks.get_value()
        keep = job.model.mixer_pairs(self.mixer, job.seq_len) / job.seq_len**2
        out = attend(q, k, v, sinks, window, place, chunk=chunk, chosen=chosen, keep=keep)
        return self.finish(out, gate, place)


class GroupedAttention(SoftmaxAttention):
    """Attention in which groups of query heads share a key-value head. `mixer` is by default the first layer's."""

    mixer: GroupedHeads

    def __init__(self, make: Maker, model: Model, mixer: GroupedHeads | None = None) -> None:
        super().__init__(make, mixer or model.layer_kinds[0].mixer)  # type: ignore[arg-type]
        self.qkv = Linear(make, self.mixer.matrices[0], "heads")

    def heads(self, x: Array, place: Placement) -> Heads:
        """Returns every projection of the residual stream."""
        mixer, gate = self.mixer, None
        q, k, *values = self.qkv.by_segment(x, place)
        if mixer.gated:
            q, gate = jnp.split(by_head(q, 2 * mixer.head_dim, place), 2, axis=-1)
            q = by_token(q)
        q, k = self.normed("full", q, k)
        k = _share_heads(k, mixer.kv_heads, place)
        v = _share_heads(values[0], mixer.kv_heads, place) if values else k
        q, k, v = (by_head(part, mixer.head_dim, place) for part in (q, k, v))
        q, k = self.normed("head", q, k)
        return Heads(rotate(q, place), rotate(k, place), v, gate)


class KeyChooser(nnx.Module):
    """Sparse attention's indexer. Every shard runs all of it, and no gradient flows through it."""

    def __init__(self, make: Maker, mixer: LatentHeads) -> None:
        assert mixer.indexer
        self.heads, self.width = mixer.indexer
        keys, queries = mixer.index_matrices
        self.keys, self.queries = Linear(make, keys, "seq"), Linear(make, queries, "heads")
        self.norm = Norm(make, self.width, "layer", shards="heads")

    def project(self, x: Array, q_input: Array, place: Placement) -> tuple[Array, Array, Array]:
        """Returns queries [W, T, B, S, heads, width], keys with one head, and the heads' weights [..., heads, 1]."""
        x, q_input = lax.stop_gradient((x, q_input))
        with jax.named_scope("index keys"):
            keys, weights = lax.split(place.gather(self.keys(x, place), "heads"), (self.width, self.heads), axis=3)
        queries, keys = (by_head(flat, self.width, place) for flat in (self.queries(q_input, place), self.norm(keys)))
        return lax.stop_gradient((rotate(queries, place), rotate(keys, place), by_head(weights, 1, place)))


class LatentAttention(SoftmaxAttention):
    """Each shard compresses its own tokens, so the latents travel in place of the wider residual stream."""

    mixer: LatentHeads

    def __init__(self, make: Maker, model: Model, mixer: LatentHeads | None = None) -> None:
        super().__init__(make, mixer or model.layer_kinds[0].mixer)  # type: ignore[arg-type]
        mixer = self.mixer
        latents, q, kv, *_ = mixer.matrices
        self.latents = Linear(make, latents, "seq")
        self.q_latent_norm = Norm(make, mixer.q_rank) if mixer.q_rank else None
        self.kv_latent_norm = Norm(make, mixer.kv_rank)
        self.q, self.kv = Linear(make, q, "heads"), Linear(make, kv, "heads")
        self.indexer = KeyChooser(make, mixer) if mixer.indexer else None

    def latent_inputs(self, x: Array, place: Placement) -> tuple[Array, Array, Array]:
        """Returns the input of the queries' projection, the keys' and values' latent, and the key that is rotated.

        All three lie as the residual stream does. The first two are normed.
        """
        widths = (self.mixer.q_rank, self.mixer.kv_rank, self.mixer.rope_dim)
        q_latent, kv_latent, k_rope = lax.split(self.latents(x, place), widths, axis=3)
        return x if self.q_latent_norm is None else self.q_latent_norm(q_latent), self.kv_latent_norm(kv_latent), k_rope

    def heads(self, x: Array, place: Placement) -> Heads:
        """Returns every projection of the residual stream."""
        inputs = self.latent_inputs(x, place)
        scoring = None if self.indexer is None else self.indexer.project(x, inputs[0], place)
        return Heads(*self.expand(*inputs, place), scoring=scoring)

    def expand(self, q_input: Array, kv_latent: Array, k_rope: Array, place: Placement) -> tuple[Array, Array, Array]:
        """Returns the queries, keys and values from the `latent_inputs`."""
        mixer = self.mixer
        q, kv = self.q(q_input, place), self.kv(kv_latent, place)
        k, v = jnp.split(by_head(kv, mixer.nope_dim + mixer.head_dim, place), [mixer.nope_dim], axis=-1)
        if mixer.rope_dim:
            with jax.named_scope("rope key"):
                k_rope = by_head(checkpoint_name(place.gather(k_rope, "heads"), "elementwise"), mixer.rope_dim, place)
            k = jnp.concatenate([k, jnp.broadcast_to(k_rope, (*k.shape[:-1], mixer.rope_dim))], axis=-1)
        q, k = self.normed("full", q, k.reshape(q.shape))
        q, k = self.normed("head", by_head(q, mixer.qk_dim, place), by_head(k, mixer.qk_dim, place))
        return self.rotate_tail(q, place), self.rotate_tail(k, place), v

    def rotate_tail(self, x: Array, place: Placement) -> Array:
        """Returns queries or keys with RoPE applied to their last `rope_dim` features."""
        plain, tail = jnp.split(x, [self.mixer.nope_dim], axis=-1)
        return jnp.concatenate([plain, rotate(tail, place)], axis=-1)
