"""`greenpool.MongoClient`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar, cast

from bson.codec_options import TypeRegistry
from pymongo.driver_info import DriverInfo
from pymongo.synchronous.client_session import ClientSession
from pymongo.synchronous.database import Database
from pymongo.synchronous.encryption import _Encrypter

from greenpool.drivers.mongo import mocks, options, seam, sessions
from greenpool.drivers.mongo.batch.client import BatchingClient
from greenpool.drivers.mongo.config import config_for, surroundings
from greenpool.drivers.mongo.connection import same_key
from greenpool.drivers.mongo.driver import MongoDriver
from greenpool.drivers.mongo.local import MongoLocalPool
from greenpool.drivers.mongo.monitors import OpenClient, OpenClients
from greenpool.drivers.mongo.tails import TailingClient
from greenpool.drivers.mongo.view import KeyTopology, TopologyView
from greenpool.errors import PoolClosed
from greenpool.interfaces import Recipe
from greenpool.multiplex import LOCK, SharedPool, find_pool
from greenpool.runtime import records, thread

Document = TypeVar("Document", bound=Mapping[str, Any])


class MongoClient(TailingClient[Document], BatchingClient[Document]):
    """A `pymongo.MongoClient` whose connections greenpool manages. Clients with equal arguments share one pool.

    It takes PyMongo's arguments, the pool's settings, and:

    - `suffix`: a string, number or mapping that gives otherwise equal arguments a pool of their own.
    - `persistent`: False gives a new pool each time, which `close()` really closes.
    - `batch`: True merges concurrent greenlets' `find_one` and `insert_one` calls.
    - `credentials`: a callable that returns `(username, password)` for each new connection.

    It starts nothing until its first use, and works from any greenlet, thread or forked child.
    """

    _driver: MongoDriver

    if not TYPE_CHECKING:

        def __new__(cls, *args, **kwargs):
            if cls is MongoClient and (mock := mocks.current()) is not None:
                return mocks.call(mock, *args, **kwargs)
            return object.__new__(cls)

    def __init__(
        self,
        host: str | Sequence[str] | None = None,
        port: int | str | None = None,
        document_class: type[Document] | None = None,
        tz_aware: bool | None = None,
        connect: bool | None = None,
        type_registry: TypeRegistry | None = None,
        *,
        suffix: object = None,
        persistent: bool = True,
        **kwargs: object,
    ) -> None:
        if "_greenpool_pool" in vars(self) and mocks.current() is not None:
            return  # Python initialises again what the mock gave to `__new__`, which would point it at this host
        if ours := mocks.withheld.get():
            kwargs |= ours
            suffix, persistent = kwargs.pop("suffix", suffix), cast(bool, kwargs.pop("persistent", persistent))
        if document_class is not None:
            kwargs["document_class"] = document_class
        if tz_aware is not None:
            kwargs["tz_aware"] = tz_aware
        if type_registry is not None:
            kwargs["type_registry"] = type_registry
        target = (self.HOST if host is None else host, self.PORT if port is None else port)
        self._bind(cast(SharedPool[object], find_pool(recipe_for, target, suffix, persistent, kwargs)))
        records(OpenClients)[id(self)] = OpenClient(thread.get_ident(), self._greenpool_pool.key)
        if self._driver.config.has_monitor_listeners and connect is not False:
            self._get_topology()  # the program may do nothing but listen

    def _bind(self, pool: SharedPool[object]) -> Self:
        """Become a thin view: the template's parsed options, and nothing of its own that runs or locks."""
        driver = cast(MongoDriver, pool.driver)
        state = vars(self)
        state.update(vars(driver.config.template), _greenpool_pool=pool, _driver=driver)
        state["_kill_cursors_queue"] = driver.dead_cursors
        if driver.config.target.is_srv:
            del state["_options"]
        if "auto_encryption_opts" in driver.config.keywords:
            del state["_encrypter"]
        return self

    def close(self) -> None:
        """End the change streams and tailing cursors that this client has opened. It stays usable.

        With `persistent=False`, close its pool too. Others may be using a persistent one.
        """
        records(OpenClients).pop(id(self), None)
        self._end_tails()
        self._greenpool_pool.__exit__()

    def __del__(self) -> None:
        """There is nothing to warn about: a pool cleans up after itself."""
        if not sys.is_finalizing():
            records(OpenClients).pop(id(self), None)

    if hasattr(BatchingClient, "append_metadata"):  # libraries look for it, since PyMongo 4.13 has none

        def append_metadata(self, driver_info: DriverInfo) -> None:
            self._driver.config.append_metadata(driver_info)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError("a MongoClient cannot be pickled; pass its arguments, which find the same pool again")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._greenpool_pool.name!r})"

    # Options and encryption.

    def __getattr__(self, name: str) -> Database[Document]:
        if name == "_options":
            return self._driver.config.template.options  # type: ignore[return-value]  # the TXT record adds to them
        if name == "_encrypter":
            return self._find_encrypter()  # type: ignore[return-value]
        return super().__getattr__(name)

    def _find_encrypter(self) -> object:
        local = cast(MongoLocalPool, self._greenpool_pool.local())
        if local.encrypter is None:
            made = _Encrypter(self, self._driver.config.keywords["auto_encryption_opts"])
            with LOCK:
                local.encrypter = local.encrypter or made
            if local.encrypter is not made:
                made.close()
        return local.encrypter

    def _duplicate(self, **kwargs: object) -> seam.Client:
        """Encryption's client for keys. Its caller holds a connection, so it waits for no pool or cap of theirs."""
        config = self._driver.config
        keywords = config.keywords | {name.lower(): value for name, value in kwargs.items()}
        keywords["credentials"] = config.target.credentials and config.target.credentials.ask
        pool = cast(
            SharedPool[seam.Client], find_pool(recipe_for, (config.target.url, self.PORT), None, False, keywords)
        )
        cast(MongoDriver, pool.driver).capped = False
        return pool.client

    # The topology.

    def _get_topology(self, to_describe: bool = False) -> TopologyView:
        local: MongoLocalPool = self._greenpool_pool.local()  # type: ignore[assignment]  # a cast is a call
        local.used = True
        return local.view or local.open(to_describe)

    @property
    def _topology(self) -> KeyTopology:  # type: ignore[override]
        try:
            return self._get_topology(True)
        except PoolClosed:
            return KeyTopology(self._driver.config)

    # Sessions and cursors.

    def _start_session(self, implicit: bool, **kwargs: object) -> ClientSession:
        return sessions.start(self, implicit, kwargs)

    def _get_bound_session(self) -> ClientSession | None:
        session = seam.bound_session.get()
        return session if session is None or same_key(session.client, self) else super()._get_bound_session()

    def _return_server_session(self, server_session: object) -> None:
        # A finalizer can call this, so it must not wake the key.
        if hasattr(server_session, "generation"):
            self._driver.config.sessions.return_server_session(server_session)

    if not TYPE_CHECKING:  # their further parameters differ between releases

        def _cleanup_cursor_lock(self, cursor_id, address, conn_mgr, session, *rest):
            if not sessions.is_inherited(session):
                try:
                    super()._cleanup_cursor_lock(cursor_id, address, conn_mgr, session, *rest)
                except BaseException:
                    self._cleanup_cursor_no_lock(cursor_id, address, conn_mgr, session, *rest)
                    raise

        def _cleanup_cursor_no_lock(self, cursor_id, address, conn_mgr, session, *rest):
            if not sessions.is_inherited(session):
                super()._cleanup_cursor_no_lock(cursor_id, address, conn_mgr, session, *rest)

    def _close_cursor_soon(self, cursor_id: int, address: object, conn_mgr: object = None) -> None:
        """Called from finalizers, so it only queues."""
        pool = self._greenpool_pool
        if not (sys.is_finalizing() or (pool.closed and pool.asleep)):
            self._driver.dead_cursors.append((address, cursor_id, conn_mgr))
            self._driver.kill_dead_cursors_soon(pool)


def _client_of(pool: SharedPool[object]) -> object:
    return object.__new__(MongoClient)._bind(pool)


def recipe_for(
    host: str | Sequence[str], port: int | str, keywords: Mapping[str, object], settings: Mapping[str, object]
) -> Recipe:
    target, normal = options.read(host, port, keywords, settings)
    ask = target.credentials and target.credentials.ask
    return Recipe(
        label=target.url.removesuffix("/"),
        identity=(target.url, target.values, ask, target.batch, target.limits_handshake, surroundings()),
        settings=normal,
        make_driver=lambda digest: MongoDriver(config_for(target, normal, digest), _client_of),
        surroundings=surroundings,
    )
