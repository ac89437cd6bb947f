"""One cap over the connections of every pool in the process. Everything here runs under LOCK."""

from __future__ import annotations

import resource
from collections import OrderedDict, deque
from time import monotonic
from typing import TYPE_CHECKING

from greenpool.home import SWEEP
from greenpool.native import LOCK
from greenpool.settings import UNLIMITED
from greenpool.slots import IDLE, Reason, Slot

if TYPE_CHECKING:
    from greenpool.lane import Lane

# A new connection serves its own key for this long before another key may have its place.
# It trades reconnects against the longest wait.
RUN = 0.25


class Budget:
    """Lanes that need a place queue here. Those with no connection at all go first."""

    def __init__(self) -> None:
        self.limit: float = UNLIMITED
        self.forget()

    def forget(self) -> None:
        self.slots: dict[Slot, None] = {}
        self.closing: dict[Slot, None] = {}
        self.pressed = False  # a release must ask `wants`
        self._starved: OrderedDict[Lane, None] = OrderedDict()
        self._short: OrderedDict[Lane, None] = OrderedDict()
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

    def admit(self, lane: Lane) -> bool:
        """Whether `lane` may open a connection now. If not, it is queued, and `serve` opens one for it."""
        if self.has_room():
            if len(self.slots) >= self._trim_at:
                self.trim_idle()
            return True
        self.pressed = True
        self._enqueue(lane)
        self.serve()
        return False

    def _enqueue(self, lane: Lane) -> None:
        if lane.staying():
            self._short[lane] = None
        else:
            self._starved[lane] = None
            self._short.pop(lane, None)

    def _next(self, now: float) -> Lane | None:
        for queue in (self._starved, self._short):
            while queue:
                lane = next(iter(queue))
                if lane.is_short(now):
                    return lane
                del queue[lane]
        return None

    def serve(self) -> None:
        """Give free places to queued lanes, and close idle connections to make more."""
        if self._serving:
            return
        try:
            self._serving = True
            now = monotonic()
            while (lane := self._next(now)) is not None and len(self.slots) < self.limit:
                lane.open_one(now)
                self._starved.pop(lane, None)
                self._short.pop(lane, None)
                self._short[lane] = None
            while self._shortfall() > 0 and (slot := self._longest_idle()) is not None:
                _retire(slot)
            self.pressed = lane is not None or len(self.slots) > self.limit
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

    def wants(self, slot: Slot, now: float) -> bool:
        """Whether a slot that has come free must give its place to another lane."""
        if len(self.slots) - len(self.closing) > self.limit:
            return True
        lane, needy = slot.lane, self._next(now)
        if needy is not None and needy is not lane and self._shortfall() > 0 and now - slot.born >= RUN:
            # Between two busy lanes a place moves only towards an even share.
            have = needy.staying()
            if slot.uses and (not have or have + 1 < lane.staying()):
                return True
        if not lane.waiters:
            # Its holder may be back at once. If it still idles in the hub's next turn, it goes.
            self._victims.append((now, slot))
            if not self._serve_queued:
                lane.home.soon(self._serve_now)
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
                _retire(slot)
        # Look again after a twentieth more, so that the sorting stays a small part of connecting.
        self._trim_at = max(len(self.slots) - len(self.closing), allowed) + allowed // 20

    def tend(self, now: float) -> None:
        """After a burst, connections turn idle with no connect to prompt a trim."""
        if now >= self._trim_due:
            self._trim_due = now + SWEEP
            self.trim_idle()


def _retire(slot: Slot) -> None:
    lane = slot.lane
    lane.retire(lane.take_idle(lane.idle.index(slot)), Reason.IDLE)


budget = Budget()
