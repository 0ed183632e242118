"""A user's step as a jaxpr that can be lowered under any sharding, and as a jitted function that runs under one."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from meshlens.roofline.errors import InputError

from ..compiler.devices import start_quietly
from ..compiler.kernels import equations
from ..compiler.lowering import lower_trace, on_mesh, program_of, traced
from ..compiler.program import Program
from .analysis import graph_of
from .graph import Graph, Sharding, Spec, partition_spec
from .rewriting import constrained, only_mesh, opened, unsharded

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)
_NUMBERS = (bool, int, float, complex)


def run_sharded(jaxpr: Any, sharding: Sharding, mesh: Mesh | AbstractMesh, *arrays: Any) -> list[Any]:
    """Calls a jaxpr with the constraints of `sharding` in place of its own."""

    @functools.cache
    def constraint(spec: Spec, aval: Any) -> Any:
        placed = NamedSharding(mesh, partition_spec(spec))
        return jax.make_jaxpr(lambda array: jax.lax.with_sharding_constraint(array, placed))(aval).eqns[-1]

    def wrappers(key: str, slot: int) -> list[Any]:
        return [functools.partial(constraint, spec) for spec in sharding.sites.get((key, slot), ())]

    return core.jaxpr_as_fun(constrained(unsharded(jaxpr, mesh.abstract_mesh), wrappers))(*arrays)


class TracedStep:
    """A step's jaxpr, and its graph.

    Args:
        jaxpr: The closed jaxpr of the step's `jit`.
        name: The function's name.
        paths: A name for each argument of the jaxpr.
        donated: Whether the step donates each.
        options: The step's own compiler options.
    """

    def __init__(
        self, jaxpr: Any, name: str, paths: Sequence[str], donated: Sequence[bool], options: dict[str, Any]
    ) -> None:
        self._jaxpr, self.name, self._options = jaxpr, name, options
        self.graph: Graph = graph_of(unsharded(jaxpr, AbstractMesh((), ())), paths, donated)

    @property
    def has_shardings(self) -> bool:
        """Whether the step as it is written names a mesh of several devices."""
        values = [getattr(aval, "sharding", None) for aval in self._jaxpr.in_avals]
        for equation in equations(self._jaxpr):
            for value in equation.params.values():
                values += value if type(value) is tuple else [value]
        meshes = (getattr(value, "mesh", value) for value in values)
        return any(isinstance(mesh, Mesh | AbstractMesh) and mesh.size > 1 for mesh in meshes)

    def lower(self, sharding: Sharding) -> Program:
        """Returns the program that `FlatStep.sharded` would run."""
        auto = (AxisType.Auto,) * len(sharding.mesh)
        mesh = AbstractMesh(tuple(sharding.mesh.values()), tuple(sharding.mesh), axis_types=auto)
        inputs, outputs = ([NamedSharding(mesh, partition_spec(spec)) for spec in specs] for specs in sharding.ends)

        def step(*arrays: Any) -> list[Any]:
            return run_sharded(self._jaxpr, sharding, mesh, *arrays)

        step.__name__ = step.__qualname__ = self.name
        donated = [place for place, argument in enumerate(self.graph.inputs) if argument.donated]
        types = [_type_of(aval, placed) for aval, placed in zip(self._jaxpr.in_avals, inputs, strict=True)]
        with traced(jax.jit(step, out_shardings=outputs, donate_argnums=donated), types) as trace:
            body = opened(trace.jaxpr)  # findings name the arguments as the user does
            body._debug_info = body.debug_info._replace(arg_names=tuple(path for path, *_ in self.graph.inputs))
            program = program_of(lower_trace(trace))
        return replace(program, options=program.options | self._options)


class FlatStep:
    """A function of pytrees as a function of arrays.

    Leaves that are not arrays stay fixed. The values that the step leaves in Flax NNX variables follow its results.
    """

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        if not callable(function):
            kind = type(function).__name__
            raise InputError(f"The first argument must be a function, not {kind}. Its arguments follow it.")
        self._function, self._static = function, _static_arguments(function, args)
        leaves, self._tree = jax.tree.flatten_with_path(tuple(args), is_leaf=_is_variable)
        equinox = sys.modules.get("equinox")
        filters = equinox and any(isinstance(value, equinox.Module) for value in (function, *args))
        names = _parameter_names(function, len(args))
        self._fixed: list[Any] = []  # each leaf, with no array in it
        self._numbers: list[int | None] = []  # each leaf's place among the arrays; a tied variable comes once
        self._types: list[jax.ShapeDtypeStruct] = []
        self._paths: list[str] = []
        variables: dict[int, int] = {}
        for (top, *path), leaf in leaves:
            value = _value(leaf)
            is_array = top.idx not in self._static and isinstance(value, _ARRAYS if filters else _ARRAYS + _NUMBERS)
            number = variables.setdefault(id(leaf), len(self._types)) if value is not leaf else len(self._types)
            self._fixed.append(jax.tree.structure(leaf) if is_array else leaf)
            self._numbers.append(number if is_array else None)
            if is_array and number == len(self._types):
                placed = getattr(value, "sharding", None)
                self._types.append(_type_of(value, placed if isinstance(placed, NamedSharding) else None))
                self._paths.append(names[top.idx] + jax.tree_util.keystr(tuple(path)))
        self._variables = [number for number in dict.fromkeys(variables.values()) if number in self._numbers]
        meshes = (array.sharding.mesh.abstract_mesh for array in self._types if array.sharding)
        self._mesh = next(meshes, jax.sharding.get_abstract_mesh())
        self._donated: list[bool] = []

    def trace(self) -> TracedStep:
        """Traces the step with stand-ins for what needs a GPU."""
        start_quietly()
        with only_mesh(self._mesh), traced(lambda *xs: self._call(xs).arrays, self._types) as trace:
            self._donated = list(trace._params["donated_invars"])
            name = getattr(getattr(self._function, "func", self._function), "__name__", "step")
            jaxpr = trace.jaxpr
        return TracedStep(jaxpr, name, self._paths, self._donated, self._options)

    @property
    def _options(self) -> dict[str, Any]:
        return dict(getattr(getattr(self._function, "_jit_info", None), "compiler_options_kvs", ()))

    def _call(self, arrays: Sequence[Any], fixed: Sequence[Any] | None = None) -> "_Results":
        boxed: dict[int, Any] = {}
        leaves = [
            leaf if number is None else boxed.setdefault(number, jax.tree.unflatten(leaf, [arrays[number]]))
            for leaf, number in zip(fixed or self._fixed, self._numbers, strict=True)
        ]
        function = self._function if self._mesh.empty else on_mesh(self._function, self._mesh)
        results, tree = jax.tree.flatten(function(*jax.tree.unflatten(self._tree, leaves)))
        is_array = [isinstance(result, _ARRAYS) for result in results]
        given = [result for result, wanted in zip(results, is_array, strict=True) if wanted]
        others = tuple(None if wanted else result for result, wanted in zip(results, is_array, strict=True))
        return _Results([*given, *(_value(boxed[number]) for number in self._variables)], tree, others)

    def sharded(self, sharding: Sharding, mesh: Mesh | AbstractMesh) -> tuple[Callable[..., Any], Any]:
        """Returns the step, jitted under `sharding`, and the sharding of each leaf of its arguments."""
        _check_mesh(mesh, sharding.mesh)
        inputs, outputs = ([NamedSharding(mesh, partition_spec(spec)) for spec in specs] for specs in sharding.ends)
        shardings = self._like_arguments(inputs)

        def run(*args: Any) -> _Results:
            arrays, fixed = self._split(args)
            # The step is traced anew, with the real kernels in place of our stand-ins.
            types = [_type_of(array, old.sharding) for array, old in zip(arrays, self._types, strict=True)]
            with only_mesh(self._mesh):
                jaxpr, shapes = jax.make_jaxpr(lambda *xs: self._call(xs, fixed), return_shape=True)(*types)
            with only_mesh(mesh.abstract_mesh):
                results = run_sharded(jaxpr, sharding, mesh, *jax.lax.with_sharding_constraint(arrays, inputs))
                return replace(shapes, arrays=jax.lax.with_sharding_constraint(results, outputs))

        options = self._options or None
        if self._variables or len(self._types) + len(jax.tree.leaves(self._static_values)) < len(self._fixed):
            return _ShardedStep(self, run, inputs, options), shardings

        @functools.wraps(getattr(self._function, "__wrapped__", self._function), updated=())
        def step(*args: Any) -> Any:
            return run(*args).rebuilt()

        donations = self._like_arguments(self._donated)
        donated = [place for place, flags in enumerate(donations) if all(jax.tree.leaves(flags) or [False])]
        dynamic = tuple(placed for place, placed in enumerate(shardings) if place not in self._static)
        settings = {"static_argnums": self._static, "donate_argnums": donated, "compiler_options": options}
        return jax.jit(step, in_shardings=dynamic, **settings), shardings

    def as_written(self, wanted: dict[str, int], mesh: Mesh | AbstractMesh) -> tuple[Callable[..., Any], Any]:
        """Returns the step with the sharding that it came with, and its arguments' own shardings on `mesh`."""
        _check_mesh(mesh, wanted, auto=False)
        placed = [array.sharding and NamedSharding(mesh, array.sharding.spec) for array in self._types]
        plain = inspect.isfunction(self._function) and len(self._types) == len(self._fixed) and not self._variables
        return jax.jit(self._function) if plain else self._function, self._like_arguments(placed)

    def _like_arguments(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Returns a tree like the arguments, with one of `values` for each array and None for each other leaf."""
        leaves = zip(self._fixed, self._numbers, strict=True)
        return self._tree.unflatten(None if at is None else box.unflatten([values[at]]) for box, at in leaves)

    @property
    def _static_values(self) -> list[Any]:
        args = jax.tree.unflatten(self._tree, self._fixed)
        return [args[place] for place in self._static]

    def _split(self, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Returns the arrays among arguments like the first ones, and each leaf without its array."""
        leaves = list(zip(self._tree.flatten_up_to(tuple(args)), self._numbers, strict=True))
        arrays = {number: _value(leaf) for leaf, number in leaves if number is not None}
        return list(arrays.values()), [leaf if number is None else jax.tree.structure(leaf) for leaf, number in leaves]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Results:
    """What a step returns: its arrays, then the values of its variables, and whatever else its results hold."""

    arrays: list[Any]
    tree: Any = field(metadata={"static": True})
    others: tuple[Any, ...] = field(metadata={"static": True})

    def rebuilt(self) -> Any:
        arrays = iter(self.arrays)
        return jax.tree.unflatten(self.tree, [next(arrays) if other is None else other for other in self.others])


class _ShardedStep:
    """A jitted step whose arguments `jax.jit` cannot take: they hold NNX variables, or leaves that are not arrays."""

    def __init__(self, flat: FlatStep, run: Callable[..., _Results], inputs: list[Any], options: Any) -> None:
        def step(fixed: tuple[Any, ...], *arrays: Any) -> _Results:
            pairs = zip(fixed, flat._numbers, strict=True)
            leaves = [leaf if at is None else jax.tree.unflatten(leaf, [arrays[at]]) for leaf, at in pairs]
            return run(*jax.tree.unflatten(flat._tree, leaves))

        donated = [place for place, given in enumerate(flat._donated, 1) if given]
        self._flat = flat
        self._jitted = jax.jit(
            step, static_argnums=0, in_shardings=tuple(inputs), donate_argnums=donated, compiler_options=options
        )

    def _flattened(self, args: Sequence[Any]) -> tuple[Any, ...]:
        arrays, fixed = self._flat._split(args)
        return tuple(fixed), *arrays

    def __call__(self, *args: Any) -> Any:
        results, flat = self._jitted(*self._flattened(args)), self._flat
        updated = dict(zip(flat._variables[::-1], results.arrays[::-1], strict=False))
        for leaf, number in zip(flat._tree.flatten_up_to(args), flat._numbers, strict=True):
            if number in updated:
                leaf.set_raw_value(updated[number])
        return results.rebuilt()

    def trace(self, *args: Any) -> Any:
        return self._jitted.trace(*self._flattened(args))

    def lower(self, *args: Any) -> Any:
        return self.trace(*args).lower()


def _is_variable(leaf: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return bool(nnx and isinstance(leaf, nnx.Variable) and len(jax.tree.leaves(leaf)) == 1)


def _value(leaf: Any) -> Any:
    return jax.tree.leaves(leaf)[0] if _is_variable(leaf) else leaf


def _type_of(array: Any, sharding: NamedSharding | None) -> jax.ShapeDtypeStruct:
    aval = array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _static_arguments(function: Callable[..., Any], args: Sequence[Any]) -> tuple[int, ...]:
    places = getattr(getattr(function, "_jit_info", None), "static_argnums", ())
    return tuple(place % len(args) for place in places if -len(args) <= place < len(args))


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    names = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
    return [names[place] if place < len(names) else f"args[{place}]" for place in range(count)]


def _check_mesh(mesh: Any, wanted: dict[str, int], *, auto: bool = True) -> None:
    make = f"jax.make_mesh({(*wanted.values(),)}, {(*wanted,)}, (jax.sharding.AxisType.Auto,) * {len(wanted)})"
    if not isinstance(mesh, Mesh | AbstractMesh) or dict(mesh.shape) != wanted:
        raise InputError(f"This sharding is for another mesh than {mesh!s:.200}. Give apply {make}.")
    if auto and not all(kind == AxisType.Auto for kind in mesh.axis_types):
        raise InputError(f"The mesh's axes must all be Auto. Give apply {make}.")
