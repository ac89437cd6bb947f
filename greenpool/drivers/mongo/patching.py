"""Mends or refuses the orders of importing and patching under which PyMongo would hang or recurse."""

import _thread
import select
import ssl
import time
from collections.abc import Mapping

from pymongo import socket_checker, ssl_context

from greenpool.drivers.patching import require_patched
from greenpool.errors import PatchError

CURE = "Patch before anything imports pymongo or names greenpool.MongoClient"
PATCH_ALL = "Call gevent.monkey.patch_all() or eventlet.monkey_patch() first, with no arguments."


def check_tls(keywords: Mapping[str, object], is_srv: bool) -> None:
    wanted = keywords.get("tls", is_srv or any(option.startswith("tls") for option in keywords))
    if wanted not in (False, "false") and ssl_context.SSLContext is not ssl.SSLContext:  # type: ignore[attr-defined]
        raise PatchError(
            f"PyMongo was imported before the process was patched, so its TLS would block or recurse. {CURE}: "
            "with gunicorn --preload, call gevent.monkey.patch_all() at the top of the configuration file."
        )


def has_green_threads() -> bool:
    return _thread.get_ident.__module__ != "_thread"


def check_sockets(runtime_name: str) -> None:
    require_patched(runtime_name, "PyMongo")
    green_threads = has_green_threads()
    if runtime_name == "eventlet" and not green_threads:
        raise PatchError(
            "eventlet has patched sockets but not threads, so PyMongo's monitors would hang or crash the process "
            f"at exit. {PATCH_ALL}"
        )
    if runtime_name == "threads" and green_threads:
        raise PatchError(
            "threads are patched, but the runtime is threads, because sockets are not patched or configure() "
            f"chose it. PyMongo's monitors would never run. {PATCH_ALL}"
        )
    if green_threads and time.sleep.__module__ == "time":
        raise PatchError(
            f"threads are patched, but time.sleep is not, so PyMongo's monitors would block the hub. {PATCH_ALL}"
        )
    # PyMongo looks for poll once, when it is imported. eventlet may have removed it since.
    socket_checker._HAVE_POLL = hasattr(select, "poll")  # noqa: SLF001
