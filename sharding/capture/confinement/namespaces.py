"""Confines a process in Linux namespaces, with its own view of the files, its own processes and its own loopback.

The view is a second tree of mounts. Each folder in it is an overlay of the real one, whose writes go to one tmpfs. The
kernel frees all of it when the last process ends, so nothing is left even if every process is killed at once.
"""

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import socket
import stat
import struct
from collections.abc import Iterable, Iterator
from typing import NoReturn

from . import linux

SCRATCH = "/dev/meshlens"  # inside the view
MAX_OVERLAYS = 64  # besides those of the folders that the script is expected to use. Each takes time to mount
MAX_ENTRIES = 512  # of a folder that is rebuilt entry by entry
MAX_COPIED_BYTES = 65_536  # of a file in such a folder. A larger one is mounted read-only

_STAGE = "/dev/pts"  # the tmpfs needs a place that always exists and that the view does not show
_ROOT = f"{_STAGE}/root"
_DEVICES = ("null", "zero", "full", "random", "urandom")
_DEVICE_LINKS = {"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2", "ptmx": "pts/ptmx"}
# Any other file system may hang when it is touched, so it gets an overlay only if the script is expected to use it.
_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"}

_NEW_MOUNTS, _NEW_HOST_NAME, _NEW_IPC = 0x20000, 0x4000000, 0x8000000
_NEW_USERS, _NEW_PROCESSES, _NEW_NETWORK = 0x10000000, 0x20000000, 0x40000000
_MS_BIND, _MS_REC, _MS_PRIVATE, _PROC_FLAGS = 0x1000, 0x4000, 0x40000, 0xE  # the last is nosuid, nodev, noexec
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def enter(expected: Iterable[str], network: bool, limit_bytes: int) -> None:
    """Confines the caller, which must have one thread. Returns in a descendant, whose exit status the caller takes.

    Args:
        expected: Paths that the script is likely to write under. They get an overlay wherever one is possible.
        network: Whether the real network stays reachable.
        limit_bytes: The size of the tmpfs that takes the writes.

    Raises:
        OSError: This system does not let the user make namespaces, or mount in them.
    """
    folder, sockets = os.getcwd(), _bound_sockets()
    folders = {_nearest_folder(path) for path in expected}  # this also has the automounter mount them
    privileged = _unshare(_NEW_MOUNTS | _NEW_HOST_NAME | _NEW_IPC | _NEW_PROCESSES | (0 if network else _NEW_NETWORK))
    _fork_and_wait()  # the child is process 1: when it ends, the kernel kills all the others
    linux.die_with_parent()
    if not network:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    _View(folders, privileged).build(limit_bytes, sockets)
    os.chroot(_ROOT)
    os.chdir(folder)
    linux.drop_privileges()
    _fork_and_wait()  # process 1 ignores most signals, which a script does not expect


def _unshare(namespaces: int) -> bool:
    """Enters new namespaces, and returns whether this process has the real root's powers in them."""
    with contextlib.suppress(PermissionError), open("/proc/self/uid_map") as users:
        linux.call("unshare", namespaces)
        return users.read().split() == ["0", "0", "4294967295"]
    user, group = os.geteuid(), os.getegid()
    linux.call("unshare", namespaces | _NEW_USERS)
    for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    return False


def _fork_and_wait() -> None:
    if child := os.fork():
        _exit_with(child)


def _exit_with(child: int) -> NoReturn:
    while (ended := os.wait())[0] != child:  # process 1 also inherits orphans
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)  # as a shell reports a signal


class _View:
    """Builds the tree of mounts under `_ROOT`. Whatever cannot have an overlay is read-only."""

    def __init__(self, expected: set[str], privileged: bool) -> None:
        self._expected, self._privileged = expected, privileged
        self._mounts = _mount_types()
        self._overlays = 0
        self._read_only: list[str] = []

    def build(self, limit_bytes: int, sockets: set[str]) -> None:
        """Mounts the whole view. `sockets` are the paths at which other processes listen."""
        _mount(None, "/", flags=_MS_REC | _MS_PRIVATE)
        _make_read_only("/")
        _mount("tmpfs", _STAGE, "tmpfs", options=f"size={limit_bytes}")
        os.mkdir(_ROOT)
        self._show("/")
        self._show_system()
        for path in sockets:  # an overlay cuts a socket off from its server, but a read-only mount does not
            if any(_is_under(path, folder) for folder in self._read_only):
                with contextlib.suppress(OSError):
                    _bind("/dev/null", path)
        for path in filter(os.path.exists, linux.NAME_SERVICES):
            with contextlib.suppress(OSError):
                if not os.path.lexists(_ROOT + path):
                    os.mknod(_ROOT + path)
                _bind(path, path)

    def _show(self, path: str) -> None:
        """Makes `path` appear in the view, where its mount point already is."""
        inner = [mount for mount in self._mounts if mount != path and _is_under(mount, path)]
        expected = [folder for folder in self._expected if _is_under(folder, path)]
        wanted = expected or path == "/" or (self._type_of(path) in _LOCAL and self._overlays < MAX_OVERLAYS)
        if wanted and not os.path.isdir(path):
            self._show_file(path)
            return
        if wanted and inner and not self._privileged:  # the kernel refuses: an overlay would uncover what they hide
            if (expected or path == "/") and self._rebuild(path):
                return
        elif wanted and self._overlay(path, expected):
            self._show_all(inner)
            return
        _bind(path, path)
        self._read_only.append(path)
        self._show_all({*inner, *expected} - {path})

    def _show_all(self, paths: Iterable[str]) -> None:
        shown = ["/dev", "/proc", "/sys"]  # these come last
        for path in sorted(paths):
            if not any(_is_under(path, outer) for outer in shown):
                shown.append(path)
                with contextlib.suppress(OSError):  # the user cannot reach it, or a later mount hides it
                    self._show(path)

    def _overlay(self, path: str, expected: list[str]) -> bool:
        self._overlays += 1
        upper, work = f"{_STAGE}/upper{self._overlays}", f"{_STAGE}/work{self._overlays}"
        os.mkdir(work)
        self._make_like(path, upper)
        # A write copies up every folder above it, which the kernel refuses for another user's or another group's.
        for folder in [] if self._privileged else sorted(_likely_written(expected)):
            if folder != path and _is_under(folder, path):
                with contextlib.suppress(OSError):
                    self._make_like(folder, f"{upper}/{os.path.relpath(folder, path)}")
        features = "redirect_dir=on,metacopy=on" if self._privileged else "userxattr"
        lower = os.open(path, os.O_PATH)  # the path itself may hold commas and colons
        try:
            options = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work},{features}"
            _mount("overlay", _ROOT + path, "overlay", options=options)
        except OSError:
            return False
        finally:
            os.close(lower)
        return True

    def _rebuild(self, path: str) -> bool:
        """Shows a folder that has mounts under it as a new folder with the same entries, if they are few."""
        entries = _first_entries(path, MAX_ENTRIES + 1)
        if not 0 < len(entries) <= MAX_ENTRIES:
            return False
        copy = f"{_STAGE}/folder{len(os.listdir(_STAGE))}"
        self._make_like(path, copy)
        _bind(copy, path)
        for entry in entries:
            with contextlib.suppress(OSError):
                if entry.is_symlink():
                    os.symlink(os.readlink(entry), _ROOT + entry.path)
                elif entry.is_dir():
                    os.mkdir(_ROOT + entry.path)
                elif entry.is_file():
                    os.mknod(_ROOT + entry.path)
        self._show_all(entry.path for entry in entries if not entry.is_symlink())
        return True

    def _show_file(self, path: str) -> None:
        status = os.stat(path)
        if stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode):
            _bind("/dev/null", path)
        elif path in self._mounts or status.st_size > MAX_COPIED_BYTES or not os.access(path, os.R_OK):
            _bind(path, path)
        else:
            shutil.copy2(path, _ROOT + path)

    def _show_system(self) -> None:
        """Mounts /proc for the new processes, /sys read-only, and a /dev with no disk and no accelerator."""
        _mount("proc", f"{_ROOT}/proc", "proc", _PROC_FLAGS)
        for path in filter(os.path.exists, ("/proc/sys", "/proc/sysrq-trigger", "/sys")):
            _bind(path, path)
        os.mkdir(f"{_STAGE}/dev")
        _bind(f"{_STAGE}/dev", "/dev")
        for name in _DEVICES:
            os.mknod(f"{_ROOT}/dev/{name}")
            _bind(f"/dev/{name}", f"/dev/{name}")
        for name, target in _DEVICE_LINKS.items():
            os.symlink(target, f"{_ROOT}/dev/{name}")
        for path in ("/dev/pts", "/dev/shm", SCRATCH):
            os.mkdir(_ROOT + path)
        _mount("devpts", f"{_ROOT}/dev/pts", "devpts", options="newinstance,ptmxmode=0666")
        if os.path.isdir("/dev/shm"):
            self._overlay("/dev/shm", [folder for folder in self._expected if _is_under(folder, "/dev/shm")])

    def _make_like(self, real: str, copy: str) -> None:
        status = os.stat(real)
        os.mkdir(copy)
        os.chmod(copy, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
        if self._privileged:
            os.chown(copy, status.st_uid, status.st_gid)

    def _type_of(self, path: str) -> str:
        return next((self._mounts[folder] for folder in _ancestry(path) if folder in self._mounts), "")


def _likely_written(expected: list[str]) -> set[str]:
    """Returns the expected folders and those above them. In a group's shared project it adds the nearest below."""
    shared = [folder for folder in expected if os.stat(folder).st_gid != os.getegid() and folder == os.getcwd()]
    budget = 4 * MAX_ENTRIES
    for folder in shared:  # the list grows as it is read, breadth first
        entries = _first_entries(folder, min(budget, MAX_ENTRIES))
        budget -= len(entries)
        shared += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)][: MAX_ENTRIES - len(shared)]
    return {above for folder in expected for above in _ancestry(folder)} | set(shared)


def _first_entries(folder: str, count: int) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(itertools.islice(entries, count))
    return []


def _ancestry(path: str) -> Iterator[str]:
    """Yields an absolute path, and then each folder above it."""
    while path != "/":
        yield path
        path = os.path.dirname(path)
    yield path


def _nearest_folder(path: str) -> str:
    return next(filter(os.path.isdir, _ancestry(os.path.realpath(path))))


def _is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _mount_types() -> dict[str, str]:
    """Returns the type of the file system at each mount point."""
    with open("/proc/self/mountinfo", "rb") as file:
        rows = [line.split(b" ") for line in file]
    return {
        os.fsdecode(re.sub(rb"\\(\d{3})", lambda octal: bytes([int(octal[1], 8)]), row[4])): kind.decode()
        for row in rows
        for kind in [row[row.index(b"-") + 1]]
    }


def _bound_sockets() -> set[str]:
    with open("/proc/net/unix", errors="surrogateescape") as file:
        paths = {line.rstrip("\n").split(maxsplit=7)[-1] for line in file}
    return {os.path.realpath(path) for path in paths if path.startswith("/")}


def _mount(source: str | None, target: str, kind: str | None = None, flags: int = 0, options: str = "") -> None:
    linux.call("mount", source, target, kind, flags, options)


def _bind(real: str, shown: str) -> None:
    _mount(real, _ROOT + shown, flags=_MS_BIND | _MS_REC)


def _make_read_only(path: str) -> None:
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    linux.call("syscall", _MOUNT_SETATTR, _AT_FDCWD, path, _AT_RECURSIVE, attributes, 32, name="mount_setattr")
