"""XLA's options: those that a launch prints, and those that a user's environment sets."""

import re
from collections.abc import Mapping
from typing import Any

from meshlens.roofline.errors import InputError

DEFAULT_FRACTION, GROWING_POOL_VERSION = 0.75, (0, 12, 1)
_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_FLAG = re.compile(r"""--(xla_(?!cpu_|tpu_|force_host)\w+)(?:=("[^"]*"|'[^']*'|\S*))?""")
_PIPELINING = re.compile(r"xla_gpu_pipeline_(?:all_gather|all_reduce|reduce_scatter)")
_PIPELINING_MODE = "COLLECTIVE_PIPELINING_MODE_"
_OUTSIDE = re.compile(r"dump|file|_dir|path|cache|autotune|extra_|_(?:to|from)=|[/\\]")

# What the price of a built-in layout assumes beyond XLA's defaults. Launches print this list, and the cuda compiler
# compiles the built-in step with it. Every supported version of XLA knows each flag, and none turns off a safeguard.
TRAINING_FLAGS: dict[str, Any] = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_triton_gemm": False,  # the matmul rates are cuBLAS's
    # By default a layer's reduce-scatters are combined into one at its end, with no matmul left to overlap with.
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**20,
}


def training_flags() -> str:
    """Returns `TRAINING_FLAGS` as a value for the variable `XLA_FLAGS`."""
    return " ".join(f"--{name}={str(value).lower()}" for name, value in TRAINING_FLAGS.items())


def run_options(environment: Mapping[str, str], jax_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that a real run on GPUs would compile with, from `XLA_FLAGS` and JAX's levels of effort."""
    options: dict[str, Any] = {}
    for flag in _FLAG.finditer(environment.get("XLA_FLAGS", "")):
        options[flag[1]] = True if flag[2] is None else _typed(flag[2].strip("\"'"))
        if _PIPELINING.fullmatch(flag[1]):  # the flag takes a short word, and the option its enum's full name
            word = {True: "on", False: "off"}.get(options[flag[1]], options[flag[1]])
            options[flag[1]] = _PIPELINING_MODE + str(word).upper().removeprefix(_PIPELINING_MODE)
    if (level := jax_config.get("jax_optimization_level", "UNKNOWN")) != "UNKNOWN":
        options["optimization_level"] = level
    return harmless(options)


def _typed(text: str) -> Any:
    if re.fullmatch(r"-?\d{1,18}", text):
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def harmless(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the options that name a file or a program. The compiler runs outside a script's confinement."""
    return {name: value for name, value in options.items() if not _OUTSIDE.search(f"{name}={value}")}


def memory_fraction(environment: Mapping[str, str], jax_version: tuple[int, ...]) -> float | None:
    """Returns the share of a GPU's memory that JAX's allocator may take, or None if it may take all.

    Before jax 0.12.1 the default pool is fixed at 75%. Since then it starts there and grows.
    """
    if environment.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() in ("platform", "cuda_async"):
        return None
    name = next((name for name in _FRACTION_VARIABLES if environment.get(name)), None)
    if not name:
        return DEFAULT_FRACTION if jax_version < GROWING_POOL_VERSION else None
    try:
        fraction = float(environment[name])
    except ValueError:
        fraction = 0
    if not fraction > 0:
        raise InputError(f"{name} is {environment[name][:40]!r}. Set it to a share of the GPU's memory, such as 0.9.")
    return fraction if fraction < 1 else None
