"""The result of `run`: a script's step, and the other programs that it compiled."""

from dataclasses import dataclass, field

from meshlens.roofline.report import Report
from meshlens.roofline.result import Result
from meshlens.sharding.capture.records import Ending


@dataclass(frozen=True)
class PricedProgram:
    """A function that a script compiled, with its report or with one line that says why it has none."""

    function: str
    calls: int  # before the script was stopped
    report: Report | None = None
    failure: str | None = None
    compiles: int = 1
    scattered: bool = False  # its mesh lists the devices in an order that no order of its axes gives
    learns: bool = False  # it has a backward pass
    updates: bool = False  # it changes matrices that it takes with no matmul, as an optimizer does


@dataclass(frozen=True)
class Variant:
    """One run of a script: its step's report, and the other programs that it compiled."""

    values: dict[str, str]  # of the names that were varied
    report: Report
    programs: tuple[PricedProgram, ...]  # the step first
    ending: Ending
    unpriced: int = 0  # small programs past the limit of those that are compiled


@dataclass(frozen=True, repr=False)
class ScriptRun(Result):
    """A script on a cluster. It has one variant, or one for each combination of the values varied, best first."""

    command: str
    devices: int
    variants: tuple[Variant, ...]
    failures: dict[str, str] = field(default_factory=dict)  # why a combination has no report

    @property
    def report(self) -> Report:
        """The report of the step, in the best variant."""
        return self.variants[0].report

    @property
    def exit_status(self) -> int:
        """1 if the script failed, although its step was found."""
        return int(self.variants[0].ending.kind == "failed")

    @property
    def varied(self) -> bool:
        """Whether the script ran over values of its own flags."""
        return bool(self.variants[0].values)

    @property
    def reports(self) -> list[Report]:
        """Each variant's step if the script was varied, and otherwise the step and then the other programs."""
        if self.varied:
            return [variant.report for variant in self.variants]
        return [program.report for program in self.variants[0].programs if program.report]
