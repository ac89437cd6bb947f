"""The public `Pool`."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Generic, Self, TypeVar, Unpack, cast

from greenpool._api import closing, factories
from greenpool._api.interfaces import IDriver
from greenpool._api.lease import Lease, Steps, current, release_current
from greenpool._api.loans import Loan
from greenpool._api.proxy import Proxy
from greenpool._api.registry import registry
from greenpool._api.transactions import Transactions
from greenpool._core.local import PoolCore
from greenpool._core.statistics import Stats, read_stats
from greenpool._runtime.forks import check_fork
from greenpool._runtime.native import LOCK, monotonic
from greenpool._runtime.state import current_state
from greenpool._runtime.waiting import poll
from greenpool.settings import Count, Seconds, Settings, SettingsKeywords, seconds

T = TypeVar("T")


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

    def __init__(
        self,
        factory: Callable[[], T] | IDriver | PoolCore,
        *,
        check: Callable[[T], object] | None = None,
        reset: Callable[[T], object] | None = None,
        close: Callable[[T], object] | None = None,
        **settings: Unpack[SettingsKeywords],
    ) -> None:
        if isinstance(factory, PoolCore):  # from `get_pool`, which has worked out the key
            core = factory
        else:
            hooks = factories.hooks_of(factory, check, reset, close)
            name, key = factories.label_of(factory), os.urandom(16).hex()
            core = PoolCore(registry.commons, hooks, Settings().updated(settings), name, key)
        self._core, self.name, self.key = core, core.name, core.key
        self._steps: Steps | None = None
        if isinstance(core.hooks, factories.TransactionalHooks):
            self._steps = Transactions(core.hooks.driver)
        core.handle = weakref.ref(self)
        if not core.persistent:
            registry.by_key[core.key] = core

    def lease(self, timeout: Seconds | None = None) -> Lease[T]:
        """A client for a `with` block, shared only with blocks inside it. `timeout` replaces `acquire_timeout`."""
        lease: Lease[T] = Lease()
        lease.pool = self
        lease.core = self._core
        lease.steps = self._steps
        lease.hold = lease.site = None
        lease.timeout = None if timeout is None else seconds("timeout", timeout)
        return lease

    def current(self) -> T:
        """This greenlet's own client, until its scope ends or the greenlet does."""
        return current(self._core, self._steps)  # type: ignore[no-any-return]

    def release(self) -> None:
        """Give back what `current()` took in this scope. Harmless when nothing is held."""
        release_current(self._core)

    def checkout(self, timeout: Seconds | None = None, on_abandon: Callable[[], object] | None = None) -> Loan[T]:
        """A client for a framework's own pool: it belongs to no block or scope, and nobody shares it.

        `on_abandon` is called in the background if the calling greenlet ends before the release.
        """
        return Loan(self._core, None if timeout is None else seconds("timeout", timeout), on_abandon)

    @property
    def client(self) -> T:
        """A client that is safe to keep at module level and use from any greenlet."""
        return cast(T, Proxy(self))

    @property
    def settings(self) -> Settings:
        """Its settings, normalised."""
        return self._core.settings

    @property
    def persistent(self) -> bool:
        """Whether equal arguments find it again, so that others may be using it."""
        return self._core.persistent

    @property
    def closed(self) -> bool:
        return self._core.closed

    @property
    def asleep(self) -> bool:
        """Whether it has no socket and no background work in this process."""
        return not self._core.local_pools

    def stats(self) -> Stats:
        check_fork()
        return read_stats(self._core)

    def wait_ready(self, timeout: Seconds | None = None) -> None:
        """Open `min_size` connections and wait for them, for at most `timeout` or `acquire_timeout`."""
        core = self._core
        limit = core.settings.acquire_timeout if timeout is None else seconds("timeout", timeout)
        deadline = monotonic() + limit
        local = core.local(current_state())
        local.reach(limit)

        def settled() -> bool:
            with LOCK:
                return local.closing or local.is_full()

        if not poll(local.hub, settled, deadline):
            failure = next((queue.last_failure for queue in list(local.queues) if queue.last_failure), None)
            raise core.hooks.errors.timeout(f"{self.name}: min_size was not reached within {limit:g} s") from failure
        if core.closed:
            raise core.closed_error()

    def clear(self) -> None:
        """Retire every connection: idle ones now, the others as they come back."""
        check_fork()
        with LOCK:
            for queue in self._core.queues():
                queue.clear()

    def resize(self, max_size: Count | None) -> None:
        """Change `max_size` now. Connections above it close as they come back. The key stays the same."""
        check_fork()
        core = self._core
        with LOCK:
            core.settings = core.settings.updated({"max_size": max_size})
            for local in list(core.by_hub.values()):
                local.resize(core.settings)

    def close(self, timeout: Seconds | None = closing.CLOSE_TIMEOUT) -> None:
        """Refuse new leases, wait up to `timeout` for the held ones, and then close those too."""
        deadline = monotonic() + seconds("timeout", timeout)
        try:
            self.release()
        finally:
            closing.close([self._core], deadline)

    def retire(self) -> None:
        """Refuse new leases and close the idle connections. Held ones are left alone, and close as they come back."""
        closing.retire(self._core, monotonic() + closing.LAST_CLOSES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """One user has finished with the pool. Others may share a persistent one."""
        if not self.persistent:
            self.close()

    def __repr__(self) -> str:
        return f"<Pool {self.name}{' (closed)' if self.closed else ''}>"


def pools() -> list[Pool[object]]:
    """Every open pool of this process."""
    return [pool for core in registry.cores() if isinstance(pool := core.handle(), Pool)]
