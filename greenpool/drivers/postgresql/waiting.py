"""Drives libpq through `selectors`, as it is at the time of each wait.

psycopg chooses how to wait when it is imported. It blocks the hub under eventlet, and under gevent unless
the patching came first, which it does not with `gunicorn --preload`.
"""

from __future__ import annotations

import contextlib
import selectors
import threading
from collections.abc import Callable, Mapping
from typing import Any

import psycopg
from psycopg import errors, pq
from psycopg.conninfo import conninfo_attempts, make_conninfo

from greenpool.drivers.hanging_up import wake_reader
from greenpool.drivers.postgresql.connection import PooledConnection
from greenpool.runtime import monotonic, thread
from greenpool.settings import UNLIMITED

_EVENTS = {pq.PollingStatus.READING: selectors.EVENT_READ, pq.PollingStatus.WRITING: selectors.EVENT_WRITE}
_LEAST_ATTEMPT = 2.0


def _wait(descriptor: int, events: int, timeout: float | None) -> int:
    with selectors.DefaultSelector() as selector:
        selector.register(descriptor, events)
        for _, ready in selector.select(timeout):
            return ready
    return 0


class _Handshake:
    """A connect or a cancel request under way. A forked child finds its socket by `fileno`."""

    def __init__(self, request: Any, advance: Callable[[], int]) -> None:
        self._request, self._advance = request, advance

    def fileno(self) -> int:
        return int(self._request.socket)

    def complete(self, deadline: float) -> None:
        status: Any = pq.PollingStatus.FAILED if self._request.status == pq.ConnStatus.BAD else pq.PollingStatus.WRITING
        while status in _EVENTS:
            left = deadline - monotonic()
            if not _wait(self.fileno(), _EVENTS[status], None if left == UNLIMITED else max(left, 0)):
                raise errors.ConnectionTimeout("connection timeout expired")
            status = self._advance()
        if status != pq.PollingStatus.OK:
            message = self._request.error_message
            text = message.decode(errors="replace") if isinstance(message, bytes) else message
            raise psycopg.OperationalError(f"connection failed: {text.strip()}")


def connect(parameters: Mapping[str, str], timeout: float) -> pq.abc.PGconn:
    """Try each address in turn. They share `timeout`, so that a silent one leaves time for the next."""
    deadline = monotonic() + timeout
    attempts = conninfo_attempts(parameters)  # it resolves names, which libpq would do blocking
    failures: list[psycopg.OperationalError] = []
    for number, attempt in enumerate(attempts):
        share = max((deadline - monotonic()) / (len(attempts) - number), _LEAST_ATTEMPT)
        pgconn = pq.PGconn.connect_start(make_conninfo("", **attempt).encode())
        try:
            _Handshake(pgconn, pgconn.connect_poll).complete(min(monotonic() + share, deadline))
        except BaseException as error:
            pgconn.finish()
            if not isinstance(error, psycopg.OperationalError):
                raise
            failures.append(error)
        else:
            pgconn.nonblocking = 1
            return pgconn
    raise type(failures[-1])("\n".join(map(str, failures)))


def cancel(pgconn: pq.abc.PGconn, timeout: float) -> None:
    """Ask the server to stop the statement that is running."""
    if not psycopg.capabilities.has_cancel_safe():
        # Before libpq 17 the request can only block. It needs nothing of the connection, which may close meanwhile.
        thread.start_new_thread(_send_blocking, (pgconn.get_cancel(),))
        return
    request = pgconn.cancel_conn()
    try:
        request.start()
        _Handshake(request, request.poll).complete(monotonic() + timeout)
    finally:
        request.finish()


def _send_blocking(request: pq.abc.PGcancel) -> None:
    with contextlib.suppress(psycopg.OperationalError):
        request.cancel()


class GreenConnection(PooledConnection):
    """A connection that yields to the hub whenever it waits."""

    _parked = False

    def __init__(self, pgconn: pq.abc.PGconn) -> None:
        super().__init__(pgconn)
        self.lock = threading.Lock()  # psycopg may have taken the class before the patching

    def _drive(self, gen: Any, interval: float | None = None, timeout: float | None = None) -> Any:
        deadline = None if timeout is None else monotonic() + timeout
        descriptor = self.pgconn.socket
        try:
            events = next(gen)
            while True:
                self._parked = True
                pause = interval if deadline is None else max(deadline - monotonic(), 0)
                events = gen.send(_wait(descriptor, events, pause))
                if deadline is not None and monotonic() >= deadline:
                    raise errors._WaitTimeout("wait timeout expired")
        except StopIteration as finished:
            return finished.value
        finally:
            self._parked = False

    def cancel_safe(self, *, timeout: float = 30.0) -> None:
        if not psycopg.capabilities.has_cancel_safe():
            super().cancel_safe(timeout=timeout)
        elif self._should_cancel():
            try:
                cancel(self.pgconn, timeout or UNLIMITED)
            except errors.ConnectionTimeout:
                raise errors.CancellationTimeout("cancellation timeout expired") from None

    def close(self) -> None:
        if self._parked and not self.closed:
            wake_reader(self.fileno())
        super().close()
