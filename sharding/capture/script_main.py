"""The script's side of `process.py`: the server that forks, and the process that runs the script.

This runs in the script's own Python. JAX appears only when the script imports it, so the script's settings come first.
"""

import contextlib
import gc
import io
import os
import pickle
import runpy
import signal
import socket
import sys
import threading
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from ..compiler.program import Program, first_line
from . import imports
from .confinement import libraries, linux
from .confinement.supervisor import Rules, kill_descendants, supervise
from .records import Request

PROTOCOL = 5  # of pickle: the two sides may be different versions of Python
LAST_WORDS = "\0The script has ended.\n"  # what follows is only its workers' complaint that it has
_OURS = (str(Path(__file__).parents[1]) + os.sep, "<frozen runpy>", "<string>")


@dataclass(frozen=True)
class ScriptJob:
    """One run of a script."""

    request: Request
    rules: Rules
    timeout_s: float
    must_translate: bool  # its programs will be compiled by another version of JAX


def serve(shared_imports: list[str]) -> NoReturn:
    """Forks a supervisor for each set of descriptors that arrives on stdin, a socket, until that is closed."""
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    control.sendall(pickle.dumps(imports.installed_version("jaxlib"), PROTOCOL))
    with control.makefile("rb") as incoming:
        settings = pickle.load(incoming)
    control.sendall(b".")
    if shared_imports:
        gc.disable()  # imports make many objects and little garbage
        imports.import_ahead(shared_imports, settings, ours=f"{__package__}.simulation")
        gc.freeze()  # or each fork's first collection would copy every page
        gc.enable()
    linux.adopt_orphans()
    supervisors = []
    with contextlib.suppress(ConnectionError):
        while descriptors := socket.recv_fds(control, 1, 3)[1]:
            if not (supervisor := os.fork()):
                control.close()
                _supervise(*descriptors)
            supervisors.append(supervisor)
            for descriptor in descriptors:
                os.close(descriptor)
    for supervisor in supervisors:
        os.waitpid(supervisor, 0)
    kill_descendants()  # of a supervisor that was killed
    os._exit(0)


def _supervise(channel_descriptor: int, lifeline_descriptor: int, output: int) -> NoReturn:
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        channel, lifeline = socket.socket(fileno=channel_descriptor), socket.socket(fileno=lifeline_descriptor)
        channel.set_inheritable(False)
        incoming = channel.makefile("rb")
        job: ScriptJob = pickle.load(incoming)
        ended = supervise(job.rules, lifeline, lambda: _ScriptProcess(job, channel, incoming).run())
        lifeline.sendall(pickle.dumps(ended, PROTOCOL))
    except (EOFError, ConnectionError):  # meshlens has gone
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


class _ScriptProcess:
    """One run of a script, from its start until its capture is sent."""

    def __init__(self, job: ScriptJob, channel: socket.socket, incoming: io.BufferedReader) -> None:
        from .recorder import Recorder

        self._job, self._channel, self._incoming = job, channel, incoming
        self._pid, self._speaking = os.getpid(), threading.RLock()
        self._output = os.dup(1)  # the script may redirect its own
        self._captured = threading.Event()
        self._helper = threading.Thread(target=self._answer_calls, daemon=True)  # outside the script's mesh and traces
        self._deadline = time.monotonic() + job.timeout_s
        self._recorder = Recorder(job.request, lambda: self._end("repeated"), self._ask)

    def run(self) -> NoReturn:
        """Runs the script, and ends the process."""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=self._keep_time, daemon=True).start()
        self._helper.start()
        imports.reveal_on_import(self._start_again)
        imports.after_import("jax", self._simulate)
        libraries.install(network=self._job.rules.network or not self._job.rules.confined)
        try:
            _run_as_main(self._job.request)
            if not self._recorder.has_trained:  # a thread may still do so, and Python would wait for it like this
                threading._shutdown()  # type: ignore[attr-defined]
        except SystemExit as exit:
            if exit.code:
                status = f"It exited with status {exit.code}." if isinstance(exit.code, int) else str(exit.code)
                self._end("failed", detail=first_line(status))
        except BaseException as error:
            print(text := _own_traceback(error), end="", file=sys.stderr)
            self._end("failed", detail=first_line(f"{type(error).__name__}: {error}"), traceback=text)
        self._end("finished")

    def _simulate(self, jax: Any) -> None:
        from . import simulation

        simulation.install(self._job.request, self._recorder)

    def _keep_time(self) -> None:
        while True:
            with self._speaking:  # not while a question is open, whose time does not count
                if (left_s := self._deadline - time.monotonic()) <= 0:
                    self._end("timed out")
            time.sleep(min(left_s, 3600))

    def _ask(self, question: Any) -> Any:
        with self._speaking:
            start = time.monotonic()
            self._send("question", question)
            answer = pickle.load(self._incoming)
            self._deadline += time.monotonic() - start
        return answer

    def _start_again(self, settings: imports.Settings | None) -> NoReturn:
        with self._speaking:
            self._send("settings", settings)
            os._exit(0)

    def _end(self, kind: Any, **details: str) -> NoReturn:
        """Sends the capture and exits at once, so that no `finally` or exit handler of the script waits or saves."""
        if os.getpid() != self._pid:  # a fork of the script has returned
            os._exit(int(kind == "failed"))
        try:
            self._speaking.acquire()
            with contextlib.suppress(Exception):
                sys.stdout.flush()
            os.write(self._output, LAST_WORDS.encode())
            self._send("capture", self._recorder.capture(kind, **details), imports.new_bytecode.copy())
            self._captured.set()
            self._helper.join()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def _answer_calls(self) -> None:
        """Runs each function that meshlens sends after the capture, until it sends no more."""
        self._captured.wait()
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                function, args = pickle.load(self._incoming)
                try:
                    reply = "result", function(self._recorder, *args)
                except Exception as error:
                    reply = "error", first_line(f"{type(error).__name__}: {error}")
                self._send(*reply)

    def _send(self, *message: Any) -> None:
        with self._channel.makefile("wb") as outgoing:
            (_TranslatingPickler if self._job.must_translate else pickle.Pickler)(outgoing, PROTOCOL).dump(message)


class _TranslatingPickler(pickle.Pickler):
    """Rewrites each program for another version of JAX, wherever in a message it is."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Program):
            return NotImplemented
        return replace(value, stablehlo=_portable(value.stablehlo)).__reduce_ex__(PROTOCOL)


def _portable(bytecode: bytes) -> bytes:
    """Returns a module as text, with no operation that JAX 0.10 lacks.

    MLIR's bytecode changes with each release. StableHLO's portable form would take `top_k` and `ragged_dot` apart.
    """
    from jax.extend.mlir import ir
    from jax.extend.mlir.dialects import stablehlo
    from jax.interpreters import mlir

    # Each stand-in is elementwise and transcendental if the operation is. Only the price matters, never the value.
    older: dict[str, Any] = {
        "stablehlo.fma": lambda a, b, c: stablehlo.add(stablehlo.multiply(a, b), c),
        "stablehlo.exp2": stablehlo.exponential,
        "stablehlo.log2": stablehlo.log,
    }

    def rewrite(operation: Any) -> Any:
        if operation.name in older:
            with ir.InsertionPoint(operation), operation.location:
                operation.result.replace_all_uses_with(older[operation.name](*operation.operands))
            replaced.append(operation)
        return ir.WalkResult.ADVANCE

    replaced: list[Any] = []
    with mlir.make_ir_context():
        module = ir.Module.parse(bytecode)
        module.operation.walk(rewrite)
        for operation in replaced:
            operation.erase()
        return str(module.operation.get_asm(enable_debug_info=True)).encode()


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
