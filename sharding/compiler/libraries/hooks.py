"""Puts the stand-ins in place: for one trace in the user's own process, or for the whole of a script's."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from . import cudnn, tokamax

Patch = tuple[Any, str, Any]  # an object, the name of its attribute, and the stand-in for that

_ENGINE = "transformer_engine"
_CUDA_VERSIONS = SimpleNamespace(cuda_runtime_get_version=lambda: 13000)
# What to patch once a module has been imported.
PATCHES: dict[str, Callable[[Any], list[Patch]]] = {
    "jax._src.cudnn.fused_attention_stablehlo": cudnn.patches,
    "jax.experimental.pallas.ops.gpu.attention_mgpu": lambda module: [(module, "cuda_versions", _CUDA_VERSIONS)],
    "tokamax._src.ops.op": tokamax.patches,
}


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """Patches the libraries that are imported, for the length of a `with` block."""
    with contextlib.ExitStack() as undo:
        for name in PATCHES.keys() & sys.modules.keys():
            for owner, attribute, stand_in in PATCHES[name](sys.modules[name]):
                undo.callback(setattr, owner, attribute, getattr(owner, attribute))
                setattr(owner, attribute, stand_in)
        yield


def install(platform: str, after_import: Callable[[str, Callable[[ModuleType], None]], None]) -> None:
    """Patches each library as the script imports it. If `platform` is `gpu`, Transformer Engine can be imported."""

    def patch(module: ModuleType) -> None:
        for owner, attribute, stand_in in PATCHES[module.__name__](module):
            setattr(owner, attribute, stand_in)

    for name in PATCHES:
        after_import(name, patch)
    if platform == "gpu":
        sys.meta_path.insert(0, _EngineImporter())


class _EngineImporter:
    """Serves Transformer Engine's modules from our stand-in, whether or not the real one is installed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != _ENGINE:
            return None
        if name != _ENGINE and name.removeprefix(_ENGINE) not in self._modules():
            raise ModuleNotFoundError(_lacking(name), name=name)
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        own = module.__name__.removeprefix(_ENGINE)

        def submodule(name: str) -> ModuleType:
            if f"{own}.{name}" not in self._modules():
                raise AttributeError(_lacking(f"{module.__name__}.{name}"))
            return importlib.import_module(f"{module.__name__}.{name}")

        vars(module).update(self._modules()[own], __getattr__=submodule, __file__="the stand-in of meshlens")

    def _modules(self) -> dict[str, dict[str, Any]]:
        from .transformer_engine import MODULES  # it imports Flax, as the library does

        return MODULES


def _lacking(name: str) -> str:
    return f"meshlens stands in for Transformer Engine's attention, dense and grouped layers, but not for {name}."
