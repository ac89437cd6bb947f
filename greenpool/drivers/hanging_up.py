"""Ends a socket under a greenlet that waits on it."""

import _socket
import contextlib
import os

from greenpool.runtime import current_hub

_A_TURN = 0.01


def wake_reader(descriptor: int) -> None:
    """Call it before closing: a hub never hears of a closed descriptor, and would leave its reader parked."""
    with contextlib.suppress(OSError), contextlib.closing(_socket.socket(fileno=os.dup(descriptor))) as twin:
        twin.shutdown(_socket.SHUT_RDWR)
    current_hub().pause(_A_TURN)
