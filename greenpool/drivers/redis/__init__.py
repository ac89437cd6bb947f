"""The Redis driver. redis-py speaks; greenpool counts the connections."""

from greenpool.drivers.redis.scheme import RedisScheme

__all__ = ["RedisScheme"]
