import contextlib
import csv
import functools
import http.server
import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshlens.roofline.errors import InputError
from meshlens.roofline.workload.models import PRESETS, load_model
from meshlens.roofline.workload.models.dimensions import MLP_KINDS, read_pattern, write_pattern
from meshlens.roofline.workload.models.hf_families import FAMILIES, from_config
from meshlens.roofline.workload.models.layers import Reach
from meshlens.roofline.workload.models.load import build_model

TINY = {"hidden_size": 64, "num_hidden_layers": 6, "num_attention_heads": 4, "intermediate_size": 96, "vocab_size": 100}


def saved(tmp_path, **config):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config))
    return str(path)


@pytest.mark.parametrize("folder", ["configs", "configs/newer"])
def test_counts_equal_the_manifest(shared, folder):
    with (shared / folder / "manifest.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if "NOT" not in row["notes"]]
    counted = {row["file"]: load_model(str(shared / folder / row["file"])).params for row in rows}
    assert counted == {row["file"]: int(row["params"]) for row in rows}


@pytest.mark.parametrize(
    ("preset", "params"),
    [
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
        ("mixtral-8x7b", 46_702_792_704),
        ("deepseek-v3", 671_026_404_352),
        ("gpt-oss-20b", 20_914_757_184),
        ("gemma3-27b", 27_009_346_304),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("gpt2", 124_439_808),
        ("qwen3-8b", 8_190_735_360),
        ("olmo3-32b", 32_233_522_176),
        ("qwen3.5-27b", 26_895_998_464),
        ("qwen3-next-80b-a3b", 79_674_391_296),
        ("gemma4-26b-a4b", 25_233_141_760),
        ("llama4-scout", 107_769_861_120),
        ("minimax-m2", 228_689_748_992),
        ("deepseek-v3.2", 671_877_929_216),
        ("glm-5", 743_911_199_232),
    ],
)
def test_presets_have_their_published_size(preset, params):
    assert load_model(preset).params == params


def test_every_preset_loads():
    assert [load_model(name).name for name in PRESETS] == list(PRESETS)


def test_dimensions_given_directly():
    model = load_model("layers=80,d_model=8192,heads=64,kv_heads=8,d_ff=28672,vocab=32000")
    assert model.params == 68_976_648_192


def test_overriding_a_preset():
    assert load_model("llama3-70b,vocab=32000").params == 68_976_648_192


def test_a_mixture_uses_only_its_top_experts():
    assert load_model("mixtral-8x7b").active_params == 12_879_925_248


def test_the_input_table_is_no_matmul():
    assert load_model("llama3-8b").matmul_params == 7_504_658_432


def test_causal_attention_is_half_the_square():
    assert load_model("llama3-8b").attention_flops(8192) == 549_755_813_888


def test_a_window_is_not_halved_again():
    pairs = sum(min(query + 1, 1024) for query in range(8192))
    assert load_model("llama3-8b,window=1024").attention_pairs(8192) == pytest.approx(pairs, rel=1e-4)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "mistral", "num_key_value_heads": 2}, {"window": 4096, "window_layers": 6}),
        ({"model_type": "mistral", "num_key_value_heads": 2, "sliding_window": None}, {"window_layers": 0}),
        ({"model_type": "qwen2", "num_key_value_heads": 4, "sliding_window": 8}, {"qkv_bias": True, "window": 0}),
        ({"model_type": "qwen3", "num_key_value_heads": 4}, {"head_dim": 128, "qk_norm": "head", "qkv_bias": False}),
        ({"model_type": "gemma2"}, {"tied": True, "head_dim": 256, "window_layers": 3, "norm_at": "both"}),
        ({"model_type": "gemma3_text"}, {"window_layers": 5, "qk_norm": "head"}),
        ({"model_type": "gpt_neox"}, {"gated": False, "norm": "layer", "out_bias": True, "tied": False}),
        (
            {"model_type": "deepseek_v2", "n_routed_experts": 8, "num_experts_per_tok": 2, "q_lora_rank": None}
            | {"moe_intermediate_size": 32, "first_k_dense_replace": 1},
            {"q_lora_rank": 0, "kv_lora_rank": 512, "shared_experts": 2, "moe_layers": 5},
        ),
        ({"model_type": "kimi_k2", "n_routed_experts": 16, "moe_intermediate_size": 32}, {"top_k": 8, "latent": True}),
        (
            {"model_type": "qwen3_moe", "num_local_experts": 16, "moe_intermediate_size": 32}
            | {"decoder_sparse_step": 2, "mlp_only_layers": [0, 1]},
            {"experts": 16, "head_dim": 16, "mlp_kinds": ("dense",) * 3 + ("experts", "dense", "experts")},
        ),
        ({"model_type": "smollm3"}, {"tied": True, "kv_heads": 4, "window_layers": 0}),
        (
            {"model_type": "smollm3", "use_sliding_window": True, "sliding_window": 8, "no_rope_layer_interval": 3},
            {"attention_kinds": ("full", "full", "window") * 2},
        ),
        ({"model_type": "olmo3"}, {"attention_kinds": ("window",) * 3 + ("full", "window", "window")}),
        (
            {"model_type": "llama4_text", "num_key_value_heads": 2, "interleave_moe_layer_step": 2},
            {"mlp_kinds": ("dense", "experts") * 3, "d_ff": 16384, "d_ff_expert": 96, "chunk": 8192},
        ),
        ({"model_type": "llama4_text", "num_key_value_heads": 2, "moe_layers": []}, {"moe_layers": 0}),
        (
            {"model_type": "qwen3_5_moe_text", "num_experts": 8, "moe_intermediate_size": 32}
            | {"full_attention_interval": 3, "shared_expert_intermediate_size": 48},
            {"attention_kinds": ("linear", "linear", "full") * 2, "d_ff_shared": 48, "attention_gate": True},
        ),
        (
            {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "num_global_key_value_heads": 1},
            {"experts": 0, "full_head_dim": 512, "full_kv_heads": 0, "window": 512},
        ),
        (
            {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
            | {"per_layer_config": {"05": {"head_dim": 32, "num_key_value_heads": 1}}},
            {"full_head_dim": 32, "full_kv_heads": 1, "full_keys_as_values": True},
        ),
        (
            {"model_type": "glm_moe_dsa", "n_routed_experts": 8, "moe_intermediate_size": 32},
            {"qk_dim": 256, "head_dim": 256, "index_heads": 32, "attention_kinds": ("sparse",) * 6},
        ),
        ({"model_type": "minimax_m2", "num_key_value_heads": 2}, {"qk_norm": "full", "experts": 256, "top_k": 8}),
    ],
)
def test_unstated_defaults(tmp_path, config, expected):
    model = load_model(saved(tmp_path, **TINY, **config))
    assert {key: getattr(model, key) for key in expected} == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_saved_on_windows(tmp_path, encoding):
    text = json.dumps(TINY | {"model_type": "llama"}, indent=1).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert load_model(str(tmp_path)).params == 2 * 100 * 64 + 6 * (4 * 64 * 64 + 3 * 64 * 96 + 2 * 64) + 64


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "'t5', an encoder-decoder"),
        ({"model_type": "mamba", **TINY}, "'mamba', a state-space"),
        ({"model_type": "llama9", **TINY}, "family 'llama9', which meshlens cannot read. Give the dimensions"),
        ({"model_type": "nemotron_h", **TINY}, "a state-space"),
        ({"model_type": "llama", "num_local_experts": 8, **TINY}, "'num_local_experts' set to 8, which .* a llama"),
        ({"model_type": "llama", "layer_types": ["mamba"] * 6, **TINY}, "'mamba' in 'layer_types'"),
        ({"model_type": "olmo3", "layer_types": ["full_attention"], **TINY}, "lists 1 of 6 layers"),
        ({"model_type": "gemma4_text", **TINY}, "'hidden_size_per_layer_input' set to 256"),
        (
            {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 2, **TINY},
            "'num_kv_shared_layers' set to 2",
        ),
        (
            {"model_type": "glm_moe_dsa", "n_routed_experts": 8, "moe_intermediate_size": 8, "index_topk_freq": 4}
            | TINY,
            "'index_topk_freq' set to 4",
        ),
        (TINY, "no 'model_type'"),
        ({"model_type": "llama"}, "lacks 'num_attention_heads'"),
        (TINY | {"model_type": "llama", "hidden_size": "big"}, "'hidden_size' must be a whole number"),
        (TINY | {"model_type": "llama", "num_attention_heads": 0}, "must be from 1"),
    ],
)
def test_bad_configs(tmp_path, config, message):
    with pytest.raises(InputError, match=message):
        load_model(saved(tmp_path, **config))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("lama3-8b", "Did you mean 'llama3-8b'"),
        ("llama3-8b,layer=2", "Did you mean 'layers'"),
        ("mixtral-8x7b,d_ff=1024", "has no effect, since every layer has experts. Set d_ff_expert"),
        ("llama3-8b,experts=8", "lacks top_k, d_ff_expert"),
        ("llama3-8b,chunk=512", "no layer is of the kind chunk. Set attention_pattern"),
        ("llama3-8b,attention_pattern=linear+full", "linear_heads must be from 1"),
        ("llama3-8b,attention_pattern=full*0", "must give a number of layers"),
        ("llama3-8b,attention_pattern=mamba", "Unknown layer kind 'mamba'"),
        ("layers=2", "lacks d_model"),
        ("llama3-8b,kv_heads=5", "must divide its heads"),
        ("missing/config.json", "Cannot read"),
    ],
)
def test_bad_names(spec, message):
    with pytest.raises(InputError, match=message):
        load_model(spec)


def test_a_hub_id_downloads_only_the_config(tmp_path, monkeypatch):
    asked = []
    path = saved(tmp_path, model_type="gpt2")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *names: asked.append(names) or path)
    assert load_model("openai-community/gpt2").params == 124_439_808
    assert asked == [("openai-community/gpt2", "config.json")]


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", "is gated. Accept its terms"),
        (404, "RepoNotFound", "Check the spelling"),
        (404, "EntryNotFound", "has no config.json"),
        (403, "", r"refused access to owner/model \(403\)"),
        (None, "", "HF_HUB_OFFLINE is set"),
    ],
)
def test_each_refusal_of_the_hub_has_its_own_cause(monkeypatch, tmp_path, status, code, message):
    import huggingface_hub

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        here = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_download", functools.partial(huggingface_hub.hf_hub_download, **here)
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", status is None)
        with pytest.raises(InputError, match=message):
            load_model("owner/model")
        server.shutdown()


def test_a_family_of_unknown_layers_is_refused_for_them(tmp_path):
    with pytest.raises(InputError, match="which has compressed attention"):
        load_model(saved(tmp_path, model_type="deepseek_v4", **TINY))


def test_an_unknown_family_gets_no_guess_by_spelling(tmp_path):
    with pytest.raises(InputError) as error:
        load_model(saved(tmp_path, model_type="gemma9", **TINY))
    assert "Did you mean" not in str(error.value)


def test_smollm3_and_maverick_have_the_sizes_in_their_names():
    maverick = load_model("llama4-maverick")
    assert round(load_model("smollm3-3b").params / 1e9) == 3
    assert (round(maverick.params / 1e11), round(maverick.active_params / 1e9)) == (4, 17)


@given(st.integers(1, 40), st.integers(1, 12), st.sampled_from(["window", "chunk", "top"]))
def test_pairs_are_those_that_the_mask_leaves(seq_len, size, kind):
    seen = [query % size + 1 if kind == "chunk" else min(query + 1, size) for query in range(seq_len)]
    diagonal = seq_len if kind == "chunk" else min(size, seq_len)  # counted as half, as a causal mask's is
    assert Reach(**{kind: size}).pairs(seq_len) == sum(seen) - diagonal / 2


@given(st.lists(st.sampled_from(MLP_KINDS), min_size=1, max_size=14))
def test_any_list_of_layers_is_a_pattern_and_an_order(kinds):
    pattern = write_pattern(kinds)
    assert list(read_pattern(pattern, MLP_KINDS, len(kinds))) == kinds
    model = load_model(f"llama4-maverick,layers={len(kinds)},mlp_pattern={pattern}")
    leading, period, periods = model.order
    in_order = [run.mlp for run in leading + period * periods for _ in range(run.layers)]
    assert in_order == [layer.mlp for layer in model.layer_kinds]


@pytest.mark.parametrize(
    ("spec", "leading", "period", "periods"),
    [("deepseek-v3", [3], [1], 58), ("qwen3.5-27b", [], [3, 1], 16), ("qwen3.5-27b,layers=30", [2], [1, 1, 2], 7)],
)
def test_layers_repeat_in_the_shortest_period(spec, leading, period, periods):
    order = load_model(spec).order
    assert ([run.layers for run in order.leading], [run.layers for run in order.period]) == (leading, period)
    assert order.periods == periods


ODD_KEYS = ["layer_types", "no_rope_layers", "moe_layers", "mlp_only_layers", "per_layer_config", "indexer_types"]
ODD_KEYS += ["num_experts", "full_attention_interval", "num_hidden_layers", "index_topk_pattern", "global_head_dim"]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.sampled_from([1e300, "5", "full_attention", "head_dim"]),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from(["5", "head_dim"]), inner),
)


@settings(max_examples=300)
@given(st.sampled_from(sorted(FAMILIES)), st.dictionaries(st.sampled_from(ODD_KEYS), json_values, max_size=2))
def test_any_config_gives_a_model_or_a_message(family, odd):
    usual = {"num_key_value_heads": 2, "num_local_experts": 0, "hidden_size_per_layer_input": 0}
    with contextlib.suppress(InputError):
        model = build_model(from_config(TINY | usual | odd | {"model_type": family}, "config.json"))
        assert 0 < model.active_params <= model.params


def test_a_later_release_has_the_shape_of_its_preset_and_another_size_gets_no_guess():
    assert load_model("llama3.1-70b").params == 70_553_706_496  # as its Hugging Face index counts
    with pytest.raises(InputError, match="Did you mean 'llama3-70b'"):
        load_model("lama3-70b")
    with pytest.raises(InputError) as refusal:
        load_model("llama3-90b")
    assert "Did you mean" not in str(refusal.value)


def test_a_quantised_checkpoint_names_its_format(tmp_path):
    path = saved(tmp_path, model_type="llama", quantization_config={"quant_method": "awq", "bits": 4}, **TINY)
    assert load_model(path).released_dtype == "int4"
