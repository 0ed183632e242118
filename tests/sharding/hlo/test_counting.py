"""FLOPs, HBM bytes and memory of programs that JAX compiles."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from meshlens.sharding.compiler.compiling import compile_step
from meshlens.sharding.hlo import parse_module, read_module
from meshlens.sharding.hlo.reading import Habits
from tests.sharding.hlo.programs import array, compiled_ledger, compiled_reading, mesh_of, on

pytestmark = pytest.mark.compiler
MIB = 2**20


def layers(x, weights):
    return lax.scan(lambda x, w: (x @ w, None), x, weights)[0]


def test_a_scan_counts_every_iteration():
    assert compiled_ledger(layers, array(64, 128), array(24, 128, 128)).flops("matmul") == 50_331_648


def test_nested_loops_multiply():
    def repeated(x, weights):
        return lax.fori_loop(2, 7, lambda _, x: layers(x, weights), x)

    assert compiled_ledger(repeated, array(64, 128), array(24, 128, 128)).flops("matmul") == 5 * 50_331_648


def test_a_loop_until_convergence_is_unknown():
    (loop,) = compiled_ledger(lambda x: lax.while_loop(lambda x: x.sum() > 1, lambda x: x @ x, x), array(8, 8)).unknown
    assert (loop.kind, loop.where.rpartition(":")[0]) == ("loop", __file__)


def test_a_conditional_counts_as_its_costliest_branch():
    ledger = compiled_ledger(lambda x: lax.cond(x[0, 0] > 0, lambda: x @ x @ x, lambda: x @ x), array(8, 8))
    assert ledger.flops("matmul") == 2 * 2 * 8**3
    assert "costliest branch" in ledger.notes[0]


def test_a_foreign_kernel_is_unknown():
    ledger = compiled_ledger(lambda x: jax.ffi.ffi_call("my_kernel", array(8))(x), array(8))
    assert [(each.kind, each.name) for each in ledger.unknown] == [("kernel", "my_kernel")]


def test_flops_count_inside_a_fusion_and_bytes_at_its_edge():
    def add_often(a, b):
        for _ in range(100):
            a = a + b
        return a

    ledger = compiled_ledger(add_often, array(1000, 1000), array(1000, 1000))
    assert (ledger.flops("other"), ledger.hbm_bytes, ledger.memory_bytes) == (1e8, 12e6, 12e6)


def test_flops_are_per_gpu():
    mesh = mesh_of(x=4)
    ledger = compiled_ledger(jnp.dot, array(1024, 512, sharding=on(mesh, "x")), array(512, 256, sharding=on(mesh)))
    assert (ledger.flops("matmul"), ledger.collectives) == (67_108_864, ())
    assert ledger.kernels[0].shape == (1, 256, 256, 512)


@pytest.mark.parametrize(("donated", "peak"), [((), 12 * MIB), ((0,), 8 * MIB)])
def test_donation(donated, peak):
    add = jax.jit(lambda a, b: a + b, donate_argnums=donated)
    assert compiled_ledger(add, array(1024, 1024), array(1024, 1024)).memory_bytes == peak


def test_adam_is_one_pass_over_its_state():
    def adam(weight, mean, square, gradient):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        return weight - 1e-3 * mean / (jnp.sqrt(square) + 1e-8), mean, square

    ledger = compiled_ledger(jax.jit(adam, donate_argnums=(0, 1, 2)), *[array(512, 512)] * 4)
    assert (len(ledger.kernels), ledger.hbm_bytes, ledger.memory_bytes) == (1, 7 * MIB, 4 * MIB)


def test_a_lookup_reads_only_its_rows():
    ledger = compiled_ledger(lambda table, ids: table[ids], array(50_000, 256), array(100, dtype=jnp.int32))
    assert ledger.hbm_bytes == pytest.approx(2 * 100 * 1024, rel=0.02)


def test_a_scan_writes_each_row_of_its_stack_in_place():
    ledger = compiled_ledger(lambda x: lax.scan(lambda x, _: (jnp.sin(x), x), x, length=100)[1], array(512, 512))
    assert ledger.memory_bytes == pytest.approx(102 * MIB, abs=1.1 * MIB)
    assert ledger.hbm_bytes <= 5.1 * 100 * MIB  # the stack is zeroed, and each step reads and writes two rows at most


def test_the_peak_holds_what_the_backward_pass_needs():
    def loss(weights, x):
        return lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, weights)[0].sum()

    reading = compiled_reading(jax.grad(loss), array(32, 64, 64), array(4096, 64))
    saved = reading.peak[0]
    assert (saved.shape.dims, saved.part, saved.phase) == ((32, 4096, 64), "temporaries", "forward")
    assert {buffer.parameter for buffer in reading.peak} == {None, 0, 1}
    assert 33 * MIB < sum(buffer.bytes for buffer in reading.peak) == reading.ledger.memory_bytes < 39 * MIB


def test_phases():
    def step(w, x):
        gradient = jax.grad(lambda w: jnp.sin(jax.checkpoint(lambda w: jnp.tanh(x @ w))(w)).sum())(w)
        return w - gradient @ gradient

    kernels = compiled_ledger(step, array(8, 8), array(4, 8)).kernels
    assert [each.phase for each in kernels if each.kind == "matmul"] == [
        "forward",
        "recompute",
        "backward",
        "optimizer",
    ]


@pytest.mark.parametrize(("nvidia", "copies"), [(True, 8), (False, 1)])
def test_a_ragged_dot_does_each_rows_work_once_or_once_for_every_group(nvidia, copies):
    def loss(x, w, sizes):
        return jnp.sin(lax.ragged_dot(x, w, sizes)).sum()

    text = compile_step(jax.grad(loss, (0, 1)), [array(64, 32), array(8, 32, 16), array(8, dtype=jnp.int32)]).text
    matmuls = [
        each
        for each in read_module(parse_module(text), habits=Habits("cuda" if nvidia else "tpu")).ledger.kernels
        if each.kind == "matmul"
    ]
    expected = (copies * 2 * 64 * 32 * 16, 1 / copies, not nvidia)
    assert [(each.flops, each.useful, each.grouped) for each in matmuls] == [expected] * 3


def test_fft():
    assert compiled_ledger(jnp.fft.fft, array(16, 256, dtype=jnp.complex64)).flops("other") == 16 * 5 * 256 * 8


def test_marked_attention_is_one_kernel_with_no_scores_in_memory():
    def attend(q, k, v):
        with jax.named_scope("fused_attention[keep=0.5]"):

            def block(q):
                return jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k)), v)

            return lax.map(block, q.reshape(4, 8, 256, 64).swapaxes(0, 1)).swapaxes(0, 1).reshape(q.shape)

    ledger = compiled_ledger(attend, *[array(4, 2048, 64, dtype=jnp.bfloat16)] * 3)
    (kernel,) = ledger.kernels
    assert (kernel.kind, kernel.dtype, kernel.shape) == ("attention", "bf16", (4, 2048, 2048, 64))
    assert kernel.flops == 4 * 4 * 2048**2 * 64 / 2
    assert kernel.bytes == ledger.memory_bytes == 4 * MIB


def test_the_cpu_compilers_final_program_comes_with_a_warning():
    text = jax.jit(lambda x: jnp.sin(x @ x)).lower(array(64, 64, dtype=jnp.bfloat16)).compile().as_text()
    ledger = read_module(parse_module(text)).ledger
    assert ledger.flops("matmul") == 2 * 64**3
    assert "CPU compiler's final program" in ledger.notes[0]


def test_offloaded_activations_leave_the_gpu():
    def layer(x, w):
        return jnp.sin(checkpoint_name(x @ w, "product")), None

    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["product"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    def loss(weights, x):
        return lax.scan(jax.checkpoint(layer, policy=policy), x, weights)[0].sum()

    ledger = compiled_ledger(jax.grad(loss), array(32, 64, 64), array(8192, 64, sharding=on(mesh_of(x=2), "x")))
    assert [(each.bytes, each.count) for each in ledger.transfers] == [(MIB, 32)] * 2
    assert ledger.host_bytes == pytest.approx(32 * MIB, abs=2 * MIB)
    assert 32 * MIB < ledger.memory_bytes < 40 * MIB  # each layer's input stays


def xla_and_our_flops(fn, *args):
    lowered = jax.jit(fn).lower(*args)
    ours = read_module(parse_module(lowered.as_text(dialect="hlo"))).ledger
    return lowered.cost_analysis()["flops"], ours.flops("matmul")


@settings(max_examples=15)
@given(st.permutations("bmnk"), st.permutations("bjnk"), st.lists(st.integers(2, 9), min_size=5, max_size=5))
def test_matmul_flops_agree_with_xla(left, right, sizes):
    size = dict(zip("bmnkj", sizes, strict=True))
    formula = f"{''.join(left)},{''.join(right)}->bmj"
    shapes = [array(*(size[axis] for axis in axes)) for axes in (left, right)]
    theirs, ours = xla_and_our_flops(lambda a, b: jnp.einsum(formula, a, b), *shapes)
    assert ours == theirs


@settings(max_examples=15)
@given(st.sampled_from(["SAME", "VALID"]), st.integers(1, 3), st.integers(1, 2), st.sampled_from([1, 2, 4]))
def test_convolutions_and_their_gradients_agree_with_xla(padding, stride, dilation, groups):
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (stride, 1), padding, None, (dilation, 1), feature_group_count=groups)

    def with_gradients(x, w):
        y, pull_back = jax.vjp(convolve, x, w)
        return pull_back(y)

    theirs, ours = xla_and_our_flops(with_gradients, array(2, 4, 11, 7), array(8, 4 // groups, 3, 2))
    assert ours == theirs
