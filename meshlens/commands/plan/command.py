"""Plans a whole training run: days, GPU-hours, cost, energy, failures and checkpoints.

It works out whatever you leave out. With a model, --tokens and --gpus: the days. With --deadline_days in place of
--gpus: the fewest GPUs. With a deadline or a budget in place of --tokens: the tokens, and with no model either, the
compute-optimal one. Deadlines and budgets include the time that failures take. Lists of clusters, sizes, prices and
claimed MFUs are offers, which it sets side by side.

Examples:
  meshlens plan --model=llama3-70b --tokens=15T --gpus=4096 --price_per_gpu_hour=2.5
  meshlens plan --params=70B --tokens=15T --gpus=72 --peak_flops=2.5e15 --mfu=0.5
  meshlens plan --model=llama3-70b --tokens=15T --deadline_days=30
  meshlens plan --budget_usd=1M --price_per_gpu_hour=2 --gpus=512
  meshlens plan --model=llama3-70b --tokens=2T --cluster=h100,b200 --gpus=512,256 --price_per_gpu_hour=2,4
  meshlens plan --model=llama3-8b --lora=16 --examples=50k --epochs=3 --gpus=1 --batch=16
  meshlens plan --model=gpt3-175b --tokens=300B --cluster=rtx4070ti --gpus=1
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

from meshlens.candidates import runnable
from meshlens.options.call import PictureOptions, command
from meshlens.options.declaration import Options, Reader, choice, option, parse_names, switch
from meshlens.options.hardware import CLUSTERS, RUNS_ON
from meshlens.options.job import TRAINED, model_of, model_option
from meshlens.options.trainer import LAUNCHED, TrainerOptions
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.hardware.stack import load_stack
from meshlens.roofline.search.fewest import NODE
from meshlens.roofline.search.space import Space
from meshlens.roofline.units import GB, parse_count, parse_number
from meshlens.roofline.workload.job import SEQ_LEN, Job, seq_len_for
from meshlens.roofline.workload.layout import Layout, parse_layout
from meshlens.roofline.workload.models.shape import Model
from meshlens.trainers.config import launch
from meshlens.trainers.trainer import Run

from . import failures
from .failures import Reliability
from .figures import compared, forecast
from .request import BYTES_PER_TOKEN, MAX_PARAMS, MIN_PARAMS, TOKENS_PER_PARAM, PlanRequest
from .result import Forecast
from .solver import make_plan

LIMITS, COST, FAILURES = "Limits", "Cost and power", "Failures and storage"
_ONLY_WITH_FAILURES = ("gpu_mtbf_hours", "restart_minutes", "checkpoint_minutes", "checkpoint_bytes_per_param")


def _within(low: float, high: float, example: str, text: str, name: str) -> float:
    value = parse_number(text.strip().removeprefix("$"), name, zero=not low)
    if not low <= value <= high:
        raise InputError(f"{name} must be from {low:g} to {high:g}, not {text}. Check its unit: {name}={example}.")
    return value


def bounded(low: float, high: float, example: str, about: str, default: float | None = None, **more: Any) -> Any:
    """Declares an option that is a number from `low` to `high`. A mistake is shown the `example`."""
    return option("X", about, partial(_within, low, high, example), default=default and f"{default:g}", **more)


def each_of(read: Reader) -> Reader:
    """Returns a reader of a list with commas, which keeps values that repeat."""
    return lambda text, name: [read(item, name) for item in text.split(",")]


_price = partial(_within, 1e-4, 1e5, "2.5")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LimitOptions(Options):
    """A run's limits, what its hours cost, and how often it fails."""

    deadline_days: float | None = bounded(1e-6, 1e9, "30", "Days that the run may take", section=LIMITS)
    budget_usd: float | None = bounded(1e-2, 1e15, "1M", "Money that it may cost", section=LIMITS)
    budget_gpu_hours: float | None = bounded(1e-3, 1e15, "500k", "GPU-hours that it may take", section=LIMITS)
    budget_flops: float | None = bounded(1e9, 1e35, "1e24", "FLOPs that it may take", section=LIMITS)
    tokens_per_param: float = bounded(
        1e-2, 1e6, "20", "What counts as compute-optimal", TOKENS_PER_PARAM, section=LIMITS
    )
    scaling: bool = switch(
        "Also show the run on fewer and more GPUs, as --deadline_days, --html and --plot do", section=LIMITS
    )

    price_per_gpu_hour: float | None = option(
        "USD", "One price, or one for each offer", _price, read_list=each_of(_price), section=COST
    )
    watts_per_gpu: float | None = bounded(
        1, 1e5, "1200", "With its share of host and network (default: the GPU's limit)", section=COST
    )
    pue: float = bounded(1, 10, "1.2", "The building's power over that of its computers", 1, section=COST)

    gpu_mtbf_hours: float = bounded(
        1e-2, 1e15, "50k", "GPU-hours between failures; Llama 3's record", failures.GPU_MTBF_HOURS, section=FAILURES
    )
    restart_minutes: float = bounded(
        0, 1e6, "10", "From a failure until the checkpoint is read", failures.RESTART_MINUTES, section=FAILURES
    )
    checkpoint_minutes: float | None = bounded(
        1e-3, 1e9, "30", "Training between checkpoints (default: the best)", section=FAILURES
    )
    checkpoint_bytes_per_param: float | None = bounded(
        0.1, 1e3, "14", "Its size (default: what is trained and the optimizer's state; 14 for AdamW)", section=FAILURES
    )
    async_checkpoints: bool = switch("Training waits only for the copy to host memory", section=FAILURES)
    no_failures: bool = switch("No failures and no checkpoints", section=FAILURES)
    storage_gb_s: float | None = bounded(
        1e-6, 1e6, "50", "GB/s for the whole job (default: Llama 3's 0.12 a GPU, within 2 to 2,000)", section=FAILURES
    )
    bytes_per_token: float = bounded(0.1, 1e9, "4", "Of the training data", BYTES_PER_TOKEN, section=FAILURES)

    def reliability(self) -> Reliability:
        """Returns what the options say of failures, checkpoints and storage."""
        if self.no_failures:
            self.refuse([*_ONLY_WITH_FAILURES, "async_checkpoints"], "has no effect with --no_failures")
        return Reliability(
            gpu_mtbf_hours=None if self.no_failures else self.gpu_mtbf_hours,
            restart_s=60 * self.restart_minutes,
            bytes_per_param=self.checkpoint_bytes_per_param,
            asynchronous=self.async_checkpoints,
            interval_s=self.checkpoint_minutes and 60 * self.checkpoint_minutes,
            storage_bytes_per_s=self.storage_gb_s and self.storage_gb_s * GB,
        )


MOST_OFFERS = 16
MOST_TOKENS = 1e20
ROUND_ODD_PART = 15  # of a count that is plainly one number, such as 24,576
GPUS_FOR_A_BATCH = 2**12  # that a batch in tokens is rounded for, while their number is open
# The options that go into a request as they are.
_PASSED_ON = (
    *("params", "price_per_gpu_hour", "watts_per_gpu", "pue", "epochs"),
    *("deadline_days", "budget_usd", "budget_gpu_hours", "budget_flops", "tokens_per_param", "bytes_per_token"),
)


def _parse_mfu(text: str, name: str) -> float:
    percent = text.strip().endswith("%")
    mfu = parse_number(text.strip().removesuffix("%"), name) / (100 if percent else 1)
    if 1 < mfu <= 100 and not percent:
        raise InputError(f"{name} is a share of the peak. For {mfu:g} percent, write {mfu / 100:g} or {mfu:g}%.")
    if not 1e-6 <= mfu <= 1:
        raise InputError(f"{name} must be above 0 and at most 1, as in {name}=0.4, not {text}.")
    return mfu


def _parse_clusters(text: str, name: str) -> list[str]:
    """Two offers may be of one cluster, so names that repeat are kept."""
    names = parse_names(text, name)
    return names if names == [text] else [part.strip() for part in text.split(",") if part.strip()]


def _parse_sizes(text: str, name: str) -> list[int]:
    """A comma may mark thousands or part two offers: `16,384` is one count, and `512,256` is two."""
    items = re.split(r",(?!0\d\d(?:,|$))", text.strip().rstrip(","))
    sizes = [parse_count(item, name) for item in items]
    if len(items) == 1 or not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text.strip()):
        return sizes
    whole = parse_count(text, name)
    if whole // (whole & -whole) <= ROUND_ODD_PART or sizes[0] < NODE:
        return [whole]
    if all(size % NODE == 0 for size in sizes):
        return sizes
    raise InputError(
        f"{name}={text} is ambiguous. Write {name}={whole} for one count, or put a space after each comma."
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PlanOptions(LimitOptions, TrainerOptions, PictureOptions):
    """The options of `plan`. The lists are read side by side: the first of each is one offer, and so on."""

    SECTIONS = (TRAINED, RUNS_ON, LAUNCHED, LIMITS, COST, FAILURES)
    LISTS = ("cluster", "gpus", "price_per_gpu_hour", "mfu")

    model: str | Model | None = model_option(None)
    params: float | None = bounded(
        MIN_PARAMS, MAX_PARAMS, "70B", "A size in place of --model. Its FLOPs are 6ND", section=TRAINED
    )
    tokens: float | None = bounded(
        1, MOST_TOKENS, "15T", "Tokens in the data set", alias="dataset_tokens", section=TRAINED
    )
    examples: float | None = bounded(1, 1e15, "50k", "The data set in sequences, each of --seq_len", section=TRAINED)
    epochs: float = bounded(1e-3, 1e5, "3", "Passes over the data set", 1, section=TRAINED)

    cluster: str | Cluster = option(
        "NAME", CLUSTERS, default="h100", read_list=_parse_clusters, takes=Cluster, section=RUNS_ON
    )
    gpus: int | None = option(
        "N",
        "How many in each offer (default: the fewest that meet --deadline_days, or as suits the budget)",
        parse_count,
        read_list=_parse_sizes,
        alias="chips",
        section=RUNS_ON,
    )
    layout: str | None = option("LAYOUT", "As in fsdp=128,tp=8 (default: the fastest that fits)", section=RUNS_ON)
    only: str | None = option("RULES", "Pins and bounds on the layout, as in tp<=8,pp=1,offload=none", section=RUNS_ON)
    mfu: float | None = option(
        "SHARE",
        "A claim, as in 0.4 or 40%, or one for each offer. It replaces the prediction, which then judges it",
        _parse_mfu,
        read_list=each_of(_parse_mfu),
        section=RUNS_ON,
    )
    mfu_of: str = choice(("bf16", "fp8"), "The peak that --mfu is a share of", default="bf16", section=RUNS_ON)
    peak_flops: float | None = bounded(
        1e9, 1e18, "989e12", "One GPU's FLOP/s, in place of its bf16 peak", section=RUNS_ON
    )

    def offers(self) -> Iterator[Self]:
        """Yields the options for each offer. A list of one value serves them all."""
        longest = max(self.lists, key=lambda name: len(self.lists[name]))
        if (count := len(self.lists[longest])) > MOST_OFFERS:
            raise InputError(f"--{longest} has {count:,} values, past the limit of {MOST_OFFERS} offers. Shorten it.")
        for name, values in self.lists.items():
            if len(values) not in (1, count):
                raise InputError(
                    f"--{name} has {len(values)} values and --{longest} has {count}. Give one, or one for each offer."
                )
        if longest == "price_per_gpu_hour" and count > 1:  # a decimal comma, more likely than not
            raise InputError(
                f"--price_per_gpu_hour has {count} prices for one offer. Give one price, written like 2.5, or as many "
                "values of --cluster or --gpus."
            )
        for at in range(count):
            offer = replace(self, **{name: values[at % len(values)] for name, values in self.lists.items()})
            yield offer.configured(offer._stated_gpus())

    def answer(self) -> Forecast:
        """Returns the forecast for this offer, with the way to launch its layout on a trainer or in plain JAX."""
        found = forecast(make_plan(self._request(), curve=bool(self.scaling or self.html or self.plot)))
        report, found = found.report, replace(found, config=self.own_run, scaling_asked=self.scaling)
        if not (
            (self.launcher or load_stack(self.stack).shipped == "jax")
            and report
            and report.job
            and report.layout
            and report.fits
        ):
            return found
        run = Run(report.job, report.cluster, report.layout)
        return replace(found, launch=launch(run, self.launcher, report.memory_bytes))

    def _stated_gpus(self) -> int | None:
        if self.gpus or self.layout:
            return self.gpus or Layout.of(self.layout or "").gpus
        return self.hardware().topology.fixed_gpus or self.fixed_gpus()  # a slice sets the size of its rivals too

    def _request(self) -> PlanRequest:
        cluster, model = self._cluster(), model_of(self.model) if self.model else None
        gpus, job_for = self.own_run.gpus if self.own_run else self._stated_gpus(), self._jobs(cluster)
        if gpus:
            cluster.topology.check(gpus)
        target = replace(self.target(), cluster=cluster)
        layout, space = self.layout, runnable(Space.parse(self.only or ""), target, self.launcher)
        if self.own_run and model and not (self.layout or self.only):  # the user's run as it is, runnable or not
            layout, space = self.own_run.layout(job_for(model, self.own_run.gpus)), Space()
        return PlanRequest(
            target=target,
            job_for=job_for,
            model=model,
            tokens=self._tokens(model),
            gpus=gpus,
            mfu=self._mfu(cluster),
            layout=layout,
            space=space,
            reliability=self.reliability(),
            **{name: getattr(self, name) for name in _PASSED_ON},
        )

    def _cluster(self) -> Cluster:
        cluster = self.hardware()
        if not self.peak_flops or self.peak_flops == cluster.gpu.bf16_flops:
            return cluster
        gpu, tflops = cluster.gpu, self.peak_flops / 1e12
        fp8_tflops = min(tflops * gpu.fp8_flops / gpu.bf16_flops, 1e6)
        return cluster.changed(
            "gpu", name=f"{gpu.name} at {tflops:,.4g} TFLOP/s", bf16_tflops=tflops, fp8_tflops=fp8_tflops
        )

    def _mfu(self, cluster: Cluster) -> float | None:
        if not self.mfu or self.mfu_of == "bf16":
            return self.mfu
        if self.precision != "fp8":
            raise InputError("--mfu_of=fp8 is for a run in fp8. Add --precision=fp8.")
        return self.mfu * cluster.gpu.matmul_flops("f8") / cluster.gpu.bf16_flops

    def _tokens(self, model: Model | None) -> float | None:
        if self.tokens and self.examples:
            raise InputError("--tokens and --examples both give the data set's size. Keep one.")
        seq_len = self.seq_len or (seq_len_for(model) if model else SEQ_LEN)
        if not (size := self.examples * seq_len if self.examples else self.tokens):
            self.refuse(["epochs"], "needs the data set's size, from --tokens or --examples")
            return None
        if not 1 <= size * self.epochs <= MOST_TOKENS:
            raise InputError(
                f"The run has {size * self.epochs:g} tokens, not from 1 to {MOST_TOKENS:g}. Check --epochs."
            )
        return size * self.epochs

    def _jobs(self, cluster: Cluster) -> Callable[[Model, int], Job]:
        """A batch in tokens is rounded to sequences once, so that it is the same on every number of GPUs."""
        layouts = [Layout.of(self.layout)] if self.layout else []

        @cache
        def job_for(model: Model, gpus: int) -> Job:
            job = self.job(model, gpus, layouts)
            if self.launcher:
                self.launcher.check_job(job, cluster)
            if self.launcher and not self.own_run:
                self.launcher.check_writable(job, cluster)
            if self.launcher and self.layout:
                self.launcher.check_layout(Run(job, cluster, layouts[0]), parse_layout(self.layout))
            return job

        return lambda model, gpus: job_for(model, (self.gpus or GPUS_FOR_A_BATCH) if self.batch_tokens else gpus)


@command(PlanOptions)
def plan(options: PlanOptions) -> Forecast:
    """Plans a whole training run: its days, GPU-hours, cost, energy, failures and checkpoints.

    It works out whatever is left out: the days, the fewest GPUs for a deadline, or the tokens and the model that a
    budget buys. With lists of clusters, sizes and prices, the result's `comparison` has a forecast for each offer.

        >>> result = meshlens.plan(model="llama3-70b", tokens=15e12, gpus=4096, price_per_gpu_hour=2.5)
        >>> result.days_with_failures, result.cost_with_failures_usd
    """
    if options.layout:
        options.refuse(["only", "scaling"], "has no effect when --layout fixes the layout")
    if options.config:
        options.refuse(["params"], "cannot go with --config, which has a model")
    if options.model or options.config or options.params or options.tokens or options.examples:
        options.refuse(["tokens_per_param"], "applies only when both the model and the tokens are left open")
    if not options.mfu:
        options.refuse(["mfu_of"], "says what --mfu is a share of, and none is given")
    if any(cluster != options.cluster for cluster in options.lists["cluster"]):
        options.refuse(["peak_flops", "watts_per_gpu"], "describes one GPU, so it cannot go with several clusters")
    return compared([offer.answer() for offer in list(options.offers())])
