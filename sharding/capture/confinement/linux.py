"""What both ways of confining a process on Linux need: system calls that Python lacks, and the process tree."""

import collections
import contextlib
import ctypes
import glob
import os
import signal
import struct
import sys
from typing import Any

# Programs look up user names and host names through these Unix sockets, so they stay reachable.
NAME_SERVICES = (
    "/run/nscd/socket",
    "/var/lib/sss/pipes/nss",
    "/run/systemd/userdb/io.systemd.Multiplexer",
    "/run/systemd/resolve/io.systemd.Resolve",
)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 36, 38
_CAPABILITY_VERSION = 0x20080522
_FILE_CAPABILITIES = 0xFF  # CAP_CHOWN to CAP_SETUID: root can still read every file, but not mount, reboot or the like
_LIBC = ctypes.CDLL(None, use_errno=True)


def call(function: str, *args: Any, name: str = "") -> int:
    """Calls a function of the C library, and raises `OSError` with its `name` if it fails."""
    result = getattr(_LIBC, function)(*map(_as_c, args))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name or function}: {os.strerror(code)}")
    return result


def _as_c(value: Any) -> Any:
    if isinstance(value, int):
        return ctypes.c_long(value)
    return os.fsencode(value) if isinstance(value, str) else value


def drop_privileges() -> None:
    """Gives up every capability that could undo the confinement, and keeps `sudo` from granting any."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    header, sets = struct.pack("Ii", _CAPABILITY_VERSION, 0), ctypes.create_string_buffer(24)
    call("capget", header, sets)
    kept = struct.unpack_from("I", sets)[0] & _FILE_CAPABILITIES if os.getuid() == 0 else 0
    call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends."""
    if sys.platform == "linux":
        call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent ends, so that no daemon slips away."""
    if sys.platform == "linux":
        call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants() -> list[int]:
    """Returns this process's children, their children and so on. Outside Linux it finds none."""
    children = collections.defaultdict(list)
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError), open(path, "rb") as file:
            children[int(file.read().rpartition(b")")[2].split()[1])].append(int(path.split("/")[2]))
    family = [os.getpid()]
    for pid in family:  # the list grows as it is read
        family += children.pop(pid, [])
    return family[1:]
