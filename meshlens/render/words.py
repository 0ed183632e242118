"""Phrases and units that several views share."""

import re
from collections.abc import Iterable, Sequence
from typing import Protocol

from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.result import Json as Json
from meshlens.roofline.units import show_count
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import Model

SOURCES = {"formula": "formula", "host": "compiled", "cuda": "compiled for CUDA", "file": "HLO file"}
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FOR_THE_READER = re.compile(r"\[keep=.*?]|(\.\d+)+$")  # what our HLO reader needs of a name, and a person does not

percent = "{:.1%}".format
signed_percent = "{:+.1%}".format


def printable(text: object) -> str:
    """Replaces the control codes that could steer a terminal or reorder what it shows."""
    return _CONTROL.sub("\ufffd", str(text))


def counted(number: int, noun: str) -> str:
    """Writes a count with its noun, as in `1 layout` or `1,024 layouts`."""
    return f"{number:,} {noun}{'s' if number != 1 else ''}"


def listed(items: Sequence[str], between: str = ", ") -> str:
    """Writes a list as in `a, b and c`."""
    return " and ".join(filter(None, [between.join(items[:-1]), items[-1]]))


def whole(value: float) -> str:
    """Writes three figures or more, and never an exponent for a number of everyday size."""
    return f"{value:,.0f}" if 99.5 <= abs(value) < 1e12 else f"{value:.3g}"


def whole_percents(shares: Sequence[float]) -> list[int]:
    """Rounds shares that add up to 1 to percents that add up to 100. The largest remainders are rounded up."""
    exact = [100 * max(share, 0) for share in shares]
    rounded = [int(value) for value in exact]
    by_remainder = sorted(range(len(exact)), key=lambda index: rounded[index] - exact[index])
    for index in by_remainder[: 100 - sum(rounded)]:
        rounded[index] += 1
    return rounded


def spaced(layout: str) -> str:
    """Writes a layout so that a line can break between its settings."""
    return layout.replace(",", " ")


def time_unit(times_s: Iterable[float]) -> tuple[str, float]:
    """Returns the unit that suits the longest time, and its length in seconds."""
    longest_s = max(times_s, default=0)
    return ("s", 1) if longest_s >= 1 else ("ms", 1e-3) if longest_s >= 1e-3 else ("µs", 1e-6)


class Bounded(Protocol):
    """Anything that knows what bounds a step, as a report does."""

    @property
    def bound(self) -> str:
        """What bounds the step."""

    @property
    def bound_axis(self) -> str | None:
        """The mesh axes whose traffic does, if it is the network."""

    @property
    def waits_on(self) -> str | None:
        """The mesh axes with most exposed traffic, if that takes longer than the kernels."""


def regime(report: Bounded) -> str:
    """Says what bounds a step, as in `communication-bound on tp`."""
    if report.bound_axis:
        return f"{report.bound}-bound on {report.bound_axis}"
    waits = f" in its kernels, but waits longer than they run for exposed {report.waits_on} traffic"
    return f"{report.bound}-bound" + (waits if report.waits_on else "")


def model_text(model: Model) -> str:
    """Names a model with its size."""
    active = f", {show_count(model.active_params)} active" if model.experts else ""
    return f"{model.name} ({show_count(model.params)} parameters{active})"


def hardware_text(gpus: int, cluster: Cluster) -> str:
    """Names what a job runs on, as in `64 × H100 (h100)`."""
    return f"{gpus:,} × {cluster.gpu.name} ({cluster.name})"


def zero_note(layout: Layout) -> str:
    """Explains `zero=1` beside `fsdp`, which looks like a contradiction. For any other layout the text is empty."""
    if layout.zero != 1 or layout.fsdp == 1:
        return ""
    return (
        "zero=1 with fsdp shards the weights over fsdp and gathers them for each use, as zero=3 does, and also splits "
        "the optimizer's state over the replicas along dp and cp."
    )


def kernel_name(label: str) -> str:
    """Returns a kernel's name without its marks and the number that the compiler gave it."""
    return _FOR_THE_READER.sub("", label)
