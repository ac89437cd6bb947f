"""The databases and collections of a client with `batch=True`. They have PyMongo's names, and so its reprs."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from bson.raw_bson import RawBSONDocument
from bson.son import SON
from pymongo.results import InsertOneResult
from pymongo.synchronous.client_session import ClientSession
from pymongo.synchronous.collection import Collection as PyMongoCollection
from pymongo.synchronous.database import Database as PyMongoDatabase

from greenpool.drivers.mongo.batch import catalog, ids, reads, writes
from greenpool.drivers.mongo.batch.traffic import traffic_of

Document = TypeVar("Document", bound=Mapping[str, Any])

_PLAIN_MAPPINGS = frozenset({dict, SON, OrderedDict})


def returning(choose_class: Callable[[Any], type], method: Callable[..., Any]) -> Callable[..., Any]:
    """PyMongo's `method`, which names the class that it returns, made to return a subclass with no more state."""

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        made = method(self, *args, **kwargs)
        if type(made) is not (chosen := choose_class(self)):
            made.__class__ = chosen
        return made

    return wrapper


class Collection(PyMongoCollection[Document]):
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

    if not TYPE_CHECKING:
        __getitem__ = returning(lambda _: Collection, PyMongoCollection.__getitem__)
        with_options = returning(lambda _: Collection, PyMongoCollection.with_options)


class Database(PyMongoDatabase[Document]):
    """A database that hands out merging collections."""

    def __getitem__(self, name: str) -> PyMongoCollection[Document]:
        return Collection(self, name)

    def create_collection(self, name: str, *args: Any, **kwargs: Any) -> PyMongoCollection[Document]:
        made: PyMongoCollection[Document] = super().create_collection(name, *args, **kwargs)
        made.__class__ = Collection
        catalog.forget(made)
        return made

    if not TYPE_CHECKING:
        get_collection = returning(lambda _: Collection, PyMongoDatabase.get_collection)
        with_options = returning(lambda _: Database, PyMongoDatabase.with_options)
