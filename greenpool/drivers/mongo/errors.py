"""greenpool's errors as they leave a MongoDB operation, where handlers written for PyMongo catch them too."""

from typing import Any

from pymongo.errors import InvalidOperation, WaitQueueTimeoutError

from greenpool.errors import PoolClosed, PoolFull, PoolTimeout


class MongoPoolTimeout(PoolTimeout, WaitQueueTimeoutError):
    pass


class MongoPoolFull(PoolFull, WaitQueueTimeoutError):
    pass


class MongoPoolClosed(PoolClosed, InvalidOperation):
    pass


ERRORS: dict[str, Any] = {
    "timeout_error": MongoPoolTimeout,
    "full_error": MongoPoolFull,
    "closed_error": MongoPoolClosed,
}
