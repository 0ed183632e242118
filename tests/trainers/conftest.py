import random
from dataclasses import replace

import pytest

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import CHOICES, KEYS, Layout
from meshlens.roofline.workload.rules import broken_rules
from meshlens.trainers.config import read_config
from meshlens.trainers.trainer import Given, Run, effective, known_models

CLUSTERS = {name: load_cluster(name) for name in ("h100", "gb200", "mi300x", "tpu-v5p", "tpu-v6e", "tpu-v7x")}
MODELS = ["llama3-1b", "qwen3-8b", "gemma3-27b", "gpt2", "qwen3.5-35b-a3b", "deepseek-v3.2", "llama4-scout"]
MODELS += ["llama3-8b", "llama3-405b", "llama2-7b", "mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3", "gpt-oss-20b"]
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
    {"precision": "fp8", "fp8_scaling": "block"},
    {"precision": "int8"},
    {"precision": "fp4"},
    {"precision": "fp32"},
    {"cuda_graphs": True},
    {"fused_loss": False},
    {"lora": 16},
    {"lora": 8, "lora_targets": ("q", "v"), "frozen_dtype": "nf4"},
]
MIXTURE_CHANGES = [{"capacity_factor": 1.25}, {"dispatch": "einsum", "capacity_factor": 1.5}]
MIXTURE_CHANGES += [{"ep_kernel": kernel} for kernel in ("all_to_all", "deepep", "all_gather")]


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
        changes = pick([{}, pick(JOB_CHANGES + (MIXTURE_CHANGES if model.experts else []))])
        for _ in range(100):
            layout = any_layout(pick, trainer, model)
            batch = layout.dp * layout.fsdp * layout.microbatch * layout.pp * pick([1, 2, 5])
            job = Job(model, batch, pick([4096, 6144]), **changes)
            try:
                trainer.check_job(job, cluster)
                trainer.check_writable(job, cluster)
            except InputError:
                break
            placed = cluster.topology.offers(layout.gpus) and cluster.topology.suits(layout.mesh)
            if placed and not broken_rules(job, layout) and not trainer.departures(Run(job, cluster, layout)):
                return Run(job, cluster, layout)


@pytest.fixture(scope="session")
def draw():
    """Gives a random run of a trainer, from a seed."""
    return runnable


@pytest.fixture
def read(tmp_path):
    """Saves a text under a name and reads it as a configuration. The keywords are what the user gives."""

    def read(text, name="run.sh", cluster="h100", **given):
        (path := tmp_path / name).write_text(text, encoding="utf-8")
        return read_config(str(path), Given(cluster=load_cluster(cluster), usual_gpus=64, **given))

    return read


@pytest.fixture
def named():
    """Gives what a configuration's price leaves out, by key, with what it takes instead."""
    return lambda config: {found.key: found.priced_as for found in config.unmodelled}


@pytest.fixture(scope="session")
def check_read():
    """Checks that a configuration is the given run, with nothing left out of its price."""

    def plain(job, layout, cluster):
        """Leaves out what has no effect on this run."""
        usual_kernel = (
            "deepep" if layout.ep * layout.etp > cluster.domain and job.capacity_factor == 1 else "all_to_all"
        )
        kernel = (
            job.ep_kernel if layout.ep * layout.etp > 1 and job.ep_kernel not in ("all_to_all", usual_kernel) else None
        )
        return replace(job, grad_dtype=job.sums_dtype, ep_kernel=kernel, cuda_graphs=False, fused_loss=None)

    def check(config, run):
        job, cluster, layout = run
        assert config.settings == effective({key: getattr(layout, key) for key in KEYS}, job.model)
        assert plain(Job(**config.job), layout, cluster) == plain(job, layout, cluster)
        assert config.job.get("cuda_graphs", job.cuda_graphs) == job.cuda_graphs
        assert job.fused_loss is None or config.job.get("fused_loss", job.fused_loss) == job.fused_loss
        assert not config.unmodelled

    return check
