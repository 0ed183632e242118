"""Tells the person who is waiting what is going on. All of it goes to stderr."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import IO

from .words import printable


def escaping_unencodable(stream: IO[str]) -> IO[str]:
    """Makes a terminal that has no × or µ show a question mark, and not a traceback."""
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="replace")
    return stream


def tell(message: object) -> None:
    """Prints one line for the person."""
    print(printable(message), file=escaping_unencodable(sys.stderr), flush=True)


@contextlib.contextmanager
def progress(doing: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yields a function to call with each finished item's name, and with the total if that was not known at first.

    A terminal gets a bar, and a log gets lines.
    """
    from .terminal import console_for

    console = console_for(escaping_unencodable(sys.stderr))
    if not console.is_terminal:
        done = itertools.count(1)
        tell(f"{doing}...")
        yield lambda item, total=total: tell(f"  {next(done)}/{total} {item}".rstrip())
        return
    from rich import progress as bars

    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.MofNCompleteColumn()
    with bars.Progress(*columns, bars.TimeElapsedColumn(), console=console, transient=True) as bar:
        task = bar.add_task(printable(doing), total=total)
        yield lambda item, total=total: bar.update(task, advance=1, total=total)
