"""The part of `greenpool.MongoClient` that hands out merging collections."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from greenpool.drivers.mongo import direct
from greenpool.drivers.mongo.batch.handles import Collection
from greenpool.drivers.mongo.direct import handles
from greenpool.drivers.mongo.driver import MongoDriver

Document = TypeVar("Document", bound=Mapping[str, Any])


class BatchingClient(direct.Client[Document]):
    _driver: MongoDriver

    @property
    def _collection_class(self) -> type[handles.Collection[Document]] | None:  # type: ignore[override]
        target = self._driver.config.target
        # Automatic encryption must see each operation as its caller wrote it.
        if target.batch and "auto_encryption_opts" not in target.keywords:
            return Collection
        return super()._collection_class
