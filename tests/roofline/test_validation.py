"""Tables of runs as users save them, and what `validate` takes for granted where they are silent."""

import csv
import io

import pytest

import meshlens
from meshlens import cli
from meshlens.roofline.errors import InputError

HEADER = ["id", "gpu", "gpus", "layers", "d_model", "d_ff", "heads", "vocab", "seq_len", "global_batch_seqs", "fsdp"]
RUN = ["ours", "H100", "8", "8", "2048", "8192", "16", "32000", "2048", "64", "8"]


def validate(path):
    return meshlens.validate(runs=path).to_dict()


def table(tmp_path, rows, encoding="utf-8", before="", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    path = tmp_path / "runs.csv"
    path.write_bytes((before + text.getvalue()).encode(encoding))
    return path


@pytest.mark.parametrize(
    ("numbers", "saving"),
    [
        (["32000", "1.5"], {"encoding": "utf-8-sig"}),
        (["32.000", "1,5"], {"delimiter": ";", "encoding": "cp1252", "before": "Läufe;;\r\n\r\n"}),
        (["32,000", "1.50"], {"delimiter": "\t", "encoding": "utf-16"}),
        (["32000.0", "1.5E+00"], {"quoting": csv.QUOTE_ALL, "before": "sep=,\n"}),
    ],
)
def test_a_spreadsheets_table_reads_like_a_clean_one(tmp_path, numbers, saving):
    (clean,) = validate(table(tmp_path, [[*HEADER, "step_time_s"], [*RUN, "1.5"]]))["runs"]
    rows = [[*map(str.upper, HEADER), "Step time s"], [*RUN[:7], numbers[0], *RUN[8:], numbers[1]], [""] * 12]
    assert validate(table(tmp_path, rows, **saving))["runs"] == [clean]


def test_a_bad_row_is_named_and_the_others_are_kept(tmp_path):
    bad = [["typo", "h1000", *RUN[2:]], ["mesh", *RUN[1:-1], "3"], ["short", "h100"]]
    result = validate(table(tmp_path, [HEADER, bad[0], RUN, *bad[1:]]))
    assert [run["id"] for run in result["runs"]] == ["ours"]
    assert [(row["line"], row["id"]) for row in result["skipped"]] == [(2, "typo"), (4, "mesh"), (5, "short")]
    assert "Did you mean 'h100'" in result["skipped"][0]["reason"]


def test_a_run_that_ran_out_of_memory_on_an_unknown_stack(tmp_path):
    row = [*RUN[:3], "800", *RUN[4:], "none", "8", "1", "homegrown"]
    result = validate(table(tmp_path, [[*HEADER, "remat", "microbatch_seqs", "oom", "stack"], row]))
    assert (result["runs"][0]["fits"], result["runs"][0]["stack"]) == (False, "generic")
    assert result["summary"]["oom_and_refused"] == 1


def changed(tmp_path, *rows):
    """The usual run with other cells, once for each of `rows`."""
    cells = [dict(zip(HEADER, RUN, strict=True)) | row for row in rows]
    header = list({column: None for row in cells for column in row})
    return validate(table(tmp_path, [header, *([row.get(column, "") for column in header] for row in cells)]))


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ({"etp": 2}, "has to divide tp=1"),
        ({"ep": 8, "experts": 4}, "does not divide the model's 4 experts"),
        ({"global_batch_seqs": 60}, "does not divide the batch of 60"),
        ({"gpu": "a100-80", "precision": "fp8"}, "has no fp8 matmuls"),
    ],
)
def test_an_impossible_row_is_skipped(tmp_path, cells, reason):
    result = changed(tmp_path, {}, {"experts": 8, "top_k": 2, "d_ff_expert": 1024} | cells)
    assert len(result["runs"]) == 1
    assert reason in result["skipped"][0]["reason"]


def test_a_layout_unlike_ours_still_gets_the_settings_that_fit(tmp_path):
    """Interleaving needs whole rounds of microbatches in our step, and 30 are not rounds of 8."""
    row = {"layers": 80, "d_model": 8192, "d_ff": 28672, "heads": 64, "seq_len": 8192, "stack": "megatron"}
    row |= {"gpus": 64, "fsdp": 1, "dp": 2, "tp": 4, "pp": 8, "virtual_stages": 2}
    ours, theirs = changed(tmp_path, row, row | {"global_batch_seqs": 60})["runs"]
    assert (ours["fits"], theirs["fits"], ours["notes"]) == (True, True, [])
    assert 60 / 64 < theirs["predicted_step_time_s"] / ours["predicted_step_time_s"] < 1
    assert "multiple of pp=8" in theirs["notes"][0]


def test_fsdp_shards_over_context_parallel_gpus_too(tmp_path):
    row = {"stack": "torchtitan", "zero": 3, "remat": "full", "microbatch_seqs": 1}
    by_batch, by_context = changed(tmp_path, row, row | {"fsdp": 1, "cp": 8, "seq_len": 8 * 2048})["runs"]
    assert by_context["stack"] == "torchtitan"
    assert by_context["predicted_memory_bytes"] == pytest.approx(by_batch["predicted_memory_bytes"], rel=0.01)


def test_what_is_not_read_or_not_kept_is_said(tmp_path):
    (run,) = changed(tmp_path, {"step_time": 1, "stack": "homegrown", "microbatch_seqs": 3})["runs"]
    said = " ".join(run["notes"])
    assert all(words in said for words in ("Did you mean step_time_s?", "'homegrown'", "microbatch_seqs=3"))


def test_a_missing_column(tmp_path):
    with pytest.raises(InputError, match="no column named gpu\\."):
        validate(table(tmp_path, [[HEADER[0], *HEADER[2:]]]))


def test_an_id_is_kept_as_typed_and_its_control_codes_reach_no_terminal(tmp_path, capsys):
    ids = ["49 ㎡, № 17", "\x1b[31mred"]
    full_width = [ids[0], "Ｈ１００", "８", *RUN[3:]]
    path = table(tmp_path, [HEADER, full_width, [ids[1], *RUN[1:]]])
    assert [run["id"] for run in validate(path)["runs"]] == ids
    for form in ("csv", "table"):
        assert cli.run(["validate", f"--runs={path}", f"--format={form}"]) == 0
        printed = capsys.readouterr().out
        assert ids[0] in printed
        assert "\x1b" not in printed


def test_the_model_has_a_column(tmp_path):
    result = meshlens.validate(runs=table(tmp_path, [[*HEADER, "model"], [*RUN, "our-7b"]]))
    assert result.to_rows()[0]["model"] == "our-7b"
    assert "our-7b" in repr(result)


def test_dtypes_and_adapters_change_what_is_held(tmp_path):
    """The model has 668M parameters over 8 GPUs. In bf16, a weight's master, moments and gradient save 8 bytes."""
    row = {"stack": "jax", "zero": 3, "remat": "full", "microbatch_seqs": 1}
    narrow = row | {"master_dtype": "bf16", "state_dtype": "bf16"}
    runs = changed(tmp_path, row, narrow, row | {"lora_rank": 8}, row | {"lora_rank": 8, "frozen_dtype": "nf4"})["runs"]
    f32, bf16, lora, qlora = (run["predicted_memory_bytes"] for run in runs)
    assert f32 - bf16 == pytest.approx(8 * 668e6 / 8, rel=0.1)
    assert qlora < lora < bf16
    assert not any(run["notes"] for run in runs)


def test_adapters_that_only_the_notes_mention_are_pointed_out(tmp_path):
    (run,) = changed(tmp_path, {"notes": "QLoRA", "lora_rank": 8})["runs"]
    assert run["notes"] == ["Its notes say QLoRA, but it has no frozen_dtype, so it is priced without."]


def test_a_part_with_less_power_and_more_memory(tmp_path):
    row = {"layers": 40, "d_model": 5120, "d_ff": 13824, "heads": 40, "stack": "jax", "zero": 3, "remat": "none"}
    row |= {"microbatch_seqs": 8}
    stock, other = changed(tmp_path, row, row | {"watts": 500, "memory_gb": 200})["runs"]
    assert (stock["fits"], other["fits"]) == (False, True)
    assert 1.05 < other["predicted_step_time_s"] / stock["predicted_step_time_s"] < (700 / 500) ** (1 / 3)


def test_a_slice_of_tpus_has_its_shape(tmp_path):
    row = {"gpu": "tpu-v5e", "gpus": 16, "fsdp": 16, "stack": "maxtext", "topology": "4x4"}
    result = changed(tmp_path, row, row | {"topology": "4x8"})
    assert [run["gpu"] for run in result["runs"]] == ["tpu-v5e"]
    assert "32" in result["skipped"][0]["reason"]


@pytest.mark.parametrize(
    ("cells", "profile"),
    [
        ({"stack": "pytorch-fsdp", "mlp": "gelu"}, "pytorch-fsdp"),
        ({"stack": "pytorch-fsdp"}, "pytorch-fsdp"),
        ({"stack": "LLM Foundry"}, "pytorch-fsdp"),
        ({"stack": "other"}, "generic"),
        ({"stack": "other", "gpus": 1024, "fsdp": 1024, "global_batch_seqs": 1024}, "generic"),
        ({"stack": "MaxText"}, "maxtext"),
        ({"stack": "Levanter"}, "jax"),
        ({"stack": "our JAX trainer"}, "jax"),
        ({"stack": "other", "gpu": "tpu-v5e"}, "jax"),
    ],
)
def test_a_rows_profile_is_that_of_its_trainer_whatever_its_size_or_model(tmp_path, cells, profile):
    (run,) = changed(tmp_path, {"zero": 3, "remat": "full", "microbatch_seqs": 1} | cells)["runs"]
    assert run["stack"] == profile


def test_a_run_that_does_not_fit_is_not_priced_on_a_leaner_stack(tmp_path):
    """12.7B weights take 51 GB with bf16 gradients, and 102 GB with an fp32 sum as well."""
    row = {"layers": 39, "d_model": 5120, "d_ff": 13824, "heads": 40, "gpus": 64, "fsdp": 1, "dp": 64, "zero": 1}
    row |= {"remat": "full", "microbatch_seqs": 1}
    usual, wide = changed(tmp_path, row, row | {"stack": "nanotron"})["runs"]
    assert [(run["stack"], run["fits"]) for run in (usual, wide)] == [("generic", True), ("nanotron", False)]


def test_a_job_changes_little_from_1016_to_1024_gpus(tmp_path):
    rows = ({"gpus": gpus, "fsdp": gpus, "global_batch_seqs": 8 * gpus} for gpus in (1016, 1024))
    fewer, more = changed(tmp_path, *rows)["runs"]
    for key in ("predicted_step_time_s", "predicted_memory_bytes"):
        assert more[key] == pytest.approx(fewer[key], rel=0.01)


@pytest.mark.parametrize(
    "cells",
    [
        {"window": 256},
        {"window": 256, "window_layers": 4},
        {"cuda_graphs": "yes"},
        {"fused_loss": 1},
        {"precision": "fp8", "fp8_scaling": "block"},
    ],
)
def test_a_column_that_states_what_the_software_does_is_priced(tmp_path, cells):
    row = {"stack": "torchtitan", "zero": 3, "remat": "full", "microbatch_seqs": 8}
    usual, stated = changed(tmp_path, row, row | cells)["runs"]
    assert stated["predicted_step_time_s"] < usual["predicted_step_time_s"] and not stated["notes"]


def test_a_sweep_that_is_priced_as_a_grid_gets_each_rows_own_prediction(tmp_path):
    job = {"stack": "megatron", "fsdp": 1, "zero": 1, "virtual_stages": 1, "sequence_parallel": 1, "cp": 1}
    rows = [
        job | {"tp": tp, "pp": pp, "remat": remat, "microbatch_seqs": size}
        for tp, pp, remat, size in [(1, 1, "none", 1), (2, 1, "full", 4), (2, 2, "none", 2), (4, 2, "selective", 1)]
    ]
    together, alone = changed(tmp_path, *rows)["runs"], [changed(tmp_path, row)["runs"][0] for row in rows]
    for key in ("predicted_step_time_s", "predicted_memory_bytes"):
        assert [run[key] for run in together] == pytest.approx([run[key] for run in alone])
