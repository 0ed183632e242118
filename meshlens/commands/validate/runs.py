"""Reads a table of measured training runs into jobs, clusters, stacks and layouts.

What a prediction may read (`StatedRun`) is kept apart from a row's labels and measurements (`MeasuredRun`).
"""

import difflib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.formulas.step import formula_ledger
from meshlens.roofline.hardware.cluster import PRESETS, Cluster, load_cluster
from meshlens.roofline.hardware.stack import STACKS, Stack, load_stack
from meshlens.roofline.io import DATA, Row, read_table
from meshlens.roofline.report import Report
from meshlens.roofline.search.exact import search_on
from meshlens.roofline.search.grids import REMATS
from meshlens.roofline.search.reports import formula_reports
from meshlens.roofline.search.space import Space
from meshlens.roofline.target import Target
from meshlens.roofline.units import GB, parse_switch
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES, Layout, parse_setting
from meshlens.roofline.workload.models.load import build_model
from meshlens.roofline.workload.parameters import parse_targets
from meshlens.roofline.workload.rules import broken_rules, check_gpus, check_precision, divisors

PUBLISHED = DATA / "runs.csv"
SHIPPED = (PUBLISHED, DATA / "torchtitan.csv")
NEEDED = ("gpu", "gpus", "layers", "d_model", "heads", "vocab", "seq_len", "global_batch_seqs")
FEWEST_IN_A_GRID = 3  # fewer layouts are quicker one by one
NEARLY_LEANEST = 1.2  # where nothing fits, a layout within this factor of the least memory is as likely as the leanest

_DIMENSIONS = (
    *("layers", "d_model", "d_ff", "heads", "kv_heads", "head_dim", "vocab", "window", "window_layers"),
    *("experts", "top_k", "d_ff_expert", "shared_experts", "dense_layers", "q_lora_rank", "kv_lora_rank", "rope_dim"),
)
_JOB_WORDS = (
    *("precision", "fp8_scaling", "attention", "dispatch", "ep_kernel"),
    *("optimizer", "master_dtype", "state_dtype", "grad_dtype", "frozen_dtype"),
)
_JOB_SWITCHES = ("cuda_graphs", "fused_loss", "dropless")
_JOB_COLUMNS = (
    *(*_DIMENSIONS, "mlp", "tied_embeddings", "seq_len", "global_batch_seqs"),
    *(*_JOB_WORDS, *_JOB_SWITCHES, "capacity_factor", "lora_rank", "lora_targets"),
)
_CHIP = ("memory_gb", "hbm_gb_s", "watts")  # of a part that is not the preset's
_CLUSTER_COLUMNS = ("gpu", "nic_gb_s", "topology", "slices", *_CHIP)
# The layout's keys by their columns, and the values of those that a source states only when they are unusual.
_COUNTS = {key: key for key in (*AXES, "ep", "etp", "zero", "loss_chunks")}
_COUNTS |= {"microbatch_seqs": "microbatch", "virtual_stages": "virtual"}
_WORDS = {key: key for key in ("remat", "schedule", "cp_kind", "offload", "tp_overlap")} | {"sequence_parallel": "sp"}
_USUAL = {"schedule": "1f1b", "cp_kind": "ring", "offload": "none", "loss_chunks": 1}
_LABELS = ("id", "family", "group", "model", "source", "assumed", "notes")
_MEASUREMENTS = ("step_time_s", "peak_mem_gb", "oom")
_KNOWN = {*_LABELS, *_MEASUREMENTS, "stack", "gpus", *_CLUSTER_COLUMNS, *_JOB_COLUMNS, *_COUNTS, *_WORDS}

_GATED = {"swiglu": True, "geglu": True, "gelu": False, "relu": False, "relu2": False}
# The profile of each trainer that a `stack` cell may name. Any other name gets `generic`.
_PROFILES = {name: name for name in STACKS}
_PROFILES |= dict.fromkeys(("pax", "paxml", "levanter", "marin", "axlearn", "t5x", "jaxpp"), "jax")
_PROFILES |= dict.fromkeys(("easylm", "easydel", "tunix", "flax", "nnx", "equinox", "haiku"), "jax")
_PROFILES |= dict.fromkeys(("megatron-lm", "megatron-core", "megatron-bridge", "nemo"), "megatron")
_PROFILES |= dict.fromkeys(("llm-foundry", "llmfoundry"), "pytorch-fsdp")
_PROFILES |= dict.fromkeys(("fsdp", "fsdp2"), "torchtitan")


@dataclass(frozen=True)
class StatedRun:
    """A run as its source describes it: all that a prediction may read.

    Attributes:
        settings: The keys of the layout that the source states.
    """

    job: Job
    cluster: Cluster
    gpus: int
    stack: Stack
    settings: dict[str, Any]

    def report(self) -> Report:
        """Returns the prediction for its `layout`."""
        return self._priced(self.layout)

    @cached_property
    def layout(self) -> Layout:
        """The stated settings, with the fastest values that fit for the others."""
        if self._is_complete:
            return next(self._as_stated())
        try:
            return self._searched()
        except InputError:
            if not self.settings.keys() >= set(AXES):
                raise InputError("No valid layout has these settings. Give all of dp, fsdp, tp, pp and cp.") from None

        def score(layout: Layout) -> tuple[bool, float]:
            report = self._priced(layout)
            return not report.fits, report.step_time_s if report.fits else report.memory_bytes

        return min(self._as_stated(), key=score)

    def _priced(self, layout: Layout) -> Report:
        ledger = formula_ledger(self.job, layout, self.stack)
        return Target(self.cluster, self.stack).report(ledger, self.job, layout, findings=False)

    @property
    def _is_complete(self) -> bool:
        """Whether the source leaves a search nothing to choose."""
        split, moe = self.settings.get("tp", 1) > 1, bool(self.job.model.experts)
        matters = {"sp": split, "ep": moe, "etp": moe and split}
        needed = {*AXES, "zero", "remat", "microbatch", "virtual", *filter(matters.__getitem__, matters)}
        return self.settings.keys() >= needed

    def _searched(self) -> Layout:
        target = partial(Target, self.cluster, self.stack)
        found = search_on(target(), self.job, self.gpus, Space.of(self.settings))
        if not found.winner.fits and found.searched > 1:
            # Whoever ran it did not give up much speed for a little memory that would not have been enough.
            margin = 1 - NEARLY_LEANEST * found.winner.memory_bytes / self.cluster.gpu.memory_bytes
            found = search_on(target(memory_margin=margin), self.job, self.gpus, Space.of(self.settings))
        return found.winner.layout

    def _as_stated(self) -> Iterator[Layout]:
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
            "tp_overlap": [self.stack.overlaps_tp(job.attention) and stated.tp > 1 and self.settings.get("sp", True)],
        }
        nearest: dict[str, Any] = {"microbatch": min(microbatches, key=lambda size: abs(size - stated.microbatch))}
        left = {key: values for key, values in usual.items() if key not in self.settings}
        for values in itertools.product(*left.values()):
            yield replace(stated, **nearest | dict(zip(left, values, strict=True)))

    def departures(self, layout: Layout) -> Iterator[str]:
        """Says where the priced layout is not the stated one, or not one that our own step could run."""
        if (stated := self.settings.get("microbatch", layout.microbatch)) != layout.microbatch:
            yield f"microbatch_seqs={stated} does not divide a rank's batch, so it is priced as {layout.microbatch}."
        for rule in broken_rules(self.job, layout):
            if rule.key != "zero":
                yield f"Priced as stated, though our own step's {rule.key} {rule.why()}."


def reports_of(setups: Sequence[StatedRun]) -> list[Report]:
    """Returns each run's report. The layouts of one job on one cluster are priced together, as a grid."""
    alike = defaultdict(list)
    for setup in setups:
        alike[setup.job, id(setup.cluster), setup.stack, setup.gpus].append(setup)
    found: dict[int, Report] = {}
    for first, *others in alike.values():
        layouts = [setup.layout for setup in (first, *others)]
        if len(layouts) < FEWEST_IN_A_GRID:
            found |= {id(setup): setup.report() for setup in (first, *others)}
        else:
            by_layout = formula_reports(Target(first.cluster, first.stack), first.job, list(dict.fromkeys(layouts)))
            found |= {id(setup): by_layout[setup.layout] for setup in (first, *others)}
    return [found[id(setup)] for setup in setups]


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
        try:
            runs.append(measured_run(row, Path(path).parent))
        except InputError as error:
            skipped.append(Skipped(row.line, _name(row), error.message))
    return runs, skipped


def read_published() -> list[MeasuredRun]:
    """Returns all the runs that ship with meshlens."""
    return [run for path in SHIPPED for run in read_runs(path)[0]]


def measured_run(row: Row, folder: Path) -> MeasuredRun:
    """Returns the run that one row describes. A stack file that it names is looked for in `folder`."""
    cells = row.cells
    if row.surplus:
        raise InputError("The row has more cells than the header. Put quotes around text that holds a separator.")
    if missing := [column for column in NEEDED if column not in cells]:
        raise InputError(f"The row has no {', '.join(missing)}. Fill it in.")
    oom = parse_switch(row.word("oom") or 0, "oom")
    return MeasuredRun(
        line=row.line,
        id=_name(row),
        family=row.label("family") or "runs",
        group=row.label("group"),
        model=row.label("model"),
        setup=_stated_run(row, folder),
        step_time_s=row.number("step_time_s") if "step_time_s" in cells and not oom else None,
        peak_memory_bytes=row.number("peak_mem_gb") * GB if "peak_mem_gb" in cells and not oom else None,
        oom=oom,
        notes=tuple(_notes(row)),
    )


def _name(row: Row) -> str:
    return row.label("id") or f"line {row.line}"


def _stated_run(row: Row, folder: Path) -> StatedRun:
    cluster = _cluster(*_cells(row, _CLUSTER_COLUMNS))
    if _names_a_file(row):
        stack = load_stack(str(folder / row.label("stack")))
    else:
        stack = _profile(_profile_name(row) or ("generic" if cluster.topology.kind != "torus" else "jax"))
    job = _job(*_cells(row, _JOB_COLUMNS), stack.eager)
    check_precision(job, cluster)
    check_gpus(gpus := row.count("gpus"))
    cluster.topology.check(gpus)
    settings = _settings(row, gpus, spans_cp=stack.fsdp_spans_cp)
    if cluster.topology.kind == "torus" and settings.get("tp", 1) > 1:
        settings["sp"] = True  # MaxText splits the residual along its width, which holds and sends what `sp` does
    return StatedRun(job, cluster, gpus, stack, settings)


def _names_a_file(row: Row) -> bool:
    return row.word("stack").endswith(".toml")


def _profile_name(row: Row) -> str | None:
    """The profile of the trainer that a row names, or None if it has none. No JAX trainer gets an eager one."""
    trainer = re.sub(r"[\s_]+", "-", row.word("stack"))
    if trainer in ("", "other"):
        return None
    return _PROFILES.get(trainer, "jax" if "jax" in trainer else None)


_profile = cache(load_stack)


def _cells(row: Row, columns: tuple[str, ...]) -> tuple[tuple[tuple[str, str], ...], bool]:
    """Some cells in a form that can be hashed. A sweep's rows share a job and a cluster, which are built once."""
    return tuple((column, row.cells[column]) for column in columns if column in row.cells), row.decimal_comma


@lru_cache(maxsize=256)
def _cluster(cells: tuple[tuple[str, str], ...], decimal_comma: bool) -> Cluster:
    row = Row(0, dict(cells), decimal_comma, 0)
    if (name := row.word("gpu")) not in PRESETS:
        raise unknown("gpu", name, PRESETS)
    cluster = load_cluster(name)
    if "nic_gb_s" in row.cells:
        cluster = cluster.changed("scale_out", gb_s=row.number("nic_gb_s"))
    if own_figures := {column: row.number(column) for column in _CHIP if column in row.cells}:
        cluster = cluster.changed("gpu", **own_figures)
    return cluster.sliced(row.word("topology") or None, row.count("slices") if "slices" in row.cells else None)


@lru_cache(maxsize=256)
def _job(cells: tuple[tuple[str, str], ...], decimal_comma: bool, eager: bool) -> Job:
    row = Row(0, dict(cells), decimal_comma, 0)
    if (mlp := row.word("mlp") or "swiglu") not in _GATED:
        raise unknown("mlp", mlp, _GATED)
    dimensions: dict[str, Any] = {column: row.count(column) for column in _DIMENSIONS if column in row.cells}
    dimensions |= {"gated": _GATED[mlp], "tied": parse_switch(row.word("tied_embeddings") or 0, "tied_embeddings")}
    if dimensions.get("window"):
        dimensions.setdefault("window_layers", dimensions["layers"])
    stated: dict[str, Any] = {column: row.word(column) for column in _JOB_WORDS if column in row.cells}
    stated |= {column: parse_switch(row.word(column), column) for column in _JOB_SWITCHES if column in row.cells}
    if "capacity_factor" in row.cells:
        stated["capacity_factor"] = row.number("capacity_factor")
        if not eager and "ep_kernel" not in stated:  # MaxText has a capacity only on its dense path
            stated.setdefault("dispatch", "einsum")
    elif (
        not eager and dimensions.get("experts") and "dispatch" not in stated and stated.get("ep_kernel") != "all_gather"
    ):
        stated.setdefault("dropless", True)  # as MaxText is on its other path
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


def _notes(row: Row) -> Iterator[str]:
    """Says what a row holds that its prediction does not use."""
    if row.word("stack") not in ("", "other") and not (_profile_name(row) or _names_a_file(row)):
        yield f"The stack {row.label('stack')[:40]!r} has no profile, so it gets the default. For JAX, write jax."
    yield from (_unread(column) for column in row.cells if column and column not in _KNOWN)
    for word, column in (("LoRA", "lora_rank"), ("QLoRA", "frozen_dtype")):
        if word in row.label("notes") and column not in row.cells:
            yield f"Its notes say {word}, but it has no {column}, so it is priced without."


@cache
def _unread(column: str) -> str:
    near = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(column, _KNOWN, 1, 0.7))
    return f"The column {column[:40]!r} is not read.{near}"
