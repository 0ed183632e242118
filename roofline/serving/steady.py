"""A server in steady state, on shared GPUs or with a separate prefill pool.

As one sequence ends another arrives, so the batch stays the same. Every request has the same lengths, and none waits
for a place in the batch. This is not a model of a request scheduler.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..errors import InputError, unknown
from ..ledger import Ledger
from ..pricing.communication import TINY
from ..units import Amount
from ..workload.job import MAX_BATCH
from ..workload.layout import Layout
from ..workload.rules import check_gpus
from ..workload.schedules import ceil_div
from .engine import Platform, Timing
from .formulas import CHUNK_TOKENS, formula_ledger, fullest_share, held_bytes, most_sequences
from .passes import Pass, Settings, every_layout, layouts_like, ranks_per_replica, stacked, written_gpus
from .service import Service

POOLS = ("shared", "separate")
MAX_PASS_TOKENS = 16_384  # a prefill pool joins short prompts, up to this many tokens on a rank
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

    fits = most_sequences(service, grid, platform.budget_bytes) >= prompts * grid.pp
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


class PrefillLoad(NamedTuple):
    """The mean seconds that prefills add to a decode step.

    Attributes:
        stall_s: Those for which the running sequences wait.
        backlog_s: Those of prompts that find no room in the step's chunk. They delay first tokens instead.
        gpu_s: The part of `stall_s` in which the GPU works. For the rest it waits for the host.
    """

    stall_s: Amount
    backlog_s: Amount
    gpu_s: Amount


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
        """The prefill of the prompts that share one pass, or of one. It is priced with every rank at work."""
        prompts = np.ceil(self._prompts_a_pass(self.decode_pass.sequences / self.service.output_len))
        return Pass(self.service, self.layout, prompts.astype(np.int64)[()], decode=False)

    def _prompts_a_pass(self, waiting: Amount) -> Amount:
        """A pass takes the waiting prompts, up to a chunk of tokens. A longer prompt gives a fraction."""
        return np.minimum(np.maximum(waiting, 1), CHUNK_TOKENS / self.service.prompt_len)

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
    def _microbatches(self) -> Amount:
        return np.minimum(self.rank_sequences, self.layout.pp)

    @cached_property
    def _busy_ranks(self) -> Amount:
        """The ranks of one replica that have sequences. They exchange tokens in every layer, so they step together."""
        ranks = ranks_per_replica(self.layout)
        return np.minimum(ceil_div(self.batch, self.layout.dp // ranks), ranks)

    @cached_property
    def _stalls(self) -> Amount:
        """A round of the pipeline's microbatches over one trip through it. They wait for the fullest stage."""
        return np.maximum(self._microbatches * fullest_share(self.service, self.layout), 1)

    @cached_property
    def _saved_s(self) -> Amount:
        return np.minimum(self.decode.saved_s(self.prefill), self.prefill.gpu_s)

    def _prefill_load(self, sequences: Amount) -> PrefillLoad:
        """What it adds to each decode step to replace `sequences` of a microbatch as they finish."""
        if self.platform.ideal:  # the book leaves prefill out
            return PrefillLoad(0.0, 0.0, 0.0)
        arrivals, prefill = sequences / self.service.output_len, self.prefill
        prompts = self._prompts_a_pass(arrivals)
        passes, share = arrivals / prompts, prompts / self.prefill_pass.sequences
        chunks = ceil_div(self.service.prompt_len, CHUNK_TOKENS)

        # A prefill on any rank holds up its replica's step. Microbatches cannot overtake, so one in any of them holds
        # up a pipeline's whole round. Only the experts' arithmetic is less for the ranks that bring no prompt.
        own, further = np.minimum(passes, 1), np.maximum(passes - 1, 0)
        arriving = 1 - (1 - own) ** self._busy_ranks
        on_any_rank = np.maximum(arriving / (1 + arriving * self.platform.engine.held_steps), own)
        in_any_microbatch = 1 - (1 - on_any_rank) ** self._microbatches
        prefilling = np.maximum(own, TINY) / np.maximum(on_any_rank, TINY)  # the share of ranks, when some do
        work_s = np.maximum(prefill.gpu_s - self._saved_s - prefill.experts_s * (1 - prefilling), 0) * share

        # A step with a prefill in it runs outside the CUDA graph, so it takes at least the host's kernel launches.
        dispatch_s, sampling_s = prefill.dispatch_s / chunks, prefill.sampling_s * share
        alone_s = np.maximum(work_s + self._saved_s, dispatch_s) + sampling_s
        if not self.platform.engine.mixes_prefill:
            stalls = in_any_microbatch + further
            return PrefillLoad(stalls * alone_s, 0.0, stalls * (work_s + self._saved_s))
        joined_s = np.maximum(work_s, dispatch_s - self.decode.gpu_s) + sampling_s
        return PrefillLoad(in_any_microbatch * joined_s, further * alone_s, in_any_microbatch * work_s)

    @cached_property
    def _others_load(self) -> PrefillLoad:
        """The prefills that one sequence sees, which are those of the others in its replica."""
        return self._prefill_load(self.decode_pass.sequences - 1 / (self._microbatches * self._busy_ranks))

    @cached_property
    def ttft_s(self) -> Amount:
        """The seconds from a prompt to its first token: its prefill, and any wait for room in a chunk."""
        return self.prefill.seconds + self._others_load.backlog_s * self.service.output_len * self._stalls

    @cached_property
    def tpot_s(self) -> Amount:
        """The mean seconds between a sequence's tokens, with the other sequences' prefills that interrupt it."""
        return (self.decode.seconds + self._others_load.stall_s) * self._stalls

    @cached_property
    def cycle_s(self) -> Amount:
        """The seconds in which the batch gains a token for each sequence. A sequence's own prefill counts too."""
        load = self._prefill_load(self.decode_pass.sequences)
        return (self.decode.seconds + load.stall_s + load.backlog_s) * self._stalls

    @cached_property
    def static_prefill_s(self) -> Amount:
        """The seconds to prefill a whole microbatch in full chunks, as a static batch does before it decodes."""
        sequences = self.decode_pass.sequences
        step = replace(self.prefill_pass, sequences=math.ceil(self._prompts_a_pass(sequences)))
        return self.platform.time(step, self.source(step)).seconds * sequences / step.sequences

    @cached_property
    def static_cycle_s(self) -> Amount:
        """`cycle_s` for a static batch, whose decoding no prefill interrupts."""
        return (self.decode.seconds + self.static_prefill_s / self.service.output_len) * self._stalls

    @cached_property
    def causes(self) -> dict[str, Amount]:
        """`tpot_s` by what the GPUs wait for, in decode steps and in prefills alike."""
        prefills = self._others_load.gpu_s / self.prefill.gpu_s
        decode, prefill = self.decode.gpu_causes, self.prefill.gpu_causes
        return self._summing_to_tpot({cause: decode[cause] + prefills * prefill[cause] for cause in decode})

    def _summing_to_tpot(self, gpu_causes: dict[str, Amount], rest: str = "overhead") -> dict[str, Amount]:
        """Scales a trip's causes to a round of the pipeline, and gives what is left of `tpot_s` to the cause `rest`."""
        causes = {cause: seconds * self._stalls for cause, seconds in gpu_causes.items()}
        return causes | {rest: causes[rest] + np.maximum(self.tpot_s - sum(causes.values()), 0)}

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
        return self.layout.dp * most_sequences(self.service, self.layout, self.platform.budget_bytes)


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
        causes = self.decode.gpu_causes
        step = causes | {"overhead": causes["overhead"] + self.decode.sampling_s}
        return self._summing_to_tpot(step, rest="network_bandwidth")

    @cached_property
    def prefill_gpus(self) -> Amount:
        """The GPUs that it takes to prefill prompts as fast as these finish them. It is a mean, so not whole."""
        requests_per_s = self.batch / (self.cycle_s * self.service.output_len)
        return requests_per_s * self.pool.gpu_s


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
        default_limits: Those of the two, as `ttft` and `tpot`, that the user did not choose.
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
    default_limits: tuple[str, ...] = ()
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
