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
from .graph import Sharding, Spec, partition_spec
from .rewriting import constrained, only_mesh, opened, unsharded

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)
_NUMBERS = (bool, int, float, complex)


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
        if any(type(effect).__name__.startswith("Ordered") for effect in jaxpr.effects):
            raise InputError(f"{name} has an ordered callback, which JAX runs on one device only. Pass ordered=False.")
        self.graph = graph_of(unsharded(jaxpr, AbstractMesh((), ())), paths, donated)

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
        """Returns the program that `UsersStep.sharded` would run."""
        auto = (AxisType.Auto,) * len(sharding.mesh)
        mesh = AbstractMesh(tuple(sharding.mesh.values()), tuple(sharding.mesh), axis_types=auto)

        def step(*arrays: Any) -> list[Any]:
            return _run_sharded(self._jaxpr, sharding, mesh, arrays)

        step.__name__ = step.__qualname__ = self.name
        donated = [place for place, argument in enumerate(self.graph.inputs) if argument.donated]
        types = list(map(_type_of, self._jaxpr.in_avals, _placed(sharding.inputs, mesh)))
        with only_mesh(mesh), traced(jax.jit(step, donate_argnums=donated), types) as trace:
            body = opened(trace.jaxpr)  # findings name the arguments as the user does
            body._debug_info = body.debug_info._replace(arg_names=tuple(path for path, *_ in self.graph.inputs))
            program = program_of(lower_trace(trace))
        return replace(program, options=program.options | self._options)


def _run_sharded(jaxpr: Any, sharding: Sharding, mesh: Mesh | AbstractMesh, arrays: Sequence[Any]) -> list[Any]:
    """Calls a jaxpr with the constraints of `sharding` in place of its own."""

    @functools.cache
    def constraint(spec: Spec, aval: Any) -> Any:
        (placed,) = _placed([spec], mesh)
        return jax.make_jaxpr(lambda array: jax.lax.with_sharding_constraint(array, placed))(aval).eqns[-1]

    def wrappers(key: str, slot: int) -> list[Any]:
        return [functools.partial(constraint, spec) for spec in sharding.sites.get((key, slot), ())]

    with only_mesh(mesh.abstract_mesh):
        results = core.jaxpr_as_fun(constrained(unsharded(jaxpr, mesh.abstract_mesh), wrappers))(*arrays)
        return jax.lax.with_sharding_constraint(list(results), _placed(sharding.outputs, mesh))


def _placed(specs: Sequence[Spec], mesh: Mesh | AbstractMesh) -> list[NamedSharding]:
    return [NamedSharding(mesh, partition_spec(spec)) for spec in specs]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Results:
    """What a step returns, in a form that can leave a `jit`: its arrays, and then the values of its NNX variables."""

    arrays: list[Any]
    tree: Any = field(metadata={"static": True})
    others: tuple[Any, ...] = field(metadata={"static": True})  # each leaf, or None for an array

    def rebuilt(self) -> Any:
        arrays = iter(self.arrays)
        return self.tree.unflatten(next(arrays) if other is None else other for other in self.others)


class _Arguments:
    """Takes a step's arguments apart into arrays and a *skeleton*, and puts them together again.

    The skeleton has each leaf that is not an array, and in an array's place the structure of what held it: an NNX
    variable, or nothing.

    Attributes:
        skeleton: That of the arguments that were given.
        types: The type of each array. A variable that is tied, and so comes twice, has one.
        paths: The name of each array.
        variables: The numbers of the arrays that NNX variables hold.
    """

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], static: Sequence[int]) -> None:
        self._tree: Any
        leaves, self._tree = jax.tree.flatten_with_path(tuple(args), is_leaf=_is_variable)
        equinox = sys.modules.get("equinox")  # it holds Python numbers fixed, where `jax.jit` traces them
        filters = equinox and any(isinstance(value, equinox.Module) for value in (function, *args))
        names, tied = _parameter_names(function, len(args)), dict[int, int]()
        self._numbers: list[int | None] = []  # of each leaf's array
        self.types: list[jax.ShapeDtypeStruct] = []
        self.paths: list[str] = []
        for (top, *path), leaf in leaves:
            value = _value(leaf)
            if top.idx in static or not isinstance(value, _ARRAYS if filters else _ARRAYS + _NUMBERS):
                self._numbers.append(None)
                continue
            self._numbers.append(len(self.types) if value is leaf else tied.setdefault(id(leaf), len(self.types)))
            if self._numbers[-1] == len(self.types):
                placed = getattr(value, "sharding", None)
                on_a_mesh = isinstance(placed, NamedSharding) and not placed.mesh.empty
                self.types.append(_type_of(value, placed if on_a_mesh else None))
                self.paths.append(names[top.idx] + jax.tree_util.keystr(tuple(path)))
        self.variables = list(tied.values())
        self.skeleton = self.split(args)[0]
        others = (top.idx for ((top, *_), _), number in zip(leaves, self._numbers, strict=True) if number is None)
        self.suit_jit = not self.variables and set(others) <= set(static)

    def leaves(self, args: Sequence[Any]) -> list[tuple[Any, int | None]]:
        """Returns each leaf or variable of arguments like the first ones, with the number of its array."""
        return list(zip(self._tree.flatten_up_to(tuple(args)), self._numbers, strict=True))

    def split(self, args: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any]]:
        """Returns the skeleton and the arrays."""
        leaves = self.leaves(args)
        arrays = {number: _value(leaf) for leaf, number in leaves if number is not None}
        return tuple(leaf if number is None else jax.tree.structure(leaf) for leaf, number in leaves), [
            *arrays.values()
        ]

    def joined(self, skeleton: Sequence[Any], values: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the arguments with `values` for their arrays."""
        held: dict[int, Any] = {}
        pairs = zip(skeleton, self._numbers, strict=True)
        return self._tree.unflatten(
            part if number is None else held.setdefault(number, part.unflatten([values[number]]))
            for part, number in pairs
        )

    def like(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Returns a tree like the arguments, with one of `values` for each array and None for each other leaf."""
        pairs = zip(self.skeleton, self._numbers, strict=True)
        return self.joined([None if number is None else part for part, number in pairs], values)


class UsersStep:
    """A function with its arguments, as `analyze` takes them. It is traced with stand-ins for what needs a GPU."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        if not callable(function):
            kind = type(function).__name__
            raise InputError(f"The first argument must be a function, not {kind}. Its arguments follow it.")
        start_quietly()
        settings = getattr(function, "_jit_info", None)
        self._function, self._options = function, dict(getattr(settings, "compiler_options_kvs", ()))
        self._static = [place % len(args) for place in getattr(settings, "static_argnums", ()) if place < len(args)]
        self._arguments = arguments = _Arguments(function, args, self._static)
        meshes = (array.sharding.mesh.abstract_mesh for array in arguments.types if array.sharding)
        self._mesh = next(meshes, jax.sharding.get_abstract_mesh())

        def flat(*arrays: Any) -> list[Any]:
            return self._call(arguments.skeleton, *arrays).arrays

        with only_mesh(self._mesh), traced(flat, arguments.types) as trace:
            jaxpr, self._donated = trace.jaxpr, list(trace._params["donated_invars"])
        name = getattr(getattr(function, "func", function), "__name__", "step")
        self.traced = TracedStep(jaxpr, name, arguments.paths, self._donated, self._options)

    def _call(self, skeleton: Sequence[Any], *arrays: Any) -> _Results:
        args = self._arguments.joined(skeleton, arrays)
        function = self._function if self._mesh.empty else on_mesh(self._function, self._mesh)
        results, tree = jax.tree.flatten(function(*args))
        new_values = self._arguments.split(args)[1] if self._arguments.variables else []
        given = [result for result in results if isinstance(result, _ARRAYS)]
        others = tuple(None if isinstance(result, _ARRAYS) else result for result in results)
        return _Results(given + [new_values[number] for number in self._arguments.variables], tree, others)

    def sharded(self, sharding: Sharding, mesh: Mesh | AbstractMesh) -> tuple[Callable[..., Any], Any]:
        """Returns the step, jitted under `sharding`, and the sharding of each leaf of its arguments."""
        _check_mesh(mesh, sharding.mesh, [AxisType.Auto])
        arguments, inputs = self._arguments, _placed(sharding.inputs, mesh)
        shardings = arguments.like(inputs)
        jit = functools.partial(jax.jit, compiler_options=self._options or None)

        def run(skeleton: Sequence[Any], *arrays: Any) -> _Results:
            # The step is traced anew, with the real kernels in place of our stand-ins.
            types = [_type_of(array, first.sharding) for array, first in zip(arrays, arguments.types, strict=True)]
            with only_mesh(self._mesh):
                jaxpr, results = jax.make_jaxpr(functools.partial(self._call, skeleton), return_shape=True)(*types)
            return replace(results, arrays=_run_sharded(jaxpr, sharding, mesh, arrays))

        if not arguments.suit_jit:
            donated = [place for place, given in enumerate(self._donated, 1) if given]
            jitted = jit(run, static_argnums=0, in_shardings=tuple(inputs), donate_argnums=donated)
            return _FlatJit(jitted, arguments), shardings

        def step(*args: Any) -> Any:
            skeleton, arrays = arguments.split(args)
            return run(skeleton, *arrays).rebuilt()

        step.__name__ = step.__qualname__ = self.traced.name
        donations = map(jax.tree.leaves, arguments.like(self._donated))
        donated = [place for place, flags in enumerate(donations) if flags and all(flags)]
        dynamic = tuple(placed for place, placed in enumerate(shardings) if place not in self._static)
        return jit(step, in_shardings=dynamic, static_argnums=self._static, donate_argnums=donated), shardings

    def as_written(self, own_mesh: dict[str, int], mesh: Mesh | AbstractMesh) -> tuple[Callable[..., Any], Any]:
        """Returns the step with the sharding that it came with, and its arguments' own shardings on `mesh`."""
        _check_mesh(mesh, own_mesh, list(AxisType))
        placed = [array.sharding and NamedSharding(mesh, array.sharding.spec) for array in self._arguments.types]
        is_plain = inspect.isfunction(self._function) and self._arguments.suit_jit
        return jax.jit(self._function) if is_plain else self._function, self._arguments.like(placed)


@dataclass(frozen=True)
class _FlatJit:
    """A jitted step whose arguments `jax.jit` cannot take: they hold NNX variables, or leaves that are not arrays."""

    jitted: Any
    arguments: _Arguments

    def __call__(self, *args: Any) -> Any:
        skeleton, arrays = self.arguments.split(args)
        results = self.jitted(skeleton, *arrays)
        updated = dict(zip(self.arguments.variables[::-1], results.arrays[::-1], strict=False))
        for leaf, number in self.arguments.leaves(args):
            if number in updated:
                leaf.set_raw_value(updated[number])
        return results.rebuilt()

    def trace(self, *args: Any) -> Any:
        skeleton, arrays = self.arguments.split(args)
        return self.jitted.trace(skeleton, *arrays)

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


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
    return [names[place] if place < len(names) else f"args[{place}]" for place in range(count)]


def _check_mesh(mesh: Any, wanted: dict[str, int], kinds: Sequence[AxisType]) -> None:
    make = f"jax.make_mesh({(*wanted.values(),)}, {(*wanted,)}, (jax.sharding.AxisType.Auto,) * {len(wanted)})"
    if not isinstance(mesh, Mesh | AbstractMesh) or dict(mesh.shape) != wanted:
        raise InputError(f"This sharding is for another mesh than {mesh!s:.200}. Give apply {make}.")
    if not all(kind in kinds for kind in mesh.axis_types):
        raise InputError(f"The mesh's axes must all be Auto. Give apply {make}.")
