"""Programs as users write them, against counts worked out on paper."""

import jax
import jax.numpy as jnp
import pytest

from tests.sharding.hlo.programs import array, compiled_ledger, mesh_of, on

pytestmark = pytest.mark.compiler
MIB = 2**20


def unrolled_gradient(weights, x):
    def loss(weights, x):
        for up, down in weights:
            x = jax.checkpoint(lambda x, up, down: x + jax.nn.gelu(x @ up) @ down)(x, up, down)
        return (x**2).mean()

    return jax.grad(loss)(weights, x)


@pytest.mark.parametrize("layers", [4, 12])
def test_unrolled_layers_under_remat_hold_one_layers_activations_at_a_time(layers):
    # Each layer's input and one gradient of that size, and four wide arrays, as in the GPU compiler's memory analysis:
    # the activation, what goes into it, and the gradients of both.
    ledger = compiled_ledger(unrolled_gradient, [(array(64, 256), array(256, 64))] * layers, array(65536, 64))
    assert ledger.memory_bytes == pytest.approx(((layers + 1) * 16 + 4 * 64) * MIB, rel=0.02)


def test_unrolled_layers_under_fsdp_do_not_pile_up_whole_gradients():
    mesh = mesh_of(x=64)

    def loss(weights, x):
        for w in weights:
            x = jax.lax.with_sharding_constraint(jax.checkpoint(lambda x, w: jnp.tanh(x @ w))(x, w), on(mesh, "x"))
        return x.sum()

    whole, layers = array(2048, 2048, sharding=on(mesh, "x")), 16
    step = jax.jit(jax.grad(loss), out_shardings=on(mesh, "x"))
    ledger = compiled_ledger(step, [whole] * layers, array(64 * 4096, 2048, sharding=on(mesh, "x")))
    inputs, weight = layers * 32 * MIB, 16 * MIB
    assert inputs < ledger.memory_bytes < inputs + 3 * 32 * MIB + 4 * weight


@pytest.mark.parametrize("fn", [jax.lax.erfc, jax.lax.erf_inv, jnp.exp2, jnp.log2, jnp.sinh, jax.lax.digamma])
def test_an_elementwise_function_is_one_pass_however_xla_spells_it(fn):
    ledger = compiled_ledger(fn, array(512, 512))
    assert (len(ledger.kernels), ledger.hbm_bytes, ledger.unknown) == (1, 2 * MIB, ())


def test_a_cumulative_sum_adds_each_element_at_least_once():
    ledger = compiled_ledger(lambda x: jnp.cumsum(2 * x, 0), array(512, 512))
    assert 512**2 + 511 * 512 <= ledger.flops("other") <= 20 * 512**2
    assert (ledger.hbm_bytes, ledger.unknown) == (pytest.approx(2 * MIB, rel=0.01), ())


def test_a_loops_condition_runs_once_more_than_its_body():
    def until_small(x, w):
        return jax.lax.while_loop(lambda x: (x @ w).sum() > 0, lambda x: x - 1, x)

    mesh = mesh_of(x=4)
    ledger = compiled_ledger(until_small, array(4096, 256, sharding=on(mesh, "x")), array(256, 1024, sharding=on(mesh)))
    assert ledger.flops("matmul") == 2 * (2 * 1024 * 256 * 1024)  # the body counts once
    assert [(each.kind, each.count) for each in ledger.collectives] == [("all-reduce", 2)]
    assert ledger.memory_bytes == pytest.approx((1 + 1 + 1 + 4) * MIB, rel=0.01)  # x, w, the state and the product


@pytest.mark.parametrize(
    ("fn", "donated", "held", "moved"),
    [
        (lambda a, b: a @ b, 0, 3, 3 + 2),  # the product is written aside, and then copied
        (lambda a, b: a[::-1] + b, 0, 3, 3 + 2),
        (lambda a, b: a.T + b, 0, 3, 3 + 2),
        (lambda a, b: a + b.T, 0, 2, 3),  # only the donor has to be read in step
        (lambda a, b: (a.T, b), (), 4, 2 + 2),
        (lambda a, b: (a.T, b), (0, 1), 3, 2 + 2),
        (lambda a, b: (a, b), 1, 3, 2 + 2),  # JAX gives b's buffer to the first result
        (lambda a, b: (a, b), (0, 1), 2, 0),
    ],
)
def test_a_result_that_cannot_be_made_in_its_place_is_copied_there(fn, donated, held, moved):
    """In arrays held and moved. XLA's GPU compiler gives the same."""
    ledger = compiled_ledger(jax.jit(fn, donate_argnums=donated), array(512, 512), array(512, 512))
    assert (ledger.memory_bytes, ledger.hbm_bytes) == (held * MIB, moved * MIB)


def test_a_donor_that_is_read_after_its_heir_is_made_needs_room_for_both():
    def step(a, b):
        new = a + b
        return new, jnp.sum(new @ a)

    ledger = compiled_ledger(jax.jit(step, donate_argnums=0), array(512, 512), array(512, 512))
    assert ledger.memory_bytes == pytest.approx(4 * MIB, rel=0.001)  # a, b, the sum and the product
