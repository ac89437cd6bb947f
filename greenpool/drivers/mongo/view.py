"""One key's view of a deployment: PyMongo's server selection, leading to that key's own connections."""

from __future__ import annotations

import contextlib
import logging
from typing import TYPE_CHECKING, Any

from pymongo.errors import ConnectionFailure, OperationFailure
from pymongo.helpers_shared import _NOT_PRIMARY_CODES
from pymongo.logger import _SERVER_SELECTION_LOGGER
from pymongo.synchronous.server import Server
from pymongo.synchronous.topology import Topology
from pymongo.topology_description import TOPOLOGY_TYPE, TopologyDescription

from greenpool.drivers.mongo import reservation
from greenpool.drivers.mongo.config import SharedConfig
from greenpool.drivers.mongo.deployment import SharedTopology
from greenpool.errors import PoolError
from greenpool.multiplex import SocketCheckout
from greenpool.runtime import BackgroundCall, current_state

if TYPE_CHECKING:
    from greenpool.drivers.mongo.local import MongoLocalPool

_MOST_CHOICES = 32  # read preferences that are made anew for each call must not pile up


class KeyServer(Server):
    """A shared server with one key's pool."""

    def __init__(self, server: Server, pool: Any) -> None:
        self._shared = server
        self._pool = pool

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared, name)

    @property  # type: ignore[misc]
    def description(self) -> Any:
        return self._shared._description


class KeyTopology(Topology):
    """The part of a topology that belongs to one set of credentials. Alone, it stands for a closed one."""

    def __init__(self, config: SharedConfig) -> None:
        self._config = config
        self._session_pool = config.sessions

    def __getattr__(self, name: str) -> Any:
        settings = self._config.template._topology_settings
        if name == "_description":
            return TopologyDescription(TOPOLOGY_TYPE.Unknown, {}, None, None, None, settings)
        return {"_closed": True, "_lock": contextlib.nullcontext()}.get(name) or object.__getattribute__(self, name)

    # Not shared: a cluster time that a privileged user received unsigned is refused from any other.
    def max_cluster_time(self) -> Any:
        return self._config.cluster_time

    def receive_cluster_time(self, cluster_time: Any) -> None:
        if cluster_time:
            known = self._config.cluster_time
            if not known or cluster_time["clusterTime"] > known["clusterTime"]:
                self._config.cluster_time = cluster_time

    def handle_error(self, address: Any, err_ctx: Any) -> None:
        pass


class TopologyView(KeyTopology):
    def __init__(self, local: MongoLocalPool, config: SharedConfig, shared: SharedTopology) -> None:
        super().__init__(config)
        self._local = local
        self._shared = shared
        self._choices: dict[tuple[int, Any], tuple[object, object, list[Server]]] = {}
        self._can_remember = self._config.keywords.get("server_selector") is None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared, name)

    @property
    def _description(self) -> Any:  # type: ignore[override]
        return self._shared.snapshot[0]

    def select_servers(
        self,
        selector: Any,
        operation: str,
        server_selection_timeout: float | None = None,
        address: Any = None,
        operation_id: int | None = None,
        *deprioritized: Any,
    ) -> list[Server]:
        """The answer depends on the snapshot and the selector alone, so it is worked out once for them."""
        snapshot = self._shared.snapshot
        usual = not any(deprioritized) and not _SERVER_SELECTION_LOGGER.isEnabledFor(logging.DEBUG)
        choice = self._choices.get((id(selector), address))
        if choice is not None and choice[0] is snapshot and usual:
            return choice[2] if len(choice[2]) == 1 else _prefer_held(choice[2])
        selection = _Selection(self._local, self._shared)
        try:
            self._local.selections[id(selection)] = None
            servers = selection.select_servers(
                selector, operation, server_selection_timeout, address, operation_id, *deprioritized
            )
        finally:
            self._local.selections.pop(id(selection), None)
        if usual and self._can_remember:
            if len(self._choices) >= _MOST_CHOICES:
                self._choices.clear()
            # The selector is kept so that its id is not reused.
            self._choices[id(selector), address] = (selection.snapshot, selector, servers)
        return _prefer_held(servers)

    def handle_error(self, address: Any, err_ctx: Any) -> None:
        """Tell the topology what says something about the server. One key's wrong password does not."""
        error = err_ctx.error
        if isinstance(error, OperationFailure):
            concerns_server = error.code in _NOT_PRIMARY_CODES
        else:
            concerns_server = isinstance(error, ConnectionFailure) and not isinstance(error, PoolError)
        if concerns_server:
            BackgroundCall(self._local.hub, lambda: self._shared.handle_error(address, err_ctx)).wait()


def _prefer_held(servers: list[Any]) -> list[Server]:
    """Those whose socket the caller has already. Under a cap, leases that each wait for a second one deadlock."""
    state = current_state()
    if not state.checkouts:
        return servers
    reserved = reservation.find(state)
    held = [
        each.queue for each in ([reserved] if reserved else list(state.checkouts)) if isinstance(each, SocketCheckout)
    ]
    return [each for each in servers if each.pool.queue in held] or servers


class _Selection(Topology):
    """Runs PyMongo's selection loop once, on snapshots, waiting in our way and with no lock."""

    _lock: Any = contextlib.nullcontext()

    def __init__(self, local: MongoLocalPool, shared: SharedTopology) -> None:
        self._local = local
        self._shared = shared
        self._look()

    def _look(self) -> None:
        self._seen = self._shared.changed.changes
        self.snapshot = self._shared.snapshot
        self._description = self.snapshot[0]

    def __getattr__(self, name: str) -> Any:
        return self if name == "_condition" else getattr(self._shared, name)

    def wait(self, timeout: float) -> None:
        self._shared.changed.wait(self._seen, timeout)
        self._look()

    def _ensure_opened(self) -> None:
        if self._local.closing:
            raise self._local.queue.closed_error()

    def _request_check_all(self) -> None:
        for server in self.snapshot[1].values():
            server.request_check()

    def get_server_by_address(self, address: Any) -> Server:
        server = self.snapshot[1][address]
        return KeyServer(server, self._local.pool_for(server.pool))
