"""Refuses the orders of importing and patching under which PyMongo would hang or recurse."""

import socket
import ssl
from collections.abc import Mapping
from typing import Any

from pymongo import ssl_context

from greenpool.errors import PatchError

CURE = "Patch before anything imports pymongo or names greenpool.MongoClient"


def check_tls(keywords: Mapping[str, Any], is_srv: bool) -> None:
    wanted = keywords.get("tls", is_srv or any(option.startswith("tls") for option in keywords))
    if wanted not in (False, "false") and ssl_context.SSLContext is not ssl.SSLContext:  # type: ignore[attr-defined]
        raise PatchError(
            f"PyMongo was imported before the process was patched, so its TLS would block or recurse. {CURE}: "
            "with gunicorn --preload, call gevent.monkey.patch_all() at the top of the configuration file."
        )


def check_sockets(runtime_name: str) -> None:
    if runtime_name != "threads" and socket.socket.__module__ == "socket":
        raise PatchError(
            f"the runtime is {runtime_name}, but sockets are not patched, so PyMongo would block the hub. "
            "Call gevent.monkey.patch_all() or eventlet.monkey_patch() first."
        )
