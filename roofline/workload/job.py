"""The job: what is trained, apart from where and how it is sharded, and its default batch and sequence length."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..errors import InputError, unknown
from .formats import FORMATS, FROZEN_FORMATS, MXFP8, NVFP4, NumberFormat
from .layout import Layout
from .models.layers import Matrix
from .models.shape import Model
from .parameters import LORA_TARGETS, OPTIMIZERS, Adapter, Optimizer, Stored, adapters

# The dtype of activations. The quantized precisions narrow only the operands of the layers' matmuls.
PRECISIONS = {"bf16": "bf16", "fp16": "f16", "fp8": "bf16", "int8": "bf16", "fp4": "bf16", "fp32": "f32"}
FP8_SCALINGS = ("tensor", "block")
ATTENTIONS = ("flash", "naive")
DISPATCHES = ("gather", "einsum")
EP_KERNELS = ("all_to_all", "deepep", "all_gather")
FROZEN_DTYPES = ("bf16", *FROZEN_FORMATS)
STATE_BYTES = {"f32": 4, "bf16": 2}  # of a master weight, a moment or an accumulated gradient, by dtype
MAX_BATCH = MAX_SEQ_LEN = 2**24
MAX_RANK = 2**14

# Where the user leaves the batch and the sequence length open.
SEQ_LEN = 4096
USUAL_TOKENS, MOST_TOKENS = 2**22, 2**24  # in a step
MOST_TOKENS_PER_GPU = 2**16
ROUNDING = 0.05  # how far a batch that is given in tokens may move
MOST_MOVED = 2**14  # the same in sequences, which keeps the search for a round number short


@dataclass(frozen=True)
class Job:
    """One step of training or fine-tuning.

    For example, `Job(load_model("llama3-8b"), batch=8, seq_len=2048, lora=16, frozen_dtype="nf4")` is QLoRA.

    Attributes:
        batch: Sequences in a step, over all GPUs.
        seq_len: Tokens in a sequence.
        precision: The format of the matmuls' operands. Under fp8, int8 and fp4 the rest of the step stays in bf16.
        attention: `flash` is a fused kernel, and `naive` writes the scores to HBM.
        capacity_factor: An expert's slots over its even share of the tokens.
        dispatch: Whether tokens reach their experts by a `gather`, or by an `einsum` with a one-hot mask.
        master_dtype: The dtype of the trained weights that the optimizer updates.
        state_dtype: The dtype of the optimizer's state.
        grad_dtype: The dtype in which gradients are accumulated. By default it is the stack's usual one, or else
            that of the master weights.
        lora: The rank of the adapters. Above 0, they are all that is trained.
        lora_targets: The projections that get an adapter.
        frozen_dtype: The format of the layers' frozen matrices under LoRA.
        fp8_scaling: Whether fp8 has one scale for each `tensor`, or for each `block` of values, as in MXFP8.
        ep_kernel: How tokens travel under expert parallelism. `all_to_all` sends a copy for each of a token's
            experts, `deepep` one for each node and GPU that has some of them, and `all_gather` sends every token to
            every GPU. By default it is the stack's usual one.
        fused_loss: Whether the cross-entropy is one kernel that keeps no fp32 copy of the logits. By default it is
            what the stack usually does.
        cuda_graphs: Whether an eager stack replays captured graphs, so that the CPU does not launch each kernel.
        dropless: Whether no token is ever dropped. XLA's shapes are static, so under expert parallelism its buffers
            then have room for the worst routing.
    """

    model: Model
    batch: int
    seq_len: int
    precision: str = "bf16"
    attention: str = "flash"
    capacity_factor: float = 1.0
    dispatch: str = "gather"
    optimizer: str = "adamw"
    master_dtype: str = "f32"
    state_dtype: str = "f32"
    grad_dtype: str | None = None
    lora: int = 0
    lora_targets: tuple[str, ...] = LORA_TARGETS
    frozen_dtype: str = "bf16"
    fp8_scaling: str = "tensor"
    ep_kernel: str | None = None
    fused_loss: bool | None = None
    cuda_graphs: bool = False
    dropless: bool = False

    def __post_init__(self) -> None:
        choices = {"precision": PRECISIONS, "attention": ATTENTIONS, "dispatch": DISPATCHES, "optimizer": OPTIMIZERS}
        choices |= {"master_dtype": STATE_BYTES, "state_dtype": STATE_BYTES, "frozen_dtype": FROZEN_DTYPES}
        choices |= {"fp8_scaling": FP8_SCALINGS}
        optional: dict[str, Collection[str]] = {"grad_dtype": STATE_BYTES, "ep_kernel": EP_KERNELS}
        for name, known in (choices | {name: known for name, known in optional.items() if getattr(self, name)}).items():
            if getattr(self, name) not in known:
                raise unknown(name, getattr(self, name), known)
        for name, low, high in (("batch", 1, MAX_BATCH), ("seq_len", 1, MAX_SEQ_LEN), ("lora", 0, MAX_RANK)):
            if not low <= getattr(self, name) <= high:
                raise InputError(f"{name} must be from {low} to {high:,}, not {getattr(self, name):,}.")
        if not 0 < self.capacity_factor <= 1024:
            raise InputError(f"capacity_factor must be above 0 and at most 1,024, not {self.capacity_factor}.")
        if self.fp8_scaling != "tensor" and self.precision != "fp8":
            raise InputError(f"--fp8_scaling is for fp8, and the precision is {self.precision}. Add --precision=fp8.")
        if self.dispatch == "einsum" and self.ep_kernel not in (None, "all_to_all"):
            raise InputError(f"--ep_kernel={self.ep_kernel} does not go with --dispatch=einsum. Leave one of them out.")
        if self.dropless and (self.dispatch == "einsum" or self.capacity_factor != 1):
            raise InputError("--dropless gives experts no capacity. Leave out --capacity_factor and --dispatch.")
        self._check_lora()

    def _check_lora(self) -> None:
        for target in self.lora_targets:
            if target not in LORA_TARGETS:
                raise unknown("LoRA target", target, LORA_TARGETS)
        if not self.lora and (self.frozen_dtype != "bf16" or self.lora_targets != LORA_TARGETS):
            flag = "--lora_targets" if self.frozen_dtype == "bf16" else "--frozen_dtype"
            raise InputError(f"{flag} is for fine-tuning with adapters. Give their rank too, as in --lora=16.")
        if self.lora and not self.trained_params:
            raise InputError(
                f"--lora_targets={'+'.join(self.lora_targets)} names no projection of {self.model.name}. "
                "Use --lora_targets=all."
            )

    @property
    def tokens(self) -> int:
        """The number of tokens in a step."""
        return self.batch * self.seq_len

    @property
    def dtype(self) -> str:
        """The dtype of activations, by XLA's name."""
        return PRECISIONS[self.precision]

    @property
    def itemsize(self) -> int:
        """The bytes of one activation."""
        return 4 if self.precision == "fp32" else 2

    @property
    def operands(self) -> NumberFormat:
        """The format in which the layers' matmuls read activations, weights and gradients."""
        if self.precision == "fp4":
            return NVFP4
        return MXFP8 if self.fp8_scaling == "block" else FORMATS[self.precision]

    @property
    def quantized(self) -> bool:
        """Whether the layers' matmuls have narrower operands than the activations."""
        return self.operands.bits < 16

    @property
    def not_compiled(self) -> str:
        """Why the built-in step cannot be compiled for this job, which then has formulas alone. Empty if it can."""
        if not self.operands.block:
            return ""
        flag = "--precision=fp4" if self.precision == "fp4" else "--fp8_scaling=block"
        return f"{flag} needs block-scaled matmuls, which the built-in step does not have"

    @property
    def sums_dtype(self) -> str:
        """The dtype in which gradients are accumulated."""
        return self.grad_dtype or self.master_dtype

    @property
    def update(self) -> Optimizer:
        """The description of its optimizer."""
        return OPTIMIZERS[self.optimizer]

    def trains(self, matrix: Matrix) -> bool:
        """Returns whether one of the model's own matrices gets a gradient."""
        return matrix.trained and not self.lora

    def adapters(self, matrix: Matrix) -> list[Adapter]:
        """Returns the adapters beside one of the model's matrices."""
        return adapters(matrix, self.lora, self.lora_targets) if self.lora else []

    def trained_matrices(self, matrix: Matrix) -> list[Matrix]:
        """Returns what is trained in the place of one of the model's matrices: itself, its adapters or nothing."""
        if self.trains(matrix):
            return [matrix]
        return [half for adapter in self.adapters(matrix) for half in (adapter.shrink, adapter.expand)]

    def is_narrow(self, matrix: Matrix) -> bool:
        """Returns whether one of the model's matrices is kept in a narrow `frozen_dtype`."""
        return self.frozen_dtype in FROZEN_FORMATS and not matrix.exact

    def stored_vectors(self, params: float) -> Stored:
        """Returns what is kept for so many of the model's parameters that belong to no matrix."""
        if self.lora:
            return Stored(frozen_bytes=params * self.itemsize)
        return Stored(trained=params, moments=params * self.update.moments)

    def stored_table(self, rows: int) -> Stored:
        """Returns what is kept for a table of tokens or positions."""
        width = self.model.d_model
        if not self.lora and self.update.factors(rows, width):
            return Stored(trained=rows * width, factors=rows + width)
        return self.stored_vectors(rows * width)

    def stored_matrix(self, matrix: Matrix, *, trained: bool) -> Stored:
        """Returns what is kept for one matrix of a layer or of an adapter, with its bias."""
        if not trained:
            itemsize = FROZEN_FORMATS[self.frozen_dtype].weight_itemsize if self.is_narrow(matrix) else self.itemsize
            kept = Stored(frozen_bytes=matrix.size * itemsize)
        elif self.update.factors(matrix.inputs, matrix.outputs):
            kept = Stored(trained=matrix.size, factors=matrix.inputs + matrix.outputs)
        else:
            moments = 1 if self.update.orthogonalizes else self.update.moments
            kept = Stored(trained=matrix.size, moments=moments * matrix.size)
        return kept + self.stored_vectors(matrix.outputs) if matrix.bias else kept

    @cached_property
    def stored(self) -> Stored:
        """What is kept for the whole model."""
        model = self.model
        kept = self.stored_table(model.vocab) * (1 if model.tied else 2) + self.stored_table(model.positions)
        kept += self.stored_vectors(model.vector_params + model.norm_params)
        for matrix, held, _ in model.matrices:
            if not self.trains(matrix):
                kept += self.stored_matrix(matrix, trained=False) * held
            for trained in self.trained_matrices(matrix):
                kept += self.stored_matrix(trained, trained=True) * held
        return kept

    @property
    def trained_params(self) -> int:
        """The number of parameters that the optimizer updates."""
        return self.stored.trained

    @property
    def state_bytes(self) -> int:
        """The bytes of the optimizer's state, for the whole model."""
        return (self.stored.moments + self.stored.factors) * STATE_BYTES[self.state_dtype]

    @property
    def checkpoint_bytes(self) -> int:
        """The bytes of a checkpoint: the trained weights and the optimizer's state. Frozen weights never change."""
        return self.trained_params * STATE_BYTES[self.master_dtype] + self.state_bytes

    @property
    def held_bytes(self) -> float:
        """The bytes of weights, optimizer state and gradients that the GPUs hold between them, if nothing is copied."""
        return self.checkpoint_bytes + self.trained_params * STATE_BYTES[self.sums_dtype] + self.stored.frozen_bytes

    def _matrix_flops(self, matrix: Matrix) -> int:
        """A token's forward product, its input's gradient and, if a matrix is trained, that matrix's gradient."""
        frozen = 0 if self.trains(matrix) else (4 if matrix.trained else 2) * matrix.size
        return frozen + 6 * sum(trained.size for trained in self.trained_matrices(matrix))

    @cached_property
    def flops_per_token(self) -> float:
        """The FLOPs that one token needs, forward and backward, with no recomputation."""
        model = self.model
        if not self.lora:
            return model.flops_per_token(self.seq_len)
        in_layers = sum(self._matrix_flops(matrix) * active for matrix, _, active in model.matrices)
        return in_layers + 4 * model.vocab * model.d_model + model.mixing_flops(self.seq_len) / self.seq_len

    @property
    def model_flops(self) -> float:
        """The FLOPs of a step that count towards MFU. The experts' work on tokens that find no slot does not."""
        model = self.model
        routed = model.moe_layers * model.top_k * sum(map(self._matrix_flops, model.expert))
        return self.tokens * (self.flops_per_token - routed * max(1 - self.capacity_factor, 0))


def seq_len_for(model: Model) -> int:
    """Returns the usual sequence length, or the model's limit if that is lower."""
    return min(model.positions or SEQ_LEN, SEQ_LEN)


def usual_batch(gpus: int, seq_len: int, layouts: Sequence[Layout] = ()) -> int:
    """Returns a batch in sequences of about 4M tokens, which suits the `layouts` or else any mesh of the GPUs."""
    multiple = _multiple(gpus, seq_len, layouts)
    tokens = min(USUAL_TOKENS, gpus * MOST_TOKENS_PER_GPU)
    return multiple * max(round(tokens / seq_len / multiple), 1)


def batch_of_tokens(tokens: int, gpus: int, seq_len: int, layouts: Sequence[Layout] = ()) -> int:
    """Returns the batch in sequences for one that is given in tokens.

    People say 16M for 2,048 sequences of 8,192, so a count that is not exact takes the roundest one near it.
    """
    if tokens < seq_len:
        raise InputError(f"--batch_tokens={tokens} is less than one sequence of {seq_len:,}. Did you mean --batch?")
    if tokens > MAX_BATCH * seq_len:
        raise InputError(f"--batch_tokens is past the limit of {MAX_BATCH:,} sequences. It is for one step, not a run.")
    if tokens % seq_len == 0:
        return tokens // seq_len
    exact, multiple = tokens / seq_len, _multiple(gpus, seq_len, layouts)
    least = max(math.floor((1 - ROUNDING) * exact), round(exact) - MOST_MOVED, 1)
    most = min(math.ceil((1 + ROUNDING) * exact), round(exact) + MOST_MOVED - 1)

    def roundness(batch: int) -> tuple[int, int, float]:
        power_of_two = batch & -batch
        return math.gcd(batch, multiple), power_of_two, -abs(batch - exact)

    return max(range(least, most + 1), key=roundness)


def _multiple(gpus: int, seq_len: int, layouts: Sequence[Layout]) -> int:
    """A good batch is a multiple of this many sequences."""
    return math.lcm(*(_one_round(layout, seq_len) for layout in layouts)) if layouts else _ranks(gpus, seq_len)


def _ranks(gpus: int, seq_len: int) -> int:
    """A sequence for each GPU lets every mesh run, but past a point nobody trains with so large a batch."""
    while gpus % 2 == 0 and gpus * seq_len > math.sqrt(2) * MOST_TOKENS:  # until it is as near to that as it gets
        gpus //= 2
    return gpus


def _one_round(layout: Layout, seq_len: int) -> int:
    """Each stage gets a microbatch, or as many as four to keep the bubble small."""
    sequences = layout.dp * layout.fsdp * layout.microbatch * layout.pp
    if layout.pp == 1:
        return sequences
    least = 2 if layout.schedule == "dualpipe" else 1
    return sequences * max([least, *(rounds for rounds in (2, 4) if rounds * sequences * seq_len <= MOST_TOKENS)])
