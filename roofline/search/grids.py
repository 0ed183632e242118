"""A space of layouts as a few grids, each one `Layout` whose fields are arrays that broadcast.

A grid's last dimension lists its rows: a mesh with its `ep`, `etp`, microbatch and virtual stages. Every other setting
has a dimension of its own, so a formula is worked out only over the settings that it depends on.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from roofline.cluster import Cluster
from roofline.job import Job
from roofline.layout import AXES, CHOICES, Layout
from roofline.search.space import Space
from roofline.stack import Stack
from roofline.validity import divisors, row_mask

# Each step keeps less, giving up first what is cheapest to recompute for its size. Other lists can be pinned.
REMATS = ("none", "selective", "qkv+attn+out+up", "qkv+attn+out", "attn+out", "attn", "full")
# Limits of the default space, past which no layout is competitive. Pinning or bounding the setting lifts its limit.
MAX_TP_NODES = 4
MIN_CP_TOKENS = 1024
MAX_MICROBATCH_TOKENS = 2**17  # on a GPU

Rows = dict[str, np.ndarray]


@dataclass(frozen=True)
class Grid:
    rows: Rows
    settings: dict[str, list[Any]]  # one dimension each
    fixed: dict[str, Any]

    def __len__(self) -> int:
        return len(self.rows["tp"])

    @property
    def shape(self) -> tuple[int, ...]:
        return (*map(len, self.settings.values()), len(self))

    @property
    def layouts(self) -> Layout:
        columns: dict[str, Any] = dict(self.rows)
        for index, (key, values) in enumerate(self.settings.items()):
            columns[key] = np.array(values).reshape(-1, *[1] * (len(self.settings) - index))
        return Layout(**columns, **self.fixed)

    def layout(self, flat_index: int) -> Layout:
        *chosen, row = np.unravel_index(flat_index, self.shape)
        settings = {key: values[at] for (key, values), at in zip(self.settings.items(), chosen, strict=True)}
        return Layout(**{key: values[row].item() for key, values in self.rows.items()}, **settings, **self.fixed)

    def take(self, index: Any) -> "Grid":
        return replace(self, rows=_take(self.rows, index))

    def chunks(self, layouts: int) -> Iterator["Grid"]:
        """Pieces of about equal size, each with at most about so many layouts."""
        pieces = min(math.ceil(math.prod(self.shape) / layouts), len(self))
        return (self.take(index) for index in np.array_split(np.arange(len(self)), pieces)) if pieces else iter(())


def grids(job: Job, cluster: Cluster, gpus: int, stack: Stack, space: Space) -> Iterator[Grid]:
    meshes = _meshes(job, cluster, gpus, space)
    for order in space.options("order", [AXES]) if len(meshes["tp"]) else ():
        rows = _rows(job, meshes, space, order)
        # Rows that have the same axes above 1 share their settings, and the entries of their ledger.
        kinds = (rows["pp"] > 1) + 2 * (rows["cp"] > 1) + 4 * (rows["fsdp"] > 1) + 8 * (rows["dp"] * rows["cp"] > 1)
        for kind in np.unique(kinds):
            alike = _take(rows, kinds == kind)
            settings = _settings(space, {axis: alike[axis][0] for axis in AXES})
            for tp_overlap in (
                space.options("tp_overlap", [stack.overlaps_tp(job.attention)]) if all(settings.values()) else ()
            ):
                yield Grid(alike, settings, {"order": order, "tp_overlap": tp_overlap})


def _take(rows: Rows, index: Any) -> Rows:
    return {key: values[index] for key, values in rows.items()}


def _meshes(job: Job, cluster: Cluster, gpus: int, space: Space) -> Rows:
    limits = {"tp": max(8 * MAX_TP_NODES, cluster.domain), "cp": max(job.seq_len // MIN_CP_TOKENS, 1)}
    limits["pp"] = job.model.layers

    def sizes(axis: str, left: int) -> list[int]:
        limit = left if space.mentions(axis) else limits.get(axis, left)
        return space.allowed(axis, (size for size in divisors(left) if size <= limit))

    meshes: list[tuple[int, ...]] = [()]
    for axis in ("tp", "cp", "pp", "fsdp"):
        meshes = [(*mesh, size) for mesh in meshes for size in sizes(axis, gpus // math.prod(mesh))]
    meshes = [(*mesh, dp) for mesh in meshes for dp in space.allowed("dp", [gpus // math.prod(mesh)])]
    return dict(zip(("tp", "cp", "pp", "fsdp", "dp"), np.array(meshes, int).reshape(-1, 5).T, strict=True))


def _rows(job: Job, rows: Rows, space: Space, order: tuple[str, ...]) -> Rows:
    """Adds one setting at a time, keeping the rows that are valid so far."""
    model = job.model

    def crossed(rows: Rows, key: str, usual: Any) -> Rows:
        values = np.array(space.options(key, usual), int)
        rows = {name: np.repeat(column, len(values)) for name, column in rows.items()}
        rows[key] = np.resize(values, len(rows["tp"]))
        columns: dict[str, Any] = dict(rows)
        return _take(rows, row_mask(job, Layout(**columns, order=order)))

    rows = crossed(rows, "etp", np.unique([1, *rows["tp"]]) if model.experts else [1])
    rows = crossed(rows, "ep", divisors(model.experts or 1))
    rows = crossed(rows, "microbatch", divisors(job.batch))
    if not space.mentions("microbatch"):
        tokens = rows["microbatch"] * job.seq_len / (rows["cp"] * rows["tp"])
        rows = _take(rows, (rows["microbatch"] == 1) | (tokens <= MAX_MICROBATCH_TOKENS))
    rows = crossed(rows, "virtual", _virtual_stages(model.layers, np.unique(rows["pp"])))
    if "virtual" not in space.pins:  # of the counts that give a chunk the same layers, the least sends least
        per_stage = -(-model.layers // rows["pp"])
        rows = _take(rows, rows["virtual"] == -(-per_stage // -(-per_stage // rows["virtual"])))
    # Sequence parallelism sends the same bytes and holds fewer, so it is on wherever it can be.
    can_split = (rows["tp"] > 1) & (job.seq_len // rows["cp"] % rows["tp"] == 0)
    choices = space.options("sp", [True, False])
    return rows | {"sp": can_split if len(choices) > 1 else np.full_like(can_split, any(choices))}


def _virtual_stages(layers: int, stages: np.ndarray) -> list[int]:
    per_stage = {-(-layers // int(pp)) for pp in stages if pp > 1}
    return sorted({1, *(-(-held // chunk) for held in per_stage for chunk in range(1, held + 1))})


def _settings(space: Space, mesh: dict[str, int]) -> dict[str, list[Any]]:
    """Plainest first, since the first of equals wins. A setting that has no effect on this mesh takes one value."""
    replicated = mesh["dp"] * mesh["cp"] > 1
    zeros = [3, 2, *[1] * int(replicated)] if mesh["fsdp"] > 1 else [0, *[1] * int(replicated)]
    settings = {"offload": space.options("offload", CHOICES["offload"]), "remat": space.options("remat", REMATS)}
    settings["zero"] = space.options("zero", zeros)
    for key, axis in (("schedule", "pp"), ("cp_kind", "cp")):
        settings[key] = list(itertools.islice(space.options(key, CHOICES[key]), None if mesh[axis] > 1 else 1))
    return settings
