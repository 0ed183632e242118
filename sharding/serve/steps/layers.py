"""Attention with a KV cache, and the MoE layer of a serving step. The projections are the training model's own.

The cache is one stack of arrays for each kind of attention, as [W, T, layers, B, K, slots, width]. Its slots are a
ring, so a sliding window or a chunk needs no more than its own length. Linear attention's stack is its `Recurrence`,
with [W, T, layers] in front.
"""

import copy
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from meshlens.roofline.serving.passes import ROUTED_SCOPE, SHARED_SCOPE, STATE_SCOPE, ranks_per_replica, sums_once
from meshlens.roofline.workload.models.layers import LatentHeads, LinearHeads, Mixer, Reach

from ...model.attention import GroupedAttention, Heads, LatentAttention, by_head, rotate
from ...model.context import attend, choose_keys
from ...model.experts import Mixture, Routes, route
from ...model.kernels import MASKED, Attended, Mask, Naive, fused_scope
from ...model.linear_attention import LinearAttention, Recurrence
from ...model.placement import Placement
from ...model.quantize import contract
from .weights import from_cache, fused_operand, to_cache

UNWRITTEN = 2**30  # the position of an empty slot: later than any query, so the causal mask hides it


def stack_shapes(mixer: Mixer, layers: int, slots: int, dtype: DTypeLike, place: Placement) -> Any:
    """Returns the shapes of what so many layers keep: keys and values, or latents and any index keys, or states."""
    shards = place.size("heads")

    def stack(*shape: int, dtype: DTypeLike = dtype) -> Any:
        shape = (place.size("worker"), shards, layers, place.layout.microbatch, *shape)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=place.sharding("worker", "heads"))

    if isinstance(mixer, LinearHeads):
        keys, values = (mixer.key_heads // shards, mixer.key_dim), (mixer.heads // shards, mixer.head_dim)
        tails = tuple(stack(mixer.conv - 1, *shape, dtype=place.dtype) for shape in (keys, keys, values))
        return Recurrence(tails, stack(mixer.heads // shards, mixer.key_dim, mixer.head_dim, dtype=jnp.float32))
    if isinstance(mixer, LatentHeads):
        widths = [mixer.kv_rank + mixer.rope_dim, *([mixer.indexer.head_dim] if mixer.indexer else [])]
        return tuple(stack(1, slots, width) for width in widths)
    return (stack(max(mixer.kv_heads // shards, 1), slots, mixer.head_dim),) * 2


def written(stack: Array, new: Array, layer: Array, position: Array | int) -> Array:
    """Returns one GPU's stack with tokens [B, S, K, width] in a layer: one at any `position`, or a prompt at 0."""
    slots, length = stack.shape[3], new.shape[1]
    if length > slots:
        new = jnp.roll(new[:, -slots:], length % slots, axis=1)
    patch, corner = to_cache(new, stack.dtype).swapaxes(1, 2)[None], (layer, 0, 0, position % slots, 0)
    return lax.dynamic_update_slice(stack, patch, corner, allow_negative_indices=False)


def read(stack: Array, layer: Array, dtype: DTypeLike, chosen: Array | None = None) -> Array:
    """Returns a layer of one GPU's stack as [B, slots, K, width], or only each sequence's `chosen` slots [B, any]."""
    with fused_operand():
        if chosen is None:
            return from_cache(lax.dynamic_index_in_dim(stack, layer, keepdims=False), dtype).swapaxes(1, 2)
        return from_cache(stack.at[layer, jnp.arange(len(chosen))[:, None], :, chosen].get(mode="clip"), dtype)


def slot_positions(slots: int, position: Array) -> Array:
    """Returns the position of the token in each slot of a ring, once that at `position` has been written."""
    held = position - (position - jnp.arange(slots)) % slots
    return jnp.where(held < 0, UNWRITTEN, held)


Arrays = tuple[Array, ...]


@dataclass
class Cached:
    """Runs one layer's attention on its part of a stack, and leaves the updated stack in `stack`.

    Attributes:
        stack: What all the layers of this kind keep.
        layer: Which of them this is.
        reach: Which earlier tokens it sees.
        position: That of the one new token of each sequence, or None for whole prompts.
    """

    stack: Any
    layer: Array
    reach: Reach
    position: Array | None
    place: Placement

    def __call__(self, module: GroupedAttention | LatentAttention | LinearAttention, x: Array) -> Array:
        """Returns the attention's output for the normed residual stream."""
        if isinstance(module, LinearAttention):
            return self._linear(module, x)
        if isinstance(module, LatentAttention):
            return self._latent(module, x)
        heads = module.heads(x, self.place)
        self._write(heads.k, heads.v)
        if self.position is None:
            return self._attend_to_prompt(module, heads)
        return module.finish(self._attend_to_cache(module, heads.q), heads.gate, self.place)

    def _linear(self, module: LinearAttention, x: Array) -> Array:
        with jax.named_scope(STATE_SCOPE):
            past = jax.tree.map(lambda stack: lax.dynamic_index_in_dim(stack, self.layer, 2, False), self.stack)
        y, after = module.mix(x, self.place, None if self.position is None else past)
        with jax.named_scope(STATE_SCOPE):
            self.stack = jax.tree.map(
                partial(lax.dynamic_update_index_in_dim, index=self.layer, axis=2), self.stack, after
            )
        return y

    def _latent(self, module: LatentAttention, x: Array) -> Array:
        place, mixer = self.place, module.mixer
        q_input, kv_latent, k_rope = module.latent_inputs(x, place)
        scoring = module.indexer.project(x, q_input, place) if module.indexer else None
        latent = by_head(
            place.gather(jnp.concatenate([kv_latent, k_rope], -1), "heads"), mixer.kv_rank + mixer.rope_dim, place
        )
        plain, tail = jnp.split(latent, [mixer.kv_rank], axis=-1)
        self._write(jnp.concatenate([plain, rotate(tail, place)], -1), *(scoring[1:2] if scoring else ()))
        if self.position is None:
            return self._attend_to_prompt(
                module, Heads(*module.expand(q_input, kv_latent, k_rope, place), None, scoring)
            )

        # In place of expanding every cached latent, the query goes into the latents' space and the output comes out.
        with fused_operand():
            expansion = module.kv.kernel.get_value()
            expansion = expansion.reshape(*expansion.shape[:3], -1, mixer.nope_dim + mixer.head_dim).swapaxes(2, 3)
            to_keys, to_values = jnp.split(expansion, [mixer.nope_dim], axis=-1)
        q_plain, q_tail = jnp.split(by_head(module.q(q_input, place), mixer.qk_dim, place), [mixer.nope_dim], axis=-1)
        q = jnp.concatenate([_for_each_head(q_plain, to_keys, -1), rotate(q_tail, place)], -1)
        q = q * (q.shape[-1] / mixer.qk_dim) ** 0.5  # attention scales by the width that it sees
        out = self._attend_to_cache(module, q, scoring)
        return module.finish(_for_each_head(out, to_values, -2), None, place)

    def _on_each_gpu(self, scalar: Array | int) -> Array:
        return self.place.spread(jnp.full(self.place.size("worker"), scalar, jnp.int32), "heads")

    def _write(self, *new: Array) -> None:
        def write(stacks: Arrays, new: Arrays, layer: Array, position: Array) -> Arrays:
            return tuple(written(stack, tokens, layer, position) for stack, tokens in zip(stacks, new, strict=True))

        where = map(self._on_each_gpu, (self.layer, 0 if self.position is None else self.position))
        with jax.named_scope("cache"):
            self.stack = self.place.local(write, "heads")(self.stack, new, *where)

    def _attend_to_prompt(self, module: GroupedAttention | LatentAttention, heads: Heads) -> Array:
        place, length = self.place, self.place.job.seq_len
        window, chunk = (jnp.full(place.size("worker"), limit or length) for limit in self.reach[:2])
        chosen = choose_keys(*heads.scoring, place) if heads.scoring else None
        keep = self.reach.pairs(length) / length**2
        out = attend(*heads[:3], _sinks(module), window, place, chunk=chunk, chosen=chosen, keep=keep)
        return module.finish(out, heads.gate, place)

    def _attend_to_cache(
        self, module: GroupedAttention | LatentAttention, q: Array, scoring: Arrays | None = None
    ) -> Array:
        assert self.position is not None
        latent_rank = module.mixer.kv_rank if isinstance(module, LatentAttention) else 0
        local = self.place.local(partial(_attend_on_one_gpu, self.reach, latent_rank), "heads")
        return local(q, _sinks(module), scoring, self.stack, *map(self._on_each_gpu, (self.layer, self.position)))


def _sinks(module: GroupedAttention | LatentAttention) -> Array | None:
    return None if module.sinks is None else module.sinks.get_value()


def _for_each_head(x: Array, matrices: Array, along: int) -> Array:
    """Multiplies one token's heads [W, T, B, 1, H, width] by a matrix each, [W, T, H, rank, width], `along` a side."""
    with jax.named_scope("kv"):
        return contract(x[:, :, :, 0].swapaxes(2, 3), matrices, -1, along).swapaxes(2, 3)[:, :, :, None]


def _attend_on_one_gpu(
    reach: Reach,
    latent_rank: int,
    q: Array,
    sinks: Array | None,
    scoring: Arrays | None,
    stacks: Arrays,
    layer: Array,
    position: Array,
) -> Array:
    """One query for each sequence, [B, 1, H, width]. A latent's first `latent_rank` features are also its value."""
    positions, chosen = slot_positions(stacks[0].shape[3], position), None
    if scoring:
        chosen = _best_slots(scoring[0], read(stacks[1], layer, q.dtype), scoring[2], positions <= position, reach.top)
        positions = jnp.where(chosen <= position, chosen, UNWRITTEN)[:, None]  # no ring turns under an indexer
    keys = read(stacks[0], layer, q.dtype, chosen)
    mask = Mask(position[None], positions, jnp.int32(reach.window or UNWRITTEN), jnp.int32(reach.chunk or UNWRITTEN))
    with fused_scope(1.0):
        values = keys[..., :latent_rank] if latent_rank else read(stacks[1], layer, q.dtype)
        attended, _ = Naive(stores=False).forward(q, keys, values, mask)
        if sinks is not None:
            attended = attended.merge(Attended(jnp.zeros((), q.dtype), sinks.astype(jnp.float32)))
        return attended.out


def _best_slots(queries: Array, keys: Array, weights: Array, filled: Array, top: int) -> Array:
    """The slots [B, top] that an indexer scores highest."""
    with fused_scope(1.0):
        scores = jax.nn.relu(contract(queries[:, 0], keys[:, :, 0], -1, -1, jnp.float32))
        totals = jnp.where(filled, jnp.sum(scores * weights[:, 0], axis=1), MASKED)
    return lax.top_k(totals, min(top, len(filled)))[1]


def mix_experts(mixture: Mixture, x: Array, place: Placement) -> Array:
    """Returns an MoE layer's output for the normed residual stream, which may have fewer tokens than `tp` has GPUs."""
    with_shared = jax.named_scope(SHARED_SCOPE)(mixture.with_shared)
    if ranks_per_replica(place.layout) > 1:
        return with_shared(_exchanged(mixture, x, place), x, place)
    if not sums_once(place.job.model):
        return with_shared(place.scatter(_partial_sums(mixture, x, place), "routed"), x, place)
    unsummed = copy.copy(place)
    unsummed.scatter = lambda partial, over: partial  # type: ignore[method-assign]
    return place.scatter(with_shared(_partial_sums(mixture, x, place), x, unsummed), "routed")


def _exchanged(mixture: Mixture, x: Array, place: Placement) -> Array:
    """As in training, each shard sends a part of the tokens to their experts. Padding makes the parts equal."""
    tokens = x.shape[2]
    with jax.named_scope(ROUTED_SCOPE):
        padded = jnp.pad(x, ((0, 0), (0, 0), (0, -tokens % place.size("routed")), (0, 0)))
        return mixture.routed(padded, place)[:, :, :tokens]


def _partial_sums(mixture: Mixture, x: Array, place: Placement) -> Array:
    """Every shard has all the tokens, and applies its own experts, or its own part of each: [W, T, N, D]."""
    everywhere = copy.copy(place)
    everywhere.resplit = lambda x, old, new: place.gather(x, new)  # type: ignore[method-assign]
    bias = None if mixture.expert_down.bias is None else mixture.expert_down.bias.get_value()
    with jax.named_scope(ROUTED_SCOPE):
        own, logits, shares = mixture.routing(x, everywhere)
        slots, routes = place.local(partial(_seat, place), "routed")(own, logits)
        return place.local(partial(_weigh, place), "routed")(mixture.experts(slots, place), bias, shares, routes)


def _first_expert(place: Placement) -> Array | int:
    axes = place.rules["expert"]
    return lax.axis_index(axes) * (place.job.model.experts // place.layout.ep) if axes else 0


def _seat(place: Placement, x: Array, logits: Array) -> tuple[Array, Routes]:
    """One GPU's tokens [N, D] to the slots of the experts that it holds."""
    job = place.job
    capacity = math.ceil(len(x) * job.model.top_k * job.capacity_factor / job.model.experts - 1e-9)
    routes = route(logits, job.model.top_k, capacity)
    seated = lax.dynamic_slice_in_dim(routes.tokens, _first_expert(place), job.model.experts // place.layout.ep)
    return jnp.take(x, seated, axis=0, mode="fill", fill_value=0), routes


def _weigh(place: Placement, slots: Array, bias: Array | None, shares: Array, routes: Routes) -> Array:
    """Each token's weighted sum over those of its experts that this GPU holds."""
    if bias is not None:
        slots = slots + bias[:, None] / place.layout.etp
    own = routes.slots - _first_expert(place) * slots.shape[1]
    outputs = slots.reshape(-1, slots.shape[-1]).at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    gates = jnp.take_along_axis(shares, routes.experts, axis=-1).astype(slots.dtype)
    return lax.reduce_sum(outputs * gates[..., None], (1,))
