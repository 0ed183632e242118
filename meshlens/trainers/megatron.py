"""Megatron-LM: reads and writes a run as the flags of `pretrain_gpt.py`, and lists what it can run."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES
from meshlens.roofline.workload.models.shape import Model
from meshlens.roofline.workload.rules import Rule

from .command_line import Command, read_flags
from .megatron_model import SHAPE_KEYS, read_model, read_stages, write_model, write_stages
from .settings import Settings, inverse, is_unknown, shown, text_of, unread
from .trainer import Given, Launch, ParsedConfig, Run, TrainerSpec, needs_gpus, offload_of

OPTIMIZERS = {"adamw": "adam", "sgd": "sgd", "lion": "lion", "muon": "muon"}
DISPATCHERS = {"all_to_all": "alltoall", "deepep": "flex", "all_gather": "allgather"}
DROPOUTS = ("attention_dropout", "hidden_dropout")
USUAL_DROPOUT = 0.1
SMALL_SHARE = 1 / 8  # of the layers, by which a setting may differ from the price's and be only named
MOMENTS = ("exp_avg_dtype", "exp_avg_sq_dtype")
_NEAREST_OPTIMIZERS = {"adaptive_muon": "muon", "soap": "adamw"}
_GRAPH_FLAGS = ("cuda_graph_impl", "enable_cuda_graph", "external_cuda_graph")
_BACKENDS = {"auto": "flash", "flash": "flash", "fused": "flash", "unfused": "naive", "local": "naive"}


def write_job(run: Run) -> dict[str, object]:
    """Returns the flags of a job, but for its model and its batch."""
    job = run.job
    narrow_state = job.state_dtype == "bf16"
    keys: dict[str, object] = {
        "seq_length": job.seq_len,
        "max_position_embeddings": job.model.positions or job.seq_len,
        "fp16" if job.precision == "fp16" else "bf16": job.precision != "fp32",
        **_quantization_keys(run),
        "attention_backend": job.attention == "naive" and "unfused",
        **dict.fromkeys(DROPOUTS, "0"),
        "optimizer": job.optimizer != "adamw" and OPTIMIZERS[job.optimizer],
        "use_precision_aware_optimizer": narrow_state or bool(run.layout.offloads("optimizer")),
        **dict.fromkeys(MOMENTS, narrow_state and "bf16"),
        "grad_reduce_in_bf16": job.sums_dtype == "bf16",
        "cross_entropy_loss_fusion": job.fused_loss is not False,
        "cuda_graph_impl": job.cuda_graphs and "transformer_engine",
        "te_rng_tracker": job.cuda_graphs,
    }
    return keys | (_dispatch_keys(run) if job.model.experts else {})


def _quantization_keys(run: Run) -> dict[str, object]:
    job = run.job
    if job.precision == "fp4":
        return {"fp4_format": "e2m1", "fp4_recipe": "nvfp4"}
    if job.fp8_scaling == "block":
        return {
            "fp8_format": "e4m3",
            "fp8_recipe": "mxfp8" if run.cluster.gpu.architecture == "blackwell" else "blockwise",
        }
    return {"fp8_format": job.precision == "fp8" and "hybrid"}


def _dispatch_keys(run: Run) -> dict[str, object]:
    """Across nodes the usual price has a token cross once for all its experts there, which takes DeepEP."""
    job, layout = run.job, run.layout
    padded, crosses = job.capacity_factor != 1, layout.ep * layout.etp > run.cluster.domain
    dispatcher = DISPATCHERS[job.ep_kernel or ("deepep" if crosses and not padded else "all_to_all")]
    return {
        "moe_grouped_gemm": True,
        "moe_permute_fusion": True,
        "moe_token_dispatcher_type": dispatcher,
        "moe_router_dtype": dispatcher == "flex" and "fp32",  # DeepEP takes no other
        "moe_router_pre_softmax": job.model.top_k == 1,  # a softmax over the one chosen expert has no gradient
        "moe_expert_capacity_factor": padded and run.job.capacity_factor,
        "moe_pad_expert_input_to_capacity": padded,
    }


def read_job(settings: Settings, model: Model) -> dict[str, Any]:
    """Returns the keywords of a `Job`, but for its model, its batch and its length."""
    half, brain = settings.switch("fp16"), settings.switch("bf16")
    chosen = {"fp4": settings.text("fp4_format"), "fp8": settings.text("fp8_format"), "fp16": half, "bf16": brain}
    precision = next((name for name, given in chosen.items() if given), "fp32")
    for key in DROPOUTS:
        if settings.number(key, USUAL_DROPOUT):
            settings.name(key, "0")
    optimizer = settings.meaning("optimizer", inverse(OPTIMIZERS) | {"dist_muon": "muon"} | _NEAREST_OPTIMIZERS, "adam")
    if settings.text("optimizer") in _NEAREST_OPTIMIZERS:
        settings.name("optimizer", f"optimizer={optimizer}")
    narrow_sums = settings.switch("grad_reduce_in_bf16") | (settings.text("main_grads_dtype") == "bf16")
    job: dict[str, Any] = {
        "precision": precision,
        "attention": settings.meaning("attention_backend", _BACKENDS, "auto"),
    }
    job |= {
        "optimizer": optimizer,
        "state_dtype": _state_dtype(settings),
        "grad_dtype": "bf16" if narrow_sums else "f32",
        "fused_loss": settings.switch("cross_entropy_loss_fusion"),
        "cuda_graphs": any(settings.text(key).lower() not in ("", "none") for key in _GRAPH_FLAGS),
    }
    if settings.text("fp8_recipe") in ("mxfp8", "blockwise") and precision == "fp8":
        job["fp8_scaling"] = "block"
    return job | _capacity(settings, model)


def _state_dtype(settings: Settings) -> str:
    dtypes = [settings.text(key, "fp32") for key in MOMENTS]
    state = "f32" if "fp32" in dtypes else "bf16"
    for key, dtype in zip(MOMENTS, dtypes, strict=True):
        if dtype not in (("fp32",) if state == "f32" else ("bf16", "fp16")):
            settings.name(key, f"state_dtype={state}")
    return state


def _capacity(settings: Settings, model: Model) -> dict[str, Any]:
    """A capacity that is not padded to only drops tokens, which an even routing does not."""
    grouped, padded = settings.switch("moe_grouped_gemm"), settings.switch("moe_pad_expert_input_to_capacity")
    capacity = settings.number("moe_expert_capacity_factor", 1) or 1
    if not model.experts:
        return {}
    if not grouped:
        settings.name("moe_grouped_gemm", "--moe-grouped-gemm")
    return {"capacity_factor": capacity if padded else min(capacity, 1)}


ATTENTION_KEPT = "qkv+attn+out"  # what is left when the MLPs alone are recomputed
PIPELINE_INSIDE = ("dp", "fsdp", "pp", "cp", "tp")

JOB_VALUES: dict[str, tuple[Any, ...]] = {
    "optimizer": tuple(OPTIMIZERS),
    "master_dtype": ("f32",),
    "dispatch": ("gather",),
    "lora": (0,),
}
JOB_VALUES |= {"precision": ("bf16", "fp16", "fp8", "fp4", "fp32")}
VALUES = {
    "schedule": ("1f1b",),
    "remat": ("none", "selective", ATTENTION_KEPT, "full"),
    "offload": ("none", "optimizer+master", "activations", "optimizer+master+activations"),
    "loss_chunks": (1,),
    "order": (AXES, PIPELINE_INSIDE),
}
OFFERED = {"order": (AXES,)}


def job_problem(job: Job, cluster: Cluster) -> str:
    """Says what Megatron lacks for a job, if anything."""
    if job.state_dtype != "f32" and job.optimizer != "adamw":
        return "narrows only Adam's state. Leave --state_dtype out, or use --optimizer=adamw."
    return needs_gpus(cluster)


def limits(run: Run) -> Iterator[Rule]:
    """Yields the rules without which Megatron refuses to start."""
    job, _, layout = run
    model, tp, cp = job.model, layout.tp, layout.cp
    if model.experts:
        yield Rule((tp == 1) | layout.sp, "sp", lambda: "a mixture needs sequence parallelism with tp")
        yield Rule((layout.etp == 1) | (not model.mlp_bias), "etp", lambda: "experts with biases cannot be split")
    yield Rule(
        np.not_equal(layout.remat, "full") | (not job.cuda_graphs), "remat", lambda: "it does not go with CUDA graphs"
    )
    yield Rule(
        ~layout.offloads("activations") | (not job.cuda_graphs), "offload", lambda: "it does not go with CUDA graphs"
    )
    yield Rule((cp == 1) | (job.attention == "flash"), "cp", lambda: "it needs fused attention")
    yield Rule(
        (cp == 1) | np.not_equal(layout.cp_kind, "all_to_all") | (model.kv_heads % (tp * cp) == 0),
        "cp_kind",
        lambda: f"it needs cp × tp to divide the {model.kv_heads} KV heads",
    )
    yield Rule(
        (cp == 1) | np.not_equal(layout.cp_kind, "ring") | (not model.window_layers),
        "cp_kind",
        lambda: "Transformer Engine's ring has no sliding window",
    )
    yield Rule(
        (cp == 1) | np.equal(layout.cp_kind, "all_gather") | (not model.index_heads),
        "cp_kind",
        lambda: "sparse attention has only all_gather",
    )
    yield Rule((layout.fsdp == 1) | (job.optimizer in ("adamw", "sgd")), "fsdp", lambda: "it has only Adam and SGD")
    yield Rule((layout.fsdp == 1) | (layout.order == AXES), "order", lambda: "FSDP needs the usual order")
    yield from _memory_limits(run)


def _memory_limits(run: Run) -> Iterator[Rule]:
    job, _, layout = run
    distributed = (layout.zero > 0) | (layout.dp * layout.cp == 1)
    yield Rule(distributed | (job.state_dtype == "f32"), "zero", lambda: "a bf16 state needs zero=1 or more")
    yield Rule(
        ~layout.offloads("optimizer") | (distributed & (job.optimizer == "adamw")),
        "offload",
        lambda: "it needs AdamW, and zero=1 or more",
    )
    yield Rule(
        ~layout.offloads("activations") | ((layout.pp == 1) & np.equal(layout.remat, "none") & (job.model.layers > 1)),
        "offload",
        lambda: "activations are offloaded only with pp=1 and remat=none",
    )


def caveats(run: Run) -> Iterator[Rule]:
    """Yields the rules without which Megatron runs, but not as priced."""
    job, _, layout = run
    yield Rule((layout.fsdp == 1) | (layout.pp == 1), "fsdp", lambda: "its manual has no FSDP under a pipeline")
    if job.model.experts:
        yield Rule(
            (layout.fsdp == 1) | (layout.ep_factors["dp"] == 1), "ep", lambda: "it does not span FSDP's replicas"
        )
    yield Rule(
        (layout.zero != 1) | (layout.fsdp == 1) | (layout.dp > 1),
        "zero",
        lambda: "with fsdp and one replica it is zero=3",
    )


SIZES = {"tp": "tensor_model_parallel_size", "pp": "pipeline_model_parallel_size", "cp": "context_parallel_size"}
CP_TYPES = {"ring": "p2p", "all_gather": "all_gather", "all_to_all": "a2a"}
_STRATEGIES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_OVERLAPS = ("overlap_grad_reduce", "overlap_param_gather")
_STRATEGY, _OUTER_STRATEGY = "data_parallel_sharding_strategy", "outer_dp_sharding_strategy"
_REPLICAS = "num_distributed_optimizer_instances"


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _words(flag: str, value: object) -> list[str]:
    values = text_of(value).split()
    return [flag] if values == ["true"] else [f"{flag}={values[0]}"] if len(values) == 1 else [flag, *values]


def write(run: Run) -> Launch:
    """Returns the flags of a run, which go beside those for its data, tokenizer and learning rate."""
    job, layout = run.job, run.layout
    model_keys = write_model(job.model)[0]
    keys: dict[str, object] = {key: getattr(layout, axis) for axis, key in SIZES.items()}
    keys |= {"micro_batch_size": layout.microbatch, "global_batch_size": job.batch}
    keys |= _parallel_keys(run) | _sharding_keys(run) | _memory_keys(run) | model_keys | write_job(run)
    keys |= write_stages(job.model.layers, layout) if layout.pp > 1 else {}
    args = [word for key, value in keys.items() if value for word in _words(_flag(key), value)]
    # Megatron orders its TP and CP traffic before the matmuls by allowing one queue, which FSDP cannot work with
    # and Blackwell does not need.
    one_queue = layout.tp * layout.cp > 1 and layout.fsdp == 1 and run.cluster.gpu.architecture != "blackwell"
    environment = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if one_queue else {}
    program = (*run.torchrun, "pretrain_gpt.py")
    return Launch(trainer="megatron", program=program, args=tuple(args), environment=environment)


def _parallel_keys(run: Run) -> dict[str, object]:
    layout, experts = run.layout, run.job.model.experts
    return {
        "expert_model_parallel_size": experts and layout.ep,
        "expert_tensor_parallel_size": experts and layout.etp,
        "sequence_parallel": layout.tp > 1 and layout.sp,
        "tp_comm_overlap": run.overlaps_tp,
        "cp_comm_type": layout.cp > 1 and CP_TYPES[layout.cp_kind],
        "use_tp_pp_dp_mapping": layout.order == PIPELINE_INSIDE,
    }


def _sharding_keys(run: Run) -> dict[str, object]:
    layout = run.layout
    # A narrow or offloaded state comes only with the distributed optimizer, even on one replica.
    distributed = layout.zero > 0 or run.job.state_dtype == "bf16" or bool(layout.offloads("optimizer"))
    keys: dict[str, object] = {"use_distributed_optimizer": distributed, "overlap_grad_reduce": True}
    keys["overlap_param_gather"] = distributed
    if layout.fsdp > 1:
        keys |= {"use_megatron_fsdp": True, "ckpt_format": "fsdp_dtensor"}
        keys[_STRATEGY] = "optim_grads" if layout.zero == 2 else "optim_grads_params"
        keys |= {
            _REPLICAS: layout.dp > 1 and layout.dp,
            _OUTER_STRATEGY: layout.dp > 1 and layout.zero == 1 and "optim",
        }
    return keys


def _memory_keys(run: Run) -> dict[str, object]:
    model, layout = run.job.model, run.layout
    keys: dict[str, object] = {
        "optimizer_cpu_offload": bool(layout.offloads("optimizer")),
        "cpu_offloading_num_layers": bool(layout.offloads("activations")) and model.layers - 1,
    }
    if layout.remat == "full":
        return keys | {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    modules = {"selective": "core_attn", ATTENTION_KEPT: " ".join(_mlp_modules(model))}.get(layout.remat)
    return keys | {"recompute_granularity": modules and "selective", "recompute_modules": modules}


def _mlp_modules(model: Model) -> list[str]:
    return [module for module, layers in (("mlp", model.mlp_layers), ("moe", model.moe_layers)) if layers]


def from_command(command: Command) -> Settings:
    """Reads the flags of a command."""
    if re.search("pretrain_(bert|t5|vlm|mamba|hybrid|retro|vision|ict)|train_rl", command.program):
        raise InputError(f"{shown(command.program)[-60:]} trains no GPT, and only pretrain_gpt.py is priced.")
    flags, others = read_flags(command.arguments)
    return Settings(flags, _flag, unread([*command.unread, *filter(is_unknown, others)]))


def read(settings: Settings, given: Given) -> ParsedConfig:
    """Translates Megatron's flags. Its data-parallel ranks are whatever GPUs the other axes leave."""
    model = given.model or read_model(settings)
    settings.skip(*SHAPE_KEYS, "seq_length", "global_batch_size")
    layout: dict[str, Any] = {axis: settings.count(key, 1) for axis, key in SIZES.items()}
    replica = layout["tp"] * layout["pp"] * layout["cp"]
    layout |= _read_parallel(settings, layout, model)
    gpus = given.gpus_for(math.lcm(replica, layout["pp"] * layout["ep"] * layout["etp"]))
    if gpus % replica:
        raise InputError(f"Its tp × pp × cp takes {replica:,} GPUs, which do not divide {gpus:,}. Give another --gpus.")
    ranks = gpus // replica
    layout |= _read_sharding(settings, ranks)
    layout |= {"microbatch": settings.count("micro_batch_size"), "remat": _read_remat(settings, model, layout["pp"])}
    layout |= {"offload": _read_offload(settings, model), "loss_chunks": 1}
    job = read_job(settings, model) | {"model": model, "seq_len": given.seq_len or settings.count("seq_length")}
    kernels = inverse(DISPATCHERS) | {"alltoall_seq": "all_to_all"}
    kernel, group = settings.meaning("moe_token_dispatcher_type", kernels, "allgather"), layout["ep"] * layout["etp"]
    if model.experts and group > 1 and kernel != ("deepep" if group > given.cluster.domain else "all_to_all"):
        job["ep_kernel"] = kernel
    job["batch"] = given.batch or settings.count("global_batch_size", layout["microbatch"] * ranks)
    return ParsedConfig(job, layout, given.cluster, bool(given.gpus))


def _read_sharding(settings: Settings, ranks: int) -> dict[str, int]:
    zero = int(settings.switch("use_distributed_optimizer") or settings.text("optimizer") == "dist_muon")
    if settings.switch("use_torch_fsdp2"):
        zero = 2 if settings.switch("torch_fsdp2_no_reshard_after_forward") else 3
    elif settings.switch("use_megatron_fsdp") | settings.switch("use_custom_fsdp"):
        zero = settings.meaning(_STRATEGY, _STRATEGIES, "optim_grads_params")
    replicas, outer = settings.count(_REPLICAS, 1), settings.text(_OUTER_STRATEGY) == "optim"
    settings.skip(_STRATEGY, *_OVERLAPS)
    if zero < 2 or ranks <= replicas:
        for key in _OVERLAPS[: 1 + min(zero, 1)] if ranks > 1 else ():
            if not settings.switch(key):
                settings.name(key, _flag(key))
        if replicas > 1:
            settings.name(_REPLICAS, f"{_flag(_REPLICAS)}=1")
        return {"dp": ranks, "fsdp": 1, "zero": min(zero, 1)}
    if ranks % replicas:
        raise InputError(f"{_flag(_REPLICAS)} {replicas} does not divide its {ranks:,} data-parallel ranks. Change it.")
    return {"dp": replicas, "fsdp": ranks // replicas, "zero": 1 if outer and replicas > 1 else zero}


def _read_parallel(settings: Settings, layout: dict[str, Any], model: Model) -> dict[str, Any]:
    ep, etp = (
        settings.count("expert_model_parallel_size", 1),
        settings.count("expert_tensor_parallel_size", layout["tp"]),
    )
    if model.experts and etp not in (1, layout["tp"]):
        raise settings.refuse("expert_tensor_parallel_size", "splits each expert over other GPUs than those of tp")
    kinds = set(settings.items("cp_comm_type", "p2p"))
    cp_kind = (inverse(CP_TYPES) | {"allgather": "all_gather"}).get(kinds.pop() if len(kinds) == 1 else "")
    if not cp_kind and layout["cp"] > 1:
        settings.name("cp_comm_type", "cp_kind=ring")
    return {
        "ep": ep,
        "etp": etp,
        "sp": settings.switch("sequence_parallel"),
        "tp_overlap": settings.switch("tp_comm_overlap"),
        "cp_kind": cp_kind or "ring",
        "schedule": "1f1b",
        "virtual": read_stages(settings, model.layers, layout["pp"]),
        "order": PIPELINE_INSIDE if settings.switch("use_tp_pp_dp_mapping") else AXES,
    }


def _read_remat(settings: Settings, model: Model, pp: int) -> str:
    usual = "selective" if settings.switch("recompute_activations") else "none"
    remat = settings.meaning("recompute_granularity", {name: name for name in ("none", "selective", "full")}, usual)
    method, layers = settings.text("recompute_method", "uniform"), settings.count("recompute_num_layers", 1)
    modules = set(settings.items("recompute_modules", "core_attn")) if remat == "selective" else set()
    settings.skip("recompute_modules")
    if settings.switch("moe_layer_recompute"):
        remat, modules = "selective", modules | {"moe"}
    if remat == "full":
        # `uniform` keeps the input of every so many layers, and `block` recomputes only so many of a stage.
        share = layers * pp / model.layers if method == "block" else 1
        if SMALL_SHARE < share < 1 - SMALL_SHARE:
            raise settings.refuse("recompute_num_layers", "checkpoints only some of the layers")
        if layers != 1 if method == "uniform" else share < 1:
            remat = "none" if share <= SMALL_SHARE else "full"
            settings.name("recompute_num_layers", f"remat={remat}")
    elif modules - {"core_attn"}:
        remat = (
            ATTENTION_KEPT if _mlp_modules(model)[-1] in modules else "selective" if "core_attn" in modules else "none"
        )
        if modules != set(_mlp_modules(model)):
            settings.name("recompute_modules", f"remat={remat}")
    return remat


def _read_offload(settings: Settings, model: Model) -> str:
    on_host, layers = settings.switch("optimizer_cpu_offload"), settings.count("cpu_offloading_num_layers", 0, least=0)
    most = 2 * layers >= model.layers - 1 and layers > 0
    if SMALL_SHARE < layers / model.layers < 1 - SMALL_SHARE and layers < model.layers - 2:
        raise settings.refuse("cpu_offloading_num_layers", "offloads only some of the layers")
    if 0 < layers < model.layers - 2:
        settings.name("cpu_offloading_num_layers", f"offload={offload_of(activations=most)}")
    return offload_of(optimizer=on_host, master=on_host, activations=most)


TRAINER = TrainerSpec(
    name="megatron",
    title="Megatron",
    version="Core 0.21",
    stack="megatron",
    job_values=JOB_VALUES,
    job_problem=job_problem,
    unwritable=lambda job, _: write_model(job.model)[1],
    values=VALUES,
    offered=OFFERED,
    limits=limits,
    caveats=caveats,
    write=write,
    signature=re.compile(
        r"--(num-layers|hidden-size|seq-length|micro-batch-size|\w+-model-parallel-size)\b|(.*/)?pretrain_gpt\.py$"
    ),
    from_command=from_command,
    read=read,
)
