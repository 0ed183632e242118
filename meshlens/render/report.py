"""The view, JSON and CSV of one report. Every result that holds reports builds on them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import TypeVar

from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.report import SPILLED, CollectiveCost, KernelCost, Report
from meshlens.roofline.result import FORMAT, Json
from meshlens.roofline.units import show_bytes, show_count, show_flops, show_seconds
from meshlens.roofline.workload.models.shape import Model

from .blocks import (
    Block,
    Cell,
    Chart,
    Column,
    Detail,
    Fields,
    Note,
    Notes,
    Number,
    Stat,
    Table,
    Tone,
    View,
    number,
    remarks,
)
from .report_charts import hardware_notes, mesh_picture, placement_text
from .words import hardware_text, kernel_name, percent, regime, zero_note

# What a reader of a report's numbers has to know.


def notes(report: Report) -> Iterator[str]:
    """Yields the notes of the ledger, and then those that follow from the job and its price."""
    job, pipeline, stack = report.job, report.ledger.pipeline, report.price.stack.shipped
    yield from report.ledger.notes
    yield from hardware_notes(report)
    if count := len(report.unknown):
        what = f"{count} kernels or loops" if count > 1 else "One kernel or loop"
        yield f"{what} could not be counted, so FLOPs, bytes and times are lower bounds."
    if report.source == "formula" and pipeline.stages > 1 and pipeline.schedule != "gpipe":
        yield (
            f"{pipeline.schedule} is not an SPMD program: its bubble and its activations in flight are priced "
            "from the cost of one stage. The bubble includes waiting for the slowest stage, such as that with the head."
        )
    if report.layout and zero_note(report.layout):
        yield zero_note(report.layout)
    if report.source in ("host", "cuda") and job and stack != "jax" and not report.ledger.own_program:
        yield f"Counts and memory are those of the JAX program, priced at {stack}'s rates."
    if job and job.not_compiled:
        yield f"These counts are from formulas alone: {job.not_compiled}."
    if job and 0 < job.model.positions < job.seq_len:
        yield f"The model has learned only {job.model.positions:,} positions, fewer than a sequence."
    if job and job.model.moe_layers and job.capacity_factor < 1:
        yield f"The experts drop at least {1 - job.capacity_factor:.0%} of the tokens routed to them."
    if spilled := report.memory.get(SPILLED):
        chip = report.cluster.words.chip
        yield f"Host memory is full, so {show_bytes(spilled)} of what is offloaded stays on the {chip}."


# A report as JSON, and the keys that every document of reports starts with.


LISTED_KERNELS = 40


def document(report: Report) -> Json:
    """Returns the JSON of one report. Dataclasses and tuples in it become objects and lists as it is written."""
    return {
        "layout": report.layout and report.layout.to_dict(),
        "source": report.source,
        "priced_on": {"cluster": report.cluster.name, "stack": report.price.stack.name, "ideal": report.price.ideal},
        "mesh": report.mesh,
        "gpus": report.gpus,
        "gpus_per_domain": report.gpus_per_domain,
        "physical_axes": report.price.network.placement.physical_axes() or None,
        "flops": report.flops,
        "hbm_bytes": report.hbm_bytes,
        "memory_bytes": report.memory_bytes,
        "memory": report.memory,
        "capacity_bytes": round(report.capacity_bytes),
        "missing_bytes": report.missing_bytes,
        "host_memory_bytes": report.host_memory_bytes,
        "host_transfer_s": float(sum(report.transfers_s.values())),
        "fits": report.fits,
        "fit": report.fit,
        "step_time_s": report.step_time_s,
        "step_time_range_s": report.step_time_range_s,
        "step_time_range_basis": range_basis(report) or None,
        "full_overlap_s": report.full_overlap_s,
        "no_overlap_s": report.no_overlap_s,
        "time_s": report.time_s,
        "exposed_by_axis_s": report.exposed_by_axis_s,
        "phases": {phase: times._asdict() for phase, times in report.phases.items()},
        "mfu": report.mfu,
        "tokens_per_s": report.tokens_per_s,
        "bound": report.bound,
        "bound_axis": report.bound_axis,
        "waits_on": report.waits_on,
        "networks": report.network_loads,
        "collectives": report.collective_costs,
        "kernels": report.kernel_costs[:LISTED_KERNELS],
        "findings": report.findings,
        "unknown": report.unknown,
        "lower_bound": report.lower_bound,
        "notes": list(notes(report)),
    }


def cluster_document(cluster: Cluster, stack: str, ideal: bool, operands: str = "bf16") -> Json:
    """Returns the keys that every document starts with. Its model and job are null until a caller gives them.

    `operands` is the dtype of the matmuls' operands, which sets the peak FLOP/s.
    """
    gpu = cluster.gpu
    networks = [{"name": level.name, "gpus": level.gpus, "bytes_per_s": level.bytes_per_s} for level in cluster.levels]
    return {
        "format": FORMAT,
        "model": None,
        "job": None,
        "cluster": cluster.to_dict(),
        "ceilings": {
            "flops_per_s": gpu.matmul_flops(operands),
            "hbm_bytes_per_s": gpu.hbm_bytes_per_s,
            "memory_bytes": gpu.memory_bytes,
            "networks": networks,
        },
        "stack": stack,
        "ideal": ideal,
    }


def model_document(model: Model) -> Json:
    """Returns a model's name and size."""
    return {"name": model.name, "params": model.params, "active_params": model.active_params}


# A report's collectives and kernels as tables.


PHASES = {"forward": "fwd", "recompute": "remat", "backward": "bwd", "optimizer": "opt"}
SEARCHED_ROWS = 20  # a longer table gets a search box

Cost = TypeVar("Cost", CollectiveCost, KernelCost)
Key = TypeVar("Key")


def _grouped(costs: Iterable[Cost], key: Callable[[Cost], Key]) -> dict[Key, list[Cost]]:
    """The costliest group comes first."""
    groups: dict[Key, list[Cost]] = {}
    for cost in costs:
        groups.setdefault(key(cost), []).append(cost)
    return dict(sorted(groups.items(), key=lambda item: -sum(cost.time_s for cost in item[1])))


def _runs(count: float) -> Number:
    return Number(f"{count:,.0f}" if count >= 100 else f"{count:.3g}", count)


def _size(collectives: Sequence[CollectiveCost]) -> Number:
    """Collectives of several sizes show their range, since their mean is the size of none of them."""
    least, most = (extreme(collective.bytes for collective in collectives) for extreme in (min, max))
    (low, low_unit), (high, unit) = show_bytes(least).split(), show_bytes(most).split()
    start = f"{low} {low_unit}–" if low_unit != unit else (f"{low}–" if low != high else "")
    return Number(f"{start}{high} {unit}", most)


def _totals(collectives: Sequence[CollectiveCost]) -> list[Number]:
    return [
        _runs(sum(collective.count for collective in collectives)),
        number(sum(collective.time_s for collective in collectives), show_seconds),
        number(sum(collective.exposed_s for collective in collectives), show_seconds),
    ]


def collectives_table(report: Report, limit: int) -> Table:
    """Returns, under each mesh axis, a row for the collectives of one kind, dtype and source, up to `limit` rows."""

    def alike(collective: CollectiveCost) -> tuple[str, ...]:
        # The built-in step's work has telling names. In a user's program, the line says more.
        source = collective.name if report.layout else PurePath(collective.where).name
        return collective.kind.removeprefix("collective-"), collective.dtype, source, *collective.axes

    listed = set(list(_grouped(report.collective_costs, alike))[:limit])
    rows: list[Sequence[Cell]] = []
    tones: dict[int, Tone] = {}
    for axes, along in _grouped(report.collective_costs, lambda collective: "+".join(collective.axes)).items():
        networks = " and ".join(dict.fromkeys(collective.network for collective in along))
        span = f"{max(collective.group_size for collective in along):,} {report.cluster.words.chip}s, on {networks}"
        tones[len(rows)] = "strong"
        rows.append([axes, "", "", "", *_totals(along), span])
        groups = _grouped(along, alike)
        for key in filter(listed.__contains__, groups):
            (kind, dtype, source, *_), group = key, groups[key]
            phases = "+".join(
                short for phase, short in PHASES.items() if any(collective.phase == phase for collective in group)
            )
            rows.append([f"  {kind}", phases, dtype, _size(group), *_totals(group), source])
        if rest := [collective for key, group in groups.items() if key not in listed for collective in group]:
            rows.append([f"  {len(groups.keys() - listed)} more", "", "", _size(rest), *_totals(rest)])
    return Table(
        title="Collectives in a step",
        caption="“each” is the full buffer of one run. Times are over all runs.",
        columns=[
            Column("axes and kind", widest=24),
            "phase",
            "dtype",
            "each",
            "runs",
            "time",
            "exposed",
            Column("source", wraps=True),
        ],
        rows=rows,
        tones=tones,
        search_hint="Search, as in: all-gather bwd" if len(rows) > SEARCHED_ROWS else "",
    )


def kernels_table(report: Report, limit: int) -> Table:
    """Returns the `limit` costliest kernels. Those that differ only in the number that ends their names share a row."""

    def alike(kernel: KernelCost) -> tuple[str, str, str]:
        place = "" if report.layout else PurePath(kernel.where).name
        shape = kernel.shape or ()
        sizes = shape[1:] if shape and shape[0] == 1 else shape
        return (
            " ".join(filter(None, [kernel_name(kernel.name), place])),
            PHASES[kernel.phase],
            "×".join(map(str, sizes)),
        )

    def row(key: tuple[str, ...], kernels: list[KernelCost]) -> list[Cell]:
        time_s = sum(kernel.time_s for kernel in kernels)
        return [
            *key,
            _runs(sum(kernel.count for kernel in kernels)),
            number(sum(kernel.flops for kernel in kernels), show_flops),
            number(sum(kernel.bytes for kernel in kernels), show_bytes),
            number(time_s, show_seconds),
            number(time_s / report.step_time_s, "{:.0%}".format),
            kernels[0].bound,
        ]

    names: list[str | Column] = [Column("kernel", wraps=True), "phase", Column("shape", right=True)]
    work = [Column("FLOPs", extra=True), Column("HBM traffic", extra=True)]
    return Table(
        title="Costliest kernels",
        columns=[*names, "runs", *work, "time", "share", "bound"],
        rows=[row(*group) for group in list(_grouped(report.kernel_costs, alike).items())[:limit]],
    )


# One report in full: its figures, traffic, kernels and findings.


MOST_COLLECTIVES, MOST_KERNELS = 300, 40  # rows on a report's own page
KERNELS_IN_A_DETAIL = 12
LARGE_BUBBLE = 0.25  # of a step
NEGLIGIBLE = 1e-12
COUNTED_BY = {
    "formula": "from formulas, not compiled",
    "host": "compiled by XLA's partitioner on the host, with a model of GPU fusion",
    "cuda": "compiled by XLA's GPU compiler",
    "file": "read from HLO text",
}


def blocks(report: Report, collectives: int, kernels: int, charts: Sequence[Chart] | None = None) -> list[Block]:
    """Returns the blocks of a report, with at most so many rows of collectives and of kernels.

    With `charts`, they are for a page, which also draws the mesh and has the findings before the pictures.
    """
    tables = [collectives_table(report, collectives)] if report.collective_costs else []
    tables += [kernels_table(report, kernels)] if report.kernel_costs and report.step_time_s else []
    tables += [_not_counted(report)] if report.unknown else []
    figures: list[Block] = [
        summary(report),
        remarks([*notes(report), *filter(None, [range_basis(report)])], attached=True),
    ]
    if charts is None:
        return [*figures, *tables, findings(report)]
    return [findings(report), *figures, *charts, mesh_picture(report), *tables]


def detail(name: str, report: Report, before: Sequence[Block] = ()) -> Detail:
    """Returns what a page of several reports shows of one, once the reader has chosen it."""
    from .report_charts import traffic_charts

    shown = blocks(report, MOST_COLLECTIVES, KERNELS_IN_A_DETAIL, traffic_charts(report))
    return Detail(name=name, stats=stats(report), blocks=[*before, *shown])


def likely(report: Report) -> str:
    """Writes the range of the step time. Ideal hardware and a lower bound have none, and the text is empty."""
    low_s, high_s = report.step_time_range_s
    return (
        f"likely {show_seconds(low_s)} to {show_seconds(high_s)}" if high_s > low_s and not report.lower_bound else ""
    )


def range_basis(report: Report) -> str:
    """Says what evidence the likely range rests on. The text is empty if there is no such range."""
    return report.time_range.basis if likely(report) else ""


def fit(report: Report) -> str:
    """Says how much memory a step takes, and whether that fits."""
    return f"{show_bytes(report.memory_bytes)} {_of_capacity(report)}"


def _of_capacity(report: Report) -> str:
    verdict = "fits" if report.fits else f"does not fit, {show_bytes(report.missing_bytes)} missing"
    verdict += ", but that is too tight to be sure" if report.fit == "tight" else ""
    return f"of {show_bytes(report.capacity_bytes)} usable: {verdict}"


def _tokens(report: Report) -> str:
    return f"{show_count(report.tokens_per_s)} tokens/s" if report.tokens_per_s else ""


def stats(report: Report) -> list[Stat]:
    """Returns a report's four headline figures."""
    return [
        Stat("Step time", ("≥ " if report.lower_bound else "") + show_seconds(report.step_time_s), likely(report)),
        Stat("MFU", percent(report.mfu), _tokens(report)),
        Stat("Memory", show_bytes(report.memory_bytes), _of_capacity(report)),
        Stat("Bound by", report.bound, regime(report).removeprefix(f"{report.bound}-bound").strip(", ")),
    ]


def summary(report: Report) -> Fields:
    """Returns a report's figures, a line for each topic."""
    at_least = "at least " if report.lower_bound else ""
    time = show_seconds(report.step_time_s) + (f" ({likely(report)})" if likely(report) else "")
    full_overlap, no_overlap = show_seconds(report.full_overlap_s), show_seconds(report.no_overlap_s)
    bubble = report.time_s["bubble"] / report.step_time_s if report.step_time_s else 0
    idle = f", but idle in the pipeline bubble for {bubble:.0%} of it" if bubble >= LARGE_BUBBLE else ""
    flops = _amounts(report.flops, show_flops) or "0 FLOP"
    values = {
        "Layout" if report.layout else "Mesh": report.name,
        "Cluster": hardware_text(report.gpus, report.cluster),
        "Placed": placement_text(report),
        "Counts": COUNTED_BY[report.source],
        "Step time": f"{at_least}{time}, {regime(report)}{idle}",
        "Bounds": f"{full_overlap} with full overlap, {no_overlap} with none",
        "Spent on": _amounts(report.time_s, show_seconds),
        "Exposed": _amounts(report.exposed_by_axis_s, show_seconds),
        "MFU": ", ".join(filter(None, [percent(report.mfu), _tokens(report)])),
        f"Per {report.cluster.words.chip}": f"{at_least}{flops}; {show_bytes(report.hbm_bytes)} of HBM traffic",
        "Memory": fit(report),
        "Held as": _amounts(report.memory, show_bytes),
        "On host": show_bytes(report.host_memory_bytes) if report.host_memory_bytes else "",
        "Host link": _amounts(report.transfers_s, show_seconds),
    }
    return Fields(values=values)


def _amounts(amounts: Mapping[str, float], show: Callable[[float], str]) -> str:
    return ", ".join(f"{name} {show(amount)}" for name, amount in amounts.items() if amount > NEGLIGIBLE)


def findings(report: Report) -> Notes:
    """Returns a report's findings, costliest first."""
    unseen = "Compile this layout to see what the compiler does with it." if report.source == "formula" else ""
    notes = [Note(finding.kind, finding.message, finding.where) for finding in report.findings]
    return Notes(title="Findings" if notes else "No findings.", caption=unseen, notes=notes)


def _not_counted(report: Report) -> Table:
    rows = dict.fromkeys((unknown.kind, unknown.name, unknown.where) for unknown in report.unknown)
    return Table(
        title="Not counted", columns=[Column(name, wraps=True) for name in ("what", "name", "source")], rows=list(rows)
    )


COLUMNS = ("kind", "axes", "group_size", "dtype", "bytes", "count", "time_s", "where")


def rows(report: Report) -> list[Json]:
    """Returns a row for each collective."""
    return report.collectives()


def view(
    report: Report,
    full: bool,
    *,
    title: str = "",
    subtitle: str = "",
    before: Sequence[Block] = (),
    after: Sequence[Block] = (),
    collectives: int = 20,
    kernels: int = 10,
) -> View:
    """Describes a report between two lists of blocks. Unless it is `full`, it lists only so many rows of each kind."""
    charts = _charts(report) if full else None
    if full:
        collectives, kernels = MOST_COLLECTIVES, MOST_KERNELS
    return View(
        command="explain",
        title=title or f"A program on {hardware_text(report.gpus, report.cluster)}",
        subtitle=subtitle,
        answer=[_verdict(report)],
        stats=stats(report),
        blocks=[*before, *blocks(report, collectives, kernels, charts), *after],
        figure=charts or (),
    )


def _charts(report: Report) -> list[Chart]:
    from .report_charts import kernels_roofline, memory_split, time_split, traffic_charts

    splits = [time_split([report], [""]), memory_split([report], [""])]
    return [*splits, *traffic_charts(report), kernels_roofline(report)]


def _verdict(report: Report) -> str:
    seconds = ("at least " if report.lower_bound else "") + show_seconds(report.step_time_s)
    fits = (
        "fits"
        if report.fits
        else f"does not fit: {show_bytes(report.missing_bytes)} is missing on each {report.cluster.words.chip}"
    )
    return f"A step takes {seconds}, is {regime(report)}, and {fits}."
