"""Turns a command's options into absl flags, parses a command line with them, and writes the command's help."""

import difflib
import itertools
import textwrap
from collections.abc import Sequence
from typing import Any

from absl import flags

from meshlens.roofline.errors import InputError
from meshlens.roofline.units import parse_switch

from .call import OUTPUT
from .declaration import Option, Options, one_of

_FORMATS = ("table", "json", "csv")
FORMAT = Option("|".join(_FORMATS), "What goes to stdout", one_of(_FORMATS), default="table", section=OUTPUT)
_HELP_WIDTH, _HELP_INDENT = 100, 26


class _FlagParser(flags.ArgumentParser):
    """Leaves a flag's text for its option to read. absl alone would take the next flag for a missing value."""

    def __init__(self, name: str, meta: str) -> None:
        self.name, self.meta = name, meta

    def parse(self, argument: Any) -> Any:
        """Returns a switch's state, or any other flag's text."""
        if not self.meta:
            return parse_switch(argument, f"--{self.name}")
        if not argument.strip() or argument.startswith("--"):
            raise self.lacks_value()
        return argument

    def lacks_value(self) -> InputError:
        """Returns the error for a flag that was given no value."""
        return InputError(f"--{self.name} needs a value: --{self.name}={self.meta}.")


class CommandLine:
    """The flags and positional arguments of one command: those of its options class, and `--format`."""

    def __init__(self, command: str, options: type[Options]) -> None:
        self._command, self._lists = command, options.LISTS
        declared = options.declarations() | {"format": FORMAT}
        self._arguments = {name: option for name, option in declared.items() if option.kind == "argument"}
        self._flags = {name: option for name, option in declared.items() if option.kind != "argument"}

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        """Returns the text of each option by its name, or None where it was not given."""
        values = self._define()
        try:
            arguments = values([self._command, *argv])[1:]
        except flags.Error as error:
            raise self._refusal(error, values, argv) from None
        return self._named(arguments) | {name: values[name].value or None for name in self._flags}

    def before_script(self, argv: Sequence[str]) -> list[str]:
        """Puts `--` between our flags and a script's, which may have the same names. `-m` becomes `--module`."""
        switches = {name for name, option in self._flags.items() if option.kind == "switch"} | {"help", "h"}
        words = iter(enumerate(argv))
        for place, word in words:
            if word == "-m":
                return [*argv[:place], "--module", "--", *argv[place + 1 :]]
            if word == "--":
                break
            if not word.startswith("-"):
                return [*argv[:place], "--", *argv[place:]]
            if "=" not in word and word.lstrip("-").replace("-", "_") not in switches:
                next(words, None)  # the flag's value
        return list(argv)

    def help(self, about: str) -> str:
        """Returns the command's help, which starts with the text `about`."""
        arguments = [_usage(name, option) for name, option in self._arguments.items()]
        lines = [" ".join(["Usage: meshlens", self._command, *arguments, "[--flag=value ...]"]), "", _filled(about)]
        for section in dict.fromkeys(option.section for option in self._flags.values()):
            lines += ["", f"{section}:"] if section else []
            lines += [self._flag_help(name) for name, option in self._flags.items() if option.section == section]
        return "\n".join([*lines, "", "Flags take dashes or underscores. Numbers can be written as 4M, 4Mi or 15e12."])

    def _meta(self, name: str) -> str:
        meta = self._flags[name].meta
        return f"{meta}[,{meta}...]" if name in self._lists else meta

    def _define(self) -> flags.FlagValues:
        """Each parse has a `FlagValues` of its own, so that several commands can run in one process."""
        values, serializer = flags.FlagValues(), flags.ArgumentSerializer[Any]()
        values.set_gnu_getopt()
        for name, option in self._flags.items():
            parser = _FlagParser(name, self._meta(name))
            if option.repeats:
                flag: flags.Flag = flags.MultiFlag(parser, serializer, name, [], option.about)
            else:
                flag = flags.Flag(parser, serializer, name, None, option.about, boolean=option.kind == "switch")
            for joints in itertools.product("_-", repeat=name.count("_")):
                values[name.replace("_", "{}").format(*joints)] = flag
            if option.alias:
                values[option.alias] = flag
        return values

    def _refusal(self, error: flags.Error, values: flags.FlagValues, argv: Sequence[str]) -> InputError:
        if isinstance(error.__context__, InputError):
            return error.__context__
        # Besides an unknown flag, absl refuses only a last flag that lacks its value.
        typed = getattr(error, "flagname", argv[-1].lstrip("-"))
        if typed in values and isinstance(parser := values[typed].parser, _FlagParser):
            return parser.lacks_value()
        nearest = difflib.get_close_matches(typed.lower().replace("-", "_"), self._flags, n=1, cutoff=0.5)
        hint = f" Did you mean --{nearest[0]}?" if nearest else ""
        return InputError(f"Unknown flag --{typed[:80]}.{hint} `meshlens {self._command} --help` lists them.")

    def _named(self, words: list[str]) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for name, option in self._arguments.items():
            named[name], words = (words or None, []) if option.repeats else (next(iter(words), None), words[1:])
        if words:
            raise InputError(f"Unexpected argument {words[0][:80]!r}. Write flags as --name=value, with no spaces.")
        if missing := [name.upper() for name, option in self._arguments.items() if option.required and not named[name]]:
            raise InputError(f"{self._command} needs {' and '.join(missing)}. See `meshlens {self._command} --help`.")
        return named

    def _flag_help(self, name: str) -> str:
        """A short flag has its text beside it, and a long one below it."""
        option, indent = self._flags[name], " " * _HELP_INDENT
        flag = f"--{name}={self._meta(name)}" if option.meta else f"--{name}"
        default = f" (default: {option.default})" if option.default and option.meta else ""
        text = textwrap.fill(option.about + default, _HELP_WIDTH, initial_indent=indent, subsequent_indent=indent)
        return f"  {flag}{text[len(flag) + 2 :]}" if len(flag) + 4 <= _HELP_INDENT else f"  {flag}\n{text}"


def _usage(name: str, option: Option) -> str:
    if option.repeats:
        return f"[{name.upper()} ...]"
    return name.upper() if option.required else f"[{name.upper()}]"


def _filled(text: str) -> str:
    """Wraps paragraphs anew, except those with indented lines, which are examples."""
    paragraphs = text.strip().split("\n\n")
    return "\n\n".join(text if "\n " in text else textwrap.fill(text, _HELP_WIDTH) for text in paragraphs)
