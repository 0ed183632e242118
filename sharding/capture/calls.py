"""Intercepts jit calls, eager operations and ahead-of-time compiles. Small ones run, and the rest are lowered."""

import itertools
import os
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from ..compiler import private
from ..compiler.devices import Device
from ..compiler.kernels import equations
from ..compiler.lowering import PLATFORMS, lower_jaxpr, lower_trace, program_of
from ..compiler.propagation import result_specs
from .arrays import (
    HEAVY,
    MAX_COMPUTED,
    PLACING,
    Call,
    Source,
    as_phantom,
    is_computing,
    made_up,
    multiplies,
    new_phantom,
    origins_of,
    size_of,
    source_of,
)
from .recorder import Recorder
from .records import Captured
from .transfers import MAX_REAL

# What a jaxpr's structure says about its part in a script.


_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_PMAP_FILE = os.path.join(_JAX_FOLDER, "_src", "pmap.py")
_NEEDS_DEVICES = PLACING | {"shard_map", "pallas_call", "mpmd_map", "ffi_call"}
_CONTAINERS = {"scan", "while", "shard_map"}


@dataclass(frozen=True, kw_only=True)
class Outline:
    """The outline of one jitted function or eager operation."""

    function: str
    key: Hashable  # the same for each trace of one function on arguments of the same shapes
    is_program: bool  # and not one of JAX's or a library's own operations
    multiplies: bool
    learns: bool
    updates: bool
    largest: int  # the elements of its largest argument or result
    needs_devices: bool
    weights: tuple[int, ...]  # the places of the float arguments that reach a matmul


def outline_of(jaxpr: Any, name: str, inline: Any) -> Outline:
    """Describes the closed jaxpr of a jit call, given that call's `name` and `inline`."""
    everything, types = list(equations(jaxpr.jaxpr)), (*jaxpr.in_avals, *jaxpr.out_avals)
    primitives = [equation.primitive.name for equation in everything]
    matmuls = sum(primitive in HEAVY for primitive in primitives)
    learns = bool(matmuls) and any("transpose(" in str(each.source_info.name_stack) for each in everything)
    source = jaxpr.jaxpr.debug_info.func_src_info or ""
    helper = _JAX_FOLDER in source or inline is True or getattr(inline, "name", "") == "JAX_EARLY"
    if source.partition(" at ")[2].startswith(_PMAP_FILE):
        name = _mapped_function(jaxpr) or name
    on_a_mesh = any(not each.sharding.mesh.empty for each in types if hasattr(each, "sharding"))
    return Outline(
        function=name,
        key=(name, source, matmuls, learns, tuple(getattr(each, "shape", None) for each in types)),
        is_program=not helper or learns or (matmuls > 0 and not _CONTAINERS.isdisjoint(primitives)),
        multiplies=matmuls > 0,
        learns=learns,
        updates=not _matrices(jaxpr.in_avals).isdisjoint(_matrices(jaxpr.out_avals)),
        largest=max(map(size_of, types), default=0),
        needs_devices=on_a_mesh or not _NEEDS_DEVICES.isdisjoint(primitives),
        weights=_reaching_matmuls(jaxpr.jaxpr) if matmuls else (),
    )


def _matrices(types: Sequence[Any]) -> set[tuple[Any, ...]]:
    return {(each.shape, each.dtype) for each in types if len(getattr(each, "shape", ())) > 1}


def _mapped_function(jaxpr: Any) -> str | None:
    """`pmap` jits a function of its own. The user's is the first outside JAX that it calls."""
    for equation in equations(jaxpr.jaxpr):
        frames = equation.source_info.traceback.frames if equation.source_info.traceback else ()
        inside = itertools.takewhile(lambda frame: frame.file_name != _PMAP_FILE, frames)  # innermost first
        if users := [frame for frame in inside if not frame.file_name.startswith(_JAX_FOLDER)]:
            return users[-1].function_name.rpartition(".")[2]
    return None


def _reaching_matmuls(jaxpr: Any) -> tuple[int, ...]:
    """A sum of gradients or of metrics is also fed back, but only weights and caches are multiplied."""
    reaching: set[int] = set()
    for equation in reversed(jaxpr.eqns):
        if not reaching.isdisjoint(map(id, equation.outvars)) or multiplies(equation):
            reaching.update(map(id, equation.invars))
    floats = [jax.dtypes.issubdtype(getattr(each.aval, "dtype", bool), np.inexact) for each in jaxpr.invars]
    return tuple(place for place, each in enumerate(jaxpr.invars) if floats[place] and id(each) in reaching)


@dataclass(frozen=True)
class Lowered:
    """A jaxpr, lowered for arguments with certain shardings."""

    jaxpr: Any
    outline: Outline
    lowering: Any
    first_device: Device

    @cached_property
    def meshes(self) -> list[Mesh]:
        """The meshes of devices that it names, those of its arguments first."""
        details = self.lowering.compile_args
        shardings = (*details["in_shardings"], *details["out_shardings"], *details["intermediate_shardings"])
        named = [*(getattr(each, "mesh", None) for each in shardings), details["context_mesh"]]
        return [mesh for mesh in dict.fromkeys(named) if isinstance(mesh, Mesh) and not mesh.empty]

    @cached_property
    def result_shardings(self) -> list[Sharding]:
        """The sharding of each result: the one that was asked for, or else the one that XLA would choose."""
        asked = self.lowering.compile_args["out_shardings"][: len(self.jaxpr.out_avals)]
        if not self.meshes:
            return [each if _is_settled(each) else private.on_one_device(self.first_device) for each in asked]
        if all(map(_is_settled, asked)):
            return list(asked)
        specs = result_specs(self.lowering.stablehlo())[len(self.lowering.compile_args["ordered_effects"]) :]
        return [each if _is_settled(each) else self._placed(spec) for each, spec in zip(asked, specs, strict=False)]

    def captured(self, options: dict[str, Any]) -> Captured:
        """Returns the program, with `options` for its compile."""
        program, outline = program_of(self.lowering), self.outline
        mesh = next((each for each in self.meshes if dict(each.shape) == program.mesh), None)
        return Captured(
            function=outline.function,
            calls=0,
            program=replace(program, options=program.options | options),
            multiplies=outline.multiplies,
            learns=outline.learns,
            updates=outline.updates,
            axis_order=_axis_order(mesh) if mesh else tuple(program.mesh),
        )

    def _placed(self, spec: PartitionSpec) -> NamedSharding:
        axes = {axis for each in spec if each for axis in ((each,) if isinstance(each, str) else each)}
        return NamedSharding(next(mesh for mesh in self.meshes if axes <= set(mesh.axis_names)), spec)


class Calls:
    """Stands where JAX compiles and runs a jaxpr."""

    def __init__(self, recorder: Recorder, first_device: Device) -> None:
        self._recorder, self._first_device, self._run = recorder, first_device, private.call_jit
        self._outlines: weakref.WeakKeyDictionary[Any, Outline] = weakref.WeakKeyDictionary()
        self._lowered: weakref.WeakKeyDictionary[Any, dict[Any, Lowered]] = weakref.WeakKeyDictionary()

    def call(self, *arguments: Any, **params: Any) -> tuple[Any, ...]:
        """Returns what JAX's own function does: the results, and an executable for later calls if there is one."""
        if is_computing() or _can_run(self._outline(params), arguments, params):
            return self._run(*arguments, **params)
        types = tuple(map(private.argument_type, arguments))
        jaxpr, settings = params["jaxpr"], tuple(each for name, each in params.items() if name != "jaxpr")
        known = self._lowered.setdefault(jaxpr, {})
        if (types, settings) not in known:
            keywords = params | {"lowering_platforms": PLATFORMS, "pgle_profiler": None}
            lowering = lower_jaxpr(jaxpr, lambda rules: private.lower_jit(types, **keywords, lowering_parameters=rules))
            known[types, settings] = self.lowered(params, lowering)
        return self.execute(known[types, settings], arguments), None, None, []

    def lowered(self, params: dict[str, Any], lowering: Any) -> Lowered:
        """Describes the lowering of the jit call that has these parameters."""
        return Lowered(params["jaxpr"], self._outline(params), lowering, self._first_device)

    def compile(self, lowered: Lowered, options: dict[str, Any]) -> bool:
        """Tells the recorder of a program, and returns whether XLA would have had to compile it."""
        shardings = lowered.lowering.compile_args["in_shardings"]
        specs = [_stripped(each) for each in shardings]
        return self._recorder.compiled(lowered.outline.key, specs, lambda: lowered.captured(options))

    def execute(self, lowered: Lowered, arguments: Sequence[Any]) -> list[Any]:
        """Records one call, and returns its results."""
        outline, origins = lowered.outline, origins_of(*arguments)
        sources = [source_of(each) for each in arguments]
        if outline.is_program:
            fed = outline.key in origins_of(*(arguments[place] for place in outline.weights))
            self._recorder.called(outline.key, settled=not self.compile(lowered, {}), fed=fed)
            origins |= {outline.key}
            sources = list(map(_unless_large, sources, lowered.jaxpr.in_avals))
        elif outline.largest > MAX_COMPUTED and lowered.jaxpr.eqns:  # with none, it is a transfer
            self._recorder.ran_eagerly(multiplies=outline.multiplies)
        jaxpr, committed = lowered.jaxpr.jaxpr, lowered.lowering.compile_args["committed"]
        unchanged = {id(variable): origins_of(each) for variable, each in zip(jaxpr.invars, arguments, strict=True)}
        results = zip(jaxpr.outvars, lowered.result_shardings, Call(lowered.jaxpr, sources).results(), strict=True)
        return [
            new_phantom(
                each.aval, sharding, _unless_large(source, each.aval), unchanged.get(id(each), origins), committed
            )
            for each, sharding, source in results
        ]

    def _outline(self, params: dict[str, Any]) -> Outline:
        if (jaxpr := params["jaxpr"]) not in self._outlines:
            self._outlines[jaxpr] = outline_of(jaxpr, params["name"], params["inline"])
        return self._outlines[jaxpr]


def _can_run(outline: Outline, arguments: Sequence[Any], params: dict[str, Any]) -> bool:
    """Whether this is a small operation on real arrays that has nothing to do with the cluster."""
    if outline.is_program or outline.needs_devices or outline.largest > MAX_REAL or not params["ctx_mesh"].empty:
        return False
    placed = any(isinstance(each, Sharding) for each in (*params["in_shardings"], *params["out_shardings"]))
    return not placed and all(as_phantom(each) is None for each in arguments)


def _is_settled(sharding: Any) -> bool:
    if isinstance(sharding, NamedSharding):
        return isinstance(sharding.mesh, Mesh) and PartitionSpec.UNCONSTRAINED not in tuple(sharding.spec)
    return isinstance(sharding, Sharding) and sharding.num_devices == 1


def _stripped(sharding: Any) -> object:
    """Returns what tells a sharding from others that compile differently: the axes that really split each dimension."""
    if not isinstance(sharding, NamedSharding):
        return ()
    sizes = sharding.mesh.shape
    named = (() if each is None else (each,) if isinstance(each, str) else each for each in sharding.spec)
    splits = [(dimension, axis) for dimension, axes in enumerate(named) for axis in axes if sizes[axis] > 1]
    return tuple(splits)


def _unless_large(source: Source, aval: Any) -> Source:
    """Lets go of a large array's source, or each call would keep its batch."""
    return made_up(aval) if size_of(aval) > MAX_COMPUTED else source


def _axis_order(mesh: Mesh) -> tuple[str, ...] | None:
    """Returns the order of the axes, outermost first, that lists the mesh's devices by number, if there is one."""
    ids = mesh.device_ids
    steps = [ids.take(1, axis).flat[0] - ids.flat[0] if size > 1 else 0 for axis, size in enumerate(ids.shape)]
    split = sorted((axis for axis, step in enumerate(steps) if step), key=lambda axis: -steps[axis])
    order = [split.pop(0) if step else axis for axis, step in enumerate(steps)]
    in_order = ids.transpose(order).ravel() - ids.flat[0]
    return tuple(mesh.axis_names[axis] for axis in order) if in_order.tolist() == list(range(ids.size)) else None


# `jit(f).lower(...).compile()`, which scripts use to keep the compile out of their first step's time.


class _NoMemory:
    """Has each figure of XLA's memory analysis, as zero."""

    def __getattr__(self, name: str) -> int:
        if not name.endswith("_in_bytes"):
            raise AttributeError(name)
        return 0


@dataclass(frozen=True)
class Compiled:
    """Stands in for `jax.stages.Compiled`. Its analyses are made up."""

    calls: Calls
    trace: Any
    lowered: Lowered

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        arguments = [*self.trace._consts, *jax.tree.leaves((args, keywords))]
        return self.trace.out_tree.unflatten(self.calls.execute(self.lowered, arguments))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.trace, name)  # the types and trees of its arguments and results

    @property
    def input_shardings(self) -> Any:
        """The shardings of the arguments and keywords. An argument that is not used has none."""
        details = self.lowered.lowering.compile_args
        used = dict(zip(sorted(details["kept_var_idx"]), details["in_shardings"], strict=False))
        shardings = (used.get(place) for place in range(len(self.trace._consts), len(self.trace.jaxpr.in_avals)))
        return self.trace.in_tree.unflatten(
            each if isinstance(each, jax.sharding.Sharding) else None for each in shardings
        )

    @property
    def output_shardings(self) -> Any:
        """The shardings of the results."""
        return self.trace.out_tree.unflatten(self.lowered.result_shardings)

    input_formats = property(lambda self: jax.tree.map(partial(Format, None), self.input_shardings))
    output_formats = property(lambda self: jax.tree.map(partial(Format, None), self.output_shardings))

    def memory_analysis(self) -> _NoMemory:
        """Returns an analysis in which nothing takes memory."""
        return _NoMemory()

    def cost_analysis(self) -> dict[str, float]:
        """Returns an analysis in which every count is 1."""
        return defaultdict(lambda: 1.0, {"flops": 1.0, "bytes accessed": 1.0})

    def as_text(self) -> str:
        """Returns the module as it was before any compile."""
        return self.lowered.lowering.as_text()


def install(calls: Calls) -> None:
    """Makes lowering use our rules, and compiling record the program."""
    traces: dict[Any, Any] = {}  # by their lowering

    def lower(trace: Any, **_: Any) -> jax.stages.Lowered:
        traces[lowering := lower_trace(trace)] = trace
        return jax.stages.Lowered(lowering, trace.args_info, trace.out_tree)

    def compile(stage: Any, compiler_options: dict[str, Any] | None = None, **_: Any) -> Compiled:
        trace = traces[stage._lowering]
        lowered = calls.lowered(trace._params, stage._lowering)
        calls.compile(lowered, compiler_options or {})
        return Compiled(calls, trace, lowered)

    jax.stages.Traced.lower = lower  # type: ignore[method-assign, assignment]
    jax.stages.Lowered.compile = compile  # type: ignore[method-assign, assignment]
