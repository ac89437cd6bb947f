"""Words for what went wrong in a queue."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from traceback import StackSummary
from typing import Protocol

from greenlet import getcurrent

from greenpool._core.limit import GlobalLimit
from greenpool._core.slots import CLOSING, OPENING, Checkout, ConnectionHooks, Slot, cause_of
from greenpool._runtime import whereabouts
from greenpool._runtime.hub import log, root_of
from greenpool._runtime.native import monotonic
from greenpool.errors import PatchError
from greenpool.settings import UNLIMITED, Settings


class Queue(Protocol):
    """What is read of one."""

    name: str
    hooks: ConnectionHooks
    settings: Settings
    limit: GlobalLimit
    capped: bool
    slots: dict[Slot, None]
    opening: dict[Slot, None]
    last_failure: BaseException | None

    @property
    def waiters(self) -> Collection[Checkout]: ...


def _checkouts(queue: Queue) -> Iterator[Checkout]:
    return (slot.checkout for slot in queue.slots if slot.checkout is not None)


def _counts(queue: Queue) -> str:
    opened = sum(slot.state not in (OPENING, CLOSING) for slot in queue.slots)
    in_use = sum(1 for _ in _checkouts(queue))
    limit = "no limit" if queue.settings.max_size == UNLIMITED else f"max_size {queue.settings.max_size}"
    if queue.hooks.permits:
        return f"{in_use} leases in use, {len(queue.waiters)} waiting, {limit}"
    return f"{opened} open, {in_use} in use, {len(queue.opening)} connecting, {len(queue.waiters)} waiting, {limit}"


def last_failure(queue: Queue) -> BaseException | None:
    return queue.last_failure and cause_of(queue.last_failure)


def longest_hold(queues: Iterable[Queue]) -> str:
    oldest = min(
        (checkout for queue in queues for checkout in _checkouts(queue)),
        key=lambda checkout: checkout.since,
        default=None,
    )
    if oldest is None:
        return ""
    return f"Held longest, for {monotonic() - oldest.since:.3g} s, by {whereabouts.describe(oldest.owner)}."


def timed_out(queue: Queue, timeout: float) -> str:
    text = f"{queue.name}: no connection within {timeout:.3g} s ({_counts(queue)})."
    if queue.capped and len(queue.limit.slots) >= queue.limit.limit:
        text += f" The process has {len(queue.limit.slots)} open, and max_connections is {queue.limit.limit}."
    held = list(_checkouts(queue))
    if held:
        text += f" {longest_hold([queue])}"
    if held and all(each.is_lease for each in held):
        text += " Leases hold them all. A holder that waits for its children, who need theirs, can exhaust any pool."
    return text


def too_many_waiters(queue: Queue) -> str:
    return f"{queue.name}: max_waiting ({queue.settings.max_waiting}) is reached ({_counts(queue)})"


def connect_timed_out(queue: Queue) -> str:
    return f"{queue.name}: connecting took longer than connect_timeout ({queue.settings.connect_timeout:g} s)"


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
