"""Each optimizer on sharded, flat storage, against Optax's own on the model's plain arrays."""

from functools import cache

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh

from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import Model, load_model
from meshlens.roofline.workload.parameters import OPTIMIZERS
from meshlens.sharding.model import Decoder
from meshlens.sharding.train.trainer import Trainer

RATE, DECAY = 0.01, 0.1
# Wide enough for Adafactor to factor, with a vocabulary that is padded, and pieces that end inside a row.
MODEL = Model(
    layers=3, d_model=130, d_ff=0, heads=2, kv_heads=2, head_dim=64, vocab=131, experts=2, top_k=1, d_ff_expert=128
)


@cache
def shapes_of(model, lora=0):
    return nnx.to_pure_dict(nnx.state(Decoder.abstract(model, lora)))


def is_weighty(path):
    return path[-1].key not in ("scale", "bias", "sinks")


def optax_own(name, path, shape):
    """Optax's optimizer for one matrix or vector of one layer and expert."""
    decay = DECAY * is_weighty(path)
    adamw = optax.adamw(RATE, b2=0.95, weight_decay=decay)
    plain = {"multiply_by_parameter_scale": False, "clipping_threshold": None}
    return {
        "adamw": adamw,
        "adafactor": optax.adafactor(RATE, weight_decay_rate=RATE * decay, **plain),
        "lion": optax.lion(RATE, weight_decay=decay),
        "sgd": optax.sgd(RATE, momentum=0.9),
        "muon": optax.contrib.muon(RATE, weight_decay=decay) if len(shape) == 2 and path[-1].key != "table" else adamw,
    }[name]


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("name", "layout"), [("adafactor", "fsdp=3,tp=2,etp=2"), ("muon", "dp=2,fsdp=2,tp=2,ep=2,zero=1")]
)
def test_two_steps_match_optax(name, layout):
    layout, rng = Layout.of(layout), np.random.default_rng(0)
    job = Job(MODEL, 12, 8, "fp32", optimizer=name)
    trainer = Trainer(job, layout, Mesh(np.array(jax.devices()[: layout.gpus]), "all"), learning_rate=RATE)
    params, first, second = (
        jax.tree.map(lambda x, size=size: size * rng.standard_normal(x.shape, np.float32), shapes_of(MODEL))
        for size in (0.1, 5e-4, 5e-4)  # gradients that are too small to be clipped
    )
    # Optax's Muon corrects its momentum's bias, which turns the second step unless both gradients are alike.
    gradients = jax.tree.map(lambda *both: np.stack(both), first, first if name == "muon" else second)

    def ours(params, gradients):
        def step(state, gradient):
            return trainer.update(state, trainer.pack(gradient)), None

        return trainer.unpack(jax.lax.scan(step, trainer.start(params), gradients)[0].weights)

    def theirs(path, weights, gradients):
        shape = weights.shape[-2:] if is_weighty(path) else weights.shape[-1:]
        optimizer = optax_own(name, path, shape)

        def step(carry, gradient):
            update, state = optimizer.update(gradient, carry[1], carry[0])
            return (carry[0] + update, state), None

        def train(weight, gradients):
            return jax.lax.scan(step, (weight, optimizer.init(weight)), gradients)[0][0]

        trained = jax.vmap(train, (0, 1))(weights.reshape(-1, *shape), gradients.reshape(2, -1, *shape))
        return trained.reshape(weights.shape)

    both = jax.jit(
        lambda *given: (ours(*given), jax.tree.map_with_path(theirs, *given)),
        compiler_options={"xla_backend_optimization_level": 0},
    )
    chex.assert_trees_all_close(*both(params, gradients), atol=RATE * 2e-3)


def state_bytes(state):
    """Without step counters and the placeholders of one element."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state) if leaf.size > 3)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_state_has_the_size_of_optax_own(name):
    job = Job(load_model("gpt-oss-20b"), 8, 8, optimizer=name)

    def theirs(path, weights):
        shape = weights.shape[-2:] if is_weighty(path) else weights.shape[-1:]
        one = jax.eval_shape(optax_own(name, path, shape).init, jax.ShapeDtypeStruct(shape, np.float32))
        return state_bytes(one) * weights.size // np.prod(shape)

    expected = sum(jax.tree.leaves(jax.tree.map_with_path(theirs, shapes_of(job.model))))
    in_the_step = Trainer(job, Layout.of("tp=2,etp=2,dp=4,ep=4")).abstract_arguments()[0].optimizer
    assert job.state_bytes == state_bytes(in_the_step) == expected


def test_narrow_dtypes_and_frozen_weights_are_kept_as_the_job_says():
    job = Job(load_model("llama3-8b"), 8, 8, lora=16, frozen_dtype="nf4", master_dtype="bf16", state_dtype="bf16")
    weights, state = Trainer(job, Layout.of("fsdp=8")).abstract_arguments()[0]
    adapters, tables_and_norms = 41_943_040, 2 * 128_256 * 4096 + 65 * 4096
    narrow = 8_030_261_248 - tables_and_norms
    assert state_bytes(weights) == 2 * (adapters + tables_and_norms) + narrow * 4.25 / 8
    assert state_bytes(state) == job.state_bytes == 2 * 2 * adapters
