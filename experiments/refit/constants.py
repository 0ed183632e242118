"""Every fitted constant: where it stands in fitted.toml, its prior, its unit and its meaning."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from meshlens.roofline.fitting import Prior

Key = tuple[str, ...]  # the path of a constant in fitted.toml
Tables = dict[str, Any]  # the contents of that file

# In fitted.toml too, though no data here bears on it.
SET_BY_HAND: Tables = {"network": {"scale_out_hop_s": 4e-6}}


class Constant(NamedTuple):
    """One fitted constant.

    Attributes:
        path: Its place in fitted.toml, with dots between the keys.
        without: The value that leaves its effect out. With None, a more general constant takes its place.
    """

    path: str
    prior: Prior
    meaning: str
    without: float | None = None

    @property
    def key(self) -> Key:
        """Its path as a tuple."""
        return tuple(self.path.split("."))


def _share(value: float, spread: float) -> Prior:
    return Prior(value, spread, share=True)


def _own(stack: str, name: str, spread: float, meaning: str) -> Constant:
    """A stack's departure from the constant that all stacks share."""
    (shared,) = (constant for constant in _SHARED if constant.key == ("training", name))
    return Constant(f"stacks.{stack}.{name}", shared.prior._replace(spread=spread, around=shared.key), meaning)


# fmt: off
# Fitted to benchmarks of single kernels and collectives.
OF_BENCHMARKS = [
    Constant("kernels.launch_s", Prior(3e-6, 1), "Least time of a kernel", 0),
    Constant("kernels.ramp_depth", Prior(256, 1), "Contraction at which a matmul takes √2 times as long", 0),
    Constant("kernels.tail_waves", Prior(0.5, 1), "Output at which it does, in waves of tiles", 0),
    Constant("kernels.hbm_efficiency", _share(0.85, 1), "HBM's rate over its peak", 1),
    Constant("network.launch_s", Prior(10e-6, 1), "Least time of a collective", 0),
    Constant("networks.blackwell.launch_s", Prior(30e-6, 1), "The same on Blackwell"),
    Constant("network.nvlink_efficiency", _share(0.8, 1), "NCCL's rate on NVLink over its peak", 1),
    Constant("network.nvlink_hop_s", Prior(1e-6, 1), "One hop of a ring on NVLink", 0),
    Constant("network.scale_out_efficiency", _share(0.9, 0.3), "NCCL's rate between nodes", 1),
    Constant("network.scale_out_launch_s", Prior(50e-6, 1), "More start-up between nodes", 0),
    Constant("network.scale_out_cards", Prior(12, 0.5), "NICs that one collective drives", 1e6),
    Constant("network.sharp_gain", Prior(1.3, 0.2), "All-reduce's gain from SHARP", 1),
    *(Constant(f"architectures.{name}.matmul_efficiency", _share(0.8, 1), "Large bf16 matmul over peak", 0.8)
      for name in ("ampere", "hopper", "blackwell")),
    *(Constant(f"architectures.{name}.fp8_efficiency", _share(0.75, 1), "Large fp8 matmul over peak", 0.8)
      for name in ("hopper", "blackwell")),
]

_SHARED = [
    # An H100 has held 600 TFLOP/s over whole steps, so its matmuls cannot fall far below 700. Left freer, this
    # constant would take up the slowness of the slower trainers.
    Constant("kernels.watts_per_tflops", Prior(1.1, 0.04), "Watts for a TFLOP/s of peak at full clock", 1e-3),
    Constant("architectures.ampere.watts_per_tflops", Prior(1.4, 0.3), "The same on Ampere"),
    Constant("architectures.blackwell.watts_per_tflops", Prior(0.65, 0.3), "The same on Blackwell", 1e-3),
    # Narrower operands draw less power, so a step keeps more of its clock than bf16 does.
    Constant("architectures.blackwell.fp8_efficiency", _share(0.75, 0.7), "Large fp8 matmul over peak", 0.7),
    Constant("kernels.attention_efficiency", _share(0.55, 0.4), "cuDNN's backward attention over peak", 1),
    # The benchmarks that cross nodes are nearly all on EFA, which starts more slowly than these runs' InfiniBand.
    Constant("network.scale_out_launch_s", Prior(60e-6, 0.5), "More start-up between nodes", 0),
    Constant("training.attention", Prior(0.6, 0.3), "FlashAttention-2 over cuDNN, for each generation after Ampere", 1),
    Constant("training.attention_ramp", Prior(256, 0.5), "Keys at which attention has half its rate", 0),
    Constant("training.elementwise", Prior(2, 0.4), "An eager stack's elementwise bytes over ours", 1),
    Constant("stacks.jax.elementwise", Prior(1.25, 0.15), "The same for JAX trainers", 1),
    Constant("stacks.jax.grouped_passes", Prior(8, 1), "Their HBM passes around a grouped matmul", 0),
    Constant("training.overlap", _share(0.85, 0.6), "Share of overlapped communication that is free", 1),
    Constant("training.step_overlap", _share(0.5, 0.7), "The same for once-a-step collectives", 1),
    Constant("training.tiled_overlap", _share(0.6, 0.7), "The same under `tp_overlap`", 1),
    Constant("training.dispatch_s", Prior(60e-6, 0.4), "CPU time to launch a kernel", 0),
    Constant("training.recompute_launches", Prior(0.6, 0.4), "A recomputed kernel's, in launches", 1),
    Constant("training.fp8_launches", Prior(1, 0.7), "More for a quantized matmul's scales", 0),
    Constant("training.expert_launches", Prior(0.5, 0.4), "More for each expert of a matmul", 0),
    Constant("training.straggling", Prior(0.004, 0.25), "Wait for the slowest CPU, a doubling of GPUs", 0),
]

# Fitted to training runs.
OF_RUNS = [
    *_SHARED,
    _own("torchtitan", "tiled_overlap", 0.7, "Asynchronous TP under `torch.compile`"),
    Constant("stacks.pytorch-fsdp.attention", Prior(0.45, 0.3), "The Triton kernel of 2023"),
    Constant("stacks.pytorch-fsdp.attention_ampere", Prior(0.7, 0.3), "The same on Ampere"),
    _own("generic", "elementwise", 0.3, "Plain PyTorch fuses little"),
    _own("generic", "dispatch_s", 0.3, "It spends longer in Python"),
    Constant("stacks.generic.tp_straggling", Prior(0.02, 0.5), "Wait for the slowest GPU, a doubling of `tp`", 0),
    Constant("stacks.generic.stall_s", Prior(4e-6, 0.7), "An untuned ring's loss at each GPU", 0),
    Constant("architectures.tpu.matmul_efficiency", _share(0.85, 1), "Large bf16 matmul over peak"),
    Constant("architectures.tpu.fp8_efficiency", _share(0.8, 1), "Large fp8 or int8 matmul over peak"),
    Constant("architectures.tpu.attention_efficiency", _share(0.6, 1), "Splash attention over peak, after padding"),
    Constant("networks.tpu.nvlink_efficiency", _share(0.85, 1), "ICI's rate over its peak"),
    Constant("networks.tpu.scale_out_efficiency", _share(0.6, 1), "The DCN's rate over its peak"),
    Constant("architectures.cdna.matmul_efficiency", _share(0.65, 0.7), "Large bf16 matmul over peak"),
    Constant("architectures.cdna.fp8_efficiency", _share(0.65, 0.7), "Large fp8 matmul over peak"),
]
# fmt: on

ALL = list({constant.key: constant for constant in OF_BENCHMARKS + OF_RUNS}.values())


def priors_of(constants: Iterable[Constant]) -> dict[Key, Prior]:
    """Returns the priors of these constants, as the solver takes them."""
    return {constant.key: constant.prior for constant in constants}


def with_values(tables: Tables, values: Mapping[Key, Any]) -> Tables:
    """Returns the tables with each value at its path. A value of None removes what is there."""
    for (first, *rest), value in values.items():
        inner = with_values(tables.get(first, {}), {tuple(rest): value}) if rest else value
        tables = {name: entry for name, entry in (tables | {first: inner}).items() if entry is not None}
    return tables


def at_priors(tables: Tables) -> Tables:
    """Returns the tables with the constants of training runs at their priors, which no run has moved."""
    return with_values(tables, {constant.key: constant.prior.value for constant in OF_RUNS})
