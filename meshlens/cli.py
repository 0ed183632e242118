"""The `meshlens` command. It loads one command, prints its result, and turns every ending into an exit status."""

import errno
import gc
import importlib
import itertools
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from meshlens.roofline.errors import InputError, unknown
from meshlens.roofline.result import Result

BAD_INPUT, OUR_FAULT, INTERRUPTED, PIPE_CLOSED = 2, 70, 130, 141
COLLECT_AFTER = 200_000  # new objects. Imports and searches make many, and next to no garbage cycles


COMMANDS = {
    "sweep": "Rank the ways to split a model over a cluster, and compile the best",
    "explain": "Show the collectives, kernels and findings of one layout or an HLO dump",
    "run": "Run your own training script on a stand-in cluster, and price its step",
    "shard": "Find the mesh and the shardings for your own step",
    "plan": "Work out the days, GPU-hours, cost and energy of a whole run",
    "serve": "Rank the ways to shard a model for serving: prefill, decode and their cost",
    "book": "Set the scaling book's formulas beside the compiled counts",
    "diff": "Compare two saved reports, and exit with 1 on a regression",
    "validate": "Set predictions beside measured runs",
    "calibrate": "Write a cluster file from your own measurements",
}
RUN_SCRIPTS = ("run", "shard")  # what follows their first argument belongs to the user's script
_HELP = """\
meshlens: which mesh, will it fit, what bounds it, how long and how much. No GPU needed.

Usage: meshlens COMMAND [--flag=value ...]

{commands}

Start with `meshlens sweep`. See also `meshlens COMMAND --help` and `meshlens --version`."""


def main(command: str | None = None) -> NoReturn:
    """Runs the process's command line, and exits. A module that is run with `python -m` passes its command's name."""
    gc.set_threshold(COLLECT_AFTER)
    status = run([command, *sys.argv[1:]] if command else sys.argv[1:])
    gc.freeze()  # spares the collections that Python runs as it exits
    sys.exit(status)


def run(argv: Sequence[str]) -> int:
    """Runs one command line, and returns its exit status."""
    try:
        status = _dispatch(list(argv))
        sys.stdout.flush()
        return status
    except InputError as error:
        from meshlens.render.progress import tell

        tell(f"meshlens: {error.message}")
        return BAD_INPUT
    except KeyboardInterrupt:
        print("\nmeshlens: interrupted.", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        return _failed(error)


def _failed(error: Exception) -> int:
    """Never Python's own status of 1, which `diff` keeps for a regression."""
    if not isinstance(error, OSError) or error.errno not in (errno.EPIPE, errno.ENOSPC):
        traceback.print_exception(error)
        print("meshlens: this is a bug. Please report it, with the command and the lines above.", file=sys.stderr)
        return OUR_FAULT
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
    if error.errno == errno.EPIPE:
        return PIPE_CLOSED
    print("meshlens: The disk is full. Free some space, or write somewhere else.", file=sys.stderr)
    return BAD_INPUT


def _dispatch(argv: list[str]) -> int:
    if argv[:1] == ["help"]:
        argv = [*argv[1:2], "--help"]
    if "--version" in argv and argv[0] not in RUN_SCRIPTS:  # a script may have that flag too
        print(f"meshlens {_version()}")
    elif not argv or argv[0] in ("--help", "-h"):
        print(_HELP.format(commands="\n".join(f"  {name:<11}{does}" for name, does in COMMANDS.items())))
    elif argv[0] in COMMANDS:
        return _run_command(argv[0], argv[1:])
    elif argv[0].startswith("-"):
        raise InputError(f"Name a command before its flags, as in: meshlens sweep {argv[0][:80]}")
    else:
        raise unknown("command", argv[0], COMMANDS)
    return 0


def _start_compiler(argv: list[str]) -> None:
    """A layout is about to be compiled, unless a flag says otherwise. Its worker loads JAX while we load the rest."""
    typed = {word.partition("=")[0] for word in argv}
    if "--layout" in typed and typed.isdisjoint({"--compile", "--stack", "--trainer", "--config", "--scheduler"}):
        from meshlens.sharding.compiler.workers import FOR_LAYOUTS, POOL

        POOL.prepare(FOR_LAYOUTS)


def _run_command(name: str, argv: list[str]) -> int:
    if name in ("sweep", "explain"):
        _start_compiler(argv)
    from meshlens.options.call import PictureOptions
    from meshlens.options.flags import FORMAT, CommandLine

    call = getattr(importlib.import_module(f"meshlens.commands.{name}"), name)
    command_line = CommandLine(name, call.options)
    if name in RUN_SCRIPTS:
        argv = command_line.before_script(argv)
    if {"--help", "-h"} & set(itertools.takewhile("--".__ne__, argv)):
        print(command_line.help(sys.modules[call.__module__].__doc__ or ""))
        return 0
    keywords = command_line.parse(argv)
    form = FORMAT.value(keywords.pop("format"), "format")
    options = call.options.of(**keywords)
    result = call.solve(options)
    try:
        _print(result, form)
    finally:  # the files are written even when the reader of stdout has gone
        if isinstance(options, PictureOptions):
            options.draw(result)
    return result.exit_status


def _print(result: Result, form: str) -> None:
    from meshlens.render import files, results, terminal
    from meshlens.render.progress import escaping_unencodable

    stdout = escaping_unencodable(sys.stdout)
    if form == "json":
        print(files.json_text(result.to_dict()))
    elif form == "csv":
        stdout.write(results.to_csv(result))
    else:
        parts = terminal.parts(results.view_of(result))
        stdout.writelines(f"{line}\n" for line in terminal.lines(parts, terminal.console_for(stdout)))
    stdout.flush()


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("meshlens")
    except metadata.PackageNotFoundError:
        return "(not installed)"


if __name__ == "__main__":
    main()
