"""`--trainer` and `--config` in `sweep` and `explain`."""

import shlex

import pytest

SMALL = "--model=llama3-8b --gpus=16 --batch=64 --compile=0"
SLOW_RUN = "model_name: llama3-8b\nattention: cudnn_flash_te\nper_device_batch_size: 1\nremat_policy: full\n"


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text, name="run.yml": (tmp_path / name).write_text(text)


@pytest.mark.parametrize("trainer", ["maxtext", "megatron"])
def test_every_launch_of_a_sweep_is_read_back_as_its_report(meshlens, saved, trainer):
    found = meshlens(f"sweep {SMALL} --trainer={trainer} --top=6 --format=json").json
    for report in found["reports"]:
        assert (report["launch"]["trainer"], report["launch"]["caveats"]) == (trainer, [])
        saved(report["launch"]["command"], "run.sh")
        again = meshlens("explain --config=run.sh --compile=0 --format=json").json
        assert again["config"]["unmodelled"] == []
        for key in ("layout", "step_time_s", "memory_bytes", "launch"):
            assert again["reports"][0][key] == report[key]


def test_a_sweep_compares_the_users_run_with_the_best(meshlens, saved):
    saved(SLOW_RUN + "mtp_num_layers: 1\n")
    found = meshlens("sweep --config=run.yml --gpus=16 --compile=0 --format=json").json
    times = {report["name"]: report["step_time_s"] for report in found["reports"]}
    slower = times[found["baseline"]] / times[found["recommended"]] - 1
    words = meshlens("sweep --config=run.yml --gpus=16 --compile=0").words
    assert f"Yours is {slower:.0%} slower, because" in words and "more in recomputation" in words
    assert "yours dp=2,fsdp=8 3 1 full" in words and "are not modelled: mtp_num_layers=1." in words


def test_flags_override_the_file_and_a_missing_count_is_said(meshlens, saved):
    saved(SLOW_RUN)
    assert "priced on 64. Give yours with --gpus" in meshlens("explain --config=run.yml --compile=0").words
    flags = "--model=llama3-1b --batch=32 --seq_len=512 --precision=fp8 --layout=fsdp=8"
    found = meshlens(f"explain --config=run.yml {flags} --compile=0 --format=json").json
    assert found["job"].items() >= {"gpus": 8, "batch": 32, "seq_len": 512, "precision": "fp8"}.items()
    assert (found["model"]["name"], found["reports"][0]["layout"]["fsdp"]) == ("llama3-1b", 8)


def test_a_list_of_counts_scales_the_files_batch(meshlens, saved):
    saved(SLOW_RUN)
    found = meshlens("sweep --config=run.yml --gpus=8,16 --format=json").json
    assert [(point["gpus"], point["batch"]) for point in found["points"]] == [(8, 8), (16, 16)]


def test_a_command_line_can_be_the_flags_value(meshlens):
    command = "model_name=llama3-8b compile_topology=v5p-128 compile_topology_num_slices=2 per_device_batch_size=1"
    found = meshlens("explain --compile=0 --format=json", f"--config={command}").json
    assert found["cluster"]["name"] == "tpu-v5p"
    assert found["reports"][0]["physical_axes"]["dp"] == {"slices": 2}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("explain --trainer=maxtext --layout=pp=2,fsdp=8,schedule=1f1b", "MaxText cannot run schedule=1f1b"),
        ("explain --trainer=torchtitan --layout=tp=16", "cannot run tp=16: it must divide the model's 8 KV heads"),
        ("explain --trainer=megatron --layout=dp=16,remat=qkv", "or price it with --stack=megatron and no trainer"),
        ("sweep --trainer=torchtitan --only=zero=1", "cannot run zero=1: it has only 0, 2, 3"),
        ("sweep --trainer=torchtitan --precision=fp16", "has no --precision=fp16"),
        ("sweep --trainer=torchtitan --precision=fp8", "gives llama3-8b with fp8 other than MXFP8"),
        ("sweep --trainer=megatron --cluster=tpu-v5p", "TPU"),
        ("sweep --trainer=megatron --stack=jax", "runs on the megatron stack"),
        ("sweep --trainer=megatron --config=run.yml", "run.yml is for MaxText, not Megatron"),
        ("sweep --config=absent.yml", "Cannot read absent.yml"),
    ],
)  # fmt: skip
def test_what_a_trainer_cannot_run_is_refused(meshlens, saved, flags, message):
    saved(SLOW_RUN)
    assert message in meshlens(f"{flags} {SMALL}").refusal


@pytest.mark.parametrize(
    "pins",
    [
        "--trainer=megatron --layout=dp=2,tp=8,sp=false",
        "--trainer=maxtext --layout=fsdp=16,offload=activations",
        "--trainer=torchtitan --layout=pp=2,fsdp=8,virtual=2",
    ],
)
def test_open_settings_are_filled_in_so_that_the_pins_can_run(meshlens, pins):
    assert meshlens(f"explain {pins} {SMALL} --format=json").json["reports"][0]["launch"]["caveats"] == []


@pytest.mark.parametrize("job", ["gpt-oss-20b --dispatch=einsum", "mixtral-8x7b --optimizer=muon"])
def test_maxtext_lacks_some_features_for_some_families(meshlens, job):
    assert f"a model like {job.split()[0]}" in meshlens(f"sweep --trainer=maxtext --model={job}").refusal


def test_a_model_that_no_launch_gives_is_refused(meshlens):
    assert "gives mistral-7b with window=4096" in meshlens("sweep --trainer=maxtext --model=mistral-7b").refusal


def test_a_pin_that_runs_otherwise_than_priced_is_said_to(meshlens):
    words = meshlens(f"explain --trainer=torchtitan --layout=fsdp=16,zero=2,microbatch=1 {SMALL}").words
    assert "gathers the weights for each microbatch" in words


def test_zero_bubble_is_launched_only_if_pinned(meshlens):
    offered = meshlens(f"sweep --trainer=torchtitan --only=pp=2 {SMALL} --format=json").json["reports"]
    assert {report["layout"]["schedule"] for report in offered} == {"1f1b"}
    pins = "--trainer=torchtitan --layout=pp=2,fsdp=8,schedule=zero_bubble"
    [report] = meshlens(f"explain {pins} {SMALL} --format=json").json["reports"]
    assert report["layout"]["virtual"] > 1 and "InterleavedZeroBubble" in report["launch"]["files"]["my_recipe.py"]


def test_a_mixture_with_no_capacity_runs_every_expert_in_a_sweep_too(meshlens, saved):
    saved("model_name: mixtral-8x7b\nhardware: gpu\nsparse_matmul: false\nper_device_batch_size: 1\n")
    found = meshlens("sweep --config=run.yml --compile=0 --only=pp=1,tp=1,cp=1 --format=json").json
    assert found["job"]["capacity_factor"] == 8 / 2
    assert "sparse_matmul=false" in found["reports"][0]["launch"]["args"]


def test_only_the_jax_stack_ends_in_code(meshlens):
    assert "export XLA_FLAGS=" in meshlens(f"sweep {SMALL}").words
    reports = [meshlens(f"explain --layout=fsdp=16 {SMALL} --stack={stack} --format=json").json["reports"][0]
               for stack in ("jax", "generic")]  # fmt: skip
    assert ["jax" in report for report in reports] == [True, False]


def test_a_long_argument_is_never_wrapped(meshlens):
    line = "explain --trainer=megatron --model=llama3-405b --layout=pp=12,tp=8,virtual=5 --batch=12"
    printed, launch = meshlens(line).out, meshlens(f"{line} --format=json").json["reports"][0]["launch"]
    shown = printed[printed.index("torchrun") : printed.index("Add your")].replace("\\\n", "")
    assert shlex.split(shown)[4:] == launch["args"]
