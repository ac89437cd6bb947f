"""Words for what went wrong in a queue."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from traceback import StackSummary
from typing import Protocol

from greenlet import getcurrent

from greenpool._core.limit import GlobalLimit
from greenpool._core.slots import CHECKING, CLOSING, LENT, OPENING, RESETTING, Checkout, ConnectionHooks, Slot
from greenpool._runtime import whereabouts
from greenpool._runtime.hub import log, root_of
from greenpool._runtime.native import monotonic
from greenpool.errors import PatchError
from greenpool.settings import UNLIMITED, Settings, StallTimeout

_BUSY = {CHECKING: "being checked", RESETTING: "being reset", CLOSING: "closing"}
_JOBS = {OPENING: "connect", CHECKING: "check", RESETTING: "reset", CLOSING: "close"}


class Queue(Protocol):
    """What is read of one."""

    name: str
    hooks: ConnectionHooks
    settings: Settings
    limit: GlobalLimit
    capped: bool
    slots: dict[Slot, None]
    last_failure: BaseException | None

    @property
    def waiters(self) -> Collection[Checkout]: ...


def _checkouts(queue: Queue) -> Iterator[Checkout]:
    return (slot.checkout for slot in queue.slots if slot.checkout is not None)


def _counts(queue: Queue) -> str:
    states = Counter(slot.state for slot in queue.slots)
    limit = "no limit" if queue.settings.max_size == UNLIMITED else f"max_size {queue.settings.max_size}"
    if queue.hooks.permits:
        return f"{states[LENT]} leases in use, {len(queue.waiters)} waiting, {limit}"
    jobs = "".join(f"{states[job]} {words}, " for job, words in _BUSY.items() if states[job])
    opened = f"{states.total() - states[OPENING]} open, {states[LENT]} in use, {jobs}"
    return f"{opened}{states[OPENING]} connecting, {len(queue.waiters)} waiting, {limit}"


def longest_hold(queues: Iterable[Queue]) -> str:
    held = [(checkout, queue) for queue in queues for checkout in _checkouts(queue)]
    if not held:
        return ""
    oldest, queue = min(held, key=lambda each: each[0].since)
    pinned = oldest.owner.greenlet() is None and not oldest.owner.has_ended()
    holder = queue.hooks.pinned_by if pinned else whereabouts.describe(oldest.owner)
    return f"Held longest, for {monotonic() - oldest.since:.3g} s, by {holder}."


def _causes(queue: Queue) -> Iterator[str]:
    for job, noun in _JOBS.items():
        if began := [slot.since for slot in queue.slots if slot.state is job]:
            yield f"A {noun} has not finished after {monotonic() - min(began):.3g} s."
    if queue.last_failure is not None:
        yield f"The last connect failed with {type(queue.last_failure).__name__}."
    limit, has_room = queue.limit, len(queue.slots) < queue.settings.max_size
    if queue.capped and has_room and len(limit.slots) >= limit.limit:
        name, count = Counter(member.name for member in limit.slots.values()).most_common(1)[0]
        yield f"The process has {len(limit.slots)} open, and max_connections is {limit.limit}; {name} has {count}."
    if held := list(_checkouts(queue)):
        yield longest_hold([queue])
    if not has_room and len(held) == len(queue.slots) and all(each.is_lease for each in held):
        yield "Leases hold them all. A holder that waits for its children, who need theirs, can exhaust any pool."


def timed_out(queue: Queue, timeout: float) -> str:
    what = "no connection came free for" if type(timeout) is StallTimeout else "no connection within"
    return " ".join((f"{queue.name}: {what} {timeout:.3g} s ({_counts(queue)}).", *_causes(queue)))


def too_many_waiters(queue: Queue) -> str:
    return f"{queue.name}: max_waiting ({queue.settings.max_waiting}) is reached ({_counts(queue)})"


def connect_timed_out(queue: Queue) -> str:
    return f"{queue.name}: connecting took longer than connect_timeout ({queue.settings.connect_timeout:g} s)"


def report_below_minimum(name: str, settings: Settings, failure: type[BaseException]) -> None:
    """The error's own text stays out, since it may hold a password."""
    text = "%s: min_size (%s) cannot be kept: connecting fails with %s. The pool keeps trying; wait_ready() shows why."
    log.warning(text, name, settings.min_size, failure.__name__)


def report_leak(name: str, held_for: float, origin: StackSummary) -> None:
    stack = "".join(StackSummary.from_list(origin[::-1]).format())
    log.warning("%s: a connection has been held for %.3g s. It was taken at:\n%s", name, held_for, stack)


def refuse_certain_deadlock(queue: Queue) -> None:
    """In an unpatched process a wait blocks the whole thread, and with it the greenlets that hold the pool."""
    caller = getcurrent()
    owners = [slot.checkout.owner.greenlet() if slot.checkout else None for slot in queue.slots]
    if all(owner not in (None, caller) and owner and root_of(owner) is root_of(caller) for owner in owners):
        raise PatchError(
            f"{queue.name}: other greenlets hold every connection, and waiting would block them, because "
            "the process is not patched. Call gevent.monkey.patch_all() or eventlet.monkey_patch() first."
        )
