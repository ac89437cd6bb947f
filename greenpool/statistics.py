"""A pool's statistics."""

from collections import Counter
from dataclasses import dataclass

from greenpool.branch import Tally
from greenpool.native import LOCK
from greenpool.slots import IDLE, LENT, OPENING, State


@dataclass(frozen=True, slots=True)
class Stats:
    """One pool in this process at one moment, summed over its servers and hubs."""

    open: int
    """Connections that exist: idle, in use, or being checked, reset or closed."""
    idle: int
    in_use: int
    connecting: int
    leases: int
    """Leases held. A MongoDB lease has no connection in use until its first operation."""
    waiting: int
    created: int
    closed: int
    timeouts: int


def read_stats(tally: Tally) -> Stats:
    states: Counter[State] = Counter()
    leases = waiting = 0
    with LOCK:
        for branch in tally.branches:
            leases += sum(slot.state is LENT for slot in branch.lane.slots)
            for lane in branch.lanes:
                waiting += len(lane.waiters)
                if not lane.source.permits:
                    states.update(slot.state for slot in lane.slots)
        return Stats(
            open=states.total() - states[OPENING],
            idle=states[IDLE],
            in_use=states[LENT],
            connecting=states[OPENING],
            leases=leases,
            waiting=waiting,
            created=tally.created,
            closed=tally.closed,
            timeouts=tally.timeouts,
        )
