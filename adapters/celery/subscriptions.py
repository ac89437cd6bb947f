"""One Redis connection in each hub that carries every subscription to task results.

A background listener alone reads and writes it, so a caller that is killed can never leave it out of step.
"""

import contextlib
import select
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import redis
from redis.connection import AbstractConnection

from greenpool import Pool, PoolTimeout
from greenpool.frameworks import max_connections
from greenpool.runtime import (
    ChangeNotifier,
    HubContext,
    all_hubs,
    check_fork,
    copy_exception,
    current_hub,
    monotonic,
    pristine,
    process_id,
    thread,
)

TICK = 0.1  # how often a quiet listener looks for cancellations, and how long it outlasts the last one
SILENCE = 5.0  # after this long without a word the server is probed, and after as long again given up

# Redis answers this like any other command of ours, and it needs no permission of its own, as PING would.
_PROBE = ("UNSUBSCRIBE", b"greenpool-probe")
_INTERRUPTED = "the listener for task results was interrupted"
_socket = pristine("_socket")


class Subscription:
    """`deliver` gets each message, and None when one may have been missed. It must not block."""

    def __init__(self, channel: bytes, deliver: Callable[[bytes | None], None]) -> None:
        self.channel, self.deliver = channel, deliver
        self.listener: Listener | None = None
        self.unread: set[int] = set()  # the numbers of its messages in its consumer's inbox
        self.sent = self.confirmed = self.closed = False
        self.recheck = False  # the result was read before the server had confirmed

    def confirm(self) -> None:
        self.confirmed = True
        if self.recheck:
            self.recheck = False
            self.deliver(None)

    def close(self) -> None:
        """For good. It never blocks, for `AsyncResult.__del__` calls it."""
        self.closed = True
        self.leave()

    def leave(self) -> None:
        listener, self.listener = self.listener, None
        if listener is not None:
            listener.changed.append(self)

    def wait(self, confirmed: bool = False) -> None:
        """Block until it is sent, or confirmed. Raises what ended its connection."""
        while (listener := self.listener) is not None:
            seen = listener.progress.changes
            if listener.error is not None:
                raise copy_exception(listener.error)
            if self.confirmed if confirmed else self.sent:
                return
            listener.progress.wait(seen, 1.0)


class Subscriptions:
    """Finds or starts the calling hub's listener."""

    def __init__(
        self, get_pool: Callable[[], Pool[AbstractConnection]], make_own: Callable[[], AbstractConnection]
    ) -> None:
        self._get_pool, self._make_own = get_pool, make_own
        self._listeners: dict[HubContext, Listener] = {}

    def add(self, subscription: Subscription) -> None:
        """Does nothing for one that this hub's listener has already."""
        check_fork()
        hub = current_hub()
        while not (self._listeners.get(hub) or self._start(hub)).add(subscription):
            pass

    def _start(self, hub: HubContext) -> "Listener":
        for gone in self._listeners.keys() - all_hubs():
            self._listeners.pop(gone, None)
        made = Listener(hub, self._get_pool(), self._make_own, on_end=lambda: self._listeners.pop(hub, None))
        try:
            if (listener := self._listeners.setdefault(hub, made)) is made:
                hub.spawn(made.run)
        except BaseException:
            if self._listeners.get(hub) is made:
                made.fail(redis.ConnectionError(_INTERRUPTED))
            raise
        return listener


class _Channel:
    def __init__(self) -> None:
        self.subscriptions: set[Subscription] = set()
        self.confirmed = False


class _Alarm:
    """Ends the listener's wait for its socket. It closes only when collected, so no thread writes to a reused fd."""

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

    def wait(self, other: int, timeout: float) -> list[int]:
        """Those of the two descriptors that are readable."""
        descriptors = [other, self._reader.fileno()]
        if not hasattr(select, "poll"):  # eventlet removes it, and its `select` takes any descriptor
            return select.select(descriptors, (), (), timeout)[0]
        poller = select.poll()
        for descriptor in descriptors:
            poller.register(descriptor, select.POLLIN)
        return [descriptor for descriptor, _ in poller.poll(timeout * 1000)]

    def __del__(self) -> None:
        for end in getattr(self, "_ends", ()):
            end.close()


class Listener:
    """Holds one connection until it fails or nobody is subscribed. It never reconnects."""

    def __init__(
        self,
        hub: HubContext,
        pool: Pool[AbstractConnection],
        make_own: Callable[[], AbstractConnection],
        on_end: Callable[[], object],
    ) -> None:
        self.error: Exception | None = None  # why it takes no more subscriptions
        self.changed: deque[Subscription] = deque()  # those added or cancelled since the last write
        self.progress = ChangeNotifier(hub)
        self.pool, self._make_own, self._on_end, self._pid = pool, make_own, on_end, process_id()
        self._lock, self._alarm = thread.RLock(), _Alarm()
        self._channels: dict[bytes, _Channel] = {}
        self._unanswered: deque[_Channel | None] = deque()
        self._heard = monotonic()

    def add(self, subscription: Subscription) -> bool:
        """False if it has ended."""
        with self._lock:
            if self.error is not None:
                return False
            if subscription.listener is self:
                return True
            subscription.leave()
            subscription.sent = subscription.confirmed = False
            try:
                subscription.listener = self
            finally:
                self.changed.append(subscription)
        if subscription.closed:  # by another thread or a finalizer, since the caller looked it up
            subscription.leave()
        self._alarm.ring()
        return True

    def run(self) -> None:
        error: Exception = redis.ConnectionError(_INTERRUPTED)
        try:
            with self._connection() as connection:
                self._serve(connection)
        except Exception as failure:
            error = failure
        finally:
            if self._pid == process_id():
                self.fail(error)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[AbstractConnection]:
        """Beyond the cap if need be: its subscribers may hold every place, and they need one for their commands."""
        loan = None
        if self.pool.stats().in_use + 1 < max_connections():
            with contextlib.suppress(PoolTimeout):
                loan = self.pool.checkout()
        connection = self._make_own() if loan is None else loan.client
        try:
            yield connection
        finally:
            if loan is None:
                connection.disconnect()  # type: ignore[no-untyped-call]
            else:
                loan.release(broken=self.error is None)

    def _end(self, error: Exception) -> None:
        with self._lock:
            if self.error is None:
                self.error = error
                self._on_end()

    def fail(self, error: Exception) -> None:
        self._end(error)
        self.progress.notify_all()
        subscribed = {each for channel in self._channels.values() for each in channel.subscriptions}
        self._channels.clear()
        for subscription in subscribed:
            if subscription.listener is self:
                subscription.deliver(None)

    def _serve(self, connection: Any) -> None:
        if _has_hung_up(connection):
            connection.disconnect()
        connection.connect()
        descriptor = connection._sock.fileno()
        needed = monotonic()
        while self._pid == process_id():
            self._alarm.clear()
            self._write(connection)
            if self._channels or self._unanswered:
                needed = monotonic()
            elif monotonic() - needed >= TICK and self._retire():
                return
            readable = descriptor in self._alarm.wait(descriptor, TICK)
            if self._pid != process_id():
                break
            if readable:
                self._read(connection)
            elif self._unanswered and monotonic() - self._heard > SILENCE:
                raise redis.ConnectionError(f"Redis has not answered a subscription for {SILENCE:g} s")
            if self.pool.closed:
                raise redis.ConnectionError(f"{self.pool.name} is closed")

    def _retire(self) -> bool:
        with self._lock:
            if not self.changed:
                self._end(redis.ConnectionError("nobody was subscribed"))
            return self.error is not None

    def _write(self, connection: Any) -> None:
        commands: list[tuple[tuple[str, bytes], _Channel | None]] = []
        added = []
        while self.changed:
            subscription = self.changed.popleft()
            name = subscription.channel
            channel = self._channels.get(name)
            if subscription.listener is self:
                if channel is None:
                    channel = self._channels[name] = _Channel()
                    commands.append((("SUBSCRIBE", name), channel))
                channel.subscriptions.add(subscription)
                added.append(subscription)
                if channel.confirmed:
                    subscription.confirm()
            elif channel is not None:
                channel.subscriptions.discard(subscription)
                if not channel.subscriptions:
                    del self._channels[name]
                    commands.append((("UNSUBSCRIBE", name), None))
        if not self._unanswered:
            if not commands and monotonic() - self._heard > SILENCE:
                commands.append((_PROBE, None))
            if commands:
                self._heard = monotonic()
        if commands:
            self._unanswered.extend(channel for _, channel in commands)
            connection.send_packed_command(connection.pack_commands([each for each, _ in commands]), check_health=False)
        for subscription in added:
            subscription.sent = True
        if added:
            self.progress.notify_all()

    def _read(self, connection: Any) -> None:
        """All that has come, for the parser and TLS keep bytes that `poll` cannot see."""
        confirmed = False
        while connection.can_read(0):
            reply = connection.read_response(disable_decoding=True, push_request=True)
            kind = reply[0]  # the server may push other kinds, of any shape
            self._heard = monotonic()
            if kind == b"message" and reply[1] in self._channels:
                for subscription in self._channels[reply[1]].subscriptions:
                    if subscription.listener is self:
                        subscription.deliver(reply[2])
            elif kind in (b"subscribe", b"unsubscribe") and (channel := self._unanswered.popleft()) is not None:
                confirmed = channel.confirmed = True
                for subscription in channel.subscriptions:
                    if subscription.listener is self:
                        subscription.confirm()
        if confirmed:
            self.progress.notify_all()


def _has_hung_up(idle: Any) -> bool:
    try:
        return idle._sock is not None and bool(idle.can_read(0))
    except redis.ConnectionError:
        return True
