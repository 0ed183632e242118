"""The hardware's constants, from benchmarks of single kernels and collectives."""

import csv
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshlens.roofline.fitting import solve
from meshlens.roofline.hardware.cluster import PRESETS, Cluster, load_cluster
from meshlens.roofline.ledger import Collective, Kernel, Strided
from meshlens.roofline.pricing.communication import Network
from meshlens.roofline.pricing.kernels import roofline
from meshlens.roofline.workload.formats import FORMATS
from meshlens.sharding.hlo import load_text, parse_module, read_module

from .constants import OF_BENCHMARKS, SET_BY_HAND, Key, Tables, at_priors, priors_of, with_values
from .training import Under

PRIORS = priors_of(OF_BENCHMARKS)
LONG_S = 200e-6  # a step is made of kernels and messages at least this long, so shorter ones count for less
NOISE = 0.05

_preset = cache(load_cluster)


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
    nvidia = [name for name in PRESETS if _preset(name).gpu.compute_capability]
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
        yield Benchmark(_preset(row["gpu"]), tuple(work), flops / (float(row["tflops"]) * 1e12))


def collective_timings(path: Path) -> Iterator[Benchmark]:
    """Reads a table of nccl-tests results, with the columns gpu, gpus, op, network, bytes and time_us."""
    for row in _rows(path):
        cluster, gpus = _preset(row["gpu"]), int(row["gpus"])
        if "400 Gb/s per node" in row["network"]:
            cluster = cluster.changed("scale_out", gb_s=400 / 8 / cluster.domain)
        kind, groups = row["op"].replace("_", "-"), Strided(((gpus, 1),))
        work = Collective(name=kind, kind=kind, groups=groups, bytes=float(row["bytes"]))
        yield Benchmark(cluster, work, float(row["time_us"]) * 1e-6)


def profiled_timings(folder: Path) -> Iterator[Benchmark]:
    """Reads the memory-bound kernels of real steps, from dumps whose names start with `gpu_` and the GPU."""
    for times in sorted(folder.glob("gpu_*.times.csv")):
        cluster = load_cluster(next(name for name in PRESETS if name.startswith(times.name.split("_")[1])))
        with times.open(encoding="utf-8") as file:
            seconds = {row["op"]: float(row["us"]) * 1e-6 for row in csv.DictReader(file)}
        text, _ = load_text(times.with_name(times.name.replace("times.csv", "after.hlo")))
        kernels = [kernel for kernel in read_module(parse_module(text)).ledger.kernels if kernel.kind == "other"]
        # A step repeats the same few kernels in every layer; one of each size is evidence enough.
        distinct = {kernel.bytes: kernel for kernel in kernels if seconds.get(kernel.name)}
        yield from (Benchmark(cluster, (kernel,), seconds[kernel.name]) for kernel in distinct.values())


def log_errors(timings: list[Benchmark], tables: Tables) -> np.ndarray:
    """Returns log(predicted / measured) as (trials, benchmarks), under constants that may be columns of trials."""
    under = Under(tables)
    errors = (np.log(timing.predicted_s(under.cluster(timing.cluster)) / timing.seconds) for timing in timings)
    return np.concatenate(np.broadcast_arrays(*map(np.atleast_2d, errors)), axis=1)


def fit_benchmarks(folder: Path) -> Tables:
    """Returns the constants of kernels and networks that fit the benchmarks, with those of runs at their priors."""
    kinds = {
        "matmuls": list(matmul_timings(folder / "runs" / "matmul.csv")),
        "collectives": list(collective_timings(folder / "runs" / "collectives.csv")),
        "memory-bound kernels": list(profiled_timings(folder / "hlo")),
    }
    timings, base = [timing for kind in kinds.values() for timing in kind], at_priors(SET_BY_HAND)

    def errors_of(tried: dict[Key, np.ndarray]) -> np.ndarray:
        return log_errors(timings, with_values(base, tried))

    weights = np.array([[min(timing.seconds / LONG_S, 1) ** 0.5 for timing in timings]])
    found = solve(PRIORS, errors_of, weights, NOISE, rounds=8)
    tables = with_values(base, {key: column.item() for key, column in found.items()})
    for name, kind in kinds.items():
        print(f"{name}: median error {np.median(np.abs(np.expm1(log_errors(kind, tables)))):.1%} of {len(kind)}")
    return tables
