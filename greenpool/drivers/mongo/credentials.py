"""Credentials that a callable supplies anew for each connection."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from pymongo.client_options import _parse_credentials
from pymongo.errors import OperationFailure
from pymongo.pool_options import PoolOptions

from greenpool.multiplex import DeferredConnectError

T = TypeVar("T")
AUTHENTICATION_FAILED = 18

# PyMongo reads the credentials twice in one handshake, and must get the same ones both times.
_in_handshake: ContextVar[Any] = ContextVar("greenpool credentials", default=None)


class _Options(PoolOptions):
    __slots__ = ()

    @property
    def _credentials(self) -> Any:
        return _in_handshake.get()


class RotatingCredentials:
    def __init__(self, ask: Callable[[], tuple[str, str]]) -> None:
        self._ask = ask
        self._latest: tuple[tuple[str, str] | None, Any] = (None, None)

    def apply(self, template: Any) -> None:
        """Have the template's credentials come from the callable."""
        self._database, self._options = template._default_database_name, template.options._options
        self._latest = (None, None)
        template.options.pool_options.__class__ = _Options

    def _fetch(self) -> Any:
        try:
            answer = self._ask()
            if not (isinstance(answer, tuple | list) and [type(part) for part in answer] == [str, str] and answer[0]):
                raise TypeError("the credentials callable must return (username, password), as two strings")
        except Exception as error:
            raise DeferredConnectError("the credentials callable failed") from error
        known, parsed = self._latest
        # While the answer stays the same so does this object, in which PyMongo keeps its derived keys.
        if known != tuple(answer):
            parsed = _parse_credentials(*answer, self._database, self._options)
            self._latest = ((answer[0], answer[1]), parsed)
        return parsed

    def connect(self, connect: Callable[[], T]) -> tuple[T, object]:
        """A new connection, and a token that is the same for connections with the same credentials."""
        credentials = self._fetch()
        try:
            return _connect_as(credentials, connect), credentials
        except OperationFailure as error:
            if error.code != AUTHENTICATION_FAILED or (newer := self._fetch()) is credentials:
                raise
        return _connect_as(newer, connect), newer


def _connect_as(credentials: Any, connect: Callable[[], T]) -> T:
    token = _in_handshake.set(credentials)
    try:
        return connect()
    finally:
        _in_handshake.reset(token)
