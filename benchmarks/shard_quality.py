"""Sets the sharding that `meshlens.shard` finds beside the best hand-written one, on single-device programs.

python -m benchmarks.shard_quality [--compiler=host|cuda] [PART OF A NAME ...]
"""

import argparse
import resource
import time

import meshlens
from benchmarks.shard_programs import CASES, arguments, by_hand, train_step
from meshlens.sharding.compiler.workers import POOL


def cpu_s() -> float:
    """Returns the CPU time of this process and of its workers, which are stopped so that theirs is counted."""
    POOL.close()
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", default="host")
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("names", nargs="*", default=[""])
    flags = parser.parse_args()
    for name, case in CASES.items():
        if not any(part in name for part in flags.names):
            continue
        start = cpu_s()
        found = meshlens.shard(train_step(case), *arguments(case), gpus=case.gpus, compiler=flags.compiler)
        spent = cpu_s() - start
        hand = meshlens.sweep_program(
            lambda mesh, case=case: by_hand(case, mesh), case.by_hand, compiler=flags.compiler
        )
        if flags.verbose:
            print(found, hand, sep="\n")
        print(
            f"{name:30} {found.report.step_time_s / hand[0].step_time_s:.3f} of {hand[0].name:20} "
            f"{found.report.name:24} fits={found.report.fits} {len(found.constraints)} constraints, "
            f"{len(found.reports)} compiled, {spent:.0f} CPU-s",
            flush=True,
        )


if __name__ == "__main__":
    main()
