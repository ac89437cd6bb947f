"""Opens PyMongo's connections: with its own code, but with limits and credentials chosen for each."""

from __future__ import annotations

from contextvars import ContextVar
from typing import NoReturn, cast

import pymongo
from pymongo.errors import OperationFailure, _OperationCancelled
from pymongo.pool_options import PoolOptions
from pymongo.server_api import ServerApi
from pymongo.synchronous import pool
from pymongo.synchronous.client_session import ClientSession

from greenpool.drivers.credentials import Login
from greenpool.drivers.mongo import seam
from greenpool.drivers.mongo.config import SharedConfig
from greenpool.drivers.mongo.options import callback_allowance
from greenpool.multiplex import LOCK, DeferredConnectError
from greenpool.runtime import pristine
from greenpool.settings import UNLIMITED

HANDSHAKE = 20.0  # where PyMongo would wait for ever
# A caller's `pymongo.timeout()` lifts `socketTimeoutMS`, but a connect in the background has no caller.
SHORTEST_HANDSHAKE = 0.5
AUTHENTICATION_FAILED = 18

_select = pristine("select")
_connecting_with: ContextVar[PoolOptions | None] = ContextVar("greenpool handshake options", default=None)


def same_key(client: object, other: object) -> bool:
    return getattr(client, "_greenpool_pool", client) is getattr(other, "_greenpool_pool", other)


class Connection(pool.Connection):
    """What each pooled connection becomes once it is open."""

    def is_quiet(self) -> bool:
        """An idle socket has something to read only when the server has closed it. A patched poll would yield."""
        if self.closed:
            return False
        poller = _select.poll()
        poller.register(self.conn.get_conn.fileno(), _select.POLLIN)
        return not poller.poll(0)

    def validate_session(self, client: seam.Client | None, session: ClientSession | None) -> None:  # type: ignore[override]
        if session is not None and session._client is not client and not same_key(session._client, client):
            super().validate_session(client, session)

    def authenticate(self, reauthenticate: bool = False) -> None:
        connector = self.pool_ref()
        if reauthenticate and isinstance(connector, Connector) and (credentials := connector.config.target.credentials):
            try:
                self.opts = connector.options_for(credentials.fetch())
            except DeferredConnectError as error:
                raise error.__cause__ or error from None
        super().authenticate(reauthenticate)

    def _raise_connection_failure(self, error: BaseException) -> NoReturn:
        # The pool has closed it under its user, which each runtime's sockets report in a way of their own.
        if self.closed and isinstance(error, EOFError | OSError | ValueError):
            raise _OperationCancelled("the pool has closed this connection") from error
        super()._raise_connection_failure(error)


def handshake_limit(config: SharedConfig) -> float:
    """For each of its replies."""
    options, connecting = config.pool_options, config.pool_options.connect_timeout or UNLIMITED
    reading = options.socket_timeout if config.template.options.timeout is None else None
    reading = reading and max(reading, SHORTEST_HANDSHAKE)
    if config.target.limits_handshake:
        return min(connecting, reading or UNLIMITED)
    return reading or max(HANDSHAKE, connecting)


def time_to_connect(config: SharedConfig) -> float:
    """What the steps of a connect may take together. Each gives up first, with PyMongo's usual error."""
    handshake = 0 if config.target.limits_handshake else handshake_limit(config)
    return (config.pool_options.connect_timeout or UNLIMITED) + handshake + callback_allowance(config.target) + 1


class Connector(pool.Pool):
    """Of PyMongo's pool for one server, only `connect`."""

    def __init__(self, address: seam.Address, config: SharedConfig) -> None:
        self.config = config
        super().__init__(address, config.pool_options, client_id=config.client_id)
        self.lock = LOCK  # type: ignore[assignment]  # `connect` never yields while it holds this
        self.conns = ()  # type: ignore[assignment]
        del self.size_cond, self._max_connecting_cond

    @property
    def opts(self) -> PoolOptions:
        return _connecting_with.get() or self._shared_options

    @opts.setter
    def opts(self, options: PoolOptions) -> None:
        self._shared_options = options

    def options_for(self, login: Login | None) -> PoolOptions:
        if login is None:
            return self._shared_options
        return seam.replaced(self._shared_options, credentials=self.config.credentials_for(login))

    def open_connection(self) -> tuple[Connection, Login | None]:
        """An authenticated connection that no queue counts, and the login that `credentials=` gave it."""
        credentials = self.config.target.credentials
        return credentials.connect(self._open, _is_refusal) if credentials else (self._open(None), None)

    def _open(self, login: Login | None) -> Connection:
        options, limit = self.options_for(login), handshake_limit(self.config)
        token = _connecting_with.set(seam.replaced(options, socket_timeout=None if limit == UNLIMITED else limit))
        try:
            connection = self.connect()
        finally:
            _connecting_with.reset(token)
        connection.__class__, connection.opts = Connection, options
        with LOCK:
            self.active_contexts.discard(connection.cancel_context)
        self.config.receive_cluster_time(connection._cluster_time)
        return cast(Connection, connection)

    def kill_sessions(self, ids: list[object]) -> None:
        """On a connection of its own, because those of the pool may all be waiting for these sessions' locks."""
        connection, _ = self.open_connection()
        try:
            if (api := connection.opts.server_api) is not None:
                # A strict API has no such command.
                connection.opts = seam.replaced(connection.opts, server_api=ServerApi(api.version))
            with pymongo.timeout(10):
                connection.command("admin", {"killSessions": ids})
        finally:
            connection.close_conn("idle")


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, OperationFailure) and error.code == AUTHENTICATION_FAILED
