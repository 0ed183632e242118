"""The serving steps really run: on 8 host devices, prefill and decode give the logits of the full forward pass."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh

from meshlens.roofline.serving.service import Service
from meshlens.roofline.workload.formats import FORMATS
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import Model
from meshlens.sharding.model import Decoder
from meshlens.sharding.model.quantize import DTYPES
from meshlens.sharding.serve.steps.server import Server
from meshlens.sharding.serve.steps.weights import decode, encode, from_cache, to_cache
from meshlens.sharding.train.passes import Passes
from meshlens.sharding.train.storage import Storage
from meshlens.sharding.train.trainer import Trainer

pytestmark = pytest.mark.compiler

# Toy programs spend their time in code generation.
QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    QUICK |= {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}

SEQUENCES, PROMPT, OUTPUT = 2, 6, 6  # the windows and chunks below turn over in the prompt, and again in decoding
BASE = Model(layers=2, d_model=16, d_ff=16, heads=4, kv_heads=2, head_dim=4, vocab=37)
EXPERTS = {"experts": 8, "top_k": 2, "d_ff_expert": 8}
LINEAR = {"linear_heads": 4, "linear_key_heads": 2, "linear_dim": 4, "linear_key_dim": 4, "linear_conv": 3}
LATENT = {"kv_heads": 4, "q_lora_rank": 6, "kv_lora_rank": 5, "rope_dim": 2}
SPARSE = {"attention_pattern": "sparse", "index_heads": 8, "index_dim": 4, "index_top_k": 8}
MODELS = {
    "gpt": replace(BASE, gated=False, tied=True, norm="layer", positions=12, qkv_bias=True),
    "windowed": replace(
        BASE, **EXPERTS, layers=4, attention_pattern="window+full", window=4, sinks=True, mlp_bias=True
    ),
    "latent": replace(BASE, **EXPERTS, **LATENT, **SPARSE, shared_experts=1),
    "hybrid": replace(BASE, **EXPERTS, **LINEAR, attention_pattern="linear+chunk", chunk=4, shared_experts=1),
}
TOKENS = np.random.default_rng(0).integers(0, BASE.vocab, (SEQUENCES, PROMPT + OUTPUT))


def mesh_of(devices):
    return Mesh(np.array(jax.devices()[:devices]), ("all",))


@cache
def params_of(name):
    """Random biases, sinks and norms too, so that none can be forgotten."""
    rng = np.random.default_rng(1)
    shapes = nnx.to_pure_dict(nnx.state(Decoder.abstract(MODELS[name]), nnx.Param))
    return jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(np.float32), shapes)


@cache
def full_logits(name):
    """The training step's forward pass over whole sequences, on one device."""
    model = MODELS[name]
    job = Job(model, SEQUENCES, PROMPT + OUTPUT, "fp32", capacity_factor=4.0)
    trainer = Trainer(job, Layout(microbatch=SEQUENCES), mesh_of(1))

    def forward(params):
        weights, sums = trainer.pack(params), jax.tree.map(Storage.zero_sums, trainer.storages)
        passes = Passes(trainer.graphs, trainer.storages, weights, trainer.place)
        _, x = passes.layers(*passes.leading(*passes.embed(sums, TOKENS.reshape(1, -1))))
        head = nnx.merge(
            trainer.graphs["head"], jax.tree.map(Storage.in_use, trainer.storages["head"], weights["head"])
        )
        table = params["embed" if model.tied else "head"]["table"]
        return head.logits(x, table[None], trainer.place).reshape(*TOKENS.shape, -1)

    return np.asarray(jax.jit(forward, compiler_options=QUICK)(params_of(name)))


def served_logits(name, layout, **formats):
    layout = Layout(**layout, microbatch=SEQUENCES // layout.get("dp", 1))
    service = Service(MODELS[name], PROMPT, OUTPUT, **{"weight_dtype": "fp32", "cache_dtype": "fp32"} | formats)
    server = Server(service, layout, mesh_of(layout.gpus))
    weights, kept = jax.jit(server.start, compiler_options=QUICK)(params_of(name))
    first, kept = jax.jit(server.prefill, compiler_options=QUICK)(weights, kept, TOKENS[:, :PROMPT])
    logits, step = [first], jax.jit(server.decode, compiler_options=QUICK)
    for position in range(PROMPT, PROMPT + OUTPUT):
        following, kept = step(weights, kept, TOKENS[:, position, None], position)
        logits.append(following)
    return np.stack(logits, axis=1).astype(np.float32), weights, kept


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("windowed", {"tp": 4, "etp": 4}),  # more GPUs than key-value heads
        ("latent", {"dp": 2, "tp": 4, "ep": 8}),  # one token for four GPUs to route
        ("hybrid", {"dp": 2, "tp": 2, "ep": 2}),
    ],
    ids=str,
)
def test_sharded_decoding_gives_the_logits_of_the_full_forward_pass(name, layout):
    logits, _, _ = served_logits(name, layout)
    np.testing.assert_allclose(logits, full_logits(name)[:, PROMPT - 1 :], atol=2e-4)


def test_narrow_formats_are_stored_narrow_and_stay_close():
    logits, weights, kept = served_logits("gpt", {"tp": 2}, weight_dtype="int8", cache_dtype="fp8")
    full = full_logits("gpt")[:, PROMPT - 1 :]
    assert 0 < np.linalg.norm(logits - full) / np.linalg.norm(full) < 0.05
    assert weights["layers"]["mlp"]["up"]["kernel"].codes.dtype == jnp.int8
    assert {each.dtype for each in jax.tree.leaves(kept)} == {jnp.dtype(jnp.float8_e4m3fn)}


@pytest.mark.parametrize("name", ["fp4", "int4"])
def test_four_bits_keep_weights_and_keys_to_within_their_step(name):
    values, stored = np.random.default_rng(2).normal(size=(4, 256)).astype(np.float32), FORMATS[name]

    def round_trips(x):
        return decode(encode(x, stored), x.dtype), from_cache(to_cache(x, DTYPES[stored.dtype]), x.dtype)

    for again in jax.jit(round_trips, compiler_options=QUICK)(values):
        assert 0.05 < np.linalg.norm(again - values) / np.linalg.norm(values) < 0.2
