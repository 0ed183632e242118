"""The CPU time of plans, pages and plots as whole processes, over that of a plain sweep of the same model.

python -m benchmarks.plan_speed
"""

import tempfile

from benchmarks.search_speed import process

JOBS = {"qwen3-235b-a22b": 1024, "llama3-70b": 512, "deepseek-v3": 2048}
COMMANDS = [
    "sweep --compile=0 --gpus={gpus} --html={folder}/page.html",
    "sweep --compile=0 --gpus={gpus} --plot={folder}/plot.png",
    "plan --tokens=15T --gpus={gpus}",
    "plan --tokens=15T --deadline_days=60",
    "plan --tokens=15T --deadline_days=60 --cluster=h100,b200,gb200",
    "plan --tokens=15T --deadline_days=60 --cluster=h100,b200,gb200 --format=json",
]


def cpu_s(line: str, model: str) -> float:
    return process("-m", "meshlens.cli", *line.split(), f"--model={model}")[0]


def main(folder: str) -> None:
    for model, gpus in JOBS.items():
        sweep_s = min(cpu_s(f"sweep --compile=0 --gpus={gpus}", model) for _ in range(3))
        print(f"{model}: a sweep on {gpus:,} GPUs takes {sweep_s:.2f} s")
        for line in COMMANDS:
            print(f"{cpu_s(line.format(gpus=gpus, folder=folder), model) / sweep_s:7.1f}×  {line}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
