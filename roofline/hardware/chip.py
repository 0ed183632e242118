"""One GPU or TPU chip: its peak rates, and the efficiencies that it shares with its architecture."""

import math
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..io import DATA
from ..ledger import Kernel
from ..units import GB, Amount

ARCHITECTURES: dict[str, Any] = tomllib.loads((DATA / "architectures.toml").read_text(encoding="utf-8"))
TERA = 1e12
VECTOR_SHARE = 1 / 16  # of the bf16 peak, for a file that gives no fp32 rate
UNMEASURED_ERROR = 0.4  # the least range of a step time on a chip that has no measured run


class ArchitectureConstants(NamedTuple):
    """The efficiencies and latencies of one family of chips, under the keys that fitted.toml uses."""

    kernels: dict[str, Any]
    network: dict[str, Any]


def architecture(compute_capability: str) -> str:
    """Returns the latest architecture that a compute capability such as "9.0" has reached."""
    major = int(compute_capability.partition(".")[0])
    firsts = {name: entry["from_capability"] for name, entry in ARCHITECTURES.items() if "from_capability" in entry}
    return max((name for name in firsts if firsts[name] <= major), key=firsts.__getitem__)


def constants_of(name: str, fitted: dict[str, Any]) -> ArchitectureConstants:
    """Returns an architecture's constants: those of the one that it is like, then its stated ones, then its fitted.

    Args:
        name: An entry of architectures.toml.
        fitted: The contents of fitted.toml.
    """
    stated = ARCHITECTURES[name]
    shared = ArchitectureConstants(fitted["kernels"], fitted["network"])
    like = constants_of(stated["like"], fitted) if "like" in stated else shared
    return ArchitectureConstants(
        like.kernels | stated.get("kernels", {}) | fitted["architectures"].get(name, {}),
        like.network | stated.get("network", {}) | fitted["networks"].get(name, {}),
    )


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """One accelerator, which may be a TPU chip. Rates are dense FLOP/s and bytes a second."""

    name: str
    compute_capability: str  # empty for a chip that is not NVIDIA's
    sms: int  # the units that work on a matmul's tiles side by side
    bf16_flops: float
    fp8_flops: float  # 0 on a GPU without fp8
    fp32_flops: float  # of the vector units
    memory_bytes: float
    hbm_bytes_per_s: float
    watts: float  # not a number when the file leaves it out
    rated_watts_per_tflops: float
    architecture: str = ""  # an entry of architectures.toml; by default the compute capability's
    mxu: int = 1  # the side of a systolic array, to which a matmul's widths are padded
    devices: int = 1  # that JAX sees in one chip
    fp4_flops: float = 0.0
    int8_flops: float = 0.0
    measured: bool = True  # false where no measured run stands behind its efficiencies, which are another chip's

    # Fitted to measurements, unless the cluster's file gives them.
    matmul_efficiency: float  # share of the peak that a large matmul reaches in a short benchmark
    fp8_efficiency: float
    watts_per_tflops: float  # of bf16 peak, that it would take to hold a benchmark's clock for good
    attention_efficiency: float
    hbm_efficiency: float
    launch_s: float
    ramp_depth: float  # a matmul tile's set-up and write-back, as extra depth of the contraction
    tail_waves: float  # the part of a wave of tiles that a matmul leaves idle
    power_exponent: float = 1 / 3  # of the clock in the power limit: a cube root while voltage can fall, then 1
    kernel_age: int = 1  # generations since Ampere, for which FlashAttention-2 and its kin were written
    tiles_collectives: bool = False  # its compiler cuts gathers and scatters into pieces that run beside the matmuls

    def __post_init__(self) -> None:
        if not self.architecture:
            object.__setattr__(self, "architecture", architecture(self.compute_capability))

    @cached_property
    def sustained(self) -> float:
        """The share of a benchmark's clock that the power limit allows."""
        return np.minimum(self.rated_watts_per_tflops / self.watts_per_tflops, 1) ** self.power_exponent

    @property
    def quantized_flops(self) -> dict[str, float]:
        """The peak FLOP/s for each quantized precision. It is 0 where the chip has no such matmuls."""
        return {"fp8": self.fp8_flops, "int8": self.int8_flops, "fp4": self.fp4_flops}

    def matmul_flops(self, dtype: str) -> float:
        """Returns the peak FLOP/s of matmuls with operands of an XLA dtype. One that the chip lacks is widened."""
        if dtype.startswith("f4"):
            return self.fp4_flops or self.fp8_flops or self.bf16_flops
        if dtype.startswith("f8"):
            return self.fp8_flops or self.bf16_flops
        if dtype in ("s8", "u8", "s4", "u4"):
            return self.int8_flops or self.bf16_flops
        # Wider operands run as TF32, at half the rate. A TPU rounds them to bf16.
        return self.bf16_flops if dtype in ("bf16", "f16") or self.mxu > 1 else self.bf16_flops / 2

    @property
    def time_error(self) -> float:
        """The least share by which a step time on it is uncertain, whatever the software."""
        return 0.0 if self.measured else UNMEASURED_ERROR

    def extra_work(self, kernel: Kernel) -> Amount:
        """Returns the FLOPs that a kernel takes on this chip, over those that it needs. It is 1 on a GPU.

        A TPU's systolic array holds a square of one operand while the other streams past. So the contraction k is
        padded to its side, and so is m or n, whichever loses less.
        """
        if self.mxu == 1 or not kernel.shape or kernel.kind == "other":
            return 1
        m, n, k = (
            np.ceil(np.maximum(size, 1) / self.mxu) * self.mxu / np.maximum(size, 1) for size in kernel.shape[1:]
        )
        return k * np.minimum(m, n)


def build_gpu(table: dict[str, Any], fitted: dict[str, Any], presets: Iterable[dict[str, Any]]) -> Gpu:
    """Returns the chip that the `[gpu]` table of a cluster file describes.

    Args:
        table: The checked keys of that table.
        fitted: The constants of fitted.toml.
        presets: The same table of each preset. The measured NVIDIA GPU that is nearest in speed stands in for the
            generation, the SMs and the power limit that `table` leaves out.
    """
    named = "architecture" in table
    whole = table.keys() >= {"watts", "sms"} and (named or "compute_capability" in table)
    like = table if whole else _most_like(table, presets)
    capability = str(table.get("compute_capability", "" if named else like["compute_capability"]))
    family = table["architecture"] if named else architecture(capability)
    constants, measured = constants_of(family, fitted), table.get("measured", not named)
    powered = table if "watts" in table else like
    own_efficiencies = {key: value for key, value in table.items() if key.endswith("efficiency")}
    return Gpu(
        name=table.get("name", "GPU"),
        compute_capability=capability,
        architecture=family,
        sms=(like | table)["sms"],
        mxu=table.get("mxu", 1),
        devices=table.get("devices", 1),
        bf16_flops=table["bf16_tflops"] * TERA,
        fp8_flops=table.get("fp8_tflops", 0) * TERA,
        int8_flops=table.get("int8_tflops", table.get("fp8_tflops", 0)) * TERA,
        fp4_flops=table.get("fp4_tflops", 0) * TERA,
        fp32_flops=table.get("fp32_tflops", table["bf16_tflops"] * VECTOR_SHARE) * TERA,
        memory_bytes=table["memory_gb"] * GB,
        hbm_bytes_per_s=table["hbm_gb_s"] * GB,
        watts=table.get("watts", math.nan),
        rated_watts_per_tflops=powered["watts"] / powered["bf16_tflops"],
        measured=measured,
        **(constants.kernels | own_efficiencies),
    )


def _most_like(table: dict[str, Any], presets: Iterable[dict[str, Any]]) -> dict[str, Any]:
    def distance(gpu: dict[str, Any]) -> float:
        return sum(abs(math.log(gpu[key] / table[key])) for key in ("bf16_tflops", "hbm_gb_s"))

    return min((gpu for gpu in presets if "architecture" not in gpu and gpu.get("measured", True)), key=distance)
