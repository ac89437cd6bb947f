"""A queue's records, and the questions that are asked of them. The caller holds LOCK."""

from __future__ import annotations

from collections import OrderedDict

from greenpool._core.limit import GlobalLimit
from greenpool._core.pacing import LAST_RETRY_FOR_WAITERS, Pacing
from greenpool._core.slots import (
    CLOSING,
    IDLE,
    LENT,
    OPENING,
    Checkout,
    ConnectionHooks,
    Slot,
)
from greenpool._runtime.forks import INHERITED
from greenpool._runtime.hub import HubContext
from greenpool._runtime.native import monotonic
from greenpool.settings import UNLIMITED, Settings, StallTimeout

FROZEN_AFTER = 0.3  # another thread has left its hub, and may never come back to it


class QueueRecords:
    """The first of a `ConnectionQueue`'s three parts."""

    def __init__(
        self, name: str, hub: HubContext, limit: GlobalLimit, hooks: ConnectionHooks, settings: Settings, paused: bool
    ) -> None:
        self.name, self.hub, self.limit = name, hub, limit
        self.hooks = hooks
        self.slots: dict[Slot, None] = {}
        self.idle: list[Slot] = []  # oldest first
        self.waiters: OrderedDict[Checkout, None] = OrderedDict()
        self.opening: dict[Slot, None] = {}
        self.overdue: dict[Slot, None] = {}  # still opening, but no waiter counts on them
        self.returning: dict[Slot, None] = {}  # being checked or reset
        self._closing: dict[Slot, None] = {}
        self.capped = hooks.capped and not hooks.permits
        self.closed = False
        self.paused = paused  # the server is known to be down, so `min_size` is not kept up
        self.last_failure: BaseException | None = None
        self._may_retire = True  # a free slot may have to go for `max_uses`, or because a resize has left too many
        self.pacing = Pacing()
        self._backing_off = False  # the last failure was kept from the waiters
        self._warned = False  # that `min_size` cannot be kept
        self.demand = 0.0  # callers who hold or wait, averaged over the last few ticks
        self._moved, self._still_since = True, 0.0
        self._probe = hooks.check and hooks.probe  # for every checkout
        self._needs_attention = True  # `acquire` has more to do than lend
        self._apply(settings)

    def _apply(self, settings: Settings) -> None:
        self.settings = settings
        checked = self.hooks.check or self.hooks.probe
        self._fresh_for = min(settings.max_idle, settings.check_after if checked else UNLIMITED)
        self._may_retire = True

    def staying(self) -> int:
        return len(self.slots) - len(self._closing)

    def _established(self) -> int:
        return sum(slot.state not in (OPENING, CLOSING) for slot in self.slots)

    def _is_serving(self) -> bool:
        return bool(self.returning) or any(slot.state in (IDLE, LENT) for slot in self.slots)

    def is_busy(self) -> bool:
        return bool(self.waiters) or any(slot.state not in (IDLE, CLOSING) for slot in self.slots)

    def is_drained(self) -> bool:
        """Whether nothing is left that a caller who closes the pool could usefully wait for."""
        hub = self.hub
        frozen = not hub.is_here() and monotonic() > hub.blocked_from + FROZEN_AFTER
        return all(
            (frozen and slot.state is not LENT and slot.since < hub.blocked_from)
            or (slot.abandoned and slot.state is OPENING and not hub.runtime.cooperative)
            for slot in self.slots
        )

    def _is_trusted(self, slot: Slot, now: float) -> bool:
        check, probe = self.hooks.check, self.hooks.probe
        if now - slot.since < self.settings.check_after:
            return self._probe is None or self._probe(slot.client)
        return check is None and (probe is None or probe(slot.client))

    def _can_open(self) -> bool:
        # Overdue connects together count as one, but never keep another from starting.
        connecting = len(self.opening) + bool(self.overdue and self.opening)
        return (
            not self.closed and len(self.slots) < self.settings.max_size and connecting < self.settings.max_connecting
        )

    def is_short(self, now: float) -> bool:
        """Whether a waiter needs a new connection that this queue's own limits allow."""
        if len(self.waiters) <= len(self.opening) + len(self.returning) or not self._can_open():
            return False
        too_soon = self._backing_off and now < self.pacing.retry_at(LAST_RETRY_FOR_WAITERS)
        return not (too_soon and (self.opening or self._is_serving()))

    def _wants_more(self) -> bool:
        return len(self.slots) < self.settings.min_size and not self.paused

    def _has_surplus(self) -> bool:
        return self.staying() > self.settings.max_size

    def _is_spent(self, slot: Slot) -> bool:
        surplus = self._has_surplus()
        self._may_retire = surplus or self.settings.max_uses != UNLIMITED
        return surplus or slot.uses >= self.settings.max_uses

    def note_demand(self) -> None:
        """Called at each tick. A long queue counts as a short one, so that it is soon forgotten."""
        callers = min(self.staying() - len(self.idle) + len(self.waiters), 4 * self.staying())
        self.demand += (callers - self.demand) / 4

    def age_of(self, slot: Slot) -> float:
        """For how much of the hub's running time its job has gone on."""
        return self.hub.running_time() - slot.started

    def stood_still(self) -> float:
        """For how much of the hub's running time no waiter has been served. Lending only sets a flag for this."""
        clock = self.hub.running_time()
        if self._moved:
            self._moved, self._still_since = False, clock
        return clock - self._still_since

    def grace(self, now: float) -> float:
        """For how much longer no wait can end, if the queue's timeout is a `StallTimeout`."""
        timeout, still = self.settings.acquire_timeout, self.stood_still()
        if self.capped and not self.slots:
            still = min(still, now - self.limit.moved_at)
        return timeout - still if type(timeout) is StallTimeout else 0

    def closed_error(self) -> Exception:
        return self.hooks.errors.closed(INHERITED if self.hub.forked else f"{self.name} is closed")
