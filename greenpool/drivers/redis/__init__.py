"""The Redis driver. redis-py speaks; greenpool counts the connections, and pipelines quick commands."""

from greenpool.drivers.redis import seam

seam.check()  # before anything that could fail on an unsupported redis-py with a less helpful error

from greenpool.drivers.redis.client import ConnectionPool, Redis  # noqa: E402
from greenpool.drivers.redis.scheme import RedisScheme  # noqa: E402

__all__ = ["ConnectionPool", "Redis", "RedisScheme"]
