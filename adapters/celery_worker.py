"""What a Celery worker does about its pools when it starts, while it runs and when it stops."""

from typing import Any

from celery import bootsteps, signals
from celery.concurrency.prefork import TaskPool as Prefork

from greenpool.errors import PatchError
from greenpool.frameworks import drain, is_leased, max_connections, pools
from greenpool.runtime import log, patched_runtime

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
        for pool in pools():
            leases = min(pool.settings.max_size, max_connections())
            if concurrency > FAR_ABOVE * leases and is_leased(pool):
                log.warning(
                    "%s can lend to %d tasks at a time, and this worker runs %d. The others queue for up to %g s, "
                    "and then fail with PoolTimeout. Raise %s, lower --concurrency, or hold leases for less of a task.",
                    *(pool.name, leases, concurrency, pool.settings.acquire_timeout),
                    "max_size" if leases == pool.settings.max_size else "max_connections",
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
        if runtime is not None and patched_runtime() != runtime:
            raise PatchError(
                f"this worker has the {runtime} pool, but {runtime} has not patched the process, so tasks would hang. "
                f"Start it with --pool={runtime} or -P {runtime}: Celery patches for those two spellings alone, "
                f"and not for -P{runtime} or the worker_pool setting."
            )


def _drain(**_: Any) -> None:
    """This leaves the clients usable: for `atexit` hooks, and after a worker inside a test."""
    drain(DRAIN_TIMEOUT)
