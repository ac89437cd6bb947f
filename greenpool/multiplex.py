"""The door for drivers whose one client is shared by every greenlet, and borrows a socket for each operation."""

from greenpool._api.keys import Fingerprint, snapshot
from greenpool._api.registry import registry
from greenpool._api.shared import SharedLocalPool, SharedPool, SocketCheckout
from greenpool._api.table import find_pool, fingerprint
from greenpool._core.local import PoolCore
from greenpool._core.queue import Asleep, ConnectionQueue
from greenpool._core.slots import ConnectionHooks, DeferredConnectError, FatalConnectError, Reason
from greenpool._runtime.hub import HubContext
from greenpool._runtime.native import LOCK

__all__ = [
    "LOCK",
    "Asleep",
    "ConnectionHooks",
    "ConnectionQueue",
    "DeferredConnectError",
    "FatalConnectError",
    "Fingerprint",
    "HubContext",
    "PoolCore",
    "Reason",
    "SharedLocalPool",
    "SharedPool",
    "SocketCheckout",
    "compare_by_identity",
    "find_pool",
    "fingerprint",
    "snapshot",
]


def compare_by_identity(*classes: type) -> None:
    """Have keys tell these objects apart by identity, because their `==` overlooks something, such as credentials."""
    registry.tokens.by_identity += classes
