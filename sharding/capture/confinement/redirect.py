"""Lets Python's file calls succeed where the kernel refuses them, by sending them to the scratch folder.

Under Landlock and on macOS that is every write. In namespaces it is the few that an overlay cannot take, such as a
change to another group's file. Each call tries the kernel first, and a call that this module misses is just refused.

A redirect is a symbolic link in the scratch folder, from a path to the place that now holds its content. To create or
delete a path is to redirect it to a place that does not exist yet. To rename is to redirect two paths. All the script's
Python processes share the links: this file is also their `sitecustomize`, so it imports nothing of meshlens.
"""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import errno
import fcntl
import functools
import hashlib
import io
import itertools
import mmap
import os
import stat
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

MAX_COPIED_BYTES = 64_000_000  # of a file that is opened for an update, or of a folder that moves between overlays
MAX_LINK_DEPTH = 40
_VARIABLE = "MESHLENS_REDIRECT"
_REFUSED = {errno.EACCES, errno.EPERM, errno.EROFS, errno.EOVERFLOW, errno.EXDEV, errno.EBUSY, errno.EIO}
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_os = types.SimpleNamespace(**vars(os))  # as it is before `install`
_scratch = ""  # empty until `begin`, and for ever in a process that is not confined


class _Place(NamedTuple):
    """Where a path leads."""

    entry: str  # its real parent folder and its name
    content: str  # the same, unless the entry is redirected
    redirected: bool  # at any step of the way
    above: list[str]  # the real folders on the way


def _link_for(entry: str) -> str:
    folder, name = os.path.split(entry)
    return f"{_scratch}/links/{hashlib.sha256(os.fsencode(folder)).hexdigest()}/{name}"


def _target(link: str) -> str | None:
    try:
        return _os.readlink(link)
    except OSError:
        return None


def _exists(path: str) -> bool:
    return _os.access(path, os.F_OK) or _target(path) is not None


def _in_use() -> bool:
    return bool(_scratch) and _os.access(f"{_scratch}/links", os.F_OK)


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return _os.readlink(f"/proc/self/fd/{descriptor}")


def _find(path: Any, dir_fd: int | None = None, follow: bool = True) -> _Place:
    """Walks a path as the kernel does, through the redirects. `follow` is for a symbolic link at its end."""
    path = _path_of(path) if isinstance(path, int) else os.fsdecode(path)
    if not os.path.isabs(path):
        path = os.path.join(os.getcwd() if dir_fd is None else _path_of(dir_fd), path)
    names, trail, links, redirected = path.rstrip("/").split("/")[::-1], [("/", "/")], 0, False
    while names:
        name = names.pop()
        if name == ".." and _exists(trail[-1][1] + "/"):
            trail = trail[:-1] or trail
        elif name not in ("", "."):
            entry = os.path.join(trail[-1][1], name)
            content = _target(_link_for(entry)) or entry
            redirected |= content != entry
            target = _target(content) if (names or follow) and links < MAX_LINK_DEPTH else None
            if target is None:
                trail.append((entry, content))
                continue
            links += 1
            names += target.rstrip("/").split("/")[::-1]
            trail = trail[:1] if os.path.isabs(target) else trail
    return _Place(*trail[-1], redirected, [content for _, content in trail[:-1]])


def current(path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
    """Returns the path to give the kernel: the caller's own, unless it passes through a redirect."""
    if isinstance(path, int) or not path or not _in_use():
        return path
    place = _find(path, dir_fd, follow)
    return place.content if place.redirected else path


def _new_place(name: str) -> str:
    folder = f"{_scratch}/{os.urandom(8).hex()}"
    _os.mkdir(folder)
    return os.path.join(folder, name)


def _redirect(entry: str, content: str | None = None) -> str:
    """Makes `entry` lead to `content`, by default a new place, and returns that."""
    link, content = _link_for(entry), content or _new_place(os.path.basename(entry))
    for folder in (f"{_scratch}/links", os.path.dirname(link)):
        with contextlib.suppress(FileExistsError):
            _os.mkdir(folder)
    draft = os.path.join(os.path.dirname(link), os.urandom(8).hex())
    _os.symlink(content, draft)
    _os.replace(draft, link)
    return content


def _private_copy(place: _Place, keep: bool) -> str:
    """Redirects a file to a new place. With `keep` that has its content, or for a large file only its size."""
    if keep and _exists(place.content):
        copy, status = _new_place(os.path.basename(place.entry)), _os.stat(place.content)
        with io.FileIO(place.content) as source, io.BufferedWriter(io.FileIO(copy, "w")) as target:
            target.write(b"" if _is_large(place.content) else source.readall())
            target.truncate(status.st_size)
        return _redirect(place.entry, copy)
    return _redirect(place.entry)


def _is_large(path: Any, dir_fd: int | None = None) -> bool:
    try:
        return _os.stat(path, dir_fd=dir_fd).st_blocks * 512 > MAX_COPIED_BYTES
    except OSError:
        return False


def _is_own(place: _Place) -> bool:
    """Whether the script's processes can change this file where it is, with no copy."""
    return place.content.startswith(_scratch + "/")


def _check_parent(place: _Place) -> None:
    _os.stat(os.path.dirname(place.entry) + "/")  # raises unless it is a folder


def _error(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), path)


@contextlib.contextmanager
def _unless_refused(*also: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _REFUSED and error.errno not in also:
            raise


def _open(real: Any, file: Any, mode: str = "r", *args: Any, **keywords: Any) -> Any:
    if len(args) < 6 and not keywords.get("opener"):
        keywords["opener"] = lambda path, flags: os.open(path, flags, 0o666)
    return real(file, mode, *args, **keywords)


def _open_descriptor(real: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
    found = current(path, dir_fd, follow)
    if not flags & _WRITES or flags & os.O_DIRECTORY:
        return real(found, flags, mode, dir_fd=dir_fd)
    if not flags & (os.O_TRUNC | os.O_EXCL) and _is_large(found, dir_fd) and not _is_written(found, dir_fd):
        if flags & os.O_RDWR and not flags & os.O_APPEND:  # as `np.memmap` opens a data set, mostly just to read it
            return real(found, os.O_RDONLY, dir_fd=dir_fd)
    else:
        with _unless_refused():
            return real(found, flags, mode, dir_fd=dir_fd)
    place = _find(path, dir_fd, follow)
    if flags & os.O_EXCL and _exists(place.content):
        raise _error(errno.EEXIST, path)
    return real(_private_copy(place, keep=not flags & os.O_TRUNC), flags | os.O_CREAT, mode)


def _is_written(path: Any, dir_fd: int | None = None) -> bool:
    """Whether the script has made or changed this file already, so that it needs no copy."""
    return _os.stat(path, dir_fd=dir_fd).st_ctime >= _os.stat(f"{_scratch}/site").st_ctime


def _truncate(real: Any, path: Any, length: int) -> None:
    if isinstance(path, int):
        return real(path, length)
    with io.FileIO(os.open(path, os.O_WRONLY | (0 if length else os.O_TRUNC)), "w") as file:
        real(file.fileno(), length)


def _read(real: Any, path: Any, *args: Any, follow: bool = True, **keywords: Any) -> Any:
    follow = keywords.get("follow_symlinks", follow)
    return real(current(path, keywords.get("dir_fd"), follow), *args, **keywords)


def _set_metadata(real: Any, *args: Any, **keywords: Any) -> None:
    with _unless_refused():
        _read(real, *args, **keywords)


def _create(make: Callable[[Any], None], path: Any, dir_fd: int | None) -> None:
    with _unless_refused():
        return make(current(path, dir_fd, follow=False))
    place = _find(path, dir_fd, follow=False)
    if _exists(place.content):
        raise _error(errno.EEXIST, path)
    _check_parent(place)
    make(_redirect(place.entry))


def _make_folder(real: Any, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
    _create(lambda where: real(where, mode, dir_fd=dir_fd), path, dir_fd)


def _symlink(real: Any, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
    _create(lambda where: real(src, where, dir_fd=dir_fd), dst, dir_fd)


def _link(real: Any, src: Any, dst: Any, **keywords: Any) -> None:
    source, dir_fd = _find(src, keywords.get("src_dir_fd")).content, keywords.get("dst_dir_fd")

    def link_or_copy(where: Any) -> None:
        with _unless_refused():
            return real(source, where, dst_dir_fd=dir_fd)
        with io.FileIO(source) as old, io.FileIO(_os.open(where, _WRITES & ~os.O_RDWR, dir_fd=dir_fd), "w") as new:
            while chunk := old.read(2**20):
                new.write(chunk)

    _create(link_or_copy, dst, dir_fd)


def _delete(real: Any, path: Any, *, dir_fd: int | None = None) -> None:
    is_rmdir = real is _os.rmdir
    if is_rmdir and _in_use() and os.listdir(_find(path, dir_fd, follow=False).entry):
        raise _error(errno.ENOTEMPTY, path)
    with _unless_refused(*([errno.ENOTEMPTY] if _in_use() else [])):  # its entries may be deleted only by redirects
        return real(current(path, dir_fd, follow=False), dir_fd=dir_fd)
    place = _find(path, dir_fd, follow=False)
    if stat.S_ISDIR(_os.lstat(place.content).st_mode) != is_rmdir:
        raise _error(errno.ENOTDIR if is_rmdir else errno.EISDIR, path)
    if is_rmdir and _names(place.content):
        raise _error(errno.ENOTEMPTY, path)
    _redirect(place.entry)


def _rename(real: Any, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
    old, new = _find(src, src_dir_fd, follow=False), _find(dst, dst_dir_fd, follow=False)
    if not old.redirected and not new.redirected and (not _is_large(old.content) or _is_written(old.content)):
        try:
            return real(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
        except OSError as error:
            if error.errno not in _REFUSED:
                raise
            if error.errno == errno.EXDEV and _move_by_copying(old.content, new.content):
                return None
    is_folder = stat.S_ISDIR(_os.lstat(old.content).st_mode)
    _check_parent(new)
    if old.entry == new.entry:
        return None
    if old.content in new.above:
        raise _error(errno.EINVAL, dst)
    if _exists(new.content) and stat.S_ISDIR(_os.lstat(new.content).st_mode):
        if not is_folder or _names(new.content):
            raise _error(errno.ENOTEMPTY if is_folder else errno.EISDIR, dst)
    elif is_folder and _exists(new.content):
        raise _error(errno.ENOTDIR, dst)
    elif _is_own(new):
        with contextlib.suppress(OSError):
            _os.unlink(new.content)
    _redirect(new.entry, old.content)
    _redirect(old.entry)


def _move_by_copying(old: str, new: str) -> bool:
    """An overlay cannot rename an older folder, or into another overlay. Native code sees a copy, if one is cheap."""
    import shutil

    files = (os.path.join(folder, name) for folder, _, names in os.walk(old) for name in names)
    sizes = itertools.accumulate(max(os.lstat(file).st_size, 2**16) for file in files)
    if (_exists(new) and (os.path.isdir(old) or os.path.isdir(new))) or any(size > MAX_COPIED_BYTES for size in sizes):
        return False
    if os.path.isdir(old) and not os.path.islink(old):
        shutil.copytree(old, new, symlinks=True)
        shutil.rmtree(old)
    else:
        if _exists(new):
            os.unlink(new)
        shutil.copy2(old, new, follow_symlinks=False)
        os.unlink(old)
    return True


def _names(folder: str) -> list[str]:
    """Lists a real folder, with its redirects applied."""
    links = os.path.dirname(_link_for(f"{folder}/name"))
    redirected = set(_os.listdir(links)) if _exists(links) else set()
    kept = [name for name in _os.listdir(folder) if name not in redirected]
    return kept + [name for name in redirected if _exists(_target(f"{links}/{name}") or "")]


def _changed_folder(path: Any) -> str | None:
    """Returns the real folder behind a path, if redirects change its listing."""
    if not _in_use():
        return None
    place = _find(path)
    has_links = _exists(os.path.dirname(_link_for(f"{place.content}/name")))
    return place.content if place.redirected or has_links else None


def _list(real: Any, path: Any = None) -> list[Any]:
    if not (folder := _changed_folder("." if path is None else path)):
        return real(path)
    return list(map(os.fsencode, _names(folder))) if isinstance(path, bytes) else _names(folder)


def _scan(real: Any, path: Any = None) -> Any:
    path = "." if path is None else path
    if not _changed_folder(path):
        return real(path)
    return _Entries(_Entry(path, name) for name in os.listdir(path))


class _Entries(contextlib.nullcontext):  # type: ignore[type-arg]
    """Stands in for what `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        super().__init__(self)
        self._entries = entries

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self) -> None:
        pass


class _Entry:
    """Stands in for `os.DirEntry`."""

    def __init__(self, folder: Any, name: Any) -> None:
        self._descriptor = folder if isinstance(folder, int) else None
        self.name, self.path = name, name if isinstance(folder, int) else os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._descriptor, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def _is(self, kind: int, *, follow_symlinks: bool = True) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return stat.S_IFMT(self.stat(follow_symlinks=follow_symlinks).st_mode) == kind
        return False

    is_dir, is_file = functools.partialmethod(_is, 0o040000), functools.partialmethod(_is, 0o100000)
    is_symlink = functools.partialmethod(_is, 0o120000, follow_symlinks=False)
    is_junction = functools.partialmethod(_is, 0)


def writable(path: Any, keep: bool) -> Any:
    """Returns the path at which native code can write a file and others beside it. `keep` keeps its content."""
    if not _scratch:
        return path
    os.close(os.open(path, os.O_RDWR | os.O_CREAT | (0 if keep else os.O_TRUNC), 0o666))
    return current(path)


def _connect(real: Any, database: Any, *args: Any, **keywords: Any) -> Any:
    """SQLite opens its files in C. Its write-ahead log may hold the latest rows, so that follows the database."""
    if keywords.get("uri") or os.fsdecode(database) in ("", ":memory:"):
        return real(database, *args, **keywords)
    with contextlib.suppress(OSError):  # SQLite reports it in its own way
        database, log = writable(database, keep=True), _find(f"{os.fsdecode(database)}-wal")
        if _exists(log.content) and not _exists(beside := f"{os.fsdecode(database)}-wal"):
            _os.rename(_private_copy(log, keep=True), beside)
    return real(database, *args, **keywords)


class _Replacement:
    """Wraps a built-in function. Like it, and unlike a Python function, it does not become a method in a class."""

    def __init__(self, module: Any, name: str, around: Callable[..., Any]) -> None:
        self._real, self._around = getattr(module, name), around
        self.__name__ = self.__qualname__ = name
        self.__module__, self.__doc__, self.__wrapped__ = module.__name__, self._real.__doc__, self._real
        setattr(module, name, self)
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if self._real in supported:
                supported.add(self)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self._around(self._real, *args, **keywords) if _scratch else self._real(*args, **keywords)

    def __reduce__(self) -> str:
        return self.__name__


class _PrivateWhereReadOnly(mmap.mmap):
    """A memory map whose changes stay in this process, if its file was too large to copy."""

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        try:
            return super().__new__(cls, *args, **keywords)
        except PermissionError:
            descriptor, length = args[:2]
            return super().__new__(cls, descriptor, length, access=mmap.ACCESS_COPY, offset=keywords.get("offset", 0))


def _replace_shared_memory() -> None:
    """The C library keeps semaphores and shared memory in /dev/shm, which Landlock cannot open to new files alone."""
    import _multiprocessing
    import _posixshmem

    class Semaphore(_multiprocessing.SemLock):
        handle = property(lambda self: self._path)  # what `multiprocessing` sends to a process that it spawns

        def __new__(cls, kind: int, value: int, most: int, name: str, unlink: bool) -> Any:
            with io.FileIO(_new_place("semaphore"), "w") as file:
                file.truncate(64)
            self = cls._rebuild(file.name, kind, most, None)
            ctypes.CDLL(None).sem_init(ctypes.byref(self._memory), 1, value)
            return self

        @classmethod
        def _rebuild(cls, path: Any, kind: int, most: int, name: None) -> Any:
            with io.FileIO(path, "r+") as file:
                memory = ctypes.c_char.from_buffer(mmap.mmap(file.fileno(), 0))
            self = super()._rebuild(ctypes.addressof(memory), kind, most, None)
            self._path, self._memory = path, memory
            return self

    _multiprocessing.SemLock = Semaphore
    _posixshmem.shm_open = lambda path, flags, mode=0o777: os.open(f"/dev/shm/{path}", flags, mode)
    _posixshmem.shm_unlink = lambda path: os.unlink(f"/dev/shm/{path}")


def install() -> None:
    """Replaces the functions, before any library takes them. They behave as before until `begin` is called."""
    read_link = functools.partial(_read, follow=False)
    replacements: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(("stat", "access", "chdir", "statvfs", "listxattr", "getxattr"), _read),
        **dict.fromkeys(("lstat", "readlink"), read_link),
        **dict.fromkeys(("chmod", "chown", "utime", "setxattr"), _set_metadata),
        **dict.fromkeys(("remove", "unlink", "rmdir"), _delete),
        **dict.fromkeys(("rename", "replace"), _rename),
        **{"open": _open_descriptor, "truncate": _truncate, "listdir": _list, "scandir": _scan},
        **{"mkdir": _make_folder, "symlink": _symlink, "link": _link},
    }
    for name in replacements.keys() & vars(os).keys():
        _Replacement(os, name, replacements[name])
    builtins.open = _Replacement(io, "open", _open)
    for compressor in {"bz2", "lzma"} & sys.modules.keys():  # these have taken the real one already
        vars(sys.modules[compressor])["_builtin_open"] = builtins.open
    mmap.mmap = _PrivateWhereReadOnly  # type: ignore[misc]
    with contextlib.suppress(ImportError):  # Python may be built without it
        import _sqlite3

        _Replacement(_sqlite3, "connect", _connect)


def begin(scratch: str, shared_memory: bool) -> None:
    """Starts to redirect into `scratch`, here and in the Python processes that this one starts."""
    os.mkdir(site := f"{scratch}/site")
    os.symlink(__file__, f"{site}/sitecustomize.py")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (site, os.environ.get("PYTHONPATH"))))
    os.environ[_VARIABLE] = f"{shared_memory:d}{scratch}"
    _join()


def _join() -> None:
    global _scratch
    _scratch = os.environ[_VARIABLE][1:]
    if os.environ[_VARIABLE][0] == "1":
        _replace_shared_memory()


if __name__ == "sitecustomize" and _VARIABLE in os.environ:
    install()
    _join()
    sys.path.remove(os.path.dirname(__file__))
    _this = sys.modules.pop(__name__)
    try:
        import sitecustomize  # noqa: F401  (the environment's own)
    except ImportError:
        sys.modules[__name__] = _this
