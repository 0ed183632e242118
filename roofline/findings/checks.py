"""The checks that turn a priced report into findings: what is wasteful, where, at what cost, and what to change.

When a module is read, `sharding.findings` marks on its ledger the waste that its structure shows. `with_findings`
prices those marks on a cluster, and adds the findings that depend on the cluster.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..ledger import Collective, Groups, Kernel, Listed, Strided, Suspect, Work, strides
from ..pricing.communication import Network
from ..report import Finding, Report
from ..units import show_bytes, show_flops, show_seconds
from .saving import WORTH_TELLING, finding, named, saving_s

HEAVY = 0.05  # of the step, for a remedy that reshapes the program
MANY_RUNS = 16  # fewer than this from one line leave little to merge

Mesh = dict[str, int]
LARGE_SHARE = 0.01  # of a GPU's memory
MAX_OF_A_KIND = 5
MINOR_SHARE = 0.1  # of the costliest place's waste, below which another of its kind is left out
_CUDNN = 'jax.nn.dot_product_attention(..., implementation="cudnn") or another fused kernel'
_OTHER_ATTENTION = "a fused kernel, such as Pallas's splash attention on TPUs or Transformer Engine's on AMD's GPUs"
_TEXTS = {
    "involuntary-rematerialization": (
        "Involuntary full rematerialization: XLA found no direct way between two shardings of {detail}, so it gathers "
        "the array over {axes} ({bytes} a step) and slices it again.",
        "Move one mesh axis at a time, with a with_sharding_constraint between, or give both sides the same sharding.",
    ),
    "gather-then-slice": (
        "{detail} is gathered over {axes} ({bytes} a step) only to be sliced again.",
        "If each {chip}'s share is enough for the operation, put it in a shard_map; if not, shard a dimension that "
        "it does not work along.",
    ),
    "reduction-in-loop": (
        "An all-reduce over {axes} runs in each of a loop's {detail} iterations, and the loop only adds up the "
        "results: {bytes} a step, where once after the loop would be {left}.",
        "Accumulate each {chip}'s own sum, in a shard_map or under vmap(spmd_axis_name=...), and reduce after the "
        "loop.",
    ),
    "repeated-compute": (
        "Repeated compute: every {chip} along {axes} does the same {flops} a step, on replicated operands.",
        "Shard the batch or one of the weights along {axes}.",
    ),
    "resharded-activations": (
        "Activations are resharded in every layer: nothing holds them to the batch's sharding, so XLA leaves the "
        "weights split and sends the activations over {axes} ({bytes} a step).",
        "Constrain the embedding's result, and the residual stream in each layer: "
        "x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, {detail})).",
    ),
    "stored-scores": (
        "Attention holds its scores in memory, as {detail}, and moves {moved} a step for them.",
        "Call {attention}{freed}.",
    ),
    "dense-ragged-dot": (
        "This ragged dot runs as a dense one: XLA copies its rows for each of {detail} groups and multiplies the "
        "zeros too, {flops} a step.",
        "Call a grouped kernel, such as jax.experimental.pallas.ops.gpu.ragged_dot_mgpu.ragged_dot or Transformer "
        "Engine's grouped GEMM{freed}.",
    ),
}
# These are edits to a model's code. In the built-in step the job and the layout choose such things on purpose.
_FOR_USERS_CODE = ("resharded-activations", "stored-scores", "dense-ragged-dot")
__all__ = ["with_findings"]


# Findings about traffic that depend on the cluster.


def crossing_nodes(report: Report) -> Iterator[Finding]:
    """Finds heavy traffic that would span fewer nodes if one axis had another place in the mesh."""
    mesh, collectives, least_s = report.ledger.mesh, report.ledger.collectives, HEAVY * report.step_time_s
    experts = report.layout and report.layout.ep > 1  # their groups follow the order, so they would not be the same
    if experts or report.gpus <= report.cluster.domain or sum(report.price.exposed_s) <= least_s:
        return
    if not (others := _other_orders(mesh)):
        return
    pooled = _pooled(collectives)
    best = min(others, key=lambda other: sum(_times_s(report, pooled, other)))
    if sum(_times_s(report, pooled, best)) >= sum(_times_s(report, pooled, mesh)):
        return
    gains_s = np.subtract(_times_s(report, collectives, mesh), _times_s(report, collectives, best))
    moved = _rearranged(collectives, mesh, best)
    heaviest, network = int(np.argmax(gains_s)), _network(report, best)
    before, after = (
        report.price.network.spans(collectives[heaviest].groups)[1],
        network.spans(moved[heaviest].groups)[1],
    )
    if after < before and (cost_s := saving_s(report, mesh=best, collectives=moved)) >= least_s:
        axes, order = collectives[heaviest].axes, [axis for axis, size in best.items() if size > 1]
        sent = sum(collective.sent_bytes * collective.count for collective in collectives if collective.axes == axes)
        problem = (
            f"Heavy traffic on {named(axes)} ({show_bytes(sent)} a step) crosses nodes: its groups span {before:.0f}, "
            f"and in another order of the mesh they would {'stay in one' if after == 1 else f'span {after:.0f}'}."
        )
        remedy = f"Set order={'+'.join(order)}." if report.layout else f"Order the mesh's axes ({', '.join(order)})."
        where = "" if report.layout else collectives[heaviest].where  # the built-in step is not the user's to change
        yield finding(report, "axis-order", problem, remedy, where=where, axes=axes, cost_s=cost_s)


def _other_orders(mesh: Mesh) -> list[Mesh]:
    axes, orders = [axis for axis, size in mesh.items() if size > 1], {}
    for axis, place in itertools.product(axes, range(len(axes))):
        rest = [other for other in axes if other != axis]
        order = (*rest[:place], axis, *rest[place:])
        orders[order] = {axis: mesh[axis] for axis in (*(name for name in mesh if name not in axes), *order)}
    return [other for order, other in orders.items() if order != tuple(axes)]


def _network(report: Report, mesh: Mesh) -> Network:
    return Network(report.cluster, mesh, ideal=report.price.ideal, speed=report.price.stack.network)


def _pooled(collectives: tuple[Collective, ...]) -> tuple[Collective, ...]:
    """Time is linear in bytes and runs, so those of one kind and group take as long as one entry of their mean size."""
    pools: dict[tuple, list[Collective]] = defaultdict(list)
    for collective in collectives:
        pools[collective.kind, collective.groups, collective.copies].append(collective)
    sums = ((pool[0], sum(c.count for c in pool), sum(c.bytes * c.count for c in pool)) for pool in pools.values())
    return tuple(replace(first, count=runs, bytes=total / runs) for first, runs, total in sums if runs)


def _times_s(report: Report, collectives: tuple[Collective, ...], mesh: Mesh) -> list[float]:
    network = _network(report, mesh)
    return [
        network.time_s(collective) * collective.count
        for collective in _rearranged(collectives, report.ledger.mesh, mesh)
    ]


def _rearranged(collectives: tuple[Collective, ...], old: Mesh, new: Mesh) -> tuple[Collective, ...]:
    groups = {distinct: regrouped(distinct, old, new) for distinct in {collective.groups for collective in collectives}}
    return tuple(replace(collective, groups=groups[collective.groups]) for collective in collectives)


def regrouped(groups: Groups, old: Mesh, new: Mesh) -> Groups:
    """Returns the groups at the same positions of the mesh, with its axes in the order of `new` in place of `old`."""
    if isinstance(groups, Listed):
        ids = np.arange(np.prod(list(new.values()))).reshape(tuple(new.values()))
        renamed = ids.transpose([list(new).index(axis) for axis in old]).ravel()
        return Listed(tuple(tuple(renamed[list(group)].tolist()) for group in groups.ids))
    before, after, dims = strides(old), strides(new), []
    for (size, stride), axis in itertools.product(groups.dims, old):
        low, high = max(stride, before[axis]), min(stride * size, before[axis] * old[axis])
        if high > low:
            dims.append((high // low, after[axis] * (low // before[axis])))
    moved = Strided(tuple(dims))
    return moved if moved.size == groups.size else groups  # groups that cut across axes have no other order


def latency_bound(report: Report) -> Iterator[Finding]:
    """Finds the lines that run many collectives which wait longer than they send."""
    ledger, network = report.ledger, report.price.network
    sites: dict[tuple, list[Collective]] = defaultdict(list)
    for collective in ledger.collectives:
        rates = network.rates(collective)
        # The GPU compiler merges independent collectives of one block; only a scheduled module shows that.
        merged_later = collective.overlap == "async" and not ledger.scheduled and (collective.count <= 1 or report.job)
        if rates.latency_s > collective.bytes * rates.slowest and not (collective.suspect or merged_later):
            sites[collective.axes, collective.kind, collective.where or collective.name].append(collective)
    often = [
        collective for site in sites.values() if sum(one.count for one in site) >= MANY_RUNS for collective in site
    ]
    for axes in dict.fromkeys(collective.axes for collective in often):
        small = [collective for collective in often if collective.axes == axes]
        # As one run of the same bytes each: the same transfer, and one wait.
        merged = {
            id(collective): replace(collective, bytes=collective.bytes * collective.count, count=1)
            for collective in small
            if collective.count > 1
        }
        merged |= {
            id(collective): replace(collective, count=1 / MANY_RUNS) for collective in small if collective.count <= 1
        }
        cost_s = saving_s(
            report, collectives=tuple(merged.get(id(collective), collective) for collective in ledger.collectives)
        )
        if cost_s >= HEAVY * report.step_time_s:
            yield _latency_finding(report, small, cost_s)


def _latency_finding(report: Report, small: list[Collective], cost_s: float) -> Finding:
    most = max(small, key=lambda entry: entry.count)
    rates = report.price.network.rates(most)
    runs = sum(collective.count for collective in small)
    problem = (
        f"{runs:,.0f} collectives a step over {named(most.axes)} are latency-bound: each "
        f"{most.kind} of {show_bytes(most.bytes)} waits {show_seconds(rates.latency_s)} to move its data in "
        f"{show_seconds(most.bytes * rates.slowest)}."
    )
    remedy = "Send fewer and larger messages: a larger microbatch, arrays stacked into one, or a smaller axis."
    return finding(report, "latency-bound", problem, remedy, where=most.where, axes=most.axes, cost_s=cost_s)


def wide_traffic(report: Report) -> Iterator[Finding]:
    """Finds f32 traffic in a program whose matmuls are narrower. The built-in step's dtypes are left alone."""
    ledger, network = report.ledger, report.price.network
    products = [kernel for kernel in ledger.kernels if kernel.kind != "other"]
    narrow = [kernel for kernel in products if kernel.dtype.startswith(("bf16", "f16", "f8"))]
    narrow_flops, flops = (sum(kernel.flops * kernel.count for kernel in kernels) for kernels in (narrow, products))
    if report.job or narrow_flops <= flops / 2:
        return
    for axes in dict.fromkeys(collective.axes for collective in ledger.collectives):
        wide = [entry for entry in ledger.collectives if entry.axes == axes and entry.dtype == "f32"]
        spare_s = sum(entry.bytes * entry.count * network.rates(entry).slowest for entry in wide) / 2
        if wide and spare_s >= WORTH_TELLING * report.step_time_s:
            halved = {id(entry): replace(entry, bytes=entry.bytes / 2) for entry in wide}
            cost_s = saving_s(report, collectives=tuple(halved.get(id(entry), entry) for entry in ledger.collectives))
            most = max(wide, key=lambda entry: entry.bytes * entry.count)
            problem = (
                f"f32 traffic in a bf16 program: {show_bytes(sum(entry.bytes * entry.count for entry in wide))} a step "
                f"goes over {named(axes)} as f32, and the largest part is this {most.kind}."
            )
            remedy = "Cast to bf16 before it, or drop preferred_element_type, unless the sum needs the precision."
            yield finding(report, "f32-traffic", problem, remedy, where=most.where, axes=axes, cost_s=cost_s)


# Findings from the marks on a ledger.


def marked_waste(report: Report) -> Iterator[Finding]:
    """Yields a finding for each kind of marked waste at each line. The threshold is for a kind as a whole."""
    ledger, price = report.ledger, report.price
    sites: dict[str, dict[Any, list[Work]]] = defaultdict(lambda: defaultdict(list))
    busy_s: dict[Any, float] = defaultdict(float)
    for work, run_s in zip((*ledger.collectives, *ledger.kernels), (*price.collective_s, *price.kernel_s), strict=True):
        if (suspect := work.suspect) and not (report.job and suspect.kind in _FOR_USERS_CODE):
            by_line = suspect.kind in ("reduction-in-loop", "repeated-compute")
            site = suspect.kind, suspect.axes, suspect.detail, work.where if by_line else ""
            sites[suspect.kind][site].append(work)
            busy_s[site] += run_s * work.count * suspect.wasted
    for kind, found in sites.items():
        warned = kind == "involuntary-rematerialization"  # XLA's own warning is always explained
        if warned or sum(busy_s[site] for site in found) >= WORTH_TELLING * report.step_time_s:
            ranked = sorted(found, key=lambda site: -busy_s[site])
            worth = [site for site in ranked if warned or busy_s[site] >= MINOR_SHARE * busy_s[ranked[0]]]
            yield from (_priced(report, found[site]) for site in worth[:MAX_OF_A_KIND])


def _priced(report: Report, entries: list[Work]) -> Finding:
    suspect, chosen = _suspect(entries[0]), set(map(id, entries))
    traffic = [entry for entry in entries if isinstance(entry, Collective)]
    kernels = [entry for entry in entries if isinstance(entry, Kernel)]
    facts = {
        "detail": suspect.detail,
        "chip": report.cluster.words.chip,
        "attention": _CUDNN if report.cluster.gpu.compute_capability else _OTHER_ATTENTION,
        "axes": named(suspect.axes),
        "bytes": show_bytes(sum(collective.bytes * collective.count for collective in traffic)),
        "left": show_bytes(
            sum(collective.bytes * collective.count * (1 - _suspect(collective).wasted) for collective in traffic)
        ),
        "flops": show_flops(sum(kernel.flops * kernel.count for kernel in kernels)),
        "moved": show_bytes(sum(kernel.bytes * kernel.count for kernel in kernels)),
        "freed": f", which also frees {show_bytes(suspect.freed_bytes)}" if suspect.freed_bytes else "",
    }
    problem, remedy = (text.format(**facts) for text in _TEXTS[suspect.kind])
    everything = (*report.ledger.kernels, *report.ledger.collectives)
    mended = [new for work in everything for new in (_remedied(work) if id(work) in chosen else [work])]
    cost_s = saving_s(
        report,
        kernels=tuple(entry for entry in mended if isinstance(entry, Kernel)),
        collectives=tuple(entry for entry in mended if isinstance(entry, Collective)),
    )
    # Unless the mark names a line, it is that of the first traffic, or of the first kernel to be replaced.
    blamed = (*traffic, *(kernel for kernel in kernels if _suspect(kernel).instead), *kernels)
    where = suspect.where or next((entry.where for entry in blamed if entry.where), "")
    return finding(report, suspect.kind, problem, remedy, where=where, axes=suspect.axes, cost_s=cost_s)


def _remedied(work: Work) -> list[Work]:
    """What is left of a marked entry once the remedy is applied, and what then runs in its place."""
    suspect = _suspect(work)
    place: dict[str, Any] = {key: getattr(work, key) for key in ("count", "phase", "part", "region")}
    left = replace(work, count=work.count * (1 - suspect.wasted))
    return [left, *(replace(work, **place) for work in suspect.instead)]


def _suspect(work: Work) -> Suspect:
    assert work.suspect
    return work.suspect


def replicated_weights(report: Report) -> Iterator[Finding]:
    """Finds large arrays that many GPUs hold in full. Their cost is memory, not time."""
    if report.layout:
        yield from _replicated_state(report)
        return
    chip = report.cluster.words.chip
    for axes in dict.fromkeys(argument.axes for argument in report.ledger.replicated):
        arrays = sorted(
            (argument for argument in report.ledger.replicated if argument.axes == axes), key=lambda array: -array.bytes
        )
        held = sum(array.bytes for array in arrays)
        freed = held * (1 - 1 / math.prod(report.ledger.mesh[axis] for axis in axes))
        if freed >= LARGE_SHARE * report.cluster.gpu.memory_bytes:
            names = arrays[0].name + (f" and {len(arrays) - 1} more" if len(arrays) > 1 else "")
            message = (
                f"Large replicated arguments: every {chip} along {named(axes)} holds the same {show_bytes(held)} "
                f"({names}). It costs {show_bytes(freed)} of each {chip}'s memory. If they are weights or optimizer "
                f"state, shard them along {named(axes)} too, as FSDP does."
            )
            yield Finding("replicated-weights", message, arrays[0].where, axes)


def _replicated_state(report: Report) -> Iterator[Finding]:
    """A built-in layout replicates along dp by choice. That is a fault only when it does not fit."""
    assert report.layout
    state = report.memory.get("weights", 0) + report.memory.get("optimizer", 0)
    copies, chip = report.layout.dp, report.cluster.words.chip
    if report.layout.zero == 0 and 0 < report.missing_bytes <= (freed := state * (1 - 1 / copies)):
        message = (
            f"Large replicated weights: every {chip} along dp holds the same {show_bytes(state)} of weights and "
            f"optimizer state. It costs {show_bytes(freed)} of each {chip}'s memory, and "
            f"{show_bytes(report.missing_bytes)} is missing. Set zero=1, or move {chip}s from dp to fsdp."
        )
        yield Finding("replicated-weights", message, axes=("dp",))


CHECKS = (marked_waste, replicated_weights, crossing_nodes, latency_bound, wide_traffic)


def with_findings(report: Report) -> Report:
    """Returns the report with its findings, costliest first. Its ledger may come from any source."""
    findings = [finding for check in CHECKS for finding in check(report)]
    return replace(report, findings=tuple(sorted(findings, key=lambda finding: -finding.cost_s)))
