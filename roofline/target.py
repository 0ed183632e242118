"""The target: the cluster, the software and the assumptions under which a step is priced."""

from dataclasses import dataclass
from pathlib import Path

from .findings.checks import with_findings
from .hardware.cluster import Cluster, load_cluster
from .hardware.stack import Stack, load_stack
from .ledger import Ledger
from .pricing.step import Price
from .report import Report
from .workload.job import Job
from .workload.layout import Layout


@dataclass(frozen=True)
class Target:
    """What a step is priced on. Every command prices through one, so a ledger has the same price in all of them.

    Attributes:
        cluster: The chips and their networks.
        stack: The training software.
        ideal: Whether to take the scaling book's assumptions: peak rates, no latency and full overlap.
        memory_margin: The share of a GPU's memory that has to stay free.
    """

    cluster: Cluster
    stack: Stack
    ideal: bool = False
    memory_margin: float = 0.0

    @classmethod
    def of(
        cls, cluster: str | Path | Cluster, stack: str | Stack = "jax", ideal: bool = False, memory_margin: float = 0.0
    ) -> "Target":
        """Returns the target for a user's own program, which counts JAX's devices. A TPU v7x chip is two of them."""
        return cls(load_cluster(cluster).by_device(), load_stack(stack), ideal, memory_margin)

    def price(self, ledger: Ledger) -> Price:
        """Prices the ledger of one layout, or of a grid of them."""
        return Price(ledger, self.cluster, self.stack, self.ideal)

    def capacity_bytes(self, price: Price) -> float:
        """Returns the most memory that a step may take on one GPU, less the margin."""
        return price.capacity_bytes - self.memory_margin * self.cluster.gpu.memory_bytes

    def report(
        self, ledger: Ledger, job: Job | None = None, layout: Layout | None = None, *, findings: bool = True
    ) -> Report:
        """Prices one step.

        Args:
            ledger: What one GPU does in the step.
            job: What the built-in step trains. A user's own program has none.
            layout: How the built-in step is sharded.
            findings: Whether to look for waste, which takes about as long as the pricing.
        """
        report = Report(self.price(ledger), job, layout, memory_margin=self.memory_margin)
        return with_findings(report) if findings else report
