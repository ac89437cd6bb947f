"""The private parts of PyMongo that several files need, or that move between its releases."""

import copy
import importlib
import importlib.util
from contextvars import ContextVar
from typing import Any, TypeVar

from pymongo import _csot
from pymongo.synchronous import client_session
from pymongo.synchronous.mongo_client import MongoClient

from greenpool.drivers.mongo import uses

T = TypeVar("T")
Address = tuple[str, int | None]
Client = MongoClient[Any]


def _find(name: str, modules: str) -> Any:
    loaded = map(importlib.import_module, filter(importlib.util.find_spec, modules.split("|")))
    return next(getattr(module, name) for module in loaded if hasattr(module, name))


EmptyServerSession = _find("_EmptyServerSession", uses.SESSIONS)
ServerSessionPool = _find("_ServerSessionPool", uses.SESSIONS)
PoolClosedError = _find("_PoolClosedError", uses.POOLS)
PoolState = _find("PoolState", uses.POOLS)
PoolGeneration = _find("_PoolGeneration", uses.POOLS)

# Older releases have no `session.bind()`.
bound_session: ContextVar[client_session.ClientSession | None]
bound_session = getattr(client_session, "_SESSION", None) or ContextVar("unbound", default=None)


def time_left() -> float | None:
    """What remains of the caller's `pymongo.timeout()` or `timeoutMS`."""
    remaining = _csot.remaining()
    return remaining and max(remaining, 0)


def replace(options: object, **fields: object) -> None:
    """Set fields of PyMongo's `PoolOptions` or `ClientOptions`, which are read-only."""
    for name, value in fields.items():
        setattr(options, f"_{type(options).__name__}__{name}", value)


def replaced(options: T, **fields: object) -> T:
    replace(other := copy.copy(options), **fields)
    return other
