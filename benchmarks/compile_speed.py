"""A compiled layout, from tracing to report, against a bare `jit(step).lower().compile()`; then a whole batch.

Run as `python -m benchmarks.compile_speed`. Both sides trace anew in one warm process, and are timed in CPU seconds.
"""

import contextlib
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable

from meshlens.roofline.findings.checks import with_findings
from meshlens.roofline.report import build_report
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models.load import load_model
from meshlens.sharding.compiler.batch import compile_layouts
from meshlens.sharding.compiler.compiling import layout_ledger
from meshlens.sharding.compiler.workers import POOL, Worker

GPUS, REPEATS = 256, 3
JOB = Job(load_model("llama3-70b"), batch=512, seq_len=4096)
MESHES = ("fsdp=256", "fsdp=32,tp=8", "dp=4,fsdp=8,tp=8", "pp=4,dp=8,tp=8,zero=1", "fsdp=64,cp=4", "fsdp=16,tp=8,cp=2")
LAYOUTS = [Layout.of(f"{mesh},remat=full") for mesh in MESHES]


def ours(layout: Layout) -> None:
    with_findings(build_report(layout_ledger(JOB, layout, None), "h100", job=JOB, layout=layout)).to_dict()


def bare(layout: Layout) -> None:
    import jax
    import numpy as np

    from meshlens.sharding.train import abstract_step

    step, args = abstract_step(JOB, layout, jax.sharding.Mesh(np.array(jax.devices()), ("devices",)))
    step.lower(*args).compile()
    jax.clear_caches()


def cpu_s(work: Callable[[Layout], None], layout: Layout) -> float:
    start = time.process_time()
    work(layout)
    return time.process_time() - start


def start_jax() -> None:
    import jax

    jax.config.update("jax_num_cpu_devices", GPUS)
    ours(LAYOUTS[0])


def ratios() -> None:
    from benchmarks import compile_speed as module  # a worker cannot import `__main__`

    print(f"{'layout':<24}{'ours':>8}{'bare':>8}{'ratio':>7}   (target: at most 0.25)")
    with contextlib.closing(Worker()) as worker:
        worker.call(module.start_jax)
        for mesh, layout in zip(MESHES, LAYOUTS, strict=True):
            ours_s = statistics.median(worker.call(module.cpu_s, module.ours, layout) for _ in range(REPEATS))
            bare_s = worker.call(module.cpu_s, module.bare, layout)
            print(f"{mesh:<24}{ours_s:>7.2f}s{bare_s:>7.2f}s{ours_s / bare_s:>7.2f}", flush=True)


def batch() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MESHLENS_CACHE"] = folder
        for state in ("cold", "cached"):
            start = time.perf_counter()
            done = sum(result.ledger is not None for result in compile_layouts(JOB, LAYOUTS, workers=2))
            print(f"{done} layouts, {state}: {time.perf_counter() - start:.2f} s")
    POOL.close()
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"workers: {used.ru_utime + used.ru_stime:.1f} s of CPU, the largest {used.ru_maxrss / 1e6:.2f} GB\n")


if __name__ == "__main__":
    batch()
    ratios()
