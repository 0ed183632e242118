"""A mixture of experts with a fixed capacity. Tokens take their slots by a gather, or by a one-hot matmul."""

import math
from functools import partial, reduce
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from meshlens.roofline.workload.models import Matrix, Model

from .parts import Axes, Linear, Maker, MatrixWeights, Mlp, Norm, activate, per_token
from .placement import Placement
from .quantize import contract


class Routes(NamedTuple):
    """Both directions of one GPU's assignment. An index past the end marks an empty slot or a dropped token."""

    experts: Array  # [n, top_k]
    slots: Array  # [n, top_k], into the E × C slots
    tokens: Array  # [E, C], into the n tokens


def route(logits: Array, top_k: int, capacity: int) -> Routes:
    """Returns the routes of tokens with these logits [n, E]. An expert takes the first `capacity` that choose it."""
    tokens, experts = logits.shape
    chosen = lax.top_k(logits, top_k)[1]
    wishes = chosen.reshape(-1)
    order = jnp.argsort(wishes, stable=True)
    demand = jnp.zeros(experts, jnp.int32).at[wishes].add(1)
    first = jnp.cumsum(demand) - demand
    turn = jnp.zeros_like(wishes).at[order].set(jnp.arange(wishes.size), unique_indices=True) - first[wishes]
    slots = jnp.where(turn < capacity, wishes * capacity + turn, experts * capacity)
    seats = jnp.arange(capacity)
    seated = jnp.take(order, first[:, None] + seats, mode="clip") // top_k
    return Routes(chosen, slots.reshape(tokens, top_k), jnp.where(seats < demand[:, None], seated, tokens))


def _routes(logits: Array, place: Placement) -> Routes:
    """One-hot dispatch routes each sequence on its own, since its masks grow with the square of their tokens."""
    job = place.job
    groups = place.layout.microbatch if job.dispatch == "einsum" else 1
    capacity = math.ceil(len(logits) / groups * job.model.top_k * job.capacity_factor / job.model.experts - 1e-9)
    seat = partial(route, top_k=job.model.top_k, capacity=capacity)
    routes = jax.vmap(seat)(logits.reshape(groups, -1, logits.shape[-1])) if job.dispatch == "einsum" else seat(logits)
    return jax.tree.map(lambda indices: checkpoint_name(indices, "elementwise"), routes)


def _one_hot(routes: Routes, weights: Array) -> Array:
    """[groups, tokens, slots], with each token's `weights` at the slots that it has taken."""
    slots = jnp.arange(math.prod(routes.tokens.shape[1:]))
    # Term by term, so that no array has a dimension for the choices.
    terms = (
        weights[..., choice, None] * (routes.slots[..., choice, None] == slots) for choice in range(weights.shape[-1])
    )
    return reduce(jnp.add, terms)


def _gathers_tokens(place: Placement) -> bool:
    return place.job.ep_kernel == "all_gather" and place.size("expert") > 1


def _gathered_rows(routes: Routes, place: Placement) -> Array:
    """For each slot of this GPU's experts [E / ep, slots], its row among all the expert-parallel GPUs' tokens."""
    axes, tokens = place.rules["expert"], len(routes.experts)
    past_the_end = tokens * place.size("expert")
    rows = jnp.where(routes.tokens < tokens, routes.tokens + lax.axis_index(axes) * tokens, past_the_end)
    return lax.all_to_all(rows, axes, 0, 1, tiled=True)


def _sum_and_scatter(slots: Array, shares: Array, routes: Routes, place: Placement) -> Array:
    """Each GPU adds its experts' weighted outputs to every token's row, and a reduce-scatter sums those."""
    axes = place.rules["expert"]
    gates = shares.at[routes.tokens, jnp.arange(shares.shape[-1])[:, None]].get(mode="fill", fill_value=0)
    gates = lax.all_to_all(gates.astype(slots.dtype), axes, 0, 1, tiled=True)
    sums = jnp.zeros((len(shares) * place.size("expert"), slots.shape[-1]), slots.dtype)
    sums = sums.at[_gathered_rows(routes, place)].add(slots * gates[..., None], mode="drop")
    with jax.named_scope("across ep"):
        return lax.psum_scatter(sums, axes, tiled=True)


def _dispatch(x: Array, logits: Array, place: Placement) -> tuple[Array, Routes]:
    """One GPU's tokens [n, D] to the slots of the experts that it holds, [E / ep, slots, D]."""
    chex.assert_shape(logits, (len(x), place.job.model.experts))
    routes = _routes(logits, place)
    if _gathers_tokens(place):
        with jax.named_scope("across ep"):
            everyone = lax.all_gather(x, place.rules["expert"], tiled=True)
        slots = jnp.take(everyone, _gathered_rows(routes, place), axis=0, mode="fill", fill_value=0)
    elif place.job.dispatch == "einsum":
        groups, experts, _ = routes.tokens.shape
        mask = _one_hot(routes, jnp.ones_like(routes.slots, x.dtype))
        slots = contract(mask, x.reshape(groups, -1, x.shape[-1]), -2, -2)
        slots = slots.reshape(*routes.tokens.shape, -1).swapaxes(0, 1).reshape(experts, -1, x.shape[-1])
    else:
        slots = jnp.take(x, routes.tokens, axis=0, mode="fill", fill_value=0)
    if (axes := place.rules["expert"]) and not _gathers_tokens(place):
        slots = lax.all_to_all(slots, axes, 0, 1, tiled=True)
    if axes := place.rules["expert_mlp"]:
        slots = lax.all_gather(slots, axes, axis=1, tiled=True)
    return slots, routes


def _combine(slots: Array, bias: Array | None, shares: Array, routes: Routes, place: Placement) -> Array:
    """The way back, to each token's sum of its experts' outputs, weighed by their `shares` [n, E]."""
    if axes := place.rules["expert_mlp"]:
        slots = lax.psum_scatter(slots, axes, scatter_dimension=1, tiled=True)
    if bias is not None:
        slots = slots + bias[:, None]
    if _gathers_tokens(place):
        return _sum_and_scatter(checkpoint_name(slots, "down"), shares, routes, place)
    if axes := place.rules["expert"]:
        slots = lax.all_to_all(slots, axes, 1, 0, tiled=True)
    slots, width = checkpoint_name(slots, "down"), slots.shape[-1]
    gates = jnp.take_along_axis(shares.reshape(*routes.experts.shape[:-1], -1), routes.experts, axis=-1)
    gates = gates.astype(slots.dtype)
    if place.job.dispatch == "einsum":
        by_group = slots.reshape(len(slots), len(gates), -1, width).swapaxes(0, 1).reshape(len(gates), -1, width)
        return contract(_one_hot(routes, gates), by_group, -1, -2).reshape(-1, width)
    outputs = jnp.take(slots.reshape(-1, width), routes.slots, axis=0, mode="fill", fill_value=0)
    return jnp.sum(outputs * gates[..., None], axis=1)


class ExpertMatrices(MatrixWeights):
    """The same matrix of every expert."""

    def __init__(self, make: Maker, experts: int, matrix: Matrix, segments: tuple[int, ...] = ()) -> None:
        super().__init__(make, matrix, "routed", "expert_mlp", segments, experts)
        bias = Axes(("expert", "expert_mlp" if matrix.split == "outputs" else None), "routed", self.segments)
        self.bias = make.vector((experts, matrix.outputs), bias) if matrix.bias else None

    def __call__(self, x: Array, place: Placement) -> Array:
        """The product alone: a bias has to wait until partial products are summed."""
        with jax.named_scope(self.name):
            return place.constrain(self.product(x, place), "worker", "routed")


class MixtureNorms(nnx.Module):
    """The norms that Gemma 4 puts before its router and its experts, and after its experts and its shared MLP."""

    def __init__(self, make: Maker, model: Model) -> None:
        self.router, self.experts = (Norm(make, model.d_model, shards="routed") for _ in range(2))
        self.routed, self.shared = (Norm(make, model.d_model) for _ in range(2))
        self.scales = make.vector((model.experts,), Axes((None,), "routed"), 1.0)


class Mixture(nnx.Module):
    """A router, the experts that it chooses among, and a shared MLP if the model has one."""

    def __init__(self, make: Maker, model: Model) -> None:
        kind = model.expert_mlp
        self.gated = model.gated
        self.router = Linear(make, kind.router, "routed")
        self.expert_up, self.expert_down = (
            ExpertMatrices(make, kind.experts, matrix) for matrix in kind.expert.matrices
        )
        self.shared = Mlp(make, kind.shared.matrices, model.gated) if kind.shared.width else None
        self.shared_gate = make.vector((model.d_model,), Axes((None,), "seq")) if kind.shared_gate else None
        self.norms = MixtureNorms(make, model) if kind.norms else None

    def experts(self, slots: Array, place: Placement) -> Array:
        """Returns each expert's output for its slots [W, T, E / ep, slots, D], before its last bias."""
        hidden = self.expert_up(slots, place)
        if self.expert_up.bias is not None:
            hidden = hidden + per_token(self.expert_up.bias, hidden)
        return self.expert_down(activate(checkpoint_name(hidden, "up"), self.gated), place)

    def routing(self, x: Array, place: Placement) -> tuple[Array, Array, Array]:
        """Returns the tokens that each shard routes [W, T, n, D], their logits, and the weight of each expert."""
        own, norms = place.resplit(x, "seq", "routed"), self.norms
        logits = self.router(own if norms is None else norms.router(own), place, exact=True)
        shares = jax.nn.softmax(logits.astype(jnp.float32))
        if norms is not None:
            own, shares = norms.experts(own), shares * per_token(norms.scales, shares)
        return own, lax.stop_gradient(logits), shares

    def routed(self, x: Array, place: Placement) -> Array:
        """Returns each token's weighted sum over its experts, in the residual stream."""
        own, logits, shares = self.routing(x, place)
        with jax.named_scope("dispatch"):
            slots, routes = place.local(partial(_dispatch, place=place), "routed")(own, logits)
        slots = self.experts(slots, place)
        with jax.named_scope("combine"):
            bias = None if self.expert_down.bias is None else self.expert_down.bias.get_value()
            y = place.local(partial(_combine, place=place), "routed")(slots, bias, shares, routes)
            return place.resplit(y, "routed", "seq")

    def __call__(self, x: Array, place: Placement) -> Array:
        return self.with_shared(self.routed(x, place), x, place)

    def with_shared(self, routed: Array, x: Array, place: Placement) -> Array:
        """Returns the routed experts' output together with that of the shared MLP, if there is one."""
        if self.shared is None:
            return routed
        shared = self.shared(x, place)
        if self.shared_gate is not None:
            shared = shared * lax.logistic(jnp.sum(x * per_token(self.shared_gate, x), -1, keepdims=True))
        return routed + shared if self.norms is None else self.norms.routed(routed) + self.norms.shared(shared)
