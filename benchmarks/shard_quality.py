"""Sets the sharding that `meshlens.shard` finds beside the best hand-written one, and beside `sweep`'s best layout.

python -m benchmarks.shard_quality [--compiler=host|cuda] [PART OF A NAME ...]
"""

import argparse
import functools
import resource
import time
from collections.abc import Callable
from typing import Any

import meshlens
from benchmarks.shard_libraries import LIBRARY_CASES, LibraryCase
from benchmarks.shard_programs import CASES, Case
from meshlens.sharding.compiler.workers import POOL
from meshlens.sharding.train import abstract_step

# The built-in step: a model, its GPUs, and what `sweep` and the single-device program have in common.
BUILT_IN = {
    "built-in 8B": ("llama3-8b", 64, "microbatch=2,remat=full"),
    "built-in 70B": ("llama3-70b", 1024, "microbatch=1,remat=full"),
    "built-in 70B, 128 GPUs": ("llama3-70b", 128, "microbatch=1,remat=full"),
}


def cpu_s() -> float:
    """Returns the CPU time of this process and of its workers, which are stopped so that theirs is counted."""
    POOL.close()
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def written(case: Case | LibraryCase, compiler: str) -> tuple[meshlens.Report, Any, Any]:
    """Returns the best of a case's hand-written shardings, and its step and arguments for one device."""
    best = meshlens.sweep_program(case.on_mesh, case.by_hand, compiler=compiler)
    if best.failures:
        print(f"Hand-written shardings that failed: {best.failures}")
    return best[0], *case.on_one_device()


def swept(model: str, gpus: int, settings: str, compiler: str) -> tuple[meshlens.Report, Any, Any]:
    """Returns the sweep's fastest layout, and the step for one device whose microbatch has all its replicas'."""
    sweep = meshlens.sweep(model=model, gpus=gpus, only=f"pp=1,{settings}", compiler=compiler, compile=2)
    best = min((report for report in sweep.reports if report.fits), key=lambda report: report.step_time_s)
    layout = best.layout
    alone = meshlens.Layout(
        microbatch=layout.microbatch * layout.dp * layout.fsdp, remat=layout.remat, loss_chunks=layout.loss_chunks
    )
    return best, *abstract_step(best.job, alone)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", default="host")
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("names", nargs="*", default=[""])
    flags = parser.parse_args()
    rivals: dict[str, Callable[..., Any]] = {
        name: functools.partial(written, case) for name, case in (CASES | LIBRARY_CASES).items()
    }
    rivals |= {name: functools.partial(swept, *settings) for name, settings in BUILT_IN.items()}
    for name, rival in rivals.items():
        if any(part in name for part in flags.names):
            best, step, args = rival(flags.compiler)
            start = cpu_s()
            found = meshlens.shard(step, *args, gpus=best.gpus, compiler=flags.compiler, no_cache=True)
            if flags.verbose:
                print(found)
            print(
                f"{name}: {found.report.step_time_s / best.step_time_s:.3f} of the time of {best.name}, "
                f"as {found.report.name} with {len(found.constraints)} constraints. Fits: {found.report.fits}. "
                f"Found in {cpu_s() - start:.0f} s of CPU.",
                flush=True,
            )


if __name__ == "__main__":
    main()
