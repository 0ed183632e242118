"""Reads a table of measured training runs into jobs, clusters and layouts."""

import difflib
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.formulas.step import formula_ledger
from meshlens.roofline.hardware.cluster import PRESETS, Cluster, build_cluster, load_cluster
from meshlens.roofline.hardware.stack import FITTED, STACKS, Stack, load_stack
from meshlens.roofline.io import DATA, Row, read_table
from meshlens.roofline.pricing.confidence import fit_verdict
from meshlens.roofline.pricing.step import Price
from meshlens.roofline.report import Report
from meshlens.roofline.search.exact import search
from meshlens.roofline.search.grids import REMATS
from meshlens.roofline.search.space import Space
from meshlens.roofline.units import GB, parse_switch
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES, Layout, parse_setting
from meshlens.roofline.workload.models.load import build_model
from meshlens.roofline.workload.models.shape import Model
from meshlens.roofline.workload.parameters import parse_targets
from meshlens.roofline.workload.rules import broken_rules, check_gpus, check_precision, divisors

# A run as its source describes it, and the likeliest values for what the source leaves unstated.


NEARLY_LEANEST = 1.2  # a layout within this factor of the least memory is as likely as the leanest itself


@dataclass(frozen=True)
class StatedRun:
    """All that a prediction may read.

    Attributes:
        settings: The keys of the layout that the source states.
        known_trainer: Whether the source names a trainer that has a profile.
    """

    job: Job
    cluster: Cluster
    gpus: int
    stack: str
    settings: dict[str, Any]
    known_trainer: bool = True

    def report(self, fitted: dict[str, Any] = FITTED) -> Report:
        """Returns the prediction under the constants `fitted`.

        What an unknown trainer keeps in memory is one more unstated setting. It is taken to be `generic` where that
        fits, and else `basic` with its gradients in bf16.
        """
        usual = self._report(fitted)
        if usual.fits or self.known_trainer or self.stack != "generic":
            return usual
        basic = replace(self, stack="basic", job=replace(self.job, grad_dtype=self.job.grad_dtype or "bf16"))
        leaner = basic._report(fitted)
        nearer = leaner.missing_bytes < usual.missing_bytes
        return leaner if nearer and fit_verdict(leaner.price) != "no" else usual

    def _report(self, fitted: dict[str, Any]) -> Report:
        cluster = self.cluster if fitted is FITTED else build_cluster(self.cluster.to_dict(), self.cluster.name, fitted)
        stack = load_stack(self.stack, fitted)
        return self._priced(self.layout(cluster, stack), cluster, stack)

    def _priced(self, layout: Layout, cluster: Cluster, stack: Stack) -> Report:
        return Report(Price(formula_ledger(self.job, layout, stack), cluster, stack), self.job, layout)

    def layout(self, cluster: Cluster, stack: Stack) -> Layout:
        """Returns the layout with the stated settings, and with the best that fit for the others."""
        if self._is_complete:
            return next(self._as_stated(stack))
        try:
            return self._searched(cluster, stack)
        except InputError:
            if not self.settings.keys() >= set(AXES):
                raise InputError("No valid layout has these settings. Give all of dp, fsdp, tp, pp and cp.") from None

        def score(layout: Layout) -> tuple[bool, float]:
            report = self._priced(layout, cluster, stack)
            return not report.fits, report.step_time_s if report.fits else report.memory_bytes

        return min(self._as_stated(stack), key=score)

    @property
    def _is_complete(self) -> bool:
        """Whether the source leaves a search nothing to choose."""
        split, mixture = self.settings.get("tp", 1) > 1, bool(self.job.model.experts)
        matters = {"sp": split, "ep": mixture, "etp": mixture and split}
        needed = {*AXES, "zero", "remat", "microbatch", "virtual", *filter(matters.__getitem__, matters)}
        return self.settings.keys() >= needed

    def _searched(self, cluster: Cluster, stack: Stack) -> Layout:
        find = partial(search, self.job, cluster, self.gpus, stack=stack, space=Space.of(self.settings))
        found = find()
        if not found.winner.fits and found.searched > 1:
            # Whoever ran it did not give up much speed for a little memory that would not have been enough.
            found = find(memory_margin=1 - NEARLY_LEANEST * found.winner.memory_bytes / cluster.gpu.memory_bytes)
        return found.winner.layout

    def _as_stated(self, stack: Stack) -> Iterator[Layout]:
        """Other trainers pad what does not divide, and have schedules that need fewer microbatches than ours."""
        job, stated = self.job, Layout(**self.settings)
        _check_possible(job, stated)
        microbatches = divisors(job.batch // (stated.dp * stated.fsdp))
        stage_gpus = stated.gpus // stated.pp
        usual: dict[str, Any] = {
            "zero": [3, 2] if stated.fsdp > 1 else [0, 1],
            "remat": REMATS,
            "microbatch": microbatches[:3],
            "ep": [ep for ep in divisors(job.model.experts or 1) if stage_gpus % (ep * stated.etp) == 0],
            "sp": [stated.tp > 1],
            "tp_overlap": [stack.overlaps_tp(job.attention) and stated.tp > 1 and self.settings.get("sp", True)],
        }
        stated = replace(stated, microbatch=min(microbatches, key=lambda size: abs(size - stated.microbatch)))
        left = {key: values for key, values in usual.items() if key not in self.settings}
        return (replace(stated, **dict(zip(left, each, strict=True))) for each in itertools.product(*left.values()))

    def departures(self, layout: Layout) -> Iterator[str]:
        """Says where the priced layout is not the stated one, or not one that our own step could run."""
        if (stated := self.settings.get("microbatch", layout.microbatch)) != layout.microbatch:
            yield f"microbatch_seqs={stated} does not divide a rank's batch, so it is priced as {layout.microbatch}."
        for rule in broken_rules(self.job, layout):
            if rule.key != "zero":
                yield f"Priced as stated, though our own step's {rule.key} {rule.why()}."

    def assumptions(self, report: Report) -> Iterator[str]:
        """Says what a report of this run takes for granted that the source does not state."""
        if report.price.stack.name != self.stack:
            yield "The trainer is unknown, and is taken to be basic: its gradients are bf16 and its loss is not split."
        if report.layout:
            yield from self.departures(report.layout)


def _check_possible(job: Job, stated: Layout) -> None:
    ranks = stated.dp * stated.fsdp
    if job.batch % ranks:
        raise InputError(f"dp × fsdp = {ranks:,} does not divide the batch of {job.batch:,}. Make them agree.")
    if stated.tp % stated.etp:
        raise InputError(f"etp={stated.etp} has to divide tp={stated.tp}: wider experts cannot be predicted.")
    impossible = {"ep": True, "etp": not job.model.experts, "pp": stated.pp > job.model.layers}
    for rule in broken_rules(job, stated):
        if impossible.get(rule.key):
            raise InputError(f"{rule.key}={getattr(stated, rule.key)} {rule.why()}. Check the row.")


# What the cells of one row say about the job, the hardware, the software and the layout of a run.


TUNED_FROM_GPUS = 1024  # nobody gives this many to a trainer that wastes memory

_DIMENSIONS = ["layers", "d_model", "d_ff", "heads", "kv_heads", "head_dim", "vocab", "experts", "top_k"]
_DIMENSIONS += ["d_ff_expert", "shared_experts", "dense_layers", "q_lora_rank", "kv_lora_rank", "rope_dim"]
_DIMENSIONS += ["window", "window_layers"]
_GATED = {"swiglu": True, "geglu": True, "gelu": False, "relu": False, "relu2": False}
_JOB_WORDS = ["precision", "attention", "dispatch", "optimizer", "ep_kernel", "fp8_scaling"]
_JOB_WORDS += ["master_dtype", "state_dtype", "grad_dtype", "frozen_dtype"]
_CHIP = ("memory_gb", "hbm_gb_s", "watts")  # of a part that is not the preset's
# The layout's keys by their columns, and the values of those that a source states only when they are unusual.
_COUNTS = {key: key for key in (*AXES, "ep", "etp", "zero", "loss_chunks")}
_COUNTS |= {"microbatch_seqs": "microbatch", "virtual_stages": "virtual"}
_WORDS = {key: key for key in ("remat", "schedule", "cp_kind", "offload", "tp_overlap")} | {"sequence_parallel": "sp"}
_USUAL = {"schedule": "1f1b", "cp_kind": "ring", "offload": "none", "loss_chunks": 1}
_PROFILES = dict.fromkeys(("maxtext", "pax", "paxml"), "jax")
_PROFILES |= dict.fromkeys(("megatron-lm", "megatron-core", "megatron-bridge", "nemo"), "megatron")
_PROFILES |= dict.fromkeys(("fsdp", "llm-foundry", "llmfoundry"), "pytorch-fsdp")
_PROFILES |= {name: name for name in STACKS}

READ = (
    *("stack", "gpu", "gpus", "nic_gb_s", "topology", "slices", *_CHIP),
    *(*_DIMENSIONS, "mlp", "tied_embeddings"),
    *("seq_len", "global_batch_seqs", *_JOB_WORDS, "capacity_factor", "lora_rank", "lora_targets"),
    *("cuda_graphs", "fused_loss"),
    *(*_COUNTS, *_WORDS),
)


def stated_run(row: Row) -> StatedRun:
    """Returns all that a row says about how its run was set up."""
    cluster, job = _cluster(row), _job(row)
    check_precision(job, cluster)
    check_gpus(gpus := row.count("gpus"))
    cluster.topology.check(gpus)
    stack = _profile(_trainer(row), job.model, gpus)
    settings = _settings(row, gpus, spans_cp=STACKS[stack]["fsdp_spans_cp"])
    if cluster.topology.kind == "torus" and settings.get("tp", 1) > 1:
        settings["sp"] = True  # MaxText splits the residual along its width, which holds and sends what `sp` does
    return StatedRun(job, cluster, gpus, stack, settings, known_trainer=_trainer(row) in _PROFILES)


def _trainer(row: Row) -> str:
    return re.sub(r"[\s_]+", "-", row.word("stack") or "other")


def _profile(trainer: str, model: Model, gpus: int) -> str:
    """A name that fits several trainers is narrowed down by what they are used for."""
    if trainer in ("pytorch-fsdp", "fsdp") and model.gated:
        return "torchtitan"  # the old kernel served models from before gated MLPs, which came with newer ones
    return _PROFILES.get(trainer, "tuned" if gpus >= TUNED_FROM_GPUS else "generic")


def profile_notes(row: Row, setup: StatedRun) -> Iterator[str]:
    """Says which profile a row gets, if that is not the one that its `stack` names."""
    trainer = _trainer(row)
    if setup.stack == "tuned" and not setup.known_trainer:
        yield f"An unknown trainer on {TUNED_FROM_GPUS:,} GPUs or more gets the tuned profile."
    elif not setup.known_trainer and trainer != "other":
        yield f"The stack {row.cells['stack'][:40]!r} has no profile, so it gets the generic one."
    elif setup.known_trainer and setup.stack != _PROFILES[trainer]:
        yield "PyTorch FSDP with a gated MLP gets the torchtitan profile. Write llm-foundry for the older one."


_preset = cache(load_cluster)


def _cluster(row: Row) -> Cluster:
    if (name := row.word("gpu")) not in PRESETS:
        raise unknown("gpu", name, PRESETS)
    cluster = _preset(name)
    if "nic_gb_s" in row.cells:
        cluster = cluster.changed("scale_out", gb_s=row.number("nic_gb_s"))
    if own_figures := {column: row.number(column) for column in _CHIP if column in row.cells}:
        cluster = cluster.changed("gpu", **own_figures)
    return cluster.sliced(row.word("topology") or None, row.count("slices") if "slices" in row.cells else None)


def _job(row: Row) -> Job:
    if (mlp := row.word("mlp") or "swiglu") not in _GATED:
        raise unknown("mlp", mlp, _GATED)
    dimensions: dict[str, Any] = {column: row.count(column) for column in _DIMENSIONS if column in row.cells}
    dimensions |= {"gated": _GATED[mlp], "tied": parse_switch(row.word("tied_embeddings") or 0, "tied_embeddings")}
    stated: dict[str, Any] = {column: row.word(column) for column in _JOB_WORDS if column in row.cells}
    stated |= {key: parse_switch(row.word(key), key) for key in ("cuda_graphs", "fused_loss") if key in row.cells}
    if "capacity_factor" in row.cells:
        stated["capacity_factor"] = row.number("capacity_factor")
        if (
            _PROFILES.get(_trainer(row)) == "jax" and "ep_kernel" not in stated
        ):  # MaxText has a capacity only on its dense path
            stated.setdefault("dispatch", "einsum")
    if "lora_rank" in row.cells:
        stated |= {"lora": row.count("lora_rank"), "lora_targets": parse_targets(row.word("lora_targets") or "all")}
    return Job(build_model(dimensions), row.count("global_batch_seqs"), row.count("seq_len"), **stated)


def _settings(row: Row, gpus: int, *, spans_cp: bool) -> dict[str, Any]:
    texts = {key: str(row.count(column)) for column, key in _COUNTS.items() if column in row.cells}
    texts |= {key: row.word(column) for column, key in _WORDS.items() if column in row.cells}
    settings = _with_whole_mesh(_USUAL | {key: parse_setting(key, text) for key, text in texts.items()}, gpus)
    if settings.get("zero", 0) >= 2 and settings.get("fsdp") == 1 and "dp" in settings:
        # ZeRO-2 and ZeRO-3 over the data-parallel ranks are FSDP by another name.
        settings |= {"fsdp": settings["dp"], "dp": 1}
        if settings["fsdp"] == 1 and not (spans_cp and settings.get("cp", 1) > 1):
            settings["zero"] = int(settings.get("cp", 1) > 1)
    if settings.get("zero") == 0 and settings.get("fsdp", 1) > 1:
        settings["zero"] = 3
    if settings.get("pp") == 1:
        settings["virtual"] = 1
    return settings


def _with_whole_mesh(settings: dict[str, Any], gpus: int) -> dict[str, Any]:
    """Fills in the mesh axes that follow from the others."""
    placed = math.prod(settings.get(axis, 1) for axis in AXES)
    unstated = [axis for axis in AXES if axis not in settings]
    if placed == gpus:
        return settings | dict.fromkeys(unstated, 1)
    if gpus % placed or not unstated:
        raise InputError(f"dp, fsdp, tp, pp and cp multiply to {placed:,}, but gpus is {gpus:,}. Make them agree.")
    return settings | {unstated[0]: gpus // placed} if len(unstated) == 1 else settings


# Rows of a table of training runs. What describes a run is kept apart from its labels and measurements.


PUBLISHED = DATA / "runs.csv"
SHIPPED = (PUBLISHED, DATA / "torchtitan.csv")
NEEDED = ("gpu", "gpus", "layers", "d_model", "heads", "vocab", "seq_len", "global_batch_seqs")
_LABELS = ("id", "family", "group", "model", "source", "assumed", "notes")
_MEASUREMENTS = ("step_time_s", "peak_mem_gb", "oom")
_KNOWN = (*_LABELS, *_MEASUREMENTS, *READ)


class MeasuredRun(NamedTuple):
    """One row: its place and labels, what a prediction may read, and what was measured."""

    line: int
    id: str
    family: str
    group: str
    setup: StatedRun
    step_time_s: float | None
    peak_memory_bytes: float | None
    oom: bool
    notes: tuple[str, ...] = ()  # on cells that were not understood
    model: str = ""

    @property
    def source(self) -> str:
        """The first word of its family. Families that share it were measured by the same people."""
        return self.family.partition("-")[0]


class Skipped(NamedTuple):
    """A row that cannot be predicted, and why."""

    line: int
    id: str
    reason: str


def read_runs(path: str | Path = PUBLISHED) -> tuple[list[MeasuredRun], list[Skipped]]:
    """Returns the good rows of a CSV table of runs, and the bad ones. docs/accuracy.md lists its columns."""
    runs, skipped = [], []
    for row in read_table(path, NEEDED):
        name = row.label("id") or f"line {row.line}"
        try:
            runs.append(_run(row, name))
        except InputError as error:
            skipped.append(Skipped(row.line, name, error.message))
    return runs, skipped


def read_published() -> list[MeasuredRun]:
    """Returns all the runs that ship with meshlens."""
    return [run for path in SHIPPED for run in read_runs(path)[0]]


def _run(row: Row, name: str) -> MeasuredRun:
    cells = row.cells
    if row.surplus:
        raise InputError("The row has more cells than the header. Put quotes around text that holds a separator.")
    if missing := [column for column in NEEDED if column not in cells]:
        raise InputError(f"The row has no {', '.join(missing)}. Fill it in.")
    oom = parse_switch(row.word("oom") or 0, "oom")
    setup = stated_run(row)
    return MeasuredRun(
        line=row.line,
        id=name,
        family=row.label("family") or "runs",
        group=row.label("group"),
        model=row.label("model"),
        setup=setup,
        step_time_s=row.number("step_time_s") if "step_time_s" in cells and not oom else None,
        peak_memory_bytes=row.number("peak_mem_gb") * GB if "peak_mem_gb" in cells and not oom else None,
        oom=oom,
        notes=(*profile_notes(row, setup), *_unread_columns(row), *_only_in_notes(row)),
    )


def _only_in_notes(row: Row) -> Iterator[str]:
    for word, column in (("LoRA", "lora_rank"), ("QLoRA", "frozen_dtype")):
        if word in row.label("notes") and column not in row.cells:
            yield f"Its notes say {word}, but it has no {column}, so it is priced without."


def _unread_columns(row: Row) -> Iterator[str]:
    return (_unread(column) for column in row.cells if column and column not in _KNOWN)


@cache
def _unread(column: str) -> str:
    near = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(column, _KNOWN, 1, 0.7))
    return f"The column {column[:40]!r} is not read.{near}"
