"""What a caller has set up around an operation, which a batch's sender would not see."""

import time
from typing import cast

from pymongo import _csot
from pymongo.synchronous.collection import Collection as PyMongoCollection
from pymongo.synchronous.pool import Connection

from greenpool.drivers.mongo.batch.seam import Collection
from greenpool.drivers.mongo.direct.wrapping import Methods
from greenpool.drivers.mongo.seam import bound_session
from greenpool.drivers.mongo.transactions import has_open_transaction
from greenpool.multiplex import SharedPool
from greenpool.runtime import GreenletState, HubContext, monotonic
from greenpool.settings import UNLIMITED

_PASSED_BY = Methods({PyMongoCollection: "find find_one insert_one", Connection: "command"})


def pool_of(collection: Collection) -> SharedPool[object]:
    return cast("SharedPool[object]", collection.database.client._greenpool_pool)


def is_tied(collection: Collection, hub: HubContext, owner: GreenletState) -> bool:
    """Whether the caller's operations must use its lease's connection, a session that it has bound, or a mock.

    So is a caller with a transaction open: another call in its batch could be waiting for that one's locks.
    """
    if owner.attached and has_open_transaction(owner):
        return True
    if owner.checkouts and (local := pool_of(collection).local_pools().get(hub)) and local.permit(owner) is not None:
        return True
    return bound_session.get() is not None or not _PASSED_BY.are_untouched()


def deadline_of(client_timeout: float | None) -> float | None:
    """When the operation that begins now runs out of time, or None if no batch can stand in for its limit."""
    if _csot.TIMEOUT.get() is not None:
        left = _csot.remaining()
    elif client_timeout is None:
        return UNLIMITED
    else:
        left = min(client_timeout, _csot.DEADLINE.get() - time.monotonic())
    # A timeout of 0 sets no limit, but is not the same as none: it also turns `wtimeout` off.
    return monotonic() + left if left and 0 < left < UNLIMITED else None
