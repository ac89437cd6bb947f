"""A psycopg connection that knows it is pooled."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import psycopg
from psycopg.adapt import AdaptersMap

# A holder may change these for itself. The next one would lose its transactions to a stray `autocommit`.
_MODES = (
    *("autocommit", "isolation_level", "read_only", "deferrable"),
    *("row_factory", "cursor_factory", "server_cursor_factory", "prepare_threshold", "prepared_max"),
)
# The same values from behind their properties, which would cost a third of a lease, then the handlers,
# and the adapters' tables. Those are copied on write, so unchanged ones compare by identity.
_peek = attrgetter(
    *("_autocommit", "_isolation_level", "_read_only", "_deferrable"),
    *("row_factory", "cursor_factory", "server_cursor_factory", "_prepared.prepare_threshold"),
    *("_prepared.prepared_max", "_notice_handlers", "_notify_handlers"),
    *("_adapters._loaders", "_adapters._dumpers", "_adapters._dumpers_by_oid", "_adapters.types._registry"),
)


class PooledConnection(psycopg.Connection[Any]):
    in_block = False  # a `with pool.lease()` block is in charge of the transaction
    abandoned = False  # the transaction must be rolled back before anything else is sent
    _notifies_backlog: deque[psycopg.Notify] | None = None

    def remember(self) -> None:
        """Its present state is what each holder will start with."""
        self._usual_adapters = self.adapters
        self._usual = _peek(self)
        self._hand_out_copies()

    def restore(self) -> None:
        if self._notifies_backlog:
            self._notifies_backlog.clear()
        if _peek(self) != self._usual:
            self._hand_out_copies()
            for name, value in zip(_MODES, self._usual, strict=False):
                setattr(self, name, value)

    def _hand_out_copies(self) -> None:
        self._adapters = AdaptersMap(self._usual_adapters)
        self._notice_handlers, self._notify_handlers = map(list, self._usual[len(_MODES) :][:2])

    @contextlib.contextmanager
    def transaction(
        self, savepoint_name: str | None = None, force_rollback: bool = False
    ) -> Iterator[psycopg.Transaction]:
        if self.in_block:
            # With no transaction open, psycopg would begin one of its own, and commit it.
            with self.lock:
                self.wait(self._start_query())
        with super().transaction(savepoint_name, force_rollback) as transaction:
            yield transaction

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """As psycopg's, but the connection stays open. Inside a block, the transaction is left to that block."""
        if self.in_block or self._num_transactions or self.closed:
            return
        if kind is None:
            self.commit()
        else:
            self.abandoned = True
            if kind is not GeneratorExit:
                with contextlib.suppress(psycopg.Error):
                    self.rollback()

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        if self.abandoned:
            self._drive(self._rollback_gen())
            self.abandoned = False
        return self._drive(gen, *args, **kwargs)

    def _drive(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(gen, *args, **kwargs)
