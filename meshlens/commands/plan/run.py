"""One model on one GPU count: its layout, its speed and its cost."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from meshlens.roofline.errors import InputError
from meshlens.roofline.formulas.step import formula_ledger
from meshlens.roofline.report import Report
from meshlens.roofline.search import fewest
from meshlens.roofline.search.exact import complete, search_on
from meshlens.roofline.search.recommendation import recommended_choice
from meshlens.roofline.search.scores import Choice
from meshlens.roofline.units import DAY_S, GB
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.models.shape import Model
from meshlens.roofline.workload.rules import check_gpus, check_precision

from .failures import Recovery, Reliability
from .request import PlanRequest, stand_in


def best_layout(request: PlanRequest, job: Job, gpus: int) -> Choice:
    """Returns the layout that `sweep` recommends by the formulas, for the request's space or written layout."""
    if request.layout:
        return complete(request.target, job, request.layout, gpus=gpus, space=request.space).winner
    return recommended_choice(search_on(request.target, job, gpus, request.space))


def can_fit(request: PlanRequest, job: Job, gpus: int, *, offload: bool = True) -> bool:
    """Returns whether any layout in the request's space fits. Without `offload`, it may not use the host's memory."""
    space = request.space if offload else request.space.narrowed({"offload": ("none",)})
    return fewest.can_fit(request.target, job, gpus, space)


GUESSED_MFU = 0.4
UNLIMITED_GB = 1e6
NO_PROGRESS = 1e-6  # a run whose failures leave it less than this share of its time never ends
SHRINK, SHRINKS = 0.9, 130  # smaller clusters are tried in such steps, of which so many reach one GPU from the limit


@dataclass(frozen=True)
class Setup:
    """The model of a request on so many GPUs. The search for a layout waits until a figure needs it."""

    request: PlanRequest
    gpus: int

    def __post_init__(self) -> None:
        check_gpus(self.gpus)

    @cached_property
    def model(self) -> Model:
        """The model that was named, or a stand-in of the size that was given."""
        return self.request.model or stand_in(self.request.params or 0)

    @property
    def params(self) -> float:
        """The number of parameters."""
        return self.request.params or self.model.params

    @property
    def active_params(self) -> float:
        """The number of parameters that one token uses."""
        return self.request.params or self.model.active_params

    @cached_property
    def job(self) -> Job:
        """One step of the run."""
        job = self.request.job_for(self.model, self.gpus)
        check_precision(job, self.request.cluster)
        return job

    @property
    def flops_per_token(self) -> float:
        """The model FLOPs of one token. A size alone counts 6 a parameter, less what frozen weights save."""
        if not self.request.params:
            return self.job.flops_per_token
        return 6 * self.params * (self.job.flops_per_token / self.model.flops_per_token(self.job.seq_len))

    @property
    def peak_flops(self) -> float:
        """The bf16 FLOP/s of all the GPUs together."""
        return self.gpus * self.request.cluster.gpu.bf16_flops

    @cached_property
    def report(self) -> Report | None:
        """The step of the best layout that fits, or else of the smallest. With a given MFU there may be none."""
        request, job = self.request, self.job
        try:
            layout = best_layout(request, job, self.gpus).layout
        except InputError:
            if request.mfu and not request.layout:
                return None
            raise
        return request.target.report(formula_ledger(job, layout, request.target.stack), job, layout, findings=False)

    @cached_property
    def timed(self) -> Report | None:
        """The step that predicts the pace. A model that does not fit is timed on GPUs with room for it."""
        cluster = self.request.cluster
        if not self.report or self.report.fits or cluster.gpu.memory_bytes >= UNLIMITED_GB * GB:
            return self.report
        return Setup(self.request.on(cluster.changed("gpu", memory_gb=UNLIMITED_GB)), self.gpus).report

    @property
    def basis(self) -> str:
        """What sets the pace: `mfu`, `layout` or `unlimited memory`."""
        if self.request.mfu:
            return "mfu"
        return "layout" if self.timed is self.report else "unlimited memory"

    @property
    def time_factors(self) -> tuple[float, float]:
        """The ends of a step's likely time, as multiples of the predicted one. A given MFU has no range."""
        if self.request.mfu or not self.timed:
            return 1.0, 1.0
        shortest_s, longest_s = self.timed.step_time_range_s
        return shortest_s / self.timed.step_time_s, longest_s / self.timed.step_time_s

    def tokens_per_s_of(self, report: Report) -> float:
        """Returns the pace of a step. A stand-in's is scaled to the size that it stands for."""
        return self.job.tokens / report.step_time_s * self.model.params / self.params

    @property
    def wanted_tokens_per_s(self) -> float:
        """The pace if storage keeps up."""
        if self.request.mfu or not self.timed:
            return (self.request.mfu or GUESSED_MFU) * self.peak_flops / self.flops_per_token
        return self.tokens_per_s_of(self.timed)

    @property
    def tokens_per_s(self) -> float:
        """The pace. Storage holds a run back only if the user has said how fast it is."""
        storage = self.request.reliability.storage_bytes_per_s or math.inf
        return min(self.wanted_tokens_per_s, storage / self.request.bytes_per_token)

    @property
    def step_time_s(self) -> float:
        """The seconds that a step takes at that pace."""
        return self.job.tokens / self.tokens_per_s

    @property
    def mfu(self) -> float:
        """The share of the bf16 peak that goes into model FLOPs."""
        return self.mfu_at(self.tokens_per_s)

    def mfu_at(self, tokens_per_s: float) -> float:
        """Returns the MFU of a pace."""
        return tokens_per_s * self.flops_per_token / self.peak_flops

    @cached_property
    def reliability(self) -> Reliability:
        """The request's, with the size of a checkpoint: what is trained, its working copy and the optimizer's state."""
        job, given = self.job, self.request.reliability
        working_copy = job.trained_params * job.itemsize * (job.master_dtype != job.dtype)
        per_param = (job.checkpoint_bytes + working_copy) / self.model.params
        return replace(given, bytes_per_param=given.bytes_per_param or per_param)

    def recovery_on(self, gpus: int) -> Recovery | None:
        """Returns the failures and checkpoints of this model on another number of GPUs."""
        return self.reliability.recovery(self.params, gpus, self.request.cluster, self.job.stored.frozen_bytes)

    @cached_property
    def recovery(self) -> Recovery | None:
        """Its failures and checkpoints, or None if they are left out."""
        return self.recovery_on(self.gpus)


@dataclass(frozen=True)
class TrainingRun:
    """A setup that trains on so many tokens."""

    setup: Setup
    tokens: float

    @property
    def total_flops(self) -> float:
        """The model FLOPs of the whole run."""
        return self.setup.flops_per_token * self.tokens

    @property
    def days(self) -> float:
        """Its length with no failures and no checkpoints."""
        return self.tokens / self.setup.tokens_per_s / DAY_S

    @cached_property
    def interval_s(self) -> float:
        """The training between two checkpoints, which is whole steps and no longer than the run."""
        recovery, step_s, run_s = self.setup.recovery, self.setup.step_time_s, self.days * DAY_S
        if not recovery:
            return run_s
        wanted_s = self.setup.request.reliability.interval_s or recovery.best_interval_s()
        steps = max(round(wanted_s / step_s), math.ceil(recovery.shortest_interval_s / step_s), 1)
        return min(steps * step_s, run_s)

    @property
    def useful_share(self) -> float:
        """The share of the time whose work is kept."""
        return self.setup.recovery.useful_share(self.interval_s) if self.setup.recovery else 1.0

    @property
    def days_with_failures(self) -> float:
        """Its length with failures and checkpoints, which is infinite if it makes no progress."""
        stall_s = self.setup.recovery.stall_s if self.setup.recovery else 0
        kept = self.useful_share * (1 + stall_s / self.interval_s)
        return self.days / self.useful_share if kept >= NO_PROGRESS else math.inf

    @property
    def gpu_hours(self) -> float:
        """The GPU-hours of `days`."""
        return 24 * self.days * self.setup.gpus

    @property
    def gpu_hours_with_failures(self) -> float:
        """The GPU-hours of `days_with_failures`."""
        return 24 * self.days_with_failures * self.setup.gpus

    @cached_property
    def most_useful_gpus(self) -> int:
        """The number of GPUs, up to this run's own, that gets most done between failures at the same MFU."""

        def working(gpus: int) -> float:
            recovery = self.setup.recovery_on(gpus)
            if not recovery:
                return gpus
            given_s = self.setup.request.reliability.interval_s
            return gpus * recovery.useful_share(given_s or recovery.best_interval_s())

        return max((math.ceil(self.setup.gpus * SHRINK**step) for step in range(SHRINKS)), key=working)
