"""Draws jobs and layouts at random, with no regard for whether they are good ones."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from meshlens.roofline.errors import InputError
from meshlens.roofline.formulas.step import formula_ledger
from meshlens.roofline.io import join_settings, split_settings
from meshlens.roofline.workload.job import EP_KERNELS, FROZEN_DTYPES, Job
from meshlens.roofline.workload.layout import CHOICES, Layout
from meshlens.roofline.workload.models import PRESETS, load_model
from meshlens.roofline.workload.parameters import OPTIMIZERS, parse_targets
from meshlens.roofline.workload.rules import check_layout

MOST_BYTES = 300e9  # a layout that needs more than the largest GPU has is drawn again
REMATS = ("none", "none", "full", "full", "selective", "attn", "qkv", "qkv+attn+out", "attn+out", "qkv+attn+out+up")
_READERS = {"lora": int, "lora_targets": parse_targets}


class Case(NamedTuple):
    """A job and a layout, in words."""

    model: str
    layout: str
    microbatches: int = 2
    seq_len: int = 4096
    precision: str = "bf16"
    attention: str = "flash"
    capacity_factor: float = 1.0
    options: str = ""  # any other fields of the job, as in "lora=16,frozen_dtype=nf4"

    def build(self) -> tuple[Job, Layout]:
        """Returns the job and the layout, or raises an `InputError` if they do not go together."""
        layout = Layout.of(self.layout)
        batch = layout.dp * layout.fsdp * layout.microbatch * self.microbatches
        options = {key: _READERS.get(key, str)(text) for key, text in split_settings(self.options, "options").items()}
        settings = self.seq_len, self.precision, self.attention, self.capacity_factor
        job = Job(load_model(self.model), batch, *settings, **options)
        check_layout(job, layout)
        return job, layout


def random_cases(seed: int) -> Iterator[Case]:
    """Yields valid cases without end. Every preset is as likely as any other."""
    rng = random.Random(seed)
    while True:
        model = rng.choice(list(PRESETS))
        yield next(case for case in iter(lambda model=model: _draw(rng, model), None) if _can_run(case))


def _can_run(case: Case) -> bool:
    try:
        return formula_ledger(*case.build()).memory_bytes <= MOST_BYTES
    except InputError:
        return False


def _draw(rng: random.Random, name: str) -> Case:
    model, pick = load_model(name), rng.choice
    mesh = {"pp": pick([1, 1, 1, 2, 4, 5, 8]), "dp": pick([1, 1, 2, 4, 6]), "fsdp": pick([1, 1, 4, 8, 16, 64])}
    mesh |= {"cp": pick([1, 1, 1, 2, 4]), "tp": pick([1, 1, 2, 4, 8])}
    settings = {"zero": pick([0, 1, 2, 3, 3]), "microbatch": pick([1, 1, 2, 4]), "remat": pick(REMATS)}
    settings |= {"offload": pick(["none"] * 12 + list(CHOICES["offload"])), "loss_chunks": pick([1, 1, 1, 8])}
    if mesh["pp"] > 1:
        settings |= {"schedule": pick(CHOICES["schedule"]), "virtual": pick([1, 1, 2])}
    if mesh["cp"] > 1:
        settings["cp_kind"] = pick(CHOICES["cp_kind"])
    if mesh["tp"] > 1:
        settings["sp"] = pick([True, True, False])
    if model.experts:
        settings |= {"ep": pick([1, 4, 8, 16, 32]), "etp": pick([1, 1, mesh["tp"]])}

    options = {"optimizer": pick(["adamw"] * 8 + list(OPTIMIZERS))}
    if rng.random() < 0.15:
        options |= {"master_dtype": "bf16", "state_dtype": "bf16"}
    if rng.random() < 0.2:
        options |= {"lora": pick([8, 64]), "lora_targets": pick(["all", "q+v"]), "frozen_dtype": pick(FROZEN_DTYPES)}
    if model.experts and rng.random() < 0.2:
        options["dispatch"] = "einsum"
    elif model.experts:
        options["ep_kernel"] = pick(EP_KERNELS)
    seq_len = min(pick([2048, 4096, 4096, 8192, 32768]), model.positions or 2**20)
    return Case(
        name,
        join_settings(mesh | settings),
        microbatches=mesh["pp"] * pick([1, 2, 4]),
        seq_len=seq_len,
        precision=pick(["bf16"] * 5 + ["fp8", "fp8", "int8", "fp32"]),
        attention=pick(["flash"] * 7 + ["naive"]),
        capacity_factor=pick([1.0, 1.25]) if model.experts else 1.0,
        options=join_settings(options),
    )
