"""Findings that name an edit: each points at its line, and the edit gains what the finding promised."""

from functools import cache, partial
from importlib import metadata

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from meshlens.commands.analyze import analyze, analyze_file
from meshlens.sharding.compiler.compiling import compile_step
from tests.sharding.hlo.programs import array, mesh_of, on

pytestmark = pytest.mark.compiler
needs_cuda = pytest.mark.skipif(not any(metadata.distributions(name="jax-cuda12-pjrt")), reason="needs meshlens[cuda]")
WIDTH, HIDDEN, VOCAB, LAYERS = 4096, 14336, 32000, 16


def loss(weights, tokens, spec, implementation):
    @jax.checkpoint
    def layer(x, w):
        x = x if spec is None else lax.with_sharding_constraint(x, spec)
        q, k, v = ((x @ w[name]).reshape(*x.shape[:2], -1, 128) for name in "qkv")
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)
        x = x + attended.reshape(x.shape) @ w["out"]
        return x + jax.nn.gelu(x @ w["up"]) @ w["down"], None

    x = weights["table"][tokens]
    x = x if spec is None else lax.with_sharding_constraint(x, spec)
    x, _ = lax.scan(layer, x, weights["layers"])
    return jax.nn.logsumexp((x @ weights["head"]).astype(jnp.float32), -1).mean()


def llama_step(spec, implementation="cudnn", fsdp=("data",), split=0):
    """The gradients of a Llama whose matrices are split along their dimension `split`, on 32 GPUs."""
    mesh = mesh_of(data=32) if fsdp == ("data",) else mesh_of(replica=4, data=8)

    def matrix(*shape, split=split):
        sharding = on(mesh, *[None] * (len(shape) - 2 + split), fsdp)
        return array(*shape, dtype=jnp.bfloat16, sharding=sharding)

    shapes = {"q": (WIDTH, WIDTH), "k": (WIDTH, 1024), "v": (WIDTH, 1024), "out": (WIDTH, WIDTH)}
    shapes |= {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    layers = {name: matrix(LAYERS, *shape) for name, shape in shapes.items()}
    weights = {"table": matrix(VOCAB, WIDTH, split=1), "head": matrix(WIDTH, VOCAB), "layers": layers}
    gradients = jax.grad(partial(loss, spec=spec, implementation=implementation))
    step = jax.jit(gradients, out_shardings=jax.tree.map(lambda each: each.sharding, weights))
    return step, (weights, array(32, 4096, dtype=jnp.int32, sharding=on(mesh, fsdp)))


@cache
def llama(*settings, **keywords):
    step, args = llama_step(*settings, **keywords)
    return analyze(step, *args)


def found(report, kind, text):
    """The report's costliest finding, which must point at the line of this file that holds `text`."""
    finding = report.findings[0]
    file, _, line = finding.where.rpartition(":")
    assert (finding.kind, file) == (kind, __file__)
    with open(__file__, encoding="utf-8") as source:
        assert text in source.readlines()[int(line) - 1]
    return finding


@pytest.mark.parametrize(
    ("spec", "written", "settings"),
    [
        (P("data"), "P('data')", {}),
        (P(("replica", "data")), "P(('replica', 'data'))", {"fsdp": ("replica", "data"), "split": 1}),
    ],
)
def test_unconstrained_activations_get_the_partition_spec_to_add(spec, written, settings):
    before, after = llama(None, **settings), llama(spec, **settings)
    finding = found(before, "resharded-activations", "[tokens]")
    assert f"with_sharding_constraint(x, NamedSharding(mesh, {written}))" in finding.message
    assert before.step_time_s > 2 * after.step_time_s
    assert before.step_time_s - finding.cost_s == pytest.approx(after.step_time_s, rel=0.1)
    assert finding.kind not in {each.kind for each in after.findings}


def test_attention_that_holds_its_scores_gets_the_fused_kernel():
    before, after = llama(P("data"), None), llama(P("data"))
    finding = found(before, "stored-scores", "dot_product_attention")
    assert 'implementation="cudnn"' in finding.message
    assert finding.cost_s == pytest.approx(before.step_time_s - after.step_time_s, rel=0.1)
    (freed,) = {each.suspect.freed_bytes for each in before.ledger.kernels if each.suspect}
    assert freed == pytest.approx(before.memory_bytes - after.memory_bytes, rel=0.15)


def test_a_softmax_over_a_vocabulary_is_no_attention():
    def heads_loss(x, heads):
        return -jax.nn.log_softmax(jnp.einsum("htd,hdv->htv", x, heads))[..., 0].sum()

    assert not analyze(jax.grad(heads_loss, (0, 1)), array(4, 8192, 256), array(4, 256, 8192)).findings


def experts(rows, weights, sizes):
    return lax.ragged_dot(rows, weights, sizes)


MARIN = (array(262144, 2560, dtype=jnp.bfloat16), array(64, 2560, 1280, dtype=jnp.bfloat16), array(64, dtype=jnp.int32))


@pytest.mark.parametrize("compiler", ["host", pytest.param("cuda", marks=needs_cuda)])
def test_a_ragged_dot_goes_dense_and_a_grouped_kernel_mends_it(compiler):
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    report = analyze(experts, *MARIN, cluster="b200", compiler=compiler)
    finding = found(report, "dense-ragged-dot", "lax.ragged_dot")
    assert "ragged_dot_mgpu" in finding.message and "frees 85.9 GB" in finding.message
    # Measured on one B200: 23 TFLOP/s of useful work, which is 75 ms (github.com/marin-community/marin/issues/7012).
    assert report.step_time_s == pytest.approx(0.075, rel=0.3)
    assert report.mfu == pytest.approx(2 * 262144 * 2560 * 1280 / report.step_time_s / 2250e12)
    tiles = {"block_m": 128, "block_n": 128, "block_k": 64, "max_concurrent_steps": 2, "grid_block_n": 1}
    after = analyze(
        lambda rows, weights, sizes: ragged_dot(rows, weights, group_sizes=sizes, **tiles), *MARIN, cluster="b200"
    )
    assert report.step_time_s - finding.cost_s == pytest.approx(after.step_time_s, rel=0.1)
    assert not after.findings and not after.ledger.unknown


def test_a_dump_whose_parameters_carry_their_shardings_gets_the_same_finding(tmp_path):
    step, args = llama_step(None)
    text = compile_step(step, args).text
    if "sharding={" not in text:
        pytest.skip("this version of XLA drops the shardings of parameters")
    (tmp_path / "step.hlo").write_text(text)
    report = analyze_file(tmp_path / "step.hlo", mesh="data=32")
    assert found(report, "resharded-activations", "[tokens]").cost_s == pytest.approx(llama(None).findings[0].cost_s)
