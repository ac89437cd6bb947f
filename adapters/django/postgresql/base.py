"""Django's PostgreSQL backend, with its connections in a greenpool pool."""

from __future__ import annotations

import _thread
import weakref
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import django
import psycopg
from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper
from django.db.backends.postgresql import base, creation
from greenlet import getcurrent
from psycopg import IsolationLevel, sql

from greenpool import Pool, PoolClosed, PoolFull, PoolTimeout, get_pool
from greenpool.adapters.django.postgresql.options import read_pool_options
from greenpool.drivers import seams
from greenpool.drivers.postgresql.connection import PooledConnection as Connection
from greenpool.frameworks import Loan
from greenpool.runtime import check_fork, process_id, records

_USES = {
    "django.db.backends.postgresql.base": """
        DatabaseWrapper.pool DatabaseWrapper.close_pool() DatabaseWrapper.get_new_connection(conn_params)
        DatabaseWrapper._configure_connection(connection) DatabaseWrapper._configure_role(connection)
        DatabaseWrapper.run_commit_hooks_on_set_autocommit_on DatabaseWrapper._commit() DatabaseWrapper._rollback()
        DatabaseWrapper._close() DatabaseWrapper.closed_in_transaction DatabaseWrapper._thread_ident
    """,
    "django.db.backends.postgresql.creation": "DatabaseCreation._destroy_test_db(test_database_name, verbosity)",
}
try:
    seams.require("Django", django.__version__, "5.2", "6", _USES)
except ImportError as error:
    raise ImproperlyConfigured(str(error)) from None  # Django would report it as a misspelt ENGINE


@dataclass(frozen=True, slots=True, repr=False)
class _Entry:
    """A pool, and the settings that it was made from."""

    pool: Pool[Connection]
    params: dict[str, Any]
    options: dict[str, Any]
    timezone_name: str
    isolation_level: IsolationLevel

    def adopts(self, params: Mapping[str, Any]) -> bool:
        """Whether only the password is new, as when a subclass fetches tokens. The next connect uses it."""
        if "password" not in self.params or {**self.params, "password": params.get("password")} != params:
            return False
        self.params.update(params)
        return True


class _Entries(defaultdict[str, dict[object, _Entry]]):
    """By alias, and then by database: the test runner, and applications with tenants, change an alias's settings."""

    def __init__(self) -> None:
        super().__init__(dict)


def _close_pools(*aliases: str) -> None:
    for alias in aliases:
        for entry in list(records(_Entries).pop(alias, {}).values()):
            entry.pool.retire()


class DatabaseCreation(creation.DatabaseCreation):  # type: ignore[misc]
    """Django closes only its own alias's pool before it drops a test database, but a mirror's has it open too."""

    def _destroy_test_db(self, test_database_name: str, verbosity: int) -> None:
        _close_pools(*records(_Entries))
        super()._destroy_test_db(test_database_name, verbosity)


class DatabaseWrapper(base.DatabaseWrapper):  # type: ignore[misc]
    """Django makes one for each alias in each greenlet. Where it would connect, this one checks out."""

    creation_class = DatabaseCreation
    connection: Connection | None
    run_on_commit: list[object]

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._loan: Loan[Connection] | None = None
        self._pid = 0  # of the process that checked out
        self._server_cursors: tuple[psycopg.ServerCursor[Any], ...] = ()
        # A wrapper that is dropped gives its connection back, so the pool must not keep it alive.
        self._on_abandon = partial(_abandon, weakref.ref(self))

    @property
    def pool(self) -> Pool[Connection] | None:
        """The alias's pool, or None with `"pool": False`."""
        return self._entry(self.get_connection_params()).pool if self._is_pooled() else None

    def _is_pooled(self) -> bool:
        return self.alias != NO_DB_ALIAS and self.settings_dict["OPTIONS"].get("pool") not in (False, "")

    def _entry(self, params: Mapping[str, Any]) -> _Entry:
        database = (params.get("dbname"), params.get("host"), params.get("port"), params.get("user"))
        known = records(_Entries)[self.alias]
        entry = known.get(database)
        if entry is not None:
            if (
                entry.options == self.settings_dict["OPTIONS"]
                and entry.timezone_name == self.timezone_name
                and (entry.params == params or entry.adopts(params))
                and not entry.pool.closed
            ):
                return entry
            known.pop(database, None)  # its connections close as they come free
        # Of two threads that make one at once, both use the first.
        return known.setdefault(database, self._make_entry(dict(params)))

    def _make_entry(self, params: dict[str, Any]) -> _Entry:
        options = _copy(self.settings_dict["OPTIONS"])
        # Connections are set up in the background, long after this wrapper may have gone or changed.
        model = type(self)({**self.settings_dict, "OPTIONS": options}, self.alias)
        model.timezone_name = self.timezone_name
        try:
            level = IsolationLevel(options["isolation_level"]) if "isolation_level" in options else None
        except ValueError:
            raise self._misconfigured("isolation_level must be one of psycopg.IsolationLevel") from None

        def configure(connection: Connection) -> None:
            model._configure_connection(connection)
            connection.isolation_level = level

        try:
            keywords = {**params, **read_pool_options(options.get("pool"), self.alias), "autocommit": True}
            if isinstance(params.get("password"), str):
                keywords["password"] = lambda: params["password"]
            pool = get_pool("postgresql://", persistent=False, configure=configure, **keywords)
        except (TypeError, ValueError) as error:
            raise self._misconfigured(error) from None
        return _Entry(pool, params, options, self.timezone_name, level or IsolationLevel.READ_COMMITTED)

    def _misconfigured(self, fault: object) -> Exception:
        return ImproperlyConfigured(f"DATABASES[{self.alias!r}]: {fault}")  # type: ignore[no-any-return]

    def _configure_role(self, connection: Connection) -> bool:
        """Django's own would check out a second connection, only to quote the name."""
        if role := self.settings_dict["OPTIONS"].get("assume_role"):
            connection.execute(sql.SQL("SET ROLE {}").format(role))
        return bool(role)

    def close_pool(self) -> None:
        """Close the alias's idle connections now, and the others as they come back. The next query makes a new pool."""
        _close_pools(self.alias)

    def get_new_connection(self, conn_params: Mapping[str, Any]) -> Any:
        if not self._is_pooled():
            return super().get_new_connection(conn_params)
        entry = self._entry(conn_params)
        self.isolation_level = entry.isolation_level
        self._pid = process_id()
        try:
            self._loan = loan = entry.pool.checkout(None, self._on_abandon if self._ends_with_caller() else None)
        except (PoolTimeout, PoolFull, PoolClosed) as error:
            raise psycopg.OperationalError(str(error)) from error
        return loan.client

    def _ends_with_caller(self) -> bool:
        """Not if it is borrowed from another thread, or if all the greenlets of an unpatched thread have it."""
        caller = getcurrent()
        return bool(self._thread_ident == (_thread.get_ident() if caller.parent is None else id(caller)))

    def init_connection_state(self) -> None:
        """A pooled connection was set up when it was opened."""
        if self._loan is None:
            super().init_connection_state()
        else:
            BaseDatabaseWrapper.init_connection_state(self)

    def set_autocommit(self, autocommit: bool, force_begin_transaction_with_broken_autocommit: bool = False) -> None:
        """Each checkout asks for it, and a pooled connection has it already."""
        has_it = self._loan is not None and self._loan.client.autocommit
        if autocommit and has_it and not (self.in_atomic_block or self.run_commit_hooks_on_set_autocommit_on):
            self.autocommit = True
        else:
            super().set_autocommit(autocommit, force_begin_transaction_with_broken_autocommit)

    def create_cursor(self, name: str | None = None) -> Any:
        cursor = super().create_cursor(name)
        if name:
            self._server_cursors = (*(each for each in self._server_cursors if not each.closed), cursor)
        return cursor

    def ensure_connection(self) -> None:
        if self._loan is not None and self._pid != process_id():
            self._disown()
        if self.closed_in_transaction:
            super().ensure_connection()  # it may refuse
        elif self.connection is None:
            with self.wrap_database_errors:
                self.connect()

    def validate_thread_sharing(self) -> None:
        """Django's own takes a lock even in the wrapper's own thread, at each query and each close."""
        if self._thread_ident != _thread.get_ident():
            super().validate_thread_sharing()

    def _disown(self) -> None:
        """In a forked child, or once its greenlet has ended. What is left of an open `atomic` block fails."""
        in_transaction = self.in_atomic_block
        self._close()
        self.run_on_commit = []
        if in_transaction:
            self.closed_in_transaction = self.needs_rollback = True

    def _commit(self) -> None:
        check_fork()
        super()._commit()

    def _rollback(self) -> None:
        check_fork()
        super()._rollback()

    def close_if_health_check_failed(self) -> None:
        """The pool checks what it lends."""
        if not self._is_pooled():
            super().close_if_health_check_failed()

    def close_if_unusable_or_obsolete(self) -> None:
        """Django calls it before and after each request. `CONN_MAX_AGE` only spares what cannot be passed on."""
        loan = self._loan
        if loan is not None and not (self._is_private(loan.client) or (loan.client.has_work and self._has_no_pool())):
            self.close()
        elif self.connection is not None:
            super().close_if_unusable_or_obsolete()

    def close(self) -> None:
        if self._loan is None or self.in_atomic_block:
            super().close()
        else:
            self.validate_thread_sharing()
            self.run_on_commit = []
            self._close()

    def _close(self) -> None:
        loan = self._loan
        if loan is None:
            super()._close()
            return
        self.connection = self._loan = None
        stale, self._server_cursors = self._is_private(loan.client), ()
        loan.release(False, stale)

    def _has_no_pool(self) -> bool:
        """Whether Django's own backend would never give a connection to anybody else."""
        return not self.settings_dict["OPTIONS"].get("pool")

    def _is_private(self, connection: Connection) -> bool:
        if connection.has_own_session() and self._has_no_pool():
            return True
        # An iterator that is left half-way would go on to fetch, or close its cursor, under the next holder.
        return bool(self._server_cursors) and not all(cursor.closed for cursor in self._server_cursors)


def _abandon(reference: weakref.ref[DatabaseWrapper]) -> None:
    """Django lets no other greenlet use the wrapper, unless it was told to."""
    wrapper = reference()
    if wrapper is not None and wrapper._loan is not None and not wrapper.allow_thread_sharing:
        wrapper._disown()


def _copy(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _copy(value) if isinstance(value, Mapping) else value for name, value in options.items()}
