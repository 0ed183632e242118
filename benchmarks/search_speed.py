"""The search as a whole process, against pricing every layout, and against llm-analysis.

python -m benchmarks.search_speed [processes | exact | rate]

`exact` holds every mesh's best layout to brute force on large spaces, in minutes. `rate` needs
pip install --no-deps llm-analysis fire termcolor
"""

import contextlib
import itertools
import logging
import math
import os
import subprocess
import sys
import time
from statistics import median
from unittest import mock

from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.search import Search, Space, search
from meshlens.roofline.search import branches as blocks
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.models import load_model

FLOOR = ("-c", "import numpy, rich.table, absl.flags")
ROUNDS = 5
# The flags of a sweep, and the most times the floor that it may take.
SWEEPS = {
    "--model=llama3-70b --gpus=1024": 2.5,
    "--model=deepseek-v3 --gpus=2048": 8,
    "--model=deepseek-v3 --gpus=2048 --batch=15360 --cluster=h800": 8,
    "--model=llama3-405b --gpus=16384 --batch=2048 --seq_len=8192": None,
    "--model=llama3-70b --gpus=1024 --format=json": None,
    "--model=deepseek-v3 --gpus=2048 --format=json": None,
}
# The model, the batch, the cluster, the GPUs and the stack.
LARGE_SPACES = [
    ("llama3-70b", 1024, "h100", 1024, "jax"),
    ("llama3-405b", 2048, "gb200", 2048, "generic"),
    ("deepseek-v3", 2048, "h100", 2048, "jax"),
    ("qwen3-30b-a3b", 1024, "b200", 256, "megatron"),
    ("mixtral-8x7b", 512, "tpu-v5p", 256, "jax"),
]


def process(*arguments: str) -> tuple[float, float]:
    """CPU seconds and peak bytes of one Python process."""
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{' '.join(arguments)} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def processes() -> None:
    """Each sweep runs between two floors, so that all three meet the same load. The median ratio counts."""
    print("CPU s  ratio  (range)      limit    MB  sweep --compile=0")
    for flags, limit in SWEEPS.items():
        sweep = ("-m", "meshlens.cli", "sweep", "--compile=0", *flags.split())
        floors, runs = [process(*FLOOR)[0]], []
        for _ in range(ROUNDS if limit else 1):
            runs.append(process(*sweep))
            floors.append(process(*FLOOR)[0])
        ratios = [
            2 * taken_s / sum(around) for (taken_s, _), around in zip(runs, itertools.pairwise(floors), strict=True)
        ]
        taken_s, peak = min(runs)
        spread = f"({min(ratios):.1f} to {max(ratios):.1f})"
        print(
            f"{taken_s:5.2f}  {median(ratios):5.1f}  {spread:<14}{limit or '':>4}  {peak / 1e6:4.0f}  {flags}",
            flush=True,
        )


def every_mesh(model: str, batch: int, preset: str, gpus: int, stack: str, *, bounded: bool) -> tuple[Search, float]:
    """A search that has found the best layout of every mesh, and its CPU seconds. With no bounds it prices them all."""
    job, space, start = Job(load_model(model), batch, 4096), Space().runnable_on(stack), time.process_time()
    with mock.patch.object(blocks, "FEW_BRANCHES", blocks.FEW_BRANCHES if bounded else math.inf):
        found = search(job, load_cluster(preset), gpus, stack=stack, space=space)
    assert found.best
    return found, time.process_time() - start


def exact() -> None:
    print("    layouts  meshes  differ  speed-up")
    for case in LARGE_SPACES:
        (pruned, pruned_s), (whole, whole_s) = (every_mesh(*case, bounded=bounded) for bounded in (True, False))
        ours, true = ({each.layout.mesh_text(): each.score for each in found.best} for found in (pruned, whole))
        differ = sum(not math.isclose(ours[mesh][1], true[mesh][1], rel_tol=1e-7) for mesh in true)
        print(f"{whole.searched:11,}  {len(true):6}  {differ:6}  {whole_s / pruned_s:7.1f}×  {case}", flush=True)


def theirs() -> tuple[int, float]:
    """A layout that it refuses for memory counts as priced, as it does for us."""
    logging.disable(logging.CRITICAL)
    from llm_analysis import analysis, config

    model = config.ModelConfig("70b", 80, 64, 8192, 128256, 8192, num_key_value_heads=8, expansion_ratio=3.5)
    gpu, count, start = config.get_gpu_config_by_name("h100-sxm-80gb"), 0, time.process_time()
    settings = [1, 2, 4, 8], [1, 2, 4, 8, 16], [1, 2, 4], analysis.ActivationRecomputation, analysis.DSZeRO
    for tp, pp, microbatch, remat, zero in itertools.product(*settings):
        if microbatch <= tp * pp:
            count += 1
            mesh = config.ParallelismConfig(tp_size=tp, pp_size=pp, dp_size=1024 // (tp * pp))
            with contextlib.suppress(AssertionError):
                analysis.LLMAnalysis(model, gpu, parallelism_config=mesh).training(
                    microbatch, global_batch_size=1024, seq_len=8192, activation_recomputation=remat, ds_zero=zero
                )
    return count, time.process_time() - start


def rate() -> None:
    found, seconds = every_mesh(*LARGE_SPACES[0], bounded=False)
    their_count, their_s = theirs()
    print(f"meshlens:     {found.searched / seconds:12,.0f} layouts a second ({found.searched:,})")
    print(f"llm-analysis: {their_count / their_s:12,.0f} layouts a second ({their_count:,})")
    print(f"ratio: {found.searched / seconds / (their_count / their_s):,.0f}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["processes"]:
        {"processes": processes, "exact": exact, "rate": rate}[part]()
