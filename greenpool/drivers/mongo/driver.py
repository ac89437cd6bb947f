"""What the core asks of one MongoDB key."""

from __future__ import annotations

import contextlib
import weakref
from functools import partial
from typing import Any

import pymongo
from pymongo import _csot
from pymongo.errors import PyMongoError
from zope.interface import implementer

from greenpool import forking
from greenpool.drivers.mongo.blueprint import Blueprint
from greenpool.drivers.mongo.branch import MongoBranch
from greenpool.drivers.mongo.deployment import forget_tls_session
from greenpool.drivers.mongo.errors import ERRORS
from greenpool.errors import PoolError
from greenpool.holders import current_holder
from greenpool.home import Home, current_home
from greenpool.interfaces import IMultiplexer
from greenpool.multiplex import permit_source
from greenpool.native import LOCK

GOODBYE = 1.0


@implementer(IMultiplexer)
class MongoDriver:
    permits = permit_source(**ERRORS)

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self.budgeted = True
        self.dead_cursors: list[Any] = []
        self._asked_to_kill: weakref.WeakSet[Home] = weakref.WeakSet()
        self._forks = forking.forks

    def make_client(self, pool: Any) -> Any:
        from greenpool.drivers.mongo.client import MongoClient  # it finds its pool through this module

        client: MongoClient[Any] = object.__new__(MongoClient)
        client._bind(pool)
        return client

    def make_branch(self, pool: Any, home: Any) -> Any:
        if self._forks != forking.forks:
            self._forks = forking.forks
            self.dead_cursors.clear()  # they are the parent's to kill
        return MongoBranch(pool, home, self.blueprint, self.budgeted)

    def time_left(self) -> float | None:
        remaining = _csot.remaining()
        return remaining and max(remaining, 0)

    def kill_dead_cursors_soon(self, pool: Any) -> None:
        """Asks every home of the key: the collector runs in any thread, even one whose hub never runs again."""
        for home in list(pool._branches) or [current_home()]:
            with LOCK:  # or a quick worker thread could clear the mark before it is set, and it would stay
                if home not in self._asked_to_kill:
                    home.soon(partial(home.spawn, partial(self.kill_dead_cursors, pool)))
                    self._asked_to_kill.add(home)

    def kill_dead_cursors(self, pool: Any) -> None:
        home = current_home()
        with LOCK:
            self._asked_to_kill.discard(home)
        with contextlib.suppress(PoolError, PyMongoError):
            if self.dead_cursors:
                pool.client._get_topology()  # if the key cannot wake, they stay queued
                pool.client._process_kill_cursors()

    def before_close(self, pool: Any, timeout: float) -> None:
        branch = pool._branches.get(current_holder().home)
        if branch is None or timeout <= 0:
            return
        # Not worth a new connection or a wait: the server ends both by itself in time.
        if any(each.lane.idle or each.pinned for each in list(branch.server_pools.values())):
            with pymongo.timeout(min(timeout, GOODBYE)), contextlib.suppress(PyMongoError):
                self.kill_dead_cursors(pool)
                if any(each.lane.idle for each in list(branch.server_pools.values())) and self.blueprint.sessions:
                    pool.client._end_sessions(self.blueprint.sessions.pop_all())

    def before_clear(self, pool: Any) -> None:
        if self.blueprint.pool_options._ssl_context is None:
            return
        context = self.blueprint.read_tls_files()
        for branch in list(pool._branches.values()):
            branch.deployment.use_tls_context(context)
            for server in list(branch.deployment.servers.values()):
                for server_pool in list(server.pools):
                    forget_tls_session(server_pool)
