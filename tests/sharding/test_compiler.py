"""The host route against an ordinary compile, and the real GPU compiler where it is installed."""

import re
from collections import Counter
from dataclasses import replace
from importlib import metadata

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import meshlens
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.sharding.compiler import cuda, private, xla
from meshlens.sharding.compiler.compiling import compile_step
from meshlens.sharding.compiler.lowering import lower
from meshlens.sharding.compiler.program import CompileError
from meshlens.sharding.hlo import parse_module, read_module

pytestmark = pytest.mark.compiler
needs_cuda = pytest.mark.skipif(not any(metadata.distributions(name="jax-cuda12-pjrt")), reason="needs meshlens[cuda]")

AUTO = (AxisType.Auto,) * 2


def step(weights, x):
    def loss(weights, x):
        def layer(x, w):
            return jax.lax.with_sharding_constraint(jnp.tanh(x @ w), P("data", "model")), None

        return jnp.sum(jax.lax.scan(layer, x, weights)[0].astype(jnp.float32))

    return jax.grad(loss, (0, 1))(weights, x)


def arguments(mesh):
    shapes = [((4, 1024, 1024), P(None, "data", "model")), ((8192, 1024), P("data", "model"))]
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec)) for shape, spec in shapes]


def abstract(data, model):
    return arguments(AbstractMesh((data, model), ("data", "model"), axis_types=AUTO))


def instructions(text):
    return Counter((each.opcode, str(each.shape)) for each in parse_module(text).instructions())


def test_the_host_route_gives_the_module_of_an_ordinary_compile(tmp_path):
    mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=AUTO)
    with jax.set_mesh(mesh):
        options = {"xla_dump_to": str(tmp_path), "xla_dump_hlo_pass_re": "spmd-partitioning"}
        jax.jit(step).lower(*arguments(mesh)).compile(options)
    ordinary = next(tmp_path.glob("*after_spmd-partitioning*.txt")).read_text()
    ours = compile_step(step, abstract(4, 2))
    assert ours.mesh == {"data": 4, "model": 2}
    assert instructions(ours.text) == instructions(ordinary)
    ledgers = [read_module(parse_module(text), mesh=ours.mesh).ledger for text in (ours.text, ordinary)]
    assert ledgers[0].sent_bytes() == ledgers[1].sent_bytes() != {}
    assert {each.dtype for each in ledgers[0].collectives} == {"bf16"}


def test_a_full_compile_stands_in_when_stopping_fails(monkeypatch):
    program = lower(step, abstract(4, 2))
    monkeypatch.setattr(xla, "worker_log", str)
    stopped = xla.partition(program).text
    monkeypatch.setattr(xla, "_STOP", xla._STOP.replace("@Eigh", "@Sharding"))  # the partitioner refuses this one
    with pytest.raises(CompileError):
        xla.dump(program, stop=True)
    full = xla.partition(program).text
    assert not instructions(full) - instructions(stopped) and "Eigh" not in stopped


def test_thousands_of_devices_need_only_one():
    compiled = compile_step(step, abstract(1024, 16))
    assert "num_partitions=16384" in compiled.text and "bf16[4,1,64]" in compiled.text


def test_one_device():
    compiled = compile_step(lambda a, b: a @ b, [jnp.ones((2, 73)), jnp.ones((73, 256))])
    assert compiled.mesh == {} and "Eigh" not in compiled.text
    assert read_module(parse_module(compiled.text)).ledger.flops("matmul") == 74_752


def test_each_compile_has_only_its_own_log():
    mesh = AbstractMesh((4, 2), ("x", "y"), axis_types=AUTO)
    x = jax.ShapeDtypeStruct((16, 16, 16), jnp.float32, sharding=NamedSharding(mesh, P("y", None, "x")))
    assert "Involuntary" in compile_step(lambda x: jax.lax.with_sharding_constraint(x, P(None, ("x", "y"))), [x]).log
    assert "Involuntary" not in compile_step(jnp.sin, [x]).log


def test_a_wrong_compiler_or_option_is_named():
    with pytest.raises(InputError, match="Did you mean 'cuda'"):
        compile_step(step, abstract(4, 2), compiler="cudda")
    with pytest.raises(CompileError, match="xla_no_such_thing"):
        compile_step(step, abstract(4, 2), options={"xla_no_such_thing": 1})


def test_without_the_extra_the_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda name: [])
    with pytest.raises(InputError, match=re.escape("pip install 'meshlens[cuda]'")):
        compile_step(step, abstract(4, 2), compiler="cuda")


def test_a_chip_that_the_cuda_route_cannot_compile_for():
    with pytest.raises(InputError, match="for NVIDIA's GPUs, not for the TPU v5p"):
        compile_step(step, abstract(4, 2), compiler="cuda", gpu=load_cluster("tpu-v5p").gpu)
    with pytest.raises(InputError, match=r"8\.0 or later, not 7\.0"):
        cuda.target_config(replace(load_cluster("h100").gpu, compute_capability="7.0"))


@needs_cuda
@pytest.mark.parametrize("cluster", ["a100-80", "rtx4090", "h100", "b200"])
def test_the_gpu_compiler_agrees_with_the_host_route(cluster):
    args = abstract(8, 2)
    real, modelled = (meshlens.analyze(step, *args, cluster=cluster, compiler=name).ledger for name in ("cuda", "host"))
    assert real.source == "cuda" and real.scheduled and any(each.region for each in real.collectives)
    assert real.flops("matmul") == modelled.flops("matmul") == 4 * 6 * 8192 * 1024 * 1024 / 16
    assert real.sent_bytes() == pytest.approx(modelled.sent_bytes(), rel=0.05)
    assert real.memory["arguments"] == 2 * (4 * 1024 + 8192) * 1024 / 16


@needs_cuda
def test_a_kernel_whose_library_is_missing_is_unknown_to_the_gpu_compiler():
    x = jax.ShapeDtypeStruct((128, 64), jnp.bfloat16)
    (unknown,) = meshlens.analyze(jax.ffi.ffi_call("my_kernel", x), x, compiler="cuda").ledger.unknown
    assert unknown.name == "my_kernel"


def test_the_host_route_says_that_it_ignores_gpu_options():
    tuned = jax.jit(jnp.sin, compiler_options={"xla_gpu_enable_latency_hiding_scheduler": True})
    (note,) = meshlens.analyze(tuned, *abstract(4, 2)[1:], compiler="host").ledger.notes
    assert "does not apply" in note and "xla_gpu_enable_latency_hiding_scheduler" in note


@pytest.mark.parametrize("name", private.PLACES)
def test_this_jax_has_each_private_name(name):
    assert getattr(private, name) is not None


def test_a_private_name_that_has_moved_gets_one_message(monkeypatch):
    monkeypatch.setitem(private.PLACES, "needs_devices", "dispatch:gone")
    with pytest.raises(InputError, match=r"needs dispatch:gone, which JAX [\d.]+ has moved"):
        lower(step, abstract(4, 2))
