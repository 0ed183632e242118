"""The options that say what a job runs on."""

from dataclasses import dataclass, replace
from typing import Any

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import PRESETS, Cluster, load_cluster
from meshlens.roofline.hardware.stack import STACKS, Stack, load_stack
from meshlens.roofline.target import Target

from .declaration import Options, count, one_of, option, parse_names, parse_share, switch

RUNS_ON = "What it runs on"
MOST_MARGIN = 0.85  # the runtime itself reserves up to an eighth of a small GPU
CLUSTERS = f"A TOML file or a preset: {', '.join(PRESETS)}"


def cluster_option(section: str = RUNS_ON) -> Any:
    """Declares the option that names a cluster."""
    return option("NAME", CLUSTERS, default="h100", section=section, read_list=parse_names, takes=Cluster)


def gpus_option(about: str, **more: Any) -> Any:
    """Declares the option `gpus`, which is also called `chips`."""
    return count(about, alias="chips", section=RUNS_ON, **more)


def parse_margin(text: str, name: str) -> float:
    """Reads a share of memory to keep free, as in 0.1 or 10%."""
    if (margin := parse_share(text, name)) > MOST_MARGIN:
        raise InputError(f"{name}={text} leaves no memory to use. Choose at most {MOST_MARGIN:.0%}.")
    return margin


def _parse_stack(text: str, name: str) -> str:
    return load_stack(text).name if text.lower().endswith(".toml") else one_of(tuple(STACKS))(text, name)


def _refuse_cloud_name(cluster: str | Cluster) -> None:
    """A name such as v5p-128 counts cores on some TPUs and chips on others."""
    if isinstance(cluster, str) and cluster.lower().startswith(("v", "tpu")) and cluster.lower() not in PRESETS:
        from meshlens.roofline.hardware.cluster import from_cloud_name

        if slice_ := from_cloud_name(cluster.lower().removeprefix("tpu-")):
            raise InputError(f"{cluster} names a whole slice. Give --cluster={slice_[0]} --chips={slice_[1]}.")


@dataclass(frozen=True, kw_only=True)
class HardwareOptions(Options):
    """The cluster and the software stack. Each call declares its own `gpus`, whose meaning differs between them."""

    cluster: str | Cluster = cluster_option()
    topology: str | None = option(
        "SHAPE", "Of one TPU slice, as in 4x4x8 (default: the usual one for its chips)", section=RUNS_ON
    )
    slices: int | None = count("TPU slices, joined by the data-centre network (default: the fewest)", section=RUNS_ON)
    gpus_per_domain: int | None = count(
        "GPUs used of each NVLink domain (default: as many as keep groups whole)", section=RUNS_ON
    )
    stack: str | Stack = option(
        "NAME",
        f"The training software: a TOML file from calibrate, or one of {', '.join(STACKS)}",
        _parse_stack,
        default="jax",
        section=RUNS_ON,
        takes=Stack,
    )
    memory_margin: float = option(
        "SHARE", "Share of GPU memory to keep free, as in 0.1 or 10%", parse_margin, default="0", section=RUNS_ON
    )
    ideal: bool = switch("The book's assumptions: peak rates, no latency, full overlap", section=RUNS_ON)

    def hardware(self) -> Cluster:
        """Returns the cluster, as the job uses it. In a list of clusters, an option applies to those that it is for."""
        _refuse_cloud_name(self.cluster)
        cluster = load_cluster(self.cluster)
        kinds = {load_cluster(listed).topology.kind for listed in self.lists.get("cluster", [cluster])}
        if cluster.topology.kind == "torus":
            return self._torus(cluster, alone=kinds == {"torus"})
        if "torus" not in kinds:
            cluster = cluster.sliced(self.topology, self.slices)
        used, words = self.gpus_per_domain, cluster.words
        if used and used > cluster.domain:
            domain = "An NVLink domain" if words.within == "NVLink" else f"A {words.domain}"
            raise InputError(f"{domain} of {cluster.name} has {cluster.domain} GPUs. Lower --gpus_per_domain.")
        return cluster.changed("nvlink", gpus_used=used) if used and cluster.domain > 1 else cluster

    def target(self) -> Target:
        """Returns what the options say that a step is priced on."""
        return Target(self.hardware(), load_stack(self.stack), self.ideal, self.memory_margin)

    def fixed_gpus(self) -> int | None:
        """Returns the chips that the shape and number of slices come to, if one of the clusters has a shape."""
        clusters = (replace(self, cluster=listed).hardware() for listed in self.lists.get("cluster", [self.cluster]))
        return next(filter(None, (cluster.topology.fixed_gpus for cluster in clusters)), None)

    def _torus(self, cluster: Cluster, *, alone: bool) -> Cluster:
        if (stack := load_stack(self.stack)).eager:
            raise InputError(f"{stack.shipped} is not priced on a TPU, and {cluster.name} is one. Take JAX, or GPUs.")
        if alone:
            self.refuse(["gpus_per_domain"], "is for GPUs, and a job takes all the chips of a TPU slice")
        return cluster.sliced(self.topology, self.slices)
