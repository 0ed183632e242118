"""How long `meshlens plan` takes as a whole process, over starting Python with the libraries that it needs.

python -m benchmarks.plan_speed
"""

from benchmarks.search_speed import FLOOR, process

QUESTIONS = [
    "--params=70B --tokens=15T --gpus=16384 --mfu=0.4",
    "--model=llama3-70b --tokens=15T --gpus=4096",
    "--model=llama3-405b --tokens=15T --gpus=16384 --seq_len=8192",
    "--model=deepseek-v3 --tokens=14.8T --gpus=2048 --batch=15360 --cluster=h800",
    "--model=gpt3-175b --tokens=300B --gpus=1 --cluster=rtx4070ti",
    "--model=llama3-70b --tokens=15T --gpus=2048 --cluster=a100-80,h100,b200,gb200",
    "--budget_usd=1M --price_per_gpu_hour=2 --gpus=512",
    "--model=llama3-8b --tokens=1T --deadline_days=60",
    "--model=llama3-70b --tokens=15T --deadline_days=30",
    "--model=llama3-405b --tokens=15T --seq_len=8192 --batch=2048 --deadline_days=1",
    "--model=deepseek-v3 --tokens=14.8T --batch=15360 --cluster=h800 --deadline_days=60",
]


def main() -> None:
    floor_s = min(process(*FLOOR)[0] for _ in range(3))
    print(f"CPU s  over the imports ({floor_s:.2f} s)")
    for question in QUESTIONS:
        taken_s, _ = process("-m", "meshlens.cli", "plan", *question.split())
        print(f"{taken_s:5.2f}  {taken_s / floor_s:5.1f}×  {question}", flush=True)


if __name__ == "__main__":
    main()
