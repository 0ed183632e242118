"""Megatron's flags mean what its arguments.py says."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.ledger import Pipeline
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import load_model
from meshlens.roofline.workload.schedules import stage_layers
from meshlens.trainers.config import launch, load_trainer
from meshlens.trainers.megatron_model import write_stages
from meshlens.trainers.trainer import Run

LLAMA = (
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --group-query-attention "
    "--num-query-groups 8 --swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope "
    "--untie-embeddings-and-output-weights --seq-length 8192 --bf16 --attention-dropout 0.0 --hidden-dropout 0.0"
)
TUNED = f"{LLAMA} --vocab-size 128256 --micro-batch-size 1 --overlap-grad-reduce --overlap-param-gather"
SCRIPT = f"""#!/bin/bash
#SBATCH --nodes=16
source ~/venv/bin/activate
TP=${{TP:-4}}
DTYPE=fp8
DATA=$(cat paths.txt)
MODEL=({LLAMA})
PARALLEL=(
    --tensor-model-parallel-size $TP  # within a node
    # --context-parallel-size 2
    --pipeline-model-parallel-size $((8 / TP))
    --num-layers-per-virtual-pipeline-stage 4
    --sequence-parallel --use-distributed-optimizer --overlap-grad-reduce
)
if [[ "$DTYPE" == fp8 ]]; then PARALLEL+=("--fp8-format hybrid" --fp8-param-gather); fi
if [ -n "$WANDB_KEY" ]; then PARALLEL+=(--wandb-project x); fi
srun torchrun --nproc_per_node 8 --nnodes $SLURM_NNODES pretrain_gpt.py "${{MODEL[@]}}" ${{PARALLEL[@]}} \\
    --micro-batch-size 2 --global-batch-size 1024 --data-path $DATA --lr 3e-4 --log-throughput "$@"
"""


def test_a_script_is_read_with_all_that_it_leaves_open_named(read, named):
    config = read(SCRIPT)
    expected = {"pp": 2, "dp": 16, "tp": 4, "cp": 1, "zero": 1, "virtual": 4, "microbatch": 2, "sp": True}
    assert config.settings.items() >= expected.items()
    assert (config.job["model"].name, config.job["batch"], config.job["precision"]) == ("llama3-8b", 1024, "fp8")
    assert named(config) == {
        "$@": "",
        "--vocab-size": "vocab=128256",
        "--overlap-param-gather": "--overlap-param-gather",
        "--fp8-param-gather": "",
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("source ./site.sh", r"\(after source ./site.sh\), which cannot be read"),
        ("ls x && PARALLEL+=(--tp-comm-overlap)", "--tp-comm-overlap may or may not be given"),
        ("ls x && PARALLEL+=(--tensor-model-parallel-size 2)", "--tensor-model-parallel-size may or may not be"),
    ],
)
def test_shell_that_is_not_followed_is_refused_where_it_touches_the_price(read, line, message):
    with pytest.raises(InputError, match=message):
        read(SCRIPT.replace("srun", f"{line}\nsrun"))


def test_with_few_flags_the_model_is_a_gpt(read):
    config = read(
        "python pretrain_gpt.py --num-layers 12 --hidden-size 768 --num-attention-heads 12 --seq-length 1024 "
        "--max-position-embeddings 1024 --merge-file merges.txt --micro-batch-size 4",
        gpus=1,
    )
    assert (config.job["model"].params, config.job["batch"]) == (124_439_808, 4)
    defaults = {each.key: each.value for each in config.unmodelled}
    assert config.job["precision"] == "fp32"
    assert defaults == {"--attention-dropout": "0.1", "--hidden-dropout": "0.1"}


def test_deepseeks_flags_give_its_parameter_count(read):
    config = read(
        "--num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128\n"
        "--multi-latent-attention "
        "--q-lora-rank 1536 --kv-lora-rank 512 --num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 2048\n"
        "--moe-layer-freq ([0]*3+[1]*58) --moe-shared-expert-intermediate-size 2048 --vocab-size 129280 --swiglu\n"
        "--normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights --seq-length 4096\n"
        "--position-embedding-type rope --micro-batch-size 1 --pipeline-model-parallel-size 8\n"
        "--expert-model-parallel-size 8 --pipeline-model-parallel-layout Et*3|(tt|)*29,m|L"
    )
    assert config.job["model"].params == load_model("deepseek-v3").params
    assert (config.settings["virtual"], config.settings["ep"]) == (4, 8)


@pytest.mark.parametrize(
    ("flags", "settings", "names"),
    [
        ("", {"dp": 64, "zero": 0, "remat": "none", "offload": "none"}, {}),
        ("--use-megatron-fsdp --num-distributed-optimizer-instances 4", {"dp": 4, "fsdp": 16, "zero": 3}, {}),
        ("--use-torch-fsdp2 --torch-fsdp2-no-reshard-after-forward", {"fsdp": 64, "zero": 2}, {}),
        ("--recompute-activations", {"remat": "selective"}, {}),
        ("--recompute-granularity full --recompute-method block --recompute-num-layers 32", {"remat": "full"}, {}),
        ("--recompute-granularity full --recompute-method block --recompute-num-layers 4",
         {"remat": "none"}, {"--recompute-num-layers": "remat=none"}),
        ("--recompute-granularity selective --recompute-modules layernorm mlp",
         {"remat": "qkv+attn+out"}, {"--recompute-modules": "remat=qkv+attn+out"}),
        ("--context-parallel-size=4 --cp-comm-type a2a", {"cp": 4, "dp": 16, "cp_kind": "all_to_all"}, {}),
        ("--context-parallel-size 4 --cp-comm-type p2p a2a", {"cp_kind": "ring"}, {"--cp-comm-type": "cp_kind=ring"}),
        ("--optimizer-cpu-offload --optimizer-offload-fraction 1.0", {"offload": "optimizer+master"}, {}),
        ("--pipeline-model-parallel-size 4 --decoder-last-pipeline-num-layers 2",
         {"pp": 4}, {"--decoder-last-pipeline-num-layers": "layers=8 a stage"}),
        ("--mtp-num-layers 1 --cuda-graph-impl none --seed 1", {}, {"--mtp-num-layers": ""}),
    ],
)  # fmt: skip
def test_flags(read, named, flags, settings, names):
    config = read(f"{TUNED} {flags}")
    assert config.settings.items() >= settings.items()
    assert named(config) == names


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensor-model-parallel-size $(nproc)", r"--tensor-model-parallel-size is \$\(nproc\), which only running"),
        ("--tensor-model-parallel-size 3", "do not divide 64"),
        ("--num-experts 8 --moe-layer-freq \"__import__('os').system('touch ran')\"", "a 0 or 1 for each of the 32"),
        ("--num-experts 8 --moe-layer-freq '[1]*4000*4000*4000'", "a 0 or 1 for each of the 32"),
        ("--pipeline-model-parallel-layout 'E((t*9999|)*9999)*9999L'", "not a layout"),
        ("--optimizer-cpu-offload --optimizer-offload-fraction 0.5", "offloads a part of the optimizer"),
        ("--recompute-granularity full --recompute-method block --recompute-num-layers 16", "only some of the layers"),
        ("--num-layers 1e9", "past the limit"),
        ("--hidden-size 5120 --vocab-size None", "Add --vocab-size"),
    ],
)
def test_what_cannot_be_priced_is_refused(read, flags, message):
    with pytest.raises(InputError, match=message):
        read(f"torchrun pretrain_gpt.py {TUNED} {flags}", gpus=64)


def test_a_launch_has_the_flags_that_its_price_assumes():
    layout = Layout.of("pp=4,dp=4,tp=8,zero=1,microbatch=2,virtual=5,remat=full,tp_overlap=true")
    run = Run(Job(load_model("llama3-70b"), 256, 8192, "fp8"), load_cluster("h100"), layout)
    written = launch(run, load_trainer("megatron"), 40e9)
    assert written.program == ("torchrun", "--nnodes=16", "--nproc_per_node=8", "pretrain_gpt.py")
    assert written.environment == {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    expected = """--tensor-model-parallel-size=8 --pipeline-model-parallel-size=4
        --num-layers-per-virtual-pipeline-stage=4
        --micro-batch-size=2 --global-batch-size=256 --sequence-parallel --tp-comm-overlap --use-distributed-optimizer
        --recompute-granularity=full --recompute-method=uniform --recompute-num-layers=1 --bf16 --fp8-format=hybrid"""
    assert set(written.args) >= set(expected.split())


@given(layers=st.integers(16, 130), pp=st.integers(2, 16), virtual=st.integers(1, 8))
def test_uneven_stages_hold_the_layers_that_the_price_gives_them(layers, pp, virtual):
    keys = write_stages(layers, Layout(pp=pp, virtual=virtual))
    if text := keys.get("pipeline_model_parallel_layout"):
        for repeats in (r"\(([^)]+)\)\*(\d+)", r"(.)\*(\d+)"):
            text = re.sub(repeats, lambda match: match[1] * int(match[2]), text)
        chunks = text.split("|")
        assert len(chunks) == pp * virtual and text[0] + text[-1] == "EL"
        held = ["".join(chunks[rank::pp]).count("t") for rank in range(pp)]
    else:
        first, last = (keys.get(f"decoder_{end}_pipeline_num_layers", layers // pp) for end in ("first", "last"))
        held = [first, *[(layers - first - last) / max(pp - 2, 1)] * (pp - 2), last]
    assert sum(held) == layers
    assert (held[0], max(held), held[-1]) == stage_layers(Pipeline(layers, 1, pp, virtual, "1f1b"))
