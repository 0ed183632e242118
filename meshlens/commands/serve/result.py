"""What `serve` finds."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from meshlens.roofline.ledger import Ledger
from meshlens.roofline.result import Result
from meshlens.roofline.serving.formulas import plain_ledger
from meshlens.roofline.serving.passes import KEYS, Pass, ranks_per_replica, sequence_bytes
from meshlens.roofline.serving.steady import Deployment, Separate, Shared
from meshlens.roofline.units import HOUR_S, Amount
from meshlens.roofline.workload.layout import Layout

Constraint = Literal["memory", "tpot", "ttft"]


@dataclass(frozen=True, kw_only=True)
class ServingReport:
    """One layout at one batch.

    Attributes:
        deployment: What is served where, and within which limits.
        layout: How the model is split over the GPUs that decode.
        batch: The sequences in flight, over all of them.
        max_batch: The largest batch that fits this layout.
        ttft_s: The seconds to the first token, with no wait for a place in the batch.
        tpot_s: The mean seconds between a sequence's tokens.
        decode_step_s: The seconds of a decode step that nothing interrupts.
        transfer_s: The seconds in which a prompt's cache reaches the decoding GPUs: 0 if they made it.
        tokens_per_s_per_gpu: Output tokens, over the GPUs that decode and those that prefill for them.
        prefill_gpus: The GPUs of a separate prefill pool, as a mean.
        causes: `tpot_s` by what the GPUs wait for.
        memory: The bytes on the fullest GPU, by part.
        source: `formula`, or the compiler whose programs were priced.
        compiled: The ledgers of those programs.
    """

    deployment: Deployment = field(repr=False)
    layout: Layout
    batch: int
    max_batch: int
    ttft_s: float
    tpot_s: float
    decode_step_s: float
    transfer_s: float
    tokens_per_s_per_gpu: float
    prefill_gpus: float
    causes: dict[str, float]
    memory: dict[str, float]
    source: str
    compiled: dict[Pass, Ledger] = field(default_factory=dict, repr=False)

    @property
    def ledgers(self) -> dict[str, Ledger]:
        """What one GPU does in a `decode` step and, if it also does that, in a `prefill`."""
        passes = self.deployment.state(self.layout, self.batch).passes
        return {step.name: self.compiled.get(step) or plain_ledger(step) for step in passes}

    @property
    def tpot_range_s(self) -> tuple[float, float]:
        """The range that holds at least four measured times per token in five, with their source left out."""
        return self.deployment.platform.likely_range_s(self.tpot_s)

    @property
    def cache_bytes_per_token(self) -> float:
        """The whole model's cache for a finished request, over its tokens."""
        service = self.deployment.service
        return float(sequence_bytes(service, service.total_len)) / service.total_len

    @property
    def bound(self) -> str:
        """The resource that a token waits for longest: the largest of `causes`, `overhead` aside."""
        return max((cause for cause in self.causes if cause != "overhead"), key=self.causes.__getitem__)

    @property
    def memory_bytes(self) -> float:
        """The bytes on the fullest GPU, when every sequence has reached its full length."""
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        """Whether the weights and the cache fit, in a separate prefill pool too."""
        return self.batch <= self.max_batch and (self.deployment.pools == "shared" or self.deployment.pool.fits)

    @property
    def overrun(self) -> float:
        """The larger of the two times, each over its limit."""
        return float(self.deployment.overrun(self.ttft_s, self.tpot_s))

    @property
    def missed_limits(self) -> list[str]:
        """Those of `tpot` and `ttft` that are over their limits."""
        over = {"tpot": self.tpot_s > self.deployment.max_tpot_s, "ttft": self.ttft_s > self.deployment.max_ttft_s}
        return [name for name, missed in over.items() if missed]

    @property
    def meets_limits(self) -> bool:
        """Whether both times are within their limits."""
        return self.overrun <= 1

    @property
    def replicas(self) -> int:
        """The copies of the model that work on their own."""
        return int(self.layout.dp // ranks_per_replica(self.layout))

    @property
    def tokens_per_s_per_user(self) -> float:
        """How fast one sequence grows."""
        return 1 / self.tpot_s

    @property
    def gpu_hours_per_million_tokens(self) -> float:
        """What a million output tokens take, with the prefill of their prompts."""
        return 1e6 / self.tokens_per_s_per_gpu / HOUR_S

    @property
    def usd_per_million_tokens(self) -> float | None:
        """The same in dollars, if there is a price."""
        price = self.deployment.price_per_gpu_hour
        return price and price * self.gpu_hours_per_million_tokens

    @property
    def rank(self) -> tuple[Any, ...]:
        """Sorts the best first: the most tokens within the limits, else the nearest to them, else the least memory."""
        lacks_bytes = 0 if self.fits else self.memory_bytes
        return lacks_bytes, max(self.overrun, 1), self.usd_per_million_tokens or self.gpu_hours_per_million_tokens


def reports_at(deployment: Deployment, state: Shared, places: Iterable[int] = (0,)) -> list[ServingReport]:
    """Returns the reports at some flat indices of a grid of steady states. By default `state` is a single one."""
    shape = np.broadcast_shapes(np.shape(state.layout.dp), np.shape(state.batch))
    indices = list(places)

    def rows(**amounts: Amount) -> Iterator[dict[str, Any]]:
        columns = (np.broadcast_to(amount, shape).flat[indices].tolist() for amount in amounts.values())
        return (dict(zip(amounts, row, strict=True)) for row in zip(*columns, strict=True))

    figures = rows(
        batch=state.batch,
        max_batch=state.max_batch,
        ttft_s=state.ttft_s,
        tpot_s=state.tpot_s,
        decode_step_s=state.decode.seconds,
        transfer_s=state.transfer_s if isinstance(state, Separate) else 0.0,
        tokens_per_s_per_gpu=state.tokens_per_s_per_gpu,
        prefill_gpus=state.prefill_gpus,
    )
    layouts, source = rows(**{key: getattr(state.layout, key) for key in KEYS}), state.decode.price.ledger.source
    return [
        ServingReport(deployment=deployment, layout=Layout(**axes), causes=causes, memory=memory, source=source, **own)
        for axes, causes, memory, own in zip(layouts, rows(**state.causes), rows(**state.memory), figures, strict=True)
    ]


@dataclass(frozen=True, kw_only=True)
class ServingFrontier:
    """The answer for one deployment.

    Attributes:
        deployment: What is served where, and within which limits.
        reports: The recommended point, and then the points of the Pareto frontier that trade throughput for speed per
            user. If nothing fits or meets the limits, only the closest point. With a pinned batch, each layout.
        tied: By the formulas, the recommended point and then the layouts whose throughput ties with the highest.
        curve: The Pareto frontier from the fastest per user to the slowest, with the points past the limits.
        searched: How many points were priced.
        at_speed: For some speeds in tokens/s a user, the point that would be recommended at that limit.
        constraint: What keeps the recommended batch from growing, if anything does.
        limits_conflict: Whether some point meets a limit that the closest one misses, by missing the other.
        options: The flags that name this deployment, as `meshlens serve` takes them.
        fitting_gpus: If nothing fits, a number of GPUs on which something does.
        failures: Why a point that was to be compiled was not.
    """

    deployment: Deployment
    reports: list[ServingReport]
    tied: list[ServingReport]
    curve: list[ServingReport]
    searched: int
    at_speed: dict[float, ServingReport] = field(default_factory=dict)
    constraint: Constraint | None = None
    limits_conflict: bool = False
    options: tuple[tuple[str, str], ...] = ()
    fitting_gpus: int | None = None
    failures: tuple[str, ...] = ()

    @property
    def best(self) -> ServingReport:
        """The simplest of the points that tie for the most tokens a GPU within the limits, or else the closest."""
        return self.reports[0]

    @property
    def past_limits(self) -> list[ServingReport]:
        """The points of the curve that give more throughput than the best by missing a limit, the most last."""
        least = self.best.tokens_per_s_per_gpu
        slower = (report for report in self.curve if report.tpot_s > self.tied[0].tpot_s and report not in self.reports)
        return [report for report in slower if not report.meets_limits and report.tokens_per_s_per_gpu > least]

    @property
    def status(self) -> Literal["ok", "misses_limits", "does_not_fit"]:
        """Whether the best point is an answer, or only the closest."""
        return "does_not_fit" if not self.best.fits else "ok" if self.best.meets_limits else "misses_limits"


@dataclass(frozen=True, repr=False)
class Serving(Result):
    """The result of `meshlens.serve`.

    Attributes:
        frontiers: One for each cluster, number of GPUs and arrangement of pools that was asked for, best first.
        other_pools: For a single one, the best point had the pools been arranged the other way.
    """

    frontiers: list[ServingFrontier]
    other_pools: ServingReport | None = None

    @property
    def reports(self) -> list[ServingReport]:
        """The reports of every frontier. The best is first."""
        return [report for frontier in self.frontiers for report in frontier.reports]

    @property
    def report(self) -> ServingReport:
        """The best report of all."""
        return self.frontiers[0].best

    @property
    def common_speeds(self) -> list[float]:
        """The speeds per user, within the limit, at which two frontiers or more can be compared."""
        reached = Counter(speed for frontier in self.frontiers for speed in frontier.at_speed)
        max_tpot_s = self.report.deployment.max_tpot_s
        return sorted(speed for speed, count in reached.items() if count > 1 and 1 / speed <= max_tpot_s * (1 + 1e-9))
