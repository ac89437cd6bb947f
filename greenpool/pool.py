"""The public `Pool`."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from time import monotonic
from typing import Any, Generic, Self, TypeVar, cast

from greenpool import diagnosis, factories, forking
from greenpool.branch import Branch, Tally, awake, settle
from greenpool.errors import PoolClosed, PoolTimeout
from greenpool.holders import Holder, current_holder
from greenpool.home import Home, current_home, home_of, notice_patching
from greenpool.interfaces import IDriver
from greenpool.lease import Lease, Proxy, joinable
from greenpool.native import LOCK
from greenpool.settings import Settings, seconds
from greenpool.statistics import Stats, read_stats
from greenpool.transactions import TransactionLease
from greenpool.waiting import poll

T = TypeVar("T")
Seconds = float | str | timedelta

CLOSE_TIMEOUT = 10.0
_LAST_CLOSES = 1.0  # how long closing the revoked connections may take after the deadline

pools: weakref.WeakValueDictionary[str, Pool[Any]] = weakref.WeakValueDictionary()
"""Every open pool, by key."""


class Pool(Generic[T]):
    """A bounded, fair pool from which each greenlet checks out a client of its own.

    `factory` is a callable that returns a new client, or provides `IDriver`. With a callable, `check`
    tests a client that has idled, and fails by raising or returning False. `reset` runs on each
    release. `close` replaces the client's own `close()`. Making a pool starts nothing.
    """

    key: str
    """The options' digest, then the suffix. The digest differs between processes, so it gives nothing away."""
    name: str
    """A label without secrets, equal in every process."""

    _tokens: object = None  # keeps the objects that its key stands for

    def __init__(
        self,
        factory: Callable[[], T] | IDriver,
        *,
        check: Callable[[T], object] | None = None,
        reset: Callable[[T], object] | None = None,
        close: Callable[[T], object] | None = None,
        **settings: Any,
    ) -> None:
        self._source = factories.source_of(factory, check, reset, close)
        self._begin(Settings().updated(settings), factories.label_of(factory), os.urandom(16).hex())
        pools[self.key] = self

    def _begin(self, settings: Settings, name: str, key: str) -> None:
        self.name, self.key = name, key
        self._settings = settings
        self._branches: dict[Home | None, Branch] = {}
        self._tally = Tally()
        self._closed = False
        self._persistent = False  # it is in the table
        self._pinned = False  # and its connections keep it there
        transactional = isinstance(self._source, factories.TransactionalSource)
        self._lease_class: type[Lease[Any]] = TransactionLease if transactional else Lease

    def lease(self, timeout: Seconds | None = None) -> Lease[T]:
        """This greenlet's own client for a `with` block. Re-entrant. `timeout` replaces `acquire_timeout`."""
        lease = self._lease_class()
        lease.pool = self
        lease.blocks, lease.from_current = -1, False
        lease.timeout = None if timeout is None else seconds("timeout", timeout)
        return lease

    def current(self) -> T:
        """This greenlet's own client, until its scope ends or the greenlet does."""
        holder = current_holder()
        held = self._held_by(holder)
        if held is not None and held.slot is not None:
            return cast(T, held.slot.client)
        if not holder.depth:
            home_of(holder).trace(deaths=True)
        lease = self.lease()
        lease.from_current = True
        return lease.__enter__()

    def release(self) -> None:
        """Give back what `current()` took in this scope. Harmless when nothing is held."""
        holder = current_holder()
        lease = self._held_by(holder)
        if lease is not None and lease.from_current and lease.depth >= holder.depth:
            lease.end_current()

    def _held_by(self, holder: Holder) -> Lease[T] | None:
        forking.check()
        branch = self._branches.get(holder.home)
        return branch and joinable(holder, branch.lane)  # type: ignore[return-value]

    @property
    def client(self) -> T:
        """A client that is safe to keep at module level and use from any greenlet."""
        return cast(T, Proxy(self))

    def stats(self) -> Stats:
        return read_stats(self._tally)

    def wait_ready(self, timeout: Seconds | None = None) -> None:
        """Open `min_size` connections and wait for them, for at most `timeout` or `acquire_timeout`."""
        limit = self._settings.acquire_timeout if timeout is None else seconds("timeout", timeout)
        deadline = monotonic() + limit
        branch = self._branch(current_holder())
        branch.reach(limit)

        def settled() -> bool:
            with LOCK:
                return branch.closing or branch.is_full()

        if not poll(branch.home, settled, deadline):
            failure = next(filter(None, map(diagnosis.last_failure, list(branch.lanes))), None)
            raise self._timeout_error(f"{self.name}: min_size was not reached within {limit:g} s") from failure
        if self._closed:
            raise self._closed_error()

    def clear(self) -> None:
        """Retire every connection: idle ones now, the others as they come back."""
        with LOCK:
            for branch in list(self._tally.branches):
                for lane in list(branch.lanes):
                    lane.clear()

    def resize(self, max_size: int | str | None) -> None:
        """Change `max_size` now. Connections above it close as they come back. The key stays the same."""
        with LOCK:
            self._settings = self._settings.updated({"max_size": max_size})
            for branch in list(self._branches.values()):
                branch.resize(self._settings)

    def close(self, timeout: Seconds | None = CLOSE_TIMEOUT) -> None:
        """Refuse new leases, wait up to `timeout` for the held ones, and then close those too."""
        close_pools([self], monotonic() + seconds("timeout", timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._let_go()

    def __repr__(self) -> str:
        return f"<Pool {self.name}{' (closed)' if self._closed else ''}>"

    def _let_go(self) -> None:
        """One user has finished with the pool. Others may share a persistent one."""
        if not self._persistent:
            self.close()

    def _branch(self, holder: Holder) -> Branch:
        """The calling greenlet's branch, made at the first use in each process and hub."""
        home = home_of(holder)
        if home.thread is None and home not in self._branches:
            notice_patching(home)  # the process may have been patched since this thread last looked
            home = home_of(holder)
        with LOCK:
            branch = self._branches.get(home)
            if branch is None:
                if self._closed:
                    raise self._closed_error()
                if self._persistent:
                    awake.make_room(self._source.full_error)
                branch = self._make_branch(home)
                settle(branch, self)
            return branch

    def _make_branch(self, home: Home) -> Branch:
        home.trace()
        return Branch(self, home, self._source, self._settings)

    def _pin(self) -> None:
        self._pinned = True
        for branch in list(self._branches.values()):
            branch.pin = self

    def _before_close(self, deadline: float) -> None:
        self.release()

    def _closed_error(self) -> PoolClosed:
        return self._source.closed_error(f"{self.name} is closed")

    def _timeout_error(self, message: str) -> PoolTimeout:
        return self._source.timeout_error(message)


def close_pools(closing: list[Pool[Any]], deadline: float) -> None:
    """Drain pools side by side, under one deadline."""
    forking.check()
    holder = current_holder()
    branches: list[Branch] = []
    try:
        for pool in closing:
            if not pool._closed:
                pool._before_close(deadline)
    finally:
        with LOCK:
            for pool in closing:
                pool._closed = True
                if pools.get(pool.key) is pool:
                    del pools[pool.key]
                for branch in list(pool._tally.branches):
                    branches.append(branch)
                    branch.asleep = False
                    branch.close()
                    branch.revoke(holder)  # it cannot return them while it waits here

    def drained() -> bool:
        with LOCK:
            branches[:] = [branch for branch in branches if not branch.try_finish()]
        return not branches

    if not drained() and not poll(current_home(), drained, deadline):
        with LOCK:
            for branch in branches:
                branch.revoke()
        poll(current_home(), drained, monotonic() + _LAST_CLOSES)
