"""Checks, commits and cleans psycopg connections."""

from __future__ import annotations

import psycopg
from psycopg import errors
from zope.interface import implementer

from greenpool.drivers.hanging_up import wake_reader
from greenpool.drivers.postgresql import waiting
from greenpool.drivers.postgresql.connecting import Connector, Hook
from greenpool.drivers.postgresql.connection import ACTIVE, IDLE, INERROR, INTRANS, PooledConnection
from greenpool.interfaces import ITransactional
from greenpool.runtime import BackgroundCall, current_hub, log

CANCEL_TIMEOUT = 5.0
CANCEL_WAIT = 0.3  # a connection keeps its place in the pool while it closes, so the rest is not waited for
ANSWER_TIMEOUT = 20.0  # the pool gives up sooner on an idle connection, whose session nobody counts on

# What libpq asks of a server for these values of `target_session_attrs`. Other connections get the empty query.
_ROLE_QUERIES = {"read-write": b"SHOW transaction_read_only", "primary": b"SELECT pg_catalog.pg_is_in_recovery()"}


@implementer(ITransactional)
class PostgresDriver:
    """libpq knows whether a reply is unread, so it has no need to be told of interruptions."""

    def __init__(self, connector: Connector, reset: Hook | None) -> None:
        self._connector, self._reset = connector, reset
        self._doubts = 0  # writes that were refused as read-only; each has every connection ask its server's role

    def connect(self) -> PooledConnection:
        client = self._connector.connect()
        try:
            if self._connector.configure is not None:
                self._connector.configure(client)
                self.commit(client, False)
            client.role_query = _ROLE_QUERIES.get(client.info.get_parameters().get("target_session_attrs", ""), b"")
            if client.role_query:
                client.on_read_only = self._doubt
                client.role = waiting.ask(client.pgconn, client.role_query, ANSWER_TIMEOUT)
            client.doubts = self._doubts
            client.remember()
        except BaseException:
            self.close(client)
            raise
        return client

    def _doubt(self) -> None:
        self._doubts += 1

    def probe(self, client: PooledConnection) -> bool:
        """A server that ends a session says so, and an idle connection otherwise has little to read."""
        return not self._is_doubtful(client) and self._connector.is_current(client)

    def check(self, client: PooledConnection) -> bool:
        return self._connector.is_current(client) and self._answers(client)

    def is_lost(self, client: PooledConnection) -> bool:
        is_idle = client.pgconn.transaction_status == IDLE
        if not (self._is_doubtful(client) if is_idle else client.broken):
            return False
        if not client.is_replaceable():
            return False  # the holder must learn that its transaction or its session is gone
        if is_idle and self._answers(client):
            return False
        log.warning("the PostgreSQL connection of current() was lost between transactions, and is replaced")
        return True

    def _is_doubtful(self, client: PooledConnection) -> bool:
        return client.doubts != self._doubts or client.has_input()

    def _answers(self, client: PooledConnection) -> bool:
        """Whether the server is there, in the role that it had."""
        client.doubts = self._doubts
        try:
            with client.lock:
                return waiting.ask(client.pgconn, client.role_query, ANSWER_TIMEOUT) == client.role
        except psycopg.OperationalError:
            return False
        finally:
            if client.pgconn.transaction_status == ACTIVE:
                client.pgconn.finish()  # the question timed out or was interrupted, and is not worth cancelling

    def begin(self, client: PooledConnection, interrupted: bool) -> bool:
        client.in_block = not client.in_own_transaction()
        return client.in_block

    def commit(self, client: PooledConnection, interrupted: bool) -> None:
        client.in_block = False
        status = client.pgconn.transaction_status
        if status == IDLE:
            return
        if status == ACTIVE:
            raise psycopg.OperationalError("cannot commit: a statement was interrupted, or its rows are still unread")
        if status == INERROR and client.has_work:
            # The server would answer a COMMIT by rolling back, with no error.
            raise errors.InFailedSqlTransaction("nothing was committed, because a statement in the block had failed")
        if not client.closed:
            client.commit()
        elif client.broken and client.has_work:
            raise psycopg.OperationalError("cannot commit: the connection is lost")

    def rollback(self, client: PooledConnection, interrupted: bool) -> bool:
        client.in_block = False
        if client.is_occupied():
            return False
        status = client.pgconn.transaction_status
        if status != INTRANS and status != INERROR:
            return status == IDLE
        client.rollback()
        return client.pgconn.transaction_status == IDLE

    def reset(self, client: PooledConnection, interrupted: bool) -> bool:
        if not self.rollback(client, interrupted):
            return False
        client.restore()
        if self._reset is not None:
            usual, client.autocommit = client.autocommit, True
            self._reset(client)
            client.autocommit = usual  # it raises if the hook left a transaction open
        client.change_holder()
        return True

    def close(self, client: PooledConnection) -> None:
        try:
            # The server notices a closed socket only once the statement has ended, and holds its locks until then.
            if client.pgconn.transaction_status == ACTIVE:
                BackgroundCall(current_hub(), waiting.canceller(client.pgconn, CANCEL_TIMEOUT)).wait(CANCEL_WAIT)
        finally:
            # A thread may be reading the reply in libpq, and must leave it before that is freed.
            if not current_hub().runtime.cooperative and client.lock.locked() and not client.closed:
                wake_reader(client.fileno())
                if client.lock.acquire(timeout=1):
                    client.lock.release()
            client.close()
