"""Takes a key's connections from greenpool's queue, and gives them back."""

from __future__ import annotations

import dataclasses
import weakref
from functools import partial
from typing import cast

import redis

from greenpool.drivers.patching import require_patched
from greenpool.drivers.redis.commands import STREAMING, WATCHING
from greenpool.drivers.redis.connection import Tracked
from greenpool.drivers.redis.errors import RedisPoolTimeout
from greenpool.drivers.redis.factory import ConnectionFactory
from greenpool.drivers.redis.pipelining import Traffic
from greenpool.multiplex import (
    Asleep,
    ConnectionHooks,
    PoolCore,
    SharedLocalPool,
    SharedPool,
    SocketCheckout,
)
from greenpool.runtime import GreenletState, HubContext, current_state, log, monotonic
from greenpool.settings import UNLIMITED, Settings

_CHECK_TIMEOUT = 2.0


class RedisLocalPool(SharedLocalPool):
    """Blocking commands and subscribers need a permit as well as a socket, and there is one permit fewer."""

    def __init__(self, core: PoolCore, hub: HubContext, factory: ConnectionFactory) -> None:
        require_patched(hub.runtime_name, "redis-py")
        hooks = ConnectionHooks(
            partial(factory.connect, core.settings.connect_timeout),
            lambda connection, _: factory.retire(connection),
            check=lambda connection: connection.answers(_CHECK_TIMEOUT),
            pinned_by="a subscription, a watching pipeline or a single-connection client",
        )
        super().__init__(core, hub, hooks)
        self.waits = self.add_queue(ConnectionHooks(object, lambda *_: None, permits=True), paused=True)
        self._size_waits()
        self.traffic = Traffic(hub, self.sockets) if hub.thread is not None else None

    def _size_waits(self) -> None:
        leases = self.queue.settings
        self.waits.resize(dataclasses.replace(leases, max_size=max(leases.max_size - 1, 1), leak_after=UNLIMITED))

    def resize(self, settings: Settings) -> None:
        self.settings = settings
        self.sockets.resize(settings)
        self.queue.resize(dataclasses.replace(self.queue.settings, max_size=settings.max_size))
        self._size_waits()


class Lender:
    """One for each pool."""

    def __init__(self, pool: SharedPool[redis.Redis], factory: ConnectionFactory) -> None:
        self.pool, self.factory = pool, factory
        self._orphans: dict[Tracked, SocketCheckout] = {}  # kept by pipelines whose greenlet or scope has ended

    def is_leased(self) -> bool:
        return self.pool.local().permit(current_state()) is not None

    def traffic(self, state: GreenletState) -> Traffic | None:
        """None where nothing is pipelined: on plain threads, and in a lease."""
        if not self.factory.pipelining:
            return None
        local: RedisLocalPool = self.pool.local()  # type: ignore[assignment]
        return None if state.checkouts and local.permit(state) is not None else local.traffic

    def stop_pipelining(self, why: str) -> None:
        if self.factory.pipelining:
            self.factory.pipelining = False
            log.info("%s: commands are no longer pipelined, because %s", self.pool.name, why)

    def may_meet_cap(self) -> bool:
        local = self.pool.local()
        return not local.sockets.idle and local.limit.limit != UNLIMITED

    def acquire(self, waits: bool) -> Tracked:
        """A connection until `release`. One that `waits` may be kept for long, and so is never the last."""
        permit = self._take_permit() if waits and not self.is_leased() else None
        try:
            connection = self._borrow()
        except BaseException:
            if permit is not None:
                permit.finish(broken=False)
            raise
        connection.permit = permit
        return connection

    def _take_permit(self) -> SocketCheckout:
        while True:
            local = cast(RedisLocalPool, self.pool.local())
            try:
                return local.borrow(local.waits, current_state(), None)
            except Asleep:
                continue
            except RedisPoolTimeout:
                size = local.settings.max_size
                raise RedisPoolTimeout(
                    f"{local.name}: blocking commands and subscribers hold {local.waits.settings.max_size} of "
                    f"{size} connections, and may not take the last from quick commands. Raise max_size."
                ) from None

    def _borrow(self) -> Tracked:
        first_dead = 0.0
        while True:
            if self._orphans:
                self._make_room()
            checkout = self.pool.borrow()
            connection: Tracked = checkout.client
            if not connection.is_open():
                # Only old ones are passed over, or a server that closes every new one would keep the caller here.
                first_dead = first_dead or monotonic()
                if connection.opened_at < first_dead:
                    checkout.finish(broken=True)
                    continue
            connection.checkout = checkout
            return connection

    def pin(self, connection: Tracked) -> None:
        for held in (connection.checkout, connection.permit):
            if held is not None:
                held.pin()

    def pin_watch(self, connection: Tracked) -> None:
        """A pipeline may pass to another greenlet, or lie forgotten in a traceback. It is cut only if others wait."""

        def orphaned() -> None:
            if checkout is not None and connection.checkout is checkout:
                self._orphans[connection] = checkout
                if checkout.queue.waiters:
                    self._make_room()

        if (checkout := connection.checkout) is not None:
            checkout.pin(orphaned)

    def _make_room(self) -> None:
        local = self.pool.local()
        queue = local.sockets
        if queue.idle or (len(queue.slots) < queue.settings.max_size and local.limit.has_room()):
            return
        for connection, checkout in list(self._orphans.items()):
            is_idle = connection.dropped or (connection.residue & WATCHING and not connection.owed)
            if is_idle and checkout.queue is queue and connection.checkout is checkout:
                connection.reclaimed = True
                connection.front.disconnect()
                self._give_back(connection)
                return

    def release_with(self, connection: Tracked, keeper: object) -> None:
        """A monitor has no finalizer, and a pipeline's gives up where `UNWATCH` fails, as it does in the hub."""

        def collected(_: object) -> None:
            connection.dropped = True  # so that it has no other borrower if that finalizer runs after this
            self.release(connection)

        connection.keeper = weakref.ref(keeper, collected)

    def release(self, connection: Tracked) -> None:
        try:
            if self.factory.dispatcher is not None and connection.checkout is not None:
                self.factory.dispatcher.dispatch(redis.event.AfterConnectionReleasedEvent(connection.front))
        finally:
            self._give_back(connection)

    def _give_back(self, connection: Tracked) -> None:
        checkout, permit = connection.checkout, connection.permit
        if checkout is None:
            return
        connection.checkout = connection.permit = connection.lender = connection.keeper = None
        if self._orphans:
            self._orphans.pop(connection, None)
        connection.changed = False
        unfit = connection.owed != 0 or connection.dropped or connection.wants_reconnect()
        if connection.residue and checkout.is_lease and not connection.residue & STREAMING:
            checkout.spoil()
        elif connection.residue or connection.stale:
            unfit = True
        checkout.finish(unfit)
        if permit is not None:
            permit.finish(broken=False)

    def hang_up(self, lender: object) -> None:
        """Cut the connections that were borrowed through one `ConnectionPool`."""
        for connection in list(self.factory.opened):
            if connection.lender is lender:
                connection.hang_up()
