"""The reader's models of fusion, overlap and lifetimes, held to XLA's real GPU compiler."""

from collections import Counter
from dataclasses import replace
from importlib import metadata

import jax
import jax.numpy as jnp
import pytest

from benchmarks.host_vs_cuda import compiled_report, gaps
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import load_model
from meshlens.sharding.compiler.compiling import compile_step
from meshlens.sharding.hlo import parse_module, read_module
from tests.sharding.hlo.programs import array, mesh_of, on

pytestmark = [
    pytest.mark.compiler,
    pytest.mark.skipif(not any(metadata.distributions(name="jax-cuda12-pjrt")), reason="needs meshlens[cuda]"),
]


@pytest.mark.parametrize(
    ("batch", "seq_len", "written"),
    [(16, 4096, "dp=2,fsdp=2,tp=2,microbatch=2,remat=full"), (4, 16384, "fsdp=4,cp=2,remat=qkv+attn+out")],
)
@pytest.mark.slow
def test_the_host_route_agrees_on_the_built_in_step(batch, seq_len, written):
    job, layout = Job(replace(load_model("llama3-8b"), layers=8), batch, seq_len), Layout.of(written)
    host, cuda = (compiled_report(job, layout, compiler) for compiler in ("host", "cuda"))
    # The host route keeps room for a layer's gradients in flight, which XLA needs only when it pipelines them.
    assert set(gaps(host, cuda).misses()) <= {"memory"} and -0.1 < gaps(host, cuda).memory < 0.16
    # The GPU compiler makes loops and fusions of the attention, which is still priced as one kernel.
    assert cuda.ledger.flops("attention") == pytest.approx(host.ledger.flops("attention"))
    assert cuda.ledger.scheduled


def test_fusion_and_lifetimes_agree_on_a_plain_program():
    def loss(weights, x):
        for up, down in weights:
            normed = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True))
            x = x + jax.nn.silu(normed @ up) @ down
        return jnp.mean(x * x)

    def array(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    args = ([(array(1024, 4096), array(4096, 1024))] * 3, array(16384, 1024))
    compiled = [compile_step(jax.grad(loss), args, compiler=compiler) for compiler in ("host", "cuda")]
    host, cuda = (read_module(parse_module(each.text)).ledger for each in compiled)
    assert host.flops("matmul") == cuda.flops("matmul")
    assert host.hbm_bytes == pytest.approx(cuda.hbm_bytes, rel=0.15)
    assert host.memory_bytes == pytest.approx(sum(compiled[1].memory), rel=0.15)
    # XLA also has to pack the live buffers into one heap, which leaves gaps.
    assert 0.85 < cuda.memory_bytes / sum(compiled[1].memory) <= 1


def test_reduce_scatters_that_xla_moves_to_the_next_iteration_keep_their_lines(monkeypatch):
    pipelined = "--xla_gpu_enable_pipelined_reduce_scatter --xla_gpu_pipeline_reduce_scatter=on"  # by XLA's version
    monkeypatch.setenv("XLA_FLAGS", f"{pipelined} --xla_gpu_reduce_scatter_combine_threshold_bytes=1")
    mesh = mesh_of(x=8)

    def layer(x, pair):
        hidden = jax.lax.with_sharding_constraint(x @ pair[0], on(mesh, "x"))
        return jax.lax.with_sharding_constraint(hidden @ pair[1], on(mesh, "x")), None

    stack = array(4, 4096, 4096, dtype=jnp.bfloat16, sharding=on(mesh, None, "x"))
    gradient = jax.grad(lambda weights, x: jax.lax.scan(layer, x, weights)[0].sum())
    step = jax.jit(gradient, out_shardings=stack.sharding)
    args = (stack, stack), array(65536, 4096, dtype=jnp.bfloat16, sharding=on(mesh, "x"))
    runs = Counter()
    compiled = compile_step(step, args, compiler="cuda")
    assert "".join(compiled.notes).count("xla_gpu") <= 1
    for each in read_module(parse_module(compiled.text)).ledger.collectives:
        runs[each.where, each.phase] += each.count * (each.kind == "reduce-scatter")
    first = layer.__code__.co_firstlineno
    assert +runs == {(f"{__file__}:{first + offset}", "backward"): 4 for offset in (1, 2)}
