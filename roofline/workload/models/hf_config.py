"""Reads groups of dimensions from a Hugging Face `config.json`. No code that it names is run."""

from typing import Any

from ...errors import InputError
from .dimensions import MAX_LAYERS, spread_windows, write_pattern

# Keys that change a model's shape. A family that does not read one refuses it, since a variant that comes with its
# own code would otherwise be priced as the plain model.
_SHAPE_KEYS = (
    *("num_experts", "num_local_experts", "n_routed_experts", "n_shared_experts", "num_shared_experts"),
    *("moe_intermediate_size", "shared_intermediate_size", "shared_expert_intermediate_size", "moe_layers"),
    *("first_k_dense_replace", "mlp_only_layers", "mlp_layer_types", "mlp_bias", "attention_bias", "qkv_bias"),
    *("kv_lora_rank", "q_lora_rank", "index_topk", "attention_chunk_size", "attn_output_gate", "use_qk_norm"),
    *("linear_num_value_heads", "full_attention_interval", "hybrid_override_pattern", "attn_type_list"),
    *("num_kv_shared_layers", "hidden_size_per_layer_input", "per_layer_config", "block_configs"),
    *("cross_attention_layers", "add_cross_attention", "multi_query"),
)


class HfConfig:
    """A config over its family's unstated defaults. Each value's type is checked as it is read."""

    def __init__(self, values: dict[str, Any], source: str) -> None:
        self.stated = self.values = values
        self.source = source
        self._read_keys: set[str] = set()

    def defaults(self, **unstated: Any) -> None:
        """Gives values to keys that have none yet."""
        self.values = unstated | self.values

    def read(self, key: str, kind: type, fallback: Any, wanted: str) -> Any:
        """Returns a value of the type `kind`, which `wanted` names in an error. With no `fallback` it is required."""
        self._read_keys.add(key)
        value: Any = self.values.get(key)
        if value is None and fallback is None:
            raise InputError(f"{self.source} lacks {key!r}. Add it, or give the model's whole config.json.")
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is not None and (type(value) is not kind or (isinstance(value, int) and value < 0)):
            raise InputError(f"In {self.source}, {key!r} must be {wanted}, not {str(value)[:40]!r}.")
        return fallback if value is None else value

    def count(self, key: str, fallback: int | None = None) -> int:
        """Returns a whole number."""
        return self.read(key, int, fallback, "a whole number")

    def switch(self, key: str, fallback: bool = False) -> bool:
        """Returns true or false."""
        return self.read(key, bool, fallback, "true or false")

    def items(self, key: str) -> list[Any]:
        """Returns a list, which is empty if the key is missing."""
        return self.read(key, list, [], "a list")

    @property
    def layers(self) -> int:
        """The number of layers."""
        layers = self.count("num_hidden_layers")
        if not 1 <= layers <= MAX_LAYERS:
            raise InputError(f"The model's layers must be from 1 to {MAX_LAYERS:,}, not {layers:,}.")
        return layers

    def by_layer(self, key: str, meanings: dict[Any, str]) -> list[str]:
        """Returns what a list with an entry for each layer says of each, or nothing if the key is missing."""
        entries = self.items(key)[: self.layers]
        if 0 < len(entries) < self.layers:
            raise InputError(f"In {self.source}, {key!r} lists {len(entries)} of {self.layers} layers. List them all.")
        for entry in entries:
            if not isinstance(entry, str | int) or entry not in meanings:
                raise self.refusal(f"{str(entry)[:40]!r} in {key!r}")
        return [meanings[entry] for entry in entries]

    def every(self, interval: int, kind: str, others: str) -> list[str]:
        """Returns the layers' kinds when the last of each `interval` layers is of `kind`."""
        return [others if (number + 1) % max(interval, 1) else kind for number in range(self.layers)]

    def skip(self, *keys: str) -> None:
        """Accepts keys that change nothing in this family."""
        self._read_keys.update(keys)

    def expect(self, key: str, *usual: Any) -> None:
        """Refuses a key that has any but its usual values."""
        self.skip(key)
        if self.values.get(key) not in (None, *usual):
            raise self.refusal(f"{key!r} set to {str(self.values[key])[:40]}")

    def check_nothing_is_ignored(self) -> None:
        """Refuses a key that changes the shape, if the family has not read it."""
        for key in _SHAPE_KEYS:
            if self.stated.get(key) and key not in self._read_keys:
                raise self.refusal(f"{key!r} set to {str(self.stated[key])[:40]}")
        if "layer_types" not in self._read_keys:
            self.by_layer("layer_types", {"full_attention": "full"})

    def refusal(self, what: str) -> InputError:
        """Returns the error for something that the config has and no kind of layer describes."""
        return InputError(
            f"{self.source} has {what}, which meshlens cannot describe in a {self.values['model_type']} model. "
            "Give the nearest dimensions directly, as --model=layers=32,d_model=4096,heads=32,d_ff=14336,vocab=128256."
        )


Keywords = dict[str, Any]  # of a `Model`

_ATTENTION_TYPES = {
    "full_attention": "full",
    "sliding_attention": "window",
    "chunked_attention": "chunk",
    "linear_attention": "linear",
    "indexed_attention": "sparse",
    "deepseek_sparse_attention": "sparse",
}


def decoder(config: HfConfig) -> Keywords:
    """Returns the widths that every family has."""
    heads = config.count("num_attention_heads")
    return {
        "layers": config.layers,
        "d_model": config.count("hidden_size"),
        "d_ff": config.count("intermediate_size"),
        "heads": heads,
        "kv_heads": config.count("num_key_value_heads", heads),
        "head_dim": config.count("head_dim", config.count("hidden_size") // max(heads, 1)),
        "vocab": config.count("vocab_size"),
        "tied": config.switch("tie_word_embeddings"),
    }


def biases(config: HfConfig, unstated: bool = False) -> Keywords:
    """Returns whether attention's projections have biases."""
    return dict.fromkeys(("qkv_bias", "out_bias"), config.switch("attention_bias", unstated))


def attention_kinds(config: HfConfig, unstated: list[str], *allowed: str) -> list[str]:
    """Returns each layer's kind of attention, which is `full` or one of `allowed`."""
    meanings = {name: kind for name, kind in _ATTENTION_TYPES.items() if kind in ("full", *allowed)}
    return config.by_layer("layer_types", meanings) or unstated


def windows(config: HfConfig, unstated: list[str]) -> Keywords:
    """Returns the sliding window and the layers that use it."""
    kinds, window = attention_kinds(config, unstated, "window"), config.count("sliding_window", 0)
    if not window or "window" not in kinds:
        return {}
    if tuple(kinds) == spread_windows(config.layers, kinds.count("window")):
        return {"window": window, "window_layers": kinds.count("window")}
    return {"window": window, "attention_pattern": write_pattern(kinds)}


def full_layer_heads(config: HfConfig, kinds: list[str]) -> Keywords:
    """Returns the heads of Gemma 4's full layers, which newer releases of transformers save layer by layer."""
    shares = config.switch("attention_k_eq_v")
    heads = {"head_dim": config.count("global_head_dim", 512)}
    heads["num_key_value_heads"] = config.count("num_global_key_value_heads", 0) * shares
    if "per_layer_config" in config.values:
        by_layer = config.read("per_layer_config", dict, {}, "a table of layers")
        by_layer = {str(number).lstrip("0"): changes for number, changes in by_layer.items()}
        heads = by_layer.get(str(config.layers - 1).lstrip("0"), {})
        alike = {str(number).lstrip("0"): heads for number, kind in enumerate(kinds) if kind == "full" and heads}
        if by_layer != alike or not isinstance(heads, dict) or set(heads) - {"head_dim", "num_key_value_heads"}:
            raise config.refusal("a 'per_layer_config' that changes more than the full layers' heads")
    full = HfConfig(heads, config.source)
    widths = {"full_head_dim": full.count("head_dim", 0), "full_kv_heads": full.count("num_key_value_heads", 0)}
    return widths | {"full_keys_as_values": shares}


def linear_attention(config: HfConfig) -> Keywords:
    """Returns the dimensions of gated linear attention, and the layers that use it."""
    unstated = config.every(config.count("full_attention_interval", 4), "full", "linear")
    return {
        "attention_pattern": write_pattern(attention_kinds(config, unstated, "linear")),
        "linear_heads": config.count("linear_num_value_heads", 32),
        "linear_dim": config.count("linear_value_head_dim", 128),
        "linear_key_heads": config.count("linear_num_key_heads", 16),
        "linear_key_dim": config.count("linear_key_head_dim", 128),
        "linear_conv": config.count("linear_conv_kernel_dim", 4),
    }


def latent_attention(config: HfConfig) -> Keywords:
    """Returns the dimensions of latent attention."""
    config.defaults(q_lora_rank=1536)
    head_dim, nope_dim = config.count("v_head_dim", 128), config.count("qk_nope_head_dim", 128)
    return {
        "head_dim": head_dim,
        "kv_heads": config.count("num_attention_heads"),
        "q_lora_rank": config.count("q_lora_rank", 0),
        "kv_lora_rank": config.count("kv_lora_rank", 512),
        "rope_dim": config.count("qk_rope_head_dim", 64),
        "nope_dim": 0 if nope_dim == head_dim else nope_dim,
    }


def sparse_attention(config: HfConfig) -> Keywords:
    """Returns the dimensions of the indexer. Layers that borrow another's choice of keys are refused."""
    config.by_layer("indexer_types", {"full": "full"})
    config.expect("index_topk_freq", 1)
    config.expect("index_topk_pattern", "F" * config.layers)
    return {
        "attention_pattern": write_pattern(attention_kinds(config, ["sparse"], "sparse")),
        "index_heads": config.count("index_n_heads", 64),
        "index_dim": config.count("index_head_dim", 128),
        "index_top_k": config.count("index_topk", 2048),
    }


def routed(config: HfConfig, experts: str, width: str, top_k: str = "num_experts_per_tok") -> Keywords:
    """Returns the dimensions of the routed experts, given the family's keys for them."""
    # Releases of transformers save the number of experts under any of these names.
    names = (experts, "num_local_experts", "num_experts")
    stated = [config.count(name) for name in names if config.stated.get(name) is not None]
    return {
        "experts": stated[0] if stated else config.count(experts),
        "top_k": config.count(top_k),
        "d_ff_expert": config.count(width),
    }


def mlp_kinds(kinds: list[str]) -> Keywords:
    """Returns the keyword that says which layers have experts."""
    dense = kinds.count("dense")
    return {"mlp_pattern": write_pattern(kinds)} if "experts" in kinds[:dense] else {"dense_layers": dense}


def deepseek_mixture(config: HfConfig) -> Keywords:
    """Returns a mixture with shared experts and leading dense layers, as DeepSeek states it."""
    first, every = config.count("first_k_dense_replace", 0), max(config.count("moe_layer_freq", 1), 1)
    unstated = ["dense" if number < first or number % every else "experts" for number in range(config.layers)]
    kinds = config.by_layer("mlp_layer_types", {"dense": "dense", "sparse": "experts"}) or unstated
    shared = {"shared_experts": config.count("n_shared_experts", 0)}
    return routed(config, "n_routed_experts", "moe_intermediate_size") | shared | mlp_kinds(kinds)


def qwen_mixture(config: HfConfig) -> Keywords:
    """Returns a mixture that may skip layers, as Qwen states it."""
    kinds = config.every(config.count("decoder_sparse_step", 1), "experts", "dense")
    kept_dense = config.items("mlp_only_layers")
    kinds = ["dense" if number in kept_dense else kind for number, kind in enumerate(kinds)]
    return routed(config, "num_experts", "moe_intermediate_size") | mlp_kinds(kinds)


def gated_shared_expert(config: HfConfig, unstated_width: int) -> Keywords:
    """Returns Qwen's shared expert, which has a width and a gate of its own."""
    width = config.count("shared_expert_intermediate_size", unstated_width)
    return {"shared_experts": min(width, 1), "d_ff_shared": width, "shared_gate": True}
