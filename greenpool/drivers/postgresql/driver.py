"""Opens, commits and cleans psycopg connections."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import psycopg
from psycopg import errors, pq
from psycopg.adapt import AdaptersMap
from zope.interface import implementer

from greenpool.drivers.patching import require_patched
from greenpool.drivers.postgresql import waiting
from greenpool.drivers.postgresql.connection import PooledConnection
from greenpool.interfaces import ITransactional
from greenpool.runtime import current_hub

IDLE, ACTIVE, INTRANS, INERROR = (int(pq.TransactionStatus[name]) for name in ("IDLE", "ACTIVE", "INTRANS", "INERROR"))
CANCEL_TIMEOUT = 5.0

Hook = Callable[[Any], object]


@implementer(ITransactional)
class PostgresDriver:
    """libpq knows whether a reply is unread, so it has no need to be told of interruptions."""

    def __init__(
        self,
        parameters: Mapping[str, str],
        connect_timeout: float,
        configure: Hook | None = None,
        reset: Hook | None = None,
        context: Any = None,
        **modes: Any,
    ) -> None:
        self._parameters, self._connect_timeout = parameters, connect_timeout
        self._configure, self._reset, self._context, self._modes = configure, reset, context, modes

    def connect(self) -> Any:
        hub = current_hub()
        require_patched(hub.runtime_name, "psycopg", selects=True)
        kind = waiting.GreenConnection if hub.runtime.cooperative else PooledConnection
        client: Any = kind(waiting.connect(self._parameters, self._connect_timeout))
        try:
            if self._context is not None:
                client._adapters = AdaptersMap(self._context.adapters)
            for name, value in self._modes.items():
                setattr(client, name, value)
            if self._configure is not None:
                self._configure(client)
                self.commit(client, False)
            client.remember()
        except BaseException:
            self.close(client)
            raise
        return client

    def check(self, client: Any) -> bool:
        return _outside_transaction(client, lambda _: client.execute("", prepare=False))

    def begin(self, client: Any, interrupted: bool) -> bool:
        if client._num_transactions:
            return False  # inside `connection.transaction()`
        if client.abandoned:
            client.rollback()
        client.in_block = True
        return True

    def commit(self, client: Any, interrupted: bool) -> None:
        client.in_block = False
        status = client.pgconn.transaction_status
        if status == IDLE:
            return
        if status == INTRANS:
            client.commit()
        elif status == INERROR:
            # The server would answer a COMMIT by rolling back, with no error.
            raise errors.InFailedSqlTransaction("nothing was committed, because a statement in the block had failed")
        elif status == ACTIVE:
            raise psycopg.OperationalError("cannot commit: a statement was interrupted, or its rows are still unread")
        elif client.broken:
            raise psycopg.OperationalError("cannot commit: the connection is lost")

    def rollback(self, client: Any, interrupted: bool) -> bool:
        pgconn, client.in_block = client.pgconn, False
        # A suspended generator, such as `notifies()`, may still have the lock.
        if pgconn.pipeline_status or client.lock.locked() or client._tpc:
            return False
        status = pgconn.transaction_status
        if status != INTRANS and status != INERROR:
            return bool(status == IDLE)
        client.rollback()
        return bool(pgconn.transaction_status == IDLE)

    def reset(self, client: Any, interrupted: bool) -> bool:
        if not self.rollback(client, interrupted):
            return False
        client.restore()
        return self._reset is None or _outside_transaction(client, self._reset)

    def close(self, client: Any) -> None:
        try:
            # The server notices a closed socket only once the statement has ended, and holds its locks until then.
            if client.pgconn.transaction_status == ACTIVE:
                waiting.cancel(client.pgconn, CANCEL_TIMEOUT)
                # A thread may be reading the reply in libpq. Let it get the cancellation before that is freed.
                if not current_hub().runtime.cooperative and client.lock.acquire(timeout=1):
                    client.lock.release()
        finally:
            client.close()


def _outside_transaction(client: Any, work: Hook) -> bool:
    usual, client.autocommit = client.autocommit, True
    work(client)
    client.autocommit = usual  # it raises if `work` left a transaction open
    return True
