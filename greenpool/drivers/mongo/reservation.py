"""A socket taken ahead of an operation, so that a batch can stay open for as long as it has to queue."""

from greenpool.multiplex import ConnectionQueue, HubContext, SharedPool, SocketCheckout
from greenpool.runtime import GreenletState, current_state


class Reservation(SocketCheckout):
    in_flight = False


def would_queue(pool: SharedPool[object], hub: HubContext) -> bool:
    """Whether an operation that began now might wait for somebody else's socket."""
    local = pool.local_pools().get(hub)
    queues = [queue for queue in local.queues if queue is not local.queue] if local else ()
    return any(queue.waiters or (not queue.idle and len(queue.slots) >= queue.settings.max_size) for queue in queues)


def take(queue: ConnectionQueue, timeout: float) -> None:
    """Wait in turn for a socket, which the calling greenlet's next operation uses."""
    reservation = Reservation()
    reservation.client = queue.acquire(reservation, current_state(), timeout)


def find(owner: GreenletState) -> Reservation | None:
    """The socket that no operation has come to use yet."""
    return next((each for each in list(owner.checkouts) if isinstance(each, Reservation) and not each.in_flight), None)


def use(owner: GreenletState, queue: ConnectionQueue) -> Reservation | None:
    """The reserved socket, if it is of this server. Never wait for one server while holding another's."""
    reservation = find(owner)
    if reservation is not None and reservation.queue is queue and reservation.slot is not None:
        reservation.in_flight = True
        return reservation
    cancel(owner)
    return None


def hand_over(heir: GreenletState) -> None:
    if (reservation := find(current_state())) is not None and find(heir) is None:
        reservation.pass_to(heir)


def cancel(owner: GreenletState) -> None:
    if owner.checkouts and (reservation := find(owner)) is not None:
        reservation.finish(broken=False)
