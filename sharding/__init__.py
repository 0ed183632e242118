"""The JAX side: the built-in training step, compiling without GPUs, and reading HLO.

`analyze`, `analyze_file` and `sweep` take a program of your own to a report. JAX loads only when something is traced.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sharding.analysis import analyze, analyze_file, sweep

__all__ = ["analyze", "analyze_file", "sweep"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("sharding.analysis"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
