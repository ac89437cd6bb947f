"""Pools behind one shared client, whose operations borrow sockets and whose leases keep them."""

from __future__ import annotations

import dataclasses
import weakref
from time import monotonic
from typing import Any, TypeVar, cast

from greenpool.branch import Branch
from greenpool.holders import Holder
from greenpool.home import Home
from greenpool.interfaces import IMultiplexer
from greenpool.lane import Lane
from greenpool.lease import Lease
from greenpool.native import LOCK
from greenpool.pool import Pool
from greenpool.settings import UNLIMITED, Settings
from greenpool.slots import Claim, Source

T = TypeVar("T")

RESERVED = "reserved"  # a holder files under this the socket that it took ahead of its next operation


class _Nobody(Holder):
    """Holds the sockets that cursors and transactions have pinned: they can outlive any greenlet."""

    def has_ended(self) -> bool:
        return False


class Borrowing(Claim):
    """A claim on one socket, for one operation or for as long as a lease keeps it."""

    client: Any
    speaking = True  # an operation is under way, so a reply may be unread
    pinned = False
    rested = 0.0  # when a lease last finished an operation on it

    def pin(self) -> None:
        """The operation has ended, but a cursor or transaction goes on using the socket."""
        self.pinned = True
        if not self.is_lease:
            self._disown()

    def _disown(self) -> None:
        nobody = _Nobody.__new__(_Nobody)
        nobody.claims, nobody.throws, nobody.greenlet = {}, 0, lambda: None
        nobody.home = self.holder.home
        with LOCK:
            holder, self.holder, self.is_lease = self.holder, nobody, False
            if holder.claims.get(self.key) is self:
                del holder.claims[self.key]

    def finish(self, broken: bool) -> None:
        """The socket is free. A lease keeps it if it works."""
        if broken:
            self.broken = True
        self.speaking = self.pinned = False
        if self.is_lease and not broken:
            self.rested = monotonic()
        else:
            self.lane.release(self)

    def end(self, interrupted: bool, inline: bool = True) -> None:
        if self.pinned:
            self._disown()
        else:
            self.broken = self.speaking and self.waiter is None
            self.lane.release(self)


def _return_kept(kept: dict[Lane, Borrowing], _: object) -> None:
    for borrowing in list(kept.values()):
        borrowing.end(False)
    kept.clear()


def permit_source(**errors: Any) -> Source:
    """A permit is the right to keep one socket of each server, and the record of those kept.

    There are as many permits as each server has sockets, so leases never wait for each other's.
    """
    return Source(dict, _return_kept, reset=_return_kept, exclusive=False, permits=True, **errors)


def _permit_settings(settings: Settings) -> Settings:
    forever = dict.fromkeys(("max_connecting", "max_idle", "max_uses"), UNLIMITED)
    return dataclasses.replace(settings, min_size=0, **forever)


class SharedBranch(Branch):
    """A lane of permits for leases, and a lane of sockets for each server."""

    def __init__(self, pool: Pool[Any], home: Home) -> None:
        super().__init__(pool, home, pool._source, _permit_settings(pool._settings))

    def add_lane(self, source: Source) -> Lane:
        lane = Lane(self, source, self.socket_settings())
        self.lanes[lane] = None
        return lane

    def socket_settings(self) -> Settings:
        return self.settings

    def borrow(self, lane: Lane, holder: Holder, timeout: float | None) -> Borrowing:
        """A socket for one operation: the lease's own if it is free, or else the next in turn."""
        lease = None
        if holder.claims:
            lease = holder.claims.get(self.lane)
            reserved = cast(Borrowing | None, holder.claims.get(RESERVED))
            if reserved is not None and not reserved.speaking:
                if reserved.lane is lane and reserved.slot is not None:
                    reserved.speaking = True
                    return reserved
                reserved.finish(broken=False)  # never wait for one server while holding another's socket
        borrowing = Borrowing()
        if lease is None or lease.slot is None:
            borrowing.client = lane.take(borrowing, holder, id(borrowing), timeout)
            return borrowing
        kept: dict[Lane, Borrowing] = lease.slot.client
        own = kept.get(lane)
        if own is not None and own.slot is not None:
            if own.speaking:
                borrowing.client = lane.take(borrowing, holder, id(borrowing), timeout)
                return borrowing
            own.speaking = True
            probe = lane.source.probe
            if probe is None or monotonic() - own.rested < lane.settings.check_after or probe(own.client):
                return own
            own.finish(broken=True)
        borrowing.client = lane.take(borrowing, holder, id(borrowing), timeout)
        borrowing.origin = None  # the lease is reported, not each of its sockets
        kept[lane], borrowing.is_lease, borrowing.depth = borrowing, True, lease.depth
        return borrowing

    def resize(self, settings: Settings) -> None:
        self.settings = settings
        for lane in list(self.lanes):
            lane.resize(_permit_settings(settings) if lane is self.lane else self.socket_settings())

    def has_unfinished_work(self) -> bool:
        """Whether a drain must leave the sockets open a while yet."""
        return bool(self.lane.slots)

    def close_sockets(self) -> None:
        for lane in list(self.lanes):
            if not lane.closed:
                lane.close()

    def close(self) -> None:
        super().close()
        if not self.has_unfinished_work():
            self.close_sockets()

    def revoke(self, holder: Holder | None = None) -> None:
        if holder is None:
            self.close_sockets()
        super().revoke(holder)

    def is_drained(self) -> bool:
        if self.has_unfinished_work():
            return False
        self.close_sockets()
        return super().is_drained()


class SharedLease(Lease[T]):
    __slots__ = ()

    pool: SharedPool[T]

    def __enter__(self) -> T:
        if self.timeout is None:
            self.timeout = self.pool._driver.time_left()
        super().__enter__()
        return self.pool.client


class SharedPool(Pool[T]):
    """The pool behind a multiplexing client. `get_pool` makes it."""

    def __init__(self, driver: IMultiplexer, settings: Settings, name: str, key: str) -> None:
        self._driver = driver
        self._source = driver.permits
        self._begin(settings, name, key)
        self._lease_class = SharedLease
        # The client refers to the pool. Unless the pool is pinned it does not refer back, so that both
        # end with their last reference and not at some later collection.
        self._client: Any = lambda: None
        self._pinned_client: T | None = None

    @property
    def client(self) -> T:
        client = self._client()
        if client is None:
            made = self._driver.make_client(self)
            with LOCK:
                client = self._client()
                if client is None:
                    client, self._client = made, weakref.ref(made)
                if self._pinned:
                    self._pinned_client = client
        return cast(T, client)

    def current(self) -> T:
        super().current()
        return self.client

    def clear(self) -> None:
        self._driver.before_clear(self)
        super().clear()

    def _make_branch(self, home: Home) -> Branch:
        return cast(Branch, self._driver.make_branch(self, home))

    def _pin(self) -> None:
        super()._pin()
        self._pinned_client = self._client()

    def _before_close(self, deadline: float) -> None:
        super()._before_close(deadline)
        self._driver.before_close(self, deadline - monotonic())
