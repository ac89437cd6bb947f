"""What the core asks of one Redis key."""

from __future__ import annotations

from collections.abc import Mapping
from time import monotonic
from typing import Any

from redis import AuthenticationError
from zope.interface import implementer

from greenpool.drivers.patching import require_patched
from greenpool.drivers.redis.client import ConnectionPool, Redis
from greenpool.drivers.redis.connection import Tracked, tracked
from greenpool.drivers.redis.errors import ERRORS
from greenpool.home import Home
from greenpool.interfaces import IMultiplexer
from greenpool.multiplex import SharedBranch, permit_source
from greenpool.native import LOCK
from greenpool.pool import Pool
from greenpool.settings import UNLIMITED
from greenpool.slots import Refused, Source


class RedisBranch(SharedBranch):
    def __init__(self, pool: Pool[Any], home: Home, driver: RedisDriver) -> None:
        require_patched(home.runtime_name, "redis-py")
        super().__init__(pool, home)
        limit = None if self.settings.connect_timeout == UNLIMITED else self.settings.connect_timeout
        source = Source(lambda: driver.connect(limit), lambda each, _: each.retire(), exclusive=False, **ERRORS)
        self.sockets = self.add_lane(source)

    def reach(self, timeout: float) -> None:
        with LOCK:
            self.sockets.supply(monotonic())


@implementer(IMultiplexer)
class RedisDriver:
    permits = permit_source(**ERRORS)

    def __init__(self, kind: type, keywords: Mapping[str, Any]) -> None:
        self._kind = kind
        self._keywords = dict(keywords)  # redis-py and libraries change it, as `connection_kwargs`

    def connect(self, timeout: float | None) -> Tracked:
        connection = tracked(self._kind)(**{"socket_connect_timeout": timeout} | self._keywords)
        try:
            connection.open(timeout)
        except AuthenticationError as error:
            raise Refused("authentication failed") from error
        return connection

    def make_client(self, pool: Any) -> Any:
        client = Redis(connection_pool=ConnectionPool(pool, self._kind, self._keywords))
        client._greenpool_pool = pool
        return client

    def make_branch(self, pool: Any, home: Any) -> Any:
        return RedisBranch(pool, home, self)

    def time_left(self) -> float | None:
        return None

    def before_close(self, pool: Any, timeout: float) -> None:
        """Redis needs no goodbye."""

    def before_clear(self, pool: Any) -> None:
        """Each new connection reads its TLS files by itself."""
