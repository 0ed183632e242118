"""Phantom arrays, which have a type and a sharding but no memory, and their lazily computed values."""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.extend.core import Literal
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from ..compiler import private
from ..compiler.kernels import equations
from .recorder import Recorder

# The values of phantom arrays, worked out only when the script looks at them.
#
# What is cheap is computed in truth: step counters, random keys, schedules. A matmul's result, a large array, and any
# float that comes from one of those, is made up. Made-up numbers are 1, so that logarithms and ratios of them exist.


MAX_COMPUTED = 2**22  # elements of one array
HEAVY = frozenset({"dot_general", "ragged_dot_general", "conv_general_dilated", "pallas_call", "mpmd_map", "ffi_call"})
PLACING = frozenset({"sharding_constraint", "reshard", "device_put", "layout_constraint"})
_CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"})

_this_thread = threading.local()
_MAKERS: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()  # each variable's equation


class Value(NamedTuple):
    """An array on the host, and whether any of it is made up."""

    array: Any
    made_up: bool = False


class Pending(NamedTuple):
    """A variable of one call, whose value may not have been worked out yet."""

    call: "Call"
    variable: Any


Source = Value | Pending


def made_up(aval: Any, truth: bool = False) -> Value:
    """Returns a value of this type that takes no memory. Booleans are `truth`."""
    if is_key(aval):
        return Value(np.broadcast_to(np.uint32(1), (*aval.shape, *aval.dtype._impl.key_shape)), True)
    return Value(np.broadcast_to(np.array(truth if aval.dtype == bool else 1, aval.dtype), aval.shape), True)


def is_key(array: Any) -> bool:
    """Returns whether an array, or its type, holds random keys."""
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def size_of(array: Any) -> int:
    """Returns the elements of an array or of its type. A token has one."""
    return math.prod(getattr(array, "shape", ()))


def multiplies(equation: Any) -> bool:
    """Returns whether an equation is or holds a matmul, a convolution or a kernel of the user's."""
    inner = (each for jaxpr in private.inner_jaxprs(equation.params) for each in equations(jaxpr))
    return equation.primitive.name in HEAVY or any(each.primitive.name in HEAVY for each in inner)


def is_computing() -> bool:
    """Returns whether this thread is working out a value, so that its operations have to run."""
    return hasattr(_this_thread, "computing")


def value_of(source: Source) -> Value:
    """Returns the value. Keys come as their raw data."""
    if (known := _known(source)) is not None:
        return known
    with ThreadPoolExecutor(1) as thread:  # a new thread is outside the script's mesh, and any trace in progress
        return thread.submit(_work_out, source).result()


class Call:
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
            operands = [self._source(each) for each in equation.invars]
            if not _is_cheap(equation, operands) or _is_tainted_float(equation, operands):
                self._settle(equation, _made_up_results(equation))
            elif equation.primitive.name in _CALLS:
                inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
                self._settle(equation, Call(inner, operands).results())
            elif waiting := [each for each in operands if isinstance(each, Pending) and _known(each) is None]:
                return waiting[:1]  # if that one is made up, the others may not be needed
            else:
                self._settle(equation, _evaluate(equation, [value_of(each) for each in operands]))
        source = self.sources[variable]
        if (value := _known(source)) is None:
            return [source]  # type: ignore[list-item]
        self.sources[variable] = value
        return []

    def _source(self, atom: Any) -> Source:
        return source_of(atom.val) if isinstance(atom, Literal) else self.sources.get(atom) or Pending(self, atom)

    def _maker(self, variable: Any) -> Any:
        if self._jaxpr not in _MAKERS:
            _MAKERS[self._jaxpr] = {each: equation for equation in self._jaxpr.eqns for each in equation.outvars}
        return _MAKERS[self._jaxpr][variable]

    def _settle(self, equation: Any, results: Sequence[Source]) -> None:
        self.sources.update(zip(equation.outvars, results, strict=True))


def source_of(array: Any) -> Source:
    """Returns a phantom's source, or a real array as a value. A small one is copied: the script may reuse it."""
    raw = getattr(array, "_base_array", array)
    if hasattr(raw, "source"):
        return raw.source
    return Value(raw.copy() if isinstance(raw, np.ndarray) and raw.size <= MAX_COMPUTED else raw)


def _known(source: Source) -> Value | None:
    found = source.call.sources.get(source.variable) if isinstance(source, Pending) else source
    return found if isinstance(found, Value) else None


def _work_out(source: Any) -> Value:
    """Keeps its own stack, since a value may be thousands of operations from what is known."""
    _this_thread.computing, stack = True, [source]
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
    absent = [atom for atom, each in zip(equation.invars, operands, strict=True) if not _is_data(each)]
    small = all(size_of(each.aval) <= MAX_COMPUTED for each in (*absent, *equation.outvars))
    return small and not equation.effects and equation.primitive.name != "shard_map" and not multiplies(equation)


def _is_tainted_float(equation: Any, operands: Sequence[Source]) -> bool:
    """Arithmetic on made-up numbers could give the script a zero or a NaN, so its result is made up too."""
    if equation.primitive.name in _CALLS or not any(value and value.made_up for value in map(_known, operands)):
        return False
    return any(jax.dtypes.issubdtype(each.aval.dtype, np.inexact) for each in equation.outvars)


def _is_data(source: Source) -> bool:
    return isinstance(source, Value) and not source.made_up


def _made_up_results(equation: Any) -> list[Value]:
    """A check that all of an array is finite passes, and one that any of it is NaN does not."""
    return [made_up(each.aval, equation.primitive.name == "reduce_and") for each in equation.outvars]


def _evaluate(equation: Any, operands: list[Value]) -> list[Value]:
    if equation.primitive.name in PLACING:
        return operands
    tainted = any(each.made_up for each in operands)
    params = {key: None if key in ("sharding", "out_sharding") else each for key, each in equation.params.items()}
    with contextlib.suppress(Exception):  # a loop's body, say, may name the mesh
        arrays = [_typed(value.array, atom.aval) for value, atom in zip(operands, equation.invars, strict=True)]
        results = jax.tree.leaves(equation.primitive.bind(*arrays, **params))
        return [Value(jax.random.key_data(each) if is_key(each) else each, tainted) for each in results]
    return _made_up_results(equation)


def _typed(array: Any, aval: Any) -> Any:
    return jax.random.wrap_key_data(array, impl=aval.dtype._impl) if is_key(aval) else np.asarray(array, aval.dtype)


# An array that has a type and a sharding but no memory. To JAX and to the script it is a `jax.Array`.


Origins = frozenset[Hashable]  # the programs whose results an array comes from


@dataclass(frozen=True)
class Shard:
    """One device's part of a phantom."""

    device: Any
    index: tuple[slice, ...]
    data: "Phantom"
    replica_id: int = 0


def _on_host(name: str) -> Callable[..., Any]:
    return lambda self, *args, **keywords: getattr(np.asarray(self), name)(*args, **keywords)


class _Fields:
    """What describes a phantom. It comes first among the bases, since `jax.Array` declares these as abstract."""

    aval: Any
    sharding: Any = None

    shape = property(lambda self: self.aval.shape)
    dtype = property(lambda self: self.aval.dtype)
    weak_type = property(lambda self: self.aval.weak_type)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    committed = property(lambda self: self._committed)
    format = property(lambda self: Format(None, self.sharding))
    is_fully_addressable = True
    is_fully_replicated = property(lambda self: self.sharding.is_fully_replicated)
    device = property(lambda self: self.sharding if self.sharding.num_devices > 1 else min(self.devices()))


class Phantom(_Fields, jax.Array):  # type: ignore[misc]
    """Its value is worked out or made up when it is read, and reading it tells the recorder."""

    recorder: ClassVar[Recorder]
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, aval: Any, sharding: Any, committed: bool, source: Source, origins: Origins) -> None:
        self.aval, self.sharding, self._committed = aval, sharding, committed
        self.source, self.origins = source, origins

    def __array__(self, dtype: Any = None, context: Any = None, copy: bool | None = None) -> np.ndarray:
        value = value_of(self.source)
        if value.made_up:
            self.recorder.read_made_up(scalar=self.size == 1)
        return np.array(np.asarray(value.array, self.dtype), dtype, copy=copy or None)

    __bool__, __int__, __float__, __complex__ = map(_on_host, ("__bool__", "__int__", "__float__", "__complex__"))
    __index__, tolist, tobytes = map(_on_host, ("__index__", "tolist", "tobytes"))

    def __reduce__(self) -> Any:
        if value_of(self.source).made_up and self.size > 1:
            self.recorder.guard.stop_saving("a pickle")
        return np.asarray(self).__reduce__()

    def __copy__(self, memo: Any = None) -> "Phantom":
        return self

    __deepcopy__ = block_until_ready = __copy__

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __format__(self, specification: str) -> str:
        return format(np.asarray(self)[()], specification) if self.size == 1 else repr(self)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        shown = f"{np.asarray(self)}" if self.size == 1 else f"shape={self.shape}"
        return f"Array({shown}, dtype={self.dtype})"

    def devices(self) -> set[Any]:
        """Returns the devices that would hold the array."""
        return self.sharding.device_set

    def addressable_data(self, index: int) -> "Phantom":
        """Returns one device's part, which has a true value only if it is the whole."""
        return self._part(self.sharding._device_assignment[index])

    @property
    def addressable_shards(self) -> list[Shard]:  # type: ignore[override]
        """Every device's part."""
        places = self.sharding.devices_indices_map(self.shape)
        return [Shard(device, index, self._part(device)) for device, index in places.items()]

    global_shards = addressable_shards  # type: ignore[assignment]

    def on_device_size_in_bytes(self) -> int:
        """Returns the bytes that all the parts would take."""
        return math.prod(self.sharding.shard_shape(self.shape)) * self.dtype.itemsize * self.sharding.num_devices

    def delete(self) -> None:
        """Does nothing, since nothing is held."""

    def is_ready(self) -> bool:
        """Returns True, since nothing is being computed."""
        return True

    def is_deleted(self) -> bool:
        """Returns False: a phantom outlives its donation."""
        return False

    copy_to_host_async = delete

    def _part(self, device: Any) -> "Phantom":
        aval = jax.core.ShapedArray(self.sharding.shard_shape(self.shape), self.dtype)
        source = self.source if aval.shape == self.shape else made_up(aval)
        return Phantom(aval, private.on_one_device(device), True, source, self.origins)


def new_phantom(
    aval: Any, sharding: Any, source: Source | None = None, origins: Origins = frozenset(), committed: bool = True
) -> Any:
    """Returns a phantom of this shape and dtype, or an array of keys around one. With no source, it is made up."""
    raw = aval
    if is_key(aval):
        raw, sharding = private.physical_type(aval), private.physical_sharding(aval, sharding)
    bare = jax.core.ShapedArray(raw.shape, raw.dtype, weak_type=raw.weak_type)
    phantom = Phantom(private.placed_type(bare, sharding), sharding, committed, source or made_up(aval), origins)
    return private.KeyArray(aval.dtype._impl, phantom) if is_key(aval) else phantom


def as_phantom(array: Any) -> Phantom | None:
    """Returns the phantom that an array is or holds, and None for a real one."""
    raw = getattr(array, "_base_array", array)
    return raw if isinstance(raw, Phantom) else None


def origins_of(*arrays: Any) -> Origins:
    """Returns the programs whose results any of the arrays comes from."""
    return frozenset().union(*{phantom.origins for phantom in map(as_phantom, arrays) if phantom is not None})


def install(recorder: Recorder) -> None:
    """Teaches JAX the new type of array."""
    Phantom.recorder = recorder
    private.add_operators(Phantom)
    private.array_types[Phantom] = lambda phantom: phantom.aval
    private.gradient_adders[Phantom] = jax.lax.add
    private.register_array(Phantom, None)
    private.register_constant(Phantom, _constant)


def _constant(phantom: Phantom, aval: Any = None) -> Any:
    """Lowers a phantom that a jitted function closes over. XLA must not fold a value that is made up."""
    value = value_of(phantom.source) if phantom.size <= MAX_COMPUTED else made_up(phantom.aval)
    constant = mlir.ir_constant(np.asarray(value.array, phantom.dtype))
    return stablehlo.optimization_barrier([constant]) if value.made_up else constant
