"""One key's connections to one server: PyMongo's pool with its accounting replaced by a queue."""

from __future__ import annotations

import random
from collections.abc import Iterator
from logging import DEBUG
from types import TracebackType
from typing import Protocol, cast

from bson import ObjectId
from bson.errors import BSONError
from pymongo._csot import TIMEOUT
from pymongo.errors import OperationFailure, PyMongoError
from pymongo.monitoring import ConnectionClosedReason
from pymongo.synchronous.client_session import ClientSession
from pymongo.synchronous.topology import _ErrorContext  # type: ignore[attr-defined]

from greenpool.drivers.credentials import Login
from greenpool.drivers.mongo import reservation, seam
from greenpool.drivers.mongo.config import SharedConfig
from greenpool.drivers.mongo.connection import Connection, Connector
from greenpool.drivers.mongo.deployment import ServerState, concerns_server
from greenpool.drivers.mongo.errors import MongoPoolClosed
from greenpool.drivers.mongo.events import Events, is_logged
from greenpool.drivers.mongo.sessions import Session, is_inherited
from greenpool.drivers.mongo.transactions import Transactions
from greenpool.multiplex import (
    LOCK,
    Asleep,
    ConnectionHooks,
    DeferredConnectError,
    FatalConnectError,
    Reason,
    SharedLocalPool,
    SocketCheckout,
)
from greenpool.runtime import INHERITED, current_state, monotonic
from greenpool.settings import UNLIMITED

AFTER_REFUSAL = 0.25  # between attempts with a password that the server has just refused
ROTATION = 10.0  # connections with superseded credentials retire over this long
PINNED_BY = "a cursor or a transaction"

_REASONS = {
    Reason.BROKEN: ConnectionClosedReason.ERROR,
    Reason.IDLE: ConnectionClosedReason.IDLE,
    Reason.STALE: ConnectionClosedReason.STALE,
    Reason.POOL_CLOSED: ConnectionClosedReason.POOL_CLOSED,
}


def _close(connection: Connection, reason: Reason) -> None:
    connection.close_conn(_REASONS[reason])


class Handler(Protocol):
    """PyMongo's record of one operation."""

    client: seam.Client
    session: ClientSession | None

    def handle(self, kind: type[BaseException] | None, error: BaseException, /) -> None: ...


class ServerPools:
    """One key's pools in one hub."""

    def __init__(self, local: SharedLocalPool, config: SharedConfig, capped: bool) -> None:
        self.local, self.config, self.capped = local, config, capped
        self.transactions = Transactions(local.hub, local.name)
        self.by_server: dict[ServerState, ServerPool] = {}
        self.selections: dict[int, None] = {}  # of a server, by callers who have no connection yet
        self.is_eager = False

    def __iter__(self) -> Iterator[ServerPool]:
        return iter(list(self.by_server.values()))

    def pool_for(self, server: ServerState) -> ServerPool:
        pool = self.by_server.get(server)
        if pool is None:
            made = ServerPool(self, server)  # it calls listeners, which may yield
            with LOCK:
                pool = self.by_server.setdefault(server, made)
                if pool is not made:
                    return pool
                pool.attach()
                ready = server.is_ready
                if server.closed or (self.local.closing and not self.local.has_unfinished_work()):
                    pool.queue.close()
                    del server.pools[pool], self.by_server[server]
            if ready:
                pool.ready()
        return pool


class ServerPool(Connector):
    def __init__(self, siblings: ServerPools, server: ServerState) -> None:
        self.siblings, self.server = siblings, server
        self.local, self.transactions = siblings.local, siblings.transactions
        super().__init__(server.address, siblings.config)
        self.gen = server.gen
        self.events = Events(server.address, self.opts._event_listeners, self.config.client_id)
        self.pinned: dict[int, SocketCheckout] = {}
        self._refused_at = -UNLIMITED
        self._login: Login | None = None

    def attach(self) -> None:
        """Start counting. The caller holds LOCK."""
        hooks = ConnectionHooks(
            self._connect, _close, probe=Connection.is_quiet, capped=self.siblings.capped, pinned_by=PINNED_BY
        )
        self.queue = self.local.add_queue(hooks, paused=True)
        self.server.pools[self] = None

    @property
    def state(self) -> int:
        otherwise = seam.PoolState.CLOSED if self.server.closed else seam.PoolState.PAUSED
        return int(seam.PoolState.READY if self.server.is_ready else otherwise)

    @state.setter
    def state(self, _: int) -> None:
        """PyMongo's constructor sets it, but it follows the server."""

    @property
    def operation_count(self) -> int:
        return len(self.queue.slots) - len(self.queue.idle) + len(self.queue.waiters)

    @operation_count.setter
    def operation_count(self, _: int) -> None:
        """PyMongo's constructor sets it, but it is read off the queue."""

    # What the topology says about the server.

    def ready(self) -> None:
        self.events.ready()
        with LOCK:
            self.queue.set_paused(not self.server.is_ready)

    def cleared(self, announce: bool, service_id: ObjectId | None, interrupt: bool) -> None:
        if announce:
            self.events.cleared(service_id, interrupt)
        queue = self.queue
        with LOCK:
            queue.set_paused(not self.server.is_ready)
            if queue.paused:
                queue.dismiss_all(self._refusal)
            if interrupt:
                lent = (slot.client.cancel_context for slot in queue.slots if slot.checkout is not None)
                for context in (*self.active_contexts, *lent):
                    context.cancel()
            queue.clear(lambda slot: slot.client is not None and self._is_stale(slot.client))

    def close(self) -> None:
        with LOCK:
            if self.server.pools.pop(self, True):
                return
            self.siblings.by_server.pop(self.server, None)
            idle = [slot.client for slot in self.queue.idle]
            self.queue.dismiss_all(self._refusal)
            self.queue.close()
        # Listeners expect these before the pool's own event, so they are not left to the workers.
        for connection in idle:
            _close(connection, Reason.POOL_CLOSED)
        self.events.closed()

    def _refusal(self) -> BaseException:
        """The error with which PyMongo has an operation choose a server again."""
        try:
            self._raise_if_not_ready(0, emit_event=False)
        except PyMongoError as error:
            return error.with_traceback(None)
        return self.queue.closed_error()

    def _is_stale(self, connection: Connection) -> bool:
        return bool(self.gen.stale(connection.generation, connection.service_id))

    # Connecting, in a worker.

    def _connect(self) -> Connection:
        if (too_soon := self._refused_at + AFTER_REFUSAL - monotonic()) > 0:
            self.local.hub.pause(too_soon)
        generation = self.gen.get_overall()
        try:
            connection, login = self.open_connection()
        except PyMongoError as error:
            if not isinstance(error, OperationFailure) or concerns_server(error):
                # A waiter that is given the error tells the topology itself.
                if not self.queue.waiters:
                    self.server.deployment.report(self.address, _ErrorContext(error, 0, generation, False, None))
                raise
            self._refused_at = monotonic()
            # A callable's password may be about to change, and until then the open connections serve.
            kind = DeferredConnectError if self.config.target.credentials else FatalConnectError
            raise kind("authentication failed") from error
        with LOCK:
            if login != self._login:
                self._login, now = login, monotonic()
                for slot in self.queue.slots:
                    if slot.client is not None:
                        self.queue.expire(slot, now + random.uniform(0, ROTATION))
        return connection

    # Lending, in the caller.

    def checkout(self, handler: Handler | None = None) -> Checkout:  # type: ignore[override]
        return Checkout(self, handler)

    def borrow(self, session: ClientSession | None) -> SocketCheckout:
        local, owner = self.local, current_state()
        if session is not None:
            if is_inherited(session):
                raise MongoPoolClosed(INHERITED)
            if isinstance(session, Session):
                session.note_user(owner)
        while True:
            if not self.server.is_ready and not (
                local.asleep or local.hub.forked or (local.closing and self.queue.closed)
            ):
                if self.server.closed:
                    raise seam.PoolClosedError("Attempted to check out a connection from closed connection pool")
                raise self._refusal()
            checkout = (reservation.use(owner, self.queue) if owner.checkouts else None) or local.borrow(
                self.queue,
                owner,
                seam.time_left() if TIMEOUT.get() else None,
                local.closing and bool(session and session.in_transaction),
            )
            connection = checkout.client
            # The usual answer, without the three calls of `_is_stale`.
            is_current = connection.service_id is None and connection.generation == self.gen._generation
            if not connection.closed and (is_current or not self._is_stale(connection)):
                return checkout
            try:
                _close(connection, Reason.STALE)
            finally:
                checkout.finish(broken=True)

    def checkin(self, conn: Connection) -> None:  # type: ignore[override]
        """PyMongo calls this when a cursor or transaction lets go of the connection that it had pinned."""
        checkout = self.pinned.pop(id(conn), None)
        if checkout is not None and not self.local.hub.forked:
            self.give_back(conn, checkout, observed=True)
        elif checkout is None:
            # The operation that pinned it is still under way, and returns it when it ends.
            conn.pinned_txn = conn.pinned_cursor = False

    def give_back(self, connection: Connection, checkout: SocketCheckout, observed: bool) -> None:
        connection.active = connection.pinned_txn = connection.pinned_cursor = False
        try:
            if observed:
                self.events.checked_in(connection.id)
                if connection.closed:
                    self.events.broke(connection.id)
            if self._is_stale(connection):
                _close(connection, Reason.POOL_CLOSED if self.server.closed else Reason.STALE)
        finally:
            checkout.finish(connection.closed)


class Checkout:
    """One operation's use of a connection."""

    __slots__ = ("_checkout", "_handler", "_observed", "_pool")

    def __init__(self, pool: ServerPool, handler: Handler | None) -> None:
        self._pool = pool
        self._handler = handler

    def __enter__(self) -> Connection:
        pool, handler = self._pool, self._handler
        observed = self._observed = pool.events.listeners is not None or is_logged(DEBUG)
        started = pool.events.checkout_started() if observed else 0.0
        try:
            checkout = self._checkout = pool.borrow(None if handler is None else handler.session)
        except BaseException as error:
            if observed:
                pool.events.checkout_failed(error, started)
            if handler is None or not isinstance(error, Asleep):
                raise
        else:
            connection: Connection = checkout.client
            connection.active = True
            if pool.server.is_writable is not None:
                connection.is_writable = pool.server.is_writable
            if observed:
                try:
                    pool.events.checked_out(connection.id, started)
                except BaseException:
                    pool.give_back(connection, checkout, observed)
                    raise
            return connection
        server = handler.client._get_topology().select_server_by_address(pool.address, "checkout")
        self._pool = cast(ServerPool, server.pool)
        return self.__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        pool, checkout, handler = self._pool, self._checkout, self._handler
        connection = checkout.client
        if error is None and not (self._observed or connection.pinned_txn or connection.pinned_cursor):
            connection.active = False
            checkout.finish(connection.closed)  # if it has gone stale, `cleared` has seen to that
            return
        try:
            if error is not None and handler is not None:
                if not isinstance(error, PyMongoError | BSONError):
                    # A signal handler can raise between PyMongo's send and its receive, where it closes nothing.
                    connection.close_conn(None)
                    if handler.session is not None and not handler.session.has_ended:
                        handler.session._server_session.mark_dirty()
                handler.handle(kind, error)
        finally:
            if connection.pinned_txn or (connection.pinned_cursor and error is None):
                pool.pinned[id(connection)] = checkout
                checkout.pin()
            else:
                pool.give_back(connection, checkout, self._observed)
