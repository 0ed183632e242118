"""Prices prefill and decode over layouts and batches: the time to first token, per token, and tokens a GPU.

It recommends the simplest of the points that tie for the most throughput, by default within 50 ms a token and with a
tenth of memory free. It models a steady state, not a request scheduler.

Examples:
  meshlens serve --model=llama3-70b --gpus=8 --weight_dtype=fp8 --max_tpot=25ms --engine=vllm
  meshlens serve --model=llama3-8b --layout=tp=1 --batch=32 --prompt_len=8192 --ideal
  meshlens serve --model=deepseek-v3 --weight_dtype=fp8 --cluster=h200,gb200 --gpus=72 --pools=separate
"""

import contextlib
import math
from dataclasses import dataclass, replace

from meshlens.options.call import PictureOptions, command
from meshlens.options.compiling import COMPILING, CompileOptions, compile_option
from meshlens.options.declaration import choice, count, one_of, option, parse_names
from meshlens.options.hardware import RUNS_ON, HardwareOptions, gpus_option, parse_margin
from meshlens.options.job import model_of, model_option
from meshlens.render.progress import progress
from meshlens.render.words import counted
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.ledger import Ledger
from meshlens.roofline.serving.engine import ENGINES, GENERIC, Platform, load_engine
from meshlens.roofline.serving.formulas import CHUNK_TOKENS
from meshlens.roofline.serving.passes import Pass, parse_settings, written_gpus
from meshlens.roofline.serving.service import Service
from meshlens.roofline.serving.steady import POOLS, Deployment
from meshlens.roofline.units import parse_number
from meshlens.roofline.workload.formats import FORMATS
from meshlens.roofline.workload.models import Model

from .frontier import SPEEDS, confirm, find_frontier
from .result import Serving, ServingFrontier

SERVED, POINTS = "What is served", "Which points"
DTYPES = tuple(name for name in FORMATS if name != "fp32")
TORUS_CHIPS = 8  # a torus has no node, so this stands in for one
DEFAULT_TPOT_S = 0.05
DEFAULT_TTFT_S = 2.0  # for a prompt of up to one chunk. A longer one gets as much for each chunk
DEFAULT_HEADROOM = 0.1  # vLLM fills 90% of a GPU's memory, and SGLang about as much


def _parse_seconds(text: str, name: str) -> float:
    """Reads `0.05`, `0.05s`, `50ms`, or `none` for no limit."""
    if (text := text.strip().lower()) in ("none", "inf"):
        return math.inf
    digits, per_second = (text[:-2], 1000) if text.endswith("ms") else (text.removesuffix("s"), 1)
    if digits.rstrip()[-1:].isalpha():  # `parse_number` would take the m of 50m for millions
        raise InputError(f"{name} takes seconds, as in 0.05 or 50ms, or none, not {text[:40]!r}.")
    return parse_number(digits, name) / per_second


def _parse_prices(text: str, name: str) -> tuple[float, ...]:
    return tuple(parse_number(price.strip().removeprefix("$"), name) for price in text.split(","))


def _limit(about: str) -> float | None:
    return option("SECONDS|none", about, _parse_seconds, section=POINTS)


def _choices(choices: tuple[str, ...], about: str, default: str, section: str) -> str:
    """Declares an option that takes one of a few words, or a list of them."""

    def read_list(text: str, name: str) -> list[str]:
        return [one_of(choices)(word, name) for word in parse_names(text, name)]

    return choice(choices, about, default=default, section=section, read_list=read_list)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ServeOptions(HardwareOptions, CompileOptions, PictureOptions):
    """The options of `serve`."""

    SECTIONS = (SERVED, RUNS_ON, POINTS, COMPILING)
    LISTS = ("cluster", "gpus", "weight_dtype", "pools", "engine")

    model: str | Model | None = model_option("llama3-8b", SERVED)
    prompt_len: int = count("Tokens of each prompt", default="1024", section=SERVED)
    output_len: int = count("Tokens generated for each prompt", default="512", section=SERVED)
    weight_dtype: str = _choices(DTYPES, "Of the weights. An MoE model's 4 bits are for its experts", "bf16", SERVED)
    dense_dtype: str | None = choice(DTYPES, "Of an MoE model's weights outside its routed experts", section=SERVED)
    cache_dtype: str = choice(DTYPES, "Of the KV cache", default="bf16", section=SERVED)

    stack: str = "jax"  # no option: `engine` names the software
    engine: str = _choices(ENGINES, "The serving engine", GENERIC, RUNS_ON)
    memory_margin: float = option(
        "SHARE", "Share of GPU memory to keep free (default: 10%, or 0 with --ideal)", parse_margin, section=RUNS_ON
    )
    gpus: int | None = gpus_option(
        "How many decode (default: as many as --layout takes, or a node, doubled until the model fits)"
    )
    pools: str = _choices(POOLS, "Whether those GPUs also prefill, or further ones do", "shared", RUNS_ON)
    price_per_gpu_hour: tuple[tuple[float, ...], ...] = option(
        "USD[,USD...]", "One price, or one for each cluster", _parse_prices, section=RUNS_ON, repeats=True
    )

    max_ttft: float | None = _limit("The longest time to the first token (default: 2 s for each 8,192 of the prompt)")
    max_tpot: float | None = _limit("The longest time per output token, as in 0.03 or 30ms (default: 50ms)")
    layout: tuple[str, ...] = option(
        "LAYOUT", "Only this one, as in dp=16,tp=2,ep=32. Repeat it to compare several", section=POINTS, repeats=True
    )
    batch: int | None = count(
        "Only this many sequences in flight, over all GPUs. It lifts the default limits", section=POINTS
    )
    prefill_layout: str | None = option(
        "LAYOUT", "One replica of a separate prefill pool (default: the cheapest)", section=POINTS
    )
    compile: int | None = compile_option("How many of the best points to compile (default: 0, or 1 with --compiler)")

    def frontiers(self) -> list[ServingFrontier]:
        """Returns a frontier by the formulas for each combination of the values in the lists."""
        model, prices = model_of(self.model), self._prices()
        return [point._frontier(model, prices[self.lists["cluster"].index(point.cluster)]) for point in self.points()]

    def _prices(self) -> tuple[float | None, ...]:
        prices, clusters = sum(self.price_per_gpu_hour, ()) or (None,), len(self.lists["cluster"])
        if len(prices) not in (1, clusters):
            raise InputError(
                f"--price_per_gpu_hour has {len(prices)} prices and --cluster has {clusters}. "
                "Give one price, written with a decimal point, or one for each cluster."
            )
        return prices * (clusters // len(prices))

    def _frontier(self, model: Model, price: float | None) -> ServingFrontier:
        cluster, layouts = self.hardware(), tuple(map(parse_settings, self.layout))
        pinned_gpus = self.gpus or self.fixed_gpus() or max(map(written_gpus, layouts), default=None)
        margin = self.memory_margin if "memory_margin" in self.given or self.ideal else DEFAULT_HEADROOM
        defaults = self._default_limits_s()
        deployment = Deployment(
            service=Service(
                model, self.prompt_len, self.output_len, self.weight_dtype, self.cache_dtype, self.dense_dtype
            ),
            platform=Platform(cluster, ideal=self.ideal, memory_margin=margin or 0, engine=load_engine(self.engine)),
            gpus=pinned_gpus or _one_node(cluster),
            pools=self.pools,
            layouts=layouts,
            prefill_layout=parse_settings(self.prefill_layout) if self.prefill_layout else None,
            batch=self.batch,
            max_ttft_s=self.max_ttft or defaults.get("ttft", math.inf),
            max_tpot_s=self.max_tpot or defaults.get("tpot", math.inf),
            default_limits=tuple(defaults),
            price_per_gpu_hour=price,
        )
        speeds = sorted({*SPEEDS, round(1 / deployment.max_tpot_s, 9)} - {0})
        frontier = find_frontier(deployment, speeds)
        if frontier.fitting_gpus and not pinned_gpus:
            frontier = find_frontier(replace(deployment, gpus=frontier.fitting_gpus), speeds)
        return replace(frontier, options=self._naming(frontier.deployment))

    def _default_limits_s(self) -> dict[str, float]:
        """The limits that apply because the user gave none. With a pinned batch there is no speed to choose."""
        usual = {"ttft": DEFAULT_TTFT_S * max(self.prompt_len / CHUNK_TOKENS, 1), "tpot": DEFAULT_TPOT_S}
        return {name: seconds for name, seconds in usual.items() if not (self.batch or f"max_{name}" in self.given)}

    def _naming(self, deployment: Deployment) -> tuple[tuple[str, str], ...]:
        """The options that give one point of this deployment again, once its layout and batch are added."""
        options = dict(self.restated((SERVED, RUNS_ON))) | {"gpus": str(deployment.gpus)}
        if deployment.price_per_gpu_hour:
            options["price_per_gpu_hour"] = f"{deployment.price_per_gpu_hour:g}"
        if deployment.pools == "separate":  # these two choose the prefill pool
            options |= {"prefill_layout": self.prefill_layout} if self.prefill_layout else {}
            options |= {"max_ttft": repr(deployment.max_ttft_s)} if math.isfinite(deployment.max_ttft_s) else {}
        # In a list of clusters, each of these applies only to one kind of network.
        unused = (
            ("gpus_per_domain",) if deployment.platform.cluster.topology.kind == "torus" else ("topology", "slices")
        )
        return tuple((name, text) for name, text in options.items() if name not in unused)

    def confirmed(self, frontier: ServingFrontier) -> ServingFrontier:
        """Returns the frontier with as many of its points compiled as were asked for."""
        points = int("compiler" in self.given) if self.compile is None else self.compile
        cluster = frontier.deployment.platform.cluster
        return confirm(frontier, points, lambda passes: self._pass_ledgers(passes, cluster)) if points else frontier

    def _pass_ledgers(self, passes: list[Pass], cluster: Cluster) -> dict[Pass, Ledger | str]:
        from meshlens.sharding.serve.ledger import compile_passes

        ledgers = {}
        compiles = compile_passes(
            passes,
            compiler=self.compiler,
            gpu=cluster.gpu,
            cache=not self.no_cache,
            scheduler=self.scheduler,
            timeout_s=self.compile_timeout,
        )
        with contextlib.closing(compiles), progress(f"Compiling {counted(len(passes), 'step')}", len(passes)) as done:
            for step, ledger in compiles:
                ledgers[step] = ledger
                done(f"{step.name} on {step.layout.mesh_text()}")
        return ledgers


def _one_node(cluster: Cluster) -> int:
    return cluster.topology.rounded_up(TORUS_CHIPS) if cluster.topology.kind == "torus" else cluster.usable_domain


@command(ServeOptions)
def serve(options: ServeOptions) -> Serving:
    """Sweeps layouts and batches for serving, and finds the frontier of speed per user against throughput per GPU.

    It recommends the simplest of the points that tie for the most throughput within `max_tpot` (50 ms unless it is
    "none") and `max_ttft`. It models a steady state, not a request scheduler. `cluster`, `gpus`, `weight_dtype`,
    `pools` and `engine` take lists, whose combinations are compared at the same speeds per user.
    A model that does not fit, or a limit that nothing meets, gives the closest point.

        >>> result = meshlens.serve(model="llama3-70b", gpus=8, weight_dtype="fp8", max_tpot=0.025)
        >>> result.report.batch, result.report.tokens_per_s_per_gpu
    """
    if "separate" not in options.lists["pools"]:
        options.refuse(["prefill_layout"], "is for --pools=separate")
    if options.ideal and len(set(options.lists["pools"])) > 1:
        raise InputError("--ideal leaves prefill out on shared GPUs, so it cannot compare --pools. Drop one of them.")
    frontiers = sorted(map(options.confirmed, options.frontiers()), key=lambda frontier: frontier.best.rank)
    first, *others = frontiers
    if others or options.ideal or options.batch or not first.best.fits:
        return Serving(frontiers)
    (other_pools,) = set(POOLS) - {options.pools}
    return Serving(frontiers, find_frontier(replace(first.deployment, pools=other_pools), speeds=()).best)
