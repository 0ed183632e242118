"""What it costs to start a script: the time that confinement adds, and 12 variants against one run.

python -m benchmarks.launch_speed [confinement|vary]
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from meshlens.commands.run.command import machines_of
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.sharding.capture.process import Launcher, ProcessSettings
from meshlens.sharding.capture.records import Request

FILES, REPEATS = 50_000, 9
ROWS = [64 * multiple for multiple in range(1, 13)]
SMALL_SCRIPT = """
import os, sys
os.environ["XLA_FLAGS"] = "--xla_gpu_enable_latency_hiding_scheduler=true"
import jax, jax.numpy as jnp, numpy as np, optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

mesh, optimizer = Mesh(np.array(jax.devices()), "data"), optax.adam(1e-3)

@jax.jit
def step(weights, state, x):
    loss, grads = jax.value_and_grad(lambda w: jnp.square(jnp.tanh(x @ w[0]) @ w[1]).mean())(weights)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(weights, updates), state, loss

weights = jax.device_put([jnp.ones((4096, 4096))] * 2, NamedSharding(mesh, P()))
state = optimizer.init(weights)
for _ in range(5):
    x = jax.device_put(np.ones((int(sys.argv[1]), 4096), np.float32), NamedSharding(mesh, P("data")))
    weights, state, loss = step(weights, state, x)
"""


def cpu_of_children_s() -> float:
    return sum(os.times()[2:4])


def confinement() -> None:
    """Runs a script that does nothing, in a folder of many files."""
    for number in range(FILES):
        Path(f"file{number}").touch()
    Path("empty.py").touch()
    request = Request(script="empty.py", machines=machines_of(load_cluster("h100"), 8, None))
    seconds: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
    for confined in (True, False) * REPEATS:
        clock_s, cpu_s = time.perf_counter(), cpu_of_children_s()
        with Launcher(ProcessSettings(confined=confined)) as launcher:
            assert launcher.capture(request).ending.kind == "finished"
        seconds[confined].append((time.perf_counter() - clock_s, cpu_of_children_s() - cpu_s))
    with_it, without = ([statistics.median(column) for column in zip(*rows, strict=True)] for rows in seconds.values())
    added = f"{with_it[0] - without[0]:.3f} s on the clock and {with_it[1] - without[1]:.3f} s of CPU"
    print(f"Beside {FILES:,} files, confinement adds {added}. The target is 0.2 s.")


def vary() -> None:
    """Each value is a program of its own, and no compile comes from the cache."""
    Path("train.py").write_text(SMALL_SCRIPT)

    def cpu_s(*arguments: str) -> float:
        start_s = cpu_of_children_s()
        command = sys.executable, "-c", "from meshlens.cli import main; main()", "run", "--no_cache", *arguments
        subprocess.run(command, check=True, capture_output=True)
        return cpu_of_children_s() - start_s

    print(f"{'compiler':10}{'one run s':>11}{f'{len(ROWS)} values s':>13}{'ratio':>7}   The target is 3.")
    for compiler in ("host", "auto"):
        one_s = min(cpu_s(f"--compiler={compiler}", "train.py", "64") for _ in range(2))
        all_s = cpu_s(f"--compiler={compiler}", f"--vary=rows={','.join(map(str, ROWS))}", "train.py", "{rows}")
        print(f"{compiler:10}{one_s:11.2f}{all_s:13.2f}{all_s / one_s:7.1f}", flush=True)


def main() -> None:
    for part in (confinement, vary):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                part()


if __name__ == "__main__":
    main()
