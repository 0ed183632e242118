"""Compiling JAX programs for GPU clusters on a machine with no GPU. Importing this does not import JAX."""

from collections.abc import Callable, Sequence
from typing import Any

from sharding.compiler.program import COMPILERS, Compiled, CompileError, check_compiler
from sharding.compiler.workers import POOL

__all__ = ["COMPILERS", "CompileError", "Compiled", "compile_step"]


def compile_step(
    fn: Callable[..., Any],
    args: Sequence[Any],
    *,
    compiler: str = "host",
    gpu: Any = None,
    timeout_s: float | None = None,
) -> Compiled:
    """Lowers `fn(*args)` here and compiles it in a worker."""
    from sharding.compiler.host import partition
    from sharding.compiler.lowering import lower

    check_compiler(compiler)
    with POOL.borrow() as worker:
        return worker.call(partition, lower(fn, args), timeout_s=timeout_s)
