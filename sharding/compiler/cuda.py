"""The cuda route: XLA's real GPU compiler, told about a GPU that is not there."""

import re
import sys
import tempfile
import zlib
from dataclasses import replace
from importlib import metadata
from typing import Any, NamedTuple

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.chip import Gpu

from .program import Compiled, CompileError, Program, first_line
from .workers import worker_log

MIB = 2**20
# Nothing can be timed without a GPU, and the machine code is thrown away. A version of XLA may lack some.
_DEVICELESS_FLAGS: dict[str, Any] = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,  # the autotuner would choose between Triton and cuBLAS for each matmul
    "xla_gpu_enable_command_buffer": "",
    "xla_gpu_mock_custom_calls": True,  # a kernel whose library is missing keeps its place in the schedule
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_llvm_disable_expensive_passes": True,
    "xla_gpu_enable_llvm_module_compilation_parallelism": True,  # which the kernel cache needs, where it exists
}


class _Core(NamedTuple):
    shared_kib: int
    threads: int
    fpus: int
    l2_mib: int  # of the whole GPU
    clock_ghz: float


# By compute capability; a GPU between two rows takes the earlier one. The first three are CUDA's limits for an SM.
_CORES = {
    (8, 0): _Core(164, 2048, 64, 40, 1.41),
    (8, 6): _Core(100, 1536, 128, 6, 1.7),
    (8, 9): _Core(100, 1536, 128, 72, 2.52),
    (9, 0): _Core(228, 2048, 128, 50, 1.98),
    (10, 0): _Core(228, 2048, 128, 126, 1.965),
    (12, 0): _Core(100, 1536, 128, 96, 2.41),
}


def plugin_version() -> str:
    """Returns the installed GPU compiler's name and version. Refuses if there is none, or it is not JAX's."""
    if sys.platform != "linux":
        raise InputError("The cuda compiler exists for Linux only. Use the host compiler here.")
    wanted = metadata.version("jaxlib")
    names = ("jax-cuda13-pjrt", "jax-cuda12-pjrt")
    installed = {name: found.version for name in names for found in metadata.distributions(name=name)}
    for name, version in installed.items():
        if version == wanted:
            return f"{name} {version}"
    for name, version in installed.items():
        plugin = name.replace("pjrt", "plugin")
        raise InputError(f"{name} is {version}, but JAX is {wanted}. Run: pip install '{plugin}=={wanted}'")
    raise InputError(
        "The cuda compiler is not installed. Run: pip install 'meshlens[cuda]' (about 550 MB; it needs no GPU)."
    )


def target_text(gpu: Gpu) -> str:
    """Returns the plugin's version and the GPU's description. Raises `InputError` if no plugin compiles for it."""
    if not gpu.compute_capability:
        raise InputError(f"The cuda compiler is for NVIDIA's GPUs, not for the {gpu.name}. Use --compiler=host.")
    return f"# {plugin_version()}\n{target_config(gpu)}"


def target_config(gpu: Gpu) -> str:
    """Describes the GPU as XLA's `GpuTargetConfigProto`, in text form."""
    major, minor = map(int, gpu.compute_capability.split("."))
    if not (known := [capability for capability in _CORES if capability <= (major, minor)]):
        raise InputError(
            f"The cuda compiler needs compute capability 8.0 or later, not {major}.{minor}. Use the host compiler."
        )
    core = _CORES[known[-1]]
    return f"""
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} }}
          core_count: {gpu.sms} fpus_per_core: {core.fpus} clock_rate_ghz: {core.clock_ghz}
          device_memory_size: {round(gpu.memory_bytes)} memory_bandwidth: {round(gpu.hbm_bytes_per_s)}
          l2_cache_size: {core.l2_mib * MIB} shared_memory_per_core: {core.shared_kib * 1024}
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {(core.shared_kib - 1) * 1024}
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {core.threads}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}
        platform_name: "CUDA" device_description_str: "sm_{major}{minor}"
        dnn_version_info {{ major: 9 minor: 7 }} runtime_version {{ major: 12 minor: 8 }}
    """


def compile_for_gpu(program: Program, target: str) -> Compiled:
    """Compiles the program in full for the GPU that `target` describes. Only a worker can call this."""
    import jax

    from . import xla

    devices, flags = _devices(program.devices, target), dict(program.flags)
    if b"_xla_compute_type" in program.stablehlo:  # some versions' verifier refuses operands in host memory
        flags["xla_disable_hlo_passes"] = f"verifier,hlo-verifier,{flags.get('xla_disable_hlo_passes', '')}".rstrip(",")
    # Variants of a program share most kernels, whose machine code is then made once. The folder is this worker's own.
    kernels = f"{tempfile.gettempdir()}/kernels-{zlib.crc32(target.encode())}"
    flags |= _DEVICELESS_FLAGS | {"xla_gpu_kernel_cache_file": kernels}
    while True:
        try:
            text, memory = xla.compile_for_devices(program, devices, flags | program.options)
            break
        except jax.errors.JaxRuntimeError as error:
            refused = re.search(r"(?:No such compile option: '|While setting option '?)(\w+)", str(error))
            if not refused or flags.pop(refused[1], None) is None:
                raise CompileError(_explained(str(error))) from None
    if left_out := ", ".join(name for name in program.flags if name not in flags):
        note = f"XLA {jax.__version__} does not take these of the run's XLA_FLAGS, so they are left out: {left_out}."
        program = replace(program, notes=(*program.notes, note))
    return Compiled.of(program, text, worker_log(), memory)


def _devices(count: int, target: str) -> list[Any]:
    from jax.experimental import topologies

    per_node = max(size for size in range(1, 9) if count % size == 0)
    topology = f"{count // per_node}x1x{per_node}"
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology=topology).devices


def _explained(problem: str) -> str:
    hint = ""
    if re.search(r"ptxas|libdevice", problem):
        hint = " Install NVIDIA's assembler: pip install nvidia-cuda-nvcc-cu12"
    elif re.search(r"No FFI handler|No registered implementation|(?i:dnn)|driver|mosaic_gpu", problem):
        hint = " It calls a kernel that needs a real GPU's libraries, which the host compiler does not."
    return first_line(f"XLA's GPU compiler refused the program: {problem}").rstrip(".") + "." + hint
