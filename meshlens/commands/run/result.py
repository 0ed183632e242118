"""The result of `run`: a script's step, and the other programs that it compiled."""

from dataclasses import dataclass, field

from meshlens.roofline.report import Report
from meshlens.roofline.result import Result
from meshlens.sharding.capture.records import Ending, Held, Step


@dataclass(frozen=True)
class PricedProgram:
    """A function that a script compiled, with its report or with one line that says why it has none."""

    function: str
    calls: int  # until the step first repeated
    report: Report | None = None
    failure: str | None = None
    in_step: bool = False


@dataclass(frozen=True)
class StepProgram:
    """One of the programs that a step runs. All eager operations together count as one."""

    function: str
    calls_per_step: int
    step_time_s: float  # of one call


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One run of a script."""

    values: dict[str, str]  # of the names that were varied
    report: Report  # of the whole step
    # First the whole step, under the name of its costliest program with a backward pass. Then each other program.
    programs: tuple[PricedProgram, ...]
    step_programs: tuple[StepProgram, ...]  # costliest first
    peak: tuple[Held, ...]  # what a device holds at the step's peak, largest first
    step: Step
    ending: Ending
    unpriced: int = 0  # small programs past the limit of those that are compiled
    scattered: bool = False  # a mesh lists its devices in an order that could not be priced


@dataclass(frozen=True, repr=False)
class ScriptRun(Result):
    """A script on a cluster. It has one variant, or one for each combination of the values varied, best first."""

    command: str
    devices: int
    variants: tuple[Variant, ...]
    failures: dict[str, str] = field(default_factory=dict)  # why a combination has no report
    processes: int = 1
    strict: bool = False

    @property
    def report(self) -> Report:
        """The report of the whole step, in the best variant."""
        return self.variants[0].report

    @property
    def exit_status(self) -> int:
        """1 if the script failed after its step, or under `strict` if that does not fit or is priced only in part."""
        doubtful = not self.report.fits or self.report.lower_bound
        return int(self.variants[0].ending.kind == "failed" or (self.strict and doubtful))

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
