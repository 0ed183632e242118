"""MaxText's keys mean what its base.yml and configs/types.py say."""

import pytest

import meshlens
from meshlens.roofline.errors import InputError
from meshlens.roofline.formulas.step import formula_ledger
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import load_model
from meshlens.trainers.config import launch, load_trainer, read_config
from meshlens.trainers.trainer import Given, Run

LLAMA = "model_name=llama3-8b attention=cudnn_flash_te"


def keys(layout, model="llama3-8b", batch=256, cluster="h100", **job):
    run = Run(Job(load_model(model), batch, 4096, **job), load_cluster(cluster), Layout.of(layout))
    return dict(word.split("=") for word in launch(run, load_trainer("maxtext"), 40e9).args)


def mesh(found):
    return {key.removesuffix("_parallelism"): int(size) for key, size in found.items() if key.endswith("_parallelism")}


def test_inner_axes_fill_a_node_and_the_batch_is_a_mean_over_all_devices():
    found = keys("dp=2,fsdp=8,tp=4,microbatch=2,remat=qkv+out")
    assert mesh(found) == {"ici_fsdp": 2, "ici_tensor_sequence": 4, "dcn_data": 2, "dcn_fsdp": 4}
    # 16 ranks take 2 sequences each, which is 32 on 64 devices, 8 times a step.
    assert (found["per_device_batch_size"], found["gradient_accumulation_steps"]) == ("0.5", "8")
    assert found["remat_policy"] == "save_dot_except_mlp"


def test_the_experts_axis_is_a_factor_of_the_devices():
    found = keys("fsdp=64,ep=8,remat=full", "mixtral-8x7b")
    assert mesh(found) == {"ici_fsdp": 1, "ici_expert": 8, "dcn_data": 1, "dcn_fsdp": 8}


def test_a_pipeline_takes_the_whole_batch():
    found = keys("pp=4,fsdp=8,schedule=gpipe,virtual=2,microbatch=2,remat=full")
    assert (found["per_device_batch_size"], found["gradient_accumulation_steps"]) == ("8", "1")
    stages = ("num_pipeline_microbatches", "num_pipeline_repeats", "num_layers_per_pipeline_stage")
    assert [found[key] for key in stages] == ["16", "2", "4"]


def test_slices_are_dcn_and_a_chip_of_two_devices_counts_twice():
    sliced = load_cluster("tpu-v5p").sliced("4x4x4", 2)
    assert mesh(keys("dp=2,fsdp=16,tp=4", cluster=sliced)) == {"ici_fsdp": 16, "ici_tensor_sequence": 4, "dcn_data": 2}
    found = keys("fsdp=64,microbatch=4", cluster="tpu-v7x")
    assert (found["ici_fsdp_parallelism"], found["per_device_batch_size"], found["hardware"]) == ("128", "2", "tpu")


def test_a_file_alone_gets_the_defaults_of_base_yml(read, named):
    config = read("base_config: base.yml\nmodel_name: llama3-70b\nper_device_batch_size: 2\n", "run.yml", gpus=128)
    assert config.settings.items() >= {"dp": 16, "fsdp": 8, "microbatch": 2, "remat": "full", "zero": 3}.items()
    assert (config.job["model"].name, config.job["batch"], config.job["seq_len"]) == ("llama3-70b", 256, 2048)
    assert named(config) == {"attention": "attention=cudnn_flash_te"}


def test_arguments_override_the_model_which_overrides_the_file_which_overrides_its_base(read, named, tmp_path):
    (tmp_path / "common.yml").write_text("max_target_length: 512\nremat_policy: minimal\nattention: dot_product\n")
    (tmp_path / "run.yml").write_text("base_config: common.yml\nmax_target_length: 1024\nvocab_size: 7\n")
    config = read(
        "export M_GRADIENT_ACCUMULATION_STEPS=3\npython3 -m MaxText.train $HERE/run.yml model_name=llama3-8b \\\n"
        "  override_model_config=true base_num_decoder_layers=4 dcn_data_parallelism=2 per_device_batch_size=1"
    )
    model = config.job["model"]
    assert (model.layers, model.vocab, config.job["seq_len"], config.job["attention"]) == (4, 128256, 1024, "naive")
    assert (config.gpus, config.gpus_stated, config.job["batch"]) == (16, True, 48)
    assert named(config) == {"vocab_size": "model_name=llama3-8b"}


def test_a_scale_of_32_is_five_doublings(read):
    model = read("global_parameter_scale=32 remat_policy=full").job["model"]
    assert (model.layers, model.d_model, model.heads, model.d_ff) == (32, 8192, 64, 28672)


@pytest.mark.parametrize(
    ("arguments", "settings", "names"),
    [
        ("ici_tensor_parallelism=4 per_device_batch_size=0.25", {"tp": 4, "fsdp": 2, "sp": True, "microbatch": 1}, {}),
        ("dcn_fsdp_parallelism=8 ici_data_parallelism=-1 ici_fsdp_parallelism=1",
         {"dp": 8, "fsdp": 8, "order": ("pp", "fsdp", "dp", "cp", "tp")}, {}),
        ("ici_fsdp_transpose_parallelism=2", {"fsdp": 8}, {"ici_fsdp_transpose_parallelism": "fsdp=2"}),
        ("remat_policy=none", {"remat": "none"}, {}),
        ("remat_policy=custom context=device query_proj=device", {"remat": "attn"}, {"query_proj": ""}),
        ("remat_policy=custom decoder_layer_input=offload", {"remat": "full", "offload": "activations"}, {}),
        ("remat_policy=full context=device", {"remat": "full"}, {}),
        ("dcn_pipeline_parallelism=4 per_device_batch_size=1", {"pp": 4, "virtual": 8, "microbatch": 1}, {}),
        ("mtp_num_layers=1 steps=9 new_key=3 dropout_rate=0.0", {}, {"mtp_num_layers": "", "new_key": ""}),
    ],
)  # fmt: skip
def test_arguments(read, named, arguments, settings, names):
    config = read(f"{LLAMA} {arguments}")
    assert config.settings.items() >= settings.items()
    assert named(config) == names


def test_other_gpus_stretch_the_axis_between_nodes(read, named):
    config = read(f"{LLAMA} dcn_data_parallelism=1 dcn_fsdp_parallelism=4", gpus=128)
    assert (config.settings["fsdp"], list(named(config))) == (128, ["dcn_fsdp_parallelism"])


def test_with_no_count_it_takes_enough_gpus_for_the_axes_that_are_given(read):
    config = read(f"{LLAMA} dcn_fsdp_parallelism=128")
    assert (config.gpus, config.gpus_stated) == (1024, False)


def test_a_topology_to_compile_for_gives_the_chips(read):
    config = read("model_name=llama3-8b compile_topology=v5p-256 compile_topology_num_slices=2", cluster_stated=False)
    assert (config.cluster.name, config.cluster.topology.slicing(256).slices) == ("tpu-v5p", 2)
    assert (config.settings["dp"], config.settings["fsdp"], config.gpus_stated) == (2, 128, True)


@pytest.mark.parametrize(
    ("arguments", "job"),
    [
        ("dtype=float32", {"precision": "fp32"}),
        ("quantization=int8", {"precision": "int8"}),
        ("quantization=te_mxfp8", {"precision": "fp8", "fp8_scaling": "block"}),
        ("model_name=gpt3-6b", {"seq_len": 1024}),
        ("model_name=mixtral-8x7b use_ring_of_experts=true", {"ep_kernel": "all_gather"}),
    ],
)
def test_what_changes_the_price_much_is_modelled(read, arguments, job):
    assert read(f"{LLAMA} {arguments}").job.items() >= job.items()


TRAIN = "python3 -m maxtext.trainers.pre_train.train base.yml"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{LLAMA} use_dpo=true", "use_dpo=true runs a reference model too"),
        (f"{LLAMA} parameter_memory_host_offload=True", "fetches the weights from the host"),
        (f"{LLAMA} quantization=int4", "neither int8, fp8 nor fp4"),
        (f"{TRAIN} {LLAMA} lora.enable_lora=true lora.lora_rank=8", "does nothing in this program"),
        (f"python3 -m maxtext.trainers.post_train.rl.train_rl {LLAMA}", "runs further models"),
        (f"python3 -m maxtext.inference.decode base.yml {LLAMA}", "no training run"),
        (f"python3 -m MaxText.train theirs.yml {LLAMA}", "theirs.yml, which cannot be found"),
        ("python3 -m benchmarks.benchmark_runner xpk --model_name=x", "from a Python table"),
        (f"for n in 1 2; do {TRAIN} {LLAMA} per_device_batch_size=$n; done", "2 runs, which differ in batch"),
        (f'A="{LLAMA}"; ls x && A+=" remat_policy=minimal"; {TRAIN} $A', "remat_policy may or may not be given"),
        (f"{TRAIN} model_name=llama3.1-8b", "does not say which. Give them with --cluster"),
    ],
)
def test_or_else_it_is_refused(read, script, message):
    with pytest.raises(InputError, match=message):
        read(script, cluster_stated=False)


def test_of_a_script_that_trains_and_then_decodes_the_training_is_read(read):
    config = read(f"{TRAIN} {LLAMA} per_device_batch_size=1\npython3 -m maxtext.inference.decode base.yml {LLAMA}")
    assert (config.job["batch"], config.unmodelled) == (64, ())


@pytest.mark.parametrize(
    ("order", "cluster", "chips", "dp"),
    [
        ("xpk workload create --device-type=tpu7x-4x8x8 --num-slices=1 --command=", "tpu-v7x", 256, 1),
        ("xpk workload create --tpu-type v5p-256 --num-slices 2 --command ", "tpu-v5p", 256, 2),
        (
            "$BIN job submit --compute-type ct6e-standard-4t --topology 16x16 --num-slices 2 --command ",
            "tpu-v6e",
            512,
            2,
        ),
        ("xpk workload create --device-type=h200-141gb-8 --num-nodes=4 --command=", "h200", 32, 4),
    ],
)
def test_a_cloud_recipe_is_read_with_the_hardware_that_it_orders(read, order, cluster, chips, dp):
    config = read(
        'if ! command -v xpk &>/dev/null; then exit 1; fi\nNAME="${USER//_/-}-$(date +%H)"\n'
        'ARGS="\\\nmodel_name=llama3.1-8b \\\nper_device_batch_size=2 run_name=${NAME} hf_path=<your-path>"\n'
        f"{order}\"set -e && export FLAGS='--a --b' && {TRAIN} $ARGS | tee log; exit \\${{PIPESTATUS[0]}}\"",
        cluster_stated=False,
    )
    assert (config.cluster.name, config.gpus, config.settings["dp"]) == (cluster, chips, dp)
    assert config.job["batch"] == 2 * chips * config.cluster.gpu.devices


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base_config: run.yml", "loop"),
        (f"model_name: llama3-8b\n{BOMB}", "expands past the limit"),
        ("model_name: &a [*a]", "expands past the limit"),
        ("model_name: " + "[" * 200 + "]" * 200, "nested too deeply"),
        ("model_name: !!python/object/apply:os.system [touch ran]", "has the tag"),
        ("model_name: a\nmodel_name: b", "twice, again at line 2"),
        ("model_name: [a\nsteps: 1", "not valid YAML at line 2"),
        ("model_name: llama3-9b", "Did you mean 'llama3-8b'"),
        ("base_config: theirs.yml\nsteps: 1", "theirs.yml cannot be found"),
        ("model_name: llama3-8b\nici_data_parallelism: -1", "only one axis"),
        ("model_name: llama3-8b\nper_device_batch_size: 0.3", "do not divide"),
        ("model_name: llama3-8b\nici_tensor_parallelism: two", "ici_tensor_parallelism must be a number"),
        ("kind: Deployment", "no training run of MaxText"),
        ("model_name: x\n" + "#" * 400_000, "over the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_files_are_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, "run.yml")


@pytest.mark.parametrize(
    ("file", "params", "batch", "remat", "names"),
    [
        ("base.yml", 1_104_218_112, 768, "full", {"attention", "hardware"}),
        ("gpu/models/llama2_7b.yml", 6_738_415_616, 256, "qkv+attn+out+up+down", {"scan_layers"}),
        ("gpu/models/llama3_70b.yml", 70_553_706_496, 256, "full", set()),
        ("gpu/models/llama3.1_405b.yml", 405_853_388_800, 64, "full", {"attention"}),
        ("gpu/models/mixtral_8x7b.yml", 46_702_792_704, 768, "qkv+attn+out+up+down", {"scan_layers", "megablox"}),
    ],
)
def test_maxtexts_own_files(shared, named, file, params, batch, remat, names):
    config = read_config(str(shared / "trainers/maxtext" / file), Given(cluster=load_cluster("h100"), usual_gpus=64))
    assert (config.job["model"].params, config.job["batch"], config.settings["remat"]) == (params, batch, remat)
    assert named(config).keys() == names


def test_under_tp_a_chips_two_devices_split_the_weights_and_not_the_sequences():
    found = keys("fsdp=32,tp=2,microbatch=1,remat=full", cluster="tpu-v7x")
    assert mesh(found) == {"ici_fsdp": 32, "ici_tensor_sequence": 4, "dcn_data": 1}
    assert found["per_device_batch_size"] == "0.25"  # 32 sequences on 128 devices


def test_every_layout_that_a_sweep_offers_divides_the_weights():
    # llama2-13b is 5,120 wide, which 3 and 2,048 do not divide.
    for gpus in (96, 2048):
        rows = meshlens.sweep(trainer="maxtext", model="llama2-13b", gpus=gpus, batch=4 * gpus).every_row
        assert len(rows) > 5
        assert all(5120 % (row.layout.fsdp * row.layout.cp) == 0 for row in rows)


def ledgers(layout, model="llama3-8b", batch=64):
    job = Job(load_model(model), batch, 4096)
    return [formula_ledger(job, Layout.of(layout), stack) for stack in ("jax", "maxtext")]


def test_accumulation_holds_a_second_gradient_cast_weights_and_the_whole_embeddings():
    ours, theirs = ledgers("fsdp=32,microbatch=1,remat=full")
    assert theirs.memory_bytes - ours.memory_bytes == pytest.approx(
        8.03e9 * (4 + 2) / 32 + 128256 * 4096 * 2, rel=0.001
    )
    ours, theirs = ledgers("fsdp=32,microbatch=2,remat=full")
    assert theirs.memory_bytes == ours.memory_bytes


def test_its_experts_have_room_for_every_token_and_are_gathered_in_fp32():
    ours, theirs = ledgers("fsdp=32,ep=8,microbatch=2,remat=qkv+attn+out+up+down", "mixtral-8x7b")
    assert theirs.memory["activations"] > 3 * ours.memory["activations"]  # 8 experts, of which a token takes 2
    ours, theirs = ledgers("fsdp=32,ep=8,microbatch=2,remat=full", "mixtral-8x7b")
    gathered = [
        next(move.bytes for move in ledger.collectives if (move.name, move.phase) == ("experts weights", "backward"))
        for ledger in (ours, theirs)
    ]
    assert gathered[1] == 2 * gathered[0]


def test_verify_needs_maxtext():
    with pytest.raises(InputError, match="Add trainer"):
        meshlens.sweep(verify=True)
    with pytest.raises(InputError, match="is for `verify`"):
        meshlens.sweep(trainer="maxtext", python="python3")


def test_quantized_experts_on_tpus_get_tiles_that_divide_them():
    found = keys("fsdp=64,microbatch=2,remat=full", "qwen3-30b-a3b", cluster="tpu-v5p", precision="int8")
    assert {key.rpartition("_fwd_")[2]: size for key, size in found.items() if "_tile_fwd" in key} == {"mlp_dim": "768"}
