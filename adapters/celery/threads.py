"""How an unpatched thread waits for results: as in Celery, on a connection of its own.

A shared one would be slower, because another thread would have to wake each caller.
"""

from typing import Any

import redis
from celery import states
from celery.backends import redis as celery_redis
from celery.result import ResultBase

from greenpool.runtime import process_id


class _Unpooled:
    """A backend, but with the client that Celery would have made for it."""

    def __init__(self, backend: celery_redis.RedisBackend, own_client: redis.Redis) -> None:
        self._backend, self.own_client = backend, own_client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    @property
    def client(self) -> object:
        return vars(self._backend).get("client", self.own_client)  # the program may have assigned one


class ThreadConsumer(celery_redis.ResultConsumer):  # type: ignore[misc]
    """Celery's own, except that a forked child never uses its parent's connection."""

    def __init__(self, backend: celery_redis.RedisBackend, own_client: redis.Redis, *args: object) -> None:
        super().__init__(_Unpooled(backend, own_client), *args)
        self._pid = self._waited_in = process_id()

    def start(self, initial_task_id: str, **kwargs: object) -> None:
        self._leave_parent()
        super().start(initial_task_id, **kwargs)

    def stop(self) -> None:
        self._leave_parent()
        super().stop()

    def consume_from(self, task_id: str) -> None:
        self._leave_parent()
        super().consume_from(task_id)

    def cancel_for(self, task_id: str) -> None:
        self._leave_parent()
        super().cancel_for(task_id)

    def on_wait_for_pending(self, result: ResultBase, **kwargs: object) -> None:
        self._resume()
        super().on_wait_for_pending(result, **kwargs)

    def drain_events(self, timeout: float | None = None) -> None:
        self._resume()
        super().drain_events(timeout)

    def _leave_parent(self) -> None:
        if self._pid != process_id():
            self._pid = process_id()
            self.on_after_fork()
            self._pubsub = None
            self.subscribed_to.clear()

    def _resume(self) -> None:
        """Only a child that waits takes over the results that its parent waited for, and their callbacks."""
        if self._waited_in == process_id():
            return
        self._leave_parent()
        inherited = {task_id for results in self._pending_results for task_id in list(results)}
        for task_id in inherited:
            self.consume_from(task_id)
        metas = [self.backend.get_task_meta(task_id) for task_id in inherited]
        self._waited_in = process_id()
        for meta in metas:
            if meta["status"] in states.READY_STATES:
                self.on_state_change(meta, None)
