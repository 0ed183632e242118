"""Keeps experiment trackers off, and keeps libraries from waiting or failing where there is no network."""

import functools
import io
import sys
import urllib.parse
from typing import Any

from ..imports import after_import
from .saves import wrap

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


def environment(network: bool) -> dict[str, str]:
    """Returns the environment variables that a script gets, over the user's own."""
    return _TRACKERS_OFF if network else _TRACKERS_OFF | _OFFLINE


def install(network: bool) -> None:
    """Overrules a script that turns a tracker on by an argument. With no network, its HTTP reports are dropped."""
    wrappers = [("wandb", "init", _start_wandb), ("mlflow", "set_tracking_uri", lambda real, uri: None)]
    if not network:
        wrappers += [
            ("urllib.request", "AbstractHTTPHandler.do_open", _send_with_urllib),
            ("requests.adapters", "HTTPAdapter.send", _send_with_requests),
            ("httpx", "HTTPTransport.handle_request", _send_with_httpx),
        ]
    for module, function, around in wrappers:
        after_import(module, functools.partial(wrap, function, around))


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
