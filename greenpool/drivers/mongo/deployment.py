"""Deployments: one topology and its monitors, for all the keys in a hub that would watch it alike."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from greenlet import getcurrent, greenlet
from pymongo import _csot
from pymongo.errors import ServerSelectionTimeoutError
from pymongo.synchronous.pool import Pool as PyMongoPool
from pymongo.synchronous.topology import Topology

from greenpool.drivers.mongo import monitors, seam
from greenpool.drivers.mongo.config import SharedConfig, set_tls_context
from greenpool.multiplex import LOCK
from greenpool.runtime import (
    BackgroundCall,
    ChangeNotifier,
    HubContext,
    monotonic,
    patched_runtime,
    poll,
    sever,
    sever_worker,
)
from greenpool.settings import UNLIMITED

if TYPE_CHECKING:
    from greenpool.drivers.mongo.local import MongoLocalPool
    from greenpool.drivers.mongo.server_pool import ServerPool

_generations = itertools.count(step=1 << 32)


class MonitorPool(PyMongoPool):
    """PyMongo's own pool, for a monitor, with a record of what a forked child must cut off."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.opened: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.connecting: greenlet | None = None

    def connect(self, handler: Any = None) -> Any:
        try:
            self.connecting = getcurrent()
            connection = super().connect(handler)
            self.opened[connection.id] = connection
        finally:
            self.connecting = None
        return connection


class ServerState:
    """What the topology takes for a server's pool. It passes each change on to every key's real one."""

    def __init__(self, deployment: Deployment, address: Any, options: Any) -> None:
        self.address = address
        self.opts = options
        self.gen = seam.PoolGeneration()
        # Unlike any other's, so that an error from before a fork or a sleep counts as stale.
        self.gen._generation = next(_generations)
        self.is_ready = self.closed = False
        self.is_writable: bool | None = None
        self.pools: dict[ServerPool, None] = {}
        self._deployment = deployment
        deployment.servers[address] = self
        for local in list(deployment.local_pools):
            if local.is_eager:
                local.pool_for(self)

    def stale_generation(self, generation: int, service_id: object) -> bool:
        return bool(self.gen.stale(generation, service_id))

    def update_is_writable(self, is_writable: bool | None) -> None:
        self.is_writable = is_writable

    def ready(self) -> None:
        if self.is_ready or self.closed:
            return
        with LOCK:
            self.is_ready = True
            pools = list(self.pools)
        for pool in pools:
            pool.ready()

    def reset(self, service_id: object = None, interrupt_connections: bool = False) -> None:
        with LOCK:
            if self.closed:
                return
            was_ready = self.is_ready
            self.is_ready = self.is_ready and bool(self.opts.load_balanced)
            self.gen.inc(service_id)
            pools = list(self.pools)
        for pool in pools:
            pool.cleared(was_ready, service_id, interrupt_connections)

    def close(self) -> None:
        with LOCK:
            self.closed, self.is_ready = True, False
            self.gen.inc(None)
            if self._deployment.servers.get(self.address) is self:
                del self._deployment.servers[self.address]
        for pool in list(self.pools):
            pool.close()


class SharedTopology(Topology):
    """Publishes a snapshot after each change, so that choosing a server needs no lock.

    A caller who is interrupted twice inside a patched lock's condition can leave the lock broken. So
    only monitors and workers ever take this topology's.
    """

    def __init__(self, settings: Any, changed: ChangeNotifier, is_green: bool) -> None:
        super().__init__(settings)
        self._is_green = is_green
        self.snapshot: tuple[Any, dict[Any, Any]] = (self._description, {})
        self.changed = changed

    def has_heard_from_all(self) -> bool:
        servers = self.snapshot[0].server_descriptions().values()
        return all(server.is_server_type_known or server.error for server in servers)

    def _update_servers(self) -> None:
        super()._update_servers()
        if self._is_green:
            for monitor in monitors.monitors_of(self):
                monitors.skip_at_exit(monitor)
        self.snapshot = (self._description, dict(self._servers))
        self.changed.notify_all()


class Deployment:
    def __init__(self, hub: HubContext, config: SharedConfig) -> None:
        self.hub = hub
        self.identity = config.monitoring
        self.topology: SharedTopology | None = None
        self.changed = ChangeNotifier(hub)
        self.local_pools: dict[MongoLocalPool, None] = {}
        self.servers: dict[Any, ServerState] = {}
        self.due = UNLIMITED  # when it closes, if no key has come back
        self._monitor_pools: weakref.WeakSet[MonitorPool] = weakref.WeakSet()
        self._calls: weakref.WeakKeyDictionary[object, BackgroundCall] = weakref.WeakKeyDictionary()
        self._closed = False

    def open(self, config: SharedConfig) -> SharedTopology:
        if config.target.is_srv:
            self._once(config, config.resolve)
        self._once(self, lambda: self._start(config))
        assert self.topology is not None
        return self.topology

    def _once(self, subject: object, work: Callable[[], object]) -> None:
        with LOCK:
            call = self._calls.get(subject)
            if call is None or call.error is not None:
                call = self._calls[subject] = BackgroundCall(self.hub, work)
        remaining = _csot.remaining()
        if not call.wait(UNLIMITED if remaining is None else remaining):
            raise ServerSelectionTimeoutError("timed out while looking for the deployment's servers")

    def _start(self, config: SharedConfig) -> None:
        settings = config.monitor_settings()
        settings._pool_class = self._make_pool
        topology = self.topology = SharedTopology(settings, self.changed, is_green=self.hub.thread is not None)
        topology.open()
        if self._closed:
            topology.close()

    def _make_pool(self, address: Any, options: Any, is_sdam: bool = False, client_id: Any = None) -> object:
        if not is_sdam:
            return ServerState(self, address, options)
        pool = MonitorPool(address, options, is_sdam=True, client_id=client_id)
        self._monitor_pools.add(pool)
        return pool

    def use_tls_context(self, context: Any) -> None:
        if self.topology is not None:
            set_tls_context(self.topology._settings.pool_options, context)
        for pool in list(self._monitor_pools):
            set_tls_context(pool.opts, context)
            forget_tls_session(pool)

    def part(self, local: MongoLocalPool, linger: float) -> bool:
        """Let a key go. Returns True if it was the last, and the caller must now `stop` this deployment."""
        self.local_pools.pop(local, None)
        if self.local_pools or self._closed:
            return False
        self.due = monotonic() + linger
        if not linger:
            self._withdraw()
        return not linger

    def _withdraw(self) -> None:
        self._closed = True
        _deployments.pop((self.hub, self.identity.digest), None)
        self.hub.maintained.pop(self, None)

    def tend(self, now: float) -> None:
        self.evict()

    def evict(self) -> None:
        if not self.local_pools and not self._closed:
            self._withdraw()
            self.hub.or_current().spawn(self.stop)

    def stop(self) -> None:
        """Stop the monitors. This blocks."""
        if not self.hub.is_here():
            self.forget()
        elif self.topology is not None:
            stopping = monitors.monitors_of(self.topology)
            if self.hub.runtime_name != patched_runtime():
                for monitor in stopping:
                    monitors.let_end_quietly(monitor)
            self.topology.close()
            # They notice within half a second. close_all() waits for workers, and so for them.
            deadline = monotonic() + 1
            self.hub.spawn(lambda: poll(self.hub, lambda: not any(map(monitors.is_running, stopping)), deadline))

    def forget(self) -> None:
        """Stop without a lock or a word on any socket: they belong to the parent, or to a hub that is not running."""
        self._withdraw()
        if self.topology is not None:
            self.topology._opened = False
            for monitor in monitors.monitors_of(self.topology):
                monitor.gc_safe_close()
                if self.hub.forked:
                    monitors.let_end_quietly(monitor)
        for server in self.servers.values():
            server.closed = True
        for pool in list(self._monitor_pools):
            sever([connection.conn for connection in list(pool.opened.values())])
            if pool.connecting is not None:
                sever_worker(pool.connecting)


def forget_tls_session(pool: Any) -> None:
    """A session can only be resumed with the context that made it."""
    if getattr(pool, "_ssl_session_cache", None):
        pool._ssl_session_cache = [None]


_deployments: dict[tuple[HubContext, str], Deployment] = {}


def join(local: MongoLocalPool, config: SharedConfig) -> Deployment:
    """The deployment for a new local. The caller holds LOCK."""
    place = (local.hub, config.monitoring.digest)
    deployment = _deployments.get(place) or Deployment(local.hub, config)
    local.hub.maintained[deployment] = deployment.local_pools[local] = None
    _deployments[place] = deployment
    deployment.due = UNLIMITED
    return deployment
