"""The decoder of `.xplane.pb` files, against JAX's own reader."""

import contextlib
import gzip
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.profiler import ProfileData

from meshlens.sharding.profile import xplane
from meshlens.sharding.profile.timing import Busy
from tests.sharding.profile.writer import Event, plane

REAL = gzip.decompress((Path(__file__).parents[3] / "examples" / "h100_decoder.xplane.pb.gz").read_bytes())
STATS = ("hlo_op", "program_id", "correlation_id", "kernel_details", "no_such_stat")


def ours(data):
    listed = []
    for device in (found for found in xplane.planes(data) if found.name.startswith("/device")):
        events, _ = device.events(device.lines, STATS)
        for start_ns, end_ns, name, stats in zip(*events, strict=True):
            listed.append((start_ns, end_ns, device.text(name), *map(device.text, stats)))
    return listed


def assert_read_as_jax_does(data):
    devices = [found for found in ProfileData.from_serialized_xspace(data).planes if found.name.startswith("/device")]
    events = [event for device in devices for line in device.lines for event in line.events]
    theirs = [(event.name, *(str(dict(event.stats).get(stat, "")) for stat in STATS)) for event in events]
    read = ours(data)
    assert [row[2:] for row in read] == theirs
    times_ns = [time_ns for event in events for time_ns in (event.start_ns, event.end_ns)]
    assert [time_ns for row in read for time_ns in row[:2]] == pytest.approx(times_ns, abs=2)  # JAX rounds


@pytest.mark.compiler
def test_a_real_profile_reads_as_in_jax():
    assert len(ours(REAL)) == 1455
    assert_read_as_jax_does(REAL)


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=200)
stats = st.dictionaries(st.sampled_from(STATS[:4]), texts | st.integers(0, 2**63 - 1))
events = st.builds(Event, texts, st.integers(0, 10**9), st.integers(0, 10**6), stats)


@settings(max_examples=20)
@given(st.lists(st.lists(events, max_size=5), max_size=3), st.booleans())
def test_random_events_read_as_in_jax(lines, references):
    named = {f"Stream #{number}": line for number, line in enumerate(lines)}
    assert_read_as_jax_does(plane("/device:GPU:0", named, references=references))


@given(st.data())
def test_damaged_bytes_are_read_or_refused(data):
    kernels = [Event("kernel", start, 1, {"hlo_op": "fusion", "program_id": 300}) for start in range(4)]
    damaged = bytearray(plane("/device:GPU:0", {"Stream #1": kernels}))
    for _ in range(3):
        damaged[data.draw(st.integers(20, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(xplane.CorruptProfile):
        assert all(end_ns >= start_ns for start_ns, end_ns, *_ in ours(bytes(damaged)))


def test_a_long_line_keeps_its_last_events_and_cuts_the_other_lines_there(monkeypatch):
    monkeypatch.setattr(xplane, "BATCH", 10)
    monkeypatch.setattr(xplane, "MAX_BATCHES", 3)
    lines = {"long": [Event("a", start, 1) for start in range(99)], "short": [Event("b", 5, 1), Event("b", 95, 1)]}
    (device,) = xplane.planes(plane("/device:GPU:0", lines))
    events, shortened = device.events(device.lines)
    assert shortened
    *long, short = events.start_ns / 1000 - 1
    assert short == 95 and 20 < len(long) <= 30 and long == list(range(99 - len(long), 99))


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20)), max_size=8), st.integers(0, 80), st.integers(0, 80))
def test_covered_time_is_that_of_the_ticks_covered(intervals, start, length):
    ticks = {tick for begin, duration in intervals for tick in range(begin, begin + duration)}
    begins, durations = np.array(intervals, float).reshape(-1, 2).T
    busy = Busy(begins, begins + durations)
    assert busy.within_ns(np.array([start]), np.array([start + length])) == len(ticks & {*range(start, start + length)})
    assert np.sum(busy.own_end_ns - busy.own_start_ns) == len(ticks)
