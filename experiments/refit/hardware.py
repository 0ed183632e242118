"""The hardware's constants, from benchmarks of single kernels and collectives."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshlens.roofline.hardware.cluster import PRESETS, Cluster, build_cluster, load_cluster
from meshlens.roofline.ledger import Collective, Kernel, Strided
from meshlens.roofline.pricing.communication import Network
from meshlens.roofline.pricing.kernels import roofline
from meshlens.roofline.workload.formats import FORMATS

from .constants import OF_BENCHMARKS, priors_of
from .solver import Constants, constants, fit

PRIORS = priors_of(OF_BENCHMARKS)
LONG_S = 200e-6  # a step is made of kernels and messages at least this long, so shorter ones count for less
NOISE = 0.05


class Benchmark(NamedTuple):
    """Work that ran alone, and how long it took."""

    cluster: Cluster
    work: tuple[Kernel, ...] | Collective
    seconds: float

    def predicted_s(self, cluster: Cluster) -> Any:
        """Returns the seconds that the pricer gives this work on `cluster`."""
        if isinstance(self.work, Collective):
            return Network(cluster, {"all": self.work.groups.size}).time_s(self.work)
        return sum(roofline(kernel, cluster.gpu, None).total_s for kernel in self.work)


def _rows(path: Path) -> list[dict[str, str]]:
    """Other makers' chips have constants of their own."""
    nvidia = [name for name in PRESETS if load_cluster(name).gpu.compute_capability]
    with path.open(encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if row["gpu"] in nvidia]


def matmul_timings(path: Path) -> Iterator[Benchmark]:
    """Reads a table of matmul benchmarks, with the columns gpu, dtype, m, n, k, tflops and notes."""
    for row in _rows(path):
        if "ceiling" in row["notes"]:  # the best of thousands of shapes is not a typical one
            continue
        m, n, k = (int(row[size]) for size in "mnk")
        dtype, itemsize = (FORMATS["fp8"].dtype, 1) if row["dtype"] == "fp8" else ("bf16", 2)
        traffic, flops = itemsize * k * (m + n) + 2 * m * n, 2 * m * n * k
        work = [Kernel(name="matmul", kind="matmul", dtype=dtype, shape=(1, m, n, k), flops=flops, bytes=traffic)]
        if "quantisation" in row["notes"]:  # absolute values, their maximum, a scale and its inverse, and the cast
            work += [Kernel(name="cast", bytes=passes * m * k) for passes in (4, 2, 0, 0, 3)]
        yield Benchmark(load_cluster(row["gpu"]), tuple(work), flops / (float(row["tflops"]) * 1e12))


def collective_timings(path: Path) -> Iterator[Benchmark]:
    """Reads a table of nccl-tests results, with the columns gpu, gpus, op, network, bytes and time_us."""
    for row in _rows(path):
        cluster, gpus = load_cluster(row["gpu"]), int(row["gpus"])
        if "400 Gb/s per node" in row["network"]:
            cluster = cluster.changed("scale_out", gb_s=400 / 8 / cluster.domain)
        kind, groups = row["op"].replace("_", "-"), Strided(((gpus, 1),))
        work = Collective(name=kind, kind=kind, groups=groups, bytes=float(row["bytes"]))
        yield Benchmark(cluster, work, float(row["time_us"]) * 1e-6)


def log_errors(timings: list[Benchmark], fitted: Constants) -> list[Any]:
    """Returns the logarithm of each benchmark's predicted time over its measured one."""
    described = {str(timing.cluster.to_dict()): timing.cluster for timing in timings}
    clusters = {key: build_cluster(each.to_dict(), each.name, fitted) for key, each in described.items()}
    return [np.log(timing.predicted_s(clusters[str(timing.cluster.to_dict())]) / timing.seconds) for timing in timings]


def fit_hardware(timings: list[Benchmark], base: Constants) -> Constants:
    """Returns `base` with the constants of kernels and networks fitted to the benchmarks."""
    weights = np.array([[min(timing.seconds / LONG_S, 1) ** 0.5 for timing in timings]])
    offsets = fit(PRIORS, base, lambda tried: log_errors(timings, tried), weights, NOISE, rounds=12)
    return constants(PRIORS, offsets[0], base)
