"""From the ledger of a user's program to its report."""

from dataclasses import dataclass
from pathlib import Path

from .findings.checks import with_findings
from .hardware.cluster import Cluster, load_cluster
from .hardware.stack import Stack, load_stack
from .ledger import Ledger
from .report import Report, build_report


@dataclass(frozen=True)
class Target:
    """What a program is priced on. A function, a dump and a script all come here, so one program has one price."""

    cluster: Cluster
    stack: Stack
    ideal: bool = False
    memory_margin: float = 0.0

    @classmethod
    def of(cls, cluster: str | Path | Cluster, stack: str, ideal: bool, memory_margin: float = 0.0) -> "Target":
        """Loads the cluster and the stack, so that a wrong name is refused before anything is compiled."""
        return cls(load_cluster(cluster).by_device(), load_stack(stack), ideal, memory_margin)

    @property
    def nvidia(self) -> bool:
        """Whether XLA's GPU pipeline for NVIDIA would compile the program, which rewrites it as no other does."""
        return bool(self.cluster.gpu.compute_capability)

    def report(self, ledger: Ledger) -> Report:
        """Returns the ledger's report, with its findings."""
        priced = build_report(
            ledger, self.cluster, stack=self.stack, ideal=self.ideal, memory_margin=self.memory_margin
        )
        return with_findings(priced)
