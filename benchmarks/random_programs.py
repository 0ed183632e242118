"""Training steps in plain JAX, written as users write them, with their shapes and habits drawn at random."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from meshlens import fused_attention

HEAD_WIDTH = 128
EXPERTS, TOP_K = 8, 2
KERNEL_WIDTH = 4  # of the convolution along the sequence
OPTIMIZERS = {"adamw": optax.adamw, "lion": optax.lion, "adafactor": optax.adafactor, "sgd": optax.sgd}
POLICIES = {"full": None, "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable}


@dataclass(frozen=True)
class Recipe:
    """A language model's step. The defaults are a small Llama under FSDP, with none of the usual mistakes."""

    data: int = 8  # GPUs that split the batch
    model: int = 1  # GPUs that split heads and hidden units
    fsdp: bool = True
    layers: int = 4
    width: int = 2048
    vocab: int = 32768
    seq_len: int = 2048
    sequences: int = 2  # for each GPU along `data`
    mixer: str = "flash"  # or `naive` attention, or a `conv`
    mlp: str = "swiglu"  # or `gelu`, or `experts`
    norm: str = "rms"  # or `layer`
    scan: bool = True
    remat: str = "full"  # or `dots`, or `none`
    optimizer: str = "adamw"
    weights: str = "float32"
    constrained: bool = True  # whether activations have sharding constraints


def random_recipe(seed: int) -> Recipe:
    """Returns the same recipe for a seed every time."""
    draw = random.Random(seed)
    scan = draw.random() < 0.5
    return Recipe(
        data=draw.choice((4, 8, 16, 32)),
        model=draw.choice((1, 1, 2, 4)),
        fsdp=draw.random() < 0.75,
        layers=draw.choice((8, 16, 24) if scan else (2, 3, 4)),
        width=draw.choice((1024, 2048, 4096)),
        vocab=draw.choice((8192, 32768, 65536)),
        seq_len=draw.choice((1024, 2048, 4096)),
        sequences=draw.choice((2, 4, 8)),
        mixer=draw.choice(("flash", "flash", "naive", "conv")),
        mlp=draw.choice(("swiglu", "swiglu", "gelu", "experts")),
        norm=draw.choice(("rms", "layer")),
        scan=scan,
        remat=draw.choice(("none", "full", "full", "dots")),
        optimizer=draw.choice(("adamw", "adamw", "lion", "adafactor", "sgd")),
        weights=draw.choice(("float32", "float32", "bfloat16")),
    )


def program(recipe: Recipe) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Returns the jitted step and its abstract arguments."""
    mesh = AbstractMesh((recipe.data, recipe.model), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), OPTIMIZERS[recipe.optimizer](1e-3))
    params = _params(recipe, mesh)
    by_shape = {each.shape: each.sharding for each in jax.tree.leaves(params)}
    whole = NamedSharding(mesh, P())
    state = optax.tree_map_params(
        optimizer,
        lambda each, param: param if each.shape == param.shape else each.update(sharding=whole),
        jax.eval_shape(optimizer.init, params),
        params,
        transform_non_params=lambda each: each.update(sharding=by_shape.get(each.shape, whole)),
    )

    def step(params: Any, state: Any, tokens: Array) -> tuple[Any, Any, Array]:
        loss, gradients = jax.value_and_grad(_loss)(params, tokens, recipe)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    batch = (recipe.data * recipe.sequences, recipe.seq_len)
    tokens = jax.ShapeDtypeStruct(batch, jnp.int32, sharding=NamedSharding(mesh, P("data")))
    shardings = jax.tree.map(lambda each: each.sharding, (params, state))
    return jax.jit(step, donate_argnums=(0, 1), out_shardings=(*shardings, whole)), (params, state, tokens)


def _params(recipe: Recipe, mesh: AbstractMesh) -> dict[str, Any]:
    width, fsdp = recipe.width, "data" if recipe.fsdp else None
    inward, outward = (fsdp, "model"), ("model", fsdp)
    shapes = {"norm1": ((width,), ()), "norm2": ((width,), ()), "out": ((width, width), outward)}
    shapes |= dict.fromkeys("qkv", ((width, width), inward))
    if recipe.mixer == "conv":
        shapes["k"] = ((KERNEL_WIDTH, width), (None, "model"))
    if recipe.mlp == "experts":
        shapes["router"] = ((width, EXPERTS), ())
        shapes["up"] = ((EXPERTS, width, width), (None, *inward))
        shapes["down"] = ((EXPERTS, width, width), (None, *outward))
    else:
        shapes |= {"up": ((width, 4 * width), inward), "down": ((4 * width, width), outward)}
    if recipe.mlp == "swiglu":
        shapes["gate"] = shapes["up"]

    def array(shape: tuple[int, ...], spec: tuple[str | None, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, recipe.weights, sharding=NamedSharding(mesh, P(*spec)))

    stacked = {name: array((recipe.layers, *shape), (None, *spec)) for name, (shape, spec) in shapes.items()}
    apart = [{name: array(*each) for name, each in shapes.items()}] * recipe.layers
    embed, head = array((recipe.vocab, width), outward), array((width, recipe.vocab), inward)
    return {"embed": embed, "head": head, "layers": stacked if recipe.scan else apart}


def _loss(params: dict[str, Any], tokens: Array, recipe: Recipe) -> Array:
    def layer(x: Array, weights: dict[str, Array]) -> tuple[Array, None]:
        weights = optax.tree.cast(weights, jnp.bfloat16)
        x = _pin(x + _mix(_norm(x, recipe) * weights["norm1"], weights, recipe), recipe)
        return _pin(x + _mlp(_norm(x, recipe) * weights["norm2"], weights, recipe), recipe), None

    if recipe.remat != "none":
        layer = jax.checkpoint(layer, policy=POLICIES[recipe.remat])
    x = _pin(params["embed"].astype(jnp.bfloat16)[tokens], recipe)
    if recipe.scan:
        x, _ = lax.scan(layer, x, params["layers"])
    else:
        for weights in params["layers"]:
            x, _ = layer(x, weights)
    logits = _pin(_norm(x, recipe) @ params["head"].astype(jnp.bfloat16), recipe, None, "model")
    targets = jax.nn.one_hot(jnp.roll(tokens, -1, axis=1), recipe.vocab)
    return optax.softmax_cross_entropy(logits.astype(jnp.float32), targets).mean()


def _pin(x: Array, recipe: Recipe, *rest: str | None) -> Array:
    return lax.with_sharding_constraint(x, P("data", *rest)) if recipe.constrained else x


def _norm(x: Array, recipe: Recipe) -> Array:
    y = x.astype(jnp.float32)
    if recipe.norm == "layer":
        y = y - y.mean(-1, keepdims=True)
    return (y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 1e-5)).astype(x.dtype)


def _rope(x: Array) -> Array:
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -jnp.linspace(0, 1, HEAD_WIDTH // 2)
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def _mix(x: Array, weights: dict[str, Array], recipe: Recipe) -> Array:
    def project(name: str) -> Array:
        return _pin(x @ weights[name], recipe, None, "model")

    if recipe.mixer == "conv":
        padded = jnp.pad(project("v"), ((0, 0), (KERNEL_WIDTH - 1, 0), (0, 0)))
        mixed = sum(padded[:, tap : tap + x.shape[1]] * weights["k"][tap] for tap in range(KERNEL_WIDTH))
        return (mixed * jax.nn.silu(project("q"))) @ weights["out"]
    q, k, v = (project(name).reshape(*x.shape[:2], -1, HEAD_WIDTH) for name in "qkv")
    attend = fused_attention if recipe.mixer == "flash" else jax.nn.dot_product_attention
    return attend(_rope(q), _rope(k), v, is_causal=True).reshape(x.shape) @ weights["out"]


def _mlp(x: Array, weights: dict[str, Array], recipe: Recipe) -> Array:
    if recipe.mlp == "experts":
        return _experts(x, weights, recipe)
    hidden = _pin(x @ weights["up"], recipe, None, "model")
    if recipe.mlp == "gelu":
        return jax.nn.gelu(hidden) @ weights["down"]
    return (jax.nn.silu(_pin(x @ weights["gate"], recipe, None, "model")) * hidden) @ weights["down"]


def _experts(x: Array, weights: dict[str, Array], recipe: Recipe) -> Array:
    """Each token goes to its best experts, which have a fixed number of slots for each sequence."""
    gates, chosen = lax.top_k(jax.nn.softmax((x @ weights["router"]).astype(jnp.float32)), TOP_K)
    weight = jnp.sum(jax.nn.one_hot(chosen, EXPERTS) * gates[..., None], axis=2)
    slot = jnp.where(weight > 0, jnp.cumsum(weight > 0, axis=1) - 1, -1)
    dispatch = jax.nn.one_hot(slot, x.shape[1] * TOP_K // EXPERTS, dtype=x.dtype)
    routed = _pin(jnp.einsum("btes,btd->besd", dispatch, x), recipe)
    hidden = _pin(jnp.einsum("besd,edf->besf", routed, weights["up"]), recipe, None, None, "model")
    results = _pin(jnp.einsum("besf,efd->besd", jax.nn.gelu(hidden), weights["down"]), recipe)
    return jnp.einsum("btes,besd->btd", dispatch * weight[..., None].astype(x.dtype), results)
