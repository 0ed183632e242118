"""`explain` on profiles: real ones, and timelines whose answers can be worked out by hand."""

import csv
import gzip
from pathlib import Path

import pytest

import meshlens as library
from meshlens.sharding.hlo import parse_module
from meshlens.sharding.profile import timing
from tests.sharding.profile.writer import H100, Event, kernel, plane, programs

# The cold_loop of `python -m benchmarks.gpu_steps FOLDER loop`: five steps on an H100, with a sleep of 4 ms after each.
REAL = Path(__file__).parents[2] / "examples" / "h100_decoder.xplane.pb.gz"
US = 1e-6

STEP = """HloModule jit_step, is_scheduled=true, num_partitions=2

add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
negated { p = f32[4096,4096] parameter(0)  ROOT n = f32[4096,4096] negate(p) }
squared { q = f32[4096,4096] parameter(0)  ROOT s = f32[4096,4096] multiply(q, q) }

ENTRY main {
  x = f32[4096,4096] parameter(0)
  first = f32[4096,4096] fusion(x), kind=kLoop, calls=negated, metadata={source_file="a.py" source_line=1}
  sum = f32[4096,4096] all-reduce-start(first), channel_id=1, replica_groups={{0,1}}, use_global_device_ids=true,
    to_apply=add, metadata={source_file="a.py" source_line=2}
  second = f32[4096,4096] fusion(first), kind=kLoop, calls=squared, metadata={source_file="a.py" source_line=3}
  done = f32[4096,4096] all-reduce-done(sum)
  ROOT both = (f32[4096,4096], f32[4096,4096]) tuple(done, second)
}"""


def gpu(number=0, starts=(0, 2000, 4000), first_us=(100, 100, 100), stats=H100):
    """A step is `first`, 10 µs of nothing, then `second` for 200 µs beside an all-reduce of 900."""
    compute, network = [], []
    for start, duration in zip(starts, first_us, strict=True):
        compute += [kernel("first", start, duration), kernel("second", start + duration + 10, 200)]
        network.append(kernel("sum", start + duration + 10, 900, name="ncclDevKernel_AllReduce"))
    return plane(f"/device:GPU:{number}", {"Stream #1(Compute)": compute, "Stream #2": network}, stats)


@pytest.fixture(scope="module")
def hlo():
    return programs({"jit_step(3)": STEP}, partitions=2)


@pytest.fixture
def write(tmp_path):
    def write(*planes, name="host.xplane.pb"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(planes))
        return path

    return write


@pytest.fixture(scope="module")
def real():
    return library.explain(REAL)


def by_kind(causes):
    return {cause.kind: cause for cause in causes}


def test_a_step_is_split_into_kernels_exposed_communication_and_idle_time(write, hlo):
    profile = library.explain(write(hlo, gpu()), mesh="data=2")
    report, causes = profile.report, by_kind(profile.causes)
    assert (report.function, report.cluster.name, report.mesh) == ("jit_step", "h100", {"data": 2})
    assert (report.measured_step_time_s, profile.period_s) == pytest.approx((1010 * US, 2000 * US))
    assert {row["where"]: row["measured_s"] / US for row in report.kernels()} == pytest.approx(
        {"a.py:1": 100, "a.py:3": 200}
    )
    (reduction,) = report.collective_costs
    assert (reduction.measured_s, reduction.measured_exposed_s) == pytest.approx((900 * US, 700 * US))
    assert causes["between_kernels"].gap_s == pytest.approx(10 * US)
    assert causes["between_steps"].gap_s == pytest.approx(990 * US)
    assert causes["slow_collective"].gap_s == pytest.approx(900 * US - max(reduction.time_s, 200 * US))
    assert sum(cause.gap_s for cause in profile.causes) == pytest.approx(2000 * US - report.step_time_s)


def test_a_collective_at_its_price_with_nothing_beside_it_is_not_overlapped(write, hlo):
    price_us = library.explain(write(hlo, gpu())).report.collective_costs[0].time_s / US
    serial = [kernel("first", 0, 100), kernel("sum", 100, price_us), kernel("second", 100 + price_us, 200)]
    report = library.explain(write(hlo, plane("/device:GPU:0", {"Stream #1": serial}, H100))).report
    causes = by_kind(report.causes)
    assert "slow_collective" not in causes
    assert causes["not_overlapped"].gap_s == pytest.approx(price_us * US - report.time_s["communication"])
    assert causes["not_overlapped"].gap_s > 0


def test_warm_up_and_a_step_that_the_trace_cuts_are_left_out(write, hlo):
    steps = gpu(starts=(0, 9000, 11000, 13000), first_us=(5000, 100, 100, 100))
    report = library.explain(write(hlo, steps)).report
    assert (report.timing.steps, report.timing.slow_steps) == (3, 1)
    assert (report.measured_step_time_s, report.timing.left_out_s) == pytest.approx((1010 * US, 6100 * US))

    whole = [kernel(name, 1000 + at, 50) for name, at in (("first", 0), ("sum", 50), ("second", 100))]
    cut = plane("/device:GPU:0", {"Stream #1": [kernel("second", 0, 50), *whole, kernel("first", 2000, 50)]}, H100)
    assert library.explain(write(hlo, cut)).report.measured_step_time_s == pytest.approx(150 * US)


def test_the_hosts_of_the_last_trace_are_averaged_and_a_straggler_is_named(meshlens, write, hlo, tmp_path):
    write(hlo, gpu(first_us=(900,) * 3), name="plugins/profile/2026_01_01/a.xplane.pb")
    write(hlo, gpu(), name="plugins/profile/2026_01_02/a.xplane.pb")
    write(hlo, gpu(first_us=(300,) * 3), name="plugins/profile/2026_01_02/b.xplane.pb")
    (report,) = meshlens("explain --format=json", tmp_path).json["reports"]
    assert (report["traced_devices"], report["measured_step_time_s"]) == (2, pytest.approx(1110 * US))
    assert "from 300 µs on the fastest GPU to 500 µs on the slowest" in meshlens("explain", tmp_path).words


def test_a_tpu_lists_the_wait_for_a_collective_and_not_its_flight(write, hlo):
    timeline = (("first", 0, 100), ("sum", 100, 1), ("second", 101, 200), ("done", 301, 699))
    ops = [Event(f"%{name} = f32[] op()", 50 + start, duration) for name, start, duration in timeline]
    lines = {"XLA Modules": [Event("jit_step(3)", 0, 1100)], "XLA Ops": ops}
    report = library.explain(write(hlo, plane("/device:TPU:0", lines, {"device_type_string": "TPU v5 Lite"}))).report
    (reduction,) = report.collective_costs
    assert (report.cluster.name, report.measured_step_time_s) == ("tpu-v5e", pytest.approx(1000 * US))
    assert (reduction.measured_s, reduction.in_flight_s) == pytest.approx((700 * US, 900 * US))


def test_a_real_step_is_measured_as_the_clock_measured_it(real):
    report = real.report
    assert (report.function, report.cluster.name, report.timing.steps) == ("jit_train_step", "h100", 5)
    assert report.measured_step_time_s == pytest.approx(6.49e-3, rel=0.02)  # by the host's clock, with no profiler
    assert report.timing.idle_s > 4e-3 and real.causes[0].kind == "between_steps"
    assert report.matched_share > 0.999
    assert all(row["measured_s"] > 0 and row["where"] for row in report.kernels() if row["kind"] == "matmul")
    assert sum(cause.gap_s for cause in report.causes) == pytest.approx(report.timing.step_s - report.step_time_s)


def test_kernels_in_cuda_graphs_get_the_instructions_that_xla_gives_them(monkeypatch):
    """XLA labels a graph's kernels on the launch that records the graph, and on no later one."""
    seen = []
    name_kernels = timing.name_kernels
    monkeypatch.setattr(timing, "name_kernels", lambda *arguments: seen.append(arguments) or name_kernels(*arguments))
    library.explain(REAL)
    ((launches, *module),) = seen
    labelled = [launch for launch in launches if launch.instruction]
    assert len(labelled) > 40
    erased = [launch._replace(instruction=None) for launch in launches]
    found = zip(launches, name_kernels(erased, *module), strict=True)
    assert all(instruction is launch.instruction for launch, instruction in found if launch.instruction)


def test_every_format_shows_the_measurements(meshlens, real, tmp_path):
    rows = meshlens("explain --format=csv", REAL).csv
    assert sum(float(row["measured_s"]) for row in rows) == pytest.approx(6.36e-3, rel=0.01)
    assert "Where the gap is" in str(real) and "Where the gap is" in str(real.report)
    real.save(tmp_path / "page.html")
    assert "idle between steps" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_files_that_cannot_be_explained_get_one_message(meshlens, write, hlo):
    whole = hlo + gpu()
    for planes, words in (
        (whole[:-20], "is cut short"),
        (gzip.compress(whole)[:-20], "is cut short"),
        (b"", "is cut short"),
        (b"some text", "is no profile"),
        (gpu(), "holds no HLO"),
        (hlo + plane("/host:CPU", {"python": [Event("dot", 0, 1)]}), "from a CPU"),
        (hlo + gpu(stats={"gpu_device_name": "Tesla T4"}), "Tesla T4, which has no preset. Give --cluster"),
        (plane("/host:metadata", attachments={"jit_step(3)": b"\n\x02\x08\x01"}) + gpu(), "cannot read its HLO"),
    ):
        assert words in meshlens("explain", write(planes)).refusal
    assert "Make --mesh multiply to that" in meshlens("explain --mesh=data=4", write(whole)).refusal


def test_a_chip_with_no_name_is_told_by_its_size(write, hlo):
    amd = {"device_vendor": "AMD", "compute_cap_major": 9, "compute_cap_minor": 4, "core_count": 304}
    nvidia = {"device_vendor": "Nvidia", "compute_cap_major": 9, "compute_cap_minor": 0, "core_count": 132}
    for stats, gib, preset in ((amd, 192, "mi300x"), (amd, 256, "mi325x"), (nvidia, 140, "h200")):
        path = write(hlo, gpu(stats=stats | {"memory_size": gib * 2**30}))
        assert library.explain(path).report.cluster.name == preset


# Microseconds in all HLO instructions, from the `hlo_stats` tool of xprof.
XPROF_US = {
    "gfx950_te_fused_attn": 12134,
    "mi300_conv_legacy": 3586,
    "mi300_jax08_conv": 27551,
    "mi300_jax08_elementwise": 3836,
    "mi300_jax08_gemm": 3415,
    "tpu_v6e_offload_and_psum": 315117904,
}


@pytest.mark.compiler
@pytest.mark.parametrize("name", XPROF_US)
def test_other_projects_profiles_add_up_as_in_xprof(shared, name):
    reports = library.explain(shared / "profiles" / f"{name}.xplane.pb").to_dict()["reports"]
    listed_s = [sum(row["measured_s"] for row in report["kernels"] + report["collectives"]) for report in reports]
    in_steps_s = sum(seconds * report["measured_steps"] for seconds, report in zip(listed_s, reports, strict=True))
    total_s = in_steps_s + sum(report["left_out_kernels_s"] for report in reports)
    assert total_s == pytest.approx(XPROF_US[name] * US, rel=0.001)
    assert min(report["matched_share"] for report in reports) > 0.95


@pytest.mark.compiler
def test_replica_groups_in_an_older_form_are_restored(shared):
    """The TPU's own label for this event has replica_groups=[4,2]<=[2,4]T(1,0)."""
    report = library.explain(shared / "profiles" / "tpu_v6e_offload_and_psum.xplane.pb").reports[1]
    assert (report.function, report.gpus, report.collective_costs[0].group_size) == ("jit__psum", 8, 2)


@pytest.mark.slow
def test_the_first_line_names_the_scatter_of_a_real_maxtext_step(write, shared):
    name = shared / "hlo" / "gpu_h100_maxtext_fsdp4_train"
    with name.with_suffix(".times.csv").open() as file:
        times_us = {row["op"]: float(row["runs_per_step"]) * float(row["us"]) for row in csv.DictReader(file)}
    text = name.with_suffix(".after.hlo").read_text()
    module = parse_module(text)

    def in_order(computation):
        for instruction in computation.instructions:
            yield instruction.name
            yield from (inner for callee in instruction.called for inner in in_order(callee))

    ran = [op for op in dict.fromkeys(in_order(module.entry)) if op in times_us and not op.startswith("while")]
    kernels, now_us = [], 0
    for op in ran:
        kernels.append(kernel(op, now_us, times_us[op]))
        now_us += times_us[op]
    path = write(programs({"jit_train_step(3)": text}, 4), plane("/device:GPU:0", {"Stream #1": kernels}, H100))
    profile = library.explain(path)
    assert profile.report.matched_share > 0.95 and profile.report.measured_step_time_s == pytest.approx(now_us * US)
    assert "scatter" in profile.causes[0].name and profile.causes[0].gap_s == pytest.approx(50e-3, rel=0.1)
