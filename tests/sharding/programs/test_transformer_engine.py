"""The stand-in for Transformer Engine, against counts by hand of what the library launches and sends."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import meshlens
from meshlens.sharding.compiler.libraries import hooks
from meshlens.sharding.compiler.libraries import transformer_engine as te

pytestmark = pytest.mark.compiler
B, T, H, K, D = 2, 4096, 8, 2, 128
MESH = AbstractMesh((2, 4), ("data", "model"), axis_types=(AxisType.Auto,) * 2)


def array(shape, *spec, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(MESH, P(*spec)))


def gradient_ledger(function, *args, **settings):
    loss = jax.value_and_grad(lambda *arrays: jnp.square(function(*arrays)).sum(), tuple(range(len(args))))
    step = jax.jit(loss, out_shardings=(None, tuple(arg.sharding for arg in args)))
    return meshlens.analyze(step, *args, compiler="host", **settings).ledger


def moved(ledger, kind):
    return sum(entry.bytes * entry.count for entry in ledger.collectives if entry.kind == kind and entry.bytes > 8)


def attention(**settings):
    return lambda q, k, v: te.DotProductAttention(D, H, K, **settings).apply({}, q, k, v)


def split_by_position():
    return [array((B, T, heads, D), "data", "model") for heads in (H, K, K)]


@pytest.mark.parametrize(("balanced", "busiest_share"), [(True, 1 / 4), (False, 7 / 16)])
def test_all_gather_context_parallelism_gathers_keys_and_values_in_both_passes(balanced, busiest_share):
    layer = attention(context_parallel_axis="model", context_parallel_causal_load_balanced=balanced)
    ledger = gradient_ledger(layer, *split_by_position())
    assert ledger.flops("attention") == pytest.approx(3.5 * 4 * H * D * T * T / 2 * busiest_share, rel=1e-3)
    keys_and_values = 2 * T * K * D * 2
    assert moved(ledger, "reduce-scatter") == keys_and_values
    assert moved(ledger, "all-gather") in (keys_and_values, 2 * keys_and_values)  # XLA may share the two


def test_a_packed_ring_passes_keys_and_values_round_and_their_gradients_after_them():
    settings = {"context_parallel_strategy": "ring", "context_parallel_causal_load_balanced": True}
    layer = attention(context_parallel_axis="model", qkv_layout="thd_thd_thd", **settings)
    ledger = gradient_ledger(layer, *split_by_position())
    assert ledger.flops("attention") == pytest.approx(3.5 * 4 * H * D * T * T / 2 / 4, rel=1e-3)
    assert sum(kernel.kind == "attention" for kernel in ledger.kernels) == 2 * 4
    assert moved(ledger, "collective-permute") / (2 * T // 4 * K * D * 2) in (3 + 4, 3 + 3 + 4)
    assert not moved(ledger, "all-gather") and any("one document" in note for note in ledger.notes)


def test_a_sequence_split_without_context_parallelism_gathers_its_keys_with_a_note():
    ledger = gradient_ledger(attention(window_size=(255, 0)), *split_by_position())
    assert ledger.flops("attention") == 3.5 * 4 * H * D * (256 * T - 256 * 255 / 2) / 4
    assert any("cuDNN refuses" in note for note in ledger.notes)


def test_pipeline_stages_under_vmap_stay_apart():
    stages = jax.vmap(attention(attn_mask_type="no_mask"), spmd_axis_name="model")
    ledger = gradient_ledger(stages, *(array((4, B, T, heads, D), "model", "data") for heads in (H, K, K)))
    assert ledger.flops("attention") == 3.5 * 4 * H * D * T * T
    assert all(entry.bytes <= 4 for entry in ledger.collectives)


@pytest.mark.parametrize(
    ("recipe", "dtype", "weight_bytes"),
    [(None, "bf16", 2), (te.Float8CurrentScaling(), "f8e4m3fn", 1), (te.NVFP4BlockScaling(), "f4e2m1fn", 0.5)],
)
def test_a_dense_layer_under_fsdp_gathers_its_weights_after_it_quantizes_them(recipe, dtype, weight_bytes):
    def layer(x, w):
        with te.autocast(mesh_resource=te.MeshResource(fsdp_resource="model")):
            return te.dense(x, w, quantizer_set=te.QuantizerSet(recipe=recipe))

    ledger = gradient_ledger(layer, array((8 * 1024, 2048), ("data", "model")), array((2048, 4096), "model"))
    assert ledger.flops("matmul") == 3 * 2 * 1024 * 2048 * 4096
    assert next(kernel.dtype for kernel in ledger.kernels if kernel.kind == "matmul") == dtype
    assert {entry.bytes for entry in ledger.collectives if entry.kind == "all-gather"} == {2048 * 4096 * weight_bytes}


def test_delayed_scaling_returns_its_history_as_a_gradient():
    layer, x = te.DenseGeneral(16, use_bias=False, kernel_axes=(None, None)), jnp.ones((4, 8))
    with te.autocast(enabled=True, recipe=te.DelayedScaling(amax_history_len=7)):
        variables = jax.eval_shape(layer.init, jax.random.key(0), x)
        gradients = jax.eval_shape(jax.grad(lambda variables: layer.apply(variables, x).sum()), variables)
    assert gradients["fp8_metas"]["grad_amax_history"].shape == (7,)


def test_a_grouped_layer_multiplies_each_row_once():
    layer = lambda x, w: te.grouped_dense(x, w, jnp.full(8, 512))  # noqa: E731
    ledger = gradient_ledger(layer, array((4096, 256)), array((8, 256, 1024)))
    shapes = {kernel.shape for kernel in ledger.kernels if kernel.grouped}
    assert shapes == {(8, 512, 1024, 256), (8, 512, 256, 1024), (8, 256, 1024, 512)}


def test_load_balancing_deals_out_positions_as_the_library_documents():
    def dealt(strategy):
        return te.reorder_causal_load_balancing(np.arange(16), strategy, 4, 0).tolist()

    assert dealt(te.ReorderStrategy.DualChunkSwap) == [0, 1, 14, 15, 2, 3, 12, 13, 4, 5, 10, 11, 6, 7, 8, 9]
    assert dealt(te.ReorderStrategy.Striped)[:8] == [0, 4, 8, 12, 1, 5, 9, 13]


def test_a_script_imports_the_library_and_is_told_what_has_no_stand_in(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    hooks.install("gpu", lambda name, patch: None)
    try:
        import transformer_engine.jax

        assert transformer_engine.jax.flax.module.TransformerEngineBase is te.TransformerEngineBase
        with pytest.raises(ImportError, match=r"but not for transformer_engine\.jax\.ep"):
            import transformer_engine.jax.ep
    finally:
        for name in [name for name in sys.modules if name.startswith("transformer_engine")]:
            del sys.modules[name]
