"""Merges `insert_one` calls into one unordered `insert`."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from functools import partial
from typing import NamedTuple

import bson
from bson.raw_bson import RawBSONDocument
from pymongo.errors import DuplicateKeyError, OperationFailure, WriteConcernError, WriteError
from pymongo.helpers_shared import _check_write_command_response
from pymongo.results import InsertOneResult
from pymongo.server_selectors import Selection, writable_server_selector
from pymongo.synchronous.client_session import ClientSession
from pymongo.synchronous.pool import Connection

from greenpool.drivers.gathering import ALONE
from greenpool.drivers.mongo import direct
from greenpool.drivers.mongo.batch.events import Fields
from greenpool.drivers.mongo.batch.merging import LENIENT, Batch, Call
from greenpool.drivers.mongo.batch.seam import CodecOptions, Collection
from greenpool.drivers.mongo.batch.traffic import Traffic
from greenpool.runtime import HubContext

_DUPLICATE_KEY = 11000
_REPLY_TOO_LARGE = 10334
# Overflow, InvalidBSON and NonConformantBSON: the server could not read the message, and ran none of it.
_UNREADABLE = frozenset({15, 22, 378})


class Fault(NamedTuple):
    """The part of a reply that says why one insert failed."""

    kind: type[OperationFailure]
    details: Fields

    def as_error(self, options: CodecOptions) -> OperationFailure:
        options = options.with_options(document_class=dict, unicode_decode_error_handler="replace", type_registry=None)
        details = bson.decode(bson.encode(self.details), options)
        return self.kind(details.get("errmsg"), details.get("code"), details)


def insert_one(
    here: Traffic,
    collection: Collection,
    /,
    document: object = None,
    bypass_document_validation: object = None,
    session: object = None,
    comment: object = None,
    *unknown: object,
    **more_unknown: object,
) -> object:
    """The result, or `ALONE` for a call that cannot be merged."""
    concern, bypass = collection.write_concern, bypass_document_validation
    # An unacknowledged write has no round trip to save.
    if session is not None or unknown or more_unknown or not concern.acknowledged:
        return ALONE
    if not isinstance(document, dict | MutableMapping | RawBSONDocument) or not isinstance(bypass, bool | None):
        return ALONE
    call: Call[RawBSONDocument] | None = Call.begin(here, collection, comment, {"documents": [document]})
    if call is None:
        return ALONE
    is_raw = type(document) is not dict and isinstance(document, RawBSONDocument)
    if not is_raw and "_id" not in document:
        document["_id"] = bson.ObjectId()  # type: ignore[index]
    # Encoded here, and only once: the caller's encoders run in its greenlet, and what they raise is its own.
    encoded = bson.encode(document, False, collection.codec_options)
    call.payload = RawBSONDocument(encoded)
    likeness = (concern.is_server_default or repr(concern), bypass, comment)
    with call:
        outcome = Writes.merge(here, likeness, call, len(encoded), collection, bypass, comment)
        if outcome is ALONE:
            call.go_alone(partial(direct.Collection.insert_one, collection, call.payload, bypass, None, comment))
        call.own_reply = {"n": 1}
        if isinstance(outcome, Fault):
            if issubclass(outcome.kind, WriteError):
                call.own_reply = {"n": 0, "writeErrors": [outcome.details]}
            raise outcome.as_error(collection.codec_options)
    return InsertOneResult(None if is_raw else document.get("_id"), True)


class Writes(Batch[RawBSONDocument]):
    operation = "insert"
    can_repeat = False

    def __init__(self, hub: HubContext, collection: Collection, bypass: bool | None, comment: str | None) -> None:
        super().__init__(hub, collection)
        options = {"comment": comment, "bypassDocumentValidation": bypass}
        self._options = {name: value for name, value in options.items() if value is not None}
        self._reply: Fields = {}

    def selector(self) -> Callable[[Selection], Selection]:
        return writable_server_selector

    def send(self, calls: list[Call[RawBSONDocument]]) -> None:
        # Not `insert_many`, which does not take the direct path. A batch always fits in one message.
        documents = [call.payload for call in calls]
        command: dict[str, object] = {"insert": self.collection.name, "ordered": False, "documents": documents}
        command |= self._options
        try:
            self.collection.database.client._retryable_write(True, partial(self._insert, command), None, "insert")
        except WriteConcernError as error:
            self._share_out(calls, Fault(type(error), error.details or {}))
        except OperationFailure as error:
            if error.code in _UNREADABLE:
                self.answer_all(ALONE)
            elif error.code == _REPLY_TOO_LARGE:
                self.dismiss()  # the server ran it, but could not fit all its errors in one reply
            else:
                raise
        else:
            self._share_out(calls, None)

    def _insert(
        self, command: dict[str, object], session: ClientSession | None, connection: Connection, retryable: bool
    ) -> None:
        database = self.collection.database
        self._reply = connection.command(
            database.name,
            command,
            write_concern=self.collection.write_concern,
            codec_options=LENIENT,
            session=session,
            client=database.client,
            retryable_write=retryable,
        )
        # One document's error is its caller's. That of a write concern is everybody's, and may be retried.
        _check_write_command_response({**self._reply, "writeErrors": None})

    def _share_out(self, calls: list[Call[RawBSONDocument]], others: Fault | None) -> None:
        failures = self._reply.get("writeErrors", ())
        for failure in failures:
            kind = DuplicateKeyError if failure.get("code") == _DUPLICATE_KEY else WriteError
            self.answer(calls[failure["index"]], Fault(kind, failure | {"index": 0}))
        # A server that stopped half-way has not said which of the others it wrote, so none is acknowledged.
        if others is not None or self._reply.get("n", 0) + len(failures) == len(calls):
            self.answer_all(others)
