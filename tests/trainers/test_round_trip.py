"""What is written for a trainer is read back as the same job and layout."""

import random
from dataclasses import asdict, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import CHOICES, KEYS, Layout
from meshlens.roofline.workload.models import load_model
from meshlens.roofline.workload.rules import broken_rules
from meshlens.trainers.config import TRAINERS, launch, load_trainer, read_config
from meshlens.trainers.models import known_models
from meshlens.trainers.trainer import Given, Run, effective
from meshlens.trainers.view import command, launch_blocks

CLUSTERS = {name: load_cluster(name) for name in ("h100", "gb200", "mi300x", "tpu-v5p", "tpu-v6e", "tpu-v7x")}
MODELS = ["llama3-8b", "llama3-405b", "llama2-7b", "mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3", "gpt-oss-20b"]
REMATS = ["none", "full", "selective", "qkv", "attn+out", "qkv+attn+out", "qkv+attn+out+down", "qkv+out+up+down"]
JOB_CHANGES = [
    {"precision": "fp8"},
    {"precision": "fp16"},
    {"attention": "naive"},
    {"optimizer": "muon"},
    {"optimizer": "lion"},
    {"state_dtype": "bf16"},
    {"master_dtype": "bf16", "state_dtype": "bf16"},
    {"grad_dtype": "bf16"},
    {"lora": 16},
    {"lora": 8, "lora_targets": ("q", "v"), "frozen_dtype": "nf4"},
]
MIXTURE_CHANGES = [{"capacity_factor": 1.25}, {"dispatch": "einsum", "capacity_factor": 1.5}]


def any_layout(pick, trainer, model):
    def setting(key, usual):
        return pick(trainer.values.get(key, usual))

    pp, fsdp, tp = pick([1, 1, 2, 4, 6]), pick([1, 1, 2, 8, 32]), pick([1, 1, 2, 8])
    return Layout(
        pp=pp,
        dp=pick([1, 2, 3, 4]),
        fsdp=fsdp,
        cp=pick([1, 1, 2, 4]),
        tp=tp,
        ep=pick([1, 2, 8, 32]) if model.experts else 1,
        etp=pick([1, tp]) if model.experts else 1,
        zero=pick([1, 2, 3] if fsdp > 1 else [0, 1]),
        microbatch=pick([1, 2, 3]),
        remat=setting("remat", REMATS),
        schedule=setting("schedule", CHOICES["schedule"]),
        virtual=pick([1, 2, 3, 4]) if pp > 1 else 1,
        sp=pick([True, True, False]),
        tp_overlap=pick([False, True]),
        cp_kind=setting("cp_kind", CHOICES["cp_kind"]),
        offload=pick(["none", setting("offload", CHOICES["offload"])]),
        loss_chunks=setting("loss_chunks", [1, 8]),
        order=setting("order", ()),
    )


def runnable(trainer, seed):
    """Draws runs until one is valid and the trainer runs it as priced."""
    pick = random.Random(seed).choice
    while True:
        model, cluster = known_models()[pick(MODELS)], CLUSTERS[pick(list(CLUSTERS))]
        changes = pick([{}, pick(JOB_CHANGES + MIXTURE_CHANGES * bool(model.experts))])
        for _ in range(100):
            layout = any_layout(pick, trainer, model)
            batch = layout.dp * layout.fsdp * layout.microbatch * layout.pp * pick([1, 2, 5])
            job = Job(model, batch, pick([4096, 6144]), **changes)
            try:
                trainer.check_job(job, cluster)
            except InputError:
                break
            placed = cluster.topology.offers(layout.gpus) and cluster.topology.suits(layout.mesh)
            if placed and not broken_rules(job, layout) and not trainer.departures(Run(job, cluster, layout)):
                return Run(job, cluster, layout)


def same_sums(job):
    return replace(job, grad_dtype=job.sums_dtype)


@pytest.mark.parametrize("name", TRAINERS)
@given(seed=st.integers(0, 2**32))
@settings(max_examples=60)
def test_a_launch_is_read_back_as_its_run(name, seed, tmp_path_factory):
    trainer = load_trainer(name)
    job, cluster, layout = run = runnable(trainer, seed)
    written = launch(run, trainer, 40e9)
    forms = {
        "as shown": ("\n".join(launch_blocks(written)[0].lines), None),
        "on one line": (command(written), None),
        "the arguments alone": ("\n".join(written.args), layout.gpus),
    }
    for form, (text, gpus) in forms.items():
        (path := tmp_path_factory.getbasetemp() / "launch").write_text(text)
        config = read_config(str(path), Given(cluster=cluster, usual_gpus=layout.gpus, gpus=gpus))
        assert config.trainer is trainer
        assert config.settings == effective({key: getattr(layout, key) for key in KEYS}, job.model), form
        assert same_sums(Job(**config.job)) == same_sums(job), form
        assert {each.key for each in config.unmodelled} <= {f"--config {written.args[1].partition('=')[2]}"}, form
        assert bool(config.unmodelled) == bool(written.unset)


OWN_MODELS = [
    "layers=6,d_model=512,d_ff=1024,heads=8,kv_heads=2,vocab=1000",
    "mixtral-8x7b,layers=4,experts=16,d_ff_expert=2048",
    "deepseek-v3,layers=8,heads=32,dense_layers=2",
]


@pytest.mark.parametrize("name", ["maxtext", "megatron"])
def test_every_model_is_read_back_or_the_launch_says_what_it_lacks(name):
    trainer, cluster = load_trainer(name), CLUSTERS["h100"]
    lacking = {}
    for model in [*known_models().values(), *map(load_model, OWN_MODELS)]:
        written = launch(Run(Job(model, 8, 1024), cluster, Layout(dp=8)), trainer, 40e9)
        built = read_config(command(written), Given(cluster=cluster, usual_gpus=8)).job["model"]
        assert (built.layer_kinds == model.layer_kinds and built.params == model.params) != bool(written.unset)
        lacking[model.name] = [each.partition("=")[0] for each in written.unset]
        assert set(lacking[model.name]) <= asdict(model).keys()
    assert not any(lacking[model] for model in [*MODELS, "gpt2", "qwen3-next-80b-a3b", "deepseek-v3.2", "custom"])
