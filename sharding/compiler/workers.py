"""Worker processes, so that XLA can abort, hang or write to stderr without harm to the caller.

They are plain subprocesses: `multiprocessing` would run the caller's script again, and a notebook has none.
"""

import atexit
import contextlib
import gc
import importlib
import itertools
import os
import pickle
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

from meshlens.roofline.errors import InputError

from .program import CompileError, CompileTimeoutError, first_line

T = TypeVar("T")
ROOT = str(Path(__file__).absolute().parents[3])  # the folder that holds `meshlens`
# What a worker needs to compile a lowered program, and to trace the built-in step as well.
FOR_PROGRAMS, FOR_LAYOUTS = "meshlens.sharding.compiler.xla", "meshlens.sharding.train.trainer"
# A line that the cuda compiler's plugin writes as JAX loads it on a machine with no GPU.
DRIVER_NOTICE = re.compile(r"cudart_stub\.cc|absl::InitializeLog")
_LONGEST_S = 1e6  # a timer cannot wait for ever
_SIGKILL = 9  # Windows has no name for it


class Worker:
    """A process that runs one call at a time, and exits when its parent's end of the pipe closes."""

    def __init__(self, preloaded: Sequence[str] = ()) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="meshlens-"))
        with (self._scratch / "stderr").open("a+b") as stderr:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", self._scratch, *preloaded],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=_environment(self._scratch),
                start_new_session=True,  # Ctrl-C goes to the parent alone, which then stops its workers
            )

    @property
    def alive(self) -> bool:
        """Whether the process is still running."""
        return self._process.poll() is None

    def call(self, function: Callable[..., T], *args: Any, timeout_s: float | None = None) -> T:
        """Returns `function(*args)`, run in the worker. The function must be importable.

        An `InputError` is raised again here. Any other error, a crash, or taking over `timeout_s` seconds raises
        `CompileError`.
        """
        request = pickle.dumps(pickle.dumps((function, args)))
        late = threading.Event()
        timer = threading.Timer(min(timeout_s or _LONGEST_S, _LONGEST_S), self._give_up, [late])
        timer.daemon = True
        try:
            timer.start()
            result, error = self._exchange(request)
        except (EOFError, OSError, pickle.UnpicklingError):
            failure = CompileError(self._cause_of_death())
            self.close()
            raise CompileTimeoutError(f"The compile took over {timeout_s:g} s.") if late.is_set() else failure from None
        except BaseException:
            self.close()
            raise
        finally:
            timer.cancel()
        if error:
            raise error
        return result

    def kill(self) -> None:
        """Ends the process. Another thread may call this; the call in progress then fails."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Ends the process, and removes its files."""
        self.kill()
        with contextlib.suppress(OSError), self._process:  # closes the pipes and waits
            pass
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _give_up(self, late: threading.Event) -> None:
        late.set()
        self.kill()

    def _exchange(self, request: bytes) -> tuple[Any, Exception | None]:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(request)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def _cause_of_death(self) -> str:
        code = self._process.wait()
        if code == -_SIGKILL:
            return "The compiler's process was killed, most likely for lack of memory."
        lines = (self._scratch / "stderr").read_text(errors="replace").splitlines()
        fatal = [line.partition("] ")[2] for line in lines if line[:1] == "F" and line[1:2].isdigit()]
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return first_line(": ".join([f"The compiler crashed ({how})", *(fatal[:1] or lines[-1:])]))


class Pool:
    """Idle workers, kept because starting one and importing JAX takes longer than most compiles."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []
        atexit.register(self.close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._idle.clear)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Worker]:
        """Lends an idle worker, or a new one, for the length of a `with` block."""
        worker = self._take()
        try:
            yield worker
        finally:
            self._idle.append(worker)  # one that has died is cleared away when its turn comes

    def prepare(self, *modules: str) -> None:
        """Starts a worker that imports `modules` while the caller does other work, unless one is idle already."""
        if not self._idle:
            self._idle.append(Worker(modules))

    def close(self) -> None:
        """Ends the idle workers."""
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> Worker:
        with contextlib.suppress(IndexError):
            while not (worker := self._idle.pop()).alive:
                worker.close()
            return worker
        return Worker()


POOL = Pool()


def run_in_worker(function: Callable[..., T], *args: Any, timeout_s: float | None = None) -> T:
    """Returns `function(*args)`, run in a worker of the shared pool, as `Worker.call` does."""
    with POOL.borrow() as worker:
        return worker.call(function, *args, timeout_s=timeout_s)


def worker_log() -> str:
    """Returns what the current call has written to stderr. Only a worker can call this."""
    os.lseek(2, 0, os.SEEK_SET)
    return os.read(2, os.fstat(2).st_size).decode(errors="replace")


def _environment(scratch: Path) -> dict[str, str]:
    """The caller's, less what would change a compile: the same program must always give the same module."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("JAX_", "XLA_", "TF_CPP_", "FLAX_"))}
    paths = [*map(os.path.abspath, sys.path), ROOT]
    return kept | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(paths), "TMPDIR": str(scratch)}


def serve() -> None:
    """Answers the parent's calls until it closes the pipe. This is a worker's main loop."""
    gc.disable()  # tracing makes many objects and little garbage, so it is collected only between calls
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not reach the pipe
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(os.fdopen(os.dup(0), "rb"), requests), daemon=True).start()
    for module in sys.argv[2:]:
        importlib.import_module(module)
    gc.freeze()
    for calls in itertools.count():
        request = requests.get()
        if calls:
            gc.collect()
        os.ftruncate(2, 0)
        replies.write(_answer(request))
        replies.flush()


def _listen(pipe: IO[bytes], requests: "queue.SimpleQueue[bytes]") -> None:
    """Reads on a thread of its own, to notice in the middle of a compile that the parent has gone."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
        os._exit(0)


def _answer(request: bytes) -> bytes:
    try:
        function, args = pickle.loads(request)
        return pickle.dumps((function(*args), None))
    except InputError as error:
        return pickle.dumps((None, error))
    except Exception as error:
        failure = CompileError(first_line(f"{type(error).__name__}: {error}"))
        failure.add_note(traceback.format_exc())
        return pickle.dumps((None, failure))
