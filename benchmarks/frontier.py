"""Time and memory that `explain` takes on the production layouts of Llama 3 405B and DeepSeek-V3, with no cache.

python -m benchmarks.frontier
"""

import json
import os
import subprocess
import sys
import time

IMPORTS, REPEATS = "import jax, flax.nnx, optax", 3
LLAMA = "--model=llama3-405b --seq_len=8192"
DEEPSEEK = "--model=deepseek-v3 --cluster=h800 --precision=fp8"
DUALPIPE = "zero=1,schedule=dualpipe,microbatch=1,remat=full"
# The first run of each model is the one that its others are timed against.
RUNS = {
    "Llama 3 405B": {
        "64 GPUs": f"{LLAMA} --batch=16 --layout=pp=8,tp=8",
        "16,384 GPUs, dp": f"{LLAMA} --batch=2048 --layout=pp=16,dp=128,tp=8",
        "16,384 GPUs, fsdp": f"{LLAMA} --batch=2048 --layout=pp=16,fsdp=128,tp=8",
    },
    "DeepSeek-V3": {
        "64 GPUs": f"{DEEPSEEK} --batch=480 --layout=pp=16,dp=4,ep=4,{DUALPIPE}",
        "2,048 GPUs": f"{DEEPSEEK} --batch=15360 --layout=pp=16,dp=128,ep=64,{DUALPIPE}",
        "16,384 GPUs": f"{DEEPSEEK} --batch=122880 --layout=pp=16,dp=1024,ep=64,{DUALPIPE}",
    },
}


def _timed(command: list[str]) -> tuple[bytes, float, float, float]:
    """Its output; wall seconds; CPU seconds, its workers' too; peak bytes of the largest of those processes."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return output, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def measure(flags: str) -> tuple[float, float, float]:
    """Returns the wall seconds, CPU seconds and peak bytes of `explain`."""
    output, *costs = _timed(
        [sys.executable, "-m", "meshlens.cli", "explain", "--no_cache", "--format=json", *flags.split()]
    )
    if json.loads(output)["reports"][0]["source"] != "host":
        sys.exit(f"Not compiled: {flags}")
    return tuple(costs)


def against_imports() -> None:
    """Alternates the largest Llama with importing the libraries that any compile needs, and keeps each one's best."""
    imports_s, ours_s = [], []
    for _ in range(REPEATS):
        imports_s.append(_timed([sys.executable, "-c", IMPORTS])[2])
        ours_s.append(measure(RUNS["Llama 3 405B"]["16,384 GPUs, fsdp"])[1])
    best_s, floor_s = min(ours_s), min(imports_s)
    print(f"405B on 16,384 GPUs: {best_s:.1f} s of CPU, or {best_s / floor_s:.2f} times `{IMPORTS}` (target: 1.6)\n")


def main() -> None:
    against_imports()
    print(f"{'':32}{'wall s':>7}{'CPU s':>7}{'over 64 GPUs':>14}{'peak GB':>9}")
    for model, runs in RUNS.items():
        smallest_s = 0.0
        for size, flags in runs.items():
            wall_s, cpu_s, peak = measure(flags)
            smallest_s = smallest_s or cpu_s
            print(
                f"{model + ', ' + size:32}{wall_s:7.1f}{cpu_s:7.1f}{cpu_s / smallest_s:14.2f}{peak / 1e9:9.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
