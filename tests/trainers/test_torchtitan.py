"""torchtitan's keys mean what its configs say, in each of their three forms."""

import pytest

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import load_model
from meshlens.trainers.config import launch, load_trainer, read_config
from meshlens.trainers.trainer import Given, Run

TOML = """
[model]
name = "llama3"
flavor = "70B"
converters = ["quantize.linear.float8"]
[training]
local_batch_size = 8
seq_len = 4096
[parallelism]
data_parallel_replicate_degree = 2
tensor_parallel_degree = 4
pipeline_parallel_degree = 2
pipeline_parallel_schedule = "Interleaved1F1B"
pipeline_parallel_microbatch_size = 2
[activation_checkpoint]
mode = "full"
[compile]
enable = true
"""
EIGHT_B = "torchrun -m torchtitan.train --module llama3 --config llama3_8b --compile.enable"


def test_a_toml_file(read, named):
    config = read(TOML, "run.toml", gpus=128)
    expected = {"pp": 2, "dp": 2, "fsdp": 8, "tp": 4, "virtual": 2, "microbatch": 2, "zero": 2, "remat": "full"}
    assert config.settings.items() >= expected.items()
    assert (config.job["model"].name, config.job["batch"], config.job["precision"]) == ("llama3-70b", 128, "fp8")
    assert not named(config)


def test_a_command_overrides_the_file_that_it_names(read, tmp_path):
    (tmp_path / "mine.toml").write_text(TOML)
    config = read('NGPU=32 CONFIG_FILE="./configs/mine.toml" ./run_train.sh --activation_checkpoint.mode none')
    assert config.settings.items() >= {"fsdp": 2, "tp": 4, "remat": "none"}.items()


def test_a_preset_gives_what_the_command_leaves_out(read):
    config = read("NGPU=128 MODULE=llama3 CONFIG=llama3_405b ./run_train.sh --training.steps 10")
    assert (
        config.settings.items() >= {"fsdp": 16, "tp": 8, "tp_overlap": True, "remat": "full", "loss_chunks": 8}.items()
    )
    assert (config.job["precision"], config.job["batch"], config.job["seq_len"]) == ("fp8", 32, 8192)


@pytest.mark.parametrize(
    ("arguments", "batch", "microbatch"),
    [
        ("--training.local-batch-size 2 --training.global-batch-size 512", 512, 2),
        ("--training.num_tokens_per_microbatch_per_dp_rank=16384", 128, 2),
        ("--training.max_context_length 2048 --training.num_tokens_per_train_step 1048576", 512, 4),
        ("--parallelism.pipeline_parallel_degree 2 --parallelism.num_pp_microbatches 6", 32 * 6, 1),
    ],
)
def test_the_batch_in_sequences_or_in_tokens(read, arguments, batch, microbatch):
    config = read(f"{EIGHT_B} {arguments}")
    assert (config.job["batch"], config.settings["microbatch"]) == (batch, microbatch)


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("", {}),
        ("--compile.no-enable", {"compile.enable": "a compiled model"}),
        ("activation-checkpoint:memory-budget", {"activation_checkpoint.mode": "remat=qkv+attn+out+down"}),
        ("--debug.deterministic --metrics.log_freq 1", {"debug.deterministic": ""}),
        ("--config llama3_8b_mxfp8", {"--config llama3_8b_mxfp8": ""}),
        (  # 34 units of work over 4 stages leave 9 layers on the second
            "--parallelism.pipeline_parallel_degree 4 --training.local_batch_size 8",
            {"parallelism.pipeline_parallel_first_stage_less_layers": "layers=8 a stage"},
        ),
    ],
)
def test_what_is_not_modelled_is_named(read, named, arguments, names):
    assert named(read(f"{EIGHT_B} {arguments}")) == names


def test_a_preset_of_the_users_own_needs_the_model(read, named):
    command = "torchrun -m torchtitan.train --module mine --config big_run"
    with pytest.raises(InputError, match=r"Unknown preset 'big_run'.* give --model"):
        read(command)
    assert "--config big_run" in named(read(command, model=load_model("llama3-8b")))


@pytest.mark.parametrize(
    ("model", "precision", "preset", "unset"),
    [
        ("llama3-8b", "bf16", ("--module=llama3", "--config=llama3_8b"), ()),
        ("deepseek-v3", "fp8", ("--module=deepseek_v3", "--config=deepseek_v3_671b_float8"), ()),
        ("llama3-405b", "bf16", ("--module=my_presets", "--config=llama3_405b_bf16"), ("precision=bf16",)),
        ("mixtral-8x7b", "bf16", ("--module=my_presets", "--config=mixtral_8x7b"), ("model=mixtral-8x7b",)),
    ],
)
def test_a_launch_never_names_a_preset_that_would_run_another_job(model, precision, preset, unset):
    run = Run(Job(load_model(model), 128, 4096, precision), load_cluster("h100"), Layout.of("fsdp=64,remat=full"))
    written = launch(run, load_trainer("torchtitan"), 40e9)
    assert (written.args[:2], written.unset, written.args[-1]) == (preset, unset, "activation-checkpoint:full")
    assert "--training.num_tokens_per_train_step=524288" in written.args


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[training]\nseq_len = ", "not valid TOML"),
        ("[training]\n" + "a." * 20_000 + "b = 1", "limit"),
        ("[training]\na = " + "[" * 5000, "not valid TOML|limit"),
        ("[parallelism]\ntensor_parallel_degree = 3", "need a multiple of 3 GPUs"),
        ("[parallelism]\npipeline_parallel_degree = 2\npipeline_parallel_schedule = '2F2B'", "Choose from: 1F1B"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_files_are_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, "run.toml", gpus=64)


@pytest.mark.parametrize(
    ("file", "model", "batch", "settings", "names"),
    [
        ("llama3_8b", "llama3-8b", 64, {"fsdp": 64, "remat": "qkv+attn+out+down"}, {"compile.enable"}),
        ("llama3_405b", "llama3-405b", 16, {"fsdp": 8, "tp": 8, "tp_overlap": True},
         {"quantize.linear.float8.enable_fsdp_float8_all_gather"}),
        ("deepseek_v3_671b", "deepseek-v3", 256, {"fsdp": 64, "ep": 1, "microbatch": 4}, {"compile.components"}),
    ],
)  # fmt: skip
def test_torchtitans_own_files(shared, named, file, model, batch, settings, names):
    path = shared / f"trainers/torchtitan/{file}.toml"
    config = read_config(str(path), Given(cluster=load_cluster("h100"), usual_gpus=64))
    assert (config.job["model"].name, config.job["batch"]) == (model, batch)
    assert config.settings.items() >= settings.items()
    assert named(config).keys() == names
