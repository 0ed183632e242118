"""Finds how to shard the step of a training script that was written for one device.

It prints the mesh, a PartitionSpec for each argument and the constraints to add. If the step is already sharded, it
says how that compares. This runs the script's code as `meshlens run` does, confined and with no weights allocated.
Our flags come first: all that follows SCRIPT, or -m MODULE, is the script's.

Examples:
  meshlens shard --gpus=64 train.py --model=8b
  meshlens shard --mesh=data=8,model=8 --pin="params['embed']=model,None" train.py
"""

import functools
import math
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from meshlens.commands.programs import Pricer, axis_sizes
from meshlens.commands.run.command import DEFAULT_GPUS, SimulationOptions
from meshlens.commands.run.runner import step_of
from meshlens.options.call import Call, TraceOptions
from meshlens.options.compiling import COMPILING, DECLARED, DeclaredOptions, auto_compiler_option, no_cache_option
from meshlens.options.declaration import option, switch
from meshlens.options.hardware import RUNS_ON, HardwareOptions, gpus_option
from meshlens.options.script import PROCESS, WHAT
from meshlens.render.progress import tell
from meshlens.render.words import listed
from meshlens.roofline.errors import InputError, naming_keywords
from meshlens.roofline.io import join_settings
from meshlens.roofline.target import Target
from meshlens.roofline.workload.rules import check_gpus
from meshlens.sharding.capture.process import Launcher
from meshlens.sharding.compiler.program import Program
from meshlens.sharding.hlo.declared import Declared
from meshlens.sharding.search.classes import pinned
from meshlens.sharding.search.graph import Graph, Sharding
from meshlens.sharding.search.script import inspect_step, lower_step

from .result import FoundSharding
from .solver import Solver

FIXED = "What is fixed"
MAX_AXES = 8  # of a given mesh, that have more than one device


def parse_pin(text: str, name: str) -> dict[str, Any]:
    """Reads `PATH=AXES,AXES,...`, where a dimension's axes are joined by `+`, and `None` or nothing leaves it whole."""
    path, equals, spec = text.rpartition("=")
    if not (equals and path.strip()):
        raise InputError(f"{name} takes an argument and its spec, as in \"params['w']=None,model\", not {text[:80]!r}.")
    dims = [[axis.strip() for axis in dim.split("+")] for dim in spec.split(",")] if spec.strip() else []
    return {path.strip(): [tuple(axis for axis in axes if axis not in ("", "None")) for axes in dims]}


@dataclass(frozen=True, kw_only=True)
class SearchOptions(HardwareOptions, DeclaredOptions, TraceOptions):
    """The options of `shard` that hold for a function as for a script."""

    gpus: int | None = gpus_option(f"How many to shard over (default: the mesh's, or {DEFAULT_GPUS})")
    mesh: Any = option("AXIS=N,...", "The mesh, outermost axis first (default: searched)", section=FIXED, takes=object)
    pin: tuple[Any, ...] = option(
        "PATH=AXES,...",
        "The spec of the arguments at a path, in which * is any text. Needs --mesh. Repeatable",
        parse_pin,
        section=FIXED,
        repeats=True,
        takes=dict,
    )
    strict: bool = switch("Exit 1 if nothing fits, or if the price is only a lower bound", section=WHAT)
    compiler: str = auto_compiler_option()
    no_cache: bool = no_cache_option()

    def pricer(self, timeout_s: float, compiler_options: dict[str, Any] | None = None) -> Pricer:
        """Returns what compiles and prices each sharding, with its first worker started."""
        target = Target.of(self.hardware(), self.stack, self.ideal, self.memory_margin)
        declared = Declared.of(**self.declared())
        pricer = Pricer(target, self.compiler, declared, compiler_options or {}, not self.no_cache, timeout_s)
        pricer.prepare()
        return pricer

    def fixed_mesh(self) -> dict[str, int] | None:
        """Returns the mesh that the user gave, as a shape or as a JAX mesh."""
        return None if self.mesh is None else axis_sizes(getattr(self.mesh, "shape", self.mesh))

    def devices(self, own: int = 1) -> int:
        """Returns how many of JAX's devices to shard over. `own` is how many the step is already sharded over."""
        cluster, mesh = self.hardware(), self.fixed_mesh()
        in_mesh, gpus = math.prod(mesh.values()) if mesh else None, self.gpus or self.fixed_gpus()
        devices = gpus * cluster.gpu.devices if gpus else in_mesh or (own if own > 1 else DEFAULT_GPUS)
        if in_mesh not in (None, devices):
            raise InputError(f"--mesh has {in_mesh:,} devices, and --gpus gives {devices:,}. Leave one of them out.")
        check_gpus(devices)
        cluster.topology.check(max(devices // cluster.gpu.devices, 1))
        return devices


@dataclass(frozen=True, kw_only=True)
class ShardOptions(SearchOptions, SimulationOptions):
    """The options of `shard` for a script."""

    SECTIONS = (WHAT, RUNS_ON, FIXED, PROCESS, DECLARED, COMPILING)


class _Shard(Call[ShardOptions, FoundSharding]):
    """Takes a function and its arguments, or else a script and its own."""

    def __call__(self, *arguments: Any, **keywords: Any) -> FoundSharding:
        if not arguments or isinstance(arguments[0], str | os.PathLike):
            return super().__call__(*arguments, **keywords)
        with naming_keywords():
            return _shard_function(arguments[0], arguments[1:], **keywords)


@functools.partial(_Shard, ShardOptions)
def shard(options: ShardOptions) -> FoundSharding:
    """Finds the mesh and the shardings with which a step is fastest and fits. Nothing is allocated, and nothing runs.

    Give a step and its arguments as `analyze` takes them, or a script and its arguments as `run` does. A function also
    takes `compiler_options` and `timeout_s`, and none of the keywords about a script's process.

    >>> found = meshlens.shard(train_step, state, batch, gpus=64, cluster="h100")
    >>> sharded, shardings = found.apply(mesh)
    >>> meshlens.shard("train.py", "--model=8b", gpus=64).mesh
    """
    devices, pricer = options.devices(), options.pricer(options.timeout)
    request = replace(options.request(max(devices // options.hardware().gpu.devices, 1)), inspect=inspect_step)
    with Launcher(options.launch()) as launcher:
        tell(f"Running {options.script} until its step repeats. The losses that it prints are made up.")
        capture = launcher.capture(request, keep=True)
        programs = [part.captured for part in step_of(capture, request, options.timeout).parts]
        if capture.ending.kind == "failed" or not capture.inspected:
            why = (
                f"failed: {capture.ending.detail}" if capture.ending.kind == "failed" else "has no matmul in its step."
            )
            raise InputError(f"{options.script} {why}")
        name, graph = capture.inspected
        own = next((captured.program for captured in programs if captured.function == name), None)
        others = [captured.function for captured in programs if captured.function != name and not captured.eager]
        notes = [f"Only {name} is sharded and priced. The step also runs {listed(others)}."] if others else []
        title = f"{name} of {shlex.join([options.script, *options.args])}"
        lower = functools.partial(launcher.ask, lower_step)
        return _found(options, title, graph, lower, pricer, own if isinstance(own, Program) else None, notes)


def _shard_function(
    function: Callable[..., Any],
    args: Sequence[Any],
    *,
    compiler_options: dict[str, Any] | None = None,
    timeout_s: float | None = None,
    **keywords: Any,
) -> FoundSharding:
    options = SearchOptions.of(**keywords)
    options.devices()
    pricer = options.pricer(math.inf if timeout_s is None else timeout_s, compiler_options)
    from meshlens.sharding.compiler.lowering import lower
    from meshlens.sharding.search.steps import UsersStep

    step = UsersStep(function, args)
    traced = step.traced
    own = lower(function, args) if traced.has_shardings else None
    found = replace(_found(options, traced.name, traced.graph, traced.lower, pricer, own, []), step=step)
    options.draw(found)
    return found


def _found(
    options: SearchOptions,
    title: str,
    graph: Graph,
    lower: Callable[[Sharding], Program],
    pricer: Pricer,
    own: Program | None,
    notes: list[str],
) -> FoundSharding:
    devices, mesh = options.devices(own.devices if own else 1), options.fixed_mesh()
    if graph.mesh:
        if math.prod(graph.mesh.values()) != devices or list((mesh or graph.mesh).items()) != list(graph.mesh.items()):
            raise InputError(
                f"The step has a shard_map on the mesh {join_settings(graph.mesh)}, which is kept as written. Leave "
                "out --mesh and --gpus, or build the step for the mesh that you want."
            )
        mesh = graph.mesh
        notes.append("The step's shard_map regions are kept as written, and so is their mesh.")
    if mesh and sum(size > 1 for size in mesh.values()) > MAX_AXES:
        raise InputError(f"The search takes a mesh of at most {MAX_AXES} axes. Join some of them.")
    if pins := {path: spec for pin in options.pin for path, spec in pin.items()}:
        if not mesh:
            raise InputError("--pin names mesh axes, so give --mesh too.")
        graph = pinned(graph, pins, mesh)
    if own and own.devices not in (1, devices):
        notes.append(f"The step is written for {own.devices:,} devices, so its own sharding is not compared.")
    # What the user fixes holds for the answer, and their own sharding may break it.
    comparable = own and own.devices == devices > 1 and not pins and own.mesh == (mesh or own.mesh)
    solver = Solver(graph, lower, pricer)
    attempts = solver.attempts(devices, mesh, own if comparable else None)
    return FoundSharding(
        title=title,
        graph=graph,
        attempts=tuple(attempts),
        estimated=solver.estimated,
        failures=dict(solver.failures),
        enough=None if attempts[0].report.fits or pins or graph.mesh else solver.enough(devices),
        notes=tuple(notes),
        strict=options.strict,
    )
