"""`greenpool.MongoClient`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from os import getpid
from typing import Any, NoReturn, Self, TypeVar, cast

from bson.codec_options import TypeRegistry
from pymongo.client_session import ClientSession, SessionOptions  # type: ignore[attr-defined]
from pymongo.driver_info import DriverInfo
from pymongo.synchronous.database import Database
from pymongo.synchronous.encryption import _Encrypter
from pymongo.synchronous.mongo_client import MongoClient as PyMongoClient

from greenpool.drivers.mongo import seam
from greenpool.drivers.mongo.batch.client import BatchingClient
from greenpool.drivers.mongo.driver import MongoDriver
from greenpool.drivers.mongo.local import MongoLocalPool
from greenpool.drivers.mongo.scheme import recipe_for
from greenpool.drivers.mongo.sessions import Session
from greenpool.drivers.mongo.view import KeyTopology
from greenpool.errors import PoolClosed
from greenpool.multiplex import LOCK, SharedPool, find_pool
from greenpool.runtime import check_fork

Document = TypeVar("Document", bound=Mapping[str, Any])

_IMPLICIT = SessionOptions(causal_consistency=False)


def _find_pool(
    cls: type[PyMongoClient[Any]],
    host: Any = None,
    port: Any = None,
    document_class: Any = None,
    tz_aware: Any = None,
    connect: Any = None,
    type_registry: Any = None,
    *,
    suffix: Any = None,
    persistent: bool = True,
    **options: Any,
) -> Any:
    if document_class is not None:
        options["document_class"] = document_class
    if tz_aware is not None:
        options["tz_aware"] = tz_aware
    if type_registry is not None:
        options["type_registry"] = type_registry
    target = (cls.HOST if host is None else host, cls.PORT if port is None else port)
    return find_pool(recipe_for, target, suffix, persistent, options)


class MongoClient(BatchingClient[Document]):
    """A `pymongo.MongoClient` whose connections greenpool counts. Equal arguments give the same client.

    It takes PyMongo's arguments, the pool's settings, and:

    - `suffix`: a string, number or mapping that gives otherwise equal arguments connections of their own.
    - `persistent`: False gives a new client each time, which `close()` really closes.
    - `batch`: True merges concurrent greenlets' `find_one` and `insert_one` calls.
    - `credentials`: a callable that returns `(username, password)` for each new connection.

    It starts nothing until its first use, and works from any greenlet, thread or forked child.
    """

    _greenpool_pool: SharedPool[Any]
    _driver: MongoDriver

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if cls is MongoClient:
            return cast(Self, _find_pool(cls, *args, **kwargs).client)
        return object.__new__(cls)

    def __init__(
        self,
        host: str | Sequence[str] | None = None,
        port: int | str | None = None,
        document_class: type[Document] | None = None,
        tz_aware: bool | None = None,
        connect: bool | None = None,
        type_registry: TypeRegistry | None = None,
        **kwargs: Any,
    ) -> None:
        if type(self) is not MongoClient:
            self._bind(_find_pool(type(self), host, port, document_class, tz_aware, connect, type_registry, **kwargs))

    def _bind(self, pool: SharedPool[Any]) -> None:
        """Become a thin view: the template's parsed options, and nothing of its own that runs or locks."""
        driver = cast(MongoDriver, pool.driver)
        state = vars(self)
        state.update(vars(driver.config.template), _greenpool_pool=pool, _driver=driver)
        state["_kill_cursors_queue"] = driver.dead_cursors
        if driver.config.target.is_srv:
            del state["_options"]
        if "auto_encryption_opts" in driver.config.keywords:
            del state["_encrypter"]

    def __getattr__(self, name: str) -> Database[Document]:
        if name == "_options":
            return self._driver.config.template._options  # type: ignore[return-value]  # the TXT record adds to them
        if name == "_encrypter":
            return self._find_encrypter()  # type: ignore[no-any-return]
        return super().__getattr__(name)

    def _find_encrypter(self) -> Any:
        local = cast(MongoLocalPool, self._greenpool_pool.local())
        if local.encrypter is None:
            made = _Encrypter(self, self._driver.config.keywords["auto_encryption_opts"])
            with LOCK:
                local.encrypter = local.encrypter or made
            if local.encrypter is not made:
                made.close()
        return local.encrypter

    def _duplicate(self, **kwargs: Any) -> MongoClient[Any]:
        """Encryption's client for keys. Its caller holds a connection, so it waits for no pool or cap of theirs."""
        config = self._driver.config
        options = config.keywords | {name.lower(): value for name, value in kwargs.items()}
        client: MongoClient[Any] = MongoClient(
            config.target.url, persistent=False, credentials=config.target.credentials, **options
        )
        client._driver.capped = False
        return client

    def _get_topology(self, to_describe: bool = False) -> Any:
        local = cast(MongoLocalPool, self._greenpool_pool.local())
        local.used = True
        return local.view or local.open(to_describe)

    @property
    def _topology(self) -> Any:  # type: ignore[override]
        try:
            return self._get_topology(True)
        except PoolClosed:
            return KeyTopology(self._driver.config)

    def _start_session(self, implicit: bool, **kwargs: Any) -> Any:
        session: Any
        check_fork()
        if implicit:
            session = ClientSession(self, seam.EmptyServerSession(), _IMPLICIT, True)
        else:
            session = Session(self, seam.EmptyServerSession(), SessionOptions(**kwargs), False)
        session._greenpool_pid = getpid()
        return session

    def _return_server_session(self, server_session: Any) -> None:
        # A finalizer can call this, so it must not wake the key.
        if hasattr(server_session, "generation"):
            self._driver.config.sessions.return_server_session(server_session)

    def _cleanup_cursor_lock(self, cursor_id: int, address: Any, conn_mgr: Any, session: Any, *rest: Any) -> None:
        if session is None or session._greenpool_pid == getpid():
            try:
                super()._cleanup_cursor_lock(cursor_id, address, conn_mgr, session, *rest)
            except BaseException:
                self._cleanup_cursor_no_lock(cursor_id, address, conn_mgr, session, *rest)
                raise

    def _cleanup_cursor_no_lock(self, cursor_id: int, address: Any, conn_mgr: Any, session: Any, *rest: Any) -> None:
        if session is None or session._greenpool_pid == getpid():
            super()._cleanup_cursor_no_lock(cursor_id, address, conn_mgr, session, *rest)

    def _close_cursor_soon(self, cursor_id: int, address: Any, conn_mgr: Any = None) -> None:
        """Called from finalizers, so it only queues."""
        pool, driver = self._greenpool_pool, self._driver
        if sys.is_finalizing() or (pool.closed and pool.asleep):
            return
        super()._close_cursor_soon(cursor_id, address, conn_mgr)
        driver.kill_dead_cursors_soon(pool)

    def append_metadata(self, driver_info: DriverInfo) -> None:
        self._driver.config.append_metadata(driver_info)

    def close(self) -> None:
        """Close a client made with `persistent=False`. Others may be using a persistent one, so it stays open."""
        self._greenpool_pool.__exit__()

    def __deepcopy__(self, memo: object = None) -> Self:
        """A copy would be made by a call with no arguments, which finds the default key's client."""
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError("a MongoClient cannot be pickled; pass its arguments, which find the same key again")

    def __del__(self) -> None:
        """There is nothing to warn about: a pool cleans up after itself."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._greenpool_pool.name!r})"
