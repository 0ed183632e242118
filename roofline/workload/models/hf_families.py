"""Converts each model family's Hugging Face config to the keywords of a `Model`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...errors import InputError
from .dimensions import write_pattern
from .hf_config import (
    HfConfig,
    Keywords,
    attention_kinds,
    biases,
    decoder,
    deepseek_mixture,
    full_layer_heads,
    gated_shared_expert,
    latent_attention,
    linear_attention,
    mlp_kinds,
    qwen_mixture,
    routed,
    sparse_attention,
    windows,
)

# How each family's config becomes a model. A new family of known layer kinds is one more function here.
#
# A default is that of the family's config class in transformers. It is given only where real files leave the key out.


Reader = Callable[[HfConfig], Keywords]
FAMILIES: dict[str, Reader] = {}


def family(*model_types: str) -> Callable[[Reader], Reader]:
    """Returns a decorator that makes a function the reader of configs with one of these `model_type`s."""

    def register(reader: Reader) -> Reader:
        FAMILIES.update(dict.fromkeys(model_types, reader))
        return reader

    return register


@family("llama", "granite")
def _llama(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=32000)
    return decoder(config) | biases(config) | {"mlp_bias": config.switch("mlp_bias")}


@family("llama4", "llama4_text")
def _llama4(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=202048, num_key_value_heads=8, head_dim=128, attention_chunk_size=8192)
    config.defaults(num_local_experts=16, num_experts_per_tok=1)
    config.skip("use_qk_norm")  # a norm with no parameters
    chunk = config.count("attention_chunk_size", 0)
    unstated = config.by_layer("no_rope_layers", {1: "chunk", 0: "full"})
    unstated = unstated or config.every(config.count("no_rope_layer_interval", 4), "full", "chunk")
    kinds = attention_kinds(config, unstated if chunk else ["full"], "chunk")
    attention = biases(config) | {"chunk": chunk, "attention_pattern": write_pattern(kinds)}

    mlps = config.every(config.count("interleave_moe_layer_step", 1), "experts", "dense")
    if config.values.get("moe_layers") is not None:
        listed = config.items("moe_layers")
        mlps = ["experts" if number in listed else "dense" for number in range(config.layers)]
    widths = {"d_ff": config.count("intermediate_size_mlp", 16384), "shared_experts": 1}
    mixture = routed(config, "num_local_experts", "intermediate_size") | mlp_kinds(mlps) | widths
    return decoder(config) | attention | mixture


@family("smollm3")
def _smollm3(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=128256, num_key_value_heads=4, tie_word_embeddings=True)
    kinds = config.by_layer("no_rope_layers", {1: "full", 0: "window"})
    kinds = kinds or config.every(config.count("no_rope_layer_interval", 4), "window", "full")
    return _llama(config) | windows(config, kinds if config.switch("use_sliding_window") else [])


@family("mistral", "ministral")
def _mistral(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=32000, num_key_value_heads=8, sliding_window=4096)
    return decoder(config) | windows(config, ["window"] * config.layers)


@family("mixtral")
def _mixtral(config: HfConfig) -> Keywords:
    config.defaults(sliding_window=None, num_local_experts=8, num_experts_per_tok=2)
    return _mistral(config) | routed(config, "num_local_experts", "intermediate_size") | {"d_ff": 0}


@family("ministral3")
def _ministral3(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=131072, head_dim=128, sliding_window=None)
    return _mistral(config)


@family("mistral4")
def _mistral4(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=131072, q_lora_rank=1024, kv_lora_rank=256, qk_nope_head_dim=64)
    config.defaults(first_k_dense_replace=0, num_experts_per_tok=4)
    return _deepseek_v3(config)


@family("granitemoe")
def _granite_moe(config: HfConfig) -> Keywords:
    config.defaults(num_local_experts=8, num_experts_per_tok=2)
    return _llama(config) | routed(config, "num_local_experts", "intermediate_size") | {"d_ff": 0}


@family("hy_v3")
def _hy_v3(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=120832, num_key_value_heads=8, head_dim=128, num_experts_per_tok=8)
    unstated = ["dense", *["experts"] * (config.layers - 1)]
    kinds = config.by_layer("mlp_layer_types", {"dense": "dense", "sparse": "experts"}) or unstated
    config.expect("first_k_dense_replace", kinds.count("dense"))
    mixture = routed(config, "num_experts", "moe_intermediate_size") | mlp_kinds(kinds)
    return _llama(config) | mixture | {"shared_experts": config.count("num_shared_experts", 1), "qk_norm": "head"}


@family("qwen2")
def _qwen2(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=151936, num_key_value_heads=32, sliding_window=4096)
    first = config.count("max_window_layers", 28)
    kinds = ["full" if number < first else "window" for number in range(config.layers)]
    window = windows(config, kinds)
    window = window if config.switch("use_sliding_window") else {}
    return decoder(config) | window | {"qkv_bias": config.switch("qkv_bias", True)}


@family("qwen2_moe")
def _qwen2_moe(config: HfConfig) -> Keywords:
    config.defaults(num_key_value_heads=16, intermediate_size=5632, num_experts_per_tok=4)
    config.expect("use_sliding_window", False)
    return _qwen2(config) | qwen_mixture(config) | gated_shared_expert(config, 5632)


@family("qwen3", "qwen3_vl", "qwen3_vl_text")
def _qwen3(config: HfConfig) -> Keywords:
    config.defaults(head_dim=128)
    config.expect("qkv_bias", False)
    config.expect("use_qk_norm", True)
    return _qwen2(config) | biases(config) | {"qk_norm": "head"}


@family("qwen3_moe", "qwen3_vl_moe", "qwen3_vl_moe_text")
def _qwen3_moe(config: HfConfig) -> Keywords:
    config.defaults(head_dim=None, num_key_value_heads=4, intermediate_size=6144, num_experts_per_tok=8)
    return _qwen3(config) | qwen_mixture(config)


@family("qwen3_5", "qwen3_5_text")
def _qwen3_5(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=248320, head_dim=256, num_key_value_heads=4)
    gated = {"qk_norm": "head", "attention_gate": config.switch("attn_output_gate", True)}
    config.expect("use_sliding_window", False)
    return decoder(config) | biases(config) | gated | linear_attention(config)


@family("qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
def _qwen3_5_moe(config: HfConfig) -> Keywords:
    if config.values["model_type"] == "qwen3_next":
        config.defaults(vocab_size=151936, num_experts_per_tok=10)
    config.defaults(num_key_value_heads=2, intermediate_size=5632, num_experts_per_tok=8)
    return _qwen3_5(config) | qwen_mixture(config) | gated_shared_expert(config, 512)


@family("deepseek_v2")
def _deepseek_v2(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=102400, n_shared_experts=2)
    return decoder(config) | biases(config) | deepseek_mixture(config) | latent_attention(config)


@family("deepseek_v3", "kimi_k2")
def _deepseek_v3(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=129280, n_shared_experts=1, first_k_dense_replace=3, num_experts_per_tok=8)
    return _deepseek_v2(config)


@family("deepseek_v32")
def _deepseek_v32(config: HfConfig) -> Keywords:
    return _deepseek_v3(config) | sparse_attention(config)


@family("glm4_moe")
def _glm4_moe(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=151552, num_key_value_heads=8, num_experts_per_tok=8)
    config.defaults(n_shared_experts=1, first_k_dense_replace=1)
    qk_norm = "head" if config.switch("use_qk_norm") else "none"
    attention = {"qkv_bias": config.switch("attention_bias"), "qk_norm": qk_norm}
    return decoder(config) | deepseek_mixture(config) | attention


@family("glm4_moe_lite")
def _glm4_moe_lite(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=154880, q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256)
    config.defaults(first_k_dense_replace=1, num_experts_per_tok=4)
    return _deepseek_v3(config)


@family("glm_moe_dsa")
def _glm_moe_dsa(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=154880, q_lora_rank=2048, qk_nope_head_dim=192, v_head_dim=256, index_n_heads=32)
    return _deepseek_v32(config)


@family("gemma")
def _gemma(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=256000, num_key_value_heads=16, head_dim=256, tie_word_embeddings=True)
    config.expect("use_bidirectional_attention", False)
    return decoder(config) | biases(config)


@family("gemma2")
def _gemma2(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=256000, hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, head_dim=256)
    config.defaults(num_attention_heads=8, num_key_value_heads=4, sliding_window=4096, tie_word_embeddings=True)
    kinds = config.every(config.count("sliding_window_pattern", 2), "full", "window")
    return decoder(config) | biases(config) | windows(config, kinds) | {"norm_at": "both"}


@family("gemma3", "gemma3_text")
def _gemma3(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=262208, sliding_window_pattern=6)
    config.expect("use_bidirectional_attention", False, "vision")
    return _gemma2(config) | {"qk_norm": "head"}


@family("gemma4", "gemma4_text")
def _gemma4(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=262144, num_hidden_layers=30, sliding_window=512, hidden_size_per_layer_input=256)
    config.expect("hidden_size_per_layer_input", 0)
    kinds = attention_kinds(config, config.every(6, "full", "window"), "window")
    kinds[-1] = "full"  # transformers makes it so, whatever the list says
    attention = {"attention_pattern": write_pattern(kinds)} | full_layer_heads(config, kinds)
    dense = _gemma3(config) | attention
    if not config.switch("enable_moe_block"):
        config.skip("num_experts", "moe_intermediate_size")
        return dense
    # Its dense MLP runs beside the experts, which makes it a shared expert.
    beside = {"shared_experts": 1, "d_ff_shared": dense["d_ff"], "d_ff": 0, "mixture_norms": True}
    return dense | routed(config, "num_experts", "moe_intermediate_size", "top_k_experts") | beside


@family("gpt_neox")
def _gpt_neox(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=50432)
    return decoder(config) | biases(config, True) | {"gated": False, "mlp_bias": True, "norm": "layer"}


@family("gpt2")
def _gpt2(config: HfConfig) -> Keywords:
    width = config.count("n_embd", 768)
    config.defaults(hidden_size=width, intermediate_size=config.count("n_inner", 4 * width), vocab_size=50257)
    config.defaults(num_hidden_layers=config.count("n_layer", 12), num_attention_heads=config.count("n_head", 12))
    config.defaults(tie_word_embeddings=True)
    return _gpt_neox(config) | {"positions": config.count("n_positions", 1024)}


@family("gpt_oss")
def _gpt_oss(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=201088, head_dim=64, num_key_value_heads=8, sliding_window=128, num_local_experts=128)
    config.defaults(num_experts_per_tok=config.count("experts_per_token", 4))
    experts = routed(config, "num_local_experts", "intermediate_size") | {"d_ff": 0, "mlp_bias": True}
    window = windows(config, config.every(2, "full", "window"))
    return decoder(config) | biases(config, True) | window | experts | {"sinks": True}


@family("minimax_m2")
def _minimax_m2(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=200064, head_dim=128, num_local_experts=256, num_experts_per_tok=8)
    config.expect("qk_norm_type", "per_layer")
    config.by_layer("attn_type_list", {1: "full"})
    return _mixtral(config) | {"qk_norm": "full" if config.switch("use_qk_norm", True) else "none"}


@family("olmo2")
def _olmo2(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=50304)
    return decoder(config) | biases(config) | {"qk_norm": "full", "norm_at": "post"}


@family("olmo3")
def _olmo3(config: HfConfig) -> Keywords:
    config.defaults(sliding_window=4096)
    return _olmo2(config) | windows(config, config.every(4, "full", "window"))


@family("olmoe")
def _olmoe(config: HfConfig) -> Keywords:
    config.defaults(num_experts=64, num_experts_per_tok=8)
    return _olmo2(config) | routed(config, "num_experts", "intermediate_size") | {"d_ff": 0, "norm_at": "pre"}


@family("phi3")
def _phi3(config: HfConfig) -> Keywords:
    config.defaults(vocab_size=32064)
    return decoder(config) | windows(config, ["window"] * config.layers)


__all__ = ["FAMILIES", "download_config", "from_config"]

_UNKNOWN_LAYERS = {
    "kimi_linear": "Kimi Delta Attention",
    "deepseek_v4": "compressed attention and hyper-connections",
    "qwen4": "hyper-connections and an indexer over blocks",
    "qwen4_moe": "hyper-connections and an indexer over blocks",
}
_NOT_DECODERS = {
    "an encoder-decoder": ("t5", "mt5", "umt5", "bart", "mbart", "marian", "pegasus", "whisper"),
    "an encoder": ("bert", "roberta", "xlm-roberta", "distilbert", "deberta-v2", "modernbert", "vit"),
    "a state-space or recurrent model": (
        *("mamba", "mamba2", "falcon_mamba", "jamba", "rwkv", "recurrent_gemma"),
        *("nemotron_h", "falcon_h1", "granitemoehybrid", "bamba", "zamba", "zamba2"),
    ),
}


def from_config(values: Any, source: str) -> Keywords:
    """Returns the dimensions of the text model in a parsed config. `source` names the file in errors."""
    if not isinstance(values, dict) or not isinstance(family := values.get("model_type"), str):
        raise InputError(f"{source} has no 'model_type'. Give a Hugging Face config.json, or the dimensions directly.")
    if isinstance(text := values.get("text_config"), dict):
        outer = {
            key: values[key] for key in ("model_type", "tie_word_embeddings", "quantization_config") if key in values
        }
        return from_config(outer | text, source)
    kinds = [kind for kind, families in _NOT_DECODERS.items() if family in families]
    if kinds or values.get("is_encoder_decoder"):
        raise InputError(
            f"{source} is {family!r}, {kinds[0] if kinds else 'an encoder-decoder'}; --model takes decoder-only "
            "transformers. Pass this model's own JAX step to meshlens.analyze instead."
        )
    if part := _UNKNOWN_LAYERS.get(family.removesuffix("_text")):
        raise InputError(
            f"{source} is of the family {family!r}, which has {part}. meshlens has no such layer. Pass its own "
            "JAX step to meshlens.analyze, or its training script to `meshlens run`."
        )
    if family not in FAMILIES:  # a family with a similar name can have quite another shape, so none is suggested
        raise InputError(
            f"{source} is of the family {family[:80]!r}, which meshlens cannot read. Give the dimensions directly, as "
            "--model=layers=32,d_model=4096,heads=32,d_ff=14336,vocab=128256, and check the parameter count. "
            f"It reads {', '.join(sorted(name for name in FAMILIES if not name.endswith('_text')))}."
        )
    config = HfConfig(values, source)
    dimensions = FAMILIES[family](config)
    config.check_nothing_is_ignored()
    return dimensions | {"released_dtype": _released_dtype(values.get("quantization_config"))}


def _released_dtype(quantization: Any) -> str:
    if not isinstance(quantization, dict):
        return ""
    method, bits = str(quantization.get("quant_method")), quantization.get("bits")
    return "fp8" if "fp8" in method else "fp4" if "fp4" in method else f"int{bits}" if bits in (4, 8) else ""


def download_config(repository: str) -> Path:
    """Returns the path of a Hugging Face repository's `config.json`, which is the only file that is fetched."""
    from huggingface_hub import constants, errors, hf_hub_download

    local = "or download its config.json and give that path"
    try:
        return Path(hf_hub_download(repository, "config.json"))
    except errors.GatedRepoError:
        raise InputError(
            f"{repository} is gated. Accept its terms on huggingface.co and run `hf auth login`, {local}."
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{repository} is neither a file here nor a repository that Hugging Face shows you. Check the spelling, "
            f"run `hf auth login` if it is private, {local}."
        ) from None
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.OfflineModeIsEnabled) or constants.HF_HUB_OFFLINE:
            problem = f"HF_HUB_OFFLINE is set, and the config of {repository} is not in the cache. Unset it"
        elif status == 404:
            problem = f"{repository} has no config.json, as with an adapter or a GGUF file. Name its base model"
        elif status in (401, 403):
            problem = f"Hugging Face refused access to {repository} ({status}). Check your token with `hf auth whoami`"
        elif status:
            problem = f"Hugging Face answered {status} for {repository}. Try again later"
        else:
            problem = f"Could not reach Hugging Face for {repository} ({type(cause).__name__}). Check your connection"
        raise InputError(f"{problem}, {local}.") from None
