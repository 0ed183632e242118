"""The device memory of a script's arrays: when each was made and freed, by which line, and under which name."""

import collections
import functools
import gc
import itertools
import math
import os
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from .records import Held

MAX_SEARCHED = 200_000  # Python objects, for the variables that hold the arrays
NAME_DEPTH = 2  # as in `trainer.ema`
# Libraries whose lines say less about an array than their callers' do.
FRAMEWORKS = ("jax", "jaxlib", "flax", "optax", "equinox", "haliax", "chex", "jaxtyping", "absl")

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OPAQUE = (type, types.ModuleType, types.FrameType, types.CodeType, types.BuiltinFunctionType, str, bytes, int, float)


@dataclass(eq=False, slots=True)
class Lifetime:
    """One array's room on each of its devices, between two ticks of the `Holdings`' clock."""

    bytes: int
    devices: frozenset[int]
    where: str
    made_by: tuple[str, int]  # the function, and which of its results
    born: int
    died: float = math.inf
    name: str = ""


class Allocation:
    """Ends a lifetime when the last array that shares it is collected, donated or deleted."""

    __slots__ = ("holdings", "lifetime")

    def __init__(self, holdings: "Holdings", lifetime: Lifetime) -> None:
        self.holdings, self.lifetime = holdings, lifetime

    def free(self) -> None:
        """Gives the room back."""
        if self.holdings.live.pop(self.lifetime, False):
            self.lifetime.died = next(self.holdings.clock)

    __del__ = free


class Holdings:
    """The lifetimes of all large arrays. Each change is one atomic operation, so any thread may make it."""

    def __init__(self) -> None:
        self.clock = itertools.count()
        self.live: dict[Lifetime, bool] = {}
        self._lifetimes: list[Lifetime] = []
        self._names: dict[tuple[object, ...], str] = {}  # for arrays that take the place of named ones

    def allocate(self, size: int, devices: frozenset[int], where: str, made_by: tuple[str, int]) -> Allocation:
        """Takes `size` bytes on each of the devices."""
        lifetime = Lifetime(size, devices, where, made_by, next(self.clock))
        self._lifetimes.append(lifetime)
        self.live[lifetime] = True
        return Allocation(self, lifetime)

    def collect_garbage(self, as_of: int) -> None:
        """Frees, as of an earlier tick, what the set-up has left in reference cycles. A long run would soon drop it."""
        before = list(self.live)
        gc.collect()
        for lifetime in before:
            if lifetime not in self.live and lifetime.born <= as_of:
                lifetime.died = as_of

    def live_on(self, device: int) -> list[Lifetime]:
        """Returns what a device holds now."""
        return [lifetime for lifetime in list(self.live) if device in lifetime.devices]

    def during(self, device: int, start: int, end: int) -> list[Lifetime]:
        """Returns what a device holds at any time from one tick to another."""
        return [held for held in self._lifetimes if held.born < end and held.died > start and device in held.devices]

    def peak_before(self, device: int, end: int) -> tuple[Held, ...]:
        """Returns what a device holds when that is most, before the tick `end`."""
        lifetimes = self.during(device, -1, end)
        ticks = [lifetime.born + 1 for lifetime in lifetimes]
        _, tick = max(zip(bytes_at(lifetimes, ticks), ticks, strict=True), default=(0, 0))
        return self.described(lifetime for lifetime in lifetimes if lifetime.born < tick <= lifetime.died)

    def described(self, lifetimes: Iterable[Lifetime]) -> tuple[Held, ...]:
        """Returns the bytes by name and source line, largest first."""
        sizes: collections.Counter[tuple[str, str]] = collections.Counter()
        for lifetime in lifetimes:
            name = lifetime.name or self._names.get((lifetime.where, lifetime.made_by))
            sizes[name or f"result of {lifetime.made_by[0]}", lifetime.where] += lifetime.bytes
        return tuple(Held(name, where, size) for (name, where), size in sizes.most_common())

    def learn_names(self) -> None:
        """Names each live array after the nearest variable that holds it, among those of the calling frames."""
        unnamed = sum(not lifetime.name for lifetime in list(self.live))
        for name, allocation in _allocations_in_reach() if unnamed else ():
            lifetime = allocation.lifetime
            if not lifetime.name and lifetime in self.live:
                lifetime.name = self._names[lifetime.where, lifetime.made_by] = name
                if not (unnamed := unnamed - 1):
                    return


def bytes_at(lifetimes: Sequence[Lifetime], ticks: Sequence[int]) -> list[int]:
    """Returns the bytes that are held just before each tick. The ticks are in rising order."""
    changes = sorted(
        [*((held.born, held.bytes) for held in lifetimes), *((held.died, -held.bytes) for held in lifetimes)],
        reverse=True,
    )
    totals, total = [], 0
    for tick in ticks:
        while changes and changes[-1][0] < tick:
            total += changes.pop()[1]
        totals.append(total)
    return totals


def _allocations_in_reach() -> Iterator[tuple[str, Allocation]]:
    """Searches breadth first through the garbage collector's links, which runs none of the script's code."""
    frames = [frame for frame in _frames() if _rank(frame.f_code.co_filename) < 2]
    scopes = [*(frame.f_locals for frame in frames), *(frame.f_globals for frame in frames[-1:])]
    variables = [item for scope in scopes for item in list(scope.items()) if not item[0].startswith("__")]
    waiting = collections.deque((name, 1, value) for name, value in variables)
    seen = {id(scope) for frame in frames for scope in (frame.f_globals, frame.f_builtins)}
    while waiting and len(seen) < MAX_SEARCHED:
        name, depth, value = waiting.popleft()
        kind = type(value)
        if id(value) in seen or issubclass(kind, _OPAQUE):
            continue
        seen.add(id(value))
        if hasattr(kind, "allocation"):
            yield from [(name, value.allocation)] if value.allocation else []
        elif depth < NAME_DEPTH and (fields := _fields(value)):
            waiting.extend((f"{name}.{field}", depth + 1, inner) for field, inner in fields)
        else:
            inner = value.__closure__ or () if kind is types.FunctionType else gc.get_referents(value)
            waiting.extend((name, NAME_DEPTH, part) for part in inner[: MAX_SEARCHED // 20])


def _fields(value: object) -> list[tuple[str, object]]:
    if isinstance(value, tuple):
        return list(zip(getattr(type(value), "_fields", ()), value, strict=False))
    try:
        return [] if callable(value) else list(object.__getattribute__(value, "__dict__").items())
    except AttributeError:
        return []


def users_line() -> str:
    """Returns the innermost `file:line` of the script's own code, or else of the trainer that it has installed."""
    installed = ""
    for frame in _frames():
        rank = _rank(frame.f_code.co_filename)
        if rank == 0:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if rank == 1 and not installed:
            installed = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return installed


def _frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


@functools.cache
def _rank(path: str) -> int:
    """Returns 0 for the script's own files, 1 for an installed trainer's, and 2 for Python's, JAX's and ours."""
    _, installed, inside = path.rpartition("-packages" + os.sep)
    if path.startswith(("<", _OUR_FOLDER)):
        return 2
    if installed:
        return 2 if inside.partition(os.sep)[0] in FRAMEWORKS else 1
    return 2 if path.startswith(sysconfig.get_path("stdlib")) else 0
