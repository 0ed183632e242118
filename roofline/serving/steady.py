"""A server in steady state, on shared or disaggregated GPUs, from the times of single passes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..errors import InputError, unknown
from ..ledger import Ledger
from ..units import Amount
from ..workload.job import MAX_BATCH
from ..workload.layout import Layout
from ..workload.rules import check_gpus
from ..workload.schedules import ceil_div
from .engine import Platform, Timing
from .formulas import formula_ledger, fullest_share, held_bytes, most_sequences
from .passes import Pass, Settings, every_layout, layouts_like, ranks_per_replica, stacked, written_gpus
from .service import Service

# The pool of GPUs that prefills for a pool that only decodes.


MAX_PASS_TOKENS = 16_384  # short prompts are prefilled together, up to this many tokens on a rank
NEARLY_AS_CHEAP = 1.05  # among prefills that cost about the same, the quickest is taken


@dataclass(frozen=True, kw_only=True)
class PrefillPool:
    """One replica of a prefill pool, and how fast it works. The pool has as many as decoding needs.

    Attributes:
        layout: The replica's layout.
        prompts: The prompts that each of its `dp` ranks prefills in one pass.
        prefill_s: The seconds of that pass.
        send_s: The seconds in which one of its GPUs sends its part of one prompt's cache.
        gpu_s: The GPU-seconds that one prompt takes.
        fits: Whether the replica holds the weights and those prompts.
    """

    layout: Layout
    prompts: int
    prefill_s: float
    send_s: float
    gpu_s: float
    fits: bool


def best_pool(service: Service, platform: Platform, layouts: Sequence[Layout], max_ttft_s: float) -> PrefillPool:
    """Returns the cheapest way to prefill within `max_ttft_s`, or else the quickest, among `layouts` that fit."""
    grid = stacked(layouts)
    prompts = 2 ** np.arange(max(MAX_PASS_TOKENS // service.prompt_len, 1).bit_length())[None]
    prefill = Pass(service, grid, prompts, decode=False)
    prefill_s = platform.time(prefill, formula_ledger(prefill)).seconds
    send_s = platform.transfer_s(service, grid)

    # A pipeline takes in a pass whenever its fullest stage is free, and caches leave while the next pass runs.
    stage_s = prefill_s * fullest_share(service, grid)
    gpu_s = np.maximum(stage_s / prompts, send_s) * grid.pp * grid.tp

    fits = most_sequences(service, grid, platform.capacity_bytes) >= prompts * grid.pp
    usable = fits if fits.any() else np.ones_like(fits)
    slowest_transfer_s = send_s * grid.pp * grid.tp  # to a decoding GPU that takes all of the cache
    in_time = usable & (prefill_s + slowest_transfer_s <= max_ttft_s)
    if in_time.any():
        usable = in_time & (gpu_s <= NEARLY_AS_CHEAP * gpu_s[in_time].min())
    row, column = np.unravel_index(np.argmin(np.where(usable, prefill_s, np.inf)), usable.shape)
    chosen = layouts[int(row)]
    return PrefillPool(
        layout=Layout(pp=chosen.pp, dp=int(ranks_per_replica(chosen)), tp=chosen.tp, ep=chosen.ep, etp=chosen.etp),
        prompts=int(prompts[0, column]),
        prefill_s=float(prefill_s[row, column]),
        send_s=float(np.broadcast_to(send_s, usable.shape)[row, column]),
        gpu_s=float(gpu_s[row, column]),
        fits=bool(fits[row, column]),
    )


# A server in steady state: as one sequence ends another arrives, so the batch stays the same.
#
# No request waits in a queue, and every request has the same lengths. This is not a model of a scheduler.


@dataclass(frozen=True)
class Shared:
    """GPUs that both prefill and decode, at one batch or at a grid of layouts and batches.

    Attributes:
        service: The model, its formats and the lengths of a request.
        platform: The cluster and the engine that runs on it.
        layout: How the model is split.
        batch: The sequences in flight, over all GPUs.
        source: Gives the ledger of a pass: the formulas, or a look-up of compiled programs.
    """

    service: Service
    platform: Platform
    layout: Layout
    batch: Amount
    source: Callable[[Pass], Ledger] = formula_ledger

    @cached_property
    def rank_sequences(self) -> Amount:
        """The sequences of the busiest `dp` rank."""
        return ceil_div(self.batch, self.layout.dp)

    @cached_property
    def decode_pass(self) -> Pass:
        """One decode step. A pipeline keeps a microbatch in each of its stages."""
        return Pass(self.service, self.layout, ceil_div(self.rank_sequences, self.layout.pp), decode=True)

    @cached_property
    def prefill_pass(self) -> Pass:
        """The prefill of the prompts that arrive during one step, or of one. The ranks of a replica do it together."""
        prompts = ceil_div(self.decode_pass.sequences, self.service.output_len)
        return Pass(self.service, self.layout, prompts, decode=False)

    @property
    def passes(self) -> tuple[Pass, ...]:
        """The passes that these GPUs run."""
        return self.decode_pass, self.prefill_pass

    @cached_property
    def decode(self) -> Timing:
        """The bare decode step."""
        return self.platform.time(self.decode_pass, self.source(self.decode_pass))

    @cached_property
    def prefill(self) -> Timing:
        """The prefill pass."""
        return self.platform.time(self.prefill_pass, self.source(self.prefill_pass))

    @cached_property
    def _stalls(self) -> Amount:
        """A round of the pipeline's microbatches over one trip through it. They wait for the fullest stage."""
        microbatches = np.minimum(self.rank_sequences, self.layout.pp)
        return np.maximum(microbatches * fullest_share(self.service, self.layout), 1)

    def _prefills(self, sequences: Amount) -> Amount:
        """The prefill passes that `sequences` cause in each decode step. The book's assumptions leave them out."""
        if self.platform.ideal:
            return 0.0
        return sequences / self.service.output_len / self.prefill_pass.sequences

    @cached_property
    def _interruption_s(self) -> Amount:
        """What a prefill adds to the decode step that it joins."""
        return np.maximum(self.prefill.seconds - self.decode.saved_s(self.prefill), 0)

    def _step_s(self, prefills: Amount) -> Amount:
        return (self.decode.seconds + prefills * self._interruption_s) * self._stalls

    @cached_property
    def ttft_s(self) -> Amount:
        """The seconds from a prompt to its first token."""
        return self.prefill.seconds

    @cached_property
    def tpot_s(self) -> Amount:
        """The mean seconds between a sequence's tokens, with the other sequences' prefills that interrupt it."""
        return self._step_s(self._prefills(self.decode_pass.sequences - 1))

    @cached_property
    def cycle_s(self) -> Amount:
        """The seconds in which the batch gains a token for each sequence. A sequence's own prefill counts too."""
        return self._step_s(self._prefills(self.decode_pass.sequences))

    @cached_property
    def causes(self) -> dict[str, Amount]:
        """`tpot_s` by what the GPUs wait for, in decode steps and in prefills alike."""
        prefills = self._prefills(self.decode_pass.sequences - 1) * self._interruption_s / self.prefill.seconds
        decode, prefill = self.decode.causes, self.prefill.causes
        return {cause: (decode[cause] + prefills * prefill[cause]) * self._stalls for cause in decode}

    @property
    def prefill_gpus(self) -> Amount:
        """The GPUs that prefill, beside those of the layout."""
        return 0.0

    @cached_property
    def tokens_per_s_per_gpu(self) -> Amount:
        """The output tokens a second, over all the GPUs that work on them."""
        return self.batch / self.cycle_s / (self.layout.gpus + self.prefill_gpus)

    @cached_property
    def memory(self) -> dict[str, Amount]:
        """The bytes on the fullest GPU, by part, when every sequence has reached its full length."""
        return held_bytes(self.service, self.layout, self.rank_sequences)

    @cached_property
    def max_batch(self) -> Amount:
        """The largest batch that fits the layout: 0 if not even one sequence does."""
        return self.layout.dp * most_sequences(self.service, self.layout, self.platform.capacity_bytes)


@dataclass(frozen=True, kw_only=True)
class Separate(Shared):
    """GPUs that only decode. A pool of others prefills, and sends each prompt's cache over."""

    pool: PrefillPool

    @property
    def passes(self) -> tuple[Pass, ...]:
        """The passes that these GPUs run."""
        return (self.decode_pass,)

    @cached_property
    def _receive_s(self) -> Amount:
        return self.platform.transfer_s(self.service, self.layout)

    @cached_property
    def transfer_s(self) -> Amount:
        """The seconds that one prompt's cache takes, at the pace of the pool in which a GPU has more of it."""
        return np.maximum(self._receive_s, self.pool.send_s)

    @cached_property
    def ttft_s(self) -> Amount:
        """The seconds from a prompt to its first token, with the transfer of its cache."""
        return self.pool.prefill_s + self.transfer_s

    @cached_property
    def tpot_s(self) -> Amount:
        """The decode step, or the time in which the caches of the sequences that replace finished ones arrive."""
        arrivals = self.rank_sequences / self.service.output_len
        return np.maximum(self.decode.seconds * self._stalls, arrivals * self._receive_s)

    @cached_property
    def cycle_s(self) -> Amount:
        """The seconds in which the batch gains a token for each sequence."""
        return self.tpot_s

    @cached_property
    def causes(self) -> dict[str, Amount]:
        """`tpot_s` by what the GPUs wait for."""
        causes = {cause: seconds * self._stalls for cause, seconds in self.decode.causes.items()}
        starved_s = self.tpot_s - self.decode.seconds * self._stalls
        return causes | {"network_bandwidth": causes["network_bandwidth"] + starved_s}

    @cached_property
    def prefill_gpus(self) -> Amount:
        """The GPUs that it takes to prefill prompts as fast as these finish them. It is a mean, so not whole."""
        requests_per_s = self.batch / (self.cycle_s * self.service.output_len)
        return requests_per_s * self.pool.gpu_s


# The question that `serve` answers for one cluster.


POOLS = ("shared", "separate")


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """A service on some GPUs, with what is pinned and what is asked of it.

    Attributes:
        service: The model, its formats and the lengths of a request.
        platform: The cluster and the engine.
        gpus: The GPUs that decode.
        pools: `shared` if those GPUs also prefill, or `separate` if further ones do.
        layouts: The settings of the layouts to consider. With none, every layout is.
        prefill_layout: The settings of one replica of a separate prefill pool. By default it is the cheapest.
        batch: The sequences in flight over all GPUs. By default every batch that fits is considered.
        max_ttft_s: The longest acceptable time to the first token.
        max_tpot_s: The longest acceptable time per output token.
        price_per_gpu_hour: In US dollars.
    """

    service: Service
    platform: Platform
    gpus: int
    pools: str = "shared"
    layouts: tuple[Settings, ...] = ()
    prefill_layout: Settings | None = None
    batch: int | None = None
    max_ttft_s: float = math.inf
    max_tpot_s: float = math.inf
    price_per_gpu_hour: float | None = None

    def __post_init__(self) -> None:
        if self.pools not in POOLS:
            raise unknown("--pools", self.pools, POOLS)
        check_gpus(self.gpus)
        self.platform.cluster.topology.check(self.gpus)
        if self.batch is not None and not 1 <= self.batch <= MAX_BATCH:
            raise InputError(f"--batch must be from 1 to {MAX_BATCH:,}, not {self.batch:,}.")

    @cached_property
    def candidates(self) -> list[list[Layout]]:
        """The layouts to consider, in groups. Those of a group differ only in settings that were left out."""
        model = self.service.model
        if self.layouts:
            return [layouts_like(settings, model, self.gpus) for settings in self.layouts]
        return [[layout] for layout in self._every_layout]

    @cached_property
    def _every_layout(self) -> list[Layout]:
        layouts = every_layout(self.service.model, self.gpus)
        return [layout for layout in layouts if self.platform.cluster.topology.suits(layout.mesh)]

    @cached_property
    def pool(self) -> PrefillPool:
        """How a separate pool prefills. Unless it is pinned, a replica has at most as many GPUs as decode."""
        layouts = self._every_layout
        if settings := self.prefill_layout:
            layouts = layouts_like(settings, self.service.model, written_gpus(settings))
        return best_pool(self.service, self.platform, layouts, self.max_ttft_s)

    def state(self, layout: Layout, batch: Amount, source: Callable[[Pass], Ledger] = formula_ledger) -> Shared:
        """Returns the steady state at a layout and batch, or at a grid of them."""
        if self.pools == "shared":
            return Shared(self.service, self.platform, layout, batch, source)
        return Separate(self.service, self.platform, layout, batch, source, pool=self.pool)

    def overrun(self, ttft_s: Amount, tpot_s: Amount) -> Amount:
        """Returns the larger of the two times, each over its limit. At most 1 meets both."""
        return np.maximum(ttft_s / self.max_ttft_s, tpot_s / self.max_tpot_s)
