"""Expands the words of a Bash script: quotes, variables, arithmetic and tests.

What only a run could tell stays in its word, marked as unknown, and every value that is made from it is unknown too.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from meshlens.roofline.errors import InputError

from .settings import ANY_COUNT, UNKNOWN, as_unknown, is_unknown
from .shell_syntax import SimpleCommand, group_end, parse

MAX_EXPANDED_CHARACTERS = 2_000_000  # over a whole script; forty lines of A=$A$A would fill any memory
MAX_SUM_CHARACTERS = 200

Truth = bool | None  # None when only a run could tell

_BREAK, _QUOTED = "\U000f0100", "\U000f0101"  # between two words; in a word that stays even if it is empty
_PLAIN = re.compile(r"[^'\"`$\\]+")
_NAME = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?!$-])")
_BRACED = re.compile(r"(\w+|[@*#])(?:\[([^]]*)\])?(?:(:?[-=+?])(.*))?", re.DOTALL)
_BRACE_LIST = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_SUM_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)\s*([-+*/%]?)=(?!=)(.*)", re.DOTALL)
_INCREMENT = re.compile(r"([A-Za-z_]\w*)(\+\+|--)|(\+\+|--)([A-Za-z_]\w*)")
_ON_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_OPERATIONS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),  # Bash rounds towards zero
    ast.Mod: lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
    **{kind: _ON_NUMBERS[f"-{name}"] for kind, name in ((ast.Eq, "eq"), (ast.NotEq, "ne"), (ast.Lt, "lt"))},
    **{kind: _ON_NUMBERS[f"-{name}"] for kind, name in ((ast.LtE, "le"), (ast.Gt, "gt"), (ast.GtE, "ge"))},
}


class Variable(NamedTuple):
    """A variable's items, of which a plain one has one and an unset one none."""

    items: tuple[str, ...] = ()
    exported: Truth = False
    is_array: bool = False  # which no other process gets
    opaque: bool = False  # it has an attribute, such as that of `declare -i`, under which assignments are not followed


def unknown_variable(name: str) -> Variable:
    """Returns a variable about which nothing is known."""
    return Variable((as_unknown(f"${name}") + ANY_COUNT,), exported=None)


@dataclass
class Scope:
    """What a shell holds at one point of a script.

    Attributes:
        variables: By name. `@` has the arguments, `>FILE` a file that the script wrote, and `2:NAME` what a local
            variable hides in the second function call. A name that is missing could only come from the environment.
        functions: The trees of the functions, or None where it depends on the run which is defined.
        guards: The error exits that were passed to come here, such as those for a missing token.
        muddled_by: Shell that was not followed and may have set any variable, such as a missing `source` file.
        spent: The characters that the whole script has expanded so far, in a list that all copies share.
    """

    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, Any] = field(default_factory=dict)
    guards: tuple[str, ...] = ()
    muddled_by: str = ""
    spent: list[int] = field(default_factory=lambda: [0])

    def copy(self) -> "Scope":
        """Returns a scope that can change on its own."""
        self.spend(len(self.variables) // 16)
        return replace(self, variables=dict(self.variables))

    def spend(self, characters: int) -> None:
        """Counts work towards the limit for a script."""
        self.spent[0] += characters
        if self.spent[0] > MAX_EXPANDED_CHARACTERS:
            raise InputError(
                f"The script's variables and loops expand to over {MAX_EXPANDED_CHARACTERS:,} characters. "
                "Check that it is the right file."
            )

    def get(self, name: str) -> Variable | None:
        """Returns a variable, or None if the script has not touched it."""
        if name in self.variables or not self.muddled_by or not name.isidentifier():
            return self.variables.get(name)
        return unknown_variable(f"{name} (after {self.muddled_by})")

    def assign(self, name: str, *items: str) -> None:
        """Replaces all of a variable's items."""
        old = self.variables.get(name, Variable())
        self.variables[name] = old._replace(items=unknown_variable(name).items if old.opaque else items)

    def assign_text(self, name: str, text: str) -> None:
        """Assigns as `NAME=text` does, which leaves an array's other items."""
        self.assign(name, text, *self.variables.get(name, Variable()).items[1:])

    def forget(self, *names: str) -> None:
        """Makes variables unknown."""
        for name in names:
            self.assign(name, *unknown_variable(name).items)

    def words(self, written: Iterable[str], *, no_environment: bool = False) -> list[str]:
        """Returns the arguments that the shell makes of words as they are `written`."""
        pieces = (piece for word in written for piece in self._expand(word, True, no_environment).split(_BREAK))
        return [piece.replace(_QUOTED, "") for piece in pieces if piece]

    def text(self, written: str, *, no_environment: bool = False) -> str:
        """Returns a word as an assignment sees it, which is never split."""
        return self._expand(written, False, no_environment).replace(_BREAK, " ").replace(_QUOTED, "")

    def _expand(self, word: str, splits: bool, no_environment: bool, *, in_quotes: bool = False) -> str:
        parts, at, quoted = [], 0, in_quotes
        while at < len(word):
            start, character = at, word[at]
            if match := _PLAIN.match(word, at):
                part, at = match[0], match.end()
                if splits and not quoted and (_BRACE_LIST.search(part) or part.count("{") > part.count("}")):
                    part = as_unknown(part) + ANY_COUNT
            elif character == '"':
                part, at, quoted = "" if "@" in word else _QUOTED, at + 1, in_quotes or not quoted
            elif character == "\\":
                escaped, at = word[at + 1 : at + 2], at + 2
                part = "\\" + escaped if quoted and escaped not in '$`"\\\n' else escaped.strip("\n")
            elif word.startswith(("'", "$'"), at) and not quoted:
                at = group_end(word, at)
                part = word[start:at].removeprefix("$")[1:-1]
                part = as_unknown(word[start:at]) if character == "$" and "\\" in part else part + _QUOTED
            elif (match := _NAME.match(word, at)) or word.startswith(("${", "$(", "`"), at):
                at = match.end() if match else group_end(word, at)
                part = self._substitute(word[start:at], splits and not quoted, quoted, no_environment)
            else:
                part, at = character, at + 1
            self.spend(len(part))
            parts.append(part)
        return "".join(parts)

    def _substitute(self, source: str, splits: bool, quoted: bool, no_environment: bool) -> str:
        if source.startswith("$(("):
            number = self.arithmetic(source[3:-2])
            return as_unknown(source) if number is None else str(number)
        if source.startswith("$("):
            return self._split(self._output(source), splits)
        if not (match := _BRACED.fullmatch(source[2:-1] if source.startswith("${") else source[1:])):
            return self._split(as_unknown(source), splits)
        name, index, sign, other = match.groups()
        items = self._items(name, index)
        value = (_BREAK + _QUOTED if "@" in (name, index) and quoted else " ").join(items or ())
        if sign and value and not UNKNOWN.sub("", value).strip() and is_unknown(value) and sign[-1] != "?":
            self.forget(*([name] if sign[-1] == "=" else []))
            return self._split(as_unknown(source), splits)
        missing = not items or (not value and (sign or "").startswith(":"))
        match (sign or "")[-1:], missing:
            case ("-", True) | ("+", False):
                inner = self._expand(other, splits, no_environment, in_quotes=quoted)
                return re.sub(r"[ \t\n]+", _BREAK, inner) if splits and not re.search("['\"\\\\]", other) else inner
            case "+", True:
                return ""
            case "=", True if name.isidentifier() and index is None:
                value = self._expand(other, False, no_environment, in_quotes=quoted).replace(_QUOTED, "")
                self.assign_text(name, value)
            case "?" | "=", True:
                value = as_unknown(source)
            case _ if items is None and not no_environment:
                value = as_unknown(source)
        return self._split(value, splits) + (_QUOTED if quoted and items else "")

    def _split(self, value: str, splits: bool) -> str:
        if not splits:
            return value
        if value and "IFS" in self.variables and self.variables["IFS"].items not in ((), (" \t\n",)):
            return as_unknown(value) + ANY_COUNT
        return _BREAK.join(word + ANY_COUNT if is_unknown(word) else word for word in re.split(r"[ \t\n]+", value))

    def _items(self, name: str, index: str | None) -> tuple[str, ...] | None:
        """The items that `${name[index]}` selects, or None for what only the environment or an argument could give."""
        if name == "#":
            items = self.variables.get("@", Variable()).items
            return (as_unknown("$#") if ANY_COUNT in "".join(items) else str(len(items)),)
        if name in ("@", "*") or name.isdecimal():
            name, index = "@", str(int(name[:9]) - 1) if name.isdecimal() else "@"
        if (variable := self.get(name)) is None:
            return None
        if index in ("@", "*"):
            return variable.items
        position = self.arithmetic(index or "0")
        if position is None or position < 0 or ANY_COUNT in "".join(variable.items[:position]):
            return (as_unknown(f"${{{name}[{index}]}}"),)
        return variable.items[position : position + 1]

    def _output(self, source: str) -> str:
        """What `$(...)` gives, if it only echoes words or a here-document."""
        match parse(source[2:-1]):
            case ("list", [SimpleCommand(words=["cat"], stdin=str(document), stdout=None)]):
                return self.copy().text(document).rstrip("\n")
            case ("list", [SimpleCommand(words=["echo", *written], stdout=None)]) if "echo" not in self.functions:
                words = self.copy().words(map(str, written))
                if not (words and re.fullmatch("-[neE]+", words[0])):
                    return " ".join(words).rstrip("\n")
        return as_unknown(source)

    def arithmetic(self, written: str) -> int | None:
        """Returns the value of `((written))` and makes its assignment. If it is unknown, so is all that it may set."""
        text = self.text(written).strip()
        if step := _INCREMENT.fullmatch(text):
            name, sign = step[1] or step[4], (step[2] or step[3])[0]
            before, after = self._sum(name), self.arithmetic(f"{name}{sign}=1")
            return before if step[1] else after
        if (match := _SUM_ASSIGNMENT.fullmatch(text)) and (value := self._sum(match[3])) is not None:
            value = self._sum(f"{match[1]}{match[2]}({value})") if match[2] else value
            self.assign_text(match[1], as_unknown(f"${match[1]}") if value is None else str(value))
            return value
        if match and not re.search(r"=|\+\+|--", match[3]):
            self.forget(match[1])
        elif re.search(r"(?<![=!<>])=(?!=)|<<=|>>=|\+\+|--", text):
            self.forget(*re.findall(r"[A-Za-z_]\w*", text))
        return self._sum(text)

    def _sum(self, text: str) -> int | None:
        """Python's parser serves for the operators that bind alike in both languages."""
        if len(text) > MAX_SUM_CHARACTERS or re.search(r"\+\+|--|[^\w\s()*/%<>=!&|+-]", text):
            return None
        terms = [self._operand(term) if re.match(r"\w", term) else term for term in re.findall(r"\w+|\W+", text)]
        if None in terms:
            return None
        source = " ".join("".join(map(str, terms)).replace("&&", " and ").replace("||", " or ").split())
        try:
            return _evaluate(ast.parse(source or "0", mode="eval").body)
        except (SyntaxError, ValueError, ZeroDivisionError):
            return None

    def _operand(self, term: str) -> str | None:
        variable = Variable((term,)) if term[0].isdecimal() else self.get(term)
        value = variable and ("".join(variable.items[:1]) or "0")
        return f"({value})" if value and _INTEGER.fullmatch(value) else None

    def matches(self, text: str, pattern: str) -> Truth:
        """Says whether `text` matches a pattern of `case` or `[[`, as that is written."""
        expanded = self.text(pattern)
        if pattern == "*":
            return True
        if is_unknown(text + expanded):
            return None
        if not re.search(r"[*?[\\]", expanded):
            return text == expanded
        plain_glob = not re.search(r"[\\^]|\[:", expanded) and not re.search(r"[\\'\"]", pattern)
        return fnmatchcase(text, expanded) if plain_glob else None

    def test(self, written: list[str]) -> Truth:
        """Decides `[ written ]`."""
        # Testing for an empty variable is the usual way to give one of the environment a default.
        words = self.words(written, no_environment=not {"-z", "-n"}.isdisjoint(written[:2]))
        return None if ANY_COUNT in "".join(words) else _decide(words)

    def extended_test(self, written: list[str]) -> Truth:
        """Decides `[[ written ]]`."""
        if "(" in written:
            return None
        for joiner, deciding in (("||", True), ("&&", False)):
            if joiner in written:
                at = written.index(joiner)
                if (first := self.extended_test(written[:at])) is deciding:
                    return deciding
                second = self.extended_test(written[at + 1 :])
                return second if first is not None or second is deciding else None
        match written:
            case ["!", *rest]:
                return _opposite(self.extended_test(rest))
            case [left, "=" | "==" | "!=" as sign, pattern]:
                same = self.matches(self.text(left), pattern)
                return _opposite(same) if sign == "!=" else same
            case [left, sign, right] if sign in _ON_NUMBERS:
                return _decide([str(self.arithmetic(left)), sign, str(self.arithmetic(right))])
        return _decide([self.text(word, no_environment=written[0] in ("-z", "-n")) for word in written])


def _opposite(truth: Truth) -> Truth:
    return None if truth is None else not truth


def _decide(words: list[str]) -> Truth:
    match words:
        case []:
            return False
        case [word] | ["-n", word]:
            return True if UNKNOWN.sub("", word).strip() else None if is_unknown(word) else bool(word)
        case ["-z", word]:
            return _opposite(_decide([word]))
        case [left, "=" | "==" | "!=" as sign, right]:
            return None if is_unknown(left + right) else (left == right) == (sign != "!=")
        case [left, sign, right] if sign in _ON_NUMBERS and _INTEGER.fullmatch(left) and _INTEGER.fullmatch(right):
            return _ON_NUMBERS[sign](int(left), int(right))
        case ["!", *rest] if len(rest) != 2 or rest[0].startswith("-"):
            return _opposite(_decide(rest))
    return None


def _evaluate(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand)
        case ast.BoolOp(op=joiner, values=values):
            return int((all if isinstance(joiner, ast.And) else any)(map(_evaluate, values)))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _OPERATIONS:
            if abs(result := int(_OPERATIONS[type(sign)](_evaluate(left), _evaluate(right)))) < 2**62:
                return result
    raise ValueError("not arithmetic that is followed")
