"""A worker's CPU for each task on each Celery pool, and a caller's for each result: `install(app)` beside Celery."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from functools import partial

import psutil
import pymongo
import redis
from celery import Celery

from benchmarks.harness import QUICK, Table, in_turn
from tools.servers import Mongod, Redis, wait_until
from tools.workers import ROOT, CeleryWorker

CONCURRENCY = {"gevent": 200, "eventlet": 200, "prefork": 2, "threads": 20, "solo": 1}
TASKS = 100 if QUICK else 1000
CALLERS = 30 if QUICK else 300
PEERS = {
    "default": "Celery's defaults",
    "thread_safe": "`result_backend_thread_safe=True`",
    "none": "Celery's defaults",
}


class Feeder:
    """Queues a whole run in one step, so that publishing takes no time from the worker."""

    def __init__(self, broker: Redis, mongo: Mongod) -> None:
        self.urls = {"REDIS_URL": broker.url, "MONGODB_URI": mongo.url}
        self.queues, self.results = redis.Redis.from_url(broker.url), redis.Redis.from_url(f"{broker.url}/1")
        self.database = pymongo.MongoClient(mongo.url).bench
        self.database.originals.insert_one({"_id": 1, "text": "x" * 100})
        with Celery(broker=broker.url, set_as_current=False) as app:
            app.send_task("copy", queue="template")
        self.message = json.loads(self.queues.lpop("template"))

    def worker(self, pool: str, contender: str, results: str) -> CeleryWorker:
        env = {**self.urls, "CONTENDER": contender, "RESULTS": results, "QUEUE": uuid.uuid4().hex}
        options = (f"--pool={pool}", f"--concurrency={CONCURRENCY[pool]}", "--prefetch-multiplier=0")
        return CeleryWorker("benchmarks.apps.tasks", *options, env=env)

    def run(self, worker: CeleryWorker, tasks: int = TASKS) -> dict[str, float]:
        messages = []
        for _ in range(tasks):
            self.message["headers"]["id"] = self.message["properties"]["delivery_tag"] = str(uuid.uuid4())
            messages.append(json.dumps(self.message))
        done = self.database.copies.estimated_document_count if worker.env["RESULTS"] == "none" else self.results.dbsize
        goal, cpu, connects = done() + tasks, cpu_seconds(worker), self.connects()
        self.queues.lpush(worker.env["QUEUE"], *messages)
        wait_until(lambda: done() >= goal, "the tasks")
        return {"cpu": (cpu_seconds(worker) - cpu) / tasks * 1e6, "connects": self.connects() - connects}

    def connects(self) -> int:
        return self.queues.info("stats")["total_connections_received"]

    def compare(self, pool: str, peers: tuple[str, ...]) -> dict[str, dict[str, float]]:
        """Its peers keep their results in these ways, and greenpool in the first."""
        workers = {"ours": self.worker(pool, "greenpool", peers[0])}
        workers |= {results: self.worker(pool, "pymongo", results) for results in peers}
        with contextlib.ExitStack() as stack:
            for worker in workers.values():
                self.run(stack.enter_context(worker), TASKS // 5)  # opens the connections
            return in_turn({name: partial(self.run, worker) for name, worker in workers.items()}, rounds=7)

    def close(self) -> None:
        self.database.client.close()


def cpu_seconds(worker: CeleryWorker) -> float:
    process = psutil.Process(worker.process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))


def call(worker: CeleryWorker, contender: str) -> dict[str, float]:
    figures, env = {}, os.environ | worker.env | {"CONTENDER": contender}
    for program in ("callers", "plain_caller"):
        command = [sys.executable, "-m", f"benchmarks.apps.{program}", str(CALLERS)]
        figures |= json.loads(subprocess.check_output(command, cwd=ROOT, env=env))
    return figures


def add_workers(table: Table, feeder: Feeder) -> None:
    for pool, concurrency in CONCURRENCY.items():
        # A process that runs one task at a time has one backend, whatever the setting.
        with_results = ("default",) if pool in ("prefork", "solo") else ("default", "thread_safe")
        for peers, how in ((with_results, "results in Redis"), (("none",), "no result backend")):
            figures = feeder.compare(pool, peers)
            for peer in peers:
                work = f"{pool}, concurrency {concurrency}, {how}"
                table.add(work, "µs", figures["ours"]["cpu"], figures[peer]["cpu"], PEERS[peer])


def add_connections(table: Table, feeder: Feeder) -> None:
    connects = []
    for contender in ("pymongo", "greenpool"):
        with feeder.worker("gevent", contender, "default") as worker:
            connects.append(feeder.run(worker)["connects"])
    table.add(f"gevent: connects to Redis for the first {TASKS:,} tasks", "", *reversed(connects), PEERS["default"])
    with feeder.worker("gevent", "greenpool", "default") as worker:
        figures = in_turn({name: partial(call, worker, name) for name in ("greenpool", "pymongo")}, rounds=7)
    for figure, work, unit in (
        ("checkout", "A caller's new greenlet takes a connection of the backend", "µs"),
        ("state", "A caller's new greenlet reads `AsyncResult.state`", "µs"),
        ("get", f"{CALLERS} greenlets in `delay().get()`", "µs"),
        ("sockets", "The same: the backend's sockets", ""),
        ("thread_delay", "One unpatched thread in `delay()`", "µs"),
        ("thread_get", "One unpatched thread in `delay().get()`", "µs"),
    ):
        table.add(work, unit, figures["greenpool"][figure], figures["pymongo"][figure], PEERS["default"])


def main() -> None:
    with (
        Mongod() as mongo,
        Redis() as broker,
        contextlib.closing(Feeder(broker, mongo)) as feeder,
        Table("celery_tasks", "Celery: CPU for each task") as table,
    ):
        add_workers(table, feeder)
        add_connections(table, feeder)


if __name__ == "__main__":
    main()
