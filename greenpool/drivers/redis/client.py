"""`Redis` and `ConnectionPool`, which take redis-py's arguments and find the key's pool."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, Self

import redis
from redis.retry import Retry

from greenpool.drivers.redis import options
from greenpool.drivers.redis.commands import STATELESS
from greenpool.drivers.redis.deferred import DeferredConnection
from greenpool.drivers.redis.driver import RedisDriver
from greenpool.drivers.redis.exchange import Exchange
from greenpool.drivers.redis.lending import Lender
from greenpool.drivers.redis.options import Options
from greenpool.drivers.redis.pool import LendingPool
from greenpool.drivers.redis.seam import keeps_metrics
from greenpool.interfaces import Recipe
from greenpool.multiplex import SharedPool, find_pool


def recipe(in_url: Options, given: Options, settings: Mapping[str, object], url: str) -> Recipe:
    target, normal = options.read_target(in_url, given, settings, url)
    return Recipe(target.label, target.identity, normal, lambda _: RedisDriver(target, _client_of_pool))


def _client_of_pool(lender: Lender) -> Redis:
    client = Redis(connection_pool=LendingPool(lender))
    client.owns_pool = True
    return client


def _read_call(url: str | None, given: Options, settings: Options) -> Recipe:
    """As with redis-py's `from_url`, the URL replaces a keyword."""
    in_url = {} if url is None else options.read_url(url)
    kept = {name: value for name, value in given.items() if name not in in_url or name == "connection_class"}
    if "max_connections" in in_url:
        settings.pop("max_size", None)
    return recipe(in_url, kept, settings, url or "")


class ConnectionPool(LendingPool):
    """Takes the arguments of redis-py's pools, greenpool's settings, `suffix`, `persistent` and `pipelining`.

    Equal arguments find the same pool, so making one for each request costs no connection. Changing its
    `connection_kwargs` moves it to the pool of the new arguments, and leaves the old one's other users alone.
    """

    def __init__(self, connection_class: type | None = None, max_connections: int | None = None, **keywords: Any):
        stated = {"connection_class": connection_class, "max_connections": max_connections}
        self._begin(None, {name: value for name, value in stated.items() if value is not None} | keywords)

    @classmethod
    def from_url(cls, url: str, **keywords: Any) -> Self:
        if cls.__init__ is not ConnectionPool.__init__:
            kind = {"connection_class": keywords["connection_class"]} if "connection_class" in keywords else {}
            return cls(**keywords | options.read_url(url) | kind)
        if not isinstance(url, str):
            raise TypeError(f"the URL must be a string, not {type(url).__name__}")
        made = cls.__new__(cls)
        cls._begin(made, url, keywords)
        return made

    def _begin(self, url: str | None, keywords: dict[str, Any]) -> None:
        self._suffix, self.persistent = keywords.pop("suffix", None), keywords.pop("persistent", True)
        self._url, self._keywords = url, keywords
        self._lender = lender = self._find(self.persistent)
        self.connection_class, self.connection_kwargs = lender.factory.kind, dict(lender.factory.connection_kwargs)
        self._seen = dict(self.connection_kwargs)

    def _find(self, persistent: bool) -> Lender:
        pool = find_pool(_read_call, (self._url,), self._suffix, persistent, self._keywords)
        lender: Lender = pool.client.connection_pool.lender
        return lender

    @property
    def lender(self) -> Lender:
        if self.connection_kwargs != self._seen:
            now, seen = dict(self.connection_kwargs), self._seen
            self._move({name: now.get(name) for name in now | seen if now.get(name, seen) is not seen.get(name, now)})
            self._seen = now
        return self._lender

    def _move(self, changes: Options) -> None:
        keywords = self._keywords | ({} if self._url is None else options.read_url(self._url))
        if "max_connections" in changes:
            keywords.pop("max_size", None)
        self._url, self._keywords = None, keywords | {"connection_class": self.connection_class} | changes
        # A name is often used once, and a pool that is kept for each would be a leak.
        self._lender = self._find(self.persistent and "client_name" not in changes)

    @LendingPool.max_connections.setter  # type: ignore[attr-defined,untyped-decorator]
    def max_connections(self, size: int) -> None:
        self._move({"max_connections": size})

    def _defer(self) -> DeferredConnection:
        return DeferredConnection(self.lender, self, self)

    def adopt(self, option: str, value: object) -> None:
        """A command has set this on one connection. Move to a pool whose connections all have it, and open one."""
        before, self.connection_kwargs[option] = self.lender, value
        if (lender := self.lender) is not before:
            lender.release(lender.acquire(False))

    def set_retry(self, retry: Retry) -> None:
        self.connection_kwargs["retry"] = retry

    def disconnect(self, inuse_connections: bool = True) -> None:
        """Of the connections in use, only those that were borrowed through this object are cut."""
        super().disconnect()
        if inuse_connections:
            self.lender.hang_up(self)

    def close(self) -> None:
        """Others may be using a persistent pool, so only this object's own borrowers are cut off."""
        if self.persistent:
            self.lender.hang_up(self)
        else:
            self.pool.close()


# An override of `get_connection` or `parse_response` is called, and given all that a connection has.
# redis-py 5 has a rule of its own for what is retried, so there every command takes its way.
_OUR_POOLS = (ConnectionPool, LendingPool) if redis.VERSION >= (6,) else ()
_parse_response = redis.Redis.parse_response


class Redis(redis.Redis):
    """Takes the arguments of `redis.Redis`, and those that `ConnectionPool` adds."""

    owns_pool = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if args or not kwargs.get("connection_pool"):
            kwargs = options.of_client(args, kwargs)
        if not kwargs.get("connection_pool"):
            kwargs.pop("connection_pool", None)
            own = {
                name: kwargs.pop(name) for name in ("single_connection_client", "event_dispatcher") if name in kwargs
            }
            pool = ConnectionPool(**options.for_pool(kwargs))  # type: ignore[arg-type]
            kwargs = own | {"connection_pool": pool, "credential_provider": kwargs.get("credential_provider")}
            self.owns_pool = True
        super().__init__(**kwargs)

    @classmethod
    def from_url(cls, url: str, **kwargs: Any) -> Self:
        single = kwargs.pop("single_connection_client", False)
        client = cls(connection_pool=ConnectionPool.from_url(url, **kwargs), single_connection_client=single)
        client.owns_pool = True
        return client

    def _execute_command(self, *args: object, **options: object) -> Any:
        """redis-py's own, less what a stateless command has no use for. Tracers wrap the method that calls this one."""
        pool, name = self.connection_pool, args[0]
        is_usual = type(pool) in _OUR_POOLS and type(self).parse_response is _parse_response
        if not is_usual or self.connection is not None or name not in STATELESS or keeps_metrics():
            return super()._execute_command(*args, **options)
        lender: Lender = pool.lender  # type: ignore[attr-defined]
        exchange = Exchange(lender, pool)

        def attempt() -> object:
            exchange.send_stateless(args, options)
            return _parse_response(self, exchange, name, **options)

        try:
            return lender.factory.sample.retry.call_with_retry(attempt, exchange.disconnect)
        finally:
            exchange.finish()

    @property
    def _greenpool_pool(self) -> SharedPool[redis.Redis]:
        if not isinstance(self.connection_pool, LendingPool):
            raise TypeError("this client was given one of redis-py's own pools")
        return self.connection_pool.pool

    def close(self) -> None:
        """Others may be using a persistent pool, so it stays open. One made with `persistent=False` closes."""
        super().close()
        pool = getattr(self, "connection_pool", None)
        if self.owns_pool and isinstance(pool, ConnectionPool):
            pool.close()
        elif self.owns_pool and isinstance(pool, LendingPool):
            pool.pool.__exit__()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            super().close()
