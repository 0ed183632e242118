"""The error that reports bad input to the user."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath

# One of our flags in a message, with its value if it has one. A user's own text is quoted, and a trainer's has dashes.
_FLAG = r"(?<![^\s(])--([a-z][a-z0-9_]*)(?![\w-])(?:=(\S*[^\s.,:;)]))?"
_NUMBER = re.compile(r"[\d.]+(e-?\d+)?")


class InputError(ValueError):
    """Bad input. The message names the cause and the fix.

    A message names options as flags, such as `--gpus=64`. A command prints it as it is and exits with status 2.
    A caller of the library sees the same message with keywords, such as `gpus=64`.
    """

    _callers_text: tuple[str, ...] | None = None  # set once it passes through a call of the library

    @property
    def message(self) -> str:
        """The message with its flags, as a command prints it."""
        return super().__str__()

    def __str__(self) -> str:
        if self._callers_text is None:
            return self.message
        return re.sub("|".join([*map(re.escape, self._callers_text), _FLAG]), _as_keyword, self.message)


def _as_keyword(flag: re.Match[str]) -> str:
    name, value = flag.groups()
    if name is None:  # the caller's own text
        return flag[0]
    if value is None:
        return f"`{name}`"
    return f"{name}={value}" if _NUMBER.fullmatch(value) else f'{name}="{value}"'


@contextlib.contextmanager
def naming_keywords(*arguments: object) -> Iterator[None]:
    """Makes an `InputError` that passes through name keywords in place of flags. It also serves as a decorator.

    Wherever the message repeats one of the caller's `arguments`, such as a file's name, that stays as it is.
    """
    try:
        yield
    except InputError as error:
        items = (item for value in arguments for item in (value if isinstance(value, list | tuple) else [value]))
        texts = (str(item) for item in items if isinstance(item, str | PurePath))
        error._callers_text = (*(error._callers_text or ()), *(text for text in texts if "--" in text))
        raise


def unknown(what: str, given: object, known: Iterable[str], suggested: list[str] | None = None) -> InputError:
    """Returns the error for a name that is not one of `known`. It offers the nearest of those, or of `suggested`."""
    names = list(known)
    nearest = difflib.get_close_matches(str(given).lower(), names if suggested is None else suggested, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {what} {str(given)[:80]!r}.{hint} Choose from: {', '.join(names)}.")
