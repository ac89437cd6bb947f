"""A client that hands out a subclass of `Collection`. The classes have PyMongo's names, and so its reprs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

from pymongo.synchronous.collection import Collection as PyMongoCollection
from pymongo.synchronous.database import Database as PyMongoDatabase
from pymongo.synchronous.mongo_client import MongoClient

Document = TypeVar("Document", bound=Mapping[str, Any])


def _adopting(base: type, name: str) -> Callable[..., object]:
    """PyMongo's method, which names the class that it returns, made to return a subclass with no more state."""

    @wraps(getattr(base, name))
    def method(self: object, *args: object, **kwargs: object) -> object:
        made: Any = getattr(base, name)(self, *args, **kwargs)  # looked up now, since it may have been mocked
        if type(made) is PyMongoDatabase:
            if made.client._collection_class is not None:
                made.__class__ = Database
        elif type(made) is PyMongoCollection:
            made.__class__ = made.database.client._collection_class  # type: ignore[assignment]
        return made

    return method


class Collection(PyMongoCollection[Document]):
    if not TYPE_CHECKING:
        __getitem__ = _adopting(PyMongoCollection, "__getitem__")
        with_options = _adopting(PyMongoCollection, "with_options")


class Database(PyMongoDatabase[Document]):
    if not TYPE_CHECKING:
        __getitem__ = _adopting(PyMongoDatabase, "__getitem__")
        get_collection = _adopting(PyMongoDatabase, "get_collection")
        create_collection = _adopting(PyMongoDatabase, "create_collection")
        with_options = _adopting(PyMongoDatabase, "with_options")


class Client(MongoClient[Document]):
    _collection_class: type[Collection[Any]] | None = None  # None for PyMongo's own

    if not TYPE_CHECKING:
        __getitem__ = _adopting(MongoClient, "__getitem__")
        get_database = _adopting(MongoClient, "get_database")
        get_default_database = _adopting(MongoClient, "get_default_database")
