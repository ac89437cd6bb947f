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

from greenpool.drivers.mongo.blueprint import Blueprint
from greenpool.drivers.mongo.deployment import SharedTopology
from greenpool.errors import PoolError
from greenpool.holders import current_holder
from greenpool.multiplex import RESERVED
from greenpool.waiting import Errand

if TYPE_CHECKING:
    from greenpool.drivers.mongo.branch import MongoBranch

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

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._session_pool = blueprint.sessions

    def __getattr__(self, name: str) -> Any:
        settings = self._blueprint.template._topology_settings
        if name == "_description":
            return TopologyDescription(TOPOLOGY_TYPE.Unknown, {}, None, None, None, settings)
        return {"_closed": True, "_lock": contextlib.nullcontext()}.get(name) or object.__getattribute__(self, name)

    # Not shared: a cluster time that a privileged user received unsigned is refused from any other.
    def max_cluster_time(self) -> Any:
        return self._blueprint.cluster_time

    def receive_cluster_time(self, cluster_time: Any) -> None:
        if cluster_time:
            known = self._blueprint.cluster_time
            if not known or cluster_time["clusterTime"] > known["clusterTime"]:
                self._blueprint.cluster_time = cluster_time

    def handle_error(self, address: Any, err_ctx: Any) -> None:
        pass


class View(KeyTopology):
    def __init__(self, branch: MongoBranch, blueprint: Blueprint, shared: SharedTopology) -> None:
        super().__init__(blueprint)
        self._branch = branch
        self._shared = shared
        self._choices: dict[tuple[int, Any], tuple[object, object, list[Server]]] = {}
        self._can_remember = self._blueprint.keywords.get("server_selector") is None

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
        selection = _Selection(self._branch, self._shared)
        try:
            self._branch.selections[id(selection)] = None
            servers = selection.select_servers(
                selector, operation, server_selection_timeout, address, operation_id, *deprioritized
            )
        finally:
            self._branch.selections.pop(id(selection), None)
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
            Errand(self._branch.home, lambda: self._shared.handle_error(address, err_ctx)).wait()


def _prefer_held(servers: list[Any]) -> list[Server]:
    """Those whose socket the caller has already. Under a cap, leases that each wait for a second one deadlock."""
    claims = current_holder().claims
    if not claims:
        return servers
    held = [claims[RESERVED].lane] if RESERVED in claims else [claim.lane for claim in claims.values()]
    return [each for each in servers if each.pool.lane in held] or servers


class _Selection(Topology):
    """Runs PyMongo's selection loop once, on snapshots, waiting in our way and with no lock."""

    _lock: Any = contextlib.nullcontext()

    def __init__(self, branch: MongoBranch, shared: SharedTopology) -> None:
        self._branch = branch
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
        if self._branch.closing:
            raise self._branch.lane.closed_error()

    def _request_check_all(self) -> None:
        for server in self.snapshot[1].values():
            server.request_check()

    def get_server_by_address(self, address: Any) -> Server:
        server = self.snapshot[1][address]
        return KeyServer(server, self._branch.pool_for(server.pool))
