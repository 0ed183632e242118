"""XLA's options: those that a launch prints, and those that a user's environment sets."""

from typing import Any

# What the price of a built-in layout assumes beyond XLA's defaults. Launches print this list, and the cuda compiler
# compiles the built-in step with it. Every supported version of XLA knows each flag, and none turns off a safeguard.
TRAINING_FLAGS: dict[str, Any] = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_triton_gemm": False,
}


def training_flags() -> str:
    """Returns `TRAINING_FLAGS` as a value for the variable `XLA_FLAGS`."""
    return " ".join(f"--{name}={str(value).lower()}" for name, value in TRAINING_FLAGS.items())
