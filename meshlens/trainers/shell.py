"""Finds the commands of a shell script by interpreting its text. Nothing in it is run."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from meshlens.roofline.errors import InputError

# Cuts a shell script into statements, and those into words that keep their quotes.


JOINERS = ("&&", "||", "|")
_ENDINGS = (";;", ";", "&", "(", ")", "\n")
# A blank after a line's last backslash is a slip that editors hide, so the line still continues.
_BLANK = re.compile(r"(?:[^\S\n]|\\[^\S\n]*\n)+|#.*")
_OPERATOR = re.compile(r";;|&&|\|\||[;&|)\n]|\((?!\()")
_REDIRECTION = re.compile(r"(?:\d{0,2}(?:<<<|<<-?|>>|[<>]&?)|&>>?)[^\S\n]*")
_LITERAL = re.compile(r"[^\s;&|()<>'\"`$\\]+|\\(?![^\S\n]*\n).|\\\n(?=\w)")
_OPENING = re.compile(r"\$[({]|[\"'`]")
_ARRAY = re.compile(r"\w+\+?=")
_CLOSING = {"(": ")", "{": "}"}


class ArrayAssignment(NamedTuple):
    """The assignment `NAME=(a b c)`, where `target` is `NAME=` or `NAME+=`."""

    target: str
    items: list[str]


class Statement(NamedTuple):
    """The words up to a line's end or a `;`, with any `&&`, `||` and `|` among them."""

    words: list[str | ArrayAssignment]
    ending: str


def statements(text: str) -> Iterator[Statement]:
    """Yields the statements of a script, without comments, redirections and here-documents."""
    words: list[str | ArrayAssignment] = []
    tokens = _tokens(text + "\n")
    for token in tokens:
        last = words[-1] if words else ""
        if token == "(" and isinstance(last, str) and _ARRAY.fullmatch(last):
            words[-1] = ArrayAssignment(last, _array_items(tokens, last))
        elif token not in _ENDINGS:
            words.append(token)
        elif last not in JOINERS:
            yield Statement(words, token)
            words = []


def _array_items(tokens: Iterator[str], target: str) -> list[str]:
    items: list[str] = []
    for token in tokens:
        if token == ")":
            return items
        if token != "\n":
            items.append(token)
    raise InputError(f"The array {target[:40]}( is never closed. Add its ).")


def _tokens(text: str) -> Iterator[str]:
    at, document_end = 0, ""
    while at < len(text):
        if match := _BLANK.match(text, at):
            at = match.end()
        elif match := _REDIRECTION.match(text, at):
            at = _word_end(text, match.end())
            if match[0].strip() in ("<<", "<<-"):
                document_end = text[match.end() : at].strip("'\"\\")
        elif match := _OPERATOR.match(text, at):
            at = match.end()
            if match[0] == "\n" and document_end:
                end = re.compile(rf"^\t*{re.escape(document_end)}$", re.MULTILINE).search(text, at)
                at, document_end = end.end() if end else len(text), ""
            yield match[0]
        else:
            start, at = at, group_end(text, at) if text[at] == "(" else _word_end(text, at)
            yield text[start:at]


def _word_end(text: str, at: int) -> int:
    while True:
        if match := _LITERAL.match(text, at):
            at = match.end()
        elif _OPENING.match(text, at):
            at = group_end(text, at)
        elif text[at] == "$":
            at += 1
        else:
            return at


def group_end(text: str, start: int) -> int:
    """Returns the position after the quotation, `$(...)` or `${...}` that opens at `start`."""
    at = start + (text[start] == "$")
    opening = text[at]
    closing, at = _CLOSING.get(opening, opening), at + 1
    while at < len(text):
        if text[at] == closing:
            return at + 1
        if opening == "'":
            at += 1
        elif text[at] == "\\":
            at += 2
        elif _nests(text, at, opening):
            at = group_end(text, at)
        else:
            at += 1
    line = text.count("\n", 0, start) + 1
    raise InputError(f"The {opening} on line {line} is never closed. Check that this is a shell script.")


def _nests(text: str, at: int, inside: str) -> bool:
    if inside in _CLOSING:
        return text[at] == inside or bool(_OPENING.match(text, at))
    return inside == '"' and text.startswith(("$(", "${", "`"), at)


# Expands a script's variables and arithmetic. What only a run could tell stays in the word, marked as unknown.


MAX_EXPANDED_CHARACTERS = 2_000_000  # over a whole script; forty lines of A=$A$A would fill any memory
MAX_SUM_CHARACTERS = 200

# Text files hold no NUL, so these cannot clash with what a script says.
_UNKNOWN, _BREAK, _SPACE = "\0?", "\0|", "\0_"
_PLAIN = re.compile(r"[^'\"`$\\]+")
_NAME = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?!$])")
_BRACED = re.compile(r"(\w+|[@*])(?:\[([@*]|\d{1,6})\])?(?:(:?[-=+?])(.*))?", re.DOTALL)
_OPERATIONS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}


def unknown(source: str) -> str:
    """Returns a word that stands for the value of `source`, such as `$(hostname)`, which only a run could tell."""
    return _UNKNOWN + re.sub(r"\s+", _SPACE, shown(source))


def is_unknown(word: str) -> bool:
    """Says whether any part of an expanded word is unknown."""
    return _UNKNOWN in word


def shown(word: str) -> str:
    """Returns an expanded word for people to read, with its unknown parts as the script writes them."""
    return word.replace(_UNKNOWN, "").replace(_SPACE, " ")


@dataclass
class Variables:
    """A script's variables, each a list of items, as though it ran with no arguments and no environment."""

    values: dict[str, list[str]] = field(default_factory=dict)
    expanded_characters: int = 0

    def words(self, *written: str) -> list[str]:
        """Returns the arguments that the shell would make of words as they are `written`."""
        return [word for each in written for word in self._expanded(each).split(_BREAK) if word]

    def text(self, written: str) -> str:
        """Returns a word as an assignment sees it, which is never split."""
        return self._expanded(written).replace(_BREAK, " ")

    def _expanded(self, word: str) -> str:
        parts, at, quoted = [], 0, False
        while at < len(word):
            start, character = at, word[at]
            if match := _PLAIN.match(word, at):
                part, at = match[0], match.end()
            elif character == '"':
                part, at, quoted = "", at + 1, not quoted
            elif character == "\\":
                part, at = word[at + 1 : at + 2].strip("\n"), at + 2
            elif character == "'" and not quoted:
                at = group_end(word, at)
                part = word[start + 1 : at - 1]
            elif (match := _NAME.match(word, at)) or word.startswith(("${", "$(", "`"), at):
                at = match.end() if match else group_end(word, at)
                part = self._substitute(word[start:at])
                part = part if quoted else _BREAK.join(re.split(r"\s+", part))
            else:
                part, at = character, at + 1
            self._spend(len(part))
            parts.append(part)
        return "".join(parts)

    def _spend(self, characters: int) -> None:
        self.expanded_characters += characters
        if self.expanded_characters > MAX_EXPANDED_CHARACTERS:
            raise InputError(
                f"The script's variables expand to over {MAX_EXPANDED_CHARACTERS:,} characters. "
                "Check that it is the right file."
            )

    def _substitute(self, source: str) -> str:
        if source.startswith("$(("):
            return self._sum(source)
        inside = source[2:-1] if source.startswith("${") else source[1:]
        if not (match := _BRACED.fullmatch(inside)):
            return unknown(source)
        name, index, sign, other = match.groups()
        value = self._value(name, index)
        absent = value is None or (value == "" and (sign or "").startswith(":"))
        match (sign or "")[-1:]:
            case "-" if absent:
                return self.text(other)
            case "=" if absent:
                self.values[name] = [self.text(other)]
                return self.values[name][0]
            case "+" if not is_unknown(value or ""):
                return "" if absent else self.text(other)
        return unknown(source) if value is None else value

    def _value(self, name: str, index: str | None) -> str | None:
        if (items := self.values.get(name)) is None:
            return None
        if index in ("@", "*"):
            return _BREAK.join(items)
        return "".join(items[int(index or 0) :][:1])

    def _sum(self, source: str) -> str:
        text = re.sub(r"\b[A-Za-z_]\w*", lambda name: self._value(name[0], None) or "?", self.text(source[3:-2]))
        try:
            if len(text) <= MAX_SUM_CHARACTERS:
                return str(_evaluate(ast.parse(text.strip(), mode="eval").body))
        except (SyntaxError, ValueError, ZeroDivisionError):
            pass
        return unknown(source)


def _evaluate(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATIONS:
            return _OPERATIONS[type(sign)](_evaluate(left), _evaluate(right))
    raise ValueError("not whole-number arithmetic")


# Decides a script's tests where its text alone can. `None` is the answer when only a run could tell.


Truth = bool | None

TESTS = ("[", "[[", "test")
_BRACKETS = (*TESTS, "]", "]]")
_ON_TEXT: dict[str, Callable[[Any, Any], bool]] = {"=": operator.eq, "==": operator.eq, "!=": operator.ne}
_ON_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ONE_VARIABLE = re.compile(r'"?\$\{?(\w+)\}?"?')
_NUMBER = re.compile(r"-?\d{1,18}")


def both(first: Truth, second: Truth) -> Truth:
    """Returns `first` and `second`, which is false as soon as either is."""
    return False if False in (first, second) else first and second


def either(first: Truth, second: Truth) -> Truth:
    """Returns `first` or `second`, which is true as soon as either is."""
    return opposite(both(opposite(first), opposite(second)))


def opposite(truth: Truth) -> Truth:
    """Returns the negation, which of an unknown is unknown."""
    return None if truth is None else not truth


def decide(words: list[str], variables: Variables) -> Truth:
    """Decides a condition such as `[ "$DTYPE" = fp8 ] && [ $TP -gt 1 ]`, given as its words."""
    for at in reversed(range(len(words))):
        if words[at] in ("&&", "||"):
            join = both if words[at] == "&&" else either
            return join(decide(words[:at], variables), decide(words[at + 1 :], variables))
    match [word for word in words if word not in _BRACKETS]:
        case ["!", *rest]:
            return opposite(decide(rest, variables))
        case ["-z", word]:
            return _is_empty(word, variables)
        case ["-n", word]:
            return opposite(_is_empty(word, variables))
        case [left, sign, right]:
            return _compare(variables.text(left), sign, variables.text(right))
        case [word]:
            return {"true": True, "false": False}.get(variables.text(word))
    return None


def _is_empty(word: str, variables: Variables) -> Truth:
    if (match := _ONE_VARIABLE.fullmatch(word)) and match[1] not in variables.values:
        return True  # the usual way to give a variable of the environment a default
    text = variables.text(word)
    return None if is_unknown(text) else not text


def _compare(left: str, sign: str, right: str) -> Truth:
    if sign in _ON_NUMBERS and _NUMBER.fullmatch(left) and _NUMBER.fullmatch(right):
        return _ON_NUMBERS[sign](int(left), int(right))
    if sign in _ON_TEXT and not is_unknown(left + right) and "*" not in right:
        return _ON_TEXT[sign](left, right)
    return None


# Follows a script's assignments and branches on paper, to find the commands that it would run.


_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_DECLARERS = ("export", "declare", "local", "readonly", "typeset", "env")
_PRINTERS = ("echo", "printf", ":")
_SLURM_NODES = re.compile(r"^#SBATCH[ \t]+(?:--nodes[= ]|-N ?)(\d+)", re.MULTILINE)
_SLURM_GPUS = re.compile(r"^#SBATCH[ \t]+(?:--gpus-per-node[= ]|--gres[= ]gpu:)(?:\w+:)?(\d+)", re.MULTILINE)

Word = str | ArrayAssignment


@dataclass(frozen=True)
class Script:
    """What a script would do, as far as its text tells.

    Attributes:
        commands: The commands in their order, each as its expanded words.
        variables: The last value of each variable, an array's items joined by blanks.
        sourced: The other scripts that it takes in, which are not read.
    """

    commands: list[list[str]]
    variables: dict[str, str]
    sourced: list[str]


def read_script(text: str) -> Script:
    """Reads a Bash script as though it ran with no arguments and no environment but what its `#SBATCH` lines give.

    Example:
        `read_script("TP=4; train --tp $((TP * 2))").commands` is `[["train", "--tp", "8"]]`.
    """
    walk = _Walk()
    for name, pattern in (("SLURM_NNODES SLURM_JOB_NUM_NODES", _SLURM_NODES), ("SLURM_GPUS_ON_NODE", _SLURM_GPUS)):
        if match := pattern.search(text):
            walk.variables.values |= {each: [match[1]] for each in name.split()}
    try:
        walk.read(text)
    except RecursionError:
        raise InputError("The script is nested too deeply to read. Check that it is the right file.") from None
    variables = {name: " ".join(items) for name, items in walk.variables.values.items()}
    return Script(walk.commands, variables, walk.sourced)


@dataclass
class _Block:
    """An `if`, a `case`, a loop or a function that is still open."""

    outer: Truth  # whether the block is reached
    runs: Truth  # whether its present branch is
    taken: Truth = False  # whether an earlier branch was
    subject: str | None = None  # what a `case` compares

    def branch(self, holds: Truth) -> None:
        self.runs = both(self.outer, both(opposite(self.taken), holds))
        self.taken = either(self.taken, holds)


@dataclass
class _Walk:
    variables: Variables = field(default_factory=Variables)
    commands: list[list[str]] = field(default_factory=list)
    sourced: list[str] = field(default_factory=list)
    blocks: list[_Block] = field(default_factory=list)
    defines_function: bool = False

    @property
    def runs(self) -> Truth:
        return self.blocks[-1].runs if self.blocks else True

    def read(self, text: str) -> None:
        for statement in statements(text):
            self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        words, ending = statement
        plain = [word for word in words if isinstance(word, str)]
        block = self.blocks[-1] if self.blocks else _Block(True, True)
        match words:
            case ["if", *_]:
                self.blocks.append(_Block(self.runs, None))
                self.blocks[-1].branch(decide(plain[1:], self.variables))
            case ["elif", *_]:
                block.branch(decide(plain[1:], self.variables))
            case ["case", str(subject), "in", *rest]:
                self.blocks.append(_Block(self.runs, False, subject=self.variables.text(subject)))
                self._statement(Statement(rest, ending))
            case [_, *_] if block.subject is not None and ending == ")":
                block.branch(self._matches(block.subject, plain))
            case ["for" | "select", str(name), *_]:
                self.variables.values[name] = [unknown(f"${name}")]
            case ["function", _, *rest]:
                self.defines_function = True
                self._statement(Statement(rest, ending))
            case [str()] if ending == "(":
                self.defines_function = True
            case ["then" | "else" | "do" | "{" as keyword, *rest]:
                self._open(keyword, block)
                self._statement(Statement(rest, ending))
            case ["fi" | "esac" | "done" | "}", *_]:
                del self.blocks[-1:]
            case _:
                self._sequence(words)

    def _open(self, keyword: str, block: _Block) -> None:
        if keyword == "else":
            block.branch(True)
        elif keyword != "then":
            # How often a loop's or a function's body runs is not followed.
            once = keyword == "{" and not self.defines_function
            self.blocks.append(_Block(self.runs, both(self.runs, once or None)))
            self.defines_function = False

    def _matches(self, subject: str, patterns: list[str]) -> Truth:
        if is_unknown(subject):
            return None
        return any(fnmatchcase(subject, self.variables.text(pattern)) for pattern in patterns)

    def _sequence(self, words: list[Word]) -> None:
        """Takes the commands between `&&`, `||` and `|`, where all but a test are taken to succeed."""
        status: Truth = True
        joiner, start = "&&", 0
        for at, word in enumerate([*words, "|"]):
            if word not in JOINERS:
                continue
            command, start = words[start:at], at + 1
            runs = both(self.runs, opposite(status) if joiner == "||" else status)
            result: Truth = True
            if command[:1] == ["{"]:
                self.blocks.append(_Block(self.runs, runs))
                command = command[1:]
            if command and command[0] in TESTS:
                result = decide([each for each in command if isinstance(each, str)], self.variables)
            elif runs is not False:
                self._command(command, runs)
            status, joiner = (either if joiner == "||" else both)(status, result), str(word)

    def _command(self, words: list[Word], runs: Truth) -> None:
        declares = bool(words) and words[0] in _DECLARERS
        for at, word in enumerate(words):
            if isinstance(word, ArrayAssignment):
                self._assign_items(word, runs)
            elif match := _ASSIGNMENT.fullmatch(word):
                self._assign_text(match[1], bool(match[2]), match[3], runs)
            elif not (declares and (at == 0 or word.startswith("-"))):
                self._run(self.variables.words(*(each for each in words[at:] if isinstance(each, str))))
                return

    def _assign_items(self, assignment: ArrayAssignment, runs: Truth) -> None:
        name = assignment.target.rstrip("+=")
        items = self.variables.words(*assignment.items)
        kept = self.variables.values.get(name, []) if assignment.target.endswith("+=") else []
        self.variables.values[name] = kept + (items if runs or not items else [unknown(" ".join(items))])

    def _assign_text(self, name: str, appends: bool, written: str, runs: Truth) -> None:
        old = " ".join(self.variables.values.get(name, []))
        new = self.variables.text(f'"${{{name}:-}}"{written}' if appends else written)
        if not runs and new != old:
            added = new.removeprefix(old).strip()
            extends = new.startswith(old) and added.startswith("--")
            new = f"{old} {unknown(added)}" if extends else unknown(f"${name}")
        self.variables.values[name] = [new]

    def _run(self, words: list[str]) -> None:
        if not words or words[0] in _PRINTERS:
            return
        if words[0] in ("source", "."):
            self.sourced += words[1:2]
        elif words[0] == "eval":
            self.read(" ".join(words[1:]))
        elif inner := _inner_script(words):
            self.read(inner)
        else:
            self.commands.append(words)


def _inner_script(words: list[str]) -> str:
    """The text that a command such as `srun bash -c "..."` hands to a shell of its own."""
    for at in range(1, len(words) - 1):
        if words[at] in ("-c", "-lc", "-xc") and any(word.endswith("sh") for word in words[max(at - 2, 0) : at]):
            return words[at + 1]
    return ""
