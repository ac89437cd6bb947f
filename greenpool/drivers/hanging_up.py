"""Ends a socket under a greenlet or thread that waits on it."""

import _socket
import contextlib
import os
from collections.abc import Iterator

from greenpool.multiplex import LOCK
from greenpool.runtime import current_hub, find_sockets
from greenpool.settings import UNLIMITED

_A_TURN = 0.01
_STEPS = 10


def _shut_down(descriptor: int) -> None:
    with contextlib.suppress(OSError), contextlib.closing(_socket.socket(fileno=os.dup(descriptor))) as twin:
        twin.shutdown(_socket.SHUT_RDWR)


def wake_reader(descriptor: int) -> None:
    """Call it before closing: a hub never hears of a closed descriptor, and would leave its reader parked."""
    _shut_down(descriptor)
    current_hub().pause(_A_TURN)


@contextlib.contextmanager
def hanging_up_after(seconds: float, client: object) -> Iterator[None]:
    """Shut the client's sockets down if the block takes longer, which fails its call on every runtime."""
    hub, running = current_hub(), True

    def watch() -> None:
        for _ in range(_STEPS):  # time in which the hub is blocked counts as one step
            if running:
                hub.runtime.park(hub.runtime.waiter(), seconds / _STEPS, True)
        with LOCK:
            for descriptor in find_sockets(client, 3) if running and not hub.forked else ():
                _shut_down(descriptor)

    if seconds != UNLIMITED:
        hub.spawn(watch)
    try:
        yield
    finally:
        with LOCK:
            running = False
