"""Reading, scoring and fitting tables of measured serving points."""

from dataclasses import replace

import numpy as np
import pytest

import meshlens
from experiments.refit.serving import fit_engines
from meshlens.commands.serve.measured import coverage, mean_error, read_measurements, validate_serving
from meshlens.roofline.errors import InputError
from meshlens.roofline.serving.engine import FITTED, load_engine

HEADER = "id,family,gpu,gpus,model,weight_dtype,tp,ep,prompt_len,output_len,batch,ttft_s,tpot_s,notes"


def table(folder, *rows, header=HEADER):
    path = folder / "serving.csv"
    path.write_text("\n".join([header, *rows]), encoding="utf-8")
    return path


def test_a_row_is_predicted_as_serve_predicts_it_and_as_its_notes_count(tmp_path):
    point = "h100,2,llama3-8b,FP8,2,1,2048,128,16"
    rows = [f"{notes},own,{point},0.5,0.01,{notes}" for notes in ("continuous", "Decode only", "prefill included")]
    result = meshlens.validate(runs=table(tmp_path, *rows, f"prefill,own,{point},0.5,,"))
    report = meshlens.serve(layout="tp=2", weight_dtype="fp8", prompt_len=2048, output_len=128, batch=16).report
    four_prompts_s = meshlens.serve(
        layout="tp=2", weight_dtype="fp8", prompt_len=2048, output_len=1, batch=4
    ).report.ttft_s
    whole_cycle_s = 16 / (2 * report.tokens_per_s_per_gpu)
    expected = [report.tpot_s / 0.01, report.decode_step_s / 0.01, whole_cycle_s / 0.01, 4 * four_prompts_s / 0.5]
    assert [1 + point.error for point in result.points] == pytest.approx(expected)
    assert result.to_dict()["summary"]["runs"] == 3 and "A prefill alone is off by" in repr(result)


def test_bad_rows_are_left_out_with_their_line_and_reason(tmp_path):
    rows = [
        "ok,own,h100,8,mixtral-8x7b,bf16,,,512,64,4,,0.01,",
        "a,own,h100,3,llama3-8b,bf16,3,1,512,64,4,,0.01,",
        "b,own,h100,1,llama3-8b,fp6,1,1,512,64,4,,0.01,",
        "c,own,h100,1,llama3-8b,bf16,1,1,512,64,4,,,",
        "d,own,h100,1,llama3-8b,bf16,0,1,512,64,4,,0.01,",
        "e,own,h100,1,llama3-8b,bf16,1,1,512,,4,,0.01,",
    ]
    result = validate_serving(table(tmp_path, *rows))
    assert [point.report.layout.tp for point in result.points] == [8]
    reasons = ["Line 3: tp=3 does not", "Line 4: Unknown weight_dtype", "Line 5: It has neither", "Line 6: Its tp is 0"]
    reasons.append("Line 7: It has no output_len")
    assert [said[: len(start)] for said, start in zip(result.skipped, reasons, strict=True)] == reasons
    with pytest.raises(InputError, match=r"No row .* Line 2: tp=3"):
        validate_serving(table(tmp_path, rows[1]))


def test_a_static_batch_prefills_in_full_chunks_and_decodes_undisturbed(tmp_path):
    point = "h100,1,llama3-8b,bf16,1,1,128,100,64,,0.01"
    rows = [f"{notes[:9]},own,{point},{notes}" for notes in ("static", "static; prefill included", "not static at all")]
    bare, whole, continuous = validate_serving(table(tmp_path, *rows)).points
    one_chunk_s = meshlens.serve(layout="tp=1", batch=1, prompt_len=8192).report.ttft_s
    assert bare.tpot_s == bare.report.decode_step_s < continuous.tpot_s
    assert (whole.tpot_s - bare.tpot_s) * 100 == pytest.approx(one_chunk_s, rel=0.2)  # less its longer attention


def test_a_rows_engine_sets_its_time_and_its_range(tmp_path):
    names = ("SGLang 0.5", "TensorRT-LLM", "our own")
    rows = [f"{name},own,h100,8,llama3-8b,bf16,8,1,512,64,1,,0.003,,{name}" for name in names]
    result = validate_serving(table(tmp_path, *rows, header=f"{HEADER},engine"))
    for point, engine in zip(result.points, ("sglang", "trtllm", "generic"), strict=True):
        report = meshlens.serve(layout="tp=8", batch=1, prompt_len=512, output_len=64, engine=engine).report
        assert (point.tpot_s, point.range_s) == (report.tpot_s, report.tpot_range_s)
    (low, high), (any_low, any_high) = (np.divide(point.range_s, point.tpot_s) for point in result.points[1:])
    assert any_low <= low < 1 < high < any_high and low * high > 1  # lopsided towards slower
    assert [row["in_range"] for row in result.to_dict()["runs"]] == [
        point.range_s[0] <= 0.003 <= point.range_s[1] for point in result.points
    ]


def test_the_fit_recovers_the_constants_that_made_a_table(tmp_path):
    true = {"hbm_efficiency": 0.8, "unpack_flops": 7.0, "sequence_s": 20e-6, "routing_s": 30e-6}
    tables = {"engine": FITTED["engine"] | true | {"one_shot": 0.2}, "latency": {"sglang": 1.3}}
    rows = [
        f",{family},a100-80,{tp},{model},{dtype},{tp},1,128,1024,{batch},,1,decode only,{engine}"
        for family, engine in (("a", "sglang"), ("b", "other"), ("c", "sglang"), ("d", "other"))
        for model, tp, dtype, batch in (
            ("llama3-8b", 1, "bf16", 1),
            ("llama3-8b", 1, "int8", 1),
            ("llama3-8b", 4, "bf16", 128),
            ("gpt-oss-20b", 4, "bf16", 1),
        )
    ]

    def measured(point):
        platform = point.deployment.platform
        deployment = replace(
            point.deployment, platform=replace(platform, engine=load_engine(platform.engine.name, tables))
        )
        return replace(
            point, tpot_s=float(deployment.state(deployment.candidates[0][0], deployment.batch).decode.seconds)
        )

    fitted = fit_engines(list(map(measured, read_measurements(table(tmp_path, *rows, header=f"{HEADER},engine"))[0])))
    assert {name: fitted["engine"][name] for name in true} == pytest.approx(true, rel=0.2)
    assert fitted["latency"]["sglang"] == pytest.approx(1.3, rel=0.05) and fitted["error"]["left_out"] < 0.03


@pytest.mark.slow
def test_the_shipped_constants_are_those_of_the_published_points(shared):
    paths = sorted((shared / "runs").glob("serving*.csv"))
    fitted = fit_engines([point for path in paths for point in read_measurements(path)[0]])
    assert fitted["engine"] == pytest.approx(FITTED["engine"], rel=0.1) and fitted["error"]["left_out"] < 0.2


@pytest.mark.parametrize("name", ["serving.csv", "serving-more.csv"])
def test_published_points_are_within_the_target(shared, name):
    result = validate_serving(shared / "runs" / name)
    assert not result.skipped and all(point.report.fits for point in result.points)
    assert mean_error(result.points) < 0.18 and coverage(result.decodes) >= 0.79
