"""The process that runs a script. It imports JAX only when the script does, so the script's settings come first."""

import contextlib
import os
import pickle
import runpy
import shutil
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import IO, Any, NoReturn

from ..compiler.program import first_line
from .guard import Guard
from .imports import after_import
from .recorder import Recorder
from .records import CAPTURE, REQUEST, Capture, Ending, Request

_OURS = (str(Path(__file__).parents[1]) + os.sep, "<frozen runpy>", "<string>")
_open = open  # as it is before the guard replaces it


class Host:
    """One run of a script, from its start to the file that holds its capture."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._ending = scratch, threading.Lock()
        self._request: Request = pickle.loads((scratch / REQUEST).read_bytes())
        self._guard = Guard(scratch, lambda what: self.end("saved", detail=what))
        self._recorder = Recorder(self._request.step, self._guard, lambda: self.end("repeated"))

    def run(self) -> NoReturn:
        """Runs the script, and ends the process."""
        timer = threading.Timer(min(self._request.timeout_s, threading.TIMEOUT_MAX), self.end, ["timed out"])
        timer.daemon = True
        timer.start()
        after_import("jax", self._install_stand_ins)
        self._guard.install()
        try:
            _run_as_main(self._request)
            if not self._recorder.has_trained:  # a thread may still do so, and Python would wait for it like this
                threading._shutdown()  # type: ignore[attr-defined]
        except SystemExit as exit:
            if exit.code:
                status = f"It exited with status {exit.code}." if isinstance(exit.code, int) else str(exit.code)
                self.end("failed", detail=first_line(status))
        except BaseException as error:
            print(text := _own_traceback(error), end="", file=sys.stderr)
            self.end("failed", detail=first_line(f"{type(error).__name__}: {error}"), traceback=text)
        self.end("finished")

    def end(self, kind: Any, **details: str) -> NoReturn:
        """Saves the capture and exits at once, so that no `finally` or exit handler of the script saves its weights."""
        self._ending.acquire()
        recorder, flags = self._recorder, os.environ.get("XLA_FLAGS", "").split()
        ending = Ending(
            kind=kind,
            kept=tuple(self._guard.kept),
            early_read=recorder.early_read,
            eager_operations=recorder.eager_in_step,
            eager_matmuls=recorder.eager_matmuls,
            local_batch=recorder.local_batch,
            xla_flags=tuple(flag.lstrip("-").partition("=")[0] for flag in flags if flag.startswith("--xla_gpu_")),
            **details,
        )
        with _open(self._scratch / CAPTURE, "wb") as file:
            pickle.dump(Capture(recorder.programs, ending), file)
        with contextlib.suppress(Exception):
            self._guard.flush_logs()
            sys.stdout.flush()
        os._exit(0)

    def _install_stand_ins(self, jax: Any) -> None:
        from .simulation import install

        install(self._request, self._recorder)


def main(scratch: str) -> NoReturn:
    """Runs the script whose request lies in the folder `scratch`."""
    parent = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with_parent, args=(parent, scratch, shutil.rmtree), daemon=True).start()
    Host(Path(scratch)).run()


def _end_with_parent(pipe: IO[bytes], scratch: str, remove: Any) -> None:
    pipe.read()
    remove(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL) if hasattr(os, "killpg") else os._exit(0)  # our own group: what the script started


def _run_as_main(request: Request) -> None:
    """As `python SCRIPT` or `python -m SCRIPT` does."""
    sys.argv = [request.script, *request.args]
    if request.is_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(request.script, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(request.script)))
        runpy.run_path(os.path.abspath(request.script), run_name="__main__")


def _own_traceback(error: BaseException) -> str:
    """Returns the traceback that Python would print, without the frames that we add."""
    whole = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = whole
    while link:
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(_OURS)]
        link = link.__cause__ or link.__context__
    return "".join(whole.format())
