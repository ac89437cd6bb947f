"""One cap over the connections of every pool in the process. Everything here runs under LOCK."""

from __future__ import annotations

import resource
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Iterator
from functools import partial
from typing import Protocol

from greenpool._core.slots import IDLE, Checkout, Reason, Slot
from greenpool._runtime.hub import SWEEP, TICK, HubContext, log
from greenpool._runtime.native import LOCK, monotonic
from greenpool._runtime.state import GreenletState
from greenpool.settings import UNLIMITED

# A new connection serves its own key for this long before another key may have its place.
# It trades reconnects against the longest wait.
RUN = 0.25
# A connection that has idled this long is not needed. Holders of other pools' leases depend on an inner pool's last.
SPARE_AFTER, INNER_SPARE_AFTER = 1.0, 30.0
# A holder that has waited this long is taken to be deadlocked, though some other holder does not wait.
DEADLOCKED_AFTER = 5.0
CROWDED_FOR = 3.0

_OVER_THE_CAP = (
    "%s: callers who hold every place under max_connections (%s) wait for this pool, so it has opened a connection "
    "beyond the cap. Keep the max_size of the pool that they hold below the cap."
)
_TOO_FEW_FILES = "%s: min_size is not kept, since the pools have %s connections open and the limit on open files is %s"


class Member(Protocol):
    """A queue, as the cap sees it."""

    name: str
    hub: HubContext
    idle: list[Slot]
    demand: float
    closed: bool

    @property
    def waiters(self) -> Collection[Checkout]: ...

    def staying(self) -> int: ...

    def stood_still(self) -> float: ...

    def is_short(self, now: float) -> bool: ...

    def open_one(self, now: float, first: Checkout | None = None) -> None: ...

    def retire_idle(self, index: int, reason: Reason) -> None: ...


def _open_files() -> int:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return files if files > 0 else 1 << 20


def _most_idle() -> int:
    return _open_files() * 2 // 5


def _is_saturated(queue: Member) -> bool:
    return queue.demand > queue.staying()


def _outweighs(queue: Member, needy: Member) -> bool:
    return _is_saturated(needy) and queue.staying() > needy.staying() + 1


def _checkouts_of(owner: GreenletState) -> Iterator[Checkout]:
    return (each for each in list(owner.checkouts) if isinstance(each, Checkout))


class GlobalLimit:
    """Queues that need a place line up here.

    - A queue with no connection goes first, and may have any idle connection's place. Among those, first
      the ones whose callers hold other connections, since they free those only once they are served.
    - Two such inner queues must not take turns with one place. The one that loses its last connection to the
      other is owed the next place that an outer queue can spare.
    - Between queues that have connections, a place moves only on lasting demand: from one that does not need it,
      or towards an even share.
    - If every place is held by a caller who waits, one more connection is opened.
    """

    def __init__(self) -> None:
        self.limit: float = UNLIMITED
        self._warned: set[str] = set()
        self.forget()

    def forget(self) -> None:
        self.slots: dict[Slot, Member] = {}
        self.closing: dict[Slot, None] = {}
        self.pressed = False  # a release must ask `wants`
        self.moved_at = -UNLIMITED  # when a queue with no connection last got a place
        self._arrivals: OrderedDict[int, float] = OrderedDict()  # the latest of those, as many as there are places
        self._crowded_at = -UNLIMITED  # more keys than places have arrived since
        self._blocking: OrderedDict[Member, None] = OrderedDict()
        self._starved: OrderedDict[Member, None] = OrderedDict()
        self._short: OrderedDict[Member, None] = OrderedDict()
        self._owed: OrderedDict[Member, None] = OrderedDict()
        self._lines = (self._blocking, self._starved, self._owed, self._short)
        self._inner: weakref.WeakSet[Member] = weakref.WeakSet()
        # Idle slots with the time they became so, oldest first. Sorted only when it runs out, which
        # keeps a lease free of any bookkeeping across keys.
        self._victims: deque[tuple[float, Slot]] = deque()
        self._serving = self._serve_queued = False
        self._trim_at = 0
        self._trim_due = self._tick_due = self._search_due = 0.0

    def set_limit(self, limit: float) -> None:
        with LOCK:
            self.limit = limit
            self._warned.clear()
            self._arrivals.clear()
            self._crowded_at = -UNLIMITED
            self.pressed = True
            self.serve()

    def has_room(self) -> bool:
        return len(self.slots) < self.limit and not self.pressed

    def admit(self, queue: Member, newest: Checkout) -> bool:
        """Whether `queue` may open a connection now. If not, it joins the line, and `serve` opens one for it."""
        if self.has_room():
            if len(self.slots) >= self._trim_at:
                self._trim_idle()
            return True
        self.pressed = True
        holds = self._holds_a_place(newest)
        if holds:
            self._inner.add(queue)
        first_line = self._blocking if holds or queue in self._blocking else self._starved
        line = self._short if queue.staying() else first_line
        if queue not in line:
            self._join(line, queue)
            self.serve()
        return False

    def _join(self, line: OrderedDict[Member, None], queue: Member) -> None:
        for each in self._lines:
            each.pop(queue, None)
        line[queue] = None

    def _holds_a_place(self, waiter: Checkout) -> bool:
        return len(waiter.owner.checkouts) > 1 and any(each.slot in self.slots for each in _checkouts_of(waiter.owner))

    def _serves_a_holder(self, queue: Member) -> bool:
        return bool(queue.waiters) and self._holds_a_place(next(iter(queue.waiters)))

    def _next(self, now: float) -> Member | None:
        for line in self._lines:
            while line:
                queue = next(iter(line))
                is_owed = line is self._owed and not (queue.closed or queue.staying())
                if is_owed or queue.is_short(now):
                    return queue
                del line[queue]
        return None

    def _neediest(self, now: float) -> Member | None:
        """As `_next`, having brought the saturated queue with the fewest connections to the front."""
        while (queue := self._next(now)) in self._short:
            smallest = min(self._short, key=lambda each: (not _is_saturated(each), each.staying()))
            if smallest is queue:
                break
            self._short.move_to_end(smallest, last=False)
        return queue

    def serve(self) -> None:
        """Give free places to the queues in line, and close idle connections to make more."""
        if self._serving:
            return
        try:
            self._serving = True
            now = monotonic()
            while (queue := self._neediest(now)) is not None and len(self.slots) < self.limit:
                if queue not in self._short:
                    self._note_arrival(queue, now)
                queue.open_one(now)
                self._join(self._short, queue)
            while self._shortfall() > 0 and (slot := next(self._longest_idle(), None)) is not None:
                loser = self.slots[slot]
                self._retire(slot)
                if queue in self._blocking and loser in self._inner and not (loser.staying() or self._is_crowded(now)):
                    self._join(self._owed, loser)
            if queue is not None and queue in self._short and not self.closing and now >= self._search_due:
                self._make_room_for(queue, now)
            self.pressed = queue is not None or len(self.slots) > self.limit
        finally:
            self._serving = False

    def _is_crowded(self, now: float) -> bool:
        return now - self._crowded_at < CROWDED_FOR

    def _note_arrival(self, queue: Member, now: float) -> None:
        self.moved_at = self._arrivals[id(queue)] = now
        self._arrivals.move_to_end(id(queue))
        while len(self._arrivals) > self.limit:
            self._crowded_at = self._arrivals.popitem(last=False)[1]

    def _shortfall(self) -> float:
        """How many more connections must close for each queue in line to have one."""
        return len(self._blocking) + len(self._starved) + len(self.slots) - len(self.closing) - self.limit

    def _make_room_for(self, needy: Member, now: float) -> None:
        stuck = needy.stood_still() >= RUN
        # With more keys than places, a quiet key would lose its connection before its next call anyway.
        crowded = _is_saturated(needy) and self._is_crowded(now)
        for slot in self._longest_idle():
            queue, idled = self.slots[slot], now - slot.since
            if queue.staying() == 1:
                spare = idled >= INNER_SPARE_AFTER if queue in self._inner else idled >= SPARE_AFTER or crowded
            else:
                # The gap between this and saturation keeps a place from moving to and fro.
                underused = _is_saturated(needy) and queue.demand < (queue.staying() - 1) / 2
                spare = idled >= SPARE_AFTER or stuck or underused or _outweighs(queue, needy)
            if spare:
                return self._retire(slot)
        self._search_due = now + TICK / 2

    def _longest_idle(self) -> Iterator[Slot]:
        for refill in (False, True):
            if refill:
                self._victims.extend((slot.since, slot) for slot in self._idle_slots())
            while self._victims:
                since, slot = self._victims.popleft()
                if slot.state is IDLE and slot.since == since:
                    yield slot

    def _idle_slots(self) -> list[Slot]:
        return sorted((slot for slot in self.slots if slot.state is IDLE), key=lambda slot: slot.since)

    def wants(self, queue: Member, slot: Slot, now: float) -> bool:
        """Whether a slot that has come free must give its place to another queue."""
        if len(self.slots) - len(self.closing) > self.limit:
            return not self._serves_a_holder(queue)
        needy = self._next(now)
        if needy is None or needy is queue:
            return False
        has_run = slot.uses > 0 and now - slot.born >= RUN
        if needy in self._short:
            return has_run and not self.closing and _outweighs(queue, needy)
        can_spare = queue.staying() > 1 and not self._serves_a_holder(queue)
        if needy in self._owed:
            return can_spare and not self.closing
        if self._shortfall() <= 0:
            return False
        if has_run or (needy in self._blocking and can_spare):
            return True
        if not queue.waiters and not self._serve_queued:
            # Its holder may be back at once. If it still idles in the hub's next turn, it goes.
            queue.hub.soon(self._serve_now)
            self._serve_queued = True
        return False

    def _serve_now(self) -> None:
        with LOCK:
            self._serve_queued = False
            self.serve()

    def tick(self, now: float) -> None:
        """Each queue in use calls this while there is a line."""
        if now >= self._tick_due:
            self._tick_due = now + TICK / 2
            self.serve()
            needy = self._next(now)
            if needy is not None and not self.closing and (still := needy.stood_still()) > 0:
                self._break_deadlock(now, presumed=still >= DEADLOCKED_AFTER and len(self.slots) <= self.limit)

    def _break_deadlock(self, now: float, presumed: bool) -> None:
        held = Counter(slot.checkout and slot.checkout.owner for slot in self.slots)
        waits: list[Checkout] = []
        # Whoever holds most is nearest to its end, so the excess stays within the depth of the nesting.
        for owner, _ in held.most_common():
            own = [each for each in _checkouts_of(owner) if each.slot is None] if owner else []
            if not own and not presumed:
                return
            waits += own
        in_line: dict[object, Member] = {queue: queue for queue in (*self._blocking, *self._short)}
        for checkout in waits:
            queue = in_line.get(checkout.queue)
            if queue is not None and checkout in queue.waiters and queue.is_short(now):
                queue.open_one(now, checkout)
                self._join(self._short, queue)
                return self._warn_once(queue, _OVER_THE_CAP, self.limit)

    def can_keep_idle(self, queue: Member) -> bool:
        """Whether a connection opened only for `min_size` would be left open."""
        if len(self.slots) < _most_idle():
            return True
        self._warn_once(queue, _TOO_FEW_FILES, len(self.slots), _open_files())
        return False

    def _warn_once(self, queue: Member, text: str, *figures: float) -> None:
        if text not in self._warned:
            self._warned.add(text)
            queue.hub.later(partial(log.warning, text, queue.name, *figures))

    def _trim_idle(self) -> None:
        """Keep idle connections under half of the limit on open files, whether or not there is a cap."""
        allowed = _most_idle()
        if len(self.slots) > allowed:
            for slot in self._idle_slots()[: -allowed or None]:
                self._retire(slot)
        # Look again after a twentieth more, so that the sorting stays a small part of connecting.
        self._trim_at = max(len(self.slots) - len(self.closing), allowed) + allowed // 20

    def tend(self, now: float) -> None:
        """After a burst, connections turn idle with no connect to prompt a trim."""
        if now >= self._trim_due:
            self._trim_due = now + SWEEP
            self._trim_idle()

    def _retire(self, slot: Slot) -> None:
        queue = self.slots[slot]
        queue.retire_idle(queue.idle.index(slot), Reason.IDLE)

    def remove(self, slot: Slot) -> None:
        self.closing.pop(slot, None)
        self.slots.pop(slot, None)
