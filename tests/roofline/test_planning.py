import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshlens.commands.plan.failures import Recovery, Reliability
from meshlens.commands.plan.request import stand_in
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.workload.models import load_model


def simulated(recovery, interval_s, lives=20_000):
    """Lives the run event by event, and returns the shares of its time that were saved and that went on restarts."""
    draw, saved_s, restarting_s, total_s = random.Random(7), 0.0, 0.0, 0.0
    for _ in range(lives):
        fails_at = draw.expovariate(1 / recovery.mtbf_s)
        now = recovery.restart_s
        while (now := now + interval_s + recovery.stall_s) + recovery.background_s < fails_at:
            saved_s += interval_s
        restarting_s, total_s = restarting_s + min(recovery.restart_s, fails_at), total_s + fails_at
    return saved_s / total_s, restarting_s / total_s


@pytest.mark.parametrize(
    ("recovery", "interval_s"),
    [
        (Recovery(mtbf_s=11_000, stall_s=3, restart_s=600), 260),
        (Recovery(mtbf_s=11_000, stall_s=400, restart_s=600), 7200),
        (Recovery(mtbf_s=3600, stall_s=2, background_s=500, restart_s=900), 500),
        (Recovery(mtbf_s=600, stall_s=60, restart_s=600), 200),
    ],
)
def test_the_formula_matches_a_simulation(recovery, interval_s):
    useful, restarts = simulated(recovery, interval_s)
    assert recovery.useful_share(interval_s) == pytest.approx(useful, abs=0.006)
    assert recovery.lost(interval_s)["restarts"] == pytest.approx(restarts, abs=0.006)


def test_short_stalls_give_youngs_interval():
    recovery = Recovery(mtbf_s=1e6, stall_s=2, restart_s=600)
    assert recovery.best_interval_s() == pytest.approx(math.sqrt(2 * 2 * 1e6), rel=1e-3)


@given(mtbf_s=st.floats(1, 1e9), stall_s=st.floats(1e-3, 1e5), restart_s=st.floats(0, 1e5), other=st.floats(0.01, 100))
def test_no_interval_beats_the_best(mtbf_s, stall_s, restart_s, other):
    recovery = Recovery(mtbf_s=mtbf_s, stall_s=stall_s, restart_s=restart_s)
    best_s = recovery.best_interval_s()
    assert 0 <= recovery.useful_share(other * best_s) <= recovery.useful_share(best_s) * (1 + 1e-9) <= 1 + 1e-9
    assert recovery.useful_share(best_s) + sum(recovery.lost(best_s).values()) == pytest.approx(1)


def test_an_asynchronous_checkpoint_stalls_only_for_the_copy_and_waits_for_the_last_write():
    slow = Reliability(asynchronous=True, storage_bytes_per_s=1e9)
    recovery = slow.recovery(70e9, 1024, load_cluster("h100"))
    assert recovery.stall_s == pytest.approx(980e9 / 1024 / (0.8 * 63e9))
    assert recovery.stall_s + recovery.best_interval_s() == pytest.approx(980)
    assert recovery.restart_s == 600 + 980


@given(exponent=st.floats(5, 15))
def test_a_stand_in_has_the_size_that_was_asked_for(exponent):
    model = stand_in(10**exponent)
    assert model.params == pytest.approx(10**exponent, rel=0.01)
    assert 1 < model.d_ff / model.d_model < 6


def test_the_stand_in_for_70b_is_like_llama():
    model, llama = stand_in(70e9), load_model("llama3-70b")
    assert (model.layers, model.d_model, model.heads) == (llama.layers, llama.d_model, llama.heads)
