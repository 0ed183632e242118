"""Runs a command as it would run on another system: as an ordinary user, or where the kernel offers less.

python system.py [--user] [--deny=namespaces,mounts,landlock] [--mount=FOLDER] [--offline] COMMAND...

All that it mounts is in a mount namespace of its own.
"""

import argparse
import ctypes
import errno
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

USER, GROUP, OTHER_GROUP = 54321, 54321, 54322
CALLS = {"namespaces": (272, 97), "mounts": (165, 40), "landlock": (444, 444)}  # on x86-64 and on Arm
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind=None, flags=0):
    assert libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_long(flags), None) == 0, target


def let_anyone_reach(paths):
    """Python and the checkout may lie in root's home. That is covered by a folder that holds only those."""
    opened = {path: os.open(path, os.O_PATH) for path in sorted(paths)}
    for path, descriptor in opened.items():
        if closed := [folder for folder in path.parents if folder.exists() and not folder.stat().st_mode & 1]:
            mount("tmpfs", closed[-1], b"tmpfs")
        if not path.exists():
            path.mkdir(parents=True)
            mount(f"/proc/self/fd/{descriptor}", path, flags=0x5000)


def deny(call):
    """As Docker's default seccomp profile does."""
    steps = (0x20, 0, 0, 0), (0x15, 0, 1, call), (6, 0, 0, 0x50000 | errno.EPERM), (6, 0, 0, 0x7FFF0000)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code))) == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--user", action="store_true")
    parser.add_argument("--deny", default="")
    parser.add_argument("--mount", action="append", default=[], help="becomes a mount point, with the same content")
    parser.add_argument("--offline", action="store_true", help="gives it a loopback of its own, and no other network")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.offline:
        assert libc.unshare(0x40000000) == 0
        fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
    if options.user or options.mount:
        assert libc.unshare(0x20000) == 0
        mount("none", "/", flags=0x44000)
    for folder in options.mount:
        mount(folder, folder, flags=0x1000)
    if options.user:
        needed = sys.prefix, sys.base_prefix, Path(__file__).parents[3], *filter(os.path.isdir, sys.path)
        let_anyone_reach({Path(path).resolve() for path in needed})
        os.setgroups([OTHER_GROUP])
        os.setgid(GROUP)
        os.setuid(USER)
    for name in filter(None, options.deny.split(",")):
        deny(CALLS[name][("x86_64", "aarch64").index(os.uname().machine)])
    os.execv(options.command[0], options.command)
