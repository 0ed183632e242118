"""Fits a stack's constants to the user's own steps: rows of a table, profiles, or one measurement from flags."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from meshlens.commands.validate.runs import MeasuredRun
from meshlens.render.words import counted
from meshlens.roofline.errors import InputError
from meshlens.roofline.fitting import PriceBatch, Prior, solve
from meshlens.roofline.hardware.stack import Stack, load_stack
from meshlens.roofline.hardware.stack_file import Evidence, stack_description
from meshlens.roofline.pricing.calibrated import ADJUSTMENTS, adjusted, reference
from meshlens.roofline.pricing.step import Price
from meshlens.roofline.report import Report
from meshlens.roofline.result import Result
from meshlens.roofline.units import Amount, show_bytes, show_seconds

if TYPE_CHECKING:
    from meshlens.commands.explain.profile import MeasuredReport

# The error, as a logarithm, that is put down to the job and not to the software. Between two jobs of one family it is
# several percent. A single step has nothing to disagree with, so it is matched.
NOISE_OF_SEVERAL, NOISE_OF_ONE = 0.05, 0.01
NOISE_OF_KERNELS = 0.005  # of a profile's time in one kind of kernel, as a share of its step
USUAL_BIAS = 0.3  # a common error of this logarithm is no longer held back by the priors
MOST_FASTER = 0.2  # but it counts as at most this where the steps beat their predictions
SLOWEST = 20  # times the prediction: beyond this a measurement is a mistake, such as milliseconds for seconds
MEMORY_LIMITS = (0.3, 3)  # the same for a peak of memory
MAX_REFERENCES = 200
ROUNDS = 8


@dataclass(frozen=True)
class MeasuredStep:
    """One measurement, with the way to predict it.

    Attributes:
        predict: Returns its report on a stack, choosing again whatever settings its source leaves open.
        profile: Its kernels' measured times, if it comes from a profile.
    """

    name: str
    stack: Stack  # that its source names
    predict: Callable[[Stack], Report]
    step_time_s: float | None
    peak_memory_bytes: float | None = None
    oom: bool = False
    profile: "MeasuredReport | None" = None

    @classmethod
    def of_run(cls, run: MeasuredRun) -> "MeasuredStep":
        """Returns the step of one row of a table."""

        def predict(stack: Stack) -> Report:
            return replace(run.setup, stack=stack).report()

        return cls(run.id, run.setup.stack, predict, run.step_time_s, run.peak_memory_bytes, run.oom)

    @classmethod
    def of_report(cls, name: str, report: Report, step_time_s: float | None, **measured: Any) -> "MeasuredStep":
        """Returns a step whose ledger is settled."""

        def predict(stack: Stack) -> Report:
            return Report(replace(report.price, stack=stack), report.job, report.layout)

        return cls(name, report.price.stack, predict, step_time_s, **measured)


class FittedStep(NamedTuple):
    """A measurement beside its predictions, before the fit and after it."""

    name: str
    gpu: str
    gpus: int
    layout: str
    step_time_s: float | None
    base_step_time_s: float
    fitted_step_time_s: float
    peak_memory_bytes: float | None
    base_memory_bytes: int
    fitted_memory_bytes: int
    oom: bool
    fits: bool


@dataclass(frozen=True, repr=False)
class StackCalibration(Result):
    """What `meshlens.calibrate` returns for measured steps.

    Attributes:
        stack: The fitted stack. Any call takes it as `stack`, as it takes the path `output`.
        base: The stack that the fit started from.
        factors: What each of the fitted constants was multiplied by, with `memory` among them.
    """

    stack: Stack
    base: Stack
    factors: dict[str, float]
    steps: tuple[FittedStep, ...]
    output: Path
    notes: tuple[str, ...] = ()

    @property
    def file(self) -> dict[str, Any]:
        """The contents of the stack file."""
        source = f"meshlens calibrate, from {counted(len(self.steps), 'measured step')}"
        return stack_description(self.stack, load_stack(self.stack.shipped), source)

    def mean_error(self, *, fitted: bool) -> float | None:
        """Returns the mean error of the step times, as a share, after the fit or before it."""
        timed = [
            (step.fitted_step_time_s if fitted else step.base_step_time_s, step.step_time_s) for step in self.steps
        ]
        errors = [abs(predicted_s / measured_s - 1) for predicted_s, measured_s in timed if measured_s]
        return sum(errors) / len(errors) if errors else None


def calibrate_stack(steps: Sequence[MeasuredStep], base: Stack, output: Path) -> StackCalibration:
    """Fits memory and then time, each only as far as that brings the predictions nearer to the measurements.

    Args:
        steps: The measurements.
        base: The stack to start from. Its constants are the priors.
        output: The name of the fitted stack.
    """
    before = [step.predict(base) for step in steps]
    for step, report in zip(steps, before, strict=True):
        _check_plausible(step, report)
    named = replace(base, name=str(output), like=base.shipped, evidence=None)
    memory = _memory_factor(steps, before)
    sized = named if memory == 1 else _rounded(replace(named, memory=base.memory * memory))
    reports = before if memory == 1 else [step.predict(sized) for step in steps]

    # Settings that a source leaves open are chosen again under new constants, so the fit is judged by a new prediction.
    factors = _time_factors(steps, reports, sized)
    after = before
    for tried, stack in (
        (factors | {"memory": memory}, _rounded(adjusted(sized, factors))),
        ({"memory": memory}, sized),
    ):
        predicted = [step.predict(stack) for step in steps]
        if _mean_error(steps, predicted) <= _mean_error(steps, before):
            factors, fitted, after = tried, stack, predicted
            break
    else:
        factors, fitted = {}, named
    return StackCalibration(
        stack=replace(fitted, evidence=_evidence(steps, before, after) or base.evidence),
        base=base,
        factors={name: factor for name, factor in factors.items() if factor != 1},
        steps=tuple(map(_fitted_step, steps, before, after)),
        output=output,
    )


def _check_plausible(step: MeasuredStep, report: Report) -> None:
    if step.step_time_s:
        said = f"{step.name} took {show_seconds(step.step_time_s)}"
        if step.step_time_s < (least_s := _arithmetic_s(report)):
            raise InputError(
                f"{said}, but its matmuls alone take {show_seconds(least_s)} at the chip's peak. Check its batch, its "
                "GPU count and its precision, and that the timer waits for the device."
            )
        if step.step_time_s > SLOWEST * report.step_time_s and not step.profile:
            raise InputError(
                f"{said}, over {SLOWEST} times the predicted {show_seconds(report.step_time_s)}. Check that it is in "
                "seconds, and that it leaves out compiling."
            )
    least, most = (limit * report.memory_bytes for limit in MEMORY_LIMITS)
    if step.peak_memory_bytes and not least <= step.peak_memory_bytes <= most:
        raise InputError(
            f"{step.name} held {show_bytes(step.peak_memory_bytes)}, too far from the predicted "
            f"{show_bytes(report.memory_bytes)}. Give the peak in use on one GPU, in GB, and not what was preallocated."
        )


def _arithmetic_s(report: Report) -> float:
    """No software is faster than this. Recomputation is left out, since a source may not say what it recomputes."""
    timed = zip(report.ledger.kernels, replace(report.price, ideal=True).rooflines, strict=True)
    needed = (pair for pair in timed if pair[0].kind == "matmul" and pair[0].phase != "recompute")
    return float(sum(kernel.count * kernel.useful * times.compute_s for kernel, times in needed))


def _memory_factor(steps: Sequence[MeasuredStep], reports: Sequence[Report]) -> float:
    """The median of measured over predicted peaks. With none, the factor nearest 1 that gets what ran out right."""
    pairs = list(zip(steps, reports, strict=True))
    if ratios := [step.peak_memory_bytes / report.memory_bytes for step, report in pairs if step.peak_memory_bytes]:
        return float(np.exp(np.median(np.log(ratios))))
    room = [(step.oom, report.capacity_bytes / report.memory_bytes) for step, report in pairs if report.memory_bytes]
    least = max((1.01 * factor for oom, factor in room if oom), default=0.0)
    most = min((factor for oom, factor in room if not oom), default=math.inf)
    return least if 1 < least <= min(most, 1.5) else 1.0


def _time_factors(steps: Sequence[MeasuredStep], reports: Sequence[Report], stack: Stack) -> dict[str, float]:
    """Returns the likeliest factors of `ADJUSTMENTS`, given their spreads among stacks and the measured times."""
    timed = [(step, report) for step, report in zip(steps, reports, strict=True) if step.step_time_s]
    if not timed:
        return {}
    formulas = [pair for pair in timed if pair[1].source == "formula"]
    compiled = [pair for pair in timed if pair[1].source != "formula"]
    batch = PriceBatch([report.price for _, report in formulas])
    measured_s = np.array([step.step_time_s for step, _ in formulas + compiled], float)

    def errors_of(factors: dict[str, np.ndarray]) -> np.ndarray:
        tried, trials = adjusted(stack, factors), np.ones_like(factors["slowdown"])
        prices = [(step.profile, replace(report.price, stack=tried)) for step, report in compiled]
        times_s = [batch.step_times_s(lambda price: (price.cluster, tried))] if formulas else []
        times_s += [price.step_time_s * trials for _, price in prices]
        of_kernels = [
            error * trials for profile, price in prices if profile for error in _kernel_errors(profile, price)
        ]
        return np.hstack([np.log(np.hstack(times_s) / measured_s), *of_kernels])

    errors = errors_of({name: np.ones((1, 1)) for name in ADJUSTMENTS})[0]
    noise = np.full(len(errors), NOISE_OF_KERNELS)
    noise[: len(timed)] = NOISE_OF_SEVERAL if len(timed) > 1 else NOISE_OF_ONE
    # Software is usually near a shipped stack, but some is far slower, for reasons that no constant has. Far faster it
    # cannot be in everything, since the shipped stacks are near the chips' peaks.
    priors = {name: Prior(1, spread) for name, (_, spread) in ADJUSTMENTS.items()}
    bias = min(float(np.median(errors[: len(timed)])), MOST_FASTER)
    priors["slowdown"] = Prior(1, math.hypot(priors["slowdown"].spread, bias**2 / USUAL_BIAS))
    fitted = solve(priors, errors_of, np.ones((1, len(errors))), noise, ROUNDS)
    return {name: round(float(column[0, 0]), 3) for name, column in fitted.items()}


def _kernel_errors(profile: "MeasuredReport", price: Price) -> Iterator[Amount]:
    """Yields the error of a profile's time in each kind of kernel and in collectives, times its share of the step.

    Kernel times do not include `slowdown`, so a profile pins the constants that a step time alone cannot tell apart.
    """
    kinds: dict[tuple, list[tuple[float, Amount]]] = {}
    for kernel, times in zip(price.ledger.kernels, price.rooflines, strict=True):
        kind = kernel.kind, kernel.grouped, kernel.kind == "matmul" and kernel.dtype[:2] in ("f8", "f4", "s8")
        kinds.setdefault(kind, []).append((profile.spent_on(kernel).running_s, kernel.count * times.total_s))
    for collective, cost, run_s in zip(
        price.ledger.collectives, profile.collective_costs, price.collective_s, strict=True
    ):
        # A collective that takes many times its price is waiting for a late device, which says nothing of the network.
        if 0 < cost.in_flight_s < SLOWEST * cost.time_s:
            kinds.setdefault((), []).append((cost.in_flight_s, collective.count * run_s))
    for pairs in kinds.values():
        measured_s, predicted_s = map(sum, zip(*pairs, strict=True))
        if measured_s:
            yield np.log(predicted_s / measured_s) * min(measured_s / profile.measured_step_time_s, 1)


def _rounded(stack: Stack) -> Stack:
    """The file has four figures of each fitted constant."""
    fitted = ("memory", *(field for adjustment in ADJUSTMENTS.values() for field in adjustment.fields))
    values: dict[str, Any] = {field: float(f"{getattr(stack, field):.4g}") for field in fitted}
    return replace(stack, **values)


def _log_errors(steps: Sequence[MeasuredStep], reports: Sequence[Report]) -> np.ndarray:
    pairs = zip(steps, reports, strict=True)
    return np.log([report.step_time_s / step.step_time_s for step, report in pairs if step.step_time_s])


def _mean_error(steps: Sequence[MeasuredStep], reports: Sequence[Report]) -> float:
    errors = _log_errors(steps, reports)
    return float(np.abs(np.expm1(errors)).mean()) if errors.size else 0.0


def _evidence(steps: Sequence[MeasuredStep], before: Sequence[Report], after: Sequence[Report]) -> Evidence | None:
    timed = [report for step, report in zip(steps, after, strict=True) if step.step_time_s]
    if not timed:
        return None
    jobs = dict.fromkeys(reference(report.price) for report in timed[:: math.ceil(len(timed) / MAX_REFERENCES)])
    rms_before, rms_after = (np.sqrt(np.mean(_log_errors(steps, reports) ** 2)) for reports in (before, after))
    return Evidence(round(float(rms_before), 4), round(float(rms_after), 4), tuple(jobs))


def _fitted_step(step: MeasuredStep, before: Report, after: Report) -> FittedStep:
    return FittedStep(
        name=step.name,
        gpu=after.cluster.name,
        gpus=after.gpus,
        layout=after.name,
        step_time_s=step.step_time_s,
        base_step_time_s=before.step_time_s,
        fitted_step_time_s=after.step_time_s,
        peak_memory_bytes=step.peak_memory_bytes,
        base_memory_bytes=before.memory_bytes,
        fitted_memory_bytes=after.memory_bytes,
        oom=step.oom,
        fits=after.fits,
    )
