"""Who is reading or inserting in each collection at this moment. A quiet collection takes no memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from greenpool.drivers.mongo.batch import context
from greenpool.drivers.mongo.errors import MongoPoolClosed
from greenpool.drivers.mongo.reservation import would_queue
from greenpool.runtime import INHERITED, HubContext, after_fork, check_fork, current_state

if TYPE_CHECKING:
    from greenpool.drivers.mongo.batch.merging import Batch

# Two callers are faster apart: the client works on one's command while the server works on the other's.
FEWEST_CALLERS = 3

_SERVERS_OWN = ("admin.", "config.", "local.", "$")


class Traffic:
    """One kind of operation on one collection, for one key in one hub. Only that hub's thread touches it."""

    __slots__ = ("batches", "callers", "deliveries", "hub", "is_gathering", "open", "place", "pool")

    def __init__(self, place: tuple[Any, HubContext, str, str]) -> None:
        self.place = place
        self.pool, self.hub, _, _ = place
        self.callers = 0  # merged or not
        self.is_gathering = False  # a caller that found it quiet is waiting for the end of the turn
        self.deliveries = 0  # how often callers have been woken with their answers
        self.open: dict[object, Batch] = {}  # those that can be joined, by what their calls have in common
        self.batches: dict[Batch, None] = {}

    def pass_turn(self) -> None:
        """Let every greenlet that is ready run first."""
        runtime = self.hub.runtime
        waiter = runtime.waiter()
        runtime.wake(waiter)
        runtime.park(waiter, None, False)
        self.refuse_if_inherited()

    def stays_quiet(self) -> bool:
        """Whether too few have come by the end of this turn. Those who come meanwhile wait too, to stay in order."""
        if self.callers >= FEWEST_CALLERS and not self.is_gathering:
            return False
        try:
            self.is_gathering = True
            self.pass_turn()
        finally:
            self.is_gathering = False
        return self.callers == 1 or (self.callers < FEWEST_CALLERS and not would_queue(self.pool, self.hub))

    def refuse_if_inherited(self) -> None:
        """The parent goes on with a call that was waiting at a fork, so the child must not."""
        if self.hub.forked:
            raise MongoPoolClosed(INHERITED)

    def leave(self) -> None:
        self.callers -= 1
        if self.callers <= 0:
            self.forget()

    def forget(self) -> None:
        if _current.get(self.place) is self:
            del _current[self.place]


_current: dict[tuple[Any, HubContext, str, str], Traffic] = {}


def traffic_of(collection: Any, operation: str) -> Traffic | None:
    """None where nothing is merged: on plain threads, in a lease or session, and in the server's own collections."""
    check_fork()
    owner, pool = current_state(), collection.database.client._greenpool_pool
    hub = owner.find_hub()
    if hub.thread is None or context.is_tied(pool, hub, owner):
        return None
    place = (pool, hub, operation, collection.full_name)
    traffic = _current.get(place)
    if traffic is None and not (place[3].startswith(_SERVERS_OWN) or collection.name.startswith(("system.", "$"))):
        traffic = _current[place] = Traffic(place)
    return traffic


def _dismiss_parents_callers() -> None:
    """A sender that had not begun at the fork never runs in the child, so nothing else would wake them."""
    for traffic in list(_current.values()):
        if traffic.hub.is_here():
            for batch in list(traffic.batches):
                batch.dismiss()
    _current.clear()


after_fork(_dismiss_parents_callers)
