"""A fair, keyed, greenlet-local connection pool. Importing it patches nothing and loads no driver."""

import importlib
from typing import TYPE_CHECKING

from greenpool._api.pool import Pool
from greenpool._api.process import add_listener, close_all, configure, remove_listener, stats
from greenpool._api.reporting import report
from greenpool._api.scopes import scope
from greenpool._api.table import get_pool
from greenpool._core.events import Event
from greenpool._core.statistics import Stats
from greenpool._runtime.plugins import import_submodule
from greenpool.errors import PatchError, PoolClosed, PoolError, PoolFull, PoolTimeout

__version__ = "0.2.0"

__all__ = [
    "Event",
    "MongoClient",
    "PatchError",
    "Pool",
    "PoolClosed",
    "PoolError",
    "PoolFull",
    "PoolTimeout",
    "Stats",
    "add_listener",
    "close_all",
    "configure",
    "get_pool",
    "patch_pymongo",
    "remove_listener",
    "report",
    "scope",
    "stats",
]

# These import a driver's library, so they are loaded when they are first named. redis-py is an extra, so
# `Redis` is not in `__all__`, where it would break `from greenpool import *`.
_LAZY = {"MongoClient": "greenpool.drivers.mongo.client", "Redis": "greenpool.drivers.redis"}


def patch_pymongo() -> None:
    """Give libraries that are imported after this call greenpool's client where they ask for PyMongo's."""
    importlib.import_module("greenpool.drivers.mongo.takeover").take_over()


if TYPE_CHECKING:
    from greenpool.drivers.mongo.client import MongoClient
    from greenpool.drivers.redis import Redis as Redis
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            return import_submodule(__name__, name)
        found = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
        return found
