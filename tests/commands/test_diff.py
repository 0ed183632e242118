import copy
import json
from pathlib import Path

import pytest

FORMAT1 = Path(__file__).parent / "format1"  # files of the first release, which every later one has to open
STORED = json.loads((FORMAT1 / "report.json").read_text())


@pytest.fixture
def new():
    return copy.deepcopy(STORED["reports"][0])


@pytest.fixture
def diff(meshlens, tmp_path):
    def run(new, flags="--format=json", old=STORED):
        for name, document in (("old.json", old), ("new.json", new)):
            (tmp_path / name).write_text(json.dumps(document))
        return meshlens(f"diff {flags}", tmp_path / "old.json", tmp_path / "new.json")

    return run


def changes(ran):
    return [(each["what"], each["change"], each["regression"]) for each in ran.json["changes"]]


def test_a_bare_report_equals_its_document(diff, new):
    ran = diff(new, "")
    assert (ran.status, ran.words) == (0, "No change.")


def test_moved_lines_new_names_and_another_order_are_no_change(diff, new):
    new["collectives"] = [each | {"where": "other.py:99", "name": "ag.7"} for each in reversed(new["collectives"])]
    new["findings"][0] |= {"where": "other.py:99", "message": "In other words."}
    assert changes(diff(new, "--format=json --tolerance=0")) == []


@pytest.mark.parametrize("key", ["step_time_s", "memory_bytes"])
@pytest.mark.parametrize(
    ("factor", "flag", "status"), [(1.01, "", 0), (1.1, "", 1), (1.1, "--tolerance=10%", 0), (0.5, "--tolerance=0", 0)]
)
def test_growth_past_the_tolerance(diff, new, key, factor, flag, status):
    new[key] *= factor
    ran = diff(new, f"--format=json {flag}")
    assert (ran.status, ran.json["regression"], len(ran.json["changes"])) == (status, bool(status), 1)


def test_collectives_that_appear_vanish_and_grow(diff, new):
    gather, _, scatter = new["collectives"]
    new["collectives"].append(gather | {"bytes": 10**9, "count": 8, "where": "model.py:33"})
    scatter["kind"] = "all-reduce"
    ran = diff(new)
    assert changes(ran) == [
        ("all-gather on fsdp, bf16", "grew", True),
        ("all-reduce on fsdp, bf16", "appeared", True),
        ("reduce-scatter on fsdp, bf16", "vanished", False),
    ]
    grown = ran.json["changes"][0]
    assert (ran.status, grown["new"] - grown["old"], grown["where"]) == (1, 8e9, "model.py:33")
    assert "2 regressions" in diff(new, "").words and len(diff(new, "--format=csv").csv) == 3


def test_the_same_bytes_in_more_pieces_are_shown_and_pass(diff, new):
    new["collectives"][2] |= {"bytes": 436207616 // 4, "count": 128}
    assert changes(diff(new)) == [("reduce-scatter on fsdp, bf16: runs", "grew", False)]


@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"fits": False}, "memory, no longer fits"),
        ({"findings": [*STORED["reports"][0]["findings"], {"kind": "f32", "where": ""}]}, "finding: f32"),
        ({"unknown": [{"kind": "kernel"}]}, "kernels and loops not counted"),
    ],
)
def test_regressions_that_no_tolerance_excuses(diff, new, change, what):
    ran = diff(new | change, "--format=json --tolerance=500%")
    assert ran.status == 1 and [each["what"] for each in ran.json["changes"]] == [what]


def test_sweeps_are_matched_by_mesh_and_not_by_rank(diff, new):
    other = new | {"layout": {"dp": 8}, "step_time_s": 0.6}
    old = STORED | {"reports": [new, other, new | {"layout": {"tp": 8}}]}
    ran = diff(STORED | {"reports": [other | {"step_time_s": 0.4}, new], "cluster": {"name": "h100"}}, old=old)
    assert [(each["report"], each["change"]) for each in ran.json["changes"]] == [("dp=8", "shrank")]
    assert ran.json["notes"][0] == "The cluster differs: lab, then h100." and "1 of the old" in ran.json["notes"][1]


def test_today_s_output_against_the_stored_files(meshlens, diff):
    line = "explain --layout=fsdp=8,zero=3,microbatch=1,remat=full --batch=8 --compile=0 --format=json --cluster"
    today = meshlens(line, FORMAT1 / "cluster.toml").json
    assert today["reports"][0]["gpus_per_domain"] == 4
    assert STORED.keys() <= today.keys() and STORED["reports"][0].keys() <= today["reports"][0].keys()
    assert "step time" in diff(today, "").words and changes(diff(today, old=today["reports"][0])) == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_a_windows_shell_saved(meshlens, tmp_path, encoding):
    (tmp_path / "new.json").write_text(json.dumps(STORED, indent=1), encoding=encoding, newline="\r\n")
    assert meshlens("diff", FORMAT1 / "report.json", tmp_path / "new.json").words == "No change."


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "not a report"),
        ('{"format": 1, "days": 3}', "lacks 'step_time_s'"),
        ('{"format": 2, "reports": []}', "has format 2"),
        ('{"format": 1, "reports": []}', "holds no report"),
        (json.dumps(STORED).replace('"step_time_s": 0.5', '"step_time_s": NaN'), "wrong kind"),
        (json.dumps(STORED).replace('"count": 64', '"count": "64"'), "wrong kind"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_not_a_report(meshlens, tmp_path, text, message):
    (tmp_path / "new.json").write_text(text)
    assert message in meshlens("diff", FORMAT1 / "report.json", tmp_path / "new.json").refusal
