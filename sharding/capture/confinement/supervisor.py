"""Starts a script's process under the best confinement that the system offers, and clears up after it.

The supervisor stays outside the confinement. It outlives meshlens, so it clears up even if meshlens is killed.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import select
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from . import landlock, linux, namespaces, redirect

CHECK_EVERY_S = 0.1  # how often the scratch folder is measured, where the kernel does not limit it
MAX_LINKS = 2000  # from a private temporary folder to the entries of the real one
_READY = b"ready"
_MACOS_PROFILE = """(version 1) (allow default)
(deny file-write*) (allow file-write* (subpath "{scratch}"))
(allow file-write-data (regex #"^/dev/(null|zero|dtracehelper|ptmx|ttys[0-9]+|fd/[0-9]+)$"))
(deny signal) (allow signal (target same-sandbox))
(deny ipc-sysv*)
"""
_MACOS_OFFLINE = '(deny network-outbound) (allow network-outbound (subpath "{scratch}"))'


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What a script's processes may do."""

    confined: bool
    network: bool
    limit_bytes: int  # of all that they write
    scratch: str  # a path for a new folder in the real temporary folder, if one is needed
    expected: tuple[str, ...] = ()  # paths that they are likely to write under


@dataclass(frozen=True)
class Exit:
    """How a script's process ended. None of its processes or files is left by then."""

    way: str = ""  # "namespaces", "Landlock", "sandbox", or "" if it was not confined
    code: int = 0  # as a shell gives it: 128 + N for signal N
    over_limit: bool = False
    refusal: str = ""  # why no way of confining works here. The script has not run


def supervise(rules: Rules, lifeline: socket.socket, script: Callable[[], NoReturn]) -> Exit:
    """Calls `script` in a confined process, until that ends or the other end of `lifeline` is closed."""
    linux.adopt_orphans()
    ways = {"linux": ["namespaces", "Landlock"], "darwin": ["sandbox"]}.get(sys.platform, [])
    reasons = []
    for way in ways if rules.confined else [""]:
        ended = _Attempt(way, rules, lifeline).run(script)
        if not ended.refusal:
            return ended
        reasons.append(ended.refusal)
    return Exit(refusal="; ".join(reasons) or f"{sys.platform} has no sandbox that meshlens knows")


class _Attempt:
    """One try at one way of confining, in a child, since a process cannot leave a confinement that is half made."""

    def __init__(self, way: str, rules: Rules, lifeline: socket.socket) -> None:
        self._way, self._rules, self._lifeline = way, rules, lifeline
        self._on_disk = way in ("Landlock", "sandbox")
        self._scratch = rules.scratch

    def run(self, script: Callable[[], NoReturn]) -> Exit:
        with contextlib.ExitStack() as cleanup:
            if self._on_disk:
                os.mkdir(self._scratch, 0o700)
                cleanup.callback(remove_scratch, self._scratch)
            ours, theirs = socket.socketpair()
            if not (child := os.fork()):
                ours.close()
                self._start(theirs, script)
            cleanup.callback(_kill_group, child)
            theirs.close()
            message, listeners, *_ = socket.recv_fds(ours, 4096, 1)
            if message != _READY:
                return Exit(refusal=message.decode() or f"{self._way}: the process was killed")
            return self._watch(child, listeners)

    def _start(self, supervisor: socket.socket, script: Callable[[], NoReturn]) -> NoReturn:
        try:
            self._lifeline.close()
            os.setpgid(0, 0)
            listeners = self._confine()
        except Exception as error:
            supervisor.send(str(getattr(error, "strerror", None) or repr(error)).encode())
            os._exit(1)
        if listeners:
            socket.send_fds(supervisor, [_READY], listeners)
        else:
            supervisor.send(_READY)
        for descriptor in (*listeners, supervisor.detach()):
            os.close(descriptor)
        script()

    def _confine(self) -> list[int]:
        """Confines this process. Returns the descriptors on which the kernel will ask the supervisor."""
        rules, scratch, listeners = self._rules, self._scratch, []
        temporary = os.path.dirname(scratch)
        linux.die_with_parent()
        if self._way == "namespaces":
            namespaces.enter(rules.expected, rules.network, rules.limit_bytes)
            scratch = namespaces.SCRATCH
        elif self._way == "Landlock":
            listeners.append(landlock.enter(scratch, rules.network))
        elif self._way == "sandbox":
            _enter_macos_sandbox(scratch, rules.network)
        else:
            return []
        if not _can_write_in(temporary):
            _use_private_temporary_folder(f"{scratch}/tmp", temporary)
        elif self._on_disk:
            os._exit(1)  # the kernel has accepted the rules and does not enforce them
        redirect.begin(scratch, shared_memory=self._way == "Landlock")
        return listeners

    def _watch(self, child: int, listeners: list[int]) -> Exit:
        lifeline, (woken, waker) = self._lifeline.fileno(), os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: None)  # its number is written to `waker`
        exit_with, check_at = functools.partial(Exit, self._way), 0.0
        while True:
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == child:
                code = os.waitstatus_to_exitcode(status)
                return exit_with(code if code >= 0 else 128 - code)
            ready = select.select([lifeline, woken, *listeners], [], [], 0 if ended else CHECK_EVERY_S)[0]
            if lifeline in ready or (woken in ready and set(os.read(woken, 4096)) != {signal.SIGCHLD}):
                return exit_with(128 + signal.SIGKILL)
            if listeners and listeners[0] in ready and _has_question(listeners[0]):
                landlock.Gatekeeper(listeners[0], self._scratch, self._rules.network).answer()
            if self._on_disk and (start := time.monotonic()) > check_at:
                if _bytes_in(self._scratch) > self._rules.limit_bytes:
                    return exit_with(128 + signal.SIGKILL, over_limit=True)
                check_at = start + max(CHECK_EVERY_S, 10 * (time.monotonic() - start))  # a tenth of a core at most


def _has_question(listener: int) -> bool:
    """`select` also reports a listener whose processes have all ended, and reading that one would block."""
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    return any(events & select.POLLIN for _, events in poll.poll(0))


def _enter_macos_sandbox(scratch: str, network: bool) -> None:
    """Calls the function behind `sandbox-exec`."""
    profile = (_MACOS_PROFILE + ("" if network else _MACOS_OFFLINE)).format(scratch=scratch.replace('"', '\\"'))
    error = ctypes.c_char_p()
    if ctypes.CDLL(None).sandbox_init(os.fsencode(profile), ctypes.c_uint64(0), ctypes.byref(error)):
        raise OSError(0, f"sandbox_init: {os.fsdecode(error.value or b'')}")


def _can_write_in(folder: str) -> bool:
    probe = os.path.join(folder, f"meshlens-{os.urandom(4).hex()}")
    with contextlib.suppress(OSError):
        os.mkdir(probe)
        os.rmdir(probe)
        return True
    return False


def _use_private_temporary_folder(private: str, real: str) -> None:
    """Native code needs a folder that it can write to. Data that was staged in the real one can still be read."""
    os.mkdir(private)
    with os.scandir(real) as entries:
        for entry in itertools.islice(entries, MAX_LINKS):
            os.symlink(entry.path, os.path.join(private, entry.name))
    os.environ["TMPDIR"] = private
    if "tempfile" in sys.modules:
        sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]


def _bytes_in(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                status = os.lstat(os.path.join(parent, name))
                total += status.st_blocks * 512
    return total


def _kill_group(child: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)  # on macOS, this is all that finds those whose parent has ended
    kill_descendants()


def kill_descendants() -> None:
    """Kills this process's children, theirs and so on, and returns once they are gone."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for pid in linux.descendants():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            os.wait()


def remove_scratch(scratch: str) -> None:
    """Deletes a scratch folder, if it is there."""
    for parent, folders, _ in os.walk(scratch):  # the script may have made some read-only
        for path in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(path):
                os.chmod(path, 0o700)
    shutil.rmtree(scratch, ignore_errors=True)
