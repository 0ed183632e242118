"""FLOPs and shapes of matrix products: dots, ragged dots and convolutions, plain or as library calls."""

import math
import re
from typing import Literal, NamedTuple

import numpy as np

from meshlens.roofline.ledger import EXACT_F32

from .graph import Op, Value
from .module import Instruction
from .syntax import Shape, integers, setting

_MAX_WINDOW = 2**22


class Arithmetic(NamedTuple):
    """What one run of a kernel computes. The fields mean what those of the ledger's `Kernel` do."""

    kind: Literal["matmul", "attention", "other"]
    flops: float
    dtype: str
    shape: tuple[int, int, int, int] | None = None
    grouped: bool = False
    useful: float = 1.0


def dot(op: Op) -> Arithmetic:
    """Returns the arithmetic of a `dot`, `scaled-dot` or `ragged-dot` instruction."""
    numbers = op.instruction.integers
    lhs, rhs = op.inputs[0].shape, op.inputs[1].shape
    contracting, group_dims = numbers("lhs_contracting_dims"), numbers("rhs_group_dims")
    batch, m, n, k = _product_shape(lhs, rhs, numbers("lhs_batch_dims"), contracting)
    n //= _extent(rhs, group_dims)
    flops = 2 * batch * m * n * k
    if op.opcode == "ragged-dot":  # the groups share out the rows, or the contraction: each is a matmul of its own
        groups = max(op.inputs[2].shape.dims[-1], 1)
        if numbers("lhs_ragged_dims")[0] in contracting:
            batch, k = batch * groups, -(-k // groups)
        elif group_dims:
            batch, m = batch * groups, -(-m // groups)
    return _matmul(op, flops, (batch, m, n, k))._replace(grouped=op.opcode == "ragged-dot")


def gemm(op: Op) -> Arithmetic:
    """Returns the arithmetic of a call to cuBLAS or cuBLASLt."""
    config = op.instruction.attributes.get("backend_config", "")
    lhs, rhs = op.inputs[0].shape, op.inputs[1].shape
    contracting = setting(config, "lhs_contracting_dimensions")
    shape = _product_shape(
        lhs,
        rhs,
        integers(setting(config, "lhs_batch_dimensions") or ""),
        (len(lhs.dims) - 1,) if contracting is None else integers(contracting),
    )
    return _matmul(op, 2 * math.prod(shape), shape)


def _extent(shape: Shape, dims: tuple[int, ...]) -> int:
    return max(math.prod(shape.dims[dim] for dim in dims), 1)


def _product_shape(lhs: Shape, rhs: Shape, batch: tuple[int, ...], inner: tuple[int, ...]) -> tuple[int, int, int, int]:
    b, k = _extent(lhs, batch), _extent(lhs, inner)
    return b, lhs.size // (b * k), rhs.size // (b * k), k


def _matmul(op: Op, flops: float, shape: tuple[int, int, int, int]) -> Arithmetic:
    """Its type is the wider operand's, since tensor cores take two of a kind."""
    operands = [value.shape for value in op.inputs[:2]]
    dtype = max(operands, key=lambda operand: operand.bytes / max(operand.size, 1)).dtype
    precision = "".join(op.instruction.attributes.get(key, "") for key in ("operand_precision", "backend_config"))
    if dtype == "f32" and "highest" in precision.lower():
        dtype = EXACT_F32
    useful = 1 / max((groups for _, groups in masked_copies(op)), default=1)
    return Arithmetic("matmul", flops * (4 if dtype in ("c64", "c128") else 1), dtype, shape, useful=useful)


def masked_copies(product: Op) -> list[tuple[Value, int]]:
    """Returns the operands that XLA expanded for a ragged dot, before any transpose, each with its number of groups."""
    if product.opcode == "ragged-dot" or not product.scope.rpartition("/")[2].startswith("ragged_dot"):
        return []
    found = []
    for value in map(_before_rearranging, product.inputs[:2]):
        if value.producer and value.producer.opcode == "select":
            choices = (_before_rearranging(choice).producer for choice in value.producer.inputs[1:])
            rows = max((op.inputs[0].shape.size for op in choices if op and op.opcode == "broadcast"), default=0)
            found += [(value, value.shape.size // rows)] if rows > 1 else []
    return found


def _before_rearranging(value: Value) -> Value:
    while value.producer and value.producer.opcode in ("bitcast", "reshape", "transpose", "copy", "convert"):
        value = value.producer.inputs[0]
    return value


def convolution(op: Op) -> Arithmetic:
    """Returns the arithmetic of a convolution, plain or as a call to cuDNN.

    Only products with real input count, not those with padding or with the holes of a dilation.
    """
    image, kernel, result = op.inputs[0].shape, op.inputs[1].shape, op.outputs[0].shape
    # cuDNN's gradients keep the forward pass's window and labels.
    if op.instruction.target.endswith("BackwardInput"):
        image, result = result, image
    elif op.instruction.target.endswith("BackwardFilter"):
        kernel, result = result, kernel
    labels = re.split(r"_|->", op.instruction.attributes["dim_labels"])
    sizes = [
        dict(zip(names, shape.dims, strict=False)) for names, shape in zip(labels, (image, kernel, result), strict=True)
    ]
    spatial = sorted(label for label in labels[0] if label.isdigit())
    window = _window(op.instruction, len(spatial))
    taps = math.prod(_taps(*(size[label] for size in sizes), *window[axis]) for axis, label in enumerate(spatial))
    positions = max(math.prod(sizes[2][label] for label in spatial), 1)
    groups = max(
        math.prod(op.instruction.integers("feature_group_count") + op.instruction.integers("batch_group_count")), 1
    )
    flops = 2 * sizes[2]["b"] * sizes[2]["f"] * sizes[1]["i"] * taps
    shape = (groups, sizes[2]["b"] * positions, max(sizes[2]["f"] // groups, 1), -(-sizes[1]["i"] * taps // positions))
    if math.prod(sizes[1][label] for label in spatial) > positions:
        # The weights' gradient, with the image as its window. cuDNN tiles it as it does the forward convolution.
        shape = (groups, shape[3], shape[2], shape[1])
    return _matmul(op, flops, shape)


def _window(instruction: Instruction, rank: int) -> list[tuple[int, ...]]:
    """For each spatial axis: the stride, the padding before it, and the dilations of the input and of the kernel."""
    fields = dict(re.findall(r"(\w+)=([\dx_-]+)", instruction.attributes.get("window", "")))
    defaults = {"stride": 1, "pad": 0, "lhs_dilate": 1, "rhs_dilate": 1}
    return [
        tuple(
            int(fields[key].split("x")[axis].split("_")[0]) if key in fields else one for key, one in defaults.items()
        )
        for axis in range(rank)
    ]


def _taps(inputs: int, window: int, outputs: int, stride: int, pad: int, spacing: int, dilation: int) -> int:
    """How many (output, window position) pairs along one axis fall on an element of the input."""
    if window > _MAX_WINDOW or min(stride, spacing, dilation) < 1:
        raise ValueError("a convolution's window is out of range")
    shift = np.arange(window) * dilation - pad  # output o reads position o × stride + shift
    first = np.maximum(-(shift // stride), 0)
    last = np.minimum(((inputs - 1) * spacing - shift) // stride, outputs - 1)
    # That position must also be a multiple of `spacing`, which holds for one residue of o in every `period`.
    common = math.gcd(stride, spacing)
    period = spacing // common
    residue = -shift // common * pow(stride // common, -1, period) % period
    hits = (last - residue) // period - (first - 1 - residue) // period
    return int(np.maximum(hits, 0)[shift % common == 0].sum())
