"""A JAX sharding and roofline explorer: which mesh, will it fit, what bounds it, how long and how much.

Each call takes the flags of its command as keywords, and returns a result that prints as the command does.

    >>> import meshlens
    >>> result = meshlens.sweep(model="llama3-70b", gpus=1024, compile=0)
    >>> result.recommended.report.fits
    True

Importing this package loads neither NumPy nor JAX. Each name loads what it needs when it is first used.
Editors and type checkers read `__init__.pyi`.
"""

import importlib
from typing import Any

_CALLS = ("sweep", "explain", "run", "shard", "plan", "serve", "book", "validate", "diff", "calibrate")
_HOMES = {name: f"commands.{name}" for name in _CALLS} | {
    "analyze": "commands.analyze",
    "analyze_file": "commands.analyze",
    "sweep_program": "commands.programs",
    "fused_attention": "sharding.compiler.flash",
    "InputError": "roofline.errors",
    "Report": "roofline.report",
    "Layout": "roofline.workload.layout",
    "Model": "roofline.workload.models",
    "load_model": "roofline.workload.models",
    "Cluster": "roofline.hardware.cluster",
    "load_cluster": "roofline.hardware.cluster",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
