"""Deployments: one topology and its monitors, for all the keys in a hub that would watch it alike."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable
from functools import partial
from ssl import SSLContext
from typing import Protocol

from bson import ObjectId
from pymongo.errors import (
    ConnectionFailure,
    InvalidOperation,
    OperationFailure,
    ServerSelectionTimeoutError,
    _OperationCancelled,
)
from pymongo.helpers_shared import _NOT_PRIMARY_CODES
from pymongo.pool_options import PoolOptions
from pymongo.synchronous.server import Server
from pymongo.synchronous.settings import TopologySettings
from pymongo.synchronous.topology import Topology, _ErrorContext  # type: ignore[attr-defined]
from pymongo.topology_description import TopologyDescription

from greenpool.drivers.mongo import monitors, seam
from greenpool.drivers.mongo.config import SharedConfig
from greenpool.errors import PoolError
from greenpool.multiplex import LOCK
from greenpool.runtime import BackgroundCall, ChangeNotifier, HubContext, monotonic, patched_runtime, poll, records
from greenpool.settings import UNLIMITED

_generations = itertools.count(step=1 << 32)


class Follower(Protocol):
    """One key's pool for one server."""

    def ready(self) -> None: ...

    def cleared(self, announce: bool, service_id: ObjectId | None, interrupt: bool) -> None: ...

    def close(self) -> None: ...


class Member(Protocol):
    """One key's pools."""

    is_eager: bool  # it wants one for each server, not only for those that it chooses

    def pool_for(self, server: ServerState) -> Follower: ...


def concerns_server(error: BaseException) -> bool:
    """One key's wrong password, full pool or closed connection says nothing about the server."""
    if isinstance(error, OperationFailure):
        return error.code in _NOT_PRIMARY_CODES
    return isinstance(error, ConnectionFailure) and not isinstance(error, PoolError | _OperationCancelled)


class ServerState:
    """What the topology takes for a server's pool. It passes each change on to every key's real one."""

    def __init__(self, deployment: Deployment, address: seam.Address, options: PoolOptions) -> None:
        self.address = address
        self.opts = options
        self.gen = seam.PoolGeneration()
        # Unlike any other's, so that an error from before a fork or a sleep counts as stale.
        self.gen._generation = next(_generations)
        self.is_ready = self.closed = False
        self.is_writable: bool | None = None
        self.pools: dict[Follower, None] = {}
        self.deployment = deployment
        deployment.servers[address] = self
        for member in list(deployment.members):
            if member.is_eager:
                member.pool_for(self)

    def stale_generation(self, generation: int, service_id: ObjectId | None) -> bool:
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

    def reset(self, service_id: ObjectId | None = None, interrupt_connections: bool = False) -> None:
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
            if self.deployment.servers.get(self.address) is self:
                del self.deployment.servers[self.address]
        for pool in list(self.pools):
            pool.close()


class SharedTopology(Topology):
    """Publishes a snapshot after each change, so that choosing a server needs no lock.

    A caller who is interrupted twice inside a patched lock's condition can leave the lock broken. So
    only monitors and workers ever take this topology's.
    """

    def __init__(self, settings: TopologySettings, changed: ChangeNotifier) -> None:
        super().__init__(settings)
        self.snapshot: tuple[TopologyDescription, dict[seam.Address, Server]] = (self._description, {})
        self.changed = changed

    def has_heard_from_all(self) -> bool:
        servers = self.snapshot[0].server_descriptions().values()
        return all(server.is_server_type_known or server.error for server in servers)

    def has_lost_a_monitor(self) -> bool:
        """A signal handler can raise in one, which ends it."""
        return not self._settings.load_balanced and not all(map(monitors.is_running, monitors.server_monitors(self)))

    def restart_monitors(self) -> None:
        with contextlib.suppress(InvalidOperation):  # it has been closed since
            self.open()

    def _update_servers(self) -> None:
        super()._update_servers()
        self.snapshot = (self._description, dict(self._servers))
        self.changed.notify_all()


class Deployment:
    def __init__(self, hub: HubContext, config: SharedConfig) -> None:
        self.hub = hub
        self.identity = config.monitoring
        self.topology: SharedTopology | None = None
        self.changed = ChangeNotifier(hub)
        self.members: dict[Member, None] = {}
        self.servers: dict[seam.Address, ServerState] = {}
        self.due = UNLIMITED  # when it closes, if no key has come back
        self._monitor_pools: weakref.WeakSet[monitors.MonitorPool] = weakref.WeakSet()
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
        remaining = seam.time_left()
        if not call.wait(UNLIMITED if remaining is None else remaining):
            raise ServerSelectionTimeoutError("timed out while looking for the deployment's servers")

    def _start(self, config: SharedConfig) -> None:
        settings = config.monitor_settings()
        vars(settings).update(
            _pool_class=self._make_pool, _monitor_class=partial(monitors.make_monitor, self.hub, settings.monitor_class)
        )
        topology = self.topology = SharedTopology(settings, self.changed)
        monitors.adapt(self.hub, topology)
        topology.open()
        if self._closed:
            topology.close()

    def _make_pool(
        self, address: seam.Address, options: PoolOptions, is_sdam: bool = False, client_id: ObjectId | None = None
    ) -> object:
        if not is_sdam:
            return ServerState(self, address, options)
        pool = monitors.MonitorPool(self.hub, address, options, client_id)
        self._monitor_pools.add(pool)
        return pool

    def report(self, address: seam.Address, context: _ErrorContext) -> None:
        """Tell the topology of an error, if it says something about the server. This blocks."""
        if self.topology is not None and concerns_server(context.error):
            BackgroundCall(self.hub, partial(self.topology.handle_error, address, context)).wait()

    def use_tls_context(self, context: SSLContext) -> None:
        if self.topology is not None:
            seam.replace(self.topology._settings.pool_options, ssl_context=context)
        for pool in list(self._monitor_pools):
            pool.use_tls_context(context)
        for server in list(self.servers.values()):
            for follower in list(server.pools):
                monitors.forget_tls_session(follower)

    def part(self, member: Member, linger: float) -> bool:
        """Let a key go. Returns True if it was the last, and the caller must now `stop` this deployment."""
        self.members.pop(member, None)
        if self.members or self._closed:
            return False
        self.due = monotonic() + linger
        if not linger:
            self._withdraw()
        return not linger

    def _withdraw(self) -> None:
        self._closed = True
        records(_Deployments).pop((self.hub, self.identity.digest), None)
        self.hub.maintained.pop(self, None)

    def tend(self, now: float) -> None:
        self.evict()

    def evict(self) -> None:
        if not self.members and not self._closed:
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
            pool.cut_off()


class _Deployments(dict[tuple[HubContext, str], Deployment]):
    """By hub, and by the digest of what monitors look at."""


def join(member: Member, hub: HubContext, config: SharedConfig) -> Deployment:
    """The deployment for a key that wakes. The caller holds LOCK."""
    place, deployments = (hub, config.monitoring.digest), records(_Deployments)
    deployment = deployments.get(place) or Deployment(hub, config)
    hub.maintained[deployment] = deployment.members[member] = None
    deployments[place] = deployment
    deployment.due = UNLIMITED
    return deployment
