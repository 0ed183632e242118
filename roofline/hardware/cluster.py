"""Clusters of chips: presets, users' cluster files, and the names that devices and clouds give them."""

import copy
import re
import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, unknown
from ..io import DATA
from ..units import GB
from .chip import Gpu as Gpu
from .chip import build_gpu, constants_of
from .cluster_file import (
    build_levels,
    build_topology,
    check_keys,
    check_whole,
    launches_s,
    offered_shape,
    read_description,
)
from .stack import FITTED
from .topology import Level as Level
from .topology import Mesh, NetworkPlacement, Switched, Topology
from .torus import Torus
from .torus_axes import show_shape

PRESETS = sorted(path.stem for path in (DATA / "clusters").glob("*.toml"))
LARGEST_NODE = 16  # a domain of more GPUs than this is a rack
SHARED_BY_DEVICES = ("tflops", "gb_s", "memory_gb", "watts")  # how the keys of such figures end
NO_HOST = {"memory_gb": 0, "gb_s": 31}  # for a file with no [host]: nothing to offload to, over PCIe 4


class ClusterWords(NamedTuple):
    """What the parts of a cluster are called. The first two are singular, and take an s."""

    chip: str  # "GPU" or "chip"
    domain: str  # "node", "rack" or "slice"
    within: str  # the network within a domain, such as "NVLink" or "ICI"
    between: str  # the one between domains, such as "scale-out" or "DCN"


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """A kind of chip and its network, of any size: a job says how many chips it takes. `load_cluster` makes one."""

    name: str
    gpu: Gpu
    levels: tuple[Level, ...]  # within a domain, between domains, then any oversubscribed levels
    collective_launch_s: float
    scale_out_launch_s: float  # more for one that leaves its domain, where a host thread drives the network card
    host_memory_bytes: float  # one GPU's share
    host_bytes_per_s: float
    gpus_used: int | None = None  # of each NVLink domain; by default as many as keep the inner groups whole
    topology: Topology = field(default_factory=Switched)
    description: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def domain(self) -> int:
        """The chips that the fastest network joins: those of a node, of a rack, or of the largest slice allowed."""
        return self.levels[0].gpus or 1

    @property
    def usable_domain(self) -> int:
        """The most chips of one domain that a job may use."""
        return self.gpus_used or self.domain

    @property
    def widest_tp(self) -> int:
        """The most chips over which tensor parallelism still has the fastest links."""
        return self.topology.widest_tp(self.domain)

    @property
    def words(self) -> ClusterWords:
        """What its parts are called."""
        networks = self.levels[0].name, self.levels[1].name
        if isinstance(self.topology, Torus):
            return ClusterWords("chip" if self.topology.cores == 1 else "device", "slice", *networks)
        by_size = "node" if self.domain <= LARGEST_NODE else "rack"
        return ClusterWords("GPU", self.description.get("nvlink", {}).get("unit", by_size), *networks)

    def place(self, mesh: Mesh) -> NetworkPlacement:
        """Lays a mesh, given as the size of each axis with the outermost first, on the network."""
        return self.topology.place(mesh, self.levels, self.gpus_used)

    def to_dict(self) -> dict[str, Any]:
        """Returns the cluster as its file would give it, with nothing left to a base."""
        return {"name": self.name} | self.description

    def changed(self, section: str, **values: Any) -> "Cluster":
        """Returns the cluster with some keys of its file changed, as in `changed("scale_out", gb_s=100)`."""
        return build_cluster(_merged(self.to_dict(), {section: values}), self.name)

    def sliced(self, topology: str | None = None, slices: int | None = None) -> "Cluster":
        """Returns a TPU cluster with the shape of its slices, such as "4x4x8", or their number fixed, or both."""
        if not isinstance(self.topology, Torus):
            if topology or (slices or 1) > 1:
                flag = "--topology" if topology else "--slices"
                raise InputError(f"{flag} is for a TPU's torus, and {self.name} has none. Leave it out.")
            return self
        fixed: dict[str, Any] = {"slices": slices} if slices else {}
        if topology:
            fixed["topology"] = show_shape(offered_shape(topology, "--topology", self.topology.pod))
        return self.changed("ici", **fixed) if fixed else self

    def by_device(self) -> "Cluster":
        """Returns the same hardware with one JAX device as its unit, as a user's own program counts it.

        That is the cluster itself, unless a chip of a torus is several devices, which then share its rates and links.
        """
        devices = self.gpu.devices
        if devices == 1 or not isinstance(self.topology, Torus):
            return self
        shares = {
            section: {key: value / devices for key, value in table.items() if key.endswith(SHARED_BY_DEVICES)}
            for section, table in self.description.items()
            if isinstance(table, dict)
        }
        device = {"name": f"{self.gpu.name} device", "devices": 1}
        as_devices = _merged(shares, {"gpu": device, "ici": {"cores": devices}})
        return build_cluster(_merged(self.to_dict(), as_devices), self.name)


def load_cluster(spec: str | Path | Cluster) -> Cluster:
    """Returns the cluster that a preset's name or the path of a TOML file describes. A cluster is returned as it is.

    Example:
        >>> load_cluster("h100").gpu.bf16_flops
        989000000000000.0
    """
    if isinstance(spec, Cluster):
        return spec
    name = str(spec)
    if name.lower() in PRESETS:
        return build_cluster(_preset(name.lower()), name.lower())
    if not (name.endswith(".toml") or "/" in name or Path(name[:255]).is_file()):
        raise InputError(f"{unknown('cluster', name, PRESETS)} Or give the path of a TOML file.")
    return build_cluster({"name": Path(name).stem} | read_description(name), name)


def build_cluster(description: dict[str, Any], origin: str, fitted: dict[str, Any] = FITTED) -> Cluster:
    """Returns the cluster that the contents of a file describe, or the `cluster` of a JSON report.

    Args:
        description: The tables and keys of a cluster file.
        origin: What error messages call it.
        fitted: The efficiencies and latencies for those that `description` leaves out.
    """
    check_keys(description, origin)
    description = _on_its_base(description)
    check_whole(description, origin)
    host = description.get("host", NO_HOST)
    preset_gpus = filter(None, (_preset_file(name).get("gpu") for name in PRESETS))
    usual = {"architecture": "tpu"} if "ici" in description else {}
    gpu, topology = build_gpu(usual | description["gpu"], fitted, preset_gpus), build_topology(description, origin)
    network = constants_of(gpu.architecture, fitted).network
    within_s, between_s = launches_s(description, network)
    return Cluster(
        name=description.get("name", origin),
        gpu=gpu,
        topology=topology,
        levels=build_levels(description, topology, network),
        collective_launch_s=within_s,
        scale_out_launch_s=between_s,
        host_memory_bytes=host["memory_gb"] * GB,
        host_bytes_per_s=host["gb_s"] * GB,
        gpus_used=description.get("nvlink", {}).get("gpus_used"),
        description=description,
    )


def _preset(name: str) -> dict[str, Any]:
    return {"name": name} | copy.deepcopy(_preset_file(name))


@cache
def _preset_file(name: str) -> dict[str, Any]:
    return tomllib.loads((DATA / "clusters" / f"{name}.toml").read_text(encoding="utf-8"))


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: base.get(key, {}) | value if isinstance(value, dict) else value for key, value in changes.items()
    }


def _on_its_base(description: dict[str, Any]) -> dict[str, Any]:
    if "base" not in description:
        return description
    changes = dict(description)
    if (base := changes.pop("base").lower()) not in PRESETS:
        raise unknown("base cluster", base, PRESETS)
    return _merged(_on_its_base(_preset(base)), changes)


def preset_named(text: str) -> str | None:
    """Returns the preset of the chip that a device's name or instruction set stands for, or None if there is none.

    Example:
        >>> preset_named("TPU v5 lite"), preset_named("NVIDIA H100 PCIe"), preset_named("gfx950:sramecc+")
        ('tpu-v5e', 'h100-pcie', 'mi355x')
    """
    words = _words(text)
    held = [name for name in _presets_by_name() if name in words]
    return _presets_by_name()[max(held, key=len)] if held else None


def from_cloud_name(text: str) -> tuple[str, int] | None:
    """Returns the preset and the chips of a slice that is ordered by a name such as "v5p-256", or None."""
    if match := re.fullmatch(r"(\w+)-([1-9][0-9]{0,6})", text.strip().lower().replace("v5litepod", "v5e")):
        for preset in PRESETS:
            torus = load_cluster(preset).topology
            if isinstance(torus, Torus) and torus.cloud_prefix == match[1] and int(match[2]) % torus.cloud_cores == 0:
                return preset, int(match[2]) // torus.cloud_cores
    return None


def _words(text: str) -> str:
    """Returns the text's words with a space on each side, so that "B200" is not found in "GB200"."""
    return f" {' '.join(re.findall('[a-z0-9]+', text.lower()))} "


@cache
def _presets_by_name() -> dict[str, str]:
    own = {_words(load_cluster(preset).gpu.name): preset for preset in reversed(PRESETS)}
    others = tomllib.loads((DATA / "devices.toml").read_text(encoding="utf-8"))
    return own | {_words(name): preset for preset, names in others.items() for name in names}
