"""Every fitted constant: where it stands in fitted.toml, its prior, its unit and its meaning."""

from typing import NamedTuple

from .solver import Key, Prior

ARCHITECTURES = ("ampere", "hopper", "blackwell")


class Constant(NamedTuple):
    """One fitted constant.

    Attributes:
        key: Its path in fitted.toml.
        without: The value that leaves its effect out. With None, a more general constant takes its place.
    """

    key: Key
    prior: Prior
    unit: str
    meaning: str
    without: float | None = None


def _share(value: float, spread: float) -> Prior:
    return Prior(value, spread, share=True)


def _own(stack: str, name: str, spread: float, meaning: str) -> Constant:
    """A stack's departure from the constant that all stacks share."""
    (shared,) = (each for each in _SHARED if each.key == ("training", name))
    prior = shared.prior._replace(spread=spread, around=shared.key)
    return Constant(("stacks", stack, name), prior, shared.unit, meaning)


# fmt: off
# Fitted to benchmarks of single kernels and collectives.
OF_BENCHMARKS = [
    Constant(("kernels", "launch_s"), Prior(3e-6, 1), "s", "Least time of a kernel", 0),
    Constant(("kernels", "ramp_depth"), Prior(256, 1), "k", "Contraction at which a matmul takes √2 times as long", 0),
    Constant(("kernels", "tail_waves"), Prior(0.5, 1), "waves", "Output at which it does, in waves of tiles", 0),
    Constant(("kernels", "hbm_efficiency"), _share(0.85, 1), "share", "HBM's rate over its peak", 1),
    Constant(("network", "launch_s"), Prior(10e-6, 1), "s", "Least time of a collective", 0),
    Constant(("network", "nvlink_efficiency"), _share(0.8, 1), "share", "NCCL's rate on NVLink over its peak", 1),
    Constant(("network", "nvlink_hop_s"), Prior(1e-6, 1), "s", "One hop of a ring on NVLink", 0),
    Constant(("network", "scale_out_efficiency"), _share(0.9, 0.3), "share", "NCCL's rate between domains", 1),
    Constant(("network", "scale_out_launch_s"), Prior(50e-6, 1), "s", "More start-up for leaving the domain", 0),
    Constant(("network", "scale_out_cards"), Prior(12, 0.5), "cards", "Network cards that one collective drives", 1e6),
    Constant(("network", "sharp_gain"), Prior(1.3, 0.2), "factor", "All-reduce's gain from reducing in the switch", 1),
    *(Constant(("architectures", name, "matmul_efficiency"), _share(0.8, 1), "share",
               "A large bf16 matmul's rate over the peak, in a benchmark", 0.8) for name in ARCHITECTURES),
    *(Constant(("architectures", name, "fp8_efficiency"), _share(0.75, 1), "share",
               "A large fp8 matmul's rate over the peak, in a benchmark", 0.8) for name in ARCHITECTURES[1:]),
]

_SHARED = [
    # An H100 has held 600 TFLOP/s over whole steps, so its matmuls cannot fall far below 700. Left freer, this
    # constant would take up the slowness of the slower trainers.
    Constant(("kernels", "watts_per_tflops"), Prior(1.1, 0.04), "W", "Power for a TFLOP/s of peak at full clock", 1e-3),
    Constant(("architectures", "ampere", "watts_per_tflops"), Prior(1.4, 0.3), "W", "The same on Ampere"),
    Constant(("architectures", "blackwell", "watts_per_tflops"), Prior(0.65, 0.3), "W",
             "The same for Blackwell, whose clock falls in proportion to its power", 1e-3),
    Constant(("kernels", "attention_efficiency"), _share(0.6, 0.4), "share", "cuDNN attention's rate over the peak", 1),
    # The benchmarks that cross nodes are nearly all on EFA, which starts more slowly than these runs' InfiniBand.
    Constant(("network", "scale_out_launch_s"), Prior(60e-6, 0.5), "s", "More start-up for leaving the domain", 0),
    Constant(("training", "attention"), Prior(0.6, 0.3), "factor", "Other kernels' rate over that, from Hopper on", 1),
    Constant(("training", "attention_ramp"), Prior(256, 0.5), "keys", "Length at which attention has half its rate", 0),
    Constant(("training", "elementwise"), Prior(2, 0.4), "factor", "An eager stack's passes over memory, over ours", 1),
    Constant(("stacks", "jax", "elementwise"), Prior(1.25, 0.15), "factor",
             "Time of XLA's reductions and transposes, over a copy's of the same bytes", 1),
    Constant(("training", "overlap"), _share(0.85, 0.6), "share", "Traffic beside kernels that costs them nothing", 1),
    Constant(("training", "step_overlap"), _share(0.5, 0.7), "share", "The same for once-a-step traffic", 1),
    Constant(("training", "tiled_overlap"), _share(0.6, 0.7), "share", "The same for TP under `tp_overlap`", 1),
    Constant(("training", "dispatch_s"), Prior(60e-6, 0.4), "s", "An eager host's time for a kernel", 0),
    Constant(("training", "recompute_launches"), Prior(0.6, 0.4), "launches", "Host time of a recomputed kernel", 1),
    Constant(("training", "fp8_launches"), Prior(1, 0.7), "launches", "More for the scales of an fp8 matmul", 0),
    Constant(("training", "expert_launches"), Prior(0.5, 0.4), "launches", "More for each of a matmul's experts", 0),
    Constant(("training", "straggling"), Prior(0.004, 0.25), "share", "Wait for the slowest host, a doubling", 0),
]

# Fitted to training runs.
OF_RUNS = [
    *_SHARED,
    _own("torchtitan", "attention", 0.3, "PyTorch's own attention kernel"),
    _own("torchtitan", "tiled_overlap", 0.7, "Asynchronous TP, which `torch.compile` writes"),
    Constant(("stacks", "pytorch-fsdp", "attention"), Prior(0.45, 0.3), "factor", "The Triton kernel of 2023"),
    Constant(("stacks", "pytorch-fsdp", "attention_ampere"), Prior(0.7, 0.3), "factor", "The same on Ampere"),
    _own("generic", "elementwise", 0.3, "Plain PyTorch fuses little"),
    _own("generic", "dispatch_s", 0.3, "It also spends longer in Python"),
]
# fmt: on

ALL = list({constant.key: constant for constant in OF_BENCHMARKS + OF_RUNS}.values())

# In fitted.toml too, though no data here bears on them.
SET_BY_HAND = {
    "network": {"scale_out_hop_s": 4e-6},
    "architectures": {"ampere": {"fp8_efficiency": 0.75}, "blackwell": {"power_exponent": 1.0}},
}


def priors_of(fitted: list[Constant]) -> dict[Key, Prior]:
    """Returns the priors of these constants, as the solver takes them."""
    return {constant.key: constant.prior for constant in fitted}
