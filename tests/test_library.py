"""`import meshlens` does what the commands do."""

import ast
import inspect
import json
import subprocess
import sys
from pathlib import Path

import pandas
import pytest

import meshlens
from meshlens import cli

ROOT = Path(__file__).parents[1]
TINY = "name=tiny,layers=2,d_model=256,heads=8,d_ff=512,vocab=1024"
JOB = {"model": TINY, "seq_len": 256}
CALLS = {
    "sweep": ("sweep", JOB | {"gpus": 8, "compile": 0}),
    "series": ("sweep", JOB | {"gpus": [4, 8], "cluster": ["h100", "a100-80"]}),
    "explain": ("explain", JOB | {"layout": "fsdp=4,tp=2", "compile": 0, "ideal": True}),
    "plan": ("plan", JOB | {"tokens": 1.5e10, "gpus": 8, "price_per_gpu_hour": 2.5}),
}


def printed(capsys, command, keywords, *more):
    typed = {key: ",".join(map(str, value)) if isinstance(value, list) else value for key, value in keywords.items()}
    assert cli.run([command, *(f"--{key}={value}" for key, value in typed.items()), *more]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("case", CALLS)
def test_a_call_gives_what_its_command_prints(case, capsys, tmp_path):
    command, keywords = CALLS[case]
    result = getattr(meshlens, command)(**keywords)
    assert result.to_dict() == json.loads(printed(capsys, command, keywords, "--format=json"))
    assert repr(result) + "\n" == printed(capsys, command, keywords)
    result.save(tmp_path / "rows.csv")
    assert (tmp_path / "rows.csv").read_text() == printed(capsys, command, keywords, "--format=csv")
    assert pandas.DataFrame(result.to_rows()).shape == pandas.read_csv(tmp_path / "rows.csv").shape


def test_keywords_take_text_or_objects():
    objects = {"model": meshlens.load_model(TINY), "cluster": meshlens.load_cluster("h200"), "batch": 1024}
    text = {"model": TINY, "cluster": "h200", "batch": "1ki"}
    first = meshlens.explain(**text, layout="fsdp=8", compile=0).report
    assert meshlens.explain(**objects, layout=first.layout, compile=0).report.step_time_s == first.step_time_s


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"gpus": 0}, "`gpus` must be more than zero"),
        ({"gpu": 8}, "Unknown keyword 'gpu'. Did you mean 'gpus'?"),
        ({"batch": 8, "batch_tokens": "4M"}, "`batch` and `batch_tokens` say the same thing twice"),
        ({"cluster": "a100-80", "precision": "fp8"}, 'Use precision="int8"'),
        ({"layout": "dp=8", "batch": 12}, "Use batch=16,"),
        ({"precision": ["bf16", "fp8"]}, "`precision` takes one value"),
    ],
)
def test_errors_name_keywords(keywords, message):
    with pytest.raises(meshlens.InputError) as error:
        meshlens.sweep(**JOB | {"compile": 0} | keywords)
    assert message in str(error.value) and "--" not in str(error.value)


def test_a_notebook_gets_tables_in_which_names_stay_text():
    shown = meshlens.sweep(model=TINY.replace("tiny", "<img src=x>"), gpus=4, compile=0)._repr_html_()
    assert "<table>" in shown and "&lt;img src=x&gt;" in shown and "<img" not in shown


def test_pictures_are_keywords_too(tmp_path):
    meshlens.explain(**CALLS["explain"][1], html=tmp_path / "page.html", trace=tmp_path / "step.json")
    assert (tmp_path / "page.html").read_text().startswith("<!doctype html>")
    assert json.loads((tmp_path / "step.json").read_text())["traceEvents"]


def test_diff_takes_results():
    old, new = (meshlens.explain(**JOB, layout=each, batch=64, compile=0) for each in ("dp=8,zero=0", "fsdp=8"))
    assert not meshlens.diff(old, old).changes
    assert any(change.what.startswith("all-gather on fsdp") for change in meshlens.diff(old, new).regressions)


def test_help_shows_the_keywords():
    assert "batch_tokens" in inspect.signature(meshlens.sweep).parameters
    assert "batch_tokens: The batch in tokens" in meshlens.sweep.__doc__


def test_importing_loads_nothing_heavy():
    code = "import sys, meshlens; print(*sys.modules); meshlens.sweep, meshlens.analyze; print(*sys.modules)"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, cwd=ROOT)
    bare, used = (set(line.split()) for line in ran.stdout.splitlines())
    assert not {"numpy", "rich", "jax"} & bare and "jax" not in used


def undocumented(node, prefix):
    for child in node.body:
        if isinstance(child, ast.FunctionDef | ast.ClassDef) and not child.name.startswith("_"):
            if not (ast.get_docstring(child) or "").split("\n\n")[0].endswith((".", "?")):
                yield prefix + child.name
            if isinstance(child, ast.ClassDef):
                yield from undocumented(child, f"{prefix}{child.name}.")


def test_every_public_name_has_a_docstring():
    files = [path for top in ("meshlens", "experiments", "roofline", "sharding") for path in (ROOT / top).rglob("*.py")]
    trees = {path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8")) for path in files}
    assert [name for path, tree in trees.items() for name in undocumented(tree, f"{path}: ")] == []


def test_a_layout_from_the_json_can_be_given_back():
    best = meshlens.sweep(gpus=8, compile=0, **JOB).to_dict()["reports"][0]
    again = meshlens.explain(layout=best["layout"], compile=0, **JOB).to_dict()["reports"][0]
    assert (again["layout"], again["step_time_s"]) == (best["layout"], pytest.approx(best["step_time_s"]))


@pytest.mark.parametrize(
    ("keywords", "message"), [({"gpus": []}, "an empty list"), ({"gpus": 8, "chips": 16}, "only one of them")]
)
def test_a_size_that_is_missing_or_doubled_is_refused(keywords, message):
    with pytest.raises(meshlens.InputError, match=message):
        meshlens.sweep(**keywords)


def test_a_files_name_is_not_taken_for_a_flag():
    with pytest.raises(meshlens.InputError, match=r"Cannot read run --gpus=8\.csv"):
        meshlens.validate(runs="run --gpus=8.csv")
