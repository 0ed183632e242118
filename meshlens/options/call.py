"""Makes a function of an options class a call of the library, which takes keywords and writes the pictures."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from meshlens.render.files import PLOT_SUFFIXES, save_trace, save_view
from meshlens.render.results import view_of
from meshlens.roofline.errors import InputError, naming_keywords
from meshlens.roofline.result import Result

from .declaration import Options, output

OUTPUT = "Output"
OptionsT = TypeVar("OptionsT", bound=Options)
ResultT = TypeVar("ResultT", bound=Result)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PictureOptions(Options):
    """A page and a plot."""

    html: Path | None = output("Write an interactive page that works offline", section=OUTPUT)
    plot: Path | None = output("Save the main figure as .png, .svg or .pdf", suffixes=PLOT_SUFFIXES, section=OUTPUT)

    def draw(self, result: Result) -> None:
        """Writes the files that were asked for."""
        if self.html or self.plot:
            save_view(view_of(result, full=True), html=self.html, plot=self.plot)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TraceOptions(PictureOptions):
    """Adds `--trace` to `--html` and `--plot`, for a result whose `report` is one step."""

    trace: Path | None = output("Write the predicted step as a timeline for ui.perfetto.dev", section=OUTPUT)

    def draw(self, result: Result) -> None:
        """Writes the files that were asked for."""
        super().draw(result)
        if self.trace:
            save_trace(result.report, self.trace)  # type: ignore[attr-defined]


class Call(Generic[OptionsT, ResultT]):
    """A function of the library, and the core of its command.

    Attributes:
        options: The class that declares its keywords, which are also the command's flags.
        solve: The function from the parsed options to the result.
    """

    def __init__(self, options: type[OptionsT], solve: Callable[[OptionsT], ResultT]) -> None:
        self.options, self.solve = options, solve
        functools.update_wrapper(self, solve)
        keywords = "\n".join(f"    {name}: {option.about}." for name, option in options.declarations().items())
        self.__doc__ = f"{inspect.getdoc(solve)}\n\nArgs:\n{keywords}"

    def __call__(self, *arguments: Any, **keywords: Any) -> ResultT:
        """Parses the arguments, solves, and writes the pictures that were asked for."""
        with naming_keywords(*arguments, *keywords.values()):
            options = self.options.of(**self.named(arguments) | keywords)
            result = self.solve(options)
            if isinstance(options, PictureOptions):
                options.draw(result)
            return result

    def named(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """Returns positional arguments by name. One that repeats takes all that are left."""
        named, left = {}, list(arguments)
        for name, option in self.options.declarations().items():
            if option.kind == "argument" and left:
                named[name], left = (left, []) if option.repeats and len(left) > 1 else (left[0], left[1:])
        if left:
            raise InputError(f"Unexpected argument {left[0]!r:.80}. Name each option with its keyword.")
        return named

    @property
    def __signature__(self) -> inspect.Signature:
        """Notebooks and `help` show the options as parameters."""
        parameters = (
            inspect.Parameter(
                name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD
                if option.kind == "argument"
                else inspect.Parameter.KEYWORD_ONLY,
                default=False if option.kind == "switch" else option.default,
            )
            for name, option in self.options.declarations().items()
        )
        return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))


def command(options: type[OptionsT]) -> Callable[[Callable[[OptionsT], ResultT]], Call[OptionsT, ResultT]]:
    """Decorates a function from `options` to a result, to make it a `Call`."""
    return functools.partial(Call, options)
