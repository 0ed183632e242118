"""Replica groups in all their spellings, and the mesh axes that they run along."""

import itertools
import math
import re
from dataclasses import dataclass

import numpy as np

from meshlens.roofline.errors import InputError
from meshlens.roofline.ledger import Groups, Listed, Strided

from .syntax import MAX_DEVICES, integers

_IOTA = re.compile(r"\[([\d, ]++)\](?:T\(([\d, ]++)\))?")
_MESH = re.compile(r"mesh\[([^\]]*+)\]\s*+(?:,\s*+device_ids=\((.*)\))?\s*+\{([^}]*+)\}")
_MESH_AXIS = re.compile(r"'([^']*+)'=(\d+)")
_GROUP_AXIS = re.compile(r"'([^']*+)'(?::\((\d+)\)(\d+))?")


@dataclass(frozen=True)
class Members:
    """The devices of a collective's groups. `ids` lists them, and those with equal `labels` form one group."""

    ids: np.ndarray
    labels: np.ndarray

    @classmethod
    def of_rows(cls, rows: np.ndarray) -> "Members":
        """Returns the members of equal groups, given as a matrix with one group's device ids in each row."""
        return cls(rows.ravel(), np.repeat(np.arange(len(rows)), rows.shape[1]))


def check_devices(count: int) -> int:
    """Returns `count`, or raises `InputError` if no module can run on that many devices."""
    if not 0 < count <= MAX_DEVICES:
        raise InputError(f"The module names {str(count)[:20]} devices. The limit is {MAX_DEVICES:,}: check the file.")
    return count


def parse_groups(text: str) -> Members | None:
    """Parses the value of `replica_groups`, such as `{{0,1},{2,3}}`, `[2,4]<=[8]` or `mesh['a'=8] {'a'}`.

    Returns None for `{}`, which stands for all devices.
    """
    if text.startswith("["):
        shape, _, order = text.partition("<=")
        return Members.of_rows(_iota(order).reshape(integers(shape)[0], -1))
    if text.startswith("mesh"):
        return Members.of_rows(_mesh_rows(text))
    groups = [group for group in text.replace(" ", "").strip("{}").split("},{") if group]
    if not groups:
        return None
    sizes = [group.count(",") + 1 for group in groups]
    return Members(_ids(",".join(groups)), np.repeat(np.arange(len(sizes)), sizes))


def parse_pairs(text: str) -> Members:
    """Returns the sets of devices that the value of `source_target_pairs` connects.

    A device that sends to itself is alone in its set.
    """
    sources, targets = _ids(text.replace("{", "").replace("}", "").strip('"') or "0,0").reshape(-1, 2).T
    count = int(max(sources.max(), targets.max())) + 1
    ahead, behind, labels = np.arange(count), np.arange(count), np.arange(count)
    ahead[sources], behind[targets] = targets, sources
    for _ in range(count.bit_length()):  # each round looks twice as far along the chains and rings
        labels = np.minimum(labels, np.minimum(labels[ahead], labels[behind]))
        ahead, behind = ahead[ahead], behind[behind]
    return Members(np.arange(count), labels)


def _ids(text: str) -> np.ndarray:
    ids = np.array(text.split(","), dtype=np.int64)
    check_devices(int(ids.max()) + 1)
    if ids.min() < 0:
        raise ValueError("a device id is negative")
    return ids


def _iota(text: str) -> np.ndarray:
    if not (match := _IOTA.fullmatch(text.strip())):
        raise ValueError(f"{text[:40]!r} is not a list of devices")
    dims = integers(match[1])
    ids = np.arange(check_devices(math.prod(dims))).reshape(dims)
    return (ids.transpose(integers(match[2])) if match[2] else ids).ravel()


def _mesh_rows(text: str) -> np.ndarray:
    if not (match := _MESH.fullmatch(text)):
        raise ValueError(f"{text[:40]!r} is not a mesh with axes")
    sizes = {name: int(size) for name, size in _MESH_AXIS.findall(match[1])}
    count = check_devices(math.prod(sizes.values()))
    strides = axis_strides(sizes)
    places, first = np.zeros(1, dtype=np.int64), np.ones(count, dtype=bool)
    for name, before, part in _GROUP_AXIS.findall(match[3]):
        size = int(part) if part else sizes[name]
        stride = strides[name] * sizes[name] // (int(before or 1) * size)
        check_devices(len(places) * size)
        places = (places[:, None] + np.arange(size) * stride).ravel()
        first &= np.arange(count) // max(stride, 1) % size == 0
    check_devices(int(first.sum()) * len(places))
    order = np.arange(count) if not match[2] else _iota(match[2]) if "[" in match[2] else _ids(match[2])
    return order[np.flatnonzero(first)[:, None] + places]


def axis_strides(mesh: dict[str, int]) -> dict[str, int]:
    """Returns how far apart in id two neighbours along each axis are. The mesh lists its outermost axis first."""
    strides, stride = {}, 1
    for axis in reversed(mesh):
        strides[axis], stride = stride, stride * mesh[axis]
    return strides


def as_groups(members: Members, devices: int) -> Groups:
    """Returns `Strided` groups if they are the lines or planes of a mesh of all `devices`, and otherwise `Listed`."""
    order = np.lexsort((members.ids, members.labels))
    ids = members.ids[order]
    starts = np.flatnonzero(np.diff(members.labels[order], prepend=-1))
    sizes = np.diff(starts, append=len(ids))
    if sizes.max() == 1:
        return Strided(())
    if len(ids) == devices and sizes.min() == sizes.max() and (dims := _strides(ids.reshape(len(starts), -1))):
        return Strided(dims)
    flat = ids.tolist()
    return Listed(
        tuple(tuple(flat[start : start + size]) for start, size in zip(starts, sizes, strict=True) if size > 1)
    )


def _strides(rows: np.ndarray) -> tuple[tuple[int, int], ...]:
    """The (size, stride) factors that generate every row from its first id, outermost first; none if there are none."""
    offsets = rows[0] - rows[0, 0]
    dims: list[tuple[int, int]] = []
    made, span = np.zeros(1, dtype=np.int64), 1
    while len(made) < len(offsets):
        steps = offsets[:: len(made)]
        stride = int(steps[1])
        breaks = np.flatnonzero(steps != stride * np.arange(len(steps)))
        size = int(breaks[0]) if len(breaks) else len(steps)
        if not stride or stride % span or (rows[:, 0] // stride % size).any():
            return ()
        dims.insert(0, (size, stride))
        made, span = (stride * np.arange(size)[:, None] + made).ravel(), size * stride
    return tuple(dims) if len(made) == len(offsets) and (rows - rows[:, :1] == made).all() else ()


def axes_of(groups: Groups, mesh: dict[str, int]) -> tuple[str, ...]:
    """Returns the axes of `mesh` along which the members of a group differ. A group may take only part of an axis."""
    if isinstance(groups, Listed):
        ids = np.array([device for group in groups.ids for device in group])
        firsts = np.repeat([group[0] for group in groups.ids], [len(group) for group in groups.ids])
    else:
        ids = np.arange(math.prod(mesh.values()))
        firsts = first_of_group(groups, ids)
    strides = axis_strides(mesh)
    return tuple(axis for axis, size in mesh.items() if ((ids // strides[axis] - firsts // strides[axis]) % size).any())


def first_of_group(groups: Strided, ids: np.ndarray) -> np.ndarray:
    """Returns, for each device in `ids`, the lowest id in its group."""
    return ids - sum(ids // stride % size * stride for size, stride in groups.dims)


def infer_mesh(all_groups: list[Groups], devices: int) -> dict[str, int]:
    """Returns the coarsest mesh on which the groups run along whole axes, named `axis0`, `axis1` and so on.

    Groups that do not fit the mesh made for those before them are left to run along parts of axes.
    """
    cuts = {1, devices}
    for groups in all_groups:
        for size, stride in groups.dims if isinstance(groups, Strided) else ():
            for cut in (int(stride), int(size * stride)):
                if all(cut % other == 0 or other % cut == 0 for other in cuts):
                    cuts.add(cut)
    edges = sorted(cuts, reverse=True)
    sizes = [outer // inner for outer, inner in itertools.pairwise(edges)] or [1]
    return {f"axis{index}": size for index, size in enumerate(sizes)}
