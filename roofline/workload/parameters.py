"""What training keeps for each parameter: optimizer state, LoRA adapters and frozen weights."""

from dataclasses import dataclass
from typing import NamedTuple

from ..errors import unknown
from ..units import Amount
from .models.layers import Matrix

NEWTON_SCHULZ_STEPS = 5
LORA_TARGETS = ("q", "k", "v", "out", "gate", "up", "down")


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """An optimizer, as far as its cost goes.

    Attributes:
        title: Its name in reports.
        moments: The values of state that it keeps for each parameter.
        flops: The FLOPs of its elementwise update, for each parameter.
        factors_from: If above 0, a matrix with at least so many rows and columns keeps one value for each row and
            each column, and no moments.
        orthogonalizes: Whether the layers' matrices keep one moment, which is orthogonalized before it is applied.
    """

    title: str
    moments: int
    flops: int
    factors_from: int = 0
    orthogonalizes: bool = False

    def factors(self, rows: int, columns: int) -> bool:
        """Returns whether a matrix of this shape keeps factored state."""
        return 0 < self.factors_from <= min(rows, columns)


OPTIMIZERS = {
    "adamw": Optimizer(title="AdamW", moments=2, flops=18),
    "adafactor": Optimizer(title="Adafactor", moments=1, flops=14, factors_from=128),  # Optax's threshold
    "lion": Optimizer(title="Lion", moments=1, flops=14),
    "sgd": Optimizer(title="SGD", moments=1, flops=10),  # with momentum
    "muon": Optimizer(title="Muon", moments=2, flops=12, orthogonalizes=True),  # AdamW on tables and vectors
}


class Adapter(NamedTuple):
    """Two thin matrices, whose product is added to one segment of a frozen matrix (LoRA, arXiv:2106.09685)."""

    segment: int
    shrink: Matrix  # from the inputs to the rank
    expand: Matrix  # from the rank to the segment's outputs


def adapters(matrix: Matrix, rank: int, targets: tuple[str, ...]) -> list[Adapter]:
    """Returns an adapter for each segment of `matrix` that one of `targets` names, or none if `rank` is 0.

    Tensor parallelism divides the half that touches the matrix's divided side, and every GPU applies the other half.
    So adapters add no traffic of activations.
    """
    whole = "repeated" if matrix.divided else matrix.split
    shrink_split, expand_split = (side if matrix.split == side else whole for side in ("inputs", "outputs"))
    found = []
    for index, segment in enumerate(matrix.segments):
        if rank and any(name in targets for name in segment.targets.split("+")):
            name = f"{matrix.name} adapter"
            shrink = Matrix(f"{name} in", matrix.inputs, rank, shrink_split, "elementwise", exact=True)
            expand = Matrix(f"{name} out", rank, segment.width, expand_split, matrix.kept_as, exact=True)
            found.append(Adapter(index, shrink, expand))
    return found


def parse_targets(text: str) -> tuple[str, ...]:
    """Returns the projections that `all`, or a list such as `q+v`, names. PEFT's names, such as `o_proj`, work too."""
    names = [name.strip().removesuffix("_proj") for name in text.lower().replace(",", "+").split("+")]
    names = ["out" if name == "o" else name for name in names]
    for name in names:
        if name not in ("all", *LORA_TARGETS):
            raise unknown("LoRA target", name, ("all", *LORA_TARGETS))
    return tuple(target for target in LORA_TARGETS if target in names or "all" in names)


@dataclass(frozen=True, slots=True)
class Stored:
    """Some parameters and their optimizer state. These add up, and scale with a number of layers or experts.

    Attributes:
        trained: The number of parameters that have a master copy and a gradient.
        frozen_bytes: The bytes of the others.
        moments: The values of optimizer state that are sharded as their parameters are.
        factors: The values of factored optimizer state, which every GPU that has a part of the matrix holds whole.
    """

    trained: Amount = 0
    frozen_bytes: Amount = 0
    moments: Amount = 0
    factors: Amount = 0

    def __add__(self, other: "Stored") -> "Stored":
        return Stored(
            self.trained + other.trained,
            self.frozen_bytes + other.frozen_bytes,
            self.moments + other.moments,
            self.factors + other.factors,
        )

    def __mul__(self, copies: Amount) -> "Stored":
        amounts = self.trained, self.frozen_bytes, self.moments, self.factors
        return Stored(*(_scaled(amount, copies) for amount in amounts))

    def split(self, gpus: Amount) -> "Stored":
        """Returns what one of so many GPUs holds, when they divide the parameters."""
        amounts = self.trained, self.frozen_bytes, self.moments
        return Stored(*(_scaled(amount, 1 / gpus) for amount in amounts), self.factors)  # type: ignore[call-arg]


def _scaled(amount: Amount, factor: Amount) -> Amount:
    """Returns `amount * factor`. A scalar 0 stays a scalar, so that it is not broadcast over a grid of layouts."""
    return 0 if isinstance(amount, int) and not amount else amount * factor
