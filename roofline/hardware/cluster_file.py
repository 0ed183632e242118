"""The schema of a cluster file, and the topology that its network tables describe."""

import math
import re
import tomllib
from dataclasses import replace
from typing import Any

from ..errors import InputError, unknown
from ..io import read_text
from ..units import GB
from .chip import ARCHITECTURES
from .topology import Direct, Level, Switched, Topology
from .torus import Torus
from .torus_axes import Pod, Shape, parse_shape, show_shape

FORMAT = 1
MAX_FILE_BYTES = 1_000_000
LARGEST = 1e6  # of any number
MICRO = 1e-6

# Python's TOML reader takes time and memory in the square of a dotted key's parts. Ours have two at most.
_MANY_DOTS = re.compile(r"^[^#\n.]*+(?:\.[^#\n.]*+){200}|^[^\n.]*+(?:\.[^\n.]*+){1000}", re.MULTILINE)

# The kind of each key's value: a type, or the words to choose from.
_LINK = {"name": str, "gb_s": float, "efficiency": float, "launch_us": float, "hop_us": float}
_SCHEMA: dict[str, Any] = {
    "": {"format": int, "name": str, "base": str, "source": str},
    "gpu": {"name": str, "compute_capability": str, "architecture": ARCHITECTURES, "measured": bool}
    | {"sms": int, "mxu": int, "devices": int}
    | dict.fromkeys(("bf16_tflops", "fp8_tflops", "int8_tflops", "fp4_tflops", "fp32_tflops"), float)
    | dict.fromkeys(("memory_gb", "hbm_gb_s", "watts"), float)
    | dict.fromkeys(("matmul_efficiency", "fp8_efficiency", "attention_efficiency", "hbm_efficiency"), float),
    "host": {"memory_gb": float, "gb_s": float},
    "nvlink": _LINK | {"gpus": int, "gpus_used": int, "sharp": bool, "wiring": ("switched", "direct"), "unit": str},
    "ici": _LINK
    | {"chips": int, "cube": str, "small": list, "wraparound": ("cubes", "axes"), "topology": str, "slices": int}
    | {"cores": int, "cloud_prefix": str, "cloud_cores": int},
    "scale_out": _LINK | {"sharp": bool, "cards": float},
    "oversubscribed": {"name": str, "gpus": int, "ratio": float},
}
_REQUIRED = {
    "gpu": ("bf16_tflops", "memory_gb", "hbm_gb_s"),
    "host": ("memory_gb", "gb_s"),
    "nvlink": ("gpus", "gb_s"),
    "ici": ("gb_s", "chips", "cube"),
    "scale_out": ("gb_s",),
    "oversubscribed": ("gpus", "ratio"),
}
_MAY_BE_ZERO = ("launch_us", "hop_us", "fp8_tflops", "int8_tflops", "fp4_tflops")


def read_description(path: str) -> dict[str, Any]:
    """Returns the tables and keys of the cluster file at `path`, unchecked."""
    text = read_text(path, limit_bytes=MAX_FILE_BYTES)
    if long_key := _MANY_DOTS.search(text):
        line = text.count("\n", 0, long_key.start()) + 1
        raise InputError(f"Line {line} of {path} has hundreds of dots, which no key has. Check that it is the file.")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Mend that line; text goes in quotes.") from None


def check_keys(description: dict[str, Any], origin: str) -> None:
    """Raises an `InputError` that names `origin`, unless every key is known and has a sensible value."""
    if type(given := description.get("format", FORMAT)) is int and given != FORMAT:
        raise InputError(f"{origin} has format {given}; this meshlens reads {FORMAT}. Upgrade it.")
    if not isinstance(description.get("oversubscribed", []), list):
        raise InputError(f"In {origin}, write each oversubscribed level as [[oversubscribed]], with double brackets.")
    top = {key: value for key, value in description.items() if key not in _REQUIRED}
    for section, table in [("", top), *_tables(description)]:
        if not isinstance(table, dict):
            raise InputError(f"In {origin}, {section} must be a table: write [{section}] with its keys below.")
        for key, value in table.items():
            if key not in _SCHEMA[section]:
                known = [*_SCHEMA[section], *([] if section else _REQUIRED)]
                raise InputError(f"{origin}: {unknown(f'key in [{section}]' if section else 'key', key, known)}")
            if wanted := _wanted_instead(key, value, _SCHEMA[section][key]):
                raise InputError(f"In {origin}, {f'{section}.{key}'.lstrip('.')} must be {wanted}, not {value!r:.40}.")


def check_whole(description: dict[str, Any], origin: str) -> None:
    """Raises an `InputError` unless, with its base filled in, nothing is missing and the levels nest."""
    base = "tpu-v5p" if "ici" in description else "h100"
    if "ici" in description and description.keys() & {"nvlink", "oversubscribed"}:
        raise InputError(
            f"{origin}, with its base, has both a torus ([ici]) and switches ([nvlink] or [[oversubscribed]]). "
            "Keep one kind."
        )
    for section, table in _tables({"gpu": {}, "scale_out": {}} | description):
        if missing := [key for key in _REQUIRED[section] if key not in table]:
            raise InputError(
                f'{origin} lacks {missing[0]} in [{section}]. Add it, or start from a preset with base = "{base}".'
            )
    nvlink = description.get("nvlink", {"gpus": 1})
    if nvlink.get("gpus_used", 1) > nvlink["gpus"]:
        raise InputError(
            f"A job cannot use {nvlink['gpus_used']} GPUs of a domain in {origin}: at most {nvlink['gpus']}."
        )
    inner = nvlink["gpus"]
    for level in description.get("oversubscribed", []):
        if level["gpus"] % inner:
            raise InputError(f"In {origin}, make oversubscribed gpus = {level['gpus']} a multiple of {inner}.")
        inner = level["gpus"]


def _tables(description: dict[str, Any]) -> list[tuple[str, Any]]:
    single = [(name, description[name]) for name in _REQUIRED if name in description and name != "oversubscribed"]
    return single + [("oversubscribed", table) for table in description.get("oversubscribed", [])]


def _wanted_instead(key: str, value: Any, kind: Any) -> str | None:
    """Returns what the value should have been, or None if it is good."""
    if key == "compute_capability":
        return None if re.fullmatch(r"\d{1,2}\.\d", str(value)) else 'a version such as "9.0"'
    if not isinstance(kind, type):
        return None if type(value) is str and value in kind else "one of " + ", ".join(f'"{text}"' for text in kind)
    if kind is list:
        return None if type(value) is list and all(type(text) is str for text in value) else "a list of texts in quotes"
    if kind in (str, bool):
        return None if type(value) is kind else "text in quotes" if kind is str else "true or false"
    if type(value) not in (kind, int):
        return "a whole number" if kind is int else "a number, in the unit that the key names"
    low = 0 if key in _MAY_BE_ZERO else 1 if key == "ratio" or kind is int else 1e-3
    high = 1 if key.endswith("efficiency") else LARGEST
    return None if low <= value <= high else f"from {low:g} to {high:,.0f}, in the unit that the key names"


def build_topology(description: dict[str, Any], origin: str) -> Topology:
    """Returns how the chips of a cluster file are wired. `origin` is what an error message calls the file."""
    if "ici" not in description:
        return Direct() if description.get("nvlink", {}).get("wiring") == "direct" else Switched()
    ici = description["ici"]
    cube = parse_shape(ici["cube"], f"In {origin}, ici.cube")
    small = tuple(parse_shape(text, f"In {origin}, each of ici.small") for text in ici.get("small", []))
    if any(len(shape) != len(cube) or math.prod(shape) > ici["chips"] for shape in (cube, *small)):
        raise InputError(f"In {origin}, give ici.cube and ici.small {len(cube)} sides each, within ici.chips.")
    pod = Pod(chips=ici["chips"], cube=cube, small=small, wraps_by_axis=ici.get("wraparound") == "axes")
    shape = offered_shape(ici["topology"], f"In {origin}, ici.topology", pod) if "topology" in ici else None
    plain = {key: ici[key] for key in ("slices", "cores", "cloud_prefix", "cloud_cores") if key in ici}
    return Torus(pod=pod, shape=shape, **plain)


def offered_shape(text: object, name: str, pod: Pod) -> Shape:
    """Reads the shape of a slice, and refuses one that `pod` does not offer with the nearest that it does."""
    shape = parse_shape(text, name)
    sides = len(pod.cube)
    if math.prod(shape[sides:]) == 1:  # 2x2 and 2x2x1 are one shape
        shape = (*shape, 1)[:sides]
    if not pod.offers(shape):
        nearest = " or ".join(f"{show_shape(near)} ({math.prod(near):,} chips)" for near in pod.nearest(shape))
        more = " For more chips, take several slices." if math.prod(shape) > pod.chips else ""
        raise InputError(f"{name}={text} is not a slice that these chips come in. Take {nearest}.{more}")
    return shape


def build_levels(description: dict[str, Any], topology: Topology, fitted: dict[str, Any]) -> tuple[Level, ...]:
    """Returns the levels of a cluster file, innermost first. `fitted` has the constants that the file leaves out."""

    def level(kind: str, table: dict[str, Any], name: str, gpus: int | None, gb_s: float, **more: float) -> Level:
        return Level(
            name=name,
            gpus=gpus,
            bytes_per_s=gb_s * GB,
            efficiency=table.get("efficiency", fitted[f"{kind}_efficiency"]),
            hop_s=table["hop_us"] * MICRO if "hop_us" in table else fitted[f"{kind}_hop_s"],
            all_reduce_gain=fitted["sharp_gain"] if table.get("sharp") else 1.0,
            **more,
        )

    scale_out, pods = description["scale_out"], description.get("oversubscribed", [])
    if isinstance(topology, Torus):
        ici, links = description["ici"], 2 * len(topology.pod.cube)
        largest = math.prod(topology.shape or [topology.pod.chips]) * topology.cores
        return (
            level("nvlink", ici, ici.get("name", "ICI"), largest, links * ici["gb_s"]),
            level("scale_out", scale_out, scale_out.get("name", "DCN"), None, scale_out["gb_s"]),
        )
    gb_s, cards = scale_out["gb_s"], scale_out.get("cards", fitted["scale_out_cards"])
    nvlink = description.get("nvlink", {"gpus": 1, "gb_s": gb_s})
    sizes = [*(pod["gpus"] for pod in pods), None]
    levels = [
        level("nvlink", nvlink, nvlink.get("name", "NVLink"), nvlink["gpus"], nvlink["gb_s"]),
        level("scale_out", scale_out, scale_out.get("name", "scale-out"), sizes[0], gb_s, cards=cards),
    ]
    for pod, size in zip(pods, sizes[1:], strict=True):
        name = pod.get("name", f"between pods of {pod['gpus']:,}")
        between = level("scale_out", scale_out, name, size, gb_s)
        levels.append(replace(between, bytes_per_s=between.bytes_per_s / pod["ratio"]))
    return tuple(levels)


def launches_s(description: dict[str, Any], fitted: dict[str, Any]) -> tuple[float, float]:
    """Returns the seconds to start any collective, and the further seconds for one that leaves its domain."""

    def launch_s(link: dict[str, Any], fitted_s: float) -> float:
        return link["launch_us"] * MICRO if "launch_us" in link else fitted_s

    within = description.get("ici") or description.get("nvlink", {})
    return launch_s(within, fitted["launch_s"]), launch_s(description["scale_out"], fitted["scale_out_launch_s"])
