"""The torus against the scaling book's worked answers, JAX's own placement and a link-by-link simulation."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from meshlens.roofline.hardware.cluster import build_cluster, load_cluster
from meshlens.roofline.ledger import Collective, Listed, Strided, strides
from meshlens.roofline.pricing.communication import Network
from tests.roofline.hardware import links

KINDS = ["all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute"]


def along(mesh, axes):
    return Strided(tuple((mesh[axis], strides(mesh)[axis]) for axis in axes))


def seconds(cluster, mesh, axes, size_bytes=1.0, kind="all-gather", ideal=True):
    collective = Collective(name="", kind=kind, bytes=size_bytes, groups=along(mesh, axes))
    return Network(cluster, mesh, ideal=ideal).time_s(collective)


def tpu(name, topology=None, slices=None):
    return load_cluster(f"tpu-{name}").sliced(topology, slices)


CUBE = {"a": 4, "b": 4, "c": 4}


@pytest.mark.parametrize(
    ("cluster", "mesh", "axes", "size_bytes", "expected_s"),
    [
        (tpu("v4"), CUBE, "a", 2_097_152, 17.5e-6),
        (tpu("v5e", "8x4"), {"a": 8, "b": 4}, "b", 2 * 2048 * 8192, 559e-6),
        (tpu("v4"), CUBE, "ab", 2 * 1024 * 4096, 43.7e-6),
    ],
)
def test_the_books_all_gathers(cluster, mesh, axes, size_bytes, expected_s):
    assert seconds(cluster, mesh, axes, size_bytes) == pytest.approx(expected_s, rel=0.002)
    assert seconds(cluster, mesh, axes, size_bytes, "all-reduce") == pytest.approx(2 * expected_s, rel=0.002)


def test_an_all_to_all_on_a_long_ring_takes_a_quarter_of_the_gather():
    ring, mesh = tpu("v5p", "4x4x256"), {"a": 16, "b": 256}
    quarter = seconds(ring, mesh, "b", 256) / 4
    assert seconds(ring, mesh, "b", 1, "all-to-all") == pytest.approx(quarter, rel=0.005)


@pytest.mark.parametrize(
    ("topology", "mesh", "tokens"),
    [("4x4x512", {"a": 16, "b": 512}, 2550), ("16x20x28", {"b": 8960}, 850)],
)
def test_the_books_critical_batches(topology, mesh, tokens):
    assert 459e12 * seconds(tpu("v5p", topology), mesh, "b") == pytest.approx(tokens, rel=0.003)


def test_the_books_limit_between_slices():
    tokens_a_chip = 459e12 * seconds(tpu("v5p", "4x4x4", 1000), {"b": 64_000}, "b")
    assert 64 * tokens_a_chip == pytest.approx(73_440, rel=0.002)


def test_a_hop_takes_a_microsecond():
    """The far side of a ring of 16 is 8 hops away, and the far end of a line of 8 is 7."""
    mesh, launch_s = {"line": 8, "ring": 16}, tpu("v5e").collective_launch_s
    waits_s = [seconds(tpu("v5e"), mesh, [axis], 0, ideal=False) - launch_s for axis in mesh]
    assert waits_s == pytest.approx([7e-6, 8e-6])


def test_axes_that_share_no_links_do_not_slow_each_other():
    mesh = {"dp": 2, "fsdp": 32, "tp": 4}
    network = Network(tpu("v5p", "4x4x8", 2), mesh)
    assert network.placement.physical_axes() == {"dp": {"slices": 2}, "fsdp": {"y": 4, "z": 8}, "tp": {"x": 4}}
    gathers = (Collective(name="", kind="all-gather", bytes=1, groups=along(mesh, [axis])) for axis in mesh)
    loaded = [np.flatnonzero(network.rates(each).levels).tolist() for each in gathers]
    assert loaded == [[3], [1, 2], [0]]
    assert [network.outermost(along(mesh, [axis])).name for axis in mesh] == ["DCN", "ICI", "ICI"]


def test_the_two_devices_of_a_chip_share_its_links():
    chips, devices = tpu("v7x"), tpu("v7x").by_device()
    assert (devices.gpu.bf16_flops, devices.gpu.memory_bytes, devices.words.chip) == (1155e12, 103e9, "device")
    assert seconds(devices, {"a": 128}, "a") == pytest.approx(seconds(chips, {"a": 64}, "a"), rel=0.001)
    assert Network(devices, {"a": 64, "b": 2}).placement.physical_axes()["b"] == {"core": 2}


@st.composite
def meshes_on_slices(draw, sides=(1, 2, 3, 4, 6, 8, 9), most=96):
    """Returns a shape, whether each axis wraps, and a mesh of its chips. JAX 0.10 cannot split a side of 5."""
    shape = tuple(draw(st.lists(st.sampled_from(sides), min_size=2, max_size=3)))
    left, sizes = math.prod(shape), []
    assume(8 < left <= most)
    for _ in range(draw(st.integers(0, 3))):
        sizes.append(draw(st.sampled_from([size for size in range(1, left + 1) if left % size == 0])))
        left //= sizes[-1]
    wraps = tuple(side > 2 and draw(st.booleans()) for side in shape)
    return shape, wraps, dict(zip("abcd", [*sizes, left], strict=False))


def torus(shape, wraps):
    """Returns a cluster of one such slice, whose links carry a byte a nanosecond."""
    cube = [side if wrapped else side + 1 for side, wrapped in zip(shape, wraps, strict=True)]
    text, cube_text = ("x".join(map(str, each)) for each in (shape, cube))
    ici = {"gb_s": 1, "chips": 9999, "cube": cube_text, "small": [text], "topology": text, "wraparound": "axes"}
    return build_cluster({"base": "tpu-v5p", "ici": ici}, "test")


def jax_groups(shape, mesh, axes, kind="TPU v4"):
    """Returns the chips of each group along `axes`, as coordinates, where JAX itself puts them."""
    from jax.experimental import mesh_utils

    coordinates = [(*chip, 0)[:3] for chip in np.ndindex(shape)]
    devices = [SimpleNamespace(platform="tpu", device_kind=kind, coords=each, core_on_chip=0) for each in coordinates]
    placed = mesh_utils.create_device_mesh(tuple(mesh.values()), devices, allow_split_physical_axes=True)
    inner = [list(mesh).index(axis) for axis in axes]
    rows = np.moveaxis(placed, inner, range(-len(inner), 0)).reshape(-1, math.prod(mesh[axis] for axis in axes))
    return [[device.coords[: len(shape)] for device in row] for row in rows]


def assert_laid_as_by_jax(cluster, shape, mesh, axes, kind="TPU v4"):
    ours = Network(cluster, mesh).placement.physical_axes()
    for axis in axes:
        group = jax_groups(shape, mesh, [axis], kind)[0]
        taken = {name: len(set(places)) for name, places in zip("xyz", zip(*group, strict=True), strict=False)}
        assert ours.get(axis, {}) == {name: count for name, count in taken.items() if count > 1}


@pytest.mark.compiler
@settings(max_examples=100, derandomize=True, deadline=None)
@given(meshes_on_slices(sides=(2, 4, 8, 12, 16), most=1024))
def test_mesh_axes_lie_where_jax_lays_them(case):
    shape, wraps, mesh = case
    assert_laid_as_by_jax(torus(shape, wraps), shape, mesh, list(mesh))


@pytest.mark.compiler
@pytest.mark.parametrize("sizes", [(2, 4), (4, 2)])
@pytest.mark.parametrize(("name", "kind", "shape"), [("v5e", "TPU v5 lite", (2, 4)), ("v5p", "TPU v5p", (2, 2, 2))])
def test_the_chips_of_one_host_are_taken_in_order_as_by_jax(name, kind, shape, sizes):
    """JAX also reverses every other row, to make a ring, so only the inner axis lies on a grid."""
    assert_laid_as_by_jax(tpu(name), shape, dict(zip("ab", sizes, strict=True)), "b", kind)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(meshes_on_slices(), st.data())
def test_the_formulas_agree_with_a_simulation_of_every_link(case, data):
    shape, wraps, mesh = case
    first = data.draw(st.integers(0, len(mesh) - 1))
    axes = list(mesh)[first : data.draw(st.integers(first + 1, len(mesh)))]
    assume(math.prod(mesh[axis] for axis in axes) > 1)
    groups, cluster = jax_groups(shape, mesh, axes), torus(shape, wraps)
    simulations = {"all-gather": links.all_gather, "all-to-all": links.all_to_all}
    simulations |= {"collective-permute": links.shift} if len(axes) == 1 else {}
    for kind, simulate in simulations.items():
        assert seconds(cluster, mesh, axes, 1e9, kind) == pytest.approx(simulate(groups, shape, wraps), rel=0.02), kind


@settings(max_examples=30, derandomize=True, deadline=None)
@given(meshes_on_slices(), st.sampled_from(KINDS))
def test_listed_groups_cost_what_the_same_strided_ones_do(case, kind):
    shape, wraps, mesh = case
    ids = np.arange(math.prod(shape)).reshape(mesh["a"], -1).T
    listed = Collective(name="", kind=kind, bytes=1e6, groups=Listed(tuple(map(tuple, ids.tolist()))))
    cluster = torus(shape, wraps)
    assert Network(cluster, mesh).time_s(listed) == pytest.approx(seconds(cluster, mesh, "a", 1e6, kind, ideal=False))


@pytest.mark.parametrize("kind", KINDS)
def test_an_array_of_meshes_costs_what_each_does_alone(kind):
    cluster, sizes = tpu("v5p", slices=2), np.array([[2, 128, 1], [2, 16, 8], [8, 1, 32], [4, 32, 2], [1, 256, 1]])
    together = seconds(cluster, dict(zip("abc", sizes.T, strict=True)), "b", 1e8, kind, ideal=False)
    alone = [seconds(cluster, dict(zip("abc", each, strict=True)), "b", 1e8, kind, ideal=False) for each in sizes]
    assert together == pytest.approx(alone)
    assert together[2] == 0
