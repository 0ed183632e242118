"""MaxText: reads and writes a run as its YAML files and `key=value` arguments."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.workload.layout import AXES
from meshlens.roofline.workload.models.shape import Model
from meshlens.sharding.compiler.flags import training_flags

from .command_line import Command
from .maxtext_layout import (
    JOB_VALUES,
    OFFERED,
    VALUES,
    caveats,
    job_problem,
    limits,
    named_cluster,
    piped_layers,
    read_mesh,
    read_remat,
    unwritable,
    write_mesh,
    write_remat,
    write_tiles,
)
from .maxtext_model import SHAPE_KEYS, named_model, read_job, read_model, write_job, write_model
from .settings import REST, Settings, inverse, is_unknown, read_yaml, shown, text_of, trainer_data, unread
from .trainer import Given, Launch, ParsedConfig, Run, TrainerSpec, offload_of

BASE = "base.yml"
MAX_BASE_CONFIGS = 16
_ARGUMENT = re.compile(r"([A-Za-z_][\w.]*)=(.*)", re.DOTALL)
_TRAINS = re.compile(r"(?i:(.*/)?maxtext[./](.*[./])?(elastic_)?(train|sft)\w*(\.py)?$)")
_OTHER_TRAINING = re.compile(r"(?i)[._/](rl|grpo|dpo|distill)[a-z]*([._/]|$)")
_SHARDING_KEYS = ("mesh_axes", "logical_axis_rules")
_ENVIRONMENT_PREFIX = "M_"  # M_STEPS=10 is steps=10


def from_file(path: Path) -> Settings:
    """Reads a YAML file, with the files that it inherits from."""
    return _merged(path, {}, [])


def from_command(command: Command) -> Settings | None:
    """Reads a command's `key=value` arguments, over the YAML file that it names. One that only decodes gives None."""
    program = shown(command.program)
    if "benchmark_runner" in program:
        raise InputError(
            "benchmark_runner takes its settings from a Python table, which meshlens never runs. Give the command "
            "that it submits, or the recipe's run_recipe.sh."
        )
    if "maxtext" in program.lower() and not (
        _TRAINS.match(program) or is_unknown(command.program) or program.endswith(".sh")
    ):
        return None
    if _OTHER_TRAINING.search(program):
        raise InputError(f"{program[-80:]} runs further models beside the one that it trains, which is not priced.")
    arguments = {
        name.removeprefix(_ENVIRONMENT_PREFIX).lower(): value
        for name, value in command.environment.items()
        if name.startswith(_ENVIRONMENT_PREFIX)
    }
    path, missing, skipped = None, "", list(command.unread)
    for word in filter(None, command.arguments):
        if match := _ARGUMENT.fullmatch(word):
            arguments[match[1]] = match[2].strip("'\"")
        elif match := _ARGUMENT.fullmatch(shown(word)):  # the script gives it under some condition
            arguments[match[1]] = word
        elif word.endswith((".yml", ".yaml")):
            path = command.find(word) or _beside(
                command.folder / BASE, shown(word).rpartition("configs/")[2].lstrip("/")
            )
            missing = "" if path or word.endswith((BASE, "/sft.yml")) else shown(word)
        else:
            skipped.append(word)
    if missing:
        raise InputError(f"It names {missing[-120:]}, which cannot be found. Put that beside it.")
    flags = command.environment.get("XLA_FLAGS", "").replace("'", "").split()
    ours = (*training_flags().split(), "--xla_dump", "--xla_tpu")
    arguments["XLA_FLAGS"] = " ".join(flag for flag in flags if not flag.startswith(ours))
    settings = _merged(path, arguments, skipped)
    if program and "sft" not in program and settings.values.get("lora.enable_lora", "").lower() == "true":
        raise InputError(
            "lora.enable_lora does nothing in this program. Use maxtext.trainers.post_train.sft.train_sft."
        )
    return settings


def _merged(path: Path | None, arguments: dict[str, str], skipped: list[str]) -> Settings:
    settings = Settings({}, named=unread(skipped))
    files = _inherited(path) if path else {}
    for values in reversed(files.values()):
        settings.values |= {key: values[key] for key in values if not (_is_base(values) and key in _SHARDING_KEYS)}
    name = arguments.get("model_name", settings.values.get("model_name", "default"))
    if name != "default":
        _apply_model(name, files, settings)
    settings.values |= arguments
    defaults = next(filter(_is_base, files.values()), {})
    settings.inherited = {key for key, value in defaults.items() if settings.values.get(key) == value}
    return settings


def _is_base(values: dict[str, str]) -> bool:
    """Whether a file is base.yml or a copy of it, whose mesh and sharding rules are those that the price assumes."""
    return "base_config" not in values and all(key in values for key in _SHARDING_KEYS)


def _inherited(path: Path) -> dict[Path, dict[str, str]]:
    """The values of a file and of each `base_config` above it. Where base.yml is absent, we know its defaults."""
    files: dict[Path, dict[str, str]] = {}
    found: Path | None = path
    while found:
        if any(os.path.samefile(found, file) for file in files) or len(files) == MAX_BASE_CONFIGS:
            names = " → ".join(file.name for file in [*files, found])
            raise InputError(f"base_config goes round in a loop, or over {MAX_BASE_CONFIGS} deep: {names}. End it.")
        values = files[found] = read_yaml(found)
        if not (base := values.get("base_config")):
            break
        if not (found := _beside(found, base)) and Path(base).name not in (BASE, "sft.yml"):
            raise InputError(f"Its base_config {base[:200]} cannot be found. Put that beside it.")
    return files


def _beside(file: Path, name: str) -> Path | None:
    """MaxText looks beside the file and then in its configs folder, which is the nearest above that has a base.yml."""
    above = [folder for folder in file.absolute().parents if os.path.isfile(folder / BASE)]
    return next(filter(os.path.isfile, (folder / name for folder in [file.parent, *above[:1]])), None)


def _apply_model(name: str, files: dict[Path, dict[str, str]], settings: Settings) -> None:
    """A named model's dimensions replace those of the user's file. Only the command line can override them."""
    for values in files.values():
        for key in () if _is_base(values) else sorted(SHAPE_KEYS & values.keys()):
            settings.name(key, f"model_name={name}")
    settings.values = {key: value for key, value in settings.values.items() if key not in SHAPE_KEYS}
    places = (_beside(path, f"{folder}/{name}.yml") for folder in ("models", "models/deprecated") for path in files)
    if model_file := next(filter(None, places), None):
        values = read_yaml(model_file)
        settings.values |= {key: values[key] for key in values if key in SHAPE_KEYS or not named_model(name)}
    settings.values |= {
        key: text_of(value) for key, value in trainer_data("models")["maxtext_keys"].get(name, {}).items()
    }


# Only the fine-tuning program applies adapters. MaxText finds these files in its package too.
PRETRAINING = ("python3", "-m", "maxtext.trainers.pre_train.train", "src/maxtext/configs/base.yml")
FINE_TUNING = ("python3", "-m", "maxtext.trainers.post_train.sft.train_sft", "src/maxtext/configs/post_train/sft.yml")
SHARDING_TOLERANCE = 0.02  # in base.yml
CP_STRATEGIES = {"all_gather": "all_gather", "ring": "ring", "all_to_all": "ulysses"}
_PIPELINE_KEYS = (
    "num_layers_per_pipeline_stage",
    "num_pipeline_repeats",
    "num_pipeline_microbatches",
    "pipeline_parallel_layers",
    "pipeline_fsdp_ag_once",
)


def write(run: Run) -> Launch:
    """Returns the `key=value` arguments of a run, which go after base.yml."""
    job, layout = run.job, run.layout
    keys = write_model(job.model)[0] | write_job(run) | write_mesh(run) | _write_batch(run)
    if trainer_data("models")["maxtext_keys"].get(keys["model_name"]):
        keys["override_model_config"] = True
    keys |= write_remat(layout, mixture=bool(job.model.experts)) | _write_settings(run) | write_tiles(run)
    args = tuple(f"{key}={text_of(value)}" for key, value in keys.items())
    return Launch(trainer="maxtext", program=FINE_TUNING if job.lora else PRETRAINING, args=args)


def _write_batch(run: Run) -> dict[str, object]:
    """A pipeline takes the step's whole batch and cuts it up. Without one, the microbatches are accumulated."""
    job, cluster, layout = run
    microbatches = layout.microbatches(job.batch)
    accumulated = 1 if layout.pp > 1 else microbatches
    sequences, devices = job.batch // accumulated, layout.gpus * cluster.gpu.devices
    per_device = sequences / devices
    if int(per_device * devices) < sequences:  # MaxText rounds this product down
        per_device = math.nextafter(per_device, math.inf)
    keys: dict[str, object] = {
        "per_device_batch_size": int(per_device) if per_device.is_integer() else per_device,
        "gradient_accumulation_steps": accumulated,
    }
    if layout.pp > 1:
        keys["num_pipeline_microbatches"] = microbatches
        keys["num_pipeline_repeats"] = layout.virtual
        keys["num_layers_per_pipeline_stage"] = piped_layers(job.model) // (layout.pp * layout.virtual)
    return keys


def _write_settings(run: Run) -> dict[str, object]:
    layout = run.layout
    switches = {
        "shard_optimizer_over_data": layout.zero == 1,
        "pipeline_fsdp_ag_once": layout.zero == 2,
        "optimizer_memory_host_offload": layout.offloads("optimizer"),
        "use_tokamax_splash": run.on_tpus and layout.cp > 1 and layout.cp_kind != "all_gather",
    }
    keys: dict[str, object] = {key: True for key, on in switches.items() if on}
    if layout.cp > 1:
        keys["context_parallel_strategy"] = CP_STRATEGIES[layout.cp_kind]
        keys |= {"context_parallel_load_balance": False} if _unbalanced(layout.cp_kind, run.job.model) else {}
    if (whole := _unsharded_share(run)) > SHARDING_TOLERANCE / 2 and layout.pp == 1:
        keys["sharding_tolerance"] = math.ceil(200 * whole) / 100
    if layout.loss_chunks > 1:
        keys["num_vocab_tiling"] = layout.loss_chunks
    return keys


def _unsharded_share(run: Run) -> float:
    """Returns by how much a device's weights pass an even share. MaxText stops if that is over its tolerance."""
    model, layout = run.job.model, run.layout
    everywhere = model.vector_params + model.norm_params + model.positions * model.d_model
    extra = everywhere * layout.fsdp * layout.cp * layout.tp * run.cluster.gpu.devices
    for matrix, held, _ in model.matrices:
        copies = (1 if matrix.divided else layout.tp) * (layout.ep if matrix.name == "router" else 1)
        biases = matrix.outputs * layout.fsdp * layout.cp * run.cluster.gpu.devices if matrix.bias else 0
        extra += held * (matrix.size * (copies - 1) + biases)
    return extra / model.params


def _unbalanced(cp_kind: str, model: Model) -> bool:
    """Whether the context is split by heads, for which MaxText wants the tokens left in their order."""
    return cp_kind == "all_to_all" or bool(model.linear_heads)


def read(settings: Settings, given: Given) -> ParsedConfig:
    """Translates MaxText's keys."""
    model = given.model or read_model(settings)
    settings.skip(*SHAPE_KEYS, "model_name", "global_parameter_scale", "max_target_length")
    if len(set(model.layer_kinds)) > 1:
        settings.skip("inhomogeneous_layer_cycle_interval")
    if not given.cluster_stated:
        given = replace(given, cluster=named_cluster(settings) or _gpus_or_ask(settings, given))
    settings.skip("compile_topology")
    layout, cluster, gpus_stated = read_mesh(settings, given)
    job = read_job(settings, model, given.cluster)
    job |= {"model": model, "seq_len": given.seq_len or settings.count("max_target_length", 2048)}
    if model.index_heads and job["seq_len"] > 2 * model.index_top_k:
        raise settings.refuse("use_indexer", "has MaxText compute all of attention under a mask")
    job["batch"], layout["microbatch"] = _read_batch(settings, layout, given)
    layout |= _read_pipeline(settings, layout, model) | _read_settings(settings, layout, model)
    settings.skip(*_PIPELINE_KEYS)
    return ParsedConfig(job, layout, cluster, gpus_stated)


def _gpus_or_ask(settings: Settings, given: Given) -> Cluster:
    """Returns the usual GPUs for a run on GPUs. TPUs are MaxText's default, and differ too much to guess one."""
    if "gpu" in settings.text("hardware") or settings.text("attention").startswith("cudnn"):
        return given.cluster
    raise InputError(
        "It runs on TPUs, unless it sets hardware=gpu, and does not say which. Give them with --cluster, such as "
        "--cluster=tpu-v5p or tpu-v6e, or your GPUs, such as --cluster=h100."
    )


def _read_batch(settings: Settings, layout: dict[str, Any], given: Given) -> tuple[int, int]:
    """The sequences of a step, and those of a microbatch."""
    devices = math.prod(layout[axis] for axis in AXES) * given.cluster.gpu.devices
    per_device = settings.number("per_device_batch_size", 12)
    sequences, accumulated = int(per_device * devices), settings.count("gradient_accumulation_steps", 1)
    pieces = layout["dp"] * layout["fsdp"]
    if layout["pp"] > 1:
        usual = layout["pp"] * (2 if settings.values.get("pipeline_delay_activation_forwarding") == "true" else 1)
        microbatches = settings.count("num_pipeline_microbatches", REST, least=REST)
        pieces *= usual if microbatches == REST else microbatches
        if accumulated > 1:
            raise settings.refuse("gradient_accumulation_steps", "fills and drains the pipeline several times a step")
    if not sequences or sequences % pieces:
        raise InputError(
            f"per_device_batch_size={per_device:g} makes {sequences:,} sequences on {devices:,} devices, which do not "
            f"divide into {pieces:,} microbatches over all data-parallel ranks. Change it, or --gpus."
        )
    return sequences * accumulated, sequences // pieces


def _read_pipeline(settings: Settings, layout: dict[str, Any], model: Model) -> dict[str, Any]:
    if layout["pp"] == 1:
        return {}
    layers = piped_layers(model)
    if settings.count("pipeline_parallel_layers", REST, least=REST) not in (REST, layers):
        settings.name("pipeline_parallel_layers", f"pipeline_parallel_layers={layers}")
    repeats = settings.count("num_pipeline_repeats", REST, least=REST)
    if repeats == REST:
        repeats = max(layers // (layout["pp"] * settings.count("num_layers_per_pipeline_stage", 1)), 1)
    return {"schedule": "gpipe", "virtual": repeats}


def _read_settings(settings: Settings, layout: dict[str, Any], model: Model) -> dict[str, Any]:
    shards_state = settings.switch("shard_optimizer_over_data")
    keeps_gathered = layout["pp"] > 1 and settings.switch("pipeline_fsdp_ag_once")
    zero = 1 if shards_state else 0 if layout["fsdp"] == 1 else 2 if keeps_gathered else 3
    remat, offloads = read_remat(settings)
    strategies = inverse(CP_STRATEGIES) | {"usp": "ring"}
    cp_kind = settings.meaning("context_parallel_strategy", strategies, "all_gather")
    if _unbalanced(cp_kind, model) or layout["cp"] == 1:
        settings.skip("context_parallel_load_balance")
    overlap = settings.text("te_comm_gemm_overlap", "disabled").lower()
    if overlap == "mlp":
        settings.name("te_comm_gemm_overlap", "tp_overlap=true")
    return {
        "zero": zero,
        "remat": remat,
        "cp_kind": cp_kind,
        "tp_overlap": overlap != "disabled",
        "offload": offload_of(optimizer=settings.switch("optimizer_memory_host_offload"), activations=offloads),
        "loss_chunks": settings.count("num_vocab_tiling", 1),
    }


_TELLING_KEYS = r"(?:base_config|model_name|per_device_batch_size|max_target_length|remat_policy|(?:ici|dcn)_\w+)"

TRAINER = TrainerSpec(
    name="maxtext",
    title="MaxText",
    version="0.2.7",
    stack="maxtext",
    job_values=JOB_VALUES,
    job_problem=job_problem,
    unwritable=unwritable,
    values=VALUES,
    offered=OFFERED,
    limits=limits,
    caveats=caveats,
    write=write,
    signature=re.compile(rf"{_TELLING_KEYS}=|{_TRAINS.pattern}|benchmarks[./]benchmark_runner"),
    suffixes=(".yml", ".yaml"),
    file_signature=re.compile(rf"^{_TELLING_KEYS}: ", re.MULTILINE),
    from_file=from_file,
    from_command=from_command,
    read=read,
)
