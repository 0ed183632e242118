"""The real tokamax, and MaxText on the stand-in for Transformer Engine, held to counts by hand."""

import textwrap

import pytest

import meshlens
from tests.sharding.programs.test_trainers import GPU, HEAD, RECOMPUTED_LAYER, causal_attention, close, maxtext  # noqa: F401

pytestmark = pytest.mark.trainers

TOKAMAX = """
    import jax, jax.numpy as jnp, tokamax

    def loss(w, x):
        rows = tokamax.ragged_dot(tokamax.layer_norm(x, None, None), w, jnp.full(8, 1024, jnp.int32))
        q = rows.reshape(1, 8192, 8, 128)
        attended = tokamax.dot_product_attention(q, q, q, is_causal=True, local_window_size=(1023, 0))
        return jnp.square(attended.astype(jnp.float32)).sum()

    step = jax.jit(lambda w, x: w - jax.grad(loss)(w, x))
    w, x = jnp.ones((8, 512, 1024), jnp.bfloat16), jnp.ones((8192, 512), jnp.bfloat16)
    for _ in range(3):
        w = step(w, x)
"""


def test_tokamax_on_a_gpu(trainer_python, tmp_path):
    (script := tmp_path / "train.py").write_text(textwrap.dedent(TOKAMAX))
    report = meshlens.run(script, gpus=1, python=trainer_python("maxtext")).report
    assert report.flops["matmul"] == 2 * 2 * 8192 * 512 * 1024  # the input needs no gradient
    assert report.flops["attention"] == 3.5 * 4 * 8 * 128 * (8192 * 1024 - 1024 * 1023 / 2)
    assert not report.lower_bound


def test_maxtext_in_transformer_engines_fp8_with_context_parallelism(maxtext, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    settings = """model_name=llama3.1-8b base_num_decoder_layers=2 remat_policy=full per_device_batch_size=1
        packing=false quantization=te_fp8_delayedscaling ici_fsdp_parallelism=4 ici_context_parallelism=2"""
    report = maxtext(f"{GPU} {settings}", gpus=8)
    narrow = sum(kernel.flops * kernel.count for kernel in report.ledger.kernels if kernel.dtype.startswith("f8"))
    assert narrow == close(4096 * 2 * RECOMPUTED_LAYER) and report.flops["matmul"] - narrow == close(4096 * 6 * HEAD)
    assert report.flops["attention"] == close(2 * causal_attention(1, 4096, 2 + 2 + 5))
    assert any(entry.axes == ("context",) and entry.kind == "all-gather" for entry in report.ledger.collectives)
