"""The code that is given for a program of one's own runs, and splits arrays as the layout says."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.sharding import NamedSharding

from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import load_model
from meshlens.sharding.compiler.flags import training_flags
from meshlens.trainers.config import launch
from meshlens.trainers.trainer import Run
from meshlens.trainers.view import launch_blocks

pytestmark = pytest.mark.compiler


def written(layout, model="llama3-8b", cluster="h100", memory_bytes=40e9):
    return launch(Run(Job(load_model(model), 32, 64), load_cluster(cluster), Layout.of(layout)), None, memory_bytes)


def defined(*arguments, **keywords):
    names = {}
    exec(written(*arguments, **keywords).code, names)
    return names


@pytest.mark.parametrize(
    ("layout", "more", "shards"),
    [
        ("dp=2,fsdp=2,tp=2", {}, {"tokens": (4, 16), "residual": (4, 8, 16), "w_in": (16, 8, 8), "table": (8, 8)}),
        ("pp=2,cp=2,tp=2,sp=false", {}, {"residual": (16, 8, 16), "hidden": (16, 8, 8), "w_out": (8, 8, 16)}),
        ("dp=8,zero=1", {}, {"w_in": (16, 16, 16), "state_in": (16, 2, 16)}),
        ("fsdp=8,ep=4", {"model": "mixtral-8x7b"}, {"w_in": (16, 2, 16), "experts_in": (16, 4, 8, 16)}),
        ("fsdp=4,tp=2", {"cluster": "tpu-v5e"}, {"w_in": (16, 4, 8)}),
        ("fsdp=4", {"cluster": "tpu-v7x"}, {"w_in": (16, 2, 16)}),
    ],
)
def test_each_device_holds_its_share(layout, more, shards):
    names = defined(layout, **more)
    for name, spec in names["specs"].items():
        shard = NamedSharding(names["mesh"], spec).shard_shape((16,) * len(spec))
        assert shard == shards.get(name, shard)


def loss(names):
    def layer(x, w_in, w_out):
        hidden = checkpoint_name(checkpoint_name(x, "input") @ w_in, "up")
        hidden = jax.lax.with_sharding_constraint(hidden, NamedSharding(names["mesh"], names["specs"]["hidden"]))
        return x + jnp.tanh(hidden) @ w_out

    wrapped = jax.checkpoint(layer, policy=names["remat_policy"])
    return lambda w_in, w_out, x: wrapped(x, w_in[0], w_out[0]).sum()


def arrays():
    return [
        np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((1, 8, 24), (1, 24, 8), (4, 16, 8))
    ]


def test_a_step_on_the_mesh_has_the_right_gradient():
    names, (w_in, w_out, x) = defined("dp=2,fsdp=2,tp=2,microbatch=2,remat=qkv+up"), arrays()
    placed = [NamedSharding(names["mesh"], names["specs"][name]) for name in ("w_in", "w_out", "residual")]
    gradient = jax.jit(jax.grad(loss(names)), in_shardings=placed)(w_in, w_out, x)
    hidden_gradient = (1 - np.tanh(x @ w_in[0]) ** 2) * w_out[0].sum(axis=1)
    assert np.allclose(gradient, np.einsum("bsd,bsf->df", x, hidden_gradient), atol=1e-3)
    assert names["microbatches"] == 4


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ("full", False),
        ("qkv", False),
        ("qkv+up", True),
        ("none", True),
        ("selective", True),
        ("up,offload=activations", True),
    ],
)
def test_the_policy_keeps_what_the_layout_does(settings, kept, capsys):
    print_saved_residuals(loss(defined(f"fsdp=4,tp=2,remat={settings}")), *arrays())
    assert ("[4,16,24]" in capsys.readouterr().out) == kept


def test_xla_knows_every_flag():
    """It aborts on one that it does not."""
    given = written("fsdp=8")
    code = f"{given.code}\nprint(mesh.shape['fsdp'], jax.numpy.ones(1) + 1)"
    ran = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | given.environment, capture_output=True, text=True
    )
    assert ran.stdout == "8 [2.]\n", ran.stderr


@pytest.mark.parametrize(("memory_bytes", "fraction"), [(10e9, None), (57e9, None), (62e9, "0.90"), (73e9, "0.95")])
def test_jax_gets_its_default_memory_or_the_advised_share_or_what_the_run_needs(memory_bytes, fraction):
    assert written("fsdp=8", memory_bytes=memory_bytes).environment.get("XLA_CLIENT_MEM_FRACTION") == fraction


def test_the_fraction_leaves_nccl_its_room():
    fraction = float(written("fsdp=8", memory_bytes=90e9).environment["XLA_CLIENT_MEM_FRACTION"])
    assert (1 - fraction) * load_cluster("h100").gpu.memory_bytes >= 1.5e9


def test_the_shell_block_runs_in_a_shell_and_the_python_block_in_python():
    shell, python = ("\n".join(block.lines) for block in launch_blocks(written("fsdp=8", memory_bytes=70e9)))
    ran = subprocess.run(["sh", "-c", f"{shell}\necho $XLA_FLAGS"], env={}, capture_output=True, text=True, check=True)
    assert ran.stdout.strip() == training_flags()
    exec(python, {})
