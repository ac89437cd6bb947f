"""A pool's statistics."""

from collections import Counter
from dataclasses import dataclass

from greenpool._core.local import PoolCore
from greenpool._core.slots import IDLE, LENT, OPENING, State
from greenpool._runtime.native import LOCK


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


def read_stats(core: PoolCore) -> Stats:
    states: Counter[State] = Counter()
    leases = waiting = 0
    with LOCK:
        for local in core.local_pools:
            leases += sum(slot.state is LENT for slot in local.queue.slots)
            for queue in local.queues:
                waiting += len(queue.waiters)
                if not queue.hooks.permits:
                    states.update(slot.state for slot in queue.slots)
        return Stats(
            open=states.total() - states[OPENING],
            idle=states[IDLE],
            in_use=states[LENT],
            connecting=states[OPENING],
            leases=leases,
            waiting=waiting,
            created=core.counters.created,
            closed=core.counters.closed,
            timeouts=core.counters.timeouts,
        )
