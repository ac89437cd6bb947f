"""greenpool's errors as they leave a command, where handlers written for redis-py catch them too."""

import redis

from greenpool.errors import ErrorTypes, PoolClosed, PoolFull, PoolTimeout


class RedisPoolTimeout(PoolTimeout, redis.ConnectionError):
    pass


class RedisPoolFull(PoolFull, redis.ConnectionError):
    pass


class RedisPoolClosed(PoolClosed, redis.RedisError):
    """No `ConnectionError`, which redis-py would retry."""


ERRORS = ErrorTypes(RedisPoolTimeout, RedisPoolFull, RedisPoolClosed)
