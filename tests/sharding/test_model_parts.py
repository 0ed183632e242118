"""The model's parts, each against a plain statement of what it computes."""

import csv
import statistics
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh

from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import PRESETS, Model, load_model
from meshlens.sharding.model import Placement, count_params
from meshlens.sharding.model.context import attend, in_order, in_ranks_order
from meshlens.sharding.model.decoder import window_of
from meshlens.sharding.model.experts import Mixture, route
from meshlens.sharding.model.kernels import Mask, best_keys
from meshlens.sharding.model.linear_attention import delta_rule
from meshlens.sharding.model.parts import Maker, matmul
from meshlens.sharding.model.placement import positions
from meshlens.sharding.model.quantize import NF4, decode, encode

TOY = Model(layers=1, d_model=8, d_ff=8, heads=4, kv_heads=2, head_dim=4, vocab=8)
QUICK = {"xla_backend_optimization_level": 0}


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


def one_device(model, precision="fp32", **job):
    return Placement(Job(model, 1, 12, precision, **job), Layout(), Mesh(np.array(jax.devices()[:1]), "all"))


@pytest.mark.parametrize(("folder", "readable"), [("configs", 16), ("configs/newer", 9)])
def test_the_flax_model_has_the_published_parameter_counts(shared, folder, readable):
    with (shared / folder / "manifest.csv").open() as manifest:
        rows = [row for row in csv.DictReader(manifest) if "NOT " not in row["notes"]]
    counts = {row["file"]: count_params(load_model(str(shared / folder / row["file"]))) for row in rows}
    assert len(rows) >= readable
    assert counts == {row["file"]: int(row["params"]) for row in rows}


@pytest.mark.parametrize("name", PRESETS)
def test_the_flax_model_has_the_formulas_parameter_count(name):
    assert count_params(load_model(name)) == load_model(name).params


@pytest.mark.compiler
@pytest.mark.parametrize("attention", ["flash", "naive"])
def test_attention_with_a_window_and_sinks_is_a_masked_softmax(attention):
    place, window = one_device(TOY, attention=attention), 5
    *inputs, weights = normal((2, 12, 4, 6), (2, 12, 2, 6), (2, 12, 2, 3), (4,), (2, 12, 4, 3))

    def ours(*inputs):
        return attend(*(x[None, None] for x in inputs), jnp.array([window]), place)[0, 0]

    def plain(q, k, v, sinks):
        scores = jnp.einsum("bshd,bthd->bsht", q, k.repeat(2, 2)) / 6**0.5
        visible = np.tri(12, dtype=bool) & ~np.tri(12, k=-window, dtype=bool)
        scores = jnp.where(visible[:, None], scores, -jnp.inf)
        probs = jax.nn.softmax(jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None], (2, 12, 4, 1))], -1))
        return jnp.einsum("bsht,bthd->bshd", probs[..., :-1], v.repeat(2, 2))

    def both_ways(fn):
        out, pull_back = jax.vjp(fn, *inputs)
        return out, pull_back(weights)

    chex.assert_trees_all_close(
        *jax.jit(lambda: (both_ways(ours), both_ways(plain)), compiler_options=QUICK)(), atol=1e-5
    )


@given(st.integers(1, 16), st.integers(1, 8))
def test_zigzag_gives_every_rank_the_same_causal_work(ranks, piece):
    seq_len = 2 * ranks * piece
    held = positions(np.arange(seq_len), seq_len, ranks).reshape(ranks, -1)
    assert sorted(held.ravel()) == list(range(seq_len))
    assert len(set((held + 1).sum(1))) == 1  # the query at position p sees p + 1 keys


@pytest.mark.parametrize(
    ("layers", "windowed", "pattern"), [(4, 2, "wfwf"), (6, 5, "wwwwwf"), (3, 0, "fff"), (2, 2, "ww")]
)
def test_windowed_layers_follow_the_published_patterns(layers, windowed, pattern):
    model = replace(TOY, layers=layers, window=3, window_layers=windowed)
    assert list(window_of(np.arange(layers), model, 12)) == [{"w": 3, "f": 12}[kind] for kind in pattern]


jitted_route = jax.jit(route, static_argnums=(1, 2), compiler_options=QUICK)


@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1), st.sampled_from([2, 6]), st.floats(0, 3))
def test_each_expert_seats_the_first_tokens_that_choose_it(seed, capacity, skew):
    logits = np.random.default_rng(seed).standard_normal((10, 4)) + skew * np.arange(4)
    routes = jax.device_get(jitted_route(logits, 2, capacity))
    assert (routes.experts == np.argsort(-logits)[:, :2]).all()
    for expert in range(4):
        tokens, choices = np.nonzero(routes.experts == expert)
        assert list(routes.tokens[expert]) == [*tokens, *[10] * capacity][:capacity]
        slots = [expert * capacity + turn if turn < capacity else 4 * capacity for turn in range(len(tokens))]
        assert list(routes.slots[tokens, choices]) == slots


@pytest.mark.compiler
def test_a_mixture_is_the_gated_sum_of_the_chosen_experts():
    model = replace(TOY, experts=4, top_k=2, d_ff_expert=6)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Mixture(Maker(nnx.Rngs(0)), model)))
    shapes, tree = jax.tree.flatten(nnx.to_pure_dict(shapes))
    x, *leaves = normal((12, 8), *(leaf.shape[1:] for leaf in shapes))
    params, place = tree.unflatten(leaves), one_device(model, capacity_factor=2)

    def ours(params, x):
        params, x = jax.tree.map(lambda array: array[None, None], (params, x))
        return jnp.sum(jnp.sin(nnx.merge(graph, params)(x, place)))

    def every_expert(params, x):
        gates = jax.nn.softmax(x @ params["router"]["kernel"])
        gates = jnp.where(gates >= jnp.sort(gates)[:, -2:-1], gates, 0)
        gate, value = jnp.split(x @ params["expert_up"]["kernel"], 2, -1)
        outputs = (jax.nn.silu(gate) * value) @ params["expert_down"]["kernel"]
        return jnp.sum(jnp.sin(jnp.einsum("te,etd->td", gates, outputs)))

    both = jax.jit(
        lambda: [jax.value_and_grad(fn, (0, 1))(params, x) for fn in (ours, every_expert)], compiler_options=QUICK
    )
    chex.assert_trees_all_close(*both(), rtol=1e-3, atol=1e-3)


@pytest.mark.compiler
@pytest.mark.parametrize(("precision", "least", "most"), [("fp8", 0.01, 0.1), ("int8", 0.005, 0.02)])
def test_quantized_products_are_scaled_into_range_and_rounded(precision, least, most):
    x, w, dy = normal((32, 64), (64, 16), (32, 16))
    x, dy = 1e4 * x, 1e-8 * dy  # past the largest e4m3, and below the smallest e5m2

    def both_ways():
        y, pull_back = jax.vjp(
            lambda x, w: matmul(x, w, one_device(TOY, precision)), x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
        )
        return [array.astype(jnp.float32) for array in (y, *pull_back(dy.astype(jnp.bfloat16)))]

    for found, exact in zip(jax.jit(both_ways, compiler_options=QUICK)(), (x @ w, dy @ w.T, x.T @ dy), strict=True):
        assert least < np.linalg.norm(found - exact) / np.linalg.norm(exact) < most


@pytest.mark.compiler
def test_the_chunked_delta_rule_is_the_recurrence_token_by_token():
    q, k, v, step, decay, state, weights = normal(
        (1, 150, 1, 4), (1, 150, 1, 4), (1, 150, 2, 3), (1, 150, 2), (1, 150, 2), (1, 2, 4, 3), (1, 150, 2, 3)
    )
    inputs = q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, 1 / (1 + np.exp(step)), -0.05 * np.abs(decay), state

    def one_token(state, token):
        q, k, v, step, log_decay = token
        state = state * jnp.exp(log_decay)[..., None, None]
        state += k[..., None] * (step[..., None] * (v - jnp.sum(k[..., None] * state, -2)))[..., None, :]
        return state, jnp.sum(q[..., None] * state, -2)

    def plain(*inputs):
        state, out = jax.lax.scan(one_token, inputs[-1], [x.swapaxes(0, 1) for x in inputs[:-1]])
        return out.swapaxes(0, 1), state

    def both_ways(fn):
        out, pull_back = jax.vjp(fn, *inputs)
        return out, pull_back((weights, state))

    both = jax.jit(lambda: (both_ways(delta_rule), both_ways(plain)), compiler_options=QUICK)
    chex.assert_trees_all_close(*both(), rtol=1e-3, atol=1e-4)


def test_an_indexer_chooses_the_earlier_keys_with_the_highest_scores():
    q, k, weights = normal((2, 12, 8, 4), (2, 12, 4), (2, 12, 8, 1))
    scores = np.sum(np.maximum(np.einsum("bshd,btd->bsht", q, k), 0) * weights, 2)
    expected = np.argsort(-np.where(np.tri(12, dtype=bool), scores, -np.inf), kind="stable")[..., :3]
    found = jax.jit(best_keys, static_argnums=4, compiler_options=QUICK)(q, k, weights, np.arange(12), 3)
    assert (found == expected).all()


def test_a_mask_keeps_to_the_chunk_and_to_the_chosen_keys():
    tokens = np.arange(6)
    in_chunks = np.tri(6, dtype=bool) & (tokens[:, None] // 4 == tokens // 4)
    assert (Mask(tokens, tokens, 6, chunk=4).visible() == in_chunks).all()
    chosen = np.broadcast_to([1, 4], (1, 6, 2))
    assert (Mask(tokens, tokens, 6, chosen=chosen).visible() == np.tri(6, dtype=bool) & np.isin(tokens, [1, 4])).all()


def test_the_ranks_tokens_are_put_in_order_and_back():
    held = positions(np.arange(24), 24, 3)[None]
    assert (in_order(held, 3) == np.arange(24)).all()
    assert (in_ranks_order(np.arange(24)[None], 3) == held).all()


@pytest.mark.parametrize(
    ("narrow", "bits", "error"), [("nf4", 4.25, 0.1), ("fp8", 8.125, 0.03), ("int8", 8.125, 0.008)]
)
def test_a_narrow_format_has_its_size_and_its_rounding_error(narrow, bits, error):
    (x,) = normal((4, 1024))

    def there_and_back(x):
        return (encoded := encode(x, narrow)), decode(encoded, narrow, jnp.float32)

    encoded, decoded = jax.jit(there_and_back, compiler_options=QUICK)(x)
    assert 8 * encoded.nbytes / x.size == bits
    assert np.linalg.norm(decoded - x) / np.linalg.norm(x) == pytest.approx(error, rel=0.25)


def test_the_values_of_nf4_are_quantiles_of_a_normal_distribution():
    quantile, edge = np.vectorize(statistics.NormalDist().inv_cdf), 1 - (1 / 30 + 1 / 32) / 2
    values = [*-quantile(np.linspace(edge, 0.5, 8))[:-1], *quantile(np.linspace(0.5, edge, 9))]
    assert pytest.approx(np.array(values) / max(values), abs=1e-6) == NF4
