"""How long the commands take as whole processes, against their limits and against starting Python with NumPy.

python -m benchmarks.commands
"""

import os
import subprocess
import sys
import tempfile
import time

# The command line, and its limit in seconds. They run in this order on one cache, which starts empty.
COMMANDS = [
    ("sweep --compile=0 --model=llama3-70b --gpus=1024", 1.5),
    ("sweep --compile=0 --model=llama3-70b --gpus=1024 --format=json", 1.5),
    ("sweep --compile=0 --model=llama3-405b --gpus=16384 --seq_len=8192", 5),
    ("sweep --compile=0 --model=deepseek-v3 --gpus=2048 --cluster=h800 --batch=15360", 5),
    ("sweep", 30),
    ("sweep", 2),
    ("explain --model=llama3-405b --seq_len=8192 --layout=fsdp=128,tp=8,pp=16", 20),
    ("explain --model=deepseek-v3 --cluster=h800 --batch=15360 --layout=dp=128,pp=16,ep=64", 20),
]


def measure(argv: list[str], cache: str) -> tuple[float, float, float]:
    """Seconds on the clock, CPU seconds with the workers', and the largest process's peak in GB."""
    start, environment = time.perf_counter(), os.environ | {"MESHLENS_CACHE": cache}
    process = subprocess.Popen(
        [sys.executable, *argv], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{' '.join(argv)} ended with status {process.returncode}.")
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit_bytes / 1e9


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        floor_s = min(measure(["-c", "import numpy"], cache)[1] for _ in range(3))
        print(f"Starting Python with NumPy takes {floor_s:.2f} s of CPU.")
        print(f"{'clock s':>8}{'limit s':>8}{'CPU s':>7}{'× start':>8}{'GB':>6}  command")
        for line, limit_s in COMMANDS:
            clock_s, cpu_s, gigabytes = measure(["-m", "meshlens.cli", *line.split()], cache)
            print(f"{clock_s:8.2f}{limit_s:8g}{cpu_s:7.2f}{cpu_s / floor_s:8.1f}{gigabytes:6.2f}  {line}", flush=True)


if __name__ == "__main__":
    main()
