"""A cluster's efficiencies and latencies from the user's own measurements, fitted through the code that predicts."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from roofline.cluster import PRESETS, Cluster, Gpu, load_cluster
from roofline.groups import Listed
from roofline.ledger import Collective, Kernel
from roofline.nccl import Test
from roofline.pricing.kernels import roofline
from roofline.pricing.network import Network
from roofline.units import GB, Amount, show_bytes

LARGE_BYTES = 32e6  # from here on a message shows bandwidth; below, latency. Training sends mostly large ones
MAX_HOST_GPUS = 16  # an NVLink domain above this spans hosts
_EFFICIENCIES, _SLOWDOWNS = (1e-4, 30.0), (1e-2, 1e3)
_LAUNCHES = ("collective_launch_s", "scale_out_launch_s")
_OTHER_PRODUCTS = {"pcie", "nvl", "super", "laptop"}  # a preset's name with one of these is another GPU

Changes = dict[str, dict[str, Any]]  # keys of a cluster file, by section


class Timing(NamedTuple):
    kernel: Kernel
    time_s: float


@dataclass(frozen=True)
class Device:
    """A JAX device with its benchmarks."""

    platform: str
    name: str
    memory_bytes: float
    timings: tuple[Timing, ...]
    compute_capability: str | None = None
    sms: int | None = None


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]*\d+|[a-z]+", name.lower()))


def is_gpu(name: str, gpu: Gpu) -> bool:
    """Whether a name that the driver gives, such as `NVIDIA A100-SXM4-80GB`, is that of `gpu`."""
    words, wanted = _words(name), _words(gpu.name)
    return wanted <= words and not (words - wanted) & _OTHER_PRODUCTS


def preset_for(name: str) -> str | None:
    return next((preset for preset in PRESETS if is_gpu(name, load_cluster(preset).gpu)), None)


def _placed(test: Test, cluster: Cluster) -> tuple[dict[str, int], Listed]:
    """A mesh of whole domains, and the test's GPUs on it. Racks, and hosts that go unnamed, fill up in rank order."""
    width = cluster.gpus_used or cluster.domain
    counts = Counter(test.hosts).values() if test.hosts and cluster.domain <= MAX_HOST_GPUS else [test.gpus]
    ids, domains = list[int](), 0
    for count in counts:
        ids += range(domains * width, domains * width + count)
        domains += math.ceil(count / width)
    return {"domains": domains, "gpus": width}, Listed((tuple(ids),))


def domains(test: Test, cluster: Cluster) -> int:
    return _placed(test, cluster)[0]["domains"]


def predicted_s(test: Test, cluster: Cluster) -> Amount:
    """For each of the test's sizes, along the last axis."""
    mesh, groups = _placed(test, cluster)
    sizes = np.array([size for size, _ in test.times_s], float)
    return Network(cluster, mesh).time_s(Collective(name=test.kind, kind=test.kind, bytes=sizes, groups=groups))


def _misfit(tests: Sequence[Test], cluster: Cluster) -> Amount:
    """Squared log error, in which large messages count twenty times as much as the smallest."""
    total, weight = 0.0, 0.0
    for test in tests:
        sizes, times_s = np.array(test.times_s).T
        weights = np.clip(sizes / LARGE_BYTES, 0.05, 1)
        total = total + (weights * np.log(predicted_s(test, cluster) / times_s) ** 2).sum(axis=-1, keepdims=True)
        weight += weights.sum()
    return total / weight


def _minimum(loss: Callable[..., Amount], *bounds: tuple[float, float]) -> list[float]:
    """The least of `loss` on log-spaced grids that close in on it. Two unknowns need no optimizer library."""
    for _ in range(4):
        axes = [np.geomspace(low, high, 48) for low, high in bounds]
        losses = loss(*(axis[..., None] for axis in np.meshgrid(*axes, indexing="ij", sparse=True)))
        best = [int(at) for at in np.unravel_index(np.argmin(losses), losses.shape)]
        bounds = tuple((axis[max(at - 6, 0)], axis[min(at + 6, 47)]) for axis, at in zip(axes, best, strict=False))
    return [float(axis[at]) for axis, at in zip(axes, best, strict=False)]


def _with_link(cluster: Cluster, index: int, efficiency: Amount, slowdown: Amount = 1.0) -> Cluster:
    """A few tests cannot tell a level's launch from its hops, so one factor stretches both.

    The levels between pods are made of the scale-out links, so they change with them.
    """
    levels = (
        replace(level, efficiency=efficiency, hop_s=level.hop_s * slowdown) if min(at, 1) == index else level
        for at, level in enumerate(cluster.levels)
    )
    return replace(cluster, levels=tuple(levels), **{_LAUNCHES[index]: getattr(cluster, _LAUNCHES[index]) * slowdown})


def _fit_link(tests: Sequence[Test], cluster: Cluster, index: int) -> tuple[float, float, float]:
    """The misfit, the efficiency and the factor on latency. What the sizes cannot show stays as it was."""
    start, sizes = cluster.levels[index].efficiency, [size for test in tests for size, _ in test.times_s]

    def loss(efficiency: Amount, slowdown: Amount) -> Amount:
        moved = np.log(efficiency / start) ** 2 + np.log(slowdown) ** 2  # settles ties
        return _misfit(tests, _with_link(cluster, index, efficiency, slowdown)) + 1e-7 * moved

    efficiency, slowdown = _minimum(
        loss,
        _EFFICIENCIES if max(sizes) >= LARGE_BYTES else (start, start),
        _SLOWDOWNS if min(sizes) < LARGE_BYTES else (1, 1),
    )
    return loss(efficiency, slowdown).item(), efficiency, slowdown


def _fit_level(tests: Sequence[Test], cluster: Cluster, index: int, section: str) -> tuple[dict[str, Any], list[str]]:
    name, sharp = cluster.levels[index].name, bool(cluster.description[section].get("sharp"))
    large = {test.kind for test in tests if max(test.times_s)[0] >= LARGE_BYTES}
    fits = {on: _fit_link(tests, cluster.changed(section, sharp=on), index) for on in (sharp, not sharp)}
    keys: dict[str, Any] = {}
    notes = []
    if "all-reduce" in large and len(large) > 1:  # only the gap between the two shows reduction in the switch
        sharp = keys["sharp"] = min(fits, key=lambda on: fits[on][0] * (1 if on == sharp else 1.05))
    elif "all-reduce" in large:
        notes.append(
            f"All-reduce alone cannot tell {name}'s bandwidth from reduction in the switch, which is taken to be "
            f"{'on' if sharp else 'off'}. Add all_gather_perf."
        )
    _, efficiency, slowdown = fits[sharp]
    if min(size for test in tests for size, _ in test.times_s) < LARGE_BYTES:
        latencies_s = {"launch_us": getattr(cluster, _LAUNCHES[index]), "hop_us": cluster.levels[index].hop_s}
        keys |= {key: round(seconds * slowdown * 1e6, 3) for key, seconds in latencies_s.items()}
    else:
        notes.append(f"No message is under {show_bytes(LARGE_BYTES)}, so {name}'s latency is not fitted. Add -b 8.")
    cluster = cluster.changed(section, **keys)
    if not large:
        notes.append(f"No message reaches {show_bytes(LARGE_BYTES)}, so {name}'s bandwidth is not fitted. Add -e 8G.")
    elif _is_hidden(tests, cluster, index, efficiency):
        notes.append(f"NVLink sets the pace of these tests, so {name}'s bandwidth is not fitted. Test on more nodes.")
    else:
        rate, remarks = _rate(cluster, index, efficiency)
        keys, notes = keys | rate, notes + remarks
    return keys, notes


def _is_hidden(tests: Sequence[Test], cluster: Cluster, index: int, efficiency: float) -> bool:
    """Whether links of any speed, from that of the base up, would give the same times."""
    slow, fast = (_with_link(cluster, index, each) for each in (min(efficiency, cluster.levels[index].efficiency), 1e3))
    return all(np.allclose(predicted_s(test, slow), predicted_s(test, fast), rtol=0.01, atol=0) for test in tests)


def _rate(cluster: Cluster, index: int, efficiency: float) -> tuple[dict[str, float], list[str]]:
    level = cluster.levels[index]
    reached, line = efficiency * level.bytes_per_s / GB, level.bytes_per_s / GB
    said = f"{level.name} reaches {reached:.3g} GB/s a GPU, against a line rate of {line:g} in {cluster.name}"
    if not 0.01 <= efficiency <= 1:
        return {"gb_s": float(f"{reached:.4g}"), "efficiency": 1.0}, [f"{said}. The file takes the measured rate."]
    slow = [f"{said}. Check that the links are healthy and that NCCL uses them all."] * (efficiency < 0.5)
    return {"efficiency": float(f"{efficiency:.4g}")}, slow


def fit_network(tests: Sequence[Test], cluster: Cluster) -> tuple[Changes, list[str]]:
    """NVLink from the tests within one domain, then scale-out from the others. Also returns notes for the user."""
    changes: Changes = {}
    notes: list[str] = []
    for index, section in enumerate(("nvlink", "scale_out")):
        chosen = [test for test in tests if (domains(test, cluster) > 1) == index]
        if chosen:
            changes[section], remarks = _fit_level(chosen, cluster, index, section)
            cluster, notes = cluster.changed(section, **changes[section]), notes + remarks
        elif section in cluster.description:
            reach = "spans NVLink domains" if index else "stays within one NVLink domain"
            notes.append(f"No test {reach}, so {cluster.levels[index].name} is as in {cluster.name}.")
    return changes, notes


def fit_gpu(device: Device, gpu: Gpu) -> dict[str, float]:
    """The efficiencies of matmuls and of HBM, each from its two largest benchmarks. They can come out above 1."""

    def efficiency(key: str, kind: str) -> float:
        timings = [timing for timing in device.timings if timing.kernel.kind == kind][-2:]

        def loss(value: Amount) -> Amount:
            tried = replace(gpu, **{key: value})
            return sum(np.log(roofline(kernel, tried, None).total_s / time_s) ** 2 for kernel, time_s in timings)

        return float(f"{_minimum(loss, (1e-3, 30.0))[0]:.4g}")

    kinds = {"matmul_efficiency": "matmul", "hbm_efficiency": "other"}
    return {key: efficiency(key, kind) for key, kind in kinds.items()}


def gpu_changes(device: Device, cluster: Cluster) -> dict[str, float]:
    """A rate above the stated peak raises the peak."""
    keys = fit_gpu(device, cluster.gpu)
    for key, peak in (("matmul_efficiency", "bf16_tflops"), ("hbm_efficiency", "hbm_gb_s")):
        if keys[key] > 1:
            keys |= {peak: float(f"{cluster.description['gpu'][peak] * keys[key]:.4g}"), key: 1.0}
    return keys


def describe_device(device: Device) -> dict[str, Any]:
    """A whole cluster file for a device that no preset knows. Its best measured rates stand in for its peaks."""
    flops = max(kernel.flops / time_s for kernel, time_s in device.timings if kernel.kind == "matmul")
    kernel, time_s = [timing for timing in device.timings if timing.kernel.kind == "other"][-1]
    gpu: dict[str, Any] = {"name": device.name, "memory_gb": round(device.memory_bytes / GB, 1), "sms": device.sms or 1}
    gpu |= {
        "bf16_tflops": float(f"{max(flops / 1e12, 1e-3):.4g}"),
        "hbm_gb_s": float(f"{kernel.bytes / time_s / GB:.4g}"),
    }
    if device.compute_capability:
        gpu["compute_capability"] = device.compute_capability
    return {"gpu": gpu, "scale_out": {"gb_s": 31}}
