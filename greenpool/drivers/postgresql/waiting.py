"""Drives libpq through `selectors`, as it is at the time of each wait.

psycopg chooses how to wait when it is imported. It blocks the hub under eventlet, and under gevent unless
the patching came first, which it does not with `gunicorn --preload`.
"""

from __future__ import annotations

import contextlib
import selectors
from collections.abc import Callable
from functools import partial

import psycopg
from psycopg import errors, generators, pq

from greenpool.runtime import current_hub, thread

_EVENTS: dict[int, int] = {
    pq.PollingStatus.READING: selectors.EVENT_READ,
    pq.PollingStatus.WRITING: selectors.EVENT_WRITE,
}
_LONGEST_WAIT = 3600.0  # a selector refuses infinity


def wait(descriptor: int, events: int, timeout: float | None) -> int:
    """The events that are ready, or 0 after `timeout`. psycopg numbers them as `selectors` does."""
    if (waits := current_hub().waits) is not None:
        return int(waits.wait_for(descriptor, events, timeout))
    with selectors.DefaultSelector() as selector:
        selector.register(descriptor, events)
        for _, ready in selector.select(timeout):
            return ready
    return 0


class _TimeLimit:
    """One limit over several waits. Time in which the hub is blocked does not count."""

    def __init__(self, seconds: float) -> None:
        self._now = current_hub().running_time
        self._deadline = self._now() + seconds

    def wait(self, descriptor: int, events: int) -> int:
        while (left := self._deadline - self._now()) > 0:
            if ready := wait(descriptor, events, min(left, _LONGEST_WAIT)):
                return ready
        raise errors.ConnectionTimeout("connection timeout expired")


class _Handshake:
    """A connect or a cancel request under way. A forked child finds its socket by `fileno`."""

    def __init__(self, request: pq.abc.PGconn | pq.abc.PGcancelConn, advance: Callable[[], int]) -> None:
        self._request, self._advance = request, advance

    def fileno(self) -> int:
        return self._request.socket

    def succeeds(self, timeout: float) -> bool:
        if self._request.status == pq.ConnStatus.BAD:
            return False
        limit, status = _TimeLimit(timeout), int(pq.PollingStatus.WRITING)
        while status in _EVENTS:
            limit.wait(self.fileno(), _EVENTS[status])
            status = self._advance()
        return status == pq.PollingStatus.OK


def _failure(request: pq.abc.PGconn | pq.abc.PGcancelConn) -> str:
    message: bytes | str = request.error_message
    return (message.decode(errors="replace") if isinstance(message, bytes) else message).strip()


def connect(conninfo: str, timeout: float) -> pq.abc.PGconn:
    """Connect to one address, which psycopg has resolved: libpq would block to do that."""
    pgconn = pq.PGconn.connect_start(conninfo.encode())
    try:
        if not _Handshake(pgconn, pgconn.connect_poll).succeeds(timeout):
            message = f"connection failed: {_failure(pgconn)}"
            raise psycopg.OperationalError(message, pgconn=errors.finish_pgconn(pgconn))
        pgconn.nonblocking = 1
    except BaseException:
        pgconn.finish()
        raise
    return pgconn


def ask(pgconn: pq.abc.PGconn, query: bytes, timeout: float) -> bytes | None:
    """The first value that `query` returns. It opens no transaction, and no tracer sees it."""
    limit, descriptor = _TimeLimit(timeout), pgconn.socket
    pgconn.send_query(query)
    exchange = generators.execute(pgconn)
    try:
        events = next(exchange)
        while True:
            events = exchange.send(limit.wait(descriptor, events))
    except StopIteration as finished:
        result: pq.abc.PGresult = finished.value[-1]
    if result.status == pq.ExecStatus.FATAL_ERROR:
        raise psycopg.OperationalError(result.error_message.decode(errors="replace"))
    return result.get_value(0, 0) if result.ntuples else None


def canceller(pgconn: pq.abc.PGconn, timeout: float) -> Callable[[], object]:
    """A call that asks the server to stop the running statement. It works after `pgconn` is closed, too."""
    if psycopg.capabilities.has_cancel_safe():
        return partial(_cancel, pgconn.cancel_conn(), timeout)
    # Before libpq 17 the request can only block.
    return partial(thread.start_new_thread, _send_blocking, (pgconn.get_cancel(),))


def _cancel(request: pq.abc.PGcancelConn, timeout: float) -> None:
    try:
        request.start()
        if not _Handshake(request, request.poll).succeeds(timeout):
            raise psycopg.OperationalError(f"cancellation failed: {_failure(request)}")
    except errors.ConnectionTimeout:
        raise errors.CancellationTimeout("cancellation timeout expired") from None
    finally:
        request.finish()


def _send_blocking(request: pq.abc.PGcancel) -> None:
    with contextlib.suppress(psycopg.OperationalError):
        request.cancel()
