"""The options of the commands that run a user's script: which script, in which Python, and what it may do."""

import os
import shutil
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from meshlens.roofline.errors import InputError
from meshlens.roofline.io import expanded

from .declaration import Options, argument, number, option, switch

if TYPE_CHECKING:
    from meshlens.sharding.capture.process import ProcessSettings

WHAT, PROCESS = "What to run", "The script's process"


def parse_python(text: str, name: str) -> str:
    """Reads the path of an interpreter or of its virtual environment, or a name on PATH."""
    path = str(expanded(text))
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if not found:
        raise InputError(f"{name} finds no program at {text[:200]}. Give an interpreter, such as .venv/bin/python.")
    return os.path.abspath(found)  # not its real path, which is outside the virtual environment


def python_option(about: str, section: str = PROCESS) -> str | None:
    """Declares the option that names the interpreter of another environment."""
    return option("PATH", about, parse_python, section=section)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ScriptOptions(Options):
    """A script, and how its process is started and confined."""

    script: str = argument("The script's file, or its module's name", section=WHAT, required=True)
    args: tuple[str, ...] = argument("The script's own arguments", section=WHAT, repeats=True, takes=str)
    module: bool = switch("The script is a module, as with `python -m`. Also written -m MODULE", section=WHAT)
    python: str | None = python_option("The interpreter of the script's environment (default: that of meshlens)")
    timeout: float = number(
        "Seconds for the script to reach its step, and for a compile", default="600", section=PROCESS
    )
    network: bool = switch("Let the script reach the network. Experiment trackers stay off", section=PROCESS)
    write_limit: float = number("GB that the script may write to its private view", default="1", section=PROCESS)
    unconfined: bool = switch("Do not confine the script: its writes and deletions are real", section=PROCESS)

    def __post_init__(self) -> None:
        if not hasattr(os, "fork"):
            raise InputError("Scripts run on Linux and macOS only. On Windows, use WSL.")

    def script_path(self) -> str:
        """Returns the script's path, which is checked, or its module's name."""
        if self.module:
            return self.script
        if not os.path.exists(path := str(expanded(self.script))):
            raise InputError(f"There is no script {self.script[:200]}. Check the path, or name a module with -m.")
        return path

    def launch(self) -> "ProcessSettings":
        """Returns how to start the script's process."""
        from meshlens.sharding.capture.process import ProcessSettings

        return ProcessSettings(
            python=self.python or sys.executable,
            timeout_s=self.timeout,
            network=self.network,
            confined=not self.unconfined,
            write_limit_bytes=max(round(min(self.write_limit, 1e6) * 1e9), 1_000_000),
        )
