"""The part of `greenpool.MongoClient` that hands out merging databases."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from pymongo.synchronous.database import Database as PyMongoDatabase
from pymongo.synchronous.mongo_client import MongoClient as PyMongoClient

from greenpool.drivers.mongo.batch.handles import Database, returning

if TYPE_CHECKING:
    from greenpool.drivers.mongo.driver import MongoDriver

Document = TypeVar("Document", bound=Mapping[str, Any])


class BatchingClient(PyMongoClient[Document]):
    _driver: MongoDriver

    def _database_class(self) -> type[PyMongoDatabase[Any]]:
        target = self._driver.config.target
        # Automatic encryption must see each operation as its caller wrote it.
        return Database if target.batch and "auto_encryption_opts" not in target.keywords else PyMongoDatabase

    def __getitem__(self, name: str) -> PyMongoDatabase[Document]:
        if self._driver.config.target.batch:
            return self._database_class()(self, name)
        return PyMongoDatabase(self, name)

    if not TYPE_CHECKING:
        get_database = returning(_database_class, PyMongoClient.get_database)
        get_default_database = returning(_database_class, PyMongoClient.get_default_database)
