"""A cheaper way for the two transactions that kombu sends to a Redis broker for each message.

One records a message as unacknowledged, and the other acknowledges it. They keep their commands and their moment, and
their caller still waits for the reply, so Celery's delivery guarantees are unchanged.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import redis
from kombu.transport.redis import Channel
from redis.client import Pipeline

from greenpool import PoolError
from greenpool.drivers.redis import ConnectionPool, Redis

Command = tuple[object, ...]

PATIENCE = 1.0  # for a pooled connection, before an acknowledgement takes one of kombu's

_ACKNOWLEDGE = "redis.call('ZREM', KEYS[1], ARGV[1]) redis.call('HDEL', KEYS[2], ARGV[2])"
_PURPOSE = ("MULTI",) if redis.VERSION < (5, 3) else ()  # what `get_connection` wants to be told


class Bookkeeper:
    """Stands in for `QoS.pipe_or_acquire` of a worker's channel."""

    def __init__(self, channel: Channel, is_green: bool) -> None:
        self.channel = channel
        self.kombus_way: Callable[..., AbstractContextManager[Any]] = channel.qos.pipe_or_acquire
        self.acks: Redis | None = None
        self._runs_scripts = True
        # Only green tasks acknowledge side by side. A Sentinel's channel has other parameters.
        if is_green and type(channel) is Channel:
            with contextlib.suppress(TypeError, ValueError):
                parameters = channel._connparams() | {"max_connections": 10}  # type: ignore[no-untyped-call]
                self.acks = Redis(connection_pool=ConnectionPool(**parameters, suffix="acks", acquire_timeout=PATIENCE))

    def acknowledge(self, client: Redis, commands: list[Command]) -> None:
        """As a script if the server allows it, for one reply is cheaper to read than a transaction's four."""
        if self._runs_scripts:
            _, keys, tags = zip(*commands, strict=True)
            try:
                client.execute_command("EVAL", _ACKNOWLEDGE, 2, *keys, *tags)  # type: ignore[no-untyped-call]
                return
            except redis.ResponseError:
                self._runs_scripts = False
        _execute(client.pipeline(), commands)

    @contextlib.contextmanager
    def __call__(self, pipe: object = None, client: object = None) -> Iterator[object]:
        if pipe is None and client is None:
            yield _Transaction(self)
        else:
            with self.kombus_way(pipe, client) as real:
                yield real


class _Transaction:
    """As much of redis-py's pipeline as kombu uses there."""

    def __init__(self, keeper: Bookkeeper) -> None:
        self._keeper = keeper
        self._commands: list[Command] = []

    def zadd(self, key: str, scores: Mapping[str, float]) -> Self:
        self._commands += [("ZADD", key, score, member) for member, score in scores.items()]
        return self

    def hset(self, key: str, field: str, value: str) -> Self:
        self._commands.append(("HSET", key, field, value))
        return self

    def zrem(self, key: str, member: str) -> Self:
        self._commands.append(("ZREM", key, member))
        return self

    def hdel(self, key: str, field: str) -> Self:
        self._commands.append(("HDEL", key, field))
        return self

    def execute(self) -> None:
        keeper, commands = self._keeper, self._commands
        if prefix := keeper.channel.global_keyprefix:
            commands = [(name, f"{prefix}{key}", *rest) for name, key, *rest in commands]
        with contextlib.suppress(redis.RedisError, PoolError):
            # A message that is popped and not yet recorded exists nowhere else, so that step never queues for the pool.
            if keeper.acks is not None and [each[0] for each in commands] == ["ZREM", "HDEL"]:
                return keeper.acknowledge(keeper.acks, commands)
            return _transact(keeper.channel.pool, commands)
        # Both are safe to repeat. This way has kombu's own retries, and raises the errors that it expects.
        with keeper.kombus_way() as pipe:
            _execute(pipe, self._commands)


def _execute(pipe: Pipeline, commands: list[Command]) -> None:
    for command in commands:
        pipe.execute_command(*command)  # type: ignore[no-untyped-call]
    pipe.execute()


def _transact(pool: redis.ConnectionPool, commands: list[Command]) -> None:
    """What a pipeline would send, without the cost of making a client and a pipeline."""
    connection: Any = pool.get_connection(*_PURPOSE)
    try:
        connection.send_packed_command(connection.pack_commands([("MULTI",), *commands, ("EXEC",)]))
        *_, outcomes = [connection.read_response() for _ in range(len(commands) + 2)]
    except BaseException:
        connection.disconnect()  # replies may be unread
        raise
    finally:
        pool.release(connection)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
