"""The values of phantom arrays, worked out only when the script looks at them.

What is cheap is computed in truth: step counters, random keys, schedules. A matmul's result, a large array, and any
float that comes from one of those, is made up. Made-up numbers are 1, so that logarithms and ratios of them exist.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from ..compiler import private
from .cluster import for_real

MAX_COMPUTED = 2**22  # elements of an array whose value is worked out
MAX_SMALL = 2**16  # elements of an array that takes no time or memory worth counting
KERNELS = frozenset({"pallas_call", "mpmd_map", "ffi_call", "library_kernel"})
HEAVY = KERNELS | {"dot_general", "ragged_dot_general", "conv_general_dilated", "scaled_matmul_wrapper"}
PLACING = frozenset({"sharding_constraint", "reshard", "device_put", "layout_constraint"})
_CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"})

_MAKERS: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()  # each variable's equation
_HAS_MATMUL: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


class LazyValue(NamedTuple):
    """An array on the host, and whether any of it is made up."""

    array: Any
    made_up: bool = False


class Pending(NamedTuple):
    """A variable of one call, whose value may not have been worked out yet."""

    call: "Evaluation"
    variable: Any


Source = LazyValue | Pending


def made_up(aval: Any, truth: bool = False) -> LazyValue:
    """Returns a value of this type that takes no memory. Booleans are `truth`."""
    if is_key(aval):
        return LazyValue(np.broadcast_to(np.uint32(1), (*aval.shape, *aval.dtype._impl.key_shape)), True)
    return LazyValue(np.broadcast_to(np.array(truth if aval.dtype == bool else 1, aval.dtype), aval.shape), True)


def is_key(array: Any) -> bool:
    """Returns whether an array, or its type, holds random keys."""
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def size_of(array: Any) -> int:
    """Returns the elements of an array or of its type. A token has one."""
    return math.prod(getattr(array, "shape", ()))


def multiplies(equation: Any) -> bool:
    """Returns whether an equation is or holds a matmul, a convolution or a kernel of the user's."""
    return equation.primitive.name in HEAVY or any(map(_has_matmul, private.inner_jaxprs(equation.params)))


def _has_matmul(jaxpr: Any) -> bool:
    if jaxpr not in _HAS_MATMUL:
        _HAS_MATMUL[jaxpr] = any(map(multiplies, jaxpr.eqns))
    return _HAS_MATMUL[jaxpr]


def value_of(source: Source) -> LazyValue:
    """Returns the value. Keys come as their raw data."""
    if (known := _known(source)) is not None:
        return known
    with ThreadPoolExecutor(1) as thread:  # a new thread is outside the script's mesh, and any trace in progress
        return thread.submit(_work_out, source).result()


class Evaluation:
    """One call of a jaxpr, with the sources of its arguments and the values found so far."""

    def __init__(self, jaxpr: Any, arguments: Sequence[Source]) -> None:
        self._jaxpr = jaxpr
        self.sources: dict[Any, Source] = dict(zip(jaxpr.jaxpr.constvars, map(source_of, jaxpr.consts), strict=True))
        self.sources.update(zip(jaxpr.jaxpr.invars, arguments, strict=True))

    def results(self) -> list[Source]:
        """Returns the source of each result."""
        return [self._source(variable) for variable in self._jaxpr.jaxpr.outvars]

    def advance(self, variable: Any) -> list[Pending]:
        """Finds the variable's value if it can. Otherwise returns what has to be found first."""
        if variable not in self.sources:
            equation = self._maker(variable)
            operands = [self._source(atom) for atom in equation.invars]
            if not _is_cheap(equation, operands) or _is_tainted_float(equation, operands):
                self._settle(equation, _made_up_results(equation))
            elif equation.primitive.name in _CALLS:
                inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
                self._settle(equation, Evaluation(inner, operands).results())
            elif waiting := [source for source in operands if isinstance(source, Pending) and _known(source) is None]:
                return waiting[:1]  # if that one is made up, the others may not be needed
            else:
                self._settle(equation, _evaluate(equation, list(map(value_of, operands))))
        source = self.sources[variable]
        if (value := _known(source)) is None:
            return [source]  # type: ignore[list-item]
        self.sources[variable] = value
        return []

    def _source(self, atom: Any) -> Source:
        return source_of(atom.val) if isinstance(atom, Literal) else self.sources.get(atom) or Pending(self, atom)

    def _maker(self, variable: Any) -> Any:
        if self._jaxpr not in _MAKERS:
            _MAKERS[self._jaxpr] = {made: equation for equation in self._jaxpr.eqns for made in equation.outvars}
        return _MAKERS[self._jaxpr][variable]

    def _settle(self, equation: Any, results: Sequence[Source]) -> None:
        self.sources.update(zip(equation.outvars, results, strict=True))


def source_of(array: Any) -> Source:
    """Returns a phantom's source, or a real array as a value. A small one is copied: the script may reuse it."""
    raw = getattr(array, "_base_array", array)
    if hasattr(raw, "source"):
        return raw.source
    return LazyValue(raw.copy() if isinstance(raw, np.ndarray) and raw.size <= MAX_COMPUTED else raw)


def resized(source: Source, aval: Any, shape: tuple[int, ...]) -> Source | None:
    """Returns the source of a small array, repeated for all processes or cut to this one's part. Else None."""
    if is_key(aval) or max(size_of(aval), math.prod(shape)) > MAX_SMALL or not size_of(aval):
        return None
    return Evaluation(_resizing(aval.shape, aval.dtype, shape), [source]).results()[0]


@functools.lru_cache(maxsize=256)
def _resizing(old: tuple[int, ...], dtype: Any, new: tuple[int, ...]) -> Any:
    def resize(array: Any) -> Any:
        repeats = [-(-after // before) for before, after in zip(old, new, strict=True)]
        return jax.lax.slice(jax.numpy.tile(array, repeats), (0,) * len(new), new)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(jax.make_jaxpr(resize), jax.ShapeDtypeStruct(old, dtype)).result()


def _known(source: Source) -> LazyValue | None:
    found = source.call.sources.get(source.variable) if isinstance(source, Pending) else source
    return found if isinstance(found, LazyValue) else None


def _work_out(source: Any) -> LazyValue:
    """Keeps its own stack, since a value may be thousands of operations from what is known."""
    stack = [source]
    with for_real():
        while stack:
            call, variable = stack[-1]
            if waiting := call.advance(variable):
                stack.extend(waiting)
            else:
                stack.pop()
    return value_of(source)


def _is_cheap(equation: Any, operands: Sequence[Source]) -> bool:
    """A large operand is no obstacle if it is the script's own data, already on the host."""
    if equation.primitive.name in _CALLS:
        return True
    absent = [atom for atom, source in zip(equation.invars, operands, strict=True) if not _is_data(source)]
    small = all(size_of(atom.aval) <= MAX_COMPUTED for atom in (*absent, *equation.outvars))
    return small and not equation.effects and equation.primitive.name != "shard_map" and not multiplies(equation)


def _is_tainted_float(equation: Any, operands: Sequence[Source]) -> bool:
    """Arithmetic on made-up numbers could give the script a zero or a NaN, so its result is made up too."""
    if equation.primitive.name in _CALLS or not any(value and value.made_up for value in map(_known, operands)):
        return False
    return any(jax.dtypes.issubdtype(result.aval.dtype, np.inexact) for result in equation.outvars)


def _is_data(source: Source) -> bool:
    return isinstance(source, LazyValue) and not source.made_up


def _made_up_results(equation: Any) -> list[LazyValue]:
    """A check that all of an array is finite passes, and one that any of it is NaN does not."""
    return [made_up(result.aval, equation.primitive.name == "reduce_and") for result in equation.outvars]


def _evaluate(equation: Any, operands: list[LazyValue]) -> list[LazyValue]:
    if equation.primitive.name in PLACING:
        return operands
    tainted = any(value.made_up for value in operands)
    params = {key: None if key in ("sharding", "out_sharding") else value for key, value in equation.params.items()}
    with contextlib.suppress(Exception):  # a loop's body, say, may name the mesh
        arrays = [_typed(value.array, atom.aval) for value, atom in zip(operands, equation.invars, strict=True)]
        results = jax.tree.leaves(equation.primitive.bind(*arrays, **params))
        return [LazyValue(jax.random.key_data(array) if is_key(array) else array, tainted) for array in results]
    return _made_up_results(equation)


def _typed(array: Any, aval: Any) -> Any:
    return jax.random.wrap_key_data(array, impl=aval.dtype._impl) if is_key(aval) else np.asarray(array, aval.dtype)
