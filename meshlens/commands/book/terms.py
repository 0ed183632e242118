"""The book's count of a layer beside the compiled one, and what lies between them.

X GPUs split the batch and Y split the weights. Differences are sized by hand from the model's dimensions, except for
remat, which is what the program does in its recompute phase. So the remainder is a check, not a plug.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from meshlens.roofline.ledger import Ledger
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import Model

from .formulas import D_FF, D_MODEL
from .result import Difference, Term

_PHASES = {"forward": ("forward",), "backward": ("backward", "recompute")}


@dataclass(frozen=True)
class LayerCounts:
    """A compiled program, as the book would see one of its layers. Without a model it is the book's own MLP."""

    ledger: Ledger
    layout: Layout
    tokens: int
    model: Model | None = None
    seq_len: int = 0

    def terms(self) -> tuple[Term, ...]:
        """Returns its FLOPs, weight traffic and activation traffic in each pass, where it has any."""
        terms = [self._arithmetic(phase) for phase in _PHASES]
        terms += [self._weights(phase) for phase in _PHASES if self._x > 1]
        terms += [self._activations(phase) for phase in _PHASES if self.layout.tp > 1]
        return tuple(term for term in terms if term.book or term.compiled)

    @property
    def _x(self) -> int:
        return self.layout.dp * self.layout.fsdp

    @property
    def _layers(self) -> int:
        return self.model.layers if self.model else 1

    @property
    def _two_matrices(self) -> int:
        return 2 * self.model.d_model * book_width(self.model) if self.model else 2 * D_MODEL * D_FF

    def _arithmetic(self, phase: str) -> Term:
        passes, share = (1 if phase == "forward" else 2), self.tokens / self.layout.gpus
        sizes = {}
        if model := self.model:
            sizes = {name: 2 * passes * share * size for name, size in _more_matrices(model, used=True).items()}
            scores = share * model.attention_flops(self.seq_len) / self.seq_len
            sizes["attention's scores and values"] = passes * scores
            sizes["the head"] = 2 * passes * share * model.vocab * model.d_model / model.layers
            if phase == "backward":
                sizes["attention makes its scores again"] = scores * model.qk_dim / (model.qk_dim + model.head_dim)
                sizes["remat"] = self._flops(["recompute"])
        book, formula = 2 * passes * share * self._two_matrices, f"{4 * passes} B D F / (X Y)"
        return _term(f"{phase} FLOPs", "flops", formula, book, self._flops(_PHASES[phase]), sizes)

    def _weights(self, phase: str) -> Term:
        """DP all-reduces gradients. FSDP gathers weights, gathers them a second time, and reduce-scatters."""
        sharded = self.layout.fsdp > 1
        trips = 2 if phase == "backward" else int(sharded)
        per_weight, sizes = trips * 2 * (1 - 1 / self._x) / self.layout.tp, {}
        if model := self.model:
            sizes = {name: per_weight * size for name, size in _more_matrices(model, used=False).items()}
            tables = per_weight * (2 - (model.tied and not sharded)) * model.vocab * model.d_model / model.layers
            sizes["the embedding and the head"] = tables / 2 if sharded and phase == "backward" else tables
        what = "gather" if phase == "forward" else "second gather, reduce-scatter" if sharded else "all-reduce"
        name, formula = f"{phase} weight traffic ({what})", f"{4 * trips} D F (X − 1) / (X Y)"
        sent = self._sent(_PHASES[phase], tp=False)
        return _term(name, "bytes", formula, per_weight * self._two_matrices, sent, sizes)

    def _activations(self, phase: str) -> Term:
        width = self.model.d_model if self.model else D_MODEL
        block, sizes = 4 * self.tokens / self._x * width * (1 - 1 / self.layout.tp), {}
        if model := self.model:
            sizes = {"attention's gather and scatter": block, "the embedding and the head": block / model.layers}
            sizes["a copy of each token for each expert"] = block * (model.top_k - 1) * model.moe_layers / model.layers
            if phase == "backward":
                sizes["remat, and the second gather of each block's input"] = self._sent(["recompute"], tp=True)
        name, sent = f"{phase} activation traffic (gather, reduce-scatter)", self._sent(_PHASES[phase], tp=True)
        return _term(name, "bytes", "4 B D (Y − 1) / (X Y)", block, sent, sizes)

    def _flops(self, phases: Iterable[str]) -> float:
        kernels = (kernel for kernel in self.ledger.kernels if kernel.kind != "other" and kernel.phase in phases)
        return sum(kernel.flops * kernel.count for kernel in kernels) / self._layers

    def _sent(self, phases: Iterable[str], *, tp: bool) -> float:
        chosen = (
            collective
            for collective in self.ledger.collectives
            if collective.phase in phases and (collective.axes == ("tp",)) == tp
        )
        return sum(collective.sent_bytes * collective.count for collective in chosen) / self._layers


def book_width(model: Model) -> int:
    """Returns the book's F: the MLP's width, or that of the experts which one token visits."""
    return model.top_k * model.d_ff_expert if model.experts else model.d_ff


def _more_matrices(model: Model, *, used: bool) -> dict[str, float]:
    """The mean layer's weights beyond the book's two matrices: those that a token uses, or all that are stored."""
    attention, one = sum(matrix.size for matrix in model.attention), model.d_model * book_width(model)
    mean_layer = (model.matmul_params - model.vocab * model.d_model) / model.layers
    idle = (model.params - model.active_params) / model.layers
    return {
        "the third matrix": one * model.gated,
        "attention's projections": attention,
        "router, shared experts and dense layers": mean_layer - attention - (2 + model.gated) * one,
        "the experts that a token does not visit": 0 if used else idle,
    }


def _term(
    name: str, unit: Literal["flops", "bytes"], formula: str, book: float, compiled: float, sizes: dict[str, float]
) -> Term:
    differences = tuple(Difference(cause, size) for cause, size in sizes.items() if abs(size) >= 1)
    remainder = round(compiled - book - sum(difference.size for difference in differences))
    return Term(name, unit, formula, book, compiled, differences, remainder)
