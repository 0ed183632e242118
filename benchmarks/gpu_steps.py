"""Runs and profiles training steps on a real GPU: `python -m benchmarks.gpu_steps FOLDER [CASE ...]`.

Each case leaves CASE.xplane.pb and CASE.json, with its step time outside the profiler and its peak memory.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax

from benchmarks.gpu_programs import BF16, F32, attentions, built_in, decoder, graph_network, grouped_matmuls, lstm, unet

SUSTAINED_S = 1.5  # of steps before the timed ones, so that the clock has fallen to the power limit's
AT_ONCE = 4  # compiles, which share the GPU's memory as they autotune
FLAGS = {
    "fused": "--xla_gpu_experimental_use_ragged_dot_fusion=true",
    "nographs": "--xla_gpu_enable_command_buffer=",
}
EXPERTS = ((8, 4096, 4096, 14336), (8, 512, 4096, 14336), (16, 2048, 2048, 768), (64, 512, 2048, 1408))
EXPERTS += ((128, 128, 2048, 768), (8, 4096, 7168, 2048), (32, 1024, 2880, 2880))
HEADS = [(2**15 // length, length, 32, 8, 128, True) for length in (512, 2048, 8192, 32768)]
HEADS += [(16, 1024, 12, 12, 64, True), (4, 8192, 32, 8, 64, True), (4, 4096, 32, 32, 128, False)]
tiny = partial(decoder, 8, 256, 1024, 4, 256, vocab=4096, head=64, remat=False, scan=False)
CASES = {
    "llama_8b": partial(decoder, 6, 4096, 14336, 2, 8192, vocab=128256),
    "llama_1b": partial(decoder, 8, 2048, 8192, 4, 4096, head=64, remat=False, scan=False),
    "llama_fp8": partial(decoder, 4, 4096, 14336, 4, 4096, matmul="fp8"),
    "llama_int8": partial(decoder, 4, 4096, 14336, 4, 4096, matmul="int8"),
    "moe_ragged": partial(decoder, 2, 2048, 1408, 2, 4096, experts=16, top_k=4, ragged=True),
    "built_in_llama": partial(built_in, "llama3-1b", 16, 4, 4096, "microbatch=2,remat=qkv+attn+out"),
    "built_in_moe": partial(built_in, "qwen3-30b-a3b", 3, 4, 4096, "microbatch=4,remat=full"),
    "unet": partial(unet, (128, 256, 512), 32, 128),
    "moe_batched": partial(decoder, 4, 2048, 768, 4, 4096, experts=64, top_k=8),
    "gpt2_naive": partial(decoder, 12, 768, 2048, 16, 1024, vocab=50304, head=64, group=1, attention="xla"),
    "graph_f32": partial(graph_network, 2**19, 2**22, 128, 3),
    "graph_bf16": partial(graph_network, 2**17, 2**22, 256, 3, BF16),
    "grouped_batched": partial(grouped_matmuls, False, EXPERTS),
    "grouped_ragged": partial(grouped_matmuls, True, (EXPERTS[1], EXPERTS[2], EXPERTS[4])),
    "grouped_ragged-fused": partial(grouped_matmuls, True, EXPERTS[1:5]),
    "attention_wide": partial(attentions, tuple((4, 4096, 32, 32, width, True) for width in (64, 96, 128, 192, 256))),
    "attention": partial(attentions, tuple(HEADS)),
    "lstm": partial(lstm, 1024, 64, 256),
    "tiny": tiny,
    "tiny-nographs": tiny,
    "scanned": partial(decoder, 12, 1024, 4096, 8, 1024, head=64),
    "llama_f32": partial(decoder, 4, 2048, 5632, 4, 2048, attention="xla", dtype=F32),
    "loop-nographs": partial(decoder, 2, 1024, 4096, 8, 1024, vocab=8192),
    "loop": partial(decoder, 2, 1024, 4096, 8, 1024, vocab=8192),
}
# No constant was chosen with these in view.
UNSEEN = {
    "qwen_3b": partial(decoder, 18, 2048, 11008, 4, 4096, vocab=151936, group=8),
    "llama_70b": partial(decoder, 2, 8192, 28672, 2, 4096, group=8, remat=False),
    "gemma": partial(decoder, 6, 3072, 12288, 8, 2048, vocab=65536, head=256, group=2),
    "encoder": partial(decoder, 24, 1024, 2816, 64, 512, head=64, group=1, causal=False, remat=False),
    "long_context": partial(decoder, 4, 2560, 6912, 1, 32768, group=5),
    "mixtral": partial(decoder, 1, 4096, 14336, 4, 4096, experts=8),
    "moe_fine": partial(decoder, 6, 1536, 512, 8, 2048, experts=32, top_k=6),
    "fp8_wide": partial(decoder, 3, 6144, 16384, 2, 8192, group=6, matmul="fp8"),
    "unet_deep": partial(unet, (64, 128, 256, 512), 24, 256),
    "lstm_wide": partial(lstm, 2048, 256, 128),
}
CASES |= UNSEEN


def profile(folder: Path, name: str, work: partial) -> None:
    """Traces `work`, with no Python events, so that the file names nothing of this machine."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(scratch, profiler_options=options):
            work()
        shutil.copy(next(Path(scratch).rglob("*.xplane.pb")), folder / f"{name}.xplane.pb")


def run_case(folder: Path, name: str, compile_only: bool) -> None:
    """Compiles one case and, once it has the GPU to itself, measures it."""
    step = CASES[name]()
    start = jax.jit(step.start).lower().compile()
    shapes = jax.tree.map(
        lambda like, sharding: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding),
        jax.eval_shape(step.start),
        start.output_shardings,
    )
    run = step.run.lower(*shapes).compile()
    if compile_only:
        return
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)  # held until the process ends and frees its memory
    state, batch = start()

    def steps(count: int, pause_s: float = 0) -> float:
        nonlocal state
        began = time.perf_counter()
        for _ in range(count):
            state, loss = run(state, batch)
            if pause_s:  # as a loop does that logs its loss and then waits for data
                loss.block_until_ready()
                time.sleep(pause_s)
        jax.block_until_ready((state, loss))
        return (time.perf_counter() - began) / count

    if name == "loop":
        profile(folder, "cold_loop", partial(steps, 5, 0.004))
    steps(1)
    count = max(round(SUSTAINED_S / steps(2)), 3)
    steps(count)
    step_s, memory = steps(max(count // 2, 3)), run.memory_analysis()
    profile(folder, name, partial(steps, 4))
    sizes = {key: getattr(memory, key) for key in dir(memory) if key.endswith("_in_bytes")}
    facts = {"step_s": step_s, "jax": jax.__version__, **sizes, **(jax.devices()[0].memory_stats() or {})}
    (folder / f"{name}.json").write_text(json.dumps(facts, indent=1))
    print(f"{name}: {step_s * 1e3:.2f} ms, {facts.get('peak_bytes_in_use', 0) / 1e9:.2f} GB", flush=True)


def main(folder: str, *names: str) -> None:
    """Compiles every case into a cache, then runs each in a new process, whose peak memory is its own."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        settings = {
            "JAX_COMPILATION_CACHE_DIR": cache,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX": ".*/(?=benchmarks/)|.*/lib/python[^/]*/",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }

        def succeeds(stage: str, name: str) -> bool:
            flags = {"XLA_FLAGS": FLAGS.get(name.partition("-")[2], "")}
            command = ["timeout", "170", sys.executable, "-m", "benchmarks.gpu_steps", stage, folder, name]
            return subprocess.run(command, env=os.environ | settings | flags, check=False).returncode == 0

        names = names or tuple(CASES)
        with ThreadPoolExecutor(AT_ONCE) as pool:
            compiled = list(pool.map(partial(succeeds, "--compile"), names))
        print("Failed to compile:", [name for name, ok in zip(names, compiled, strict=True) if not ok], flush=True)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(partial(succeeds, "--run"), [name for name, ok in zip(names, compiled, strict=True) if ok]))


if __name__ == "__main__":
    if sys.argv[1] in ("--compile", "--run"):
        run_case(Path(sys.argv[2]), sys.argv[3], sys.argv[1] == "--compile")
    else:
        main(*sys.argv[1:])
