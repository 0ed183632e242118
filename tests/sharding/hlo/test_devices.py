import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshlens.roofline.errors import InputError
from meshlens.roofline.ledger import Listed, Strided
from tests.sharding.hlo.programs import ledger_of


def reduction(groups, devices, mesh=None, ids="channel_id=1, use_global_device_ids=true", header=None):
    entry = f"x = f32[64] parameter(0)\n y = f32[64] all-reduce(x), replica_groups={groups}, {ids}, to_apply=add"
    return ledger_of(entry, header=f"num_partitions={devices}" if header is None else header, mesh=mesh)


def permute(pairs, devices, mesh=None):
    entry = f"x = f32[64] parameter(0)\n y = f32[64] collective-permute(x), channel_id=1, source_target_pairs={pairs}"
    return ledger_of(entry, header=f"num_partitions={devices}", mesh=mesh)


def written(rows):
    return "{" + ",".join("{" + ",".join(map(str, row)) + "}" for row in rows) + "}"


def members(groups, devices):
    """The groups as sets of ids, by plain enumeration."""
    if isinstance(groups, Listed):
        return {frozenset(group) for group in groups.ids}
    offsets = [sum(steps) for steps in itertools.product(*(range(0, n * step, step) for n, step in groups.dims))]
    firsts = [first for first in range(devices) if all(first // step % n == 0 for n, step in groups.dims)]
    return {frozenset(first + offset for offset in offsets) for first in firsts}


@pytest.mark.parametrize(
    ("text", "devices", "expected"),
    [
        ("{}", 4, [[0, 1, 2, 3]]),
        ("{{0},{1,2,3}}", 4, [[1, 2, 3]]),
        ("[2,4]<=[8]", 8, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("[4,2]<=[2,4]T(1,0)", 8, [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ("mesh['a'=2,'b'=4] {'a'}", 8, [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ("mesh['a'=2,'b'=4] {'b','a'}", 8, [[0, 4, 1, 5, 2, 6, 3, 7]]),
        ("mesh['a'=8] {'a':(2)2}", 8, [[0, 2], [1, 3], [4, 6], [5, 7]]),
        ("mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b'}", 8, [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ("mesh['a'=2,'b'=2], device_ids=(3,1,2,0) {'b'}", 4, [[3, 1], [2, 0]]),
        ("{{0,3},{1,2}}", 4, [[0, 3], [1, 2]]),
    ],
)
def test_every_spelling_of_replica_groups(text, devices, expected):
    (collective,) = reduction(text, devices).collectives
    assert members(collective.groups, devices) == set(map(frozenset, expected))


@st.composite
def meshes_and_axes(draw):
    sizes = draw(st.lists(st.sampled_from([2, 3, 4, 6]), min_size=1, max_size=4))
    chosen = draw(st.permutations(range(len(sizes))))[: draw(st.integers(1, len(sizes)))]
    return {f"m{index}": size for index, size in enumerate(sizes)}, chosen


@given(meshes_and_axes(), st.sampled_from(["list", "iota", "mesh"]))
def test_the_axes_of_generated_groups_are_recovered(drawn, form):
    mesh, chosen = drawn
    sizes, devices = list(mesh.values()), math.prod(mesh.values())
    order = [axis for axis in range(len(mesh)) if axis not in chosen] + chosen
    rows = np.arange(devices).reshape(sizes).transpose(order).reshape(-1, math.prod(sizes[axis] for axis in chosen))
    synthetic = ",".join(f"'axis_{axis}'={size}" for axis, size in enumerate(sizes))
    text = {
        "list": written(rows),
        "iota": f"{list(rows.shape)}<={sizes}T({str(order)[1:-1]})".replace(" ", ""),
        "mesh": f"mesh[{synthetic}] " + "{" + ",".join(f"'axis_{axis}'" for axis in chosen) + "}",
    }[form]
    (collective,) = reduction(text, devices, mesh).collectives
    assert collective.axes == tuple(f"m{axis}" for axis in sorted(chosen))
    assert isinstance(collective.groups, Strided)
    assert members(collective.groups, devices) == set(map(frozenset, rows.tolist()))
    assert math.prod(reduction(text, devices).mesh.values()) == devices


@given(st.permutations(range(12)), st.sampled_from([2, 3, 4, 6]))
def test_any_groups_keep_their_members(ids, size):
    rows = np.reshape(ids, (-1, size)).tolist()
    (collective,) = reduction(written(rows), 12, {"x": 3, "y": 4}).collectives
    assert members(collective.groups, 12) == set(map(frozenset, rows))
    assert ("x" in collective.axes) == any(len({device // 4 for device in row}) > 1 for row in rows)
    assert ("y" in collective.axes) == any(len({device % 4 for device in row}) > 1 for row in rows)


def test_part_of_an_axis():
    (collective,) = reduction("[8,2]<=[16]", 16, {"data": 2, "model": 8}).collectives
    assert (collective.axes, collective.groups.size) == (("model",), 2)


def test_without_a_mesh_the_groups_suggest_one():
    ledger = reduction("[8,4]<=[2,4,4]T(0,2,1)", 32, header="")
    assert ledger.mesh == {"axis0": 2, "axis1": 4, "axis2": 4}
    assert ledger.collectives[0].axes == ("axis1",)


def test_a_mesh_of_the_wrong_size_is_refused():
    with pytest.raises(InputError, match="x=2,y=2 has 4 devices, but the module runs on 8"):
        reduction("[1,8]<=[8]", 8, {"x": 2, "y": 2})


@pytest.mark.parametrize(
    ("ids", "expected"),
    [("dimensions={}", [[0, 3], [1, 4], [2, 5]]), ("channel_id=1", [[0, 1, 2, 3, 4, 5]])],
    ids=["each partition alone", "all partitions together"],
)
def test_ids_are_replicas_unless_they_are_global(ids, expected):
    (collective,) = reduction("{{0,1}}", 6, ids=ids, header="replica_count=2, num_partitions=3").collectives
    assert members(collective.groups, 6) == set(map(frozenset, expected))


def test_self_pairs_and_groups_of_one_move_nothing():
    assert reduction("[4,1]<=[4]", 4).collectives == ()
    assert permute("{{0,0},{1,1}}", 2).collectives == ()
    (swap,) = permute("{{0,0},{1,2},{2,1},{3,3}}", 4).collectives
    assert (swap.groups, swap.sent_bytes) == (Listed(((1, 2),)), 256)


def test_a_pipelines_shift_over_many_devices_runs_along_its_axis():
    pairs = written((device, device + 1024) for device in range(15 * 1024))
    (shift,) = permute(pairs, 16384, {"pp": 16, "dp": 128, "tp": 8}).collectives
    assert (shift.groups, shift.axes) == (Strided(((16, 1024),)), ("pp",))


@given(st.permutations(range(9)), st.integers(1, 9))
def test_a_permutes_groups_are_the_devices_that_its_pairs_connect(targets, senders):
    pairs = list(enumerate(targets))[:senders]
    connected = {device: frozenset([device]) for device in range(9)}
    for source, target in pairs:
        joined = connected[source] | connected[target]
        connected |= dict.fromkeys(joined, joined)
    found = [members(collective.groups, 9) for collective in permute(written(pairs), 9).collectives]
    assert set().union(*found) == {group for group in connected.values() if len(group) > 1}


@pytest.mark.parametrize(
    "annotation",
    ["sharding={devices=[4,1]<=[4]}", 'frontend_attributes={xla.sdy.sharding="#sdy.sharding<@mesh, [{}, {}]>"}'],
)
def test_a_module_that_is_not_partitioned_is_refused(annotation):
    with pytest.raises(InputError, match="not partitioned yet"):
        ledger_of(f"x = f32[8,8] parameter(0), {annotation}\n y = f32[8,8] add(x, x)", header="num_partitions=4")


def test_a_mesh_in_the_header_shows_that_a_module_is_not_for_one_device():
    header = 'frontend_attributes={xla.sdy.meshes={mesh = #sdy.mesh<["a"=4, "b2"=2]>}}'
    with pytest.raises(InputError, match=r"not partitioned yet.* all 8 devices"):
        ledger_of("x = f32[8] parameter(0)", header=header)
