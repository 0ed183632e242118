"""A decoder-only transformer, and the counts that follow from its list of layers."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .dimensions import Dimensions, Order, find_order
from .layers import ExpertMlp, FeedForward, LatentHeads, LinearHeads, Matrix, Mixer, Reach


class Copies(NamedTuple):
    """A matrix, with how many of it the model has and how many of those multiply one token."""

    matrix: Matrix
    held: int
    active: int


@dataclass(frozen=True, kw_only=True)
class Model(Dimensions):
    """A model: an embedding, the layers of `layer_kinds`, and a head. Its keywords are those of `Dimensions`.

    For example, `Model(layers=2, d_model=64, d_ff=256, heads=4, kv_heads=2, head_dim=16, vocab=512)` is a small Llama.
    """

    @cached_property
    def order(self) -> Order:
        """How its layers repeat."""
        return find_order(self.layer_kinds)

    @cached_property
    def mixers(self) -> dict[Mixer, Counter[Reach]]:
        """Its distinct mixers, each with the number of layers that use it at each reach."""
        found: dict[Mixer, Counter[Reach]] = {}
        for kind, layers in Counter(self.layer_kinds).items():
            found.setdefault(kind.mixer, Counter())[kind.reach] += layers
        return found

    @cached_property
    def mlps(self) -> Counter[FeedForward]:
        """Its distinct MLPs, each with the number of layers that use it."""
        return Counter(kind.mlp for kind in self.layer_kinds)

    @cached_property
    def matrices(self) -> tuple[Copies, ...]:
        """Every matrix of its layers."""
        sublayers = [*((mixer, reaches.total()) for mixer, reaches in self.mixers.items()), *self.mlps.items()]
        found = []
        for sublayer, layers in sublayers:
            found += [Copies(matrix, layers, layers) for matrix in sublayer.matrices]
            if isinstance(sublayer, ExpertMlp):
                counts = layers * sublayer.experts, layers * sublayer.top_k
                found += [Copies(matrix, *counts) for matrix in sublayer.expert.matrices]
        return tuple(found)

    @cached_property
    def moe_layers(self) -> int:
        """The number of layers with experts."""
        return self.mlp_kinds.count("experts")

    @property
    def mlp_layers(self) -> int:
        """The number of layers with a dense MLP."""
        return self.layers - self.moe_layers

    @property
    def latent(self) -> bool:
        """Whether its softmax attention is latent (MLA)."""
        return self.kv_lora_rank > 0

    @property
    def qk_dim(self) -> int:
        """The width of one head's queries and keys, in softmax attention."""
        return (self.nope_dim or self.head_dim) + self.rope_dim if self.latent else self.head_dim

    @property
    def attention(self) -> list[Matrix]:
        """The matrices of its commonest mixer."""
        return max(self.mixers, key=lambda mixer: self.mixers[mixer].total()).matrices

    @property
    def mlp(self) -> list[Matrix]:
        """The matrices of a dense MLP."""
        return self.dense_mlp.matrices

    @property
    def expert(self) -> list[Matrix]:
        """The matrices of one routed expert."""
        return self.expert_mlp.expert.matrices

    @property
    def shared(self) -> list[Matrix]:
        """The matrices of the shared experts, side by side as one MLP."""
        return self.expert_mlp.shared.matrices

    @property
    def router(self) -> list[Matrix]:
        """The router's matrix, if there is one."""
        return [self.expert_mlp.router] if self.experts else []

    @property
    def norm_params(self) -> int:
        """The parameters of one norm of the residual stream."""
        return self.d_model * (2 if self.norm == "layer" else 1)

    @cached_property
    def vector_params(self) -> int:
        """The parameters of the layers that belong to no matrix, such as their norms."""
        norms = self.layers * (4 if self.norm_at == "both" else 2) * self.norm_params
        in_mixers = sum(mixer.vector_params * reaches.total() for mixer, reaches in self.mixers.items())
        return norms + in_mixers + sum(mlp.vector_params * layers for mlp, layers in self.mlps.items())

    @property
    def layer_vector_params(self) -> int:
        """The mean layer's share of `vector_params`."""
        return self.vector_params // self.layers

    @cached_property
    def params(self) -> int:
        """The number of parameters, with a tied table counted once."""
        tables = ((1 if self.tied else 2) * self.vocab + self.positions) * self.d_model
        in_matrices = sum(matrix.params * held for matrix, held, _ in self.matrices)
        return tables + in_matrices + self.vector_params + self.norm_params

    @property
    def active_params(self) -> int:
        """The number of parameters, less those of the experts that a token does not visit."""
        return self.params - sum(matrix.params * (held - active) for matrix, held, active in self.matrices)

    @cached_property
    def matmul_params(self) -> int:
        """The weights that multiply one token. The input table is a lookup, so it is not among them."""
        return sum(matrix.size * active for matrix, _, active in self.matrices) + self.vocab * self.d_model

    def mixer_pairs(self, mixer: Mixer, seq_len: int) -> float:
        """Returns the query-key pairs of one head and sequence, as a mean over the layers that use `mixer`."""
        reaches = self.mixers[mixer]
        return sum(layers / reaches.total() * reach.pairs(seq_len) for reach, layers in reaches.items())

    def attention_pairs(self, seq_len: int) -> float:
        """Returns the query-key pairs of one head and sequence, as a mean over all layers. Linear ones have none."""
        softmax = (mixer for mixer in self.mixers if not isinstance(mixer, LinearHeads))
        return sum(self.mixers[mixer].total() / self.layers * self.mixer_pairs(mixer, seq_len) for mixer in softmax)

    def attention_flops(self, seq_len: int) -> float:
        """Returns the mean layer's forward FLOPs between its mixer's projections, for one sequence."""

        def flops(mixer: Mixer) -> float:
            if isinstance(mixer, LinearHeads):
                return seq_len * mixer.token_flops()
            return mixer.core_flops(self.mixer_pairs(mixer, seq_len))

        return sum(reaches.total() / self.layers * flops(mixer) for mixer, reaches in self.mixers.items())

    def mixing_flops(self, seq_len: int) -> float:
        """Returns all layers' FLOPs between their mixers' projections, forward and backward, for one sequence."""
        sparse = ((mixer.indexer, reaches) for mixer, reaches in self.mixers.items() if isinstance(mixer, LatentHeads))
        indexing = sum(indexer.flops(seq_len) * reaches.total() for indexer, reaches in sparse if indexer)
        return 3 * self.layers * self.attention_flops(seq_len) + indexing

    def flops_per_token(self, seq_len: int) -> float:
        """Returns the FLOPs of training on one token, forward and backward, with no recomputation.

        This is the numerator of MFU. An indexer has no backward pass.
        """
        forward_only = sum(matrix.size * active for matrix, _, active in self.matrices if not matrix.trained)
        return 6 * self.matmul_params - 4 * forward_only + self.mixing_flops(seq_len) / seq_len
