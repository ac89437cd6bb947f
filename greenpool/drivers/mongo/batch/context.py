"""What a caller has set up around an operation, which a batch's sender would not see."""

from contextvars import ContextVar
from typing import Any

from pymongo import _csot
from pymongo.synchronous import client_session

from greenpool.drivers.mongo.transactions import has_open_transaction
from greenpool.runtime import GreenletState, HubContext, monotonic
from greenpool.settings import UNLIMITED

# `session.bind()` is newer than PyMongo 4.15.
_bound_session: ContextVar[Any] = getattr(client_session, "_SESSION", None) or ContextVar("unbound", default=None)


def is_tied(pool: Any, hub: HubContext, owner: GreenletState) -> bool:
    """Whether the caller's operations must use its lease's connection, or a session that it has bound.

    So is a caller with a transaction open: another call in its batch could be waiting for that one's locks.
    """
    if owner.attached and has_open_transaction(owner):
        return True
    if owner.checkouts and (local := pool.local_pools().get(hub)) is not None and local.permit(owner) is not None:
        return True
    return _bound_session.get() is not None


def deadline_of(client_timeout: float | None) -> float | None:
    """When the operation that begins now runs out of time, or None if no batch can stand in for its limit."""
    timeout = _csot.TIMEOUT.get()
    if timeout is None and client_timeout is None:
        return UNLIMITED
    now, deadline = monotonic(), _csot.DEADLINE.get()
    if timeout is None:
        timeout = client_timeout
        deadline = min(deadline, now + (timeout or 0))
    # A timeout of 0 sets no limit, but is not the same as none: it also turns `wtimeout` off.
    return deadline if timeout and now < deadline < UNLIMITED else None
