"""torchtitan's keys mean what its configs say, as it prints them and in its TOML files."""

import json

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


def printed(**changes):
    """A two-layer Llama, in the form of what torchtitan prints."""
    layer = {"attention.n_heads": 8, "attention.qkv_linear.n_kv_heads": 2, "attention.qkv_linear.head_dim": 64}
    keys = {
        "__class__": "Trainer.Config",
        "training.num_tokens_per_microbatch_per_dp_rank": 4096,
        "parallelism.tensor_parallel_degree": 2,
        "activation_remat.__class__": "ActivationRematConfig",
        "activation_remat.save_regions": ["attention.*"],
        "model.__class__": "Llama3Model.Config",
        "model.max_context_length": 2048,
        "model.dim": 512,
        "model.vocab_size": 1000,
        "model.layers.{0,1}.feed_forward.w13.out_features": 1024,
        **{f"model.layers.{{0..1}}.{key}": value for key, value in layer.items()},
    }
    return "[titan] a line of its log\n" + json.dumps(keys | changes, indent=2)


def test_what_it_prints_gives_the_model_too(read):
    config = read(printed(), "run.json", gpus=16)
    assert config.job["model"] == load_model(
        "layers=2,d_model=512,d_ff=1024,heads=8,kv_heads=2,vocab=1000,attention_pattern=full"
    )
    assert (config.job["batch"], config.job["seq_len"], config.job["cuda_graphs"]) == (16, 2048, True)
    assert config.settings.items() >= {"fsdp": 8, "tp": 2, "microbatch": 2, "remat": "qkv+attn+out"}.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (printed(**{"model.__class__": "FluxModel.Config"}), "FluxModel.Config is of a family"),
        (printed(**{"model.layers.1.attention.n_heads": 4}), "layers differ in attention.n_heads"),
        (printed(**{"activation_remat.offload_block_input": True}), "offloads a part"),
        (printed()[:-40], "not valid JSON"),
        ("MODULE=mine CONFIG=big ./run_train.sh", "--module mine --config big --print-config > run.json"),
    ],
    ids=lambda value: value[-20:],
)
def test_what_cannot_be_priced_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, "run.json")


def test_a_launch_is_a_recipe_that_its_command_names():
    run = Run(Job(load_model("llama3-8b"), 128, 4096), load_cluster("h100"), Layout.of("fsdp=64,remat=full"))
    written = launch(run, load_trainer("torchtitan"), 40e9)
    assert written.args == ("--module=my_recipe", "--config=run")
    compile(recipe := written.files["my_recipe.py"], "my_recipe.py", "exec")
    assert "num_tokens_per_train_step=524288" in recipe and 'build_model_config("8B", seq_len=4096' in recipe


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
