"""What the janitor does for a lane. Every function here runs under LOCK."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from greenpool import diagnosis, jobs
from greenpool.budget import budget
from greenpool.settings import UNLIMITED
from greenpool.slots import CLOSING, IDLE, LENT, LOOSE, OPENING, Claim, Reason, Slot

if TYPE_CHECKING:
    from greenpool.lane import Lane

UNSTARTED_AFTER = 1.0


def tick(lane: Lane, now: float) -> bool:
    """Look after a lane that is in use. Returns whether it still is."""
    blind = lane.tracer_losses != lane.home.tracer_losses
    lane.tracer_losses = lane.home.tracer_losses
    for slot in list(lane.slots):
        if slot.state is LOOSE:
            lane.place(slot, now)
        elif slot.state is LENT and slot.claim is not None:
            _watch_holder(lane, slot.claim, now, blind)
        elif slot.state is not IDLE and slot in lane.slots:
            _watch_worker(lane, slot, now)
    _wake_late_waiters(lane, now)
    retire_idle(lane, now)
    lane.supply(now)
    if budget.pressed:
        budget.serve()
    if lane.waiters:
        lane.home.awaited = True
    elif len(lane.idle) == len(lane.slots):
        lane.needs_attention = True
        lane.branch.due = 0
        return False
    return True


def _watch_holder(lane: Lane, claim: Claim, now: float, blind: bool) -> None:
    if blind and lane.source.exclusive:
        claim.interrupted = True
    if claim.holder.has_ended():
        claim.holder.bury()
    elif claim.origin is not None and now - claim.since >= lane.settings.leak_after:
        lane.home.later(partial(diagnosis.report_leak, lane.branch.name, now - claim.since, claim.origin))
        claim.origin = None


def _watch_worker(lane: Lane, slot: Slot, now: float) -> None:
    worker = slot.worker
    if worker is None and now - slot.since < UNSTARTED_AFTER:
        return
    if worker is None and not lane.home.is_dead():
        # A signal handler raised in the worker before it began, or the hub is very busy.
        slot.since = now
        lane.home.spawn(partial(jobs.run, slot, slot.state, True))
    elif worker is None or worker.dead:
        jobs.finish(slot, slot.state is OPENING and slot.client is not None, None)
    elif now >= slot.deadline:
        # A thread cannot be stopped, so the slot stays counted until its worker returns.
        if slot.state is not CLOSING or lane.home.is_here():
            lane.home.runtime.interrupt(worker, jobs.Overdue())
        slot.deadline, slot.expires = UNLIMITED, 0
        if slot in lane.opening:
            jobs.connect_failed(slot, lane.source.timeout_error(diagnosis.connect_timed_out(lane)), now)
        lane.opening.pop(slot, None)
        lane.returning.pop(slot, None)


def _wake_late_waiters(lane: Lane, now: float) -> None:
    for claim in lane.waiters:
        if claim.deadline <= now:
            lane.home.wake(claim.waiter)
        elif claim.deadline != UNLIMITED or lane.settings.acquire_timeout == UNLIMITED:
            return  # they share one timeout, so those behind it are due later still


def retire_idle(lane: Lane, now: float) -> float:
    """Close idle connections that are too old or have idled too long. Returns when to look again."""
    settings, due = lane.settings, UNLIMITED
    spare = lane.staying() - settings.min_size
    index = 0
    while index < len(lane.idle):
        slot = lane.idle[index]
        idle_until = slot.since + settings.max_idle if spare > 0 else UNLIMITED
        if now >= min(slot.expires, idle_until):
            lane.retire(lane.take_idle(index), Reason.STALE if now >= slot.expires else Reason.IDLE)
            spare -= 1
        else:
            due = min(due, slot.expires, idle_until)
            index += 1
    return due
