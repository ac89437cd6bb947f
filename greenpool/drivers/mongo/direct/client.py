"""The hooks by which a client's operations take the direct path."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar

from pymongo.helpers_shared import _fields_list_to_dict
from pymongo.message import _gen_find_command, _gen_get_more_command, _GetMore, _Query
from pymongo.read_preferences import _ServerMode
from pymongo.response import Response
from pymongo.synchronous.bulk import _Bulk
from pymongo.synchronous.client_session import ClientSession
from pymongo.synchronous.collection import Collection as PyMongoCollection
from pymongo.synchronous.command_cursor import CommandCursor
from pymongo.synchronous.cursor import Cursor
from pymongo.synchronous.mongo_client import MongoClient
from pymongo.synchronous.pool import Connection
from pymongo.synchronous.server import Server
from pymongo.typings import _Address

from greenpool.drivers.mongo.direct import handles
from greenpool.drivers.mongo.direct.attempt import ORDINARY, Attempt
from greenpool.drivers.mongo.direct.wrapping import Methods

Document = TypeVar("Document", bound=Mapping[str, Any])
T = TypeVar("T")

_WRITES = frozenset({"insert", "update", "delete", "findAndModify"})
_READS = frozenset({"aggregate", "count", "distinct"})
_NO_TIME = timedelta()

# What each kind of call would have gone through. While any of it is mocked or traced, it does.
_WIRE = "send_message receive_message"
COMMANDS = Methods({MongoClient: "_retryable_read _retryable_write _retry_internal", Connection: f"command {_WIRE}"})
CURSORS = Methods(
    {MongoClient: "_run_operation _retryable_read _retry_internal", Cursor: "_run_with_conn", Connection: _WIRE}
)
FIND_ONE = Methods(
    {
        **CURSORS.names,
        PyMongoCollection: "find find_one",
        Cursor: "__init__ limit __iter__ __next__ next _refresh _send_message _run_with_conn",
    }
)


def _ask_again(
    run: Callable[..., Response],
    operation: _Query | _GetMore,
    session: ClientSession,
    server: Server,
    connection: Connection,
    preference: _ServerMode,
) -> Response:
    operation.reset()
    return run(connection, operation, preference)


def _find_one_again(
    collection: PyMongoCollection[Any],
    spec: Mapping[str, Any],
    projection: Mapping[str, Any] | None,
    session: ClientSession,
    server: Server,
    connection: Connection,
    preference: _ServerMode,
) -> Mapping[str, Any]:
    database, codec, concern = collection.database, collection.codec_options, collection.read_concern
    asked = (0, database.name, collection.name, 0, spec, projection, codec, collection.read_preference, -1, 0, concern)
    operation = _Query(*asked, None, session, database.client, None, False)
    return Cursor(collection)._run_with_conn(connection, operation, preference).docs[0]


class Collection(handles.Collection[Document]):
    """Its `find_one` makes no cursor, if it is given a filter and a projection at most."""

    if not TYPE_CHECKING:

        @wraps(PyMongoCollection.find_one)
        def find_one(self, *args, **kwargs):
            if len(args) == 1 and not kwargs:
                spec, projection = args[0], None
            elif (arguments := _filter_and_projection(args, kwargs)) is not None:
                spec, projection = arguments
            else:
                return super().find_one(*args, **kwargs)
            if type(spec) is not dict and not isinstance(spec, Mapping):
                spec = {} if spec is None else {"_id": spec}
            # A subclass or a mock may have replaced `find` for this collection alone.
            is_own = getattr(self.find, "__func__", None) is PyMongoCollection.find
            if is_own and "$query" not in spec and "$explain" not in spec and FIND_ONE.are_untouched():
                database, spec = self._database, spec or {}
                command = _gen_find_command(self._name, spec, projection, 0, -1, 0, 0, self._read_concern)
                query = (command, database._name, self._codec_options, None)
                again = partial(_find_one_again, self, spec, projection)
                reply = Attempt().run(database._client, "find", again, True, None, self._read_preference, None, query)
                if reply is not ORDINARY:
                    found = reply["cursor"]["firstBatch"]
                    return found[0] if found else None
            return super().find_one(*args, **kwargs)


def _filter_and_projection(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[object, object] | None:
    given = dict(zip(("filter", "projection"), args, strict=False), **kwargs)
    if len(given) != len(args) + len(kwargs):
        return None
    spec, projection = given.pop("filter", None), given.pop("projection", None)
    if given.pop("session", None) is not None or given:
        return None
    return spec, None if projection is None else _fields_list_to_dict(projection, "projection")


def _command_of(asked: _Query | _GetMore) -> dict[str, Any]:
    if isinstance(asked, _GetMore):
        return _gen_get_more_command(
            asked.cursor_id, asked.coll, asked.ntoreturn, asked.max_await_time_ms, asked.comment
        )
    wanted = (asked.coll, asked.spec, asked.fields, asked.ntoskip, asked.limit, asked.batch_size, asked.flags)
    return _gen_find_command(*wanted, asked.read_concern, asked.collation, None, asked.allow_disk_use)


def _is_implicit(session: object) -> bool:
    return session is None or (
        isinstance(session, ClientSession) and session._implicit and session._server_session is not None
    )


class Client(handles.Client[Document]):
    """These are the methods through which PyMongo's collections and cursors reach a connection."""

    _collection_class = Collection

    def _retryable_write(  # type: ignore[override]
        self,
        retryable: bool,
        func: Callable[..., T],
        session: ClientSession | None,
        operation: str,
        bulk: _Bulk | None = None,
        operation_id: int | None = None,
    ) -> T:
        # One that is not `retryable` is unacknowledged, or writes many documents.
        if retryable and session is None and bulk is None and operation in _WRITES and COMMANDS.are_untouched():
            outcome: T = Attempt().run(self, operation, func, True)
            if outcome is not ORDINARY:
                return outcome
        return super()._retryable_write(retryable, func, session, operation, bulk, operation_id)

    def _retryable_read(
        self,
        func: Callable[..., T],
        read_pref: _ServerMode,
        session: ClientSession | None,
        operation: str,
        address: _Address | None = None,
        retryable: bool = True,
        *rest: Any,
        **options: Any,
    ) -> T:
        # One that is not `retryable` is an aggregation that writes, or a command of the caller's own.
        if retryable and operation in _READS and _is_implicit(session) and COMMANDS.are_untouched():
            outcome: T = Attempt().run(self, operation, func, True, session, read_pref, address)
            if outcome is not ORDINARY:
                return outcome
        return super()._retryable_read(func, read_pref, session, operation, address, retryable, *rest, **options)

    def _run_operation(
        self, operation: _Query | _GetMore, run_with_conn: Callable[..., Response], address: _Address | None = None
    ) -> Response:
        is_find, session = isinstance(operation, _Query), operation.session
        if (
            not (operation.exhaust or operation.conn_mgr or "$explain" in getattr(operation, "spec", ()))
            and _is_implicit(session)
            and getattr(run_with_conn, "__func__", None) is Cursor._run_with_conn
            and CURSORS.are_untouched()
        ):
            cursor, attempt = run_with_conn.__self__, Attempt()  # type: ignore[attr-defined]
            unpack = None if type(cursor) in (Cursor, CommandCursor) else cursor._unpack_response
            again, preference = partial(_ask_again, run_with_conn, operation), operation.read_preference
            query = (_command_of(operation), operation.db, operation.codec_options, unpack)
            reply = attempt.run(self, operation.name, again, is_find, session, preference, address, query)
            if isinstance(reply, Response):
                return reply
            if reply is not ORDINARY:
                # A cursor reads only the address and the reply.
                return Response(None, attempt.address, 0, _NO_TIME, [reply])  # type: ignore[arg-type]
        return super()._run_operation(operation, run_with_conn, address)
