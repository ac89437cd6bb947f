"""Words for what went wrong in a lane."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from time import monotonic
from traceback import StackSummary
from typing import TYPE_CHECKING

from greenlet import getcurrent, greenlet

from greenpool import whereabouts
from greenpool.budget import budget
from greenpool.errors import PatchError
from greenpool.home import log
from greenpool.settings import UNLIMITED
from greenpool.slots import CLOSING, OPENING, Claim, Postponed

if TYPE_CHECKING:
    from greenpool.lane import Lane


def _claims(lane: Lane) -> Iterator[Claim]:
    return (slot.claim for slot in lane.slots if slot.claim is not None)


def _counts(lane: Lane) -> str:
    opened = sum(slot.state not in (OPENING, CLOSING) for slot in lane.slots)
    in_use = sum(1 for _ in _claims(lane))
    limit = "no limit" if lane.settings.max_size == UNLIMITED else f"max_size {lane.settings.max_size}"
    if lane.source.permits:
        return f"{in_use} leases in use, {len(lane.waiters)} waiting, {limit}"
    return f"{opened} open, {in_use} in use, {len(lane.opening)} connecting, {len(lane.waiters)} waiting, {limit}"


def last_failure(lane: Lane) -> BaseException | None:
    failure = lane.last_failure
    return failure.__cause__ if isinstance(failure, Postponed) else failure


def longest_hold(lanes: Iterable[Lane]) -> str:
    oldest = min((claim for lane in lanes for claim in _claims(lane)), key=lambda claim: claim.since, default=None)
    if oldest is None:
        return ""
    return f"Held longest, for {monotonic() - oldest.since:.3g} s, by {whereabouts.describe(oldest.holder)}."


def timed_out(lane: Lane, timeout: float) -> str:
    text = f"{lane.branch.name}: no connection within {timeout:.3g} s ({_counts(lane)})."
    if lane.budgeted and len(budget.slots) >= budget.limit:
        text += f" The process has {len(budget.slots)} open, and max_connections is {budget.limit}."
    held = list(_claims(lane))
    if held:
        text += f" {longest_hold([lane])}"
    if held and all(each.is_lease for each in held):
        text += " Leases hold them all. A holder that waits for its children, who need theirs, can exhaust any pool."
    return text


def too_many_waiters(lane: Lane) -> str:
    return f"{lane.branch.name}: max_waiting ({lane.settings.max_waiting}) is reached ({_counts(lane)})"


def connect_timed_out(lane: Lane) -> str:
    return f"{lane.branch.name}: connecting took longer than connect_timeout ({lane.settings.connect_timeout:g} s)"


def report_leak(name: str, held_for: float, origin: StackSummary) -> None:
    stack = "".join(StackSummary.from_list(origin[::-1]).format())
    log.warning("%s: a connection has been held for %.3g s. It was taken at:\n%s", name, held_for, stack)


def _root(member: greenlet | None) -> greenlet | None:
    while member is not None and member.parent is not None:
        member = member.parent
    return member


def refuse_certain_deadlock(lane: Lane) -> None:
    """In an unpatched process a wait blocks the whole thread, and with it the greenlets that hold the pool."""
    caller = getcurrent()
    owners = [slot.claim.holder.greenlet() if slot.claim else None for slot in lane.slots]
    if all(owner not in (None, caller) and owner and _root(owner) is _root(caller) for owner in owners):
        raise PatchError(
            f"{lane.branch.name}: other greenlets hold every connection, and waiting would block them, because "
            "the process is not patched. Call gevent.monkey.patch_all() or eventlet.monkey_patch() first."
        )
