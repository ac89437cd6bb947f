"""The pool's state machine. Every driver on every runtime lends its connections through a `Lane`."""

from __future__ import annotations

import random
import traceback
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from greenpool import diagnosis, jobs, upkeep
from greenpool.budget import budget
from greenpool.events import emit, listeners
from greenpool.home import notice_patching
from greenpool.native import LOCK
from greenpool.settings import UNLIMITED, Settings
from greenpool.slots import (
    CHECKING,
    CLOSING,
    GONE,
    IDLE,
    LENT,
    LOOSE,
    OPENING,
    RESETTING,
    Claim,
    Reason,
    Slot,
    Source,
    State,
)
from greenpool.waiting import INHERITED

if TYPE_CHECKING:
    from greenpool.branch import Branch
    from greenpool.holders import Holder

# A wait at least this long can be a tick late, and so needs no timer of its own.
LONG_WAIT = 5.0
# Waking in waves is cheapest, until the queue is so long that waiters' objects outlive the young collections.
LONG_QUEUE = 256


class Asleep(Exception):
    """The lane's key was put to sleep after the caller had looked it up. Look it up again."""


class Lane:
    """A bounded set of like connections in one home, and the queue for them.

    The rules:

    - State changes only under `LOCK`, and nothing yields there. Whatever can block is a job, which a
      background worker runs while the slot keeps its place under the limit.
    - A free slot goes straight to the oldest waiter. Idle slots go out newest first.
    - A signal handler can raise at any call. So a move wakes or spawns first, which is harmless alone,
      and then changes the records in statements with no call among them. A slot that is left between
      two moves is `LOOSE`, and the next tick places it.
    """

    def __init__(self, branch: Branch, source: Source, settings: Settings) -> None:
        self.branch = branch
        self.home = branch.home
        self.source = source
        self.slots: dict[Slot, None] = {}
        self.idle: list[Slot] = []  # oldest first
        self.waiters: OrderedDict[Claim, None] = OrderedDict()
        self.opening: dict[Slot, None] = {}
        self.returning: dict[Slot, None] = {}  # being checked or reset
        self.budgeted = source.budgeted and not source.permits
        self.closed = False
        self.shrinking = False  # a resize has left more slots than `max_size`
        self.paused = False  # the server is known to be down, so `min_size` is not kept up
        self.retry_at = 0.0  # no connect that can wait starts before this
        self.failures = 0
        self.last_failure: BaseException | None = None
        self.tracer_losses = self.home.tracer_losses
        self.needs_attention = True  # `take` has more to do than lend
        self.apply(settings)

    def apply(self, settings: Settings) -> None:
        self.settings = settings
        checked = self.source.check or self.source.probe
        self.fresh_for = min(settings.max_idle, settings.check_after if checked else UNLIMITED)
        self.max_uses = settings.max_uses

    # Lending. These run in the caller.

    def take(self, claim: Claim, holder: Holder, key: object, timeout: float | None) -> Any:
        """Get `claim` a connection, in its turn. `timeout` is None for the lane's own."""
        claim.slot = claim.waiter = claim.origin = None
        claim.interrupted = claim.broken = False
        claim.lane = self
        claim.holder = holder
        claim.key = key
        claim.depth = holder.depth
        claim.throws = holder.throws
        claim.since = now = monotonic()
        if self.needs_attention and self.settings.leak_after != UNLIMITED:
            claim.origin = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
        with LOCK:
            if self.needs_attention:
                self.watch()
            idle = self.idle
            if idle and not self.waiters:
                slot = idle[-1]
                if now - slot.since < self.fresh_for and now < slot.expires:
                    del idle[-1]
                    slot.state = LENT
                    slot.claim = holder.claims[key] = claim
                    claim.slot = slot
                    if not listeners:
                        return slot.client
        try:
            client = self._wait(claim, now, timeout) if claim.slot is None else claim.slot.client
            if listeners:
                emit(self, "checkout", monotonic() - now)
        except BaseException:
            self.give_back(claim)
            raise
        return client

    def _wait(self, claim: Claim, now: float, timeout: float | None) -> Any:
        home, settings = self.home, self.settings
        if timeout is None:
            timeout = settings.acquire_timeout
        runtime = home.runtime
        deadline = now + timeout
        own_timer = timeout < LONG_WAIT or timeout != settings.acquire_timeout
        if home.thread is None:
            notice_patching(home)
        with LOCK:
            if self.closed or len(self.waiters) >= settings.max_waiting:
                self._refuse(claim.holder)
            claim.deadline, claim.error = UNLIMITED if own_timer else deadline, None
            claim.waiter = waiter = runtime.waiter()
            claim.holder.claims[claim.key] = claim
            self.waiters[claim] = None
            if self.idle or len(self.slots) < settings.max_size:
                self.supply(now)
            elif home.thread is None:
                diagnosis.refuse_certain_deadlock(self)
            if not home.awaited:
                home.rouse()
                home.awaited = True
        while claim.slot is None:
            runtime.park(waiter, min(max(deadline - now, 0), 3600) if own_timer else None, False)
            if claim.slot is None:
                now = monotonic()
                with LOCK:
                    if claim.slot is None:
                        self._raise_if_over(claim, now >= deadline, timeout)
                        claim.waiter = waiter = runtime.waiter()
        client = claim.slot.client
        claim.throws = claim.holder.throws
        claim.waiter = None
        return client

    def _refuse(self, holder: Holder) -> None:
        if self.closed:
            raise Asleep if self.branch.asleep and not self.home.forked else self.closed_error()
        spare = self.settings.max_size - sum(slot.state is LENT for slot in self.slots)
        if len(self.waiters) - spare >= self.settings.max_waiting:
            holder.refusals += 1
            raise self.source.full_error(diagnosis.too_many_waiters(self))

    def _raise_if_over(self, claim: Claim, late: bool, timeout: float) -> None:
        if claim.error is not None:
            error, claim.error = claim.error, None
            raise error
        if self.closed:
            raise self.closed_error()
        if late:
            self.branch.tally.timeouts += 1
            claim.holder.refusals += 1
            self.waiters.pop(claim, None)
            if listeners:
                emit(self, "timeout", monotonic() - claim.since)
            raise self.source.timeout_error(diagnosis.timed_out(self, timeout)) from diagnosis.last_failure(self)

    def closed_error(self) -> Exception:
        return self.source.closed_error(INHERITED if self.home.forked else f"{self.branch.name} is closed")

    def give_back(self, claim: Claim, inline: bool = True) -> None:
        """End `claim`, whatever it has come to. Harmless a second time. Blocks only for an `inline` reset."""
        holder, source = claim.holder, self.source
        must_reset = False
        if claim.waiter is None and claim.slot is not None:
            if claim.throws != holder.throws and source.exclusive:
                claim.interrupted = True
            if source.reset is None:
                if claim.interrupted:
                    claim.broken = True
            elif not claim.broken:
                if inline or source.permits:
                    jobs.reset_inline(self, claim)
                    return
                must_reset = True
        self.release(claim, must_reset)

    def release(self, claim: Claim, must_reset: bool = False) -> None:
        """The accounting half of `give_back`."""
        now = monotonic()
        with LOCK:
            slot, claims, key = claim.slot, claim.holder.claims, claim.key
            if key in claims and claims[key] is claim:
                del claims[key]
            if slot is None:
                if claim in self.waiters:
                    del self.waiters[claim]
                return
            claim.slot = slot.claim = None
            slot.state = LOOSE
            slot.uses += 1
            if claim.broken or must_reset:
                expires, slot.expires = slot.expires, 0  # so that it is never lent as it is
                if claim.broken:
                    self.retire(slot, Reason.BROKEN)
                else:
                    self.start(slot, RESETTING, claim.interrupted)
                    slot.expires = expires
            else:
                self.place(slot, now)
        if listeners and claim.waiter is None:
            emit(self, "release", now - claim.since, claim.holder)

    # Moves. The caller holds LOCK.

    def place(self, slot: Slot, now: float) -> None:
        """Send a loose slot to the oldest waiter, to the idle list, or to be closed."""
        if now >= slot.expires or slot.uses >= self.max_uses or (self.shrinking and self._has_surplus()):
            self.retire(slot, Reason.STALE)
        elif budget.pressed and self.budgeted and budget.wants(slot, now):
            self.retire(slot, Reason.IDLE)
        elif self.waiters:
            claim = next(iter(self.waiters))
            self.home.wake(claim.waiter, len(self.waiters) > LONG_QUEUE)
            del self.waiters[claim]
            slot.state = LENT
            slot.claim = claim
            claim.since = now
            claim.slot = slot
        else:
            slot.since = now
            slot.state = IDLE
            self.idle.append(slot)

    def take_idle(self, index: int) -> Slot:
        slot = self.idle[index]
        slot.state = LOOSE
        del self.idle[index]
        return slot

    def supply(self, now: float) -> None:
        """See that a connection is on its way to each waiter, as far as the limits allow."""
        source = self.source
        while self.idle and len(self.waiters) > len(self.returning):
            slot = self.idle[-1]
            idled = now - slot.since
            unchecked = idled >= self.settings.check_after and now < slot.expires
            if idled >= self.settings.max_idle and len(self.slots) > self.settings.min_size:
                self.retire(self.take_idle(-1), Reason.IDLE)
            elif unchecked and source.check is not None:
                self.start(self.take_idle(-1), CHECKING)
            elif unchecked and source.probe is not None and not source.probe(slot.client):
                self.retire(self.take_idle(-1), Reason.BROKEN)
            else:
                self.place(self.take_idle(-1), now)
        while self.is_short(now) and (not self.budgeted or budget.admit(self)):
            self.open_one(now)
        while self._is_below_minimum(now) and (not self.budgeted or budget.has_room()):
            self.open_one(now)

    def _can_open(self) -> bool:
        settings = self.settings
        return not self.closed and len(self.slots) < settings.max_size and len(self.opening) < settings.max_connecting

    def is_short(self, now: float) -> bool:
        """Whether a waiter needs a new connection that this lane's own limits allow."""
        if len(self.waiters) <= len(self.opening) + len(self.returning) or not self._can_open():
            return False
        return not (isinstance(self.last_failure, jobs.Postponed) and now < self.retry_at and self.is_serving())

    def _is_below_minimum(self, now: float) -> bool:
        wanted = len(self.slots) < self.settings.min_size
        return wanted and not self.paused and now >= self.retry_at and self._can_open()

    def is_serving(self) -> bool:
        return any(slot.state in (IDLE, LENT) for slot in self.slots)

    def is_busy(self) -> bool:
        return bool(self.waiters) or any(slot.state not in (IDLE, CLOSING) for slot in self.slots)

    def open_one(self, now: float) -> None:
        slot = Slot(self, now)
        if self.source.permits:
            slot.client = self.source.connect()
            self.slots[slot] = None
            self.place(slot, now)
        else:
            self.start(slot, OPENING)

    def opened(self, slot: Slot, now: float) -> None:
        self.branch.tally.created += 1
        self.failures, self.last_failure, self.retry_at = 0, None, 0.0
        slot.born = now
        if slot.expires:
            # Jitter, so that connections opened in one burst do not all end in another.
            slot.expires = now + self.settings.max_lifetime * random.uniform(0.95, 1)

    def start(self, slot: Slot, job: State, interrupted: bool = False) -> None:
        """Hand a loose slot to a worker."""
        self.watch()
        now = monotonic()
        home = self.home.or_current() if job is CLOSING else self.home
        home.spawn(partial(jobs.run, slot, job, interrupted))
        slot.state = job
        slot.since = now
        slot.worker = None
        slot.deadline = now + self.settings.connect_timeout
        if job is OPENING:
            self.slots[slot] = self.opening[slot] = None
            if self.budgeted:
                budget.slots[slot] = None
        elif job is not CLOSING:
            self.returning[slot] = None
        elif self.budgeted:
            budget.closing[slot] = None

    def retire(self, slot: Slot, reason: Reason) -> None:
        slot.expires = 0
        slot.reason = Reason.POOL_CLOSED if self.closed and reason is not Reason.BROKEN else reason
        if self.source.permits:
            self.source.close(slot.client, reason)
            self.drop(slot)
        else:
            self.start(slot, CLOSING)

    def drop(self, slot: Slot) -> None:
        """Free the place of a slot that has no connection."""
        for records in (self.opening, self.returning, budget.closing, budget.slots, self.slots):
            records.pop(slot, None)
        slot.state = GONE
        slot.client = slot.worker = None
        if budget.pressed:
            budget.serve()
        self.supply(monotonic())

    def dismiss(self, claim: Claim, error: BaseException) -> None:
        self.home.wake(claim.waiter)
        claim.error = error
        del self.waiters[claim]

    def dismiss_all(self, make_error: Callable[[], BaseException]) -> None:
        for claim in list(self.waiters):
            self.dismiss(claim, make_error())

    def clear(self, chosen: Callable[[Slot], bool] = lambda slot: True) -> None:
        """Retire the chosen slots: idle ones now, the others as they come free."""
        for slot in self.slots:
            if chosen(slot):
                slot.expires = 0
        upkeep.retire_idle(self, monotonic())

    def resize(self, settings: Settings) -> None:
        self.apply(settings)
        while self._has_surplus() and self.idle:
            self.retire(self.take_idle(0), Reason.STALE)
        self.supply(monotonic())

    def _has_surplus(self) -> bool:
        self.shrinking = self.staying() > self.settings.max_size
        return self.shrinking

    def staying(self) -> int:
        return sum(slot.state is not CLOSING for slot in self.slots)

    def close(self) -> None:
        self.closed = True
        self.dismiss_all(self.closed_error)
        self.clear()

    def revoke(self, claim: Claim) -> None:
        """Close a lent connection under its holder."""
        claim.broken = True
        self.release(claim)

    def watch(self) -> None:
        self.home.watch(self)
        self.needs_attention = self.settings.leak_after != UNLIMITED

    def tick(self, now: float) -> bool:
        return upkeep.tick(self, now)
