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


MIB = 2**20


# The options that large JAX runs tune, as the price assumes them. Every version of XLA that we support knows them all.
XLA_FLAGS: dict[str, Any] = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_experimental_parallel_collective_overlap_limit": 8,
    "xla_gpu_all_reduce_combine_threshold_bytes": 256 * MIB,
    # Combined into one, a layer's gathers would have no matmul to run beside.
    "xla_gpu_all_gather_combine_threshold_bytes": MIB,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": MIB,
    "xla_gpu_enable_all_gather_combine_by_dim": False,
    "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_command_buffer": "",
    "xla_disable_hlo_passes": "rematerialization",  # a program that does not fit should show it, not be rewritten
    # Nor lose its overlap, all of which the scheduler gives up from about three quarters of the GPU's memory.
    "xla_gpu_memory_limit_slop_factor": 100_000,
    # Not gathers: with remat, pipelining one clones the recomputation that feeds it, and the step does more FLOPs.
    "xla_gpu_enable_pipelined_all_reduce": True,
    "xla_gpu_enable_pipelined_reduce_scatter": True,
}
