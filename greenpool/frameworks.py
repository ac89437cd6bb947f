"""The door for a framework's adapter, and for whatever reports on the pools."""

from greenpool._api.loans import Loan
from greenpool._api.pool import Pool, pools
from greenpool._api.process import drain
from greenpool._api.registry import registry
from greenpool._api.scopes import ScopeHandle
from greenpool._runtime.native import LOCK
from greenpool._runtime.state import current_state

__all__ = [
    "Loan",
    "ScopeHandle",
    "current_scope",
    "drain",
    "is_leased",
    "max_connections",
    "note_interruption",
    "open_scope",
    "pools",
    "refusals",
]


def open_scope() -> ScopeHandle:
    """Open a scope in the calling greenlet, for work that ends somewhere else. Call the handle's `close` there."""
    return ScopeHandle()


def current_scope() -> ScopeHandle | None:
    """The scope that the calling greenlet opened last, of those still open."""
    return next((scope for scope in current_state().scopes[-1:] if isinstance(scope, ScopeHandle)), None)


def note_interruption() -> None:
    """Say that a signal handler is about to raise in the calling greenlet, whose code may swallow the exception."""
    current_state().throws += 1


def refusals() -> int:
    """How often the calling greenlet has met `PoolTimeout` or `PoolFull`, even if a framework has swallowed them."""
    return current_state().refusals


def max_connections() -> float:
    """The cap over all pools, or infinity."""
    return registry.commons.limit.limit


def is_leased(pool: Pool[object]) -> bool:
    """Whether whole connections are taken from it, as opposed to a socket for each operation."""
    core = registry.by_key.get(pool.key)
    with LOCK:
        return any(s.uses or s.checkout for local in (core.local_pools if core else ()) for s in local.queue.slots)
