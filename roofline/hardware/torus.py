"""The torus topology of TPU slices, and what a collective costs on it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..ledger import Collective, Groups, Strided
from ..units import Amount
from .topology import POINT_TO_POINT, Level, Mesh, NetworkPlacement, Topology
from .torus_axes import ONE_HOST, Digits, Pod, Shape, Slicing, TorusAxis, Ways, assign, most_compact, show_shape

# What a collective costs on slices of a torus, from how its groups lie along each physical axis.


SLICES = "slices"  # the name of the axis along which the data-centre network joins the slices


class Line(NamedTuple):
    """The part of a group that lies along one physical axis."""

    axis: TorusAxis
    members: float
    spacing: float  # in hops
    is_ring: bool


class _Lie(NamedTuple):
    """How some groups lie. A search's layouts repeat the same few meshes, so only the distinct cases are worked out."""

    groups: Groups
    slices: np.ndarray
    ways: Ways
    case: np.ndarray  # of each layout


class OnTorus(NetworkPlacement):
    """A mesh on equal slices. Each physical axis is one set of links, and the network between slices is the last."""

    def __init__(self, mesh: Mesh, levels: tuple[Level, ...], axes: tuple[TorusAxis, ...], slices: int) -> None:
        shape = tuple(axis.length for axis in axes)
        self.axes, self.links = axes, (*[levels[0]] * len(axes), levels[1])
        self.per_domain = math.prod(shape)
        sizes, self._mesh_case = _distinct([*mesh.values()] or [1])
        factors = [assign(tuple(mesh_sizes), slices, shape) for mesh_sizes in np.array(sizes, int).T.tolist()]
        self._names, self._digits = list(mesh), Digits.of(np.array(factors, float).transpose(1, 2, 0))
        self._rings = np.array([[axis.length if axis.wraps else np.inf] for axis in axes])
        self._links = np.array([[axis.link] for axis in axes])
        self._lies: dict[int, _Lie] = {}

    def spans(self, groups: Groups) -> list[Amount]:
        """Returns a group's chips, the slices that it touches, and 1."""
        lie = self._lie(groups)
        return [np.asarray(groups.size, float), lie.slices[lie.case], np.asarray(1.0)]

    def loads(self, collective: Collective, *, ideal: bool) -> list[Amount]:
        """Returns the load on each physical axis, then on the network between slices."""
        _, slices, ways, case = self._lie(collective.groups)
        if collective.kind == "all-to-all":
            within, between = ways.all_to_all_loads, 1 - 1 / slices
        elif collective.kind in POINT_TO_POINT:
            within, between = ways.shift_loads, 1.0 * (slices > 1)
        else:  # each chip fetches its own piece from the other slices, and the pieces are then gathered within
            passes = 2 if collective.kind == "all-reduce" else 1
            within, between = passes * ways.gather_loads, passes * (1 - 1 / slices) / ways.members.prod(axis=0)
        return [*within[:, case], between[case]]

    def hops_s(self, kind: str, groups: Groups) -> Amount:
        """Returns the seconds to reach the farthest member, one axis after another, and to go round the slices."""
        _, slices, ways, case = self._lie(groups)
        to_next = kind in POINT_TO_POINT
        hops = (ways.used * ways.sharing).sum(axis=0) if to_next else ways.farthest
        crossings = slices > 1 if to_next or kind == "all-to-all" else slices - 1
        passes = 2 if kind == "all-reduce" else 1
        return passes * (hops[case] * self.links[0].hop_s + crossings[case] * self.links[-1].hop_s)

    def lines(self, groups: Groups) -> list[Line]:
        """Returns how a group of one mesh lies along each physical axis that it uses."""
        ways = self._lie(groups).ways
        placed = zip(self.axes, ways.members.flat, ways.sharing.flat, ways.directions.flat, strict=True)
        return [
            Line(axis, members, spacing, directions > 1) for axis, members, spacing, directions in placed if members > 1
        ]

    def physical_axes(self) -> dict[str, dict[str, int]]:
        """Returns how many slices, and how many chips of x, y and z, each axis above 1 of one mesh takes."""
        physical = [SLICES, *(axis.name for axis in self.axes)]
        taken = (
            {name: int(factor) for name, factor in zip(physical, factors, strict=True) if factor > 1}
            for factors in self._digits.size[..., 0]
        )
        return {name: factors for name, factors in zip(self._names, taken, strict=False) if factors}

    @property
    def splits_axes(self) -> bool:
        """Whether two axes of one mesh share a physical axis, which JAX has to be told to allow."""
        users = np.count_nonzero(self._digits.size[:, 1:] > 1, axis=0)
        return self.per_domain > ONE_HOST and bool(np.any(users > 1))

    def _lie(self, groups: Groups) -> _Lie:
        if id(groups) not in self._lies:  # the groups stay with their entry, so that the id stays theirs
            dims = groups.dims if isinstance(groups, Strided) else ()
            (meshes, *flat), case = _distinct([self._mesh_case, *(amount for dim in dims for amount in dim)])
            distinct = Strided(tuple(zip(flat[::2], flat[1::2], strict=True))) if dims else groups
            members, spans = Digits(*(column[..., meshes] for column in self._digits)).extents(distinct)
            slices, members, spans = members[0], members[1:], spans[1:]
            ways = Ways(members, spans / members, 1 + (spans >= self._rings), self._links)
            self._lies[id(groups)] = _Lie(groups, slices, ways, case)
        return self._lies[id(groups)]


def _distinct(columns: Sequence[Amount]) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns the distinct rows of whole-numbered columns that broadcast, and which of them each row is."""
    arrays = np.broadcast_arrays(*(np.asarray(column, np.int64) for column in columns))
    keys = np.zeros(arrays[0].size, np.int64)
    for array in arrays:  # a hash that wraps round at 64 bits: far quicker than sorting whole rows
        keys = keys * 0x5851F42D4C957F2D + array.ravel()
    _, firsts, cases = np.unique(keys, return_index=True, return_inverse=True)
    return [array.flat[firsts] for array in arrays], cases.reshape(arrays[0].shape)


CROSS_SLICES = ("pp", "dp")  # the axes whose traffic is light enough for the network between slices
WIDEST_TP = 64  # a cube, or a square of 8
CORE_LINK = 6  # the link between the two devices of a v7x chip, in links between chips
MOST_CHIPS = 2**20  # how far a search for the nearest count goes


@dataclass(frozen=True, kw_only=True)
class Torus(Topology):
    """A job takes one or more equal slices. What `shape` and `slices` leave open follows from its chip count."""

    kind = "torus"

    pod: Pod
    shape: Shape | None = None
    slices: int | None = None
    cores: int = 1  # above 1, a mesh counts the devices of each chip, which make one more axis
    cloud_prefix: str = ""  # of the names that slices are ordered by, such as "v5p"
    cloud_cores: int = 1  # that such a name counts in a chip

    @property
    def fixed_gpus(self) -> int | None:
        """The devices of the given shape, in one slice unless more are asked for."""
        return math.prod(self.shape) * (self.slices or 1) * self.cores if self.shape else None

    def slicing(self, gpus: int) -> Slicing:
        """Returns the slices of a job of `gpus` devices. A count that is not on offer gets the most compact shape."""
        chips = gpus // self._cores_of(gpus)
        shape = self._offered(chips) or replace(self, shape=None, slices=None)._offered(chips)
        shape = shape or most_compact(chips, len(self.pod.cube))
        return Slicing(shape, chips // math.prod(shape), self.pod.wraps(shape))

    def cloud_name(self, gpus: int) -> str:
        """Returns the name by which one of the job's slices is ordered, such as "v5p-256" for 128 chips."""
        return f"{self.cloud_prefix}-{math.prod(self.slicing(gpus).shape) * self.cloud_cores}"

    def place(self, mesh: Mesh, levels: tuple[Level, ...], gpus_used: int | None) -> NetworkPlacement:
        """Lays `mesh` on the slices as JAX does."""
        gpus = int(np.max(math.prod(mesh.values())))
        shape, slices, wraps = self.slicing(gpus)
        link = 1 / (2 * len(shape))
        axes = [TorusAxis(*along, link) for along in zip("xyz", shape, wraps, strict=False)]
        if (cores := self._cores_of(gpus)) > 1:
            axes.append(TorusAxis("core", cores, False, link * cores * CORE_LINK))
        return OnTorus(mesh, levels, tuple(axes), slices)

    def offers(self, gpus: int) -> bool:
        """Returns whether `gpus` devices make whole slices, of the given shape and number if there are such."""
        return gpus % self.cores == 0 and self._offered(gpus // self.cores) is not None

    def check(self, gpus: int) -> None:
        """Raises an `InputError` that names the nearest counts, unless `gpus` devices make whole slices."""
        if self.offers(gpus):
            return
        unit = "chips" if self.cores == 1 else "devices"
        nearest = [self._first(range(min(gpus, MOST_CHIPS), 0, -1)), self._first(range(gpus, MOST_CHIPS))]
        counts = " or ".join(f"{count:,} ({self._describe(count)})" for count in nearest if count)
        slices = f"{self.slices:,} slices" if (self.slices or 1) > 1 else "a slice" if self.slices else "whole slices"
        of_shape = f" of {show_shape(self.shape)}" if self.shape else ""
        other_way = "" if self.shape or self.slices else " For several smaller slices, give --slices."
        raise InputError(f"{gpus:,} {unit} do not make {slices}{of_shape}. Take {counts or 'fewer'}.{other_way}")

    def rounded_up(self, gpus: int) -> int:
        """Returns the least count on offer that is at least `gpus`, or the largest if there is none."""
        if self.slices and gpus >= (most := self.fixed_gpus or self.slices * self.pod.sizes()[-1] * self.cores):
            return most
        return self._first(range(gpus, max(2 * gpus, MOST_CHIPS))) or gpus

    def suits(self, mesh: Mesh) -> Amount:
        """Returns whether data and pipeline parallelism are enough to cross the slices."""
        slices = self.slicing(int(np.max(math.prod(mesh.values())))).slices
        return math.prod(mesh.get(axis, 1) for axis in CROSS_SLICES) % slices == 0

    def widest_tp(self, domain: int) -> int:
        """Returns a bound well past the degree at which the links hold tensor parallelism back."""
        return min(domain, WIDEST_TP)

    def _cores_of(self, gpus: int) -> int:
        return math.gcd(gpus, self.cores)

    def _offered(self, chips: int) -> Shape | None:
        if self.shape:
            slices, spare = divmod(chips, math.prod(self.shape))
            return self.shape if not spare and self.slices in (None, slices) else None
        if self.slices or chips <= self.pod.chips:
            per_slice, spare = divmod(chips, self.slices or 1)
            return None if spare else self.pod.usual(per_slice)
        # Past one pod, a job takes the fewest slices of whole cubes, none of them under half the largest.
        cubes, spare = divmod(chips, math.prod(self.pod.cube))
        counts = () if spare else range(math.ceil(chips / self.pod.chips), 2 * chips // self.pod.chips + 1)
        return next((self.pod.usual(chips // count) for count in counts if cubes % count == 0), None)

    def _first(self, counts: Iterable[int]) -> int | None:
        return next(filter(self.offers, counts), None)

    def _describe(self, gpus: int) -> str:
        slicing = self.slicing(gpus)
        return f"{slicing.slices:,} slices of {slicing.text}" if slicing.slices > 1 else slicing.text
