"""Presets, cluster files, slices and directly wired nodes."""

import csv
import math

import numpy as np
import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware import chip as architectures
from meshlens.roofline.hardware.cluster import PRESETS, build_cluster, from_cloud_name, load_cluster, preset_named
from meshlens.roofline.ledger import Collective, Kernel, Strided
from meshlens.roofline.pricing.communication import Network

TPUS = [name for name in PRESETS if name.startswith("tpu")]
OWN_TORUS = """
[gpu]
bf16_tflops = 400
memory_gb = 64
hbm_gb_s = 2000
mxu = 128

[ici]
gb_s = 50
chips = 512
cube = "4x4"
small = ["2x2"]

[scale_out]
gb_s = 5
"""


def seconds(cluster, kind, size, inner=1):
    collective = Collective(name="", kind=kind, bytes=1e9, groups=Strided(((size, inner),)))
    return Network(load_cluster(cluster), {"outer": size, "inner": inner}, ideal=True).time_s(collective)


@pytest.fixture
def file(tmp_path):
    def saved(text):
        (tmp_path / "lab.toml").write_text(text)
        return tmp_path / "lab.toml"

    return saved


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_names_its_source_and_survives_its_own_file(name, file):
    cluster = load_cluster(name)
    assert cluster.to_dict()["source"]
    assert load_cluster(file(tomli_w.dumps(cluster.to_dict()))).to_dict() == cluster.to_dict()


@pytest.mark.compiler
@pytest.mark.parametrize("name", TPUS)
def test_a_tpu_has_the_figures_that_jax_gives_it(name):
    from jax.experimental.pallas import tpu

    jax_name = name.removeprefix("tpu-").replace("v7x", "7x")
    if jax_name not in {version.value for version in tpu.ChipVersion}:
        pytest.skip("This JAX is older than the chip.")
    gpu, version = load_cluster(name).gpu, tpu.ChipVersion(jax_name)
    cores = version.num_physical_tensor_cores_per_chip
    core = tpu.get_tpu_info_for_chip(version, 1)
    theirs = core.bf16_ops_per_second, core.fp8_ops_per_second, core.hbm_capacity_bytes, core.mem_bw_bytes_per_second
    ours = gpu.bf16_flops, gpu.fp8_flops, gpu.memory_bytes, gpu.hbm_bytes_per_s
    assert gpu.int8_flops == pytest.approx(cores * core.int8_ops_per_second)
    assert (*ours, gpu.mxu) == pytest.approx((*(cores * each for each in theirs), core.mxu_column_size))


def test_a_chip_claims_measurements_only_where_there_are_runs(shared):
    ran = set()
    for table in ("tpu.csv", "amd.csv"):
        with (shared / "runs" / table).open() as rows:
            ran |= {row["gpu"] for row in csv.DictReader(rows)}
    others = {name: load_cluster(name).gpu for name in PRESETS if not load_cluster(name).gpu.compute_capability}
    assert {name for name, gpu in others.items() if gpu.measured} == ran
    assert others["mi300x"].time_error > others["mi325x"].time_error


@pytest.mark.parametrize(
    ("name", "chips", "shape", "slices", "wraps"),
    [  # as in MaxText's list of slices
        ("tpu-v5p", 32, "2x4x4", 1, ""),
        ("tpu-v5p", 128, "4x4x8", 1, "xyz"),
        ("tpu-v5p", 576, "4x12x12", 1, "xyz"),
        ("tpu-v5p", 8960, "16x20x28", 1, "xyz"),
        ("tpu-v7x", 4608, "12x16x24", 1, "xyz"),
        ("tpu-v4", 12288, "16x16x16", 3, "xyz"),
        ("tpu-v6e", 64, "8x8", 1, ""),
        ("tpu-v6e", 128, "8x16", 1, "y"),
        ("tpu-v5e", 1024, "16x16", 4, "xy"),
    ],
)
def test_a_count_takes_its_usual_slices(name, chips, shape, slices, wraps):
    slicing = load_cluster(name).topology.slicing(chips)
    wrapped = "".join(axis for axis, wraps in zip("xyz", slicing.wraps, strict=False) if wraps)
    assert (slicing.text, slicing.slices, wrapped) == (shape, slices, wraps)


@pytest.mark.parametrize(
    ("name", "topology", "slices", "chips", "message"),
    [
        ("tpu-v5p", None, None, 96, r"96 chips do not make whole slices. Take 64 \(4x4x4\) or 128 \(4x4x8\)"),
        ("tpu-v5e", None, None, 384, r"Take 256 \(16x16\) or 512 \(2 slices of 16x16\)"),
        ("tpu-v5e", None, 3, 256, r"do not make 3 slices. Take 192 \(3 slices of 8x8\) or 384"),
        ("tpu-v5p", "4x4x8", None, 64, r"whole slices of 4x4x8. Take 128 \(4x4x8\)"),
        ("tpu-v5p", "4x4x6", None, 96, r"Take 4x4x4 \(64 chips\) or 4x4x8 \(128 chips\)"),
        ("tpu-v5p", "2x4x8", None, 64, r"Take 4x4x4 \(64 chips\)\."),
        ("tpu-v5e", "4x4x4", None, 64, r"Take 8x8 \(64 chips\)"),
        ("tpu-v6e", "32x32", None, 1024, r"Take 16x16 \(256 chips\). For more chips, take several slices"),
        ("tpu-v5p", "4by4", None, 64, "such as 4x4x8"),
        ("h100", "4x4", None, 16, "is for a TPU"),
        ("h100", None, 2, 16, "is for a TPU"),
    ],
)
def test_a_slice_that_cannot_be_had_is_refused_with_the_nearest(name, topology, slices, chips, message):
    with pytest.raises(InputError, match=message):
        load_cluster(name).sliced(topology, slices).topology.check(chips)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.sampled_from(TPUS), st.integers(1, 30_000))
def test_any_count_has_a_place_and_rounds_up_to_one_on_offer(name, chips):
    torus = load_cluster(name).topology
    slicing, rounded = torus.slicing(chips), torus.rounded_up(chips)
    assert math.prod(slicing.shape) * slicing.slices == chips
    assert chips <= rounded <= 4 * chips and torus.offers(rounded)


def test_only_dp_and_pp_suit_the_network_between_slices():
    meshes = {"pp": np.array([1, 2, 1, 1]), "dp": np.array([4, 2, 2, 1]), "fsdp": np.array([256, 256, 512, 1024])}
    assert load_cluster("tpu-v5e").topology.suits(meshes).tolist() == [True, True, False, False]


@pytest.mark.parametrize("size", [2, 4, 8])
def test_a_group_in_an_amd_node_gets_only_its_own_links(size):
    """Each GPU sends its shard to each of the others over their own link of 64 GB/s."""
    assert seconds("mi300x", "all-gather", size) == pytest.approx(1e9 / size / 64e9)
    assert seconds("mi300x", "all-to-all", size) == pytest.approx(1e9 / size / 64e9)
    assert seconds("mi300x", "collective-permute", size) == pytest.approx(1e9 / 64e9)


def test_between_amd_nodes_the_switches_are_as_any_others():
    assert seconds("mi300x", "all-gather", 16, inner=8) == seconds("h100", "all-gather", 16, inner=8)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("h100", ("GPU", "node", "NVLink", "scale-out")),
        ("gb200", ("GPU", "rack", "NVLink", "scale-out")),
        ("l40s", ("GPU", "node", "PCIe", "scale-out")),
        ("h100-nvl", ("GPU", "pair", "NVLink", "PCIe")),
        ("mi355x", ("GPU", "node", "Infinity Fabric", "scale-out")),
        ("tpu-v4", ("chip", "slice", "ICI", "DCN")),
    ],
)
def test_a_cluster_has_its_own_words(name, words):
    assert load_cluster(name).words == words


@pytest.mark.parametrize(
    ("name", "shape", "factor"),
    [
        ("tpu-v5p", (1, 4096, 4096, 4096), 1),
        ("tpu-v5p", (1, 4096, 4096, 64), 2),
        ("tpu-v6e", (1, 4096, 4096, 64), 4),
        ("tpu-v6e", (1, 8, 4096, 4096), 1),  # the few rows stream past the weights
        ("tpu-v6e", (1, 128, 384, 4096), 4 / 3),
        ("h100", (1, 100, 100, 100), 1),
    ],
)
def test_matmuls_pad_to_the_mxu(name, shape, factor):
    assert load_cluster(name).gpu.extra_work(Kernel(name="", kind="matmul", bytes=0, shape=shape)) == factor


def test_a_file_describes_a_torus_of_its_own(file):
    cluster = load_cluster(file(OWN_TORUS))
    assert (cluster.words.chip, cluster.gpu.architecture, cluster.gpu.measured) == ("chip", "tpu", False)
    assert cluster.topology.slicing(96).text == "8x12"
    assert seconds(cluster, "all-gather", 64) == pytest.approx(1e9 * 63 / 64 / (4 * 50e9))


def test_a_new_architecture_is_data_alone(monkeypatch):
    entry = {"like": "blackwell", "kernels": {"attention_efficiency": 0.25}}
    monkeypatch.setitem(architectures.ARCHITECTURES, "next", entry)
    gpu = build_cluster({"base": "b200", "gpu": {"architecture": "next"}}, "test").gpu
    assert (gpu.attention_efficiency, gpu.matmul_efficiency) == (0.25, load_cluster("b200").gpu.matmul_efficiency)
    assert not gpu.measured


def test_a_file_without_a_generation_is_not_taken_for_a_new_preset():
    """It had the A100's before the L40S, whose figures these are, was a preset."""
    rates = {"bf16_tflops": 362, "memory_gb": 48, "hbm_gb_s": 864}
    gpu = build_cluster({"gpu": rates, "scale_out": {"gb_s": 25}}, "test").gpu
    assert (gpu.compute_capability, gpu.sms) == ("8.0", 108)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (OWN_TORUS.replace('"4x4"', '"4"'), "ici.cube must be the shape"),
        (OWN_TORUS.replace('"2x2"', '"2x2x2"'), "2 sides each"),
        (OWN_TORUS.replace('["2x2"]', '"2x2"'), "a list of texts"),
        (OWN_TORUS.replace("chips = 512", ""), 'lacks chips in .ici.. Add it.*"tpu-v5p"'),
        ('base = "tpu-v5p"\n[ici]\ntopology = "3x3x3"', "Take 2x2x4 .* or 2x4x4"),
        ('base = "h100"\n[ici]\ngb_s = 9', "Keep one kind"),
        ('base = "h100"\n[nvlink]\nwiring = "mesh"', 'one of "switched", "direct"'),
        ('base = "h100"\n[gpu]\narchitecture = "volta"', 'one of "ampere"'),
        ('format = "1"\nbase = "h100"', "format must be a whole number"),
        ("a" + ".a" * 20_000 + " = 1", "Line 1 .* hundreds of dots"),
        ('\n["#"' + ".a" * 20_000 + "]", "Line 2 .* hundreds of dots"),
    ],
    ids=range(11),
)
def test_a_bad_file_gets_its_cause(file, text, message):
    with pytest.raises(InputError, match=message):
        load_cluster(file(text))


@pytest.mark.parametrize(
    ("text", "preset"),
    [
        ("TPU v5 lite", "tpu-v5e"),
        ("TPU v5", "tpu-v5p"),
        ("TPU v6 lite", "tpu-v6e"),
        ("TPU7x", "tpu-v7x"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA A100-SXM4-40GB", "a100-40"),
        ("gfx942:sramecc+:xnack-", "mi300x"),
        ("AMD Instinct MI325X", "mi325x"),
        ("Tesla T4", None),
    ],
)
def test_a_devices_name_finds_its_preset(text, preset):
    assert preset_named(text) == preset


@pytest.mark.parametrize(
    ("name", "preset", "chips"), [("v5p-128", "tpu-v5p", 64), ("v6e-256", "tpu-v6e", 256), ("tpu7x-8", "tpu-v7x", 4)]
)
def test_cloud_names_count_cores(name, preset, chips):
    assert (from_cloud_name(name), load_cluster(preset).topology.cloud_name(chips)) == ((preset, chips), name)
