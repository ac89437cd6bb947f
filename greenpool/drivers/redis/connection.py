"""A redis-py connection that knows whether it is fit for another holder."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import redis
from redis._parsers import _HiredisParser
from redis.backoff import NoBackoff
from redis.connection import AbstractConnection
from redis.retry import Retry

from greenpool.drivers.hanging_up import wake_reader
from greenpool.drivers.redis.commands import ALTERED, EFFECTS, STATELESS, STREAMING, Command, blocks_for, name_of
from greenpool.drivers.redis.errors import RedisPoolClosed
from greenpool.multiplex import SocketCheckout
from greenpool.runtime import INHERITED, monotonic, pristine
from greenpool.settings import UNLIMITED

_select = pristine("select")  # the patched one would yield
_ONE_ATTEMPT = Retry(NoBackoff(), 0)
_AGES = 1e8  # a socket takes no endless timeout


class _Held(redis.ResponseError):
    """Stands for an error reply, such as LOADING, at which redis-py would drop the replies behind it."""


def _restored(reply: object) -> object:
    if isinstance(reply, _Held):
        return reply.args[0]
    return [_restored(each) for each in reply] if isinstance(reply, list) else reply


class _ErrorParser:
    def __init__(self, parse: Callable[[str], Exception]) -> None:
        self._parse = parse
        self.held: list[Exception] | None = None  # a list while the connection is shared

    def __call__(self, text: str) -> Exception:
        error = self._parse(text)
        if self.held is None or not isinstance(error, redis.ConnectionError):
            return error
        self.held.append(error)
        return _Held(error)


class Tracked(AbstractConnection):
    """Mixed into a connection class. It counts commands against replies, and notes those that change the session."""

    front: AbstractConnection  # what callers speak to: redis-py's client-side cache, if there is one
    on_demotion: Callable[[], object]
    checkout: SocketCheckout | None = None
    permit: SocketCheckout | None = None  # its right to wait or subscribe
    lender: object = None  # the `ConnectionPool` through which it was borrowed
    keeper: object = None  # a weak reference to the pipeline or monitor that has it
    owed = 0  # replies
    residue = 0
    changed = False  # this borrower has sent a command that has an effect on the residue
    dropped = False  # it has lost its socket, and with it the count of replies
    stale = False  # it works, but a new one would lead to another server or log in differently
    retired = False
    reclaimed = False  # from a watching pipeline, which takes a `ConnectionError` for a failed watch
    is_patient = False  # `socket_timeout` is a default, and so does not count the time that a command was told to wait
    has_fallen_back = False  # to RESP2, for a server that knows no HELLO
    opened_at = 0.0
    _blocks_for = 0.0
    _handshake_timeout = UNLIMITED
    _errors: _ErrorParser
    _sock: Any

    def set_parser(self, parser_class: type) -> None:
        super().set_parser(parser_class)
        self._errors = self._parser.parse_error = _ErrorParser(self._parser.parse_error)

    def open(self, timeout: float = UNLIMITED) -> None:
        """Make one attempt to connect. A thread cannot be interrupted, so each step has `timeout` too."""
        retry, self.retry, self._handshake_timeout = self.retry, _ONE_ATTEMPT, timeout
        try:
            self.front.connect()
        except BaseException:
            self.disconnect()
            raise
        finally:
            self.retry, self._handshake_timeout = retry, UNLIMITED
        self._sock.settimeout(self.socket_timeout)
        self._poller = _select.poll()
        self._poller.register(self._sock.fileno(), _select.POLLIN)
        self.has_fallen_back, self.opened_at = getattr(self, "_resp2_fallback", False), monotonic()
        self.owed = self.residue = 0
        self._blocks_for = 0
        self.changed = self.dropped = self.stale = False

    def _connect(self) -> object:
        # redis-py reconnects in place, which would repeat a parent's write or open a socket that nobody counts.
        if self.pid != os.getpid():
            raise RedisPoolClosed(INHERITED)
        if self.reclaimed:
            raise redis.ConnectionError("the pool was full, and the greenlet or scope that called watch() had ended")
        if self.retired:
            raise RedisPoolClosed("this connection was closed with its pool")
        limit = self._handshake_timeout
        if limit == UNLIMITED:
            return super()._connect()  # type: ignore[safe-super]
        usual = self.socket_timeout, self.socket_connect_timeout
        try:
            self.socket_timeout, self.socket_connect_timeout = (min(each or limit, limit) for each in usual)
            return super()._connect()  # type: ignore[safe-super]
        finally:
            self.socket_timeout, self.socket_connect_timeout = usual

    def disconnect(self, *args: object, **kwargs: object) -> None:
        self.dropped = True
        super().disconnect(*args, **kwargs)

    def hang_up(self) -> None:
        """Disconnect, under a borrower who may be waiting for a reply."""
        sock = self._sock
        try:
            if self.checkout is not None and sock is not None:
                wake_reader(sock.fileno())
        finally:
            if self._sock is sock:  # or the borrower has woken, and may have connected again
                self.front.disconnect()

    def is_open(self) -> bool:
        """Whether an idle connection can be used, as far as can be told without asking the server."""
        if self.dropped or (self.stale and not self.residue):
            return False
        if self.residue or not self._poller.poll(0):
            return True
        try:
            while self.can_read():  # it raises if the server has closed the connection
                if str(self.protocol) != "3":
                    return False
                super().read_response(push_request=True)
        except redis.RedisError:
            return False
        return not (self.dropped or self.wants_reconnect())

    def wants_reconnect(self) -> bool:
        """redis-py 7 and later mark a connection whose server is moving."""
        return getattr(self, "_should_reconnect", False)

    def answers(self, timeout: float) -> bool:
        """Ask the server. An error reply is a sign of life too."""
        if not self.is_open():
            return False
        with self.impatient(timeout), contextlib.suppress(redis.ResponseError):
            self.send_command("PING", check_health=False)
            self.read_response()
        return True

    @contextlib.contextmanager
    def impatient(self, timeout: float) -> Iterator[None]:
        """A block that raises has lost the connection."""
        self._sock.settimeout(min(self.socket_timeout or timeout, timeout))
        yield
        self._sock.settimeout(self.socket_timeout)

    def make_ready(self) -> None:
        """Do now what redis-py would do in the middle of sending, where it would spoil the count."""
        if self.health_check_interval and not self.dropped:
            self.check_health()
        if self.dropped:
            self.disconnect()
            self.open()

    def undo(self, option: str) -> None:
        """Its one borrower's one command has changed this option."""
        if option == "db":
            self.send_command("SELECT", self.db)
            self.read_response()
            self.residue = 0
        else:
            self.front.disconnect()  # now, so that the server never lists the name twice

    def send_command(self, *args: object, **kwargs: object) -> None:
        self.owed += 1
        if args[0] not in STATELESS:
            self._note(args)
        try:
            super().send_command(*args, **kwargs)
        except redis.DataError:
            self.owed -= 1  # an argument could not be encoded, so nothing was sent
            self._doubt()
            raise

    def pack_command(self, *args: object) -> object:
        packed = super().pack_command(*args)
        self._expect([args])
        return packed

    def pack_commands(self, commands: Iterable[Command]) -> object:
        commands = list(commands)
        packed = super().pack_commands(commands)
        self._expect(commands)
        return packed

    def read_response(self, *args: Any, **kwargs: Any) -> Any:
        if self._blocks_for and self.socket_timeout and not isinstance(kwargs.get("timeout"), int | float):
            kwargs["timeout"] = min(self.socket_timeout + self._blocks_for, _AGES)
        try:
            reply = super().read_response(*args, **kwargs)
        except redis.ResponseError as error:
            self.owed -= 1
            self._doubt()
            if isinstance(error, redis.ReadOnlyError):
                self.on_demotion()
            raise
        if not kwargs.get("push_request"):
            self.owed -= 1
            if self._blocks_for and not self.owed and not self.residue & STREAMING:
                self._blocks_for = 0
        return reply

    def send_counted(self, commands: bytes, count: int) -> None:
        """Send stateless commands that are packed already. `make_ready` has checked its health."""
        self.owed += count
        self.send_packed_command([commands], False)

    def send_shared(self, commands: bytes, count: int) -> None:
        """Send several callers' commands. `read_shared` must follow `count` times, and then `end_sharing`."""
        self._errors.held = []
        self.send_counted(commands, count)

    def read_shared(self) -> object:
        """The next reply, not decoded, or the error that it is. What this raises is fatal to those behind it."""
        held = self._errors.held
        try:
            # Not the Sentinel class's, which drops the connection at one caller's READONLY.
            reply = AbstractConnection.read_response(self, True)
        except redis.ResponseError as error:
            reply = error.with_traceback(None)
            if isinstance(error, redis.ReadOnlyError):
                self.on_demotion()
                if isinstance(self, redis.SentinelManagedConnection) and self.connection_pool.is_master:
                    reply = redis.ConnectionError("The previous master is now a slave")
        self.owed -= 1
        if held:
            # hiredis raises such an error only from the head of a list. The other parsers raise it from anywhere.
            is_inside = isinstance(self._parser, _HiredisParser) and isinstance(reply, list)
            reply = _restored(reply) if is_inside and not isinstance(reply[0], _Held) else held[0]
            self.stale = True
            held.clear()
        return reply

    def end_sharing(self) -> None:
        self._errors.held = None

    def _expect(self, commands: list[Command]) -> None:
        self.owed += len(commands)
        for command in commands:
            if command[0] not in STATELESS:
                self._note(command)

    def _note(self, command: Command) -> None:
        name = name_of(command)
        added, removed = EFFECTS.get(name, (0, 0))
        if added or removed:
            self.residue = self.residue & ~removed | added
            self.changed = True
        if self.is_patient:
            self._blocks_for += UNLIMITED if added == STREAMING else blocks_for(name, command)

    def _doubt(self) -> None:
        """A command failed. If it was the one to end a WATCH or a MULTI, they are still on."""
        if not self.owed and not self.residue & STREAMING:
            self._blocks_for = 0
        if self.changed:
            self.residue |= ALTERED


@functools.cache
def tracked(kind: type[AbstractConnection]) -> type[Tracked]:
    return type(kind.__name__, (Tracked, kind), {"__module__": __name__})
