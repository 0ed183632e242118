import csv
import json
import os
import subprocess
import sys
import tomllib
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import meshlens
from meshlens import cli
from meshlens.commands.calibrate.cluster import BenchmarkTiming, MeasuredDevice, preset_for
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.hardware.stack import load_stack
from meshlens.roofline.ledger import Collective, Kernel, Strided
from meshlens.roofline.pricing.communication import Network
from meshlens.roofline.pricing.kernels import roofline
from tests.roofline.nccl_logs import SIZES, log, ring_times


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def save(folder):
    def write(program, bus_gb_s, *, nodes=1, per_node=8, latency_us=30, sizes=SIZES, **style):
        times = ring_times(program, nodes * per_node, bus_gb_s, latency_us, sizes)
        (path := folder / f"{program}-{nodes}.txt").write_text(
            log(program, times, nodes=nodes, per_node=per_node, **style)
        )
        return path.name

    return write


@pytest.fixture
def run(capsys):
    def call(*argv):
        status = cli.run(["calibrate", "--format=json", *argv])
        out, err = capsys.readouterr()
        return json.loads(out) if status == 0 else f"{status} {err}"

    return call


@pytest.fixture
def device(monkeypatch):
    """Stands in for the JAX device, with a matmul and a sum at the given rates."""

    def present(name, tflops, gb_s, platform="gpu"):
        width = 16384
        matmul = Kernel(name="matmul", kind="matmul", flops=2 * width**3, bytes=6 * width**2, shape=(1, *[width] * 3))
        timings = (
            BenchmarkTiming(matmul, matmul.flops / tflops / 1e12),
            BenchmarkTiming(Kernel(name="sum", bytes=3e9), 3 / gb_s),
        )
        monkeypatch.setattr(
            "meshlens.commands.calibrate.command._measure", lambda: MeasuredDevice(platform, name, 48e9, timings)
        )

    return present


def time_s(cluster, kind, gpus, size):
    collective = Collective(name="", kind=kind, bytes=size, groups=Strided(((gpus, 1),)))
    return float(Network(load_cluster(cluster), {"dp": gpus}).time_s(collective))


def test_the_file_predicts_what_was_measured(run, save):
    logs = [save("all_gather", 315, latency_us=40), save("all_gather", 160, nodes=8, latency_us=400)]
    written = run(*logs, "--no_benchmarks")["file"]
    assert written == tomllib.loads(open("cluster.toml").read())  # noqa: SIM115
    assert written["base"] == "h100"
    assert written["nvlink"]["efficiency"] == pytest.approx(315 / 450, rel=0.005)
    assert written["scale_out"]["efficiency"] == pytest.approx(160 / 8 / 50, rel=0.005)
    for size in (1e4, 5e7, 3e9):
        assert time_s("cluster.toml", "all-gather", 8, size) == pytest.approx(40e-6 + size * 7 / 8 / 315e9, rel=0.01)
        across_s = 400e-6 + size * 63 / 64 / 160e9
        assert time_s("cluster.toml", "all-gather", 64, size) == pytest.approx(across_s, rel=0.01)


@pytest.mark.parametrize(("all_reduce_gb_s", "sharp"), [(360, False), (470, True)])
def test_reduction_in_the_switch_shows_in_the_gap_to_all_gather(run, save, all_reduce_gb_s, sharp):
    logs = save("all_reduce", all_reduce_gb_s), save("all_gather", 360)
    assert run(*logs, "--no_benchmarks")["file"]["nvlink"]["sharp"] is sharp


def test_what_the_logs_cannot_show_stays_unfitted(run, save):
    small = run(save("all_gather", 100, sizes=SIZES[:10]), "--no_benchmarks", "--output=small.toml")
    assert set(small["file"]["nvlink"]) == {"launch_us", "hop_us"}
    assert "scale_out" not in small["file"]
    large = run(save("all_reduce", 150, nodes=4, sizes=SIZES[-3:]), "--no_benchmarks")
    assert set(large["file"]["scale_out"]) == {"efficiency"}
    assert "nvlink" not in large["file"]
    assert "Add -b 8" in " ".join(large["notes"])


@pytest.mark.parametrize("bus_gb_s", [340, 480])
def test_a_fast_all_reduce_on_two_nodes_says_nothing_of_the_network(run, save, bus_gb_s):
    document = run(save("all_reduce", bus_gb_s, nodes=2, latency_us=100), "--no_benchmarks")
    assert "efficiency" not in document["file"]["scale_out"]
    assert "Test on more nodes" in " ".join(document["notes"])
    assert abs(document["collectives"][-1]["error"]) < 0.1


def test_a_slow_one_does(run, save):
    run(save("all_reduce", 75, nodes=2), "--no_benchmarks")
    assert time_s("cluster.toml", "all-reduce", 16, 8e9) == pytest.approx(8 * 2 * 15 / 16 / 75, rel=0.03)


def test_an_all_to_all_over_four_racks_sends_three_quarters_out(run, save):
    racks = {"nodes": 72, "per_node": 4, "gpu": "NVIDIA GB200", "sizes": SIZES[-3:]}
    written = run(save("alltoall", 40 / 0.75, **racks), "--no_benchmarks")["file"]
    assert written["scale_out"]["efficiency"] == pytest.approx(40 / 50, rel=0.02)


@pytest.mark.parametrize("gb_s", [0.12, 90])
def test_links_unlike_the_presets_replace_its_rate(run, save, gb_s):
    run(save("all_gather", gb_s, nodes=4, per_node=1, latency_us=60), "--no_benchmarks")
    assert time_s("cluster.toml", "collective-permute", 16, 1e10) == pytest.approx(10 / gb_s, rel=0.01)


def test_nodes_of_four_gpus_stay_nodes_of_four(run, save):
    document = run(save("all_gather", 150, nodes=4, per_node=4), "--no_benchmarks")
    assert document["file"]["nvlink"]["gpus_used"] == 4
    assert time_s("cluster.toml", "all-gather", 16, 8e9) == pytest.approx(8 * 15 / 16 / 150, rel=0.03)


def test_a_fast_ring_between_racks_drives_more_cards_and_no_faster_ones(run, save):
    logs = save("all_gather", 550, nodes=36, per_node=4, latency_us=250)
    assert "gb_s" not in run(logs, "--cluster=gb200", "--no_benchmarks")["file"]["scale_out"]
    assert time_s("cluster.toml", "all-gather", 144, 8e9) == pytest.approx(8 * 143 / 144 / 550, rel=0.05)


def test_hosts_of_one_rack_share_its_nvlink(run, save):
    written = run(save("all_gather", 720, nodes=16, per_node=4, gpu="NVIDIA GB200"), "--no_benchmarks")["file"]
    assert (written["base"], "scale_out" in written) == ("gb200", False)
    assert written["nvlink"]["efficiency"] == pytest.approx(0.8, rel=0.005)


def test_a_file_of_ones_own_can_be_the_base(run, save, folder):
    (folder / "ours.toml").write_text('base = "h100-pods"\n[gpu]\nwatts = 500\n')
    run(save("all_gather", 315), "--cluster=ours.toml", "--no_benchmarks")
    cluster = load_cluster("cluster.toml")
    assert (cluster.gpu.watts, len(cluster.levels)) == (500, 3)
    assert cluster.levels[0].efficiency == pytest.approx(0.7, rel=0.005)


def test_published_measurements_are_fitted_closely(run, folder, shared):
    programs, times = {"all_to_all": "alltoall"}, defaultdict(list)
    with (shared / "runs" / "collectives.csv").open() as file:
        for row in (row for row in csv.DictReader(file) if row["gpu"] == "h100"):
            key = programs.get(row["op"], row["op"]), int(row["nodes"])
            times[key].append((int(row["bytes"]), float(row["time_us"]) * 1e-6))
    (folder / "all.txt").write_text("".join(log(name, each, nodes=nodes) for (name, nodes), each in times.items()))
    large = [abs(row["error"]) for row in run("all.txt", "--no_benchmarks")["collectives"] if row["bytes"] > 32e6]
    assert len(large) > 20
    assert sum(large) / len(large) < 0.1


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100-40"),
        ("NVIDIA A100-SXM4-80GB", "a100-80"),
        ("NVIDIA B200", "b200"),
        ("NVIDIA GeForce RTX 4070 Ti", "rtx4070ti"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", None),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA GH200 480GB", "gh200"),
    ],
)
def test_driver_names(name, preset):
    assert preset_for(name) == preset


def test_a_gpus_own_benchmarks_set_its_efficiencies(run, device):
    device("NVIDIA H200", tflops=600, gb_s=3600)
    document = run()
    assert document["file"]["base"] == "h200"
    assert document["file"]["gpu"]["hbm_efficiency"] == pytest.approx(0.75, rel=0.02)
    # The benchmark runs at the power limit already, so a step's large matmuls get its rate and no lower one.
    matmul = Kernel(name="matmul", kind="matmul", flops=2 * 8192**3, bytes=6 * 8192**2, shape=(1, 8192, 8192, 8192))
    in_step_s = roofline(matmul, load_cluster("cluster.toml").gpu, load_stack("jax")).total_s
    assert matmul.flops / in_step_s == pytest.approx(600e12, rel=0.02)
    assert [row["error"] for row in document["kernels"]] == pytest.approx([0, 0], abs=0.002)


@pytest.mark.parametrize(("name", "platform"), [("CPU (not a GPU)", "cpu"), ("NVIDIA GeForce RTX 4090", "gpu")])
def test_another_devices_rates_never_become_the_clusters(run, save, device, name, platform):
    device(name, tflops=1, gb_s=20, platform=platform)
    assert "say nothing about the H100" in run("--cluster=h100")
    document = run(save("all_gather", 315))
    assert load_cluster("cluster.toml").gpu == load_cluster("h100").gpu
    assert not document["device"]["used"]
    assert "so they are not in the file" in " ".join(document["notes"])


def test_a_cpu_is_not_the_gpu_of_a_file_that_names_none(run, device, folder):
    device("CPU (not a GPU)", tflops=1, gb_s=20, platform="cpu")
    (folder / "ours.toml").write_text("[gpu]\nbf16_tflops = 9\nmemory_gb = 9\nhbm_gb_s = 9\n[scale_out]\ngb_s = 9\n")
    assert "only a CPU" in run("--cluster=ours.toml")


@pytest.mark.compiler
def test_on_a_cpu_the_file_says_that_it_is_one(run, monkeypatch):
    monkeypatch.setattr("meshlens.commands.calibrate.measure.WIDTHS", (128, 256))
    monkeypatch.setattr("meshlens.commands.calibrate.measure.ARRAY_BYTES", (2**20, 2**22))
    document = run()
    assert "only a CPU" in document["notes"][0]
    assert "base" not in document["file"]
    assert load_cluster("cluster.toml").gpu.name == "CPU (not a GPU)"
    assert [row["flops"] for row in document["kernels"][:2]] == [2 * 128**3, 2 * 256**3]


def test_a_file_is_replaced_only_when_asked(run, save, folder):
    (folder / "cluster.toml").write_text("mine")
    assert "--overwrite" in run(save("all_gather", 315), "--no_benchmarks")
    assert (folder / "cluster.toml").read_text() == "mine"
    run(save("all_gather", 315), "--no_benchmarks", "--overwrite")
    assert load_cluster("cluster.toml").gpu.name == "H100"


def test_bad_input_writes_nothing(run, save, folder):
    mixed = save("all_gather", 315), save("all_reduce", 230, gpu="NVIDIA A100-SXM4-80GB")
    assert "different GPUs" in run(*mixed, "--no_benchmarks")
    assert "Give --cluster" in run(save("alltoall", 20, gpu="Tesla T4"), "--no_benchmarks")
    assert "Cannot read" in run("missing.txt")
    assert "nothing to fit" in run("--no_benchmarks")
    assert not (folder / "cluster.toml").exists()


def test_the_table_sets_measured_beside_fitted(save, folder, capsys):
    (folder / "logs").mkdir()
    (folder / save("all_gather", 315, latency_us=3)).rename(folder / "logs" / "[bold]x.txt")
    (folder / "logs" / "README").write_text("From the new nodes.")
    assert cli.run(["calibrate", "logs", "--no_benchmarks"]) == 0
    out = capsys.readouterr().out
    assert "[bold]x.txt" in out
    assert next(line for line in out.splitlines() if "8.59 GB" in line).split()[2:6] == ["23.9", "ms", "23.9", "ms"]


KIB, MIB, GIB = 2**10, 2**20, 2**30
SLOW_IN_THE_MIDDLE = {8: 136, 64 * KIB: 159, MIB: 203, 8 * MIB: 572, 32 * MIB: 1060, 128 * MIB: 1652}
SLOW_IN_THE_MIDDLE |= {512 * MIB: 3818, 2 * GIB: 12646, 8 * GIB: 47535}  # µs, of an all-reduce on 2 × 8 H100s


def mean_error(rows, key):
    return sum(abs(getattr(row, key) / row.measured_s - 1) for row in rows) / len(rows)


def test_slow_middle_sizes_do_not_make_nvlink_slower_than_it_was_seen_to_be(folder):
    (folder / "log.txt").write_text(log("all_reduce", [(b, us / 1e6) for b, us in SLOW_IN_THE_MIDDLE.items()], nodes=2))
    fitted = meshlens.calibrate("log.txt", no_benchmarks=True)
    assert mean_error(fitted.collectives, "fitted_s") < mean_error(fitted.collectives, "base_s")
    assert abs(fitted.collectives[-1].error) < 0.03
    nvlink = fitted.cluster.levels[0]
    assert nvlink.bytes_per_s * nvlink.efficiency > 300e9  # 339 GB/s of bus bandwidth, of which 14/15 stay in a node


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.sampled_from(["all_reduce", "all_gather", "alltoall"]),
    st.sampled_from([1, 2, 8]),
    st.floats(20, 480),
    st.lists(st.floats(0.8, 4), min_size=8, max_size=8),
)
def test_a_fit_is_never_worse_than_its_base(tmp_path_factory, program, nodes, bus_gb_s, stretches):
    smooth = ring_times(program, 8 * nodes, bus_gb_s, sizes=SIZES[::3])
    path = tmp_path_factory.mktemp("logs") / f"{program}.txt"
    path.write_text(
        log(program, [(size, s * by) for (size, s), by in zip(smooth, stretches, strict=True)], nodes=nodes)
    )
    try:
        rows = meshlens.calibrate(path, no_benchmarks=True, output=path.with_suffix(".toml")).collectives
    except meshlens.InputError as error:
        assert "no file is written" in str(error)
        assert not path.with_suffix(".toml").exists()
    else:
        assert mean_error(rows, "fitted_s") <= mean_error(rows, "base_s")


def test_the_call_gives_the_commands_json(run, save):
    assert meshlens.calibrate(save("all_gather", 300), no_benchmarks=True).to_dict() == run(
        save("all_gather", 300), "--no_benchmarks", "--overwrite"
    )


def test_a_torus_has_no_nccl(run, save):
    assert "is a torus" in run(save("all_gather", 300), "--cluster=tpu-v5p", "--no_benchmarks")


@pytest.mark.slow
def test_it_prints_no_driver_errors_where_there_is_no_gpu(folder):
    environment = {key: value for key, value in os.environ.items() if key != "JAX_PLATFORMS"}
    command = [sys.executable, "-m", "meshlens.cli", "calibrate"]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert ran.stderr.splitlines() == ["Timing matmuls and memory traffic...", "Wrote cluster.toml"]
