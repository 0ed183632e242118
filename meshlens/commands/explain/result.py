"""One layout, or one HLO file, in full."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from meshlens.candidates import Candidate
from meshlens.roofline.report import Report
from meshlens.roofline.result import Result

if TYPE_CHECKING:
    from meshlens.sharding.compiler.xla_cost import XlaEstimate


@dataclass(frozen=True, repr=False)
class Explanation(Result):
    """What `meshlens.explain` returns. Its figures are those of `report`."""

    report: Report
    candidate: Candidate | None = None  # of the built-in step
    file: str | None = None  # or else the dump that was read
    searched: int = 1  # layouts that were priced, to fill in the settings
    xla_cost: "tuple[XlaEstimate, ...]" = ()
    top: int | None = None  # rows of collectives and of kernels to list

    @property
    def reports(self) -> list[Report]:
        """The one report, in a list as a sweep has them."""
        return [self.report]
