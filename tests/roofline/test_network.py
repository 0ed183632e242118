"""The worked answers of "How To Scale Your Model", and what must hold of any collective."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.ledger import Collective, Strided
from meshlens.roofline.pricing.communication import Network

ARRAY = 2 * 1024 * 16384
KINDS = ["all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute"]


def seconds(kind, size_bytes, gpus, *, inner=1, cluster="h100", ideal=True, copies=1):
    collective = Collective(name="", kind=kind, bytes=size_bytes, groups=Strided(((gpus, inner),)), copies=copies)
    return Network(load_cluster(cluster), {"outer": gpus, "inner": inner}, ideal=ideal).time_s(collective)


@pytest.mark.parametrize(
    ("kind", "size_bytes", "gpus", "expected_s"),
    [
        ("all-gather", ARRAY, 8, 65.2e-6),
        ("reduce-scatter", ARRAY, 8, 65.2e-6),
        ("all-reduce", ARRAY, 8, 2 * 65.2e-6),
        ("all-gather", ARRAY, 256, ARRAY / 413e9),
        ("all-gather", ARRAY, 16, ARRAY / 514e9),
        ("all-to-all", ARRAY / 8, 8, 8.2e-6),
        ("all-to-all", ARRAY / 16, 16, 21.0e-6),
    ],
)
def test_worked_answers(kind, size_bytes, gpus, expected_s):
    assert seconds(kind, size_bytes, gpus) == pytest.approx(expected_s, rel=0.006)


def test_all_reduce_in_one_rack():
    assert seconds("all-reduce", 140e9, 72, cluster="gb200") == pytest.approx(0.307, rel=0.002)


def test_an_inner_axis_shares_the_nodes_egress():
    """Eight groups each carry an eighth of the array, over the same 400 GB/s."""
    assert seconds("all-gather", ARRAY / 8, 32, inner=8) == pytest.approx(seconds("all-gather", ARRAY, 256))


def test_a_pod_is_left_at_a_seventh_of_the_rate():
    gather = {"kind": "all-gather", "size_bytes": 1e9, "cluster": "h100-pods"}
    assert seconds(**gather, gpus=2, inner=3072) == pytest.approx(1e9 / 2 / (50e9 / 7))
    assert seconds(**gather, gpus=2, inner=1024) == pytest.approx(1e9 / 2 / 50e9)


def test_merged_copies_cross_to_a_node_once():
    """Of eight copies, at least one is bound for the other node 255 times in 256."""
    assert seconds("all-to-all", 8e9, 16, copies=8, cluster="h200") == pytest.approx(1e9 * 255 / 256 / 50e9)


def test_large_messages_reach_what_nccl_does():
    """Rings reach about 370 GB/s of bus bandwidth on H100s at best, and SHARP about 480."""
    ring, sharp = (7 / 8 * 8e9 / seconds(kind, 8e9, 8, ideal=False) for kind in ("all-gather", "all-reduce"))
    assert 300e9 < ring < 370e9 < 2 * sharp < 480e9


@given(st.sampled_from(KINDS), st.floats(1, 1e10), st.sampled_from([2, 3, 8, 48, 512]), st.sampled_from([1, 2, 8]))
def test_more_bytes_take_longer_and_never_beat_the_ideal(kind, size_bytes, gpus, inner):
    real = seconds(kind, size_bytes, gpus, inner=inner, ideal=False)
    assert 0 < seconds(kind, size_bytes, gpus, inner=inner) < real
    assert real < seconds(kind, 2 * size_bytes, gpus, inner=inner, ideal=False) < 2 * real


@pytest.mark.parametrize("kind", KINDS)
def test_a_group_of_one_is_free(kind):
    assert seconds(kind, 1e9, 1, inner=16, ideal=False) == 0
