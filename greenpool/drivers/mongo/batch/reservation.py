"""A socket taken ahead of an operation, so that a batch can stay open for as long as it has to queue."""

from typing import Any, cast

from greenpool.holders import Holder, current_holder
from greenpool.home import Home
from greenpool.lane import Lane
from greenpool.multiplex import RESERVED, Borrowing
from greenpool.native import LOCK


def would_queue(pool: Any, home: Home) -> bool:
    """Whether an operation that began now might wait for somebody else's socket."""
    branch = pool._branches.get(home)
    lanes = [each.lane for each in branch.server_pools.values()] if branch else ()
    return any(lane.waiters or (not lane.idle and len(lane.slots) >= lane.settings.max_size) for lane in lanes)


def take(lane: Lane, timeout: float) -> None:
    """Wait in turn for a socket, which the calling greenlet's next operation uses."""
    borrowing = Borrowing()
    borrowing.speaking = False
    borrowing.client = lane.take(borrowing, current_holder(), RESERVED, timeout)


def hand_over(heir: Holder) -> None:
    with LOCK:
        claims = current_holder().claims
        if RESERVED in claims and RESERVED not in heir.claims:
            borrowing = heir.claims[RESERVED] = claims[RESERVED]
            borrowing.holder, borrowing.depth = heir, heir.depth
            del claims[RESERVED]


def cancel(holder: Holder) -> None:
    """Give back a socket that no operation has come to use."""
    borrowing = cast(Borrowing | None, holder.claims.get(RESERVED))
    if borrowing is not None and not borrowing.speaking:
        borrowing.finish(broken=False)
