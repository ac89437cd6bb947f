"""What redis-py's own methods get in the place of a connection, for one command or one pipeline's `execute()`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

import redis

from greenpool.drivers.redis.commands import NEED_A_LEASE, STATELESS, Command, are_quick, blocks_for, name_of, words_of
from greenpool.drivers.redis.exchange import Exchange
from greenpool.drivers.redis.lending import Lender
from greenpool.drivers.redis.pipelining import pack_all

# Commands that a client with options of its own can carry over to its later connections.
_AS_OPTIONS = {"SELECT": "db", "CLIENT SETNAME": "client_name"}
# What redis-py reads for its log and its retries, and needs no open connection for.
_DESCRIPTIVE = ("encoder", "extract_connection_details", "path", "protocol", "retry_on_error")


class Changeable(Protocol):
    def adopt(self, option: str, value: object) -> None: ...


class _Unpacked(list[Command]):
    """A pipeline's commands. How they are packed depends on the way that they go."""


class DeferredConnection(Exchange):
    """Whatever it has no method for makes it borrow a connection, and goes to that."""

    def __init__(self, lender: Lender, owner: object, changeable: Changeable | None) -> None:
        """`changeable` is `owner`, unless its options are shared by the whole key."""
        super().__init__(lender, owner)
        sample = lender.factory.sample
        self.retry, self.db = sample.retry, sample.db
        self._changeable = changeable
        self._change: tuple[str, object] | None = None

    def send_command(self, *args: object, **kwargs: object) -> None:
        if args[0] in STATELESS:
            self.send_stateless(args, kwargs)
            return
        name = name_of(args)
        if name in ("WAIT", "WAITAOF") and not self.lender.is_leased():
            # They count their connection's writes. Without pipelining a caller gets back the one that it just used.
            self.lender.stop_pipelining(f"{name} was sent outside a lease")
        if (name in NEED_A_LEASE or name in _AS_OPTIONS) and not self.lender.is_leased():
            self._plan_change(name, words_of(args)[-1])
        self._connect(blocks_for(name, args) > 0).front.send_command(*args, **kwargs)

    def _plan_change(self, name: str, value: object) -> None:
        if name in _AS_OPTIONS and self._changeable is not None:
            self._change = _AS_OPTIONS[name], value.decode() if isinstance(value, bytes) else value
        elif name in NEED_A_LEASE:
            raise redis.RedisError(
                f"{name} would not apply to the next command, which borrows another connection. "
                "Use pool.lease(), client.pipeline(), or an option of the pool, such as db or password."
            )

    def pack_commands(self, commands: Iterable[Command]) -> _Unpacked:
        return _Unpacked(commands)

    def send_packed_command(self, commands: object, check_health: bool = True) -> None:
        if not isinstance(commands, _Unpacked):
            (self.connection or self._connect(False)).front.send_packed_command(commands, check_health)
            return
        quick, factory = are_quick(commands), self.lender.factory
        packed = pack_all(commands, factory.sample.encoder) if quick and factory.pipelining else None
        if packed is None:
            front = self._connect(not quick and any(blocks_for(name_of(each), each) for each in commands)).front
            front.send_packed_command(front.pack_commands(commands), check_health)
        elif (traffic := self._company()) is None or not self._ride(traffic, packed, commands):
            self._connect(False).send_counted(packed, len(commands))

    def read_response(self, disable_decoding: bool = False, **options: Any) -> object:
        if self.connection is None:
            return super().read_response(disable_decoding)
        reply: object = self.connection.front.read_response(disable_decoding, **options)
        if self._change is not None and self._changeable is not None:
            self.connection.undo(self._change[0])
            self._changeable.adopt(*self._change)
        return reply

    def should_reconnect(self) -> bool:
        return False  # the pool closes such a connection when it comes back

    host = property(lambda self: (self.connection or self.lender.factory.sample).host)
    port = property(lambda self: (self.connection or self.lender.factory.sample).port)

    @property
    def himport_registry(self) -> object:
        """Once it is in use, redis-py keeps state for it on each connection."""
        registry = getattr(self.lender.factory, "himport_registry", None)
        return registry if registry is not None and registry.revision else None

    def __getattr__(self, name: str) -> Any:
        if self.connection is None and (name in _DESCRIPTIVE or not hasattr(self.lender.factory.sample, name)):
            return getattr(self.lender.factory.sample, name)
        return getattr((self.connection or self._connect(False)).front, name)
