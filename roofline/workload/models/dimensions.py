"""The keywords that describe a decoder-only transformer, and the pattern of its layers."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

from ...errors import InputError, unknown
from .layers import (
    DenseMlp,
    ExpertMlp,
    FeedForward,
    GroupedHeads,
    Indexer,
    LatentHeads,
    LayerKind,
    LinearHeads,
    Mixer,
    Reach,
)

ATTENTION_KINDS = ("full", "window", "chunk", "sparse", "linear")
MLP_KINDS = ("dense", "experts")


def read_pattern(text: str, kinds: Sequence[str], layers: int) -> tuple[str, ...]:
    """Returns the kind of each of `layers` layers, from a pattern that repeats.

    For example, `dense+experts*2` over four layers is dense, experts, experts, dense.
    """
    names: list[str] = []
    for term in text.split("+"):
        name, star, count = (word.strip() for word in term.partition("*"))
        if name not in kinds:
            raise unknown("layer kind", name, kinds)
        if star and not (count.isdecimal() and len(count) < 10 and int(count)):
            raise InputError(f"{term[:40]!r} must give a number of layers, as in {name}*3.")
        names += [name] * min(int(count or 1), max(layers - len(names), 0))
    return tuple(itertools.islice(itertools.cycle(names), layers))


def write_pattern(names: Sequence[str]) -> str:
    """Returns the shortest pattern that `read_pattern` repeats to these kinds."""
    period = next((size for size in range(1, len(names)) if names[size:] == names[:-size]), len(names))
    runs = ((name, len(list(run))) for name, run in itertools.groupby(names[:period]))
    return "+".join(name if count == 1 else f"{name}*{count}" for name, count in runs)


def spread_windows(layers: int, window_layers: int) -> tuple[str, ...]:
    """Returns the attention kinds of a model whose full layers are spread evenly, and end with its last."""
    full = layers - window_layers
    return tuple("full" if (number + 1) * full % layers < full else "window" for number in range(layers))


class LayerRun(NamedTuple):
    """Layers that follow each other and have weights of the same shapes, so that one loop can run them."""

    mixer: Mixer
    mlp: FeedForward
    layers: int
    first: int  # the number of its first layer in the model; in a period, at its first turn


class Order(NamedTuple):
    """A model's layers as some leading runs, and then a period of runs that repeats."""

    leading: tuple[LayerRun, ...]
    period: tuple[LayerRun, ...]
    periods: int

    @property
    def leading_layers(self) -> int:
        """The number of layers before the first period."""
        return sum(run.layers for run in self.leading)

    @property
    def period_layers(self) -> int:
        """The number of layers in one period."""
        return sum(run.layers for run in self.period)


def find_order(kinds: Sequence[LayerKind]) -> Order:
    """Returns the order that has the fewest layers in its leading runs and one period together."""
    numbers: dict[Hashable, int] = {}
    shapes = [numbers.setdefault((kind.mixer, kind.mlp), len(numbers)) for kind in kinds]
    leading, size = len(shapes) - 1, 1
    for candidate in range(1, len(shapes) + 1):
        if candidate >= leading + size:
            break
        start = _repeats_from(shapes, candidate)
        if start + candidate < leading + size:
            leading, size = start, candidate
    return Order(_runs(kinds, 0, leading), _runs(kinds, leading, leading + size), (len(shapes) - leading) // size)


def _repeats_from(shapes: list[int], size: int) -> int:
    """Returns where the whole periods of `size` layers start that end the model."""
    start = len(shapes) - size
    while start >= size and shapes[start - size : start] == shapes[start : start + size]:
        start -= size
    return start


def _runs(kinds: Sequence[LayerKind], start: int, stop: int) -> tuple[LayerRun, ...]:
    runs = []
    for (mixer, mlp), alike in itertools.groupby(kinds[start:stop], lambda kind: (kind.mixer, kind.mlp)):
        runs.append(LayerRun(mixer, mlp, len(list(alike)), start))
        start += runs[-1].layers
    return tuple(runs)


CHOICES = {"norm": ("rms", "layer"), "norm_at": ("pre", "post", "both"), "qk_norm": ("none", "head", "full")}
MAX_DIMENSION = 2**24
MAX_LAYERS = 4096
# The dimensions without which a kind of layer cannot be built.
NEEDED_BY = {
    "window": ("window",),
    "chunk": ("chunk",),
    "sparse": ("index_heads", "index_dim", "index_top_k", "kv_lora_rank"),
    "linear": ("linear_heads", "linear_key_heads", "linear_dim", "linear_key_dim", "linear_conv"),
    "dense": ("d_ff",),
    "experts": ("experts", "top_k", "d_ff_expert"),
}


@dataclass(frozen=True, kw_only=True)
class Dimensions:
    """The widths of each kind of layer, and two patterns that say which kind each layer is.

    `window_layers` and `dense_layers` are short for the two commonest patterns. Where a pattern is given, they are
    set from it.
    """

    name: str = "custom"
    released_dtype: str = field(default="", compare=False)  # of its checkpoint's weights, if they are under 16 bits
    layers: int
    d_model: int
    vocab: int
    tied: bool = False  # one table serves the embedding and the head
    positions: int = 0  # rows of a learned position table; 0 means RoPE
    norm: str = "rms"
    norm_at: str = "pre"  # before each block, after it, or both

    attention_pattern: str = ""  # of full, window, chunk, sparse and linear, as in "linear*3+full"
    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: str = "none"  # one scale shared by the heads, or one over the full width
    qkv_bias: bool = False
    out_bias: bool = False
    sinks: bool = False  # a learned attention logit for each head
    attention_gate: bool = False  # each head gates its output
    window: int = 0
    window_layers: int = 0  # how many layers attend within the window, spread evenly
    chunk: int = 0  # tokens in a chunk of chunked attention
    full_head_dim: int = 0  # where the full layers differ from the others
    full_kv_heads: int = 0
    full_keys_as_values: bool = False

    q_lora_rank: int = 0
    kv_lora_rank: int = 0  # above 0, attention is latent (MLA)
    rope_dim: int = 0  # MLA's queries and keys are nope_dim + rope_dim wide
    nope_dim: int = 0  # 0 means head_dim
    index_heads: int = 0  # of sparse attention's indexer
    index_dim: int = 0
    index_top_k: int = 0

    linear_heads: int = 0  # of linear attention's values
    linear_dim: int = 0
    linear_key_heads: int = 0
    linear_key_dim: int = 0
    linear_conv: int = 0

    mlp_pattern: str = ""  # of dense and experts, as in "dense+experts"
    d_ff: int  # width of a dense MLP; 0 when every layer has experts
    gated: bool = True  # three MLP matrices (SwiGLU), or two (GELU)
    mlp_bias: bool = False  # in dense MLPs, experts and the router
    experts: int = 0
    top_k: int = 0
    d_ff_expert: int = 0
    dense_layers: int = 0  # leading layers of a mixture that have a dense MLP
    shared_experts: int = 0
    d_ff_shared: int = 0  # width of each shared expert; 0 means d_ff_expert
    shared_gate: bool = False  # a learned gate weighs the shared experts' output
    mixture_norms: bool = False  # the router, the experts and the shared experts have norms of their own

    def __post_init__(self) -> None:
        for key, choices in CHOICES.items():
            if getattr(self, key) not in choices:
                raise unknown(key, getattr(self, key), choices)
        self._check_range("layers", 1, MAX_LAYERS)
        if self.attention_pattern:
            object.__setattr__(self, "window_layers", self.attention_kinds.count("window"))
        if self.mlp_pattern:
            object.__setattr__(self, "dense_layers", self.mlp_kinds.count("dense"))
        self._check_at_most("dense_layers", "layers")
        self._check_at_most("window_layers", "layers")
        needed = {"d_model", "heads", "kv_heads", "head_dim", "vocab"}
        needed.update(key for kind in {*self.attention_kinds, *self.mlp_kinds} for key in NEEDED_BY.get(kind, ()))
        for key in (spec.name for spec in fields(self) if spec.type is int):
            self._check_range(key, int(key in needed), MAX_DIMENSION)
        self._check_at_most("top_k", "experts")
        for part, whole in (("kv_heads", "heads"), ("full_kv_heads", "heads"), ("linear_key_heads", "linear_heads")):
            if getattr(self, whole) % (getattr(self, part) or 1):
                raise InputError(self._comparison(part, "divide", whole))

    def _check_range(self, key: str, low: int, high: int) -> None:
        if not low <= getattr(self, key) <= high:
            raise InputError(f"The model's {key} must be from {low} to {high:,}, not {getattr(self, key):,}.")

    def _check_at_most(self, part: str, whole: str) -> None:
        if getattr(self, part) > getattr(self, whole):
            raise InputError(self._comparison(part, "be at most", whole))

    def _comparison(self, part: str, must: str, whole: str) -> str:
        return f"The model's {part} ({getattr(self, part)}) must {must} its {whole} ({getattr(self, whole)})."

    @cached_property
    def attention_kinds(self) -> tuple[str, ...]:
        """The name of each layer's kind of attention."""
        if self.attention_pattern:
            return read_pattern(self.attention_pattern, ATTENTION_KINDS, self.layers)
        return spread_windows(self.layers, self.window_layers)

    @cached_property
    def mlp_kinds(self) -> tuple[str, ...]:
        """The name of each layer's kind of MLP."""
        if self.mlp_pattern:
            return read_pattern(self.mlp_pattern, MLP_KINDS, self.layers)
        dense = self.dense_layers if self.experts else self.layers
        return ("dense",) * dense + ("experts",) * (self.layers - dense)

    @cached_property
    def layer_kinds(self) -> tuple[LayerKind, ...]:
        """Every layer of the model, in order."""
        mixers = {kind: self._mixer(kind) for kind in set(self.attention_kinds)}
        mlps: dict[str, DenseMlp | ExpertMlp] = {"dense": self.dense_mlp, "experts": self.expert_mlp}
        reaches = {"window": Reach(window=self.window), "chunk": Reach(chunk=self.chunk)}
        reaches["sparse"] = Reach(top=self.index_top_k)
        return tuple(
            LayerKind(mixers[attention], mlps[mlp], reaches.get(attention, Reach()))
            for attention, mlp in zip(self.attention_kinds, self.mlp_kinds, strict=True)
        )

    def _mixer(self, kind: str) -> Mixer:
        if kind == "linear":
            return LinearHeads(
                d_model=self.d_model,
                heads=self.linear_heads,
                key_heads=self.linear_key_heads,
                head_dim=self.linear_dim,
                key_dim=self.linear_key_dim,
                conv=self.linear_conv,
            )
        keys = ("d_model", "heads", "head_dim", "qk_norm", "qkv_bias", "out_bias", "sinks")
        common: dict[str, Any] = {key: getattr(self, key) for key in keys}
        if self.kv_lora_rank:
            return LatentHeads(
                **common,
                nope_dim=self.nope_dim or self.head_dim,
                rope_dim=self.rope_dim,
                q_rank=self.q_lora_rank,
                kv_rank=self.kv_lora_rank,
                indexer=Indexer(self.index_heads, self.index_dim) if kind == "sparse" else None,
            )
        grouped = GroupedHeads(**common, kv_heads=self.kv_heads, gated=self.attention_gate)
        if kind != "full":
            return grouped
        return replace(
            grouped,
            head_dim=self.full_head_dim or self.head_dim,
            kv_heads=self.full_kv_heads or self.kv_heads,
            keys_as_values=self.full_keys_as_values,
        )

    @property
    def dense_mlp(self) -> DenseMlp:
        """The MLP of its dense layers."""
        return DenseMlp(d_model=self.d_model, width=self.d_ff, gated=self.gated, bias=self.mlp_bias)

    @property
    def expert_mlp(self) -> ExpertMlp:
        """The MLP of its layers with experts."""
        shared_width = self.shared_experts * (self.d_ff_shared or self.d_ff_expert)
        return ExpertMlp(
            experts=self.experts,
            top_k=self.top_k,
            expert=replace(self.dense_mlp, width=self.d_ff_expert, prefix="expert "),
            shared=replace(self.dense_mlp, width=shared_width, prefix="shared "),
            shared_gate=self.shared_gate and shared_width > 0,
            norms=self.mixture_norms and shared_width > 0,
        )
