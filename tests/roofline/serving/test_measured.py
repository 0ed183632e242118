"""Reading, scoring and fitting tables of measured serving points."""

from dataclasses import replace

import pytest

import meshlens
from experiments.refit.serving import fit_engine
from meshlens.commands.serve.measured import mean_error, read_measurements, validate_serving
from meshlens.roofline.errors import InputError
from meshlens.roofline.serving.engine import FITTED, Engine, Platform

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
    whole_cycle_s = 16 / (2 * report.tokens_per_s_per_gpu)
    expected = [report.tpot_s / 0.01, report.decode_step_s / 0.01, whole_cycle_s / 0.01, report.ttft_s / 0.5]
    assert [1 + each.error for each in result.points] == pytest.approx(expected)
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
    assert [each.report.layout.tp for each in result.points] == [8]
    reasons = ["Line 3: tp=3 does not", "Line 4: Unknown weight_dtype", "Line 5: It has neither", "Line 6: Its tp is 0"]
    reasons.append("Line 7: It has no output_len")
    assert [said[: len(start)] for said, start in zip(result.skipped, reasons, strict=True)] == reasons
    with pytest.raises(InputError, match=r"No row .* Line 2: tp=3"):
        validate_serving(table(tmp_path, rows[1]))


def test_the_fit_recovers_the_constants_that_made_a_table(tmp_path):
    true = Engine(hbm_efficiency=0.8, one_shot=0.4, unpack_flops=7.0, sequence_s=20e-6)
    rows = [
        f",{model},a100-80,{tp},{model},{dtype},{tp},1,128,1024,{batch},,1,decode only"
        for model in ("llama3-8b", "llama3-1b")
        for tp, dtype, batch in ((1, "bf16", 1), (1, "int8", 1), (8, "bf16", 1), (4, "bf16", 128), (1, "bf16", 64))
    ]

    def measured(each):
        deployment = replace(each.deployment, platform=Platform(each.deployment.platform.cluster, engine=true))
        state = deployment.state(deployment.candidates[0][0], deployment.batch)
        return replace(each, tpot_s=float(state.decode.seconds))

    fitted = fit_engine(list(map(measured, read_measurements(table(tmp_path, *rows))[0])))
    assert fitted["engine"] == pytest.approx(vars(true), rel=0.2)
    assert fitted["error"]["mean"] < 0.03


def test_published_points_are_within_the_target_with_their_family_left_out(shared):
    path = shared / "runs" / "serving.csv"
    measurements, skipped = read_measurements(path)
    assert not skipped
    assert fit_engine(measurements)["error"]["mean"] < 0.15

    shipped = validate_serving(path)
    assert mean_error(shipped.decodes) < FITTED["error"]["mean"] < 0.15 and mean_error(shipped.prefills) < 0.15
    assert all(each.report.fits for each in shipped.points)
