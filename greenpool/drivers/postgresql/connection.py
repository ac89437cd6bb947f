"""A psycopg connection that knows it is pooled. Every use of psycopg's private attributes is in this file."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from types import MethodType
from typing import Any, NamedTuple, Self, TypeVar

import psycopg
from psycopg import errors, pq
from psycopg._preparing import PrepareManager
from psycopg.abc import PQGen, PQGenConn
from psycopg.adapt import AdaptersMap

from greenpool.drivers.credentials import Login
from greenpool.drivers.hanging_up import input_poller, wake_reader
from greenpool.drivers.postgresql import waiting
from greenpool.drivers.postgresql.session import changes_session
from greenpool.runtime import monotonic
from greenpool.settings import UNLIMITED

T = TypeVar("T")

IDLE, ACTIVE, INTRANS, INERROR = (int(pq.TransactionStatus[name]) for name in ("IDLE", "ACTIVE", "INTRANS", "INERROR"))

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
_attempt_timeout: ContextVar[float] = ContextVar("greenpool connect_timeout", default=UNLIMITED)


@dataclass(slots=True)
class Generation:
    """The connections that were opened with one login."""

    login: Login | None
    superseded_at: float = UNLIMITED


class Origin(NamedTuple):
    connect: object  # psycopg's function, or a tracer's wrapper of it
    generation: Generation
    grace: float  # how long it serves once its generation is superseded


class _Statements(PrepareManager):
    """psycopg shows it each statement that is executed, whatever the cursor's class."""

    changed_session = False

    def maybe_add_to_cache(self, query: Any, prep: Any, name: bytes) -> Any:
        self.changed_session = self.changed_session or changes_session(query.query)
        return super().maybe_add_to_cache(query, prep, name)


class PooledConnection(psycopg.Connection[Any]):
    _prepared: _Statements
    in_block = False  # a `with pool.lease()` block is in charge of the transaction
    abandoned = False  # the transaction must be rolled back before anything else is sent
    has_work = False  # a statement has succeeded in a transaction whose end the holder has not seen
    # The driver's records.
    origin: Origin
    on_read_only: Callable[[], None] | None = None
    role_query = b""
    role: bytes | None = None  # the answer that it had at first
    doubts = 0  # the driver's count when it last gave that answer

    @classmethod
    def open(cls, timeout: float, arguments: dict[str, Any]) -> Self:
        """Connect through psycopg's `connect`, which tracers wrap. Each address gets `timeout`."""
        # A tracer that was removed leaves `connect` bound to psycopg's own class, and the next one wraps that.
        connect = partial(cls.connect.__func__, cls) if type(cls.connect) is MethodType else cls.connect
        token = _attempt_timeout.set(timeout)  # psycopg's own is in whole seconds
        try:
            client = connect(**arguments)
        finally:
            _attempt_timeout.reset(token)
        client.__class__ = cls
        client._set_up()
        return client

    def _set_up(self) -> None:
        self._prepared.__class__ = _Statements
        self._poll = input_poller([self.pgconn.socket])

    @classmethod
    def _connect_attempt(cls, conninfo: str, *, timeout: float) -> Self:
        return cls(waiting.connect(conninfo, _attempt_timeout.get()))

    @classmethod
    def _connect_gen(cls, conninfo: str = "", *, timeout: float = 0.0) -> PQGenConn[Self]:
        """What older releases of psycopg call in the place of `_connect_attempt`."""
        yield from ()
        return cls._connect_attempt(conninfo, timeout=timeout)

    def remember(self) -> None:
        """Its present state is what each holder will start with."""
        self._usual_adapters = self.adapters
        self._usual = _peek(self)
        self._hand_out_copies()
        self.change_holder()

    def change_holder(self) -> None:
        self._prepared.changed_session = False

    def has_own_session(self) -> bool:
        """Whether its holder has left something on the server, such as a setting or a lock."""
        return self._prepared.changed_session

    def is_replaceable(self) -> bool:
        """Whether a new connection would serve its holder as well."""
        in_use = self.has_work or self._num_transactions or self.is_occupied()
        return not (in_use or self.has_own_session()) and _peek(self) == self._usual

    def restore(self) -> None:
        if _peek(self) != self._usual:
            self._hand_out_copies()
            # OpenTelemetry's `instrument_connection` sets a cursor factory once, and never again.
            traced = getattr(self, "_is_instrumented_by_opentelemetry", False)
            for name, value in zip(_MODES, self._usual, strict=False):
                if not (traced and name == "cursor_factory"):
                    setattr(self, name, value)

    def _hand_out_copies(self) -> None:
        self._adapters = AdaptersMap(self._usual_adapters)
        self._notice_handlers, self._notify_handlers = map(list, self._usual[len(_MODES) :][:2])

    def has_input(self) -> bool:
        return self.closed or bool(self._poll())

    def in_own_transaction(self) -> bool:
        """Whether the holder is inside `transaction()`."""
        return bool(self._num_transactions)

    def is_occupied(self) -> bool:
        """Whether a pipeline, a two-phase transaction or a suspended generator such as `notifies()` has it."""
        return bool(self.pgconn.pipeline_status or self._tpc or self.lock.locked())

    @contextlib.contextmanager
    def transaction(
        self, savepoint_name: str | None = None, force_rollback: bool = False
    ) -> Iterator[psycopg.Transaction]:
        before = self._num_transactions, self.has_work
        try:
            if self.in_block:
                # With no transaction open, psycopg would begin one of its own, and commit it.
                with self.lock:
                    self.wait(self._start_query())
            with super().transaction(savepoint_name, force_rollback) as transaction:
                yield transaction
        except BaseException:
            if self.closed:  # the exception tells the holder that this transaction is lost
                self._num_transactions, self.has_work = before
            raise

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """As psycopg's, but the connection stays open. Inside a block, the transaction is left to that block."""
        if self.in_block or self._num_transactions:
            return
        if self.closed:
            self.has_work = self.has_work and kind is None
        elif kind is None:
            self.commit()
        else:
            self.abandoned = True
            if kind is not GeneratorExit:
                with contextlib.suppress(psycopg.Error):
                    self.rollback()

    def commit(self) -> None:
        self._end_transaction(super().commit)

    def rollback(self) -> None:
        self._end_transaction(super().rollback)

    def _end_transaction(self, end: Callable[[], None]) -> None:
        try:
            end()
        except psycopg.OperationalError:
            self.has_work = self.has_work and not self.closed  # this error tells the holder that it is lost
            raise

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        try:
            if self.abandoned:
                self._drive(self._rollback_gen())
                self.abandoned = self.has_work = False
            return self._drive(gen, *args, **kwargs)
        except errors.ReadOnlySqlTransaction:
            if self.on_read_only is not None:
                self.on_read_only()
            raise
        finally:
            status = self.pgconn.transaction_status
            if status in (IDLE, INTRANS):
                self.has_work = status == INTRANS

    def _drive(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(gen, *args, **kwargs)


class GreenConnection(PooledConnection):
    """A connection that yields to the hub whenever it waits."""

    _parked = False

    def _set_up(self) -> None:
        super()._set_up()
        self.lock = threading.Lock()  # psycopg may have taken the class before the patching

    def _drive(self, gen: PQGen[T], interval: float | None = None, timeout: float | None = None) -> T:
        deadline = None if timeout is None else monotonic() + timeout
        descriptor = self.pgconn.socket
        try:
            events = next(gen)
            while True:
                self._parked = True
                pause = interval if deadline is None else max(deadline - monotonic(), 0)
                events = gen.send(waiting.wait(descriptor, events, pause))
                if deadline is not None and monotonic() >= deadline:
                    raise errors._WaitTimeout("wait timeout expired")
        except StopIteration as finished:
            result: T = finished.value
            return result
        finally:
            self._parked = False

    def cancel_safe(self, *, timeout: float = 30.0) -> None:
        if not psycopg.capabilities.has_cancel_safe():
            super().cancel_safe(timeout=timeout)
        elif self._should_cancel():
            waiting.canceller(self.pgconn, timeout or UNLIMITED)()

    def close(self) -> None:
        if self._parked and not self.closed:
            wake_reader(self.fileno())
        super().close()
