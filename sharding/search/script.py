"""What runs in a script's process for `meshlens shard`. The caller names these functions without importing JAX."""

from typing import Any

from ..compiler.program import Program
from .graph import Graph, Sharding

_STEP: list[Any] = []  # the process stays up, to lower each sharding that is tried


def inspect_step(parameters: dict[str, Any]) -> tuple[str, Graph]:
    """Returns the name and the graph of the script's step, given the parameters of its `jit`, and keeps the step."""
    from .steps import TracedStep

    jaxpr, name = parameters["jaxpr"], parameters["name"]
    names = jaxpr.jaxpr.debug_info.arg_names or [""] * len(jaxpr.in_avals)
    paths = [path or f"args[{place}]" for place, path in enumerate(names)]
    _STEP[:] = [TracedStep(jaxpr, name, paths, parameters["donated_invars"], dict(parameters["compiler_options_kvs"]))]
    return name, _STEP[0].graph


def lower_step(recorder: object, sharding: Sharding) -> Program:
    """Lowers the step that was kept."""
    return _STEP[0].lower(sharding)
