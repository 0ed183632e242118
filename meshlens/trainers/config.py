"""Finds a trainer by name, and reads its configuration in any of its formats."""

import importlib
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.hardware.cluster import Cluster, load_cluster
from meshlens.roofline.io import expanded
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES
from meshlens.roofline.workload.rules import check_gpus

from .plain_jax import jax_code, xla_environment
from .settings import MAX_CONFIG_BYTES, Settings, Unmodelled, read_config_text
from .trainer import Given, Launch, Run, TrainerSpec, effective, layout_text

TRAINERS = ("maxtext", "megatron", "torchtitan")
INLINE = "the command line"
MAX_LAUNCHES = 64  # that are read of one script


def load_trainer(name: str) -> TrainerSpec:
    """Returns one of `TRAINERS`. Its module is imported only when it is asked for."""
    if name not in TRAINERS:
        raise unknown("trainer", name, TRAINERS)
    return importlib.import_module(f"{__package__}.{name}").TRAINER


def launch(run: Run, trainer: TrainerSpec | None, memory_bytes: float) -> Launch:
    """Returns the way to start a run with a trainer or, with none, the code for a JAX program of one's own.

    Args:
        run: The job, its cluster and one layout.
        trainer: What is to run it.
        memory_bytes: What the run needs on each GPU, which decides the share that JAX has to be allowed.
    """
    if not trainer:
        return Launch(trainer="jax", environment=xla_environment(run, memory_bytes), code=jax_code(run))
    written = trainer.write(run)
    environment = xla_environment(run, memory_bytes) if trainer.name == "maxtext" else written.environment
    unset, caveats = trainer.unwritable(run.job, run.cluster), trainer.departures(run)
    return replace(written, version=trainer.version, environment=environment, unset=unset, caveats=caveats)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A run as a trainer's configuration describes it.

    Attributes:
        source: The file's path, or `INLINE`.
        trainer: The trainer that it is for.
        job: The keywords of its `Job`.
        settings: Those of its `Layout` that have an effect.
        cluster: What it runs on, which is the given cluster unless it names TPUs or their slices.
        gpus_stated: Whether the file or the user gave the GPU count. If not, it is the usual one.
        unmodelled: What may change its cost, and is not in the price.
    """

    source: str
    trainer: TrainerSpec
    job: dict[str, Any]
    settings: dict[str, Any]
    cluster: Cluster
    gpus_stated: bool
    unmodelled: tuple[Unmodelled, ...]

    @property
    def gpus(self) -> int:
        """The number of GPUs that it runs on."""
        return math.prod(self.settings[axis] for axis in AXES)

    def layout(self, job: Job) -> str:
        """Returns its layout as `--layout` takes it. Under another batch than its own, the microbatch may shrink."""
        settings = self.settings
        if job.batch != self.job["batch"]:
            per_rank = max(job.batch // (settings["dp"] * settings["fsdp"]), 1)
            settings = settings | {"microbatch": math.gcd(settings["microbatch"], per_rank)}
        return layout_text(settings)


def read_config(source: str, given: Given, trainer: TrainerSpec | None = None) -> Config:
    """Reads MaxText's YAML, torchtitan's printed JSON or its TOML, or a script or command line for any trainer.

    Nothing in it is run.

    Args:
        source: A file's path, or else a command line itself.
        given: The cluster, and what overrides the configuration.
        trainer: The trainer that it is for, where its text may not tell.
    """
    inline = not os.path.exists(expanded(source)) and " " in source and ("=" in source or " --" in source)
    if inline and len(source) > MAX_CONFIG_BYTES:
        raise InputError(f"--config is over the limit of {MAX_CONFIG_BYTES:,} characters. Give a file's path.")
    name, path = (INLINE, Path("command")) if inline else (source, expanded(source))
    text = source if inline else read_config_text(path)
    try:
        first, *others = (_translate(name, *found) for found in _gather(text, path, given, trainer))
        for other in others:
            ours, theirs = (config.job | config.settings for config in (first, other))
            if differing := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
                raise InputError(
                    f"It may launch {len(others) + 1} runs, which differ in {', '.join(differing)}. Keep only one."
                )
    except InputError as error:
        raise InputError(error.message if str(path) in error.message else f"In {name}: {error.message}") from None
    return replace(
        first, unmodelled=tuple(dict.fromkeys(sum((other.unmodelled for other in others), first.unmodelled)))
    )


def _translate(source: str, trainer: TrainerSpec, settings: Settings, given: Given) -> Config:
    reading = trainer.read(settings, given)
    config = Config(
        source=source,
        trainer=trainer,
        job=reading.job,
        settings=effective(dict.fromkeys(AXES) | reading.layout, reading.job["model"]),
        cluster=reading.cluster,
        gpus_stated=reading.gpus_stated,
        unmodelled=settings.unmodelled(trainer.name),
    )
    check_gpus(config.gpus)
    return config


def _gather(
    text: str, path: Path, given: Given, wanted: TrainerSpec | None
) -> list[tuple[TrainerSpec, Settings, Given]]:
    """Finds whose configuration a text is, and returns the keys of each run in it, with the hardware that it orders."""
    from .command_line import find_commands, script_of

    trainers = sorted(map(load_trainer, TRAINERS), key=lambda trainer: trainer is not wanted)
    for trainer in trainers:
        by_name = trainer is wanted and path.suffix.lower() in trainer.suffixes
        signed = path.suffix != ".sh" and trainer.file_signature and trainer.file_signature.search(text)
        if trainer.from_file and (by_name or signed):
            return [(trainer, trainer.from_file(path), given)]
    script = script_of(text, path.parent)
    for trainer in trainers:
        runs = []
        for command in find_commands(script, trainer.signature, path.parent):
            if (settings := trainer.from_command(command)) is None:
                continue
            runs.append((trainer, settings, _with_hardware(given, command.hardware, command.gpus)))
            if len(runs) > MAX_LAUNCHES:
                raise InputError(f"It launches over {MAX_LAUNCHES} runs. Keep the one to price.")
        if runs:
            return runs
    raise InputError(
        "no training run of MaxText, Megatron or torchtitan can be found. Give MaxText's YAML, what torchtitan prints "
        "under --print-config, or the script or command line that launches MaxText or Megatron. For a YAML with only a "
        "model's keys, add --trainer=maxtext."
    )


def _with_hardware(given: Given, ordered: tuple[Cluster, int] | None, launched_gpus: int | None) -> Given:
    """Adds what a script orders from a cloud, or asks of its launcher, to what the user gave."""
    if not ordered:
        return replace(given, gpus=given.gpus or launched_gpus)
    cluster, chips = ordered
    if given.cluster_stated and (given.cluster.name != cluster.name or given.cluster.topology.fixed_gpus):
        return replace(given, gpus=given.gpus or given.cluster.topology.fixed_gpus or chips)
    if given.gpus not in (None, chips):  # so the slices that were ordered no longer hold
        cluster = load_cluster(cluster.name)
    return replace(given, cluster=cluster, cluster_stated=True, gpus=given.gpus or chips)
