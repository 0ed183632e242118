"""The options that say what is trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from meshlens.render.progress import tell
from meshlens.roofline.errors import InputError
from meshlens.roofline.units import parse_switch, show_count
from meshlens.roofline.workload.job import (
    ATTENTIONS,
    DISPATCHES,
    EP_KERNELS,
    FP8_SCALINGS,
    FROZEN_DTYPES,
    PRECISIONS,
    SEQ_LEN,
    STATE_BYTES,
    Job,
    batch_of_tokens,
    seq_len_for,
    usual_batch,
)
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import PRESETS, Model, load_model
from meshlens.roofline.workload.parameters import LORA_TARGETS, OPTIMIZERS, parse_targets

from .declaration import Options, choice, count, number, option, switch

TRAINED = "What is trained"
# The options that are fields of a `Job` as they are.
JOB_FIELDS = (
    *("precision", "attention", "capacity_factor", "dispatch", "lora", "frozen_dtype"),
    *("optimizer", "master_dtype", "state_dtype", "grad_dtype"),
    *("fp8_scaling", "ep_kernel", "fused_loss", "cuda_graphs", "dropless"),
)

_tell_once = cache(tell)


def model_option(default: str | None, section: str = TRAINED) -> Any:
    """Declares the option that names a model."""
    about = "A config.json, a Hugging Face id or a preset, then any overrides, as in llama3-8b,layers=16."
    return option("NAME", f"{about} Presets: {', '.join(PRESETS)}", default=default, section=section, takes=Model)


def model_of(given: str | Model | None) -> Model:
    """Returns the model that the option names."""
    return given if isinstance(given, Model) else load_model(given or "")


@dataclass(frozen=True, kw_only=True)
class JobOptions(Options):
    """The model, the batch, the precision, the optimizer and any adapters."""

    model: str | Model | None = model_option("llama3-8b")
    batch: int | None = count(
        "Sequences a step, over all GPUs (default: about 4M tokens, to suit them)", section=TRAINED
    )
    batch_tokens: int | None = count("The batch in tokens, rounded to sequences that divide well", section=TRAINED)
    seq_len: int | None = count(f"Tokens a sequence (default: {SEQ_LEN}, or the model's limit)", section=TRAINED)
    precision: str = choice(tuple(PRECISIONS), "Of the matmuls", default="bf16", section=TRAINED)
    fp8_scaling: str = choice(
        FP8_SCALINGS, "One scale for each tensor, or for each block as in MXFP8", default="tensor", section=TRAINED
    )
    attention: str = choice(ATTENTIONS, "Fused, or with the scores in memory", default="flash", section=TRAINED)
    capacity_factor: float = number("An expert's slots over its even share of the tokens", default="1", section=TRAINED)
    dispatch: str = choice(
        DISPATCHES, "How tokens reach experts; einsum multiplies by one-hot masks", default="gather", section=TRAINED
    )
    dropless: bool = switch("Experts take every token, so XLA sizes their buffers for the worst case", section=TRAINED)
    ep_kernel: str | None = choice(
        EP_KERNELS, "How tokens travel under expert parallelism (default: the stack's usual)", section=TRAINED
    )
    fused_loss: bool | None = option(
        "",
        "The cross-entropy keeps no fp32 logits (default: the stack's usual)",
        parse_switch,
        kind="switch",
        section=TRAINED,
    )
    cuda_graphs: bool = switch("An eager stack replays CUDA graphs, and launches no single kernels", section=TRAINED)
    optimizer: str = choice(tuple(OPTIMIZERS), "The optimizer; sgd has momentum", default="adamw", section=TRAINED)
    master_dtype: str = choice(tuple(STATE_BYTES), "Of the weights that it updates", default="f32", section=TRAINED)
    state_dtype: str = choice(tuple(STATE_BYTES), "Of its state", default="f32", section=TRAINED)
    grad_dtype: str | None = choice(
        tuple(STATE_BYTES), "Of the accumulated gradients (default: the stack's usual)", section=TRAINED
    )
    lora: int = count("Train only adapters of this rank", zero=True, default="0", section=TRAINED)
    lora_targets: str | Sequence[str] = option(
        "NAMES",
        f"The projections that get adapters: all, or some of {'+'.join(LORA_TARGETS)}",
        default="all",
        section=TRAINED,
        takes=(list, tuple),
    )
    frozen_dtype: str = choice(FROZEN_DTYPES, "Of the frozen matrices, with --lora", default="bf16", section=TRAINED)

    def job(self, model: Model, gpus: int, layouts: Sequence[Layout] = ()) -> Job:
        """Returns the job. A batch that was left out suits the `layouts`, or else any mesh of the GPUs."""
        seq_len = self.seq_len or seq_len_for(model)
        if self.batch and self.batch_tokens:
            raise InputError("--batch and --batch_tokens say the same thing twice. Keep one.")
        for name, usual in (("capacity_factor", 1), ("dispatch", "gather"), ("ep_kernel", None), ("dropless", False)):
            if getattr(self, name) != usual and not model.experts:
                raise InputError(f"--{name} is for a model with experts, and {model.name} has none. Leave it out.")
        if 0 < model.positions < seq_len:
            _tell_once(
                f"{model.name} has learned only {model.positions:,} positions, so it could not run this --seq_len."
            )
        batch = self._batch(gpus, seq_len, layouts)
        targets = self.lora_targets if isinstance(self.lora_targets, str) else "+".join(map(str, self.lora_targets))
        settings = {name: getattr(self, name) for name in JOB_FIELDS}
        return Job(model, batch, seq_len, lora_targets=parse_targets(targets), **settings)

    def _batch(self, gpus: int, seq_len: int, layouts: Sequence[Layout]) -> int:
        if not (tokens := self.batch_tokens):
            return self.batch or usual_batch(gpus, seq_len, layouts)
        batch = batch_of_tokens(tokens, gpus, seq_len, layouts)
        if tokens % seq_len:
            tell(
                f"Taking {show_count(tokens)} tokens as {batch:,} sequences of {seq_len:,}, "
                f"which is {batch * seq_len:,}."
            )
        return batch
