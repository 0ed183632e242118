"""What `shard` found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from meshlens.roofline.errors import InputError
from meshlens.roofline.report import Report
from meshlens.roofline.result import Result
from meshlens.sharding.search.graph import Constraint, Graph, Sharding, partition_spec


@dataclass(frozen=True)
class Attempt:
    """One sharding that was compiled. The step as the user wrote it has no `sharding`."""

    name: str
    report: Report
    sharding: Sharding | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class FoundSharding(Result):
    """The shardings of one step that were compiled, best first.

    Attributes:
        title: The function's name, or the script's command line.
        graph: The step's arrays and operations.
        attempts: The shardings with their reports.
        estimated: How many distinct shardings the estimate ranked.
        failures: Why XLA gave no report for some.
        enough: If none fits, the best attempt on the fewest GPUs that were found to do.
        notes: What a reader of the answer has to know.
        strict: Whether the command fails if the best does not fit, or has only a lower bound for a price.
        step: The user's function, as a `UsersStep`. A script has none.
    """

    title: str
    graph: Graph
    attempts: tuple[Attempt, ...]
    estimated: int
    failures: dict[str, str] = field(default_factory=dict)
    enough: Attempt | None = None
    notes: tuple[str, ...] = ()
    strict: bool = False
    step: Any = None

    @property
    def report(self) -> Report:
        """The report of the best sharding."""
        return self.attempts[0].report

    @property
    def reports(self) -> list[Report]:
        """The reports of all that were compiled, best first."""
        return [attempt.report for attempt in self.attempts]

    @property
    def baseline(self) -> Report | None:
        """The report of the step as it was written, if that was already sharded over these GPUs."""
        return next((attempt.report for attempt in self.attempts if not attempt.sharding), None)

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each axis of the best mesh, outermost first."""
        sharding = self.attempts[0].sharding
        return dict(sharding.mesh) if sharding else self.report.mesh

    @property
    def specs(self) -> dict[str, Any]:
        """The `PartitionSpec` of each array among the arguments, by its path. Empty if the step is best as it is."""
        specs = sharding.inputs if (sharding := self.attempts[0].sharding) else ()
        return {argument.path: partition_spec(spec) for argument, spec in zip(self.graph.inputs, specs, strict=False)}

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        """The `with_sharding_constraint` calls to write, each with its source line."""
        return sharding.constraints if (sharding := self.attempts[0].sharding) else ()

    @property
    def exit_status(self) -> int:
        """1 under `strict`, if the best does not fit or is priced only in part."""
        return int(self.strict and (not self.report.fits or self.report.lower_bound))

    def apply(self, mesh: Any) -> tuple[Callable[..., Any], Any]:
        """Returns the step, jitted with the best sharding and its own donation, and the shardings of its arguments.

        Args:
            mesh: A `Mesh` or an `AbstractMesh` with the axes of `self.mesh`, all Auto.

        Example:
            >>> sharded, shardings = found.apply(mesh)
            >>> state, loss = sharded(*jax.device_put(args, shardings))
        """
        if not self.step:
            raise InputError("A script's step cannot leave its process. Call meshlens.shard(step, *args) to apply it.")
        sharding = self.attempts[0].sharding
        return self.step.sharded(sharding, mesh) if sharding else self.step.as_written(self.mesh, mesh)
