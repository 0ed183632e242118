"""Programs as users write them, against counts worked out on paper."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshlens import fused_attention
from meshlens.roofline.errors import InputError
from meshlens.roofline.report import build_report
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import load_model
from meshlens.sharding.train import abstract_step, step_ledger
from tests.sharding.hlo.programs import array, compiled_ledger, compiled_reading, mesh_of, on

pytestmark = pytest.mark.compiler
MIB = 2**20


def unrolled_gradient(weights, x):
    def loss(weights, x):
        for up, down in weights:
            x = jax.checkpoint(lambda x, up, down: x + jax.nn.gelu(x @ up) @ down)(x, up, down)
        return (x**2).mean()

    return jax.grad(loss)(weights, x)


@pytest.mark.parametrize("layers", [4, 12])
def test_unrolled_layers_under_remat_hold_one_layers_activations_at_a_time(layers):
    # Each layer's input and one gradient of that size, and four wide arrays, as in the GPU compiler's memory analysis:
    # the activation, what goes into it, and the gradients of both.
    ledger = compiled_ledger(unrolled_gradient, [(array(64, 256), array(256, 64))] * layers, array(65536, 64))
    assert ledger.memory_bytes == pytest.approx(((layers + 1) * 16 + 4 * 64) * MIB, rel=0.02)


def test_unrolled_layers_under_fsdp_keep_back_the_gradients_of_their_weights():
    mesh = mesh_of(x=64)

    def loss(weights, x):
        for w in weights:
            x = jax.lax.with_sharding_constraint(jax.checkpoint(lambda x, w: jnp.tanh(x @ w))(x, w), on(mesh, "x"))
        return x.sum()

    def rows(count):
        return array(count, 2048, dtype=jnp.bfloat16, sharding=on(mesh, "x"))

    ledger = compiled_ledger(jax.jit(jax.grad(loss), out_shardings=on(mesh, "x")), [rows(2048)] * 16, rows(64 * 4096))
    # The GPU compiler's memory analysis gives 572 MiB, although the layers' inputs take only 256.
    assert ledger.memory_bytes == pytest.approx(572 * MIB, rel=0.2)


@pytest.mark.parametrize("fn", [jax.lax.erfc, jax.lax.erf_inv, jnp.exp2, jnp.log2, jnp.sinh, jax.lax.digamma])
def test_an_elementwise_function_is_one_pass_however_xla_spells_it(fn):
    ledger = compiled_ledger(fn, array(512, 512))
    assert (len(ledger.kernels), ledger.hbm_bytes, ledger.unknown) == (1, 2 * MIB, ())


def test_a_cumulative_sum_adds_each_element_at_least_once():
    ledger = compiled_ledger(lambda x: jnp.cumsum(2 * x, 0), array(512, 512))
    assert 512**2 + 511 * 512 <= ledger.flops("other") <= 20 * 512**2
    assert (ledger.hbm_bytes, ledger.unknown) == (pytest.approx(2 * MIB, rel=0.01), ())


def test_a_loops_condition_runs_once_more_than_its_body():
    def until_small(x, w):
        return jax.lax.while_loop(lambda x: (x @ w).sum() > 0, lambda x: x - 1, x)

    mesh = mesh_of(x=4)
    ledger = compiled_ledger(until_small, array(4096, 256, sharding=on(mesh, "x")), array(256, 1024, sharding=on(mesh)))
    assert ledger.flops("matmul") == 2 * (2 * 1024 * 256 * 1024)  # the body counts once
    assert [(each.kind, each.count) for each in ledger.collectives] == [("all-reduce", 2)]
    assert ledger.memory_bytes == pytest.approx((1 + 1 + 1 + 4) * MIB, rel=0.01)  # x, w, the state and the product


@pytest.mark.parametrize(
    ("fn", "donated", "held", "moved"),
    [
        (lambda a, b: a @ b, 0, 3, 3 + 2),  # the product is written aside, and then copied
        (lambda a, b: a[::-1] + b, 0, 3, 3 + 2),
        (lambda a, b: a.T + b, 0, 3, 3 + 2),
        (lambda a, b: a + b.T, 0, 2, 3),  # only the donor has to be read in step
        (lambda a, b: (a.T, b), (), 4, 2 + 2),
        (lambda a, b: (a.T, b), (0, 1), 3, 2 + 2),
        (lambda a, b: (a, b), 1, 3, 2 + 2),  # JAX gives b's buffer to the first result
        (lambda a, b: (a, b), (0, 1), 2, 0),
    ],
)
def test_a_result_that_cannot_be_made_in_its_place_is_copied_there(fn, donated, held, moved):
    """In arrays held and moved. XLA's GPU compiler gives the same."""
    ledger = compiled_ledger(jax.jit(fn, donate_argnums=donated), array(512, 512), array(512, 512))
    assert (ledger.memory_bytes, ledger.hbm_bytes) == (held * MIB, moved * MIB)


def test_a_donor_that_is_read_after_its_heir_is_made_needs_room_for_both():
    def step(a, b):
        new = a + b
        return new, jnp.sum(new @ a)

    ledger = compiled_ledger(jax.jit(step, donate_argnums=0), array(512, 512), array(512, 512))
    assert ledger.memory_bytes == pytest.approx(4 * MIB, rel=0.001)  # a, b, the sum and the product


def attention_gradients(attend):
    return jax.grad(lambda *qkv: jnp.sin(attend(*qkv)).sum(), (0, 1, 2))


def in_scope(name):
    return jax.named_scope(name)(partial(jax.nn.dot_product_attention, is_causal=True))


@pytest.mark.parametrize(
    ("batch", "keys", "settings"),
    [
        ((2,), 8, {"is_causal": True}),
        ((2,), 12, {"scale": 0.3}),
        ((2,), 8, {"is_causal": True, "local_window_size": (3, 0)}),
        ((), 8, {"local_window_size": 2}),
    ],
)
def test_fused_attention_has_the_values_and_gradients_of_jaxs_own(batch, keys, settings):
    draw = np.random.default_rng(0).standard_normal
    qkv = [draw((*batch, *shape), np.float32) for shape in ((8, 6, 4), (keys, 2, 4), (keys, 2, 4))]

    def results(attend):
        return jax.jit(lambda *qkv: (attend(*qkv), *attention_gradients(attend)(*qkv)))(*qkv)

    ours, theirs = (results(partial(fn, **settings)) for fn in (fused_attention, jax.nn.dot_product_attention))
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def test_fused_attention_refuses_heads_that_do_not_divide():
    with pytest.raises(InputError, match="kv_heads divides heads"):
        jax.eval_shape(fused_attention, array(1, 8, 6, 4), array(1, 8, 4, 4), array(1, 8, 4, 4))


@pytest.mark.parametrize("spec", [(), ("x", None, "y"), ("x", "y")], ids=["whole", "heads", "sequence"])
def test_fused_attention_costs_what_a_flash_kernel_does(spec):
    sharding, gpus = on(mesh_of(x=2, y=4), *spec), 8 if spec else 1
    q, kv = (array(2, 4096, heads, 64, dtype=jnp.bfloat16, sharding=sharding) for heads in (16, 4))
    ledger = compiled_ledger(attention_gradients(partial(fused_attention, is_causal=True)), q, kv, kv)
    one_product = 2 * 2 * 16 * (4096 * 4097 / 2) * 64 / gpus
    flops = [each.flops for each in ledger.kernels if each.kind != "other"]
    assert flops == pytest.approx([2 * one_product, 5 * one_product])
    assert ledger.memory_bytes < 20 * 16 * MIB / gpus  # the queries are 16 MiB, and their scores 1,024


@pytest.mark.parametrize(("wrap", "saved"), [(lambda layer: layer, 4), (jax.checkpoint, 1)], ids=["plain", "remat"])
def test_scanned_layers_stack_no_scores_of_fused_attention(wrap, saved):
    def layer(x, w):
        return fused_attention(x, x @ w[0], x @ w[1], is_causal=True), None

    def loss(weights, x):
        return jax.lax.scan(wrap(layer), x, weights)[0].sum()

    ledger = compiled_ledger(jax.grad(loss), array(32, 2, 16, 16), array(1, 4096, 4, 16))
    assert 32 * saved * MIB < ledger.memory_bytes < (32 * saved + 14) * MIB  # q, k, v, the result: 1 MiB each
    assert ledger.notes == ()


def test_a_bare_scope_that_saves_its_scores_names_the_helper():
    attend, qkv = in_scope("fused_attention[keep=0.5]"), [array(1, 512, 4, 16)] * 3
    assert compiled_ledger(attend, *qkv).notes == ()
    (note,) = compiled_ledger(attention_gradients(attend), *qkv).notes
    assert "count as stored" in note
    assert "meshlens.fused_attention" in note


@pytest.mark.parametrize("suffix", ["", "[keep=50]", "[keep=1/2]", "[keep=0]"])
def test_a_scope_with_no_share_is_left_unfused_and_noted(suffix):
    ledger = compiled_ledger(in_scope(f"fused_attention{suffix}"), *[array(1, 512, 4, 16)] * 3)
    assert (ledger.flops("matmul"), ledger.flops("attention")) == (2 * 2 * 4 * 512**2 * 16, 0)
    assert [note.partition(" is not fused")[0] for note in ledger.notes] == [f"The scope fused_attention{suffix}"]


@pytest.mark.parametrize(("second", "copies"), [("bthd,hde->bte", 0), ("bthd,bshd->bhts", 2)])
def test_a_matmul_whose_batch_is_scattered_through_another_ones_result_needs_a_copy(second, copies):
    def two_products(x, w, other):
        heads = (x @ w).reshape(2, 256, 8, 64)
        return jnp.einsum(second, heads, other if copies == 0 else (x @ (2 * w)).reshape(heads.shape))

    ledger = compiled_ledger(two_products, array(2, 256, 512), array(512, 512), array(8, 64, 512))
    assert [each.bytes for each in ledger.kernels if each.name.startswith("copy")] == [2 * MIB] * copies


def test_a_softmax_reads_and_writes_its_rows_once():
    assert compiled_ledger(jax.nn.softmax, array(256, 1024)).hbm_bytes == pytest.approx(2 * MIB, rel=0.01)


@pytest.mark.parametrize(
    ("model", "batch", "written"),
    [
        ("llama3-8b", 32, "fsdp=32,remat=full"),
        ("llama3-1b", 64, "dp=4,fsdp=2,tp=2,zero=2,microbatch=2,remat=none"),
        ("mixtral-8x7b", 32, "fsdp=32,ep=8,remat=full"),
    ],
)
def test_the_built_in_step_has_one_price_however_it_comes_in(model, batch, written):
    job, layout = Job(load_model(model), batch, 4096), Layout.of(written)
    step, args = abstract_step(job, layout)
    reading = compiled_reading(step, *args)
    ledger = step_ledger(reading, job, layout)
    # A layout's experts are priced as the grouped kernel that trainers use, which its batched dot stands for.
    ledger = replace(ledger, kernels=tuple(kernel.changed(grouped=False) for kernel in ledger.kernels))
    explained = build_report(ledger, "h100", job=job, layout=layout)
    analyzed = build_report(reading.ledger, "h100")
    assert analyzed.step_time_s == pytest.approx(explained.step_time_s, rel=0.01)
    assert analyzed.memory_bytes == explained.memory_bytes
    assert reading.ledger.pipeline.microbatches == layout.microbatches(batch)


@pytest.mark.parametrize("peeled", [False, True])
def test_the_loops_of_a_step_tell_its_parts(peeled):
    def loss(weights, x):
        hidden = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x @ weights["embed"], weights["layers"])[0]
        return jnp.sin(hidden @ weights["head"]).sum()

    def step(weights, xs):
        def add(total, x):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(weights, x)), None

        start = jax.grad(loss)(weights, xs[0]) if peeled else jax.tree.map(jnp.zeros_like, weights)
        return jax.lax.scan(add, start, xs[peeled:])[0]

    weights = {"embed": array(16, 64), "layers": array(8, 64, 64), "head": array(64, 512)}
    ledger = compiled_ledger(step, weights, array(4, 32, 16))
    matmuls = [each for each in ledger.kernels if each.kind == "matmul"]
    flops = {part: sum(each.flops * each.count for each in matmuls if each.part == part) for part in weights}
    # The input takes no gradient, so the embedding has two products where the others have three.
    rows = 2 * 4 * 32
    assert flops == {"embed": 2 * rows * 16 * 64, "layers": 3 * rows * 8 * 64 * 64, "head": 3 * rows * 64 * 512}


def test_a_masked_softmax_stores_only_its_result():
    def weights(scores, mask):
        return jax.nn.softmax(jnp.where(mask > 0, scores + mask, -1e9)).astype(jnp.bfloat16)

    memory = compiled_ledger(weights, array(256, 1024), array(256, 1024)).memory
    assert (memory["outputs"], memory["temporaries"]) == (MIB / 2, 0)


def test_a_dot_that_multiplies_in_bf16_is_priced_so_whatever_its_operands():
    def product(a, b):
        return jnp.dot(jnp.tanh(a), b, precision=jax.lax.DotAlgorithmPreset.BF16_BF16_F32)

    kernels = compiled_ledger(product, array(256, 1024), array(1024, 256)).kernels
    assert [each.dtype for each in kernels if each.kind == "matmul"] == ["bf16"]
