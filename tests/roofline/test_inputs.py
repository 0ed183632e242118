"""Numbers, files and clusters as users write them."""

import contextlib

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import PRESETS, load_cluster
from meshlens.roofline.io import check_writable, write_atomically
from meshlens.roofline.units import parse_count, parse_number, show_bytes, show_seconds

OWN = """
[gpu]
bf16_tflops = 100
memory_gb = 40
hbm_gb_s = 1000
[nvlink]
gpus = 4
gb_s = 200
[scale_out]
gb_s = 12.5
"""


@pytest.mark.parametrize("text", ["15T", "15t", "15e12", "15,000,000,000,000", "15_000_000_000_000", " 15000B "])
def test_one_number_in_many_spellings(text):
    assert parse_count(text, "tokens") == 15 * 10**12


@pytest.mark.parametrize("text", ["0", "-3", "nan", "inf", "", "1,5", "1e999", "four", "."])
def test_what_is_not_a_positive_number(text):
    with pytest.raises(InputError, match="tokens must be"):
        parse_number(text, "tokens")


@given(st.text("0123456789.,eE+-kMT_ ", max_size=12))
def test_any_text_is_a_number_or_a_message(text):
    with contextlib.suppress(InputError):
        assert 0 < parse_number(text, "n") < float("inf")


def test_units_round_up_into_the_next():
    assert (show_bytes(999_900_000), show_seconds(0.0652e-3)) == ("1 GB", "65.2 µs")


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "report.json"
    write_atomically(path, "old")
    with pytest.raises(UnicodeError):
        write_atomically(path, "\ud800")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("report.json", "old")]


def test_unwritable_paths(tmp_path):
    for path in (tmp_path, tmp_path / "no" / "file"):
        with pytest.raises(InputError, match="Cannot write"):
            check_writable(path)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_written_out_is_the_same_cluster(tmp_path, name):
    path = tmp_path / "copy.toml"
    path.write_text(tomli_w.dumps(load_cluster(name).to_dict()))
    assert load_cluster(path) == load_cluster(name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_cluster_of_ones_own(tmp_path, encoding):
    path = tmp_path / "lab.toml"
    path.write_bytes(OWN.replace("\n", "\r\n").encode(encoding))
    cluster = load_cluster(path)
    assert (cluster.name, cluster.domain, cluster.gpu.bf16_flops) == ("lab", 4, 100e12)
    assert [level.bytes_per_s for level in cluster.levels] == [200e9, 12.5e9]


@pytest.mark.parametrize("name", ["a100-80", "b200"])
def test_a_gpu_given_by_its_rates_alone_is_priced_like_its_preset(tmp_path, name):
    preset, path = load_cluster(name), tmp_path / "bare.toml"
    rates = {key: preset.description["gpu"][key] for key in ("bf16_tflops", "memory_gb", "hbm_gb_s")}
    path.write_text(tomli_w.dumps({"gpu": rates, "scale_out": {"gb_s": 50}}))
    gpu = load_cluster(path).gpu
    assert (gpu.sustained, gpu.matmul_efficiency) == (preset.gpu.sustained, preset.gpu.matmul_efficiency)


def test_a_base_fills_in_the_rest(tmp_path):
    path = tmp_path / "slow.toml"
    path.write_text('base = "h100"\n[scale_out]\ngb_s = 25')
    assert [level.bytes_per_s for level in load_cluster(path).levels] == [450e9, 25e9]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (OWN.replace("memory_gb", "memroy_gb"), "Did you mean 'memory_gb'"),
        (OWN.replace("[nvlink]", "[nvlnk]"), "Did you mean 'nvlink'"),
        (OWN.replace("= 40", '= "40 GB"'), "gpu.memory_gb must be a number"),
        (OWN.replace("= 40", "= 40e9"), "in the unit that the key names"),
        (OWN.replace("= 200", "= nan"), "nvlink.gb_s must be from"),
        (OWN.replace("hbm_gb_s = 1000", ""), "lacks hbm_gb_s"),
        (OWN.replace("= 100\n", "100\n"), "not valid TOML.*line 3"),
        (OWN + "[[oversubscribed]]\ngpus = 6\nratio = 2", "a multiple of 4"),
        ("format = 2" + OWN, "Upgrade"),
        ('base = "h1000"', "Did you mean 'h100'"),
        ("gpu = 3", "must be a table"),
        ("\0", "binary"),
    ],
)
def test_broken_cluster_files(tmp_path, text, message):
    path = tmp_path / "broken.toml"
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        load_cluster(path)
