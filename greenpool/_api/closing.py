"""The three ways to give up pools' connections, which differ in what becomes of the pools and their holders."""

from greenpool._api.registry import registry
from greenpool._core.local import LocalPool, PoolCore
from greenpool._runtime.forks import check_fork
from greenpool._runtime.hub import current_hub
from greenpool._runtime.native import LOCK, monotonic
from greenpool._runtime.state import current_state
from greenpool._runtime.waiting import poll

CLOSE_TIMEOUT = 10.0
LAST_CLOSES = 1.0  # how long closing the revoked connections may take after the deadline


def _say_goodbye(cores: list[PoolCore], deadline: float) -> None:
    check_fork()
    for core in cores:
        if not core.closed:
            core.before_close(deadline)


def _shut(cores: list[PoolCore]) -> list[LocalPool]:
    with LOCK:
        for core in cores:
            registry.remove(core)
        closing = [local for core in cores for local in core.local_pools]
        for local in closing:
            local.shut()
    return closing


def _drain(closing: list[LocalPool], deadline: float) -> bool:
    """Wait until they have no connection. Those that have none leave the list."""

    def drained() -> bool:
        with LOCK:
            closing[:] = [local for local in closing if not local.try_finish()]
        return not closing

    return drained() or poll(current_hub(), drained, deadline)


def close(cores: list[PoolCore], deadline: float) -> None:
    """Close pools side by side, and at the deadline the connections that are still held."""
    try:
        _say_goodbye(cores, deadline)
    finally:
        with LOCK:
            closing = _shut(cores)
            for local in closing:
                local.revoke(current_state())  # it cannot return them while it waits here
    if not _drain(closing, deadline):
        with LOCK:
            for local in closing:
                local.revoke()
        _drain(closing, monotonic() + LAST_CLOSES)


def retire(core: PoolCore, deadline: float) -> None:
    """Close a pool, but leave held connections to their holders."""
    check_fork()
    _shut([core])

    def only_held_ones_are_left() -> bool:
        with LOCK:
            return all(slot.checkout for queue in core.queues() for slot in queue.slots)

    if not only_held_ones_are_left():
        poll(current_hub(), only_held_ones_are_left, deadline)


def put_to_sleep(cores: list[PoolCore], deadline: float) -> None:
    """Close their connections as they come free. The pools stay usable."""
    try:
        _say_goodbye(cores, deadline)
    finally:
        with LOCK:
            closing = [local for core in cores for local in core.local_pools]
            for local in closing:
                local.evict()
    _drain(closing, deadline)
