"""The options that steer the compiler, and that declare kernel costs and loop counts which the HLO does not show."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from meshlens.candidates import Candidate
from meshlens.render.progress import progress
from meshlens.render.words import counted

from .declaration import Options, choice, number, option, parse_count_or_all, switch

COMPILING = "Compiling"
RETRIES = 2  # with leaner settings, when a compiled layout needs more memory than there is


def compile_option(about: str) -> Any:
    """Declares the option that says how many layouts to compile."""
    return option("N|0|all", about, partial(parse_count_or_all, zero=True), section=COMPILING)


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
    no_cache: bool = switch("Neither read nor write compiled results on disk", section=COMPILING)

    def compile_count(self, stack: str) -> int | None:
        """Returns how many layouts to compile, or None to leave that to the call.

        The compiler sees a JAX program, which says little about another stack.
        """
        unasked = self.compile is None and "compiler" not in self.given
        return 0 if unasked and stack != "jax" else self.compile

    def confirm(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Compiles the candidates of one problem. The formulas choose settings that just fit, so some need leaner."""
        cache: Any = {} if self.no_cache else True  # leaner settings may only offload, which needs no second compile
        done = self._compiled(candidates, "Compiling", cache)
        for _ in range(RETRIES):
            leaner = {index: other for index, each in enumerate(done) if (other := each.leaner())}
            again = self._compiled(list(leaner.values()), "Compiling leaner settings for", cache)
            for index, each in zip(leaner, again, strict=True):
                done[index] = each if each.ledger else done[index]
        return done

    def _compiled(self, candidates: Sequence[Candidate], doing: str, cache: Any) -> list[Candidate]:
        if not candidates:
            return []
        from meshlens.sharding.compiler.batch import compile_layouts

        problem, results, total = candidates[0].problem, {}, len(candidates)
        compiles = compile_layouts(
            problem.job,
            [each.layout for each in candidates],
            compiler=self.compiler,
            cluster=problem.cluster,
            cache=cache,
            scheduler=self.scheduler,
            timeout_s=self.compile_timeout,
        )
        with contextlib.closing(compiles), progress(f"{doing} {counted(total, 'layout')}", total) as finished:
            for result in compiles:
                results[result.layout] = result
                outcome = " (cached)" if result.cached else " (failed)" if result.failure else ""
                finished(result.layout.mesh_text() + outcome)
        return [
            replace(each, ledger=results[each.layout].ledger, compile_error=results[each.layout].failure)
            for each in candidates
        ]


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
        return {name: each[0] if len(each) == 1 else each for name, each in given.items()}
