"""A client that hands out a subclass of `Collection`. The classes have PyMongo's names, and so its reprs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar

from pymongo.synchronous.collection import Collection as PyMongoCollection
from pymongo.synchronous.database import Database as PyMongoDatabase
from pymongo.synchronous.mongo_client import MongoClient

Document = TypeVar("Document", bound=Mapping[str, Any])
Class = TypeVar("Class", bound=type)


def _adopting(*names: str) -> Callable[[Class], Class]:
    """Has these methods of PyMongo's, which name the class that they return, return our subclass of it."""

    def override(cls: Class, name: str) -> Callable[..., object]:
        @wraps(getattr(cls, name))
        def method(self: object, *args: object, **kwargs: object) -> object:
            made = getattr(super(cls, self), name)(*args, **kwargs)
            # A plain client has no such class.
            if type(made) is PyMongoDatabase and getattr(made.client, "_collection_class", None):
                made.__class__ = Database
            elif type(made) is PyMongoCollection:
                made.__class__ = getattr(made.database.client, "_collection_class", None) or PyMongoCollection
            return made

        return method

    def decorate(cls: Class) -> Class:
        for name in names:
            setattr(cls, name, override(cls, name))
        return cls

    return decorate


@_adopting("__getitem__", "with_options")
class Collection(PyMongoCollection[Document]):
    """A subclass must add no state that a constructor would have to set."""


@_adopting("__getitem__", "get_collection", "create_collection", "with_options")
class Database(PyMongoDatabase[Document]):
    """Hands out the client's class of collection."""


@_adopting("__getitem__", "get_database", "get_default_database")
class Client(MongoClient[Document]):
    _collection_class: type[Collection[Any]] | None = None  # None for PyMongo's own
