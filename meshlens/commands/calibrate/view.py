"""Describes a `ClusterCalibration`: measured times beside fitted ones, and the file that was written."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import PurePath

import tomli_w

from meshlens.render.blocks import Answer, Block, Number, Table, Text, View, number, remarks
from meshlens.render.results import describe
from meshlens.roofline.result import FORMAT, Json
from meshlens.roofline.units import GB, show_bytes, show_seconds

from .cluster import ClusterCalibration, FittedCollective, FittedKernel
from .links import LARGE_BYTES
from .nccl import bus_factor

POOR_FIT = 0.15  # mean error on large messages
ROWS_A_TEST = 6


def rows(calibration: ClusterCalibration) -> list[Json]:
    """Returns a row for each size of each test, and for each benchmark of the device."""
    return [*map(asdict, calibration.collectives), *map(asdict, calibration.kernels)]


def document(calibration: ClusterCalibration) -> Json:
    """Returns the file, the whole cluster that it describes, and the measurements."""
    device = calibration.device
    return {
        "format": FORMAT,
        "output": str(calibration.output),
        "file": calibration.file,
        "cluster": calibration.cluster.to_dict(),
        "collectives": calibration.collectives,
        "device": device and {"platform": device.platform, "name": device.name, "used": calibration.device_used},
        "kernels": calibration.kernels,
        "notes": _notes(calibration),
    }


def view(calibration: ClusterCalibration, full: bool) -> View:
    """Describes each test, and then the file. Only the `full` view has every size."""
    blocks: list[Block] = [_test_table(sizes, full) for sizes in _by_test(calibration.collectives)]
    blocks += [_kernel_table(calibration.kernels)] if calibration.kernels else []
    file = Text(title=str(calibration.output), lines=tomli_w.dumps(calibration.file).splitlines(), tone="code")
    return View(
        command="calibrate",
        title="Measured and fitted times",
        subtitle=calibration.file["source"],
        answer=[f"Use it with --cluster={calibration.output}"],
        blocks=[*blocks, file, remarks(_notes(calibration)), Answer(tone="plain")],
    )


def _by_test(collectives: Iterable[FittedCollective]) -> Iterator[list[FittedCollective]]:
    return (list(sizes) for _, sizes in groupby(collectives, lambda row: row.test))


def _mean_error(sizes: Sequence[FittedCollective], time: str) -> float:
    return sum(abs(getattr(row, time) / row.measured_s - 1) for row in sizes) / len(sizes)


def _notes(calibration: ClusterCalibration) -> list[str]:
    misfits = [
        f"{large[0].test}: the fit is off by {error:.0%} on this {large[0].kind}'s large messages. One rate a "
        "level has to serve every test; leave out those that your job does not resemble."
        for large in _by_test(row for row in calibration.collectives if row.bytes >= LARGE_BYTES)
        if (error := _mean_error(large, "fitted_s")) > POOR_FIT
    ]
    return [*calibration.notes, *misfits]


def _test_table(sizes: list[FittedCollective], full: bool) -> Table:
    first, stride = sizes[0], 1 if full else -(-len(sizes) // ROWS_A_TEST)
    bus_gb = bus_factor(first.kind, first.gpus) / GB
    cells = [
        [
            number(row.bytes, show_bytes),
            *(number(time_s, show_seconds) for time_s in (row.measured_s, row.fitted_s, row.base_s)),
            *(number(row.bytes * bus_gb / time_s, "{:,.1f}".format) for time_s in (row.measured_s, row.fitted_s)),
            number(row.error, "{:+.0%}".format),
        ]
        for row in reversed(sizes[::-stride])
    ]
    title = (
        f"{first.kind} on {first.gpus:,} GPUs ({PurePath(first.test).name}): mean error "
        f"{_mean_error(sizes, 'fitted_s'):.0%}, from {_mean_error(sizes, 'base_s'):.0%} before"
    )
    columns = ["size", "measured", "fitted", "before", "busbw GB/s", "fitted", "error"]
    return Table(title=title, columns=columns, rows=cells)


def _kernel_table(kernels: Sequence[FittedKernel]) -> Table:
    cells = [(kernel.test, _rate(kernel, kernel.measured_s), _rate(kernel, kernel.fitted_s)) for kernel in kernels]
    return Table(title=f"Benchmarks on {kernels[0].device}", columns=["kernel", "measured", "fitted"], rows=cells)


def _rate(kernel: FittedKernel, time_s: float | None) -> Number:
    if not time_s:
        return Number("not used", None)
    if kernel.kind == "matmul":
        return number(kernel.flops / time_s / 1e12, "{:.3g} TFLOP/s".format)
    return number(kernel.bytes / time_s / GB, "{:,.1f} GB/s".format)


describe(ClusterCalibration, view=view, document=document, rows=rows)
