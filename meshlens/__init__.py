"""A JAX sharding and roofline explorer: which mesh, will it fit, what bounds it, how long and how much.

Each call takes the flags of its command as keywords, and returns a result that prints as the command does.

    >>> import meshlens
    >>> result = meshlens.sweep(model="llama3-70b", gpus=1024, compile=0)
    >>> result.recommended.report.fits
    True

Importing this package loads neither NumPy nor JAX. Each name loads what it needs when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshlens.commands.analyze import analyze as analyze
    from meshlens.commands.analyze import analyze_file as analyze_file
    from meshlens.commands.analyze import sweep_program as sweep_program
    from meshlens.commands.book import book as book
    from meshlens.commands.calibrate import calibrate as calibrate
    from meshlens.commands.diff import diff as diff
    from meshlens.commands.explain import explain as explain
    from meshlens.commands.plan import plan as plan
    from meshlens.commands.run import run as run
    from meshlens.commands.serve import serve as serve
    from meshlens.commands.sweep import sweep as sweep
    from meshlens.commands.validate import validate as validate
    from meshlens.roofline.errors import InputError as InputError
    from meshlens.roofline.hardware.cluster import Cluster as Cluster
    from meshlens.roofline.hardware.cluster import load_cluster as load_cluster
    from meshlens.roofline.report import Report as Report
    from meshlens.roofline.workload.layout import Layout as Layout
    from meshlens.roofline.workload.models import Model as Model
    from meshlens.roofline.workload.models import load_model as load_model
    from meshlens.sharding.compiler.flash import fused_attention as fused_attention

_CALLS = ("sweep", "explain", "run", "plan", "serve", "book", "validate", "diff", "calibrate")
_HOMES = {name: f"commands.{name}" for name in _CALLS} | {
    "analyze": "commands.analyze",
    "analyze_file": "commands.analyze",
    "sweep_program": "commands.analyze",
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
