"""GPUs and the networks between them, from a preset or the user's own TOML file."""

import math
import re
import tomllib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from roofline.errors import InputError, unknown
from roofline.files import DATA, read_text
from roofline.stack import FITTED
from roofline.units import GB

PRESETS = sorted(path.stem for path in (DATA / "clusters").glob("*.toml"))
FORMAT = 1
USUAL_WATTS_PER_TFLOPS = 0.7  # an H100's, for a GPU whose file gives no power
MAX_FILE_BYTES = 1_000_000

_LINK = {"gb_s": float, "efficiency": float, "launch_us": float, "hop_us": float, "sharp": bool}
_SCHEMA: dict[str, Any] = {
    "": {"format": int, "name": str, "base": str, "source": str},
    "gpu": {"name": str, "compute_capability": str, "sms": int}
    | dict.fromkeys(("bf16_tflops", "fp8_tflops", "fp32_tflops", "memory_gb", "hbm_gb_s", "watts"), float)
    | dict.fromkeys(("matmul_efficiency", "fp8_efficiency", "attention_efficiency", "hbm_efficiency"), float),
    "host": {"memory_gb": float, "gb_s": float},
    "nvlink": {"gpus": int, "gpus_used": int} | _LINK,
    "scale_out": _LINK,
    "oversubscribed": {"gpus": int, "ratio": float},
}
_REQUIRED = {
    "gpu": ("bf16_tflops", "memory_gb", "hbm_gb_s"),
    "host": ("memory_gb", "gb_s"),
    "nvlink": ("gpus", "gb_s"),
    "scale_out": ("gb_s",),
    "oversubscribed": ("gpus", "ratio"),
}


@dataclass(frozen=True, kw_only=True)
class Gpu:
    name: str
    compute_capability: str
    sms: int
    bf16_flops: float
    fp8_flops: float  # 0 on a GPU without fp8
    fp32_flops: float  # of the vector units
    memory_bytes: float
    hbm_bytes_per_s: float
    watts: float
    matmul_efficiency: float  # share of the peak that a large matmul reaches in a short benchmark
    fp8_efficiency: float
    watts_per_tflops: float  # of bf16 peak, that it would take to hold a benchmark's clock for good
    attention_efficiency: float
    hbm_efficiency: float
    launch_s: float
    ramp_depth: float  # a matmul tile's set-up and write-back, as extra depth of the contraction
    tail_waves: float  # the part of a wave of tiles that a matmul leaves idle

    @cached_property
    def sustained(self) -> float:
        """The share of a benchmark's clock that the power limit allows. Power grows with the cube of the clock."""
        watts = USUAL_WATTS_PER_TFLOPS * self.bf16_flops / 1e12 if math.isnan(self.watts) else self.watts
        return np.minimum(watts / (self.watts_per_tflops * self.bf16_flops / 1e12), 1) ** (1 / 3)

    @property
    def architecture(self) -> str:
        return architecture(self.compute_capability)


@dataclass(frozen=True, kw_only=True)
class Level:
    """One level of the network. It joins the units of the level below into units of `gpus`."""

    name: str
    gpus: int | None  # None for the top level, which joins everything
    bytes_per_s: float  # per GPU, in one direction
    efficiency: float
    hop_s: float
    all_reduce_gain: float = 1.0  # from reducing in the switch (SHARP)


@dataclass(frozen=True, kw_only=True)
class Cluster:
    name: str
    gpu: Gpu
    levels: tuple[Level, ...]  # the NVLink domain, scale-out, then any oversubscribed levels
    collective_launch_s: float
    scale_out_launch_s: float  # more for one that leaves its domain, where a host thread drives the network card
    host_memory_bytes: float  # one GPU's share
    host_bytes_per_s: float
    gpus_used: int | None = None  # of each NVLink domain; by default as many as keep the inner groups whole
    description: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def domain(self) -> int:
        return self.levels[0].gpus or 1

    def to_dict(self) -> dict[str, Any]:
        """The cluster as its file would give it, with nothing left to a base."""
        return {"name": self.name} | self.description

    def changed(self, section: str, **values: Any) -> "Cluster":
        return build_cluster(_merged(self.to_dict(), {section: values}), self.name)


def architecture(compute_capability: str) -> str:
    major = int(compute_capability.partition(".")[0])
    return "ampere" if major < 9 else "hopper" if major == 9 else "blackwell"


def load_cluster(spec: "str | Path | Cluster") -> Cluster:
    if isinstance(spec, Cluster):
        return spec
    name = str(spec)
    if name.lower() in PRESETS:
        return build_cluster(_preset(name.lower()), name.lower())
    if not (name.endswith(".toml") or "/" in name or Path(name[:255]).is_file()):
        raise InputError(f"{unknown('cluster', name, PRESETS)} Or give the path of a TOML file.")
    try:
        description = tomllib.loads(read_text(name, limit_bytes=MAX_FILE_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{name} is not valid TOML: {error}. Mend that line; text goes in quotes.") from None
    return build_cluster({"name": Path(name).stem} | description, name)


def build_cluster(description: dict[str, Any], origin: str, fitted: dict[str, Any] = FITTED) -> Cluster:
    """Efficiencies and latencies that the description leaves out are the fitted ones."""
    _check_keys(description, origin)
    description = _on_its_base(description)
    _check_whole(description, origin)
    host = description.get("host", {"memory_gb": 0, "gb_s": 31})
    return Cluster(
        name=description.get("name", origin),
        gpu=_gpu(description["gpu"], fitted),
        levels=_levels(description, fitted["network"]),
        collective_launch_s=_launch_s(description.get("nvlink", {}), fitted["network"]["launch_s"]),
        scale_out_launch_s=_launch_s(description["scale_out"], fitted["network"]["scale_out_launch_s"]),
        host_memory_bytes=host["memory_gb"] * GB,
        host_bytes_per_s=host["gb_s"] * GB,
        gpus_used=description.get("nvlink", {}).get("gpus_used"),
        description=description,
    )


def _launch_s(link: dict[str, Any], fitted_s: float) -> float:
    return link["launch_us"] * 1e-6 if "launch_us" in link else fitted_s


def _preset(name: str) -> dict[str, Any]:
    return {"name": name} | tomllib.loads((DATA / "clusters" / f"{name}.toml").read_text(encoding="utf-8"))


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: base.get(key, {}) | value if isinstance(value, dict) else value for key, value in changes.items()
    }


def _on_its_base(description: dict[str, Any]) -> dict[str, Any]:
    if "base" not in description:
        return description
    changes = dict(description)
    if (base := changes.pop("base").lower()) not in PRESETS:
        raise unknown("base cluster", base, PRESETS)
    return _merged(_on_its_base(_preset(base)), changes)


def _tables(description: dict[str, Any]) -> list[tuple[str, Any]]:
    single = [(name, description[name]) for name in ("gpu", "host", "nvlink", "scale_out") if name in description]
    return single + [("oversubscribed", table) for table in description.get("oversubscribed", [])]


def _check_keys(description: dict[str, Any], origin: str) -> None:
    if description.get("format", FORMAT) != FORMAT:
        raise InputError(f"{origin} has format {description['format']!r}; this meshlens reads {FORMAT}. Upgrade it.")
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


def _wanted_instead(key: str, value: Any, kind: type) -> str | None:
    if key == "compute_capability":
        return None if re.fullmatch(r"\d{1,2}\.\d", str(value)) else 'a version such as "9.0"'
    if kind in (str, bool):
        return None if type(value) is kind else "text in quotes" if kind is str else "true or false"
    if type(value) not in (kind, int):
        return "a whole number" if kind is int else "a number, in the unit that the key names"
    low, high = (0, 1e6) if key in ("launch_us", "hop_us", "fp8_tflops") else (1 if key == "ratio" else 1e-3, 1e6)
    high = 1 if key.endswith("efficiency") else high
    return None if low <= value <= high else f"from {low:g} to {high:,.0f}, in the unit that the key names"


def _check_whole(description: dict[str, Any], origin: str) -> None:
    for section, table in _tables({"gpu": {}, "scale_out": {}} | description):
        if missing := [key for key in _REQUIRED[section] if key not in table]:
            raise InputError(
                f'{origin} lacks {missing[0]} in [{section}]. Add it, or start from a preset with base = "h100".'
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


def _gpu(table: dict[str, Any], fitted: dict[str, Any]) -> Gpu:
    capability = str(table.get("compute_capability", "9.0"))
    measured = {key: value for key, value in table.items() if key.endswith("efficiency")}
    return Gpu(
        name=table.get("name", "GPU"),
        compute_capability=capability,
        sms=table.get("sms", 132),
        bf16_flops=table["bf16_tflops"] * 1e12,
        fp8_flops=table.get("fp8_tflops", 0) * 1e12,
        fp32_flops=table.get("fp32_tflops", table["bf16_tflops"] / 16) * 1e12,
        memory_bytes=table["memory_gb"] * GB,
        hbm_bytes_per_s=table["hbm_gb_s"] * GB,
        watts=table.get("watts", math.nan),
        **(fitted["kernels"] | fitted["architectures"][architecture(capability)] | measured),
    )


def _levels(description: dict[str, Any], fitted: dict[str, Any]) -> tuple[Level, ...]:
    def level(name: str, kind: str, table: dict[str, Any], gpus: int | None, ratio: float = 1) -> Level:
        return Level(
            name=name,
            gpus=gpus,
            bytes_per_s=table["gb_s"] * GB / ratio,
            efficiency=table.get("efficiency", fitted[f"{kind}_efficiency"]),
            hop_s=table["hop_us"] * 1e-6 if "hop_us" in table else fitted[f"{kind}_hop_s"],
            all_reduce_gain=fitted["sharp_gain"] if table.get("sharp") else 1.0,
        )

    scale_out, pods = description["scale_out"], description.get("oversubscribed", [])
    nvlink = description.get("nvlink", {"gpus": 1, "gb_s": scale_out["gb_s"]})
    sizes = [*(pod["gpus"] for pod in pods), None]
    return (
        level("NVLink", "nvlink", nvlink, nvlink["gpus"]),
        level("scale-out", "scale_out", scale_out, sizes[0]),
        *(
            level(f"between pods of {pod['gpus']:,}", "scale_out", scale_out, size, pod["ratio"])
            for pod, size in zip(pods, sizes[1:], strict=True)
        ),
    )
