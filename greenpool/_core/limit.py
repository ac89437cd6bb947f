"""One cap over the connections of every pool in the process. Everything here runs under LOCK."""

from __future__ import annotations

import resource
from collections import OrderedDict, deque
from collections.abc import Collection
from typing import Protocol

from greenpool._core.slots import IDLE, Checkout, Reason, Slot
from greenpool._runtime.hub import SWEEP, HubContext
from greenpool._runtime.native import LOCK, monotonic
from greenpool.settings import UNLIMITED

# A new connection serves its own key for this long before another key may have its place.
# It trades reconnects against the longest wait.
RUN = 0.25


class Member(Protocol):
    """A queue, as the cap sees it."""

    hub: HubContext
    idle: list[Slot]

    @property
    def waiters(self) -> Collection[Checkout]: ...

    def staying(self) -> int: ...

    def is_short(self, now: float) -> bool: ...

    def open_one(self, now: float) -> None: ...

    def retire_idle(self, index: int, reason: Reason) -> None: ...


class GlobalLimit:
    """Queues that need a place line up here. Those with no connection at all go first."""

    def __init__(self) -> None:
        self.limit: float = UNLIMITED
        self.forget()

    def forget(self) -> None:
        self.slots: dict[Slot, Member] = {}
        self.closing: dict[Slot, None] = {}
        self.pressed = False  # a release must ask `wants`
        self._starved: OrderedDict[Member, None] = OrderedDict()
        self._short: OrderedDict[Member, None] = OrderedDict()
        # Idle slots with the time they became so, oldest first. Sorted only when it runs out, which
        # keeps a lease free of any bookkeeping across keys.
        self._victims: deque[tuple[float, Slot]] = deque()
        self._victims_complete = False
        self._serving = self._serve_queued = False
        self._trim_at = 0
        self._trim_due = 0.0

    def set_limit(self, limit: float) -> None:
        with LOCK:
            self.limit = limit
            self.pressed = True
            self.serve()

    def has_room(self) -> bool:
        return len(self.slots) < self.limit and not self.pressed

    def admit(self, queue: Member) -> bool:
        """Whether `queue` may open a connection now. If not, it joins the line, and `serve` opens one for it."""
        if self.has_room():
            if len(self.slots) >= self._trim_at:
                self.trim_idle()
            return True
        self.pressed = True
        self._enqueue(queue)
        self.serve()
        return False

    def _enqueue(self, queue: Member) -> None:
        if queue.staying():
            self._short[queue] = None
        else:
            self._starved[queue] = None
            self._short.pop(queue, None)

    def _next(self, now: float) -> Member | None:
        for line in (self._starved, self._short):
            while line:
                queue = next(iter(line))
                if queue.is_short(now):
                    return queue
                del line[queue]
        return None

    def serve(self) -> None:
        """Give free places to the queues in line, and close idle connections to make more."""
        if self._serving:
            return
        try:
            self._serving = True
            now = monotonic()
            while (queue := self._next(now)) is not None and len(self.slots) < self.limit:
                queue.open_one(now)
                self._starved.pop(queue, None)
                self._short.pop(queue, None)
                self._short[queue] = None
            while self._shortfall() > 0 and (slot := self._longest_idle()) is not None:
                self._retire(slot)
            self.pressed = queue is not None or len(self.slots) > self.limit
            if not self.pressed:
                self._victims_complete = False
        finally:
            self._serving = False

    def _shortfall(self) -> float:
        return len(self._starved) + len(self._short) + len(self.slots) - len(self.closing) - self.limit

    def _longest_idle(self) -> Slot | None:
        while True:
            while self._victims:
                since, slot = self._victims.popleft()
                if slot.state is IDLE and slot.since == since:
                    return slot
            if self._victims_complete:
                return None
            self._victims.extend((slot.since, slot) for slot in self._idle_slots())
            self._victims_complete = True

    def _idle_slots(self) -> list[Slot]:
        return sorted((slot for slot in self.slots if slot.state is IDLE), key=lambda slot: slot.since)

    def wants(self, queue: Member, slot: Slot, now: float) -> bool:
        """Whether a slot that has come free must give its place to another queue."""
        if len(self.slots) - len(self.closing) > self.limit:
            return True
        needy = self._next(now)
        if needy is not None and needy is not queue and self._shortfall() > 0 and now - slot.born >= RUN:
            # Between two busy queues a place moves only towards an even share.
            have = needy.staying()
            if slot.uses and (not have or have + 1 < queue.staying()):
                return True
        if not queue.waiters:
            # Its holder may be back at once. If it still idles in the hub's next turn, it goes.
            self._victims.append((now, slot))
            if not self._serve_queued:
                queue.hub.soon(self._serve_now)
                self._serve_queued = True
        return False

    def _serve_now(self) -> None:
        with LOCK:
            self._serve_queued = False
            self.serve()

    def trim_idle(self) -> None:
        """Keep idle connections under half of the limit on open files, whether or not there is a cap."""
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        allowed = (files if files > 0 else 1 << 20) * 2 // 5
        if len(self.slots) > allowed:
            for slot in self._idle_slots()[: -allowed or None]:
                self._retire(slot)
        # Look again after a twentieth more, so that the sorting stays a small part of connecting.
        self._trim_at = max(len(self.slots) - len(self.closing), allowed) + allowed // 20

    def tend(self, now: float) -> None:
        """After a burst, connections turn idle with no connect to prompt a trim."""
        if now >= self._trim_due:
            self._trim_due = now + SWEEP
            self.trim_idle()

    def _retire(self, slot: Slot) -> None:
        queue = self.slots[slot]
        queue.retire_idle(queue.idle.index(slot), Reason.IDLE)

    def remove(self, slot: Slot) -> None:
        self.closing.pop(slot, None)
        self.slots.pop(slot, None)
