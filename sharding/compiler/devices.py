"""Devices that do not exist. JAX builds meshes and shardings on them and lowers for them, in any number."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import backend

from . import private
from .workers import DRIVER_NOTICE


class Memory(str):
    """One of a device's memories. JAX both asks for its kind and compares it with one."""

    kind = property(str)


@dataclass(frozen=True, eq=False)
class Device:
    """Has what `pmap` and lowering read from a `jax.Device`."""

    id: int

    platform, device_kind, process_index = "gpu", "NVIDIA H100", 0

    __class__ = property(lambda self: jax.Device)  # type: ignore[assignment]  # so that `isinstance` takes it for one

    @property
    def client(self) -> Any:
        """The backend that JAX asks for what lowering needs."""
        return backend.get_backend("cpu")

    def default_memory(self) -> Memory:
        """Returns the device's own memory."""
        return Memory("device")

    def addressable_memories(self) -> list[Memory]:
        """Returns the memories that an array can be put in."""
        return [Memory("device"), Memory("pinned_host"), Memory("unpinned_host")]


def start_quietly() -> None:
    """Starts JAX if nothing has, without its notices that the cuda compiler's plugin found no driver."""
    if not private.started():
        with _without_plugin_error(), _without_driver_notices():
            backend.backends()


@contextlib.contextmanager
def _without_plugin_error() -> Iterator[None]:
    def other(record: logging.LogRecord) -> bool:
        return "plugin configuration error" not in str(record.msg)

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(other)
    try:
        yield
    finally:
        logger.removeFilter(other)


@contextlib.contextmanager
def _without_driver_notices() -> Iterator[None]:
    """The plugin writes these from C++, past any setting of its logging. All else is passed on."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if not DRIVER_NOTICE.search(line.decode(errors="replace")))
