"""`meshlens run` on real trainers, unchanged. Each step's matmul FLOPs are held to a count by hand."""

import json
from pathlib import Path

import pytest

import meshlens

pytestmark = pytest.mark.trainers
SCRIPTS = Path(__file__).parent / "scripts"

# The weights of one layer of Llama 3 8B, whose attention Mixtral 8x7B shares, and of its output head.
ATTENTION, MLP, HEAD = 4096 * 128 * (32 + 8 + 8 + 32), 3 * 4096 * 14336, 4096 * 128256
# A token costs 6 FLOPs a weight, and 2 more where the forward pass is recomputed. The MLP's last matmul never is.
PLAIN_LAYER, RECOMPUTED_LAYER = 6 * (ATTENTION + MLP), 8 * (ATTENTION + MLP) - 2 * MLP / 3


def close(count):
    return pytest.approx(count, rel=0.03)


def causal_attention(sequences, length, passes, heads=32, width=128):
    """A forward pass is two matmuls over half the scores. A flash kernel's backward pass is five."""
    return sequences * heads * length**2 * width * passes


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def maxtext(trainer_python, monkeypatch):
    python = trainer_python("maxtext")
    base = next(python.parents[1].glob("lib/*/site-packages/maxtext/configs/base.yml"))
    monkeypatch.setenv("DECOUPLE_GCLOUD", "TRUE")
    usual = """run_name=r base_output_directory=out dataset_type=synthetic enable_checkpointing=false steps=10
        enable_goodput_recording=false monitor_goodput=false monitor_step_time_deviation=false
        enable_gcp_goodput_metrics=false enable_tensorboard=false override_model_config=true max_target_length=4096"""

    def run(settings, **keywords):
        arguments = str(base), *usual.split(), *settings.split()
        keywords = {"compiler": "host"} | keywords
        result = meshlens.run("maxtext.trainers.pre_train.train", *arguments, module=True, python=python, **keywords)
        assert result.to_dict()["notes"] == [] and not result.report.lower_bound
        return result.report

    return run


def split(report):
    return {axis: size for axis, size in report.mesh.items() if size > 1}


GPU = "hardware=gpu attention=cudnn_flash_te max_segments_per_seq=32"
LLAMA = "model_name=llama3.1-8b base_num_decoder_layers=4 remat_policy=full"


def test_maxtext_with_transformer_engine_across_nodes(maxtext):
    meshes = "ici_fsdp_parallelism=8 dcn_fsdp_parallelism=2 dcn_data_parallelism=2"
    report = maxtext(f"{GPU} {LLAMA} {meshes} per_device_batch_size=2", gpus=32, compiler="auto")
    assert split(report) == {"data": 2, "fsdp": 16}
    assert report.flops["matmul"] == close(2 * 4096 * (4 * RECOMPUTED_LAYER + 6 * HEAD))
    assert report.flops["attention"] == close(4 * causal_attention(2, 4096, 2 + 2 + 5))
    assert report.tokens_per_s == pytest.approx(32 * 2 * 4096 / report.step_time_s)


def test_maxtext_in_fp8(maxtext):
    report = maxtext(f"{GPU} {LLAMA} quantization=fp8 per_device_batch_size=1", gpus=8)
    narrow = sum(kernel.flops * kernel.count for kernel in report.ledger.kernels if kernel.dtype.startswith("f8"))
    assert narrow == close(4096 * 4 * RECOMPUTED_LAYER)
    assert report.flops["matmul"] - narrow == close(4096 * 6 * HEAD)


def test_maxtext_mixture_with_expert_parallelism(maxtext):
    settings = """model_name=mixtral-8x7b base_num_decoder_layers=2 remat_policy=full per_device_batch_size=1
        ici_expert_parallelism=8 ici_fsdp_parallelism=1 dcn_fsdp_parallelism=2 dcn_data_parallelism=1
        sparse_matmul=false megablox=false capacity_factor=1"""
    report = maxtext(f"{GPU} {settings}", gpus=16)
    assert split(report) == {"fsdp": 2, "expert": 8}
    # Each token meets 2 experts. Dispatch and combine are matmuls with a one-hot row over a sequence's 2 × 4,096 slots:
    # the dispatch runs twice forward and once backward, and the combine once forward and twice backward.
    layer = 8 * (ATTENTION + 2 * MLP) + 6 * 2 * (2 * 4096) * 4096
    assert report.flops["matmul"] == close(4096 * (2 * layer + 6 * 4096 * 32000))


def test_maxtext_pipeline(maxtext):
    stages = (
        "dcn_pipeline_parallelism=2 dcn_data_parallelism=1 num_layers_per_pipeline_stage=2 num_pipeline_microbatches=4"
    )
    report = maxtext(f"{GPU} {LLAMA} {stages} per_device_batch_size=2", gpus=16)
    assert split(report) == {"stage": 2, "fsdp": 8}
    # A GPU has one sequence of each of the 4 microbatches, and computes through the bubble: 5 ticks of 2 layers.
    assert report.flops["matmul"] == close(4096 * (5 * 2 * RECOMPUTED_LAYER + 2 * 6 * HEAD))


def test_maxtext_with_splash_attention_on_several_slices(maxtext):
    report = maxtext(f"{LLAMA} attention=flash per_device_batch_size=2", cluster="tpu-v6e", chips=32, slices=2)
    assert split(report) == {"data": 2, "fsdp": 16}
    assert report.flops["matmul"] == close(2 * 4096 * (4 * RECOMPUTED_LAYER + 6 * HEAD))
    assert {cost.network for cost in report.collective_costs if cost.axes == ("data",)} == {"DCN"}


def test_maxtext_with_sliding_windows(maxtext):
    settings = (
        "model_name=gemma3-4b base_num_decoder_layers=6 remat_policy=full attention=flash per_device_batch_size=1"
    )
    report = maxtext(f"{settings} max_target_length=16384", cluster="tpu-v5p", chips=8)
    layer = 2560 * 256 * (8 + 4 + 4 + 8) + 3 * 2560 * 10240  # all is recomputed, since a norm follows the MLP
    assert report.flops["matmul"] == close(16384 * (6 * 8 * layer + 6 * 2560 * 262144))
    # Five layers in six see 1,024 keys and not 8,192 on average, so all six cost under twice the one that sees all.
    one_global = causal_attention(1, 16384, 2 + 2 + 5, heads=8, width=256)
    assert 1.5 * one_global < report.flops["attention"] < 2.6 * one_global


def test_levanter_replicates_between_nodes(trainer_python):
    words = {f"w{number}": number for number in range(32000)}
    tokenizer = {
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
        "pre_tokenizer": {"type": "Whitespace"},
    }
    Path("words").mkdir()
    Path("words/tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": []}))
    special = {"eos_token": "w2", "bos_token": "w1", "tokenizer_class": "PreTrainedTokenizerFast"}
    Path("words/tokenizer_config.json").write_text(json.dumps(special))
    Path("train.jsonl").write_text((json.dumps({"text": "w5 w7 " * 2000}) + "\n") * 100)
    shape = {"hidden_dim": 4096, "intermediate_dim": 14336, "num_layers": 4, "num_heads": 32, "num_kv_heads": 8}
    source = {"source": {"type": "url", "train_urls": ["train.jsonl"]}}
    config = {
        "data": {"tokenizer": "words", "cache_dir": "cache", "components": {"words": source}},
        "model": {"type": "llama", "max_seq_len": 2048, "reference_checkpoint": "words"} | shape,
        "trainer": {"tracker": {"type": "noop"}, "mp": "p=f32,c=bfloat16", "train_batch_size": 32, "log_jaxprs": False},
    }
    Path("config.yaml").write_text(json.dumps(config))
    keywords = {"module": True, "python": trainer_python("levanter"), "gpus": 32, "compiler": "host"}
    report = meshlens.run("levanter.main.train_lm", "--config_path", "config.yaml", **keywords).report
    head = 4096 * 32000
    assert split(report) == {"replica_dcn": 4, "data": 8} and not report.lower_bound
    assert report.flops["matmul"] == close(2048 * (4 * RECOMPUTED_LAYER + 8 * head))  # its fused loss recomputes logits
    assert report.memory["arguments"] == close(
        12 * (4 * (ATTENTION + MLP) + 2 * head) / 8
    )  # weights and Adam's moments


def test_tunix(trainer_python):
    keywords = {"python": trainer_python("levanter"), "gpus": 16, "compiler": "host"}
    result = meshlens.run(SCRIPTS / "tunix_sft.py", "2", "16", "1024", **keywords)
    scores = 6 * 2 * 32 * 128 * 1024  # plain attention is matmuls too, over every key
    assert result.report.flops["matmul"] == close(1024 * (2 * (PLAIN_LAYER + scores) + 6 * HEAD))
    assert result.variants[0].step_programs[0].function == "_train_step"


def test_keras_hub(trainer_python):
    keywords = {"python": trainer_python("levanter"), "gpus": 16, "compiler": "host"}
    report = meshlens.run(SCRIPTS / "keras_hub_fit.py", "2", "16", "1024", **keywords).report
    assert report.flops["matmul"] == close(1024 * (2 * PLAIN_LAYER + 6 * HEAD))
    assert report.flops["attention"] > 0  # Keras finds that the GPU has cuDNN attention
