"""Counts the calls of a script's programs, and decides when its step has repeated."""

import os
import traceback
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path

from .guard import Guard
from .records import Captured

# The calls after which a program counts as the step. One that is fed its own results is a step or a decoding loop;
# one that is not may be an evaluation before training, or a benchmark. One with no matmul may set up each weight.
TRAINING_CALLS, FED_CALLS, UNFED_CALLS, LIGHT_CALLS = 2, 16, 1024, 10_000
MAX_EAGER_MATMULS = 10_000  # in a row, in a script that may have no jitted step at all
_OUR_FOLDER = str(Path(__file__).parents[1]) + os.sep


class Recorder:
    """What a script has done so far. `stop` is called once the step has repeated, and does not return."""

    def __init__(self, step: str | None, guard: Guard, stop: Callable[[], None]) -> None:
        self.early_read = ""
        self.eager_in_step = 0
        self.eager_matmuls = 0  # on large arrays, since the last call of a program
        self.local_batch: tuple[int, ...] = ()  # the shape that it last gave as this process's part of an array
        self.guard = guard
        self._step, self._stop = step, stop
        self._programs: dict[Hashable, Captured] = {}
        self._shardings: dict[Hashable, object] = {}  # of each program's arguments in its last call
        self._eager = 0  # large operations outside any program
        self._eager_at: dict[Hashable, int] = {}  # that count at each program's last call

    @property
    def has_trained(self) -> bool:
        """Whether a program with a backward pass has been called."""
        return any(each.learns and each.calls for each in self._programs.values())

    @property
    def programs(self) -> tuple[Captured, ...]:
        """The programs, in the order in which they were first compiled."""
        return tuple(self._programs.values())

    def compiled(self, key: Hashable, shardings: object, describe: Callable[[], Captured]) -> bool:
        """Notes that the program `key` takes arguments with these shardings, and returns whether that is new."""
        known = self._programs.get(key)
        if known and self._shardings[key] == shardings:
            return False
        program = replace(describe(), calls=known.calls, compiles=known.compiles + 1) if known else describe()
        self._programs[key], self._shardings[key] = program, shardings
        return True

    def called(self, key: Hashable, *, settled: bool, fed: bool) -> None:
        """Notes a call of a compiled program.

        It is `settled` if the call needed no compile, and `fed` if its matmuls take in results of its earlier calls.
        """
        program = self._programs[key] = replace(self._programs[key], calls=self._programs[key].calls + 1)
        eager = self._eager - self._eager_at.get(key, self._eager)
        self._eager_at[key], self.eager_matmuls = self._eager, 0
        self.guard.program_called()
        if settled and program.calls >= self._calls_of_a_step(program, fed):
            self._programs[key], self.eager_in_step = replace(program, repeated=True), eager
            self._stop()

    def ran_eagerly(self, *, multiplies: bool) -> None:
        """Notes an operation on large arrays outside any jitted function."""
        self._eager += 1
        self.eager_matmuls += multiplies
        if self.eager_matmuls > MAX_EAGER_MATMULS:
            self._stop()

    def read_made_up(self, *, scalar: bool) -> None:
        """Notes that the script has looked at a value that was never computed."""
        if not self.early_read and not any(each.multiplies and each.calls for each in self.programs):
            self.early_read = _users_line()
        if not scalar:
            self.guard.array_fetched()

    def _calls_of_a_step(self, program: Captured, fed: bool) -> int:
        if self._step:
            return TRAINING_CALLS if program.function == self._step else LIGHT_CALLS
        if self.has_trained and not program.learns:  # it evaluates or samples between the steps
            return LIGHT_CALLS
        if fed:
            return TRAINING_CALLS if program.learns else FED_CALLS
        return UNFED_CALLS if program.multiplies else LIGHT_CALLS


def _users_line() -> str:
    for frame in reversed(traceback.extract_stack()):
        if not frame.filename.startswith((_OUR_FOLDER, "<")) and "-packages" not in frame.filename:
            return f"{frame.filename}:{frame.lineno}"
    return ""
