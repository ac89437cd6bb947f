"""What the core asks of one MongoDB key."""

from __future__ import annotations

import contextlib
import weakref
from functools import partial
from os import getpid
from typing import Any

import pymongo
from pymongo import _csot
from pymongo.errors import PyMongoError
from zope.interface import implementer

from greenpool.drivers.mongo.config import SharedConfig
from greenpool.drivers.mongo.deployment import forget_tls_session
from greenpool.drivers.mongo.errors import ERRORS
from greenpool.drivers.mongo.local import MongoLocalPool
from greenpool.errors import PoolError
from greenpool.interfaces import IMultiplexer
from greenpool.multiplex import LOCK, PoolCore, SharedLocalPool
from greenpool.runtime import HubContext, current_hub, current_state

GOODBYE = 1.0


@implementer(IMultiplexer)
class MongoDriver:
    errors = ERRORS

    def __init__(self, config: SharedConfig) -> None:
        self.config = config
        self.capped = True
        self.dead_cursors: list[Any] = []
        self._asked_to_kill: weakref.WeakSet[HubContext] = weakref.WeakSet()
        self._pid = getpid()

    def make_client(self, pool: Any) -> Any:
        from greenpool.drivers.mongo.client import MongoClient  # it finds its pool through this module

        client: MongoClient[Any] = object.__new__(MongoClient)
        client._bind(pool)
        return client

    def make_local(self, core: PoolCore, hub: HubContext) -> SharedLocalPool:
        if self._pid != getpid():
            self._pid = getpid()
            self.dead_cursors.clear()  # they are the parent's to kill
        return MongoLocalPool(core, hub, self.config, self.capped)

    def time_left(self) -> float | None:
        remaining = _csot.remaining()
        return remaining and max(remaining, 0)

    def kill_dead_cursors_soon(self, pool: Any) -> None:
        """Asks every hub of the key: the collector runs in any thread, even one whose hub never runs again."""
        for hub in list(pool.local_pools()) or [current_hub()]:
            with LOCK:  # or a quick worker thread could clear the mark before it is set, and it would stay
                if hub not in self._asked_to_kill:
                    hub.soon(partial(hub.spawn, partial(self.kill_dead_cursors, pool)))
                    self._asked_to_kill.add(hub)

    def kill_dead_cursors(self, pool: Any) -> None:
        hub = current_hub()
        with LOCK:
            self._asked_to_kill.discard(hub)
        with contextlib.suppress(PoolError, PyMongoError):
            if self.dead_cursors:
                pool.client._get_topology()  # if the key cannot wake, they stay queued
                pool.client._process_kill_cursors()

    def before_close(self, pool: Any, timeout: float) -> None:
        local = pool.local_pools().get(current_state().hub)
        if local is None or timeout <= 0:
            return
        # Not worth a new connection or a wait: the server ends both by itself in time.
        if any(each.queue.idle or each.pinned for each in list(local.server_pools.values())):
            with pymongo.timeout(min(timeout, GOODBYE)), contextlib.suppress(PyMongoError):
                self.kill_dead_cursors(pool)
                if any(each.queue.idle for each in list(local.server_pools.values())) and self.config.sessions:
                    pool.client._end_sessions(self.config.sessions.pop_all())

    def before_clear(self, pool: Any) -> None:
        if self.config.pool_options._ssl_context is None:
            return
        context = self.config.read_tls_files()
        for local in list(pool.local_pools().values()):
            local.deployment.use_tls_context(context)
            for server in list(local.deployment.servers.values()):
                for server_pool in list(server.pools):
                    forget_tls_session(server_pool)
