"""Changes the libraries that save checkpoints or report losses, so that a confined script goes on to its step.

Saves must not make the gigabytes of made-up weights, in memory or on disk. On the host, a made-up array is one element
that is broadcast, so it takes no memory until a library serializes it. Trackers stay off, and nothing waits for a
network that is not there.
"""

import contextlib
import copyreg
import functools
import io
import os
import sys
import types
import urllib.parse
from collections.abc import Callable
from typing import Any

from ..imports import after_import
from . import redirect

SMALL_BYTES = 4096  # a made-up array up to this size is always written
BUDGET_BYTES = 100_000_000  # larger ones are written until they add up to this, so that a script can read them back

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_TRACKING_URI": "",  # a local store
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
}
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "TRANSFORMERS_OFFLINE": "1",
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_REPORTS = ("POST", "PUT", "PATCH")
_EMPTY_REPLY = b"{}"

_written_bytes = 0


def environment(network: bool) -> dict[str, str]:
    """Returns the environment variables that a script gets, over the user's own."""
    return _TRACKERS_OFF if network else _TRACKERS_OFF | _OFFLINE


def install(network: bool) -> None:
    """Changes each library once the script imports it. With no network, the script's HTTP reports are dropped."""
    for module, function, around in (*_SAVERS, *_TRACKERS, *(() if network else _HTTP_CLIENTS)):
        after_import(module, functools.partial(_wrap, function, around))
    after_import("numpy", lambda numpy: copyreg.pickle(numpy.ndarray, _reduce))


def _wrap(function: str, around: Callable[..., Any], module: types.ModuleType) -> None:
    """Replaces a module's function or `Class.method` by `around`, which gets the original and then its arguments."""
    *classes, name = function.split(".")
    with contextlib.suppress(AttributeError):  # another version of the library, which the kernel still confines
        owner = functools.reduce(getattr, classes, module)
        real = getattr(owner, name)
        setattr(owner, name, functools.wraps(real)(lambda *args, **keywords: around(real, *args, **keywords)))


def _is_made_up(array: Any) -> bool:
    import numpy as np

    return type(array) is np.ndarray and array.nbytes > SMALL_BYTES and not any(array.strides)


def _is_left_out(array: Any) -> bool:
    """Whether this is a made-up array that the budget has no room for. If it has, the array is counted."""
    global _written_bytes
    if not _is_made_up(array):
        return False
    if _written_bytes + array.nbytes > BUDGET_BYTES:
        return True
    _written_bytes += array.nbytes
    return False


def _lightened(leaf: Any) -> Any:
    """Returns what to serialize in place of a leaf: an empty array, if it is left out."""
    import numpy as np

    if not hasattr(leaf, "addressable_shards") and not isinstance(leaf, np.ndarray):
        return leaf
    array = np.asarray(leaf)
    return np.empty(0, array.dtype) if _is_left_out(array) else np.array(array, order="C", copy=None)


def _reduce(array: Any) -> Any:
    import numpy as np

    if _is_made_up(array):
        return np.broadcast_to, (np.array(array.flat[0], array.dtype), array.shape)
    return array.__reduce__()


def _write_npy(real: Any, file: Any, array: Any, *args: Any, **keywords: Any) -> None:
    """A plain file gets a hole of the array's size, which takes no room and reads as zeros."""
    import numpy as np

    if not _is_left_out(array):
        real(file, array, *args, **keywords)
    elif isinstance(file, io.BufferedWriter | io.BufferedRandom) and file.seekable():
        np.lib.format.write_array_header_2_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.truncate(file.seek(array.nbytes, os.SEEK_CUR))
    else:
        real(file, np.empty(0, array.dtype), *args, **keywords)


def _write_tree(real: Any, tree: Any, *args: Any, **keywords: Any) -> Any:
    import jax

    return real(jax.tree.map(_lightened, tree), *args, **keywords)


def _write_tensors(real: Any, tensor_dict: dict[str, Any], *args: Any, **keywords: Any) -> Any:
    return real({name: _lightened(tensor) for name, tensor in tensor_dict.items()}, *args, **keywords)


def _write_natively(real: Any, content: Any, *args: Any, **keywords: Any) -> Any:
    """For a function whose second argument may be a path, which native code opens."""
    if args and isinstance(args[0], str | os.PathLike):
        args = redirect.writable(args[0], keep=False), *args[1:]
    return real(content, *args, **keywords)


def _open_hdf5(real: Any, file: Any, name: Any, mode: str = "r", *args: Any, **keywords: Any) -> None:
    if isinstance(name, str | os.PathLike):
        name = redirect.writable(name, keep=mode == "a") if mode in ("w", "a") else redirect.current(name)
    real(file, name, mode, *args, **keywords)


def _write_hdf5(
    real: Any, parent: Any, shape: Any = None, dtype: Any = None, data: Any = None, *args: Any, **keywords: Any
) -> Any:
    import numpy as np

    if hasattr(data, "shape") and _is_left_out(np.asarray(data)):  # HDF5 gives room only to what is written
        shape, dtype, data = shape or data.shape, dtype or data.dtype, None
    return real(parent, shape, dtype, data, *args, **keywords)


def _open_tensorstore(real: Any, spec: Any, *args: Any, **keywords: Any) -> Any:
    """Points a store on disk at its redirected folder. Levanter tokenizes its data into one before it trains."""
    plain = spec if isinstance(spec, dict) else spec.to_json() if hasattr(spec, "to_json") else {}
    place = plain.get("kvstore")
    if isinstance(place, dict) and place.get("driver") == "file":
        if keywords.get("create") or plain.get("create"):
            os.makedirs(place["path"], exist_ok=True)
        if (path := redirect.current(place["path"])) != place["path"]:
            spec = plain | {"kvstore": place | {"path": f"{path}/"}}
    return real(spec, *args, **keywords)


def _write_tensorstore(real: Any, store: Any, source: Any, *args: Any, **keywords: Any) -> Any:
    import numpy as np

    if hasattr(source, "addressable_shards"):
        source = np.asarray(source)
    if _is_left_out(source):
        store, source = store[store.origin[0] : store.origin[0]], source.flat[0]
    return real(store, source, *args, **keywords)


def _skip_orbax(real: Any, checkpointer: Any, directory: Any, *args: Any, **keywords: Any) -> None:
    if "://" not in str(directory):
        os.makedirs(directory, exist_ok=True)  # a `CheckpointManager` lists its steps by their folders


def _skip_orbax_v1(real: Any, path: Any, *args: Any, **keywords: Any) -> Any:
    _skip_orbax(real, None, path)
    return types.SimpleNamespace(result=lambda timeout=None: None, on_complete=lambda callback: callback(None))


def _skip(real: Any, *args: Any, **keywords: Any) -> None:
    pass


def _start_wandb(real: Any, *args: Any, **keywords: Any) -> Any:
    return real(*args, **keywords | {"mode": "disabled"})


def _drop(method: str, url: Any, error: Exception) -> None:
    """Lets a request that only reports something pass for sent. One that fetches something fails."""
    if method.upper() not in _REPORTS:
        raise error
    _say_once(f"meshlens dropped a {method} to {urllib.parse.urlsplit(str(url)).hostname}: the network is off.")


@functools.cache
def _say_once(line: str) -> None:
    print(line, file=sys.stderr)


def _send_with_urllib(real: Any, handler: Any, connection: Any, request: Any, **keywords: Any) -> Any:
    import email.message
    import urllib.error
    import urllib.response

    try:
        return real(handler, connection, request, **keywords)
    except urllib.error.URLError as error:
        _drop(request.get_method(), request.full_url, error)
    reply: Any = urllib.response.addinfourl(io.BytesIO(_EMPTY_REPLY), email.message.Message(), request.full_url, 200)
    reply.msg = reply.reason = "OK"
    return reply


def _send_with_requests(real: Any, adapter: Any, request: Any, *args: Any, **keywords: Any) -> Any:
    requests = sys.modules["requests"]
    try:
        return real(adapter, request, *args, **keywords)
    except requests.ConnectionError as error:
        _drop(request.method, request.url, error)
    reply = requests.Response()
    reply.status_code, reply.raw, reply.url, reply.request = 200, io.BytesIO(_EMPTY_REPLY), request.url, request
    return reply


def _send_with_httpx(real: Any, transport: Any, request: Any) -> Any:
    httpx = sys.modules["httpx"]
    try:
        return real(transport, request)
    except httpx.ConnectError as error:
        _drop(request.method, request.url, error)
    return httpx.Response(200, content=_EMPTY_REPLY)


_ORBAX = "orbax.checkpoint._src.checkpointers"
_Table = tuple[tuple[str, str, Callable[..., Any]], ...]  # a module, its function, and what is called in its place
_SAVERS: _Table = (
    ("numpy.lib.format", "write_array", _write_npy),
    ("flax.serialization", "msgpack_serialize", _write_tree),
    ("safetensors.numpy", "save", _write_tensors),
    ("safetensors.numpy", "save_file", _write_tensors),
    ("safetensors", "serialize_file", _write_natively),
    ("torch", "save", _write_natively),
    ("h5py", "File.__init__", _open_hdf5),
    ("h5py._hl.dataset", "make_new_dset", _write_hdf5),
    (f"{_ORBAX}.checkpointer", "Checkpointer.save", _skip_orbax),
    (f"{_ORBAX}.async_checkpointer", "AsyncCheckpointer.save", _skip_orbax),
    ("orbax.checkpoint.experimental.v1._src.saving.execution", "save_checkpointables_impl", _skip_orbax_v1),
    ("jax.experimental.array_serialization.serialization", "GlobalAsyncCheckpointManager.serialize", _skip),
    ("levanter.tensorstore_serialization", "tree_serialize_leaves_tensorstore", _skip),
    ("tensorstore", "open", _open_tensorstore),
    ("tensorstore", "TensorStore.write", _write_tensorstore),
)
# A script may turn a tracker on by an argument, which overrules the environment.
_TRACKERS: _Table = ("wandb", "init", _start_wandb), ("mlflow", "set_tracking_uri", _skip)
_HTTP_CLIENTS: _Table = (
    ("urllib.request", "AbstractHTTPHandler.do_open", _send_with_urllib),
    ("requests.adapters", "HTTPAdapter.send", _send_with_requests),
    ("httpx", "HTTPTransport.handle_request", _send_with_httpx),
)
