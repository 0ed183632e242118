"""A trainer's keys and values as text, from YAML or TOML, with a record of which ones the price follows."""

import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase, translate
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.io import DATA, read_text
from meshlens.roofline.units import parse_count, parse_number, parse_switch

MAX_CONFIG_BYTES = 300_000  # MaxText's base.yml has 140,000, and what torchtitan prints of a large model 160,000
MAX_VALUES = 50_000  # once YAML's aliases are written out
MAX_DEPTH, MAX_DOTS = 32, 200
REST = -1  # the size of an axis that takes the devices which the others leave

# What only running a script could tell stays in a value as its source text, moved to Unicode's private plane, where no
# later parsing or splitting can see into it.
_HIDE = {code: 0xF0000 + code for code in range(128)}
ANY_COUNT = "\U000f0080"  # marks an unknown that may be any number of words, or none
UNKNOWN = re.compile(f"[\U000f0000-{ANY_COUNT}]")
_SHOW = {hidden: code for code, hidden in _HIDE.items()} | {ord(ANY_COUNT): None}

_EMPTY = ("", "none", "null", "~")
_OFF = (*_EMPTY, "false", "0", "-1")
_PLAIN_TAGS = ("str", "int", "float", "bool", "null", "seq", "map", "merge", "value", "timestamp")

T = TypeVar("T")


def as_unknown(source: str) -> str:
    """Returns text that stands for the value of `source`, such as `$(hostname)`, which only a run could tell."""
    return source.translate(_HIDE)


def is_unknown(value: str) -> bool:
    """Says whether any part of a value is unknown."""
    return bool(UNKNOWN.search(value))


def shown(value: str) -> str:
    """Returns a value for people to read, with its unknown parts as the script writes them."""
    return value.translate(_SHOW)


class Unmodelled(NamedTuple):
    """Something in a trainer's configuration that may change the cost of a step, and that the price does not follow.

    Attributes:
        key: The key as the trainer spells it, or a part of a script.
        value: Its value or default, or None where it is a switch's absence that matters.
        priced_as: What the price takes in its place, such as `remat=full`. It is empty if the key is left out.
        unread: Whether its meaning could not be read, since the script would have to run or a file is missing.
    """

    key: str
    value: str | None = ""
    priced_as: str = ""
    unread: bool = False


def text_of(value: object) -> str:
    """Returns a value as a command line gives it: `true` for True, and a list with commas."""
    if isinstance(value, list | tuple):
        return ",".join(map(text_of, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass
class Settings:
    """The values that a configuration gives, as text. Each read marks its key as modelled.

    Attributes:
        values: The text of each key. Keys are spelt with underscores, and sections with dots.
        spell: Gives a key as the trainer's users write it.
        named: What has been found so far that the price does not follow.
        used: The keys that have been read.
        defaults: What the trainer takes for those of them that were left out.
        inherited: The keys whose values come from the trainer's own file of defaults.
    """

    values: dict[str, str]
    spell: Callable[[str], str] = str
    named: list[Unmodelled] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    defaults: dict[str, str] = field(default_factory=dict)
    inherited: set[str] = field(default_factory=set)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key, "").lower() not in _EMPTY

    def text(self, key: str, default: str = "") -> str:
        """Returns a key's text. It raises if only running the script could tell it."""
        self.used.add(key)
        if key not in self.values:
            self.defaults[key] = default or self.defaults.get(key, "")
            return default
        if is_unknown(value := self.values[key]):
            what = "may or may not be given" if _is_argument(key, value) else f"is {shown(value)[:60]}"
            raise InputError(
                f"{self.spell(key)} {what}, which only running the script could tell. Write its value in the file."
            )
        return value

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        """Returns a whole number of at least `least`, which may be `REST`. With no `default` the key is required."""
        text = self.text(key, str(default or ""))
        if key not in self:
            if default is None:
                raise InputError(f"{self.spell(key)} is missing. Add it.")
            return default
        if least == REST and _plain(text) == "-1":
            return REST
        return parse_count(text, self.spell(key), zero=least == 0)

    def number(self, key: str, default: float) -> float:
        """Returns a positive number, or 0 for the -1 or the like with which trainers turn a key off."""
        text = self.text(key, str(default))
        return 0 if _plain(text) in _OFF else parse_number(text, self.spell(key))

    def switch(self, key: str, default: bool = False) -> bool:
        """Returns whether a switch is on."""
        value = self.values.get(key, "")
        if is_unknown(value) and self.spell(key).startswith("--") and not _is_argument(key, value):
            self.used.add(key)
            self.named.append(Unmodelled(shown(value), unread=True))  # such a flag takes no value, so this is not one
            return True
        text = self.text(key, "true" if default else "")
        return parse_switch(text, self.spell(key)) if key in self else default

    def items(self, key: str, default: str = "") -> list[str]:
        """Returns a list, whether it is written `[a, b]`, `a,b` or `a b`."""
        return re.findall(r"[^\s,\[\]()'\"]+", self.text(key, default))

    def meaning(self, key: str, meanings: Mapping[str, T], default: str) -> T:
        """Looks a key's value up in `meanings`, whatever its case."""
        text = self.text(key, default)
        for word, meaning in meanings.items():
            if word.lower() == text.lower():
                return meaning
        raise unknown(self.spell(key), text, filter(None, meanings))

    def skip(self, *keys: str) -> None:
        """Marks keys as having no effect on this run."""
        self.used.update(keys)

    def name(self, key: str, priced_as: str = "") -> None:
        """Records that the price does not follow a key's value, or its absence, and what it takes instead."""
        self.used.add(key)
        value = self.values.get(key, self.defaults.get(key) or None)
        self.named.append(Unmodelled(self.spell(key), value and shown(value), priced_as))

    def refuse(self, key: str, effect: str) -> InputError:
        """Returns the error for a setting that changes the cost by more than a price's range, and is not modelled."""
        value = shown(self.values.get(key, self.defaults.get(key, "")))[:60]
        said = self.spell(key) if value == "true" and self.spell(key).startswith("--") else f"{self.spell(key)}={value}"
        return InputError(f"{said} {effect}, which meshlens cannot price. Take it out to price the run without it.")

    def unmodelled(self, trainer: str) -> tuple[Unmodelled, ...]:
        """Returns what was named, then each unread key that is neither harmless nor at its default.

        Raises:
            InputError: For such a key that the trainer's data file lists as `refused`.
        """
        left = list(self.named)
        for key, value in self.values.items():
            effect, usual = (_look_up(trainer, table, key) for table in ("refused", "usual"))
            is_default = _plain(value) in (usual.split("|") if usual else _OFF)
            if key in self.used or is_default:
                continue
            if effect:
                raise self.refuse(key, effect)
            if not _harmless(trainer).match(key) and (usual or key not in self.inherited):
                left.append(Unmodelled(self.spell(key), shown(value), unread=is_unknown(value)))
        return tuple(dict.fromkeys(left))


def _is_argument(key: str, value: str) -> bool:
    """Whether an unknown value stands for the whole argument, which a script adds under some condition."""
    return shown(value).lstrip("-").replace("-", "_").partition("=")[0] == key


def inverse(table: Mapping[str, str]) -> dict[str, str]:
    """Turns a table from our words to a trainer's into one from the trainer's to ours."""
    return {theirs: ours for ours, theirs in table.items()}


def unread(parts: Iterable[str]) -> list[Unmodelled]:
    """Returns the records for parts of a script, or files, that could not be read."""
    return [Unmodelled(shown(part), unread=True) for part in parts]


@cache
def trainer_data(name: str) -> dict[str, Any]:
    """Returns one of the files in data/trainers/."""
    return tomllib.loads((DATA / "trainers" / f"{name}.toml").read_text(encoding="utf-8"))


def _look_up(trainer: str, table: str, key: str) -> str:
    """Returns a key's entry in a table of the trainer's data file, whose keys are patterns."""
    entries = trainer_data(trainer)[table].items()
    return next((text_of(entry) for pattern, entry in entries if fnmatchcase(key, pattern)), "")


@cache
def _harmless(trainer: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, trainer_data(trainer)["harmless"].split())))


def _plain(text: str) -> str:
    """One spelling for equal values, such as `1.0` and `1`, or `[a, b]` and `a,b`."""
    text = re.sub(r"[\s\[\]'\"]", "", text.lower())
    return re.sub(r"^(-?\d+)\.0*$", r"\1", text)


def read_config_text(path: Path) -> str:
    """Returns the text of a configuration file or script."""
    return read_text(path, limit_bytes=MAX_CONFIG_BYTES)


def read_toml(path: Path) -> dict[str, str]:
    """Returns a TOML file's values by their dotted keys."""
    text = read_config_text(path)
    if any(line.count(".") > MAX_DOTS for line in text.splitlines()):  # a dotted key costs the square of its length
        raise InputError(f"{path} has a line past the limit of {MAX_DOTS} dots. Check that it is the right file.")
    try:
        return dict(_toml_values(tomllib.loads(text), ""))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML ({error}). Correct it.") from None


def _toml_values(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _toml_values(value, f"{prefix}{key}.")
        else:
            yield prefix + key, text_of(value)


def read_yaml(path: Path) -> dict[str, str]:
    """Returns a YAML file's values by their dotted keys. It builds no object, so no tag can run code."""
    import yaml

    try:
        text = read_config_text(path)
        steps: dict[type | None, int] = {yaml.CollectionStartEvent: 1, yaml.CollectionEndEvent: -1}
        depths = accumulate(steps.get(type(event).__base__, 0) for event in yaml.parse(text, yaml.CSafeLoader))
        if any(depth > MAX_DEPTH for depth in depths):  # the composer would overflow its stack
            raise RecursionError
        root = yaml.compose(text, yaml.CSafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} holds no `key: value` lines. Give MaxText's YAML file.")
        _check_nodes(root, path)
        return dict(_yaml_values(root, "", path))
    except yaml.YAMLError as error:
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        mark = getattr(error, "problem_mark", None)
        raise InputError(f"{path} is not valid YAML{f' at line {mark.line + 1}' if mark else ''}: {problem}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to read. Check that it is the right file.") from None


def _children(node: Any) -> list[Any]:
    if node.id == "mapping":
        return [child for pair in node.value for child in pair]
    return node.value if node.id == "sequence" else []


def _check_nodes(root: Any, path: Path) -> None:
    waiting, values, characters = [root], 0, 0
    while waiting:
        node = waiting.pop()
        if node.tag.removeprefix("tag:yaml.org,2002:") not in _PLAIN_TAGS:
            raise InputError(f"{path} has the tag {node.tag[:80]} at line {node.start_mark.line + 1}. Write a value.")
        waiting += _children(node)
        values, characters = values + len(_children(node)), characters + len(node.value)
        if values > MAX_VALUES or characters > 2 * MAX_CONFIG_BYTES:
            raise InputError(f"{path} expands past the limit of {MAX_VALUES:,} values. Check its aliases.")


def _yaml_values(mapping: Any, prefix: str, path: Path) -> Iterator[tuple[str, str]]:
    seen = set()
    for key, value in sorted(mapping.value, key=lambda pair: pair[0].value != "<<"):  # what is merged comes first
        name = _yaml_text(key)
        if name in seen:
            raise InputError(f"{path} gives {name[:60]} twice, again at line {key.start_mark.line + 1}. Keep one.")
        seen.add(name)
        if value.id == "mapping":
            yield from _yaml_values(value, prefix if name == "<<" else f"{prefix}{name}.", path)
        else:
            yield prefix + name, _yaml_text(value)


def _yaml_text(node: Any) -> str:
    return node.value if node.id == "scalar" else ",".join(map(_yaml_text, _children(node)))
