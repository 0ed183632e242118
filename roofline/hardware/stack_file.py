"""Stack files: a shipped stack with other constants, and the measured steps that those were fitted to.

    format = 1
    like = "jax"    # the shipped stack that it starts from
    matmul = 0.93   # any field of `Stack`

`meshlens calibrate` writes them, and adds an `[evidence]` table from which the range of a prediction follows.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, unknown
from .cluster_file import read_description

FORMAT = 1
LARGEST = 1e3  # of any constant; a factor is also at least its inverse

SHARES = ("overlap", "step_overlap", "tiled_overlap")
_FACTORS = (
    "attention",
    "attention_ampere",
    "elementwise",
    "fusions",
    "matmul",
    "fp8",
    "experts",
    "network",
    "slowdown",
    "memory",
)
_WORDS = {
    "gradient_dtype": ("bf16", "f32"),
    "grad_dtype": ("bf16", "f32"),
    "ep_kernel": ("all_to_all", "deepep", "all_gather"),
}


class Reference(NamedTuple):
    """A job that was measured, as far as is needed to tell whether another one is like it.

    Attributes:
        sensitivities: For each fitted constant, d log(step time) / d log(constant).
    """

    gpu: str
    gpus: int
    sensitivities: tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Evidence:
    """What a stack's constants were fitted to. The errors are root mean squares of log(predicted / measured)."""

    error_before: float
    error_after: float
    jobs: tuple[Reference, ...]


def _settable(stack: Any) -> list[str]:
    return [field.name for field in fields(stack) if field.name not in ("name", "like", "evidence")]


def stack_description(stack: Any, shipped: Any, source: str) -> dict[str, Any]:
    """Returns the contents of a `Stack`'s file: where it differs from the `shipped` one that it is like."""
    own = {name: value for name in _settable(stack) if (value := getattr(stack, name)) != getattr(shipped, name)}
    description = {"format": FORMAT, "like": shipped.name, "source": source, **own}
    if stack.evidence:
        jobs = [job._asdict() | {"sensitivities": dict(job.sensitivities)} for job in stack.evidence.jobs]
        description["evidence"] = asdict(stack.evidence) | {"jobs": jobs}
    return description


def read_stack_file(path: str | Path, stacks: Mapping[str, Any]) -> Any:
    """Returns the `Stack` that a TOML file describes, named by its path. It is like one of the shipped `stacks`."""
    description = read_description(str(path))
    if "like" not in description:
        hint = "It is a cluster file: give it as --cluster." if description.keys() & {"base", "gpu"} else ""
        raise InputError(f"{path} does not say which stack it is like. " + (hint or 'Add a line such as like = "jax".'))
    if (version := description.pop("format", FORMAT)) != FORMAT:
        raise InputError(
            f"{path} has format {version!r:.20}, and this meshlens reads {FORMAT}. Upgrade it, or mend that."
        )
    if (like := str(description.pop("like")).lower()) not in stacks:
        raise unknown(f"stack in {path}", like, stacks)
    description.pop("source", None)
    evidence = _evidence(description.pop("evidence"), path) if "evidence" in description else None
    shipped = stacks[like]
    for key, value in description.items():
        if key not in _settable(shipped):
            raise unknown(f"key of {path}", key, _settable(shipped))
        if wanted := _expected(key, value, getattr(shipped, key)):
            raise InputError(f"{key} in {path} must be {wanted}, not {value!r:.40}.")
    return replace(shipped, name=str(path), like=like, evidence=evidence, **description)


def _expected(key: str, value: object, usual: object) -> str:
    """Returns what a key takes, if `value` is not that."""
    if key in _WORDS:
        return "" if isinstance(value, str) and value in _WORDS[key] else f"one of {', '.join(_WORDS[key])}"
    if isinstance(usual, bool):
        return "" if isinstance(value, bool) else "true or false"
    least, most = (
        1 / LARGEST if key in _FACTORS else 0,
        1 if key in SHARES else 100 * LARGEST if "ramp" in key else LARGEST,
    )
    return "" if _is_number(value, least, most) else f"a number from {least:g} to {most:g}"


def _is_number(value: object, least: float, most: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= most


def _evidence(table: Any, path: str | Path) -> Evidence:
    try:
        jobs = tuple(
            Reference(str(job["gpu"]), job["gpus"], tuple(job["sensitivities"].items())) for job in table["jobs"]
        )
        errors = table["error_before"], table["error_after"]
        sound = all(_is_number(error, 0, 10) for error in errors) and all(_is_number(job.gpus, 1, 1e9) for job in jobs)
        if jobs and sound and all(_is_number(value, -10, 10) for job in jobs for _, value in job.sensitivities):
            return Evidence(*errors, jobs)
    except (KeyError, TypeError, AttributeError):
        pass
    raise InputError(f"The [evidence] of {path} is damaged. Calibrate again, or delete that part of the file.")
