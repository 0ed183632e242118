"""Single-device training steps for `meshlens.shard`, each with the shardings that an expert would try by hand.

A program is a function of `constrain(x, *logical_axes)`, which does nothing on one device. Its parameters' logical axes
and each hand-written table from logical axes to mesh axes are hidden from the search.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

import meshlens

BF16 = jnp.bfloat16
Constrain = Callable[..., jax.Array]


@dataclass(frozen=True)
class Case:
    """A loss, its parameters and batch as {name: (shape, logical axes)}, and the cluster's size."""

    loss: Callable[[Constrain, Any, Any], jax.Array]
    params: dict[str, Any]
    batch: dict[str, Any]
    gpus: int
    by_hand: tuple[str, ...]  # meshes, whose axes have the roles of `RULES`

    def on_one_device(self) -> tuple[Any, tuple[Any, ...]]:
        return train_step(self), arguments(self)

    def on_mesh(self, mesh: Any) -> tuple[Any, tuple[Any, ...]]:
        place = placer(mesh)
        return train_step(self, lambda x, *axes: lax.with_sharding_constraint(x, place(*axes))), arguments(self, place)


# Logical axes to mesh axes. A mesh that lacks an axis leaves it out, and an array uses each axis once.
RULES = {
    "batch": ("dp", "fsdp", "ep"),
    "group": ("dp", "fsdp"),
    "seq": ("cp", "ulysses"),
    "residual_seq": ("cp", "ulysses", "sp"),
    "attention_heads": ("ulysses", "tp", "sp"),
    "embed": ("fsdp", "cp", "ulysses", "ep"),
    "heads": ("tp", "sp"),
    "mlp": ("tp", "sp"),
    "vocab": ("tp", "sp"),
    "expert": ("ep",),
}


def train_step(case: Case, constrain: Constrain = lambda x, *axes: x) -> Any:
    """Returns the jitted AdamW step."""

    def step(params: Any, state: Any, batch: Any) -> Any:
        loss, grads = jax.value_and_grad(lambda p: case.loss(constrain, cast(p), batch))(params)
        updates, state = optax.adamw(1e-3).update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return jax.jit(step, donate_argnums=(0, 1))


def arguments(case: Case, place: Callable[..., Any] = lambda *axes: None) -> tuple[Any, ...]:
    """Returns the step's abstract arguments. `place` gives the sharding for some logical axes."""

    def array(shape: tuple[int, ...], axes: str, dtype: Any = jnp.float32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=place(*axes.split()))

    params, batch = (
        jax.tree.map(lambda leaf: array(*leaf), tree, is_leaf=lambda leaf: isinstance(leaf, tuple))
        for tree in (case.params, case.batch)
    )
    adam, *others = jax.eval_shape(optax.adamw(1e-3).init, params)
    return params, (adam._replace(count=array((), "", jnp.int32), mu=params, nu=params), *others), batch


def placer(mesh: Any) -> Callable[..., Any]:
    """Returns a function from an array's logical axes to its sharding, by `RULES`."""

    def place(*logical: str) -> Any:
        free, spec = list(mesh.axis_names), []
        for name in logical:
            spec.append(tuple(axis for axis in free if axis in RULES.get(name, ())) or None)
            free = [axis for axis in free if axis not in (spec[-1] or ())]
        return jax.NamedSharding(mesh, jax.P(*spec))

    return place


def cast(params: Any) -> Any:
    return jax.tree.map(lambda weight: weight.astype(BF16), params)


def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)).astype(x.dtype) * scale


def rope(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1).astype(x.dtype)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()


def attention(c: Constrain, w: Any, x: jax.Array, width: int, flash: bool, causal: bool = True) -> jax.Array:
    h = norm(x, w["attention_norm"])
    q, k, v = (c((h @ w[name]).reshape(*x.shape[:2], -1, width), "batch", "seq", "heads") for name in "qkv")
    q, k, v = (c(array, "batch", "seq" * (not flash), "attention_heads") for array in (rope(q), rope(k), v))
    out = (meshlens.fused_attention if flash else jax.nn.dot_product_attention)(q, k, v, is_causal=causal)
    out = c(out, "batch", "seq", "heads").reshape(*x.shape[:2], -1)
    return x + c(out @ w["o"], "batch", "residual_seq")


def swiglu(c: Constrain, w: Any, x: jax.Array) -> jax.Array:
    h = norm(x, w["mlp_norm"])
    gate, up = (c(h @ w[name], "batch", "seq", "mlp") for name in ("gate", "up"))
    return x + c((jax.nn.silu(gate) * up) @ w["down"], "batch", "residual_seq")


def experts(c: Constrain, w: Any, x: jax.Array) -> jax.Array:
    """GShard's top-2 mixture, with each sequence as a group."""
    h, count = norm(x, w["mlp_norm"]), w["router"].shape[-1]
    weights, chosen = lax.top_k(jax.nn.softmax((h @ w["router"]).astype(jnp.float32)), 2)
    mask = jax.nn.one_hot(chosen, count)
    slots = jnp.cumsum(mask.sum(2), 1) - 1
    dispatch = jax.nn.one_hot(slots.astype(int), 2 * x.shape[1] // count, dtype=BF16) * mask.sum(2)[..., None].astype(
        BF16
    )
    combine = dispatch * jnp.einsum("bsk,bske->bse", weights, mask)[..., None].astype(BF16)
    tokens = c(c(jnp.einsum("bsec,bsd->ebcd", dispatch, h), None, "batch"), "expert", "group")
    gate, up = (
        c(jnp.einsum("ebcd,edf->ebcf", tokens, w[name]), "expert", "group", None, "mlp") for name in ("gate", "up")
    )
    out = c(c(jnp.einsum("ebcf,efd->ebcd", jax.nn.silu(gate) * up, w["down"]), "expert", "group"), None, "batch")
    return x + c(jnp.einsum("bsec,ebcd->bsd", combine, out), "batch", "residual_seq")


def block_params(d: int, f: int, heads: int, kv: int, width: int, count: int = 0) -> dict[str, Any]:
    lead, axis = ((count,), "expert ") if count else ((), "")
    return {
        "attention_norm": ((d,), "-"),
        "mlp_norm": ((d,), "-"),
        "q": ((d, heads * width), "embed heads"),
        "k": ((d, kv * width), "embed heads"),
        "v": ((d, kv * width), "embed heads"),
        "o": ((heads * width, d), "heads embed"),
        "gate": ((*lead, d, f), f"{axis}embed mlp"),
        "up": ((*lead, d, f), f"{axis}embed mlp"),
        "down": ((*lead, f, d), f"{axis}mlp embed"),
    } | ({"router": ((d, count), "- -")} if count else {})


def run_blocks(block: Callable[..., jax.Array], x: jax.Array, layers: Any) -> jax.Array:
    if isinstance(layers, list):
        return functools.reduce(block, layers, x)
    return lax.scan(lambda x, w: (block(x, w), None), x, layers)[0]


def stacked(block: dict[str, Any], layers: int, scan: bool) -> Any:
    return {k: ((layers, *shape), f"- {axes}") for k, (shape, axes) in block.items()} if scan else [block] * layers


def decoder(
    *, d, f, heads, kv, layers, vocab, batch, seq, gpus, by_hand, width=128, count=0, scan=True, flash=True, remat=True
) -> Case:
    def loss(c: Constrain, params: Any, data: Any) -> jax.Array:
        def block(x: jax.Array, w: Any) -> jax.Array:
            return (experts if count else swiglu)(c, w, attention(c, w, c(x, "batch", "residual_seq"), width, flash))

        x = c(c(params["embed"], "vocab")[data["tokens"]], "batch", "residual_seq")
        x = run_blocks(jax.checkpoint(block) if remat else block, x, params["layers"])
        logits = c(norm(x, params["norm"]) @ params["head"], "batch", "seq", "vocab")
        return cross_entropy(logits, data["labels"])

    params = {
        "embed": ((vocab, d), "vocab embed"),
        "layers": stacked(block_params(d, f, heads, kv, width, count), layers, scan),
        "norm": ((d,), "-"),
        "head": ((d, vocab), "embed vocab"),
    }
    tokens = (batch, seq), "batch seq", jnp.int32
    return Case(loss, params, {"tokens": tokens, "labels": tokens}, gpus, by_hand)


def vision_transformer(*, d, layers, batch, gpus, by_hand, pixels=224, patch=14) -> Case:
    def loss(c: Constrain, params: Any, data: Any) -> jax.Array:
        x = conv(data["images"], params["patches"], patch, "VALID").reshape(batch, -1, d) + params["positions"]
        block = jax.checkpoint(lambda x, w: swiglu(c, w, attention(c, w, x, 64, flash=False, causal=False)))
        x = run_blocks(block, c(x, "batch"), params["layers"])
        return cross_entropy(c(x.mean(1) @ params["head"], "batch"), data["labels"])

    params = {
        "patches": ((patch, patch, 3, d), "-"),
        "positions": (((pixels // patch) ** 2, d), "-"),
        "layers": stacked(block_params(d, 3 * d, d // 64, d // 64, 64), layers, scan=True),
        "head": ((d, 1000), "-"),
    }
    data = {"images": ((batch, pixels, pixels, 3), "batch", BF16), "labels": ((batch,), "batch", jnp.int32)}
    return Case(loss, params, data, gpus, by_hand)


def conv(x: jax.Array, kernel: jax.Array, stride: int = 1, padding: str = "SAME") -> jax.Array:
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def unet(*, widths, batch, pixels, gpus, by_hand) -> Case:
    def loss(c: Constrain, params: Any, data: Any) -> jax.Array:
        def block(x: jax.Array, kernels: Any) -> jax.Array:
            for kernel in kernels:
                x = c(conv(x, kernel), "batch", "seq")
                groups = x.reshape(*x.shape[:3], min(32, x.shape[3]), -1)
                x = jax.nn.silu(jax.nn.standardize(groups, (1, 2, 4)).reshape(x.shape))
            return x

        x, skips = data["images"], []
        for kernels in params["down"]:
            skips.append(block(x, kernels))
            x = lax.reduce_window(skips[-1], -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        for kernels in params["up"]:
            x = block(jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1), kernels)
        return jnp.mean(jnp.square(conv(x, params["out"]) - data["images"]).astype(jnp.float32))

    def pair(before: int, after: int) -> list[Any]:
        return [((3, 3, before, after), "- - - embed"), ((3, 3, after, after), "- - - embed")]

    params = {
        "down": [pair(before, after) for before, after in zip((4, *widths), widths, strict=False)],
        "up": [pair(below + own, own) for below, own in zip((widths[-1], *widths[::-1]), widths[::-1], strict=False)],
        "out": ((1, 1, widths[0], 4), "-"),
    }
    return Case(loss, params, {"images": ((batch, pixels, pixels, 4), "batch seq", BF16)}, gpus, by_hand)


_8B = {"d": 4096, "f": 14336, "heads": 32, "kv": 8, "layers": 32, "vocab": 128256}
_70B = {"d": 8192, "f": 28672, "heads": 64, "kv": 8, "layers": 80, "vocab": 128256}
CASES = {
    "scanned 8B": decoder(**_8B, batch=128, seq=4096, gpus=64, by_hand=("fsdp=64", "dp=8,fsdp=8", "fsdp=32,sp=2")),
    "scanned 70B": decoder(
        **_70B,
        batch=1024,
        seq=4096,
        gpus=1024,
        by_hand=("fsdp=1024", "fsdp=512,sp=2", "fsdp=256,sp=4", "fsdp=128,sp=8"),
    ),
    "unrolled 1B": decoder(
        **{"d": 2048, "f": 8192, "heads": 16, "kv": 16, "layers": 8, "vocab": 32000},
        **{"batch": 64, "seq": 1024, "gpus": 16, "scan": False, "flash": False, "remat": False},
        by_hand=("dp=16", "fsdp=16", "dp=2,fsdp=8"),
    ),
    "8 sequences": decoder(
        **_8B,
        batch=8,
        seq=32768,
        gpus=64,
        by_hand=("fsdp=8,sp=8", "fsdp=8,tp=8", "fsdp=8,ulysses=8", "fsdp=8,ulysses=4,sp=2"),
    ),
    "4 sequences, plain attention": decoder(
        **{"d": 2048, "f": 8192, "heads": 16, "kv": 4, "layers": 16, "vocab": 32000},
        **{"batch": 4, "seq": 8192, "gpus": 32, "flash": False},
        by_hand=("fsdp=4,cp=8", "fsdp=4,cp=2,sp=4", "fsdp=4,cp=4,sp=2", "dp=4,cp=8"),
    ),
    "mixture": decoder(
        **{"d": 2048, "f": 8192, "heads": 16, "kv": 8, "layers": 16, "vocab": 32000, "count": 16},
        **{"batch": 128, "seq": 2048, "gpus": 64},
        by_hand=("fsdp=64", "fsdp=8,ep=8", "fsdp=4,ep=16", "dp=4,ep=16", "dp=8,ep=8"),
    ),
    "vision transformer": vision_transformer(
        d=1536, layers=40, batch=1024, gpus=32, by_hand=("dp=32", "fsdp=32", "dp=4,fsdp=8")
    ),
    "U-Net": unet(widths=(128, 256, 512, 1024), batch=8, pixels=512, gpus=32, by_hand=("dp=8,cp=4", "fsdp=8,cp=4")),
}
