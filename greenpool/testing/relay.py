"""A loopback relay that fails as networks do."""

import _socket
import contextlib
import struct
from _thread import LockType
from collections import deque
from collections.abc import Callable, Collection
from typing import Self

from greenpool.runtime import pristine

HOST = "127.0.0.1"
_ORDERS_EVERY_MS = 10

# The relay stands for the network, so it must go on while the hub is blocked.
_select, _thread = pristine("select"), pristine("_thread")


class _End:
    """One of the two sockets of a relayed connection."""

    other: "_End"

    def __init__(self, socket: _socket.socket) -> None:
        socket.setblocking(False)
        socket.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self.socket = socket
        self.port = socket.getsockname()[1]
        self.unsent = b""
        self.silent = False

    def events(self) -> int:
        return int((0 if self.other.unsent else _select.POLLIN) | (_select.POLLOUT if self.unsent else 0))


class Relay:
    """Passes connections from `relay.port` on to a port of this machine. Use it in a `with` block."""

    def __init__(self, target_port: int) -> None:
        self._listener = _socket.socket()
        self._listener.bind((HOST, 0))
        self._listener.listen(1024)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self.accepted = 0
        """How many connections have been made to it."""
        self._target_port = target_port
        self._ends: dict[int, _End] = {}
        self._away = self._closed = False
        self._orders: deque[tuple[Callable[[], None], LockType]] = deque()
        _thread.start_new_thread(self._run, ())

    def go_silent(self) -> None:
        """The network goes away. A connection that is made or used before `come_back` stays silent for good."""
        self._away = True

    def come_back(self) -> None:
        """The network works again, for new connections and for those that were left alone."""
        self._away = False

    def forget(self) -> None:
        """Every present connection goes silent, as behind a NAT that has dropped its table. New ones work."""

        def silence() -> None:
            for end in self._ends.values():
                end.silent = True

        self._order(silence)

    def reset(self, ports: Collection[int] | None = None) -> None:
        """Reset every connection, or those that the server sees as coming from `ports`."""

        def cut() -> None:
            for end in [end for end in self._ends.values() if ports is None or end.port in ports]:
                for each in (end, end.other):
                    with contextlib.suppress(OSError):
                        each.socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_LINGER, struct.pack("ii", 1, 0))
                self._hang_up(end)

        self._order(cut)

    def retarget(self, target_port: int) -> None:
        """New connections go to another port, as when a name moves. Present ones stay where they are."""
        self._target_port = target_port

    def close(self) -> None:
        """End every connection, and stop listening."""

        def stop() -> None:
            self._closed = True
            self._listener.close()
            for end in list(self._ends.values()):
                self._hang_up(end)

        self._order(stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _order(self, order: Callable[[], None]) -> None:
        """Only the relay's thread touches its sockets: one that is being polled would not really close."""
        if not self._closed:
            done = _thread.allocate_lock()
            done.acquire()
            self._orders.append((order, done))
            if not done.acquire(timeout=20):
                raise RuntimeError("the relay's thread has stopped")

    def _run(self) -> None:
        while not self._closed:
            self._turn()

    def _turn(self) -> None:
        poller = _select.poll()
        poller.register(self._listener, _select.POLLIN)
        for descriptor, end in self._ends.items():
            poller.register(descriptor, end.events())
        ready = poller.poll(_ORDERS_EVERY_MS)
        for descriptor, _ in ready:
            if descriptor in self._ends:
                self._pass_on(self._ends[descriptor])
        if any(descriptor == self._listener.fileno() for descriptor, _ in ready):
            self._accept()
        while self._orders:
            order, done = self._orders.popleft()
            try:
                order()
            finally:
                done.release()

    def _accept(self) -> None:
        try:
            near = _End(_socket.socket(fileno=self._listener._accept()[0]))  # type: ignore[attr-defined]
        except OSError:
            return
        self.accepted += 1
        near.other, near.silent = near, self._away
        self._ends[near.socket.fileno()] = near
        if not near.silent:
            socket = _socket.socket()
            if socket.connect_ex((HOST, self._target_port)):
                socket.close()
                self._hang_up(near)
            else:
                far = self._ends[socket.fileno()] = near.other = _End(socket)
                far.other = near

    def _pass_on(self, end: _End) -> None:
        if self._away:
            end.silent = end.other.silent = True
        try:
            with contextlib.suppress(BlockingIOError):
                if end.unsent:
                    end.unsent = end.unsent[end.socket.send(end.unsent) :]
            with contextlib.suppress(BlockingIOError):
                if not (data := end.socket.recv(1 << 16)):
                    raise ConnectionResetError
                if not end.silent:
                    end.other.unsent += data
        except OSError:
            # A client does not hear that the server has left a silent connection.
            if end.silent and end.port != self.port:
                end.other.other = end.other
                end.other = end
            self._hang_up(end)

    def _hang_up(self, end: _End) -> None:
        for each in (end, end.other):
            if self._ends.pop(each.socket.fileno(), None):
                with contextlib.suppress(OSError):
                    each.socket.send(each.unsent)
                each.socket.close()
