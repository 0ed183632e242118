"""Writes a cluster file from your own nccl-tests output, and from matmul and memory benchmarks on this machine's GPU.

Give the logs of any of all_reduce_perf, all_gather_perf, reduce_scatter_perf, alltoall_perf and sendrecv_perf, at best
run with `-b 8 -e 8G -f 2` on one node and on several. Then use the file as --cluster in any command.

Examples:
  meshlens calibrate logs/*.txt --output=ours.toml
  meshlens calibrate all_reduce.txt all_gather.txt --cluster=h200 --no_benchmarks
"""

import os
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from meshlens.options.call import OUTPUT, command
from meshlens.options.declaration import Options, argument, count, option, output, switch
from meshlens.render.files import save
from meshlens.render.progress import tell
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import Cluster

from .cluster import Calibration, Device, calibrate_cluster

MEASURED = "What to measure"


@dataclass(frozen=True, kw_only=True)
class CalibrateOptions(Options):
    """The options of `calibrate`."""

    logs: tuple[str, ...] = argument("Logs of nccl-tests, or folders of them", repeats=True)
    nccl: tuple[str, ...] = option(
        "FILE",
        "A log of nccl-tests, or a folder of them; the same as naming it in LOGS",
        repeats=True,
        section=MEASURED,
    )
    cluster: str | Cluster | None = option(
        "NAME",
        "The preset or TOML file to start from (default: the preset of the GPU that the logs or JAX name)",
        takes=Cluster,
        section=MEASURED,
    )
    gpus: int | None = count("GPUs in each test, for logs that have lost their '# Rank' lines", section=MEASURED)
    no_benchmarks: bool = switch("Fit the network alone, and do not start JAX", section=MEASURED)
    output: Path = output("The cluster file to write", default="cluster.toml", suffixes=(".toml",), section=OUTPUT)
    overwrite: bool = switch("Replace that file if it exists", section=OUTPUT)


@command(CalibrateOptions)
def calibrate(options: CalibrateOptions) -> Calibration:
    """Writes a cluster file from logs of nccl-tests, and from benchmarks of this machine's GPU.

    >>> ours = meshlens.calibrate("logs", no_benchmarks=True, output="ours.toml").cluster
    >>> meshlens.sweep(model="llama3-70b", gpus=256, cluster=ours)
    """
    if os.path.lexists(options.output) and not options.overwrite:
        raise InputError(f"{options.output} exists. Name another file with --output, or add --overwrite.")
    calibration = calibrate_cluster(
        [*options.logs, *options.nccl],
        options.output,
        cluster=options.cluster,
        gpus=options.gpus,
        measure=None if options.no_benchmarks else _measure,
    )
    save(options.output, tomli_w.dumps(calibration.file))
    return calibration


def _measure() -> Device:
    from .measure import measure_device

    tell("Timing matmuls and memory traffic...")
    return measure_device()
