"""What a Celery worker does about its pools when it starts, while it runs and when it stops."""

from celery import bootsteps, signals
from celery.concurrency.prefork import TaskPool as Prefork
from celery.worker import WorkController
from celery.worker.consumer import Consumer
from kombu.asynchronous.timer import Entry

from greenpool.adapters.celery import seam, stats
from greenpool.errors import PatchError
from greenpool.frameworks import drain, is_leased, max_connections, pools
from greenpool.runtime import log, monotonic, patched_runtime

FAR_ABOVE = 4  # tasks for each lease
LOOK_EVERY = 1.0
DRAIN_TIMEOUT = 2.0  # the tasks have ended by then, so only a stray greenlet or a dead server can take this long

_SUBSCRIPTIONS = "greenpool.adapters.celery.results.subscriber"  # its pool's name. No task leases from it.
_GREEN_POOLS = {"celery.concurrency.gevent": "gevent", "celery.concurrency.eventlet": "eventlet"}


class Pools(bootsteps.StartStopStep):  # type: ignore[misc]
    label = "greenpool"
    requires = ("celery.worker.components:Timer",)

    def __init__(self, worker: WorkController, **options: object) -> None:
        super().__init__(worker, **options)
        _refuse_unpatched(worker.pool_cls)
        self._forks = issubclass(worker.pool_cls, Prefork)
        self._watch: Entry | None = None
        if self._forks:
            stats.expect_children()

    def start(self, worker: WorkController) -> None:
        # Connected this late, it follows the application's receivers, which may still need a connection.
        signals.worker_shutdown.connect(_drain)
        if not self._forks:
            self._watch = worker.timer.call_repeatedly(LOOK_EVERY, self._warn_if_outnumbered, (worker,))

    def stop(self, worker: WorkController) -> None:
        self._stop_watching()

    terminate = stop

    def _stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.cancel()  # type: ignore[no-untyped-call]

    def _warn_if_outnumbered(self, worker: WorkController) -> None:
        if self._watch is None or worker.pool is None:
            return
        concurrency = max(worker.pool.limit, worker.max_concurrency or 0)
        for pool in pools():
            leases = min(pool.settings.max_size, max_connections())
            if concurrency > FAR_ABOVE * leases and is_leased(pool) and not pool.name.startswith(_SUBSCRIPTIONS):
                log.warning(
                    "%s can lend to %d tasks at a time, and this worker runs %d. The others queue for up to %g s, "
                    "and then fail with PoolTimeout. Raise %s, lower --concurrency, or hold leases for less of a task.",
                    *(pool.name, leases, concurrency, pool.settings.acquire_timeout),
                    "max_size" if leases == pool.settings.max_size else "max_connections",
                )
                self._stop_watching()
                return


class Acks(bootsteps.StartStopStep):  # type: ignore[misc]
    """Starts again with each new connection to the broker."""

    label = "greenpool acks"
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def start(self, consumer: Consumer) -> None:
        channel = consumer.task_consumer.channel
        if type(channel).__module__ == type(getattr(channel, "qos", None)).__module__ == "kombu.transport.redis":
            seam.require_kombu()
            from greenpool.adapters.celery.broker import Bookkeeper  # it needs redis-py

            channel.qos.pipe_or_acquire = Bookkeeper(channel, consumer.pool.is_green)


def register() -> None:
    signals.worker_process_init.connect(_start_child)


def _start_child(**_: object) -> None:
    stats.answer_parent()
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


def _drain(**_: object) -> None:
    """This leaves the clients usable: for `atexit` hooks, and after a worker inside a test."""
    deadline = monotonic() + DRAIN_TIMEOUT
    for pool in pools():
        if pool.name.startswith(_SUBSCRIPTIONS):
            pool.close(DRAIN_TIMEOUT)  # a result that nobody will read would hold it. The next caller makes a new one.
    drain(max(deadline - monotonic(), 0))
