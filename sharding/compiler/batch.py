"""Many layouts of the built-in step, compiled side by side and kept on disk. The caller never imports JAX."""

import contextlib
from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from typing import Any

from meshlens.roofline.errors import InputError
from meshlens.roofline.formulas.step import with_runtime
from meshlens.roofline.hardware.cluster import Cluster, load_cluster
from meshlens.roofline.ledger import Ledger
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.rules import check_layout

from .compiling import compile_layout, layout_ledger, target_of
from .program import first_line
from .tasks import TIMEOUT_S, Task, run_tasks
from .workers import run_in_worker


@dataclass(frozen=True)
class CompiledLayout:
    """A layout with its compiled ledger, or else with one line that says why it has none."""

    layout: Layout
    ledger: Ledger | None = None
    failure: str | None = None
    cached: bool = False


def compile_layouts(job: Job, layouts: Iterable[Layout], **settings: Any) -> Generator[CompiledLayout, None, None]:
    """Compiles one job under each of `layouts`. The keywords are those of `compile_jobs`."""
    return compile_jobs([(job, layout) for layout in layouts], **settings)


def compile_jobs(
    jobs: Iterable[tuple[Job, Layout]],
    *,
    compiler: str = "host",
    cluster: str | Cluster = "h100",
    cache: bool | dict[str, Ledger] = True,
    scheduler: str | None = None,
    timeout_s: float = TIMEOUT_S,
    workers: int | None = None,
) -> Generator[CompiledLayout, None, None]:
    """Compiles the built-in step for each job and layout, and yields the results as they finish.

    `cluster` matters only to the `cuda` compiler. The other keywords are those of `run_tasks`. Closing the generator,
    or Ctrl-C within it, stops the rest.
    """
    target = target_of(compiler, load_cluster(cluster).gpu)
    waiting: dict[Task, list[tuple[Job, Layout]]] = {}
    invalid = []
    for job, layout in jobs:
        try:
            check_layout(job, layout)
        except InputError as error:
            invalid.append(CompiledLayout(layout, failure=first_line(str(error))))
        else:
            waiting.setdefault(_task(job, layout, target), []).append((job, layout))
    outcomes = run_tasks(waiting, cache=cache, scheduler=scheduler, timeout_s=timeout_s, workers=workers)
    with contextlib.closing(outcomes):
        for outcome in outcomes:
            for job, layout in waiting[outcome.task]:
                ledger = outcome.ledger and with_runtime(outcome.ledger, job, layout)
                yield CompiledLayout(layout, ledger, outcome.failure, outcome.cached)
    yield from invalid


def layout_hlo(
    job: Job, layout: Layout, *, compiler: str = "host", cluster: str | Cluster = "h100", timeout_s: float = TIMEOUT_S
) -> str:
    """Returns the text of the HLO module that one GPU runs under `layout`."""
    check_layout(job, layout)
    target = target_of(compiler, load_cluster(cluster).gpu)
    return run_in_worker(compile_layout, *_task(job, layout, target).args, timeout_s=timeout_s).text


def cache_key(job: Job, layout: Layout, target: str | None) -> str:
    """Returns the key that the ledger of this job and layout is cached under."""
    return _task(job, layout, target).key


def _task(job: Job, layout: Layout, target: str | None) -> Task:
    """Jobs that differ only in the model's name, and layouts that differ only in how they run, share one compile."""
    unnamed = replace(job, model=replace(job.model, name=""))
    return Task.of(layout_ledger, unnamed, replace(layout, tp_overlap=False, offload="none"), target)
