"""Changes a module as soon as the script has imported it, before the script can take any name from it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class _Finder:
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
            spec.loader = _Loader(spec.loader, changes)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, changes: list[Callable[[ModuleType], None]]) -> None:
        self._loader, self._changes = loader, changes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        while self._changes:
            self._changes.pop()(module)


_FINDER = _Finder()


def after_import(name: str, change: Callable[[ModuleType], None]) -> None:
    """Calls `change` with the module `name` once it is imported, or now if it already is."""
    if name in sys.modules:
        change(sys.modules[name])
        return
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _FINDER.waiting.setdefault(name, []).append(change)
