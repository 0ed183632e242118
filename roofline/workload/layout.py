"""How a step is split over GPUs, and how that is written: `dp=2,fsdp=8,tp=8,microbatch=1,remat=full`."""

import re
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import InputError, unknown
from ..io import join_settings, mesh_text, split_settings
from ..ledger import Strided, strides
from ..units import Amount, parse_count, parse_switch
from .models import Model

AXES = ("pp", "dp", "fsdp", "cp", "tp")
OUTPUTS = ("qkv", "attn", "out", "up", "down")
USUAL_OFFLOADS = ("none", "optimizer", "activations", "optimizer+activations")
CHOICES = {
    "schedule": ("1f1b", "gpipe", "zero_bubble", "dualpipe"),
    "cp_kind": ("ring", "all_gather", "all_to_all"),
    "offload": (*USUAL_OFFLOADS, "optimizer+master", "optimizer+master+activations"),
}
MAX_GPUS = 999_999
_OFF = {"ep": "1", "etp": "1", "tp_overlap": "false", "offload": "none", "loss_chunks": "1"}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """One layout or, with NumPy arrays that broadcast in place of its values, a whole grid of them.

    The five mesh axes multiply to the number of GPUs. docs/layouts.md says what each field means.
    """

    pp: int = 1
    dp: int = 1
    fsdp: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1
    etp: int = 1
    zero: int = 0
    microbatch: int = 1
    remat: str = "none"
    schedule: str = "1f1b"
    virtual: int = 1
    sp: bool = False
    tp_overlap: bool = False
    cp_kind: str = "ring"
    offload: str = "none"
    order: tuple[str, ...] = AXES  # outermost first
    loss_chunks: int = 1  # pieces in which a microbatch's logits are made, and made again for the backward pass

    @classmethod
    def of(cls, text: str) -> "Layout":
        """Returns the layout as it is written, with plain defaults for the rest. A search finds the best instead."""
        given = parse_layout(text)
        return cls(**({"zero": 3 if given.get("fsdp", 1) > 1 else 0, "sp": given.get("tp", 1) > 1} | given))

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each mesh axis, outermost first."""
        return {axis: getattr(self, axis) for axis in self.order}

    @property
    def gpus(self) -> int:
        """The number of GPUs in the mesh."""
        return self.pp * self.dp * self.fsdp * self.cp * self.tp

    def microbatches(self, batch: int) -> int:
        """Returns how many microbatches each data-parallel rank runs in a step of `batch` sequences."""
        return batch // (self.dp * self.fsdp * self.microbatch)

    @property
    def spmd_pipeline(self) -> bool:
        """GPipe, circular with `virtual` above 1, is one program that all stages run. The other schedules are not."""
        return (self.pp > 1) & (self.schedule == "gpipe")

    def keeps(self, output: str) -> Amount:
        """Returns whether the backward pass finds `output` saved: one of `OUTPUTS`, or `elementwise` for the rest."""
        return np.reshape([output in _kept(remat) for remat in np.ravel(self.remat)], np.shape(self.remat))

    def offloads(self, what: str) -> Amount:
        """Returns whether `optimizer`, `master` or `activations` is kept in host memory."""
        return np.strings.find(self.offload, what) >= 0

    @cached_property
    def strides(self) -> dict[str, Amount]:
        """How far apart the device ids of neighbours are, along each axis."""
        return strides(self.mesh)

    @cached_property
    def ep_factors(self) -> dict[str, Amount]:
        """The inner factor of each axis that `ep` takes. They multiply to `ep` when the layout is valid."""
        factors, left = {}, self.ep
        for axis in (axis for axis in reversed(self.order) if axis != "pp"):
            factors[axis] = np.gcd(left, getattr(self, axis) // (self.etp if axis == "tp" else 1))
            left = left // factors[axis]
        return factors

    def groups(self, *axes: str) -> Strided:
        """Returns the GPUs that differ only along `axes`. The name `ep` stands for the factors that it takes."""
        if axes == ("ep",):
            return Strided(tuple((size, self.strides[axis]) for axis, size in self.ep_factors.items()))
        return Strided(tuple((getattr(self, axis), self.strides[axis]) for axis in axes))

    def expert_groups(self, *axes: str) -> Strided:
        """Returns the GPUs along `axes` that hold the same experts: what `ep` and `etp` leave of each axis."""
        taken = {axis: self.ep_factors[axis] * (self.etp if axis == "tp" else 1) for axis in axes}
        return Strided(tuple((getattr(self, axis) // size, self.strides[axis] * size) for axis, size in taken.items()))

    def to_dict(self) -> dict[str, Any]:
        """Returns every field, in types that JSON has."""
        return asdict(self) | {"order": list(self.order)}

    def mesh_text(self) -> str:
        """Returns the axes above 1 as they are written, such as `fsdp=8,tp=2`."""
        return mesh_text(self.mesh) or "dp=1"

    def settings(self) -> dict[str, str]:
        """Returns the settings that have an effect on this mesh and are not plainly off, as they are written."""
        return {key: value for key, value in self._choices().items() if value != _OFF.get(key)}

    def _choices(self) -> dict[str, str]:
        """The settings for which a search on this mesh could choose another value."""
        applies = {
            "ep": self.gpus > self.pp,
            "etp": self.tp > 1,
            "zero": self.dp * self.fsdp * self.cp > 1,
            "microbatch": True,
            "remat": True,
            "schedule": self.pp > 1,
            "virtual": self.pp > 1,
            "sp": self.tp > 1,
            "tp_overlap": self.tp > 1 or self.tp_overlap,
            "cp_kind": self.cp > 1,
            "offload": True,
            "loss_chunks": True,
            "order": self.order != AXES,
        }
        values = vars(self) | {"order": "+".join(self.order)}
        return {key: str(values[key]).lower() for key in applies if applies[key]}

    def text(self, model: Model | None = None) -> str:
        """Returns the layout written in full, so that reading it back leaves nothing to be chosen.

        Given a `model` without experts, it leaves out `ep` and `etp`.
        """
        unneeded = ("ep", "etp") if model and not model.experts else ()
        written = {key: value for key, value in self._choices().items() if key not in unneeded}
        return f"{self.mesh_text()},{join_settings(written)}"

    def __str__(self) -> str:
        return self.text()


KEYS = tuple(field.name for field in fields(Layout))


def _kept(remat: str) -> tuple[str, ...]:
    if remat in ("none", "selective"):
        return tuple(name for name in (*OUTPUTS, "elementwise") if name != "attn" or remat == "none")
    return tuple(remat.split("+"))


def parse_layout(text: str) -> dict[str, Any]:
    """Returns the settings that `text` gives, and only those."""
    settings = split_settings(text, "A layout")
    return {key.lower().replace("-", "_"): parse_setting(key, value) for key, value in settings.items()}


def parse_setting(key: str, text: str) -> Any:
    """Returns the value of one setting from its text, such as 8 from `tp` and "8"."""
    key, text = key.lower().replace("-", "_"), text.strip().lower()
    if key not in KEYS:
        raise unknown("layout key", key, KEYS)
    if key in CHOICES:
        value = _parse_offload(text) if key == "offload" else text.replace("-", "_")
        if value not in CHOICES[key]:
            raise unknown(key, text, CHOICES[key])
        return value
    if key in ("sp", "tp_overlap"):
        return parse_switch(text, key)
    if key == "remat":
        return _parse_remat(text)
    if key == "order":
        return _parse_order(text)
    count = parse_count(text, key, zero=key == "zero")
    if count > (limit := 3 if key == "zero" else MAX_GPUS):
        raise InputError(f"{key}={count:,} is past the limit. Choose at most {limit:,}.")
    return count


def _parse_offload(text: str) -> str:
    """The parts may come in any order. The master weights leave only with the optimizer's state."""
    named = {"optimizer", "activations"} if text == "both" else {name.strip() for name in text.split("+")}
    named |= {"optimizer"} if "master" in named else set()
    return next((choice for choice in CHOICES["offload"] if set(choice.split("+")) == named), text)


def _parse_remat(text: str) -> str:
    if text in ("none", "full", "selective"):
        return text
    names = [name.strip() for name in text.split("+")]
    for name in names:
        if name not in OUTPUTS:
            raise unknown("remat", name, ("none", "full", "selective", *OUTPUTS))
    return "+".join(name for name in OUTPUTS if name in names)


def _parse_order(text: str) -> tuple[str, ...]:
    """The named axes trade places; the others stay where they are."""
    named = re.split(r"[+:/>\s-]+", text)
    if len(set(named)) != len(named) or not set(named) <= set(AXES):
        raise InputError(f"order={text[:40]} must name mesh axes once each, outermost first, as in order=dp+pp+tp.")
    moved = iter(named)
    return tuple(next(moved) if axis in named else axis for axis in AXES)
