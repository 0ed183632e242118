"""The one error that users see."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the cause and the fix; commands print it alone and exit with 2."""


def unknown(what: str, given: object, known: Iterable[str]) -> InputError:
    """An error for a name that is not one of `known`, with the nearest that is."""
    names = list(known)
    nearest = difflib.get_close_matches(str(given).lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {what} {str(given)[:80]!r}.{hint} Choose from: {', '.join(names)}.")
