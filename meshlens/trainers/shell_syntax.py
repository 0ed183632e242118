"""Parses a Bash script into a tree of commands, whose words keep their quotes."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from meshlens.roofline.errors import InputError

# A blank after a line's last backslash is a slip that editors hide, so the line still continues.
_BLANK = re.compile(r"(?:[^\S\n]|\\[^\S\n]*\n)*(?:#.*)?")
_OPERATOR = re.compile(r";;&|;;|;&|&&|\|\||\|&|&(?!>)|[;|()\n]")
_REDIRECTION = re.compile(r"(\d{0,2})(<<<|<<-?|>>|>\||[<>]&?|&>>?)(?!\()[^\S\n]*")
# A placeholder for the reader to fill in, as in `bucket=<your-bucket>`, is taken as text.
_LITERAL = re.compile(r"(?<==)<[\w -]+>|[^\s;&|()<>'\"`$\\]+|\\(?![^\S\n]*\n).|\\\n(?=\w)")
_OPENING = re.compile(r"\$[({']|[\"'`]|[<>]\(")
_KEYWORD = re.compile(r"(?:[a-z]+|[{}!]|\[\[|\]\])(?![^\s;&|()<>])")
_FUNCTION = re.compile(r"function[ \t]+([\w.:-]+)(?:[ \t]*\([ \t]*\))?|([\w.:-]+)[ \t]*\([ \t]*\)")
_ARRAY = re.compile(r"\w+\+?=")
_ENDS_A_LIST = ("", ")", "}", ";;", ";&", ";;&", "then", "elif", "else", "fi", "do", "done", "esac")


class ArrayAssignment(NamedTuple):
    """The assignment `NAME=(a b c)`, where `target` is `NAME=` or `NAME+=`."""

    target: str
    items: list[str]


@dataclass
class SimpleCommand:
    """A command with its assignments and arguments.

    Attributes:
        words: As they are written.
        stdin: Its here-document or here-string, written as one quoted word.
        stdout: The operator and the word of the file that it writes, such as `(">", "job.sh")`.
    """

    words: list[str | ArrayAssignment] = field(default_factory=list)
    stdin: str | None = None
    stdout: tuple[str, str] | None = None


# Any other node is a tuple of its kind and its parts:
#   ("list", nodes)   ("&&", first, second)   ("||", first, second)   ("!", node)   ("subshells", nodes)
#   ("if", test, then, otherwise)   ("while", test, body, step)   ("for", name, words, body)
#   ("case", subject, [(patterns, body, terminator)])   ("((", expression)   ("[[", words)   ("function", name, body)
Node = SimpleCommand | tuple
NOTHING: Node = ("list", [])


def parse(text: str) -> Node:
    """Returns the tree of a script. Raises `InputError`, with the line, where Bash would report a syntax error."""
    parser = _ShellParser(text + "\n")
    tree = parser.command_list()
    parser.expect("")
    return tree


def group_end(text: str, start: int) -> int:
    """Returns the position after the quotation, `$(...)`, `$((...))` or `${...}` that opens at `start`."""
    at = start + (text[start] in "$<>")
    if text[at] == "(" and text[start] != "(" and text[at + 1 : at + 2] != "(":
        parser = _ShellParser(text, at + 1)
        parser.command_list()
        parser.expect(")")
        return parser.at
    opening = text[at]
    closing, at = {"(": ")", "{": "}"}.get(opening, opening), at + 1
    while at < len(text):
        if text[at] == closing:
            return at + 1
        if text[at] == "\\" and text[start] != "'":
            at += 2
        elif _nests(text, at, opening):
            at = group_end(text, at)
        else:
            at += 1
    line = text.count("\n", 0, start) + 1
    raise InputError(f"The {opening} on line {line} is never closed. Check that this is a shell script.")


def _nests(text: str, at: int, inside: str) -> bool:
    if inside in "({":
        return text[at] == inside == "(" or (text[at] not in "<>" and bool(_OPENING.match(text, at)))
    return inside == '"' and text.startswith(("$(", "${", "`"), at)


@dataclass
class _ShellParser:
    """Recursive descent over Bash's grammar."""

    text: str
    at: int = 0
    documents: list[tuple[SimpleCommand, str, bool]] = field(default_factory=list)  # that start on the next line

    def peek(self) -> str | None:
        """Returns the next operator or possible keyword, "" at the end of the text, or None for any other word."""
        self.at = _BLANK.match(self.text, self.at).end()  # type: ignore[union-attr]
        match = _OPERATOR.match(self.text, self.at) or _KEYWORD.match(self.text, self.at)
        return match[0] if match else None if self.at < len(self.text) else ""

    def take(self, *tokens: str) -> str | None:
        """Consumes and returns the next token, if it is one of `tokens`."""
        if (token := self.peek()) is None or token not in tokens:
            return None
        self.at += len(token)
        while token == "\n" and self.documents:
            self._read_document(*self.documents.pop(0))
        return token

    def expect(self, token: str) -> None:
        if self.take(token) is None:
            raise self._error(repr(token) if token else "a command")

    def _error(self, wanted: str) -> InputError:
        found = self.text[self.at : self.at + 30].partition("\n")[0]
        line = self.text.count("\n", 0, min(self.at, len(self.text) - 1)) + 1
        return InputError(
            f"Line {line} has {repr(found) if found else 'nothing'} where Bash expects {wanted}. "
            "Check that this is a shell script."
        )

    def _skip_lines(self) -> None:
        while self.take("\n"):
            pass

    def command_list(self, closed_by: str = "") -> Node:
        """Parses commands up to the word that ends them, and consumes that word if it is `closed_by`."""
        nodes: list[Node] = []
        self._skip_lines()
        while self.peek() not in _ENDS_A_LIST:
            node = self._pipeline()
            while joiner := self.take("&&", "||"):
                self._skip_lines()
                node = (joiner, node, self._pipeline())
            nodes.append(("subshells", [node]) if self.take(";", "&") == "&" else node)
            self._skip_lines()
        if closed_by:
            self.expect(closed_by)
        return ("list", nodes)

    def _pipeline(self) -> Node:
        if prefix := self.take("!", "time"):
            return ("!", self._pipeline()) if prefix == "!" else self._pipeline()
        nodes = [self._command()]
        while self.take("|", "|&"):
            self._skip_lines()
            nodes.append(self._command())
        return nodes[0] if len(nodes) == 1 else ("subshells", nodes)

    def _command(self) -> Node:
        node = self._compound()
        if node is None:
            return self._simple()
        while self._redirection(SimpleCommand()):
            pass
        return node

    def _compound(self) -> Node | None:
        self.peek()
        if function := _FUNCTION.match(self.text, self.at):
            self.at = function.end()
            self._skip_lines()
            return ("function", function[1] or function[2], self._command())
        if self.text.startswith("((", self.at):
            return ("((", self._arithmetic())
        match self.take("(", "{", "if", "while", "until", "for", "select", "case", "[["):
            case "(":
                return ("subshells", [self.command_list(")")])
            case "{":
                return self.command_list("}")
            case "if":
                return self._if()
            case "while":
                return ("while", self.command_list("do"), self.command_list("done"), NOTHING)
            case "until":
                return ("while", ("!", self.command_list("do")), self.command_list("done"), NOTHING)
            case "for" | "select" as keyword:
                return self._for(asks=keyword == "select")
            case "case":
                return self._case()
            case "[[":
                return self._test()
        return None

    def _arithmetic(self) -> str:
        start, self.at = self.at, group_end(self.text, self.at)
        if not self.text.endswith("))", start, self.at):
            self.at = start
            raise self._error("arithmetic")
        return self.text[start + 2 : self.at - 2]

    def _if(self) -> Node:
        test, then = self.command_list("then"), self.command_list()
        if self.take("elif"):
            return ("if", test, then, self._if())
        self.take("else")
        return ("if", test, then, self.command_list("fi"))

    def _for(self, *, asks: bool) -> Node:
        self.peek()
        if self.text.startswith("((", self.at):
            first, test, step, *_ = *self._arithmetic().split(";"), "", ""
            return ("list", [("((", first), ("while", ("((", test.strip() or "1"), self._body(), ("((", step))])
        name, words = self._word(), ['"$@"']
        if self.take("in"):
            words = []
            while self.peek() not in (";", "\n"):
                words.append(self._word())
        return ("for", name, ["$REPLY"] if asks else words, self._body())

    def _body(self) -> Node:
        self.take(";")
        self._skip_lines()
        self.expect("do")
        return self.command_list("done")

    def _case(self) -> Node:
        subject, arms = self._word(), []
        self._skip_lines()
        self.expect("in")
        self._skip_lines()
        while not self.take("esac"):
            self.take("(")
            patterns = [self._word()]
            while self.take("|"):
                patterns.append(self._word())
            self.expect(")")
            arms.append((patterns, self.command_list(), self.take(";;", ";&", ";;&") or ";;"))
            self._skip_lines()
        return ("case", subject, arms)

    def _test(self) -> Node:
        words = []
        while not self.take("]]"):
            if self.text.startswith(("<", ">", "|"), self.at) and self.peek() != "||":
                words.append(self.text[self.at])
                self.at += 1
            elif not self.take("\n"):
                words.append(self.take("&&", "||", "(", ")") or self._word())
        return ("[[", words)

    def _simple(self) -> SimpleCommand:
        command, start = SimpleCommand(), self.at
        while self.peek() != "" and not _OPERATOR.match(self.text, self.at):
            if self._redirection(command):
                continue
            word = self._word()
            is_array = _ARRAY.fullmatch(word) and self.text.startswith("(", self.at)
            command.words.append(ArrayAssignment(word, self._items()) if is_array else word)
        if self.at == start:
            raise self._error("a command")
        return command

    def _items(self) -> list[str]:
        self.expect("(")
        items = []
        while not self.take(")"):
            if self.peek() == "":
                raise self._error("the ) of an array, which is never closed")
            if not self.take("\n"):
                items.append(self._word())
        return items

    def _redirection(self, command: SimpleCommand) -> bool:
        self.peek()
        if not (match := _REDIRECTION.match(self.text, self.at)):
            return False
        self.at, operator = match.end(), match[2]
        word = self._word()
        if operator in ("<<", "<<-"):
            self.documents.append((command, word, operator == "<<-"))
        elif operator == "<<<":
            command.stdin = f'{word}"\n"'
        elif ">" in operator and match[1] in ("", "1"):
            command.stdout = (operator, word)
        return True

    def _read_document(self, command: SimpleCommand, marker: str, indented: bool) -> None:
        """A here-document is expanded like a word in double quotes, or in single ones if its marker has any."""
        name = re.sub(r"['\"\\]", "", marker)
        end = re.compile("^" + ("\t*" if indented else "") + re.escape(name) + "$", re.M).search(self.text, self.at)
        body, self.at = self.text[self.at : end.start() if end else None], end.end() if end else len(self.text)
        body = re.sub(r"(?m)^\t+", "", body) if indented else body
        if name != marker:
            command.stdin = "'" + body.replace("'", "'\\''") + "'"
            return
        parts, at = [], 0
        while at < len(body):
            substitutes = body.startswith(("$(", "${", "`"), at)
            start, at = at, group_end(body, at) if substitutes else at + (2 if body[at] == "\\" else 1)
            parts.append({'"': '\\"', '\\"': '\\\\\\"'}.get(body[start:at], body[start:at]))
        command.stdin = f'"{"".join(parts)}"'

    def _word(self) -> str:
        self.peek()
        start = self.at
        while True:
            if match := _LITERAL.match(self.text, self.at):
                self.at = match.end()
            elif _OPENING.match(self.text, self.at):
                self.at = group_end(self.text, self.at)
            elif self.text.startswith("$", self.at):
                self.at += 1
            elif self.at == start:
                raise self._error("a word")
            else:
                return self.text[start : self.at]
