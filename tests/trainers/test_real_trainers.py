"""The trainers themselves judge our launches, and our reading of their files.

Set MESHLENS_TEST_SEED to draw other launches.
"""

import json
import math
import os
import subprocess
from pathlib import Path

import pytest

import meshlens
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.workload.models import load_model
from meshlens.trainers.config import launch, load_trainer, read_config
from meshlens.trainers.trainer import Given, between_domains

pytestmark = pytest.mark.trainers
FIRST_SEED = int(os.environ.get("MESHLENS_TEST_SEED", 0))
LAUNCHES = 100


@pytest.fixture
def judge(trainer_python, tmp_path):
    """Gives launches to a real trainer, all in one process, and returns what it made of each."""

    def judge(trainer, launches):
        python = trainer_python("maxtext" if trainer == "maxtext" else "torch")
        usual = {"environment": {}, "files": {}, "devices": 64, "slices": 1, "blackwell": False}
        (tmp_path / "launches.json").write_text(json.dumps([usual | given for given in launches]))
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "JAX_PLATFORMS": "cpu",
            "DECOUPLE_GCLOUD": "TRUE",
        }
        command = [python, Path(__file__).with_name("real_checks.py"), trainer, "launches.json", "results.json"]
        ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr[-3000:]
        return json.loads((tmp_path / "results.json").read_text())

    return judge


@pytest.fixture
def accepted(draw, judge):
    """Draws runs, checks that the trainer accepts the launch of each, and returns them with what it made of them."""

    def accepted(name, skipping=lambda run: False):
        trainer = load_trainer(name)
        drawn = (draw(trainer, seed) for seed in range(FIRST_SEED, FIRST_SEED + 2 * LAUNCHES))
        runs = [run for run in drawn if not skipping(run)][:LAUNCHES]
        launches = [
            {key: getattr(launch(run, trainer, 40e9), key) for key in ("program", "args", "environment", "files")}
            | {
                "devices": run.layout.gpus * run.cluster.gpu.devices,
                "slices": math.prod(between_domains(run.cluster, run.layout.mesh).values()),
                "blackwell": run.cluster.gpu.architecture == "blackwell",
            }
            for run in runs
        ]
        results = judge(name, launches)
        refused = [
            f"{run.job.model.name} {run.cluster.name} {run.layout}\n{found['error']}"
            for run, found in zip(runs, results, strict=True)
            if "error" in found
        ]
        assert not refused, f"{len(refused)} of {len(runs)} were refused:\n" + "\n".join(refused)
        return zip(runs, results, strict=True)

    return accepted


def test_maxtext_accepts_our_launches_as_their_jobs(accepted):
    for (job, _, layout), made in accepted("maxtext"):
        assert (made["global_batch_size_to_train_on"], made["max_target_length"]) == (job.batch, job.seq_len)
        model = job.model
        assert (made["emb_dim"], made["num_query_heads"], made["vocab_size"]) == (
            model.d_model,
            model.heads,
            model.vocab,
        )
        assert made["ici_pipeline_parallelism"] * made["dcn_pipeline_parallelism"] == layout.pp


def test_megatron_accepts_our_launches_as_their_jobs(accepted):
    for (job, _, layout), made in accepted("megatron"):
        assert (made["global_batch_size"], made["data_parallel_size"]) == (job.batch, layout.dp * layout.fsdp)
        assert made.get("virtual_pipeline_model_parallel_size", 1) == layout.virtual


def test_torchtitan_accepts_our_recipes_and_prints_their_runs(accepted, check_read, tmp_path):
    # Its quantized layers come from a nightly build of torchao, and ask for a Blackwell GPU.
    for run, made in accepted("torchtitan", skipping=lambda run: run.job.quantized):
        assert made["stages"] == run.layout.pp * run.layout.virtual
        (path := tmp_path / "run.json").write_text("[titan] a line of its log\n" + made["printed"])
        check_read(read_config(str(path), Given(cluster=run.cluster, usual_gpus=64)), run)


def test_torchtitans_own_recipes_are_read_from_what_it_prints(judge, tmp_path):
    names = {"llama3_8b": "llama3", "llama3_70b": "llama3", "qwen3_14b": "qwen3", "deepseek_v3_671b": "deepseek_v3"}
    launches = [{"args": [f"--module=torchtitan_recipes.models.{names[name]}", f"--config={name}"]} for name in names]
    read = []
    for made in judge("torchtitan", launches):
        (path := tmp_path / "run.json").write_text(made["printed"])
        config = read_config(str(path), Given(cluster=load_cluster("h100"), usual_gpus=64))
        assert not config.unmodelled or config.job["model"].experts
        read.append((config.job["model"].name, config.job["seq_len"]))
    assert read == [("llama3-8b", 131072), ("llama3-70b", 131072), ("qwen3-14b", 40960), ("deepseek-v3", 16384)]


@pytest.fixture
def maxtext_folder(trainer_python):
    return next(trainer_python("maxtext").parents[1].glob("lib/*/site-packages/maxtext"))


def same_run(config, made):
    """Whether we read the model, the batch and the length that MaxText's own parser does."""
    model = config.job["model"]
    ours = model.d_model, model.heads, model.vocab, model.experts or 1, config.job["seq_len"], config.job["batch"]
    keys = "emb_dim num_query_heads vocab_size num_experts max_target_length global_batch_size_to_train_on"
    layers = made["num_decoder_layers"] * (2 if "gemma2" in made["model_name"] else 1)
    width = model.d_ff_expert == made["moe_mlp_dim"] if model.experts else model.d_ff == made["mlp_dim"]
    return ours == tuple(made[key] for key in keys.split()) and model.layers == layers and width


def test_maxtexts_own_files_are_read_as_it_reads_them_or_refused(judge, maxtext_folder):
    base = maxtext_folder / "configs/base.yml"
    launches = [
        {"program": [str(base)], "args": [f"model_name={path.stem}"]} for path in base.parent.glob("models/**/*.yml")
    ]
    launches += [{"program": [str(path)], "args": []} for path in [base, *base.parent.glob("gpu/**/*.yml")]]
    read = 0
    for given, made in zip(launches, judge("maxtext", launches), strict=True):
        command = " ".join(["python -m maxtext.trainers.pre_train.train", *given["program"], *given["args"], "steps=1"])
        try:
            config = read_config(
                command, Given(cluster=load_cluster("tpu-v5p" if "gpu/" not in command else "h100"), usual_gpus=64)
            )
        except InputError:
            continue
        read += 1
        assert "error" in made or same_run(config, made), command
        assert len(config.unmodelled) <= 4, command
    assert read >= 70


def test_families_have_the_parameters_that_transformers_gives_them(judge, tmp_path):
    names = ["ministral3", "mistral4", "granite", "granitemoe", "qwen2_moe", "gemma", "hy_v3", "deepseek_v2"]
    changes = {"num_hidden_layers": 3}
    families = [
        {"name": name, "changes": changes | ({"num_experts_per_tok": 2} if "v2" in name else {})} for name in names
    ]
    for name, made in zip(names, judge("transformers", families), strict=True):
        assert "error" not in made, made
        for config in (made["config"], {key: value for key, value in made["config"].items() if key != "vocab_size"}):
            (path := tmp_path / "config.json").write_text(json.dumps(config))
            assert load_model(str(path)).params == made["params"], name


@pytest.mark.parametrize(
    "job",
    [
        {"model": "llama3-8b", "cluster": "h100", "gpus": 16, "precision": "fp8"},
        {"model": "llama3-8b", "cluster": "tpu-v5p", "gpus": 16, "lora": 16},
        {"model": "mixtral-8x7b", "cluster": "tpu-v5p", "gpus": 64},
    ],
    ids=["fp8", "lora", "moe"],
)
def test_verify_finds_the_step_that_the_sweep_promised(trainer_python, job):
    python = str(trainer_python("maxtext"))
    sweep = meshlens.sweep(trainer="maxtext", verify=True, compile=1, python=python, batch=2 * job["gpus"], **job)
    (row,) = (row for row in sweep.rows if row.tried)
    assert not row.compile_error
    assert row.report.ledger.own_program
    assert row.report.step_time_s == pytest.approx(row.choice.step_time_s, rel=0.15)
    assert row.report.memory_bytes == pytest.approx(row.choice.memory_bytes, rel=0.15)


def test_explain_verifies_one_layout(trainer_python):
    job = {"trainer": "maxtext", "model": "llama3-8b", "layout": "fsdp=8", "batch": 8}
    verified = meshlens.explain(**job, verify=True, python=str(trainer_python("maxtext"))).report
    assert verified.ledger.own_program
    assert verified.step_time_s == pytest.approx(meshlens.explain(**job).report.step_time_s, rel=0.1)
