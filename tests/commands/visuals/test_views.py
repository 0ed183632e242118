"""What the charts claim, before anything is drawn."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshlens.candidates import Problem
from meshlens.commands.sweep.regimes import boundary, map_regimes
from meshlens.render import blocks as palette
from meshlens.render.files import jsonable
from meshlens.render.report_charts import mesh_picture
from meshlens.render.results import view_of
from meshlens.roofline.formulas.step import formula_ledger
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.report import build_report
from meshlens.roofline.search import Space
from meshlens.roofline.target import Target
from meshlens.roofline.units import spread
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import load_model


def report_of(layout, model="llama3-70b", cluster="h100", batch=None):
    layout = Layout.of(layout)
    job = Job(load_model(model), batch or layout.gpus, 4096)
    return build_report(formula_ledger(job, layout), cluster, job=job, layout=layout)


def block(made, case, title):
    result = made(case)
    return next(block for block in view_of(result, full=True).blocks if block.title == title), result.to_dict()


def book_boundary(report):
    return boundary(report.job, report.cluster, report.layout)


def test_bars_add_up_to_the_reports_totals(made):
    for title, key, unit in (
        ("Where the step's time goes", "step_time_s", 1),
        ("Memory on a GPU", "memory_bytes", 1e9),
    ):
        bars, document = block(made, "sweep", title)
        totals = np.sum([fill.values for fill in bars.fills], axis=0) * unit
        assert totals == pytest.approx([report[key] for report in document["reports"]])


def test_a_runs_days_add_up(made):
    bars, document = block(made, "plan", "Where the calendar time goes")
    totals = np.sum([fill.values for fill in bars.fills], axis=0)
    assert totals[1::2] == pytest.approx([plan["days_with_failures"] for plan in document["comparison"]])


def test_the_roofline_has_the_published_corners_and_no_layout_above_a_ceiling(made):
    roofline, _ = block(made, "sweep", "Roofline")
    corners = {point.tag: point for series in roofline.series for point in series.points if point.tag}
    published = {"HBM": 296, "NVLink": 2200, "scale-out": 19800}
    assert {name: point.x for name, point in corners.items()} == pytest.approx(published, rel=0.005)
    for series in (each for each in roofline.series if each.marker):
        corner = corners[series.name.partition(",")[0]]
        assert series.points and all(point.y < corner.y * min(point.x / corner.x, 1) for point in series.points)


@pytest.mark.parametrize(
    ("layout", "tokens", "axis"),
    [
        ("fsdp=8", 2200 * 7 / 8, None),
        ("fsdp=256", 2475 * 31 / 32, None),
        ("fsdp=32,tp=8", 2475 * 31 / 32, None),  # a node's GPUs share its way out
        ("fsdp=256,pp=4", 2475 * 31 / 32 / 4, None),
        ("tp=16", 0, "tp"),  # the book's limit is 14.9
    ],
)
def test_the_books_boundary(layout, tokens, axis):
    assert book_boundary(report_of(layout)) == (pytest.approx(tokens, rel=0.002), axis)


def test_the_books_boundary_for_experts():
    spread_out, across = (report_of(layout, "gpt-oss-120b") for layout in ("fsdp=4096", "fsdp=64,ep=64"))
    assert book_boundary(spread_out)[0] == pytest.approx(79200, rel=0.005)
    assert book_boundary(across)[1] == "ep"


def test_a_regime_map_turns_from_communication_to_compute_as_tokens_grow():
    report = report_of("fsdp=64,remat=full", "llama3-8b", batch=128)
    regimes = jsonable(map_regimes(Problem(report.job, Target.of("h100"), 64), Space.parse("remat=full"), {1: report}))
    cells = regimes["rows"][0]["cells"]
    assert [cell["batch"] * cell["seq_len"] / 64 for cell in cells] == regimes["tokens_per_gpu"]
    assert cells[regimes["own_column"]]["mfu"] == report.mfu
    assert (cells[0]["bound"], cells[-1]["bound"]) == ("communication", "compute")
    assert all("remat=full" in cell["name"] for cell in cells)


def test_the_boundary_lies_between_the_columns_that_it_separates(made):
    tiles, document = block(made, "sweep", "Regime map")
    [row] = [at for at, name in enumerate(tiles.rows) if name.split()[1] == "fsdp=32"]
    tokens, crossing = document["regime_map"]["tokens_per_gpu"], tiles.boundary[row]
    assert [at + 0.5 < crossing for at in range(len(tokens))] == [each < 1925 for each in tokens]


def groups_of(layout, model="llama3-70b", cluster="h100"):
    report = report_of(layout, model, cluster)
    mesh = mesh_picture(report)
    return {group.axis: group for group in mesh.groups}


def test_a_mesh_lies_on_its_nodes():
    groups = groups_of("pp=2,fsdp=16,tp=2,ep=4", "mixtral-8x7b")
    assert groups["tp=2"].nodes == [("node 0", "xxoooooo")]
    assert groups["ep=4"].nodes == [("node 0", "xxxxoooo")]
    assert groups["fsdp=16"].nodes == [(f"node {at}", "xoxoxoxo") for at in range(4)]
    assert groups["pp=2"].nodes == [("node 0", "xooooooo"), ("node 4", "xooooooo")]
    assert [axis for axis, group in groups.items() if group.crosses] == ["fsdp=16", "pp=2"]


def test_racks_pods_and_groups_that_straddle_nodes():
    rack = groups_of("fsdp=256", cluster="gb200")["fsdp=256"]
    assert (rack.nodes[0], rack.more) == (("rack 0", "x" * 64 + "-" * 8), "+ 2 more")
    assert groups_of("dp=2,fsdp=3072", cluster="h100-pods")["dp=2"].verdict.endswith("2 nodes, 2 pods of 3,072")
    packed = load_cluster("h100").changed("nvlink", gpus_used=8)
    assert groups_of("dp=8,fsdp=3", cluster=packed)["fsdp=3"].nodes == [("node 0", "ooooooxx"), ("node 1", "xooooooo")]


@given(st.integers(1, 2000))
def test_a_sample_has_the_leaders_and_the_last(count):
    rows = spread(count, 14)
    assert rows == sorted(set(rows)) and len(rows) == min(count, 14)
    assert rows[:7] == list(range(min(count, 7))) and rows[-1] == count - 1


# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
VISIONS = {
    "usual": np.eye(3),
    "protanopia": [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
    "deuteranopia": [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.01182, 0.04294, 0.968881]],
    "tritanopia": [[1.255528, -0.076749, -0.178779], [-0.078411, 0.930809, 0.147602], [0.004733, 0.691367, 0.3039]],
}


def lab(color, vision):
    rgb = np.array([*bytes.fromhex(color[1:])]) / 255
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    to_xyz = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
    x, y, z = np.cbrt(to_xyz @ np.clip(VISIONS[vision] @ linear, 0, 1) / to_xyz.sum(1))
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("vision", VISIONS)
def test_colours_that_share_a_chart_differ_to_colour_blind_readers(vision):
    time = [palette.BLUE, *palette.AXES.values(), palette.GREY, palette.INK]
    for colors in (time, [*palette.PARTS, palette.GREY], palette.SERIES, palette.REGIMES.values()):
        for first, second in combinations(colors, 2):
            assert np.linalg.norm(lab(first, vision) - lab(second, vision)) > 15, (first, second)
