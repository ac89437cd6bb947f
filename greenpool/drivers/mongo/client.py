"""`greenpool.MongoClient`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self, TypeVar, cast

from bson.codec_options import TypeRegistry
from greenlet import getcurrent
from pymongo.client_session import ClientSession, SessionOptions  # type: ignore[attr-defined]
from pymongo.driver_info import DriverInfo
from pymongo.synchronous.database import Database
from pymongo.synchronous.encryption import _Encrypter
from pymongo.synchronous.mongo_client import MongoClient as PyMongoClient

from greenpool import forking, table
from greenpool.drivers.mongo import seam
from greenpool.drivers.mongo.batch.client import BatchingClient
from greenpool.drivers.mongo.branch import MongoBranch
from greenpool.drivers.mongo.driver import MongoDriver
from greenpool.drivers.mongo.scheme import recipe_for
from greenpool.drivers.mongo.sessions import Session
from greenpool.drivers.mongo.view import KeyTopology
from greenpool.errors import PoolClosed
from greenpool.holders import current_holder
from greenpool.multiplex import SharedPool
from greenpool.native import LOCK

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
    return table.find(recipe_for, target, suffix, persistent, options)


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
        driver = cast(MongoDriver, pool._driver)
        state = vars(self)
        state.update(vars(driver.blueprint.template), _greenpool_pool=pool, _driver=driver)
        state["_kill_cursors_queue"] = driver.dead_cursors
        if driver.blueprint.target.is_srv:
            del state["_options"]
        if "auto_encryption_opts" in driver.blueprint.keywords:
            del state["_encrypter"]

    def __getattr__(self, name: str) -> Database[Document]:
        if name == "_options":
            return self._driver.blueprint.template._options  # type: ignore[return-value]  # the TXT record adds to them
        if name == "_encrypter":
            return self._find_encrypter()  # type: ignore[no-any-return]
        return super().__getattr__(name)

    def _find_encrypter(self) -> Any:
        branch = cast(MongoBranch, self._greenpool_pool._branch(current_holder()))
        if branch.encrypter is None:
            made = _Encrypter(self, self._driver.blueprint.keywords["auto_encryption_opts"])
            with LOCK:
                branch.encrypter = branch.encrypter or made
            if branch.encrypter is not made:
                made.close()
        return branch.encrypter

    def _duplicate(self, **kwargs: Any) -> MongoClient[Any]:
        """Encryption's client for keys. Its caller holds a connection, so it waits for no pool or cap of theirs."""
        blueprint = self._driver.blueprint
        options = blueprint.keywords | {name.lower(): value for name, value in kwargs.items()}
        client: MongoClient[Any] = MongoClient(
            blueprint.target.url, persistent=False, credentials=blueprint.target.credentials, **options
        )
        client._driver.budgeted = False
        return client

    def _get_topology(self, to_describe: bool = False) -> Any:
        forking.check()
        try:
            branch: Any = self._greenpool_pool._branches[getcurrent()._greenpool_holder.home]  # type: ignore[attr-defined]
        except (AttributeError, KeyError):
            branch = None
        if branch is None:
            branch = self._greenpool_pool._branch(current_holder())
        branch.used = True
        return branch.view or branch.open(to_describe)

    @property
    def _topology(self) -> Any:  # type: ignore[override]
        try:
            return self._get_topology(True)
        except PoolClosed:
            return KeyTopology(self._driver.blueprint)

    def _start_session(self, implicit: bool, **kwargs: Any) -> Any:
        session: Any
        forking.check()
        if implicit:
            session = ClientSession(self, seam.EmptyServerSession(), _IMPLICIT, True)
        else:
            session = Session(self, seam.EmptyServerSession(), SessionOptions(**kwargs), False)
        session._greenpool_forks = forking.forks
        return session

    def _return_server_session(self, server_session: Any) -> None:
        # A finalizer can call this, so it must not wake the key.
        if hasattr(server_session, "generation"):
            self._driver.blueprint.sessions.return_server_session(server_session)

    def _cleanup_cursor_lock(self, cursor_id: int, address: Any, conn_mgr: Any, session: Any, *rest: Any) -> None:
        if session is None or session._greenpool_forks == forking.forks:
            try:
                super()._cleanup_cursor_lock(cursor_id, address, conn_mgr, session, *rest)
            except BaseException:
                self._cleanup_cursor_no_lock(cursor_id, address, conn_mgr, session, *rest)
                raise

    def _cleanup_cursor_no_lock(self, cursor_id: int, address: Any, conn_mgr: Any, session: Any, *rest: Any) -> None:
        if session is None or session._greenpool_forks == forking.forks:
            super()._cleanup_cursor_no_lock(cursor_id, address, conn_mgr, session, *rest)

    def _close_cursor_soon(self, cursor_id: int, address: Any, conn_mgr: Any = None) -> None:
        """Called from finalizers, so it only queues."""
        pool, driver = self._greenpool_pool, self._driver
        if sys.is_finalizing() or (pool._closed and not pool._branches):
            return
        super()._close_cursor_soon(cursor_id, address, conn_mgr)
        driver.kill_dead_cursors_soon(pool)

    def append_metadata(self, driver_info: DriverInfo) -> None:
        self._driver.blueprint.append_metadata(driver_info)

    def close(self) -> None:
        """Close a client made with `persistent=False`. Others may be using a persistent one, so it stays open."""
        self._greenpool_pool._let_go()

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
