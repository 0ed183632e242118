"""A profile's programs with their measured times beside their prices, and the causes of the gap between the two."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from meshlens.render.progress import progress
from meshlens.render.words import kernel_name
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import PRESETS, load_cluster, preset_named
from meshlens.roofline.ledger import Kernel, Work
from meshlens.roofline.report import CollectiveCost, KernelCost, Report, collective_costs, kernel_costs, kernel_label
from meshlens.roofline.result import Result
from meshlens.roofline.target import Target
from meshlens.sharding.hlo import Declared, Module, Reading, read_module
from meshlens.sharding.profile.reading import Chip, profile_files, read_profile
from meshlens.sharding.profile.timing import MeasuredTiming, Spent

SHOWS_PROGRESS_BYTES = 20e6  # a smaller profile is read within a second or two
OWN_ROW = 0.02  # of the step: kernels whose gap is smaller are listed together, by kind
LONGEST_SCOPE = 40  # letters; outer scopes are dropped to fit
KINDS = {"matmul": "matmuls", "attention": "attention kernels", "other": "memory-bound kernels"}


@dataclass(frozen=True, kw_only=True)
class MeasuredKernel(KernelCost):
    """Kernels that are alike. `kind` is also `transfer` for copies to the host, and `unmatched` outside the ledger."""

    measured_s: float  # in a step, over all their runs
    instruction: str  # the HLO instruction that takes longest, as a profile viewer names it

    @property
    def title(self) -> str:
        """What it does and in which scope, as in `input_scatter_fusion in decoder/embed`."""
        what = self.kind if self.kind in ("matmul", "attention") else kernel_name(self.instruction)
        scope = kernel_name(self.name)
        while len(scope) > LONGEST_SCOPE and "/" in scope:
            scope = scope.partition("/")[2]
        return what if scope in (what, kernel_name(self.instruction)) else f"{what} in {scope}"


@dataclass(frozen=True, kw_only=True)
class MeasuredCollective(CollectiveCost):
    """One collective. The times are over all its runs in a step, and include waiting for the other devices."""

    measured_s: float  # as the profile lists it: on a TPU, only while the core starts it or waits for it
    measured_exposed_s: float  # while no kernel runs beside it
    in_flight_s: float  # from its start to its end


@dataclass(frozen=True)
class Cause:
    """One part of the gap between a measured step and its price.

    Attributes:
        kind: `kernel`, `kernels`, `unmatched`, `slow_collective`, `not_overlapped`, `not_traced`,
            `host_transfers`, `between_kernels`, `concurrent_kernels`, `stack`, `between_steps` or `other_programs`.
        name: What takes the time.
        peak_share: For a kernel, the share of the peak FLOP/s or HBM bandwidth, whichever bounds it, that it reaches.
    """

    kind: str
    name: str
    measured_s: float
    predicted_s: float = 0.0
    where: str = ""
    bound: str = ""
    peak_share: float | None = None

    @property
    def gap_s(self) -> float:
        """The seconds by which a step is slower than predicted for this cause."""
        return self.measured_s - self.predicted_s


@dataclass(frozen=True, repr=False, kw_only=True)
class MeasuredReport(Report):
    """The report of a profiled program. `step_time_s` is still the prediction."""

    function: str
    timing: MeasuredTiming

    @property
    def measured_step_time_s(self) -> float:
        """The mean seconds from a step's first kernel to its last."""
        return self.timing.step_s

    @cached_property
    def _unmatched(self) -> dict[str, Spent]:
        ledger = self.ledger
        entries = {entry.name for entry in (*ledger.kernels, *ledger.collectives, *ledger.transfers)}
        return {name: spent for name, spent in self.timing.spent.items() if name not in entries}

    @property
    def matched_share(self) -> float:
        """The share of the kernels' measured time that belongs to entries of the ledger."""
        total_s = sum(spent.running_s for spent in self.timing.spent.values())
        return 1 - sum(spent.running_s for spent in self._unmatched.values()) / total_s if total_s else 1.0

    @cached_property
    def _runs(self) -> dict[str, float]:
        """A computation that is called from several places has an entry for each, under one name."""
        counts: dict[str, float] = defaultdict(float)
        for entry in (*self.ledger.kernels, *self.ledger.collectives, *self.ledger.transfers):
            counts[entry.name] += float(entry.count)
        return counts

    def spent_on(self, entry: Work) -> Spent:
        """Returns the measured seconds in a step of a kernel, a collective or a transfer of the ledger."""
        share = entry.count / self._runs[entry.name]
        return Spent(*(share * seconds for seconds in self.timing.spent.get(entry.name, Spent())))

    @cached_property
    def kernel_costs(self) -> list[MeasuredKernel]:  # type: ignore[override]
        """Everything but the collectives, with the longest measured time first."""
        alike: dict[tuple, list[Kernel]] = defaultdict(list)
        for kernel in self.ledger.kernels:
            shape = kernel.shape and tuple(round(size) for size in kernel.shape)
            alike[kernel_label(kernel), kernel.kind, kernel.phase, kernel.dtype, kernel.where, shape].append(kernel)
        rows = []
        for cost in kernel_costs(self.price):
            kernels = alike[cost.name, cost.kind, cost.phase, cost.dtype, cost.where, cost.shape]
            seconds = [(self.spent_on(kernel).running_s, kernel.name) for kernel in kernels]
            measured_s = sum(running_s for running_s, _ in seconds)
            rows.append(MeasuredKernel(**vars(cost), measured_s=measured_s, instruction=max(seconds)[1]))
        return sorted([*rows, *self._outside_kernels()], key=lambda row: -row.measured_s)

    def _outside_kernels(self) -> Iterator[MeasuredKernel]:
        blank: dict[str, Any] = {"dtype": "", "shape": None, "bound": ""}
        moved = sum(transfer.bytes * transfer.count for transfer in self.ledger.transfers)
        for transfer in self.ledger.transfers:
            size = float(transfer.bytes * transfer.count)
            yield MeasuredKernel(
                **blank,
                name=transfer.name,
                kind="transfer",
                phase=transfer.phase,
                where=transfer.where,
                count=float(transfer.count),
                bytes=size,
                time_s=float(sum(self.transfers_s.values()) * size / moved),
                measured_s=self.spent_on(transfer).running_s,
                instruction=transfer.name,
            )
        for name, spent in self._unmatched.items():
            yield MeasuredKernel(
                **blank, name=name, kind="unmatched", phase="", where="", measured_s=spent.running_s, instruction=name
            )

    @cached_property
    def collective_costs(self) -> list[MeasuredCollective]:  # type: ignore[override]
        """Every collective with its price and its measured times, in the program's order."""
        pairs = zip(collective_costs(self.price), map(self.spent_on, self.ledger.collectives), strict=True)
        return [
            MeasuredCollective(
                **vars(cost),
                measured_s=spent.running_s,
                measured_exposed_s=spent.exposed_s,
                in_flight_s=spent.in_flight_s,
            )
            for cost, spent in pairs
        ]

    @cached_property
    def causes(self) -> list[Cause]:
        """The parts of `measured_step_time_s` − `step_time_s`, largest first. They add up to it."""
        timing = self.timing
        in_kernels = [self.spent_on(kernel) for kernel in self.ledger.kernels]
        concurrent_s = sum(spent.running_s - spent.exposed_s for spent in in_kernels)
        unmatched_s = sum(spent.exposed_s for spent in self._unmatched.values())
        transfers_s = sum(self.spent_on(transfer).exposed_s for transfer in self.ledger.transfers)
        waiting_s = timing.step_s - sum(spent.exposed_s for spent in timing.spent.values())
        causes = [
            *self._kernel_causes(),
            *self._collective_causes(),
            Cause("unmatched", "kernels that the ledger does not count", unmatched_s),
            Cause("host_transfers", "exposed copies to and from the host", transfers_s, self.time_s["offload"]),
            Cause("between_kernels", "idle between kernels", waiting_s),
            Cause("concurrent_kernels", "kernels that run side by side", -concurrent_s),
        ]
        rest_s = self.step_time_s - sum(cause.predicted_s for cause in causes)
        return ranked([*causes, Cause("stack", "the stack's own overhead", 0, rest_s)], timing.step_s)

    def _kernel_causes(self) -> Iterator[Cause]:
        by_source: dict[tuple[str, str, str], list[MeasuredKernel]] = defaultdict(list)
        for row in self.kernel_costs:
            if row.kind in KINDS:
                by_source[row.kind, row.name, row.where].append(row)
        rest: dict[str, list[MeasuredKernel]] = defaultdict(list)
        singled_out = set()
        for (kind, name, where), rows in by_source.items():
            measured_s, predicted_s = sum(row.measured_s for row in rows), sum(row.time_s for row in rows)
            if abs(measured_s - predicted_s) < OWN_ROW * self.timing.step_s:
                rest[kind] += rows
                continue
            singled_out.add(kind)
            ideal_s = self._ideal_s.get((kind, name, where), 0.0)
            share = ideal_s / measured_s if measured_s else None
            yield Cause("kernel", rows[0].title, measured_s, predicted_s, where, rows[0].bound, share)
        for kind, rows in rest.items():
            name = f"the other {KINDS[kind]}" if kind in singled_out else KINDS[kind]
            yield Cause("kernels", name, sum(row.measured_s for row in rows), sum(row.time_s for row in rows))

    @cached_property
    def _ideal_s(self) -> dict[tuple[str, str, str], float]:
        """The kernels' seconds at the chip's peak rates, by kind, name and source line."""
        seconds: dict[tuple[str, str, str], float] = defaultdict(float)
        for kernel, times in zip(self.ledger.kernels, replace(self.price, ideal=True).rooflines, strict=True):
            seconds[kernel.kind, kernel_label(kernel), kernel.where] += float(times.total_s * kernel.count)
        return seconds

    def _collective_causes(self) -> Iterator[Cause]:
        """Splits a collective's exposed time in two: what its predicted speed would have left exposed, and the rest."""
        alike: dict[str, list[MeasuredCollective]] = defaultdict(list)
        for row in self.collective_costs:
            alike[f"{row.kind} on {'+'.join(row.axes)}"].append(row)
        for name, rows in alike.items():
            if not any(row.in_flight_s for row in rows):
                yield Cause("not_traced", name, 0.0, sum(row.exposed_s for row in rows), rows[0].where)
                continue
            slow_s = [min(row.in_flight_s - row.time_s, row.measured_exposed_s) for row in rows]
            # One that beats its price gains only if it is exposed.
            slow_s = [
                seconds if seconds > 0 else max(seconds, min(row.measured_exposed_s - row.exposed_s, 0))
                for row, seconds in zip(rows, slow_s, strict=True)
            ]
            late_s = [row.measured_exposed_s - row.exposed_s - slow for row, slow in zip(rows, slow_s, strict=True)]
            # The predicted exposed time stands with the cause that explains more.
            exposed_s = sum(row.exposed_s for row in rows)
            mostly_slow = abs(sum(slow_s)) >= abs(sum(late_s))
            for kind, gaps_s, predicted_s in (
                ("slow_collective", slow_s, exposed_s if mostly_slow else 0.0),
                ("not_overlapped", late_s, 0.0 if mostly_slow else exposed_s),
            ):
                where = max(zip(map(abs, gaps_s), (row.where for row in rows), strict=True))[1]
                yield Cause(kind, name, predicted_s + sum(gaps_s), predicted_s, where)


def ranked(causes: list[Cause], step_s: float) -> list[Cause]:
    """Returns the causes that take any time, with the largest gap first."""
    felt = [cause for cause in causes if max(abs(cause.measured_s), abs(cause.predicted_s)) > 1e-6 * step_s]
    return sorted(felt, key=lambda cause: -abs(cause.gap_s))


@dataclass(frozen=True, repr=False)
class ProfileExplanation(Result):
    """What `meshlens.explain` returns for a profile.

    Attributes:
        reports: One for each program that ran, with the one that took the most time first.
        top: The rows of collectives and of kernels to list.
    """

    reports: list[MeasuredReport]
    file: str
    notes: tuple[str, ...] = ()
    top: int | None = None

    @property
    def report(self) -> MeasuredReport:
        """The costliest program, which is taken to be the step."""
        return self.reports[0]

    @property
    def period_s(self) -> float:
        """The seconds from the start of one step to the start of the next."""
        timing = self.report.timing
        return timing.step_s + timing.idle_s + timing.other_programs_s

    @property
    def causes(self) -> list[Cause]:
        """The parts of `period_s` less the step's price, largest first: the step's own, and the time between steps."""
        timing = self.report.timing
        between = [
            Cause("between_steps", "idle between steps", timing.idle_s),
            Cause("other_programs", "other programs between steps", timing.other_programs_s),
        ]
        return ranked([*self.report.causes, *between], timing.step_s)


def explain_profile(
    path: str,
    target_on: Callable[[str | None], Target],
    names_cluster: bool = False,
    mesh: dict[str, int] | None = None,
    declared: Declared | None = None,
) -> ProfileExplanation:
    """Reads a profile and prices each of its programs.

    Args:
        path: A profile's file or folder.
        target_on: Returns what to price on, given the preset of the profile's chip.
        names_cluster: Whether the user names the cluster, so that the chip needs no preset.
        mesh: Names for the axes of the programs that run on that many devices.
        declared: The costs of opaque kernels, and the counts of loops that end on data.
    """

    def count(module: Module) -> Reading:
        reading = read_module(module, declared=declared)
        if mesh and math.prod(mesh.values()) == math.prod(reading.ledger.mesh.values()):
            return read_module(module, mesh=mesh, declared=declared)
        return reading

    files = profile_files(path)
    large = sum(file.stat().st_size for file in files if file.is_file()) > SHOWS_PROGRESS_BYTES
    with progress(f"Reading {path}") if large else contextlib.nullcontext(lambda name, total: None) as on_device:
        profile = read_profile(files, count, on_device)
    notes, preset = list(profile.notes), _preset_of(profile.chip)
    chip = profile.chip.name or profile.chip.instruction_set or "a chip that it does not name"
    if not (preset or names_cluster):
        raise InputError(f"{path} is from {chip}, which has no preset. Give --cluster a preset or a TOML file.")
    target = target_on(preset)
    if preset and load_cluster(preset).by_device().gpu.name != target.cluster.gpu.name:
        notes.append(f"The profile is from {chip}, but the prices are those of {target.cluster.name}.")
    elif not (names_cluster or profile.chip.name):
        notes.append(f"The profile names only {chip}, so it is priced on {preset}. --cluster takes another.")
    reports = []
    for program in profile.programs:
        priced = target.report(program.ledger)
        usual = {field.name: getattr(priced, field.name) for field in fields(priced)}
        reports.append(MeasuredReport(**usual, function=program.function, timing=program.timing))
    if mesh and not any(report.mesh == mesh for report in reports):
        raise InputError(f"The step in {path} runs on {reports[0].gpus:,} devices. Make --mesh multiply to that.")
    return ProfileExplanation(reports, path, tuple(notes))


def _preset_of(chip: Chip) -> str | None:
    """A chip that has only an instruction set is the preset of that architecture with its cores and its memory."""
    if chip.name and (named := preset_named(chip.name)):
        return named
    if not (usual := preset_named(chip.instruction_set)):
        return None
    kin = {name: load_cluster(name).gpu for name in (usual, *PRESETS)}
    for name, gpu in kin.items():
        same_size = math.isclose(gpu.memory_bytes, chip.memory_bytes or gpu.memory_bytes, rel_tol=0.08)
        if gpu.architecture == kin[usual].architecture and same_size and chip.cores in (0, gpu.sms):
            return name
    return None
