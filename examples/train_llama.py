"""Pretrains a Llama in plain JAX and Optax, with FSDP and tensor parallelism. Nothing in it knows of meshlens.

meshlens run --gpus=1024 examples/train_llama.py --model=70b --tp=4
meshlens run --gpus=256 --vary=tp=1,2,4,8 examples/train_llama.py --model=70b --tp={tp}
"""

import argparse
import pickle
import time
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


class Config(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    vocab: int
    head_width: int = 128


MODELS = {
    "tiny": Config(2, 4096, 4, 4, 1024, 1024),
    "llama2-7b": Config(32, 4096, 32, 32, 11008, 32000),
    "llama2-70b": Config(80, 8192, 64, 8, 28672, 32000),
    "8b": Config(32, 4096, 32, 8, 14336, 128256),
    "70b": Config(80, 8192, 64, 8, 28672, 128256),
    "405b": Config(126, 16384, 128, 8, 53248, 128256),
}
BATCH = ("dp", "fsdp")


def weights_of(c):
    """The shape and the sharding of each weight. The layers' weights are stacked."""
    widening = P(None, "fsdp", "tp")
    return {
        "embed": ((c.vocab, c.width), P("tp", "fsdp")),
        "q": ((c.layers, c.width, c.heads, c.head_width), widening),
        "k": ((c.layers, c.width, c.kv_heads, c.head_width), widening),
        "v": ((c.layers, c.width, c.kv_heads, c.head_width), widening),
        "out": ((c.layers, c.heads, c.head_width, c.width), P(None, "tp", None, "fsdp")),
        "gate": ((c.layers, c.width, c.hidden), widening),
        "up": ((c.layers, c.width, c.hidden), widening),
        "down": ((c.layers, c.hidden, c.width), P(None, "tp", "fsdp")),
        "attention_norm": ((c.layers, c.width), P()),
        "mlp_norm": ((c.layers, c.width), P()),
        "norm": ((c.width,), P()),
        "head": ((c.width, c.vocab), P("fsdp", "tp")),
    }


def split(x, *axes):
    return jax.lax.with_sharding_constraint(x, P(BATCH, *axes))


def rms_norm(x, gain):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(x.dtype) * gain


def rope(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 500_000 ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def layer(x, w):
    w = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), w)
    h = split(rms_norm(x, w["attention_norm"]))
    q, k, v = (split(jnp.einsum("bsd,dhw->bshw", h, w[name]), None, "tp") for name in "qkv")
    q, k, v = checkpoint_name((rope(q), rope(k), v), "qkv")
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    out = jnp.einsum("bshw,hwd->bsd", checkpoint_name(attended, "attn"), w["out"])
    x += checkpoint_name(split(out, "tp"), "out")
    h = split(rms_norm(x, w["mlp_norm"]))
    gate, up = (checkpoint_name(split(h @ w[name], None, "tp"), "up") for name in ("gate", "up"))
    return x + checkpoint_name(split((jax.nn.silu(gate) * up) @ w["down"], "tp"), "down"), None


def loss_of(weights, tokens, kept):
    layers = dict(weights)
    embed, norm, head = (layers.pop(name).astype(jnp.bfloat16) for name in ("embed", "norm", "head"))
    x = split(jax.lax.with_sharding_constraint(embed, P())[tokens[:, :-1]], "tp")
    policy = jax.checkpoint_policies.save_only_these_names(*kept)
    x, _ = jax.lax.scan(jax.checkpoint(layer, policy=policy, prevent_cse=False), x, layers)
    logits = split(split(rms_norm(x, norm)) @ head, None, "tp").astype(jnp.float32)
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(tokens[:, 1:], logits.shape[-1])).mean()


optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))


def init(key, config):
    shapes = weights_of(config)
    keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
    weights = {name: 0.02 * jax.random.normal(keys[name], shape) for name, (shape, _) in shapes.items()}
    return weights, optimizer.init(weights)


def state_shardings(config, mesh):
    """The optimizer's state is split as the weights are."""
    specs = {name: spec for name, (_, spec) in weights_of(config).items()}
    shapes = jax.eval_shape(partial(init, config=config), jax.random.key(0))
    return jax.tree.map_with_path(lambda path, x: NamedSharding(mesh, specs[path[-1].key] if x.ndim else P()), shapes)


def jitted_step(shardings, kept):
    @partial(jax.jit, out_shardings=(shardings, None), donate_argnums=0)
    def train_step(state, tokens):
        weights, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(weights, tokens, kept)
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    return train_step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="8b")
    parser.add_argument("--dp", type=int, default=1, help="replicas; FSDP takes the devices that are left")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--batch", type=int, help="sequences (default: one for each device)")
    parser.add_argument("--seq_len", type=int, default=4096)
    parser.add_argument("--keep", default="", help="outputs that are not recomputed, of qkv+attn+out+up+down")
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()

    jax.distributed.initialize()
    config, devices = MODELS[args.model], jax.device_count()
    shape = args.dp, devices // (args.dp * args.tp), args.tp
    mesh = Mesh(mesh_utils.create_device_mesh(shape), ("dp", "fsdp", "tp"))
    jax.set_mesh(mesh)
    shardings = state_shardings(config, mesh)
    state = jax.jit(init, static_argnums=1, out_shardings=shardings)(jax.random.key(0), config)
    train_step = jitted_step(shardings, args.keep.split("+"))

    random, rows = np.random.default_rng(jax.process_index()), (args.batch or devices) // jax.process_count()
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        tokens = random.integers(config.vocab, size=(rows, args.seq_len + 1), dtype=np.int32)
        state, loss = train_step(state, jax.make_array_from_process_local_data(NamedSharding(mesh, P(BATCH)), tokens))
        print(f"step {step}: loss {float(loss):.3f} in {time.perf_counter() - start:.2f} s")
        if step % 1000 == 0:
            with open(f"llama-{jax.process_index()}.pkl", "wb") as file:
                pickle.dump(jax.tree.map(lambda x: [shard.data for shard in x.addressable_shards], state), file)


if __name__ == "__main__":
    main()
