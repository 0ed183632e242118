"""What is served: a model, its number formats, and the lengths of a request."""

from dataclasses import dataclass

from ..errors import InputError, unknown
from ..workload.formats import FORMATS, NumberFormat
from ..workload.job import MAX_SEQ_LEN
from ..workload.models import Model
from ..workload.models.layers import Matrix


@dataclass(frozen=True)
class Service:
    """A model and the requests that it answers, apart from where and how it is split.

    Attributes:
        model: The model.
        prompt_len: The tokens of each request's prompt.
        output_len: The tokens generated for each request.
        weight_dtype: The format of the weights, a key of `FORMATS`.
        cache_dtype: The format of the KV cache.
        dense_dtype: The format of an MoE model's weights outside its routed experts. By default it is `weight_dtype`,
            or bf16 beside 4-bit experts, as in released checkpoints.
    """

    model: Model
    prompt_len: int
    output_len: int
    weight_dtype: str = "bf16"
    cache_dtype: str = "bf16"
    dense_dtype: str | None = None

    def __post_init__(self) -> None:
        for name in ("weight_dtype", "cache_dtype", "dense_dtype"):
            if (dtype := getattr(self, name)) is not None and dtype not in FORMATS:
                raise unknown(f"--{name}", dtype, FORMATS)
        if self.dense_dtype and not self.model.experts:
            raise InputError(
                "--dense_dtype is for a mixture of experts (MoE). Give this model's format as --weight_dtype."
            )
        for name in ("prompt_len", "output_len"):
            if not 1 <= (length := getattr(self, name)) <= MAX_SEQ_LEN:
                raise InputError(f"--{name} must be from 1 to {MAX_SEQ_LEN:,}, not {length:,}.")

    @property
    def total_len(self) -> int:
        """The tokens of a finished request."""
        return self.prompt_len + self.output_len

    @property
    def cache_format(self) -> NumberFormat:
        """The format of the KV cache."""
        return FORMATS[self.cache_dtype]

    def weight_dtype_of(self, *, routed: bool) -> str:
        """Returns the name of the format of the routed experts' matrices, or of the other matrices."""
        if routed or not self.model.experts:
            return self.weight_dtype
        return self.dense_dtype or ("bf16" if FORMATS[self.weight_dtype].bits == 4 else self.weight_dtype)

    def weight_format(self, *, routed: bool) -> NumberFormat:
        """Returns the format of the routed experts' matrices, or of the other matrices."""
        return FORMATS[self.weight_dtype_of(routed=routed)]

    def weight_itemsize(self, matrix: Matrix, *, routed: bool) -> float:
        """Returns the bytes of one of a matrix's weights. A router is never quantized."""
        return self.activation_itemsize if matrix.exact else self.weight_format(routed=routed).weight_itemsize

    @property
    def precision(self) -> str:
        """The format of the activations, as a `Job` names it. They are never narrower than 16 bits."""
        return self.weight_dtype if FORMATS[self.weight_dtype].bits >= 16 else "bf16"

    @property
    def activation_itemsize(self) -> float:
        """The bytes of one activation."""
        return FORMATS[self.precision].itemsize
