"""Refuses a runtime whose hub a driver would block."""

import select
import socket

from greenpool.errors import PatchError


def require_patched(runtime_name: str, library: str, selects: bool = False) -> None:
    """`selects` says that `library` waits through `select`, not only through its sockets."""
    if runtime_name == "threads":
        return
    for waiting in (socket.socket, select.select) if selects else (socket.socket,):
        if waiting.__module__ in ("socket", "select"):
            raise PatchError(
                f"the runtime is {runtime_name}, but {waiting.__module__} is not patched, so {library} would block "
                "the hub. Call gevent.monkey.patch_all() or eventlet.monkey_patch() first."
            )
