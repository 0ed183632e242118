"""Fits the efficiency and latency of each network level to nccl-tests measurements."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.ledger import Collective, Listed
from meshlens.roofline.pricing.communication import Network
from meshlens.roofline.units import GB, Amount, show_bytes

from .nccl import Test

LARGE_BYTES = 32e6  # from here on a message shows bandwidth; below, latency. Training sends mostly large ones
MAX_HOST_GPUS = 16  # an NVLink domain above this spans hosts
NEARLY = 1.5  # a time within this factor of NVLink's own may be NVLink's doing
SECTIONS = ("nvlink", "scale_out")
_EFFICIENCIES, _SLOWDOWNS = (1e-4, 30.0), (1e-2, 1e3)
_RULED_OUT = 100  # the weight, beside the misfit, of breaking a rule of the fit
_LAUNCHES = ("collective_launch_s", "scale_out_launch_s")

Changes = dict[str, dict[str, Any]]  # keys of a cluster file, by section


def minimum(loss: Callable[..., Amount], *bounds: tuple[float, float]) -> list[float]:
    """Returns where `loss` is least, from log-spaced grids that close in on it. Each unknown has a pair of `bounds`."""
    for _ in range(4):
        axes = [np.geomspace(low, high, 48) for low, high in bounds]
        losses = loss(*(axis[..., None] for axis in np.meshgrid(*axes, indexing="ij", sparse=True)))
        best = [int(at) for at in np.unravel_index(np.argmin(losses), losses.shape)]
        bounds = tuple((axis[max(at - 6, 0)], axis[min(at + 6, 47)]) for axis, at in zip(axes, best, strict=False))
    return [float(axis[at]) for axis, at in zip(axes, best, strict=False)]


def _placed(test: Test, cluster: Cluster) -> tuple[dict[str, int], Listed]:
    """A mesh of whole domains, and the test's GPUs on it. Racks, and hosts that go unnamed, fill up in rank order."""
    width = cluster.usable_domain
    counts = Counter(test.hosts).values() if test.hosts and cluster.domain <= MAX_HOST_GPUS else [test.gpus]
    ids, domains = list[int](), 0
    for count in counts:
        ids += range(domains * width, domains * width + count)
        domains += math.ceil(count / width)
    return {"domains": domains, "gpus": width}, Listed((tuple(ids),))


def domains(test: Test, cluster: Cluster) -> int:
    """Returns the number of NVLink domains that a test spans."""
    return _placed(test, cluster)[0]["domains"]


def predicted_s(test: Test, cluster: Cluster) -> Amount:
    """Returns our seconds for each of the test's sizes, along the last axis."""
    mesh, groups = _placed(test, cluster)
    sizes = np.array([size for size, _ in test.times_s], float)
    return Network(cluster, mesh).time_s(Collective(name=test.kind, kind=test.kind, bytes=sizes, groups=groups))


def sized(tests: Sequence[Test], *, large: bool) -> list[Test]:
    """Returns the tests with only their large messages, or only their small ones."""
    cut = (replace(test, times_s=tuple(at for at in test.times_s if (at[0] >= LARGE_BYTES) == large)) for test in tests)
    return [test for test in cut if test.times_s]


def mean_error(tests: Sequence[Test], cluster: Cluster) -> Amount:
    """Returns the mean size of our errors over all rows of the tests, as a share of the measured time."""
    errors = (np.abs(predicted_s(test, cluster) / np.array(test.times_s)[:, 1] - 1) for test in tests)
    return sum(error.sum(axis=-1, keepdims=True) for error in errors) / sum(len(test.times_s) for test in tests)


def _misfit(tests: Sequence[Test], cluster: Cluster) -> Amount:
    """Squared log error, in which large messages count twenty times as much as the smallest."""
    total, weight = 0.0, 0.0
    for test in tests:
        sizes, times_s = np.array(test.times_s).T
        weights = np.clip(sizes / LARGE_BYTES, 0.05, 1)
        total = total + (weights * np.log(predicted_s(test, cluster) / times_s) ** 2).sum(axis=-1, keepdims=True)
        weight += weights.sum()
    return total / weight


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

    error_before = mean_error(tests, cluster)

    def loss(efficiency: Amount, slowdown: Amount) -> Amount:
        tried = _with_link(cluster, index, efficiency, slowdown)
        moved = np.log(efficiency / start) ** 2 + np.log(slowdown) ** 2  # settles ties
        worse = np.maximum(mean_error(tests, tried) - error_before, 0)
        return _misfit(tests, tried) + _RULED_OUT * worse + 1e-7 * moved

    slowest = np.clip(_least_efficiency(tests, cluster, index), *_EFFICIENCIES)

    efficiency, slowdown = minimum(
        loss,
        (slowest, _EFFICIENCIES[1]) if max(sizes) >= LARGE_BYTES else (start, start),
        _SLOWDOWNS if min(sizes) < LARGE_BYTES else (1, 1),
    )
    return loss(efficiency, slowdown).item(), efficiency, slowdown


def _least_efficiency(tests: Sequence[Test], cluster: Cluster, index: int) -> float:
    """A link is no slower than the tests have seen it, however long their middle sizes take.

    One rate serves all the tests, so the slowest of them sets the bound.
    """
    crawl = _EFFICIENCIES[0]  # at this efficiency the link alone sets the time
    crawling = _with_link(cluster, index, crawl)
    return min(crawl * float(np.max(predicted_s(test, crawling) / np.array(test.times_s)[:, 1])) for test in tests)


def _fit_level(tests: Sequence[Test], cluster: Cluster, index: int) -> tuple[dict[str, Any], list[str]]:
    name, section = cluster.levels[index].name, SECTIONS[index]
    sharp = bool(cluster.description[section].get("sharp"))
    large = {test.kind for test in sized(tests, large=True)}
    fits = {on: _fit_link(tests, cluster.changed(section, sharp=on), index) for on in (sharp, not sharp)}
    keys: dict[str, Any] = {}
    if "all-reduce" in large and len(large) > 1:  # only the gap between the two shows reduction in the switch
        sharp = keys["sharp"] = min(fits, key=lambda on: fits[on][0] * (1 if on == sharp else 1.05))
    elif index == 0 and all(domains(test, cluster) > 1 for test in tests):
        # Not every all-reduce across nodes uses the switch, which is likelier than that NVLink itself is slow.
        sharp = keys["sharp"] = min(fits, key=lambda on: abs(np.log(fits[on][1] / cluster.levels[0].efficiency)))
    _, efficiency, slowdown = fits[sharp]
    if sized(tests, large=False):
        latencies_s = {"launch_us": getattr(cluster, _LAUNCHES[index]), "hop_us": cluster.levels[index].hop_s}
        keys |= {key: round(seconds * slowdown * 1e6, 3) for key, seconds in latencies_s.items()}
    if not large:
        return keys, []
    if _is_hidden(tests, cluster.changed(section, **keys), index, efficiency):
        return keys, [f"The other level sets the pace of these tests, so {name}'s bandwidth is not fitted."]
    rate, notes = _rate(cluster, index, efficiency)
    if large == {"all-reduce"}:
        notes.append(
            f"All-reduce alone cannot tell {name}'s bandwidth from reduction in the switch, which is taken to be "
            f"{'on' if sharp else 'off'}. Add all_gather_perf."
        )
    return keys | rate, notes


def _is_hidden(tests: Sequence[Test], cluster: Cluster, index: int, efficiency: float) -> bool:
    """Whether links of any speed, from that of the base up, would give the same times."""
    slow, fast = (_with_link(cluster, index, rate) for rate in (min(efficiency, cluster.levels[index].efficiency), 1e3))
    return all(np.allclose(predicted_s(test, slow), predicted_s(test, fast), rtol=0.01, atol=0) for test in tests)


def _rate(cluster: Cluster, index: int, efficiency: float) -> tuple[dict[str, float], list[str]]:
    level = cluster.levels[index]
    reached, line = efficiency * level.bytes_per_s / GB, level.bytes_per_s / GB
    said = f"{level.name} reaches {reached:.3g} GB/s a GPU, against a line rate of {line:g} in {cluster.name}"
    if efficiency > 1 and level.cards * efficiency / level.efficiency <= cluster.domain:  # never on NVLink itself
        cards = float(f"{level.cards * efficiency / level.efficiency:.3g}")
        return {"cards": cards}, [f"One collective drives about {cards:g} of a domain's network cards at once."]
    if not 0.01 <= efficiency <= 1:
        return {"gb_s": float(f"{reached:.4g}"), "efficiency": 1.0}, [f"{said}. The file takes the measured rate."]
    slow = [f"{said}. Check that the links are healthy and that NCCL uses them all."] if efficiency < 0.5 else []
    return {"efficiency": float(f"{efficiency:.4g}")}, slow


def _paced_by_nvlink(test: Test, cluster: Cluster) -> bool:
    """Between two nodes NCCL's all-reduce can send half as much as a ring, which hides all but a slow network."""
    if test.kind != "all-reduce" or domains(test, cluster) != 2 or "nvlink" not in cluster.description:
        return False
    size, time_s = largest = max(test.times_s)
    nvlink_s = predicted_s(replace(test, times_s=(largest,)), _with_link(cluster, 1, 1e3)).item()
    return size >= LARGE_BYTES and test.gpus > 2 and time_s < NEARLY * nvlink_s


def _gaps(tests: Sequence[Test], cluster: Cluster, index: int) -> list[str]:
    name, limit = cluster.levels[index].name, show_bytes(LARGE_BYTES)
    if not tests:
        reach = "spans NVLink domains" if index else "stays within one NVLink domain"
        return [f"No test {reach}. Add one to measure {name}."] if SECTIONS[index] in cluster.description else []
    if not sized(tests, large=True):
        return [f"No message reaches {limit}, so {name}'s bandwidth is not fitted. Add -e 8G."]
    if not sized(tests, large=False):
        return [f"No message is under {limit}, so {name}'s latency is not fitted. Add -b 8."]
    return []


def _host_gpus(tests: Sequence[Test], cluster: Cluster) -> tuple[dict[str, int], list[str]]:
    """Hosts that never show a whole domain are taken to be smaller. One GPU a host is how links are tested alone."""
    hosts = [Counter(test.hosts) for test in tests]
    most = max((count for gpus in hosts for count in gpus.values()), default=0)
    width = cluster.usable_domain
    if not (1 < most < width <= MAX_HOST_GPUS and any(len(gpus) > 1 for gpus in hosts)):
        return {}, []
    found = f"No host in the logs has over {most} GPUs, so jobs use {most} of each."
    return {"gpus_used": most}, [f"{found} If yours have {width}, delete gpus_used."]


def fit_network(tests: Sequence[Test], cluster: Cluster) -> tuple[Changes, list[str]]:
    """Returns the keys of a cluster file that bring its times nearer to the tests, and notes for the user.

    The mean error over all the tests' rows never grows. A level whose keys would make it grow keeps those it had.
    """
    changes, notes = _fit_levels(tests, cluster)

    def error(kept: Changes) -> float:
        changed = cluster
        for section, keys in kept.items():
            changed = changed.changed(section, **keys)
        return float(mean_error(tests, changed).item())

    if error(changes) <= error({}):
        return changes, notes
    kept = min([{}, *({section: keys} for section, keys in changes.items())], key=error)
    dropped = " and ".join(section for section in changes if section not in kept)
    worse = f"Fitting {dropped} would raise the mean error from {error({}):.0%} to {error(changes):.0%}"
    return kept, [*notes, f"{worse}, so {cluster.name}'s rates stay: they fit these logs better."]


def _fit_levels(tests: Sequence[Test], cluster: Cluster) -> tuple[Changes, list[str]]:
    """NVLink from the tests within one domain, then scale-out from the others."""
    used, notes = _host_gpus(tests, cluster)
    cluster = cluster.changed("nvlink", **used) if used else cluster
    within, across = ([test for test in tests if (domains(test, cluster) > 1) == far] for far in (False, True))
    changes: Changes = {}
    notes += _gaps(within, cluster, 0) + _gaps(across, cluster, 1)
    if within := within or sized([test for test in across if _paced_by_nvlink(test, cluster)], large=True):
        changes["nvlink"], remarks = _fit_level(within, cluster, 0)
        cluster, notes = cluster.changed("nvlink", **changes["nvlink"]), notes + remarks
    telling = []
    for test in across:
        if not _paced_by_nvlink(test, cluster):
            telling.append(test)
            continue
        telling += sized([test], large=False)
        notes.append(
            f"{test.origin} does not show scale-out's bandwidth, because NVLink sets much of the pace of an "
            "all-reduce on two nodes. Test on more nodes, or add all_gather_perf."
        )
    if telling:
        changes["scale_out"], remarks = _fit_level(telling, cluster, 1)
        notes += remarks
    return changes | ({"nvlink": changes.get("nvlink", {}) | used} if used else {}), notes
