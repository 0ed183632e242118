"""Enumerates the values of each setting, as grids: one `Layout` whose fields are arrays that broadcast."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..hardware.cluster import Cluster
from ..units import Amount
from ..workload.job import Job
from ..workload.layout import CHOICES, USUAL_OFFLOADS, Layout
from ..workload.rules import divisors, valid
from ..workload.schedules import ceil_div
from .space import Space

# Many layouts as one `Layout` whose fields are arrays that broadcast.
#
# A grid's last dimension lists its rows, and every other setting has a dimension of its own. A formula is then worked
# out only over the settings that it depends on, which is what makes a grid so much quicker to price than a list.


STRAGGLERS = 0.1  # so small a share of a chunk's rows is not left for one of their own

Rows = dict[str, np.ndarray]  # a column for each layout key


@dataclass(frozen=True)
class Grid:
    """Each of some rows, with every combination of some settings.

    Attributes:
        rows: The settings that have one value in each row.
        settings: The values along each further dimension, outermost first. They are a list that all rows share, or a
            table with a column for each row. A column that has fewer values than others repeats its last.
        fixed: The settings that are the same in all the layouts.
    """

    rows: Rows
    settings: dict[str, Any]
    fixed: dict[str, Any]

    def __len__(self) -> int:
        return len(self.rows["tp"])

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each setting's dimension, and then the number of rows."""
        return (*map(len, self.settings.values()), len(self))

    @cached_property
    def layouts(self) -> Layout:
        """All the layouts, in arrays that broadcast to `shape`."""
        settings = {key: self._along(key, np.asarray(values)) for key, values in self.settings.items()}
        return Layout(**self.rows, **settings, **self.fixed)  # type: ignore[arg-type]

    @property
    def distinct(self) -> Amount:
        """Which layouts are not the repeats that fill a table's columns."""
        mask: Amount = True
        for key, table in self._tables.items():
            mask = mask & self._along(key, _is_new(table))
        return mask

    def layout(self, flat_index: int) -> Layout:
        """Returns one layout, by its place in an array of this grid's shape."""
        columns = self.columns(np.unravel_index(flat_index, self.shape))
        layout = Layout(**{key: value.item() for key, value in columns.items()}, **self.fixed)
        return replace(layout, tp_overlap=layout.tp_overlap and layout.tp > 1 and layout.sp)  # else it has no effect

    def columns(self, index: tuple[Any, ...]) -> Rows:
        """Returns the layouts at an index, which has an array for each dimension, as rows."""
        *places, row = index
        settings = {
            key: values[place, row] if key in self._tables else np.asarray(values)[place]
            for (key, values), place in zip(self.settings.items(), places, strict=True)
        }
        return take(self.rows, row) | settings

    def take(self, index: Any) -> "Grid":
        """Returns the grid of the rows at `index`, with tables no longer than those rows need."""
        tables = {key: table[:, index] for key, table in self._tables.items()}
        trimmed = {key: table[: _is_new(table).sum(axis=0).max(initial=1)] for key, table in tables.items()}
        return replace(self, rows=take(self.rows, index), settings=self.settings | trimmed)

    def without(self, keys: Iterable[str]) -> "Grid":
        """Returns the grid without the dimensions of these settings."""
        return replace(self, settings={key: values for key, values in self.settings.items() if key not in keys})

    def chunks(self, layouts: int) -> Iterator["Grid"]:
        """Yields pieces that each have at most about so many layouts."""
        return map(self.take, self.pieces(layouts))

    def pieces(self, layouts: int, overhead: float = math.inf, by: Sequence[str] = ()) -> Iterator[np.ndarray]:
        """Yields the rows of each chunk. Rows with alike columns go together, so that little of a chunk is repeats.

        Args:
            layouts: The most that a chunk may have, unless it is one row.
            overhead: What one more chunk costs, in layouts. A chunk ends early where that saves more repeats.
            by: The tables by whose lengths the rows are sorted, the first of them foremost.
        """
        shared = math.prod(len(values) for key, values in self.settings.items() if key not in self._tables)
        counts = {key: _is_new(table).sum(axis=0) for key, table in self._tables.items()}
        lengths = np.array([np.full(len(self), shared), *counts.values()])
        left = np.lexsort([lengths[0], *(counts[key] for key in reversed(by))])
        while left.size:
            own = lengths[:, left]
            sizes = np.maximum.accumulate(own, axis=1).prod(axis=0) * np.arange(1, left.size + 1)
            repeats = sizes - own.prod(axis=0).cumsum()
            count = max(int(np.count_nonzero((sizes <= layouts) & (repeats <= overhead))), 1)
            count = left.size if left.size - count < STRAGGLERS * count else count
            yield left[:count]
            left = left[count:]

    @property
    def _tables(self) -> Rows:
        return {key: values for key, values in self.settings.items() if isinstance(values, np.ndarray)}

    def _along(self, key: str, values: np.ndarray) -> np.ndarray:
        """Lays a list or a table along the dimension of `key`."""
        later = len(self.settings) - 1 - list(self.settings).index(key)
        return values.reshape(len(values), *[1] * later, -1)


def _is_new(table: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones_like(table[:1], bool), table[1:] != table[:-1]])


def table_of(values: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Returns a table for a grid, in which column `row` has those of `values` that `kept[:, row]` marks."""
    counts = kept.sum(axis=0)
    places = np.minimum(np.arange(counts.max(initial=1))[:, None], np.maximum(counts - 1, 0))
    kept_first = np.argsort(~kept, axis=0, kind="stable")
    return values[np.take_along_axis(kept_first, places, axis=0)]


def take(rows: Rows, index: Any) -> Rows:
    """Returns the rows at `index`, which is anything that indexes an array."""
    return {key: values[index] for key, values in rows.items()}


def place_among(layouts: Sequence[Layout], grid: Layout, keys: Sequence[str]) -> Amount:
    """Returns for each row of a grid the index of the layout that has the same values of `keys`, or else −1."""
    same = [np.logical_and.reduce([getattr(grid, key) == getattr(layout, key) for key in keys]) for layout in layouts]
    return np.where(np.any(same, axis=0), np.argmax(same, axis=0), -1)


def size(grids: Iterable[Grid]) -> int:
    """Returns how many layouts the grids have together, valid or not."""
    return sum(math.prod(grid.shape) for grid in grids)


# The values that a search tries for each setting.


# Each step keeps less, giving up first what is cheapest to recompute for its size. Other lists can be pinned.
REMATS = ("none", "selective", "qkv+attn+out+up", "qkv+attn+out", "attn+out", "attn", "full")
LOSS_CHUNKS = (1, 8)  # an eighth of the logits is seldom what keeps a layout from fitting
# Limits of the default space, past which no layout is competitive. Pinning or bounding the setting lifts its limit.
MAX_TP_NODES = 4
MIN_CP_TOKENS = 2048
MAX_MICROBATCH_TOKENS = 2**17  # on a GPU

_SAME_ON_ANY_MESH = ("loss_chunks", "offload", "remat")
_NEEDS_AXIS = {"schedule": "pp", "cp_kind": "cp"}  # without which the setting has no effect


@dataclass(frozen=True)
class Enumeration:
    """Builds the layouts of a space, a setting at a time. Each list is plainest first, since the first of equals wins.

    Attributes:
        job: What is trained.
        space: The user's conditions, and what the software can run.
        fixed: The axis order and `tp_overlap`, which cannot be arrays.
    """

    job: Job
    space: Space
    fixed: dict[str, Any]

    def meshes(self, cluster: Cluster, gpus: int) -> Rows:
        """Returns a row for each way to factor `gpus` into the five axes, with its `sp`."""
        job, space = self.job, self.space
        limits = {"tp": max(8 * MAX_TP_NODES, cluster.widest_tp), "cp": max(job.seq_len // MIN_CP_TOKENS, 1)}
        limits["pp"] = job.model.layers

        def sizes(axis: str, left: int) -> list[int]:
            limit = left if space.mentions(axis) else limits.get(axis, left)
            return space.allowed(axis, (size for size in divisors(left) if size <= limit))

        meshes: list[tuple[int, ...]] = [()]
        for axis in ("tp", "cp", "pp", "fsdp"):
            meshes = [(*mesh, size) for mesh in meshes for size in sizes(axis, gpus // math.prod(mesh))]
        meshes = [(*mesh, dp) for mesh in meshes for dp in space.allowed("dp", [gpus // math.prod(mesh)])]
        rows = dict(zip(("tp", "cp", "pp", "fsdp", "dp"), np.array(meshes, int).reshape(-1, 5).T, strict=True))
        if np.any(suits := cluster.topology.suits(rows)):
            rows = take(rows, np.broadcast_to(suits, len(meshes)))
        # Sequence parallelism sends the same bytes and holds fewer, so it is on wherever it can be.
        can_split = (rows["tp"] > 1) & (job.seq_len // rows["cp"] % rows["tp"] == 0)
        choices = space.options("sp", [True, False])
        return rows | {"sp": can_split if len(choices) > 1 else np.full_like(can_split, any(choices))}

    def crossed(self, rows: Rows, *keys: str) -> Rows:
        """Returns each row once for every valid value of these settings, in place of any that it had."""
        rows = {name: column for name, column in rows.items() if name not in keys}
        for key in keys:
            row, values = self.pairs(rows, key)
            rows = take(rows, row) | {key: values}
        return rows

    def pairs(self, rows: Rows, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the index of a row and a value of `key` that is valid for it, for all such pairs."""
        values, kept = self._tried(rows, key)
        row, value = np.nonzero(kept.T)
        return row, values[value]

    def grid(self, rows: Rows, *keys: str) -> Grid:
        """Returns the rows that have a value of each setting, with a dimension for each. Not all of it is valid."""
        settings: dict[str, Any] = {}
        possible = np.ones(len(rows["tp"]), bool)
        for key in keys:
            if key in _SAME_ON_ANY_MESH:
                settings[key] = self.space.options(key, self._usual(key, rows))
                continue
            values, kept = self._tried(rows, key)
            possible &= kept.any(axis=0)
            settings[key] = table_of(values, kept) if values.size else []
        grid = Grid(rows, settings, self.fixed)
        return grid if possible.all() else grid.take(possible)

    def _tried(self, rows: Rows, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the values of `key`, and for each whether each row tries it."""
        options = self.space.options(key, self._usual(key, rows))
        idle = options[0] if options and self.space.mentions(key) else getattr(Layout, key)
        values = np.array(list(dict.fromkeys([*options, idle]))) if key in _NEEDS_AXIS else np.array(options, int)
        column = values[:, None]
        columns: dict[str, Any] = {"zero": 1} | rows | {key: column}  # any mesh can have `zero=1`
        layouts = Layout(**columns, **self.fixed)
        if key in _NEEDS_AXIS:
            offered = np.arange(values.size)[:, None] < len(options)
            worthwhile = np.where(rows[_NEEDS_AXIS[key]] > 1, offered, column == idle)
        else:
            worthwhile = self._within_limits(key, layouts, options)
        return values, np.broadcast_to(valid(self.job, layouts) & worthwhile, (values.size, len(rows["tp"])))

    def _usual(self, key: str, rows: Rows) -> Sequence[Any]:
        model = self.job.model
        match key:
            case "virtual":
                per_stage = {ceil_div(model.layers, pp) for pp in set(rows["pp"].tolist()) if pp > 1}
                return sorted({1, *(ceil_div(held, chunk) for held in per_stage for chunk in range(1, held + 1))})
            case "etp":
                return sorted({1, *rows["tp"].tolist()}) if model.experts else [1]
            case "ep":
                return divisors(model.experts or 1)
            case "microbatch":
                return divisors(self.job.batch)
            case "zero":
                return 3, 2, 0, 1
            case "loss_chunks":
                return LOSS_CHUNKS
            case "offload":
                return USUAL_OFFLOADS
            case "remat":  # fused attention keeps no scores, so recomputing it alone frees next to nothing
                return [remat for remat in REMATS if remat != "selective" or self.job.attention == "naive"]
        return CHOICES[key]

    def _within_limits(self, key: str, layouts: Layout, options: list[Any]) -> Amount:
        if key == "zero" and key not in self.space.pins:  # without replicas, 1 is the same as 3 or as 0
            has_twin = np.where(layouts.fsdp > 1, 3 in options, 0 in options)
            return (layouts.zero != 1) | (layouts.dp * layouts.cp > 1) | ~has_twin
        if self.space.mentions(key):
            return True
        if key == "microbatch":
            tokens = layouts.microbatch * self.job.seq_len / (layouts.cp * layouts.tp)
            return (layouts.microbatch == 1) | (tokens <= MAX_MICROBATCH_TOKENS)
        if key == "virtual":  # of the counts that give a chunk the same layers, the least sends least
            per_stage = ceil_div(self.job.model.layers, layouts.pp)
            return layouts.virtual == ceil_div(per_stage, ceil_div(per_stage, layouts.virtual))
        return True
