"""A Celery app with a Redis result backend, as one side of a twin test."""

import threading
import uuid

from celery import Celery, group
from celery.backends.redis import RedisBackend

from greenpool.adapters.celery import install
from tests.support import GREEN, PATIENCE, Task, eventually

QUICK_RETRIES = {"retry_policy": {"max_retries": 2, "interval_start": 0, "interval_step": 0}}
PATIENT_RETRIES = {"retry_policy": {"max_retries": 2000, "interval_start": 0.01, "interval_step": 0}}


def never_run():
    raise AssertionError


class Side:
    """An app, and a plain one that stores results as its worker would."""

    def __init__(self, server, pooled, url=None, settings=None, **conf):
        self.server, self.name, self.backends = server, f"app-{uuid.uuid4().hex}", []
        url = url or server.url
        url += f"{'&' if '?' in url else '?'}client_name={self.name}"
        self.app = Celery(broker="memory://", backend=url, set_as_current=False)
        self.app.conf.update(task_default_queue=self.name, **conf)
        if pooled:
            install(self.app, **settings or {})
        if not (pooled and GREEN):  # these wait on sockets of their own
            make = self.app._get_backend
            self.app._get_backend = lambda: self.backends.append(backend := make()) or backend
        self.task = self.app.task(name="task", shared=False)(never_run)
        self.worker = RedisBackend(app=Celery(set_as_current=False), url=server.url)
        self.admin = self.worker.client

    def finish(self, result, value, state="SUCCESS"):
        self.worker.store_result(result.id, value, state)
        return result

    def subscribers(self, result):
        return self.admin.pubsub_numsub(self.worker.get_key_for_task(result.id))[0][1]

    def sockets(self):
        return sum(client["name"] == self.name for client in self.admin.client_list())

    def waiting_for(self, result, **options):
        """A task in `result.get()` that has found no result there, and so depends on its subscription."""
        waits = threading.Event()
        waiter = Task(result.get, timeout=PATIENCE, on_interval=waits.set, **options)
        self.nudge(result, waits)
        return waiter

    def nudge(self, result, waits):
        """Celery calls `on_interval` after each message, and otherwise only after a second."""
        channel, message = self.worker.get_key_for_task(result.id), self.worker.encode({"status": "PENDING"})
        eventually(lambda: self.admin.publish(channel, message) >= 0 and waits.wait(0.01))

    def join_group(self, order, **options):
        """Celery wants a group joined where it was sent, so another task stores each member's number in `order`."""

        def finish_all():
            self.nudge(results[0], waits)
            for number in order:
                self.finish(results[number], number)

        results, waits = group(self.task.s() for _ in order).delay(), threading.Event()
        finisher = Task(finish_all)
        values = results.get(timeout=PATIENCE, on_interval=waits.set, **options)
        finisher.result()
        return results, values

    def close(self):
        for consumer in (backend.result_consumer for backend in self.backends if isinstance(backend, RedisBackend)):
            if getattr(consumer.drainer, "_g", None) is not None:
                consumer.drainer._stopped.set()
                consumer.drainer._g.kill()
            consumer.subscribed_to.clear()
            pubsub, consumer._pubsub = consumer._pubsub, None
            if pubsub is not None:
                pubsub.close()
        self.admin.connection_pool.disconnect()
        self.app.close()
