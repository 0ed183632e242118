from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import meshlens
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.ledger import Listed
from meshlens.roofline.pricing.communication import gpus_per_domain
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES, CHOICES, Layout
from meshlens.roofline.workload.models import load_model
from meshlens.roofline.workload.rules import check_layout, check_precision, valid

MIXTURE = Job(load_model("mixtral-8x7b"), 256, 8192)
sizes = st.sampled_from([1, 2, 4])
orders = st.permutations(AXES).map(tuple)
meshes = st.builds(Layout, order=orders, **dict.fromkeys(AXES, sizes))


@st.composite
def valid_layouts(draw):
    """Layouts of MIXTURE, with the plain value of each setting that has no effect on their mesh."""
    mesh = draw(meshes)

    def choice(values, applies=True):
        return draw(st.sampled_from(values)) if applies else values[0]

    settings = {key: choice(CHOICES[key], size > 1) for key, size in (("schedule", mesh.pp), ("cp_kind", mesh.cp))}
    settings["sp"] = choice([False, True], mesh.tp > 1)
    settings["tp_overlap"] = choice([False, True], settings["sp"])
    settings |= {"ep": choice([1, 2], mesh.gpus > mesh.pp), "etp": choice([1, mesh.tp])}
    settings |= {"zero": choice([3, 2, 1]) if mesh.fsdp > 1 else choice([0, 1], mesh.dp * mesh.cp > 1)}
    settings |= {"offload": choice(CHOICES["offload"]), "loss_chunks": choice([1, 8]), "microbatch": choice([1, 2])}
    settings |= {"remat": choice(["none", "full", "qkv+out"]), "virtual": choice([1, 2], mesh.pp > 1)}
    layout = replace(mesh, **settings)
    assume(valid(MIXTURE, layout))
    return layout


@given(valid_layouts())
def test_a_layout_reads_back_as_it_is_written(layout):
    assert Layout.of(str(layout)) == layout


@settings(max_examples=25)
@given(valid_layouts(), st.sampled_from(["jax", "megatron"]))
def test_a_written_layout_leaves_nothing_to_be_chosen_again(layout, stack):
    job = {"model": MIXTURE.model, "batch": MIXTURE.batch, "seq_len": MIXTURE.seq_len}
    explained = meshlens.explain(**job, layout=str(layout), stack=stack, compile=0)
    assert explained.to_dict()["reports"][0]["layout"] == layout.to_dict()


def test_a_dense_model_needs_no_word_of_experts():
    written = "fsdp=8,zero=3,microbatch=1,remat=none,offload=none,loss_chunks=1"
    assert Layout.of("fsdp=8").text(load_model("llama3-8b")) == written


@pytest.mark.parametrize("text", ["master", "master+optimizer", "optimizer+master"])
def test_the_master_weights_leave_with_the_optimizer(text):
    assert Layout.of(f"offload={text}").offload == "optimizer+master"


@given(meshes, st.sets(st.sampled_from(AXES), min_size=1), st.sampled_from([2, 8, 16]))
def test_strides_agree_with_numbering_the_devices(layout, axes, block):
    devices = np.arange(layout.gpus).reshape(list(layout.mesh.values()))
    groups = layout.groups(*axes)
    ids = np.moveaxis(devices, [layout.order.index(axis) for axis in axes], range(-len(axes), 0))
    listed = Listed(tuple(map(tuple, ids.reshape(-1, groups.size).tolist())))
    assert groups.blocks(block) == listed.blocks(block)


def test_groups_out_of_step_with_nodes_straddle_them():
    assert Layout(dp=4, tp=6).groups("tp").blocks(8) == 2  # devices 6 to 11


def test_experts_take_the_innermost_gpus_and_keep_the_rest_as_replicas():
    layout = Layout(dp=128, pp=16, ep=64)
    assert layout.groups("ep").blocks(8) == 8
    assert layout.expert_groups("dp").dims == ((2, 64),)


def test_named_axes_trade_places():
    assert Layout.of("dp=2,tp=2,order=tp+dp").order == ("pp", "tp", "fsdp", "cp", "dp")


@pytest.mark.parametrize(
    ("cluster", "layout", "used"),
    [("gb200", "fsdp=128", 64), ("gb200", "dp=18,tp=8", 72), ("gb200", "dp=72", 72), ("h100", "dp=5,tp=2", 8)],
)
def test_gpus_used_of_each_domain(cluster, layout, used):
    assert gpus_per_domain(Layout.of(layout).mesh, load_cluster(cluster)) == used


@pytest.mark.parametrize(
    ("model", "layout", "message"),
    [
        ("llama3-8b", "dp=2,tp=2", "multiplies to 4 GPUs, not 24"),
        ("llama3-8b", "dp=8,tp=3", "tp=3 does not divide the model's 32 heads. Nearest valid choice: tp=2"),
        ("llama3-8b", "dp=24,microbatch=3", "microbatch=3 does not divide the 2 sequences.*microbatch=2"),
        ("llama3-8b", "dp=24,zero=3", "shards weights over fsdp.*zero=1"),
        ("llama3-8b", "dp=24,ep=2", "needs a model with experts"),
        ("mixtral-8x7b", "dp=24,ep=6", "ep=6 does not divide the model's 8 experts. Nearest valid choice: ep=4"),
        ("llama3-8b", "dp=6,pp=4,microbatch=2,schedule=dualpipe", "at least 2 × pp = 8, not 4.*schedule=1f1b"),
        ("llama3-8b", "dp=6,pp=4,microbatch=4,virtual=2", "a multiple of pp=4"),
        ("llama3-8b", "dp=24,rmat=full", "Did you mean 'remat'"),
        ("llama3-8b", "dp=24,dp=1", "gives dp twice"),
        ("llama3-8b", "dp=24,loss_chunks=7", "loss_chunks=7 does not divide the 4,096 tokens.*loss_chunks=8"),
        ("qwen3.5-27b", "dp=2,tp=12", "tp=12 does not divide linear attention's 16 key heads"),
        ("llama3-8b", "dp", "key=value"),
        ("llama3-8b", "dp=1000,fsdp=1000", "outside the limit"),
    ],
)
def test_a_bad_layout_names_the_cause_and_the_nearest_choice(model, layout, message):
    with pytest.raises(InputError, match=message):
        check_layout(Job(load_model(model), 48, 4096), Layout.of(layout), gpus=24)


def test_no_fp8_on_an_a100():
    with pytest.raises(InputError, match=r"no fp8 matmuls\. Use --precision=int8 or --precision=bf16"):
        check_precision(Job(load_model("gpt2"), 8, 1024, "fp8"), load_cluster("a100-80"))
