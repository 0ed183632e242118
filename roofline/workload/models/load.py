"""Finds the `Model` that a user names: a preset, a config, or dimensions."""

import json
import os
import re
import tomllib
from dataclasses import fields
from typing import Any

from ...errors import InputError, unknown
from ...io import DATA, expanded, read_text, split_settings
from ...units import parse_count, parse_switch
from .dimensions import NEEDED_BY
from .hf_families import download_config, from_config
from .shape import Model

PRESETS: dict[str, dict[str, Any]] = tomllib.loads((DATA / "models.toml").read_text(encoding="utf-8"))
# Later releases of a model that kept its shape.
_SAME_SHAPE = {f"llama3.1-{size}": f"llama3-{size}" for size in ("8b", "70b", "405b")} | {
    "llama3.2-1b": "llama3-1b",
    "llama3.3-70b": "llama3-70b",
    "deepseek-r1": "deepseek-v3",
}
MAX_CONFIG_BYTES = 4_000_000
_TYPES = {field.name: field.type for field in fields(Model)}
_PATTERN_OF = {"window_layers": "attention_pattern", "dense_layers": "mlp_pattern"}
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def load_model(spec: str) -> Model:
    """Reads a preset, a `config.json`, its folder or a Hugging Face id, then any `,key=value` overrides.

    Overrides alone, as in `layers=2,d_model=64,heads=4,d_ff=256,vocab=512`, describe a model of their own.
    """
    first = None if _exists(spec) else re.search(r"(?:^|,)\s*\w+\s*=", spec)
    source, settings = (spec[: first.start()], spec[first.start() :]) if first else (spec, "")
    overrides = {key: _typed(key, value) for key, value in split_settings(settings, "--model").items()}
    dimensions = _dimensions(source.strip()) if source.strip() else {}
    if dimensions and overrides:
        dimensions = _before_overrides(dimensions, overrides)
    model = build_model(dimensions | overrides)
    _check_used(model, overrides)
    return model


def _before_overrides(dimensions: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Windows keep their share of the layers, and a count of layers takes the place of a pattern."""
    replaced = [pattern for count, pattern in _PATTERN_OF.items() if count in overrides]
    if overrides.get("experts") == 0:
        replaced.append("mlp_pattern")
    changed = {key: value for key, value in dimensions.items() if key not in replaced}
    if "layers" in overrides and "window_layers" in dimensions:
        changed["window_layers"] = round(dimensions["window_layers"] / dimensions["layers"] * overrides["layers"])
    return changed | {"name": f"{dimensions['name']} (modified)"}


def _check_used(model: Model, overrides: dict[str, Any]) -> None:
    """A dimension of a part that the model lacks would silently change nothing."""
    kinds = set(model.attention_kinds)
    needs = [
        ("d_ff", model.mlp_layers, "every layer has experts. Set d_ff_expert, or dense_layers too"),
        ("top_k d_ff_expert shared_experts dense_layers", model.experts, "the model has no experts. Set experts too"),
        ("experts", model.moe_layers, "no layer has experts. Set dense_layers or mlp_pattern too"),
        ("d_ff_shared shared_gate mixture_norms", model.shared, "no expert is shared. Set shared_experts too"),
        ("q_lora_rank rope_dim nope_dim", model.latent, "the model has no latent attention. Set kv_lora_rank too"),
        ("attention_gate full_head_dim full_kv_heads full_keys_as_values", not model.latent, "attention is latent"),
        ("kv_heads", not model.latent or model.kv_heads == model.heads, "attention is latent"),
        ("full_head_dim full_kv_heads full_keys_as_values", "full" in kinds, "no layer has full attention"),
    ]
    for kind in ("window", "chunk", "sparse", "linear"):
        keys = " ".join(key for key in NEEDED_BY[kind] if key != "kv_lora_rank")
        needs.append((keys, kind in kinds, f"no layer is of the kind {kind}. Set attention_pattern too"))
    needs += [(count, pattern not in overrides, f"{pattern} is given") for count, pattern in _PATTERN_OF.items()]
    for keys, used, why in needs:
        for key in keys.split():
            if overrides.get(key) and not used:
                raise InputError(f"{key}={overrides[key]} has no effect, since {why}.")


def build_model(dimensions: dict[str, Any]) -> Model:
    """Returns the model with these keywords, and fills in those that follow from the others."""
    mlp_widths = ["top_k", "d_ff_expert"] if dimensions.get("experts") else ["d_ff"]
    needed = ["layers", "d_model", "heads", "vocab", *mlp_widths]
    if missing := [key for key in needed if key not in dimensions]:
        raise InputError(f"The model lacks {', '.join(missing)}. Give each as key=value, or start from a preset.")
    width, heads = dimensions["d_model"], max(dimensions["heads"], 1)
    if "head_dim" not in dimensions and width % heads:
        raise InputError(f"The model's {heads} heads do not divide d_model={width}. Give head_dim as well.")
    implied = {"d_ff": 0, "kv_heads": heads, "head_dim": width // heads}
    implied["window_layers"] = dimensions["layers"] if dimensions.get("window") else 0
    return Model(**(implied | dimensions))


def _typed(key: str, value: str) -> Any:
    if key not in _TYPES:
        raise unknown("model dimension", key, _TYPES)
    if _TYPES[key] is int:
        return parse_count(value, key, zero=True)
    return parse_switch(value, key) if _TYPES[key] is bool else value


def _exists(source: str) -> bool:
    return bool(source) and os.path.exists(expanded(source))


def _dimensions(source: str) -> dict[str, Any]:
    if (preset := _SAME_SHAPE.get(source.lower(), source.lower())) in PRESETS:
        return {"name": source.lower()} | PRESETS[preset]
    if _exists(source) or source.endswith(".json") or source.startswith(("/", ".", "~")):
        path = expanded(source)
        path = path / "config.json" if os.path.isdir(path) else path
        name = path.absolute().parent.name if path.name == "config.json" else path.stem
    elif _HUB_ID.fullmatch(source):
        path, name = download_config(source), source
    else:
        # A name that differs in a number is another model, and no misspelling.
        alike = [name for name in PRESETS if re.findall(r"\d+", name) == re.findall(r"\d+", source)]
        problem = unknown("model", source, PRESETS, suggested=alike)
        raise InputError(f"{problem} Or give a config.json or a Hugging Face id (owner/name).")
    try:
        config = json.loads(read_text(path, limit_bytes=MAX_CONFIG_BYTES))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Give the model's config.json.") from None
    return {"name": name} | from_config(config, source)
