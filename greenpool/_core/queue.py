"""The pool's state machine. Every driver on every runtime lends its connections through a `ConnectionQueue`."""

from __future__ import annotations

import random
import traceback
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from greenlet import getcurrent, gettrace

from greenpool._core import diagnosis
from greenpool._core.events import Event, Kind, Listeners
from greenpool._core.jobs import Job, Overdue
from greenpool._core.limit import GlobalLimit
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
    cause_of,
)
from greenpool._runtime.forks import INHERITED, check_fork, process, sever, sever_worker
from greenpool._runtime.hub import HubContext, log
from greenpool._runtime.native import LOCK, is_locked, monotonic
from greenpool._runtime.state import GreenletState
from greenpool._runtime.waiting import copy_exception
from greenpool.settings import UNLIMITED, Settings

# A wait at least this long can be a tick late, and so needs no timer of its own.
LONG_WAIT = 5.0
# Waking in waves is cheapest, until the queue is so long that waiters' objects outlive the young collections.
LONG_QUEUE = 256
FIRST_RETRY, LAST_RETRY = 0.1, 10.0


class Asleep(Exception):
    """The queue's key was put to sleep after the caller had looked it up. Look it up again."""


class Parent(Protocol):
    """The share of a pool that a queue belongs to."""

    name: str
    key: str
    hub: HubContext
    counters: Counters
    limit: GlobalLimit
    listeners: Listeners
    asleep: bool

    def watch(self, queue: ConnectionQueue) -> None:
        """Look after this queue at each tick, for as long as it is in use."""


class ConnectionQueue:
    """A bounded set of like connections in one hub, and the queue for them.

    The rules:

    - Only its own methods change its state and that of its slots.
    - State changes only under `LOCK`, and nothing yields there. Whatever can block is a job, which a
      background worker runs while the slot keeps its place under the limit.
    - A free slot goes straight to the oldest waiter. Idle slots go out newest first.
    - A signal handler can raise at any call. So a move wakes or spawns first, which is harmless alone,
      and then changes the records in statements with no call among them. A slot that is left between
      two moves is `LOOSE`, and the next tick places it.
    """

    def __init__(self, parent: Parent, hooks: ConnectionHooks, settings: Settings, paused: bool = False) -> None:
        self.parent = parent
        self.name, self.hub, self.limit = parent.name, parent.hub, parent.limit
        self._listening = parent.listeners.every
        self.hooks = hooks
        self.slots: dict[Slot, None] = {}
        self.idle: list[Slot] = []  # oldest first
        self.waiters: OrderedDict[Checkout, None] = OrderedDict()
        self.opening: dict[Slot, None] = {}
        self.returning: dict[Slot, None] = {}  # being checked or reset
        self.capped = hooks.capped and not hooks.permits
        self.closed = False
        self.paused = paused  # the server is known to be down, so `min_size` is not kept up
        self.last_failure: BaseException | None = None
        self._shrinking = False  # a resize has left more slots than `max_size`
        self._retry_at = 0.0  # no connect that can wait starts before this
        self._failures = 0
        self._needs_attention = True  # `acquire` has more to do than lend
        self._apply(settings)

    def _apply(self, settings: Settings) -> None:
        self.settings = settings
        checked = self.hooks.check or self.hooks.probe
        self._fresh_for = min(settings.max_idle, settings.check_after if checked else UNLIMITED)
        self._max_uses = settings.max_uses

    # Lending. These run in the caller.

    def acquire(self, checkout: Checkout, owner: GreenletState, timeout: float | None) -> Any:
        """Get `checkout` a connection, in its turn. `timeout` is None for the queue's own."""
        checkout.slot = checkout.waiter = checkout.origin = None
        checkout.interrupted = checkout.broken = False
        checkout.queue = self
        checkout.owner = owner
        checkout.scope = owner.scope
        checkout.throws = owner.throws
        checkout.since = now = monotonic()
        if is_locked():
            return self._lend_uncounted(checkout)
        if self._needs_attention and self.settings.leak_after != UNLIMITED:
            checkout.origin = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
        with LOCK:
            if self._needs_attention:
                self._watch()
            idle = self.idle
            if idle and not self.waiters:
                slot = idle[-1]
                if now - slot.since < self._fresh_for and now < slot.expires:
                    del idle[-1]
                    slot.state = LENT
                    slot.checkout = checkout
                    checkout.slot = slot
                    owner.checkouts[checkout] = None
                    if not self._listening:
                        return slot.client
        try:
            client = self._wait(checkout, now, timeout) if checkout.slot is None else checkout.slot.client
            if self._listening:
                self._emit("checkout", monotonic() - now)
        except BaseException:
            self.take_back(checkout, inline=True)
            raise
        return client

    def _lend_uncounted(self, checkout: Checkout) -> object:
        """For a signal handler or finalizer that has cut into the accounting: no turn can come until it returns."""
        if self.closed:
            self._refuse(checkout.owner)
        slot = Slot(checkout.since)
        try:
            slot.client = self.hooks.connect()
        except Exception as failure:
            raise cause_of(failure) from None
        self.parent.counters.created += not self.hooks.permits
        slot.state, slot.expires, slot.checkout, checkout.slot = LENT, 0, checkout, slot
        checkout.owner.checkouts[checkout] = None
        return slot.client

    def _wait(self, checkout: Checkout, now: float, timeout: float | None) -> object:
        hub, settings = self.hub, self.settings
        if timeout is None:
            timeout = settings.acquire_timeout
        runtime = hub.runtime
        deadline = now + timeout
        own_timer = timeout < LONG_WAIT or timeout != settings.acquire_timeout
        if hub.thread is None:
            hub.notice_patching()
        with LOCK:
            if self.closed or len(self.waiters) >= settings.max_waiting:
                self._refuse(checkout.owner)
            checkout.deadline, checkout.error = UNLIMITED if own_timer else deadline, None
            checkout.waiter = waiter = runtime.waiter()
            checkout.owner.checkouts[checkout] = self.waiters[checkout] = None
            if self.idle or len(self.slots) < settings.max_size:
                self.supply(now)
            elif hub.thread is None:
                diagnosis.refuse_certain_deadlock(self)
            if not hub.awaited:
                hub.rouse()
                hub.awaited = True
        while checkout.slot is None:
            runtime.park(waiter, min(max(deadline - now, 0), 3600) if own_timer else None, False)
            if checkout.slot is None:
                now = monotonic()
                with LOCK:
                    if checkout.slot is None:
                        self._raise_if_over(checkout, now >= deadline, timeout)
                        checkout.waiter = waiter = runtime.waiter()
        client = checkout.slot.client
        checkout.throws = checkout.owner.throws
        checkout.waiter = None
        return client

    def _refuse(self, owner: GreenletState) -> None:
        if self.closed:
            raise Asleep if self.parent.asleep and not self.hub.forked else self.closed_error()
        spare = self.settings.max_size - sum(slot.state is LENT for slot in self.slots)
        if len(self.waiters) - spare >= self.settings.max_waiting:
            owner.refusals += 1
            raise self.hooks.errors.full(diagnosis.too_many_waiters(self))

    def _raise_if_over(self, checkout: Checkout, late: bool, timeout: float) -> None:
        if checkout.error is not None:
            error, checkout.error = checkout.error, None
            raise error
        if self.closed:
            raise self.closed_error()
        if late:
            self.parent.counters.timeouts += 1
            checkout.owner.refusals += 1
            self.waiters.pop(checkout, None)
            self._emit("timeout", monotonic() - checkout.since)
            raise self.hooks.errors.timeout(diagnosis.timed_out(self, timeout)) from diagnosis.last_failure(self)

    def closed_error(self) -> Exception:
        return self.hooks.errors.closed(INHERITED if self.hub.forked else f"{self.name} is closed")

    def was_interrupted(self, checkout: Checkout) -> bool:
        """Whether an exception may have cut one of its holder's calls short."""
        hub = self.hub
        if gettrace() is not hub.tracer:
            hub.check_tracer()
        return checkout.interrupted or checkout.throws != checkout.owner.throws or checkout.since <= hub.untraced_at

    def vouch_for(self, checkout: Checkout) -> None:
        """Its driver has proved that no reply is unread."""
        checkout.interrupted, checkout.throws = False, checkout.owner.throws

    def release(self, checkout: Checkout, inline: bool = True) -> None:
        """`take_back` for holders, which may be finalizers or signal handlers in the middle of the accounting."""
        if is_locked():
            self.hub.later(partial(self.take_back, checkout))
        elif self.hooks.exclusive or self.hooks.reset is not None:
            self.take_back(checkout, inline)
        else:
            self._settle(checkout, False)

    def take_back(self, checkout: Checkout, inline: bool = False) -> None:
        """End `checkout`, whatever it has come to. Harmless a second time. Blocks only for an `inline` reset."""
        hooks, must_reset = self.hooks, False
        if checkout.waiter is None and checkout.slot is not None:
            if hooks.exclusive and self.was_interrupted(checkout):
                checkout.interrupted = True
            if hooks.reset is None:
                if checkout.interrupted:
                    checkout.broken = True
            elif not checkout.broken:
                if inline or hooks.permits:
                    return self._reset_inline(checkout, hooks.reset)
                must_reset = True
        self._settle(checkout, must_reset)

    def _reset_inline(self, checkout: Checkout, reset: Callable[[object, bool], object]) -> None:
        """Reset in the holder, so that it is done when the lease ends. Unless it finishes, the client is closed."""
        throws = checkout.owner.throws
        try:
            checkout.broken = True
            check_fork()
            if (slot := checkout.slot) is not None:
                checkout.broken = reset(slot.client, checkout.interrupted) is False
        except Exception as error:
            if checkout.owner.was_interrupted_by(error, throws):
                raise
            failure = type(error).__name__
        else:
            return
        finally:
            self._settle(checkout, False)
        log.warning("%s: a reset raised %s, so the connection was closed", self.name, failure)

    def _settle(self, checkout: Checkout, must_reset: bool) -> None:
        now = monotonic()
        with LOCK:
            slot, held = checkout.slot, checkout.owner.checkouts
            if checkout in held:
                del held[checkout]
            if slot is None:
                if checkout in self.waiters:
                    del self.waiters[checkout]
                return
            checkout.slot = slot.checkout = None
            slot.state = LOOSE
            slot.uses += 1
            if checkout.broken or must_reset:
                expires, slot.expires = slot.expires, 0  # so that it is never lent as it is
                if checkout.broken:
                    self._retire(slot, Reason.BROKEN)
                else:
                    self._start(slot, RESETTING, checkout.interrupted)
                    slot.expires = expires
            else:
                self.place(slot, now)
        if self._listening and checkout.waiter is None:
            self._emit("release", now - checkout.since, checkout.owner)

    def revoke(self, checkout: Checkout) -> None:
        """Close a lent connection under its holder."""
        checkout.broken = True
        self._settle(checkout, False)

    def transfer(self, checkout: Checkout, heir: GreenletState) -> None:
        """Make it another greenlet's."""
        with LOCK:
            held = checkout.owner.checkouts
            if checkout in held:
                del held[checkout]
                heir.checkouts[checkout] = None
                checkout.owner, checkout.scope, checkout.throws = heir, heir.scope, heir.throws

    def _emit(self, kind: Kind, seconds: float, owner: GreenletState | None = None, reason: str | None = None) -> None:
        if self._listening and (kind == "timeout" or not self.hooks.permits):
            self.parent.listeners.emit(Event(kind, self.parent.key, self.name, seconds, reason), self.hub, owner)

    # Moves. The caller holds LOCK.

    def place(self, slot: Slot, now: float) -> None:
        """Send a loose slot to the oldest waiter, to the idle list, or to be closed."""
        if now >= slot.expires or slot.uses >= self._max_uses or (self._shrinking and self._has_surplus()):
            self._retire(slot, Reason.STALE)
        elif self.limit.pressed and self.capped and self.limit.wants(self, slot, now):
            self._retire(slot, Reason.IDLE)
        elif self.waiters:
            checkout = next(iter(self.waiters))
            self.hub.wake(checkout.waiter, len(self.waiters) > LONG_QUEUE)
            del self.waiters[checkout]
            slot.state = LENT
            slot.checkout = checkout
            checkout.since = now
            checkout.slot = slot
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
        due, spare, index = UNLIMITED, self.staying() - self.settings.min_size, 0
        while index < len(self.idle):
            slot = self.idle[index]
            idle_until = slot.since + self.settings.max_idle if spare > 0 else UNLIMITED
            if now >= min(slot.expires, idle_until):
                self.retire_idle(index, Reason.STALE if now >= slot.expires else Reason.IDLE)
                spare -= 1
            else:
                due = min(due, slot.expires, idle_until)
                index += 1
        return due

    def supply(self, now: float) -> None:
        """See that a connection is on its way to each waiter, as far as the limits allow."""
        hooks = self.hooks
        while self.idle and len(self.waiters) > len(self.returning):
            slot = self.idle[-1]
            idled = now - slot.since
            unchecked = idled >= self.settings.check_after and now < slot.expires
            if idled >= self.settings.max_idle and len(self.slots) > self.settings.min_size:
                self.retire_idle(-1, Reason.IDLE)
            elif unchecked and hooks.check is not None:
                self._start(self._take_idle(-1), CHECKING)
            elif unchecked and hooks.probe is not None and not hooks.probe(slot.client):
                self.retire_idle(-1, Reason.BROKEN)
            else:
                self.place(self._take_idle(-1), now)
        while self.is_short(now) and (not self.capped or self.limit.admit(self)):
            self.open_one(now)
        while self._is_below_minimum(now) and (not self.capped or self.limit.has_room()):
            self.open_one(now)

    def _can_open(self) -> bool:
        settings = self.settings
        return not self.closed and len(self.slots) < settings.max_size and len(self.opening) < settings.max_connecting

    def is_short(self, now: float) -> bool:
        """Whether a waiter needs a new connection that this queue's own limits allow."""
        if len(self.waiters) <= len(self.opening) + len(self.returning) or not self._can_open():
            return False
        deferred = isinstance(self.last_failure, DeferredConnectError)
        return not (deferred and now < self._retry_at and self._is_serving())

    def _is_below_minimum(self, now: float) -> bool:
        wanted = len(self.slots) < self.settings.min_size
        return wanted and not self.paused and now >= self._retry_at and self._can_open()

    def _is_serving(self) -> bool:
        return any(slot.state in (IDLE, LENT) for slot in self.slots)

    def is_busy(self) -> bool:
        return bool(self.waiters) or any(slot.state not in (IDLE, CLOSING) for slot in self.slots)

    def staying(self) -> int:
        return sum(slot.state is not CLOSING for slot in self.slots)

    def open_one(self, now: float) -> None:
        slot = Slot(now)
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
        for records in (self.opening, self.returning, self.slots):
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

    def expire(self, slot: Slot, at: float = 0) -> None:
        """Retire it when it is first free after `at`."""
        slot.expires = min(slot.expires, at)
        if slot.state is IDLE:
            self._watch()

    def clear(self, chosen: Callable[[Slot], bool] = lambda slot: True) -> None:
        """Retire the chosen slots: idle ones now, the others as they come free."""
        for slot in self.slots:
            if chosen(slot):
                slot.expires = 0
        self.retire_old(monotonic())

    def set_paused(self, paused: bool) -> None:
        """Say whether the server is known to be down."""
        self.paused = paused
        if not paused:
            self._retry_at = 0
            self.supply(monotonic())

    def resize(self, settings: Settings) -> None:
        self._apply(settings)
        while self._has_surplus() and self.idle:
            self.retire_idle(0, Reason.STALE)
        self.supply(monotonic())

    def _has_surplus(self) -> bool:
        self._shrinking = self.staying() > self.settings.max_size
        return self._shrinking

    def close(self) -> None:
        self.closed = True
        self.dismiss_all(self.closed_error)
        self.clear()

    def forget(self) -> None:
        """In a forked child: let go of everything, and touch none of the parent's sockets."""
        self.closed = True
        self.dismiss_all(self.closed_error)
        for slot in self.slots:
            if slot.checkout is not None:
                slot.checkout.slot = None
            if not self.hooks.permits:
                process.inherited.append(slot.client)
                sever([slot.client], depth=1 if self.hooks.exclusive else 2)
                if slot.worker is not None:
                    sever_worker(slot.worker)
            slot.state, slot.checkout = GONE, None
        self.slots.clear()
        self.idle.clear()

    def _watch(self) -> None:
        self.parent.watch(self)
        self._needs_attention = self.settings.leak_after != UNLIMITED

    def try_rest(self) -> bool:
        """Whether it is out of use, and needs no tick until it asks for one."""
        resting = not self.waiters and len(self.idle) == len(self.slots)
        if resting:
            self._needs_attention = True
        return resting

    # Jobs. But for `_run`, the caller holds LOCK.

    def _start(self, slot: Slot, job: State, interrupted: bool = False) -> None:
        """Hand a loose slot to a worker."""
        self._watch()
        now = monotonic()
        hub = self.hub.or_current() if job is CLOSING else self.hub
        hub.spawn(partial(self._run, slot, job, interrupted))
        slot.state = job
        slot.since = now
        slot.worker = None
        slot.deadline = now + self.settings.connect_timeout
        if job is OPENING:
            self.slots[slot] = self.opening[slot] = None
            if self.capped:
                self.limit.slots[slot] = self
        elif job is not CLOSING:
            self.returning[slot] = None
        elif self.capped:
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
            if failure is not None and slot in self.opening:
                self._connect_failed(slot, failure, now)
            return self._drop(slot)
        if job is OPENING:
            self._opened(slot, now)
        if not worked:
            slot.expires = 0
        self.opening.pop(slot, None)
        self.returning.pop(slot, None)
        slot.state, slot.worker = LOOSE, None
        if worked:
            self.place(slot, now)
        else:
            self._retire(slot, Reason.BROKEN)
        self.supply(now)

    def give_up(self, slot: Slot, now: float) -> None:
        """Stop waiting for a job. A thread cannot be stopped, so the slot stays counted until its worker returns."""
        if slot.worker is not None and (slot.state is not CLOSING or self.hub.is_here()):
            self.hub.runtime.interrupt(slot.worker, Overdue())
        slot.deadline, slot.expires = UNLIMITED, 0
        if slot in self.opening:
            self._connect_failed(slot, self.hooks.errors.timeout(diagnosis.connect_timed_out(self)), now)
        self.opening.pop(slot, None)
        self.returning.pop(slot, None)

    def _opened(self, slot: Slot, now: float) -> None:
        self.parent.counters.created += 1
        self._failures, self.last_failure, self._retry_at = 0, None, 0.0
        slot.born = now
        if slot.expires:
            # Jitter, so that connections opened in one burst do not all end in another.
            slot.expires = now + self.settings.max_lifetime * random.uniform(0.95, 1)

    def _connect_failed(self, slot: Slot, failure: BaseException, now: float) -> None:
        self._retry_at = now + min(FIRST_RETRY * 2 ** min(self._failures, 10), LAST_RETRY)
        self._failures += 1
        cause, deferred = cause_of(failure), isinstance(failure, DeferredConnectError)
        self.last_failure = failure if deferred else cause
        if cause is not failure and self._is_serving():
            if deferred:
                return
        elif cause is not failure:
            self.dismiss_all(lambda: copy_exception(cause))
        # Whoever came after this connect began deserves an attempt of their own.
        if self.waiters and (oldest := next(iter(self.waiters))).since <= slot.since:
            self._dismiss(oldest, cause)

    def report_leak(self, checkout: Checkout, now: float) -> None:
        if checkout.origin is not None:
            self.hub.later(partial(diagnosis.report_leak, self.name, now - checkout.since, checkout.origin))
            checkout.origin = None
