"""The databases and collections of a client with `batch=True`. They have PyMongo's names, and so its reprs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, TypeVar

from bson.raw_bson import RawBSONDocument
from bson.son import SON
from pymongo.results import InsertOneResult
from pymongo.synchronous.client_session import ClientSession

from greenpool.drivers.mongo import direct
from greenpool.drivers.mongo.batch import ids, reads, writes
from greenpool.drivers.mongo.batch.traffic import traffic_of

Document = TypeVar("Document", bound=Mapping[str, Any])

_PLAIN_MAPPINGS = frozenset({dict, SON, OrderedDict})


class Collection(direct.Collection[Document]):
    """A collection whose concurrent `find_one` and `insert_one` calls are merged."""

    def find_one(self, filter: Any = None, *args: Any, **kwargs: Any) -> Document | None:
        wanted = filter.get("_id") if type(filter) in _PLAIN_MAPPINGS and len(filter) == 1 else filter
        if (
            type(wanted) not in ids.TYPES
            or ((kwargs or len(args) > 1) and not reads.can_share(args, kwargs))
            or not (traffic := traffic_of(self, "find"))
        ):
            return super().find_one(filter, *args, **kwargs)
        try:
            traffic.callers += 1
            if traffic.stays_quiet():
                return super().find_one(filter, *args, **kwargs)
            return reads.find_one(traffic, self, wanted, filter, args, kwargs)
        finally:
            traffic.leave()

    def insert_one(
        self,
        document: Document | RawBSONDocument,
        bypass_document_validation: bool | None = None,
        session: ClientSession | None = None,
        comment: Any | None = None,
    ) -> InsertOneResult:
        # An unacknowledged write has no round trip to save.
        if session is not None or not self.write_concern.acknowledged or not (traffic := traffic_of(self, "insert")):
            return super().insert_one(document, bypass_document_validation, session, comment)
        try:
            traffic.callers += 1
            if traffic.stays_quiet():
                return super().insert_one(document, bypass_document_validation, None, comment)
            return writes.insert_one(traffic, self, document, bypass_document_validation, comment)
        finally:
            traffic.leave()
