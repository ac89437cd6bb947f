"""Opens psycopg connections, and knows which ones were opened in a way that is out of date."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping

import psycopg

from greenpool.drivers.credentials import Credentials, Login
from greenpool.drivers.patching import require_patched
from greenpool.drivers.postgresql.connection import Generation, GreenConnection, Origin, PooledConnection
from greenpool.runtime import current_hub, monotonic

ROTATION = 10.0  # connections with superseded credentials retire over this long

Hook = Callable[[PooledConnection], object]

_psycopg = vars(psycopg.Connection)  # a live view: tracers replace `connect` in it


class Connector:
    def __init__(
        self,
        parameters: Mapping[str, str],
        timeout: float,
        configure: Hook | None = None,
        credentials: object = None,
        password: Callable[[], object] | None = None,
        **modes: object,
    ) -> None:
        self._arguments, self._timeout = {**parameters, **modes}, timeout
        self._credentials = None if credentials is None else Credentials(credentials)
        self._password = password
        self._generation = Generation(None)
        self.configure = configure

    def connect(self) -> PooledConnection:
        connect = _psycopg["connect"]
        if self._credentials is None:
            client, login = self._open(None), None
        else:
            client, login = self._credentials.connect(self._open, _is_refusal)
        if login != self._generation.login:
            self._generation.superseded_at = monotonic()
            self._generation = Generation(login)
        client.origin = Origin(connect, self._generation, random.uniform(0, ROTATION))
        return client

    def is_current(self, client: PooledConnection) -> bool:
        """False once its credentials have been replaced, or a tracer has come or gone since it was opened."""
        connect, generation, grace = client.origin
        return connect is _psycopg["connect"] and (
            generation is self._generation or monotonic() < generation.superseded_at + grace
        )

    def _open(self, login: Login | None) -> PooledConnection:
        hub = current_hub()
        require_patched(hub.runtime_name, "psycopg", selects=True)
        arguments = dict(self._arguments)
        if login is not None:
            arguments["user"], arguments["password"] = login
        elif self._password is not None:
            arguments["password"] = password = self._password()
            if not isinstance(password, str):
                raise TypeError(f"the password callable must return a string, not {type(password).__name__}")
        if "\0" in f"{arguments.get('user')}{arguments.get('password')}":
            raise ValueError("a user name or password cannot hold a NUL character")
        kind = GreenConnection if hub.runtime.cooperative else PooledConnection
        return kind.open(self._timeout, arguments)


def _is_refusal(error: Exception) -> bool:
    """libpq gives no code for a failed connect, and its text is in the server's language."""
    return isinstance(error, psycopg.OperationalError) and (error.pgconn is None or error.pgconn.used_password)
