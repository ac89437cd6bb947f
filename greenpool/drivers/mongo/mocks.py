"""While a test has replaced `pymongo.MongoClient`, nothing made here may reach a real database."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial

import pymongo
import pymongo.mongo_client
from pymongo.synchronous.mongo_client import MongoClient
from zope.interface import implementer

from greenpool.drivers.mongo.options import OURS
from greenpool.interfaces import IDriver

Mock = Callable[..., object]

withheld: ContextVar[Mapping[str, object] | None] = ContextVar("greenpool is calling a mock", default=None)
"""Our own keywords, while a mock is called without them. They are for a client of ours that it makes."""


def current() -> Mock | None:
    """What stands in the place of PyMongo's client, unless it is a real one or it has called us."""
    for found in (pymongo.MongoClient, pymongo.mongo_client.MongoClient):
        made = found.func if isinstance(found, partial) else found
        if not (isinstance(made, type) and issubclass(made, MongoClient)) and withheld.get() is None:
            return found
    return None


def call(mock: Mock, *args: object, **keywords: object) -> object:
    token = withheld.set({name: value for name, value in keywords.items() if name in OURS})
    try:
        return mock(*args, **{name: value for name, value in keywords.items() if name not in OURS})
    finally:
        withheld.reset(token)


@implementer(IDriver)
class MockDriver:
    """For `get_pool(url)`: an ordinary pool of the mock's clients."""

    def __init__(self, mock: Mock, url: str, options: Mapping[str, object]) -> None:
        self._mock, self._url, self._options = mock, url, options

    def connect(self) -> object:
        return call(self._mock, self._url, **self._options)

    def check(self, client: object) -> bool:
        return True

    def reset(self, client: object, interrupted: bool) -> bool:
        return True

    def close(self, client: object) -> None:
        """A mock's data must outlast its place in the pool."""
