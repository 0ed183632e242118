"""The options that name a trainer, and a configuration of its own to read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from meshlens.candidates import Problem
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.stack import load_stack
from meshlens.roofline.target import Target
from meshlens.roofline.workload.job import Job
from meshlens.trainers.config import TRAINERS, Config, load_trainer, read_config
from meshlens.trainers.trainer import Given, TrainerSpec

from .declaration import choice, option
from .hardware import RUNS_ON, HardwareOptions
from .job import TRAINED, JobOptions, model_of

LAUNCHED = "What launches it"
USUAL_GPUS = 64
# An option that the user gives also sets aside these, which a configuration has only to go with its own value.
_SETS_ASIDE = {"batch_tokens": ("batch",), "lora": ("lora_targets", "frozen_dtype"), "precision": ("fp8_scaling",)}


@dataclass(frozen=True, kw_only=True)
class TrainerOptions(JobOptions, HardwareOptions):
    """The trainer, and a run of it that the user already has. Call `configured` before using the other options."""

    trainer: str | None = choice(
        TRAINERS,
        "Offer only what this trainer can run, on its stack, with the arguments to launch it",
        section=LAUNCHED,
    )
    config: str | None = option(
        "FILE",
        "Your own run: a MaxText YAML, the output of torchtitan's --print-config, or a script or command line. "
        "It is read and never run, and the other flags override it",
        section=LAUNCHED,
    )

    launcher: TrainerSpec | None = None  # the trainer that either option names
    own_run: Config | None = None

    def configured(self, gpus: int | None) -> Self:
        """Returns the options with the trainer's stack, and with the configuration's job wherever the user gave none.

        Args:
            gpus: The count that the user gave, if any. `own_run.gpus` is then the one to use.
        """
        trainer = load_trainer(self.trainer) if self.trainer else None
        options = self._with_own_run(self.config, gpus, trainer) if self.config else replace(self, launcher=trainer)
        if not options.launcher:
            return options
        stack = options.launcher.stack
        if "stack" not in self.given:
            return replace(options, stack=stack)
        given = load_stack(self.stack)
        if given.name != given.shipped and given.shipped == load_stack(stack).like:
            return replace(options, stack=given.moved_to(stack))  # a profile does not say which JAX trainer ran
        if (named := given.shipped) != stack:
            raise InputError(f"{options.launcher.title} runs on the {stack} stack, not {named}. Leave --stack out.")
        return options

    def target(self) -> Target:
        """Returns what the step is priced on. MaxText's program depends on the chips, and on their devices."""
        target = super().target()
        if not target.stack.is_maxtext:
            return target
        devices, on_tpus = target.cluster.gpu.devices, target.cluster.topology.kind == "torus"
        return replace(target, stack=replace(target.stack, devices_per_chip=devices, on_tpus=on_tpus))

    def problem(self, job: Job, gpus: int, more: Mapping[str, str] = {}) -> Problem:
        """Returns what is to be priced. `more` has further options that its output should restate."""
        if self.launcher and not self.own_run:
            self.launcher.check_writable(job, self.hardware())
        said = {**dict(self.restated([TRAINED, RUNS_ON, LAUNCHED])), **more}
        restated = tuple((name, text) for name, text in said.items() if name != "gpus")
        return Problem(job, self.target(), gpus, options=restated, trainer=self.launcher, config=self.own_run)

    def _with_own_run(self, source: str, gpus: int | None, trainer: TrainerSpec | None) -> Self:
        model = model_of(self.model) if "model" in self.given else None
        given = Given(
            cluster=self.hardware(),
            cluster_stated="cluster" in self.given,
            usual_gpus=USUAL_GPUS,
            gpus=gpus,
            model=model,
            seq_len=self.seq_len,
            batch=self.batch,
        )
        config = read_config(source, given, trainer)
        if trainer and config.trainer is not trainer:
            raise InputError(
                f"{config.source} is for {config.trainer.title}, not {trainer.title}. Leave --trainer out."
            )
        overridden = {*self.given, *(key for name in self.given for key in _SETS_ASIDE.get(name, ()))}
        from_file = {key: value for key, value in config.job.items() if key not in overridden}
        return replace(self, launcher=config.trainer, own_run=config, cluster=config.cluster, **from_file)
