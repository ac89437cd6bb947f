"""Tasks a second on each Celery pool: greenpool with `install(app)` beside one shared PyMongo client."""

import contextlib
import json
import time
import timeit
import uuid
from functools import partial

import pymongo
import redis
from celery import Celery
from celery.app import trace
from greenlet import getcurrent

from benchmarks.harness import QUICK, Table, in_turn
from greenpool.adapters.celery import scope_tracers
from tools.servers import Mongod, Redis, wait_until
from tools.workers import CeleryWorker

CONCURRENCY = {"gevent": 200, "eventlet": 200, "prefork": 2, "threads": 20, "solo": 1}
TASKS = 200 if QUICK else 2000


class Feeder:
    """Queues a whole run in one step, so that publishing takes no time from the worker."""

    def __init__(self, broker: Redis, mongo: Mongod) -> None:
        self.env = {"REDIS_URL": broker.url, "MONGODB_URI": mongo.url}
        self.queues = redis.Redis.from_url(broker.url)
        self.database = pymongo.MongoClient(mongo.url).bench
        self.database.originals.insert_one({"_id": 1, "text": "x" * 100})
        self.app = Celery(broker=broker.url, set_as_current=False)

    def worker(self, pool: str, contender: str) -> CeleryWorker:
        options = (f"--pool={pool}", f"--concurrency={CONCURRENCY[pool]}", "--prefetch-multiplier=0")
        return CeleryWorker("benchmarks.apps.tasks", *options, env={**self.env, "CONTENDER": contender})

    def messages(self, task: str, count: int) -> list[str]:
        self.app.send_task(task, queue="template")
        message, copies = json.loads(self.queues.lpop("template")), []
        for _ in range(count):
            message["headers"]["id"] = message["properties"]["delivery_tag"] = str(uuid.uuid4())
            copies.append(json.dumps(message))
        return copies

    def rate(self, contender: str, copies: int = TASKS, empties: int = 0) -> float:
        messages = self.messages("empty", empties) + self.messages("copy", copies)
        written = self.database.copies.estimated_document_count
        goal, started = written() + copies, time.perf_counter()
        self.queues.lpush(contender, *messages)
        wait_until(lambda: written() >= goal, "the tasks")
        return len(messages) / (time.perf_counter() - started)

    def close(self) -> None:
        self.database.client.close()
        self.app.close()


def scope_seconds() -> float:
    """A difference this small drowns in a worker's noise, so the scope is timed alone."""
    outcome, state = trace.trace_ok_t(None, None, 0, ""), vars(getcurrent())

    def bare(uuid, args, kwargs, request=None):
        return outcome

    def seconds(tracer) -> float:
        def run():
            state.pop("_greenpool_holder", None)  # as in a green pool, where each task has a new greenlet
            tracer("id", (), {})

        return min(timeit.repeat(run, number=10_000, repeat=15)) / 10_000

    return seconds(scope_tracers(lambda **_: bare)()) - seconds(bare)


def main() -> None:
    with (
        Mongod() as mongo,
        Redis() as broker,
        contextlib.closing(Feeder(broker, mongo)) as feeder,
        Table("celery_tasks", "Celery tasks that read one document and write one") as table,
    ):
        fastest_empty = 0.0
        for pool, concurrency in CONCURRENCY.items():
            with feeder.worker(pool, "pymongo"), feeder.worker(pool, "greenpool"):
                turns = {name: partial(feeder.rate, name) for name in ("pymongo", "greenpool")}
                for turn in turns.values():
                    turn(200)  # opens the connections
                rates = in_turn(turns, rounds=8)
                fastest_empty = max(fastest_empty, feeder.rate("pymongo", copies=1, empties=TASKS))
            table.add(f"{pool}, concurrency {concurrency}", "tasks/s", rates["greenpool"], rates["pymongo"])
        cost = scope_seconds()
        table.add("The scope of a task", "µs", cost * 1e6)
        table.add("The scope's share of an empty task on the fastest pool", "%", cost * fastest_empty * 100)


if __name__ == "__main__":
    main()
