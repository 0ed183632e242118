"""torchtitan: reads and writes a run as its settings, and lists what it can run."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.units import Amount
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES, Layout
from meshlens.roofline.workload.models.shape import Model
from meshlens.roofline.workload.parameters import LORA_TARGETS
from meshlens.roofline.workload.rules import Rule
from meshlens.roofline.workload.schedules import ceil_div

from .models import differences, known_models, shipped_models
from .settings import (
    REST,
    Command,
    Settings,
    inverse,
    read_flags,
    read_toml,
    text_of,
    trainer_data,
    unread,
    write_flags,
)
from .shell import is_unknown, shown
from .trainer import Given, Launch, Reading, Run, Trainer, needs_gpus, offload_of

# torchtitan's presets. Each is a Python function, which alone can choose the model, fp8 and adapters.


MODULES = ("llama3", "deepseek_v3", "qwen3", "gpt_oss")
OWN_MODULE = "my_presets"  # stands for a module of the user's
_FP8_CONVERTER = re.compile(r"float8|mx")
# A name is a model's, then what the preset changes.
_SUFFIXES = re.compile(r"(?:_(?:float8|fp8|mxfp8|bf16|lora\d{1,5}|flex|varlen|attn|irope))*$")


def presets() -> dict[str, str]:
    """Returns what each of torchtitan's own presets sets, as the arguments that would do the same."""
    return trainer_data("torchtitan")["presets"]


def stem(name: str) -> str:
    """Returns the part of a preset's name that names its model: `llama3_8b` of `llama3_8b_float8`."""
    return _SUFFIXES.sub("", name[:200], count=1)


def _identifier(name: str) -> str:
    return re.sub(r"\W+", "_", name.lower()).strip("_")


def _models() -> dict[str, Model]:
    return shipped_models("torchtitan") | {
        _identifier(name): model
        for name, model in known_models().items()
        if _identifier(name) not in shipped_models("torchtitan")
    }


def choose_preset(job: Job) -> tuple[str, str, tuple[str, ...]]:
    """Returns the module and the name of a job's preset, and what the user has to set if torchtitan has none such.

    A preset that has yet to be written gets a name of its own, so that the launch fails until it is there.
    """
    named = (name for name, model in _models().items() if not differences(job.model, model))
    name = next(named, _identifier(job.model.name))
    unset = [] if name in presets() else [f"model={job.model.name}"]
    usually_fp8 = "float8" in presets().get(name, "")
    if (job.precision == "fp8") != usually_fp8:
        name += "_bf16" if usually_fp8 else "_float8"
        unset.append(f"precision={job.precision}")
    if job.lora:
        name += f"_lora{job.lora}"
        unset.append(f"lora={job.lora}")
        unset += [f"lora_targets={'+'.join(job.lora_targets)}"] * (job.lora_targets != LORA_TARGETS)
    if name in presets():
        return next(module for module in MODULES if name.startswith(module)), name, ()
    return OWN_MODULE, name, tuple(unset)


def read_model(settings: Settings) -> Model:
    """Returns the model of a preset, or of a TOML file's name and flavour."""
    flavour = f"{settings.text('model.name', 'llama3')}_{settings.text('model.flavor', 'debugmodel')}"
    name = stem(settings.text("config") or _identifier(flavour))
    if name not in _models():
        what = "preset" if "config" in settings else "model"
        raise InputError(f"{unknown(what, name, shipped_models('torchtitan'))} For another, give --model.")
    return _models()[name]


def read_conversions(settings: Settings) -> dict[str, Any]:
    """Returns the precision and the adapters' rank, from a file's converters or a preset's name."""
    name, converters = settings.text("config"), settings.items("model.converters")
    changes = name.removeprefix(stem(name))
    fp8 = "bf16" not in changes and bool(
        re.search("float8|fp8", changes) or any(map(_FP8_CONVERTER.search, converters))
    )
    if not all(map(_FP8_CONVERTER.search, converters)):
        settings.name("model.converters", f"precision={'fp8' if fp8 else 'bf16'}")
    if not fp8:
        settings.skip(*(key for key in settings.values if "float8" in key or key.startswith("quantize.")))
    rank = re.search(r"lora(\d+)", changes)
    return {"precision": "fp8" if fp8 else "bf16", "lora": int(rank[1]) if rank else 0}


# Gathers torchtitan's keys: those of a TOML file or a preset, then those of the command line.


MODE = "activation_checkpoint.mode"
# Since 0.3 every preset computes its loss in chunks, and its selective checkpointing is by operation.
_PRESET_DEFAULTS = {"loss.num_chunks": "8", "activation_checkpoint.selective_ac_option": "op"}
_VARIABLES = {"MODULE": "module", "CONFIG": "config", "CONFIG_FILE": "job.config_file"}  # as run_train.sh takes them
_SUBCOMMAND = re.compile(r"activation[-_]checkpoint:(.+)")
_NEGATED = re.compile(r"(?<=\.)no_(?=\w+$)")
_RENAMED = {
    "parallelism.enable_async_tensor_parallel": "compile.enable_async_tensor_parallel",
    "experimental.enable_async_tensor_parallel": "compile.enable_async_tensor_parallel",
    "training.batch_size": "training.local_batch_size",
    "training.compile": "compile.enable",
}
_MOVED_DEGREES = re.compile(r"^(training|experimental)(?=\.(\w+_degree|pipeline_parallel_\w+)$)")  # in 2024


def from_file(path: Path) -> Settings:
    """Reads a TOML file."""
    return Settings(_current(read_toml(path)))


def from_command(command: Command) -> Settings:
    """Reads a command's arguments, over the preset or the TOML file that it names."""
    arguments, others = _arguments(command.arguments)
    skipped = [*command.unread, *filter(is_unknown, others)]
    arguments = {
        key: command.variables[name] for name, key in _VARIABLES.items() if name in command.variables
    } | arguments
    if "config" in arguments:
        name = arguments["config"]
        skipped += [f"--config {name}"] * (name not in presets())
        values = _PRESET_DEFAULTS | _arguments(presets().get(stem(name), "").split())[0]
    elif file := arguments.get("job.config_file"):
        if not (path := command.find(file)):
            raise InputError(f"It names {shown(file)[:200]}, which cannot be found. Put that beside it.")
        values = from_file(path).values
    else:
        values = {}
    return Settings(values | arguments, named=unread(skipped))


def _arguments(words: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """tyro turns a switch off with `--section.no-key`, and picks the checkpointing with a word of its own."""
    flags, others = read_flags(_SUBCOMMAND.sub(rf"--{MODE}=\1", word) for word in words)
    switched = {_NEGATED.sub("", key): "false" if _NEGATED.search(key) else value for key, value in flags.items()}
    return _current(switched), others


def _current(values: dict[str, str]) -> dict[str, str]:
    return {_MOVED_DEGREES.sub("parallelism", _RENAMED.get(key, key)): value for key, value in values.items()}


# torchtitan's pipeline schedules, and how it cuts a model into stages.


# Our schedule, and whether a rank holds several chunks.
SCHEDULES = {
    "1F1B": ("1f1b", False),
    "Interleaved1F1B": ("1f1b", True),
    "GPipe": ("gpipe", False),
    "LoopedBFS": ("gpipe", True),
    "InterleavedZeroBubble": ("zero_bubble", True),
}
# These fold two chunks into a V, and keep one copy of the weights, unlike our DualPipe.
_NEAREST = {"ZBVZeroBubble": ("zero_bubble", True), "DualPipeV": ("zero_bubble", True)}
USUAL_CHUNKS = 2  # of a rank, under a schedule with several
_SCHEDULE, _CHUNK = "parallelism.pipeline_parallel_schedule", "parallelism.pipeline_parallel_layers_per_stage"
_END_WEIGHTS = tuple(f"parallelism.pipeline_parallel_{end}_stage_less_layers" for end in ("first", "last"))


def reaches_chunks(layers: int, layout: Layout) -> Amount:
    """Says whether some number of layers in a chunk gives the layout's chunks, which cannot be asked for directly."""
    chunks = layout.pp * layout.virtual
    return (chunks <= layers) & (
        (layout.virtual <= USUAL_CHUNKS) | (ceil_div(layers, ceil_div(layers, chunks)) == chunks)
    )


def write_pipeline(layers: int, layout: Layout) -> dict[str, object]:
    """Returns the keys of a pipeline. The embedding and the head count as no layers, so the stages are even."""
    names = {ours: theirs for theirs, ours in SCHEDULES.items()}
    keys: dict[str, object] = {_SCHEDULE: names.get((layout.schedule, layout.virtual > 1), "ZBVZeroBubble")}
    if layout.virtual > USUAL_CHUNKS:
        keys[_CHUNK] = ceil_div(layers, layout.pp * layout.virtual)
    return keys | dict.fromkeys(_END_WEIGHTS, 0)


def read_pipeline(settings: Settings, layers: int, pp: int) -> dict[str, Any]:
    """Returns the layout's `schedule` and `virtual`."""
    settings.skip(_SCHEDULE, _CHUNK, *_END_WEIGHTS)
    if pp == 1:
        return {}
    schedule, looped = settings.meaning(_SCHEDULE, SCHEDULES | _NEAREST, "1F1B")
    if settings.text(_SCHEDULE).lower() in map(str.lower, _NEAREST):
        settings.name(_SCHEDULE, f"schedule={schedule}")
    first, last = (settings.count(key, 1, least=0) for key in _END_WEIGHTS)
    counted = layers + first + last
    virtual = USUAL_CHUNKS if looped else 1
    if looped and _CHUNK in settings:
        virtual = max(ceil_div(counted, settings.count(_CHUNK)) // pp, 1)
    # Spare layers go to the earliest chunks, so the first two ranks are the ones that can be fullest.
    least, spare = divmod(counted, pp)
    if max(least + (spare > 0) - first, least + (spare > 1) - last * (pp == 2)) > ceil_div(layers, pp):
        settings.name(_END_WEIGHTS[0], f"layers={ceil_div(layers, pp)} a stage")
    return {"schedule": schedule, "virtual": virtual}


# What torchtitan can run, after the checks of its trainer, its models and PyTorch's pipeline schedules.


BY_OPERATION = "qkv+attn+out+down"  # the nearest to its selective policy: attention, and every second matmul
MODES = {"none": "none", BY_OPERATION: "selective", "full": "full"}

JOB_VALUES = {
    "precision": ("bf16", "fp8"),
    "attention": ("flash",),
    "optimizer": ("adamw",),
    "dispatch": ("gather",),
    "capacity_factor": (1,),
    "frozen_dtype": ("bf16",),
}
VALUES = {
    "zero": (0, 2, 3),
    "remat": tuple(MODES),
    "schedule": ("1f1b", "zero_bubble", "gpipe"),
    "cp_kind": ("all_gather",),
    "offload": ("none", "optimizer+master"),
    "order": (AXES,),
}
OFFERED = {"schedule": ("1f1b",), "offload": ("none",), "tp_overlap": (False, True)}


def job_problem(job: Job, cluster: Cluster) -> str:
    """Says what torchtitan lacks for a job, if anything."""
    if job.sums_dtype != job.master_dtype:
        return "sums gradients in the weights' dtype. Leave --grad_dtype out."
    if job.master_dtype == "bf16" and job.state_dtype != "bf16":
        return "keeps the state of bf16 weights in bf16. Add --state_dtype=bf16."
    return needs_gpus(cluster)


def compiles(layout: Layout) -> Amount:
    """Says whether the model can be compiled, which a schedule that splits the backward pass rules out."""
    return (layout.pp == 1) | np.not_equal(layout.schedule, "zero_bubble")


def limits(run: Run) -> Iterator[Rule]:
    """Yields the rules without which torchtitan refuses to start."""
    job, _, layout = run
    model, tp, pp = job.model, layout.tp, layout.pp
    yield Rule(model.kv_heads % tp == 0, "tp", lambda: f"it must divide the model's {model.kv_heads} KV heads")
    yield Rule((layout.cp == 1) | (not model.sinks), "cp", lambda: "the attention of its gpt-oss has no context split")
    if model.experts:
        yield Rule(layout.etp == 1, "etp", lambda: "it does not split an expert")
        yield Rule(layout.ep >= tp, "ep", lambda: f"it must be at least tp={tp}")
        yield Rule(layout.fsdp * layout.cp * tp % layout.ep == 0, "ep", lambda: "it must divide fsdp × cp × tp")
    yield Rule((pp == 1) | (not model.tied), "pp", lambda: "a pipeline cannot share the embedding with the head")
    yield Rule(
        reaches_chunks(model.layers, layout),
        "virtual",
        lambda: f"no whole number of layers in a chunk cuts {model.layers} into pp × virtual chunks",
    )
    plain = (layout.virtual > 1) & np.not_equal(layout.remat, BY_OPERATION) & ((tp == 1) | (not layout.tp_overlap))
    yield Rule(
        compiles(layout) | plain,
        "schedule",
        lambda: "it needs virtual=2 or more, and goes with neither the selective policy nor tp_overlap",
    )
    yield Rule(
        (layout.microbatches(job.batch) >= pp) | np.equal(layout.schedule, "gpipe"),
        "microbatch",
        lambda: f"a step needs at least pp={pp} microbatches",
    )


def caveats(run: Run) -> Iterator[Rule]:
    """Yields the rules without which torchtitan runs, but not as priced."""
    job, _, layout = run
    yield Rule(compiles(layout), "schedule", lambda: "it cannot go with torch.compile, so it is slower than shown")
    yield Rule(
        (layout.zero != 2) | (layout.pp > 1) | (layout.microbatches(job.batch) == 1),
        "zero",
        lambda: (
            "without a pipeline it gathers the weights again for each microbatch, so it has more traffic than shown"
        ),
    )
    yield Rule(
        (layout.cp == 1) | (layout.fsdp > 1),
        "cp",
        lambda: "it shards the weights over these GPUs too, so it needs less memory and more traffic than shown",
    )
    yield Rule(
        ~layout.offloads("optimizer"),
        "offload",
        lambda: "it fetches the weights from the host for each use, so it is slower than shown",
    )


# A whole run as torchtitan's keys: its preset, the mesh, the batch, and how memory is saved.


DEGREES = {
    "dp": "parallelism.data_parallel_replicate_degree",
    "fsdp": "parallelism.data_parallel_shard_degree",
    "tp": "parallelism.tensor_parallel_degree",
    "pp": "parallelism.pipeline_parallel_degree",
    "cp": "parallelism.context_parallel_degree",
}
DTYPES = {"f32": "float32", "bf16": "bfloat16"}
NARROW_STATE = "fused_opt_states_bf16"
_EXPERTS, _RESHARD = "parallelism.expert_parallel_degree", "parallelism.fsdp_reshard_after_forward"
_SEQUENCE, _ASYNC_TP = "parallelism.enable_sequence_parallel", "compile.enable_async_tensor_parallel"
_OFFLOAD, _IMPLEMENTATION = "training.enable_cpu_offload", "optimizer.implementation"
# The batch in tokens, as it is set after 0.3.0, and in sequences, as it was until then.
_LENGTH, _STEP_TOKENS = "training.max_context_length", "training.num_tokens_per_train_step"
_MICROBATCH_TOKENS, _MICROBATCHES = "training.num_tokens_per_microbatch_per_dp_rank", "parallelism.num_pp_microbatches"
_SEQ_LEN, _LOCAL_BATCH, _GLOBAL_BATCH = "training.seq_len", "training.local_batch_size", "training.global_batch_size"
_PIPELINE_MICROBATCH = "parallelism.pipeline_parallel_microbatch_size"


def write(run: Run) -> Launch:
    """Returns the arguments of a run. They give every key that a preset may have set otherwise."""
    job, layout = run.job, run.layout
    module, preset, unset = choose_preset(job)
    keys: dict[str, object] = {"module": module, "config": preset}
    keys |= {key: getattr(layout, axis) for axis, key in DEGREES.items()}
    keys |= {_EXPERTS: layout.ep} if job.model.experts else {}
    keys |= {_RESHARD: "never" if layout.zero == 2 else "always"} if layout.fsdp > 1 else {}
    keys |= {_SEQUENCE: bool(layout.sp)} if layout.tp > 1 else {}
    if layout.pp > 1:
        keys |= write_pipeline(job.model.layers, layout) | {_MICROBATCHES: layout.microbatches(job.batch)}
    keys |= {_LENGTH: job.seq_len, _MICROBATCH_TOKENS: layout.microbatch * job.seq_len, _STEP_TOKENS: job.tokens}
    keys |= _state_keys(run) | {"loss.num_chunks": layout.loss_chunks}
    # CUDA graphs refuse most pipelines, experts and accumulation, and the price has none.
    keys |= {"training.disable_cuda_graphs": True, "compile.enable": True}
    keys["compile.components"] = "model,loss" if compiles(layout) else "loss"
    keys[_ASYNC_TP] = run.overlaps_tp
    flags = {
        f"--{key.replace('.', '.no_') if value is False else key}": text_of(value is False or value)
        for key, value in keys.items()
    }
    args = (*write_flags(flags), f"activation-checkpoint:{MODES.get(layout.remat, 'selective')}")
    return Launch(trainer="torchtitan", program=(*run.torchrun, "-m", "torchtitan.train"), args=args, unset=unset)


def _state_keys(run: Run) -> dict[str, object]:
    job = run.job
    keys: dict[str, object] = {_OFFLOAD: True} if run.layout.offloads("optimizer") else {}
    if job.master_dtype == "bf16" or job.lora:  # frozen weights are held in this dtype too
        return keys | {"training.dtype": DTYPES["bf16"]}
    return keys | ({_IMPLEMENTATION: NARROW_STATE} if job.state_dtype == "bf16" else {})


def read(settings: Settings, given: Given) -> Reading:
    """Translates torchtitan's keys."""
    model = given.model or read_model(settings)
    settings.skip("module", "model.name", "model.flavor")
    layout, gpus_stated = _read_mesh(settings, given)
    job = read_conversions(settings)
    job |= _read_state(settings, adapted=bool(job["lora"])) | {"model": model}
    job["seq_len"], job["batch"], layout["microbatch"] = _read_batch(settings, layout, given)
    layout |= read_pipeline(settings, model.layers, layout["pp"]) | _read_settings(settings, layout)
    return Reading(job, layout, given.cluster, gpus_stated)


def _read_mesh(settings: Settings, given: Given) -> tuple[dict[str, Any], bool]:
    mesh = {axis: settings.count(key, 1) for axis, key in DEGREES.items() if axis != "fsdp"}
    mesh["fsdp"] = settings.count(DEGREES["fsdp"], REST, least=REST)
    stated = given.gpus or (mesh["fsdp"] != REST and math.prod(mesh.values()))
    stretched = "dp" if mesh["fsdp"] != REST and mesh["dp"] > 1 else "fsdp"
    others = math.prod(size for axis, size in mesh.items() if axis != stretched)
    gpus = stated or given.gpus_for(math.lcm(others, mesh["pp"] * mesh["dp"] * settings.count(_EXPERTS, 1)))
    if gpus % others:
        raise InputError(f"Its degrees need a multiple of {others:,} GPUs, not {gpus:,}. Change them, or --gpus.")
    if mesh[stretched] not in (REST, gpus // others):
        settings.name(DEGREES[stretched], f"{stretched}={gpus // others}")
    return mesh | {stretched: gpus // others}, bool(stated)


def _read_state(settings: Settings, *, adapted: bool) -> dict[str, Any]:
    if settings.text("optimizer.name", "AdamW") not in ("Adam", "AdamW"):
        settings.name("optimizer.name", "optimizer=adamw")
    implementation = settings.text(_IMPLEMENTATION, "fused")
    if implementation not in ("fused", NARROW_STATE):
        settings.name(_IMPLEMENTATION, f"{_IMPLEMENTATION}=fused")
    weights = settings.meaning("training.dtype", inverse(DTYPES), "float32")
    if adapted:
        if weights != "bf16":
            settings.name("training.dtype", "frozen_dtype=bf16")
        return {}
    return {"master_dtype": weights, "state_dtype": "bf16" if implementation == NARROW_STATE else weights}


def _read_batch(settings: Settings, layout: dict[str, Any], given: Given) -> tuple[int, int, int]:
    """The length of a sequence, the sequences of a step, and those of a microbatch."""
    ranks, piped = layout["dp"] * layout["fsdp"], layout["pp"] > 1
    seq_len, local = settings.count(_SEQ_LEN, 2048), settings.count(_LOCAL_BATCH, 8)
    microbatch = settings.count(_PIPELINE_MICROBATCH, 1) if piped else local
    batch, batch_key = settings.count(_GLOBAL_BATCH, REST, least=REST), _GLOBAL_BATCH
    if any(key in settings for key in (_LENGTH, _MICROBATCH_TOKENS, _STEP_TOKENS, _MICROBATCHES)):
        tokens, seq_len = settings.count(_MICROBATCH_TOKENS, local * seq_len), settings.count(_LENGTH, seq_len)
        microbatch = max(round(tokens / seq_len), 1)
        if tokens % seq_len:
            settings.name(_MICROBATCH_TOKENS, f"microbatch={microbatch}")
        local = microbatch * (settings.count(_MICROBATCHES, 1) if piped else 1)
        step_tokens, batch_key = settings.count(_STEP_TOKENS, REST, least=REST), _STEP_TOKENS
        batch = REST if step_tokens == REST else max(round(step_tokens * microbatch / tokens), 1)
    settings.skip(_PIPELINE_MICROBATCH, _MICROBATCHES)
    if piped and batch > local * ranks:  # each accumulated batch fills and drains the pipeline again
        settings.name(batch_key, f"{_MICROBATCHES}={batch // ranks // microbatch}")
    return given.seq_len or seq_len, local * ranks if batch == REST else batch, microbatch


def _read_settings(settings: Settings, layout: dict[str, Any]) -> dict[str, Any]:
    policies = {"always": 3, "never": 2, "default": 2 if layout["pp"] > 1 else 3}
    zero = settings.meaning(_RESHARD, policies, "default")
    compiled = settings.switch("compile.enable")
    if "model" not in settings.items("compile.components", "model") or not compiled:
        settings.name("compile.components" if compiled else "compile.enable", "a compiled model")
    ep, etp = settings.count(_EXPERTS, 1), settings.count("parallelism.expert_tensor_parallel_degree", 1)
    rotation = {"allgather": "all_gather", "alltoall": "ring"}
    on_host = settings.switch(_OFFLOAD)
    return {
        "ep": ep,
        "etp": etp if ep > 1 else layout["tp"],
        "zero": zero if layout["fsdp"] > 1 else 0,
        "remat": _read_remat(settings),
        "sp": settings.switch(_SEQUENCE, default=True),
        "tp_overlap": settings.switch(_ASYNC_TP),
        "cp_kind": settings.meaning("parallelism.context_parallel_rotate_method", rotation, "allgather"),
        "offload": offload_of(optimizer=on_host, master=on_host),
        "loss_chunks": settings.count("loss.num_chunks", 1),
        "order": AXES,
    }


def _read_remat(settings: Settings) -> str:
    by_budget = dict.fromkeys(("memory_budget", "memory-budget"), BY_OPERATION)
    remat = settings.meaning(MODE, inverse(MODES) | by_budget, "selective")
    key = "activation_checkpoint.selective_ac_option"
    every = settings.text(key, "2")  # a number checkpoints every so many layers in full
    if settings.text(MODE) in by_budget:
        settings.name(MODE, f"remat={remat}")
    elif remat == BY_OPERATION and every == "1":
        return "full"
    elif remat == BY_OPERATION and every != "op":
        settings.name(key, f"remat={remat}")
    return remat


TRAINER = Trainer(
    name="torchtitan",
    title="torchtitan",
    version="main, after 0.3.0",
    stack="torchtitan",
    job_values=JOB_VALUES,
    job_problem=job_problem,
    values=VALUES,
    offered=OFFERED,
    limits=limits,
    caveats=caveats,
    write=write,
    signature=re.compile(r"--(parallelism|training|job)\.\w|--module\b|torchtitan\.train$|(.*/)?run_train\.sh$"),
    suffixes=(".toml",),
    file_signature=re.compile(r"^\[(model|training|parallelism)\]", re.MULTILINE),
    from_file=from_file,
    from_command=from_command,
    read=read,
)
