"""Describes how to launch a layout, and what was read from a trainer's configuration."""

import shlex
import textwrap
from typing import TYPE_CHECKING

from meshlens.render.blocks import Block, Text, remarks
from meshlens.render.words import listed
from meshlens.roofline.result import Json

from .config import load_trainer
from .trainer import Launch

if TYPE_CHECKING:
    from .config import Config
    from .settings import Unmodelled

WIDTH = 96  # of a command's lines
LONGEST_VALUE = 60
MOST_NAMED = 40  # keys in a sentence; the JSON has them all
_YOUR_PART = {
    "maxtext": "Add your run_name, base_output_directory and data. With gpu_multiprocess, start a process per GPU.",
    "megatron": "Add your data, tokenizer, learning rate and rendezvous.",
    "torchtitan": "Put your data, tokenizer and learning rate in the recipe, and add your rendezvous.",
}


def launch_document(launch: Launch | None) -> Json:
    """Returns the keys that a report's JSON gets: `launch` with a trainer, and `jax` for a program of one's own."""
    if not launch:
        return {}
    if launch.code:
        return {"jax": {"code": launch.code, "environment": launch.environment}}
    keys = ("trainer", "version", "args", "environment", "files", "unset", "caveats")
    return {"launch": {key: getattr(launch, key) for key in keys} | {"command": command(launch)}}


def command(launch: Launch) -> str:
    """Returns the launch as one line for a shell."""
    variables = [f"{name}={shlex.quote(value)}" for name, value in launch.environment.items()]
    return " ".join([*variables, shlex.join([*launch.program, *launch.args])])


def launch_blocks(launch: Launch | None) -> list[Block]:
    """Returns the command or the code to copy, and what the user has to know about it."""
    if not launch:
        return []
    if launch.code:
        shell = Text(title="To run it in JAX, set in your shell", lines=_exports(launch), tone="code")
        title = "and start your program with" if shell.lines else "To run it in JAX, start your program with"
        python = Text(title=title, lines=launch.code.splitlines(), tone="code")
        return [shell, python] if shell.lines else [python]
    title = load_trainer(launch.trainer).title
    words = [shlex.join(launch.program), *map(shlex.quote, launch.args)]
    lines = _exports(launch) + _continued(words)
    return [
        Text(title=f"To launch it with {title} ({launch.version})", lines=lines, tone="code"),
        *(
            Text(title=f"with this as {name}", lines=text.splitlines(), tone="code")
            for name, text in launch.files.items()
        ),
        Text(lines=[_YOUR_PART[launch.trainer]], tone="aside", attached=True),
        remarks([*_unset(launch, title), *(f"In {title}, {caveat}." for caveat in launch.caveats)], attached=True),
    ]


def _exports(launch: Launch) -> list[str]:
    lines = []
    for name, value in launch.environment.items():
        quoted = f'"{value}"' if " " in value else value
        lines += _continued(f"export {name}={quoted}".split())
    return lines


def _continued(words: list[str]) -> list[str]:
    """Breaks a command between its words, with the backslashes that a shell needs."""
    lines = textwrap.wrap(
        " ".join(words), WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return [f"{line} \\" for line in lines[:-1]] + lines[-1:]


def _unset(launch: Launch, title: str) -> list[str]:
    return [f"This launch does not give {title} {listed(launch.unset)}. Set that yourself."] if launch.unset else []


def config_document(config: "Config | None") -> Json:
    """Returns the key that says which configuration was read, and what of it the price does not follow."""
    if not config:
        return {}
    head = {"source": config.source, "trainer": config.trainer.name, "gpus_stated": config.gpus_stated}
    return {"config": head | {"unmodelled": [found._asdict() for found in config.unmodelled]}}


def config_remarks(config: "Config | None") -> list[str]:
    """Returns what a reader has to know about the price of their own configuration."""
    if not config:
        return []
    unread = [found for found in config.unmodelled if found.unread]
    known = [found for found in config.unmodelled if not found.unread]
    sentences = {
        "No GPU count is in {source}, so it is priced on {gpus:,}. Give yours with --gpus.": not config.gpus_stated,
        "These in {source} may change the cost, and are not modelled: {known}.": known,
        "These in {source} could not be read, and are left out: {unread}.": unread,
    }
    parts = {"source": config.source, "gpus": config.gpus, "known": _named(known), "unread": _named(unread)}
    return [sentence.format(**parts) for sentence, applies in sentences.items() if applies]


def _named(found: "list[Unmodelled]") -> str:
    more = [f"and {len(found) - MOST_NAMED:,} more"] if found[MOST_NAMED:] else []
    return "; ".join([*map(_phrase, found[:MOST_NAMED]), *more])


def _phrase(found: "Unmodelled") -> str:
    key = _cut(found.key)
    if found.value is None:
        said = f"no {key}"
    else:
        said = (
            key
            if found.value == "" or (found.value == "true" and key.startswith("--"))
            else f"{key}={_cut(found.value)}"
        )
    priced_as = "though it were given" if found.priced_as == found.key else found.priced_as
    return f"{said} (priced as {priced_as})" if priced_as else said


def _cut(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}..."
