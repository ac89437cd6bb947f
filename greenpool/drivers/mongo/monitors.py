"""PyMongo's monitors, whose "threads" are greenlets in a patched process."""

import contextlib
from typing import Any

from pymongo.synchronous.monitor import Monitor


def monitors_of(topology: Any) -> list[Any]:
    monitors = [server._monitor for server in list(topology._servers.values())]
    monitors = [monitor for monitor in monitors if isinstance(monitor, Monitor)]
    return [*monitors, *(monitor._rtt_monitor for monitor in monitors), *filter(None, [topology._srv_monitor])]


def is_running(monitor: Any) -> bool:
    with contextlib.suppress(ReferenceError):
        return bool(monitor._executor._thread and monitor._executor._thread.is_alive())
    return False


def skip_at_exit(monitor: Any) -> None:
    """PyMongo joins each monitor at exit, which stalls or raises if its hub is another thread's."""
    monitor._executor.join = lambda timeout=None: None


def let_end_quietly(monitor: Any) -> None:
    """After a fork or late patching, `threading` no longer finds it in its list, and would print a KeyError."""
    if monitor._executor._thread is not None:
        with contextlib.suppress(ReferenceError):
            monitor._executor._thread._delete = lambda: None
