"""The pool's state machine. Every driver on every runtime lends its connections through a `ConnectionQueue`."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from greenlet import getcurrent, gettrace

from greenpool._core import diagnosis
from greenpool._core.moves import QueueMoves
from greenpool._core.slots import (
    CHECKING,
    GONE,
    IDLE,
    LENT,
    LOOSE,
    RESETTING,
    Checkout,
    Reason,
    Slot,
    cause_of,
)
from greenpool._runtime.forks import check_fork, process, sever, sever_worker
from greenpool._runtime.hub import log
from greenpool._runtime.native import LOCK, is_locked, monotonic
from greenpool._runtime.state import GreenletState
from greenpool.settings import UNLIMITED, Settings, StallTimeout

# A wait at least this long can be a tick late, and so needs no timer of its own.
LONG_WAIT = 5.0


class Asleep(Exception):
    """The queue's key was put to sleep after the caller had looked it up. Look it up again."""


class ConnectionQueue(QueueMoves):
    """A bounded set of like connections in one hub, and the queue for them.

    Its records are in `QueueRecords`, the moves between states in `QueueMoves`, and lending here. The rules:

    - Only its own methods change its state and that of its slots.
    - State changes only under `LOCK`, and nothing yields there. Whatever can block is a job, which a
      background worker runs while the slot keeps its place under the limit.
    - A free slot goes straight to the oldest waiter. Idle slots go out newest first.
    - A signal handler can raise at any call. So a move wakes or spawns first, which is harmless alone,
      and then changes the records in statements with no call among them. A slot that is left between
      two moves is `LOOSE`, and the next tick places it.
    """

    # Lending. These run in the caller.

    def acquire(self, checkout: Checkout, owner: GreenletState, timeout: float | None) -> Any:
        """Get `checkout` a connection, in its turn. `timeout` is None for the queue's own."""
        checkout.slot = checkout.waiter = checkout.origin = None
        checkout.interrupted = checkout.broken = False
        checkout.queue = self
        checkout.owner = owner
        checkout.throws = owner.throws
        checkout.since = now = monotonic()
        if is_locked():
            return self._lend_uncounted(checkout)
        if self._needs_attention and self.settings.leak_after != UNLIMITED:
            checkout.origin = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
        if not self.waiters:
            with LOCK:
                if self._needs_attention:
                    self._watch()
                if self.idle:
                    slot = self.idle[-1]
                    if (
                        now - slot.since < self._fresh_for
                        and now < slot.expires
                        and (self._probe is None or self._probe(slot.client))
                    ):
                        del self.idle[-1]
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
        own_timer = timeout is not settings.acquire_timeout or (
            timeout < LONG_WAIT and type(timeout) is not StallTimeout
        )
        if hub.thread is None:
            hub.notice_patching()
        with LOCK:
            if self._needs_attention:
                self._watch()
            if self.closed or len(self.waiters) >= settings.max_waiting:
                self._refuse(checkout.owner)
            checkout.deadline, checkout.error = UNLIMITED if own_timer else deadline, None
            checkout.waiter = waiter = runtime.waiter()
            if not self.waiters:
                self._moved = True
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
                        late = now >= deadline and (own_timer or self.grace(now) <= 0)
                        self._raise_if_over(checkout, late, timeout)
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
            raise self.hooks.errors.timeout(diagnosis.timed_out(self, timeout)) from self.last_failure

    def was_interrupted(self, checkout: Checkout) -> bool:
        """Whether an exception may have cut one of its holder's calls short."""
        hub = self.hub
        if gettrace() is not hub.tracer:
            hub.check_tracer()
        return checkout.interrupted or checkout.throws != checkout.owner.throws or checkout.since <= hub.untraced_at

    def has_moved(self, checkout: Checkout) -> bool:
        """Whether the caller has it from another greenlet. What was thrown into the caller went uncounted."""
        return self.hub.thread is not None and checkout.owner.greenlet() is not getcurrent()

    def vouch_for(self, checkout: Checkout) -> None:
        """Its driver has proved that no reply is unread."""
        checkout.interrupted, checkout.throws = False, checkout.owner.throws

    def release(self, checkout: Checkout, inline: bool = True) -> None:
        """`take_back` for holders, which may be finalizers or signal handlers in the middle of the accounting."""
        if is_locked():
            return self.hub.later(partial(self.take_back, checkout))
        # The usual case in one step: nothing can have hit the holder, and nothing keeps the slot from the idle list.
        if not (self.waiters or self.hooks.reset or self._listening or checkout.broken or checkout.interrupted):
            now, hub, owner = monotonic(), self.hub, checkout.owner
            with LOCK:
                if (
                    gettrace() is hub.tracer
                    and (slot := checkout.slot) is not None
                    and now < slot.expires
                    and checkout.throws == owner.throws
                    and checkout.since > hub.untraced_at
                    and not (self.waiters or self._may_retire or self.limit.pressed)
                ):
                    del owner.checkouts[checkout]
                    checkout.slot = slot.checkout = None
                    slot.uses += 1
                    slot.since = now
                    slot.state = IDLE
                    return self.idle.append(slot)
        self.take_back(checkout, inline)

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
            slot = checkout.slot
            if slot is None:
                return self._withdraw(checkout)
            del checkout.owner.checkouts[checkout]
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
            elif self._probe is not None and self.waiters and not self._probe(slot.client):
                self._start(slot, CHECKING)
            else:
                self.place(slot, now)
        if self._listening and checkout.waiter is None:
            self._emit("release", now - checkout.since, checkout.owner)

    def _withdraw(self, checkout: Checkout) -> None:
        held = checkout.owner.checkouts
        if checkout in held:
            del held[checkout]
        if checkout in self.waiters:
            del self.waiters[checkout]
        if checkout.waiter is not None and not self.slots:
            self._watch()  # it may have been left alone until this waiter's deadline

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
                checkout.owner, checkout.throws = heir, heir.throws

    # Orders from its pool or driver. The caller holds LOCK.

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
            self.pacing.forgive()
            self.supply(monotonic())

    def resize(self, settings: Settings) -> None:
        self._apply(settings)
        while self._has_surplus() and self.idle:
            self.retire_idle(0, Reason.STALE)
        self.supply(monotonic())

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
        self._closing.clear()
        self.idle.clear()
