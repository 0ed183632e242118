"""XLA's options: those that a launch prints, and those that a user's environment sets."""

from typing import Any

MIB = 2**20
# What the price of a built-in layout assumes beyond XLA's defaults. Launches print this list, and the cuda compiler
# compiles the built-in step with it. Every supported version of XLA knows each flag, and none turns off a safeguard.
TRAINING_FLAGS: dict[str, Any] = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # Combined into one, a layer's all-gathers or reduce-scatters would have no matmul to overlap with.
    "xla_gpu_all_gather_combine_threshold_bytes": MIB,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": MIB,
}


def training_flags() -> str:
    """Returns `TRAINING_FLAGS` as a value for the variable `XLA_FLAGS`."""
    return " ".join(f"--{name}={str(value).lower()}" for name, value in TRAINING_FLAGS.items())
