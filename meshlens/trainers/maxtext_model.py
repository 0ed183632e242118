"""The model and the job as MaxText's keys give them."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.models.shape import Model
from meshlens.roofline.workload.parameters import LORA_TARGETS

from .settings import Settings, inverse, text_of
from .trainer import Run, changed, known_models, recognized, shipped_models, unset_dimensions

# For each part of a model: our dimension, MaxText's key, and the key's value in base.yml.
_EVERY_MODEL = {
    "layers": ("base_num_decoder_layers", 16),
    "d_model": ("base_emb_dim", 2048),
    "heads": ("base_num_query_heads", 16),
    "kv_heads": ("base_num_kv_heads", 16),
    "head_dim": ("head_dim", 128),
    "vocab": ("vocab_size", 32000),
    "tied": ("logits_via_embedding", False),
}
_PARTS: dict[str, dict[str, tuple[str, int]]] = {
    "mlp_layers": {"d_ff": ("base_mlp_dim", 7168)},
    "positions": {"positions": ("trainable_position_size", 0)},
    "window": {"window": ("sliding_window_size", 0)},
    "chunk": {"chunk": ("chunk_attn_window_size", 0)},
    "experts": {
        "experts": ("num_experts", 1),
        "top_k": ("num_experts_per_tok", 1),
        "d_ff_expert": ("base_moe_mlp_dim", 0),
    },
    "shared_experts": {"shared_experts": ("shared_experts", 0)},
    "latent": {
        "dense_layers": ("first_num_dense_layers", 0),  # both come with the deepseek block
        "head_dim": ("v_head_dim", 128),
        "nope_dim": ("qk_nope_head_dim", 128),
        "rope_dim": ("qk_rope_head_dim", 64),
        "q_lora_rank": ("q_lora_rank", 0),
        "kv_lora_rank": ("kv_lora_rank", 512),
    },
    "index_heads": {
        "index_heads": ("indexer_n_heads", 64),
        "index_dim": ("indexer_head_dim", 128),
        "index_top_k": ("indexer_topk", 2048),
    },
    "linear_heads": {
        "linear_heads": ("gdn_num_value_heads", 32),
        "linear_dim": ("gdn_value_head_dim", 128),
        "linear_key_heads": ("gdn_num_key_heads", 16),
        "linear_key_dim": ("gdn_key_head_dim", 128),
        "linear_conv": ("gdn_conv_kernel_dim", 4),
    },
}
SHAPE_KEYS = frozenset(
    {
        "decoder_block",
        "mlp_activations",
        *(key for part in (_EVERY_MODEL, *_PARTS.values()) for key, _ in part.values()),
    }
)

# A model of each `decoder_block`, which gives what the block's code fixes: its norms, biases and kinds of layer.
BLOCKS = {
    "llama2": "llama2-7b",
    "default": "llama2-7b",
    "mistral": "llama2-7b",
    "gemma": "gemma-7b",
    "gemma2": "gemma2-9b",
    "gemma3": "gemma3-27b",
    "gpt3": "gpt3-175b",
    "gpt_oss": "gpt-oss-20b",
    "mixtral": "mixtral-8x7b",
    "deepseek": "deepseek-v3",
    "olmo3": "olmo3-32b",
    "qwen2": "qwen2.5-7b",
    "qwen3": "qwen3-8b",
    "qwen3_moe": "qwen3-30b-a3b",
    "qwen3_next": "qwen3-next-80b-a3b",
    "qwen3_5": "qwen3-next-80b-a3b",
    "llama4": "llama4-scout",
    "glm5": "deepseek-v3.2",
}
_DENSE_BLOCKS = {"qwen3-next-80b-a3b": "qwen3.5-9b"}  # the same without experts


def named_model(name: str) -> Model | None:
    """Returns the model that MaxText ships under a `model_name`."""
    return shipped_models("maxtext").get(re.sub("-(base|Instruct|pt|thinking-2507)$", "", name))


def read_model(settings: Settings) -> Model:
    """Returns the model that a configuration builds."""
    name = settings.text("model_name", "default")
    if base := named_model(name):
        return changed(base, _dimensions(settings, base, defaults=False))
    if name != "default" and "decoder_block" not in settings:
        raise InputError(f"{unknown('model_name', name, shipped_models('maxtext'))} Or give it with --model.")
    block = settings.meaning("decoder_block", BLOCKS, "llama2")
    if settings.switch("use_indexer"):
        block = "deepseek-v3.2"
    elif settings.count("num_experts", 1) == 1:
        block = _DENSE_BLOCKS.get(block, block)
    base = known_models()[block]
    model = changed(base, _dimensions(settings, base, defaults=True))
    return recognized(replace(model, name="custom" if name == "default" else name))


def _table(base: Model) -> dict[str, tuple[str, int]]:
    """The dimensions that keys can change in a model like `base`. The keys of parts that it lacks do nothing."""
    table = dict(_EVERY_MODEL)
    for part, keys in _PARTS.items():
        table |= keys if getattr(base, part) else {}
    return table


def _layers_in_block(base: Model) -> int:
    """MaxText counts a Gemma 2 layer with a window and the full one after it as one."""
    return 2 if base.name.startswith("gemma2") else 1


def _dimensions(settings: Settings, base: Model, *, defaults: bool) -> dict[str, Any]:
    dimensions: dict[str, Any] = {}
    for ours, (key, default) in _table(base).items():
        if key in settings or defaults:
            dimensions[ours] = settings.switch(key) if ours == "tied" else settings.count(key, default, least=0)
    if "layers" in dimensions:
        dimensions["layers"] *= _layers_in_block(base)
    if base.latent:
        _tidy_latent(dimensions, base)
    if "mlp_activations" in settings:
        dimensions["gated"] = len(settings.items("mlp_activations")) > 1
    return dimensions | _scaled(dimensions, base, settings.count("global_parameter_scale", 1))


def _tidy_latent(dimensions: dict[str, Any], base: Model) -> None:
    dimensions["kv_heads"] = dimensions.get("heads", base.heads)
    if dimensions.get("nope_dim") == dimensions.get("head_dim", base.head_dim):
        dimensions["nope_dim"] = 0


def _scaled(dimensions: dict[str, Any], base: Model, scale: int) -> dict[str, int]:
    """Each doubling of `global_parameter_scale` goes in turn to the heads and the MLP, the width, and the depth."""
    rounds, left = divmod(scale.bit_length() - 1, 3)
    doublings = dict.fromkeys(("heads", "kv_heads", "d_ff", "d_ff_expert"), rounds + (left > 0))
    doublings |= {"d_model": rounds + (left > 1), "layers": rounds}
    return {key: dimensions.get(key, getattr(base, key)) << times for key, times in doublings.items()}


@lru_cache(maxsize=64)
def write_model(model: Model) -> tuple[dict[str, str], tuple[str, ...]]:
    """Returns the keys that build `model` from the nearest one that MaxText ships, and the dimensions they miss."""
    changes = {name: _overrides(model, base) for name, base in shipped_models("maxtext").items()}
    attempts = []
    for name in sorted(changes, key=lambda name: len(changes[name])):
        keys = {"model_name": name} | ({"override_model_config": "true"} | changes[name] if changes[name] else {})
        with suppress(InputError):  # such as a model with no experts, made from a mixture
            attempts.append((keys, unset_dimensions(model, read_model(Settings(keys)))))
            if not attempts[-1][1]:
                break
    return min(attempts, key=lambda attempt: len(attempt[1]))


def _overrides(model: Model, base: Model) -> dict[str, str]:
    keys: dict[str, object] = {}
    for ours, (key, _) in _table(base).items():
        if getattr(model, ours) != getattr(base, ours):
            keys[key] = getattr(model, ours)
    if model.layers != base.layers:
        keys["base_num_decoder_layers"] = model.layers // _layers_in_block(base)
    if base.latent and model.head_dim != base.head_dim:
        keys["qk_nope_head_dim"] = model.nope_dim or model.head_dim
    if "base_moe_mlp_dim" in keys and not base.mlp_layers:  # MaxText wants the two equal where no layer is dense
        keys["base_mlp_dim"] = model.d_ff_expert
    if model.gated != base.gated:
        keys["mlp_activations"] = "[silu,linear]" if model.gated else "[gelu]"
    return {key: text_of(value) for key, value in keys.items()}


DTYPES = {"f32": "float32", "bf16": "bfloat16"}
OPTIMIZERS = {"adamw": "adamw", "sgd": "sgd", "muon": "muon"}
LORA_MODULES = {"q": "query", "k": "key", "v": "value", "out": "out", "gate": "wi_0", "up": "wi_1", "down": "wo"}
FROZEN_TYPES = {"bf16": "", "fp8": "fp8", "int8": "int8", "nf4": "nf4"}
MAX_SEGMENTS = 32  # Transformer Engine's attention needs a bound on the documents packed in a sequence
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def write_job(run: Run) -> dict[str, object]:
    """Returns the keys of a job, but for its model and its batch."""
    job = run.job
    keys: dict[str, object] = {"max_target_length": job.seq_len}
    keys["dtype"] = inverse(_PRECISIONS).get(job.precision, "bfloat16")
    keys |= _tpu_kernels(job) if run.on_tpus else _gpu_kernels(run)
    if job.optimizer != "adamw":
        keys["opt_type"] = OPTIMIZERS[job.optimizer]
    if job.lora:
        keys |= _adapters(job)
    elif job.master_dtype != "f32":
        keys["weight_dtype"] = DTYPES[job.master_dtype]
    if job.sums_dtype != "f32":
        keys["grad_dtype"] = DTYPES[job.sums_dtype]
    if job.dispatch == "einsum":
        keys |= {"sparse_matmul": False, "capacity_factor": job.capacity_factor}
    elif runs_every_expert(job):
        keys["sparse_matmul"] = False
    elif job.model.experts and job.ep_kernel == "all_gather":
        keys["use_ring_of_experts"] = True
    return keys


def runs_every_expert(job: Job) -> bool:
    """Says whether each expert has a slot for every token, as under MaxText's dense matmuls with no capacity."""
    return job.capacity_factor > 1 and job.capacity_factor == job.model.experts / job.model.top_k


def _gpu_kernels(run: Run) -> dict[str, object]:
    job, overlaps = run.job, run.overlaps_tp
    grouped = ""
    if job.model.experts and job.dispatch == "gather" and not runs_every_expert(job):
        # Megablox is for TPUs, XLA makes a plain ragged dot dense, and tokamax's kernel needs Hopper or later.
        recent = run.cluster.gpu.architecture in ("hopper", "blackwell")
        grouped = "use_tokamax_gmm" if recent else "use_te_grouped_gemm"
    one_gpu_each = overlaps or grouped == "use_te_grouped_gemm"  # Transformer Engine's demand of a process
    keys: dict[str, object] = {"hardware": "gpu_multiprocess" if one_gpu_each else "gpu", "attention": "dot_product"}
    if job.attention == "flash":
        keys |= {"attention": "cudnn_flash_te", "max_segments_per_seq": MAX_SEGMENTS}
    if job.precision == "fp8" and run.cluster.gpu.architecture == "cdna":
        keys["quantization"] = "nanoo_fp8"
    elif job.precision == "fp8" and job.model.experts:  # Transformer Engine has no einsum for the dense dispatch
        keys["quantization"] = "fp8"
    elif job.quantized:  # the recipes with delayed scaling refuse gradient accumulation
        schemes = {"fp8": "te_mxfp8" if job.fp8_scaling == "block" else "te_fp8_currentscaling", "fp4": "te_nvfp4"}
        keys["quantization"] = schemes.get(job.precision, "int8")
    if overlaps:
        keys = {"quantization": "te_no_quant"} | keys | {"te_comm_gemm_overlap": "full"}
    if job.model.experts:
        keys |= {"megablox": False} | ({grouped: True} if grouped else {})
    return keys


def _tpu_kernels(job: Job) -> dict[str, object]:
    fused = "autoselected" if job.lora else "flash"  # it places adapters by tracing one token, which `flash` refuses
    keys: dict[str, object] = {"hardware": "tpu", "attention": fused if job.attention == "flash" else "dot_product"}
    scheme = "fp8_full" if job.precision == "fp8" else job.precision
    return keys | ({"quantization": scheme, "use_qwix_quantization": True} if job.quantized else {})


def _adapters(job: Job) -> dict[str, object]:
    keys: dict[str, object] = {"weight_dtype": "bfloat16", "lora.enable_lora": True, "lora.lora_rank": job.lora}
    keys["lora.lora_alpha"] = job.lora  # with its default of 0 the adapters have no effect
    if job.lora_targets != LORA_TARGETS:
        keys["lora.lora_module_path"] = f"decoder/.*/({'|'.join(LORA_MODULES[target] for target in job.lora_targets)})"
    if job.frozen_dtype != "bf16":
        keys["lora.lora_weight_qtype"] = FROZEN_TYPES[job.frozen_dtype]
    return keys


def read_job(settings: Settings, model: Model, cluster: Cluster) -> dict[str, Any]:
    """Returns the keywords of a `Job`, but for its model, its batch and its length."""
    on_tpus = cluster.topology.kind == "torus"
    if ("gpu" if on_tpus else "tpu") in settings.text("hardware"):
        settings.name("hardware", f"cluster={cluster.name}")
    kernel = settings.text("attention", "autoselected")
    if kernel != "dot_product" and not on_tpus and not kernel.startswith("cudnn"):  # Pallas's kernel, not cuDNN's
        settings.name("attention", "attention=cudnn_flash_te")
    job: dict[str, Any] = {"attention": "naive" if kernel == "dot_product" else "flash"}
    job |= _precision(settings)
    job["optimizer"] = settings.meaning("opt_type", inverse(OPTIMIZERS) | {"adam_pax": "adamw"}, "adamw")
    if job["optimizer"] == "sgd":  # MaxText's has no momentum
        settings.name("opt_type", "optimizer=sgd")
    return job | _state(settings) | _dispatch(settings, model, on_tpus=on_tpus)


def _precision(settings: Settings) -> dict[str, str]:
    precision, scheme = settings.meaning("dtype", _PRECISIONS, "bfloat16"), settings.text("quantization")
    settings.skip("use_qwix_quantization")
    if "quantization" not in settings or scheme == "te_no_quant":
        return {"precision": precision}
    if not (found := re.search("int8|fp8(?!_weight)|fp4", scheme)):
        raise settings.refuse("quantization", "is neither int8, fp8 nor fp4")
    return {"precision": found[0]} | ({"fp8_scaling": "block"} if "mxfp8" in scheme else {})


def _state(settings: Settings) -> dict[str, Any]:
    """Optax keeps its moments in the weights' dtype, and only the first can have another."""
    weights = settings.meaning("weight_dtype", inverse(DTYPES) | {"float16": "bf16"}, "float32")
    gradients = settings.meaning("grad_dtype", inverse(DTYPES) | {"float16": "bf16"}, "float32")
    if settings.text("mu_dtype") not in ("", DTYPES[weights]):
        settings.name("mu_dtype", f"state_dtype={weights}")
    if not settings.switch("lora.enable_lora"):
        settings.skip("lora.lora_rank", "lora.lora_module_path", "lora.lora_weight_qtype")
        return {"master_dtype": weights, "state_dtype": weights, "grad_dtype": gradients}
    frozen = "lora.lora_weight_qtype" in settings and settings.meaning(
        "lora.lora_weight_qtype", inverse(FROZEN_TYPES), ""
    )
    if weights != "bf16" and not frozen:
        settings.name("weight_dtype", "frozen_dtype=bf16")
    modules = set(re.findall(r"\w+", settings.text("lora.lora_module_path")))
    targets = tuple(target for target in LORA_TARGETS if LORA_MODULES[target] in modules)
    if modules and not targets:
        settings.name("lora.lora_module_path", "lora_targets=all")
    adapters = {"lora": settings.count("lora.lora_rank"), "lora_targets": targets or LORA_TARGETS}
    return adapters | {"frozen_dtype": frozen or "bf16", "grad_dtype": gradients}


def _dispatch(settings: Settings, model: Model, *, on_tpus: bool) -> dict[str, Any]:
    """Only the dense dispatch has a capacity. With none, it sends every token to every expert."""
    sparse, capacity = settings.switch("sparse_matmul", default=True), settings.number("capacity_factor", 0)
    megablox, tokamax = settings.switch("megablox", default=True), settings.switch("use_tokamax_gmm")
    if not model.experts:
        return {}
    if sparse:
        if not (
            tokamax or settings.switch("use_te_grouped_gemm") or (megablox and on_tpus)
        ):  # the price is that of a grouped kernel
            settings.name("megablox", "use_tokamax_gmm=true")
        return {"ep_kernel": "all_gather"} if settings.switch("use_ring_of_experts") else {}
    if capacity:
        return {"dispatch": "einsum", "capacity_factor": capacity}
    return {"capacity_factor": model.experts / model.top_k}
