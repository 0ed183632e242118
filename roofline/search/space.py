"""Which layouts a search considers: every valid one that the user allows and the software can run."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import InputError
from ..hardware.stack import Stack
from ..units import Amount
from ..workload.job import Job
from ..workload.layout import AXES, CHOICES, Layout, parse_setting
from ..workload.rules import Rule, valid

# What a stack or a trainer can run, so that a search offers nothing else.


def _no_rules(job: Job, layouts: Layout) -> Iterable[Rule]:
    return ()


@dataclass(frozen=True)
class Abilities:
    """The layouts that some training software can run. A setting that the user pins is exempt.

    Attributes:
        name: The software, as a message names it.
        values: For a layout key, the only values that it has, plainest first. A list of names or switches replaces
            the search's usual one, and a list of numbers filters it.
        rules: Further conditions, on a `Layout` whose fields are arrays. Pinning a rule's `key` waives the rule.
    """

    name: str = ""
    values: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    rules: Callable[[Job, Layout], Iterable[Rule]] = _no_rules


# `jit` compiles one program for all stages, which only GPipe is. PyTorch's GPipe is not that program: it is 1F1B with
# more activations held. Megatron-LM has 1F1B alone, plain or interleaved. All but JAX can update weights on the host.
_ON_THE_HOST = {"offload": CHOICES["offload"]}
_PYTORCH = {"schedule": ("1f1b", "zero_bubble")} | _ON_THE_HOST
_STACK_VALUES: dict[str, dict[str, tuple[Any, ...]]] = {
    "jax": {"schedule": ("gpipe",)},
    "maxtext": {"schedule": ("gpipe",)},
    "megatron": {"schedule": ("1f1b",), "loss_chunks": (1,)} | _ON_THE_HOST,
    "pytorch-fsdp": _PYTORCH,
    "torchtitan": _PYTORCH,
}


def abilities_of(stack: str) -> Abilities:
    """Returns what the stack of this name can run. `generic` stands for any trainer, so it runs everything."""
    return (
        Abilities(f"the {stack} stack", _STACK_VALUES[stack])
        if stack in _STACK_VALUES
        else Abilities(values=_ON_THE_HOST)
    )


_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_CONDITION = re.compile(r"\s*([\w-]+)\s*(<=|>=|!=|<|>|==?)(.+)")


@dataclass(frozen=True)
class Space:
    """The layouts that a search may offer. The default is every valid one.

    Attributes:
        pins: For a layout key, the values that the user listed.
        bounds: The user's other conditions, each as a key, a sign such as `<=` and a value.
        abilities: What the training software can run. A pin overrides it.
        meshes: If any are listed, the only meshes, each with its `etp`.

    Example:
        >>> Space.parse("tp<=8,remat=full|none").runnable_on("jax").options("schedule", ["1f1b", "gpipe"])
        ['gpipe']
    """

    pins: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    bounds: tuple[tuple[str, str, Any], ...] = ()
    abilities: Abilities = field(default_factory=Abilities)
    meshes: tuple[Layout, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Space":
        """Reads conditions such as `tp<=8,microbatch>=2,remat=full|none,schedule!=dualpipe`."""
        pins, bounds = {}, []
        for condition in filter(str.strip, text.split(",")):
            if not (match := _CONDITION.fullmatch(condition)):
                raise InputError(
                    f"{condition[:40]!r} is not a condition. Write it like tp<=8, pp=1 or remat=full|none."
                )
            key, sign = match[1].lower().replace("-", "_"), match[2]
            values = tuple(dict.fromkeys(parse_setting(key, value) for value in match[3].split("|")))
            if sign in ("=", "=="):
                if key in pins:
                    raise InputError(f"{key} is pinned twice. List its choices once, as {key}=a|b.")
                pins[key] = values
            elif sign == "!=" or type(values[0]) is int:
                bounds += [(key, sign, value) for value in values]
            else:
                raise InputError(f"{key} is not a number, so it takes = or != and not {sign}.")
        return cls(pins, tuple(bounds))

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Space":
        """Returns the space that pins each of `settings` to its one value."""
        return cls().pinned(settings)

    @property
    def text(self) -> str:
        """The pins and bounds, as `parse` reads them."""
        pins = (f"{key}={'|'.join(map(_written, values))}" for key, values in self.pins.items())
        return ",".join([*pins, *(f"{key}{sign}{_written(value)}" for key, sign, value in self.bounds)])

    def pinned(self, settings: dict[str, Any]) -> "Space":
        """Returns this space with each of `settings` pinned to its one value, in place of any earlier pin."""
        return replace(self, pins=self.pins | {key: (value,) for key, value in settings.items()})

    def on_meshes(self, layouts: Sequence[Layout]) -> "Space":
        """Returns this space with only the meshes of these layouts, and only their values of `ep` and `order`."""
        keys = (*AXES, "ep", "etp", "order")
        pins = {key: tuple(dict.fromkeys(getattr(layout, key) for layout in layouts)) for key in keys}
        return replace(self, pins=self.pins | pins, meshes=tuple(layouts))

    def limited_to(self, abilities: Abilities) -> "Space":
        """Returns this space with only what a trainer can run, in place of any earlier such limit."""
        return replace(self, abilities=abilities)

    def runnable_on(self, stack: str | Stack) -> "Space":
        """Returns this space with only what a stack can run."""
        return self.limited_to(abilities_of(stack if isinstance(stack, str) else stack.shipped))

    def narrowed(self, pins: dict[str, tuple[Any, ...]]) -> "Space":
        """Returns this space with more pins. Values that it rules out are dropped, and so is a pin left empty."""
        allowed = {key: tuple(self.allowed(key, values)) for key, values in pins.items()}
        return replace(self, pins=self.pins | {key: values for key, values in allowed.items() if values})

    def allowed(self, key: str, values: Iterable[Any]) -> list[Any]:
        """Returns those of `values` that the setting `key` may take."""
        listed = self.pins.get(key, self.abilities.values.get(key))
        kept = [value for value in values if listed is None or value in listed]
        for bounded, sign, limit in self.bounds:
            kept = [value for value in kept if bounded != key or _COMPARISONS[sign](value, limit)]
        return kept

    def options(self, key: str, usual: Sequence[Any]) -> list[Any]:
        """Returns the values of `key` to try: the pinned ones, or else the software's, or else the `usual` ones."""
        own = self.abilities.values.get(key, usual)
        are_numbers = all(type(value) is int for value in own)
        return self.allowed(key, self.pins.get(key, usual if are_numbers else own))

    def mentions(self, key: str) -> bool:
        """Returns whether the user has pinned or bounded the setting `key`."""
        return key in self.pins or any(bounded == key for bounded, _, _ in self.bounds)

    def runs(self, job: Job, layouts: Layout) -> Amount:
        """Returns which of a grid of layouts are valid, and keep the software's own rules."""
        mask = valid(job, layouts)
        for rule in self.abilities.rules(job, layouts):
            if rule.key not in self.pins:
                mask = mask & rule.holds
        return mask


def _written(value: Any) -> str:
    return "+".join(value) if isinstance(value, tuple) else str(value).lower()
