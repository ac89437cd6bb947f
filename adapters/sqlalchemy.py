"""`create_engine(url, poolclass=FairPool)`: SQLAlchemy's pool, with greenpool's queue, cap and metrics."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from logging import DEBUG
from types import SimpleNamespace
from typing import Any, cast
from weakref import ref

import sqlalchemy
from greenlet import getcurrent, greenlet
from sqlalchemy import event, exc
from sqlalchemy.engine import Dialect, ExceptionContext
from sqlalchemy.engine.interfaces import DBAPIConnection
from sqlalchemy.pool import ConnectionPoolEntry, PoolProxiedConnection
from sqlalchemy.pool.base import _ConnectionFairy, _ConnectionRecord, reset_commit, reset_rollback

from greenpool import Pool, PoolClosed, PoolFull, PoolTimeout, get_pool
from greenpool.adapters.collecting import collect_unless, drop_locals
from greenpool.drivers import seams
from greenpool.frameworks import Loan
from greenpool.runtime import check_fork, current_hub, current_state, find_sockets, monotonic, poll, process_id
from greenpool.settings import UNLIMITED, Settings, count, seconds

_USES = {
    "sqlalchemy.pool.base": """
        Pool._creator Pool._dialect Pool._pre_ping Pool._reset_on_return Pool._do_return_conn(record)
        _ConnectionRecord.__init__(pool, connect) _ConnectionRecord.get_connection() _ConnectionRecord.fairy_ref
        _ConnectionRecord._checkin_failed(err, _fairy_was_created)
        _ConnectionFairy.__init__(pool, dbapi_connection, connection_record, echo)
        _ConnectionFairy._checkout(pool, threadconns, fairy) _ConnectionFairy._checkin(transaction_was_reset)
        _ConnectionFairy._pool _ConnectionFairy._counter _ConnectionFairy._echo _ConnectionFairy._connection_record
    """
}
seams.require("SQLAlchemy", sqlalchemy.__version__, "2.0", "2.1", _USES)

Number = float | str | timedelta | None

_TIME_TO_OPEN = 1.0  # QueuePool's timeout bounds only a wait for a full pool, so a place that is free gets this long
# How long a connection may outlive its greenlet before it is looked for. Each search that finds nothing doubles it.
_SHORTEST_GRACE, _LONGEST_GRACE = 0.05, 10.0
_STARVED = 0.2  # how long callers wait before a dead greenlet's traceback must give way to them


class FairPoolTimeout(exc.TimeoutError, PoolTimeout):
    """No connection came free within `pool_timeout`."""


class FairPoolFull(exc.TimeoutError, PoolFull):
    """`max_waiting` callers wait already."""


class FairPool(sqlalchemy.Pool):
    """Takes `QueuePool`'s arguments, with its defaults, and greenpool's settings and `suffix`.

    `max_size` replaces `pool_size` and `max_overflow`, and `acquire_timeout` replaces `pool_timeout`.
    """

    _is_asyncio = False

    # `create_engine` passes on only those keywords that it finds here by name, and before any `*`.
    def __init__(
        self,
        creator: Any,
        pool_size: int | str = 5,
        max_overflow: int | str = 10,
        timeout: Number = 30.0,
        use_lifo: bool = True,
        suffix: str | float | Mapping[str, object] | None = None,
        max_size: Number = None,
        min_size: Number = None,
        acquire_timeout: Number = None,
        max_waiting: Number = None,
        max_connecting: Number = None,
        connect_timeout: Number = None,
        max_idle: Number = None,
        max_lifetime: Number = None,
        max_uses: Number = None,
        check_after: Number = 10.0,
        leak_after: Number = None,
        **kw: Any,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "kw", "__class__")}
        super().__init__(creator, **kw)
        self._arguments = {**arguments, **kw}
        self._suffix = kw.get("logging_name") if suffix is None else suffix
        given = {name: value for name, value in arguments.items() if name in Settings.__dataclass_fields__}
        try:
            self._size = count("pool_size", pool_size, zero=True) or UNLIMITED
            extra = UNLIMITED if str(max_overflow) == "-1" else count("max_overflow", max_overflow, zero=True)
            if max_size is None:
                given["max_size"] = self._size + extra
            if acquire_timeout is None:
                given["acquire_timeout"] = seconds("pool_timeout", timeout)
            self._settings = Settings().updated(given)
            self._size = max(self._size, self._settings.min_size) if max_size is None else self._settings.max_size
            self._opens_in_background = bool(self._settings.min_size or max_connecting or connect_timeout)
            self._is_impatient = self._settings.acquire_timeout < _TIME_TO_OPEN
            self._start()
        except (TypeError, ValueError) as error:
            raise exc.ArgumentError(f"FairPool: {error}") from None

    @property
    def greenpool(self) -> Pool[_Record]:
        """The pool behind this one, for `stats()`, `wait_ready()` and `clear()`."""
        pool, driver = self._current
        return self._start()[0] if pool.closed or driver.pid != process_id() else pool

    def _start(self) -> tuple[Pool[_Record], _Driver]:
        driver = _Driver(self)

        def connect() -> _Record:
            return driver.connect()

        connect.__module__, connect.__qualname__ = "sqlalchemy", getattr(self._dialect, "name", "dbapi")  # its name
        options = {"check": driver.check, "close": driver.close, **asdict(self._settings)}
        # One attribute, for threads that start at once must each see a pool with its own driver.
        self._current = current = get_pool(connect, suffix=self._suffix, persistent=False, **options), driver
        return current

    def connect(self) -> PoolProxiedConnection:
        pool, driver = self._current
        if driver.pid != process_id():
            pool, driver = self._start()
        taker = ref(getcurrent())
        timeout = _TIME_TO_OPEN if self._is_impatient and driver.callers < self._settings.max_size else None
        driver.callers += 1
        if driver.outliving and driver.is_short():
            current_hub().spawn(driver.relieve)
        try:
            loan = pool.checkout(timeout, partial(driver.recover, taker))
        except BaseException as error:
            driver.callers -= 1
            if isinstance(error, PoolClosed) and pool.closed and self.greenpool is not pool:
                return self.connect()  # after `dispose()` or `close_all()`
            if isinstance(error, PoolTimeout | PoolFull):
                kind = FairPoolTimeout if isinstance(error, PoolTimeout) else FairPoolFull
                raise kind(str(error), code="3o7r") from error.__cause__
            raise
        record = loan.client
        try:
            record.loan, record.taker = loan, taker
            connection = _Connection(self, record.get_connection(), record, self.logger.isEnabledFor(DEBUG))
        except BaseException as error:
            record._checkin_failed(error, _fairy_was_created=False)
            raise
        if self._pre_ping or self.dispatch.checkout:
            connection._counter = 0
            return _ConnectionFairy._checkout(self, fairy=connection)
        return connection

    def _do_return_conn(self, record: ConnectionPoolEntry) -> None:
        cast(_Record, record).give_back(record.dbapi_connection is None)

    def dispose(self) -> None:
        """Close the idle connections now, and the others as they come back. The pool stays usable."""
        self._current[0].retire()
        self.logger.info("Pool disposed")

    def recreate(self) -> FairPool:
        self.logger.info("Pool recreating")
        now = {"creator": self._creator, "echo": self.echo, "dialect": self._dialect, "_dispatch": self.dispatch}
        return type(self)(**{**self._arguments, **now, "events": None})

    def size(self) -> int:
        return 0 if self._size == UNLIMITED else int(self._size)

    def timeout(self) -> float:
        return self._settings.acquire_timeout

    def checkedin(self) -> int:
        return self.greenpool.stats().idle

    def checkedout(self) -> int:
        return self.greenpool.stats().in_use

    def overflow(self) -> int:
        return self.size() and self.checkedin() + self.checkedout() - self.size()

    def status(self) -> str:
        return f"FairPool of size {self.size()}: {self.checkedin()} idle, {self.checkedout()} checked out"


class _Driver:
    """Gives greenpool SQLAlchemy's records to pool. A record connects in its caller, as `QueuePool`'s do.

    So `connect` listeners see the caller's context, and SQLite sees the caller's thread.
    """

    def __init__(self, owner: FairPool) -> None:
        # Weak, so that an engine which is dropped closes its connections.
        self._owner = ref(owner)
        self._spare: list[_Record] = []  # `record_info` outlives a connection
        self.pid, self.size = process_id(), owner._size
        self.records: set[_Record] = set()
        self.callers = 0  # those who hold a record or wait for one
        self.outliving: list[ref[greenlet]] = []  # ended greenlets whose connections something still refers to
        self._grace = _SHORTEST_GRACE
        self.in_process = self.is_psycopg = False

    def connect(self) -> _Record:
        owner = self._owner()
        if owner is None:
            raise PoolClosed("the engine has been dropped")
        dialect = owner._dialect
        # SQLite has no socket to go stale or to cut short, and closing it can lose a database in memory.
        self.in_process = getattr(dialect, "name", None) == "sqlite"
        self.is_psycopg = getattr(dialect, "driver", None) == "psycopg"
        if isinstance(dialect, Dialect) and not self.in_process:
            _watch_errors(dialect)
        try:
            record = self._spare.pop()
        except IndexError:
            record = _Record(owner, self)
        if owner._opens_in_background:
            record.get_connection()
        self.records.add(record)
        return record

    def check(self, client: _Record) -> bool:
        owner, connection = self._owner(), cast(Any, client.dbapi_connection)
        if self.in_process or connection is None or owner is None or not isinstance(owner._dialect, Dialect):
            return True
        alive = owner._dialect.do_ping(connection)
        owner._dialect.do_rollback(connection)
        return alive

    def close(self, client: _Record) -> None:
        self.records.discard(client)
        owner, connection = self._owner(), client.dbapi_connection
        client.dbapi_connection = None
        client.finalize_callback.clear()
        if connection is not None:
            try:
                if owner is not None:
                    owner.dispatch.close(connection, client)
            finally:
                # SQLite may refuse this thread. It closes all the same, when the last reference goes.
                connection.close() if owner is None else owner._dialect.do_close(connection)
        self._spare.append(client)

    def recover(self, taker: ref[greenlet]) -> None:
        """It may have handed its connection on, so only the collector can tell whether that is lost."""
        is_back = partial(self._is_back, taker)
        if poll(current_hub(), is_back, monotonic() + self._grace):
            return
        collect_unless(is_back)
        if not is_back():
            self._grace = min(self._grace * 2, _LONGEST_GRACE)
            self.outliving = [each for each in (*self.outliving, taker) if not self._is_back(each)]
            self.relieve()

    def relieve(self) -> None:
        """The last resort, for error trackers and debuggers read the variables in a traceback."""
        if poll(current_hub(), lambda: not (self.outliving and self.is_short()), monotonic() + _STARVED):
            return
        outliving, self.outliving = self.outliving, []
        cleared = [each for each in outliving if not self._is_back(each) and drop_locals(each())]
        collect_unless(lambda: all(map(self._is_back, cleared)))
        if any(map(self._is_back, cleared)):
            self._grace = _SHORTEST_GRACE

    def is_short(self) -> bool:
        return self.callers > len(self.records)

    def _is_back(self, taker: ref[greenlet]) -> bool:
        return not any(record.taker is taker for record in list(self.records))


class _Record(_ConnectionRecord):
    __slots__ = ("driver", "loan", "taker")

    def __init__(self, owner: FairPool, driver: _Driver) -> None:
        super().__init__(weakref.proxy(owner), connect=False)
        self.driver = driver
        self.loan: Loan[_Record] | None = None
        self.taker: ref[greenlet] | None = None

    def give_back(self, broken: bool) -> None:
        loan, driver = self.loan, self.driver
        self.loan = self.taker = self.fairy_ref = None
        if loan is not None:
            is_overflow = len(driver.records) - driver.callers >= driver.size
            driver.callers -= 1
            if broken or is_overflow:
                driver.records.discard(self)
            elif driver.in_process or (loan.interrupted and self._has_no_reply_unread()):
                loan.vouch()
            loan.release(broken, is_overflow)

    def _has_no_reply_unread(self) -> bool:
        # A pool that was made by hand has no dialect to say that it is SQLite's.
        return self.is_idle() or type(self.dbapi_connection).__module__ == "sqlite3"

    def is_idle(self) -> bool:
        """Whether psycopg knows that there is nothing to roll back."""
        connection: Any = self.dbapi_connection
        return self.driver.is_psycopg and connection.pgconn.transaction_status == 0

    def fileno(self) -> int:
        """How a forked child finds the socket that it must let go of."""
        return next(find_sockets(self.dbapi_connection, 2))


class _Connection(_ConnectionFairy):
    """What `connect()` returns. Unlike SQLAlchemy's own, it needs no `weakref.finalize`, and it knows of forks."""

    __slots__ = ("_loan", "_record", "_throws")

    _finalizer = SimpleNamespace(detach=lambda: None)  # type: ignore[assignment]

    def __init__(self, pool: FairPool, dbapi_connection: DBAPIConnection, record: _Record, echo: bool) -> None:
        self._connection_record = self._record = record
        self._loan = record.loan
        self._pool, self._counter, self._echo, self._throws = pool, 1, echo, 0
        self.dbapi_connection = dbapi_connection
        record.fairy_ref = ref(self)
        if echo:
            pool.logger.debug("Connection %r checked out from pool", dbapi_connection)

    def _own(self) -> DBAPIConnection:
        if self._record.driver.pid != process_id():
            raise exc.InvalidRequestError("this connection was checked out before a fork, and belongs to the parent")
        self._throws = current_state().throws  # so that only an interruption from now on counts against this call
        return self.dbapi_connection

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        return self._own().cursor(*args, **kwargs)

    def commit(self, *args: Any, **kwargs: Any) -> None:
        self._own().commit(*args, **kwargs)

    def rollback(self, *args: Any, **kwargs: Any) -> None:
        if self._record.driver.pid == process_id():
            self._own().rollback(*args, **kwargs)

    def invalidate(self, e: BaseException | None = None, soft: bool = False) -> None:
        check_fork()  # closing says goodbye on the socket
        super().invalidate(e, soft)

    def _checkin(self, transaction_was_reset: bool = False) -> None:
        pool, record, loan, is_clean = self._pool, self._record, self._loan, False
        try:
            if (
                record.loan is not loan
                or record.dbapi_connection is None
                or record.finalize_callback
                or self._echo
                or pool._reset_on_return is reset_commit
                or pool.dispatch.reset
                or pool.dispatch.checkin
            ):
                check_fork()
                return super()._checkin(transaction_was_reset)
            # With nobody to tell, SQLAlchemy's checkin comes down to this.
            try:
                if not (transaction_was_reset or record.is_idle()) and pool._reset_on_return is reset_rollback:
                    pool._dialect.do_rollback(self)
                is_clean = True
            except BaseException as error:
                pool.logger.error("The rollback of a returned connection failed", exc_info=True)
                record.invalidate(error)
                if not isinstance(error, Exception):
                    raise
        finally:
            # Also when a kill, or a listener that raised, has cut SQLAlchemy's checkin short.
            if record.loan is loan:
                self._connection_record = self.dbapi_connection = None  # type: ignore[assignment]
                record.give_back(not is_clean)

    def __del__(self) -> None:
        if self._record.loan is self._loan and not sys.is_finalizing():
            current_hub().when_unlocked(self._checkin)


def _watch_errors(dialect: Dialect) -> None:
    if not event.contains(dialect, "handle_error", _drop_if_interrupted):
        event.listen(dialect, "handle_error", _drop_if_interrupted)


def _drop_if_interrupted(context: ExceptionContext) -> None:
    """SQLAlchemy takes only a `BaseException` for an interruption, but a timeout or signal can raise any class."""
    connection = context.connection
    if context.is_disconnect or context.sqlalchemy_exception or connection is None:
        return
    if context.statement is not None and context.execution_context is None:
        return  # it failed before it was sent
    lent = None if connection.invalidated or connection.closed else connection.connection
    error = cast(Exception, context.original_exception)
    if isinstance(lent, _Connection) and current_state().was_interrupted_by(error, lent._throws):
        context.is_disconnect, context.invalidate_pool_on_disconnect = True, False
