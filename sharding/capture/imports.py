"""Imports in the script's process: hooks that change a module as it loads, and two ways of not importing twice."""

import contextlib
import hashlib
import importlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

Settings = dict[str, str | None]  # environment variables. None is for one that is not set


class _HookFinder:
    """Lets the other finders find a module that is waited for, and adds a step to its loading."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (changes := self.waiting.pop(name, None)):
            return None
        try:
            spec = find_spec(name)
        finally:
            self.waiting[name] = changes  # libraries also look for modules that they do not go on to import
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_change(module: ModuleType) -> None:
                load(module)
                self.run_hooks(name)

            spec.loader = _Loader(spec.loader, load_and_change)  # type: ignore[assignment]
        return spec

    def run_hooks(self, name: str) -> None:
        while changes := self.waiting.get(name):
            changes.pop()(sys.modules[name])


class _Loader:
    """Another loader, but for what it does to execute the module."""

    def __init__(self, loader: Any, execute: Callable[[ModuleType], object]) -> None:
        self._loader, self.exec_module = loader, execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


_HOOKS = _HookFinder()


def after_import(name: str, change: Callable[[ModuleType], None]) -> None:
    """Calls `change` with the module `name` once it is imported, or now if it already is."""
    if name in sys.modules:
        change(sys.modules[name])
        return
    if _HOOKS not in sys.meta_path:
        sys.meta_path.insert(0, _HOOKS)
    _HOOKS.waiting.setdefault(name, []).append(change)


def installed_version(package: str) -> str:
    """Returns the version in a package's `version.py` without importing the package, or "" if it is not installed."""
    if not (spec := find_spec(package)) or not spec.origin:
        return ""
    names = {"__file__": os.path.join(os.path.dirname(spec.origin), "version.py")}
    with open(names["__file__"]) as file:
        exec(file.read(), names)
    return names["__version__"]


# Importing ahead. The server imports JAX once and hides it. Each run gets it when the script asks for it, provided that
# an import of its own would have found the same files and read the same environment variables.


class _Library(NamedTuple):
    """A package that was imported ahead, and the environment variables that its import read and wrote."""

    modules: dict[str, ModuleType]
    read: Settings
    written: Settings


_AHEAD: dict[str, _Library] = {}  # in the order of their imports


def import_ahead(names: list[str], settings: Settings, ours: str) -> None:
    """Imports the modules `names`, JAX first, under `settings`. Then takes their packages out of `sys.modules`.

    The module `ours` is imported with JAX. A library that fails is left for the script to fail on.
    """
    original = dict(os.environ)
    _set_environment(settings)
    for package, modules in itertools.groupby(names, lambda name: name.partition(".")[0]):
        before = dict(os.environ)
        with _noting_reads() as read, contextlib.suppress(Exception):
            for name in (*modules, ours):
                importlib.import_module(name)
        _AHEAD[package] = _Library({}, {name: before.get(name) for name in read}, _changes(before, os.environ))
    _set_environment(_changes(os.environ, original))
    for name in list(sys.modules):
        if (package := name.partition(".")[0]) in _AHEAD:
            _AHEAD[package].modules[name] = sys.modules.pop(name)


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> Settings:
    return {name: new.get(name) for name in {*old, *new} if old.get(name) != new.get(name)}


def _set_environment(settings: Settings) -> None:
    for name, value in settings.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def _noting_reads() -> Iterator[set[str]]:
    mapping: Any = type(os.environ)
    get, read = mapping.__getitem__, set()

    def noted(self: Any, name: str) -> str:
        read.add(os.fsdecode(name))
        return get(self, name)

    mapping.__getitem__ = noted
    try:
        yield read
    finally:
        mapping.__getitem__ = get


class _AheadFinder:
    def __init__(self, start_again: Callable[[Settings | None], NoReturn]) -> None:
        self._start_again, self._original = start_again, dict(os.environ)
        self._read = {variable for library in _AHEAD.values() for variable in library.read}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _AHEAD or name not in _AHEAD[name].modules or not (spec := PathFinder.find_spec(name)):
            return None
        spec.loader = _Loader(spec.loader, lambda _: self._reveal(name))  # type: ignore[assignment]
        return spec

    def _reveal(self, wanted: str) -> None:
        """Puts a library into `sys.modules`, after those that were imported before it, since it may hold them."""
        for name in list(_AHEAD)[: list(_AHEAD).index(wanted) + 1]:
            modules, read, written = _AHEAD[name]
            spec = PathFinder.find_spec(name)
            if name in modules and (not spec or spec.origin != modules[name].__file__):
                self._start_again(None)
            if any(os.environ.get(variable) != value for variable, value in read.items()):
                changes = _changes(self._original, os.environ)
                self._start_again({variable: changes[variable] for variable in changes.keys() & self._read})
            _set_environment(written)
            del _AHEAD[name]
            sys.modules.update(modules)
            for module in [module for module in _HOOKS.waiting if module in modules]:
                _HOOKS.run_hooks(module)


def reveal_on_import(start_again: Callable[[Settings | None], NoReturn]) -> None:
    """Hands the script what was imported ahead. If that does not suit it, calls `start_again` with what would.

    Those settings are None if the script needs other files.
    """
    if _AHEAD:
        sys.meta_path.insert(0, _AheadFinder(start_again))


# Bytecode. Installers such as uv leave it to the first import to compile a package, and the private view would throw
# that work away each time. So new bytecode goes back to meshlens, which keeps it in its own cache.

new_bytecode: dict[str, bytes] = {}  # by its name in the cache


def keep_bytecode(cache: str) -> None:
    """Has Python read bytecode from the folder `cache` too, and collect what it would write."""
    loader: Any = SourceFileLoader
    read, start = loader.get_data, time.time()

    def name_of(path: str) -> str:
        return hashlib.sha256(os.fsencode(path)).hexdigest()

    def get_data(self: Any, path: str) -> bytes:
        if path.endswith(".pyc"):
            with contextlib.suppress(OSError):
                return read(self, os.path.join(cache, name_of(path)))
        return read(self, path)

    def set_data(self: Any, path: str, data: bytes, **_: Any) -> None:
        if os.stat(self.path).st_ctime < start:  # or the script has written this source itself
            new_bytecode[name_of(path)] = bytes(data)

    loader.get_data, loader.set_data = get_data, set_data
