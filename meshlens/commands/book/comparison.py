"""The scaling book's hand formulas beside compiled programs. The compiles run in workers: this imports no JAX."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from meshlens.roofline.hardware.cluster import Cluster, load_cluster
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout, parse_setting
from meshlens.roofline.workload.models import Model
from meshlens.roofline.workload.rules import valid
from meshlens.sharding.book_mlp import mlp_ledger
from meshlens.sharding.compiler.batch import compile_jobs
from meshlens.sharding.compiler.program import CompileError
from meshlens.sharding.compiler.tasks import Task, run_tasks

from .crossovers import Compiled, GpuChapter, TpuChapter, strategy
from .formulas import D_FF, D_MODEL
from .result import MLP, BookResult, Comparison
from .terms import LayerCounts

MLP_TOKENS = 4096  # a GPU, and twice that: enough for every matmul to be compute-bound


def compare_with_book(
    model: Model,
    cluster: str | Cluster = "h100",
    *,
    seq_len: int = 4096,
    remat: str = "full",
    cache: bool = True,
    progress: Callable[[int, int], None] | None = None,
) -> BookResult:
    """Compiles DP, FSDP, TP and FSDP×TP for the book's MLP and for `model`, and sets them beside the book's formulas.

    Args:
        model: The real model to compare with the book's two matrices.
        cluster: A preset, a file or a cluster. A torus gets the book's formulas for TPUs.
        seq_len: The tokens of one of the model's sequences.
        remat: What the model recomputes, as in a layout.
        cache: Whether to read and write compiled results on disk.
        progress: Is called with the number of the model's compiles that are done, and their total.
    """
    cluster, job, remat = load_cluster(cluster), Job(model, 1, seq_len), parse_setting("remat", remat)
    chapter: TpuChapter | GpuChapter = TpuChapter(cluster) if cluster.topology.kind == "torus" else GpuChapter(cluster)
    mlp = _compile_mlp([*chapter.compared, *chapter.placed], cache)
    fitted = [layout for mesh in chapter.compared if (layout := _with_tp_that_divides(mesh, job))]
    real, failures = _compile_model([*fitted, *chapter.also_of_model], job, remat, cache, progress)
    no_tp = f"No degree of TP divides {model.name}, so TP is shown for the book's MLP alone."
    comparisons = [_comparison(mlp[mesh][0], MLP) for mesh in chapter.compared]
    comparisons += [_comparison(real[mesh][0], model.name) for mesh in fitted if mesh in real]
    return BookResult(
        comparisons=tuple(comparisons),
        crossovers=tuple(chapter.crossovers(mlp, real)),
        estimates=tuple(chapter.estimates(model, cluster, seq_len=seq_len)),
        notes=(*chapter.notes, *([no_tp] if len(fitted) < len(chapter.compared) else []), *failures),
        model=model,
        cluster=cluster,
        seq_len=seq_len,
        remat=remat,
    )


def _with_tp_that_divides(mesh: Layout, job: Job) -> Layout | None:
    if mesh.tp == 1:
        return mesh
    degrees = (mesh.tp >> halvings for halvings in range(mesh.tp.bit_length() - 1))
    return next((replace(mesh, tp=tp) for tp in degrees if _splits_evenly(job, tp)), None)


def _splits_evenly(job: Job, tp: int) -> bool:
    return not job.model.kv_heads % tp and bool(valid(job, _as_in_the_book(Layout(tp=tp), job)))


def _as_in_the_book(mesh: Layout, job: Job) -> Layout:
    """With sequence parallelism, weights gathered for each use, and experts split like any MLP."""
    return replace(Layout.of(mesh.mesh_text()), etp=mesh.tp if job.model.experts else 1)


def _batches(meshes: list[Layout]) -> Iterator[tuple[Layout, int]]:
    return ((mesh, scale) for mesh in dict.fromkeys(meshes) for scale in ((1,) if mesh.tp == mesh.gpus else (1, 2)))


def _compile_mlp(meshes: list[Layout], cache: bool) -> Compiled:
    cases = [(mesh, MLP_TOKENS * scale * mesh.gpus) for mesh, scale in _batches(meshes)]
    tasks = [Task.of(mlp_ledger, mesh, tokens, D_MODEL, D_FF) for mesh, tokens in cases]
    outcomes = {outcome.task: outcome for outcome in run_tasks(tasks, cache=cache)}
    compiled: Compiled = {}
    for (mesh, tokens), task in zip(cases, tasks, strict=True):
        if not (ledger := outcomes[task].ledger):
            raise CompileError(outcomes[task].failure)
        compiled.setdefault(mesh, []).append(LayerCounts(ledger, mesh, tokens))
    return compiled


def _compile_model(
    meshes: list[Layout], job: Job, remat: str, cache: bool, progress: Callable[[int, int], None] | None
) -> tuple[Compiled, list[str]]:
    """As in the book, a step is one microbatch."""
    cases = {}
    for mesh, scale in _batches(meshes):
        layout = replace(_as_in_the_book(mesh, job), microbatch=scale * mesh.tp, remat=remat)
        cases[layout] = mesh, replace(job, batch=scale * mesh.gpus)
    compiled: Compiled = {}
    failures = {}
    for done, result in enumerate(compile_jobs([(job, layout) for layout, (_, job) in cases.items()], cache=cache), 1):
        mesh, job = cases[result.layout]
        if result.ledger:
            compiled.setdefault(mesh, []).append(LayerCounts(result.ledger, mesh, job.tokens, job.model, job.seq_len))
        else:
            failures[mesh] = f"{job.model.name} was not compiled on {mesh.mesh_text()}: {result.failure}"
        if progress:
            progress(done, len(cases))
    whole = {
        mesh: sorted(layers, key=lambda at: at.tokens) for mesh, layers in compiled.items() if mesh not in failures
    }
    return whole, list(failures.values())


def _comparison(layer: LayerCounts, program: str) -> Comparison:
    mesh = {axis: size for axis, size in layer.layout.mesh.items() if size > 1}
    return Comparison(strategy(layer.layout), program, mesh, layer.tokens, layer.terms())
