"""The parts of Celery, billiard and kombu that the adapter replaces or reaches into, checked at import."""

import billiard
import celery
import kombu

from greenpool.drivers import seams

OLDEST, NEWEST = "5.5", "5"

USES = {
    "celery.app.base": "Celery._get_backend() Celery.backend_cls",
    "celery.app.backends": "by_url(backend, loader)",
    "celery.app.task": "Task.__call__ Context.called_directly",
    "celery.app.trace": "build_tracer(name, task, loader, hostname, store_errors, Info, ...) TraceInfo trace_ok_t.info",
    "celery.concurrency.base": "BasePool.limit BasePool.info",
    "celery.utils.collections": "ChainMap.changes",
}
# These modules import redis-py, so they are checked only for an app that keeps its results there.
REDIS_USES = {
    "celery.backends.base": """
        Backend._cache Backend._pending_results Backend._pending_messages pending_results_t
        Backend._get_result_meta(result, state, traceback, request, ...) BaseKeyValueStoreBackend._set_with_state
        BaseKeyValueStoreBackend._store_result(task_id, result, state, traceback, request, kwargs)
    """,
    "celery.backends.asynchronous": """
        Drainer.start() Drainer.wait_for(p, wait, timeout) BaseResultConsumer.drainer
        BaseResultConsumer._pending_results
        AsyncBackendMixin.add_pending_result(result, weak, start_drainer)
        AsyncBackendMixin.remove_pending_result(result) AsyncBackendMixin.wait_for_pending
    """,
    "celery.backends.redis": """
        RedisBackend.client RedisBackend.connparams RedisBackend.result_consumer RedisBackend.retry_policy
        RedisBackend._set RedisBackend._transport_options SentinelBackend
        RedisBackend.redis RedisBackend._create_client RedisBackend._get_client RedisBackend._get_pool
        ResultConsumer.start(initial_task_id, kwargs) ResultConsumer.stop() ResultConsumer.on_after_fork()
        ResultConsumer.consume_from(task_id) ResultConsumer.cancel_for(task_id) ResultConsumer.drain_events(timeout)
        ResultConsumer.on_wait_for_pending(result, kwargs) ResultConsumer.on_state_change(meta, message)
        ResultConsumer.reconnect_on_error ResultConsumer._reconnect_pubsub() ResultConsumer.subscribed_to
        ResultConsumer._pubsub
    """,
    "celery.utils.collections": "BufferMap.maxsize",
    "vine": "promise.listeners",
}
KOMBU_USES = {
    "kombu.transport.redis": """
        QoS.pipe_or_acquire Channel._connparams(asynchronous) Channel.pool Channel.global_keyprefix
    """
}


def require_kombu() -> None:
    seams.require("kombu", kombu.__version__, "5.5", "5", KOMBU_USES)


def require(uses: dict[str, str]) -> None:
    seams.require("Celery", celery.__version__, OLDEST, NEWEST, uses)


require(USES)
seams.require("billiard", billiard.__version__, "4.2", "4", {"billiard.pool": "soft_timeout_sighandler(signum, frame)"})
