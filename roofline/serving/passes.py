"""One prefill or decode step: its layout, the experts that it touches, and the KV cache that it reads and writes.

A serving layout is written as training's is, with five keys. `dp` counts the ranks that each attend to their own
sequences. Where `ep` joins some of those ranks, they share their experts and form one replica; otherwise each rank is
a replica.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ..errors import InputError
from ..ledger import Kernel
from ..units import Amount
from ..workload.job import Job
from ..workload.layout import Layout, parse_layout
from ..workload.models.layers import GroupedHeads, LatentHeads, LinearHeads, Mixer, Reach
from ..workload.models.shape import Model
from ..workload.rules import check_layout, divisors, valid
from ..workload.schedules import ceil_div
from .service import Service

KEYS = ("pp", "dp", "tp", "ep", "etp")
NEGLIGIBLE = 1e-6
MANY_EXPERTS = 1024  # with more on each GPU, the mean stands in for the most
STATE_ITEMSIZE = 4  # linear attention adds to its state at every token, so it stays in float32

# The named scopes that the compiled steps write, by which their ledger finds the work in them.
ROUTED_SCOPE = "routed experts"  # from the router to the sum of the experts' outputs
SHARED_SCOPE = "shared expert"
STATE_SCOPE = "state in place"  # linear attention's state, on its way out of its stack and back

Settings = Mapping[str, int]  # some of `KEYS`, with their values


def parse_settings(text: str) -> dict[str, int]:
    """Returns the settings that a serving layout such as `dp=16,tp=2,ep=32` gives, and only those."""
    settings = parse_layout(text)
    if others := [key for key in settings if key not in KEYS]:
        raise InputError(f"{others[0]} is a setting of training. A serving layout has only {', '.join(KEYS)}.")
    return settings


def layout_text(layout: Layout, model: Model) -> str:
    """Returns the text that `--layout` reads as exactly this layout."""
    ep = f",ep={layout.ep}" if model.experts and layout.dp * layout.tp > 1 else ""
    etp = f",etp={layout.etp}" if layout.etp > 1 else ""
    return layout.mesh_text() + ep + etp


def written_gpus(settings: Settings) -> int:
    """Returns the fewest GPUs that a layout with these settings takes."""
    stage = settings.get("dp", 1) * settings.get("tp", 1)
    if "dp" not in settings:
        stage = max(stage, settings.get("ep", 1) * settings.get("etp", 1))
    return settings.get("pp", 1) * stage


def ranks_per_replica(layout: Layout) -> Amount:
    """Returns how many of the `dp` ranks share one set of experts."""
    return np.maximum(layout.ep * layout.etp // layout.tp, 1)


def every_layout(model: Model, gpus: int) -> list[Layout]:
    """Returns every layout of the model that uses all of `gpus`."""
    meshes = [Layout(pp=pp, dp=gpus // (pp * tp), tp=tp) for pp in divisors(gpus) for tp in divisors(gpus // pp)]
    runs = np.ravel(valid(_any_job(model, gpus), stacked(meshes)))
    return [layout for mesh, ok in zip(meshes, runs, strict=True) if ok for layout in _with_experts(model, mesh)]


def layouts_like(settings: Settings, model: Model, gpus: int) -> list[Layout]:
    """Returns the layouts with these settings. `dp`, if left out, fills the GPUs, and `ep` and `etp` take each value.

    Raises:
        InputError: No layout has them.
    """
    pp, tp = settings.get("pp", 1), settings.get("tp", 1)
    mesh = Layout(pp=pp, dp=settings.get("dp", max(gpus // (pp * tp), 1)), tp=tp)
    check_layout(_any_job(model, mesh.gpus), mesh, gpus)
    choices = list(_with_experts(model, mesh))
    if matching := [layout for layout in choices if all(getattr(layout, key) == settings[key] for key in settings)]:
        return matching
    if not model.experts:
        raise InputError("ep and etp need a model with experts. Leave them out.")
    asked = ",".join(f"{key}={settings[key]}" for key in ("ep", "etp") if key in settings)
    nearest = sorted(choices, key=lambda layout: abs(np.log(layout.ep / settings.get("ep", 1))))[:3]
    raise InputError(
        f"The model's {model.experts} experts cannot be spread over {mesh.mesh_text()} with {asked or 'any ep'}. "
        "etp is 1 or tp, and ep × etp is a multiple of tp that divides dp × tp. "
        + (f"Nearest: {'; '.join(layout_text(near, model) for near in nearest)}." if nearest else "Use a smaller tp.")
    )


def stacked(layouts: Sequence[Layout]) -> Layout:
    """Returns the layouts as one grid, with a row for each."""
    columns = {key: np.array([[getattr(layout, key)] for layout in layouts]) for key in KEYS}
    return replace(Layout(), **columns)  # type: ignore[arg-type]


def _any_job(model: Model, gpus: int) -> Job:
    """A job whose batch and length divide by every axis, so that only the rules about the model can break."""
    return Job(model, batch=gpus, seq_len=gpus)


def _with_experts(model: Model, mesh: Layout) -> Iterator[Layout]:
    """The ways to spread the experts. `ep` need not divide them: spare places hold copies of the busiest."""
    if not model.experts:
        yield mesh
        return
    for ranks, etp in product(divisors(mesh.dp), sorted({1, mesh.tp}, reverse=True)):
        ep = ranks * mesh.tp // etp
        if ep <= model.experts and model.d_ff_expert % etp == 0:
            yield replace(mesh, ep=ep, etp=etp)


@dataclass(frozen=True)
class Pass:
    """One pass or, with arrays in the layout and in `sequences`, a grid of them.

    Attributes:
        service: The model, its formats and the lengths of a request.
        layout: How the model is split.
        sequences: Those that pass together on each `dp` rank. In a pipeline they are one microbatch.
        decode: Whether each sequence adds one token to its cache. Otherwise it brings its whole prompt.
    """

    service: Service
    layout: Layout
    sequences: Amount
    decode: bool

    @property
    def name(self) -> str:
        """`decode` or `prefill`."""
        return "decode" if self.decode else "prefill"

    @property
    def new_tokens(self) -> int:
        """The tokens that each sequence brings."""
        return 1 if self.decode else self.service.prompt_len

    @property
    def tokens(self) -> Amount:
        """The tokens on each `dp` rank."""
        return self.sequences * float(self.new_tokens)

    @property
    def job(self) -> Job:
        """The job whose forward pass this is. Its batch has no meaning: the layout's `microbatch` counts sequences."""
        return Job(self.service.model, batch=1, seq_len=self.new_tokens, precision=self.service.precision)

    @property
    def on_one_stage(self) -> "Pass":
        """The same pass with no pipeline. A trip through a pipeline does the same work, and some hops."""
        return replace(self, layout=replace(self.layout, pp=1, microbatch=self.sequences))

    @property
    def experts_held(self) -> Amount:
        """The experts of one layer on each GPU. Where `ep` does not divide them, some are held twice."""
        return ceil_div(self.service.model.experts, self.layout.ep)

    @property
    def exchanges_tokens(self) -> Amount:
        """Whether tokens travel to their experts. Within one `tp` group they need not: each GPU has them all."""
        return ranks_per_replica(self.layout) > 1

    @property
    def replica_tokens(self) -> Amount:
        """The tokens that choose among one set of experts."""
        return self.tokens * ranks_per_replica(self.layout)

    @property
    def expert_tokens(self) -> Amount:
        """The mean number of tokens that one expert gets."""
        return self.replica_tokens * self.service.model.top_k / (self.experts_held * self.layout.ep)


def sums_once(model: Model) -> bool:
    """Returns whether one all-reduce can serve a shared expert and the routed ones: no norm or bias comes between."""
    return bool(model.shared) and not (model.mixture_norms or model.mlp_bias)


def touched_share(experts: Amount, top_k: int, tokens: Amount) -> Amount:
    """Returns the chance that at least one of `tokens` tokens chooses a given expert.

    Example:
        >>> 8 * touched_share(experts=8, top_k=2, tokens=1)
        2.0
    """
    return 1 - (1 - top_k / experts) ** tokens


def most_touched(held: Amount, gpus: Amount, chance: Amount) -> Amount:
    """Returns how many experts are touched on the GPU that has the most, which the others wait for.

    Args:
        held: The experts on each GPU.
        gpus: The GPUs that hold different experts.
        chance: That an expert is touched.
    """
    held, gpus, chance = np.broadcast_arrays(held, gpus, chance)
    most = np.array(held * chance)
    uneven = (gpus > 1) & (chance < 1 - NEGLIGIBLE) & (held <= MANY_EXPERTS)
    for experts in np.unique(held[uneven]):
        alike = uneven & (held == experts)
        most[alike] = _mean_of_largest(int(experts), gpus[alike], chance[alike])
    return most[()]


def _mean_of_largest(trials: int, draws: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """The mean of the largest of some binomial draws, which is the sum over n of P(some draw exceeds n)."""
    counts = np.arange(trials)[:, None]
    log_ways = np.cumsum(np.log([1, *((trials - count) / (count + 1) for count in range(trials - 1))]))[:, None]
    exactly = np.exp(log_ways + counts * np.log(chance) + (trials - counts) * np.log1p(-chance))
    return np.sum(1 - np.minimum(np.cumsum(exactly, axis=0), 1) ** draws, axis=0)


def sequence_bytes(service: Service, tokens: float, tp: Amount = 1) -> Amount:
    """Returns the bytes that one sequence of `tokens` tokens keeps in all the layers, on one of `tp` GPUs.

    A key-value head is not split further, so where `tp` exceeds the heads several GPUs hold the same one. Every GPU
    holds the whole of a latent.
    """
    return sum(layers * _layer_bytes(service, mixer, reach, tokens, tp) for mixer, reach, layers in _kinds(service))


def mean_keys(service: Service, reach: Reach) -> float:
    """Returns the keys that a decode step reads in a layer, as a mean over a request's output."""
    return (reach.pairs(service.total_len) - reach.pairs(service.prompt_len)) / service.output_len


def cache_writes(step: Pass) -> Iterator[Kernel]:
    """Yields the kernels that put a pass's new tokens into the cache. Linear attention writes its state itself."""
    for mixer, reach, layers in _kinds(step.service):
        if not isinstance(mixer, LinearHeads):
            written = step.sequences * _layer_bytes(step.service, mixer, reach, step.new_tokens, step.layout.tp)
            read = written / step.service.cache_format.itemsize * step.job.itemsize
            yield Kernel(name="cache writes", count=layers, bytes=read + written)


def decode_cores(step: Pass) -> Iterator[Kernel]:
    """Yields a decode step's kernels between each mixer's projections."""
    for mixer, reach, layers in _kinds(step.service):
        if isinstance(mixer, LinearHeads):
            yield _state_update(step, mixer, layers)
            continue
        yield _attention(step, mixer, mean_keys(step.service, reach), layers)
        if isinstance(mixer, LatentHeads) and mixer.indexer:
            yield _index_scores(step, *mixer.indexer, layers)


def _kinds(service: Service) -> Iterator[tuple[Mixer, Reach, int]]:
    for mixer, reaches in service.model.mixers.items():
        yield from ((mixer, reach, layers) for reach, layers in reaches.items())


def _layer_bytes(service: Service, mixer: Mixer, reach: Reach, tokens: float, tp: Amount) -> Amount:
    if isinstance(mixer, LinearHeads):
        return _state_bytes(service, mixer) / tp
    kept = tokens if reach.top else reach.keys(tokens)  # an indexer may yet choose any key
    index_width = mixer.indexer.head_dim if isinstance(mixer, LatentHeads) and mixer.indexer else 0
    return kept * (_token_width(mixer, tp) + index_width) * service.cache_format.itemsize


def _token_width(mixer: GroupedHeads | LatentHeads, tp: Amount) -> Amount:
    """The numbers that attention reads of each earlier token, on one GPU."""
    if isinstance(mixer, LatentHeads):
        return mixer.kv_rank + mixer.rope_dim
    return 2 * mixer.head_dim * np.maximum(mixer.kv_heads / tp, 1)


def _state_bytes(service: Service, mixer: LinearHeads) -> float:
    """A matrix for each head, and the last inputs of the convolution."""
    matrices = mixer.heads * mixer.key_dim * mixer.head_dim * STATE_ITEMSIZE
    return matrices + (mixer.conv - 1) * mixer.channels * service.activation_itemsize


def _attention(step: Pass, mixer: GroupedHeads | LatentHeads, keys: float, layers: int) -> Kernel:
    """Latent attention folds the expansion of its keys and values into the query and the output, and reads latents."""
    heads = mixer.heads / step.layout.tp
    if isinstance(mixer, LatentHeads):
        key_width, value_width = mixer.kv_rank + mixer.rope_dim, mixer.kv_rank
    else:
        key_width = value_width = mixer.head_dim
    cached_bytes = keys * _token_width(mixer, step.layout.tp) * step.service.cache_format.itemsize
    query_and_output_bytes = heads * (key_width + value_width) * step.job.itemsize
    return Kernel(
        name="attention",
        kind="attention",
        dtype=step.job.dtype,
        count=layers,
        flops=2 * step.sequences * heads * keys * (key_width + value_width),
        bytes=step.sequences * (cached_bytes + query_and_output_bytes),
    )


def _index_scores(step: Pass, heads: int, width: int, layers: int) -> Kernel:
    """Every GPU scores all of the context, and writes a float32 score for each key."""
    keys = mean_keys(step.service, Reach())
    key_bytes = width * step.service.cache_format.itemsize + 4
    return Kernel(
        name="index scores",
        kind="attention",
        dtype=step.job.dtype,
        count=layers,
        flops=2 * step.sequences * heads * keys * width,
        bytes=step.sequences * (keys * key_bytes + heads * width * step.job.itemsize),
    )


def _state_update(step: Pass, mixer: LinearHeads, layers: int) -> Kernel:
    """One kernel reads the state, corrects it by the new key and value, applies it to the query and writes it back."""
    sequences = step.sequences / step.layout.tp
    return Kernel(
        name="linear attention",
        kind="attention",
        dtype=step.job.dtype,
        count=layers,
        flops=sequences * 6 * mixer.heads * mixer.key_dim * mixer.head_dim,
        bytes=sequences * 2 * _state_bytes(step.service, mixer),
    )
