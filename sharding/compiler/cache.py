"""Compiled ledgers on disk. Whatever goes wrong with the cache, the result is a miss."""

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import platformdirs

from meshlens import roofline, sharding
from meshlens.roofline import ledger
from meshlens.roofline.io import write_atomically
from meshlens.roofline.ledger import Ledger

LIMIT_BYTES = 500_000_000  # room for some thousands of layouts

# The only classes that an entry can name.
_CLASSES = {name: value for name, value in vars(ledger).items() if is_dataclass(value)}


@cache
def fingerprint() -> str:
    """Returns a digest of our own code, and of the versions of the libraries that trace and compile."""
    digest = hashlib.sha256(str([metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax")]).encode())
    for package in (roofline, sharding):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def key_of(*parts: Any) -> str:
    """Returns a key that changes with any of `parts`, and with the code that compiles them."""
    return _digest([fingerprint(), *parts])


@dataclass(frozen=True)
class Cache:
    """A folder of ledgers, which many processes can share. Past `limit_bytes`, those unused for longest are dropped."""

    folder: Path
    limit_bytes: int = LIMIT_BYTES

    @classmethod
    def default(cls) -> "Cache":
        """Returns the cache in `$MESHLENS_CACHE`, or else in the user's cache folder."""
        return cls(Path(os.environ.get("MESHLENS_CACHE") or platformdirs.user_cache_dir("meshlens")).expanduser())

    def get(self, key: str) -> Ledger | None:
        """Returns the ledger that is kept under `key`, or None if there is none or it is damaged."""
        path = self._path(key)
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            entry = json.loads(path.read_text(encoding="utf-8"))
            if entry["digest"] == _digest([key, entry["ledger"]]):
                with contextlib.suppress(OSError):  # a read-only cache still serves
                    os.utime(path)
                return _decode(entry["ledger"])
        return None

    def put(self, key: str, ledger: Ledger) -> None:
        """Keeps `ledger` under `key`, if the folder can be written."""
        encoded = _encode(ledger)
        with contextlib.suppress(OSError, ValueError):
            self._path(key).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path(key), _json({"digest": _digest([key, encoded]), "ledger": encoded}))
            self._drop_oldest()

    def _path(self, key: str) -> Path:
        return self.folder / "ledgers" / f"{key}.json"

    def _drop_oldest(self) -> None:
        entries = {path: path.stat() for path in self.folder.glob("ledgers/*.json")}
        kept_bytes = 0
        for path in sorted(entries, key=lambda path: entries[path].st_mtime_ns, reverse=True):
            kept_bytes += entries[path].st_size
            if kept_bytes > self.limit_bytes:
                path.unlink(missing_ok=True)


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=_plain)


def _plain(value: Any) -> Any:
    """Stands for a value that JSON cannot hold."""
    if is_dataclass(value):
        return _encode(value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return value.item()  # a NumPy scalar


def _digest(value: Any) -> str:
    return hashlib.sha256(_json(value).encode()).hexdigest()[:40]


def _encode(value: Any) -> Any:
    if is_dataclass(value):
        return {type(value).__name__: {field.name: _encode(getattr(value, field.name)) for field in fields(value)}}
    if isinstance(value, dict):
        return {"dict": _encode(tuple(value.items()))}
    return [_encode(item) for item in value] if isinstance(value, tuple) else value


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        ((name, content),) = value.items()
        if name == "dict":
            return dict(_decode(content))
        build: Any = _CLASSES[name]
        return build(**{field: _decode(item) for field, item in content.items()})
    return tuple(map(_decode, value)) if isinstance(value, list) else value
