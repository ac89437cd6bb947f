"""What the core asks of one Redis key."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import redis
from zope.interface import implementer

from greenpool.drivers.redis.errors import ERRORS
from greenpool.drivers.redis.factory import make_factory
from greenpool.drivers.redis.lending import Lender, RedisLocalPool
from greenpool.drivers.redis.options import Target
from greenpool.interfaces import IMultiplexer
from greenpool.multiplex import PoolCore, SharedLocalPool, SharedPool
from greenpool.runtime import HubContext


@implementer(IMultiplexer)
class RedisDriver:
    errors = ERRORS

    def __init__(self, target: Target, client_over: Callable[[Lender], redis.Redis]) -> None:
        self._factory = make_factory(target)
        self._client_over = client_over

    def make_client(self, pool: SharedPool[redis.Redis]) -> redis.Redis:
        return self._client_over(Lender(pool, self._factory))

    def make_local(self, core: PoolCore, hub: HubContext) -> SharedLocalPool:
        return RedisLocalPool(core, hub, self._factory)

    def time_left(self) -> float | None:
        return None

    def before_close(self, pool: SharedPool[redis.Redis], timeout: float) -> None:
        """A drain lets commands finish only if they have asked for a connection."""
        for local in pool.local_pools().values():
            if (traffic := cast(RedisLocalPool, local).traffic) is not None and traffic.hub.is_here():
                traffic.let_gathered_go()

    def before_clear(self, pool: SharedPool[redis.Redis]) -> None:
        """Each new connection reads its TLS files by itself."""
