"""Finds the commands that launch a trainer in a script, and reads their flags and the hardware that they ask for."""

import math
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import Cluster, from_cloud_name, load_cluster, preset_named

from .settings import is_unknown, shown
from .shell import Invocation, Script, find_file, read_script

_FLAG = re.compile(r"--[A-Za-z]")
_BARE_ARGUMENTS = re.compile(r"(?:\s|#.*\n)*+(?:--[A-Za-z]|(?:[a-z][\w.]*+=\S*+\s*+)++$)")
_PROGRAM = re.compile(r"[^=]*\.(py|sh)|(?i:maxtext|torchtitan|benchmarks)(\.[^=/]+)+")
# An unknown word of this look stands for arguments of its own, not for the value of the flag before it.
_MORE_ARGUMENTS = re.compile(r"\$\{?([@*]|\w*(args|opts|options|flags|params|overrides)\b).*", re.IGNORECASE)
_HARDWARE_FLAGS = ("tpu_type", "device_type", "accelerator_type", "compute_type")  # of xpk, gcloud and gcluster
_TPU_MACHINES = {"ct4p": "v4", "ct5lp": "v5e", "ct5p": "v5p", "ct6e": "v6e"}  # Compute Engine's names


@dataclass(frozen=True)
class Command:
    """A command that launches a trainer.

    Attributes:
        launcher: The words before the trainer's program, such as `torchrun` and its flags, after those of any command
            that submits this one, such as `xpk`.
        program: The trainer's module or file, if the command names one.
        arguments: The words after it.
        environment: The variables that it gets.
        folder: Where the script is.
        unread: Parts of the script that may bear on the run and could not be read.
    """

    launcher: list[str]
    program: str
    arguments: list[str]
    environment: dict[str, str]
    folder: Path
    unread: list[str]

    @property
    def gpus(self) -> int | None:
        """The GPUs that the launcher or the `#SBATCH` lines ask for, if they say."""
        flags = read_flags(self.launcher + self.arguments)[0]
        per_node = _count(flags.get("nproc_per_node"), self.environment.get("SLURM_GPUS_ON_NODE"))
        nodes = _count(flags.get("nnodes", self.environment.get("SLURM_NNODES", "1")))
        return per_node * nodes if per_node and nodes else _count(self.environment.get("NGPU"))

    @property
    def hardware(self) -> tuple[Cluster, int] | None:
        """The cluster and the number of chips that a cloud's command orders, if it names them."""
        flags = read_flags(self.launcher)[0]
        name = next((flags[key].split()[0] for key in _HARDWARE_FLAGS if flags.get(key, "").strip()), "")
        count = flags.get("num_slices", flags.get("num_nodes", "1"))
        if not name or is_unknown(name + flags.get("topology", "")) or not (repeats := _count(count)):
            return None
        if (gpus := re.fullmatch(r"(.+)-([1-8])", name)) and not tpu_slices(name) and preset_named(gpus[1]):
            return load_cluster(preset_named(gpus[1]) or ""), int(gpus[2]) * repeats
        return tpu_slices(f"{name.partition('-')[0]}-{flags['topology']}" if "topology" in flags else name, repeats)

    def find(self, name: str) -> Path | None:
        """Finds a file that the command names, by as much of its path as exists beside the script or here."""
        return find_file(name, self.folder)


def tpu_slices(name: str, slices: int = 1) -> tuple[Cluster, int] | None:
    """Returns the cluster and the chips of so many slices with a name like `v5p-256` or `tpu7x-4x8x8`, or None."""
    kind, _, size = name.strip().partition("-")
    shape = re.fullmatch(r"[1-9][0-9]{0,3}(x[1-9][0-9]{0,3}){1,2}", size)
    if not (found := from_cloud_name(f"{_TPU_MACHINES.get(kind, kind)}-{8 if shape else size}")):
        return None
    cluster = load_cluster(found[0]).sliced(size if shape else None, slices)
    return cluster, slices * (math.prod(map(int, size.split("x"))) if shape else found[1])


def _count(*texts: str | None) -> int | None:
    """The first of `texts` that starts with a count as a word of its own."""
    matches = (re.match(r"[1-9][0-9]{0,8}(?!\S)", text or "") for text in texts)
    return next((int(match[0]) for match in matches if match), None)


def script_of(text: str, folder: Path) -> Script:
    """Reads a script, or a plain list of arguments, which may run over many lines and needs no quotes."""
    if not _BARE_ARGUMENTS.match(text) or "$" in text:
        return read_script(text, folder)
    try:
        return Script([Invocation([word.strip() for word in shlex.split(text, comments=True)], {})], {})
    except ValueError as error:
        raise InputError(f"The arguments cannot be read: {error}. Check their quotes.") from None


def find_commands(script: Script, signature: re.Pattern[str], folder: Path) -> list[Command]:
    """Returns the script's commands that have a word which matches `signature`.

    A script that only collects arguments, and launches nothing, gives all of them as one command.
    """
    stray = [found.words for found in script.commands if _FLAG.match(found.words[0])]  # after a lost backslash
    launches = [found for found in script.commands if found.words not in stray]
    if launches := [found for found in launches if any(map(signature.match, found.words))]:
        least = min(len(found.guards) for found in launches)
        unread = [" ".join(words) for words in stray]
        return [_command(found, signature, folder, unread) for found in launches if len(found.guards) == least]
    words = [word for found in script.commands for word in found.words]
    for name, value in script.variables.items():
        words += value.split() if _FLAG.match(value.strip()) else [f"{name}={value}"] if name.islower() else []
    collected = Invocation(words, script.variables)
    return [_command(collected, signature, folder, [])] if any(map(signature.match, words)) else []


def _command(found: Invocation, signature: re.Pattern[str], folder: Path, unread: list[str]) -> Command:
    words = found.words
    first_flag = next(at for at, word in enumerate(words) if signature.match(word))
    start = max((at + 1 for at, word in enumerate(words[: first_flag + 1]) if _PROGRAM.fullmatch(word)), default=0)
    for word in words[start:]:
        if is_unknown(word[:1]) and " (after " in shown(word):
            raise InputError(
                f"Its arguments include {shown(word)[:120]}, which cannot be read. Put that file beside it."
            )
    more = [word for word in words[start:] if is_unknown(word) and _MORE_ARGUMENTS.fullmatch(shown(word))]
    arguments = [word for word in words[start:] if word not in more]
    launcher, program = [*found.submitted_by, *words[: max(start - 1, 0)]], words[start - 1] if start else ""
    passed = [f"{guard}, which it reaches first" for guard in found.guards[:1]]
    return Command(launcher, program, arguments, found.environment, folder, [*unread, *more, *passed])


def read_flags(words: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Reads `--a-b=1 --c 2 3 --d` as `{"a_b": "1", "c": "2 3", "d": "true"}`, and returns the other words too.

    A flag that a script adds only under some condition gets an unknown value.
    """
    flags: dict[str, list[str]] = {}
    others: list[str] = []
    values = others
    for word in words:
        if _FLAG.match(word):
            key, *given = re.split(r"[= ]", word[2:], maxsplit=1)
            flags[shown(key).replace("-", "_")] = [word] if is_unknown(key) else given
            values = others if given else given
        elif _FLAG.match(shown(word)):
            flags[re.split(r"[= ]", shown(word)[2:])[0].replace("-", "_")], values = [word], []
        elif is_unknown(word) and values:
            others.append(word)
        else:
            values.append(word)
    return {key: " ".join(given).strip("'\"") if given else "true" for key, given in flags.items()}, others
