"""Pools behind one shared client, whose operations borrow sockets and whose leases keep them."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from greenlet import getcurrent
from zope.interface import Attribute, Interface

from greenpool._api.holds import Hold, find_hold
from greenpool._api.lease import Lease, Steps, current
from greenpool._api.pool import Pool
from greenpool._api.registry import registry
from greenpool._core.local import LocalPool, PoolCore
from greenpool._core.queue import Asleep, ConnectionQueue
from greenpool._core.slots import Checkout, ConnectionHooks
from greenpool._runtime.forks import UNFORKED, check_fork
from greenpool._runtime.hub import HubContext
from greenpool._runtime.native import LOCK, monotonic
from greenpool._runtime.state import GreenletState, OpenScope, current_state
from greenpool.settings import UNLIMITED, Seconds, Settings

T = TypeVar("T")


class SocketCheckout(Checkout):
    """One socket, for one operation or for as long as a lease keeps it."""

    queue: ConnectionQueue
    client: Any
    """The connection, as the driver's `connect` made it."""
    in_flight = True  # an operation is under way, so a reply may be unread
    pinned = False
    _on_orphan: Callable[[], object] | None = None
    scope: OpenScope | None = None  # the one whose end takes it back
    rested = 0.0  # when a lease last finished an operation on it

    def finish(self, broken: bool) -> None:
        """The operation has ended. A lease keeps the socket if it works. Safe in a finalizer."""
        if broken:
            self.broken = True
        self.in_flight = self.pinned = False
        if self.is_lease and not broken:
            self.rested = monotonic()
        else:
            self.queue.release(self)

    def pin(self, on_orphan: Callable[[], object] | None = None) -> None:
        """Keep the socket until `finish`, whichever scope or greenlet ends: a cursor or subscription has it.

        If its lease, scope or greenlet ends first, the housekeeper calls `on_orphan`, which must not block.
        """
        self.pinned, self._on_orphan = True, on_orphan
        if not self.is_lease and on_orphan is None:
            self._disown()

    def spoil(self) -> None:
        """It may go on serving its lease, but nobody after that."""
        with LOCK:
            if self.slot is not None:
                self.queue.expire(self.slot)

    def pass_to(self, heir: GreenletState) -> None:
        """Make it another greenlet's, and its innermost scope's."""
        self.scope = heir.scopes[-1] if heir.scopes else None
        self.queue.transfer(self, heir)

    def _disown(self) -> None:
        nobody = GreenletState(None)
        nobody.hub, self.is_lease = self.queue.hub, False
        self.pass_to(nobody)

    def end(self) -> None:
        """End it from outside."""
        if self.pinned:
            self._disown()
            if self._on_orphan is not None:
                self.queue.hub.soon(self._on_orphan)
        else:
            self.broken = self.in_flight and self.waiter is None
            self.queue.take_back(self)

    def scope_ended(self, scope: OpenScope, interrupted: bool, inline: bool) -> None:
        if scope is self.scope and not self.is_lease:
            self.end()

    def owner_ended(self, interrupted: bool) -> None:
        if not self.is_lease:
            self.end()


Permit = dict[ConnectionQueue, SocketCheckout]
"""A lease's right to keep one socket of each server, and the record of those kept."""


def _return_kept(kept: Permit, _: object) -> None:
    for checkout in list(kept.values()):
        checkout.end()
    kept.clear()


def _permit_settings(settings: Settings) -> Settings:
    """There are as many permits as each server has sockets, so leases never wait for each other's."""
    forever = dict.fromkeys(("max_connecting", "max_idle", "max_uses"), UNLIMITED)
    return dataclasses.replace(settings, min_size=0, **forever)


class SharedLocalPool(LocalPool):
    """A queue of permits for leases, and a queue of sockets for each server.

    A driver with one server gives its `hooks`. One with several calls `add_queue` for each.
    """

    def __init__(self, core: PoolCore, hub: HubContext, hooks: ConnectionHooks | None = None) -> None:
        super().__init__(core, hub, _permit_settings(core.settings))
        if hooks is not None:
            self.sockets = self.add_queue(hooks)

    def add_queue(self, hooks: ConnectionHooks, paused: bool = False) -> ConnectionQueue:
        """The caller holds LOCK. A `paused` queue keeps up no `min_size` until it is told that its server is up."""
        hooks = dataclasses.replace(hooks, errors=self.core.hooks.errors)
        queue = ConnectionQueue(self, hooks, self.socket_settings(), paused)
        self.queues[queue] = None
        return queue

    def socket_settings(self) -> Settings:
        return self.settings

    def permit(self, state: GreenletState) -> Permit | None:
        """That of the lease which the caller, whose state this is, runs inside."""
        hold = find_hold(state, self.queue)
        slot = None if hold is None else hold.slot
        return None if slot is None else cast(Permit, slot.client)

    def borrow(
        self, queue: ConnectionQueue, state: GreenletState, timeout: float | None, finishing: bool = False
    ) -> SocketCheckout:
        """A socket of `queue` for one operation: the lease's own if it is free, or else the next in turn.

        A drain refuses it, unless the caller has a lease or is `finishing` other work. If the key has been put
        to sleep since the look-up, this raises `Asleep`.
        """
        kept = self.permit(state) if state.checkouts else None
        if self.closing:
            if self.asleep and not self.hub.forked:
                raise Asleep
            if queue.closed or (kept is None and not finishing):
                raise queue.closed_error()
        if kept is not None and (own := kept.get(queue)) is not None and own.slot is not None:
            if own.in_flight:
                kept = None
            elif self._resume(own):
                return own
        checkout = SocketCheckout()
        checkout.scope = state.scopes[-1] if state.scopes else None
        checkout.client = queue.acquire(checkout, state, timeout)
        if kept is not None:
            checkout.origin = None  # the lease is reported, not each of its sockets
            kept[queue], checkout.is_lease = checkout, True
        return checkout

    @staticmethod
    def _resume(own: SocketCheckout) -> bool:
        own.in_flight, probe = True, own.queue.hooks.probe
        if probe is None or monotonic() - own.rested < own.queue.settings.check_after or probe(own.client):
            return True
        own.finish(broken=True)
        return False

    def resize(self, settings: Settings) -> None:
        self.settings = settings
        for queue in list(self.queues):
            queue.resize(_permit_settings(settings) if queue is self.queue else self.socket_settings())

    def has_unfinished_work(self) -> bool:
        """Whether a drain must leave the sockets open a while yet."""
        return bool(self.queue.slots)

    def close_sockets(self) -> None:
        for queue in list(self.queues):
            if not queue.closed:
                queue.close()

    def close(self) -> None:
        super().close()
        if not self.has_unfinished_work():
            self.close_sockets()

    def revoke(self, owner: GreenletState | None = None) -> None:
        if owner is None:
            self.close_sockets()
        super().revoke(owner)

    def is_drained(self) -> bool:
        if self.has_unfinished_work():
            return False
        self.close_sockets()
        return super().is_drained()


class IMultiplexer(Interface):
    """Stands behind one client that every greenlet shares, and whose sockets are pooled."""

    errors = Attribute("The `greenpool.errors.ErrorTypes` that its pool raises.")

    def make_client(pool: SharedPool[Any]) -> object:
        """The pool's client. It must refer to the pool, and start nothing."""

    def make_local(core: PoolCore, hub: HubContext) -> SharedLocalPool:
        """`SharedLocalPool(core, hub, hooks)` or a subclass's: the pool's share of one process and hub. Does no I/O."""

    def time_left() -> float | None:
        """What remains of a deadline that the caller set in the client's own way."""

    def before_close(pool: SharedPool[Any], timeout: float) -> None:
        """Say goodbye to the server, within `timeout`."""

    def before_clear(pool: SharedPool[Any]) -> None:
        """Read again whatever new connections take from files."""


class SharedCore(PoolCore):
    def __init__(self, driver: IMultiplexer, settings: Settings, name: str, key: str) -> None:
        permits = ConnectionHooks(dict, _return_kept, reset=_return_kept, permits=True, errors=driver.errors)
        super().__init__(registry.commons, permits, settings, name, key)
        self.driver = driver

    def make_local(self, hub: HubContext) -> LocalPool:
        local = self.driver.make_local(self, hub)
        if not isinstance(local, SharedLocalPool):
            raise TypeError(f"make_local must return a SharedLocalPool, not {type(local).__name__}")
        return local

    def before_close(self, deadline: float) -> None:
        if isinstance(pool := self.handle(), SharedPool):
            self.driver.before_close(pool, deadline - monotonic())


class _GivesTheSharedClient(Steps):
    def begin(self, block: Lease[object], hold: Hold, client: object) -> object:
        return cast("Pool[object]", block.pool).client


class SharedPool(Pool[T]):
    """The pool behind a multiplexing client. `get_pool` makes it."""

    def __init__(self, core: SharedCore) -> None:
        super().__init__(core)
        self.driver = core.driver
        self._steps = _GivesTheSharedClient()
        self._by_hub = cast(dict[HubContext | None, SharedLocalPool], core.by_hub)
        # The client refers to the pool. Unless the pool is pinned it does not refer back, so that both
        # end with their last reference and not at some later collection.
        self._client: Callable[[], T | None] = lambda: None
        self._pinned_client: T | None = None

    @property
    def client(self) -> T:
        client = self._client()
        if client is None:
            made = cast(T, self.driver.make_client(self))
            with LOCK:
                client = self._client()
                if client is None:
                    client, self._client = made, weakref.ref(made)
        if self._core.pinned:
            self._pinned_client = client
        return client

    def local(self) -> SharedLocalPool:
        """The share of the caller's process and hub. It wakes a sleeping key, and raises for a closed one."""
        if not UNFORKED[0]:
            check_fork()
        state: GreenletState = getattr(getcurrent(), "_greenpool_state", None) or current_state()
        return self._by_hub.get(state.hub) or cast(SharedLocalPool, self._core.local(state))

    def local_pools(self) -> dict[HubContext | None, SharedLocalPool]:
        """The shares that are awake, by hub. It wakes nothing, so a finalizer may call it."""
        check_fork()
        return self._by_hub.copy()

    def borrow(self, timeout: float | None = None) -> SocketCheckout:
        """A socket of the one server, for one operation. Call its `finish` when that has ended."""
        if not UNFORKED[0]:
            check_fork()
        state: GreenletState = getattr(getcurrent(), "_greenpool_state", None) or current_state()
        local = self._by_hub.get(state.hub) or self.local()
        while True:
            try:
                return local.borrow(local.sockets, state, timeout)
            except Asleep:
                local = self.local()

    def lease(self, timeout: Seconds | None = None) -> Lease[T]:
        return super().lease(self.driver.time_left() if timeout is None else timeout)

    def current(self) -> T:
        current(self._core, self._steps, self.driver.time_left())
        return self.client

    def checkout(self, timeout: Seconds | None = None, on_abandon: Callable[[], object] | None = None) -> NoReturn:
        raise TypeError(f"{self.name} has one client that every greenlet shares; use pool.client or pool.lease()")

    def clear(self) -> None:
        self.driver.before_clear(self)
        super().clear()
