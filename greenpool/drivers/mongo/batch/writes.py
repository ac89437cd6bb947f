"""Merges `insert_one` calls into one unordered `insert_many`."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple, cast

import bson
from bson import ObjectId
from bson.codec_options import CodecOptions
from bson.raw_bson import RawBSONDocument
from pymongo.errors import (
    BulkWriteError,
    DuplicateKeyError,
    OperationFailure,
    WriteConcernError,
    WriteError,
    WTimeoutError,
    _wtimeout_error,
)
from pymongo.results import InsertOneResult
from pymongo.server_selectors import writable_server_selector
from pymongo.synchronous.collection import Collection

from greenpool.drivers.mongo.batch.merging import ALONE, LENIENT, Batch, Call, new_call
from greenpool.drivers.mongo.batch.traffic import Traffic

_DUPLICATE_KEY = 11000
_REPLY_TOO_LARGE = 10334
# Overflow, InvalidBSON and NonConformantBSON: the server could not read the message, and ran none of it.
_UNREADABLE = frozenset({15, 22, 378})


class Fault(NamedTuple):
    """The part of a reply that says why one insert failed."""

    kind: type[OperationFailure]
    details: Mapping[str, Any]

    def as_error(self, options: CodecOptions[Any]) -> OperationFailure:
        options = options.with_options(document_class=dict, unicode_decode_error_handler="replace", type_registry=None)
        details = bson.decode(bson.encode(self.details), options)
        return self.kind(details.get("errmsg"), details.get("code"), details)


def insert_one(
    traffic: Traffic, collection: Collection[Any], document: Any, bypass: bool | None, comment: Any
) -> InsertOneResult:
    concern = collection.write_concern
    if (
        not (type(document) is dict or isinstance(document, MutableMapping | RawBSONDocument))
        or not (bypass is None or type(bypass) is bool)
        or (call := new_call(collection, comment)) is None
    ):
        return Collection.insert_one(collection, document, bypass, None, comment)
    is_raw = type(document) is not dict and isinstance(document, RawBSONDocument)
    if not is_raw and "_id" not in document:
        cast(Any, document)["_id"] = ObjectId()
    # Encoded here, and only once: the caller's encoders run in its greenlet, and what they raise is its own.
    encoded = bson.encode(document, False, collection.codec_options)
    call.payload = RawBSONDocument(encoded)
    likeness = (concern.is_server_default or repr(concern), bypass, comment)
    outcome = Writes.merge(traffic, likeness, call, len(encoded), collection, bypass, comment)
    if outcome is ALONE:
        call.go_alone(Collection.insert_one, collection, call.payload, bypass, None, comment)
    elif outcome is not None:
        raise outcome.as_error(collection.codec_options)
    return InsertOneResult(None if is_raw else document.get("_id"), True)


def _lenient(collection: Any) -> Any:
    """Kept, because making a collection costs as much as merging a few calls."""
    if "_greenpool_lenient" not in vars(collection):
        collection._greenpool_lenient = collection.with_options(LENIENT)
    return collection._greenpool_lenient


class Writes(Batch):
    operation = "insert"
    can_repeat = False

    def __init__(
        self, traffic: Traffic, likeness: object, collection: Any, bypass: bool | None, comment: str | None
    ) -> None:
        super().__init__(traffic, likeness, collection)
        self._bypass, self._comment = bypass, comment

    def selector(self) -> Any:
        return writable_server_selector

    def send(self, calls: list[Call]) -> None:
        documents = [call.payload for call in calls]
        try:
            _lenient(self.collection).insert_many(documents, False, self._bypass, comment=self._comment)
        except BulkWriteError as error:
            self._share_out(calls, error.details)
        except OperationFailure as error:
            if error.code in _UNREADABLE:
                self.answer_all(ALONE)
            elif error.code == _REPLY_TOO_LARGE:
                self.dismiss()  # the server ran it, but could not fit all its errors in one reply
            else:
                raise
        else:
            self.answer_all(None)

    def _share_out(self, calls: list[Call], result: Mapping[str, Any]) -> None:
        others = None
        if result["writeConcernErrors"]:
            details = result["writeConcernErrors"][-1]
            others = Fault(WTimeoutError if _wtimeout_error(details) else WriteConcernError, details)
        for failure in result["writeErrors"]:
            details = {name: value for name, value in failure.items() if name != "op"} | {"index": 0}
            kind = DuplicateKeyError if failure.get("code") == _DUPLICATE_KEY else WriteError
            self.answer(calls[failure["index"]], Fault(kind, details))
        # A server that stopped half-way has not said which of the others it wrote, so none is acknowledged.
        if others is not None or result["nInserted"] + len(result["writeErrors"]) == len(calls):
            self.answer_all(others)
