"""The step really runs: on 8 host devices every layout gives one device's loss and gradients, and it learns."""

from dataclasses import replace
from functools import cache

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh

from meshlens.roofline.errors import InputError
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import Model
from meshlens.roofline.workload.rules import check_layout
from meshlens.sharding.model import Decoder
from meshlens.sharding.train.trainer import Trainer

pytestmark = pytest.mark.compiler

# Toy programs spend their time in code generation.
QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    QUICK |= {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}

# No width is a multiple of 3 GPUs' pieces, and the vocabulary divides by nothing.
LLAMA = Model(layers=3, d_model=20, d_ff=16, heads=8, kv_heads=2, head_dim=4, vocab=37)
GPT = {"gated": False, "tied": True, "norm": "layer", "positions": 16, "qkv_bias": True, "out_bias": True}
WINDOWED = {"layers": 5, "window": 5, "window_layers": 3, "sinks": True, "qk_norm": "head", "norm_at": "both"}
LATENT = {"kv_heads": 8, "q_lora_rank": 6, "kv_lora_rank": 5, "rope_dim": 2}
LINEAR = {"linear_heads": 8, "linear_key_heads": 4, "linear_dim": 3, "linear_key_dim": 2, "linear_conv": 3}
SPARSE = {"attention_pattern": "sparse", "index_heads": 3, "index_dim": 4, "index_top_k": 6, "nope_dim": 6}
GEMMA = {"chunk": 6, "full_head_dim": 8, "full_kv_heads": 1, "full_keys_as_values": True, "mixture_norms": True}
SHARED = {"experts": 4, "top_k": 2, "d_ff_expert": 6, "shared_experts": 1, "d_ff_shared": 4, "shared_gate": True}
MODELS = {
    "llama": LLAMA,
    "gpt": replace(LLAMA, **GPT, mlp_bias=True, qk_norm="full", norm_at="post"),
    "windowed mixture": replace(LLAMA, **WINDOWED, experts=4, top_k=2, d_ff_expert=6, mlp_bias=True),
    "latent mixture": replace(
        LLAMA, **LATENT, layers=4, dense_layers=1, experts=8, top_k=3, d_ff_expert=6, shared_experts=1
    ),
    # Three periods, so two stages pad the last.
    "hybrid": replace(LLAMA, **LINEAR, layers=6, attention_pattern="linear+full", attention_gate=True),
    "sparse": replace(LLAMA, **LATENT, **SPARSE, layers=2),
    "interleaved": replace(
        LLAMA, **GEMMA, **SHARED, layers=2, attention_pattern="chunk+full", mlp_pattern="experts+dense"
    ),
}


def job_of(name, **changes):
    model = MODELS[name]
    room_for_all = model.experts / model.top_k if model.experts else 1.0  # which tokens drop depends on the layout
    return replace(Job(model, batch=12, seq_len=16, precision="fp32", capacity_factor=room_for_all), **changes)


@cache
def params_of(model, lora=0):
    """Random throughout, so that no scale of 1 or bias of 0 hides a misplaced value."""
    rng = np.random.default_rng(0)
    shapes = nnx.to_pure_dict(nnx.state(Decoder.abstract(model, lora)))
    return jax.tree.map(lambda x: (0.3 * rng.standard_normal(x.shape)).astype(np.float32), shapes)


def sequences_of(job):
    return np.random.default_rng(1).integers(job.model.vocab, size=(job.batch, job.seq_len + 1))


def trainer_of(job, text, **options):
    check_layout(job, layout := Layout.of(text))
    return Trainer(job, layout, Mesh(np.array(jax.devices()[: layout.gpus]), "all"), **options)


@cache
def loss_and_gradients(job, text="microbatch=12"):
    trainer = trainer_of(job, text)

    def run(params, batch):
        loss, gradients = trainer.gradients(trainer.pack(params), batch)
        return loss, trainer.unpack(gradients)

    params, batch = params_of(job.model, job.lora), trainer.batch(sequences_of(job))
    return jax.device_get(jax.jit(run, compiler_options=QUICK)(params, batch))


@pytest.mark.parametrize(
    ("model", "layout", "attention"),
    [
        ("llama", "dp=2,fsdp=2,tp=2", "flash"),
        ("llama", "dp=3,fsdp=2,zero=1,remat=attn", "naive"),
        ("llama", "cp=2,tp=4,cp_kind=all_to_all,zero=1,microbatch=2,remat=qkv+up", "flash"),
        ("llama", "pp=2,fsdp=2,cp=2,zero=2,cp_kind=all_gather,microbatch=2", "flash"),
        ("gpt", "fsdp=2,cp=2,tp=2,zero=2,microbatch=3,remat=selective,order=tp+cp+fsdp", "naive"),
        ("gpt", "pp=2,dp=2,tp=2,sp=false", "flash"),
        ("windowed mixture", "pp=2,cp=4,ep=2,virtual=2,microbatch=3,zero=1", "flash"),
        ("windowed mixture", "fsdp=2,cp=2,tp=2,ep=4,etp=2,cp_kind=all_to_all,sp=false,remat=full", "flash"),
        ("latent mixture", "pp=2,fsdp=2,tp=2,ep=4,microbatch=2", "flash"),
    ],
)
def test_a_layout_matches_one_device(model, layout, attention):
    found = loss_and_gradients(job_of(model, attention=attention), layout)
    chex.assert_trees_all_close(found, loss_and_gradients(job_of(model)), rtol=1e-3, atol=5e-6)


@pytest.mark.parametrize(
    ("model", "layout", "changes"),
    [
        ("hybrid", "pp=2,cp=2,tp=2,microbatch=6,loss_chunks=4,remat=full", {}),
        ("sparse", "fsdp=2,cp=2,tp=2,cp_kind=all_to_all,microbatch=6", {"lora": 2}),
        ("interleaved", "dp=2,cp=2,tp=2,ep=2,etp=2,zero=1,microbatch=3", {"lora": 2, "dispatch": "einsum"}),
    ],
)
@pytest.mark.slow
def test_a_newer_model_or_job_matches_one_device(model, layout, changes):
    job = job_of(model, **changes)
    expected = loss_and_gradients(replace(job, dispatch="gather"))
    chex.assert_trees_all_close(loss_and_gradients(job, layout), expected, rtol=1e-3, atol=5e-6)


def test_gathering_tokens_to_the_experts_gives_the_same_gradients():
    found = loss_and_gradients(
        job_of("windowed mixture", ep_kernel="all_gather"), "fsdp=2,tp=2,ep=2,etp=2,microbatch=6"
    )
    chex.assert_trees_all_close(found, loss_and_gradients(job_of("windowed mixture")), rtol=1e-3, atol=5e-6)


def test_adapters_act_as_their_product_added_to_the_frozen_matrices():
    params = params_of(LLAMA, 2)

    def textbook(params):
        layers = {name: dict(block) for name, block in params["layers"].items()}
        for block, name in (("attention", "qkv"), ("attention", "out"), ("mlp", "up"), ("mlp", "down")):
            own = layers[block][name]
            products = [own[f"shrink_{at}"] @ own[f"expand_{at}"] for at in range(len(own) // 2)]
            layers[block][name] = {"kernel": own["kernel"] + jax.numpy.concatenate(products, -1)}
        return plain_llama_loss(params | {"layers": layers}, sequences_of(job_of("llama")), LLAMA)

    loss, gradients = jax.jit(jax.value_and_grad(textbook), compiler_options=QUICK)(params)
    of_adapters = jax.tree.map_with_path(
        lambda path, x: x if path[-1].key[:6] in ("shrink", "expand") else None, gradients
    )
    found = loss_and_gradients(job_of("llama", lora=2), "pp=2,fsdp=2,tp=2,zero=2,microbatch=3")
    chex.assert_trees_all_close(found, (loss, of_adapters), rtol=1e-3, atol=5e-6)


def plain_llama_loss(params, sequences, model):
    """The textbook model, with nothing shared with ours but the parameters' shapes."""
    jnp, width = jax.numpy, model.head_dim

    def norm(x, scale):
        return x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-5) * scale

    def rope(x):
        turn = jnp.exp(1j * jnp.arange(x.shape[1])[:, None, None] / 10_000 ** (jnp.arange(0, width, 2) / width))
        turned = (x[..., : width // 2] + 1j * x[..., width // 2 :]) * turn
        return jnp.concatenate([turned.real, turned.imag], -1)

    def layer(x, w):
        heads = norm(x, w["attention_norm"]["before"]["scale"]) @ w["attention"]["qkv"]["kernel"]
        q, k, v = jnp.split(heads.reshape(*x.shape[:2], -1, width), [model.heads, model.heads + model.kv_heads], 2)
        out = jax.nn.dot_product_attention(rope(q), rope(k), v, is_causal=True)
        x += out.reshape(*x.shape[:2], -1) @ w["attention"]["out"]["kernel"]
        gate, value = jnp.split(norm(x, w["mlp_norm"]["before"]["scale"]) @ w["mlp"]["up"]["kernel"], 2, -1)
        return x + (jax.nn.silu(gate) * value) @ w["mlp"]["down"]["kernel"], None

    x, _ = jax.lax.scan(layer, params["embed"]["table"][0][sequences[:, :-1]], params["layers"])
    logits = norm(x, params["head"]["norm"]["scale"][0]) @ params["head"]["table"][0].T
    return -jnp.mean(jnp.take_along_axis(jax.nn.log_softmax(logits), sequences[:, 1:, None], -1))


def test_one_device_matches_a_textbook_llama():
    job = job_of("llama")
    textbook = jax.value_and_grad(lambda params: plain_llama_loss(params, sequences_of(job), LLAMA))
    expected = jax.jit(textbook, compiler_options=QUICK)(params_of(LLAMA))
    chex.assert_trees_all_close(loss_and_gradients(job), expected, rtol=1e-3, atol=5e-6)


def test_fp16_gradients_come_back_at_their_true_scale():
    found, expected = (loss_and_gradients(job_of("llama", precision=precision)) for precision in ("fp16", "fp32"))
    chex.assert_trees_all_close(found, expected, rtol=0.02, atol=2e-4)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("dp=2,fsdp=2,tp=2,zero=1", {"precision": "bf16"}),
        ("pp=2,tp=2", {"precision": "fp8"}),
        (
            "fsdp=2",
            {"precision": "bf16", "lora": 8, "frozen_dtype": "nf4", "optimizer": "lion", "master_dtype": "bf16"},
        ),
    ],
)
def test_the_loss_falls_and_the_state_is_donated(layout, changes):
    job = job_of("llama", batch=4, **changes)
    trainer = trainer_of(job, layout, learning_rate=0.02)
    state, batch = trainer.start(params_of(LLAMA, job.lora)), trainer.batch(sequences_of(job))
    step, first, losses = trainer.step.lower(state, batch).compile(QUICK), state, []
    for _ in range(25):
        state, loss = step(state, batch)
        losses.append(float(loss))
    assert losses[0] == pytest.approx(np.log(LLAMA.vocab), rel=0.1)
    assert losses[-1] < losses[0] * (0.85 if job.lora else 1 / 3)  # a frozen head with a small norm limits the logits
    assert all(array.is_deleted() for array in jax.tree.leaves(first.weights))


def test_a_mesh_of_another_size_is_refused():
    with pytest.raises(InputError, match="needs a mesh of 4 devices, and this one has 8"):
        Trainer(job_of("llama"), Layout.of("dp=4"), Mesh(np.array(jax.devices()), "all"))
