"""PyMongo's monitors, whose "threads" are greenlets in a patched process."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from socket import socket
from ssl import SSLContext
from typing import NamedTuple

from bson import ObjectId
from greenlet import getcurrent, greenlet
from pymongo.periodic_executor import PeriodicExecutor
from pymongo.pool_options import PoolOptions
from pymongo.synchronous.monitor import Monitor, MonitorBase
from pymongo.synchronous.pool import Connection, Pool
from pymongo.synchronous.topology import Topology

from greenpool.drivers.mongo import patching, seam
from greenpool.runtime import HubContext, monotonic, records, sever, sever_worker, thread


class OpenClient(NamedTuple):
    thread: int
    key: str


class OpenClients(dict[int, OpenClient]):
    """By id, each `MongoClient(...)` that is neither closed nor collected. PyMongo's would have monitors running."""


def has_open_client(key: str) -> bool:
    return any(client.key == key for client in list(records(OpenClients).values()))


class MonitorPool(Pool):
    """PyMongo's own pool, for a monitor, with a record of what a forked child must cut off."""

    def __init__(
        self, hub: HubContext, address: seam.Address, options: PoolOptions, client_id: ObjectId | None
    ) -> None:
        super().__init__(address, options, is_sdam=True, client_id=client_id)
        self._hub = hub
        self._opened: weakref.WeakValueDictionary[int, Connection] = weakref.WeakValueDictionary()
        self._connecting: greenlet | None = None

    def connect(self, handler: object = None) -> Connection:
        try:
            self._connecting = getcurrent()
            connection = super().connect()
            self._opened[connection.id] = connection
        finally:
            self._connecting = None
        if _can_be_joined(self._hub):
            vars(connection.conn)["recv_into"] = partial(_receive, connection.conn.get_conn)
        return connection

    def use_tls_context(self, context: SSLContext | None) -> None:
        seam.replace(self.opts, ssl_context=context)
        forget_tls_session(self)

    def cut_off(self) -> None:
        sever([connection.conn for connection in list(self._opened.values())])
        if self._connecting is not None:
            sever_worker(self._connecting)


def forget_tls_session(pool: object) -> None:
    """A session can only be resumed with the context that made it."""
    if getattr(pool, "_ssl_session_cache", None):
        vars(pool)["_ssl_session_cache"] = [None]


def server_monitors(topology: Topology) -> list[Monitor]:
    monitors = [server._monitor for server in list(topology._servers.values())]
    return [monitor for monitor in monitors if isinstance(monitor, Monitor)]


def monitors_of(topology: Topology) -> list[MonitorBase]:
    monitors = server_monitors(topology)
    return [*monitors, *(monitor._rtt_monitor for monitor in monitors), *filter(None, [topology._srv_monitor])]


def is_running(monitor: MonitorBase) -> bool:
    with contextlib.suppress(ReferenceError):
        return bool(monitor._executor._thread and monitor._executor._thread.is_alive())
    return False


def let_end_quietly(monitor: MonitorBase) -> None:
    """After a fork or late patching, `threading` no longer finds it in its list, and would print a KeyError."""
    if monitor._executor._thread is not None:
        with contextlib.suppress(ReferenceError):
            monitor._executor._thread._delete = lambda: None  # type: ignore[attr-defined]


def make_monitor(hub: HubContext, make: Callable[..., Monitor], **arguments: object) -> Monitor:
    monitor = make(**arguments)
    adapt(hub, monitor)
    return monitor


def adapt(hub: HubContext, owner: object) -> None:
    """Fit the periodic work of a topology or a monitor, and of the monitors that it holds, to the hub."""
    for part in list(vars(owner).values()):
        if type(part) is PeriodicExecutor:
            if patching.has_green_threads() and isinstance(owner, MonitorBase):
                # PyMongo joins each monitor at exit, which stalls or raises for a greenlet of another thread.
                vars(part)["join"] = lambda timeout=None: None
            if _can_be_joined(hub):
                part._target = partial(_work_and_rest, part._target, weakref.proxy(part))
        elif issubclass(type(part), MonitorBase):
            adapt(hub, part)


# gevent's `hub.join()` returns when only unreferenced waits are left. Monitors outlive their clients here, so
# they wait in that way while no client of their thread is open.


def _can_be_joined(hub: HubContext) -> bool:
    return hub.runtime_name == "gevent" and patching.has_green_threads()


def _keeps_hub_running() -> bool:
    here = thread.get_ident()
    return any(client.thread == here for client in list(records(OpenClients).values()))


def _work_and_rest(work: Callable[[], object], executor: PeriodicExecutor) -> bool:
    import gevent

    if not work():
        return False
    due = monotonic() + executor._interval
    while not (executor._skip_sleep or executor._stopped) and monotonic() < due:
        gevent.sleep(executor._min_interval, ref=_keeps_hub_running())
        if executor._event:
            break
    executor.skip_sleep()  # it has had its rest
    return True


def _receive(sock: socket, buffer: memoryview) -> int:
    import gevent

    if not _keeps_hub_running() and not (hasattr(sock, "pending") and sock.pending()):
        hub = gevent.get_hub()
        readable = hub.loop.io(sock.fileno(), 1, ref=False)
        with contextlib.closing(readable), gevent.Timeout(sock.gettimeout(), TimeoutError, ref=False):
            hub.wait(readable)
    return sock.recv_into(buffer)
