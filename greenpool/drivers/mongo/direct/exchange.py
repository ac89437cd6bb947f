"""One command and its reply, for an operation that has no session of the caller's."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from operator import attrgetter
from typing import Any, cast

import bson
from bson.codec_options import DEFAULT_CODEC_OPTIONS, CodecOptions
from pymongo import _csot
from pymongo.client_session_shared import _ServerSession
from pymongo.cursor_shared import _CURSOR_DOC_FIELDS
from pymongo.errors import NotPrimaryError, OperationFailure
from pymongo.helpers_shared import _REAUTHENTICATION_REQUIRED_CODE, _check_command_response
from pymongo.message import (
    _COMMAND_OVERHEAD,
    _op_msg,
    _raise_document_too_large,
)
from pymongo.pool_options import PoolOptions
from pymongo.read_concern import ReadConcern
from pymongo.read_preferences import Primary, ReadPreference, _ServerMode
from pymongo.server_selectors import any_server_selector
from pymongo.synchronous.client_session import ClientSession
from pymongo.synchronous.command_runner import _run_command
from pymongo.synchronous.server import Server
from pymongo.topology_description import TOPOLOGY_TYPE, TopologyDescription
from pymongo.write_concern import WriteConcern

from greenpool.drivers.mongo.connection import Connection
from greenpool.drivers.mongo.direct.wire import Wire
from greenpool.drivers.mongo.seam import Client
from greenpool.drivers.mongo.server_pool import ServerPool
from greenpool.drivers.mongo.view import TopologyView

Document = MutableMapping[str, Any]
Codec = CodecOptions[Any]
Unpack = Callable[..., list[dict[str, Any]]]
Query = tuple[Document, str, Codec, Unpack | None]
"""A `find` or `getMore`, its database, and how to decode its reply."""

_in_order = attrgetter("_Timestamp__time", "_Timestamp__inc")  # comparing the objects takes five calls


class Route:
    """Where operations with one read preference go, and how. It holds for one description of the topology."""

    __slots__ = ("can_retry_writes", "description", "is_single", "pool", "server")

    def __init__(self, description: TopologyDescription, server: Server) -> None:
        self.description, self.server, self.pool = description, server, cast(ServerPool, server.pool)
        self.is_single = description.topology_type == TOPOLOGY_TYPE.Single
        self.can_retry_writes = server.description.retryable_writes_supported


class Facts:
    """A key's options, read once: each is a call in PyMongo."""

    def __init__(self, client: Client, topology: TopologyView) -> None:
        options = client.options
        # Behind a load balancer a cursor keeps its connection.
        self.is_covered = not (options.load_balanced or options.auto_encryption_opts)
        self.has_listeners = bool(client._event_listeners and client._event_listeners.enabled_for_commands)
        self.has_server_api = options.pool_options.server_api is not None
        self.retry_writes = options.retry_writes
        self.socket_timeout = options.pool_options.socket_timeout
        self.config, self.shared = topology._config, topology._shared
        self.sessions = self.config.sessions
        self.has_selector = options.server_selector is not any_server_selector
        self.route: Route | None = None  # to the primary


class Exchange(Wire):
    """PyMongo's methods build the command. This adds what its connection would, in the same order."""

    __slots__ = ("client", "facts", "is_timed", "operation_id", "server_session", "session")

    client: Client
    facts: Facts
    is_timed: bool
    operation_id: int | None
    session: ClientSession | None  # an implicit one, if a cursor needs it
    server_session: _ServerSession | None

    def command(  # type: ignore[override]
        self,
        dbname: str,
        spec: Document,
        read_preference: _ServerMode = ReadPreference.PRIMARY,
        codec_options: Codec = DEFAULT_CODEC_OPTIONS,
        check: bool = True,
        allowable_errors: Sequence[str | int] | None = None,
        read_concern: ReadConcern | None = None,
        write_concern: WriteConcern | None = None,
        parse_write_concern_error: bool = False,
        collation: Mapping[str, Any] | None = None,
        session: ClientSession | None = None,
        client: Client | None = None,
        retryable_write: bool = False,
        user_fields: Mapping[str, Any] | None = None,
    ) -> Document:
        may_authenticate = True
        while True:
            self._stamp(spec, retryable_write)
            try:
                if read_concern is not None and read_concern.level:
                    spec["readConcern"] = read_concern.document
                if collation is not None:
                    spec["collation"] = collation
                if self.is_timed or self.last_timeout != self.facts.socket_timeout:
                    self.apply_timeout(spec)
                _csot.apply_write_concern(spec, write_concern)
                encoded = _op_msg(0, spec, dbname, read_preference, codec_options, self.compression_context)
                if encoded[2] > (most := self.max_bson_size + _COMMAND_OVERHEAD):
                    _raise_document_too_large(next(iter(spec)), encoded[2], most)
                checks = (allowable_errors, parse_write_concern_error, None)
                return self._converse(spec, encoded[0], encoded[1], 0, codec_options, user_fields, checks, None)
            except (OperationFailure, NotPrimaryError) as error:
                if not (may_authenticate and self._has_authenticated_after(error)):
                    raise
                may_authenticate = False
            except BaseException as error:
                self._raise_connection_failure(error)

    def query(self, query: Query, preference: _ServerMode | None) -> Document:
        """A cursor's command, which differs from others in its limits and in which errors close the connection."""
        command, dbname, codec, unpack = query
        if (is_more := "getMore" in command) and self.facts.has_server_api:
            command["lsid"] = None  # here it comes before the API version, which only servers with sessions have
        if is_more or type(preference) is Primary:
            preference = None
        self._stamp(command, False)
        if self.is_timed or self.last_timeout != self.facts.socket_timeout:
            self.apply_timeout(None if is_more else command)
        checks, may_authenticate = (None, False, self.opts), True
        while True:
            request_id, message, size, _ = _op_msg(0, command, dbname, preference, codec, self.compression_context)
            try:
                return self._converse(command, request_id, message, size, codec, _CURSOR_DOC_FIELDS, checks, unpack)
            except OperationFailure as error:
                if not (may_authenticate and self._has_authenticated_after(error)):
                    raise
                may_authenticate = False

    def _stamp(self, command: Document, is_retryable: bool) -> None:
        if self.facts.has_server_api:
            self.add_server_api(command)
        taken, now = self.server_session, time.monotonic()
        if (session := self.session) is not None:
            # Only now, for its cursor may have been closed during the wait, and another may have its server session.
            if type(held := session._server_session) is _ServerSession:
                taken = self.server_session = held
            elif held is None:
                session._check_ended()
        if taken is None and self.supports_sessions:
            sessions, minutes = self.facts.sessions, self.logical_session_timeout_minutes or 0
            try:
                taken = sessions.popleft()
            except IndexError:
                taken = None
            if taken is None or now - taken.last_use > (minutes - 1) * 60:
                taken = sessions.get_server_session(minutes)
            if is_retryable:
                taken.inc_transaction_id()
            self.server_session = taken
            if session is not None:
                session._server_session = taken
        if taken is not None:
            taken.last_use = now
            command["lsid"] = taken.session_id
            if is_retryable:
                command["txnNumber"] = taken.transaction_id
        if cluster_time := self.facts.config.cluster_time:
            command["$clusterTime"] = cluster_time

    def _converse(
        self,
        command: Document,
        request_id: int,
        message: bytes,
        size: int,
        codec: Codec,
        user_fields: Mapping[str, Any] | None,
        checks: tuple[Sequence[str | int] | None, bool, PoolOptions | None],
        unpack: Unpack | None,
    ) -> Document:
        if self.facts.has_listeners or unpack is not None or codec.type_registry._decoder_map:
            return _run_command(
                self,
                command,
                command["$db"],
                request_id,
                message,
                client=self.client,
                session=None,
                listeners=self.listeners,
                topology_id=None,
                codec_options=codec,
                user_fields=user_fields,
                op_id=self.operation_id,
                allowable_errors=checks[0],
                parse_write_concern_error=checks[1],
                pool_opts=checks[2],
                max_doc_size=size,
                unpack_res=unpack,
            )[0][0]
        self.send_message(message, size)
        reply: Document = bson._decode_all(self.receive(request_id), codec)[0]
        if cluster_time := reply.get("$clusterTime"):
            known = (config := self.facts.config).cluster_time
            if not known or _in_order(cluster_time["clusterTime"]) > _in_order(known["clusterTime"]):
                config.cluster_time = cluster_time
        if not reply.get("ok") or "writeConcernError" in reply:
            _check_command_response(reply, self.max_wire_version, *checks)
        return reply

    def _has_authenticated_after(self, error: OperationFailure | NotPrimaryError) -> bool:
        if getattr(error, "code", None) != _REAUTHENTICATION_REQUIRED_CODE:
            return False
        connection = Connection.__new__(Connection)  # whose `command` is PyMongo's
        connection.__dict__ = self.__dict__
        connection.authenticate(reauthenticate=True)
        return True
