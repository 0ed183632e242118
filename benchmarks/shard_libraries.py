"""Single-device steps in Flax and Equinox for `meshlens.shard`."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.training.train_state import TrainState

from benchmarks.shard_programs import BF16, Constrain, cast, cross_entropy, placer

ARRAY = jax.ShapeDtypeStruct


@dataclass(frozen=True)
class LibraryCase:
    """`build(constrain)` gives a step and its arguments. `axes` has the logical axes of the paths that match."""

    build: Callable[[Constrain], tuple[Any, tuple[Any, ...]]]
    axes: dict[str, str]
    gpus: int
    by_hand: tuple[str, ...]

    def on_one_device(self) -> tuple[Any, tuple[Any, ...]]:
        return self.build(lambda x, *axes: x)

    def on_mesh(self, mesh: Any) -> tuple[Any, tuple[Any, ...]]:
        place = placer(mesh)

        def placed(path: Any, leaf: Any) -> Any:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            axes = next((axes for pattern, axes in self.axes.items() if re.search(pattern, name)), "")
            return ARRAY(leaf.shape, leaf.dtype, sharding=place(*axes.split())) if isinstance(leaf, ARRAY) else leaf

        step, args = self.build(lambda x, *axes: jax.lax.with_sharding_constraint(x, place(*axes)))
        return step, jax.tree.map_with_path(placed, args)


def linen_encoder(c: Constrain) -> tuple[Any, tuple[Any, ...]]:
    """A T5-style encoder of 4.8B parameters under `nn.scan`, with a learned bias on its scores. 16 sequences."""

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array, bias: jax.Array) -> tuple[jax.Array, None]:
            dense = functools.partial(nn.DenseGeneral, dtype=BF16, use_bias=False)
            h = nn.RMSNorm(dtype=BF16)(x)
            q, k, v = (c(dense((64, 64), name=name)(h), "batch", "seq", "heads") for name in "qkv")
            out = nn.dot_product_attention(q, k, v, bias)
            x += c(dense(4096, axis=(-2, -1), name="o")(out), "batch", "residual_seq")
            h = nn.RMSNorm(dtype=BF16)(x)
            gate, up = (c(dense(10240, name=name)(h), "batch", "seq", "mlp") for name in ("gate", "up"))
            return x + c(dense(4096, name="down")(nn.gelu(gate) * up), "batch", "residual_seq"), None

    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, tokens: jax.Array) -> jax.Array:
            positions, embed = jnp.arange(tokens.shape[1]), nn.Embed(32128, 4096, dtype=BF16)
            buckets = jnp.clip(positions[:, None] - positions, -16, 15) + 16
            bias = nn.Embed(32, 64, dtype=BF16, name="relative")(buckets).transpose(2, 0, 1)[None]
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "in_axes": nn.broadcast}
            x, _ = nn.scan(nn.remat(Block), length=24, **axes)()(c(embed(tokens), "batch", "residual_seq"), bias)
            return c(embed.attend(x), "batch", "seq", "vocab")

    def start(tokens: jax.Array) -> TrainState:
        params = Encoder().init(jax.random.key(0), tokens)
        return TrainState.create(apply_fn=Encoder().apply, params=params, tx=optax.adamw(1e-3))

    def step(state: TrainState, batch: Any) -> Any:
        gradients = jax.grad(lambda p: cross_entropy(state.apply_fn(p, batch["tokens"]), batch["labels"]))(state.params)
        return state.apply_gradients(grads=gradients)

    tokens = ARRAY((16, 2048), jnp.int32)
    return jax.jit(step, donate_argnums=0), (jax.eval_shape(start, tokens), {"tokens": tokens, "labels": tokens})


def nnx_diffusion(c: Constrain) -> tuple[Any, tuple[Any, ...]]:
    """An unrolled diffusion transformer with adaptive norms, dropout and its own noise."""

    class Block(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            linear = functools.partial(nnx.Linear, dtype=BF16, rngs=rngs)
            self.modulate, self.up, self.down = linear(3072, 4 * 3072), linear(3072, 12288), linear(12288, 3072)
            self.attend = nnx.MultiHeadAttention(24, 3072, decode=False, dtype=BF16, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, x: jax.Array, time: jax.Array) -> jax.Array:
            scale, shift, mlp_scale, mlp_shift = jnp.split(c(self.modulate(time), "batch")[:, None], 4, -1)
            x += c(self.attend(jax.nn.standardize(x) * scale + shift), "batch", "residual_seq")
            hidden = c(self.up(jax.nn.standardize(x) * mlp_scale + mlp_shift), "batch", "seq", "mlp")
            return x + self.dropout(c(self.down(nnx.gelu(hidden)), "batch", "residual_seq"))

    class Model(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            self.rngs, self.blocks = rngs, nnx.List(Block(rngs) for _ in range(8))
            self.patches = nnx.Conv(4, 3072, (2, 2), 2, dtype=BF16, rngs=rngs)
            self.head = nnx.Linear(3072, 16, dtype=BF16, rngs=rngs)

        def loss(self, latents: jax.Array, times: jax.Array) -> jax.Array:
            noise = c(jax.random.normal(self.rngs.noise(), latents.shape), "batch")
            x = c(self.patches(latents + noise).reshape(len(latents), -1, 3072), "batch", "residual_seq")
            for block in self.blocks:
                x = block(x, jnp.sin(times[:, None] * jnp.arange(3072)))
            return jnp.square(self.head(x).reshape(noise.shape) - noise).mean()

    def start() -> tuple[Model, nnx.Optimizer]:
        model = Model(nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model: Model, optimizer: nnx.Optimizer, batch: Any) -> None:
        optimizer.update(model, nnx.grad(Model.loss)(model, batch["latents"], batch["times"]))

    batch = {"latents": ARRAY((256, 64, 64, 4), jnp.float32), "times": ARRAY((256,), jnp.float32)}
    return step, (*nnx.eval_shape(start), batch)


def equinox_decoder(c: Constrain) -> tuple[Any, tuple[Any, ...]]:
    """A decoder that is written for one sequence and mapped over 8, with Equinox's own layers."""

    class Block(eqx.Module):
        attend: eqx.nn.MultiheadAttention
        up: eqx.nn.Linear
        down: eqx.nn.Linear

        def __call__(self, x: jax.Array) -> jax.Array:
            h = jax.nn.standardize(x)
            return x + self.attend(h, h, h, jnp.tril(jnp.ones((len(x), len(x)), bool)))

    def start(key: jax.Array) -> Any:
        linear = functools.partial(eqx.nn.Linear, key=key)
        attend = functools.partial(eqx.nn.MultiheadAttention, 32, 4096, key=key)
        blocks = [Block(attend(), linear(4096, 16384), linear(16384, 4096)) for _ in range(6)]
        model = {"embed": eqx.nn.Embedding(50304, 4096, key=key), "blocks": blocks, "head": linear(4096, 50304)}
        return model, optax.adamw(1e-3).init(eqx.filter(model, eqx.is_array))

    def loss(model: Any, batch: Any) -> jax.Array:
        def per_token(layer: Any) -> Any:
            return jax.vmap(jax.vmap(layer))

        def run(block: Block, x: jax.Array) -> jax.Array:
            x = c(jax.vmap(block)(x), "batch", "residual_seq")
            hidden = c(per_token(block.up)(jax.nn.standardize(x)), "batch", "seq", "mlp")
            return x + c(per_token(block.down)(jax.nn.gelu(hidden)), "batch", "residual_seq")

        weights, rest = eqx.partition(model, eqx.is_array)
        model = eqx.combine(cast(weights), rest)
        x = c(per_token(model["embed"])(batch["tokens"]), "batch", "residual_seq")
        for block in model["blocks"]:
            x = eqx.filter_checkpoint(run)(block, x)
        return cross_entropy(c(per_token(model["head"])(x), "batch", "seq", "vocab"), batch["labels"])

    @eqx.filter_jit(donate="all")
    def step(model: Any, state: Any, batch: Any) -> Any:
        gradients = eqx.filter_grad(loss)(model, batch)
        updates, state = optax.adamw(1e-3).update(gradients, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    tokens = ARRAY((8, 4096), jnp.int32)
    return step, (*eqx.filter_eval_shape(start, jax.random.key(0)), {"tokens": tokens, "labels": tokens})


def equinox_convnext(c: Constrain) -> tuple[Any, tuple[Any, ...]]:
    """A channels-first ConvNeXt with depthwise convolutions, on 16 large images."""

    def start(key: jax.Array) -> Any:
        conv = functools.partial(eqx.nn.Conv2d, key=key, dtype=BF16)
        stages = [
            [conv(before, width, 4, 4), conv(width, width, 7, padding=3, groups=width)]
            + [conv(width, 4 * width, 1), conv(4 * width, width, 1)] * 3
            for before, width in ((3, 512), (512, 2048))
        ]
        return stages, optax.sgd(0.1, 0.9).init(eqx.filter(stages, eqx.is_array))

    def loss(stages: Any, batch: Any) -> jax.Array:
        x = batch["images"]
        for down, depthwise, *pointwise in stages:
            x = c(jax.vmap(depthwise)(jax.vmap(down)(x)), "batch", None, "seq")
            for up, back in zip(pointwise[::2], pointwise[1::2], strict=True):
                hidden = c(jax.vmap(up)(jax.nn.standardize(x, 1)), "batch", "mlp", "seq")
                x += c(jax.vmap(back)(jax.nn.gelu(hidden)), "batch", None, "seq")
        return cross_entropy(x.mean((2, 3)), batch["classes"])

    @eqx.filter_jit(donate="all")
    def step(stages: Any, state: Any, batch: Any) -> Any:
        updates, state = optax.sgd(0.1, 0.9).update(eqx.filter_grad(loss)(stages, batch), state)
        return eqx.apply_updates(stages, updates), state

    batch = {"images": ARRAY((16, 3, 2048, 2048), BF16), "classes": ARRAY((16,), jnp.int32)}
    return step, (*eqx.filter_eval_shape(start, jax.random.key(0)), batch)


_TOKENS = {"tokens|labels": "batch seq"}
LIBRARY_CASES = {
    "Flax linen encoder": LibraryCase(
        linen_encoder,
        {r"\.[qkv]\.": "- embed heads", r"\.o\.": "- heads - embed", "gate|up": "- embed mlp", "down": "- mlp embed"}
        | {"Embed_0": "vocab embed", **_TOKENS},
        gpus=64,
        by_hand=("fsdp=16,tp=4", "fsdp=16,sp=4", "dp=16,tp=4", "fsdp=8,sp=8", "dp=8,tp=8", "fsdp=16,cp=4"),
    ),
    "Flax NNX diffusion": LibraryCase(
        nnx_diffusion,
        {"(query|key|value).kernel": "embed heads", "out.kernel": "heads - embed", "(up|modulate).kernel": "embed mlp"}
        | {"down.kernel": "mlp embed", "latents|times": "batch"},
        gpus=32,
        by_hand=("dp=32", "fsdp=32", "dp=4,fsdp=8"),
    ),
    "Equinox decoder": LibraryCase(
        equinox_decoder,
        {"(query|key|value)_proj.weight": "heads embed", "output_proj.weight": "embed heads", "up.weight": "mlp embed"}
        | {"down.weight": "embed mlp", "(embed|head).weight": "vocab embed", **_TOKENS},
        gpus=32,
        by_hand=("fsdp=8,tp=4", "fsdp=8,sp=4", "dp=8,tp=4", "dp=8,sp=4", "fsdp=4,sp=8", "fsdp=8,cp=4"),
    ),
    "Equinox ConvNeXt": LibraryCase(
        equinox_convnext,
        {"images": "batch - seq", "classes": "batch", r"\.[246]\.(weight|bias)": "mlp", r"\.[357]\.weight": "- mlp"},
        gpus=64,
        by_hand=("dp=16,cp=4", "dp=16,tp=4", "dp=8,cp=8"),
    ),
}
