"""What a Celery worker does about its pools when it starts, while it runs and when it stops."""

from time import monotonic
from typing import Any

from celery import bootsteps, signals
from celery.concurrency.prefork import TaskPool as Prefork

from greenpool import plugins
from greenpool.budget import budget
from greenpool.errors import PatchError
from greenpool.home import current_home, log
from greenpool.native import LOCK
from greenpool.pool import Pool, pools
from greenpool.waiting import poll

from . import celery_stats

FAR_ABOVE = 4  # tasks for each lease
LOOK_EVERY = 1.0
DRAIN_TIMEOUT = 2.0  # the tasks have ended by then, so only a stray greenlet or a dead server can take this long

_GREEN_POOLS = {"celery.concurrency.gevent": "gevent", "celery.concurrency.eventlet": "eventlet"}


class Pools(bootsteps.StartStopStep):  # type: ignore[misc]
    label = "greenpool"
    requires = ("celery.worker.components:Timer",)

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        _refuse_unpatched(worker.pool_cls)
        self._forks = issubclass(worker.pool_cls, Prefork)
        self._watch: Any = None
        if self._forks:
            celery_stats.expect_children()

    def start(self, worker: Any) -> None:
        # Connected this late, it follows the application's receivers, which may still need a connection.
        signals.worker_shutdown.connect(_drain)
        if not self._forks:
            self._watch = worker.timer.call_repeatedly(LOOK_EVERY, self._warn_if_outnumbered, (worker,))

    def stop(self, worker: Any) -> None:
        self._stop_watching()

    terminate = stop

    def _stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.cancel()

    def _warn_if_outnumbered(self, worker: Any) -> None:
        if self._watch is None or worker.pool is None:
            return
        concurrency = max(worker.pool.limit, worker.max_concurrency or 0)
        for pool in _open_pools():
            leases = min(pool._settings.max_size, budget.limit)
            if concurrency > FAR_ABOVE * leases and _is_leased(pool):
                log.warning(
                    "%s can lend to %d tasks at a time, and this worker runs %d. The others queue for up to %g s, "
                    "and then fail with PoolTimeout. Raise %s, lower --concurrency, or hold leases for less of a task.",
                    *(pool.name, leases, concurrency, pool._settings.acquire_timeout),
                    "max_size" if leases == pool._settings.max_size else "max_connections",
                )
                self._stop_watching()
                return


def register() -> None:
    signals.worker_process_init.connect(_start_child)


def _start_child(**_: Any) -> None:
    celery_stats.answer_parent()
    signals.worker_process_shutdown.connect(_drain)


def _refuse_unpatched(pool_class: type) -> None:
    for base in pool_class.__mro__:
        runtime = _GREEN_POOLS.get(base.__module__)
        if runtime is not None and plugins.patched_runtime() != runtime:
            raise PatchError(
                f"this worker has the {runtime} pool, but {runtime} has not patched the process, so tasks would hang. "
                f"Start it with --pool={runtime} or -P {runtime}: Celery patches for those two spellings alone, "
                f"and not for -P{runtime} or the worker_pool setting."
            )


def _open_pools() -> list[Pool[Any]]:
    with LOCK:
        return list(pools.values())


def _is_leased(pool: Pool[Any]) -> bool:
    """Whether leases draw on it. Tasks that only borrow a socket for each operation can be any number."""
    with LOCK:
        return any(slot.uses or slot.claim for branch in pool._tally.branches for slot in branch.lane.slots)


def _drain(**_: Any) -> None:
    """Unlike `close_all`, this leaves the clients usable: for `atexit` hooks, and after a worker inside a test."""
    deadline = monotonic() + DRAIN_TIMEOUT
    every = _open_pools()
    try:
        for pool in every:
            pool._before_close(deadline)
    finally:
        with LOCK:
            branches = [branch for pool in every for branch in pool._tally.branches]
            for branch in branches:
                branch.evict()

    def drained() -> bool:
        with LOCK:
            branches[:] = [branch for branch in branches if not branch.try_finish()]
        return not branches

    if not drained():
        poll(current_home(), drained, deadline)
