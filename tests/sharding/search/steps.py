"""Small steps that between them use every kind of control flow, state and indexing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import meshlens

OPTIMIZER = optax.sgd(0.1, momentum=0.9)  # so that the new state holds the gradient


def arrays(**shapes):
    random = np.random.default_rng(0)
    return {name: random.normal(size=shape).astype(np.float32) / 4 for name, shape in shapes.items()}


def tokens(*shape):
    return np.random.default_rng(1).integers(0, 32, shape, np.int32)


def training(loss, params, *batch):
    def step(params, state, *batch):
        value, gradients = jax.value_and_grad(loss)(params, *batch)
        updates, state = OPTIMIZER.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    return jax.jit(step, donate_argnums=(0, 1)), (params, jax.tree.map(np.asarray, OPTIMIZER.init(params)), *batch)


def decoder(attention=meshlens.fused_attention, batch=2):
    """Scanned, with remat, grouped heads, dropout, a tied embedding and fewer sequences than devices."""

    @jax.checkpoint
    def layer(x, given):
        w, key = given
        q, k, v = ((x @ w[name]).reshape(*x.shape[:2], -1, 4) for name in "qkv")
        x += attention(q, k, v, is_causal=True).reshape(x.shape) @ w["o"]
        gate, up = jnp.split(x @ w["up"], 2, -1)
        return x + (jax.nn.silu(gate) * up * jax.random.bernoulli(key, 0.9, up.shape)) @ w["down"], None

    def loss(params, text, key):
        x = lax.scan(layer, params["embed"][text[:, :-1]], (params["layers"], jax.random.split(key)))[0]
        return optax.softmax_cross_entropy_with_integer_labels(x @ params["embed"].T, text[:, 1:]).mean()

    layers = arrays(q=(2, 32, 32), k=(2, 32, 16), v=(2, 32, 16), o=(2, 32, 32), up=(2, 32, 96), down=(2, 48, 32))
    return training(loss, arrays(embed=(32, 32)) | {"layers": layers}, tokens(batch, 17), jax.random.key(0))


def ragged_mixture():
    def loss(w, x):
        weights, chosen = lax.top_k(jax.nn.softmax(x @ w["router"]), 2)
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=4)
        hidden = jax.nn.gelu(lax.ragged_dot(x[order // 2], w["up"], sizes))
        out = lax.ragged_dot(hidden, w["down"], sizes) * weights.ravel()[order, None]
        return jnp.square(jnp.zeros_like(x).at[order // 2].add(out)).mean()

    return training(loss, arrays(router=(16, 4), up=(4, 16, 32), down=(4, 32, 16)), arrays(x=(24, 16))["x"])


def convnet():
    def loss(w, images):
        conv = functools.partial(lax.conv_general_dilated, padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        x = jax.nn.standardize(conv(images, w["first"], (2, 2)), (0, 1, 2))
        x = conv(jax.nn.relu(x), w["depthwise"], (1, 1), feature_group_count=8)
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return jnp.square(lax.conv_transpose(x, w["last"], (4, 4), "SAME") - images).mean()

    params = arrays(first=(3, 3, 3, 8), depthwise=(3, 3, 1, 8), last=(4, 4, 8, 3))
    return training(loss, params, arrays(x=(2, 32, 32, 3))["x"])


def recurrent():
    """A custom gradient and a branch in a scan over time, and a while loop around an inner jit."""

    @jax.custom_vjp
    def product(x, w):
        return x @ w

    product.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, dy: (dy @ saved[1].T, saved[0].T @ dy))

    def loss(w, xs):
        def cell(state, x):
            state = lax.cond(x[0, 0] > 0, lambda: product(state, w["state"]), lambda: state) + x @ w["input"]
            return jnp.tanh(state), state

        halve = jax.jit(lambda x: x / 2)
        xs = lax.while_loop(lambda x: jnp.abs(x).max() > 0.3, halve, xs)
        return jnp.square(lax.scan(cell, jnp.zeros((8, 16)), xs.swapaxes(0, 1))[1]).mean()

    return training(loss, arrays(state=(16, 16), input=(24, 16)), arrays(x=(8, 4, 24))["x"])
