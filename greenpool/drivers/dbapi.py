"""The driver for any DB-API 2 `connect` callable."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from zope.interface import implementer

from greenpool.errors import PoolError
from greenpool.interfaces import ITransactional
from greenpool.runtime import current_hub, label_of, log

_reported: set[tuple[str, str]] = set()


@implementer(ITransactional)
@dataclasses.dataclass(frozen=True, repr=False)
class DBAPI:
    """Names `function` as a DB-API `connect`, so that each `with pool.lease()` block is a transaction.

    Use it as `Pool(DBAPI(function))` or `get_pool(DBAPI(function), **arguments)`. `ping` is a query that returns
    one row. `blocking=True` accepts, without a warning, a module that blocks the hub while it waits.
    """

    function: Callable[..., Any]
    ping: str = dataclasses.field(default="SELECT 1", kw_only=True)
    blocking: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"DBAPI needs a connect function, not {type(self.function).__name__}")
        if not isinstance(self.ping, str):
            raise TypeError(f"ping must be a query, not {type(self.ping).__name__}")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The pool takes its name, and the arguments that `get_pool` accepts, from this."""
        return self.function

    def __call__(self, **arguments: Any) -> DBAPI:
        return dataclasses.replace(self, function=partial(self.function, **arguments))

    def __repr__(self) -> str:
        return f"DBAPI({label_of(self.function)})"

    def connect(self) -> Any:
        client = self.function()
        try:
            hub, turns = current_hub(), []
            if hub.runtime.cooperative:
                hub.spawn(lambda: turns.append(True))
            self.check(client)
            # A green socket does not yield when the reply is there already.
            if hub.runtime.cooperative and not (self.blocking or turns or _has_green_socket(client, 3)):
                _report_blocking(label_of(self.function), type(client).__module__, hub.runtime_name)
        except BaseException:
            with contextlib.suppress(Exception):
                client.close()
            raise
        return client

    def _ping(self, client: Any) -> None:
        with contextlib.closing(client.cursor()) as cursor:
            cursor.execute(self.ping)
            if not cursor.fetchall():
                raise PoolError(f"{label_of(self.function)}: the ping query returned no row")

    def check(self, client: Any) -> bool:
        self._ping(client)
        client.rollback()
        return True

    def _refuse_interrupted(self, interrupted: bool, what: str) -> None:
        if interrupted:
            raise PoolError(
                f"{label_of(self.function)}: {what}, because a timeout or kill was caught while the connection "
                "was held, and a DB-API connection cannot tell whether it cut a reply short"
            )

    def begin(self, client: Any, interrupted: bool) -> bool:
        self._refuse_interrupted(interrupted, "the block cannot begin, and pending work is rolled back")
        return True

    def commit(self, client: Any, interrupted: bool) -> None:
        self._refuse_interrupted(interrupted, "nothing was committed")
        # After a failed statement some servers answer a COMMIT by rolling back, with no error. They do refuse this.
        self._ping(client)
        client.commit()

    def rollback(self, client: Any, interrupted: bool) -> bool:
        # The module's own timeout can leave a reply unread too, and then the ping gets the wrong one.
        return self.reset(client, interrupted) and self.check(client)

    def reset(self, client: Any, interrupted: bool) -> bool:
        if interrupted:
            client.close()  # here and not in the background, so that the next holder meets none of its locks
        else:
            client.rollback()
        return not interrupted

    def close(self, client: Any) -> None:
        client.close()


def _has_green_socket(item: object, depth: int) -> bool:
    if isinstance(item, socket.socket) or type(item).__module__.startswith(("gevent.", "eventlet.")):
        return hasattr(item, "recv")
    parts = getattr(item, "__dict__", {}).values() if depth else ()
    return any(_has_green_socket(part, depth - 1) for part in list(parts))


def _report_blocking(label: str, module: str, runtime_name: str) -> None:
    if (label, module) not in _reported:
        _reported.add((label, module))
        log.warning(
            "%s: %s does not yield to %s, so each query blocks every greenlet and queries run one at a time. "
            "Use a module that is pure Python or cooperates, or accept this with DBAPI(..., blocking=True).",
            *(label, module, runtime_name),
        )
