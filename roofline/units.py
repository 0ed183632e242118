"""Reads numbers as people type them, and writes them as people read them. GB is 1e9 bytes."""

import math
import re
from decimal import Decimal
from typing import Any, TypeAlias

from .errors import InputError

# A number for one layout, or a NumPy array that broadcasts over many.
Amount: TypeAlias = Any

GB = 1e9
HOUR_S = 3600.0
DAY_S = 24 * HOUR_S
YEAR_DAYS = 365.25

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12, "p": 10**15}
_SUFFIXES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30}
_NUMBER = re.compile(r"([+-]?(?:\d{1,3}(?:,\d{3})+|\d+)?(?:\.\d*)?(?:e[+-]?\d{1,3})?) ?([kmg]i|[kmbgtp]?)")


def _decimal(text: object, name: str) -> Decimal:
    match = _NUMBER.fullmatch(str(text).strip().lower().replace("_", ""))
    try:
        if match and math.isfinite(value := Decimal(match[1].replace(",", "")) * _SUFFIXES[match[2]]):
            return value
    except ArithmeticError:
        pass
    raise InputError(f"{name} must be a number such as 4096, 4M or 15e12, not {str(text)[:40]!r}.")


def parse_number(text: object, name: str, *, zero: bool = False) -> float:
    """Reads a positive number: `15T`, `15e12` and `15,000,000,000,000` are the same."""
    value = float(_decimal(text, name))
    if value < 0 or (value == 0 and not zero):
        raise InputError(f"{name} must be {'zero or more' if zero else 'more than zero'}, not {text}.")
    return value


def parse_count(text: object, name: str, *, zero: bool = False) -> int:
    """Reads a positive whole number, such as `4096`, `4ki` or `4M`. With `zero`, it may also be 0."""
    parse_number(text, name, zero=zero)
    value = _decimal(text, name)
    if value != value.to_integral_value():
        raise InputError(f"{name} must be a whole number, not {text}.")
    return int(value)


def parse_switch(text: object, name: str) -> bool:
    """Reads true or false, in any of their usual spellings."""
    word = str(text).strip().lower()
    if word in ("1", "1.0", "true", "yes", "on"):
        return True
    if word in ("0", "0.0", "false", "no", "off"):
        return False
    raise InputError(f"{name} must be true or false, not {word[:40]!r}.")


def _scaled(value: float, steps: list[tuple[float, str]]) -> str:
    size, unit = next((step for step in steps if abs(value) >= 0.9995 * step[0]), steps[-1])
    scaled = value / size
    if abs(scaled) >= 1e6:
        return f"{scaled:.2e}{unit}"
    return f"{scaled:,.0f}{unit}" if abs(scaled) >= 100 else f"{scaled:.3g}{unit}"


def show_bytes(value: float) -> str:
    """Writes bytes to three figures, as in `84.9 GB`."""
    return _scaled(value, [(1e12, " TB"), (1e9, " GB"), (1e6, " MB"), (1e3, " kB"), (1, " B")])


def show_seconds(value: float) -> str:
    """Writes seconds to three figures, as in `127 ms`."""
    return _scaled(value, [(1, " s"), (1e-3, " ms"), (1e-6, " µs"), (1e-9, " ns")]) if value else "0 s"


def show_count(value: float) -> str:
    """Writes a count to three figures, as in `8.03B`."""
    return _scaled(value, [(1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"), (1, "")])


def show_flops(value: float) -> str:
    """Writes a number of floating-point operations to three figures, as in `3.1 PFLOP`."""
    return _scaled(value, [(1e15, " PFLOP"), (1e12, " TFLOP"), (1e9, " GFLOP"), (1e6, " MFLOP"), (1, " FLOP")])


def spread(count: int, most: int) -> list[int]:
    """Chooses which of `count` ranked rows to draw: the leaders, and an even sample of the others down to the last."""
    if count <= most:
        return list(range(count))
    half = most // 2
    return [*range(half), *(half - 1 + (count - half) * (at + 1) // half for at in range(half))]
