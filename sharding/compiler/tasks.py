"""Runs compile tasks in parallel, in local workers or on a Dask cluster. The caller never imports JAX."""

import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from typing import Any

from meshlens.roofline.errors import InputError
from meshlens.roofline.ledger import Ledger

from .cache import Cache, fingerprint, key_of
from .program import CompileError, CompileTimeoutError, first_line
from .workers import POOL, Worker, run_in_worker

TIMEOUT_S = 600.0
MAX_DEFAULT_WORKERS = 8  # each holds JAX and a compile, up to about 1 GB
CONNECT_S = 10


@dataclass(frozen=True)
class Task:
    """The call `function(*args)`, to be made in a worker. Tasks with one key are equal."""

    key: str
    function: Callable[..., Ledger] = field(compare=False)
    args: tuple[Any, ...] = field(compare=False, repr=False)
    fallback: "Task | None" = field(default=None, compare=False, repr=False)  # gives the ledger if this call fails

    @classmethod
    def of(cls, function: Callable[..., Ledger], *args: Any) -> "Task":
        """Makes the task of an importable function, whose arguments are dataclasses, bytes or what JSON can hold."""
        return cls(key_of(function.__module__, function.__qualname__, *args), function, args)

    def ledger(self, call: Callable[..., Ledger], timeout_s: float) -> Ledger:
        """Returns the ledger, given a `call` that runs a function in a worker. Raises `InputError` if there is none."""
        try:
            return call(self.function, *self.args, timeout_s=timeout_s)
        except CompileError as error:
            if not self.fallback or isinstance(error, CompileTimeoutError):
                raise
            ledger = self.fallback.ledger(call, timeout_s)
            return replace(ledger, notes=(f"{error.message} This price is the host compiler's.", *ledger.notes))


Keep = Callable[[str, Ledger], None]  # saves a ledger under its key
Ends = Generator[tuple[Task, Ledger | str], None, None]  # each task with its ledger, or with why it failed


def default_workers() -> int:
    """Returns how many JAX processes to run at once: one for each core that we may use, up to eight."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_DEFAULT_WORKERS)


def run_here(tasks: Sequence[Task], keep: Keep, timeout_s: float, workers: int | None) -> Ends:
    """Yields each task as it ends. A ledger is saved at once, whether or not the caller comes to ask for it."""
    crew = _Crew()

    def run(task: Task) -> tuple[Task, Ledger | str]:
        try:
            ledger = task.ledger(crew.call, timeout_s)
        except InputError as error:
            return task, first_line(str(error))
        keep(task.key, ledger)
        return task, ledger

    threads = ThreadPoolExecutor(workers or default_workers())  # each waits on one process
    try:
        futures = [threads.submit(run, task) for task in tasks]
        yield from (future.result() for future in as_completed(futures))
    finally:
        crew.stop()
        threads.shutdown(cancel_futures=True)


class _Crew:
    """The workers that are busy with one sweep."""

    def __init__(self) -> None:
        self._busy: set[Worker] = set()
        self._stopped = threading.Event()

    def call(self, function: Callable[..., Ledger], *args: Any, timeout_s: float) -> Ledger:
        with POOL.borrow() as worker:
            self._busy.add(worker)
            try:
                if self._stopped.is_set() or not threading.main_thread().is_alive():
                    raise CompileError("The sweep was stopped.")
                return worker.call(function, *args, timeout_s=timeout_s)
            finally:
                self._busy.discard(worker)

    def stop(self) -> None:
        self._stopped.set()
        for worker in list(self._busy):
            worker.kill()


def run_on_dask(tasks: Sequence[Task], keep: Keep, timeout_s: float, address: str) -> Ends:
    """Yields each task as it ends on the cluster whose scheduler is at `address`."""
    client = _connect(address)
    from distributed import as_completed

    with client:  # closing it cancels what has not started
        submitted = {client.submit(_run, fingerprint(), task, timeout_s, pure=False): task for task in tasks}
        for future in as_completed(submitted, loop=client.loop):
            task = submitted[future]
            try:
                ledger = future.result()
            except Exception as error:  # ours, or Dask's word that a machine was lost
                yield task, first_line(str(error) or type(error).__name__)
            else:
                keep(task.key, ledger)
                yield task, ledger


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A scheduler needs Dask. Run: pip install 'meshlens[dask]'") from None
    try:
        client = Client(address, timeout=CONNECT_S, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        problem = first_line(str(error))
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {problem}. Give tcp://HOST:PORT.") from None
    try:
        client.wait_for_workers(1, timeout=CONNECT_S)
    except TimeoutError:
        client.close()
        raise InputError(f"The Dask scheduler at {address} has no workers. Start some with `dask worker`.") from None
    return client


def _run(expected: str, task: Task, timeout_s: float) -> Ledger:
    """Compiles in a process of its own there too, so that a crash does not take Dask's worker with it."""
    if fingerprint() != expected:
        raise CompileError("The Dask worker has other versions of meshlens or JAX. Install the same ones there.")
    return task.ledger(run_in_worker, timeout_s)


@dataclass(frozen=True)
class Outcome:
    """What became of a task: its ledger, or else one line that says why there is none."""

    task: Task
    ledger: Ledger | None = None
    failure: str | None = None
    cached: bool = False


def run_tasks(
    tasks: Iterable[Task],
    *,
    cache: bool | dict[str, Ledger] = True,
    scheduler: str | None = None,
    timeout_s: float = TIMEOUT_S,
    workers: int | None = None,
) -> Generator[Outcome, None, None]:
    """Yields one outcome for each distinct task: first those in the cache, then the others as they finish.

    Closing the generator, or Ctrl-C within it, stops the rest.

    Args:
        tasks: What to compile. Equal tasks run once.
        cache: Whether to read and write the ledgers on disk. A dict keeps them in its place.
        scheduler: The address of a Dask cluster to compile on, in place of this machine.
        timeout_s: The seconds that one task may take.
        workers: How many processes compile on this machine. The default is one a core, up to eight.
    """
    if timeout_s <= 0 or (workers is not None and workers < 1):
        raise InputError("The time-out and the number of workers must be more than zero.")
    find, keep = _store(cache)
    missing = []
    for task in dict.fromkeys(tasks):
        if ledger := find(task.key):
            yield Outcome(task, ledger, cached=True)
        else:
            missing.append(task)
    if not missing:
        return
    ends = (
        run_on_dask(missing, keep, timeout_s, scheduler) if scheduler else run_here(missing, keep, timeout_s, workers)
    )
    with contextlib.closing(ends):
        for task, end in ends:
            yield Outcome(task, failure=end) if isinstance(end, str) else Outcome(task, end)


def _store(cache: bool | dict[str, Ledger]) -> tuple[Callable[[str], Ledger | None], Keep]:
    """Returns how to find a ledger by its key, and how to keep one."""
    if isinstance(cache, dict) or not cache:
        held = cache if isinstance(cache, dict) else {}
        return held.get, held.__setitem__
    disk = Cache.default()
    return disk.get, disk.put
