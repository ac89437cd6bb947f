"""greenpool's errors as they leave a command, where handlers written for redis-py catch them too."""

from typing import Any

import redis

from greenpool.errors import PoolClosed, PoolFull, PoolTimeout


class RedisPoolTimeout(PoolTimeout, redis.ConnectionError):
    pass


class RedisPoolFull(PoolFull, redis.ConnectionError):
    pass


class RedisPoolClosed(PoolClosed, redis.RedisError):
    """No `ConnectionError`, which redis-py would retry."""


ERRORS: dict[str, Any] = {
    "timeout_error": RedisPoolTimeout,
    "full_error": RedisPoolFull,
    "closed_error": RedisPoolClosed,
}
