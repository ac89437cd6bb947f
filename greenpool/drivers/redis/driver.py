"""What the core asks of one Redis key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from redis import AuthenticationError
from zope.interface import implementer

from greenpool.drivers.patching import require_patched
from greenpool.drivers.redis.client import ConnectionPool, Redis
from greenpool.drivers.redis.connection import Tracked, tracked
from greenpool.drivers.redis.errors import ERRORS
from greenpool.interfaces import IMultiplexer
from greenpool.multiplex import ConnectionHooks, FatalConnectError, PoolCore, SharedLocalPool
from greenpool.runtime import HubContext
from greenpool.settings import UNLIMITED


@implementer(IMultiplexer)
class RedisDriver:
    errors = ERRORS

    def __init__(self, kind: type, keywords: Mapping[str, Any]) -> None:
        self._kind = kind
        self._keywords = dict(keywords)  # redis-py and libraries change it, as `connection_kwargs`

    def connect(self, timeout: float | None) -> Tracked:
        connection = tracked(self._kind)(**{"socket_connect_timeout": timeout} | self._keywords)
        try:
            connection.open(timeout)
        except AuthenticationError as error:
            raise FatalConnectError("authentication failed") from error
        return connection

    def make_client(self, pool: Any) -> Any:
        client = Redis(connection_pool=ConnectionPool(pool, self._kind, self._keywords))
        client._greenpool_pool = pool
        return client

    def make_local(self, core: PoolCore, hub: HubContext) -> SharedLocalPool:
        require_patched(hub.runtime_name, "redis-py")
        limit = None if core.settings.connect_timeout == UNLIMITED else core.settings.connect_timeout
        return SharedLocalPool(core, hub, ConnectionHooks(lambda: self.connect(limit), lambda each, _: each.retire()))

    def time_left(self) -> float | None:
        return None

    def before_close(self, pool: Any, timeout: float) -> None:
        """Redis needs no goodbye."""

    def before_clear(self, pool: Any) -> None:
        """Each new connection reads its TLS files by itself."""
