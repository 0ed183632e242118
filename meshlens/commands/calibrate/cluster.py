"""Fits a cluster file to the user's nccl-tests logs and device benchmarks."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshlens.render.words import counted
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.chip import Gpu
from meshlens.roofline.hardware.cluster import PRESETS, Cluster, build_cluster, load_cluster
from meshlens.roofline.hardware.cluster_file import FORMAT
from meshlens.roofline.ledger import Kernel
from meshlens.roofline.pricing.kernels import roofline
from meshlens.roofline.result import Result
from meshlens.roofline.units import GB, Amount

from .links import domains, fit_network, minimum, predicted_s
from .nccl import Test, load_tests

_OTHER_PRODUCTS = {"pcie", "nvl", "super", "laptop"}  # a preset's name with one of these is another GPU


class BenchmarkTiming(NamedTuple):
    """A kernel that ran alone, and its seconds."""

    kernel: Kernel
    time_s: float


@dataclass(frozen=True)
class MeasuredDevice:
    """A JAX device with its benchmarks."""

    platform: str
    name: str
    memory_bytes: float
    timings: tuple[BenchmarkTiming, ...]
    compute_capability: str | None = None
    sms: int | None = None

    def stands_for(self, gpu: Gpu) -> bool:
        """Returns whether this device is `gpu`. A CPU's rates serve only a file that was written for that CPU."""
        return self.name == gpu.name if self.platform == "cpu" else is_gpu(self.name, gpu)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]*\d+|[a-z]+", name.lower()))


def is_gpu(name: str, gpu: Gpu) -> bool:
    """Returns whether a name that the driver gives, such as `NVIDIA A100-SXM4-80GB`, is that of `gpu`."""
    words, wanted = _words(name), _words(gpu.name)
    return bool(wanted) and wanted <= words and not (words - wanted) & _OTHER_PRODUCTS


def preset_for(name: str) -> str | None:
    """Returns the preset of the GPU that a driver calls `name`, or None if there is none."""
    return next((preset for preset in PRESETS if is_gpu(name, load_cluster(preset).gpu)), None)


def benchmark_s(kernel: Kernel, gpu: Gpu) -> Amount:
    """Returns the predicted seconds of one of our benchmarks.

    Back-to-back matmuls reach the power limit within milliseconds, so they run at the sustained clock. To take their
    rate for that of a cool GPU would count the throttling twice.
    """
    times = roofline(kernel, gpu, None)
    return np.maximum(times.compute_s / gpu.sustained, times.memory_s) + gpu.launch_s


def fit_gpu(device: MeasuredDevice, gpu: Gpu) -> dict[str, float]:
    """Returns the efficiencies of matmuls and of HBM, each from its two largest benchmarks. They can be above 1."""

    def efficiency(key: str, kind: str) -> float:
        timings = [timing for timing in device.timings if timing.kernel.kind == kind][-2:]

        def loss(value: Amount) -> Amount:
            tried = replace(gpu, **{key: value})
            return sum(np.log(benchmark_s(kernel, tried) / time_s) ** 2 for kernel, time_s in timings)

        return float(f"{minimum(loss, (1e-3, 30.0))[0]:.4g}")

    kinds = {"matmul_efficiency": "matmul", "hbm_efficiency": "other"}
    return {key: efficiency(key, kind) for key, kind in kinds.items()}


def gpu_changes(device: MeasuredDevice, cluster: Cluster) -> dict[str, float]:
    """Returns the keys of `[gpu]` that match the device. A rate above the stated peak raises the peak."""
    keys = fit_gpu(device, cluster.gpu)
    for key, peak in (("matmul_efficiency", "bf16_tflops"), ("hbm_efficiency", "hbm_gb_s")):
        if keys[key] > 1:
            keys |= {peak: float(f"{cluster.description['gpu'][peak] * keys[key]:.4g}"), key: 1.0}
    return keys


def describe_device(device: MeasuredDevice) -> dict[str, Any]:
    """Returns a whole cluster file for a device that no preset knows. Its best rates stand in for its peaks."""
    flops = max(kernel.flops / time_s for kernel, time_s in device.timings if kernel.kind == "matmul")
    kernel, time_s = [timing for timing in device.timings if timing.kernel.kind == "other"][-1]
    gpu: dict[str, Any] = {"name": device.name, "memory_gb": round(device.memory_bytes / GB, 1), "sms": device.sms or 1}
    gpu |= {
        "bf16_tflops": float(f"{max(flops / 1e12, 1e-3):.4g}"),
        "hbm_gb_s": float(f"{kernel.bytes / time_s / GB:.4g}"),
    }
    if re.fullmatch(r"\d+\.\d", device.compute_capability or ""):
        gpu["compute_capability"] = device.compute_capability
    return {"gpu": gpu, "scale_out": {"gb_s": 31}}


def read_logs(names: Sequence[str], gpus: int | None) -> tuple[list[Test], list[str]]:
    """Returns the tests in files and folders, and notes. Only a folder may hold files that are no logs."""
    named = [Path(os.path.expanduser(name)) for name in names]
    paths = (file for path in named for file in (sorted(path.glob("[!.]*")) if os.path.isdir(path) else [path]))
    tests: list[Test] = []
    notes: list[str] = []
    for path in dict.fromkeys(paths):
        try:
            found, remarks = load_tests(path, gpus)
        except InputError as error:
            if path in named:
                raise
            found, remarks = [], [f"Left out: {error}"]
        tests, notes = tests + found, notes + remarks
    if names and not tests:
        raise InputError(f"No test on two or more GPUs was found. {' '.join(notes[:3]) or 'The folder is empty.'}")
    return tests, notes


def base_cluster(name: str | Cluster | None, tests: Sequence[Test], notes: list[str]) -> Cluster | None:
    """Returns the cluster to start from: the named one, or else that of the logs' GPU. It may add to `notes`."""
    gpus = list(dict.fromkeys(gpu for test in tests for gpu in test.gpu_names))
    presets = {preset_for(gpu) for gpu in gpus}
    if len(presets - {None}) > 1:
        raise InputError(f"The logs come from different GPUs: {', '.join(gpus[:4])}. Calibrate one cluster at a time.")
    if name:
        base = load_cluster(name)
        if tests and base.topology.kind == "torus":
            raise InputError(f"{base.name} is a torus, on which NCCL does not run. Give --cluster one with GPUs.")
        others = [gpu for gpu in gpus if not is_gpu(gpu, base.gpu)]
        notes += [f"The logs name {gpu}, but the file's GPU is {base.gpu.name}. Check --cluster." for gpu in others[:1]]
        return base
    if not tests:
        return None
    if len(presets) != 1 or not (preset := presets.pop()):
        raise InputError(
            f"No preset is known for the logs' GPU ({', '.join(gpus[:4]) or 'unnamed'}). "
            f"Give --cluster: a TOML file that describes it, or one of {', '.join(PRESETS)}."
        )
    return load_cluster(preset)


def device_notes(
    device: MeasuredDevice | None, base: Cluster | None, applies: bool, tests: Sequence[Test]
) -> list[str]:
    """Says what this machine's benchmarks are good for, if they are not of the cluster's own GPU."""
    if not device or (base and applies):
        return []
    here = "JAX finds only a CPU here" if device.platform == "cpu" else f"JAX's device here is {device.name}"
    if not base:
        return [
            f"{here}, so the file describes that one device and no preset's GPU. Its best measured rates stand in "
            "for its peaks, its memory is what JAX may allocate, and its links are taken to be PCIe."
        ]
    if not tests:
        raise InputError(
            f"{here}, whose rates say nothing about the {base.gpu.name}, and no log was given. Run this on one of "
            "the cluster's nodes with JAX for CUDA installed, or name the logs of nccl-tests."
        )
    return [
        f"{here}. Its rates say nothing about the {base.gpu.name}, so they are not in the file: matmul and memory "
        f"rates are as in {base.name}. Run this on one of the cluster's nodes to measure them."
    ]


def describe(
    base: Cluster | None, tests: Sequence[Test], device: MeasuredDevice | None, notes: list[str]
) -> dict[str, Any]:
    """Returns the file's tables, and may add to `notes`. With a preset for its base, it holds only measurements."""
    measured = [counted(len(tests), "nccl-tests table")] if tests else []
    measured += [f"benchmarks on {device.name}"] if device else []
    description: dict[str, Any] = {"format": FORMAT}
    if base and base.name in PRESETS and base == load_cluster(base.name):
        description["base"] = base.name
    elif base:
        description |= {key: value for key, value in base.description.items() if key != "name"}
    elif device:
        description |= describe_device(device)
    description["source"] = f"meshlens calibrate, from {' and '.join(measured)}"
    start = base or build_cluster(description, "this device")
    changes, remarks = fit_network(tests, start) if tests else ({}, [])
    notes += remarks
    changes |= {"gpu": gpu_changes(device, start)} if device else {}
    if not any(changes.values()):
        raise InputError(
            f"These logs improve on no rate of {start.name}, so no file is written. {' '.join(remarks[-3:])}"
        )
    return description | {name: description.get(name, {}) | keys for name, keys in changes.items() if keys}


@dataclass(frozen=True)
class FittedCollective:
    """One size of one test: its measured seconds, and ours before and after the fit."""

    test: str  # its file and line
    kind: str
    gpus: int
    domains: int
    bytes: int
    measured_s: float
    base_s: float
    fitted_s: float
    error: float  # of the fitted time, as a share of the measured one


@dataclass(frozen=True)
class FittedKernel:
    """One benchmark of the device. It has no fitted time if the device is not the cluster's GPU."""

    test: str
    kind: str
    device: str
    flops: float
    bytes: float
    measured_s: float
    fitted_s: float | None
    error: float | None


@dataclass(frozen=True, repr=False)
class ClusterCalibration(Result):
    """A cluster fitted to measurements.

    Attributes:
        output: The path of its file.
        file: The tables of that file.
        cluster: The fitted cluster, which any call takes as `cluster`.
        device: The device whose benchmarks were run, if any.
        device_used: Whether those went into the file.
    """

    output: Path
    file: dict[str, Any]
    cluster: Cluster
    collectives: tuple[FittedCollective, ...]
    kernels: tuple[FittedKernel, ...]
    device: MeasuredDevice | None
    device_used: bool
    notes: tuple[str, ...]


def calibrate_cluster(
    logs: Sequence[str],
    output: Path,
    *,
    cluster: str | Cluster | None = None,
    gpus: int | None = None,
    measure: Callable[[], MeasuredDevice] | None = None,
) -> ClusterCalibration:
    """Fits a cluster to measurements. It writes no file.

    Args:
        logs: Files and folders with the output of nccl-tests.
        output: The path that the file will have, which gives the cluster its name.
        cluster: The cluster to start from, by default the preset of the GPU that the logs or the device name.
        gpus: The GPUs in each test, for logs that do not list them all.
        measure: Runs the benchmarks of this machine's device.
    """
    tests, notes = read_logs(logs, gpus)
    if not (measure or tests):
        raise InputError("With --no_benchmarks there is nothing to fit. Name the logs of nccl-tests.")
    base = base_cluster(cluster, tests, notes)
    device = measure() if measure else None
    if device and not base and (preset := preset_for(device.name)):
        base = load_cluster(preset)
    used = bool(device and (not base or device.stands_for(base.gpu)))
    notes += device_notes(device, base, used, tests)
    file = describe(base, tests, device if used else None, notes)
    fitted = build_cluster({"name": output.stem} | file, str(output))
    collectives = tuple(row for test in tests for row in _collectives(test, base or fitted, fitted))
    kernels = tuple(_kernels(device, fitted if used else None)) if device else ()
    return ClusterCalibration(output, file, fitted, collectives, kernels, device, used, tuple(notes))


def _collectives(test: Test, base: Cluster, fitted: Cluster) -> Iterator[FittedCollective]:
    label = test.origin, test.kind, test.gpus, domains(test, base)
    rows = zip(test.times_s, predicted_s(test, base).tolist(), predicted_s(test, fitted).tolist(), strict=True)
    for (size, time_s), base_s, fitted_s in rows:
        yield FittedCollective(*label, size, time_s, base_s, fitted_s, fitted_s / time_s - 1)


def _kernels(device: MeasuredDevice, fitted: Cluster | None) -> Iterator[FittedKernel]:
    for kernel, time_s in device.timings:
        fitted_s = float(benchmark_s(kernel, fitted.gpu)) if fitted else None
        error = fitted_s and fitted_s / time_s - 1
        yield FittedKernel(kernel.name, kernel.kind, device.name, kernel.flops, kernel.bytes, time_s, fitted_s, error)
