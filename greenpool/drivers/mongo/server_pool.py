"""One key's connections to one server: PyMongo's pool with its accounting replaced by a queue."""

from __future__ import annotations

import random
from logging import DEBUG
from os import getpid
from types import TracebackType
from typing import TYPE_CHECKING, Any

import pymongo
from bson.errors import BSONError
from pymongo import _csot
from pymongo.errors import OperationFailure, PyMongoError
from pymongo.helpers_shared import _NOT_PRIMARY_CODES
from pymongo.monitoring import ConnectionClosedReason
from pymongo.synchronous.pool import Pool as PyMongoPool
from pymongo.synchronous.topology import _ErrorContext  # type: ignore[attr-defined]

from greenpool.drivers.mongo import reservation, seam
from greenpool.drivers.mongo.deployment import ServerState
from greenpool.drivers.mongo.errors import MongoPoolClosed
from greenpool.drivers.mongo.events import Events, is_logged
from greenpool.multiplex import (
    LOCK,
    Asleep,
    ConnectionHooks,
    DeferredConnectError,
    FatalConnectError,
    Reason,
    SocketCheckout,
)
from greenpool.runtime import INHERITED, current_state, monotonic, pristine
from greenpool.settings import UNLIMITED

if TYPE_CHECKING:
    from greenpool.drivers.mongo.local import MongoLocalPool

AFTER_REFUSAL = 0.25  # between attempts with a password that the server has just refused
ROTATION = 10.0  # connections with superseded credentials retire over this long

_select = pristine("select")
_REASONS = {
    Reason.BROKEN: ConnectionClosedReason.ERROR,
    Reason.IDLE: ConnectionClosedReason.IDLE,
    Reason.STALE: ConnectionClosedReason.STALE,
    Reason.POOL_CLOSED: ConnectionClosedReason.POOL_CLOSED,
}


def _is_quiet(connection: Any) -> bool:
    """An idle socket has something to read only when the server has closed it. A patched poll would yield."""
    if connection.closed:
        return False
    poller = _select.poll()
    poller.register(connection.conn.get_conn.fileno(), _select.POLLIN)
    return not poller.poll(0)


def _close(connection: Any, reason: Reason) -> None:
    connection.close_conn(_REASONS[reason])


class ServerPool(PyMongoPool):
    def __init__(self, local: MongoLocalPool, server: ServerState) -> None:
        config = local.config
        client_id = config.template._topology_settings._topology_id
        self.local, self.server = local, server
        super().__init__(server.address, config.pool_options, client_id=client_id)
        # Of PyMongo's pool only `connect` is left, which never yields while it holds this lock.
        self.lock: Any = LOCK
        self.conns: Any = ()
        del self.size_cond, self._max_connecting_cond
        self.gen = server.gen
        self.events = Events(server.address, self.opts._event_listeners, client_id)
        self.pinned: dict[int, SocketCheckout] = {}
        self._refused_at = -UNLIMITED
        self._credentials: object = None

    def attach(self) -> None:
        """Start counting. The caller holds LOCK."""
        hooks = ConnectionHooks(
            self._connect, _close, probe=_is_quiet, pinned_by="a cursor or a transaction", capped=self.local.capped
        )
        self.queue = self.local.add_queue(hooks, paused=True)
        self.server.pools[self] = None

    @property
    def state(self) -> Any:
        if self.server.is_ready:
            return seam.PoolState.READY
        return seam.PoolState.CLOSED if self.server.closed else seam.PoolState.PAUSED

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

    def cleared(self, announce: bool, service_id: object, interrupt: bool) -> None:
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
            self.local.server_pools.pop(self.server, None)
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

    def _is_stale(self, connection: Any) -> bool:
        return bool(self.gen.stale(connection.generation, connection.service_id))

    # Connecting, in a worker.

    def open_connection(self) -> Any:
        """An authenticated connection that no queue counts."""
        limit = self.local.settings.connect_timeout
        rotating = self.local.config.credentials
        # PyMongo's own connect timeout leaves out the handshake.
        with pymongo.timeout(None if limit == UNLIMITED else limit):
            connection, credentials = rotating.connect(self.connect) if rotating else (self.connect(), None)
        with LOCK:
            self.active_contexts.discard(connection.cancel_context)
            if credentials is not self._credentials:
                self._credentials, now = credentials, monotonic()
                for slot in self.queue.slots:
                    if slot.client is not None:
                        self.queue.expire(slot, now + random.uniform(0, ROTATION))
        return connection

    def _connect(self) -> Any:
        if (too_soon := self._refused_at + AFTER_REFUSAL - monotonic()) > 0:
            self.local.hub.pause(too_soon)
        generation = self.gen.get_overall()
        try:
            connection = self.open_connection()
        except PyMongoError as error:
            if not isinstance(error, OperationFailure) or error.code in _NOT_PRIMARY_CODES:
                # A waiter that is given the error tells the topology itself.
                if not self.queue.waiters and self.local.view is not None:
                    self.local.view.handle_error(self.address, _ErrorContext(error, 0, generation, False, None))
                raise
            self._refused_at = monotonic()
            # A callable's password may be about to change, and until then the open connections serve.
            raise (DeferredConnectError if self.local.config.credentials else FatalConnectError)(
                "authentication failed"
            ) from error
        if self.local.view is not None:
            self.local.view.receive_cluster_time(connection._cluster_time)
        return connection

    # Lending, in the caller.

    def checkout(self, handler: Any = None) -> Any:
        return Checkout(self, handler)

    def borrow(self, session: Any) -> SocketCheckout:
        local, owner = self.local, current_state()
        if session is not None:
            if session._greenpool_pid != getpid():
                raise MongoPoolClosed(INHERITED)
            if not session._implicit:
                session._note_user(owner)
        while True:
            if not self.server.is_ready and not (
                local.asleep or local.hub.forked or (local.closing and self.queue.closed)
            ):
                if self.server.closed:
                    raise seam.PoolClosedError("Attempted to check out a connection from closed connection pool")
                raise self._refusal()
            remaining = _csot.remaining()
            checkout = (reservation.use(owner, self.queue) if owner.checkouts else None) or local.borrow(
                self.queue,
                owner,
                remaining and max(remaining, 0),
                local.closing and bool(session and session.in_transaction),
            )
            connection = checkout.client
            if not connection.closed and not self.gen.stale(connection.generation, connection.service_id):
                return checkout
            try:
                _close(connection, Reason.STALE)
            finally:
                checkout.finish(broken=True)

    def checkin(self, conn: Any) -> None:
        """PyMongo calls this when a cursor or transaction lets go of the connection that it had pinned."""
        checkout = self.pinned.pop(id(conn), None)
        if checkout is not None and not self.local.hub.forked:
            self.give_back(conn, checkout, observed=True)
        elif checkout is None:
            # The operation that pinned it is still under way, and returns it when it ends.
            conn.pinned_txn = conn.pinned_cursor = False

    def give_back(self, connection: Any, checkout: SocketCheckout, observed: bool) -> None:
        connection.active = connection.pinned_txn = connection.pinned_cursor = False
        try:
            if observed:
                self.events.checked_in(connection.id)
                if connection.closed:
                    self.events.broke(connection.id)
            if self.gen.stale(connection.generation, connection.service_id):
                _close(connection, Reason.POOL_CLOSED if self.server.closed else Reason.STALE)
        finally:
            checkout.finish(connection.closed)


class Checkout:
    """One operation's use of a connection."""

    __slots__ = ("_checkout", "_handler", "_observed", "_pool")

    def __init__(self, pool: ServerPool, handler: Any) -> None:
        self._pool = pool
        self._handler = handler

    def __enter__(self) -> Any:
        pool, handler = self._pool, self._handler
        observed = self._observed = pool.events.listeners is not None or is_logged(DEBUG)
        started = pool.events.checkout_started() if observed else 0.0
        try:
            checkout = self._checkout = pool.borrow(handler and handler.session)
        except BaseException as error:
            if observed:
                pool.events.checkout_failed(error, started)
            if not isinstance(error, Asleep):
                raise
        else:
            connection = checkout.client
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
        self._pool = handler.client._get_topology().select_server_by_address(pool.address, "checkout").pool
        return self.__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        pool, checkout, handler = self._pool, self._checkout, self._handler
        connection = checkout.client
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
