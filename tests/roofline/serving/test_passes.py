"""One prefill or decode step, against the scaling book's worked answers and counts done by hand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import meshlens
from meshlens.roofline.formulas.step import formula_ledger as training_ledger
from meshlens.roofline.serving.formulas import plain_ledger
from meshlens.roofline.serving.passes import Pass, most_touched, sequence_bytes, touched_share
from meshlens.roofline.serving.service import Service
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import load_model


def ideal(**options):
    return meshlens.serve(**{"ideal": True, "prompt_len": 16, "output_len": 1, "layout": "tp=1"} | options).report


def cache_of(model, tokens, tp=1, **formats):
    return sequence_bytes(Service(load_model(model), 1, 1, **formats), tokens, tp)


def decode_ledger(model, layout, sequences, prompt_len=16, **formats):
    return plain_ledger(Pass(Service(load_model(model), prompt_len, 1, **formats), Layout.of(layout), sequences, True))


@pytest.mark.parametrize(
    ("model", "per_token"), [("llama3-8b", 131_072), ("llama3-70b", 327_680), ("deepseek-v3", 70_272)]
)
def test_the_cache_of_a_token(model, per_token):
    assert ideal(model=model, batch=1).cache_bytes_per_token == per_token


def test_one_sequence_waits_for_the_weights():
    report = ideal(model="llama3-8b", batch=1)
    assert (report.tpot_s, report.bound) == (pytest.approx(4.48e-3, rel=0.003), "weights")


def test_many_long_sequences_wait_for_their_cache():
    report = ideal(model="llama3-8b", batch=32, prompt_len=8192)
    assert (report.tpot_s, report.bound) == (pytest.approx(14.7e-3, rel=0.015), "kv_cache")
    assert report.memory["cache"] == pytest.approx(34.36e9, rel=1e-3)


def test_llama_70b_in_int8_on_eight_v5e():
    formats = {"weight_dtype": "int8", "cache_dtype": "int8"}
    report = ideal(model="llama3-70b", cluster="tpu-v5e", layout="tp=8", batch=32, prompt_len=8192, **formats)
    assert report.fits and report.tpot_s == pytest.approx(112e9 / (8 * 820e9), rel=0.03)


@pytest.mark.parametrize(("cluster", "ridge"), [("h100", 295), ("tpu-v5e", 240)])
def test_matmuls_turn_compute_bound_near_the_ridge(cluster, ridge):
    """The activations' own bytes, which the book leaves out, move the turn up by a tenth."""
    below, above = (ideal(model="llama3-8b", cluster=cluster, batch=round(ridge * by)) for by in (0.95, 1.2))
    assert (below.bound, above.bound) == ("weights", "compute")


@pytest.mark.parametrize(("tokens", "experts"), [(1, 2), (8, 7.2), (64, 8)])
def test_mixtral_reads_the_experts_that_it_touches(tokens, experts):
    grouped = [each for each in decode_ledger("mixtral-8x7b", "tp=1", tokens).kernels if each.grouped]
    expert_bytes = 32 * 3 * 4096 * 14336 * 2
    assert sum(each.bytes * each.count for each in grouped) / expert_bytes == pytest.approx(experts, rel=0.015)
    assert sum(each.flops * each.count for each in grouped) == pytest.approx(tokens * 2 * expert_bytes)


@pytest.mark.parametrize(("experts", "top_k", "gpus", "tokens"), [(256, 8, 64, 1), (64, 4, 8, 8), (8, 2, 2, 1)])
def test_the_busiest_gpus_experts_agree_with_a_simulation(experts, top_k, gpus, tokens):
    chosen = np.random.default_rng(0).random((2000, tokens, experts)).argsort(axis=-1) < top_k
    simulated = chosen.any(axis=1).reshape(2000, gpus, -1).sum(axis=-1).max(axis=-1).mean()
    chance = touched_share(experts, top_k, tokens)
    assert most_touched(experts // gpus, gpus, chance) == pytest.approx(simulated, rel=0.05)


def test_heads_are_replicated_past_their_number_and_a_latent_always():
    assert [327_680 / cache_of("llama3-70b", 1, tp) for tp in (2, 8, 16, 64)] == [2, 8, 8, 8]
    assert cache_of("deepseek-v3", 1, tp=8) == 70_272


@pytest.mark.parametrize(
    ("model", "tokens", "expected"),
    [
        ("gpt-oss-120b", 100, 36 * 100 * 2 * 8 * 64 * 2),
        ("gpt-oss-120b", 10_000, 18 * (10_000 + 128) * 2 * 8 * 64 * 2),
        ("llama4-scout", 20_000, (12 * 20_000 + 36 * 8192) * 2 * 8 * 128 * 2),
        ("deepseek-v3.2", 10_000, 61 * 10_000 * (512 + 64 + 128) * 2),
        ("qwen3-next-80b-a3b", 1000, 12 * 1000 * 2 * 2 * 256 * 2 + 36 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)),
    ],
)
def test_windows_chunks_indexers_and_states(model, tokens, expected):
    assert cache_of(model, tokens) == expected


def test_sparse_attention_reads_only_its_choice_and_the_index():
    ledger = decode_ledger("deepseek-v3.2", "tp=1", 1, prompt_len=100_000)
    read = sum(each.bytes * each.count for each in ledger.kernels if each.kind == "attention")
    assert read == pytest.approx(61 * 2 * (2048 * 576 + 100_000 * 128), rel=0.03)


@pytest.mark.parametrize(("dtype", "bits"), [("fp8", 8), ("int8", 8), ("int4", 4), ("fp4", 4)])
def test_narrow_formats_shrink_what_is_held_and_read(dtype, bits):
    report = ideal(model="llama3-8b", batch=1, weight_dtype=dtype, cache_dtype=dtype)
    weight_bits = bits + 0.25 * (bits == 4)
    assert report.cache_bytes_per_token == 131_072 * bits / 16
    assert report.memory["weights"] == pytest.approx(8.03e9 * weight_bits / 8, rel=1e-3)
    assert report.tpot_s == pytest.approx(4.48e-3 * weight_bits / 16, rel=0.005)


def test_four_bits_are_for_a_mixtures_experts_so_gpt_oss_fits_one_h100():
    report = ideal(model="gpt-oss-120b", batch=1, weight_dtype="fp4")
    assert report.fits and report.memory["weights"] == pytest.approx(65.2e9, rel=0.01)  # the released checkpoint


def test_four_bit_matmuls_are_fast_only_where_the_gpu_has_them():
    def speedup(cluster, dtype):
        wide, narrow = (ideal(cluster=cluster, batch=1, prompt_len=2048, weight_dtype=each) for each in ("bf16", dtype))
        return wide.ttft_s / narrow.ttft_s

    assert speedup("h100", "fp4") == pytest.approx(1, abs=0.02) == speedup("b200", "int4")
    assert speedup("b200", "fp4") > speedup("b200", "fp8") > 1.5


def test_a_prefill_is_the_forward_pass_of_training_with_logits_for_one_token():
    model, layout = load_model("deepseek-v3"), Layout(dp=8, tp=2, ep=16)
    prefill = plain_ledger(Pass(Service(model, 4096, 1), layout, 1, decode=False))
    training = training_ledger(Job(model, 8, 4096), layout)

    def in_layers(entries, amount):
        return sum(amount(each) * each.count for each in entries if (each.phase, each.part) == ("forward", "layers"))

    for ledger_part, amount in (
        ("kernels", lambda kernel: kernel.flops * (kernel.kind != "other")),
        ("collectives", lambda collective: collective.sent_bytes),
    ):
        served, trained = (in_layers(getattr(each, ledger_part), amount) for each in (prefill, training))
        assert served == pytest.approx(trained)
    assert [each.flops for each in prefill.kernels if each.name == "head"] == [2 * 7168 * 129_280 / 2]


@pytest.mark.parametrize("model", ["llama3-70b", "mixtral-8x7b", "deepseek-v3"])
def test_tensor_parallel_decoding_has_two_all_reduces_a_layer(model):
    shape = load_model(model)
    layout = Layout(tp=8, etp=8 if shape.experts else 1)
    collectives = plain_ledger(Pass(Service(shape, 16, 1), layout, 4, decode=True)).collectives
    in_layers = [each for each in collectives if each.part == "layers"]
    assert {(each.kind, each.bytes) for each in in_layers} == {("all-reduce", 4 * shape.d_model * 2)}
    assert sum(each.count for each in in_layers) == 2 * shape.layers


@settings(max_examples=20)
@given(
    model=st.sampled_from(["llama3-8b", "gpt-oss-20b", "qwen3-next-80b-a3b", "gemma3-27b"]),
    cluster=st.sampled_from(["a100-80", "h100", "gb200"]),
    tp=st.sampled_from([1, 2, 4]),
    batch=st.integers(1, 500),
    prompt_len=st.integers(1, 20_000),
)
def test_more_work_is_never_faster_and_nothing_beats_the_roofline(model, cluster, tp, batch, prompt_len):
    point = {"model": model, "cluster": cluster, "layout": f"tp={tp},ep=1", "batch": batch, "prompt_len": prompt_len}
    base = meshlens.serve(**point).report
    for more in ({"batch": 2 * batch}, {"prompt_len": 2 * prompt_len}):
        larger = meshlens.serve(**point | more).report
        assert larger.tpot_s >= base.tpot_s and larger.memory_bytes >= base.memory_bytes
    assert meshlens.serve(**point, ideal=True).report.tpot_s < base.decode_step_s <= base.tpot_s
    assert sum(base.causes.values()) == pytest.approx(base.tpot_s)
