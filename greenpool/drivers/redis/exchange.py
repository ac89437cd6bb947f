"""What redis-py gets in the place of a connection for one command, or for one pipeline's `execute()`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import redis
from redis.connection import Encoder

from greenpool.drivers.gathering import ALONE
from greenpool.drivers.redis.commands import NEED_A_LEASE, QUICK, Command, are_quick, blocks_for, name_of, words_of
from greenpool.drivers.redis.connection import Tracked
from greenpool.drivers.redis.errors import RedisPoolClosed
from greenpool.drivers.redis.lending import Lender
from greenpool.drivers.redis.pipelining import FEWEST_CALLERS, Request, Traffic, pack, pack_all
from greenpool.errors import PoolError, PoolFull, PoolTimeout
from greenpool.runtime import INHERITED, current_state

# Commands that a client with options of its own can carry over to its later connections.
_AS_OPTIONS = {"SELECT": "db", "CLIENT SETNAME": "client_name"}
# What redis-py reads for its metrics and its log, and needs no open connection for.
_DESCRIPTIVE = ("encoder", "extract_connection_details", "path", "protocol")


class _Unpacked(list[Command]):
    """A pipeline's commands. How they are packed depends on the way that they go."""


class Exchange(Request):
    """It takes a connection only once it knows the command, which may instead go out with those of other greenlets."""

    lender: Lender
    connection: Tracked | None = None
    _traffic: Traffic | None = None  # where it is counted
    _refusal: PoolError | None = None
    _change: tuple[str, object] | None = None
    _resp2_fallback = False  # redis-py chooses its callbacks by it

    def __init__(self, lender: Lender, owner: object, options: dict[str, object] | None) -> None:
        """`options` are the `connection_kwargs` of `owner`, unless those are shared by the whole key."""
        self.lender = lender
        self.retry = lender.factory.sample.retry
        self._owner = owner
        self._options = options

    def send_command(self, *args: object, **kwargs: object) -> None:
        if args[0] in QUICK:
            self.send_quick(args, kwargs)
        else:
            self._connect_for(args).front.send_command(*args, **kwargs)

    def send_quick(self, command: Command, options: dict[str, object]) -> None:
        traffic = self._company()
        if traffic is None or not self._ride(traffic, pack(command, self.lender.factory.sample.encoder), 1):
            self._connect(False).front.send_command(*command, **options)

    def pack_commands(self, commands: Iterable[Command]) -> _Unpacked:
        return _Unpacked(commands)

    def send_packed_command(self, commands: object, check_health: bool = True) -> None:
        if not isinstance(commands, _Unpacked):
            (self.connection or self._connect(False)).front.send_packed_command(commands, check_health)
            return
        quick = are_quick(commands)
        traffic = self._company() if quick else None
        if not (traffic and self._ride(traffic, pack_all(commands, self.lender.factory.sample.encoder), len(commands))):
            front = self._connect(not quick and any(blocks_for(name_of(each), each) for each in commands)).front
            front.send_packed_command(front.pack_commands(commands), check_health)

    def read_response(self, disable_decoding: bool = False, **options: Any) -> object:
        if self.connection is not None:
            reply: object = self.connection.front.read_response(disable_decoding, **options)
            if self._change is not None and self._options is not None:
                self._options.update([self._change])
            return reply
        reply = self.replies.pop()
        if isinstance(reply, Exception):
            try:
                raise reply
            finally:
                del reply  # or the error and its traceback would keep each other
        encoder = self.carrier.encoder
        return _decoded(reply, encoder) if encoder.decode_responses and not disable_decoding else reply

    def disconnect(self, *args: object, **kwargs: object) -> None:
        """redis-py calls it before each retry. The pool has had its own time limit, so its errors are final."""
        if self._refusal is not None:
            raise self._refusal from self._refusal.__cause__
        if self.connection is not None:
            self.connection.front.disconnect(*args, **kwargs)

    def should_reconnect(self) -> bool:
        return False  # the pool closes such a connection when it comes back

    def finish(self) -> None:
        traffic, connection = self._traffic, self.connection
        self._traffic = self.connection = self._refusal = self.outcome = None
        if traffic is not None:
            traffic.callers -= 1
        if connection is not None:
            self.lender.release(connection)

    def _company(self) -> Traffic | None:
        """Where other commands are under way, if this one may go with them."""
        if self.connection is not None:
            return None
        self.caller = current_state()
        traffic = self.lender.traffic(self.caller)
        if self._traffic is not None:
            if self._traffic.hub.forked:  # between two attempts
                raise RedisPoolClosed(INHERITED)
        elif traffic is not None:
            self._traffic = traffic
            traffic.callers += 1
        return traffic if traffic is not None and traffic.callers >= FEWEST_CALLERS else None

    def _ride(self, traffic: Traffic, packed: bytes | None, count: int) -> bool:
        if packed is None:
            return False
        self.packed, self.count = packed, count
        self.replies = replies = []
        outcome = traffic.carry(self)
        if outcome is None:
            self._resp2_fallback = self.carrier.has_fallen_back
        elif outcome is ALONE:
            return False
        else:
            replies.append(outcome)
            if isinstance(outcome, PoolError):
                self._refusal = outcome
                self.caller.refusals += isinstance(outcome, PoolTimeout | PoolFull)
        replies.reverse()
        return True

    def _connect_for(self, command: Command) -> Tracked:
        name = name_of(command)
        if (name in NEED_A_LEASE or name in _AS_OPTIONS) and not self.lender.is_leased():
            if name in _AS_OPTIONS and self._options is not None:
                value = words_of(command)[-1]
                self._change = _AS_OPTIONS[name], value.decode() if isinstance(value, bytes) else value
            elif name in NEED_A_LEASE:
                raise redis.RedisError(
                    f"{name} would not apply to the next command, which borrows another connection. "
                    "Use pool.lease(), client.pipeline(), or an option of the pool, such as db or password."
                )
        return self._connect(blocks_for(name, command) > 0)

    def _connect(self, waits: bool) -> Tracked:
        try:
            if self.connection is None:
                self.connection = self.lender.acquire(waits)
                self.connection.lender = self._owner
            self.connection.make_ready()
        except PoolError as error:
            self._refusal = error
            raise
        self._resp2_fallback = self.connection.has_fallen_back
        return self.connection

    # What redis-py asks of a connection besides.

    host = property(lambda self: (self.connection or self.lender.factory.sample).host)
    port = property(lambda self: (self.connection or self.lender.factory.sample).port)
    db = property(lambda self: self.lender.factory.sample.db)

    @property
    def himport_registry(self) -> object:
        """Once it is in use, redis-py keeps state for it on each connection."""
        registry = getattr(self.lender.factory, "himport_registry", None)
        return registry if registry is not None and registry.revision else None

    def __getattr__(self, name: str) -> Any:
        if self.connection is None and (name in _DESCRIPTIVE or not hasattr(self.lender.factory.sample, name)):
            return getattr(self.lender.factory.sample, name)
        return getattr((self.connection or self._connect(False)).front, name)


def _decoded(reply: object, encoder: Encoder) -> object:
    """As redis-py's parser would have. In the caller, so that a value which is not text fails nobody else."""
    if isinstance(reply, bytes):
        return reply.decode(encoder.encoding, encoder.encoding_errors)
    if isinstance(reply, dict):
        return {_decoded(key, encoder): _decoded(value, encoder) for key, value in reply.items()}
    if isinstance(reply, list | set):
        return type(reply)([_decoded(each, encoder) for each in reply])
    return reply
