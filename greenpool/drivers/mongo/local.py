"""A MongoDB key in one hub."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

import pymongo
from pymongo.server_selectors import readable_server_selector

from greenpool.drivers.mongo import deployment, patching
from greenpool.drivers.mongo.config import SharedConfig
from greenpool.drivers.mongo.deployment import ServerState
from greenpool.drivers.mongo.server_pool import ServerPool
from greenpool.drivers.mongo.sessions import Transactions
from greenpool.drivers.mongo.view import TopologyView
from greenpool.multiplex import LOCK, PoolCore, SharedLocalPool
from greenpool.runtime import BackgroundCall, GreenletState, HubContext, monotonic, poll
from greenpool.settings import UNLIMITED, Settings

# Monitors outlast their last key's connections by `max_idle`, within these bounds, so that a key which
# is used now and then does not discover its servers again each time.
LEAST_LINGER, MOST_LINGER = 2.0, 60.0
REDISCOVERY = 2.0


class MongoLocalPool(SharedLocalPool):
    def __init__(self, core: PoolCore, hub: HubContext, config: SharedConfig, capped: bool) -> None:
        patching.check_sockets(hub.runtime_name)
        patching.check_tls(config.keywords, config.target.is_srv)
        super().__init__(core, hub)
        self.config = config
        self.capped = capped
        self.view: TopologyView | None = None
        self.encrypter: Any = None
        self.server_pools: dict[ServerState, ServerPool] = {}
        self.selections: dict[int, None] = {}
        self.transactions = Transactions(hub)
        self._farewell: BackgroundCall | None = None
        # Other keys get a pool for a server only when they first choose it.
        listeners: Any = config.pool_options._event_listeners
        self._wants_every_server = bool(self.settings.min_size or listeners.enabled_for_cmap)
        self.is_eager = False
        self.deployment = deployment.join(self, config)

    def open(self, to_describe: bool = False) -> TopologyView:
        """Start the deployment if no other key has. This blocks."""
        opening = object()
        try:
            self.selections[id(opening)] = None  # so that the key is not put to sleep meanwhile
            shared = self.deployment.open(self.config)
            if to_describe and self.counters.created:
                # A key that has slept must not tell a health check that its servers are gone.
                poll(self.hub, shared.has_heard_from_all, monotonic() + REDISCOVERY)
        finally:
            self.selections.pop(id(opening), None)
        if self.view is None:
            self.view = TopologyView(self, self.config, shared)
        if self._wants_every_server:
            self.is_eager = True
            for server in list(self.deployment.servers.values()):
                self.pool_for(server)
        return self.view

    def pool_for(self, server: ServerState) -> ServerPool:
        pool = self.server_pools.get(server)
        if pool is None:
            made = ServerPool(self, server)  # it calls listeners, which may yield
            with LOCK:
                pool = self.server_pools.setdefault(server, made)
                if pool is not made:
                    return pool
                pool.attach()
                ready = server.is_ready
                if server.closed or (self.closing and not self.has_unfinished_work()):
                    pool.queue.close()
                    del server.pools[pool], self.server_pools[server]
            if ready:
                pool.ready()
        return pool

    def socket_settings(self) -> Settings:
        # PyMongo gives up first, with its usual error. The queue's limit is for whatever it cannot time.
        return dataclasses.replace(self.settings, connect_timeout=self.settings.connect_timeout + 1)

    def reach(self, timeout: float) -> None:
        with pymongo.timeout(None if timeout == UNLIMITED else max(timeout, 1e-6)):
            self.open().select_server(readable_server_selector, "waitReady")

    def is_busy(self) -> bool:
        return bool(self.selections or self.transactions.open) or super().is_busy()

    def has_unfinished_work(self) -> bool:
        return bool(self.transactions.open) or super().has_unfinished_work()

    def close(self) -> None:
        self.transactions.closing = True
        super().close()

    def close_sockets(self) -> None:
        super().close_sockets()
        for pool in list(self.server_pools.values()):
            for checkout in list(pool.pinned.values()):
                pool.queue.revoke(checkout)  # a cursor may never be read to its end

    def revoke(self, owner: GreenletState | None = None) -> None:
        super().revoke(owner)
        for transaction in list(self.transactions.open):
            if owner is None or owner is transaction.starter is transaction.user:
                transaction.abandon()
        self.transactions.tick(monotonic())

    def _leave(self) -> None:
        self.view = None
        super()._leave()

    def is_drained(self) -> bool:
        if not super().is_drained():
            return False
        if self._farewell is None:
            linger = min(max(self.settings.max_idle, LEAST_LINGER), MOST_LINGER)
            last = self.deployment.part(self, linger if self.asleep and not self.hub.left else 0)
            self._farewell = BackgroundCall(self.hub.or_current(), partial(self._say_farewell, last))
        return self._farewell.done

    def _say_farewell(self, last: bool) -> None:
        try:
            for pool in list(self.server_pools.values()):
                pool.close()
            if self.encrypter is not None:
                self.encrypter.close()
        finally:
            if last:
                self.deployment.stop()

    def forget(self) -> None:
        self.transactions.open.clear()
        super().forget()
