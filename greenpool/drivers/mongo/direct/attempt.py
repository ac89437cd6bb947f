"""An operation's first attempt, and its hand-over to PyMongo's retries."""

from __future__ import annotations

from collections.abc import Callable
from logging import DEBUG
from typing import Any

from bson.errors import BSONError
from pymongo import _csot
from pymongo.errors import ConnectionFailure, PyMongoError
from pymongo.logger import _COMMAND_LOGGER, _SERVER_SELECTION_LOGGER
from pymongo.message import _randint
from pymongo.read_preferences import Primary, ReadPreference, _ServerMode
from pymongo.server_selectors import any_server_selector, writable_server_selector
from pymongo.server_type import SERVER_TYPE
from pymongo.synchronous.client_session import _SESSION, ClientSession
from pymongo.synchronous.mongo_client import _ClientCheckout, _ClientConnectionRetryable
from pymongo.synchronous.server import Server
from pymongo.typings import _Address

from greenpool.drivers.mongo.direct.exchange import Exchange, Facts, Query, Route
from greenpool.drivers.mongo.errors import MongoPoolClosed
from greenpool.drivers.mongo.seam import Client
from greenpool.drivers.mongo.server_pool import Checkout
from greenpool.drivers.mongo.view import TopologyView
from greenpool.runtime import INHERITED, process_id

ORDINARY = object()
"""The outcome of an operation that is not covered. Nothing has been done for it."""


class Attempt(Exchange):
    """It is the pool's error handler, and then the connection that PyMongo's methods are given."""

    __slots__ = ("pid", "pool_generation", "server")
    __init__ = object.__init__

    server: Server | None
    pool_generation: int
    pid: int

    def run(
        self,
        client: Client,
        name: str,
        work: Callable[..., Any],
        retryable: bool,
        session: ClientSession | None = None,
        preference: _ServerMode | None = None,
        address: _Address | None = None,
        query: Query | None = None,
    ) -> Any:
        """Do what `client._retry_internal` would with `work`. A write has no `preference`.

        A `query` is sent without `work`, which is then for retries only.
        """
        timeout = _csot.TIMEOUT.get()
        if timeout is None and client._timeout is not None:
            with _csot._TimeoutContext(client._timeout):
                return self.run(client, name, work, retryable, session, preference, address, query)
        self.server_session = self.server = self.operation_id = None
        if session is None and _SESSION.get() is not None:
            return ORDINARY
        if _COMMAND_LOGGER.isEnabledFor(DEBUG) or _SERVER_SELECTION_LOGGER.isEnabledFor(DEBUG):
            return ORDINARY
        self.client, self.session, self.is_timed, self.pid = client, session, bool(timeout), process_id()
        try:
            try:
                topology: TopologyView = client._get_topology()  # type: ignore[assignment]
                if (facts := topology.__dict__.get("_direct")) is None:
                    if not isinstance(topology, TopologyView):  # our class of collection, on a plain client
                        return ORDINARY
                    facts = vars(topology)["_direct"] = Facts(client, topology)  # now that any TXT record is read
                if not facts.is_covered:
                    return ORDINARY
                self.facts = facts
                if facts.has_listeners:
                    self.operation_id = _randint()
                route = facts.route
                if (
                    route is None
                    or route.description is not facts.shared.snapshot[0]
                    or (preference is not None and type(preference) is not Primary)
                    or (address is not None and address != route.pool.address)
                ):
                    route = self._find_route(topology, name, preference, address)
                elif timeout:
                    _csot.RTT.set(route.server.description.min_round_trip_time)
                self.server, pool = route.server, route.pool
                self.pool_generation = pool.gen._generation
                with Checkout(pool, self) as connection:
                    self.__dict__, self.awaits_reply = connection.__dict__, False
                    try:
                        if preference is None:
                            retryable = facts.retry_writes and route.can_retry_writes and self.supports_sessions
                            return work(None, self, retryable)
                        sent = preference
                        if route.is_single and not self.is_mongos:
                            sent = ReadPreference.PRIMARY_PREFERRED if self.is_repl else ReadPreference.PRIMARY
                        return work(session, route.server, self, sent) if query is None else self.query(query, sent)
                    except Exception as error:
                        if self.awaits_reply or isinstance(error, PyMongoError):
                            raise
                        mistakes = [error]  # a bad argument or value, for which the pool would close the connection
                raise mistakes.pop()
            except PyMongoError as error:
                if self.server is not None and not vars(self):
                    self.handle(type(error), error)
                failures = [error]
            return self._hand_over(failures, name, work, retryable, preference, address)
        finally:
            if session is None and self.server_session is not None:
                self.facts.sessions.return_server_session(self.server_session)

    def _find_route(
        self, topology: TopologyView, name: str, preference: _ServerMode | None, address: _Address | None
    ) -> Route:
        before = topology._description
        selector = any_server_selector if address else preference or writable_server_selector
        server = topology.select_server(selector, name, None, address)
        route = Route(topology._description, server)
        # Only where there was no choice to make.
        is_only_one = route.is_single or server.description.server_type == SERVER_TYPE.RSPrimary
        if is_only_one and route.description is before and not self.facts.has_selector:
            self.facts.route = route
        return route

    def handle(self, kind: type[BaseException] | None, error: BaseException) -> None:
        """Tell the session and the topology of an error, before the connection goes back."""
        assert self.server is not None
        is_in_doubt = isinstance(error, ConnectionFailure) or not isinstance(error, PyMongoError | BSONError)
        if is_in_doubt and self.server_session is not None:
            self.server_session.mark_dirty()
        handler = _ClientCheckout(self.client, self.server, None)
        handler.sock_generation = self.pool_generation
        if vars(self):
            handler.contribute_socket(self)
        handler.handle(kind, error)

    def _hand_over(
        self,
        failures: list[PyMongoError],
        name: str,
        work: Callable[..., Any],
        retryable: bool,
        preference: _ServerMode | None,
        address: _Address | None,
    ) -> Any:
        if self.pid != process_id():
            raise MongoPoolClosed(INHERITED) from failures.pop()  # the parent goes on with it
        client, is_read = self.client, preference is not None
        retryable = retryable and (client.options.retry_reads if is_read else client.options.retry_writes)
        with client._tmp_session(self.session) as session:
            retries = _Retries(
                client, work, None, name, is_read, session, preference, address, retryable, self.operation_id
            )
            retries.failures, retries.is_numbered, retries._server = failures, False, self.server  # type: ignore[assignment]
            if self.session is None and session is not None and self.server_session is not None:
                session._server_session, self.server_session = self.server_session, None
                retries.is_numbered = True
            return retries.run()


class _Retries(_ClientConnectionRetryable[Any]):
    """PyMongo's loop, whose first attempt fails at once with the error that ours met."""

    __slots__ = ("failures", "is_numbered")

    failures: list[PyMongoError]  # a list, so that no frame in the error's traceback keeps the error
    is_numbered: bool  # the write has its `txnNumber`

    def _is_session_state_retryable(self) -> bool:
        return not self.is_numbered

    def _get_server(self) -> Server:
        if self.failures:
            raise self.failures.pop()
        return super()._get_server()
