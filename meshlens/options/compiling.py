"""The options that steer the compiler, and that declare kernel costs and loop counts which the HLO does not show."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from .declaration import Options, choice, number, option, parse_count_or_all, switch

COMPILING = "Compiling"


def compile_option(about: str) -> Any:
    """Declares the option that says how many layouts to compile."""
    return option("N|0|all", about, partial(parse_count_or_all, zero=True), section=COMPILING)


def auto_compiler_option() -> Any:
    """Declares the choice of compiler for a user's own program."""
    return choice(
        ("auto", "host", "cuda"),
        "XLA's GPU compiler (cuda) or its partitioner (host). auto takes cuda where it can",
        default="auto",
        section=COMPILING,
    )


def no_cache_option(section: str = COMPILING) -> Any:
    """Declares the switch that keeps compiled results off the disk."""
    return switch("Neither read nor write compiled results on disk", section=section)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CompileOptions(Options):
    """Which compiler runs, where, and for how long."""

    compile: int | None = compile_option("How many of the best to compile")
    compiler: str = choice(
        ("host", "cuda"),
        "XLA's partitioner, or its GPU compiler from meshlens[cuda]",
        default="host",
        section=COMPILING,
    )
    compile_timeout: float = number(
        "Seconds for one layout, after which it keeps its formula", default="600", section=COMPILING
    )
    scheduler: str | None = option("ADDRESS", "Compile on a Dask cluster, with meshlens[dask]", section=COMPILING)
    no_cache: bool = no_cache_option()

    def compile_count(self, stack: str) -> int | None:
        """Returns how many layouts to compile, or None to leave that to the call.

        The compiler sees a JAX program, which says little about another stack.
        """
        unasked = self.compile is None and "compiler" not in self.given
        return 0 if unasked and stack != "jax" else self.compile

    def task_settings(self) -> dict[str, Any]:
        """Returns these as the keywords of `compile_jobs`. Without the disk, results are kept for the one call."""
        cache: Any = {} if self.no_cache else True
        return {
            "compiler": self.compiler,
            "cache": cache,
            "scheduler": self.scheduler,
            "timeout_s": self.compile_timeout,
        }


DECLARED = "What the program does not say"


@dataclass(frozen=True, kw_only=True)
class DeclaredOptions(Options):
    """Costs and counts, each by a name that a report lists as not counted."""

    kernel_cost: tuple[Any, ...] = option(
        "NAME:flops=X,bytes=X",
        "The cost of one call of a kernel on one GPU. Repeatable",
        section=DECLARED,
        repeats=True,
        takes=dict,
        alias="kernel_costs",
    )
    loop_count: tuple[Any, ...] = option(
        "FILE:LINE=N",
        "How often a loop that ends on data runs. Repeatable",
        section=DECLARED,
        repeats=True,
        takes=dict,
        alias="loop_counts",
    )

    def declared(self) -> dict[str, Any]:
        """Returns these as the keywords of `analyze`. Python callers may have given a mapping in place of text."""
        given = {"kernel_costs": self.kernel_cost, "loop_counts": self.loop_count}
        return {name: values[0] if len(values) == 1 else values for name, values in given.items()}
