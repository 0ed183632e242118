"""Where a step turns from compute-bound to communication-bound, along each mesh axis and with the batch size."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from meshlens.candidates import Candidate, Problem, label
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.ledger import Collective, Groups
from meshlens.roofline.pricing.communication import Network
from meshlens.roofline.report import Report
from meshlens.roofline.search.branches import has_layouts
from meshlens.roofline.search.exact import Search, search_on
from meshlens.roofline.search.grids import place_among
from meshlens.roofline.search.reports import formula_reports
from meshlens.roofline.search.scores import Choice
from meshlens.roofline.search.space import Space
from meshlens.roofline.units import Amount, spread
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES, Layout

# Where "How To Scale Your Model" expects communication to bound a layout, from its rules for an MLP.
#
# C is the peak FLOP/s, W the rate at which an axis's collective moves bytes, and F the width of the MLP.


class BookLimit(NamedTuple):
    """One rule of the book, worked out. The step is bound when `quantity` is on the `side` of `value`."""

    quantity: str  # tokens_per_gpu, expert_width, or the name of an axis
    side: str  # below or above
    formula: str
    value: float


class Boundary(NamedTuple):
    """Where the book expects communication to bound a layout."""

    tokens_per_gpu: float  # below this many
    axis: str | None  # or at any batch, on this axis


def _flops_per_byte(job: Job, cluster: Cluster, layout: Layout, kind: str, groups: Groups) -> float:
    """The chip's FLOP/s divided by the collective's bytes/s, which the book calls C / W."""
    peak = cluster.gpu.matmul_flops(job.operands.dtype)
    one_byte = Collective(name=kind, kind=kind, groups=groups, bytes=1)
    return float(peak * Network(cluster, layout.mesh, ideal=True).time_s(one_byte))


def fsdp_tokens(job: Job, cluster: Cluster, layout: Layout) -> float:
    """Returns the tokens for each GPU that data parallelism needs.

    That is C / W for the GPUs that share one copy of the weights, times E / k for a mixture.
    """
    model = job.model
    if not model.experts:
        groups = layout.groups("dp", "fsdp", "cp")
        return _flops_per_byte(job, cluster, layout, "all-gather", groups) / (layout.tp * layout.pp)
    groups, sparsity = layout.expert_groups("dp", "fsdp", "cp", "tp"), model.experts / model.top_k
    return _flops_per_byte(job, cluster, layout, "all-gather", groups) * sparsity / (layout.ep * layout.etp * layout.pp)


def book_limit(axis: str, job: Job, cluster: Cluster, layout: Layout) -> BookLimit | None:
    """Returns the book's rule for one axis of a layout. It has none for context parallelism, or for an axis of 1."""
    model = job.model
    if axis == "cp" or getattr(layout, axis) == 1:
        return None
    if axis == "tp":
        width = model.top_k * model.d_ff_expert if model.experts else model.d_ff
        flops_per_byte = _flops_per_byte(job, cluster, layout, "all-gather", layout.groups("tp"))
        return BookLimit("tp", "above", "F W / C", width / flops_per_byte)
    if axis == "ep":
        flops_per_byte = _flops_per_byte(job, cluster, layout, "all-to-all", layout.groups("ep"))
        return BookLimit("expert_width", "below", "C / W", flops_per_byte * layout.etp)
    if axis == "pp":  # the bubble (S − 1) / (M R + S − 1) passes a half, with M microbatches and R virtual stages
        return BookLimit("pp", "above", "M R + 1", layout.microbatches(job.batch) * layout.virtual + 1)
    formula = "(E / k) C / W" if model.experts else "C / W"
    return BookLimit("tokens_per_gpu", "below", formula, fsdp_tokens(job, cluster, layout))


def boundary(job: Job, cluster: Cluster, layout: Layout) -> Boundary:
    """Applies all of the book's rules for traffic to a layout."""
    tp, ep = (book_limit(axis, job, cluster, layout) for axis in ("tp", "ep"))
    always = "tp" if tp and layout.tp > tp.value else "ep" if ep and job.model.d_ff_expert < ep.value else None
    return Boundary(fsdp_tokens(job, cluster, layout), always)


# How a step changes as one kind of parallelism grows, and where its regime turns.


GROWN = ("fsdp", "dp", "tp", "pp", "cp", "ep")
_HELD = ("tp", "pp", "cp")  # keep their recommended sizes while another axis grows


@dataclass(frozen=True)
class Curve:
    """The best layout at each size of one axis. Data parallelism takes the GPUs that the other axes leave."""

    axis: str
    points: dict[int, Candidate]  # by the axis's size, smallest first
    recommended_size: int
    space: Space  # the user's pins and bounds

    @cached_property
    def fitting(self) -> list[int]:
        """The sizes at which a layout fits, smallest first."""
        return [size for size, point in self.points.items() if point.figures.fits]

    @cached_property
    def turns_at(self) -> int | None:
        """The size from which on every layout that fits is held back by traffic or by the bubble, if there is one."""
        held = list(itertools.takewhile(lambda size: held_back(self.points[size]), reversed(self.fitting)))
        return held[-1] if held else None

    @cached_property
    def limit(self) -> Literal["memory", "gpus", "only", "trainer", "job", "search"]:
        """Why no size above the largest of `fitting` was considered."""
        largest = self.fitting[-1]
        point = self.points[largest]
        problem, layout = point.problem, point.layout
        held = {axis: getattr(layout, axis) for axis in _HELD if axis != self.axis}
        if largest < max(self.points):
            return "memory"
        if self.axis != "ep" and largest * math.prod(held.values()) == problem.gpus:
            return "gpus"
        # Bounds, since a pin would waive the trainer's rules.
        same = ((axis, sign, size) for axis, size in held.items() for sign in ("<=", ">="))
        larger = Space(bounds=((self.axis, ">", largest), *same))
        is_valid = partial(has_layouts, problem.job, problem.target, problem.gpus)
        if not is_valid(larger):
            return "job"
        if not is_valid(problem.runnable(larger)):
            return "trainer"
        return "only" if self.space.pins or self.space.bounds else "search"

    @property
    def turn(self) -> Candidate | None:
        """The layout at that size."""
        return self.points[self.turns_at] if self.turns_at else None

    @cached_property
    def book(self) -> BookLimit | None:
        """Where the scaling book puts the turn, with the network that the axis has at our turn, or at its largest."""
        point = self.turn or self.points[max(self.points)]
        return book_limit(self.axis, point.problem.job, point.problem.cluster, point.layout)


def held_back(point: Candidate) -> str | None:
    """Returns what takes longer than a step's kernels, if anything does: `communication` or `bubble`."""
    report = point.report
    if report.bound == "communication" or report.waits_on:
        return "communication"
    return "bubble" if report.time_s["bubble"] > report.time_s["compute"] else None


def curves(found: Search, recommended: Candidate, candidate: Callable[[Choice], Candidate]) -> list[Curve]:
    """Returns a curve for each axis that can take several sizes. Each passes through the recommended layout."""
    best = recommended.layout
    keys = {axis: partial(_size_on_curve, axis, best) for axis in GROWN}
    found.settle(along=keys.values())
    drawn = []
    for axis, key in keys.items():
        points = {size: candidate(choice) for size, choice in found.best_by(key).items()}
        if len(points) > 1:
            size = getattr(best, axis)
            drawn.append(Curve(axis, dict(sorted((points | {size: recommended}).items())), size, found.space))
    recommended.problem.prepare(point.layout for curve in drawn for point in curve.points.values())
    return drawn


def _size_on_curve(axis: str, best: Layout, layouts: Layout) -> Amount:
    """Layouts that are not on the curve get −1."""
    on_curve = np.logical_and.reduce([getattr(layouts, held) == getattr(best, held) for held in _HELD if held != axis])
    return np.where(on_curve, getattr(layouts, axis), -1)


class FsdpTurn(NamedTuple):
    """The tokens for each GPU below which pure FSDP is communication-bound, by our pricer and by the book."""

    tokens_per_gpu: float
    book_tokens_per_gpu: float


def fsdp_turn(recommended: Candidate) -> FsdpTurn | None:
    """Prices pure FSDP with one sequence on each GPU and the recommended remat policy, whether or not that fits.

    Its kernels grow with its tokens and its traffic does not, so their ratio gives the tokens at which the two meet.
    """
    problem = recommended.problem
    if problem.gpus == 1:
        return None
    layout = Layout(fsdp=problem.gpus, zero=3, remat=recommended.layout.remat)
    job = replace(problem.job, batch=problem.gpus)
    phases = replace(problem, job=job).report(layout).phases
    ratio = max(phases[phase].network_s / phases[phase].kernels_s for phase in ("forward", "backward"))
    return FsdpTurn(ratio * job.seq_len, fsdp_tokens(job, problem.cluster, layout))


ROWS = 12
COLUMNS = 8  # each with twice the tokens of the one before
CENTRE_TOKENS = 4096  # for each GPU


@dataclass(frozen=True)
class MapCell:
    """The best settings of one mesh at one batch."""

    bound: str
    bound_axis: str | None
    mfu: float
    fits: bool
    name: str  # the layout
    batch: int
    seq_len: int
    waits_on: str | None = None

    @classmethod
    def of(cls, report: Report, batch: int, seq_len: int) -> "MapCell":
        """Takes the figures of a report."""
        return cls(
            report.bound, report.bound_axis, report.mfu, report.fits, report.name, batch, seq_len, report.waits_on
        )


@dataclass(frozen=True)
class MapRow:
    """One mesh at each batch. A batch at which it is not valid has no cell."""

    label: str
    book_tokens_per_gpu: float
    book_bound_axis: str | None
    cells: list[MapCell | None]
    rank: int  # of the mesh in its sweep


@dataclass(frozen=True)
class RegimeMap:
    """What bounds each of some meshes at each of some batches."""

    tokens_per_gpu: list[float]  # of each column
    own_column: int  # the one that has the sweep's own batch
    rows: list[MapRow]


def map_regimes(problem: Problem, space: Space, reports: dict[int, Report]) -> RegimeMap:
    """Maps the leading meshes and an even sample of the others, at batches around the sweep's own.

    Args:
        problem: The sweep's job and target.
        space: From which each mesh's settings are chosen anew at each batch.
        reports: The sweep's reports by rank, best first. They fill the sweep's own column.
    """
    by_mesh = {
        label(report.layout): (rank, report.layout) for rank, report in reversed(reports.items()) if report.layout
    }
    ranked = sorted(by_mesh.values(), key=lambda mesh: mesh[0])
    meshes = dict(ranked[at] for at in spread(len(ranked), ROWS))
    own_tokens = problem.job.tokens / problem.gpus
    centred = round(math.log2(CENTRE_TOKENS / own_tokens)) - COLUMNS // 2
    lowest = min(max(centred, 1 - COLUMNS), 0)  # the sweep's own column has to be among them
    scales = [2.0**power for power in range(lowest, lowest + COLUMNS)]

    sharing: dict[tuple[int, int], list[Layout]] = defaultdict(list)  # meshes with one batch share a search
    for layout, scale in itertools.product(meshes.values(), set(scales) - {1}):
        sharing[_scaled_batch(problem.job, layout, scale)].append(layout)
    cells = {batch: _best_cells(problem, space, *batch, layouts) for batch, layouts in sharing.items()}

    def cell(rank: int, scale: float) -> MapCell | None:
        if scale == 1:
            return MapCell.of(reports[rank], problem.job.batch, problem.job.seq_len)
        return cells[_scaled_batch(problem.job, meshes[rank], scale)].get(meshes[rank])

    rows = [
        MapRow(label(layout), *boundary(problem.job, problem.cluster, layout), [cell(rank, s) for s in scales], rank)
        for rank, layout in meshes.items()
    ]
    return RegimeMap([own_tokens * scale for scale in scales], -lowest, rows)


def _scaled_batch(job: Job, layout: Layout, scale: float) -> tuple[int, int]:
    """The sequences and their length. Where a data-parallel rank would get part of a sequence, they are shorter."""
    ranks = layout.dp * layout.fsdp
    sequences = job.batch * scale / ranks
    return ranks * math.ceil(sequences), round(job.seq_len * sequences / math.ceil(sequences))


def _best_cells(
    problem: Problem, space: Space, batch: int, seq_len: int, meshes: list[Layout]
) -> dict[Layout, MapCell]:
    """A mesh that is not valid at this batch has no cell."""
    try:
        job = replace(problem.job, batch=batch, seq_len=seq_len)
        found = search_on(problem.target, job, problem.gpus, problem.runnable(space.on_meshes(meshes)))
    except InputError:
        return {}
    best = found.best_by(lambda grid: place_among(meshes, grid, (*AXES, "ep")))
    reports = formula_reports(problem.target, job, [choice.layout for choice in best.values()])
    return {meshes[at]: MapCell.of(reports[choice.layout], batch, seq_len) for at, choice in best.items()}
