"""Celery's Redis result backend on pooled connections. Imported only by apps that use that backend."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from operator import methodcaller
from typing import Any, Self

import redis
from celery import Celery, states
from celery.backends import base
from celery.backends import redis as celery_redis
from celery.exceptions import ImproperlyConfigured
from celery.result import AsyncResult
from celery.utils.collections import BufferMap
from celery.utils.functional import LRUCache
from kombu.exceptions import EncodeError
from redis.connection import AbstractConnection

import greenpool
from greenpool.adapters.celery import subscriptions
from greenpool.adapters.celery.consumer import ResultConsumer
from greenpool.adapters.celery.threads import ThreadConsumer
from greenpool.drivers.redis import ConnectionPool, Redis
from greenpool.runtime import current_hub
from greenpool.settings import UNLIMITED, StallTimeout

MAX_SIZE = 30
PATIENCE = StallTimeout(1)  # for a place under the cap, before the subscriptions' socket is opened beyond it

# Celery reads a result before it stores one, so as never to replace a success. If there is none, one command does both.
_STORE_IF_NEW = """
if redis.call('EXISTS', KEYS[1]) == 1 then return 0 end
if ARGV[2] == '0' then redis.call('SET', KEYS[1], ARGV[1]) else redis.call('SETEX', KEYS[1], ARGV[2], ARGV[1]) end
redis.call('PUBLISH', KEYS[1], ARGV[1])
return 1
"""


class Connections:
    """The two pools behind all of an app's backends: one for commands, and one for the subscriptions' socket.

    They are apart so that a subscription never takes the place of the command that it waits for.
    """

    def __init__(self, app: Celery, parameters: Callable[[], dict[str, Any]], options: Mapping[str, Any]) -> None:
        self._app, self._parameters, self._options = app, parameters, options
        self._client: redis.Redis | None = None
        self._listening: greenpool.Pool[AbstractConnection] | None = None
        self.runs_scripts = True
        self.subscriptions = subscriptions.Subscriptions(
            self._listening_pool, lambda: subscriber(self.client().connection_pool)
        )

    def client(self) -> redis.Redis:
        if self._client is None or greenpool.get_pool(self._client).closed:
            given = self._parameters()
            limit = given.pop("max_connections", None)
            # Celery has no queue to time out in, so by default a stalled server is given as long as a reply is.
            defaults: dict[str, Any] = {
                "max_size": limit or MAX_SIZE,
                "acquire_timeout": given.get("socket_timeout") or None,
            }
            try:
                pool = ConnectionPool(**defaults | given | dict(self._options))
            except (TypeError, ValueError) as error:
                raise ImproperlyConfigured(f"the Redis result backend: {error}") from None
            pool.disconnect = pool.close = partial(self._disconnect, pool)  # type: ignore[method-assign]
            self._client = Redis(connection_pool=pool)
        return self._client

    def _disconnect(self, pool: ConnectionPool, inuse_connections: bool = True) -> None:
        """In Celery each caller has a pool of its own, so ending its connections must cut nobody else off."""
        ConnectionPool.disconnect(pool, inuse_connections=False)
        if isinstance(consumer := vars(self._app.backend).get("result_consumer"), ThreadConsumer):
            consumer.backend.own_client.connection_pool.disconnect(inuse_connections)

    def _listening_pool(self) -> greenpool.Pool[AbstractConnection]:
        if self._listening is None or self._listening.closed:
            self._listening = greenpool.get_pool(
                subscriber,
                commands=self.client().connection_pool,
                close=methodcaller("disconnect"),
                max_size=None,  # each hub takes one
                acquire_timeout=PATIENCE,
                suffix=self._options.get("suffix"),
                persistent=False,
            )
        return self._listening


def subscriber(commands: redis.ConnectionPool) -> Any:
    """Its listener connects it, so that a failure reaches every subscriber as redis-py's own error."""
    connection = commands.make_connection()
    # Everybody waits behind this one handshake, so a silent one is given up early.
    for limit in ("socket_connect_timeout", "socket_timeout"):
        setattr(connection, limit, min(getattr(connection, limit) or UNLIMITED, subscriptions.SILENCE))
    return connection


def _are_celerys(*functions: object) -> bool:
    return all(getattr(each, "__globals__", {}).get("__package__") == "celery.backends" for each in functions)


class _SharedClient:
    """Unlike a property, it gives way to a client that the program assigns."""

    def __get__(self, backend: "RedisBackend | None", owner: type) -> "redis.Redis | Self":
        return self if backend is None else backend.connections.client()


class RedisBackend(celery_redis.RedisBackend):  # type: ignore[misc]
    """Each greenlet still has a backend of its own, with its own callbacks and cache, but only as a cheap copy."""

    plain = celery_redis.RedisBackend
    client: Any = _SharedClient()
    _last_stored: str | bytes | None = None  # a task's id

    def __init__(self, *args: object, options: Mapping[str, object] | None = None, **keywords: object) -> None:
        super().__init__(*args, **keywords)
        self.connections = Connections(self.app, self._pool_parameters, options or {})
        del self.result_consumer
        self.retry_policy = super().retry_policy  # worked out once, and not by each copy

    def _pool_parameters(self) -> dict[str, object]:
        return dict(self.connparams)

    def connects_as_celery_does(self) -> bool:
        """False while a test has put a mock or a fake server in the place of Redis."""
        plain = self.plain
        return (
            _are_celerys(getattr(plain.client, "func", None), plain._create_client, plain._get_client, plain._get_pool)
            and plain.redis.StrictRedis is redis.client.Redis
            and plain.redis.ConnectionPool is redis.connection.ConnectionPool
        )

    def copy(self) -> Self:
        backend = object.__new__(type(self))
        backend.__dict__.update(vars(self))
        backend._pending_results = base.pending_results_t(*(type(each)() for each in self._pending_results))
        backend._pending_messages = BufferMap(self._pending_messages.maxsize)
        if isinstance(self._cache, LRUCache):
            backend._cache = LRUCache(self._cache.limit)
        return backend

    @cached_property
    def result_consumer(self) -> ResultConsumer | ThreadConsumer:
        """Most tasks only store a result, and never need one."""
        made: ResultConsumer | ThreadConsumer
        arguments = self.app, self.accept, self._pending_results, self._pending_messages
        if current_hub().runtime.cooperative:
            made = ResultConsumer(self, *arguments)
        else:
            made = ThreadConsumer(self, self._create_client(**self.connparams), *arguments)
        self.__dict__.setdefault("result_consumer", made)  # threads may share a backend
        return self.result_consumer

    def _store_result(
        self,
        task_id: str | bytes,
        result: object,
        state: str,
        traceback: object = None,
        request: object = None,
        **kwargs: object,
    ) -> object:
        is_first = self._last_stored != task_id and not getattr(request, "retries", 0)
        self._last_stored = task_id
        if state == states.SUCCESS and is_first and self.connections.runs_scripts and self._stores_as_celery_does():
            meta = self._get_result_meta(result=result, state=state, traceback=traceback, request=request)
            meta["task_id"] = task_id.decode() if isinstance(task_id, bytes) else task_id
            try:
                key, value = self.get_key_for_task(task_id), self.encode(meta)
                if self.client.execute_command("EVAL", _STORE_IF_NEW, 1, key, value, self.expires or 0):
                    return result
            except redis.ResponseError:
                self.connections.runs_scripts = False
            except (redis.RedisError, EncodeError, *self.connection_errors):
                pass  # Celery's way decides whether to retry, and takes a timedelta for `expires`
        return super()._store_result(task_id, result, state, traceback, request, **kwargs)

    def _stores_as_celery_does(self) -> bool:
        """Programs patch these, to give each result its own lifetime for example."""
        return _are_celerys(self.plain._store_result, self._set_with_state, self.set, self._set)

    def add_pending_result(self, result: AsyncResult, weak: bool = False, start_drainer: bool = True) -> AsyncResult:
        if not weak and isinstance(self.result_consumer, ResultConsumer):
            self.result_consumer.inbox.kept[id(result)] = result
        return super().add_pending_result(result, weak, start_drainer)

    def remove_pending_result(self, result: AsyncResult) -> AsyncResult:
        if "result_consumer" not in vars(self):
            return result
        self._let_go(result)
        return super().remove_pending_result(result)

    def wait_for_pending(self, result: AsyncResult, *args: object, **kwargs: object) -> object:
        try:
            return super().wait_for_pending(result, *args, **kwargs)
        finally:
            # Or each wait that timed out for a task that never ends would stay subscribed for good.
            if not any(result.on_ready.listeners):
                self._let_go(result)

    def _let_go(self, result: AsyncResult) -> None:
        if isinstance(self.result_consumer, ResultConsumer):
            self.result_consumer.inbox.kept.pop(id(result), None)

    def __reduce__(self, args: tuple[object, ...] = (), kwargs: object = None) -> tuple[object, ...]:
        """As Celery's own class, so that a process without greenpool can load a pickled `AsyncResult`."""
        load, (_, *arguments) = super().__reduce__(args, kwargs)
        return load, (self.plain, *arguments)


class SentinelBackend(RedisBackend, celery_redis.SentinelBackend):  # type: ignore[misc]
    plain = celery_redis.SentinelBackend

    def _pool_parameters(self) -> dict[str, object]:
        parameters, transport = dict(self.connparams), self._transport_options
        return {
            "sentinels": [(each["host"], each["port"]) for each in parameters.pop("hosts")],
            "ssl": parameters.pop("connection_class", None) is not None,
            "service_name": transport.get("master_name"),
            "sentinel_kwargs": transport.get("sentinel_kwargs", {}),
            "min_other_sentinels": transport.get("min_other_sentinels", 0),
            **parameters,
        }
