"""Moved."""

from ..compiler.flash import fused_attention

__all__ = ["fused_attention"]
