"""The charts of reports: time and memory bars, rooflines, and the mesh on the hardware."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.hardware.torus import CROSS_SLICES, SLICES, OnTorus, Torus
from meshlens.roofline.ledger import Strided, strides
from meshlens.roofline.report import Report
from meshlens.roofline.units import GB, show_bytes, show_seconds

from .blocks import (
    BARS_SHOWN,
    BLUE,
    GREY,
    INK,
    ORANGE,
    PARTS,
    SLATE,
    VERMILION,
    Axis,
    Bars,
    ChartSeries,
    Curves,
    Fill,
    Group,
    Mesh,
    Point,
    axis_colors,
    log_axis,
    styles,
)
from .words import counted, kernel_name, listed, regime, time_unit, whole

# Where the time and the memory of several reports go, a bar for each.


SAMPLED = " Shown: the first rows, and an even sample of the rest."
IDLE = (Fill("bubble", GREY, hatched=True), Fill("offload", INK), Fill("overhead", GREY))


def time_split(reports: Sequence[Report], labels: Sequence[str], *, linked: bool = False) -> Bars:
    """Returns a bar for each report's step time, by cause."""
    unit, unit_s = time_unit(report.step_time_s for report in reports[:BARS_SHOWN])

    def cause(fill: Fill) -> Fill:
        times = [max(report.time_s[fill.name], 0) / unit_s for report in reports]  # a zero bubble can round below it
        return Fill(fill.name, fill.color, times, fill.hatched)

    def exposed(name: str, color: str, axes: list[str]) -> Fill:
        times = [sum(report.exposed_by_axis_s.get(axis, 0) for axis in axes) / unit_s for report in reports]
        return Fill(name, color, times, hatched=color == SLATE)

    names = sorted({axis for report in reports for axis in report.exposed_by_axis_s})
    single, joint = [name for name in names if "+" not in name], [name for name in names if "+" in name]
    fills = [cause(Fill("compute", BLUE))]
    # Every axis takes a colour, so that it has the one that the picture of the mesh gives it.
    single += [axis for report in reports for axis, size in report.mesh.items() if size > 1]
    fills += [exposed(axis, color, [axis]) for axis, color in axis_colors(single).items()]
    fills += [exposed(joint[0] if len(joint) == 1 else "several axes", SLATE, joint), *map(cause, IDLE)]
    return Bars(
        title="Where the step's time goes",
        caption="An axis stands for its exposed communication. Overhead is waiting for hosts."
        + (SAMPLED if linked and len(reports) > BARS_SHOWN else ""),
        quantity="step time",
        unit=unit,
        labels=labels,
        fills=[fill for fill in fills if any(fill.values)],
        totals=[show_seconds(report.step_time_s) for report in reports],
        linked=linked,
    )


def memory_split(reports: Sequence[Report], labels: Sequence[str], *, linked: bool = False) -> Bars:
    """Returns a bar for each report's memory, by part."""
    parts = dict.fromkeys(part for report in reports for part in report.memory)
    fills = [
        Fill(part, PARTS[at % len(PARTS)], [report.memory.get(part, 0) / GB for report in reports])
        for at, part in enumerate(parts)
    ]
    capacities = [report.capacity_bytes / GB for report in reports]
    totals_gb = [report.memory_bytes / GB for report in reports]
    cut_at = 2 * max(*capacities, min(totals_gb))
    cut = " The longest bars are cut off." if max(totals_gb) > cut_at else ""
    return Bars(
        title="Memory on a GPU",
        caption=f"At the step's peak, on the stage that needs most.{cut}"
        + (SAMPLED if linked and len(reports) > BARS_SHOWN else ""),
        quantity="memory",
        unit="GB",
        labels=labels,
        fills=[fill for fill in fills if any(fill.values)],
        totals=[show_bytes(report.memory_bytes) for report in reports],
        limit_name="usable capacity",
        limits=capacities,
        cut_at=cut_at,
        linked=linked,
    )


def traffic_charts(report: Report) -> list[Bars]:
    """Returns the charts of one report's traffic: by mesh axis, and against the kernels of each phase."""
    return [_traffic(report), _phases(report)] if report.collective_costs else []


def _traffic(report: Report) -> Bars:
    total_s: dict[str, float] = defaultdict(float)
    for collective in report.collective_costs:
        total_s["+".join(collective.axes)] += collective.time_s
    axes = sorted(total_s, key=lambda axis: -total_s[axis])
    exposed_s = [report.exposed_by_axis_s[axis] for axis in axes]
    hidden_s = [max(total_s[axis] - seconds, 0) for axis, seconds in zip(axes, exposed_s, strict=True)]
    unit, unit_s = time_unit(total_s.values())
    return Bars(
        title="Communication by axis",
        caption="Only the exposed part lengthens the step.",
        quantity="time a step",
        unit=unit,
        labels=axes,
        fills=[
            Fill("exposed", VERMILION, [seconds / unit_s for seconds in exposed_s]),
            Fill("hidden behind kernels", GREY, [seconds / unit_s for seconds in hidden_s]),
        ],
        totals=[show_seconds(total_s[axis]) for axis in axes],
    )


def _phases(report: Report) -> Bars:
    times = {phase: times for phase, times in report.phases.items() if times.kernels_s or times.network_s}
    unit, unit_s = time_unit(max(time.kernels_s, time.network_s) for time in times.values())
    return Bars(
        title="Kernels against the network",
        caption="A step is communication-bound when the network outlasts the forward or the backward kernels.",
        quantity="time a step",
        unit=unit,
        labels=list(times),
        fills=[
            Fill("kernels", BLUE, [time.kernels_s / unit_s for time in times.values()]),
            Fill("busiest network", ORANGE, [time.network_s / unit_s for time in times.values()]),
        ],
        stacked=False,
    )


# Rooflines: layouts under the ceilings of HBM and each network, and one layout's kernels under HBM's.


TERA = 1e12
KERNELS = 40
LEAST_INTENSITY = 0.05  # FLOPs a byte
KINDS = {"matmul": "matmuls", "attention": "attention", "other": "other kernels"}


def _peak_flops(report: Report) -> float:
    """A step is drawn under the peak of its fastest kind of matmul."""
    gpu, dtypes = report.cluster.gpu, {kernel.dtype for kernel in report.ledger.kernels if kernel.kind == "matmul"}
    return max(map(gpu.matmul_flops, {"bf16", *dtypes}))


def layouts_roofline(reports: Sequence[Report], labels: Sequence[str], drawn: Sequence[int] = ()) -> Curves:
    """Returns the chart of one job's layouts under the ceilings of HBM and of each network: all, or those `drawn`."""
    first = reports[0]
    rates = {"HBM": first.cluster.gpu.hbm_bytes_per_s} | {load.name: load.bytes_per_s for load in first.network_loads}
    points: dict[str, list[Point]] = {name: [] for name in rates}
    for at in drawn or range(len(reports)):
        report, label = reports[at], labels[at]
        flops = report.flops["matmul"] + report.flops["attention"]
        moved = {"HBM": report.hbm_bytes} | {load.name: load.bytes for load in report.network_loads}
        for name, size in moved.items():
            if size and flops:
                x, y = flops / size, flops / report.step_time_s / TERA
                tip = f"{label}\n{whole(x)} FLOPs a byte of {name} traffic\n{whole(y)} TFLOP/s, {regime(report)}"
                points[name].append(Point(x, y, tip, hollow=not report.fits, layout=at))
    peak = _peak_flops(first)
    x_axis, y_axis = _roofline_axes([point for other in points.values() for point in other], peak, list(rates.values()))
    roofs, dots, named = [], [], math.inf
    for (name, rate), (color, marker) in zip(rates.items(), styles(), strict=False):
        apart = named / rate > (x_axis.high / x_axis.low) ** 0.12  # or else only the legend has room for its name
        named = rate if apart else named
        roofs.append(
            _slope(name.partition(" of ")[0].removeprefix("between ") * apart, color, rate, peak, x_axis, y_axis)
        )
        dots.append(ChartSeries(f"{name}, {show_bytes(rate)}/s", color, points[name], marker=marker))
    return Curves(
        title="Roofline",
        caption="A layout has a point for each kind of traffic, under the ceiling of its colour. "
        "Recomputed FLOPs count. Hollow: does not fit.",
        x=x_axis,
        y=y_axis,
        series=[_peak(peak, max(rates.values()), x_axis), *roofs, *dots],
        linked=True,
    )


def kernels_roofline(report: Report) -> Curves:
    """Returns the chart of one layout's costliest kernels under the ceiling of HBM."""
    points: dict[str, list[Point]] = {kind: [] for kind in KINDS}
    for kernel in report.kernel_costs[:KERNELS]:
        # A kernel that only moves data would stretch the axes over decades that say nothing.
        if kernel.bytes and kernel.time_s and kernel.flops / kernel.bytes >= LEAST_INTENSITY:
            x, y = kernel.flops / kernel.bytes, kernel.flops / kernel.time_s / TERA
            tip = (
                f"{kernel_name(kernel.name)}\n{kernel.phase}, {show_seconds(kernel.time_s)} a step\n{whole(y)} TFLOP/s"
            )
            points[kernel.kind].append(Point(x, y, tip))
    peak, rate = _peak_flops(report), report.cluster.gpu.hbm_bytes_per_s
    x_axis, y_axis = _roofline_axes([point for other in points.values() for point in other], peak, [rate])
    dots = [
        ChartSeries(KINDS[kind], color, points[kind], marker=marker)
        for kind, (color, marker) in zip(KINDS, styles(), strict=False)
        if points[kind]
    ]
    return Curves(
        title="Kernels on the roofline",
        caption="The costliest kernels. Left of the corner, HBM bounds them. Those that only copy are left out.",
        x=x_axis,
        y=y_axis,
        series=[_peak(peak, rate, x_axis), _slope("HBM", INK, rate, peak, x_axis, y_axis), *dots],
    )


def _roofline_axes(points: list[Point], peak: float, rates: list[float]) -> tuple[Axis, Axis]:
    y_axis = log_axis("TFLOP/s that run", [peak / TERA, peak / TERA / 4, *(point.y for point in points)], 1.6)
    y_axis = replace(y_axis, high=max(y_axis.high, peak / TERA * (y_axis.high / y_axis.low) ** 0.1))  # room for names
    corners = [y_axis.low * TERA / max(rates), peak / min(rates) * 2]
    return log_axis("FLOPs for each byte moved", [*corners, *(point.x for point in points)]), y_axis


def _slope(name: str, color: str, rate: float, peak: float, x: Axis, y: Axis) -> ChartSeries:
    start = max(x.low, y.low * TERA / rate)
    return ChartSeries(
        "", color, [Point(start, start * rate / TERA), Point(peak / rate, peak / TERA, tag=name)], "solid"
    )


def _peak(peak: float, fastest: float, x: Axis) -> ChartSeries:
    points = [Point(peak / fastest, peak / TERA), Point(x.high, peak / TERA)]
    return ChartSeries(f"peak, {whole(peak / TERA)} TFLOP/s", INK, points, "solid")


# Where a mesh lies on the hardware: in words, and as a picture of one group of each axis.


GPUS_DRAWN = 64  # on a row, if that leaves two nodes
MOST_NODES = 8  # on a row
CHIPS_IN_A_ROW = 32  # past which a physical axis takes more rows
LARGEST_NODE = 144  # past which a node is drawn in part


def placement_text(report: Report) -> str:
    """Says which mesh axis lies on which physical one, or nothing if the network has no axes.

    An example is "2 slices of 4x4x8: dp across 2 slices, fsdp on y × z, tp on x".
    """
    if not isinstance(placement := report.cluster.place(report.mesh), OnTorus):
        return ""
    groups = _axes(report)
    axes = [
        f"{axis} {_lying(placement, groups[axis])}" for axis in dict.fromkeys([*report.mesh, "ep"]) if axis in groups
    ]
    return ": ".join(filter(None, [_slices_text(report.cluster, report.gpus), ", ".join(axes)]))


def hardware_notes(report: Report) -> Iterator[str]:
    """Yields what a reader has to know about the chip, and about the mesh's place on it."""
    gpu, placement = report.cluster.gpu, report.cluster.place(report.mesh)
    if not (gpu.measured or report.price.ideal):
        yield f"No measured training run stands behind the {gpu.name}: its efficiencies are borrowed, its range wider."
    if not isinstance(placement, OnTorus):
        return
    if gpu.devices > 1:
        yield (
            f"A {gpu.name} chip is {gpu.devices} JAX devices, each with its share of the memory. This mesh counts "
            f"chips: in JAX, make fsdp {gpu.devices} times as large. An inner axis of {gpu.devices} may then lie "
            "within a chip, which is faster than it is priced here."
        )
    if placement.splits_axes:
        yield "Mesh axes share a physical axis, and so its links. JAX needs allow_split_physical_axes=True for that."
    crossing = [axis for axis, taken in placement.physical_axes().items() if SLICES in taken]
    if report.layout and (heavy := [axis for axis in crossing if axis not in CROSS_SLICES]):
        yield f"The traffic of {listed(heavy)} crosses the slow network between slices. Put dp or pp there."


def mesh_picture(report: Report) -> Mesh:
    """Returns the picture of a mesh on its nodes or its torus, with a row for each axis."""
    cluster, axes, words = report.cluster, _axes(report), report.cluster.words
    colors, placement = axis_colors(axes), cluster.place(report.mesh)
    rows = f"Each row marks one group of {words.chip}s that talk along that axis."
    rows = rows if axes else f"No {words.chip} talks to another."
    if isinstance(placement, OnTorus):
        groups = [_on_torus(axis, colors[axis], strided, placement, cluster) for axis, strided in axes.items()]
        return Mesh(title="Mesh on the torus", caption=f"{_slices_text(cluster, report.gpus)}. {rows}", groups=groups)
    used = report.gpus_per_domain
    nodes = f"{counted(math.ceil(report.gpus / used), words.domain)} of {counted(cluster.domain, 'GPU')}"
    idle = f", of which the job uses {used}" if used < cluster.domain else ""
    groups = [_on_nodes(axis, colors[axis], strided, report) for axis, strided in axes.items()]
    return Mesh(title=f"Mesh on {words.domain}s", caption=f"{nodes}{idle}. {rows}", groups=groups)


def _axes(report: Report) -> dict[str, Strided]:
    """Returns the groups of each axis above 1, innermost first, and then those of the experts."""
    axes = {axis: Strided(((report.mesh[axis], stride),)) for axis, stride in strides(report.mesh).items()}
    if report.layout:
        axes["ep"] = report.layout.groups("ep")
    return {axis: groups for axis, groups in axes.items() if groups.size > 1}


def _slices_text(cluster: Cluster, gpus: int) -> str:
    assert isinstance(cluster.topology, Torus)
    slicing = cluster.topology.slicing(gpus)
    wrapped = [name for name, wraps in zip("xyz", slicing.wraps, strict=False) if wraps]
    wraps = "" if all(slicing.wraps) else f" (wraparound on {listed(wrapped)})" if wrapped else " (no wraparound)"
    return f"{counted(slicing.slices, 'slice')} of {slicing.text}{wraps}"


def _lying(placement: OnTorus, groups: Strided) -> str:
    slices = placement.spans(groups)[1]
    taken = [
        axis.name if members == axis.length else f"{axis.name} ({members:.3g} of {axis.length})"
        for axis, members, *_ in placement.lines(groups)
    ]
    places = ([f"across {slices:,.0f} slices"] if slices > 1 else []) + ([f"on {' × '.join(taken)}"] if taken else [])
    return " and ".join(places)


def _on_torus(name: str, color: str, groups: Strided, placement: OnTorus, cluster: Cluster) -> Group:
    """Draws each physical axis that the group lies on as one line of chips."""
    lines = []
    for axis, members, spacing, is_ring in placement.lines(groups):
        places = {round(member * spacing) for member in range(round(members))}
        letters = "".join("x" if at in places else "o" for at in range(min(axis.length, LARGEST_NODE)))
        lines.append((f"{axis.name}, {'a ring' if is_ring else 'a line'}", letters))
    slices = round(float(placement.spans(groups)[1]))
    if crosses := slices > 1:
        lines.append(("slices", "x" * min(slices, LARGEST_NODE)))
    across = min(max(axis.length for axis in placement.axes), CHIPS_IN_A_ROW)
    verdict = f"{'crosses' if crosses else 'stays on'} {cluster.levels[crosses].name}: {_lying(placement, groups)}"
    return Group(f"{name}={groups.size}", color, verdict, crosses, lines, across=across)


def _on_nodes(axis: str, color: str, groups: Strided, report: Report) -> Group:
    cluster, used, words = report.cluster, report.gpus_per_domain, report.cluster.words
    members = _widest(groups, used, report.gpus)
    touched = np.unique(members // used)
    drawn = touched[: min(max(GPUS_DRAWN // cluster.domain, 2), MOST_NODES)]
    held = set(members[members < (drawn[-1] + 1) * used].tolist())

    def letters(node: int) -> str:
        slots = range(min(cluster.domain, LARGEST_NODE))
        return "".join("-" if slot >= used else "x" if node * used + slot in held else "o" for slot in slots)

    crosses = len(touched) > 1
    verdict = (
        f"crosses {words.between}: {counted(len(touched), words.domain)}" if crosses else f"stays on {words.within}"
    )
    for pod in (level.gpus for level in cluster.levels[1:] if level.gpus):
        if (pods := len(np.unique(touched // (pod // cluster.domain)))) > 1:
            verdict += f", {pods:,} pods of {pod:,}"
    nodes = [(f"{words.domain} {node:,}", letters(node)) for node in drawn.tolist()]
    more = f"+ {len(touched) - len(drawn):,} more" if len(touched) > len(drawn) else ""
    return Group(f"{axis}={groups.size}", color, verdict, crosses, nodes, more)


def _widest(groups: Strided, used: int, gpus: int) -> np.ndarray:
    """Returns the device ids of the group that touches most nodes, of those that start in the first one."""
    offsets = np.zeros(1, int)
    for size, stride in groups.dims:
        offsets = np.add.outer(np.arange(size) * stride, offsets).ravel()
    starts = np.arange(min(used, gpus))
    for size, stride in groups.dims:
        starts = starts[starts // stride % size == 0]
    offsets.sort()
    return max((start + offsets for start in starts), key=lambda ids: np.count_nonzero(np.diff(ids // used)))
