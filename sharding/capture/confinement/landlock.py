"""Confines a process on Linux without namespaces, as in Docker: the kernel forbids what it cannot redirect.

Landlock forbids changes to files outside the scratch folder. A seccomp filter covers what Landlock does not, or only
on recent kernels: file modes and times, System V IPC, connections and signals. For the last two the kernel asks the
supervisor, which allows those that stay among the script's own processes.
"""

import contextlib
import ctypes
import errno
import fcntl
import glob
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator

from . import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _MAKE_AND_REMOVE, _REFER, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000
_WRITABLE_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/ptmx", "/dev/pts")

# The number of each system call on each machine, whose audit code comes first. None where it has no such call.
_MACHINES = ("x86_64", "aarch64")
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "audit": (0xC000003E, 0xC00000B7), "seccomp": (317, 277),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "setxattrat": (463, 463),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16), "removexattrat": (466, 466),
    "shmget": (29, 194), "shmctl": (31, 195), "semget": (64, 190), "semctl": (66, 191),
    "msgget": (68, 186), "msgctl": (71, 187), "mq_open": (240, 180), "mq_unlink": (241, 181),
    "io_uring_setup": (425, 425), "pidfd_send_signal": (424, 424),
    "truncate": (76, 45), "socket": (41, 198), "connect": (42, 203), "kill": (62, 129),
}  # fmt: skip
_METADATA = [name for name in _NUMBERS if any(word in name for word in ("chmod", "chown", "utime", "xattr"))]
_ABSENT = [name for name in _NUMBERS if name.startswith(("shm", "sem", "msg", "mq_", "io_uring", "pidfd"))]

_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06  # instructions of classic BPF
_CALL, _MACHINE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24  # offsets in `struct seccomp_data`
_ALLOW, _ASK, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x50000
_SET_FILTER, _NEW_LISTENER, _RECEIVE, _SEND, _CONTINUE = 1, 8, 0xC0502100, 0xC0182101, 1
_QUESTION = struct.Struct("QIIiIQ6Q")  # struct seccomp_notif


def enter(scratch: str, network: bool) -> int:
    """Confines the caller and all that it starts. Returns the descriptor on which a `Gatekeeper` must answer.

    Raises:
        OSError: The kernel has no Landlock, or a container's own filter forbids it.
    """
    if os.uname().machine not in _MACHINES:
        raise OSError(errno.ENOSYS, f"no seccomp filter for {os.uname().machine}")
    linux.drop_privileges()
    version = linux.call("syscall", _CREATE_RULESET, None, 0, 1, name="Landlock")
    changes = _WRITE_FILE | _MAKE_AND_REMOVE | (_REFER if version >= 2 else 0) | (_TRUNCATE if version >= 3 else 0)
    rules = linux.call("syscall", _CREATE_RULESET, struct.pack("Q", changes), 8, 0, name="Landlock")
    allowed = {scratch: changes} | dict.fromkeys(filter(os.path.exists, _WRITABLE_DEVICES), _WRITE_FILE)
    for path, rights in allowed.items():
        place = os.open(path, os.O_PATH)
        linux.call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", rights, place), 0, name="Landlock")
        os.close(place)
    linux.call("syscall", _RESTRICT_SELF, rules, 0, name="Landlock")
    os.close(rules)

    steps = _filter(network)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    return linux.call("syscall", _number("seccomp"), _SET_FILTER, _NEW_LISTENER, program, name="seccomp")


def _number(name: str) -> int | None:
    return _NUMBERS[name][_MACHINES.index(os.uname().machine)]


def _filter(network: bool) -> list[tuple[int, int, int, int | None]]:
    """Returns the filter's steps: an instruction, how many to skip if true and if false, and an operand."""

    def verdict_if(value: int | None, verdict: int) -> list[tuple[int, int, int, int | None]]:
        return [] if value is None else [(_IF_EQUAL, 0, 1, value), (_RETURN, 0, 0, verdict)]

    verdicts = dict.fromkeys(_METADATA, _ERRNO | 0)  # it succeeds and does nothing, so that `cp -p` and `tar` go on
    verdicts |= dict.fromkeys(_ABSENT, _ERRNO | errno.ENOSYS)
    verdicts |= {"truncate": _ERRNO | errno.EACCES, "connect": _ASK, "kill": _ASK}
    steps = [(_LOAD, 0, 0, _MACHINE), (_IF_EQUAL, 1, 0, _number("audit")), (_RETURN, 0, 0, _ERRNO | errno.ENOSYS)]
    steps.append((_LOAD, 0, 0, _CALL))
    for name, verdict in verdicts.items():
        steps += verdict_if(_number(name), verdict)
    if not network:  # a datagram needs no connection, so only stream sockets and local ones may be made
        steps += [(_IF_EQUAL, 1, 0, _number("socket")), (_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
        steps += verdict_if(socket.AF_UNIX, _ALLOW) + verdict_if(socket.AF_NETLINK, _ALLOW)
        steps += [(_LOAD, 0, 0, _SECOND_ARGUMENT), (_AND, 0, 0, 0xF), (_IF_EQUAL, 1, 0, socket.SOCK_STREAM)]
        steps.append((_RETURN, 0, 0, _ERRNO | errno.ENETUNREACH))
    return [*steps, (_RETURN, 0, 0, _ALLOW)]


class Gatekeeper:
    """Decides, in the supervisor, on each `connect` and `kill` of the processes that descend from it."""

    def __init__(self, listener: int, scratch: str, network: bool) -> None:
        self._listener, self._scratch, self._network = listener, scratch, network

    def answer(self) -> None:
        """Answers one waiting system call."""
        question = bytearray(_QUESTION.size)
        with contextlib.suppress(FileNotFoundError, InterruptedError):  # the caller has been killed or interrupted
            fcntl.ioctl(self._listener, _RECEIVE, question)
            ticket, pid, _, call, _, _, first, second, third, *_ = _QUESTION.unpack(question)
            try:
                if call == _number("kill"):
                    error = self._kill_error(ctypes.c_int(first).value, second)
                else:
                    error = self._connect_error(pid, second, third)
            except (OSError, ValueError, struct.error):
                error = errno.EPERM
            fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", ticket, 0, -error, 0 if error else _CONTINUE))

    def _kill_error(self, target: int, signal_number: int) -> int:
        """A negative target is a process group, and 0 is the caller's own."""
        if target == 0 or signal_number == 0:
            return 0
        own = linux.descendants()
        is_own = target in own if target > 0 else any(_group_of(pid) == -target for pid in own)
        return 0 if is_own else errno.ESRCH  # as in a namespace, where other processes do not exist

    def _connect_error(self, pid: int, pointer: int, length: int) -> int:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            address = os.pread(memory.fileno(), min(length, 128), pointer)
        (family,) = struct.unpack_from("H", address)
        if family == socket.AF_UNIX:
            return 0 if self._is_own_unix_socket(pid, address[2:]) else errno.ECONNREFUSED
        if self._network or family not in (socket.AF_INET, socket.AF_INET6):
            return 0
        host = ipaddress.ip_address(address[4:8] if family == socket.AF_INET else address[8:24])
        host = getattr(host, "ipv4_mapped", None) or host
        if not (host.is_loopback or host.is_unspecified):
            return errno.ENETUNREACH
        port = f":{address[2:4].hex().upper()}"
        listeners = {row[9] for row in _table("tcp*") if row[1].endswith(port) and row[3] == "0A"}
        return 0 if listeners and listeners <= _own_sockets() else errno.ECONNREFUSED

    def _is_own_unix_socket(self, pid: int, name: bytes) -> bool:
        if name.startswith(b"\0"):  # an abstract name, which is no file
            listed = os.fsdecode(name.replace(b"\0", b"@"))
            return any(row[7:] == [listed] and row[6] in _own_sockets() for row in _table("unix"))
        path = os.path.realpath(os.path.join(f"/proc/{pid}/cwd", os.fsdecode(name.partition(b"\0")[0])))
        return path.startswith(self._scratch + "/") or path in linux.NAME_SERVICES


def _group_of(pid: int) -> int | None:
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(pid)
    return None


def _table(pattern: str) -> Iterator[list[str]]:
    """Yields the rows of the kernel's tables of sockets."""
    for path in glob.glob(f"/proc/net/{pattern}"):
        with open(path, errors="surrogateescape") as file:
            yield from map(str.split, file)


def _own_sockets() -> set[str]:
    """Returns the inode of each socket that the script's processes hold."""
    targets = set()
    for pid in linux.descendants():
        for descriptor in glob.glob(f"/proc/{pid}/fd/*"):
            with contextlib.suppress(OSError):
                targets.add(os.readlink(descriptor))
    return {target.removeprefix("socket:[").removesuffix("]") for target in targets if target.startswith("socket:")}
