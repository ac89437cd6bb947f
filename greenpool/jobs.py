"""The work on a slot that can block: connecting, checking, resetting and closing."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from greenlet import GreenletExit, getcurrent

from greenpool.events import emit, listeners
from greenpool.home import log
from greenpool.native import LOCK
from greenpool.slots import CHECKING, CLOSING, LOOSE, OPENING, Claim, Reason, Refused, Slot, State
from greenpool.slots import Postponed as Postponed

if TYPE_CHECKING:
    from greenpool.lane import Lane

FIRST_RETRY, LAST_RETRY = 0.1, 10.0


class Overdue(BaseException):
    """Thrown into a worker at `connect_timeout`."""


def run(slot: Slot, job: State, interrupted: bool) -> None:
    """A worker's whole life."""
    lane = slot.lane
    with LOCK:
        if slot.state is not job or slot.worker is not None:
            return
        slot.worker = getcurrent()
    worked, failure, since = False, None, slot.born
    try:
        worked = _work(slot, job, interrupted)
    except (Overdue, GreenletExit):
        pass
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        failure = error
    finally:
        with LOCK:
            if slot.state is job and not lane.home.forked:
                finish(slot, worked, failure)
    if listeners and job is CLOSING:
        emit(lane, "close", monotonic() - since, reason=slot.reason.name.lower())
    elif listeners and job is OPENING and worked:
        emit(lane, "connect", monotonic() - since)
    if failure is not None and job is not OPENING:
        log.debug("%s: %s raised %s", lane.branch.name, job.name.lower(), type(failure).__name__)


def _work(slot: Slot, job: State, interrupted: bool) -> bool:
    source = slot.lane.source
    if job is OPENING:
        slot.client = source.connect()
        return True
    if job is CLOSING:
        source.close(slot.client, slot.reason)
        return True
    if job is CHECKING:
        return source.check is None or source.check(slot.client) is not False
    return source.reset is None or source.reset(slot.client, interrupted) is not False


def finish(slot: Slot, worked: bool, failure: BaseException | None) -> None:
    """Move a slot on from its job. The caller holds LOCK."""
    lane, job, now = slot.lane, slot.state, monotonic()
    if job is CLOSING:
        lane.branch.tally.closed += 1
        lane.drop(slot)
        return
    if job is OPENING and not worked:
        if failure is not None and slot in lane.opening:
            connect_failed(slot, failure, now)
        lane.drop(slot)
        return
    if job is OPENING:
        lane.opened(slot, now)
    if not worked:
        slot.expires = 0
    lane.opening.pop(slot, None)
    lane.returning.pop(slot, None)
    slot.state, slot.worker = LOOSE, None
    if worked:
        lane.place(slot, now)
    else:
        lane.retire(slot, Reason.BROKEN)
    lane.supply(now)


def connect_failed(slot: Slot, failure: BaseException, now: float) -> None:
    lane = slot.lane
    lane.retry_at = now + min(FIRST_RETRY * 2 ** min(lane.failures, 10), LAST_RETRY)
    lane.failures += 1
    cause = failure.__cause__ if isinstance(failure, Refused | Postponed) and failure.__cause__ else failure
    lane.last_failure = failure if isinstance(failure, Postponed) else cause
    if cause is not failure and lane.is_serving():
        if isinstance(failure, Postponed):
            return
    elif cause is not failure:
        lane.dismiss_all(lambda: twin(cause))
    # Whoever came after this connect began deserves an attempt of their own.
    if lane.waiters and (oldest := next(iter(lane.waiters))).since <= slot.since:
        lane.dismiss(oldest, cause)


def twin(error: BaseException) -> BaseException:
    """One exception object raised in many greenlets would collect all their tracebacks."""
    try:
        other = type(error).__new__(type(error), *error.args)
    except TypeError:
        return error
    other.args = error.args
    for name, value in vars(error).items():
        vars(other)[name] = value.copy() if isinstance(value, dict | list | set) else value
    if isinstance(other, OSError) and isinstance(error, OSError) and error.filename is not None:
        other.filename = error.filename
    other.__cause__ = error.__cause__
    return other.with_traceback(error.__traceback__)


def reset_inline(lane: Lane, claim: Claim) -> None:
    """Reset in the holder, so that it is done when the lease ends. Unless it finishes, the client is closed."""
    slot, reset, throws = claim.slot, lane.source.reset, claim.holder.throws
    try:
        claim.broken = True
        if slot is not None and reset is not None:
            claim.broken = reset(slot.client, claim.interrupted) is False
    except Exception as error:
        if claim.holder.was_interrupted_by(error, throws):
            raise
        failure = type(error).__name__
    else:
        return
    finally:
        lane.release(claim)
    log.warning("%s: a reset raised %s, so the connection was closed", lane.branch.name, failure)
