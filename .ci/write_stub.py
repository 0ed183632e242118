"""Writes meshlens/__init__.pyi from the commands' option declarations: `python .ci/write_stub.py`.

A call takes its keywords from a dataclass at run time, which editors and type checkers cannot see through. The stub
spells them out. With `--check`, it only tells whether the stub is current.
"""

import inspect
import subprocess
import sys
import textwrap
from pathlib import Path

import meshlens
from meshlens.options.call import Call
from meshlens.options.declaration import Option, Options

STUB = Path(__file__).parents[1] / "meshlens" / "__init__.pyi"
HEADER = """\
# Written by .ci/write_stub.py from the commands' option declarations. Edit those, and run it again.
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, TypeAlias
"""
ALIASES = """
_Number: TypeAlias = float | str  # text is read as on the command line: "4M", "1ki", "5%"
_Text: TypeAlias = str | PathLike[str]
"""


def keyword_type(name: str, option: Option, options: type[Options]) -> str:
    """Returns the type that a caller may pass for an option, which is wider than that of its parsed value."""
    if option.kind == "switch":
        return "bool"
    parsed = str(options.__dataclass_fields__[name].type)
    if option.kind == "argument" and option.repeats:
        return "Any"
    kinds = ["_Number" if "float" in parsed or "int" in parsed.replace("dict[str, int]", "") else "_Text"]
    kinds += [kind.__name__ for kind in (option.takes if isinstance(option.takes, tuple) else [option.takes])]
    if "object" in kinds:
        return "Any"
    kinds += ["Layout", "dict"] if option.meta == "LAYOUT" else []
    kinds += ["dict"] if option.meta.startswith("NAME=A,") else []
    one = " | ".join(dict.fromkeys(kinds)).replace("dict", "Mapping[str, Any]")
    return f"{one} | Sequence[{one}] | None" if option.repeats or name in options.LISTS else f"{one} | None"


def signature(name: str, call: Call, returned: str) -> str:
    """Returns the stub of one call."""
    positional, keywords, rest = [], [], "*"
    for key, option in call.options.declarations().items():
        typed = keyword_type(key, option, call.options)
        if option.kind == "argument" and option.repeats:
            rest = f"*{key}: {typed}"
        elif option.kind == "argument":
            positional.append(f"{key}: {typed} = ...")
        else:
            keywords += [f"{spelling}: {typed} = ..." for spelling in (key, option.alias) if spelling]
    if name == "shard":  # it also takes a function in place of a script
        positional = ["script: Any = ..."]
        keywords += ["compiler_options: dict[str, Any] | None = ...", "timeout_s: float | None = ..."]
    summary = textwrap.fill((inspect.getdoc(call.solve) or "").split("\n\n")[0], 110, subsequent_indent="    ")
    return f'def {name}({", ".join([*positional, rest, *keywords])}) -> {returned}:\n    """{summary}"""\n'


def stub() -> str:
    """Returns the whole stub, formatted."""
    imports, calls = (
        ["from meshlens.roofline.result import Result", "from meshlens.roofline.hardware.stack import Stack"],
        [],
    )
    for name in meshlens.__all__:
        value = getattr(meshlens, name)
        if not isinstance(value, Call):
            imports.append(f"from {value.__module__} import {name} as {name}")
            continue
        usual, *others = inspect.formatannotation(value.solve.__annotations__["return"]).strip("'").split(" | ")
        result = value.solve.__globals__[usual.rpartition(".")[2]]
        imports.append(f"from {result.__module__} import {result.__name__}")
        # A union would make every attribute of the usual result an error.
        calls.append(signature(name, value, f"{result.__name__} | Any" if others else result.__name__))
    text = "\n".join([HEADER, *dict.fromkeys(imports), ALIASES, *calls])
    for tool in (["check", "--select=I", "--fix"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *tool, "-q", f"--stdin-filename={STUB}"]
        text = subprocess.run(ruff, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout
    return text


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        STUB.write_text(stub(), encoding="utf-8")
    elif STUB.read_text(encoding="utf-8") != stub():
        sys.exit("meshlens/__init__.pyi is out of date. Run: python .ci/write_stub.py")
