"""The report of a whole step, from the reports of the programs that it runs one after another."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from meshlens.roofline.findings.checks import regrouped
from meshlens.roofline.ledger import Groups, Kernel, Ledger, Listed, Pipeline, Strided, Transfer
from meshlens.roofline.pricing.step import PhaseTimes, Price
from meshlens.roofline.report import Report
from meshlens.roofline.target import Target
from meshlens.sharding.capture.records import Captured, Held, StepPart, Streamed

HELD = "held by the script"  # the part of memory that the program at the peak does not take as arguments


class PricedPart(NamedTuple):
    """One of a step's programs, with the report of one call of it."""

    part: StepPart
    report: Report

    @property
    def time_s(self) -> float:
        """Its seconds over all its calls in a step."""
        return self.part.calls * self.report.step_time_s

    @property
    def held_bytes(self) -> int:
        """The bytes that the script holds beside it."""
        return sum(held.bytes for held in self.part.held)


def _sum_of(name: str) -> Any:
    return cached_property(lambda self: sum(calls * getattr(price, name) for price, calls in self.programs))


@dataclass(frozen=True)
class SequencePrice(Price):
    """Programs that run one after another, so that nothing of one overlaps with another and their times add up.

    The ledger holds the entries of all of them, in their order.
    """

    programs: tuple[tuple[Price, int], ...] = ()  # each with its calls

    step_time_s = _sum_of("step_time_s")
    full_overlap_s = _sum_of("full_overlap_s")
    no_overlap_s = _sum_of("no_overlap_s")
    offload_s = _sum_of("offload_s")

    @cached_property
    def breakdown(self) -> dict[str, float]:
        """The step's seconds by cause."""
        causes = self.programs[0][0].breakdown
        return {cause: sum(calls * price.breakdown[cause] for price, calls in self.programs) for cause in causes}

    @cached_property
    def phases(self) -> dict[str, PhaseTimes]:
        """What the kernels and the network each need in each phase."""
        return {
            phase: PhaseTimes(
                sum(calls * price.phases[phase].kernels_s for price, calls in self.programs),
                sum(calls * price.phases[phase].network_s for price, calls in self.programs),
            )
            for phase in self.programs[0][0].phases
        }

    @cached_property
    def collective_s(self) -> list[Any]:
        """The seconds of one run of each collective, on its own program's mesh."""
        return [seconds for price, _ in self.programs for seconds in price.collective_s]

    @cached_property
    def exposed_s(self) -> list[float]:
        """The seconds that each collective adds to the step."""
        return [calls * seconds for price, calls in self.programs for seconds in price.exposed_s]


@dataclass(frozen=True, repr=False)
class StepReport(Report):
    """The report of a script's step, which may know its batch."""

    tokens: int | None = None  # in a step, over all devices

    @property
    def tokens_per_s(self) -> float | None:
        """The tokens that all the devices together train on in a second."""
        return self.tokens / self.step_time_s if self.tokens and self.step_time_s else None


def main_part(parts: Sequence[PricedPart]) -> PricedPart:
    """Returns the costliest program with a backward pass, or else the costliest jitted one."""
    return max(parts, key=lambda priced: (priced.part.captured.learns, not priced.part.captured.eager, priced.time_s))


def peak_part(parts: Sequence[PricedPart]) -> PricedPart:
    """Returns the program during which a device holds most."""
    return max(parts, key=lambda priced: priced.report.memory_bytes + priced.held_bytes)


def whole_step(parts: Sequence[PricedPart], target: Target, tokens: int | None) -> StepReport:
    """Returns the report of a step: the sum of its programs' times, and the peak of memory over them."""
    main, peak = main_part(parts), peak_part(parts)
    memory = peak.report.ledger.memory | ({HELD: peak.held_bytes} if peak.held_bytes else {})
    if len(parts) == 1 and main.part.calls == 1:
        report = target.report(replace(main.report.ledger, memory=memory)) if peak.held_bytes else main.report
        return StepReport(**_values(report), tokens=tokens)

    def repeated(entries: str) -> tuple[Any, ...]:
        pairs = ((entry, part.calls) for part, report in parts for entry in getattr(report.ledger, entries))
        return tuple(entry.changed(count=entry.count * calls) for entry, calls in pairs)

    def distinct(entries: str) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(entry for _, report in parts for entry in getattr(report.ledger, entries)))

    ledger = replace(
        main.report.ledger,
        kernels=repeated("kernels"),
        collectives=repeated("collectives"),
        transfers=repeated("transfers"),
        memory=memory,
        host_bytes=max(report.ledger.host_bytes for _, report in parts),
        peak=peak.report.ledger.peak,
        pipeline=Pipeline(),
        unknown=distinct("unknown"),
        notes=distinct("notes"),
    )
    programs = tuple((report.price, part.calls) for part, report in parts)
    price = SequencePrice(**_values(main.report.price, ledger=ledger), programs=programs)
    findings = {
        replace(finding, cost_s=finding.cost_s * part.calls): None
        for part, report in parts
        for finding in report.findings
    }
    costliest = tuple(sorted(findings, key=lambda finding: -finding.cost_s))
    return StepReport(**_values(main.report, price=price, findings=costliest), tokens=tokens)


def held_at_peak(parts: Sequence[PricedPart]) -> list[Held]:
    """Returns all that a device holds at the step's peak, largest first: the script's arrays and the program's."""
    peak = peak_part(parts)
    captured, ledger = peak.part.captured, peak.report.ledger
    rest, own = dict(ledger.memory), []
    for holding in ledger.peak:  # the largest, from our own reading, which may come to more than XLA's total
        if size := min(holding.bytes, rest.get(holding.part, 0)):
            own.append(Held(holding.name, holding.where or captured.where, round(size)))
            rest[holding.part] -= size
    other = "other " if own else ""
    own += [Held(f"{other}{part} of {captured.function}", captured.where, round(size)) for part, size in rest.items()]
    return sorted((held for held in (*peak.part.held, *own) if held.bytes), key=lambda held: -held.bytes)


def _values(instance: Any, **changes: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)} | changes


def streamed_ledger(captured: Captured, work: Streamed) -> Ledger:
    """Returns the ledger of one kernel that reads its arguments and writes its results once, or of one host copy."""
    entry: dict[str, Any] = {"name": captured.function, "where": captured.where, "phase": "optimizer", "part": "step"}
    return Ledger(
        source="host",
        mesh=dict(work.mesh),
        kernels=() if work.host_bytes else (Kernel(**entry, bytes=work.argument_bytes + work.result_bytes),),
        transfers=(Transfer(**entry, bytes=work.host_bytes),) if work.host_bytes else (),
        memory={
            "arguments": work.argument_bytes,
            "outputs": max(work.result_bytes - work.donated_bytes, 0),
            "temporaries": 0,
        },
    )


def on_its_devices(ledger: Ledger, device_order: tuple[int, ...], switched: bool) -> tuple[Ledger, bool]:
    """Returns the ledger with its collectives among the devices that the script's mesh really lists, and if it could.

    A program numbers its devices row by row along its mesh. Most other orders are that of its axes in another order.
    Any order can be priced on a switched network, but not on a torus.
    """
    if not device_order:
        return ledger, True
    old = {axis: int(size) for axis, size in ledger.mesh.items()}
    numbers = np.reshape(device_order, tuple(old.values()))
    if order := _axis_order(numbers):
        new = {axis: old[axis] for axis in (list(old)[index] for index in order)}
        moved = [entry.changed(groups=regrouped(entry.groups, old, new)) for entry in ledger.collectives]
        return replace(ledger, mesh=dict(new), collectives=tuple(moved)), True
    if not switched:
        return ledger, False
    listed = {groups: _among(groups, numbers.ravel()) for groups in {entry.groups for entry in ledger.collectives}}
    moved = [entry.changed(groups=listed[entry.groups]) for entry in ledger.collectives]
    return replace(ledger, collectives=tuple(moved)), True


def _axis_order(numbers: np.ndarray) -> list[int] | None:
    """Returns the order of the axes, outermost first, that lists the devices by number, if there is one."""
    steps = [
        numbers.take(1, axis).flat[0] - numbers.flat[0] if size > 1 else 0 for axis, size in enumerate(numbers.shape)
    ]
    split = sorted((axis for axis, step in enumerate(steps) if step), key=lambda axis: -steps[axis])
    order = [split.pop(0) if step else axis for axis, step in enumerate(steps)]
    return order if np.all(np.diff(numbers.transpose(order).ravel()) > 0) else None


def _among(groups: Groups, numbers: np.ndarray) -> Listed:
    """Returns the groups with each position in the mesh replaced by the number of the device there."""
    if isinstance(groups, Strided):
        positions, members = np.arange(len(numbers)), np.zeros(1, int)
        for size, stride in groups.dims:
            positions = positions[positions // stride % size == 0]
            members = np.add.outer(members, np.arange(size) * stride).ravel()
        return Listed(tuple(map(tuple, numbers[np.add.outer(positions, members)].tolist())))
    return Listed(tuple(tuple(numbers[list(group)].tolist()) for group in groups.ids))
