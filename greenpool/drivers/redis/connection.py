"""A redis-py connection that knows whether it is fit for another holder."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from os import getpid
from typing import TYPE_CHECKING, Any

from redis import DataError, ResponseError

from greenpool.drivers.hanging_up import wake_reader
from greenpool.drivers.redis.errors import RedisPoolClosed
from greenpool.multiplex import SocketCheckout
from greenpool.runtime import INHERITED, pristine

_select = pristine("select")

# What stays behind on a connection.
WATCHING, QUEUEING, ALTERED, STREAMING = 1, 2, 4, 8

_ALTERING = "AUTH HELLO RESET SELECT QUIT READONLY READWRITE ASKING"
_ALTERING_CLIENT = "CACHING CAPA NO-EVICT NO-TOUCH REPLY SETINFO SETNAME TRACKING"
_STREAMING = "SUBSCRIBE PSUBSCRIBE SSUBSCRIBE MONITOR SYNC PSYNC"
# What each command adds to that, and what it removes.
_EFFECTS = {
    "WATCH": (WATCHING, 0),
    "UNWATCH": (0, WATCHING),
    "MULTI": (QUEUEING, 0),
    "EXEC": (0, WATCHING | QUEUEING),
    "DISCARD": (0, WATCHING | QUEUEING),
    "SCRIPT DEBUG": (ALTERED, 0),
    **dict.fromkeys(_ALTERING.split(), (ALTERED, 0)),
    **dict.fromkeys((f"CLIENT {word}" for word in _ALTERING_CLIENT.split()), (ALTERED, 0)),
    **dict.fromkeys(_STREAMING.split(), (STREAMING, 0)),
}
_FAMILIES = ("CLIENT", "SCRIPT")  # their second word is part of the name

# Names, as callers spell them, that have turned out to leave nothing behind.
_harmless: set[object] = set()
_MOST_SPELLINGS = 4096


def _words(part: object) -> list[str]:
    text = bytes(part).decode("latin-1") if isinstance(part, bytes | memoryview) else str(part)
    return text.upper().split()


def _name_of(args: Any) -> str:
    words = _words(args[0]) or [""]
    needs_argument = len(words) == 1 and words[0] in _FAMILIES
    if needs_argument and args[1:]:
        words += _words(args[1])
    name = " ".join(words[: 2 if words[0] in _FAMILIES else 1])
    if name not in _EFFECTS and not needs_argument and len(words) <= 2 and len(_harmless) < _MOST_SPELLINGS:
        _harmless.add(args[0])
    return name


class Tracked:
    """Mixed into a connection class. It counts commands against replies, and notes those that change the session."""

    checkout: SocketCheckout | None = None
    owed = 0  # replies
    residue = 0
    last_change = ""  # the command that was sent last, if it has an effect on the residue
    changed = False  # this borrower has sent such a command
    dropped = False  # it has lost its first socket, and with it the count of replies
    retired = False
    _handshake_timeout: float | None = None
    _forks: int | None = None

    if TYPE_CHECKING:
        socket_timeout: float | None
        _sock: Any

    def open(self, timeout: float | None) -> None:
        """Connect. A thread cannot be interrupted, so each step of the handshake has `timeout` too."""
        self._pid, self._handshake_timeout = getpid(), timeout
        try:
            self.connect()  # type: ignore[attr-defined]
        except BaseException:
            self.disconnect()
            raise
        self._sock.settimeout(self.socket_timeout)
        self._handshake_timeout = None
        self.owed, self.residue, self.last_change = 0, 0, ""
        self.changed = self.dropped = False
        # Not the patched one, which would yield.
        self.poller = _select.poll()
        self.poller.register(self._sock.fileno(), _select.POLLIN)

    def retire(self) -> None:
        self.retired = True
        try:
            if self.checkout is not None and self._sock is not None:
                wake_reader(self._sock.fileno())
        finally:
            self.disconnect()

    def _connect(self) -> Any:
        # redis-py reconnects in place, which would repeat a parent's write or open a socket that nobody counts.
        if self._pid != getpid():
            raise RedisPoolClosed(INHERITED)
        if self.retired:
            raise RedisPoolClosed(
                "this connection was closed with its pool, or with the scope or greenlet that took it"
            )
        usual = self.socket_timeout
        try:
            self.socket_timeout = usual or self._handshake_timeout
            return super()._connect()  # type: ignore[misc]
        finally:
            self.socket_timeout = usual

    def disconnect(self, *args: Any, **kwargs: Any) -> None:
        self.dropped = True
        super().disconnect(*args, **kwargs)  # type: ignore[misc]

    def send_command(self, *args: Any, **kwargs: Any) -> None:
        self.owed += 1
        self.last_change = "" if args[0] in _harmless else self._note(args)
        try:
            super().send_command(*args, **kwargs)  # type: ignore[misc]
        except DataError:
            self.owed -= 1  # an argument could not be encoded, so nothing was sent
            self._doubt()
            raise

    def pack_command(self, *args: Any) -> Any:
        packed = super().pack_command(*args)  # type: ignore[misc]
        self._expect([args])
        return packed

    def pack_commands(self, commands: Iterable[Any]) -> Any:
        commands = list(commands)
        packed = super().pack_commands(commands)  # type: ignore[misc]
        self._expect(commands)
        return packed

    def read_response(self, *args: Any, **kwargs: Any) -> Any:
        try:
            reply = super().read_response(*args, **kwargs)  # type: ignore[misc]
        except ResponseError:
            self.owed -= 1
            self._doubt()
            raise
        self.owed -= 1
        return reply

    def _expect(self, commands: list[Any]) -> None:
        self.owed += len(commands)
        self.last_change = ""
        for args in commands:
            if args[0] not in _harmless:
                self._note(args)

    def _note(self, args: Any) -> str:
        name = _name_of(args)
        if name not in _EFFECTS:
            return ""
        added, removed = _EFFECTS[name]
        self.residue = self.residue & ~removed | added
        self.changed = True
        if added == STREAMING and self.checkout is not None and not self.checkout.pinned:
            self.checkout.pin()  # a subscription is often read by another greenlet than the one that made it
        return name

    def _doubt(self) -> None:
        """A command failed. If it was the one to end a WATCH or a MULTI, they are still on."""
        self.last_change = ""
        if self.changed:
            self.residue |= ALTERED


@functools.cache
def tracked(kind: type) -> type[Tracked]:
    return type(kind.__name__, (Tracked, kind), {"__module__": __name__})
