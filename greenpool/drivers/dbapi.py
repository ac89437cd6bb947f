"""The driver for any DB-API 2 `connect` callable."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
import secrets
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from zope.interface import implementer

from greenpool.drivers.hanging_up import SOCKET_DEPTH, hanging_up_after, input_poller
from greenpool.errors import PoolError
from greenpool.interfaces import ITransactional
from greenpool.runtime import current_hub, current_state, find_sockets, label_of, log, records
from greenpool.settings import seconds

_SELECT_ONE = re.compile(r"(?<=^select )1(?=\s+from\b|\s+as\b|\s*;?\s*$)", re.IGNORECASE)


class _Reported(set[tuple[str, str]]):
    """The modules that block the hub, each with the pool that has said so."""


class _Cursor(Protocol):
    def execute(self, query: str, /) -> object: ...
    def fetchall(self) -> Sequence[object]: ...
    def close(self) -> object: ...


class _Connection(Protocol):
    def cursor(self) -> _Cursor: ...
    def commit(self) -> object: ...
    def rollback(self) -> object: ...
    def close(self) -> object: ...


@implementer(ITransactional)
@dataclasses.dataclass(frozen=True, repr=False)
class DBAPI:
    """Names `function` as a DB-API `connect`, so that each `with pool.lease()` block is a transaction.

    Use it as `Pool(DBAPI(function))` or `get_pool(DBAPI(function), **arguments)`. `ping` is a query that returns
    one row. After a timeout or kill was caught, a connection has `ping_timeout` seconds to show that it has no
    reply unread. `blocking=True` accepts, without a warning, a module that blocks the hub while it waits.
    """

    function: Callable[..., Any]
    ping: str = dataclasses.field(default="SELECT 1", kw_only=True)
    ping_timeout: float = dataclasses.field(default=5.0, kw_only=True)
    blocking: bool = dataclasses.field(default=False, kw_only=True)
    # What `rollback()` raises when there is no transaction. PEP 249 lets it raise, or be absent.
    _no_transaction: set[str] = dataclasses.field(default_factory=set, init=False, compare=False)
    _pollers: dict[int, Callable[[], object]] = dataclasses.field(default_factory=dict, init=False, compare=False)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"DBAPI needs a connect function, not {type(self.function).__name__}")
        if not isinstance(self.ping, str):
            raise TypeError(f"ping must be a query, not {type(self.ping).__name__}")
        object.__setattr__(self, "ping_timeout", seconds("ping_timeout", self.ping_timeout, zero=False))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The pool takes its name, and the arguments that `get_pool` accepts, from this."""
        return self.function

    def __call__(self, **arguments: object) -> DBAPI:
        return dataclasses.replace(self, function=partial(self.function, **arguments))

    def __repr__(self) -> str:
        return f"DBAPI({label_of(self.function)})"

    def connect(self) -> Any:
        client = self.function()
        try:
            hub, turns = current_hub(), []
            if hub.runtime.cooperative:
                hub.spawn(lambda: turns.append(True))
            self.commit(client, False)  # what `function` has set up, such as a search path
            # A green socket does not yield when the reply is there already.
            if hub.runtime.cooperative and not (self.blocking or turns or _has_socket(client)):
                _report_blocking(label_of(self.function), type(client).__module__, hub.runtime_name)
            self._learn_rollback(client)
            self._watch(client)
        except BaseException:
            with contextlib.suppress(Exception):
                client.close()
            raise
        return client

    def _learn_rollback(self, client: _Connection) -> None:
        try:
            client.rollback()
        except Exception as error:
            self.commit(client, False)  # the connection is alive, so that was not the cause
            self._no_transaction.add(repr(error))

    def _roll_back(self, client: _Connection) -> None:
        try:
            client.rollback()
        except Exception as error:
            if repr(error) not in self._no_transaction:
                raise

    def _ping(self, client: _Connection) -> None:
        if not _fetch(client, self.ping):
            raise PoolError(f"{label_of(self.function)}: the ping query returned no row")

    def _prove_in_step(self, client: _Connection, what: str) -> None:
        """Only the reply to this very query can hold a new token, so no earlier reply is unread."""
        token = str(10**8 + secrets.randbelow(10**9))
        query, replaced = _SELECT_ONE.subn(token, self.ping.strip())
        complaint = (
            f"{label_of(self.function)}: {what}, because a timeout or kill was caught while the connection "
            "was held, and the connection then failed to answer a test query"
        )
        state = current_state()
        throws = state.throws
        try:
            with hanging_up_after(self.ping_timeout, client):
                rows = _fetch(client, query if replaced else f"SELECT {token} FROM ({query.rstrip(';')}) ping")
        except Exception as error:
            if state.was_interrupted_by(error, throws):
                raise
            raise PoolError(complaint) from error
        if len(rows) != 1 or token not in _text_of(rows[0]):
            raise PoolError(complaint)

    def _is_in_step(self, client: _Connection) -> bool:
        try:
            self._prove_in_step(client, "the connection is closed")
        except PoolError:
            return False
        return True

    def _watch(self, client: _Connection) -> None:
        self._pollers[id(client)] = input_poller(find_sockets(client, SOCKET_DEPTH))

    def probe(self, client: _Connection) -> bool:
        """A server that has ended the session has left the socket readable."""
        return not self._pollers[id(client)]()

    def check(self, client: _Connection) -> bool:
        self._ping(client)
        self._roll_back(client)
        if not self.probe(client):
            self._watch(client)  # the module has reconnected by itself, on another socket
        return True

    def begin(self, client: _Connection, interrupted: bool) -> bool:
        if interrupted:
            self._prove_in_step(client, "the block cannot begin, and pending work is rolled back")
        return True

    def commit(self, client: _Connection, interrupted: bool) -> bool:
        # After a failed statement some servers answer a COMMIT by rolling back, with no error. They do refuse these.
        if interrupted:
            self._prove_in_step(client, "nothing was committed")
        else:
            self._ping(client)
        client.commit()
        return True

    def rollback(self, client: _Connection, interrupted: bool) -> bool:
        # The module's own timeout can leave a reply unread too, and then the ping gets the wrong one.
        return self.reset(client, interrupted) and self.check(client)

    def reset(self, client: _Connection, interrupted: bool) -> bool:
        # With other modules, a test query could keep a holder that was killed waiting behind its statement.
        if interrupted and not (_is_native(client) and self._is_in_step(client)):
            client.close()  # here and not in the background, so that the next holder meets none of its locks
            return False
        self._roll_back(client)
        return True

    def close(self, client: _Connection) -> None:
        self._pollers.pop(id(client), None)
        client.close()


def _fetch(client: _Connection, query: str) -> Sequence[object]:
    with contextlib.closing(client.cursor()) as cursor:
        cursor.execute(query)
        return cursor.fetchall()


def _text_of(row: object) -> str:
    """A row is whatever the module's row factory makes."""
    if isinstance(row, Mapping):
        row = row.values()
    return repr(list(row) if isinstance(row, Iterable) and not isinstance(row, str | bytes) else row)


def _is_native(client: _Connection) -> bool:
    """Whether it is compiled and has no socket to wait on in Python, like SQLite, whose data may be in memory."""
    return not (hasattr(client, "fileno") or inspect.isfunction(getattr(client.commit, "__func__", None)))


def _has_socket(item: object, depth: int = 3) -> bool:
    if isinstance(item, socket.socket) or type(item).__module__.startswith(("gevent.", "eventlet.")):
        return hasattr(item, "recv")
    parts = getattr(item, "__dict__", {}).values() if depth else ()
    return any(_has_socket(part, depth - 1) for part in list(parts))


def _report_blocking(label: str, module: str, runtime_name: str) -> None:
    if (label, module) not in (reported := records(_Reported)):
        reported.add((label, module))
        log.warning(
            "%s: %s does not yield to %s, so each query blocks every greenlet and queries run one at a time. "
            "Use a module that is pure Python or cooperates, or accept this with DBAPI(..., blocking=True).",
            *(label, module, runtime_name),
        )
