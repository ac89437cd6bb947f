"""The `connection_pool` through which a `redis.Redis` borrows from greenpool."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

import redis
from redis.retry import Retry

from greenpool.drivers.redis.connection import Tracked
from greenpool.drivers.redis.deferred import DeferredConnection
from greenpool.drivers.redis.factory import tracked_of
from greenpool.drivers.redis.lending import Lender
from greenpool.errors import PoolError
from greenpool.multiplex import SharedPool

_OF_REDIS_PY = vars(redis.client)
# These send once, read the replies, and give the connection back before they return.
_ONE_EXCHANGE = ("Redis._execute_command", "Pipeline.execute")
_MOST_WRAPPERS = 12


def _caller_in_redis_py() -> FrameType | None:
    """The method of redis-py's client that asks for a connection, through any tracers that have wrapped the call."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MOST_WRAPPERS):
        if frame is None or frame.f_globals is _OF_REDIS_PY:
            return frame
        frame = frame.f_back
    return None


class LendingPool(redis.ConnectionPool):
    """redis-py's pool with its accounting replaced. That of `pool.client` shares its options with the whole key."""

    connection_kwargs: dict[str, Any] = {}  # noqa: RUF012 (it only hides redis-py's property, which is slower)

    def __init__(self, lender: Lender) -> None:
        self._lender = lender
        self.connection_class, self.connection_kwargs = lender.factory.kind, lender.factory.connection_kwargs

    @property
    def lender(self) -> Lender:
        return self._lender

    @property
    def pool(self) -> SharedPool[redis.Redis]:
        """greenpool's pool behind it."""
        return self.lender.pool

    _greenpool_pool = pool

    @property
    def max_connections(self) -> int:
        return int(min(self.pool.settings.max_size, 2**31))

    @max_connections.setter
    def max_connections(self, size: int) -> None:
        self.pool.resize(size)

    def _defer(self) -> DeferredConnection:
        return DeferredConnection(self._lender, self, None)

    def get_connection(self, *_: object, **__: object) -> Any:
        """Unless it is for one exchange, the connection is its taker's until `release`, whichever greenlet ends."""
        caller = _caller_in_redis_py()
        method = "" if caller is None else caller.f_code.co_qualname
        if method in _ONE_EXCHANGE:
            return self._defer()
        lender, waits = self.lender, method.startswith(("PubSub.execute_command", "Monitor."))
        connection: Tracked = lender.factory.sample.retry.call_with_retry(lambda: lender.acquire(waits), _unless_ours)
        connection.lender = self
        (lender.pin_watch if method.startswith("Pipeline.") else lender.pin)(connection)
        if caller is not None and method.startswith(("Monitor.", "Pipeline.")):
            lender.release_with(connection, caller.f_locals["self"])
        return connection.front

    def release(self, connection: Any) -> None:
        if type(connection) is DeferredConnection:
            connection.finish()
        elif (known := tracked_of(connection)) is not None:
            self._lender.release(known)

    def make_connection(self) -> Any:
        """A connection that is the caller's own: the pool neither counts nor lends it."""
        return self.lender.factory.make_own()

    def owns_connection(self, connection: Any) -> bool:
        return bool(connection.pid == os.getpid())

    def disconnect(self, inuse_connections: bool = True) -> None:
        """Others may share the pool, so connections in use are closed only as they come back."""
        self.pool.clear()

    def close(self) -> None:
        self.disconnect()

    def reset(self) -> None:
        """greenpool sees to forks by itself."""

    def set_retry(self, retry: Retry) -> None:
        self.lender.factory.set_retry(retry)

    def re_auth_callback(self, token: object) -> None:
        self.lender.factory.re_auth_callback(token)

    def get_connection_count(self) -> list[tuple[int, dict[str, str]]]:
        stats, name = self.pool.stats(), {"db.client.connection.pool.name": self.pool.name}
        counts = {"idle": stats.idle, "used": stats.in_use}
        return [(count, name | {"db.client.connection.state": state}) for state, count in counts.items()]

    def __getattr__(self, name: str) -> Any:
        """The rest of what redis-py's constructor would have set, such as `cache`, is the key's."""
        if name == "_lender" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._lender.factory, name)

    def __del__(self) -> None:
        """There is nothing to account for: a pool cleans up after itself."""

    def __repr__(self) -> str:
        return f"<ConnectionPool of {self.pool.name}>"


def _unless_ours(error: Exception) -> None:
    """redis-py's retries are for failed connects. The pool has had its own time limit."""
    if isinstance(error, PoolError):
        raise error
