"""Finds the commands that a Bash script would run, from its text alone. Nothing in it is ever run.

This is abstract interpretation. Each command takes a `Scope`, and gives one for its success and one for its failure.
Where the text cannot tell which happens, both are followed, and the values in which they differ become unknown.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from meshlens.roofline.errors import InputError

from .settings import ANY_COUNT, as_unknown, is_unknown, read_config_text, shown
from .shell_syntax import ArrayAssignment, Node, SimpleCommand, parse
from .shell_words import Scope, Truth, Variable, unknown_variable

MAX_ROUNDS = 64  # of a `while` loop, after which what it changes is unknown
COMMAND_COST = 20  # what following one command counts towards the limit on a script's expansion

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*?\])?(\+?)=(.*)", re.DOTALL)
_DECLARERS = ("export", "declare", "local", "readonly", "typeset")
_ENVIRONMENTS = re.compile(r"activate|conda|mamba|bashrc|profile|module")  # set paths, and no setting of a run
_SHELL = re.compile(r"(.*/)?(ba|z)?sh|sbatch|ssh")
_REMOTE_SCRIPT = re.compile(r"--(?:command|wrap)(?:=(.*))?", re.DOTALL)
_SLURM = {
    "SLURM_NNODES SLURM_JOB_NUM_NODES": r"(?:--nodes[= ]|-N ?)(\d+)",
    "SLURM_GPUS_ON_NODE": r"(?:--gpus-per-node[= ]|--gres[= ]gpu:)(?:\w+:)?(\d+)",
}

Outcome = tuple[Scope | None, Scope | None]  # after success and after failure; None where that cannot happen


class Invocation(NamedTuple):
    """A command that a script runs.

    Attributes:
        words: The program and its arguments, expanded.
        environment: The variables that it gets.
        submitted_by: The words of the commands that hand it to a shell, such as `xpk workload create --tpu-type=...`.
        guards: The error exits before it, which the script takes unless its arguments or environment prevent that.
    """

    words: list[str]
    environment: dict[str, str]
    submitted_by: tuple[str, ...] = ()
    guards: tuple[str, ...] = ()


class Script(NamedTuple):
    """What a script would do: its commands in their order, and the last value of each variable."""

    commands: list[Invocation]
    variables: dict[str, str]


def read_script(text: str, folder: Path | None = None) -> Script:
    """Reads a Bash script as though it ran with no arguments and no environment but what its `#SBATCH` lines give.

    Args:
        text: The script.
        folder: Where to find the scripts that it sources or calls.

    Example:
        `read_script("TP=4; train --tp $((TP * 2))").commands[0].words` is `["train", "--tp", "8"]`.
    """
    walk = _Walk(folder)
    try:
        last = walk.script(text, Scope())
    except RecursionError:
        raise InputError("The script is nested too deeply to read. Check that it is the right file.") from None
    return Script(walk.commands, {name: " ".join(value.items) for name, value in _named(last or Scope())})


def find_file(name: str, folder: Path) -> Path | None:
    """Finds a file that a script names, by as much of its path as exists in `folder` or the working directory."""
    parts = PurePosixPath(shown(name).replace("\\", "/")).parts[-16:]
    tails = (Path(*parts[start:]) for start in range(len(parts)))
    return next(filter(os.path.isfile, (base / tail for tail in tails for base in (folder, Path()))), None)


def _named(scope: Scope) -> Iterable[tuple[str, Variable]]:
    return ((name, value) for name, value in scope.variables.items() if name.isidentifier() and value.items)


def _merge(first: Scope | None, second: Scope | None, *, coarse: bool = False) -> Scope | None:
    """Returns what is known after either. One that had to pass more error exits is taken not to happen."""
    if first is None or second is None or first is second:
        return first or second
    if len(first.guards) != len(second.guards):
        return min(first, second, key=lambda scope: len(scope.guards))
    merged = replace(first.copy(), muddled_by=first.muddled_by or second.muddled_by)
    for name in first.variables.keys() | second.variables.keys():
        if (one := first.get(name)) != (other := second.get(name)):
            merged.variables[name] = _either(name, one or Variable(), other or Variable(), coarse)
    names = first.functions.keys() | second.functions.keys()
    bodies = {name: (first.functions.get(name), second.functions.get(name)) for name in names}
    return replace(merged, functions={name: one if one is other else None for name, (one, other) in bodies.items()})


def _either(name: str, one: Variable, other: Variable, coarse: bool) -> Variable:
    """Lists of arguments keep the words that they start with in common, and the others as unknown words."""
    exported = one.exported if one.exported == other.exported else None
    merged = Variable(unknown_variable(name).items, exported, opaque=one.opaque or other.opaque)
    if one.is_array or other.is_array:
        merged = merged._replace(is_array=one.is_array and other.is_array, exported=exported and None)
    if one.items == other.items:
        return merged._replace(items=one.items)
    as_text = len(one.items) <= 1 and len(other.items) <= 1
    lists = [re.findall(r"\s*\S+|\s+", "".join(side.items)) if as_text else list(side.items) for side in (one, other)]
    if coarse or not re.search("--|=", shown("".join(lists[0] + lists[1]))):
        return merged
    shared = [word for word, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*lists, strict=False))]
    rest = [word for words in lists for word in words[len(shared) :]]
    hidden = [re.sub(r"\S+", lambda word: as_unknown(word[0]) + ANY_COUNT, word) or ANY_COUNT for word in rest]
    if as_text:
        glued = "".join(word if word[0].isspace() or not at else f" {word}" for at, word in enumerate(hidden))
        return merged._replace(items=("".join(shared) + (glued or ANY_COUNT),))
    return merged._replace(items=(*shared, *hidden))


def _merge_all(scopes: Iterable[Scope | None]) -> Scope | None:
    return reduce(_merge, scopes, None)


def _outcome(truth: Truth, scope: Scope) -> Outcome:
    return (None if truth is False else scope), (None if truth is True else scope)


@dataclass
class _Walk:
    """One pass over a script. A method owns the scope that it is given, and may change it."""

    folder: Path | None
    commands: list[Invocation] = field(default_factory=list)
    submitted_by: tuple[str, ...] = ()
    # The scopes that have jumped out of each open function or sourced file, and out of each open loop.
    returns: list[list[Scope]] = field(default_factory=list)
    jumps: list[dict[str, list[Scope]]] = field(default_factory=list)
    calls: int = 0

    def script(self, text: str, scope: Scope) -> Scope | None:
        for names, option in _SLURM.items():
            if match := re.search(rf"(?m)^#SBATCH[ \t]+{option}", text):
                scope.variables |= dict.fromkeys(names.split(), Variable((match[1],), exported=True))
        scope.spend(len(text))
        return _merge(*self.run(parse(text), scope))

    def run(self, node: Node, scope: Scope | None) -> Outcome:
        if scope is None:
            return None, None
        scope.spend(COMMAND_COST)
        match node:
            case SimpleCommand():
                return self._simple(node, scope)
            case ("list", nodes):
                outcome: Outcome = scope, None
                for item in nodes:
                    outcome = self.run(item, _merge(*outcome))
                return outcome
            case ("&&", first, second):
                passed, failed = self._fork(first, scope)
                passed, failed_later = self.run(second, passed)
                return passed, _merge(failed, failed_later)
            case ("||", first, second):
                return self.run(("&&", ("!", first), ("!", second)), scope)[::-1]
            case ("!", negated):
                return self.run(negated, scope)[::-1]
            case ("if", test, then, otherwise):
                passed, failed = self._fork(test, scope)
                one, other = self.run(then, passed), self.run(otherwise, failed)
                return _merge(one[0], other[0]), _merge(one[1], other[1])
            case ("((", expression):
                value = scope.arithmetic(expression)
                return _outcome(None if value is None else value != 0, scope)
            case ("[[", words):
                return _outcome(scope.extended_test(words), scope)
        last = self._block(node, scope)
        return last, last

    def _fork(self, node: Node, scope: Scope | None) -> Outcome:
        passed, failed = self.run(node, scope)
        return passed, failed.copy() if failed and failed is passed else failed

    def _block(self, node: tuple, scope: Scope) -> Scope | None:
        """Follows a construct whose exit status is left unknown."""
        match node:
            case ("subshells", nodes):
                for item in nodes:
                    replace(self, returns=[[]], jumps=[]).run(item, scope.copy())
            case ("function", name, body):
                scope.functions = scope.functions | {name: body}
            case ("case", subject, arms):
                return self._case(scope.text(subject), arms, scope)
            case ("while", test, body, step):
                return self._while(test, body, step, scope)
            case ("for", name, written, body):
                words = [] if written == ['"$@"'] and "@" not in scope.variables else scope.words(written)
                return self._for(name, words, body, scope)
        return scope

    def _case(self, subject: str, arms: list, scope: Scope) -> Scope | None:
        untaken: Scope | None = scope
        done = falling = None
        for patterns, body, terminator in arms:
            entered = None
            if untaken:
                found = [untaken.matches(subject, pattern) for pattern in patterns]
                entered, untaken = _outcome(True if True in found else None if None in found else False, untaken)
            left, falling = _merge(*self.run(body, _merge(entered and entered.copy(), falling))), None
            if terminator == ";&":
                falling = left
            elif terminator == ";;&":
                untaken = _merge(untaken, left)
            else:
                done = _merge(done, left)
        return _merge_all([done, untaken, falling])

    def _round(self, body: Node, scope: Scope | None, left: list[Scope]) -> Scope | None:
        """Follows a loop's body once, and adds to `left` the scopes that break out of it."""
        self.jumps.append({"break": left, "continue": []})
        outcome = self.run(body, scope)
        return _merge_all([*outcome, *self.jumps.pop()["continue"]])

    def _while(self, test: Node, body: Node, step: Node, scope: Scope | None) -> Scope | None:
        """Once the number of rounds is in doubt, it goes on until a round makes nothing more unknown."""
        left: list[Scope] = []
        rounds = 0
        while scope:
            before = scope.copy()
            entered, ended = self._fork(test, scope)
            left += [ended] if ended else []
            scope = _merge(*self.run(step, self._round(body, entered, left)))
            rounds += 1
            if scope and (left or rounds > MAX_ROUNDS) and (scope := _merge(before, scope, coarse=True)) == before:
                break
        return _merge_all(left)

    def _for(self, name: str, words: list[str], body: Node, scope: Scope | None) -> Scope | None:
        if ANY_COUNT in "".join(words) or re.search(r"[*?[]", "".join(words)):
            return self._while(SimpleCommand(["read", name]), body, ("list", []), scope)
        left: list[Scope] = []
        for word in words:
            if scope:
                scope.assign_text(name, word)
            scope = self._round(body, scope, left)
        return _merge_all([scope, *left])

    def _simple(self, command: SimpleCommand, scope: Scope) -> Outcome:
        written = command.words
        count = next((at for at, word in enumerate(written) if not _assigns(word)), len(written))
        prefix, rest = written[:count], written[count:]
        if rest and rest[0] in _DECLARERS:
            self._declare(str(rest[0]), rest[1:], scope)
            return scope, None
        plain = [word for word in rest if isinstance(word, str)]
        if plain[:1] in (["["], ["test"]):
            return _outcome(scope.test(plain[1:-1] if plain[0] == "[" else plain[1:]), scope)
        if not (words := scope.words(plain)):
            for word in prefix:
                _assign(word, scope)
            return _outcome(None if re.search(r"\$\((?!\()|`", str(prefix)) else True, scope)
        if not prefix:
            return self._execute(words, command, scope)
        # Assignments before a command hold for that command alone.
        self.calls += 1
        for word in prefix:
            word = _expanded(word, scope)
            self._shadow(_target(word), scope, keep=True)
            _assign(word, scope, exported=True)
        return self._restore(self._execute(words, command, scope))

    def _shadow(self, name: str, scope: Scope, *, keep: bool = False) -> None:
        """Sets a variable aside until the present call ends."""
        if (hidden := f"{self.calls}:{name}") not in scope.variables:
            scope.variables[hidden] = old = scope.get(name) or _UNTOUCHED
            if not keep:
                scope.variables[name] = Variable(exported=old.exported)

    def _restore(self, outcome: Outcome) -> Outcome:
        for scope in filter(None, outcome):
            for hidden in [name for name in scope.variables if name.startswith(f"{self.calls}:")]:
                name = hidden.partition(":")[2]
                scope.variables[name] = scope.variables.pop(hidden)
                if scope.variables[name] == _UNTOUCHED:
                    del scope.variables[name]
        self.calls -= 1
        return outcome

    def _declare(self, declarer: str, written: list[str | ArrayAssignment], scope: Scope) -> None:
        options = "".join(word for word in written if isinstance(word, str) and word.startswith(("-", "+")))
        if "n" in options and declarer != "export":
            raise InputError(
                f"`{declarer} -n` makes a reference, which is not followed. Assign to the variable itself."
            )
        if "f" in options.lower() or "p" in options:
            return
        expanded: list[str | ArrayAssignment] = []
        for word in written:  # all are expanded before any is assigned
            if isinstance(word, ArrayAssignment) or _assigns(word):
                expanded.append(_expanded(word, scope))
            elif not word.startswith(("-", "+")):
                parts = (text.partition("=") for text in scope.words([word]))
                expanded += [name + (sign and sign + _quoted(value)) for name, sign, value in parts]
        for word in expanded:
            if is_unknown(name := _target(word)):
                _muddle(scope, f"{declarer} {shown(name)}")
                continue
            if self.returns and declarer in ("local", "declare", "typeset") and "g" not in options:
                self._shadow(name, scope)
            if _assigns(word):
                _assign(word, scope)
            if set(options) - set("-xagr"):
                scope.variables[name] = unknown_variable(name)._replace(opaque=True)
            elif variable := scope.get(name) or (Variable() if declarer == "export" else None):
                scope.variables[name] = variable._replace(exported="x" in declarer + options or variable.exported)

    def _execute(self, words: list[str], command: SimpleCommand, scope: Scope) -> Outcome:
        name, *arguments = words
        stdin = scope.text(command.stdin) if command.stdin else None
        if name in scope.functions:
            return self._call(name, arguments, scope)
        match words:
            case ["true" | ":" | "false", *_]:
                return _outcome(name != "false", scope)
            case ["exit", *status]:
                if status[:1] in ([], ["0"]) or is_unknown(status[0]):
                    return None, None
                scope.guards += (" ".join(words),)
            case ["return", *_] if self.returns:
                self.returns[-1].append(scope)
                return None, None
            case ["break" | "continue", *depth] if self.jumps:
                levels = int(depth[0][:4]) if depth and depth[0].isdecimal() else 1
                self.jumps[-min(max(levels, 1), len(self.jumps))][name].append(scope)
                return None, None
            case ["exec", _, *_]:
                self._external(arguments, stdin, scope)
                return None, None
            case ["command" | "builtin", program, *_] if not program.startswith("-") and program not in scope.functions:
                return self._execute(arguments, command, scope)
            case ["eval", text] if is_unknown(text[:1]) and " " not in text:
                _muddle(scope, f"eval {shown(text)}")
            case ["eval", *_]:
                return self.run(parse(" ".join(arguments)), scope)
            case ["source" | ".", file, *given]:
                return self._source(file, given, scope)
            case ["cat" | "echo" | "printf" | "tee", *_] if command.stdout or name == "tee":
                _write(words, command, stdin, scope)
            case _ if not _change_variables(words, stdin, scope):
                self._external(words, stdin, scope)
        return scope, scope

    def _call(self, name: str, arguments: list[str], scope: Scope) -> Outcome:
        if (body := scope.functions[name]) is None:
            _muddle(scope, name)
            return scope, scope
        self.calls += 1
        self._shadow("@", scope)
        scope.assign("@", *arguments)
        return self._restore(self._until_return(body, scope))

    def _until_return(self, body: Node, scope: Scope) -> Outcome:
        outer_jumps, self.jumps = self.jumps, []
        self.returns.append([])
        passed, failed = self.run(body, scope)
        returned, self.jumps = _merge_all(self.returns.pop()), outer_jumps
        return _merge(passed, returned), _merge(failed, returned)

    def _source(self, file: str, arguments: list[str], scope: Scope) -> Outcome:
        text = None if _ENVIRONMENTS.search(shown(file)) else self._file_text(file, scope)
        if text is None or arguments:
            _muddle(scope, f"source {shown(file)}")
            return scope, scope
        scope.spend(len(text))
        return self._until_return(parse(text), scope)

    def _file_text(self, name: str, scope: Scope) -> str | None:
        if written := scope.variables.get(f">{name.removeprefix('./')}"):
            return "".join(written.items)
        path = self.folder and find_file(name, self.folder)
        return read_config_text(path) if path else None

    def _external(self, words: list[str], stdin: str | None, scope: Scope) -> None:
        """Records a program's command, or follows the script that it hands to a new shell."""
        scope.spend(len(scope.variables) // 16)
        exported = {
            name: value if value.exported or "-a" in scope.variables else unknown_variable(name)
            for name, value in _named(scope)
            if (value.exported is not False or "-a" in scope.variables) and not value.is_array
        }
        for at, word in enumerate(words):
            if words[at - 1 : at] == ["env"] or (at and "env" in words[:at] and _assigns(words[at - 1])):
                name, _, value = word.partition("=")
                exported |= {name: Variable((value,), exported=True)} if _assigns(word) else {}
        found = self._handed_script(words, stdin, scope)
        if not found:
            environment = {name: " ".join(value.items) for name, value in exported.items()}
            self.commands.append(Invocation(words, environment, self.submitted_by, scope.guards))
            return
        text, at, arguments = found
        inherited = {name: Variable(value.items[:1], exported=True) for name, value in exported.items()}
        inherited |= {name: value for name, value in scope.variables.items() if name.startswith(">")}
        inherited |= {"@": Variable(tuple(arguments))} if arguments else {}
        child = replace(scope, variables=inherited, functions={})
        _Walk(self.folder, self.commands, (*self.submitted_by, *words[:at], *words[at + 1 :])).script(text, child)

    def _handed_script(self, words: list[str], stdin: str | None, scope: Scope) -> tuple[str, int, list[str]] | None:
        """Returns the text that a command has a shell run, the place of its word, and its arguments."""
        shell = False
        for at, word in enumerate(words):
            following = words[at + 1 :]
            if remote := _REMOTE_SCRIPT.fullmatch(word):
                return (remote[1], at, []) if remote[1] else ("".join(following[:1]), at + 1, [])
            if shell and re.fullmatch(r"-[a-z]*c", word) and following:
                return following[0], at + 1, following[2:]
            is_file = word.endswith((".sh", ".slurm", ".sbatch")) or f">{word}" in scope.variables
            # A script that starts torchtitan stands for its own command, which needs no reading.
            if is_file and (shell or not at) and not word.endswith("run_train.sh"):
                text = self._file_text(word, scope)
                return None if text is None else (text, at, following)
            shell = shell or bool(_SHELL.fullmatch(word))
        return (stdin, len(words), []) if shell and stdin else None


_UNTOUCHED = Variable(opaque=True)  # hidden by a local variable, where the script had not set one of that name


def _assigns(word: str | ArrayAssignment) -> bool:
    return isinstance(word, ArrayAssignment) or bool(_ASSIGNMENT.fullmatch(word))


def _target(word: str | ArrayAssignment) -> str:
    return re.split(r"[+=[]", word.target if isinstance(word, ArrayAssignment) else word, maxsplit=1)[0]


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _expanded(word: str | ArrayAssignment, scope: Scope) -> str | ArrayAssignment:
    """Returns an assignment with its value worked out, and quoted again."""
    if isinstance(word, ArrayAssignment):
        return ArrayAssignment(word.target, list(map(_quoted, scope.words(word.items))))
    target, _, value = word.partition("=")
    return f"{target}={_quoted(scope.text(value))}"


def _assign(word: str | ArrayAssignment, scope: Scope, *, exported: bool = False) -> None:
    name = _target(word)
    if isinstance(word, ArrayAssignment):
        target, new = word.target, scope.words(word.items)
        old = (scope.get(name) or Variable()).items if target.endswith("+=") else ()
        scope.assign(name, *old, *new)
        by_index = any(item.startswith("[") for item in new)
    else:
        target, _, written = word.partition("=")
        text = scope.text(written)
        old = (scope.get(name) or Variable()).items if target.endswith("+") else ()
        scope.assign_text(name, "".join(old[:1]) + text)
        by_index = "[" in target
    if by_index:
        scope.forget(name)
    if by_index or isinstance(word, ArrayAssignment):
        scope.variables[name] = scope.variables[name]._replace(is_array=True)
    if exported:
        scope.variables[name] = scope.variables[name]._replace(exported=True)


def _muddle(scope: Scope, cause: str) -> None:
    """Makes every variable unknown, after shell that may have set any."""
    if not _ENVIRONMENTS.search(cause):
        scope.muddled_by = cause[:60]
        for name, value in list(scope.variables.items()):
            if name.isidentifier() and not value.opaque and not name.startswith("SLURM_"):
                del scope.variables[name]


def _write(words: list[str], command: SimpleCommand, stdin: str | None, scope: Scope) -> None:
    """Keeps the text of a file that the script writes from a here-document, since it may run that file later."""
    operator, file = (command.stdout[0], scope.text(command.stdout[1])) if command.stdout else (">", words[-1])
    known = stdin is not None and operator == ">" and (words == ["cat"] or words[:-1] == ["tee"])
    scope.assign(f">{file.removeprefix('./')}", stdin if known and stdin else f"eval {as_unknown(file)}")


def _change_variables(words: list[str], stdin: str | None, scope: Scope) -> bool:
    """Follows the builtins that set variables, and returns whether `words` is one of those or only prints."""
    names = [word for word in words[1:] if word.isidentifier()]
    match words:
        case ["unset", "-f", *_]:
            scope.functions = {name: body for name, body in scope.functions.items() if name not in names}
        case ["unset", *targets] if any(map(is_unknown, targets)):
            _muddle(scope, shown(" ".join(words)))
        case ["unset", *targets]:
            scope.variables |= dict.fromkeys(names, Variable())
            scope.forget(*(_target(target) for target in targets if "[" in target))
        case ["let", *expressions]:
            for expression in expressions:
                scope.arithmetic(_quoted(expression))
        case ["read", *options, "-d", "", name] if stdin is not None and options == ["-r"]:
            scope.assign_text(name, stdin.strip(" \t\n"))
        case ["read" | "mapfile" | "readarray" | "getopts", *_]:
            scope.forget(*names, "REPLY", "MAPFILE", "OPTARG", "OPTIND")
        case ["printf", "-v", name, *_]:
            scope.forget(_target(name))
        case ["shift", *count] if "@" in scope.variables:
            items, steps = scope.variables["@"].items, scope.arithmetic("".join(count) or "1")
            if steps is None or ANY_COUNT in "".join(items[:steps]):
                scope.forget("@")
            elif 0 <= steps <= len(items):
                scope.assign("@", *items[steps:])
        case ["set", *options]:
            if "--" in options or (options and options[0][:1] not in "-+"):
                scope.assign("@", *options[options.index("--") + 1 if "--" in options else 0 :])
            elif any(re.fullmatch(r"-\w*a\w*|allexport", option) for option in options):
                scope.assign("-a", "")
        case _:
            return words[0] in ("echo", "printf", "shift")
    return True
