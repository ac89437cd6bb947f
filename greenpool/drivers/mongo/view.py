"""One key's view of a deployment: PyMongo's server selection, leading to that key's own connections."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import cast

from pymongo.errors import OperationFailure
from pymongo.logger import _SERVER_SELECTION_LOGGER
from pymongo.server_description import ServerDescription
from pymongo.server_selectors import Selection
from pymongo.synchronous.server import Server
from pymongo.synchronous.topology import Topology, _ErrorContext  # type: ignore[attr-defined]
from pymongo.topology_description import TOPOLOGY_TYPE, TopologyDescription

from greenpool.drivers.mongo import reservation, seam
from greenpool.drivers.mongo.config import SharedConfig
from greenpool.drivers.mongo.deployment import Deployment, ServerState, SharedTopology
from greenpool.drivers.mongo.server_pool import ServerPool, ServerPools
from greenpool.multiplex import LOCK, SocketCheckout
from greenpool.runtime import current_state

UNAUTHORIZED = 13
_MOST_CHOICES = 32  # read preferences that are made anew for each call must not pile up


class KeyServer(Server):
    """A shared server with one key's pool."""

    def __init__(self, server: Server, pool: ServerPool) -> None:
        self._shared = server
        self._pool = pool

    def __getattr__(self, name: str) -> object:
        return getattr(self._shared, name)

    @property  # type: ignore[misc]
    def description(self) -> ServerDescription:
        return self._shared._description


class KeyTopology(Topology):
    """The part of a topology that belongs to one set of credentials. Alone, it stands for a closed one."""

    def __init__(self, config: SharedConfig) -> None:
        self._config = config
        self._session_pool = config.sessions

    def __getattr__(self, name: str) -> object:
        settings = self._config.template._topology_settings
        if name == "_description":
            return TopologyDescription(TOPOLOGY_TYPE.Unknown, {}, None, None, None, settings)
        return {"_closed": True, "_lock": contextlib.nullcontext()}.get(name) or object.__getattribute__(self, name)

    def max_cluster_time(self) -> Mapping[str, object] | None:
        return self._config.cluster_time

    def receive_cluster_time(self, cluster_time: Mapping[str, object] | None) -> None:
        self._config.receive_cluster_time(cluster_time)

    def handle_error(self, address: seam.Address, err_ctx: _ErrorContext) -> None:
        pass


class TopologyView(KeyTopology):
    def __init__(self, pools: ServerPools, deployment: Deployment, shared: SharedTopology) -> None:
        super().__init__(pools.config)
        self._pools, self._deployment, self._shared = pools, deployment, shared
        self._choices: dict[tuple[int, seam.Address | None], tuple[object, object, list[Server]]] = {}
        self._can_remember = self._config.keywords.get("server_selector") is None

    def __getattr__(self, name: str) -> object:
        return getattr(self._shared, name)

    @property
    def _description(self) -> TopologyDescription:  # type: ignore[override]
        return self._shared.snapshot[0]

    @property
    def _closed(self) -> bool:  # type: ignore[override]
        return self._pools.local.closing

    def select_servers(
        self,
        selector: Callable[[Selection], Selection],
        operation: str,
        server_selection_timeout: float | None = None,
        address: seam.Address | None = None,
        operation_id: int | None = None,
        *deprioritized: list[Server] | None,
    ) -> list[Server]:
        """The answer depends on the snapshot and the selector alone, so it is worked out once for them."""
        snapshot = self._shared.snapshot
        usual = not any(deprioritized) and not _SERVER_SELECTION_LOGGER.isEnabledFor(logging.DEBUG)
        choice = self._choices.get((id(selector), address))
        if choice is not None and choice[0] is snapshot and usual:
            return choice[2] if len(choice[2]) == 1 else _prefer_held(choice[2])
        selection = _Selection(self._pools, self._shared)
        try:
            self._pools.selections[id(selection)] = None
            servers = selection.select_servers(
                selector, operation, server_selection_timeout, address, operation_id, *deprioritized
            )
        finally:
            self._pools.selections.pop(id(selection), None)
        if usual and self._can_remember:
            if len(self._choices) >= _MOST_CHOICES:
                self._choices.clear()
            # The selector is kept so that its id is not reused.
            self._choices[id(selector), address] = (selection.snapshot, selector, servers)
        return _prefer_held(servers)

    def handle_error(self, address: seam.Address, err_ctx: _ErrorContext) -> None:
        if self._config.logs_in and _is_logged_out(err_ctx.error):
            with LOCK:
                for pool in self._pools:
                    pool.queue.clear()
        self._deployment.report(address, err_ctx)


def _is_logged_out(error: BaseException) -> bool:
    """Dropping a user logs out all its connections, which stay so if the user is made again."""
    return (
        isinstance(error, OperationFailure) and error.code == UNAUTHORIZED and "requires authentication" in str(error)
    )


def _prefer_held(servers: list[Server]) -> list[Server]:
    """Those whose socket the caller has already. Under a cap, leases that each wait for a second one deadlock."""
    state = current_state()
    if not state.checkouts:
        return servers
    reserved = reservation.find(state)
    held = [
        each.queue for each in ([reserved] if reserved else list(state.checkouts)) if isinstance(each, SocketCheckout)
    ]
    return [each for each in servers if cast(ServerPool, each.pool).queue in held] or servers


class _Selection(Topology):
    """Runs PyMongo's selection loop once, on snapshots, waiting in our way and with no lock."""

    _lock = contextlib.nullcontext()  # type: ignore[assignment]

    def __init__(self, pools: ServerPools, shared: SharedTopology) -> None:
        self._pools, self._local = pools, pools.local
        self._shared = shared
        self._look()

    def _look(self) -> None:
        self._seen = self._shared.changed.changes
        self.snapshot = self._shared.snapshot
        self._description = self.snapshot[0]

    def __getattr__(self, name: str) -> object:
        return self if name == "_condition" else getattr(self._shared, name)

    def wait(self, timeout: float) -> None:
        self._shared.changed.wait(self._seen, timeout)
        self._look()

    def _ensure_opened(self) -> None:
        if self._local.closing:
            raise self._local.queue.closed_error()
        if self._shared.has_lost_a_monitor():
            self._local.hub.spawn(self._shared.restart_monitors)

    def _request_check_all(self) -> None:
        for server in self.snapshot[1].values():
            server.request_check()

    def get_server_by_address(self, address: seam.Address) -> Server:
        server = self.snapshot[1][address]
        return KeyServer(server, self._pools.pool_for(cast(ServerState, server.pool)))
