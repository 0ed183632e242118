"""What a user's environment and XLA's habits do to a program, on the host compiler and against the cuda compiler."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P

import meshlens
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.sharding.compiler import cuda, flags
from meshlens.sharding.compiler.compiling import target_of
from tests.sharding.hlo.programs import array, mesh_of, on

pytestmark = pytest.mark.compiler
needs_cuda = pytest.mark.skipif(not any(cuda.metadata.distributions(name="jax-cuda12-pjrt")), reason="needs the plugin")
BOTH = ["host", pytest.param("cuda", marks=needs_cuda)]


def bf16(*shape, **settings):
    return array(*shape, dtype=jnp.bfloat16, **settings)


@needs_cuda
def test_auto_is_cuda_for_nvidia_and_host_for_the_rest(monkeypatch):
    monkeypatch.delenv("MESHLENS_COMPILER")
    assert meshlens.analyze(jnp.sin, array(8)).ledger.source == "cuda"
    assert [target_of("auto", load_cluster(name).gpu) for name in ("tpu-v5p", "mi300x")] == [None, None]
    monkeypatch.setattr(cuda.metadata, "distributions", lambda name: [])
    assert meshlens.analyze(jnp.sin, array(8)).ledger.source == "host"


@needs_cuda
def test_auto_falls_back_to_the_host_with_a_note(monkeypatch):
    monkeypatch.delenv("MESHLENS_COMPILER")
    monkeypatch.setattr(cuda, "target_config", lambda gpu: "no GPU")
    ledger = meshlens.analyze(jnp.sin, array(8)).ledger
    assert ledger.source == "host" and ledger.notes[0].endswith("This price is the host compiler's.")


@needs_cuda
def test_xla_flags_reach_the_compiler_and_one_that_it_lacks_is_named(monkeypatch, tmp_path):
    def gathers():
        weights = [bf16(256, 256, sharding=on(mesh_of(x=8), "x"))] * 4
        whole = jax.jit(lambda weights: [w * 2 for w in weights], out_shardings=on(mesh_of(x=8)))
        return meshlens.analyze(whole, weights, compiler="cuda").ledger

    assert len(gathers().collectives) == 1
    monkeypatch.setenv(
        "XLA_FLAGS", f"--xla_gpu_all_gather_combine_threshold_bytes=1 --xla_gone --xla_dump_to={tmp_path}"
    )
    apart = gathers()
    assert len(apart.collectives) == 4 and "xla_gone" in apart.notes[0] and not any(tmp_path.iterdir())


@given(st.dictionaries(st.from_regex(r"xla_gpu_[a-c]{1,5}", fullmatch=True), st.booleans() | st.integers(-9, 2**40)))
def test_flags_are_read_as_they_are_written(options):
    text = "  ".join(f"--{name}={str(value).lower()}" for name, value in options.items())
    assert flags.run_options({"XLA_FLAGS": text + " --xla_force_host_platform_device_count=8"}, {}) == options


@pytest.mark.parametrize(
    ("environment", "version", "fraction"),
    [
        ({}, (0, 10, 2), 0.75),
        ({}, (0, 12, 1), None),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, (0, 12, 1), 0.5),
        ({"XLA_CLIENT_MEM_FRACTION": "0.9", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}, (0, 10, 2), None),
    ],
)
def test_the_allocators_limit_follows_jaxlib(environment, version, fraction):
    assert flags.memory_fraction(environment, version) == fraction


def test_the_allocators_limit_decides_the_fit(monkeypatch):
    def fits(fraction, cluster="h100"):
        monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", fraction)
        return meshlens.analyze(jnp.sum, array(50_000, 250_000), cluster=cluster).fits  # 50 GB

    assert fits("0.9") and not fits("0.5") and fits("0.5", "tpu-v5p")
    with pytest.raises(InputError, match="XLA_CLIENT_MEM_FRACTION is 'most'"):
        fits("most")


def test_custom_partitioning_inside_a_primitive_is_split_for_each_call():
    def partition(mesh, operands, result):
        sharding = operands[0].sharding
        return mesh, lambda x: lax.pmax(x, sharding.spec[0]), sharding, (sharding,)

    inner = custom_partitioning(lambda x: x)
    inner.def_partition(partition, sharding_rule="i j -> i j")
    outer = Primitive("outer")
    outer.def_abstract_eval(lambda x: x)
    mlir.register_lowering(outer, mlir.lower_fun(inner, multiple_results=False))
    mesh = mesh_of(x=2, y=4)
    arrays = [array(64, 64, sharding=on(mesh, axis)) for axis in "xy"]
    ledger = meshlens.analyze(lambda a, b: (outer.bind(a), outer.bind(b)), *arrays).ledger
    assert {(entry.axes, entry.bytes) for entry in ledger.collectives} == {(("x",), 8192), (("y",), 4096)}
    partly = jax.shard_map(outer.bind, mesh=mesh, in_specs=P(None, "x"), out_specs=P(None, "x"), axis_names={"x"})
    ledger = meshlens.analyze(partly, array(64, 64, sharding=on(mesh, "y", "x"))).ledger
    assert [(entry.axes, entry.bytes) for entry in ledger.collectives] == [(("y",), 2048)]


@pytest.mark.parametrize("compiler", BOTH)
def test_a_block_scaled_matmul_runs_on_its_narrow_operands(compiler):
    configs = [jax.nn.get_scaled_dot_general_config("mxfp8")] * 3

    def product(a, b):
        return jax.nn.scaled_dot_general(a, b, (((2,), (2,)), ((0,), (0,))), jnp.bfloat16, configs)

    ledger = meshlens.analyze(product, bf16(2, 512, 1024), bf16(2, 256, 1024), cluster="b200", compiler=compiler).ledger
    assert [(k.dtype, k.shape) for k in ledger.kernels if k.kind == "matmul"] == [("f8e4m3fn", (2, 512, 256, 1024))]


@pytest.mark.parametrize(("cluster", "compiler"), [("tpu-v5e", "host"), pytest.param("h100", "cuda", marks=needs_cuda)])
def test_int8_weights_are_widened_inside_the_matmul(cluster, compiler):
    def moved(**options):
        arrays = bf16(8, 4096), array(4096, 4096, dtype=jnp.int8), bf16(4096)
        settings = {"cluster": cluster, "compiler": compiler, "compiler_options": options}
        return meshlens.analyze(lambda x, w, scale: x @ (w * scale), *arrays, **settings).ledger.hbm_bytes

    assert moved() == pytest.approx(4096 * 4096, rel=0.02)
    if compiler == "cuda":  # cuBLAS reads a widened copy
        assert moved(xla_gpu_enable_triton_gemm=False) == pytest.approx(5 * 4096 * 4096, rel=0.02)


@pytest.mark.parametrize("compiler", BOTH)
def test_dequantized_fp8_operands_are_gathered_and_multiplied_as_fp8(compiler):
    def product(x, w, scale):
        x, w = (narrow.astype(scale.dtype) * jnp.broadcast_to(scale, narrow.shape) for narrow in (x, w))  # as Flax does
        return lax.with_sharding_constraint(x @ w, P("x"))

    rows = on(mesh_of(x=8), "x")
    x, w = (array(*shape, dtype=jnp.float8_e4m3fn, sharding=rows) for shape in ((65536, 1024), (1024, 2048)))
    ledger = meshlens.analyze(product, x, w, bf16(1), compiler=compiler).ledger
    assert [kernel.dtype for kernel in ledger.kernels if kernel.kind == "matmul"] == ["f8e4m3fn"]
    assert [entry.bytes for entry in ledger.collectives] == [1024 * 2048]


def test_a_tpu_stores_no_one_hot_matrix():
    def embed(tokens, table):
        return jax.nn.one_hot(tokens, len(table), dtype=table.dtype) @ table

    arrays, one_hot_bytes = (array(8192, dtype=jnp.int32), bf16(65536, 128)), 8192 * 65536 * 2
    assert meshlens.analyze(embed, *arrays, cluster="tpu-v6e").memory_bytes < one_hot_bytes / 10
    assert meshlens.analyze(embed, *arrays, cluster="h100").memory_bytes > one_hot_bytes


def test_a_tpu_recomputes_idle_activations_to_fit_and_pays_for_it():
    def loss(weights, x):
        for up, down in weights:
            x = x + jax.nn.gelu(x @ up) @ down
        return x.astype(jnp.float32).sum()

    arrays = [(bf16(1024, 16384), bf16(16384, 1024))] * 12, bf16(32768, 1024)
    roomy, short = (meshlens.analyze(jax.grad(loss), *arrays, cluster=name) for name in ("tpu-v5p", "tpu-v5e"))
    assert roomy.memory_bytes > 12 * 2 * 32768 * 16384 * 2 > short.memory_bytes and short.fits
    assert short.ledger.hbm_bytes > roomy.ledger.hbm_bytes and "rematerialization" in short.notes[0]


def test_rows_from_a_ragged_all_to_all_count_as_many_as_were_sent():
    mesh = mesh_of(experts=4)

    @jax.shard_map(mesh=mesh, in_specs=P("experts"), out_specs=P("experts"), check_vma=False)
    def experts(rows, weights, sizes):
        room = jnp.zeros((4 * len(rows), 256), rows.dtype)
        return lax.ragged_dot(lax.ragged_all_to_all(rows, room, *[sizes] * 4, axis_name="experts"), weights, sizes)

    split = on(mesh, "experts")
    arrays = (
        bf16(4096, 256, sharding=split),
        bf16(16, 256, 512, sharding=split),
        array(16, dtype=jnp.int32, sharding=split),
    )
    assert meshlens.analyze(experts, *arrays, cluster="tpu-v6e").flops["matmul"] == 2 * 1024 * 256 * 512


def recurrent(w, xs):
    return jax.grad(lambda w: lax.scan(lambda h, x: (jnp.tanh((h + x) @ w), None), xs[0], xs)[0].sum())(w)


def associative_scan(x, decay):
    def combine(left, right):
        return left[0] * right[0], right[0] * left[1] + right[1]

    def loss(x):
        return jnp.square(
            lax.associative_scan(combine, (jnp.exp(x[..., None] * decay), x[..., None] + decay), axis=1)[1]
        ).sum()

    return jax.grad(loss)(x)


def convolutions(kernels, x):
    def loss(kernels, x):
        for kernel in kernels:
            x = jax.nn.relu(
                lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            )
        return x.astype(jnp.float32).sum()

    return jax.grad(loss)(kernels, x)


def dropout(x, seed):
    return jnp.where(jax.random.bernoulli(jax.random.key(seed, impl="rbg"), 0.9, x.shape), x, 0)


@pytest.mark.slow
@needs_cuda
@pytest.mark.parametrize("step", [recurrent, associative_scan, convolutions, dropout])
def test_the_host_compiler_follows_the_cuda_compiler(step):
    def rows(*shape, at=0, dtype=jnp.bfloat16):
        return array(*shape, dtype=dtype, sharding=on(mesh_of(x=8), *[None] * at, "x"))

    whole = on(mesh_of(x=8))
    args = {
        recurrent: (array(4096, 4096, sharding=whole), rows(64, 1024, 4096, at=1, dtype=jnp.float32)),
        associative_scan: (rows(64, 512, 2048, dtype=jnp.float32), array(2048, 16, sharding=whole)),
        convolutions: ([bf16(3, 3, 128, 128, sharding=whole)] * 3, rows(512, 128, 128, 128)),
        dropout: (rows(512, 4096, 4096), array(dtype=jnp.uint32, sharding=whole)),
    }[step]
    host, real = (meshlens.analyze(step, *args, compiler=compiler) for compiler in ("host", "cuda"))
    if step is not dropout:  # whose arithmetic the host route does not count
        assert host.step_time_s == pytest.approx(real.step_time_s, rel=0.35)
    assert host.memory_bytes == pytest.approx(real.memory_bytes, rel=0.6)
    assert host.ledger.sent_bytes() == pytest.approx(real.ledger.sent_bytes())
    assert host.ledger.memory_error > real.ledger.memory_error == 0


@pytest.mark.parametrize("compiler", BOTH)
def test_work_on_the_host_makes_a_lower_bound(compiler):
    from jax.experimental.compute_on import compute_on

    if jax.__version_info__ < (0, 11):
        double = compute_on("device_host")(jax.jit(lambda x: 2 * x))
    else:
        double = compute_on(lambda x: 2 * x, compute_type="device_host", out_memory_spaces=jax.memory.Space.Host)

    def step(x):
        return jnp.cos(
            jax.device_put(double(jax.device_put(jnp.sin(x), jax.memory.Space.Host)), jax.memory.Space.Device)
        )

    ledger = meshlens.analyze(step, array(1024, 1024, sharding=on(mesh_of(x=1))), compiler=compiler).ledger
    assert [unknown.name for unknown in ledger.unknown] == ["a computation on the host"]
    assert sum(transfer.bytes for transfer in ledger.transfers) == 2 * 4 * 1024 * 1024
