"""Lowers Pallas kernels and Python callbacks to custom calls that carry what the HLO reader needs to price them."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from . import private
from .propagation import add_note

CALLBACKS = ("pure_callback", "io_callback", "debug_callback", "debug_print", "inspect_sharding")
_CALLS_BACK = "The program calls back into Python. The time that takes, and what is only printed, are not counted."
# JAX's Mosaic GPU attention leaves its kernels unnamed. By their grids and operands they take the names of Triton
# attention's, where the kernel for the keys' gradients stands for the arithmetic of the whole backward pass.
_MOSAIC_KERNELS = {
    (("heads", "q_seq", "batch"), 3): "mha_forward",
    (("heads", "q_seq", "batch"), 6): "mha_preprocess_backward",
    (("heads", "kv_seq", "batch"), 6): "mha_backward",
}
_ORDERINGS = ("ge", "gt", "le", "lt")
_GROUPED_MATMUL = re.compile(r"t?gmm")  # the jitted functions around megablox's kernels
# Primitives whose result has its first operand's values, or a part of them.
_CARRYING = frozenset(
    {"broadcast_in_dim", "convert_element_type", "copy", "device_put", "name", "pvary", "reshape", "reshard"}
    | {"sharding_constraint", "squeeze", "stop_gradient", "dynamic_slice", "slice"}
)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yields the equations of a jaxpr and of all those inside it. One that is called in several places comes once."""
    waiting, seen = [jaxpr], set()
    while waiting:
        current = waiting.pop()
        if id(current) not in seen:
            seen.add(id(current))
            for equation in current.eqns:
                yield equation
                waiting.extend(private.inner_jaxprs(equation.params))


def lower_callback(context: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    """Lowers a call into Python to a kernel of unknown cost, or to nothing if it only prints or logs."""
    add_note(context, _CALLS_BACK)
    context.set_tokens_out(context.tokens_in)
    return jax.ffi.ffi_lowering("python_callback")(context, *operands) if context.avals_out else []


def lower_pallas_call(sparsity: "Sparsity", context: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    """Lowers a kernel to a call with its name, its cost estimate, and what is known of the work that it skips."""
    if params["interpret"]:
        return private.lowering_rules[context.primitive].rule(context, *operands, **params)
    body = params["jaxpr"] if "jaxpr" in params else params["jaxprs"][0]
    grid = next((tuple(getattr(mesh, "grid_names", ())) for mesh in params.get("meshes", ())), ())
    name = _MOSAIC_KERNELS.get((grid, len(operands)), params["name"]) or body.debug_info.func_name
    attributes: dict[str, Any] = {"name": name, **sparsity.attributes(body)}
    if not name.startswith("splash"):  # whose mask is an operand
        attributes["causal"] = _masks_by_position(body)
    if estimate := params["cost_estimate"]:
        attributes["multiplies"] = any(equation.primitive.name == "dot_general" for equation in equations(body))
        attributes["cost_estimate"] = {key: np.int64(getattr(estimate, key)) for key in ("flops", "bytes_accessed")}
    # The sizes of a dynamic grid come first among the operands, and aliases do not count them.
    skipped = params["grid_mapping"].num_dynamic_grid_bounds if "grid_mapping" in params else 0
    aliases = {skipped + operand: result for operand, result in dict(params["input_output_aliases"]).items()}
    return jax.ffi.ffi_lowering("pallas_call", operand_output_aliases=aliases)(context, *operands, **attributes)


def _masks_by_position(body: Any) -> bool:
    """Whether the kernel asks which of two blocks of positions comes first, as a causal mask does."""
    for equation in equations(body):
        if equation.primitive.name in _ORDERINGS:
            avals = [operand.aval for operand in equation.invars]
            if all(aval.ndim >= 2 and np.issubdtype(aval.dtype, np.integer) for aval in avals):
                return True
    return False


class _Constant(NamedTuple):
    """An integer array that is fixed at trace time, and the shape of one device's shard of it."""

    value: Any
    shard_shape: tuple[int, ...] | None = None

    def fullest_mean(self) -> float:
        """Returns the mean of the elements, on the device where it is largest."""
        array = np.asarray(self.value, float)
        if not self.shard_shape or len(self.shard_shape) != array.ndim:
            return array.mean()
        tiled = array.reshape(
            [n for size, own in zip(array.shape, self.shard_shape, strict=True) for n in (size // own, own)]
        )
        return tiled.mean(tuple(range(1, tiled.ndim, 2))).max()


class Sparsity:
    """The work that kernels skip, where the program's constants show it: splash's mask, and the sizes of groups."""

    def __init__(self, closed_jaxpr: Any) -> None:
        self._found: dict[int, dict[str, list[float]]] = {}  # by a kernel's body, a value for each call
        self._jaxpr: Any = closed_jaxpr

    def attributes(self, body: Any) -> dict[str, Any]:
        """Returns `pairs`, the query-key pairs of one head, or `rows`, those in groups, for the kernel `body`."""
        if self._jaxpr is not None:  # only a program with Pallas kernels pays for the walk
            self._follow(self._jaxpr, [], None)
            self._jaxpr = None
        return {key: np.int64(np.mean(values)) for key, values in self._found.get(id(body), {}).items()}

    def _follow(self, closed: Any, arguments: Sequence[_Constant | None], rows: float | None) -> list[_Constant | None]:
        """Carries constants through a jaxpr, and returns those among its results."""
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars[::-1], arguments[::-1], strict=False))  # a branch does not get the index
        known.update(zip(jaxpr.constvars, map(_Constant, getattr(closed, "consts", ())), strict=False))

        def read(atom: Any) -> _Constant | None:
            constant = _Constant(atom.val) if hasattr(atom, "val") else known.get(atom)
            return constant if constant and getattr(getattr(atom.aval, "dtype", None), "kind", "") == "i" else None

        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, list(map(read, equation.invars))
            if name in _CARRYING and operands:
                known[equation.outvars[0]] = operands[0]
            elif name in ("select_n", "sort"):
                known.update(_refined_masks(equation, operands))
            elif name == "pallas_call":
                self._record(equation, operands, rows)
            else:
                for inner in _called(equation):
                    inner_operands = _sharded(operands, inner) if name == "shard_map" else operands
                    results = self._follow(inner, inner_operands, _routed_rows(equation, operands) or rows)
                    if name not in ("while", "cond", "scan"):
                        known.update(zip(equation.outvars, results, strict=False))
        return list(map(read, jaxpr.outvars))

    def _record(self, call: Any, operands: Sequence[_Constant | None], rows: float | None) -> None:
        found = {"rows": rows, "pairs": _splash_pairs(call, operands)}
        for key, value in found.items():
            if value is not None:
                self._found.setdefault(id(call.params["jaxpr"]), {}).setdefault(key, []).append(value)


def _refined_masks(equation: Any, operands: Sequence[_Constant | None]) -> dict[Any, _Constant | None]:
    """Splash also skips the blocks between packed documents, which is data. Its own mask bounds what is left."""
    masks = [
        constant if constant and np.ndim(constant.value) and atom.aval.dtype == np.int8 else None
        for constant, atom in zip(operands, equation.invars, strict=True)
    ]
    carried = masks if equation.primitive.name == "sort" else [next(filter(None, masks), None)]
    return dict(zip(equation.outvars, carried, strict=True))


def _called(equation: Any) -> list[Any]:
    """The jaxprs that an equation calls, with their constants."""
    values = (inner for value in equation.params.values() for inner in (value if type(value) is tuple else [value]))
    return [value for value in values if hasattr(value, "eqns")]


def _sharded(operands: Sequence[_Constant | None], body: Any) -> list[_Constant | None]:
    def shard(constant: _Constant, shape: tuple[int, ...]) -> _Constant:
        whole = np.shape(constant.value)
        divides = len(shape) == len(whole) and all(
            own and size % own == 0 for size, own in zip(whole, shape, strict=True)
        )
        return constant._replace(shard_shape=shape) if divides else constant

    avals = (variable.aval for variable in getattr(body, "jaxpr", body).invars)
    return [constant and shard(constant, aval.shape) for constant, aval in zip(operands, avals, strict=True)]


def _routed_rows(equation: Any, operands: Sequence[_Constant | None]) -> float | None:
    """The sum of the group sizes of a call to megablox, if they are constant."""
    if _GROUPED_MATMUL.fullmatch(str(equation.params.get("name"))):
        for constant, atom in zip(operands, equation.invars, strict=True):
            if constant and atom.aval.ndim == 1:
                return constant.fullest_mean() * atom.aval.size
    return None


def _splash_pairs(call: Any, operands: Sequence[_Constant | None]) -> float | None:
    """Splash's block mask has 0 for a block that it skips, 1 for one that is partly masked and 2 for a full one.

    A partly masked block counts as half, so that a causal mask leaves half of all pairs, as the fitted rates assume.
    """
    if not str(call.params["name"]).startswith("splash"):
        return None
    grid = call.params["grid_mapping"]
    atoms = call.invars[grid.num_dynamic_grid_bounds :]
    names = call.params["jaxpr"].debug_info.arg_names or ()
    place = next((place for place, name in enumerate(names) if "block_mask" in name), None)
    if place is None or not (mask := operands[grid.num_dynamic_grid_bounds + place]):
        return None
    query, key = (mapping.block_aval.shape[-2:] for mapping in grid.block_mappings[:2])
    width = min({*atoms[grid.num_index_operands].aval.shape[-2:]} & {*query} & {*key})
    blocks = math.prod(atoms[place].aval.shape[-2:])  # a third dimension is the heads'
    return mask.fullest_mean() / 2 * blocks * math.prod(query) * math.prod(key) / width**2
