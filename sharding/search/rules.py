"""For each JAX primitive, the dimensions of its operands and results that must be split alike.

A dimension that no factor names cannot be split while the operation runs, like the one that a sort runs along.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax import lax

from .graph import Factor, Place

Shapes = Sequence[tuple[int, ...]]  # of an operation's slots: its operands, then its results
Rule = Callable[[dict[str, Any], Shapes], list[Factor]]

# The results are the first operands, unchanged.
IDENTITIES = frozenset(
    {"copy", "device_put", "name", "optimization_barrier", "shard_alike", "split_like", "stop_gradient"}
    | {"layout_constraint", "with_memory_space_constraint", "checkpoint_name", "tie", "stage"}
)
# Elementwise, besides those that `jax.lax` exports.
_ELEMENTWISE = frozenset({"add_any", "threefry2x32", "random_fold_in", "random_seed", "random_clone", "random_gamma"})
_FUSIBLE = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split", "pad", "rev", "iota", "concatenate"}
    | {"stack", "unstack", "tile", "bitcast_convert_type", "random_bits", "random_wrap", "random_unwrap"}
)
_SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
_INDEXED = frozenset({"gather", "dynamic_slice", "dynamic_update_slice", *_SCATTERS})
_PRODUCTS = frozenset({"dot_general", "ragged_dot_general", "conv_general_dilated", "scaled_dot"})


def factors_of(name: str, params: dict[str, Any], shapes: Shapes) -> list[Factor] | None:
    """Returns the factors of a primitive, or None if it has no rule."""
    if name in _RULES:
        return _RULES[name](params, shapes)
    if name == "custom_partitioning" and hasattr(params["sharding_rule"], "result_mappings"):
        return _declared(params["sharding_rule"]) or None
    widest = max(map(len, shapes), default=0)
    if not widest or ((name in _ELEMENTWISE or hasattr(lax, f"{name}_p")) and {*map(len, shapes)} <= {0, widest}):
        return aligned(shapes)
    return None


def kind_of(name: str) -> Any:
    """Returns the `Operation.kind` of a primitive that has a rule."""
    if name in _PRODUCTS:
        return "product"
    if name in _INDEXED:
        return "indexed"
    return "kernel" if (name in _RULES and name not in _FUSIBLE) or name == "custom_partitioning" else "fusible"


def flops_of(name: str, params: dict[str, Any], shapes: Shapes) -> float:
    """Returns the FLOPs of a product."""
    lhs, rhs, out = shapes[0], shapes[1], shapes[-1]
    if name == "conv_general_dilated":
        per_output = math.prod(rhs) / max(rhs[params["dimension_numbers"].rhs_spec[0]], 1)
        return 2 * math.prod(out) * per_output / math.prod(params["lhs_dilation"])
    ragged = params.get("ragged_dot_dimension_numbers")
    (_, contracted), (_, batch) = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
    kept = _others(rhs, (*contracted, *batch, *(ragged.rhs_group_dimensions if ragged else ())))
    return 2.0 * math.prod(lhs) * math.prod(rhs[dim] for dim in kept)


def library_kernel(kernel: Any, names: Sequence[Sequence[str]], shapes: Shapes) -> tuple[list[Factor], float]:
    """Returns the factors and the FLOPs of a library's kernel, whose signature names each slot's dimensions."""
    places: dict[str, list[Place]] = {}
    for slot, dimensions in enumerate(names):
        for dim, name in enumerate(dimensions):
            places.setdefault(name, []).append((slot, dim))
    sizes = {name: shapes[slot][dim] for name, ((slot, dim), *_) in places.items()}
    if not hasattr(kernel, "band") and not hasattr(kernel, "lhs"):  # a cast
        return [_tied(*tied) for tied in places.values()], 0
    if not hasattr(kernel, "band"):  # a matmul, which is split only if it is not grouped
        factors = [] if "g" in places else [_tied(*tied) for tied in places.values()]
        return factors, 2.0 * math.prod(size for name, size in sizes.items() if name not in ("g", "all_groups"))
    # Flash attention is split by batch and by key-value heads, and never along the sequence.
    places["h"] += places.pop("k")
    factors = [_tied(*tied) for name, tied in places.items() if name in ("b", "h") or name.startswith("vmapped")]
    pairs = math.prod(shapes[0]) / sizes["t"] / sizes["d"] * float(kernel.band.keys_seen().sum())
    return factors, (5 if kernel.backward else 2) * pairs * (sizes["d"] + sizes["v"])


def aligned(shapes: Shapes, dims: Iterable[int] | None = None) -> list[Factor]:
    """Returns a factor for each of `dims`, by default all, that has the same position in every slot that has it."""
    dims = range(max(map(len, shapes), default=0)) if dims is None else dims
    return [Factor(tuple((slot, dim) for slot, shape in enumerate(shapes) if dim < len(shape))) for dim in dims]


def _tied(*places: Place, **details: Any) -> Factor:
    return Factor(places, **details)


def _others(shape: Sequence[int], dims: Iterable[int]) -> list[int]:
    return sorted(set(range(len(shape))) - set(dims))


def _along(parameter: str) -> Rule:
    """The rule of an operation that needs whole the dimensions that a parameter names, and keeps the rank."""

    def rule(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
        whole = params.get(parameter, -1)
        dims = whole if isinstance(whole, Iterable) else [whole % len(shapes[0])]
        return aligned(shapes, _others(shapes[0], dims))

    return rule


def _batched(matrix_dims: int) -> Rule:
    """The rule of an operation on whole trailing dimensions, such as a matrix's."""
    return lambda params, shapes: aligned(shapes, range(len(shapes[0]) - matrix_dims))


def _resized(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
    """Slices, pads, splits and concatenations. Along a dimension whose size changes, XLA shifts the data in rounds."""
    factors = []
    for factor in aligned(shapes):
        sizes = {shapes[slot][dim] for slot, dim in factor.places}
        if len(sizes) == 1 or min(sizes) > 1:
            factors.append(factor._replace(exchanged=2.0 if len(sizes) > 1 else 0.0))
    return factors


def _uncut(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
    """Dynamic slices, and others that can be split only along the dimensions that they leave as they are."""
    return [factor for factor in aligned(shapes) if len({shapes[slot][dim] for slot, dim in factor.places}) == 1]


def _windowed(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
    windows = zip(aligned(shapes), params["window_dimensions"], params["window_strides"], shapes[0], strict=True)
    return [
        factor._replace(exchanged=max(window - stride, 0) / size)
        for factor, window, stride, size in windows
        if window < size
    ]


def _reduction(parameter: str, *, splittable: bool) -> Rule:
    def rule(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
        rank, reduced = len(shapes[0]), params[parameter]
        operands = [slot for slot, shape in enumerate(shapes) if len(shape) == rank]
        results = range(len(shapes) - len(operands), len(shapes)) if reduced else ()
        factors = [
            _tied(*((slot, dim) for slot in operands), *((slot, kept) for slot in results))
            for kept, dim in enumerate(_others(shapes[0], reduced))
        ]
        return factors + [_tied(*((slot, dim) for slot in operands)) for dim in reduced if splittable]

    return rule


def _stacking(whole: int) -> Rule:
    """The rule of `stack` and `unstack`, whose slot `whole` has one more dimension than the others."""

    def rule(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
        stack, *parts = sorted(range(len(shapes)), key=lambda slot: slot != whole % len(shapes))
        kept = enumerate(_others(shapes[stack], [params["axis"]]))
        return [_tied((stack, dim), *((slot, part_dim) for slot in parts)) for part_dim, dim in kept]

    return rule


def _broadcast(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
    sources = {dim: ((0, source),) for source, dim in enumerate(params["broadcast_dimensions"])}
    return [_tied(*sources.get(dim, ()), (len(shapes) - 1, dim)) for dim in range(len(shapes[-1]))]


def _transpose(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
    return [_tied((0, source), (1, dim)) for dim, source in enumerate(params["permutation"])]


def _reshape(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
    """Cuts both shapes into common factors, major first: [8, 6] to [16, 3] has the factors 8, 2 and 3."""
    orders = (params.get("dimensions") or range(len(shapes[0])), range(len(shapes[1])))
    # Each dimension, as the interval of the running product of sizes that it covers.
    spans: list[list[tuple[int, int, int]]] = [[], []]
    for slot, order in enumerate(orders):
        start = 1
        for dim in order:
            spans[slot].append((dim, start, start := start * shapes[slot][dim]))
    factors: list[Factor] = []
    reached = 1  # the product of the factors so far
    for start in sorted({start for side in spans for _, start, end in side if end > start}):
        (old, old_start, old_end), (new, new_start, new_end) = (
            next(span for span in side if span[1] <= start < span[2]) for side in spans
        )
        minor = (0, old) if old_start < start else (1, new) if new_start < start else None
        if (minor is None or reached == start) and not (old_end % start or new_end % start):
            size = math.gcd(old_end // start, new_end // start)
            factors.append(_tied((0, old), (1, new), size=size, minor=minor, major=len(factors) - 1 if minor else -1))
            reached = start * size
    return factors


def _dot(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
    """A matmul. XLA splits a ragged one along neither its groups nor its ragged dimension."""
    ragged, out = params.get("ragged_dot_dimension_numbers"), len(shapes) - 1
    contracted, batch = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
    groups = ragged.rhs_group_dimensions if ragged else ()
    kept: list[tuple[Place, ...]] = [((0, left), (1, right)) for left, right in zip(*batch, strict=True)]
    kept += [((0, dim),) for dim in _others(shapes[0], (*contracted[0], *batch[0]))]
    kept += [((1, dim),) for dim in _others(shapes[1], (*contracted[1], *batch[1], *groups))]
    factors = [_tied(*places, (out, dim)) for dim, places in enumerate(kept, len(shapes[out]) - len(kept))]
    factors += [_tied((0, left), (1, right)) for left, right in zip(*contracted, strict=True)]
    if not ragged:
        return factors
    for dim in range(min(len(batch[0]), len(shapes[2]) - 1)):  # the sizes of the groups are batched too
        factors[dim] = _tied(*factors[dim].places, (2, dim))
    return [factor for factor in factors if (0, ragged.lhs_ragged_dimensions[0]) not in factor.places]


def _convolution(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
    lhs, rhs, out = params["dimension_numbers"]
    batch, contracted = _tied((0, lhs[0]), (2, out[0])), _tied((0, lhs[1]), (1, rhs[1]))
    features = (1, rhs[0]), (2, out[1])
    if (groups := params["feature_group_count"]) > 1:
        factors = [batch, _tied((0, lhs[1]), *features, size=groups)]
    elif (groups := params["batch_group_count"]) > 1:
        factors = [contracted, _tied((0, lhs[0]), *features, size=groups)]
    else:
        factors = [batch, contracted, _tied(*features)]
    # A kernel's gradient is a convolution with batch and features swapped, which sums over the image.
    image, window = (1, 2) if lhs[0] > lhs[1] else (2, 1)
    for dims in zip(lhs[2:], rhs[2:], out[2:], strict=True):
        halo = (shapes[window][dims[window]] - 1) / max(shapes[0][dims[0]], 1)
        factors.append(_tied((0, dims[0]), (image, dims[image]), exchanged=min(halo, 1)))
    return factors


def _lookup(
    shapes: Shapes, tables: Sequence[int], window_dims: Sequence[int], collapsed: Sequence[int], batching: Any
) -> tuple[list[Factor], list[Factor], list[Factor]]:
    """The factors of a gather or a scatter: of the table's rows, of the indices, and those that all share.

    Slot 1 holds the indices, slot 2 the rows that are read or written, and `tables` the table.
    """
    table, rows, batch = shapes[0], shapes[2], dict(zip(batching[1], batching[0], strict=True))

    def in_table(dim: int) -> list[Place]:
        return [(slot, dim) for slot in tables]

    windows = zip(_others(table, (*collapsed, *batch.values())), window_dims, strict=True)
    shared, indexed, indices = [], [_tied(*in_table(dim)) for dim in collapsed], []
    for dim, row_dim in windows:
        if table[dim] == rows[row_dim]:
            shared.append(_tied(*in_table(dim), (2, row_dim)))
        elif rows[row_dim] == 1:  # as a dynamic slice under `vmap` has it
            indexed.append(_tied(*in_table(dim)))
    for dim, row_dim in enumerate(_others(rows, window_dims)):
        if dim in batch:
            shared.append(_tied(*in_table(batch[dim]), (1, dim), (2, row_dim)))
        else:
            indices.append(_tied((1, dim), (2, row_dim)))
    return indexed, indices, shared


def _gather(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
    """Where the table's rows are split, each device looks up its own, and the results are summed."""
    numbers = params["dimension_numbers"]
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    rows, indices, shared = _lookup(shapes, [0], numbers.offset_dims, numbers.collapsed_slice_dims, batching)
    return rows + indices + shared


def _scatter(*, sums: bool) -> Rule:
    """Only where the updates are summed can each device apply its own to a copy of the table."""

    def rule(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
        numbers = params["dimension_numbers"]
        batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
        rows, indices, shared = _lookup(
            shapes, [0, 3], numbers.update_window_dims, numbers.inserted_window_dims, batching
        )
        return rows + shared + (indices if sums else [])

    return rule


def _declared(rule: Any) -> list[Factor]:
    """The factors in the Shardy rule of a `custom_partitioning` that every result has, and that none merges."""
    slots, places = (*rule.operand_mappings, *rule.result_mappings), dict[str, list[Place]]()
    for slot, names in enumerate(slots):
        for dim, name in enumerate(names if all(isinstance(name, str) and name[0] != "…" for name in names) else ()):
            places.setdefault(name, []).append((slot, dim))
    whole = {*rule.need_replication_factors, *rule.permutation_factors}
    return [
        _tied(*tied)
        for name, tied in places.items()
        if name not in whole and all(name in names for names in rule.result_mappings)
    ]


def _leading(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
    """An operation that only adds or removes trailing dimensions, such as the words of a key."""
    return aligned(shapes, range(min(map(len, shapes))))


def _nothing(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
    return []


def _anywhere(params: dict[str, Any], shapes: Shapes) -> list[Factor]:
    """An operation that can make any part of its result on its own."""
    return aligned(shapes)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("dot_general", "ragged_dot_general", "scaled_dot"), _dot),
    "conv_general_dilated": _convolution,
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": lambda params, shapes: _reshape({}, shapes),
    "stack": _stacking(-1),
    "unstack": _stacking(0),
    **dict.fromkeys(("slice", "pad", "split", "concatenate"), _resized),
    **dict.fromkeys(("dynamic_slice", "dynamic_update_slice", "tile"), _uncut),
    "gather": _gather,
    **{name: _scatter(sums=name == "scatter-add") for name in _SCATTERS},
    **{
        f"reduce_{name}": _reduction("axes", splittable=True)
        for name in ("sum", "max", "min", "prod", "and", "or", "xor")
    },
    **dict.fromkeys(("argmax", "argmin"), _reduction("axes", splittable=False)),
    "reduce": _reduction("dimensions", splittable=False),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "top_k"), _along("axis")),
    "approx_top_k": _along("reduction_dimension"),
    "sort": _along("dimension"),
    "rev": _along("dimensions"),
    **dict.fromkeys(("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min"), _windowed),
    **dict.fromkeys(("select_and_scatter", "select_and_scatter_add", "select_and_gather_add"), _windowed),
    "fft": lambda params, shapes: _batched(len(params["fft_lengths"]))(params, shapes),
    **dict.fromkeys(("cholesky", "triangular_solve", "lu", "qr", "geqrf", "eigh", "svd"), _batched(2)),
    **dict.fromkeys(("bitcast_convert_type", "random_wrap", "random_unwrap", "random_split"), _leading),
    **dict.fromkeys(("iota", "empty", "empty2", "random_bits"), _anywhere),
    **dict.fromkeys(("rng_bit_generator", "debug_callback", "debug_print"), _nothing),
}
