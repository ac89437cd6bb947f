"""How a queue's slots go from state to state. But for a worker's `_run`, the caller holds LOCK."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from typing import Protocol

from greenlet import getcurrent

from greenpool._core import diagnosis
from greenpool._core.events import Event, Kind, Listeners
from greenpool._core.jobs import Job, Overdue
from greenpool._core.limit import GlobalLimit
from greenpool._core.pacing import OVERDUE_CONNECT
from greenpool._core.records import QueueRecords
from greenpool._core.slots import (
    CHECKING,
    CLOSING,
    GONE,
    IDLE,
    LENT,
    LOOSE,
    OPENING,
    RESETTING,
    Checkout,
    ConnectionHooks,
    Counters,
    DeferredConnectError,
    Reason,
    Slot,
    State,
    can_wait,
    cause_of,
)
from greenpool._runtime.forks import check_fork, shut_down
from greenpool._runtime.hub import HubContext, log
from greenpool._runtime.native import LOCK, monotonic
from greenpool._runtime.state import GreenletState
from greenpool._runtime.waiting import copy_exception
from greenpool.settings import UNLIMITED, Settings

# A connect that fails after the hub was blocked for this long may only have met its driver's timeout.
LONG_BLOCK = 1.0
REFILL_EVERY = 5.0  # while `min_size` has to wait for room


class Parent(Protocol):
    """The share of a pool that a queue belongs to."""

    name: str
    key: str
    hub: HubContext
    counters: Counters
    limit: GlobalLimit
    listeners: Listeners
    asleep: bool

    def watch(self, queue: QueueMoves) -> None:
        """Look after this queue at each tick, for as long as it is in use."""


class QueueMoves(QueueRecords):
    """The second of a `ConnectionQueue`'s three parts."""

    def __init__(self, parent: Parent, hooks: ConnectionHooks, settings: Settings, paused: bool = False) -> None:
        super().__init__(parent.name, parent.hub, parent.limit, hooks, settings, paused)
        self.parent = parent
        self._listening = parent.listeners.every

    def place(self, slot: Slot, now: float) -> None:
        """Send a loose slot to the oldest waiter, to the idle list, or to be closed."""
        if now >= slot.expires or (self._may_retire and self._is_spent(slot)):
            self._retire(slot, Reason.STALE)
        elif self.limit.pressed and self.capped and self.limit.wants(self, slot, now):
            self._retire(slot, Reason.IDLE)
        elif self.waiters:
            checkout = next(iter(self.waiters))
            self.hub.wake(checkout.waiter)
            del self.waiters[checkout]
            slot.state = LENT
            slot.checkout = checkout
            checkout.since = now
            checkout.slot = slot
            self._moved = True
        else:
            slot.since = now
            slot.state = IDLE
            self.idle.append(slot)

    def _take_idle(self, index: int) -> Slot:
        slot = self.idle[index]
        slot.state = LOOSE
        del self.idle[index]
        return slot

    def retire_idle(self, index: int, reason: Reason) -> None:
        self._retire(self._take_idle(index), reason)

    def retire_old(self, now: float) -> float:
        """Close idle connections that are too old or have idled too long. Returns when to look again."""
        due, index = UNLIMITED, 0
        while index < len(self.idle):
            slot = self.idle[index]
            until = min(slot.expires, slot.since + self.settings.max_idle)
            if now >= until:
                self.retire_idle(index, Reason.STALE if now >= slot.expires else Reason.IDLE)
            else:
                due = min(due, until)
                index += 1
        return due

    def supply(self, now: float) -> None:
        """See that a connection is on its way to each waiter, as far as the limits allow."""
        while self.idle and len(self.waiters) > len(self.returning):
            slot = self.idle[-1]
            if now - slot.since >= self.settings.max_idle:
                self.retire_idle(-1, Reason.IDLE)
            elif now >= slot.expires or self._is_trusted(slot, now):
                self.place(self._take_idle(-1), now)
            elif self.hooks.check is not None:
                self._start(self._take_idle(-1), CHECKING)
            else:
                self.retire_idle(-1, Reason.BROKEN)
        while self.is_short(now) and (not self.capped or self.limit.admit(self, next(reversed(self.waiters)))):
            self.open_one(now)
        while self._wants_more() and now >= self.pacing.retry_at() and self._can_open() and self._has_room_to_idle():
            self.open_one(now)

    def _has_room_to_idle(self) -> bool:
        return not self.capped or (self.limit.has_room() and self.limit.can_keep_idle(self))

    def refill_due(self, now: float) -> float:
        """When to try again for `min_size`."""
        if len(self.slots) >= self.settings.min_size:
            return UNLIMITED
        return self.pacing.retry_at() if self._wants_more() and self._has_room_to_idle() else now + REFILL_EVERY

    def is_filled(self) -> bool:
        """Whether it has its `min_size` connections, or as many as the limit on open files leaves it."""
        if self.paused or self.closed or self._established() >= self.settings.min_size:
            return True
        return self.capped and not self.opening and not self.limit.can_keep_idle(self)

    def open_one(self, now: float, first: Checkout | None = None) -> None:
        """`first` is a waiter who must have it, whoever came earlier."""
        slot = Slot(now)
        if first is not None:
            self.waiters.move_to_end(first, last=False)
        if self.hooks.permits:
            slot.client = self.hooks.connect()
            self.slots[slot] = None
            self.place(slot, now)
        else:
            self._start(slot, OPENING)

    def _retire(self, slot: Slot, reason: Reason) -> None:
        slot.expires = 0
        slot.reason = Reason.POOL_CLOSED if self.closed and reason is not Reason.BROKEN else reason
        if self.hooks.permits:
            self.hooks.close(slot.client, reason)
            self._drop(slot)
        else:
            self._start(slot, CLOSING)

    def _drop(self, slot: Slot) -> None:
        """Free the place of a slot that has no connection."""
        self.limit.remove(slot)
        for records in (self.opening, self.overdue, self.returning, self._closing, self.slots):
            records.pop(slot, None)
        slot.state = GONE
        slot.client = slot.worker = None
        if self.limit.pressed:
            self.limit.serve()
        self.supply(monotonic())

    def _dismiss(self, checkout: Checkout, error: BaseException) -> None:
        self.hub.wake(checkout.waiter)
        checkout.error = error
        del self.waiters[checkout]

    def dismiss_all(self, make_error: Callable[[], BaseException]) -> None:
        for checkout in list(self.waiters):
            self._dismiss(checkout, make_error())

    def _watch(self) -> None:
        self.parent.watch(self)
        self._needs_attention = self.settings.leak_after != UNLIMITED

    def try_rest(self) -> bool:
        """Whether it has no slot to look after. If so it asks for a tick when it next needs one."""
        resting = not self.slots if self.waiters else len(self.idle) == len(self.slots)
        if resting:
            self._needs_attention = True
        return resting

    def _emit(self, kind: Kind, seconds: float, owner: GreenletState | None = None, reason: str | None = None) -> None:
        if self._listening and (kind == "timeout" or not self.hooks.permits):
            self.parent.listeners.emit(Event(kind, self.parent.key, self.name, seconds, reason), self.hub, owner)

    def report_leak(self, checkout: Checkout, now: float) -> None:
        if checkout.origin is not None:
            self.hub.later(partial(diagnosis.report_leak, self.name, now - checkout.since, checkout.origin))
            checkout.origin = None

    # Jobs.

    def _start(self, slot: Slot, job: State, interrupted: bool = False) -> None:
        """Hand a loose slot to a worker."""
        self._watch()
        now = monotonic()
        hub = self.hub.or_current() if job is CLOSING else self.hub
        started = self.hub.running_time()
        hub.spawn(partial(self._run, slot, job, interrupted))
        slot.state = job
        slot.since = now
        slot.worker = None
        slot.started, slot.abandoned = started, False
        if job is OPENING:
            self.slots[slot] = self.opening[slot] = None
            if self.capped:
                self.limit.slots[slot] = self
        elif job is not CLOSING:
            self.returning[slot] = None
        else:
            self._closing[slot] = None
            if self.capped:
                self.limit.closing[slot] = None

    def restart(self, slot: Slot, now: float) -> None:
        """Spawn another worker for a job that has not begun. Only one of them will do it."""
        slot.since = now
        self.hub.spawn(partial(self._run, slot, slot.state, True))

    def _run(self, slot: Slot, kind: State, interrupted: bool) -> None:
        """A worker's whole life."""
        job, since = Job(self.hooks, kind, interrupted), slot.born
        with LOCK:
            if slot.state is not kind or slot.worker is not None:
                return
            slot.worker = getcurrent()
        try:
            job.run(slot)
        finally:
            check_fork()
            with LOCK:
                if slot.state is kind and not self.hub.forked:
                    self.finish(slot, job.worked, job.failure)
        if kind is CLOSING:
            self._emit("close", monotonic() - since, reason=slot.reason.name.lower())
        elif kind is OPENING and job.worked:
            self._emit("connect", monotonic() - since)
        if job.failure is not None and kind is not OPENING:
            log.debug("%s: %s raised %s", self.name, kind.name.lower(), type(job.failure).__name__)

    def finish(self, slot: Slot, worked: bool, failure: BaseException | None) -> None:
        """Move a slot on from its job."""
        job, now = slot.state, monotonic()
        if job is CLOSING:
            self.parent.counters.closed += 1
            return self._drop(slot)
        if job is OPENING and not worked:
            if failure is not None and not slot.abandoned:
                self._connect_failed(slot, failure, now)
            return self._drop(slot)
        if job is OPENING:
            self._opened(slot, now)
        if not worked:
            self._distrust(slot)
        self._count_out(slot)
        slot.state, slot.worker = LOOSE, None
        if worked and job is RESETTING and self._probe is not None and self.waiters and not self._probe(slot.client):
            self._start(slot, CHECKING)
        elif worked:
            self.place(slot, now)
        else:
            self._retire(slot, Reason.BROKEN)
        self.supply(now)

    def _count_out(self, slot: Slot) -> None:
        for records in (self.opening, self.overdue, self.returning):
            records.pop(slot, None)

    def _distrust(self, slot: Slot) -> None:
        """Its job has failed. What ended a connection while it idled has likely ended those that idled beside it."""
        slot.expires = 0
        while slot.state is CHECKING and self.idle and self.idle[0].since <= slot.since:
            self.retire_idle(0, Reason.BROKEN)

    def pass_over(self, slot: Slot) -> None:
        """Let a job go on, but find the waiters another connection."""
        self._count_out(slot)
        if slot.state is OPENING:
            self.overdue[slot] = None

    def abandon(self, slot: Slot) -> None:
        """Give up a job. The slot stays counted until its worker returns."""
        runtime = self.hub.runtime
        if slot.worker is not None and (slot.state is not CLOSING or self.hub.is_here()):
            runtime.interrupt(slot.worker, Overdue())
        if slot.state in (CHECKING, RESETTING) and not runtime.cooperative:
            shut_down(slot.client)  # the only way to stop a thread
        self._distrust(slot)
        self._count_out(slot)
        slot.abandoned = True

    def time_out(self, slot: Slot, now: float) -> None:
        self.abandon(slot)
        if slot.state is OPENING:
            self._connect_failed(slot, self.hooks.errors.timeout(diagnosis.connect_timed_out(self)), now)

    def _opened(self, slot: Slot, now: float) -> None:
        self.parent.counters.created += 1
        for overtaken in list(self.overdue):
            if overtaken.started + self.pacing.patience(OVERDUE_CONNECT) < slot.started:
                self.abandon(overtaken)
        self.pacing.connected(self.age_of(slot))
        self.last_failure, self._backing_off = None, False
        self._warned = self._warned and self._established() + 1 < self.settings.min_size
        slot.born = now
        if slot.expires:
            # Jitter, so that connections opened in one burst do not all end in another.
            slot.expires = now + self.settings.max_lifetime * random.uniform(0.95, 1)

    def _connect_failed(self, slot: Slot, failure: BaseException, now: float) -> None:
        self._count_out(slot)
        blocked = now - slot.born - self.age_of(slot) >= LONG_BLOCK
        excused = blocked and slot.born < self.pacing.failing_since
        self.pacing.failed(now)
        self.last_failure = cause = cause_of(failure)
        if excused:
            return
        if not self._warned and not self.closed and self._established() < self.settings.min_size:
            self._warned = True
            self.hub.later(partial(diagnosis.report_below_minimum, self.name, self.settings, type(cause)))
        serving = self._is_serving()
        may_yet_serve = isinstance(failure, DeferredConnectError) and bool(self.opening)
        self._backing_off = can_wait(failure, self.hooks) and (serving or may_yet_serve)
        if self._backing_off:
            return
        if cause is not failure and not serving:
            self.dismiss_all(lambda: copy_exception(cause))
        # Whoever came after this connect began deserves an attempt of their own.
        if self.waiters and (oldest := next(iter(self.waiters))).since <= slot.since:
            self._dismiss(oldest, cause)
