"""Notices that a server has hung up, and ends a socket under a greenlet or thread that waits on it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import SimpleNamespace

from greenpool.multiplex import LOCK
from greenpool.runtime import TICK, current_hub, pristine, shut_down

SOCKET_DEPTH = 2  # how many attributes deep a DB-API connection may hold its socket
_A_TURN = 0.01
_select = pristine("select")


def input_poller(descriptors: Iterable[int]) -> Callable[[], object]:
    """A call that never yields, and is true if one of these sockets has something to read or has been closed."""
    poller = _select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, _select.POLLIN)
    return partial(poller.poll, 0)


def wake_reader(descriptor: int) -> None:
    """Call it before closing: a hub never hears of a closed descriptor, and would leave its reader parked."""
    shut_down(SimpleNamespace(fileno=lambda: descriptor))
    current_hub().pause(_A_TURN)


@contextlib.contextmanager
def hanging_up_after(seconds: float, client: object) -> Iterator[None]:
    """Shut the client's sockets down if the block takes longer, which fails its call on every runtime."""
    hub, running = current_hub(), True
    deadline = hub.running_time() + seconds

    def watch() -> None:
        while running and hub.running_time() < deadline:
            hub.runtime.park(hub.runtime.waiter(), TICK, True)
        with LOCK:
            if running and not hub.forked:
                shut_down(client, SOCKET_DEPTH)

    hub.spawn(watch)
    try:
        yield
    finally:
        with LOCK:
            running = False
