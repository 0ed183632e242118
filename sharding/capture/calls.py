"""The script's jit calls, eager operations and ahead-of-time compiles. Small ones run. The others give phantoms."""

import collections
import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import jax
from jax.experimental.layout import Format
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from ..compiler import private
from ..compiler.lowering import PLATFORMS, lower_jaxpr, lower_trace, program_of
from ..compiler.propagation import result_specs
from .arrays import Placed, as_phantom, new_phantom, origin_of, place
from .cluster import SimulatedBackend, for_real, is_simulated, prefers_host, runs_for_real
from .holdings import users_line
from .outline import Outline, outline_of
from .recorder import Origin, Seen
from .records import Captured, Streamed
from .values import MAX_COMPUTED, MAX_SMALL, Evaluation, Source, made_up, size_of, source_of

MAX_KEPT_LOWERINGS = 64  # by JAX's caches, where each takes up to 2 MB


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """How a jaxpr is called on arguments with certain shardings. It must not keep the jaxpr's constants alive."""

    in_avals: Sequence[Any]
    outline: Outline
    arguments: dict[int, Placed | None]  # by position: those that it uses, with the type that it takes each in
    donated: tuple[int, ...]
    results: list[Placed]
    result_shardings: Sequence[Sharding]  # which for random keys are not those of their raw data
    committed: bool
    seen: Seen | None  # none for what takes no time on the cluster's devices


class Calls:
    """Stands where JAX compiles and runs a jaxpr."""

    def __init__(self, cluster: SimulatedBackend) -> None:
        self.cluster, self.recorder, self._run = cluster, cluster.recorder, private.call_jit
        self._outlines: weakref.WeakKeyDictionary[Any, Outline] = weakref.WeakKeyDictionary()
        self._prepared: weakref.WeakKeyDictionary[Any, dict[Any, Prepared]] = weakref.WeakKeyDictionary()
        self._lowering, self._lowerings = threading.RLock(), itertools.count(1)

    def call(self, *arguments: Any, **params: Any) -> tuple[Any, ...]:
        """Returns what JAX's own function does: the results, and an executable for later calls if there is one."""
        if runs_for_real() or _can_run(self._outline(params), arguments, params):
            with for_real():
                return self._run(*arguments, **params)
        types = tuple(map(private.argument_type, arguments))
        key = types, prefers_host(), tuple(value for name, value in params.items() if name != "jaxpr")
        known = self._prepared.setdefault(params["jaxpr"], {})
        if (prepared := known.get(key)) is None:
            prepared = known[key] = self._prepare_call(arguments, types, params)
        return self.execute(params["jaxpr"], prepared, arguments), None, None, []

    def execute(self, closed: Any, prepared: Prepared, arguments: Sequence[Any]) -> list[Any]:
        """Records one call, and returns its results."""
        outline, jaxpr, origin = prepared.outline, closed.jaxpr, origin_of(arguments)
        phantoms, where = list(map(as_phantom, arguments)), ""
        if prepared.seen:
            where = users_line()
            pairs = ((phantoms[position], placed) for position, placed in prepared.arguments.items())
            taken = tuple(
                phantom.allocation.lifetime
                for phantom, placed in pairs
                if phantom is not None and phantom.allocation
                if placed is None or placed.shard_bytes == phantom.placed.shard_bytes
            )
            weights = origin_of(arguments[position] for position in outline.weights)
            origin = self.recorder.called(prepared.seen, taken, origin, weights)
        for position in prepared.donated:
            if (phantom := phantoms[position]) is not None:
                phantom.delete()
        # Each call's results would otherwise keep its batch in memory.
        limit = MAX_SMALL if outline.multiplies and not outline.eager else MAX_COMPUTED
        sources = [
            made_up(aval) if size_of(aval) > limit and not outline.eager else source_of(array)
            for array, aval in zip(arguments, prepared.in_avals, strict=True)
        ]
        unchanged = {
            id(variable): phantom.origin if phantom is not None else Origin()
            for variable, phantom in zip(jaxpr.invars, phantoms, strict=True)
        }
        results = zip(jaxpr.outvars, prepared.results, Evaluation(closed, sources).results(), strict=True)
        return [
            new_phantom(
                placed,
                _unless_large(source, placed),
                unchanged.get(id(variable), origin),
                prepared.committed,
                where,
                (outline.function, position),
            )
            for position, (variable, placed, source) in enumerate(results)
        ]

    def move(self, array: Any, placed: Placed, semantics: str) -> Any:
        """`jax.device_put` of a phantom. A new layout over the same devices is a program, and so is a host copy."""
        phantom: Any = as_phantom(array)
        donates = semantics == "DONATE_INPUT"
        before, committed = phantom.placed, is_simulated(placed.sharding)
        stays = before.devices == placed.devices and before.sharding.is_equivalent_to(placed.sharding, phantom.ndim)
        same_devices = before.sharding._internal_device_list == placed.sharding._internal_device_list
        if phantom.size > MAX_SMALL and not stays:
            if before.devices and placed.devices and same_devices and not placed.keys:
                with jax.sharding.set_mesh(None):
                    return jax.jit(device_put, out_shardings=placed.sharding, donate_argnums=(0,) if donates else ())(
                        array
                    )
            if bool(before.devices) != bool(placed.devices):
                self._copy_with_host(phantom, placed)
        # An array that is replicated onto more devices keeps its buffer where it already is.
        spreads = frozenset() < before.devices < placed.devices and before.shard_bytes == placed.shard_bytes
        shared = phantom.allocation if (stays or spreads) and semantics != "ALWAYS_COPY" else None
        if shared:
            shared.lifetime.devices |= placed.devices
        moved = new_phantom(placed, phantom.source, phantom.origin, committed, users_line(), shares=shared)
        if donates and not shared:
            phantom.delete()
        return moved

    def _copy_with_host(self, phantom: Any, target: Placed) -> None:
        on_device = target if target.devices else phantom.placed
        size, mesh = on_device.shard_bytes, _axes(on_device.sharding)
        copy = Streamed(mesh=mesh, argument_bytes=0, result_bytes=size if target.devices else 0, host_bytes=size)
        key = ("device_put", size, copy.result_bytes)
        captured = Captured(function="device_put", program=copy, where=users_line(), eager=True)
        seen = Seen(captured=captured, role=key, signature=key, device=min(on_device.devices))
        self.recorder.called(self.recorder.programs.setdefault(key, seen), (), phantom.origin, Origin())

    def _prepare_call(self, arguments: Sequence[Any], types: tuple[Any, ...], params: dict[str, Any]) -> Prepared:
        """Lowers the jaxpr, unless it is simple and on one device, where its results and its cost are plain."""
        outline, jaxpr = self._outline(params), params["jaxpr"]
        phantoms = [phantom for phantom in map(as_phantom, arguments) if phantom is not None]
        if _is_simple(outline) and not _is_placed(outline, params) and not any(array.committed for array in phantoms):
            here = private.on_one_device(self.cluster.default_device())
            taken: dict[int, Placed | None] = dict(enumerate(place(aval, here) for aval in jaxpr.in_avals))
            return self._prepared_as(params, taken, [here] * len(jaxpr.out_avals), False, None)
        keywords = params | {"lowering_platforms": PLATFORMS, "pgle_profiler": None}
        with self._lowering:
            lowering = lower_jaxpr(jaxpr, lambda rules: private.lower_jit(types, **keywords, lowering_parameters=rules))
            if next(self._lowerings) % MAX_KEPT_LOWERINGS == 0:
                private.lowerings.cache_clear()
                private.modules.cache_clear()
        return self.prepare(params, lowering)

    def prepare(self, params: dict[str, Any], lowering: Any, options: dict[str, Any] | None = None) -> Prepared:
        """Describes the jit call that has these parameters, from JAX's lowering of it."""
        details, jaxpr = lowering.compile_args, params["jaxpr"]
        default = self.cluster.first_device if self._outline(params).learns else self.cluster.default_device()
        shardings = (*details["in_shardings"], *details["out_shardings"])
        alone = next((one for one in shardings if _is_settled(one)), private.on_one_device(default))
        meshes = _meshes(lowering)
        taken = {
            position: place(jaxpr.in_avals[position], sharding) if _is_settled(sharding) else None
            for position, sharding in _used_arguments(lowering).items()
            if position < len(jaxpr.in_avals)
        }
        results = _result_shardings(lowering, jaxpr, meshes, private.on_one_device(_first(alone)))
        results = list(map(_with_axis_types, results, jaxpr.out_avals))
        return self._prepared_as(params, taken, results, details["committed"], lowering, options)

    def _prepared_as(
        self,
        params: dict[str, Any],
        arguments: dict[int, Placed | None],
        shardings: Sequence[Sharding],
        committed: bool,
        lowering: Any,
        options: dict[str, Any] | None = None,
    ) -> Prepared:
        outline, jaxpr = self._outline(params), params["jaxpr"]
        results = list(map(place, jaxpr.out_avals, shardings))
        donated = tuple(position for position in arguments if params["donated_invars"][position])
        prepared = Prepared(
            in_avals=jaxpr.in_avals,
            outline=outline,
            arguments=arguments,
            donated=donated,
            results=results,
            result_shardings=shardings,
            committed=committed,
            seen=None,
        )
        placements = [placed.sharding for placed in (*results, *arguments.values()) if placed]
        on_host = bool(placements) and not outline.learns and not any(map(is_simulated, placements))
        if on_host or (outline.eager and outline.largest <= MAX_SMALL):
            return prepared
        key = outline.signature, tuple(_splits(placed) for placed in (*arguments.values(), *results))
        if key not in self.recorder.programs:
            self.recorder.programs[key] = Seen(
                captured=self._captured(prepared, lowering, options or {}),
                role=outline.role,
                signature=outline.signature,
                inputs=outline.inputs,
                device=min((_first(sharding).id for sharding in placements), default=0),
                updates=outline.updates,
                tokens=outline.tokens,
                parameters=params if self.recorder.request.inspect and outline.multiplies else None,
            )
        return replace(prepared, seen=self.recorder.programs[key])

    def _captured(self, prepared: Prepared, lowering: Any, options: dict[str, Any]) -> Captured:
        outline, meshes = prepared.outline, _meshes(lowering) if lowering else []
        program: Any
        if lowering is None or (_is_simple(outline) and (outline.largest <= MAX_SMALL or _keeps_layout(prepared))):
            program = _streamed(prepared, dict(meshes[0].shape) if meshes else {})
        else:
            program = program_of(lowering)
            program = replace(program, options=program.options | options)
        mesh = next((mesh for mesh in meshes if dict(mesh.shape) == program.mesh), None)
        return Captured(
            function=outline.function,
            program=program,
            where=users_line(),
            eager=outline.eager,
            multiplies=outline.multiplies,
            learns=outline.learns,
            device_order=self.cluster.device_order(mesh) if mesh else (),
        )

    def _outline(self, params: dict[str, Any]) -> Outline:
        if (outline := self._outlines.get(jaxpr := params["jaxpr"])) is None:
            outline = self._outlines[jaxpr] = outline_of(jaxpr, params["name"], params["inline"])
            if params["name"] == device_put.__name__:
                outline = self._outlines[jaxpr] = replace(outline, eager=True)
        return outline


def device_put(array: Any) -> Any:
    """Jitted with an output sharding, this is the program that gives an array another layout."""
    return array


def _is_placed(outline: Outline, params: dict[str, Any]) -> bool:
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return outline.needs_devices or not params["ctx_mesh"].empty or any(isinstance(one, Sharding) for one in shardings)


def _is_simple(outline: Outline) -> bool:
    return not outline.multiplies and (outline.elementwise or outline.largest <= MAX_SMALL)


def _can_run(outline: Outline, arguments: Sequence[Any], params: dict[str, Any]) -> bool:
    """Whether this is a small operation on real arrays, or a data loader's function, that is not for the cluster."""
    if outline.largest > MAX_COMPUTED or any(as_phantom(array) is not None for array in arguments):
        return False
    mesh, shardings = params["ctx_mesh"], (*params["in_shardings"], *params["out_shardings"])
    named = [sharding for sharding in shardings if isinstance(sharding, Sharding)]
    named += [] if mesh.empty else [NamedSharding(mesh, PartitionSpec())]
    if any(map(is_simulated, named)):
        return False
    if (named or prefers_host()) and not outline.multiplies and not (outline.needs_devices and mesh.empty):
        return True
    return outline.eager and outline.largest <= MAX_SMALL and not _is_placed(outline, params)


def _used_arguments(lowering: Any) -> dict[int, Any]:
    """Returns the sharding of each argument that a lowering uses, by position. Hoisted constants come before them."""
    details, constants = lowering.compile_args, len(lowering.const_args)
    used = zip(sorted(details["kept_var_idx"]), details["in_shardings"], strict=False)
    return {position - constants: sharding for position, sharding in used if position >= constants}


def _meshes(lowering: Any) -> list[Mesh]:
    """Returns the meshes of devices that a lowering names, those of its arguments first."""
    details = lowering.compile_args
    shardings = (*details["in_shardings"], *details["out_shardings"], *details["intermediate_shardings"])
    named = [*(getattr(sharding, "mesh", None) for sharding in shardings), details["context_mesh"]]
    return [mesh for mesh in dict.fromkeys(named) if isinstance(mesh, Mesh) and not mesh.empty]


def _result_shardings(lowering: Any, jaxpr: Any, meshes: list[Mesh], alone: Sharding) -> list[Sharding]:
    """Returns the sharding of each result: the one that was asked for, or else the one that XLA would choose."""
    asked = lowering.compile_args["out_shardings"][: len(jaxpr.out_avals)]
    if not meshes or all(map(_is_settled, asked)):
        return [sharding if _is_settled(sharding) else alone for sharding in asked]

    details = lowering.compile_args
    arguments = zip(details["in_shardings"], details["global_in_avals"], strict=False)
    first: Any
    first_aval: Any
    first, first_aval = next((pair for pair in arguments if isinstance(pair[0], NamedSharding)), (None, None))

    def on_a_mesh(spec: PartitionSpec, aval: Any) -> NamedSharding:
        """As JAX does, this returns the first argument's own sharding where that means the same."""
        axes = {axis for entry in spec for axis in _named_axes(entry)}
        chosen = NamedSharding(next(mesh for mesh in meshes if axes <= set(mesh.axis_names)), spec)
        comparable = _is_settled(first) and first.memory_kind == chosen.memory_kind and first_aval.ndim == aval.ndim
        return (
            first if comparable and first.mesh == chosen.mesh and first.is_equivalent_to(chosen, aval.ndim) else chosen
        )

    specs = result_specs(lowering.stablehlo())[len(details["ordered_effects"]) :]
    results = zip(asked, specs, jaxpr.out_avals, strict=False)
    return [sharding if _is_settled(sharding) else on_a_mesh(spec, aval) for sharding, spec, aval in results]


def _with_axis_types(sharding: Sharding, aval: Any) -> Sharding:
    """A result may have other axis types than the arguments, as on the way into `auto_axes`."""
    typed = getattr(getattr(aval, "sharding", None), "mesh", None)
    if not isinstance(sharding, NamedSharding) or typed is None or typed.shape_tuple != sharding.mesh.shape_tuple:
        return sharding
    return sharding.update(mesh=sharding.mesh.update(axis_types=typed.axis_types))


def _is_settled(sharding: Any) -> bool:
    if isinstance(sharding, NamedSharding):
        return isinstance(sharding.mesh, Mesh) and PartitionSpec.UNCONSTRAINED not in tuple(sharding.spec)
    return isinstance(sharding, Sharding) and sharding.num_devices == 1


def _first(sharding: Sharding) -> Any:
    return sharding._device_assignment[0]


def _axes(sharding: Sharding) -> dict[str, int]:
    return dict(sharding.mesh.shape) if isinstance(sharding, NamedSharding) else {}


def _named_axes(entry: Any) -> tuple[str, ...]:
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)


def _splits(placed: Placed | None) -> tuple[tuple[int, str, int], ...]:
    """Returns what tells a sharding from others that compile differently: the axes that really split each dimension."""
    if placed is None or not isinstance(sharding := placed.sharding, NamedSharding):
        return ()
    sizes = sharding.mesh.shape
    axes = ((dimension, axis) for dimension, entry in enumerate(sharding.spec) for axis in _named_axes(entry))
    return tuple((dimension, axis, sizes[axis]) for dimension, axis in axes if sizes[axis] > 1)


def _keeps_layout(prepared: Prepared) -> bool:
    """Whether all its large arrays are split alike, so that it sends nothing but small sums."""
    arrays = (placed for placed in (*prepared.arguments.values(), *prepared.results) if placed)
    return len({_splits(placed) for placed in arrays if size_of(placed.aval) > MAX_SMALL}) <= 1


def _streamed(prepared: Prepared, mesh: dict[str, int]) -> Streamed:
    sizes = {
        position: (placed or place(prepared.in_avals[position], prepared.results[0].sharding)).shard_bytes
        for position, placed in prepared.arguments.items()
        if placed or (prepared.results and not _splits(prepared.results[0]))
    }
    return Streamed(
        mesh=mesh,
        argument_bytes=sum(sizes.values()),
        result_bytes=sum(placed.shard_bytes for placed in prepared.results),
        donated_bytes=sum(sizes.get(position, 0) for position in prepared.donated),
    )


def _unless_large(source: Source, placed: Placed) -> Source | None:
    return None if size_of(placed.aval) > MAX_COMPUTED else source


class Executable:
    """Stands in for `jax.stages.Compiled`, and for its runtime executable. Its analyses are meshlens's own figures."""

    def __init__(self, calls: Calls, trace: Any, lowering: Any, options: dict[str, Any]) -> None:
        self._calls, self._trace, self._lowering = calls, trace, lowering
        self._prepared = calls.prepare(trace._params, lowering, options)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        arguments = [*self._trace._consts, *jax.tree.leaves((args, keywords))]
        return self._trace.out_tree.unflatten(
            self._calls.execute(self._trace._params["jaxpr"], self._prepared, arguments)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trace, name)  # the types and trees of its arguments and results

    @property
    def input_shardings(self) -> Any:
        """The shardings of the arguments and keywords. An argument that is not used has none."""
        used = _used_arguments(self._lowering)
        shardings = map(used.get, range(len(self._trace._consts), len(self._trace.jaxpr.in_avals)))
        return self._trace.in_tree.unflatten(one if isinstance(one, Sharding) else None for one in shardings)

    @property
    def output_shardings(self) -> Any:
        """The shardings of the results."""
        return self._trace.out_tree.unflatten(self._prepared.result_shardings)

    input_formats = property(lambda self: jax.tree.map(partial(Format, None), self.input_shardings))
    output_formats = property(lambda self: jax.tree.map(partial(Format, None), self.output_shardings))

    @cached_property
    def _figures(self) -> dict[str, int]:
        seen = self._prepared.seen
        captured = seen.captured if seen else Captured(function="", program=_streamed(self._prepared, {}))
        if isinstance(answer := self._calls.recorder.ask(captured), str):
            raise jax.errors.JaxRuntimeError(answer)
        return answer

    def memory_analysis(self) -> SimpleNamespace:
        """Returns XLA's memory statistics, in bytes a device."""
        figures = self._figures
        results = sum(placed.shard_bytes for placed in self._prepared.results if placed.devices)
        sizes = {
            "argument": figures["arguments"],
            "output": results,
            "alias": max(results - figures["outputs"], 0),
            "temp": figures["temporaries"],
            "generated_code": 0,
        }
        on_host = {f"host_{part}": figures["host"] if part == "temp" else 0 for part in sizes}
        peak = figures["arguments"] + figures["outputs"] + figures["temporaries"]
        statistics = {f"{part}_size_in_bytes": size for part, size in (sizes | on_host).items()}
        return SimpleNamespace(**statistics, peak_memory_in_bytes=peak, serialized_buffer_assignment_proto=b"")

    def cost_analysis(self) -> dict[str, float]:
        """Returns one device's FLOPs and HBM bytes. Unlike XLA's, these count every iteration of a loop."""
        figures = {"flops": float(self._figures["flops"]), "bytes accessed": float(self._figures["bytes"])}
        return collections.defaultdict(float, figures)

    def as_text(self) -> str:
        """Returns the module as it was before any compile."""
        return self._lowering.as_text()

    def runtime_executable(self) -> "Executable":
        """Returns itself."""
        return self

    def hlo_modules(self) -> list[Any]:
        """Returns the module as it was before any compile."""
        return [self._lowering.hlo().get_hlo_module()]

    get_compiled_memory_stats = memory_analysis


def install_calls(cluster: SimulatedBackend) -> Calls:
    """Makes JAX's jit calls, lowerings and compiles ours."""
    calls = Calls(cluster)
    traces: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by their lowering

    def lower(trace: Any, **_: Any) -> jax.stages.Lowered:
        traces[lowering := lower_trace(trace)] = trace
        return jax.stages.Lowered(lowering, trace.args_info, trace.out_tree)

    def compile(stage: Any, compiler_options: dict[str, Any] | None = None, **_: Any) -> Executable:
        return Executable(calls, traces[stage._lowering], stage._lowering, compiler_options or {})

    jax.stages.Traced.lower = lower  # type: ignore[method-assign, assignment]
    jax.stages.Lowered.compile = compile  # type: ignore[method-assign, assignment]
    jax.stages.Lowered.cost_analysis = lambda stage: compile(stage).cost_analysis()  # type: ignore[method-assign, assignment]
    private.replace("call_jit", calls.call)
    return calls
