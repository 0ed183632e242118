"""The JAX side: the built-in training step, compiling without GPUs, and reading HLO.

`analyze`, `analyze_file` and `sweep` take a program of your own to a report, and `fused_attention` stands in for
cuDNN's in it. JAX loads only when something is traced.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sharding.analysis import analyze, analyze_file, sweep
    from sharding.model.fused import fused_attention

__all__ = ["analyze", "analyze_file", "fused_attention", "sweep"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        module = "sharding.model.fused" if name == "fused_attention" else "sharding.analysis"
        return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
