"""Trains a Flax NNX language model with Muon and FSDP, with an evaluation and Orbax checkpoints.

meshlens run --gpus=64 examples/train_nnx.py
"""

import argparse
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=12)
parser.add_argument("--width", type=int, default=4096)
parser.add_argument("--seq_len", type=int, default=4096)
parser.add_argument("--checkpoints", type=Path, default="checkpoints")
parser.add_argument("--save_every", type=int, default=1000)
args = parser.parse_args()

VOCAB, HEAD_WIDTH = 32768, 128
jax.set_mesh(Mesh(jax.devices(), "fsdp"))


def linear(inputs, outputs, rngs):
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("fsdp", None))
    return nnx.Linear(inputs, outputs, use_bias=False, dtype=jnp.bfloat16, kernel_init=init, rngs=rngs)


def by_sequence(x):
    return jax.lax.with_sharding_constraint(x, P("fsdp"))


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norms = nnx.List(nnx.RMSNorm(width, dtype=jnp.bfloat16, rngs=rngs) for _ in range(2))
        self.qkv, self.out = linear(width, 3 * width, rngs), linear(width, width, rngs)
        self.up, self.down = linear(width, 4 * width, rngs), linear(4 * width, width, rngs)

    def __call__(self, x):
        heads = by_sequence(self.qkv(self.norms[0](x))).reshape(*x.shape[:2], -1, HEAD_WIDTH)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=True, implementation="cudnn")
        x = by_sequence(x + self.out(attended.reshape(x.shape)))
        return by_sequence(x + self.down(by_sequence(nnx.gelu(self.up(self.norms[1](x))))))


class Transformer(nnx.Module):
    def __init__(self, layers, width, rngs):
        self.embed = nnx.Embed(VOCAB, width, dtype=jnp.bfloat16, rngs=rngs)
        self.blocks = nnx.List(Block(width, rngs) for _ in range(layers))
        self.head = linear(width, VOCAB, rngs)

    def loss(self, tokens):
        x = by_sequence(self.embed(tokens[:, :-1]))
        for block in self.blocks:
            x = block(x)
        logits = by_sequence(self.head(x)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, tokens):
    loss, gradients = nnx.value_and_grad(Transformer.loss)(model, tokens)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def eval_step(model, tokens):
    return model.loss(tokens)


def batches(seed):
    random = np.random.default_rng(seed)
    while True:
        yield jax.device_put(random.integers(VOCAB, size=(jax.device_count(), args.seq_len + 1)), P("fsdp"))


def save(model, step):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(args.checkpoints.absolute(), options=ocp.CheckpointManagerOptions(max_to_keep=1)) as to:
        to.save(step, args=ocp.args.StandardSave(nnx.state(model)))


model = Transformer(args.layers, args.width, nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.contrib.muon(1e-3), wrt=nnx.Param)
print("validation loss", np.mean([eval_step(model, tokens) for tokens in itertools.islice(batches(1), 8)]))
for tokens in batches(0):
    loss, step = train_step(model, optimizer, tokens), int(optimizer.step[...])
    if not jnp.isfinite(loss):
        raise SystemExit("The loss has diverged.")
    print(f"step {step}: loss {loss:.3f}")
    if step % args.save_every == 0:
        save(model, step)
