"""Training steps for one GPU, as JAX users write them. `benchmarks.gpu_steps` runs and profiles them.

Each function returns a `Step`, whose `run` takes (state, batch) and returns (state, loss).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

BF16, F32 = jnp.bfloat16, jnp.float32


class Step(NamedTuple):
    """A jitted step, and a function of no arguments that makes its state and batch."""

    run: Any
    start: Callable[[], tuple]


def _random(shapes: Any, below: int = 2) -> Any:
    """Random arrays: a GPU multiplies zeros with less power, so at a higher clock."""
    leaves, tree = jax.tree.flatten(shapes)

    def array(seed: int, like: Any) -> jax.Array:
        key = jax.random.key(seed, impl="rbg")
        if jnp.issubdtype(like.dtype, jnp.integer):
            return jax.random.randint(key, like.shape, 0, below, like.dtype)
        return jax.random.uniform(key, like.shape, F32, -0.03, 0.03).astype(like.dtype)

    return tree.unflatten([array(seed, like) for seed, like in enumerate(leaves)])


def _shape(*dims: int, dtype: Any = F32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(dims, dtype)


def _trained(loss: Callable, weights: Any, batch: Any, below: int = 2) -> Step:
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))

    def train_step(state: tuple, batch: Any) -> tuple:
        value, gradients = jax.value_and_grad(loss)(state[0], batch)
        updates, moments = optimizer.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    def start() -> tuple:
        first = _random(weights)
        return (first, optimizer.init(first)), _random(batch, below)

    return Step(jax.jit(train_step, donate_argnums=0), start)


def built_in(model: str, layers: int, batch: int, seq_len: int, layout: str, **settings: Any) -> Step:
    """meshlens's own step, on a preset that is cut to `layers`."""
    from meshlens.roofline.workload.job import Job
    from meshlens.roofline.workload.layout import Layout
    from meshlens.roofline.workload.models import load_model
    from meshlens.sharding.train import abstract_step

    job = Job(dataclasses.replace(load_model(model), layers=layers), batch=batch, seq_len=seq_len, **settings)
    run, (state, tokens) = abstract_step(job, Layout.of(layout), jax.sharding.Mesh(np.array(jax.devices()[:1]), "all"))

    def start() -> tuple:
        moments = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), state.optimizer)
        arguments = type(state)(_random(state.weights), moments), _random(tokens, job.model.vocab)
        return lax.with_sharding_constraint(arguments, jax.tree.map(lambda like: like.sharding, (state, tokens)))

    return Step(run, start)


def _norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(F32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6) * (1 + scale)).astype(x.dtype)


def _rope(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    left, right, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([left * cos - right * sin, right * cos + left * sin], -1).astype(x.dtype)


def _scaled_dot(left: jax.Array, right: jax.Array, left_dtype: Any, right_dtype: Any) -> jax.Array:
    def quantize(x: jax.Array, dtype: Any) -> tuple:
        scale = jnp.max(jnp.abs(x)).astype(F32) / (127 if dtype == jnp.int8 else float(jnp.finfo(dtype).max)) + 1e-20
        return (x / scale).astype(dtype), scale

    (left, left_scale), (right, right_scale) = quantize(left, left_dtype), quantize(right, right_dtype)
    product = jnp.matmul(left, right, preferred_element_type=jnp.int32 if left_dtype == jnp.int8 else BF16)
    return product.astype(BF16) * (left_scale * right_scale).astype(BF16)


def _quantized_dot(dtype: Any, gradient_dtype: Any) -> Callable:
    """A matmul whose operands are quantized, each by its largest value, in the backward pass too."""

    def backward(saved: tuple, dy: jax.Array) -> tuple:
        return _scaled_dot(dy, saved[1].T, gradient_dtype, dtype), _scaled_dot(saved[0].T, dy, dtype, gradient_dtype)

    dot = jax.custom_vjp(lambda x, weight: _scaled_dot(x, weight, dtype, dtype))
    dot.defvjp(lambda x, weight: (dot(x, weight), (x, weight)), backward)
    return dot


MATMULS = {
    "plain": jnp.matmul,
    "fp8": _quantized_dot(jnp.float8_e4m3fn, jnp.float8_e5m2),
    "int8": _quantized_dot(jnp.int8, jnp.int8),
}


def _experts(x: jax.Array, weights: dict, top_k: int, ragged: bool) -> jax.Array:
    """Tokens sorted by expert, through `ragged_dot` or through a batched matmul of equal groups."""
    count = weights["router"].shape[-1]
    gates, chosen = lax.top_k(jax.nn.softmax(x.astype(F32) @ weights["router"]), top_k)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=count)

    def dot(rows: jax.Array, name: str) -> jax.Array:
        weight = weights[name].astype(x.dtype)
        if ragged:
            return lax.ragged_dot(rows, weight, sizes)
        return (rows.reshape(count, -1, rows.shape[-1]) @ weight).reshape(len(rows), -1)

    rows = x[order // top_k]
    rows = dot(jax.nn.silu(dot(rows, "gate")) * dot(rows, "up"), "down")[jnp.argsort(order)]
    return jnp.sum(rows.reshape(len(x), top_k, -1) * gates[..., None].astype(x.dtype), 1)


def decoder(
    layers: int,
    width: int,
    hidden: int,
    batch: int,
    seq_len: int,
    *,
    vocab: int = 32768,
    head: int = 128,
    group: int = 4,
    attention: str = "cudnn",
    remat: bool = True,
    scan: bool = True,
    matmul: str = "plain",
    experts: int = 0,
    top_k: int = 2,
    ragged: bool = False,
    causal: bool = True,
    dtype: Any = BF16,
) -> Step:
    """A Llama in plain JAX, with fp32 master weights and AdamW."""
    narrow, many = width // group, (experts,) if experts else ()
    shapes = {"q": (width, width), "k": (width, narrow), "v": (width, narrow), "out": (width, width)}
    shapes |= {"gate": (*many, width, hidden), "up": (*many, width, hidden), "down": (*many, hidden, width)}
    shapes |= {"norm1": (width,), "norm2": (width,)} | ({"router": (width, experts)} if experts else {})
    stacked = {name: _shape(layers, *dims) for name, dims in shapes.items()}
    listed = [{name: _shape(*dims) for name, dims in shapes.items()}] * layers
    weights = {"embed": _shape(vocab, width), "head": _shape(width, vocab), "layers": stacked if scan else listed}

    def layer(x: jax.Array, own: dict) -> tuple:
        def dot(rows: jax.Array, name: str) -> jax.Array:
            return MATMULS[matmul](rows, own[name].astype(dtype))

        normed = _norm(x, own["norm1"])
        q, k, v = (dot(normed, name).reshape(batch, seq_len, -1, head) for name in "qkv")
        mixed = jax.nn.dot_product_attention(_rope(q), _rope(k), v, is_causal=causal, implementation=attention)
        x = x + dot(mixed.reshape(x.shape), "out")
        normed = _norm(x, own["norm2"])
        if experts:
            return x + _experts(normed, own, top_k, ragged), None
        return x + dot(jax.nn.silu(dot(normed, "gate")) * dot(normed, "up"), "down"), None

    def loss(weights: dict, tokens: jax.Array) -> jax.Array:
        block = jax.checkpoint(layer) if remat else layer
        x = weights["embed"].astype(dtype)[tokens[:, :-1].ravel()] * 50
        if scan:
            x, _ = lax.scan(block, x, weights["layers"])
        else:
            x = functools.reduce(lambda x, own: block(x, own)[0], weights["layers"], x)
        logits = (_norm(x, jnp.zeros(())) @ weights["head"].astype(dtype)).astype(F32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:].ravel()).mean()

    return _trained(loss, weights, _shape(batch, seq_len + 1, dtype=jnp.int32), vocab)


def unet(widths: tuple[int, ...], batch: int, size: int) -> Step:
    """A U-Net of 3×3 convolutions with normalization, which learns to denoise."""

    def block(x: jax.Array, kernels: list) -> jax.Array:
        for kernel in kernels:
            x = lax.conv_general_dilated(x, kernel.astype(BF16), (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            x = jax.nn.silu(jax.nn.standardize(x.astype(F32), (1, 2))).astype(BF16)
        return x

    def loss(weights: dict, images: jax.Array) -> jax.Array:
        x, skips = images, []
        for kernels in weights["down"]:
            skips.append(x := block(x, kernels))
            x = x.reshape(batch, x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).mean((2, 4))
        for kernels in weights["up"]:
            x = block(jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1), kernels)
        return jnp.mean((x.astype(F32) - images) ** 2)

    def pair(inputs: int, outputs: int) -> list:
        return [_shape(3, 3, inputs, outputs), _shape(3, 3, outputs, outputs)]

    steps = list(zip((8, *widths), widths, strict=False))
    weights = {"down": [pair(*step) for step in steps], "up": [pair(2 * wide, slim) for slim, wide in steps[::-1]]}
    return _trained(loss, weights, _shape(batch, size, size, 8, dtype=BF16))


def graph_network(nodes: int, edges: int, width: int, layers: int, dtype: Any = F32) -> Step:
    """Message passing, which is mostly gathers and scatters."""

    def loss(weights: dict, ends: jax.Array) -> jax.Array:
        x = weights["nodes"].astype(dtype)
        for weight in weights["layers"]:
            x = x + jax.nn.gelu(jax.ops.segment_sum(x[ends[0]], ends[1], nodes) @ weight.astype(dtype))
        return jnp.mean(x.astype(F32) ** 2)

    weights = {"nodes": _shape(nodes, width), "layers": [_shape(width, width)] * layers}
    return _trained(loss, weights, _shape(2, edges, dtype=jnp.int32), nodes)


def lstm(width: int, batch: int, length: int) -> Step:
    """A recurrent network: thousands of short kernels."""

    def loss(weight: jax.Array, inputs: jax.Array) -> jax.Array:
        def cell(carry: tuple, x: jax.Array) -> tuple:
            enter, forget, leave, new = jnp.split(jnp.concatenate([x, carry[0]], -1) @ weight.astype(BF16), 4, -1)
            memory = jax.nn.sigmoid(forget) * carry[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
            output = jax.nn.sigmoid(leave) * jnp.tanh(memory)
            return (output, memory), output

        return jnp.mean(lax.scan(cell, (inputs[0], inputs[0]), inputs)[1].astype(F32) ** 2)

    return _trained(loss, _shape(2 * width, 4 * width), _shape(length, batch, width, dtype=BF16))


def grouped_matmuls(ragged: bool, sizes: tuple[tuple[int, int, int, int], ...]) -> Step:
    """Experts' matmuls alone, forward and backward, for each (experts, rows of an expert, inputs, outputs)."""

    def products(rows: jax.Array, weight: jax.Array) -> tuple:
        count = len(weight)

        def dot(rows: jax.Array, weight: jax.Array) -> jax.Array:
            if ragged:
                return lax.ragged_dot(rows, weight, lax.optimization_barrier(jnp.full(count, len(rows) // count)))
            return (rows.reshape(count, -1, rows.shape[-1]) @ weight).reshape(len(rows), -1)

        result, pull = jax.vjp(dot, rows, weight)
        return pull(result)

    def grouped(state: jax.Array, pairs: list) -> tuple:
        return state, [products(*pair) for pair in pairs]

    pairs = [(_shape(count * rows, k, dtype=BF16), _shape(count, k, n, dtype=BF16)) for count, rows, k, n in sizes]
    return Step(jax.jit(grouped), lambda: (jnp.zeros(()), _random(pairs)))


def attentions(sizes: tuple[tuple[int, int, int, int, int, bool], ...]) -> Step:
    """cuDNN's attention alone, forward and backward, for each (batch, length, heads, KV heads, head width, causal)."""

    def attend(state: jax.Array, triples: list) -> tuple:
        gradients = []
        for triple, size in zip(triples, sizes, strict=True):
            kernel = functools.partial(jax.nn.dot_product_attention, is_causal=size[-1], implementation="cudnn")
            result, pull = jax.vjp(kernel, *triple)
            gradients.append(pull(result))
        return state, gradients

    triples = [[_shape(b, s, n, d, dtype=BF16) for n in (heads, kv, kv)] for b, s, heads, kv, d, _ in sizes]
    return Step(jax.jit(attend), lambda: (jnp.zeros(()), jax.tree.map(lambda x: 50 * x, _random(triples))))
