"""cuDNN attention with no edit: the values of JAX's plain attention, at the price of a flash kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import meshlens
from meshlens.sharding.compiler.libraries.hooks import standing_in

pytestmark = pytest.mark.compiler
B, T, H, D = 8, 2048, 8, 64
CAUSAL_PAIRS = T * (T + 1) / 2
SCORE_BYTES = 2 * B * H * T * T


def flash(q, k, v, **settings):
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **settings)


def array(*shape, dtype=jnp.bfloat16, mesh=None, spec=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=mesh and NamedSharding(mesh, spec))


def gradient_of(attend):
    return jax.value_and_grad(lambda *arrays: jnp.square(attend(*arrays)).astype(jnp.float32).sum(), (0, 1, 2))


@pytest.mark.filterwarnings("ignore:On a GPU, cuDNN would refuse")
@pytest.mark.parametrize(
    "settings",
    [
        {"is_causal": True, "local_window_size": (2, 0), "scale": 0.3},
        {"key_value_seq_lengths": np.array([6, 3], np.int32)},
    ],
)
def test_the_stand_in_has_the_values_and_gradients_of_plain_attention(settings):
    random = np.random.default_rng(0)
    shapes = (2, 6, 4, 8), (2, 6, 2, 8), (2, 6, 2, 8), (1, 4, 6, 6)
    arrays = [random.normal(size=shape).astype(np.float32) for shape in shapes]

    def results(implementation):
        def loss(q, k, v, bias):
            return jnp.sin(jax.nn.dot_product_attention(q, k, v, bias, implementation=implementation, **settings)).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3)))(*arrays))

    with standing_in():
        for ours, plain in zip(results("cudnn"), results("xla"), strict=True):
            np.testing.assert_allclose(ours, plain, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "pairs"),
    [
        ({}, T * T),
        ({"is_causal": True}, CAUSAL_PAIRS),
        ({"is_causal": True, "local_window_size": (255, 0)}, 256 * T - 256 * 255 / 2),
        ({"is_causal": True, "query_seq_lengths": np.full(B, 7, np.int32)}, CAUSAL_PAIRS),
    ],
)
def test_both_passes_are_flash_kernels(settings, pairs):
    step = gradient_of(lambda q, k, v: flash(q, k, v, **settings))
    ledger = meshlens.analyze(step, array(B, T, H, D), array(B, T, 2, D), array(B, T, 2, D)).ledger
    assert ledger.flops("attention") == pytest.approx(3.5 * 4 * B * H * D * pairs, rel=1e-6)
    assert all("test_attention.py" in each.where for each in ledger.kernels if each.kind == "attention")
    assert ledger.flops("matmul") == 0 and ledger.hbm_bytes < SCORE_BYTES


def test_a_bias_and_a_mask_are_read_and_no_scores_are_kept():
    step = gradient_of(lambda q, k, v, bias, mask: flash(q, k, v, bias=bias, mask=mask))
    x = array(B, T, H, D)
    ledger = meshlens.analyze(step, x, x, x, array(1, H, T, T), array(T, T, dtype=bool)).ledger
    assert ledger.flops("attention") == 3.5 * 4 * B * H * D * T * T
    assert SCORE_BYTES / B < ledger.memory_bytes < SCORE_BYTES


@pytest.mark.parametrize("attend", [flash, meshlens.fused_attention])
def test_attention_stays_split_by_head_beside_a_residual_split_by_position(attend):
    mesh = AbstractMesh((2, 4), ("data", "model"), axis_types=(AxisType.Auto,) * 2)

    def layer(x, w_in, w_out):
        heads = [jnp.einsum("btd,dhw->bthw", x, w) for w in w_in]
        q, k, v = jax.lax.with_sharding_constraint(heads, P("data", None, "model"))
        out = jnp.einsum("bthw,hwd->btd", attend(q, k, v, is_causal=True), w_out)
        return jax.lax.with_sharding_constraint(x + out, P("data", "model"))

    x = array(B, T, 512, mesh=mesh, spec=P("data", "model"))
    w_in, w_out = array(512, H, D, mesh=mesh, spec=P(None, "model")), array(H, D, 512, mesh=mesh, spec=P("model"))
    ledger = meshlens.analyze(gradient_of(layer), x, [w_in] * 3, w_out).ledger
    assert "all-to-all" not in {each.kind for each in ledger.collectives}
    assert ledger.flops("attention") == pytest.approx(3.5 * 4 * B * H * D * CAUSAL_PAIRS / 8)


@pytest.mark.parametrize("how", ["explicit", "shard_map", "vmap"])
def test_attention_under_other_ways_to_split(how):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh, spec = AbstractMesh((2, 2), ("data", "model"), axis_types=(kind,) * 2), P("data", None, "model")
    manual = jax.shard_map(flash, mesh=mesh, in_specs=spec, out_specs=spec)
    attend = {"explicit": flash, "shard_map": manual, "vmap": jax.vmap(flash)}[how]
    q, k = (array(B, T, heads, D, mesh=mesh, spec=spec) for heads in (H, 2))
    ledger = meshlens.analyze(gradient_of(attend), q, k, k).ledger
    assert ledger.flops("attention") == 3.5 * 4 * B * H * D * T * T / 4
    assert all(each.bytes <= 4 for each in ledger.collectives)  # the loss alone


def test_flax_attention_as_it_is_and_with_cudnn():
    x, products = array(B, T, H * D), 4 * B * H * D * T * T
    projections = 4 * 2 * B * T * (H * D) ** 2

    plain = nnx.eval_shape(lambda: nnx.MultiHeadAttention(H, H * D, decode=False, rngs=nnx.Rngs(0)))
    ledger = meshlens.analyze(lambda layer, x: layer(x), plain, x).ledger
    assert ledger.flops("matmul") == projections + products and ledger.memory_bytes > SCORE_BYTES

    fused = linen.MultiHeadAttention(H, dtype=jnp.bfloat16, attention_fn=lambda q, k, v: flash(q, k, v))
    with standing_in():
        weights = jax.eval_shape(fused.init, jax.random.key(0), x)
    ledger = meshlens.analyze(fused.apply, weights, x).ledger
    assert (ledger.flops("matmul"), ledger.flops("attention")) == (projections, products)


def test_a_later_real_call_does_not_get_our_kernel():
    step, x = jax.jit(flash), array(1, 128, 1, 64)
    meshlens.analyze(step, x, x, x)
    with pytest.raises((RuntimeError, SystemError), match=r"cuDNN|nanobind"):
        step.trace(x, x, x)
