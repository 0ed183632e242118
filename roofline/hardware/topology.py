"""How chips are wired: the `Topology` interface, switched networks, and nodes with direct links."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from ..ledger import Collective, Groups
from ..units import Amount

# The size of each mesh axis, outermost first. Arrays describe many meshes at once, all of one device count.
Mesh: TypeAlias = Mapping[str, Amount]


POINT_TO_POINT = ("collective-permute", "collective-broadcast")
MOST_IDLE = 0.25  # the share of a domain that a job leaves idle, at most, to cut a mesh axis evenly


@dataclass(frozen=True, kw_only=True)
class Level:
    """One level of the network. It joins the units of the level below into units of `gpus`.

    The units of the first level are called domains: a node, an NVL72 rack or a TPU slice.
    """

    name: str
    gpus: int | None  # None for the top level, which joins everything
    bytes_per_s: float  # of all of one GPU's links together, in one direction
    efficiency: float  # the share of that rate which a large collective reaches
    hop_s: float
    cards: float = math.inf  # the most network cards of a domain that one collective drives: NCCL has few channels
    all_reduce_gain: float = 1.0  # from reducing in the switch (SHARP)


class NetworkPlacement(ABC):
    """One mesh, or an array of meshes, on a cluster's links.

    Attributes:
        per_domain: How many devices of each domain the mesh uses.
        links: The sets of links that work side by side, each as the level that it belongs to. Collectives slow each
            other only where they load the same set. A switched level is one set, and so is each axis of a torus.
    """

    per_domain: Amount
    links: tuple[Level, ...]

    @abstractmethod
    def spans(self, groups: Groups) -> list[Amount]:
        """Returns a group's size, then how many units of each level it touches, the last of which is 1."""

    @abstractmethod
    def loads(self, collective: Collective, *, ideal: bool) -> list[Amount]:
        """Returns the load that a collective puts on each set of `links`, while all its groups run at once.

        A load times the collective's bytes, over the level's `bytes_per_s`, is the time for which the set is busy.
        `ideal` asks for the best algorithm, as the scaling book assumes, in place of the one that libraries run.
        """

    @abstractmethod
    def hops_s(self, kind: str, groups: Groups) -> Amount:
        """Returns the seconds that the hops of one collective take, however few its bytes."""

    def physical_axes(self) -> dict[str, dict[str, int]]:
        """Returns how many chips of each physical axis each axis of one mesh takes. A switch has no such axes.

        On a torus, `{"fsdp": {"y": 4, "z": 8}, "tp": {"x": 4}}` is an example. The slices count as the axis "slices".
        """
        return {}


class Topology(ABC):
    """A form of network. It knows how devices are wired; the cluster's levels say how fast the wires are."""

    kind: ClassVar[str]  # "switched", "direct" or "torus"

    @abstractmethod
    def place(self, mesh: Mesh, levels: tuple[Level, ...], gpus_used: int | None) -> NetworkPlacement:
        """Lays `mesh` on the network. `gpus_used` fixes how many devices of each domain it takes."""

    @property
    def fixed_gpus(self) -> int | None:
        """The number of devices that the topology was given, as by a TPU slice's shape, or None if it has no size."""
        return None

    def offers(self, gpus: int) -> bool:
        """Returns whether a job can have exactly this many devices."""
        return True

    def check(self, gpus: int) -> None:  # noqa: B027
        """Raises an `InputError` that names the nearest counts, unless a job can have exactly `gpus` devices."""

    def rounded_up(self, gpus: int) -> int:
        """Returns the least count on offer that is at least `gpus`, or the largest if there is none."""
        return gpus

    def suits(self, mesh: Mesh) -> Amount:
        """Returns whether a search should try `mesh`, whose axes have a layout's names. Any mesh can be priced."""
        return True

    def widest_tp(self, domain: int) -> int:
        """Returns the most devices over which tensor parallelism still has the fastest links."""
        return domain


@dataclass(frozen=True)
class Switched(Topology):
    """Every GPU reaches any other of its domain at its full rate, and devices fill the domains in order."""

    kind = "switched"

    def place(self, mesh: Mesh, levels: tuple[Level, ...], gpus_used: int | None) -> NetworkPlacement:
        """Lays `mesh` on the domains, innermost axis first."""
        return OnSwitches(mesh, levels, gpus_used)


class OnSwitches(NetworkPlacement):
    """A mesh on a tree of switches, where each level is one set of links."""

    def __init__(self, mesh: Mesh, levels: tuple[Level, ...], gpus_used: int | None) -> None:
        gpus, domain = math.prod(mesh.values()), levels[0].gpus or 1
        self.links = levels
        self.per_domain = np.minimum(gpus_used, gpus) if gpus_used else _keeping_groups_whole(mesh, domain)
        self._blocks = [np.minimum((level.gpus or 1) // domain * self.per_domain, gpus) for level in levels[:-1]]
        self._spans: dict[int, tuple[Groups, list[Amount]]] = {}

    def spans(self, groups: Groups) -> list[Amount]:
        """Returns a group's GPUs, the domains that it touches, its pods and so on, ending with 1."""
        if id(groups) not in self._spans:  # the groups stay with their entry, so that the id stays theirs
            counts = [groups.size, *(groups.blocks(block) for block in self._blocks), 1]
            self._spans[id(groups)] = groups, [np.asarray(count, float) for count in counts]
        return self._spans[id(groups)][1]

    def loads(self, collective: Collective, *, ideal: bool) -> list[Amount]:
        """Returns the share of the buffer that each GPU sends over each level."""
        return [self._load(collective, index, ideal) for index in range(len(self.links))]

    def hops_s(self, kind: str, groups: Groups) -> Amount:
        """Returns the seconds of the hops that NCCL's algorithm for this kind of collective makes in a row."""
        size, domains = self.spans(groups)[:2]
        near_s, far_s = self.links[0].hop_s, self.links[1].hop_s
        if kind == "all-reduce":  # up and down a chain within each domain and a tree between them
            return 2 * ((size / domains - 1) * near_s + np.log2(domains) * far_s)
        if kind in ("all-gather", "reduce-scatter"):  # round one ring
            return (size - domains) * near_s + (domains - 1) * far_s
        posted = size / 2 if kind == "all-to-all" else 1  # every message is posted at once
        return posted * near_s + (domains > 1) * far_s

    def _load(self, collective: Collective, index: int, ideal: bool) -> Amount:
        kind, copies, level = collective.kind, collective.copies, self.links[index]
        spans = self.spans(collective.groups)
        size, units = spans[0], spans[index]  # the units that this level joins: GPUs, then domains, then pods
        members = size / units  # the group's GPUs in each unit, whose links it can all use
        siblings = size / spans[1] if index == 0 else units
        if kind == "all-to-all" and index == 0 and copies == 1:
            return (siblings - 1) / size
        if kind == "all-to-all" and index == 0:  # a token is handed out over NVLink, once to each GPU that it is for
            return (siblings - 1) / siblings * size * (1 - (1 - 1 / size) ** copies) / copies
        if kind == "all-to-all":  # a token goes to each other unit that one of its copies is bound for
            reached = 1 - (1 - 1 / units) ** copies
            return (units - 1) * reached / copies
        if kind in POINT_TO_POINT:  # a pair has only its own link, but the pairs that leave a pod share the pod's
            oversubscription = self.links[1].bytes_per_s / level.bytes_per_s
            return (siblings > 1) / (np.minimum(members, oversubscription) if index > 1 else 1)
        # A real ring takes nearly the whole buffer out of every unit; the book sends only what others lack,
        # and so does NCCL's all-reduce between two nodes.
        ring = (index > 0 and not ideal) & (units > (2 if kind == "all-reduce" else 1))
        leaving = 1 - 1 / np.where(ring, size, siblings)
        load = leaving / (members if ideal else np.minimum(members, level.cards))
        if kind == "all-reduce":
            return load * (2 if ideal else 2 / level.all_reduce_gain)
        return load


def _keeping_groups_whole(mesh: Mesh, domain: int) -> Amount:
    """Returns how many GPUs of each domain a job uses if it keeps its inner groups whole: 64 of 72, say."""
    gpus = math.prod(mesh.values())
    whole: Amount = 1  # the inner axes that fit a domain together
    even: Amount = 1  # the same, with the largest factor of the next axis that fits too
    inner: Amount = 1
    factors = [factor for factor in range(2, domain + 1) if np.max(gpus) % factor == 0]
    for size in reversed(list(mesh.values())):
        for factor in factors:
            even = np.where((size % factor == 0) & (inner * factor <= domain), inner * factor, even)
        inner = inner * size
        whole = np.where(inner <= domain, inner, whole)
    used = np.where(even > (1 - MOST_IDLE) * domain, even, domain // whole * whole)
    return np.where(gpus <= domain, gpus, used)


@dataclass(frozen=True)
class Direct(Topology):
    """A node with no switch, as AMD's. A group gets only the links between its members: a pair has one of seven.

    Between nodes, it is a tree of switches.
    """

    kind = "direct"

    def place(self, mesh: Mesh, levels: tuple[Level, ...], gpus_used: int | None) -> NetworkPlacement:
        """Lays `mesh` on the nodes, innermost axis first."""
        return _OnDirectLinks(mesh, levels, gpus_used)


class _OnDirectLinks(OnSwitches):
    def loads(self, collective: Collective, *, ideal: bool) -> list[Amount]:
        within, *between = super().loads(collective, ideal=ideal)
        size, nodes = self.spans(collective.groups)[:2]
        links = max((self.links[0].gpus or 1) - 1, 1)
        used = 1 if collective.kind in POINT_TO_POINT else np.maximum(size / nodes - 1, 1)
        return [within * links / used, *between]
