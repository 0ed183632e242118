"""Keeps a script from saving made-up weights, and from harming the files that were there before it ran.

A save is known in two ways: by the function of a checkpoint library, or by a file that is opened for writing while
made-up arrays are on the host. Since `open(path, "wb")` empties a file before we can see what is to go in it, a write
over an older file goes to a scratch copy, an update of one in place is dropped, and its deletion is skipped.
"""

import builtins
import contextlib
import functools
import io
import mmap
import os
import shutil
import sys
from collections.abc import Callable, Sized
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NamedTuple

from .imports import after_import


class Saver(NamedTuple):
    """A library's function that writes without Python's `open`, or that would first copy every weight."""

    library: str
    module: str
    function: str
    writes: Callable[..., object] = lambda *args, **keywords: True


_ORBAX = "orbax.checkpoint._src.checkpointers"
SAVERS = (
    Saver("Orbax", f"{_ORBAX}.checkpointer", "Checkpointer.save"),
    Saver("Orbax", f"{_ORBAX}.async_checkpointer", "AsyncCheckpointer.save"),
    Saver("Orbax", "orbax.checkpoint.experimental.v1._src.saving.execution", "save_checkpointables_impl"),
    Saver("Flax", "flax.serialization", "msgpack_serialize"),
    Saver("safetensors", "safetensors", "serialize"),
    Saver("safetensors", "safetensors", "serialize_file"),
    Saver("PyTorch", "torch", "save"),
    Saver("HDF5", "h5py", "File.__init__", lambda self, name, mode="r", *args, **keywords: mode != "r"),
    Saver("TensorStore", "tensorstore", "open", lambda *args, **keywords: keywords.get("create")),
)


class _Written(NamedTuple):
    path: str
    file: IO[Any]
    new: bool
    may_hold_weights: bool  # it is binary, or it replaces an older file


class _PrivateWhereReadOnly(mmap.mmap):
    """A memory map whose changes stay in this process, if its file was opened only for reading."""

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        try:
            return super().__new__(cls, *args, **keywords)
        except PermissionError:
            descriptor, length = args[:2]
            return super().__new__(cls, descriptor, length, access=mmap.ACCESS_COPY, offset=keywords.get("offset", 0))


class Guard:
    """Watches the script's writes. `stop` is called with what was about to be saved, and does not return."""

    def __init__(self, scratch: Path, stop: Callable[[str], None]) -> None:
        self.kept: dict[str, None] = {}  # the older files and folders that the script has tried to change
        self._scratch, self._stop = scratch, stop
        self._own = {os.path.realpath(scratch)}  # what the script has made
        self._drafts: dict[str, str] = {}  # the scratch copy of each older file that it has written to
        self._renamed: set[str] = set()  # where it believes that it has moved older files to
        self._written: list[_Written] = []
        self._recent = 0  # how many of those it opened before its last call of a program
        self._fetched = False

    def install(self) -> None:
        """Replaces the functions that write and delete, in this process."""
        builtins.open = io.open = _wrapper(self._open, io.open)
        for compressor in {"bz2", "lzma"} & sys.modules.keys():  # these have taken the real one already
            vars(sys.modules[compressor])["_builtin_open"] = builtins.open
        os.open, os.mkdir = _wrapper(self._open_descriptor, os.open), _wrapper(self._make_folder, os.mkdir)
        os.rename, os.replace = _wrapper(self._move, os.rename), _wrapper(self._move, os.replace)
        os.remove, os.unlink = _wrapper(self._delete, os.remove), _wrapper(self._delete, os.unlink)
        os.rmdir, shutil.rmtree = _wrapper(self._delete, os.rmdir), _wrapper(self._delete, shutil.rmtree)
        os.symlink, mmap.mmap = _wrapper(self._link, os.symlink), _PrivateWhereReadOnly  # type: ignore[misc,assignment]
        for saver in SAVERS:
            after_import(saver.module, functools.partial(self._watch, saver))

    def program_called(self) -> None:
        """Takes the files that stay open across a step for logs."""
        self._recent = len(self._written)

    def array_fetched(self) -> None:
        """Notes that a made-up array has reached the host, and stops if a file is waiting for it."""
        self._fetched = True
        if waiting := self._waiting():
            self.stop_saving(waiting[-1].path)

    def stop_saving(self, what: str) -> None:
        """Removes the files that a save has begun, and stops the script. `what` names the save if no file does."""
        for each in self._waiting():
            what = each.path
            if each.new:
                with contextlib.suppress(OSError):
                    os.remove(each.path)
        self._stop(what)

    def flush_logs(self) -> None:
        """Writes out the text that the script's open files still hold."""
        for each in self._written:
            if not each.may_hold_weights and not each.file.closed:
                each.file.flush()

    def _waiting(self) -> list[_Written]:
        return [each for each in self._written[self._recent :] if each.may_hold_weights and not each.file.closed]

    def _watch(self, saver: Saver, module: ModuleType) -> None:
        def save(original: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
            if saver.writes(*args, **keywords):
                self.stop_saving(f"a checkpoint with {saver.library}")
            return original(*args, **keywords)

        *classes, name = saver.function.split(".")
        with contextlib.suppress(AttributeError):  # another version, whose saves the other checks still see
            owner = functools.reduce(getattr, classes, module)
            setattr(owner, name, _wrapper(save, getattr(owner, name)))

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **keywords: Any) -> Any:
        if isinstance(file, int) or "opener" in keywords:  # `os.open` sees these
            return original(file, mode, *args, **keywords)
        if not set(mode) & set("wax+"):
            return original(self._drafts.get(_real(file), file) if self._drafts else file, mode, *args, **keywords)
        if "r" in mode and self._is_older(file) and _real(file) not in self._drafts:
            return self._without_writes(original(file, mode.replace("+", ""), *args, **keywords))
        new, replaces = not os.path.exists(file), "w" in mode and self._is_older(file)
        may_hold_weights = ("b" in mode and (new or os.path.isfile(file))) or replaces
        opened = original(self._target(file, may_hold_weights, replaces), mode, *args, **keywords)
        self._written.append(_Written(os.fsdecode(file), opened, new, may_hold_weights))
        return opened

    def _without_writes(self, file: Any) -> Any:
        """Lets a file that is open for reading pass for one that can be updated. It may be too large to copy."""

        def drop(data: Any = b"") -> int:
            self.kept[os.fsdecode(file.name)] = None
            if self._fetched:
                self.stop_saving(os.fsdecode(file.name))
            return len(data) if isinstance(data, Sized) else 0

        file.write = file.writelines = file.truncate = drop
        return file

    def _open_descriptor(self, original: Callable[..., int], path: Any, flags: int, *args: Any, **keywords: Any) -> int:
        if flags & (os.O_CREAT | os.O_TRUNC) and keywords.get("dir_fd") is None:
            path = self._target(path, True, bool(flags & os.O_TRUNC) and self._is_older(path))
        return original(path, flags, *args, **keywords)

    def _target(self, path: Any, may_hold_weights: bool, replaces: bool) -> Any:
        """Returns the path that a write goes to."""
        if may_hold_weights and self._fetched:
            self.stop_saving(os.fsdecode(path))
        if replaces:
            self.kept[os.fsdecode(path)] = None
            return self._drafts.setdefault(_real(path), str(self._scratch / f"draft{len(self._drafts)}"))
        if not os.path.exists(path):
            self._own.add(_real(path))
        return self._drafts.get(_real(path), path)

    def _make_folder(self, original: Callable[..., None], path: Any, *args: Any, **keywords: Any) -> None:
        if _real(path) not in map(_real, self.kept):  # or the script believes that it has deleted this one
            original(path, *args, **keywords)
            self._own.add(_real(path))

    def _link(self, original: Callable[..., None], src: Any, dst: Any, *args: Any, **keywords: Any) -> None:
        if _real(dst) not in map(_real, self.kept):
            original(src, dst, *args, **keywords)

    def _move(self, original: Callable[..., None], src: Any, dst: Any, **keywords: Any) -> None:
        if self._is_older(src):
            self.kept[os.fsdecode(src)] = None
            self._renamed.add(_real(dst))
        elif self._is_older(dst):
            shutil.move(src, self._target(dst, may_hold_weights=True, replaces=True))  # perhaps to another disk
        else:
            original(src, self._target(dst, may_hold_weights=True, replaces=False), **keywords)

    def _delete(self, original: Callable[..., None], path: Any, *args: Any, **keywords: Any) -> None:
        if keywords.get("dir_fd") is None and self._is_older(path):
            self.kept[os.fsdecode(path)] = None
        elif _real(path) not in self._renamed or os.path.lexists(path):
            original(path, *args, **keywords)

    def _is_older(self, path: Any) -> bool:
        """Whether this is a file or a folder that the script did not make."""
        real = Path(_real(path))
        return (real.is_file() or real.is_dir()) and self._own.isdisjoint(map(str, (real, *real.parents)))


def _real(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))


def _wrapper(around: Callable[..., Any], original: Callable[..., Any]) -> Any:
    """Returns a function that looks like `original`, and calls `around` with it and the arguments."""

    @functools.wraps(original)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        return around(original, *args, **keywords)

    return wrapper
