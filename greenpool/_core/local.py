"""A pool's records, and its share of each hub. A pool with no share is asleep: it is memory and nothing else."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from greenpool._core.awake import AwakeKeys
from greenpool._core.events import Listeners
from greenpool._core.limit import GlobalLimit
from greenpool._core.moves import QueueMoves
from greenpool._core.queue import Asleep, ConnectionQueue
from greenpool._core.slots import Checkout, ConnectionHooks, Counters
from greenpool._core.upkeep import Upkeep
from greenpool._runtime.forks import UNFORKED, check_fork
from greenpool._runtime.hub import HubContext
from greenpool._runtime.native import LOCK, monotonic
from greenpool._runtime.state import GreenletState
from greenpool.errors import PoolClosed
from greenpool.settings import UNLIMITED, Settings

SLEEP_AFTER = 1.0  # with no connection and no use


@dataclass(frozen=True)
class Commons:
    """What all the pools of a process share."""

    limit: GlobalLimit = field(default_factory=GlobalLimit)
    awake: AwakeKeys = field(default_factory=AwakeKeys)
    listeners: Listeners = field(default_factory=Listeners)


class PoolCore:
    """What stands behind a `Pool`. It outlives that for as long as connections take to close."""

    def __init__(self, commons: Commons, hooks: ConnectionHooks, settings: Settings, name: str, key: str) -> None:
        self.commons, self.hooks, self.settings = commons, hooks, settings
        self.name, self.key = name, key
        self.handle: Callable[[], object] = lambda: None  # a weak reference to what users hold
        self.by_hub: dict[HubContext | None, LocalPool] = {}
        self.local_pools: dict[LocalPool, None] = {}  # those too that are still closing
        self.counters = Counters()
        self.closed = False
        self.persistent = False  # equal options find it
        self.pinned = False  # and its connections keep the handle alive
        # The look-up of its key needs these, and holds them only weakly.
        self.tokens: object = None
        self.spellings: dict[object, object] = {}

    def local(self, state: GreenletState) -> LocalPool:
        """The share of the calling greenlet's hub, made at the first use in each process and hub."""
        if not UNFORKED[0]:
            check_fork()
        hub = state.find_hub()
        if (local := self.by_hub.get(hub)) is not None:
            return local
        if hub.thread is None:
            hub.notice_patching()  # the process may have been patched since this thread last looked
            hub = state.find_hub()
        with LOCK:
            local = self.by_hub.get(hub)
            if local is None:
                if self.closed:
                    raise self.closed_error()
                if self.persistent:
                    self.commons.awake.make_room(self.hooks.errors.full)
                local = self.make_local(hub)
                hub.maintained[local] = self.local_pools[local] = None
                self.by_hub[hub] = local
                if self.persistent:
                    self.commons.awake[local] = None
                hub.rouse()
                if self.settings.min_size:
                    for queue in local.queues:
                        queue.supply(monotonic())
            return local

    def acquire(self, checkout: Checkout, state: GreenletState, timeout: float | None) -> Any:
        """A connection or permit for a lease, even if the key is put to sleep after it was looked up."""
        local = self.by_hub.get(state.hub)
        while True:
            try:
                return (local or self.local(state)).queue.acquire(checkout, state, timeout)
            except Asleep:
                local = None

    def make_local(self, hub: HubContext) -> LocalPool:
        hub.trace()
        return LocalPool(self, hub, self.settings)

    def before_close(self, deadline: float) -> None:
        """Say goodbye to the server. This may block."""

    def pin(self) -> None:
        """The caller holds LOCK."""
        self.pinned = True
        for local in list(self.by_hub.values()):
            local.pin = self.handle()

    def queues(self) -> list[ConnectionQueue]:
        with LOCK:
            return [queue for local in list(self.local_pools) for queue in list(local.queues)]

    def closed_error(self) -> PoolClosed:
        return self.hooks.errors.closed(f"{self.name} is closed")


class LocalPool:
    """A pool's queues in one hub. Its methods run under LOCK and never block."""

    def __init__(self, core: PoolCore, hub: HubContext, lease_settings: Settings) -> None:
        self.core, self.hub = core, hub
        self.name, self.key, self.counters, self.settings = core.name, core.key, core.counters, core.settings
        self.limit, self.listeners = core.commons.limit, core.commons.listeners
        handle = core.handle()
        self.pin = handle if core.pinned else None
        self._handle: object = handle and weakref.ref(handle, lambda _: hub.later(self._lose_handle))
        self.asleep = False
        self.closing = False
        self.due = 0.0
        self.used = True
        self._empty_since = UNLIMITED
        self.queue = ConnectionQueue(self, core.hooks, lease_settings)  # the one that leases draw on
        self.queues = {self.queue: None}

    def watch(self, queue: QueueMoves) -> None:
        self.hub.watch(Upkeep(queue, self._tend_soon))

    def _tend_soon(self) -> None:
        self.due = 0

    def is_busy(self) -> bool:
        return any(queue.is_busy() for queue in self.queues)

    def is_full(self) -> bool:
        """Whether it has its `min_size` connections."""
        return all(queue.is_filled() for queue in self.queues)

    def reach(self, timeout: float) -> None:
        """Find the servers, if there are any to find. Unlike the rest, this may block."""

    def tend(self, now: float) -> None:
        self.limit.tend(now)
        self.due = UNLIMITED
        for queue in list(self.queues):
            if queue.closed and not queue.slots and queue is not self.queue:
                del self.queues[queue]
                continue
            self.due = min(self.due, queue.retire_old(now))
            queue.supply(now)
            self.due = min(self.due, queue.refill_due(now))
        in_use = any(queue.waiters or (queue.slots and not queue.hooks.permits) for queue in self.queues)
        if in_use or (self.settings.min_size and self.core.handle() is not None):
            self._empty_since = UNLIMITED  # a queue says when it comes to rest
        else:
            self.due = now
            self._empty_since = now if self.used or self.is_busy() else min(self._empty_since, now)
            if now - self._empty_since >= SLEEP_AFTER:
                self.evict()
        self.used = False

    def resize(self, settings: Settings) -> None:
        self.settings = settings
        self.queue.resize(settings)

    def evict(self) -> None:
        """Put the key to sleep here. Its next use makes a new `LocalPool`."""
        if not self.closing:
            self.asleep = True
            self._detach()
            self.close()

    def shut(self) -> None:
        """Close for good, even if it was only going to sleep."""
        self.asleep = False
        self.close()

    def _lose_handle(self) -> None:
        with LOCK:
            self.close()

    def close(self) -> None:
        """Refuse new work, and close each connection as it comes free."""
        self.hub.watch(self)
        self.closing = True
        self.core.commons.awake.pop(self, None)
        self.queue.close()

    def revoke(self, owner: GreenletState | None = None) -> None:
        """Close the connections that `owner`, or anybody, still has."""
        for queue in list(self.queues):
            for slot in list(queue.slots):
                if slot.checkout is not None and owner in (None, slot.checkout.owner):
                    queue.revoke(slot.checkout)

    def tick(self, now: float) -> bool:
        """Watched while closing."""
        return not self.try_finish()

    def is_drained(self) -> bool:
        return all(queue.is_drained() for queue in self.queues)

    def try_finish(self) -> bool:
        if not self.is_drained():
            return False
        self._leave()
        return True

    def _detach(self) -> None:
        if self.core.by_hub.get(self.hub) is self:
            del self.core.by_hub[self.hub]

    def _leave(self) -> None:
        self._detach()
        self._handle = self.pin = None
        self.core.local_pools.pop(self, None)
        self.hub.maintained.pop(self, None)

    def forget(self) -> None:
        self.closing = True
        for queue in self.queues:
            queue.forget()
        self._leave()
