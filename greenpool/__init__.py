"""A fair, keyed, greenlet-local connection pool. Importing it patches nothing and loads no driver."""

from typing import TYPE_CHECKING, Any

from greenpool.errors import PatchError, PoolClosed, PoolError, PoolFull, PoolTimeout
from greenpool.events import Event, add_listener, remove_listener
from greenpool.pool import Pool
from greenpool.process import close_all, configure, stats
from greenpool.reporting import report
from greenpool.scopes import scope
from greenpool.statistics import Stats
from greenpool.table import get_pool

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


def patch_pymongo() -> None:
    """Give libraries that are imported after this call greenpool's client where they ask for PyMongo's."""
    from greenpool.drivers.mongo.takeover import take_over

    take_over()


if TYPE_CHECKING:
    from greenpool.drivers.mongo.client import MongoClient
else:

    def __getattr__(name: str) -> Any:
        if name != "MongoClient":
            raise AttributeError(f"module 'greenpool' has no attribute {name!r}")
        from greenpool.drivers.mongo.client import MongoClient

        globals()[name] = MongoClient
        return MongoClient
