"""A trainer's settings as flat keys, from YAML, TOML or the command that launches it."""

import os
import re
import shlex
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase, translate
from functools import cache
from itertools import accumulate
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.io import DATA, read_text
from meshlens.roofline.units import parse_count, parse_number, parse_switch

from .shell import Script, is_unknown, read_script, shown

REST = -1  # the size of an axis that takes the devices which the others leave
_EMPTY = ("", "none", "null", "~")
_OFF = (*_EMPTY, "false", "0", "-1")

T = TypeVar("T")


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
    """

    values: dict[str, str]
    spell: Callable[[str], str] = str
    named: list[Unmodelled] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    defaults: dict[str, str] = field(default_factory=dict)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key, "").lower() not in _EMPTY

    def text(self, key: str, default: str = "") -> str:
        """Returns a key's text. It raises if only running the script could tell it."""
        self.used.add(key)
        if key not in self.values:
            self.defaults[key] = default or self.defaults.get(key, "")
            return default
        if is_unknown(value := self.values[key]):
            raise InputError(
                f"{self.spell(key)} is {shown(value)[:60]}, which only running the script could tell. "
                "Write its value in the file."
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
        if is_unknown(value := self.values.get(key, "")) and self.spell(key).startswith("--"):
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

    def unmodelled(self, trainer: str) -> tuple[Unmodelled, ...]:
        """Returns what was named, then every key that was not read, unless it is known to leave the cost alone."""
        left = [
            Unmodelled(self.spell(key), shown(value), unread=is_unknown(value))
            for key, value in self.values.items()
            if key not in self.used and not _as_priced(trainer, key, value)
        ]
        return tuple(dict.fromkeys([*self.named, *left]))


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


def _as_priced(trainer: str, key: str, value: str) -> bool:
    """Whether a key that was not read hardly changes the cost, or has the value that the price assumes."""
    if _harmless(trainer).match(key):
        return True
    usual = (text_of(values) for keys, values in trainer_data(trainer)["usual"].items() if fnmatchcase(key, keys))
    return _plain(value) in next((values.split("|") for values in usual), _OFF)


@cache
def _harmless(trainer: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, trainer_data(trainer)["harmless"].split())))


def _plain(text: str) -> str:
    """One spelling for equal values, such as `1.0` and `1`, or `[a, b]` and `a,b`."""
    text = re.sub(r"[\s\[\]'\"]", "", text.lower())
    return re.sub(r"^(-?\d+)\.0*$", r"\1", text)


# Reads YAML and TOML as flat keys and text, within limits that no trainer's file comes near.


MAX_CONFIG_BYTES = 300_000  # MaxText's base.yml, the largest by far, has 80,000
MAX_VALUES = 50_000  # once YAML's aliases are written out
MAX_DEPTH, MAX_DOTS = 32, 200
_PLAIN_TAGS = ("str", "int", "float", "bool", "null", "seq", "map", "merge", "value", "timestamp")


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
        return [each for pair in node.value for each in pair]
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


# Finds the command that launches a trainer in a script, and reads its flags and its GPU count.


_FLAG = re.compile(r"--[A-Za-z]")
_BARE_ARGUMENTS = re.compile(r"(?:\s|#.*\n)*+(?:--[A-Za-z]|(?:[a-z][\w.]*+=\S*+\s*+)++$)")
_PROGRAM = re.compile(r".*\.(py|sh)|(?i:maxtext|torchtitan)(\.\w+)+")
# An unknown word of this look stands for arguments of its own, not for the value of the flag before it.
_MORE_ARGUMENTS = re.compile(r"--.*|\$\{?([@*]|\w*(args|opts|options|flags|params|overrides)\b).*", re.IGNORECASE)
_ENVIRONMENTS = re.compile(r"activate|conda|bashrc|profile")


@dataclass(frozen=True)
class Command:
    """The command that launches a trainer.

    Attributes:
        launcher: The words before the trainer's program, such as `torchrun` and its flags.
        arguments: The words after it.
        variables: The script's variables.
        folder: Where the script is.
        unread: Parts of the script that may bear on the run and could not be read.
    """

    launcher: list[str]
    arguments: list[str]
    variables: dict[str, str]
    folder: Path
    unread: list[str] = field(default_factory=list)

    @property
    def gpus(self) -> int | None:
        """The GPUs that the launcher or the `#SBATCH` lines ask for, if they say."""
        flags = read_flags(self.launcher + self.arguments)[0]
        per_node = _count(flags.get("nproc_per_node"), self.variables.get("SLURM_GPUS_ON_NODE"))
        nodes = _count(flags.get("nnodes", self.variables.get("SLURM_NNODES", "1")))
        return per_node * nodes if per_node and nodes else _count(self.variables.get("NGPU"))

    def find(self, name: str) -> Path | None:
        """Finds a file that the command names, by as much of its path as exists beside the script or here."""
        parts = PurePosixPath(shown(name).replace("\\", "/")).parts[-16:]
        tails = (Path(*parts[start:]) for start in range(len(parts)))
        return existing(folder / tail for tail in tails for folder in (self.folder, Path()))


def existing(paths: Iterable[Path]) -> Path | None:
    """Returns the first of `paths` that is a plain file."""
    return next(filter(os.path.isfile, paths), None)


def _count(*texts: str | None) -> int | None:
    """The first of `texts` that starts with a count as a word of its own."""
    matches = (re.match(r"[1-9][0-9]{0,8}(?!\S)", text or "") for text in texts)
    return next((int(match[0]) for match in matches if match), None)


def script_of(text: str) -> Script:
    """Reads a script, or a plain list of arguments, which may run over many lines and needs no quotes."""
    if not _BARE_ARGUMENTS.match(text) or "$" in text:
        return read_script(text)
    try:
        return Script([[word.strip() for word in shlex.split(text, comments=True)]], {}, [])
    except ValueError as error:
        raise InputError(f"The arguments cannot be read: {error}. Check their quotes.") from None


def find_command(script: Script, signature: re.Pattern[str], folder: Path) -> Command | None:
    """Returns the script's last command with a word that matches `signature`.

    A script that only collects arguments, and launches nothing, gives all of them as one command.
    """
    launches = [words for words in script.commands if not _FLAG.match(words[0]) and any(map(signature.match, words))]
    skipped = [name for name in script.sourced if not _ENVIRONMENTS.search(name)]
    if launches:
        *earlier, words = launches
        stray = [each for each in script.commands if _FLAG.match(each[0])]  # after a line that lacks its backslash
        skipped += [" ".join(each) for each in [*earlier, *stray] if each != words]
    else:
        words = [word for each in script.commands for word in each]
        for name, value in script.variables.items():
            words += value.split() if _FLAG.match(value.strip()) else [f"{name}={value}"] * name.islower()
        if not any(map(signature.match, words)):
            return None
    first_flag = next(at for at, word in enumerate(words) if signature.match(word))
    start = max((at + 1 for at, word in enumerate(words[: first_flag + 1]) if _PROGRAM.fullmatch(word)), default=0)
    more = [word for word in words[start:] if is_unknown(word) and _MORE_ARGUMENTS.fullmatch(shown(word))]
    more = [word for word in more if not _FLAG.match(word)]
    arguments = [word for word in words[start:] if word not in more]
    return Command(words[:start], arguments, script.variables, folder, skipped + more)


def read_flags(words: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Reads `--a-b=1 --c 2 3 --d` as `{"a_b": "1", "c": "2 3", "d": "true"}`, and returns the other words too."""
    flags: dict[str, list[str]] = {}
    others: list[str] = []
    values = others
    for word in words:
        if _FLAG.match(word):
            key, *given = re.split(r"[= ]", word[2:], maxsplit=1)
            flags[key.replace("-", "_")] = given
            values = others if given else given
        elif is_unknown(word) and values:
            others.append(word)
        else:
            values.append(word)
    return {key: " ".join(given).strip("'\"") if given else "true" for key, given in flags.items()}, others


def write_flags(flags: dict[str, str]) -> list[str]:
    """The inverse of `read_flags`, for keys that are spelt as the trainer wants them."""
    words = []
    for key, value in flags.items():
        values = value.split()
        words += [key] if value == "true" else [f"{key}={value}"] if len(values) == 1 else [key, *values]
    return words
