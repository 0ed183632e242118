"""What people write, given to `analyze` with no edit."""

import os
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import io_callback, pallas
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas.ops.tpu import splash_attention
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import meshlens
from meshlens.sharding.compiler.compiling import compile_step

pytestmark = pytest.mark.compiler
MESH = AbstractMesh((16,), ("data",), axis_types=(AxisType.Auto,))
ROWS, WIDTH = 4096, 512
PRODUCT = 2 * ROWS * WIDTH * WIDTH / 16  # one GPU's FLOPs for x @ w
WEIGHT_BYTES = 4 * WIDTH * WIDTH


def array(*shape, spec=None, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(MESH, spec or P()))


X, W = array(ROWS, WIDTH, spec=P("data")), array(WIDTH, WIDTH)


def loss(w, x):
    return jnp.square(x @ w).mean()


def donates(fn, *args):
    return bool(re.search("input_output_alias|buffer_donor", compile_step(fn, args).text))


def reduced_bytes(ledger):
    return sum(each.bytes * each.count for each in ledger.collectives if each.kind == "all-reduce")


def test_equinox_filter_jit_keeps_its_static_leaves_and_its_donation():
    def step(model, x, scale):
        gradients = eqx.filter_grad(lambda model: jnp.square(jax.vmap(model)(x)).mean())(model)
        return eqx.apply_updates(model, gradients) if scale > 0 else model

    layers = [eqx.nn.Linear(WIDTH, WIDTH, use_bias=False, key=jax.random.key(0)), eqx.nn.Lambda(jax.nn.relu)]
    model = eqx.nn.Sequential([*layers, eqx.nn.Dropout(inference=True)])
    ledger = meshlens.analyze(eqx.filter_jit(step), model, X, 1).ledger
    assert ledger.flops("matmul") == 2 * PRODUCT and reduced_bytes(ledger) == WEIGHT_BYTES
    assert donates(eqx.filter_jit(step, donate="all"), model, X, 1) and not donates(eqx.filter_jit(step), model, X, 1)


def test_a_wrapper_that_builds_its_jit_when_it_is_called():
    class NamedJit:  # as Haliax's is: no `trace`, a static part, and shardings from a table
        def __call__(self, tree, x):
            def inner(w, x):
                return tree["activation"](jax.grad(loss)(w, x))

            return jax.jit(inner, donate_argnums=0, out_shardings=NamedSharding(MESH, P()))(tree["w"], x), "static"

    call = NamedJit(), {"w": W, "activation": jnp.tanh}, X
    assert meshlens.analyze(*call).ledger.flops("matmul") == 2 * PRODUCT and donates(*call)


def test_pmap_over_more_devices_than_this_machine_has():
    step = jax.pmap(lambda w, x: w - jax.lax.pmean(jax.grad(loss)(w, x), "batch"), "batch", donate_argnums=0)
    w, x = (jax.ShapeDtypeStruct((16, rows, WIDTH), jnp.float32) for rows in (WIDTH, ROWS // 16))
    ledger = meshlens.analyze(step, w, x).ledger
    assert ledger.mesh == {"batch": 16} and ledger.flops("matmul") == 2 * PRODUCT
    assert reduced_bytes(ledger) == WEIGHT_BYTES
    assert ledger.memory["arguments"] == WEIGHT_BYTES + 4 * ROWS * WIDTH / 16


def test_keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(WIDTH, use_bias=False)])
    step = jax.grad(lambda weights, x: jnp.square(model.stateless_call(weights, [], x)[0]).mean())
    assert meshlens.analyze(step, [W], X).ledger.flops("matmul") == 2 * PRODUCT


@pytest.mark.parametrize(
    ("optimizer", "state_bytes", "own_flops"),
    [
        (optax.contrib.muon(1e-3), WEIGHT_BYTES, 5 * 3 * 2 * WIDTH**3),  # five Newton-Schulz steps of three products
        (optax.adafactor(1e-3), 2 * 4 * WIDTH, 0),
        (optax.MultiSteps(optax.adam(1e-3), 4), 3 * WEIGHT_BYTES, 0),
    ],
    ids=["muon", "adafactor", "multisteps"],
)
def test_optax(optimizer, state_bytes, own_flops):
    def step(w, state, x):
        updates, state = optimizer.update(jax.grad(loss)(w, x), state, w)
        return optax.apply_updates(w, updates), state

    ledger = meshlens.analyze(step, W, jax.eval_shape(optimizer.init, W), X).ledger
    assert ledger.flops("matmul") == 2 * PRODUCT + own_flops and not ledger.unknown
    assert ledger.memory["arguments"] == pytest.approx(WEIGHT_BYTES + state_bytes + 4 * ROWS * WIDTH / 16, abs=64)


@pytest.mark.parametrize(
    ("call_back", "unknown"),
    [
        (lambda y: y * jax.pure_callback(abs, jax.ShapeDtypeStruct((), jnp.float32), y.sum()), 1),
        (lambda y: (io_callback(print, None, y.sum()), y)[1], 0),
        (lambda y: (io_callback(print, None, y.sum(), ordered=True), y)[1], 0),
        (lambda y: eqx.error_if(y, jnp.isnan(y).any(), "NaN"), 0),
    ],
    ids=["pure", "io", "ordered", "error_if"],
)
def test_callbacks_on_an_abstract_mesh(call_back, unknown):
    report = meshlens.analyze(lambda x, w: call_back(x @ w), X, W)
    assert report.ledger.flops("matmul") == PRODUCT and any("calls back into Python" in note for note in report.notes)
    assert unknown == len(report.ledger.unknown)


@pytest.mark.parametrize("rule", ["i j, j k -> i k", lambda mesh, operands, results: "i j, j k -> i k"])
def test_custom_partitioning_is_split_as_its_author_says(rule):
    def partition(mesh, operands, result):
        rows = operands[0].sharding.spec[0]

        def twice(x, w):  # a program that the partitioner would never write
            return jax.lax.ppermute(x @ w, rows, [(each, (each + 1) % 16) for each in range(16)]) @ w

        return mesh, twice, result.sharding, (NamedSharding(mesh, P(rows)), NamedSharding(mesh, P()))

    product = custom_partitioning(lambda x, w: x @ w)
    product.def_partition(partition, sharding_rule=rule)
    ledger = meshlens.analyze(lambda x, w: product(jnp.sin(product(x, w)), w), X, W).ledger
    assert ledger.flops("matmul") == 4 * PRODUCT
    assert [(each.kind, each.bytes) for each in ledger.collectives] == [("collective-permute", ROWS * WIDTH / 4)] * 2


def test_a_pallas_kernel_with_no_cost_is_unknown():
    def double(x, out):
        out[...] = 2 * x[...]

    square = jax.ShapeDtypeStruct((128, 128), jnp.float32)
    assert len(meshlens.analyze(pallas.pallas_call(double, out_shape=square), square).ledger.unknown) == 1


@pytest.mark.parametrize(
    ("mask", "share", "layouts"),
    [
        (splash_attention.FullMask((2048, 2048)), 1, ""),
        (splash_attention.CausalMask((2048, 2048)), 1 / 2, "qk"),
        (splash_attention.LocalMask((2048, 2048), (255, 0), 0), 15 / 128, "kv"),  # 15 half blocks of 64
    ],
)
def test_splash_attention_is_priced_from_its_own_mask_in_any_layout(mask, share, layouts):
    blocks = dict.fromkeys(("block_q", "block_kv", "block_q_dkv", "block_kv_dkv"), 256)
    blocks |= {f"{name}_layout": splash_attention.QKVLayout.SEQ_MINOR for name in layouts}
    sizes = splash_attention.BlockSizes(use_fused_bwd_kernel=True, **blocks)
    kernel = splash_attention.make_splash_mha_single_device(
        splash_attention.MultiHeadMask([mask] * 2), block_sizes=sizes
    )
    x = jax.ShapeDtypeStruct((3, 2, 2048, 128), jnp.bfloat16)
    step = jax.grad(lambda q: jax.vmap(kernel)(q, q, q).astype(jnp.float32).sum())
    ledger = meshlens.analyze(step, x, cluster="tpu-v6e").ledger
    assert ledger.flops("attention") == 3.5 * 4 * 3 * 2 * 2048 * 2048 * 128 * share and not ledger.notes


@pytest.mark.parametrize(("sizes", "rows"), [([512, 512], 1024), (None, 4096), ([None] * 8, 1024)])
def test_a_grouped_matmul_counts_the_rows_in_its_own_groups(sizes, rows):
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    def layer(x, w, given):
        constant = sizes and sizes[0]
        return gmm(x, w, jnp.array(sizes) if constant else given, jnp.bfloat16, group_offset=jnp.int32(0))

    x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((4096, 256), (2, 256, 512)))
    given = jax.ShapeDtypeStruct((len(sizes) if sizes else 2,), jnp.int32)
    assert meshlens.analyze(layer, x, w, given, cluster="tpu-v6e").flops["matmul"] == 2 * rows * 256 * 512


def test_mosaic_attention_is_a_flash_kernel_with_no_driver():
    from jax.experimental.pallas.ops.gpu import attention_mgpu

    blocks = {f"block_{name}": 64 for name in ("q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq")}
    x, products = jax.ShapeDtypeStruct((1, 1024, 2, 128), jnp.float16), 4 * 2 * 1024 * 1024 * 128

    def total(q, causal=False):
        tuning = attention_mgpu.TuningConfig(max_concurrent_steps=2, causal=causal, **blocks)
        return attention_mgpu.attention(q, q, q, tuning).astype(jnp.float32).sum()

    assert meshlens.analyze(jax.grad(total), x).flops["attention"] == 3.5 * products
    assert meshlens.analyze(lambda q: total(q, causal=True), x).flops["attention"] == products / 2


def test_a_batch_of_decompositions_is_not_gathered():
    report = meshlens.analyze(lambda x: jnp.linalg.eigh(x)[0], array(64, 32, 32, spec=P("data")))
    assert report.to_dict()["collectives"] == []
