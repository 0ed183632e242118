"""What differs between software stacks: a few plain facts, and a few fitted constants."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import unknown
from ..io import DATA
from .stack_file import Evidence, read_stack_file

FITTED: dict[str, Any] = tomllib.loads((DATA / "fitted.toml").read_text(encoding="utf-8"))
_PROFILES: dict[str, Any] = tomllib.loads((DATA / "stacks.toml").read_text(encoding="utf-8"))
STACKS: dict[str, Any] = {name: _PROFILES.get(own.get("like"), {}) | own for name, own in _PROFILES.items()}


@dataclass(frozen=True, kw_only=True)
class Stack:
    """The profile of one kind of training software. docs/constants.md gives the evidence for each constant."""

    name: str
    like: str = ""  # the stack whose facts and constants it has, where it states none of its own

    # Facts, which shape the formulas' ledger.
    gradient_dtype: str  # in which gradients are reduced
    logit_bytes: int  # that its loss holds for each logit, unless it is fused
    eager: bool  # Python launches each kernel, and a layer's weights travel as one buffer
    reruns_whole_layer: bool  # a checkpoint recomputes even what the backward pass does not read
    fused_accumulation: bool  # the weight-gradient matmul adds into the fp32 accumulator itself
    fused_elementwise: bool  # the gate and RoPE save nothing of their own for the backward pass
    regathers_inputs: bool  # sequence parallelism saves a block's input split, and gathers it again for the backward
    fsdp_spans_cp: bool  # with `zero` 2 or 3, weights are sharded over the context-parallel GPUs too
    balances_stages: bool  # the last pipeline stage gets fewer layers, to make up for the head
    is_maxtext: bool = False  # its program is MaxText's, which formulas/maxtext.py describes
    devices_per_chip: int = 1  # that each gather the weights, where the program's facts tell them apart
    on_tpus: bool = False  # where the program differs by the kind of chip
    gathers_logits: bool = False  # every tensor-parallel GPU computes the loss over the whole vocabulary
    fused_norms: bool = False  # a norm, and the residual add before it, are each one hand-written kernel
    scatters_hops: bool = False  # without `sp`, each tp rank still sends only its slice to the next stage
    recomputes_cheaply: bool = False  # it recomputes norms, activations and MLA's heads, whatever `remat` keeps
    overlaps_dispatch: bool = False  # an interleaved pipeline sends one chunk's tokens to experts beside another's work
    gathers_quantized: bool = False  # with one scale a tensor, weights are quantized before they are gathered
    buckets_gradients: bool = True  # or else data parallelism has a collective for each weight matrix
    unknown_trainer: bool = False  # it stands for a class of trainers, so no published run is of this one
    headroom: float = 0.0  # memory that its allocator reserves and cannot use, as a share of what is held

    # Its usual values of settings that a job or a layout leaves open.
    ep_kernel: str = "all_to_all"
    fused_loss: bool = False
    grad_dtype: str | None = None
    tp_overlap: bool = False  # with fused attention: both came with Transformer Engine

    # Fitted to runs. Each default leaves its effect out.
    attention: float = 1.0  # rate of its attention kernel on Hopper and later, over cuDNN's
    attention_ampere: float = 1.0  # the same on earlier GPUs, where older kernels lose less
    attention_ramp: float = 0.0  # keys at which fused attention reaches half its rate
    elementwise: float = 1.0  # time of its memory-bound kernels, over that of the traffic that the ledger counts
    overlap: float = 1.0  # share of the traffic beside kernels that is free; the rest slows them down
    step_overlap: float = 1.0  # the same for the once-a-step gather and reduction
    tiled_overlap: float = 1.0  # the same for TP traffic under `tp_overlap`
    dispatch_s: float = 0.0  # host time to issue a kernel
    recompute_launches: float = 1.0  # a recomputed kernel's host time, over any other's
    fp8_launches: float = 0.0  # host time to keep an fp8 matmul's scales, in launches
    expert_launches: float = 0.0  # host time for each expert of a grouped matmul, in launches
    grouped_passes: float = 0.0  # HBM passes over a grouped matmul's rows, to sort, pad and mask them
    stall_s: float = 0.0  # that a collective between nodes loses at each hop, beyond a benchmark's time
    tp_straggling: float = 0.0  # share of the layers' time lost to the slowest GPU, for each doubling of `tp`
    straggling: float = 0.0  # share of an eager step lost to the slowest host, for each doubling of the GPUs

    # No training run needs these. They serve serving engines, other chips and profiles of your own.
    matmul: float = 1.0  # rate of its matmuls, over the GPU's sustained rate
    fusions: float = 1.0  # takes the place of `elementwise` for a user's own compiled program
    fp8: float = 1.0  # the same for its fp8 matmuls, over that
    experts: float = 1.0  # rate of grouped matmuls, over dense ones of the same shape
    network: float = 1.0  # bandwidth in a running job, over that of nccl-tests
    slowdown: float = 1.0  # of the whole step, for what no other constant explains
    memory: float = 1.0  # its peak of memory, over the ledger's
    step_s: float = 0.0  # an eager host's work between steps
    one_shot: float | None = None  # latency of a collective that is sent straight to every peer, over NCCL's
    evidence: Evidence | None = None  # the user's own steps that a stack file was fitted to

    @property
    def shipped(self) -> str:
        """Its own name or, for a stack file, that of the shipped stack which the file is like."""
        return self.name if self.name in STACKS else self.like

    @property
    def profile(self) -> str:
        """The name of the shipped profile that it is, or that it starts from, as `jax` for `maxtext`."""
        return STACKS.get(self.shipped, {}).get("like") or self.like or self.name

    def moved_to(self, shipped: str) -> "Stack":
        """Returns a stack file's own constants on the facts of another shipped stack."""
        before, after = vars(load_stack(self.shipped)), load_stack(shipped)
        own: dict[str, Any] = {key: value for key, value in vars(self).items() if value != before.get(key)}
        return replace(replace(after, **own), like=shipped)

    def overlaps_tp(self, attention: str) -> bool:
        """Returns the usual value of `tp_overlap` for a job whose attention is `flash` or `naive`."""
        return self.tp_overlap and attention == "flash"


def load_stack(stack: "str | Path | Stack", fitted: dict[str, Any] = FITTED) -> Stack:
    """Returns the profile with this name, or that of a stack file. A `Stack` is returned as it is.

    Args:
        stack: One of `STACKS`, such as "megatron", or the path of a TOML file.
        fitted: The tables of fitted.toml. `training` has what stacks share, and `stacks` where each one differs.
    """
    if isinstance(stack, Stack):
        return stack
    if (stack := str(stack)).lower().endswith(".toml"):
        return read_stack_file(stack, {name: load_stack(name, fitted) for name in STACKS})
    if stack not in STACKS:
        raise unknown("stack", stack, STACKS)
    facts = STACKS[stack]
    own_constants = fitted["stacks"].get(facts.get("like", stack), {})
    return Stack(name=stack, **fitted["training"] | facts | own_constants)
