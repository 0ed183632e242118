"""The models that trainers know by name, in our dimensions."""

from dataclasses import fields, replace
from functools import cache
from operator import attrgetter
from typing import Any

from meshlens.roofline.workload.models import PRESETS, Model, load_model

from .settings import text_of, trainer_data

# Each dimension, and what it is compared by. A pattern can be written in several ways.
_COMPARED = {field.name: field.name for field in fields(Model) if field.compare and field.name != "name"}
_COMPARED |= {"attention_pattern": "attention_kinds", "mlp_pattern": "mlp_kinds"}
_shape = attrgetter(*_COMPARED.values())


@cache
def known_models() -> dict[str, Model]:
    """Returns our presets, then the other models that a trainer ships, by our names for them."""
    specs = {name: name for name in PRESETS} | trainer_data("models")["shapes"]
    return {name: replace(load_model(spec), name=name) for name, spec in specs.items()}


def changed(model: Model, dimensions: dict[str, Any]) -> Model:
    """Returns `model` with other `dimensions`. Its windows keep their share of the layers."""
    changes = {key: value for key, value in dimensions.items() if value != getattr(model, key)}
    if "layers" in changes:
        changes["window_layers"] = round(model.window_layers / model.layers * changes["layers"])
    return recognized(replace(model, name=f"{model.name} (modified)", **changes)) if changes else model


def shipped_models(trainer: str) -> dict[str, Model]:
    """Returns the models that a trainer ships, by its names for them."""
    return {theirs: known_models()[ours] for theirs, ours in trainer_data("models")[trainer].items()}


def recognized(model: Model) -> Model:
    """Returns the known model of this shape, so that it has its usual name, or else `model` itself."""
    return _by_shape().get(_shape(model), model)


@cache
def _by_shape() -> dict[tuple[Any, ...], Model]:
    return {_shape(model): model for model in reversed(known_models().values())}


def differences(model: Model, other: Model) -> dict[str, Any]:
    """Returns the dimensions of `model` that `other` does not share."""
    pairs = zip(_COMPARED, _shape(model), _shape(other), strict=True)
    return {key: getattr(model, key) for key, ours, theirs in pairs if ours != theirs}


def unset_dimensions(model: Model, written: Model) -> tuple[str, ...]:
    """Returns, as `key=value`, what a launch that builds the model `written` leaves out of `model`."""
    return tuple(f"{key}={text_of(value)}" for key, value in differences(model, written).items() if value != "")
