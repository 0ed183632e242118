"""Finds a trainer by name, and reads its configuration in any of its formats."""

import importlib
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.io import expanded
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES
from meshlens.roofline.workload.rules import check_gpus

from .plain_jax import jax_code, xla_environment
from .settings import MAX_CONFIG_BYTES, Settings, Unmodelled, find_command, read_config_text, script_of
from .trainer import Given, Launch, Run, Trainer, effective, layout_text

if TYPE_CHECKING:
    from .trainer import Trainer


__all__ = ["TRAINERS", "Launch", "Run", "launch", "load_trainer"]

TRAINERS = ("maxtext", "megatron", "torchtitan")


def load_trainer(name: str) -> "Trainer":
    """Returns one of `TRAINERS`. Its module is imported only when it is asked for."""
    if name not in TRAINERS:
        raise unknown("trainer", name, TRAINERS)
    return importlib.import_module(f"{__package__}.{name}").TRAINER


def launch(run: Run, trainer: "Trainer | None", memory_bytes: float) -> Launch:
    """Returns the way to start a run with a trainer or, with none, the code for a JAX program of one's own.

    Args:
        run: The job, its cluster and one layout.
        trainer: What is to run it.
        memory_bytes: What the run needs on each GPU, which decides the share that JAX has to be allowed.
    """
    if not trainer:
        return Launch(trainer="jax", environment=xla_environment(run, memory_bytes), code=jax_code(run))
    written = trainer.write(run)
    environment = xla_environment(run, memory_bytes) if trainer.stack == "jax" else written.environment
    return replace(written, version=trainer.version, environment=environment, caveats=trainer.departures(run))


INLINE = "the command line"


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
    trainer: Trainer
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


def read_config(source: str, given: Given, trainer: Trainer | None = None) -> Config:
    """Reads a MaxText YAML file, a torchtitan TOML file, or a script or command line for any trainer.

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
        trainer, settings, launched_gpus = _gather(text, path, trainer)
        reading = trainer.read(settings, replace(given, gpus=given.gpus or launched_gpus))
        config = Config(
            source=name,
            trainer=trainer,
            job=reading.job,
            settings=effective(dict.fromkeys(AXES) | reading.layout, reading.job["model"]),
            cluster=reading.cluster,
            gpus_stated=reading.gpus_stated,
            unmodelled=settings.unmodelled(trainer.name),
        )
        check_gpus(config.gpus)
    except InputError as error:
        raise InputError(error.message if str(path) in error.message else f"In {name}: {error.message}") from None
    return config


def _gather(text: str, path: Path, wanted: Trainer | None) -> tuple[Trainer, Settings, int | None]:
    """Finds whose configuration a text is, and returns its keys with the GPUs that its launcher asks for."""
    trainers = sorted(map(load_trainer, TRAINERS), key=lambda trainer: trainer is not wanted)
    for trainer in trainers:
        by_name = trainer is wanted and path.suffix.lower() in trainer.suffixes
        if trainer.from_file and trainer.file_signature and (by_name or trainer.file_signature.search(text)):
            return trainer, trainer.from_file(path), None
    script = script_of(text)
    for trainer in trainers:
        if command := find_command(script, trainer.signature, path.parent):
            return trainer, trainer.from_command(command), command.gpus
    raise InputError(
        "no run of MaxText, Megatron or torchtitan can be found. Give MaxText's YAML, torchtitan's TOML, or the script "
        "or command line that launches one of the three. For a YAML with only a model's keys, add --trainer=maxtext."
    )
