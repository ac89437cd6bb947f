"""What concerns the whole process: its limits, its listeners, its statistics and its shutdown."""

import enum
from functools import partial

from greenpool._api import closing
from greenpool._api.lease import release_current
from greenpool._api.pool import pools
from greenpool._api.registry import registry
from greenpool._core.events import Listener
from greenpool._core.statistics import Stats
from greenpool._runtime.forks import check_fork
from greenpool._runtime.hub import HubContext, current_hub, hubs
from greenpool._runtime.native import LOCK, monotonic
from greenpool._runtime.waiting import poll
from greenpool.settings import Count, Seconds, count, seconds

_LAST_WORKERS = 2.0  # a driver's monitors may be half-way through a sleep


class _Left(enum.Enum):
    UNCHANGED = enum.auto()


def configure(
    *,
    max_connections: Count | _Left | None = _Left.UNCHANGED,
    max_keys: Count | _Left | None = _Left.UNCHANGED,
    runtime: str | _Left | None = _Left.UNCHANGED,
) -> None:
    """Set limits over all pools, at any time. What is left out stays as it is.

    `max_connections` caps the connections of all keys together, and `max_keys` the keys that have any.
    None lifts a limit. `runtime` is "gevent", "eventlet" or "threads", or None to follow the patching.
    """
    check_fork()
    cap, awake = registry.commons.limit, registry.commons.awake
    connections = cap.limit if max_connections is _Left.UNCHANGED else count("max_connections", max_connections)
    keys = awake.limit if max_keys is _Left.UNCHANGED else count("max_keys", max_keys)
    if runtime is not _Left.UNCHANGED:
        if not isinstance(runtime, str | None):
            raise TypeError(f"runtime must be a name or None, not {type(runtime).__name__}")
        hubs.choose_runtime(None if runtime is None else runtime.strip().lower())
    awake.limit = keys
    cap.set_limit(connections)


def add_listener(listener: Listener) -> None:
    """Call `listener` with each `Event` of every pool in this process. Its exceptions reach nobody."""
    if not callable(listener):
        raise TypeError(f"listener must be callable, not {type(listener).__name__}")
    registry.commons.listeners.add(listener)


def remove_listener(listener: Listener) -> None:
    """Harmless if it is not listening."""
    registry.commons.listeners.remove(listener)


def stats() -> dict[str, Stats]:
    """The statistics of every open pool, by key."""
    return {pool.key: pool.stats() for pool in pools()}


def close_all(timeout: Seconds | None = closing.CLOSE_TIMEOUT) -> None:
    """Close every pool, as `Pool.close` does, and stop all background work. The table can be used again."""
    deadline = monotonic() + seconds("timeout", timeout)
    cores = registry.cores()
    try:
        for core in cores:
            release_current(core)
    finally:
        closing.close(cores, deadline)
    registry.on_trial.clear()
    for hub in list(hubs.every):
        with LOCK:
            for item in list(hub.maintained):
                item.evict()
        if hub.is_here() and not hub.is_quiet():
            poll(current_hub(), partial(_has_stopped, hub), monotonic() + _LAST_WORKERS)


def _has_stopped(hub: HubContext) -> bool:
    if hub.is_quiet():
        return True
    hub.hurry()
    return False


def drain(timeout: Seconds | None) -> None:
    """Close every connection as it comes free, and wait for that. Unlike `close_all`, this leaves the pools usable."""
    deadline = monotonic() + seconds("timeout", timeout)
    cores = registry.cores()
    for core in cores:
        release_current(core)
    closing.put_to_sleep(cores, deadline)
