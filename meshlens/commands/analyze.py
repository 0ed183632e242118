"""`analyze` and `analyze_file`: from a user's JAX function or HLO dump to a report."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshlens.roofline.errors import InputError, naming_keywords
from meshlens.roofline.hardware.cluster import Cluster, load_cluster, preset_named
from meshlens.roofline.hardware.stack import Stack
from meshlens.roofline.report import Report
from meshlens.roofline.target import Target
from meshlens.sharding.compiler.program import CompileError
from meshlens.sharding.findings.marking import mark_waste
from meshlens.sharding.hlo.declared import Declared
from meshlens.sharding.hlo.files import Backend, dump_target, load_text
from meshlens.sharding.hlo.parser import parse_module
from meshlens.sharding.hlo.reading import Habits, read_module

from .programs import MeshShape, Pricer, axis_sizes

USUAL_GPU, USUAL_TPU = "h100", "tpu-v5p"  # for a dump that names no chip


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


@naming_keywords()
def analyze(
    fn: Callable[..., Any],
    *args: Any,
    cluster: str | Path | Cluster = "h100",
    compiler: str = "auto",
    stack: str | Stack = "jax",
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
    pricer = Pricer(target, compiler, declared, compiler_options or {}, timeout_s=timeout_s or math.inf)
    pricer.prepare()
    from meshlens.sharding.compiler.lowering import lower

    (report,) = pricer([lower(fn, args)])
    if isinstance(report, str):
        raise CompileError(report)
    return report


@naming_keywords()
def analyze_file(
    path: str | Path,
    *,
    mesh: MeshShape | None = None,
    cluster: str | Path | Cluster | None = None,
    stack: str | Stack = "jax",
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
    target = Target.of(hardware, stack, ideal)
    ledger = mark_waste(module, read_module(module, mesh=axes, declared=declared, habits=Habits.of(hardware.gpu)))
    return target.report(replace(ledger, own_program=True, notes=(*notes, *choice, *ledger.notes)))
