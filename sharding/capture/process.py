"""Runs a user's script in a process of its own, on stand-in devices, and returns the programs that it compiles.

script ─ stand_ins ─► jit calls, with phantom arrays for results ─ recorder ─► Capture
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path

from ..compiler.workers import DRIVER_NOTICE, ROOT
from .records import CAPTURE, REQUEST, Capture, Ending, Request

GRACE_S = 30  # past its time limit, for a process that does not stop by itself
_START = f"import sys; sys.path.append(sys.argv[2]); from {__package__}.script_main import main; main(sys.argv[1])"


def capture(request: Request, label: str = "") -> Capture:
    """Runs the script until its step repeats. Each line that it prints goes to our stderr, after `label`."""
    with tempfile.TemporaryDirectory(prefix="meshlens-") as scratch:
        Path(scratch, REQUEST).write_bytes(pickle.dumps(request))
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _START, scratch, ROOT],
            stdin=subprocess.PIPE,  # it ends when this closes, as it does if we are killed
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            start_new_session=True,  # so that what it starts can be ended with it
        )
        status = _wait(process, request.timeout_s + GRACE_S, label)
        with contextlib.suppress(FileNotFoundError):
            return pickle.loads(Path(scratch, CAPTURE).read_bytes())
    if status is None:
        return Capture((), Ending(kind="timed out"))
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return Capture((), Ending(kind="failed", detail=f"Its process ended abruptly ({how})."))


def stop_all() -> None:
    """Ends every script that is running. Another thread may call this."""
    for process in list(_RUNNING):
        _end(process)


_RUNNING: set["subprocess.Popen[bytes]"] = set()


def _wait(process: "subprocess.Popen[bytes]", timeout_s: float, label: str) -> int | None:
    """Returns the exit status, or None if the process had to be killed."""
    assert process.stdin and process.stdout
    output = open(process.stdout.fileno(), errors="replace", newline="", closefd=False)  # noqa: SIM115
    relay = threading.Thread(target=_relay, args=(output, label), daemon=True)
    _RUNNING.add(process)
    try:
        relay.start()
        return process.wait(timeout_s)
    except subprocess.TimeoutExpired:
        return None
    finally:
        _end(process)
        _RUNNING.discard(process)
        process.wait()
        process.stdin.close()
        relay.join(1)  # a daemon that it started may hold the pipe for ever
        if not relay.is_alive():
            process.stdout.close()


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()


def _relay(lines: Iterable[str], label: str) -> None:
    for line in lines:
        if not DRIVER_NOTICE.search(line):
            sys.stderr.write(label + line + "\n" * (line[-1] not in "\r\n"))
            sys.stderr.flush()
