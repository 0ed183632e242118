"""What the user knows about a run, and a typical model for a bare parameter count."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.search.space import Space
from meshlens.roofline.target import Target
from meshlens.roofline.units import show_count
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.models.shape import Model

from .failures import Reliability

TOKENS_PER_PARAM = 20  # Chinchilla's ratio (arXiv:2203.15556)
BYTES_PER_TOKEN = 4

Unknown = Literal["model", "tokens", "deadline", "duration"]


@dataclass(frozen=True, kw_only=True)
class PlanRequest:
    """One run on one offer of hardware, as far as the user has fixed it.

    Attributes:
        job_for: Gives the job for a model on so many GPUs, so that a batch that was left open can suit them.
        params: A number of parameters, in place of `model`.
        tokens: The tokens of the whole run, over all its `epochs`.
        tokens_per_param: The ratio that counts as compute-optimal.
        mfu: A claimed share of the bf16 peak, which replaces the predicted pace.
        layout: A layout as it is written, whose open settings are searched within `space`.
        pue: The building's power over that of its computers.
        bytes_per_token: Of the training data, as it is read from storage.
    """

    target: Target
    job_for: Callable[[Model, int], Job]
    model: Model | None = None
    params: float | None = None
    tokens: float | None = None
    epochs: float = 1.0
    gpus: int | None = None

    deadline_days: float | None = None
    budget_usd: float | None = None
    budget_gpu_hours: float | None = None
    budget_flops: float | None = None
    tokens_per_param: float = TOKENS_PER_PARAM

    mfu: float | None = None
    layout: str | None = None
    space: Space = field(default_factory=Space)

    price_per_gpu_hour: float | None = None
    watts_per_gpu: float | None = None
    pue: float = 1.0
    reliability: Reliability = field(default_factory=Reliability)
    bytes_per_token: float = BYTES_PER_TOKEN

    def __post_init__(self) -> None:
        if self.model and self.params:
            raise InputError("--model and --params both give the model's size. Keep one.")
        if self.budget_usd and not self.price_per_gpu_hour:
            raise InputError("--budget_usd needs a price to turn it into time. Add --price_per_gpu_hour.")
        if not self.tokens and not self.limited:
            raise InputError(
                "plan needs --tokens, as in --tokens=15T, or a limit to fill: --deadline_days, --budget_usd, "
                "--budget_gpu_hours or --budget_flops."
            )
        if not (self.model or self.params or self.limited):
            raise InputError("plan needs a model, as in --model=llama3-70b or --params=70B.")

    @property
    def cluster(self) -> Cluster:
        """The hardware."""
        return self.target.cluster

    def on(self, cluster: Cluster) -> "PlanRequest":
        """Returns the same request on other hardware."""
        return replace(self, target=replace(self.target, cluster=cluster))

    @property
    def limited(self) -> bool:
        """Whether the run has a deadline or a budget."""
        return bool(self.deadline_days or self.gpu_hours or self.budget_flops)

    @property
    def gpu_hours(self) -> float | None:
        """The GPU-hours that the tighter of the budgets in money and in time allows, or None."""
        price = self.price_per_gpu_hour
        bought = self.budget_usd / price if self.budget_usd and price else None
        return min(filter(None, (bought, self.budget_gpu_hours)), default=None)

    @property
    def question(self) -> Unknown:
        """What is to be worked out: the model's size, the tokens, the GPUs for a deadline, or the duration."""
        if not (self.model or self.params):
            return "model"
        if not self.tokens:
            return "tokens"
        return "deadline" if self.deadline_days and not self.gpus else "duration"


# A model of the usual shape for a number of parameters, so that a size alone has a layout and a memory need.


MIN_PARAMS, MAX_PARAMS = 1e5, 1e15
WIDTH_PER_LAYER = 112  # Llama 3's three sizes have 102 to 130
ATTENTION_SQUARES = (
    2.25  # of the width, in a layer's attention: queries, output, and an eighth each for keys and values
)
MLP_RATIO = 3.5
MAX_VOCAB = 2**17


def _round(value: float, bits: int) -> int:
    """The nearest whole number with so many significant bits, which leaves it many factors of two."""
    unit = 2 ** max(math.floor(math.log2(max(value, 1))) + 1 - bits, 0)
    return max(round(value / unit), 1) * unit


def stand_in(params: float) -> Model:
    """Returns a dense model shaped like Llama 3, whose number of parameters is within 1% of `params`."""
    if not MIN_PARAMS <= params <= MAX_PARAMS:
        raise InputError(
            f"A model of {params:.3g} parameters is outside the limit of {MIN_PARAMS:.0e} to {MAX_PARAMS:.0e}. "
            "Give the whole number, as in --params=70B, or change the budget."
        )
    per_layer = ATTENTION_SQUARES + 3 * MLP_RATIO  # in squares of the width
    width = _round((params * WIDTH_PER_LAYER / per_layer) ** (1 / 3), 2)
    vocab = min(_round(params / 10 / width, 1), MAX_VOCAB)  # the two tables of a small model take about a fifth
    head_dim = min(128, width // 4)
    layers = _round((params - 2 * vocab * width) / (per_layer * width**2), 3)
    heads = width // head_dim
    shape = {"layers": layers, "d_model": width, "heads": heads, "head_dim": head_dim, "vocab": vocab}
    model = Model(name=f"a dense {show_count(params)} model", d_ff=1, kv_heads=math.gcd(heads, 8), **shape)  # type: ignore[arg-type]
    return replace(model, d_ff=_round(1 + (params - model.params) / (3 * layers * width), 7))
