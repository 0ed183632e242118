"""Gated linear attention, as in Qwen3-Next, with the chunked gated delta rule (arXiv:2412.06464)."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from meshlens.roofline.workload.models.layers import DELTA_CHUNK, LinearHeads

from .attention import by_head, by_token
from .context import in_order, in_ranks_order, own_heads, trade_for_heads, trade_for_tokens
from .kernels import fused_scope
from .parts import EPSILON, Axes, Linear, Maker, Norm, silu
from .placement import Placement
from .quantize import contract

# The gated delta rule (arXiv:2412.06464) on one GPU's arrays, a chunk of tokens at a time.
#
# For each token a head's state S, of keys by values, first decays, then moves by `step` towards giving the token's
# value for its key, and is then read with its query.


@jax.custom_vjp
def delta_rule(q: Array, k: Array, v: Array, step: Array, log_decay: Array, state: Array) -> tuple[Array, Array]:
    """Returns the outputs [B, S, H, value width], and the state [B, H, key width, value width] after the last token.

    `q` and `k` are [B, S, K, key width], where K divides H, and `step` and `log_decay` are [B, S, H]. On GPUs this is
    a fused kernel that keeps only its inputs for the backward pass, and the HLO reader prices it so.
    """
    with fused_scope(1.0):
        return _in_chunks(q, k, v, step, log_decay, state)


def _backward(inputs: tuple[Array, ...], cotangents: tuple[Array, Array]) -> tuple[Array, ...]:
    # Or XLA would see that it has computed these values before, and keep them.
    inputs, cotangents = lax.optimization_barrier((inputs, cotangents))
    with fused_scope(1.0):
        return jax.vjp(_in_chunks, *inputs)[1](cotangents)


delta_rule.defvjp(lambda *inputs: (delta_rule(*inputs), inputs), _backward)


def _in_chunks(q: Array, k: Array, v: Array, step: Array, log_decay: Array, state: Array) -> tuple[Array, Array]:
    """A chunk's corrections to the state depend on each other, through a triangular system that is inverted first."""
    shape, dtype = v.shape, v.dtype
    size = min(DELTA_CHUNK, shape[1])
    q, k = (jnp.repeat(x, shape[2] // x.shape[2], axis=2) for x in (q, k))
    q, k, v, step, log_decay = (_chunked(x, size) for x in (q, k, v, step[..., None], log_decay[..., None]))

    since_start = jnp.cumsum(log_decay, axis=-2)
    lower = jnp.tri(size, dtype=bool)
    between = jnp.exp(jnp.where(lower, since_start - since_start.swapaxes(-1, -2), -jnp.inf))
    overlaps = step * contract(k, k, -1, -1) * between
    identity = jnp.broadcast_to(jnp.eye(size), overlaps.shape)
    inverse = lax.linalg.triangular_solve(overlaps, identity, left_side=True, lower=True, unit_diagonal=True)
    scores = contract(q, k, -1, -1) * between

    until_end = since_start[..., -1:, :] - since_start
    decayed = q * jnp.exp(since_start), k * jnp.exp(since_start), k * jnp.exp(until_end)
    operands = tuple(x.astype(dtype) for x in (*decayed, v, step, inverse, scores))
    state, out = lax.scan(_one_chunk, state, (*operands, jnp.exp(since_start[..., -1:, :])))
    return out.transpose(1, 0, 3, 2, 4).reshape(shape[0], -1, *shape[2:])[:, : shape[1]], state


def _one_chunk(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
    queries, reading_keys, writing_keys, values, step, inverse, scores, decay = chunk
    before = state.astype(values.dtype)
    corrections = contract(inverse, step * (values - contract(reading_keys, before, -1, -2)), -1, -2)
    out = contract(queries, before, -1, -2) + contract(scores, corrections, -1, -2)
    return decay * state + contract(writing_keys, corrections, -2, -2), out


def _chunked(x: Array, size: int) -> Array:
    """[B, S, H, width] as [chunks, B, H, size, width]. Padding has no step and no decay, so it changes no state."""
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size), (0, 0), (0, 0)))
    return x.reshape(len(x), -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)


Arrays = tuple[Array, ...]


class Recurrence(NamedTuple):
    """All that linear attention remembers of the tokens so far."""

    tails: Arrays  # the convolution's last inputs for queries, keys and values, each [B, conv − 1, heads, width]
    state: Array  # [B, H, key width, value width], in float32


class LinearAttention(nnx.Module):
    """Each head sums what it has seen into a matrix, so its cost does not grow with the context."""

    def __init__(self, make: Maker, mixer: LinearHeads) -> None:
        self.mixer = mixer
        self.qkv, self.out = (Linear(make, matrix, "heads") for matrix in mixer.matrices)
        keys, values = (mixer.key_heads, mixer.key_dim), (mixer.heads, mixer.head_dim)
        self.q_taps, self.k_taps, self.v_taps = (
            make.vector((mixer.conv, *shape), Axes((None, "heads", None), "heads"), 1 / mixer.conv)
            for shape in (keys, keys, values)
        )
        # The logarithm of each head's rate of decay, and a bias of the gate on it.
        self.decay = make.vector((2, mixer.heads), Axes((None, "heads"), "heads"))
        self.norm = Norm(make, mixer.head_dim, shards="heads")

    def mix(self, x: Array, place: Placement, past: Recurrence | None = None) -> tuple[Array, Recurrence]:
        """Returns the output in the residual stream, and the recurrence after these tokens, with leading [W, T]."""
        mixer = self.mixer
        widths = (mixer.key_dim, mixer.key_dim, mixer.head_dim, mixer.head_dim, 2)
        q, k, v, gate, rates = map(partial(by_head, place=place), self.qkv.by_segment(x, place), widths)
        weights = tuple(weight.get_value() for weight in (self.q_taps, self.k_taps, self.v_taps, self.decay))
        out, after = place.local(partial(_mix_sequences, place), "heads")((q, k, v, rates), weights, past)
        return self.out(by_token(self.norm(out) * silu(gate)), place), after

    def __call__(self, x: Array, place: Placement) -> Array:
        return self.mix(x, place)[0]


def _mix_sequences(
    place: Placement, inputs: Arrays, weights: Arrays, past: Recurrence | None
) -> tuple[Array, Recurrence]:
    """The state passes along the whole sequence, so context-parallel ranks first trade their tokens for heads."""
    axes, ranks = place.rules["context"], place.size("context")
    if not axes:
        out, after = _mix(inputs, weights, past)
        return checkpoint_name(out, "attn"), after
    inputs = tuple(in_order(trade_for_heads(x, axes), ranks) for x in inputs)
    out, after = _mix(inputs, tuple(own_heads(weight, axes, dim=1) for weight in weights), past)
    return trade_for_tokens(in_ranks_order(out, ranks), axes), after


def _mix(inputs: Arrays, weights: Arrays, past: Recurrence | None) -> tuple[Array, Recurrence]:
    (*qkv, rates), (*taps, decay) = inputs, weights
    past = past or _nothing_yet(qkv, len(taps[0]))
    with jax.named_scope("convolution"):
        longer = [jnp.concatenate([tail, x], axis=1) for tail, x in zip(past.tails, qkv, strict=True)]
        q, k, v = map(_convolve, longer, taps)
        q, k = _unit(q) * q.shape[-1] ** -0.5, _unit(k)
    rates, (log_rate, bias) = rates.astype(jnp.float32), decay.astype(jnp.float32)
    log_decay = -jnp.exp(log_rate) * jax.nn.softplus(rates[..., 1] + bias)
    out, state = delta_rule(q, k, v, lax.logistic(rates[..., 0]), log_decay, past.state)
    return out, Recurrence(tuple(x[:, q.shape[1] :] for x in longer), state)


def _nothing_yet(qkv: list[Array], conv: int) -> Recurrence:
    tails = tuple(jnp.zeros_like(x, shape=(len(x), conv - 1, *x.shape[2:])) for x in qkv)
    _, k, v = qkv
    return Recurrence(tails, jnp.zeros_like(v, jnp.float32, shape=(len(v), v.shape[2], k.shape[3], v.shape[3])))


def _convolve(x: Array, taps: Array) -> Array:
    """Each feature is a weighted sum of its own last values."""
    length = x.shape[1] - len(taps) + 1
    return silu(sum(x[:, start : start + length] * taps[start] for start in range(len(taps))))  # type: ignore[arg-type]


def _unit(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.sum(wide * wide, -1, keepdims=True) + EPSILON)).astype(x.dtype)
