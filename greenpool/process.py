"""What concerns the whole process: its limits, its statistics, its shutdown and its forks."""

import os
from time import monotonic
from typing import Any

from greenpool import forking, home, table
from greenpool.branch import Tally, awake
from greenpool.budget import budget
from greenpool.native import LOCK
from greenpool.pool import CLOSE_TIMEOUT, Seconds, close_pools, pools
from greenpool.settings import count, seconds
from greenpool.statistics import Stats
from greenpool.waiting import poll

_UNCHANGED: Any = object()
_LAST_WORKERS = 2.0  # a driver's monitors may be half-way through a sleep


def configure(
    *,
    max_connections: int | str | None = _UNCHANGED,
    max_keys: int | str | None = _UNCHANGED,
    runtime: str | None = _UNCHANGED,
) -> None:
    """Set limits over all pools, at any time. What is left out stays as it is.

    `max_connections` caps the connections of all keys together, and `max_keys` the keys that have any.
    None lifts a limit. `runtime` is "gevent", "eventlet" or "threads", or None to follow the patching.
    """
    connections = budget.limit if max_connections is _UNCHANGED else count("max_connections", max_connections)
    keys = awake.limit if max_keys is _UNCHANGED else count("max_keys", max_keys)
    if runtime is not _UNCHANGED:
        if not isinstance(runtime, str | None):
            raise TypeError(f"runtime must be a name or None, not {type(runtime).__name__}")
        home.choose_runtime(None if runtime is None else runtime.strip().lower())
    awake.limit = keys
    budget.set_limit(connections)


def stats() -> dict[str, Stats]:
    """The statistics of every open pool, by key."""
    with LOCK:
        every = list(pools.items())
    return {key: pool.stats() for key, pool in every}


def close_all(timeout: Seconds | None = CLOSE_TIMEOUT) -> None:
    """Close every pool, as `Pool.close` does, and stop all background work. The table can be used again."""
    deadline = monotonic() + seconds("timeout", timeout)
    with LOCK:
        every = list(pools.values())
    close_pools(every, deadline)
    table.forget_trials()
    for each in list(home.homes):
        with LOCK:
            for resident in list(each.residents):
                resident.evict()
        if each.is_here() and not each.is_quiet():

            def quiet(each: home.Home = each) -> bool:
                if each.is_quiet():
                    return True
                each.hurry()
                return False

            poll(home.current_home(), quiet, monotonic() + _LAST_WORKERS)


def _start_afresh_in_child() -> None:
    LOCK._at_fork_reinit()  # type: ignore[attr-defined]
    forking.forks += 1
    for each in list(home.homes):
        each.left = each.forked = True
        for resident in list(each.residents):
            resident.forget()
        if each.is_here():
            each.runtime.after_fork()
    home.homes.clear()
    awake.clear()
    budget.forget()
    for pool in list(pools.values()):
        pool._tally = Tally()


# Holding the lock over the fork keeps the child from inheriting half of another thread's move.
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=forking.check)
forking.steps.append(_start_afresh_in_child)
