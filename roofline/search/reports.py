"""The reports of many layouts at once. Pricing them as one grid and slicing it is several times faster than a loop."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from ..formulas.step import grid_ledger, on_its_own_axes, shared_groups
from ..ledger import Strided, Work
from ..report import Report
from ..target import Target
from ..workload.job import Job
from ..workload.layout import Layout

_NOT_ARRAYS = ("order", "tp_overlap")


def formula_reports(target: Target, job: Job, layouts: Sequence[Layout]) -> dict[Layout, Report]:
    """Returns each layout's report by the formulas, without findings."""

    def fixed(layout: Layout) -> tuple[Any, ...]:
        return tuple(getattr(layout, key) for key in _NOT_ARRAYS)

    reports: dict[Layout, Report] = {}
    for _, alike in groupby(sorted(layouts, key=fixed), fixed):
        reports |= _sliced(target, job, list(alike))
    return reports


def _sliced(target: Target, job: Job, layouts: list[Layout]) -> dict[Layout, Report]:
    keys = [field.name for field in fields(Layout) if field.name not in _NOT_ARRAYS]
    columns: dict[str, Any] = {key: np.array([getattr(layout, key) for layout in layouts]) for key in keys}
    grid, count = target.price(grid_ledger(job, replace(layouts[0], **columns), target.stack)), len(layouts)
    ledgers = _unstack(grid.ledger, count)
    rooflines, collectives_s = _unstack(tuple(grid.rooflines), count), _unstack(tuple(grid.collective_s), count)
    totals = _unstack({name: getattr(grid, name) for name in ("phases", "step_time_s", "host_bound")}, count)

    reports = {}
    for at, (layout, ledger) in enumerate(zip(layouts, ledgers, strict=True)):
        # A grid has every entry that some layout needs.
        kernels = [(kernel, times) for kernel, times in zip(ledger.kernels, rooflines[at], strict=True) if kernel.count]
        collectives = [
            (on_its_own_axes(collective, layout), seconds)
            for collective, seconds in zip(ledger.collectives, collectives_s[at], strict=True)
            if collective.count and collective.bytes and collective.groups.size > 1
        ]
        own = replace(
            ledger,
            kernels=tuple(kernel for kernel, _ in kernels),
            collectives=tuple(collective for collective, _ in collectives),
            transfers=tuple(transfer for transfer in ledger.transfers if transfer.count and transfer.bytes),
        )
        reports[layout] = report = target.report(own, job, layout, findings=False)
        vars(report.price).update(  # fills its cached properties
            rooflines=[times for _, times in kernels],
            collective_s=[seconds for _, seconds in collectives],
            **totals[at],
        )
    return reports


def _unstack(value: Any, count: int) -> list[Any]:
    """Returns `count` copies of a ledger or any part of one, each with its own element of every array."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.shape == (count,) else [value.item()] * count
    if isinstance(value, Work):
        varying = {name: _unstack(item, count) for name, item in vars(value).items() if _has_arrays(item)}
        rows = zip(*varying.values(), strict=True) if varying else [()] * count
        return [value.changed(**dict(zip(varying, row, strict=True))) for row in rows]
    if isinstance(value, Strided):
        return list(map(shared_groups, _unstack(value.dims, count)))
    if isinstance(value, tuple) and value:
        rows = zip(*(_unstack(item, count) for item in value), strict=True)
        return list(map(value._make, rows) if hasattr(value, "_make") else rows)
    if isinstance(value, dict):
        return [dict(zip(value, row, strict=True)) for row in _unstack(tuple(value.values()), count)]
    if is_dataclass(value):
        return [type(value)(**row) for row in _unstack(vars(value), count)]  # type: ignore[misc]
    return [value] * count


def _has_arrays(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | Strided) or (
        isinstance(value, tuple) and any(map(_has_arrays, value))
    )
