"""Each rule is held to XLA's partitioner: split along one factor, an operation needs at most a sum."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshlens.sharding.search.analysis import graph_of
from meshlens.sharding.search.rules import factors_of

pytestmark = pytest.mark.compiler
NHWC = ("NHWC", "HWIO", "NHWC")


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def conv(x, kernel, **settings):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=NHWC, **settings)


def kernel_gradient(shape, **settings):
    return lambda x, dy: jax.linear_transpose(lambda k: conv(x, k, **settings), jnp.zeros(shape))(dy)


ROWS = lax.GatherDimensionNumbers(offset_dims=(2,), collapsed_slice_dims=(0,), start_index_map=(0,))
SLICES = lax.GatherDimensionNumbers(offset_dims=(1, 2), collapsed_slice_dims=(), start_index_map=(0,))
PICKS = lax.GatherDimensionNumbers((), (1,), (1,), operand_batching_dims=(0,), start_indices_batching_dims=(0,))
INTO_ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))
# A function, its operands, and the size of each factor that can be split with no exchange.
OPERATIONS = {
    "matmul": (lambda a, b: lax.dot_general(a, b, (((2,), (1,)), ((1,), (0,)))), [(2, 4, 6), (4, 6, 8)], [2, 4, 6, 8]),
    "convolution": (conv, [(2, 10, 12, 4), (3, 3, 4, 6)], [2, 4, 6]),
    "depthwise": (lambda x, k: conv(x, k, feature_group_count=4), [(2, 10, 12, 4), (3, 3, 1, 8)], [2, 4]),
    "kernel's gradient": (kernel_gradient((3, 3, 4, 6)), [(2, 10, 12, 4), (2, 10, 12, 6)], [2, 4, 6]),
    "lookup": (lambda x, at: lax.gather(x, at, ROWS, (1, 6), mode="clip"), [(8, 6), ints(2, 4, 1)], [2, 4, 6, 8]),
    "mapped slice": (lambda x, at: lax.gather(x, at, SLICES, (1, 6), mode="clip"), [(8, 6), ints(4, 1)], [4, 6, 8]),
    "batched gather": (lambda x, at: lax.gather(x, at, PICKS, (1, 1), mode="clip"), [(4, 6), ints(4, 2, 1)], [2, 4, 6]),
    "scatter": (lambda x, at, y: lax.scatter_add(x, at, y, INTO_ROWS), [(8, 6), ints(4, 1), (4, 6)], [4, 6, 8]),
    "split heads": (lambda x: x.reshape(2, 4, 3), [(2, 12)], [2, 4]),
    "merge": (lambda x: x.reshape(24, 1, 2), [(4, 6, 2)], [2, 4]),
    "transpose": (lambda x: x.transpose(2, 0, 1), [(2, 4, 6)], [2, 4, 6]),
    "broadcast": (lambda x: lax.broadcast_in_dim(x, (2, 4, 6), (1, 2)), [(4, 1)], [2, 4, 6]),
    "sum": (lambda x: x.sum(1), [(2, 4, 6)], [2, 4, 6]),
    "argmax": (lambda x: lax.argmax(x, 0, jnp.int32), [(2, 4, 6)], [4, 6]),
    "sort": (lambda x: lax.sort(x, 1), [(2, 4, 6)], [2, 6]),
    "cumsum": (lambda x: lax.cumsum(x, 2), [(2, 4, 6)], [2, 4]),
    "concatenate": (lambda x, y: lax.concatenate([x, y], 1), [(2, 4), (2, 8)], [2]),
    "update": (lambda x, y: lax.dynamic_update_slice(x, y, (np.uint32(0),) * 2), [(2, 8), (2, 4)], [2]),
    "pool": (lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2), (1, 2), "VALID"), [(2, 8)], [2, 4]),
    "elementwise": (lax.mul, [(2, 1), (2, 4)], [2, 4]),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_xla_splits_each_factor_with_at_most_a_sum(name):
    function, shapes, sizes = OPERATIONS[name]
    operands = [jax.ShapeDtypeStruct(shape, jnp.float32) if isinstance(shape, tuple) else shape for shape in shapes]
    graph = graph_of(jax.make_jaxpr(function)(*operands), ["x"] * len(shapes), [False] * len(shapes))
    operation = graph.operations[-1]
    factors = [factor for factor in operation.factors if factor.size > 1 and not factor.exchanged and not factor.minor]
    assert sorted(factor.size for factor in factors) == sizes
    mesh = Mesh(np.array(jax.devices()[:2]), ("x",))
    for factor in factors:
        split = {operation.slots[slot]: NamedSharding(mesh, P(*[None] * dim, "x")) for slot, dim in factor.places}
        whole = NamedSharding(mesh, P())
        inputs, output = [split.get(argument.tensor, whole) for argument in graph.inputs], split.get(graph.outputs[0])
        jitted = jax.jit(function, in_shardings=inputs, out_shardings=output or whole)
        text = jitted.lower(*operands).compile().as_text()
        collectives = set(re.findall(r" (all-reduce|all-gather|all-to-all|collective-permute)\(", text))
        assert collectives == (set() if output else {"all-reduce"}), factor


@given(st.lists(st.sampled_from([1, 2, 3, 4]), min_size=1, max_size=5), st.data())
def test_a_reshapes_factor_gives_each_device_the_same_elements_on_both_sides(sizes, data):
    def shape():
        parts = np.split(data.draw(st.permutations(sizes)), sorted(data.draw(st.sets(st.integers(0, len(sizes))))))
        return tuple(int(np.prod(part)) for part in parts)

    shapes, elements = (shape(), shape()), np.arange(np.prod(sizes))
    for factor in factors_of("reshape", {}, shapes):
        if not factor.minor:
            old, new = (np.split(elements.reshape(shapes[slot]), factor.size, dim) for slot, dim in factor.places)
            assert [part.ravel().tolist() for part in old] == [part.ravel().tolist() for part in new]
