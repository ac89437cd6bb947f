"""A MongoDB key in one hub."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Protocol

import pymongo
from pymongo.server_selectors import readable_server_selector

from greenpool.drivers.mongo import deployment, monitors, patching
from greenpool.drivers.mongo.config import SharedConfig
from greenpool.drivers.mongo.connection import time_to_connect
from greenpool.drivers.mongo.server_pool import ServerPools
from greenpool.drivers.mongo.view import TopologyView
from greenpool.multiplex import PoolCore, SharedLocalPool, SocketCheckout
from greenpool.runtime import BackgroundCall, GreenletState, HubContext, monotonic, poll
from greenpool.settings import UNLIMITED, Settings

# Monitors outlast their last key's connections by `max_idle`, within these bounds, so that a key which
# is used now and then does not discover its servers again each time.
LEAST_LINGER, MOST_LINGER = 2.0, 60.0
REDISCOVERY = 2.0


class Encrypter(Protocol):
    def close(self) -> None: ...


class MongoLocalPool(SharedLocalPool):
    def __init__(self, core: PoolCore, hub: HubContext, config: SharedConfig, capped: bool) -> None:
        patching.check_sockets(hub.runtime_name)
        patching.check_tls(config.keywords, config.target.is_srv)
        super().__init__(core, hub)
        self.config = config
        self.view: TopologyView | None = None
        self.encrypter: Encrypter | None = None
        self.server_pools = ServerPools(self, config, capped)
        self.transactions = self.server_pools.transactions
        self.tail_readers: dict[GreenletState, None] = {}  # those that wait for a stream's next batch
        self._farewell: BackgroundCall | None = None
        self.deployment = deployment.join(self.server_pools, hub, config)

    def open(self, to_describe: bool = False) -> TopologyView:
        """Start the deployment if no other key has. This blocks."""
        opening, pools = object(), self.server_pools
        try:
            pools.selections[id(opening)] = None  # so that the key is not put to sleep meanwhile
            shared = self.deployment.open(self.config)
            if to_describe:
                # PyMongo's monitors would have had all this time. A health check must not find no servers.
                now = monotonic()
                poll(self.hub, shared.has_heard_from_all, now + min(now - self.config.made_at, REDISCOVERY))
        finally:
            pools.selections.pop(id(opening), None)
        if self.view is None:
            self.view = TopologyView(pools, self.deployment, shared)
        if self.settings.min_size or self.config.has_pool_listeners:
            pools.is_eager = True
            for server in list(self.deployment.servers.values()):
                pools.pool_for(server)
        return self.view

    def socket_settings(self) -> Settings:
        return dataclasses.replace(self.settings, connect_timeout=time_to_connect(self.config))

    def tend(self, now: float) -> None:
        if self.config.has_monitor_listeners and monitors.has_open_client(self.key):
            self.used = True
        super().tend(now)

    def reach(self, timeout: float) -> None:
        with pymongo.timeout(None if timeout == UNLIMITED else max(timeout, 1e-6)):
            self.open().select_server(readable_server_selector, "waitReady")

    def is_busy(self) -> bool:
        return bool(self.server_pools.selections or self.transactions.open) or super().is_busy()

    def has_unfinished_work(self) -> bool:
        return bool(self.transactions.open) or super().has_unfinished_work()

    def shut(self) -> None:
        for reader in list(self.tail_readers):
            for checkout in list(reader.checkouts):
                if isinstance(checkout, SocketCheckout) and checkout.queue in self.queues and checkout.slot:
                    checkout.slot.client.cancel_context.cancel()
        super().shut()

    def close(self) -> None:
        self.transactions.closing = True
        super().close()

    def close_sockets(self) -> None:
        super().close_sockets()
        for pool in self.server_pools:
            for checkout in list(pool.pinned.values()):
                pool.queue.revoke(checkout)  # a cursor may never be read to its end

    def revoke(self, owner: GreenletState | None = None) -> None:
        super().revoke(owner)
        for transaction in list(self.transactions.open):
            if owner is None or transaction.is_left_to(owner):
                transaction.abandon("its pool was closed")
        self.transactions.tick(monotonic())

    def _leave(self) -> None:
        self.view = None
        super()._leave()

    def is_drained(self) -> bool:
        if not super().is_drained():
            return False
        if self._farewell is None:
            linger = min(max(self.settings.max_idle, LEAST_LINGER), MOST_LINGER)
            last = self.deployment.part(self.server_pools, linger if self.asleep and not self.hub.left else 0)
            self._farewell = BackgroundCall(self.hub.or_current(), partial(self._say_farewell, last))
        return self._farewell.done

    def _say_farewell(self, last: bool) -> None:
        try:
            for pool in self.server_pools:
                pool.close()
            if self.encrypter is not None:
                self.encrypter.close()
        finally:
            if last:
                self.deployment.stop()

    def forget(self) -> None:
        self.transactions.open.clear()
        super().forget()
