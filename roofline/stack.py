"""What differs between software stacks: a few plain facts, and a few fitted constants."""

import tomllib
from dataclasses import dataclass
from typing import Any

from roofline.errors import unknown
from roofline.files import DATA

FITTED: dict[str, Any] = tomllib.loads((DATA / "fitted.toml").read_text(encoding="utf-8"))
STACKS: dict[str, Any] = tomllib.loads((DATA / "stacks.toml").read_text(encoding="utf-8"))


@dataclass(frozen=True, kw_only=True)
class Stack:
    name: str

    # Facts, which shape the formulas' ledger.
    gradient_dtype: str  # in which gradients are reduced
    logit_bytes: int  # that the loss holds for each logit
    eager: bool  # Python launches each kernel, a checkpoint reruns all of a layer, a layer's weights travel as one
    fused_accumulation: bool  # the weight-gradient matmul adds into the fp32 accumulator itself
    regathers_inputs: bool  # sequence parallelism saves a block's input split, and gathers it again for the backward
    balances_stages: bool  # the last pipeline stage gets fewer layers, to make up for the head
    tp_overlap: bool  # its usual value

    # Fitted for each stack.
    matmul: float  # rate of its matmuls, over the GPU's sustained rate
    fp8: float  # what is left of an fp8 matmul's rate after scaling and layout changes
    attention: float  # rate of its attention kernel on Hopper and later, where kernels differ widely, over the best
    experts: float  # rate of grouped matmuls, over dense ones of the same shape
    elementwise: float  # HBM traffic of its memory-bound kernels, over what XLA's fusion leaves
    dispatch_s: float  # host time to issue a kernel
    network: float  # bandwidth in a running job, over that of nccl-tests
    overlap: float  # share of the traffic beside kernels that is free; the rest slows them down
    step_overlap: float  # the same for the once-a-step gather and reduction

    # Fitted, and the same for all stacks.
    attention_ramp: float  # keys at which fused attention reaches half its rate
    tiled_overlap: float  # share of TP traffic that `tp_overlap` hides
    straggling: float  # share of a step lost to waiting for the slowest GPU, for each doubling of their number
    step_s: float  # host work between steps


def load_stack(stack: "str | Stack", fitted: dict[str, Any] = FITTED) -> Stack:
    if isinstance(stack, Stack):
        return stack
    if stack not in STACKS:
        raise unknown("stack", stack, STACKS)
    return Stack(name=stack, **STACKS[stack], **fitted["stacks"][stack], **fitted["training"])
