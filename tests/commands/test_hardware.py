"""The commands on TPUs and on AMD's GPUs."""

import pytest

import meshlens as library
from meshlens.render.report_charts import mesh_picture
from meshlens.roofline.hardware.cluster import PRESETS, load_cluster

SMALL = "--model=llama3-8b --compile=0"


def test_a_report_shows_which_mesh_axis_lies_on_which_physical_one(meshlens):
    line = f"explain {SMALL} --cluster=tpu-v5p --topology=4x4x8 --slices=2 --layout=dp=2,fsdp=32,tp=4"
    report = meshlens(f"{line} --format=json").json["reports"][0]
    assert report["physical_axes"] == {"dp": {"slices": 2}, "fsdp": {"y": 4, "z": 8}, "tp": {"x": 4}}
    networks = {each["axes"][0]: each["network"] for each in report["collectives"]}
    assert networks == {"dp": "DCN", "fsdp": "ICI", "tp": "ICI"}
    words = meshlens(line).words
    assert "2 slices of 4x4x8: dp across 2 slices, fsdp on y × z, tp on x" in words and "GPU" not in words


def test_a_split_axis_is_drawn_and_noted():
    report = library.explain(cluster="tpu-v6e", layout="fsdp=64,tp=2", compile=0).report
    lines = {group.axis: group.nodes for group in mesh_picture(report).groups}
    assert lines == {
        "tp=2": [("x, a line", "xxoooooo")],
        "fsdp=64": [("x, a line", "xoxoxoxo"), ("y, a ring", "x" * 16)],
    }
    assert any("allow_split_physical_axes" in note for note in report.notes)


def test_a_shape_gives_the_count_and_only_dp_or_pp_cross_slices():
    result = library.sweep(cluster="tpu-v5e", topology="4x4", slices=4, compile=0, top="all").to_dict()
    assert {report["gpus"] for report in result["reports"]} == {64}
    assert all(each["layout"]["dp"] * each["layout"]["pp"] % 4 == 0 for each in result["reports"])


def test_in_a_list_the_shape_is_for_the_tpu_alone(meshlens):
    reports = meshlens(f"sweep {SMALL} --cluster=h100,tpu-v5p --topology=2x2x4 --format=json").json["reports"]
    assert [(each["gpus"], each["gpus_per_domain"]) for each in reports] == [(16, 8), (16, 16)]


def test_a_chip_with_no_measured_run_says_so_and_has_a_wider_range():
    guessed, known = (library.explain(cluster=name, layout="fsdp=8", compile=0).report for name in ("l40s", "h100"))
    assert guessed.time_range.slower > known.time_range.slower and "few published runs" in guessed.time_range.basis
    assert [any("No measured" in note for note in each.notes) for each in (guessed, known)] == [True, False]


def test_tp_of_two_is_far_dearer_without_a_switch():
    def tp_s(cluster):
        report = library.explain(cluster=cluster, layout="fsdp=4,tp=2,microbatch=1,remat=none", compile=0, ideal=True)
        return sum(each["time_s"] for each in report.report.collectives() if each["axes"] == ["tp"])

    assert tp_s("mi300x") / tp_s("h100") == pytest.approx(450 / 64)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cluster": "tpu-v5p", "chips": 96}, r"Take 64 \(4x4x4\) or 128 \(4x4x8\)"),
        ({"cluster": "tpu-v5p", "stack": "megatron"}, "is not priced on a TPU"),
        ({"cluster": "tpu-v5p", "gpus_per_domain": 4}, "is for GPUs"),
        ({"cluster": "h100", "topology": "4x4"}, "is for a TPU's torus"),
    ],
)
def test_what_a_cluster_does_not_have_is_refused(keywords, message):
    with pytest.raises(library.InputError, match=message):
        library.sweep(compile=0, **keywords)


@pytest.mark.parametrize("cluster", PRESETS)
def test_a_run_can_be_planned_on_every_preset(cluster):
    plan = library.plan(model="llama3-8b", cluster=cluster, gpus=64, tokens=1e11, mfu=0.4)
    peak = load_cluster(cluster).gpu.bf16_flops
    assert plan.to_dict()["days"] == pytest.approx(plan.to_dict()["total_flops"] / (64 * 0.4 * peak) / 86400)
    assert "64" in repr(plan)


def test_a_clouds_name_for_a_slice_is_translated():
    with pytest.raises(library.InputError, match=r"tpu-v5p.*64"):  # a v5p's name counts its two cores
        library.sweep(cluster="v5p-128")
