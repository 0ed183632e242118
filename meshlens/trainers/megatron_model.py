"""A model and its pipeline stages as Megatron's flags give them."""

import ast
import operator
import re
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

from meshlens.roofline.errors import InputError
from meshlens.roofline.units import parse_count
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models.dimensions import MAX_LAYERS
from meshlens.roofline.workload.models.load import build_model
from meshlens.roofline.workload.models.shape import Model
from meshlens.roofline.workload.schedules import ceil_div

from .settings import Settings, text_of
from .trainer import differences, known_models, recognized, unset_dimensions

MAX_CHARACTERS = 4 * MAX_LAYERS
_REPEATS = (re.compile(r"\(([^()]+)\)\*(\d{1,4})"), re.compile(r"(.)\*(\d{1,4})"))
_UNEVEN_ENDS = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
_COUNTED_AS_LAYERS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
_LAYOUT, _CHUNK = "pipeline_model_parallel_layout", "num_layers_per_virtual_pipeline_stage"
_VIRTUAL = "num_virtual_stages_per_pipeline_rank"


def read_attention(settings: Settings, key: str, layers: int, kind: str) -> str:
    """Returns an `attention_pattern`. A number N makes every Nth layer a full one, and a list marks the others."""
    nth = _frequency(settings, key, layers) or layers + 1
    return _pattern([layer % nth for layer in range(1, layers + 1)] if isinstance(nth, int) else nth, kind, "full")


def read_mixture(settings: Settings, layers: int) -> str:
    """Returns an `mlp_pattern`. A number N gives experts to every Nth layer from the first, and a list marks them."""
    nth = _frequency(settings, "moe_layer_freq", layers) or 1
    return _pattern([layer % nth == 0 for layer in range(layers)] if isinstance(nth, int) else nth, "experts", "dense")


def layer_list(kinds: tuple[str, ...], kind: str) -> str:
    """Returns the expression that marks the layers of one kind, such as `[1,0]*12` or `[0]*3+[1]*58`."""
    marks = [str(int(name == kind)) for name in kinds]
    runs = [f"[{mark}]*{len(list(run))}" for mark, run in groupby(marks)]
    period = next(size for size in range(1, len(marks) + 1) if marks[:size] * (len(marks) // size) == marks)
    return min("+".join(runs), f"[{','.join(marks[:period])}]*{len(marks) // period}", key=len)


def _pattern(marks: list[Any], kind: str, other: str) -> str:
    return "+".join(f"{kind if marked else other}*{len(list(run))}" for marked, run in groupby(marks, bool))


def _frequency(settings: Settings, key: str, layers: int) -> int | list[int]:
    """Megatron gives this text to Python's `eval`. We work out its sums and products, and nothing else."""
    text = settings.text(key, "0")
    try:
        value = _evaluate(ast.parse(text[:MAX_CHARACTERS], mode="eval").body)
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        value = []
    if isinstance(value, list) and len(value) != layers:
        raise InputError(
            f"{settings.spell(key)} must be a number, or a 0 or 1 for each of the {layers} layers as in [0]*3+[1]*58, "
            f"not {text[:60]!r}."
        )
    return value


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int(number)) if number <= MAX_LAYERS:
            return number
        case ast.List(elts=items):
            return [int(_evaluate(item)) for item in items]
        case ast.BinOp(left=left, op=ast.Add() | ast.Mult() as sign, right=right):
            first, second = _evaluate(left), _evaluate(right)
            combine = operator.add if isinstance(sign, ast.Add) else operator.mul
            if combine(*(len(side) if isinstance(side, list) else side for side in (first, second))) <= MAX_LAYERS:
                return combine(first, second)
    raise ValueError("not a list of layers")


def write_stages(layers: int, layout: Layout) -> dict[str, object]:
    """Returns the flags that spread the layers as the price does: spare room goes to the last stage, then the first."""
    pp, virtual = layout.pp, layout.virtual
    if layers % (pp * virtual) == 0:
        return {_CHUNK: layers // (pp * virtual)} if virtual > 1 else {}
    least, spare = divmod(layers, pp)
    held = [least + (rank in [*range(1, pp - 1), 0][:spare]) for rank in range(pp)]
    if virtual == 1 and len(set(held[1:-1])) <= 1:
        return dict(zip(_UNEVEN_ENDS, (held[0], held[-1]), strict=True))
    # The embedding's chunk and the loss's are the ones to go short.
    order = {rank: range(virtual) if rank else reversed(range(virtual)) for rank in range(pp)}
    chunks = {
        (chunk, rank): held[rank] // virtual + (at < held[rank] % virtual)
        for rank in range(pp)
        for at, chunk in enumerate(order[rank])
    }
    stages = ["t" * count if count < 4 else f"t*{count}" for _, count in sorted(chunks.items())]
    stages[0], stages[-1] = "E" + stages[0], stages[-1] + "L"
    runs = [(stage, len(list(run))) for stage, run in groupby(stages)]
    return {_LAYOUT: "".join(f"({stage}|)*{count}" if count > 1 else f"{stage}|" for stage, count in runs)[:-1]}


def read_stages(settings: Settings, layers: int, pp: int) -> int:
    """Returns the layout's `virtual`, and names a flag that makes the fullest stage fuller than the price has it."""
    ends = [settings.count(key) for key in _UNEVEN_ENDS if key in settings]
    counted = layers + sum(map(settings.switch, _COUNTED_AS_LAYERS))
    virtual = settings.count(_VIRTUAL, 1)
    if _CHUNK in settings:
        virtual = max(counted // pp // settings.count(_CHUNK), 1)
    if _LAYOUT in settings:
        chunks = _chunks(settings.text(_LAYOUT), pp)
        virtual, fullest = len(chunks) // pp, max(sum(chunks[rank::pp]) for rank in range(pp))
    else:
        fullest = max([*ends, ceil_div(counted - sum(ends), max(pp - len(ends), 1))])
    if pp > 1 and fullest > ceil_div(layers, pp):
        for key in (key for key in (_LAYOUT, *_UNEVEN_ENDS, *_COUNTED_AS_LAYERS) if key in settings):
            settings.name(key, f"layers={ceil_div(layers, pp)} a stage")
    return virtual


def _chunks(text: str, pp: int) -> list[int]:
    """The layers in each chunk of a layout such as `Et*3|(tt|)*29,m|L`."""
    spelt = text.replace(",", "").replace("\\", "")[:MAX_CHARACTERS]
    for repeats in _REPEATS:
        if sum(len(part) * int(times) for part, times in repeats.findall(spelt)) <= MAX_CHARACTERS:
            spelt = repeats.sub(lambda match: match[1] * int(match[2]), spelt)
    chunks = [chunk.count("t") for chunk in spelt.split("|")]
    if not re.fullmatch(r"E[tm|]*L", spelt) or len(chunks) % pp:
        raise InputError(
            f"--pipeline-model-parallel-layout {text[:60]!r} is not a layout from E to L in a multiple of {pp} stages. "
            "In a script it needs quotes."
        )
    return chunks


Table = dict[str, tuple[str, int | None]]

# Our dimension and Megatron's key, with the key's default where it has a fixed one.
REQUIRED = {"layers": "num_layers", "d_model": "hidden_size", "heads": "num_attention_heads"}
LATENT: Table = {
    "q_lora_rank": ("q_lora_rank", 0),
    "kv_lora_rank": ("kv_lora_rank", 32),
    "head_dim": ("v_head_dim", 128),
    "nope_dim": ("qk_head_dim", 128),
    "rope_dim": ("qk_pos_emb_head_dim", 64),
}
VARIANTS: dict[str, Table] = {
    "gated_delta_net": {
        "linear_heads": ("linear_num_value_heads", 32),
        "linear_dim": ("linear_value_head_dim", 128),
        "linear_key_heads": ("linear_num_key_heads", 16),
        "linear_key_dim": ("linear_key_head_dim", 128),
        "linear_conv": ("linear_conv_kernel_dim", 4),
    },
    "dsa": {
        "index_heads": ("dsa_indexer_n_heads", None),
        "index_dim": ("dsa_indexer_head_dim", None),
        "index_top_k": ("dsa_indexer_topk", None),
    },
}
SWITCHES = {"gated": "swiglu", "attention_gate": "attention_output_gate", "shared_gate": "moe_shared_expert_gate"}
TOKENIZER_VOCABS = {"GPT2BPETokenizer": 50257, "Llama2Tokenizer": 32000}
_OTHER_KEYS = """
ffn_hidden_size kv_channels group_query_attention num_query_groups multi_latent_attention quick_geglu normalization
untie_embeddings_and_output_weights disable_bias_linear add_qkv_bias qk_layernorm softmax_type vocab_size
padded_vocab_size position_embedding_type use_rotary_position_embeddings max_position_embeddings window_size
window_attn_skip_freq experimental_attention_variant linear_attention_freq num_experts moe_ffn_hidden_size
no_rope_fusion moe_layer_freq moe_shared_expert_intermediate_size
"""
# Flags that only shape the model, or some other kind of model.
SHAPE_KEYS = (
    *REQUIRED.values(),
    *SWITCHES.values(),
    *(key for table in (LATENT, *VARIANTS.values()) for key, _ in table.values()),
    *_OTHER_KEYS.split(),
)


def read_model(settings: Settings) -> Model:
    """Returns the model that the flags build."""
    if missing := [settings.spell(key) for key in REQUIRED.values() if key not in settings]:
        raise InputError(f"It has no {' or '.join(missing)}. Add the model's flags, or give it with --model.")
    dimensions: dict[str, Any] = {ours: settings.count(key) for ours, key in REQUIRED.items()}
    if dimensions["layers"] > MAX_LAYERS:
        raise InputError(f"--num-layers is past the limit of {MAX_LAYERS:,}. Check it.")
    dimensions |= {ours: settings.switch(key) for ours, key in SWITCHES.items()}
    dimensions["gated"] |= settings.switch("quick_geglu")
    biased, width = not settings.switch("disable_bias_linear"), dimensions["d_model"]
    rotary = settings.switch("use_rotary_position_embeddings")
    learned = not rotary and settings.text("position_embedding_type", "learned_absolute") == "learned_absolute"
    dimensions |= {
        "d_ff": settings.count(
            "ffn_hidden_size", int(4 * width * 2 / 3 / 64) * 64 if dimensions["gated"] else 4 * width
        ),
        "tied": not settings.switch("untie_embeddings_and_output_weights"),
        "norm": settings.meaning("normalization", {"LayerNorm": "layer", "RMSNorm": "rms"}, "LayerNorm"),
        "qkv_bias": biased or settings.switch("add_qkv_bias"),
        "out_bias": biased,
        "mlp_bias": biased,
        "positions": settings.count("max_position_embeddings", 0) if learned else 0,
    }
    dimensions |= _attention(settings, dimensions["layers"]) | _mixture(settings, dimensions)
    return recognized(_with_vocabulary(settings, build_model(dimensions | {"vocab": 1})))


def _counts(settings: Settings, table: Table) -> dict[str, Any]:
    return {ours: settings.count(key, default, least=0) for ours, (key, default) in table.items()}


def _attention(settings: Settings, layers: int) -> dict[str, Any]:
    if settings.switch("multi_latent_attention"):
        found = _counts(settings, LATENT)
        found["nope_dim"] = 0 if found["nope_dim"] == found["head_dim"] else found["nope_dim"]
    else:
        found = {"qk_norm": "head" if settings.switch("qk_layernorm") else "none"}
        found |= {"head_dim": settings.count("kv_channels")} if "kv_channels" in settings else {}
        found |= {"kv_heads": settings.count("num_query_groups", 1)} if settings.switch("group_query_attention") else {}
    found["sinks"] = settings.text("softmax_type") == "learnable"
    if "experimental_attention_variant" in settings:
        found |= _counts(settings, settings.meaning("experimental_attention_variant", VARIANTS, ""))
    if "index_heads" in found:
        found["attention_pattern"] = "sparse"
    elif "linear_heads" in found:
        found["attention_pattern"] = read_attention(settings, "linear_attention_freq", layers, "linear")
    elif window := settings.items("window_size"):
        found["window"] = parse_count(window[0], "--window-size", zero=True) + 1  # the token itself too
        found["attention_pattern"] = read_attention(settings, "window_attn_skip_freq", layers, "window")
    return found


def _mixture(settings: Settings, dimensions: dict[str, Any]) -> dict[str, Any]:
    if not (experts := settings.count("num_experts", 0, least=0)):
        return {}
    layers, width = dimensions["layers"], settings.count("moe_ffn_hidden_size", dimensions["d_ff"])
    found: dict[str, Any] = {"experts": experts, "top_k": settings.count("moe_router_topk", 2), "d_ff_expert": width}
    if shared := settings.count("moe_shared_expert_intermediate_size", 0, least=0):
        found |= {"shared_experts": 1, "d_ff_shared": shared} if shared % width else {"shared_experts": shared // width}
    pattern = read_mixture(settings, layers)
    return found | ({"mlp_pattern": pattern} if "dense" in pattern else {"d_ff": 0})


def _with_vocabulary(settings: Settings, model: Model) -> Model:
    """Megatron usually takes the size from the tokenizer's files, which are not read."""
    for key in ("vocab_size", "padded_vocab_size"):
        if key in settings:
            return replace(model, vocab=settings.count(key))
    tokenizer = settings.text("tokenizer_type", "GPT2BPETokenizer" if "merge_file" in settings else "")
    if tokenizer in TOKENIZER_VOCABS:
        return replace(model, vocab=TOKENIZER_VOCABS[tokenizer])
    sizes = [known.vocab for known in known_models().values() if differences(model, known).keys() == {"vocab"}]
    if not sizes:
        raise InputError("The size of its vocabulary is in the tokenizer. Add --vocab-size to it, or give --model.")
    settings.name("vocab_size", f"vocab={max(sizes)}")
    return replace(model, vocab=max(sizes))


@lru_cache(maxsize=64)
def write_model(model: Model) -> tuple[dict[str, str], tuple[str, ...]]:
    """Returns the flags that build `model`, and the dimensions that they miss."""
    keys: dict[str, object] = {key: getattr(model, ours) for ours, key in (REQUIRED | SWITCHES).items()}
    keys |= {
        "ffn_hidden_size": model.d_ff or model.d_ff_expert,
        "vocab_size": model.vocab,
        "untie_embeddings_and_output_weights": not model.tied,
        "normalization": "RMSNorm" if model.norm == "rms" else "LayerNorm",
        "position_embedding_type": "learned_absolute" if model.positions else "rope",
        "max_position_embeddings": model.positions,
        "disable_bias_linear": not model.mlp_bias,
        "add_qkv_bias": model.qkv_bias and not model.mlp_bias,
    }
    keys |= _attention_keys(model) | (_mixture_keys(model) if model.experts else {})
    flags = {key: text_of(value) for key, value in keys.items() if value}
    # Megatron knows only the shared experts' total width, which `_mixture_keys` always writes.
    written = replace(read_model(Settings(flags)), shared_experts=model.shared_experts, d_ff_shared=model.d_ff_shared)
    return flags, unset_dimensions(model, written)


def _attention_keys(model: Model) -> dict[str, object]:
    keys: dict[str, object] = {"qk_layernorm": model.latent or model.qk_norm != "none"}
    keys["softmax_type"] = "learnable" if model.sinks else ""
    if model.latent:
        keys |= {"multi_latent_attention": True} | {key: getattr(model, ours) for ours, (key, _) in LATENT.items()}
        keys["qk_head_dim"] = model.nope_dim or model.head_dim
    else:
        grouped = model.kv_heads < model.heads
        keys |= {"kv_channels": model.head_dim, "group_query_attention": grouped}
        keys["num_query_groups"] = model.kv_heads if grouped else 0
    for variant, table in VARIANTS.items():
        if getattr(model, next(iter(table))):
            keys["experimental_attention_variant"] = variant
            keys |= {key: getattr(model, ours) for ours, (key, _) in table.items()}
    keys["no_rope_fusion"] = bool(model.index_heads)  # which sparse attention lacks
    if model.linear_heads:
        keys["linear_attention_freq"] = layer_list(model.attention_kinds, "linear")
    elif model.window_layers:
        keys["window_size"] = f"{model.window - 1},0"
        if model.window_layers < model.layers:
            keys["window_attn_skip_freq"] = layer_list(model.attention_kinds, "window")
    return keys


def _mixture_keys(model: Model) -> dict[str, object]:
    return {
        "num_experts": model.experts,
        "moe_router_topk": model.top_k,
        "moe_ffn_hidden_size": model.d_ff_expert,
        "moe_shared_expert_intermediate_size": model.shared_experts * (model.d_ff_shared or model.d_ff_expert),
        "moe_layer_freq": layer_list(model.mlp_kinds, "experts") if model.mlp_layers else "",
    }
