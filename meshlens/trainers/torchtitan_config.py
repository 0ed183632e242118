"""Reads a torchtitan run: the JSON that `--print-config` prints since 0.4, or a TOML file of 0.2 and its overrides."""

import json
import math
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.workload.layout import AXES, OUTPUTS
from meshlens.roofline.workload.models.dimensions import MAX_LAYERS, write_pattern
from meshlens.roofline.workload.models.shape import Model
from meshlens.roofline.workload.parameters import LORA_TARGETS
from meshlens.roofline.workload.schedules import ceil_div

from .command_line import Command, read_flags
from .settings import REST, Settings, inverse, is_unknown, read_config_text, read_toml, shown, text_of, unread
from .trainer import Given, ParsedConfig, known_models, offload_of, recognized, shipped_models

DEGREES = {
    "dp": "data_parallel_replicate_degree",
    "fsdp": "data_parallel_shard_degree",
    "tp": "tensor_parallel_degree",
    "pp": "pipeline_parallel_degree",
    "cp": "context_parallel_degree",
}
# Our schedule, and whether a rank holds several chunks.
SCHEDULES = {
    "1F1B": ("1f1b", False),
    "Interleaved1F1B": ("1f1b", True),
    "GPipe": ("gpipe", False),
    "LoopedBFS": ("gpipe", True),
    "InterleavedZeroBubble": ("zero_bubble", True),
}
# These fold two chunks into a V, and keep one copy of the weights, unlike our DualPipe.
_NEAREST_SCHEDULES = {"ZBVZeroBubble": ("zero_bubble", True), "DualPipeV": ("zero_bubble", True)}
USUAL_CHUNKS = 2  # of a rank, under a schedule with several
DTYPES = {"f32": "float32", "bf16": "bfloat16"}
BY_OPERATION = "qkv+attn+out+down"  # the nearest to the selective policy of 0.2: attention, and every second matmul
# The adapters of each projection, which is fused where it has several.
LORA_MODULES = {"wqkv": ("q", "k", "v"), "wo": ("out",), "w13": ("gate", "up"), "w2": ("down",)}

_PRINTED_START = re.compile(r'^\{\s*"__class__"', re.MULTILINE)
_LAYER_KEY = re.compile(r"model\.layers\.\{?([\d.,]+?)\}?\.([A-Za-z_].*)")
_NEGATED = re.compile(r"(?<=\.)no_(?=\w+$)")
_MOVED_DEGREES = re.compile(r"^(training|experimental)(?=\.(\w+_degree|pipeline_parallel_\w+)$)")  # in 2024
# Keys of TOML files, under the names that are read.
_RENAMED = {
    "parallelism.enable_async_tensor_parallel": "compile.enable_async_tensor_parallel",
    "experimental.enable_async_tensor_parallel": "compile.enable_async_tensor_parallel",
    "training.batch_size": "training.local_batch_size",
    "training.compile": "compile.enable",
    "training.dtype": "precision.dtype",
    "training.mixed_precision_param": "precision.param_dtype",
    "training.enable_cpu_offload": "parallelism.fsdp_enable_cpu_offloading",
}

# A model of each class, without and with experts, which gives what its code fixes: norms, biases and gates.
_CLASSES = {
    "Llama3Model": ("llama3-8b", ""),
    "Qwen3Model": ("qwen3-8b", "qwen3-30b-a3b"),
    "DeepSeekV3Model": ("", "deepseek-v3"),
    "GptOssModel": ("", "gpt-oss-20b"),
    "Qwen35Model": ("qwen3.5-27b", "qwen3.5-35b-a3b"),
}
# Our dimensions, and the keys of a layer that may give each. Those of a linear layer's attention start with `gdn`.
_DIMENSIONS = {
    "heads": ["attention.n_heads"],
    "kv_heads": ["attention.qkv_linear.n_kv_heads", "attention.n_kv_heads", "attention.n_heads"],
    "head_dim": ["attention.qkv_linear.head_dim", "attention.head_dim", "attention.v_head_dim"],
    "window": ["attention.inner_attention.sliding_window_size"],
    "q_lora_rank": ["attention.q_lora_rank"],
    "kv_lora_rank": ["attention.kv_lora_rank"],
    "rope_dim": ["attention.qk_rope_head_dim"],
    "nope_dim": ["attention.qk_nope_head_dim"],
    "linear_heads": ["gdn.n_heads"],
    "linear_dim": ["gdn.value_head_dim"],
    "linear_key_heads": ["gdn.n_key_heads"],
    "linear_key_dim": ["gdn.key_head_dim"],
    "linear_conv": ["gdn.conv_kernel_size"],
    "d_ff": ["feed_forward.w13.out_features"],
    "experts": ["feed_forward.num_experts"],
    "top_k": ["feed_forward.router.top_k"],
    "d_ff_expert": ["feed_forward.routed_experts.w13.out_features"],
    "d_ff_shared": ["feed_forward.shared_experts.w13.out_features"],
}


def from_file(path: Path) -> Settings:
    """Reads what `--print-config` printed, with or without the log lines before it, or else a TOML file."""
    text = read_config_text(path)
    if not (start := _PRINTED_START.search(text)):
        return Settings(_current(read_toml(path)))
    try:
        printed = json.JSONDecoder().raw_decode(text, start.start())[0]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Save all that --print-config prints.") from None
    return Settings(
        {key: text_of(value or "") if isinstance(value, dict) else text_of(value) for key, value in printed.items()}
    )


def from_command(command: Command) -> Settings:
    """Reads a command's `--section.key` arguments, over the TOML file that it names."""
    flags, others = read_flags(command.arguments)
    if recipe := flags.get("config", command.environment.get("CONFIG")):
        module = flags.get("module", command.environment.get("MODULE", "MODULE"))
        raise InputError(
            "Its settings are in a Python recipe, which meshlens never runs. Give it what torchtitan prints instead: "
            f"python -m torchtitan.train --module {shown(module)[:80]} --config {shown(recipe)[:80]} --print-config "
            "> run.json"
        )
    values = {}
    if file := flags.get("job.config_file", command.environment.get("CONFIG_FILE")):
        if not (path := command.find(file)):
            raise InputError(f"It names {shown(file)[:200]}, which cannot be found. Put that beside it.")
        values = from_file(path).values
    switched = {_NEGATED.sub("", key): "false" if _NEGATED.search(key) else value for key, value in flags.items()}
    return Settings(values | _current(switched), named=unread([*command.unread, *filter(is_unknown, others)]))


def _current(values: dict[str, str]) -> dict[str, str]:
    return {_MOVED_DEGREES.sub("parallelism", _RENAMED.get(key, key)): value for key, value in values.items()}


def read(settings: Settings, given: Given) -> ParsedConfig:
    """Translates torchtitan's keys."""
    printed = "__class__" in settings
    if printed and settings.text("__class__") != "Trainer.Config":
        raise settings.refuse("__class__", "is another trainer than the one for language models")
    model = given.model or (_printed_model(settings) if printed else _named_model(settings))
    layout, gpus_stated = _read_mesh(settings, given)
    job, rest = _read_printed(settings, layout, model) if printed else _read_toml(settings, layout)
    layout |= rest | _read_pipeline(settings, model.layers, layout["pp"])
    job |= {"model": model, "seq_len": given.seq_len or job["seq_len"]}
    weights = settings.meaning("precision.dtype", inverse(DTYPES), "float32")
    if settings.meaning("precision.param_dtype", inverse(DTYPES), "bfloat16") == "f32":
        job["precision"] = "fp32"
    job |= {"master_dtype": weights} | ({"state_dtype": weights} if weights == "bf16" else {})
    return ParsedConfig(job, layout, given.cluster, gpus_stated)


def _read_mesh(settings: Settings, given: Given) -> tuple[dict[str, Any], bool]:
    keys = {axis: f"parallelism.{key}" for axis, key in DEGREES.items()}
    mesh: dict[str, Any] = {axis: settings.count(key, 1) for axis, key in keys.items() if axis != "fsdp"}
    mesh["fsdp"] = settings.count(keys["fsdp"], REST, least=REST)
    ep = settings.count("parallelism.expert_parallel_degree", 1)
    stated = given.gpus or (mesh["fsdp"] != REST and math.prod(mesh.values()))
    stretched = "dp" if mesh["fsdp"] != REST and mesh["dp"] > 1 else "fsdp"
    others = math.prod(size for axis, size in mesh.items() if axis != stretched)
    gpus = stated or given.gpus_for(math.lcm(others, mesh["pp"] * mesh["dp"] * ep))
    if gpus % others:
        raise InputError(f"Its degrees need a multiple of {others:,} GPUs, not {gpus:,}. Change them, or --gpus.")
    if mesh[stretched] not in (REST, gpus // others):
        settings.name(keys[stretched], f"{stretched}={gpus // others}")
    mesh[stretched] = gpus // others
    policies = {"always": 3, "never": 2, "default": 2 if mesh["pp"] > 1 else 3}
    zero = settings.meaning("parallelism.fsdp_reshard_after_forward", policies, "default")
    sp = settings.switch("parallelism.enable_sequence_parallel", default=True)
    return mesh | {"ep": ep, "zero": zero if mesh["fsdp"] > 1 else 0, "sp": sp, "order": AXES}, bool(stated)


def _read_pipeline(settings: Settings, layers: int, pp: int) -> dict[str, Any]:
    """Returns the layout's `schedule` and `virtual`."""
    keys = ("schedule", "layers_per_stage", "first_stage_less_layers", "last_stage_less_layers")
    named, chunk, *end_weights = (f"parallelism.pipeline_parallel_{key}" for key in keys)
    settings.skip(named, chunk, *end_weights)
    if pp == 1:
        return {}
    schedule, looped = settings.meaning(named, SCHEDULES | _NEAREST_SCHEDULES, "1F1B")
    if settings.text(named).lower() in map(str.lower, _NEAREST_SCHEDULES):
        settings.name(named, f"schedule={schedule}")
    first, last = (settings.count(key, 1, least=0) for key in end_weights)
    counted = layers + first + last
    virtual = USUAL_CHUNKS if looped else 1
    if looped and chunk in settings:
        virtual = max(ceil_div(counted, settings.count(chunk)) // pp, 1)
    # Spare layers go to the earliest chunks, so the first two ranks are the ones that can be fullest.
    least, spare = divmod(counted, pp)
    if max(least + (spare > 0) - first, least + (spare > 1) - last * (pp == 2)) > ceil_div(layers, pp):
        settings.name(end_weights[0], f"layers={ceil_div(layers, pp)} a stage")
    return {"schedule": schedule, "virtual": virtual}


def _printed_layers(settings: Settings) -> list[dict[str, str]]:
    """Unfolds keys such as `model.layers.{0..2,5}.attention.n_heads` into the settings of each layer."""
    layers: dict[int, dict[str, str]] = {}
    for key, value in settings.values.items():
        if (match := _LAYER_KEY.fullmatch(key)) and "sharding_config" not in key:
            for first, last in re.findall(r"(\d{1,4})(?:\.\.(\d{1,4}))?", match[1]):
                for number in range(int(first), min(int(last or first), MAX_LAYERS) + 1):
                    layers.setdefault(number, {})[match[2]] = value
    return [layers[number] for number in sorted(layers)]


def _printed_model(settings: Settings) -> Model:
    layers = _printed_layers(settings)
    mlps = ["experts" if "feed_forward.num_experts" in layer else "dense" for layer in layers]
    family = settings.text("model.__class__").removeprefix("Frozen").removesuffix(".Config")  # as LoRA renames it
    dense, mixture = _CLASSES.get(family, ("", ""))
    if not layers or not (name := mixture if "experts" in mlps else dense):
        raise InputError(
            f"Its {settings.text('model.__class__')[:60] or 'model'} is of a family that meshlens cannot read from "
            "torchtitan. Give it with --model."
        )
    kinds, found = [], Settings({}, lambda key: f"model.layers.*.{key}")
    for layer in layers:
        linear = layer.get("attention.__class__", "").endswith("GDN.Config")
        kinds.append("linear" if linear else "window" if _DIMENSIONS["window"][0] in layer else "full")
        for key, value in layer.items():
            key = key.replace("attention", "gdn", 1) if linear else key
            if found.values.setdefault(key, value) != value and any(key in keys for keys in _DIMENSIONS.values()):
                raise InputError(
                    f"Its layers differ in {key}, which meshlens cannot describe. Give the nearest --model."
                )
    sizes: dict[str, Any] = {
        ours: next((found.count(key, least=0) for key in keys if key in found), 0) for ours, keys in _DIMENSIONS.items()
    }
    shared, rest = divmod(sizes["d_ff_shared"], sizes["d_ff_expert"] or 1)
    sizes |= {"shared_experts": 1} if rest else {"shared_experts": shared, "d_ff_shared": 0}
    sizes["nope_dim"] = 0 if sizes["nope_dim"] == sizes["head_dim"] else sizes["nope_dim"]
    sizes |= {
        "layers": len(layers),
        "d_model": settings.count("model.dim"),
        "vocab": settings.count("model.vocab_size"),
        "attention_pattern": write_pattern(kinds),
        "mlp_pattern": write_pattern(mlps) if "experts" in mlps else "",
    }
    base = replace(known_models()[name], name="custom", tied=settings.switch("model.enable_weight_tying"))
    return recognized(replace(base, **sizes))


def _read_printed(settings: Settings, layout: dict[str, Any], model: Model) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the job and the rest of the layout. A transform of the model shows in the classes of its parts."""
    parts = {key: value for key, value in settings.values.items() if _LAYER_KEY.fullmatch(key)}
    classes = " ".join(value for key, value in parts.items() if key.endswith("__class__"))
    job, microbatch = _printed_batch(settings, layout)
    job["precision"] = "fp4" if "NVFP4" in classes else "fp8" if "MXFP8" in classes else "bf16"
    job |= {"fp8_scaling": "block"} if job["precision"] == "fp8" else {}
    job["cuda_graphs"] = not settings.switch("training.disable_accelerator_graphs")
    job |= {"ep_kernel": "deepep"} if re.search("DeepEP|HybridEP|DistMoe", classes) else {}
    ranks = {key.split(".")[-2]: value for key, value in parts.items() if key.endswith(".rank")}
    if ranks:
        targets = {target for module in ranks for target in LORA_MODULES.get(module, ("q", "k", "v"))}
        job["lora"] = Settings({"rank": max(ranks.values(), key=len)}).count("rank")
        job["lora_targets"] = tuple(target for target in LORA_TARGETS if target in targets)
    optimizers = {
        value for key, value in settings.values.items() if fnmatchcase(key, "optim.optimizer.optimizers.*.__class__")
    }
    job["optimizer"] = "muon" if any("Muon" in name for name in optimizers) else "adamw"
    narrow = settings.text("optim.optimizer.optimizers.0.moment_dtype") == "bfloat16"
    job["state_dtype"] = "bf16" if narrow else "f32"
    key = "optim.optimizer.optimizers.0.moment_cpu_offload_fraction"
    if (fraction := settings.number(key, 0)) not in (0, 1):
        raise settings.refuse(key, "offloads a part of the optimizer's state")
    on_host = settings.switch("parallelism.fsdp_enable_cpu_offloading")
    remat, offloads = _printed_remat(settings, model)
    return job, {
        "etp": 1,
        "microbatch": microbatch,
        "remat": remat,
        "tp_overlap": "AsyncColumnParallelLinear" in classes,
        "cp_kind": "all_to_all" if "Ulysses" in classes else "all_gather",
        "offload": offload_of(optimizer=on_host or bool(fraction), master=on_host, activations=offloads),
        "loss_chunks": settings.count("loss.num_chunks", 1),
    }


def _printed_batch(settings: Settings, layout: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """torchtitan counts tokens, and packs documents of up to the context's length into a microbatch."""
    key, step_key = "training.num_tokens_per_microbatch_per_dp_rank", "training.num_tokens_per_train_step"
    tokens, pieces = settings.count(key), settings.count("parallelism.num_pp_microbatches", 1)
    microbatch = ceil_div(tokens, settings.count("model.max_context_length"))
    seq_len = tokens // microbatch
    if seq_len != settings.count("model.max_context_length"):
        settings.name(key, f"{microbatch} × seq_len={seq_len}")
    at_once = tokens * (pieces if layout["pp"] > 1 else 1) * layout["dp"] * layout["fsdp"]
    step_tokens = max(settings.count(step_key, REST, least=REST), at_once)
    if layout["pp"] > 1 and step_tokens > at_once:
        raise settings.refuse(step_key, "fills and drains the pipeline several times a step")
    return {"seq_len": seq_len, "batch": step_tokens // tokens * microbatch}, microbatch


def _printed_remat(settings: Settings, model: Model) -> tuple[str, bool]:
    """Returns the layout's `remat`, by which regions the policy's patterns keep, and whether they are offloaded."""
    if "activation_remat.__class__" not in settings:
        return "none", False
    mlp = "feed_forward.routed_experts.{}.grouped_mm" if model.experts else "feed_forward.{}.linear"
    names = ("attention.qkv_linear.wqkv.linear", "attention.inner_attention", "attention.wo.linear")
    regions = dict(zip(OUTPUTS, (*names, mlp.format("w13"), mlp.format("w2")), strict=True))

    def outputs(key: str) -> set[str]:
        patterns = settings.items(f"activation_remat.{key}_regions")
        return {output for output, name in regions.items() if any(fnmatchcase(name, pattern) for pattern in patterns)}

    kept, offloaded = outputs("save") - outputs("recompute"), outputs("offload")
    offloads = settings.switch("activation_remat.offload_block_input")
    if (offloads or offloaded) and (not offloads or kept - offloaded):
        raise settings.refuse("activation_remat.offload_regions", "offloads a part of the saved activations")
    return "+".join(output for output in OUTPUTS if output in kept) or "full", offloads


def _named_model(settings: Settings) -> Model:
    flavour = f"{settings.text('model.name', 'llama3')}_{settings.text('model.flavor', 'debugmodel')}"
    models = {re.sub(r"\W+", "_", name.lower()): model for name, model in shipped_models("torchtitan").items()}
    name = re.sub(r"\W+", "_", flavour.lower())
    if not (model := models.get(re.sub(r"(_(flex|varlen|attn|irope))*$", "", name, count=1))):
        raise InputError(f"{unknown('model', name, models)} For another, give --model.")
    return model


def _read_toml(settings: Settings, layout: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the job and the rest of the layout, from the keys of 0.2 and earlier."""
    converters = settings.items("model.converters")
    narrow = [name for name in converters if re.search("float8|mx", name)]
    if narrow != converters:
        settings.name("model.converters", f"precision={'fp8' if narrow else 'bf16'}")
    if not narrow:
        settings.skip(*(key for key in settings.values if "float8" in key or key.startswith("quantize.")))
    job: dict[str, Any] = {
        "precision": "fp8" if narrow else "bf16",
        "seq_len": settings.count("training.seq_len", 2048),
    }
    job |= {"fp8_scaling": "block"} if any("mx" in name for name in narrow) else {}
    settings.meaning("optimizer.name", dict.fromkeys(("Adam", "AdamW")), "AdamW")
    if settings.text("optimizer.implementation", "fused") != "fused":
        settings.name("optimizer.implementation", "optimizer.implementation=fused")
    local, piped = settings.count("training.local_batch_size", 8), layout["pp"] > 1
    microbatch, at_once = (
        settings.count("parallelism.pipeline_parallel_microbatch_size", 1),
        local * layout["dp"] * layout["fsdp"],
    )
    batch = settings.count("training.global_batch_size", REST, least=REST)
    if piped and batch > at_once:
        raise settings.refuse("training.global_batch_size", "fills and drains the pipeline several times a step")
    compiled = settings.switch("compile.enable")
    if "model" not in settings.items("compile.components", "model") or not compiled:
        settings.name("compile.components" if compiled else "compile.enable", "a compiled model")
    etp, on_host = (
        settings.count("parallelism.expert_tensor_parallel_degree", 1),
        settings.switch("parallelism.fsdp_enable_cpu_offloading"),
    )
    rotation = {"allgather": "all_gather", "alltoall": "ring"}
    return job | {"batch": at_once if batch == REST else batch}, {
        "etp": etp if layout["ep"] > 1 else layout["tp"],
        "microbatch": microbatch if piped else local,
        "remat": _toml_remat(settings),
        "tp_overlap": settings.switch("compile.enable_async_tensor_parallel"),
        "cp_kind": settings.meaning("parallelism.context_parallel_rotate_method", rotation, "allgather"),
        "offload": offload_of(optimizer=on_host, master=on_host),
        "loss_chunks": 1,
    }


def _toml_remat(settings: Settings) -> str:
    mode, option = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
    modes = {"none": "none", "selective": BY_OPERATION, "full": "full", "memory_budget": ""}
    remat, every = settings.meaning(mode, modes, "selective"), settings.text(option, "2")
    if not remat:
        raise settings.refuse(mode, "leaves it to the compiler what to keep")
    if remat == BY_OPERATION and every not in ("op", "1"):
        settings.name(option, f"remat={remat}")
    return "full" if remat == BY_OPERATION and every == "1" else remat
