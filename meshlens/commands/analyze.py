"""`analyze`, `analyze_file` and `sweep_program`: from a user's JAX function or HLO dump to a report."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshlens.roofline.errors import InputError, naming_keywords, unknown
from meshlens.roofline.hardware.cluster import Cluster, load_cluster, preset_named
from meshlens.roofline.io import join_settings, split_settings
from meshlens.roofline.report import Report
from meshlens.roofline.target import Target
from meshlens.roofline.units import parse_count
from meshlens.roofline.workload.rules import check_gpus, divisors
from meshlens.sharding.compiler.compiling import program_task, target_of
from meshlens.sharding.compiler.program import CompileError, first_line
from meshlens.sharding.compiler.tasks import run_tasks
from meshlens.sharding.compiler.workers import FOR_PROGRAMS, POOL
from meshlens.sharding.findings.marking import mark_waste
from meshlens.sharding.hlo.declared import Declared
from meshlens.sharding.hlo.files import Backend, dump_target, load_text
from meshlens.sharding.hlo.parser import parse_module
from meshlens.sharding.hlo.reading import platform_of, read_module

from .programs import ProgramSweep, rank

# The cluster to price an HLO dump on, when the user names none.


USUAL_GPU, USUAL_TPU = "h100", "tpu-v5p"


def cluster_of(target: Backend) -> tuple[Cluster, tuple[str, ...]]:
    """Returns the preset of the hardware that a dump was compiled for, with a note that says how it was chosen."""
    if preset := preset_named(target.device):
        cluster, why = load_cluster(preset), f"The dump was compiled for {target.device}"
    elif target.device or target.platform == "tpu":
        cluster = load_cluster(USUAL_TPU if target.platform == "tpu" else USUAL_GPU)
        why = (
            f"There is no preset for {target.device}" if target.device else "The dump does not say which TPU it is for"
        )
    else:
        return load_cluster(USUAL_GPU), ()
    with contextlib.suppress(InputError):  # a shape that this preset is not offered in takes the usual one
        cluster = cluster.sliced(target.topology or None)
    return cluster, (f"{why}, so it is priced on {cluster.name}. Name a cluster to take another.",)


# The meshes that a function is swept over.


MAX_MESHES = 1000

MeshShape = Mapping[str, int] | str  # {"data": 4, "model": 2} or "data=4,model=2", outermost axis first


def chosen_meshes(meshes: Iterable[Any] | None, gpus: int | None, axes: Sequence[str]) -> list[Any]:
    """Returns `meshes` as a list, or else every way to divide `gpus` among `axes`."""
    if meshes is not None and gpus is None and not axes:
        one = isinstance(meshes, str | Mapping) or not isinstance(meshes, Iterable)
        chosen: list[Any] = [meshes] if one else list(meshes)
    elif meshes is None and gpus is not None and axes:
        check_gpus(count := parse_count(gpus, "gpus"))
        chosen = _divisions(count, [axes] if isinstance(axes, str) else list(axes))
    else:
        raise InputError('Give either meshes, or gpus and axes, as in gpus=64, axes=("data", "model").')
    if not 0 < len(chosen) <= MAX_MESHES:
        raise InputError(f"A sweep takes from 1 to {MAX_MESHES:,} meshes. Name those that you want in `meshes`.")
    return chosen


def _divisions(gpus: int, axes: list[str]) -> list[dict[str, int]]:
    shapes: list[dict[str, int]] = [{}]
    for axis in axes[:-1]:
        within_limit = shapes[: MAX_MESHES + 1]
        shapes = [each | {axis: size} for each in within_limit for size in divisors(gpus // math.prod(each.values()))]
    return [shape | {axes[-1]: gpus // math.prod(shape.values())} for shape in shapes]


def jax_mesh(shape: Any, axis_type: str) -> Any:
    """Returns a JAX mesh as it is, and makes a shape an abstract mesh whose axes are `auto` or `explicit`."""
    from jax.sharding import AbstractMesh, AxisType, Mesh

    if isinstance(shape, Mesh | AbstractMesh):
        return shape
    types = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
    if axis_type not in types:
        raise unknown("axis_type", axis_type, types)
    sizes = axis_sizes(shape)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types=(types[axis_type],) * len(sizes))


def axis_sizes(shape: MeshShape) -> dict[str, int]:
    """Reads and checks the sizes of a mesh's axes."""
    given = split_settings(shape, "A mesh") if isinstance(shape, str) else shape
    if not isinstance(given, Mapping):
        raise InputError(f'A mesh shape names its axes, as in {{"data": 4, "model": 2}}, not {shape!r:.40}.')
    sizes = {axis: parse_count(size, f"The mesh axis {axis}") for axis, size in given.items()}
    check_gpus(math.prod(sizes.values()))
    return sizes


# A user's own program, from a JAX function or an HLO dump to a report.


@naming_keywords()
def analyze(
    fn: Callable[..., Any],
    *args: Any,
    cluster: str | Path | Cluster = "h100",
    compiler: str = "host",
    stack: str = "jax",
    ideal: bool = False,
    compiler_options: dict[str, Any] | None = None,
    timeout_s: float | None = None,
    kernel_costs: Any = None,
    loop_counts: Any = None,
) -> Report:
    """Returns what one call of `fn(*args)` costs on a cluster. Nothing is allocated, and nothing runs.

    An error in `fn` itself is raised as JAX raises it.

    Args:
        fn: A plain function, or one under `jax.jit`, `jax.pmap` or a library's wrapper of them. Bind keyword
            arguments with `functools.partial`.
        args: Pytrees of arrays or `ShapeDtypeStruct`s, sharded on a `Mesh` or an `AbstractMesh` of any size.
        cluster: A preset or a TOML file.
        compiler: `cuda` for XLA's whole GPU compiler, or `host` for its partitioner and our model of the rest.
            `auto` is `cuda` for NVIDIA's GPUs where a CUDA plugin is installed.
        stack: Whose calibrated rates to use.
        ideal: Whether to take peak rates, no latency and full overlap.
        compiler_options: XLA's options, over the function's own.
        timeout_s: The seconds that the compile may take.
        kernel_costs: The cost of one call of an opaque kernel on one GPU, as in
            `{"scan_fwd": {"flops": 2e12, "bytes": 1e9}}`.
        loop_counts: How often a loop that ends on data runs, as in `{"decode.py:41": 256}`.

    Example:
        >>> meshlens.analyze(train_step, state, batch, cluster="h100").step_time_s
    """
    target, declared = Target.of(cluster, stack, ideal), Declared.of(kernel_costs, loop_counts)
    target_of(compiler, target.cluster.gpu)  # refuses a wrong name before the trace
    POOL.prepare(FOR_PROGRAMS)  # the worker imports JAX while we trace
    from meshlens.sharding.compiler.lowering import lower

    program = lower(fn, args)
    program = replace(program, options=program.options | (compiler_options or {}))
    task = program_task(program, compiler, target.cluster.gpu, declared)
    (outcome,) = run_tasks([task], timeout_s=math.inf if timeout_s is None else timeout_s)
    if not outcome.ledger:
        raise CompileError(outcome.failure or "")
    return target.report(outcome.ledger)


@naming_keywords()
def analyze_file(
    path: str | Path,
    *,
    mesh: MeshShape | None = None,
    cluster: str | Path | Cluster | None = None,
    stack: str = "jax",
    ideal: bool = False,
    kernel_costs: Any = None,
    loop_counts: Any = None,
) -> Report:
    """Returns what one run of an HLO module costs on a cluster. This does not import JAX.

    `path` is an HLO text file, gzipped or not, or a folder that XLA dumped to. `mesh` names its axes, outermost first,
    as in `data=8,model=4`. With no `cluster`, it is priced on the hardware that it names, or else on H100s. The other
    keywords are those of `analyze`.
    """
    declared, axes = Declared.of(kernel_costs, loop_counts), axis_sizes(mesh) if mesh else None
    given = None if cluster is None else load_cluster(cluster)
    text, notes = load_text(path)
    module = parse_module(text)
    hardware, choice = (given, ()) if given else cluster_of(dump_target(path, module))
    pricing = Target.of(hardware, stack, ideal)
    ledger = mark_waste(module, read_module(module, mesh=axes, declared=declared, platform=platform_of(hardware.gpu)))
    return pricing.report(replace(ledger, notes=(*notes, *choice, *ledger.notes)))


@naming_keywords()
def sweep_program(
    make_step: Callable[[Any], tuple[Callable[..., Any], Sequence[Any]]],
    meshes: Iterable[MeshShape | Any] | None = None,
    *,
    gpus: int | None = None,
    axes: Sequence[str] = (),
    axis_type: str = "auto",
    cluster: str | Path | Cluster = "h100",
    compiler: str = "host",
    **settings: Any,
) -> ProgramSweep:
    """Analyzes `make_step(mesh)`, which returns a step and its arguments, on each mesh, and ranks the reports.

    Give `meshes` (shapes or JAX meshes), or `gpus` and `axes` for every way to divide the one among the other. A mesh
    on which the step fails is listed and does not end the sweep. Other keywords are those of `analyze`.
    """
    import jax

    hardware, keywords = load_cluster(cluster), list(inspect.signature(analyze).parameters)[2:]
    if mistyped := settings.keys() - keywords:
        raise unknown("keyword", min(mistyped), keywords)
    target_of(compiler, hardware.gpu)
    reports, failures, first_error = [], {}, None
    for mesh in [jax_mesh(shape, axis_type) for shape in chosen_meshes(meshes, gpus, axes)]:
        try:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                step, args = make_step(mesh)
                reports.append(analyze(step, *args, cluster=hardware, compiler=compiler, **settings))
        except Exception as error:  # JAX refuses a shape that does not divide with several kinds of error
            failures[join_settings(mesh.shape)] = first_line(f"{type(error).__name__}: {error}")
            first_error = first_error or error
    if not reports:
        name, why = next(iter(failures.items()))
        raise InputError(f"The step failed on every mesh. On {name}: {why}") from first_error
    return ProgramSweep(tuple(sorted(reports, key=rank)), failures)
