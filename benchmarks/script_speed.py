"""CPU time and memory of `meshlens run` on a 70B model, beside the work that it cannot avoid.

python -m benchmarks.script_speed [PYTHON]

PYTHON is the interpreter of an environment with MaxText, whose 70B on 1,024 GPUs is then timed too.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.maxtext_runs import OFFLINE

LLAMA = str(Path(__file__).parents[1] / "examples" / "train_llama.py")
MANY_JITS = """
import jax, jax.numpy as jnp
weights = [jax.jit(lambda n=n: jnp.ones((512, 512 + n)))() for n in range(1000)]
step, w = jax.jit(lambda w: w - jax.grad(lambda w: (w @ w).sum())(w)), weights[0]
while True: w = step(w)
"""
# Runs MaxText, and prints the CPU seconds of its imports and of each outermost trace.
TIMED_MAXTEXT = """
import sys, time
start = time.process_time()
from maxtext.trainers.pre_train import train
from jax._src import core, pjit
print("floor", time.process_time() - start)
def timed(*args, trace=pjit._trace_for_jit, **keywords):
    outermost, start = core.trace_state_clean(), time.thread_time()
    traced = trace(*args, **keywords)
    if outermost and (spent := time.thread_time() - start) > 0.05: print("floor", spent)
    return traced
pjit._trace_for_jit = timed
train.app.run(train.main)
"""
MAXTEXT_70B = """model_name=llama2-70b hardware=gpu attention=cudnn_flash_te max_segments_per_seq=32
    max_target_length=4096 per_device_batch_size=2 remat_policy=save_dot_except_mlpwi steps=1000
    ici_fsdp_parallelism=8 dcn_fsdp_parallelism=16 dcn_data_parallelism=8"""


def measure(argv: list[str]) -> tuple[float, float, str]:
    """Returns the CPU seconds of all processes, the peak bytes of the largest, and what they wrote to stderr."""
    with subprocess.Popen([sys.executable, *argv], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
        log, (_, status, usage) = run.stderr.read(), os.wait4(run.pid, 0)
    if status:
        raise SystemExit(log)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), log


def show(name: str, arguments: list[str], floor_s: float | None = None) -> None:
    """Runs with an empty cache, and again with the compile in it."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MESHLENS_CACHE"] = cache
        (cold_s, peak, log), (warm_s, _, _) = (measure(["-m", "meshlens.cli", "run", *arguments]) for _ in range(2))
    floor_s = floor_s or sum(map(float, re.findall(r"^floor (\S+)$", log, re.MULTILINE)))
    print(f"{name:32}{floor_s:9.1f}{cold_s:8.1f}{warm_s:10.1f}{warm_s / floor_s:9.1f}{peak / 1e9:12.2f}", flush=True)


def main() -> None:
    imports_s = measure(["-c", "import jax, optax"])[0]
    print(f"{'script':32}{'floor s':>9}{'cold s':>8}{'cached s':>10}{'× floor':>9}{'largest GB':>12}")
    show("train_llama.py, 1,024 GPUs", ["--gpus=1024", LLAMA, "--model=70b", "--tp=4"], imports_s)
    show("train_llama.py, 16,384 GPUs", ["--gpus=16384", LLAMA, "--model=70b", "--tp=8", "--dp=8"], imports_s)
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(MANY_JITS)
        show("1,000 small jits", [str(script)], imports_s)
        for python in sys.argv[1:]:
            script.write_text(TIMED_MAXTEXT)
            base = next(Path(python).absolute().parents[1].glob("lib/*/site-packages/maxtext/configs/base.yml"))
            os.environ["DECOUPLE_GCLOUD"] = "TRUE"
            settings = dict(word.split("=") for word in f"{OFFLINE} {MAXTEXT_70B}".split())
            words = [f"{key}={value}" for key, value in settings.items()]
            show("MaxText, 1,024 GPUs", ["--gpus=1024", f"--python={python}", str(script), str(base), *words])


if __name__ == "__main__":
    main()
