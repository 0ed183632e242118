"""The result of `plan`. Its fields are the keys of the JSON."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.report import Report
from meshlens.roofline.result import Result
from meshlens.roofline.workload.layout import Layout
from meshlens.trainers.trainer import Launch

from .request import Unknown

if TYPE_CHECKING:
    from meshlens.trainers.config import Config


# What a plan says, as typed values. Their fields are the keys of its JSON. What is unknown or endless is None.


class Range(NamedTuple):
    """The ends of a figure's likely range."""

    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """The model that is trained. A `stand_in` is a dense model of the usual shape, made up for a size alone."""

    name: str
    params: float
    active_params: float
    trained_params: float
    stand_in: bool
    params_if_it_fitted: float | None  # the size that the limits buy, when memory caps it


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """All that the user set or left at its default, and that a reader could not tell from the figures."""

    stack: str
    runnable_on: str  # the software to whose layouts the search kept, if any
    ideal: bool
    precision: str
    attention: str
    optimizer: str
    lora: int  # the adapters' rank, or 0
    frozen_dtype: str
    layout: str | None  # as it was written
    only: str  # pins and bounds
    memory_margin: float
    batch_fixed: bool  # or else each number of GPUs has its default
    gpus_given: bool
    tokens_per_param: float | None  # if it chose the model's size
    price_per_gpu_hour: float | None
    watts_per_gpu: float | None  # if given
    pue: float
    gpu_mtbf_hours: float | None
    restart_s: float
    checkpoint_interval_s: float | None  # if given
    storage_bytes_per_s: float | None  # if given


@dataclass(frozen=True, kw_only=True)
class Envelope:
    """The usual estimate: 6 × parameters × tokens, at a fixed MFU and with no failures."""

    mfu: float
    flops: float
    days: float
    gpu_hours: float


@dataclass(frozen=True, kw_only=True)
class Predicted:
    """The run at the pace of its best layout, with no failures, whether or not an MFU was given."""

    layout_text: str
    fits: bool
    fit: str  # `yes`, `tight` or `no`
    safe_margin: float  # the share of a GPU's memory that a layout has to leave free, not to be tight
    bound: str
    full_search: bool = True  # always, since every search is exact
    step_time_s: float
    mfu: float
    days: float
    gpu_hours: float
    time_s: Mapping[str, float]  # of a step, by cause
    memory_bytes: float
    capacity_bytes: float
    memory: Mapping[str, int]  # in bytes, by part


@dataclass(frozen=True, kw_only=True)
class Offload:
    """What one GPU keeps in host memory, and the seconds a step that this takes on the host link."""

    what: str
    host_memory_bytes: float
    host_capacity_bytes: float
    link_bytes_per_s: float
    transfer_s: float
    exposed_s: float


@dataclass(frozen=True, kw_only=True)
class WouldFit:
    """For a model that does not fit: the GPUs that it needs, and the largest dense models that the run's GPUs hold."""

    gpus: int | None
    params: float | None = None
    params_with_offload: float | None = None


@dataclass(frozen=True)
class Interval:
    """A time between checkpoints, and the share of the run that is useful with it."""

    interval_s: float
    useful_share: float


@dataclass(frozen=True, kw_only=True)
class Failures:
    """How often the run fails, and what checkpoints and restarts cost it."""

    mtbf_s: float
    count: float | None
    checkpoint_bytes: float
    write_s: float
    stall_s: float
    asynchronous: bool
    interval_s: float
    best_interval_s: float
    restart_s: float
    useful_share: float
    too_large: bool  # fewer GPUs at the same MFU would finish sooner
    most_useful_gpus: int
    lost: Mapping[str, float]  # shares of the time, by cause
    by_interval: tuple[Interval, ...]


@dataclass(frozen=True, kw_only=True)
class DataRate:
    """The training data that the run reads, and its `share` of what the storage can give."""

    bytes_per_step: float
    bytes_per_s: float
    storage_bytes_per_s: float
    share: float


@dataclass(frozen=True, kw_only=True)
class AllReduce:
    """All the bf16 gradients summed over all the GPUs: the usual yardstick of a network, whatever the layout sends."""

    bytes: float
    line_rate_s: float
    time_s: float


@dataclass(frozen=True, kw_only=True)
class Deadline:
    """The days that the run may take, and whether it ends within them, failures included."""

    days: float
    met: bool


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What the run may spend, and whether it keeps to all of that."""

    gpu_hours: float | None
    usd: float | None
    flops: float | None
    met: bool


@dataclass(frozen=True, kw_only=True)
class Alternative:
    """The same run on another number of GPUs, or with another batch."""

    gpus: int
    days: float
    days_with_failures: float | None
    gpu_hours: float
    mfu: float
    useful_share: float
    batch: int
    layout_text: str | None


@dataclass(frozen=True, kw_only=True)
class ScalingCurve:
    """The run on fewer and more GPUs. Past `stops_at_gpus`, added GPUs do less than half as much as those before."""

    points: tuple[Alternative, ...]
    stops_at_gpus: int
    fastest_gpus: int


@dataclass(frozen=True, kw_only=True)
class LargerDomain:
    """What an NVLink domain of `gpus` gains over nodes of `against_gpus`, on which the run would take `days`."""

    gpus: int
    against_gpus: int
    speedup: float
    days: float
    layout_text: str | None


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A given MFU, set against the predicted one. All are shares of the bf16 peak.

    The `verdict` is `impossible` above what one large matmul reaches, `optimistic` above the likely range, `plausible`
    within it and `conservative` below it. It is `unchecked` if no layout fits.
    """

    mfu: float
    verdict: Literal["impossible", "optimistic", "plausible", "conservative", "unchecked"]
    predicted_mfu: float | None
    likely_mfu: Range | None
    matmul_mfu: float


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """Which of several offers wins, by their places in the list. Only those whose model fits take part.

    Attributes:
        by: What decides: `cost`; with a price missing, `time`, or `gpu_hours` if each offer is sized to a deadline;
            or the `tokens` or `flops` that a limit buys.
        order: The offers, best first. Any that miss a deadline or a budget come after those that keep to it.
        lead: The ratio between the first two, in what decides.
        too_close: Whether that is less than their errors allow one to tell.
        fastest: The offer that ends first.
        first_as_predicted: With given MFUs, the offer that would win at the predicted ones, whatever its limits.
    """

    by: Literal["cost", "time", "gpu_hours", "tokens", "flops"]
    order: tuple[int, ...]
    lead: float | None
    too_close: bool
    fastest: int
    first_as_predicted: int | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Forecast(Result):
    """A whole training run on one offer of hardware. What is unknown or endless is None.

    Days, GPU-hours, cost and energy are without failures, and each has a twin with them.

    Attributes:
        question: What was worked out: the `model`, the `tokens`, the GPUs for a `deadline`, or the `duration`.
        label: What tells this offer from the others.
        gpus_per_domain: The GPUs that the job uses of each node, rack or slice.
        racks: Racks of 72 GPUs. `nodes` is None where the NVLink domain is a rack, and both are on a torus.
        tokens: The tokens of the whole run, over all its `epochs`.
        basis: What sets the pace: the best `layout`, a given `mfu`, or a layout for `unlimited memory`.
        peak_flops: The bf16 FLOP/s of one GPU, which `mfu` is a share of.
        ranges: The likely range of each total, by its name.
        timed_layout_text: The layout behind the pace.
        faster: Runs on fewer GPUs, or with a batch that suits these, that would end sooner.
        break_even_price: The price of a GPU-hour at which this offer would cost as much as its cheapest rival.
        report: One step of the layout.
        launch: The arguments that start the layout or, on the `jax` stack with no trainer, the code.
        config: The user's own run, if one was read.
        comparison: With several offers, a forecast for each. This one is then the first of them.
        ranking: With several offers, which of them wins.
    """

    question: Unknown
    label: str
    model: ModelSize
    cluster: Cluster
    gpus: int
    gpus_per_domain: int
    nodes: int | None
    racks: int | None
    slices: int | None
    tokens: float
    epochs: float
    batch: int
    seq_len: int
    steps: int
    total_flops: float
    flops_6nd: float
    basis: str
    mfu: float
    peak_flops: float
    tokens_per_s: float
    step_time_s: float
    days: float
    days_with_failures: float | None
    gpu_hours: float
    gpu_hours_with_failures: float | None
    cost_usd: float | None
    cost_with_failures_usd: float | None
    power_kw: float | None
    energy_kwh: float | None
    energy_with_failures_kwh: float | None
    ranges: Mapping[str, Range]
    fits: bool | None
    layout: Layout | None
    layout_text: str | None
    timed_layout_text: str | None
    envelope: Envelope
    predicted: Predicted | None
    offload: Offload | None
    would_fit: WouldFit | None
    failures: Failures | None
    input: DataRate
    all_reduce: AllReduce
    deadline: Deadline | None
    budget: Budget | None
    find_scaling: Callable[[], ScalingCurve] | None
    nvlink_domain: LargerDomain | None
    claim: Claim | None
    faster: tuple[Alternative, ...]
    break_even_price: float | None = None
    assumptions: Assumptions
    report: Report | None
    launch: Launch | None = None
    config: "Config | None" = None
    scaling_asked: bool = False  # a table of several offers leaves their scaling out otherwise
    comparison: tuple["Forecast", ...] = ()
    ranking: Ranking | None = None

    @cached_property
    def scaling(self) -> ScalingCurve | None:
        """The run on fewer and more GPUs. Each count takes a search, so this waits until it is read."""
        return self.find_scaling() if self.find_scaling else None

    @property
    def offers(self) -> tuple["Forecast", ...]:
        """The forecast of each offer, be there one or several."""
        return self.comparison or (self,)

    @property
    def keeps_limits(self) -> bool:
        """Whether the run meets its deadline and its budget, if it has them."""
        return all(limit.met for limit in (self.deadline, self.budget) if limit)


def finite(value: float) -> float | None:
    """Returns the value, or None if it is unknown or endless."""
    return value if math.isfinite(value) else None
