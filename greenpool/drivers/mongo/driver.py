"""What the core asks of one MongoDB key."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from typing import cast

import pymongo
from pymongo.errors import PyMongoError
from zope.interface import implementer

from greenpool.drivers.mongo import seam
from greenpool.drivers.mongo.config import SharedConfig
from greenpool.drivers.mongo.errors import ERRORS
from greenpool.drivers.mongo.local import MongoLocalPool
from greenpool.errors import PoolError
from greenpool.interfaces import IMultiplexer
from greenpool.multiplex import LOCK, PoolCore, SharedLocalPool, SharedPool
from greenpool.runtime import HubContext, current_hub, current_state, process_id

GOODBYE = 1.0


def _local_pools(pool: SharedPool[object]) -> dict[HubContext | None, MongoLocalPool]:
    return cast(dict[HubContext | None, MongoLocalPool], pool.local_pools())


@implementer(IMultiplexer)
class MongoDriver:
    errors = ERRORS

    def __init__(self, config: SharedConfig, client_of: Callable[[SharedPool[object]], object]) -> None:
        self.config = config
        self.capped = True
        self.dead_cursors: list[object] = []
        self._client_of = client_of
        self._asked_to_kill: weakref.WeakSet[HubContext] = weakref.WeakSet()
        self._pid = process_id()

    def make_client(self, pool: SharedPool[object]) -> object:
        return self._client_of(pool)

    def make_local(self, core: PoolCore, hub: HubContext) -> SharedLocalPool:
        if self._pid != process_id():
            self._pid = process_id()
            self.dead_cursors.clear()  # they are the parent's to kill
        return MongoLocalPool(core, hub, self.config, self.capped)

    def time_left(self) -> float | None:
        return seam.time_left()

    def kill_dead_cursors_soon(self, pool: SharedPool[object]) -> None:
        """Asks every hub of the key: the collector runs in any thread, even one whose hub never runs again."""
        for hub in [local.hub for local in _local_pools(pool).values()] or [current_hub()]:
            with LOCK:  # or a quick worker thread could clear the mark before it is set, and it would stay
                if hub not in self._asked_to_kill:
                    hub.soon(partial(hub.spawn, partial(self.kill_dead_cursors, pool)))
                    self._asked_to_kill.add(hub)

    def kill_dead_cursors(self, pool: SharedPool[object]) -> None:
        hub = current_hub()
        with LOCK:
            self._asked_to_kill.discard(hub)
        with contextlib.suppress(PoolError, PyMongoError):
            if self.dead_cursors:
                client = cast(seam.Client, pool.client)
                client._get_topology()  # if the key cannot wake, they stay queued
                client._process_kill_cursors()

    def before_close(self, pool: SharedPool[object], timeout: float) -> None:
        local = _local_pools(pool).get(current_state().hub)
        if local is None or timeout <= 0:
            return
        # Not worth a new connection or a wait: the server ends both by itself in time.
        if any(each.queue.idle or each.pinned for each in local.server_pools):
            with pymongo.timeout(min(timeout, GOODBYE)), contextlib.suppress(PyMongoError):
                self.kill_dead_cursors(pool)
                if any(each.queue.idle for each in local.server_pools) and self.config.sessions:
                    cast(seam.Client, pool.client)._end_sessions(self.config.sessions.pop_all())

    def before_clear(self, pool: SharedPool[object]) -> None:
        if (context := self.config.read_tls_files()) is not None:
            for local in _local_pools(pool).values():
                local.deployment.use_tls_context(context)
