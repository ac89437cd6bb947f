"""Ends a listener's wait for its socket, from any thread."""

import contextlib
import select

from greenpool.runtime import pristine

_socket = pristine("_socket")


class Alarm:
    """It closes only when collected, so no thread writes to a reused descriptor."""

    def __init__(self) -> None:
        self._reader, self._writer = self._ends = _socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._writer.send(b"!")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)

    def wait(self, timeout: float, *others: int) -> list[int]:
        """Block until it rings or another descriptor is readable. Returns the descriptors that are."""
        descriptors = [*others, self._reader.fileno()]
        if not hasattr(select, "poll"):  # eventlet removes it, and its `select` takes any descriptor
            return select.select(descriptors, (), (), timeout)[0]
        poller = select.poll()
        for descriptor in descriptors:
            poller.register(descriptor, select.POLLIN)
        return [descriptor for descriptor, _ in poller.poll(timeout * 1000)]

    def __del__(self) -> None:
        for end in getattr(self, "_ends", ()):
            end.close()
