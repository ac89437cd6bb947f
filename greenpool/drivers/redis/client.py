"""A `redis.Redis`, and the `connection_pool` through which it borrows from a queue."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from typing import Any

import redis
from redis.client import Monitor

from greenpool.drivers.redis.connection import STREAMING, Tracked
from greenpool.multiplex import SharedPool, SocketCheckout
from greenpool.runtime import monotonic

# They only act on later commands, which would go out on other connections and quietly do the wrong thing.
_NEED_A_LEASE = (
    *("SELECT", "MULTI", "WATCH", "AUTH", "READONLY", "READWRITE", "ASKING", "SCRIPT DEBUG"),
    *("CLIENT CACHING", "CLIENT NO-EVICT", "CLIENT NO-TOUCH", "CLIENT TRACKING"),
)


class ConnectionPool(redis.ConnectionPool):
    """redis-py's pool with its accounting replaced."""

    def __init__(self, pool: SharedPool[Any], kind: type, keywords: dict[str, Any]) -> None:
        self._pool = pool
        # Told of a real connection class, redis-py would sign up for maintenance notices that need its own lists.
        super().__init__(connection_class=object, **keywords)
        keywords.update(self.connection_kwargs)
        self.connection_class, self.connection_kwargs = kind, keywords

    @property
    def max_connections(self) -> int:
        return int(min(self._pool.settings.max_size, 2**31))

    @max_connections.setter
    def max_connections(self, _: int) -> None:
        """redis-py's constructor sets it, but it follows `max_size`."""

    def get_connection(self, *_: Any, **__: Any) -> Any:
        first_dead = 0.0
        while True:
            checkout = self._pool.borrow()
            connection: Tracked = checkout.client
            # An idle socket has something to read only when the server has closed it.
            # Only old ones are passed over, or a server that closes every new one would keep the caller here.
            if connection.poller.poll(0) and not connection.residue:
                first_dead = first_dead or monotonic()
                if checkout.slot is not None and checkout.slot.born < first_dead:
                    checkout.finish(broken=True)
                    continue
            connection.checkout = checkout
            # redis-py gives no other sign that an object takes a connection for life.
            if sys._getframe(1).f_code.co_name == "__init__":
                self._hand_to(sys._getframe(1).f_locals.get("self"), connection, checkout)
            return connection

    def _hand_to(self, owner: object, connection: Tracked, checkout: SocketCheckout) -> None:
        """A monitor or a single-connection client keeps it until it is closed or collected, whoever made it."""
        if isinstance(owner, Monitor | redis.Redis):
            checkout.pin()
        if isinstance(owner, Monitor):  # it has no finalizer of its own
            weakref.finalize(owner, self._take_back, connection, checkout).atexit = False

    def _take_back(self, connection: Tracked, checkout: SocketCheckout) -> None:
        if connection.checkout is checkout:
            self.release(connection)

    def make_connection(self) -> Any:
        """A connection that is the caller's own: the pool neither counts nor lends it."""
        return self.connection_class(**self.connection_kwargs)

    def owns_connection(self, connection: Any) -> bool:
        return bool(connection.pid == os.getpid())

    def release(self, connection: Any) -> None:
        checkout, connection.checkout = getattr(connection, "checkout", None), None
        if checkout is None:
            return
        unfit = connection.owed != 0 or connection.dropped
        useless = connection.changed = False
        if connection.residue:
            if checkout.is_lease and not connection.residue & STREAMING:
                checkout.spoil()
            else:
                useless = not (unfit or checkout.pinned) and connection.last_change in _NEED_A_LEASE
                unfit = True
        checkout.finish(unfit)
        if useless:
            raise redis.RedisError(
                f"{connection.last_change} would not apply to the next command, which borrows another connection. "
                "Use pool.lease(), client.pipeline(), or an option of the pool, such as db or password."
            )

    def disconnect(self, inuse_connections: bool = True) -> None:
        """Others may share the pool, so connections in use are closed only as they come back."""
        self._pool.clear()

    def close(self) -> None:
        self.disconnect()

    def reset(self) -> None:
        """greenpool sees to forks by itself."""

    def set_retry(self, retry: Any) -> None:
        self.connection_kwargs["retry"] = retry
        self._pool.clear()

    def get_connection_count(self) -> list[tuple[int, dict[str, str]]]:
        stats, name = self._pool.stats(), {"db.client.connection.pool.name": self._pool.name}
        counts = {"idle": stats.idle, "used": stats.in_use}
        return [(count, name | {"db.client.connection.state": state}) for state, count in counts.items()]

    def __del__(self) -> None:
        """There is nothing to account for: a pool cleans up after itself."""

    def __repr__(self) -> str:
        return f"<ConnectionPool of {self._pool.name}>"


class Redis(redis.Redis):
    """A `redis.Redis` whose connections greenpool counts."""

    _greenpool_pool: SharedPool[Any] | None = None

    def close(self) -> None:
        """Close a client made with `persistent=False`. Others may be using a persistent one, so it stays open."""
        super().close()
        if self._greenpool_pool is not None:
            self._greenpool_pool.__exit__()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            super().close()
