"""The shapes of TPU slices, and how mesh axes and device groups map to their physical axes."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from ..errors import InputError
from ..ledger import Groups, Listed, Strided

# The shapes in which a pod's chips can be had, and which of their axes wrap round.


Shape: TypeAlias = tuple[int, ...]  # chips along x, y and, in three dimensions, z


def parse_shape(text: object, name: str) -> Shape:
    """Reads a shape such as "4x4x8". `name` is what an error message calls it."""
    sides = re.split(r"\s*[x×*]\s*", str(text).strip().lower())
    if len(sides) not in (2, 3) or not all(re.fullmatch(r"[1-9][0-9]{0,3}", side) for side in sides):
        raise InputError(f"{name} must be the shape of one slice, such as 4x4x8 or 16x16, not {str(text)[:40]!r}.")
    return tuple(map(int, sides))


def show_shape(shape: Shape) -> str:
    """Returns a shape as it is typed: "4x4x8"."""
    return "x".join(map(str, shape))


def factorings(count: int, limits: Shape) -> Iterator[Shape]:
    """Yields every way to write `count` as a product with one factor for each of `limits`, which it divides."""
    if not limits:
        yield from ([()] if count == 1 else [])
        return
    for factor in _divisors(math.gcd(count, limits[0])):
        yield from ((factor, *rest) for rest in factorings(count // factor, limits[1:]))


@cache
def _divisors(count: int) -> tuple[int, ...]:
    low = [factor for factor in range(1, math.isqrt(count) + 1) if count % factor == 0]
    return tuple(sorted({*low, *(count // factor for factor in low)}))


@cache
def most_compact(count: int, dimensions: int) -> Shape:
    """Returns the shape of `count` chips that is nearest to a cube, with its shortest side first."""
    return min(factorings(count, (count,) * dimensions), key=lambda shape: (sum(shape), shape))


class Slicing(NamedTuple):
    """A job's chips as equal slices, which the data-centre network joins."""

    shape: Shape
    slices: int
    wraps: tuple[bool, ...]  # for each axis, whether a link joins its two ends

    @property
    def text(self) -> str:
        """One slice's shape, as it is typed."""
        return show_shape(self.shape)


@dataclass(frozen=True, kw_only=True)
class Pod:
    """The slices that one kind of TPU comes in."""

    chips: int  # in the largest slice
    cube: Shape  # any whole number of these along each axis makes a slice
    small: tuple[Shape, ...] = ()  # the slices that are less than a cube
    wraps_by_axis: bool = False  # an axis as long as the cube's wraps by itself; otherwise only whole cubes wrap

    def offers(self, shape: Shape) -> bool:
        """Returns whether a slice can have this shape, with its sides in any order."""
        listed = sorted(shape) in map(sorted, self.small)
        return listed or (len(shape) == len(self.cube) and all(self._whole(shape)) and math.prod(shape) <= self.chips)

    def wraps(self, shape: Shape) -> tuple[bool, ...]:
        """Returns, for each axis of a slice, whether a link joins its two ends."""
        whole = self._whole(shape)
        return whole if self.wraps_by_axis else (all(whole),) * len(shape)

    def usual(self, chips: int) -> Shape | None:
        """Returns the shape that a slice of so many chips has unless another is asked for, or None if it has none."""
        cubes, spare = divmod(chips, math.prod(self.cube))
        if spare or not 0 < chips <= self.chips:
            return next((shape for shape in self.small if math.prod(shape) == chips), None)
        return tuple(count * side for count, side in zip(most_compact(cubes, len(self.cube)), self.cube, strict=True))

    def sizes(self) -> list[int]:
        """Returns the chip counts of all slices, from the least."""
        cube = math.prod(self.cube)
        return sorted({*map(math.prod, self.small), *range(cube, self.chips + 1, cube)})

    def nearest(self, shape: Shape) -> list[Shape]:
        """Returns the usual slices of the same size as `shape`, or else of the next sizes below and above."""
        chips, sizes = math.prod(shape), self.sizes()
        around = [size for size in sizes if size <= chips][-1:] + [size for size in sizes if size >= chips][:1]
        return [usual for size in dict.fromkeys(around) if (usual := self.usual(size))]

    def _whole(self, shape: Shape) -> tuple[bool, ...]:
        return tuple(side % unit == 0 for side, unit in zip(shape, self.cube, strict=True))


# Which physical axes each mesh axis takes, by the rules of `jax.make_mesh` and `create_hybrid_device_mesh`.
#
# JAX takes the last mesh axis to be the busiest, and serves it first. The tests hold these rules to JAX's own.


ONE_HOST = 8  # JAX hands out the devices of a slice this small in their own order, with x changing fastest

# For each mesh axis, outermost first: how many chips it takes of each physical axis.
Assignment: TypeAlias = tuple[Shape, ...]


@lru_cache(maxsize=2**16)
def assign(sizes: Shape, slices: int, shape: Shape) -> Assignment:
    """Returns the factors that each mesh axis takes: of the slices, then of each axis of `shape`.

    Args:
        sizes: The mesh's axes, outermost first. The outermost ones cross the slices.
        slices: How many slices there are.
        shape: One slice's physical axes.

    Example:
        >>> assign((64, 4), 2, (4, 4, 8))
        ((2, 1, 4, 8), (1, 4, 1, 1))
    """
    across = _in_order(sizes, (slices,))
    innermost_first = tuple(size // taken for size, (taken,) in zip(sizes, across, strict=True))[::-1]
    if math.prod(shape) <= ONE_HOST:
        within = _in_order(innermost_first, shape)
    else:
        within = _on_whole_axes(innermost_first, shape) or _on_split_axes(innermost_first, shape)
    return tuple(outer + inner for outer, inner in zip(across, within[::-1], strict=True))


def _less(free: Shape, taken: Shape) -> Shape:
    return tuple(side // factor for side, factor in zip(free, taken, strict=True))


def _in_order(sizes: Sequence[int], shape: Shape) -> list[Shape]:
    """Each mesh axis takes all that it can of the first physical axis, then of the next."""
    assigned, free = [], shape
    for size in sizes:
        taken: Shape = ()
        for side in free:
            taken += (math.gcd(size // math.prod(taken), side),)
        assigned.append(taken)
        free = _less(free, taken)
    return assigned


def _on_whole_axes(sizes: Sequence[int], shape: Shape) -> list[Shape] | None:
    """Each mesh axis takes as many whole physical axes as multiply to its size. None if one finds no such axes."""
    assigned, free = [], shape
    for size in sizes:
        taken = next((choice for choice in _whole_choices(free) if math.prod(choice) == size), None)
        if taken is None:
            return None
        assigned.append(taken)
        free = _less(free, taken)
    return assigned


def _whole_choices(free: Shape) -> Iterator[Shape]:
    axes = [at for at, side in enumerate(free) if side > 1]
    for count in range(len(axes), -1, -1):
        for chosen in itertools.combinations(axes, count):
            yield tuple(side if at in chosen else 1 for at, side in enumerate(free))


def _on_split_axes(sizes: Sequence[int], shape: Shape) -> list[Shape]:
    assigned, free = [], shape
    for size in sizes:
        assigned.append(_best_split(size, free, shape))
        free = _less(free, assigned[-1])
    return assigned


@lru_cache(maxsize=2**14)
def _best_split(size: int, free: Shape, shape: Shape) -> Shape:
    """Prefers the most chips on whole axes, then the most whole axes, then axes that are already split, then x."""

    def merit(taken: Shape) -> tuple[int, int, int, Shape]:
        whole = [factor for factor, side in zip(taken, shape, strict=True) if factor == side > 1]
        on_split = [factor for factor, left, side in zip(taken, free, shape, strict=True) if left < side]
        return math.prod(whole), len(whole), math.prod(on_split), taken

    return max(factorings(size, free), key=merit)


# How groups of device ids lie along the physical axes, and how fast they can send along each.
#
# Along one axis, a group passes a buffer on at the rate of one link, or of two if it goes right round a ring. Where s
# groups are interleaved on the axis, each has 1 / s of that. The tests check all this link by link.


class TorusAxis(NamedTuple):
    """A physical axis of a slice."""

    name: str
    length: int
    wraps: bool
    link: float  # one link's rate, over that of all a chip's links


@dataclass(frozen=True)
class Ways:
    """A group's way along each physical axis. Every array is over those axes, then over meshes."""

    members: np.ndarray
    sharing: np.ndarray  # the groups that use the same links, which is also the hops from one member to the next
    directions: np.ndarray  # 2 round a ring, 1 along a line
    link: np.ndarray

    @cached_property
    def used(self) -> np.ndarray:
        """Whether the group lies along the axis at all."""
        return self.members > 1

    @cached_property
    def rate(self) -> np.ndarray:
        """The rate at which the group's slowest member takes in data."""
        return self.link * self.directions / self.sharing

    @cached_property
    def farthest(self) -> np.ndarray:
        """The hops, over all axes, between the two members that are farthest apart."""
        return (np.ceil((self.members - 1) / self.directions) * self.sharing).sum(axis=0)

    @cached_property
    def gather_loads(self) -> np.ndarray:
        """The load of an all-gather, which is the same on all the axes that it uses.

        The buffer is cut into parts that take the axes in different orders, so that all links work at once. Any set of
        the axes has to bring a chip at least the shards that lie along them, and the slowest such set is the bound.
        """
        chosen = _sets_of(len(self.members))
        others = np.where(chosen, self.members, 1).prod(axis=1) - 1
        rates = (chosen * (self.used * self.rate)).sum(axis=1)
        slowest = (others / (rates + (others == 0))).max(axis=0)
        return self.used * (slowest / self.members.prod(axis=0))

    @property
    def all_to_all_loads(self) -> np.ndarray:
        """Each member's buffer is cut into n pieces, and ⌊n² / 4⌋ pieces cross the middle of the axis each way."""
        return np.floor(self.members**2 / 4) / self.members / self.rate

    @property
    def shift_loads(self) -> np.ndarray:
        """Each member sends to the next, past the other groups' chips. A pair across a ring has both ways round."""
        paths = np.where(self.members == 2, self.directions, 1)
        return self.used * self.sharing / (self.link * paths)


@cache
def _sets_of(axes: int) -> np.ndarray:
    """Returns every set of so many axes, as a row that says which are in it."""
    return np.array(list(itertools.product((False, True), repeat=axes)))[..., None]


class Digits(NamedTuple):
    """The factors that mesh axes take of physical axes. Device ids are numbers written in these digits.

    Each field is an array over mesh axes, physical axes (the slices first) and meshes.
    """

    size: np.ndarray
    stride: np.ndarray  # between neighbours, in device ids
    spacing: np.ndarray  # the same, in hops along the physical axis

    @classmethod
    def of(cls, factors: np.ndarray) -> "Digits":
        """Inner mesh axes lie closest together, and within one mesh axis, z changes fastest."""
        in_a_row = factors.reshape(-1, factors.shape[-1])
        return cls(factors, _product_after(in_a_row).reshape(factors.shape), _product_after(factors))

    def extents(self, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
        """Returns, by physical axis and mesh, a group's members and the chips that it spans with those interleaved."""
        return self._of_listed(groups) if isinstance(groups, Listed) else self._of_strided(groups)

    def _of_strided(self, groups: Strided) -> tuple[np.ndarray, np.ndarray]:
        members = span = np.ones(self.size.shape[1:])
        for size, stride in groups.dims:  # each covers a range of strides, and so does each digit
            low, high = np.maximum(stride, self.stride), np.minimum(stride * size, self.stride * self.size)
            members = members * np.maximum(high / low, 1).prod(axis=0)
            span = np.maximum(span, ((high > low) * self.spacing * high / self.stride).max(axis=0))
        return members, span

    def _of_listed(self, groups: Listed) -> tuple[np.ndarray, np.ndarray]:
        """Takes the members of the most scattered group to be evenly spaced."""
        members = span = np.ones(self.size.shape[1:])
        for ids in groups.ids:
            places = np.sort((np.reshape(ids, (-1, 1, 1, 1)) // self.stride % self.size * self.spacing).sum(axis=1), 0)
            gaps = np.count_nonzero(np.diff(places, axis=0), axis=0)
            members = np.maximum(members, gaps + 1)
            span = np.maximum(span, np.ptp(places, axis=0) * (gaps + 1) / np.maximum(gaps, 1))
        return members, np.maximum(span, members)


def _product_after(factors: np.ndarray) -> np.ndarray:
    return np.cumprod(factors[::-1], axis=0)[::-1] / factors
