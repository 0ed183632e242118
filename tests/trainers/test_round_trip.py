"""What is written for a trainer is read back as the same job and layout."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import load_model
from meshlens.trainers.config import launch, load_trainer, read_config
from meshlens.trainers.trainer import Given, Run, known_models
from meshlens.trainers.view import command, launch_blocks


@pytest.mark.parametrize("name", ["maxtext", "megatron"])
@given(seed=st.integers(0, 2**32))
@settings(max_examples=60)
def test_a_launch_is_read_back_as_its_run(name, seed, draw, check_read, tmp_path_factory):
    trainer = load_trainer(name)
    run = draw(trainer, seed)
    written = launch(run, trainer, 40e9)
    forms = [
        ("\n".join(launch_blocks(written)[0].lines), None),
        (command(written), None),
        ("\n".join(written.args), run.layout.gpus),
    ]
    for text, gpus in forms:
        (path := tmp_path_factory.getbasetemp() / "launch").write_text(text)
        config = read_config(str(path), Given(cluster=run.cluster, usual_gpus=run.layout.gpus, gpus=gpus))
        assert config.trainer is trainer
        check_read(config, run)


OWN_MODELS = [
    "layers=6,d_model=512,d_ff=1024,heads=8,kv_heads=2,vocab=1000",
    "mixtral-8x7b,layers=4,experts=16,d_ff_expert=2048",
    "deepseek-v3,layers=8,heads=32,dense_layers=2",
]


@pytest.mark.parametrize("name", ["maxtext", "megatron"])
def test_every_model_is_read_back_or_refused(name):
    trainer, cluster = load_trainer(name), load_cluster("h100")
    refused = set()
    for model in [*known_models().values(), *map(load_model, OWN_MODELS)]:
        job = Job(model, 8, 1024)
        written = launch(Run(job, cluster, Layout(dp=8)), trainer, 40e9)
        built = read_config(command(written), Given(cluster=cluster, usual_gpus=8)).job["model"]
        if built.layer_kinds != model.layer_kinds or built.params != model.params:
            refused.add(model.name)
            with pytest.raises(InputError, match="No launch of"):
                trainer.check_writable(job, cluster)
    assert refused.isdisjoint(["llama3-405b", "mixtral-8x7b", "gpt-oss-20b", "gpt2", "custom"])
