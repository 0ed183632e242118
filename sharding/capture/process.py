"""Runs a user's script in a confined process of its own, and returns the programs that it compiled.

    meshlens ── server, in the script's Python ── supervisor ── the script's confined process
                                               └─ supervisor ── another variant ...

The server forks once for each run. For many runs it imports JAX first, so that they share the cost.
"""

import contextlib
import importlib.metadata
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from meshlens.roofline.errors import InputError
from meshlens.roofline.io import write_atomically

from ..compiler.cache import Cache
from ..compiler.program import first_line
from ..compiler.workers import DRIVER_NOTICE
from .confinement.libraries import environment
from .confinement.supervisor import Exit, Rules, remove_scratch
from .imports import Settings
from .records import Capture, Ending, Request
from .script_main import LAST_WORDS, PROTOCOL, ScriptJob

GRACE_S = 30  # past its time limit, for a process that does not stop by itself
OLDEST_JAX = (0, 10)
# Libraries that are imported once for many runs, if the script names them. None starts a thread or a JAX backend.
SHARED_IMPORTS = ("optax", "flax", "flax.linen", "flax.nnx", "equinox")
MAX_EXPECTED_PATHS = 32

# This loads meshlens by its path, since its neighbours in site-packages must not shadow the script's own packages.
_START = """
import sys
if sys.version_info < (3, 11):
    sys.exit("It is Python %d.%d, and JAX 0.10 needs 3.11 or later." % sys.version_info[:2])
sys.path[:] = filter(None, sys.path)
import importlib.util
writes_bytecode, sys.dont_write_bytecode = not sys.dont_write_bytecode, True
spec = importlib.util.spec_from_file_location("meshlens", sys.argv[1])
sys.modules["meshlens"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["meshlens"])
from meshlens.sharding.capture import imports
from meshlens.sharding.capture.confinement import redirect
redirect.install()
imports.keep_bytecode(sys.argv[2])
sys.dont_write_bytecode = not writes_bytecode
from meshlens.sharding.capture.script_main import serve
serve(sys.argv[3:])
"""
_NO_NETWORK = re.compile(
    r"Network is unreachable|Connection refused|name resolution|Name or service not known|nodename nor servname|"
    r"Could(n't| not) (resolve host|connect)|\bConnect(ion)?Error|[Oo]ffline[ -]?[Mm]ode|"
    r"LocalEntryNotFound|HF_HUB_OFFLINE|meshlens dropped"
)
_NO_ROOM = re.compile(r"No space left on device|Not enough disk space|database or disk is full")
_FORBIDDEN = re.compile(r"Permission denied|Read-only file system|Value too large for|Operation not permitted")


@dataclass(frozen=True, kw_only=True)
class ProcessSettings:
    """How a script's process is started, and what it may do."""

    python: str = sys.executable
    timeout_s: float = 600
    network: bool = False
    confined: bool = True
    write_limit_bytes: int = 10**9
    environment: tuple[tuple[str, str], ...] = ()  # variables that it gets over our own
    quiet: bool = False  # what it prints is not shown


class Launcher:
    """Starts runs of scripts, from any number of threads. Leaving its `with` block ends those that are left.

    With `many`, JAX is imported once for all the runs.
    """

    def __init__(self, launch: ProcessSettings, *, many: bool = False) -> None:
        self._launch = launch
        self._shares_imports = many and sys.platform == "linux"  # macOS's libraries do not survive a fork
        self._lock, self._closed = threading.Lock(), False
        self._servers: list[_Server] = []  # new runs go to the last
        self._runs: weakref.WeakSet[_Running] = weakref.WeakSet()
        self._scratches: list[str] = []
        self._kept: _Running | None = None

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._closed = True
        for run in list(self._runs):
            run.kill()
        if self._kept:
            self._kept.close()
        for server in self._servers:
            server.close()
        for scratch in self._scratches:  # of a supervisor that was killed
            remove_scratch(scratch)

    def capture(
        self, request: Request, label: str = "", answer: Callable[[Any], Any] | None = None, keep: bool = False
    ) -> Capture:
        """Runs the script until its step repeats. If it fails for its confinement, the ending's detail says so.

        Args:
            request: The script, and the cluster that it is to see.
            label: What precedes each line that the script prints, on our stderr.
            answer: Replies to each question that the script's process asks. Its time is not counted.
            keep: Whether the script's process stays, for `ask`.

        Raises:
            InputError: The script's Python cannot run it, or nothing can confine it here.
        """
        settings = None
        while True:
            run = self._start(request, label, settings)
            try:
                message = run.receive()
                while message[0] == "question":
                    run.send(answer(message[1]) if answer else None)
                    message = run.receive()
            except BaseException:
                run.close()
                raise
            if keep and message[0] == "capture" and message[1].ending.kind != "failed":
                self._kept = run
                ended = Exit()
            else:
                ended = run.close(gently=message[0] != "silence")
            if message[0] != "settings":
                return self._captured(message, ended, "".join(run.last_lines))
            if settings is not None or message[1] is None:  # no import that is made ahead of the script suits it
                self._shares_imports = False
            settings = message[1]

    def ask(self, function: Callable[..., Any], *args: Any) -> Any:
        """Returns `function(recorder, *args)`, called in the process that `capture` kept. It must be importable."""
        if not self._kept:
            raise InputError("The script's process has failed, so it cannot be asked for more.")
        self._kept.send((function, args))
        match self._kept.receive():
            case "result", result:
                return result
            case "error", line:
                raise InputError(line)
        self._kept.close()
        self._kept = None
        raise InputError("The script's process has crashed or run past --timeout.")

    def _start(self, request: Request, label: str, settings: Settings | None) -> "_Running":
        launch, imports = self._launch, _shared_imports(request) if self._shares_imports else ()
        with self._lock:
            if self._closed:
                raise InputError("The run was interrupted.")
            server = self._servers[-1] if self._servers else None
            if not server or server.imports != imports or (imports and settings not in (None, server.settings)):
                if server:
                    server.retire()
                self._servers.append(server := _Server(launch, imports, settings or {}))
            self._runs.add(run := _Running(server, None if launch.quiet else label, launch.timeout_s + GRACE_S))
        self._scratches.append((rules := _rules(launch, request)).scratch)
        run.send(ScriptJob(request, rules, launch.timeout_s, server.must_translate))
        return run

    def _captured(self, message: tuple[Any, ...], ended: Exit, printed: str) -> Capture:
        if ended.refusal:
            raise InputError(
                f"Nothing here can keep the script from changing your files ({ended.refusal}). Use a Linux kernel "
                "with user namespaces or Landlock, or pass --unconfined to let its writes and deletions be real."
            )
        match message:
            case "capture", capture, bytecode:
                _store_bytecode(bytecode)
            case ("silence",):
                capture = Capture((), Ending(kind="timed out"))
            case _:
                how = signal.strsignal(ended.code - 128) if 128 < ended.code < 160 else f"exit status {ended.code}"
                capture = Capture((), Ending(kind="failed", detail=f"Its process ended abruptly ({how})."))
        if capture.ending.kind in ("failed", "timed out") and ended.way and (advice := self._advice(ended, printed)):
            detail = f"{capture.ending.detail.rstrip('.')}. {advice}" if capture.ending.detail else advice
            return replace(capture, ending=replace(capture.ending, detail=detail))
        return capture

    def _advice(self, ended: Exit, printed: str) -> str:
        """Returns the likely cause of a failure and its fix, if the confinement is that cause."""
        if ended.over_limit or _NO_ROOM.search(printed):
            limit = self._launch.write_limit_bytes / 1e9
            return f"It has filled the {limit:g} GB of its private view of the files. Raise --write_limit."
        if _NO_NETWORK.search(printed) and not self._launch.network:
            return "It seems to need the network, which is off. Pass --network to allow it."
        if _FORBIDDEN.search(printed):
            return (
                f"The confinement ({ended.way}) may have refused a write by a subprocess or by native code. "
                "Have the script write under the $TMPDIR that it sees, or pass --unconfined to let its writes be real."
            )
        return ""


class _Running:
    """Our ends of the three connections to one run: messages, what it prints, and its supervisor's lifeline."""

    def __init__(self, server: "_Server", label: str | None, patience_s: float) -> None:
        (self._channel, channel), (self._lifeline, lifeline) = socket.socketpair(), socket.socketpair()
        printed, printing = os.pipe()
        with channel, lifeline:
            server.fork([channel.fileno(), lifeline.fileno(), printing])
        os.close(printing)
        self._channel.settimeout(min(patience_s, 1e6))
        self._incoming = self._channel.makefile("rb")
        self.last_lines: deque[str] = deque(maxlen=200)
        self._relay = threading.Thread(target=self._relay_lines, args=(printed, label), daemon=True)
        self._relay.start()

    def send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports it
            self._channel.sendall(pickle.dumps(message, PROTOCOL))

    def receive(self) -> tuple[Any, ...]:
        """Returns the next message, whose first item is its kind."""
        try:
            return pickle.load(self._incoming)
        except TimeoutError:
            return ("silence",)
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            return ("gone",)

    def kill(self) -> None:
        """Has the supervisor kill the run's processes. Another thread may call this."""
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def close(self, gently: bool = False) -> Exit:
        """Ends the run, and returns once nothing of it is left. `gently` waits for its process to exit by itself."""
        self._incoming.close()
        self._channel.close()
        if not gently:
            self.kill()
        with self._lifeline, self._lifeline.makefile("rb") as reply:
            try:
                ended = pickle.load(reply)
            except (EOFError, ConnectionError):  # the supervisor itself was killed
                ended = Exit(code=128 + signal.SIGKILL)
        self._relay.join(1)  # on macOS a daemon that the script started may hold the pipe for ever
        return ended

    def _relay_lines(self, descriptor: int, label: str | None) -> None:
        with open(descriptor, errors="replace", newline="") as lines:
            for line in lines:
                line, ended, _ = line.partition(LAST_WORDS)
                self.last_lines.append(line)
                if line and label is not None and not DRIVER_NOTICE.search(line):
                    with contextlib.suppress(OSError, ValueError):  # our stderr is closed
                        sys.stderr.write(label + line + ("" if line[-1] in "\r\n" else "\n"))
                        sys.stderr.flush()
                if ended:
                    label = None


class _Server:
    """A process of the script's Python, which forks a supervisor for each run."""

    def __init__(self, launch: ProcessSettings, imports: tuple[str, ...], settings: Settings) -> None:
        self.imports, self.settings = imports, settings
        self._control, theirs = socket.socketpair()
        package = str(sys.modules["meshlens"].__file__)
        variables = os.environ | dict(launch.environment) | {"JAX_PLATFORMS": "cpu"}
        variables |= environment(launch.network or not launch.confined)
        problem = f"--python={launch.python} cannot run the script."
        with theirs, tempfile.TemporaryFile() as log:
            try:
                self._process = subprocess.Popen(
                    [launch.python, "-u", "-c", _START, package, str(_bytecode_folder()), *imports],
                    stdin=theirs.fileno(),
                    stdout=log,
                    stderr=log,
                    env=variables,
                    start_new_session=True,  # Ctrl-C goes to meshlens alone, which then ends the runs
                )
            except OSError as error:
                self._control.close()
                raise InputError(f"{problem} {error.strerror}. Give the path of a Python interpreter.") from None
            theirs.close()
            try:
                version = self._greet(settings)
            except (EOFError, OSError):
                self._process.kill()
                self.close()
                log.seek(0)
                last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise InputError(f"{problem} {first_line(last_line) or 'It is not a Python interpreter.'}") from None
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_JAX:
            self.close()
            found = f"JAX {version}" if version else "no JAX"
            raise InputError(f"{problem} Its environment has {found}, and needs 0.10 or later.")
        self.must_translate = launch.python != sys.executable and version != importlib.metadata.version("jaxlib")

    def _greet(self, settings: Settings) -> str:
        """Sends the settings for the shared imports, and returns the version of the server's jaxlib."""
        self._control.settimeout(GRACE_S)
        with self._control.makefile("rb") as incoming:
            version = pickle.load(incoming)
        self._control.settimeout(None)
        self._control.sendall(pickle.dumps(settings, PROTOCOL))
        self._control.recv(1)  # descriptors that came sooner would be lost in its buffer
        return version

    def fork(self, descriptors: list[int]) -> None:
        with contextlib.suppress(ConnectionError):  # it has been killed, and the run then ends as abruptly
            socket.send_fds(self._control, [b"."], descriptors)

    def retire(self) -> None:
        """Has it exit once its runs have ended."""
        self._control.close()

    def close(self) -> None:
        self.retire()
        self._process.wait()


def _shared_imports(request: Request) -> tuple[str, ...]:
    text = ""
    with contextlib.suppress(OSError):
        text = "" if request.is_module else Path(request.script).read_text(errors="replace")
    named = set(re.findall(r"\w+", " ".join(re.findall(r"^\s*(?:import|from) [^#\n]*", text, re.MULTILINE))))
    return ("jax", *(name for name in SHARED_IMPORTS if set(name.split(".")) <= named))


def _rules(launch: ProcessSettings, request: Request) -> Rules:
    temporary = tempfile.gettempdir()
    usual = os.getcwd(), os.path.expanduser("~"), temporary, "/tmp", "/var/tmp"
    arguments = (part for argument in request.args for part in argument.split("="))
    variables = (value for name, value in os.environ.items() if re.search("HOME|CACHE|DIR|SCRATCH|WORK", name))
    named = [path for path in dict.fromkeys((*arguments, *variables)) if "/" in path and ":" not in path]
    return Rules(
        confined=launch.confined,
        network=launch.network,
        limit_bytes=launch.write_limit_bytes,
        scratch=os.path.join(os.path.realpath(temporary), f"meshlens-{os.urandom(6).hex()}"),
        expected=(*usual, *named[:MAX_EXPECTED_PATHS]),
    )


def _bytecode_folder() -> Path:
    return Cache.default().folder.absolute() / "bytecode"


def _store_bytecode(bytecode: dict[str, bytes]) -> None:
    folder = _bytecode_folder()
    with contextlib.suppress(OSError, InputError):  # a cache that cannot be written only costs time
        for name, content in bytecode.items():
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, content)
