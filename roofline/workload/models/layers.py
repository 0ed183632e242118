"""The kinds of layer and their weight matrices."""

from dataclasses import dataclass
from typing import NamedTuple


class Segment(NamedTuple):
    """One of the projections that lie side by side in a fused matrix."""

    targets: str  # the LoRA targets that name it, joined by "+"; empty if it is never adapted
    width: int


class Matrix(NamedTuple):
    """A weight matrix that maps `inputs` features to `outputs`.

    Attributes:
        split: What tensor parallelism divides: its `inputs` or its `outputs`. Otherwise every GPU holds it whole,
            and multiplies either its own tokens (`none`) or all of them (`repeated`).
        kept_as: The name by which a remat policy keeps its product.
        segments: The projections that share its outputs, in order.
        exact: Whether it stays out of fp8 and of quantization, as a router does.
        trained: Whether the loss has a gradient for it.
    """

    name: str
    inputs: int
    outputs: int
    split: str
    kept_as: str
    bias: bool = False
    segments: tuple[Segment, ...] = ()
    exact: bool = False
    trained: bool = True

    @property
    def size(self) -> int:
        """The number of weights that multiply a token."""
        return self.inputs * self.outputs

    @property
    def params(self) -> int:
        """The number of parameters, with the bias."""
        return self.size + self.bias * self.outputs

    @property
    def divided(self) -> bool:
        """Whether tensor parallelism gives each GPU a part of it."""
        return self.split in ("inputs", "outputs")


def fused(name: str, inputs: int, split: str, kept_as: str, bias: bool, *segments: tuple[str, int]) -> Matrix:
    """Returns the matrix of some projections of one input, each given as its LoRA targets and its width."""
    present = tuple(Segment(*segment) for segment in segments if segment[1])
    return Matrix(name, inputs, sum(segment.width for segment in present), split, kept_as, bias, present)


DELTA_CHUNK = 64  # tokens that linear attention takes at a time, as in the kernels of flash-linear-attention


class Reach(NamedTuple):
    """Which earlier tokens a query sees. With all three at 0, it sees every one."""

    window: int = 0  # the latest so many
    chunk: int = 0  # those in its own chunk, where chunks are so long
    top: int = 0  # the so many that an indexer scores highest

    def pairs(self, seq_len: int) -> float:
        """Returns the query-key pairs that are left for one head and sequence."""
        if self.chunk:
            chunks, rest = divmod(seq_len, self.chunk)
            return (chunks * self.chunk**2 + rest**2) / 2
        seen = min(self.window or self.top or seq_len, seq_len)
        return seq_len * seen - seen**2 / 2

    def keys(self, context: float) -> float:
        """Returns the most keys that one new token reads, after `context` tokens."""
        return min(self.window or self.chunk or self.top or context, context)


class _SoftmaxHeads:
    """What the two kinds of softmax attention have in common."""

    heads: int
    head_dim: int

    @property
    def qk_dim(self) -> int:
        """The width of one head's queries and keys."""
        return self.head_dim

    def core_flops(self, pairs: float) -> float:
        """Returns the forward FLOPs between the projections, given one head's query-key pairs."""
        return 2 * self.heads * pairs * (self.qk_dim + self.head_dim)

    def _qk_norm_params(self, qk_norm: str, kv_heads: int) -> int:
        return {"none": 0, "head": 2, "full": self.heads + kv_heads}[qk_norm] * self.qk_dim


@dataclass(frozen=True, kw_only=True)
class GroupedHeads(_SoftmaxHeads):
    """Softmax attention in which groups of query heads share a key-value head."""

    d_model: int
    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: str = "none"
    qkv_bias: bool = False
    out_bias: bool = False
    sinks: bool = False
    gated: bool = False  # each head projects a gate for its output beside its query
    keys_as_values: bool = False  # one projection serves as both

    @property
    def matrices(self) -> list[Matrix]:
        """Its projections, in the order of their use."""
        width, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        queries, values = (1 + self.gated) * width, 0 if self.keys_as_values else keys
        return [
            fused("qkv", self.d_model, "outputs", "qkv", self.qkv_bias, ("q", queries), ("k", keys), ("v", values)),
            fused("out", width, "inputs", "out", self.out_bias, ("out", self.d_model)),
        ]

    @property
    def vector_params(self) -> int:
        """The parameters of its norms and sinks."""
        return self._qk_norm_params(self.qk_norm, self.kv_heads) + self.sinks * self.heads


class Indexer(NamedTuple):
    """A small attention whose scores choose the keys that each query sees, as in DeepSeek-V3.2.

    The choice has no gradient, so its weights are frozen. That is how transformers runs it.
    """

    heads: int
    head_dim: int

    def flops(self, seq_len: int) -> float:
        """Returns the FLOPs of scoring every earlier key, for one sequence."""
        return 2 * self.heads * self.head_dim * Reach().pairs(seq_len)


@dataclass(frozen=True, kw_only=True)
class LatentHeads(_SoftmaxHeads):
    """Softmax attention whose keys and values are expanded from one small latent vector (MLA)."""

    d_model: int
    heads: int
    head_dim: int  # of the values
    nope_dim: int  # of the part of queries and keys that is not rotated
    rope_dim: int
    q_rank: int  # 0 if the queries have no latent
    kv_rank: int
    qk_norm: str = "none"
    qkv_bias: bool = False
    out_bias: bool = False
    sinks: bool = False
    indexer: Indexer | None = None

    @property
    def kv_heads(self) -> int:
        """Once expanded, every head has its own keys and values."""
        return self.heads

    @property
    def qk_dim(self) -> int:
        """The width of one head's queries and keys."""
        return self.nope_dim + self.rope_dim

    @property
    def index_matrices(self) -> list[Matrix]:
        """The indexer's projections: to its key and its heads' weights, and to its queries."""
        if not self.indexer:
            return []
        heads, width = self.indexer
        return [
            Matrix("index keys", self.d_model, width + heads, "none", "attn", trained=False),
            Matrix("index queries", self.q_rank or self.d_model, heads * width, "repeated", "attn", trained=False),
        ]

    @property
    def matrices(self) -> list[Matrix]:
        """Its projections, in the order of their use."""
        latents = ("q", self.q_rank), ("k+v", self.kv_rank + self.rope_dim)
        return [
            fused("latents", self.d_model, "none", "qkv", self.qkv_bias, *latents),
            fused("q", self.q_rank or self.d_model, "outputs", "qkv", False, ("q", self.heads * self.qk_dim)),
            fused("kv", self.kv_rank, "outputs", "qkv", False, ("k+v", self.heads * (self.nope_dim + self.head_dim))),
            *self.index_matrices,
            fused("out", self.heads * self.head_dim, "inputs", "out", self.out_bias, ("out", self.d_model)),
        ]

    @property
    def vector_params(self) -> int:
        """The parameters of its norms and sinks."""
        index_norm = 2 * self.indexer.head_dim if self.indexer else 0
        latent_norms = self.q_rank + self.kv_rank
        return self._qk_norm_params(self.qk_norm, self.heads) + latent_norms + index_norm + self.sinks * self.heads


@dataclass(frozen=True, kw_only=True)
class LinearHeads:
    """Gated linear attention (Gated DeltaNet, arXiv:2412.06464). Each head keeps a matrix in place of a cache."""

    d_model: int
    heads: int  # of the values
    key_heads: int
    head_dim: int  # of the values
    key_dim: int
    conv: int  # tokens that the convolution before it spans

    @property
    def qk_dim(self) -> int:
        """The width of one head's queries and keys."""
        return self.key_dim

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values together, which the convolution runs over."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.head_dim

    @property
    def matrices(self) -> list[Matrix]:
        """Its projections. The first also gives the output's gate, and each head's step size and decay."""
        keys, values = self.key_heads * self.key_dim, self.heads * self.head_dim
        segments = ("q", keys), ("k", keys), ("v", values), ("", values), ("", 2 * self.heads)
        return [
            fused("qkv", self.d_model, "outputs", "qkv", False, *segments),
            fused("out", values, "inputs", "out", False, ("out", self.d_model)),
        ]

    @property
    def vector_params(self) -> int:
        """The parameters of its convolution, its decay and its norm."""
        return self.conv * self.channels + 2 * self.heads + self.head_dim

    def token_flops(self, chunk: int = DELTA_CHUNK) -> int:
        """Returns the forward FLOPs between the projections, for one token.

        Within a chunk there are two products as wide as the keys and two as wide as the values. Three more read or
        write the state.
        """
        return self.heads * (4 * chunk * (self.key_dim + self.head_dim) + 6 * self.key_dim * self.head_dim)

    def backward_token_flops(self, chunk: int = DELTA_CHUNK) -> int:
        """Returns the FLOPs of the backward kernel, for one token.

        It repeats all but the two products that give the output, makes two gradients of every product, and makes one
        of the triangular matrix that it inverts.
        """
        outputs = 2 * self.head_dim * (chunk + self.key_dim)
        return 3 * self.token_flops(chunk) + self.heads * (2 * chunk**2 - outputs)


@dataclass(frozen=True, kw_only=True)
class DenseMlp:
    """An MLP that every token passes through."""

    d_model: int
    width: int
    gated: bool = True  # three matrices (SwiGLU), or two (GELU)
    bias: bool = False
    prefix: str = ""  # of its matrices' names

    vector_params = 0

    @property
    def matrices(self) -> list[Matrix]:
        """Its two matrices, of which the first also holds the gate. There are none if it has no width."""
        halves = ("gate", self.width * self.gated), ("up", self.width)
        up = fused(f"{self.prefix}up", self.d_model, "outputs", "up", self.bias, *halves)
        down = fused(f"{self.prefix}down", self.width, "inputs", "down", self.bias, ("down", self.d_model))
        return [up, down] if self.width else []


@dataclass(frozen=True, kw_only=True)
class ExpertMlp:
    """A mixture: a router sends each token to `top_k` experts, and every token visits the shared MLP."""

    experts: int
    top_k: int
    expert: DenseMlp
    shared: DenseMlp
    shared_gate: bool = False  # a learned gate weighs the shared MLP's output
    norms: bool = False  # the router, the experts and the shared MLP have norms of their own, as in Gemma 4

    @property
    def router(self) -> Matrix:
        """The matrix that scores the experts."""
        return Matrix("router", self.expert.d_model, self.experts, "none", "up", self.expert.bias, exact=True)

    @property
    def matrices(self) -> list[Matrix]:
        """The matrices that multiply every token. The experts' own are `expert.matrices`."""
        return [self.router, *self.shared.matrices]

    @property
    def vector_params(self) -> int:
        """The parameters of the shared gate, and of four norms with a scale for each expert."""
        d_model = self.expert.d_model
        return self.shared_gate * d_model + self.norms * (4 * d_model + self.experts)


Mixer = GroupedHeads | LatentHeads | LinearHeads
FeedForward = DenseMlp | ExpertMlp


class LayerKind(NamedTuple):
    """One layer. Layers that differ only in their reach have weights of the same shapes."""

    mixer: Mixer
    mlp: FeedForward
    reach: Reach = Reach()
