"""Solves for what the request leaves out: the days, the GPUs, the tokens or the model's size."""

import bisect
import math
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

from meshlens.roofline.errors import InputError
from meshlens.roofline.search.fewest import NODE, Counts, fewest_that_fit, least_bytes
from meshlens.roofline.units import DAY_S, HOUR_S
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import MAX_GPUS

from .failures import HALVINGS
from .request import MAX_PARAMS, MIN_PARAMS, PlanRequest, stand_in
from .run import GUESSED_MFU, Setup, TrainingRun, can_fit

# For a model that does not fit: the GPUs that it needs, and the size of model that these would hold.


SIZE_RANGE = 128  # the largest model that fits is looked for down to so many times less than the weights alone allow
SIZE_PRECISION = 1.04


def gpus_needed(setup: Setup) -> int | None:
    """Returns the fewest GPUs that the model fits on, which are the run's own if only its layout is at fault."""
    request = setup.request

    def job_on(gpus: int) -> Job:
        return Setup(request, gpus).job

    def fits(gpus: int) -> bool:
        return can_fit(request, job_on(gpus), gpus)

    if request.layout and fits(setup.gpus):
        return setup.gpus
    return fewest_that_fit(request.cluster, request.space, job_on, fits, setup.gpus)


def largest_params(setup: Setup, *, offload: bool) -> float | None:
    """Returns the size of the largest dense model that fits at this run's sequence length, to within 4%."""
    request = setup.request
    bytes_per_param = least_bytes(setup.job, request.space) / setup.model.params
    high = min(setup.gpus * request.cluster.gpu.memory_bytes / bytes_per_param, MAX_PARAMS)
    low, largest = max(high / SIZE_RANGE, MIN_PARAMS), None
    while high > SIZE_PRECISION * low:
        middle = float(f"{math.sqrt(low * high):.3g}")
        if can_fit(request, replace(setup.job, model=stand_in(middle)), setup.gpus, offload=offload):
            low = largest = middle
        else:
            high = middle
    return largest


# How a run's length falls with the number of GPUs, where that stops, and the fewest that meet a deadline.


STALLED = 0.5  # scaling has stopped when added GPUs do less than this share of the work of those before them
BETTER = 1.05  # how much more efficient a count can be than the rungs around it
MOST_TRIES = 4  # of an extrapolation, before the whole ladder is climbed
FULL_TOKENS_PER_GPU = 2**14  # a step; with this many, a GPU is still kept busy


@dataclass
class Scaling:
    """The runs on each number of GPUs that has been tried."""

    request: PlanRequest
    tokens: float
    known: dict[int, Setup] = field(default_factory=dict)  # whose layouts have been searched already
    ladder: list[TrainingRun] = field(default_factory=list)  # about one for each doubling
    _tried: dict[int, TrainingRun | None] = field(default_factory=dict)

    def on(self, gpus: int) -> TrainingRun | None:
        """Returns the run on so many GPUs, or None if no layout is valid and fits. A given MFU asks for neither."""
        if gpus not in self._tried:
            setup = self.known.get(gpus) or Setup(self.request, gpus)
            _ = setup.job  # a mistake in the job is no reason to try another count
            try:
                runs = self.request.mfu or (setup.report and setup.report.fits)
            except InputError:
                runs = False
            self._tried[gpus] = TrainingRun(setup, self.tokens) if runs else None
        return self._tried[gpus]

    @property
    def runs(self) -> list[TrainingRun]:
        """The runs that have been tried and can be made, smallest first."""
        return [run for _, run in sorted(self._tried.items()) if run]

    @property
    def fastest(self) -> TrainingRun:
        """The run that ends first, failures included."""
        return min(self.runs, key=lambda run: run.days_with_failures)

    @property
    def stops_at(self) -> TrainingRun:
        """The last rung that was worth climbing to."""
        worth = [large for small, large in pairwise(self.ladder) if _gain(small, large) >= STALLED]
        return worth[-1] if worth else self.ladder[0]

    @property
    def _counts(self) -> Counts:
        return Counts(self.request.cluster, lambda gpus: Setup(self.request, gpus).job.batch)

    def climb(self, start: float, deadline_days: float = math.inf) -> None:
        """Doubles the GPUs from about `start`, until scaling has stopped and the deadline is met or out of reach."""
        request = self.request
        largest = Setup(request, 2 ** (MAX_GPUS.bit_length() - 1))
        to_hold = 1 if request.mfu else least_bytes(largest.job, request.space) / request.cluster.gpu.memory_bytes
        kept_busy = largest.job.tokens / FULL_TOKENS_PER_GPU
        rungs = list(self._counts.rungs(max(min(start, kept_busy), to_hold)))
        for gpus in rungs or list(self._counts.rungs(to_hold))[-1:]:  # so many slices may have fewer chips than `start`
            if run := self.on(gpus):
                self.ladder.append(run)
            elif self.ladder:
                break
            gain = _gain(*self.ladder[-2:]) if len(self.ladder) > 1 else 1
            # One slower rung can be the step from one node to two, which larger counts make up for.
            past_the_best = gain <= 0 and self.fastest not in self.ladder[-2:]
            if past_the_best or (gain < STALLED and self.fastest.days_with_failures <= deadline_days):
                break
        if not self.ladder:
            chip = request.cluster.words.chip
            raise InputError(
                f"No layout of {largest.model.name} is valid and fits on any number of {request.cluster.gpu.name} "
                f"{chip}s. Raise --batch, lower --seq_len, loosen --only or choose a {chip} with more memory."
            )

    def fewest(self, deadline_days: float) -> TrainingRun:
        """Returns the smallest run that ends in time, failures included, or else the fastest."""
        if not self.request.mfu and (run := self._by_extrapolation(deadline_days)):
            return run
        self.climb_to(deadline_days)
        in_time = partial(self._in_time, deadline_days)
        enough = next((run.setup.gpus for run in self.ladder if in_time(run.setup.gpus)), None)
        if not enough:
            return self.fastest
        if self.request.mfu:  # with no layout to search, every whole node can be tried
            counts = [*filter(self._counts.offered, range(1, enough)), enough]
            return TrainingRun(Setup(self.request, counts[bisect.bisect(counts, False, key=in_time)]), self.tokens)
        around = [run for run in self.ladder if run.setup.gpus <= enough][-2:]
        hopeful = min(enough, *(_fewest_as_efficient(run, deadline_days) for run in around))
        return self.on(self._counts.fewest(in_time, hopeful, enough) or enough) or self.fastest

    def climb_to(self, deadline_days: float) -> None:
        """Builds the ladder for a deadline, from well below the GPUs that could meet it, unless it is there."""
        if not self.ladder:
            at_peak = self._gpus_at_peak(deadline_days)
            self.climb(at_peak if self.request.mfu else 2 * at_peak, deadline_days)

    def _by_extrapolation(self, deadline_days: float) -> TrainingRun | None:
        """Where the job scales almost linearly, a few searches find the count. Elsewhere this returns None."""
        hopeful = self._gpus_at_peak(deadline_days) / GUESSED_MFU
        for _ in range(MOST_TRIES):
            late = self.on(next(self._counts.rungs(hopeful), 1))
            if not late or late.days_with_failures <= deadline_days or math.isinf(late.days_with_failures):
                return None
            hopeful, next_octave = _fewest_as_efficient(late, deadline_days), 2 ** late.setup.gpus.bit_length()
            if hopeful < next_octave:
                counts = self._counts.between(hopeful, 2 * next_octave)[:MOST_TRIES]
                run = self.on(next(filter(partial(self._in_time, deadline_days), counts), late.setup.gpus))
                as_expected = run and run is not late and _fewest_as_efficient(run, deadline_days) * BETTER >= hopeful
                return run if as_expected else None
        return None

    def _in_time(self, deadline_days: float, gpus: int) -> bool:
        return bool((run := self.on(gpus)) and run.days_with_failures <= deadline_days)

    def _gpus_at_peak(self, deadline_days: float) -> float:
        """The GPUs that would meet the deadline at their peak FLOP/s, or at the claimed MFU."""
        one, gpu = Setup(self.request, 1), self.request.cluster.gpu
        flops_per_s = (
            self.request.mfu * one.peak_flops if self.request.mfu else gpu.matmul_flops(one.job.operands.dtype)
        )
        return one.flops_per_token * self.tokens / (flops_per_s * deadline_days * DAY_S)


def _fewest_as_efficient(run: TrainingRun, deadline_days: float) -> float:
    """The GPUs that would meet the deadline if they were a little more efficient than those of `run`."""
    return run.gpu_hours_with_failures / BETTER / (24 * deadline_days)


def _gain(small: TrainingRun, large: TrainingRun) -> float:
    """What each added GPU does, as a share of what each did before: 1 if scaling is linear, 0 if it gains nothing."""
    if math.isinf(large.days_with_failures):
        return 0.0
    return (small.days_with_failures / large.days_with_failures - 1) / (large.setup.gpus / small.setup.gpus - 1)


# Solves for whatever the request leaves out: the days, the GPUs, the tokens or the model.


CURVE_BELOW = 8  # a curve starts at this many times fewer GPUs than the run has
CLOSE_ENOUGH = 0.03  # the loss is flat around the compute-optimal size
MOST_ROUNDS = 3
SEASON_DAYS, MOST_ASSUMED_GPUS = 90, 16_384  # as long and as wide as large runs have been
USUAL_SLICE = 64  # chips, for a run on a torus that has nothing else to go by


@dataclass(frozen=True)
class Plan:
    """A request with the run that answers it."""

    request: PlanRequest  # as it was asked
    run: TrainingRun
    scaling: Scaling | None = None
    params_if_it_fitted: float | None = None  # the size that the limits buy, when memory caps it


def make_plan(request: PlanRequest, *, curve: bool = False) -> Plan:
    """Works out whatever the request leaves out.

    With `curve`, it also tries the same run on fewer and more GPUs, as the search for a deadline does anyway.
    """
    if request.tokens and request.deadline_days and request.question == "deadline":
        scaling = Scaling(request, request.tokens)
        return Plan(request, scaling.fewest(request.deadline_days), scaling)
    if request.question == "model":
        plan = _within_memory(request, _best_model(request, _gpus(request)))
    else:
        plan = Plan(request, _filled(request, _gpus(request)))
    if not curve or request.layout:
        return plan
    setup = plan.run.setup
    scaling = Scaling(setup.request, plan.run.tokens, known={setup.gpus: setup})
    scaling.climb(setup.gpus / CURVE_BELOW)
    scaling.on(setup.gpus)
    return replace(plan, scaling=scaling)


def _filled(request: PlanRequest, gpus: int) -> TrainingRun:
    setup = Setup(request, gpus)
    return TrainingRun(setup, request.tokens or _tokens_within_limits(setup))


def _gpus(request: PlanRequest) -> int:
    return request.gpus or request.cluster.topology.rounded_up(_usual_gpus(request))


def _usual_gpus(request: PlanRequest) -> int:
    """A round number that spends the budget by the deadline or in a season, or else one NVLink domain."""
    if request.gpu_hours and request.deadline_days:
        needed = max(request.gpu_hours / (24 * request.deadline_days), 1)
        unit = max(2 ** (int(needed).bit_length() - 3), NODE if needed > NODE else 1)
        return math.ceil(needed / unit) * unit
    domain = USUAL_SLICE if request.cluster.topology.kind == "torus" else request.cluster.usable_domain
    if not (request.gpu_hours or request.budget_flops):
        return domain
    flops_an_hour = (request.mfu or GUESSED_MFU) * request.cluster.gpu.bf16_flops * HOUR_S
    gpu_hours = min(request.gpu_hours or math.inf, (request.budget_flops or math.inf) / flops_an_hour)
    wanted = min(gpu_hours / (24 * (request.deadline_days or SEASON_DAYS)), MOST_ASSUMED_GPUS)
    return max(2 ** math.ceil(math.log2(wanted)), domain) if wanted > domain else domain


def _days_within_limits(request: PlanRequest, gpus: int) -> float:
    return min(request.deadline_days or math.inf, (request.gpu_hours or math.inf) / 24 / gpus)


def _tokens_within_limits(setup: Setup) -> float:
    """Time that is lost to failures counts against the limits. A short run's share of it depends on its length."""
    request, days = setup.request, _days_within_limits(setup.request, setup.gpus)
    in_time = setup.tokens_per_s * DAY_S * days
    in_flops = (request.budget_flops or math.inf) / setup.flops_per_token
    low, high = 1.0, min(in_time, in_flops)
    if high < low or TrainingRun(setup, low).days_with_failures > days:
        chips = f"{request.cluster.words.chip}s"
        raise InputError(
            f"On {setup.gpus:,} {chips}, these limits leave no time to train, once checkpoints and failures are "
            f"counted. Raise the budget or the deadline, or use fewer {chips}."
        )
    for _ in range(HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if TrainingRun(setup, middle).days_with_failures <= days else (low, middle)
    return math.floor(low)


def _best_model(request: PlanRequest, gpus: int) -> TrainingRun:
    """The compute-optimal size or, if the tokens are given, the largest. Speed depends on size, so it takes rounds."""
    slack = 1e-3 if request.mfu else CLOSE_ENOUGH

    def size(flops: float) -> float:
        if request.tokens:  # a little under, so that the next round is within the limits
            return float(f"{flops / 6 / request.tokens / (1 + slack / 2):.4g}")
        return float(f"{math.sqrt(flops / 6 / request.tokens_per_param):.3g}")

    rate = (request.mfu or GUESSED_MFU) * gpus * request.cluster.gpu.bf16_flops
    params = size(min(rate * DAY_S * _days_within_limits(request, gpus), request.budget_flops or math.inf))
    bought: list[TrainingRun] = []
    while len(bought) < MOST_ROUNDS:
        setup = Setup(replace(request, params=params), gpus)
        bought.append(TrainingRun(setup, _tokens_within_limits(setup)))
        params = size(bought[-1].total_flops)
        if abs(params / setup.params - 1) < (slack / 2 if request.tokens else slack):
            break
    if not request.tokens:
        return bought[-1]
    affordable = [run.setup for run in bought if run.tokens >= request.tokens]
    return TrainingRun(max(affordable or [setup], key=lambda setup: setup.params), request.tokens)


def _within_memory(request: PlanRequest, run: TrainingRun) -> Plan:
    """A budget cannot buy a model that does not fit, so it buys the largest that does."""
    setup = run.setup
    if request.mfu or setup.basis == "layout" or not (params := largest_params(setup, offload=True)):
        return Plan(request, run)
    if params >= setup.params:  # only the written layout is at fault
        return Plan(request, run)
    return Plan(request, _filled(replace(request, params=params), setup.gpus), params_if_it_fitted=setup.params)
