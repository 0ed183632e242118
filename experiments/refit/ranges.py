"""Sets the likely ranges of step times, the tight bands of memory and the margin of a tie, from a fit's errors."""

import tomllib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from meshlens.commands.validate.runs import MeasuredRun
from meshlens.commands.validate.scores import Prediction, by, compare
from meshlens.roofline.fitting import COVERED, Measurements, covering_range
from meshlens.roofline.hardware.stack import load_stack
from meshlens.roofline.pricing.confidence import (
    LEAST_MEMORY_ERROR,
    fit_verdict,
    is_moe,
    memory_kind,
    platform,
    range_case,
)

from .constants import Tables, with_values
from .training import Study

BLIND = tomllib.loads(Path(__file__).with_name("blind.toml").read_text(encoding="utf-8"))
# Ranges that covered 83% of left-out errors covered 46% of blind ones, since a model's form is chosen with the
# left-out runs in view. So a range that claims 80% is set to cover about 94% of them. So far out one
# quantile jumps with a single family, so it is a mean over these shares.
COVERED_LEFT_OUT = np.linspace(0.9, 0.98, 9)
OOM_COVERED, PEAKS_COVERED = 0.95, 0.75
WELL_MEASURED = 2  # sources
WIDEST_MEMORY_BAND = 0.6  # past this, nearly every layout would be tight, and the word would say nothing


@dataclass(frozen=True)
class Confidence:
    """What a fit to training runs says about how far its predictions can be trusted."""

    study: Study

    @cached_property
    def tables(self) -> Tables:
        """All of fitted.toml."""
        study = self.study
        return with_values(study.base, study.fit.constants) | {
            "range": {"well_measured": self._well_measured(), **self._ranges()},
            "ranking": {"too_close": _misranked_gap(self.left_out)},
            "memory_error": self._memory_errors(),
            "held_out": study.measurements.family_errors(study.fit.left_out_s),
        }

    @cached_property
    def left_out(self) -> list[Prediction]:
        """Each run as it is predicted by constants, a range and a tight band that were set without its source."""
        study = self.study
        predictions, bands = list(map(compare, study.runs, study.reports)), cache(self._memory_errors)
        for at, (run, report) in enumerate(zip(study.runs, study.reports, strict=True)):
            verdict = fit_verdict(report.price, bands=bands(run.source))
            predictions[at] = replace(predictions[at], tight=verdict == "tight")
        ranges = {source: self._ranges(without=source) for source in set(study.measurements.sources)}
        for at, case, time_s in zip(study.timed, self._cases, study.fit.left_out_s.tolist(), strict=True):
            sides = ranges[study.runs[at].source][case]
            predictions[at] = replace(
                predictions[at],
                predicted_step_time_s=time_s,
                predicted_step_time_range_s=(time_s / (1 + sides["faster"]), time_s * (1 + sides["slower"])),
                error=time_s / (study.runs[at].step_time_s or np.nan) - 1,
            )
        return predictions

    @cached_property
    def _dense_sources(self) -> set[tuple[str, str]]:
        """Platforms, each with a source of dense runs on it. On TPUs even those vary as much as MoE runs do."""
        prices = ((self.study.reports[at].price, self.study.runs[at].source) for at in self.study.timed)
        return {
            (platform(price), source) for price, source in prices if price.cluster.gpu.mxu == 1 and not is_moe(price)
        }

    def _well_measured(self, without: str = "") -> list[str]:
        sources = Counter(name for name, source in self._dense_sources if source != without)
        return sorted(name for name, count in sources.items() if count >= WELL_MEASURED)

    @cached_property
    def _cases(self) -> list[str]:
        """The case of each timed run, as it would have been had its source not been known."""
        study = self.study
        measured = {source: self._well_measured(source) for source in set(study.measurements.sources)}
        return [range_case(study.reports[at].price, measured[study.runs[at].source]) for at in study.timed]

    def _ranges(self, without: str = "") -> dict[str, dict[str, float]]:
        """The range for an unknown trainer is that of the blind errors on trainers that had no profile."""
        measurements, left_out_s = self.study.measurements, self.study.fit.left_out_s
        seconds, families = np.array(measurements.seconds), np.array(measurements.families)
        sides: dict[str, Any] = {}
        for case in ("familiar", "varied"):
            kept = (np.array(self._cases) == case) & (np.array(measurements.sources) != without)
            of_case = Measurements(seconds[kept].tolist(), families[kept].tolist())
            sides[case] = np.mean([covering_range(left_out_s[kept], of_case, share) for share in COVERED_LEFT_OUT], 0)
        blind = [
            (family, 1 + error)
            for family, errors in BLIND["errors"].items()
            for error in errors.values()
            if family not in BLIND["profiled"] and family.partition("-")[0] != without
        ]
        labels, ratios = zip(*blind, strict=True)
        sides["unknown"] = covering_range(np.array(ratios), Measurements([1] * len(ratios), labels), COVERED)
        widths = {case: np.maximum(own, sides["familiar"]).tolist() for case, own in sides.items()}
        return {case: {"faster": faster, "slower": slower} for case, (faster, slower) in widths.items()}

    @cached_property
    def _memory_evidence(self) -> list[tuple[MeasuredRun, str, float]]:
        """Runs with their kind of job, and their real memory over the predicted: if they ran out, at least that.

        Trainers that are like the generic one show how it does when it is all that a user can name.
        """
        evidence = []
        for run, report in zip(self.study.runs, self.study.reports, strict=True):
            if run.peak_memory_bytes or run.oom:
                if run.setup.stack.profile == "generic":
                    report = replace(run.setup, stack=load_stack("generic")).report()
                real_bytes = run.peak_memory_bytes or report.capacity_bytes
                evidence.append((run, memory_kind(report.price), real_bytes / report.memory_bytes))
        return evidence

    def _memory_errors(self, without: str = "") -> dict[str, float]:
        """For each kind of job, the band that holds three in four of its peaks and nearly all its runs that ran out."""
        ratios = defaultdict(list)
        for run, kind, ratio in self._memory_evidence:
            if run.source != without:
                ratios[kind, run.oom].append(ratio)
        bands: dict[str, float] = {}
        for (kind, oom), found in ratios.items():
            band = np.quantile(found, OOM_COVERED if oom else PEAKS_COVERED, method="lower") - 1
            bands[kind] = float(np.clip(band, bands.get(kind, LEAST_MEMORY_ERROR), WIDEST_MEMORY_BAND))
        return bands


def _misranked_gap(predictions: Sequence[Prediction]) -> float:
    """The usual predicted gap of two layouts of one job that are ranked wrongly. Families count the same."""
    gaps = defaultdict(list)
    for members in by("group", (run for run in predictions if run.step_time_s)).values():
        for first, second in combinations(members, 2):
            gap = np.log(first.predicted_step_time_s / second.predicted_step_time_s)
            if (gap < 0) != ((first.step_time_s or 0) < (second.step_time_s or 0)):
                gaps[first.family].append(abs(gap))
    return float(np.expm1(np.median([np.median(of_family) for of_family in gaps.values()])))
