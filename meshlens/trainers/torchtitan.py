"""torchtitan: which layouts it runs, and the Python recipe that starts one."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES
from meshlens.roofline.workload.models.shape import Model
from meshlens.roofline.workload.rules import Rule
from meshlens.roofline.workload.schedules import ceil_div

from .settings import trainer_data
from .torchtitan_config import (
    BY_OPERATION,
    DEGREES,
    LORA_MODULES,
    SCHEDULES,
    USUAL_CHUNKS,
    from_command,
    from_file,
    read,
)
from .trainer import Launch, Run, TrainerSpec, differences, needs_gpus, shipped_models

RECIPE = "my_recipe"  # the module that a launch asks the user to save
WIDTH = 100  # of the recipe
# The activation checkpointing policies that it is given: the regions to save, less those to recompute.
POLICIES: dict[str, dict[str, Any]] = {
    "qkv+attn+out+up+down": {"save_regions": ["*"]},
    BY_OPERATION: {"save_regions": ["*"], "recompute_regions": ["*w13.*"]},
    "qkv+attn+out": {"save_regions": ["attention.*"]},
    "attn": {"save_regions": ["*inner_attention"]},
    "full": {"save_regions": []},
}
# Where the recipe imports each name from, under `torchtitan`.
_IMPORTS = {
    "components.data": "ConcatThenSplitPackingConfig GrainDataLoader",
    "components.data.text_datasets": "DATASETS",
    "components.loss": "ChunkedLossWrapper CrossEntropyLoss",
    "components.optim": "AdamW Optim OptimizersContainer",
    "config": "PrecisionConfig TrainingConfig transform",
    "config.parallelism": "ParallelismConfig",
    "distributed.activation_remat": "ActivationRematConfig",
    "distributed.context_parallel": "HeadTailCPLoadBalancer",
    "models.common.attention": "attention cp_attention cp_mla mla",
    "models.common.moe.token_dispatcher": "DeepEPTokenDispatcher",
    "trainer": "Trainer",
}


def _flavour(model: Model) -> tuple[str, str] | None:
    """Returns the family and the flavour under which torchtitan builds a model, if it has it."""
    names = (
        name.partition(" ") for name, shipped in shipped_models("torchtitan").items() if not differences(model, shipped)
    )
    return next(((family, size) for family, _, size in names if family in trainer_data("torchtitan")["contexts"]), None)


def job_problem(job: Job, cluster: Cluster) -> str:
    """Says what torchtitan lacks for a job, if anything."""
    if job.sums_dtype != job.master_dtype:
        return "sums gradients in the weights' dtype. Leave --grad_dtype out."
    if job.master_dtype == "bf16" and job.state_dtype != "bf16":
        return "keeps the state of bf16 weights in bf16. Add --state_dtype=bf16."
    if job.master_dtype == "bf16" and job.precision == "fp32":
        return "needs fp32 weights to compute in fp32. Leave --master_dtype out."
    if job.ep_kernel == "all_gather" or job.fused_loss:
        return "has neither --ep_kernel=all_gather nor --fused_loss. Leave those out."
    return needs_gpus(cluster)


def unwritable(job: Job, cluster: Cluster) -> tuple[str, ...]:
    """Returns what no recipe of this release gives: a model of one's own, or the float8 of earlier releases."""
    flavour, blackwell = _flavour(job.model), cluster.gpu.architecture == "blackwell"
    longest = trainer_data("torchtitan")["contexts"][flavour[0]] if flavour else job.seq_len
    adapted = {
        target for targets in LORA_MODULES.values() if set(targets) <= set(job.lora_targets) for target in targets
    }
    lacks = {
        "its dimensions, which are those of no model that it ships": not flavour,
        f"a context over {longest:,} tokens": job.seq_len > longest,
        "fp8 other than MXFP8, which takes Blackwell GPUs and --fp8_scaling=block": job.precision == "fp8"
        and not (blackwell and job.fp8_scaling == "block"),
        "fp4 on GPUs before Blackwell": job.precision == "fp4" and not blackwell,
        "adapters on a part of a fused projection": adapted != set(job.lora_targets),
        "adapters on this family's attention": job.lora and (job.model.latent or job.model.linear_heads),
        "adapters beside quantized matmuls": job.lora and job.precision in ("fp8", "fp4"),
        "Muon, whose sharding each model's recipe sets out": job.optimizer == "muon",
    }
    return tuple(part for part, lacking in lacks.items() if lacking)


def limits(run: Run) -> Iterator[Rule]:
    """Yields the rules without which torchtitan refuses to start."""
    job, _, layout = run
    model, tp, pp, cp = job.model, layout.tp, layout.pp, layout.cp
    yield Rule(model.kv_heads % tp == 0, "tp", lambda: f"it must divide the model's {model.kv_heads} KV heads")
    yield Rule((cp == 1) | (not model.linear_heads), "cp", lambda: "its recipe has none for linear attention")
    by_heads = np.equal(layout.cp_kind, "all_to_all")
    yield Rule(
        ~by_heads | (model.kv_heads % (tp * cp) == 0) & (not model.sinks) | (cp == 1),
        "cp_kind",
        lambda: f"it needs cp × tp to divide the {model.kv_heads} KV heads, and no attention sinks",
    )
    if model.experts:
        yield Rule(layout.etp == 1, "etp", lambda: "it does not split an expert")
        yield Rule(layout.ep >= tp, "ep", lambda: f"it must be at least tp={tp}")
        yield Rule(layout.fsdp * cp * tp % layout.ep == 0, "ep", lambda: "it must divide fsdp × cp × tp")
        yield Rule((layout.ep == 1) | (not job.cuda_graphs), "ep", lambda: "its dispatch cannot be in a CUDA graph")
        yield Rule((layout.ep > 1) | (job.ep_kernel != "deepep"), "ep", lambda: "DeepEP needs ep above 1")
    yield Rule((pp == 1) | (not model.tied), "pp", lambda: "a pipeline cannot share the embedding with the head")
    # The number of chunks cannot be asked for, but only the layers in each.
    chunks = pp * layout.virtual
    reached = (layout.virtual <= USUAL_CHUNKS) | (ceil_div(model.layers, ceil_div(model.layers, chunks)) == chunks)
    yield Rule(
        reached & (chunks <= model.layers),
        "virtual",
        lambda: f"no whole number of layers in a chunk cuts {model.layers} into pp × virtual chunks",
    )
    splits_backward = (pp > 1) & np.equal(layout.schedule, "zero_bubble")
    yield Rule(~splits_backward | (layout.virtual > 1), "schedule", lambda: "it needs virtual=2 or more")
    yield Rule(
        (layout.microbatches(job.batch) >= pp) | np.equal(layout.schedule, "gpipe"),
        "microbatch",
        lambda: f"a step needs at least pp={pp} microbatches",
    )
    plain_linears = not (job.lora or job.quantized or job.model.experts or job.model.linear_heads)
    yield Rule(
        (tp == 1) | (not layout.tp_overlap or plain_linears), "tp_overlap", lambda: "it needs plain, dense layers"
    )
    yield Rule(~layout.offloads("master") | (tp * cp == 1), "offload", lambda: "it goes with neither tp nor cp")
    unwrapped = np.equal(layout.remat, "none")
    yield Rule(~(unwrapped & layout.offloads("activations")), "offload", lambda: "only a remat policy can offload")


def caveats(run: Run) -> Iterator[Rule]:
    """Yields the rules without which torchtitan runs, but not as priced."""
    job, _, layout = run
    yield Rule(
        (layout.zero != 2) | (layout.pp > 1) | (layout.microbatches(job.batch) == 1),
        "zero",
        lambda: "without a pipeline it gathers the weights for each microbatch, so it has more traffic than shown",
    )
    yield Rule(
        (layout.cp == 1) | (layout.fsdp > 1),
        "cp",
        lambda: "it shards the weights over these GPUs too, so it needs less memory and more traffic than shown",
    )
    yield Rule(
        ~layout.offloads("master"),
        "offload",
        lambda: "it fetches the weights from the host for each use, so it is slower than shown",
    )


def write(run: Run) -> Launch:
    """Returns the command of a run, with the recipe that it names."""
    program = (*run.torchrun, "-m", "torchtitan.train")
    args = (f"--module={RECIPE}", "--config=run")
    return Launch(trainer="torchtitan", program=program, args=args, files={f"{RECIPE}.py": _recipe(run)})


def _call(function: str, *arguments: str, indent: int = 8, **keywords: object) -> str:
    """Writes a call, on one line if that is short. A keyword's text is code, and one that is None is left out."""
    code = {key: json.dumps(value) if isinstance(value, list) else value for key, value in keywords.items()}
    parts = [*arguments, *(f"{key}={value}" for key, value in code.items() if value is not None)]
    line = f"{function}({', '.join(parts)})"
    if len(line) + indent + 20 <= WIDTH and "\n" not in line:
        return line
    return f"{function}(\n" + "".join(f"{' ' * (indent + 4)}{part},\n" for part in parts) + " " * indent + ")"


def _recipe(run: Run) -> str:
    job, _, layout = run
    family, size = _flavour(job.model) or ("YOUR_FAMILY", "YOUR_FLAVOUR")
    # All-gathering latent attention's keys is written for FlexAttention alone.
    flex = job.model.latent and layout.cp > 1 and layout.cp_kind == "all_gather"
    model = _call(
        "build_model_config",
        f'"{size}"',
        indent=4,
        seq_len=job.seq_len,
        parallelism="parallelism",
        attn_backend='"flex"' if flex else None,
    )
    transforms = "".join(f"        transform.{text},\n" for text in _transforms(run))
    lines = [
        "def run() -> Trainer.Config:",
        f"    parallelism = {_call('ParallelismConfig', indent=4, **_parallelism(run))}",
        f"    model = {model}",
        f"    config = {_call('Trainer.Config', indent=4, **_components(run))}",
        *(f"    parallelism.{key} = {value}" for key, value in _set_afterwards(run).items()),
        *(['    config.debug.distinct_seed_mesh_axes = ["pp", "dp_shard"]'] if layout.offloads("master") else []),
        *([f"    transforms = [\n{transforms}    ]"] if transforms else []),
        "    return transform.apply_transforms(config, transforms)" if transforms else "    return config",
    ]
    body = "\n".join(lines)
    used = set(re.findall(r"\b(?<![.\"*])(\w+)[.,(\[]", body)) | {"build_model_config"}
    imports = {module: [name for name in names.split() if name in used] for module, names in _IMPORTS.items()}
    imports[f"models.{family}"] = ["build_model_config"]
    head = [f"from torchtitan.{module} import {', '.join(names)}" for module, names in sorted(imports.items()) if names]
    return "\n".join([*head, "", "", body, ""])


def _parallelism(run: Run) -> dict[str, object]:
    job, _, layout = run
    keys: dict[str, object] = {
        key: size for axis, key in DEGREES.items() if axis != "cp" and (size := getattr(layout, axis)) > 1
    }
    keys |= {DEGREES["fsdp"]: layout.fsdp} | ({"expert_parallel_degree": layout.ep} if layout.ep > 1 else {})
    if layout.fsdp > 1:
        keys["fsdp_reshard_after_forward"] = '"never"' if layout.zero == 2 else '"always"'
    if layout.tp > 1 and not layout.sp:
        keys["enable_sequence_parallel"] = False
    if layout.pp > 1:
        names = {ours: theirs for theirs, ours in SCHEDULES.items()}
        keys["pipeline_parallel_schedule"] = f'"{names.get((layout.schedule, layout.virtual > 1), "ZBVZeroBubble")}"'
        keys["num_pp_microbatches"] = layout.microbatches(job.batch)
        if layout.virtual > USUAL_CHUNKS:
            keys["pipeline_parallel_layers_per_stage"] = ceil_div(job.model.layers, layout.pp * layout.virtual)
        # The embedding and the head count as no layers, so the stages are even.
        keys |= {f"pipeline_parallel_{end}_stage_less_layers": 0 for end in ("first", "last")}
    return keys


def _set_afterwards(run: Run) -> dict[str, object]:
    """Returns the keys of the parallelism that torchtitan refuses until the rest of the config goes with them."""
    layout = run.layout
    keys: dict[str, object] = {"fsdp_enable_cpu_offloading": True} if layout.offloads("master") else {}
    if layout.cp > 1:
        keys[DEGREES["cp"]] = layout.cp
    if layout.cp > 1 and layout.cp_kind == "all_gather":
        keys["context_parallel_load_balancer"] = "HeadTailCPLoadBalancer.Config()"
    return keys


def _components(run: Run) -> dict[str, object]:
    job, _, layout = run
    loss = f"CrossEntropyLoss.Config(global_vocab_size={job.model.vocab})"
    adamw = _call(
        "AdamW.Config",
        indent=12,
        pattern='".*"',
        lr="3e-4",
        moment_dtype='"bfloat16"' if job.state_dtype != job.master_dtype else None,
        moment_cpu_offload_fraction=1.0 if layout.offloads("optimizer") and not layout.offloads("master") else None,
    )
    dtypes: dict[str, Any] = {
        "dtype": '"bfloat16"' if job.master_dtype == "bf16" else None,
        "param_dtype": '"float32"' if job.precision == "fp32" else None,
    }
    offloads = {"offload_block_input": True, "offload_regions": ["*"]} if layout.offloads("activations") else {}
    policy: dict[str, Any] = POLICIES.get(layout.remat, POLICIES["full"]) | offloads
    tokens = layout.microbatch * job.seq_len
    return {
        "model": "model",
        "parallelism": "parallelism",
        "training": _call(
            "TrainingConfig",
            num_tokens_per_microbatch_per_dp_rank=tokens,
            num_tokens_per_train_step=job.tokens,
            disable_accelerator_graphs=not job.cuda_graphs,
        ),
        "activation_remat": "None" if layout.remat == "none" else _call("ActivationRematConfig", **policy),
        "loss": _call("ChunkedLossWrapper.Config", num_chunks=layout.loss_chunks, loss_fn=loss)
        if layout.loss_chunks > 1
        else loss,
        "precision": _call("PrecisionConfig", **dtypes) if any(dtypes.values()) else None,
        "optim": _call(
            "Optim.Config", optimizer=_call("OptimizersContainer.Config", indent=12, optimizers=f"[{adamw}]")
        ),
        "hf_assets_path": '"./assets/hf/YOUR_TOKENIZER"',
        "dataloader": _call(
            "GrainDataLoader.Config",
            dataset='ConcatThenSplitPackingConfig(dataset=DATASETS["c4"])',
            max_num_documents=max(tokens // 512, 16),
        ),
    }


def _transforms(run: Run) -> Iterator[str]:
    """Yields the transforms of the model, which alone set context parallelism, quantization and adapters."""
    job, _, layout = run
    if layout.cp > 1:
        kind = "Ulysses" if layout.cp_kind == "all_to_all" else "AllGatherKV"
        kernels = ["SlidingWindowVarlenInnerAttention"] if job.model.window_layers else []
        pairs = [f"attention.{name}: cp_attention.{kind}{name}" for name in ["VarlenInnerAttention", *kernels]]
        if job.model.latent:
            pairs = [f"mla.MLAAttention: cp_mla.{kind}{'MLAAttention' if kind == 'Ulysses' else 'MLAFlexAttention'}"]
        table = "{\n" + "".join(f"{' ' * 16}{pair},\n" for pair in pairs) + " " * 12 + "}"
        yield _call("ContextParallelTransform", inner_attention_map=table)
    if run.overlaps_tp:
        yield _call("AsyncTensorParallelTransform", enable_sequence_parallel=True, disable_inplace_wgrad_accum=True)
    if job.model.experts and job.ep_kernel == "deepep":
        tokens = layout.microbatch * job.seq_len // (layout.cp * layout.tp)
        yield _call("TokenDispatcherTransform", dispatcher="DeepEPTokenDispatcher", num_max_tokens_per_rank=tokens)
    if prefix := {"fp8": "MXFP8", "fp4": "NVFP4"}.get(job.precision):
        yield _call(f"{prefix}LinearTransform", fqns=["attention", "shared_experts", "feed_forward.w"])
        yield from [f"{prefix}GroupedLinearTransform()"] if job.model.experts else []
    if job.lora:
        modules = [module for module, targets in LORA_MODULES.items() if set(targets) & set(job.lora_targets)]
        yield _call("LoRATransform", rank=job.lora, target_modules=modules)


TRAINER = TrainerSpec(
    name="torchtitan",
    title="torchtitan",
    version="0.5",
    stack="torchtitan",
    job_values={
        "precision": ("bf16", "fp8", "fp4", "fp32"),
        "attention": ("flash",),
        "optimizer": ("adamw", "muon"),
        "dispatch": ("gather",),
        "capacity_factor": (1,),
        "frozen_dtype": ("bf16",),
    },
    job_problem=job_problem,
    unwritable=unwritable,
    values={
        "zero": (0, 2, 3),
        "remat": ("none", *POLICIES),
        "schedule": ("1f1b", "zero_bubble", "gpipe"),
        "cp_kind": ("all_gather", "all_to_all"),
        "offload": ("none", "optimizer", "activations", "optimizer+activations", "optimizer+master"),
        "order": (AXES,),
    },
    offered={"schedule": ("1f1b",), "offload": ("none",), "tp_overlap": (False, True)},
    limits=limits,
    caveats=caveats,
    write=write,
    signature=re.compile(r"--(parallelism|training|job)\.\w|--module\b|torchtitan\.train$|(.*/)?run_train\.sh$"),
    suffixes=(".toml",),
    file_signature=re.compile(r'^\[(model|training|parallelism)\]|^\{\s*"__class__"', re.MULTILINE),
    from_file=from_file,
    from_command=from_command,
    read=read,
)
