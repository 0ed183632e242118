import json
from collections import defaultdict
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshlens.render.timeline import chunk_layers, order, simulate
from meshlens.render.trace import trace_json
from meshlens.roofline.errors import InputError
from meshlens.roofline.formulas.step import formula_ledger
from meshlens.roofline.ledger import Kernel, Ledger, Pipeline
from meshlens.roofline.report import build_report
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import load_model

SCHEDULES = ["gpipe", "gpipe,virtual=2", "1f1b", "1f1b,virtual=2", "zero_bubble", "zero_bubble,virtual=2", "dualpipe"]
SECONDS = {"forward": 1, "backward": 2, "input gradients": 1, "weight gradients": 1}


def report_of(layout, batch, model="llama3-70b,layers=16", stack="jax", ideal=False):
    job, layout = Job(load_model(model), batch, 4096), Layout.of(layout)
    return build_report(formula_ledger(job, layout, stack), "h100", job=job, layout=layout, stack=stack, ideal=ideal)


def tracks_of(report):
    """Slices by process and track. As Perfetto needs, no two on a track overlap; together they span the step."""
    events = json.loads(trace_json(report))["traceEvents"]
    processes = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    threads = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    tracks = defaultdict(list)
    for each in (each for each in events if each["ph"] == "X"):
        start_ns, length_ns = round(each["ts"] * 1000), round(each["dur"] * 1000)
        tracks[processes[each["pid"]], threads[each["tid"]]].append((start_ns, start_ns + length_ns, each["name"]))
    assert all(before[1] <= after[0] for slices in tracks.values() for before, after in pairwise(slices))
    assert min(slices[0][0] for slices in tracks.values()) == 0
    assert max(slices[-1][1] for slices in tracks.values()) == pytest.approx(report.step_time_s * 1e9, rel=1e-9, abs=1)
    return dict(tracks)


def seconds(slices, word=""):
    return sum(end_ns - start_ns for start_ns, end_ns, name in slices if word in name) / 1e9


@pytest.mark.parametrize("options", [{}, {"ideal": True}, {"stack": "megatron"}], ids=str)
@pytest.mark.parametrize("batch", [16, 16_000])
def test_tracks_hold_the_reports_compute_and_each_axis_traffic(batch, options):
    report = report_of("dp=2,fsdp=4,cp=2,tp=4,offload=optimizer", batch, **options)
    tracks, expected = {track: slices for (_, track), slices in tracks_of(report).items()}, report.to_dict()
    assert seconds(tracks["compute"]) == pytest.approx(expected["time_s"]["compute"], rel=1e-5)
    weights = {"fsdp+cp", "dp"} if "stack" in options else {"fsdp", "dp+cp"}
    assert set(expected["exposed_by_axis_s"]) == {"tp", "cp", *weights} and "host link" in tracks
    for axis, exposed_s in expected["exposed_by_axis_s"].items():
        slices = [each for track in tracks if track.split()[0] == axis for each in tracks[track]]
        total_s = sum(each["time_s"] for each in expected["collectives"] if "+".join(each["axes"]) == axis)
        assert (seconds(slices), seconds(slices, "exposed")) == pytest.approx((total_s, exposed_s), rel=1e-3)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("microbatches", [8, 800])
def test_every_stage_shows_its_schedule(schedule, microbatches):
    report = report_of(f"pp=4,tp=2,schedule={schedule}", microbatches, "llama3-8b")
    tracks = tracks_of(report)
    for stage in range(4):
        names = [name for *_, name in tracks[f"Pipeline, {report.layout.schedule}", f"stage {stage}"]]
        skipped = {int(name.split()[0]) for name in names if "more microbatches" in name} or {0}
        for letter in "FB":
            numbers = [int(name[1:].partition(".")[0]) for name in set(names) if name[0] == letter]
            assert len(numbers) == (microbatches - max(skipped)) * report.layout.virtual
            assert (min(numbers), max(numbers)) == (0, microbatches - 1)
        assert any(name[0] == "W" for name in names) == schedule.startswith(("zero_bubble", "dualpipe"))
    assert {"compute", "tp", "pp"} <= {track for process, track in tracks if process == "A GPU of stage 3"}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_simulated_schedule_is_as_long_as_the_reports_formula_says(schedule):
    trace = json.loads(trace_json(report_of(f"pp=4,schedule={schedule}", 16, "llama3-70b,layers=16,vocab=1024")))
    assert trace["otherData"]["stretch"] == pytest.approx(1, abs=0.01)


def test_1f1b_in_its_published_order():
    tracks = tracks_of(report_of("pp=2", 3))
    passes = [[name for *_, name in tracks["Pipeline, 1f1b", f"stage {at}"] if name[0] in "FB"] for at in (0, 1)]
    assert passes == [["F0", "F1", "B0", "F2", "B1", "B2"], ["F0", "B0", "F1", "B1", "F2", "B2"]]


@given(st.sampled_from(["1f1b", "zero_bubble", "dualpipe"]), st.integers(1, 4), st.integers(2, 4), st.integers(1, 3))
def test_schedules_idle_as_their_papers_say(schedule, pairs, rounds, virtual):
    """arXiv:2412.19437, table 2, with F = W = 1 and B = 2, for each chunk."""
    stages, virtual = 2 * pairs, 1 if schedule == "dualpipe" else virtual
    pipeline = Pipeline(stages * virtual, rounds * stages, stages, virtual, schedule)
    runs = simulate([order(pipeline, stage) for stage in range(stages)], lambda each: SECONDS[each.phase])
    busy = 3 * virtual * pipeline.microbatches
    assert all(sum(run.end_s - run.start_s for run in stage) == busy for stage in runs)
    idle = {"1f1b": 3 * (stages - 1), "zero_bubble": stages - 1, "dualpipe": 2 * (stages // 2 - 1)}
    assert max(stage[-1].end_s for stage in runs) == busy + idle[schedule]


@given(st.integers(1, 130), st.integers(1, 16), st.integers(1, 8), st.sampled_from([0, 1.5]))
def test_chunks_hold_every_layer(spare, stages, virtual, head_layers):
    sizes = chunk_layers(Pipeline(stages + spare, stages, stages, virtual, "1f1b", head_layers))
    assert (len(sizes), sum(sizes)) == (stages * virtual, stages + spare) and min(sizes) >= 0


def test_a_huge_step_makes_a_small_trace():
    report = report_of("pp=16,tp=8,virtual=8", 2**24, "llama3-405b")
    assert len(trace_json(report)) < 5e6 and len(tracks_of(report)) > 16


def test_an_absurd_pipeline_is_refused():
    with pytest.raises(InputError, match="smaller pp or virtual"):
        trace_json(report_of("pp=512", 4096, "llama3-8b,layers=512"))


def test_a_program_with_one_kernel_or_none():
    kernel = Kernel(name='say "hi"', kind="matmul", flops=1e9, bytes=1e6)
    tracks = tracks_of(build_report(Ledger(source="file", mesh={"x": 1}, kernels=(kernel,)), "h100"))
    assert [name for *_, name in tracks["Each GPU", "kernels"]] == ['say "hi"']
    empty = json.loads(trace_json(build_report(Ledger(source="file", mesh={"x": 1}), "h100")))
    assert all(event["ph"] == "M" for event in empty["traceEvents"])


def test_the_file_keeps_to_the_trace_event_format():
    """The rules are those of Google's "Trace Event Format", for complete events and metadata events."""
    trace = json.loads(trace_json(report_of("pp=2,fsdp=4,tp=2", 32)))
    arguments = {"process_name": "name", "thread_name": "name", "process_sort_index": "sort_index"}
    arguments["thread_sort_index"] = "sort_index"
    assert trace["displayTimeUnit"] in ("ms", "ns")
    for event in trace["traceEvents"]:
        assert type(event["pid"]) is int and type(event["name"]) is str and "[keep=" not in event["name"]
        if event["ph"] == "M":
            assert list(event["args"]) == [arguments[event["name"]]]
            assert ("tid" in event) == event["name"].startswith("thread")
        else:
            assert event["ph"] == "X" and type(event["tid"]) is int and event["ts"] >= 0 and event["dur"] > 0
