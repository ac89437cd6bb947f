"""The part of `greenpool.MongoClient` that hands out merging databases."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pymongo.synchronous.mongo_client import MongoClient as PyMongoClient

Document = TypeVar("Document", bound=Mapping[str, Any])


class BatchingClient(PyMongoClient[Document]):
    pass
