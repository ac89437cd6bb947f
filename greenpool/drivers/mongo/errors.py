"""greenpool's errors as they leave a MongoDB operation, where handlers written for PyMongo catch them too."""

from pymongo.errors import InvalidOperation, WaitQueueTimeoutError

from greenpool.errors import ErrorTypes, PoolClosed, PoolFull, PoolTimeout


class MongoPoolTimeout(PoolTimeout, WaitQueueTimeoutError):
    pass


class MongoPoolFull(PoolFull, WaitQueueTimeoutError):
    pass


class MongoPoolClosed(PoolClosed, InvalidOperation):
    pass


ERRORS = ErrorTypes(MongoPoolTimeout, MongoPoolFull, MongoPoolClosed)
