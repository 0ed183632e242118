"""Declares a command's options once, as dataclass fields that are both flags and keywords, and parses their values."""

import itertools
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.io import check_writable, expanded, join_settings
from meshlens.roofline.units import parse_count, parse_number, parse_switch

# Readers turn what a user gave for an option into its value.
#
# A reader takes the text and the option's flag, as in `("4M", "--batch_tokens")`, and raises `InputError` on bad input.


Reader = Callable[[str, str], Any]
ALL = sys.maxsize  # the value of `all`


def parse_text(text: str, name: str) -> str:
    """Takes the text as it is."""
    return text


def parse_share(text: str, name: str) -> float:
    """Reads `0.05` or `5%`."""
    percent = text.strip().endswith("%")
    if not any(map(str.isdigit, text)):
        raise InputError(f"{name} is a share, as in 0.1 or 10%, not {text[:40]!r}.")
    share = parse_number(text.strip().removesuffix("%"), name, zero=True) / (100 if percent else 1)
    if share >= 1 and not percent:
        raise InputError(f"{name} is a share. For {share:g} percent, write {share / 100:g} or {share:g}%.")
    return share


def parse_count_or_all(text: str, name: str, *, zero: bool = False) -> int:
    """Reads a count, or `all`. With `zero`, the count may be 0."""
    if text.strip().lower() == "all":
        return ALL
    if text.strip().isalpha():
        raise InputError(f"{name} takes a number or all, not {text[:40]!r}.")
    return min(parse_count(text, name, zero=zero), ALL)


def parse_counts(text: str, name: str) -> list[int]:
    """Reads a list such as `64,128,256`. Commas that can only mark thousands, as in `16,384`, do not make a list."""
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text := text.strip()):
        whole = parse_count(text, name)
        if ",0" in text or whole.bit_count() == 1:
            return [whole]
    items = re.split(r",(?!0\d\d(?:,|$))", text.rstrip(","))
    return list(dict.fromkeys(parse_count(item, name) for item in items))


def parse_names(text: str, name: str) -> list[str]:
    """Reads a list of names or paths. The path of a file that exists may have commas of its own."""
    names = [text] if os.path.isfile(text) else [part.strip() for part in text.split(",") if part.strip()]
    return list(dict.fromkeys(names)) or [text]


def one_of(choices: Sequence[str]) -> Reader:
    """Returns a reader of one of these words, in any case."""

    def read(text: str, name: str) -> str:
        if text.lower() not in choices:
            raise unknown(name, text, choices)
        return text.lower()

    return read


def output_path(suffixes: Sequence[str] = ()) -> Reader:
    """Returns a reader of the name of a file to write. It tries the path at once, before any work is spent."""

    def read(text: str, name: str) -> Path:
        path = expanded(text)
        if suffixes and path.suffix.lower() not in suffixes:
            raise InputError(
                f"{name} takes its format from the file's name. End it with one of: {', '.join(suffixes)}."
            )
        check_writable(path)
        return path

    return read


# A command's options are a frozen dataclass whose fields are declared with the functions below.
#
# @dataclass(frozen=True, kw_only=True, eq=False, repr=False)
# class Example(JobOptions):
#     gpus: int = count("How many GPUs", default="64", section=RUNS_ON)
#
# Example.of(model="llama3-70b", gpus="1ki").gpus == 1024


MAX_POINTS = 256


@dataclass(frozen=True)
class Option:
    """How one option is given, read and explained."""

    meta: str  # stands for its value in the help, as in `N`
    about: str
    read: Reader = parse_text
    default: str | None = None  # as a user would type it
    section: str = ""  # its heading in the help
    kind: Literal["value", "switch", "output", "argument"] = "value"  # an argument needs no name before it
    repeats: bool = False  # it may be given several times, and its value is a tuple
    required: bool = False
    alias: str = ""  # a second name for it
    read_list: Reader | None = None  # reads several values, where the command takes a list of them
    takes: type | tuple[type, ...] = ()  # Python objects that are values as they are

    def value(self, given: object, name: str) -> Any:
        """Reads what the user gave for the option `name`. None stands for the default."""
        if isinstance(given, Mapping) and self.meta.startswith("NAME=A,"):  # as in {"tp": [1, 2]}
            given = [f"{key}={','.join(map(str, _items(values)))}" for key, values in given.items()]
        if self.repeats:
            return tuple(self._one(item, name) for item in _items(given))
        return self._one(self.default if given is None else given, name)

    def values(self, given: object, name: str) -> tuple[Any, ...]:
        """Reads a list of values: a Python sequence, or text with commas."""
        if isinstance(given, str) and self.read_list:
            return tuple(self.read_list(given, f"--{name}"))
        if given is not None and not (items := _items(given)):
            raise InputError(f"--{name} is an empty list. Give it a value, or leave it out.")
        return (self.value(None, name),) if given is None else tuple(self._one(item, name) for item in items)

    def _one(self, given: object, name: str) -> Any:
        if given is None or isinstance(given, self.takes):
            return given
        if isinstance(given, Mapping) and self.meta == "LAYOUT":  # as the JSON has it
            given = join_settings({key: "+".join(value) if key == "order" else value for key, value in given.items()})
        if isinstance(given, list | tuple | set | dict) or not str(given).strip():
            raise InputError(f"--{name} takes one value ({self.meta or 'true or false'}), not {given!r:.40}.")
        return self.read(str(given), f"--{name}")


def _items(given: object) -> list[object]:
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        return list(given)
    return [] if given is None else [given]


def option(meta: str, about: str, read: Reader = parse_text, **more: Any) -> Any:
    """Declares a field as an option. The keywords are the other fields of `Option`."""
    return field(metadata={"option": Option(meta, about, read, **more)})


def count(about: str, *, zero: bool = False, **more: Any) -> Any:
    """Declares an option that is a positive whole number. With `zero`, it may also be 0."""
    return option("N", about, partial(parse_count, zero=zero), read_list=parse_counts, **more)


def number(about: str, *, zero: bool = False, **more: Any) -> Any:
    """Declares an option that is a positive number. With `zero`, it may also be 0."""
    return option("X", about, partial(parse_number, zero=zero), **more)


def choice(choices: Sequence[str], about: str, **more: Any) -> Any:
    """Declares an option that is one of a few words."""
    return option("|".join(choices), about, one_of(choices), **more)


def switch(about: str, **more: Any) -> Any:
    """Declares an option that is off unless it is given."""
    return option("", about, parse_switch, default="false", kind="switch", **more)


def output(about: str, *, suffixes: Sequence[str] = (), **more: Any) -> Any:
    """Declares an option that names a file to write."""
    return option("FILE", about, output_path(suffixes), kind="output", **more)


def argument(about: str, **more: Any) -> Any:
    """Declares an option that is given by its position."""
    return option("FILE", about, kind="argument", **more)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Options:
    """The options of one call, read and checked. Groups of options are its subclasses, and are mixed in."""

    SECTIONS: ClassVar[tuple[str, ...]] = ()  # the order of the help's headings; any others follow
    LISTS: ClassVar[tuple[str, ...]] = ()  # the options that take a list. Their fields hold the first value

    given: frozenset[str] = frozenset()  # the options that the user gave
    typed: Mapping[str, object] = field(default_factory=dict)  # the same, each as the user gave it
    lists: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # all the values of each of `LISTS`

    @classmethod
    def declarations(cls) -> dict[str, Option]:
        """Returns the options by name, in the order of the help."""
        found = {field.name: field.metadata["option"] for field in fields(cls) if field.metadata}
        sections = list(dict.fromkeys([*cls.SECTIONS, *(declared.section for declared in found.values())]))
        return dict(sorted(found.items(), key=lambda item: sections.index(item[1].section)))

    @classmethod
    def of(cls, **keywords: object) -> Self:
        """Reads the options. A keyword takes a Python value or the text of its flag, and None is the default."""
        options = cls.declarations()
        names = {option.alias: name for name, option in options.items() if option.alias}
        for alias, name in names.items():
            if keywords.get(alias) is not None and keywords.get(name) is not None:
                raise InputError(f"--{alias} is another name for --{name}. Give only one of them.")
        keywords = {names.get(key, key): value for key, value in keywords.items()}
        if mistyped := keywords.keys() - options.keys():
            raise unknown("keyword", min(mistyped), options)
        if missing := [name for name, option in options.items() if option.required and keywords.get(name) is None]:
            raise InputError(f"{' and '.join(missing)} must be given.")
        lists = {name: options[name].values(keywords.get(name), name) for name in cls.LISTS}
        values = {
            name: lists[name][0] if name in lists else option.value(keywords.get(name), name)
            for name, option in options.items()
        }
        _check_outputs(values, options)
        given = frozenset(name for name, value in keywords.items() if value is not None and values[name] is not False)
        return cls(given=given, typed={name: keywords[name] for name in given}, lists=lists, **values)

    def refuse(self, names: Iterable[str], why: str) -> None:
        """Raises if the user gave one of these options. One that would have no effect must not pass in silence."""
        for name in names:
            if name in self.given:
                raise InputError(f"--{name} {why}. Leave it out.")

    def restated(self, sections: Iterable[str]) -> tuple[tuple[str, str], ...]:
        """Returns the name and the text of each given option of these sections. A list has its current value."""
        names = [
            name for name, option in self.declarations().items() if name in self.typed and option.section in sections
        ]
        values = (getattr(self, name) if name in self.lists else self.typed[name] for name in names)
        return tuple((name, _as_text(value)) for name, value in zip(names, values, strict=True))

    def points(self) -> Iterator[Self]:
        """Yields the options for each combination of the values in its lists. The last list changes fastest."""
        if (points := math.prod(map(len, self.lists.values()))) > MAX_POINTS:
            raise InputError(f"The lists make {points:,} combinations, past the limit of {MAX_POINTS}. Shorten them.")
        for values in itertools.product(*self.lists.values()):
            yield replace(self, **dict(zip(self.lists, values, strict=True)))


def _as_text(value: object) -> str:
    """A model or a cluster that was given as an object goes by its name."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value if isinstance(value, Path) else getattr(value, "name", value))


def _check_outputs(values: Mapping[str, Any], options: Mapping[str, Option]) -> None:
    outputs = {name: values[name] for name, option in options.items() if option.kind == "output"}
    check_distinct([value for name, value in values.items() if name not in outputs], outputs)


def check_distinct(inputs: Iterable[object], outputs: Mapping[str, Path | None]) -> None:
    """Raises if one of the `outputs` would replace a file that one of the `inputs` names, or another output."""
    names = (item for value in inputs for item in (value if isinstance(value, list | tuple) else [value]))
    taken = {os.path.realpath(name) for name in names if isinstance(name, str) and os.path.isfile(name)}
    for name, path in outputs.items():
        if path and os.path.realpath(path) in taken:
            raise InputError(f"--{name} would overwrite {path}, which this run also uses. Name another.")
        if path:
            taken.add(os.path.realpath(path))
