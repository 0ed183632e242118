"""The number formats in which weights, activations and the KV cache are stored and multiplied."""

from typing import NamedTuple


class NumberFormat(NamedTuple):
    """A number format, with the scales that a quantized tensor keeps beside its codes.

    Attributes:
        dtype: XLA's name for one code.
        bits: The bits of one code.
        block: The codes that share a scale. With 0 there is one for each tensor or row, too few to count.
        scale_bytes: The bytes of a block's scale.
    """

    dtype: str
    bits: int
    block: int = 0
    scale_bytes: int = 0

    @property
    def itemsize(self) -> float:
        """The bytes of one code."""
        return self.bits / 8

    @property
    def block_bytes(self) -> int:
        """The bytes of one block of codes, with its scale."""
        return self.block * self.bits // 8 + self.scale_bytes

    @property
    def weight_itemsize(self) -> float:
        """The bytes of one value, with its share of a scale."""
        return self.block_bytes / self.block if self.block else self.itemsize


# The 4-bit formats are scaled as MXFP4 is, by a power of two for each 32 codes.
FORMATS = {
    "fp32": NumberFormat("f32", 32),
    "bf16": NumberFormat("bf16", 16),
    "fp16": NumberFormat("f16", 16),
    "fp8": NumberFormat("f8e4m3fn", 8),
    "int8": NumberFormat("s8", 8),
    "fp4": NumberFormat("f4e2m1fn", 4, block=32, scale_bytes=1),
    "int4": NumberFormat("s4", 4, block=32, scale_bytes=1),
}
MXFP8 = FORMATS["fp8"]._replace(block=32, scale_bytes=1)
NVFP4 = FORMATS["fp4"]._replace(block=16)

# Of frozen weights under LoRA. Their scales are bf16, and nf4's codes index a table of 16 values.
FROZEN_FORMATS = {
    "fp8": FORMATS["fp8"]._replace(block=128, scale_bytes=2),
    "int8": FORMATS["int8"]._replace(block=128, scale_bytes=2),
    "nf4": NumberFormat("u4", 4, block=64, scale_bytes=2),
}


def is_quantized(dtype: str) -> bool:
    """Returns whether operands of this XLA dtype take one byte or less."""
    return dtype.startswith(("f8", "f4")) or dtype in ("s8", "u8", "s4", "u4")
