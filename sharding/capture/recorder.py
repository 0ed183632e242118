"""Follows a script's calls, and finds its step: all that runs from one update of the weights to the next.

Every array knows the latest backward pass that it depends on. When a function with a backward pass multiplies weights
that depend on one since its own step began, the weights have been updated, and its next step begins. The script then
goes on quietly for a while, since its first steps may hold an evaluation, or shorter sequences than the later ones.
"""

import collections
import contextlib
import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .holdings import Holdings, Lifetime, bytes_at, users_line
from .records import Capture, Captured, Ending, EndingKind, Request, Step, StepPart

# The script is followed for this many steps after its batch last changed shape, and then, up to MAX_STEPS, until that
# has taken a share of its CPU time. One that waits, as for its data, gets as long as it took to start, plus a margin.
STEADY_STEPS, MAX_STEPS, LOOKAHEAD_SHARE, LOOKAHEAD_MARGIN_S = 16, 1000, 0.1, 20
MAX_SHAPES = 8  # each costs a trace
MAX_INNER_UPDATES = 8  # of one model for each of another, as of a GAN's critic, within one step
# Before any update: the calls, and the CPU seconds after the first, for which one function with a matmul is followed.
MAX_CALLS, MAX_MICROBATCHES, MAX_CALLS_S = 20_000, 4096, 30
MAX_PRINTING_CALLS = 64
MAX_EAGER_MATMULS = 10_000  # in a row, in a script that may have no jitted step at all

Ask = Callable[[Any], Any]  # a round trip to the meshlens process


class Origin(NamedTuple):
    """The numbers of the latest calls that an array depends on, or -1: with a backward pass, and with a matmul."""

    backward: int = -1
    matmul: int = -1


@dataclass(eq=False, kw_only=True)
class Seen:
    """A program, with what the search for the step needs to know of it."""

    captured: Captured
    role: Hashable  # the same for every trace of one Python function
    signature: Hashable  # the same for traces that differ only in their arguments' shardings
    device: int  # the first that it runs on
    inputs: tuple[tuple[int, ...], ...] = ()  # the shapes of its arguments
    updates: bool = False  # it returns an array like one of the matrices that it takes
    tokens: int | None = None
    parameters: dict[str, Any] | None = None  # of its jit call, for `Request.inspect`


class Event(NamedTuple):
    """One call of a program."""

    program: Seen
    tick: int
    thread: int
    taken: tuple[Lifetime, ...]  # the arguments that the program's own memory counts
    origin: Origin  # of its arguments


@dataclass
class Role:
    """The calls of one Python function, by their numbers."""

    learns: bool
    started_s: float
    calls: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)  # the first call, and each first one after an update
    fed: bool = False  # what it returns has come back into a matmul


class Recorder:
    """What a script has done so far. `stop` is called once the step is known, and does not return."""

    def __init__(self, request: Request, stop: Callable[[], None], ask: Ask) -> None:
        self.request, self.ask, self.holdings = request, ask, Holdings()
        self.programs: dict[Hashable, Seen] = {}  # in the order in which they were first compiled
        self._stop, self._lock, self._started_s = stop, threading.RLock(), time.monotonic()
        self._events: list[Event] = []
        self._roles: dict[Hashable, Role] = {}
        self._early_read, self._eager_matmuls = "", 0
        self._refusals: dict[str, str] = {}
        self._repeated_at: int | None = None  # the call with which a second step began
        self._shapes: set[Hashable] = set()
        self._steady_steps, self._cpu_limit_s = 0, 0.0
        self._watchdog: threading.Timer | None = None
        self._output, self._start_took_s = _Output(), 0.0

    @property
    def has_trained(self) -> bool:
        """Whether a program with a backward pass has been called."""
        return any(role.learns for role in list(self._roles.values()))

    def called(self, program: Seen, taken: tuple[Lifetime, ...], origin: Origin, weights: Origin) -> Origin:
        """Notes a call, and returns its results' origin. `weights` is that of the arguments that it multiplies."""
        captured = program.captured
        with self._lock:
            number = len(self._events)
            self._events.append(Event(program, next(self.holdings.clock), threading.get_ident(), taken, origin))
            self._eager_matmuls = self._eager_matmuls + captured.multiplies if captured.eager else 0
            done = self._eager_matmuls > MAX_EAGER_MATMULS
            if not captured.eager and (captured.multiplies or captured.function == self.request.step):
                done = self._follow(program, number, weights)
        if done:
            self._stop()
        return Origin(number if captured.learns else origin.backward, number if captured.multiplies else origin.matmul)

    def read_made_up(self) -> None:
        """Notes that the script has looked at a value that was never computed."""
        if not self._early_read and not self._roles:
            self._early_read = users_line()

    def let_pass(self, refusal: str) -> None:
        """Notes something that would fail on the real cluster, and does not keep the step from being priced."""
        if self._repeated_at is None:
            self._refusals.setdefault(refusal, f"{users_line()}: {refusal}")

    def _follow(self, program: Seen, number: int, weights: Origin) -> bool:
        """Returns whether the script has shown enough."""
        learns = program.captured.learns
        role = self._roles.setdefault((program.role, learns), Role(learns, time.process_time()))
        role.calls.append(number)
        source = weights.backward if learns else weights.matmul
        if source >= role.calls[0]:
            feeder = self._events[source].program
            self._roles.get((feeder.role, feeder.captured.learns), role).fed = True
        begins = not role.steps or not learns or source >= role.steps[-1]
        if begins:
            role.steps.append(number)
        if len(role.calls) == 2 or (begins and len(role.steps) == 2):
            self.holdings.learn_names()
        if self.request.step not in (None, program.captured.function):
            return False
        if begins and len(role.steps) > 1 and (learns or self.request.step):
            return self._look_ahead(role)
        if self._repeated_at is not None or (self.has_trained and not learns):
            return False
        if len(role.calls) == MAX_PRINTING_CALLS:
            self._output.silence()
        elif learns and len(role.calls) == 1:
            self._output.restore()
        long_enough = len(role.calls) >= STEADY_STEPS and time.process_time() - role.started_s > MAX_CALLS_S
        return long_enough or len(role.calls) >= (MAX_MICROBATCHES if learns else MAX_CALLS)

    def _look_ahead(self, role: Role) -> bool:
        """Notes that a step has ended, and returns whether to stop."""
        if self._repeated_at is None:
            self._repeated_at, self._start_took_s = role.steps[-1], time.monotonic() - self._started_s
            self._output.silence()
            self.holdings.collect_garbage(self._events[role.calls[0]].tick - 1)
        program = self._events[role.steps[-1]].program
        if (shape := (program.role, self._batch(role, *role.steps[-2:]))) not in self._shapes:
            self._shapes.add(shape)
            self._steady_steps, self._cpu_limit_s = 0, time.process_time() * (1 + LOOKAHEAD_SHARE)
            if self._watchdog:
                self._watchdog.cancel()
            self._watchdog = threading.Timer(self._start_took_s + LOOKAHEAD_MARGIN_S, self._stop)
            self._watchdog.daemon = True
            self._watchdog.start()
        self._steady_steps += 1
        out_of_time = self._steady_steps >= STEADY_STEPS and time.process_time() > self._cpu_limit_s
        return out_of_time or len(role.steps) > MAX_STEPS or len(self._shapes) > MAX_SHAPES

    def _batch(self, role: Role, start: int, end: int) -> tuple[Any, ...]:
        """Returns the argument shapes of each of a function's calls in one step."""
        function = self._events[role.calls[0]].program.role
        return tuple(event.program.inputs for event in self._events[start:end] if event.program.role == function)

    def capture(self, kind: EndingKind, detail: str = "", traceback: str = "") -> Capture:
        """Returns the step and the other programs. Once the step has repeated, no later failure matters."""
        with self._lock:
            if self._repeated_at is not None:
                kind, detail, traceback = "repeated", "", ""
            elif traceback:
                self._output.restore(traceback)
            found = self._find_step(kind)
            events, step = found or ([], None)
            first = next((role.calls[0] for role in self._roles.values() if role.learns), None)
            setup = self.holdings.peak_before(0, self._events[first].tick) if first is not None else ()
            ending = Ending(
                kind=kind,
                detail=detail,
                traceback=traceback,
                early_read=self._early_read,
                eager_matmuls=self._eager_matmuls,
                refusals=tuple(self._refusals.values()),
                setup_peak=setup,
            )
            in_step = list(dict.fromkeys(event.program for event in events))
            counted = self._counted(in_step)
            parts = tuple(self._parts(events, counted))
            others = {program.signature: counted[program] for program in counted if not program.captured.eager}
            for program in in_step:
                others.pop(program.signature, None)
            step = step and replace(step, parts=parts)
            return Capture(tuple(others.values()), ending, step, self._inspected(in_step))

    def _find_step(self, kind: EndingKind) -> tuple[list[Event], Step] | None:
        """Returns the calls of one step, and all that is known of it but its parts."""
        name = self.request.step
        roles = [role for role in self._roles.values() if name in (None, self._first(role).captured.function)]
        learners = [role for role in roles if role.learns]
        if training := [role for role in learners if len(role.steps) > 1 and (role.fed or name)]:
            return self._steady_step(_slowest_still_going(training))
        if learners:
            return self._only_step(max(learners, key=lambda role: role.calls[-1]))
        if name and roles:
            return [self._events[roles[-1].calls[-1]]], Step(parts=(), whole=True)
        jitted = [program for program in self.programs.values() if not program.captured.eager]
        named = [program for program in jitted if name in (None, program.captured.function)]
        if compiled := [program for program in named if program.captured.learns or name]:
            return self._alone(compiled[-1]) if kind == "finished" else None
        # With no backward pass anywhere, a loop that feeds itself decodes. Any other may evaluate before a training
        # step that was not reached, so it counts only if the script has finished.
        if going := [role for role in roles if role.fed or kind == "finished"]:
            role = max(going, key=lambda role: (role.fed, len(role.calls), role.calls[-1]))
            return self._steady_step(role) if len(role.steps) > 1 else self._only_step(role)
        if named and kind == "finished" and not self._eager_matmuls:
            calls = collections.Counter(event.program for event in self._events)
            return self._alone(max(reversed(named), key=lambda seen: (seen.captured.multiplies, calls[seen])))
        return None

    def _first(self, role: Role) -> Seen:
        return self._events[role.calls[0]].program

    def _alone(self, program: Seen) -> tuple[list[Event], Step]:
        """A program that was only compiled has no call, and nothing is held beside it."""
        calls = (event for event in reversed(self._events) if event.program is program)
        event = next(calls, Event(program, -1, 0, (), Origin()))
        return [event], Step(parts=(), whole=not program.captured.learns, tokens=program.tokens)

    def _only_step(self, role: Role) -> tuple[list[Event], Step]:
        """The weights never came back. The step is the last call, or all the calls with the update that follows."""
        last = role.calls[-1]
        events = self._between(role.steps[-1], len(self._events))
        after = [event for event in events if event.origin.backward >= role.steps[-1]]
        updates = [event for event in after if not event.program.captured.multiplies]
        if role.learns and any(event.program.updates and event.origin.backward == last for event in updates):
            events = sorted([*(self._events[number] for number in role.calls), *updates], key=lambda event: event.tick)
        else:
            events = [self._events[last]]
        return events, Step(parts=(), whole=not role.learns, tokens=self._tokens(role, events))

    def _steady_step(self, role: Role) -> tuple[list[Event], Step]:
        """Of the steps with the last shapes, or with the largest if they go on changing, returns a usual one."""
        spans = list(itertools.pairwise(role.steps))
        batches = [self._batch(role, *span) for span in spans]
        settled = len(set(batches[-STEADY_STEPS // 2 :])) == 1
        batch = batches[-1] if settled else max(reversed(batches), key=_elements)
        steps = [self._between(*span) for span, shapes in zip(spans, batches, strict=True) if shapes == batch]
        events = _usual(steps)
        labels = _labels(list(dict.fromkeys(batches)))
        shapes = tuple((batches.index(shapes) + 1, label) for shapes, label in labels.items())
        step = Step(parts=(), whole=True, tokens=self._tokens(role, events))
        if len(shapes) > 1:
            step = replace(step, shapes=shapes, priced_shape=labels[batch], settled=settled)
        return events, step

    def _between(self, start: int, end: int) -> list[Event]:
        """What other threads run meanwhile belongs to a data loader or a logger."""
        return [event for event in self._events[start:end] if event.thread == self._events[start].thread]

    def _tokens(self, role: Role, events: Sequence[Event]) -> int | None:
        function = self._first(role).role
        counts = [event.program.tokens or 0 for event in events if event.program.role == function]
        return sum(counts) if role.learns and all(counts) else None

    def _counted(self, in_step: Sequence[Seen]) -> dict[Seen, Captured]:
        """Returns the programs that the step has or that came before it repeated, with their calls until then."""
        end = len(self._events) if self._repeated_at is None else self._repeated_at + 1
        calls = collections.Counter(event.program.signature for event in self._events[:end])
        called = {event.program for event in self._events}
        compiles = collections.Counter(program.signature for program in called)
        return {
            program: replace(
                program.captured,
                calls=calls[program.signature] or int(program in called),
                compiles=compiles[program.signature] or 1,
            )
            for program in list(self.programs.values())
            if calls[program.signature] or program in in_step or program not in called
        }

    def _parts(self, events: Sequence[Event], counted: dict[Seen, Captured]) -> list[StepPart]:
        """Returns each program's calls, and what the script holds beside it in the call when that is most."""
        parts = []
        for device in dict.fromkeys(event.program.device for event in events):
            calls = [event for event in events if event.program.device == device]
            lifetimes = self.holdings.during(device, calls[0].tick, calls[-1].tick)
            by_program = collections.defaultdict(list)
            for event, total in zip(calls, bytes_at(lifetimes, [event.tick for event in calls]), strict=True):
                by_program[event.program].append((total - sum(held.bytes for held in set(event.taken)), event))
            for program, beside in by_program.items():
                _, event = max(beside, key=lambda pair: pair[0])
                taken = set(event.taken)
                live = (held for held in lifetimes if held.born < event.tick < held.died and held not in taken)
                parts.append(StepPart(counted[program], len(beside), self.holdings.described(live)))
        return parts

    def _inspected(self, in_step: Sequence[Seen]) -> Any:
        programs = [program for program in in_step if program.parameters]
        if not (self.request.inspect and programs):
            return None
        main = max(programs, key=lambda program: (program.captured.learns, _elements([program.inputs])))
        return self.request.inspect(main.parameters or {})


def _slowest_still_going(roles: list[Role]) -> Role:
    """Returns the function whose steps hold those of the others, as a GAN's generator's hold its critic's."""
    now = max(role.steps[-1] for role in roles)
    going = [role for role in roles if now - role.steps[-1] <= 2 * (role.steps[-1] - role.steps[-2])]
    most = max(len(role.steps) for role in going)
    frequent = [role for role in going if (len(role.steps) - 0.5) * MAX_INNER_UPDATES >= most]
    return min(frequent, key=lambda role: len(role.steps))


def _usual(steps: list[list[Event]]) -> list[Event]:
    """Returns a step with no evaluation or other occasional work. The first of its kind may not hold all arrays yet."""
    alike = collections.defaultdict(list)
    for events in steps:
        alike[frozenset(collections.Counter(event.program for event in events).items())].append(events)
    commonest = max(map(len, alike.values()))
    common = [kind for kind in reversed(alike.values()) if 2 * len(kind) >= commonest]
    return min(common, key=lambda kind: len(kind[0]))[:2][-1]


def _elements(batch: Sequence[Sequence[Sequence[int]]]) -> int:
    return sum(math.prod(shape) for inputs in batch for shape in inputs)


def _labels(batches: list[tuple[Any, ...]]) -> dict[tuple[Any, ...], str]:
    """Names each batch by the first argument whose shape is not the same in all, and by its number of calls."""
    shapes = zip(*(batch[0] for batch in batches), strict=False)
    place = next((place for place, column in enumerate(shapes) if len(set(column)) > 1), None)
    counts_differ = len(set(map(len, batches))) > 1 or place is None
    labels = {}
    for batch in batches:
        shape = [] if place is None else ["×".join(map(str, batch[0][place]))]
        labels[batch] = " in ".join([*shape, *([f"{len(batch)} microbatches"] if counts_differ else [])])
    return labels


class _Output:
    """The script's stdout and stderr, which would show a made-up loss for every step that is followed."""

    def __init__(self) -> None:
        self._kept: dict[int, int] = {}

    def silence(self) -> None:
        """Drops what the script prints from now on."""
        if not self._kept:
            self._kept = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
            self._send(dict.fromkeys(self._kept, os.open(os.devnull, os.O_WRONLY)))

    def restore(self, missed: str = "") -> None:
        """Lets the script print again, starting with `missed` if it was silenced."""
        if kept := self._kept:
            self._kept = {}
            self._send(kept)
            os.write(2, missed.encode(errors="replace"))

    def _send(self, targets: dict[int, int]) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # the script may have put anything there
                stream.flush()
        for descriptor, target in targets.items():
            os.dup2(target, descriptor)
