"""A Llama-style training script that knows nothing of sharding. `meshlens shard --gpus=64` finds one for it."""

import argparse
import functools

import jax
import jax.numpy as jnp
import optax

MODELS = {  # layers, width, MLP width, heads, key-value heads, vocabulary
    "toy": (2, 64, 128, 4, 2, 256),
    "8b": (32, 4096, 14336, 32, 8, 128256),
    "70b": (80, 8192, 28672, 64, 8, 128256),
}
parser = argparse.ArgumentParser()
parser.add_argument("--model", choices=MODELS, default="8b")
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--seq", type=int, default=8192)
flags = parser.parse_args()
LAYERS, WIDTH, MLP, HEADS, KV_HEADS, VOCAB = MODELS[flags.model]
optimizer = optax.adamw(3e-4)


def init(key):
    def normal(*shape):
        return 0.02 * jax.random.normal(key, shape)

    head = WIDTH // HEADS
    attention = {"q": (WIDTH, HEADS, head), "kv": (2, WIDTH, KV_HEADS, head), "out": (HEADS, head, WIDTH)}
    mlp = {"gate": (WIDTH, MLP), "up": (WIDTH, MLP), "down": (MLP, WIDTH)}
    layers = {name: normal(LAYERS, *shape) for name, shape in (attention | mlp).items()}
    return {"embed": normal(VOCAB, WIDTH), "layers": layers, "head": normal(WIDTH, VOCAB)}


def norm(x):
    return x * jax.lax.rsqrt(jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True) + 1e-6).astype(x.dtype)


@jax.checkpoint
def layer(x, w):
    h = norm(x)
    q = jnp.einsum("btd,dhk->bthk", h, w["q"])
    k, v = jnp.einsum("btd,cdhk->cbthk", h, w["kv"])
    implementation = "xla" if flags.model == "toy" else "cudnn"
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)
    x += jnp.einsum("bthk,hkd->btd", attended, w["out"])
    h = norm(x)
    hidden = jax.nn.silu(h @ w["gate"]) * (h @ w["up"])
    return x + hidden @ w["down"], None


def loss_of(params, tokens, labels):
    params = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), params)
    x, _ = jax.lax.scan(layer, params["embed"][tokens], params["layers"])
    logits = norm(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, state, tokens, labels):
    loss, gradients = jax.value_and_grad(loss_of)(params, tokens, labels)
    updates, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, loss


params = jax.jit(init)(jax.random.key(0))
state = jax.jit(optimizer.init)(params)
for step in range(10):
    text = jax.random.randint(jax.random.key(step), (flags.batch, flags.seq + 1), 0, VOCAB)
    params, state, loss = train_step(params, state, text[:, :-1], text[:, 1:])
    print(f"step {step}: loss {loss:.3f}")
