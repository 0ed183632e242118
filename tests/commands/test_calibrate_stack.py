"""`calibrate` on measured steps. The truth is a stack with known constants, whose steps stand in for measurements."""

import csv
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import meshlens as library
from meshlens.commands.calibrate.stack import MeasuredStep, calibrate_stack
from meshlens.commands.validate.runs import read_runs
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.stack import load_stack

PROFILE = Path(__file__).parents[2] / "examples" / "h100_decoder.xplane.pb.gz"
JOB = "--model=llama3-8b --seq_len=4096 --batch=64 --layout=fsdp=16,microbatch=1,remat=full --compile=0"
LLAMA = {"stack": "maxtext", "gpu": "h100", "layers": 32, "d_model": 4096, "d_ff": 14336, "heads": 32, "kv_heads": 8}
LLAMA |= {"vocab": 128256, "seq_len": 4096, "dp": 1, "pp": 1, "cp": 1, "zero": 3, "remat": "full"}
LLAMA |= {"microbatch_seqs": 1, "virtual_stages": 1, "sequence_parallel": 1}


def row(gpus, tp=1, **cells):
    return LLAMA | {"gpus": gpus, "fsdp": gpus // tp, "tp": tp, "global_batch_seqs": 2 * gpus} | cells


def table(rows, name="runs.csv"):
    with open(name, "w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(column for cells in rows for column in cells)))
        writer.writeheader()
        writer.writerows(rows)
    return name


def reports(rows, stack):
    return [replace(run.setup, stack=load_stack(stack)).report() for run in read_runs(table(rows, "scratch.csv"))[0]]


def measured(rows, stack, slower=1.0):
    pairs = zip(rows, reports(rows, stack), strict=True)
    return [cells | {"step_time_s": slower * report.step_time_s} for cells, report in pairs]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_slow_network_is_found_and_carries_over_better_than_one_factor():
    truth = replace(load_stack("jax"), network=0.4)
    small, large = [row(8), row(16, tp=16), row(32, tp=4)], [row(512, tp=16, layers=80), row(8, seq_len=8192)]
    fitted = library.calibrate(runs=table(measured(small, truth)))
    assert 0.35 < fitted.stack.network < 0.6  # the priors hold it back, and overlap takes some of the blame
    assert "less bandwidth" in str(fitted)
    factor = sum(step.step_time_s / step.base_step_time_s for step in fitted.steps) / len(small)
    for real, ours, base in zip(*(reports(large, stack) for stack in (truth, "stack.toml", "jax")), strict=True):
        assert ours.step_time_s == pytest.approx(real.step_time_s, rel=0.08)
        assert abs(ours.step_time_s - real.step_time_s) < abs(factor * base.step_time_s - real.step_time_s)


@pytest.mark.parametrize("slower", [0.9, 1.1, 2.5])
def test_one_step_from_flags_is_matched_in_time_and_memory(meshlens, slower):
    (base,) = meshlens(f"explain {JOB} --format=json").json["reports"]
    time_ms, peak_gb = 1000 * slower * base["step_time_s"], 1.2 * base["memory_bytes"] / 1e9
    assert "20% higher" in meshlens(f"calibrate {JOB} --step_time={time_ms}ms --peak_mem_gb={peak_gb}").words
    (fitted,) = meshlens(f"explain {JOB} --stack=stack.toml --format=json").json["reports"]
    assert (fitted["step_time_s"], fitted["memory_bytes"]) == pytest.approx((time_ms / 1000, peak_gb * 1e9), rel=0.01)
    assert sum(fitted["memory"].values()) == pytest.approx(fitted["memory_bytes"])


def test_the_range_narrows_for_a_job_like_those_measured_and_not_for_others():
    library.calibrate(runs=table(measured([row(16), row(32)], "jax", 1.15)))

    def widths(cells):
        ranges = (reports([cells], stack)[0].step_time_range_s for stack in ("jax", "stack.toml"))
        return [longest_s / shortest_s for shortest_s, longest_s in ranges]

    blind, near = widths(row(32, layers=48))
    assert near < min(blind, 1.16)
    for far_job in (row(32, gpu="b200"), row(2048, tp=32)):
        blind, far = widths(far_job)
        assert far > 0.95 * blind and far > near


def test_a_runs_stack_column_names_a_file_beside_the_table(meshlens):
    rows = measured([row(8), row(16)], "jax", 1.5)
    Path("ours").mkdir()
    fitted = library.calibrate(runs=table(rows), output="ours/Ours.toml")
    assert load_stack("ours/Ours.toml") == fitted.stack
    checked = library.validate(runs=table([cells | {"stack": "Ours.toml"} for cells in rows], "ours/runs.csv"))
    assert [run.predicted_step_time_s for run in checked.runs] == [step.fitted_step_time_s for step in fitted.steps]
    assert max(abs(run.error) for run in checked.runs) < 0.02


def test_a_run_that_ran_out_of_memory_no_longer_fits():
    cells = row(8, remat="none", microbatch_seqs=2)
    cells["memory_gb"] = 1.15 * reports([cells], "jax")[0].memory_bytes / 1e9
    assert reports([cells], "jax")[0].fits
    library.calibrate(runs=table([cells | {"oom": 1}]))
    assert not reports([cells], "stack.toml")[0].fits


@settings(max_examples=15)
@given(st.lists(st.floats(0.8, 3), min_size=3, max_size=3))
def test_a_fit_is_never_worse_than_its_base(slower):
    runs = read_runs(table(measured([row(8), row(16, tp=8), row(64)], "jax")))[0]
    pairs = zip(runs, slower, strict=True)
    steps = [MeasuredStep.of_run(run._replace(step_time_s=run.step_time_s * factor)) for run, factor in pairs]
    fitted = calibrate_stack(steps, load_stack("jax"), Path("stack.toml"))
    assert fitted.mean_error(fitted=True) <= fitted.mean_error(fitted=False)


def test_a_profile_sets_the_rate_of_each_kind_of_kernel():
    fitted = library.calibrate(PROFILE)
    assert "between the steps" in str(fitted)
    report = library.explain(PROFILE, stack="stack.toml").report
    assert report.step_time_s == pytest.approx(report.measured_step_time_s, rel=0.04)
    for kind in ("matmul", "attention", "other"):
        rows = [kernel for kernel in report.kernel_costs if kernel.kind == kind]
        assert sum(row.time_s for row in rows) == pytest.approx(sum(row.measured_s for row in rows), rel=0.06)


def test_bad_input_writes_nothing(meshlens):
    good = measured([row(8)], "jax")[0]
    for arguments, words in (
        (f"{JOB} --step_time=2400", "Check that it is in seconds"),
        (f"{JOB} --step_time=0.01", "its matmuls alone take"),
        (f"{JOB} --peak_mem_gb=81000", "in GB"),
        (JOB, "Give its time too"),
        ("--step_time=2", "Say what was measured"),
        (f"--runs={table([row(8)], 'none.csv')}", "Add a column step_time_s"),
        (f"--runs={table([good, good | {'stack': 'nemo'}], 'two.csv')}", "a stack file is for one"),
        ("two.csv", "write --runs=two.csv"),
        ("--runs=two.csv log.txt", "log.txt is no profile"),
    ):
        assert words in meshlens(f"calibrate {arguments}").refusal
    assert not Path("stack.toml").exists()
    Path("stack.toml").write_text("mine")
    assert "add --overwrite" in meshlens(f"calibrate {JOB} --step_time=2").refusal


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("matmul = 0.9", "Add a line such as"),
        ('base = "h100"', "give it as --cluster"),
        ('like = "jax"\nformat = 2', "Upgrade"),
        ('like = "jax"\nmatmull = 0.9', "matmul"),
        ('like = "jax"\nmatmul = 0', "from 0.001"),
        ('like = "jax"\nmatmul = nan', "from 0.001"),
        ('like = "jax"\noverlap = 1.5', "from 0 to 1"),
        ('like = "jax"\neager = "yes"', "true or false"),
        ('like = "jax"\n[evidence]\njobs = 3', "is damaged"),
        ('like = "ours.toml"', "megatron"),
    ],
)
def test_a_bad_stack_file_is_refused(text, words):
    Path("ours.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        load_stack("ours.toml")


def test_a_calibrated_stack_can_be_the_start_of_the_next(meshlens):
    Path("first.toml").write_text('like = "megatron"\nlogit_bytes = 7\nmatmul = 0.9')
    meshlens(f"calibrate {JOB} --stack=first.toml --step_time=3")
    written = tomllib.loads(Path("stack.toml").read_text())
    assert (written["like"], written["logit_bytes"]) == ("megatron", 7)


def test_a_file_for_plain_jax_serves_maxtext_too():
    Path("ours.toml").write_text('like = "jax"\nslowdown = 1.5')
    step = {"layout": "fsdp=16,microbatch=1,remat=full", "trainer": "maxtext", "compile": 0}
    ours, usual = library.explain(**step, stack="ours.toml").report, library.explain(**step).report
    assert (ours.step_time_s, ours.memory_bytes) == pytest.approx((1.5 * usual.step_time_s, usual.memory_bytes))
    assert (ours.price.stack.name, ours.price.stack.profile) == ("ours.toml", "jax")
