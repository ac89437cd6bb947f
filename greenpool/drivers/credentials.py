"""The `credentials=` option: a callable that gives the user name and password for each new connection."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from greenpool.multiplex import DeferredConnectError

T = TypeVar("T")


class Login(NamedTuple):
    username: str
    password: str

    def __repr__(self) -> str:
        return "Login(...)"


class Credentials:
    """Wraps the user's callable. `ask`, not this object, belongs in a pool's key."""

    def __init__(self, ask: object) -> None:
        if not callable(ask):
            raise TypeError(f"credentials must be callable, not {type(ask).__name__}")
        self.ask = ask

    def fetch(self) -> Login:
        """If the callable fails, callers go on waiting for the connections that are open."""
        try:
            answer = self.ask()
            if not (isinstance(answer, tuple | list) and [type(part) for part in answer] == [str, str] and answer[0]):
                raise TypeError("the credentials callable must return (username, password), as two strings")
        except Exception as error:
            raise DeferredConnectError("the credentials callable failed") from error
        return Login(*answer)

    def connect(self, connect: Callable[[Login], T], is_refusal: Callable[[Exception], bool]) -> tuple[T, Login]:
        """A new connection and its login. A refused login may just have been replaced, so it asks once more."""
        login = self.fetch()
        try:
            return connect(login), login
        except Exception as error:
            if not is_refusal(error) or (newer := self.fetch()) == login:
                raise
        return connect(newer), newer
