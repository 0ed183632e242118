"""Rows of a table of training runs. What describes a run is kept apart from its labels and measurements."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from roofline.cluster import PRESETS, Cluster, load_cluster
from roofline.errors import InputError, unknown
from roofline.files import DATA
from roofline.job import Job
from roofline.layout import AXES, Layout, parse_setting
from roofline.models.load import build_model
from roofline.search import Space, search
from roofline.stack import STACKS, Stack
from roofline.units import GB, parse_switch
from roofline.validation.table import Row, read_table
from roofline.validity import check_gpus, check_layout, check_precision, divisors

PUBLISHED = DATA / "runs.csv"
NEEDED = ("gpu", "gpus", "layers", "d_model", "heads", "vocab", "seq_len", "global_batch_seqs")
_DIMENSIONS = ["layers", "d_model", "d_ff", "heads", "kv_heads", "head_dim", "vocab", "experts", "top_k"]
_DIMENSIONS += ["d_ff_expert", "shared_experts", "dense_layers", "q_lora_rank", "kv_lora_rank", "rope_dim"]
_COUNTS = {key: key for key in (*AXES, "ep", "etp", "zero")}
_COUNTS |= {"microbatch_seqs": "microbatch", "virtual_stages": "virtual"}
_WORDS = {key: key for key in ("remat", "schedule", "cp_kind", "offload", "tp_overlap")} | {"sequence_parallel": "sp"}
_USUAL = {"schedule": "1f1b", "cp_kind": "ring", "offload": "none"}
NEARLY_LEANEST = 1.2
_GATED = {"swiglu": True, "geglu": True, "gelu": False, "relu": False}


@dataclass(frozen=True)
class Setup:
    """All that a prediction may read."""

    job: Job
    cluster: Cluster
    gpus: int
    stack: str
    settings: dict[str, Any]

    def layout(self, cluster: Cluster, stack: Stack) -> Layout:
        """The stated settings, with the best that fit for the others."""
        try:
            find = partial(search, self.job, cluster, self.gpus, stack=stack, space=Space.of(self.settings))
            found = find()
            if not found.best[0].fits and found.searched > 1:
                # Whoever ran it did not give up much speed for a little memory that would not have been enough.
                found = find(memory_margin=1 - NEARLY_LEANEST * found.best[0].memory_bytes / cluster.gpu.memory_bytes)
            return found.best[0].layout
        except InputError:
            if not self.settings.keys() >= set(AXES):
                raise
        # Other frameworks pad what does not divide, and have schedules that need fewer microbatches than ours.
        stated = Layout.of(",".join(f"{key}={value}" for key, value in self.settings.items()))
        if self.job.batch % (stated.dp * stated.fsdp) or stated.gpus // stated.pp % (stated.ep * stated.etp):
            check_layout(self.job, stated)
        per_rank = divisors(self.job.batch // (stated.dp * stated.fsdp))
        microbatch = min(per_rank, key=lambda size: abs(size - stated.microbatch))
        tp_overlap = self.settings.get("tp_overlap", stack.overlaps_tp(self.job.attention))
        return replace(stated, microbatch=microbatch, tp_overlap=tp_overlap)


class Run(NamedTuple):
    line: int
    id: str
    family: str
    group: str
    setup: Setup
    step_time_s: float | None
    peak_memory_bytes: float | None
    oom: bool

    @property
    def source(self) -> str:
        """Families that share their first word were measured by the same people."""
        return self.family.partition("-")[0]


class Skipped(NamedTuple):
    line: int
    id: str
    reason: str


def read_runs(path: str | Path = PUBLISHED) -> tuple[list[Run], list[Skipped]]:
    runs, skipped = [], []
    for row in read_table(path, NEEDED):
        name = row.cells.get("id", f"line {row.line}")
        try:
            runs.append(_run(row, name))
        except InputError as error:
            skipped.append(Skipped(row.line, name, str(error)))
    return runs, skipped


def _run(row: Row, name: str) -> Run:
    cells = row.cells
    if row.surplus:
        raise InputError("The row has more cells than the header. Put quotes around text that holds a separator.")
    if missing := [column for column in NEEDED if column not in cells]:
        raise InputError(f"The row has no {', '.join(missing)}. Fill it in.")
    oom = parse_switch(cells.get("oom", 0), "oom")
    step_time_s = row.number("step_time_s") if "step_time_s" in cells and not oom else None
    peak = row.number("peak_mem_gb") * GB if "peak_mem_gb" in cells and not oom else None
    return Run(row.line, name, cells.get("family", "runs"), cells.get("group", ""), _setup(row), step_time_s, peak, oom)


def _setup(row: Row) -> Setup:
    words = {column: cell.lower().rstrip(".") for column, cell in row.cells.items()}
    if words["gpu"] not in PRESETS:
        raise unknown("gpu", words["gpu"], PRESETS)
    if (mlp := words.get("mlp", "swiglu")) not in _GATED:
        raise unknown("mlp", mlp, _GATED)
    dimensions: dict[str, Any] = {column: row.count(column) for column in _DIMENSIONS if column in words}
    dimensions |= {"gated": _GATED[mlp], "tied": parse_switch(words.get("tied_embeddings", 0), "tied_embeddings")}
    sizes = row.count("global_batch_seqs"), row.count("seq_len")
    job = Job(build_model(dimensions), *sizes, words.get("precision", "bf16"), words.get("attention", "flash"))
    cluster = load_cluster(words["gpu"])
    if "nic_gb_s" in words:
        cluster = cluster.changed("scale_out", gb_s=row.number("nic_gb_s"))
    check_precision(job, cluster)
    check_gpus(gpus := row.count("gpus"))
    stack = words.get("stack", "")
    return Setup(job, cluster, gpus, stack if stack in STACKS else "generic", _settings(row, gpus))


def _settings(row: Row, gpus: int) -> dict[str, Any]:
    texts = {key: str(row.count(column)) for column, key in _COUNTS.items() if column in row.cells}
    texts |= {key: row.cells[column] for column, key in _WORDS.items() if column in row.cells}
    settings: dict[str, Any] = _USUAL | {key: parse_setting(key, text) for key, text in texts.items()}
    placed = math.prod(settings.get(axis, 1) for axis in AXES)
    if placed == gpus:
        settings = dict.fromkeys(AXES, 1) | settings
    elif gpus % placed or settings.keys() >= set(AXES):
        raise InputError(f"dp, fsdp, tp, pp and cp multiply to {placed:,}, but gpus is {gpus:,}. Make them agree.")
    if settings.get("zero", 0) >= 2 and settings.get("fsdp") == 1 and "dp" in settings:
        # ZeRO-2 and ZeRO-3 over the data-parallel ranks are FSDP by another name.
        settings |= {"fsdp": settings["dp"], "dp": 1, "zero": settings["zero"] if settings["dp"] > 1 else 0}
    if settings.get("zero") == 0 and settings.get("fsdp", 1) > 1:
        settings["zero"] = 3
    if settings.get("pp") == 1:
        settings["virtual"] = 1
    return settings
